"""Particles in the whitened coordinates of a fitted Gaussian, reflected at the constraints."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.sparse.linalg import LinearOperator, cg

from bayesq.inference.sampling.constrained.linear_constraints import ConstrainedFit
from bayesq.inference.sampling.constrained.reflective_dynamics import (
    anneal_constraints,
    simulate_trajectories,
)
from bayesq.validation import Floats, Mask

_INITIAL_DISTANCE = 6.0  # sds at which annealed bounds start; 1e-9 of the mass lies beyond
_RIDGE = 0.05  # relative; it makes conjugate gradients converge in 20 iterations
_BLOCK_SIZE = 500_000  # array entries held at once: 4 MB


class IntegratorSettings(NamedTuple):
    """A trajectory takes about ``time``, in that many ``steps``."""

    steps: int
    time: float = np.pi / 2


class AnnealingSchedule(NamedTuple):
    """Trajectories spent on tightening the bounds, removing their sites, and the likelihood."""

    constraints: int
    sites: int
    likelihood: int


class ReflectiveHmcKernel:
    """The geometry of a fit. Particles are the columns of ``z``, with ``u = mean + L z``."""

    def __init__(self, fit: ConstrainedFit) -> None:
        self.fit, self.has_likelihood = fit, fit.sites is not None
        free = np.flatnonzero(fit.is_free)
        has_site = fit.standard_sites[0, free] > 0
        order = np.concatenate([free[has_site], free[~has_site]])
        self.margins = np.ascontiguousarray(fit.standard_margins[:, order])
        self.rows = fit.matrix.take_rows(order).scale_rows(1 / fit.sds[order])
        self.correlation = np.empty((len(order), len(order)))
        step = max(_BLOCK_SIZE // self.rows.shape[1], 1)
        for block in (slice(start, start + step) for start in range(0, len(order), step)):
            covariances = fit.factorization.solve(self.rows.csr[block].T.toarray())
            self.correlation[block] = self.rows.dot(covariances).T
        sites = fit.standard_sites[:, free[has_site]]
        self.sites = np.ascontiguousarray([*sites, self._fit_constant_force(*sites)])

    def compute_latent(self, z: Floats) -> Floats:
        """The latent vector of each particle."""
        return self.fit.factorization.apply_covariance_root(z) + self.fit.mean[:, None]

    def anneal_particles(
        self,
        particle_count: int,
        schedule: AnnealingSchedule,
        integrator: IntegratorSettings,
        rng: np.random.Generator,
    ) -> tuple[Floats, Floats]:
        """Particles annealed from the Gaussian to the target, and log weights by kind of stage.

        A particle's weights times ``exp(fit.log_scale)`` estimate the integral without bias.
        """
        z, logs = (
            rng.standard_normal((self.fit.factorization.free_count, particle_count)),
            np.zeros((3, particle_count)),
        )
        d, limits = self._project_to_constraints(z), np.maximum(self.margins, _INITIAL_DISTANCE)
        logs[0, ((d < -limits[0]) | (d > limits[1])).any(axis=1)] = -np.inf
        # The bounds move more slowly as reflections get frequent, which evens the work's variance.
        first, last = special.ndtr(
            -np.array([_INITIAL_DISTANCE, self.margins.min(initial=_INITIAL_DISTANCE)]) / 2**0.5
        )
        levels = -(2**0.5) * special.ndtri(
            np.linspace(first, min(last, 0.999), schedule.constraints + 1)
        )
        levels[[0, -1]] = _INITIAL_DISTANCE, self.margins.min(initial=_INITIAL_DISTANCE)
        for block in self._split_schedule(schedule.constraints, particle_count):
            noise, velocities = self._draw_velocities(len(levels[block]) - 1, particle_count, rng)
            work, displacements = anneal_constraints(
                self.correlation, self.margins, levels[block], d, velocities
            )
            z, logs[0] = (
                noise[:, -1] + self._project_from_constraints(displacements[-1]),
                logs[0] - work,
            )
        powers = np.sin(np.linspace(0, np.pi / 2, schedule.sites + 1))
        for block in self._split_schedule(schedule.sites, particle_count):
            path, _, log_weights = self._simulate_trajectories(
                z, powers[block], integrator, rng, keep_path=False
            )
            z, logs[1] = path[:, -1], logs[1] + log_weights
        residuals = self.fit.compute_log_residuals(self.compute_latent(z))
        for stage in range(1, schedule.likelihood + 1):
            logs[2] += residuals / schedule.likelihood
            z, residuals, _ = self._apply_likelihood_step(
                z, residuals, stage / schedule.likelihood, integrator, rng
            )
        return z, np.where(np.isnan(logs), -np.inf, logs)

    def advance_particles(
        self,
        z: Floats,
        trajectory_count: int,
        integrator: IntegratorSettings,
        rng: np.random.Generator,
    ) -> tuple[Floats, Mask]:
        """The path, with the axes (entry, trajectory, particle), and which steps were accepted."""
        if not self.has_likelihood:
            return self._simulate_trajectories(z, np.ones(trajectory_count + 1), integrator, rng)[
                :2
            ]
        path, accepted = (
            np.empty((len(z), trajectory_count, z.shape[1])),
            np.empty((trajectory_count, z.shape[1]), bool),
        )
        residuals = self.fit.compute_log_residuals(self.compute_latent(z))
        for trajectory in range(trajectory_count):
            z, residuals, accepted[trajectory] = self._apply_likelihood_step(
                z, residuals, 1.0, integrator, rng
            )
            path[:, trajectory] = z
        return path, accepted

    def adapt_integrator(
        self, z: Floats, rng: np.random.Generator
    ) -> tuple[Floats, IntegratorSettings]:
        """The advanced particles, and settings at which most trajectories are accepted."""
        integrator = IntegratorSettings(2)
        for _ in range(16):
            path, accepted, _ = self._simulate_trajectories(z, np.ones(4), integrator, rng)
            z = path[:, -1]
            if accepted.mean() > 0.75:
                break
            integrator = IntegratorSettings(
                int(np.ceil(integrator.steps * (2 if accepted.mean() < 0.4 else 1.3)))
            )
        for _ in range(12) if self.has_likelihood else ():
            path, accepted = self.advance_particles(z, 4, integrator, rng)
            z = path[:, -1]
            if accepted.mean() > 0.4:
                break
            integrator = IntegratorSettings(
                int(np.ceil(0.7 * integrator.steps)), 0.7 * integrator.time
            )
        return z, integrator

    def estimate_seconds(self, integrator: IntegratorSettings) -> float:
        """Roughly the seconds of one trajectory."""
        (quantities, width), count = self.rows.shape, self.sites.shape[1]
        return 1e-9 * (integrator.steps * (quantities * (count / 5 + 20) + 300) + 30 * width)

    @property
    def max_particle_count(self) -> int:
        """How many to anneal at once, so that they stay in cache."""
        return max(20_000 // max(*self.rows.shape), 16)

    def get_max_trajectory_count(self, particle_count: int) -> int:
        """How many to take at once, to bound the memory."""
        return max(_BLOCK_SIZE // (particle_count * max(*self.rows.shape)), 1)

    def _fit_constant_force(self, precisions: Floats, slopes: Floats) -> Floats:
        """A constant force that cancels the residual force normal to each bound, at that bound.

        A normal impulse just before or after a reflection is the main error in the energy.
        """
        count, roots = len(slopes), np.sqrt(precisions)
        within, (low, high) = self.correlation[:count, :count], self.margins[:, :count]
        fraction = special.expit((high**2 - low**2) / 2)  # of the reflections, at the lower bound
        contacts = (1 - fraction) * np.minimum(high, _INITIAL_DISTANCE) - fraction * np.minimum(
            low, _INITIAL_DISTANCE
        )
        forces = contacts * (within**2 @ precisions)
        system = LinearOperator(
            within.shape, lambda x: roots * (within @ (roots * x)) + _RIDGE * x, dtype=float
        )
        return roots * cg(system, roots * (forces - within @ slopes), rtol=0.02, maxiter=20)[0]

    def _apply_likelihood_step(
        self,
        z: Floats,
        residuals: Floats,
        power: float,
        integrator: IntegratorSettings,
        rng: np.random.Generator,
    ) -> tuple[Floats, Floats, Mask]:
        """One trajectory under the likelihood's sites, accepted by the likelihood itself."""
        path, moved, _ = self._simulate_trajectories(z, np.ones(2), integrator, rng)
        new = self.fit.compute_log_residuals(self.compute_latent(path[:, 0]))
        accepted = power * (residuals - new) < rng.standard_exponential(len(new))
        return (
            np.where(accepted, path[:, 0], z),
            np.where(accepted, new, residuals),
            accepted & moved[0],
        )

    def _simulate_trajectories(
        self,
        z: Floats,
        powers: Floats,
        integrator: IntegratorSettings,
        rng: np.random.Generator,
        keep_path: bool = True,
    ) -> tuple[Floats, Mask, Floats]:
        """One trajectory for each power but the first: the path, acceptances and log weights."""
        shape = len(powers) - 1, z.shape[1]
        noise, velocities = self._draw_velocities(*shape, rng)
        times, energy_thresholds = (
            integrator.time * rng.uniform(0.8, 1.4, shape),
            rng.exponential(size=shape),
        )
        geometry = self.correlation, self.margins, self.sites
        log_weights, displacements = simulate_trajectories(
            *geometry,
            powers,
            integrator.steps,
            self._project_to_constraints(z),
            velocities,
            times,
            energy_thresholds,
        )
        sines, cosines = np.sin(times), np.cos(times)
        if not keep_path:
            persistence = np.cumprod(np.vstack([np.ones(shape[1]), cosines[::-1]]), axis=0)[::-1]
            z = persistence[0] * z + np.einsum("ikw,kw->iw", noise, persistence[1:] * sines)
            z += self._project_from_constraints(
                np.einsum("kwj,kw->wj", displacements, persistence[1:])
            )
            return z[:, None], times > 0, log_weights
        path = noise * sines + self._project_from_constraints(displacements).reshape(noise.shape)
        for trajectory in range(shape[0]):
            path[:, trajectory] += cosines[trajectory] * z
            z = path[:, trajectory]
        return path, times > 0, log_weights

    def _draw_velocities(
        self, trajectory_count: int, particle_count: int, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Standard normal velocities of ``z``, and those of the constrained quantities."""
        noise = rng.standard_normal(
            (self.fit.factorization.free_count, trajectory_count, particle_count)
        )
        projected = self._project_to_constraints(
            noise.reshape(len(noise), trajectory_count * particle_count)
        )
        return noise, projected.reshape(trajectory_count, particle_count, projected.shape[1])

    def _project_to_constraints(self, z: Floats) -> Floats:
        """The bounded quantities of each particle, as rows."""
        return np.array(self.rows.dot(self.fit.factorization.apply_covariance_root(z)).T, order="C")

    def _project_from_constraints(self, displacements: Floats) -> Floats:
        """What the displacements on the last axis add to ``z``, as columns."""
        columns = displacements.reshape(
            math.prod(displacements.shape[:-1]), displacements.shape[-1]
        ).T
        return self.fit.factorization.apply_transposed_root(self.rows.transposed.dot(columns))

    def _split_schedule(self, trajectory_count: int, particle_count: int) -> list[slice]:
        """Slices of a schedule of that many steps; each starts where the last one ended."""
        size = self.get_max_trajectory_count(particle_count)
        return [slice(start, start + size + 1) for start in range(0, trajectory_count, size)]
