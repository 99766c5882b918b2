"""One axis of a grid: its nodes, its cells, and the cell of each position."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bayesq.domains.base import Domain, to_coordinate
from bayesq.domains.dates import TimeScale, as_dates, has_dates, has_durations
from bayesq.domains.rows import build_from_table, make_read_only
from bayesq.validation import Floats, Indices, Mask, as_floats, as_number

FLOAT64_TOLERANCE = 4 * float(np.finfo(float).eps)
# Fractions of a cell. The minimum covers the rounding that a cumulative sum of a million steps
# collects; the maximum keeps nodes distinct when their offset uses up most digits.
_MIN_CELL_TOLERANCE, _MAX_CELL_TOLERANCE = 1e-9, 1e-2


def get_relative_tolerance(values: Any) -> float:
    """The relative rounding error of the dtype of ``values``."""
    single = str(getattr(values, "dtype", "")).lower() == "float32"
    return float(np.finfo(np.float32).eps) if single else FLOAT64_TOLERANCE


@dataclass(frozen=True, eq=False, repr=False)
class Axis:
    """Increasing nodes along one direction.

    Attributes
    ----------
    name : str
    labels : ndarray or DatetimeIndex
        The nodes as given.
    points : ndarray
        The nodes as floats; dates count units since the first.
    period : float or None
    source_index : Index or None
        The index of the Series that held the nodes.
    graph : Graph or None
        Set on a `DiscreteAxis`.
    """

    name: str
    labels: Any
    points: Floats
    period: float | None = None
    time_scale: TimeScale | None = None
    relative_tolerance: float = FLOAT64_TOLERANCE
    source_index: pd.Index | None = None
    graph: Domain | None = None

    def __len__(self) -> int:
        return len(self.points)

    def __repr__(self) -> str:
        cycle = "" if self.period is None else f", period {self.period:g}"
        first, last = map(self.format_position, self.points[[0, -1]])
        return f"{self.name}: {len(self)} from {first} to {last}{cycle}"

    @property
    def is_categorical(self) -> bool:
        """Whether the nodes have neither an order nor neighbors."""
        return False

    @cached_property
    def edges(self) -> Floats:
        """The ends of the cells: the nodes, and on a cyclic axis the first once more."""
        if self.period is None:
            return self.points
        return make_read_only(np.append(self.points, self.points[0] + self.period))

    @cached_property
    def step(self) -> float | None:
        """The one spacing of an axis that is even up to rounding, else None."""
        edges, cells = self.edges, len(self.edges) - 1
        if not cells:
            return None
        step = float((self.period or edges[-1] - edges[0]) / cells)
        error = np.abs(edges - edges[0] - step * np.arange(cells + 1)).max()
        tolerance = (
            self.relative_tolerance * max(abs(edges[0]), abs(edges[-1])) / step
            + _MIN_CELL_TOLERANCE
        )
        return step if error <= step * min(tolerance, _MAX_CELL_TOLERANCE) else None

    @cached_property
    def spacings(self) -> Floats:
        """The width of each cell; a cyclic axis has one more, which closes it."""
        if self.step is None:
            return make_read_only(np.diff(self.edges))
        return make_read_only(np.full(len(self.edges) - 1, self.step))

    @cached_property
    def cell_sizes(self) -> Floats:
        """Trapezoid weights."""
        if not len(self.spacings):
            return make_read_only(np.ones(1))
        return make_read_only(self.accumulate_to_nodes(self.spacings / 2, self.spacings / 2))

    def accumulate_to_nodes(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Per node, the sum of what cells (the last dimension) give their two ends."""
        if self.period is not None:
            return left + np.roll(right, 1, axis=-1)
        zeros = np.zeros((*left.shape[:-1], 1))
        return np.concatenate([left, zeros], -1) + np.concatenate([zeros, right], -1)

    def get_unwrapped_points(self, index: Indices) -> Floats:
        """The positions of node indices that may exceed the ends of a cyclic axis."""
        if self.period is None:
            return self.points[index]
        period_counts, node = np.divmod(index, len(self))
        return self.points[node] + period_counts * self.period

    def encode_positions(self, values: Any, name: str) -> Floats:
        """Positions of any supported type, as a flat array of floats."""
        if self.time_scale is not None:
            return self.time_scale.encode_dates(values, name)
        numbers = as_floats(values, name).ravel()
        if len(self) > 2 and np.asarray(values).dtype == bool:
            raise TypeError(
                f"{name} holds True and False, which are not positions. To pick nodes by a mask, "
                "write bq.value()[mask]."
            )
        relative_tolerance = get_relative_tolerance(values)
        if relative_tolerance > self.relative_tolerance:
            cell, fraction = self.find_cells(numbers)
            nearest = self.get_unwrapped_points(
                np.minimum(cell + (fraction > 0.5), len(self.edges) - 1)
            )
            return np.where(
                abs(numbers - nearest) <= relative_tolerance * abs(numbers), nearest, numbers
            )
        return numbers

    def encode_lengths(self, values: Any, name: str) -> Floats:
        """Lengths or durations as floats, in the same shape."""
        if self.time_scale is not None:
            return self.time_scale.encode_durations(values, name)
        if has_durations(values):
            raise TypeError(
                f"{name} must be a number, as the axis {self.name!r} holds no dates; "
                f"it is {values!r}."
            )
        return as_floats(values, name)

    def decode_positions(self, points: Floats) -> Any:
        """The inverse of `encode_positions`: dates on a datetime axis."""
        if self.time_scale is None:
            return np.array(points)
        node = np.minimum(np.searchsorted(self.points, points), len(self) - 1)
        at_node = self.points[node] == points
        if at_node.all():
            return self.labels[node]
        dates = self.time_scale.decode_dates(points)
        return dates.where(~at_node, self.labels[node].as_unit(dates.unit))

    def get_coords(self, points: Floats | None = None) -> Any:
        """The nodes or ``points`` as xarray coordinates."""
        labels = self.labels if points is None else self.decode_positions(points)
        return labels if self.time_scale is None else to_coordinate(labels)

    def format_position(self, point: float) -> str:
        """One position, for a message."""
        if self.time_scale is None:
            return f"{point:.15g}"
        return str(self.decode_positions(np.array([point]))[0]).removesuffix(" 00:00:00")

    def wrap_points(self, points: Floats) -> Floats:
        """Positions reduced to the first period of a cyclic axis."""
        if self.period is None:
            return points
        return points - np.floor((points - self.points[0]) / self.period) * self.period

    def contains(self, points: Floats) -> Mask:
        """Which positions lie on the axis, up to rounding."""
        if self.period is not None:
            return np.ones(len(points), dtype=bool)
        low, high = self._limits
        return (points >= low) & (points <= high)

    def check_points(self, points: Floats, name: str) -> None:
        """Raise `ValueError` if a position is outside the axis."""
        inside = self.contains(points)
        if not inside.all():
            outside = points[inside.argmin()]
            position, first, last = map(self.format_position, [outside, *self.points[[0, -1]]])
            raise ValueError(
                f"{name} holds {self.name}={position}, outside the domain, which runs from "
                f"{first} to {last}. Extend the grid, or leave that position out."
            )

    def find_cells(self, points: Floats) -> tuple[Indices, Floats]:
        """Each position's cell, and how far through it the position is, from 0 to 1."""
        edges = self.edges
        if len(edges) == 1:
            return np.zeros(len(points), dtype=np.intp), np.zeros(len(points))
        points = self.wrap_points(points)
        cell = edges[1:-1].searchsorted(points, side="right")
        left = edges[cell]
        return cell, np.minimum(np.maximum((points - left) / (edges[cell + 1] - left), 0), 1)

    def find_neighbors(self, points: Floats) -> tuple[Indices, Floats]:
        """The two nodes around each position and their weights; one within rounding gets all."""
        cell, fraction = self.find_cells(points)
        if len(self.edges) > 1:
            tolerance = self._compute_cell_tolerance(points, self.spacings[cell])
            fraction[fraction <= tolerance] = 0
            fraction[fraction >= 1 - tolerance] = 1
        return np.array([cell, (cell + 1) % len(self)]).T, np.array([1 - fraction, fraction]).T

    def build_interpolation_matrix(self, points: Floats) -> csr_array:
        """Rows that read the linear interpolant at ``points``."""
        return build_from_table(*self.find_neighbors(points), len(self))

    def _compute_cell_tolerance(self, points: Floats, widths: Floats) -> Floats:
        return np.minimum(
            self.relative_tolerance * np.abs(points) / widths + _MIN_CELL_TOLERANCE,
            _MAX_CELL_TOLERANCE,
        )

    @cached_property
    def _limits(self) -> tuple[float, float]:
        ends = self.points[[0, -1]]
        if len(self) == 1:
            margins = self.relative_tolerance * np.abs(ends)
        else:
            widths = self.spacings[[0, -1]]
            margins = widths * self._compute_cell_tolerance(ends, widths)
        return ends[0] - margins[0], ends[1] + margins[1]


