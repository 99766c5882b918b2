"""Integrals, blurs and waves, against quadrature of the interpolant."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad

from bayesq.domains import Grid

NODES = np.array([0.5, 1, 2.5, 3, 4.75])
F = np.array([1.0, -2, 0.5, 3, 2])


def integrate_interpolant(weight, lo, hi, period=None, f=F):
    breakpoints = (NODES + (period or 0) * np.arange(-20, 20)[:, None]).ravel()
    breakpoints = np.unique(breakpoints[(breakpoints > lo) & (breakpoints < hi)])

    def compute_integrand(x):
        return weight(x) * np.interp(x, NODES, f, period=period)

    return quad(compute_integrand, lo, hi, points=breakpoints, limit=500, epsabs=1e-12)[0]


def test_intervals():
    lo, hi = [0.5, 0.7, 1.2, 2.5, 3], [4.75, 4, 1.3, 3, 3]
    grid = Grid(x=NODES)
    expected = [integrate_interpolant(np.ones_like, a, b) for a, b in zip(lo, hi, strict=True)]
    assert_allclose(grid.build_integration_matrix(lo, hi) @ F, expected)
    assert_allclose(grid.build_integration_matrix(None, [1, 4]).sum(axis=1), [0.5, 3.5])
    assert grid.build_integration_matrix([], []).shape == (0, 5)


@pytest.mark.parametrize(
    ("lo", "hi", "end"), [(4, 1, 7), (-2, 0.7, 0.7), (0.1, 6.1, 6.1), (2, 21, 21), (5, 6, 6)]
)
def test_intervals_wrap(lo, hi, end):
    rows = Grid(x=NODES, period=6).build_integration_matrix(lo, hi)
    assert_allclose(rows @ F, integrate_interpolant(np.ones_like, lo, end, 6))


def test_boxes():
    grid = Grid(x=NODES, y=[0, 1, 4])
    f = np.outer(F, [0, 1, 4]).ravel()
    along_x = integrate_interpolant(np.ones_like, 1, 4)
    assert_allclose(
        grid.build_integration_matrix([[1, 0], [1, 2]], (4, 3)) @ f, [4.5 * along_x, 2.5 * along_x]
    )
    assert_allclose(grid.build_integration_matrix((1, None), {"x": 4}) @ f, 8 * along_x)
    assert_allclose(grid.build_integration_matrix(1, 4) @ f, 7.5 * along_x)
    assert all(map(grid.is_single_position, (1, {"x": 4}, (1, None))))


def test_intervals_of_dates_are_in_the_unit():
    days = pd.date_range("2020", periods=5, tz="America/Lima")
    grid = Grid(t=days, unit="1h")
    assert_allclose(
        grid.build_integration_matrix(days[:2], "2020-01-03 06:00").sum(axis=1), [54, 30]
    )
    assert_allclose(grid.build_integration_matrix(pd.Series(days[3:]), None).sum(axis=1), [24, 0])


def test_a_masked_grid_integrates_the_part_inside():
    x = np.linspace(-1.2, 1.2, 121)
    disc = Grid(x=x, y=x, mask=lambda x, y: x**2 + y**2 < 1)
    assert_allclose(disc.build_integration_matrix(-1.2, 1.2).toarray()[0], disc.cell_sizes)
    assert_allclose(disc.build_integration_matrix(0, None).sum(), np.pi / 4, rtol=0.005)
    assert_allclose(disc.build_blur_matrix([[0.99, 0]], 0.1).sum(), 1)
    with pytest.raises(ValueError, match="outside the mask"):
        disc.build_integration_matrix(1, 1.2)


@pytest.mark.parametrize(
    ("lo", "hi", "message"),
    [(3, 1, "swap"), (0, 1, "lo holds x=0"), (1, 9, "hi holds x=9"), ([1, 2], [3] * 3, "lengths")],
)
def test_invalid_intervals_raise(lo, hi, message):
    with pytest.raises(ValueError, match=message):
        Grid(x=NODES).build_integration_matrix(lo, hi)


def test_extremum_matrix_contains_the_extrema():
    assert_allclose(Grid(x=NODES).build_extremum_matrix(0.75, 2.75) @ F, [-0.5, -2, 0.5, 1.75])
    assert_allclose(Grid(x=NODES, period=6).build_extremum_matrix(4.75, 0.75) @ F, [2, 1, -0.5])
    assert Grid(x=NODES, y=[0, 1]).build_extremum_matrix((0.75, 0), (2.75, 0.5)).shape[0] == 8


@pytest.mark.parametrize("period", [None, 6])
@pytest.mark.parametrize("sd", [0.01, 0.4, 3, 1e9])
def test_blur(sd, period):
    centers, expected = [0.5, 1.005, 4], []
    for center in centers:
        width = min(sd, 12) if period else sd
        lo, hi = center - 8 * width, center + 8 * width
        lo, hi = (lo, hi) if period else (max(lo, 0.5), min(hi, 4.75))

        def compute_gaussian_weight(x, center=center, width=width):
            return np.exp(-0.5 * ((x - center) / width) ** 2)

        expected.append(
            integrate_interpolant(compute_gaussian_weight, lo, hi, period)
            / integrate_interpolant(compute_gaussian_weight, lo, hi, period, np.ones(5))
        )
    assert_allclose(
        Grid(x=NODES, period=period).build_blur_matrix(centers, sd) @ F, expected, atol=2e-8
    )


def test_blur_factors_over_axes():
    rows = Grid(x=NODES, y=[0, 1, 3]).build_blur_matrix(None, [0.5, 0]).toarray()
    assert_allclose(rows, np.kron(Grid(x=NODES).build_blur_matrix(None, 0.5).toarray(), np.eye(3)))


@pytest.mark.parametrize("period", [None, 6])
def test_fourier(period):
    frequencies, end = [0, 1e-7, 0.3, -2.5], 6.5 if period else 4.75
    expected = [
        integrate_interpolant(lambda x, k=k, wave=wave: wave(2 * np.pi * k * x), 0.5, end, period)
        for wave in (np.cos, np.sin)
        for k in frequencies
    ]
    assert_allclose(
        Grid(x=NODES, period=period).build_fourier_matrix(frequencies) @ F, expected, atol=1e-12
    )


def test_fourier_on_two_axes():
    x = np.arange(64) / 64
    grid = Grid(x=x, y=x, period={"x": 1, "y": 1})
    f = grid.evaluate_function(lambda x, y: np.sin(2 * np.pi * (x - 2 * y)), "f")
    damping = (np.sinc(1 / 64) * np.sinc(2 / 64)) ** 2
    assert_allclose(
        grid.build_fourier_matrix([[1, -2], [1, 2]]) @ f, [0, 0, damping / 2, 0], atol=1e-12
    )


def test_batched_rows_equal_individual_rows():
    line, plane = Grid(x=np.arange(2000) ** 1.1), Grid(x=range(60), y=range(60))
    x, some = line.nodes, [0, 700, 1999]
    for many, few in [
        (line.build_integration_matrix(0, x)[some], line.build_integration_matrix(0, x[some])),
        (line.build_blur_matrix(x, 80)[some], line.build_blur_matrix(x[some], 80)),
        (line.build_fourier_matrix(x[:300])[[299, 599]], line.build_fourier_matrix(x[299])),
        (
            plane.build_blur_matrix(None, 1.5)[[5, 3599]],
            plane.build_blur_matrix(plane.nodes[[5, 3599]], 1.5),
        ),
    ]:
        assert_allclose(many.toarray(), few.toarray())


def test_rows_above_the_entry_limit_raise():
    grid = Grid(x=np.arange(100_000))
    for build_matrix in (
        lambda: grid.build_blur_matrix(None, 1e4),
        lambda: grid.build_integration_matrix(0, grid.nodes),
    ):
        with pytest.raises(ValueError, match="above the limit"):
            build_matrix()
