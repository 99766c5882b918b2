"""Gaussian observations that approximate each component's likelihood, for reparameterization.

They affect only the efficiency of sampling, so a poor approximation leaves the model exact.
"""

import numpy as np
import pytensor.tensor as pt
from scipy import special

from bayesq.inference.laplace.approximation import LaplaceMixture
from bayesq.inference.modes.search import search_modes
from bayesq.model.factors import DensityFactor, InequalityConstraints
from bayesq.model.functional import Functional
from bayesq.model.gaussian import WeightedResiduals
from bayesq.model.latent_gaussian import ComponentGroup, LatentGaussianModel
from bayesq.model.layout import Layout
from bayesq.symbolic.derivatives import build_gradient
from bayesq.symbolic.unknowns import HyperparameterDraws, evaluate_graph
from bayesq.validation import Floats

# A site whose target is more sds than this from the mode has almost no curvature, as in the linear
# tail of a likelihood. Its square would then only add rounding error.
_MAX_TARGET_SCORE = 1e3
_MAX_VIOLATION_PROBABILITY = 1e-4  # NUTS then reaches a bound about once in a default chain


def find_unconstrained_modes(model: LatentGaussianModel) -> LaplaceMixture:
    """The components' modes without the hard constraints; none where every factor is Gaussian."""
    if model.is_conditionally_gaussian:
        return LaplaceMixture(np.zeros(model.hyperparameters.size), (), [])
    # A fixed seed makes the PyMC model a function of the problem alone.
    return search_modes(model, np.random.default_rng(0), bounds=False).mixture


def are_inactive(bounds: list[InequalityConstraints], fit: LaplaceMixture, layout: Layout) -> bool:
    """Whether the heaviest mode's Gaussian almost never violates these constraints."""
    if not (fit.modes and bounds and all(each.margins.is_linear for each in bounds)):
        return False
    mode, margins = fit.modes[0], Functional.concatenate_all([each.margins for each in bounds])
    matrix = margins.build_matrix(layout)
    variances = mode.factorization.compute_variances((matrix @ fit.models[mode.group].basis).csr)
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = (matrix.dot(mode.state) + margins.offset) / np.sqrt(variances)
    return bool(special.ndtr(-scores).sum() < _MAX_VIOLATION_PROBABILITY)


def build_pseudo_observations(
    model: LatentGaussianModel, fit: LaplaceMixture
) -> list[list[WeightedResiduals]]:
    """For each group, its Gaussian observations and its other factors' expansions at the modes."""
    modes = fit.modes
    hyperparameters = model.hyperparameters.constrain_draws(fit.theta[None]) if modes else {}
    blocks = []
    for index, group in enumerate(model.groups):
        conjugate = [each.noisy for each in group.gaussian_answers]
        rows = [each.build_residuals(model.layout)[0] for each in conjugate if each is not None]
        if own := [mode for mode in modes if mode.group == index]:
            heaviest = {mode.component: mode.state for mode in reversed(own)}
            states = np.array(
                [heaviest.get(k, own[0].state) for k in range(len(group.component_indices))]
            )
            rows += [
                _expand_factor(factor, states, own[0].component, model.layout, hyperparameters)
                for factor in _list_soft_factors(group)
            ]
        blocks.append([each for each in rows if len(each)])
    return blocks


def _list_soft_factors(group: ComponentGroup) -> list[DensityFactor]:
    """The non-Gaussian factors other than hard constraints."""
    return [factor for factor in group.non_gaussian_factors if factor not in group.hard_bounds]


def _expand_factor(
    factor: DensityFactor,
    states: Floats,
    reference_index: int,
    layout: Layout,
    hyperparameters: HyperparameterDraws,
) -> WeightedResiduals:
    """With the factor's gradient at each row of ``states``, and its curvature at one of them."""
    terms, (z, values) = factor.log_terms, factor.log_terms.build_graph()
    matrix, gradient = terms.build_matrix(layout), build_gradient(values.sum(), z)
    centers = matrix.dot(states.T).T
    # The row sums of the Hessian, which are its diagonal for a separable factor.
    derivatives = pt.stack([gradient, build_gradient(gradient.sum(), z)])
    results = evaluate_graph(derivatives, {z: centers + terms.offset}, hyperparameters)
    results = np.broadcast_to(results, (len(states), *results.shape[1:]))
    gradients, weights = results[:, 0], -results[reference_index, 1]
    is_curved = np.isfinite(weights) & (weights * _MAX_TARGET_SCORE**2 > (gradients**2).max(axis=0))
    kept = np.flatnonzero(is_curved)
    targets = centers[:, kept] + gradients[:, kept] / weights[kept]
    return WeightedResiduals.from_matrix(matrix.take_rows(kept), weights[kept], targets.T)