def make_axis(name: str, nodes: Any, period: Any, unit: Any) -> Axis:
    """Validate the arguments of one numeric or datetime axis."""
    title = f"The axis {name!r}"
    if np.ndim(nodes) != 1 or not len(nodes):
        raise ValueError(
            f"{title} must be a flat list of at least one node, such as "
            f"np.linspace(0, 1, 101), but has shape {np.shape(nodes)}."
        )
    time_scale = None
    if has_dates(nodes) or (unit is not None and isinstance(np.asarray(nodes)[0], str)):
        labels = as_dates(nodes, title).rename(None).copy(deep=True)
        if unit is None:
            raise ValueError(
                f"{title} holds dates, so give the unit of lengths and slopes, as in unit='1D' "
                "or unit='MS'. If it holds categories, pass a pd.Categorical."
            )
        time_scale = TimeScale.from_unit(labels, unit)
        points = make_read_only(time_scale.encode_dates(labels, title))
    elif has_durations(nodes):
        raise TypeError(
            f"{title} holds timedeltas; divide them by one, as in / pd.Timedelta('1h')."
        )
    elif unit is not None:
        raise ValueError(f"unit is for datetime axes, but {name!r} holds no dates; drop it.")
    else:
        points, given = as_floats(nodes, title), np.asarray(nodes)
        labels = make_read_only(given.astype(np.int64)) if given.dtype.kind in "iu" else points
    source = nodes.index if isinstance(nodes, pd.Series) else None
    axis = Axis(name, labels, points, None, time_scale, get_relative_tolerance(nodes), source)
    _check_increasing(axis, title)
    return axis if period is None else replace(axis, period=_parse_period(axis, period))


def _check_increasing(axis: Axis, title: str) -> None:
    is_increasing = axis.points[1:] > axis.points[:-1]
    if not is_increasing.all():
        before, after = axis.points[is_increasing.argmin() :][:2]
        if before == after:
            raise ValueError(
                f"{title} holds the duplicate {axis.format_position(after)}; use np.unique."
            )
        raise ValueError(
            f"{title} must be increasing, but {axis.format_position(after)} follows "
            f"{axis.format_position(before)}; sort it."
        )


def _parse_period(axis: Axis, period: Any) -> float:
    length = as_number(axis.encode_lengths(period, "period"), "period")
    span = axis.points[-1] - axis.points[0]
    if length <= span + axis.relative_tolerance * np.abs(axis.points[[0, -1]]).max():
        raise ValueError(
            f"period must exceed the span of the axis {axis.name!r}, {span:g}, but is {length:g}. "
            "Leave out a last node that repeats the first, as endpoint=False does."
        )
    return length
