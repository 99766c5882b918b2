"""Monte Carlo standard errors of risks, and of paired differences between risks."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bayesq.decisions.risks import Quantile, Risk
from bayesq.errors import ConvergenceError
from bayesq.lazy_imports import array_stats
from bayesq.posterior.estimate import Estimate
from bayesq.validation import Floats

_REPLICATE_COUNT = 200  # the bootstrap's standard error is then accurate to 5%
# A mean is rejected if both are exceeded. On 4,000 lognormal draws that happens in about 5% of runs
# at a log-sd of 2, where two standard errors cover 93%, and in 90% at 3, where they cover 80%.
_MAX_PARETO_K = 0.8
_MAX_SKEWNESS = 0.25  # of the mean: that of a sum which 16 equal draws dominate
_MIN_TAIL_FIT_DRAWS = 100  # gives the Pareto fit a tail of 20 draws


@dataclass(frozen=True, eq=False)
class RiskEstimates:
    """The risks of several actions on common draws, by name.

    ``totals`` holds each action's total loss by chain and draw; it is None for exact risks.
    ``compute_envelope`` gives the same for an upper bound on the loss that has no flat region. A
    loss that is almost always zero has the shape of a heavy tail, which its envelope has not.
    """

    values: dict[Hashable, float]
    totals: dict[Hashable, Floats] | None = None
    functional: Risk | None = None
    is_autocorrelated: bool = False
    compute_envelope: Callable[[], Floats] | None = None
    _replicates: dict[Hashable, Floats] = field(default_factory=dict, init=False)

    def estimate_risk(self, name: Hashable) -> Estimate:
        """Return one action's risk; raise ConvergenceError if the draws cannot estimate it."""
        return self._estimate_contrast({name: 1})

    def estimate_regret(self, name: Hashable, reference: Hashable) -> Estimate:
        """Return one action's risk minus another's, with the error of the paired difference."""
        if name == reference:
            return Estimate(0.0)
        return self._estimate_contrast({name: 1, reference: -1})

    def _estimate_contrast(self, signs: dict[Hashable, int]) -> Estimate:
        """Return the sum of the named risks times their ``signs``, with its standard error."""
        value = sum(sign * self.values[name] for name, sign in signs.items())
        if self.totals is None:
            return Estimate(value)
        with np.errstate(invalid="ignore"):
            influences = {name: self._compute_influence(self.totals[name]) for name in signs}
            series = np.sum([sign * influences[name] for name, sign in signs.items()], axis=0)

        if not np.isfinite(series).all():
            return Estimate(value, np.nan)
        se = series.std() / np.sqrt(max(series.size - 1, 1)) * self._compute_inflation(series)
        if isinstance(self.functional, Quantile):
            # The linearization misses the scatter of single order statistics, and gaps and atoms.
            replicates = sum(sign * self._bootstrap_quantile(name) for name, sign in signs.items())
            inflation = max(map(self._compute_inflation, influences.values()))
            return Estimate(value, float(max(se, np.std(replicates) * inflation)))
        skewness = _compute_skewness(series)
        is_rare = skewness > _MAX_SKEWNESS or (len(signs) == 1 and not np.ptp(series))
        if is_rare and self.compute_envelope is not None:
            self._check_tails(envelope := self.compute_envelope())
            # An event that no draw shows has a probability below 3 / n (Hanley and Lippman-Hand
            # 1983), which two standard errors must cover.
            tail_count = series.size * (1 - getattr(self.functional, "level", 0.0))
            se = np.hypot(se, 1.5 * envelope.mean() / tail_count) if len(signs) == 1 else se
        elif is_rare:
            for name in signs:  # a difference has no heavier tail than its terms
                self._check_tails(self.totals[name])
        # The first Edgeworth term of a Studentized mean at two standard errors (Hall 1992, "The
        # Bootstrap and Edgeworth Expansion"): (2z² + 1) / 6z = 0.75 per unit of skewness.
        return Estimate(value, float(se * (1 + 0.75 * skewness)))

    def _check_tails(self, totals: Floats) -> None:
        """Raise if a few draws dominate the risk of ``totals``, and follow a heavy tail."""
        series = self._compute_influence(totals)
        if _compute_skewness(series) > _MAX_SKEWNESS:
            # The influence of CVaR is constant outside the tail, which would spoil the Pareto fit.
            is_censored = np.unique_counts(series).counts.max() > series.size / 2
            _check_pareto_shape(totals if is_censored else series)

    def _compute_influence(self, totals: Floats) -> Floats:
        """Return the risk functional's influence function at each draw."""
        if self.functional is None:
            return totals
        return self.functional.influence(totals.ravel()).reshape(totals.shape)

    def _compute_inflation(self, series: Floats) -> float:
        """`compute_inflation` for Markov chains, and one for independent draws."""
        return compute_inflation(series) if self.is_autocorrelated else 1.0

    def _bootstrap_quantile(self, name: Hashable) -> Floats:
        """Return replicates under common random weights (Rubin 1981, "The Bayesian bootstrap")."""
        assert self.totals is not None and isinstance(self.functional, Quantile)
        if name not in self._replicates:
            totals = self.totals[name].ravel()
            order, level = np.argsort(totals), self.functional.level
            # A replicate's rank is within six of its standard deviations of the sample's.
            radius = 6 * np.sqrt(len(order) * level * (1 - level)) + 6
            start, end = np.clip(level * len(order) + np.r_[-radius, radius], 0, len(order)).astype(
                int
            )
            weights, ranks = self._bootstrap_weights, np.argsort(order)
            below, total = np.array([ranks < start, ranks >= 0], np.float32) @ weights
            cdf = below + weights[order[start:end]].cumsum(axis=0)
            self._replicates[name] = totals[order[start + (cdf[:-1] < level * total).sum(axis=0)]]
        return self._replicates[name]

    @cached_property
    def _bootstrap_weights(self) -> np.ndarray:
        """Unnormalized Dirichlet weights, by draw and replicate."""
        assert self.totals is not None
        draw_count = next(iter(self.totals.values())).size
        shape = draw_count, _REPLICATE_COUNT
        return np.random.default_rng(0).standard_exponential(shape, np.float32)


