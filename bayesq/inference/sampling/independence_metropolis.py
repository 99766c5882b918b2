"""Independence Metropolis (Tierney 1994) on the hyperparameters, for any unbiased weight estimator.

The estimator integrates out the latent vector, exactly or by Monte Carlo, and returns one state
with each estimate. The chain has the exact posterior however noisy the estimates are (Andrieu and
Roberts 2009, the pseudo-marginal approach), and their mean is the evidence.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from bayesq.inference.sampling.proposal import Proposal
from bayesq.inference.sampling.result import SamplerResult, select_spaced_indices
from bayesq.inference.sampling.sampler import SamplerState
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.parallel import report_progress
from bayesq.validation import Floats, Indices

_WARM_UP_DRAWS = 16  # at one effective draw in three, the start is forgotten to 1e-5


class WeightedDraws(NamedTuple):
    """A row for each ``theta``: the log estimate of its marginal, and a draw given it.

    ``component_weights`` are the components' probabilities given the estimator's random numbers.
    """

    log_marginals: Floats
    states: Floats
    components: Indices
    component_weights: Floats
    positions: Floats


class WeightEstimator(Protocol):
    """An unbiased estimator of ``p(y, theta)``."""

    @property
    def form(self) -> LatentGaussianModel:
        """The model."""

    def split_batches(self, count: int) -> list[slice]:
        """``range(count)`` in slices to estimate at once."""

    def estimate_weights(self, thetas: Floats, rng: np.random.Generator) -> WeightedDraws:
        """Independent estimates at the rows of ``thetas``."""


@dataclass(frozen=True, eq=False, kw_only=True)
class IndependenceState(SamplerState):
    """``thinning`` is the number of steps for each draw; below one, draws are repeated."""

    estimator: WeightEstimator
    proposal: Proposal
    thinning: float
    has_importance_weights: bool = True
    monitored_entry_count: int = 3  # all entries repeat at the same steps


def choose_thinning(efficiency: float) -> int:
    """Steps for each draw, so that a third of the draws are effective.

    The autocorrelation time is about ``2 / efficiency - 1`` (Liu 1996).
    """
    return int(np.ceil((2 / efficiency - 1) / 3))


def run_independence_chain(
    state: IndependenceState, draw_count: int, rng: np.random.Generator
) -> SamplerResult:
    """One chain, with the log importance weights of all its proposals."""
    steps = ((_WARM_UP_DRAWS + np.arange(1, draw_count + 1)) * state.thinning - 1).astype(int)
    thetas = state.proposal.draw_points(steps[-1] + 1, rng)
    log_weights = -state.proposal.compute_log_density(thetas)
    thresholds = -rng.standard_exponential(len(thetas))
    chain = SamplerResult.allocate_chain(state.estimator.form, draw_count, accepted=bool, lp=float)
    is_checked = np.zeros(draw_count, bool)
    is_checked[select_spaced_indices(draw_count, state.position_count)] = True
    positions: list[Floats] = []

    def record_draws(indices: Indices, source: WeightedDraws, start: int, rows: Indices) -> None:
        """Copy ``rows`` of ``source``, the estimates from step ``start``, to draws ``indices``."""
        chain.thetas[0, indices], chain.states[0, indices] = (
            thetas[start + rows],
            source.states[rows],
        )
        chain.components[0, indices] = source.components[rows]
        chain.component_weights[0] += source.component_weights[rows].sum(axis=0) / draw_count
        chain.stats["lp"][0, indices] = source.log_marginals[rows]
        chain.stats["accepted"][0, indices] = start + rows == steps[indices]
        positions.append(source.positions[rows[is_checked[indices]]])

    current: tuple[WeightedDraws, int, int] | None = None  # the estimates, their start and the row
    log_weight = -np.inf
    for batch in state.estimator.split_batches(len(thetas)):
        estimates = state.estimator.estimate_weights(thetas[batch], rng)
        log_weights[batch] += estimates.log_marginals
        rows, log_weight = _run_acceptance_steps(log_weights[batch], thresholds[batch], log_weight)
        indices = np.arange(*steps.searchsorted([batch.start, batch.stop]))
        kept = rows[steps[indices] - batch.start]
        if current is not None and (count := int((kept < 0).sum())):
            record_draws(indices[:count], *current[:2], np.full(count, current[2]))
        record_draws(indices[kept >= 0], estimates, batch.start, kept[kept >= 0])
        current = current if rows[-1] < 0 else (estimates, batch.start, rows[-1])
        report_progress(len(rows) / len(thetas))
    checked = np.concatenate(positions)
    checked = np.pad(checked, ((state.position_count - len(checked), 0), (0, 0)))
    return replace(
        chain, positions=checked[None], log_weights=log_weights[None], proposed_thetas=thetas[None]
    )


def _run_acceptance_steps(
    log_weights: Floats, thresholds: Floats, current: float
) -> tuple[Indices, float]:
    """The index of the last accepted proposal after each step, or -1, and its final log weight."""
    indices, index = [], -1
    for step, (new, threshold) in enumerate(
        zip(log_weights.tolist(), thresholds.tolist(), strict=True)
    ):
        if new > current + threshold:
            index, current = step, new
        indices.append(index)
    return np.array(indices), current
