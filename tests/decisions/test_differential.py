"""Every loss, action space, cost and risk functional against brute force on random mixtures.

The reference uses NumPy alone: its own draws of the mixture, and a grid search over the actions.
"""

from itertools import product

import numpy as np
import pytest

import bayesq as bq
from bayesq import actions, costs, losses, risks

SIZE, NOISE, LEVEL = 3, 0.3, 0.8
BASIS = np.array([[1, 0], [0.5, 1], [-1, 2.0]])
ROWS = np.random.default_rng(0).normal(0, 2, (7, SIZE))

# Each entry holds bayesq's object and the same formula in NumPy; d is action - answer.
LOSSES = {
    "Squared": (losses.Squared(), lambda a, y: (a - y) ** 2),
    "Absolute": (losses.Absolute(), lambda a, y: abs(a - y)),
    "Linear": (losses.Linear(4, 1), lambda a, y: np.maximum(4 * (y - a), a - y)),
    "Pinball": (losses.Pinball(0.2), lambda a, y: np.maximum(0.2 * (y - a), 0.8 * (a - y))),
    "Linex": (losses.Linex(0.3), lambda a, y: np.exp(0.3 * (a - y)) - 0.3 * (a - y) - 1),
    "Epsilon": (losses.EpsilonInsensitive(0.5), lambda a, y: np.maximum(abs(a - y) - 0.5, 0)),
    "Log": (losses.Log(), lambda a, y: (a - y) ** 2 / 0.18 + np.log(2 * np.pi * 0.09) / 2),
    "Custom": (
        losses.Custom(lambda a, y: 4 - 4 / (1 + (a - y) ** 2)),
        lambda a, y: 4 - 4 / (1 + (a - y) ** 2),
    ),
    "Threshold": (losses.Threshold(0, 3, 1), lambda a, y: np.where(y > 0, 3 * (1 - a), a)),
    "Payoff": (losses.Payoff(), lambda a, y: -a * y),
    "Payoff of fn": (losses.Payoff(np.tanh), lambda a, y: -a * np.tanh(y)),
}
BINARY_LOSSES = ("Threshold", "Payoff", "Payoff of fn")


def count_pieces(a):
    return 1 + (abs(np.diff(a)) > 1e-9).sum(axis=-1)


def is_in_span(a, columns):
    return abs(a - a @ (columns @ np.linalg.pinv(columns))).max(axis=-1) < 1e-6


def is_listed(a, options):
    return np.isin(a, options).all(axis=-1)


LINE = np.vander(np.arange(SIZE) - 1.0, 2)
SPACES = {
    "free": (None, lambda a: np.isfinite(a).all(axis=-1)),
    "Bounded": (actions.Bounded(-1, 1.5), lambda a: ((a >= -1) & (a <= 1.5)).all(axis=-1)),
    "Budget": (actions.Budget(1, -2), lambda a: (a.sum(-1) <= 1 + 1e-9) & (a >= -2).all(-1)),
    "Steps": (actions.Steps(2), lambda a: count_pieces(a) <= 2),
    "Select": (actions.Select(2), lambda a: is_listed(a, [0, 1]) & (a.sum(-1) == 2)),
    "Integers": (actions.Integers(), lambda a: is_listed(a, np.arange(-20, 20))),
    "Choices": (actions.Choices([-3, -0.5, 0, 2]), lambda a: is_listed(a, [-3, -0.5, 0, 2])),
    "rows": (actions.Choices(ROWS), lambda a: (a[..., None, :] == ROWS).all(-1).any(-1)),
    "Polynomial": (actions.Polynomial(1), lambda a: is_in_span(a, LINE)),
    "Basis": (actions.Basis(BASIS), lambda a: is_in_span(a, BASIS)),
}
SPANS = {"Polynomial": LINE, "Basis": BASIS}


def compute_fixed_charges(a):
    return 0.3 * (a != 0).sum(axis=-1)


def compute_double_well(a):
    return 0.2 * np.minimum(((a - 2) ** 2).sum(axis=-1), ((a + 1) ** 2).sum(axis=-1))


COSTS = {
    "none": (None, lambda a: 0.0),
    "L1": (costs.L1(0.1), lambda a: 0.1 * abs(a).sum(axis=-1)),
    "Distance": (
        costs.Distance(bq.smooth(order=1, sd=1), 0.1),
        lambda a: 0.1 * (np.diff(a) ** 2).sum(axis=-1),
    ),
    "Distance to OR": (
        costs.Distance(bq.independent(1).around(2) | bq.independent(1).around(-1), 0.2),
        compute_double_well,
    ),
    "PerPiece": (costs.PerPiece(0.3), lambda a: 0.3 * count_pieces(a)),
    "fixed charge": (costs.Custom(compute_fixed_charges), compute_fixed_charges),
    "double well": (costs.Custom(compute_double_well), compute_double_well),
}
RISKS = {
    "mean": (None, lambda t: t.mean(axis=-1)),
    "CVaR": (risks.CVaR(LEVEL), lambda t: np.sort(t)[..., int(LEVEL * t.shape[-1]) :].mean(-1)),
    "Quantile": (risks.Quantile(LEVEL), lambda t: np.sort(t)[..., int(LEVEL * t.shape[-1])]),
    "MeanVariance": (risks.MeanVariance(0.2), lambda t: t.mean(-1) + 0.2 * t.var(-1)),
}


