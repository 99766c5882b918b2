"""A product of profiles that approximates the hyperparameters' density around one mode.

The coordinates are whitened by a Cholesky factor. Along each one, later coordinates follow their
conditional mode; that shear preserves volume and straightens a curved ridge. Each profile is
interpolated in its signed root ``±√(2 · decrease)``, which is linear for a Gaussian. This extends
the split Gaussians of INLA (Martins, Simpson, Lindgren and Rue 2013).
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import interpolate, special

from bayesq.inference.laplace.approximation import LaplaceMixture
from bayesq.inference.laplace.marginal_likelihood import MarginalLikelihood
from bayesq.inference.modes.finite_differences import HyperparameterMode
from bayesq.validation import Floats

_MAX_ROOT = 4.5  # a Gaussian has 7e-6 of its mass beyond this signed root
_MAX_ROOT_RATIO = 1.3  # of a knot's signed root to the requested one
_MAX_GAUSSIAN_RATIO = 1.12  # the same on an axis that counts as Gaussian, and hence as straight
_MAX_STEP_RATIO = 3.0  # of successive offsets; four knots reach 1/27 to 27 times the first
_MAX_KNOTS = 4  # for one signed root
_MIN_CORRELATION = 0.05  # with a later coordinate; a lower one shifts it by under 0.2 sds at a knot
_MIN_DECREMENT = 0.3  # squared sds off the ridge, which understates the density by 14%


class Knot(NamedTuple):
    """An evaluation at ``offset`` sds along one coordinate, with ``shift`` in the later ones."""

    offset: float
    signed_root: float
    shift: Floats
    mixture: LaplaceMixture


class Profile(NamedTuple):
    """An unnormalized log density on an even grid, and the knots' shifts interpolated to it."""

    grid: Floats
    log_densities: Floats
    shifts: Floats

    @classmethod
    def from_knots(cls, knots: list[Knot]) -> Self:
        """Interpolate the knots, of which one is the mode, and extrapolate them linearly."""
        knots = sorted({knot.offset: knot for knot in knots}.values(), key=lambda knot: knot.offset)
        offsets = np.array([knot.offset for knot in knots])
        table = np.array([[knot.signed_root, *knot.shift] for knot in knots])
        # Another mode on this axis has its own profile, so this one is made unimodal.
        center = offsets.searchsorted(0)
        for side in (table[center:, 0], table[center::-1, 0]):
            margins = 0.1 * np.arange(len(side))
            side[:] = np.sign(side) * (np.maximum.accumulate(np.abs(side) - margins) + margins)
        slopes = (np.diff(table, axis=0) / np.diff(offsets)[:, None])[[0, -1]]
        slopes[:, 0] = np.maximum(slopes[:, 0], 1 / np.ptp(offsets))
        extents = np.maximum(_MAX_ROOT - np.abs(table[[0, -1], 0]), 1e-3) / slopes[:, 0] * [-1, 1]
        ends, end_rows = offsets[[0, -1]] + extents, table[[0, -1]] + slopes * extents[:, None]
        grid = np.linspace(ends[0], ends[1], 801)
        values = interpolate.pchip_interpolate(
            np.r_[ends[0], offsets, ends[1]], np.vstack([end_rows[0], table, end_rows[1]]), grid
        )
        return cls(grid, -(values[:, 0] ** 2) / 2, values[:, 1:].T)

    @property
    def log_integral(self) -> float:
        """The log of the normalizing constant."""
        return float(np.log(np.exp(self.log_densities).sum() * (self.grid[1] - self.grid[0])))

    def compute_root_moments(self) -> Floats:
        """The means of the signed root and of its square."""
        roots = np.sign(self.grid) * np.sqrt(-2 * self.log_densities)
        return np.array([roots, roots**2]) @ special.softmax(self.log_densities)

    def compute_quantiles(self, probabilities: Floats) -> Floats:
        """The offsets at these values of the distribution function."""
        masses = special.softmax(self.log_densities)
        return np.interp(probabilities, np.cumsum(masses) - masses / 2, self.grid)

    def compute_log_density(self, offsets: Floats) -> Floats:
        """The normalized log density; minus infinity outside the grid."""
        values = np.interp(offsets, self.grid, self.log_densities, -np.inf, -np.inf)
        return values - self.log_integral

    def compute_shifts(self, offsets: Floats) -> Floats:
        """The shift of each coordinate, as a row, at these offsets."""
        return np.array([np.interp(offsets, self.grid, row) for row in self.shifts])


