"""Posterior distributions for many possible observations, batched on a leading axis."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from bayesq.likelihoods.devices.additive import compute_normal_excess
from bayesq.posterior.distribution import MarginalDistribution, compute_log_weighted_sum
from bayesq.posterior.marginals import Marginals, compute_mixture_quantiles
from bayesq.validation import Floats

_MIN_RELATIVE_WEIGHT = 1e-9  # of the largest weight


@dataclass(frozen=True, eq=False)
class BatchedNormalMixture(MarginalDistribution):
    """Mixtures of normals. ``weights`` is cases × components; the others add the entries."""

    weights: Floats
    loc: Floats
    scale: Floats

    @property
    def size(self) -> int:
        return self.loc.shape[-1]

    def select_case(self, index: int) -> Marginals:
        """Return the distribution of case ``index``."""
        return Marginals(self.weights[index], self.loc[index], self.scale[index])

    def estimate_location_scale(self) -> tuple[Floats, Floats]:
        return self.mean(), np.sqrt(self.variance())

    def mean(self) -> Floats:
        return self._average_components(self.loc)

    def variance(self) -> Floats:
        return self._average_components((self.loc - self.mean()[:, None]) ** 2 + self.scale**2)

    def cdf(self, y: Floats) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = (self._broadcast_entries(y) - self.loc) / self.scale
        return self._average_components(special.ndtr(np.where(np.isnan(scores), np.inf, scores)))

    def compute_expected_excess(self, level: Floats) -> Floats:
        return self._average_components(
            compute_normal_excess(self.loc - self._broadcast_entries(level), self.scale)
        )

    def compute_log_mgf(self, t: Floats) -> Floats:
        exponents = t * self.loc + (t * self.scale) ** 2 / 2
        return compute_log_weighted_sum(exponents, self.weights[..., None], axis=1)

    def quantile(self, p: float | Floats) -> Floats:
        if self.weights.shape[1] == 1:
            return self.loc[:, 0] + self.scale[:, 0] * special.ndtri(p)
        count = self.weights.shape[1]
        loc, scale = (
            x.transpose(0, 2, 1).reshape(-1, count).copy() for x in (self.loc, self.scale)
        )
        levels = self._broadcast_entries(np.asarray(p, float)).flatten()
        found = compute_mixture_quantiles(self.weights, loc, scale, levels, special.ndtri(levels))
        return found.reshape(-1, self.size)

    def _broadcast_entries(self, y: Floats) -> Floats:
        return np.broadcast_to(y, (len(self.weights), self.size))[:, None]

    def _average_components(self, values: Floats) -> Floats:
        return np.einsum("bk,bki->bi", self.weights, values)


@dataclass(frozen=True, eq=False)
class ReweightedDraws(MarginalDistribution):
    """One set of draws (the rows of ``values``) under each row of ``weights``."""

    weights: Floats
    values: Floats

    @property
    def size(self) -> int:
        return self.values.shape[1]

    def select_case(self, index: int) -> Marginals:
        """Return the distribution of case ``index``."""
        weights = self.weights[index]
        used = weights > _MIN_RELATIVE_WEIGHT * weights.max()
        return Marginals(weights[used] / weights[used].sum(), self.values[used], np.zeros((1, 1)))

    def estimate_location_scale(self) -> tuple[Floats, Floats]:
        return self.mean(), np.sqrt(self.variance())

    def mean(self) -> Floats:
        return self._centre + self._shift

    def variance(self) -> Floats:
        return np.maximum(self.weights @ (self.values - self._centre) ** 2 - self._shift**2, 0)

    def cdf(self, y: Floats) -> Floats:
        return self._average_draws(np.less_equal, y)

    def compute_expected_excess(self, level: Floats) -> Floats:
        return self._average_draws(lambda values, at: np.maximum(values - at, 0), level)

    def compute_log_mgf(self, t: Floats) -> Floats:
        exponents = (t * self.values).T
        return np.transpose([compute_log_weighted_sum(e, self.weights, axis=1) for e in exponents])

    def quantile(self, p: float | Floats) -> Floats:
        columns = []
        for values, level in zip(self.values.T, np.broadcast_to(p, self.size), strict=True):
            order = np.argsort(values)
            ranks = (self.weights[:, order[:-1]].cumsum(axis=1) < level).sum(axis=1)
            columns.append(values[order[ranks]])
        return np.transpose(columns)

    @cached_property
    def _centre(self) -> Floats:
        return self.values.mean(axis=0)

    @cached_property
    def _shift(self) -> Floats:
        return self.weights @ (self.values - self._centre)

    def _average_draws(self, function: Callable[[Floats, Floats], Floats], y: Floats) -> Floats:
        y = np.broadcast_to(y, (len(self.weights), self.size))
        pairs = zip(self.values.T, y.T, strict=True)
        return np.transpose([np.vecdot(self.weights, function(v, at[:, None])) for v, at in pairs])
