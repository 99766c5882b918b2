"""Plots of terms, group effects, several functions and categorical axes."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib import dates

import bayesq as bq
from tests.plots.inspection import get_legend_labels, get_marker_positions, render_axes
from tests.regression.tables import simulate_table

TABLE = simulate_table(50)
FIXED = {"noise": 0.3, "s(x)_sd": 1, "1|h_sd": 0.5}


@pytest.fixture(scope="module")
def belief():
    return bq.sample(bq.Regression("y ~ z + g + s(x) + (1|h)", TABLE, priors=FIXED))


def test_each_term_has_a_panel_with_its_posterior_mean(belief):
    axes = bq.plots.terms(belief)
    assert [render_axes(ax).get_xlabel() for ax in axes] == ["z", "g", "x", "h"]
    x, y = axes[0].lines[0].get_data()
    np.testing.assert_allclose(np.diff(y) / np.diff(x), belief.mean(bq.coefficient("z")).item())
    contrasts = [belief.mean(bq.coefficient(f"g[{level}]")).item() for level in "bc"]
    np.testing.assert_allclose(axes[1].lines[0].get_ydata(), [0, *contrasts], atol=1e-12)
    np.testing.assert_allclose(axes[2].lines[0].get_ydata(), belief.mean(bq.Variable("s(x)")))


def test_partial_residuals_are_the_term_plus_the_residual(belief):
    (ax,) = bq.plots.terms(belief, "s(x)")
    residuals = TABLE.y - belief.mean(bq.Response(TABLE)).to_numpy()
    expected = belief.mean(bq.Variable("s(x)")(TABLE.x)).to_numpy() + residuals
    np.testing.assert_allclose(get_marker_positions(ax), np.c_[TABLE.x, expected], atol=1e-9)
    assert not get_marker_positions(bq.plots.terms(belief, "s(x)", data=False)[0])


def test_working_residuals_under_a_log_link_skip_rows_without_a_response():
    table = TABLE.assign(count=TABLE["count"].mask(TABLE.index < 5))
    point = bq.find_map(bq.Regression("count ~ z", table, family="poisson"))
    rows, slope = table[5:], point.mean(bq.coefficient("z")).item()
    expected = slope * (rows.z - rows.z.mean()) + rows["count"] / point.mean(bq.Response(rows)) - 1
    (ax,) = bq.plots.terms(point)
    np.testing.assert_allclose(get_marker_positions(ax), np.c_[rows.z, expected], atol=1e-9)
    assert ax.get_ylabel() == "effect of z (log scale)"


def test_group_effects_are_sorted_and_named(belief):
    ax = bq.plots.group_effects(belief)
    expected = belief.mean(bq.Variable("1|h")).to_series().sort_values()
    np.testing.assert_allclose(ax.lines[0].get_ydata(), expected)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == list(map(str, expected.index))


def test_invalid_names_list_the_valid_ones(belief):
    with pytest.raises(ValueError, match=r"'s\(x\)'"):
        bq.plots.terms(belief, "s(z)")
    with pytest.raises(ValueError, match=r"\['1\|h'\]"):
        bq.plots.group_effects(belief, "g")
    with pytest.raises(ValueError, match=r"bq\.plots\.terms"):
        bq.plots.belief(belief)


def test_each_of_several_functions_shows_only_its_own_answers():
    grid, a = bq.Grid(x=np.linspace(0, 1, 11)), bq.Variable("a")
    priors = dict.fromkeys("ab", bq.matern(1, 0.3))
    problem = bq.Problem(dict.fromkeys("ab", grid), priors, a(0.5).observed(2, noise=0.1))
    axes = bq.plots.terms(bq.sample(problem))
    assert [get_marker_positions(ax) for ax in axes] == [[pytest.approx((0.5, 2))], []]


def test_categories_by_months_give_one_curve_each_on_the_calendar():
    months = pd.date_range("2020-01-01", periods=24, freq="MS")
    grid = bq.Grid(store=["$a$", "b"], month=months, unit="MS")
    belief = bq.sample(bq.Problem(grid, bq.independent(1).around(np.arange(48))))
    ax = render_axes(bq.plots.belief(belief))
    assert {"$a$", "b"} < set(get_legend_labels(ax))
    np.testing.assert_allclose(ax.lines[1].get_xydata(), np.c_[dates.date2num(months), 24:48])


def test_a_later_density_raises_the_axis():
    wide, narrow = (bq.sample(bq.Problem(bq.Grid(x=[0]), bq.independent(sd))) for sd in (1, 0.1))
    low, high = bq.plots.belief(narrow, ax=bq.plots.belief(wide)).get_ylim()
    assert low == 0
    assert high > 1 / (0.1 * np.sqrt(2 * np.pi))


@pytest.mark.slow
def test_the_forecast_of_a_pymc_model_is_its_posterior_predictive():
    with pm.Model() as model:
        pm.Poisson("demand", pm.Gamma("rate", 2, 0.5), observed=[3, 5, 4])
    decision = bq.Decision(bq.Variable("demand")[0], bq.losses.Linear(under=9, over=1))
    result = bq.compare(bq.from_pymc(model), decision, methods=[], random_seed=0)
    counts, density = bq.plots.plans(result).lines[0].get_data()
    # The negative binomial predictive has the mean 4 and the variance 4 + 14 / 3.5².
    assert density @ counts == pytest.approx(4, abs=0.25)
    assert density @ (counts - 4) ** 2 == pytest.approx(4 + 14 / 3.5**2, rel=0.2)


def test_the_nodes_of_a_nested_laplace_design_are_not_drawn_as_modes():
    prior = bq.matern(bq.unknown("sd", pm.HalfNormal.dist(1)), 1)
    data = bq.value([0, 1]).observed([0.5, 1], noise=0.5)
    ax = bq.plots.belief(bq.laplace(bq.Problem(bq.Grid(x=np.linspace(0, 2, 11)), prior, data)))
    assert get_legend_labels(ax) == ["mean", "readings", "89% interval"]
