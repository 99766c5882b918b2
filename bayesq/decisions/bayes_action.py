"""The Bayes action: `decide`, and the choice of algorithm by action space."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bayesq.decisions import actions, discrete, scenarios, separable
from bayesq.decisions.costs import L1, PerPiece, get_axis_coordinates
from bayesq.decisions.decision import Action, BoundDecision, Decision, check_options
from bayesq.decisions.estimator_actions import fit_optimal_estimator
from bayesq.decisions.multistart import SCENARIO_COUNT, generate_targets
from bayesq.decisions.perturbation import solve_by_perturbation
from bayesq.decisions.program import Affine, Program
from bayesq.decisions.segmentation import find_optimal_steps
from bayesq.decisions.solver import minimize_program
from bayesq.errors import BayesqError, NotApplicableError
from bayesq.posterior.belief import Belief
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.validation import Floats, require_type


def decide(belief: Belief, decision: Decision, *, method: str = "auto") -> Action:
    """The action of least risk under a belief.

    Full Bayes is ``decide(sample(problem), decision)``, and MaP-MiR is
    ``decide(find_map(problem), decision)``. The same belief always gives the same action.

    Parameters
    ----------
    belief : Belief
    decision : Decision
    method : {"auto", "perturbation"}
        ``"perturbation"`` treats a smooth cost as small: from the best action without it, it takes
        the one step ``-(H_loss + H_cost)⁻¹ ∇cost``.

    Examples
    --------
    >>> data = bq.value([0, 0, 0]).observed([0.5, 2, 1.5], noise=1)
    >>> belief = bq.sample(bq.Problem(bq.Grid(x=[0]), bq.independent(1), data))
    >>> stock = bq.Decision(bq.value(0), bq.losses.Linear(under=9, over=1), noise=1)
    >>> bq.decide(belief, stock).values.round(4)
    array([2.4328])
    """
    if method not in ("auto", "perturbation"):
        raise ValueError(f'method must be "auto" or "perturbation", not {method!r}.')
    if method == "auto":
        return find_bayes_action(belief, decision)
    task = bind_decision(belief, decision)
    program = task.build_program(belief.build_predictive(task.measurement).marginals)
    return task.build_action(_find_perturbed_action(task, program), "perturbation")


def bind_decision(belief: Belief, decision: Decision) -> BoundDecision:
    """Validate both arguments, and bind the decision to the belief's domain."""
    require_type(belief, Belief, "belief", "bq.sample(problem) or bq.find_map(problem)")
    require_type(decision, Decision, "decision", "bq.Decision(question, loss, noise=0)")
    return decision.bind_domain(belief.problem.domain, belief.unknowns)


