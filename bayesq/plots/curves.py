"""Beliefs along one direction: a curve with its band, a row of intervals, or one density."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from bayesq.plots import style
from bayesq.plots.branches import Branch
from bayesq.plots.observations import ObservationMarkers
from bayesq.plots.plot_data import PlotCoordinate, PlotData, set_named_ticks
from bayesq.validation import Floats

_MAX_BAND_POINTS = 4_000  # a finer band is drawn by its envelope
_MAX_ERROR_BARS = 60  # more readings get small dots and no error bars
_MAX_FOREGROUND_MARKERS = 3_000  # more would hide the curve, and go behind it
_MARKERS = {"at most": "v", "at least": "^", "blurred readings": "s", "averages": "_"}
_CURVE_STYLES: dict[str, dict[str, Any]] = {
    "prior draws": {"color": style.BACKGROUND_COLOR, "linewidth": 0.7, "alpha": 0.6, "zorder": 0.5},
    "draws": {"color": style.FOREGROUND_COLOR, "linewidth": 0.6, "alpha": 0.4, "zorder": 1.5},
    "other modes": {"color": style.BACKGROUND_COLOR, "linewidth": 1.2, "linestyle": ":"},
    "truth": {"color": style.FOREGROUND_COLOR, "linewidth": 1.3, "linestyle": "--", "zorder": 2.5},
}

type LegendEntries = dict[str, Any]


def draw_curve(ax: Axes, plot_data: PlotData, show: str) -> LegendEntries:
    """The mean and band of each branch over one coordinate, or the sd of each."""
    coordinate = plot_data.coordinates[0]
    x, order = order_positions(plot_data)
    locations, entries = coordinate.convert_positions(x), {}

    def reorder_values(values: Floats) -> Floats:
        return np.where(order >= 0, values[..., order], np.nan)

    for branch in plot_data.branches:
        values = branch.mean if show == "mean" else np.sqrt(branch.marginals.variance())
        width = 1 + 1.2 * branch.weight
        (artist,) = ax.plot(
            locations, reorder_values(values), color=branch.color, linewidth=width, zorder=2.2
        )
        entries[plot_data.format_legend_label(branch)] = artist
        if show == "mean" and not branch.is_point:
            low, high = map(reorder_values, branch.compute_interval(plot_data.ci_prob))
            alpha = style.BAND_ALPHA * (0.5 + 0.75 * branch.weight)
            ax.fill_between(
                *_compute_envelope(locations, low, high), color=branch.color, alpha=alpha, lw=0
            )
    if show == "mean":
        for name, rows in plot_data.curves.items():
            entries[name] = ax.plot(locations, reorder_values(rows).T, **_CURVE_STYLES[name])[0]
    for marks in plot_data.marks:
        if marks.kind == "slopes":
            entries[marks.kind] = _draw_slopes(ax, plot_data, marks)
        else:
            entries[marks.kind] = _draw_marks(ax, marks, marks.positions[:, 0], coordinate)
    coordinate.label_axis(ax.xaxis)
    ax.set_ylabel(
        style.escape_text(plot_data.quantity if show == "mean" else f"sd of {plot_data.quantity}")
    )
    ax.margins(x=0.015)
    return entries


def order_positions(plot_data: PlotData) -> tuple[Floats, np.ndarray]:
    """The positions in order, and the entry at each: -1 in a mask's gap; a cycle is closed."""
    x, axis = plot_data.positions[:, 0], plot_data.coordinates[0].axis
    if axis is None or not plot_data.labels.is_whole_domain:
        order = np.argsort(x, kind="stable")
        return x[order], order
    order = np.full(len(axis), -1)
    order[np.searchsorted(axis.points, x)] = np.arange(len(x))
    return axis.edges, order if axis.period is None else np.append(order, order[0])


def _compute_envelope(x: Floats, low: Floats, high: Floats) -> tuple[Floats, Floats, Floats]:
    if len(x) <= _MAX_BAND_POINTS:
        return x, low, high
    starts = np.unique(np.searchsorted(x, np.linspace(x[0], x[-1], _MAX_BAND_POINTS)))
    return x[starts], np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)


