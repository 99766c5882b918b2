"""PyMC's own samplers on the model of a problem, with their checks."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from scipy.special import logsumexp

from bayesq.errors import ConvergenceError
from bayesq.inference.pymc.building import build_unnormalized_model, get_recorded_indices
from bayesq.inference.pymc.mixture import MixtureStructure
from bayesq.inference.sampling.normalizing_constants import estimate_log_evidence
from bayesq.inference.sampling.result import SamplerResult
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.model.layout import get_state_size
from bayesq.parallel import propagate_interrupt
from bayesq.posterior.belief import Belief
from bayesq.posterior.draws import Draws, check_draws_size
from bayesq.posterior.empirical import EmpiricalPosterior
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.importance_weights import draw_row_indices
from bayesq.specification import Problem
from bayesq.validation import Floats

_MIN_SHAPE = (2, 100)  # fewer chains or draws could not be checked
_STATS = {"diverging": "diverging", "energy": "energy", "lp": "lp", "logp": "lp"}
_STATS |= {"tree_depth": "tree_depth", "depth": "tree_depth", "step_size": "step_size"}


def run_pymc_sampler(
    problem: Problem,
    method: str,
    shape: tuple[int, int],
    cores: int | None,
    rng: np.random.Generator,
    progressbar: bool,
) -> Belief:
    """The posterior by ``"nuts"`` or ``"smc"``, with a warning if it cannot be trusted."""
    latent_model, model = problem.form, build_unnormalized_model(problem, for_smc=method == "smc")
    chains, draws = map(max, shape, _MIN_SHAPE, strict=True)
    check_draws_size(chains * draws, get_state_size(latent_model.layout))
    if not model.free_RVs:
        raise ValueError('Exact answers leave nothing to sample; use method="auto".')
    # Only nutpie runs in threads. PyMC's process pools need a main guard and a non-daemonic parent.
    cores = cores if method == "nuts" and not model.discrete_value_vars else 1
    options = {"chains": chains, "cores": cores, "random_seed": int(rng.integers(2**30))}
    options |= {"progressbar": progressbar, "model": model, "compute_convergence_checks": False}
    if method == "nuts":
        idata = call_pymc_sampler(pm.sample, draws, quiet=not progressbar, **options)
        recorded = idata["sample_stats"]
        stats = {new: recorded[old].to_numpy() for old, new in _STATS.items() if old in recorded}
        result = replace(_build_result(method, latent_model, idata["posterior"], rng), stats=stats)
    else:
        _check_drawable(model)
        idata = call_pymc_sampler(pm.sample_smc, draws, **options)
        result = replace(
            _build_result(method, latent_model, idata["posterior"], rng),
            log_normalizer=_estimate_smc_log_normalizer(idata),
        )
    result = result.add_diagnostics()
    _warn_about_failures(result, latent_model)
    kept, size = result.thin_draws(shape), shape[0] * shape[1]
    unknowns = {u.name: idata["posterior"][u.name].to_numpy() for u in latent_model.unknowns}
    unknowns = replace(result, stats=unknowns).thin_draws(shape).stats
    with np.errstate(divide="ignore"):
        log_probabilities = np.log(result.component_weights.mean(axis=0))
    posterior = EmpiricalPosterior(
        draws=Draws(
            kept.states.reshape(size, -1), kept.components.ravel(), _flatten_chains(unknowns)
        ),
        stats=_flatten_chains(kept.stats),
        log_weights=log_probabilities,
        shape=shape,
        seed=int(rng.integers(2**63)),
        layout=latent_model.layout,
    )
    return Belief(
        problem=problem,
        method=method,
        posterior=posterior,
        estimate_evidence=partial(
            estimate_log_evidence, problem, result.log_normalizer, int(rng.integers(2**63))
        ),
        diagnostics=result.diagnostics,
    )


def call_pymc_sampler(
    sampler: Callable[..., xr.DataTree], draws: int, **options: Any
) -> xr.DataTree:
    """Call a PyMC sampler, and report its failure to start as a `ConvergenceError`."""
    try:
        with propagate_interrupt(), np.errstate(all="ignore"):
            return sampler(draws, **options)
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ConvergenceError(
            f"PyMC's sampler failed ({cause}). It needs random starts at which the density is "
            'above zero, and hard bounds may leave it none. Use method="auto".'
        ) from error


def _check_drawable(model: pm.Model) -> None:
    """Raise if a free variable has a flat prior."""
    if any(isinstance(variable.owner.op, pm.Flat | pm.HalfFlat) for variable in model.free_RVs):
        raise ValueError(
            'method="smc" starts from draws of the prior, but this one has a flat direction or a '
            'flat unknown. Use method="auto", or a proper prior such as matern(...).'
        )


def _build_result(
    method: str, latent_model: LatentGaussianModel, posterior: Any, rng: np.random.Generator
) -> SamplerResult:
    """The states and components in PyMC's ``posterior`` group."""
    shape = posterior.sizes["chain"], posterior.sizes["draw"]

    def read_draws(name: str) -> Floats:
        """A variable's draws, with shape (chain, draw, entry)."""
        return posterior[name].to_numpy().reshape(*shape, -1)

    states = np.empty((*shape, get_state_size(latent_model.layout)))
    for name, entries in get_recorded_indices(latent_model.layout).items():
        states[..., entries] = read_draws(name)
    points = np.concatenate(
        [np.empty((*shape, 0)), *(read_draws(u.name) for u in latent_model.unknowns)], 2
    )
    responsibilities = (
        read_draws("responsibility") if latent_model.size > 1 else np.ones((*shape, 1))
    )
    with np.errstate(divide="ignore"):
        components = draw_row_indices(np.log(np.moveaxis(responsibilities, 2, 0)), rng)
    return SamplerResult(method, points, states, components, responsibilities.mean(axis=1))


def _flatten_chains(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays with their chains concatenated."""
    return {name: values.reshape(-1, *values.shape[2:]) for name, values in arrays.items()}


def _estimate_smc_log_normalizer(idata: xr.DataTree) -> Estimate:
    """The mean of the chains' estimates, each of which is the last of a list of stages."""
    stages = idata["sample_stats"]["log_marginal_likelihood"].to_numpy()
    logs = np.array([np.ravel(chain)[-1] for chain in stages], dtype=float)
    value = logsumexp(logs) - np.log(len(logs))
    return Estimate(float(value), float(np.exp(logs - value).std(ddof=1) / len(logs) ** 0.5))


def _warn_about_failures(result: SamplerResult, latent_model: LatentGaussianModel) -> None:
    """Warn about failed diagnostics, and about a mixture that the sampler may not traverse."""
    failures = list(result.diagnostics["failures"])
    if latent_model.size > 1 and (
        result.method == "nuts" or MixtureStructure(latent_model).needs_choice
    ):
        failures.append("its moves may not cross between the alternatives, whatever R-hat says")
    if failures:
        warnings.warn(
            f'The result of method="{result.method}" may be wrong: {"; ".join(failures)}. '
            'method="auto" selects a sampler that passes its checks.',
            stacklevel=4,
        )
