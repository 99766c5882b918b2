"""Objectives that are separable across entries, with at most a budget constraint on their sum."""

from functools import partial

import numpy as np

from bayesq.decisions.costs import L1
from bayesq.decisions.loss import Loss, compute_answer_scales, minimize_entrywise
from bayesq.decisions.program import Program
from bayesq.errors import ModeNotFoundError
from bayesq.posterior.root_finding import find_monotone_root
from bayesq.validation import Floats


def is_separable(program: Program) -> bool:
    """Whether the objective is a sum with one term for each entry of the action."""
    is_additive = program.risk is None and (program.cost is None or isinstance(program.cost, L1))
    return program.has_identity_design and is_additive


def compute_entry_risks(program: Program, actions: Floats) -> Floats:
    """Return each entry's term for each row of ``actions``; zero weights count as tiny ones."""
    weights, l1_penalties = _get_weights_and_l1_penalties(program)
    return weights * program.loss.expected(actions, program.answers) + l1_penalties * abs(actions)


def tabulate_feasible_risks(program: Program, actions: Floats) -> Floats:
    """`compute_entry_risks`, with infinity where an entry is undefined or out of bounds."""
    with np.errstate(all="ignore"):
        terms = compute_entry_risks(program, actions)
    is_feasible = (actions >= program.lower) & (actions <= program.upper) & ~np.isnan(terms)
    return np.where(is_feasible, terms, np.inf)


def compute_unconstrained_actions(program: Program) -> Floats:
    """Return each entry's optimal action without cost and constraints."""
    with np.errstate(all="ignore"):
        best = program.loss.best(program.answers)
    if not np.isfinite(best).all():
        raise ModeNotFoundError(
            f"Under {program.loss!r} no action has a finite expected loss: the answers' tails are "
            "too heavy for it, or an answer can be infinite. Use a loss that grows more slowly."
        )
    return best


def minimize_separable(program: Program) -> Floats:
    """Minimize a separable program. With a budget, the loss must be convex."""
    loss = program.loss
    lower = np.maximum(program.lower, loss.range[0])
    upper = np.minimum(program.upper, loss.range[1])
    is_unconstrained = program.cost is None and np.isinf(np.r_[program.lower, program.upper]).all()
    has_own_optimum = type(loss).best is not Loss.best
    if not (loss.is_convex or (is_unconstrained and has_own_optimum)):
        objective = partial(compute_entry_risks, program)
        return minimize_entrywise(objective, program.answers, lower, upper, program.targets)
    best = np.clip(compute_unconstrained_actions(program), lower, upper)
    if program.cost is not None:
        zero = np.clip(0, lower, upper)
        best = _minimize_lagrangian(program, 0.0, np.minimum(best, zero), np.maximum(best, zero))
    if (excess := best.sum() - program.total) <= 0:
        return best
    return _solve_budget_constraint(program, np.maximum(best - 2 * excess, lower), best)


def _get_weights_and_l1_penalties(program: Program) -> tuple[Floats, Floats | float]:
    """Return the entries' positive weights, and the weights of an L1 cost or zero."""
    l1_penalties = program.cost.weight if isinstance(program.cost, L1) else 0.0
    # A positive weight far below rounding makes an entry of zero weight still minimize its loss.
    return np.maximum(program.weights, 1e-30 * program.weights.max()), l1_penalties


def _minimize_lagrangian(program: Program, multiplier: float, low: Floats, high: Floats) -> Floats:
    """Minimize the objective plus ``multiplier · Σ action`` between ``low`` and ``high``."""
    weights, l1_penalties = _get_weights_and_l1_penalties(program)

    def minimize_tilted(tilt: Floats | float, low: Floats, high: Floats) -> Floats:
        return program.loss.minimize_tilted(program.answers, tilt / weights, low, high)

    if program.cost is None:
        return minimize_tilted(multiplier, low, high)
    positive = minimize_tilted(multiplier + l1_penalties, np.maximum(low, 0), np.maximum(high, 0))
    return positive + minimize_tilted(
        multiplier - l1_penalties, np.minimum(low, 0), np.minimum(high, 0)
    )


def _solve_budget_constraint(program: Program, low: Floats, high: Floats) -> Floats:
    """Find the budget's Lagrange multiplier, then interpolate the solutions around it."""
    if low.sum() >= program.total:
        return low
    find_action = partial(_minimize_lagrangian, program, low=low, high=high)

    def compute_slack(multiplier: Floats) -> Floats:
        return np.array([program.total - find_action(multiplier.item()).sum()])

    weights, l1_penalties = _get_weights_and_l1_penalties(program)
    probe = np.maximum(high - compute_answer_scales(program.answers), (low + high) / 2)
    slopes = weights * abs(program.loss.slope(probe, program.answers)) + l1_penalties
    max_multiplier = np.array([max(slopes.max(), 1e-300)])
    while compute_slack(max_multiplier) < 0:
        max_multiplier *= 16
    multiplier = find_monotone_root(compute_slack, np.zeros(1), max_multiplier).item()
    smaller = multiplier - 1e-12 * max_multiplier.item()
    feasible, infeasible = find_action(multiplier), find_action(smaller) if smaller > 0 else high
    gap = infeasible.sum() - feasible.sum()
    fraction = np.clip((program.total - feasible.sum()) / gap, 0, 1) if gap > 0 else 0
    return feasible + fraction * (infeasible - feasible)
