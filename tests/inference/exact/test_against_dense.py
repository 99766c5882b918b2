"""Each way of stating Gaussian knowledge against its covariance, written out densely."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special, stats

import bayesq as bq
from tests import dense

RNG = np.random.default_rng(3)
NODES = np.cumsum(RNG.uniform(0.2, 0.8, 14))
N, GRID = len(NODES), bq.Grid(x=NODES)
X = RNG.uniform(NODES[0], NODES[-1], 6)
Y, NOISE = RNG.standard_normal(6), np.linspace(0.2, 0.5, 6)
A, DATA = dense.build_interpolation_matrix(NODES, X), bq.value(X).observed(Y, noise=NOISE)
WAVE, EYE = np.sin(NODES), np.eye(N)
ROUGH, SMOOTH = (dense.compute_matern_covariance(NODES, 1.3, 2, nu) for nu in (0.5, 2.5))
CELLS = np.trapezoid(EYE, NODES, axis=0)
SLOPES = np.diff(EYE, axis=0) / np.sqrt(np.diff(NODES))[:, None]
COLUMNS = np.column_stack([np.ones(N), NODES])
WEIGHTS = np.linspace(0.5, 2, N)


def compute_conditional_moments(mean, covariance, rows):
    solved = dense.compute_posterior([(mean, covariance)], rows, np.zeros(len(rows)), 0)
    return solved.mean, solved.covariance


PRIORS = {
    "independent": (bq.independent(WEIGHTS).around(WAVE), (WAVE, np.diag(WEIGHTS**2))),
    "function as template": (bq.matern(1.3, 2, 0.5).around(np.sin), (WAVE, ROUGH)),
    "moved template": (
        bq.matern(1.3, 2, 2.5).around(np.sin, shift=0.4, scale=2),
        (2 * np.sin(NODES - 0.4), SMOOTH),
    ),
    "sobolev": (bq.sobolev([2, 3]), (0, np.linalg.inv(2 * np.diag(CELLS) + 3 * SLOPES.T @ SLOPES))),
    "covariance matrix": (bq.kernel(ROUGH), (0, ROUGH)),
    "singular kernel": (bq.kernel(COLUMNS @ COLUMNS.T).around(WAVE), (WAVE, COLUMNS @ COLUMNS.T)),
    "dense precision": (bq.quadratic(np.linalg.inv(ROUGH)), (0, ROUGH)),
    "sparse precision": (
        bq.quadratic(sparse.csr_matrix(EYE + SLOPES.T @ SLOPES), sd=2),
        (0, 4 * np.linalg.inv(EYE + SLOPES.T @ SLOPES)),
    ),
    "basis": (bq.basis(COLUMNS, [2, 0.5]), (0, COLUMNS * [4, 0.25] @ COLUMNS.T)),
    "and": (
        bq.matern(1.3, 2, 0.5).around(1) & bq.matern(1.3, 2, 2.5).around(WAVE) & bq.independent(2),
        dense.multiply_gaussians((np.ones(N), ROUGH), (WAVE, SMOOTH), (np.zeros(N), 4 * EYE)),
    ),
    "and of two sums": (
        (bq.kernel(ROUGH).around(1) + bq.independent(1))
        & (bq.basis(COLUMNS, 1) + bq.kernel(ROUGH)),
        dense.multiply_gaussians(
            (np.ones(N), ROUGH + EYE), (np.zeros(N), COLUMNS @ COLUMNS.T + ROUGH)
        ),
    ),
    "sum": (
        bq.matern(1.3, 2, 2.5).around(WAVE) + bq.independent(0.3).around(1) + bq.basis(COLUMNS, 1),
        (WAVE + 1, SMOOTH + 0.09 * EYE + COLUMNS @ COLUMNS.T),
    ),
    "template of a sum": ((bq.kernel(ROUGH) + bq.independent(1)).around(WAVE), (WAVE, ROUGH + EYE)),
    "where on nodes": (bq.independent(1).where(WEIGHTS), (0, np.diag(1 / WEIGHTS))),
    "where on a covariance": (
        bq.matern(1.3, 2, 0.5).around(WAVE).where(WEIGHTS),
        (WAVE, ROUGH / np.sqrt(np.outer(WEIGHTS, WEIGHTS))),
    ),
    "centered": (
        bq.matern(1.3, 2, 0.5).around(WAVE).centered(),
        compute_conditional_moments(WAVE, ROUGH, CELLS[None]),
    ),
    "answer in the prior": (
        bq.kernel(ROUGH).around(1) & bq.value(NODES[3]).observed(0, noise=0),
        compute_conditional_moments(1, ROUGH, EYE[[3]]),
    ),
}


def sample_posterior(prior, data=DATA, **options):
    return bq.sample(bq.Problem(GRID, prior, data, **options), random_seed=0)


@pytest.mark.parametrize("name", PRIORS)
def test_prior(name):
    prior, moments = PRIORS[name]
    dense.assert_matches(sample_posterior(prior), dense.compute_posterior([moments], A, Y, NOISE))


def test_mixture_of_all_priors():
    names = list(PRIORS)
    weights = np.arange(1.0, len(names) + 1)
    belief = sample_posterior(bq.either({name: PRIORS[name][0] for name in names}, weights))
    dense.assert_matches(
        belief, dense.compute_posterior([PRIORS[n][1] for n in names], A, Y, NOISE, weights)
    )
    assert list(belief.weights.index) == names


LEVEL = np.ones((N, 1)) / np.sqrt(CELLS.sum())
TILT = (NODES - CELLS @ NODES / CELLS.sum())[:, None]
TILT = TILT / np.sqrt(CELLS @ TILT**2)
WALK = np.linalg.pinv(SLOPES.T @ SLOPES)
HALF = np.arange(N) < 7
OFF = EYE[:, ~HALF] / np.sqrt(CELLS[~HALF])

IMPROPER = {
    "smooth": (bq.smooth(order=1, sd=1), WALK, LEVEL),
    "singular precision": (bq.quadratic(SLOPES.T @ SLOPES), WALK, LEVEL),
    "singular sparse precision": (bq.quadratic(sparse.csr_array(SLOPES.T @ SLOPES)), WALK, LEVEL),
    "flat basis": (bq.basis(COLUMNS, np.inf) + bq.kernel(ROUGH), ROUGH, np.hstack([LEVEL, TILT])),
    "two flat parts": (
        bq.smooth(order=1, sd=1) + bq.basis(NODES, np.inf),
        WALK,
        np.hstack([LEVEL, TILT]),
    ),
    "partial template": (bq.kernel(ROUGH).where(HALF), ROUGH * np.outer(HALF, HALF), OFF),
    "switched off": (bq.independent(1).where(HALF), np.diag(1.0 * HALF), OFF),
    "no prior": (None, 0 * EYE, EYE / np.sqrt(CELLS)),
}


@pytest.mark.parametrize("name", IMPROPER)
def test_improper_priors_are_the_limit_of_diffuse_priors(name):
    prior, covariance, flat = IMPROPER[name]
    expected = dense.compute_posterior([(0, covariance + 1e3**2 * flat @ flat.T)], EYE, WAVE, 0.3)
    expected.log_evidence += flat.shape[1] / 2 * np.log(2 * np.pi * 1e3**2)
    belief = sample_posterior(prior, bq.value().observed(WAVE, noise=0.3))
    assert_allclose(belief.mean(), expected.mean, atol=1e-5)
    assert_allclose(belief.log_evidence, expected.log_evidence, atol=1e-4)
    # The dense variance cancels twelve digits, so it is the less precise of the two.
    assert_allclose(belief.sd(), expected.sd, atol=2e-3)


def test_a_concept_distributes_and_an_answer_shifts_the_odds():
    up, down, common = (
        bq.kernel(ROUGH).around(1),
        bq.kernel(SMOOTH + EYE).around(-3),
        bq.independent(1),
    )
    priors = [
        dense.multiply_gaussians((mean * np.ones(N), covariance), (np.zeros(N), EYE))
        for mean, covariance in [(1, ROUGH), (-3, SMOOTH + EYE)]
    ]
    assert_allclose(sample_posterior(common & (up | down), None).weights, [0.5, 0.5])
    expected = dense.compute_posterior(priors, A, Y, NOISE)
    dense.assert_matches(sample_posterior(common & (up | down)), expected)
    assert_allclose(sample_posterior(common & (up | down) & DATA, None).weights, expected.weights)


def test_shared_operator_with_different_minimum_distances():
    prior = bq.independent(1) & (bq.kernel(ROUGH).around(0.2) | bq.kernel(ROUGH).around(2))
    priors = [
        dense.multiply_gaussians((t * np.ones(N), ROUGH), (np.zeros(N), EYE)) for t in (0.2, 2)
    ]
    belief = sample_posterior(prior)
    assert belief.diagnostics["factorisations"] == 1
    dense.assert_matches(belief, dense.compute_posterior(priors, A, Y, NOISE))


def test_nested_ors_and_sums_of_ors():
    a, b, c = (bq.independent(1).around(t) for t in (0, 1, 2))
    assert_allclose(sample_posterior(a | b | c, None).weights, 1 / 3)
    nested = sample_posterior(bq.either({"low": a, "high": bq.either({"b": b, "c": c}, [1, 3])}))
    expected = dense.compute_posterior([(t, EYE) for t in (0, 1, 2)], A, Y, NOISE, [4, 1, 3])
    dense.assert_matches(nested, expected)
    assert list(nested.weights.index) == ["low", "high/b", "high/c"]
    dense.assert_matches(
        nested.given("high/c").given("high"),
        replace_weights(dense.compute_posterior([(2, EYE)], A, Y, NOISE), [0, 0, 1]),
    )
    total = sample_posterior((a | b) + bq.either({"same": a, "up": c}))
    dense.assert_matches(
        total, dense.compute_posterior([(t, 2 * EYE) for t in (0, 2, 1, 3)], A, Y, NOISE)
    )
    assert list(total.weights.index) == ["0 & same", "0 & up", "1 & same", "1 & up"]


def replace_weights(posterior, weights):
    count = len(weights)
    means, covariances = posterior.means.repeat(count, 0), posterior.covariances.repeat(count, 0)
    return dense.Posterior(np.array(weights, float), means, covariances, posterior.log_evidence)


def test_an_or_of_answers_adds_likelihoods():
    read = bq.value(X[0])
    data = bq.either([read.observed(1, noise=0.3), read.observed(2, noise=0)], [1, 4])
    belief = sample_posterior(bq.kernel(ROUGH), data)
    each = [
        dense.compute_posterior([(0, ROUGH)], A[:1], np.array([y]), sd)
        for y, sd in [(1, 0.3), (2, 0)]
    ]
    logs = np.log([0.2, 0.8]) + [one.log_evidence for one in each]
    moments = [
        np.concatenate([getattr(one, name) for one in each]) for name in ("means", "covariances")
    ]
    dense.assert_matches(
        belief, dense.Posterior(special.softmax(logs), *moments, special.logsumexp(logs))
    )


def test_temperature_scales_concepts_and_answers():
    belief = sample_posterior(bq.matern(1.3, 2, 0.5).around(1) | bq.matern(1.3, 2, 2.5), beta=4)
    dense.assert_matches(
        belief, dense.compute_posterior([(1, ROUGH / 4), (0, SMOOTH / 4)], A, Y, NOISE / 2)
    )


def test_sums_of_noisy_readings_share_their_errors():
    readings = bq.value(X).noisy(NOISE)
    steps = np.diff(np.eye(6), axis=0)
    data = (readings[1:] - readings[:-1]).observed(Y[1:], noise=0) & readings.sum().observed(
        1, noise=0
    )
    same = np.linalg.solve(np.vstack([steps, np.ones(6)]), np.append(Y[1:], 1))
    expected = dense.compute_posterior([(0, ROUGH)], A, same, NOISE)
    expected.log_evidence -= np.log(6)
    belief = sample_posterior(bq.kernel(ROUGH), data)
    dense.assert_matches(belief, expected)
    assert_allclose(belief.mean(readings), same)
    fresh = bq.value(X).noisy(0.5).sum()
    assert_allclose(belief.sd(fresh) ** 2, A.sum(0) @ expected.covariance @ A.sum(0) + 6 * 0.25)


def test_parts_and_coefficients():
    columns = pd.DataFrame(COLUMNS, columns=["level", "slope"])
    belief = sample_posterior(
        bq.basis(columns, 2).named("line") + bq.matern(1.3, 2, 2.5).named("wiggle")
    )
    joint = np.block([[4 * np.eye(2), np.zeros((2, N))], [np.zeros((N, 2)), SMOOTH]])
    expected = dense.compute_posterior([(0, joint)], A @ np.hstack([COLUMNS, EYE]), Y, NOISE)
    assert_allclose(belief.mean(bq.coefficient(["level", "slope"])), expected.mean[:2])
    assert_allclose(belief.sd(bq.coefficient("slope")), expected.sd[1])
    assert_allclose(belief.part("wiggle").sd(), expected.sd[2:])
    assert_allclose(
        belief.part("line").draws() + belief.part("wiggle").draws(), belief.draws(), atol=1e-12
    )
    assert list(belief.summary().index) == ["coefficients[level]", "coefficients[slope]"]


def test_an_observation_identifies_a_flat_coefficient():
    data = bq.coefficient([0, 1]).observed([5, 7], noise=0.1)
    belief = sample_posterior(bq.basis(np.ones(N), np.inf) + bq.basis(NODES, np.inf), data)
    assert_allclose(belief.mean(), 5 + 7 * NODES)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_cyclic_matern_is_the_wrapped_covariance(nu):
    grid = bq.Grid(x=NODES, period=9)
    turns = dense.compute_matern_covariance(
        np.concatenate([NODES + 9 * k for k in range(-20, 21)]), 1, 4, nu
    )
    wrapped = turns[20 * N : 21 * N].reshape(N, -1, N).sum(axis=1)
    belief = bq.sample(bq.Problem(grid, bq.matern(2, 4, nu), bq.value(X).observed(Y, noise=NOISE)))
    dense.assert_matches(
        belief, dense.compute_posterior([(0, 4 * wrapped / wrapped[0, 0])], A, Y, NOISE)
    )


def test_kernel_on_points():
    sites = RNG.uniform(size=(12, 3)) + 1e7
    covariance = np.exp(-(((sites[:, None] - sites) / 0.7) ** 2).sum(axis=2) / 2)
    data = bq.value(sites[:6]).observed(Y, noise=NOISE)
    belief = bq.sample(bq.Problem(bq.Points(sites), bq.kernel(pm.gp.cov.ExpQuad(3, 0.7)), data))
    dense.assert_matches(
        belief, dense.compute_posterior([(0, covariance)], np.eye(12)[:6], Y, NOISE)
    )


def test_icar_on_a_graph_of_two_components():
    adjacency = np.zeros((5, 5))
    adjacency[[0, 1, 3], [1, 2, 4]] = [1, 2, 0.5]
    adjacency += adjacency.T
    graph = bq.Graph(adjacency, labels=list("abcde"))
    data = bq.value(["e", "a"]).observed([1, 2], noise=0.5)
    belief = bq.sample(bq.Problem(graph, bq.smooth(order=1, sd=2).centered(), data))
    covariance = 4 * np.linalg.pinv(np.diag(adjacency.sum(axis=0)) - adjacency)
    dense.assert_matches(
        belief, dense.compute_posterior([(0, covariance)], np.eye(5)[[4, 0]], np.array([1, 2]), 0.5)
    )


MIXTURE = bq.matern(1.3, 2, 0.5).around(1) | bq.matern(1.3, 2, 0.5) | bq.kernel(SMOOTH).around(WAVE)
MOMENTS = [(1, ROUGH), (0, ROUGH), (WAVE, SMOOTH)]


def test_quantiles_probabilities_and_predictions():
    belief, expected = sample_posterior(MIXTURE), dense.compute_posterior(MOMENTS, A, Y, NOISE)
    sds = np.sqrt(expected.covariances.diagonal(axis1=1, axis2=2))

    def cdf(y, noise=0):
        return expected.weights @ stats.norm.cdf(y, expected.means, np.hypot(sds, noise))

    for p in (1e-9, 0.3, 0.99):
        assert_allclose(cdf(belief.quantile(p).values), p, rtol=1e-8)
    assert_allclose(cdf(belief.predictive(noise=2).quantile([0.1, 0.8]).values[1], 2), 0.8)
    assert_allclose(belief.probability(bq.bounded(0, 1)), cdf(1) - cdf(0), atol=1e-12)


def test_draws_have_the_posterior_moments():
    belief = bq.sample(bq.Problem(GRID, MIXTURE, DATA), draws=10_000, random_seed=1)
    expected, draws = (
        dense.compute_posterior(MOMENTS, A, Y, NOISE),
        belief.draws().values.reshape(-1, N),
    )
    products = (draws - expected.mean)[:, :, None] * (draws - expected.mean)[:, None]
    assert (abs(draws.mean(axis=0) - expected.mean) < 4 * expected.sd / 200).all()
    assert (abs(products.mean(axis=0) - expected.covariance) < 4 * products.std(axis=0) / 200).all()
    assert_allclose(belief.draws(bq.maximum()).values.ravel(), draws.max(axis=1))
    assert belief.probability_all(bq.bounded(-1, 2)) == (abs(draws - 0.5) <= 1.5).all(axis=1).mean()


@pytest.mark.parametrize("noise", [NOISE, NOISE * [1, 0, 1, 1e-7, 1, 1]])
def test_leave_one_out_equals_refitting(noise):
    whole = dense.compute_posterior(MOMENTS, A, Y, noise).log_evidence
    others = [np.arange(6) != i for i in range(6)]
    expected = [
        whole - dense.compute_posterior(MOMENTS, A[k], Y[k], noise[k]).log_evidence for k in others
    ]
    result = sample_posterior(MIXTURE, bq.value(X).observed(Y, noise=noise)).loo()
    expected = np.array(expected)[noise > 0]  # an exact answer is conditioned on, not scored
    assert_allclose(result.elpd_i, expected, atol=1e-6)
    assert_allclose(result.elpd, sum(expected), atol=1e-6)
