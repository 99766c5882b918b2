"""`Separable`: the Kronecker product of one concept for each axis."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesq.domains import Domain, Grid
from bayesq.model.gaussian import GaussianTerm
from bayesq.model.kronecker import build_kronecker_gaussian
from bayesq.specification.gaussian_prior import (
    build_gaussian,
    compute_operator_key,
    count_derivatives,
    is_gaussian_concept,
)
from bayesq.specification.operators import Operator
from bayesq.specification.statements import Concept, Statement
from bayesq.symbolic.graphs import Array, take_entries
from bayesq.symbolic.unknowns import evaluate_at_support_point
from bayesq.validation import require_type


def Separable(**concepts: Statement) -> Concept:
    """The Kronecker product of one concept for each axis: space by time, or a curve per group.

    The covariance of two nodes is the product of the factors' covariances, so their ``sd`` values
    multiply: let only one be unknown. The precision is sparse wherever the factors' are. The
    factors' templates add.

    Parameters
    ----------
    **concepts : concept
        For each axis of the `Grid`, any concept without an OR. On a graph axis it is a concept on
        that `Graph`.

    Examples
    --------
    >>> grid = bq.Grid(store=["north", "south"], week=range(5))
    >>> stores = bq.kernel([[1, 0.5], [0.5, 1]])
    >>> prior = bq.Separable(store=stores, week=bq.matern(sd=2, length=3))
    >>> sale = bq.value(("north", 2)).observed(4, noise=0)
    >>> bq.sample(bq.Problem(grid, prior, sale)).mean().sel(week=2).values.round(6)
    array([4., 2.])
    """
    if not concepts:
        raise ValueError("Separable needs a concept for each axis, as in Separable(x=a, y=b).")
    for axis, concept in concepts.items():
        require_type(concept, Statement, f"The factor {axis!r} of Separable", "bq.matern(1, 2)")
        if not all(map(is_gaussian_concept, concept.conjuncts)):
            raise ValueError(
                f"The factor {axis!r} of Separable must be made of concepts, but is {concept!r}. "
                "Write an OR or a bound outside, as in Separable(...) | Separable(...)."
            )
    return Concept(SeparableOperator(tuple(concepts), tuple(concepts.values())))


@dataclass(frozen=True, eq=False, repr=False)
class SeparableOperator(Operator):
    """One concept for each of the named ``axes``."""

    axes: tuple[str, ...]
    concepts: tuple[Statement, ...]

    @property
    def key(self) -> Any:
        return type(self), self.axes, *map(compute_operator_key, self.concepts)

    def build_gaussian(self, domain: Domain) -> GaussianTerm:
        pairs = self._pair_factors(domain)
        assert isinstance(domain, Grid)
        terms = [build_gaussian(axis_domain, [concept], 1.0) for concept, axis_domain in pairs]
        if any(each.any() for each in evaluate_at_support_point([t.rows.targets for t in terms])):
            raise ValueError(
                "A factor of Separable joins concepts that have different templates. Set one "
                "template for all instead, as in Separable(...).around(template)."
            )
        return build_kronecker_gaussian(domain, terms)

    def get_default_template(self, domain: Domain) -> Array:
        pairs = self._pair_factors(domain)
        assert isinstance(domain, Grid)
        indices = np.unravel_index(domain.unmasked_indices, domain.shape)
        template = np.zeros(domain.size)
        for (concept, axis_domain), index in zip(pairs, indices, strict=True):
            offset = build_gaussian(axis_domain, [concept], 1.0).offset
            template = template + take_entries(offset[:, 0], index)
        return template

    def get_differentiability(self, domain: Domain) -> float | None:
        pairs = self._pair_factors(domain)
        counts = [
            count_derivatives(concept, axis_domain)
            for concept, axis_domain in pairs
            if isinstance(axis_domain, Grid) and axis_domain.continuous_dims
        ]
        return max((count for count in counts if count is not None), default=None)

    def _pair_factors(self, domain: Domain) -> list[tuple[Statement, Domain]]:
        """Each concept with the domain of its axis, in the order of the grid."""
        if not isinstance(domain, Grid) or set(domain.dims) != set(self.axes):
            raise ValueError(
                f"Separable names {list(self.axes)}, so it needs a Grid with exactly these axes, "
                f"not {domain!r}. For independent curves along an axis give it independent(1)."
            )
        return [
            (self.concepts[self.axes.index(axis)], axis_domain)
            for axis, axis_domain in zip(domain.dims, domain.axis_domains, strict=True)
        ]

    def __repr__(self) -> str:
        factors = map("{}={!r}".format, self.axes, self.concepts, strict=True)
        return f"Separable({', '.join(factors)})"
