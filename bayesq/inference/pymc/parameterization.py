"""The free variables that represent the function, in centered or whitened form."""

from dataclasses import dataclass, field

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesq.inference.pymc.builder import ModelBuilder
from bayesq.inference.pymc.conditioned_gaussian import (
    ConditionedGaussian,
    build_state_log_density,
    has_identity_basis,
    is_identity,
)
from bayesq.inference.pymc.constraints import get_linear_constraints, reparameterize_constraints
from bayesq.inference.pymc.coordinates import AddBlock
from bayesq.inference.pymc.mixture import MixtureStructure
from bayesq.model.factors import DensityFactor
from bayesq.model.gaussian import GaussianTerm
from bayesq.posterior.state_variables import CHOICE_NAME
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic

# Limits of the centered form. The first is on a node's variance over that given all other nodes;
# NUTS needs about its square root, 30, in leapfrog steps.
MAX_VARIANCE_INFLATION = 1e3
_MIN_VARIANCE = 1e-4  # PyMC's SMC adds 1e-6 to the variance of its proposals


@dataclass(frozen=True)
class Parameterization:
    """The state, the components' log probabilities given it, and the bounds that it satisfies."""

    state: Tensor
    log_responsibilities: Array
    enforced_factors: list[DensityFactor] = field(default_factory=list)


def has_centered_form(mixture: MixtureStructure) -> bool:
    """Whether the function alone is the state, and has a density."""
    is_constrained = any(conditioned.blocks for conditioned in mixture.priors)
    return len(mixture.model.layout) == 1 and not is_constrained and mixture.have_common_density


def is_centered_preferred(mixture: MixtureStructure) -> bool:
    """Whether NUTS is efficient on the function's own values."""
    priors = [conditioned.prior for conditioned in mixture.priors]
    is_well_conditioned = not get_linear_constraints(mixture) and all(
        map(_is_well_conditioned, priors)
    )
    return is_well_conditioned and has_centered_form(mixture)


def _is_well_conditioned(prior: GaussianTerm) -> bool:
    """Whether a known prior is within the limits of the centered form."""
    rows = prior.rows
    if not has_identity_basis(prior) or is_symbolic(rows.matrix.values, rows.weights):
        return False
    if prior.null_space.size:
        return not len(rows)
    variances = ConditionedGaussian(prior).reference_factorization.compute_variances(
        prior.basis.csr
    )
    variance_inflation = variances * (rows.weights @ rows.matrix.csr**2)
    return bool(
        variance_inflation.max() <= MAX_VARIANCE_INFLATION and variances.min() >= _MIN_VARIANCE
    )


def add_centered_state(variables: ModelBuilder, mixture: MixtureStructure) -> Parameterization:
    """The function as a free variable."""
    name, shape, dims = variables.state_name, variables.state_shape, variables.state_dims
    first = mixture.priors[0].prior

    def build_log_density(f: Tensor) -> Tensor:
        """The mixture's log density at ``f``."""
        return pt.logsumexp(build_log_joint(mixture, f.ravel()))

    if first.null_space.size:
        f = pm.Flat(name, shape=shape, dims=dims)
        variables.add_potential("concepts", build_log_density(f))
    elif not mixture.is_mixture and has_identity_basis(first) and is_identity(first.rows.matrix):
        mean, sd = (first.offset + first.rows.targets)[:, 0], first.rows.weights**-0.5
        mean, sd = (variables.bind_hyperparameters(each).reshape(shape) for each in (mean, sd))
        f = pm.Normal(name, mean, sd, shape=shape, dims=dims)
    else:
        draw, center = (
            build_random_state(mixture, mixture.priors, mixture.log_weights),
            first.offset[:, 0],
        )
        f = variables.add_random_variable(name, shape, build_log_density, draw, center, dims=dims)
    return Parameterization(f.ravel(), build_log_responsibilities(mixture, f.ravel()))


def add_whitened_state(variables: ModelBuilder, mixture: MixtureStructure) -> Parameterization:
    """The function as the image of free white noise, given the constrained values."""
    add_block, name = variables.add_block, f"{variables.name}_white"
    priors, enforced, log_proposal = reparameterize_constraints(variables, mixture, add_block)
    priors, log_densities = add_null_space_variables(variables, priors, add_block)
    log_constrained = mixture.gather_components(log_densities) + mixture.log_feasibility
    count = max(len(each.stochastic_rows) for each in priors)
    choice = add_choice(variables, mixture)
    log_total = compute_log_total(mixture, priors, log_constrained, choice)
    if choice is not None:
        state = select_state(mixture, priors, pm.Normal(name, shape=count), choice)
    else:
        if not has_free_directions(priors[0]):
            white = pt.zeros(count)
        elif mixture.is_mixture:
            log_weights = mixture.log_weights + log_constrained - log_total
            white = _add_mixture_noise(variables, name, mixture, priors, log_weights)
        else:
            white = pm.Normal(name, shape=count)
        state = priors[0].build_states(white)[:, 0]
    variables.add_potential("constraints", log_total - log_proposal)
    return Parameterization(state, build_log_responsibilities(mixture, state, choice), enforced)


