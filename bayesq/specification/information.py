"""Statements that condition the function: answers, bounds and penalties."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bayesq.domains import Domain
from bayesq.domains.alignment import align_vector
from bayesq.formatting import format_call, format_value
from bayesq.likelihoods.devices import Device
from bayesq.model.factors import InequalityConstraints, Observations, Potential
from bayesq.model.functional import Query
from bayesq.model.measurement import Measurement
from bayesq.specification.statements import Information
from bayesq.symbolic.graphs import Array, is_symbolic
from bayesq.symbolic.unknowns import convert_entries
from bayesq.validation import Floats


@dataclass(frozen=True, eq=False, repr=False)
class Observed(Information):
    """A question with its answers."""

    question: Query
    y: Floats
    device: Device
    name: str | None

    @property
    def is_answers(self) -> bool:
        return True

    def compile_factor(self, domain: Domain, beta: float) -> Observations:
        measurement = Measurement.from_question(self.question, self.device, domain, as_data=True)
        functional = measurement.functional
        y = align_vector(self.y, "y", domain, functional, missing=True, policy="answers")
        y = y if y.ndim else np.full(measurement.size, y)
        given = np.flatnonzero(~np.isnan(y))
        if len(given) < len(y):
            measurement = measurement.select_entries(given)
        measurement.check_parameters()
        answers = Observations(
            measurement, measurement.device.checked(y[given]), given, self.name, beta
        )
        if answers.is_exact.any() and not answers.is_gaussian:
            raise ValueError(
                f"Exact answers (noise=0) need a linear question, and {self.question} is not. "
                "Give a small noise, or state a bound with .between()."
            )
        return answers

    def __repr__(self) -> str:
        return (
            f"{self.question.parenthesized_text}.observed({format_value(self.y)}, {self.device!r})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Bound(Information):
    """A question's entries lie between bounds."""

    question: Query
    lower: Array | None
    upper: Array | None
    softness: Array | None

    @classmethod
    def from_arguments(cls, question: Query, lower: Any, upper: Any, softness: Any) -> Self:
        """Validate the arguments of `Question.between`."""
        if lower is None and upper is None:
            raise ValueError("A bound needs lower, upper or both.")
        ends = [
            None if end is None else convert_entries(end, name, infinite=True)
            for name, end in [("lower", lower), ("upper", upper)]
        ]
        softness = convert_entries(softness, "softness", positive=True, zero=True)
        if not is_symbolic(softness) and not softness.all():
            if softness.any():
                raise ValueError(
                    "softness has some zero entries; state the hard bounds separately."
                )
            softness = None
        return cls(question, ends[0], ends[1], softness)

    def compile_factor(self, domain: Domain, beta: float) -> InequalityConstraints:
        functional = self.question.compile_functional(domain)
        domain = functional.labels.domain or domain

        def broadcast_argument(value: Array | None, name: str, absent: float = 0.0) -> Array:
            value = np.array(absent) if value is None else value
            value = align_vector(value, name, domain, functional)
            return value * np.ones(functional.size)

        lower, upper = (
            broadcast_argument(self.lower, "lower", -np.inf),
            broadcast_argument(self.upper, "upper", np.inf),
        )
        if not is_symbolic(lower, upper) and (empty := lower >= upper).any():
            raise ValueError(
                f"The bounds are empty: lower {lower[empty][0]:g} is not below upper "
                f"{upper[empty][0]:g}. To fix a value, use .observed(y, noise=0)."
            )
        softness = None if self.softness is None else broadcast_argument(self.softness, "softness")
        return InequalityConstraints(functional, lower, upper, softness, beta)

    def __repr__(self) -> str:
        ends = format_call("between", lower=self.lower, upper=self.upper, softness=self.softness)
        return f"{self.question.parenthesized_text}.{ends}"


@dataclass(frozen=True, eq=False, repr=False)
class Penalty(Information):
    """The factor ``exp(-sum(question))``."""

    question: Query

    def compile_factor(self, domain: Domain, beta: float) -> Potential:
        return Potential(self.question.compile_functional(domain).compose_link(lambda q: -beta * q))

    def __repr__(self) -> str:
        return f"penalty({self.question})"
