"""Nested Laplace against quadrature over the unknowns."""

import pickle

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayesq as bq

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def compute_mixture_moments(log_weights, means, variances):
    weights = special.softmax(log_weights).ravel()
    means, variances = (
        each.reshape(len(weights), -1) for each in np.broadcast_arrays(means, variances)
    )
    return weights @ means, np.sqrt(weights @ (means**2 + variances) - (weights @ means) ** 2)


@pytest.mark.parametrize("has_unknown_mean", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_eight_schools_match_quadrature(has_unknown_mean):
    prior = bq.independent(bq.unknown("tau", pm.HalfCauchy.dist(5)))
    if has_unknown_mean:
        prior = prior.around(bq.unknown("mu", pm.Normal.dist(0, 5)))
    else:
        prior = prior + bq.basis(np.ones((8, 1)), sd=5)
    problem = bq.Problem(
        bq.Grid(school=range(8)), prior, bq.value().observed(EFFECTS, noise=ERRORS)
    )
    mu, tau = np.meshgrid(np.arange(-25, 30, 0.25), np.exp(np.arange(-9, 6, 0.05)))
    log_joint = stats.norm.logpdf(EFFECTS, mu[..., None], np.hypot(tau[..., None], ERRORS)).sum(-1)
    log_joint += stats.norm.logpdf(mu, 0, 5) + stats.halfcauchy.logpdf(tau, 0, 5) + np.log(tau / 80)
    variances = 1 / (ERRORS**-2 + tau[..., None] ** -2)
    means = variances * (EFFECTS / ERRORS**2 + (mu / tau**2)[..., None])
    expected_mean, expected_sd = compute_mixture_moments(log_joint, means, variances)

    belief = pickle.loads(pickle.dumps(bq.laplace(problem)))
    assert_allclose(belief.mean() / expected_sd, expected_mean / expected_sd, atol=0.02)
    assert_allclose(belief.sd(), expected_sd, rtol=0.02)
    assert_allclose(belief.unknowns["tau"], (special.softmax(log_joint) * tau).sum(), rtol=0.03)
    assert_allclose(belief.log_evidence, special.logsumexp(log_joint), atol=0.02)
    assert belief.diagnostics["points"] <= 64
    assert (bq.laplace(problem, unknowns="marginal").sd() / expected_sd).min() < 0.9


@pytest.mark.parametrize(
    ("group_count", "group_size", "max_point_count"),
    [
        (2, 800, 5),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(4, 400, 9), (10, 6, 256), (10, 150, 256)]
        ),
    ],
)
def test_several_variance_components_match_quadrature(group_count, group_size, max_point_count):
    groups, rng = np.repeat(np.arange(group_count), group_size), np.random.default_rng(0)
    y = rng.normal(size=len(groups)) * np.hypot(1, np.linspace(0.8, 2, group_count))[groups]
    sds = bq.unknown("sds", pm.LogNormal.dist(0, 1, shape=group_count))
    problem = bq.Problem(
        bq.Grid(x=range(len(y))), bq.independent(sds[groups]), bq.value().observed(y, noise=1)
    )
    belief, log_sd, log_evidence = bq.laplace(problem), np.arange(-6, 4, 0.005)[:, None], 0
    actual_mean, actual_sd = belief.mean().values, belief.sd().values
    intervals = np.quantile(belief.idata.posterior["sds"], [0.1, 0.5, 0.9], axis=(0, 1))
    for group in range(group_count):
        own, shrinkage = groups == group, special.expit(2 * log_sd)
        log_joint = stats.norm.logpdf(y[own], 0, np.hypot(1, np.exp(log_sd))).sum(
            1
        ) + stats.norm.logpdf(log_sd[:, 0])
        mean, sd = compute_mixture_moments(log_joint, shrinkage * y[own], shrinkage)
        assert_allclose(actual_mean[own] / sd, mean / sd, atol=0.05)
        assert_allclose(actual_sd[own], sd, rtol=0.03)
        log_evidence += special.logsumexp(log_joint) + np.log(0.005)
        levels = np.cumsum(special.softmax(log_joint))
        actual_levels = np.interp(np.log(intervals[:, group]), log_sd[:, 0], levels)
        assert_allclose(actual_levels, [0.1, 0.5, 0.9], atol=0.06)
    assert_allclose(belief.log_evidence, log_evidence, atol=0.1)
    assert belief.diagnostics["points"] <= max_point_count


def test_importance_correction_over_the_design_matches_quadrature():
    prior = bq.independent(bq.unknown("tau", pm.LogNormal.dist(0, 0.5)))
    data = bq.value().exp().observed([6], device=bq.devices.Poisson())
    belief = bq.laplace(
        bq.Problem(bq.Grid(x=[0]), prior, data), correction="importance", random_seed=0
    )
    f, log_tau = np.meshgrid(np.arange(-4, 5, 0.02), np.arange(-3, 3, 0.02))
    log_joint = stats.poisson.logpmf(6, np.exp(f)) + stats.norm.logpdf(f, 0, np.exp(log_tau))
    (mean,), (sd,) = compute_mixture_moments(log_joint + stats.norm.logpdf(log_tau, 0, 0.5), f, 0.0)
    assert abs(belief.mean().item() - mean) < 4 * sd * np.sqrt(
        (1 + 1 / belief.diagnostics["efficiency"]) / 4000
    )
