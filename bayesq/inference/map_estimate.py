"""The maximum of the posterior, as a belief with no spread."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from bayesq.errors import ConvergenceError
from bayesq.inference.mode_solution import ModeSolution, solve_modes
from bayesq.inference.modes.mixture import CommonSupportMixture, find_mode_index
from bayesq.inference.modes.schemes import (
    CONSTRAINED_SCHEMES,
    FIXED_STEP_SCHEMES,
    SCHEMES,
    SchemeIteration,
)
from bayesq.inference.user_model.approximations import find_model_map
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.posterior.belief import Belief
from bayesq.posterior.draws import Draws
from bayesq.posterior.empirical import EmpiricalPosterior
from bayesq.posterior.input_noise_check import check_quadrature_error
from bayesq.posterior.mode import Mode
from bayesq.specification import Problem
from bayesq.validation import Floats, as_count, as_number, as_positive, require_type


def find_map(
    problem: Problem,
    *,
    scheme: str = "auto",
    start: Any = None,
    unknowns: str = "marginal",
    step: float | None = None,
    max_iterations: int = 10_000,
) -> Belief:
    """The highest mode of the posterior density of the function.

    Alternatives that allow different functions, as two `basis` concepts do, have no common density;
    the heaviest mode is then returned.

    Parameters
    ----------
    problem : Problem
    scheme : str
        ``"auto"``, or one iteration whose path is kept in ``diagnostics["path"]``: ``"gradient"``,
        ``"smoothed-gradient"``, ``"jacobi"``, ``"gauss-seidel"``, ``"relaxation"``, ``"newton"``,
        ``"quasi-newton"``, ``"cg"`` or ``"annealing"``.
    start : optional
        A function, in any form that a template can take. The result is then the mode that the
        scheme reaches from there, highest or not.
    unknowns : {"marginal", "joint"}
        Set the unknowns to the mode of their marginal posterior, or seek the mode of the function
        and the unknowns together. Both are taken in PyMC's unconstrained coordinates.
    step : float, optional
        A fixed step size ``η`` for the first five schemes and for Newton's. By default each step
        is sized so that the density rises.
    max_iterations : int
        For a scheme.

    Returns
    -------
    Belief
        Of one draw, with ``modes``.

    Raises
    ------
    ValueError
        If the density has no finite maximizer.
    ConvergenceError
        If a scheme does not converge. Its ``belief`` holds the last iterate and the path.

    Examples
    --------
    >>> prior = bq.independent(1).around(1) | bq.independent(1).around(-1)
    >>> problem = bq.Problem(bq.Grid(x=[0]), prior, bq.value(0).observed(0.1, noise=1), beta=4)
    >>> [round(mode.values.item(), 4) for mode in bq.find_map(problem).modes]
    [0.5365, -0.4151]
    """
    require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
    if not isinstance(unknowns, str) or unknowns not in ("marginal", "joint"):
        raise ValueError(f'unknowns must be "marginal" or "joint", not {unknowns!r}.')
    if isinstance(problem, ModelProblem) and scheme == "auto" and step is None:
        return find_model_map(problem, start, unknowns == "joint")
    step = _validate_step(problem, scheme, step)
    iterations = as_count(max_iterations, "max_iterations")
    function = None if start is None else problem.domain.evaluate_function(start, "start")
    solution = solve_modes(problem, unknowns == "joint", function)
    if scheme == "auto" and function is None:
        return _build_belief(solution, solution.modes[0], solution.modes, {})
    if function is not None:
        return _run_scheme(
            solution, _find_nearest_mixture(solution, function), function, scheme, step, iterations
        )
    # From the template of the best alternative, or from as near its mode as it takes.
    best, size = solution.modes[0], problem.domain.size
    mixture, difference = (
        solution.get_mixture(best),
        _get_template(solution, best) - best.state[:size],
    )
    for fraction in (1, 0.5, 0.25, 0.1, 0.01, 0):
        belief = _run_scheme(
            solution, mixture, best.state[:size] + fraction * difference, scheme, step, iterations
        )
        if belief.modes[belief.diagnostics["mode"]].log_density > best.log_density - 1e-9:
            return belief
    raise ConvergenceError(
        f"scheme={scheme!r} leads to a lower mode than the highest. Pass start= to accept that, "
        'or use scheme="auto".',
        belief,
    )


def _validate_step(problem: Problem, scheme: str, step: Any) -> float | None:
    """Check that ``scheme`` and ``step`` suit each other and the problem; return the step."""
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise ValueError(f"scheme must be one of {', '.join(SCHEMES)}; not {scheme!r}.")
    if step is not None and scheme not in FIXED_STEP_SCHEMES:
        raise ValueError(
            f"scheme={scheme!r} chooses its own steps; step= applies to "
            f"{', '.join(FIXED_STEP_SCHEMES)}."
        )
    is_bounded = any(group.hard_bounds for group in problem.form.groups)
    if is_bounded and (scheme not in CONSTRAINED_SCHEMES or step is not None):
        raise ValueError(
            f"Hard bounds need one of the schemes {', '.join(CONSTRAINED_SCHEMES)}, with "
            "step=None. For the other schemes, give the bounds a positive softness."
        )
    return None if step is None else as_number(as_positive(step, "step"), "step")


def _get_template(solution: ModeSolution, mode: Mode) -> Floats:
    """The prior mean of the mode's component."""
    model = next(
        model
        for model in solution.search_result.mixture.models
        if mode.component_index in model.component_indices
    )
    return model.offsets[
        : solution.problem.domain.size, model.component_indices == mode.component_index
    ][:, 0]


