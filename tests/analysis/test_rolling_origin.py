"""Rolling-origin backtests against forecasts by hand, and their isolation from later answers."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import signal

import bayesq as bq
from bayesq import devices, losses

Y = np.array([3.0, 5, 4, 9, 7, 8, 2, 6])
DAYS = np.arange(len(Y))
WALK = bq.smooth(order=1, sd=1)  # with exact answers, its forecast is the last one
SERIES = bq.Problem(bq.Grid(day=DAYS), WALK, bq.value().observed(Y, noise=0))
FIXED_NOISE = {"priors": {"noise": 1.0}}


def build_forecast(question):
    return bq.Decision(question, losses.Squared(), noise=0)


def compute_losses(problem, build_decision, origins, **options):
    results = bq.backtest(problem, build_decision, origins=origins, methods=[], **options)
    return results["loss"].to_numpy()


def build_sales_table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"week": np.repeat(np.arange(10), 3), "price": rng.uniform(40, 50, 30)})
    return table.assign(sales=rng.normal(100 + table.week - table.price, 1))


def test_losses_are_those_of_the_last_answer():
    actual = compute_losses(SERIES, lambda t: build_forecast(bq.value([t + 1, t + 2])), range(6))
    np.testing.assert_allclose(actual, ((Y[1:7] - Y[:6]) ** 2 + (Y[2:] - Y[:6]) ** 2) / 2)


def test_totals_and_maxima_are_scored_on_the_later_readings():
    total = compute_losses(SERIES, lambda t: build_forecast(bq.value([t + 1, t + 2]).sum()), [2, 4])
    np.testing.assert_allclose(total, [(16 - 8) ** 2, (10 - 14) ** 2])
    cheap = bq.actions.Choices([0])
    peak = bq.Decision(bq.maximum(5, 7), losses.Absolute(), noise=0, actions=cheap)
    np.testing.assert_allclose(compute_losses(SERIES, peak, [4, 5]), [8, np.nan])


def test_unsorted_repeated_and_missing_answers_between_nodes():
    x, y = [2.5, 0.5, 2.5, 1.5, 3.5], [4, 1, 7, 2, np.nan]
    level = bq.basis(np.ones((5, 1)), np.inf)
    problem = bq.Problem(bq.Grid(day=range(5)), level, bq.value(x).observed(y, noise=1))
    actual = compute_losses(problem, build_forecast(bq.value([2.5, 3.5])), [0.5, 1.5, 2.5])
    np.testing.assert_allclose(actual, [(9 + 36) / 2, (2.5**2 + 5.5**2) / 2, np.nan])


@pytest.mark.parametrize(
    "later", [bq.value(1) - bq.value(4), bq.average(0, 3), bq.blurred(2, 1), bq.value(2.5)], ids=str
)
def test_no_answer_that_depends_on_later_nodes_reaches_a_fit(later):
    problem = SERIES.__replace__(
        data=[bq.value([2, 6]).observed([4, 2], noise=0), later.observed(50, noise=1)]
    )
    np.testing.assert_allclose(compute_losses(problem, build_forecast(bq.value(6)), [2]), 4)


def test_counts_and_their_totals():
    data = bq.value().exp().observed([3, 5, 0, 7], device=devices.Poisson())
    problem, zero = bq.Problem(bq.Grid(day=range(4)), WALK, data), bq.actions.Choices([0])
    rates = bq.value([2, 3]).exp()

    def build_decision(question, exposure=1):
        device = devices.Poisson(exposure)
        return bq.Decision(question, losses.Absolute(), device=device, actions=zero)

    def compute_map_loss(decision, **data):
        results = bq.backtest(problem, decision, methods=["map"], random_seed=0, **data)
        return results["loss"].iloc[-1]

    assert compute_map_loss(build_decision(rates), origins=[1]) == 3.5
    assert compute_map_loss(build_decision(rates.sum()), origins=[1]) == 7
    assert compute_map_loss(build_decision(rates.sum()), curves=[[1, 2, 4, 5]]) == 9
    with pytest.raises(ValueError, match="exposure or trials"):
        compute_map_loss(build_decision(rates, exposure=10), origins=[1])


def test_dates_with_a_time_zone_beside_a_categorical_axis():
    dates = pd.date_range("2024-03-28", periods=len(Y), tz="Europe/Berlin")
    grid = bq.Grid(store=["a", "b"], date=dates, unit="1D")
    problem = bq.Problem(grid, WALK, bq.value().observed(np.array([Y, 2 * Y]), noise=0))

    def build_decision(origin):
        return build_forecast(bq.value({"store": ["b"], "date": [origin + pd.DateOffset(1)]}))

    results = bq.backtest(problem, build_decision, origins=dates[:-1], methods=[])
    np.testing.assert_allclose(results["loss"], 4 * np.diff(Y) ** 2)
    assert list(results["origin"]) == list(dates[:-1])
    (line,) = (each for each in bq.plots.backtest(results).lines if each.get_linestyle() == "-")
    np.testing.assert_allclose(line.get_ydata()[-1], results["loss"].mean())


def test_several_functions():
    grid, walk, level = bq.Grid(day=DAYS), bq.Variable("walk"), bq.Variable("level")
    problem = bq.Problem(
        {"walk": grid, "level": bq.Grid(site=["a"])},
        {"walk": WALK, "level": bq.independent(1)},
        (walk(DAYS) + level).observed(Y, noise=0),
    )
    actual = compute_losses(problem, lambda t: build_forecast(walk(t + 1) + level), DAYS[:-1])
    np.testing.assert_allclose(actual, np.diff(Y) ** 2)


@pytest.mark.parametrize("convert", [pd.DataFrame.copy, lambda t: pl.DataFrame(t.to_dict("list"))])
def test_regression_is_refitted_with_its_default_priors(convert):
    table = build_sales_table().sample(frac=1, random_state=0)
    table.loc[table.week == 9, "sales"] *= 1e6  # it would dominate a default prior that saw it
    problem = bq.Regression("sales ~ price + week", convert(table), **FIXED_NOISE)

    def build_decision(week, source=problem):
        rows = table.loc[table.week == week + 1, ["week", "price"]]
        return source.build_decision(convert(rows), losses.Squared())

    results = bq.backtest(problem, build_decision, origins=[2, 5], methods=[])
    assert results.attrs["time"] == "week"
    for week, actual in zip([2, 5], results["loss"], strict=True):
        past = bq.Regression("sales ~ price + week", table[table.week <= week], **FIXED_NOISE)
        forecast = bq.decide(bq.sample(past), build_decision(week, past)).values
        assert actual == pytest.approx(
            np.mean((forecast - table.sales[table.week == week + 1]) ** 2)
        )


def test_regression_total_by_a_date_index_without_time_in_the_formula():
    dates = pd.date_range("2024-01-01", periods=len(Y), name="date")
    table = pd.DataFrame({"y": Y, "status": ["none"] * 7 + ["right"]}, dates)
    flat = {"noise": 1.0, "Intercept": bq.independent(1e4)}
    problem = bq.Regression("y ~ 1", table, priors=flat, censored="status")

    def build_decision(origin):
        return build_forecast(bq.Response(table[table.index > origin].iloc[:2, :0]).sum())

    actual = compute_losses(problem, build_decision, ["2024-01-03", "2024-01-06"])
    np.testing.assert_allclose(actual, [(16 - 8) ** 2, np.nan], rtol=1e-6)


def test_payoff_of_a_missing_outcome_is_unknown():
    prior = bq.independent(1).around([1, 3, 2])
    best = bq.Decision(bq.value(), losses.Payoff(), noise=0, actions=bq.actions.Select(), weights=1)
    curves = [[np.nan, 5, 1], [4, np.nan, 1]]
    results = bq.backtest(bq.Problem(bq.Grid(site=range(3)), prior), best, curves, methods=[])
    np.testing.assert_allclose(results["loss"], [-5, np.nan])


def test_standard_errors_allow_for_overlapping_horizons():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"origin": range(200), "method": "bayes", "regret": 0.0, "coverage": 1.0, "reason": ""}
    )
    summaries = pd.concat(
        bq.summarize(frame.assign(loss=signal.lfilter(np.ones(7), 1, rng.normal(size=207))[7:]))
        for _ in range(30)
    )
    # The mean of moving sums of seven has the sd 7 / √200; independence would give √(7 / 200).
    assert summaries["loss_se"].mean() == pytest.approx(7 / np.sqrt(200), rel=0.15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either curves, or origins"),
        ({"origins": [1], "curves": [Y]}, "either curves, or origins"),
        ({"origins": []}, "origins must list"),
        ({"origins": [1], "time": "hour"}, r"\['day'\].*time="),
        ({"origins": [5]}, "No answer after an origin"),
    ],
)
def test_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        bq.backtest(SERIES, build_forecast(bq.value(3)), **arguments)


def test_ambiguous_time_column():
    table = build_sales_table().assign(count=np.arange(30))
    problem = bq.Regression("sales ~ price", table, **FIXED_NOISE)
    decision = problem.build_decision(table[table.week == 6], losses.Squared())
    with pytest.raises(ValueError, match=r"time=.*\['week', 'count'\]"):
        bq.backtest(problem, decision, origins=[5])
    assert np.isfinite(compute_losses(problem, decision, [5], time="week")).all()
