"""Decisions whose answers are known, on exact, point and sampled beliefs."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import integrate, optimize, stats

import bayesq as bq
from tests.decisions.beliefs import build_point_belief, build_sampled_belief

L, ONE, Q = bq.losses, bq.Grid(x=[0]), bq.value(0)
THREE_READINGS = bq.Problem(
    ONE, bq.independent(1), bq.value([0] * 3).observed([0.5, 2, 1.5], noise=1)
)
BIMODAL = bq.sample(
    bq.Problem(ONE, bq.either([bq.independent(0.3), bq.independent(0.5).around(3)], [2, 1]))
)


@pytest.mark.parametrize("scale", [1, 1e-6, 1e6])
def test_newsvendor_actions_and_risks(scale):
    decision = bq.Decision(Q, L.Linear(9 * scale, scale), noise=1)
    belief = bq.sample(THREE_READINGS)
    actions = [bq.decide(belief, decision), bq.decide(build_point_belief([1]), decision), 2, 1]
    assert [a.values[0] for a in actions[:2]] == pytest.approx([2.432818, 2.281552], abs=1e-6)
    risks = [bq.risk(belief, decision, action) for action in actions]
    assert [r.value / scale for r in risks] == pytest.approx(
        [1.962131, 1.981144, 2.134369, 4.460310], abs=1e-6
    )
    assert not any(r.se for r in risks)


def test_held_out_loss_on_bike_days():
    days, hours = bq.datasets.bike_days().dropna(), list(range(24))
    held_out = days.iloc[::3]
    past = days.drop(held_out.index)
    kinds = [past.loc[past.working == working, hours] for working in (True, False)]
    prior = bq.either([bq.like(kind) for kind in kinds], weights=[len(kind) for kind in kinds])
    plan, grid, losses = (
        bq.Decision(bq.value(hours[6:]), L.Pinball(0.9), noise=3),
        bq.Grid(hour=hours),
        [],
    )
    for day in held_out[hours].to_numpy(float):
        belief = bq.sample(bq.Problem(grid, prior, bq.value(hours[:6]).observed(day[:6], noise=3)))
        losses.append(plan.score(bq.decide(belief, plan), day[6:]))
    assert np.mean(losses) < 9.9


class Quartic(L.Loss):
    def __call__(self, action, answer):
        return (action - answer) ** 4


@pytest.mark.parametrize(
    ("loss", "tolerance"),
    [
        (L.Squared(), 1e-6),
        (L.Absolute(), 1e-6),
        (L.Pinball(0.8), 1e-6),
        (L.Linex(-0.7), 1e-6),
        (L.EpsilonInsensitive(0.5), 1e-6),
        (Quartic(), 1e-6),
        (L.Custom(lambda a, y: -np.exp(-((a - y) ** 2))), 1e-6),
        (L.Custom(lambda a, y: pm.math.abs(a - y)), 5e-3),  # half the spacing of the nodes
    ],
    ids=repr,
)
def test_each_loss_against_quadrature(loss, tolerance):
    y = np.linspace(-8, 12, 100_001)
    density = stats.norm.pdf(y[:, None], [0, 3], np.hypot([0.3, 0.5], 0.4)) @ [2 / 3, 1 / 3]

    def expected(action):
        return integrate.trapezoid(loss(action, y) * density, y)

    decision = bq.Decision(Q, loss, noise=0.4)
    action = bq.decide(BIMODAL, decision).values[0]
    lowest = min(map(expected, np.r_[np.linspace(-1, 4, 11), action + np.array([-0.02, 0.02])]))
    assert expected(action) <= lowest
    assert bq.risk(BIMODAL, decision, action) == pytest.approx((expected(action), 0), rel=tolerance)


def test_threshold_action_follows_cost_ratio():
    belief = bq.sample(bq.Problem(bq.Grid(x=[0, 1]), bq.independent(1).around([-0.9, -0.8])))
    decision = bq.Decision(bq.value(), L.Threshold(0, miss=4, false_alarm=1), noise=0)
    above = stats.norm.cdf([-0.9, -0.8])  # on either side of 1/5
    assert bq.decide(belief, decision).values.tolist() == [0, 1]
    assert bq.risk(belief, decision, [0, 1]).value == pytest.approx(
        (4 * above[0] + 1 - above[1]) / 2
    )


@pytest.mark.parametrize(
    ("question", "device", "logp"),
    [
        (Q, bq.devices.Gaussian(0.5), lambda y, q: stats.norm.logpdf(y, q, 0.5)),
        (Q, bq.devices.StudentT(0.5, 4), lambda y, q: stats.t.logpdf(y, 4, q, 0.5)),
        (Q.exp(), bq.devices.Poisson(3), lambda y, q: stats.poisson.logpmf(y, 3 * q)),
        (
            Q.exp(),
            bq.devices.NegativeBinomial(2),
            lambda y, q: stats.nbinom.logpmf(y, 2, 2 / (2 + q)),
        ),
        (Q.sigmoid(), bq.devices.Binomial(5), lambda y, q: stats.binom.logpmf(y, 5, q)),
    ],
    ids=["Gaussian", "StudentT", "Poisson", "NegativeBinomial", "Binomial"],
)
def test_log_loss_is_minimal_at_true_parameter(question, device, logp):
    decision = bq.Decision(question, L.Log(), device=device)
    assert bq.decide(build_point_belief([0.3]), decision).values == pytest.approx(
        question.on(ONE)([0.3]), abs=1e-5
    )
    assert decision.score([0.6], [2]) == pytest.approx(-logp(2, 0.6))


def test_ties_between_draws_do_not_depend_on_the_scale_of_the_loss():
    belief = build_sampled_belief(np.arange(100.0)[:, None])
    for scale in (1e-7, 0.3, 1, 7e5):
        assert bq.decide(belief, bq.Decision(Q, L.Linear(9 * scale, scale), noise=0)).values == 89


def test_risk_functionals_of_one_question_need_no_draws():
    belief, sd = bq.sample(bq.Problem(ONE, bq.independent(2).around(5))), 2

    def decision(risk):
        return bq.Decision(Q, L.Linear(3, 1), noise=0, risk=risk)

    # The tail begins where both sides lose equally, and holds its probability in the ratio 1 : 3.
    low, high = stats.norm.ppf([0.1 * 3 / 4, 1 - 0.1 / 4], 5, sd)
    action = bq.decide(belief, decision(bq.risks.CVaR(0.9)))
    assert action.values == pytest.approx((low + 3 * high) / 4, abs=1e-3)
    absolute = bq.Decision(Q, L.Absolute(), noise=0, risk=bq.risks.Quantile(0.9))
    assert bq.risk(belief, absolute, 5) == pytest.approx((sd * stats.norm.ppf(0.95), 0), abs=1e-3)
    squared = bq.Decision(Q, L.Squared(), noise=0, risk=bq.risks.MeanVariance(0.5))
    assert bq.risk(belief, squared, 5) == pytest.approx((sd**2 + sd**4, 0))

    def compute_value_at_risk(a):
        return optimize.brentq(
            lambda t: np.diff(stats.norm.cdf([a - t, a + t / 3], 5, sd))[0] - 0.9, 0, 99
        )

    best = bq.decide(belief, decision(bq.risks.Quantile(0.9))).values[0]
    assert compute_value_at_risk(best) == pytest.approx(
        optimize.minimize_scalar(compute_value_at_risk, (5, 7)).fun, rel=1e-4
    )


def test_risk_uses_independent_draws():
    belief = bq.sample(bq.Problem(bq.Grid(x=[0, 1]), bq.independent(1)), random_seed=0)
    decision = bq.Decision(bq.value(), L.Squared(), noise=0, risk=bq.risks.CVaR(0.9))
    action = bq.decide(belief, decision)
    assert np.array_equal(action.values, bq.decide(belief, decision).values)
    actual = bq.risk(belief, decision, action)
    assert 0 < actual.se < 0.05
    assert actual.value == pytest.approx(1 + np.log(10), abs=4 * actual.se)  # an exponential's tail


def test_scores_weights_and_labels():
    grid = bq.Grid(x=[0, 1], y=[0, 1, 2])
    decision = bq.Decision(
        bq.value(), L.Squared(), noise=0, weights=np.ones((2, 3)), cost=bq.costs.L1(1)
    )
    action = bq.decide(bq.sample(bq.Problem(grid, bq.independent(1).around(2))), decision)
    assert action.values.tolist() == [1.5] * 6
    assert action.to_xarray().dims == ("x", "y")
    assert decision.score(action, np.zeros((2, 3))) == 6 * 2.25 + 9
    assert decision.score(action.values, [[1.5] * 6, [0.5] * 6]).tolist() == [9, 15]
    again, copy = pickle.loads(pickle.dumps((decision, action)))
    assert again.score(copy, pd.Series(np.zeros(6))) == 22.5


def test_labelled_arguments_are_matched_in_any_order():
    stores = ["north", "east", "south"]
    belief = bq.sample(bq.Problem(bq.Grid(store=stores), bq.independent(1).around([1, 5, 9])))
    table = pd.DataFrame({"under": [2, 4, 9], "upper": [9, 5, 20], "y": [0, 7, 8]}, index=stores)

    def compute_results(rows):
        parts = {"weights": rows.y + 1, "cost": bq.costs.L1(rows.under / 100)}
        space = bq.actions.Bounded(rows.y - 3, rows.upper)
        decision = bq.Decision(bq.value(), L.Linear(rows.under, 1), noise=0, actions=space, **parts)
        action = bq.decide(belief, decision)
        scores = [decision.score(each, rows.y) for each in (action, table.upper)]
        return [*action.values, bq.risk(belief, decision, rows.upper).value, *scores]

    assert compute_results(table.sort_index()) == pytest.approx(compute_results(table))
    listed = bq.Decision(bq.value(stores), L.Squared(), noise=0)
    assert listed.score([0, 7, 8], table.y.sort_index()) == 0
    reversed_action = bq.decide(belief, bq.Decision(bq.value(stores[::-1]), L.Squared(), noise=0))
    assert bq.risk(belief, listed, reversed_action).value == pytest.approx(1)
    with pytest.raises(ValueError, match="pass domain="):
        bq.Decision(bq.value(), L.Squared(), noise=0).score([0, 7, 8], table.y)


def decide_on_two_nodes(loss=None, **options):
    belief = bq.sample(bq.Problem(bq.Grid(x=[0, 1]), bq.independent(1)))
    return bq.decide(belief, bq.Decision(bq.value(), loss or L.Squared(), **{"noise": 1} | options))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: bq.Decision(Q, L.Squared()), "either noise"),
        (lambda: bq.Decision(Q, L.Squared, noise=0), "loss must be a Loss"),
        (lambda: bq.decide(THREE_READINGS, bq.Decision(Q, L.Squared(), noise=0)), "bq.sample"),
        (lambda: L.Pinball(90), "between 0 and 1"),
        (lambda: L.Linear(-1, 1), "positive"),
        (lambda: bq.risks.CVaR(95), "between 0 and 1"),
        (lambda: bq.actions.Bounded(2, 1), "lower must not"),
        (lambda: bq.actions.Integers(0.2, 0.8), "no integer"),
        (lambda: bq.actions.Model("tree"), "scikit-learn"),
        (lambda: decide_on_two_nodes(weights=[1, 2, 3]), "each of the 2"),
        (lambda: decide_on_two_nodes(L.Linear([1, 2, 3], 1)), "each of the 2"),
        (lambda: decide_on_two_nodes(actions=bq.actions.Budget(1, lower=1)), "more than total"),
        (lambda: decide_on_two_nodes(actions=bq.actions.Basis(np.ones((3, 1)))), "3 rows"),
        (lambda: decide_on_two_nodes(L.Log(), noise=0), "noise above zero"),
        (lambda: decide_on_two_nodes(L.Custom(lambda a, y: (a - y).sum())), "Do not sum"),
        (lambda: decide_on_two_nodes(L.Custom(lambda a, y: a - y)), "unbounded below"),
        (
            lambda: decide_on_two_nodes(L.Linex(1), noise=None, device=bq.devices.StudentT(1, 4)),
            "too heavy",
        ),
        (lambda: decide_on_two_nodes(L.Threshold(0), actions=bq.actions.Polynomial(1)), "yes/no"),
        (
            lambda: decide_on_two_nodes(cost=bq.costs.Distance(bq.increasing())),
            "no answers or bounds",
        ),
        (lambda: bq.Decision(Q, L.Squared(), noise=0).score([1], [1, 2]), "one answer for each"),
    ],
)
def test_invalid_arguments_raise(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@pytest.mark.parametrize("risk", [None, bq.risks.CVaR(0.9)])
@pytest.mark.parametrize("actions", [None, bq.actions.Select()])
def test_a_payoff_that_is_undefined_for_possible_answers_raises(actions, risk):
    belief = bq.sample(bq.Problem(bq.Grid(x=[0, 1]), bq.independent([1, 0.1]).around([3, 2])))
    decision = bq.Decision(bq.value(), L.Payoff(np.log), noise=0, actions=actions, risk=risk)
    with pytest.raises(bq.NotApplicableError, match="fn of Payoff returns NaN"):
        bq.decide(belief, decision)


def test_an_error_in_a_scalar_loss_names_the_remedy():
    decision = bq.Decision(Q, L.Custom(lambda action, answer: max(action - answer, 0)), noise=1)
    with pytest.raises(ValueError, match=r"np\.maximum"):
        bq.decide(BIMODAL, decision)
