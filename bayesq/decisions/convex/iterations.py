"""Coupled entries under the expectation: Newton's method, or cutting planes for nonsmooth losses.

Kelley 1960, "The cutting-plane method for solving convex programs".
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesq.decisions.convex.subproblem import Cuts, ScaledSubproblem
from bayesq.decisions.piecewise_linear import PiecewiseLinear
from bayesq.validation import Floats

_MAX_ITERATIONS = 100  # a safeguard; the callers handle non-convergence


def fit_initial_point(subproblem: ScaledSubproblem) -> Floats:
    """Return a feasible start: the least-squares fit to each entry's unconstrained optimum."""
    program, optima = subproblem.program, subproblem.unconstrained_actions
    curvature = 2 * subproblem.loss_scales / subproblem.answer_scales**2

    def fit_target(solve: Callable[..., Floats], target: Any, curvature: Floats) -> Floats:
        return solve(theta, curvature * (program.design(theta) - target), curvature)

    theta = np.zeros(program.size)
    if program.design.matrix is None:
        theta = optima - program.design.offset
    elif not subproblem.is_least_squares:  # an interior point method cannot span a large offset
        theta = fit_target(subproblem.compute_relaxed_step, optima, curvature)
    theta = theta + fit_target(subproblem.compute_newton_step, optima, curvature)
    if np.isinf(program.loss.range).all():
        return theta
    # Move halfway to a constant: the loss may be infinite at the end of its range.
    level = np.average(optima, weights=program.weights)
    curvature[:] = 1e4 * np.mean(subproblem.loss_scales) / subproblem.median_answer_scale**2
    return theta + fit_target(subproblem.compute_newton_step, level, curvature) / 2


def minimize_by_newton(subproblem: ScaledSubproblem, theta: Floats) -> tuple[Floats, bool]:
    """Damped Newton steps from a feasible start; also whether they reached a minimum."""
    program, radius = subproblem.program, 4.0
    loss, answers, lengths = program.loss, program.answers, subproblem.answer_scales
    value, scale = program(theta), subproblem.objective_scale * answers.size
    for _ in range(_MAX_ITERATIONS if np.isfinite(value) else 0):
        fitted = program.design(theta)
        inside = np.clip(fitted, *loss.range)
        slope = np.where(program.weights > 0, loss.slope(inside, answers), 0)
        # Where the loss is nearly linear, a floor on the curvature limits the step.
        floor = (abs(slope) + 1e-6 * subproblem.loss_scales / lengths) / (radius * lengths)
        curvature = np.fmax(abs(loss.compute_curvature(inside, answers)), floor)
        if not np.isfinite(slope + curvature).all():
            break
        step = subproblem.compute_newton_step(theta, slope, curvature)
        fitted_change = program.design(theta + step) - fitted
        decrement = program.weights @ (curvature * fitted_change**2)
        noise, size = 1e-13 * (abs(value) + scale), 1.0
        # Backtrack to Armijo's condition, with the constant of Nocedal and Wright 2006.
        while (trial := program(theta + size * step)) > value - 1e-4 * size * decrement + noise:
            if (size := size / 3) < 1e-7:
                return theta, bool(decrement < 1e-9 * scale)
        theta, decrease, value = theta + size * step, value - trial, trial
        if decrement <= noise and decrease <= noise:
            return theta, True
        radius = radius * 4 if size == 1 else max(radius * size, 1)
    return theta, False


def minimize_by_cutting_planes(subproblem: ScaledSubproblem, theta: Floats) -> tuple[Floats, bool]:
    """Kelley's method on each entry's expected loss. It fails where that is not convex."""
    program, cuts = subproblem.program, _build_initial_cuts(subproblem, theta)
    for _ in range(_MAX_ITERATIONS):
        if not np.isfinite(cuts.value + cuts.slope).all():
            break
        theta = theta + subproblem.compute_cutting_plane_step(theta, cuts)
        tangents = _build_tangent_cuts(subproblem, program.design(theta)[None])
        model = np.full(len(subproblem.unconstrained_actions), -np.inf)
        np.maximum.at(model, cuts.entry, cuts.evaluate_cuts(tangents.point))
        rounding = 1e-15 * abs(tangents.point * tangents.slope) + 1e-12 * abs(model)
        gaps = (tangents.value - model - rounding) / subproblem.loss_scales * (program.weights > 0)
        if not program.loss.is_convex and (gaps < -1e-4).any():
            break
        if not (has_gap := gaps > 1e-10).any():
            return theta, True
        cuts = cuts.concatenate_cuts(Cuts(*(each[has_gap] for each in tangents)))
    return theta, False


def _build_initial_cuts(subproblem: ScaledSubproblem, theta: Floats) -> Cuts:
    """Return lower bounds on each entry's expected loss, around its optimum and ``theta``."""
    program = subproblem.program
    loss, size = program.loss, program.answers.size
    optima, lengths = subproblem.unconstrained_actions, subproblem.answer_scales
    if not isinstance(loss, PiecewiseLinear):
        fitted = program.design(theta)
        radius = 2 * abs(fitted - optima) + lengths
        offsets = np.array([-1, -0.25, -1e-3, 1e-3, 0.25, 1])[:, None]
        points = np.concatenate([optima + radius * offsets, fitted + 0.01 * radius * offsets])
        return _build_tangent_cuts(subproblem, np.clip(points, *loss.range))
    # By Jensen's inequality the loss at the mean is a lower bound, and exact for a certain answer.
    under, over, margin = (np.broadcast_to(each, size) for each in loss.hinges)
    mean, cut_count = program.answers.mean(), 3 if margin.any() else 2
    knots, slopes = [mean - margin, mean + margin, mean], [-under, over, 0 * over]
    entries, zeros = np.tile(np.arange(size), cut_count), np.zeros(cut_count * size)
    cuts = Cuts(
        entries, np.concatenate(knots[:cut_count]), zeros, np.concatenate(slopes[:cut_count])
    )
    if not program.answers.estimate_location_scale()[1].any():
        return cuts
    offsets = np.array([-1, -0.3, 0, 0.3, 1])[:, None]
    return cuts.concatenate_cuts(_build_tangent_cuts(subproblem, optima + lengths * offsets))


def _build_tangent_cuts(subproblem: ScaledSubproblem, points: Floats) -> Cuts:
    """Return the tangents of the expected losses at each row of ``points``."""
    loss, answers = subproblem.program.loss, subproblem.program.answers
    entries = np.tile(np.arange(answers.size), len(points))
    with np.errstate(all="ignore"):
        values, slopes = loss.expected(points, answers), loss.slope(points, answers)
    return Cuts(entries, points.ravel(), values.ravel(), slopes.ravel())
