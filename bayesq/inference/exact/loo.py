"""Leave-one-out predictive densities of Gaussian data, from the factorization of the full model.

Sundararajan and Keerthi (2001), "Predictive approaches for choosing hyperparameters in Gaussian
processes".
"""

import numpy as np
import xarray as xr
from scipy.special import logsumexp

from bayesq.errors import NotApplicableError, SizeLimitError
from bayesq.lazy_imports import arviz_stats, stats
from bayesq.model.factors import Observations
from bayesq.model.functional import Functional
from bayesq.model.latent_gaussian import ComponentGroup
from bayesq.posterior.gaussian_mixture import GaussianMixturePosterior
from bayesq.posterior.inference_data import build_observation_coords
from bayesq.posterior.observations import list_noisy_observations
from bayesq.specification import Problem
from bayesq.validation import Floats, Indices

MAX_REFITS = 2_000  # each nearly noise-free observation needs its own factorization
_MIN_LEVERAGE_COMPLEMENT = 1e-6  # below it, cancellation leaves the closed form under ten digits
_GOOD_PARETO_K = 0.7  # ArviZ's threshold, which its result type requires


def compute_exact_loo(
    posterior: GaussianMixturePosterior, problem: Problem
) -> arviz_stats.utils.ELPDDataLOO:
    """``p(yᵢ | the others) = 1 / Σₖ weightₖ / pₖ(yᵢ | the others)``.

    Noise-free observations beside noisy ones are conditioned on and not scored, as in `idata`.
    """
    scored = list_noisy_observations(problem) or problem.answers
    y = np.concatenate([each.y for each in scored])
    noise = np.concatenate([each.tempered.noise for each in scored])
    fit = posterior.compute_marginals(Functional.concatenate_all([s.functional for s in scored]))
    log_weights = np.concatenate([group.log_weights for group in posterior.groups])[:, None]

    with np.errstate(divide="ignore", invalid="ignore"):
        complement = np.broadcast_to(1 - (fit.scale / noise) ** 2, fit.loc.shape)  # 1 - leverage
        held_out = stats.norm.logpdf((y - fit.loc) / complement, scale=noise / np.sqrt(complement))
        fitted = stats.norm.logpdf(y, fit.loc, np.hypot(fit.scale, noise))
    if (needs_refit := ~(complement > _MIN_LEVERAGE_COMPLEMENT).all(axis=0)).any():
        is_exact = np.concatenate([each.is_exact for each in problem.answers])
        indices = np.flatnonzero(is_exact.all() | ~is_exact)[needs_refit]
        held_out[:, needs_refit] = _refit_log_densities(posterior, problem, indices)
    elpd = -logsumexp(log_weights - held_out, axis=0)
    penalty = (logsumexp(log_weights + fitted, axis=0) - elpd).sum() if noise.all() else np.nan
    return arviz_stats.utils.ELPDDataLOO(
        elpd=float(elpd.sum()),
        se=float(np.sqrt(len(y) * elpd.var())),
        p=float(penalty),
        n_samples=posterior.draw_count,
        n_data_points=len(y),
        scale="log",
        warning=False,
        good_k=_GOOD_PARETO_K,
        elpd_i=xr.DataArray(elpd, build_observation_coords(scored, len(y)), "answer"),
    )


def _refit_log_densities(
    posterior: GaussianMixturePosterior, problem: Problem, indices: Indices
) -> Floats:
    """For each Gaussian, the held-out log densities of the data's entries at ``indices``."""
    if len(indices) > MAX_REFITS:
        raise SizeLimitError(
            f"{len(indices):,} answers are exact or nearly so, and leave-one-out refits at most "
            f"{MAX_REFITS:,}. Give them a realistic noise."
        )
    groups = {index: group for group in problem.form.groups for index in group.component_indices}
    blocks = []
    for gaussians in posterior.groups:
        group = groups[gaussians.component_indices[0]]
        columns = np.searchsorted(group.component_indices, gaussians.component_indices)
        rows = _find_observation_rows(group, problem.answers)[indices]
        blocks.append(np.column_stack([_refit_without(group, row)[columns] for row in rows]))
    return np.concatenate(blocks)


def _find_observation_rows(group: ComponentGroup, data: list[Observations]) -> Indices:
    """The indices of the data among the group's observation rows, which include the prior's."""
    starts, end = {}, 0
    for each in group.gaussian_answers:
        starts[each] = end
        end += len(each.y)
    # A statement in both prior and data has two equal blocks, which are interchangeable.
    return np.concatenate([starts[each] + np.arange(len(each.y)) for each in data])


def _refit_without(group: ComponentGroup, observation_row: int) -> Floats:
    """The log density of one observation given all other rows, for each component."""
    rows, prior = group.gaussian.rows, group.prior
    if prior.null_space.size:
        functional = Functional.concatenate_all([a.functional for a in group.gaussian_answers])
        others = np.delete(np.arange(functional.size), observation_row)
        matrix = functional.build_matrix(prior.layout).take_rows(others).csr
        if prior.null_space.restrict_by_rows(matrix @ prior.null_state_map).size:
            raise NotApplicableError(
                "One answer alone identifies a flat direction, so the others cannot predict it "
                "and leave-one-out is undefined. Use a proper concept, or more data."
            )
    row = len(prior.rows) + observation_row
    held_out = rows.select_rows(np.array([row]))
    factorization = rows.select_rows(np.delete(np.arange(len(rows)), row)).factorize_precision()
    variance = factorization.compute_variances(held_out.matrix.csr)[0]
    variance += 0 if held_out.exact[0] else 1 / held_out.weights[0]
    if variance == 0:
        raise NotApplicableError(
            "An exact answer is implied by the others, so leave-one-out is undefined."
        )
    mean = held_out.matrix.dot(factorization.mean)[0]
    return stats.norm.logpdf(held_out.targets[0], mean, np.sqrt(variance))
