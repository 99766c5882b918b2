"""Particles in whitened coordinates, and the Markov kernels that move them all at once.

The target at inverse temperature ``power`` is ``q(theta) N(z) (Σ weights / q(theta))^power``, with
``q`` the proposal. ``z`` moves by Hamiltonian Monte Carlo in which the Gaussian part is integrated
exactly (Shahbaba et al. 2014, split HMC), and ``theta`` by Metropolis steps at fixed ``z``. The
batch shares each pass through the model's graphs and kernels, so nothing is compiled for a model.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from bayesq.inference.sampling.proposal import Proposal
from bayesq.inference.sampling.whitening import Frame, WhiteningTransform
from bayesq.model.affine_map import dot_columns
from bayesq.parallel import report_progress
from bayesq.validation import Floats, Indices, Mask

_HMC_ACCEPTANCE = 0.7  # the optimum of Beskos et al. (2013) is 0.65
_WALK_ACCEPTANCE = 0.25  # the optimum of Roberts, Gelman and Gilks (1997) is 0.234
_SHORT_STEP_PROBABILITY = 0.15  # of a step up to 100 times shorter, for regions of high curvature
_JUMP_PROBABILITY = 0.1  # of a full difference, which jumps between modes (ter Braak 2006)


class Particles(NamedTuple):
    """Arrays with one column for each particle. ``logs`` are the weights over ``q(theta)``."""

    thetas: Floats
    z: Floats
    logs: Floats
    violations: Floats

    def select_columns(self, indices: Indices | slice) -> Self:
        """Some of the particles."""
        return type(self)(*(np.ascontiguousarray(array[:, indices]) for array in self))

    def replace_where(self, mask: Mask, other: Self) -> Self:
        """With the particles of ``other`` where ``mask`` is true."""
        return type(self)(*(np.where(mask, new, old) for new, old in zip(other, self, strict=True)))

    def compute_log_weights(self, power: float = 1.0, slack: float = 0.0) -> Floats:
        """The summed weights to that power, of the rows that violate at most ``slack``."""
        logs = np.logaddexp.reduce(np.where(self.violations <= slack, self.logs, -np.inf))
        return np.where(logs > -np.inf, power * logs, -np.inf)


type Move = Callable[[Particles], tuple[Particles, Floats]]  # gives the log proposal ratios too


class Population:
    """The particles of one chain, with the tuning parameters of their kernels.

    Attributes
    ----------
    power, slack
        The inverse temperature, and the violation of the hard constraints that is tolerated.
    acceptance
        The last acceptance rate of each move.
    is_adapting
        Whether step sizes still change. They must not while draws are kept.
    """

    def __init__(
        self,
        transform: WhiteningTransform,
        proposal: Proposal,
        count: int,
        max_step_count: int,
        rng: np.random.Generator,
    ) -> None:
        self.transform, self.proposal, self.rng = transform, proposal, rng
        self.max_step_count, self.power, self.slack, self.is_adapting = (
            max_step_count,
            0.0,
            np.inf,
            True,
        )
        self.scales = {"hamiltonian": np.pi / 4, "random walk": 1.0, "differential": 0.5}
        self.acceptance: dict[str, float] = {}
        self._metric: tuple[Floats, Floats] | None = None  # the means and sds of z
        thetas = proposal.draw_points(count, rng).T
        z = rng.standard_normal((transform.position_width, count))
        batches = transform.split_batches(count)
        self.particles = _concatenate_particles(
            [self._evaluate_particles(thetas[:, b], z[:, b]) for b in batches]
        )

    def estimate_metric(self) -> None:
        """Center and scale the Hamiltonian dynamics by the particles' moments."""
        z = self.particles.z
        self._metric = z.mean(axis=1, keepdims=True), np.maximum(z.std(axis=1, keepdims=True), 1e-9)

    def apply_move(self, name: str) -> None:
        """One Metropolis step of every particle, by the move of that name."""
        moves: dict[str, Move] = {
            "hamiltonian": self._propose_trajectory,
            "independence": self._propose_independent_theta,
            "random walk": self._propose_nearby_theta,
            "differential": self._propose_difference,
            "coordinate": self._propose_coordinate,
        }
        blocks, accepted_count, count = [], 0, self.particles.z.shape[1]
        for batch in self.transform.split_batches(count):
            old = self.particles.select_columns(batch)
            new, log_ratios = moves[name](old)
            log_ratios = log_ratios + new.compute_log_weights(self.power, self.slack)
            log_ratios -= old.compute_log_weights(self.power, self.slack)
            is_accepted = log_ratios > -self.rng.standard_exponential(len(log_ratios))
            blocks.append(old.replace_where(is_accepted, new))
            accepted_count += int(is_accepted.sum())
            report_progress()
        self.particles, self.acceptance[name] = (
            _concatenate_particles(blocks),
            accepted_count / count,
        )
        if self.is_adapting and name in self.scales:
            error = self.acceptance[name] - (
                _HMC_ACCEPTANCE if name == "hamiltonian" else _WALK_ACCEPTANCE
            )
            gain = 2.0 if count >= 100 else 0.7  # the rate of few particles is noisy
            self.scales[name] = min(self.scales[name] * np.exp(gain * error), np.pi / 2)

    def _evaluate_particles(
        self, thetas: Floats, z: Floats, frame: Frame | None = None
    ) -> Particles:
        """Particles at these coordinates."""
        thetas = np.ascontiguousarray(thetas)
        weights = (frame or self.transform.build_frame(thetas)).compute_weights(z)
        logs = weights.logs - self.proposal.compute_log_density(thetas.T)
        return Particles(thetas, z, logs, weights.violations)

    def _propose_trajectory(self, old: Particles) -> tuple[Particles, Floats]:
        """Leapfrog steps over a quarter period, with rotations in place of straight drifts."""
        rng, frame, count = self.rng, self.transform.build_frame(old.thetas), old.z.shape[1]
        step_size = self.scales["hamiltonian"]
        step_count = min(int(np.ceil(np.pi / 2 / step_size)), self.max_step_count)
        angles = min(step_size, np.pi / 2 / step_count) * rng.uniform(0.7, 1.3, count)
        angles *= 100.0 ** -(rng.random(count) * (rng.random(count) < _SHORT_STEP_PROBABILITY))
        # The tangent, in place of half the angle, makes a constant force exact.
        sines, cosines, half_steps = np.sin(angles), np.cos(angles), np.tan(angles / 2)
        metric, z, velocity = self._metric, old.z, rng.standard_normal(old.z.shape)
        position = z if metric is None else (z - metric[0]) / metric[1]
        energy = dot_columns(z, z) + dot_columns(velocity, velocity)
        for step in range(step_count + 1):
            if step:
                position, velocity = (
                    cosines * position + sines * velocity,
                    cosines * velocity - sines * position,
                )
                z = position if metric is None else metric[0] + metric[1] * position
            weights = frame.compute_weights(z, with_gradient=True)
            probabilities = np.exp(weights.logs - np.logaddexp.reduce(weights.logs))
            force = weights.pull_back(self.power * np.nan_to_num(probabilities))
            if metric is not None:
                force = metric[1] * (force - z) + position
            velocity += (half_steps if step in (0, step_count) else 2 * half_steps) * force
        energy -= dot_columns(z, z) + dot_columns(velocity, velocity)
        logs = weights.logs - self.proposal.compute_log_density(old.thetas.T)
        return Particles(old.thetas, z, logs, weights.violations), energy / 2

    def _propose_independent_theta(self, old: Particles) -> tuple[Particles, Floats]:
        thetas = self.proposal.draw_points(old.z.shape[1], self.rng).T
        return self._evaluate_particles(thetas, old.z), np.zeros(old.z.shape[1])

    def _propose_nearby_theta(self, old: Particles) -> tuple[Particles, Floats]:
        mixture = self.proposal.mixture
        steps = mixture.roots[mixture.weights.argmax()] @ self.rng.standard_normal(old.thetas.shape)
        scales = self._draw_scales("random walk", old.z.shape[1])
        return self._propose_symmetric(old, old.thetas + scales * steps, old.z)

    def _propose_difference(self, old: Particles) -> tuple[Particles, Floats]:
        """Differential evolution (ter Braak 2006): a step along the difference of two particles."""
        count, everyone = old.z.shape[1], self.particles
        first, second = self.rng.integers(everyone.z.shape[1], size=(2, count))
        scales = self._draw_scales("differential", count)
        scales[self.rng.random(count) < _JUMP_PROBABILITY] = 1.0
        thetas = old.thetas + scales * (everyone.thetas[:, first] - everyone.thetas[:, second])
        z = old.z + scales * (everyone.z[:, first] - everyone.z[:, second])
        return self._propose_symmetric(old, thetas, z)

    def _propose_coordinate(self, old: Particles) -> tuple[Particles, Floats]:
        """One entry of ``z`` drawn anew, which switches a mode that few entries determine."""
        (width, count), z = old.z.shape, old.z.copy()
        z[self.rng.integers(width, size=count), np.arange(count)] = self.rng.standard_normal(count)
        return self._evaluate_particles(old.thetas, z), np.zeros(count)

    def _propose_symmetric(
        self, old: Particles, thetas: Floats, z: Floats
    ) -> tuple[Particles, Floats]:
        """The particles of a symmetric proposal, with the log ratio of ``q(theta) N(z)``."""
        log_ratios = self.proposal.compute_log_density(thetas.T) - dot_columns(z, z) / 2
        log_ratios -= (
            self.proposal.compute_log_density(old.thetas.T) - dot_columns(old.z, old.z) / 2
        )
        return self._evaluate_particles(thetas, z), log_ratios

    def _draw_scales(self, name: str, count: int) -> Floats:
        """Log-normal step sizes, since the curvature varies between particles."""
        return self.scales[name] * np.exp(self.rng.normal(0, 0.7, count))


def _concatenate_particles(blocks: list[Particles]) -> Particles:
    """The particles of all ``blocks``."""
    return blocks[0] if len(blocks) == 1 else Particles(*map(np.hstack, zip(*blocks, strict=True)))
