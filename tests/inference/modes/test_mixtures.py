"""Modes of Gaussian mixtures, against known answers and a dense density."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import bayesq as bq
from tests import dense

ONE, TWO = bq.Grid(x=[0]), bq.Grid(x=[0, 1])
UP_OR_DOWN = bq.independent(1).around(1) | bq.independent(1).around(-1)


def test_modes_are_those_of_the_sum_and_not_the_means():
    prior = bq.independent(0.5).around(1) | bq.independent(0.5).around(-1)
    problem = bq.Problem(TWO, prior, bq.value(0).observed(0.25, noise=0.5))
    belief = bq.find_map(problem)
    expected = [(0.624998, 0.999995), (-0.374983, -0.999967)]
    assert_allclose([mode.values for mode in belief.modes], expected, atol=1e-6)
    assert_allclose([mode.weight for mode in belief.modes], [0.731059, 0.268941], atol=1e-6)
    assert_allclose(belief.mean(), expected[0], atol=1e-6)
    assert belief.method == "map"
    assert not belief.sd().any()
    assert belief.diagnostics["highest_is_heaviest"]
    assert pickle.loads(pickle.dumps(belief)).modes[1].alternative == 1


def test_laplace_is_exact_for_gaussian_alternatives():
    problem = bq.datasets.two_templates().problem
    belief = bq.laplace(problem)
    assert belief.method == "laplace"
    found = belief.weights["T1"], belief.log_evidence, belief.sd(bq.value(35)).item()
    assert_allclose(found, [0.937021, -1.711496, 0.384477], atol=1e-6)
    assert_allclose(bq.find_map(problem).mean(bq.value(35)), -0.742297, atol=1e-6)


def test_the_highest_density_mode_differs_from_the_largest_mass_mode():
    prior = bq.either([bq.independent(0.5).around(-3), bq.independent(1).around(3)], [0.1, 0.9])
    problem = bq.Problem(bq.Grid(x=range(50)), prior)
    point = bq.find_map(problem)
    assert_allclose(point.mean(), -3)
    assert not point.diagnostics["highest_is_heaviest"]
    assert_allclose(bq.laplace(problem).weights, [0.1, 0.9])


@pytest.mark.parametrize(("reading", "critical"), [(None, 1.0), (0.0, 2.0), (0.1, 2.744472)])
def test_the_second_mode_appears_at_the_critical_temperature(reading, critical):
    data = None if reading is None else bq.value(0).observed(reading, noise=1)
    for beta, count in [(critical - 1e-4, 1), (critical + 1e-4, 2)]:
        assert len(bq.find_map(bq.Problem(ONE, UP_OR_DOWN, data, beta)).modes) == count


def test_the_critical_temperature_itself_has_one_mode():
    (mode,) = bq.find_map(bq.Problem(ONE, UP_OR_DOWN)).modes
    assert_allclose([mode.values.item(), mode.weight], [0, 1], atol=1e-4)


def test_two_templates_merge_on_the_line_between_their_solutions():
    example = bq.datasets.two_templates()
    for beta, count in [(0.001, 1), (0.02843, 1), (0.02845, 2), (1, 2)]:
        modes = bq.find_map(bq.Problem(example.domain, example.prior, example.data, beta)).modes
        assert len(modes) == count
        assert_allclose([mode.normalized_distances.sum() for mode in modes], 1)
    reads = dense.build_interpolation_matrix(example.nodes, example.x) / example.noise
    gap = modes[0].values.values - bq.sample(example.problem).given("T2").mean().values
    distance = np.sqrt(gap @ (example.operator + reads.T @ reads) @ gap)
    assert_allclose(modes[0].distances["T2"], distance)


def test_a_mode_at_the_average_of_three_templates_is_found():
    angles = 2 * np.pi * np.arange(3) / 3
    vertices = 1.38 * np.column_stack([np.cos(angles), np.sin(angles)])
    prior = bq.either([bq.independent(1).around(vertex) for vertex in vertices])
    modes = bq.find_map(bq.Problem(TWO, prior)).modes
    assert len(modes) == 4
    assert min(np.abs(mode.values).max() for mode in modes) < 1e-8


X = np.arange(4.0)
ROUGH, SMOOTH = (
    dense.compute_matern_covariance(X, 1, 1.0),
    dense.compute_matern_covariance(X, 0.9, 1.2, 2.5),
)
OVERLAPPING = {
    "hidden states": lambda s: [(bq.matern(s, 1.0), ROUGH)] * 2,
    "two operators": lambda s: [(bq.matern(s, 1.0), ROUGH), (bq.matern(0.9 * s, 1.2, 2.5), SMOOTH)],
    "kernel and sum": lambda s: [
        (bq.kernel(s**2 * SMOOTH), SMOOTH),
        (bq.matern(s, 1.0) + bq.independent(0.3 * s), ROUGH + 0.09 * np.eye(4)),
    ],
    "plain and kernel": lambda s: [
        (bq.independent(s), np.eye(4)),
        (bq.kernel(s**2 * ROUGH), ROUGH),
    ],
}


@pytest.mark.parametrize("name", OVERLAPPING)
@pytest.mark.parametrize(("noise", "unit"), [(0.5, 1), (0, 1), (0.5, 1e-9), (0.5, 1e9)])
def test_auxiliary_variables_are_marginalized(name, noise, unit):
    (first, a), (second, b) = OVERLAPPING[name](unit)
    prior = bq.either([first.around(unit), second], [0.4, 0.6])
    data = bq.value(0).observed(0.4 * unit, noise=noise * unit)
    mode = bq.find_map(bq.Problem(bq.Grid(x=X), prior, data)).modes[0]

    exact = dense.compute_posterior(
        [(1, a), (0, b)], np.eye(4)[:1], np.array([0.4]), noise, [0.4, 0.6]
    )
    free = slice(noise == 0, None)
    distributions = [
        stats.multivariate_normal(m[free], c[free, free])
        for m, c in zip(exact.means, exact.covariances, strict=True)
    ]

    def energy(f):
        return -special.logsumexp(
            [distribution.logpdf(f) for distribution in distributions], b=exact.weights
        )

    best = min(
        (optimize.minimize(energy, distribution.mean, tol=1e-10) for distribution in distributions),
        key=lambda r: r.fun,
    )
    assert min(np.abs(best.x - distribution.mean).max() for distribution in distributions) > 1e-3
    assert_allclose(mode.values[free] / unit, best.x, atol=1e-5)
    assert_allclose(mode.log_density + len(best.x) * np.log(unit), -best.fun, atol=1e-6)


def test_singular_alternatives_give_the_heaviest():
    line, level = bq.basis(X[:, None], sd=1e-3), bq.basis(np.ones((4, 1)), sd=10).around(X**2)
    prior = bq.either({"line": line, "level": level, "any": bq.independent(1e-3)}, [3, 5, 2])
    belief = bq.find_map(bq.Problem(bq.Grid(x=X), prior))
    assert [mode.alternative for mode in belief.modes] == ["level", "line", "any"]
    assert_allclose(belief.mean(), X**2, atol=1e-12)


def test_singular_alternatives_on_the_same_functions_give_the_highest():
    narrow, wide = (bq.basis(np.ones((4, 1)) * size, sd=1) for size in (0.1, 1))
    prior = bq.either([narrow.around(-9), wide.around(9)], [0.2, 0.8])
    first, second = bq.find_map(bq.Problem(bq.Grid(x=X), prior)).modes
    assert_allclose(first.values, -9)
    assert_allclose(first.log_density - second.log_density, np.log(0.2 / 0.1 / 0.8))


def test_observation_mixtures_share_auxiliary_variables():
    data = [bq.value(k).observed(1, noise=0.7) | bq.value(k).observed(0, noise=0.9) for k in X]
    (mode,) = bq.find_map(bq.Problem(bq.Grid(x=X), bq.matern(1, 1.0), data)).modes

    def energy(f):
        answers = np.log(stats.norm.pdf(1, f, 0.7) + stats.norm.pdf(0, f, 0.9)).sum()
        return -answers - stats.multivariate_normal(cov=ROUGH).logpdf(f)

    assert_allclose(mode.values, optimize.minimize(energy, np.zeros(4), tol=1e-10).x, atol=1e-5)
    assert_allclose(mode.weight, 1)
