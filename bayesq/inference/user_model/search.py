"""The modes of a model's density in coordinates without hierarchical funnels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayesq.errors import (
    ImproperDistributionError,
    InfeasibleConstraintsError,
    ModeNotFoundError,
    SizeLimitError,
)
from bayesq.inference.user_model.density import LogDensity
from bayesq.inference.user_model.modes import (
    MAX_MODES,
    START_COUNT,
    LocalMode,
    ModeSearch,
    find_local_mode,
    maximize_whitened,
)
from bayesq.validation import Floats, Indices, Mask

_MAX_SITE_UPDATES = 8  # the hierarchical models of the tests need up to four
_SITE_TOLERANCE = 0.2  # in log scales; NUTS adapts to the rest
# A process's site has the determinant of its leading directions alone. Far from where it is fitted,
# the others can absorb the noise at no cost, which creates a false mode at short length scales.
_MAX_PROCESS_STEP = 0.5  # in log hyperparameters
_FLAT_DISTANCE = 100.0  # sds; even a Cauchy density has decreased by eight nats there
_KINK_STEP = 0.5  # sds; a shorter difference measures a kink and not the width around it
_SEARCH_TOLERANCE = 1e-3  # a preconditioner needs its center only to a fraction of an sd
# Periods, phases and locations are scalars or short vectors; long vectors are effects.
_MAX_SCANNED_SIZE, _MAX_SCANNED_ENTRIES = 4, 16


def draw_starts(density: LogDensity, rng: np.random.Generator) -> Floats:
    """Return PyMC's initial point followed by prior draws, in unconstrained coordinates."""
    graph = density.graph
    points = graph.convert_to_points(graph.draw_initial_states(START_COUNT, rng))
    # A draw can violate a transform's constraint, such as an order.
    noise = 2 * rng.standard_normal(points.shape)
    points = np.where(np.isfinite(points), points, graph.initial_point + noise)
    return np.vstack([graph.initial_point, points])


def find_valid_start(starts: Floats, evaluate: Callable[[Floats], tuple[float, Floats]]) -> Floats:
    """Return the first of ``starts`` with a positive density."""
    for start in starts:
        if evaluate(start)[0] > -np.inf:
            return start
    raise InfeasibleConstraintsError(
        f"The model's density is zero or undefined at its initial point and at {START_COUNT} prior "
        "draws. Check the observed values with model.debug(), or set an initval."
    )


def list_scanned_entries(density: LogDensity, is_free: Mask) -> Indices:
    """Return the indices, among the free entries, whose profiles are scanned for modes."""
    sizes = {name: block.stop - block.start for name, block in density.graph.point.slices.items()}
    names = [name for name, size in sizes.items() if size <= _MAX_SCANNED_SIZE]
    return np.flatnonzero(density.build_mask(names)[is_free])[:_MAX_SCANNED_ENTRIES]


def search_modes(density: LogDensity, rng: np.random.Generator) -> tuple[Floats, ModeSearch]:
    """Return the fitted sites, and the modes in their coordinates."""
    points, sites = draw_starts(density, rng), np.zeros(density.reparametrization.site_size)
    convert = density.reparametrization.convert_from_points
    objective = density.build_objective(sites=sites)
    start = find_valid_start(points, lambda x: objective.evaluate(convert(x[None], sites)[0]))
    sites, position = _fit_sites(density, start)
    objective = density.build_objective(sites=sites)
    if density.has_kinks:
        objective = replace(objective, step=_KINK_STEP)
    first = find_local_mode(objective, position, None, _SEARCH_TOLERANCE)
    search = ModeSearch(objective, first, _SEARCH_TOLERANCE)
    scanned = list_scanned_entries(density, np.ones(density.size, bool))
    search.explore_starts(convert(points[1:], sites), scanned)
    return sites, search


def find_collapsing_scale(density: LogDensity, is_free: Mask, has_jacobian: bool) -> str | None:
    """Return a variable at whose limit the density is unbounded, with effects at their means."""
    graph, reparametrization = density.graph, density.reparametrization
    objective = density.build_objective(has_jacobian=has_jacobian)
    is_effect = reparametrization.is_effect & is_free
    for name, block in graph.point.slices.items():
        if not (is_effect.any() and is_free[block].all() and graph.transforms[name]):
            continue
        for sign in (-1, 1):  # a precision collapses the effects at its upper limit
            values = []
            for distance in (10, 15, 20):
                point = graph.initial_point.copy()
                point[block] += sign * distance
                for _ in reparametrization.effects:  # one pass for each level
                    point = np.where(is_effect, reparametrization.compute_locations(point), point)
                values.append(objective.evaluate(point)[0])
            # The density behaves as a power of the scale, so its log is linear.
            slopes = np.diff(values)
            if slopes[0] > 1 and slopes[1] > slopes[0] / 2:
                return name
    return None


