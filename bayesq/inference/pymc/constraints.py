"""Linear inequality constraints as transformed free variables of a PyMC model.

The distribution of such a variable only provides the transform and SMC's initial particles. A
potential replaces its density with that of the prior.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms
from scipy import special

from bayesq.inference.pymc.builder import ModelBuilder
from bayesq.inference.pymc.conditioned_gaussian import ConditionedGaussian
from bayesq.inference.pymc.coordinates import AddBlock, Inverse
from bayesq.inference.pymc.facets import Facets, find_facets
from bayesq.inference.pymc.mixture import MixtureStructure
from bayesq.model.factors import DensityFactor, InequalityConstraints
from bayesq.model.layout import Layout
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.unknowns import evaluate_at_support_point
from bayesq.validation import Floats


class ConstrainedPriors(NamedTuple):
    """The priors given the new variables, the constraints that they enforce, and their density."""

    priors: list[ConditionedGaussian]
    enforced_factors: list[DensityFactor]
    log_proposal: Array


class _IntervalConstraint(NamedTuple):
    """``lower ≤ matrix @ state + offset ≤ upper``."""

    matrix: Matrix
    offset: Floats
    lower: Array
    upper: Array


def get_linear_constraints(mixture: MixtureStructure) -> list[InequalityConstraints]:
    """The hard linear constraints common to all components."""
    limits = [
        factor for factor in mixture.shared_factors if isinstance(factor, InequalityConstraints)
    ]
    return [bound for bound in limits if bound.is_hard and bound.functional.is_linear]


def reparameterize_constraints(
    variables: ModelBuilder, mixture: MixtureStructure, add_block: AddBlock
) -> ConstrainedPriors:
    """Add coordinates for each block of linearly independent constrained functionals.

    Dependent constraints are often redundant, as ``increasing() & bounded(0, 1)`` is at interior
    nodes. The nonredundant ones may be independent, or define a simplex.
    """
    priors, layout = mixture.priors, mixture.model.layout
    intervals = {
        bound: _build_interval_constraint(bound, layout)
        for bound in get_linear_constraints(mixture)
    }
    intervals = {bound: interval for bound, interval in intervals.items() if len(interval.offset)}
    enforced: list[DensityFactor] = []
    chosen: list[_IntervalConstraint] = []
    for bound, interval in intervals.items():
        if _are_independent(
            priors, Matrix.stack_rows([each.matrix for each in (*chosen, interval)])
        ):
            enforced.append(bound)
            chosen.append(interval)
    # Facets are found numerically, so the original constraints also remain as potentials.
    if (
        len(enforced) < len(intervals)
        and (facets := find_facets(list(intervals), layout)) is not None
    ):
        matrix, ends = Matrix.from_numeric(facets.matrix), np.zeros(len(facets.offset))
        if _are_independent(priors, matrix):
            enforced, chosen = [], [_IntervalConstraint(matrix, facets.offset, ends, ends + np.inf)]
        elif facets.max_slacks is not None and _are_independent(
            priors, matrix.take_rows(slice(-1))
        ):
            return _reparameterize_simplex(f"{variables.prefix}bounded", priors, facets, add_block)
    log_proposal = 0.0
    for index, (matrix, offset, lower, upper) in enumerate(chosen):
        mean, sd = _estimate_location_scale(priors, matrix)
        low, high = (
            _standardize_bound(variables, end, mean + offset, sd) for end in (lower, upper)
        )
        name = f"{variables.prefix}bounded" + (f"_{index}" if index else "")
        invert = partial(_standardize_state, matrix, mean, sd)
        scores, log_density = _add_truncated_scores(name, len(offset), low, high, invert, add_block)
        log_proposal += log_density - np.log(sd).sum()
        priors = [conditioned.add_constraint(matrix, mean + sd * scores) for conditioned in priors]
    return ConstrainedPriors(priors, enforced, log_proposal)


def _build_interval_constraint(bound: InequalityConstraints, layout: Layout) -> _IntervalConstraint:
    """The entries with at least one finite bound."""
    lower, upper, functional = bound.lower, bound.upper, bound.functional
    index = np.arange(functional.size)
    if not is_symbolic(lower, upper):
        index = np.flatnonzero(np.isfinite(lower) | np.isfinite(upper))
    matrix = functional.build_matrix(layout).take_rows(index)
    return _IntervalConstraint(matrix, functional.offset[index], lower[index], upper[index])


def _reparameterize_simplex(
    name: str, priors: list[ConditionedGaussian], facets: Facets, add_block: AddBlock
) -> ConstrainedPriors:
    """Parameterize a simplex by barycentric coordinates: each slack over its maximum."""
    assert facets.max_slacks is not None
    count, max_slacks = len(facets.offset), facets.max_slacks[:-1]
    invert = partial(
        _standardize_state, Matrix.from_numeric(facets.matrix), -facets.offset, facets.max_slacks
    )
    barycentric = add_block(name, pm.Dirichlet.dist(np.ones(count)), invert)
    matrix, values = (
        Matrix.from_numeric(facets.matrix[:-1]),
        max_slacks * barycentric[:-1] - facets.offset[:-1],
    )
    log_density = special.gammaln(count) - np.log(max_slacks).sum()
    return ConstrainedPriors(
        [conditioned.add_constraint(matrix, values) for conditioned in priors], [], log_density
    )


def _add_truncated_scores(
    name: str, size: int, lower: Tensor, upper: Tensor, invert: Inverse, add_block: AddBlock
) -> tuple[Tensor, Tensor]:
    """Standard scores within bounds, of which one may be None, and their log density.

    The inverses are clipped, because rounding can move a state just outside its bounds.
    """
    end, sign = (lower, 1) if upper is None else (upper, -1)
    is_one_sided = (lower is None) != (upper is None)
    if is_one_sided and np.isfinite(evaluate_at_support_point([end])[0]).all():
        # Under PyMC's log transform a Gaussian tail is so steep that NUTS diverges on it.
        proposal = pm.HalfNormal.dist(1.5 * (1 + pt.maximum(-sign * end, 0)), shape=size)
        margin = add_block(
            name, proposal, lambda x: pt.maximum(sign * (invert(x) - end), 0), transforms.log_exp_m1
        )
        return end + sign * margin, pm.logp(proposal, margin, warn_rvs=False).sum()
    proposal = pm.TruncatedNormal.dist(0, 1, lower=lower, upper=upper, shape=size)
    ends = -np.inf if lower is None else lower, np.inf if upper is None else upper
    scores = add_block(name, proposal, lambda x: pt.clip(invert(x), *ends))
    return scores, pm.logp(proposal, scores, warn_rvs=False).sum()


def _standardize_state(matrix: Matrix, mean: Array, sd: Array, state: Tensor) -> Tensor:
    """The standard scores of ``matrix @ state``."""
    return (matrix.dot(state.ravel()) - mean) / sd


def _are_independent(priors: list[ConditionedGaussian], matrix: Matrix) -> bool:
    """Whether `_is_independent` holds under every prior."""
    return all(_is_independent(conditioned, matrix) for conditioned in priors)


def _is_independent(conditioned: ConditionedGaussian, matrix: Matrix) -> bool:
    """Whether ``matrix @ state`` has a density under the Gaussian."""
    if (
        matrix.shape[0]
        > conditioned.reference_factorization.free_count + conditioned.null_space.size
    ):
        return False
    # The rank of a kernel can change with its parameters.
    if is_symbolic(conditioned.prior.basis.values) and matrix.shape[0] > 1:
        return False
    constrained = conditioned.add_constraint(matrix, np.zeros(matrix.shape[0]))
    return (
        constrained.reference_factorization.redundant_count
        == conditioned.reference_factorization.redundant_count
    )


def _estimate_location_scale(
    priors: list[ConditionedGaussian], matrix: Matrix
) -> tuple[Array, Array]:
    """A mean and sd for each row of ``matrix`` that cover all components."""
    means, variances = zip(
        *(conditioned.compute_reference_moments(matrix) for conditioned in priors), strict=True
    )
    sd = np.sqrt(np.max(variances, axis=0) + np.hstack(means).var(axis=1))
    if priors[0].null_space.size:
        sd = np.full_like(sd, sd.max() or 1.0)
    return np.hstack(means).mean(axis=1), sd


def _standardize_bound(
    variables: ModelBuilder, end: Array, mean: Array, sd: Array
) -> Tensor | None:
    """The bound as a standard score; None if it is absent from all entries."""
    if not is_symbolic(end) and np.isinf(end).all():
        return None
    return variables.bind_hyperparameters((end - mean) / sd)
