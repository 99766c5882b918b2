"""The correction beyond the mode against quadrature, and the rows of `compare` that use Laplace."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayesq as bq

COVARIANCE = np.array([[1.0, 0.6], [0.6, 1.0]])
STATES = np.stack(np.meshgrid(*[np.arange(-7, 5, 0.02)] * 2), axis=-1).reshape(-1, 2)


def compute_mean_errors(problem, expected):
    return [
        np.abs(bq.laplace(problem, correction=correction).mean().values - expected).max()
        for correction in (None, "skewness")
    ]


def test_the_error_of_the_mean_is_of_second_order():
    counts, errors = np.array([1, 4]), []
    data = bq.value().exp().observed(counts, device=bq.devices.Poisson())
    log_joint = stats.multivariate_normal.logpdf(STATES, cov=COVARIANCE)
    log_joint += STATES @ counts - np.exp(STATES).sum(axis=1)
    for beta in (2, 8):
        problem = bq.Problem(bq.Grid(x=[0, 1]), bq.kernel(COVARIANCE), data, beta=beta)
        errors.append(compute_mean_errors(problem, special.softmax(beta * log_joint) @ STATES))
    assert_allclose(np.divide(*errors), [4, 16], rtol=0.15)
    assert errors[0][1] < errors[0][0] / 10


@pytest.mark.slow
def test_a_term_that_couples_many_nodes():
    size, rng = 20, np.random.default_rng(0)
    data = bq.value().exp().sum().observed(60, device=bq.devices.Poisson())
    problem = bq.Problem(bq.Grid(x=range(size)), bq.independent(0.15).around(1), data)
    states = rng.normal(1, 0.15, (200_000, size))
    weights = special.softmax(stats.poisson.logpmf(60, np.exp(states).sum(axis=1)))
    # The nodes are exchangeable, so their average has a Monte Carlo error of 1e-4.
    expected = weights @ states.mean(axis=1)
    uncorrected, corrected = compute_mean_errors(problem, expected)
    assert corrected < 3e-4 < uncorrected / 2


def test_the_weights_of_alternatives_are_corrected():
    sds, states = np.array([0.5, 2.0]), np.arange(-12, 5, 0.01)
    prior = bq.either([bq.independent(sd) for sd in sds])
    data = bq.value().exp().observed([2], device=bq.devices.Poisson())
    problem = bq.Problem(bq.Grid(x=[0]), prior, data)
    masses = stats.norm.pdf(states, 0, sds[:, None]) @ stats.poisson.pmf(2, np.exp(states))
    uncorrected, corrected = (
        abs(bq.laplace(problem, correction=correction).weights.iloc[0] - masses[0] / masses.sum())
        for correction in (None, "skewness")
    )
    assert corrected < uncorrected / 4


def test_beyond_map_has_less_regret_than_laplace():
    data = bq.value().exp().observed([2], device=bq.devices.Poisson())
    problem = bq.Problem(bq.Grid(x=[0]), bq.independent(2), data)
    decision = bq.Decision(bq.value(0), bq.losses.Squared(), noise=0)
    result = bq.compare(problem, decision, methods=["laplace", "beyond-map"], random_seed=0)
    states = np.arange(-12, 5, 0.01)
    expected = special.softmax(2 * states - np.exp(states) - states**2 / 8) @ states
    regrets = {row: (result.actions[row].values.item() - expected) ** 2 for row in result.actions}
    assert regrets["beyond-map"] < regrets["laplace"] / 100
    assert result.table.regret["beyond-map"] < result.table.regret["laplace"]


def test_a_divergent_series_raises():
    data = bq.value().exp().observed([0], device=bq.devices.Poisson())
    with pytest.raises(bq.NotApplicableError, match="skewness exceeds"):
        bq.laplace(bq.Problem(bq.Grid(x=[0]), bq.independent(100), data), correction="skewness")


def test_empirical_bayes_is_a_default_row_where_there_are_unknowns():
    prior = bq.independent(bq.unknown("tau", pm.HalfNormal.dist(5)))
    problem = bq.Problem(bq.Grid(x=range(4)), prior, bq.value().observed([-3, -1, 1, 3], noise=2))
    decision = bq.Decision(bq.value(3), bq.losses.Squared(), noise=0)
    result = bq.compare(problem, decision, random_seed=0)
    assert list(result.table.index[:3]) == ["bayes", "laplace", "empirical-bayes"]
    variance = bq.find_map(problem).unknowns["tau"] ** 2
    assert_allclose(result.actions["empirical-bayes"].values, 3 * variance / (variance + 4))
