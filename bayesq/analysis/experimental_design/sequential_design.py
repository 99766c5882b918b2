"""Sequential design: choose a measurement, observe it, update the posterior and decide."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesq.analysis.experimental_design.candidates import Candidates
from bayesq.analysis.experimental_design.oracles import CallbackOracle, Oracle, SimulatedOracle
from bayesq.analysis.experimental_design.ranking import (
    UtilityEstimator,
    check_objective,
    validate_draws,
)
from bayesq.analysis.truths import Truth
from bayesq.decisions import Action, Decision, decide, risk
from bayesq.inference.full_posterior import sample
from bayesq.posterior.belief import Belief
from bayesq.specification import Problem
from bayesq.validation import Indices, Seed, as_count, create_generator, require_type

POLICIES = ("risk", "information", "alternative", "random")
MAX_STEPS = 10_000  # each refits the posterior and ranks all candidates
COLUMNS = ["asked", "answer", "risk", "loss"]


@dataclass(frozen=True, eq=False, repr=False)
class Inquiry:
    """The result of `ask`.

    Attributes
    ----------
    table : DataFrame
        A row for each ``step``, from 0, before any question: what was ``asked``, its ``answer``,
        the ``risk`` of the best action under the posterior, and its ``loss`` under the truth.
    actions : tuple of Action
        The best action at each step.
    belief : Belief
        The last posterior. Its ``problem`` holds all the answers, and can be asked further.

    Examples
    --------
    >>> problem = bq.Problem(bq.Grid(x=[0, 1]), bq.independent([1, 3]))
    >>> guess = bq.Decision(bq.value(), bq.losses.Squared(), noise=0)
    >>> inquiry = bq.ask(problem, bq.value(), guess, steps=1, truth=[0, 2], noise=0)
    >>> inquiry.table["risk"].round(6).tolist()
    [5.0, 0.5]
    """

    table: pd.DataFrame
    actions: tuple[Action, ...]
    belief: Belief

    def __repr__(self) -> str:
        first, last = self.table["risk"].iloc[[0, -1]]
        return f"Inquiry({len(self.table) - 1} steps, risk {first:.4g} to {last:.4g})"


def ask(
    problem: Problem,
    candidates: Any,
    decision: Decision,
    *,
    steps: int,
    oracle: Callable[[Hashable], Any] | None = None,
    truth: Any = None,
    policy: Any = "risk",
    noise: Any = None,
    device: Any = None,
    again: bool = False,
    draws: int = 1000,
    random_seed: Seed = None,
) -> Inquiry:
    """Choose a question, get its answer, update and decide; ``steps`` times over.

    Parameters
    ----------
    problem, candidates, decision, noise, device, draws
        As in `next_question`.
    steps : int
    oracle : callable, optional
        Takes a candidate's name or position and returns its answer; NaN if there is none.
    truth : optional
        In place of an oracle, a function in any form that a template takes, to be read through the
        devices. With neither, one is drawn from the problem's posterior.
    policy : {"risk", "information", "alternative", "random"}, list or callable
        The candidate of the highest gain under the decision, in nats about everything, or in nats
        about the alternative; one at random; the names in a list, in turn; or the name that
        ``policy(belief, names)`` returns.
    again : bool
        Whether a candidate may be asked more than once.

    Examples
    --------
    >>> problem = bq.Problem(bq.Grid(x=[0, 1, 2]), bq.independent([1, 3, 2]))
    >>> guess = bq.Decision(bq.value(), bq.losses.Squared(), noise=0)
    >>> inquiry = bq.ask(problem, bq.value(), guess, steps=2, oracle=lambda x: x**2, noise=0)
    >>> inquiry.table["asked"].tolist(), inquiry.actions[-1].values
    ([None, 1, 2], array([0., 1., 4.]))
    """
    if oracle is not None and truth is not None:
        raise ValueError("Give either oracle, for real answers, or truth, for simulated ones.")
    if oracle is not None and not callable(oracle):
        raise TypeError("oracle must be a function of a candidate's name; pass values as truth.")
    design = SequentialDesign.from_arguments(
        problem, candidates, decision, noise, device, steps, again, draws
    )
    problem = design.candidates.problem
    design.check_policy(policy, problem)
    rng = create_generator(random_seed)
    start = DesignState(design, problem, int(rng.integers(2**63)))
    source: Oracle
    if oracle is not None:
        source = CallbackOracle(oracle)
    elif truth is not None:
        source = SimulatedOracle(
            Truth.from_template(truth, problem, decision), int(rng.integers(2**63))
        )
    else:
        source = SimulatedOracle.from_belief(start.belief, rng)
    rows, actions, last = [], [], start
    try:
        for last, row in start.run_policy(policy, source, rng):
            rows.append(row)
            actions.append(last.action)
    except BaseException as error:
        if oracle is not None and len(rows) > 1:  # real observations must not be lost
            error.add_note(f"The answers so far: {[row[:2] for row in rows[1:]]}")
        raise
    table = pd.DataFrame(rows, columns=COLUMNS, dtype=object).rename_axis("step")
    return Inquiry(table.astype({"risk": float, "loss": float}), tuple(actions), last.belief)


@dataclass(frozen=True, eq=False)
class SequentialDesign:
    """The candidates, the decision and the number of steps of a sequential design."""

    candidates: Candidates
    decision: Decision
    steps: int
    again: bool
    draws: int

    @classmethod
    def from_arguments(
        cls,
        problem: Problem,
        candidates: Any,
        decision: Decision,
        noise: Any,
        device: Any,
        steps: int,
        again: bool,
        draws: int,
    ) -> Self:
        """Validate the arguments of `ask`."""
        require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
        require_type(decision, Decision, "decision", "bq.Decision(question, loss, noise=0)")
        candidate_set = Candidates.from_arguments(candidates, problem, decision, noise, device)
        if (steps := as_count(steps, "steps")) > MAX_STEPS:
            raise ValueError(f"steps must be at most {MAX_STEPS:,}, not {steps:,}.")
        if steps > len(candidate_set) and not again:
            raise ValueError(
                f"{steps} steps need as many candidates, not {len(candidate_set)}; "
                "or pass again=True."
            )
        return cls(candidate_set, decision, steps, bool(again), validate_draws(draws))

    def check_policy(self, policy: Any, problem: Problem) -> None:
        """Raise unless ``policy`` can be followed for all steps."""
        if callable(policy):
            return
        if not pd.api.types.is_list_like(policy):
            if policy not in POLICIES:
                raise ValueError(
                    f"A policy is one of {POLICIES}, a list of names or a function, not {policy!r}."
                )
            check_objective(
                problem, None, "alternative" if policy == "alternative" else "everything"
            )
            return
        if len(policy) < self.steps:
            raise ValueError(f"The policy names {len(policy)} questions for {self.steps} steps.")
        asked: list[int] = []
        for name in list(policy)[: self.steps]:
            asked.append(self.candidates.find_index(name, self.list_available(asked)))

    def list_available(self, asked: list[int]) -> Indices:
        """Return the indices of the candidates that may still be observed."""
        return np.setdiff1d(np.arange(len(self.candidates)), [] if self.again else asked)


@dataclass(frozen=True, eq=False)
class DesignState:
    """The problem after some observations. Derived results are cached for all policies."""

    design: SequentialDesign
    problem: Problem
    seed: int
    asked: tuple[int, ...] = ()
    _choices: dict[str, int] = field(default_factory=dict)

    @cached_property
    def belief(self) -> Belief:
        """The posterior."""
        return sample(self.problem, self.design.draws, random_seed=self.seed, progressbar=False)

    @cached_property
    def action(self) -> Action:
        """The Bayes action under the current posterior."""
        return decide(self.belief, self.design.decision)

    def run_policy(
        self, policy: Any, oracle: Oracle, rng: np.random.Generator
    ) -> Iterator[tuple[DesignState, tuple[Any, ...]]]:
        """Yield this state and each following one, with its row of `COLUMNS`."""
        state, candidates = self, self.design.candidates
        yield state, (None, None, *state._compute_scores(oracle))
        for _ in range(self.design.steps):
            index = state._choose_candidate(policy, rng)
            y = oracle.observe_candidate(candidates, index, state.asked.count(index), state.belief)
            statement = candidates.build_observation(index, y)
            seed, asked = int(rng.integers(2**63)), (*state.asked, index)
            state = DesignState(self.design, state.problem.observe(statement), seed, asked)
            values = np.ravel(y).tolist()
            answer = values[0] if len(values) == 1 else tuple(values)
            yield state, (candidates.get_name(index), answer, *state._compute_scores(oracle))

    @cached_property
    def _risk(self) -> float:
        """The posterior risk of the Bayes action."""
        return risk(self.belief, self.design.decision, self.action).value

    def _compute_scores(self, oracle: Oracle) -> tuple[float, float]:
        """Return the posterior risk and the loss that the oracle reports."""
        return self._risk, oracle.compute_loss(self.belief, self.design.decision, self.action)

    def _choose_candidate(self, policy: Any, rng: np.random.Generator) -> int:
        """Return the policy's choice of the next candidate."""
        candidates, indices = self.design.candidates, self.design.list_available(list(self.asked))
        if callable(policy):
            return candidates.find_index(policy(self.belief, candidates.names[indices]), indices)
        if not isinstance(policy, str):
            return candidates.find_index(list(policy)[len(self.asked)], indices)
        if policy == "random":
            return int(rng.choice(indices))
        if policy not in self._choices:
            decision = self.design.decision if policy == "risk" else None
            estimator = UtilityEstimator(
                self.belief, candidates, decision, policy == "alternative", self.seed
            )
            self._choices[policy] = int(estimator.compute_gains(indices)["gain"].idxmax())
        return self._choices[policy]
