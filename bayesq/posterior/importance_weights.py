"""Statistics and resampling of importance weights, which are given as logarithms."""

import numpy as np

from bayesq.lazy_imports import array_stats
from bayesq.posterior.estimate import Estimate
from bayesq.validation import Floats, Indices

_MIN_TAIL_SAMPLE = 25  # PSIS fits a fifth of the weights, and needs five


def compute_relative_ess(log_weights: Floats) -> float:
    """Kish's effective sample size, as a fraction of the number of weights."""
    if (maximum := log_weights.max()) == -np.inf:
        return 0.0
    weights = np.exp(log_weights - maximum)
    return float(weights.sum() ** 2 / (weights @ weights) / len(weights))


def estimate_log_mean(log_weights: Floats) -> Estimate:
    """The log of the mean of independent weights, with its delta-method standard error."""
    if not (relative_ess := compute_relative_ess(log_weights)):
        return Estimate(-np.inf, np.inf)
    maximum, variance = log_weights.max(), max(1 / relative_ess - 1, 0) / len(log_weights)
    return Estimate(float(maximum + np.log(np.exp(log_weights - maximum).mean())), variance**0.5)


def estimate_pareto_k(log_weights: Floats, max_harmless_ratio: float = 4.0) -> float:
    """The shape of the weights' upper tail; above 0.7 their mean is unreliable.

    It is zero if every weight is below ``max_harmless_ratio`` times the mean, where the fit would
    describe noise. See Vehtari et al. (2024), "Pareto smoothed importance sampling".
    """
    finite = log_weights[np.isfinite(log_weights)]
    if len(finite) < _MIN_TAIL_SAMPLE:
        return np.inf
    weights = np.exp(finite - finite.max())
    if weights.mean() * max_harmless_ratio > 1 or np.quantile(weights, 0.99) > 1 - 1e-9:
        return 0.0
    with np.errstate(all="ignore"):
        return float(array_stats.psislw(-finite)[1])


def resample_systematically(log_weights: Floats, count: int, rng: np.random.Generator) -> Indices:
    """``count`` sorted indices in proportion to the weights (Kitagawa 1996)."""
    cumulative = np.exp(log_weights - log_weights.max()).cumsum()
    return cumulative.searchsorted((1 - rng.random() + np.arange(count)) / count * cumulative[-1])


def draw_row_indices(log_weights: Floats, rng: np.random.Generator) -> Indices:
    """For each column a row index, in proportion to the weights, by the Gumbel-max method."""
    if len(log_weights) == 1:
        return np.zeros(log_weights.shape[1:], np.intp)
    return (log_weights + rng.gumbel(size=log_weights.shape)).argmax(axis=0)
