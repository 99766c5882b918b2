"""Every linear question, asked and answered, against calculus on the Matérn covariance."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import bayesq as bq

GRIDS = {
    "even": bq.Grid(x=np.linspace(0, 4, 801)),
    "uneven": bq.Grid(x=4 * np.linspace(0, 1, 801) ** 1.3),
}
PRIOR = bq.matern(sd=1.5, length=1.2, nu=2.5)


def compute_covariance(x, y):
    r = np.sqrt(5) * np.abs(x[:, None] - y) / 1.2
    return 1.5**2 * (1 + r + r**2 / 3) * np.exp(-r)


def build_gauss_legendre(lo, hi, weight=np.ones_like):
    """A functional as positions and weights."""
    z, w = np.polynomial.legendre.leggauss(120)
    x = lo + (z + 1) / 2 * (hi - lo)
    return x, w * (hi - lo) / 2 * weight(x)


def normalize_weights(functional):
    return functional[0], functional[1] / functional[1].sum()


QUESTIONS = {
    "value": (bq.value(1.234), ([1.234], [1])),
    "slope": (bq.derivative(1.7), ([1.6999, 1.7001], [-5e3, 5e3])),
    "slope at the end": (bq.derivative(4), ([3.9999, 4.0001], [-5e3, 5e3])),
    "integral": (bq.integral(0.33, 2.71), build_gauss_legendre(0.33, 2.71)),
    "whole integral": (bq.integral(), build_gauss_legendre(0, 4)),
    "average": (bq.average(2, None), normalize_weights(build_gauss_legendre(2, 4))),
    "blurred": (
        bq.blurred(0.3, 0.4),
        normalize_weights(build_gauss_legendre(0, 4, stats.norm(0.3, 0.4).pdf)),
    ),
    "cosine": (bq.fourier(0.4)[0], build_gauss_legendre(0, 4, lambda x: np.cos(0.8 * np.pi * x))),
    "sine": (bq.fourier(0.4)[1], build_gauss_legendre(0, 4, lambda x: np.sin(0.8 * np.pi * x))),
    "difference": (bq.value(3) - 2 * bq.value(0.5), ([3, 0.5], [1, -2])),
    "sum": (bq.value([0.2, 1, 3.3]).sum() / 3, ([0.2, 1, 3.3], [1 / 3] * 3)),
    "entry": (bq.integral([0, 1], [1, 3])[1], build_gauss_legendre(1, 3)),
    "composed": (bq.integral(1, 3).of(bq.derivative()), ([1, 3], [-1, 1])),
}


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("name", QUESTIONS)
def test_an_answer_conditions_the_process(name, grid, noise):
    question, functional = QUESTIONS[name]
    x, w = map(np.array, functional)
    positions = np.array([0, 0.9, 2.2, 3.6])
    cross, total = compute_covariance(positions, x) @ w, w @ compute_covariance(x, x) @ w + noise**2

    belief = bq.sample(bq.Problem(GRIDS[grid], PRIOR, question.observed(0.8, noise)))
    np.testing.assert_allclose(belief.mean(bq.value(positions)), cross / total * 0.8, atol=1e-3)
    sd = np.sqrt(1.5**2 - cross**2 / total)
    np.testing.assert_allclose(belief.sd(bq.value(positions)), sd, atol=1e-3)
    assert belief.log_evidence == pytest.approx(stats.norm(0, total**0.5).logpdf(0.8), abs=1e-3)
    own_sd = noise * np.sqrt(1 - noise**2 / total)
    assert belief.sd(question).item() == pytest.approx(own_sd, abs=1e-4)


def test_the_second_derivative_has_its_variance():
    belief = bq.sample(bq.Problem(GRIDS["even"], PRIOR))
    assert belief.sd(bq.derivative(2, order=2)) == pytest.approx(1.5 * 5 / 1.2**2, rel=0.01)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array, pd.DataFrame])
def test_linear_takes_any_matrix(form):
    rows = form([[1.0, 1, 0], [0, 1, -1]])
    data = (bq.linear(rows) + 1).observed([4, 2], noise=0)
    belief = bq.sample(bq.Problem(bq.Grid(x=[0, 1, 2]), bq.independent(1), data))
    np.testing.assert_allclose(belief.mean(), np.linalg.pinv([[1, 1, 0], [0, 1, -1]]) @ [3, 1])


def test_boxes_and_slopes_on_three_axes():
    grid = bq.Grid(x=[0, 0.5, 2], y=[0, 1, 1.5, 3], z=[-1, 0, 1])
    known = bq.sample(bq.Problem(grid, bq.independent(1).around(lambda x, y, z: x * y + z)))
    assert known.mean(bq.integral([0, 1, 0], [1, 2, 1])) == pytest.approx(0.75 + 0.5)
    assert known.mean(bq.average({"z": 0}, None)) == pytest.approx(1.5 + 0.5)
    assert known.mean(bq.derivative([0.7, 2, 0], axis="x")) == pytest.approx(2)


def test_totals_over_months_are_kept_by_the_daily_curve():
    days = pd.date_range("2024-01-01", "2024-04-01")
    starts, totals = pd.date_range("2024-01-01", periods=4, freq="MS"), [310, 580, 93]
    data = bq.integral(starts[:-1], starts[1:]).observed(totals, noise=0)
    belief = bq.sample(bq.Problem(bq.Grid(day=days, unit="1D"), bq.smooth(order=2, sd=1), data))
    assert np.trapezoid(belief.mean().sel(day=slice("2024-02-01", "2024-03-01"))) == pytest.approx(
        580
    )
    assert belief.mean(bq.average("2024-03-01", "2024-04-01")) == pytest.approx(3)


def test_an_interval_across_midnight_has_its_centre_there():
    day = bq.Grid(hour=np.arange(24), period=24)
    labels = bq.integral([22, 21, 3], [24, 29, 8]).compile_functional(day).labels
    np.testing.assert_allclose(labels.positions[:, 0], [23, 1, 5.5])
    np.testing.assert_allclose(labels.sizes, [2, 8, 5])


def test_reciprocal_and_absolute_value():
    np.testing.assert_allclose(abs(2 / bq.value()).on(bq.Grid(x=[0, 1]))([-4, 1]), [0.5, 2])


def test_a_crossing_counts_units_from_the_first_date_and_avoids_masked_nodes():
    days = np.arange("2024-01-01", "2024-01-05", dtype="datetime64[D]")
    assert bq.crossing(1).on(bq.Grid(day=days, unit="1h"))([0, 0, 2, 0]) == pytest.approx(36)
    assert bq.crossing(1).on(bq.Grid(x=range(4), mask=[1, 0, 0, 1]))([0, 2]) == 3


@pytest.mark.parametrize(
    ("shape", "expected"),
    [(bq.increasing(), 0), (bq.decreasing(), 1), (bq.convex(), 0), (bq.concave(), 1)],
)
def test_shape_probabilities_of_a_concave_parabola(shape, expected):
    prior = bq.independent(1e-3).around(lambda x: -(x**2))
    belief = bq.sample(bq.Problem(bq.Grid(x=[0, 1, 3, 4]), prior))
    np.testing.assert_allclose(belief.probability(shape), expected, atol=1e-12)
