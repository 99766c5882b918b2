"""A batch of convex problems with one sparsity pattern: least squares plus hinge terms.

The problems form one block-diagonal system, so a whole cross-validation costs a few dozen banded
factorizations. The algorithm is the predictor-corrector method of Mehrotra 1992, "On the
implementation of a primal-dual interior point method".
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bayesq.errors import IllConditionedError, NotPositiveDefiniteError
from bayesq.linalg import (
    SymbolicFactorization,
    analyze_pattern,
)
from bayesq.linalg.ordering import find_dense_rows
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Mask

_MAX_GIVENS_WIDTH = 64  # up to here a dense Givens QR is cheap, and it is stable for any weights
_MAX_ITERATIONS = 150  # a safeguard; the caller checks the duality gap
_MIN_RELATIVE_VARIANCE = 1e-13  # of a hinge row to the prior's: near the rounding error


class BatchedLeastSquares:
    """Weighted least squares on fixed rows, for any number of weights and targets."""

    def __init__(self, matrix: Matrix, exact: Mask) -> None:
        self.matrix, self.exact = matrix, exact
        self._form = "banded" if matrix.shape[1] <= _MAX_GIVENS_WIDTH else "auto"
        symbolic = analyze_pattern(matrix.csr, exact, self._form)
        self.is_banded, self.is_dense = symbolic.form == "banded", symbolic.form == "dense"
        self.can_stack = self.is_banded and not exact.any()
        if self._form == "auto":
            self.can_stack &= not (
                len(symbolic.dense_rows) or getattr(symbolic.layout, "border", 0)
            )
        self._factorizations = {1: (symbolic, matrix.values)}

    def solve(self, weights: Floats, targets: Floats) -> Floats:
        """The minimizer for each row of ``weights`` and ``targets``."""
        count = len(weights)
        if count > 1 and not (self.can_stack and self._prepare_stacked_system(count)):
            return np.vstack([self.solve(weights[[i]], targets[[i]]) for i in range(count)])
        symbolic, values = self._factorizations[count]
        factor = symbolic.factorize(values, weights.ravel(), targets.reshape(-1, 1), check=False)
        return factor.mean.reshape(count, -1)

    def _prepare_stacked_system(self, count: int) -> bool:
        """Prepare ``count`` copies, unless their dense rows would be split off into one block."""
        if count not in self._factorizations:
            (height, width), copies = self.matrix.shape, np.arange(count)[:, None]
            lengths = np.tile(np.diff(self.matrix.indptr), count)
            if find_dense_rows(lengths).any():
                return False
            values = np.tile(self.matrix.values, count)
            indices = (self.matrix.indices + width * copies).ravel()
            pattern = sparse.csr_array(
                (values, indices, np.append(0, np.cumsum(lengths))), (count * height, count * width)
            )
            symbolic: SymbolicFactorization = analyze_pattern(pattern, form="banded")
            self._factorizations = {1: self._factorizations[1], count: (symbolic, values)}
        return True


@dataclass(frozen=True, eq=False)
class HingeTerms:
    """The terms ``weights × max(lower · r, upper · r)`` of residuals ``r``; a row for each problem.

    An infinite slope makes an inequality constraint.
    """

    residuals: Floats
    lower: Floats
    upper: Floats
    weights: Floats
    residual_scale: Floats
    slope_scale: Floats


type Step = Callable[[Floats, Floats, Floats], tuple[Floats, Floats]]


def minimize_by_interior_point(
    step: Step,
    hinges: HingeTerms,
    width: int,
    sensitivity: Floats,
    target_gap: Floats,
    tolerance: float,
) -> tuple[Floats, Floats]:
    """Minimize a quadratic plus ``hinges``.

    Each hinge has a dual variable between its slopes. A Newton step is one weighted least-squares
    problem, where a hinge's weight diverges if its residual tends to zero and vanishes otherwise.

    Parameters
    ----------
    step
        ``step(displacement, weights, targets)`` minimizes the quadratic plus squares on the hinges'
        rows, starting at ``displacement``. It returns the increment and the residuals' change.
    sensitivity
        The typical change of a residual per unit of its dual variable.
    target_gap
        The duality gap per hinge at which to stop.
    tolerance
        The fraction of the initial infeasibility that may remain.

    Returns
    -------
    The displacement, and the final duality gap.
    """
    point = _PrimalDualPoint(hinges)
    initial_weights = hinges.weights * hinges.slope_scale / hinges.residual_scale
    displacement, change = step(
        np.zeros((len(target_gap), width)), initial_weights, -hinges.residuals
    )
    point.initialize_slacks(hinges.residuals + change)
    infeasibility = np.ones(len(target_gap))
    final_gap = np.full(len(target_gap), np.inf)
    for _ in range(_MAX_ITERATIONS):
        gap = point.compute_gap(point.dual_slacks * point.slacks)
        final_gap = np.where(infeasibility < tolerance, gap, np.inf)
        is_active = (
            (final_gap > target_gap) & (gap > 1e-12 * target_gap) & (gap < 1e30 * point.first_gap)
        )
        if not is_active.any():
            break
        try:
            increment, sizes = point.take_step(
                step, displacement, gap, is_active, _MIN_RELATIVE_VARIANCE * sensitivity
            )
        except IllConditionedError, NotPositiveDefiniteError:
            break  # rounding limits the accuracy; the caller checks the gap
        displacement += sizes[:, None] * increment
        infeasibility *= 1 - sizes
    return displacement, final_gap


class _PrimalDualPoint:
    """The dual variables, their slacks to the lower and upper slopes, and the primal slacks."""

    _SIDES = np.array([1.0, -1.0])[:, None, None]

    def __init__(self, hinges: HingeTerms) -> None:
        self.hinges = hinges
        slopes = np.stack(np.broadcast_arrays(hinges.lower, hinges.upper, hinges.residuals)[:2])
        self.finite = np.isfinite(slopes).astype(float)
        self.slack_weights = self.finite * hinges.weights
        self.total = self.slack_weights.sum(axis=(0, 2))
        self.dual_slacks = np.where(
            self.finite.all(axis=0), (slopes[1] - slopes[0]) / 2, hinges.slope_scale
        )
        self.duals = np.where(
            self.finite[0], slopes[0] + self.dual_slacks, slopes[1] - self.dual_slacks
        )
        self.dual_slacks = np.stack([self.dual_slacks] * 2)

    def initialize_slacks(self, residuals: Floats) -> None:
        """Set strictly positive primal slacks that are consistent with ``residuals``."""
        self.residuals = residuals
        margin = np.abs(residuals).mean(axis=1, keepdims=True) + 0.1 * self.hinges.residual_scale
        self.slacks = self.finite * (np.maximum(-self._SIDES * residuals, 0) + margin)
        self.first_gap = self.compute_gap(self.dual_slacks * self.slacks)

    def compute_gap(self, products: Floats) -> Floats:
        """Return each problem's weighted mean of the complementarity ``products``."""
        return np.einsum("sbk,sbk->b", products, self.slack_weights) / self.total

    def take_step(
        self, step: Step, displacement: Floats, gap: Floats, is_active: Mask, min_variance: Floats
    ) -> tuple[Floats, Floats]:
        """Take one step; returns the primal direction and each problem's step size."""
        ratios = self.slacks / self.dual_slacks
        variances = ratios[0] + ratios[1] + min_variance
        weights = self.hinges.weights / variances

        def compute_direction(
            target_products: Floats,
        ) -> tuple[Floats, Floats, Floats, Floats, Floats, Floats]:
            centring = target_products / self.dual_slacks
            shifted_residuals = self.residuals + centring[0] - centring[1]
            increment, change = step(
                displacement, weights, -shifted_residuals - variances * self.duals
            )
            dual_step = (change + shifted_residuals) / variances
            dual_slack_step = self._SIDES * self.finite * dual_step
            slacks = centring - self.slacks - ratios * dual_slack_step
            shrinking = np.minimum(
                dual_slack_step / self.dual_slacks, slacks / (self.slacks + (1 - self.finite))
            )
            max_step = 1 / np.maximum(-shrinking.min(axis=(0, 2)), 1e-3)
            return increment, change, dual_step, dual_slack_step, slacks, max_step

        *_, dual_slack_step, slacks, max_step = compute_direction(np.zeros_like(ratios))
        sizes = np.minimum(max_step, 1)[:, None]
        affine_gap = self.compute_gap(
            (self.dual_slacks + sizes * dual_slack_step) * (self.slacks + sizes * slacks)
        )
        gap_ratio = np.clip(affine_gap / gap, 1e-5, 1)
        centering_target = (gap * gap_ratio**3)[:, None]
        # The second-order term is scaled by the predictor's step size.
        increment, change, dual_step, dual_slack_step, slacks, max_step = compute_direction(
            self.finite * centering_target - sizes * dual_slack_step * slacks
        )
        sizes = (is_active * np.minimum((1 - np.minimum(gap_ratio, 0.005)) * max_step, 1))[:, None]
        self.residuals = self.residuals + sizes * change
        self.duals += sizes * dual_step
        self.dual_slacks += sizes * dual_slack_step
        self.slacks += sizes * slacks
        return increment, sizes[:, 0]