def _draw_marks(ax: Axes, marks: ObservationMarkers, x: Floats, coordinate: PlotCoordinate) -> Any:
    is_few = len(x) <= _MAX_ERROR_BARS
    properties: dict[str, Any] = {"color": marks.color or style.FOREGROUND_COLOR, "zorder": 3}
    if len(x) > _MAX_FOREGROUND_MARKERS or marks.kind == "partial residuals":
        properties = {"color": marks.color or style.BACKGROUND_COLOR, "zorder": 0.8}
    if marks.kind == "measured here":
        rug: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "alpha": 1 if is_few else 0.3}
        return ax.plot(
            coordinate.convert_positions(x), np.full(len(x), 0.02), "|", **properties, **rug
        )[0]
    if is_few and marks.errors is not None:
        low, high = marks.heights - marks.errors, marks.heights + marks.errors
        ax.vlines(coordinate.convert_positions(x), low, high, linewidth=0.8, **properties)
    if marks.widths is not None:
        return _draw_bars(ax, marks, coordinate)
    size = 4.5 if is_few else max(4.5 * (_MAX_ERROR_BARS / len(x)) ** 0.25, 1.2)
    properties |= {
        "markersize": size,
        "alpha": 1 if is_few else 0.55,
        "rasterized": len(x) > _MAX_FOREGROUND_MARKERS,
    }
    if marks.kind in ("readings", "blurred readings", "partial residuals"):
        properties["markeredgewidth"] = 0
    else:
        properties |= {"markerfacecolor": "white", "markersize": 1.3 * size}
    return ax.plot(
        coordinate.convert_positions(x), marks.heights, _MARKERS.get(marks.kind, "o"), **properties
    )[0]


def _draw_bars(ax: Axes, marks: ObservationMarkers, coordinate: PlotCoordinate) -> Any:
    """Each average over its interval; one that passes the end of a cycle goes on at its start."""
    assert marks.widths is not None
    ends, heights = marks.positions + np.outer(marks.widths, [-0.5, 0.5]), marks.heights
    if coordinate.period is not None:
        assert coordinate.axis is not None
        shifted_ends = [ends + turn * coordinate.period for turn in (-1, 0, 1)]
        ends = np.clip(np.concatenate(shifted_ends), *coordinate.axis.edges[[0, -1]])
        is_visible = np.ptp(ends, axis=1) > 1e-3 * np.tile(marks.widths, 3)
        ends, heights = ends[is_visible], np.tile(heights, 3)[is_visible]
    return ax.hlines(
        heights,
        *coordinate.convert_positions(ends).T,
        color=style.FOREGROUND_COLOR,
        linewidth=2,
        zorder=3,
    )


def _draw_slopes(ax: Axes, plot_data: PlotData, marks: ObservationMarkers) -> Any:
    """Short tangents, on the mean of the most probable branch."""
    x, order = order_positions(plot_data)
    mean = max(plot_data.branches, key=lambda branch: branch.weight).mean
    at, half_widths = marks.positions, np.ptp(x) * np.array([-0.03, 0.03])
    heights = (
        np.interp(at, x[order >= 0], mean[order[order >= 0]]) + marks.heights[:, None] * half_widths
    )
    segments = np.stack(
        [plot_data.coordinates[0].convert_positions(at + half_widths), heights], axis=-1
    )
    properties: dict[str, Any] = {"color": style.COLORS[4], "linewidth": 2.5, "zorder": 3}
    ax.add_collection(LineCollection(list(segments), **properties))
    return Line2D([], [], **properties)


def draw_intervals(ax: Axes, plot_data: PlotData, show: str) -> LegendEntries:
    """A dot and an interval for each entry: at its position, or else side by side by name."""
    has_positions = plot_data.has_one_continuous_axis and plot_data.labels.positions is not None
    coordinate = (
        plot_data.coordinates[0] if has_positions else PlotCoordinate(plot_data.entry_names[0])
    )
    x = plot_data.positions[:, 0] if has_positions else np.arange(plot_data.size, dtype=float)
    gaps = np.diff(np.unique(x))
    count, entries = len(plot_data.branches), {}
    for index, branch in enumerate(plot_data.branches):
        locations = coordinate.convert_positions(
            x + (index - (count - 1) / 2) * 0.12 * gaps.min(initial=np.ptp(x))
        )
        values = branch.mean if show == "mean" else np.sqrt(branch.marginals.variance())
        if show == "mean" and not branch.is_point:
            ax.vlines(
                locations,
                *branch.compute_interval(plot_data.ci_prob),
                color=branch.color,
                alpha=0.6,
                lw=2,
            )
        (entries[plot_data.format_legend_label(branch)],) = ax.plot(
            locations,
            values,
            "o",
            color=branch.color,
            markersize=5 if plot_data.size <= _MAX_ERROR_BARS else 2,
        )
        if has_positions and plot_data.labels.sizes is not None:
            ends = coordinate.convert_positions(x + np.outer([-0.5, 0.5], plot_data.labels.sizes))
            ax.hlines(values, *ends, color=branch.color, linewidth=1)
    for name, rows in plot_data.curves.items() if show == "mean" else ():
        properties: dict[str, Any] = {
            "linestyle": "none",
            "marker": "x" if name == "truth" else ".",
        }
        entries[name] = ax.plot(
            coordinate.convert_positions(x), rows.T, **_CURVE_STYLES[name] | properties
        )[0]
    for marks in plot_data.marks:
        if has_positions and marks.kind != "slopes":
            entries[marks.kind] = _draw_marks(ax, marks, marks.positions[:, 0], coordinate)
        elif not has_positions and marks.widths is None:
            entry = _find_entry_indices(plot_data.positions, marks.positions)
            beside = entry[entry >= 0] + 0.15 * count
            entries[marks.kind] = _draw_marks(ax, marks.take(entry >= 0), beside, coordinate)
    coordinate.label_axis(ax.xaxis)
    if not has_positions:
        label_entry_ticks(ax, plot_data)
    ax.set_ylabel(
        style.escape_text(plot_data.quantity if show == "mean" else f"sd of {plot_data.quantity}")
    )
    return entries


