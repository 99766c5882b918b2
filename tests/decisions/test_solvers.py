"""Action spaces, costs and risk functionals against brute force and other libraries."""

from dataclasses import replace
from itertools import combinations, pairwise, product

import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.linear_model import Lasso, LinearRegression, QuantileRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import bayesq as bq
from bayesq.decisions.distance import SumOfSquares
from bayesq.decisions.program import Affine, Program
from bayesq.decisions.solver import minimize_program
from bayesq.posterior.marginals import Marginals
from tests.decisions.beliefs import build_point_belief, build_sampled_belief

L, A, C, R = bq.losses, bq.actions, bq.costs, bq.risks
X = np.arange(6.0)
MEANS, SDS = np.array([0.2, 2.1, 2.6, -1.3, -0.7, 3.4]), np.array([0.5, 1, 0.7, 1.5, 0.4, 1.2])
DRAWS = np.random.default_rng(0).normal(MEANS, SDS, (60, 6))
EXACT = bq.sample(bq.Problem(bq.Grid(x=X), bq.independent(SDS).around(MEANS)), random_seed=0)
SHORTAGE_LOSS = L.Linear(4, 1)
BELIEFS = pytest.mark.parametrize(
    "belief", [EXACT, build_sampled_belief(DRAWS)], ids=["exact", "drawn"]
)


def build_decision(loss=SHORTAGE_LOSS, **options):
    return bq.Decision(bq.value(), loss, **{"noise": 0} | options)


def compute_expected_losses(belief, action):
    """Each entry's expected `SHORT` loss, by hand."""
    if belief is not EXACT:
        return SHORTAGE_LOSS(action[..., None, :], DRAWS).mean(axis=-2)
    z = (action - MEANS) / SDS
    return SDS * (5 * (stats.norm.pdf(z) - z * stats.norm.sf(z)) + z)


def solve_linear_program(design, budget=None, cost_weight=0.0, level=None):
    """The least mean or CVaR of `SHORT` on the draws, by HiGHS."""
    (count, size), width = DRAWS.shape, design.shape[1]
    n, rows = count * size, np.tile(design, (count, 1))
    ends = np.cumsum([0, width, size, n, 1, count])
    theta, sizes, losses, t, tails = (np.eye(ends[-1])[a:b] for a, b in pairwise(ends))
    totals = losses.reshape(count, size, -1).mean(axis=1)
    matrix = [
        -4 * rows @ theta - losses,
        rows @ theta - losses,
        design @ theta - sizes,
        -design @ theta - sizes,
        totals - t - tails,
        -tails,
        (design @ theta).sum(axis=0)[None],
    ]
    upper_bounds = [
        -4 * DRAWS.ravel(),
        DRAWS.ravel(),
        np.zeros(2 * size + 2 * count),
        [budget or 1e6],
    ]
    risk = totals.mean(axis=0) if level is None else t[0] + tails.mean(axis=0) / (1 - level)
    objective = risk + cost_weight * sizes.sum(axis=0)
    return optimize.linprog(
        objective, np.vstack(matrix), np.concatenate(upper_bounds), bounds=(None, None)
    ).fun


@pytest.mark.parametrize("level", [None, 0.8])
@pytest.mark.parametrize("cost_weight", [0, 0.15])
@pytest.mark.parametrize("actions", [None, A.Budget(3), A.Polynomial(2)], ids=repr)
def test_draws_against_a_linear_program(actions, cost_weight, level):
    design = np.vander(X, 3) if isinstance(actions, A.Polynomial) else np.eye(6)
    decision = build_decision(
        actions=actions,
        cost=C.L1(cost_weight) if cost_weight else None,
        risk=level and R.CVaR(level),
    )
    action, budget = (
        bq.decide(belief := build_sampled_belief(DRAWS), decision),
        getattr(actions, "total", None),
    )
    minimum = solve_linear_program(design, budget, cost_weight, level)
    assert bq.risk(belief, decision, action).value == pytest.approx(
        minimum, rel=1e-5 if level else 1e-8
    )
    assert action.values.sum() <= (budget or np.inf)


