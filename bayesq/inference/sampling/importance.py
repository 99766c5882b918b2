"""Adaptive importance sampling of the hyperparameters, which fits every sampler's proposal.

All rounds are pooled with the weights of their mixture (Cornuet et al. 2012, adaptive multiple
importance sampling).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesq.inference.sampling.proposal import Proposal
from bayesq.inference.sampling.result import SamplerResult
from bayesq.posterior.importance_weights import compute_relative_ess
from bayesq.validation import Floats

MIN_EFFICIENCY = 0.05  # an independence chain then needs 14 steps for each draw
_MAX_ROUNDS = 8
_POINTS_PER_AXIS = 64  # of one round; 4 for each term of a sextic in 2 dimensions, with a margin
_GOOD_EFFICIENCY = 0.5  # the tilt does the rest
_MIN_GAIN = 1.2  # in efficiency, for another round to repay its cost


class AdaptedProposal(NamedTuple):
    """A proposal, and the predicted relative effective sample size of its importance weights."""

    proposal: Proposal
    efficiency: float = 1.0


def adapt_proposal(
    compute_log_marginals: Callable[[Floats], Floats], proposal: Proposal, rng: np.random.Generator
) -> AdaptedProposal:
    """Fit ``proposal`` to a density, which ``compute_log_marginals`` estimates at rows of theta."""
    if not (size := proposal.mixture.size):
        return AdaptedProposal(proposal)
    points, log_targets, used, last_efficiency = np.zeros((0, size)), np.zeros(0), [], 0.0
    for _ in range(_MAX_ROUNDS):
        fresh = proposal.draw_points(_POINTS_PER_AXIS * (size + 1), rng)
        values = compute_log_marginals(fresh)
        points, log_targets = np.vstack([points, fresh]), np.append(log_targets, values)
        if log_targets.max() == -np.inf:
            return AdaptedProposal(proposal, 0.0)
        efficiency = compute_relative_ess(values - proposal.compute_log_density(fresh))
        used.append(proposal)
        log_proposals = np.logaddexp.reduce([each.compute_log_density(points) for each in used])
        log_weights = log_targets - log_proposals + np.log(len(used))
        proposal = proposal.refit_mixture(points, log_weights)
        if (
            efficiency > _GOOD_EFFICIENCY
            or MIN_EFFICIENCY < efficiency < _MIN_GAIN * last_efficiency
        ):
            break
        last_efficiency = efficiency
    return _tilt_proposal(proposal, points, log_targets, log_weights, rng)


def refit_proposal(
    proposal: Proposal, result: SamplerResult, rng: np.random.Generator
) -> AdaptedProposal:
    """Fit ``proposal`` to the weights of its chains, with a new component at the largest."""
    log_weights = result.log_weights.ravel()
    if not proposal.mixture.size or log_weights.max() == -np.inf:
        return AdaptedProposal(proposal, float(log_weights.max() > -np.inf))
    points = np.concatenate(result.proposed_thetas)
    log_targets = log_weights + proposal.compute_log_density(points)
    extended = replace(
        proposal, mixture=proposal.mixture.add_component(points[log_weights.argmax()])
    )
    return _tilt_proposal(
        extended.refit_mixture(points, log_weights), points, log_targets, log_weights, rng
    )


def _tilt_proposal(
    proposal: Proposal,
    points: Floats,
    log_targets: Floats,
    log_weights: Floats,
    rng: np.random.Generator,
) -> AdaptedProposal:
    """The tilted proposal, with its efficiency ``1 / E[target / proposal]`` under the target."""
    proposal = proposal.fit_tilt(points, log_targets, log_weights, rng)
    log_total = np.logaddexp.reduce(log_weights)
    log_ratios = (
        log_targets - (log_total - np.log(len(points))) - proposal.compute_log_density(points)
    )
    return AdaptedProposal(proposal, 1 / max(np.exp(log_weights - log_total + log_ratios).sum(), 1))
