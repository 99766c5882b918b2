"""The entries of a labeled array of any dimension, such as a variable of a PyMC model."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array

from bayesq.domains.base import Domain
from bayesq.domains.rows import build_selection_matrix
from bayesq.formatting import format_value
from bayesq.validation import Floats, Indices, Mask


class ArrayDomain(Domain):
    """The product of the dimensions in ``labels``, with no geometry; empty for a scalar.

    A position is a label, or a tuple of one label for each dimension.
    """

    _indexes: dict[str, pd.Index]

    def __init__(self, labels: Mapping[str, Any]) -> None:
        indexes = {
            dim: pd.Index(each, name=dim, tupleize_cols=False) for dim, each in labels.items()
        }
        shape = tuple(map(len, indexes.values()))
        size = int(np.prod(shape, dtype=int))
        vars(self).update(size=size, ndim=0, dims=tuple(indexes), shape=shape, _indexes=indexes)

    def __repr__(self) -> str:
        return f"array({', '.join(f'{dim}: {len(x)}' for dim, x in self._indexes.items())})"

    @property
    def nodes(self) -> pd.Index:
        indexes = list(self._indexes.values()) or [pd.RangeIndex(1)]
        return indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_product(indexes)

    @property
    def coordinates(self) -> Floats:
        return np.zeros((self.size, 0))

    @property
    def indexes(self) -> dict[str, pd.Index]:
        return self._indexes

    def locate_positions(self, x: Any) -> Indices:
        labels = [x] if self.is_single_position(x) else list(x)
        indices = self.nodes.get_indexer_for(labels)
        if len(indices) != len(labels) or (indices < 0).any():
            raise ValueError(
                f"x is {format_value(x)}, but each position must be exactly one of the labels "
                f"{format_value(list(self.nodes))}. To select by index, write q[index]."
            )
        return indices

    def is_single_position(self, x: Any) -> bool:
        return isinstance(x, tuple) if len(self.dims) > 1 else np.ndim(x) == 0

    def get_position_coords(self, x: Any) -> dict[str, np.ndarray]:
        nodes = np.arange(self.size) if x is None else self.locate_positions(x)
        indices = np.unravel_index(nodes, self.shape) if self.shape else ()
        return {dim: self.coords[dim][i] for dim, i in zip(self.dims, indices, strict=True)}

    def contains(self, points: Indices) -> Mask:
        return (points >= 0) & (points < self.size)

    def build_interpolation_matrix(self, points: Indices) -> csr_array:
        return build_selection_matrix(points, self.size)

    def call_function(self, function: Any, at: Floats | None) -> NoReturn:
        self._raise_unsupported("positions", "an array of values")

    def _evaluate_table(self, table: Any, name: str, at: Floats | None) -> Floats:
        if isinstance(table, pd.Series) and len(self.dims) == 1:
            is_labeled = self.nodes.isin(table.index).all()
            table = table.loc[self.nodes] if is_labeled else table
        elif isinstance(table, xr.DataArray) and set(table.dims) == set(self.dims):
            labeled = {dim: self.coords[dim] for dim in self.dims if dim in table.coords}
            table = table.sel(labeled).transpose(*self.dims)
        return self.evaluate_function(table.to_numpy(), name, at)

    def _compute_images(self, mapping: Any) -> NoReturn:
        self._raise_unsupported("positions", "a Grid")

    def _reshape_values(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(values.shape[:-1] + self.shape)
