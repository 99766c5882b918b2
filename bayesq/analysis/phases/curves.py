"""Points on a curve of stationary points, and the steps from one to the next.

A point is ``x = (v, t)``: coordinates of the function, and the parameter. Both are scaled so that
the whole diagram is about one wide.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import linalg, optimize

from bayesq.validation import Floats

ACCURACY = 1e-9  # of a point
_DIFFERENCE_STEP = 1e-6  # the finite-difference step in t
_RANK_TOLERANCE = 1e-9  # singular values below this fraction of the largest count as zero
_MINPACK_OPTIONS = {"maxfev": 40}  # a failed correction is cheaper to repeat with a shorter step


class Equations(Protocol):
    """The stationarity equations at one value of the parameter."""

    def compute_residual(self, v: Floats) -> Floats:
        """Zero at a stationary point."""

    def compute_jacobian(self, v: Floats) -> Floats:
        """The derivative of `residual`; its eigenvalues are real, and all positive at a mode."""


@dataclass(frozen=True, eq=False)
class CurvePoint:
    """A stationary point of ``family(t)``."""

    family: Callable[[float], Equations]
    x: Floats

    @property
    def v(self) -> Floats:
        """The function's coordinates."""
        return self.x[:-1]

    @property
    def t(self) -> float:
        """The scaled parameter."""
        return float(self.x[-1])

    @cached_property
    def curvatures(self) -> Floats:
        """The eigenvalues of the equations, in rising order."""
        return np.sort(np.linalg.eigvals(self.family(self.t).compute_jacobian(self.v)).real)

    @property
    def morse_index(self) -> int:
        """The number of directions in which the density rises; zero at a mode."""
        return int((self.curvatures < 0).sum())

    @property
    def null_direction(self) -> Floats:
        """The unit vector at fixed ``t`` along which the equations change least."""
        return np.append(np.linalg.svd(self.family(self.t).compute_jacobian(self.v))[2][-1], 0.0)

    def compute_tangent(self, orientation: Floats) -> Floats | None:
        """Return the unit tangent on the side of ``orientation``; None if it is not finite."""
        system = np.vstack([self._compute_extended_jacobian(), orientation])
        if not np.isfinite(system).all():
            return None
        # At a crossing the minimum-norm solution continues the incoming curve.
        last_axis = build_parameter_direction(len(self.x))
        direction = linalg.lstsq(system, last_axis, cond=_RANK_TOLERANCE)[0]
        return direction / np.linalg.norm(direction)

    def apply_corrector(self, normal: Floats | None = None) -> CurvePoint | None:
        """Return the nearby stationary point at the same ``t``, or in the plane ``normal``.

        Return None if there is none.
        """
        is_t_fixed = normal is None
        size = len(self.x) - is_t_fixed

        # MINPACK's tolerance is relative, so y starts at one.
        def build_point(y: Floats) -> CurvePoint | None:
            """Return the point at these coordinates; None outside the parameter's range."""
            x = self.x + np.pad(y - 1, (0, int(is_t_fixed)))
            return CurvePoint(self.family, x) if np.isfinite(x).all() and 0 <= x[-1] <= 1 else None

        def compute_residual(y: Floats) -> Floats:
            """Return the residuals of the corrector's equations."""
            if (point := build_point(y)) is None:
                return np.full(size, np.nan)
            errors = self.family(point.t).compute_residual(point.v)
            return errors if normal is None else np.append(errors, normal @ (y - 1))

        def compute_jacobian(y: Floats) -> Floats:
            """Return the Jacobian of the corrector's equations."""
            if (point := build_point(y)) is None:
                return np.full((size, size), np.nan)
            if normal is None:
                return self.family(point.t).compute_jacobian(point.v)
            return np.vstack([point._compute_extended_jacobian(), normal])

        y = _solve_by_newton(compute_residual, compute_jacobian, np.ones(size))
        if y is None:
            options = {"jac": compute_jacobian, "tol": ACCURACY / 100, "options": _MINPACK_OPTIONS}
            y = optimize.root(compute_residual, np.ones(size), **options).x
            if not np.linalg.norm(compute_residual(y)) < ACCURACY:
                return None
        return build_point(y)

    def _compute_extended_jacobian(self) -> Floats:
        """The derivatives of the equations in ``v`` and in ``t``."""
        step = _DIFFERENCE_STEP if self.t < 0.5 else -_DIFFERENCE_STEP
        equations, shifted_equations = self.family(self.t), self.family(self.t + step)
        change = shifted_equations.compute_residual(self.v) - equations.compute_residual(self.v)
        return np.column_stack([equations.compute_jacobian(self.v), change / step])


def _solve_by_newton(
    residual: Callable[[Floats], Floats], jacobian: Callable[[Floats], Floats], y: Floats
) -> Floats | None:
    """Return a root by undamped Newton steps, or None. This takes a third of MINPACK's time."""
    last = np.inf
    with suppress(np.linalg.LinAlgError):
        while (size := np.linalg.norm(errors := residual(y))) < last / 4:
            if size < 1e-4 * ACCURACY:
                return y
            y, last = y - np.linalg.solve(jacobian(y), errors), float(size)
    return None


def build_parameter_direction(size: int) -> Floats:
    """The unit vector of the parameter."""
    return np.eye(1, size, size - 1)[0]


def locate_critical_point(
    start: CurvePoint, end: CurvePoint, eigenvalue_index: int, *, is_fold: bool
) -> CurvePoint | None:
    """Return the point between ``start`` and ``end`` where one eigenvalue vanishes, or None."""
    chord = end.x - start.x
    normal = chord / np.linalg.norm(chord) if is_fold else None
    points: dict[float, CurvePoint | None] = {0.0: start, 1.0: end}

    def compute_eigenvalue(fraction: float) -> float:
        """Return the eigenvalue whose root is the critical point."""
        if fraction not in points:
            guess = CurvePoint(start.family, start.x + fraction * chord)
            points[fraction] = guess.apply_corrector(normal)
        point = points[fraction]
        return 0.0 if point is None else point.curvatures[eigenvalue_index]  # zero ends the search

    first, last = compute_eigenvalue(0.0), compute_eigenvalue(1.0)
    if (first < 0) == (last < 0):
        return None
    fraction = optimize.brentq(compute_eigenvalue, 0.0, 1.0, xtol=ACCURACY)
    # A change of sign without a zero means that the step has jumped to another curve.
    is_root = abs(compute_eigenvalue(fraction)) <= 1e-4 * abs(last - first)
    return points[fraction] if is_root else None
