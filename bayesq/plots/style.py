"""The style that all plots share. It is set on each axes, never in matplotlib's settings."""

from collections.abc import Hashable, Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from bayesq.validation import require_type

# Okabe and Ito's colours, which remain distinct under the common kinds of colour blindness,
# and Tol's wine, so that each built-in method has its own.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255")
FOREGROUND_COLOR = "#222222"  # data and the truth
BACKGROUND_COLOR = "#8C8C8C"
DASHES = ("-", "--", "-.", ":")
MEAN_COLORS, SD_COLORS = "viridis", "magma"
BAND_ALPHA = 0.2
FIGURE_SIZE = (6.8, 3.8)  # inches
LEGEND_ABOVE = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 3}  # for `update_legend`

_MAX_INSIDE_LEGEND_ENTRIES = 5  # a longer legend would hide the data, and is put outside
_NARROW_AXES_INCHES = 4.0  # narrower axes have no corner large enough for a legend
_TOP_LEGEND_ID = "top-legend"  # marks a legend that needs a margin above the data
_METHODS = ("bayes", "map-mir", "erm", "map", "erm-cv", "laplace", "empirical-bayes")


def prepare_axes(ax: Axes | None, size: tuple[float, float] = FIGURE_SIZE) -> Axes:
    """The given axes, or those of a new figure, in the common style."""
    if ax is None:
        ax = plt.subplots(figsize=size, layout="constrained")[1]
    require_type(ax, Axes, "ax", "plt.subplots()[1]")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def prepare_panels(ax: Any, widths: tuple[float, ...], size: tuple[float, float]) -> np.ndarray:
    """One axes for each of the relative ``widths``: the given ones, or a new row of them."""
    if ax is None:
        ax = plt.subplots(1, len(widths), figsize=size, width_ratios=widths, layout="constrained")[
            1
        ]
    if np.size(ax) != len(widths):
        raise ValueError(f"ax must hold {len(widths)} axes, one for each panel, not {np.size(ax)}.")
    return np.array([prepare_axes(each) for each in np.ravel(ax)])


def get_color(index: int) -> str:
    """The colour of a series, by its index."""
    return COLORS[index % len(COLORS)]


def get_line_style(index: int) -> dict[str, Any]:
    """A colour and a dash pattern, so that series differ in print too."""
    return {"color": get_color(index), "linestyle": DASHES[index % len(DASHES)]}


def get_method_styles(methods: Any) -> dict[Hashable, dict[str, Any]]:
    """A line style for each method; the built-in ones have the same in every plot."""
    order = [*_METHODS, *(method for method in methods if method not in _METHODS)]
    return {method: get_line_style(order.index(method)) for method in methods}


def escape_text(label: Any) -> str:
    """Escape user text so that matplotlib does not parse it as a formula."""
    return str(label).replace("$", r"\$")


def format_percent(probability: float) -> str:
    """A probability that is never rounded to impossible or certain."""
    if 0 < probability < 0.005 or 0.995 <= probability < 1:
        return "<1%" if probability < 0.5 else ">99%"
    return f"{probability:.0%}"


def update_legend(ax: Axes, entries: Mapping[str, Any], **options: Any) -> None:
    """Add artists to the legend by their labels, which stay plain text, even ``"_a"``."""
    known: dict[str, Any] = {}
    if (previous_legend := ax.get_legend()) is not None:
        known = {
            t.get_text(): h
            for t, h in zip(previous_legend.texts, previous_legend.legend_handles, strict=True)
        }
    if not (merged := known | dict(entries)):
        return
    legend_options: dict[str, Any] = {
        "loc": "best",
        "fontsize": "small",
        "edgecolor": "none",
        "framealpha": 0.8,
    }
    is_narrow = ax.bbox.width < _NARROW_AXES_INCHES * ax.figure.dpi
    needs_top_margin = (
        is_narrow and len(merged) <= _MAX_INSIDE_LEGEND_ENTRIES and "loc" not in options
    )
    if needs_top_margin:
        legend_options |= {"loc": "upper center", "ncols": 3}
    elif len(merged) > _MAX_INSIDE_LEGEND_ENTRIES:
        legend_options |= {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    legend_options |= options
    for columns in range(legend_options.pop("ncols", 1), 0, -1):  # as many as fit
        legend = ax.legend(list(merged.values()), list(merged), ncols=columns, **legend_options)
        for label in legend.texts:
            label.set_parse_math(False)
        if not is_narrow or legend.get_window_extent().width < 1.1 * ax.bbox.width:
            break
    if needs_top_margin:
        legend.set_gid(_TOP_LEGEND_ID)
    for each in ax.get_shared_y_axes().get_siblings(ax):  # drawing here has rescaled them all
        _reserve_legend_space(each)


def _reserve_legend_space(ax: Axes) -> None:
    """Raise the upper y limit until a top legend covers no data, by at most a factor of two."""
    if (legend := ax.get_legend()) is None or legend.get_gid() != _TOP_LEGEND_ID:
        return
    height_fraction = legend.get_window_extent().height / ax.bbox.height + 0.05
    scale, (bottom, top) = ax.yaxis.get_transform(), ax.get_ylim()
    low, high, highest = scale.transform([bottom, top, min(ax.dataLim.y1, top)])
    if low < high < (needed := low + (highest - low) / max(1 - height_fraction, 0.5)):
        ax.set_ylim(top=scale.inverted().transform([needed])[0], auto=None)
