"""The `Factorization` interface, implemented by a triangular factor with low-rank updates."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from bayesq.errors import NotPositiveDefiniteError
from bayesq.linalg.lowrank import LowRankUpdates
from bayesq.linalg.rows import CsrArrays, LeastSquaresSystem, compile_kernel
from bayesq.linalg.triangular import TriangularFactor
from bayesq.validation import Floats, Indices

MAX_BLOCK_SIZE = 2**23
"""The maximum number of floats in one block of right-hand sides (64 MB)."""
CANCELLATION_TOLERANCE = 1e-4
"""A variance that dense rows reduce below this fraction is solved for, not subtracted."""
MAX_SOLVES = 64
"""With more short rows than this outside the factor's pattern, refactorizing beats solving."""

type PatternExtender = Callable[[LeastSquaresSystem, CsrArrays, Floats], DirectFactorization | None]


class Factorization(ABC):
    """The Gaussian ``exp(-½ Σ w (R u - t)²) Π δ(constraints)``, for ``K`` columns of targets.

    Attributes
    ----------
    form : str
        ``"banded"``, ``"sparse"`` or ``"dense"``.
    column_count, free_count : int
        The length of ``u``, and that minus the number of independent equality constraints.
    redundant_count : int
        The number of dependent constraints. They are omitted from the product of δs.
    """

    form: str
    column_count: int
    free_count: int
    redundant_count: int

    @property
    @abstractmethod
    def mean(self) -> Floats:
        """The (n, K) least-squares solutions."""

    @property
    @abstractmethod
    def residual_sum_squares(self) -> Floats:
        """The minimum ``Σ w r²`` of each column; infinite where constraints are inconsistent."""

    @property
    @abstractmethod
    def log_volume(self) -> float:
        """The logarithm of the integral over ``u`` when all targets are zero."""

    @property
    def log_normalizer(self) -> Floats:
        """The logarithm of the integral over ``u``, for each column of targets."""
        return self.log_volume - 0.5 * self.residual_sum_squares

    def solve(self, b: Floats) -> Floats:
        """``Σ b``, with ``Σ`` the covariance under the constraints."""
        return _apply_to_columns(
            lambda x: self._apply_covariance_root(self._apply_transposed_root(x)),
            b,
            self.column_count,
        )

    def apply_covariance_root(self, z: Floats) -> Floats:
        """``L z``, with ``L Lᵀ = Σ``: maps ``free_count`` standard normals to a centered draw."""
        return _apply_to_columns(self._apply_covariance_root, z, self.free_count)

    def apply_transposed_root(self, g: Floats) -> Floats:
        """``Lᵀ g``."""
        return _apply_to_columns(self._apply_transposed_root, g, self.column_count)

    def whiten_vector(self, v: Floats) -> Floats:
        """The ``z`` for which ``apply_covariance_root(z)`` is ``v``."""
        return _apply_to_columns(self._whiten_columns, v, self.column_count)

    def compute_variances(self, matrix: Any) -> Floats:
        """``diag(A Σ Aᵀ)`` for a sparse ``A``."""
        if matrix.shape[1] != self.column_count:
            raise ValueError(
                f"The rows must have {self.column_count} columns, not {matrix.shape[1]}."
            )
        return self.compute_moments(CsrArrays.from_matrix(matrix), np.empty(0))

    @abstractmethod
    def compute_moments(self, rows: CsrArrays, cross: Floats) -> Floats:
        """``diag(A Σ Aᵀ)``; a nonempty ``cross`` receives ``A Σ`` on the pattern of ``A``."""

    # These three take C-ordered matrices, and leave them unchanged.
    @abstractmethod
    def _apply_covariance_root(self, z: Floats) -> Floats:
        """``L z`` for a matrix."""

    @abstractmethod
    def _apply_transposed_root(self, g: Floats) -> Floats:
        """``Lᵀ g`` for a matrix."""

    @abstractmethod
    def _whiten_columns(self, v: Floats) -> Floats:
        """`whiten_vector` for a matrix."""

    def __repr__(self) -> str:
        """The type and the dimensions."""
        return f"Factorization({self.form}, {self.column_count} columns, {self.free_count} free)"


