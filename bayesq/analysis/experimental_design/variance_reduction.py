"""The reduction of a squared loss over many entries, computed from marginal variances.

With ``W`` the loss's weights, observing ``a`` reduces it by ``aᵀ Σ W Σ a / var(observation)``. The
numerator is ``-d/dε aᵀ (Σ⁻¹ + ε W)⁻¹ a`` at zero, which needs no covariances.
"""

import numpy as np

from bayesq.analysis.linear_moments import LinearMoments
from bayesq.model.gaussian import WeightedResiduals
from bayesq.posterior.belief import Belief
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats

_DIFFERENCE_STEP = (
    5e-4  # ε times the largest eigenvalue of Σ W; the error is about twice its square
)
_VERIFIED_COUNT = 8  # largest gains, and as many evenly spaced ones, are verified by exact solves
_TOLERANCE = 1e-5  # of the largest gain


def compute_variance_reductions(
    belief: Belief,
    candidate: LinearMoments,
    target: LinearMoments,
    weights: Floats,
    predictive_variances: Floats,
) -> Floats | None:
    """Each candidate's gain; None if exact solves at a few of them do not confirm it."""
    groups = belief.problem.form.groups
    if len(groups) > 1 or not (largest := _estimate_largest_eigenvalue(target, weights)) > 0:
        return None
    posterior_rows, used = groups[0].gaussian.rows, weights > 0
    added = WeightedResiduals.from_matrix(
        Matrix.from_numeric(target.rows[0][used]), weights[used] * _DIFFERENCE_STEP / largest
    )
    rows = WeightedResiduals.stack_blocks(
        [posterior_rows, added], posterior_rows.matrix.shape[1], groups[0].gaussian.component_count
    )
    doubled = np.r_[posterior_rows.weights, 2 * added.weights]
    once, twice = (
        candidate.variances[0]
        - rows.symbolic_factorization.factorize(
            rows.matrix.values, w, rows.targets
        ).compute_variances(candidate.rows[0])
        for w in (rows.weights, doubled)
    )
    gains = np.maximum(2 * once - twice / 2, 0) * largest / _DIFFERENCE_STEP / predictive_variances
    spaced = np.linspace(0, candidate.size - 1, _VERIFIED_COUNT).astype(np.intp)
    checked = np.r_[np.argsort(gains)[-_VERIFIED_COUNT:], spaced]
    exact = (
        candidate.select_entries(checked).compute_covariance(target)[0] ** 2
        @ weights
        / predictive_variances[checked]
    )
    return gains if abs(gains[checked] - exact).max() <= _TOLERANCE * exact.max() else None


def _estimate_largest_eigenvalue(target: LinearMoments, weights: Floats) -> float:
    """Of ``Σ W``, roughly, by a few steps of power iteration."""
    rows, factor, size = target.rows[0], target.components[0].factorization, 0.0
    vector = np.random.default_rng(0).standard_normal(target.size)
    for _ in range(5):
        vector = rows @ factor.solve(rows.T @ (weights * vector / np.linalg.norm(vector)))
        if not (size := float(np.linalg.norm(vector))):
            break
    return size
