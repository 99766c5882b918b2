"""Multifrontal ``L D Lᵀ`` of the normal equations.

Duff and Reid (1983), "The multifrontal solution of indefinite sparse symmetric linear equations",
here without pivoting. Each row is assembled, like a finite element, in the first front that
eliminates one of its variables, so ``Rᵀ W R`` is never stored. Fronts and the panels of ``L`` are
in column-major order.
"""

import numpy as np

from bayesq.errors import check_memory_limit
from bayesq.linalg.blas import (
    PLAIN,
    TRANSPOSED,
    Pointer,
    add_product,
    apply_unit_lower,
    get_pointer,
    prefetch_row,
)
from bayesq.linalg.rows import (
    CsrArrays,
    LeastSquaresSystem,
    compile_kernel,
    compile_reduction_kernel,
)
from bayesq.linalg.selected_inverse import BLOCK_WIDTH, SelectedInverse
from bayesq.linalg.supernodes import SupernodalLayout
from bayesq.linalg.triangular import TriangularFactor
from bayesq.validation import Floats, Indices

MIN_RELATIVE_PIVOT = 2.0**-50
"""A pivot below 4 ulp of its diagonal is rounding error, and is not divided by."""
_UPDATE_WIDTH = 4 * BLOCK_WIDTH  # wider blocks would compute much of the unused upper triangle


class SparseCholeskyFactor(TriangularFactor):
    """A triangular factor stored as dense panels of supernodes."""

    form = "sparse"

    def __init__(self, layout: SupernodalLayout, system: LeastSquaresSystem) -> None:
        """Assemble and factorize the sparse rows of ``system``."""
        self.layout, self.order, fronts = layout, layout.order, layout.fronts
        n, rhs_count = system.column_count, system.targets.shape[1]
        check_memory_limit(fronts.panel_offsets[-1] + fronts.front_offsets[-1] + n * rhs_count)
        self.lower, rhs = np.empty(fronts.panel_offsets[-1]), np.zeros((n, rhs_count))
        self.pivots, self.residual_sum_squares = MIN_RELATIVE_PIVOT * system.diagonal, None
        _factorize_fronts(
            *fronts, layout.sequence, layout.row_starts, *system.rows, system.weights,
            system.targets, self.lower, self.pivots, rhs, np.empty(fronts.front_offsets[-1]),
            np.empty(layout.max_height * _UPDATE_WIDTH),
        )  # fmt: skip
        self.rotated_targets = self.solve_forward(rhs)
        self.rotated_targets /= np.where(self.pivots == 0, np.inf, self.pivots)[:, None]

    def _apply_triangular(self, x: Floats, inverted: bool, transposed: bool) -> Floats:
        """Overwrite ``x`` with ``L⁻¹ x``, ``L⁻ᵀ x`` or ``Lᵀ x``."""
        fronts, kernel = (
            self.layout.fronts,
            _apply_to_vector if x.shape[1] == 1 else _apply_to_block,
        )
        workspace = np.empty(self.layout.max_height * x.shape[1])
        kernel(*fronts[:3], fronts.panel_offsets, self.lower, x, inverted, transposed, workspace)
        return x

    def solve_backward(self, x: Floats) -> Floats:
        """``U⁻¹ x``."""
        return self._apply_triangular(x, True, True)

    def solve_forward(self, x: Floats) -> Floats:
        """``U⁻ᵀ x``."""
        return self._apply_triangular(x, True, False)

    def multiply_upper(self, x: Floats) -> Floats:
        """``U x``."""
        return self._apply_triangular(x, False, True)

    def prepare_covariance(self, variances: Floats) -> SelectedInverse:
        """The selected inverse, which is computed on demand."""
        return SelectedInverse(self.layout, self.lower, variances)

    def compute_moments(
        self, selected_covariance: SelectedInverse, rows: CsrArrays, cross: Floats
    ) -> Floats:
        """The variances of the rows that fit in a front; NaN for the others."""
        return selected_covariance.compute_moments(rows, cross)


@compile_kernel
def _factorize_fronts(
    widths: Indices, starts: Indices, variables: Indices, parents: Indices,
    parent_indices: Indices, panel_offsets: Indices, schedule: Indices, front_offsets: Indices,
    sequence: Indices, row_starts: Indices, indptr: Indices, indices: Indices, values: Floats,
    weights: Floats, targets: Floats, lower: Floats, pivots: Floats, rhs: Floats,
    workspace: Floats, scratch: Floats,
) -> None:  # fmt: skip
    """Fill ``lower``, add ``Rᵀ W t`` to ``rhs``, and replace the minimum ``pivots`` by ``D``."""
    local_indices, is_open = np.empty(len(pivots), np.intp), np.zeros(len(widths), np.bool_)
    row_arrays = (
        get_pointer(indptr, 0), get_pointer(indices, 0), get_pointer(values, 0),
        get_pointer(weights, 0), get_pointer(targets, 0),
    )  # fmt: skip
    for s in schedule:
        width, height = widths[s], starts[s + 1] - starts[s]
        front, own = get_pointer(workspace, front_offsets[s]), get_pointer(variables, starts[s])
        if not is_open[s]:
            _clear_front(front, height)
        for r in range(height):
            local_indices[np.uintp(own[r])] = r
        for slot in range(row_starts[s], row_starts[s + 1]):
            prefetch_row(get_pointer(sequence, slot), len(sequence) - slot, *row_arrays)
            i = np.uintp(sequence[np.uintp(slot)])  # unsigned indices need no wrapping
            start, length = indptr[i], indptr[i + np.uintp(1)] - indptr[i]
            columns, entries = get_pointer(indices, start), get_pointer(values, start)
            for e in range(length):
                a, scaled = local_indices[np.uintp(columns[e])], weights[i] * entries[e]
                for f in range(e + 1):
                    b = local_indices[np.uintp(columns[f])]
                    front[min(a, b) * height + max(a, b)] += scaled * entries[f]
            for k in range(targets.shape[1]):
                scaled = weights[i] * targets[i, k]
                for e in range(length if scaled != 0 else 0):
                    rhs[np.uintp(columns[e]), k] += scaled * entries[e]

        _eliminate_columns(
            front, height, width, own, get_pointer(pivots, 0), get_pointer(scratch, 0)
        )
        panel = get_pointer(lower, panel_offsets[s])
        for e in range(height * width):
            panel[e] = front[e]
        if height > width:
            p = parents[s]
            parent, stride = get_pointer(workspace, front_offsets[p]), starts[p + 1] - starts[p]
            if not is_open[p]:
                _clear_front(parent, stride)
                is_open[p] = True
            mapped = get_pointer(parent_indices, starts[s])
            for c in range(width, height):
                source, target = (
                    get_pointer(front, c * height),
                    get_pointer(parent, mapped[c] * stride),
                )
                for r in range(c, height):
                    target[mapped[r]] += source[r]


