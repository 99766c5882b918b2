"""Full Bayes: a closed form where there is one, else the fastest sampler that passes its checks."""

from functools import partial

import numpy as np

from bayesq.errors import ConvergenceError
from bayesq.inference.exact.conjugate import compute_exact_posterior
from bayesq.inference.sampling.normalizing_constants import (
    estimate_log_evidence,
    normalize_components,
)
from bayesq.inference.sampling.selection import run_samplers
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.inference.user_model.sampler import sample_model
from bayesq.parallel import WorkerPool, limit_threads
from bayesq.posterior.belief import Belief
from bayesq.posterior.draws import Draws
from bayesq.posterior.empirical import EmpiricalPosterior
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.input_noise_check import check_quadrature_error
from bayesq.specification import Problem
from bayesq.specification.checks import check_identified
from bayesq.validation import Seed, as_count, create_generator, require_type

METHODS = ("auto", "mcmc", "nuts", "smc")


def sample(
    problem: Problem,
    draws: int = 1000,
    *,
    chains: int = 4,
    method: str = "auto",
    cores: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Belief:
    """The full posterior ``p(f | data) ∝ p(data | f) p(f)``.

    Parameters
    ----------
    problem : Problem
    draws, chains : int
        Draws in each chain, and chains. In closed form, draws are made only when asked for.
    method : {"auto", "mcmc", "nuts", "smc"}
        ``"auto"`` takes the fastest valid algorithm; ``belief.method`` names it. ``"mcmc"``
        samples even where there is a closed form. ``"nuts"`` and ``"smc"`` run PyMC's samplers on
        `to_pymc` as they are, and only warn if their checks fail.
    cores : int, optional
        By default all. The result does not depend on it.
    random_seed : int or numpy.random.Generator, optional
    progressbar : bool
        Whether to show one for work that takes more than a moment.

    Raises
    ------
    ConvergenceError
        If no sampler passes its checks. It carries the last attempt as ``.belief``.

    Examples
    --------
    >>> prior = bq.independent(0.5).around(1) | bq.independent(0.5).around(-1)
    >>> problem = bq.Problem(bq.Grid(x=[0, 1]), prior, bq.value(0).observed(0.25, noise=0.5))
    >>> bq.sample(problem).weights.round(3).tolist()
    [0.731, 0.269]
    """
    require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
    shape = as_count(chains, "chains"), as_count(draws, "draws")
    cores = None if cores is None else as_count(cores, "cores")
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}.")
    rng = create_generator(random_seed)
    if isinstance(problem, ModelProblem):
        return sample_model(problem, method, shape, rng, WorkerPool(cores or -1, progressbar))
    seed = int(rng.integers(2**63))  # of the draws that the belief makes later
    if method == "auto" and problem.form.is_gaussian:
        return compute_exact_posterior(problem, shape, seed)
    check_identified(problem.form)
    if method in ("nuts", "smc"):
        from bayesq.inference.pymc.samplers import run_pymc_sampler  # it imports PyMC

        return check_quadrature_error(
            run_pymc_sampler(problem, method, shape, cores, rng, progressbar)
        )
    return _sample_posterior(problem, shape, seed, rng, WorkerPool(cores or -1, progressbar))


def _sample_posterior(
    problem: Problem,
    shape: tuple[int, int],
    seed: int,
    rng: np.random.Generator,
    workers: WorkerPool,
) -> Belief:
    """The belief from the first sampler that passes its checks; ``shape`` is (chains, draws)."""
    with limit_threads():
        form, normalizer_se = normalize_components(problem.form, rng, workers)
        result = run_samplers(form, shape, rng, workers)
    draw_count, evidence = shape[0] * shape[1], result.log_normalizer
    if evidence is not None:
        evidence = Estimate(evidence.value, float(np.hypot(evidence.se, normalizer_se)))
    hyperparameters = form.hyperparameters.constrain_draws(result.thetas.reshape(draw_count, -1))
    weights = result.component_weights.mean(axis=0)
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights)
    # An error δ in one component's log normalizer moves its weight w by δ w (1 - w).
    shift = normalizer_se * np.sqrt(2) * (weights * (1 - weights)).max()
    errors = {
        "normaliser_se": normalizer_se,
        "weights_se": float(np.hypot(result.diagnostics["weights_se"], shift)),
    }
    posterior = EmpiricalPosterior(
        draws=Draws(
            result.states.reshape(draw_count, -1), result.components.ravel(), hyperparameters
        ),
        stats={name: values.ravel() for name, values in result.stats.items()},
        log_weights=log_weights,
        shape=shape,
        seed=seed,
        layout=problem.form.layout,
    )
    belief = Belief(
        problem=problem,
        method=result.method,
        posterior=posterior,
        estimate_evidence=partial(estimate_log_evidence, problem, evidence, seed),
        diagnostics=result.diagnostics | errors,
    )
    check_quadrature_error(belief)
    if not result.passed:
        raise ConvergenceError(
            f"No sampler passed its checks ({'; '.join(result.diagnostics['tried'])}). The "
            "posterior may be improper, or have many separate modes: tighten the priors, or ask "
            "for more draws. The last attempt is in this error's .belief.",
            belief,
        )
    return belief
