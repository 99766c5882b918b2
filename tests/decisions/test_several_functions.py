"""Decisions about one function of a union equal those on its own domain; and on regressions."""

import numpy as np
import pandas as pd
import pytest

import bayesq as bq
from bayesq import actions, costs, losses

GRID, X = bq.Grid(x=np.linspace(0, 5, 6)), np.array([0.3, 1, 2.5, 3, 4.2])
Y, PRIOR, MEAN = np.array([1, 3, 2, -1, 0.5]), bq.matern(2, 2), bq.Variable("mean")
ALONE = bq.Problem(GRID, PRIOR, bq.value(X).observed(Y, noise=0.5))
UNION = bq.Problem(
    {"other": bq.Grid(t=range(3)), "mean": GRID},
    {"other": bq.independent(1), "mean": PRIOR},
    MEAN(X).observed(Y, noise=0.5),
)
PARTS = [
    {"actions": actions.Polynomial(2)},
    {"actions": actions.Basis(np.vander(GRID.nodes, 2))},
    {"actions": actions.Steps(2)},
    {"cost": costs.Distance(bq.smooth(order=2, sd=1), 0.3)},
]


@pytest.mark.parametrize("parts", PARTS, ids=str)
@pytest.mark.parametrize(
    "question", [bq.value(X), bq.value(), bq.average([0, 1, 2, 3], [2, 3, 4, 5])], ids=str
)
def test_action_on_a_union_is_that_on_the_own_domain(question, parts):
    actual, expected = (
        bq.decide(bq.sample(problem), bq.Decision(q, losses.Pinball(0.8), noise=0.5, **parts))
        for problem, q in [(UNION, question.of(MEAN)), (ALONE, question)]
    )
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-6)


def test_erm_on_a_union_fits_the_function_class():
    line = bq.Decision(MEAN(X), losses.Squared(), noise=0.5, actions=actions.Polynomial(1))
    expected = np.polyval(np.polyfit(X, Y, 1), X)
    np.testing.assert_allclose(bq.erm(UNION, line).values, expected, atol=1e-6)


def test_erm_on_a_regression_is_least_squares():
    table = pd.DataFrame({"x": X, "y": Y})
    problem = bq.Regression("y ~ x", table, priors={"noise": 1.0})
    decision = problem.build_decision({"x": [1, 7]}, losses.Squared())
    expected = np.polyval(np.polyfit(X, Y, 1), [1, 7])
    np.testing.assert_allclose(bq.erm(problem, decision).values, expected, atol=1e-6)
    with pytest.raises(ValueError, match="Basis"):
        bq.erm(
            problem, problem.build_decision(table, losses.Squared(), actions=actions.Polynomial(1))
        )


def test_log_loss_names_a_parameter_that_is_a_question():
    decision = bq.Decision(MEAN(1), losses.Log(), noise=bq.Variable("other")(0).exp())
    with pytest.raises(bq.NotApplicableError, match=r"other.*belief\.mean"):
        bq.decide(bq.sample(UNION), decision)


def test_study_repeats_labeled_noise_with_its_own_entries():
    grid, noise = bq.Grid(site=["a", "b"]), pd.Series({"b": 1e-6, "a": 10.0})
    problem = bq.Problem(grid, bq.independent(1), bq.value().observed(0, noise=noise))
    decision = bq.Decision(bq.value("b"), losses.Squared(), noise=0)
    results = bq.study(problem, decision, repeats=3, sizes=[4], methods=[], random_seed=0)
    assert results["true_risk"].max() < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize(
    "device",
    [
        bq.devices.InputNoise(bq.devices.Gaussian(0.01), [0.01, 0.02]),
        bq.devices.Gaussian(bq.value([0, 0]).exp()),
    ],
    ids=["input noise", "noise that is a question"],
)
def test_study_repeats_a_design_beyond_its_size(device):
    prior = bq.independent([1e-3, 1, 1]).around([-5, 0, 0])
    problem = bq.Problem(bq.Grid(x=range(3)), prior, bq.value([1, 2]).observed(0, device=device))
    decision = bq.Decision(bq.value([1, 2]), losses.Squared(), noise=0)
    results = bq.study(
        problem, decision, repeats=1, sizes=[0, 5], methods=[], truth=[-5, 1, 1], random_seed=0
    )
    prior_risk, posterior_risk = results["true_risk"]
    assert prior_risk == pytest.approx(1, abs=0.2) and posterior_risk < 0.01
