"""Beliefs over a plane, as colour: images, scattered sites and graphs."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from scipy import sparse
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist

from bayesq.domains import Graph
from bayesq.plots import style
from bayesq.plots.plot_data import PlotData, format_label
from bayesq.validation import Floats

_MAX_MARKED = 250  # more readings would hide the image
_MAX_NAMED = 30  # nodes of a graph
_MAX_STRESS_LAYOUT_NODES = 500  # stress majorization takes all pairs of nodes
_PIVOT_COUNT = 50
# An image has no empty corner, so its legend goes under the axis label.
_LEGEND_BELOW = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4.2}


def count_panels(plot_data: PlotData) -> int:
    """One for each branch and each other function."""
    return len(plot_data.branches) + sum(map(len, plot_data.curves.values()))


def get_figure_size(plot_data: PlotData) -> tuple[float, float]:
    """The size of a figure that holds all the panels."""
    count = count_panels(plot_data)
    return (5.4, 4.3) if count == 1 else (min(3.1 * count + 1.4, 14), 3.6)


def draw_map(ax: Axes, plot_data: PlotData, show: str, layout: Floats | None) -> None:
    """A panel for each branch, draw and truth, on one colour scale. Several share ``ax``."""
    panels = [
        (b.label, b.mean if show == "mean" else np.sqrt(b.marginals.variance()))
        for b in plot_data.branches
    ]
    panels += [
        (name.removesuffix("s"), row) for name, rows in plot_data.curves.items() for row in rows
    ]
    all_values = np.concatenate([values for _, values in panels])
    properties = {
        "cmap": style.MEAN_COLORS if show == "mean" else style.SD_COLORS,
        "norm": Normalize(np.nanmin(all_values), np.nanmax(all_values)),
    }
    panel_axes = [ax] if len(panels) == 1 else _create_inset_panels(ax, len(panels))
    for index, (panel, (title, values)) in enumerate(zip(panel_axes, panels, strict=True)):
        draw = _draw_graph if layout is not None else _draw_plane
        mappable = draw(panel, plot_data, values, properties, layout)
        if title or len(panels) > 1:
            panel.set_title(style.escape_text(title or show), fontsize="medium")
        if index < len(plot_data.branches):
            _draw_marks(panel, plot_data, layout, with_legend=index == 0)
        if index:
            panel.set_ylabel("")
            panel.tick_params(labelleft=False)
    is_point = plot_data.branches[0].is_point and show == "mean"
    label = (
        plot_data.quantity if is_point or plot_data.curves else f"{show} of {plot_data.quantity}"
    )
    bar = panel_axes[-1].inset_axes((1.04, 0, 0.045, 1))
    ax.figure.colorbar(mappable, cax=bar, label=style.escape_text(label))


def _create_inset_panels(ax: Axes, count: int) -> list[Axes]:
    ax.set_axis_off()
    return [
        style.prepare_axes(ax.inset_axes((k / count, 0, 0.93 / count, 1))) for k in range(count)
    ]


def _draw_plane(
    ax: Axes, plot_data: PlotData, values: Floats, properties: dict[str, Any], _: Any
) -> Any:
    horizontal, vertical = plot_data.coordinates
    mappable: Any
    if horizontal.axis is None or vertical.axis is None or not plot_data.labels.is_whole_domain:
        x, y = (
            horizontal.convert_positions(plot_data.positions[:, 0]),
            vertical.convert_positions(plot_data.positions[:, 1]),
        )
        mappable = ax.scatter(x, y, _get_marker_area(plot_data.size), values, **properties)
    else:
        xs, ys = horizontal.axis.points, vertical.axis.points
        image = np.full((len(ys), len(xs)), np.nan)
        image[
            ys.searchsorted(plot_data.positions[:, 1]), xs.searchsorted(plot_data.positions[:, 0])
        ] = values
        edges = (
            horizontal.convert_positions(_compute_cell_edges(xs)),
            vertical.convert_positions(_compute_cell_edges(ys)),
        )
        mappable = ax.pcolormesh(*edges, image, rasterized=True, **properties)
    horizontal.label_axis(ax.xaxis)
    vertical.label_axis(ax.yaxis)
    width, height = np.ptp(plot_data.positions, axis=0)
    is_dated = any(
        coordinate.axis is not None and coordinate.axis.time_scale
        for coordinate in plot_data.coordinates
    )
    if not is_dated and width / 2 < height < 2 * width:  # likely one unit on both
        ax.set_aspect("equal")
    return mappable


def _compute_cell_edges(points: Floats) -> Floats:
    gaps = np.diff(points) if len(points) > 1 else np.ones(1)
    return np.r_[points[0] - gaps[0] / 2, (points[1:] + points[:-1]) / 2, points[-1] + gaps[-1] / 2]


def _get_marker_area(count: int) -> float:
    return float(np.clip(6000 / count, 3, 220))


def _draw_graph(
    ax: Axes, plot_data: PlotData, values: Floats, properties: dict[str, Any], xy: Any
) -> Any:
    assert isinstance(plot_data.domain, Graph)
    edges = sparse.triu(plot_data.domain.adjacency, format="coo")
    segments = np.stack([xy[edges.row], xy[edges.col]], axis=1)
    ax.add_collection(
        LineCollection(list(segments), color=style.BACKGROUND_COLOR, linewidth=0.7, zorder=0)
    )
    for name, location in (
        zip(plot_data.domain.nodes, xy, strict=True) if len(xy) <= _MAX_NAMED else ()
    ):
        label = style.escape_text(format_label(name))
        ax.annotate(label, location, (0, 12), textcoords="offset points", ha="center", size="small")
    ax.set_axis_off()
    ax.margins(0.1)
    return ax.scatter(xy[:, 0], xy[:, 1], _get_marker_area(len(xy)), values, **properties)


def _draw_marks(ax: Axes, plot_data: PlotData, layout: Floats | None, with_legend: bool) -> None:
    """Where the readings were taken: dots on an image, rings around sites and nodes."""
    if not plot_data.marks:
        return
    locations = np.unique(np.concatenate([marks.positions for marks in plot_data.marks]), axis=0)
    if len(locations) > _MAX_MARKED or len(locations) == plot_data.domain.size:
        return
    if layout is None:
        x, y = (
            coordinate.convert_positions(column)
            for coordinate, column in zip(plot_data.coordinates, locations.T, strict=True)
        )
    else:
        x, y = layout[locations].T
    if is_image := layout is None and plot_data.coordinates[0].axis is not None:
        area = float(np.clip(1500 / len(locations), 5, 22))
        artist = ax.scatter(x, y, area, "white", edgecolors=style.FOREGROUND_COLOR, linewidths=0.6)
    else:
        artist = ax.scatter(
            x, y, 1.8 * _get_marker_area(plot_data.size), "none", edgecolors=style.FOREGROUND_COLOR
        )
    if with_legend:
        scale = min(1, (40 / artist.get_sizes()[0]) ** 0.5)
        style.update_legend(
            ax, {"measured here": artist}, markerscale=scale, **(_LEGEND_BELOW if is_image else {})
        )


def compute_graph_layout(graph: Graph) -> Floats:
    """Embed the nodes in the plane so that their distances approximate the path lengths.

    Pivot MDS (Brandes and Pich 2006) starts stress majorization (Gansner, Koren and North 2004).
    """
    pivots = np.arange(
        0, graph.size, 1 if graph.size <= _MAX_STRESS_LAYOUT_NODES else graph.size // _PIVOT_COUNT
    )
    distances = shortest_path(graph.adjacency, unweighted=True, indices=pivots).T
    distances[np.isinf(distances)] = 0.7 * distances[np.isfinite(distances)].max() + 1.5
    squares = distances**2 - (distances**2).mean(axis=0)
    left, singular, _ = np.linalg.svd(squares - squares.mean(axis=1)[:, None], full_matrices=False)
    locations = left[:, :2] * np.sqrt(singular[:2])
    if graph.size > _MAX_STRESS_LAYOUT_NODES:
        return locations
    # The small offsets separate nodes that start at the same location.
    angles = np.arange(graph.size)
    locations = locations + 0.05 * np.column_stack([np.cos(angles), np.sin(angles)])
    weights = np.divide(1, distances**2, out=np.zeros_like(distances), where=distances > 0)
    inverse = np.linalg.pinv(np.diag(weights.sum(axis=1)) - weights, hermitian=True)
    for _ in range(100):
        scaled_weights = weights * distances / (cdist(locations, locations) + np.eye(graph.size))
        locations = inverse @ (
            scaled_weights.sum(axis=1)[:, None] * locations - scaled_weights @ locations
        )
    return locations
