"""The pictures of compare, study and backtest."""

import numpy as np
import pytest

import bayesq as bq
from tests.plots.inspection import get_legend_labels, render_axes

ONE = bq.Problem(bq.Grid(x=[0]), bq.independent(1), bq.value([0] * 3).observed([0.5, 2, 1.5], 1))
LOSS = bq.losses.Linear(under=9, over=1)
LEVEL = bq.Decision(bq.value(0), LOSS, noise=1)
CURVE = bq.Problem(bq.Grid(x=range(8)), bq.matern(1, 3), bq.value([0, 1]).observed([1, 2], 0.3))
PLAN = bq.Decision(bq.value([5, 3, 4]), LOSS, noise=0.3)


def get_bar_widths(ax):
    return [bar.get_width() for bar in ax.patches]


def test_one_decision_is_drawn_on_the_density_of_the_next_reading():
    result = bq.compare(ONE, LEVEL)
    forecast, bars = bq.plots.comparison(result)
    x, density = forecast.lines[0].get_xydata().T
    assert density.max() == pytest.approx((2 * np.pi * 1.25) ** -0.5, rel=1e-3)
    assert x[density.argmax()] == pytest.approx(1, abs=0.05)
    actions = [line.get_xdata()[0] for line in forecast.lines[-4:]]
    np.testing.assert_allclose(actions, [2.432818, 2.281552, 1, 2], atol=1e-5)
    np.testing.assert_allclose(get_bar_widths(render_axes(bars)), result.table["risk"])


def test_plans_lie_on_the_curve_and_equal_ones_share_a_line():
    name = r"_mine $\nope$"
    result = bq.compare(CURVE, PLAN, also={name: bq.sample(CURVE)}, truth=np.cos)
    ax = render_axes(bq.plots.comparison(result, methods=["bayes", name])[0])
    assert get_legend_labels(ax)[-1] == f"plan: bayes = {name}" and "truth" in get_legend_labels(ax)
    plan = result.actions["bayes"].values
    np.testing.assert_allclose(ax.lines[-1].get_xydata().T, [[3, 4, 5], plan[[1, 2, 0]]])
    with pytest.raises(ValueError, match="has no action"):
        bq.plots.plans(result, methods=["oracle"])


def test_binary_actions_are_marked_where_true():
    alarm = bq.Decision(bq.value(), bq.losses.Threshold(1.3), noise=0)
    result = bq.compare(CURVE, alarm)
    marks = bq.plots.plans(result, methods=["bayes"]).lines[-1].get_xdata()
    np.testing.assert_array_equal(marks, np.flatnonzero(result.actions["bayes"].values))
    assert 0 < len(marks) < 8


def test_plans_on_a_plane_are_panels():
    grid = bq.Grid(x=range(3), y=range(3))
    problem = bq.Problem(grid, bq.smooth(order=1, sd=1), bq.value([0, 0]).observed(1, 1))
    result = bq.compare(problem, bq.Decision(bq.value(), LOSS, noise=1))
    panel = render_axes(bq.plots.plans(result, methods=["bayes"])).child_axes[1]
    np.testing.assert_allclose(
        panel.collections[0].get_array().T, result.actions["bayes"].to_xarray()
    )


def test_learning_curves_are_the_means():
    results = bq.study(ONE, LEVEL, repeats=4, sizes=[1, 10], methods=["map"], random_seed=0)
    ax = render_axes(bq.plots.study(results))
    assert get_legend_labels(ax) == ["bayes", "map"]
    means = results[results["method"] == "map"].groupby("size")["true_risk"].mean()
    np.testing.assert_allclose(ax.lines[1].get_xydata().T, [[1, 10], means])
    assert len(bq.plots.study(results[results["size"] == 1], "coverage").patches) == 2
    with pytest.raises(ValueError, match=r"bq\.backtest"):
        bq.plots.backtest(results)


def test_an_outlying_bar_is_truncated_and_labelled():
    curves = np.random.default_rng(0).normal(size=(3, 8))
    results = bq.backtest(CURVE, PLAN, curves, methods=["map-mir", "map"])
    means = results.groupby("method", sort=False)["loss"].mean()
    np.testing.assert_allclose(get_bar_widths(bq.plots.backtest(results)), means)
    results.loc[results["method"] == "map", "loss"] = 1e6
    ax = bq.plots.backtest(results)
    assert get_bar_widths(ax)[2] < 2 * means.max() and ax.texts[2].get_text() == "1,000,000 (cut)"


def test_planned_counts_are_drawn_on_the_scale_of_the_forecast():
    problem = bq.Problem(bq.Grid(x=[0, 1]), bq.independent(0.01))
    device = bq.devices.Poisson(exposure=[10, 300])
    orders = bq.Decision(bq.value().exp(), bq.losses.Squared(), device=device)
    result = bq.compare(problem, orders, methods=[])
    np.testing.assert_allclose(result.actions["bayes"].values, [10, 300], rtol=1e-3)
    np.testing.assert_allclose(bq.plots.plans(result).lines[-1].get_ydata(), 1, rtol=1e-3)
