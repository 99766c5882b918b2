"""A problem's data as weighted examples, with the decision's loss on them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bayesq.decisions import losses
from bayesq.decisions.decision import bind_loss, depends_on_device
from bayesq.decisions.erm.terms import (
    HingeTerm,
    QuadraticTerm,
    SmoothLossTerm,
    Term,
    check_entrywise,
)
from bayesq.decisions.loss import Loss
from bayesq.decisions.piecewise_linear import PiecewiseLinear
from bayesq.domains import Domain
from bayesq.domains.alignment import align_vector
from bayesq.errors import NotApplicableError
from bayesq.model.functional import EntryLabels, Functional
from bayesq.model.layout import FUNCTION
from bayesq.model.measurement import Measurement
from bayesq.specification import Problem
from bayesq.symbolic.graphs import is_symbolic
from bayesq.validation import Floats, Indices, as_number, as_positive, as_table


@dataclass(frozen=True, eq=False)
class Examples:
    """Questions with their answers.

    Attributes
    ----------
    groups
        For each ``observed`` call, its question and the loss on it.
    sources
        The answer that each example repeats; a virtual example shares it with its original.
    """

    groups: tuple[tuple[Functional, Loss], ...]
    sources: Indices
    weights: Floats

    @classmethod
    def from_problem(
        cls, problem: Problem, loss: Loss, weights: Any, unknowns: Mapping[str, Any]
    ) -> Self:
        """The data of a problem, or the reason why ERM cannot use them."""
        if len(problem.answers) < len(problem.data_factors):
            raise NotApplicableError(
                "ERM needs one answer to each question, but the data hold an OR or a bound."
            )
        measurements = [answers.measurement for answers in problem.answers if len(answers.y)]
        if not measurements:
            raise NotApplicableError("ERM needs data, and the problem has none.")
        check_uniform_parameters(loss)
        groups = [_build_example_group(each, loss, unknowns) for each in measurements]
        if all(loss is groups[0][1] and functional.is_linear for functional, loss in groups):
            groups = [
                (Functional.concatenate_all([functional for functional, _ in groups]), groups[0][1])
            ]
        example_weights = _normalize_weights(problem, weights)
        return cls(tuple(groups), np.arange(len(example_weights)), example_weights)

    @property
    def functional(self) -> Functional:
        """All the questions."""
        return Functional.concatenate_all([functional for functional, _ in self.groups])

    def augment_by_symmetry(self, domain: Domain, symmetry: Any) -> Self:
        """With each question also asked of ``sign · f(mapping(x))``, for the same answer."""
        has_sign = isinstance(symmetry, tuple) and len(symmetry) == 2 and np.ndim(symmetry[1]) == 0
        mapping, sign = symmetry if has_sign else (symmetry, 1)
        images, has_image = domain.build_mapping_matrix(mapping)
        groups, sources, start = list(self.groups), [self.sources], 0
        for functional, loss in self.groups:
            if set(functional.terms) != {FUNCTION}:
                raise ValueError("symmetry needs data whose questions concern the function alone.")
            rows = functional.terms[FUNCTION]
            inside = abs(rows) @ ~has_image == 0
            if not (inside.all() or functional.is_linear) or (
                _has_device(loss) and not inside.all()
            ):
                raise ValueError("symmetry maps some data out of the domain; extend the domain.")
            terms = {FUNCTION: as_number(sign, "The sign of symmetry") * rows @ images}
            virtual = replace(functional, terms=terms, labels=_drop_positions(functional.labels))
            kept = np.flatnonzero(inside)
            groups.append((virtual if inside.all() else virtual.select_entries(kept), loss))
            sources.append(start + kept)
            start += functional.size
        repeated = np.concatenate(sources)
        # An answer's weight is shared with its copy, so that the total weight stays the same.
        weights = (self.weights / np.bincount(repeated))[repeated]
        return type(self)(tuple(groups), repeated, weights)


def _drop_positions(labels: EntryLabels) -> EntryLabels:
    """Return labels without positions, for entries that were moved."""
    return EntryLabels(is_scalar=labels.is_scalar)


def _has_device(loss: Loss) -> bool:
    """Whether ``loss`` is a log loss that is bound to a device."""
    return hasattr(loss, "device")


def concatenate_answers(problem: Problem) -> Floats:
    """All the answers in the data, in order."""
    return np.concatenate([np.zeros(0), *(answers.y for answers in problem.answers)])


def get_answer_scale(measurement: Measurement, loss: Loss) -> Floats:
    """Return the factor from question to action: exposure or trials, or 1 under the `Log` loss."""
    device = measurement.device
    while hasattr(device, "device"):
        device = device.device
    factor = getattr(device, "exposure", getattr(device, "trials", 1.0))
    if isinstance(loss, losses.Log) or _has_device(loss):
        factor = 1.0
    if is_symbolic(factor):
        raise NotApplicableError(
            "The device's exposure is an unknown, so a function has no own answer."
        )
    return factor * np.ones(measurement.size)


def scale_functional(functional: Functional, factors: Floats) -> Functional:
    """Each answer times its factor."""
    return (
        functional
        if (factors == 1).all()
        else functional.compose_link(lambda answers: answers * factors)
    )


def _build_example_group(
    measurement: Measurement, loss: Loss, unknowns: Mapping[str, Any]
) -> tuple[Functional, Loss]:
    """Return the expected answers of one ``observed`` call, and the loss on them."""
    check_entrywise(measurement.functional, "a question in the data")
    if depends_on_device(loss):
        if measurement.noise is not None and not (
            is_symbolic(measurement.noise) or measurement.noise.all()
        ):
            raise NotApplicableError("The Log loss has no value on exact answers (noise=0).")
        return measurement.functional, bind_loss(loss, measurement, unknowns)
    return scale_functional(measurement.functional, get_answer_scale(measurement, loss)), loss


def check_uniform_parameters(loss: Loss) -> None:
    """Raise if a parameter of the loss differs between the questions of the decision."""
    for name, value in loss.entry_parameters.items():
        if value.size > 1:
            raise NotApplicableError(
                f"{name} of the loss differs between the decision's questions, so the loss has no "
                "value on the data's."
            )


def _normalize_weights(problem: Problem, weights: Any) -> Floats:
    """Return the examples' weights, with a mean of one."""
    functional = Functional.concatenate_all([answers.functional for answers in problem.answers])
    count, domain, answered = functional.size, problem.domain, np.arange(functional.size)
    if weights is None:
        return np.ones(count)
    if callable(weights):
        if (positions := functional.labels.positions) is None:
            raise ValueError("weights can be a function only if the data have positions.")
        weights = domain.evaluate_function(weights, "weights", positions)
    weights = as_table(weights, "weights", as_positive, zero=True, missing=True)
    if weights.size != count or weights.ndim > 1:  # the missing answers may have weights too
        statements = getattr(problem.data, "conjuncts", ())
        asked = [statement.question.compile_functional(domain) for statement in statements]
        starts = np.cumsum([0, *(each.size for each in asked)])
        indices = [start + each.index for start, each in zip(starts, problem.answers, strict=False)]
        functional, answered = Functional.concatenate_all(asked), np.concatenate(indices)
    aligned = align_vector(weights, "weights", domain, functional, missing=True)
    weights = np.broadcast_to(aligned, functional.size)[answered]
    if not weights.sum() > 0:
        raise ValueError(f"weights needs a number for each of the {count} answers, not all zero.")
    return weights / weights.mean()


