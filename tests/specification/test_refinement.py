"""Concepts that carry cell sizes have a limit, which even and uneven grids both approach."""

import numpy as np
import pymc as pm
import pytest
from scipy import special

import bayesq as bq


def build_nodes(count, uneven=False):
    """From -1 to 1. The uneven ones are lopsided, with cells that differ threefold."""
    u = np.linspace(-1, 1, count)
    return u + (0.16 * np.sin(np.pi * (u + 1)) + 0.02 * (1 - u**2)) * uneven


def compute_results(grid, prior, data, question):
    belief = bq.sample(bq.Problem(grid, prior, data))
    assert belief.method == "exact"
    return np.r_[belief.mean(question), belief.sd(question), belief.log_evidence]


CURVE = bq.smooth(order=2, sd=6)
ON_A_LINE = {
    "order 1": bq.smooth(order=1, sd=1),
    "order 2": CURVE,
    "order 3": bq.smooth(order=3, sd=40),
    "sobolev": bq.sobolev([1, 0.3, 0.02]),
    "matern 1/2": bq.matern(1, 0.7, nu=0.5),
    "matern 5/2": bq.matern(1, 0.7, nu=2.5),
    "even": CURVE & bq.symmetric(lambda x: -x, sd=0.2),
    "odd": CURVE & bq.symmetric(lambda x: -x, sd=0.2, sign=-1),
    "self-similar": CURVE & bq.symmetric(lambda x: x / 2, sd=0.2, sign=2),
    "periodic": CURVE & bq.periodic(0.77, sd=0.1),
    "invariant": CURVE & bq.invariant(lambda x: 1 + x, sd=0.5),
    "where": CURVE.where(lambda x: np.exp(2 * x)),
    "partial template": CURVE
    & bq.sobolev([30]).around(np.cos).where(lambda x: np.maximum(x, 0) ** 2),
    "matern where": bq.matern(1, 0.7).where(lambda x: np.exp(x)),
    "centered": bq.smooth(order=1, sd=1).centered(),
    "sum": CURVE + (bq.periodic(0.5, sd=0.1) & bq.matern(0.5, 0.3)),
}


# Their errors fall only as the cell does: a rough function is read between nodes, or the reach of
# a shift ends inside a cell.
FIRST_ORDER = {"order 1", "matern 1/2", "centered", "periodic"}


@pytest.mark.parametrize("name", ON_A_LINE)
def test_on_a_line(name):
    data = [
        bq.value([-0.83, -0.4, 0.13, 0.58]).observed([0.3, 1, -0.4, 0.2], noise=0.2),
        bq.integral(0.2, 0.9).observed(0.1, noise=0.1),
    ]
    question = bq.value([-1, -0.6, 0, 0.35, 0.91])

    def on(count, uneven=False):
        return compute_results(
            bq.Grid(x=build_nodes(count, uneven)), ON_A_LINE[name], data, question
        )

    limit = on(1601)
    for uneven in (False, True):
        coarse, fine = (np.abs(on(count, uneven) - limit).max() for count in (26, 401))
        assert fine < coarse / 8
        assert fine < (2 * np.diff(build_nodes(401, uneven)).max() if name in FIRST_ORDER else 1e-3)


PLATE = bq.smooth(order=2, sd=3)
ON_A_PLANE = {
    "thin plate": PLATE,
    "sobolev": bq.sobolev([1, 0.3, 0.05]),
    "mirror": PLATE & bq.symmetric(lambda x, y: (y, x), sd=0.3),
    "periodic": PLATE & bq.periodic({"x": 1}, sd=0.3),
    "rotation": PLATE & bq.invariant(lambda x, y: (-y, x), sd=0.5),
    "where": PLATE.where(lambda x, y: np.exp(x - y)),
    "matern": bq.matern(1, 1, nu=2),
}