class ProfileProduct(NamedTuple):
    """The distribution of ``center + root @ (z + Σ shifts(z[j]))``, with independent ``z[j]``."""

    center: Floats
    root: Floats
    profiles: list[Profile]

    @property
    def log_integral(self) -> float:
        """The log integral of the density whose value at ``center`` is one."""
        return float(np.linalg.slogdet(self.root)[1] + sum(p.log_integral for p in self.profiles))

    def temper_profiles(self, power: float) -> Self:
        """The product with each profile raised to ``power``."""
        profiles = [p._replace(log_densities=power * p.log_densities) for p in self.profiles]
        return self._replace(profiles=profiles)

    def transform_cube(self, cube: Floats) -> Floats:
        """Map columns of uniform numbers to columns of ``theta``."""
        whitened = np.zeros(cube.shape)
        for axis, profile in enumerate(self.profiles):
            offsets = profile.compute_quantiles(cube[axis])
            whitened += profile.compute_shifts(offsets)
            whitened[axis] += offsets
        return self.center[:, None] + self.root @ whitened

    def compute_log_density(self, thetas: Floats) -> Floats:
        """The normalized log density at each column."""
        whitened = np.linalg.solve(self.root, thetas - self.center[:, None])
        total = np.full(thetas.shape[1], -np.linalg.slogdet(self.root)[1])
        for axis, profile in enumerate(self.profiles):
            total += profile.compute_log_density(whitened[axis])
            whitened -= profile.compute_shifts(whitened[axis])
        return total


def compute_profiles(
    marginal: MarginalLikelihood, mode: HyperparameterMode, radii: tuple[float, ...]
) -> tuple[ProfileProduct, list[tuple[Knot, Knot]]]:
    """Evaluate near the signed roots ``±radii``; also return each axis's knots for the last one."""
    # The widest coordinate is usually the most skewed, so it comes first.
    order = np.argsort(-np.linalg.norm(mode.root, axis=1), kind="stable")
    triangle = np.linalg.qr(mode.root[order].T, mode="r").T
    root = (triangle * np.sign(triangle.diagonal()))[np.argsort(order)]
    tracer, profiles, pairs = _RidgeTracer(marginal, mode, root), [], []
    origin = Knot(0.0, 0.0, 0 * mode.theta, marginal.approximate_posterior(mode.theta))
    for axis, index in enumerate(order):
        if mode.cell_priors and index in mode.cell_priors:
            points, log_priors = mode.cell_priors[index]
            grid = (points - mode.theta[index]) / root[index, axis]
            profiles.append(Profile(grid, log_priors, np.zeros((len(order), len(grid)))))
            continue
        firsts = [tracer.evaluate_knot(axis, sign * radii[0], origin.shift) for sign in (-1, 1)]
        is_gaussian = all(_is_near(knot, radii[0], _MAX_GAUSSIAN_RATIO) for knot in firsts)
        correlations = np.abs(root[:, axis]) / np.linalg.norm(root, axis=1)
        is_coupled = float(np.delete(correlations, index).max(initial=0.0)) > _MIN_CORRELATION
        is_curved = is_coupled and marginal.has_gradient and not (is_gaussian or mode.cell_priors)
        lower, upper = (tracer.trace_side(axis, knot, radii, is_curved) for knot in firsts)
        profiles.append(Profile.from_knots([origin, *lower, *upper]))
        pairs.append((lower[-1], upper[-1]))
    return ProfileProduct(mode.theta, root, profiles), pairs


@dataclass(frozen=True, eq=False)
class _RidgeTracer:
    """Evaluates knots in the coordinates ``theta = mode.theta + root @ z``."""

    marginal: MarginalLikelihood
    mode: HyperparameterMode
    root: Floats

    def evaluate_knot(self, axis: int, offset: float, shift: Floats) -> Knot:
        """The knot at these coordinates."""
        theta = self.mode.theta + offset * self.root[:, axis] + self.root @ shift
        mixture = self.marginal.approximate_posterior(theta)
        square = np.clip(2 * (self.mode.value - mixture.log_mass), 1e-6, (2 * _MAX_ROOT) ** 2)
        return Knot(offset, np.sign(offset) * np.sqrt(square), shift, mixture)

    def trace_side(
        self, axis: int, first: Knot, radii: tuple[float, ...], is_curved: bool
    ) -> list[Knot]:
        """The knots of secant steps from ``first`` to each of the signed roots ``radii``."""
        knots = [self._move_to_ridge(axis, first) if is_curved else first]
        for radius in radii:
            for _ in range(_MAX_KNOTS - 1):
                if _is_near(last := knots[-1], radius, _MAX_ROOT_RATIO):
                    break
                ratio = np.clip(
                    radius / abs(last.signed_root), 1 / _MAX_STEP_RATIO, _MAX_STEP_RATIO
                )
                knot = self.evaluate_knot(axis, ratio * last.offset, ratio * last.shift)
                knots.append(self._move_to_ridge(axis, knot) if is_curved else knot)
        return knots

    def _move_to_ridge(self, axis: int, knot: Knot) -> Knot:
        """Two Newton steps in the later coordinates, with the curvature at the mode."""
        is_later = np.arange(len(self.root)) > axis
        for _ in range(2 if is_later.any() else 0):
            step = self.marginal.compute_gradient(knot.mixture) @ self.root * is_later
            if not step @ step > _MIN_DECREMENT:
                break
            moved = self.evaluate_knot(axis, knot.offset, knot.shift + step)
            increase = moved.mixture.log_mass - knot.mixture.log_mass
            knot = moved if increase > 0 else knot
            if not increase > 0 or abs(step @ step - 2 * increase) < _MIN_DECREMENT:
                break
        return knot


def _is_near(knot: Knot, radius: float, ratio: float) -> bool:
    """Whether the knot's signed root is within a factor ``ratio`` of ``±radius``."""
    return radius / ratio < abs(knot.signed_root) < radius * ratio
