"""Risk functionals: what to minimize about the total loss, if not its expectation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesq.decisions.component import DecisionComponent
from bayesq.validation import Floats, as_number, as_positive

__all__ = ["CVaR", "MeanVariance", "Quantile", "Risk"]


@dataclass(frozen=True, eq=False, repr=False)
class Risk(DecisionComponent, ABC):
    """The base of risk functionals. Adding a constant to the loss must add it to the risk.

    Examples
    --------
    >>> totals, probabilities = np.array([1, 3]), np.array([0.5, 0.5])
    >>> cautious = bq.risks.MeanVariance(1)
    >>> cautious(totals, probabilities), cautious(totals + 10, probabilities)
    (3.0, 13.0)
    """

    @abstractmethod
    def __call__(self, totals: Floats, probabilities: Floats) -> float:
        """The risk, when the total loss is ``totals[s]`` with probability ``probabilities[s]``."""

    @abstractmethod
    def gradient(self, totals: Floats, probabilities: Floats) -> tuple[float, Floats]:
        """What solvers minimize (the risk, smoothed if need be), and its derivative by total."""

    @abstractmethod
    def influence(self, totals: Floats) -> Floats:
        """For equally likely draws, a series whose mean has the error of the estimated risk."""


def _validate_level(value: float, name: str) -> float:
    """Return ``value`` as a probability strictly between 0 and 1."""
    level = as_number(value, name)
    if not 0 < level < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, such as 0.95, not {level:g}.")
    return level


def _sort_totals(totals: Floats, probabilities: Floats) -> tuple[np.ndarray, Floats]:
    """The order of the totals, and the probabilities at which each begins and ends."""
    order = np.argsort(totals)
    return order, np.concatenate([[0], np.minimum(probabilities[order].cumsum(), 1)])


def _compute_spectral_risk(
    order: np.ndarray, cumulative_weights: Floats, totals: Floats
) -> tuple[float, Floats]:
    """Return the weighted sum of the order statistics, and each total's weight."""
    weights = np.empty(len(order))
    weights[order] = np.diff(cumulative_weights)
    return float(weights @ np.where(weights > 0, totals, 0)), weights


@dataclass(frozen=True, eq=False, repr=False)
class CVaR(Risk):
    """The mean of the total loss beyond its quantile at ``level``: at 0.95, of the worst 5%.

    Examples
    --------
    >>> bq.risks.CVaR(0.5)(np.array([1, 2, 3, 4]), np.full(4, 0.25))
    3.5
    """

    level: float

    def __post_init__(self) -> None:
        self._convert_field("level", _validate_level)

    def __call__(self, totals: Floats, probabilities: Floats) -> float:
        return self.gradient(totals, probabilities)[0]

    def gradient(self, totals: Floats, probabilities: Floats) -> tuple[float, Floats]:
        order, edges = _sort_totals(totals, probabilities)
        return _compute_spectral_risk(
            order, np.maximum(edges - self.level, 0) / (1 - self.level), totals
        )

    def influence(self, totals: Floats) -> Floats:
        return np.maximum(totals - np.quantile(totals, self.level), 0) / (1 - self.level)


@dataclass(frozen=True, eq=False, repr=False)
class Quantile(Risk):
    """The total loss that is not exceeded with probability ``level``: the value at risk.

    Examples
    --------
    >>> bq.risks.Quantile(0.75)(np.array([1, 2, 3, 4]), np.full(4, 0.25))
    3.0
    """

    level: float

    def __post_init__(self) -> None:
        self._convert_field("level", _validate_level)

    def __call__(self, totals: Floats, probabilities: Floats) -> float:
        order, edges = _sort_totals(totals, probabilities)
        return float(totals[order[np.searchsorted(edges[1:-1], self.level * (1 - 1e-12))]])

    def gradient(self, totals: Floats, probabilities: Floats) -> tuple[float, Floats]:
        # One order statistic has many local minima in the action, so average those around it.
        order, edges = _sort_totals(totals, probabilities)
        width = self._compute_bandwidth(len(totals))
        # Beyond six bandwidths the kernel's weight is below 1e-9.
        center = special.ndtri(self.level)
        start, end = np.searchsorted(edges, special.ndtr(center + width * np.array([-6, 6])))
        cumulative = 1.0 * (np.arange(len(edges)) >= end)
        cumulative[start:end] = special.ndtr((special.ndtri(edges[start:end]) - center) / width)
        return _compute_spectral_risk(order, cumulative, totals)

    def influence(self, totals: Floats) -> Floats:
        width = self._compute_bandwidth(len(totals))
        levels = special.ndtr(special.ndtri(self.level) + width * np.array([-1, 0, 1]))
        low, middle, high = np.quantile(totals, levels)
        return (totals > middle) * (high - low) / (levels[2] - levels[0])

    def _compute_bandwidth(self, count: int) -> float:
        """Return the width of the smoothing kernel for ``count`` draws."""
        return 2 * count ** (-1 / 3)  # in normal scores; the rate of Hall and Sheather 1988


@dataclass(frozen=True, eq=False, repr=False)
class NarrowQuantile(Quantile):
    """`Quantile` with less smoothing, for a level near a gap in the distribution of the loss."""

    def _compute_bandwidth(self, count: int) -> float:
        return count ** (-1 / 2)  # the order of the empirical level's own standard error


@dataclass(frozen=True, eq=False, repr=False)
class MeanVariance(Risk):
    """``mean + aversion · variance`` of the total loss; ``aversion`` is per unit of loss.

    Examples
    --------
    >>> bq.risks.MeanVariance(2)(np.array([1, 3]), np.full(2, 0.5))
    4.0
    """

    aversion: float

    def __post_init__(self) -> None:
        self._convert_field("aversion", as_positive, zero=True)
        self._convert_field("aversion", as_number)

    def __call__(self, totals: Floats, probabilities: Floats) -> float:
        return self.gradient(totals, probabilities)[0]

    def gradient(self, totals: Floats, probabilities: Floats) -> tuple[float, Floats]:
        mean = probabilities @ totals
        value = mean + self.aversion * (probabilities @ (totals - mean) ** 2)
        return float(value), probabilities * (1 + 2 * self.aversion * (totals - mean))

    def influence(self, totals: Floats) -> Floats:
        return totals + self.aversion * (totals - totals.mean()) ** 2