def check_bounded(density: LogDensity, is_free: Mask, has_jacobian: bool) -> None:
    """Raise if the density increases without bound as a hierarchical scale tends to zero."""
    if name := find_collapsing_scale(density, is_free, has_jacobian):
        raise ModeNotFoundError(
            f"The joint density has no mode: it increases without bound as {name!r} tends to its "
            f"limit. Name the hyperparameters, as in bq.from_pymc(model, unknowns=[{name!r}])."
        )


def check_integrable(density: LogDensity, sites: Floats, mode: LocalMode) -> None:
    """Raise if, under a flat prior, the density does not decrease along its widest direction."""
    gaussian = mode.gaussian
    z = np.random.default_rng(0).standard_normal(density.size)
    for _ in range(4):  # power iteration; a flat direction is wider by orders of magnitude
        z = gaussian.apply_transposed_root(gaussian.apply_root(z) / gaussian.scales**2)
        z /= np.linalg.norm(z)
    step = _FLAT_DISTANCE * gaussian.apply_root(z)
    values = [density.evaluate(sites, mode.point + sign * step)[0] for sign in (-1, 1)]
    if density.graph.flat_names and max(values) > mode.log_density - 1:
        raise ImproperDistributionError(
            "The posterior is improper: the data do not identify the variables with flat priors, "
            f"{density.graph.flat_names}. Give them proper priors."
        )


def get_complete_modes(density: LogDensity, search: ModeSearch, is_free: Mask) -> list[LocalMode]:
    """Return the highest mode and those with mass; raise if the search is incomplete."""
    end = max(search.diverged, key=lambda each: each.log_density, default=None)
    if end is not None and (not search.modes or end.log_density > search.modes[0].log_density):
        distances = abs(end.point - density.initial_position[is_free])
        name = density.graph.point.get_name(np.flatnonzero(is_free)[distances.argmax()])
        raise ModeNotFoundError(
            f"The model's density has no mode: it keeps increasing along {name!r}. Give that "
            "variable a proper prior, name it in unknowns, or use bq.sample."
        )
    if len(search.relevant_modes) > MAX_MODES or search.unresolved_entry is not None:
        raise SizeLimitError(
            f"The model's density has over {MAX_MODES} modes. Tighten the priors, or pass start."
        )
    return list(dict.fromkeys([search.modes[0], *search.relevant_modes]))


def _fit_sites(density: LogDensity, point: Floats) -> tuple[Floats, Floats]:
    """Alternate optimization and site updates; return the sites and the position reached.

    With fitted sites the Jacobian approximates Laplace's determinant, so the joint mode exists and
    is near the mode of the scales' marginal posterior.
    """
    mapping = density.reparametrization
    sites, scales = np.zeros(mapping.site_size), np.ones(density.size)
    is_effect = mapping.pad_points(mapping.is_effect)
    for update in range(_MAX_SITE_UPDATES if mapping.effects or mapping.processes else 0):
        objective = density.build_objective(sites=sites)
        position = mapping.convert_from_points(point[None], sites)[0]
        gaussian, previous = objective.fit_gaussian(position, scales), point
        fitted = mapping.fit_effect_sites(point, sites, gaussian.scales**-2)
        if update:
            step = maximize_whitened(objective, gaussian, position, _SEARCH_TOLERANCE)[1] - position
            length = abs(step[density.is_transformed]).max(initial=0) * bool(mapping.processes)
            position = position + step / max(length / _MAX_PROCESS_STEP, 1)
        point = density.convert_to_points(position[None], sites)[0]
        scales = np.where(is_effect, 1.0, gaussian.scales)
        sites = mapping.fit_effect_sites(point, fitted, np.ones(density.size))
        if mapping.processes:
            sites = mapping.fit_process_sites(point, sites, density.evaluate)
        changes = np.append(
            np.log(gaussian.scales / scales),
            mapping.pad_points(point - previous)[density.is_transformed],
        )
        if update > 1 and abs(changes).max() < _SITE_TOLERANCE:
            break
    return sites, mapping.convert_from_points(point[None], sites)[0]
