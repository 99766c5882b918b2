"""One comparison: known answers, the memo's cases, and how the result reads."""

import pickle

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayesq as bq
from bayesq import actions, costs, losses

ROWS = ["bayes", "laplace", "map-mir", "map", "erm", "erm-cv"]
ONE = bq.Grid(x=[0])
LEVEL = bq.Problem(ONE, bq.independent(1), bq.value([0] * 3).observed([0.5, 2, 1.5], noise=1))
STOCK = bq.Decision(bq.value(0), losses.Linear(under=9, over=1), noise=1)
LINE = bq.Grid(x=np.arange(6))
READINGS = bq.value([0, 1, 2, 3, 4, 5, 1, 4]).observed([1, 3, 2, -1, 0, 2, 2, 1], noise=0.5)
NEAR = bq.matern(1, 2).around(0.5)


def test_infinite_risks_give_an_undefined_regret_with_a_reason():
    decision = bq.Decision(bq.value(0), losses.Squared(), device=bq.devices.StudentT(1, 2))
    result = bq.compare(LEVEL, decision, methods=["map-mir"])
    row = result.table.loc["map-mir"]
    assert row["risk"] == np.inf and np.isnan(row["regret"]) and np.isnan(row["regret_se"])
    assert "infinite" in row["reason"] and "not known" in result.verdict


def build_squared_decision(**parts):
    return bq.Decision(bq.value(), losses.Squared(), noise=0.5, **parts)


def compute_action_distance(comparison, first, second):
    return np.abs(comparison.actions[first].values - comparison.actions[second].values).max()


def test_random_seed_reaches_every_row_whichever_others_run():
    problem = bq.Problem(LINE, NEAR, READINGS)
    decision = bq.Decision(bq.maximum(), losses.Linear(9, 1), noise=0)
    first, second, alone, other = (
        bq.compare(problem, decision, methods=methods, random_seed=seed).table.risk
        for methods, seed in [(ROWS[:4], 0), (ROWS[:4], 0), (["laplace"], 0), (["laplace"], 1)]
    )
    assert first.equals(second) and first[:2].equals(alone)
    assert (alone != other).all()


@pytest.mark.parametrize("count", [1, 2])
def test_every_method_selects_by_its_own_estimate(count):
    """The payoff exp(f) favors the uncertain site, which only the full posterior accounts for."""
    y, noise = np.array([1.0, 0.8, 1.3, -1]), np.array([0.1, 0.1, 3, 0.1])
    sites = bq.Grid(site=list("abcd"))
    problem = bq.Problem(sites, bq.independent(2), bq.value().observed(y, noise=noise))
    best = bq.Decision(
        bq.value(), losses.Payoff(np.exp), noise=0, actions=actions.Select(count), weights=1
    )
    result = bq.compare(problem, best)
    shrinkage = 4 / (4 + noise**2)
    payoffs = np.exp(shrinkage * (y + noise**2 / 2))
    estimates = {
        "bayes": payoffs,
        "laplace": payoffs,
        "map-mir": shrinkage * y,
        "map": shrinkage * y,
        "erm": y,
    }
    for name, estimate in estimates.items():
        selected = np.sort(np.argsort(-estimate)[:count])
        np.testing.assert_array_equal(np.flatnonzero(result.actions[name].values), selected)
        assert result.table.loc[name, "risk"] == pytest.approx(-payoffs[selected].sum(), rel=1e-5)
    assert result.actions["erm-cv"].values.sum() == count


def test_draws_and_chains_reach_the_beliefs():
    result = bq.compare(LEVEL, STOCK, methods=["laplace"], draws=30, chains=3, cores=1)
    assert [belief.shape for belief in result.beliefs.values()] == [(3, 30)] * 2
    with pytest.raises(ValueError, match="cores"):
        bq.compare(LEVEL, STOCK, cores=0)


@pytest.mark.parametrize("scale", [1, 1e-6, 1e6])
def test_four_methods_give_four_actions(scale):
    decision = bq.Decision(bq.value(0), losses.Linear(9 * scale, scale), noise=1)
    found = bq.compare(LEVEL, decision)
    expected = {
        "bayes": (2.432818, 1.962131),
        "laplace": (2.432818, 1.962131),
        "map-mir": (2.281552, 1.981144),
        "erm": (2, 2.134369),
        "map": (1, 4.460310),
    }
    assert list(found.table.index) == ROWS
    for name, (action, risk) in expected.items():
        assert found.actions[name].values == pytest.approx(action, abs=1e-6)
        assert found.table.loc[name, "risk"] / scale == pytest.approx(risk, abs=1e-6)
        assert found.table.loc[name, "regret"] / scale == pytest.approx(risk - 1.962131, abs=2e-6)
    assert (found.table["regret_se"] == 0).all() and (found.table["seconds"] > 0).all()
    assert found.case.name == "non-approximation"
    assert "0.97% more" in found.verdict


