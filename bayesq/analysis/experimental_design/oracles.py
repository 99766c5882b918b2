"""Sources of observations: a simulated truth, a recorded curve, or a callback."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesq.analysis.experimental_design.candidates import Candidates
from bayesq.analysis.recorded_outcomes import compute_realized_loss, extract_observations
from bayesq.analysis.truths import Truth
from bayesq.decisions import Action, Decision, risk
from bayesq.decisions.bayes_action import bind_decision
from bayesq.posterior.belief import Belief
from bayesq.validation import Floats


class Oracle(ABC):
    """Supplies observations by candidate index, and optionally the loss of an action."""

    @abstractmethod
    def observe_candidate(
        self, candidates: Candidates, index: int, repeat_count: int, belief: Belief
    ) -> Any:
        """Return an observation of a candidate that was observed ``repeat_count`` times before."""

    def compute_loss(self, belief: Belief, decision: Decision, action: Action) -> float:
        """Return the loss of ``action``, or NaN if it is not known."""
        return np.nan


@dataclass(frozen=True, eq=False)
class CallbackOracle(Oracle):
    """A function from a candidate's name to its answer."""

    function: Callable[[Hashable], Any]

    def observe_candidate(
        self, candidates: Candidates, index: int, repeat_count: int, belief: Belief
    ) -> Any:
        return self.function(candidates.get_name(index))


@dataclass(frozen=True, eq=False)
class SimulatedOracle(Oracle):
    """A truth read through the devices. Each candidate has the same errors under every policy."""

    truth: Truth
    seed: int

    @classmethod
    def from_belief(cls, belief: Belief, rng: np.random.Generator) -> SimulatedOracle:
        """Draw the truth from ``belief``."""
        state = next(belief.posterior.iterate_draws(1, rng))
        unknowns = {name: values[0] for name, values in state.hyperparameters.items()}
        return cls(Truth(state.x[0], belief.posterior.layout, unknowns), int(rng.integers(2**63)))

    def observe_candidate(
        self, candidates: Candidates, index: int, repeat_count: int, belief: Belief
    ) -> Any:
        rng, layout = np.random.default_rng([self.seed, index, repeat_count]), self.truth.layout
        state, measurement = (
            self.truth.to_states(layout, belief.unknowns),
            candidates.get_measurement(index),
        )
        inputs = measurement.inputs.evaluate_states(state.x, layout, state.hyperparameters, rng)
        return measurement.draw_answers(inputs, rng, state.hyperparameters)[0]

    def compute_loss(self, belief: Belief, decision: Decision, action: Action) -> float:
        return risk(self.truth.to_belief(belief.problem, belief.unknowns), decision, action).value


@dataclass(frozen=True, eq=False)
class RecordedOracle(Oracle):
    """A real curve, taken as it was recorded."""

    curve: Floats

    def observe_candidate(
        self, candidates: Candidates, index: int, repeat_count: int, belief: Belief
    ) -> Any:
        return extract_observations(candidates.get_measurement(index), self.curve)

    def compute_loss(self, belief: Belief, decision: Decision, action: Action) -> float:
        task = bind_decision(belief, decision)
        return compute_realized_loss(
            task, action.values, extract_observations(task.measurement, self.curve)
        )
