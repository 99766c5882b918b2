"""The Matérn process as sparse rows: a state-space model on one axis, an SPDE on two."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from math import comb, factorial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import special

from bayesq.domains import Domain, Grid
from bayesq.domains.matern_spde import build_matern_rows
from bayesq.domains.positions import order_by_axis
from bayesq.model.gaussian import LOG_TWO_PI, GaussianTerm, WeightedResiduals
from bayesq.model.kronecker import build_kronecker_gaussian
from bayesq.specification.operators import Independent, Operator, build_triangular_gaussian
from bayesq.symbolic.graphs import Array, concatenate_arrays, is_symbolic, take_entries
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.unknowns import convert_scalar
from bayesq.validation import Floats

ORDERS = {1: (1.5, 0.5, 2.5), 2: (1, 2)}  # by number of axes; the first is the default


@dataclass(frozen=True, eq=False, repr=False)
class Matern(Operator):
    """A stationary process of given sd, correlation length and smoothness."""

    sd: Array
    length: Any
    nu: float | None

    def build_gaussian(self, domain: Domain) -> GaussianTerm:
        nu = self._resolve_nu(domain)
        assert isinstance(domain, Grid)
        if len(domain.continuous_dims) < domain.ndim:
            return self._build_grouped_gaussian(domain)
        if domain.ndim == 1:
            unit = _build_state_space_gaussian(domain, nu, _as_scalar_length(domain, self.length))
        else:
            unit = _build_spde_gaussian(domain, nu, self.length)
        return unit.scale_precision(self.sd**-2.0)

    def _build_grouped_gaussian(self, grid: Grid) -> GaussianTerm:
        """An independent process for each category."""
        terms = []
        for is_continuous, dims in groupby(range(grid.ndim), grid.continuous_dims.__contains__):
            factor = self if is_continuous else Independent(np.ones(()))
            terms.append(factor.build_gaussian(Grid.from_axes([grid.axes[dim] for dim in dims])))
        return build_kronecker_gaussian(grid, terms)

    def get_differentiability(self, domain: Domain) -> float:
        return np.ceil(self._resolve_nu(domain)) - 1

    def _resolve_nu(self, domain: Domain) -> float:
        if not isinstance(domain, Grid) or len(dims := domain.continuous_dims) not in ORDERS:
            raise ValueError(
                "matern needs a Grid of one or two axes of numbers or dates. Elsewhere use "
                "smooth(...), Separable(...) or kernel(pm.gp.cov.Matern32(...))."
            )
        if any(axis.graph is not None and not axis.is_categorical for axis in domain.axes):
            raise ValueError("On a Grid with a graph axis, give each axis a concept by Separable.")
        if dims == [0, 2]:
            raise ValueError("matern needs adjacent continuous axes; list the categories first.")
        allowed = ORDERS[len(dims)]
        if self.nu is not None and self.nu not in allowed:
            raise ValueError(f"On {len(dims)} axes nu must be in {sorted(allowed)}, not {self.nu}.")
        return self.nu or allowed[0]


def _as_scalar_length(grid: Grid, length: Any) -> Array:
    if isinstance(length, Mapping):
        (length,) = order_by_axis(length, grid.dims, "length")
    return convert_scalar(
        length if is_symbolic(length) else grid.encode_length(length, "length"), "length"
    )


def _build_spde_gaussian(grid: Grid, nu: float, length: Array) -> GaussianTerm:
    pattern, values, weights, nodes, compute_log_determinant = build_matern_rows(grid, nu, length)
    width = pattern.shape[1]
    order = np.concatenate([nodes, np.setdiff1d(np.arange(width), nodes)])
    rows = np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr))
    nodes_first = Matrix.from_entries(
        values, rows, np.argsort(order)[pattern.indices], pattern.shape
    )
    gaussian = GaussianTerm.from_residuals(
        grid, WeightedResiduals.from_matrix(nodes_first, weights)
    )
    if compute_log_determinant is None:
        return gaussian
    return replace(
        gaussian,
        analytic_log_normalizer=lambda: (width * LOG_TWO_PI - compute_log_determinant()) / 2,
    )


def _build_state_space_gaussian(grid: Grid, nu: float, length: Array) -> GaussianTerm:
    """The Markov chain of ``f`` and its derivatives. A row is one innovation of one step.

    In units of ``length / √(2 nu)`` the process solves ``(1 + d/dx)ᵖ f = white noise``, whose
    state-space form is exact at any spacing (Hartikainen and Särkkä 2010, Kalman filtering and
    smoothing solutions to temporal Gaussian process regression models).
    """
    size, axis, state_count = grid.size, grid.axes[0], int(nu + 0.5)
    rate = np.sqrt(2 * nu) / length
    gaps = axis.spacings if grid.mask is None else _compute_unmasked_gaps(grid)
    distinct, kind = np.unique(gaps, return_inverse=True)
    transition, inverse_factor, precisions = _compute_transitions(distinct * rate, state_count)

    before, kind = np.arange(len(gaps), dtype=np.int32), kind.astype(np.int32)
    after = (before + 1) % size
    entries = []
    for i in range(state_count):
        rows = before * state_count + i
        for j in range(state_count):
            carried = sum(inverse_factor[i][k] * transition[k][j] for k in range(i + 1))
            entries.append((-carried, rows, j * size + before))
        entries += [(inverse_factor[i][j], rows, j * size + after) for j in range(i + 1)]
    table, rows, columns = (concatenate_arrays(part) for part in zip(*entries, strict=True))
    cells = (np.arange(len(entries), dtype=np.int32)[:, None] * len(distinct) + kind).ravel()
    shape = (len(gaps) * state_count, size * state_count)
    steps = Matrix.from_entries(table, rows, columns, shape, cells)
    weight_indices = (kind[:, None] + len(distinct) * np.arange(state_count)).ravel()
    chain = WeightedResiduals.from_matrix(
        steps, take_entries(concatenate_arrays(precisions), weight_indices)
    )

    if axis.period is not None:
        return GaussianTerm.from_residuals(grid, chain).scale_precision(
            _compute_wrapped_variance(rate * axis.period, state_count)
        )
    return build_triangular_gaussian(
        grid,
        WeightedResiduals.stack_blocks(
            [_build_stationary_rows(state_count, size), chain], size * state_count, 1
        ),
    )


def _compute_unmasked_gaps(grid: Grid) -> Floats:
    x, period = grid.coordinates[:, 0], grid.axes[0].period
    return np.diff(x if period is None else np.append(x, x[0] + period))


def _compute_transitions(
    gaps: Array, state_count: int
) -> tuple[list[list[Array]], list[list[Array]], list[Array]]:
    """For each gap: the transition, and the ``L⁻¹`` and ``D⁻¹`` of its noise ``L D Lᵀ``."""
    powers, moments = _compute_series_coefficients(state_count)
    decay = np.exp(-gaps)
    transition = [
        [
            decay * sum(powers[k, i, j] * gaps**k for k in range(state_count))
            for j in range(state_count)
        ]
        for i in range(state_count)
    ]
    # Incomplete gamma functions keep all digits where `stationary - A stationary Aᵀ` loses them.
    gammainc = pt.gammainc if is_symbolic(gaps) else special.gammainc
    fractions = [gammainc(k + 1.0, 2 * gaps) for k in range(len(moments))]
    noise = [
        [
            sum(m[i, j] * s for m, s in zip(moments, fractions, strict=True) if m[i, j])
            for j in range(state_count)
        ]
        for i in range(state_count)
    ]
    return transition, *_factorize_inverse_ldl(noise)


def _factorize_inverse_ldl(covariance: list[list[Array]]) -> tuple[list[list[Array]], list[Array]]:
    """Gaussian elimination on a tiny matrix whose entries are arrays."""
    size, one = len(covariance), 1 + 0 * covariance[0][0]
    inverse_factor = [[one * float(i == j) for j in range(size)] for i in range(size)]
    rest = [list(row) for row in covariance]
    for pivot in range(size):
        for i in range(pivot + 1, size):
            ratio = rest[i][pivot] / rest[pivot][pivot]
            rest[i] = [a - ratio * b for a, b in zip(rest[i], rest[pivot], strict=True)]
            inverse_factor[i] = [
                a - ratio * b for a, b in zip(inverse_factor[i], inverse_factor[pivot], strict=True)
            ]
    return inverse_factor, [1 / rest[i][i] for i in range(size)]


@cache
def _compute_series_coefficients(state_count: int) -> tuple[Floats, Floats]:
    """A step ``d`` applies ``exp(-d) Σ powers[k] dᵏ`` and adds ``Σ moments[k] P(k+1, 2d)``."""
    nilpotent = np.eye(state_count, k=1) + np.eye(state_count)
    nilpotent[-1] -= [comb(state_count, k) for k in range(state_count)]
    powers = np.array(
        [np.linalg.matrix_power(nilpotent, k) / factorial(k) for k in range(state_count)]
    )
    moments = np.zeros((2 * state_count - 1, state_count, state_count))
    for a, b in np.ndindex(state_count, state_count):
        response = np.outer(powers[a, :, -1], powers[b, :, -1])
        moments[a + b] += response * factorial(a + b) / 2 ** (a + b + 1)
    return powers, moments / moments[:, 0, 0].sum()


def _build_stationary_rows(state_count: int, size: int) -> WeightedResiduals:
    inverse_factor, precisions = _factorize_inverse_ldl(
        _compute_series_coefficients(state_count)[1].sum(axis=0).tolist()
    )
    rows, columns = np.tril_indices(state_count)
    values: Floats = np.array(inverse_factor)[rows, columns]
    matrix = Matrix.from_entries(values, rows, columns * size, (state_count, state_count * size))
    return WeightedResiduals.from_matrix(matrix, np.array(precisions))


def _compute_wrapped_variance(scaled_period: Array, state_count: int) -> Array:
    """``Σₖ correlation(k · scaled_period)``: the variance of the chain on a cyclic axis."""
    q, rest = np.exp(-scaled_period), -np.expm1(-scaled_period)
    terms = [q / rest, scaled_period * q / rest**2, scaled_period**2 * q * (1 + q) / (3 * rest**3)]
    return 1 + 2 * sum(terms[:state_count])
