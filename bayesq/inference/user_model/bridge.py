"""The evidence from posterior draws, by optimal bridge sampling.

The iteration is that of Meng and Wong (1996), "Simulating ratios of normalizing constants via a
simple identity", and the error that of Frühwirth-Schnatter (2004), "Estimating marginal likelihoods
for mixture and Markov switching models using bridge sampling techniques".
"""

from collections.abc import Callable

import numpy as np
from scipy import optimize, special

from bayesq.lazy_imports import array_stats
from bayesq.posterior.estimate import Estimate
from bayesq.validation import Floats


def estimate_log_integral(
    density: Callable[[Floats], tuple[float, Floats]], draws: Floats, seed: int
) -> Estimate:
    """Return the log of the density's integral over that of ``exp(-|z|²/2)``.

    ``draws`` has the axes (chain, draw, entry). Its first half fits a diagonal Gaussian proposal.
    """
    fitted, kept = np.array_split(draws, 2, axis=1)
    mean, sd = fitted.mean(axis=(0, 1)), fitted.std(axis=(0, 1))
    proposed = mean + sd * np.random.default_rng(seed).standard_normal(kept.shape)

    def compute_log_ratios(points: Floats) -> Floats:
        """Return the log of the density over the proposal's."""
        values = np.array([[density(point)[0] for point in chain] for chain in points])
        return values + (((points - mean) / sd) ** 2 / 2 + np.log(sd)).sum(axis=-1)

    own, other = compute_log_ratios(kept), compute_log_ratios(proposed)

    def compute_imbalance(value: float) -> float:
        """Return a function of the log integral whose root is the estimate."""
        return special.expit(other - value).mean() - special.expit(value - own).mean()

    finite = np.append(own, other[np.isfinite(other)])
    value = optimize.brentq(compute_imbalance, finite.min() - 40, finite.max() + 40)
    own_terms, other_terms = special.expit(value - own), special.expit(other - value)
    variance = other_terms.var() / other_terms.mean() ** 2 / other.size
    variance += own_terms.var() / own_terms.mean() ** 2 / array_stats.ess(own_terms, method="mean")
    return Estimate(float(value), float(np.sqrt(variance)))
