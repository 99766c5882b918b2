"""Predictive marginals: a closed form or quadrature where one exists, else a sum over draws."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from scipy import special

from bayesq.lazy_imports import stats
from bayesq.likelihoods import devices
from bayesq.likelihoods.devices.base import ClosedFormDevice, evaluate_parameter
from bayesq.model.functional import Functional
from bayesq.model.log_concavity import identify_link
from bayesq.model.measurement import Measurement, check_range
from bayesq.posterior.base import Posterior
from bayesq.posterior.compound import CompoundDistribution, Link
from bayesq.posterior.derived_distributions import CensoredDistribution, ConditionalDistribution
from bayesq.posterior.distribution import MarginalDistribution, compute_log_weighted_sum
from bayesq.posterior.draws import Draws
from bayesq.posterior.graph_device import NumericDevice, build_numeric_device
from bayesq.posterior.marginals import Marginals
from bayesq.symbolic.graphs import Array
from bayesq.symbolic.unknowns import HyperparameterDraws, build_batch_function, find_unknowns
from bayesq.validation import Floats

PLUG_IN_DRAWS = 10_000  # for a point mass without a closed form: a Monte Carlo error of 1% of an sd


class _LatentMixture(NamedTuple):
    """``q = link(z)``, where ``z`` is a mixture with ``weights`` that may differ by entry."""

    marginals: Marginals
    weights: Floats
    link: Link | None
    hyperparameters: HyperparameterDraws  # one row per mixture component, or one shared row
    link_name: str | None = None


def build_exact_marginals(
    posterior: Posterior, measurement: Measurement
) -> MarginalDistribution | None:
    """The marginals without any draws, if the posterior and the functional permit it."""
    latent = _build_latent_mixture(posterior, measurement)
    return latent and _apply_device(latent, measurement.device)


def build_sampled_marginals(
    posterior: Posterior, measurement: Measurement
) -> MarginalDistribution | None:
    """The device's distribution averaged over draws; None if the device has no CDF."""
    inner = measurement.device
    inner = inner.device if isinstance(inner, devices.Censored) else inner
    if measurement.placeholders and not inner.has_closed_form:
        return None
    q, device = _draw_device_inputs(posterior, measurement, is_joint=False)
    marginals = Marginals.from_draws(q.x)
    latent = _LatentMixture(marginals, marginals.weights[:, None], None, q.hyperparameters)
    return _apply_device(latent, device)


def build_conditionals(
    posterior: Posterior, measurement: Measurement
) -> MarginalDistribution | None:
    """The distribution given each draw, if the device has a closed form."""
    if not measurement.device.has_closed_form:
        return None
    q, device = _draw_device_inputs(posterior, measurement)
    assert isinstance(device, ClosedFormDevice)
    check_range(q.x, device)
    return ConditionalDistribution(device.fix_hyperparameters(q.hyperparameters), q.x)


def compute_log_density(
    posterior: Posterior, measurement: Measurement, marginals: MarginalDistribution, y: Floats
) -> Floats:
    """The log predictive density, or probability, of each entry of ``y``."""
    device, hyperparameters = measurement.device, posterior.hyperparameter_draws
    if isinstance(device, devices.Gaussian):
        if isinstance(marginals, Marginals) and marginals.is_continuous:
            terms = stats.norm.logpdf(y, marginals.loc, marginals.scale)
            return compute_log_weighted_sum(terms, marginals.weights[:, None], axis=0)
        if not (measurement.placeholders or np.all(evaluate_parameter(device.sd, hyperparameters))):
            raise ValueError("An exact reading has no density under this belief; give it noise.")
    y, q = device.checked(y), pt.dvector()
    compound = marginals.inner if isinstance(marginals, CensoredDistribution) else marginals
    if isinstance(marginals, CensoredDistribution) and isinstance(compound, Marginals):
        scores = (np.clip(y, marginals.lower, marginals.upper) - compound.loc) / compound.scale
        terms = stats.norm.logpdf(scores) - np.log(compound.scale)
        terms = np.where(y <= marginals.lower, special.log_ndtr(scores), terms)
        terms = np.where(y >= marginals.upper, special.log_ndtr(-scores), terms)
        return compute_log_weighted_sum(terms, compound.weights[:, None], axis=0)
    if isinstance(compound, CompoundDistribution) and compound.scale is not None:
        log_terms = device.logp(q, y)
        if not _varies_by_row([log_terms], hyperparameters):
            log_term = build_batch_function(log_terms, [q], hyperparameters)
            return compound.compute_log_expectation(log_term, y)
    draws = posterior.draw_functional(measurement.inputs)
    terms = measurement.compute_log_density(draws.x, y, draws.hyperparameters)
    return special.logsumexp(terms, axis=0) - np.log(len(terms))


