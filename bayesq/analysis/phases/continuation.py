"""Pseudo-arclength continuation (Keller 1977) through folds and branch points.

Each new parameter value needs a new problem, so steps end at the requested values or on a lattice
that all curves share; steep segments are parametrized by arclength. A critical point lies where an
eigenvalue of the Jacobian changes sign.
"""

from collections import deque
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from bayesq.analysis.phases.curves import (
    ACCURACY,
    CurvePoint,
    build_parameter_direction,
    locate_critical_point,
)
from bayesq.errors import SizeLimitError
from bayesq.validation import Floats

MAX_CURVES = 200  # each takes hundreds of corrections

_MAX_STEP_LENGTH, _MIN_STEP_LENGTH = 0.05, 1e-8  # a twentieth of the diagram; ten times ACCURACY
_MAX_STEPS = 2_000  # between two requested values
_MIN_TANGENT_COSINE = 0.95  # successive tangents differ by at most 18 degrees
_MIN_PARAMETER_RATE = 0.2  # below this dt/ds, steps are by arclength
_POINT_TOLERANCE = 1e-5  # about √ACCURACY, the accuracy of a point near a fold


class CriticalPoint(NamedTuple):
    """A ``"fold"``, where a curve turns back, or a ``"pitchfork"``, where another leaves it."""

    point: CurvePoint
    kind: str


class _Step(NamedTuple):
    point: CurvePoint
    tangent: Floats


