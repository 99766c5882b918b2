"""Compiles a list of mixture components to a `LatentGaussianModel`."""

from collections.abc import Hashable, Sequence

import numpy as np

from bayesq.domains import Domain
from bayesq.model import gaussian_algebra
from bayesq.model.factors import Observations, flatten_factors
from bayesq.model.gaussian import GaussianTerm
from bayesq.model.latent_gaussian import ComponentGroup, LatentGaussianModel
from bayesq.model.layout import build_layout, list_block_sizes
from bayesq.specification.expansion import Component, expand_likelihood_mixtures
from bayesq.specification.gaussian_prior import build_gaussian, compute_operator_key
from bayesq.specification.statements import And
from bayesq.symbolic.graphs import stack_arrays

# ORs of answers become components up to these counts, and stay factors beyond them. A component
# costs one factorization in closed form (10 binary ORs), but a mode search in a sampler (3).
MAX_EXPANDED_EXACTLY = 1_024
MAX_EXPANDED_FOR_SAMPLING = 8


def compile_model(
    domain: Domain, components: Sequence[Component], beta: float
) -> LatentGaussianModel:
    """The normal form of ``components``, with their ORs of answers expanded if they are few."""
    model = _group_components(domain, components, beta)
    is_conjugate = not model.unknowns and all(
        isinstance(factor, Observations) and factor.is_gaussian
        for group in model.groups
        for factor in flatten_factors(group.factors)
    )
    limit = MAX_EXPANDED_EXACTLY if is_conjugate else MAX_EXPANDED_FOR_SAMPLING
    expanded = expand_likelihood_mixtures(components, limit)
    return model if len(expanded) == len(components) else _group_components(domain, expanded, beta)


def _group_components(
    domain: Domain, components: Sequence[Component], beta: float
) -> LatentGaussianModel:
    """Group the components that differ only in their templates, and build their Gaussians."""
    indices_by_key: dict[Hashable, list[int]] = {}
    for index, component in enumerate(components):
        key = compute_operator_key(And(component.concepts)), component.factors
        indices_by_key.setdefault(key, []).append(index)
    members = [[components[i] for i in indices] for indices in indices_by_key.values()]

    noise_sizes = {
        block: term.shape[1]
        for factors in dict.fromkeys(component.factors for component in components)
        for factor in flatten_factors(factors)
        for block, term in factor.predictor.terms.items()
        if block.kind == "noise"
    }
    # Groups that differ only in their answers share the prior, and its normalizing constant.
    prior_keys = [tuple(component.concepts for component in group) for group in members]
    priors: dict[Hashable, GaussianTerm] = {}
    for concepts in dict.fromkeys(prior_keys):
        prior = build_gaussian(domain, [And(each) for each in concepts], beta)
        priors[concepts] = gaussian_algebra.append_noise_variables(prior, noise_sizes, beta)
    layout = build_layout(
        block for prior in priors.values() for block in list_block_sizes(prior.layout)
    )
    priors = {key: prior.arrange_state(layout) for key, prior in priors.items()}

    scopes = {scope for component in components for scope in component.scopes}
    normalizers = {scope: compile_model(scope[0].domain, scope, beta) for scope in scopes}
    groups = [
        ComponentGroup(
            np.array(indices),
            stack_arrays([component.log_weight for component in group]),
            priors[key],
            group[0].factors,
            tuple(tuple(normalizers[scope] for scope in component.scopes) for component in group),
        )
        for key, indices, group in zip(prior_keys, indices_by_key.values(), members, strict=True)
    ]
    paths = tuple(component.paths for component in components)
    return LatentGaussianModel(domain, layout, tuple(groups), paths)
