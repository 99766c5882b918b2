"""Minimization of a `Program` over real parameters; its structure selects the algorithm."""

from dataclasses import replace

import numpy as np

from bayesq.decisions import multistart, separable
from bayesq.decisions.convex import iterations
from bayesq.decisions.convex.subproblem import ScaledSubproblem
from bayesq.decisions.costs import L1, MinimumQuadratic
from bayesq.decisions.loss import minimize_entrywise
from bayesq.decisions.losses import Squared
from bayesq.decisions.piecewise_linear import PiecewiseLinear
from bayesq.decisions.program import Program
from bayesq.decisions.quasi_newton import MAX_DENSE_PARAMETERS, minimize_by_quasi_newton
from bayesq.decisions.risks import CVaR, NarrowQuantile, Quantile
from bayesq.errors import ConvergenceError, ModeNotFoundError
from bayesq.validation import Floats

_SCAN_OFFSETS = np.linspace(-4, 4, 17)  # of one entry, in units of its answer scale


def minimize_program(program: Program, start: Floats | None = None) -> Floats:
    """Return the optimal parameters ``θ``; with a feasible ``start``, a local minimum from there.

    The minimum is global if the loss, the cost (or each component of it) and the risk functional
    are convex, or if the entries are separable. Otherwise it is the lowest of the local minima
    reached from a convex approximation and from ``program.targets``.
    """
    if isinstance(cost := program.cost, MinimumQuadratic) and len(cost.components) > 1:
        programs = (replace(program, cost=MinimumQuadratic((each,))) for each in cost.components)
        return min((minimize_program(each, start) for each in programs), key=program.validate)
    if separable.is_separable(program) and (program.loss.is_convex or program.total == np.inf):
        return separable.minimize_separable(program)
    is_smooth_convex = program.is_convex and program.risk is None
    if program.size == 1 and program.has_identity_design and not is_smooth_convex:
        return _minimize_scalar(program)
    subproblem = ScaledSubproblem(program, _find_reference_action(program))
    if start is not None or program.targets is None:
        return _minimize_locally(subproblem, start)
    return _minimize_from_targets(subproblem)


def _find_reference_action(program: Program) -> Floats:
    """Return each entry's own optimum, or its answer's location if only the coupling bounds it."""
    try:
        return separable.compute_unconstrained_actions(program)
    except ModeNotFoundError:
        if program.loss.is_convex and program.risk is None:
            raise
        return program.answers.estimate_location_scale()[0]


def _minimize_scalar(program: Program) -> Floats:
    """Return the global minimum of a program with one parameter, by a scan."""

    def compute_objective(actions: Floats) -> Floats:
        return np.apply_along_axis(program, -1, actions)[..., None]

    lower = np.maximum(program.lower, program.loss.range[0])
    upper = np.minimum(program.upper, min(program.total, program.loss.range[1]))
    return minimize_entrywise(compute_objective, program.answers, lower, upper, program.targets)


def _minimize_from_targets(subproblem: ScaledSubproblem) -> Floats:
    """Return the best local minimum from the targets, on the validation scenarios."""
    program = subproblem.program
    candidates = multistart.project_targets(program, subproblem.unconstrained_actions)
    starts = multistart.select_starts(candidates, program, subproblem.parameter_scales)
    is_large = program.size > multistart.MAX_MULTISTART_PARAMETERS
    pending: list[Floats | None] = [*starts[: 1 if program.is_convex else None]]
    if not (starts and (program.is_convex or (is_large and program.risk is not None))):
        pending.append(None)
    minima: list[Floats] = []
    for start in pending:
        if start is None and program.risk is not None:
            start = _find_initial_point(subproblem)
        if start is None or not any(_is_in_basin(program, start, each) for each in minima):
            minima.append(_minimize_locally(subproblem, start))
    theta = min([*minima, *starts], key=program.validate)
    if isinstance(program.risk, Quantile) and not is_large and _has_smoothing_bias(program, theta):
        narrow = replace(program, risk=NarrowQuantile(program.risk.level))
        refined = _minimize_locally(replace(subproblem, program=narrow), theta)
        theta = min(theta, refined, key=program.validate)
    if program.has_identity_design and not program.has_known_cost:
        theta = _scan_entries(subproblem, theta)
    return theta


def _is_in_basin(program: Program, start: Floats, minimum: Floats) -> bool:
    """Whether the objective lies below the chord between the points, as a convex one does.

    This is the hill-valley test of Ursem 1999, "Multinational evolutionary algorithms". It is
    trusted only where the risk functional is the sole source of nonconvexity.
    """
    if not (program.loss.is_convex and program.has_known_cost):
        return False
    fractions = np.linspace(0, 1, 5)
    values = np.array([program(minimum + t * (start - minimum)) for t in fractions])
    chord = np.interp(fractions, [0, 1], values[[0, -1]])
    return bool(values[-1] >= values[0] and (values <= chord)[1:-1].all())


