"""The entries of the covariance on the pattern of a sparse Cholesky factor.

Takahashi's recursion (Erisman and Tinney 1975, "On computing certain elements of the inverse of a
sparse matrix") runs from the root to the leaves on dense fronts. Each front copies the covariance
of its remaining variables from its parent's, so a row's variance needs no search for entries.
"""

import numpy as np

from bayesq.linalg.blas import PLAIN, TRANSPOSED, Pointer, add_product, get_pointer, prefetch_row
from bayesq.linalg.ordering import SparsityPattern
from bayesq.linalg.rows import CsrArrays, compile_kernel, compile_reduction_kernel
from bayesq.linalg.supernodes import SupernodalLayout, group_rows
from bayesq.validation import Floats, Indices, Mask

BLOCK_WIDTH = 12
"""Columns are processed in blocks: by loops within a block, and by BLAS between blocks."""
CANCELLATION_TOLERANCE = 1e-6
"""A variance below this fraction of its terms has lost six digits, and is solved for instead."""


class SelectedInverse:
    """``Σ = L⁻ᵀ diag(variances) L⁻¹``. Each supernode's panel is computed once, on first use."""

    def __init__(self, layout: SupernodalLayout, lower: Floats, variances: Floats) -> None:
        """Allocate the panels without computing them."""
        self.layout, self.lower, self.variances = layout, lower, variances
        self.panels = np.empty(len(lower))
        self.is_computed = np.zeros(len(layout.fronts.widths), bool)

    def compute_moments(self, rows: CsrArrays, cross: Floats) -> Floats:
        """``diag(A Σ Aᵀ)``, NaN outside the pattern; a nonempty ``cross`` receives ``A Σ``."""
        fronts, out = self.layout.fronts, np.zeros(rows.row_count)
        pattern = SparsityPattern(*rows[:2], np.arange(rows.row_count), len(self.variances))
        groups = group_rows(pattern, self.layout.position, fronts.widths)
        _traverse_fronts(
            *fronts, *groups, *rows, self.lower, self.variances,
            self.panels, self.is_computed, out, cross, np.empty(fronts.front_offsets[-1]),
        )  # fmt: skip
        return out


