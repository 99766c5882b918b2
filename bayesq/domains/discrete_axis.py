"""Categorical and graph axes of a grid."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bayesq.domains.axis import Axis
from bayesq.domains.dates import has_dates
from bayesq.domains.graph import Graph
from bayesq.domains.rows import make_read_only
from bayesq.validation import Floats, as_floats


def has_categories(nodes: Any) -> bool:
    """Whether ``nodes`` is a graph, a `pd.Categorical`, or text that does not spell dates."""
    if isinstance(nodes, Graph | pd.Categorical | pd.CategoricalIndex):
        return True
    if np.ndim(nodes) != 1 or not len(nodes) or not isinstance(np.asarray(nodes)[0], str):
        return False
    return isinstance(getattr(nodes, "dtype", None), pd.CategoricalDtype) or not has_dates(nodes)


@dataclass(frozen=True, eq=False, repr=False)
class DiscreteAxis(Axis):
    """The nodes of a graph, encoded as 0, 1, 2, ... Categories form a graph with no edges."""

    @classmethod
    def from_nodes(cls, name: str, nodes: Any) -> Self:
        """The axis of a `Graph`, or of a list of categories."""
        if not isinstance(graph := nodes, Graph):
            labels = pd.Index(list(nodes))
            if labels.has_duplicates or labels.hasnans:
                invalid = labels[labels.duplicated() | labels.isna()][0]
                raise ValueError(
                    f"The axis {name!r} holds the duplicate or missing category {invalid!r}; "
                    "list each category once, as .dropna().unique() does."
                )
            graph = Graph(csr_array((len(labels), len(labels))), nodes)
        points = make_read_only(np.arange(graph.size, dtype=float))
        source = graph.source_indexes["node"]
        return cls(name, graph.nodes, points, source_index=source, graph=graph)

    def __repr__(self) -> str:
        return f"{self.name}: {len(self)} {'categories' if self.is_categorical else 'graph nodes'}"

    @property
    def _graph(self) -> Graph:
        assert isinstance(self.graph, Graph)
        return self.graph

    @cached_property
    def is_categorical(self) -> bool:
        return not self._graph.adjacency.nnz

    @cached_property
    def cell_sizes(self) -> Floats:
        return self._graph.cell_sizes

    def encode_positions(self, values: Any, name: str) -> Floats:
        if isinstance(values, np.ndarray) and not values.ndim:
            values = values.item()
        return self._graph.find_nodes(values, name, f"the axis {self.name!r}").astype(float)

    def encode_lengths(self, values: Any, name: str) -> Floats:
        if (lengths := as_floats(values, name)).any():
            raise ValueError(
                f"{name} must be zero along {self.name!r}, which is a categorical or graph axis."
            )
        return lengths

    def decode_positions(self, points: Floats) -> Any:
        return self.labels[points.astype(np.intp)]

    def get_coords(self, points: Floats | None = None) -> Any:
        labels = self._graph.get_position_coords(None)["node"]
        return labels if points is None else labels[points.astype(np.intp)]

    def format_position(self, point: float) -> str:
        return str(self.labels[int(point)])
