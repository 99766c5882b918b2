"""Identifies directions of a Gaussian's null space, with the normalizer in closed form."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from bayesq.linalg import NullSpace
from bayesq.model.gaussian import LOG_TWO_PI, GaussianTerm, WeightedResiduals
from bayesq.model.gaussian_algebra import add_gaussians
from bayesq.model.null_space import PriorNullSpace
from bayesq.symbolic.matrix import Matrix

# An indicator function has entries 0 and 1, so a larger residual is no rounding error.
_MEMBERSHIP_TOLERANCE = 1e-8


def add_flat_levels(gaussian: GaussianTerm, indicators: sparse.csr_array) -> GaussianTerm:
    """The sum with a flat multiple of each column of ``indicators`` that is not flat already."""
    span, count = gaussian.null_space.span, gaussian.component_count
    residuals = abs(indicators - span.basis @ indicators[span.anchors]).max(axis=0).toarray()
    columns = indicators[:, np.flatnonzero(residuals > _MEMBERSHIP_TOLERANCE)]
    if not columns.shape[1]:
        return gaussian
    no_rows = WeightedResiduals.from_matrix(Matrix.build_zeros(0, columns.shape[1]))
    null_space = PriorNullSpace(NullSpace.from_basis(columns))
    levels = GaussianTerm.from_residuals(gaussian.domain, no_rows, null_space)
    levels = replace(levels, basis=Matrix.from_numeric(columns), is_direct=False)
    return add_gaussians([gaussian, levels.set_means(np.zeros((columns.shape[0], count)), count)])


def identify_null_space(gaussian: GaussianTerm, rows: WeightedResiduals) -> GaussianTerm:
    """The product with numeric ``rows`` on ``f`` that are independent on the null space.

    Such rows leave the distribution of every other direction alone, so the normalizing constant
    changes by a factor that depends on no hyperparameter.
    """
    on_state = replace(rows, matrix=rows.matrix.shift_columns(0, gaussian.basis.shape[0]))
    product = gaussian.multiply_residuals(on_state)
    before, after = gaussian.null_space, product.null_space
    assert before.size == after.size + len(rows)
    # Maps coordinates in `before` to the values of the rows and the coordinates in `after`.
    jacobian = sparse.vstack([rows.matrix.csr, after.coordinate_map]) @ before.span.basis
    log_factor = (
        (LOG_TWO_PI - np.log(rows.weights[~rows.exact])).sum() / 2
        - np.linalg.slogdet(jacobian.toarray())[1]
        + before.compute_log_volume(gaussian.domain)
        - (after.compute_log_volume(gaussian.domain) if after.size else 0)
    )
    return replace(product, analytic_log_normalizer=lambda: gaussian.log_normalizer + log_factor)
