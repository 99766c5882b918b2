"""Laplace's marginal posterior of a model's hyperparameters, in unconstrained coordinates.

Tierney and Kadane (1986), "Accurate approximations for posterior moments and marginal densities".
"""

from typing import NamedTuple

import numpy as np

from bayesq.errors import ModeNotFoundError, SizeLimitError
from bayesq.inference.modes.finite_differences import HyperparameterMode, maximize_by_differences
from bayesq.inference.user_model.density import LogDensity
from bayesq.inference.user_model.modes import LocalMode, find_local_mode
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.inference.user_model.search import check_bounded, get_complete_modes, search_modes
from bayesq.validation import Floats, Mask

MAX_UNKNOWN_ENTRIES = 30  # a differenced Hessian takes n² conditional fits
_TOLERANCE = 1e-9  # squared Newton decrement of the hyperparameters, as for other problems
_SAME_MODE_DISTANCE = 0.1  # sds


class ConditionalFit(NamedTuple):
    """A Gaussian in the entries ``is_latent``, with the others fixed at those of ``point``."""

    point: Floats
    is_latent: Mask
    mode: LocalMode

    @property
    def log_mass(self) -> float:
        """The log integral over the latent entries; ``-inf`` if there is no Gaussian."""
        return self.mode.log_mass if self.mode.status == "converged" else -np.inf


class ModelMarginal:
    """The marginal density along one conditional mode, which it follows from ``point``."""

    has_gradient = False

    def __init__(self, density: LogDensity, is_latent: Mask, point: Floats) -> None:
        self._density, self._is_latent, self._point = density, is_latent, point
        self._best: ConditionalFit | None = None
        # `build_design` reads this as the cost of an evaluation; that of a gradient dominates here.
        self.entry_count = 4 * density.size
        self.latent_size, self.tolerance = int(is_latent.sum()), 1e-12  # as in `find_local_mode`

    def approximate_posterior(self, theta: Floats) -> ConditionalFit:
        """Return the conditional mode at ``theta``, starting from the best one so far."""
        best, is_latent = self._best, self._is_latent
        point = (self._point if best is None else best.point).copy()
        point[~is_latent] = theta
        objective = self._density.build_objective(is_free=is_latent, point=point)
        mode = find_local_mode(
            objective, point[is_latent], best and best.mode.gaussian, self.tolerance
        )
        point[is_latent] = mode.point
        fit = ConditionalFit(point, is_latent, mode)
        if fit.log_mass > (-np.inf if best is None else best.log_mass):
            self._best = fit
        return fit

    def compute_value(self, theta: Floats) -> float:
        """Return the log marginal density at ``theta``."""
        return self.approximate_posterior(theta).log_mass

    def compute_values(self, thetas: Floats) -> Floats:
        """Return the log marginal density at each column."""
        return np.array([self.compute_value(theta) for theta in thetas.T])


class MarginalMode(NamedTuple):
    """A mode of the hyperparameters, with the conditional fit there."""

    marginal: ModelMarginal
    mode: HyperparameterMode
    fit: ConditionalFit


def fit_marginal_modes(problem: ModelProblem, start: Floats | None = None) -> list[MarginalMode]:
    """Return the distinct modes of the hyperparameters' marginal posterior, highest first."""
    is_latent, density = ~problem.graph.point.build_mask(problem.unknown_names), problem.density
    if (size := (~is_latent).sum()) > MAX_UNKNOWN_ENTRIES:
        raise SizeLimitError(
            f"unknowns has {size} entries; the limit is {MAX_UNKNOWN_ENTRIES}. Name only the "
            "hyperparameters, or use bq.sample."
        )
    check_bounded(density, is_latent, has_jacobian=True)
    # The modes of the reparametrized joint density are near those of the marginal.
    joint = problem.reparametrized_density
    sites, search = search_modes(joint, np.random.default_rng(0))
    modes = get_complete_modes(joint, search, np.ones(joint.size, bool))
    modes = [mode for mode in modes if mode in search.relevant_modes]
    points = joint.convert_to_points(np.array([mode.point for mode in modes]), sites)
    results: list[MarginalMode] = []
    for point, near in zip(points if start is None else [start], modes, strict=False):
        marginal, sds = (
            ModelMarginal(density, is_latent, point),
            near.gaussian.scales[np.flatnonzero(~is_latent)],
        )
        scales = np.where(density.is_transformed[~is_latent], 1.0, 10 * sds)
        root = np.diag(np.minimum(sds, scales))
        mode = maximize_by_differences(
            marginal.compute_values, point[~is_latent], scales, _TOLERANCE, root
        )
        if isinstance(mode, HyperparameterMode):
            fit = marginal.approximate_posterior(mode.theta)
            if not any(_is_same_mode(known, mode.theta, fit) for known in results):
                results.append(MarginalMode(marginal, mode, fit))
    if not results:
        raise ModeNotFoundError(
            f"The marginal posterior of {list(problem.unknown_names)} has no mode, or the other "
            "variables have no Gaussian approximation given them. Use bq.sample."
        )
    return sorted(results, key=lambda each: -each.mode.value)


def _is_same_mode(known: MarginalMode, theta: Floats, fit: ConditionalFit) -> bool:
    """Whether both the hyperparameters and the latent entries agree with those of ``known``."""
    offsets = np.linalg.solve(known.mode.root, theta - known.mode.theta)
    offsets = np.append(offsets, known.fit.mode.gaussian.whiten_point(fit.mode.point))
    return bool(abs(offsets).max() < _SAME_MODE_DISTANCE)
