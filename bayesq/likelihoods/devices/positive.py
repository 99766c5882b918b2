"""Devices for positive observations: scale families whose mean is ``q``."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import special

from bayesq.lazy_imports import pm
from bayesq.likelihoods.devices.base import (
    ClosedFormDevice,
    ExponentialFamilyDevice,
    divide_or_diverge,
)
from bayesq.symbolic import tails
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.validation import Floats

_MAX_LOG_RATIO = 700.0  # exp overflows at 709.8


@dataclass(frozen=True, eq=False, repr=False)
class _ScaleDevice(ClosedFormDevice, ABC):
    """``Y = q · R``, where the ratio ``R`` has mean 1 and ``log R`` has a log-concave density."""

    range = 0, np.inf
    log_concave_links = ("exp",)

    @abstractmethod
    def _compute_ratio_cdf(self, ratio: Floats) -> Floats:
        """``P(R ≤ ratio)``."""

    @abstractmethod
    def _compute_partial_mean(self, ratio: Floats) -> tuple[Floats, Floats]:
        """``E[R; R > ratio]`` and ``P(R > ratio)``."""

    def checked(self, y: Floats) -> Floats:
        if (is_invalid := y <= 0).any():
            raise ValueError(
                f"y must be positive for {type(self).__name__}, but contains "
                f"{y[is_invalid][0]:g}. For exact zeros use ZeroInflated(device, psi); for values "
                "below a detection limit use Censored(device, lower=limit)."
            )
        return y

    def compute_cdf(self, y: Floats, q: Floats) -> Floats:
        return self._compute_ratio_cdf(_compute_ratio(y, q))

    def compute_expected_excess(self, y: Floats, q: Floats) -> Floats:
        partial_mean, survival = self._compute_partial_mean(_compute_ratio(y, q))
        return q * partial_mean - y * survival


@dataclass(frozen=True, eq=False, repr=False)
class Gamma(_ScaleDevice, ExponentialFamilyDevice):
    """Gamma observations of mean ``q`` and shape ``alpha``, so of variance ``q² / alpha``.

    Examples
    --------
    >>> claims = bq.value([0, 1]).exp().observed([0.7, 4.2], device=bq.devices.Gamma(3))
    """

    alpha: Any

    def __post_init__(self) -> None:
        self._validate_parameter("alpha")

    def dist(self, q: Tensor) -> Tensor:
        return pm.Gamma.dist(self.alpha, self.alpha / q)

    def log_tail(self, q: Tensor, y: Array, side: int) -> Tensor:
        alpha, x = self.alpha, self.alpha * y / q
        if is_symbolic(alpha):  # PyTensor's gammainc has no second derivative in the shape
            return tails.build_gamma_log_tail(alpha, x, side)
        log_term = alpha * pt.log(x) - x - pt.gammaln(alpha)
        # The leading terms of DLMF 8.11.2 and 8.7.1 replace a tail that underflows.
        if side > 0:
            total, log_first, ratio = pt.gammaincc(alpha, x), log_term - pt.log(x), (alpha - 1) / x
        else:
            total, log_first = pt.gammainc(alpha, x), log_term - pt.log(alpha)
            ratio = x / (alpha + 1)
        return tails.build_log_series(total, log_first, ratio)

    def compute_variance(self, q: Floats) -> Floats:
        return q**2 / self.alpha

    def compute_log_mgf(self, t: Floats, q: Floats) -> Floats:
        return self.alpha * np.log(divide_or_diverge(1.0, 1 - t * q / self.alpha))

    def compute_log_kernel(self, y: Floats, q: Floats) -> Floats:
        q = np.maximum(q, np.finfo(float).tiny)
        with np.errstate(over="ignore"):
            return -self.alpha * (y / q + np.log(q))

    def compute_log_base_measure(self, y: Floats) -> Floats:
        alpha = self.alpha
        return alpha * np.log(alpha) + special.xlogy(alpha - 1, y) - special.gammaln(alpha)

    def _compute_ratio_cdf(self, ratio: Floats) -> Floats:
        return special.gammainc(self.alpha, self.alpha * ratio)

    def _compute_partial_mean(self, ratio: Floats) -> tuple[Floats, Floats]:
        x = self.alpha * ratio
        return special.gammaincc(self.alpha + 1, x), special.gammaincc(self.alpha, x)

    def _draw_values(self, q: Floats, rng: np.random.Generator) -> Floats:
        return q * rng.gamma(self.alpha, 1 / self.alpha, q.shape)


@dataclass(frozen=True, eq=False, repr=False)
class LogNormal(_ScaleDevice):
    """``log y ~ Normal(log q - sigma² / 2, sigma)``, so that ``q`` is the mean, not the median.

    Examples
    --------
    >>> incomes = bq.value([0, 1]).exp().observed([31, 54], device=bq.devices.LogNormal(0.4))
    """

    sigma: Any

    def __post_init__(self) -> None:
        self._validate_parameter("sigma")

    def dist(self, q: Tensor) -> Tensor:
        return pm.LogNormal.dist(pt.log(q) - self.sigma**2 / 2, self.sigma)

    def log_tail(self, q: Tensor, y: Array, side: int) -> Tensor:
        score = (pt.log(q) - pt.log(y)) / self.sigma - self.sigma / 2
        return tails.build_normal_log_cdf(side * score)

    def compute_variance(self, q: Floats) -> Floats:
        return q**2 * np.expm1(self.sigma**2)

    def compute_log_mgf(self, t: Floats, q: Floats) -> Floats:
        # Centered at the mode of the integrand (Asmussen, Jensen and Rojas-Nandayapa 2016, "On the
        # Laplace transform of the lognormal distribution").
        variance, slope = self.sigma**2, np.minimum(t * q, 0) * np.exp(-(self.sigma**2) / 2)
        shift = special.lambertw(-slope * variance).real
        log_integral = _integrate_log_peak(
            lambda x: slope * np.exp(x) - x**2 / (2 * variance),
            -shift,
            np.minimum(np.sqrt(variance / (1 + shift)), 1),
        )
        return np.where(t * q > 0, np.inf, log_integral - np.log(2 * np.pi * variance) / 2)

    def _compute_ratio_cdf(self, ratio: Floats) -> Floats:
        return special.ndtr(self._compute_score(ratio))

    def _compute_partial_mean(self, ratio: Floats) -> tuple[Floats, Floats]:
        score = self._compute_score(ratio)
        return special.ndtr(self.sigma - score), special.ndtr(-score)

    def _compute_score(self, ratio: Floats) -> Floats:
        """The standard normal score of ``log ratio``."""
        with np.errstate(divide="ignore"):
            return np.log(ratio) / self.sigma + self.sigma / 2

    def _draw_values(self, q: Floats, rng: np.random.Generator) -> Floats:
        return q * rng.lognormal(-(self.sigma**2) / 2, self.sigma, q.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Weibull(_ScaleDevice):
    """Weibull observations of mean ``q`` and shape ``alpha``; the scale is ``q / Γ(1 + 1/alpha)``.

    Examples
    --------
    >>> device = bq.devices.Censored(bq.devices.Weibull(1.5), upper=10)
    >>> lifetimes = bq.value([0, 1]).exp().observed([6.2, 10], device=device)
    """

    alpha: Any

    def __post_init__(self) -> None:
        self._validate_parameter("alpha")

    def dist(self, q: Tensor) -> Tensor:
        return pm.Weibull.dist(self.alpha, q * pt.exp(-pt.gammaln(1 + 1 / self.alpha)))

    def log_tail(self, q: Tensor, y: Array, side: int) -> Tensor:
        log_hazard = self.alpha * (pt.log(y) - pt.log(q) + pt.gammaln(1 + 1 / self.alpha))
        if side > 0:
            return -pt.exp(log_hazard)
        hazard = pt.exp(pt.minimum(log_hazard, np.log(_MAX_LOG_RATIO)))
        return tails.build_log_series(-pt.expm1(-hazard), log_hazard, pt.zeros_like(hazard))

    def compute_variance(self, q: Floats) -> Floats:
        return q**2 * np.expm1(special.gammaln(1 + 2 / self.alpha) + 2 * self._log_scale)

    def compute_log_mgf(self, t: Floats, q: Floats) -> Floats:
        alpha, slope = self.alpha, t * q * np.exp(self._log_scale)
        diverges = (slope > 0) & ((alpha < 1) | ((alpha == 1) & (slope >= 1)))
        slope = np.where(diverges, 0, slope)
        with np.errstate(all="ignore"):
            # In x = log of the cumulative hazard the integrand is unimodal; bisect for its mode.
            low, high = np.full(slope.shape, -_MAX_LOG_RATIO), np.full(slope.shape, _MAX_LOG_RATIO)
            for _ in range(50):
                x = (low + high) / 2
                is_left = slope / alpha * np.exp(x / alpha - x) + np.exp(-x) > 1
                low, high = np.where(is_left, x, low), np.where(is_left, high, x)
            curvature = np.exp(x) - (np.exp(x) - 1) / alpha
            log_mgf = _integrate_log_peak(
                lambda x: slope * np.exp(x / alpha) + x - np.exp(x),
                x,
                np.minimum(curvature**-0.5, np.minimum(alpha, 1)),
            )
        return np.where(diverges | np.isnan(log_mgf), np.inf, log_mgf)

    @property
    def _log_scale(self) -> Floats:
        """The log of the Weibull scale that gives mean 1."""
        return -special.gammaln(1 + 1 / self.alpha)

    def _compute_ratio_cdf(self, ratio: Floats) -> Floats:
        return -np.expm1(-self._compute_hazard(ratio))

    def _compute_partial_mean(self, ratio: Floats) -> tuple[Floats, Floats]:
        hazard = self._compute_hazard(ratio)
        return special.gammaincc(1 + 1 / self.alpha, hazard), np.exp(-hazard)

    def _compute_hazard(self, ratio: Floats) -> Floats:
        """The cumulative hazard at ``ratio``."""
        with np.errstate(over="ignore"):
            return (ratio * np.exp(-self._log_scale)) ** self.alpha

    def _draw_values(self, q: Floats, rng: np.random.Generator) -> Floats:
        return q * np.exp(self._log_scale) * rng.weibull(self.alpha, q.shape)


def _compute_ratio(y: Floats, q: Floats) -> Floats:
    """``y / q``, zero for ``y ≤ 0``. A mean that has underflowed to zero gives infinity."""
    with np.errstate(all="ignore"):
        return np.where(y > 0, y / q, 0.0)


def _integrate_log_peak(log_integrand: Any, mode: Floats, scale: Floats) -> Floats:
    """``log ∫ exp(log_integrand(x)) dx`` by the trapezoid rule under a sinh map, to ±74 scales."""
    step, log_peak = 0.1, log_integrand(mode)
    with np.errstate(over="ignore", invalid="ignore"):
        total = sum(
            np.cosh(t) * np.nan_to_num(np.exp(log_integrand(mode + scale * np.sinh(t)) - log_peak))
            for t in np.arange(-50, 51) * step
        )
    return log_peak + np.log(step * scale * total)
