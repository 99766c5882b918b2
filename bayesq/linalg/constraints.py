"""Equality constraints, eliminated by the substitution ``u = basis @ v + offset``."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from bayesq.errors import SizeLimitError
from bayesq.linalg.elimination import DROP_TOLERANCE, EchelonForm, compute_echelon_form
from bayesq.linalg.factorization import Factorization
from bayesq.linalg.rows import CsrArrays, LeastSquaresSystem
from bayesq.validation import Floats, Indices


def compute_column_scales(system: LeastSquaresSystem, exact: CsrArrays) -> Floats:
    """The column scales in which pivots are compared: those of the weighted rows, where nonzero.

    They are rounded to powers of 16, so that pivots seldom change with the weights.
    """
    scales = np.sqrt(system.diagonal)
    known = scales > 0
    if known.any():
        scales[known] = scales.max() * 16 ** np.round(np.log2(scales[known] / scales.max()) / 4)
    if known.all():
        return scales
    row_indices, entries = exact.get_row_indices(), np.abs(exact.values)
    norms, raw, inferred_scales = (
        np.zeros(exact.row_count),
        np.zeros(exact.row_count),
        np.zeros(len(scales)),
    )
    np.maximum.at(norms, row_indices, entries / np.where(known, scales, np.inf)[exact.indices])
    np.maximum.at(raw, row_indices, entries)
    norms = np.where(norms > 0, norms, np.where(raw > 0, raw, 1.0))
    np.maximum.at(inferred_scales, exact.indices, entries / norms[row_indices])
    return np.where(known, scales, np.where(inferred_scales > 0, inferred_scales / 2, 1.0))


def eliminate_constraints(
    rows: CsrArrays, scales: Floats, count: int
) -> tuple[EchelonForm, sparse.csr_array | None, Indices]:
    """The echelon form of constraints, and the null space basis of the first ``count``, if any."""
    if not count:
        return compute_echelon_form(rows, scales), None, np.arange(0)
    fill_limit = 20 * len(rows.values) + 10**5
    try:
        echelon = compute_echelon_form(rows, scales, limit=fill_limit)
        return echelon, *echelon.compute_null_basis(count, fill_limit)
    except SizeLimitError:  # small pivots that cause no fill may keep it sparse
        echelon = compute_echelon_form(rows, scales, singleton_threshold=1e-8)
        return echelon, *echelon.compute_null_basis(count)


def multiply_sparse(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    """``left @ right`` with sorted indices, without the entries that are rounding error."""
    if left.nnz > 0.1 * left.shape[0] * left.shape[1]:
        a, b = left.toarray(), right
        if right.nnz > 0.05 * right.shape[0] * right.shape[1]:
            b = right.toarray()
        result = a @ b
        result[np.abs(result) <= DROP_TOLERANCE * (np.abs(a) @ abs(b))] = 0.0
        return sparse.csr_array(result)
    result = left @ right
    result = result.multiply(abs(result) > DROP_TOLERANCE * (abs(left) @ abs(right)))
    result.sort_indices()
    return result


class ConstraintReduction:
    """The part of the substitution that holds for all targets, and for similar weights.

    ``row_indices`` lists the constraints, with the ``sparse_count`` sparse ones first.
    """

    def __init__(self, system: LeastSquaresSystem, row_indices: Indices, sparse_count: int) -> None:
        """Eliminate the constraints, and substitute the result into the other rows."""
        self.row_indices, self.sparse_count = row_indices, sparse_count
        self._values = system.rows.values.copy()
        self._constraints = system.rows.take_rows(row_indices)
        self._scales = self._compute_scales(system)
        self.echelon, self.basis, self.free_columns = eliminate_constraints(
            self._constraints, self._scales, sparse_count
        )
        self._exact = np.zeros_like(system.exact)
        self._exact[row_indices[sparse_count:]] = self.echelon.pivots[sparse_count:] >= 0
        if self.basis is not None:
            self._kept = np.flatnonzero(~system.exact | self._exact)
            rows = system.rows.take_rows(self._kept).to_scipy(system.column_count)
            self._rows = CsrArrays.from_matrix(multiply_sparse(rows, self.basis))
            self._exact = self._exact[self._kept]

    def _compute_scales(self, system: LeastSquaresSystem) -> Floats:
        """The scales relative to the largest, and one in the columns that no constraint has."""
        columns, scales = self._constraints.indices, np.ones(system.column_count)
        scales[columns] = compute_column_scales(system, self._constraints)[columns]
        scales[columns] /= scales[columns].max(initial=0.0)
        return scales

    def is_valid_for(self, system: LeastSquaresSystem) -> bool:
        """Whether a system of the same pattern would give an identical reduction."""
        return np.array_equal(self._values, system.rows.values) and np.array_equal(
            self._scales, self._compute_scales(system)
        )

    def reduce_system(self, system: LeastSquaresSystem, offset: Floats) -> LeastSquaresSystem:
        """The system in ``v``."""
        if self.basis is None:
            return replace(system, exact=self._exact)
        targets = system.targets[self._kept]
        if offset.any():
            shift = system.rows.multiply_dense(offset)[self._kept]
            targets -= shift
            targets[np.abs(targets) < DROP_TOLERANCE / 4 * np.abs(shift)] = 0.0
        weights, width = system.weights[self._kept], self.basis.shape[1]
        return LeastSquaresSystem(self._rows, weights, targets, self._exact, width)


class ConstrainedFactorization(Factorization):
    """Solves each sparse constraint for one column, and factorizes the reduced system.

    Dense constraints remain constraints of the inner factorization, unless they are redundant.
    """

    def __init__(
        self,
        system: LeastSquaresSystem,
        reduction: ConstraintReduction,
        factorize: Callable[[LeastSquaresSystem], Factorization],
    ) -> None:
        """``factorize`` receives the reduced system."""
        echelon, count = reduction.echelon, reduction.sparse_count
        self.basis, self.free_columns = reduction.basis, reduction.free_columns
        reduced, self.is_inconsistent = echelon.reduce_targets(
            system.targets[reduction.row_indices]
        )
        self.log_jacobian = -float(np.log(np.abs(echelon.pivot_values[:count])).sum())
        self.offset = echelon.compute_particular_solution(reduced, count)
        self.inner = factorize(reduction.reduce_system(system, self.offset))
        self.form, self.free_count = self.inner.form, self.inner.free_count
        self.column_count = system.column_count
        self.redundant_count = int((echelon.pivots < 0).sum()) + self.inner.redundant_count

    @cached_property
    def mean(self) -> Floats:
        """The (n, K) least-squares solutions."""
        return self.offset + self._apply_basis(self.inner.mean)

    @property
    def residual_sum_squares(self) -> Floats:
        """The minimum ``Σ w r²`` of each column of targets."""
        return np.where(self.is_inconsistent, np.inf, self.inner.residual_sum_squares)

    @property
    def log_volume(self) -> float:
        """The log integral over ``u`` for zero targets."""
        return self.inner.log_volume + self.log_jacobian

    def _apply_basis(self, v: Floats) -> Floats:
        """``basis @ v``."""
        return v if self.basis is None else self.basis @ v

    def _apply_covariance_root(self, z: Floats) -> Floats:
        """``L z`` for a matrix."""
        return self._apply_basis(self.inner.apply_covariance_root(z))

    def _apply_transposed_root(self, g: Floats) -> Floats:
        """``Lᵀ g`` for a matrix."""
        return self.inner.apply_transposed_root(g if self.basis is None else self.basis.T @ g)

    def _whiten_columns(self, v: Floats) -> Floats:
        """`whiten_vector` for a matrix."""
        return self.inner.whiten_vector(v if self.basis is None else v[self.free_columns])

    def compute_moments(self, rows: CsrArrays, cross: Floats) -> Floats:
        """The moments of ``rows @ basis`` in the reduced system."""
        if self.basis is None:
            return self.inner.compute_moments(rows, cross)
        reduced_rows = multiply_sparse(rows.to_scipy(self.column_count), self.basis)
        if not len(cross):
            return self.inner.compute_moments(CsrArrays.from_matrix(reduced_rows), cross)
        pattern_product = rows._replace(values=np.ones(len(cross))).to_scipy(
            self.column_count
        ) @ abs(self.basis)
        padded = pad_to_pattern(reduced_rows, pattern_product)
        inner = np.zeros(len(padded.values))
        out = self.inner.compute_moments(padded, inner)
        covariances = padded._replace(values=inner).to_scipy(self.inner.column_count)
        cross[:] = (
            covariances[rows.get_row_indices()].multiply(self.basis[rows.indices]).sum(axis=1)
        )
        return out


def pad_to_pattern(matrix: sparse.csr_array, pattern: sparse.csr_array) -> CsrArrays:
    """The matrix, with explicit zeros wherever only the pattern has a nonzero entry."""
    both = matrix + 1j * abs(pattern)
    return CsrArrays.from_matrix(
        sparse.csr_array((both.data.real, both.indices, both.indptr), both.shape)
    )
