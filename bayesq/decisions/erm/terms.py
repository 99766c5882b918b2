"""The terms that ERM adds to the prior's energy, each with a convex model about any point.

The objective is taken ``n`` times: ``Σ weights · loss + n · cost + penalty · energy``.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pytensor.tensor as pt

from bayesq.decisions.loss import Loss
from bayesq.errors import NotApplicableError
from bayesq.model.functional import Functional
from bayesq.posterior.marginals import Marginals
from bayesq.symbolic.unknowns import build_batch_function, find_unknowns
from bayesq.validation import Floats, Indices


@dataclass(frozen=True, eq=False)
class Batch:
    """Problems that differ in their answers, examples' weights or penalty; a row each."""

    y: Floats
    weights: Floats
    penalties: Floats

    def __len__(self) -> int:
        return len(self.penalties)

    def select_problems(self, index: Indices | slice) -> Self:
        """Some of the problems."""
        return type(self)(*(getattr(self, each.name)[index] for each in fields(self)))


class QuadraticModel(NamedTuple):
    """``Σ weights (Δz - targets)² / 2``."""

    weights: Floats
    targets: Floats


class HingeModel(NamedTuple):
    """``Σ weights · max(lower · r, upper · r)`` with ``r = residuals + jacobian · Δz``."""

    residuals: Floats
    jacobian: Floats
    lower: Floats
    upper: Floats
    weights: Floats


@dataclass(frozen=True, eq=False)
class Term:
    """A function of the answers to ``functional``, whose linear part is ``z``.

    ``predictor_scale`` is a typical change of ``z``, and ``answer_scale`` one of the answers. A
    term of the loss has the ``span`` of the examples that it concerns; a cost or a bound has none.
    """

    functional: Functional
    predictor_scale: float
    answer_scale: float
    span: slice | None

    is_piecewise_linear = False

    @property
    def is_exact(self) -> bool:
        """Whether the convex model equals the term, so that one step finds the minimum."""
        return self.functional.is_linear

    @property
    def is_bound(self) -> bool:
        """Whether it is an inequality constraint."""
        return False

    def compute_value(self, z: Floats, batch: Batch) -> Floats:
        """The term in each problem. Constraints count as satisfied."""
        raise NotImplementedError

    def build_convex_model(self, z: Floats, batch: Batch, is_first: bool) -> Any:
        """Return a convex model about ``z``; with ``is_first``, one that only gives a start."""
        raise NotImplementedError

    def apply_link(self, z: Floats, order: int = 0) -> Floats:
        """The answers, or their derivative of that ``order``."""
        if self.functional.is_linear:
            return z if order == 0 else np.full(z.shape, float(order == 1))
        return self._links[order](z)

    @cached_property
    def _links(self) -> list[Any]:
        """The link and its first two derivatives, as batched functions."""
        z, answers = self.functional.build_graph()
        slopes = pt.grad(answers.sum(), z)
        second_derivatives = pt.grad(slopes.sum(), z, disconnected_inputs="ignore")
        return [
            build_batch_function(each + 0 * z, [z])
            for each in (answers, slopes, second_derivatives)
        ]

    def _compute_initial_step(self, z: Floats, batch: Batch) -> Floats:
        """Return the step to the answers; under a link, to a point that breaks symmetries."""
        return (
            batch.y[:, self.span] if self.functional.is_linear else 0.1 * self.predictor_scale
        ) - z


def check_entrywise(functional: Functional, role: str) -> None:
    """Raise unless each entry is a fixed function of one linear functional."""
    if functional.is_linear:
        return
    support, size = functional.dependence, functional.size
    is_diagonal = support.shape == (size, size) and support.nnz == size and support.diagonal().all()
    if not is_diagonal or find_unknowns([functional.build_graph()[1]]):
        raise NotApplicableError(
            f"ERM takes linear questions and known functions of them entry by entry, such as "
            f".exp(); {role} is of another kind."
        )


@dataclass(frozen=True, eq=False)
class QuadraticTerm(Term):
    """The squared loss; without examples, ``weight · Σ z² + constant``."""

    weight: float = 1.0
    constant: float = 0.0

    def compute_value(self, z: Floats, batch: Batch) -> Floats:
        weights, residuals = self.build_convex_model(z, batch, False)
        return (weights * residuals**2).sum(axis=1) / 2 + self.constant

    def build_convex_model(self, z: Floats, batch: Batch, is_first: bool) -> QuadraticModel:
        if self.span is None:
            return QuadraticModel(np.full(z.shape, 2 * self.weight), -z)
        return QuadraticModel(2 * batch.weights[:, self.span], batch.y[:, self.span] - z)