def get_surrogate_loss(loss: Loss) -> Loss:
    """Return the loss that ``g`` is fitted by, where the action is yes or no and not a number.

    The optimal alarm is a quantile above the level, and the optimal selection follows the mean.
    """
    if isinstance(loss, losses.Threshold):
        if not (loss.miss.all() and loss.false_alarm.all()):
            raise NotApplicableError("miss or false_alarm is zero, so there is nothing to fit.")
        return losses.Linear(loss.miss, loss.false_alarm)
    return losses.Squared() if isinstance(loss, losses.Payoff) else loss


def get_hinge_parameters(loss: Loss) -> tuple[float, float, float] | None:
    """Return ``under``, ``over`` and the margin of a piecewise linear loss, or None."""
    if not isinstance(loss, PiecewiseLinear):
        return None
    under, over, margin = (np.asarray(each, dtype=float).item() for each in loss.hinges)
    return under, over, margin


def build_loss_terms(
    functional: Functional, loss: Loss, span: slice, scales: tuple[float, ...]
) -> list[Term]:
    """The loss on the examples in ``span``; ``scales`` are a typical ``z``, answer and loss."""
    length, spread, loss_scale = scales
    common = functional, length, spread, span
    if (hinges := get_hinge_parameters(loss)) is not None:
        under, over, margin = hinges
        sides = [(-under, 0.0, -margin), (0.0, over, margin)] if margin else [(-under, over, 0.0)]
        return [HingeTerm(*common, *side) for side in sides]
    if functional.is_linear and isinstance(loss, losses.Squared):
        return [QuadraticTerm(*common)]
    return [SmoothLossTerm(*common, loss, loss_scale)]
