"""The nodes of a product of axes under a mask, and positions between them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.ndimage import distance_transform_edt
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from bayesq.domains import positions, rows, templates
from bayesq.domains.axis import Axis
from bayesq.domains.base import Domain
from bayesq.domains.dates import has_durations
from bayesq.domains.rows import make_read_only
from bayesq.validation import Floats, Indices, Mask, as_floats


class Lattice(Domain):
    """The geometry of a `Grid`, from which its stencils and quadrature rules are built."""

    axes: tuple[Axis, ...]

    @property
    def continuous_dims(self) -> list[int]:
        """The indices of the axes that are neither categorical nor graphs."""
        return [dim for dim, axis in enumerate(self.axes) if axis.graph is None]

    def __repr__(self) -> str:
        masked = "" if self.mask is None else f"; {self.size} nodes kept"
        return f"Grid({'; '.join(map(repr, self.axes))}{masked})"

    @cached_property
    def unmasked_indices(self) -> Indices:
        """Each node's index in the grid without its mask."""
        return make_read_only(
            np.arange(self.size) if self.mask is None else np.flatnonzero(self.mask)
        )

    @cached_property
    def node_indices(self) -> Indices:
        """The inverse of `unmasked_indices`; -1 where the mask drops the node."""
        if self.mask is None:
            return self.unmasked_indices
        return make_read_only(np.where(self.mask.ravel(), np.cumsum(self.mask) - 1, -1))

    @cached_property
    def coordinates(self) -> Floats:
        points = rows.compute_cartesian_product([axis.points for axis in self.axes])
        return make_read_only(points if self.mask is None else points[self.unmasked_indices])

    @cached_property
    def nodes(self) -> Any:
        if self.ndim == 1:
            labels = self.axes[0].labels[self.unmasked_indices]
            return labels if isinstance(labels, pd.Index) else make_read_only(labels)
        if all(axis.time_scale is None and axis.graph is None for axis in self.axes):
            return self.coordinates
        return make_read_only(
            np.column_stack([c.astype(object) for c in self._decode_columns(None).values()])
        )

    @cached_property
    def indexes(self) -> dict[str, pd.Index]:
        return {axis.name: pd.Index(axis.get_coords()) for axis in self.axes}

    @property
    def source_indexes(self) -> dict[str, pd.Index | None]:
        return {axis.name: axis.source_index for axis in self.axes}

    @cached_property
    def cell_sizes(self) -> Floats:
        return make_read_only(
            rows.compute_outer_product([axis.cell_sizes for axis in self.axes])[
                self.unmasked_indices
            ]
        )

    @cached_property
    def components(self) -> Indices:
        is_connected = self.mask is None and len(self.continuous_dims) == self.ndim
        # Categories alone count as one component, so that `centered` makes them sum to zero.
        if is_connected or all(axis.is_categorical for axis in self.axes):
            return make_read_only(np.zeros(self.size, dtype=np.intp))
        links = self.build_roughness_stencil(1).matrix.astype(bool)
        return make_read_only(
            connected_components(links.T @ links, directed=False)[1].astype(np.intp)
        )

    def restrict_columns(self, matrix: csr_array) -> csr_array:
        """A matrix over the unmasked grid, without the columns that the mask drops."""
        return matrix if self.mask is None else matrix[:, self.unmasked_indices]

    def get_axis_index(self, axis: str | int | None) -> int:
        """The index of an axis given by name or index; None is the only continuous axis."""
        if axis is None and len(dims := self.continuous_dims or range(self.ndim)) == 1:
            return dims[0]
        if isinstance(axis, str) and axis in self.dims:
            return self.dims.index(axis)
        if isinstance(axis, int | np.integer) and -self.ndim <= axis < self.ndim:
            return int(axis) % self.ndim
        raise ValueError(f"axis must name one of {list(self.dims)}, but is {axis!r}.")

    def encode_axis_lengths(self, value: Any, name: str) -> Floats:
        """One length for each axis, from one for all, a sequence, or a dict that may skip zeros."""
        if isinstance(value := positions.to_axis_mapping(value, self.dims), Mapping):
            items = positions.order_by_axis(value, self.dims, name, default=0)
        else:
            is_sequence = isinstance(value, list | tuple) or np.ndim(value)
            items = (
                list(value) if is_sequence else [value if a.graph is None else 0 for a in self.axes]
            )
        if len(items) != self.ndim or any(np.ndim(item) for item in items):
            raise ValueError(f"{name} must be one number, or one for each of {list(self.dims)}.")
        return np.array([a.encode_lengths(v, name) for a, v in zip(self.axes, items, strict=True)])

    def locate_positions(self, x: Any) -> Floats:
        points = self._encode_positions(x, "x")
        self._check_points(points)
        return positions.stack_columns(
            list(map(Axis.wrap_points, self.axes, points.T, strict=True)), "x"
        )

    def is_single_position(self, x: Any) -> bool:
        return positions.is_single_position(x, self.dims)

    def get_position_coords(self, x: Any) -> dict[str, np.ndarray]:
        points = self.coordinates if x is None else self._encode_positions(x, "x")
        return {a.name: a.get_coords(column) for a, column in zip(self.axes, points.T, strict=True)}

    def contains(self, points: Floats) -> Mask:
        inside = np.logical_and.reduce(list(map(Axis.contains, self.axes, points.T, strict=True)))
        if self.mask is not None:
            columns, weights = self._find_corners(points)
            nearest = weights >= weights.max(axis=1, keepdims=True) * (1 - 1e-9)
            inside &= (nearest & self.mask.ravel()[columns]).any(axis=1)
        return inside

    def interpolation(self, x: Any = None) -> csr_array:
        return (
            super().interpolation()
            if x is None
            else self.build_interpolation_matrix(self._encode_positions(x, "x"))
        )

    def build_interpolation_matrix(self, points: Floats) -> csr_array:
        self._check_points(points)
        columns, weights = self._find_corners(points)
        if self.mask is not None:
            columns = self.node_indices[columns]
            weights = weights * (columns >= 0)
            weights /= weights.sum(axis=1, keepdims=True)
        return rows.build_from_table(columns, weights, self.size)

    def _encode_positions(self, x: Any, name: str) -> Floats:
        return self._encode_columns(positions.split_columns(x, self.dims, name), name)

    def _encode_columns(self, columns: list[Any], name: str) -> Floats:
        pairs = zip(self.axes, columns, strict=True)
        return positions.stack_columns(
            [axis.encode_positions(column, name) for axis, column in pairs], name
        )

    def _check_points(self, points: Floats) -> None:
        for axis, column in zip(self.axes, points.T, strict=True):
            axis.check_points(column, "x")
        if self.mask is not None and not (inside := self.contains(points)).all():
            position = templates.format_position(self.axes, points[inside.argmin()])
            raise ValueError(
                f"x holds {position}, outside the mask. Widen the mask, or leave that position out."
            )

    def _find_corners(self, points: Floats) -> tuple[Indices, Floats]:
        """The corners of each point's cell in the grid without its mask, and their weights."""
        columns, weights = self.axes[0].find_neighbors(points[:, 0])
        for axis, column in zip(self.axes[1:], points.T[1:], strict=True):
            nodes, axis_weights = axis.find_neighbors(column)
            shape = (len(points), 2 * columns.shape[1])
            columns = (columns[:, :, None] * len(axis) + nodes[:, None]).reshape(shape)
            weights = (weights[:, :, None] * axis_weights[:, None]).reshape(shape)
        return columns, weights

    def _decode_columns(self, at: Floats | None) -> dict[str, Any]:
        points = self.coordinates if at is None else at
        return {
            a.name: a.decode_positions(a.wrap_points(x))
            for a, x in zip(self.axes, points.T, strict=True)
        }

    def call_function(self, function: Any, at: Floats | None) -> Any:
        return templates.call_function(function, self._decode_columns(at))

    def _evaluate_model(self, model: Any, name: str, at: Floats | None) -> Any:
        return templates.evaluate_model(model, self._decode_columns(at), name)

    def _evaluate_table(self, table: Any, name: str, at: Floats | None) -> Floats:
        return templates.interpolate_table(
            table, self.axes, self.coordinates if at is None else at, name
        )

    def _interpolate_values(self, values: Floats, at: Floats) -> Floats:
        if self.mask is not None:  # beyond the mask's edge, hold the nearest value
            nearest = distance_transform_edt(
                ~self.mask, return_distances=False, return_indices=True
            )
            values = self._reshape_values(values)[tuple(nearest)].ravel()
        columns, weights = self._find_corners(at)
        return (values[columns] * weights).sum(axis=1)

    def _split_result(self, result: Any, name: str) -> list[Any]:
        """A function's result, which is one array for each axis or a table, as columns."""
        if isinstance(result, tuple | list) and len(result) == self.ndim:
            return list(result)
        if isinstance(result, np.ndarray) and result.ndim == 2 and len(result) == self.ndim:
            return list(result)
        return positions.split_columns(result, self.dims, f"The result of {name}")

    def _compute_images(self, mapping: Any) -> Floats:
        if not callable(mapping):
            return self._encode_positions(mapping, "mapping")
        columns = self._split_result(self.call_function(mapping, None), "mapping")
        return self._encode_columns(columns, "The result of mapping")

    def _build_image_matrix(self, images: Floats) -> tuple[csr_array, Mask]:
        inside = self.contains(images)
        if self.mask is not None:  # one-sided interpolation at the mask's edge would bias f
            columns, weights = self._find_corners(images)
            inside &= (self.mask.ravel()[columns] | (weights == 0)).all(axis=1)
        return self.build_interpolation_matrix(images[inside]), inside

    def _encode_lengths(self, value: Any, name: str, axis: str | int | None) -> Floats:
        if axis is not None or self.ndim == 1:
            return self.axes[self.get_axis_index(axis)].encode_lengths(value, name)
        if not (isinstance(value, Mapping) or has_durations(value)):
            return as_floats(value, name)
        return self.encode_axis_lengths(value, name)

    def _reshape_values(self, values: np.ndarray) -> np.ndarray:
        if self.mask is None:
            return super()._reshape_values(values)
        full = np.full((*values.shape[:-1], *self.shape), np.nan)
        full[..., self.mask] = values
        return full

    def _flatten_values(self, values: Floats, name: str) -> Floats:
        if self.mask is not None and values.shape in (self.shape, (self.mask.size,)):
            return values.ravel()[self.unmasked_indices]
        return super()._flatten_values(values, name)
