"""Stiff systems: the result is right, or it is refused."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from scipy import sparse
from scipy.interpolate import make_smoothing_spline

from bayesq.errors import IllConditionedError, NotPositiveDefiniteError
from tests.linalg.examples import (
    assert_close,
    build_cyclic_differences,
    build_differences,
    build_identity,
    build_interpolation,
    build_thin_plate,
    stack_blocks,
)

X = np.linspace(0, 1, 21)


def build_spline_system(n, order=2, *more):
    prior = (build_differences(n, order), float(n - 1) ** (2 * order - 1) / 100 ** (order - 1))
    example = stack_blocks((build_identity(n)[:: (n - 1) // 20], 100), prior, *more, rhs_count=1)
    example.targets[:] = 0
    example.targets[:21, 0] = np.cos(5 * X)
    return example


def solve_in_high_precision(example):
    """Mean, variances and log-mass by Gauss-Jordan elimination in 120 digits."""
    with localcontext(prec=120):
        exactly = np.vectorize(Decimal, otypes=[object])
        rows, t = exactly(example.rows.toarray()), exactly(example.targets[:, 0])
        n, weighted = rows.shape[1], rows.T * exactly(example.weights)
        table, logdet = np.hstack([weighted @ rows, exactly(np.eye(n))]), 0
        for j in range(n):
            logdet += table[j, j].ln()
            row = table[j] / table[j, j]
            table -= np.outer(table[:, j], row)
            table[j] = row
        mean = table[:, n:] @ (weighted @ t)
        residual_sum = exactly(example.weights) @ (rows @ mean - t) ** 2
    log_normalizer = 0.5 * (n * np.log(2 * np.pi) - float(logdet + residual_sum))
    return mean.astype(float), table[:, n:].diagonal().astype(float), log_normalizer


@pytest.mark.parametrize("n", [100_001, pytest.param(1_000_001, marks=pytest.mark.slow)])
def test_second_differences_give_the_smoothing_spline(n):
    factor, coarse = build_spline_system(n).factorize(), build_spline_system(20_001).factorize()
    expected = make_smoothing_spline(X, np.cos(5 * X), lam=1e-4)(np.linspace(0, 1, n))
    assert factor.form == "banded"
    assert_close(factor.mean[:, 0], expected, 1e-7)
    assert_close(
        factor.compute_variances(build_identity(n))[:: (n - 1) // 20_000],
        coarse.compute_variances(build_identity(20_001)),
        1e-6,
    )


@pytest.mark.parametrize("form", ["auto", "sparse", "dense"])
@pytest.mark.parametrize("weight", [1e-18, 1e12, 1e30])
@pytest.mark.parametrize("heavy", ["prior", "readings", "repeats", "integral"])
def test_extreme_weights_match_high_precision_arithmetic(heavy, weight, form):
    n, x = 24, [0.3, 2.5, 7, 11.2, 15.9, 23]
    blocks = {
        "prior": build_differences(n, 2),
        "readings": build_interpolation(n, x),
        "repeats": build_interpolation(n, [9.3, 9.3, 9.3]),
        "integral": np.ones((1, n)),
    }
    example = stack_blocks(
        *((rows, weight if name == heavy else 1) for name, rows in blocks.items())
    )
    example.targets[n + 4 : n + 7] = 0.7
    factor, (mean, variance, log_normalizer) = (
        example.factorize(form),
        solve_in_high_precision(example),
    )
    assert_close(factor.mean[:, 0], mean, 1e-7)
    np.testing.assert_allclose(factor.compute_variances(build_identity(n)), variance, rtol=1e-6)
    assert_close(factor.log_normalizer[0], log_normalizer, 1e-7)


def test_cholesky_falls_back_to_qr():
    example = build_spline_system(20_001)
    factor = example.factorize("sparse")
    assert factor.form == "banded"
    assert_close(factor.mean, example.factorize().mean)


def test_a_large_dense_system_with_precise_rows():
    n, rng = 1200, np.random.default_rng(0)
    rows = rng.normal(size=(600, n))
    example = stack_blocks((build_identity(n), 1), (rows, 1e14), rhs_count=1)
    factor = example.factorize()
    prior, answers = example.targets[:n], example.targets[n:]
    gain = np.linalg.solve(rows @ rows.T, rows).T
    assert factor.form == "dense"
    assert_close(factor.mean, prior + gain @ (answers - rows @ prior))
    assert_close(factor.compute_variances(build_identity(n)), 1 - (gain * rows.T).sum(axis=1))


def test_an_ill_conditioned_curve_with_an_integral_constraint():
    n = 100_001
    plain, row = build_spline_system(n).factorize(), np.ones(n) / n
    factor = build_spline_system(n, 2, (row[None], np.inf)).factorize()
    cross_covariance = plain.solve(row)
    assert_close(
        factor.mean[:, 0],
        plain.mean[:, 0] - cross_covariance * (row @ plain.mean) / (row @ cross_covariance),
    )
    assert_close(
        factor.compute_variances(build_identity(n)),
        plain.compute_variances(build_identity(n)) - cross_covariance**2 / (row @ cross_covariance),
        1e-7,
    )


def test_dense_rows_alone_identify_the_null_space():
    n = 900
    blurs = np.exp(-0.5 * (np.arange(n) - np.linspace(0, n, 40)[:, None]) ** 2 / 10**2)
    example = stack_blocks((build_differences(n, 2), 1e3), (blurs, 1e3))
    factor = example.factorize()
    assert factor.form == "banded"
    np.testing.assert_allclose(
        factor.compute_variances(build_identity(n)),
        example.factorize("dense").compute_variances(build_identity(n)),
    )


def test_state_space_rows_on_a_very_fine_grid():
    n, h = 200_001, 1e-7  # integrated Brownian motion from a standard normal start
    step, start = build_differences(n, 1), build_identity(n)[:-1]
    rows = sparse.block_array([[step, -h * (start + step / 2)], [None, step]], format="csr")
    factor = stack_blocks(
        (rows[: n - 1], 12 / h**3), (rows[n - 1 :], 1 / h), (build_identity(2 * n)[[0, n]], 1)
    )
    factor, t = factor.factorize(), h * np.arange(n)
    assert factor.form == "banded"
    assert_close(
        factor.compute_variances(build_identity(2 * n)), np.append(1 + t**2 + t**3 / 3, 1 + t)
    )


def test_excessive_rounding_error_raises():
    with pytest.raises(IllConditionedError, match="coarser grid"):
        build_spline_system(200_001, 4).factorize()


@pytest.mark.parametrize("form", ["auto", "banded", "sparse", "dense"])
@pytest.mark.parametrize(
    "blocks",
    [
        [(build_differences(40, 2), 3), (build_identity(40)[:1], 1)],
        [(build_differences(40, 2), 3), (build_interpolation(40, [7.3, 7.3]), 1)],
        [(build_cyclic_differences(40) * 0.3, 3)],
        [(build_cyclic_differences(40), 3), (np.tile([1.0, -1.0], (1, 20)), np.inf)],
        [(build_thin_plate(9, 2), 0.7), (build_identity(81)[:2], 1)],
        [(build_differences(40, 1), 3), (build_identity(40), -0.1)],
        [(build_identity(40)[1:], 1)],
    ],
)
def test_singular_and_indefinite_precisions_raise(blocks, form):
    with pytest.raises(NotPositiveDefiniteError):
        stack_blocks(*blocks).factorize(form)
