"""The choice of form, exact rows that repeat, edge cases and limits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse

from bayesq.linalg import analyze_pattern
from tests.linalg.examples import (
    DenseReference,
    assert_close,
    build_differences,
    build_examples,
    build_identity,
    build_interpolation,
    build_thin_plate,
    stack_blocks,
)

every_form = pytest.mark.parametrize("form", ["auto", "banded", "sparse", "dense"])


def test_structure_selects_the_form():
    large = build_examples(600)
    for name in (
        "smooth",
        "cyclic",
        "sum",
        "state space",
        "covariates",
        "dense rows",
        "few full rows",
    ):
        assert large[name].factorize().form == "banded", name
    assert analyze_pattern(large["full"].rows).form == "dense"
    assert analyze_pattern(build_thin_plate(60, 1)).form == "sparse"


@every_form
@pytest.mark.parametrize("is_dense", [False, True])
def test_redundant_exact_rows_are_dropped_and_contradictions_found(form, is_dense):
    n = 50
    halves = np.kron(np.eye(2), np.full(25, 0.1))
    constraints = halves if is_dense else build_interpolation(n, [3.3, 3.9]).toarray()
    implied = np.vstack([0.3 * constraints[0] + 1.7 * constraints[1], constraints[0]])
    plain = stack_blocks((build_differences(n, 2), 2), (constraints, np.inf))
    example = stack_blocks((build_differences(n, 2), 2), (constraints, np.inf), (implied, np.inf))
    example.targets[-2:] = [[0.3, 1.7], [1, 0]] @ plain.targets[-2:]
    example.targets[-1, 1] *= 1 + 1e-6
    factor, reference = example.factorize(form), DenseReference(plain)
    assert (factor.redundant_count, factor.free_count) == (2, n - 2)
    assert_close(factor.mean[:, 0], reference.mean[:, 0])
    assert_close(factor.log_volume, reference.log_volume)
    assert np.isinf(factor.residual_sum_squares).tolist() == [False, True]


@every_form
def test_a_dense_constraint_implied_by_sparse_constraints_is_redundant(form):
    example = stack_blocks(
        (build_identity(40), 1),
        (build_identity(40)[:30] * 0.1, np.inf),
        ((np.arange(40) < 30)[None], np.inf),
    )
    example.targets[-1] = 10 * example.targets[40:70].sum(axis=0)
    factor = example.factorize(form)
    assert (factor.redundant_count, factor.free_count) == (1, 10)
    assert np.isfinite(factor.residual_sum_squares).all()


@every_form
def test_no_rows_or_no_columns(form):
    empty = analyze_pattern(sparse.csr_array((0, 0)), form=form).factorize([], [], np.empty((0, 1)))
    assert empty.log_normalizer.tolist() == [0]
    symbolic = analyze_pattern(sparse.csr_array((2, 0)), [False, True], form)
    factor = symbolic.factorize([], [3, 0], [[2, 2], [0, 1]])
    assert factor.residual_sum_squares.tolist() == [12, np.inf]
    assert factor.mean.shape == (0, 2)
    assert factor.apply_covariance_root(np.empty((0, 5))).shape == (0, 5)
    assert factor.compute_variances(sparse.csr_array((3, 0))).tolist() == [0, 0, 0]


def test_many_equality_constraints_stay_sparse():
    n = 20_000  # the second block is the slope of the first, and is what the rows see best
    tie = sparse.hstack([build_differences(n + 1, 1), -build_identity(n)])
    factor = stack_blocks(
        (build_identity(2 * n + 1)[[0]], 1), (build_identity(2 * n + 1)[n + 1 :], 4), (tie, np.inf)
    ).factorize()
    assert_close(
        factor.compute_variances(build_identity(2 * n + 1)),
        np.append(1 + np.arange(n + 1) / 4, [0.25] * n),
    )


@pytest.mark.parametrize(
    "rows", [build_differences(900, 1), build_thin_plate(30, 1)], ids=["line", "plate"]
)
@pytest.mark.parametrize("form", ["banded", "sparse"])
def test_variances_of_many_rows_outside_the_pattern(rows, form):
    example = stack_blocks((rows, 3), (build_identity(900)[::7], 1), (np.ones((1, 900)), np.inf))
    functionals = build_identity(900)[:-93] + build_identity(900)[62:-31] + build_identity(900)[93:]
    expected = np.diag(functionals @ DenseReference(example).covariance @ functionals.T)
    assert_close(example.factorize(form).compute_variances(functionals), expected)


@pytest.mark.parametrize(
    "name", ["negative", "centred plate", "exact readings", "dense rows", "full"]
)
def test_draws_move_continuously_with_the_weights(name):
    example = build_examples()[name]
    z = np.random.default_rng(0).normal(size=example.factorize().free_count)
    first = np.arange(len(example.weights)) < 50
    draws = [
        example._replace(weights=example.weights * scale**first)
        .factorize()
        .apply_covariance_root(z)
        for scale in np.geomspace(1, 30, 60)
    ]
    steps = np.linalg.norm(np.diff(draws, axis=0), axis=1)
    assert (steps[1:] < 1.5 * steps[:-1]).all()


def test_threads_share_a_symbolic_factorization_and_inputs_are_unchanged():
    example = build_examples()["sparse and dense constraints"]
    symbolic, targets = analyze_pattern(example.rows, example.exact), example.targets.copy()

    def mass(scale):
        return symbolic.factorize(
            example.rows.data, scale * example.weights, targets
        ).log_normalizer

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(mass, range(1, 30)))
    np.testing.assert_array_equal(together, [mass(scale) for scale in range(1, 30)])
    np.testing.assert_array_equal(targets, example.targets)


def test_invalid_input_and_excessive_size_raise():
    with pytest.raises(ValueError, match="form must be"):
        analyze_pattern(build_identity(3), form="fast")
    with pytest.raises(ValueError, match="must have shapes"):
        analyze_pattern(build_identity(3)).factorize(np.ones(3), np.ones(3), np.ones(3))
    with pytest.raises(ValueError, match="must be finite"):
        analyze_pattern(build_identity(3)).factorize([1, np.nan, 1], np.ones(3), np.ones((3, 1)))
    with pytest.raises(ValueError, match="GB"):
        analyze_pattern(build_identity(100_000), form="dense")
