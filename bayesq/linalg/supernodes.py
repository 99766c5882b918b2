"""The structure of a sparse Cholesky factor: a fill-reducing order and its tree of dense fronts.

The order is Liu's (1985), "Modification of the minimum-degree algorithm by multiple elimination".
Columns are merged as in Ashcraft and Grimes (1989), "The influence of relaxed supernode partitions
on the multifrontal method".
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spilu

from bayesq.errors import MEMORY_LIMIT, check_memory_limit
from bayesq.linalg.ordering import ColumnGraph, SparsityPattern, invert_permutation, sort_rows
from bayesq.linalg.rows import compile_kernel
from bayesq.validation import Indices


class Fronts(NamedTuple):
    """The supernodes of ``L``: runs of columns that share their rows, and form a tree.

    The front of supernode ``s`` is a dense symmetric matrix over the variables
    ``variables[starts[s]:starts[s + 1]]``. It eliminates the first ``widths[s]`` of them.
    """

    widths: Indices
    starts: Indices
    variables: Indices
    parents: Indices
    """The number of supernodes at a root."""
    parent_indices: Indices
    """For each of ``variables`` that is not eliminated, its index in the parent's front."""
    panel_offsets: Indices
    """Where the columns of each supernode start in the values of ``L``."""
    schedule: Indices
    """A postorder of the tree."""
    front_offsets: Indices
    """Where each front lies in the workspace while it is in use; the last entry is the total."""


class SupernodalLayout(NamedTuple):
    """The symbolic factorization; ``sequence`` and ``row_starts`` group the rows by front."""

    order: Indices
    position: Indices
    fronts: Fronts
    sequence: Indices
    row_starts: Indices
    max_height: int


