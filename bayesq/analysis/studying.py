"""The comparison over simulated data sets."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from functools import singledispatch
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import pandas as pd

from bayesq.analysis import repeating
from bayesq.analysis.generalization.gap import GAP_COLUMNS
from bayesq.analysis.methods import validate_comparison_arguments
from bayesq.analysis.model_problems import build_model_simulator
from bayesq.analysis.shared_posterior import has_shared_outcomes
from bayesq.analysis.simulating import DesignSimulator, Simulator, StudyWorker
from bayesq.analysis.truths import Truth, TruthBatch
from bayesq.decisions import Decision
from bayesq.domains import Domain
from bayesq.domains.alignment import align_vector
from bayesq.inference.prior import sample_prior
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.likelihoods.devices import InputNoise
from bayesq.model.factors import Observations
from bayesq.specification import Problem, Question, Statement
from bayesq.specification.information import Observed
from bayesq.validation import Seed, as_count, create_generator

MAX_SIZE = 10_000_000  # observations in one data set: 80 MB per array
_THINNING = 20  # Markov chain draws per truth, so that truths are nearly independent


def study(
    problem: Problem,
    decision: Decision,
    *,
    repeats: int,
    sizes: Iterable[int] | None = None,
    truth: Any = None,
    methods: Iterable[str] | None = None,
    ci_prob: float = 0.89,
    gap: bool | Mapping[str, Any] = False,
    n_jobs: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """The methods of `compare` on simulated data sets, each scored against its own truth.

    Parameters
    ----------
    problem : Problem
        Its data give the questions and devices; their answers are drawn anew.
    decision : Decision
    repeats : int
    sizes : list of int, optional
        Numbers of answers, for a learning curve. A repeat asks the data's questions in a random
        order, and again when they run out; its smaller data sets are parts of its larger ones.
    truth : array-like, function of position or statement, optional
        By default each repeat draws one from the prior. Give a function to keep it fixed, or
        another prior to draw from that while the methods use the problem's prior.
    methods : list of str, optional
        The methods to run in addition to ``"bayes"``; see `compare`.
    ci_prob : float
        The probability of the intervals whose coverage is measured.
    gap : bool or dict
        Add ERM's ``empirical_risk``, ``bootstrap_risk``, ``out_of_bag_risk`` and ``risk_bound``. A
        dict holds ``resamples``, ``max_loss`` or ``confidence`` for `generalization.erm_gap`. They
        estimate ``true_risk`` if the decision asks the data's questions with the same device.
    n_jobs : int, optional
        As in joblib, whose ``parallel_config`` also applies. The numbers do not depend on it.

    Returns
    -------
    DataFrame
        A row for each ``repeat``, ``size`` and ``method``, with its ``true_risk``; its ``regret``
        against ``bayes``; the ``coverage``, which is the probability of a future answer in the
        method's interval; and the ``reason`` if it failed. `summarize` gives means and errors.

    Examples
    --------
    >>> problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), bq.value(0).observed(0, noise=1))
    >>> guess = bq.Decision(bq.value(0), bq.losses.Squared(), noise=0)
    >>> bq.study(problem, guess, repeats=3, sizes=[1, 4], methods=["erm"], random_seed=1).shape
    (12, 7)
    """
    names = validate_comparison_arguments(problem, decision, methods)
    count = as_count(repeats, "repeats")
    if truth is None:
        problem = problem.extend_domain(decision)
    requested_sizes = None if sizes is None else _validate_sizes(sizes)
    repeating.check_row_count(count * len(names) * len(requested_sizes or [0]))
    probability, rng = repeating.validate_ci_prob(ci_prob), create_generator(random_seed)
    entropy = int(rng.integers(2**63))
    gap_options = gap if isinstance(gap, Mapping) else {} if gap else None
    truths, simulator = build_simulator(problem, decision, truth, requested_sizes, count, rng)
    worker = StudyWorker(simulator, decision, names, probability, entropy, gap_options)
    worker = worker.attach_shared_posterior(first := next(truths))
    rows = repeating.run_repeats(
        worker,
        chain([first], truths),
        count,
        n_jobs,
        progressbar,
        is_fast=worker.shared_posterior is not None and has_shared_outcomes(names),
        pack=TruthBatch.from_pairs,
    )
    columns = ["repeat", "size", "method", "true_risk", "regret", "coverage", "reason"]
    if worker.gap_options is not None:
        columns += GAP_COLUMNS
    results = pd.DataFrame(rows, columns=columns)
    results.attrs["ci_prob"] = worker.ci_prob
    return results


@singledispatch
def build_simulator(
    problem: Problem,
    decision: Decision,
    truth: Any,
    sizes: tuple[int, ...] | None,
    count: int,
    rng: np.random.Generator,
) -> tuple[Iterator[Truth], Simulator]:
    """Return ``count`` truths, and the simulator of data sets for this type of problem."""
    lengths = tuple(len(answers.y) for answers in problem.answers)
    design = problem if sizes is None else _replicate_design(problem, sum(lengths), max(sizes))
    simulator = DesignSimulator(design, sizes, lengths)
    return _draw_truths(problem, decision, truth, count, rng), simulator


build_simulator.register(ModelProblem, build_model_simulator)


def _validate_sizes(sizes: Any) -> tuple[int, ...]:
    """Return the distinct ``sizes`` in increasing order."""
    given = np.atleast_1d(sizes if np.ndim(sizes) or not isinstance(sizes, Iterable) else [*sizes])
    counts = sorted({as_count(size, "Each of sizes", minimum=0) for size in given.tolist()})
    if not counts or counts[-1] > MAX_SIZE:
        raise ValueError(f"sizes must list one or more numbers of answers, up to {MAX_SIZE:,}.")
    return tuple(counts)


def _replicate_design(problem: Problem, observation_count: int, size: int) -> Problem:
    """Return the problem with its design repeated to at least ``size`` observations."""
    if len(problem.answers) < len(problem.data_factors) or (size and not observation_count):
        raise ValueError("sizes needs data made of plain observed calls, to take questions from.")
    if size <= observation_count or problem.data is None:
        return problem
    count = -(-size // observation_count)
    data: Any = []
    for statement, answers in zip(problem.data.conjuncts, problem.answers, strict=True):
        if len(answers.y):
            data += _repeat_statement(statement, answers, count, problem.domain)
    return copy.replace(problem, data=data)


def _repeat_statement(
    statement: Any, answers: Observations, count: int, domain: Domain
) -> list[Observed]:
    """Return ``observed`` calls that hold each of the statement's given answers ``count`` times."""
    if isinstance(statement.device, InputNoise):  # it cannot relocate an indexed question
        return [copy.replace(statement, name=None) for _ in range(count)]
    indices = np.tile(answers.index, count)
    functional = statement.question.compile_functional(domain)

    def select_entries(name: str, value: Any) -> Any:
        if isinstance(value, Question):
            return value[indices] if value.compile_functional(domain).size > 1 else value
        value = align_vector(value, name, domain, functional, missing=True)
        return value[indices] if value.ndim else value

    device = statement.device.map_parameters(select_entries)
    return [
        Observed(statement.question[indices], np.tile(answers.y, count), device, statement.name)
    ]


