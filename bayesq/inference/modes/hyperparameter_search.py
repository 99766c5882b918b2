"""All modes of the hyperparameters' marginal posterior: local optimization from screened starts.

Starts come from grids that resolve periods, phases and locations (see `prior_grid`), from lines
through the best mode, and from quasi-random points over the prior.
"""

from functools import partial

import numpy as np
from scipy import ndimage

from bayesq.errors import BayesqError, ConvergenceError, ModeNotFoundError
from bayesq.inference.laplace.marginal_likelihood import MarginalLikelihood
from bayesq.inference.modes.finite_differences import (
    Divergence,
    HyperparameterMode,
    maximize_by_differences,
)
from bayesq.inference.modes.prior_grid import (
    INITIAL_GRID_SIZE,
    PriorGeometry,
    compute_model_features,
    may_oscillate,
    refine_grid,
)
from bayesq.inference.modes.quasi_newton import maximize_by_gradient
from bayesq.lazy_imports import qmc
from bayesq.symbolic.hyperparameters import HyperparameterSpace
from bayesq.symbolic.unknowns import has_flat_prior
from bayesq.validation import Floats

MAX_GRID_SIZE = 20_000  # points of one scan; a period from 2 steps up needs 8 for each node
MAX_LOCAL_SEARCHES = 48
SMALL_ENTRY_COUNT = 2_000  # matrix entries, up to which interpreter overhead dominates the cost

_SCREENING_ENTRIES = 300_000  # points × entries of the optional screening: about 30 ms

_SCAN_ENTRIES = 500_000_000  # points × entries of a required scan: about a minute
NEGLIGIBLE_LOG_MASS = 12.0  # below the best mode: 48 such modes hold 3e-4 of the mass
_PEAK_FRACTION = 0.8  # of the best peak's height above the median; a grid may lose 12% of a peak
_PROBE_DISTANCES = np.array([4.0, 12.0, 30.0])  # in prior scales, to detect a plateau