class Continuation:
    """Collects the curves through given points. ``grid`` holds the requested values of ``t``.

    ``failure`` is the point beyond which a curve could not be followed, or None.
    """

    def __init__(self, grid: Floats) -> None:
        self.grid = grid
        self.curves: list[list[CurvePoint]] = []
        self.critical: list[CriticalPoint] = []
        self.failure: CurvePoint | None = None
        self._visited: dict[float, list[CurvePoint]] = {t: [] for t in grid.tolist()}
        self._pending: deque[tuple[CurvePoint, Floats]] = deque()

    def add_curves(self, seed: CurvePoint) -> None:
        """Trace the curve through a point on the grid, and all that branch off it."""
        if not self._is_known(seed) and abs(seed.curvatures).min() > _POINT_TOLERANCE:
            self._pending.append((seed, build_parameter_direction(len(seed.x))))
        while self._pending and self.failure is None:
            self._trace_curve(*self._pending.popleft())
            if len(self.curves) > MAX_CURVES:
                raise SizeLimitError(
                    f"There are more than {MAX_CURVES} curves of stationary points. Use a coarser "
                    "grid, fewer alternatives or a narrower range."
                )

    def split_branches(self) -> Iterator[tuple[list[CurvePoint], bool]]:
        """The curves cut at the critical points, in rising order, and whether each is stable."""
        for traced in self.curves:
            snapped = ((self._find_critical_point(point) or [point])[0] for point in traced)
            curve = [point for point, _ in groupby(snapped)]
            cuts = [
                n for n, point in enumerate(curve) if self._find_critical_point(point) is not None
            ]
            for first, last in pairwise(sorted({0, *cuts, len(curve) - 1})):
                branch = curve[first : last + 1]
                regular = max(branch, key=lambda point: abs(point.curvatures).min())
                yield sorted(branch, key=lambda point: point.t), regular.morse_index == 0

    def _trace_curve(self, seed: CurvePoint, orientation: Floats) -> None:
        """Record the curve through ``seed``, traced in both directions."""
        tangent = seed.compute_tangent(orientation)
        if tangent is not None and seed.t not in self._visited:
            # A seed beside a branch point may lie on a known curve; compare on the grid.
            ahead = (
                each for each in self._generate_points(seed, tangent) if each.t in self._visited
            )
            if (grid_point := next(ahead, None)) is None:
                return
            seed = grid_point
            tangent = seed.compute_tangent(build_parameter_direction(len(seed.x)))
        if tangent is None:
            self.failure = seed
        if tangent is None or self._is_known(seed):
            return
        self._visited[seed.t].append(seed)
        forward, is_closed = self._follow_direction(seed, tangent)
        backward = [] if is_closed else self._follow_direction(seed, -tangent)[0]
        self.curves.append([*reversed(backward), seed, *forward])

    def _follow_direction(self, seed: CurvePoint, tangent: Floats) -> tuple[list[CurvePoint], bool]:
        """Return the points up to a known one or the end of the range, and whether they close."""
        points = []
        for point in self._generate_points(seed, tangent):
            points.append(point)
            if point.t in self._visited and abs(point.curvatures).min() > _POINT_TOLERANCE:
                if self._is_known(point):
                    return points, _is_same(point, seed)
                self._visited[point.t].append(point)
        return points, False

    def _generate_points(self, point: CurvePoint, tangent: Floats) -> Iterator[CurvePoint]:
        """Yield successive points of a curve, with an adaptive step length."""
        length, steps, seed = _MAX_STEP_LENGTH / 4, 0, point
        while (target := self._find_next_value(point.t, tangent[-1])) is not None:
            if length < _MIN_STEP_LENGTH or steps > _MAX_STEPS:
                self.failure = point
                return
            step = _take_step(point, tangent, length, target)
            critical_points = (
                None if step is None else self._check_step(_Step(point, tangent), step, target)
            )
            if step is None or critical_points is None:
                length /= 2
                continue
            new, new_tangent = step
            yield from map(self._record_critical_point, critical_points)
            yield new
            if seed.t not in self._visited and steps > _MAX_STEPS / 2:
                return  # a loop that lies between two requested values
            steps = 0 if new.t == target else steps + 1
            point, tangent, length = new, new_tangent, min(1.5 * length, _MAX_STEP_LENGTH)

    def _check_step(self, start: _Step, end: _Step, target: float) -> list[CriticalPoint] | None:
        """Return the critical points within a step, or None if the step must be shortened."""
        rate = start.tangent[-1]
        critical_points = _detect_critical_points(start.point, end.point, rate, end.tangent[-1])
        if critical_points is None or any(
            (each.point.t - target) * rate > ACCURACY for each in critical_points
        ):
            return None  # the step may have passed the target and come back
        is_reversed = (end.point.t - start.point.t) * rate < 0
        if is_reversed and not self._is_within_grid_interval(start.point, end.point):
            return None
        return critical_points

    def _find_next_value(self, t: float, direction: float) -> float | None:
        """Return the next requested value in the direction of travel, if any."""
        beyond = self.grid[self.grid > t] if direction > 0 else self.grid[self.grid < t][::-1]
        return float(beyond[0]) if len(beyond) else None

    def _is_within_grid_interval(self, first: CurvePoint, second: CurvePoint) -> bool:
        """Whether no requested value lies from the first point up to the second."""
        low, high = sorted([first.t, second.t])
        return not ((low <= self.grid) & (self.grid <= high)).any()

    def _record_critical_point(self, critical: CriticalPoint) -> CurvePoint:
        """Record a critical point, and plan to trace the curves that meet there."""
        if (known := self._find_critical_point(critical.point)) is not None:
            return known.point
        point, nearest = critical.point, self.grid[abs(self.grid - critical.point.t).argmin()]
        if abs(nearest - point.t) < 10 * ACCURACY:
            point = CurvePoint(point.family, np.append(point.v, nearest))
        self.critical.append(CriticalPoint(point, critical.kind))
        if critical.kind == "pitchfork":
            null_direction, forward = point.null_direction, build_parameter_direction(len(point.x))
            for orientation in (forward, -forward, null_direction, -null_direction):
                guess = CurvePoint(point.family, point.x + _MAX_STEP_LENGTH / 20 * orientation)
                if (seed := guess.apply_corrector(orientation)) is not None:
                    self._pending.append((seed, orientation))
        return point

    def _find_critical_point(self, point: CurvePoint) -> CriticalPoint | None:
        """Return the recorded critical point at ``point``, if any."""
        return next((each for each in self.critical if _is_same(each.point, point)), None)

    def _is_known(self, point: CurvePoint) -> bool:
        """Whether a traced curve passes through ``point``."""
        return any(_is_same(point, other) for other in self._visited[point.t])


