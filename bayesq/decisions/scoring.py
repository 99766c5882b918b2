"""The risk of given actions under a belief."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from bayesq.decisions import losses, scenarios
from bayesq.decisions.bayes_action import bind_decision, decide
from bayesq.decisions.decision import BoundDecision, Decision
from bayesq.decisions.estimates import RiskEstimates
from bayesq.decisions.loss import compute_weighted_sum
from bayesq.decisions.piecewise_linear import PiecewiseLinear
from bayesq.decisions.program import Program
from bayesq.errors import BayesqError, ConvergenceError
from bayesq.posterior.belief import Belief
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.marginals import Marginals
from bayesq.posterior.predictive import Predictive
from bayesq.validation import Floats, Seed, create_generator

_SAME_ACTION_TOLERANCE = 0.01  # of the action's range, so that a rounded action still counts
# Quadrature ends at seven normal scores. If the last one holds this fraction of a lognormal's
# mean, then 1% of that mean lies beyond the end.
_TAIL_PROBABILITY, _MAX_TAIL_FRACTION = 1e-9, 0.1


def risk(belief: Belief, decision: Decision, action: Any) -> Estimate:
    """The risk of an action under a belief: ``risk(Σᵢ wᵢ loss(actionᵢ, Yᵢ)) + cost(action)``.

    No action is scored on the draws that chose it. A belief in closed form makes new draws. Under
    a sampled one, the result of `decide` is cross-validated: each quarter of the draws scores the
    action that the other three choose.

    Parameters
    ----------
    belief : Belief
    decision : Decision
    action : Action or array-like
        Any action, whichever method chose it.

    Returns
    -------
    Estimate
        ``.value`` and its Monte Carlo error ``.se``, which is zero where no draws were needed.

    Raises
    ------
    ConvergenceError
        If the loss has tails too heavy for the draws to estimate its risk.

    Examples
    --------
    >>> belief = bq.sample(bq.Problem(bq.Grid(x=[0]), bq.independent(2)))
    >>> bq.risk(belief, bq.Decision(bq.value(0), bq.losses.Squared(), noise=1), action=[3])
    14 ± 0
    """
    task = bind_decision(belief, decision)
    values, predictive = task.align_action(action), belief.build_predictive(task.measurement)
    if predictive.is_sampled and _was_chosen_by_draws(belief, decision, values):
        return _cross_validate(belief, decision, task).estimate_risk(0)
    return score_actions(belief, decision, {0: values}).estimate_risk(0)


def score_actions(
    belief: Belief, decision: Decision, actions: Mapping[Any, Any], random_seed: Seed = None
) -> RiskEstimates:
    """Score several actions on the same draws, where draws are needed at all.

    A belief in closed form makes draws other than those of `decide`. A sampled one has only its
    own, so to score the action that they chose, pass a second, independent run.
    """
    task = bind_decision(belief, decision)
    entries = {name: task.align_action(action) for name, action in actions.items()}
    predictive = belief.build_predictive(task.measurement)
    if scenarios.has_exact_risk(predictive, task):
        program = task.build_program(scenarios.build_marginal_answers(predictive, task))
        needs_nodes = task.risk is not None or not task.loss.has_closed_form
        if needs_nodes and not isinstance(predictive.marginals, Marginals):
            for values in entries.values():
                _check_quadrature_tails(program, values)
        return RiskEstimates({name: program(values) for name, values in entries.items()})
    rng = (
        belief.posterior.create_rng("scoring")
        if random_seed is None
        else create_generator(random_seed)
    )
    return _summarize_totals(predictive, task, _compute_totals(predictive, task, entries, rng), rng)


def _was_chosen_by_draws(belief: Belief, decision: Decision, values: Floats) -> bool:
    """Whether ``values`` is the belief's own action, and its draws are enough to split."""
    if np.prod(belief.shape) < scenarios.MIN_SPLIT_DRAWS:
        return False
    try:
        chosen = decide(belief, decision).values
    except BayesqError:
        return False
    tolerance = _SAME_ACTION_TOLERANCE * np.ptp(chosen)
    return bool(np.allclose(values, chosen, rtol=1e-9, atol=tolerance))


