"""Dense rows, as rank-one updates of a diagonal in product form.

In the coordinates ``y = U u`` of a triangular factor the precision is diagonal. Rotating one more
row ``p`` into it gives a new diagonal and the unit triangle ``I + triu(gain pᵀ, 1)``, stored as
its two vectors (Gill, Golub, Murray and Saunders 1974, "Methods for modifying matrix
factorizations"). Nothing is inverted, so the diagonal may hold zeros and the row be a constraint.
"""

import numpy as np

from bayesq.errors import check_memory_limit
from bayesq.linalg.rows import LeastSquaresSystem, compile_kernel
from bayesq.linalg.triangular import TriangularFactor
from bayesq.validation import Floats, Indices

NULL_PIVOT_TOLERANCE = 1e-12
"""A pivot below this fraction of its diagonal (about 5,000 ulp) may belong to the null space."""
ORTHOGONALITY_TOLERANCE = 1e-11
"""A row whose terms cancel to this fraction along a null vector is orthogonal to it."""
MAX_PRECISION_RATIO = 1e12
"""A row that multiplies a coordinate's precision by more is pivoted like a constraint."""


class LowRankUpdates:
    """The product-form updates of all dense rows; the pivot of a constraint is infinite."""

    def __init__(
        self, triangular: TriangularFactor, system: LeastSquaresSystem, dense_rows: Indices
    ) -> None:
        """Rotate the dense rows in: positive weights, constraints, then negative weights."""
        n, count = system.column_count, len(dense_rows)
        check_memory_limit(6 * n * count)
        weights = np.where(system.exact[dense_rows], np.inf, system.weights[dense_rows])
        downdates_last = np.argsort(np.where(weights < 0, 2, np.isinf(weights)), kind="stable")
        dense_rows, weights = dense_rows[downdates_last], weights[downdates_last]
        columns = system.rows.to_dense_columns(dense_rows, n)
        null_indices, noise = _estimate_null_space_rounding(triangular, system, columns)
        self.order, self.transformed_rows = triangular.order, triangular.solve_forward(columns)
        self.rows, self.gains = np.zeros((count, n)), np.zeros((count, n))
        self.pivot_indices = np.zeros(count, np.intp)
        self.pivots, self.rotated_targets = (
            triangular.pivots.copy(),
            triangular.rotated_targets.copy(),
        )
        residuals = system.targets[dense_rows]
        self.residual_sum_squares, self.log_jacobian = np.zeros(residuals.shape[1]), 0.0
        pending = self.transformed_rows.copy()
        predictive_sds = _compute_predictive_sds(pending, weights, self.pivots, null_indices)
        for k, row in enumerate(self.rows):
            if len(null_indices):
                pending[null_indices, k:] *= np.abs(pending[null_indices, k:]) > noise[:, k:]
                best = k + self._select_next_row(
                    pending[:, k:], weights[k:], predictive_sds[k:], null_indices
                )
                for by_row in (pending.T, noise.T, weights, predictive_sds, residuals):
                    by_row[[k, best]] = by_row[[best, k]]
            row[:] = pending[:, k]
            self._rotate_row(k, weights[k], residuals[k])
            if k + 1 < count:
                _apply_triangular(
                    self.gains[k],
                    row,
                    self.pivot_indices[k],
                    self.order,
                    pending,
                    k + 1,
                    False,
                    -1.0,
                )

    def _select_next_row(
        self, rows: Floats, weights: Floats, predictive_sds: Floats, null_indices: Indices
    ) -> int:
        """The next row to rotate: a null vector needs a row with a large component along it."""
        selected = 0
        for _ in range(len(weights) - 1):
            lead = _select_pivot(
                rows[:, selected].copy(), weights[selected], self.pivots, self.order
            )
            scores = np.where(weights > 0, np.abs(rows[lead]) / predictive_sds, 0.0)
            if (
                lead not in null_indices
                or rows[lead, selected] == 0
                or scores.max() <= 30 * scores[selected]
            ):
                break
            selected = int(scores.argmax())
        return selected

    def _rotate_row(self, k: int, weight: float, residual: Floats) -> None:
        """Rotate row ``k`` into the diagonal and the targets."""
        row = self.rows[k]
        self.pivot_indices[k] = lead = _select_pivot(row, weight, self.pivots, self.order)
        if weight == np.inf and row[lead] != 0:
            self.log_jacobian -= np.log(abs(row[lead]))
        remaining_weight = _update_diagonal(
            row,
            weight,
            residual,
            lead,
            self.order,
            self.gains[k],
            self.pivots,
            self.rotated_targets,
        )
        if remaining_weight != np.inf:
            self.residual_sum_squares += remaining_weight * residual**2

    def solve_backward(self, x: Floats) -> Floats:
        """``U⁻¹ x``."""
        for k in reversed(range(len(self.pivot_indices))):
            _apply_triangular(
                self.rows[k], self.gains[k], self.pivot_indices[k], self.order, x, 0, True, -1.0
            )
        return x

    def solve_forward(self, x: Floats) -> Floats:
        """``U⁻ᵀ x``."""
        for k in range(len(self.pivot_indices)):
            _apply_triangular(
                self.gains[k], self.rows[k], self.pivot_indices[k], self.order, x, 0, False, -1.0
            )
        return x

    def multiply_upper(self, x: Floats) -> Floats:
        """``U x``."""
        for k in range(len(self.pivot_indices)):
            _apply_triangular(
                self.rows[k], self.gains[k], self.pivot_indices[k], self.order, x, 0, True, 1.0
            )
        return x

    def split_covariance(self, triangular: TriangularFactor) -> tuple[Floats, Floats, Floats]:
        """``variances, minus, plus`` with ``Σ = U⁻¹ diag(variances) U⁻ᵀ - minus² + plus²``.

        The dense rows change the whitened coordinates only within the span of their directions and
        of the coordinates that they dominate. That span is subtracted, and added with its new
        covariance.
        """
        dominated = np.flatnonzero(~(1e3 * triangular.pivots > self.pivots))
        base_pivots = triangular.pivots.copy()
        base_pivots[dominated] = np.inf
        sds = base_pivots[:, None] ** -0.5
        kept = np.flatnonzero(np.isfinite(base_pivots))
        directions = np.zeros((len(base_pivots), min(len(kept), self.transformed_rows.shape[1])))
        directions[kept] = np.linalg.qr(sds[kept] * self.transformed_rows[kept])[0]
        units = _build_unit_columns(len(base_pivots), dominated)
        minus = triangular.solve_backward(sds * directions)
        span = np.hstack([minus, triangular.solve_backward(units.copy())])
        directions[kept] /= sds[kept]
        coordinates = (
            self.solve_forward(np.hstack([directions, units])) * self.pivots[:, None] ** -0.5
        )
        return 1 / base_pivots, minus, span @ np.linalg.qr(coordinates, mode="r").T


