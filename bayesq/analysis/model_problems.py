"""The parts of `compare` and `study` that are specific to problems from `from_pymc`."""

from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from bayesq.analysis.cases import Case, classify_case
from bayesq.analysis.simulating import DataSets, Simulator
from bayesq.analysis.truths import Truth
from bayesq.decisions import Decision, losses
from bayesq.decisions.decision import BoundDecision
from bayesq.errors import NotApplicableError
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.inference.user_model.simulation import redraw_observations, sample_model_prior
from bayesq.lazy_imports import pm
from bayesq.parallel import WorkerPool


@classify_case.register(ModelProblem)
def classify_model_case(problem: ModelProblem, decision: Decision, task: BoundDecision) -> Case:
    """Return case B or C for a squared loss on one homoscedastic normal variable."""
    graph, names = problem.graph, list(problem.observations)
    is_normal = len(names) == 1 and isinstance(graph.model[names[0]].owner.op, pm.Normal)
    is_homoscedastic = is_normal and all(graph.get_parameters(names[0])[1].type.broadcastable)
    if not (is_homoscedastic and isinstance(decision.loss, losses.Squared) and not decision.risk):
        return Case.from_description(
            "non-approximation",
            f"{decision.risk or decision.loss!r} is not the negative log-likelihood, so ERM "
            "and MaP-MiR need not agree.",
        )
    if decision.cost is not None or decision.actions is not None:
        return Case.from_description(
            "C", "the action has a cost or is restricted, so ERM and MaP-MiR need not agree."
        )
    return Case.from_description(
        "B",
        "there is a prior but no cost, so MaP and MaP-MiR agree, and ERM equals them at a penalty "
        "of twice the noise variance.",
    )


def build_model_simulator(
    problem: ModelProblem,
    decision: Decision,
    truth: Any,
    sizes: tuple[int, ...] | None,
    count: int,
    rng: np.random.Generator,
) -> tuple[Iterator[Truth], Simulator]:
    """Return ``count`` values of the free variables, and the simulator of data sets."""
    if sizes is not None:
        raise NotApplicableError("The model fixes its data's shape; build a model for each size.")
    simulator = partial(_simulate_data_sets, problem)
    if truth is not None:
        return repeat(Truth.from_template(truth, problem, decision), count), simulator
    draws = count if problem.graph.is_prior_generative else max(count, 1000)
    prior = sample_model_prior(problem, (1, draws), rng, WorkerPool(1)).posterior
    rows = np.arange(count) * draws // count
    unknowns = ({n: x[row] for n, x in prior.draws.hyperparameters.items()} for row in rows)
    return map(Truth, prior.draws.x[rows], repeat(prior.layout), unknowns), simulator


def _simulate_data_sets(problem: ModelProblem, truth: Truth, rng: np.random.Generator) -> DataSets:
    """Return the truth, and the problem with data drawn from it."""
    size = sum(y.size for y in problem.observations.values())
    return truth, [(size, redraw_observations(problem, truth.state, rng))]
