"""QR factorization of banded rows with a border, by square-root-free Givens rotations.

Gentleman (1973), "Least squares computations by Givens transformations without square roots".
The normal equations are never formed, so it loses half as many digits as Cholesky does.

Row ``j`` of the array ``upper`` holds the ``width`` entries right of the diagonal, then one entry
for each border column.
"""

import numpy as np

from bayesq.errors import check_memory_limit
from bayesq.linalg.ordering import BandOrdering, SparsityPattern, sort_rows
from bayesq.linalg.rows import CsrArrays, LeastSquaresSystem, compile_kernel
from bayesq.linalg.triangular import TriangularFactor
from bayesq.validation import Floats, Indices

CANCELLATION_TOLERANCE = 2.0**-48
"""16 ulp. A smaller relative difference is rounding error, which a large weight would amplify."""
# Without square roots a tiny entry makes a row's weight tiny and its other entries huge. To keep
# squares above the underflow at 1e-308, such a row is rescaled and a smaller square counts as zero.
RESCALING_THRESHOLD, UNDERFLOW_THRESHOLD = 1e-80, 1e-150


class BandedQrFactor(TriangularFactor):
    """A triangular factor with a band and a dense border."""

    form = "banded"

    def __init__(self, band: BandOrdering, system: LeastSquaresSystem) -> None:
        """Rotate the sparse rows of ``system`` into the factor."""
        n, rhs_count = system.column_count, system.targets.shape[1]
        # Rows of negative weight accumulate in a second factor, stored below the first.
        height = 2 * n if system.weights.min(initial=0.0) < 0 else n
        check_memory_limit(height * (band.width + band.border + rhs_count))
        upper = np.zeros((height, band.width + band.border))
        pivots, rotated_targets = np.zeros(height), np.zeros((height, rhs_count))
        self.residual_sum_squares = np.zeros(rhs_count)
        narrow = band.width <= 4 and not band.border and height == n and rhs_count > 0
        (_rotate_narrow_rows if narrow else _rotate_rows)(
            *system.rows, system.weights, system.targets,
            band.position, band.sequence, band.starts, band.width,
            upper, pivots, rotated_targets, self.residual_sum_squares,
        )  # fmt: skip
        self.order, self.position, self.width = band.order, band.position, band.width
        self.upper = upper[:n]
        self.pivots = pivots.take(band.position)
        self.rotated_targets = rotated_targets.take(band.position, axis=0)

    def solve_backward(self, x: Floats) -> Floats:
        """``U⁻¹ x``."""
        _apply_triangular(self.upper, self.width, self.order, x, True, False, -1.0)
        return x

    def solve_forward(self, x: Floats) -> Floats:
        """``U⁻ᵀ x``."""
        _apply_triangular(self.upper, self.width, self.order, x, False, True, -1.0)
        return x

    def multiply_upper(self, x: Floats) -> Floats:
        """``U x``."""
        _apply_triangular(self.upper, self.width, self.order, x, False, False, 1.0)
        return x

    def prepare_covariance(self, variances: Floats) -> Floats:
        """The sds, in elimination order."""
        return np.sqrt(variances[self.order])

    def compute_moments(
        self, selected_covariance: Floats, rows: CsrArrays, cross: Floats
    ) -> Floats:
        """The variances of the rows that fit in the band; NaN for the others."""
        pattern = SparsityPattern(
            rows.indptr, rows.indices, np.arange(rows.row_count), len(self.order)
        )
        border = self.upper.shape[1] - self.width
        sequence, starts, spans = sort_rows(pattern, self.position, border)
        out = np.where(spans <= self.width, 0.0, np.nan)
        _propagate_covariance_root(
            self.upper,
            self.width,
            selected_covariance,
            self.position,
            *rows,
            sequence,
            starts,
            out,
            cross,
        )
        return out


