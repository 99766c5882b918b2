"""The generalization gap of ERM: bootstrap estimates and a uniform convergence bound.

The estimates are the optimism and the leave-one-out bootstrap of Efron (1983), "Estimating the
error rate of a prediction rule", JASA 78. The bound is that for bounded losses in Vapnik (1998),
*Statistical Learning Theory*, chapter 5.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesq.decisions import Decision, actions, losses
from bayesq.decisions.erm.api import create_learner, fit_with_penalty, parse_penalty
from bayesq.decisions.erm.learner import Learner
from bayesq.decisions.erm.position_fitter import PositionFitter
from bayesq.decisions.piecewise_linear import PiecewiseLinear
from bayesq.errors import ConvergenceError, NotApplicableError
from bayesq.inference.map_estimate import find_map
from bayesq.specification import Problem
from bayesq.validation import (
    Floats,
    Seed,
    as_count,
    as_number,
    as_positive,
    create_generator,
    require_type,
)

GAP_COLUMNS = ("empirical_risk", "bootstrap_risk", "out_of_bag_risk", "risk_bound")
_BATCH_ELEMENTS = 2_000_000  # resamples × answers fitted at once: 16 MB for each work array
_RESIDUAL_LOSSES = (losses.Squared, PiecewiseLinear, losses.Linex, losses.Threshold)


@dataclass(frozen=True)
class Gap:
    """ERM's mean loss on its own data, and what to expect on new answers like them.

    Attributes
    ----------
    empirical_risk : float
        The mean loss of the fit on its data, without cost or penalty.
    gap, gap_se : float
        The bootstrap estimate of the expected risk less the empirical risk, and its Monte Carlo
        error. It is too small for a fit that nearly interpolates.
    out_of_bag_risk : float
        The mean loss of each answer under the fits that left it out. Those saw only about 63% of
        the distinct answers, so it errs upwards.
    risk_bound : float
        With probability ``confidence``, the expected loss, capped at ``max_loss``, is at most this.
        It is infinite without ``max_loss``, and NaN where `dimension` is unknown.
    dimension : int or None
        The number of linear parameters that ERM searches. None under a link, for `Steps` and
        `Model`, and for a loss that is not a function of the residual.

    Examples
    --------
    >>> data = bq.value([0, 0, 0]).observed([0.5, 2, 1.5], noise=1)
    >>> guess = bq.Decision(bq.value(0), bq.losses.Squared(), noise=1)
    >>> result = bq.generalization.erm_gap(bq.Problem(bq.Grid(x=[0]), None, data), guess)
    >>> round(result.empirical_risk, 3)
    0.389
    """

    empirical_risk: float
    gap: float
    gap_se: float
    out_of_bag_risk: float
    risk_bound: float
    dimension: int | None

    @property
    def bootstrap_risk(self) -> float:
        """The empirical risk plus the estimated gap."""
        return self.empirical_risk + self.gap


def erm_gap(
    problem: Problem,
    decision: Decision,
    penalty: float | str = 0,
    *,
    resamples: int = 200,
    max_loss: float | None = None,
    confidence: float = 0.95,
    random_seed: Seed = None,
) -> Gap:
    """Estimate and bound how much more `erm` loses on new data than on its own.

    New data are further answers to questions drawn as the data's were. The answers must be
    independent and identically distributed with their questions; no prior is assumed.

    Parameters
    ----------
    problem, decision, penalty
        As in `erm`. A cross-validated penalty and the unknowns are set once, on all the data.
    resamples : int
        The number of bootstrap data sets.
    max_loss : float, optional
        The cap on one answer's loss in the bound. An unbounded loss has no distribution-free bound.
    confidence : float
        The probability with which the bound holds.

    Examples
    --------
    For the mean of ``n`` answers with variance 1, the gap is about ``2 / n``.

    >>> y = np.tile([-1, 1], 10)
    >>> problem = bq.Problem(bq.Grid(x=[0]), None, bq.value([0] * 20).observed(y, noise=1))
    >>> guess = bq.Decision(bq.value(0), bq.losses.Squared(), noise=1)
    >>> round(bq.generalization.erm_gap(problem, guess, random_seed=0).gap, 1)
    0.1
    """
    require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
    require_type(decision, Decision, "decision", "bq.Decision(question, loss, noise=0)")
    fixed_penalty = parse_penalty(penalty)
    resample_count = as_count(resamples, "resamples", minimum=2)
    cap = np.inf if max_loss is None else as_number(as_positive(max_loss, "max_loss"), "max_loss")
    if not 0 < as_number(confidence, "confidence") < 1:
        raise ValueError(f"confidence must lie strictly between 0 and 1, not {confidence}.")
    learner = create_learner(problem, decision, lambda: find_map(problem))
    if len(learner.y) < 2:
        raise NotApplicableError("The bootstrap needs two or more answers.")
    if fixed_penalty is None:
        fixed_penalty = fit_with_penalty(learner, None).penalty
    (own_losses,) = _compute_losses(learner, np.ones((1, len(learner.y))), fixed_penalty)
    gaps, out_of_bag_risk = _run_bootstrap(
        learner, fixed_penalty, resample_count, create_generator(random_seed)
    )
    dimension = _count_parameters(problem, learner)
    return Gap(
        float(own_losses.mean()),
        float(gaps.mean()),
        float(gaps.std(ddof=1) / np.sqrt(resample_count)),
        out_of_bag_risk,
        np.nan if dimension is None else _bound_risk(own_losses, dimension, cap, confidence),
        dimension,
    )


def _compute_losses(learner: Learner, counts: Floats, penalty: float) -> Floats:
    """The loss of every answer under the fit to each row of multiplicities."""
    predictions = learner.predict_examples(counts, np.full(len(counts), penalty))
    if np.isnan(predictions).any():
        raise ConvergenceError(
            f"ERM has no minimum on some resamples at penalty={penalty:g}. Use a positive penalty "
            "and a proper concept such as matern(...)."
        )
    return learner.compute_example_losses(predictions)


def _run_bootstrap(
    learner: Learner, penalty: float, resample_count: int, rng: np.random.Generator
) -> tuple[Floats, float]:
    """The optimism of each resample, and the leave-one-out bootstrap risk."""
    size = len(learner.y)
    batch_size = max(_BATCH_ELEMENTS // size, 1)
    gaps, loss_sums, omission_counts = [], np.zeros(size), np.zeros(size)
    for start in range(0, resample_count, batch_size):
        row_count = min(batch_size, resample_count - start)
        counts = rng.multinomial(size, np.full(size, 1 / size), row_count).astype(float)
        example_losses = _compute_losses(learner, counts, penalty)
        gaps.append(((1 - counts) * example_losses).mean(axis=1))
        loss_sums += example_losses.sum(axis=0, where=counts == 0)
        omission_counts += (counts == 0).sum(axis=0)
    was_omitted = omission_counts > 0
    mean_losses = loss_sums[was_omitted] / omission_counts[was_omitted]
    return np.concatenate(gaps), float(mean_losses.mean()) if was_omitted.any() else np.nan


def _count_parameters(problem: Problem, learner: Learner) -> int | None:
    """The dimension of an affine space that holds every function that ERM can return."""
    space: Any = learner.task.actions
    is_linear = all(
        functional.is_linear and isinstance(loss, _RESIDUAL_LOSSES)
        for functional, loss in learner.examples.groups
    )
    if not is_linear or isinstance(learner.fitter, PositionFitter):
        return None
    model = problem.prior_form
    latent_count = sum(group.prior.basis.shape[1] for group in model.groups) + model.size - 1
    counts = [latent_count, model.groups[0].prior.basis.shape[0]]
    if isinstance(space, actions.LinearFunctionClass) and learner.task.covers_all_nodes:
        counts.append(space.evaluate_columns(problem.domain).shape[1])
    return min(counts)


def _bound_risk(example_losses: Floats, dimension: int, cap: float, confidence: float) -> float:
    """Bound the expected capped loss, uniformly over the function class.

    A loss exceeds a level where the residual leaves an interval. On ``2n`` answers, those events
    are cut out by ``4n`` hyperplanes in the parameters and the interval's two ends, which form at
    most ``(4en / D) ** D`` cells for ``D = dimension + 2``.
    """
    size, parameter_count = len(example_losses), dimension + 2
    if parameter_count >= size:
        return cap
    log_growth = parameter_count * (1 + np.log(4 * size / parameter_count))
    deviation = np.sqrt((log_growth + np.log(4 / (1 - confidence))) / size) + 1 / size
    return float(min(np.minimum(example_losses, cap).mean() + cap * deviation, cap))
