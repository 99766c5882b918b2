"""NUTS on a PyMC model, preconditioned by the Gaussian at each of its modes.

The preconditioner is the sparse Cholesky factor of the Hessian (sparse NUTS, arXiv 2603.02437),
in coordinates that remove the funnels of hierarchical models.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from scipy import special

from bayesq.errors import ConvergenceError, NotApplicableError
from bayesq.inference.sampling.result import MIN_SHAPE, SamplerResult
from bayesq.inference.sampling.shape_check import build_state_selectors, compute_shape_statistic
from bayesq.inference.user_model.belief import ModelBelief, read_states
from bayesq.inference.user_model.bridge import estimate_log_integral
from bayesq.inference.user_model.modes import MAX_MODES
from bayesq.inference.user_model.nuts_chain import sample_nuts_chain
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.inference.user_model.search import check_integrable, search_modes
from bayesq.inference.user_model.target import WhitenedTarget
from bayesq.lazy_imports import pm
from bayesq.parallel import WorkerPool, limit_threads
from bayesq.posterior.draws import check_draws_size
from bayesq.posterior.estimate import Estimate
from bayesq.validation import Floats

# Tuning steps, thinning, target acceptance rate and tree depth of each attempt. Whitened
# coordinates leave little to tune; smaller steps remove divergences, and need deeper trees.
_NUTS_ATTEMPTS = ((150, 1, 0.8, 6), (500, 2, 0.95, 8), (1000, 5, 0.99, 10))
_MAX_RETRIED_R_HAT = 1.5  # after a retry; chains this far apart need a hundred times the draws
_COMPOUND_THINNINGS = (1, 5)

_SHAPE_DRAWS = 400  # that the shape check reads; each takes seven gradients
_TYPICAL_STEPS = 15  # gradients in a transition, for the estimate of the run time
_MONITORED_ENTRIES = 48  # of the state, for R-hat and ESS; each costs about 2 ms


class _Attempt(NamedTuple):
    """A run with its diagnostics, and how to estimate the evidence from it."""

    result: SamplerResult
    estimate_evidence: Callable[[], Estimate]


def sample_model(
    problem: ModelProblem,
    method: str,
    shape: tuple[int, int],
    rng: np.random.Generator,
    workers: WorkerPool,
) -> ModelBelief:
    """Return the first run that passes its diagnostics; see `bq.sample`."""
    full = max(shape[0], MIN_SHAPE[0]), max(shape[1], MIN_SHAPE[1])
    check_draws_size(full[0] * full[1], problem.domain.size)
    seed, tried = int(rng.integers(2**63)), []
    with limit_threads():
        if method in ("nuts", "smc"):
            attempts = iter([_run_pymc(problem, method, full, 1, rng)])
        elif not problem.graph.point.size or problem.reparametrized_density.find_obstacle():
            attempts = (_run_pymc(problem, "compound", full, n, rng) for n in _COMPOUND_THINNINGS)
        else:
            attempts = _run_whitened_nuts(problem, full, rng, workers)
        for attempt in attempts:
            if (result := attempt.result).passed:
                break
            tried.append(f"{result.method}: {', '.join(result.diagnostics['failures'])}")
    kept, diagnostics = result.thin_draws(shape), result.diagnostics | {"tried": tried}
    belief = ModelBelief.from_states(
        problem,
        kept.states,
        kept.method,
        seed,
        attempt.estimate_evidence,
        kept.stats,
        diagnostics=diagnostics,
    )
    if not result.passed and method in ("nuts", "smc"):
        message = f'The result of method="{method}" may be wrong ({tried[0]}). Use method="auto".'
        warnings.warn(message, stacklevel=3)
    elif not result.passed:
        raise ConvergenceError(
            f"No sampler passed its checks ({'; '.join(tried)}). The posterior may be improper, "
            "or have many separate modes: tighten the priors, or order exchangeable components. "
            "The last attempt is in this error's .belief.",
            belief,
        )
    return belief


def _run_whitened_nuts(
    problem: ModelProblem, shape: tuple[int, int], rng: np.random.Generator, workers: WorkerPool
) -> Iterator[_Attempt]:
    """Yield increasingly long runs on the density with its modes summed out."""
    density, failures = problem.reparametrized_density, []
    sites, search = search_modes(density, rng)
    modes = search.relevant_modes or search.diverged[:1]
    check_integrable(density, sites, modes[0])
    if len(modes) > MAX_MODES:
        modes, failures = modes[:1], [f"the posterior has over {MAX_MODES} modes"]
    elif search.unresolved_entry is not None:
        name = problem.graph.point.get_name(search.unresolved_entry)
        failures = [f"the density oscillates along {name!r} faster than a search can resolve"]
    log_weights = special.log_softmax([mode.log_mass for mode in modes])
    target = WhitenedTarget(density, sites, [mode.gaussian for mode in modes], log_weights)

    start = time.perf_counter()
    target(target.draw_start(0))
    transition_seconds = _TYPICAL_STEPS * (time.perf_counter() - start)
    for tune, thinning, rate, depth in _NUTS_ATTEMPTS[: 1 if failures else None]:
        options: dict[str, Any] = {"draws": shape[1], "tune": tune, "thinning": thinning}
        options |= {"target_accept": rate, "maxdepth": depth}
        chains = workers.map(
            partial(sample_nuts_chain, target, target.draw_start, **options),
            rng.spawn(shape[0]),
            seconds=transition_seconds * shape[0] * (tune + thinning * shape[1]),
            label="NUTS",
        )
        zs = np.array([chain[0] for chain in chains])
        stats = {name: np.array([chain[1][name] for chain in chains]) for name in chains[0][1]}
        positions = target.convert_to_positions(zs.reshape(-1, density.size), rng)
        states = density.convert_to_states(density.convert_to_points(positions, sites), rng)
        checked = zs[:, :: max(zs[..., 0].size // _SHAPE_DRAWS, 1)]
        directions = build_state_selectors(zs.std(axis=(0, 1))).T
        shape_z = compute_shape_statistic(target.compute_shifted_values, checked, directions)
        diagnostics = {
            "failures": failures,
            "modes": "multistart",
            "mode_count": len(modes),
            "shape_z": shape_z,
        }
        result = _build_result(
            problem, "whitened-nuts", states.reshape(*shape, -1), stats, diagnostics
        )
        yield _Attempt(result, partial(estimate_log_integral, target, zs, int(rng.integers(2**63))))
        if thinning > 1 and not result.diagnostics["r_hat"] <= _MAX_RETRIED_R_HAT:
            return


def _run_pymc(
    problem: ModelProblem,
    method: str,
    shape: tuple[int, int],
    thinning: int,
    rng: np.random.Generator,
) -> _Attempt:
    """Run PyMC's SMC, or the step methods that it assigns, on a copy of the model."""
    from bayesq.inference.pymc.samplers import call_pymc_sampler  # it imports PyMC

    model = problem.graph.copy_model(problem.observations)
    options = {"chains": shape[0], "cores": 1, "random_seed": int(rng.integers(2**30))}
    options |= {"progressbar": False, "model": model, "compute_convergence_checks": False}
    if method == "smc":
        problem.graph.check_proper_prior()
        idata = call_pymc_sampler(pm.sample_smc, shape[1], **options)
    else:
        names = [variable.name for variable in model.free_RVs]
        idata = call_pymc_sampler(
            pm.sample, shape[1] * thinning, quiet=True, var_names=names, **options
        )
    states = read_states(problem.domain, idata["posterior"].to_dataset())[:, ::thinning]
    stats = {}
    if "diverging" in idata["sample_stats"]:
        stats["diverging"] = (
            idata["sample_stats"]["diverging"].to_numpy().reshape(*shape, -1).any(axis=2)
        )
    return _Attempt(_build_result(problem, method, states, stats, {}), _raise_no_evidence)


def _build_result(
    problem: ModelProblem,
    method: str,
    states: Floats,
    stats: dict[str, np.ndarray],
    diagnostics: dict,
) -> SamplerResult:
    """Compute the diagnostics of the first entries of each variable and a sample of the rest."""
    leading = [
        index for b in problem.graph.state.slices.values() for index in range(b.start, b.stop)[:2]
    ]
    components, weights = np.zeros(states.shape[:2], np.intp), np.ones((len(states), 1))
    result = SamplerResult(method, states[..., leading], states, components, weights, stats)
    return replace(result, diagnostics=diagnostics).add_diagnostics(_MONITORED_ENTRIES)


def _raise_no_evidence() -> NoReturn:
    """Raise, since bridge sampling needs the whitened draws."""
    raise NotApplicableError(
        'The evidence of a PyMC model needs method="auto", and a density with a gradient.'
    )
