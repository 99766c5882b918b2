"""Problems whose answers are known from hand calculation or from other people's software."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import make_smoothing_spline
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from statsmodels.tsa.filters.hp_filter import hpfilter

import bayesq as bq


def test_two_component_mixture():
    prior = bq.independent(0.5).around(1) | bq.independent(0.5).around(-1)
    belief = bq.sample(bq.Problem(bq.Grid(x=[0, 1]), prior, bq.value(0).observed(0.25, noise=0.5)))
    assert belief.method == "exact"
    assert belief.diagnostics["factorisations"] == 1
    assert_allclose(belief.weights, [0.731059, 0.268941], atol=1e-6)
    assert_allclose(belief.mean(), [0.356059, 0.462117], atol=1e-6)
    assert_allclose(belief.sd(bq.value(1)) ** 2, 1.036448, atol=1e-6)
    assert_allclose(belief.log_evidence, -1.514750, atol=1e-6)


def test_two_templates():
    belief = bq.sample(bq.datasets.two_templates().problem)
    assert_allclose(belief.weights["T1"], 0.937021, atol=1e-6)
    assert_allclose(belief.log_evidence, -1.711496, atol=1e-6)
    assert_allclose(belief.mean(bq.value(35)), -0.671833, atol=1e-6)
    assert_allclose(belief.sd(bq.value(35)), 0.384477, atol=1e-6)


def test_an_integral_is_not_a_midpoint():
    data = bq.value(0).observed(0, noise=0) & bq.integral(0, 1).observed(1, noise=0)
    belief = bq.sample(
        bq.Problem(bq.Grid(x=np.linspace(0, 1, 2001)), bq.smooth(order=1, sd=1), data)
    )
    assert_allclose(belief.mean(bq.value([0.5, 1])), [1.125, 1.5], atol=1e-6)
    assert_allclose(belief.sd(bq.value([0.5, 1])) ** 2, [0.078125, 0.25], atol=1e-6)
    assert_allclose(belief.draws(bq.integral(0, 1)), 1, atol=1e-9)
    # Given f(0), the integral of a Brownian motion is Normal(0, 1/3).
    assert_allclose(belief.log_evidence, -np.log(2 * np.pi / 3) / 2 - 1.5, atol=1e-6)


X = np.linspace(0, 1, 21)


def sample_spline(nodes):
    data = bq.value(X).observed(np.cos(5 * X), noise=0.1)
    return bq.sample(
        bq.Problem(bq.Grid(x=np.linspace(0, 1, nodes)), bq.smooth(order=2, sd=10), data)
    )


def compute_dense_spline_limit(at, diffuse=1e3):
    """The integrated Wiener process under a wide prior on lines that are orthonormal on [0, 1]."""

    def covariance(s, t):
        low, high = np.minimum.outer(s, t), np.maximum.outer(s, t)
        lines = 1 + 12 * np.outer(s - 0.5, t - 0.5)
        return 100 * low**2 * (3 * high - low) / 6 + diffuse**2 * lines

    marginal, y = covariance(X, X) + 0.01 * np.eye(len(X)), np.cos(5 * X)
    variance = covariance(at, at) - covariance(at, X) @ np.linalg.solve(marginal, covariance(X, at))
    log_density = (
        -(np.linalg.slogdet(2 * np.pi * marginal)[1] + y @ np.linalg.solve(marginal, y)) / 2
    )
    return np.sqrt(variance.diagonal()), log_density + np.log(2 * np.pi * diffuse**2)


@pytest.mark.parametrize(
    ("nodes", "tolerance"),
    [
        (101, 1e-3),
        (1001, 1e-4),
        (100_001, 1e-4),
        pytest.param(1_000_001, 1e-4, marks=pytest.mark.slow),
    ],
)
def test_refinement_reaches_the_smoothing_spline(nodes, tolerance):
    belief, at = sample_spline(nodes), np.linspace(0, 1, 51)
    sd, log_evidence = compute_dense_spline_limit(at)
    spline = make_smoothing_spline(X, np.cos(5 * X), lam=1e-4)
    assert_allclose(belief.mean(bq.value(at)), spline(at), atol=tolerance)
    assert_allclose(belief.sd(bq.value(at)), sd, atol=tolerance)
    # Second differences are second-order accurate; 1e-4 is the dense limit's own error.
    assert_allclose(belief.log_evidence, log_evidence, atol=300 / nodes**2 + 1e-4)


@pytest.mark.parametrize(("sd", "log_evidence"), [(1, -3.718525), (0.5, -4.069126)])
def test_null_space_has_unit_density(sd, log_evidence):
    data = bq.value().observed([0, 1, 3], noise=1)
    belief = bq.sample(bq.Problem(bq.Grid(x=[0, 1, 2]), bq.smooth(order=1, sd=sd), data))
    assert_allclose(belief.log_evidence, log_evidence, atol=1e-6)
    if sd == 1:
        assert_allclose(belief.mean(), [0.625, 1.25, 2.125])


def test_the_mean_is_weighted_by_component_probability():
    prior = bq.either([bq.independent(0.5).around(-3), bq.independent(1).around(3)], [0.1, 0.9])
    belief = bq.sample(bq.Problem(bq.Grid(x=range(50)), prior))
    assert_allclose(belief.mean(), 2.4)
    assert_allclose(belief.log_evidence, 0, atol=1e-12)


@pytest.mark.parametrize(
    ("concept", "kernel"),
    [
        (bq.kernel(4 * pm.gp.cov.ExpQuad(1, ls=1.5)), 4 * kernels.RBF(1.5)),
        (bq.kernel(4 * pm.gp.cov.Matern52(1, ls=1.5)), 4 * kernels.Matern(1.5, nu=2.5)),
        *[(bq.matern(2, 1.5, nu), 4 * kernels.Matern(1.5, nu=nu)) for nu in (0.5, 1.5, 2.5)],
    ],
)
def test_agrees_with_scikit_learn(concept, kernel):
    rng = np.random.default_rng(0)
    nodes = np.sort(rng.uniform(0, 10, 80))
    x = rng.choice(nodes, 15)
    y = np.sin(x) + 0.2 * rng.standard_normal(15)
    belief = bq.sample(bq.Problem(bq.Grid(x=nodes), concept, bq.value(x).observed(y, noise=0.2)))
    peer = GaussianProcessRegressor(kernel, alpha=0.04, optimizer=None).fit(x[:, None], y)
    mean, sd = peer.predict(nodes[:, None], return_std=True)
    assert_allclose(belief.mean(), mean, atol=1e-6)
    assert_allclose(belief.sd(), sd, atol=1e-6)
    assert_allclose(belief.log_evidence, peer.log_marginal_likelihood_value_, atol=1e-6)


def test_agrees_with_the_hodrick_prescott_filter():
    y = np.random.default_rng(1).standard_normal(120).cumsum()
    data = bq.value().observed(y, noise=1)
    belief = bq.sample(bq.Problem(bq.Grid(t=range(120)), bq.smooth(order=2, sd=1 / 40), data))
    assert_allclose(belief.mean(), hpfilter(y, 1600)[1], atol=1e-6)
