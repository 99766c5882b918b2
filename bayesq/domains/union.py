"""The disjoint union of named domains, on which one vector holds several functions."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array

from bayesq.domains.base import Domain
from bayesq.domains.positions import RESERVED_NAMES
from bayesq.domains.rows import build_selection_matrix, make_read_only
from bayesq.validation import Floats, Indices, Mask, require_type


class DisjointUnion(Domain):
    """Named domains, concatenated in the order given; `Problem` builds one from a dict.

    Parameters
    ----------
    domains : dict
        The name of each function, and its domain.

    Examples
    --------
    >>> union = bq.DisjointUnion({"trend": bq.Grid(x=[0, 1, 2]), "level": bq.Grid(site=[0])})
    >>> bq.Variable("trend")(1.5).on(union)([0, 1, 4, 9])
    array([2.5])
    """

    domains: dict[str, Domain]
    slices: dict[str, slice]

    def __init__(self, domains: Mapping[str, Domain]) -> None:
        if not isinstance(domains, Mapping) or not domains:
            raise ValueError("domain must name at least one function, as in {'mean': grid}.")
        slices, size = {}, 0
        for name, domain in domains.items():
            require_type(name, str, "The name of a function", '"mean"')
            require_type(domain, Domain, f"The domain of {name!r}", "bq.Grid(x=...)")
            if isinstance(domain, DisjointUnion):
                raise TypeError(f"The domain of {name!r} is a union; list its functions instead.")
            if not name or "/" in name or name in RESERVED_NAMES - {"f"}:
                raise ValueError(
                    f"A function cannot be named {name!r}: the name is empty, contains a '/', or "
                    "is taken by bayesq's results. Rename it."
                )
            slices[name] = slice(size, size := size + domain.size)
        vars(self).update(size=size, ndim=0, dims=("node",), shape=(size,))
        vars(self).update(domains=dict(domains), slices=slices)

    def __repr__(self) -> str:
        return repr(self.domains)

    @cached_property
    def function_names(self) -> np.ndarray:
        """For each node, the name of its function."""
        sizes = [domain.size for domain in self.domains.values()]
        return make_read_only(np.repeat(list(self.domains), sizes))

    @property
    def reported_names(self) -> list[str]:
        """The functions that have a variable of their own in ArviZ and PyMC."""
        return list(self.domains)

    @cached_property
    def nodes(self) -> np.ndarray:
        names = [f"{name}[{node}]" for name, d in self.domains.items() for node in d.nodes]
        return make_read_only(np.array(names))

    @property
    def coordinates(self) -> Floats:
        return np.zeros((self.size, 0))

    @property
    def indexes(self) -> dict[str, pd.Index]:
        return {"node": pd.RangeIndex(self.size)}

    @cached_property
    def cell_sizes(self) -> Floats:
        return make_read_only(np.concatenate([d.cell_sizes for d in self.domains.values()]))

    @cached_property
    def components(self) -> Indices:
        labels = [domain.components for domain in self.domains.values()]
        starts = np.cumsum([0, *(each.max() + 1 for each in labels[:-1])])
        return make_read_only(np.concatenate(list(map(np.add, labels, starts, strict=True))))

    def get_domain(self, name: str) -> Domain:
        """The domain of one function."""
        if name not in self.domains:
            raise ValueError(
                f"There is no function named {name!r}; the functions are {list(self.domains)}."
            )
        return self.domains[name]

    def select_functions(self, names: Sequence[str]) -> Domain:
        """The domain of one function, or the union of those of several."""
        domains = {name: self.get_domain(name) for name in names}
        return domains[names[0]] if len(names) == 1 else DisjointUnion(domains)

    def get_node_indices(self, names: Sequence[str]) -> Indices:
        """The indices of these functions' nodes in the union."""
        return np.r_[*(self.slices[name] for name in names)]

    @cached_property
    def renamed_dims(self) -> dict[str, dict[str, str]]:
        """For each function, the dimensions that need its name as a prefix to share a dataset.

        Those are the dimensions whose name is a function's, or has other labels in another one.
        """
        labels: dict[str, np.ndarray] = {}
        renamed: dict[str, dict[str, str]] = {name: {} for name in self.domains}
        for name in self.reported_names:
            for dim, own in self.domains[name].coords.items():
                if dim in self.domains or not np.array_equal(labels.setdefault(dim, own), own):
                    renamed[name][dim] = f"{name}_{dim}"
        return renamed

    def label_function(self, name: str, values: Floats, lead: dict[str, Any]) -> xr.DataArray:
        """One function's share of ``values``, with dimensions that fit beside the others'."""
        labeled = self.domains[name].label_values(values[..., self.slices[name]], lead)
        return labeled.rename(self.renamed_dims[name])

    def label_values(self, values: Any, lead: dict[str, Any] | None = None) -> xr.DataArray:
        labeled = super().label_values(values, lead)
        return labeled.assign_coords(function=("node", self.function_names))

    def evaluate_function(self, t: Any, name: str, at: Floats | None = None) -> Floats:
        """As on any domain, or from a dict or Dataset that has an entry for each function."""
        if not isinstance(t, Mapping):
            return super().evaluate_function(t, name, at)
        if set(t) != set(self.domains):
            raise ValueError(f"{name} names {list(t)}, but the functions are {list(self.domains)}.")
        return np.concatenate(
            [d.evaluate_function(t[key], f"{name}[{key!r}]") for key, d in self.domains.items()]
        )

    def locate_positions(self, x: Any) -> NoReturn:
        self._raise_unsupported("positions", "")

    def is_single_position(self, x: Any) -> bool:
        return False

    def get_position_coords(self, x: Any) -> dict[str, np.ndarray]:
        return self.coords if x is None else self.locate_positions(x)

    def contains(self, points: Indices) -> Mask:
        return (points >= 0) & (points < self.size)

    def build_interpolation_matrix(self, points: Indices) -> csr_array:
        return build_selection_matrix(points, self.size)

    def build_integration_matrix(self, lo: Any = None, hi: Any = None) -> NoReturn:
        self._raise_unsupported("integral", "")

    def build_extremum_matrix(self, lo: Any = None, hi: Any = None) -> NoReturn:
        self._raise_unsupported("extremum", "")

    def call_function(self, function: Any, at: Floats | None) -> NoReturn:
        self._raise_unsupported("positions", "")

    def _evaluate_table(self, table: Any, name: str, at: Floats | None) -> Floats:
        if not (isinstance(table, xr.DataArray) and table.dims == self.dims):
            raise TypeError(
                f"{name} must be a dict with an entry for each of {list(self.domains)}."
            )
        ordered = table.sortby("node") if "node" in table.coords else table
        return super().evaluate_function(ordered.to_numpy(), name, at)

    def _compute_images(self, mapping: Any) -> NoReturn:
        self._raise_unsupported("positions", "")

    def _raise_unsupported(self, feature: str, remedy: str) -> NoReturn:
        first = self.reported_names[0] if self.reported_names else next(iter(self.domains))
        raise ValueError(
            f"The functions {list(self.domains)} have no common {feature}. Ask a question of one, "
            f"as in q.of(bq.Variable({first!r})), and give prior as a dict by function."
        )
