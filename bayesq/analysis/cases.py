"""Conditions under which ERM and MaP-MiR agree (Lemm 1996, AI Memo 1598, section 8.5.2)."""

from functools import singledispatch
from typing import Self

import numpy as np

from bayesq.decisions import Decision, actions, costs, losses
from bayesq.decisions.decision import BoundDecision
from bayesq.decisions.piecewise_linear import PiecewiseLinear
from bayesq.errors import NotApplicableError
from bayesq.likelihoods import devices
from bayesq.model.factors import InequalityConstraints
from bayesq.specification import Problem
from bayesq.symbolic.graphs import is_symbolic


class Case(str):
    """A sentence on whether ERM and MaP-MiR must agree.

    Attributes
    ----------
    name : {"non-approximation", "A", "B", "C", "D"}
    penalty : float or None
        The penalty at which `erm` gives the mode's own answers, if one does.
    """

    name: str
    penalty: float | None

    @classmethod
    def from_description(cls, name: str, description: str, penalty: float | None = None) -> Self:
        """Prefix ``description`` with the name of the case."""
        case = cls(
            f"{'Non-approximation loss' if len(name) > 1 else f'Case {name}'}: {description}"
        )
        case.name, case.penalty = name, penalty
        return case


@singledispatch
def classify_case(problem: Problem, decision: Decision, task: BoundDecision) -> Case:
    """Return the first case that holds: non-approximation loss, D, C, B, A."""
    if mismatch := _describe_loss_mismatch(problem, decision, task):
        return Case.from_description(
            "non-approximation", f"{mismatch}, so ERM and MaP-MiR need not agree."
        )
    penalty = _compute_equivalent_penalty(problem, decision)
    if _is_cost_prior_energy(problem, decision, task, penalty):
        return Case.from_description(
            "D",
            "the cost is the prior's energy over n, so ERM finds the mode; MaP-MiR applies the "
            "cost in addition to the prior, and differs from both.",
            0.0,
        )
    if _has_cost(decision) or _is_restricted(problem, task):
        difference = (
            "the action has a cost" if _has_cost(decision) else "the actions are restricted"
        )
        return Case.from_description(
            "C",
            f"{difference} in addition to the prior; MaP-MiR separates the two and ERM "
            "cannot, so they need not agree.",
        )
    if _is_uniform(problem):
        return Case.from_description(
            "A", "prior and cost are uniform, so ERM, MaP and MaP-MiR agree.", 0.0
        )
    penalty_text = "the right penalty" if penalty is None else f"penalty={penalty:.6g}"
    return Case.from_description(
        "B",
        f"there is a prior but no cost, so MaP and MaP-MiR agree, and ERM equals them at "
        f"{penalty_text}.",
        penalty,
    )


def _describe_loss_mismatch(problem: Problem, decision: Decision, task: BoundDecision) -> str:
    """Return why the loss is not proportional to the negative log-likelihood, or ``""``."""
    if decision.risk is not None:
        return f"the risk is {decision.risk!r} and not the expected loss"
    if len(problem.answers) < len(problem.data_factors):
        return "the data hold an OR or a bound, which no sum of losses represents"
    data = [answers.measurement for answers in problem.answers if len(answers.y)]
    for measurement in [task.measurement, *data]:
        if measurement.location_log_weights is not None:
            return "the loss ignores the input noise of the observations"
        if not _is_log_likelihood(decision.loss, measurement.device):
            device = type(measurement.device).__name__
            return f"{decision.loss!r} is not the negative log-likelihood of the {device} device"
    if not isinstance(decision.loss, losses.Log):
        noise_scales = [_get_noise_scale(measurement.device) for measurement in data]
        if is_symbolic(*noise_scales):
            is_homoscedastic = all(
                w is noise_scales[0] and getattr(w, "ndim", 0) == 0 for w in noise_scales
            )
        else:
            is_homoscedastic = (
                not noise_scales or np.ptp(np.concatenate([np.ravel(w) for w in noise_scales])) == 0
            )
        if not is_homoscedastic:
            return "the loss weights all observations equally, but their noise differs"
    return ""


