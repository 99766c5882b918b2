"""Probabilities of bounds, and expected degrees of fuzzy properties."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from bayesq.domains import Domain
from bayesq.model.factors import InequalityConstraints
from bayesq.model.functional import Functional
from bayesq.posterior.base import Posterior
from bayesq.specification import Statement
from bayesq.specification.information import Bound
from bayesq.symbolic.graphs import is_symbolic
from bayesq.symbolic.unknowns import HyperparameterDraws, evaluate_graph
from bayesq.validation import Floats


def compile_bounds(bound: Any, domain: Domain) -> list[InequalityConstraints]:
    """The constraints of one bound, or of several joined by ``&``."""
    parts = bound.conjuncts if isinstance(bound, Statement) else [bound]
    bounds = [each for each in parts if isinstance(each, Bound)]
    if len(bounds) < len(parts):
        raise TypeError(
            f"A probability needs a bound such as bq.value(x).between(0, 1), not {bound!r}."
        )
    return [each.compile_factor(domain, 1.0) for each in bounds]


def compile_single_bound(bound: Any, domain: Domain) -> InequalityConstraints:
    """As `compile_bounds`, for exactly one bound."""
    constraints, *others = compile_bounds(bound, domain)
    if others:
        raise ValueError("probability takes one bound; for several at once use probability_all.")
    return constraints


def compile_bound_on(
    functional: Functional, bound: Any, posterior: Posterior, domain: Domain
) -> InequalityConstraints:
    """A bound on ``functional``. One on all nodes, as from `bounded`, is transferred to it."""
    if isinstance(bound, Bound):
        own = bound.question.compile_functional(domain)
        if own.labels.is_whole_domain and own.labels.is_pointwise:
            question: Any = _CompiledQuestion(functional)
            return replace(bound, question=question).compile_factor(domain, 1.0)
    constraints = compile_single_bound(bound, domain)
    # Links are closures, so functionals can only be compared by their values.
    actual, expected = (
        posterior.draw_functional(each, 2, posterior.create_rng("comparison")).x
        for each in (constraints.functional, functional)
    )
    if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=1e-9, atol=0):
        raise ValueError(
            f"The bound {bound!r} is not on the predicted question. Use the same question q in "
            "predictive(q, ...) and q.between(...), or pass bq.bounded(lower, upper)."
        )
    return constraints


class _CompiledQuestion(NamedTuple):
    """A functional in the role of a question."""

    functional: Functional

    def compile_functional(self, domain: Domain) -> Functional:
        """The functional, which is already compiled for ``domain``."""
        return self.functional


def compute_joint_probability(posterior: Posterior, bounds: list[InequalityConstraints]) -> float:
    """The Monte Carlo probability that all entries of all ``bounds`` are satisfied."""
    draws = posterior.draw_functional(Functional.concatenate_all([b.functional for b in bounds]))
    pieces = np.split(draws.x, np.cumsum([b.functional.size for b in bounds])[:-1], axis=1)
    degrees = [
        compute_satisfaction(constraints, values, draws.hyperparameters)
        for constraints, values in zip(bounds, pieces, strict=True)
    ]
    return float(np.hstack(degrees).prod(axis=1).mean())


def compute_satisfaction(
    constraints: InequalityConstraints, values: Floats, hyperparameters: HyperparameterDraws
) -> Floats:
    """The indicator of each constraint in each row of ``values``; a sigmoid if they are soft."""
    parameters: list[Any] = [constraints.lower, constraints.upper, constraints.softness]
    lower, upper, softness = (
        evaluate_graph(each, unknowns=hyperparameters) if is_symbolic(each) else each
        for each in parameters
    )
    if softness is None:
        return ((lower <= values) & (values <= upper)).astype(float)
    return expit((values - lower) / softness) * expit((upper - values) / softness)