def label_entry_ticks(ax: Axes, plot_data: PlotData) -> None:
    """Name the entries along the horizontal axis."""
    set_named_ticks(ax.xaxis, plot_data.entry_names[1], plot_data.size)
    ax.set_xlim(-0.5, plot_data.size - 0.5)


def _find_entry_indices(positions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The entry that lies at each of ``targets``, or -1."""
    kinds = np.unique(np.concatenate([positions, targets]), axis=0, return_inverse=True)[1].ravel()
    entry = np.full(len(kinds), -1)
    entry[kinds[: len(positions)]] = np.arange(len(positions))
    return entry[kinds[len(positions) :]]


def draw_density(ax: Axes, plot_data: PlotData) -> LegendEntries:
    """The distribution of one answer. Each branch has the area of its weight."""
    entries = {
        plot_data.format_legend_label(branch): _draw_branch_density(ax, branch)
        for branch in plot_data.branches
    }
    level = ax.get_xaxis_transform()
    for name, rows in plot_data.curves.items():
        entries[name] = ax.vlines(rows, 0, 0.1 if "draws" in name else 1, transform=level)
        entries[name].set(**_CURVE_STYLES[name])
    for marks in plot_data.marks:
        here = marks.heights[_find_entry_indices(plot_data.positions, marks.positions) == 0]
        if marks.kind not in ("measured here", "slopes") and len(here):
            marker, baseline = (
                {"at most": "<", "at least": ">"}.get(marks.kind, "o"),
                0 * here + 0.03,
            )
            (entries[marks.kind],) = ax.plot(
                here, baseline, marker, color=style.FOREGROUND_COLOR, transform=level
            )
    ax.set(xlabel=style.escape_text(plot_data.quantity), ylabel="probability density")
    # A sticky edge, unlike a limit, lets a later density on these axes raise the top.
    for line in ax.lines:
        line.sticky_edges.y.append(0)
    ax.update_datalim([(0, 0)], updatex=False)
    ax.autoscale_view(scalex=False)
    return entries


def _draw_branch_density(ax: Axes, branch: Branch) -> Any:
    marginals = branch.marginals
    low, high = np.ravel(branch.compute_interval(0.999))
    if np.isinf([low, high]).any() and (finite := marginals.loc[np.isfinite(marginals.loc)]).size:
        # The area then falls short by the probability of an infinite answer.
        low, high = max(low, finite.min()), min(high, finite.max())
    if not low < high:
        return ax.axvline(low, color=branch.color, linewidth=2)
    is_smooth = marginals.scale.all()
    edges = np.linspace(low, high, 201 if is_smooth else 41)
    if (
        not is_smooth and (np.floor(marginals.loc) == marginals.loc).all()
    ):  # each bin holds equally many integers
        width = np.ceil((high - low + 1) / len(edges))
        edges = np.arange(np.floor(low) - 0.5, high + width, width)
    density = branch.weight * np.diff(marginals.cdf(edges[:, None]).ravel()) / np.diff(edges)
    x = (edges[1:] + edges[:-1]) / 2
    step: Any = None if is_smooth else "mid"
    ax.fill_between(x, density, step=step, color=branch.color, alpha=style.BAND_ALPHA, lw=0)
    return ax.plot(x, density, color=branch.color, drawstyle="steps-mid" if step else "default")[0]