@compile_kernel
def _rotate_rows(
    indptr: Indices,
    indices: Indices,
    values: Floats,
    weights: Floats,
    targets: Floats,
    position: Indices,
    sequence: Indices,
    starts: Indices,
    width: int,
    upper: Floats,
    pivots: Floats,
    rotated_targets: Floats,
    residual_sum_squares: Floats,
) -> None:
    """Rotate each row into the factor of its sign; merge the two as each column completes.

    A downdate thus applies only to final pivots, which keeps it stable.
    """
    n, rhs_count = len(position), targets.shape[1]
    border = upper.shape[1] - width
    inner, signed = n - border, len(pivots) > n
    x, t = np.zeros(n), np.zeros(rhs_count)
    last_column = 0
    for column in range(n + 1):
        stop = starts[column + 1]
        for slot in range(starts[column], stop + (signed and column < n)):
            merging = slot == stop
            w = pivots[n + column] if merging else weights[sequence[slot]]
            if w == 0:
                continue
            if merging:
                x[column] = 1.0
                for k in range(last_column - column):
                    x[column + 1 + k] = upper[n + column, k]
                for k in range(max(column + 1 - inner, 0), border):
                    x[inner + k] = upper[n + column, width + k]
                for k in range(rhs_count):
                    t[k] = rotated_targets[n + column, k]
            else:
                i = sequence[slot]
                for e in range(indptr[i], indptr[i + 1]):
                    j = position[indices[e]]
                    x[j] = values[e]
                    if j < inner:
                        last_column = max(last_column, j)
                for k in range(rhs_count):
                    t[k] = targets[i, k]
            j = column
            while j < n:
                lead, x[j] = x[j], 0.0
                if not abs(w * lead * lead) < UNDERFLOW_THRESHOLD:
                    row = n + j if w < 0 and not (merging and j == column) else j
                    pivot = pivots[row] + w * lead * lead
                    if pivot != 0:
                        cosine, sine = pivots[row] / pivot, w * lead / pivot
                        pivots[row] = pivot
                        w *= cosine
                        for k in range(last_column - j):
                            upper[row, k], x[j + 1 + k] = _rotate_entry(
                                upper[row, k], x[j + 1 + k], lead, cosine, sine
                            )
                        for k in range(max(j + 1 - inner, 0), border):
                            upper[row, width + k], x[inner + k] = _rotate_entry(
                                upper[row, width + k], x[inner + k], lead, cosine, sine
                            )
                        for k in range(rhs_count):
                            rotated_targets[row, k], t[k] = _rotate_entry(
                                rotated_targets[row, k], t[k], lead, cosine, sine
                            )
                        if 0 < abs(w) < RESCALING_THRESHOLD:
                            scale, w = np.sqrt(abs(w)), np.sign(w)
                            _scale_entries(x, j + 1, min(last_column + 1, inner), scale)
                            _scale_entries(x, inner, n, scale)
                            _scale_entries(t, np.intp(0), rhs_count, scale)
                    else:
                        pivots[row] = np.nan  # an exact breakdown
                j = j + 1 if j < last_column or j >= inner else inner
            for k in range(rhs_count):
                residual_sum_squares[k] += w * t[k] * t[k]


@compile_kernel
def _rotate_narrow_rows(
    indptr: Indices,
    indices: Indices,
    values: Floats,
    weights: Floats,
    targets: Floats,
    position: Indices,
    sequence: Indices,
    starts: Indices,
    width: int,
    upper: Floats,
    pivots: Floats,
    rotated_targets: Floats,
    residual_sum_squares: Floats,
) -> None:
    """`_rotate_rows` for ``width <= 4``, with the row and one target in registers."""
    n, rhs_count = len(position), targets.shape[1]
    extra_targets = np.zeros(rhs_count)
    for column in range(n + 1):
        for slot in range(starts[column], starts[column + 1]):
            i = np.uintp(sequence[np.uintp(slot)])  # unsigned indices need no wrapping
            w, t = weights[i], targets[i, 0]
            if w == 0:
                continue
            lead = x1 = x2 = x3 = x4 = 0.0
            for e in range(np.uintp(indptr[i]), np.uintp(indptr[i + np.uintp(1)])):
                offset, value = position[np.uintp(indices[e])] - column, values[e]
                lead, x1 = value if offset == 0 else lead, value if offset == 1 else x1
                x2, x3 = value if offset == 2 else x2, value if offset == 3 else x3
                x4 = value if offset == 4 else x4
            for k in range(1, rhs_count):
                extra_targets[k] = targets[i, k]
            for j in range(np.uintp(column), np.uintp(min(column + width + 1, n))):
                old, square = pivots[j], w * lead * lead
                if not square < UNDERFLOW_THRESHOLD:
                    pivots[j] = pivot = old + square
                    cosine, sine = old / pivot, w * lead / pivot
                    w *= cosine
                    if width > 0:
                        upper[j, 0], x1 = _rotate_entry(upper[j, 0], x1, lead, cosine, sine)
                    if width > 1:
                        upper[j, 1], x2 = _rotate_entry(upper[j, 1], x2, lead, cosine, sine)
                    if width > 2:
                        upper[j, 2], x3 = _rotate_entry(upper[j, 2], x3, lead, cosine, sine)
                    if width > 3:
                        upper[j, 3], x4 = _rotate_entry(upper[j, 3], x4, lead, cosine, sine)
                    rotated_targets[j, 0], t = _rotate_entry(
                        rotated_targets[j, 0], t, lead, cosine, sine
                    )
                    k = 1
                    while k < rhs_count:
                        rotated_targets[j, k], extra_targets[k] = _rotate_entry(
                            rotated_targets[j, k], extra_targets[k], lead, cosine, sine
                        )
                        k += 1
                    if old == 0:
                        break
                    if w < RESCALING_THRESHOLD:
                        scale, w = np.sqrt(w), 1.0
                        x1, x2, x3, x4 = scale * x1, scale * x2, scale * x3, scale * x4
                        t *= scale
                        _scale_entries(extra_targets, np.intp(0), rhs_count, scale)
                lead, x1, x2, x3, x4 = x1, x2, x3, x4, 0.0
            residual_sum_squares[0] += w * t * t
            for k in range(1, rhs_count):
                residual_sum_squares[k] += w * extra_targets[k] * extra_targets[k]