def _is_log_likelihood(loss: losses.Loss, device: devices.Device) -> bool:
    if isinstance(device, devices.EpsilonInsensitive) and isinstance(loss, PiecewiseLinear):
        under, over, margin = loss.hinges
        same_margin = (
            not is_symbolic(device.epsilon) and np.ptp(np.append(margin, device.epsilon)) == 0
        )
        return bool(np.all(under == over) and same_margin)
    is_squared = isinstance(loss, losses.Squared) and isinstance(device, devices.Gaussian)
    return is_squared or isinstance(loss, losses.Log)


def _get_noise_scale(device: devices.Device) -> np.ndarray:
    return getattr(device, "sd" if isinstance(device, devices.Gaussian) else "scale")


def _compute_equivalent_penalty(problem: Problem, decision: Decision) -> float | None:
    """Return the ERM penalty that gives the MAP estimate: loss per nat, divided by ``beta``."""
    if isinstance(decision.loss, losses.Log):
        return 1 / problem.beta
    data = [answers.measurement.device for answers in problem.answers if len(answers.y)]
    if not data or is_symbolic(_get_noise_scale(data[0])):
        return None
    noise_scale = float(np.ravel(_get_noise_scale(data[0]))[0])
    if isinstance(decision.loss, PiecewiseLinear):
        return float(np.ravel(decision.loss.hinges[0])[0]) * noise_scale / problem.beta
    return 2 * noise_scale**2 / problem.beta


def _has_cost(decision: Decision) -> bool:
    return decision.cost is not None and bool(np.any(getattr(decision.cost, "weight", 1)))


def _is_cost_prior_energy(
    problem: Problem, decision: Decision, task: BoundDecision, penalty: float | None
) -> bool:
    """Whether ``n · cost`` equals ``penalty · energy`` up to a constant, at three probe actions."""
    form, reading = problem.prior_form, task.measurement.functional
    count = sum(len(answers.y) for answers in problem.answers)
    is_single_gaussian = form.size == 1 and not (form.unknowns or form.groups[0].factors)
    is_node_values = reading.labels.is_whole_domain and reading.labels.is_pointwise
    if not (
        isinstance(task.cost, costs.MinimumQuadratic)
        and is_single_gaussian
        and is_node_values
        and penalty
        and count
    ):
        return False
    if problem.prior is None or decision.actions is not None or not _has_cost(decision):
        return False
    try:
        prior_cost = costs.Distance(problem.prior, penalty * problem.beta / (2 * count))
        energy = prior_cost.bind_question(reading, problem.domain)
    except NotApplicableError:  # a singular prior, which no cost equals
        return False
    centre = form.groups[0].prior.get_function_map()[1][:, 0]
    squares = task.cost.components[0]
    step = 1 / np.abs(squares.matrix).max()
    probes = centre + step * np.sin(np.outer([0, 1, 2], np.arange(reading.size) + 1.0) ** 2)
    cost_differences, energy_differences = (
        np.diff([cost(probe) for probe in probes]) for cost in (task.cost, energy)
    )
    return bool(np.allclose(cost_differences, energy_differences, rtol=1e-6, atol=0))


def _is_restricted(problem: Problem, task: BoundDecision) -> bool:
    """Whether the action space excludes values that the prior allows."""
    if type(task.actions) is not actions.Bounded:
        return type(task.actions) is not actions.Actions
    lowest, highest = -np.inf, np.inf
    for bound in problem.prior_form.groups[0].hard_bounds:
        labels = bound.functional.labels
        is_common = all(bound in group.non_gaussian_factors for group in problem.prior_form.groups)
        if (
            is_common
            and labels.is_whole_domain
            and labels.is_pointwise
            and not is_symbolic(*bound.expressions)
        ):
            lowest, highest = max(lowest, bound.lower.min()), min(highest, bound.upper.max())
    if not task.measurement.functional.labels.is_pointwise:
        lowest, highest = -np.inf, np.inf
    limits = task.actions.limits
    return bool(
        np.any(limits.get("lower", -np.inf) > lowest)
        or np.any(limits.get("upper", np.inf) < highest)
    )


def _is_uniform(problem: Problem) -> bool:
    """Whether the prior density is constant on its support."""
    form = problem.prior_form
    return form.size == 1 and all(
        group.gaussian.rows.exact.all()
        and all(
            isinstance(factor, InequalityConstraints) and factor.is_hard
            for factor in group.non_gaussian_factors
        )
        for group in form.groups
    )
