"""A local mode of the hyperparameters from the exact gradient of the marginal likelihood.

Far from the mode the curvature is the information estimate of `estimate_information`; near it,
BFGS updates correct that estimate (Nocedal and Wright 2006, chapter 6). Differences of the gradient
give the final Hessian.
"""

import numpy as np

from bayesq.inference.laplace.marginal_gradient import estimate_information
from bayesq.inference.laplace.marginal_likelihood import MarginalLikelihood
from bayesq.inference.modes.finite_differences import MAX_SD, HyperparameterMode
from bayesq.validation import Floats

_MAX_ITERATIONS = 60  # ten or fewer are typical; finite differences take over after that
_INITIAL_RADIUS = 2.0  # of a step, in prior scales; it doubles after each step that it limits
_SECANT_RANGE = 0.5  # in theta; over a longer step, the curvature in a log scale changes e-fold
_NOISE_DECREMENT = 1e-4  # below it, the increase of the value may be lost in rounding error
_COSTLY_ENTRY_COUNT = 100_000  # matrix entries, from which one gradient takes over 10 ms
_MAX_CORRELATION = 0.2  # omitting it altogether would change a conditional sd by 2%
_DIFFERENCE_STEP = 0.02  # in sds, for the Hessian


def maximize_by_gradient(
    marginal: MarginalLikelihood, theta: Floats, scales: Floats, tolerance: float
) -> tuple[Floats, HyperparameterMode | None]:
    """The last iterate, and the mode if the squared decrement fell below ``tolerance``.

    There is no mode at a saddle point, on a plateau, or where the gradient fails or misleads.
    """
    value, gradient = marginal.compute_value_and_gradient(theta)
    step, change, curvature = np.full(len(theta), np.inf), gradient, np.eye(len(theta))
    radius, last_decrement, is_verified = _INITIAL_RADIUS, np.inf, False
    for _ in range(_MAX_ITERATIONS):
        if not np.isfinite(gradient).all():
            break
        length = np.abs(step / np.minimum(scales, 1)).max()
        if length > _SECANT_RANGE / 2:
            information = estimate_information(marginal.approximate_posterior(theta), scales)
            curvature = information + np.diag(scales**-2.0)
        if length < _SECANT_RANGE and step @ change > 0:
            product = curvature @ step
            curvature = curvature + np.outer(change, change) / (step @ change)
            curvature -= np.outer(product, product) / (step @ product)
        if (root := _compute_inverse_root(curvature)) is None:
            break
        decrement = float(np.sum((gradient @ root) ** 2))
        if decrement < tolerance or last_decrement <= decrement < _NOISE_DECREMENT / 100:
            if _is_estimate_sufficient(marginal, root, scales, tolerance):
                return theta, HyperparameterMode(theta, value, root)
            whitened = _compute_hessian(marginal, theta, gradient, root)
            if (correction := _compute_inverse_root(whitened)) is None:
                break
            root = root @ correction
            if np.abs(root / scales[:, None]).max() > MAX_SD:
                break
            decrement = float(np.sum((gradient @ root) ** 2))
            if decrement < 10 * tolerance or (is_verified and decrement < _NOISE_DECREMENT):
                return theta, HyperparameterMode(theta, value, root)
            curvature, is_verified = np.linalg.inv(root).T @ np.linalg.inv(root), True
        step, last_decrement = root @ (gradient @ root), decrement
        excess = np.abs(step / scales).max() / radius
        if not (size := _search_step_size(marginal, theta, value, step / max(excess, 1), gradient)):
            break
        step, radius = size * step / max(excess, 1), radius * (2 if excess > 1 and size == 1 else 1)
        theta, previous_gradient = theta + step, gradient
        value, gradient = marginal.compute_value_and_gradient(theta)
        change = previous_gradient - gradient
    return theta, None


def _is_estimate_sufficient(
    marginal: MarginalLikelihood, root: Floats, scales: Floats, tolerance: float
) -> bool:
    """Whether a costly Hessian can be skipped, because the caller only needs axes to profile.

    The information estimate is accurate for identified, nearly independent variance components.
    """
    sds = np.linalg.norm(root, axis=1)
    correlations = root @ root.T / np.outer(sds, sds) - np.eye(len(sds))
    is_costly = marginal.entry_count > _COSTLY_ENTRY_COUNT and tolerance > _NOISE_DECREMENT
    is_regular = np.abs(correlations).max() < _MAX_CORRELATION and (sds < scales / 2).all()
    return is_costly and marginal.has_only_scales and bool(is_regular)


def _compute_inverse_root(matrix: Floats) -> Floats | None:
    """A root of the inverse of a positive definite matrix; None for any other matrix."""
    if not (np.isfinite(matrix).all() and (matrix.diagonal() > 0).all()):
        return None
    units = matrix.diagonal() ** -0.5
    values, vectors = np.linalg.eigh(matrix * np.outer(units, units))
    return units[:, None] * vectors / np.sqrt(values) if values[0] > 0 else None


def _compute_hessian(
    marginal: MarginalLikelihood, theta: Floats, gradient: Floats, root: Floats
) -> Floats:
    """Minus the Hessian along the columns of ``root``, by forward differences of the gradient."""
    shifted = [
        marginal.compute_value_and_gradient(theta + _DIFFERENCE_STEP * axis)[1] for axis in root.T
    ]
    differences = (gradient - np.array(shifted)) @ root / _DIFFERENCE_STEP
    return (differences + differences.T) / 2


def _search_step_size(
    marginal: MarginalLikelihood, theta: Floats, value: float, step: Floats, gradient: Floats
) -> float:
    """A multiple of ``step`` that increases the value, by quadratic interpolation; or zero."""
    size, slope = 1.0, float(gradient @ step)
    for _ in range(8):
        increase = float(marginal.compute_value(theta + size * step)) - value
        if increase > (0.01 * size * slope if slope > _NOISE_DECREMENT else -_NOISE_DECREMENT):
            return size
        size *= np.clip(size * slope / (2 * (size * slope - increase)), 0.1, 0.5)
    return 0.0
