"""Newton's method with a modified Hessian and a backtracking line search, and tests of its result.

See Nocedal and Wright, Numerical Optimization (2006), chapter 3. Lengths are measured in posterior
sds, so the squared length of a step is the squared Newton decrement.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from bayesq.inference.laplace.expansion import QuadraticExpansion
from bayesq.inference.laplace.objective import LogDensityObjective
from bayesq.validation import Floats

MAX_ITERATIONS = 300  # an exponential falls by one per step, and overflows beyond about 700
TOLERANCE = 1e-20  # on the squared decrement: the mode is within 1e-10 sds
_STALLED_TOLERANCE = 1e-7  # the same, once rounding error prevents progress
_MAX_DENSE_SIZE = 200  # up to this dimension, a dense eigendecomposition takes milliseconds
_MAX_LOG_DENSITY = 1e60  # a larger value counts as divergence; its square does not overflow
_SUFFICIENT_INCREASE = 0.05  # Armijo's fraction of the predicted increase
_EXTENSION_INCREASE = 0.6  # a quadratic gains 0.5; more shows that the curvature is overestimated

type IterationCallback = Callable[[QuadraticExpansion], bool | None]  # True stops the iteration


class NewtonResult(NamedTuple):
    """The last iterate, and the step that would follow it."""

    expansion: QuadraticExpansion
    converged: bool
    step: Floats


def maximize_objective(
    objective: LogDensityObjective,
    latent: Floats,
    *,
    tolerance: float = TOLERANCE,
    iterations: int = MAX_ITERATIONS,
    callback: IterationCallback | None = None,
    previous: QuadraticExpansion | None = None,
) -> NewtonResult:
    """Ascend from ``latent`` to a stationary point.

    The first step takes its curvature from ``previous``, the solution at the preceding stage of a
    continuation, and so predicts how the mode moves.
    """
    expansion, last_decrement, step = objective.expand(latent), np.inf, np.zeros(len(latent))
    for iteration in range(iterations + 1):
        if not expansion.is_finite or expansion.value > _MAX_LOG_DENSITY:
            break
        if callback is not None and callback(expansion):
            return NewtonResult(expansion, True, step)
        is_predictor = not iteration and previous is not None
        step, decrement = compute_newton_step(
            replace(expansion, weights=previous.weights) if is_predictor and previous else expansion
        )
        is_noise = 0.9 * last_decrement < decrement < _estimate_rounding_error(expansion.value)
        if not is_predictor and (decrement <= tolerance or is_noise):
            return NewtonResult(expansion, True, step)
        if iteration == iterations:
            break
        # Near the mode the full step is accepted, and its expansion supplies the trial value.
        trial = objective.expand(expansion.latent + step) if expansion.is_concave else None
        may_extend = callback is None or not expansion.is_concave
        size = search_step_size(objective, expansion, step, decrement, may_extend, trial)
        if not size and not is_predictor:
            threshold = _STALLED_TOLERANCE * min(objective.barrier_weight or 1, 1)
            return NewtonResult(expansion, decrement < threshold, step)
        expansion = (
            trial if trial and size == 1 else objective.expand(expansion.latent + size * step)
        )
        last_decrement = np.inf if is_predictor else decrement
    return NewtonResult(expansion, False, step)


def compute_newton_step(expansion: QuadraticExpansion) -> tuple[Floats, float]:
    """An ascent step, which is Newton's where the objective is concave, and the slope along it."""
    factorization, (eigenvalues, directions) = expansion.metric[0], expansion.mixture_eigenpairs
    with np.errstate(over="ignore", invalid="ignore"):
        gradient = expansion.compute_whitened_gradient(factorization)
        correction = 1 / np.clip(np.abs(1 - eigenvalues), 1e-12, 1) - 1
        step = gradient + directions @ (correction * (directions.T @ gradient))
        return factorization.apply_covariance_root(step), float(step @ gradient)


