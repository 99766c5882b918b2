"""Stratified sampling: components with hard constraints are sampled alone, and mixed by evidence.

Sampled together, a component whose constraints seldom hold would never be visited, whatever its
posterior probability.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bayesq.errors import InfeasibleConstraintsError
from bayesq.inference.exact.conjugate import compute_exact_log_normalizer
from bayesq.inference.sampling.constrained.linear_constraints import INFEASIBLE_MESSAGE
from bayesq.inference.sampling.result import SamplerResult
from bayesq.model.latent_gaussian import ComponentGroup, LatentGaussianModel
from bayesq.posterior.estimate import Estimate
from bayesq.symbolic.graphs import Tensor, broadcast_array
from bayesq.validation import Floats, Indices

_NEGLIGIBLE_LOG_MASS = 30.0  # below the total: a probability of 1e-13
_LIGHT_LOG_MASS = 6.0  # below the total: the error of a probability of 0.002 does not matter
_MAX_EVIDENCE_SE = 0.04  # it moves a probability by at most 0.015
_MAX_EVIDENCE_RUNS = 8  # they divide the standard error by 2.8


@dataclass(frozen=True, eq=False)
class Stratum(LatentGaussianModel):
    """The components at ``indices`` of a model, with all of that model's hyperparameters."""

    indices: Indices
    all_unknowns: list[Tensor]

    @property
    def unknowns(self) -> list[Tensor]:
        return self.all_unknowns


class _StratumSummary(NamedTuple):
    """What is kept of a stratum's result once its draws are merged."""

    indices: Indices
    method: str
    component_weights: Floats
    log_normalizer: Estimate
    diagnostics: dict[str, Any]


def needs_stratification(form: LatentGaussianModel) -> bool:
    """Whether there are several components, and hard constraints."""
    return form.size > 1 and any(group.hard_bounds for group in form.groups)


def sample_strata(
    form: LatentGaussianModel,
    solve: Callable[[LatentGaussianModel], SamplerResult],
    shape: tuple[int, int],
    rng: np.random.Generator,
) -> SamplerResult:
    """The mixture of the results of ``solve``, which must have evidences. One is held at a time."""
    chain = SamplerResult.allocate_chain(form, shape[1], accepted=bool)
    merged = SamplerResult.from_chains("stratified", [chain] * shape[0])
    log_total, summaries = -np.inf, []
    strata = [(_bound_log_evidence(stratum), stratum) for stratum in _generate_strata(form)]
    for bound, stratum in sorted(strata, key=lambda pair: -pair[0]):
        if bound == -np.inf or bound < log_total - _NEGLIGIBLE_LOG_MASS:
            break
        try:
            result = _draw_exactly(stratum, shape, rng) if stratum.is_gaussian else solve(stratum)
        except InfeasibleConstraintsError:
            continue
        if result.log_normalizer and result.log_normalizer.value > log_total - _LIGHT_LOG_MASS:
            result = refine_evidence_estimate(result, partial(solve, stratum))
        evidence = result.log_normalizer or Estimate(-np.inf)
        log_total = np.logaddexp(log_total, evidence.value)
        # Reservoir sampling: each draw comes from the new stratum with its probability so far.
        mask = rng.random(shape) < np.exp(evidence.value - log_total)
        merged.thetas[mask], merged.states[mask] = result.thetas[mask], result.states[mask]
        merged.components[mask] = stratum.indices[result.components[mask]]
        merged.stats["accepted"][mask] = result.stats.get("accepted", mask)[mask]
        summaries.append(
            _StratumSummary(
                stratum.indices,
                result.method,
                result.component_weights,
                evidence,
                result.diagnostics,
            )
        )
    if not summaries:
        raise InfeasibleConstraintsError(INFEASIBLE_MESSAGE)
    return _combine_summaries(form, merged, summaries)


def refine_evidence_estimate(
    result: SamplerResult, repeat: Callable[[], SamplerResult]
) -> SamplerResult:
    """With an imprecise evidence averaged over further results of ``repeat``."""
    if not result.passed or (pooled := result.log_normalizer) is None:
        return result
    estimates = [pooled]
    for _ in range(_MAX_EVIDENCE_RUNS - 1):
        if pooled.se <= _MAX_EVIDENCE_SE:
            break
        if (other := repeat()).passed and other.log_normalizer is not None:
            estimates.append(other.log_normalizer)
        values, errors = np.array(estimates).T
        value = special.logsumexp(values, b=1 / len(values))
        pooled = Estimate(float(value), float(np.linalg.norm(errors) / len(errors)))
    return replace(result, log_normalizer=pooled)


