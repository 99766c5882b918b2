"""Comparing ways of choosing questions by their risk over time."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesq.analysis import repeating
from bayesq.analysis.experimental_design.oracles import Oracle, RecordedOracle, SimulatedOracle
from bayesq.analysis.experimental_design.sequential_design import (
    COLUMNS,
    DesignState,
    SequentialDesign,
)
from bayesq.analysis.recorded_outcomes import (
    check_data_replaceable,
    extract_observations,
    validate_curves,
)
from bayesq.analysis.truths import Truth
from bayesq.decisions import Decision
from bayesq.specification import Problem
from bayesq.specification.replacement import replace_observations
from bayesq.validation import Floats, Seed, as_count, create_generator


def compare_policies(
    problem: Problem,
    candidates: Any,
    decision: Decision,
    *,
    steps: int,
    policies: Any = ("risk", "information", "random"),
    repeats: int | None = None,
    truth: Any = None,
    curves: Any = None,
    noise: Any = None,
    device: Any = None,
    again: bool = False,
    draws: int = 1000,
    n_jobs: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Run `ask` under each policy, on the same truths with the same errors, or on real curves.

    Parameters
    ----------
    problem, candidates, decision, steps, noise, device, again, draws
        As in `ask`.
    policies : list of str, or dict
        Built-in policies, or any that `ask` takes, by a name of your choice.
    repeats : int
        How many simulations. Each draws a truth from the problem's posterior, unless ``truth`` is
        given.
    curves : array-like or DataFrame, optional
        In place of simulations, real curves as in `backtest`: each answers the problem's data and
        the candidates, and scores the actions.
    n_jobs : int, optional
        As in `study`.

    Returns
    -------
    DataFrame
        A row for each ``repeat``, ``policy`` and ``step``, with the columns of `Inquiry.table`. On
        real curves ``loss`` is the loss realised.

    Examples
    --------
    >>> problem = bq.Problem(bq.Grid(x=[0, 1]), bq.independent([1, 3]))
    >>> guess = bq.Decision(bq.value(0), bq.losses.Squared(), noise=0)
    >>> options = dict(steps=1, noise=1, policies=["risk", "information"], repeats=2)
    >>> results = bq.compare_policies(problem, bq.value(), guess, **options)
    >>> results[results.step == 1].groupby("policy")["risk"].mean().round(3).to_dict()
    {'information': 1.0, 'risk': 0.5}
    """
    design = SequentialDesign.from_arguments(
        problem, candidates, decision, noise, device, steps, again, draws
    )
    problem, named = design.candidates.problem, _validate_policies(policies)
    for policy in named.values():
        design.check_policy(policy, problem)
    if (curves is None) == (repeats is None) or (curves is not None and truth is not None):
        raise ValueError("Give either repeats (with or without truth) to simulate, or real curves.")
    values: Any = None
    if curves is not None:
        check_data_replaceable(problem)
        if again:
            raise ValueError("A recorded curve has one answer to each question; leave again off.")
        values = validate_curves(curves, problem.domain)
    count = as_count(repeats, "repeats") if values is None else len(values)
    repeating.check_row_count(count * len(named) * (design.steps + 1))
    true_state = None if truth is None else Truth.from_template(truth, problem, decision)
    design_arguments = (candidates, decision, noise, device, design.steps, again, draws)
    worker = _PolicyWorker(
        problem,
        design_arguments,
        named,
        true_state,
        int(create_generator(random_seed).integers(2**63)),
    )
    items = [None] * count if values is None else values
    rows = repeating.run_repeats(worker, items, count, n_jobs, progressbar)
    results = pd.DataFrame(rows, columns=["repeat", "policy", "step", *COLUMNS], dtype=object)
    results = results.astype({"repeat": int, "step": int, "risk": float, "loss": float})
    if isinstance(curves, pd.DataFrame):
        results["repeat"] = curves.index.to_flat_index()[results["repeat"]]
    return results


def _validate_policies(policies: Any) -> dict[Hashable, Any]:
    """Return the policies as a dict by name."""
    if not isinstance(policies, Mapping):
        listed = list(policies) if pd.api.types.is_list_like(policies) else [policies]
        if not all(isinstance(policy, str) for policy in listed):
            raise TypeError("Name policies of your own in a dict, such as {'fixed': [3, 7]}.")
        policies = dict(zip(listed, listed, strict=True))
    if not policies:
        raise ValueError("policies is empty; give at least one.")
    return dict(policies)


@dataclass(frozen=True, eq=False)
class _PolicyWorker:
    """Runs every policy on a batch of repeats, from the arguments of `SequentialDesign`."""

    problem: Problem
    design_arguments: tuple[Any, ...]
    policies: dict[Hashable, Any]
    truth: Truth | None
    entropy: int

    def __call__(self, items: Sequence[tuple[int, Floats | None]]) -> list[repeating.Row]:
        shared = DesignState(
            SequentialDesign.from_arguments(self.problem, *self.design_arguments),
            self.problem,
            self.entropy,
        )
        rows: list[repeating.Row] = []
        for repeat_index, curve in items:
            start, oracle = self._initialize_repeat(
                shared, curve, np.random.default_rng([self.entropy, repeat_index])
            )
            for name, policy in self.policies.items():
                steps = start.run_policy(
                    policy, oracle, np.random.default_rng([self.entropy, repeat_index, 1])
                )
                rows += [(repeat_index, name, step, *row) for step, (_, row) in enumerate(steps)]
        return rows

    def _initialize_repeat(
        self, shared: DesignState, curve: Floats | None, rng: np.random.Generator
    ) -> tuple[DesignState, Oracle]:
        """Return the initial state and the oracle of one repeat."""
        if curve is None and self.truth is None:
            return shared, SimulatedOracle.from_belief(shared.belief, rng)
        if curve is None:
            assert self.truth is not None
            return shared, SimulatedOracle(self.truth, int(rng.integers(2**63)))
        if not self.problem.answers:
            return shared, RecordedOracle(curve)
        ys = [extract_observations(answers.measurement, curve) for answers in self.problem.answers]
        return DesignState(
            shared.design, replace_observations(self.problem, ys), self.entropy
        ), RecordedOracle(curve)
