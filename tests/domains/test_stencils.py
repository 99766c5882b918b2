"""Derivatives, roughness and symmetries, against calculus."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from bayesq.domains import Graph, Grid, Points
from bayesq.specification.operators import Periodic, Symmetric


def build_uneven_nodes(n, seed=0):
    steps = np.random.default_rng(seed).uniform(0.5, 1.5, n - 1)
    return np.concatenate([[0], np.cumsum(steps)]) / steps.sum()


def build_even_nodes(n):
    return np.linspace(0, 1, n)


def compute_energy(stencil, f):
    return stencil.sizes @ (stencil.matrix @ f) ** 2


def to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


@pytest.mark.parametrize("nodes", [build_even_nodes, build_uneven_nodes])
@pytest.mark.parametrize("order", [1, 2, 3])
def test_derivatives_are_exact_one_degree_up(order, nodes):
    grid = Grid(y=[0, 1], x=nodes(14), mask=np.tile(np.arange(14) != 6, (2, 1)))
    polynomial = np.polynomial.Polynomial(np.arange(order + 2) + 1.0)
    f = polynomial(grid.coordinates[:, 1])
    slope = polynomial.deriv(order)
    assert_allclose(
        grid.build_derivative_matrix(None, order, "x") @ f, slope(grid.coordinates[:, 1])
    )
    assert_allclose(grid.build_derivative_matrix([(0.5, 0.13)], order, 1) @ f, slope(0.13))


@pytest.mark.parametrize("nodes", [build_even_nodes, build_uneven_nodes])
@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_wrap_at_second_order(order, nodes):
    errors = []
    for n in (40, 400):
        x = 2 * np.pi * nodes(n)[:-1]
        found = Grid(x=x, period=2 * np.pi).build_derivative_matrix(None, order) @ np.sin(x)
        errors.append(np.abs(found - np.sin(x + order * np.pi / 2)).max())
    assert errors[1] < errors[0] / 50


def test_invalid_derivatives_raise():
    with pytest.raises(ValueError, match="needs 3 nodes"):
        Grid(x=[0, 1]).build_derivative_matrix(0, 2)
    with pytest.raises(ValueError, match="axis must name"):
        Grid(x=[0, 1], y=[0, 1]).build_derivative_matrix()


def test_differences():
    grid = Grid(x=[0, 1, 3, 7], y=[0, 1])
    x = grid.coordinates[:, 0]
    assert_allclose(grid.differences(1, "x") @ x**2, [1, 1, 4, 4, 10, 10])
    assert_allclose(grid.differences(2, "x") @ x**2, [2] * 4)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_a_unit_grid_has_plain_differences(order):
    matrix, sizes = Grid(x=range(7)).build_roughness_stencil(order)
    assert_array_equal(matrix.toarray(), np.diff(np.eye(7), order, axis=0))
    assert_array_equal(sizes, 1)


@pytest.mark.parametrize("order", [2, 3, 4])
def test_even_axes_annihilate_exactly(order):
    matrix = Grid(x=np.linspace(1000.1, 1000.8, 10_001)).build_roughness_stencil(order).matrix
    rows = matrix.data.reshape(-1, order + 1)
    assert (rows == rows[0]).all()
    assert_array_equal(matrix @ np.ones(10_001), 0)


@pytest.mark.parametrize("nodes", [build_even_nodes, build_uneven_nodes])
@pytest.mark.parametrize("order", [0, 1, 2, 3])
def test_roughness_converges(order, nodes):
    x = nodes(2001)
    exact = 2.0 ** (2 * order) * np.expm1(4) / 4
    assert_allclose(
        compute_energy(Grid(x=x).build_roughness_stencil(order), np.exp(2 * x)), exact, rtol=4e-3
    )
    ring = Grid(x=x[:-1], period=1).build_roughness_stencil(order)
    exact = (2 * np.pi) ** (2 * order) / 2
    assert_allclose(compute_energy(ring, np.sin(2 * np.pi * x[:-1])), exact, rtol=1e-4)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_thin_plate_converges_on_a_disc(order):
    grid = Grid(
        x=2 * build_even_nodes(301) - 1,
        y=2 * build_uneven_nodes(301) - 1,
        mask=lambda x, y: x**2 + y**2 < 1,
    )
    f = grid.evaluate_function(lambda x, y: (x + 2 * y) ** order, "f")
    exact = np.pi * 5**order * np.prod(np.arange(1, order + 1)) ** 2
    assert_allclose(
        compute_energy(grid.build_roughness_stencil(order), f), exact, rtol=0.007 * order
    )


EDGES = np.array([[0, 2, 1, 0], [2, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0.0]])


@pytest.mark.parametrize("order", [0, 1, 2, 3])
def test_graph_roughness_is_a_power_of_the_laplacian(order):
    matrix, sizes = Graph(EDGES + np.eye(4)).build_roughness_stencil(order)
    expected = np.linalg.matrix_power(np.diag(EDGES.sum(axis=1)) - EDGES, order)
    assert_allclose(matrix.T @ np.diag(sizes) @ matrix, expected)


def compute_rank(matrix):
    return np.linalg.matrix_rank(matrix) if matrix.size else 0  # older NumPy raises on an empty one


def assert_null_space(domain, order, basis):
    rows = domain.build_roughness_stencil(order).matrix.toarray()
    assert_allclose(rows @ basis, 0, atol=1e-9)
    assert compute_rank(basis) == basis.shape[1]
    assert basis.shape[1] == domain.size - compute_rank(rows)


@pytest.mark.parametrize("order", [0, 1, 2, 3])
@pytest.mark.parametrize(
    "domain",
    [
        Grid(x=[3]),
        Grid(x=[0, 1]),
        Grid(x=[0, 1], period=2),
        Grid(x=1e9 + np.arange(6)),
        Grid(x=build_uneven_nodes(5), y=[0, 1], z=[4]),
        Grid(x=build_uneven_nodes(5), y=range(4), period={"y": 4}),
        Grid(x=range(12), mask=[1, 0, 1, 1, 0, 1, 1, 1, 1, 1, 0, 0]),
        Grid(x=range(12), y=range(12), mask=lambda x, y: np.hypot(x - 5.5, y - 5.5) < 5),
        Grid(x=range(9), y=range(5), mask=lambda x, y: x != 4),
        Graph(EDGES),
    ],
    ids=repr,
)
def test_null_space_basis_spans_the_null_space(domain, order):
    assert_null_space(domain, order, to_dense(domain.compute_null_space(order)))


@pytest.mark.parametrize("order", [2, 3])
def test_null_space_of_random_masks_is_correct_or_none(order):
    rng, known = np.random.default_rng(1), 0
    for _ in range(60):
        grid = Grid(x=range(6), y=range(6), mask=rng.random((6, 6)) < rng.uniform(0.2, 1))
        if (basis := grid.compute_null_space(order)) is not None:
            assert_null_space(grid, order, to_dense(basis))
            known += 1
    assert 5 < known < 60


def test_mapping_matrix():
    matrix, inside = Grid(x=np.linspace(-0.3, 0.5, 9)).build_mapping_matrix(lambda x: -x)
    assert_array_equal(inside, np.arange(9) < 7)
    assert_array_equal(matrix.toarray(), np.eye(9)[6::-1])
    square = Grid(x=range(3), y=range(3))
    for swap in (lambda x, y: (y, x), lambda x, y: np.c_[y, x], square.nodes[:, ::-1]):
        assert_array_equal(
            square.build_mapping_matrix(swap)[0] @ np.arange(9), [0, 3, 6, 1, 4, 7, 2, 5, 8]
        )


def test_mapping_matrix_on_graphs_and_points():
    graph = Graph(EDGES, list("abcd"))
    for mapping in (["b", "a", None, None], {"a": "b", "b": "a"}):
        matrix, inside = graph.build_mapping_matrix(mapping)
        assert_array_equal(matrix @ np.arange(4), [1, 0])
        assert_array_equal(inside, [True, True, False, False])
    matrix, inside = Points([[1, 2], [-1, -2], [3, 3]]).build_mapping_matrix(lambda X: -X)
    assert_array_equal(matrix.toarray(), np.eye(3)[[1, 0]])


def test_translation():
    grid = Grid(t=pd.date_range("2020", periods=4), y=[0, 1], unit="1h")
    for offset in ("2D", {"t": 48}, (pd.Timedelta("2D"), 0)):
        matrix, inside = grid.build_translation_matrix(offset)
        assert_array_equal(matrix.toarray(), np.eye(8)[4:])
        assert_array_equal(inside, np.arange(8) < 4)
    with pytest.raises(ValueError, match="direction"):
        grid.build_translation_matrix(2)
    matrix, inside = Grid(x=range(4), period=4).build_translation_matrix(1.5)
    assert_allclose(matrix @ np.arange(4), [1.5, 2.5, 1.5, 0.5])


@pytest.mark.parametrize("nodes", [build_even_nodes, build_uneven_nodes])
def test_advection_energy_converges(nodes):
    grid = Grid(x=nodes(81), y=nodes(61))
    x, y = grid.coordinates.T
    rotation = grid.build_advection_stencil(lambda x, y: (-y, x))
    assert_allclose(compute_energy(rotation, x * y), 8 / 45, rtol=1e-3)
    assert_allclose(
        compute_energy(Grid(x=nodes(81)).build_advection_stencil(2), nodes(81) ** 2),
        16 / 3,
        rtol=1e-3,
    )


def test_invariant_functions_lose_their_energy_at_second_order():
    energies = []
    for n in (11, 101):
        grid = Grid(x=build_even_nodes(n), y=build_uneven_nodes(n))
        f = grid.evaluate_function(lambda x, y: np.cos(x**2 + y**2), "f")
        energies.append(compute_energy(grid.build_advection_stencil(lambda x, y: (-y, x)), f))
    assert energies[1] < energies[0] / 80


def test_advection_stencil_has_no_checkerboard_null_vector():
    rows = Grid(x=range(5), y=range(4)).build_advection_stencil([1, 0]).matrix.toarray()
    assert compute_rank(rows) == 20 - 4


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize("nodes", [build_even_nodes, build_uneven_nodes])
def test_advection_along_an_axis_leaves_the_other_axes_independent(nodes, ndim):
    others = dict(zip("yz", [nodes(4), nodes(3)][: ndim - 1], strict=False))
    grid = Grid(x=nodes(5), **others)
    matrix, sizes = grid.build_advection_stencil({"x": -2})
    line, line_sizes = Grid(x=nodes(5)).build_roughness_stencil(1)
    expected = np.kron(
        4 * (line.T * line_sizes @ line).toarray(), np.diag(Grid(**others).cell_sizes)
    )
    assert_allclose((matrix.T * sizes @ matrix).toarray(), expected, atol=1e-12)


@pytest.mark.parametrize("direction", [(1, 1), (1, -1), (1, 0, -1), (-1, 1, 1)])
def test_advection_along_a_diagonal_links_only_nodes_on_it(direction):
    grid = Grid(**dict.fromkeys("xyz"[: len(direction)], range(4)))
    matrix = grid.build_advection_stencil(direction).matrix
    steps = grid.coordinates[matrix.indices[1::2]] - grid.coordinates[matrix.indices[::2]]
    assert_array_equal(np.diff(matrix.indptr), 2)
    assert_array_equal(np.abs(steps @ direction), np.dot(direction, direction))
    assert_array_equal(np.abs(steps).sum(axis=1), np.abs(direction).sum())


@pytest.mark.parametrize("nodes", [build_even_nodes, build_uneven_nodes])
@pytest.mark.parametrize("ndim", [2, 3])
def test_every_stencil_approaches_its_integral(ndim, nodes):
    """For ``f = exp(a·x)`` each energy is a constant times an integral of ``f²``."""
    rates, direction = np.array([0.9, -0.6, 0.4])[:ndim], np.array([1, -0.4, 2])[:ndim]
    shift = np.array([0.25, 0, 0])[:ndim]
    integrals = np.expm1(2 * rates) / (2 * rates)
    errors = []
    for count in (9, 33):
        grid = Grid(**dict.fromkeys("xyz"[:ndim], nodes(count)))
        f = np.exp(grid.coordinates @ rates)
        stencils = [grid.build_roughness_stencil(order) for order in range(4)]
        found = [
            compute_energy(each, f) for each in (*stencils, grid.build_advection_stencil(direction))
        ]
        factors = [*(rates @ rates) ** np.arange(4), (rates @ direction) ** 2]
        expected = list(np.multiply(factors, integrals.prod()))
        for operator in (Periodic(1, shift), Symmetric(1, lambda x, *rest: (1 - x, *rest), 1)):
            found.append(compute_energy(operator.build_stencil(grid), f))
        expected.append(np.expm1(0.225) ** 2 * np.expm1(1.35) / 1.8 * integrals[1:].prod())
        expected.append((2 * integrals[0] - 2 * np.exp(0.9)) * integrals[1:].prod())
        errors.append(np.abs(np.divide(found, expected) - 1))
    # Orders 2 and 3 and the shift lose up to a cell at each boundary; the rest are of second order.
    is_first_order = np.array([False, False, True, True, False, True, False])
    assert (errors[1] < np.where(is_first_order, 3 / 32, 3e-3)).all()
    assert (errors[1][:5] < errors[0][:5] / 2.5).all()
