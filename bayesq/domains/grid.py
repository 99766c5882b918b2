"""Products of one to three axes, and the matrices of their linear functionals."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bayesq.domains import null_space, positions, regions, stencils
from bayesq.domains.axis import Axis, make_axis
from bayesq.domains.base import Domain, Stencil, broadcast_to_positions
from bayesq.domains.dates import has_dates, has_durations
from bayesq.domains.discrete_axis import DiscreteAxis, has_categories
from bayesq.domains.lattice import Lattice
from bayesq.domains.rows import make_read_only
from bayesq.errors import SizeLimitError
from bayesq.validation import Floats, Mask, as_count, to_pandas

MAX_NODES = 50_000_000
"""The maximum node count of a grid, masked nodes included: 400 MB for each vector."""


class Grid(Lattice):
    """A product of one to three axes; ``f`` is multilinear between the nodes of continuous ones.

    Parameters
    ----------
    **axes : array_like or Graph
        The nodes of each axis: increasing numbers or dates, evenly spaced or not; the names of
        categories; or a `Graph`.
    period : number, timedelta or dict by axis name, optional
        Makes an axis cyclic.
    unit : str, timedelta or dict by axis name, optional
        What plain numbers (lengths, periods, slopes) mean on a datetime axis, such as ``"1D"``.
        ``"MS"``, ``"QS"`` and ``"YS"`` count calendar months, quarters and years.
    mask : array_like of bool or function of position, optional
        True at the nodes to keep. A position is inside when its nearest node is kept, and is
        then read from the kept nodes around it. Kept nodes keep their whole cell size.

    Examples
    --------
    >>> grid = bq.Grid(x=[0, 1, 3])
    >>> grid
    Grid(x: 3 from 0 to 3)
    >>> grid.interpolation([2.5]).toarray()
    array([[0.  , 0.25, 0.75]])
    >>> bq.Grid(store=["north", "south"], week=range(52))
    Grid(store: 2 categories; week: 52 from 0 to 51)
    """

    def __init__(
        self, /, *unnamed: Any, period: Any = None, unit: Any = None, mask: Any = None, **axes: Any
    ) -> None:
        if unnamed:
            raise TypeError("Each axis of a Grid needs a name, as in bq.Grid(x=nodes).")
        grid_axes = _make_axes(axes, period, unit)
        shape = tuple(map(len, grid_axes))
        if prod(shape) > MAX_NODES:
            raise SizeLimitError(
                f"A grid of shape {shape} has more than {MAX_NODES:,} nodes; use coarser axes."
            )
        self._set_geometry(grid_axes, None)
        if mask is not None:
            keep = _as_mask(self.evaluate_function(mask, "mask")).reshape(shape)
            self._set_geometry(grid_axes, None if keep.all() else keep)

    def _set_geometry(self, axes: Sequence[Axis], mask: Mask | None) -> None:
        shape = tuple(map(len, axes))
        vars(self).clear()  # drops the cached properties
        vars(self).update(axes=tuple(axes), dims=tuple(axis.name for axis in axes), shape=shape)
        size = prod(shape) if mask is None else int(mask.sum())
        vars(self).update(ndim=len(axes), size=size, mask=mask)

    @classmethod
    def from_axes(cls, axes: Sequence[Axis], mask: Mask | None = None) -> Self:
        """The grid of axes that are already validated."""
        grid = object.__new__(cls)
        grid._set_geometry(axes, mask)
        return grid

    @cached_property
    def axis_domains(self) -> list[Domain]:
        """Each axis as a domain of its own."""
        return [
            self.from_axes([axis]) if axis.graph is None or axis.is_categorical else axis.graph
            for axis in self.axes
        ]

    def build_derivative_matrix(
        self, x: Any = None, order: int = 1, axis: str | int | None = None
    ) -> csr_array:
        order, interpolation = _as_order(order), self.interpolation(x)
        if order == 0:
            return interpolation
        nodes, column_indices = np.unique(interpolation.indices, return_inverse=True)
        at_nodes = stencils.build_node_derivatives(
            self, nodes, order, self._get_continuous_dim(axis)
        )
        shape = (interpolation.shape[0], len(nodes))
        return (
            csr_array((interpolation.data, column_indices, interpolation.indptr), shape) @ at_nodes
        ).sorted_indices()

    def differences(self, order: int, axis: str | int | None = None) -> csr_array:
        orders = [0] * self.ndim
        orders[self._get_continuous_dim(axis)] = _as_order(order)
        return stencils.build_mixed_differences(self, tuple(orders)).matrix

    def build_integration_matrix(self, lo: Any = None, hi: Any = None) -> csr_array:
        if lo is None and hi is None:
            return super().build_integration_matrix()
        return regions.build_integration_matrix(self, lo, hi)

    def build_extremum_matrix(self, lo: Any = None, hi: Any = None) -> csr_array:
        return (
            self.interpolation()
            if lo is None and hi is None
            else regions.build_extremum_matrix(self, lo, hi)
        )

    def build_blur_matrix(self, x: Any, sd: Any) -> csr_array:
        return regions.build_blur_matrix(self, x, sd)

    def build_fourier_matrix(self, frequency: Any) -> csr_array:
        return regions.build_fourier_matrix(self, frequency)

    def build_roughness_stencil(self, order: int) -> Stencil:
        if order and all(axis.is_categorical for axis in self.axes):
            raise ValueError(
                f"The categories of {list(self.dims)} have no neighbors to be smooth over. Use "
                "independent(...), or give the axis as numbers or as a Graph."
            )
        return stencils.build_thin_plate_stencil(self, _as_order(order))

    def compute_null_space(self, order: int) -> Floats | csr_array | None:
        return null_space.compute_null_space(self, _as_order(order))

    def build_translation_matrix(self, offset: Any) -> tuple[csr_array, Mask]:
        datetime_axes = [axis.name for axis in self.axes if axis.time_scale is not None]
        if len(datetime_axes) == 1 and pd.api.types.is_scalar(offset) and has_durations(offset):
            offset = {datetime_axes[0]: offset}
        is_scalar = not isinstance(offset, Mapping | list | tuple) and not np.ndim(offset)
        if is_scalar and len(self.continuous_dims) > 1:
            raise ValueError(
                f"On several axes a period or offset needs a direction, as in "
                f"{{{self.dims[0]!r}: {offset!r}}}, or one number for each axis."
            )
        return self._build_image_matrix(
            self.coordinates + self.encode_axis_lengths(offset, "The offset")
        )

    def build_advection_stencil(self, vector_field: Any) -> Stencil:
        def compute_velocity(points: Floats) -> Floats:
            if not callable(vector_field):
                return np.broadcast_to(
                    self.encode_axis_lengths(vector_field, "vector_field"), points.shape
                )
            parts = self._split_result(self.call_function(vector_field, points), "vector_field")
            return np.column_stack(
                [broadcast_to_positions(v, len(points), "vector_field") for v in parts]
            )

        return stencils.build_advection_stencil(self, compute_velocity)

    def _get_continuous_dim(self, axis: str | int | None) -> int:
        if (dim := self.get_axis_index(axis)) not in self.continuous_dims:
            raise ValueError(
                f"The axis {self.dims[dim]!r} is categorical or a graph, so it has no derivatives. "
                "Give its nodes as numbers, or subtract two value(...) questions."
            )
        return dim


def _make_axes(axes: dict[str, Any], period: Any, unit: Any) -> tuple[Axis, ...]:
    names = list(axes)
    if not 1 <= len(names) <= 3:
        raise ValueError(
            f"A Grid takes one to three named axes, as in Grid(x=xs), not {len(names)}. "
            "For more dimensions use Points."
        )
    for name in names:
        positions.check_axis_name(name)
    if not isinstance(period, Mapping):
        if period is not None and len(names) > 1:
            raise ValueError(f"period must name its axis, as in period={{{names[0]!r}: ...}}.")
        period = {names[0]: period}
    nodes = {name: to_pandas(each) for name, each in axes.items()}
    if not isinstance(unit, Mapping):
        datetime_axes = [name for name in names if unit is not None and has_dates(nodes[name])]
        unit = dict.fromkeys(datetime_axes or names, unit)
    periods = positions.order_by_axis(period, names, "period")
    units = positions.order_by_axis(unit, names, "unit")
    return tuple(map(_make_any_axis, names, nodes.values(), periods, units, strict=True))


def _make_any_axis(name: str, nodes: Any, period: Any, unit: Any) -> Axis:
    if not has_categories(nodes) or (unit is not None and np.ndim(nodes)):
        return make_axis(name, nodes, period, unit)
    if period is not None or unit is not None:
        raise ValueError(f"The axis {name!r} is categorical or a graph; drop its period and unit.")
    return DiscreteAxis.from_nodes(name, nodes)


def _as_mask(values: Floats) -> Mask:
    if not np.isin(values, (0, 1)).all():
        raise ValueError("mask must be True or False at each node of the grid.")
    if not values.any():
        raise ValueError("mask keeps no node; it must be True at the nodes to keep.")
    return make_read_only(values == 1)


def _as_order(order: Any) -> int:
    order = as_count(order, "order", minimum=0)
    if order > stencils.MAX_ORDER:
        raise ValueError(f"order must be at most {stencils.MAX_ORDER}, not {order}.")
    return order
