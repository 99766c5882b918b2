"""Integrals of models: the evidence, and the normalizing constants of mixture components."""

from dataclasses import replace
from functools import partial

import numpy as np

from bayesq.errors import ConvergenceError, ImproperDistributionError
from bayesq.inference.exact.conjugate import CONTRADICTION, compute_exact_log_normalizer
from bayesq.inference.sampling.selection import run_samplers
from bayesq.inference.sampling.stratified_sampler import refine_evidence_estimate
from bayesq.model.latent_gaussian import ComponentGroup, LatentGaussianModel
from bayesq.parallel import WorkerPool, limit_threads
from bayesq.posterior.estimate import Estimate
from bayesq.specification import Problem
from bayesq.symbolic.unknowns import has_flat_prior

_SHAPE = (4, 1000)  # the default of `sample`


def estimate_log_normalizer(
    form: LatentGaussianModel, rng: np.random.Generator, workers: WorkerPool | None = None
) -> Estimate:
    """The log of a model's integral. Unidentified directions count with unit density."""
    if form.is_gaussian:
        return Estimate(compute_exact_log_normalizer(form))
    workers = workers or WorkerPool(-1)
    identified = replace(form, groups=tuple(map(_constrain_group_null_space, form.groups)))
    with limit_threads():
        normalized, error = normalize_components(identified, rng, workers)
        solve = partial(run_samplers, normalized, _SHAPE, rng, workers, needs_evidence=True)
        result = solve()
        if normalized.size == 1 and normalized.groups[0].hard_bounds:
            result = refine_evidence_estimate(result, solve)
    if not result.passed or result.log_normalizer is None:
        tried = "; ".join(result.diagnostics["tried"])
        raise ConvergenceError(f"A normalising constant could not be estimated ({tried}).")
    return Estimate(result.log_normalizer.value, float(np.hypot(result.log_normalizer.se, error)))


def normalize_components(
    form: LatentGaussianModel, rng: np.random.Generator, workers: WorkerPool | None = None
) -> tuple[LatentGaussianModel, float]:
    """The model with its normalizers absorbed into the weights, and their largest error."""
    scopes = dict.fromkeys(s for group in form.groups for own in group.normalizers for s in own)
    if not scopes:
        return form, 0.0
    estimates = {scope: _estimate_scope_normalizer(scope, rng, workers) for scope in scopes}
    groups = []
    for group in form.groups:
        divisors = np.array(
            [sum(estimates[s].value for s in own) for own in group.normalizers], float
        )
        groups.append(
            replace(
                group, log_weights=group.log_weights - divisors, normalizers=((),) * len(divisors)
            )
        )
    return replace(form, groups=tuple(groups)), max(estimate.se for estimate in estimates.values())


def estimate_log_evidence(problem: Problem, known: Estimate | None, seed: int) -> Estimate:
    """``log p(data | prior)``, from the posterior's integral if that is ``known``."""
    if not problem.data_factors:
        return Estimate(0.0)
    rng = np.random.default_rng(seed)
    prior = estimate_log_prior_normalizer(problem, rng)
    posterior = known or estimate_log_normalizer(problem.form, rng)
    return Estimate(posterior.value - prior.value, float(np.hypot(posterior.se, prior.se)))


def estimate_log_prior_normalizer(problem: Problem, rng: np.random.Generator) -> Estimate:
    """The log of what the prior must be divided by, for the evidence."""
    if not problem.prior_is_conditioned:
        return Estimate(0.0)
    try:
        return _estimate_scope_normalizer(problem.prior_form, rng, None)
    except ImproperDistributionError as error:
        raise ValueError(
            "The prior is improper in directions that its bounds or penalties act on, so it "
            "cannot be normalised and there is no evidence. Join a proper concept to it."
        ) from error


def _estimate_scope_normalizer(
    form: LatentGaussianModel, rng: np.random.Generator, workers: WorkerPool | None
) -> Estimate:
    """The log integral of a model that divides a prior, which must be finite and positive."""
    for unknown in form.unknowns:
        if has_flat_prior(unknown):
            raise ValueError(
                f"Unknown {unknown.name!r} has a flat prior, so a prior that holds it together "
                "with bounds or answers cannot be normalised. Give it a proper prior."
            )
    estimate = estimate_log_normalizer(form, rng, workers)
    if estimate.value == -np.inf:
        raise ValueError(CONTRADICTION)
    return estimate


def _constrain_group_null_space(group: ComponentGroup) -> ComponentGroup:
    """The group with its unidentified directions fixed, and the same integral per unit of them."""
    if not group.unidentified_space.size:
        return group
    fixed, correction = group.prior.constrain_null_space(group.unidentified_space)
    prior = replace(fixed, analytic_log_normalizer=lambda: group.prior.log_normalizer - correction)
    return replace(group, prior=prior)
