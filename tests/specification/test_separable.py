"""Categorical and graph axes and `Separable`, against dense Kronecker products."""

from functools import reduce

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import linalg, optimize, stats

import bayesq as bq

STORES, TIMES = ["west", "east", "north"], np.array([0.0, 1, 2.5, 3, 5])
ADJACENCY = np.array([[0, 1, 0], [1, 0, 2], [0, 2, 0]])
LAPLACIAN = np.diag(ADJACENCY.sum(axis=1)) - ADJACENCY
GRAPH = bq.Graph(ADJACENCY, STORES)
GRID = bq.Grid(store=GRAPH, time=TIMES)
LAGS = np.abs(TIMES[:, None] - TIMES)
SLOPES = np.diff(np.eye(5), axis=0)
ROUGHNESS = SLOPES.T @ np.diag(1 / np.diff(TIMES)) @ SLOPES
TRAPEZOID = np.trapezoid(np.eye(5), TIMES)
CORRELATION = np.array([[1, 0.5, 0.2], [0.5, 1, 0.4], [0.2, 0.4, 1]])
Y = np.random.default_rng(0).normal(size=15)


def compute_matern(length):
    return (1 + np.sqrt(3) * LAGS / length) * np.exp(-np.sqrt(3) * LAGS / length)


def from_covariance(covariance):
    """A basis of the support, and the precision of its coordinates."""
    support = linalg.orth(covariance)
    return support, np.linalg.inv(support.T @ covariance @ support)


def from_precision(precision, constraint=None):
    support = np.eye(len(precision)) if constraint is None else linalg.null_space([constraint])
    return support, support.T @ precision @ support


STORE_FACTORS = {
    "independent": (bq.independent([1, 2, 3]), from_covariance(np.diag([1.0, 4, 9]))),
    "kernel": (bq.kernel(CORRELATION), from_covariance(CORRELATION)),
    "shared": (bq.kernel(np.ones((3, 3))), from_covariance(np.ones((3, 3)))),
    "icar": (bq.smooth(order=1, sd=1), from_precision(LAPLACIAN)),
    "centered": (bq.smooth(order=1, sd=1).centered(), from_precision(LAPLACIAN, np.ones(3))),
}
TIME_FACTORS = {
    "matern": (bq.matern(2, 3), from_covariance(4 * compute_matern(3))),
    "walk": (bq.smooth(order=1, sd=2), from_precision(ROUGHNESS / 4)),
    "centered": (bq.smooth(order=1, sd=1).centered(), from_precision(ROUGHNESS, TRAPEZOID)),
    "sum": (bq.matern(1, 3) + bq.independent(1), from_covariance(compute_matern(3) + np.eye(5))),
}


def assert_matches_dense(grid, prior, factors):
    support, precision = (reduce(np.kron, each) for each in zip(*factors, strict=True))
    rows = support if grid.mask is None else support[grid.mask.ravel()]
    y = np.resize(Y, grid.size)
    covariance = rows @ np.linalg.pinv(precision + 4 * rows.T @ rows, hermitian=True) @ rows.T
    belief = bq.sample(bq.Problem(grid, prior, bq.value().observed(y, noise=0.5)))
    nodes = bq.value(grid.nodes)
    assert belief.method == "exact"
    assert_allclose(belief.mean(nodes), covariance @ (4 * y), atol=1e-8)
    assert_allclose(belief.sd(nodes), np.sqrt(covariance.diagonal()), atol=1e-8)
    if np.linalg.matrix_rank(precision) == len(precision):
        marginal = rows @ np.linalg.solve(precision, rows.T) + np.eye(len(y)) / 4
        assert_allclose(belief.log_evidence, stats.multivariate_normal(cov=marginal).logpdf(y))


@pytest.mark.parametrize("time", TIME_FACTORS)
@pytest.mark.parametrize("store", STORE_FACTORS)
def test_posterior_matches_the_dense_kronecker_product(store, time):
    (by_store, left), (by_time, right) = STORE_FACTORS[store], TIME_FACTORS[time]
    prior = bq.Separable(time=by_time, store=by_store)
    assert_matches_dense(GRID, prior, [left, right])
    assert_matches_dense(bq.Grid(time=TIMES, store=GRAPH), prior, [right, left])


@pytest.mark.parametrize("time", ["matern", "walk"])
@pytest.mark.parametrize("store", ["kernel", "icar"])
def test_a_mask_marginalizes_nodes(store, time):
    (by_store, left), (by_time, right) = STORE_FACTORS[store], TIME_FACTORS[time]
    grid = bq.Grid(store=GRAPH, time=TIMES, mask=lambda s, t: (t != 1) & ((s != "east") | (t > 2)))
    assert_matches_dense(grid, bq.Separable(time=by_time, store=by_store), [left, right])


@pytest.mark.slow
def test_centered_factors_on_a_sparse_graph_sum_to_zero_and_print_nothing(capfd):
    path = np.eye(7, k=1) + np.eye(7, k=-1)
    graph = bq.Graph(np.kron(path, np.eye(7)) + np.kron(np.eye(7), path))
    walk, y = bq.smooth(order=1, sd=1).centered(), np.resize(Y, (49, 52))
    prior, data = bq.Separable(region=walk, week=walk), bq.value().observed(y, noise=0.5)
    belief = bq.sample(bq.Problem(bq.Grid(region=graph, week=range(52)), prior, data))
    assert_allclose(belief.mean().sum("region"), 0, atol=1e-9)
    assert_allclose(belief.mean().integrate("week"), 0, atol=1e-9)
    assert (belief.sd() < 0.5).all()
    assert capfd.readouterr() == ("", "")


