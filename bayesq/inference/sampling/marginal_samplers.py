"""The fast samplers: independence Metropolis on ``theta``, with the latent vector integrated out.

Where the model is not Gaussian given ``theta``, the integral is a mean of importance weights. Their
proposal in ``z`` is a Student-t, whose tails dominate the Gaussian term's, so a bounded likelihood
has bounded weights whatever the sites are.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bayesq.inference.sampling.context import ModelStructure, SamplingContext
from bayesq.inference.sampling.importance import MIN_EFFICIENCY, adapt_proposal, refit_proposal
from bayesq.inference.sampling.independence_metropolis import (
    IndependenceState,
    WeightedDraws,
    choose_thinning,
    run_independence_chain,
)
from bayesq.inference.sampling.proposal import compute_student_log_density
from bayesq.inference.sampling.sampler import AdaptationFailure, Attempt
from bayesq.inference.sampling.whitening import WhiteningTransform
from bayesq.model.affine_map import dot_columns
from bayesq.model.gaussian import LOG_TWO_PI
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.posterior.importance_weights import compute_relative_ess, draw_row_indices
from bayesq.validation import Floats

# The smallest probability of the constraints at which rejection beats reflective HMC, which is
# much slower with hyperparameters or a likelihood.
_MIN_FEASIBLE_PROBABILITY = {False: 0.7, True: 0.05}
# The largest relative variance of one weight. Above the first, HMC needs fewer evaluations for
# each effective draw; under constraints, where it cannot run, the second is that of rejection.
_MAX_WEIGHT_VARIANCE = {False: 3.0, True: 24.0}
_TAIL_VARIANCE_RATIO = 4.0  # the variance allowed at 3.5 sds of theta, over that at the mode
_NEGLIGIBLE_LOG_MARGINAL = 7.0  # below the mode: a Gaussian has 2e-4 of its mass there
_PILOT_ENTRIES = 40_000  # samples × matrix entries at each theta of a pilot run


@dataclass(frozen=True, eq=False)
class WhitenedEstimator:
    """The mean of ``sample_count`` importance weights, and one of their states by its weight."""

    transform: WhiteningTransform
    sample_count: int = 1

    @property
    def form(self) -> LatentGaussianModel:
        return self.transform.form

    def split_batches(self, count: int) -> list[slice]:
        return self.transform.split_batches(count)

    def estimate_weights(self, thetas: Floats, rng: np.random.Generator) -> WeightedDraws:
        transform, count = self.transform, len(thetas)
        frame = transform.build_frame(np.ascontiguousarray(thetas.T))
        sums = np.full((len(transform.component_indices), count), -np.inf)
        for index in range(self.sample_count):
            z, log_ratios = _draw_whitened(transform, count, rng)
            logs = frame.compute_weights(z).feasible_logs + log_ratios
            rows, sums = draw_row_indices(logs, rng), np.logaddexp(sums, logs)
            totals = np.logaddexp.reduce(sums)
            if not index:
                kept_z, kept_rows = z, rows
                continue
            is_taken = totals - np.logaddexp.reduce(logs) < rng.standard_exponential(count)
            kept_z, kept_rows = np.where(is_taken, z, kept_z), np.where(is_taken, rows, kept_rows)
        component_weights = np.zeros((self.form.size, count))
        np.add.at(component_weights, transform.component_indices, np.exp(sums - totals))
        return WeightedDraws(
            totals - np.log(self.sample_count),
            frame.compute_states(kept_z, kept_rows).T,
            transform.component_indices[kept_rows],
            component_weights.T,
            np.vstack([thetas.T, kept_z[: transform.position_width]]).T,
        )


class CollapsedMetropolis:
    """For a model that is Gaussian given ``theta``, whose weights are exact."""

    name, max_attempts = "collapsed-mh", 3
    sample_chain = staticmethod(run_independence_chain)

    def is_applicable(self, structure: ModelStructure) -> bool:
        is_collapsible = structure.has_hyperparameters and structure.is_conditionally_gaussian
        return is_collapsible and structure.has_complete_modes

    def adapt_state(
        self,
        context: SamplingContext,
        previous: Attempt[IndependenceState] | None,
        rng: np.random.Generator,
    ) -> IndependenceState | AdaptationFailure:
        return _adapt_state(context, previous, WhitenedEstimator(context.transform), 0.0, rng)


class PseudoMarginalMetropolis:
    """For other likelihoods and mild constraints, if a pilot run finds the weights even enough."""

    name, max_attempts = "pseudo-marginal-mh", 2
    sample_chain = staticmethod(run_independence_chain)

    def is_applicable(self, structure: ModelStructure) -> bool:
        is_reflection_slow = structure.has_hyperparameters or structure.has_likelihood
        min_probability = _MIN_FEASIBLE_PROBABILITY[is_reflection_slow]
        return (
            not structure.is_conditionally_gaussian
            and structure.has_complete_modes
            and structure.feasible_log_probability >= np.log(min_probability)
        )

    def adapt_state(
        self,
        context: SamplingContext,
        previous: Attempt[IndependenceState] | None,
        rng: np.random.Generator,
    ) -> IndependenceState | AdaptationFailure:
        structure = context.structure
        variance, tail_variance = _estimate_weight_variances(context, rng)
        limit = _MAX_WEIGHT_VARIANCE[structure.has_constraints and not structure.is_small]
        if not (
            variance <= limit
            and tail_variance <= max(limit, _TAIL_VARIANCE_RATIO * _MAX_WEIGHT_VARIANCE[False])
        ):
            worst = max(variance, tail_variance)
            return AdaptationFailure(
                f"the importance weights have a relative variance of {worst:.3g}"
            )
        # A variance of 0.25 keeps the acceptance rate near 0.75. Small models can afford less.
        count = max(variance, tail_variance / _TAIL_VARIANCE_RATIO) * (
            10 if structure.is_small else 4
        )
        count = int(np.ceil(max(count, 1))) * (3 if previous else 1)
        estimator = WhitenedEstimator(context.transform, count)
        return _adapt_state(context, previous, estimator, variance / count, rng)


def _adapt_state(
    context: SamplingContext,
    previous: Attempt[IndependenceState] | None,
    estimator: WhitenedEstimator,
    variance: float,
    rng: np.random.Generator,
) -> IndependenceState | AdaptationFailure:
    """The proposal and thinning for an estimator with that relative ``variance``."""
    if previous is None:
        compute_log_marginals = build_marginal_surrogate(context, estimator.sample_count, rng)
        proposal, efficiency = adapt_proposal(compute_log_marginals, context.initial_proposal, rng)
    else:
        proposal, efficiency = refit_proposal(previous.state.proposal, previous.result, rng)
    if efficiency < MIN_EFFICIENCY:
        return AdaptationFailure(
            f"the proposal has a relative effective sample size of {efficiency:.2g}"
        )
    thinning = max(
        choose_thinning(efficiency / (1 + variance)), 2 * previous.state.thinning if previous else 1
    )
    return IndependenceState(
        density=context.transform,
        position_count=context.position_count,
        diagnostics={"thinning": thinning, "copies": estimator.sample_count},
        log_normalizer_se=proposal.log_normalizer_se,
        estimator=estimator,
        proposal=proposal,
        thinning=thinning,
    )


def build_marginal_surrogate(
    context: SamplingContext, min_sample_count: int, rng: np.random.Generator
) -> partial[Floats]:
    """A smooth estimate of ``log p(y, theta)`` at rows of theta, from common random numbers."""
    transform = context.transform
    pair_count = max(
        min(_PILOT_ENTRIES // context.entry_count // 8, 16), (min_sample_count + 1) // 2
    )
    z = rng.standard_normal((transform.position_width, pair_count))
    return partial(_average_weights, transform, np.hstack([z, -z]) if len(z) else z[:, :1])


def _average_weights(transform: WhiteningTransform, z: Floats, thetas: Floats) -> Floats:
    """The log mean weight over the columns of ``z``, at each row of ``thetas``."""
    return np.logaddexp.reduce(_evaluate_weights(transform, z, thetas)) - np.log(z.shape[1])


def _evaluate_weights(transform: WhiteningTransform, z: Floats, thetas: Floats) -> Floats:
    """The log weights, with a row for each column of ``z`` and a column for each row of theta."""
    result = np.empty((z.shape[1], len(thetas)))
    for batch in transform.split_batches(len(thetas)):
        count = batch.stop - batch.start
        # Few thetas are repeated to fill a batch; the count of repeats divides that of z.
        repeats = max(k for k in range(1, transform.batch_size // count + 1) if z.shape[1] % k == 0)
        frame = transform.build_frame(np.tile(thetas[batch].T, repeats))
        for start in range(0, z.shape[1], repeats):
            columns = np.repeat(z[:, start : start + repeats], count, axis=1)
            logs = np.logaddexp.reduce(frame.compute_weights(columns).feasible_logs)
            result[start : start + repeats, batch] = logs.reshape(repeats, count)
    return result


def _estimate_weight_variances(
    context: SamplingContext, rng: np.random.Generator
) -> tuple[float, float]:
    """The relative variance of one weight at the mode of ``theta``, and its maximum in the tails.

    Sites fit worst in the tails. With too few samples there, a chain would mostly underestimate
    the marginal, and could pass its checks without visiting them.
    """
    transform = context.transform
    variances: list[float] = []
    thetas = context.initial_proposal.build_axial_points(3.5)
    for points, min_count in ((thetas[:1], 192), (thetas[1:], 48)):
        count = int(
            np.clip(
                10 * _PILOT_ENTRIES // context.entry_count // 48, min_count // 48, min_count // 8
            )
        )
        z, log_ratios = _draw_whitened(transform, 48 * count if len(points) else 1, rng)
        logs = _evaluate_weights(transform, z, points) + log_ratios[:, None]
        log_marginals = np.logaddexp.reduce(logs) - np.log(len(logs))
        if not variances:
            threshold = log_marginals[0] - _NEGLIGIBLE_LOG_MARGINAL
        relevant = logs.T[log_marginals >= threshold]
        variances.append(
            max((1 / max(compute_relative_ess(row), 1e-9) - 1 for row in relevant), default=0.0)
        )
        if variances[0] > max(_MAX_WEIGHT_VARIANCE.values()):
            break
    return variances[0], variances[-1]


def _draw_whitened(
    transform: WhiteningTransform, count: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Columns of ``z``, and the log ratios of the standard normal density to their proposal's."""
    width = transform.width
    z = rng.standard_normal((width, count))
    if not transform.position_width:
        return z, np.zeros(count)
    degrees = 4.0 + 8 * width  # the radius then adds under 1% to the weights' variance
    z *= np.sqrt(degrees / rng.chisquare(degrees, count))
    squares = dot_columns(z, z)
    return z, -(squares + width * LOG_TWO_PI) / 2 - compute_student_log_density(
        squares, width, degrees
    )
