"""Devices with additive errors."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import special

from bayesq.lazy_imports import pm
from bayesq.likelihoods.devices.base import ClosedFormDevice, Device, divide_or_diverge, is_variable
from bayesq.symbolic import tails
from bayesq.symbolic.graphs import Array, Tensor, get_namespace, is_symbolic
from bayesq.symbolic.unknowns import convert_entries
from bayesq.validation import Floats, require_type


@dataclass(frozen=True, eq=False, repr=False)
class Gaussian(ClosedFormDevice):
    """``y ~ Normal(q, sd)``; the same as ``noise=sd``.

    Examples
    --------
    >>> data = bq.value([0, 1]).observed([0.2, 0.4], device=bq.devices.Gaussian([0.1, 0.3]))
    """

    sd: Any
    log_concave_links = ("identity",)

    def __post_init__(self) -> None:
        self._validate_parameter("sd", zero=True)

    def dist(self, q: Tensor) -> Tensor:
        return pm.Normal.dist(q, self.sd)

    def log_tail(self, q: Tensor, y: Array, side: int) -> Tensor:
        return tails.build_normal_log_cdf(side * (q - y) / self.sd)

    def compute_variance(self, q: Floats) -> Floats:
        return self.sd**2 + np.zeros_like(q)

    def compute_cdf(self, y: Floats, q: Floats) -> Floats:
        is_noisy = self.sd > 0
        return np.where(is_noisy, special.ndtr((y - q) / np.where(is_noisy, self.sd, 1)), q <= y)

    def compute_expected_excess(self, y: Floats, q: Floats) -> Floats:
        return compute_normal_excess(q - y, self.sd)

    def compute_log_mgf(self, t: Floats, q: Floats) -> Floats:
        return t * q + (t * self.sd) ** 2 / 2

    def _draw_values(self, q: Floats, rng: np.random.Generator) -> Floats:
        return q + self.sd * rng.standard_normal(q.shape)


def compute_normal_excess(mean: Floats, sd: Floats) -> Floats:
    """``E max(X, 0)`` for a normal ``X``, whose ``sd`` may be zero."""
    with np.errstate(divide="ignore", invalid="ignore"):
        z = np.fmax(np.fmin(mean / sd, 40), -40)  # the density underflows beyond 39
    return mean * special.ndtr(z) + sd * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


@dataclass(frozen=True, eq=False, repr=False)
class StudentT(ClosedFormDevice):
    """``y = q + sd · t`` with ``nu`` degrees of freedom, for outliers. ``sd`` is a scale.

    Examples
    --------
    >>> data = bq.value([0, 1, 2]).observed([0.2, 9, 0.4], device=bq.devices.StudentT(0.1, nu=4))
    """

    sd: Any
    nu: Any

    def __post_init__(self) -> None:
        self._validate_parameter("sd")
        self._validate_parameter("nu")

    def dist(self, q: Tensor) -> Tensor:
        return pm.StudentT.dist(nu=self.nu, mu=q, sigma=self.sd)

    def log_tail(self, q: Tensor, y: Array, side: int) -> Tensor:
        return tails.build_student_log_cdf(side * (q - y) / self.sd, self.nu)

    def estimate_location_scale(self, q: Floats) -> tuple[Floats, Floats]:
        return q, self.sd + np.zeros_like(q)

    def compute_variance(self, q: Floats) -> Floats:
        return self.sd**2 * divide_or_diverge(self.nu, self.nu - 2) + np.zeros_like(q)

    def compute_cdf(self, y: Floats, q: Floats) -> Floats:
        return special.stdtr(self.nu, (y - q) / self.sd)

    def compute_expected_excess(self, y: Floats, q: Floats) -> Floats:
        z, nu = (y - q) / self.sd, self.nu
        log_density = -(nu + 1) / 2 * np.log1p(z**2 / nu) - special.betaln(nu / 2, 0.5)
        partial_mean = divide_or_diverge((nu + z**2) * np.exp(log_density) / nu**0.5, nu - 1)
        return self.sd * (partial_mean - z * special.stdtr(nu, -z))

    def compute_log_mgf(self, t: Floats, q: Floats) -> Floats:
        return np.full(np.shape(q), np.inf)

    def _draw_values(self, q: Floats, rng: np.random.Generator) -> Floats:
        return q + self.sd * rng.standard_t(self.nu, q.shape)


@dataclass(frozen=True, eq=False, repr=False)
class EpsilonInsensitive(ClosedFormDevice):
    """``p(y) = exp(-max(|y - q| - epsilon, 0) / scale) / (2 (epsilon + scale))``.

    Examples
    --------
    >>> device = bq.devices.EpsilonInsensitive(epsilon=0.5, scale=0.1)
    >>> data = bq.value([0, 1]).observed([2, 3], device=device)
    """

    epsilon: Any
    scale: Any
    log_concave_links = ("identity",)

    def __post_init__(self) -> None:
        self._validate_parameter("epsilon", zero=True)
        self._validate_parameter("scale")

    def dist(self, q: Tensor) -> Tensor:
        return pm.CustomDist.dist(
            q,
            self.epsilon,
            self.scale,
            dist=_build_insensitive_draw,
            logp=_build_insensitive_logp,
            logcdf=_build_insensitive_logcdf,
            class_name="EpsilonInsensitive",
        )

    def logp(self, q: Tensor, y: Array) -> Tensor:
        return _build_insensitive_logp(y, q, self.epsilon, self.scale)

    def log_tail(self, q: Tensor, y: Array, side: int) -> Tensor:
        return _build_insensitive_logcdf(-side * y, -side * q, self.epsilon, self.scale)

    def compute_variance(self, q: Floats) -> Floats:
        e, s = self.epsilon, self.scale
        second_moment = 2 * (e**3 / 3 + s * (e**2 + 2 * e * s + 2 * s**2))
        return second_moment / self._normalizer + np.zeros_like(q)

    def compute_cdf(self, y: Floats, q: Floats) -> Floats:
        outer_mass = sum(self._compute_outer_areas(y, q)) / self._normalizer
        return np.where(y < q, outer_mass, 1 - outer_mass)

    def compute_expected_excess(self, y: Floats, q: Floats) -> Floats:
        uniform, tail = self._compute_outer_areas(y, q)
        outer_excess = (self.scale * (tail + uniform) + uniform**2 / 2) / self._normalizer
        return outer_excess + np.maximum(q - y, 0)

    def compute_log_mgf(self, t: Floats, q: Floats) -> Floats:
        e, s = self.epsilon, self.scale
        upper, lower = (divide_or_diverge(s * np.exp(u * e), 1 - u * s) for u in (t, -t))
        return t * q + np.log((2 * np.sinh(t * e) / t + upper + lower) / self._normalizer)

    def _draw_values(self, q: Floats, rng: np.random.Generator) -> Floats:
        return q + _invert_insensitive_cdf(rng.uniform(-1, 1, q.shape), self.epsilon, self.scale)

    @property
    def _normalizer(self) -> Floats:
        """The integral of the unnormalized density."""
        return 2 * (self.epsilon + self.scale)

    def _compute_outer_areas(self, y: Floats, q: Floats) -> tuple[Floats, Floats]:
        """The unnormalized masses of the uniform part and of the tail beyond ``y``."""
        margin = abs(y - q) - self.epsilon
        return np.maximum(-margin, 0), self.scale * np.exp(-np.maximum(margin, 0) / self.scale)


def _build_insensitive_logp(y: Tensor, q: Tensor, epsilon: Tensor, scale: Tensor) -> Tensor:
    """The log density of `EpsilonInsensitive`."""
    return -pt.maximum(abs(y - q) - epsilon, 0) / scale - pt.log(2 * (epsilon + scale))


def _build_insensitive_logcdf(y: Tensor, q: Tensor, epsilon: Tensor, scale: Tensor) -> Tensor:
    """The log CDF of `EpsilonInsensitive`."""

    def build_log_tail(t: Tensor) -> Tensor:
        log_density = _build_insensitive_logp(t, 0, epsilon, scale)
        return pt.log(scale + pt.maximum(epsilon - t, 0)) + log_density

    return tails.build_symmetric_log_cdf(y - q, build_log_tail)


def _build_insensitive_draw(q: Tensor, epsilon: Tensor, scale: Tensor, size: Tensor) -> Tensor:
    """A draw from `EpsilonInsensitive`, by inversion of its CDF."""
    level = pm.Uniform.dist(-pt.ones_like(q), 1, size=size)
    return q + _invert_insensitive_cdf(level, epsilon, scale)


def _invert_insensitive_cdf(level: Array, epsilon: Array, scale: Array) -> Array:
    """The error ``e`` with ``2 P(E ≤ e) - 1 = level``."""
    xp, area = get_namespace(level), level * (epsilon + scale)
    tail = epsilon - scale * xp.log((epsilon + scale - abs(area)) / scale)
    return xp.where(abs(area) <= epsilon, area, xp.sign(area) * tail)


def resolve_device(noise: Any, device: Device | None) -> Device:
    """The device specified by exactly one of the arguments ``noise`` and ``device``."""
    if (noise is None) == (device is None):
        raise ValueError(
            "Give either noise (the sd of Gaussian errors; 0 for none) or device, and not both."
        )
    if device is None:
        if isinstance(noise, Device):
            raise TypeError(f"noise must be a standard deviation; pass device={noise!r} instead.")
        if is_variable(noise) and not is_symbolic(noise):
            return Gaussian(noise)
        return Gaussian(convert_entries(noise, "noise", positive=True, zero=True, missing=True))
    require_type(device, Device, "device", "bq.devices.Poisson()")
    return device
