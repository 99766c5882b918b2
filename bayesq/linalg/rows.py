"""Sparse rows as plain arrays, which cost far less to make and pass than a SciPy matrix."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numba
import numpy as np
from scipy import sparse

from bayesq.validation import Floats, Indices, Mask


def compile_kernel(function: Callable[..., Any], fastmath: tuple[str, ...] = ("contract",)) -> Any:
    """A Numba function that releases the GIL and is cached on disk."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    kernel = numba.njit(function, fastmath=set(fastmath), **options)
    with suppress(RuntimeError):  # Numba finds no writable directory, so each process compiles
        kernel.enable_caching()
    return kernel


compile_reduction_kernel = partial(compile_kernel, fastmath=("contract", "reassoc"))
"""`compile_kernel`, with permission to reorder sums so that they vectorize."""


class CsrArrays(NamedTuple):
    """The three arrays of a CSR matrix, in the types that the kernels are compiled for."""

    indptr: Indices
    indices: Indices
    values: Floats

    @classmethod
    def from_matrix(cls, matrix: Any) -> CsrArrays:
        """The rows of a dense or sparse matrix."""
        if not (sparse.issparse(matrix) and matrix.format == "csr"):
            matrix = sparse.csr_array(matrix)
        return cls(
            np.require(matrix.indptr, np.intp, ["C", "W"]),
            np.require(matrix.indices, np.intp, ["C", "W"]),
            np.require(matrix.data, float, ["C", "W"]),
        )

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.indptr) - 1

    @property
    def lengths(self) -> Indices:
        """The number of entries in each row."""
        return self.indptr[1:] - self.indptr[:-1]

    def get_row_indices(self) -> Indices:
        """The row of each entry."""
        return np.repeat(np.arange(self.row_count), self.lengths)

    def find_entries(self, rows: Indices) -> tuple[Indices, Indices]:
        """The index pointer of the given rows, and where their entries are stored."""
        starts = self.indptr[rows]
        lengths = self.indptr[rows + 1] - starts
        indptr = np.zeros(len(rows) + 1, np.intp)
        np.cumsum(lengths, out=indptr[1:])
        return indptr, np.repeat(starts - indptr[:-1], lengths) + np.arange(indptr[-1])

    def take_rows(self, rows: Indices) -> CsrArrays:
        """A copy of the given rows."""
        indptr, entries = self.find_entries(rows)
        return CsrArrays(indptr, self.indices[entries], self.values[entries])

    def to_scipy(self, columns: int) -> sparse.csr_array:
        """As a SciPy matrix with that many ``columns``."""
        return sparse.csr_array((self.values, self.indices, self.indptr), (self.row_count, columns))

    def to_dense_columns(self, rows: Indices, columns: int) -> Floats:
        """The given rows, as the columns of a dense array."""
        out = np.zeros((columns, len(rows)))
        _scatter_rows(*self, rows, out)
        return out

    def multiply_dense(self, x: Floats) -> Floats:
        """``R @ x`` for a matrix ``x``."""
        return self._multiply_columns(x, self.row_count, transposed=False)

    def multiply_transposed(self, y: Floats, columns: int) -> Floats:
        """``R.T @ y`` for a matrix ``y``."""
        return self._multiply_columns(y, columns, transposed=True)

    def _multiply_columns(self, x: Floats, height: int, transposed: bool) -> Floats:
        """The product, of that ``height``, by the kernel that suits the width of ``x``."""
        x, out = np.ascontiguousarray(x), np.zeros((height, x.shape[1]))
        if x.shape[1] == 1:
            _multiply_vector(*self, x.ravel(), out.ravel(), transposed)
        else:
            _multiply_block(*self, x, out, transposed)
        return out

    def compute_sampled_product(self, left: Floats, right: Floats) -> Floats:
        """The entries of ``left @ right.T`` on this pattern."""
        out = np.empty(len(self.indices))
        left, right = np.ascontiguousarray(left), np.ascontiguousarray(right)
        _compute_sampled_product(self.indptr, self.indices, left, right, out)
        return out


@dataclass(frozen=True, eq=False)
class LeastSquaresSystem:
    """Weighted rows ``R u ≈ t``; those marked ``exact`` are constraints and have weight zero."""

    rows: CsrArrays
    weights: Floats
    targets: Floats
    exact: Mask
    column_count: int

    @cached_property
    def diagonal(self) -> Floats:
        """``Σ |w| R²`` by column: the reference scale of rounding errors."""
        out = np.zeros(self.column_count)
        _add_squares(*self.rows, self.weights, out)
        return out

    def compute_residuals(self, mean: Floats) -> Floats:
        """``R mean - t``."""
        return self.rows.multiply_dense(mean) - self.targets

    def project_residuals(self, residuals: Floats) -> Floats:
        """``Rᵀ W residuals``."""
        return self.rows.multiply_transposed(self.weights[:, None] * residuals, self.column_count)


@compile_kernel
def _scatter_rows(
    indptr: Indices, indices: Indices, values: Floats, rows: Indices, out: Floats
) -> None:
    """Add each of ``rows`` to a column of ``out``."""
    for k in range(len(rows)):
        for e in range(indptr[rows[k]], indptr[rows[k] + 1]):
            out[indices[e], k] += values[e]


@compile_kernel
def _multiply_vector(
    indptr: Indices, indices: Indices, values: Floats, x: Floats, out: Floats, transposed: bool
) -> None:
    """Add ``R x`` or ``Rᵀ x`` to ``out``."""
    for i in range(len(indptr) - 1):
        e, stop = np.uintp(indptr[i]), np.uintp(indptr[i + 1])  # unsigned: no index wrapping
        if transposed:
            value = x[i]
            while e < stop:
                out[np.uintp(indices[e])] += values[e] * value
                e += np.uintp(1)
        else:
            total = 0.0
            while e < stop:
                total += values[e] * x[np.uintp(indices[e])]
                e += np.uintp(1)
            out[i] = total


@compile_kernel
def _multiply_block(
    indptr: Indices, indices: Indices, values: Floats, x: Floats, out: Floats, transposed: bool
) -> None:
    """`_multiply_vector` for several columns."""
    for i in range(len(indptr) - 1):
        for e in range(np.uintp(indptr[i]), np.uintp(indptr[i + 1])):
            source, target = (i, indices[e]) if transposed else (indices[e], i)
            value = values[e]
            for k in range(x.shape[1]):
                out[np.uintp(target), k] += value * x[np.uintp(source), k]


@compile_reduction_kernel
def _compute_sampled_product(
    indptr: Indices, indices: Indices, left: Floats, right: Floats, out: Floats
) -> None:
    """Write the entries of ``left @ right.T`` on the pattern to ``out``."""
    for i in range(len(indptr) - 1):
        for e in range(indptr[i], indptr[i + 1]):
            total = 0.0
            for k in range(left.shape[1]):
                total += left[i, k] * right[indices[e], k]
            out[e] = total


@compile_kernel
def _add_squares(
    indptr: Indices, indices: Indices, values: Floats, weights: Floats, out: Floats
) -> None:
    """Add ``Σ |w| R²`` by column to ``out``."""
    for i in range(len(indptr) - 1):
        weight = abs(weights[i])
        for e in range(np.uintp(indptr[i]), np.uintp(indptr[i + 1])):
            out[np.uintp(indices[e])] += weight * values[e] * values[e]