def _has_smoothing_bias(program: Program, theta: Floats) -> bool:
    """Whether smoothing shifts the quantile by 2% of its distance from the least loss.

    For a smooth density the shift is of the order of the squared bandwidth, below 1%.
    """
    assert program.risk is not None
    scenarios, probabilities = program.answers.nodes
    totals = program.loss.compute_totals(program.design(theta), scenarios, program.weights)
    quantile = program.risk(totals, probabilities[:, 0])
    smoothed = program.risk.gradient(totals, probabilities[:, 0])[0]
    return bool(abs(smoothed - quantile) > 0.02 * (quantile - totals.min()))


def _scan_entries(subproblem: ScaledSubproblem, theta: Floats) -> Floats:
    """Coordinate descent across discontinuities of a Custom cost, such as a fixed charge at zero.

    In small programs an entry also tries a grid of values, and those of the other entries.
    """
    program, value = subproblem.program, subproblem.program(theta)
    is_small = program.size <= multistart.MAX_MULTISTART_PARAMETERS
    centers, scales = subproblem.unconstrained_actions, subproblem.answer_scales
    while True:
        before = theta
        for entry in range(min(program.size, MAX_DENSE_PARAMETERS)):
            grid = centers[entry] + scales[entry] * _SCAN_OFFSETS
            for level in np.unique(np.r_[0, grid, theta] if is_small else 0.0):
                trial = np.where(np.arange(program.size) == entry, level, theta)
                if (trial_value := program.compute_feasible_risk(trial)) < value - 1e-9 * abs(
                    value
                ):
                    theta, value = trial, trial_value
        if theta is before or not is_small:
            return theta
        theta = min(theta, _minimize_locally(subproblem, theta), key=program)
        value = program(theta)


def _minimize_locally(subproblem: ScaledSubproblem, start: Floats | None) -> Floats:
    """Return a local minimum from ``start``, or from a convex approximation's minimum."""
    program = subproblem.program
    if program.risk is None and program.has_known_cost:
        theta = _minimize_expectation(subproblem, start)
    else:
        start = _find_initial_point(subproblem) if start is None else start
        theta = minimize_by_quasi_newton(subproblem, start)
    return _snap_to_bounds(subproblem, theta)


def _minimize_expectation(subproblem: ScaledSubproblem, start: Floats | None) -> Floats:
    """Minimize an expected loss by least squares, Newton's method or cutting planes."""
    program = subproblem.program
    theta = iterations.fit_initial_point(subproblem) if start is None else start
    if isinstance(program.loss, Squared):  # the quadratic model is exact
        slope = 2 * (program.design(theta) - subproblem.unconstrained_actions)
        return theta + subproblem.compute_newton_step(theta, slope, np.full(len(slope), 2.0))
    if program.answers.is_continuous or not isinstance(program.loss, PiecewiseLinear):
        with np.errstate(all="ignore"):
            theta, has_converged = iterations.minimize_by_newton(subproblem, theta)
        # Finite differences of a Custom loss can stall at a nondifferentiable point.
        if has_converged and program.loss.is_convex:
            return theta
    if not program.loss.is_convex:
        return _minimize_nonconvex(subproblem, theta)
    theta, has_converged = iterations.minimize_by_cutting_planes(subproblem, theta)
    if not has_converged:
        raise ConvergenceError(
            "The cutting-plane method did not converge. The expected loss may be infinite for "
            "every action of this class; check the loss against the device's tails."
        )
    return theta


def _minimize_nonconvex(subproblem: ScaledSubproblem, theta: Floats) -> Floats:
    """Try cutting planes from ``theta``, and a quasi-Newton search where they fail."""
    try:
        cut, has_converged = iterations.minimize_by_cutting_planes(subproblem, theta)
    except ConvergenceError:  # tangents are no lower bounds of a nonconvex loss
        cut, has_converged = theta, False
    best = min(theta, cut, key=subproblem.program)
    return best if has_converged else minimize_by_quasi_newton(subproblem, best)


def _find_initial_point(subproblem: ScaledSubproblem) -> Floats:
    """Return the minimum without a Custom cost, or under a convex risk functional."""
    program = replace(subproblem.program, targets=None)
    if isinstance(program.risk, Quantile):
        return minimize_program(replace(program, risk=CVaR(program.risk.level)))
    cost = program.cost if program.has_known_cost else None
    simpler = replace(program, cost=cost, risk=None, validation=None)
    if program.loss.is_convex and (program.risk is None or separable.is_separable(simpler)):
        return minimize_program(simpler)
    return iterations.fit_initial_point(replace(subproblem, program=simpler))


def _snap_to_bounds(subproblem: ScaledSubproblem, theta: Floats) -> Floats:
    """Round entries to a nearby bound or zero, which interior-point solutions only approach."""
    program = subproblem.program
    if not (program.action_map or program.design).is_identity:
        return theta
    for bound in (program.lower, program.upper, *([0.0] if isinstance(program.cost, L1) else [])):
        theta = np.where(abs(theta - bound) < 1e-8 * subproblem.parameter_scales, bound, theta)
    return np.clip(theta, program.lower, program.upper)
