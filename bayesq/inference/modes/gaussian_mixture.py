"""The modes of Gaussians that share one covariance.

They lie in the convex hull of the means (Lemm, AI Memo 1598, eq. 36), so they are sought in the few
whitened dimensions that the means span. The density there is
``Σ exp(log_weight - |y - center|²/2)``.
The iteration is that of Carreira-Perpiñán (2000), Mode-finding for mixtures of Gaussians.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from bayesq.errors import ConvergenceError
from bayesq.validation import Floats

MODE_DISTANCE_TOLERANCE = 1e-3  # sds
# Rounding level: if the other components have less responsibility at a mean, it is a mode.
ISOLATION_TOLERANCE = 1e-15
_MAX_ALL_PAIRS_COUNT = 12  # centers; among more, only nearest neighbors are averaged


class GaussianMixtureModes(NamedTuple):
    """For each mode: the responsibilities, the log density, and the distance to each center.

    ``assignments[k, mode]`` is the fraction of component ``k`` whose mean leads to that mode, and
    ``diameter`` the largest distance between centers.
    """

    responsibilities: Floats
    log_densities: Floats
    distances: Floats
    assignments: Floats
    diameter: float


def find_gaussian_mixture_modes(centers: Floats, log_weights: Floats) -> GaussianMixtureModes:
    """Optimize from every center (a row), from their averages, and along an annealing path."""
    distances = cdist(centers, centers)
    responsibilities, log_densities = _compute_responsibilities(log_weights - distances**2 / 2)
    is_isolated = np.diagonal(responsibilities) > 1 - ISOLATION_TOLERANCE
    if is_isolated.all() and len(log_weights) < 30:
        return GaussianMixtureModes(
            responsibilities, log_densities, distances, np.eye(len(log_weights)), distances.max()
        )
    left, singular, _ = np.linalg.svd(centers - centers[0], full_matrices=False)
    centers = (left * singular)[:, : max(int(np.sum(singular > 1e-13 * singular[0])), 1)]
    points = np.vstack([centers, _build_extra_starts(centers, log_weights, distances)])
    # Expectation-maximization for all starts at once, which merges most of them.
    for _ in range(100 if len(centers) <= 100 else 10):
        before, points = points, _evaluate_mixture(points, centers, log_weights)[0] @ centers
        if np.abs(points - before).max() < MODE_DISTANCE_TOLERANCE / 10:
            break
    firsts = (cdist(points, points) < MODE_DISTANCE_TOLERANCE).argmax(axis=1)
    modes_found: list[Floats] = []
    assignments = np.zeros((len(log_weights), 2 * len(points) + 8))
    for first in np.unique(firsts):
        is_assigned = firsts[: len(log_weights)] == first
        maxima = _find_maxima(points[first], centers, log_weights, modes_found)
        for maximum in maxima:
            gaps = np.linalg.norm(np.array([*modes_found, maximum]) - maximum, axis=1)
            index = int((gaps < MODE_DISTANCE_TOLERANCE).argmax())
            modes_found += [maximum] * (index == len(modes_found))
            assignments[is_assigned, index] += 1 / len(maxima)
    modes = np.array(modes_found)
    responsibilities, log_densities = _evaluate_mixture(modes, centers, log_weights)
    return GaussianMixtureModes(
        responsibilities,
        log_densities,
        cdist(modes, centers),
        assignments[:, : len(modes_found)],
        distances.max(),
    )


def _compute_responsibilities(log_densities: Floats) -> tuple[Floats, Floats]:
    """The softmax and the log-sum-exp of each row."""
    maximum = log_densities.max(axis=1, keepdims=True)
    responsibilities = np.exp(log_densities - maximum)
    total = responsibilities.sum(axis=1, keepdims=True)
    return responsibilities / total, (maximum + np.log(total))[:, 0]


def _evaluate_mixture(
    points: Floats, centers: Floats, log_weights: Floats
) -> tuple[Floats, Floats]:
    """The responsibilities and the log density at each row of ``points``."""
    return _compute_responsibilities(log_weights - cdist(points, centers, "sqeuclidean") / 2)


def _build_extra_starts(centers: Floats, log_weights: Floats, distances: Floats) -> Floats:
    """The centers' average, the end of an annealing path, and midpoints of pairs."""
    count = len(centers)
    if count <= _MAX_ALL_PAIRS_COUNT:
        left, right = np.triu_indices(count, 1)
    else:
        left, right = np.arange(count), np.argpartition(distances, 1, axis=1)[:, 1]
    annealed = average = centers.mean(axis=0, keepdims=True)
    if count == 2:
        return average
    for beta in np.geomspace(1 / (1 + distances.max() ** 2), 1, 30):
        annealed = (
            _compute_responsibilities(beta * (log_weights - cdist(annealed, centers) ** 2 / 2))[0]
            @ centers
        )
    return np.vstack([average, annealed, (centers[left] + centers[right]) / 2])


def _find_maxima(
    point: Floats,
    centers: Floats,
    log_weights: Floats,
    known: list[Floats],
    max_branch_depth: int = 3,
) -> list[Floats]:
    """The mode that Newton's method reaches from ``point``; from a saddle, one on each side."""
    last = np.inf
    for _ in range(1000):
        if known and (gaps := cdist(point[None], known)[0]).min() < MODE_DISTANCE_TOLERANCE:
            return [known[gaps.argmin()]]
        (responsibilities,), (log_density,) = _evaluate_mixture(point[None], centers, log_weights)
        mean, present = responsibilities @ centers, responsibilities > 1e-30
        deviations = (centers[present] - mean) * np.sqrt(responsibilities[present, None])
        variances, axes = _compute_principal_axes(deviations)
        gradient, curvatures = mean - point, 1 - variances
        correction = (1 / np.clip(np.abs(curvatures), 1e-12, 1) - 1) * (axes @ gradient)
        size = np.linalg.norm(gradient)
        rounding = 1e-14 * (1 + np.abs(point).max())
        if size <= rounding or last <= size < 1e3 * rounding:
            break
        last = size
        step = (correction / max(np.linalg.norm(correction), 1)) @ axes
        candidates = mean + np.array([1, 0.3, 0.1, 0.01, 0])[:, None] * step
        log_densities = _evaluate_mixture(candidates, centers, log_weights)[1]
        point = candidates[
            (log_densities >= log_densities.max() - 1e-14 * (1 + abs(log_density))).argmax()
        ]
    else:
        if size > 1e-9:
            raise ConvergenceError("The search for a mode between the templates did not converge.")
    if curvatures[0] > -1e-9:
        return [point]
    sides = [point + sign * 0.01 * axes[0] for sign in (1, -1)[: 2 if max_branch_depth > 0 else 1]]
    return [
        maximum
        for side in sides
        for maximum in _find_maxima(side, centers, log_weights, known, max_branch_depth - 1)
    ]


def _compute_principal_axes(deviations: Floats) -> tuple[Floats, Floats]:
    """The eigenvalues of ``deviationsᵀ deviations``, largest first, and their axes as rows."""
    if len(deviations) > deviations.shape[1]:
        variances, axes = np.linalg.eigh(deviations.T @ deviations)
        return variances[::-1], axes.T[::-1]
    _, singular, axes = np.linalg.svd(deviations, full_matrices=False)
    return singular**2, axes
