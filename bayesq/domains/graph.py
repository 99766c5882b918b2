"""Weighted graphs."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from bayesq.domains import rows, templates
from bayesq.domains.base import Domain, Stencil, to_coordinate
from bayesq.domains.rows import make_read_only
from bayesq.validation import (
    Floats,
    Indices,
    Mask,
    as_count,
    as_floats,
    as_positive,
    is_default_index,
    to_pandas,
)

_SYMMETRY_TOLERANCE = 1e-6  # relative; weights may have passed through float32


class Graph(Domain):
    """Nodes joined by weighted edges; ``f`` is rough where it differs across an edge.

    Roughness of order ``k`` is ``fᵀ Lᵏ f``, with the Laplacian ``L = diag(A 1) - A``.

    Parameters
    ----------
    adjacency : array_like, sparse matrix or DataFrame
        The symmetric weights ``A``, zero where there is no edge. The diagonal is ignored.
    labels : sequence, optional
        The nodes' names: by default a DataFrame's index, or else 0, 1, 2, ... If they are that
        index in another order, the DataFrame is matched to them.

    Examples
    --------
    >>> graph = bq.Graph([[0, 1, 0], [1, 0, 0], [0, 0, 0]], labels=["a", "b", "c"])
    >>> graph
    Graph(3 nodes, 1 edges)
    >>> graph.components
    array([0, 0, 1])
    """

    _weights: csr_array
    _index: pd.Index
    _source_index: pd.Index | None

    def __init__(self, adjacency: Any, labels: Any = None) -> None:
        labels = to_pandas(labels)
        if isinstance(adjacency, pd.DataFrame):
            if set(adjacency.index) == set(adjacency.columns) and adjacency.index.is_unique:
                order = adjacency.index
                if pd.api.types.is_list_like(labels) and set(labels) == set(order):
                    order = order if is_default_index(order) else list(labels)
                adjacency = adjacency.loc[order, order]
            labels = adjacency.index if labels is None else labels
        weights = _as_weights(adjacency)
        size = weights.shape[0]
        index = _as_labels(labels, size)
        # A named index identifies its labels, whatever their type.
        source = index.rename(labels.name) if getattr(labels, "name", None) else None
        if isinstance(labels, pd.Series):
            source = labels.index
        vars(self).update(size=size, ndim=0, dims=("node",), shape=(size,))
        vars(self).update(_weights=weights, _index=index, _source_index=source)

    def __repr__(self) -> str:
        return f"Graph({self.size} nodes, {self._weights.nnz // 2} edges)"

    @property
    def adjacency(self) -> csr_array:
        """The weights of the edges."""
        return self._weights.copy()

    @cached_property
    def nodes(self) -> np.ndarray:
        return make_read_only(self._index.to_numpy(copy=True))

    @property
    def coordinates(self) -> Floats:
        return np.zeros((self.size, 0))

    @cached_property
    def indexes(self) -> dict[str, pd.Index]:
        return {"node": pd.Index(self._coordinate)}

    @property
    def source_indexes(self) -> dict[str, pd.Index | None]:
        return {"node": self._source_index}

    @cached_property
    def components(self) -> Indices:
        return make_read_only(
            connected_components(self._weights, directed=False)[1].astype(np.intp)
        )

    def locate_positions(self, x: Any) -> Indices:
        return self.find_nodes(x, "x", "the graph")

    def find_nodes(self, labels: Any, name: str, owner: str) -> Indices:
        """The node of each label; errors call the argument ``name`` and the graph ``owner``."""
        requested = self._to_index(labels)
        nodes = self._index.get_indexer(requested)
        if (nodes < 0).any():  # Results label their nodes by text.
            nodes = np.where(nodes < 0, self.indexes["node"].get_indexer(requested), nodes)
        if (nodes < 0).any():
            raise ValueError(
                f"{name} holds {requested.tolist()[nodes.argmin()]!r}, which is not a node of "
                f"{owner}. Its labels begin {self._index[:3].tolist()}."
            )
        return nodes

    def is_single_position(self, x: Any) -> bool:
        if isinstance(x, tuple):
            return x in self._index
        return x is not None and not isinstance(x, list) and np.ndim(x) == 0

    def get_position_coords(self, x: Any) -> dict[str, Any]:
        return {"node": self._coordinate[slice(None) if x is None else self.locate_positions(x)]}

    def contains(self, points: Indices) -> Mask:
        return (points >= 0) & (points < self.size)

    def build_interpolation_matrix(self, points: Indices) -> csr_array:
        if not self.contains(points).all():
            raise ValueError(f"Node numbers must lie between 0 and {self.size - 1}.")
        return rows.build_selection_matrix(points, self.size)

    def build_roughness_stencil(self, order: int) -> Stencil:
        half, odd = divmod(as_count(order, "order", minimum=0), 2)
        edges = sparse.triu(self._weights, format="coo")
        ends = np.column_stack([edges.row, edges.col])
        incidence = rows.build_from_table(ends, np.broadcast_to([-1.0, 1.0], ends.shape), self.size)
        matrix, sizes = (incidence, edges.data) if odd else super().build_roughness_stencil(0)
        for _ in range(half):
            matrix = matrix @ (sparse.diags_array(self._weights.sum(axis=1)) - self._weights)
        return Stencil(matrix.sorted_indices(), sizes)

    def compute_null_space(self, order: int) -> Floats | csr_array:
        if as_count(order, "order", minimum=0) == 0:
            return np.zeros((self.size, 0))
        return rows.build_indicator_matrix(self.components)

    @cached_property
    def _coordinate(self) -> Any:
        """The labels as numbers, dates or text."""
        return to_coordinate(self._index)

    def _to_index(self, x: Any) -> pd.Index:
        if isinstance(x, pd.DataFrame) and ("node" in x or x.shape[1] == 1):
            x = x["node"] if "node" in x else x.iloc[:, 0]
        if isinstance(x, np.ndarray | xr.DataArray | pd.DataFrame):
            if x.ndim > 1:
                raise ValueError(f"x must be a flat list of labels, but has shape {x.shape}.")
            return pd.Index(np.atleast_1d(x))
        labels = [x] if x is None or self.is_single_position(x) else list(x)
        if not all(map(pd.api.types.is_hashable, labels)):
            raise ValueError("x must be one label of the graph, or a flat list of them.")
        return pd.Index(labels, tupleize_cols=False)

    def call_function(self, function: Any, at: Floats | None) -> Any:
        self._reject_shift(at)
        return templates.call_function(function, {"labels": self.nodes.copy()})

    def _evaluate_table(self, table: Any, name: str, at: Floats | None) -> Floats:
        self._reject_shift(at)
        is_xarray = isinstance(table, xr.DataArray | xr.Dataset)
        labels = self.indexes["node"] if is_xarray else self._index
        return templates.select_by_label(table, labels, name, self._source_index)

    def _reject_shift(self, at: Floats | None) -> None:
        if at is not None:
            self._raise_unsupported("positions to shift to", "a Grid")

    def _compute_images(self, mapping: Any) -> Indices:
        if isinstance(mapping, dict | pd.Series):
            pairs = dict(mapping)
            images = np.full(self.size, -1)
            images[self.locate_positions(list(pairs))] = self.locate_positions(list(pairs.values()))
            return images
        images = self.call_function(mapping, None) if callable(mapping) else mapping
        return self._index.get_indexer(self._to_index(images))


def _as_weights(adjacency: Any) -> csr_array:
    if not sparse.issparse(adjacency):
        adjacency = as_floats(adjacency, "adjacency")
    shape = adjacency.shape
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise ValueError(f"adjacency must be a square matrix of weights, but has shape {shape}.")
    weights = csr_array(adjacency, copy=True)
    weights.data = np.array(as_positive(weights.data, "adjacency", zero=True))
    asymmetric = (abs(weights - weights.T) > _SYMMETRY_TOLERANCE * (weights + weights.T)).tocoo()
    if asymmetric.nnz:
        i, j = asymmetric.row[0], asymmetric.col[0]
        raise ValueError(
            f"adjacency must be symmetric, but entry ({i}, {j}) is {weights[i, j]:g} and "
            f"({j}, {i}) is {weights[j, i]:g}. Use A + A.T for edges listed once."
        )
    upper = sparse.triu(weights + weights.T, k=1, format="csr") / 2
    return csr_array(upper + upper.T)


def _as_labels(labels: Any, size: int) -> pd.Index:
    if labels is None:
        return pd.RangeIndex(size)
    if not pd.api.types.is_list_like(labels) or isinstance(labels, set):
        raise TypeError(f"labels must be a list with one name for each node, not {labels!r}.")
    index = pd.Index(list(labels), tupleize_cols=False)
    if len(index) != size:
        raise ValueError(f"labels must name each of the {size} nodes, but has {len(index)} names.")
    if index.hasnans:
        raise ValueError("labels has missing entries; name every node.")
    if index.has_duplicates:
        label = index[index.duplicated()].tolist()[0]
        raise ValueError(f"labels has the duplicate {label!r}; give each node its own name.")
    return index
