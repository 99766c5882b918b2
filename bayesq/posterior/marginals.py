"""Entrywise marginal distributions as mixtures of normals.

This form covers every posterior: a draw is a component of zero scale, and additive Gaussian noise
increases each scale.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from bayesq.likelihoods.devices.additive import compute_normal_excess
from bayesq.linalg.rows import compile_kernel
from bayesq.posterior.distribution import (
    MarginalDistribution,
    QuadratureNodes,
    build_normal_rule,
    check_quadrature_size,
    compute_log_weighted_sum,
)
from bayesq.validation import Floats

_PROBABILITY_TOLERANCE = 1e-12  # exceeds the rounding error of cumulative weights


@dataclass(frozen=True, eq=False)
class Marginals(MarginalDistribution):
    """Entry ``i`` is ``Σₖ weights[k] Normal(loc[k, i], scale[k, i])``; ``scale`` may broadcast."""

    weights: Floats
    loc: Floats
    scale: Floats
    # Up to this count each component gets its own quadrature rule; more share one set of cells.
    MAX_PRODUCT_COMPONENTS = 4

    @classmethod
    def from_draws(cls, draws: Floats) -> Self:
        """The empirical distribution of the rows."""
        return cls(np.full(len(draws), 1 / len(draws)), draws, np.zeros((1, 1)))

    @property
    def size(self) -> int:
        return self.loc.shape[-1]

    @property
    def is_continuous(self) -> bool:  # type: ignore[override]
        """Whether every component has a positive sd."""
        return bool(self.scale.all())

    @cached_property
    def is_degenerate(self) -> bool:
        """Whether every component is a point mass."""
        return not self.scale.any()

    def add_noise(self, sd: Floats) -> Self:
        """With independent Gaussian noise added."""
        return replace(self, scale=np.hypot(self.scale, sd)) if np.any(sd) else self

    def estimate_location_scale(self) -> tuple[Floats, Floats]:
        return self.mean(), np.sqrt(self.variance())

    def mean(self) -> Floats:
        return self.weights @ self.loc

    def variance(self) -> Floats:
        mean = self.mean()
        # A functional that can be infinite, such as a crossing, has infinite variance.
        center = np.where(np.isinf(mean), 0.0, mean)[..., None, :]
        squares = self.loc - center  # in place from here: the draws may fill much of the memory
        squares **= 2
        squares += self.scale**2
        return self.weights @ squares

    def cdf(self, y: Floats) -> Floats:
        if self.is_degenerate:
            return self._average_components(lambda at: self.loc <= at, y)
        return self._average_components(
            lambda at: special.ndtr(self._compute_scores(at, np.inf)), y
        )

    def compute_interval_probability(self, lower: Floats, upper: Floats) -> Floats:
        """``P(lower ≤ Y ≤ upper)``, with full relative precision in both tails."""
        low, high = self._compute_scores(lower, -np.inf), self._compute_scores(upper, np.inf)
        low, high = np.where(low > 0, -high, low), np.where(low > 0, -low, high)
        return self.weights @ (special.ndtr(high) - special.ndtr(low))

    def compute_expected_excess(self, level: Floats) -> Floats:
        if self.is_degenerate:
            return self._average_components(lambda at: np.maximum(self.loc - at, 0), level)
        return self._average_components(
            lambda at: compute_normal_excess(self.loc - at, self.scale), level
        )

    def compute_log_mgf(self, t: Floats) -> Floats:
        exponents = t * self.loc + (t * self.scale) ** 2 / 2
        return compute_log_weighted_sum(exponents, self.weights[:, None], axis=-2)

    def quantile(self, p: float | Floats) -> Floats:
        if len(self.weights) == 1:
            return self.loc[0] + np.broadcast_to(self.scale, self.loc.shape)[0] * special.ndtri(p)
        if np.ndim(p) > 1:
            return np.array([self.quantile(row) for row in np.asarray(p)])
        if self.is_degenerate:
            values, cumulated = self._sorted
            ranks = (cumulated[:-1] < np.multiply(p, 1 - _PROBABILITY_TOLERANCE)).sum(axis=0)
            return values[ranks, np.arange(self.size)]
        used = self.weights > 0
        scale = np.broadcast_to(self.scale, self.loc.shape)
        loc, scale = (np.ascontiguousarray(each[used].T) for each in (self.loc, scale))
        levels = np.full(len(loc), p, dtype=float)
        if np.isinf(loc).any():
            entries = zip(loc, scale, levels, strict=True)
            return np.array(
                [_compute_extended_quantile(self.weights[used], *each) for each in entries]
            )
        return compute_mixture_quantiles(
            self.weights[used][None], loc, scale, levels, special.ndtri(levels)
        )

    def build_nodes(self, cells: int) -> QuadratureNodes:
        if self.is_degenerate:
            return QuadratureNodes(self.loc, self.weights[:, None])
        if len(self.weights) > self.MAX_PRODUCT_COMPONENTS:
            return super().build_nodes(min(cells, self.cell_count))
        check_quadrature_size(cells * len(self.weights), self.size)
        z, weights = build_normal_rule(cells + 1)
        values = (self.loc + self.scale * z[:, None, None]).reshape(-1, self.size)
        return QuadratureNodes(values, np.outer(weights, self.weights).reshape(-1, 1))

    @cached_property
    def _sorted(self) -> tuple[Floats, Floats]:
        """The locations in increasing order, for quantiles of point masses."""
        if np.ptp(self.weights) == 0:
            count = len(self.weights)
            return np.sort(self.loc, axis=0), np.arange(1, count + 1)[:, None] / count
        order = np.argsort(self.loc, axis=0)
        return np.take_along_axis(self.loc, order, axis=0), self.weights[order].cumsum(axis=0)

    def _average_components(self, function: Callable[[Floats], np.ndarray], y: Floats) -> Floats:
        """The weighted mean over the mixture components."""
        if np.ndim(y) < 2:
            return self.weights @ function(y)
        return self.map_row_blocks(lambda rows: self.weights @ function(rows), y, len(self.weights))

    def _compute_scores(self, y: Floats, on_atom: float) -> Floats:
        """The standard scores under each component."""
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = (y - self.loc) / self.scale
        return np.where(np.isnan(scores), on_atom, scores)


def _compute_extended_quantile(weights: Floats, loc: Floats, scale: Floats, p: float) -> float:
    """The quantile of one mixture, some of whose components lie at infinity."""
    finite, below = np.isfinite(loc), weights[loc == -np.inf].sum()
    finite_weight = weights[finite].sum()
    if not below < p < below + finite_weight:
        return -np.inf if p <= below else np.inf
    level = np.array([(p - below) / finite_weight])
    weights, loc, scale = (each[finite][None] for each in (weights / finite_weight, loc, scale))
    return compute_mixture_quantiles(weights, loc, scale, level, special.ndtri(level))[0]


@compile_kernel
def compute_mixture_quantiles(
    weight_rows: Floats, loc: Floats, scale: Floats, p: Floats, z: Floats
) -> Floats:
    """The quantile of one mixture per row, by Newton's method safeguarded with bisection.

    Each row of weights applies to an equal number of consecutive rows of ``loc``.
    """
    quantiles = np.empty(len(loc))
    for i in range(len(loc)):
        weights = weight_rows[i * len(weight_rows) // len(loc)]
        # The components' own quantiles bracket that of the mixture.
        low, high, y = np.inf, -np.inf, 0.0
        for k in range(len(weights)):
            component_quantile = loc[i, k] + z[i] * scale[i, k] if scale[i, k] > 0 else loc[i, k]
            low, high, y = (
                min(low, component_quantile),
                max(high, component_quantile),
                y + weights[k] * component_quantile,
            )
        tolerance, step = 1e-14 * (high - low) + 4e-16 * abs(y), high - low
        while high - low > tolerance and abs(step) > tolerance:
            residual, density = _compute_residual_and_density(weights, loc[i], scale[i], p[i], y)
            low, high = (low, y) if residual >= 0 else (y, high)
            newton = residual / density if density > 0 else np.inf
            is_accepted = low <= y - newton <= high and abs(newton) < abs(step) / 2
            step = newton if is_accepted else y - (low + high) / 2
            y -= step
        quantiles[i] = y
    return quantiles


@compile_kernel
def _compute_residual_and_density(
    weights: Floats, loc: Floats, scale: Floats, p: float, y: float
) -> tuple[float, float]:
    """``P(Y ≤ y) - p``, from the nearer tail, and the density at ``y``."""
    side = 1.0 if p > 0.5 else -1.0
    tail, density = 0.0, 0.0
    for k in range(len(weights)):
        if scale[k] > 0:
            z = (y - loc[k]) / scale[k]
            tail += weights[k] * math.erfc(side * z / math.sqrt(2)) / 2
            density += weights[k] * math.exp(-z * z / 2) / scale[k]
        elif (loc[k] > y) == (p > 0.5):
            tail += weights[k]
    return (1 - p - tail if p > 0.5 else tail - p), density / math.sqrt(2 * math.pi)
