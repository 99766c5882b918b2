"""Estimates of the rounding error of a factorization."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from scipy import linalg

from bayesq.errors import NotPositiveDefiniteError
from bayesq.linalg.factorization import DirectFactorization, Factorization
from bayesq.linalg.rows import CsrArrays, LeastSquaresSystem
from bayesq.validation import Floats

MACHINE_EPSILON = float(np.finfo(float).eps)
NEGLIGIBLE_ERROR = 1e-9
"""Below this error bound a QR factorization would change no reported digit."""
ACCEPTABLE_ERROR = 1e-5
"""Below this error bound, a tenth of the perturbation tolerance, no perturbation test runs."""
PERTURBATION_TOLERANCE = 1e-4
"""The largest accepted relative change of a variance when the rows change in their last bit."""


_MAX_CHECKED_COLUMNS = 2**18  # limits the perturbation test's own arrays to about 20 MB
_MAX_SOLVED_COLUMNS = 16  # one block of right-hand sides


def compute_min_relative_pivot(factor: DirectFactorization) -> float:
    """The smallest ratio of a pivot to its diagonal, an upper bound on 1 / condition number."""
    return 1 / float((factor.system.diagonal / factor.pivots).max(initial=1.0))


def estimate_rounding_error(factor: DirectFactorization) -> float:
    """Machine epsilon times the condition number of the equilibrated rows, or of their square."""
    diagonal = factor.system.diagonal
    scales = np.sqrt(diagonal)
    probe = np.resize(_get_probe_vector(), factor.column_count)
    condition = float((diagonal / factor.pivots).max(initial=0.0))
    for _ in range(2):  # power iteration
        length = linalg.norm(probe, check_finite=False)
        if not 0 < length < 1e100:
            return 0.0 if length == 0 else np.inf
        probe = scales * factor.solve(scales * probe / length)
    condition = max(float(linalg.norm(probe, check_finite=False)), condition)
    if factor.updates:  # the updates inherit the conditioning of the triangular factor
        pivots = np.abs(factor.triangular.pivots)
        if not factor.uses_normal_equations and ((pivots > 0) & (pivots < 1e-22 * diagonal)).any():
            return np.inf
    return MACHINE_EPSILON * (condition if factor.uses_normal_equations else np.sqrt(condition))


@cache
def _get_probe_vector() -> Floats:
    """Fixed normals with a nonzero mean, so that no constant vector is orthogonal to them."""
    return np.random.default_rng(0).normal(0.5, 1.0, 4099)


def compute_draw_residual(factor: Factorization, system: LeastSquaresSystem) -> float:
    """The inconsistency of one draw with the rows, beyond the rounding error of this check.

    A draw must satisfy the equality constraints, and its energy must equal that of its normals.
    """
    z, rows, weights = (
        np.resize(_get_probe_vector(), factor.free_count),
        system.rows,
        system.weights,
    )
    draw = factor.apply_covariance_root(z)[:, None]
    predictions = rows.multiply_dense(draw)[:, 0]
    magnitudes = rows._replace(values=np.abs(rows.values)).multiply_dense(np.abs(draw))[:, 0]
    noise = 16 * MACHINE_EPSILON * magnitudes
    energy = abs(weights @ predictions**2 - z @ z) - np.abs(weights) @ (
        noise * (2 * abs(predictions) + noise)
    )
    constrained = system.exact & (magnitudes > 0)
    return max(
        energy / np.sqrt(factor.free_count + 1),
        (abs(predictions[constrained]) / magnitudes[constrained]).max(initial=0),
    )


def is_stable_under_rounding(
    factor: DirectFactorization, factorize: Callable[[LeastSquaresSystem], DirectFactorization]
) -> bool:
    """Whether mean, variances and log volume are stable when the rows change in their last bit."""
    system, n = factor.system, factor.column_count
    # With dense rows each variance may cost a solve.
    count = min(n, _MAX_SOLVED_COLUMNS if factor.updates else _MAX_CHECKED_COLUMNS)
    columns = np.linspace(0, n - 1, count).round().astype(np.intp)
    units = CsrArrays(np.arange(count + 1), columns, np.ones(count))
    target = int(np.einsum("i,ik,ik->k", abs(system.weights), *[system.targets] * 2).argmax())
    try:
        perturbed = factorize(_perturb_system(system, target))
    except NotPositiveDefiniteError:
        return False
    if not abs(perturbed.log_volume - factor.log_volume) <= 10 * PERTURBATION_TOLERANCE:
        return False
    perturbed_mean = perturbed.mean[columns, 0]
    perturbed_variance = perturbed.compute_moments(units, np.empty(0))
    del perturbed  # it is as large as `factor`
    mean, variance = factor.mean[columns, target], factor.compute_moments(units, np.empty(0))
    # The variance of a node that a constraint determines is pure rounding error.
    checked = (factor.free_count == n) | (variance * system.diagonal[columns] > 1e-20)
    tolerance = PERTURBATION_TOLERANCE * (10 * np.sqrt(variance) + 0.1 * np.abs(mean))
    return bool(
        (np.abs(perturbed_variance - variance) <= PERTURBATION_TOLERANCE * variance)[checked].all()
        and (np.abs(perturbed_mean - mean) <= tolerance)[checked].all()
    )


def _perturb_system(system: LeastSquaresSystem, target: int) -> LeastSquaresSystem:
    """The system with one column of targets, and each value changed by -1, 0 or 1 ulp."""
    steps = np.random.default_rng(0).integers(-1, 2, len(system.rows.values), dtype=np.int8)
    values = steps.astype(float)
    values *= MACHINE_EPSILON
    values += 1
    values *= system.rows.values
    targets = np.ascontiguousarray(system.targets[:, target, None])
    return replace(system, rows=system.rows._replace(values=values), targets=targets)
