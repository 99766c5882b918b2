"""The belief before the data."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

from bayesq.inference.ancestral import check_proper_prior, is_unconditioned, sample_ancestrally
from bayesq.inference.full_posterior import sample
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.inference.user_model.simulation import sample_model_prior
from bayesq.parallel import WorkerPool
from bayesq.posterior.belief import Belief
from bayesq.posterior.empirical import EmpiricalPosterior
from bayesq.posterior.estimate import Estimate
from bayesq.specification import Problem
from bayesq.symbolic.hyperparameters import draw_unknowns
from bayesq.validation import Seed, as_count, create_generator, require_type


def sample_prior(
    problem: Problem,
    draws: int = 1000,
    *,
    chains: int = 4,
    method: str = "auto",
    cores: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Belief:
    """The belief before the data. Its ``idata`` holds ``prior`` and ``prior_predictive``.

    The prior must be proper. The arguments are those of `sample`.

    Examples
    --------
    >>> data = bq.value(0).observed(1, noise=0.1)
    >>> problem = bq.Problem(bq.Grid(x=[0, 1]), bq.independent(2), data)
    >>> bq.sample_prior(problem).sd().values
    array([2., 2.])
    """
    require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
    shape = as_count(chains, "chains"), as_count(draws, "draws")
    rng, draw_count = create_generator(random_seed), shape[0] * shape[1]
    if isinstance(problem, ModelProblem):
        return sample_model_prior(problem, shape, rng, WorkerPool(cores or -1, progressbar))
    check_proper_prior(problem)
    prior_problem = copy.replace(problem, data=None)
    model, unknowns = prior_problem.form, problem.form.unknowns
    fields: dict[str, Any] = {"prior_of": problem, "estimate_evidence": partial(Estimate, 0.0)}
    if method == "auto" and model.unknowns and is_unconditioned(model):
        states, log_weights = sample_ancestrally(problem, draw_count, rng)
        seed = int(rng.integers(2**63))
        posterior = EmpiricalPosterior(
            draws=states, layout=model.layout, log_weights=log_weights, shape=shape, seed=seed
        )
        return Belief(problem=prior_problem, method="ancestral", posterior=posterior, **fields)
    options: dict[str, Any] = {"cores": cores, "random_seed": rng, "progressbar": progressbar}
    belief = replace(
        sample(prior_problem, draws, chains=chains, method=method, **options), **fields
    )
    if len(unknowns) == len(model.unknowns):
        return belief
    # The hyperparameters that occur only in the data's devices.
    states = belief.posterior.draw_states()
    hyperparameters = draw_unknowns(unknowns, states.hyperparameters, draw_count, rng)
    states = replace(states, hyperparameters=hyperparameters)
    return replace(belief, posterior=EmpiricalPosterior.from_posterior(belief.posterior, states))
