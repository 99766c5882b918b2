"""Sampling within hard bounds, against closed forms, quadrature and rejection."""

import numpy as np
import pymc as pm
import pytest
from arviz_stats.base import array_stats
from scipy import integrate, special, stats

import bayesq as bq
from bayesq.inference.sampling import selection

ONE, TWO = bq.Grid(x=[0]), bq.Grid(x=[0, 1])


def sample_problem(domain, prior, data=None, seed=1):
    problem = bq.Problem(domain, prior, data)
    return bq.sample(problem, cores=1, random_seed=seed, progressbar=False)


def build_grid(count):
    return bq.Grid(x=np.arange(count))


def get_draws(belief):
    draws = belief.draws().to_numpy()
    return draws.reshape(4, 1000, -1)


def assert_mean(draws, expected, own_error=0.0):
    """``draws`` has the axes (chain, draw, ...)."""
    series = np.moveaxis(draws.reshape(*draws.shape[:2], -1), 2, 0)
    error = np.hypot(array_stats.mcse(series, method="mean"), own_error)
    assert np.abs((series.mean(axis=(1, 2)) - expected) / error).max() < 4.5


def assert_evidence(belief, expected):
    assert 0 < belief.log_evidence_se < 0.15
    assert abs(belief.log_evidence - expected) < 4 * belief.log_evidence_se


def test_decreasing_observations_of_an_increasing_function():
    belief = sample_problem(TWO, bq.increasing(), bq.value([0, 1]).observed([1, 0], noise=1))
    assert belief.method == "reflective-hmc"
    assert_mean(get_draws(belief), [0.083647, 0.916353])


@pytest.mark.parametrize(("scale", "level"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e6)])
def test_a_bound_that_the_data_contradict_by_many_sds(scale, level):
    prior = bq.independent(scale).around(level) & bq.bounded(level, None)
    belief = sample_problem(ONE, prior, bq.value(0).observed(level - 100 * scale, noise=scale))
    distribution, draws = stats.truncnorm(50 * 2**0.5, np.inf, -50, 0.5**0.5), get_draws(belief)
    assert draws.min() >= level
    assert_mean((draws - level) / scale, distribution.mean())
    unbounded = stats.norm.logpdf(100, scale=2**0.5) - np.log(scale)
    assert_evidence(belief, unbounded + special.log_ndtr(-50 * 2**0.5) + np.log(2))


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_a_flat_prior_closed_by_bounds_gives_uniform_order_statistics(scale):
    draws = (
        get_draws(sample_problem(build_grid(12), bq.bounded(0, scale) & bq.increasing())) / scale
    )
    ranks = np.arange(1, 13)
    assert np.diff(draws, prepend=0, append=1).min() >= 0
    assert_mean(draws, ranks / 13)
    assert_mean(draws**2, ranks * (ranks + 1) / (13 * 14))


def test_nodes_identified_only_through_the_bounds():
    draws = get_draws(
        sample_problem(build_grid(5), bq.increasing(), bq.value([0, 4]).observed([0, 8], noise=0))
    )
    assert np.diff(draws).min() >= 0
    assert_mean(draws[..., 1:4], [2, 4, 6])


def test_an_exact_answer_on_the_bound():
    prior = bq.matern(1, 3).around(0.37) & bq.bounded(0.1, None)
    draws = get_draws(sample_problem(build_grid(9), prior, bq.value(4).observed(0.1, noise=0)))
    assert draws.min() >= 0.1
    np.testing.assert_allclose(draws[..., 4], 0.1, rtol=1e-12)


def test_too_many_bounds_raise():
    with pytest.raises(ValueError, match="coarser grid"):
        sample_problem(build_grid(6_000), bq.bounded(0, 1))


def test_several_axes_and_an_integral_against_rejection():
    grid, whole = bq.Grid(x=[0, 1], y=[0, 1, 2]), bq.linear(np.ones((1, 6)))
    prior = bq.independent(1) & bq.increasing("x") & bq.increasing("y") & whole.between(0.5, 4)
    f = np.random.default_rng(0).standard_normal((3_000_000, 2, 3))
    rising = (np.diff(f, axis=1) > 0).all(axis=(1, 2)) & (np.diff(f) > 0).all(axis=(1, 2))
    f = f[rising & (np.abs(f.sum(axis=(1, 2)) - 2.25) < 1.75)].reshape(-1, 6)
    draws = get_draws(sample_problem(grid, prior))
    assert_mean(draws, f.mean(axis=0), f.std(axis=0) / len(f) ** 0.5)
    assert_mean(draws**2, (f**2).mean(axis=0), (f**2).std(axis=0) / len(f) ** 0.5)