def add_choice(variables: ModelBuilder, mixture: MixtureStructure) -> Tensor | None:
    """The component index as a free variable, if it cannot be summed out."""
    if not mixture.needs_choice:
        return None
    p = variables.bind_hyperparameters(np.exp(mixture.log_weights))
    return pm.Categorical(variables.prefix + CHOICE_NAME, p=p)


def compute_log_total(
    mixture: MixtureStructure,
    priors: list[ConditionedGaussian],
    log_constrained: Array,
    choice: Tensor | None,
) -> Array:
    """The log density of the constrained values, from that under each component."""
    if choice is not None:
        return pt.as_tensor(log_constrained)[choice]
    if not any(each.blocks for each in priors):
        return 0.0
    log_joint = mixture.log_weights + log_constrained
    return pt.logsumexp(log_joint) if is_symbolic(log_joint) else np.logaddexp.reduce(log_joint)


def has_free_directions(gaussian: ConditionedGaussian) -> bool:
    """Whether the constraints leave the latent vector any direction that noise can move."""
    return bool(len(gaussian.stochastic_rows) and gaussian.reference_factorization.free_count)


def _add_mixture_noise(
    variables: ModelBuilder,
    name: str,
    mixture: MixtureStructure,
    priors: list[ConditionedGaussian],
    log_weights: Array,
) -> Tensor:
    """Noise that the first component maps to a draw from the whole mixture."""
    first, count = priors[0], len(priors[0].stochastic_rows)
    log_constrained = mixture.gather_components([each.build_log_density() for each in priors])

    def build_log_density(white: Tensor) -> Tensor:
        """The log density of the noise under the mixture."""
        state = first.build_states(white)[:, 0]
        conditionals = build_log_densities(mixture, state) - log_constrained
        reference = conditionals[np.argmin(mixture.columns)]
        standard = pm.logp(pm.Normal.dist(), white).sum()
        return standard + pt.logsumexp(log_weights + conditionals) - reference

    state = build_random_state(mixture, priors, log_weights)
    draw = first.whiten_state(state, pm.Normal.dist(size=count))
    return variables.add_random_variable(name, (count,), build_log_density, draw, np.zeros(count))


def add_null_space_variables(
    variables: ModelBuilder, gaussians: list[ConditionedGaussian], add_block: AddBlock
) -> tuple[list[ConditionedGaussian], list[Array]]:
    """The Gaussians given flat coordinates for their null space, and their blocks' log density."""
    count, *others = {each.null_space.size for each in gaussians}
    if others:
        raise ValueError(
            "The alternatives' answers identify different numbers of flat directions, which one "
            "PyMC model cannot represent. Use a proper concept such as matern(...)."
        )
    if not count:
        return gaussians, [each.build_log_density() for each in gaussians]
    anchors = gaussians[0].null_space.span.anchors
    name = f"{variables.name}_flat"
    values = add_block(name, pm.Flat.dist(shape=count), lambda state: state.ravel()[anchors])
    anchored = [each.constrain_null_space(values) for each in gaussians]
    log_densities = [
        new.build_log_density()
        if old.blocks
        else np.full(old.prior.component_count, old.null_space.compute_log_volume(variables.domain))
        for old, new in zip(gaussians, anchored, strict=True)
    ]
    return anchored, log_densities


def select_state(
    mixture: MixtureStructure,
    priors: list[ConditionedGaussian],
    white: Tensor,
    choice: Tensor | None,
) -> Tensor:
    """The image of ``white`` under the component ``choice``, or else under the first."""
    if choice is None:
        return priors[0].build_states(white)[:, 0]
    states = pt.concatenate([each.build_states(white) for each in priors], axis=1)
    return states[:, pt.as_tensor(mixture.columns)[choice]]


def build_random_state(
    mixture: MixtureStructure,
    priors: list[ConditionedGaussian],
    log_weights: Array,
    choice: Tensor | None = None,
) -> Tensor:
    """A random state from the component ``choice``, or else from the mixture."""
    if choice is None and mixture.is_mixture:
        choice = pm.Categorical.dist(p=pt.special.softmax(pt.as_tensor(log_weights), axis=0))
    white = pm.Normal.dist(size=max(len(each.stochastic_rows) for each in priors))
    return select_state(mixture, priors, white, choice)


def build_log_densities(mixture: MixtureStructure, state: Tensor) -> Tensor:
    """The log prior density of ``state`` under each component."""
    return mixture.gather_components(
        [build_state_log_density(each.prior, state) for each in mixture.priors]
    )


def build_log_joint(mixture: MixtureStructure, state: Tensor) -> Tensor:
    """The log prior density of ``state`` and each component."""
    return mixture.log_weights + build_log_densities(mixture, state)


def build_log_responsibilities(
    mixture: MixtureStructure, state: Tensor, choice: Tensor | None = None
) -> Array:
    """The log prior probability of each component, given ``state`` and any ``choice``."""
    if choice is not None:
        return pt.switch(pt.eq(np.arange(mixture.model.size), choice), 0.0, -np.inf)
    if not mixture.is_mixture:
        return mixture.log_weights
    return pt.special.log_softmax(build_log_joint(mixture, state), axis=0)
