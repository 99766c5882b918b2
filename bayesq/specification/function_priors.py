"""Independent priors for the functions on a disjoint union."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from bayesq.domains import DisjointUnion, Domain
from bayesq.model.direct_sum import CoefficientMap, Embedding
from bayesq.specification.statements import Statement, parse_statements


@dataclass(frozen=True, eq=False, repr=False)
class FunctionPriors(Statement):
    """The product of one prior for each function, or for each tuple of dependent functions.

    Attributes
    ----------
    keys
        For each prior, the names of its functions in the order of the union.
    coefficients
        Linear functions of the union's vector that `coefficient` can ask for.
    """

    keys: tuple[tuple[str, ...], ...]
    priors: tuple[Statement, ...]
    coefficients: CoefficientMap | None = None

    @classmethod
    def from_mapping(cls, priors: Mapping[Any, Any], domain: Domain) -> Self:
        """Validate a dict that a user gave as ``prior``."""
        if not isinstance(domain, DisjointUnion):
            raise TypeError(
                "prior is a dict by function, so domain must be one too. For named alternatives "
                "use bq.either({...})."
            )
        keys = tuple(key if isinstance(key, tuple) else (key,) for key in priors)
        names, order = [name for key in keys for name in key], list(domain.domains)
        if len(names) != len(order) or set(names) != set(order) or not all(keys):
            raise ValueError(
                f"prior names {names}, but the functions are {order}. Give each function one "
                "prior; None is flat."
            )
        for key in keys:
            if list(key) != sorted(key, key=order.index):
                raise ValueError(f"The key {key} of prior must be in the order of domain: {order}.")
        return cls(keys, tuple(parse_statements(p, f"prior[{k!r}]") for k, p in priors.items()))

    @property
    def has_concept(self) -> bool:
        return True

    def list_embeddings(self, domain: Domain) -> list[Embedding]:
        """For each prior, the inclusion of its domain in the union."""
        if not isinstance(domain, DisjointUnion):
            raise TypeError("A prior by function needs domain as a dict by function.")
        return [
            Embedding(domain.select_functions(key), domain.get_node_indices(key), domain.size)
            for key in self.keys
        ]

    def _map_operands(self, change: Callable[[Statement], Statement]) -> Statement:
        return replace(self, priors=tuple(map(change, self.priors)))

    def __repr__(self) -> str:
        pairs = zip(self.keys, self.priors, strict=True)
        return repr({k if len(k) > 1 else k[0]: p if p.conjuncts else None for k, p in pairs})
