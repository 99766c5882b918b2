"""The mode check: whether the draws reach every heavy mode that the mode search found."""

import numpy as np
from scipy import special

from bayesq.inference.sampling.context import SamplingContext
from bayesq.inference.sampling.result import SamplerResult
from bayesq.validation import Floats

_MIN_CHECKED_PROBABILITY = 0.05  # of a mode; 400 effective draws then put 20 in it
# Laplace's estimate of a mode's probability can be off severalfold at a kink or on a ridge.
_MAX_LAPLACE_ERROR = 20.0


def find_missed_modes(context: SamplingContext, result: SamplerResult) -> int:
    """The number of heavy modes that are nearest to far fewer draws than Laplace's method predicts.

    The search ignores hard constraints, so a constrained model has no modes to compare with.
    """
    if context.structure.has_constraints:
        return 0
    search, missed_count, probability = context.search, 0, 1.0
    if len(modes := search.hyperparameter_modes) > 1:
        thetas, expected = (
            np.concatenate(result.thetas),
            special.softmax([m.log_mass for m in modes]),
        )
        distances = [
            np.square(np.linalg.solve(mode.root, (thetas - mode.theta).T)).sum(axis=0)
            for mode in modes
        ]
        missed_count += _count_missed(expected, np.array(distances))
        probability = expected[0]
    expected = probability * search.mixture.weights
    heavy = [search.mixture.modes[k] for k in np.flatnonzero(expected > _MIN_CHECKED_PROBABILITY)]
    if len(heavy) > 1:
        centers = np.array([mode.state for mode in heavy])
        centers, origin = centers - centers[0], centers[0]
        # Squared distances, less a term that all modes share.
        products = result.states.reshape(-1, len(origin)) @ centers.T - origin @ centers.T
        distances = np.square(centers).sum(axis=1)[:, None] - 2 * products.T
        owners = np.array(
            [context.form.groups[m.group].component_indices[m.component] for m in heavy]
        )
        distances[owners[:, None] != result.components.ravel()] = np.inf
        missed_count += _count_missed(expected[: len(heavy)], distances)
    return missed_count


def _count_missed(expected: Floats, distances: Floats) -> int:
    """``distances`` has a row for each mode and a column for each draw."""
    observed = ((distances == distances.min(axis=0)) & (distances < np.inf)).mean(axis=1)
    is_missed = (expected > _MIN_CHECKED_PROBABILITY) & (observed * _MAX_LAPLACE_ERROR < expected)
    return int(is_missed.sum())
