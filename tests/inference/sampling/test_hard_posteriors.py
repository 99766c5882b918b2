"""Posteriors far from their Gaussian approximation, against references without bayesq."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import bayesq as bq
from tests.monte_carlo import assert_evidence, assert_mean

slow = pytest.mark.slow


def sample_problem(nodes, prior, data, seed=0):
    problem = bq.Problem(bq.Grid(x=nodes), prior, data)
    return bq.sample(problem, cores=1, random_seed=seed, progressbar=False)


def observe_counts(counts):
    return bq.value().exp().observed(counts, device=bq.devices.Poisson())


def assert_distribution(draws, grid, log_density):
    """The mean and both 2% tails, against a density on an even grid."""
    weights = special.softmax(log_density)
    assert_mean(draws, weights @ grid)
    for index in weights.cumsum().searchsorted([0.02, 0.98]):
        assert_mean(draws <= grid[index], weights[:index].sum() + weights[index] / 2)


def run_random_walks(compute_log_density, states, rng):
    """The final states of many independent Metropolis chains."""
    log_density = compute_log_density(states)
    for _ in range(3_000):
        proposals = (
            states + 0.45 * rng.normal(size=states.shape) @ np.linalg.cholesky(np.cov(states.T)).T
        )
        proposed = compute_log_density(proposals)
        accepted = np.log(rng.random(len(states))) < proposed - log_density
        states[accepted], log_density[accepted] = proposals[accepted], proposed[accepted]
    return states


def assert_moments(belief, reference):
    for power in (1, 2):
        draws, expected = (
            (each - reference.mean(axis=0)) ** power for each in (belief.draws().values, reference)
        )
        assert_mean(draws, expected.mean(axis=0), expected.std(axis=0) / len(expected) ** 0.5)


@pytest.mark.parametrize("seed", [1, 2])
def test_zero_counts_under_a_wide_prior(seed):
    level, step = np.linspace(-700, 10, 71_001, retstep=True)
    log_density = stats.norm.logpdf(level, scale=100) - 20 * np.exp(level)
    belief = sample_problem(
        range(20), bq.basis({"level": np.ones(20)}, sd=100), observe_counts(np.zeros(20)), seed
    )
    assert_distribution(belief.draws().values[..., 0], level, log_density)
    assert_evidence(belief, special.logsumexp(log_density) + np.log(step))


@slow
def test_counts_that_decline_to_zero():
    counts, rng = np.r_[30, 22, 9, 3, 1, [0] * 15], np.random.default_rng(0)

    def compute_log_density(f):
        return (
            f @ counts
            - np.exp(np.minimum(f, 50)).sum(axis=1)
            - (np.diff(f, 2) ** 2).sum(axis=1) / 2
        )

    reference = run_random_walks(
        compute_log_density, 3.5 - np.arange(20) + 0.05 * rng.normal(size=(500, 20)), rng
    )
    assert_moments(
        sample_problem(range(20), bq.smooth(order=2, sd=1), observe_counts(counts)), reference
    )


@slow
def test_a_zero_count_with_an_unknown_sd():
    f, sds = np.arange(-150, 6, 0.02), np.arange(0.02, 30, 0.04)
    prior = stats.norm.pdf(f[:, None], 0, sds) @ stats.norm.pdf(sds, 0, 5)
    belief = sample_problem(
        [0], bq.independent(bq.unknown("sd", pm.HalfNormal.dist(5))), observe_counts([0])
    )
    assert_distribution(belief.draws().values[..., 0], f, np.log(prior) - np.exp(f))


def test_separable_labels_under_a_proper_prior():
    x, (slope, step) = np.linspace(-50, 50, 21), np.linspace(-1, 60, 50_001, retstep=True)
    labels = (x > 2).astype(int)
    log_density = stats.norm.logpdf(slope, scale=10)
    log_density += special.log_expit(np.outer(slope, x * (2 * labels - 1))).sum(axis=1)
    data = bq.value().sigmoid().observed(labels, device=bq.devices.Binomial(1))
    belief = sample_problem(x, bq.basis({"slope": x}, sd=10), data)
    assert_distribution(belief.draws().values[..., -1] / 50, slope, log_density)
    assert_evidence(belief, special.logsumexp(log_density) + np.log(step))


@slow
def test_thousands_of_trials_at_each_node():
    x, trials, rng = np.linspace(-4, 4, 17), 5_000, np.random.default_rng(0)
    successes, distance = (
        rng.binomial(trials, special.expit(5 * x)),
        3**0.5 * abs(x[:, None] - x) / 4,
    )
    precision = np.linalg.inv(10**2 * (1 + distance) * np.exp(-distance))

    def compute_log_density(f):
        return (
            f @ successes
            - trials * np.logaddexp(0, f).sum(axis=1)
            - ((f @ precision) * f).sum(axis=1) / 2
        )

    start = special.logit((successes + 0.1) / (trials + 0.2)) + 0.01 * rng.normal(size=(400, 17))
    data = bq.value().sigmoid().observed(successes, device=bq.devices.Binomial(trials))
    assert_moments(
        sample_problem(x, bq.matern(10, 4), data), run_random_walks(compute_log_density, start, rng)
    )


def test_a_censored_reading_under_a_wide_prior():
    f, step = np.linspace(-10, 700, 71_001, retstep=True)
    log_density = stats.norm.logpdf(f, scale=100) + special.log_ndtr((f - 1) / 0.1)
    data = bq.value().observed([1], device=bq.devices.Censored(bq.devices.Gaussian(0.1), upper=1))
    belief = sample_problem([0], bq.independent(100), data)
    assert_distribution(belief.draws().values[..., 0], f, log_density)
    assert_evidence(belief, special.logsumexp(log_density) + np.log(step))


def test_a_sharp_maximum_keeps_both_modes():
    means, top = np.array([[0.25], [0]]), np.linspace(1.8, 2.2, 401)
    masses = (stats.norm.pdf(top - means) * stats.norm.cdf(top - means[::-1])) @ stats.norm.pdf(
        top, 2, 0.02
    )
    belief = sample_problem(
        [0, 1], bq.independent(1).around(means[:, 0]), bq.maximum().observed(2, noise=0.02)
    )
    assert_mean(belief.draws().values.argmax(axis=2), masses[1] / masses.sum())
    assert belief.diagnostics["modes"] == "enumerated"


@slow
def test_the_lower_tail_of_an_unknown_noise():
    """Under a wide prior, two readings say little of their noise, and the posterior is a funnel."""
    noise, y = bq.unknown("noise", pm.Exponential.dist(1)), np.array([3.0, -4.0])
    belief = sample_problem(
        [0, 1], bq.independent(5), bq.value().observed(y, device=bq.devices.StudentT(noise, 4))
    )
    scales, errors = np.arange(0.001, 12, 0.002), stats.t.ppf(np.arange(0.5, 400) / 400, 4)
    densities = stats.norm.pdf(y[:, None, None] - scales[:, None] * errors, 0, 5).mean(axis=2)
    assert_distribution(
        belief.idata.posterior["noise"].values, scales, np.log(densities).sum(axis=0) - scales
    )


@slow
def test_an_unknown_period_and_phase():
    x = np.arange(365.0)
    y = np.sin(2 * np.pi * x / 29.5 + 1) + 0.5 * np.random.default_rng(0).normal(size=365)
    period, phase = (
        bq.unknown("period", pm.Uniform.dist(2, 100)),
        bq.unknown("phase", pm.VonMises.dist(0, 1e-3)),
    )
    prior = bq.independent(0.05).around(pm.math.sin(2 * np.pi * x / period + phase))
    belief = sample_problem(x, prior, bq.value().observed(y, noise=0.5))
    periods, phases = np.linspace(29, 30, 101), np.linspace(0.4, 1.7, 131)
    templates = np.sin(2 * np.pi * x / periods[:, None, None] + phases[:, None])
    log_density = stats.norm.logpdf(y, templates, np.hypot(0.5, 0.05)).sum(axis=2)
    log_density += stats.vonmises.logpdf(phases, 1e-3) - np.log(98)
    assert_mean(belief.idata.posterior["phase"], special.softmax(log_density).sum(axis=0) @ phases)
    assert_evidence(belief, special.logsumexp(log_density) + np.log(0.01**2))
