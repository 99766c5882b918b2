"""The `Sampler` protocol, and the facts about a model from which samplers are chosen."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from bayesq.inference.sampling.context import ModelStructure, SamplingContext
from bayesq.inference.sampling.result import SamplerResult
from bayesq.validation import Floats


class PositionDensity(Protocol):
    """The posterior density in the coordinates of `SamplerResult.positions`."""

    def compute_shifted_log_densities(self, positions: Floats, shifts: Floats) -> Floats:
        """The (S, N) log densities at each of N rows of ``positions`` plus each of S ``shifts``."""

    def select_directions(self, positions: Floats) -> Floats:
        """Rows along which the shape check compares the rows of ``positions`` with the density."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SamplerState:
    """What all chains of one attempt share. A sampler adds its own tuning parameters.

    Attributes
    ----------
    position_count
        The number of draws of each chain that the shape check reads.
    diagnostics
        Tuning parameters to report.
    has_importance_weights
        Whether the chains' ``log_weights`` are independent, so that Pareto k applies.
    log_normalizer_se
        The error of a constant that all ``log_weights`` share.
    monitored_entry_count
        The number of entries of the state that get an R-hat and an ESS.
    """

    density: PositionDensity
    position_count: int
    diagnostics: dict[str, Any] = field(default_factory=dict)
    has_importance_weights: bool = False
    log_normalizer_se: float = 0.0
    monitored_entry_count: int = 32


class AdaptationFailure(NamedTuple):
    """Why a sampler would be too inefficient for this posterior."""

    reason: str


class Attempt[State](NamedTuple):
    """A state, and the result that it gave."""

    state: State
    result: SamplerResult


class Sampler[State: SamplerState](Protocol):
    """A stateless algorithm. ``name`` becomes ``belief.method``."""

    name: str
    max_attempts: int

    def is_applicable(self, structure: ModelStructure) -> bool:
        """Whether the algorithm is valid for such a model, and worth trying."""

    def adapt_state(
        self, context: SamplingContext, previous: Attempt[State] | None, rng: np.random.Generator
    ) -> State | AdaptationFailure:
        """The tuning parameters; ``previous`` is this sampler's last attempt, which failed."""

    def sample_chain(
        self, state: State, draw_count: int, rng: np.random.Generator
    ) -> SamplerResult:
        """One chain. It may run in any thread or process, and must not modify ``state``."""
