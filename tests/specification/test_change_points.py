"""Unknown change points, against a sum over the cells that can hold them."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from arviz_stats import mcse
from numpy.testing import assert_allclose
from scipy import linalg, special, stats

import bayesq as bq

X = np.arange(12.0)
GRID = bq.Grid(x=X)
Y = np.array([0.1, -0.3, 0.4, 0.2, 0.9, 0.7, 1.8, 1.2, 2.3, 1.9, 2.2, 1.6])
DATA = bq.value().observed(Y, noise=0.5)
CHANGE = bq.unknown("change", pm.Uniform.dist(0, 11))
LINE = np.column_stack([np.ones(12), X / 10])
LONG_X = np.arange(100.0)
LONG_Y = 2.0 * (LONG_X >= 83) + np.random.default_rng(0).normal(0, 0.7, 100)
MATERN = bq.matern(0.6, 4, nu=0.5)
CASES = {
    "independent": (X, Y, bq.independent(0.4), 0.16 * np.eye(12)),
    "matern": (X, Y, MATERN, 0.36 * np.exp(-np.abs(X[:, None] - X) / 4)),
    "basis": (X, Y, bq.basis(LINE, sd=0.5), LINE @ LINE.T / 4),
    "long": (LONG_X, LONG_Y, MATERN, 0.36 * np.exp(-np.abs(LONG_X[:, None] - LONG_X) / 4)),
}


def join_pieces(concept, change):
    return concept.where(lambda x: x < change) & concept.around(2).where(lambda x: x >= change)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build_prior",
    [
        lambda t: join_pieces(bq.matern(1, 3), t),
        lambda t: join_pieces(bq.kernel(pm.gp.cov.ExpQuad(1, 5)), t),
        lambda t: join_pieces(bq.basis(LINE, sd=1), t),
        lambda t: join_pieces(bq.smooth(order=2, sd=1), t) & bq.independent(3),
        lambda t: bq.smooth(order=1, sd=1).where(lambda x: np.exp(np.tanh(x - t))).centered(),
        lambda t: bq.matern(1, 3).where(lambda x: 1 + 3 * (x > t)) + bq.independent(0.2),
    ],
)
def test_unknown_weights_equal_known_weights_at_each_value(build_prior):
    change = bq.unknown("change", pm.Normal.dist(4.5, 1e-4))
    found = bq.laplace(bq.Problem(GRID, build_prior(change), DATA), unknowns="marginal")
    expected = bq.sample(bq.Problem(GRID, build_prior(4.5), DATA))
    assert_allclose(found.mean(), expected.mean(), atol=1e-4)
    assert_allclose(found.sd(), expected.sd(), atol=1e-4)
    assert_allclose(found.log_evidence, expected.log_evidence, atol=1e-3)


def enumerate_change_points(x, y, concept, covariance):
    """The problem, each cell's probability, the posterior mean in it, and the log evidence."""
    log_likelihoods, means = [], []
    for count in range(1, len(x)):
        prior = linalg.block_diag(covariance[:count, :count], covariance[count:, count:])
        mean, marginal = 2.0 * (count <= x), prior + np.eye(len(x)) / 4
        log_likelihoods.append(stats.multivariate_normal(mean, marginal).logpdf(y))
        means.append(mean + prior @ np.linalg.solve(marginal, y - mean))
    prior = join_pieces(concept, bq.unknown("change", pm.Uniform.dist(0, x[-1])))
    problem = bq.Problem(bq.Grid(x=x), prior, bq.value().observed(y, noise=0.5))
    log_evidence = special.logsumexp(log_likelihoods) - np.log(x[-1])
    return problem, special.softmax(log_likelihoods), np.array(means), log_evidence


@pytest.mark.parametrize("name", ["long", pytest.param("basis", marks=pytest.mark.slow)])
def test_laplace_and_map_equal_enumeration(name):
    problem, weights, means, log_evidence = enumerate_change_points(*CASES[name])
    midpoints = problem.domain.nodes[1:] - 0.5
    belief, mode = bq.laplace(problem), bq.find_map(problem)
    assert_allclose(belief.unknowns["change"], weights @ midpoints, atol=0.01)
    assert_allclose(belief.mean(), weights @ means, atol=1e-3)
    assert_allclose(belief.log_evidence, log_evidence, atol=1e-3)
    assert_allclose(mode.unknowns["change"], midpoints[weights.argmax()], atol=0.01)
    assert_allclose(mode.mean(), means[weights.argmax()], atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "basis"])
def test_sampling_equals_enumeration(name):
    problem, weights, means, log_evidence = enumerate_change_points(*CASES[name])
    belief = bq.sample(problem, cores=1, random_seed=0, progressbar=False)
    change = belief.idata.posterior["change"]
    assert abs(change.mean() - weights @ (problem.domain.nodes[1:] - 0.5)) < 4 * mcse(change)
    errors = np.abs(belief.mean() - weights @ means)
    assert (errors < 4 * mcse(belief.draws())).all()
    assert_allclose(belief.log_evidence, log_evidence, atol=4 * belief.log_evidence_se)


