"""In every form, the factorization equals a dense reference."""

import pickle

import numpy as np
import pytest
from scipy import sparse

from tests.linalg.examples import (
    DenseReference,
    Example,
    assert_close,
    build_differences,
    build_examples,
    build_identity,
)

EXAMPLES = build_examples()
every_form = pytest.mark.parametrize("form", ["auto", "banded", "sparse", "dense"])
every_example = pytest.mark.parametrize("name", EXAMPLES)


@every_form
@every_example
def test_factorization_equals_the_dense_reference(name, form):
    example = EXAMPLES[name]
    factor, reference = pickle.loads(pickle.dumps(example.factorize(form))), DenseReference(example)
    n, rng = example.rows.shape[1], np.random.default_rng(2)
    assert (factor.free_count, factor.redundant_count) == (reference.free_count, 0)
    assert_close(factor.mean, reference.mean)
    assert_close(factor.residual_sum_squares, reference.residual_sum_squares, floor=1)
    assert_close(factor.log_normalizer, reference.log_volume - reference.residual_sum_squares / 2)
    assert_close(factor.solve(np.eye(n)), reference.covariance)
    assert_close(factor.solve(np.ones(n)), reference.covariance.sum(axis=1), floor=1e-3)

    root = factor.apply_covariance_root(np.eye(factor.free_count))
    assert_close(root @ root.T, reference.covariance)
    assert_close(factor.apply_transposed_root(np.eye(n)), root.T)
    assert_close(factor.whiten_vector(root), np.eye(factor.free_count))
    z = rng.normal(size=factor.free_count)
    assert_close(factor.whiten_vector(factor.apply_covariance_root(z)), z)

    far = sparse.random_array((9, n), density=0.1, rng=rng)
    for rows in (
        build_identity(n),
        build_differences(n, 1),
        build_differences(n, 3),
        far,
        example.rows,
    ):
        variance = factor.compute_variances(sparse.csr_array(rows))
        assert (variance >= 0).all()
        assert_close(variance, np.diag(rows @ reference.covariance @ rows.T))


@every_form
@every_example
def test_units_of_rows_and_columns_do_not_matter(name, form):
    example, rng = EXAMPLES[name], np.random.default_rng(3)
    m, n = example.rows.shape
    by_row, by_column = 10 ** rng.uniform(-9, 9, m), 10 ** rng.uniform(-9, 9, n)
    rows = sparse.csr_array(example.rows * by_row[:, None] * by_column)
    rows.sort_indices()
    scaled = Example(
        rows, example.weights / by_row**2, example.targets * by_row[:, None], example.exact
    )
    factor, reference = scaled.factorize(form), DenseReference(example)
    jacobian = np.log(by_column).sum() + np.log(by_row[example.exact]).sum()
    assert_close(factor.mean * by_column[:, None], reference.mean)
    assert_close(
        factor.compute_variances(build_identity(n)) * by_column**2, np.diag(reference.covariance)
    )
    assert_close(
        factor.log_normalizer + jacobian,
        reference.log_volume - reference.residual_sum_squares / 2,
    )


@pytest.mark.parametrize("name", [name for name, each in EXAMPLES.items() if each.exact.any()])
def test_a_reused_pattern_follows_new_targets_weights_and_values(name):
    example, rng = EXAMPLES[name], np.random.default_rng(4)
    rows, weights, targets = example.rows.copy(), example.weights.copy(), example.targets.copy()
    example = Example(rows, weights, targets, example.exact)
    example.factorize()
    for array in (targets, weights, rows.data):
        array *= rng.uniform(0.99, 1.01, array.shape)
        factor, reference = example.factorize(), DenseReference(example)
        assert_close(factor.mean, reference.mean)
        assert_close(factor.log_volume, reference.log_volume)
