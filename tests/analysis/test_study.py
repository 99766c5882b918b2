"""Comparisons over simulated data sets and over real curves."""

import joblib
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from sklearn.linear_model import LinearRegression

import bayesq as bq
from bayesq import losses
from bayesq.analysis.shared_posterior import SharedPosterior

ONE = bq.Grid(x=[0])
LEVEL = bq.Problem(ONE, bq.independent(1), bq.value(0).observed(0, noise=1))
POINT_ESTIMATE = bq.Decision(bq.value(0), losses.Squared(), noise=0)
TWO = bq.datasets.two_templates().problem
PLAN = bq.Decision(bq.value([33, 35, 40]), losses.Linear(under=4, over=1), noise=0.3)


def assert_near(row, column, expected):
    assert abs(row[column] - expected) < 4 * row[f"{column}_se"]


def test_a_learning_curve_matches_its_closed_form():
    results = bq.study(
        LEVEL, POINT_ESTIMATE, repeats=60, sizes=[9, 0, 2], methods=["erm"], random_seed=1
    )
    summary = bq.summarize(results)
    assert len(results) == 60 * 3 * 2
    for size in (0, 2, 9):
        assert_near(summary.loc[size, "bayes"], "true_risk", 1 / (1 + size))
        assert_near(summary.loc[size, "bayes"], "coverage", 0.89)
    for size in (2, 9):
        assert_near(summary.loc[size, "erm"], "regret", 1 / size - 1 / (1 + size))
    assert summary.loc[(0, "erm"), "failed"] == 60
    assert "needs data" in summary.loc[(0, "erm"), "reason"]


def test_under_the_prior_no_method_beats_bayes():
    summary = bq.summarize(bq.study(TWO, PLAN, repeats=40, random_seed=2)).loc[5]
    assert (summary["failed"] == 0).all()
    assert (summary["regret"] >= -4 * summary["regret_se"] - 1e-9).all()
    assert summary.loc["map", "regret"] > 3 * summary.loc["map", "regret_se"]
    assert summary.loc["map-mir", "coverage"] < summary.loc["bayes", "coverage"]


@pytest.mark.parametrize("truth", [3, bq.independent(1e-3).around(3)])
def test_under_a_wrong_prior_erm_can_win(truth):
    results = bq.study(LEVEL, POINT_ESTIMATE, repeats=50, truth=truth, methods="erm", random_seed=3)
    summary = bq.summarize(results).loc[1]
    assert_near(summary.loc["bayes"], "true_risk", 1.5**2 + 1 / 4)
    assert_near(summary.loc["erm"], "true_risk", 1)


def test_a_repeat_without_a_posterior_is_counted():
    data = bq.value([0, 1, 2]).observed(0, noise=1)
    problem = bq.Problem(bq.Grid(x=[0, 1, 2]), bq.smooth(order=2, sd=1), data)
    results = bq.study(problem, POINT_ESTIMATE, repeats=4, sizes=[1, 2], truth=0, random_seed=1)
    summary = bq.summarize(results)
    assert (summary.loc[1, "failed"] == 4).all() and summary.loc[(2, "bayes"), "failed"] == 0
    assert "slope" in summary.loc[(1, "bayes"), "reason"]
    with pytest.raises(ValueError, match="improper"):
        bq.study(problem, POINT_ESTIMATE, repeats=4)


def test_a_prior_cascade_against_an_input_cascade():
    """A model's output as the template helps at once; as an input it must first be weighed."""
    x = np.linspace(0, 1, 12)
    model = LinearRegression().fit(x[:, None], 4 * x - 2)
    output, grid = model.predict(x[:, None]), bq.Grid(x=x)
    data, rest = bq.value(x).observed(0, noise=1), bq.matern(0.1, 0.5)
    cascades = {"prior": rest.around(model), "input": bq.basis(output[:, None], 3) + rest}
    decision = bq.Decision(bq.value(), losses.Squared(), noise=0)

    def risks(truth, size):
        options = {"repeats": 12, "sizes": [size], "truth": truth, "methods": [], "random_seed": 4}
        return {
            name: bq.study(bq.Problem(grid, prior, data), decision, **options)["true_risk"].mean()
            for name, prior in cascades.items()
        }

    good, reversed_ = risks(output, 2), risks(-output, 24)
    assert good["prior"] < good["input"] / 10
    assert reversed_["input"] < reversed_["prior"] / 10


@pytest.mark.parametrize(
    "prior",
    [
        bq.either([bq.matern(1, 4).around(t) for t in (0.5, -1, np.sin, 9)], [1, 2, 3, 0]),
        bq.smooth(order=2, sd=0.3) & bq.value(0).observed(0, noise=0),
        (bq.independent(1) | bq.independent(1).around(0.5)) + bq.matern(1, 3),
    ],
)
def test_repeats_that_share_a_posterior_equal_those_solved_alone(prior, monkeypatch):
    data = bq.value([1.5, 4]).observed(0, noise=[0.3, 1]) & bq.integral(2, 7).observed(0, noise=1)
    problem = bq.Problem(bq.Grid(x=np.arange(9)), prior, data, beta=2)
    plan = bq.Decision(bq.value([3, 8]), losses.Linear(4, 1), noise=0.3)
    methods = ["laplace", "map-mir", "map"]
    options = {"repeats": 6, "truth": np.cos, "methods": methods, "random_seed": 1}
    origins, make = [], SharedPosterior.from_data_set
    monkeypatch.setattr(
        SharedPosterior, "from_data_set", lambda *args: origins.append(make(*args)) or origins[-1]
    )
    curves = np.random.default_rng(1).normal(size=(5, 9))
    curves[0, 4] = curves[2, 8] = np.nan
    shared = bq.study(problem, plan, **options)
    recorded = bq.backtest(problem, plan, curves, methods=[*methods, "erm"])
    assert len(origins) == 2 and None not in origins
    monkeypatch.setattr(SharedPosterior, "is_applicable", lambda *_: False)
    pd.testing.assert_frame_equal(shared, bq.study(problem, plan, **options), atol=1e-7)
    alone = bq.backtest(problem, plan, curves, methods=[*methods, "erm"])
    pd.testing.assert_frame_equal(recorded, alone, atol=1e-7)