@compile_kernel
def _scale_entries(x: Floats, start: int, stop: int, scale: float) -> None:
    """``x[start:stop] *= scale``, a slice assignment that takes Numba seconds to compile."""
    for index in range(start, stop):
        x[index] *= scale


@compile_kernel
def _rotate_entry(
    stored: float, new: float, lead: float, cosine: float, sine: float
) -> tuple[float, float]:
    """One entry of a rotation: its new value in the factor, and the remainder of the row."""
    remainder = new - lead * stored
    mixed = stored + sine * remainder if cosine > 0.5 else cosine * stored + sine * new
    return mixed, 0.0 if abs(remainder) < CANCELLATION_TOLERANCE * abs(new) else remainder


@compile_kernel
def _apply_triangular(
    upper: Floats,
    width: int,
    order: Indices,
    x: Floats,
    descending: bool,
    transposed: bool,
    sign: float,
) -> None:
    """Add ``sign`` times the strict triangle (or its transpose) times ``x`` to ``x``, in place."""
    n, rhs_count = x.shape
    inner = n - (upper.shape[1] - width)
    for step in range(n):
        j = n - 1 - step if descending else step
        own_index = order[j]
        near, first = min(width, inner - 1 - j), max(j + 1, inner)
        if rhs_count == 1 and not transposed:
            total = x[own_index, 0]
            for other in range(first, n):
                total += sign * upper[j, width + other - inner] * x[order[other], 0]
            for k in range(near - 1, -1, -1):
                total += sign * upper[j, k] * x[order[j + 1 + k], 0]
            x[own_index, 0] = total
            continue
        near = max(near, 0)
        for k in range(near + n - first):
            other = j + 1 + k if k < near else first + k - near
            value = sign * upper[j, k if k < near else width + other - inner]
            source, target = (own_index, order[other]) if transposed else (order[other], own_index)
            if rhs_count == 1:
                x[target, 0] += value * x[source, 0]
            elif value != 0:
                for c in range(rhs_count):
                    x[target, c] += value * x[source, c]


@compile_kernel
def _propagate_covariance_root(
    upper: Floats,
    width: int,
    sds: Floats,
    position: Indices,
    indptr: Indices,
    indices: Indices,
    values: Floats,
    sequence: Indices,
    starts: Indices,
    out: Floats,
    cross: Floats,
) -> None:
    """Propagate a square root of the covariance of the border and of a window along the band.

    The rows of ``root`` represent the border and then positions ``j .. j + width``. The variance of
    each given row is computed when the window contains it.
    """
    n, border = len(sds), upper.shape[1] - width
    inner, size = n - border, upper.shape[1] + 1
    root, v = np.zeros((size, size)), np.zeros(size)
    for j in range(n - 1, -1, -1):
        for c in range(size):
            v[c] = 0.0
        for k in range(max(j + 1 - inner, 0), border):
            for c in range(k, border):
                v[c] -= upper[j, width + k] * root[k, c]
        if j >= inner:
            v[j - inner] = sds[j]
            for c in range(border):
                root[j - inner, c] = v[c]
        else:
            for r in range(size - 2, border - 1, -1):
                for c in range(r + 1):
                    v[c] -= upper[j, r - border] * root[r, c]
                    root[r + 1, c] = root[r, c]
                root[r + 1, r + 1] = 0.0
            v[size - 1] = sds[j]
            for c in range(size - 1, border, -1):
                if v[c] != 0:
                    length = np.sqrt(v[c - 1] * v[c - 1] + v[c] * v[c])
                    cos, sin = v[c - 1] / length, v[c] / length
                    v[c - 1] = length
                    for r in range(c, size):
                        a, b = root[r, c - 1], root[r, c]
                        root[r, c - 1], root[r, c] = cos * a + sin * b, cos * b - sin * a
            for c in range(border + 1):
                root[border, c] = v[c]
        for slot in range(starts[j], starts[j + 1]):
            i = sequence[slot]
            if out[i] != 0:
                continue
            for c in range(size):
                v[c] = 0.0
            for e in range(indptr[i], indptr[i + 1]):
                offset = position[indices[e]]
                r = offset - inner if offset >= inner else border + offset - j
                for c in range(size):
                    v[c] += values[e] * root[r, c]
            for c in range(size):
                out[i] += v[c] * v[c]
            for e in range(indptr[i], indptr[i + 1] if len(cross) else 0):
                offset = position[indices[e]]
                r = offset - inner if offset >= inner else border + offset - j
                total = 0.0
                for c in range(size):
                    total += v[c] * root[r, c]
                cross[e] = total
