"""Plots of a bifurcation diagram: its branches, its hysteresis and its thermodynamics."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from bayesq.analysis.phases import PhaseDiagram
from bayesq.plots import style
from bayesq.specification import Question, value
from bayesq.validation import Floats, require_type

_SHOW_OPTIONS = ("branches", "hysteresis", "free_energy", "entropy")
_STABILITY_STYLES: dict[bool, dict[str, Any]] = {
    True: {"color": style.get_color(0), "linewidth": 2},
    False: {"color": style.BACKGROUND_COLOR, "linewidth": 1.3, "linestyle": "--"},
}

type Projection = Callable[[xr.DataArray], Floats]


def phase_diagram(
    diagram: PhaseDiagram,
    question: Question | None = None,
    *,
    show: str = "branches",
    ax: Axes | None = None,
) -> Axes:
    """Draw the result of `bayesq.phase_diagram` against its parameter.

    Parameters
    ----------
    question : Question, optional
        A linear question with one entry, for the vertical axis. By default it is the value at the
        node where the branches lie furthest apart.
    show : {"branches", "hysteresis", "free_energy", "entropy"}
        ``"branches"`` draws modes, saddles and the Bayes mean, and ``"hysteresis"`` the modes
        that are held as the parameter rises and falls.

    Examples
    --------
    >>> prior = bq.independent(1).around(1) | bq.independent(1).around(-1)
    >>> diagram = bq.phase_diagram(bq.Problem(bq.Grid(x=[0]), prior), np.linspace(0.5, 2, 9))
    >>> bq.plots.phase_diagram(diagram).get_xlabel()
    'beta'
    """
    require_type(diagram, PhaseDiagram, "diagram", "bq.phase_diagram(problem, beta)")
    if show not in _SHOW_OPTIONS:
        raise ValueError(f"show must be one of {list(_SHOW_OPTIONS)}, not {show!r}.")
    if show in ("free_energy", "entropy"):
        if question is not None:
            raise ValueError(f"The {show} concerns the whole function; leave out the question.")
        ax, label = style.prepare_axes(ax), show.replace("_", " ")
        entries = _draw_column(ax, diagram, show)
    else:
        project, label = _build_projection(diagram, question)
        ax = style.prepare_axes(ax)
        entries = (_draw_branches if show == "branches" else _draw_hysteresis)(ax, diagram, project)
    ax.set(xlabel=style.escape_text(diagram.name), ylabel=style.escape_text(label))
    if _is_geometric(diagram.values):
        ax.set_xscale("log")
    ax.margins(x=0.015)
    style.update_legend(ax, entries)
    return ax


def _build_projection(diagram: PhaseDiagram, question: Question | None) -> tuple[Projection, str]:
    """What to draw of each function, and its name."""
    domain, nodes = diagram.domain, value().on(diagram.domain)
    if question is None:
        every = np.vstack([nodes(branch.values) for branch in diagram.branches])
        node = int(np.ptp(every, axis=0).argmax())
        label = "f" if domain.size == 1 else f"f at {domain.nodes[node]}"
        return lambda functions: nodes(functions)[:, node], label
    require_type(question, Question, "question", "bq.value(x)")
    functional = question.compile_functional(domain)
    if functional.size != 1 or not functional.is_linear:
        raise ValueError(
            f"A phase diagram shows one linear answer, as of value(x), not {question}."
        )
    return lambda functions: question.on(domain)(functions)[:, 0], repr(question)


def _draw_branches(ax: Axes, diagram: PhaseDiagram, project: Projection) -> dict[str, Any]:
    entries = {}
    for branch in diagram.branches:
        (artist,) = ax.plot(
            branch.parameter, project(branch.values), **_STABILITY_STYLES[branch.stable]
        )
        entries["modes" if branch.stable else "unstable"] = artist
    properties: dict[str, Any] = {"color": style.get_color(1), "linewidth": 1.6, "linestyle": "-."}
    (entries["Bayes mean"],) = ax.plot(diagram.values, project(diagram.mean), **properties)
    if len(diagram.critical):
        (entries["critical"],) = ax.plot(
            diagram.critical,
            project(diagram.critical_points),
            "o",
            color=style.FOREGROUND_COLOR,
            markersize=5,
        )
    return entries


def _draw_hysteresis(ax: Axes, diagram: PhaseDiagram, project: Projection) -> dict[str, Any]:
    for branch in diagram.branches:
        properties: dict[str, Any] = _STABILITY_STYLES[branch.stable] | {
            "color": style.BACKGROUND_COLOR,
            "linewidth": 0.8,
        }
        ax.plot(branch.parameter, project(branch.values), **properties)
    entries, parameter_values = {}, diagram.values
    directions = [("rising", diagram.rising, ">"), ("falling", diagram.falling, "<")]
    for number, (name, tracked_modes, marker) in enumerate(directions):
        every = max(len(parameter_values) // 12, 1)
        marks: dict[str, Any] = {
            "marker": marker,
            "markersize": 6,
            "markevery": (number * every // 2, every),
        }
        (entries[name],) = ax.plot(
            parameter_values, project(tracked_modes), **style.get_line_style(number), **marks
        )
    return entries


def _draw_column(ax: Axes, diagram: PhaseDiagram, column: str) -> dict[str, Any]:
    values, error = diagram.table[column], diagram.table[f"{column}_se"]
    ax.plot(values.index, values, **_STABILITY_STYLES[True])
    entries: dict[str, Any] = {}
    if error.any():
        band: dict[str, Any] = {"color": style.get_color(0), "alpha": style.BAND_ALPHA, "lw": 0}
        entries["± 2 se"] = ax.fill_between(
            values.index, values - 2 * error, values + 2 * error, **band
        )
    for critical in diagram.critical:
        entries["critical"] = ax.axvline(critical, color=style.BACKGROUND_COLOR, linestyle=":")
    return entries


def _is_geometric(parameter_values: Floats) -> bool:
    """Whether the values span a decade and concentrate at its lower end."""
    return bool(
        0 < 10 * parameter_values[0] < parameter_values[-1]
        and np.median(parameter_values) < 0.35 * parameter_values[-1]
    )
