"""Band orderings of a pattern: dense rows, border columns and the order of the rest.

Cuthill and McKee (1969), "Reducing the bandwidth of sparse symmetric matrices".
"""

from typing import NamedTuple

import numpy as np

from bayesq.linalg.rows import compile_kernel
from bayesq.validation import Indices, Mask

MAX_DENSE_ROWS = 500
"""Each update costs a pass over all later ones, so their total cost is quadratic."""
MAX_BORDER_COLUMNS = 256
"""With more candidates than this, only columns above the dense threshold of AMD form the border."""
MAX_SHORT_ROW_LENGTH = 16
"""Rows with no more entries than this are never split off."""
_MAX_INITIAL_CAPACITY = 2**26  # neighbors; 512 MB of address space


class ColumnGraph(NamedTuple):
    """The neighbors of column ``j``, itself included, are ``indices[indptr[j]:indptr[j + 1]]``."""

    indptr: Indices
    indices: Indices


class SparsityPattern(NamedTuple):
    """The positions of the entries of a matrix. Only the rows in ``sparse_rows`` count."""

    indptr: Indices
    indices: Indices
    sparse_rows: Indices
    column_count: int

    def build_column_graph(self) -> ColumnGraph:
        """The pattern of ``Rᵀ R``, with each column's neighbors in the order of their rows."""
        lengths = self.indptr[self.sparse_rows + 1] - self.indptr[self.sparse_rows]
        # Untouched pages cost no memory, so start from the upper bound and seldom reallocate.
        capacity = min(int(lengths @ lengths), _MAX_INITIAL_CAPACITY) + self.column_count
        workspace = np.empty(lengths.sum(), np.intp), np.empty(capacity, np.intp)
        return ColumnGraph(*_build_column_graph(*self, *workspace))


class BandOrdering(NamedTuple):
    """An order of the columns in which rows are narrow, apart from the last ``border``."""

    order: Indices
    position: Indices
    width: int
    border: int
    sequence: Indices
    """The sparse rows, sorted by their first position."""
    starts: Indices
    """Where in ``sequence`` the rows that begin at each position start; empty rows come last."""

    @property
    def operation_count(self) -> float:
        """The cost of a Givens QR, up to a constant factor."""
        return len(self.sequence) * float(self.width + self.border + 1) ** 2


def find_dense_rows(lengths: Indices) -> Mask:
    """The rows that cost less in a low-rank block than they would add to the band."""
    long = np.sort(lengths[lengths > MAX_SHORT_ROW_LENGTH])[::-1]
    remaining = np.append(long, MAX_SHORT_ROW_LENGTH)[: MAX_DENSE_ROWS + 1]
    return lengths > remaining[np.argmin(remaining + np.arange(len(remaining)))]


def build_natural_band(pattern: SparsityPattern) -> BandOrdering:
    """The band of the columns in their given order."""
    return _build_band(pattern, np.arange(pattern.column_count), 0)


def find_narrowest_band(pattern: SparsityPattern, graph: ColumnGraph) -> BandOrdering:
    """The narrowest of the natural and the Cuthill-McKee order, with or without border."""
    is_dense_column = _find_dense_columns(np.diff(graph.indptr))
    border = np.flatnonzero(is_dense_column)
    bands = [build_natural_band(pattern)]
    if len(border):
        order = np.append(np.flatnonzero(~is_dense_column), border)
        bands.append(_build_band(pattern, order, len(border)))
    order = np.empty(pattern.column_count - len(border), np.intp)
    _order_breadth_first(*graph, is_dense_column, order)
    # Not reversed: a node's value then comes before its derivatives, which is the stable order.
    bands.append(_build_band(pattern, np.append(order, border), len(border)))
    return min(bands, key=lambda band: band.width + band.border)


