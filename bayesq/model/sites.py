"""Gaussian sites, which replace a likelihood by a quadratic, and the Gaussian that results."""

from typing import Any, NamedTuple

from bayesq.model.affine_map import append_batch_axis, dot_columns
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats


class GaussianSites(NamedTuple):
    """``gradient · d - Σ weights (directions @ d)² / 2`` in ``d = eta - center``.

    The arrays may have a trailing batch axis. ``directions`` are the likelihood's, and None stands
    for the identity.
    """

    component: int
    center: Floats
    gradient: Floats
    weights: Floats
    directions: Matrix | None = None

    def compute_log_density(self, eta: Floats) -> Floats:
        """The quadratic at a vector, or at each column."""
        step = eta - append_batch_axis(self.center, eta.ndim)
        return (
            dot_columns(self.gradient, step)
            - dot_columns(self.weights, self.project_step(step) ** 2) / 2
        )

    def compute_gradient(self, eta: Floats) -> Floats:
        """The gradient of the quadratic at a vector, or at each column."""
        center, gradient, weights = (append_batch_axis(each, eta.ndim) for each in self[1:4])
        product = weights * self.project_step(eta - center)
        return gradient - (self.directions.transposed.dot(product) if self.directions else product)

    def project_step(self, step: Floats) -> Floats:
        """``directions @ step``."""
        return self.directions.dot(step) if self.directions else step


class GaussianFit(NamedTuple):
    """Gaussians ``u = means[:, k] + factorization.apply_covariance_root(z)``.

    Attributes
    ----------
    factorization
        A `Factorization` for one ``theta``, and a `BatchedFactorization` for a batch.
    means, log_normalizers
        (n, K[, B]), and the (K[, B]) log integrals of the rows times the sites. They exclude the
        model's ``log_scales``, and are NaN for a batch element that cannot be factorized.
    """

    factorization: Any
    means: Floats
    log_normalizers: Floats
