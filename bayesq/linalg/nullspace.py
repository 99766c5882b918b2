"""The null space of sparse rows, in echelon form."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, sparse

from bayesq.linalg.constraints import multiply_sparse, pad_to_pattern
from bayesq.linalg.elimination import compute_echelon_form
from bayesq.linalg.rows import CsrArrays
from bayesq.validation import Floats, Indices

MAX_DENSE_DIMENSION = 32
"""Up to this many directions are handled as dense columns."""
ANNIHILATION_TOLERANCE = 1e-10
"""A row annihilates a vector if its terms cancel to this fraction, as in `RANK_TOLERANCE`."""


@dataclass(frozen=True, eq=False, repr=False)
class NullSpace:
    """A subspace with a sparse (n, p) ``basis`` whose rows at ``anchors`` are the identity."""

    basis: sparse.csr_array
    anchors: Indices

    @property
    def size(self) -> int:
        """The number of directions."""
        return len(self.anchors)

    @classmethod
    def build_full(cls, n: int) -> NullSpace:
        """All of ``Rⁿ``."""
        return cls(sparse.eye_array(n, format="csr"), np.arange(n))

    @classmethod
    def build_trivial(cls, n: int) -> NullSpace:
        """The zero subspace of ``Rⁿ``."""
        return cls(sparse.csr_array((n, 0)), np.arange(0))

    @classmethod
    def from_basis(cls, basis: Any) -> NullSpace:
        """The span of the columns of a dense or sparse matrix; they need not be independent."""
        n, p = basis.shape
        if p <= MAX_DENSE_DIMENSION or not sparse.issparse(basis):
            return _build_from_dense(
                basis.toarray() if sparse.issparse(basis) else np.asarray(basis, float)
            )
        # The echelon form of the directions is minus the transposed null space of them as rows.
        echelon = compute_echelon_form(
            CsrArrays.from_matrix(sparse.csr_array(basis.T)), np.ones(n), keep_multipliers=False
        )
        normals, free = echelon.compute_null_basis(p)
        anchors = np.sort(echelon.pivots[echelon.pivots >= 0])
        identity = sparse.eye_array(n, format="csr")
        spanning = identity[anchors] - normals[anchors] @ identity[free]
        return cls(sparse.csr_array(spanning.T), anchors)

    def __repr__(self) -> str:
        """The type and the dimensions."""
        return f"NullSpace({self.size} of {self.basis.shape[0]} directions)"


def compute_null_space(rows: Any, within: NullSpace | None = None) -> NullSpace:
    """The directions, among those ``within`` a space, that all ``rows`` annihilate.

    Examples
    --------
    >>> from scipy import sparse
    >>> from bayesq.linalg import compute_null_space
    >>> compute_null_space(sparse.csr_array([[1.0, -2.0, 1.0]])).basis.toarray()
    array([[1. , 0. ],
           [0.5, 0.5],
           [0. , 1. ]])
    """
    rows = sparse.csr_array(rows, dtype=float)
    n = rows.shape[1]
    within = NullSpace.build_full(n) if within is None else within
    if within.basis.shape[0] != n:
        raise ValueError(f"The rows have {n} columns, but the space has {within.basis.shape[0]}.")
    if within.size == 0 or rows.nnz == 0:
        return within
    if within.size <= MAX_DENSE_DIMENSION:
        return _intersect_dense(rows, within)
    magnitudes = abs(rows) @ abs(within.basis)
    projected = pad_to_pattern(rows @ within.basis, magnitudes)
    magnitudes = _gather_entries(magnitudes, projected)
    short_first = np.argsort(projected.lengths, kind="stable")
    magnitudes = magnitudes[projected.find_entries(short_first)[1]]
    echelon = compute_echelon_form(
        projected.take_rows(short_first),
        np.ones(within.size),
        magnitudes=magnitudes,
        keep_multipliers=False,
    )
    combinations, free = echelon.compute_null_basis(projected.row_count)
    basis = multiply_sparse(within.basis, combinations)
    if len(free) <= MAX_DENSE_DIMENSION:
        return NullSpace.from_basis(basis)
    return NullSpace(basis, within.anchors[free])


def _gather_entries(matrix: sparse.csr_array, pattern: CsrArrays) -> Floats:
    """The entries of a matrix on a pattern."""
    return (
        matrix[pattern.get_row_indices(), pattern.indices] if len(pattern.indices) else np.empty(0)
    )


def _intersect_dense(rows: sparse.csr_array, within: NullSpace) -> NullSpace:
    """Remove one direction at a time, by the row with the largest relative component along it."""
    basis = within.basis.toarray()
    # Where a direction crosses zero, its entries carry the rounding of its largest ones.
    rounded = np.abs(basis) + (basis != 0) * (2e-15 / ANNIHILATION_TOLERANCE) * np.abs(basis).max(
        axis=0
    )
    projected, magnitudes = (rows @ basis).T.copy(), (abs(rows) @ rounded).T.copy()
    kept = np.eye(within.size)
    while len(kept):
        is_significant = np.abs(projected) > ANNIHILATION_TOLERANCE * magnitudes
        if not is_significant.any():
            break
        scores = np.where(is_significant, np.abs(projected), 0.0) / np.maximum(
            magnitudes.max(axis=0), 1e-300
        )
        direction, row = np.unravel_index(scores.argmax(), scores.shape)
        others = np.arange(len(kept)) != direction
        multipliers = _drop_rounding_errors(projected[others, row], 0.01 * magnitudes[others, row])[
            :, None
        ]
        multipliers /= projected[direction, row]
        projected = projected[others] - multipliers * projected[direction]
        magnitudes = magnitudes[others] + np.abs(multipliers) * magnitudes[direction]
        kept = kept[others] - multipliers * kept[direction]
    if len(kept) == within.size:
        return within
    return _build_from_dense(_drop_rounding_errors(basis @ kept.T, np.abs(basis) @ np.abs(kept.T)))


def _drop_rounding_errors(values: Floats, magnitudes: Floats) -> Floats:
    """Zero where a value is within about 500 ulp of the ``magnitudes`` of its terms."""
    return np.where(np.abs(values) > 1e-13 * magnitudes, values, 0.0)


def _build_from_dense(columns: Floats) -> NullSpace:
    """Select well-separated anchors by pivoted QR of an orthonormal basis."""
    n, largest = len(columns), np.abs(columns).max(axis=0, initial=0.0)
    columns = columns[:, largest > 0] / largest[largest > 0]
    if not columns.size:
        return NullSpace.build_trivial(n)
    orthonormal, upper, order = linalg.qr(columns, mode="economic", pivoting=True)
    rank = np.count_nonzero(np.abs(upper.diagonal()) > 1e-13 * abs(upper[0, 0]))
    anchors = np.sort(linalg.qr(orthonormal[:, :rank].T, mode="r", pivoting=True)[1][:rank])
    columns = columns[:, order[:rank]]
    mixing = np.linalg.inv(columns[anchors])
    mixing = _drop_rounding_errors(
        mixing, np.abs(mixing) @ np.abs(columns[anchors]) @ np.abs(mixing)
    )
    basis = _drop_rounding_errors(columns @ mixing, np.abs(columns) @ np.abs(mixing))
    basis[anchors] = np.eye(rank)
    return NullSpace(sparse.csr_array(basis), anchors.astype(np.intp))
