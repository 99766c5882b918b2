"""Redundant and nearly redundant observations, and values near underflow."""

import numpy as np
import pytest
from scipy import stats

import bayesq as bq
from tests import dense

X = np.linspace(0, 1, 21)
GRID = bq.Grid(x=X)
TOTALS = bq.integral([0, 0.31, 0, 0.7], [0.31, 0.63, 0.63, 0.9])  # the first two make the third
LINE = bq.basis({"level": np.ones(21), "slope": X}, sd=np.inf)
AT = np.array([0.13, 0.4, 0.77, 0.9])


@pytest.mark.parametrize(
    ("prior", "question", "y"),
    [
        (bq.smooth(order=3, sd=1), TOTALS, [0.1, 0.2, 0.3, 0.7]),
        (bq.smooth(order=2, sd=1), TOTALS, TOTALS.on(GRID)(0.3 + 0.7 * X)),
        (bq.matern(1, 0.3).around(1e10), TOTALS, TOTALS.on(GRID)(1e10 + np.sin(X))),
        (LINE, bq.value(AT), 0.3 + 0.7 * AT),
    ],
)
def test_redundant_equality_constraints_hold_if_consistent_and_raise_if_not(prior, question, y):
    belief = bq.sample(bq.Problem(GRID, prior, question.observed(y, noise=0)))
    np.testing.assert_allclose(belief.mean(question), y, rtol=1e-12)
    with pytest.raises(ValueError, match="contradict"):
        bq.sample(bq.Problem(GRID, prior, question.observed(np.add(y, [0, 0, 0.01, 0]), noise=0)))


def test_erm_interpolates_nearly_coincident_observations():
    at, y = [0, 0.51, 0.51 + 1e-8, 1], np.array([0.0, 1.0, 1.5, 0.0])
    problem = bq.Problem(GRID, bq.matern(1, 0.3, nu=2.5), bq.value(at).observed(y, noise=1))
    fit = bq.erm(problem, bq.Decision(bq.value(at), bq.losses.Squared(), noise=0))
    np.testing.assert_allclose(fit.values, y, atol=1e-3)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
@pytest.mark.parametrize("width", [0.05, 0.2])
def test_a_length_far_below_the_spacing_does_not_underflow(nu, width):
    nodes, starts, y = np.linspace(0, 1, 50), np.arange(5) / 5, [0.5, 0.9, 0.1, -0.8, -0.7]
    grid, bins = bq.Grid(x=nodes), bq.average(starts, starts + width)
    averages = np.column_stack([bins.on(grid)(unit) for unit in np.eye(50)])
    for length in np.geomspace(1e-5, 1e-2, 25):
        prior = averages @ dense.compute_matern_covariance(nodes, 1, length, nu) @ averages.T
        expected = stats.multivariate_normal(cov=prior + 0.05**2 * np.eye(5)).logpdf(y)
        problem = bq.Problem(grid, bq.matern(1, length, nu), bins.observed(y, noise=0.05))
        assert bq.sample(problem).log_evidence == pytest.approx(expected, abs=1e-8)
