"""Samplers for linear constraints, by reflective HMC (Pakman and Paninski 2014).

The evidence comes from annealed importance sampling (Neal 2001). With hyperparameters, those
weights also drive an independence Metropolis chain.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bayesq.errors import ImproperDistributionError, ModeNotFoundError
from bayesq.inference.laplace.approximation import LaplaceMixture
from bayesq.inference.laplace.marginal_likelihood import SurrogateMarginal
from bayesq.inference.modes.hyperparameter_search import HyperparameterSearch
from bayesq.inference.modes.prior_grid import may_oscillate
from bayesq.inference.sampling.constrained.linear_constraints import EP_TOLERANCE, ConstrainedFit
from bayesq.inference.sampling.constrained.reflective_kernel import (
    AnnealingSchedule,
    IntegratorSettings,
    ReflectiveHmcKernel,
)
from bayesq.inference.sampling.constrained.site_cache import AnnealedEstimator, SiteCache
from bayesq.inference.sampling.context import MODE_TOLERANCE, ModelStructure, SamplingContext
from bayesq.inference.sampling.importance import adapt_proposal, refit_proposal
from bayesq.inference.sampling.independence_metropolis import (
    IndependenceState,
    run_independence_chain,
)
from bayesq.inference.sampling.proposal import Proposal
from bayesq.inference.sampling.result import MIN_ESS, SamplerResult, select_spaced_indices
from bayesq.inference.sampling.sampler import AdaptationFailure, Attempt, SamplerState
from bayesq.inference.sampling.shape_check import build_state_selectors
from bayesq.model.conditional import ConditionalModel
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.parallel import report_progress
from bayesq.symbolic.unknowns import has_flat_prior
from bayesq.validation import Floats

_PARTICLE_COUNT = 8  # of one chain; they move in step, so their momentum updates are one product
_WARM_UP_DRAWS = 16
_MAX_THINNING, _MAX_STAGES = 64, 4_096  # they bound the time to about a minute at 200 constraints
_STAGE_VARIANCE = 0.2  # of the log weight, from each kind of stage: a relative ESS above a half
_EVIDENCE_SECONDS = 0.4  # of one chain, by `estimate_seconds`, which does not depend on the machine
_MIN_EVIDENCE_PARTICLES, _MAX_EVIDENCE_PARTICLES = (
    32,
    10_000,
)  # of one chain: errors of 0.09 to 0.005
_DIFFERENCED_TOLERANCE = 2e-3  # of EP, in sds, where its estimate is differenced in theta
_PILOT_POINTS, _PILOT_PARTICLES = 24, 3  # they give a variance to within 20%
# Below this log probability of the constraints, levels of their violation take too many stages.
_MIN_TEMPERED_LOG_PROBABILITY = -8.0


class ConstrainedDensity(NamedTuple):
    """The model's own density of ``(theta, u)``, with directions from the covariance of ``fit``."""

    fit: ConstrainedFit

    def compute_shifted_log_densities(self, positions: Floats, shifts: Floats) -> Floats:
        model = self.fit.model
        thetas, latent = np.split(np.ascontiguousarray(positions.T), [len(model.theta)])
        if len(thetas):
            model = ConditionalModel.from_group_model(model.group_model, thetas)
        return np.array(
            [model.compute_log_density(latent + s[len(thetas) :, None]) for s in shifts]
        )

    def select_directions(self, positions: Floats) -> Floats:
        model, factorization = self.fit.model, self.fit.factorization
        if model.rows.exact.any() and "rows" in model.group_model.varying_names:
            return positions[:0]  # no direction satisfies the equality constraints at every theta
        sds = model.basis.dot(positions[:, len(model.theta) :].T).std(axis=1)
        directions = factorization.solve(model.basis.transposed.dot(build_state_selectors(sds)))
        return np.pad(directions.T, ((0, 0), (len(model.theta), 0)))


