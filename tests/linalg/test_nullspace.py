"""Null spaces, against the singular value decomposition and known answers."""

import numpy as np
import pytest
from scipy import linalg, sparse

from bayesq.linalg import NullSpace, compute_null_space
from tests.linalg.examples import (
    assert_close,
    build_cyclic_differences,
    build_differences,
    build_identity,
    build_interpolation,
    build_thin_plate,
)


def assert_spans(space, expected):
    basis = space.basis.toarray()
    assert space.size == expected.shape[1]
    np.testing.assert_array_equal(basis[space.anchors], np.eye(space.size))
    assert_close(basis @ expected[space.anchors], expected)


def build_reflection_rows(n, centre):
    x = np.arange(n)[(2 * centre - np.arange(n) >= 0) & (2 * centre - np.arange(n) <= n - 1)]
    return build_identity(n)[x] - build_interpolation(n, 2 * centre - x)


ROWS = {
    "first": build_differences(90, 1),
    "third": build_differences(90, 3) / 7,
    "gaps": build_differences(90, 2)[np.arange(88) % 20 > 2],
    "cyclic": build_cyclic_differences(90),
    "plate": build_thin_plate(9, 2) * 0.3,
    "graph": sparse.block_diag(
        [build_thin_plate(5, 1), build_cyclic_differences(30), np.zeros((1, 40))], format="csr"
    ),
    "mirror": build_reflection_rows(90, 44.5),
    "mirror between nodes": build_reflection_rows(90, 30.2),
    "shift": build_identity(90)[:40] - build_interpolation(90, np.arange(40) + 49.3),
    "readings": build_interpolation(90, [3, 3, 7.5, 7.7, 7.9, 60.1]),
    "full": sparse.csr_array(np.random.default_rng(0).normal(size=(12, 9))),
}


@pytest.mark.parametrize("name", ROWS)
def test_null_space_equals_the_dense_one_at_any_row_scale(name):
    rows = ROWS[name]
    scales = sparse.diags_array(10 ** np.random.default_rng(1).uniform(-15, 15, rows.shape[0]))
    assert_spans(compute_null_space(scales @ rows), linalg.null_space(rows.toarray()))


@pytest.mark.parametrize("first", ["third", "gaps", "mirror", "shift", "readings"])
@pytest.mark.parametrize("second", ["first", "gaps", "mirror", "readings"])
def test_within_intersects(first, second):
    both = sparse.vstack([ROWS[first], ROWS[second]]).toarray()
    assert_spans(
        compute_null_space(ROWS[second], compute_null_space(ROWS[first])), linalg.null_space(both)
    )


def test_polynomials_on_a_fine_grid():
    n = 200_001
    x = np.linspace(0, 1, n)
    quadratics = NullSpace.from_basis(np.vander(x, 3))
    assert np.diff(quadratics.anchors).min() > n // 3
    assert compute_null_space(build_differences(n, 3), quadratics).size == 3
    assert compute_null_space(build_differences(n, 2), quadratics).size == 2
    assert_spans(compute_null_space(build_differences(n, 1), quadratics), np.ones((n, 1)))
    assert_spans(
        compute_null_space(build_identity(n)[[1000, 1001]], quadratics),
        ((x - x[1000]) * (x - x[1001]))[:, None],
    )
    assert_spans(compute_null_space(build_differences(n, 2)), np.vander(x, 2))


def test_spans_of_dependent_columns():
    levels = sparse.kron(build_identity(50), np.ones((3, 1)), format="csr")
    columns = sparse.hstack([np.ones((150, 1)), levels * 1e-9])
    for basis in (columns, columns.toarray()):
        assert_spans(NullSpace.from_basis(basis), levels.toarray())
    assert NullSpace.from_basis(np.zeros((4, 2))).size == 0
    assert compute_null_space(build_identity(4), NullSpace.build_trivial(4)).size == 0
    assert compute_null_space(sparse.csr_array((0, 4))).size == 4
