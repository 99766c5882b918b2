"""Parallel repeats of a comparison, and their summary statistics."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd

from bayesq.analysis.generalization.gap import GAP_COLUMNS
from bayesq.analysis.methods import MethodComparison, Outcome
from bayesq.decisions.estimates import compute_inflation
from bayesq.errors import SizeLimitError
from bayesq.model.measurement import Measurement
from bayesq.parallel import WorkerPool
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.specification import Problem
from bayesq.validation import Floats, as_count, as_number, require_type

MAX_ROWS = 10_000_000
# (target task count, minimum and maximum repeats per task). Dispatching a task costs as much as
# several closed-form repeats.
_TASK_SIZES, _FAST_TASK_SIZES = (16, 1, 64), (4, 25, 250)


type Row = tuple[Any, ...]

# Compiled functions are shared within a process and are not thread-safe.
_COMPILED_FUNCTION_LOCK = threading.RLock()


def run_repeats[T](
    repeat: Callable[[T], list[Row]],
    items: Iterable[Any],
    count: int,
    n_jobs: int | None,
    progressbar: bool,
    *,
    is_fast: bool = False,
    pack: Callable[[Any], T] = list,  # type: ignore[assignment]
) -> list[Row]:
    """Run ``repeat`` on batches of the ``count`` items, and concatenate the rows in order.

    A batch is ``pack`` of ``(index, item)`` pairs. Its size is independent of ``n_jobs``.
    """
    if n_jobs is not None and as_count(n_jobs, "n_jobs", minimum=-1024) == 0:
        raise ValueError("n_jobs must not be 0; use -1 for all cores.")
    task_count, min_size, max_size = _FAST_TASK_SIZES if is_fast else _TASK_SIZES
    size = int(np.clip(-(-count // task_count), min_size, max_size))
    batches = map(pack, batched(enumerate(items), size, strict=False))
    results = WorkerPool(n_jobs, progressbar).map(
        partial(_run_batch, repeat), batches, label="Comparing", task_count=-(-count // size)
    )
    return [row for rows in results for row in rows]


def _run_batch[T](repeat: Callable[[T], list[Row]], batch: T) -> list[Row]:
    """Return the rows of ``batch``, computed under the lock."""
    with _COMPILED_FUNCTION_LOCK:
        return repeat(batch)


def check_row_count(count: int) -> None:
    """Raise if a result of ``count`` rows exceeds `MAX_ROWS`."""
    if count > MAX_ROWS:
        raise SizeLimitError(
            f"The result has {count:,} rows; the limit is {MAX_ROWS:,}. Repeat less."
        )


def validate_ci_prob(ci_prob: Any) -> float:
    """Return ``ci_prob`` as a float in (0, 1)."""
    if not 0 < (value := as_number(ci_prob, "ci_prob")) < 1:
        raise ValueError(f"ci_prob must lie strictly between 0 and 1, not {value:g}.")
    return value


def run_methods(
    problem: Problem, decision: Any, methods: Sequence[str], rng: np.random.Generator
) -> dict[str, Outcome]:
    """Return each method's outcome on one data set, computed on one core."""
    return MethodComparison(problem, decision, rng, cores=1, progressbar=False).run_methods(methods)


def build_predictives(
    outcomes: dict[str, Outcome], measurement: Measurement
) -> dict[str, MarginalDistribution]:
    """Return the predictive distribution of each method that has a belief."""
    beliefs = {name: each.belief for name, each in outcomes.items() if each.belief is not None}
    return {
        name: belief.build_predictive(measurement).marginals for name, belief in beliefs.items()
    }


def compute_interval(distribution: MarginalDistribution, ci_prob: float) -> tuple[Floats, Floats]:
    """Return the bounds of each entry's equal-tailed interval."""
    return distribution.quantile((1 - ci_prob) / 2), distribution.quantile((1 + ci_prob) / 2)


def build_result_rows(
    key: Row,
    outcomes: dict[str, Outcome],
    losses: dict[Any, float],
    coverages: dict[str, float],
) -> list[Row]:
    """Return a row ``(*key, method, loss, regret, coverage, reason)`` for each method."""
    best, rows = losses.get("bayes", np.nan), []
    for name, outcome in outcomes.items():
        loss = losses.get(name, np.nan)
        rows.append((*key, name, loss, loss - best, coverages.get(name, np.nan), outcome.reason))
    return rows


def summarize(results: pd.DataFrame) -> pd.DataFrame:
    """The means of a `study` or a `backtest`, with their standard errors, by size and method.

    ``regret`` is paired: each repeat's loss less that of ``bayes`` on the same data. ``failed``
    counts the repeats in which a method had no action; ``reason`` is the first such reason. The
    means are over the other ``repeats``. Errors allow for autocorrelation between origins.

    Examples
    --------
    >>> problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), bq.value(0).observed(0, noise=1))
    >>> guess = bq.Decision(bq.value(0), bq.losses.Squared(), noise=0)
    >>> results = bq.study(problem, guess, repeats=5, methods=["erm"], random_seed=1)
    >>> bq.summarize(results).loc[1, "repeats"].to_dict()
    {'bayes': 5, 'erm': 5}
    """
    require_type(results, pd.DataFrame, "results", "bq.study(...) or bq.backtest(...)")
    loss = "true_risk" if "true_risk" in results else "loss"
    if missing := {"method", loss, "regret", "coverage", "reason"} - set(results.columns):
        raise ValueError(f"results lacks {sorted(missing)}; pass what study or backtest gave.")
    reasons = results["reason"].mask(results["reason"] == "")
    results = results.assign(reason=reasons)
    if is_serial := "origin" in results:
        results = results.sort_values("origin", kind="stable")
    groups = results.groupby(["size", "method"] if "size" in results else "method", sort=False)
    columns = {}
    further_risks = [name for name in GAP_COLUMNS if name in results]
    for name in (loss, "regret", "coverage", *further_risks):
        columns[name], columns[f"{name}_se"] = groups[name].mean(), groups[name].sem()
        if is_serial:
            inflation = groups[name].agg(lambda x: compute_inflation(x.dropna().to_numpy()[None]))
            columns[f"{name}_se"] *= np.maximum(inflation, 1)
    counts = {"repeats": groups[loss].count(), "failed": groups["reason"].count()}
    return pd.DataFrame(columns | counts | {"reason": groups["reason"].first().fillna("")})
