"""The method comparison on recorded data: on curves, or from rolling origins in one series."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bayesq.analysis import repeating
from bayesq.analysis.methods import Outcome, validate_comparison_arguments
from bayesq.analysis.recorded_outcomes import (
    check_data_replaceable,
    compute_realized_coverages,
    compute_realized_loss,
    extract_observations,
    validate_curves,
)
from bayesq.analysis.rolling_origin import SeriesSplitter, TableSplitter
from bayesq.analysis.shared_posterior import (
    SharedPosterior,
    add_remaining_outcomes,
    has_shared_outcomes,
)
from bayesq.decisions import Decision
from bayesq.decisions.decision import BoundDecision
from bayesq.errors import BayesqError
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.regression import Regression
from bayesq.specification import Problem
from bayesq.specification.replacement import replace_observations
from bayesq.validation import Floats, Seed, create_generator, require_type, to_pandas

type _Results = tuple[BoundDecision, dict[str, Outcome], dict[str, MarginalDistribution]]


def backtest(
    problem: Problem,
    decision: Decision | Callable[[Any], Decision],
    curves: Any = None,
    *,
    origins: Iterable[Any] | None = None,
    time: Hashable | None = None,
    methods: Iterable[str] | None = None,
    ci_prob: float = 0.89,
    n_jobs: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Run the methods of `compare` on recorded data, and score them on the recorded outcomes.

    Give either ``curves`` or ``origins``. No noise is added. Where an outcome is missing, the loss
    is over the other questions, with their weights scaled up.

    Parameters
    ----------
    problem : Problem
        Its prior should not have seen the outcomes. The default priors of a `Regression` are
        rebuilt at each origin from the earlier rows.
    decision : Decision, or a function from an origin to one
    curves : array-like or DataFrame, optional
        A row for each curve, over the nodes; for a counting device, the counts. Each answers the
        data's questions and then the decision's. Columns that are named as the nodes go by name.
    origins : list of positions or dates, optional
        Each fit sees the problem's answers up to and including an origin, and its decision is
        scored on the later answers.
    time : str, optional
        The grid's axis or the table's column that ``origins`` refer to, if several could be.
    methods, ci_prob, n_jobs
        As in `study`.

    Returns
    -------
    DataFrame
        A row for each ``curve`` or ``origin``, and ``method``, with the realized ``loss``; its
        ``regret`` against ``bayes``; the ``coverage``, which is the fraction of answers in the
        method's interval; and the ``reason`` if it failed. `summarize` gives means and errors.

    Examples
    --------
    >>> data = bq.value([0, 1, 2]).observed([1, 2, 5], noise=0)
    >>> problem = bq.Problem(bq.Grid(day=[0, 1, 2]), bq.smooth(order=1, sd=1), data)
    >>> def build_decision(origin):
    ...     return bq.Decision(bq.value(origin + 1), bq.losses.Squared(), noise=0)
    >>> bq.backtest(problem, build_decision, origins=[0, 1], methods=[])["loss"].round(6).tolist()
    [1.0, 9.0]
    """
    require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
    if (curves is None) == (origins is None) or (origins is None and time is not None):
        raise ValueError("Give either curves, or origins with an optional time, and not both.")
    check_data_replaceable(problem)
    entropy = int(create_generator(random_seed).integers(2**63))
    settings = partial(_Scorer, repeating.validate_ci_prob(ci_prob), entropy)
    worker: _CurveWorker | _OriginWorker
    if origins is None:
        worker, items = _prepare_curves(problem, decision, curves, methods, settings)
        is_labeled = isinstance(curves, pd.DataFrame)
        labels = curves.index.to_flat_index() if is_labeled else pd.RangeIndex(len(items))
    else:
        labels = _validate_origins(origins)
        worker, items = _prepare_origins(problem, decision, list(labels), time, methods, settings)
    repeating.check_row_count(len(items) * len(worker.scorer.methods))
    rows = repeating.run_repeats(
        worker, items, len(items), n_jobs, progressbar, is_fast=worker.is_fast
    )
    key = "curve" if origins is None else "origin"
    results = pd.DataFrame(rows, columns=[key, "method", "loss", "regret", "coverage", "reason"])
    results[key] = labels[results[key]]
    results.attrs["ci_prob"] = worker.scorer.ci_prob
    if isinstance(worker, _OriginWorker):
        results.attrs["time"] = worker.splitter.time
    return results


@dataclass(frozen=True, eq=False)
class _Scorer:
    """Runs the methods on one data set, and scores them on its recorded outcomes."""

    ci_prob: float
    entropy: int
    methods: tuple[str, ...]

    def create_rng(self, index: int) -> np.random.Generator:
        """Return the generator of the data set ``index``."""
        return np.random.default_rng([self.entropy, index])

    def run_methods(self, index: int, problem: Problem, decision: Decision) -> _Results:
        """Return the bound decision, and each method's outcome and predictive distribution."""
        outcomes = repeating.run_methods(problem, decision, self.methods, self.create_rng(index))
        beliefs = (each.belief for each in outcomes.values() if each.belief is not None)
        task = decision.bind_domain(problem.domain, next((b.unknowns for b in beliefs), None))
        return task, outcomes, repeating.build_predictives(outcomes, task.measurement)

    def build_rows(self, index: int, run: Callable[[], _Results], y: Floats) -> list[repeating.Row]:
        """Return the rows of the results of ``run``; if any cannot be scored, all give a reason."""
        try:
            task, outcomes, distributions = run()
            losses = {
                name: compute_realized_loss(task, each.action.values, y)
                for name, each in outcomes.items()
                if each.action is not None
            }
            coverages = compute_realized_coverages(task, distributions, y, self.ci_prob)
        except BayesqError as error:
            outcomes = dict.fromkeys(self.methods, Outcome(None, reason=str(error)))
            losses, coverages = {}, {}
        return repeating.build_result_rows((index,), outcomes, losses, coverages)


