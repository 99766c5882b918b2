"""The true state of a simulation, given or drawn from a prior."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from bayesq.decisions import Decision
from bayesq.model.layout import FUNCTION, Layout, build_layout, get_state_size
from bayesq.posterior.belief import Belief
from bayesq.posterior.draws import Draws
from bayesq.posterior.empirical import EmpiricalPosterior
from bayesq.posterior.estimate import Estimate
from bayesq.specification import Problem
from bayesq.validation import Floats


@dataclass(frozen=True, eq=False)
class Truth:
    """A state vector that includes at least the function, with any known hyperparameters."""

    state: Floats
    layout: Layout
    unknowns: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_template(cls, truth: Any, problem: Problem, decision: Decision) -> Self:
        """Accept any form of a template; ``truth.attrs`` may hold hyperparameter values."""
        domain, given = problem.domain, getattr(truth, "attrs", {})
        for source in decision.question.compile_functional(domain).terms:
            if source != FUNCTION and source.kind not in ("noise", "extension"):
                raise ValueError(
                    f"The decision asks about the {source.kind} {source.name!r}, which a truth on "
                    "the nodes does not fix. Ask about the function, or leave truth out."
                )
        unknowns = {u.name: given[u.name] for u in problem.form.unknowns if u.name in given}
        return cls(
            domain.evaluate_function(truth, "truth"),
            build_layout([(FUNCTION, domain.size)]),
            unknowns,
        )

    @property
    def function(self) -> Floats:
        """The values on the nodes."""
        return self.state[self.layout[FUNCTION]]

    def to_states(self, layout: Layout, unknowns: Mapping[str, Any]) -> Draws:
        """Return one draw on ``layout``; ``unknowns`` supplies the missing hyperparameters."""
        state = np.zeros(get_state_size(layout))
        for source in layout.keys() & self.layout.keys():
            state[layout[source]] = self.state[self.layout[source]]
        known = {
            name: np.asarray(x, float)[None] for name, x in {**unknowns, **self.unknowns}.items()
        }
        return Draws(state[None], np.zeros(1, int), known)

    def to_belief(self, problem: Problem, unknowns: Mapping[str, Any]) -> Belief:
        """Return the point mass at this state."""
        posterior = EmpiricalPosterior(
            draws=self.to_states(problem.form.layout, unknowns),
            log_weights=np.zeros(1),
            shape=(1, 1),
            layout=problem.form.layout,
        )
        return Belief(
            problem=problem,
            method="truth",
            posterior=posterior,
            estimate_evidence=_get_undefined_evidence,
        )


@dataclass(frozen=True, eq=False)
class TruthBatch:
    """The truths of consecutive repeats from ``first_index``, as arrays that serialize quickly."""

    first_index: int
    states: Floats
    layout: Layout
    unknowns: Mapping[str, Floats]

    @classmethod
    def from_pairs(cls, pairs: Sequence[tuple[int, Truth]]) -> Self:
        """Stack consecutive ``(index, truth)`` pairs that share a layout."""
        first_index, truths = pairs[0][0], [truth for _, truth in pairs]
        unknowns = {n: np.array([t.unknowns[n] for t in truths]) for n in truths[0].unknowns}
        return cls(first_index, np.array([t.state for t in truths]), truths[0].layout, unknowns)

    def __len__(self) -> int:
        return len(self.states)

    def __iter__(self) -> Iterator[tuple[int, Truth]]:
        for i, state in enumerate(self.states):
            unknowns = {name: values[i] for name, values in self.unknowns.items()}
            yield self.first_index + i, Truth(state, self.layout, unknowns)


def _get_undefined_evidence() -> Estimate:
    return Estimate(np.nan)