def _draw_truths(
    problem: Problem, decision: Decision, truth: Any, count: int, rng: np.random.Generator
) -> Iterator[Truth]:
    """Return ``count`` truths, drawn in one call so that the prior is factorized once."""
    if truth is not None and not isinstance(truth, Statement):
        return repeat(Truth.from_template(truth, problem, decision), count)
    source = Problem(problem.domain, problem.prior, beta=problem.beta)
    if truth is not None:
        source = Problem(problem.domain, truth)
        functional = decision.question.compile_functional(problem.domain)
        functional.drop_extensions().build_matrix(source.form.layout)  # raises for an absent part
    form = source.form
    step = 1 if form.is_gaussian or not any(g.factors for g in form.groups) else _THINNING
    chains = 1 if step == 1 else 4
    draws = count if step == 1 else max(1000, -(-count * step // chains))
    belief = sample_prior(source, draws, chains=chains, random_seed=rng, progressbar=False)
    truths = (
        Truth(
            block.x[i],
            belief.posterior.layout,
            {name: block.broadcast_hyperparameter(name)[i] for name in block.hyperparameters},
        )
        for block in belief.posterior.iterate_draws()
        for i in range(len(block))
    )
    stride = belief.shape[0] * belief.shape[1] // count
    return islice(truths, 0, stride * count, stride)