class HyperparameterSearch:
    """Collects the modes of ``marginal``.

    Attributes
    ----------
    modes
        By decreasing value.
    is_complete
        False if a scan could not resolve the likelihood, or left relevant peaks unexplored.
    divergence
        Set if the marginal density does not decrease in some direction.
    """

    def __init__(
        self, marginal: MarginalLikelihood, space: HyperparameterSpace, tolerance: float
    ) -> None:
        self.marginal, self.space, self.tolerance = marginal, space, tolerance
        self.prior, self.smooth_axes = PriorGeometry(space), list(range(space.size))
        self.modes: list[HyperparameterMode] = []
        self.is_complete, self._search_count = True, 0
        self.divergence: Divergence | None = None

    @property
    def error(self) -> BayesqError | None:
        """Why the search has no mode; None if it has one."""
        return (
            _describe_divergence(self.space, self.divergence)
            if self.divergence or not self.modes
            else None
        )

    def search_prior(self) -> None:
        """Optimize from the prior's center, then from the starts that screening suggests."""
        models, scales, center = (
            self.marginal.tracker.group_models,
            self.prior.scales,
            self.prior.center,
        )
        cost, size = self.marginal.screening_cost, self.space.size
        is_small, budget = cost <= SMALL_ENTRY_COUNT, _SCREENING_ENTRIES // cost
        is_scanned = is_small or any(map(may_oscillate, models))
        # At the center an amplitude may vanish, so the scans pass through points on both sides.
        signs = (1, -1) if is_scanned else ()
        has_turns = sum(self._scan_grids(center + sign * 0.7 * scales) for sign in signs) > 0
        if not (has_turns and self.modes):
            self.optimize_from(center)
        is_identified = (
            bool(self.modes) and (np.linalg.norm(self.modes[0].root, axis=1) < scales / 2).all()
        )

        if is_small or not (is_identified and self.marginal.has_only_scales and len(models) == 1):
            self._screen_points(min(16 * size, 96, budget if self.modes and not is_small else 96))
        for _ in range(size + 1):  # the lines move with the best mode
            best = self.modes[0] if self.modes else None
            if best is None or not (has_turns or is_small):
                break
            self._scan_grids(best.theta, with_straight_axes=is_small, is_refined=has_turns)
            if self.modes[0] is best:
                break
        if self.modes and (self.marginal.score or any(map(has_flat_prior, self.space.unknowns))):
            self._probe_tails()

    def optimize_from(self, theta: Floats, widths: Floats | None = None) -> None:
        """Add the mode reached from ``theta``; ``widths`` estimate its extent along each axis."""
        marginal, scales, result = self.marginal, self.prior.scales, None
        if not np.isfinite(marginal.compute_value(theta)):
            return
        self._search_count += 1
        if marginal.has_gradient:
            last, result = maximize_by_gradient(marginal, theta, scales, self.tolerance)
            theta = last if np.abs((last - theta) / scales).max() < _PROBE_DISTANCES[0] else theta
        root = np.diag(scales if widths is None else widths)
        outcome = result or maximize_by_differences(
            marginal.compute_value, theta, scales, self.tolerance, root
        )
        if isinstance(outcome, Divergence):
            # A plateau far below the best mode has no bearing on the result.
            threshold = self.modes[0].value if self.modes else -np.inf
            if marginal.compute_value(outcome.theta) > threshold:
                self.divergence = outcome
        elif outcome is not None:
            self._register_mode(outcome)

    def _register_mode(self, mode: HyperparameterMode) -> None:
        """Merge ``mode`` with those within one sd, and drop the modes of negligible mass."""
        distinct = [each for each in self.modes if _compute_distance(each, mode.theta) > 1]
        same = [each for each in self.modes if not any(each is other for other in distinct)]
        modes = [*distinct, max([*same, mode], key=lambda each: each.value - 1e-3 * (each is mode))]
        threshold = max(each.log_mass for each in modes) - NEGLIGIBLE_LOG_MASS
        modes.sort(key=lambda each: -each.value)
        self.modes = modes[:1] + [each for each in modes[1:] if each.log_mass > threshold]
        if self.divergence and self.marginal.compute_value(self.divergence.theta) < modes[0].value:
            self.divergence = None

    def _screen_values(self, thetas: Floats) -> Floats:
        """The screened values, summed over the components."""
        return np.logaddexp.reduce(self.marginal.screen_values(thetas))

    def _screen_points(self, count: int) -> None:
        """Optimize from the best quasi-random points, overall and of the leading components."""
        if not count:
            return
        cube = qmc.Halton(self.space.size, scramble=False).random(count + 1)[1:].T
        thetas = self.prior.center[:, None] + self.prior.scales[:, None] * (5 * cube - 2.5)
        by_component = self.marginal.screen_values(thetas)
        values, leading = (
            np.logaddexp.reduce(by_component),
            np.argsort(-by_component.max(axis=1))[:4],
        )
        indices = dict.fromkeys([*np.argsort(-values)[:3], *by_component[leading].argmax(axis=1)])
        for index in indices:
            if values[index] > -np.inf and all(
                self._has_valley(thetas[:, index], m) for m in self.modes
            ):
                self.optimize_from(thetas[:, index].copy())

    def _has_valley(self, theta: Floats, mode: HyperparameterMode) -> bool:
        """Whether the value decreases somewhere on the way from ``theta`` to the mode."""
        count = 6 if self.marginal.entry_count <= SMALL_ENTRY_COUNT else 3
        values = self._screen_values(np.linspace(theta, mode.theta, count, axis=1)[:, :-1])
        return bool((values[1:] < values[:-1] - 0.01).any() or values[0] > mode.value)

    def _scan_grids(
        self, base: Floats, with_straight_axes: bool = False, is_refined: bool = True
    ) -> bool:
        """Optimize from the peaks on grids through ``base``; return whether any axis has turns."""
        max_size = int(np.clip(_SCAN_ENTRIES // self.marginal.entry_count, 64, MAX_GRID_SIZE))
        grids, turning = {}, []
        for axis in self.smooth_axes:
            grids[axis] = self.prior.build_uniform_grid(axis)
            if is_refined:
                compute_features = partial(self._compute_features, base, axis)
                grids[axis], is_resolved = refine_grid(compute_features, grids[axis], max_size)
                self.is_complete &= is_resolved
            if len(grids[axis]) > INITIAL_GRID_SIZE + 8:
                turning.append(axis)
        is_joint = np.prod([float(len(grids[axis])) for axis in turning]) <= max_size
        scans = [turning] if turning and is_joint else [[axis] for axis in turning]
        scans += [[axis] for axis in grids if with_straight_axes and axis not in turning]
        for axes in scans:
            self._optimize_peaks(base, {axis: grids[axis] for axis in axes})
        return bool(turning)

    def _compute_features(self, base: Floats, axis: int, values: Floats) -> list[Floats]:
        """`compute_model_features` along one axis through ``base``."""
        return compute_model_features(self.marginal.best, _build_grid_points(base, {axis: values}))

    def _optimize_peaks(self, base: Floats, grids: dict[int, Floats]) -> None:
        """Optimize from each relevant local maximum of the screened values on the grid."""
        thetas, shape = _build_grid_points(base, grids), [len(grid) for grid in grids.values()]
        values = self._screen_values(thetas)
        if not (finite := values[np.isfinite(values)]).size:
            return
        neighbors = ndimage.maximum_filter(values.reshape(shape), size=3, mode="nearest").ravel()
        # Neighboring maxima have equal values, so each connected set of them is one peak.
        labels = ndimage.label((values == neighbors).reshape(shape), np.ones([3] * len(shape)))[0]
        names, peaks = np.unique(labels, return_index=True)
        top = finite.max()
        threshold = top - max((1 - _PEAK_FRACTION) * (top - np.median(finite)), NEGLIGIBLE_LOG_MASS)
        peaks = peaks[(names > 0) & (values[peaks] >= threshold)]
        spacings = [np.gradient(grid) for grid in grids.values()]
        for peak in peaks[np.argsort(-values[peaks])]:
            widths, axes = self.prior.scales.copy(), list(grids)
            widths[axes] = [
                each[i] for each, i in zip(spacings, np.unravel_index(peak, shape), strict=True)
            ]
            if any((np.abs(m.theta - thetas[:, peak]) < widths)[axes].all() for m in self.modes):
                continue
            if self._search_count >= MAX_LOCAL_SEARCHES:
                self.is_complete &= bool(values[peak] < top - NEGLIGIBLE_LOG_MASS / 2)
                return
            self.optimize_from(thetas[:, peak].copy(), widths)

    def _probe_tails(self) -> None:
        """Evaluate far along each axis, where an improper posterior does not decrease."""
        for _ in range(3):
            best, axes = self.modes[0], np.diag(self.prior.scales)
            directions = np.vstack([axes, -axes])
            thetas = best.theta + directions[:, None] * _PROBE_DISTANCES[:, None]
            values = self.marginal.compute_value(thetas.reshape(-1, len(axes)).T).reshape(
                len(directions), -1
            )
            if values.max() <= best.value + 1e-6:
                if (is_level := values.min(axis=1) > best.value - 1e-3).any():
                    self.divergence = Divergence(best.theta, directions[is_level.argmax()])
                return
            self.optimize_from(thetas[np.unravel_index(values.argmax(), values.shape)])
            if self.divergence:
                return


def _build_grid_points(base: Floats, grids: dict[int, Floats]) -> Floats:
    """``base`` with some coordinates replaced by all combinations of grid values, as columns."""
    mesh = np.meshgrid(*grids.values(), indexing="ij")
    thetas = np.tile(base[:, None], mesh[0].size)
    thetas[list(grids)] = np.reshape(mesh, (len(grids), -1))
    return thetas


def _compute_distance(mode: HyperparameterMode, theta: Floats) -> float:
    """The distance from the mode to ``theta``, in the mode's sds."""
    return float(np.linalg.norm(np.linalg.solve(mode.root, theta - mode.theta)))


def _describe_divergence(space: HyperparameterSpace, divergence: Divergence | None) -> BayesqError:
    """The error for a search without a mode; it names the hyperparameter that diverges."""
    if divergence is None:
        return ConvergenceError(
            "The search for the mode of the unknowns did not converge. Give them tighter priors, "
            "or use bq.sample."
        )
    theta, direction = divergence
    thetas = np.array([theta, theta + 1e-3 * direction / np.abs(direction).max()])
    values = {name: each.reshape(2, -1) for name, each in space.constrain_draws(thetas).items()}
    with np.errstate(all="ignore"):
        changes = {
            n: np.nan_to_num((v[1] - v[0]) / np.abs(v).max(axis=0)) for n, v in values.items()
        }
    name = max(changes, key=lambda name: np.abs(changes[name]).max())
    change = "grows" if max(changes[name], key=abs) > 0 else "shrinks"
    return ModeNotFoundError(
        f"The unknowns have no mode: their density does not decrease as {name!r} {change}. Give "
        "it a proper prior that vanishes there, such as pm.LogNormal."
    )