def _compute_predictive_sds(
    rows: Floats, weights: Floats, pivots: Floats, null_indices: Indices
) -> Floats:
    """The predictive sd of each row, conditional on the null space coordinates."""
    if not len(null_indices):
        return np.ones(len(weights))
    base_pivots = np.where(pivots == 0, np.inf, np.abs(pivots))
    base_pivots[null_indices] = np.inf
    variances = (1 / base_pivots) @ rows**2 + 1 / np.where(weights > 0, weights, 1.0)
    return np.sqrt(variances) + 1e-100 * np.abs(rows).max(axis=0) + 1e-200


def _build_unit_columns(n: int, ones: Indices) -> Floats:
    """The columns ``ones`` of the identity of size ``n``."""
    units = np.zeros((n, len(ones)))
    units[ones, np.arange(len(ones))] = 1.0
    return units


def _estimate_null_space_rounding(
    triangular: TriangularFactor, system: LeastSquaresSystem, columns: Floats
) -> tuple[Indices, Floats]:
    """The nearly singular coordinates, and each row's rounding error along them."""
    null_indices = np.flatnonzero(
        np.abs(triangular.pivots) <= NULL_PIVOT_TOLERANCE * system.diagonal
    )
    null_indices = null_indices[
        np.argsort(np.abs(triangular.pivots[null_indices]))[: 2 * columns.shape[1] + 4]
    ]
    if not len(null_indices):
        return null_indices, columns[:0]
    directions = triangular.solve_backward(_build_unit_columns(system.column_count, null_indices))
    return null_indices, ORTHOGONALITY_TOLERANCE * np.abs(directions).T @ np.abs(columns)


@compile_kernel
def _select_pivot(row: Floats, weight: float, pivots: Floats, order: Indices) -> int:
    """The coordinate to rotate first: the last large one of a heavy row, so it seldom changes."""
    best = 0.0
    for j in range(len(row)):
        if row[j] != 0:
            best = max(best, row[j] * row[j] / abs(pivots[j]))
    if weight * best > MAX_PRECISION_RATIO:
        for step in range(len(row) - 1, -1, -1):
            j = order[step]
            if row[j] != 0 and row[j] * row[j] / abs(pivots[j]) >= 1e-4 * best:
                return j
    return order[0]


@compile_kernel
def _update_diagonal(
    row: Floats,
    weight: float,
    residual: Floats,
    lead: int,
    order: Indices,
    gains: Floats,
    pivots: Floats,
    rotated_targets: Floats,
) -> float:
    """Rotate one row into the diagonal, and return its remaining weight."""
    for step in range(-1, len(row)):
        j = lead if step < 0 else order[step]
        if row[j] == 0 or weight == 0 or (step >= 0 and j == lead):
            continue
        old = pivots[j]
        if old == np.inf:
            cosine = 1.0
        elif weight == np.inf:
            pivots[j], cosine, gains[j], weight = np.inf, 0.0, 1 / row[j], old / (row[j] * row[j])
        else:
            pivots[j] = old + weight * row[j] * row[j]
            cosine, gains[j] = old / pivots[j], weight * row[j] / pivots[j]
            weight *= cosine
        for k in range(len(residual)):
            before = rotated_targets[j, k]
            rotated_targets[j, k] = cosine * before + gains[j] * residual[k]
            residual[k] -= row[j] * before
    return weight


@compile_kernel
def _apply_triangular(
    gather: Floats,
    scatter: Floats,
    lead: int,
    order: Indices,
    x: Floats,
    start: int,
    descending: bool,
    sign: float,
) -> None:
    """Solve with (``sign`` -1) or multiply by (+1) one triangle, in the columns from ``start``."""
    n, rhs_count = len(order), x.shape[1] - start
    sums = np.zeros(rhs_count)
    for turn in range(n + 1):
        step = n - 1 - turn if descending else turn - 1
        j = lead if step < 0 else order[step]
        if step >= 0 and j == lead:
            continue
        out, into, line = sign * scatter[j], gather[j], x[j, start:]
        for k in range(rhs_count):
            before = line[k]
            line[k] = before + out * sums[k]
            sums[k] += into * (line[k] if sign < 0 else before)