def test_a_change_point_on_a_datetime_axis_counts_from_its_first_date():
    grid = bq.Grid(t=pd.date_range("2020", periods=12, freq="MS"), unit="MS")
    data = bq.value().observed(2.0 * (X > 8), noise=0.1)
    mode = bq.find_map(bq.Problem(grid, join_pieces(bq.independent(0.1), CHANGE), data))
    assert mode.unknowns["change"] == pytest.approx(8.5, abs=0.01)


def test_a_null_space_that_varies_with_the_change_point_raises():
    for prior in (
        bq.matern(1, 3).where(lambda x: x < CHANGE),
        join_pieces(bq.smooth(order=1, sd=1), CHANGE),
    ):
        with pytest.raises(bq.ImproperDistributionError, match="change with the unknown"):
            bq.Problem(GRID, prior, DATA)


def test_negative_unknown_weights_raise():
    with pytest.raises(ValueError, match=r"where.*zero or positive"):
        bq.Problem(GRID, bq.independent(1).where(lambda x: x - CHANGE), DATA)


@pytest.mark.slow
def test_an_unknown_level_on_each_side_of_a_threshold_in_a_template():
    x = np.arange(60.0)
    y = 1.2 * (x >= 47) + np.random.default_rng(1).normal(size=60)
    change = bq.unknown("change", pm.Uniform.dist(0, 59))
    before, after = (bq.unknown(name, pm.Normal.dist(0, 2)) for name in ("before", "after"))
    prior = bq.independent(0.6).around(lambda x: pm.math.switch(x < change, before, after))
    belief = bq.laplace(bq.Problem(bq.Grid(x=x), prior, bq.value().observed(y, noise=0.8)))
    log_likelihoods, levels = [], []
    for count in range(1, 60):
        sides = np.column_stack([x < count, x >= count]) * 1.0
        marginal = 4 * sides @ sides.T + np.eye(60)
        log_likelihoods.append(stats.multivariate_normal(cov=marginal).logpdf(y))
        levels.append(4 * sides.T @ np.linalg.solve(marginal, y))
    weights, exact = special.softmax(log_likelihoods), np.column_stack([x[1:] - 0.5, levels])
    sds = np.sqrt(weights @ (exact - weights @ exact) ** 2 + [0, 1 / 60, 1 / 60])
    found = [belief.unknowns[name] for name in ("change", "before", "after")]
    assert_allclose((found - weights @ exact) / sds, 0, atol=0.1)
    assert_allclose(belief.log_evidence, special.logsumexp(log_likelihoods) - np.log(59), atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("size", [40, 400])
def test_two_change_points(size):
    x = np.arange(float(size))
    y = 1.5 * ((x >= 0.15 * size) & (x < 0.4 * size)) + np.random.default_rng(2).normal(size=size)
    start, end = (bq.unknown(name, pm.Uniform.dist(0, size - 1)) for name in ("start", "end"))
    prior = bq.independent(0.6).around(lambda x: 1.5 * (x >= start) * (x < end))
    problem = bq.Problem(bq.Grid(x=x), prior, bq.value().observed(y, noise=0.8))
    gains = np.cumsum(1.5 * y - 1.5**2 / 2)[:-1]
    weights = special.softmax(np.triu(gains - gains[:, None]))
    expected = {
        "start": weights.sum(axis=1) @ x[1:] - 0.5,
        "end": weights.sum(axis=0) @ x[1:] - 0.5,
    }
    assert bq.laplace(problem).unknowns == pytest.approx(expected, abs=0.02)
    best = np.add(np.unravel_index(weights.argmax(), weights.shape), 0.5)
    mode = bq.find_map(problem).unknowns
    assert_allclose([mode["start"], mode["end"]], best, atol=0.01)


@pytest.mark.slow
def test_a_change_in_the_rate_of_counts():
    x = np.arange(80.0)
    counts = np.random.default_rng(3).poisson(np.where(x < 19, 3.0, 1.0))
    change, level = bq.unknown("change", pm.Uniform.dist(0, 79)), bq.basis(np.ones(80), sd=1)
    prior = level.where(lambda x: x < change) & level.where(lambda x: x >= change)
    data = bq.value().exp().observed(counts, device=bq.devices.Poisson())
    log_rates = np.linspace(-5, 5, 2001)
    terms = stats.poisson.logpmf(counts[:, None], np.exp(log_rates))
    sides = np.cumsum(terms, axis=0)[:-1], np.cumsum(terms[::-1], axis=0)[-2::-1]
    weights = special.softmax(sum(special.logsumexp(s - log_rates**2 / 2, axis=1) for s in sides))
    problem = bq.Problem(bq.Grid(x=x), prior, data)
    assert_allclose(bq.laplace(problem).unknowns["change"], weights @ x[1:] - 0.5, atol=0.05)
    assert_allclose(bq.find_map(problem).unknowns["change"], weights.argmax() + 0.5, atol=0.01)