@dataclass(frozen=True, eq=False)
class HingeTerm(Term):
    """Slopes ``lower`` and ``upper`` about ``knots``, which are relative to the answers."""

    lower: Any
    upper: Any
    knots: Any

    is_piecewise_linear = True

    @property
    def is_bound(self) -> bool:
        return bool(np.isinf(self.upper - self.lower).all())

    def compute_value(self, z: Floats, batch: Batch) -> Floats:
        residuals = self.apply_link(z) - self._get_knots(batch)
        slopes = np.where(residuals < 0, self.lower, self.upper)
        terms = np.where(np.isinf(slopes), 0.0, slopes) * residuals
        return (terms * batch.weights[:, self.span] if self.span else terms).sum(axis=1)

    def build_convex_model(self, z: Floats, batch: Batch, is_first: bool) -> HingeModel:
        ones = np.ones(z.shape)
        if is_first and not self.functional.is_linear:
            jacobian = ones * self.answer_scale / self.predictor_scale
            residuals = -jacobian * self._compute_initial_step(z, batch)
        else:
            residuals, jacobian = self.apply_link(z) - self._get_knots(batch), self.apply_link(z, 1)
            min_jacobian = 1e-50 * self.answer_scale / self.predictor_scale
            jacobian = np.where(np.abs(jacobian) < min_jacobian, min_jacobian, jacobian)
        weights = batch.weights[:, self.span] if self.span else ones
        return HingeModel(residuals, jacobian, self.lower * ones[0], self.upper * ones[0], weights)

    def build_curvature_terms(self) -> list[LinkCurvatureTerm]:
        """The term that completes its model under a link, if it has one."""
        term = LinkCurvatureTerm(
            self.functional, self.predictor_scale, self.answer_scale, self.span, self
        )
        return [] if self.functional.is_linear else [term]

    def _get_knots(self, batch: Batch) -> Floats:
        """Return the knots, shifted by the answers in a term of the loss."""
        return self.knots + batch.y[:, self.span] if self.span else self.knots


@dataclass(frozen=True, eq=False)
class LinkCurvatureTerm(Term):
    """The curvature that a link gives a `HingeTerm` away from its knots; its value is zero.

    Its model's weights may be negative: they count only once those of equal rows are added up.
    """

    hinge_term: HingeTerm

    def compute_value(self, z: Floats, batch: Batch) -> Floats:
        return np.zeros(len(z))

    def build_convex_model(self, z: Floats, batch: Batch, is_first: bool) -> QuadraticModel:
        residuals, _, lower, upper, weights = self.hinge_term.build_convex_model(z, batch, is_first)
        second_derivatives = np.where(residuals < 0, lower, upper) * self.hinge_term.apply_link(
            z, 2
        )
        second_derivatives = np.where(np.isfinite(second_derivatives), second_derivatives, 0.0)
        return QuadraticModel((not is_first) * weights * second_derivatives, np.zeros(z.shape))


@dataclass(frozen=True, eq=False)
class SmoothLossTerm(Term):
    """Any loss on the examples, by Newton's method. ``loss_scale`` is a typical loss."""

    loss: Loss
    loss_scale: float

    @property
    def is_exact(self) -> bool:
        return False

    def compute_value(self, z: Floats, batch: Batch) -> Floats:
        y, weights = batch.y[:, self.span], batch.weights[:, self.span]
        losses = np.where(weights > 0, self.loss(self.apply_link(z), y), 0.0)
        return (losses * weights).sum(axis=1)

    def build_convex_model(self, z: Floats, batch: Batch, is_first: bool) -> QuadraticModel:
        y, weights = batch.y[:, self.span], batch.weights[:, self.span]
        typical = self.loss_scale / self.predictor_scale**2
        if is_first:
            return QuadraticModel(2 * typical * weights, self._compute_initial_step(z, batch))
        answers, jacobian = self.apply_link(z), self.apply_link(z, 1)
        distributions = [Marginals.from_draws(row[None]) for row in y]
        loss_slope, loss_curvature = (
            np.array(
                [
                    derivative(a, distribution)
                    for a, distribution in zip(answers, distributions, strict=True)
                ]
            )
            for derivative in (self.loss.slope, self.loss.compute_curvature)
        )
        slopes, curvatures = (
            loss_slope * jacobian,
            loss_curvature * jacobian**2 + loss_slope * self.apply_link(z, 2),
        )
        # Where the curvature is not positive, use the parabola with its minimum at the answer.
        secants = (
            np.abs(loss_slope / np.maximum(np.abs(answers - y), 1e-9 * self.answer_scale))
            * jacobian**2
        )
        curvatures = np.where(curvatures > 1e-4 * secants, curvatures, secants) + 1e-30 * typical
        has_weight = weights > 0
        return QuadraticModel(
            np.where(has_weight, weights * curvatures, 0.0),
            np.where(has_weight, -slopes / curvatures, 0.0),
        )