def find_supernodes(pattern: SparsityPattern, graph: ColumnGraph) -> SupernodalLayout:
    """Order the columns by minimum degree, and lay out a factor for any superset ``graph``."""
    n, (indptr, indices) = pattern.column_count, graph
    order = _order_by_minimum_degree(graph)
    ordered = (indptr, indices, order, invert_permutation(order))
    parent, counts, singles = _build_elimination_tree(*ordered), np.zeros(n, np.intp), np.arange(n)
    _traverse_row_subtrees(*ordered, singles, parent, counts, singles[:0], MEMORY_LIMIT // 16)
    check_memory_limit(2 * (int(counts.sum()) + n))  # the selected inverse takes as much again

    # A column can merge with the child before it, so the longest child goes last.
    postorder = _compute_postorder(parent, np.argsort(counts, kind="stable"))
    order, counts = order[postorder], counts[postorder]
    parent = np.append(invert_permutation(postorder), n)[parent[postorder]]
    position = invert_permutation(order)

    boundaries = _amalgamate_columns(parent, counts)
    widths, last_columns = np.diff(boundaries), boundaries[1:] - 1
    supernode_of = np.repeat(np.arange(len(widths)), widths)
    heights = widths + counts[last_columns]
    starts = np.append(0, np.cumsum(heights))
    parents = np.append(supernode_of, len(widths))[parent[last_columns]]
    rows = np.empty(starts[-1], np.intp)
    rows[(starts - boundaries)[supernode_of] + singles] = singles
    ordered = (indptr, indices, order, position)
    _traverse_row_subtrees(
        *ordered, supernode_of, parents, starts[:-1] + widths, rows, MEMORY_LIMIT
    )

    # With the largest subtree first, at most log₂ n fronts are in use at a time.
    sizes = _count_descendants(parents)[:-1]
    schedule = _compute_postorder(parents, np.argsort(-sizes, kind="stable"))
    fronts = Fronts(
        widths, starts, order[rows], parents, _find_parent_indices(widths, starts, rows, parents),
        np.append(0, np.cumsum(heights * widths)), schedule,
        _allocate_fronts(heights, parents, schedule),
    )  # fmt: skip
    groups = group_rows(pattern, position, widths)
    return SupernodalLayout(order, position, fronts, *groups, int(heights.max()))


def group_rows(
    pattern: SparsityPattern, position: Indices, widths: Indices
) -> tuple[Indices, Indices]:
    """Rows sorted by the front that eliminates their first variable, and where each run starts.

    Within a front they keep their order, so that reading them streams through memory.
    """
    sequence, starts, _ = sort_rows(pattern, np.repeat(np.arange(len(widths)), widths)[position], 0)
    return sequence, starts[: len(widths) + 1]


def _order_by_minimum_degree(graph: ColumnGraph) -> Indices:
    """SuperLU's order, read from an incomplete factor that drops everything.

    Columns of degree above ``10 √n``, the default threshold of AMD, come last.
    """
    n = len(graph.indptr) - 1
    is_dense_column = np.diff(graph.indptr) > 10 * np.sqrt(n)
    rest = np.flatnonzero(~is_dense_column)
    if len(rest) < 2:
        return np.append(rest, np.flatnonzero(is_dense_column))
    matrix = sparse.csc_array((np.ones(len(graph.indices)), graph.indices, graph.indptr), (n, n))
    matrix = matrix[:, rest][rest] if len(rest) < n else matrix
    dominant = sparse.csc_array(matrix + sparse.diags_array(1e3 * (1.0 + np.diff(matrix.indptr))))
    dominant.indices, dominant.indptr = sparse.safely_cast_index_arrays(dominant, np.int32)
    incomplete = spilu(
        dominant,
        drop_tol=1.0,
        fill_factor=1,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        panel_size=1,
        relax=1,
        options={"SymmetricMode": True},
    )
    return np.append(rest[np.argsort(incomplete.perm_c)], np.flatnonzero(is_dense_column))


@compile_kernel
def _build_elimination_tree(
    indptr: Indices, indices: Indices, order: Indices, position: Indices
) -> Indices:
    """The parent of each column in the elimination tree; a root has parent ``n``."""
    n = len(order)
    parent, ancestor = np.empty(n, np.intp), np.empty(n, np.intp)
    for i in range(n):
        parent[i] = ancestor[i] = n
        for e in range(indptr[order[i]], indptr[order[i] + 1]):
            j = position[indices[e]]
            while j < i:
                above, ancestor[j] = ancestor[j], i
                if above == n:
                    parent[j] = i
                j = above
    return parent


@compile_kernel
def _count_descendants(parent: Indices) -> Indices:
    """The size of each subtree, with its root."""
    sizes = np.zeros(len(parent) + 1, np.intp)
    for j in range(len(parent)):
        sizes[j] += 1
        sizes[parent[j]] += sizes[j]
    return sizes


@compile_kernel
def _compute_postorder(parent: Indices, sibling_order: Indices) -> Indices:
    """An order in which every subtree is one run that ends in its root."""
    n, sizes = len(parent), _count_descendants(parent)
    filled, starts = np.zeros(n + 1, np.intp), np.zeros(n + 1, np.intp)
    for j in sibling_order:
        starts[j] = filled[parent[j]]
        filled[parent[j]] += sizes[j]
    order = np.empty(n, np.intp)
    for j in range(n - 1, -1, -1):
        starts[j] += starts[parent[j]]
        order[starts[j] + sizes[j] - 1] = j
    return order


@compile_kernel
def _traverse_row_subtrees(
    indptr: Indices, indices: Indices, order: Indices, position: Indices,
    supernode_of: Indices, parent: Indices, cursor: Indices, rows: Indices, limit: int,
) -> None:  # fmt: skip
    """Advance ``cursor`` for each row below each supernode; list it in ``rows`` unless empty."""
    seen = np.zeros(len(parent), np.intp)
    for i in range(len(order)):
        for e in range(indptr[order[i]], indptr[order[i] + 1]):
            s = supernode_of[position[indices[e]]]
            while s < supernode_of[i] and seen[s] != i + 1:
                seen[s] = i + 1
                if len(rows):
                    rows[cursor[s]] = i
                cursor[s] += 1
                limit -= 1
                s = parent[s]
        if limit < 0:
            return


@compile_kernel
def _amalgamate_columns(parent: Indices, counts: Indices) -> Indices:
    """The first column of each supernode, and then ``n``.

    A supernode absorbs the child before it if the explicit zeros cost less than a separate front.
    The costs are nanoseconds, fitted to factorizations of planar graphs and of grids.
    """
    boundaries, count = np.zeros(len(parent) + 1, np.intp), 0
    for j in range(len(parent)):
        while count and parent[boundaries[count] - 1] <= j:
            first = boundaries[count]
            height, shared = j + 1 - first + counts[j], counts[first - 1]
            zero_count = (first - boundaries[count - 1]) * (height - shared)
            if zero_count * (2 + height / 16) > 40 + shared * shared / 2:
                break
            count -= 1
        count += 1
        boundaries[count] = j + 1
    return boundaries[: count + 1]


@compile_kernel
def _find_parent_indices(
    widths: Indices, starts: Indices, rows: Indices, parents: Indices
) -> Indices:
    """The ``parent_indices`` of `Fronts`."""
    result = np.zeros(len(rows), np.intp)
    for s in range(len(widths)):
        cursor = starts[parents[s]]
        for r in range(starts[s] + widths[s], starts[s + 1]):
            while rows[cursor] != rows[r]:
                cursor += 1
            result[r] = cursor - starts[parents[s]]
    return result


@compile_kernel
def _allocate_fronts(heights: Indices, parents: Indices, schedule: Indices) -> Indices:
    """Offsets on two stacks, for even and odd depths, so that no front is ever moved.

    In reverse schedule order a front is in use from its turn until that of its last child.
    """
    count = len(parents)
    offsets, sides = np.zeros(count + 1, np.intp), np.zeros(count + 1, np.intp)
    pending, tops, peaks = np.zeros(count + 1, np.intp), np.zeros(2, np.intp), np.zeros(2, np.intp)
    for parent in parents:
        pending[parent] += 1
    for step in range(count - 1, -1, -1):
        s = schedule[step]
        sides[s] = side = 1 - sides[parents[s]]
        offsets[s], end = tops[side], tops[side] + heights[s] * heights[s]
        peaks[side] = max(peaks[side], end)
        if pending[s]:
            tops[side] = end
        pending[parents[s]] -= 1
        if not pending[parents[s]]:
            tops[1 - side] = offsets[parents[s]]
    for s in range(count):
        offsets[s] += sides[s] * peaks[0]
    offsets[count] = peaks[0] + peaks[1]
    return offsets