def compute_inflation(chains: Floats) -> float:
    """Return the factor by which autocorrelation increases the standard error of the mean."""
    if chains.shape[1] < 4 or not 0 < np.ptp(chains) < np.inf:  # ArviZ needs four draws
        return 1.0
    standardized = (chains - chains.mean()) / chains.std()
    return float(np.sqrt(chains.size / array_stats.ess(standardized, method="mean")))


def _compute_skewness(series: Floats) -> float:
    """Return the absolute skewness of the series' mean."""
    if not np.ptp(series):
        return 0.0
    deviations = (series - series.mean()) / np.ptp(series)
    return float(abs((deviations**3).sum()) / (deviations**2).sum() ** 1.5)


def _check_pareto_shape(values: Floats) -> None:
    """Raise if the longer tail's Pareto shape (Vehtari et al. 2024) is too large for a mean."""
    deviations = values.ravel() - np.median(values)
    # Repeated values come from rejected proposals or from a discrete loss, and are no tail.
    distinct = np.unique(deviations if deviations.max() >= -deviations.min() else -deviations)
    if len(distinct) < _MIN_TAIL_FIT_DRAWS:
        return
    if (k := float(array_stats.pareto_khat(distinct[None], r_eff=1, tail="right"))) > _MAX_PARETO_K:
        raise ConvergenceError(
            f"The loss has tails too heavy for {values.size:,} draws to estimate its risk (Pareto "
            f"k = {k:.2f}, above {_MAX_PARETO_K}). Use a loss that grows more slowly, a tighter "
            "prior or risk=bq.risks.Quantile(...); or use bq.laplace, whose risks are integrals."
        )
