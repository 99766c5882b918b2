"""Every kind of template gives the same belief."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.linear_model import LinearRegression

import bayesq as bq

X, WIDER = np.array([0, 0.5, 2, 3]), np.array([5.0, -2, 1])


def evaluate_line(x):
    return 2 * x - 1


def compute_prior_mean(domain, template, **transformation):
    return bq.sample(
        bq.Problem(domain, bq.independent(1).around(template, **transformation))
    ).mean()


WIDE_TEMPLATES = {
    "function": evaluate_line,
    "Series": pd.Series(evaluate_line(WIDER), WIDER),
    "DataFrame": pd.DataFrame({"t": evaluate_line(WIDER)}, WIDER),
    "DataArray": xr.DataArray(evaluate_line(WIDER), {"x": WIDER}),
    "model": LinearRegression().fit(WIDER[:, None], evaluate_line(WIDER)),
    "named model": LinearRegression().fit(pd.DataFrame({"x": WIDER}), evaluate_line(WIDER)),
    "regressor": bq.ConceptRegressor(bq.smooth(order=2, sd=1), noise=1).fit(
        WIDER[:, None], evaluate_line(WIDER)
    ),
}


@pytest.mark.parametrize("name", WIDE_TEMPLATES)
def test_shifted_and_scaled(name):
    np.testing.assert_allclose(
        compute_prior_mean(bq.Grid(x=X), WIDE_TEMPLATES[name]), evaluate_line(X), atol=1e-7
    )
    moved = compute_prior_mean(bq.Grid(x=X), WIDE_TEMPLATES[name], shift=1, scale=-3)
    np.testing.assert_allclose(moved, -3 * evaluate_line(X - 1), atol=1e-7)


def test_numbers_and_arrays():
    np.testing.assert_allclose(compute_prior_mean(bq.Grid(x=X), 7), 7)
    np.testing.assert_allclose(
        compute_prior_mean(bq.Grid(x=X), list(evaluate_line(X))), evaluate_line(X)
    )
    ring = bq.Grid(x=np.arange(4), period=4)
    np.testing.assert_allclose(compute_prior_mean(ring, [1, 2, 3, 4], shift=1), [4, 1, 2, 3])


def test_an_earlier_belief_is_a_template_on_a_finer_grid():
    coarse = compute_prior_mean(bq.Grid(x=X, y=[0, 1]), lambda x, y: x + 10 * y)
    fine = bq.Grid(x=np.linspace(0, 3, 7), y=[0, 0.3, 1])
    expected = compute_prior_mean(fine, lambda x, y: x + 10 * y)
    np.testing.assert_allclose(compute_prior_mean(fine, coarse.transpose("y", "x")), expected)


def test_last_year_shifted_onto_this_one():
    before = pd.Series(np.arange(365.0), pd.date_range("2022-01-01", periods=365))
    grid = bq.Grid(day=pd.date_range("2023-02-01", periods=3), unit="1D")
    np.testing.assert_allclose(
        compute_prior_mean(grid, before, shift=pd.Timedelta("365D")), [31, 32, 33]
    )


def test_labels_of_a_graph():
    graph = bq.Graph(np.ones((3, 3)), labels=list("abc"))
    np.testing.assert_allclose(
        compute_prior_mean(graph, pd.Series({"c": 3, "a": 1, "b": 2})), [1, 2, 3]
    )


def test_changing_the_template_later_changes_nothing():
    values = evaluate_line(X)
    concept = bq.independent(1).around(values)
    values[:] = 0
    np.testing.assert_allclose(
        bq.sample(bq.Problem(bq.Grid(x=X), concept)).mean(), evaluate_line(X)
    )