def _find_dense_columns(degrees: Indices) -> Mask:
    """Columns with far more neighbors than the median."""
    typical = np.partition(degrees, len(degrees) // 2)[len(degrees) // 2]
    is_dense_column = degrees > 3 * typical + 8
    if np.count_nonzero(is_dense_column) > MAX_BORDER_COLUMNS:
        is_dense_column &= degrees > 10 * np.sqrt(len(degrees))
    return is_dense_column


def invert_permutation(order: Indices) -> Indices:
    """The position of each index in ``order``."""
    position = np.empty_like(order)
    position[order] = np.arange(len(order))
    return position


def _build_band(pattern: SparsityPattern, order: Indices, border: int) -> BandOrdering:
    """The band of the columns in this ``order``."""
    position = invert_permutation(order)
    sequence, starts, spans = sort_rows(pattern, position, border)
    return BandOrdering(order, position, int(spans.max(initial=0)), border, sequence, starts)


def sort_rows(
    pattern: SparsityPattern, position: Indices, border: int
) -> tuple[Indices, Indices, Indices]:
    """The ``sequence`` and ``starts`` of a `BandOrdering`, and the span of each sparse row."""
    sequence, spans = np.empty_like(pattern.sparse_rows), np.empty_like(pattern.sparse_rows)
    starts = np.zeros(pattern.column_count + 3, np.intp)
    _sort_rows(*pattern[:3], position, pattern.column_count - border, sequence, starts, spans)
    return sequence, starts[:-1], spans


@compile_kernel
def _sort_rows(
    indptr: Indices,
    indices: Indices,
    sparse_rows: Indices,
    position: Indices,
    inner: int,
    sequence: Indices,
    starts: Indices,
    spans: Indices,
) -> None:
    """Counting sort of the rows by their first position."""
    firsts = np.empty(len(sparse_rows), np.intp)
    for k in range(len(sparse_rows)):
        first, last = len(position), 0
        for e in range(indptr[sparse_rows[k]], indptr[sparse_rows[k] + 1]):
            j = position[indices[e]]
            first = min(first, j)
            if j < inner:
                last = max(last, j)
        firsts[k], spans[k] = first, max(last - first, 0)
        starts[first + 2] += 1
    for j in range(1, len(starts)):
        starts[j] += starts[j - 1]
    for k in range(len(sparse_rows)):
        sequence[starts[firsts[k] + 1]] = sparse_rows[k]
        starts[firsts[k] + 1] += 1


@compile_kernel
def _build_column_graph(
    indptr: Indices, indices: Indices, sparse_rows: Indices, n: int, incident_rows: Indices,
    neighbors: Indices,
) -> tuple[Indices, Indices]:  # fmt: skip
    """The CSR arrays of the pattern of ``Rᵀ R``; the last two arguments are workspace."""
    starts = np.zeros(n + 2, np.intp)
    for i in sparse_rows:
        for e in range(indptr[i], indptr[i + 1]):
            starts[indices[e] + 2] += 1
    for j in range(1, n + 2):
        starts[j] += starts[j - 1]
    for i in sparse_rows:
        for e in range(indptr[i], indptr[i + 1]):
            incident_rows[starts[indices[e] + 1]] = i
            starts[indices[e] + 1] += 1
    ends, seen, used = np.zeros(n + 1, np.intp), np.zeros(n, np.intp), 0
    for j in range(n):
        if used + n > len(neighbors):
            filled, neighbors = neighbors, np.empty(2 * len(neighbors), np.intp)
            for k in range(used):
                neighbors[k] = filled[k]
        for slot in range(starts[j], starts[j + 1]):
            i = incident_rows[slot]
            for e in range(indptr[i], indptr[i + 1]):
                if seen[indices[e]] != j + 1:
                    seen[indices[e]], neighbors[used] = j + 1, indices[e]
                    used += 1
        ends[j + 1] = used
    return ends, neighbors[:used]


@compile_kernel
def _order_breadth_first(
    indptr: Indices, indices: Indices, is_dense_column: Mask, order: Indices
) -> None:
    """Search each component twice, the second time from the last level of the first."""
    seen, done = np.zeros(len(is_dense_column), np.intp), 0
    for root in range(len(is_dense_column)):
        if is_dense_column[root] or seen[root]:
            continue
        order[done], level, tail = root, done, done + 1
        for search in range(1, 3):
            for k in range(tail - level):
                order[done + k] = order[level + k]
                seen[order[done + k]] = search
            head, tail = done, done + tail - level
            level, level_end = head, tail
            while head < tail:
                if head == level_end:
                    level, level_end = head, tail
                for e in range(indptr[order[head]], indptr[order[head] + 1]):
                    j = indices[e]
                    if seen[j] != search and not is_dense_column[j]:
                        seen[j], order[tail] = search, j
                        tail += 1
                head += 1
        done = tail