def test_the_regret_of_the_mode_between_two_templates():
    prior = bq.independent(0.5).around(1) | bq.independent(0.5).around(-1)
    problem = bq.Problem(bq.Grid(x=[0, 1]), prior, bq.value(0).observed(0.25, noise=0.5))
    found = bq.compare(problem, bq.Decision(bq.value(1), losses.Squared(), noise=0))
    assert found.table.loc["map", "regret"] == pytest.approx(0.289313, abs=1e-6)
    assert "two or more answers" in found.table.loc["erm-cv", "reason"]
    assert not found.notes


def test_note_reports_that_the_map_mode_lacks_the_largest_weight():
    prior = bq.either([bq.independent(0.5).around(-3), bq.independent(1).around(3)], [0.1, 0.9])
    found = bq.compare(bq.Problem(bq.Grid(x=np.arange(50)), prior), build_squared_decision())
    assert found.table.loc["map", "regret"] == pytest.approx(5.4**2)
    assert "not the heaviest" in repr(found) and "10.0%" in found.notes[0]
    assert np.isnan(found.table.loc["erm", "risk"]) and "erm" not in found.actions
    assert "needs data" in found.table.loc["erm", "reason"]


class TestCases:
    @pytest.mark.parametrize(
        ("prior", "space"),
        [
            (None, None),
            pytest.param(bq.bounded(0, 2), actions.Bounded(0, 2), marks=pytest.mark.slow),
        ],
    )
    def test_a_uniform_prior_and_cost(self, prior, space):
        problem = bq.Problem(LINE, prior, READINGS)
        found = bq.compare(problem, build_squared_decision(actions=space), random_seed=1)
        assert found.case.name == "A"
        assert (
            max(
                compute_action_distance(found, "erm", "map"),
                compute_action_distance(found, "erm", "map-mir"),
            )
            < 1e-6
        )

    @pytest.mark.parametrize("prior", [NEAR, NEAR | NEAR.around(1.5)])
    @pytest.mark.parametrize("beta", [1, 3])
    def test_b_a_prior_without_a_cost(self, prior, beta):
        problem = bq.Problem(LINE, prior, READINGS, beta)
        found = bq.compare(problem, build_squared_decision())
        assert found.case.name == "B" and found.case.penalty == pytest.approx(2 * 0.5**2 / beta)
        assert (
            compute_action_distance(found, "map", "map-mir") < 1e-9
            and compute_action_distance(found, "erm", "map") > 0.1
        )
        penalised = bq.erm(problem, build_squared_decision(), found.case.penalty)
        np.testing.assert_allclose(penalised.values, found.actions["map"].values, atol=1e-6)

    def test_c_a_cost_separates_them(self):
        problem, decision = (
            bq.Problem(LINE, NEAR, READINGS),
            build_squared_decision(cost=costs.L1(0.1)),
        )
        found = bq.compare(problem, decision)
        assert found.case.name == "C"
        mode = found.actions["map"].values
        shrunk = np.sign(mode) * np.maximum(abs(mode) - 0.1 * 6 / 2, 0)
        np.testing.assert_allclose(found.actions["map-mir"].values, shrunk, atol=1e-7)
        assert np.abs(bq.erm(problem, decision, 2 * 0.5**2).values - shrunk).max() > 0.05
        assert (
            bq.compare(problem, build_squared_decision(actions=actions.Polynomial(1))).case.name
            == "C"
        )

    def test_d_the_cost_is_the_prior(self):
        problem = bq.Problem(LINE, NEAR, READINGS)
        decision = build_squared_decision(
            cost=costs.Distance(bq.matern(1, 2).around(0.5), 0.5**2 / 8)
        )
        found = bq.compare(problem, decision, methods=["map", "map-mir", "erm"])
        assert found.case.name == "D"
        assert (
            compute_action_distance(found, "erm", "map") < 1e-8
            and compute_action_distance(found, "erm", "map-mir") > 0.1
        )
        other = build_squared_decision(cost=costs.Distance(NEAR, 0.5**2 / 7))
        assert bq.compare(problem, other, methods=[]).case.name == "C"

    def test_other_non_approximation_losses(self):
        uneven = bq.Problem(LINE, NEAR, READINGS & bq.value(0).observed(1, noise=2))
        assert "noise differs" in bq.compare(uneven, build_squared_decision(), methods=[]).case
        log = bq.Decision(bq.value(), losses.Log(), noise=0.5)
        found = bq.compare(uneven, log, methods=["map"])
        assert found.case.name == "B"
        np.testing.assert_allclose(bq.erm(uneven, log, 1).values, found.actions["map"], atol=1e-7)

    def test_perturbation_theory_is_exact_for_a_quadratic_cost(self):
        decision = build_squared_decision(cost=costs.Distance(bq.independent(1), 0.01))
        rows = ["map-mir", "map-mir-perturbation"]
        assert (
            compute_action_distance(
                bq.compare(bq.Problem(LINE, NEAR, READINGS), decision, methods=rows), *rows
            )
            < 1e-7
        )