@compile_kernel
def _traverse_fronts(
    widths: Indices, starts: Indices, variables: Indices, parents: Indices,
    parent_indices: Indices, panel_offsets: Indices, schedule: Indices, front_offsets: Indices,
    sequence: Indices, row_starts: Indices, indptr: Indices, indices: Indices, values: Floats,
    lower: Floats, variances: Floats, panels: Floats, is_computed: Mask, out: Floats,
    cross: Floats, workspace: Floats,
) -> None:  # fmt: skip
    """Build the covariance of each front that has rows, and of its ancestors."""
    is_needed = np.zeros(len(widths) + 1, np.bool_)
    for s in range(len(widths)):
        if is_needed[s] or row_starts[s + 1] > row_starts[s]:
            is_needed[s] = is_needed[parents[s]] = True
    slots = np.zeros(len(variances), np.intp)  # of each variable, in the latest front that has it
    row_arrays = (
        get_pointer(indptr, 0), get_pointer(indices, 0), get_pointer(values, 0),
        get_pointer(out, 0), get_pointer(out, 0),
    )  # fmt: skip
    for step in range(len(widths) - 1, -1, -1):
        s = schedule[step]
        if not is_needed[s]:
            continue
        width, height = widths[s], starts[s + 1] - starts[s]
        front, own = get_pointer(workspace, front_offsets[s]), get_pointer(variables, starts[s])
        if height > width:
            p, mapped = parents[s], get_pointer(parent_indices, starts[s])
            parent, stride = get_pointer(workspace, front_offsets[p]), starts[p + 1] - starts[p]
            for c in range(width, height):
                source, target = (
                    get_pointer(parent, mapped[c] * stride),
                    get_pointer(front, c * height),
                )
                for r in range(width, height):
                    target[r] = source[mapped[r]]
        panel = get_pointer(panels, panel_offsets[s])
        if is_computed[s]:
            for e in range(height * width):
                front[e] = panel[e]
            _mirror_columns(front, height, 0, width)
        else:
            factor = get_pointer(lower, panel_offsets[s])
            _invert_columns(front, factor, height, width, own, get_pointer(variances, 0))
            for e in range(height * width):
                panel[e] = front[e]
            is_computed[s] = True

        for r in range(height):
            slots[np.uintp(own[r])] = starts[s] + r
        for slot in range(row_starts[s], row_starts[s + 1]):
            prefetch_row(get_pointer(sequence, slot), len(sequence) - slot, *row_arrays)
            i = np.uintp(sequence[np.uintp(slot)])  # unsigned indices need no wrapping
            start, length = indptr[i], indptr[i + np.uintp(1)] - indptr[i]
            columns, entries = get_pointer(indices, start), get_pointer(values, start)
            variance = magnitude = 0.0
            for e in range(length):
                index = slots[np.uintp(columns[e])] - starts[s]
                if not (0 <= index < height and own[index] == columns[e]):
                    length, variance = 0, np.nan
                    break
            for e in range(length):
                column = get_pointer(front, (slots[np.uintp(columns[e])] - starts[s]) * height)
                total = size = 0.0
                for f in range(length):
                    term = entries[f] * column[slots[np.uintp(columns[f])] - starts[s]]
                    total += term
                    size += abs(term)
                variance += entries[e] * total
                magnitude += abs(entries[e]) * size
                if len(cross):
                    cross[np.uintp(start + e)] = total
            out[i] = variance if variance >= CANCELLATION_TOLERANCE * magnitude else np.nan


@compile_kernel
def _mirror_columns(front: Pointer, height: int, start: int, stop: int) -> None:
    """Copy the columns from ``start`` to ``stop`` of a front to its upper triangle."""
    for r in range(stop, height):
        for c in range(start, stop):
            front[r * height + c] = front[c * height + r]


@compile_reduction_kernel
def _invert_columns(
    front: Pointer, factor: Pointer, height: int, width: int, own: Pointer, variances: Pointer
) -> None:
    """``Σ[i, j] = δᵢⱼ variances[j] - Σ_{k > j} Σ[i, k] L[k, j]`` for the first columns."""
    stop = width
    while stop:
        start, rest = max(stop - BLOCK_WIDTH, 0), height - stop
        count = stop - start
        for c in range(start, stop):
            for r in range(start, height):
                front[c * height + r] = 0.0
        use_blas = count * rest * rest > 128  # a call of BLAS costs as much as this loop
        below, block = get_pointer(factor, start * height + stop), start * height + stop
        if use_blas:
            add_product(
                PLAIN, PLAIN, rest, count, rest, -1.0, get_pointer(front, stop * height + stop),
                height, below, height, get_pointer(front, block), height,
            )  # fmt: skip
        for c in range(stop - 1, start - 1, -1):
            column = get_pointer(front, c * height + stop)
            for k in range(c + 1, stop if use_blas else height):
                later, scale = get_pointer(front, k * height + stop), factor[c * height + k]
                for r in range(rest):
                    column[r] -= scale * later[r]
        _mirror_columns(front, height, start, stop)
        if use_blas:
            add_product(
                TRANSPOSED, PLAIN, count, count, rest, -1.0, get_pointer(front, block), height,
                below, height, get_pointer(front, start * height + start), height,
            )  # fmt: skip
        for c in range(stop - 1, start - 1, -1):
            front[c * height + c] += variances[own[c]]
            for r in range(stop - 1, c - 1, -1):
                total = front[c * height + r]
                for k in range(c + 1, stop if use_blas else height):
                    total -= front[r * height + k] * factor[c * height + k]
                front[c * height + r] = front[r * height + c] = total
        stop = start
