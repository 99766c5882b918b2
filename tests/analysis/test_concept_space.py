"""The concept projector against weighted least squares and a dense pseudoinverse."""

import numpy as np
import pytest

import bayesq as bq

X = np.array([0, 0.5, 1.5, 2, 3.5, 4, 6])
GRID = bq.Grid(x=X)
VALUES = np.random.default_rng(0).normal(size=len(X))


@pytest.mark.parametrize("order", [1, 2, 3])
def test_smoothness_projector_removes_the_weighted_polynomial_fit(order):
    space = bq.concept_space(bq.smooth(order=order, sd=1), GRID)
    trapezoid_weights = np.trapezoid(np.eye(len(X)), X)
    fit = np.polynomial.Polynomial.fit(X, VALUES, order - 1, w=np.sqrt(trapezoid_weights))
    assert space.dimension == len(X) - order
    np.testing.assert_allclose(space.project(VALUES), VALUES - fit(X), atol=1e-10)
    matrix = space.projector @ np.eye(len(X))
    np.testing.assert_allclose(space.projector.T @ VALUES, matrix.T @ VALUES, atol=1e-10)


def test_projector_of_a_matrix_is_its_product_with_the_pseudoinverse():
    rows = np.random.default_rng(1).normal(size=(3, 5))
    operator = rows.T @ rows
    space = bq.concept_space(bq.quadratic(operator), bq.Graph(np.ones((5, 5)) - np.eye(5)))
    expected = operator @ np.linalg.pinv(operator, hermitian=True, rtol=1e-10)
    np.testing.assert_allclose(space.projector @ np.eye(5), expected, atol=1e-8)


def test_answers_project_onto_their_nodes():
    space = bq.concept_space(bq.value([0.5, 4]).observed([1, 2], noise=1), GRID)
    np.testing.assert_allclose(space.project(VALUES), VALUES * np.isin(X, [0.5, 4]), atol=1e-12)


def test_a_proper_concept_has_the_identity_as_projector():
    np.testing.assert_allclose(bq.concept_space(bq.matern(1, 2), GRID).project(VALUES), VALUES)


@pytest.mark.parametrize("statement", [bq.independent(1) | bq.independent(2), bq.increasing()])
def test_statements_that_are_not_quadratic_are_rejected(statement):
    with pytest.raises(ValueError, match="must be quadratic"):
        bq.concept_space(statement, GRID)