def _apply_to_columns(function: Callable[[Floats], Floats], x: Floats, size: int) -> Floats:
    """Apply a function of matrices to a vector or matrix with ``size`` rows."""
    x = np.ascontiguousarray(x, dtype=float)
    if x.ndim > 2 or len(x) != size:
        raise ValueError(f"Expected shape ({size},) or ({size}, k), not {x.shape}.")
    return function(x[:, None])[:, 0] if x.ndim == 1 else function(x)


class DirectFactorization(Factorization):
    """A triangular factor of the sparse rows, and low-rank updates for the dense rows."""

    redundant_count = 0

    def __init__(
        self,
        system: LeastSquaresSystem,
        triangular: TriangularFactor,
        dense_rows: Indices,
        extend_pattern: PatternExtender,
    ) -> None:
        """Add the dense rows; raises unless the result is positive definite."""
        self.system, self.triangular, self.extend_pattern = system, triangular, extend_pattern
        self.updates = LowRankUpdates(triangular, system, dense_rows) if len(dense_rows) else None
        self.pivots = (self.updates or triangular).pivots
        self.form, self.column_count = triangular.form, system.column_count
        self.free_count = self.column_count - (
            int(system.exact[dense_rows].sum()) if len(dense_rows) else 0
        )
        self._log_determinant, finite = _sum_log_pivots(self.pivots)
        if finite != self.free_count or math.isnan(self._log_determinant):
            raise NotPositiveDefiniteError
        is_constrained = self.free_count < self.column_count
        self._unconstrained = (
            np.flatnonzero(self.pivots < np.inf) if is_constrained else slice(None)
        )

    def __getstate__(self) -> dict[str, object]:
        """The attributes without the selected inverse, which is as large as the factor."""
        return {name: value for name, value in vars(self).items() if name != "_covariance"}

    @property
    def uses_normal_equations(self) -> bool:
        """Whether the normal equations were formed, which squares the condition number."""
        return self.triangular.residual_sum_squares is None

    @cached_property
    def mean(self) -> Floats:
        """The (n, K) least-squares solutions."""
        mean = self._solve_backward((self.updates or self.triangular).rotated_targets.copy())
        if self.uses_normal_equations:  # one step of iterative refinement recovers most digits
            mean -= self.solve(self.system.project_residuals(self.system.compute_residuals(mean)))
        return mean

    @cached_property
    def residual_sum_squares(self) -> Floats:
        """The minimum ``Σ w r²`` of each column of targets."""
        if self.triangular.residual_sum_squares is None:
            return self.system.weights @ self.system.compute_residuals(self.mean) ** 2
        return self.triangular.residual_sum_squares + (
            self.updates.residual_sum_squares if self.updates else 0.0
        )

    @property
    def log_volume(self) -> float:
        """The log integral over ``u`` for zero targets."""
        volume = 0.5 * (self.free_count * math.log(math.tau) - self._log_determinant)
        return float(volume + (self.updates.log_jacobian if self.updates else 0.0))

    @cached_property
    def _sds(self) -> Floats:
        """The sds of the unconstrained coordinates, as a column."""
        return 1 / np.sqrt(self.pivots[self._unconstrained, None])

    def _solve_backward(self, x: Floats) -> Floats:
        """Back substitution with ``(I + L)ᵀ``."""
        if not x.size:
            return x
        return self.triangular.solve_backward(self.updates.solve_backward(x) if self.updates else x)

    def _apply_covariance_root(self, z: Floats) -> Floats:
        """``L z`` for a matrix."""
        if self.free_count == self.column_count:
            return self._solve_backward(z * self._sds)
        x = np.zeros((self.column_count, z.shape[1]))
        x[self._unconstrained] = z * self._sds
        return self._solve_backward(x)

    def _apply_transposed_root(self, g: Floats) -> Floats:
        """``Lᵀ g`` for a matrix."""
        x = self.triangular.solve_forward(g.copy()) if g.size else g
        return (self.updates.solve_forward(x) if self.updates else x)[
            self._unconstrained
        ] * self._sds

    def _whiten_columns(self, v: Floats) -> Floats:
        """`whiten_vector` for a matrix."""
        x = self.triangular.multiply_upper(v.copy()) if v.size else v
        return (self.updates.multiply_upper(x) if self.updates else x)[
            self._unconstrained
        ] / self._sds

    def compute_moments(self, rows: CsrArrays, cross: Floats) -> Floats:
        """By the selected inverse where the pattern allows, and otherwise by solves."""
        out = self._compute_selected_moments(rows, cross)
        missing = np.flatnonzero(np.isnan(out))
        short = missing[rows.lengths[missing] <= MAX_SOLVES]
        if len(short) > MAX_SOLVES and self.form != "dense" and self.column_count > 8 * MAX_SOLVES:
            part = np.zeros(rows.lengths[short].sum() if len(cross) else 0)
            out[short] = self._compute_extended_moments(rows.take_rows(short), part)
            if len(cross):
                cross[rows.find_entries(short)[1]] = part
            missing = np.flatnonzero(np.isnan(out))
        step = max(MAX_BLOCK_SIZE // max(self.column_count, 1), 1)
        for start in range(0, len(missing), step):
            chunk = missing[start : start + step]
            roots = self._apply_transposed_root(rows.to_dense_columns(chunk, self.column_count))
            out[chunk] = np.einsum("jk,jk->k", roots, roots)
            if len(cross):
                subset = rows.take_rows(chunk)
                cross[rows.find_entries(chunk)[1]] = self._apply_covariance_root(roots)[
                    subset.indices, subset.get_row_indices()
                ]
        return out

    def _compute_extended_moments(self, rows: CsrArrays, cross: Floats) -> Floats:
        """`_compute_selected_moments` from a second factorization whose pattern has these rows.

        Dense rows can reduce a variance below the rounding error of the triangular factor's. So the
        second factorization observes a few of the rows, and the variance they explain is added.
        """
        weights, explained = np.zeros(rows.row_count), np.zeros((self.column_count, 0))
        if self.updates:
            count = min(
                4 * len(self.updates.pivot_indices) + 8,
                MAX_SOLVES,
                4 * MAX_BLOCK_SIZE // self.column_count,
            )
            anchors = np.linspace(0, rows.row_count - 1, count).astype(np.intp)
            roots = self._apply_transposed_root(rows.to_dense_columns(anchors, self.column_count))
            variances = np.einsum("jk,jk->k", roots, roots)
            weights[anchors] = 1 / np.where(variances > 0, variances, np.inf)
            roots *= np.sqrt(weights[anchors])
            whitener = np.linalg.inv(np.linalg.cholesky(roots.T @ roots + np.eye(count)))
            explained = self._apply_covariance_root(roots @ whitener.T)
        if (extended := self.extend_pattern(self.system, rows, weights)) is None:
            return np.full(rows.row_count, np.nan)
        return extended._compute_selected_moments(rows, cross) + _compute_low_rank_moments(
            rows, explained, 1.0, cross
        )

    @cached_property
    def _covariance(self) -> tuple[Floats, Floats, Floats]:
        """The selected covariance, and the low-rank roots to subtract from it and add to it."""
        if self.updates is None:
            return self.triangular.prepare_covariance(1 / self.pivots), np.empty(0), np.empty(0)
        variances, minus, plus = self.updates.split_covariance(self.triangular)
        return self.triangular.prepare_covariance(variances), minus, plus

    def _compute_selected_moments(self, rows: CsrArrays, cross: Floats) -> Floats:
        """`compute_moments` at linear cost, with NaN for the rows outside the pattern."""
        selected_covariance, minus, plus = self._covariance
        base = self.triangular.compute_moments(selected_covariance, rows, cross)
        if self.updates is None:
            return base
        out = base + _compute_low_rank_moments(rows, minus, -1.0, cross)
        out += _compute_low_rank_moments(rows, plus, 1.0, cross)
        return np.where(out >= CANCELLATION_TOLERANCE * base, out, np.nan)


def _compute_low_rank_moments(rows: CsrArrays, root: Floats, sign: float, cross: Floats) -> Floats:
    """The variances under ``sign * root @ root.T``; its part of ``cross`` is added in place."""
    projected = rows.multiply_dense(root)
    if len(cross):
        cross += sign * rows.compute_sampled_product(projected, root)
    return sign * np.einsum("ik,ik->i", projected, projected)


@compile_kernel
def _sum_log_pivots(pivots: Floats) -> tuple[float, int]:
    """The sum of the logarithms of the finite pivots (NaN unless all are positive); their count."""
    total, product, finite = 0.0, 1.0, len(pivots)
    for pivot in pivots:
        if 1e-250 < product * pivot < 1e250:
            product *= pivot
        elif pivot == np.inf:
            finite -= 1
        elif pivot > 0:
            total, product = total + np.log(product), pivot
        else:
            return np.nan, finite
    return total + np.log(product), finite
