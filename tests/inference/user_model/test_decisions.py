"""Decisions, ERM and comparisons on a PyMC model."""

import numpy as np
import pytest
from scipy import stats

import bayesq as bq
from tests.inference.user_model import models

STOCK = bq.Decision(bq.Variable("demand")[0], bq.losses.Linear(under=9, over=1))


def compute_stock_risk(action, distribution=models.DEMAND_PREDICTIVE):
    counts = np.arange(200)
    return distribution.pmf(counts) @ STOCK.loss(action, counts)


@pytest.mark.slow
def test_compare_matches_the_conjugate_predictive():
    result = bq.compare(bq.from_pymc(models.build_demand_model()), STOCK, random_seed=1)
    actions = {name: action.values.item() for name, action in result.actions.items()}
    assert actions["bayes"] == models.DEMAND_PREDICTIVE.ppf(0.9)
    assert actions["map-mir"] == stats.poisson(13 / 3.5).ppf(0.9)
    assert actions["map"] == pytest.approx(13 / 3.5)
    assert actions["erm"] == pytest.approx(5, abs=1e-4)
    for name, row in result.table.iterrows():
        expected = compute_stock_risk(actions[name]) - compute_stock_risk(actions["bayes"])
        assert row["regret"] == pytest.approx(expected, abs=4 * row["regret_se"] + 1e-9)


@pytest.mark.slow
def test_erm_is_least_squares_and_its_penalty_is_ridge():
    problem = bq.from_pymc(models.build_line_model())
    decision = bq.Decision(bq.Variable("y", data={"x": [0.0, 1.0]}), bq.losses.Squared())
    for penalty, precision in [(0, 0), (0.5, 1 / 9), (50, 100 / 9)]:
        expected = np.cumsum(models.compute_line_posterior(precision)[0])
        assert bq.erm(problem, decision, penalty).values == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_study_scores_each_method_against_the_truth():
    problem = bq.from_pymc(models.build_demand_model())
    options = {"methods": ["map-mir"], "random_seed": 1, "progressbar": False}
    table = bq.study(problem, STOCK, repeats=1, truth={"rate": 4.0}, **options)
    possible = [compute_stock_risk(action, stats.poisson(4)) for action in range(20)]
    assert table["method"].tolist() == ["bayes", "map-mir"]
    assert all(np.isclose(risk, possible).any() for risk in table["true_risk"])