@compile_kernel
def _clear_front(front: Pointer, height: int) -> None:
    """Set a front to zero."""
    for e in range(height * height):
        front[e] = 0.0


@compile_kernel
def _eliminate_columns(
    front: Pointer, height: int, width: int, own: Pointer, pivots: Pointer, scratch: Pointer
) -> None:
    """Left-looking ``L D Lᵀ`` of the first columns; the rest become the Schur complement."""
    start = 0
    while start < height:
        stop = (
            min(start + BLOCK_WIDTH, width) if start < width else min(start + _UPDATE_WIDTH, height)
        )
        depth, count = min(start, width), stop - start
        first = 0
        if depth * count * (height - start) > 128:  # a call of BLAS costs as much as this loop
            for k in range(depth):
                pivot = front[k * height + k]
                for c in range(count):
                    scratch[k * count + c] = front[k * height + start + c] * pivot
            add_product(
                PLAIN, TRANSPOSED, height - start, count, depth, -1.0, get_pointer(front, start),
                height, scratch, count, get_pointer(front, start * height + start), height,
            )  # fmt: skip
            first = depth
        for c in range(start, stop):
            column = get_pointer(front, c * height + c)
            for k in range(first, min(c, width)):
                earlier = get_pointer(front, k * height + c)
                scale = earlier[0] * front[k * height + k]
                for r in range(height - c):
                    column[r] -= scale * earlier[r]
            if c < width:
                if not abs(column[0]) < pivots[own[c]]:
                    pivots[own[c]] = column[0]
                column[0] = pivots[own[c]]
                scale = 1 / column[0] if column[0] != 0 else 0.0
                for r in range(1, height - c):
                    column[r] *= scale
        start = stop


@compile_reduction_kernel
def _apply_to_vector(
    widths: Indices, starts: Indices, variables: Indices, panel_offsets: Indices, lower: Floats,
    x: Floats, inverted: bool, transposed: bool, workspace: Floats,
) -> None:  # fmt: skip
    """Overwrite one column ``x`` with ``L⁻¹ x``, ``L⁻ᵀ x`` or ``Lᵀ x``."""
    descending, sign = inverted and transposed, -1.0 if inverted else 1.0
    vector, local = get_pointer(x, 0), get_pointer(workspace, 0)
    for step in range(len(widths)):
        s = len(widths) - 1 - step if descending else step
        width, height = widths[s], starts[s + 1] - starts[s]
        own = get_pointer(variables, starts[s])
        for r in range(height):
            local[r] = vector[own[r]]
        for turn in range(width):
            c = width - 1 - turn if descending else turn
            column = get_pointer(lower, panel_offsets[s] + c * height + c + 1)
            below = get_pointer(local, c + 1)
            if transposed:
                total = 0.0
                for r in range(height - c - 1):
                    total += column[r] * below[r]
                local[c] += sign * total
            else:
                value = local[c]
                for r in range(height - c - 1):
                    below[r] -= column[r] * value
        for r in range(width if transposed else height):
            vector[own[r]] = local[r]


@compile_kernel
def _apply_to_block(
    widths: Indices, starts: Indices, variables: Indices, panel_offsets: Indices, lower: Floats,
    x: Floats, inverted: bool, transposed: bool, workspace: Floats,
) -> None:  # fmt: skip
    """`_apply_to_vector` for several columns. BLAS sees ``xᵀ``, so ``L`` acts from the right."""
    count, descending = x.shape[1], inverted and transposed
    if not count:  # BLAS rejects a stride of zero
        return
    form, local = PLAIN if transposed else TRANSPOSED, get_pointer(workspace, 0)
    for step in range(len(widths)):
        s = len(widths) - 1 - step if descending else step
        width, height = widths[s], starts[s + 1] - starts[s]
        own, panel = get_pointer(variables, starts[s]), get_pointer(lower, panel_offsets[s])
        below, rest = get_pointer(local, width * count), height - width
        for r in range(height):
            source = get_pointer(x, own[r] * count)
            for k in range(count):
                local[r * count + k] = source[k]
        if width > 1 and not descending:
            apply_unit_lower(inverted, form, count, width, panel, height, local)
        add_product(
            PLAIN, form, count, width if transposed else rest, rest if transposed else width,
            -1.0 if inverted else 1.0, below if transposed else local, count,
            get_pointer(panel, width), height, local if transposed else below, count,
        )  # fmt: skip
        if width > 1 and descending:
            apply_unit_lower(inverted, form, count, width, panel, height, local)
        for r in range(width if transposed else height):
            target = get_pointer(x, own[r] * count)
            for k in range(count):
                target[k] = local[r * count + k]