def test_threads_give_the_same_numbers():
    options = {"repeats": 2, "sizes": [3, 7], "random_seed": 5}
    with joblib.parallel_config(backend="threading"):
        pd.testing.assert_frame_equal(
            bq.study(TWO, PLAN, n_jobs=2, **options),
            bq.study(TWO, PLAN, **options),
            check_exact=True,
        )


@pytest.mark.slow
def test_processes_and_a_dask_cluster_give_the_same_numbers():
    from distributed import Client, LocalCluster

    options = {"repeats": 12, "sizes": [3, 7], "random_seed": 5}
    expected = bq.study(TWO, PLAN, **options)
    pd.testing.assert_frame_equal(
        bq.study(TWO, PLAN, n_jobs=2, **options), expected, check_exact=True
    )
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster), joblib.parallel_config(backend="dask"):
        pd.testing.assert_frame_equal(bq.study(TWO, PLAN, **options), expected, check_exact=True)


@pytest.mark.slow
def test_with_unknowns_the_intervals_are_calibrated():
    sd, noise = (bq.unknown(name, pm.LogNormal.dist(0, 0.5)) for name in ("sd", "noise"))
    data = bq.value([0, 0, 1, 2]).observed(0, noise=noise)
    problem = bq.Problem(bq.Grid(x=[0, 1, 2]), bq.matern(sd, 2), data)
    decision = bq.Decision(bq.value(), losses.Absolute(), noise=noise)
    summary = bq.summarize(bq.study(problem, decision, repeats=25, random_seed=6)).loc[4]
    assert (summary["failed"] == 0).all()
    assert_near(summary.loc["bayes"], "coverage", 0.89)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeats": 0}, "repeats must be at least 1"),
        ({"repeats": 10**9}, "the limit is"),
        ({"repeats": 1, "sizes": [-1]}, "sizes must be at least 0"),
        ({"repeats": 1, "sizes": []}, "one or more"),
        ({"repeats": 1, "ci_prob": 89}, "between 0 and 1"),
        ({"repeats": 1, "n_jobs": 0}, "must not be 0"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        bq.study(LEVEL, POINT_ESTIMATE, **options)


class TestBacktest:
    WALK = bq.Problem(
        bq.Grid(x=[0, 1, 2]), bq.smooth(order=1, sd=1), bq.value(0).observed(0, noise=0)
    )
    AHEAD = bq.Decision(bq.value([1, 2]), losses.Squared(), noise=0)

    def test_labels_missing_values_and_failures(self):
        curves = pd.DataFrame(
            {2: [2, np.nan, 1, np.nan], 0: [1, 4, np.nan, 1], 1: [4, 5, 1, np.nan]}, index=[*"abcd"]
        )
        results = bq.backtest(self.WALK, self.AHEAD, curves, methods=[]).set_index("curve")
        np.testing.assert_allclose(results["loss"], [5, 1, np.nan, np.nan])
        np.testing.assert_allclose(results["coverage"], [0.5, 1, np.nan, np.nan])
        assert "level" in results.loc["c", "reason"] and "no answer" in results.loc["d", "reason"]

    def test_curves_of_the_wrong_length(self):
        with pytest.raises(ValueError, match="each of the 3 nodes"):
            bq.backtest(self.WALK, self.AHEAD, np.ones((5, 4)))

    def test_real_days(self):
        days, hours = bq.datasets.bike_days().dropna(), list(range(24))
        is_test = np.arange(len(days)) % 3 == 0
        past, curves = days[~is_test], days.loc[is_test, hours]
        kinds = {kind: bq.like(rows[hours]) for kind, rows in past.groupby("working")}
        prior = bq.either(kinds, weights=past["working"].value_counts())
        night = bq.value(hours[:6]).observed(0, noise=3)
        plan = bq.Decision(bq.value(hours[6:]), losses.Pinball(0.9), noise=3)

        def compute_losses(prior, *methods):
            problem = bq.Problem(bq.Grid(hour=hours), prior, night)
            return bq.summarize(bq.backtest(problem, plan, curves, methods=methods))["loss"]

        found, one_kind = (
            compute_losses(prior, "map-mir"),
            compute_losses(bq.like(past[hours]))["bayes"],
        )
        history = plan.score(past[hours[6:]].quantile(0.9), curves[hours[6:]]).mean()
        assert found["bayes"] < 9.95
        assert found["bayes"] < one_kind < history < found["map-mir"]