@pytest.mark.parametrize("total", [8, 1, -40])
def test_budget_equalizes_shortage_probabilities(total):
    values = bq.decide(EXACT, build_decision(actions=A.Budget(total))).values
    even = MEANS + SDS * (total - MEANS.sum()) / SDS.sum()
    assert values.sum() == pytest.approx(total)
    assert compute_expected_losses(EXACT, values).sum() == pytest.approx(
        compute_expected_losses(EXACT, even).sum(), rel=1e-9
    )
    assert total < 0 or values == pytest.approx(even)


def test_a_budget_with_bounds_and_unequal_weights():
    weights = np.array([1, 2, 0.5, 1, 3, 0])
    values = bq.decide(
        EXACT, build_decision(actions=A.Budget(4, lower=0, upper=2), weights=weights)
    ).values
    limits = {"bounds": [(0, 2)] * 6, "constraints": optimize.LinearConstraint(np.ones(6), ub=4)}
    other = optimize.minimize(
        lambda a: compute_expected_losses(EXACT, a) @ weights,
        0.5 + 0 * X,
        method="SLSQP",
        tol=1e-14,
        **limits,
    )
    assert values == pytest.approx(other.x, abs=1e-5)


@BELIEFS
@pytest.mark.parametrize(
    ("actions", "options"),
    [
        (A.Integers(), np.arange(-9, 9)),
        (A.Integers(0, 3.5), np.arange(4)),
        (A.Choices([5, -1, 1.5]), np.array([5, -1, 1.5])),
    ],
)
def test_discrete_entries(belief, actions, options):
    best = options[compute_expected_losses(belief, options[:, None] + 0 * X).argmin(axis=0)]
    assert bq.decide(belief, build_decision(actions=actions)).values.tolist() == best.tolist()


def test_row_choices_and_budgeted_threshold():
    plans = np.random.default_rng(1).normal(MEANS, 1, (9, 6))
    best = plans[compute_expected_losses(EXACT, plans).sum(axis=1).argmin()]
    assert (
        bq.decide(EXACT, build_decision(actions=A.Choices(plans))).values.tolist() == best.tolist()
    )
    alarms = bq.decide(EXACT, build_decision(L.Threshold(0), actions=A.Budget(2))).values
    assert set(np.flatnonzero(alarms)) == set(np.argsort(MEANS / SDS)[-2:])


@pytest.mark.parametrize("actions", [A.Integers(0, 4), A.Choices([0, 1, 2, 3, 4])], ids=repr)
def test_discrete_entries_coupled_by_cost(actions):
    every = np.array(list(product(range(5), repeat=6)), float)
    risks = compute_expected_losses(EXACT, every).mean(axis=1) + 0.2 * (np.diff(every) ** 2).sum(
        axis=1
    )
    decision = build_decision(actions=actions, cost=C.Distance(bq.smooth(order=1, sd=1), 0.2))
    assert bq.decide(EXACT, decision).values.tolist() == every[risks.argmin()].tolist()


@BELIEFS
@pytest.mark.parametrize(
    ("pieces", "cost_weight"), [(1, 0), (3, 0), (None, 0.3), (2, 0.05), (9, 0)]
)
def test_steps_against_every_partition(belief, pieces, cost_weight):
    table = (
        compute_expected_losses(
            belief, np.r_[np.linspace(-3, 7, 4001), DRAWS.ravel()][:, None] + 0 * X
        )
        / 6
    )
    minimum = min(
        sum(part.sum(axis=1).min() + cost_weight for part in np.split(table, breaks, axis=1))
        for count in range(pieces or 6)
        for breaks in combinations(range(1, 6), count)
    )
    decision = build_decision(
        actions=pieces and A.Steps(pieces), cost=C.PerPiece(cost_weight) if cost_weight else None
    )
    assert (
        minimum - 1e-5
        <= bq.risk(belief, decision, bq.decide(belief, decision)).value
        <= minimum + 1e-9
    )


