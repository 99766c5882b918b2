"""A local mode of the hyperparameters from function values alone.

This serves where the marginal likelihood has no gradient (hard constraints, a mode at a kink, the
joint density), and settles the cases in which the quasi-Newton method does not converge.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesq.validation import Floats

type Objective = Callable[[Floats], Floats]  # the value at each column

MAX_STEP = 3.0  # in prior scales
MAX_SD = 10 * MAX_STEP  # in prior scales; a wider mode counts as a plateau
_DIFFERENCE_STEP = 0.02  # in sds; rounding noise of 1e-6 then changes a curvature by under 1%
_MAX_ITERATIONS, _MAX_COARSE_ITERATIONS = 100, 8
_STALL_WINDOW = 10  # iterations that together move less than a thousandth of a prior scale
_MAX_FULL_HESSIAN_SIZE = 6  # beyond it, alternate iterations difference only the diagonal


class HyperparameterMode(NamedTuple):
    """A local maximum, with ``root @ root.T`` the inverse of minus the Hessian.

    On the axes of ``cell_priors`` it is a cell between two jumps (see `step_search`), given by
    even points and the log prior density at them.
    """

    theta: Floats
    value: float
    root: Floats
    cell_priors: dict[int, tuple[Floats, Floats]] | None = None

    @property
    def log_mass(self) -> float:
        """Laplace's approximation of the integral around the mode."""
        return self.value + float(np.linalg.slogdet(np.sqrt(2 * np.pi) * self.root)[1])


class Divergence(NamedTuple):
    """The objective does not decrease from ``theta`` along ``direction``."""

    theta: Floats
    direction: Floats


def maximize_by_differences(
    objective: Objective, theta: Floats, scales: Floats, tolerance: float, root: Floats
) -> HyperparameterMode | Divergence | None:
    """Newton's method on central differences, in coordinates whitened from ``root`` onwards.

    It stops once the squared decrement is below ``tolerance``. None means no convergence.
    """
    start, value = theta, _evaluate_point(objective, theta)
    start_value, last_decrement, has_failed = value, np.inf, False
    alternates, is_full = len(theta) > _MAX_FULL_HESSIAN_SIZE, True
    history: deque[Floats] = deque(maxlen=_STALL_WINDOW)
    for _ in range(_MAX_ITERATIONS):
        history.append(theta)
        if len(history) == _STALL_WINDOW and np.abs((theta - history[0]) / scales).max() < 1e-3:
            if mode := _maximize_coarsely(objective, theta, value, scales):
                return mode
            history.clear()
        gradient, curvature = _compute_differences(objective, theta, value, root, is_full)
        if not np.isfinite(curvature).all():
            root = root / 10
            if np.abs(root / scales[:, None]).max() < 1e-9:
                break
            continue
        curvatures, axes = np.linalg.eigh(curvature)
        floors = (np.abs(root @ axes / scales[:, None]).max(axis=0) / MAX_SD) ** 2
        whitening = axes / np.sqrt(np.maximum(np.abs(curvatures), floors))
        root, gradient = root @ whitening, gradient @ whitening
        is_resolved = is_full and np.abs(curvatures).max() < 25  # steps were below 0.1 sd
        step, decrement = root @ gradient, gradient @ gradient
        if curvatures[0] < -1e-3 and decrement < 1e-4:  # leave a saddle point
            step = step + 0.5 * root[:, 0]
        step /= max(np.abs(step / scales).max() / MAX_STEP, 1)
        new_theta, new_value = _search_line(objective, theta, value, step)
        is_noise = decrement < 1e-4 and (new_value <= value or decrement > last_decrement / 2)
        is_converged = decrement < tolerance or is_noise
        if is_converged and is_resolved and new_value < value + max(tolerance, 1e-4):
            if not (is_flat := curvatures < floors).any():
                return HyperparameterMode(new_theta, new_value, root)
            flat = root[:, is_flat.argmax()]
            direction = flat * np.sign(flat @ ((theta - start) / scales**2) or 1)
            return _maximize_coarsely(objective, new_theta, new_value, scales) or Divergence(
                theta, direction
            )
        if is_resolved and new_value <= value and has_failed and decrement < 1:  # at a kink
            return HyperparameterMode(theta, value, root)
        has_failed = is_resolved and new_value <= value
        last_decrement = 0.0 if has_failed else decrement
        is_full = not (alternates and is_full) or is_converged or new_value <= value
        theta, value = new_theta, new_value
        if np.abs((theta - start) / scales).max() > 100 and decrement < 1e-6:
            break
    if mode := _maximize_coarsely(objective, theta, value, scales):
        return mode
    has_diverged = np.abs((theta - start) / scales).max() > MAX_STEP or value > start_value + 10
    return Divergence(theta, theta - start) if has_diverged else None


def _maximize_coarsely(
    objective: Objective, theta: Floats, value: float, scales: Floats
) -> HyperparameterMode | None:
    """The maximum by differences of about one sd, if the objective decreases all around it.

    Small differences mislead on a discontinuous objective: Laplace's mass jumps where a latent
    mode appears or leaves a kink.
    """
    root = np.diag(scales)
    for _ in range(_MAX_COARSE_ITERATIONS):
        gradient, curvature = _compute_differences(objective, theta, value, root, True, step=1.0)
        if not np.isfinite(curvature).all():
            root = root / 3
            continue
        curvatures, axes = np.linalg.eigh(curvature)
        if curvatures[0] < 1e-2:
            return None
        min_decrease = (curvature.diagonal() / 2 - np.abs(gradient)).min()
        whitening = axes / np.sqrt(curvatures)
        root, gradient = root @ whitening, gradient @ whitening
        theta, value = _search_line(objective, theta, value, root @ gradient)
        if min_decrease > 0.05 and curvatures[0] > 1 / 4 and curvatures[-1] < 4:
            return HyperparameterMode(theta, value, root)
    return None


def _compute_differences(
    objective: Objective,
    theta: Floats,
    value: float,
    root: Floats,
    is_full: bool,
    step: float = _DIFFERENCE_STEP,
) -> tuple[Floats, Floats]:
    """The gradient and minus the Hessian, or only its diagonal, along the columns of ``root``."""
    size, steps = len(theta), step * root
    i, j = np.triu_indices(size * is_full, 1)
    offsets = np.hstack([steps, steps[:, i] + steps[:, j]])
    forward, backward = np.split(objective(theta[:, None] + np.hstack([offsets, -offsets])), 2)
    with np.errstate(invalid="ignore"):
        single, paired = np.split(2 * value - forward - backward, [size])
        curvature = np.diag(single)
        curvature[i, j] = curvature[j, i] = (paired - single[i] - single[j]) / 2
        return (forward - backward)[:size] / (2 * step), curvature / step**2


def _evaluate_point(objective: Objective, theta: Floats) -> float:
    """The objective at one ``theta``."""
    return float(objective(theta[:, None])[0])


def _search_line(
    objective: Objective, theta: Floats, value: float, step: Floats
) -> tuple[Floats, float]:
    """The best of some multiples of ``step``, and its value."""
    for size in 0.4 ** np.arange(10):
        if (new_value := _evaluate_point(objective, theta + size * step)) > value:
            break
    else:
        return theta, value
    while 1 <= size < 8 and new_value > value + 0.3:
        if (extended := _evaluate_point(objective, theta + 2 * size * step)) <= new_value:
            break
        size, new_value = 2 * size, extended
    return theta + size * step, new_value