def is_supported(loss, space, cost, _):
    """Function classes have no yes/no actions and no pieces, as docs/decisions.md says."""
    if loss in BINARY_LOSSES and space in ("Choices", "rows", *SPANS):
        return False
    # A function in a span is zero at an entry only up to rounding, where no charge is waived.
    return not (space in SPANS and cost in ("PerPiece", "fixed charge"))


def select_cases(count):
    """Return cases in an order whose start covers each part, and then each pair of parts, early."""
    remaining = [case for case in product(LOSSES, SPACES, COSTS, RISKS) if is_supported(*case)]
    remaining = [remaining[i] for i in np.random.default_rng(0).permutation(len(remaining))]
    pairs = {case: set(product(enumerate(case), repeat=2)) for case in remaining}
    cases, covered = [], set()
    for _ in range(count):
        cases.append(max(remaining[:300], key=lambda case: len(pairs[case] - covered)))
        covered |= pairs[cases[-1]]
        remaining = remaining[300:] + [case for case in remaining[:300] if case != cases[-1]]
    return cases


def search_grid(compute_risk, is_feasible, loss, space):
    """Return the best action on a grid, which is refined around it for real actions."""
    if space == "rows":
        return ROWS[compute_risk(ROWS).argmin()]
    is_binary = loss in BINARY_LOSSES or space == "Select"
    columns = SPANS.get(space, np.eye(SIZE))
    axis = [0, 1] if is_binary else [-3, -0.5, 0, 2] if space == "Choices" else np.arange(-5, 6)
    grid = np.array(list(product(axis, repeat=columns.shape[1])), float)
    offsets = np.array(list(product([-2, -1, 0, 1, 2], repeat=columns.shape[1])))
    for step in (0.4, 0.15, 0.05, 0.02):
        grid = grid[is_feasible(grid @ columns.T)]
        best = grid[compute_risk(grid @ columns.T).argmin()]
        if is_binary or space in ("Integers", "Choices"):
            break
        grid = best + step * offsets
    return columns @ best


CASES = select_cases(120)
QUICK_CASE_COUNT = 14


@pytest.mark.parametrize(
    "index",
    [
        pytest.param(i, id="-".join(case), marks=[pytest.mark.slow] * (i >= QUICK_CASE_COUNT))
        for i, case in enumerate(CASES)
    ],
)
def test_action_and_risk_match_brute_force(index):
    rng, (loss_name, space_name, cost_name, risk_name) = np.random.default_rng(index), CASES[index]
    (loss, compute_loss), (space, is_feasible) = LOSSES[loss_name], SPACES[space_name]
    (cost, compute_cost), (functional, reduce_totals) = COSTS[cost_name], RISKS[risk_name]
    means, sds = rng.normal(0, 2, (3, SIZE)), rng.uniform(0.2, 0.8, (3, SIZE))
    probabilities, weights = rng.permutation([0.6, 0.27, 0.13]), rng.uniform(0.2, 0.5, SIZE)

    def draw_answers(*shape):
        component = rng.choice(3, shape, p=probabilities)
        return rng.normal(means[component], np.hypot(sds[component], NOISE))

    def compute_risk(action, answers):
        return reduce_totals(compute_loss(action[..., None, :], answers) @ weights) + compute_cost(
            action
        )

    components = [bq.independent(sd).around(mean) for mean, sd in zip(means, sds, strict=True)]
    problem = bq.Problem(bq.Grid(x=range(SIZE)), bq.either(components, probabilities))
    belief = bq.sample(problem, random_seed=index)
    parts = {"weights": weights, "actions": space, "cost": cost, "risk": functional}
    decision = bq.Decision(bq.value(), loss, noise=NOISE, **parts)
    action = bq.decide(belief, decision).values
    assert is_feasible(action)

    training, batches = draw_answers(1500), draw_answers(25, 4000)
    expected = search_grid(lambda a: compute_risk(a, training), is_feasible, loss_name, space_name)
    actual_risks, expected_risks = (compute_risk(each, batches) for each in (action, expected))
    # decide's own draws are three batches, which resolve the regret to their standard error.
    regrets = actual_risks - expected_risks
    assert regrets.mean() <= 3 * regrets.std() / np.sqrt(3) + 1e-6
    estimate = bq.risk(belief, decision, action)
    se = np.hypot(estimate.se, actual_risks.std() / np.sqrt(25))
    assert estimate.value == pytest.approx(actual_risks.mean(), abs=4.5 * se + 1e-9)


def test_quick_cases_cover_every_part():
    used = [set(names) for names in zip(*CASES[:QUICK_CASE_COUNT], strict=True)]
    assert used == [set(LOSSES), set(SPACES), set(COSTS), set(RISKS)]