@pytest.mark.parametrize("name", ON_A_PLANE)
def test_on_a_plane(name):
    positions = [[-0.7, -0.5], [0.6, -0.4], [0.1, 0.7], [-0.2, 0.1], [0.8, 0.8]]
    data = bq.value(positions).observed([0.3, 1, -0.4, 0.2, 0.5], noise=0.3)
    question = bq.value([[0, 0], [-0.5, 0.6], [1, -1]])

    def on(count, uneven=False):
        grid = bq.Grid(x=build_nodes(count, uneven), y=-build_nodes(count + 2, uneven)[::-1])
        return compute_results(grid, ON_A_PLANE[name], data, question)

    limit = on(81)
    coarse, fine, uneven = (np.abs(on(*g) - limit).max() for g in [[11], [41], [41, True]])
    assert fine < coarse / 4
    assert max(fine, uneven) < 0.03


def test_thin_plate_matches_the_spline_on_an_unbounded_plane():
    from scipy.interpolate import RBFInterpolator

    rng = np.random.default_rng(0)
    positions, y, question = (
        rng.uniform(-1, 1, (12, 2)),
        rng.normal(size=12),
        rng.uniform(-1, 1, (9, 2)),
    )
    stretched_nodes = np.sinh(np.linspace(-4, 4, 141))
    grid = bq.Grid(x=stretched_nodes, y=stretched_nodes)
    problem = bq.Problem(grid, bq.smooth(order=2, sd=2), bq.value(positions).observed(y, noise=0.5))
    spline = RBFInterpolator(positions, y, smoothing=8 * np.pi * 0.5**2 / 2**2)
    np.testing.assert_allclose(
        bq.sample(problem).mean(bq.value(question)), spline(question), atol=0.01
    )


@pytest.mark.parametrize("nu", [1, 2])
@pytest.mark.parametrize("uneven", [False, True])
def test_matern_on_a_plane_has_its_covariance_up_to_the_corners(nu, uneven):
    grid = bq.Grid(x=build_nodes(41, uneven), y=build_nodes(31))
    prior = bq.Problem(grid, bq.matern(sd=2, length=0.6, nu=nu))
    np.testing.assert_allclose(bq.sample(prior).sd(), 2, rtol=0.05)

    corner = bq.sample(prior.observe(bq.value([-1, -1]).observed(1, noise=0)))
    r = np.sqrt(2 * nu) * np.linalg.norm(grid.nodes[1:] + 1, axis=1) / 0.6
    correlation = 2 ** (1 - nu) / special.gamma(nu) * r**nu * special.kv(nu, r)
    np.testing.assert_allclose(corner.mean().to_numpy().ravel()[1:], correlation, atol=0.05)


def test_an_unknown_length_far_beyond_its_prior_has_the_matern_covariance():
    plane = bq.Grid(x=np.linspace(0, 1, 4), y=np.linspace(0, 1, 4))
    length = bq.unknown("length", pm.LogNormal.dist(0, 2))
    data = (0 * bq.value([0, 0]) + pm.math.log(length)).observed(np.log(150), noise=1e-3)
    belief = bq.laplace(bq.Problem(plane, bq.matern(1, length), data))
    r = 2 / 150
    expected = np.sqrt(2 - 2 * r * special.kv(1, r))
    np.testing.assert_allclose(belief.sd(bq.value([1, 1]) - bq.value([0, 0])), expected, rtol=0.03)
    np.testing.assert_allclose(belief.sd(), 1, rtol=0.01)


def test_invariance_along_one_axis_gives_independent_random_walks():
    grid = bq.Grid(t=np.arange(11.0), s=np.arange(9.0))
    start = bq.value([[0, s] for s in range(9)]).observed(0, noise=0)
    belief = bq.sample(bq.Problem(grid, bq.invariant([1, 0], sd=1), start))
    end, neighbor = bq.value([10, 4]), bq.value([10, 5])
    np.testing.assert_allclose(belief.sd(end), np.sqrt(10))
    np.testing.assert_allclose(belief.sd(end + neighbor), np.sqrt(20))
