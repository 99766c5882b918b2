"""Costs of the action itself. Unlike a prior, they keep their influence as data accumulate."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesq.decisions.component import (
    DecisionComponent,
    call_user_function,
    restrict_to_own_domain,
    validate_callable,
)
from bayesq.decisions.distance import SumOfSquares, build_squared_distances
from bayesq.domains import Domain
from bayesq.model.functional import Functional
from bayesq.specification import Statement
from bayesq.validation import Floats, Indices, as_number, as_positive, require_type

__all__ = ["L1", "Cost", "Custom", "Distance", "PerPiece"]


@dataclass(frozen=True, eq=False, repr=False)
class Cost(DecisionComponent, ABC):
    """The base of all costs. A new one needs `__call__` alone.

    Examples
    --------
    >>> class Peak(bq.costs.Cost):
    ...     def __call__(self, action):
    ...         return float(np.max(action))
    >>> Peak()([1, 3])
    3.0
    """

    @abstractmethod
    def __call__(self, action: Floats) -> float:
        """The cost of an action, which has one entry per question."""

    def bind_question(self, functional: Functional, domain: Domain) -> Cost:
        """Return the cost bound to the decision's functional on ``domain``."""
        return self


def _validate_weight(value: Any, name: str) -> float:
    """Return ``value`` as one non-negative number."""
    return as_number(as_positive(value, name, zero=True), name)


@dataclass(frozen=True, eq=False, repr=False)
class L1(Cost):
    """``weight · Σ |action|``, which makes entries exactly zero.

    Examples
    --------
    >>> bq.costs.L1(0.5)([1, -3])
    2.0
    """

    weight: Any

    def __post_init__(self) -> None:
        self._convert_entries("weight", as_positive, zero=True)

    def __call__(self, action: Floats) -> float:
        return float((self.weight * np.abs(action)).sum())


@dataclass(frozen=True, eq=False, repr=False)
class PerPiece(Cost):
    """``weight`` for each run of equal entries, along one axis.

    Examples
    --------
    >>> bq.costs.PerPiece(0.5)([1, 1, 4, 4, 1])
    1.5
    """

    weight: float
    order: Indices | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._convert_field("weight", _validate_weight)

    def __call__(self, action: Floats) -> float:
        ordered = action if self.order is None else action[self.order]
        return self.weight * (1 + int(np.count_nonzero(np.diff(ordered))))

    def bind_question(self, functional: Functional, domain: Domain) -> Cost:
        bound_cost = PerPiece(self.weight)
        object.__setattr__(
            bound_cost, "order", np.argsort(get_axis_coordinates(functional), kind="stable")
        )
        return bound_cost


def get_axis_coordinates(functional: Functional) -> Floats:
    """Return each entry's coordinate on the only axis, or its index if it has no position."""
    positions = functional.labels.positions
    if positions is None or positions.ndim == 1:
        return np.arange(functional.size, dtype=float)
    if positions.shape[1] > 1:
        raise ValueError(
            "Steps and PerPiece need questions along one axis. On several, use "
            "bq.actions.Model(DecisionTreeRegressor(max_leaf_nodes=...))."
        )
    return positions[:, 0]


@dataclass(frozen=True, eq=False, repr=False)
class Distance(Cost):
    """``weight · d²`` from a concept; for an OR, from its nearest alternative.

    The concept is on the domain of the function that the decision concerns. ``d²`` is the minimum
    over all functions whose answers to the decision's question equal the action.

    Examples
    --------
    >>> calm = bq.costs.Distance(bq.smooth(order=1, sd=1), weight=0.1)
    """

    concept: Statement
    weight: float = 1.0

    def __post_init__(self) -> None:
        require_type(self.concept, Statement, "concept", "bq.smooth(order=1, sd=1)")
        self._convert_field("weight", _validate_weight)

    def __call__(self, action: Floats) -> float:
        raise ValueError(
            "A Distance cost needs the domain: score the result of decide, or pass domain=..."
        )

    def bind_question(self, functional: Functional, domain: Domain) -> Cost:
        distances = build_squared_distances(
            self.concept, *restrict_to_own_domain(functional, domain)
        )
        return MinimumQuadratic(tuple(each.scale_value(self.weight) for each in distances))


@dataclass(frozen=True, eq=False, repr=False)
class MinimumQuadratic(Cost):
    """The minimum of several sums of squares: `Distance` bound to a domain."""

    components: tuple[SumOfSquares, ...]

    def __call__(self, action: Floats) -> float:
        return min(quadratic(action) for quadratic in self.components)


@dataclass(frozen=True, eq=False, repr=False)
class Custom(Cost):
    """Any ``fn(action)`` from the NumPy vector of entries to one number.

    Examples
    --------
    >>> bq.costs.Custom(lambda action: np.ptp(action))([1, 4])
    3.0
    """

    fn: Callable[[Floats], Any]

    def __post_init__(self) -> None:
        self._convert_field("fn", validate_callable)

    def __call__(self, action: Floats) -> float:
        cost = call_user_function(self.fn, "the cost", np.asarray(action, float))
        if cost.size != 1:
            raise ValueError(
                f"A Custom cost must return one number, not shape {cost.shape}; sum it."
            )
        return cost.item()