def _cross_validate(belief: Belief, decision: Decision, task: BoundDecision) -> RiskEstimates:
    """Score each fold of the draws with the action that the other folds choose (Stone 1974)."""
    predictive = belief.build_predictive(task.measurement)
    draw_count = belief.posterior.draw_count
    folds = np.arange(draw_count) * scenarios.FOLD_COUNT // draw_count
    fold_actions: dict[Hashable, Floats] = {}
    for fold in range(scenarios.FOLD_COUNT):
        training = belief.posterior.draws.select_rows(folds != fold)
        # Another seed, so that the readings' noise is not that of the scoring draws.
        shape, seed = (1, len(training)), belief.posterior.seed + 1
        posterior = replace(belief.posterior, draws=training, shape=shape, seed=seed)
        fold_actions[fold] = decide(replace(belief, posterior=posterior), decision).values
    rng = belief.posterior.create_rng("scoring")
    totals = _compute_totals(predictive, task, fold_actions, rng)
    return _summarize_totals(predictive, task, {0: np.choose(folds, list(totals.values()))}, rng)


def _compute_totals(
    predictive: Predictive,
    task: BoundDecision,
    entries: Mapping[Hashable, Floats],
    rng: np.random.Generator,
) -> dict[Hashable, Floats]:
    """Return each action's loss and cost by draw, averaged over the device's errors if possible."""
    can_average = predictive.is_sampled and task.risk is None and task.loss.has_closed_form
    conditionals = predictive.compute_conditionals() if can_average else None
    if conditionals is None:
        answers = scenarios.draw_scenarios(predictive, scenarios.SCORING_DRAWS, rng).x
    totals = {}
    for name, action in entries.items():
        if conditionals is None:
            total = task.loss.compute_totals(action, answers, task.weights)
        else:
            total = compute_weighted_sum(task.loss.expected(action, conditionals), task.weights)
        totals[name] = total + (task.cost(action) if task.cost else 0.0)
    return totals


def _summarize_totals(
    predictive: Predictive,
    task: BoundDecision,
    totals: Mapping[Hashable, Floats],
    rng: np.random.Generator,
) -> RiskEstimates:
    """Return the risks of ``totals``, with what their standard errors need."""
    values = {
        name: task.risk(each, np.full(len(each), 1 / len(each)))
        if task.risk
        else float(each.mean())
        for name, each in totals.items()
    }
    shape = predictive.posterior.shape if predictive.is_sampled else (1, -1)
    by_chain = {name: each.reshape(shape) for name, each in totals.items()}
    has_envelope = isinstance(task.loss, losses.Threshold | PiecewiseLinear)
    envelope = cache(partial(_compute_envelope, predictive, task, rng)) if has_envelope else None
    return RiskEstimates(values, by_chain, task.risk, predictive.is_sampled, envelope)


def _compute_envelope(
    predictive: Predictive, task: BoundDecision, rng: np.random.Generator
) -> Floats:
    """Return the largest loss of an alarm, or a hinge loss's largest slope times the deviations."""
    if isinstance(loss := task.loss, losses.Threshold):
        return np.full(2, (np.maximum(loss.miss, loss.false_alarm) * task.weights).sum())
    assert isinstance(loss, PiecewiseLinear)
    answers = scenarios.draw_scenarios(predictive, scenarios.SCORING_DRAWS, rng).x
    weights = np.maximum(*loss.hinges[:2]) * task.weights
    return losses.Absolute().compute_totals(np.median(answers, axis=0), answers, weights)


def _check_quadrature_tails(program: Program, action: Floats) -> None:
    """Raise if the outermost quadrature nodes carry much of the risk, so that it is truncated."""
    nodes, probabilities = program.answers.nodes
    probabilities = np.broadcast_to(probabilities, nodes.shape)
    cdf = probabilities.cumsum(axis=0)
    is_outer = (cdf < _TAIL_PROBABILITY) | (cdf - probabilities > 1 - _TAIL_PROBABILITY)
    with np.errstate(all="ignore"):
        values, weights = program.loss(action, nodes) * program.weights, probabilities
        if program.risk is not None:
            weights = program.risk.gradient(values[:, 0], probabilities[:, 0])[1][:, None]
        terms = np.where(probabilities > 0, abs(weights * values), 0)
    if terms[is_outer].sum() > _MAX_TAIL_FRACTION * terms.sum():
        raise ConvergenceError(
            f"Under {program.loss!r} the risk comes from answers with a probability below "
            f"{_TAIL_PROBABILITY:g}, so it may be infinite. Use a loss that grows more slowly, or "
            "a built-in loss, whose expectation has a closed form."
        )
