"""Whether a model is proper, as a prior must be to be sampled or normalized."""

import numpy as np
from scipy import optimize, sparse

from bayesq.model.factors import InequalityConstraints, flatten_factors
from bayesq.model.latent_gaussian import ComponentGroup, LatentGaussianModel
from bayesq.model.null_space import describe_null_space
from bayesq.symbolic.unknowns import has_flat_prior


def describe_impropriety(form: LatentGaussianModel) -> str | None:
    """A description of what makes the model improper; None if it is proper."""
    for unknown in form.unknowns:
        if has_flat_prior(unknown):
            return f"unknown {unknown.name!r}"
    for group in form.groups:
        if group.unidentified_space.size:
            return describe_null_space(group.unidentified_space, form.domain)
        if group.gaussian.null_space.size and has_recession_direction(group):
            return describe_null_space(group.gaussian.null_space, form.domain)
    return None


def has_recession_direction(group: ComponentGroup) -> bool:
    """Whether the null space has a direction along which no constraint's slack decreases."""
    gaussian, null_space, margins = group.gaussian, group.gaussian.null_space, []
    for factor in flatten_factors(group.non_gaussian_factors):
        if isinstance(factor, InequalityConstraints) and factor.functional.is_linear:
            margins.append(factor.margins.build_matrix(gaussian.layout).csr)
        else:
            null_space = null_space.restrict_by_rows(
                factor.build_identifying_rows(gaussian.layout) @ gaussian.null_state_map
            )
    if not (margins and null_space.size):
        return False
    rows, directions = sparse.vstack(margins), gaussian.null_state_map @ null_space.span.basis
    sizes = (abs(rows) @ abs(directions)).sum(axis=1)
    growth = sparse.diags_array(1 / np.where(sizes > 0, sizes, 1)) @ rows @ directions
    is_nondecreasing = optimize.LinearConstraint(growth, 0, 1)
    best = optimize.milp(
        -growth.sum(axis=0), constraints=is_nondecreasing, bounds=optimize.Bounds()
    )
    # The optimum is 0 without such a direction, and at most -1 with one.
    return not best.success or best.fun < -0.5
