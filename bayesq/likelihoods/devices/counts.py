"""Devices whose observations are counts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from scipy import special

from bayesq.formatting import format_value
from bayesq.lazy_imports import pm
from bayesq.likelihoods.devices.base import (
    MAX_COUNT_MEAN,
    ExponentialFamilyDevice,
    divide_or_diverge,
    is_variable,
)
from bayesq.symbolic import tails
from bayesq.symbolic.graphs import Array, Tensor
from bayesq.validation import Floats


@dataclass(frozen=True, eq=False, repr=False)
class CountDevice(ExponentialFamilyDevice, ABC):
    """The base of devices whose observations are nonnegative integers."""

    range = 0, np.inf
    is_discrete = True

    @abstractmethod
    def _build_tail_probability(self, q: Tensor, count: Array, side: int) -> Tensor:
        """``P(Y ≥ count)`` for ``side=1``, else ``P(Y < count)``, for a positive count."""

    @abstractmethod
    def _compute_upper_tail(self, count: Floats, q: Floats, shift: int) -> Floats:
        """``P(Y ≥ count)`` for ``count ≥ 1``; for ``shift=1``, of the size-biased ``Y - 1``."""

    def log_tail(self, q: Tensor, y: Array, side: int) -> Tensor:
        y = pt.as_tensor(y)
        total = self._build_tail_probability(q, pt.maximum(y, 1) if side > 0 else y + 1, side)
        total = pt.switch(y > 0, total, 1) if side > 0 else total
        first_term, next_term = self.logp(q, y), self.logp(q, y + side)
        ratio = pt.exp(pt.switch(pt.isinf(next_term), -np.inf, next_term - first_term))
        return tails.build_log_series(total, first_term, ratio)

    def checked(self, y: Floats) -> Floats:
        if (is_invalid := (y < 0) | (y != np.round(y))).any():
            raise ValueError(
                f"y must be counts (nonnegative integers) for {type(self).__name__}, but contains "
                f"{y[is_invalid][0]:g}."
            )
        return y

    def compute_cdf(self, y: Floats, q: Floats) -> Floats:
        return 1 - self._compute_survival(np.floor(y), q, 0)

    def compute_expected_excess(self, y: Floats, q: Floats) -> Floats:
        count = np.floor(y)
        partial_mean = self.compute_mean(q) * self._compute_survival(count - 1, q, 1)
        return partial_mean - y * self._compute_survival(count, q, 0)

    def _compute_survival(self, count: Floats, q: Floats, shift: int) -> Floats:
        """``P(Y > count)`` for any integer; ``shift`` is that of `_compute_upper_tail`."""
        tail = self._compute_upper_tail(np.maximum(count, 0) + 1, q, shift)
        return np.where(count < 0, 1.0, tail)


@dataclass(frozen=True, eq=False, repr=False)
class _RateDevice(CountDevice, ABC):
    """Counts with mean ``exposure · q``. A zero exposure gives a point mass at zero."""

    @property
    def multiplier(self) -> Array:
        return self.exposure  # type: ignore[attr-defined]

    @property
    def has_default_logp(self) -> bool:
        return type(self).logp is _RateDevice.logp and not self._is_unexposed.any()

    def logp(self, q: Tensor, y: Array) -> Tensor:
        if not self._is_unexposed.any():
            return super().logp(q, y)
        at_zero = pt.switch(pt.eq(y, 0), 0.0, -np.inf)
        return pt.switch(self._is_unexposed, at_zero, self._fill_exposure().logp(q, y))

    def log_tail(self, q: Tensor, y: Array, side: int) -> Tensor:
        if not self._is_unexposed.any():
            return super().log_tail(q, y, side)
        at_zero = pt.switch(side * y <= 0, 0.0, -np.inf)
        tail = self._fill_exposure().log_tail(q, y, side)
        return pt.switch(self._is_unexposed, at_zero, tail)

    def checked(self, y: Floats) -> Floats:
        if ((y > 0) & self._is_unexposed).any():
            raise ValueError("y has a positive count where the exposure is zero; check both.")
        return super().checked(y)

    @property
    def _is_unexposed(self) -> np.ndarray:
        """Which entries have a known exposure of zero."""
        return np.asarray(not is_variable(self.multiplier) and self.multiplier == 0)

    def _fill_exposure(self) -> Self:
        """With exposure 1 in place of 0, where the gradient of the log density would be NaN."""
        filled = self.multiplier + self._is_unexposed
        return self.map_parameters(lambda name, value: filled if name == "exposure" else value)


@dataclass(frozen=True, eq=False, repr=False)
class Poisson(_RateDevice):
    """``y ~ Poisson(exposure · q)``.

    Examples
    --------
    >>> counts = bq.value([0, 1]).exp().observed([3, 11], device=bq.devices.Poisson([1, 2]))
    """

    exposure: Any = 1
    log_concave_links = "identity", "exp"

    def __post_init__(self) -> None:
        self._validate_parameter("exposure", zero=True)

    def dist(self, q: Tensor) -> Tensor:
        return pm.Poisson.dist(self.exposure * q)

    def compute_variance(self, q: Floats) -> Floats:
        return self.compute_mean(q)

    def compute_log_mgf(self, t: Floats, q: Floats) -> Floats:
        return self.compute_mean(q) * np.expm1(t)

    def compute_log_kernel(self, y: Floats, q: Floats) -> Floats:
        return special.xlogy(y, self.compute_mean(q)) - self.compute_mean(q)

    def compute_log_base_measure(self, y: Floats) -> Floats:
        return -special.gammaln(y + 1)

    def _build_tail_probability(self, q: Tensor, count: Array, side: int) -> Tensor:
        return (pt.gammainc if side > 0 else pt.gammaincc)(count, self.exposure * q)

    def _compute_upper_tail(self, count: Floats, q: Floats, shift: int) -> Floats:
        return special.gammainc(count, self.compute_mean(q))

    def _draw_values(self, q: Floats, rng: np.random.Generator) -> Floats:
        return _draw_poisson(self.compute_mean(q), rng)


@dataclass(frozen=True, eq=False, repr=False)
class NegativeBinomial(_RateDevice):
    """Counts of mean ``μ = exposure · q`` and variance ``μ + μ² / alpha``.

    Examples
    --------
    >>> counts = bq.value([0, 1]).exp().observed([0, 40], device=bq.devices.NegativeBinomial(2))
    """

    alpha: Any
    exposure: Any = 1
    log_concave_links = ("exp",)

    def __post_init__(self) -> None:
        self._validate_parameter("alpha")
        self._validate_parameter("exposure", zero=True)

    def dist(self, q: Tensor) -> Tensor:
        return pm.NegativeBinomial.dist(mu=self.exposure * q, alpha=self.alpha)

    def compute_variance(self, q: Floats) -> Floats:
        return self.compute_mean(q) * (1 + self.compute_mean(q) / self.alpha)

    def compute_log_mgf(self, t: Floats, q: Floats) -> Floats:
        base = 1 - self.compute_mean(q) / self.alpha * np.expm1(t)
        return self.alpha * np.log(divide_or_diverge(1.0, base))

    def compute_log_kernel(self, y: Floats, q: Floats) -> Floats:
        odds = self.compute_mean(q) / self.alpha
        return special.xlogy(y, odds) - (self.alpha + y) * np.log1p(odds)

    def compute_log_base_measure(self, y: Floats) -> Floats:
        return -np.log(self.alpha + y) - special.betaln(y + 1, self.alpha)

    def _build_tail_probability(self, q: Tensor, count: Array, side: int) -> Tensor:
        mean, alpha = self.exposure * q, self.alpha
        if side > 0:
            return tails.build_incomplete_beta(count, alpha, mean / (mean + alpha))
        return tails.build_incomplete_beta(alpha, count, alpha / (mean + alpha))

    def _compute_upper_tail(self, count: Floats, q: Floats, shift: int) -> Floats:
        # The complementary argument, mean / (alpha + mean), rounds to 1 for a large mean.
        probability = self.alpha / (self.alpha + self.compute_mean(q))
        tail = 1 - special.betainc(self.alpha + shift, count, probability)
        if not np.any(is_huge := count > 1e100):
            return tail
        # SciPy squares the count. The gamma limit is exact here, up to rounding.
        return np.where(is_huge, special.gammaincc(self.alpha + shift, count * probability), tail)

    def _draw_values(self, q: Floats, rng: np.random.Generator) -> Floats:
        frailty = rng.gamma(self.alpha, 1 / self.alpha, q.shape)
        return _draw_poisson(self.compute_mean(q) * frailty, rng)


@dataclass(frozen=True, eq=False, repr=False)
class Binomial(CountDevice):
    """``y ~ Binomial(trials, q)``.

    Examples
    --------
    >>> hits = bq.value([0, 1]).sigmoid().observed([3, 9], device=bq.devices.Binomial(10))
    """

    trials: Any = 1
    range = 0, 1
    log_concave_links = "identity", "sigmoid"

    def __post_init__(self) -> None:
        self._validate_parameter("trials", zero=True)
        if is_variable(self.trials) or (self.trials % 1 > 0).any():
            raise ValueError(
                f"trials must be known nonnegative integers, not {format_value(self.trials)}."
            )

    @property
    def multiplier(self) -> Array:
        return self.trials

    def dist(self, q: Tensor) -> Tensor:
        return pm.Binomial.dist(n=self.trials.astype(int), p=q)

    def checked(self, y: Floats) -> Floats:
        if (is_invalid := y > self.trials).any():
            raise ValueError(f"y contains {y[is_invalid][0]:g}, more than its number of trials.")
        return super().checked(y)

    def compute_variance(self, q: Floats) -> Floats:
        return self.trials * q * (1 - q)

    def compute_log_mgf(self, t: Floats, q: Floats) -> Floats:
        return self.trials * np.log1p(q * np.expm1(t))

    def compute_log_kernel(self, y: Floats, q: Floats) -> Floats:
        return special.xlogy(y, q) + special.xlog1py(self.trials - y, -q)

    def compute_log_base_measure(self, y: Floats) -> Floats:
        return -np.log1p(self.trials) - special.betaln(y + 1, self.trials - y + 1)

    def _build_tail_probability(self, q: Tensor, count: Array, side: int) -> Tensor:
        complement = pt.maximum(self.trials - count + 1, 1)
        tail = pt.betainc(*((count, complement, q) if side > 0 else (complement, count, 1 - q)))
        return pt.switch(count > self.trials, float(side < 0), tail)

    def _compute_upper_tail(self, count: Floats, q: Floats, shift: int) -> Floats:
        complement = self.trials - shift - count + 1
        return np.where(complement > 0, special.betainc(count, np.maximum(complement, 1), q), 0)

    def _draw_values(self, q: Floats, rng: np.random.Generator) -> Floats:
        return rng.binomial(self.trials.astype(int), q).astype(float)


def _draw_poisson(rate: Floats, rng: np.random.Generator) -> Floats:
    """Poisson draws as floats, since they may exceed the range of int64."""
    is_large = rate > MAX_COUNT_MEAN
    counts = rng.poisson(np.where(is_large, 0, rate)).astype(float)
    large = rate[is_large]
    counts[is_large] = np.rint(large * (1 + rng.standard_normal(len(large)) / np.sqrt(large)))
    return counts