@pytest.mark.parametrize("count", [6, pytest.param(64, marks=pytest.mark.slow)])
def test_the_probability_that_independent_nodes_increase(count):
    belief = sample_problem(build_grid(count), bq.independent(1), bq.increasing())
    assert_evidence(belief, -special.gammaln(count + 1))


@pytest.fixture(params=["reflective-hmc", "tempered-smc"])
def method(request, monkeypatch):
    """Each of the two samplers that serve a small model with linear constraints, alone."""
    rows = tuple(row for row in selection.SAMPLERS if row.name == request.param)
    monkeypatch.setattr(selection, "SAMPLERS", rows)
    return request.param


def test_binomial_answers_against_quadrature(method):
    data = bq.value([0, 1]).sigmoid().observed([9, 2], device=bq.devices.Binomial(10))
    belief = sample_problem(TWO, bq.independent(2) & bq.increasing(), data)
    low, gap = np.meshgrid(np.linspace(-6, 6, 601), np.arange(0.0025, 6, 0.005))
    f = np.stack([low, low + gap], axis=-1)
    density = 2 * (stats.norm.pdf(f, 0, 2) * stats.binom.pmf([9, 2], 10, special.expit(f))).prod(-1)
    assert belief.method == method
    assert_mean(get_draws(belief), np.tensordot(density, f) / density.sum())
    assert_evidence(belief, np.log(density.sum() * 0.02 * 0.005))


@pytest.mark.slow
def test_a_bound_conditions_the_unknowns_too():
    sd = bq.unknown("sd", pm.LogNormal.dist(0, 0.5))
    y, noise = np.array([-6.0, -4.0, 1.0, -5.0]), 1.0
    prior = bq.independent(sd).around(-1) & bq.bounded(0, None)
    belief = sample_problem(build_grid(4), prior, bq.value().observed(y, noise=noise))
    s = np.exp(np.linspace(-3, 4, 1401))[:, None]
    variance = 1 / (s**-2 + noise**-2)
    inside = stats.norm.cdf((y / noise**2 - s**-2) * variance**0.5)
    before = stats.norm.pdf(np.log(s[:, 0]), 0, 0.5)
    after = before * (stats.norm.pdf(y, -1, np.hypot(s, noise)) * inside).prod(axis=1)
    assert belief.method == "reflective-hmc"
    assert_mean(belief.idata.posterior["sd"].to_numpy(), after @ s[:, 0] / after.sum())
    assert_evidence(belief, np.log(after.sum() / (before @ stats.norm.cdf(-1 / s[:, 0]) ** 4)))


@pytest.mark.slow
def test_unknown_sd_length_and_noise_against_rejection(method):
    x, y, rng = np.arange(5.0), np.array([0.3, -0.4, 0.5, 0.1, 1.2]), np.random.default_rng(0)
    medians = {"sd": 1.0, "length": 1.0, "noise": 0.5}
    sd, length, noise = (
        bq.unknown(name, pm.LogNormal.dist(np.log(m), 0.5)) for name, m in medians.items()
    )
    prior = bq.matern(sd, length, nu=2.5) & bq.increasing()
    belief = sample_problem(build_grid(5), prior, bq.value(x).observed(y, noise=noise))
    scales = np.exp(0.5 * rng.standard_normal((600_000, 3))) * list(medians.values())
    r = 5**0.5 * np.abs(x[:, None] - x) / scales[:, 1, None, None]
    roots = np.linalg.cholesky((1 + r + r**2 / 3) * np.exp(-r))
    f = scales[:, :1] * np.einsum("nij,nj->ni", roots, rng.standard_normal((len(r), 5)))
    kept = np.hstack([scales, f])[(np.diff(f) > 0).all(axis=1)]
    weights = stats.norm.pdf(y, kept[:, 3:], kept[:, 2:3]).prod(axis=1)
    expected = weights @ kept / weights.sum()
    error = np.sqrt(weights**2 @ (kept - expected) ** 2) / weights.sum()
    found = np.dstack([*(belief.idata.posterior[name] for name in medians), get_draws(belief)])
    assert belief.method == method
    assert_mean(found, expected, error)


