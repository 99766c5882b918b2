"""Draws from a PyMC model's prior, and of its observed variables."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from bayesq.inference.user_model.belief import ModelBelief
from bayesq.inference.user_model.graph import ModelGraph
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.inference.user_model.sampler import sample_model
from bayesq.parallel import WorkerPool
from bayesq.posterior.estimate import Estimate
from bayesq.validation import Floats


def sample_model_prior(
    problem: ModelProblem, shape: tuple[int, int], rng: np.random.Generator, workers: WorkerPool
) -> ModelBelief:
    """Sample ancestrally or, where potentials or transforms restrict the prior, by MCMC."""
    graph, seed = problem.graph, int(rng.integers(2**63))
    graph.check_proper_prior()
    fields: dict[str, Any] = {"prior_of": problem}
    if graph.is_prior_generative:
        states = graph.draw_initial_states(shape[0] * shape[1], rng).reshape(*shape, -1)
        method = "ancestral"
    else:
        prior = ModelProblem(ModelGraph.from_prior(graph), {}, problem.unknown_names)
        belief = sample_model(prior, "auto", shape, rng, workers)
        states, method = belief.posterior.draws.x.reshape(*shape, -1), belief.method
        fields |= {"stats": belief.posterior.stats, "diagnostics": belief.diagnostics}
    return ModelBelief.from_states(problem, states, method, seed, partial(Estimate, 0.0), **fields)


def simulate_model(
    problem: ModelProblem, rng: np.random.Generator
) -> tuple[xr.Dataset, ModelProblem]:
    """Return the variables at one prior draw, and the problem with its data drawn given them."""
    state = sample_model_prior(problem, (1, 1), rng, WorkerPool(1)).posterior.draws.x
    return problem.domain.label_states(state, {}), redraw_observations(problem, state[0], rng)


def redraw_observations(
    problem: ModelProblem, state: Floats, rng: np.random.Generator
) -> ModelProblem:
    """Return the problem with all observed variables drawn jointly given ``state``."""
    return problem.replace_observations(problem.graph.draw_observations(state, rng))
