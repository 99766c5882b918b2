"""The sparse Matérn process on two axes, against its covariance function."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.special import kv

import bayesq as bq
from bayesq.domains import Grid
from bayesq.domains.matern_spde import build_matern_rows

EVEN = np.linspace(0, 1, 16)
UNEVEN = np.cumsum(np.random.default_rng(0).uniform(0.02, 0.07, 20))
SQUARE = Grid(x=EVEN, y=EVEN)


def compute_covariance(rows, nodes=slice(None)):
    pattern, values, weights, columns, _ = rows
    matrix = sparse.csr_array((values, pattern.indices, pattern.indptr), pattern.shape)
    precision = (matrix.T @ sparse.diags_array(weights) @ matrix).tocsc()
    units = sparse.eye_array(pattern.shape[1], format="csc")[:, columns[nodes]].toarray()
    return splu(precision, "MMD_AT_PLUS_A", diag_pivot_thresh=0).solve(units)[columns]


def compute_matern_correlation(offsets, nu, length):
    r = np.sqrt(2 * nu) * np.linalg.norm(offsets / length, axis=-1) + 1e-12
    return 2.0 ** (1 - nu) * r**nu * kv(nu, r)


@pytest.mark.parametrize("nu", [1, 2])
@pytest.mark.parametrize("length", [0.2, 1, 4, (0.2, 2)])
@pytest.mark.parametrize(
    "grid",
    [
        SQUARE,
        Grid(x=UNEVEN, y=EVEN, mask=lambda x, y: x + y < 1.2),
        Grid(x=EVEN[:-1], y=UNEVEN, period={"x": 1}),
        Grid(x=EVEN[:-1], y=EVEN[:-1], period={"x": 1, "y": 1}),
        Grid(x=EVEN, y=[0, 0.02]),
    ],
    ids=["even", "masked", "cylinder", "torus", "strip"],
)
def test_unit_sd_everywhere(grid, length, nu):
    assert_allclose(
        np.sqrt(np.diag(compute_covariance(build_matern_rows(grid, nu, length)))), 1, atol=0.025
    )


@pytest.mark.parametrize("nu", [1, 2])
def test_the_covariance_with_a_corner_converges(nu):
    errors, length = [], np.array([0.3, 0.6])
    for n in (11, 41):
        grid = Grid(x=np.linspace(0, 1, n), y=np.linspace(0, 1, n))
        found = compute_covariance(build_matern_rows(grid, nu, length), [0])[:, 0]
        errors.append(
            np.abs(found - compute_matern_correlation(grid.coordinates, nu, length)).max()
        )
    assert errors[0] < 0.07 and errors[1] < min(0.015, errors[0] / 3)


def test_a_cyclic_axis_wraps_the_covariance():
    grid = Grid(x=np.arange(30) / 30, y=np.linspace(0, 1, 31), period={"x": 1})
    wrapped = sum(
        compute_matern_correlation(grid.coordinates + np.array([k, 0]), 2, 0.5)
        for k in range(-9, 9)
    )
    found = compute_covariance(build_matern_rows(grid, 2, 0.5), [0])[:, 0]
    assert_allclose(found, wrapped / wrapped[0], atol=0.015)


@pytest.mark.parametrize("nu", [1, 2])
def test_a_symbolic_length(nu):
    length = bq.unknown("length", pm.Exponential.dist(1))
    rows = build_matern_rows(SQUARE, nu, length)
    offsets = SQUARE.coordinates[:, None] - SQUARE.coordinates
    for value in (0.4, 4.0):
        values = rows.values.eval({length: value}, mode="FAST_COMPILE")
        weights = pt.as_tensor(rows.weights + 0 * length).eval({length: value}, mode="FAST_COMPILE")
        found = compute_covariance(rows._replace(values=values, weights=weights))
        assert_allclose(found, compute_matern_correlation(offsets, nu, value), atol=0.04)


@pytest.mark.parametrize("nu", [1, 2])
@pytest.mark.parametrize("length", [0.15, 0.5, 3])
def test_differences_of_nearby_nodes(length, nu):
    covariance = compute_covariance(build_matern_rows(SQUARE, nu, length))
    for first, second in [(0, 1), (0, 17), (0, 2), (136, 137), (136, 153)]:
        found = (
            covariance[first, first] + covariance[second, second] - 2 * covariance[first, second]
        )
        offset = SQUARE.coordinates[first] - SQUARE.coordinates[second]
        expected = 2 - 2 * compute_matern_correlation(offset, nu, length)
        assert_allclose(np.sqrt(found), np.sqrt(expected), rtol=0.05)


@pytest.mark.parametrize("nu", [1, 2])
@pytest.mark.parametrize("period", [None, {"x": 1.5}])
def test_log_determinant_equals_the_dense_one(period, nu):
    rows = build_matern_rows(Grid(x=UNEVEN[:7], y=EVEN[:5], period=period), nu, (0.2, 0.1))
    matrix = sparse.csr_array((rows.values, rows.pattern.indices, rows.pattern.indptr)).toarray()
    expected = np.linalg.slogdet(matrix.T * rows.weights @ matrix)[1]
    assert_allclose(rows.compute_log_determinant(), expected)


def test_covariance_is_unit_invariant():
    expected = compute_covariance(build_matern_rows(SQUARE, 2, 0.3))
    scaled = Grid(x=1e-9 * EVEN, y=1e9 * EVEN + 1e12)
    assert_allclose(
        compute_covariance(build_matern_rows(scaled, 2, (0.3e-9, 0.3e9))), expected, atol=1e-8
    )
    dated = Grid(t=pd.date_range("2020", periods=16), y=EVEN, unit="1h")
    rows = build_matern_rows(dated, 2, {"y": 0.3, "t": "4.5D"})
    assert_allclose(compute_covariance(rows), expected, atol=1e-8)


@pytest.mark.parametrize(
    ("grid", "nu", "length", "message"),
    [
        (SQUARE, 1.5, 1, "1 or 2"),
        (SQUARE, 1, 0, "positive"),
        (SQUARE, 1, [1, 2, 3], "one for each"),
        (Grid(x=EVEN, y=[0]), 1, 1, "two nodes"),
    ],
)
def test_invalid_arguments_raise(grid, nu, length, message):
    with pytest.raises(ValueError, match=message):
        build_matern_rows(grid, nu, length)