def test_prior_effect_vanishes_with_data_and_cost_effect_persists():
    """With sparsity as a prior the action tends to the truth; with it as a cost it stays short."""
    spike_or_slab = bq.independent(0.01) | bq.independent(1)
    for count, by_prior in [(1, 0), (2500, 0.2)]:
        data = bq.value([0] * count).observed(0.2, noise=0.5)
        prior = bq.compare(
            bq.Problem(ONE, spike_or_slab, data), build_squared_decision(), methods=["map-mir"]
        )
        cost = bq.compare(bq.Problem(ONE, None, data), build_squared_decision(cost=costs.L1(0.3)))
        assert prior.actions["map-mir"].values == pytest.approx(by_prior, abs=1e-3)
        assert cost.actions["map-mir"].values == pytest.approx(0.05)
        assert compute_action_distance(cost, "erm", "map-mir") < 1e-9


def test_a_truth_and_another_belief():
    vague = bq.sample(bq.Problem(ONE, None, LEVEL.data))
    found = bq.compare(LEVEL, STOCK, also={"<b>flat": vague}, truth=lambda x: x + 2)
    assert found.actions["<b>flat"].values == pytest.approx(
        stats.norm(4 / 3, (4 / 3) ** 0.5).ppf(0.9)
    )
    for name, action in found.actions.items():
        z = action.values[0] - 2
        expected = 10 * (stats.norm.pdf(z) - z * stats.norm.sf(z)) + z
        assert found.table.loc[name, "true_risk"] == pytest.approx(expected)
    assert "&lt;b&gt;flat" in found._repr_html_() and "<b>" not in found._repr_html_()
    assert repr(pickle.loads(pickle.dumps(found))) == repr(found)


def test_draws_are_shared_and_errors_paired():
    peak = bq.Decision(bq.maximum(), losses.Linear(3, 1), noise=0.1)
    problem = bq.Problem(LINE, NEAR, READINGS)
    rows = [bq.compare(problem, peak, methods=["map-mir"], random_seed=s).table for s in range(20)]
    regrets, errors = np.array([t.loc["map-mir", ["regret", "regret_se"]] for t in rows], float).T
    assert 0.5 < regrets.std() / errors.mean() < 1.7
    again = bq.compare(problem, peak, methods=["map-mir"], random_seed=0).table
    assert again["risk"].equals(rows[0]["risk"])


@pytest.mark.slow
def test_a_chain_is_scored_by_the_exact_posterior():
    problem = bq.datasets.two_templates().problem
    found = bq.compare(problem, build_squared_decision(), method="mcmc", random_seed=1)
    assert found.beliefs["bayes"].method != "exact"
    assert -1e-3 < found.table.loc["laplace", "regret"] < 0
    assert (found.table["regret_se"] == 0).all()


@pytest.mark.slow
def test_counts_with_an_unknown():
    x = np.arange(12)
    counts = np.random.default_rng(0).poisson(10 * np.exp(np.sin(x / 2)))
    prior = bq.matern(bq.unknown("sd", pm.HalfNormal.dist(1)), 3)
    data = bq.value(x).exp().observed(counts, device=bq.devices.Poisson(10))
    problem = bq.Problem(bq.Grid(x=np.arange(15)), prior, data)
    order = bq.Decision(bq.value(14).exp(), losses.Linear(9, 1), device=bq.devices.Poisson(10))
    found = bq.compare(problem, order, random_seed=1)
    assert (found.table["reason"] == "").all()
    assert (found.table["regret"] >= -4 * found.table["regret_se"]).all()
    assert found.table.loc["map", "regret"] > 4 * found.table.loc["map", "regret_se"] > 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"methods": ["MAP"]}, ValueError, "choose from"),
        ({"also": {"bayes": bq.sample(LEVEL)}}, ValueError, "is a method name"),
        ({"also": {"other": LEVEL}}, TypeError, "must be a Belief"),
        ({"truth": [1, 2]}, ValueError, "truth"),
    ],
)
def test_invalid_arguments_raise(options, error, message):
    with pytest.raises(error, match=message):
        bq.compare(LEVEL, STOCK, **options)