def _combine_summaries(
    form: LatentGaussianModel, merged: SamplerResult, summaries: list[_StratumSummary]
) -> SamplerResult:
    """``merged`` with the components' weights, the evidence, and the worst of each diagnostic."""
    values, errors = np.array([summary.log_normalizer for summary in summaries]).T
    weights, checks = special.softmax(values), [summary.diagnostics for summary in summaries]
    diagnostics: dict[str, Any] = {"samplers": {}, "failures": [], "tried": []}
    for summary, weight in zip(summaries, weights, strict=True):
        merged.component_weights[:, summary.indices] = weight * summary.component_weights
        labels = [form.labels[index] for index in summary.indices]
        diagnostics["samplers"] |= dict.fromkeys(labels, summary.method)
        for key in ("failures", "tried"):
            prefix = f"in alternative {', '.join(map(repr, labels[:3]))}"
            diagnostics[key] += [f"{prefix} {each}" for each in summary.diagnostics.get(key, [])]
    # To first order, each weight moves with its own log evidence and against all the others.
    shifts = np.where(weights > 0, weights * errors, 0.0)
    variances = (1 - 2 * weights) * shifts**2 + weights**2 * (shifts @ shifts)
    within = np.max(weights * [each["weights_se"] for each in checks])
    for key in ("r_hat", "divergences", "shape_z", "missed_modes"):
        diagnostics[key] = max(each.get(key, 0) for each in checks)
    diagnostics["ess_bulk"] = min(each["ess_bulk"] for each in checks)
    diagnostics["modes"] = ", ".join(sorted({each["modes"] for each in checks}))
    diagnostics["weights_se"] = float(np.sqrt(variances.max() + within**2))
    evidence = Estimate(float(special.logsumexp(values)), float(np.linalg.norm(shifts)))
    return replace(merged, log_normalizer=evidence, diagnostics=diagnostics)


def _generate_strata(form: LatentGaussianModel) -> Iterator[Stratum]:
    """Each component that has hard constraints, and all the others together."""
    constrained = [
        [_select_component(group, k)]
        for group in form.groups
        if group.hard_bounds
        for k in range(len(group.component_indices))
    ]
    for groups in filter(None, [*constrained, [g for g in form.groups if not g.hard_bounds]]):
        indices = np.sort(np.concatenate([group.component_indices for group in groups]))
        renumbered = tuple(
            replace(g, component_indices=indices.searchsorted(g.component_indices)) for g in groups
        )
        paths = tuple(form.paths[index] for index in indices)
        yield Stratum(form.domain, form.layout, renumbered, paths, indices, form.unknowns)


def _select_component(group: ComponentGroup, k: int) -> ComponentGroup:
    """The group of the component in column ``k`` alone."""
    prior, count, column = group.prior, len(group.component_indices), slice(k, k + 1)
    if count == 1:
        return group
    targets = broadcast_array(prior.rows.targets, (len(prior.rows), count))[:, column]
    selected = replace(
        prior,
        offset=broadcast_array(prior.offset, (prior.basis.shape[0], count))[:, column],
        rows=replace(prior.rows, targets=targets),
        component_count=1,
        analytic_log_normalizer=lambda: (prior.log_normalizer + np.zeros(count))[column],
    )
    return ComponentGroup(
        group.component_indices[column],
        group.log_weights[column],
        selected,
        group.factors,
        group.normalizers[column],
    )


def _bound_log_evidence(stratum: Stratum) -> float:
    """An upper bound: the log evidence without the constraints, if that has a closed form."""
    groups = tuple(
        replace(g, factors=tuple(f for f in g.factors if f not in g.hard_bounds))
        for g in stratum.groups
    )
    unconstrained = replace(stratum, groups=groups)
    if not unconstrained.is_gaussian or any(group.gaussian.null_space.size for group in groups):
        return np.inf
    return compute_exact_log_normalizer(unconstrained)


def _draw_exactly(
    stratum: Stratum, shape: tuple[int, int], rng: np.random.Generator
) -> SamplerResult:
    """Independent draws of a Gaussian mixture."""
    models, log_weights = stratum.fix_hyperparameters(np.zeros(0)), np.empty(stratum.size)
    fits = [model.condition_on_sites(check=True) for model in models]
    for model, fit in zip(models, fits, strict=True):
        log_weights[model.component_indices] = model.log_scales + fit.log_normalizers
    result = SamplerResult.from_chains(
        "exact", [SamplerResult.allocate_chain(stratum, shape[1])] * shape[0]
    )
    result.component_weights[:] = special.softmax(log_weights)
    result.components[:] = rng.choice(stratum.size, shape, p=result.component_weights[0])
    for model, fit in zip(models, fits, strict=True):
        mask = np.isin(result.components, model.component_indices)
        columns = model.component_indices.searchsorted(result.components[mask])
        z = rng.standard_normal((fit.factorization.free_count, len(columns)))
        latent = fit.means[:, columns] + fit.factorization.apply_covariance_root(z)
        result.states[mask] = model.compute_state(latent, columns).T
    diagnostics = {"ess_bulk": float(result.components.size), "r_hat": 1.0, "modes": "log-concave"}
    diagnostics |= {"weights_se": 0.0, "failures": []}
    return replace(
        result,
        log_normalizer=Estimate(float(special.logsumexp(log_weights))),
        diagnostics=diagnostics,
    )