def assert_weight(belief, expected):
    odds_error = 2**0.5 * belief.diagnostics["normaliser_se"]
    error = np.hypot(belief.diagnostics["weights_se"], odds_error * expected * (1 - expected))
    assert 0 < error < 0.03
    assert abs(belief.weights.iloc[0] - expected) < 4 * error


@pytest.mark.parametrize(
    "question", [bq.value(), pytest.param(bq.maximum(), marks=pytest.mark.slow)]
)
def test_an_alternative_whose_bound_is_seldom_met_keeps_its_weight(question):
    prior = bq.either([bq.independent(1) & question.between(6, None), bq.independent(1).around(4)])
    belief = sample_problem(ONE, prior, bq.value(0).observed(6, noise=3))
    high = integrate.quad(
        lambda f: stats.truncnorm.pdf(f, 6, np.inf) * stats.norm.pdf(6, f, 3), 6, 12
    )
    expected = high[0] / (high[0] + stats.norm.pdf(6, 4, 10**0.5))
    assert_weight(belief, expected)
    assert belief.given(0).draws().min() >= 6


def test_a_shared_bound_shifts_the_odds_of_templates():
    prior = bq.independent(1).around(-5) | bq.independent(1).around(-5.2)
    belief = sample_problem(ONE, prior & bq.bounded(0, None))
    assert_weight(belief, stats.norm.sf(5) / (stats.norm.sf(5) + stats.norm.sf(5.2)))


def test_bounded_alternatives_with_an_unknown_against_quadrature():
    shift = bq.unknown("shift", pm.Normal.dist(0, 1))
    prior = bq.independent(1).around(1, scale=shift) | bq.independent(1).around(0.5)
    belief = sample_problem(ONE, prior & bq.bounded(0, None))
    moved, fixed = 0.5, stats.norm.cdf(0.5)
    assert_weight(belief, moved / (moved + fixed))
    moment = integrate.quad(lambda s: s * stats.norm.pdf(s) * stats.norm.cdf(s), -9, 9)[0]
    assert_mean(belief.idata.posterior["shift"].to_numpy(), moment / (moved + fixed))
    assert belief.method == "stratified"
    assert belief.idata.sample_stats["accepted"].any()


def test_bounded_templates_of_a_basis_with_an_unknown_sd():
    line = bq.basis(np.ones((1, 1)), sd=bq.unknown("sd", pm.Uniform.dist(1, 2)))
    belief = sample_problem(ONE, (line.around(0) | line.around(1)) & bq.bounded(0, None))
    kept = integrate.quad(lambda sd: stats.norm.cdf(1 / sd), 1, 2)[0]
    assert_weight(belief, 0.5 / (0.5 + kept))


def test_the_result_does_not_depend_on_the_cores():
    problem = bq.Problem(build_grid(40), bq.independent(1) & bq.increasing())
    one, two = (bq.sample(problem, cores=n, random_seed=3, progressbar=False) for n in (1, 2))
    np.testing.assert_array_equal(one.draws(), two.draws())


@pytest.mark.parametrize(
    ("prior", "data", "message"),
    [
        (bq.increasing(), bq.value([0, 2]).observed([0, 1], noise=1), "one side only"),
        (bq.bounded(0, None), None, "one side only"),
        (bq.independent(1) & bq.bounded(1, None) & bq.bounded(None, 0), None, "No function"),
        (bq.independent(1) & bq.increasing() & bq.decreasing(), None, "No function"),
        (bq.increasing(), bq.value([0, 4]).observed([1, 0], noise=0), "No function"),
        (bq.independent(1) & bq.bounded(0, 1), bq.value(0).observed(2, noise=0), "No function"),
    ],
)
def test_improper_or_infeasible_constraints_raise(prior, data, message):
    with pytest.raises(ValueError, match=message):
        sample_problem(build_grid(5), prior, data)
