"""The plot of the iterates of a mode-finding scheme."""

from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from bayesq.plots import beliefs, style
from bayesq.plots.plot_data import build_plot_coordinates
from bayesq.posterior.belief import Belief
from bayesq.specification import value
from bayesq.validation import as_count, require_type

_ITERATE_COLORMAP = ListedColormap(mpl.colormaps["Oranges"](np.linspace(0.25, 0.9, 256)))


def iterates(
    belief: Belief, *, show: str = "functions", count: int = 8, ax: Axes | None = None
) -> Axes:
    """Draw the path of ``find_map(problem, scheme=...)``.

    Parameters
    ----------
    belief : Belief
        The result, or the ``belief`` of the `ConvergenceError` of a scheme that did not converge.
    show : {"functions", "log_density"}
        ``"functions"`` draws iterates over one axis, from pale to dark, with the result and the
        data. ``"log_density"`` draws how far each iterate lies below the highest mode; several
        schemes can share one axes.
    count : int
        The most iterates to draw before the last. Their numbers grow geometrically.

    Examples
    --------
    >>> problem = bq.datasets.two_templates().problem
    >>> bq.plots.iterates(bq.find_map(problem, scheme="relaxation", start=0)).get_xlabel()
    'x'
    """
    require_type(belief, Belief, "belief", 'bq.find_map(problem, scheme="gradient")')
    if "path" not in belief.diagnostics:
        raise ValueError("This belief has no path; give find_map a scheme= or a start=.")
    if show == "log_density":
        return _draw_log_density_gap(style.prepare_axes(ax), belief)
    if show != "functions":
        raise ValueError(f"show must be 'functions' or 'log_density', not {show!r}.")
    # The last iterate is the belief itself, whose line would hide it.
    path = _thin_path(belief.diagnostics["path"], as_count(count, "count") + 1)
    return _draw_functions(ax, belief, path[: max(len(path) - 1, 1)])


def _thin_path(path: xr.DataArray, count: int) -> xr.DataArray:
    if len(path) <= count:
        return path
    return path[np.unique(np.geomspace(1, len(path), count).round().astype(int)) - 1]


def _draw_functions(ax: Axes | None, belief: Belief, path: xr.DataArray) -> Axes:
    domain = belief.problem.domain
    coordinates = build_plot_coordinates(domain)
    if len(coordinates) != 1 or domain.size == 1:
        raise ValueError("Iterates are drawn as curves over one axis; use show='log_density'.")
    ax, order = style.prepare_axes(ax), np.argsort(domain.coordinates[:, 0])
    locations, entries = coordinates[0].convert_positions(domain.coordinates[order, 0]), {}
    shades = _ITERATE_COLORMAP(np.linspace(0, 1, len(path)))
    functions = value().on(domain)(path)
    for number, function, shade in zip(path["iteration"].values, functions, shades, strict=True):
        label = f"iterate {number}" if number else "start"
        (entries[label],) = ax.plot(locations, function[order], color=shade, linewidth=1.1)
    style.update_legend(ax, entries)
    label = "result" if belief.diagnostics["converged"] else "last iterate"
    beliefs.belief(belief, label=label, ax=ax)
    ax.set_title(style.escape_text(belief.diagnostics["scheme"]), loc="left", fontsize="medium")
    return ax


def _draw_log_density_gap(ax: Axes, belief: Belief) -> Axes:
    logs = belief.diagnostics["path_log_density"]
    gap = belief.modes[0].log_density - logs.to_numpy()
    properties: dict[str, Any] = style.get_line_style(len(ax.lines)) | {
        "marker": ".",
        "markevery": 0.05,
    }
    (artist,) = ax.plot(logs["iteration"], gap, **properties)
    # Linear near zero, where iteration 0 and the mode itself lie.
    ax.set_xscale("symlog", linthresh=1, linscale=0.4)
    ax.set_yscale("symlog", linthresh=1e-6, linscale=0.7)
    ax.set(xlabel="iteration", ylabel="log density below the highest mode")
    style.update_legend(ax, {belief.diagnostics["scheme"]: artist})
    return ax
