"""`find_map` and `laplace` on a PyMC model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from scipy import special

from bayesq.errors import (
    ConvergenceError,
    NotPositiveDefiniteError,
)
from bayesq.inference.modes.integration import build_design
from bayesq.inference.sampling.result import MAX_PARETO_K
from bayesq.inference.user_model.belief import ModelBelief
from bayesq.inference.user_model.density import LogDensity
from bayesq.inference.user_model.marginal import ConditionalFit, fit_marginal_modes
from bayesq.inference.user_model.modes import ModeSearch, find_local_mode
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.inference.user_model.search import (
    check_bounded,
    draw_starts,
    find_valid_start,
    get_complete_modes,
    list_scanned_entries,
)
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.importance_weights import (
    compute_relative_ess,
    estimate_log_mean,
    estimate_pareto_k,
    resample_systematically,
)
from bayesq.posterior.mode import Mode
from bayesq.validation import Floats, Indices

_TOLERANCE = 1e-12  # squared Newton decrement: a millionth of an sd
_SMOOTHING_WIDTHS = 10.0 ** -np.arange(0, 9, 2)  # of |x|, each a start for the next


@dataclass(frozen=True, eq=False, repr=False)
class ModelMode(Mode):
    """A local maximum of a model's density."""

    @property
    def values(self) -> Any:
        """The free and deterministic variables, as a Dataset."""
        return self.problem.domain.label_states(self.state[None], {})  # type: ignore[attr-defined]


def find_model_map(problem: ModelProblem, start: Any, is_joint: bool) -> ModelBelief:
    """Return the highest mode of the untransformed density, or the one reached from ``start``."""
    graph, density, rng = problem.graph, problem.density, np.random.default_rng(0)
    is_free, point = np.ones(density.size, bool), graph.initial_point.copy()
    if start is not None:
        point = graph.convert_to_points(problem.domain.evaluate_function(start, "start")[None])[0]
        if density.build_objective().evaluate(point)[0] == -np.inf:
            raise ValueError("start has zero density. Choose values inside the model's support.")
    if problem.unknown_names and not is_joint:
        point, is_free, _ = fit_marginal_modes(problem, None if start is None else point)[0].fit
    build_objective = partial(
        density.build_objective, has_jacobian=False, is_free=is_free, point=point
    )
    if start is None:
        check_bounded(density, is_free, has_jacobian=False)
    widths = _SMOOTHING_WIDTHS if density.has_kinks else [0.0]
    objective = build_objective(smoothing=widths[0])
    starts = draw_starts(density, rng)
    first = find_valid_start(np.vstack([point, starts])[:, is_free], objective.evaluate)
    search = ModeSearch(objective, find_local_mode(objective, first), _TOLERANCE)
    if start is None and is_free.any():
        search.explore_starts(starts[:, is_free], list_scanned_entries(density, is_free))
    modes = get_complete_modes(density, search, is_free)
    for width in widths[1:]:
        objective = build_objective(smoothing=width)
        modes = [find_local_mode(objective, mode.point, mode.gaussian) for mode in modes]
    modes.sort(key=lambda mode: -mode.log_density)
    points = np.tile(point, (len(modes), 1))
    points[:, is_free] = [mode.point for mode in modes]
    states = density.convert_to_states(points, None)
    # The mass of a mode in unconstrained coordinates includes the Jacobian there.
    heights = [density.build_objective().evaluate(each)[0] for each in points]
    log_masses = np.add(heights, [mode.gaussian.log_volume for mode in modes])
    found = _describe_modes(problem, states, [mode.log_density for mode in modes], log_masses)
    evidence = partial(_estimate_laplace_evidence, problem)
    return ModelBelief.from_states(problem, states[:1, None], "map", 0, evidence, found_modes=found)


