"""The marginal energy of a Gaussian, as weighted residuals of the function alone."""

import numpy as np

from bayesq.model.gaussian import GaussianTerm, WeightedResiduals
from bayesq.specification.matrix_operators import check_dense_size
from bayesq.symbolic.graphs import is_symbolic
from bayesq.symbolic.matrix import Matrix

_MIN_SINGULAR_RATIO = 1e-7  # its square, a ratio of variances, is 45 times the machine epsilon


def build_marginal_residuals(gaussian: GaussianTerm) -> WeightedResiduals:
    """Residuals of ``f - offset``. Auxiliary latent variables are marginalized densely."""
    domain = gaussian.domain
    if gaussian.is_direct and gaussian.width == domain.size:
        if gaussian.rows.exact.any():
            raise ValueError(
                "A centered concept is singular: the distance to a function with another mean is "
                "infinite. Take the distance to the concept without .centered()."
            )
        return gaussian.rows
    check_dense_size(domain, "The distance to this concept")
    rows = gaussian.constrain_null_space(gaussian.null_space)[0].rows
    function, _ = gaussian.get_function_map()
    if is_symbolic(function.values, rows.matrix.values, rows.weights, rows.targets):
        raise ValueError(
            "The distance to a Matérn, kernel, like or sum needs known parameters. Scale the "
            "distance by an unknown instead."
        )
    factor = rows.factorize_precision()
    others = np.setdiff1d(np.arange(domain.size), gaussian.null_space.span.anchors)
    root = function.dot(factor.apply_covariance_root(np.eye(factor.free_count)))[others]
    left, singular, _ = np.linalg.svd(root, full_matrices=False)
    if len(singular) < len(others) or singular[-1] < _MIN_SINGULAR_RATIO * singular[0]:
        raise ValueError(
            "This concept is singular: the distance to most functions is infinite. Add "
            "independent(sd) with a small sd to it, as a sum."
        )
    whitening = (
        left.T @ gaussian.null_space.annihilator[others].toarray()
        if gaussian.null_space.size
        else left.T
    )
    return WeightedResiduals.from_matrix(
        Matrix.from_numeric(whitening), singular**-2.0, whitening @ function.dot(factor.mean)
    )
