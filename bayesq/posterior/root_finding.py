"""Entrywise roots of nondecreasing functions."""

from collections.abc import Callable

import numpy as np
from scipy import special
from scipy.optimize.elementwise import find_root

from bayesq.validation import Floats

type Monotone = Callable[[Floats], Floats]

_RELATIVE_WIDTH = 1e-13  # of the final bracket; a few hundred times the machine epsilon
_MAX_STEP = 1e306  # a further expansion of the bracket would overflow
_MAX_REFINEMENTS = 25  # each gains a factor of 1e12, which covers the range of float64


def search_quantile(
    cdf: Monotone,
    p: float | Floats,
    center: Floats,
    width: Floats,
    is_discrete: bool,
    tolerance: float = 0.0,
) -> Floats:
    """The smallest ``y`` with ``cdf(y) ≥ p``, up to ``tolerance`` in its normal score."""
    width = np.where(width > 0, width, np.where(center == 0, 1, abs(center)))

    def compute_residual(y: Floats) -> Floats:
        probability = np.clip(cdf(np.floor(y) if is_discrete else y), 1e-300, 1 - 1e-16)
        return special.ndtri(probability) - special.ndtri(p)  # linear in y for a normal

    low, high = bracket_root(compute_residual, center + width * special.ndtri(p), width)
    if is_discrete:
        return _find_integer_root(compute_residual, np.floor(low), np.floor(high))
    previous = np.full(low.shape, np.nan)
    for _ in range(_MAX_REFINEMENTS):
        root = find_monotone_root(compute_residual, low, high, tolerance)
        # Under a heavy tail the bracket can be many orders of magnitude wider than the root.
        radius = 10 * _RELATIVE_WIDTH * (high - low)
        if not (is_unresolved := radius > 1e-6 * abs(root)).any():
            break
        residual = abs(compute_residual(root))
        # A residual that stops changing belongs to a jump of the CDF.
        is_unresolved &= (residual > max(tolerance, 1e-6)) & (radius > 1e-6 * abs(root))
        is_unresolved &= ~(abs(residual - previous) < 1e-9)
        if not is_unresolved.any():
            break
        previous, radius = residual, np.where(is_unresolved, radius, 0)
        low, high = root - radius, root + radius
    return root


def bracket_root(function: Monotone, center: Floats, width: Floats) -> tuple[Floats, Floats]:
    """Bracket the root of a nondecreasing function by geometric expansion around ``center``."""
    low, high = center - width, center + width
    for _ in range(500):  # a factor of 4⁵⁰⁰ = 1e301
        too_high, too_low = function(low) >= 0, function(high) < 0
        if not (too_high | too_low).any():
            return np.broadcast_to(low, too_low.shape), np.broadcast_to(high, too_low.shape)
        step = 3 * np.maximum(high - low, width)
        if step.max() > _MAX_STEP:
            break
        low, high = (
            np.where(too_high, low - step, np.where(too_low, high, low)),
            np.where(too_low, high + step, np.where(too_high, low, high)),
        )
    raise ValueError("No finite root was found; check the parameters of the loss and the device.")


def find_monotone_root(
    function: Monotone, low: Floats, high: Floats, tolerance: float = 0.0
) -> Floats:
    """For each entry, the smallest point of ``[low, high]`` where the function is nonnegative.

    With a positive ``tolerance``, any point where its magnitude is below that is accepted.
    """
    low, high = np.broadcast_arrays(low, high)
    fractions = np.zeros(low.shape)

    def evaluate_active(fraction: Floats, index: np.ndarray) -> Floats:
        fractions.flat[index] = fraction
        values = function(low * (1 - fractions) + high * fractions).ravel()[index]
        return np.where(values == 0, 1e-300, values)  # select the left end of a plateau

    tolerances = {"xatol": _RELATIVE_WIDTH, "xrtol": 0, "fatol": tolerance, "frtol": 0}
    result = find_root(
        evaluate_active, (0.0, 1.0), args=(np.arange(low.size),), tolerances=tolerances
    )
    interior, end = result.x if tolerance else result.bracket[1], result.f_bracket[0] <= 0
    fraction = np.where(result.status == -1, end, interior).reshape(low.shape)
    return low * (1 - fraction) + high * fraction


def _find_integer_root(function: Monotone, low: Floats, high: Floats) -> Floats:
    """Bisect for the smallest integer in ``(low, high]`` where the function is nonnegative."""
    for _ in range(int(np.ceil(np.log2(np.max(high - low, initial=1))))):
        middle = np.floor((low + high) / 2)
        is_reached = function(middle) >= 0
        low, high = np.where(is_reached, low, middle), np.where(is_reached, middle, high)
    return high