def _build_latent_mixture(posterior: Posterior, measurement: Measurement) -> _LatentMixture | None:
    """None unless each entry is a function of one mixture of normals."""
    log_weights, located = measurement.location_log_weights, measurement.location_functionals
    if posterior.is_sampled or (measurement.block_count > 1 and not located):
        return None
    functionals, link, link_name = located or (measurement.inputs,), None, None
    if posterior.is_point:
        point = posterior.hyperparameter_means, int(posterior.log_weights.argmax())
        functionals = tuple(functional.fix_extensions(*point) for functional in functionals)
    first, hyperparameters = functionals[0], posterior.hyperparameter_draws
    is_deterministic = posterior.is_point and first.build_noise_matrix(posterior.layout) is None
    if not (first.is_linear or is_deterministic):
        if (link := _build_entrywise_link(first, hyperparameters)) is None:
            return None
        functionals, link_name = tuple(map(_get_link_argument, functionals)), identify_link(first)
    parts = [_compute_marginals(posterior, functional) for functional in functionals]
    if log_weights is None:
        return _LatentMixture(parts[0], parts[0].weights[:, None], link, hyperparameters, link_name)
    # Under input noise there is a component for each location and each Gaussian.
    weights = np.exp(log_weights)[:, None] * parts[0].weights[:, None]
    weights = weights.reshape(-1, measurement.size)
    locs, scales = zip(*(np.broadcast_arrays(part.loc, part.scale) for part in parts), strict=True)
    marginals = Marginals(weights[:, 0], np.concatenate(locs), np.concatenate(scales))
    repeated = {
        name: np.concatenate([rows] * (len(parts) if len(rows) > 1 else 1))
        for name, rows in hyperparameters.items()
    }
    return _LatentMixture(marginals, weights, link, repeated, link_name)


def _apply_device(latent: _LatentMixture, device: devices.Device) -> MarginalDistribution | None:
    """The distribution of the observations; None if it has no closed form or quadrature."""
    hyperparameters = latent.hyperparameters
    if isinstance(device, devices.Censored):
        lower, upper = (evaluate_parameter(bound, hyperparameters) for bound in device.bounds)
        are_shared = all(bound.ndim < 2 or len(bound) == 1 for bound in (lower, upper))
        if are_shared and (inner := _apply_device(latent, device.device)):
            return CensoredDistribution(inner, np.ravel(lower), np.ravel(upper))
    numeric = build_numeric_device(device, latent.marginals.size, hyperparameters)
    if isinstance(numeric, devices.Gaussian) and latent.link is None:
        noisy = latent.marginals.add_noise(numeric.sd)
        if latent.weights.shape[1] == 1:
            return noisy
        total_noise = numeric.bind_parameters(lambda _, __: noisy.scale)
        return CompoundDistribution(latent.weights, noisy.loc, None, total_noise)
    return None if numeric is None else _build_compound(latent, numeric, device)


def _build_compound(
    latent: _LatentMixture, numeric: NumericDevice, device: devices.Device
) -> CompoundDistribution | None:
    """The device mixed over ``latent``; None if the link overflows at the quadrature nodes."""
    marginals, weights, link, _, link_name = latent
    if marginals.is_degenerate:
        q = marginals.loc if link is None else link(marginals.loc)
        compound = CompoundDistribution(weights, q, None, numeric)
    else:
        scale = np.broadcast_to(marginals.scale, marginals.loc.shape)
        compound = CompoundDistribution(weights, marginals.loc, scale, numeric, link, link_name)
        if not np.isfinite(compound.extremes).all():
            return None  # the link is undefined or overflows at the outer quadrature nodes
    check_range(compound.extremes, device)
    return compound


def _draw_device_inputs(
    posterior: Posterior, measurement: Measurement, is_joint: bool = True
) -> tuple[Draws, devices.Device]:
    """Draws of ``q``, and the device with a row for each in the parameters that are questions.

    Under input noise each draw is at one random location.
    """
    inputs = measurement.inputs
    has_noise = inputs.extensions or inputs.build_noise_matrix(posterior.layout) is not None
    is_random = posterior.is_point and (has_noise or measurement.location_log_weights is not None)
    size, rng = (PLUG_IN_DRAWS, posterior.create_rng("plug-in")) if is_random else (None, None)
    if is_joint:
        draws = posterior.draw_functional(inputs, size, rng)
    else:
        draws = posterior.draw_marginally(inputs, size, rng, 1 + len(measurement.placeholders))
    q, device = measurement.bind_parameters(draws.x)
    return replace(
        draws, x=measurement.draw_at_locations(q, posterior.create_rng("locations"))
    ), device


def _compute_marginals(posterior: Posterior, functional: Functional) -> Marginals:
    """As `Posterior.compute_marginals`, with noise integrated out for a point mass too."""
    noise = functional.build_noise_matrix(posterior.layout)
    if noise is None or not posterior.is_point:
        return posterior.compute_marginals(functional)
    terms = {block: term for block, term in functional.terms.items() if block in posterior.layout}
    noise_free = posterior.compute_marginals(replace(functional, terms=terms))
    return noise_free.add_noise(np.sqrt((noise**2).sum(axis=1)))


def _get_link_argument(functional: Functional) -> Functional:
    """For each entry, the linear functional that it depends on."""
    linear = Functional(functional.terms, functional.offset)
    return linear.select_entries(functional.dependence.indices)


def _build_entrywise_link(
    functional: Functional, hyperparameters: HyperparameterDraws
) -> Link | None:
    """The link on rows, if each entry depends on a linear functional of its own."""
    columns, counts = functional.dependence.indices, np.diff(functional.dependence.indptr)
    if (counts != 1).any() or np.bincount(columns).max(initial=0) != 1:
        return None
    z, values = functional.build_graph()
    if _varies_by_row([values], hyperparameters):
        return None
    function = build_batch_function(values, [z], hyperparameters)
    if np.array_equal(columns, np.arange(len(functional.offset))):
        return function
    sources = np.zeros(len(functional.offset), np.intp)
    sources[columns] = np.arange(len(columns))
    return lambda rows: function(rows[:, sources])


def _varies_by_row(graphs: list[Array], hyperparameters: HyperparameterDraws) -> bool:
    """Whether the graphs depend on a hyperparameter that has several values."""
    used = find_unknowns(graphs, with_parents=False)
    return any(len(hyperparameters.get(unknown.name, ())) > 1 for unknown in used)