def approximate_model_posterior(
    problem: ModelProblem,
    unknowns: str,
    is_corrected: bool,
    shape: tuple[int, int],
    rng: np.random.Generator,
) -> ModelBelief:
    """Return draws of a Gaussian at each mode, in unconstrained coordinates."""
    density, count, seed = problem.density, shape[0] * shape[1], int(rng.integers(2**63))
    objective = density.build_objective()
    if density.has_kinks:
        raise NotPositiveDefiniteError(
            "The density holds an absolute value, as a Laplace prior does, so its curvature "
            "at the mode does not describe its width. Use bq.sample."
        )
    if problem.unknown_names:
        modes = fit_marginal_modes(problem)
        centers, center_masses = (
            [each.fit for each in modes],
            [each.mode.log_mass for each in modes],
        )
    else:
        centers = _fit_joint_modes(density)
        center_masses = [fit.log_mass for fit in centers]
    fits, log_masses, log_evidence = centers, center_masses, special.logsumexp(center_masses)
    if problem.unknown_names and unknowns == "marginal":
        fits, log_masses = centers[:1], center_masses[:1]
    elif problem.unknown_names:
        design_rng = rng if unknowns == "integrate" else None
        designs: list[Any] = [
            build_design(cast("Any", m.marginal), [m.mode], design_rng) for m in modes
        ]
        fits = [fit for design in designs for fit in design.mixtures]
        log_masses = [w + design.log_mass.value for design in designs for w in design.log_weights]
        log_evidence = special.logsumexp([design.log_mass.value for design in designs])
    choices = rng.permutation(resample_systematically(np.array(log_masses), count, rng))
    points, log_proposals = _draw_points(fits, choices, rng)
    log_weights = np.array([objective.evaluate(point)[0] for point in points]) - log_proposals
    diagnostics = {
        "pareto_k": estimate_pareto_k(log_weights),
        "efficiency": compute_relative_ess(log_weights),
    }
    evidence = Estimate(float(log_evidence))
    if is_corrected:
        points = points[rng.permutation(resample_systematically(log_weights, count, rng))]
        change = estimate_log_mean(log_weights)
        evidence = Estimate(evidence.value + change.value, change.se)
    states = density.convert_to_states(points, rng).reshape(*shape, -1)
    center_states = density.convert_to_states(np.array([fit.point for fit in centers]), None)
    found = _describe_modes(
        problem, center_states, [fit.mode.log_density for fit in centers], center_masses
    )
    belief = ModelBelief.from_states(
        problem,
        states,
        "laplace",
        seed,
        partial(Estimate, *evidence),
        found_modes=found,
        diagnostics=diagnostics,
    )
    if is_corrected and not diagnostics["pareto_k"] <= MAX_PARETO_K:
        raise ConvergenceError(
            f"The importance weights have Pareto k {diagnostics['pareto_k']:.2f}, so they cannot "
            "correct the approximation. Use bq.sample.",
            belief,
        )
    return belief


def _fit_joint_modes(density: LogDensity) -> list[ConditionalFit]:
    """Return the Gaussian at each mode of all variables."""
    is_free, objective = np.ones(density.size, bool), density.build_objective()
    check_bounded(density, is_free, has_jacobian=True)
    starts = draw_starts(density, np.random.default_rng(0))
    first = find_valid_start(starts, objective.evaluate)
    search = ModeSearch(objective, find_local_mode(objective, first), _TOLERANCE)
    search.explore_starts(starts[1:], list_scanned_entries(density, is_free))
    modes = get_complete_modes(density, search, is_free)
    if any(mode.status != "converged" for mode in modes):
        raise NotPositiveDefiniteError(
            "The model's density has no curvature in some direction at a mode: a variable is not "
            "identified, or the mode is on a discontinuity. Use bq.sample."
        )
    return [ConditionalFit(mode.point, is_free, mode) for mode in modes]


def _draw_points(
    fits: Sequence[ConditionalFit], choices: Indices, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Draw from the chosen Gaussians; return the points and the approximate log density there."""
    points = np.array([fit.point for fit in fits])[choices]
    log_densities, is_latent = np.empty(len(choices)), fits[0].is_latent
    for index, choice in enumerate(choices):
        mode = fits[choice].mode
        z = rng.standard_normal(len(mode.point))
        points[index, is_latent] = latent = mode.point + mode.gaussian.apply_root(z)
        log_densities[index] = mode.log_density - z @ z / 2
        for other in fits if is_latent.all() else ():
            if other.mode is not mode:
                z = other.mode.gaussian.whiten_point(latent)
                log_densities[index] = np.logaddexp(
                    log_densities[index], other.mode.log_density - z @ z / 2
                )
    return points, log_densities


def _describe_modes(
    problem: ModelProblem, states: Floats, log_densities: Sequence[float], log_masses: Any
) -> tuple[ModelMode, ...]:
    """Return the public description of each mode."""
    rows = zip(states, log_densities, special.softmax(log_masses), strict=True)
    return tuple(ModelMode(problem, x, 0, float(h), float(w), np.zeros(1), 0.0) for x, h, w in rows)


def _estimate_laplace_evidence(problem: ModelProblem) -> Estimate:
    """Return Laplace's approximation of the log evidence."""
    belief = approximate_model_posterior(
        problem, "marginal", False, (1, 100), np.random.default_rng(0)
    )
    return Estimate(belief.log_evidence)
