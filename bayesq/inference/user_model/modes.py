"""Local modes of a model's density, and a multistart search for all that carry probability."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

import numpy as np
from scipy import optimize

from bayesq.inference.user_model.hessian import Gaussian, Objective
from bayesq.validation import Floats, Indices

MAX_MODES = 32  # 4! = 24 relabelings of a mixture fit
START_COUNT = 128  # prior draws from which the searches start
_MIN_STARTS, _SEARCH_EVALUATIONS = 8, 3_000  # a tenth of the gradients of a default NUTS run
_MAX_ROUNDS, _ROUND_ITERATIONS = 25, 60  # Hessians, and L-BFGS iterations after each
_WARM_ITERATIONS = 15  # about the cost of one Hessian
_NEGLIGIBLE_LOG_MASS = 14.0  # below the largest: a millionth, with room for Laplace's error
_MAX_SCAN_POINTS = 20_000  # of one profile: under a second for a small model
_MAX_LOG_DISTANCE = 12.0  # a scale that has shrunk by e¹² and still gains density has collapsed
_POINTS_PER_PEAK = 8  # a profile with fewer is not resolved


@dataclass(frozen=True, eq=False)
class LocalMode:
    """Where an optimization ended, with the Gaussian there.

    It has ``"stalled"`` at a maximum with a kink, a plateau or a discontinuity, and ``"diverged"``
    where the density increases without bound.
    """

    gaussian: Gaussian
    log_density: float
    status: Literal["converged", "stalled", "diverged"]

    @property
    def point(self) -> Floats:
        """The maximizer."""
        return self.gaussian.mean

    @property
    def log_mass(self) -> float:
        """Laplace's approximation of the log integral around the mode."""
        return self.log_density + self.gaussian.log_volume


def find_local_mode(
    objective: Objective, point: Floats, near: Gaussian | None = None, tolerance: float = 1e-12
) -> LocalMode:
    """Alternate Hessians and L-BFGS in their whitened coordinates.

    It stops when the squared Newton decrement is below ``tolerance``, or below 1e-4 without
    further progress. The Gaussian ``near`` of a similar objective preconditions a first search.
    """
    scales = np.ones(len(point)) if near is None else near.scales
    if near is not None and near.is_definite:
        point = maximize_whitened(objective, near, point, tolerance, _WARM_ITERATIONS)[1]
    rng, stall_count, origin = np.random.default_rng(0), 0, point
    for _ in range(_MAX_ROUNDS):
        gaussian = objective.correct_gaussian(objective.fit_gaussian(point, scales))
        value, gradient = objective.evaluate(point)
        decrement, scales = np.sum(gaussian.apply_transposed_root(gradient) ** 2), gaussian.scales
        if gaussian.is_definite and decrement < (1e-4 if stall_count else tolerance):
            return LocalMode(gaussian, value, "converged")
        is_unbounded = abs((point - origin) * objective.is_transformed) > _MAX_LOG_DISTANCE
        if (is_unbounded & (abs(gradient) > 0.1)).any() and (stall_count or value > 1e6):
            break
        if stall_count == 2:
            return LocalMode(gaussian, value, "stalled")
        # The gradient vanishes at a saddle too, so leave it in a random direction.
        is_saddle = decrement < 1e-4 and not gaussian.is_definite
        start = point + is_saddle * 0.1 * np.minimum(scales, 1) * rng.standard_normal(len(point))
        reached, end = maximize_whitened(objective, gaussian, start, tolerance)
        stall_count += not reached > value + 1e-12 * (1 + abs(value))
        point = end if reached >= value else point
    return LocalMode(gaussian, value, "diverged")


def maximize_whitened(
    objective: Objective,
    gaussian: Gaussian,
    start: Floats,
    tolerance: float,
    iterations: int = _ROUND_ITERATIONS,
) -> tuple[float, Floats]:
    """Run L-BFGS preconditioned by ``gaussian``; return the best value and its point."""
    best = objective.evaluate(start)[0], start
    if not len(start) or best[0] == -np.inf:
        return best

    def compute_loss(z: Floats) -> tuple[float, Floats]:
        """Return minus the log density and its gradient, in whitened coordinates."""
        nonlocal best
        value, gradient = objective.evaluate(point := start + gaussian.apply_root(z))
        if value == -np.inf:  # the line search needs a finite value in order to backtrack
            return abs(best[0]) - best[0] + 10, np.zeros(len(z))
        if value >= best[0]:
            best = value, point
        return -value, -gaussian.apply_transposed_root(gradient)

    options = {
        "maxiter": iterations,
        "ftol": 0,
        "gtol": np.sqrt(tolerance / len(start)) / 2,
        "maxls": 40,
    }
    optimize.minimize(
        compute_loss, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=options
    )
    return best


