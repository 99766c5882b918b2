"""Marginal distributions that adapt another distribution or a device."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesq.likelihoods.devices.base import ClosedFormDevice
from bayesq.posterior.distribution import MarginalDistribution, QuadratureNodes
from bayesq.validation import Floats


@dataclass(frozen=True, eq=False)
class CensoredDistribution(MarginalDistribution):
    """The distribution of ``inner`` clipped to ``[lower, upper]``."""

    inner: MarginalDistribution
    lower: Floats
    upper: Floats

    @property
    def size(self) -> int:
        return self.inner.size

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        are_integers = all((np.floor(bound) == bound).all() for bound in (self.lower, self.upper))
        return self.inner.is_discrete and are_integers

    @property
    def _has_discrete_support(self) -> bool:
        """Whether the support is countable, although a bound may not be an integer."""
        return self.inner.is_discrete

    @cached_property
    def _knots(self) -> Floats:
        return self._clip_to_bounds(self.inner._knots)

    def estimate_location_scale(self) -> tuple[Floats, Floats]:
        center, width = self.inner.estimate_location_scale()
        return self._clip_to_bounds(center), np.minimum(width, self.upper - self.lower)

    def cdf(self, y: Floats) -> Floats:
        return np.where(y < self.lower, 0, np.where(y >= self.upper, 1, self.inner.cdf(y)))

    def quantile(self, p: float | Floats) -> Floats:
        return self._clip_to_bounds(self.inner.quantile(p))

    def compute_log_mgf(self, t: Floats) -> Floats:
        # The quadrature cannot detect divergence in a tail that is not clipped.
        is_open = np.where(t > 0, np.isposinf(self.upper), np.isneginf(self.lower))
        diverges = is_open.any() and is_open & np.isposinf(self.inner.compute_log_mgf(t))
        return np.where(diverges, np.inf, super().compute_log_mgf(t))

    def build_nodes(self, cell_count: int) -> QuadratureNodes:
        values, weights = self.inner.build_nodes(cell_count)
        return QuadratureNodes(self._clip_to_bounds(values), weights)

    def _clip_to_bounds(self, y: Floats) -> Floats:
        """``y`` clipped to the censoring bounds."""
        return np.clip(y, self.lower, self.upper)


@dataclass(frozen=True, eq=False)
class ConditionalDistribution(MarginalDistribution):
    """The distribution of ``device`` given each row of ``q``; results have one row for each."""

    device: ClosedFormDevice
    q: Floats

    @property
    def size(self) -> int:
        return self.q.shape[1]

    def estimate_location_scale(self) -> tuple[Floats, Floats]:
        return self.device.estimate_location_scale(self.q)

    def mean(self) -> Floats:
        return self.device.compute_mean(self.q)

    def variance(self) -> Floats:
        return self.device.compute_variance(self.q)

    def cdf(self, y: Floats) -> Floats:
        return self.device.compute_cdf(y, self.q)

    def compute_expected_excess(self, level: Floats) -> Floats:
        return self.device.compute_expected_excess(level, self.q)

    def compute_log_mgf(self, t: Floats) -> Floats:
        return self.device.compute_log_mgf(t, self.q)
