import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from bayesq.linalg import analyze_pattern
from bayesq.linalg.batched import BatchedCholesky, LoopedFactorization


def build_rows(kind, size=60):
    second_differences = sparse.diags_array(
        [1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(size - 2, size)
    )
    blocks = [second_differences, sparse.eye_array(size), sparse.csr_array((1, size))]
    if kind == "ring":
        blocks.append(sparse.csr_array(([1.0, -1.0], ([0, 0], [0, size - 1])), (1, size)))
    if kind == "dense row":
        blocks.append(sparse.csr_array(np.ones((1, size))))
    matrix = sparse.vstack(blocks, format="csr")
    if kind == "border":
        matrix = sparse.hstack([matrix, np.ones((matrix.shape[0], 1))], format="csr")
    return matrix


@pytest.mark.parametrize("kind", ["band", "ring", "border", "dense row"])
@pytest.mark.parametrize("implementation", [LoopedFactorization, BatchedCholesky])
def test_each_batch_element_equals_its_dense_solution(kind, implementation):
    rng, pattern = np.random.default_rng(0), build_rows(kind)
    (m, n), symbolic = pattern.shape, analyze_pattern(pattern)
    assert BatchedCholesky.is_applicable(symbolic)
    values, weights = rng.standard_normal((pattern.nnz, 5)), rng.uniform(1, 2, (m, 5))
    targets, g = rng.standard_normal((m, 2, 1)), rng.standard_normal((n, 5))
    actual = implementation(symbolic, values, weights, targets)
    for index in range(5):
        R = sparse.csr_array((values[:, index], pattern.indices, pattern.indptr), (m, n)).toarray()
        precision = R.T * weights[:, index] @ R
        mean = np.linalg.solve(precision, R.T * weights[:, index] @ targets[..., 0])
        residual_sum = weights[:, index] @ (R @ mean - targets[..., 0]) ** 2
        log_volume = -np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
        assert_allclose(actual.mean[..., index], mean, atol=1e-9)
        assert_allclose(actual.log_normalizer[:, index], log_volume - residual_sum / 2)
        solved = actual.apply_covariance_root(actual.apply_transposed_root(g))[:, index]
        assert_allclose(solved, np.linalg.solve(precision, g[:, index]), atol=1e-9)


@pytest.mark.parametrize("implementation", [LoopedFactorization, BatchedCholesky])
def test_an_indefinite_batch_element_does_not_affect_the_others(implementation):
    pattern = build_rows("band")
    weights = np.ones((pattern.shape[0], 1)) * [1, -1, 2]
    actual = implementation(
        analyze_pattern(pattern), pattern.data[:, None], weights, np.ones((len(weights), 1, 1))
    )
    assert np.isfinite(actual.log_normalizer[0]).tolist() == [True, False, True]


def test_exact_rows_give_the_conditional_distribution():
    rng, size = np.random.default_rng(0), 12
    differences = sparse.diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(size - 2, size))
    pattern = sparse.vstack([differences, np.ones((1, size)), sparse.eye_array(2, size)], "csr")
    symbolic = analyze_pattern(pattern, np.arange(size + 1) >= size - 2)
    arrays = pattern.data[:, None], rng.uniform(1, 9, (size + 1, 3)), rng.random((size + 1, 2, 1))
    actual, expected = BatchedCholesky(symbolic, *arrays), LoopedFactorization(symbolic, *arrays)
    assert_allclose(actual.mean, expected.mean, atol=1e-9)
    assert_allclose(actual.log_normalizer, expected.log_normalizer)
    g = rng.standard_normal((size, 3))
    solved = [
        each.apply_covariance_root(each.apply_transposed_root(g)) for each in (actual, expected)
    ]
    assert_allclose(*solved, atol=1e-9)
