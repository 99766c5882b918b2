"""A model's density in coordinates whitened by the Gaussian at each of its modes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesq.inference.user_model.density import LogDensity
from bayesq.inference.user_model.hessian import Gaussian
from bayesq.posterior.importance_weights import draw_row_indices
from bayesq.validation import Floats


@dataclass(frozen=True, eq=False)
class WhitenedTarget:
    """The density of ``z``, where the position is the image of ``z`` under one of the Gaussians.

    With several, the choice among them is summed out, so that a chain crosses between modes without
    moving (Wang, Jones and Meng 2022, "Warp bridge sampling: the next generation").
    """

    density: LogDensity
    sites: Floats
    gaussians: Sequence[Gaussian]
    log_weights: Floats

    def __call__(self, z: Floats) -> tuple[float, Floats]:
        """Return the log density and its gradient."""
        if len(self.gaussians) == 1:
            gaussian = self.gaussians[0]
            value, gradient = self.density.evaluate(
                self.sites, gaussian.mean + gaussian.apply_root(z)
            )
            return value + gaussian.log_volume, gaussian.apply_transposed_root(gradient)
        terms, gradients = self._evaluate_terms(z)
        if (total := np.logaddexp.reduce(terms)) == -np.inf:
            return -np.inf, np.zeros(len(z))
        return total - z @ z / 2, np.exp(terms - total) @ gradients - z

    def draw_start(self, seed: int) -> Floats:
        """Return a standard normal ``z``."""
        return np.random.default_rng(seed).standard_normal(self.density.size)

    def convert_to_positions(self, zs: Floats, rng: np.random.Generator) -> Floats:
        """Draw the Gaussian of each row of ``zs``, and return the row's image under it."""
        choices = np.zeros(len(zs), np.intp)
        if len(self.gaussians) > 1:
            choices = draw_row_indices(np.array([self._evaluate_terms(z)[0] for z in zs]).T, rng)
        chosen = (self.gaussians[choice] for choice in choices.tolist())
        return np.array([g.mean + g.apply_root(z) for g, z in zip(chosen, zs, strict=True)])

    def compute_shifted_values(self, zs: Floats, shifts: Floats) -> Floats:
        """Return the log density at each sum, with a row for each of ``shifts``."""
        return np.array([[self(z + shift)[0] for z in zs] for shift in shifts])

    @cached_property
    def _arrays(self) -> tuple[Floats, Floats, Floats, Floats]:
        """The Gaussians' means, roots, inverse roots and log heights, stacked."""
        identity = np.eye(self.density.size)
        roots = np.array(
            [[each.apply_root(unit) for unit in identity] for each in self.gaussians]
        ).mT
        means = np.array([each.mean for each in self.gaussians])
        log_heights = self.log_weights - [each.log_volume for each in self.gaussians]
        return means, roots, np.linalg.inv(roots), log_heights

    def _evaluate_terms(self, z: Floats) -> tuple[Floats, Floats]:
        """Return ``log(weight p / q)`` at each image of ``z``, and its gradient in ``z``."""
        means, roots, inverse_roots, log_heights = self._arrays
        positions = means + roots @ z
        values, gradients = zip(
            *(self.density.evaluate(self.sites, x) for x in positions), strict=True
        )
        residuals = np.matvec(inverse_roots, positions[:, None] - means)
        log_terms = log_heights - np.vecdot(residuals, residuals) / 2
        log_mixture = np.logaddexp.reduce(log_terms, axis=1)
        weights = np.exp(log_terms - log_mixture[:, None])
        mixture_gradients = -np.vecmat(weights, np.vecmat(residuals, inverse_roots))
        return self.log_weights + values - log_mixture, np.vecmat(
            gradients - mixture_gradients, roots
        )