@dataclass(frozen=True, eq=False, kw_only=True)
class ReflectiveState(SamplerState):
    """``schedule`` is that of the evidence, if it is needed."""

    form: LatentGaussianModel
    kernel: ReflectiveHmcKernel
    integrator: IntegratorSettings
    thinning: int
    schedule: AnnealingSchedule | None


@dataclass(frozen=True)
class ReflectiveHmc:
    """Without hyperparameters: a Markov chain of reflected trajectories.

    A model that is faster by tempering takes the row that ``is_fallback``, after that sampler.
    """

    is_fallback: bool = False
    name, max_attempts = "reflective-hmc", 3

    def is_applicable(self, structure: ModelStructure) -> bool:
        is_served = structure.has_linear_constraints and not structure.has_hyperparameters
        return is_served and self.is_fallback == _is_tempering_faster(structure)

    def adapt_state(
        self,
        context: SamplingContext,
        previous: Attempt[ReflectiveState] | None,
        rng: np.random.Generator,
    ) -> ReflectiveState | AdaptationFailure:
        assert context.constrained_fit is not None
        if previous is None:
            kernel, schedule = ReflectiveHmcKernel(context.constrained_fit), None
            integrator, thinning = _adapt_integrator(kernel, rng)
            if context.needs_evidence:
                schedule = _adapt_schedule([kernel], _PILOT_POINTS, integrator, rng)
        elif previous.state.thinning == _MAX_THINNING:
            return AdaptationFailure(
                f"it needs more than {_MAX_THINNING} trajectories for each draw"
            )
        else:
            state, diagnostics = previous.state, previous.result.diagnostics
            kernel, integrator, schedule = state.kernel, state.integrator, state.schedule
            growth = np.clip(4 * MIN_ESS / max(diagnostics["ess_bulk"], 1), 2, 8)
            thinning = min(int(growth * state.thinning), _MAX_THINNING)
            schedule = schedule and AnnealingSchedule(*(3 * count for count in schedule))
        return ReflectiveState(
            density=ConstrainedDensity(kernel.fit),
            position_count=context.position_count,
            diagnostics={"steps": integrator.steps, "thinning": thinning},
            has_importance_weights=True,
            form=context.form,
            kernel=kernel,
            integrator=integrator,
            thinning=thinning,
            schedule=schedule,
        )

    def sample_chain(
        self, state: ReflectiveState, draw_count: int, rng: np.random.Generator
    ) -> SamplerResult:
        """The chain lists the particles' paths one after another."""
        kernel, integrator, thinning = state.kernel, state.integrator, state.thinning
        chain = SamplerResult.allocate_chain(state.form, draw_count, accepted=bool, lp=float)
        chain.component_weights[:] = 1
        checked = select_spaced_indices(draw_count, state.position_count)
        positions = np.zeros((len(checked), len(kernel.fit.mean)))
        z, length = (
            _draw_initial_particles(kernel, integrator, rng),
            -(-draw_count // _PARTICLE_COUNT),
        )
        for _ in range(thinning):
            z = kernel.advance_particles(z, _WARM_UP_DRAWS, integrator, rng)[0][:, -1]
        block_size = max(kernel.get_max_trajectory_count(_PARTICLE_COUNT) // thinning, 1)
        for start in range(0, length, block_size):
            count = min(block_size, length - start)
            path, is_accepted = kernel.advance_particles(z, count * thinning, integrator, rng)
            z, path = (
                path[:, -1],
                path[:, thinning - 1 :: thinning].reshape(len(z), count * _PARTICLE_COUNT),
            )
            indices = (
                start + np.arange(count)[:, None] + length * np.arange(_PARTICLE_COUNT)
            ).ravel()
            is_kept = indices < draw_count
            latent, indices = kernel.compute_latent(path[:, is_kept]), indices[is_kept]
            chain.states[0, indices] = kernel.fit.compute_states(latent)
            chain.stats["lp"][0, indices] = kernel.fit.compute_log_density(latent)
            chain.stats["accepted"][0, indices] = is_accepted[thinning - 1 :: thinning].ravel()[
                is_kept
            ]
            is_checked = np.isin(indices, checked)
            positions[checked.searchsorted(indices[is_checked])] = latent.T[is_checked]
            report_progress(count / length)
        return replace(
            chain, positions=positions[None], log_weights=_estimate_log_weights(state, rng)[None]
        )


@dataclass(frozen=True)
class AnnealedReflectiveHmc:
    """With hyperparameters: independence Metropolis on the weights of annealed particles.

    ``is_fallback`` is as in `ReflectiveHmc`.
    """

    is_fallback: bool = False
    name, max_attempts = "reflective-hmc", 4
    sample_chain = staticmethod(run_independence_chain)

    def is_applicable(self, structure: ModelStructure) -> bool:

        is_served = structure.has_linear_constraints and structure.has_hyperparameters
        return is_served and self.is_fallback == _is_tempering_faster(structure)

    def adapt_state(
        self,
        context: SamplingContext,
        previous: Attempt[IndependenceState] | None,
        rng: np.random.Generator,
    ) -> IndependenceState | AdaptationFailure:
        if previous is not None:
            state = previous.state
            estimator = state.estimator
            assert isinstance(estimator, AnnealedEstimator)
            proposal = refit_proposal(state.proposal, previous.result, rng).proposal
            schedule = AnnealingSchedule(*(int(1.5 * count) for count in estimator.schedule))
            estimator, density, thinning = (
                replace(estimator, schedule=schedule),
                state.density,
                2 * state.thinning,
            )
        else:
            if (adapted := _adapt_estimator(context, rng)) is None:
                return AdaptationFailure(
                    "expectation propagation failed at the mode of the unknowns"
                )
            (estimator, proposal, density), thinning = adapted, 0.5  # a proposal is costly
        return IndependenceState(
            density=density,
            position_count=context.position_count,
            diagnostics={"steps": estimator.integrator.steps, "stages": sum(estimator.schedule)},
            log_normalizer_se=proposal.log_normalizer_se,
            estimator=estimator,
            proposal=proposal,
            thinning=thinning,
        )


def _is_tempering_faster(structure: ModelStructure) -> bool:
    """Whether the model is small, with mild constraints, and more than a truncated Gaussian."""
    is_mild = structure.feasible_log_probability > _MIN_TEMPERED_LOG_PROBABILITY
    return (
        structure.is_small
        and is_mild
        and (structure.has_likelihood or structure.has_hyperparameters)
    )


def _adapt_estimator(
    context: SamplingContext, rng: np.random.Generator
) -> tuple[AnnealedEstimator, Proposal, ConstrainedDensity] | None:
    """The estimator and a proposal, fitted to EP's estimate of the marginal of ``theta``."""
    form, first = context.form, context.constrained_fit
    assert first is not None
    marginal = SurrogateMarginal(
        lambda thetas: cache.estimate_log_marginals(thetas.T, _DIFFERENCED_TOLERANCE),
        LaplaceMixture(first.model.theta, (first.model,), []),
    )
    search = HyperparameterSearch(marginal, form.hyperparameters, MODE_TOLERANCE)
    cache, is_flat = SiteCache(first, search.prior.scales), any(map(has_flat_prior, form.unknowns))
    search.optimize_from(first.model.theta)
    if is_flat or not search.modes or may_oscillate(first.model.group_model):
        search.search_prior()
    if is_flat and isinstance(search.error, ModeNotFoundError):
        raise ImproperDistributionError(f"{search.error} As stated, the posterior is improper.")
    theta = search.modes[0].theta if search.modes else first.model.theta
    if (fit := cache.fit_gaussian(theta, EP_TOLERANCE, with_likelihood=True)) is None:
        return None
    fit.constraints.build_gaussian(fit.site_weights, fit.site_targets, fit.sites, check=True)
    cache.sites, cache.max_log_marginal = fit.sites, -np.inf
    cache.metric = np.linalg.inv(search.modes[0].root) if search.modes else cache.metric
    proposal = adapt_proposal(
        lambda thetas: cache.estimate_log_marginals(thetas, EP_TOLERANCE),
        Proposal.from_modes(search.modes, search.prior),
        rng,
    ).proposal
    kernel = ReflectiveHmcKernel(fit)
    kernels = [
        kernel,
        *filter(None, map(cache.build_kernel, proposal.draw_points(_PILOT_POINTS, rng))),
    ]
    integrator = _adapt_integrator(kernel, rng)[0]
    schedule = _adapt_schedule(kernels, _PILOT_PARTICLES, integrator, rng)
    return AnnealedEstimator(form, cache, integrator, schedule), proposal, ConstrainedDensity(fit)


def _adapt_integrator(
    kernel: ReflectiveHmcKernel, rng: np.random.Generator
) -> tuple[IntegratorSettings, int]:
    """Settings, and the number of trajectories that should give a nearly independent draw."""
    z, integrator = kernel.adapt_integrator(
        _draw_initial_particles(kernel, IntegratorSettings(8), rng), rng
    )
    acceptance = (
        kernel.advance_particles(z, 8, integrator, rng)[1].mean() if kernel.has_likelihood else 1.0
    )
    count = 0.6 / (max(acceptance, 0.1) * np.sin(integrator.time) ** 2)
    return integrator, min(int(np.ceil(count)), _MAX_THINNING)


def _adapt_schedule(
    kernels: list[ReflectiveHmcKernel],
    particle_count: int,
    integrator: IntegratorSettings,
    rng: np.random.Generator,
) -> AnnealingSchedule:
    """Enough stages of each kind; the variance of the log weight falls as their inverse."""
    counts = np.array([8, 8, kernels[0].has_likelihood])
    for _ in range(4):
        schedule = AnnealingSchedule(*counts.tolist())
        logs = [
            each.anneal_particles(particle_count, schedule, integrator, rng)[1] for each in kernels
        ]
        variances = np.nan_to_num(np.var(logs, axis=2, ddof=1), nan=np.inf)
        growth = np.clip(variances.clip(max=4).mean(axis=0) / _STAGE_VARIANCE, 1, 8)
        counts = np.minimum(np.ceil(counts * growth), _MAX_STAGES).astype(int)
        if growth.max() < 3:
            break
    return AnnealingSchedule(*counts.tolist())


def _estimate_log_weights(state: ReflectiveState, rng: np.random.Generator) -> Floats:
    """Logs of unbiased estimates of the evidence; none without a schedule."""
    kernel, blocks = state.kernel, [np.zeros(0)]
    if state.schedule is not None:
        seconds = kernel.estimate_seconds(state.integrator) * sum(state.schedule)
        count = int(
            np.clip(_EVIDENCE_SECONDS / seconds, _MIN_EVIDENCE_PARTICLES, _MAX_EVIDENCE_PARTICLES)
        )
        for block in np.array_split(np.arange(count), -(-count // kernel.max_particle_count)):
            logs = kernel.anneal_particles(len(block), state.schedule, state.integrator, rng)[1]
            blocks.append(logs.sum(axis=0) + kernel.fit.log_scale)
            report_progress()
    return np.concatenate(blocks)


def _draw_initial_particles(
    kernel: ReflectiveHmcKernel, integrator: IntegratorSettings, rng: np.random.Generator
) -> Floats:
    """Feasible particles, roughly where the mass is."""
    schedule = AnnealingSchedule(8, 8, 4 * kernel.has_likelihood)
    z, logs = kernel.anneal_particles(_PARTICLE_COUNT, schedule, integrator, rng)
    feasible = np.flatnonzero(logs[0] > -np.inf)
    return z[:, np.resize(feasible, _PARTICLE_COUNT)] if len(feasible) else np.full_like(z, np.nan)
