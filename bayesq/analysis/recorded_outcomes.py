"""Recorded curves as observations, and the realized loss of an action on recorded outcomes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bayesq.analysis.repeating import compute_interval
from bayesq.decisions.decision import BoundDecision
from bayesq.decisions.losses import Payoff
from bayesq.domains import Domain
from bayesq.domains.alignment import align_entries
from bayesq.errors import NotApplicableError
from bayesq.model.functional import Functional
from bayesq.model.layout import FUNCTION
from bayesq.model.measurement import Measurement
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.specification import Problem
from bayesq.validation import Floats, as_table


def validate_curves(curves: Any, domain: Domain) -> Floats:
    """Return ``curves`` as an array of shape (curve, node)."""
    values = as_table(curves, "curves", missing=True)
    values = align_entries(values, "curves", domain, axis=-1 if values.ndim == 2 else None)
    if values.ndim != 2 or values.shape[1] != domain.size or not len(values):
        raise ValueError(
            f"curves has shape {np.shape(curves)}; it needs a row for each curve, and a column for "
            f"each of the {domain.size} nodes."
        )
    return values


def check_data_replaceable(problem: Problem) -> None:
    """Raise if the data hold a factor whose observations cannot be replaced or withheld."""
    if len(problem.answers) < len(problem.data_factors):
        raise ValueError(
            "data holds an OR or a bound, which curves cannot replace and an origin cannot split. "
            "Move it to the prior."
        )


def extract_observations(measurement: Measurement, curve: Floats) -> Floats:
    """Evaluate the measurement on ``curve``, which holds counts for a counting device."""
    functional, device_range = measurement.functional, measurement.device.range
    if device_range != (-np.inf, np.inf) and len(functional.offset) == functional.size:
        return evaluate_on_curve(replace(functional, link=None, support=None), curve)
    return evaluate_on_curve(functional, curve, is_exponential=device_range == (0, np.inf))


def evaluate_on_curve(
    functional: Functional, curve: Floats, is_exponential: bool = False
) -> Floats:
    """Return the answers for ``f = curve``, or ``exp(f) = curve``; NaN where a value is missing."""
    if any(source != FUNCTION and source.kind != "noise" for source in functional.terms):
        raise ValueError("A curve answers questions about the function, not about its parts.")
    rows, function = functional.terms[FUNCTION], np.nan_to_num(curve)
    if is_exponential:
        function = np.log(np.maximum(function, np.finfo(float).tiny))
    answers = functional.evaluate_link((rows @ function + functional.offset)[None])[0]
    if is_exponential:  # a sum of counts must be an integer again
        answers = np.where(
            np.isclose(answers, answers.round(), 1e-13, 1e-200), answers.round(), answers
        )
    return np.where(functional.dependence @ (abs(rows) @ np.isnan(curve)) > 0, np.nan, answers)


def compute_realized_loss(task: BoundDecision, action: Floats, outcomes: Floats) -> float:
    """Return the loss over the recorded ``outcomes``, plus the action's cost.

    ``outcomes`` has the entries on its last axis, and may have a row for each repeated reading.
    """
    y, weights = _weight_outcomes(task, outcomes)
    if isinstance(task.loss, Payoff):  # an entry that is not selected has no loss to extrapolate
        is_recorded = weights.any(axis=0)
        if action[~is_recorded & (task.weights > 0)].any():
            raise NotApplicableError("A selected entry has no answer, so the payoff is unknown.")
        weights = weights * task.weights[is_recorded].sum() / task.weights.sum()
    loss = float(task.loss(action, y)[weights > 0] @ weights[weights > 0])
    return loss + (task.cost(action) if task.cost else 0.0)


def compute_realized_coverages(
    task: BoundDecision,
    distributions: Mapping[str, MarginalDistribution],
    outcomes: Floats,
    ci_prob: float,
) -> dict[str, float]:
    """Return the weighted fraction of ``outcomes`` in each distribution's central interval."""
    y, weights = _weight_outcomes(task, outcomes)
    intervals = {name: compute_interval(each, ci_prob) for name, each in distributions.items()}
    return {
        name: float(np.average((low <= y) & (y <= high), weights=weights))
        for name, (low, high) in intervals.items()
    }


def _weight_outcomes(task: BoundDecision, outcomes: Floats) -> tuple[Floats, Floats]:
    """Return ``outcomes`` without NaN, and weights that are renormalized over the recorded ones."""
    outcomes = np.atleast_2d(outcomes)
    is_recorded = ~np.isnan(outcomes)
    weights = is_recorded * task.weights / np.maximum(is_recorded.sum(axis=0), 1)
    if not weights.any():
        raise NotApplicableError("The record has no answer to the decision's question.")
    y = np.where(is_recorded, outcomes, outcomes.flat[weights.argmax()])
    return y, weights * task.weights.sum() / weights.sum()
