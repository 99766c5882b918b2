"""Templates, moved and scaled by numbers or by unknowns."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr

from bayesq.domains import Domain, Grid
from bayesq.formatting import format_value
from bayesq.serialization import FunctionPicklingMixin
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.symbolic.unknowns import convert_scalar, get_static_shape
from bayesq.validation import to_pandas


def copy_argument(value: Any) -> Any:
    """A copy of an argument that is evaluated later, on a domain. Functions are not copied."""
    if isinstance(value := to_pandas(value), Iterator):
        return list(value)
    if is_symbolic(value) or (callable(value) and not hasattr(value, "predict")):
        return value
    if isinstance(value, list | tuple | dict):
        return copy.copy(value)
    return copy.deepcopy(value)


@dataclass(frozen=True, eq=False, repr=False)
class Template(FunctionPicklingMixin):
    """``scale * source(x - shift)``."""

    source: Any
    shift: Any
    scale: Array

    @classmethod
    def from_arguments(cls, source: Any, shift: Any, scale: Any) -> Self:
        """From a user's arguments."""
        if isinstance(source, list | tuple) and is_symbolic(*source):
            source = pt.stack(list(source))
        return cls(
            copy_argument(source),
            copy_argument(shift),
            convert_scalar(scale, "scale", positive=False),
        )

    @property
    def is_shifted(self) -> bool:
        """Whether the shift is anything but a plain zero."""
        return not (isinstance(self.shift, int | float) and self.shift == 0)

    def evaluate_on(self, domain: Domain) -> Array:
        """Its values on the nodes."""
        if not self.is_shifted:
            return self.scale * evaluate_source(domain, self.source, None)
        if not isinstance(domain, Grid):
            raise ValueError("A template can be shifted only on a Grid.")
        shift = _encode_shift(domain, self.shift)
        if is_symbolic(shift, self.source):
            return self.scale * _shift_symbolically(domain, self.source, pt.as_tensor(shift))
        return self.scale * evaluate_source(domain, self.source, domain.coordinates - shift)

    def __repr__(self) -> str:
        shift = f", shift={format_value(self.shift)}" if self.is_shifted else ""
        scale = (
            f", scale={format_value(self.scale)}"
            if is_symbolic(self.scale) or self.scale != 1
            else ""
        )
        return f".around({format_value(self.source)}{shift}{scale})"


def evaluate_source(
    domain: Domain, source: Any, at: np.ndarray | None, name: str = "The template"
) -> Array:
    """As `Domain.evaluate_function`; the source or its result may depend on unknowns."""
    if _is_function(source):
        source, at = _call_function(domain, source, at), None
        source = source if is_symbolic(source) else np.asarray(source)
    if not is_symbolic(source):
        return domain.evaluate_function(source, name, at)
    shape = get_static_shape(source)
    if shape not in [(), (1,), (None,), (domain.size,)]:
        raise ValueError(
            f"{name} has shape {shape}; it needs one value for each of the {domain.size} nodes."
        )
    return source * np.ones(domain.size)


def _call_function(domain: Domain, function: Any, at: np.ndarray | None) -> Any:
    """A function of position; one that combines dates with an unknown gets them as numbers."""
    try:
        return domain.call_function(function, at)
    except TypeError:
        if not isinstance(domain, Grid) or all(axis.time_scale is None for axis in domain.axes):
            raise
        points = domain.coordinates if at is None else at
        columns = [
            x if axis.graph is None else axis.decode_positions(x)
            for axis, x in zip(domain.axes, points.T, strict=True)
        ]
        with suppress(TypeError, AttributeError):
            if is_symbolic(result := function(*columns)):
                return result
        raise


def _is_function(source: Any) -> bool:
    return callable(source) and not hasattr(source, "predict")


def _encode_shift(grid: Grid, shift: Any) -> Array:
    if isinstance(shift, Mapping) and set(shift) <= set(grid.dims):
        shift = [shift.get(dim, 0) for dim in grid.dims]
    if isinstance(shift, list | tuple) and is_symbolic(*shift):
        return pt.stack(list(shift))
    if is_symbolic(shift):
        return shift * np.isin(np.arange(grid.ndim), grid.continuous_dims)
    return grid.encode_axis_lengths(shift, "shift")


def _shift_symbolically(grid: Grid, source: Any, shift: Tensor) -> Tensor:
    if _is_function(source):
        return _call_symbolically(grid, source, shift)
    if hasattr(source, "predict") or grid.mask is not None:
        raise ValueError(
            "With an unknown shift, a fitted model or a masked grid needs the template as a "
            "function of position. For a model you can also pass its predictions on the nodes."
        )
    table_grid = _build_source_grid(grid, source)
    table = pt.as_tensor(evaluate_source(table_grid, source, None)).reshape(table_grid.shape)
    for dim, (axis, source_axis) in enumerate(zip(grid.axes, table_grid.axes, strict=True)):
        if len(source_axis) == 1 or axis.graph is not None:
            continue
        edges, x = source_axis.edges, axis.points - shift[dim]
        if source_axis.period is not None:
            x = edges[0] + (x - edges[0]) % source_axis.period
        cell = pt.clip(pt.searchsorted(edges, x) - 1, 0, len(edges) - 2)
        fraction = pt.clip((x - pt.constant(edges)[cell]) / pt.constant(np.diff(edges))[cell], 0, 1)
        along = pt.moveaxis(table, dim, -1)
        mixed = (1 - fraction) * along[..., cell] + fraction * along[
            ..., (cell + 1) % len(source_axis)
        ]
        table = pt.moveaxis(mixed, -1, dim)
    return table.ravel()


def _call_symbolically(grid: Grid, function: Any, shift: Tensor) -> Tensor:
    if any(axis.time_scale is not None for axis in grid.axes):
        raise ValueError("With an unknown shift on dates, pass the template as a Series or array.")
    columns = []
    for dim, axis in enumerate(grid.axes):
        x, first = grid.coordinates[:, dim] - shift[dim], axis.points[0]
        if axis.graph is not None:
            x = axis.decode_positions(grid.coordinates[:, dim])
        columns.append(x if axis.period is None else first + (x - first) % axis.period)
    try:
        return evaluate_source(grid, pt.as_tensor(function(*columns)), None)
    except (TypeError, NotImplementedError, AttributeError) as error:
        raise TypeError(
            "With an unknown shift the template is called on PyTensor variables, which failed "
            f"({error}). Write it with pytensor.tensor, or pass its values on the nodes."
        ) from error


def _build_source_grid(grid: Grid, source: Any) -> Grid:
    """Where a template is tabulated: a labelled curve may reach beyond the grid."""
    axis = grid.axes[0]
    is_curve = isinstance(source, pd.Series | xr.DataArray) and source.ndim == grid.ndim == 1
    if not is_curve or axis.period is not None or axis.time_scale is not None:
        return grid
    grid.evaluate_function(source, "The template")  # it must cover the grid
    index = source.index if isinstance(source, pd.Series) else source[source.dims[0]].to_numpy()
    return Grid(**{axis.name: np.sort(index)})
