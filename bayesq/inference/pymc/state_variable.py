"""The state as one free variable, so that a trace of the state alone determines the model.

PyMC's predictive and log density functions read every free variable from the trace. Here the
white noise is only the unconstrained value of that variable.

A mixture maps the same noise through a Gaussian approximation of each component's posterior, and
one more coordinate selects among the results in proportion to their densities. The density of the
coordinates is then smooth and nearly standard normal, however far apart the components are. This
is the Warp-U transformation (Wang, Jones and Meng 2022, "Warp bridge sampling: the next
generation").
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesq.inference.pymc import parameterization
from bayesq.inference.pymc.builder import ModelBuilder
from bayesq.inference.pymc.conditioned_gaussian import ConditionedGaussian
from bayesq.inference.pymc.constraints import (
    ConstrainedPriors,
    get_linear_constraints,
    reparameterize_constraints,
)
from bayesq.inference.pymc.coordinates import CoordinateBlocks
from bayesq.inference.pymc.mixture import MixtureStructure
from bayesq.inference.pymc.parameterization import Parameterization
from bayesq.inference.pymc.pseudo_observations import (
    are_inactive,
    build_pseudo_observations,
    find_unconstrained_modes,
)
from bayesq.model.factors import DensityFactor, drop_exact_observations
from bayesq.model.gaussian import WeightedResiduals
from bayesq.model.layout import Layout, get_state_size
from bayesq.symbolic.graphs import Array, Tensor, vectorize_outputs
from bayesq.symbolic.unknowns import substitute_variables

# Each group adds a factorization to the compiled graph. Beyond this many, mixtures of observations
# alone share the prior's map.
_MAX_OBSERVATION_GROUPS = 16


def is_warped(mixture: MixtureStructure) -> bool:
    """Whether each component has its own map from the noise to the state."""
    return mixture.is_mixture or 1 < len(mixture.model.groups) <= _MAX_OBSERVATION_GROUPS


def add_state_variable(variables: ModelBuilder, mixture: MixtureStructure) -> Parameterization:
    """Add the state, distributed as its prior given the noise-free observations."""
    blocks, bounds = CoordinateBlocks(), get_linear_constraints(mixture)
    fit = find_unconstrained_modes(mixture.model) if is_warped(mixture) else None
    # All components share the coordinates of transformed bounds, which can keep NUTS in one.
    if fit is not None and are_inactive(bounds, fit, mixture.model.layout):
        bounded, enforced, log_proposal = ConstrainedPriors(mixture.priors, [], 0.0)
    else:
        bounded, enforced, log_proposal = reparameterize_constraints(
            variables, mixture, blocks.add_block
        )
    warped_blocks = replace(blocks, blocks=list(blocks.blocks))
    priors, log_densities = parameterization.add_null_space_variables(
        variables, bounded, blocks.add_block
    )
    log_constrained = mixture.gather_components(log_densities) + mixture.log_feasibility
    choice = parameterization.add_choice(variables, mixture)
    log_total = parameterization.compute_log_total(mixture, priors, log_constrained, choice)
    log_weights = mixture.log_weights + log_constrained - log_total
    draw = parameterization.build_random_state(mixture, priors, log_weights, choice)
    # SMC needs the density of the coordinates to be that of the draws, so the density of the
    # constrained values is a potential. An improper prior has no draws, and needs no potential.
    log_correction = log_total - log_proposal
    has_potential = any(each.blocks for each in priors) and not bounded[0].null_space.size
    invert_blocks = replace(blocks, blocks=list(blocks.blocks)).invert_blocks

    def build_log_potential(state: Tensor) -> Array:
        """The log correction as a function of ``state``."""
        return (
            substitute_variables([log_correction], invert_blocks(state))[0]
            if has_potential
            else 0.0
        )

    if fit is not None and any(map(parameterization.has_free_directions, priors)):
        blocks = warped_blocks
        sites = build_pseudo_observations(mixture.model, fit)
        state, log_density = _warp_components(variables, mixture, bounded, sites, blocks, choice)
        log_factor = log_density - log_proposal - build_log_potential(state)
    else:
        white = _add_noise(blocks, priors, priors[0].whiten_state)
        state = parameterization.select_state(mixture, priors, white, choice)
        log_factor = 0.0 if has_potential else log_correction
    state = pt.specify_shape(state, get_state_size(mixture.model.layout))
    if blocks.blocks:

        def build_log_prior(value: Tensor) -> Tensor:
            """The prior's log density, given the discrete choice if there is one."""
            if choice is None:
                return pt.logsumexp(parameterization.build_log_joint(mixture, value.ravel()))
            return parameterization.build_log_densities(mixture, value.ravel())[choice]

        graphs = blocks.build_reparameterization(state.reshape(variables.state_shape), log_factor)
        state = variables.add_whitened_variable(build_log_prior, draw, graphs).ravel()
    variables.add_potential("constraints", build_log_potential(state))
    log_responsibilities = parameterization.build_log_responsibilities(mixture, state, choice)
    return Parameterization(state, log_responsibilities, enforced)


