"""Starts for the modes of a component that is not log-concave by construction."""

from collections.abc import Iterator

import numpy as np
from scipy import optimize

from bayesq.inference.laplace.continuation import StationaryPoint
from bayesq.inference.laplace.newton import maximize_objective
from bayesq.inference.laplace.tracking import MaximaSearch, project_onto_equalities
from bayesq.inference.modes.support import embed_component
from bayesq.linalg import Factorization
from bayesq.model.conditional import ConditionalModel
from bayesq.validation import Floats

MAX_STARTS = 40  # for one component
_MAX_UNPRODUCTIVE_STARTS = 8  # in a row; a basin of a third of the starts is missed 4% of the time
_COSTLY_INPUT_COUNT = 2_000  # summed over long terms; a Newton iteration then takes over 30 ms
_MAX_GRADIENTS = 200  # of L-BFGS, which is the cost of ten Newton iterations
_RETURN_DISTANCE = 0.1  # in sds; the known maximum's quadratic model holds within it
_CONCAVITY_TOLERANCE = 1e-9  # relative; above the rounding error of a long sum


def run_multistart(
    search: MaximaSearch, center: Floats, rng: np.random.Generator, is_preliminary: bool = False
) -> None:
    """Add the maxima reached from templates, annealing paths, reflections and random starts.

    ``center`` is the mean of the Gaussian term. A preliminary search stops after the templates,
    unless it has no maximum yet.
    """
    objective = search.optimizer.objective
    (model,) = objective.models
    if model.group_model.likelihood is None and model.group_model.is_log_concave:
        return
    for start in _build_template_starts(model):
        search.run_from(start)
    if is_preliminary and search.maxima:
        return
    prior = objective.replace_settings(likelihood_power=0).expand(center).metric[0]
    if len(search.maxima) == 1 and _is_concave_at_probes(search.maxima[0], center, prior, rng):
        return
    limit, unproductive_count = search.run_count + MAX_STARTS, 0
    for start in _generate_structured_starts(search, center):
        _run_start(search, start)
    while search.run_count < limit and not search.is_unbounded:
        if search.maxima and unproductive_count == _MAX_UNPRODUCTIVE_STARTS:
            break
        is_new = _run_start(search, _draw_random_start(search, center, prior, rng))
        unproductive_count = 0 if is_new or not search.maxima else unproductive_count + 1


def _has_costly_hessian(model: ConditionalModel) -> bool:
    """Whether a Newton iteration costs tens of gradients, as it does under input noise."""
    likelihood = model.group_model.likelihood
    if likelihood is None or model.group_model.barrier is not None:
        return False
    return likelihood.has_long_terms and likelihood.terms.dependence.nnz > _COSTLY_INPUT_COUNT


def _run_start(search: MaximaSearch, start: Floats) -> bool:
    """`MaximaSearch.run_from`; L-BFGS goes first where the Hessian is costly.

    It works in the whitened coordinates of the first maximum, and may return to that one.
    """
    (model,) = search.optimizer.objective.models
    if not (search.maxima and _has_costly_hessian(model)):
        return search.run_from(start)
    known = search.maxima[0].expansion
    factorization = known.metric[0]

    def compute_loss(whitened: Floats) -> tuple[float, Floats]:
        """The decrease of the log density from the known maximum, and its gradient."""
        latent = known.latent + factorization.apply_covariance_root(whitened)
        value, gradient = model.compute_value_and_gradient(latent)
        return known.value - float(value), -factorization.apply_transposed_root(gradient)

    initial = factorization.whiten_vector(start - known.latent)
    options = {"maxfun": _MAX_GRADIENTS, "gtol": _RETURN_DISTANCE / np.sqrt(len(initial)) / 10}
    with np.errstate(all="ignore"):
        end = optimize.minimize(
            compute_loss, initial, jac=True, method="L-BFGS-B", options=options
        ).x
    if np.linalg.norm(end) < _RETURN_DISTANCE:
        search.run_count += 1
        return False
    return search.run_from(known.latent + factorization.apply_covariance_root(end))


def _build_template_starts(model: ConditionalModel) -> list[Floats]:
    """The templates to which the factors measure distances, as latent vectors."""
    if not (templates := model.group_model.reference_functions):
        return []
    values = model.group_model.space.compile_function(templates, native=False)(model.theta)
    return list(map(embed_component(model, 0).project_function, np.unique(values, axis=0)))


def _is_concave_at_probes(
    mode: StationaryPoint, center: Floats, prior: Factorization, rng: np.random.Generator
) -> bool:
    """Whether the likelihood is concave at points near the mode and far from it."""
    (model,), latent, cache = mode.objective.models, mode.expansion.latent, mode.objective.cache
    likelihood, barrier = model.group_model.likelihood, model.group_model.barrier
    if likelihood is None or (barrier is not None and not barrier.terms.is_linear):
        return False
    steps = [
        size * factorization.apply_covariance_root(rng.standard_normal(factorization.free_count))
        for factorization in (mode.expansion.metric[0], prior)
        for size in (1, 3, 10)
    ]
    at_mode = likelihood.expand(eta := model.compute_predictor(latent), model.theta, cache)
    for point in (center, -latent, *(latent + sign * step for step in steps for sign in (1, -1))):
        at_probe = likelihood.expand(probe := model.compute_predictor(point), model.theta, cache)
        weights = at_probe.weights[np.isfinite(at_probe.weights)]
        tangent = at_mode.value + at_mode.gradient @ (probe - eta)
        if at_probe.value > tangent + _CONCAVITY_TOLERANCE * (1 + abs(tangent)):
            return False
        scale = max(np.abs(at_mode.weights).max(), weights.max(initial=0))
        if weights.min(initial=0.0) < -_CONCAVITY_TOLERANCE * scale:
            return False
    return True


def _generate_structured_starts(search: MaximaSearch, center: Floats) -> Iterator[Floats]:
    """Annealing from a weak likelihood and from a strong one, and reflections of two modes."""
    objective = search.optimizer.objective
    schedules = (1e-3, 1e-2, 0.1, 0.3), (1e4, 100.0, 10.0)
    for powers in () if search.maxima and _has_costly_hessian(objective.models[0]) else schedules:
        latent = center
        for power in powers if objective.models[0].group_model.likelihood else ():
            tempered = objective.replace_settings(likelihood_power=power)
            expansion = maximize_objective(
                tempered, latent, tolerance=1e-4, iterations=15
            ).expansion
            latent = expansion.latent if expansion.is_finite else latent
        yield latent
    for point in search.maxima[:2]:
        yield 2 * center - point.expansion.latent
        yield project_onto_equalities(objective, -point.expansion.latent, lambda: center)


def _draw_random_start(
    search: MaximaSearch, center: Floats, prior: Factorization, rng: np.random.Generator
) -> Floats:
    """In turn: a draw of the Gaussian term, a wider one, a midpoint of two modes, a long step."""
    kind, maxima = search.run_count % 4, search.maxima
    if kind < 2 or not maxima:
        size = 1.0 if kind == 0 else 3.0 if maxima else 2.0 ** rng.integers(-2, 8)
        return center + size * prior.apply_covariance_root(rng.standard_normal(prior.free_count))
    first, second = (maxima[index] for index in rng.integers(len(maxima), size=2))
    latent = first.expansion.latent
    factorization = first.objective.replace_settings(barrier_weight=0).expand(latent).metric[0]
    step = factorization.apply_covariance_root(rng.standard_normal(factorization.free_count))
    if kind == 2 and first is not second:
        return (latent + second.expansion.latent) / 2 + step
    return latent + 3.0 ** rng.integers(1, 5) * step