def test_steps_are_ordered_by_position():
    order = [3, 0, 5, 1, 4, 2, 3]
    decision = bq.Decision(
        bq.value(order), L.Squared(), noise=0, actions=A.Steps(2), cost=C.PerPiece(0.1)
    )
    action = bq.decide(build_point_belief([1, 1, 1, 5, 5, 5]), decision)
    assert action.values == pytest.approx([5, 1, 5, 1, 5, 1, 5])
    assert decision.score(action, action.values) == pytest.approx(0.2)


def test_function_classes_against_other_libraries():
    powers, belief = np.vander(X, 3), build_sampled_belief(DRAWS)
    fit = QuantileRegressor(quantile=0.83, alpha=0).fit(np.tile(powers, (60, 1)), DRAWS.ravel())
    for actions in (A.Polynomial(2), A.Basis(np.c_[powers, 2 * powers] * 1e9)):
        decision = build_decision(L.Pinball(0.83), actions=actions)
        expected = bq.risk(belief, decision, fit.predict(powers)).value
        assert bq.risk(belief, decision, bq.decide(belief, decision)).value == pytest.approx(
            expected, rel=1e-10
        )
        values = bq.decide(EXACT, build_decision(L.Squared(), actions=actions, weights=SDS)).values
        assert values == pytest.approx(np.polyval(np.polyfit(X, MEANS, 2, w=SDS**0.5), X))
    smooth = optimize.minimize(
        lambda c: compute_expected_losses(EXACT, powers @ c).sum(), np.zeros(3), tol=1e-10
    )
    assert bq.decide(EXACT, build_decision(actions=A.Polynomial(2))).values == pytest.approx(
        powers @ smooth.x, abs=1e-5
    )


def test_a_class_answers_questions_that_are_not_values():
    question = bq.integral([0, 1, 4], [1, 4, 5])
    decision = bq.Decision(question, L.Squared(), noise=0, actions=A.Polynomial(0))
    assert bq.decide(build_point_belief(np.full(6, 2.0)), decision).values == pytest.approx(
        [2, 6, 2]
    )


def test_a_line_of_rates_under_the_log_loss():
    rates = np.array([0.01, 0.02, 0.1, 1, 5, 20])  # least squares would go below zero
    decision = bq.Decision(
        bq.value().exp(), L.Log(), device=bq.devices.Poisson(), actions=A.Polynomial(1)
    )
    values = bq.decide(build_point_belief(np.log(rates)), decision).values
    assert (1 - rates / values) @ np.vander(X, 2) == pytest.approx([0, 0], abs=1e-5)


def test_a_program_is_a_lasso_a_ridge_and_a_constrained_fit():
    rng = np.random.default_rng(2)
    design = rng.normal(size=(30, 5))
    y = design @ [2, 0, -1, 0, 0] + rng.normal(size=30)
    plain = Program(L.Squared(), Marginals.from_draws(y[None]), np.full(30, 1 / 30), Affine(design))
    lasso = Lasso(alpha=0.3, fit_intercept=False, tol=1e-14).fit(design, y).coef_
    assert minimize_program(replace(plain, action_map=Affine(), cost=C.L1(0.6))) == pytest.approx(
        lasso, abs=1e-9
    )
    ridge = np.linalg.solve(design.T @ design + 30 * np.eye(5), design.T @ y)
    assert minimize_program(
        replace(plain, penalty=SumOfSquares(np.eye(5), np.zeros(5)))
    ) == pytest.approx(ridge)
    rest = np.linalg.lstsq(design[:, 1:], y - design[:, 0])[0]
    assert minimize_program(
        replace(plain, equality_constraints=Affine(np.eye(5)[:1], -1.0))
    ) == pytest.approx([1, *rest])


def test_distance_is_to_the_nearest_alternative():
    near = bq.independent(1).around(-5) | bq.independent(2).around(1)
    values = bq.decide(
        EXACT, build_decision(L.Squared(), weights=1, cost=C.Distance(near, 2))
    ).values
    assert values == pytest.approx((MEANS + 0.5) / 1.5)


