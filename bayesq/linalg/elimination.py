"""Gaussian elimination on sparse rows: their rank, null space and particular solutions.

Each row is reduced by the earlier ones and solved for its largest entry. Cancellation is measured
for each entry against the terms of its sum, so the rank is independent of row and column scales.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesq.errors import SizeLimitError
from bayesq.linalg.rows import CsrArrays, compile_kernel
from bayesq.validation import Floats, Indices, Mask

DROP_TOLERANCE = 1e-14
"""An entry below this fraction of its terms (about 50 ulp) is rounding error, and is dropped."""
RANK_TOLERANCE = 1e-10
"""A row whose entries all cancel to this fraction is dependent; 10⁴ above the drop tolerance."""
CONSISTENCY_TOLERANCE = 1e-8
"""The target of a dependent row must cancel to this fraction, the root of machine epsilon."""
PIVOT_THRESHOLD = 0.9
"""Threshold pivoting: a pivot is at least this fraction of the largest entry of its row."""
MAX_FILL = 50_000_000
"""The maximum fill-in of the elimination, in entries (800 MB with their indices)."""


class EchelonForm(NamedTuple):
    """``rows = (diag(leads) + multipliers) @ (unit rows at pivots + upper)``."""

    pivots: Indices
    """The pivot column of each row; -1 where it depends on earlier rows."""
    pivot_values: Floats
    multipliers: CsrArrays
    upper: CsrArrays
    columns: int

    def reduce_targets(self, targets: Floats) -> tuple[Floats, Mask]:
        """The targets of the reduced rows, and which of their columns are inconsistent."""
        reduced, magnitudes = targets.copy(), np.abs(targets)
        _reduce_targets(*self.multipliers, self.pivot_values, reduced, magnitudes)
        implied = self.pivots < 0
        return reduced, (
            np.abs(reduced[implied]) > CONSISTENCY_TOLERANCE * magnitudes[implied]
        ).any(axis=0)

    def remove_rounding_errors(self, targets: Floats, magnitudes: Floats) -> Floats:
        """The targets, without inconsistencies within the rounding error of these magnitudes."""
        reduced, magnitudes = targets.copy(), magnitudes.copy()
        _reduce_targets(*self.multipliers, self.pivot_values, reduced, magnitudes)
        is_rounding = (self.pivots < 0)[:, None] & (
            np.abs(reduced) <= 10 * DROP_TOLERANCE * magnitudes
        )
        return targets - np.where(is_rounding, reduced, 0.0)

    def compute_particular_solution(self, reduced: Floats, count: int) -> Floats:
        """The solution of the first ``count`` rows that is zero on their free columns."""
        solution = np.zeros((self.columns, reduced.shape[1]))
        _substitute_backward(*self.upper, self.pivots[:count], reduced, solution)
        return solution

    def solve_multipliers(self, rhs: Floats) -> Floats:
        """The ``λ`` for which ``rowsᵀ λ = rhs``, with zeros on the redundant rows."""
        out = np.zeros((len(self.pivots), rhs.shape[1]))
        _solve_multipliers(
            self.multipliers, self.upper, self.pivots, self.pivot_values, rhs.copy(), out
        )
        return out

    def compute_right_inverse(self) -> sparse.csr_array:
        """A sparse ``G`` with ``rows @ G = I`` on the independent rows."""
        # Give each row one more column that holds its target, and solve for the others.
        m, n = len(self.pivots), self.columns
        lower = sparse.diags_array(1 / self.pivot_values) @ self.multipliers.to_scipy(m)
        reverse = np.arange(m)[::-1]
        solve_lower = CsrArrays.from_matrix(
            sparse.hstack([lower, sparse.diags_array(-1 / self.pivot_values)])
        )
        forward = self._replace(pivots=reverse, upper=solve_lower.take_rows(reverse), columns=2 * m)
        at_pivots = sparse.diags_array(np.isin(np.arange(n), self.pivots).astype(float))
        reduced = forward.compute_null_basis(m)[0][:m]
        solve_upper = CsrArrays.from_matrix(
            sparse.hstack([self.upper.to_scipy(n) @ at_pivots, -reduced])
        )
        return self._replace(upper=solve_upper, columns=n + m).compute_null_basis(m)[0][:n, -m:]

    def compute_null_basis(
        self, count: int, limit: int = MAX_FILL
    ) -> tuple[sparse.csr_array, Indices]:
        """The null space of the first ``count`` rows, and the free columns where it is ``I``."""
        pivots = self.pivots[:count]
        unsolved = np.ones(self.columns + 1, bool)
        unsolved[pivots] = False
        free = np.flatnonzero(unsolved[:-1])
        sequence = np.append(free, pivots[pivots >= 0][::-1])
        slots = np.empty(self.columns, np.intp)
        slots[sequence] = np.arange(self.columns)
        solved = np.flatnonzero(pivots >= 0)[::-1].copy()
        size = 2 * self.columns + len(self.upper.values)
        for capacity in _list_capacities(size, limit):
            out = _allocate_rows(self.columns, capacity)
            if _expand_null_basis(*self.upper, solved, slots, len(free), *out):
                basis = _trim_rows(out).take_rows(slots).to_scipy(len(free))
                basis.sort_indices()
                return basis, free
        raise _build_fill_error()


def _build_fill_error() -> SizeLimitError:
    """The error for an elimination that exceeds `MAX_FILL`."""
    return SizeLimitError(
        "Too many exact answers or null space directions depend on one another: eliminating them "
        f"needs more than {MAX_FILL:,} entries. Use a coarser grid, give the answers some noise, "
        "or add a proper concept such as matern."
    )


def compute_echelon_form(
    rows: CsrArrays,
    scales: Floats,
    singleton_threshold: float = PIVOT_THRESHOLD,
    magnitudes: Floats | None = None,
    limit: int = MAX_FILL,
    keep_multipliers: bool = True,
) -> EchelonForm:
    """Reduce rows to echelon form.

    Among the entries within `PIVOT_THRESHOLD` of the largest ``|entry| / scale``, the pivot is the
    one in the fewest later rows; an entry in no other row need only reach ``singleton_threshold``.
    ``magnitudes`` are the sizes of the terms that the entries are sums of. The multipliers, which a
    null space does not need, are stored only if ``keep_multipliers``.
    """
    magnitudes = np.abs(rows.values) if magnitudes is None else magnitudes
    for capacity in _list_capacities(2 * len(rows.values) + 16, limit):
        pivots, pivot_values = np.full(rows.row_count, -1), np.ones(rows.row_count)
        lower, upper = (
            _allocate_rows(rows.row_count, capacity * keep_multipliers),
            _allocate_rows(rows.row_count, capacity),
        )
        remaining_counts = np.bincount(rows.indices, minlength=len(scales))
        thresholds = np.where(remaining_counts == 1, singleton_threshold, PIVOT_THRESHOLD)
        if _eliminate_rows(
            *rows,
            magnitudes,
            scales,
            thresholds,
            remaining_counts,
            pivots,
            pivot_values,
            lower,
            upper,
        ):
            return EchelonForm(
                pivots, pivot_values, _trim_rows(lower), _trim_rows(upper), len(scales)
            )
    raise _build_fill_error()


def _list_capacities(size: int, limit: int) -> list[int]:
    """Increasing storage capacities; untouched pages cost no memory."""
    return [size + min(limit, 16 * size), size + limit]


def _allocate_rows(count: int, capacity: int) -> CsrArrays:
    """Uninitialized storage for ``count`` rows with ``capacity`` entries."""
    return CsrArrays(np.zeros(count + 1, np.intp), np.empty(capacity, np.intp), np.empty(capacity))


def _trim_rows(rows: CsrArrays) -> CsrArrays:
    """A copy without the unused capacity."""
    used = rows.indptr[-1]
    return CsrArrays(rows.indptr, rows.indices[:used].copy(), rows.values[:used].copy())


@compile_kernel
def _push_heap(heap: Indices, size: int, item: int) -> None:
    """Insert ``item`` into a binary min-heap of ``size`` items."""
    while size and heap[(size - 1) // 2] > item:
        heap[size] = heap[(size - 1) // 2]
        size = (size - 1) // 2
    heap[size] = item


@compile_kernel
def _pop_heap(heap: Indices, size: int) -> int:
    """Remove the minimum from a heap that then holds ``size`` items."""
    minimum, item, at = heap[0], heap[size], 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= item:
            break
        heap[at], at = heap[child], child
    heap[at] = item
    return minimum


@compile_kernel
def _eliminate_rows(
    indptr: Indices,
    indices: Indices,
    values: Floats,
    magnitudes: Floats,
    scales: Floats,
    thresholds: Floats,
    remaining_counts: Indices,
    pivots: Indices,
    pivot_values: Floats,
    lower: CsrArrays,
    upper: CsrArrays,
) -> bool:
    """Returns False if ``lower`` or ``upper`` exceeds its capacity."""
    n, capacity = len(scales), len(upper.values)
    x, size = np.zeros(n), np.zeros(n)
    pivot_rows, seen = np.zeros(n, np.intp), np.zeros(n, np.intp)  # rows, counted from one
    heap, unsolved = np.empty(n, np.intp), np.empty(n, np.intp)
    below, above = 0, 0
    for i in range(len(pivots)):
        heap_size, count, source, factor = 0, 0, i, 1.0
        while source >= 0:
            own = source == i
            for e in range(
                indptr[i] if own else upper.indptr[source],
                indptr[i + 1] if own else upper.indptr[source + 1],
            ):
                j = indices[e] if own else upper.indices[e]
                term = values[e] if own else factor * upper.values[e]
                remaining_counts[j] -= own
                if seen[j] != i + 1:
                    seen[j], x[j], size[j] = i + 1, 0.0, 0.0
                    if pivot_rows[j]:
                        _push_heap(heap, heap_size, pivot_rows[j] - 1)
                        heap_size += 1
                    else:
                        unsolved[count] = j
                        count += 1
                x[j] += term
                size[j] = max(size[j], magnitudes[e] if own else abs(term))
            source = -1
            while heap_size and source < 0:
                heap_size -= 1
                earlier = _pop_heap(heap, heap_size)
                j = pivots[earlier]
                if abs(x[j]) > DROP_TOLERANCE * size[j]:
                    if below == capacity:
                        return False
                    source, factor = earlier, -x[j]
                    if len(lower.values):
                        lower.indices[below], lower.values[below] = earlier, x[j]
                        below += 1
        pivot = _select_pivot(unsolved[:count], x, size, scales, thresholds, remaining_counts)
        if pivot >= 0:
            if above + count > capacity:
                return False
            pivots[i], pivot_values[i], pivot_rows[pivot] = pivot, x[pivot], i + 1
            for j in unsolved[:count]:
                if j != pivot and abs(x[j]) > DROP_TOLERANCE * size[j]:
                    upper.indices[above], upper.values[above] = j, x[j] / x[pivot]
                    above += 1
        lower.indptr[i + 1], upper.indptr[i + 1] = below, above
    return True


@compile_kernel
def _select_pivot(
    columns: Indices,
    x: Floats,
    size: Floats,
    scales: Floats,
    thresholds: Floats,
    remaining_counts: Indices,
) -> int:
    """The pivot of a reduced row, or -1 if the row is only rounding error."""
    best = 0.0
    for j in columns:
        if abs(x[j]) > RANK_TOLERANCE * size[j]:
            best = max(best, abs(x[j]) / scales[j])
    pivot = -1
    for j in columns:
        is_eligible = (
            abs(x[j]) > RANK_TOLERANCE * size[j] and abs(x[j]) / scales[j] >= thresholds[j] * best
        )
        if is_eligible and (
            pivot < 0
            or remaining_counts[j] + thresholds[j] < remaining_counts[pivot] + thresholds[pivot]
        ):
            pivot = j
    return pivot


@compile_kernel
def _reduce_targets(
    indptr: Indices,
    indices: Indices,
    values: Floats,
    pivot_values: Floats,
    t: Floats,
    magnitudes: Floats,
) -> None:
    """Forward substitution on ``t``, which tracks the largest term in ``magnitudes``."""
    for i in range(len(pivot_values)):
        for k in range(t.shape[1]):
            for e in range(indptr[i], indptr[i + 1]):
                t[i, k] -= values[e] * t[indices[e], k]
                magnitudes[i, k] = max(magnitudes[i, k], abs(values[e]) * magnitudes[indices[e], k])
            t[i, k] /= pivot_values[i]
            magnitudes[i, k] /= abs(pivot_values[i])


@compile_kernel
def _substitute_backward(
    indptr: Indices, indices: Indices, values: Floats, pivots: Indices, t: Floats, out: Floats
) -> None:
    """Solve the unit upper rows for their pivot columns."""
    for i in range(len(pivots) - 1, -1, -1):
        for k in range(t.shape[1] if pivots[i] >= 0 else 0):
            total = t[i, k]
            for e in range(indptr[i], indptr[i + 1]):
                total -= values[e] * out[indices[e], k]
            out[pivots[i], k] = total


@compile_kernel
def _solve_multipliers(
    lower: CsrArrays,
    upper: CsrArrays,
    pivots: Indices,
    pivot_values: Floats,
    rhs: Floats,
    out: Floats,
) -> None:
    """Solve with the transposes of both factors; ``rhs`` is overwritten."""
    for k in range(rhs.shape[1]):
        for i in range(len(pivots)):
            if pivots[i] >= 0:
                out[i, k] = rhs[pivots[i], k]
                for e in range(upper.indptr[i], upper.indptr[i + 1]):
                    rhs[upper.indices[e], k] -= upper.values[e] * out[i, k]
        for i in range(len(pivots) - 1, -1, -1):
            out[i, k] /= pivot_values[i]
            for e in range(lower.indptr[i], lower.indptr[i + 1]):
                out[lower.indices[e], k] -= lower.values[e] * out[i, k]


@compile_kernel
def _expand_null_basis(
    indptr: Indices,
    indices: Indices,
    values: Floats,
    solved: Indices,
    slots: Indices,
    free: int,
    starts: Indices,
    columns: Indices,
    entries: Floats,
) -> bool:
    """Write each column in terms of the free ones, in the order of ``slots``."""
    x, size = np.zeros(free), np.zeros(free)
    seen, touched = np.zeros(free, np.intp), np.empty(free, np.intp)
    for j in range(free):
        starts[j + 1], columns[j], entries[j] = j + 1, j, 1.0
    used = free
    for step in range(len(solved)):
        count = 0
        for e in range(indptr[solved[step]], indptr[solved[step] + 1]):
            for f in range(starts[slots[indices[e]]], starts[slots[indices[e]] + 1]):
                j, term = columns[f], values[e] * entries[f]
                if seen[j] != step + 1:
                    seen[j], x[j], size[j], touched[count] = step + 1, 0.0, 0.0, j
                    count += 1
                x[j] -= term
                size[j] = max(size[j], abs(term))
        if used + count > len(entries):
            return False
        for j in touched[:count]:
            if abs(x[j]) > DROP_TOLERANCE * size[j]:
                columns[used], entries[used] = j, x[j]
                used += 1
        starts[free + step + 1] = used
    return True