def test_three_axes():
    grid = bq.Grid(store=GRAPH, kind=["a", "b"], time=TIMES)
    (by_store, first), (by_time, last) = STORE_FACTORS["centered"], TIME_FACTORS["walk"]
    prior = bq.Separable(store=by_store, kind=bq.independent(2), time=by_time)
    assert_matches_dense(grid, prior, [first, from_covariance(4 * np.eye(2)), last])


@pytest.mark.parametrize("time", ["matern", "walk"])
def test_a_concept_acts_on_each_category_separately(time):
    concept, factor = TIME_FACTORS[time]
    assert_matches_dense(bq.Grid(store=STORES, time=TIMES), concept, [(np.eye(3),) * 2, factor])


def test_smooth_on_a_graph_axis_is_a_kronecker_sum():
    precision = np.kron(LAPLACIAN, np.diag(TRAPEZOID)) + np.kron(np.eye(3), ROUGHNESS)
    assert_matches_dense(GRID, bq.smooth(order=1, sd=1), [from_precision(precision)])


@pytest.mark.slow
def test_unknowns_in_both_factors_have_the_dense_marginal_likelihood():
    length = bq.unknown("length", pm.LogNormal.dist(1, 0.5))
    sd = bq.unknown("sd", pm.LogNormal.dist(0, 0.5))
    for concept, covariance in [
        (bq.independent(sd), np.eye(3)),
        (bq.smooth(order=1, sd=sd).centered(), np.linalg.pinv(LAPLACIAN)),
    ]:
        prior = bq.Separable(store=concept, time=bq.matern(1, length))
        mode = bq.find_map(bq.Problem(GRID, prior, bq.value().observed(Y, noise=0.5))).unknowns

        def compute_log_posterior(logs, covariance=covariance):
            marginal = np.exp(2 * logs[1]) * np.kron(covariance, compute_matern(np.exp(logs[0])))
            likelihood = stats.multivariate_normal(cov=marginal + np.eye(15) / 4).logpdf(Y)
            return likelihood + stats.norm([1, 0], 0.5).logpdf(logs).sum()

        expected = optimize.minimize(lambda logs: -compute_log_posterior(logs), [1, 0]).x
        assert_allclose(np.log([mode["length"], mode["sd"]]), expected, atol=1e-3)


def test_templates_of_the_factors_add():
    levels = pd.Series({"north": 30, "west": 10, "east": 20})
    prior = bq.Separable(store=bq.independent(1).around(levels), time=bq.matern(1, 2).around(TIMES))
    expected = np.add.outer([10, 20, 30], TIMES)
    assert_allclose(bq.sample(bq.Problem(GRID, prior)).mean(), expected)
    assert_allclose(bq.sample(bq.Problem(GRID, prior.around(levels))).mean(), expected - TIMES)


def test_questions_on_a_categorical_axis():
    grid = bq.Grid(store=STORES, time=TIMES)
    f = np.outer([1, 2, 3], TIMES)
    for question, expected in [
        (bq.value(pd.DataFrame({"time": [0.5, 4], "store": ["north", "east"]})), [1.5, 8]),
        (bq.derivative(("east", 2)), 2),
        (bq.integral({"store": "east", "time": 0}, {"store": "east", "time": 2}), 4),
        (bq.integral(0, 2), 12),
        (bq.average(), 5),
        (bq.maximum({"store": "east"}, {"store": "east"}), 10),
        (bq.blurred(("north", 2.5), sd=0.1), 7.5),
    ]:
        assert_allclose(question.on(grid)(f), expected)


def test_centered_categories_sum_to_zero():
    grid = bq.Grid(store=pd.Categorical([30, 10, 20]))
    data = bq.value(10).observed(2, noise=0)
    mean = bq.sample(bq.Problem(grid, bq.independent(1).centered(), data)).mean()
    assert mean.to_series().to_dict() == pytest.approx({30: -1, 10: 2, 20: -1})


def test_inference_data_keeps_the_labels(tmp_path):
    prior = bq.Separable(store=bq.kernel(CORRELATION), time=bq.matern(1, 2))
    data = bq.value([("east", 1), ("west", 4)]).observed([1, 2], noise=0.1)
    bq.sample(bq.Problem(GRID, prior, data), 10, random_seed=0).idata.to_netcdf(tmp_path / "a.nc")
    assert xr.load_datatree(tmp_path / "a.nc").posterior.f.store.values.tolist() == STORES


@pytest.mark.parametrize(
    ("build_prior", "message"),
    [
        (lambda: bq.Separable(time=bq.matern(1, 2)), "exactly these axes"),
        (lambda: bq.Separable(time=bq.matern(1, 2) | bq.matern(1, 3)), "OR or a bound outside"),
        (lambda: bq.Separable(store=bq.matern(1, 2), time=bq.matern(1, 2)), "numbers or dates"),
        (lambda: bq.matern(1, 2), "Separable"),
        (lambda: bq.kernel(pm.gp.cov.ExpQuad(2, 1)), "Separable"),
        (lambda: bq.independent(1) & bq.increasing("store"), "no derivatives"),
        (lambda: bq.periodic({"store": 1}, sd=1), "must be zero along 'store'"),
        (lambda: bq.value(("south", 1)).observed(1, noise=1), "'south'.*axis 'store'"),
        (
            lambda: bq.Separable(
                store=bq.independent(1), time=bq.matern(1, 2).around(1) & bq.independent(1)
            ),
            "different templates",
        ),
    ],
)
def test_invalid_priors_raise(build_prior, message):
    with pytest.raises(ValueError, match=message):
        bq.Problem(GRID, build_prior())