def test_distance_on_some_nodes_is_that_of_the_best_completion():
    fine, positions = bq.Grid(x=np.linspace(0, 5, 51)), [0, 1, 3, 4]
    decision = bq.Decision(
        bq.value(positions), L.Squared(), noise=0, cost=C.Distance(bq.smooth(order=1, sd=2), 3)
    )
    action = np.array([1, 4, 0, 2])
    by_hand = 3 * (np.diff(action) ** 2 / np.diff(positions)).sum() / 4
    assert decision.score(action, action, domain=fine) == pytest.approx(by_hand)


@BELIEFS
def test_custom_parts_agree_with_the_built_in_ones(belief):
    rough = C.Distance(bq.smooth(order=1, sd=1), 0.1)
    by_hand = C.Custom(lambda a: 0.1 * (np.diff(a) ** 2).sum())
    decision = build_decision(cost=rough)
    minimum = bq.risk(belief, decision, bq.decide(belief, decision)).value
    for other in (
        build_decision(cost=by_hand),
        build_decision(L.Custom(SHORTAGE_LOSS), cost=rough),
    ):
        assert bq.risk(belief, decision, bq.decide(belief, other)).value == pytest.approx(
            minimum, rel=1e-5
        )


def test_perturbation_theory_is_right_to_second_order():
    for make in (
        lambda w: C.Distance(bq.smooth(order=1, sd=1), w),
        lambda w: C.Custom(lambda a: w * np.cosh(a / 2).sum()),
    ):
        errors = []
        for weight in (1e-3, 5e-4):
            decision = build_decision(cost=make(weight))
            step = bq.decide(EXACT, decision, method="perturbation")
            errors.append(abs(step.values - bq.decide(EXACT, decision).values).max())
        assert errors[0] / errors[1] == pytest.approx(4, rel=0.15)
    exact = build_decision(L.Squared(), cost=C.Distance(bq.smooth(order=2, sd=1), 5))
    assert bq.decide(EXACT, exact, method="perturbation").values == pytest.approx(
        bq.decide(EXACT, exact).values
    )
    with pytest.raises(ValueError, match="smooth cost"):
        bq.decide(EXACT, build_decision(cost=C.L1(1)), method="perturbation")


@pytest.mark.parametrize("risk", [R.MeanVariance(0.5), R.Quantile(0.8)], ids=repr)
def test_other_risk_functionals_against_a_grid(risk):
    draws = np.random.default_rng(3).gamma(2, size=(2000, 2))
    belief, decision = build_sampled_belief(draws), build_decision(risk=risk)
    grid = list(product(np.linspace(1.5, 6.5, 41), repeat=2))
    action = bq.decide(belief, decision)
    totals = SHORTAGE_LOSS(np.array([action.values, *grid])[:, None], draws).mean(axis=-1)
    if isinstance(risk, R.MeanVariance):
        assert (totals.mean(axis=1) + 0.5 * totals.var(axis=1)).argmin() == 0
    else:
        quantiles = np.quantile(totals, 0.8, axis=1)
        assert quantiles[0] <= quantiles.min() + bq.risk(belief, decision, action).se


def test_models_are_fitted_to_virtual_examples():
    line = bq.decide(
        EXACT, build_decision(L.Squared(), actions=A.Model(LinearRegression()), weights=SDS)
    )
    assert line.values == pytest.approx(np.polyval(np.polyfit(X, MEANS, 1, w=SDS**0.5), X))
    tree = DecisionTreeRegressor(max_depth=1)
    stump = bq.decide(EXACT, build_decision(L.Squared(), actions=A.Model(tree)))
    assert stump.values == pytest.approx(
        bq.decide(EXACT, build_decision(L.Squared(), actions=A.Steps(2))).values
    )
    assert stump.model.predict(X[:, None]) == pytest.approx(stump.values)
    assert not hasattr(tree, "tree_")
    deep = bq.decide(EXACT, build_decision(actions=A.Model(DecisionTreeRegressor())))
    assert deep.values == pytest.approx(stats.norm.ppf(0.8, MEANS, SDS))
    alarms = bq.decide(
        EXACT, build_decision(L.Threshold(0), actions=A.Model(DecisionTreeClassifier()))
    )
    assert alarms.values.tolist() == (MEANS > 0).tolist()