def find_bayes_action(belief: Belief, decision: Decision, starts: Sequence[Action] = ()) -> Action:
    """`decide`; a nonconvex search also starts from ``starts``, the actions of other methods."""
    task = bind_decision(belief, decision)
    predictive = belief.build_predictive(task.measurement)
    if task.has_global_solver:
        return find_optimal_action(task, predictive.marginals)
    validation = None
    if task.risk is None or scenarios.has_exact_risk(predictive, task):
        answers = scenarios.build_marginal_answers(predictive, task)
        # These draws only locate the modes, so an exact belief's action does not depend on a seed.
        draws = scenarios.draw_scenarios(predictive, SCENARIO_COUNT, np.random.default_rng(0))
    else:
        rng = belief.posterior.create_rng("deciding")
        draws = scenarios.draw_scenarios(predictive, scenarios.OPTIMIZATION_DRAWS, rng)
        answers, validation = scenarios.split_scenarios(task, draws.x)
    thinned = draws.select_rows(slice(None, None, max(len(draws) // SCENARIO_COUNT, 1)))
    program = replace(task.build_program(answers), validation=validation)
    targets = np.vstack([generate_targets(program, thinned), *(each.values for each in starts)])
    targets = targets[np.isfinite(targets).all(axis=1)]
    if task.risk is not None:
        # The expectation may be infinite, or too large to integrate, where this risk is not.
        with suppress(BayesqError):
            neutral = find_optimal_action(replace(task, risk=None), predictive.marginals, targets)
            starts, targets = [*starts, neutral], np.vstack([targets, neutral.values])
    action = find_optimal_action(task, answers, targets, validation)
    best = min([action, *starts], key=lambda each: program.validate(each.values))
    return task.build_action(best.values, action.method, best.model)


def find_optimal_action(
    task: BoundDecision,
    answers: MarginalDistribution,
    targets: Floats | None = None,
    validation: MarginalDistribution | None = None,
) -> Action:
    """Return the optimal action for ``answers``; the other arguments are those of `Program`."""
    space = task.actions
    targets = None if task.has_global_solver else targets
    program = replace(task.build_program(answers), targets=targets, validation=validation)
    if task.risk is not None and program.size > 1 and len(answers.nodes.values) >= SCENARIO_COUNT:
        # The optimum for n draws is itself suboptimal by more than 1 / n of a typical loss.
        program = replace(program, tolerance=0.01 / len(answers.nodes.values))
    if isinstance(space, actions.LinearFunctionClass):
        program = _restrict_to_span(task, program)
        return task.build_action(_optimize_coefficients(program), "minimisation")
    if isinstance(space, actions.Model):
        best = _optimize_entries(task, program)[0]
        positions = actions.get_positions(task.measurement.functional, space)
        values, model = fit_optimal_estimator(program, space.estimator, positions, best)
        return task.build_action(values, "virtual examples", model)
    values, method = _optimize_entries(task, program)
    return task.build_action(_enforce_budget(program, values), method)


def _enforce_budget(program: Program, values: Floats) -> Floats:
    """Remove the rounding error by which ``values`` may exceed an active budget."""
    while (excess := values.sum() - program.total) > 0 and (values > program.lower).any():
        is_largest = values == values[np.argmax(np.where(values > program.lower, abs(values), -1))]
        step = max(excess / is_largest.sum(), np.spacing(abs(values[is_largest][0])))
        values = np.maximum(values - is_largest * step, program.lower)
    return values


def _optimize_entries(task: BoundDecision, program: Program) -> tuple[Floats, str]:
    """Return the optimal action with one parameter for each entry, and the algorithm's name."""
    space, options = task.actions, task.loss.options
    if isinstance(space, actions.Select):
        return discrete.optimize_selection(program, space.count)
    if isinstance(space, actions.Choices):
        check_options(task.loss, space.options)
        if space.options.ndim == 2:
            return discrete.select_optimal_row(program, space.options), "enumeration"
        options = np.unique(space.options)
    if is_integer := isinstance(space, actions.Integers):
        program = replace(program, lower=np.ceil(program.lower), upper=np.floor(program.upper))
    is_step_function = isinstance(space, actions.Steps) or isinstance(task.cost, PerPiece)
    if is_step_function and (options is None or program.total == np.inf):
        coordinates = get_axis_coordinates(task.measurement.functional)
        pieces = getattr(space, "pieces", None)
        values = find_optimal_steps(program, coordinates, pieces, options, is_integer=is_integer)
        return values, "dynamic programming"
    if options is not None:
        return discrete.optimize_over_options(program, options)
    if is_integer:
        return discrete.optimize_over_integers(program)
    method = "entry by entry" if separable.is_separable(program) else "minimisation"
    return minimize_program(program), method


def _restrict_to_span(task: BoundDecision, program: Program) -> Program:
    """Return the program over the coefficients of an orthonormal basis of the function class."""
    space: Any = task.actions
    if task.loss.options is not None:
        raise NotApplicableError(
            f"A yes/no action is no {space!r}; use Steps, or Model with a classifier."
        )
    columns, offset = space.build_design(task.measurement.functional, task.domain)
    sizes = abs(columns).max(axis=0)
    if not sizes.any():
        raise ValueError(f"Every function of {space!r} gives the same answers; there is no choice.")
    left, singular, _ = np.linalg.svd(columns / np.where(sizes > 0, sizes, 1), full_matrices=False)
    return replace(program, design=Affine(left[:, singular > 1e-13 * singular[0]], offset))


def _optimize_coefficients(program: Program) -> Floats:
    """Return the optimal action in a linear function class."""
    if isinstance(program.cost, PerPiece):
        raise ValueError("PerPiece counts the pieces of a step function; use it with Steps.")
    values = program.compute_action(minimize_program(program))
    if not isinstance(program.cost, L1):
        return values
    size = max(abs(values).max(), np.median(program.answers.estimate_location_scale()[1]))
    return np.where(abs(values) < 1e-9 * size, 0.0, values)


def _find_perturbed_action(task: BoundDecision, program: Program) -> Floats:
    """Return the action of `solve_by_perturbation`; raise where it does not apply."""
    if isinstance(task.actions, actions.LinearFunctionClass):
        program = _restrict_to_span(task, program)
    elif type(task.actions) is not actions.Actions or task.loss.options is not None:
        raise NotApplicableError(
            "Perturbation theory needs free real actions, a Polynomial or a Basis."
        )
    if task.risk is not None:
        raise NotApplicableError('Perturbation theory is for the expectation; use method="auto".')
    return program.compute_action(solve_by_perturbation(program))
