"""Each device's NumPy CDF, moments and sampler against sums or quadrature of its `logp` graph."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayesq as bq
from bayesq import devices as d
from bayesq.symbolic.unknowns import evaluate_graph

Q = np.array([0.15, 0.6])
DEVICES = [
    d.Gaussian(0.4),
    d.StudentT(0.3, 12),
    d.EpsilonInsensitive(0.2, 0.3),
    d.Poisson([3, 20]),
    d.Poisson([0, 2]),
    d.NegativeBinomial(6, [2, 0]),
    d.Binomial([7, 0]),
    d.Gamma([0.7, 5]),
    d.LogNormal([0.9, 0.2]),
    d.Weibull([0.8, 3]),
    d.Beta([8, 30]),
    d.ZeroInflated(d.Poisson(5), [0.3, 1]),
    d.ZeroInflated(d.Gamma(2), 0.6),
]


def evaluate_rows(build_graph, y):
    variable = pt.dvector()
    rows = np.broadcast_to(np.reshape(y, (len(y), -1)), (len(y), len(Q)))
    return evaluate_graph(build_graph(pt.constant(Q), variable), {variable: rows})


def build_masses(device, breakpoint):
    """Nodes and their probabilities under `logp`; no cell contains the breakpoint or a kink."""
    if device.is_discrete:
        y = np.arange(150.0)[:, None]
        return y, np.exp(evaluate_rows(device.logp, y))
    edges = np.geomspace(1e-24, 150, 400)
    if device.range[1] == 1:
        edges = special.expit(np.linspace(-60, 30, 400))
    elif device.range[0] < 0:
        edges = np.r_[-edges[-60:], edges[-60:], Q - 0.2, Q + 0.2]
    edges = np.unique(np.r_[edges, breakpoint])
    t, weights = special.roots_sh_legendre(12)
    y = (edges[:-1, None] + np.diff(edges)[:, None] * t).reshape(-1, 1)
    widths = np.outer(np.diff(edges), weights).reshape(-1, 1)
    if isinstance(device, d.ZeroInflated):
        y, widths = np.vstack([[0], y]), np.vstack([[1], widths])
    return y, widths * np.exp(evaluate_rows(device.logp, y))


@pytest.mark.parametrize("device", DEVICES, ids=repr)
def test_closed_forms_match_the_log_density(device):
    level = 2.0 if device.is_discrete else 0.4
    y, masses = build_masses(device, level)
    mean = (masses * y).sum(axis=0)
    assert_allclose(masses.sum(axis=0), 1, rtol=1e-8)
    assert_allclose(device.compute_mean(Q), mean, rtol=1e-7)
    assert_allclose(device.compute_variance(Q), (masses * (y - mean) ** 2).sum(axis=0), rtol=1e-6)
    assert_allclose(device.compute_cdf(level, Q), (masses * (y <= level)).sum(axis=0), rtol=1e-7)
    excess = (masses * np.maximum(y - level, 0)).sum(axis=0)
    assert_allclose(device.compute_expected_excess(level, Q), excess, rtol=1e-7)
    for side in (-1, 1):
        tail = evaluate_rows(lambda q, y, side=side: device.log_tail(q, y, side), [level])
        assert_allclose(np.exp(tail[0]), (masses * (side * y >= side * level)).sum(0), rtol=1e-7)
    for t in (-2.0, 0.3):
        actual, expected = device.compute_log_mgf(t, Q), np.log((masses * np.exp(t * y)).sum(0))
        assert_allclose(actual[np.isfinite(actual)], expected[np.isfinite(actual)], atol=1e-7)
        is_heavy = isinstance(device, d.StudentT) or (t > 0 and isinstance(device, d.LogNormal))
        is_subexponential = [t > 0 and isinstance(device, d.Weibull), False]
        assert (np.isinf(actual) == np.logical_or(is_heavy, is_subexponential)).all()


@pytest.mark.parametrize("device", DEVICES, ids=repr)
def test_draws_follow_the_cdf(device):
    count, levels = 20_000, np.array([0, 0.1, 0.5, 1, 3])[:, None, None]
    draws = device.draw_observations(np.tile(Q, (count, 1)), np.random.default_rng(0), {})
    expected = device.compute_cdf(levels, Q)[:, 0]
    error = np.sqrt(expected * (1 - expected) / count)
    assert (abs((draws <= levels).mean(axis=1) - expected) <= 4 * error + 1e-12).all()


@pytest.mark.parametrize(
    ("device", "reference"),
    [
        (d.Gamma(3), stats.gamma(3, scale=Q / 3)),
        (d.LogNormal(0.5), stats.lognorm(0.5, scale=Q * np.exp(-0.125))),
        (d.Weibull(2), stats.weibull_min(2, scale=Q / special.gamma(1.5))),
        (d.Beta(9), stats.beta(9 * Q, 9 * (1 - Q))),
        (d.Beta(0.05), stats.beta(0.05 * Q, 0.05 * (1 - Q))),
        (d.Beta(3000), stats.beta(3000 * Q, 3000 * (1 - Q))),
    ],
    ids=lambda value: repr(value) if isinstance(value, d.Device) else "scipy",
)
def test_densities_and_tails_match_scipy(device, reference):
    y = np.array([[0.12], [0.151], [0.5], [0.59], [0.62]])
    assert_allclose(evaluate_rows(device.logp, y), reference.logpdf(y), rtol=1e-9)
    for side, expected in [(-1, reference.logcdf(y)), (1, reference.logsf(y))]:
        actual = evaluate_rows(lambda q, y, side=side: device.log_tail(q, y, side), y)
        is_representable = expected > -600
        assert np.isfinite(actual).all()
        assert_allclose(actual[is_representable], expected[is_representable], 1e-6, 1e-9)


@pytest.mark.parametrize("side", [-1, 1])
def test_gamma_tails_with_an_unknown_shape_match_scipy(side):
    shapes, y = np.array([0.05, 0.7, 3, 2000]), np.array([1e-6, 0.1, 0.149, 0.16, 0.6, 3])
    device = d.Gamma(bq.unknown("alpha", pm.HalfNormal.dist()))
    actual = evaluate_graph(device.log_tail(pt.constant(0.15), y, side), unknowns={"alpha": shapes})
    reference = stats.gamma(shapes[:, None], scale=0.15 / shapes[:, None])
    expected = reference.logsf(y) if side > 0 else reference.logcdf(y)
    assert np.isfinite(actual).all()
    assert_allclose(actual[expected > -600], expected[expected > -600], 1e-6, 1e-9)


def test_zero_inflation_matches_pymc():
    y, device = np.array([[0], [3]]), d.ZeroInflated(d.Poisson(4), 0.7)
    expected = evaluate_rows(lambda q, y: pm.logp(pm.ZeroInflatedPoisson.dist(0.7, 4 * q), y), y)
    assert_allclose(evaluate_rows(device.logp, y), expected)


@pytest.mark.parametrize("is_custom", [False, True])
@pytest.mark.parametrize("device", [d.Poisson(), d.NegativeBinomial(3)], ids=repr)
def test_counts_are_drawn_at_rates_beyond_the_integer_range(device, is_custom):
    q, sampler = np.tile([5.0, 1e20], (4000, 1)), d.Custom(device.dist) if is_custom else device
    draws = sampler.draw_observations(q, np.random.default_rng(0), {})
    scores = (draws - q) / np.sqrt(device.compute_variance(q))
    assert (abs(scores.mean(axis=0)) < 4 / 4000**0.5).all()
    assert_allclose(scores.std(axis=0), 1, atol=4 / 4000**0.5)


@pytest.mark.parametrize(
    ("device", "y", "message"),
    [
        (d.Gamma(2), 0, "positive for Gamma.*ZeroInflated"),
        (d.Weibull(2), -1, "positive for Weibull"),
        (d.Beta(2), 1, "strictly between 0 and 1"),
        (d.ZeroInflated(d.LogNormal(1), 0.5), -1, "positive for LogNormal"),
        (d.NegativeBinomial(2, 0), 1, "exposure is zero"),
    ],
)
def test_observations_outside_the_support_raise(device, y, message):
    data = bq.value(0).sigmoid().observed(y, device=device)
    with pytest.raises(ValueError, match=message):
        bq.Problem(bq.Grid(x=[0]), bq.independent(1), data)


@pytest.mark.parametrize("psi", [1.5, bq.unknown("psi", pm.HalfNormal.dist(1))], ids=str)
def test_a_zero_inflation_probability_above_one_raises(psi):
    with pytest.raises(ValueError, match="psi is a probability"):
        d.ZeroInflated(d.Poisson(), psi)


@pytest.mark.slow
def test_a_censored_negative_binomial_has_scipys_mode_of_the_dispersion():
    counts = np.minimum(np.random.default_rng(0).negative_binomial(3, 3 / 8, 60), 7)
    alpha = bq.unknown("alpha", pm.LogNormal.dist(1, 1))
    device = d.Censored(d.NegativeBinomial(alpha), upper=7)
    data = bq.value([0] * 60).exp().observed(counts, device=device)
    point = bq.find_map(bq.Problem(bq.Grid(x=[0]), bq.independent(1e-4).around(np.log(5)), data))

    log_alphas = np.linspace(0, 3, 3001)
    alphas = np.exp(log_alphas)[:, None]
    reference = stats.nbinom(alphas, alphas / (alphas + 5))
    terms = np.where(counts == 7, reference.logsf(6), reference.logpmf(counts))
    expected = log_alphas[np.argmax(terms.sum(axis=1) - (log_alphas - 1) ** 2 / 2)]
    assert np.log(point.unknowns["alpha"]) == pytest.approx(expected, abs=2e-3)
