"""A sparse matrix with a fixed pattern, whose values may depend on unknowns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from scipy import sparse

from bayesq.symbolic.graphs import Array, concatenate_arrays, is_symbolic, take_entries
from bayesq.validation import Indices

_MIN_DENSE_FRACTION = 0.2  # above this fraction of nonzeros, BLAS is faster than a sparse product


@dataclass(frozen=True, eq=False)
class Matrix:
    """Compressed sparse rows with sorted, distinct columns, for NumPy and PyTensor alike."""

    values: Array
    indices: np.ndarray
    indptr: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def from_numeric(cls, matrix: Any) -> Self:
        """From a dense or sparse matrix of numbers."""
        csr = matrix if isinstance(matrix, sparse.csr_array) else sparse.csr_array(matrix)
        if not csr.has_canonical_format:
            csr = csr.copy()
            csr.sum_duplicates()
        return cls(csr.data.astype(float, copy=False), csr.indices, csr.indptr, csr.shape)

    @classmethod
    def from_dense(cls, matrix: Array, shape: tuple[int, int]) -> Self:
        """From a dense matrix of either kind, keeping every entry."""
        height, width = shape
        columns = np.tile(np.arange(width), height)
        return cls(matrix.ravel(), columns, np.arange(height + 1) * width, shape)

    @classmethod
    def from_entries(
        cls,
        values: Array,
        rows: Indices,
        columns: Indices,
        shape: tuple[int, int],
        sources: Indices | None = None,
    ) -> Self:
        """From entries in any order; repeated ones add. ``sources`` picks each one's value."""
        if sources is None:
            sources = np.arange(len(rows))
        if not is_symbolic(values):
            return cls.from_numeric(
                sparse.csr_array((values[sources], (rows, columns)), shape=shape)
            )
        cells, first, cell = np.unique(
            rows.astype(np.int64) * shape[1] + columns, return_index=True, return_inverse=True
        )
        if len(cells) == len(cell):
            summed = take_entries(values, sources[first])
        else:
            summed = take_entries(pt.zeros(len(cells)), cell).inc(take_entries(values, sources))
        indptr = np.searchsorted(cells, np.arange(shape[0] + 1) * shape[1])
        return cls(summed, columns[first], indptr, shape)

    @classmethod
    def build_identity(cls, size: int) -> Self:
        """The identity."""
        return cls(np.ones(size), np.arange(size), np.arange(size + 1), (size, size))

    @classmethod
    def build_zeros(cls, height: int, width: int) -> Self:
        """A matrix with no entries."""
        return cls(np.zeros(0), np.zeros(0, int), np.zeros(height + 1, int), (height, width))

    @classmethod
    def stack_rows(cls, blocks: Sequence[Self]) -> Self:
        """Blocks of equal width, one below the other."""
        if len(blocks) == 1:
            return blocks[0]
        lengths = np.concatenate([[0], *(np.diff(block.indptr) for block in blocks)])
        return cls(
            concatenate_arrays([block.values for block in blocks]),
            np.concatenate([block.indices for block in blocks]),
            np.cumsum(lengths),
            (len(lengths) - 1, blocks[0].shape[1]),
        )

    @cached_property
    def csr(self) -> sparse.csr_array:
        """As a SciPy matrix; symbolic values become ones, which leaves the pattern."""
        values = np.ones(len(self.indices)) if is_symbolic(self.values) else self.values
        return sparse.csr_array((values, self.indices, self.indptr), shape=self.shape)

    @property
    def row_of_entry(self) -> Indices:
        """The row of each stored value."""
        return np.repeat(np.arange(self.shape[0]), np.diff(self.indptr))

    @cached_property
    def transposed(self) -> Self:
        """The transpose."""
        return self.from_entries(self.values, self.indices, self.row_of_entry, self.shape[::-1])

    @cached_property
    def entry_sums(self) -> sparse.csr_array:
        """The matrix that adds up, by row, a number for each stored value."""
        count = len(self.indices)
        return sparse.csr_array(
            (np.ones(count), np.arange(count), self.indptr), (self.shape[0], count)
        )

    def shift_columns(self, start: int, width: int) -> Self:
        """Moved right by ``start`` columns, in a matrix of that ``width``."""
        indices = self.indices + start if start else self.indices
        return replace(self, indices=indices, shape=(self.shape[0], width))

    def take_rows(self, rows: Indices | slice) -> Self:
        """Some of the rows."""
        selected = np.arange(self.shape[0])[rows]
        if isinstance(rows, slice) and len(selected) == self.shape[0]:
            return self
        entries, indptr = self._find_entries(selected)
        shape = (len(selected), self.shape[1])
        return type(self)(take_entries(self.values, entries), self.indices[entries], indptr, shape)

    def scale_rows(self, factors: Array) -> Self:
        """Each row times its factor."""
        return replace(self, values=self.values * take_entries(factors, self.row_of_entry))

    def __neg__(self) -> Self:
        """The negated matrix."""
        return replace(self, values=-self.values)

    def __add__(self, other: Self) -> Self:
        """The sum, on the union of the patterns."""
        return self.from_entries(
            concatenate_arrays([self.values, other.values]),
            np.concatenate([self.row_of_entry, other.row_of_entry]),
            np.concatenate([self.indices, other.indices]),
            self.shape,
        )

    def __matmul__(self, other: Self) -> Self:
        """The sparse product."""
        shape = (self.shape[0], other.shape[1])
        if other._is_leading_identity:
            return replace(self, shape=shape)
        if self._is_leading_identity:
            return other.take_rows(slice(shape[0]))
        if not is_symbolic(self.values, other.values):
            return self.from_numeric(self._operand @ other._operand)
        right, indptr = other._find_entries(self.indices)
        left = np.repeat(np.arange(len(self.indices)), np.diff(indptr))
        products = take_entries(self.values, left) * take_entries(other.values, right)
        return self.from_entries(products, self.row_of_entry[left], other.indices[right], shape)

    def dot(self, array: Array) -> Array:
        """The product with a vector or a dense matrix. It may be a view of that array."""
        if self._is_leading_identity:
            return array[: self.shape[0]]
        if not is_symbolic(self.values, array):
            return self._operand @ array
        array, (height, width) = pt.as_tensor(array), self.shape
        # A few long rows stay reductions, which `LowRankHessian` can detect.
        if not is_symbolic(self.values) and self._is_dense and height > max(width // 4, 8):
            return pt.dot(self._operand, array)
        products = take_entries(array, self.indices) * (
            self.values if array.ndim == 1 else self.values[:, None]
        )
        if np.array_equal(self.indptr, np.arange(self.shape[0] + 1)):
            return products
        return take_entries(pt.zeros((height, *array.shape[1:])), self.row_of_entry).inc(products)

    @property
    def _is_dense(self) -> bool:
        """Whether products are faster with a dense array."""
        return len(self.indices) > _MIN_DENSE_FRACTION * self.shape[0] * self.shape[1]

    @cached_property
    def _operand(self) -> Any:
        """The dense or sparse array that products use."""
        return self.csr.toarray() if self._is_dense else self.csr

    @cached_property
    def _is_leading_identity(self) -> bool:
        """Whether it is the first rows of an identity matrix."""
        height = self.shape[0]
        if len(self.indices) != height or is_symbolic(self.values):
            return False
        steps = np.arange(height)
        return bool(((self.indices == steps) & (self.indptr[:-1] == steps)).all()) and bool(
            (self.values == 1).all()
        )

    def _find_entries(self, rows: Indices) -> tuple[Indices, Indices]:
        """Where the values of these rows are stored, and where each row starts among them."""
        lengths = self.indptr[rows + 1] - self.indptr[rows]
        indptr = np.concatenate([[0], np.cumsum(lengths)])
        return np.repeat(self.indptr[rows] - indptr[:-1], lengths) + np.arange(indptr[-1]), indptr
