"""The general samplers: a `Population` annealed from the Gaussian approximations to the posterior.

The annealing is a sequential Monte Carlo sampler (Del Moral, Doucet and Jasra 2006). Hard
constraints are imposed first, by levels of their violation (Au and Beck 2001). Each chain is an
independent population, so R-hat compares them.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize

from bayesq.inference.sampling.context import ModelStructure, SamplingContext
from bayesq.inference.sampling.importance import adapt_proposal
from bayesq.inference.sampling.marginal_samplers import build_marginal_surrogate
from bayesq.inference.sampling.population import Particles, Population
from bayesq.inference.sampling.proposal import Proposal
from bayesq.inference.sampling.result import MIN_ESS, SamplerResult, select_spaced_indices
from bayesq.inference.sampling.sampler import Attempt, SamplerState
from bayesq.inference.sampling.whitening import WhiteningTransform
from bayesq.parallel import report_progress
from bayesq.posterior.importance_weights import (
    compute_relative_ess,
    draw_row_indices,
    resample_systematically,
)
from bayesq.validation import Floats

_STAGE_RELATIVE_ESS = 0.6  # of each stage's weights; 0.5 is the usual minimum
_MAX_STAGES = 400  # levels of a constraint then reach a probability of 1e-89
_MAX_CORRELATION = 0.5  # between a stage's first and last positions, at which its moves stop
_PRIOR_WEIGHT = 0.25  # in the initial distribution of theta, within Hesterberg's (1995) range
_WARM_UP_SWEEPS = 12  # of `WhitenedHmc` after annealing; a step size can then change 30-fold
_MAX_THETA_MOVES = 6  # in one sweep; they then cost about as much as a long trajectory


@dataclass(frozen=True, eq=False, kw_only=True)
class PopulationState(SamplerState):
    """``effort`` multiplies the number of moves, and rises after a failed attempt."""

    density: WhiteningTransform
    proposal: Proposal
    particle_count: int
    max_step_count: int
    max_sweep_count: int
    effort: int


class WhitenedHmc:
    """A few particles that are annealed as a warm-up, and then continue as Markov chains."""

    name, max_attempts = "whitened-hmc", 3

    def is_applicable(self, structure: ModelStructure) -> bool:
        is_gaussian = structure.is_conditionally_gaussian and not structure.has_hyperparameters
        is_unimodal = structure.has_complete_modes and not structure.has_constraints
        return is_gaussian or (is_unimodal and not (structure.is_small or structure.needs_evidence))

    def adapt_state(
        self,
        context: SamplingContext,
        previous: Attempt[PopulationState] | None,
        rng: np.random.Generator,
    ) -> PopulationState:
        proposal, effort = context.initial_proposal, _choose_effort(previous)
        if previous is None:
            surrogate = build_marginal_surrogate(context, 2, rng)
            proposal = adapt_proposal(surrogate, proposal, rng).proposal
        elif proposal.mixture.size:
            thetas = np.concatenate(previous.result.thetas)
            proposal = previous.state.proposal.refit_mixture(thetas, np.zeros(len(thetas)))
        return PopulationState(
            density=context.transform,
            position_count=context.position_count,
            diagnostics={"thinning": effort},
            proposal=proposal,
            particle_count=min(context.transform.batch_size, 32),
            max_step_count=32 * effort,
            max_sweep_count=1,
            effort=effort,
        )

    def sample_chain(
        self, state: PopulationState, draw_count: int, rng: np.random.Generator
    ) -> SamplerResult:
        """The chain lists the particles' paths one after another."""
        transform, count = state.density, state.particle_count
        population = Population(transform, state.proposal, count, state.max_step_count, rng)
        moves = ["hamiltonian"] * bool(transform.position_width)
        theta_moves = ["independence", "random walk"] * bool(state.proposal.mixture.size)
        _anneal_population(population, moves + theta_moves, state)
        acceptance = 0.0
        for _ in range(_WARM_UP_SWEEPS * state.effort):
            for name in moves + theta_moves:
                population.apply_move(name)
            acceptance += (
                population.acceptance.get("independence", 1) / _WARM_UP_SWEEPS / state.effort
            )
        # Enough moves of theta for about one to be accepted in two sweeps.
        repeats = int(np.ceil(0.5 / max(acceptance, 0.5 / _MAX_THETA_MOVES)))
        moves += theta_moves[:1] * repeats + theta_moves[1:] * (repeats // 2)
        population.is_adapting, length = False, -(-draw_count // count)
        recorder = _ChainRecorder(state, draw_count)
        for step in range(length):
            for name in moves * state.effort:
                population.apply_move(name)
            indices = step + length * np.arange(count)
            kept = np.flatnonzero(indices < draw_count)
            recorder.record_particles(population.particles.select_columns(kept), indices[kept], rng)
            report_progress(1 / length)
        return recorder.chain


class TemperedSmc:
    """Many particles, whose final positions are the draws. It also estimates the evidence."""

    name, max_attempts = "tempered-smc", 3

    def is_applicable(self, structure: ModelStructure) -> bool:
        return structure.has_proper_approximation

    def adapt_state(
        self,
        context: SamplingContext,
        previous: Attempt[PopulationState] | None,
        rng: np.random.Generator,
    ) -> PopulationState:
        effort, is_small, transforms = (
            _choose_effort(previous),
            context.is_small,
            context.tempering_transforms,
        )
        transform = transforms[0] if previous is None else previous.state.density
        if previous is not None and transform is transforms[0]:
            # From the prior, more moves cure a low ESS, but not a missed mode.
            is_mode_missed = previous.result.diagnostics.get("missed_modes")
            transform = (
                transforms[-1] if is_mode_missed or transform is context.transform else transform
            )
        width = context.transform.position_width + context.form.hyperparameters.size
        return PopulationState(
            density=transform,
            position_count=context.position_count,
            diagnostics={"effort": effort},
            proposal=replace(context.initial_proposal, prior_weight=_PRIOR_WEIGHT),
            particle_count=int((2000 if is_small else 500) * np.sqrt(effort)),
            max_step_count=int(np.clip(2 * width, 5, 24)),
            max_sweep_count=int(np.clip(width / 2, 2, 8) * effort),
            effort=effort,
        )

    def sample_chain(
        self, state: PopulationState, draw_count: int, rng: np.random.Generator
    ) -> SamplerResult:
        """Descendants of one particle stay adjacent, so the ESS accounts for their correlation."""
        transform, count = state.density, max(state.particle_count, draw_count)
        population = Population(transform, state.proposal, count, state.max_step_count, rng)
        moves = ["hamiltonian", "coordinate"] * bool(transform.position_width) + ["differential"]
        moves += ["independence", "random walk"] * bool(state.proposal.mixture.size)
        log_weights = _anneal_population(population, moves, state)
        recorder = _ChainRecorder(state, draw_count)
        kept = population.particles.select_columns(select_spaced_indices(count, draw_count))
        for batch in transform.split_batches(draw_count) if population.power == 1 else ():
            recorder.record_particles(kept.select_columns(batch), np.arange(draw_count)[batch], rng)
        return replace(recorder.chain, log_weights=log_weights[None])


def _choose_effort(previous: Attempt[PopulationState] | None) -> int:
    """One, or what should give three times the required ESS after a failed attempt."""
    if previous is None:
        return 1
    growth = 3 * MIN_ESS / max(previous.result.diagnostics["ess_bulk"], 1)
    return previous.state.effort * int(np.clip(np.ceil(growth), 2, 4))


def _anneal_population(population: Population, moves: list[str], state: PopulationState) -> Floats:
    """Reweight, resample and move until the power is one.

    Returns the log evidence that each initial particle's descendants carry, times their number.
    The variance of these estimates that of their mean (Chan and Lai 2013).
    """
    count = population.particles.z.shape[1]
    ancestors, log_evidence, log_weights = np.arange(count), 0.0, np.zeros(count)
    for _ in range(_MAX_STAGES):
        particles, last_power = population.particles, population.power
        if population.slack > 0:
            violations = np.where(particles.logs > -np.inf, particles.violations, np.inf).min(
                axis=0
            )
            population.slack = float(
                np.quantile(violations, 1 - _STAGE_RELATIVE_ESS, method="lower")
            )
            if population.slack == np.inf:  # most particles have zero density
                population.slack = float(violations[violations < np.inf].max(initial=0.0))
        if population.slack == 0:
            population.power = _choose_next_power(particles.compute_log_weights(), last_power)
        increments = particles.compute_log_weights(population.power, population.slack) - log_weights
        if not increments.max() > -np.inf:
            population.power = 0.0
            break
        log_evidence += np.logaddexp.reduce(increments) - np.log(count)
        indices = resample_systematically(increments, count, population.rng)
        population.particles, ancestors = particles.select_columns(indices), ancestors[indices]
        _rejuvenate_particles(population, moves, state)
        if population.power == 1:
            return log_evidence + np.log(np.bincount(ancestors, minlength=count))
        log_weights = population.particles.compute_log_weights(population.power, population.slack)
    return np.full(count, -np.inf)


def _choose_next_power(log_weights: Floats, power: float) -> float:
    """The largest power, at most one, that keeps `_STAGE_RELATIVE_ESS`."""
    finite = log_weights[log_weights > -np.inf]
    if not len(finite) or compute_relative_ess((1 - power) * finite) >= _STAGE_RELATIVE_ESS:
        return 1.0
    log_step = optimize.brentq(
        lambda log_step: compute_relative_ess(np.exp(log_step) * finite) - _STAGE_RELATIVE_ESS,
        np.log(np.finfo(float).tiny) - 10,
        np.log1p(-power),
        xtol=0.01,
    )
    return min(power + float(np.exp(log_step)), 1.0)


def _rejuvenate_particles(population: Population, moves: list[str], state: PopulationState) -> None:
    """Repeat the moves until the particles are nearly uncorrelated with their initial values."""

    def standardize_positions() -> Floats:
        positions = np.concatenate(population.particles[:2])
        positions -= positions.mean(axis=1, keepdims=True)
        return positions / np.maximum(np.linalg.norm(positions, axis=1, keepdims=True), 1e-300)

    initial = standardize_positions()
    for sweep in range(1, state.max_sweep_count + 1):
        # With fewer particles for each coordinate, the metric would be mostly noise.
        if initial.shape[1] >= 10 * len(initial) + 100:
            population.estimate_metric()
        for name in moves:
            population.apply_move(name)
        correlations = np.einsum("ij,ij->i", initial, standardize_positions())
        if (
            sweep >= state.effort
            and np.quantile(correlations, 0.9) < _MAX_CORRELATION / state.effort**0.5
        ):
            break


class _ChainRecorder:
    """Fills a chain with the states of particles."""

    def __init__(self, state: PopulationState, draw_count: int) -> None:
        self.transform, form = state.density, state.density.form
        self._rows = np.full(draw_count, -1)  # of the checked draws in the positions
        self._rows[select_spaced_indices(draw_count, state.position_count)] = np.arange(
            state.position_count
        )
        width = form.hyperparameters.size + self.transform.position_width
        self.chain = replace(
            SamplerResult.allocate_chain(form, draw_count, lp=float),
            positions=np.zeros((1, state.position_count, width)),
        )

    def record_particles(
        self, particles: Particles, indices: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Store ``particles`` as the draws at ``indices``, each in a randomly chosen component."""
        transform, chain, (thetas, z, logs, violations) = self.transform, self.chain, particles
        logs = np.where(violations > 0, -np.inf, logs)
        rows, totals = draw_row_indices(logs, rng), np.logaddexp.reduce(logs)
        full_z = z if len(z) else rng.standard_normal((transform.width, len(indices)))
        chain.states[0, indices] = transform.build_frame(thetas).compute_states(full_z, rows).T
        chain.states[0, indices[totals == -np.inf]] = np.nan
        chain.thetas[0, indices], chain.components[0, indices] = (
            thetas.T,
            transform.component_indices[rows],
        )
        chain.component_weights[0] += transform.sum_by_component(
            np.exp(logs - totals).sum(axis=1)
        ) / len(self._rows)
        chain.stats["lp"][0, indices] = totals - (z * z).sum(axis=0) / 2
        is_checked = self._rows[indices] >= 0
        chain.positions[0, self._rows[indices][is_checked]] = np.vstack([thetas, z]).T[is_checked]
