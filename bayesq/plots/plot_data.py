"""The data of one plot of a belief, and the conversion of positions to plot coordinates."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axis import Axis as DrawnAxis

from bayesq.domains import Domain, Graph, Grid, Points
from bayesq.domains.axis import Axis
from bayesq.domains.dates import to_utc
from bayesq.model.functional import EntryLabels
from bayesq.plots import style
from bayesq.plots.branches import Branch
from bayesq.plots.observations import ObservationMarkers
from bayesq.validation import Floats

_MAX_NAMED_TICKS = 30
_MAX_HORIZONTAL_CHARACTERS = 9  # of tick labels, for each inch of the axis


@dataclass(frozen=True, eq=False)
class PlotCoordinate:
    """One coordinate of the positions; ``axis`` is set on a grid."""

    name: str
    axis: Axis | None = None

    @property
    def period(self) -> float | None:
        """The period of a cyclic axis, else None."""
        return None if self.axis is None else self.axis.period

    @property
    def is_discrete(self) -> bool:
        """Whether the positions are indices of categories or of graph nodes."""
        return self.axis is not None and self.axis.graph is not None

    def convert_positions(self, numbers: Floats) -> Floats:
        """Convert positions in the axis's unit to matplotlib's data coordinates."""
        if self.axis is None or self.axis.time_scale is None:
            return numbers
        decoded = self.axis.time_scale.decode_dates(np.ravel(numbers))
        return dates.date2num(to_utc(decoded)).reshape(np.shape(numbers))

    def label_axis(self, plot_axis: DrawnAxis) -> None:
        """Set the label of ``plot_axis``, and ticks that suit the positions."""
        plot_axis.set_label_text(style.escape_text(self.name))
        if self.axis is not None and self.axis.time_scale is not None:
            zone = self.axis.labels.tz
            plot_axis.axis_date(zone)
            plot_axis.set_major_locator(locator := dates.AutoDateLocator(zone, 3, 8))
            plot_axis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))
        elif self.axis is not None and self.is_discrete:
            set_named_ticks(plot_axis, self.axis.labels, len(self.axis))
        else:
            is_integer = self.axis is not None and bool((self.axis.points % 1 == 0).all())
            is_long = np.abs(plot_axis.get_data_interval()).max() >= 1e4
            count: Any = 5 if is_long else "auto"
            plot_axis.set_major_locator(
                ticker.MaxNLocator(count, steps=[1, 2, 5, 10], integer=is_integer)
            )


def build_plot_coordinates(domain: Domain) -> list[PlotCoordinate]:
    """One `PlotCoordinate` for each dimension of ``domain``; a graph has none."""
    if isinstance(domain, Grid):
        return [PlotCoordinate(axis.name, axis) for axis in domain.axes]
    return [PlotCoordinate(name) for name in domain.names] if isinstance(domain, Points) else []


@dataclass(frozen=True, eq=False)
class PlotData:
    """The belief about a question's entries, with all that is drawn beside it.

    ``curves`` holds rows of answers by what they are: "draws", "prior draws", "other modes" and
    "truth".
    """

    domain: Domain
    coordinates: list[PlotCoordinate]
    labels: EntryLabels
    branches: list[Branch]
    marks: list[ObservationMarkers]
    curves: dict[str, Floats]
    quantity: str
    ci_prob: float
    name: str = ""
    slice: str = ""

    @property
    def size(self) -> int:
        """The number of entries."""
        return len(self.branches[0].mean)

    @property
    def positions(self) -> np.ndarray:
        """The position of each entry."""
        assert self.labels.positions is not None
        return self.labels.positions

    @property
    def entry_names(self) -> tuple[str, Any]:
        """What the entries are, and the name of each."""
        coords = self.labels.coords
        if isinstance(self.domain, Points) and self.labels.is_whole_domain:
            return "site", np.arange(self.size)
        if not coords:
            return "entry", np.arange(self.size)
        if len(coords) == 1:
            return next(iter(coords.items()))
        return ", ".join(coords), _LazyJoinedLabels(list(coords.values()))

    def format_legend_label(self, branch: Branch) -> str:
        """The name of a branch in the legend."""
        if self.name and branch.label:
            return f"{self.name}: {branch.label}"
        plain = "estimate" if branch.is_point else "mean"
        return branch.label or self.name or plain

    def drop_coordinates(self, fixed: dict[int, float]) -> Self:
        """A slice, whose entries lie at ``fixed`` coordinates, with those coordinates dropped."""
        free = [k for k in range(len(self.coordinates)) if k not in fixed]
        marks = []
        for each in self.marks:
            near = each.take(self._is_near(each.positions, fixed))
            if len(near.heights) and near.widths is None:
                marks.append(replace(near, positions=near.positions[:, free]))
        labels = replace(self.labels, positions=self.positions[:, free])
        assert isinstance(self.domain, Grid)
        axes, coordinates = self.domain.axes, [self.coordinates[k] for k in free]
        where = [
            f"{axes[k].name} = {format_label(axes[k].get_coords(np.r_[x])[0])}"
            for k, x in fixed.items()
        ]
        return replace(
            self, coordinates=coordinates, labels=labels, marks=marks, slice=", ".join(where)
        )

    def split_levels(self) -> list[Self]:
        """One curve for each level, on a grid of a few categories by one continuous axis.

        Any other data are returned whole.
        """
        is_discrete = [coordinate.is_discrete for coordinate in self.coordinates]
        if sorted(is_discrete) != [False, True] or not self.labels.is_whole_domain:
            return [self]
        column = is_discrete.index(True)
        axis, levels = self.coordinates[column].axis, np.unique(self.positions[:, column])
        if axis is None or len(levels) > len(style.COLORS) or len(self.branches) > 1:
            return [self]
        parts = []
        for level, color in zip(levels, style.COLORS, strict=False):
            entries = np.flatnonzero(self.positions[:, column] == level)
            marks = [m.take(m.positions[:, column] == level) for m in self.marks]
            part = replace(
                self,
                coordinates=[self.coordinates[1 - column]],
                labels=EntryLabels(self.positions[entries][:, [1 - column]], is_whole_domain=True),
                branches=[self.branches[0].select_entries(entries, color)],
                marks=[
                    replace(m, positions=m.positions[:, [1 - column]], color=color)
                    for m in marks
                    if len(m.heights)
                ],
                curves={name: rows[:, entries] for name, rows in self.curves.items()},
                name=", ".join(filter(None, [self.name, axis.format_position(level)])),
            )
            parts.append(part)
        return parts

    def _is_near(self, positions: Floats, fixed: dict[int, float]) -> np.ndarray:
        assert isinstance(self.domain, Grid)
        axes = self.domain.axes
        return np.all(
            [find_nearest_node(axes[k], positions[:, k]) == x for k, x in fixed.items()], axis=0
        )

    @property
    def has_one_continuous_axis(self) -> bool:
        """Whether the entries can be drawn along a line."""
        return len(self.coordinates) == 1 and not self.coordinates[0].is_discrete

    @property
    def is_on_graph(self) -> bool:
        """Whether the entries are all the nodes of a graph."""
        return isinstance(self.domain, Graph) and self.labels.is_whole_domain


class _LazyJoinedLabels:
    """Tick labels that join several coordinates, formatted on access."""

    def __init__(self, columns: list[Any]) -> None:
        self.columns = columns

    def __getitem__(self, entry: int) -> str:
        return ", ".join(format_label(column[entry]) for column in self.columns)


def format_label(label: Any) -> str:
    """A number, date or name for a tick."""
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "auto"))
    return f"{label:g}" if isinstance(label, float) else str(label)


def set_named_ticks(plot_axis: DrawnAxis, names: Any, count: int) -> None:
    """Label the positions ``0, ..., count - 1`` with ``names``; a subset if they are many."""
    inches = plot_axis.axes.bbox.width / plot_axis.axes.figure.dpi
    indices = range(0, count, -(-count // min(_MAX_NAMED_TICKS, max(int(6 * inches), 1))))
    labels = [format_label(names[index]) for index in indices]
    is_wide = len(labels) * (max(map(len, labels)) + 1) > _MAX_HORIZONTAL_CHARACTERS * inches
    rotation = 90 * (is_wide and plot_axis is plot_axis.axes.xaxis)
    plot_axis.set_ticks(indices, list(map(style.escape_text, labels)), rotation=rotation)


def find_nearest_node(axis: Axis, numbers: Floats) -> Floats:
    """The position of the node nearest to each number."""
    nodes, weights = axis.find_neighbors(numbers)
    return axis.points[nodes[np.arange(len(nodes)), weights.argmax(axis=1)]]