class ModeSearch:
    """Collects the modes reached from prior draws and from profiles of single coordinates.

    The search continues for as many starts again as it took to find its last relevant mode.

    Attributes
    ----------
    modes
        The distinct modes, highest first.
    diverged
        The ends of the optimizations that found no mode.
    unresolved_entry
        A coordinate whose profile oscillates faster than the finest scan, if there is one.
    """

    def __init__(self, objective: Objective, first: LocalMode, tolerance: float) -> None:
        self._evaluate, self._tolerance = objective.evaluate, tolerance
        self._objective = replace(objective, evaluate=self._count_evaluation)
        self._evaluation_count = 0
        self.modes, self.diverged = ([], [first]) if first.status == "diverged" else ([first], [])
        self.unresolved_entry: int | None = None

    @property
    def relevant_modes(self) -> list[LocalMode]:
        """The modes whose mass is not negligible."""
        cutoff = max((mode.log_mass for mode in self.modes), default=0) - _NEGLIGIBLE_LOG_MASS
        return [mode for mode in self.modes if mode.log_mass > cutoff]

    def explore_starts(self, starts: Floats, scanned_entries: Indices) -> None:
        """Search from the rows of ``starts``, then along each of ``scanned_entries``."""
        starts = starts[np.isfinite(starts).all(axis=1)]
        ranking = np.argsort([-self._evaluate(start)[0] for start in starts])
        # The best draws find narrow modes, and the others find wide ones.
        order = dict.fromkeys(chain.from_iterable(zip(ranking, range(len(starts)), strict=True)))
        required = _MIN_STARTS
        for count, index in enumerate(order, 1):
            if self._add_start(starts[index]):
                required = max(required, 4 * count)
            is_exhausted = count >= required and self._evaluation_count > _SEARCH_EVALUATIONS
            if is_exhausted or len(self.relevant_modes) > MAX_MODES:
                break
        scanned = None
        while self.modes and self.modes[0] is not scanned and len(starts):
            scanned, self.unresolved_entry = self.modes[0], None
            for entry in scanned_entries:
                count = _SEARCH_EVALUATIONS // 3 // len(scanned_entries)
                for start in self._scan_entry(scanned.point, entry, starts[:, entry], count):
                    if len(self.relevant_modes) > MAX_MODES:
                        return
                    self._add_start(start)

    def _count_evaluation(self, point: Floats) -> tuple[float, Floats]:
        """Evaluate the objective, and count that against the budget."""
        self._evaluation_count += 1
        return self._evaluate(point)

    def _add_start(self, start: Floats) -> bool:
        """Optimize from ``start``; return whether that gave a new relevant mode."""
        best = (self.modes or self.diverged)[0]
        value, point = self._evaluate(start)[0], start
        if value == -np.inf:
            return False
        if self.modes:
            value, point = maximize_whitened(self._objective, best.gaussian, start, 1e-2, 200)
            # A lower mode matters only if it is wider: here by up to e³ in each direction.
            if value < best.log_density - 2 * _NEGLIGIBLE_LOG_MASS - 3 * len(point):
                return False
            if self._is_known(point, value):
                return False
        mode = find_local_mode(
            self._objective, point, best.gaussian if self.modes else None, self._tolerance
        )
        if mode.status == "diverged":
            self.diverged.append(mode)
            return False
        if self._is_known(mode.point, mode.log_density):
            return False
        self.modes = sorted([*self.modes, mode], key=lambda each: -each.log_density)
        return mode in self.relevant_modes

    def _is_known(self, point: Floats, value: float) -> bool:
        """Whether the density rises, within 0.05, on the line from ``point`` to a known mode."""
        for mode in self.modes:
            # These fractions are incommensurate, so that no periodic density matches them all.
            line = (
                point + t * (mode.point - point)
                for t in (0.4142, 0.7321, 0.2361, 0.1231, 0.8730, 1)
            )
            if (
                all(self._evaluate(each)[0] > value - 0.05 for each in line)
                and mode.log_density - value < 1
            ):
                return True
        return False

    def _scan_entry(self, point: Floats, entry: int, draws: Floats, count: int) -> Iterator[Floats]:
        """Yield starts at the extrema of the density along one entry, over its prior's range."""
        from scipy import signal  # not at the top: it loads scipy.stats

        knots = np.sort(draws)
        knots = np.r_[knots[0] - knots.std(), knots, knots[-1] + knots.std()]

        def move_entry(position: float) -> Floats:
            """Return ``point`` with the scanned entry at ``position``."""
            return np.where(np.arange(len(point)) == entry, position, point)

        while True:
            grid = np.interp(np.linspace(0, len(knots) - 1, count), np.arange(len(knots)), knots)
            profile = np.array([self._evaluate(move_entry(position))[0] for position in grid])
            grid, profile = grid[np.isfinite(profile)], profile[np.isfinite(profile)]
            prominence = np.maximum(0.5, 1e-8 * abs(profile))  # above the rounding error
            peaks = signal.find_peaks(profile, prominence=prominence)[0]
            if _POINTS_PER_PEAK * len(peaks) <= count:
                break
            if (count := 4 * count) > _MAX_SCAN_POINTS:
                self.unresolved_entry = entry
                break
        if len(peaks) < 2:
            yield from map(move_entry, grid[peaks])
            return
        # With the opposite phase or sign, the deepest minimum becomes the highest maximum.
        troughs = signal.find_peaks(-profile, prominence=prominence)[0]
        yield from map(move_entry, grid[peaks[np.argsort(-profile[peaks])[: MAX_MODES + 1]]])
        yield from map(move_entry, grid[troughs[np.argsort(profile[troughs])[:4]]])
