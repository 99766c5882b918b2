"""The shape check: whether draws satisfy the score identities of the density that they claim.

For a shift ``h``, let ``a±(x) = min(1, p(x ± h) / p(x))``. For any function ``g``,

    E[g(x + h/2) a+(x)] = E[g(x - h/2) a-(x)],

because both sides equal ``∫ g(x + h/2) min(p(x), p(x + h)) dx``. This is the detailed balance of a
Metropolis step. As ``h → 0`` it is Stein's identity ``E[g ∇log p + ∇g] = 0`` (Gorham and Mackey
2015): ``g = 1`` gives ``E[∇log p] = 0``, and ``g = x - mean`` gives ``E[(x - mean) ∇log p] = -1``.
With ``h`` of one sd the terms are bounded, the boundary terms of hard constraints are included, and
the density is evaluated beyond the outermost draws, where a missing tail would be.
"""

from collections.abc import Callable

import numpy as np

from bayesq.lazy_imports import array_stats
from bayesq.validation import Floats

MAX_SHAPE_Z = 4.5  # a valid sampler exceeds it in one of 28 normal statistics with probability 2e-4
_TAIL_PROBABILITY = 0.1  # beyond each tail's threshold; about 20 of the fewest draws checked
# A balance may rest on rare terms, each at most one, of which none was drawn. This many are added
# to the standard error of the sum, so a false rejection needs 13 expected terms to be absent.
_UNSEEN_TERM_COUNT = 3.0


def build_state_selectors(sds: Floats) -> Floats:
    """Three columns: the entry of largest sd in each half of the state, and the sum of all."""
    selectors, half = np.zeros((len(sds), 3)), (len(sds) + 1) // 2
    selectors[[sds[:half].argmax(), -1 - sds[::-1][:half].argmax()], [0, 1]] = 1
    selectors[:, 2] = 1
    return selectors


def compute_shape_statistic(
    compute_shifted_log_densities: Callable[[Floats, Floats], Floats],
    positions: Floats,
    directions: Floats,
) -> float:
    """The largest absolute z score of the identities: location, scale and both tails.

    Parameters
    ----------
    compute_shifted_log_densities : callable
        From N rows of positions and S rows of shifts to the (S, N) log densities at their sums.
    positions : (chain, draw, dimension) array
    directions : (count, dimension) array
        They must not be fitted to ``positions`` in many dimensions, which would bias the scale.
    """
    points, norms = np.concatenate(positions), np.linalg.norm(directions, axis=1)
    units = directions[norms > 0] / norms[norms > 0, None]
    if not len(units):
        return 0.0
    projections = units @ points.T
    sds = projections.std(axis=1, keepdims=True)
    if not (sds > 0).all():
        return np.inf
    shifts = np.vstack([np.zeros(points.shape[1]), sds * units, -sds * units])
    log_densities = compute_shifted_log_densities(points, shifts)
    with np.errstate(invalid="ignore"):
        acceptances = np.nan_to_num(np.exp(np.minimum(log_densities[1:] - log_densities[0], 0)))
    forward, backward = np.split(acceptances, 2)
    standard = (projections - projections.mean(axis=1, keepdims=True)) / sds
    lower, upper = np.quantile(standard, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY], 1)[..., None]

    def evaluate_test_functions(t: Floats) -> Floats:
        return np.array([np.ones(t.shape), t.clip(-2, 2) / 2, t < lower, t > upper])

    terms = evaluate_test_functions(standard + 0.5) * forward
    terms -= evaluate_test_functions(standard - 0.5) * backward
    series, count = terms.reshape(-1, *positions.shape[:2]), len(points)
    inflation = np.fmax(count / array_stats.ess(series, method="mean"), 1.0)
    variances = count * inflation * series.var(axis=(1, 2)) + (_UNSEEN_TERM_COUNT * inflation) ** 2
    return float(np.max(np.abs(series.sum(axis=(1, 2))) / np.sqrt(variances)))
