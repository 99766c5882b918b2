"""Squared distances to every kind of concept, and the penalties made of them."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import bayesq as bq
from tests.specification.factor_tools import build_derivatives, build_log_factor

X = np.arange(6.0)
GRID = bq.Grid(x=X)
RNG = np.random.default_rng(1)
F, T = RNG.normal(size=(5, 6)), RNG.normal(size=6)
EYE, D1, D2 = (np.diff(np.eye(6), k, axis=0) for k in range(3))
CELLS = np.diag(GRID.cell_sizes)
LAGS = abs(X[:, None] - X)
SQUARED_EXPONENTIAL = np.exp(-(LAGS**2) / 2)
COLUMNS = RNG.normal(size=(6, 6))


def compute_matern_covariance(nu):
    r = np.sqrt(2 * nu) * LAGS / 2
    return 9 * np.exp(-r) * {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[nu]


def compute_quadratic_form(precision, template=T):
    return np.einsum("ki,ij,kj->k", F - template, precision, F - template)


def compute_distance(statement):
    return bq.squared_distance(statement).on(GRID)(F)[:, 0]


MIRROR = EYE - EYE[::-1]
LEVEL_FREE = np.linalg.inv(EYE + 1e8)  # a level of huge variance is all but flat
BY_PRECISION = {
    "independent": (bq.independent(X + 1), np.diag((X + 1) ** -2)),
    "smooth": (bq.smooth(order=1, sd=2), D1.T @ D1 / 4),
    "sobolev": (bq.sobolev([2, 3]), 2 * CELLS + 3 * D1.T @ D1),
    "symmetric": (bq.symmetric(lambda x: 5 - x, sd=1), MIRROR.T @ CELLS @ MIRROR),
    "quadratic": (bq.quadratic(D2.T @ D2), D2.T @ D2),
    "kernel": (bq.kernel(pm.gp.cov.ExpQuad(1, ls=1)), np.linalg.inv(SQUARED_EXPONENTIAL)),
    "basis": (bq.basis(COLUMNS, sd=1), np.linalg.inv(COLUMNS @ COLUMNS.T)),
    "where": (bq.independent(1).where(X), np.diag(X)),
    "and": (
        bq.independent(1) & bq.matern(3, 2),
        EYE + np.linalg.inv(compute_matern_covariance(1.5)),
    ),
    "sum": (
        bq.independent(1) + bq.matern(3, 2),
        np.linalg.inv(EYE + compute_matern_covariance(1.5)),
    ),
    "named": (bq.independent(2).named("rest"), EYE / 4),
    "flat sum": (bq.independent(1) + bq.basis(np.ones(6), sd=np.inf), LEVEL_FREE),
    "partial kernel": (
        bq.kernel(SQUARED_EXPONENTIAL).where(X < 4),
        np.pad(np.linalg.inv(SQUARED_EXPONENTIAL[:4, :4]), (0, 2)),
    ),
    **{
        f"matern {nu}": (bq.matern(3, 2, nu), np.linalg.inv(compute_matern_covariance(nu)))
        for nu in (0.5, 1.5, 2.5)
    },
}


@pytest.mark.parametrize("name", BY_PRECISION)
def test_distance_against_a_dense_precision(name):
    concept, precision = BY_PRECISION[name]
    assert_allclose(
        compute_distance(concept.around(T)), compute_quadratic_form(precision), rtol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "concept",
    [
        bq.smooth(order=2, sd=2),
        bq.periodic(2, sd=0.5),
        bq.invariant(lambda x: 1 + x, sd=2),
        bq.like(RNG.normal(size=(4, 6))),
        bq.smooth(order=2, sd=1) + bq.independent(1),
    ],
    ids=repr,
)
def test_distance_agrees_with_the_exact_posterior(concept):
    """With unit noise on every node, the posterior mean minimises d² + |f - y|²."""
    data = bq.value().observed(T, noise=1)
    mean = bq.sample(bq.Problem(GRID, concept, data)).mean().to_numpy()
    _, gradient, hessian = build_derivatives(bq.penalty(bq.squared_distance(concept & data)), GRID)(
        mean
    )
    assert_allclose(gradient, 0, atol=1e-9)
    assert np.linalg.eigvalsh(hessian).max() < -1.99


def test_distance_to_answers_skips_missing_ones():
    data = bq.value([0, 1, 2.5]).observed([1, np.nan, 2], noise=[1, 2, 4])
    expected = (F[:, 0] - 1) ** 2 + ((F[:, 2] + F[:, 3]) / 2 - 2) ** 2 / 16
    assert_allclose(compute_distance(data), expected)


def test_distance_with_unknowns():
    sd, level = bq.unknown("sd", pm.HalfNormal.dist()), bq.unknown("level", pm.Normal.dist())
    values = {"sd": np.array([3.0]), "level": np.array([0.5])}
    for concept, precision in [
        (bq.smooth(order=1, sd=sd), D1.T @ D1 / 9),
        (bq.matern(sd, 2, nu=0.5), np.linalg.inv(compute_matern_covariance(0.5))),
        (bq.matern(3, 2), np.linalg.inv(compute_matern_covariance(1.5))),
    ]:
        penalty = bq.penalty(bq.squared_distance(concept.around(T, scale=level)))
        assert_allclose(
            build_log_factor(penalty, GRID, unknowns=values)(F),
            -compute_quadratic_form(precision, T / 2),
        )


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        (bq.independent(1) | bq.independent(2), "each alternative"),
        (bq.basis(COLUMNS[:, :2], sd=1), "singular"),
        (bq.independent(1).centered(), "singular"),
        (bq.value(0).observed(1, noise=0), "noise above zero"),
        (bq.value(0).exp().observed(1, device=bq.devices.Poisson()), "Gaussian noise"),
    ],
    ids=repr,
)
def test_undefined_distance_raises(statement, words):
    with pytest.raises(ValueError, match=words):
        compute_distance(statement)


def test_landau_is_the_product_of_distances():
    first, second = bq.matern(3, 2).around(T), bq.smooth(order=1, sd=1)
    data = bq.value(0).observed(1, noise=1)
    actual = build_log_factor(bq.landau(first, second & data, strength=3), GRID, beta=2)(F)
    product = compute_quadratic_form(np.linalg.inv(compute_matern_covariance(1.5))) * (
        compute_quadratic_form(D1.T @ D1, 0) + (F[:, 0] - 1) ** 2
    )
    assert_allclose(actual, -2 * 3 / 2 * product)


def test_penalty_sums_its_entries():
    actual = build_log_factor(bq.penalty(3 * bq.value().apply(abs)), GRID, beta=0.5)(F)
    assert_allclose(actual, -1.5 * abs(F).sum(axis=1))
