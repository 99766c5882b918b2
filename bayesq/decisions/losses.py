"""Losses between an action and the future answer. Parameters are numbers, or one per question."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayesq.decisions.component import call_user_function, validate_callable
from bayesq.decisions.log_loss import Log
from bayesq.decisions.loss import Loss
from bayesq.decisions.piecewise_linear import PiecewiseLinear
from bayesq.errors import NotApplicableError
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.validation import Floats, as_floats, as_positive

__all__ = [
    "Absolute",
    "Custom",
    "EpsilonInsensitive",
    "Linear",
    "Linex",
    "Log",
    "Loss",
    "Payoff",
    "Pinball",
    "Squared",
    "Threshold",
]


@dataclass(frozen=True, eq=False, repr=False)
class Squared(Loss):
    """``(action - answer)²``. The best action is the mean.

    Examples
    --------
    >>> bq.losses.Squared()(1, [0, 3])
    array([1., 4.])
    """

    is_convex = has_closed_form = True

    def __call__(self, action: Any, answer: Any) -> Floats:
        return np.subtract(action, answer, dtype=float) ** 2

    def expected(self, action: Floats, answers: MarginalDistribution) -> Floats:
        return (action - answers.mean()) ** 2 + answers.variance()

    def slope(self, action: Floats, answers: MarginalDistribution) -> Floats:
        return 2 * (action - answers.mean())

    def compute_curvature(self, action: Floats, answers: MarginalDistribution) -> Floats:
        return np.full(np.shape(action), 2.0)

    def best(self, answers: MarginalDistribution) -> Floats:
        return answers.mean()

    def minimize_tilted(
        self, answers: MarginalDistribution, tilt: Floats, low: Floats, high: Floats
    ) -> Floats:
        return np.clip(answers.mean() - tilt / 2, low, high)


@dataclass(frozen=True, eq=False, repr=False)
class Absolute(PiecewiseLinear):
    """``|action - answer|``. The best action is the median.

    Examples
    --------
    >>> bq.losses.Absolute()(1, [0, 3])
    array([1., 2.])
    """


@dataclass(frozen=True, eq=False, repr=False)
class Linear(PiecewiseLinear):
    """``under`` for each unit that the action falls short, ``over`` for each unit too many.

    The best action is the quantile at ``under / (under + over)``.

    Examples
    --------
    >>> bq.losses.Linear(under=9, over=1)(1, [0, 3])
    array([ 1., 18.])
    """

    under: Any
    over: Any

    def __post_init__(self) -> None:
        self._convert_entries("under", as_positive)
        self._convert_entries("over", as_positive)

    @property
    def hinges(self) -> tuple[Any, Any, Any]:
        return self.under, self.over, 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Pinball(PiecewiseLinear):
    """``Linear(tau, 1 - tau)``. The best action is the quantile at ``tau``.

    Examples
    --------
    >>> bq.losses.Pinball(0.75)(1, [0, 3])
    array([0.25, 1.5 ])
    """

    tau: Any

    def __post_init__(self) -> None:
        self._convert_entries("tau", as_floats)
        if ((self.tau <= 0) | (self.tau >= 1)).any():
            raise ValueError(f"tau must lie strictly between 0 and 1, not {self.tau}.")

    @property
    def hinges(self) -> tuple[Any, Any, Any]:
        return self.tau, 1 - self.tau, 0.0


@dataclass(frozen=True, eq=False, repr=False)
class EpsilonInsensitive(PiecewiseLinear):
    """``max(|action - answer| - epsilon, 0)``, the loss of support vector regression.

    Examples
    --------
    >>> bq.losses.EpsilonInsensitive(1)(1, [0, 3])
    array([0., 1.])
    """

    epsilon: Any

    def __post_init__(self) -> None:
        self._convert_entries("epsilon", as_positive, zero=True)

    @property
    def hinges(self) -> tuple[Any, Any, Any]:
        return 1.0, 1.0, self.epsilon


@dataclass(frozen=True, eq=False, repr=False)
class Linex(Loss):
    """``exp(a·d) - a·d - 1`` with ``d = action - answer``: steep on one side, linear on the other.

    The best action is ``-log E exp(-a · answer) / a``.

    Examples
    --------
    >>> bq.losses.Linex(1)(1, [0, 1]).round(3)
    array([0.718, 0.   ])
    """

    a: Any
    is_convex = has_closed_form = True

    def __post_init__(self) -> None:
        self._convert_entries("a", as_floats)
        if not self.a.all():
            raise ValueError("a must not be zero; as it tends to zero Linex acts like Squared().")

    def __call__(self, action: Any, answer: Any) -> Floats:
        d = self.a * np.subtract(action, answer)
        return special.expm1(d) - d

    def expected(self, action: Floats, answers: MarginalDistribution) -> Floats:
        return self._compute_exponential_term(action, answers) - self.a * (action - answers.mean())

    def slope(self, action: Floats, answers: MarginalDistribution) -> Floats:
        return self.a * self._compute_exponential_term(action, answers)

    def compute_curvature(self, action: Floats, answers: MarginalDistribution) -> Floats:
        return self.a**2 * (1 + self._compute_exponential_term(action, answers))

    def best(self, answers: MarginalDistribution) -> Floats:
        return -answers.compute_log_mgf(-self.a) / self.a

    def _compute_exponential_term(self, action: Floats, answers: MarginalDistribution) -> Floats:
        """Return ``E exp(a·d) - 1``."""
        return special.expm1(self.a * action + answers.compute_log_mgf(-self.a))


@dataclass(frozen=True, eq=False, repr=False)
class Threshold(Loss):
    """A yes/no action: 1 raises the alarm that the answer will exceed ``level``, 0 does not.

    It is raised when ``miss · P(answer > level) > false_alarm · P(answer ≤ level)``.

    Examples
    --------
    >>> bq.losses.Threshold(2, miss=10, false_alarm=1)([0, 0, 1, 1], [0, 3, 0, 3])
    array([ 0., 10.,  1.,  0.])
    """

    level: Any
    miss: Any = 1.0
    false_alarm: Any = 1.0
    has_closed_form = True

    def __post_init__(self) -> None:
        self._convert_entries("level", as_floats)
        self._convert_entries("miss", as_positive, zero=True)
        self._convert_entries("false_alarm", as_positive, zero=True)

    @property
    def options(self) -> Floats:
        return np.array([0.0, 1.0])

    def __call__(self, action: Any, answer: Any) -> Floats:
        return self._compute_expected_loss(
            np.asarray(action), 1.0 * np.less_equal(answer, self.level)
        )

    def expected(self, action: Floats, answers: MarginalDistribution) -> Floats:
        return self._compute_expected_loss(action, answers.cdf(self.level))

    def best(self, answers: MarginalDistribution) -> Floats:
        probability_below = answers.cdf(self.level)
        return np.where(
            self._compute_expected_loss(1.0, probability_below)
            < self._compute_expected_loss(0.0, probability_below) * (1 - 1e-12),
            1.0,
            0.0,
        )

    def _compute_expected_loss(self, action: Any, probability_below: Floats) -> Floats:
        """Return the loss if the answer is at most the level with ``probability_below``."""
        return self.false_alarm * action * probability_below + self.miss * (1 - action) * (
            1 - probability_below
        )


@dataclass(frozen=True, eq=False, repr=False)
class Payoff(Loss):
    """Minus the answer, or minus ``fn(answer)``, at each entry whose yes/no action is 1.

    With `bq.actions.Select` it picks the best dose, site or time. Without it, every entry with a
    positive expected payoff is taken. ``fn`` works entry by entry on NumPy arrays.

    Examples
    --------
    >>> bq.losses.Payoff()([0, 1, 0], [5, 3, 4])
    array([ 0., -3.,  0.])
    >>> bq.losses.Payoff(np.sqrt)([1, 1, 0], [9, 4, 1])
    array([-3., -2.,  0.])
    """

    fn: Callable[[Floats], Any] | None = None

    def __post_init__(self) -> None:
        if self.fn is not None:
            self._convert_field("fn", validate_callable)

    @property
    def has_closed_form(self) -> bool:  # type: ignore[override]
        """Whether the payoff is the answer itself."""
        return self.fn is None

    @property
    def options(self) -> Floats:
        return np.array([0.0, 1.0])

    def __call__(self, action: Any, answer: Any) -> Floats:
        return np.where(action, -self._compute_payoff(np.asarray(answer, float)), 0.0)

    def expected(self, action: Floats, answers: MarginalDistribution) -> Floats:
        mean = answers.compute_expectation(self._compute_payoff) if self.fn else answers.mean()
        return np.where(action, -mean, 0.0)

    def best(self, answers: MarginalDistribution) -> Floats:
        return (self.expected(np.ones(answers.size), answers) < 0).astype(float)

    def _compute_payoff(self, answer: Floats) -> Floats:
        """Return ``fn(answer)``, or the answer if there is no ``fn``."""
        if self.fn is None:
            return answer
        payoff = _check_entrywise(call_user_function(self.fn, "fn", answer), answer, "fn of Payoff")
        if (is_undefined := np.isnan(payoff) & np.isfinite(answer)).any():
            raise NotApplicableError(
                f"fn of Payoff returns NaN for the possible answer {answer[is_undefined][0]:.4g}. "
                "Define fn there, or use a question and a device that exclude such answers."
            )
        return payoff


def _check_entrywise(result: Floats, answer: Floats, name: str) -> Floats:
    """Return ``result`` if it has the shape of ``answer``; raise otherwise."""
    if result.shape != answer.shape:
        raise ValueError(
            f"{name} must return one number for each answer, so shape {answer.shape}, but returns "
            f"{result.shape}. Do not sum or average in it."
        )
    return result


@dataclass(frozen=True, eq=False, repr=False)
class Custom(Loss):
    """Any ``fn(action, answer)`` that works entry by entry on NumPy arrays.

    Examples
    --------
    >>> bq.losses.Custom(lambda action, answer: np.minimum(abs(action - answer), 1.5))(1, [0, 3])
    array([1. , 1.5])
    """

    fn: Callable[[Floats, Floats], Any]

    def __post_init__(self) -> None:
        self._convert_field("fn", validate_callable)

    def __call__(self, action: Any, answer: Any) -> Floats:
        action, answer = np.broadcast_arrays(np.asarray(action, float), np.asarray(answer, float))
        losses = call_user_function(self.fn, "the loss", action, answer)
        return _check_entrywise(losses, answer, "A Custom loss")
