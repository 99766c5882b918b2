"""Dense factorizations by LAPACK."""

import numpy as np
from scipy import linalg
from scipy.linalg import blas, lapack

from bayesq.errors import NotPositiveDefiniteError, check_memory_limit
from bayesq.linalg.rows import LeastSquaresSystem, compile_kernel
from bayesq.linalg.triangular import TriangularFactor
from bayesq.validation import Floats, Indices


class DenseFactor(TriangularFactor):
    """A triangular factor stored in full."""

    form = "dense"

    def __init__(self, upper: Floats) -> None:
        """From a triangular square root of the precision, which is overwritten."""
        diagonal = upper.diagonal().copy()
        if not diagonal.all():
            raise NotPositiveDefiniteError
        upper /= diagonal[:, None]
        self.upper = np.asfortranarray(upper)
        self.order, self.pivots = np.arange(len(upper)), diagonal**2

    @classmethod
    def from_cholesky(cls, system: LeastSquaresSystem) -> DenseFactor:
        """From the normal equations."""
        check_memory_limit(system.column_count * (system.column_count + system.targets.shape[1]))
        upper, failed = lapack.dpotrf(_assemble_precision(system), overwrite_a=True)
        if failed:
            raise NotPositiveDefiniteError
        self = cls(upper)
        self.rotated_targets = (
            self.solve_forward(system.project_residuals(system.targets)) / self.pivots[:, None]
        )
        self.residual_sum_squares = None
        return self

    @classmethod
    def from_qr(cls, system: LeastSquaresSystem) -> DenseFactor:
        """For nonnegative weights. Rows are sorted by decreasing norm, as Householder QR needs."""
        n, used = system.column_count, np.flatnonzero(system.weights)
        check_memory_limit(3 * len(used) * (n + system.targets.shape[1]))
        scales, roots = np.sqrt(system.diagonal), np.sqrt(system.weights[used])
        if len(used) < n or not scales.all():
            raise NotPositiveDefiniteError
        columns = system.rows.to_dense_columns(used, n) * roots
        row_order = np.argsort(-(np.abs(columns) / scales[:, None]).max(axis=0), kind="stable")
        right_hand_sides = (roots[:, None] * system.targets[used]).T
        stacked = np.vstack([columns, right_hand_sides]).take(row_order, axis=1).T
        _, upper = linalg.qr(stacked, mode="raw", overwrite_a=True, check_finite=False)
        self = cls(upper[:n, :n].copy(order="F"))
        self.rotated_targets = np.ascontiguousarray(upper[:n, n:] / upper.diagonal()[:n, None])
        self.residual_sum_squares = np.square(upper[n:, n:]).sum(axis=0)
        return self

    def solve_backward(self, x: Floats) -> Floats:
        """``U⁻¹ x``."""
        return blas.dtrsm(1.0, self.upper, x.T, side=1, trans_a=1, diag=1, overwrite_b=1).T

    def solve_forward(self, x: Floats) -> Floats:
        """``U⁻ᵀ x``."""
        return blas.dtrsm(1.0, self.upper, x.T, side=1, diag=1, overwrite_b=1).T

    def multiply_upper(self, x: Floats) -> Floats:
        """``U x``."""
        return blas.dtrmm(1.0, self.upper, x.T, side=1, trans_a=1, diag=1, overwrite_b=1).T


def _assemble_precision(system: LeastSquaresSystem) -> Floats:
    """The upper triangle of ``Rᵀ W R``: short rows one by one, long ones by BLAS."""
    n, weights = system.column_count, system.weights
    is_long = system.rows.lengths > n // 8
    lower = np.zeros((n, n))
    _add_outer_products(*system.rows, np.where(is_long, 0.0, weights), lower)
    precision = lower.T
    for sign in (1.0, -1.0):
        selected = np.flatnonzero(is_long & (sign * weights > 0))
        for start in range(0, len(selected), 512):
            chunk = selected[start : start + 512]
            block = system.rows.to_dense_columns(chunk, n)
            block *= np.sqrt(sign * weights[chunk])
            precision = blas.dsyrk(sign, block.T, 1.0, precision, trans=1, overwrite_c=1)
    return precision


@compile_kernel
def _add_outer_products(
    indptr: Indices, indices: Indices, values: Floats, weights: Floats, lower: Floats
) -> None:
    """Add ``Rᵀ W R`` to the lower triangle of ``lower``."""
    for i in range(len(weights)):
        if weights[i] != 0:
            for e in range(indptr[i], indptr[i + 1]):
                for f in range(indptr[i], e + 1):
                    lower[indices[e], indices[f]] += weights[i] * values[e] * values[f]
