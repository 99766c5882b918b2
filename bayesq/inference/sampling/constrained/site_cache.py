"""Gaussians within linear constraints at any ``theta``, and a weight estimator built on them."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bayesq.errors import IllConditionedError, NotPositiveDefiniteError
from bayesq.inference.sampling.constrained.linear_constraints import ConstrainedFit
from bayesq.inference.sampling.constrained.reflective_kernel import (
    AnnealingSchedule,
    IntegratorSettings,
    ReflectiveHmcKernel,
)
from bayesq.inference.sampling.independence_metropolis import WeightedDraws
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.model.layout import get_state_size
from bayesq.validation import Floats

_GUIDE_TOLERANCE = 0.15  # of EP, in sds, for a Gaussian that only guides an annealed particle
_NEGLIGIBLE_LOG_MARGINAL = 40.0  # below the highest: far beyond the error of EP
_BATCH_SIZE = 16  # proposals between two reports of progress


class SiteCache:
    """Starts EP at each ``theta`` from the sites of the nearest stored one, under ``metric``."""

    def __init__(self, first: ConstrainedFit, scales: Floats) -> None:
        self.parent, self.sites = first.constraints.parent, first.sites
        self.metric, self.max_log_marginal = np.diag(1 / scales), -np.inf
        self._thetas = first.model.theta[None]
        self._sites = [(first.site_weights, first.site_targets)]

    def fit_gaussian(
        self, theta: Floats, tolerance: float, with_likelihood: bool = False
    ) -> ConstrainedFit | None:
        """None where the constraints have no interior, or the density is not computable."""
        nearest = np.square((self._thetas - theta) @ self.metric.T).sum(axis=1).argmin()
        with suppress(NotPositiveDefiniteError, IllConditionedError):
            start = self.parent.fix_hyperparameters(theta).build_gaussian(
                *self._sites[nearest], self.sites
            )
            fit = start.refine_sites(tolerance, with_likelihood)
            if np.isfinite(fit.update.log_mass) and fit.has_interior:
                return fit
        return None

    def estimate_log_marginals(self, thetas: Floats, tolerance: float) -> Floats:
        """EP's estimate at each row. The sites are stored."""
        values = np.full(len(thetas), -np.inf)
        for index, theta in enumerate(thetas):
            if (fit := self.fit_gaussian(theta, tolerance)) is not None:
                values[index] = np.fmax(fit.estimate_log_marginal(), -np.inf)
                self._thetas = np.vstack([self._thetas, theta])
                self._sites.append((fit.site_weights, fit.site_targets))
        self.max_log_marginal = max(self.max_log_marginal, values.max())
        return values

    def build_kernel(self, theta: Floats) -> ReflectiveHmcKernel | None:
        """The kernel at ``theta``, unless the marginal is negligible there."""
        fit = self.fit_gaussian(theta, _GUIDE_TOLERANCE)
        if (
            fit is None
            or not fit.estimate_log_marginal() > self.max_log_marginal - _NEGLIGIBLE_LOG_MARGINAL
        ):
            return None
        return ReflectiveHmcKernel(fit)


@dataclass(frozen=True, eq=False)
class AnnealedEstimator:
    """The weight of one particle, annealed from the Gaussian at its ``theta`` (Neal 2001)."""

    form: LatentGaussianModel
    cache: SiteCache
    integrator: IntegratorSettings
    schedule: AnnealingSchedule

    def split_batches(self, count: int) -> list[slice]:
        return [slice(i, min(i + _BATCH_SIZE, count)) for i in range(0, count, _BATCH_SIZE)]

    def estimate_weights(self, thetas: Floats, rng: np.random.Generator) -> WeightedDraws:
        count, width = len(thetas), self.form.groups[0].gaussian.width
        log_marginals, latent = np.full(count, -np.inf), np.zeros((count, width))
        states = np.full((count, get_state_size(self.form.layout)), np.nan)
        for index, theta in enumerate(thetas):
            if (kernel := self.cache.build_kernel(theta)) is not None:
                z, logs = kernel.anneal_particles(1, self.schedule, self.integrator, rng)
                column = kernel.compute_latent(z)
                log_marginals[index] = kernel.fit.log_scale + logs.sum()
                latent[index], states[index] = column[:, 0], kernel.fit.compute_states(column)[0]
        components = np.zeros(count, np.intp)
        return WeightedDraws(
            log_marginals, states, components, np.ones((count, 1)), np.hstack([thetas, latent])
        )
