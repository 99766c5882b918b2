"""A plain dense version of the Gaussian mixture posterior: the reference for sparse algorithms."""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats


def compute_matern_covariance(x, sd, length, nu=1.5):
    r = np.sqrt(2 * nu) * np.abs(np.subtract.outer(x, x)) / length
    return sd**2 * {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[nu] * np.exp(-r)


def build_interpolation_matrix(nodes, x):
    return np.column_stack([np.interp(x, nodes, unit) for unit in np.eye(len(nodes))])


def multiply_gaussians(*gaussians):
    """The product of (mean, covariance) pairs, normalised."""
    precisions = [np.linalg.inv(covariance) for _, covariance in gaussians]
    covariance = np.linalg.inv(sum(precisions))
    return covariance @ sum(
        p @ m for p, (m, _) in zip(precisions, gaussians, strict=True)
    ), covariance


@dataclass
class Posterior:
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    log_evidence: float

    @property
    def mean(self):
        return self.weights @ self.means

    @property
    def covariance(self):
        spread = self.means - self.mean
        return np.tensordot(self.weights, self.covariances, 1) + spread.T * self.weights @ spread

    @property
    def sd(self):
        return np.sqrt(np.maximum(self.covariance.diagonal(), 0))


def compute_posterior(priors, A, y, noise, weights=None):
    """For a mixture of (mean, covariance) priors and answers ``y = A f + noise``."""
    weights = np.ones(len(priors)) if weights is None else np.asarray(weights, float)
    means, covariances, logs = [], [], []
    for (mean, covariance), weight in zip(priors, weights / weights.sum(), strict=True):
        mean = mean * np.ones(len(covariance))
        marginal = A @ covariance @ A.T + np.diag(np.ones(len(y)) * np.square(noise))
        gain = np.linalg.solve(marginal, A @ covariance).T
        means.append(mean + gain @ (y - A @ mean))
        covariances.append(covariance - gain @ A @ covariance)
        logs.append(np.log(weight) + stats.multivariate_normal.logpdf(y, A @ mean, marginal))
    return Posterior(
        special.softmax(logs), np.array(means), np.array(covariances), special.logsumexp(logs)
    )


def assert_matches(belief, expected, tolerance=1e-6):
    scale = expected.sd.max()
    np.testing.assert_allclose(belief.mean().values.ravel(), expected.mean, atol=tolerance * scale)
    np.testing.assert_allclose(belief.sd().values.ravel(), expected.sd, atol=tolerance * scale)
    np.testing.assert_allclose(belief.weights, expected.weights, atol=tolerance)
    np.testing.assert_allclose(belief.log_evidence, expected.log_evidence, atol=tolerance)