SPACES = [
    lambda u: {},
    lambda u: {"actions": A.Bounded(0, 2 * u), "cost": C.L1(0.1)},
    lambda u: {"actions": A.Budget(3 * u)},
    lambda u: {"actions": A.Polynomial(2)},
    lambda u: {"actions": A.Steps(3)},
    lambda u: {"actions": A.Model(DecisionTreeRegressor(max_depth=2))},
    lambda u: {"cost": C.Distance(bq.smooth(order=2, sd=u), 0.1 * u)},
    lambda u: {"risk": R.CVaR(0.9), "actions": A.Polynomial(1)},
]


@pytest.mark.parametrize("space", range(len(SPACES)))
def test_no_action_depends_on_units_or_on_the_scale_of_the_loss(space):
    def action(unit, scale):
        belief = bq.sample(
            bq.Problem(bq.Grid(x=X), bq.independent(SDS * unit).around(MEANS * unit)), random_seed=0
        )
        decision = build_decision(
            L.Linear(4 * scale, scale), noise=0.3 * unit, **SPACES[space](unit)
        )
        if decision.cost:
            decision = replace(
                decision, cost=replace(decision.cost, weight=decision.cost.weight * scale)
            )
        return bq.decide(belief, decision).values / unit

    plain = action(1, 1)
    assert action(1e-9, 1e-6) == pytest.approx(plain, abs=1e-4)
    assert action(1e9, 1e6) == pytest.approx(plain, abs=1e-4)


@pytest.mark.parametrize(
    "loss", [bq.losses.Linear(np.arange(1.0, 61), 2), bq.losses.EpsilonInsensitive(0.5)]
)
def test_compiled_hinge_kernels_match_formula(loss):
    rng = np.random.default_rng(0)
    scenarios, action = rng.integers(-3, 4, (1000, 60)) / 2, rng.integers(-2, 3, 60) / 3
    weights, scenario_weights, step = rng.random(60), rng.normal(size=1000), np.full(60, 1e-6)
    np.testing.assert_allclose(
        loss.compute_totals(action, scenarios, weights), loss(action, scenarios) @ weights
    )
    slopes = (loss(action + step, scenarios) - loss(action - step, scenarios)) / (2 * step)
    np.testing.assert_allclose(
        loss.compute_scenario_gradient(action, scenarios, scenario_weights, step),
        scenario_weights @ slopes,
        atol=1e-5,
    )


def test_a_search_over_many_entries_finds_the_closed_form():
    means = np.sin(np.arange(60.0))
    belief = bq.sample(bq.Problem(bq.Grid(x=range(60)), bq.independent(1).around(means)))
    ridge = bq.costs.Custom(lambda a: np.mean(a**2))
    floor = bq.actions.Bounded(lower=-0.2)
    decision = bq.Decision(bq.value(), bq.losses.Squared(), noise=0, cost=ridge, actions=floor)
    expected = np.maximum(means / 2, -0.2)
    np.testing.assert_allclose(bq.decide(belief, decision).values, expected, atol=1e-6)


def test_the_distance_to_a_local_concept_stays_banded():
    grid, positions = bq.Grid(x=range(90)), np.arange(20, 80, 2)
    cost = bq.costs.Distance(bq.smooth(order=1, sd=1), 1).bind_question(
        bq.value(positions).compile_functional(grid), grid
    )
    assert cost.components[0].matrix.nnz == 2 * 29
    assert cost(np.sin(positions)) == pytest.approx(np.sum(np.diff(np.sin(positions)) ** 2) / 2)