def _add_noise(
    blocks: CoordinateBlocks,
    gaussians: list[ConditionedGaussian],
    whiten: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """A block of white noise, unless the constraints determine the state."""
    count = max(len(each.stochastic_rows) for each in gaussians)
    if not any(map(parameterization.has_free_directions, gaussians)):
        return pt.zeros(count)
    return blocks.add_block(
        "white", pm.Normal.dist(size=count), lambda x: whiten(x.ravel(), pm.Normal.dist(size=count))
    )


def _warp_components(
    variables: ModelBuilder,
    mixture: MixtureStructure,
    priors: list[ConditionedGaussian],
    sites: list[list[WeightedResiduals]],
    blocks: CoordinateBlocks,
    choice: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The state, and the log density of the blocks relative to their own distributions.

    The density leaves out the factors that the model adds as functions of the state.
    """
    model = mixture.model

    gaussians = [
        replace(priors[index], blocks=(*priors[index].blocks, *own))
        for index, own in zip(mixture.prior_indices, sites, strict=True)
    ]
    gaussians, log_masses = parameterization.add_null_space_variables(
        variables, gaussians, blocks.add_block
    )
    # The inverse draws the component given the state; both of its blocks need the same draw.
    gumbel = pm.Gumbel.dist(0, 1, size=model.size)

    def draw_component(state: Tensor) -> Tensor:
        """The chosen component, or a draw of it given ``state``."""
        if choice is not None:
            return choice
        log_odds = parameterization.build_log_responsibilities(mixture, state.ravel())
        return pt.argmax(log_odds + mixture.build_component_log_factors(state.ravel()) + gumbel)

    def whiten_state(state: Tensor, noise: Tensor) -> Tensor:
        """The noise for ``state`` under its component."""
        component, candidates = draw_component(state), []
        for group, gaussian in zip(model.groups, gaussians, strict=True):
            column = pt.argmax(pt.eq(group.component_indices, component))
            own = gaussian.whiten_state(state, noise, column)
            candidates.append(noise[: len(gaussian.stochastic_rows)].set(own))
        indices = [np.full(len(g.component_indices), i) for i, g in enumerate(model.groups)]
        return pt.stack(candidates)[pt.as_tensor(mixture.order_by_component(indices))[component]]

    white = _add_noise(blocks, gaussians, whiten_state)
    states, log_priors, log_shared, log_own = [], [], [], []
    for group, gaussian, log_mass, rows in zip(
        model.groups, gaussians, log_masses, sites, strict=True
    ):
        states.append((own := gaussian.build_states(white)).T)
        squares = [
            each.weights[:, None] * (each.matrix.dot(own) - each.targets) ** 2 for each in rows
        ]
        log_priors.append(log_mass + sum(each.sum(axis=0) for each in squares) / 2)
        sum_factors = partial(_sum_log_factors, states=own, layout=model.layout)
        log_shared.append(sum_factors(mixture.shared_factors))
        log_own.append(sum_factors([f for f in group.factors if f not in mixture.shared_factors]))
    states, log_prior, shared, own = (
        pt.as_tensor(mixture.order_by_component(each))
        for each in (states, log_priors, log_shared, log_own)
    )
    log_prior += mixture.log_feasibility
    if choice is not None:
        return states[choice], log_prior[choice]

    log_joint = mixture.log_weights + log_prior + shared + own - mixture.log_normalizers
    probabilities = pt.special.softmax(log_joint, axis=0)
    edges = pt.cumsum(probabilities)

    def draw_selector(state: Tensor) -> Tensor:
        """A standard normal within the interval that selects the component of ``state``."""
        component = draw_component(state)
        level = edges[component] - probabilities[component] * pm.Uniform.dist(size=1)
        return pm.math.probit(pt.clip(level, np.finfo(float).tiny, 1 - np.finfo(float).epsneg))

    selector = blocks.add_block("selector", pm.Normal.dist(size=1), draw_selector)
    component = (edges[:-1] < pm.math.invprobit(selector)).sum()
    state = states[component]
    log_responsibilities = parameterization.build_log_responsibilities(mixture, state)
    added = shared[component] + mixture.build_log_own_factor(state, log_responsibilities)
    return state, pt.logsumexp(log_joint) - pt.switch(pt.isinf(added), 0.0, added)


def _sum_log_factors(factors: list[DensityFactor], states: Tensor, layout: Layout) -> Array:
    """The log of the product of ``factors`` at each column of ``states``."""
    total = pt.zeros(states.shape[1])
    for factor in drop_exact_observations(factors):
        terms = factor.log_terms
        z, values = terms.build_graph()
        predictors = terms.build_matrix(layout).dot(states).T + terms.offset
        total += vectorize_outputs([values.sum()], {z: predictors})[0]
    return total