def _find_nearest_mixture(solution: ModeSolution, function: Floats) -> CommonSupportMixture:
    """The mixture whose support is nearest to ``function``."""
    if len(solution.mixtures) == 1:
        return solution.mixtures[0]
    return min(
        solution.mixtures,
        key=lambda mixture: np.linalg.norm(
            mixture.joint.objective.compute_function_values(
                mixture.joint.project_function(function)
            )
            - function
        ),
    )


def _run_scheme(
    solution: ModeSolution,
    mixture: CommonSupportMixture,
    function: Floats,
    scheme: str,
    step: float | None,
    iterations: int,
) -> Belief:
    """Run a scheme from a function."""
    solver, latent = (
        SchemeIteration(mixture.joint.objective, scheme, step, iterations),
        mixture.joint.project_function(function),
    )
    with np.errstate(over="ignore", invalid="ignore"):  # a fixed step may diverge
        stationary_point = solver.find_mode(latent)
    diagnostics = {
        "scheme": scheme,
        "step": step,
        "iterations": max(solver.iterate_count - 1, 0),
    }
    diagnostics |= _label_path(solver, mixture)
    modes = solution.modes
    if stationary_point is None:
        model = mixture.joint.objective.models[0]
        last = replace(
            mixture.modes[0],
            state=model.compute_state(solver.last_latent if solver.iterate_count else latent),
        )
        belief = _build_belief(solution, last, modes, diagnostics | {"converged": False})
        raise ConvergenceError(_describe_failure(solver), belief)
    reached = mixture.convert_stationary_point(stationary_point, diameter=mixture.modes[0].diameter)
    if (mode_index := find_mode_index(modes, reached)) is None:
        mode_index = sum(mode.log_density > reached.log_density for mode in modes)
        modes = (*modes[:mode_index], reached, *modes[mode_index:])
    return _build_belief(
        solution, modes[mode_index], modes, diagnostics | {"converged": True, "mode": mode_index}
    )


def _describe_failure(solver: SchemeIteration) -> str:
    """Why a scheme has not converged, with the remedy."""
    scheme = f"scheme={solver.scheme!r}"
    if not solver.iterate_count:
        return "The density is zero at start; choose a function that the answers and bounds allow."
    if solver.step is not None and not solver.path[-1][2] >= solver.path[0][2]:
        return f"{scheme} diverges with step={solver.step:g}. Pass a smaller step, or step=None."
    if solver.iterate_count <= solver.max_iterations:
        return (
            f"{scheme} stalled after {solver.iterate_count - 1} iterations, as it does at a "
            'nondifferentiable point of the density. Use scheme="auto".'
        )
    return (
        f"{scheme} has not converged in {solver.max_iterations:,} iterations. Increase "
        'max_iterations, or use "relaxation" or "newton". The iterates are in this error\'s '
        'belief.diagnostics["path"].'
    )


def _label_path(solver: SchemeIteration, mixture: CommonSupportMixture) -> dict[str, Any]:
    """The entries of ``diagnostics`` that hold the iterates."""
    if not solver.path:
        return {}
    indices, functions, values = map(np.array, zip(*solver.path, strict=True))
    coordinates = {"iteration": indices}
    return {
        "path": mixture.problem.domain.label_values(functions, coordinates),
        "path_log_density": xr.DataArray(values - mixture.log_total, coordinates, "iteration"),
    }


def _build_belief(
    solution: ModeSolution, mode: Mode, modes: tuple[Mode, ...], diagnostics: dict[str, Any]
) -> Belief:
    """The belief whose only draw is ``mode``."""
    problem = solution.problem
    posterior = EmpiricalPosterior(
        draws=Draws(
            mode.state[None],
            np.array([mode.component_index]),
            problem.form.hyperparameters.constrain_draws(
                solution.search_result.mixture.theta[None]
            ),
        ),
        log_weights=np.where(np.arange(problem.form.size) == mode.component_index, 0.0, -np.inf),
        shape=(1, 1),
        layout=problem.form.layout,
    )
    belief = Belief(
        problem=problem,
        method="map",
        posterior=posterior,
        estimate_evidence=solution.defer_evidence(solution.log_mass),
        diagnostics=solution.diagnostics
        | {"modes": len(modes), "on_bound": mode.on_bound}
        | diagnostics,
        found_modes=modes,
    )
    return check_quadrature_error(belief)
