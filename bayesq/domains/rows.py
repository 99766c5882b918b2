"""Building sparse rows directly, at a cost proportional to their entries."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

from bayesq.errors import SizeLimitError
from bayesq.validation import Floats, Indices

MAX_ENTRIES = 100_000_000
"""The maximum count of nonzero entries in one question's matrix: 1.6 GB."""

_BATCH_ENTRY_COUNT = 500_000  # work arrays of 4 MB each


def make_read_only[A: NDArray](array: A) -> A:
    """The same array, protected from being changed in place."""
    array.flags.writeable = False
    return array


def check_entry_count(count: float) -> None:
    """Raise `SizeLimitError` for rows above `MAX_ENTRIES`, before they are built."""
    if count > MAX_ENTRIES:
        raise SizeLimitError(
            f"This question needs {count:,.0f} weights on nodes, above the limit of "
            f"{MAX_ENTRIES:,}. Use fewer positions, narrower ranges or a coarser grid."
        )


def build_in_batches(counts: Indices, build_batch: Callable[[slice], csr_array]) -> csr_array:
    """Rows of about ``counts`` entries, built a slice at a time to keep work arrays small."""
    total = counts.sum(dtype=float)
    check_entry_count(total)
    if total <= _BATCH_ENTRY_COUNT:
        return build_batch(slice(None))
    starts = np.unique(np.cumsum(counts).searchsorted(np.arange(0, total, _BATCH_ENTRY_COUNT)))
    return vstack([build_batch(slice(*ends)) for ends in pairwise([*starts, None])], format="csr")


def expand_counts(counts: Indices) -> tuple[Indices, Indices]:
    """For rows of ``counts`` entries: each entry's row, and its offset within that row."""
    row = np.repeat(np.arange(len(counts)), counts)
    return row, np.arange(len(row)) - (np.cumsum(counts) - counts)[row]


def build_from_counts(
    counts: Indices, columns: Indices, values: Floats, column_count: int
) -> csr_array:
    """Rows that take ``counts`` entries each, in turn; repeated columns are added."""
    starts = np.zeros(len(counts) + 1, dtype=np.intp)
    np.cumsum(counts, out=starts[1:])
    matrix = csr_array((values, columns, starts), shape=(len(counts), column_count))
    matrix.sum_duplicates()
    return matrix


def build_from_table(columns: Indices, values: Floats, column_count: int) -> csr_array:
    """One row for each row of two equally shaped tables, without the zeros."""
    used = values != 0
    if used.all():
        counts = np.full(len(columns), columns.shape[1])
        return build_from_counts(counts, columns.flatten(), values.flatten(), column_count)
    return build_from_counts(used.sum(axis=1), columns[used], values[used], column_count)


def build_selection_matrix(columns: Indices, column_count: int) -> csr_array:
    """Rows that each read one node."""
    count = len(columns)
    entries = (np.ones(count), np.array(columns), np.arange(count + 1))
    return csr_array(entries, shape=(count, column_count))


def build_indicator_matrix(groups: Indices) -> csr_array:
    """One column for each group, 1 in the rows of that group."""
    return build_selection_matrix(groups, int(groups.max()) + 1)


def compute_row_kronecker(factors: Sequence[csr_array]) -> csr_array:
    """Row ``i`` is the Kronecker product of the factors' rows ``i``."""
    return reduce(_compute_pair_kronecker, factors)


def _compute_pair_kronecker(left: csr_array, right: csr_array) -> csr_array:
    right_counts = np.diff(right.indptr).astype(np.intp)
    counts = np.diff(left.indptr) * right_counts

    def build_batch(rows: slice) -> csr_array:
        row, offset = expand_counts(counts[rows])
        a, b = np.divmod(offset, right_counts[rows][row])
        a += left.indptr[rows][row]
        b += right.indptr[rows][row]
        columns = left.indices[a].astype(np.intp) * right.shape[1] + right.indices[b]
        values = left.data[a] * right.data[b]
        return build_from_counts(counts[rows], columns, values, left.shape[1] * right.shape[1])

    return build_in_batches(counts, build_batch)


def normalize_rows(matrix: csr_array) -> csr_array:
    """The rows scaled to sum to one."""
    values = matrix.data / np.repeat(matrix.sum(axis=1), np.diff(matrix.indptr))
    return csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def compute_outer_product(factors: Sequence[Floats]) -> Floats:
    """All products of one entry from each factor, in C order."""
    return reduce(np.multiply.outer, factors).ravel()


def compute_cartesian_product(factors: Sequence[NDArray]) -> NDArray:
    """All choices of one entry from each factor, as rows, in C order."""
    if len(factors) == 1:
        return factors[0][:, None]
    return np.stack(np.meshgrid(*factors, indexing="ij"), axis=-1).reshape(-1, len(factors))
