"""The table of samplers, and the loop that runs them until one result passes its checks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bayesq.errors import ConvergenceError
from bayesq.inference.sampling.constrained.reflective_sampler import (
    AnnealedReflectiveHmc,
    ReflectiveHmc,
)
from bayesq.inference.sampling.context import ModelStructure, SamplingContext
from bayesq.inference.sampling.marginal_samplers import (
    CollapsedMetropolis,
    PseudoMarginalMetropolis,
)
from bayesq.inference.sampling.mode_check import find_missed_modes
from bayesq.inference.sampling.result import MIN_SHAPE, SamplerResult
from bayesq.inference.sampling.sampler import AdaptationFailure, Attempt, Sampler, SamplerState
from bayesq.inference.sampling.shape_check import compute_shape_statistic
from bayesq.inference.sampling.stratified_sampler import needs_stratification, sample_strata
from bayesq.inference.sampling.tempered_samplers import TemperedSmc, WhitenedHmc
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.model.layout import get_state_size
from bayesq.parallel import WorkerPool
from bayesq.posterior.draws import check_draws_size
from bayesq.validation import Floats

SAMPLERS: tuple[Sampler[Any], ...] = (
    CollapsedMetropolis(),
    PseudoMarginalMetropolis(),
    ReflectiveHmc(),
    AnnealedReflectiveHmc(),
    WhitenedHmc(),
    TemperedSmc(),
    ReflectiveHmc(is_fallback=True),
    AnnealedReflectiveHmc(is_fallback=True),
)
"""From the fastest to the most general."""

_SECONDS_PER_ENTRY = 2e-8  # of one draw, for each matrix entry; measured on Poisson counts


def select_samplers(structure: ModelStructure) -> list[Sampler[Any]]:
    """The rows of `SAMPLERS` that apply, in order."""
    return [sampler for sampler in SAMPLERS if sampler.is_applicable(structure)]


def run_samplers(
    form: LatentGaussianModel,
    shape: tuple[int, int],
    rng: np.random.Generator,
    workers: WorkerPool,
    *,
    needs_evidence: bool = False,
    samplers: Sequence[Sampler[Any]] | None = None,
) -> SamplerResult:
    """The first result that passes, or else the last; ``diagnostics["tried"]`` lists the failures.

    Parameters
    ----------
    form : LatentGaussianModel
        With its normalizers absorbed into the weights.
    shape : tuple of int
        The number of chains, and of draws in each.
    needs_evidence : bool
        Whether the result must have a ``log_normalizer``.
    samplers : sequence, optional
        Replaces the choice of `select_samplers`.
    """
    checked_shape = max(shape[0], MIN_SHAPE[0]), max(shape[1], MIN_SHAPE[1])
    check_draws_size(checked_shape[0] * checked_shape[1], get_state_size(form.layout))
    if samplers is None and needs_stratification(form):
        solve = partial(
            run_samplers, shape=checked_shape, rng=rng, workers=workers, needs_evidence=True
        )
        return sample_strata(form, solve, checked_shape, rng).thin_draws(shape)
    context, tried = SamplingContext(form, rng, needs_evidence), []
    attempts = (
        (sampler.name, outcome)
        for sampler in samplers or select_samplers(context.structure)
        for outcome in _run_attempts(sampler, context, checked_shape, rng, workers)
    )
    result = None
    for name, outcome in attempts:
        if isinstance(outcome, AdaptationFailure):
            tried.append(f"{name}: {outcome.reason}")
            continue
        result = outcome
        if result.passed:
            break
        tried.append(f"{name}: {', '.join(result.diagnostics['failures'])}")
    if result is None:
        raise ConvergenceError(f"No sampler could start ({'; '.join(tried)}). Tighten the priors.")
    return replace(result, diagnostics=result.diagnostics | {"tried": tried}).thin_draws(shape)


def _run_attempts(
    sampler: Sampler[Any],
    context: SamplingContext,
    shape: tuple[int, int],
    rng: np.random.Generator,
    workers: WorkerPool,
) -> Iterator[SamplerResult | AdaptationFailure]:
    """Checked results of one sampler, each adapted to the one before."""
    previous = None
    # An estimate of the chains' CPU time, which decides whether they run in parallel.
    seconds = _SECONDS_PER_ENTRY * context.entry_count * shape[0] * shape[1]
    for _ in range(sampler.max_attempts):
        state = sampler.adapt_state(context, previous, rng)
        if isinstance(state, AdaptationFailure):
            yield state
            return
        chains = workers.map(
            partial(sampler.sample_chain, state, shape[1]),
            rng.spawn(shape[0]),
            label=sampler.name,
            seconds=seconds,
            releases_gil=True,
        )
        result = SamplerResult.from_chains(sampler.name, chains)
        del chains  # frees a copy of the draws before the checks
        previous = Attempt(state, _check_result(result, state, context, workers, seconds))
        yield previous.result


def _check_result(
    result: SamplerResult,
    state: SamplerState,
    context: SamplingContext,
    workers: WorkerPool,
    seconds: float,
) -> SamplerResult:
    """``result`` with its evidence and all diagnostics. Its chains took about ``seconds``."""

    def compute_shifted_log_densities(positions: Floats, shifts: Floats) -> Floats:
        """The state's, with one task for each chain."""
        evaluate = partial(state.density.compute_shifted_log_densities, shifts=shifts)
        tasks = np.split(positions, len(result.positions))
        return np.hstack(
            workers.map(evaluate, tasks, label="checks", seconds=seconds / 5, releases_gil=True)
        )

    result = result.add_evidence(state.log_normalizer_se, state.has_importance_weights)
    diagnostics = state.diagnostics | result.diagnostics | {"modes": context.mode_coverage}
    if "accepted" in result.stats:
        diagnostics["acceptance"] = float(result.stats["accepted"].mean())
    if np.isfinite(result.states).all():
        diagnostics["missed_modes"] = find_missed_modes(context, result)
        diagnostics["shape_z"] = compute_shape_statistic(
            compute_shifted_log_densities,
            result.positions,
            state.density.select_directions(np.concatenate(result.positions)),
        )
    return replace(result, diagnostics=diagnostics).add_diagnostics(state.monitored_entry_count)