def search_step_size(
    objective: LogDensityObjective,
    start: QuadraticExpansion,
    step: Floats,
    slope: float,
    may_extend: bool = False,
    full_step: QuadraticExpansion | None = None,
) -> float:
    """A multiple of ``step`` that satisfies Armijo's condition, or zero if there is none."""

    def compute_increase(size: float) -> float:
        return objective.compute_value(start.latent + size * step) - start.value

    size, noise = 1.0, _estimate_rounding_error(start.value)
    increase = compute_increase(size) if full_step is None else full_step.value - start.value
    if slope < noise and increase > -noise:
        return size
    while not increase >= _SUFFICIENT_INCREASE * size * slope:
        size *= 0.4 if size > 1e-3 else 0.05
        if not size * slope > noise / 1e3 or size < 1e-200:
            return 0.0
        increase = compute_increase(size)
    while (
        may_extend
        and 1 <= size < 1e12
        and increase > _EXTENSION_INCREASE * size * slope > 1e3 * noise
    ):
        if not (extended := compute_increase(2 * size)) > increase:
            break
        size, increase = 2 * size, extended
    return size


def _estimate_rounding_error(value: float) -> float:
    """The absolute error of a log density that is a long sum."""
    return 1e-12 * (1 + abs(value))


def compute_smallest_eigenpair(expansion: QuadraticExpansion) -> tuple[float, Floats]:
    """The smallest curvature relative to the metric, and its direction, one sd long."""
    factorization, weights = expansion.metric

    def apply_curvature(whitened: Floats) -> Floats:
        step = factorization.apply_covariance_root(whitened)
        excess = expansion.apply_curvature(step, expansion.weights - weights)
        return whitened + factorization.apply_transposed_root(excess)

    if (size := factorization.free_count) <= _MAX_DENSE_SIZE:
        values, vectors = np.linalg.eigh(apply_curvature(np.eye(size)))
    else:
        operator = LinearOperator((size, size), apply_curvature, dtype=float)
        probe = np.random.default_rng(0).standard_normal(size)
        values, vectors = eigsh(operator, 1, which="SA", v0=probe, tol=1e-8)
    return float(values[0]), factorization.apply_covariance_root(vectors[:, 0])


def find_ascent_points(objective: LogDensityObjective, point: QuadraticExpansion) -> list[Floats]:
    """Points of higher density on either side of a saddle point; none for a maximum."""
    if point.is_concave:
        return []
    direction, found = compute_smallest_eigenpair(point)[1], []
    threshold = point.value + _estimate_rounding_error(point.value)
    for sign in (1.0, -1.0):
        candidates = (point.latent + sign * size * direction for size in 0.3 * 0.1 ** np.arange(13))
        found.append(next((c for c in candidates if objective.compute_value(c) > threshold), None))
    return [each for each in found if each is not None]


def is_unbounded(objective: LogDensityObjective, result: NewtonResult) -> bool:
    """Whether the density does not decrease within 100 sds along the last step."""
    expansion, step = result.expansion, result.step
    if not expansion.is_finite or expansion.value > _MAX_LOG_DENSITY:
        return expansion.value > _MAX_LOG_DENSITY
    if result.converged and not any(model.null_space_rows.shape[0] for model in objective.models):
        return False
    if result.converged and not expansion.is_concave:
        step = compute_smallest_eigenpair(expansion)[1]
    length = np.linalg.norm(expansion.metric[0].whiten_vector(step))
    if not length > 0:
        return False
    rays = [
        (
            lambda size: objective.compute_value(expansion.latent + size / length * step),
            expansion.value,
        )
    ]
    if len(objective.models) == 1 and (
        restricted := objective.restrict_to_null_space(expansion.latent, step / length)
    ):
        rays.append((restricted, restricted(0.0)))
    return any(
        all(ray(sign * size) > origin - 1e-3 for size in (1.0, 10.0, 100.0))
        for ray, origin in rays
        for sign in (1.0, -1.0)
    )
