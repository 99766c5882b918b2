"""Prior and input cascades against dense Gaussian formulas."""

import numpy as np
import pytest
from scipy import stats

import bayesq as bq

X = np.arange(6.0)
Y = np.array([0.4, -0.9, -1.7, -3.3, -3.8, -5.1])
PROBLEM = bq.Problem(bq.Grid(x=X), bq.independent(0.5), bq.value().observed(Y, noise=0.3))
GUESS = bq.Decision(bq.value(), bq.losses.Squared(), noise=0)


def test_evidences_and_coefficient_match_the_dense_formulas():
    table = bq.cascades(PROBLEM, lambda x: x, sd=2).compare()
    variance = 0.5**2 + 0.3**2
    covariance = variance * np.eye(6)
    expected = [
        stats.multivariate_normal.logpdf(Y, 0 * X, covariance),
        stats.multivariate_normal.logpdf(Y, X, covariance),
        stats.multivariate_normal.logpdf(Y, 0 * X, covariance + 4 * np.outer(X, X)),
    ]
    np.testing.assert_allclose(table["log_evidence"], expected)
    precision = 1 / 4 + X @ X / variance
    np.testing.assert_allclose(
        table.loc["input-cascade", ["coefficient", "coefficient_sd"]],
        [X @ Y / variance / precision, precision**-0.5],
    )


def test_templates_of_the_problem_describe_the_remainder():
    prior = bq.independent(0.5).around(1) | bq.independent(0.5).around(-3)
    shifted = bq.cascades(bq.Problem(bq.Grid(x=X), prior), X).problems["prior-cascade"]
    np.testing.assert_allclose(bq.sample(shifted).mean(), X - 1, atol=1e-12)


def test_bounds_concern_the_whole_function():
    problem = bq.Problem(bq.Grid(x=X), bq.independent(0.5) & bq.bounded(lower=0))
    cascade = bq.cascades(problem, X - 2).problems["prior-cascade"]
    np.testing.assert_allclose(bq.find_map(cascade).mean(), np.maximum(X - 2, 0), atol=1e-3)


@pytest.mark.parametrize(("sign", "expected"), [(1, "prior-cascade"), (-1, "input-cascade")])
def test_study_prefers_the_input_cascade_when_the_model_is_reversed(sign, expected):
    truth = bq.independent(0.5).around(sign * X)
    results = bq.cascades(PROBLEM, X).study(
        GUESS, truth=truth, repeats=40, sizes=[1], random_seed=0, progressbar=False
    )
    assert bq.summarize(results).loc[1, "regret"].idxmin() == expected


def test_study_scores_all_problems_on_the_same_data():
    results = bq.cascades(PROBLEM, 1e-9 * X).study(GUESS, truth=X, repeats=5, progressbar=False)
    assert results["true_risk"].std() > 1e-3
    np.testing.assert_allclose(results["regret"], 0, atol=1e-6)


def test_invalid_arguments():
    with pytest.raises(ValueError, match="no concept"):
        bq.cascades(bq.Problem(bq.Grid(x=X), None, PROBLEM.data), X)
    with pytest.raises(ValueError, match="truth is None"):
        bq.cascades(PROBLEM, X).study(GUESS, truth=None, repeats=2)
