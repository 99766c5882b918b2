"""The conjugate posterior of a finite Gaussian mixture under linear Gaussian observations."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import logsumexp

from bayesq.errors import InfeasibleConstraintsError
from bayesq.inference.exact.loo import compute_exact_loo
from bayesq.lazy_imports import arviz_stats
from bayesq.linalg import Factorization
from bayesq.model.latent_gaussian import ComponentGroup, LatentGaussianModel
from bayesq.posterior.belief import Belief
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.gaussian_mixture import GaussianGroup, GaussianMixturePosterior
from bayesq.specification import Problem
from bayesq.specification.checks import check_identified
from bayesq.validation import Floats


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExactBelief(Belief[GaussianMixturePosterior]):
    """A belief whose posterior is conjugate."""

    def loo(self) -> arviz_stats.utils.ELPDData:
        """ArviZ's leave-one-out result, in closed form unless the data contain an OR."""
        problem, posterior = self.problem, self.whole_posterior
        is_separable = 0 < len(problem.answers) == len(problem.data_factors)
        if is_separable and isinstance(posterior, GaussianMixturePosterior):
            return compute_exact_loo(posterior, problem)
        return super().loo()


def compute_exact_posterior(
    problem: Problem, shape: tuple[int, int] = (4, 1000), seed: int = 0
) -> ExactBelief:
    """The posterior of a Gaussian model. ``shape`` and ``seed`` apply to later draws."""
    model = problem.form
    check_identified(model)
    factorizations = [group.gaussian.rows.factorize_precision() for group in model.groups]
    first_group = model.groups[0]
    # A normalizer common to all components cancels, so it is computed only for the evidence.
    cancels = len(model.groups) == 1 and not (
        model.size > 1 and (first_group.prior.rows.targets.any() or any(first_group.normalizers))
    )
    log_normalizers = (
        [first_group.log_weights + factorizations[0].log_normalizer]
        if cancels
        else _compute_log_normalizers(model, factorizations)
    )
    if (total := logsumexp(np.concatenate(log_normalizers))) == -np.inf:
        raise InfeasibleConstraintsError(CONTRADICTION)
    groups = []
    for group, factorization, logs in zip(
        model.groups, factorizations, log_normalizers, strict=True
    ):
        basis = group.gaussian.basis
        means = basis.dot(factorization.mean) + group.gaussian.offset
        groups.append(GaussianGroup(means, basis, factorization, group.component_indices, logs))
    return ExactBelief(
        problem=problem,
        method="exact",
        posterior=GaussianMixturePosterior.from_groups(
            groups, model.layout, model.size, shape=shape, seed=seed
        ),
        estimate_evidence=partial(_compute_log_evidence, problem, float(total), cancels),
        diagnostics={"factor": factorizations[0].form, "factorisations": len(factorizations)},
    )


CONTRADICTION = (
    "The exact answers (noise=0) contradict each other, or concepts that allow only some "
    "functions (such as basis), or lie closer together than the nodes. Correct them, give them "
    "some noise, or refine the grid."
)


def compute_exact_log_normalizer(model: LatentGaussianModel) -> float:
    """The log integral of a Gaussian model, with unit density on its null space."""
    anchored = [
        group.gaussian.constrain_null_space(group.gaussian.null_space) for group in model.groups
    ]
    log_normalizers = _compute_log_normalizers(
        model, [gaussian.rows.factorize_precision() for gaussian, _ in anchored]
    )
    corrected = [
        each + correction for each, (_, correction) in zip(log_normalizers, anchored, strict=True)
    ]
    return float(logsumexp(np.concatenate(corrected)))


def _compute_log_normalizers(
    model: LatentGaussianModel, factorizations: list[Factorization]
) -> list[Floats]:
    """For each group, the log normalizing constant of each component."""
    scopes = {scope for group in model.groups for forms in group.normalizers for scope in forms}
    submodel_log_normalizers = {scope: compute_exact_log_normalizer(scope) for scope in scopes}
    log_normalizers = []
    for group, factorization in zip(model.groups, factorizations, strict=True):
        divisors = np.array(
            [sum(submodel_log_normalizers[scope] for scope in forms) for forms in group.normalizers]
        )
        if np.isneginf(divisors + group.prior.log_normalizer).any():
            raise InfeasibleConstraintsError(CONTRADICTION)
        log_normalizers.append(group.log_scale + factorization.log_normalizer - divisors)
    # A component that implies a noise-free observation assigns it infinite density.
    implied_counts = [
        _count_implied_constraints(group, factorization) if log_mass.max() > -np.inf else -1
        for group, factorization, log_mass in zip(
            model.groups, factorizations, log_normalizers, strict=True
        )
    ]
    return [
        np.where(n == max(implied_counts), m, -np.inf)
        for n, m in zip(implied_counts, log_normalizers, strict=True)
    ]


def _count_implied_constraints(group: ComponentGroup, factorization: Factorization) -> int:
    """The number of noise-free observations implied by the prior or by other observations."""
    prior = group.prior
    if not (factorization.redundant_count and prior.rows.exact.any()):
        return factorization.redundant_count
    return (
        factorization.redundant_count
        - prior.constrain_null_space(prior.null_space)[0].rows.factorize_precision().redundant_count
    )


def _compute_log_evidence(
    problem: Problem, log_mass: float, lacks_shared_normalizer: bool
) -> Estimate:
    """The posterior's log mass, divided by the normalizers that it lacks."""
    if lacks_shared_normalizer:
        group = problem.form.groups[0]
        scopes = group.normalizers[0]
        log_mass += np.ravel(group.log_constant)[0] - sum(map(compute_exact_log_normalizer, scopes))
    prior = (
        compute_exact_log_normalizer(problem.prior_form) if problem.prior_is_conditioned else 0.0
    )
    return Estimate(log_mass - prior)