@dataclass(frozen=True, eq=False)
class _CurveWorker:
    """Evaluates the methods on a batch of ``(index, curve)`` pairs."""

    scorer: _Scorer
    problem: Problem
    decision: Decision
    shared_posterior: SharedPosterior | None

    @property
    def is_fast(self) -> bool:
        """Whether no curve needs a solve of its own."""
        return self.shared_posterior is not None and has_shared_outcomes(self.scorer.methods)

    def __call__(self, curves: Sequence[tuple[int, Floats]]) -> list[repeating.Row]:
        problem, decision, scorer = self.problem, self.decision, self.scorer
        data_sets = {index: _extract_data_set(problem, curve) for index, curve in curves}
        shared = {}
        if self.shared_posterior is not None:
            complete = {index: ys for index, ys in data_sets.items() if _is_complete(ys)}
            task = decision.bind_domain(problem.domain, {})
            results = self.shared_posterior.compute_outcomes(
                task, scorer.methods, [*complete.values()]
            )
            shared = dict(zip(complete, results, strict=True))

        def run_methods(index: int) -> _Results:
            ys = data_sets[index]
            if index not in shared:
                return scorer.run_methods(index, replace_observations(problem, ys), decision)
            rng = scorer.create_rng(index)
            return task, *add_remaining_outcomes(
                shared[index], problem, ys, decision, scorer.methods, rng
            )

        future, rows = decision.build_measurement(problem.domain), []
        for index, curve in curves:
            y = extract_observations(future, curve)
            rows += scorer.build_rows(index, partial(run_methods, index), y)
        return rows


@dataclass(frozen=True, eq=False)
class _OriginWorker:
    """Evaluates the methods on a batch of ``(index, (origin, decision, outcomes))`` pairs."""

    scorer: _Scorer
    splitter: SeriesSplitter | TableSplitter
    is_fast = False

    def __call__(self, items: Sequence[tuple[int, Any]]) -> list[repeating.Row]:
        rows = []
        for index, (origin, decision, y) in items:
            try:
                rows += self.scorer.build_rows(
                    index, partial(self._run_methods, index, origin, decision), y
                )
            except (TypeError, ValueError) as error:
                error.add_note(f"This happened in the fit to the answers up to origin {origin}.")
                raise
        return rows

    def _run_methods(self, index: int, origin: Any, decision: Decision) -> _Results:
        """Run the methods on the answers up to ``origin``."""
        return self.scorer.run_methods(index, self.splitter.select_past(origin), decision)


def _prepare_curves(
    problem: Problem, decision: Any, curves: Any, methods: Any, settings: Callable[..., _Scorer]
) -> tuple[_CurveWorker, Any]:
    """Return the worker and the validated curves; ``settings`` builds the scorer."""
    scorer = settings(validate_comparison_arguments(problem, decision, methods))
    values = validate_curves(curves, problem.domain)
    # This raises early for a question that a curve cannot answer.
    extract_observations(decision.build_measurement(problem.domain), values[0])
    first = next(filter(_is_complete, map(partial(_extract_data_set, problem), values)), None)
    shared = None
    if first is not None and SharedPosterior.is_applicable(problem, decision):
        shared = SharedPosterior.from_data_set(problem, decision, first)
    return _CurveWorker(scorer, problem, decision, shared), values


def _prepare_origins(
    problem: Problem,
    build_decision: Any,
    origins: list[Any],
    time: Hashable | None,
    methods: Any,
    settings: Callable[..., _Scorer],
) -> tuple[_OriginWorker, Any]:
    """Return the worker, and each origin with its decision and its outcomes."""
    if not problem.answers:
        raise ValueError("origins split the problem's data, and it has none; give it the series.")
    decisions = [build_decision(x) if callable(build_decision) else build_decision for x in origins]
    for origin, each in zip(origins, decisions, strict=True):
        require_type(each, Decision, f"The decision at origin {origin}", "bq.Decision(...)")
    scorer = settings(validate_comparison_arguments(problem, decisions[0], methods))
    splitter = (
        TableSplitter.from_problem(problem, time, origins, decisions)
        if isinstance(problem, Regression)
        else SeriesSplitter.from_problem(problem, time)
    )
    outcomes = list(map(splitter.find_outcomes, origins, decisions, strict=True))
    if all(np.isnan(y).all() for y in outcomes):
        raise ValueError(
            "No answer after an origin scores its decision. Ask the data's own questions, or about "
            f"rows as they are in the table, at a {splitter.time} later than the origin."
        )
    return _OriginWorker(scorer, splitter), list(zip(origins, decisions, outcomes, strict=True))


def _validate_origins(origins: Any) -> pd.Index:
    """Return ``origins`` as an index of distinct values."""
    origins = to_pandas(origins)
    is_listed = isinstance(origins, Iterable) and not isinstance(origins, str)
    values = origins if np.ndim(origins) == 1 else list(origins) if is_listed else [origins]
    labels = pd.Index(values)
    if not len(labels) or labels.hasnans or labels.has_duplicates:
        raise ValueError("origins must list one or more distinct positions or dates, none missing.")
    return labels


def _extract_data_set(problem: Problem, curve: Floats) -> list[Floats]:
    """Return the curve's answers to each ``observed`` call."""
    return [extract_observations(answers.measurement, curve) for answers in problem.answers]


def _is_complete(ys: list[Floats]) -> bool:
    """Whether no answer is missing."""
    return not any(np.isnan(y).any() for y in ys)
