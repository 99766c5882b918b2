"""A number for each entry of a table: a curve along one axis, colour on two, or else bars."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from bayesq.plots import style
from bayesq.plots.plot_data import format_label
from bayesq.validation import Floats, Mask

MAX_BARS = 30  # the first ones
_MIN_POSITION_COUNT = 10  # fewer positions are drawn as bars


@dataclass(frozen=True, eq=False)
class EntryAxes:
    """Positions or names, one for each number that is drawn."""

    index: pd.Index

    @cached_property
    def coordinates(self) -> list[pd.Index]:
        """The coordinates, if the entries can be drawn by position."""
        index = self.index
        levels = [index.get_level_values(k) for k in range(index.nlevels)]
        has_positions = all(level.dtype.kind in "iufM" for level in levels) and index.is_unique
        return (
            levels
            if has_positions and len(levels) <= 2 and len(index) >= _MIN_POSITION_COUNT
            else []
        )

    @property
    def are_bars(self) -> bool:
        """Whether the entries are drawn as named bars."""
        return not self.coordinates

    def draw_values(
        self, ax: Axes | None, values: Floats, errors: Floats | None, value_label: str
    ) -> Axes:
        """The finite values, with their errors except on a plane."""
        values = np.where(np.isinf(values), np.nan, values)
        errors = np.zeros(len(values)) if errors is None else errors
        if len(self.coordinates) == 2:
            ax, colored = self._draw_plane(ax, values, cmap=style.MEAN_COLORS, vmin=0)
            ax.figure.colorbar(colored, cax=ax.inset_axes((1.04, 0, 0.045, 1)), label=value_label)
            return ax
        ax, color = style.prepare_axes(ax), style.get_color(0)
        if self.are_bars:
            rows, shown = self._prepare_bar_axes(ax, value_label), slice(MAX_BARS)
            error_bars = np.where(errors > 0, errors, np.nan)[shown] if errors.any() else None
            ax.barh(
                rows,
                values[shown],
                0.65,
                xerr=error_bars,
                ecolor=style.FOREGROUND_COLOR,
                color=color,
            )
            return ax
        x, order = self._prepare_line_axes(ax, value_label)
        ax.plot(x, values[order], marker="o" if len(x) <= 60 else "", markersize=3, color=color)
        band = (values - errors)[order], (values + errors)[order]
        ax.fill_between(x, *band, alpha=style.BAND_ALPHA, linewidth=0, color=color)
        ax.update_datalim([(0, 0)], updatex=False)
        ax.autoscale_view()
        if np.isnan(values).all():  # no scale to show
            ax.set_yticks([])
        return ax

    def draw_fractions(
        self, ax: Axes | None, parts: Mapping[str, Floats], value_label: str
    ) -> Axes:
        """Draw stacked fractions; on a plane, the index of the largest."""
        table = np.reshape(list(parts.values()), (len(parts), len(self.index)))
        if not table.any():
            raise ValueError("No answer carries information here, so there are no shares to draw.")
        colors = [style.get_color(k) for k in range(len(parts))]
        if len(self.coordinates) == 2:
            largest = np.where(table.any(axis=0), table.argmax(axis=0), np.nan)
            properties = {"cmap": ListedColormap(colors), "vmin": -0.5, "vmax": len(parts) - 0.5}
            ax, _ = self._draw_plane(ax, largest, **properties)
        elif self.are_bars:
            rows = self._prepare_bar_axes(ax := style.prepare_axes(ax), value_label)
            for part, end, color in zip(table, table.cumsum(axis=0), colors, strict=True):
                ax.barh(rows, part[rows], 0.65, (end - part)[rows], color=color)
            ax.set_xlim(0, 1)
        else:
            x, order = self._prepare_line_axes(ax := style.prepare_axes(ax), value_label)
            ax.stackplot(x, table[:, order], colors=colors, edgecolor="white", linewidth=0.5)
            ax.margins(0)
        patches = {name: Patch(color=color) for name, color in zip(parts, colors, strict=True)}
        title = "most informative" if len(self.coordinates) == 2 else None
        style.update_legend(ax, patches, loc="upper left", bbox_to_anchor=(1, 1), title=title)
        return ax

    def mark_entries(
        self, ax: Axes, values: Floats, marks: Mapping[str, tuple[Mask, str]]
    ) -> dict[str, Any]:
        """Markers on chosen entries, by label. Infinite values go to the edge."""
        artists = {}
        for label, (chosen, marker) in marks.items():
            at = np.flatnonzero(chosen[:MAX_BARS] if self.are_bars else chosen)
            if not len(at):
                continue
            is_edge = bool(np.isinf(values[at]).all()) and len(self.coordinates) < 2
            heights = np.full(len(at), 0.98) if is_edge else values[at]
            xy = (
                [heights, at]
                if self.are_bars
                else [*(p[at] for p in self.coordinates), heights][:2]
            )
            edge = ax.get_yaxis_transform() if self.are_bars else ax.get_xaxis_transform()
            (artists[label],) = ax.plot(
                *xy,
                ">" if is_edge and self.are_bars else marker,
                color=style.BACKGROUND_COLOR if marker == "x" else style.get_color(1),
                markersize=12 if marker == "*" else 5 if len(at) < 200 else 2,
                transform=edge if is_edge else ax.transData,
                clip_on=False,
            )
        return artists

    def _prepare_bar_axes(self, ax: Axes, value_label: str) -> np.ndarray:
        names = [n if isinstance(n, tuple) else (n,) for n in self.index[:MAX_BARS].to_numpy()]
        ax.set_yticks(
            range(len(names)), [style.escape_text(", ".join(map(format_label, n))) for n in names]
        )
        index_name = ", ".join(str(name) for name in self.index.names if name is not None)
        truncation_note = f" (first {MAX_BARS} of {len(self.index):,})" * (
            len(self.index) > MAX_BARS
        )
        ax.set(
            ylim=(len(names) - 0.5, -0.5),
            xlabel=value_label,
            ylabel=style.escape_text(index_name + truncation_note),
        )
        return np.arange(len(names))

    def _prepare_line_axes(self, ax: Axes, value_label: str) -> tuple[pd.Index, np.ndarray]:
        self._label_axes(ax)
        ax.set_ylabel(value_label)
        return self.coordinates[0].sort_values(return_indexer=True)

    def _draw_plane(self, ax: Axes | None, values: Floats, **properties: Any) -> tuple[Axes, Any]:
        ax, (x, y) = style.prepare_axes(ax, (5.4, 4.3)), self.coordinates
        self._label_axes(ax)
        if min(x.nunique(), y.nunique()) < 2 or x.nunique() * y.nunique() > 3 * len(values):
            return ax, ax.scatter(x, y, np.clip(6000 / len(values), 3, 220), values, **properties)
        image = pd.Series(values, self.index).unstack(0).sort_index().sort_index(axis=1)
        return ax, ax.pcolormesh(image.columns, image.index, image, rasterized=True, **properties)

    def _label_axes(self, ax: Axes) -> None:
        for axis, positions in zip((ax.xaxis, ax.yaxis), self.coordinates, strict=False):
            axis.set_label_text(style.escape_text(positions.name or "entry"))
            if isinstance(positions, pd.DatetimeIndex):
                axis.axis_date(positions.tz)
                axis.set_major_locator(locator := dates.AutoDateLocator(positions.tz, 3, 8))
                axis.set_major_formatter(dates.ConciseDateFormatter(locator, positions.tz))