def _is_same(first: CurvePoint, second: CurvePoint) -> bool:
    """Whether two points agree within the tolerance."""
    return bool(np.linalg.norm(first.x - second.x) < _POINT_TOLERANCE)


def _take_step(point: CurvePoint, tangent: Floats, length: float, target: float) -> _Step | None:
    """Step to ``target`` if it is within ``length``, else towards it; None if that fails."""
    rate = tangent[-1]
    is_regular = abs(rate) > _MIN_PARAMETER_RATE

    def correct_guess(guess: Floats, normal: Floats | None) -> _Step | None:
        """Apply the corrector to a predicted point."""
        if (new := CurvePoint(point.family, guess).apply_corrector(normal)) is None:
            return None
        # Where several curves cross, the Jacobian does not determine their tangents.
        is_crossing = is_regular and (abs(new.curvatures) < _POINT_TOLERANCE).sum() > 1
        new_tangent = tangent if is_crossing else new.compute_tangent(tangent)
        is_near = np.linalg.norm(new.x - guess) <= 0.2 * np.linalg.norm(guess - point.x) + ACCURACY
        if new_tangent is None or not (is_near and new_tangent @ tangent > _MIN_TANGENT_COSINE):
            return None
        return _Step(new, new_tangent)

    is_in_reach = abs(target - point.t) <= 1.2 * length * abs(rate)
    if is_in_reach or is_regular:
        change = length * rate
        t = target if is_in_reach else _find_lattice_value(point.t + change, 0.4 * change)
        if step := correct_guess(np.append(point.v + (t - point.t) / rate * tangent[:-1], t), None):
            return step
    step = correct_guess(point.x + length * tangent, tangent)
    return None if step is None or (step.point.t - target) * rate > 0 else step


def _find_lattice_value(end: float, back: float) -> float:
    """The coarsest point of nested lattices from ``end - back`` to ``end``.

    The lattices avoid round numbers, since critical values often are such.
    """
    low, high = sorted([end - back, end])
    units = 0.5 ** np.arange(50)
    points = np.ceil((low - np.pi) / units) * units + np.pi
    return float(points[np.argmax(points <= high)])


def _detect_critical_points(
    start: CurvePoint, end: CurvePoint, rate: float, new_rate: float
) -> list[CriticalPoint] | None:
    """Return the critical points within a step, given ``dt/ds`` at its ends; None on failure."""
    indices, kind = range(*sorted([start.morse_index, end.morse_index])), "pitchfork"
    if rate * new_rate > 0:
        points = [locate_critical_point(start, end, index, is_fold=False) for index in indices]
    elif len(indices) == 1:
        points, kind = [locate_critical_point(start, end, indices[0], is_fold=True)], "fold"
    else:
        points = [_locate_pitchfork(start, end, rate - new_rate)]
    critical_points = [CriticalPoint(point, kind) for point in points if point is not None]
    return sorted(critical_points, key=lambda each: each.point.t * rate) if all(points) else None


def _locate_pitchfork(start: CurvePoint, end: CurvePoint, rate_change: float) -> CurvePoint | None:
    """A turn without a change of stability is a pitchfork; locate it on the symmetric branch."""
    middle, offset = (start.x + end.x) / 2, np.linalg.norm(end.x - start.x) * rate_change

    def correct_guess(v: Floats, t: float) -> CurvePoint | None:
        """Apply the corrector to a predicted point."""
        return CurvePoint(start.family, np.append(v, np.clip(t, 0, 1))).apply_corrector()

    beyond = correct_guess(middle[:-1], middle[-1] + offset)
    if beyond is None or (before := correct_guess(beyond.v, middle[-1] - offset)) is None:
        return None
    index = min(before.morse_index, beyond.morse_index)
    return locate_critical_point(before, beyond, index, is_fold=False)
