"""Simulation of a function and of data from a problem's prior."""

import numpy as np
import xarray as xr

from bayesq.errors import NotApplicableError
from bayesq.inference.ancestral import check_proper_prior, is_unconditioned, sample_ancestrally
from bayesq.inference.prior import sample_prior
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.inference.user_model.simulation import simulate_model
from bayesq.model.factors import DensityFactor, LikelihoodMixture, Observations
from bayesq.model.layout import FUNCTION, Layout
from bayesq.posterior.draws import Draws
from bayesq.posterior.observations import draw_replicates
from bayesq.specification import Problem
from bayesq.specification.information import Observed
from bayesq.specification.replacement import replace_observations
from bayesq.specification.statements import Either, Statement
from bayesq.symbolic.graphs import is_symbolic
from bayesq.validation import Seed, create_generator, require_type


def simulate(problem: Problem, random_seed: Seed = None) -> tuple[xr.DataArray, Problem]:
    """A function drawn from the prior, and the problem with its data redrawn from that function.

    Missing answers stay missing. The function's ``attrs`` hold the unknowns that were drawn with
    it, and for an OR its ``"alternative"``.

    Examples
    --------
    >>> data = bq.value(0).observed(0, noise=0)
    >>> problem = bq.Problem(bq.Grid(x=[0, 1]), bq.independent(2), data)
    >>> truth, simulated = bq.simulate(problem, random_seed=1)
    >>> bool(np.isclose(bq.sample(simulated).mean()[0], truth[0]))
    True
    """
    require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
    if isinstance(problem, ModelProblem):
        return simulate_model(problem, create_generator(random_seed))  # type: ignore[return-value]
    model, rng = problem.prior_form, create_generator(random_seed)
    check_proper_prior(problem)
    if is_unconditioned(model):
        state, _ = sample_ancestrally(problem, 1, rng)
    else:
        belief = sample_prior(problem, 1, chains=1, random_seed=rng, progressbar=False)
        state = belief.posterior.draw_states()
    truth = problem.domain.label_values(state.x[0, model.layout[FUNCTION]]).rename("f")
    truth.attrs = {name: values[0] for name, values in state.hyperparameters.items()}
    if model.size > 1:
        truth.attrs["alternative"] = model.labels[state.component_indices[0]]
    return truth, simulate_data(problem, state, model.layout, rng)


def simulate_data(
    problem: Problem, state: Draws, layout: Layout, rng: np.random.Generator
) -> Problem:
    """The problem with its data redrawn at one draw of the state and hyperparameters."""
    if problem.data is None:
        return problem
    pairs = zip(problem.data.conjuncts, problem.data_factors, strict=True)
    factors = [_draw_observation_factor(statement, factor, rng) for statement, factor in pairs]
    ys = [y[0] for y in draw_replicates(factors, state, layout, rng)]
    return replace_observations(problem, ys, factors)


def _draw_observation_factor(
    statement: Statement, factor: DensityFactor, rng: np.random.Generator
) -> Observations:
    """The ``observed`` call that generates a statement's data; random for an OR of devices."""
    if isinstance(factor, Observations):
        return factor
    if isinstance(factor, LikelihoodMixture) and isinstance(statement, Either):
        calls = [branch for branch in statement.alternatives if isinstance(branch, Observed)]
        share_y = all(np.array_equal(call.y, calls[0].y, equal_nan=True) for call in calls)
        if share_y and len(calls) == len(factor.branches) and not is_symbolic(statement.weights):
            index = rng.choice(len(calls), p=np.exp([b.log_weight for b in factor.branches]))
            return _draw_observation_factor(calls[index], factor.branches[index].factors[0], rng)
    raise NotApplicableError(
        f"The data contain {statement!r}, which no device can redraw. Move it to the prior."
    )
