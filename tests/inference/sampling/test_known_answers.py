"""Sampled posteriors against hand calculation, quadrature and Stan's reference draws."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayesq as bq
from tests import dense
from tests.monte_carlo import assert_evidence, assert_mean

ONE, TWO = bq.Grid(x=[0]), bq.Grid(x=[0, 1])


def sample_problem(domain, prior, data=None, **options):
    return bq.sample(bq.Problem(domain, prior, data), random_seed=0, progressbar=False, **options)


def test_an_unknown_scale():
    prior = bq.independent(bq.unknown("tau", pm.HalfNormal.dist(5)))
    belief = sample_problem(
        bq.Grid(x=range(4)), prior, bq.value().observed([-3, -1, 1, 3], noise=1)
    )
    assert belief.method == "collapsed-mh"
    assert_mean(belief.idata.posterior["tau"], 2.681949)
    assert_mean(belief.draws(bq.value(3)), 2.448017)
    assert_evidence(belief, -9.908237)


def build_stan_kernel():
    alpha, rho = bq.unknown("alpha", pm.HalfNormal.dist(2)), bq.unknown("rho", pm.Gamma.dist(25, 4))
    return bq.Grid(x=range(-10, 11, 2)), bq.kernel(alpha**2 * pm.gp.cov.ExpQuad(1, ls=rho))


def test_posteriordb_gp_regr():
    y = [4.75906, 1.59423, 2.99548, 5.27501, 1.66472, 2.24347, 2.8914, 4.08681, 4.60588]
    noise = bq.unknown("v", pm.HalfNormal.dist(1)) ** 0.5
    belief = sample_problem(
        *build_stan_kernel(), bq.value().observed([*y, 0.802364, 3.92136], noise)
    )
    for name, mean, error in [("rho", 6.874, 0.013), ("alpha", 2.442, 0.008), ("v", 1.829, 0.005)]:
        assert_mean(belief.idata.posterior[name], mean, error)


def test_posteriordb_gp_pois_regr():
    counts = [40, 37, 29, 12, 4, 3, 9, 19, 77, 82, 33]
    belief = sample_problem(
        *build_stan_kernel(), bq.value().exp().observed(counts, device=bq.devices.Poisson())
    )
    assert belief.method == "pseudo-marginal-mh"
    assert_mean(belief.idata.posterior["rho"], 5.667, 0.007)
    assert_mean(belief.idata.posterior["alpha"], 2.921, 0.008)
    assert_mean(belief.draws(bq.value([-10, 0])), [3.636, 1.295], np.array([0.002, 0.003]))


def test_an_increasing_function_is_conditioned_and_not_projected():
    belief = sample_problem(TWO, bq.increasing(), bq.value().observed([1, 0], noise=1))
    assert_mean(belief.draws(), [0.083647, 0.916353])
    assert (np.diff(belief.draws()) >= 0).all()
    with pytest.raises(ValueError, match="improper"):
        belief.log_evidence  # noqa: B018


def test_a_bound_is_normalised():
    prior = bq.independent(1) & bq.bounded(0, None)
    assert_evidence(sample_problem(ONE, prior, bq.value(0).observed(1, noise=1)), -1.096473)


def test_censoring():
    device = bq.devices.Censored(bq.devices.Gaussian(1), upper=1)
    belief = sample_problem(ONE, bq.independent(1), bq.value(0).observed(1, device=device))
    assert_mean(belief.draws(), 0.916353)
    assert_evidence(belief, np.log(0.239750))


def test_two_modes_around_a_stationary_start():
    belief = sample_problem(
        ONE, bq.independent(1), (bq.value(0) * bq.value(0)).observed(4, noise=0.5)
    )
    assert_mean(belief.draws() > 0, 0.5)
    assert_mean(belief.draws() ** 2, 3.841876)
    assert_evidence(belief, -3.558494)


def test_a_count_under_a_flat_prior():
    belief = sample_problem(ONE, None, bq.value(0).exp().observed(2, device=bq.devices.Poisson()))
    assert_mean(belief.draws(), special.digamma(2))
    assert_evidence(belief, np.log(0.5))


def test_a_chain_crosses_between_templates():
    problem = bq.datasets.two_templates().problem
    belief = bq.sample(problem, method="mcmc", random_seed=0, progressbar=False)
    alternatives = belief.idata.sample_stats["alternative"]
    assert belief.method == "whitened-hmc"
    assert belief.diagnostics["r_hat"] <= 1.01
    assert (alternatives.std("draw") > 0).all()
    assert_mean(alternatives == 0, 0.937021)
    assert_mean(belief.draws(bq.value(35)), -0.671833)
    assert_mean((belief.draws(bq.value(35)) + 0.671833) ** 2, 0.384477**2)


def test_unknown_length_and_weight_against_quadrature():
    nodes, x, y = np.linspace(0, 1, 30), np.array([0.1, 0.3, 0.35, 0.8]), np.array([1, 0.2, 0, 1.1])
    length, share = (
        bq.unknown("length", pm.LogNormal.dist(-1, 1)),
        bq.unknown("p", pm.Beta.dist(2, 2)),
    )
    prior = bq.either([bq.matern(0.6, length).around(t) for t in (0, 1)], [share, 1 - share])
    belief = sample_problem(bq.Grid(x=nodes), prior, bq.value(x).observed(y, noise=0.2))

    logs, A = np.linspace(-6, 4, 121), dense.build_interpolation_matrix(nodes, x)
    covariances = (dense.compute_matern_covariance(nodes, 0.6, np.exp(t)) for t in logs)
    each = [dense.compute_posterior([(0, c), (1, c)], A, y, 0.2) for c in covariances]
    masses = np.exp([one.log_evidence for one in each]) * stats.norm.pdf(logs, -1, 1) * (10 / 120)
    shares = masses / masses.sum()
    weight = shares @ [one.weights[0] for one in each]
    assert_evidence(belief, np.log(masses.sum()))
    assert_mean(np.log(belief.idata.posterior["length"]), shares @ logs)
    assert_mean(belief.idata.posterior["p"], (2 + weight) / 5)
    assert_mean(belief.draws(), shares @ [one.mean for one in each])
    assert_mean(belief.idata.sample_stats["alternative"] == 0, weight)
    assert_allclose(belief.weights[0], weight, atol=4 * np.sqrt(weight * (1 - weight) / 2000))


def test_an_unknown_shift_with_two_modes():
    nodes, shifts = np.linspace(0, 10, 41), np.linspace(-12, 12, 4801)

    def bump(x):
        return np.exp(-(x**2) * 2)

    y = bump(nodes - 3) + 0.97 * bump(nodes - 7)
    shift = bq.unknown("shift", pm.Normal.dist(5, 2))
    prior = bq.independent(0.1).around(bump, shift=shift)
    belief = sample_problem(bq.Grid(x=nodes), prior, bq.value().observed(y, noise=0.2))
    fits = stats.norm.logpdf(y, bump(nodes - 5 - shifts[:, None]), np.hypot(0.1, 0.2)).sum(axis=1)
    shares = special.softmax(fits + stats.norm.logpdf(shifts, 0, 2))
    assert 0.1 < shares[shifts > 0].sum() < 0.5
    assert_mean(belief.idata.posterior["shift"] > 5, shares[shifts > 0].sum())


def test_a_hundred_readings_each_good_or_an_outlier():
    rng = np.random.default_rng(0)
    y = 1 + rng.standard_normal(100) * np.where(rng.random(100) < 0.15, 5, 0.3)
    read = bq.value(0)
    data = [bq.either([read.observed(v, 0.3), read.observed(v, 5)], [0.85, 0.15]) for v in y]
    belief = sample_problem(ONE, bq.independent(2), data)

    f = np.linspace(0, 2, 2001)
    each = 0.85 * stats.norm.pdf(y, f[:, None], 0.3) + 0.15 * stats.norm.pdf(y, f[:, None], 5)
    logs = np.log(each).sum(axis=1) + stats.norm.logpdf(f, 0, 2)
    assert_mean(belief.draws(), special.softmax(logs) @ f)
    assert_evidence(belief, special.logsumexp(logs) + np.log(0.001))
    assert belief.idata.log_likelihood["answers"].sizes["answer"] == 100


def test_an_unknown_noise_under_censoring():
    y = np.array([-0.5, -0.5, 0.3, 1.9, 0.8, -0.1])
    noise = bq.unknown("noise", pm.HalfNormal.dist(1))
    device = bq.devices.Censored(bq.devices.Gaussian(noise), lower=-0.5)
    belief = sample_problem(
        bq.Grid(x=range(6)), bq.independent(0.7), bq.value().observed(y, device=device)
    )

    sds = np.arange(0.0005, 6, 0.001)
    totals = np.hypot(0.7, sds)[:, None]
    each = np.where(y > -0.5, stats.norm.pdf(y, 0, totals), stats.norm.cdf(y, 0, totals))
    masses = each.prod(axis=1) * stats.halfnorm.pdf(sds) * 0.001
    assert_mean(belief.idata.posterior["noise"], masses @ sds / masses.sum())
    assert_evidence(belief, np.log(masses.sum()))


def test_a_nondifferentiable_likelihood_identifies_the_null_space():
    y, f = np.array([-0.4, 0.1, 0.9]), np.linspace(-8, 8, 801)
    sd = bq.unknown("sd", pm.LogNormal.dist(0, 0.3))
    device = bq.devices.Custom(lambda value: pm.Laplace.dist(value, 0.5))
    gap = bq.value(0) - bq.value(1)
    prior = bq.smooth(order=1, sd=sd) & bq.penalty(gap * gap)
    problem = bq.Problem(bq.Grid(x=[0, 1]), prior, bq.value([0, 0, 0]).observed(y, device=device))
    belief = bq.sample(problem, cores=1, random_seed=0, progressbar=False)
    density = np.exp(-np.abs(f[:, None] - y).sum(axis=1) / 0.5)
    assert belief.method == "pseudo-marginal-mh"
    assert_mean(belief.draws(bq.value(0)), density @ f / density.sum())
