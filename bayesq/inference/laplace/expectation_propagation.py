"""Expectation propagation (EP) for a Gaussian under linear inequality constraints.

Each constraint ``lower ≤ c ≤ upper`` on a row ``c = matrix @ u`` is replaced by the Gaussian site
``exp(-weight (c - target)² / 2)``, and all sites are updated in parallel with damping (Minka 2001;
Cunningham, Hennig and Lacoste-Julien 2011, Gaussian probabilities and expectation propagation).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesq.linalg import Factorization
from bayesq.linalg.rows import CsrArrays, compile_kernel
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Mask

_MAX_SWEEPS = 400  # at the smallest damping of 0.1, enough to shrink an error by 1e-18
_MIN_SITE_PRECISION = 1e-9  # relative to the marginal's; a weaker site has no defined target
_MIN_CAVITY_PRECISION = (
    1e-6  # relative; it is zero where only the constraint identifies a direction
)
_QUADRATURE_RANGE = 20.0  # in log density below the maximum: the omitted mass is 2e-9
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(24)


class SiteUpdate(NamedTuple):
    """The sites that would match the moments, EP's log integral, and the mismatch in sds."""

    weights: Floats
    targets: Floats
    log_mass: float
    mismatch: float


@dataclass(frozen=True, eq=False)
class ConstrainedGaussian:
    """A Gaussian times the sites: ``u = mean + factorization.apply_covariance_root(z)``.

    ``log_mass`` is the log integral of that product.
    """

    matrix: Matrix
    lower: Floats
    upper: Floats
    site_weights: Floats
    site_targets: Floats
    factorization: Factorization
    mean: Floats
    log_mass: float

    @cached_property
    def centers(self) -> Floats:
        """The means of the constrained quantities."""
        return self.matrix.dot(self.mean)

    @cached_property
    def sds(self) -> Floats:
        """The standard deviations of the constrained quantities."""
        rows = CsrArrays.from_matrix(self.matrix.csr)
        return np.sqrt(self.factorization.compute_moments(rows, np.empty(0)))

    @cached_property
    def is_free(self) -> Mask:
        """Which constrained quantities are not fixed by equality constraints."""
        return self.sds > 0

    @cached_property
    def standard_margins(self) -> Floats:
        """Two rows: the distances in sds from the mean to the lower and to the upper bounds."""
        margins = np.array([self.centers - self.lower, self.upper - self.centers])
        return np.divide(margins, self.sds, out=np.full_like(margins, np.inf), where=self.is_free)

    @cached_property
    def standard_sites(self) -> Floats:
        """Two rows: the precisions and slopes of the sites, in sds from the mean."""
        return np.array([self.sds, self.site_targets - self.centers]) * (
            self.site_weights * self.sds
        )

    @cached_property
    def log_scale(self) -> float:
        """`log_mass` with each site scaled to one at the mean."""
        return (
            self.log_mass + float(self.site_weights @ (self.site_targets - self.centers) ** 2) / 2
        )

    @cached_property
    def update(self) -> SiteUpdate:
        """The undamped EP update."""
        precisions, slopes, log_factor, mismatch = _match_moments(
            *self.standard_margins, *self.standard_sites
        )
        is_active = precisions > _MIN_SITE_PRECISION
        with np.errstate(all="ignore"):
            weights = np.where(is_active, precisions / self.sds**2, 0.0)
            targets = np.where(is_active, self.centers + self.sds * slopes / precisions, 0.0)
        return SiteUpdate(weights, targets, self.log_scale + log_factor, mismatch)


def run_expectation_propagation[G: ConstrainedGaussian](
    gaussian: G,
    replace_sites: Callable[[G, Floats, Floats], G],
    tolerance: float,
    measure_residual: Callable[[G], float] = lambda _: 0.0,
) -> G:
    """Update the sites until the mismatch, and the caller's residual, are within ``tolerance``.

    ``replace_sites(gaussian, weights, targets)`` returns the Gaussian with those sites.
    """
    damping, last_mismatch = 0.7, np.inf
    for _ in range(_MAX_SWEEPS):
        update = gaussian.update
        if not max(update.mismatch, measure_residual(gaussian)) > tolerance:
            break
        # Parallel updates overshoot where constraints are nearly redundant.
        has_diverged, last_mismatch = update.mismatch > last_mismatch, update.mismatch
        damping = max(damping / 2, 0.1) if has_diverged else min(1.2 * damping, 0.8)
        old, new = (1 - damping) * gaussian.site_weights, damping * update.weights
        weights = np.where(gaussian.is_free, old + new, 0.0)
        sums = old * gaussian.site_targets + new * update.targets
        gaussian = replace_sites(gaussian, weights, sums / np.where(weights > 0, weights, np.inf))
    return gaussian


@compile_kernel
def _match_moments(
    low: Floats, high: Floats, precisions: Floats, slopes: Floats
) -> tuple[Floats, Floats, float, float]:
    """New precisions and slopes, the sites' term of the log integral, and the largest mismatch.

    Each quantity ``d`` is standard normal, is bounded by ``-low`` and ``high``, and has the site
    ``exp(slope d - precision d² / 2)``.
    """
    new_precisions, new_slopes = np.zeros(len(low)), np.zeros(len(low))
    log_mass, mismatch = 0.0, 0.0
    for j in range(len(low)):
        precision, slope = max(1 - precisions[j], _MIN_CAVITY_PRECISION), -slopes[j]
        log_term, mean, variance = _compute_truncated_moments(-low[j], high[j], precision, slope)
        if 1 / variance > precision:
            new_precisions[j], new_slopes[j] = 1 / variance - precision, mean / variance - slope
        log_mass += log_term
        mismatch = max(mismatch, abs(mean), abs(np.log(variance)) / 2)
    return new_precisions, new_slopes, log_mass, mismatch


@compile_kernel
def _compute_truncated_moments(
    lower: float, upper: float, precision: float, slope: float
) -> tuple[float, float, float]:
    """Log integral, mean and variance of ``exp(slope d - precision d² / 2) / √(2π)``, truncated.

    Quadrature around the maximum stays accurate far into a tail and on a narrow interval.
    """
    mode = slope / precision
    if (
        lower < mode < upper
        and precision * min(mode - lower, upper - mode) ** 2 > 2 * _QUADRATURE_RANGE
    ):
        return (slope * mode - np.log(precision)) / 2, mode, 1 / precision
    origin = min(max(mode, lower), upper)
    tilt = slope - precision * origin
    radius = (
        2 * _QUADRATURE_RANGE / (abs(tilt) + np.sqrt(tilt**2 + 2 * _QUADRATURE_RANGE * precision))
    )
    start, end = max(lower - origin, -radius), min(upper - origin, radius)
    center, half_width = (start + end) / 2, (end - start) / 2
    mass, first, second = 0.0, 0.0, 0.0
    for i in range(len(_NODES)):
        step = center + half_width * _NODES[i]
        weight = _WEIGHTS[i] * np.exp(step * (tilt - precision * step / 2))
        mass += weight
        first += weight * _NODES[i]
        second += weight * _NODES[i] ** 2
    first, second = first / mass, second / mass
    log_mass = origin * (slope - precision * origin / 2) + np.log(
        mass * half_width / np.sqrt(2 * np.pi)
    )
    return log_mass, origin + center + half_width * first, half_width**2 * (second - first**2)
