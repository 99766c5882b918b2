"""The PyTensor operations, against finite differences and under each back end."""

import pickle

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

import bayesq as bq
from bayesq.linalg import analyze_pattern
from bayesq.symbolic.interpreter import interpret_graph
from bayesq.symbolic.ops import (
    CovarianceRoot,
    build_covariance_root,
    build_least_squares,
    build_log_normalizer,
)
from tests.linalg.examples import (
    DenseReference,
    assert_close,
    build_differences,
    build_examples,
    build_identity,
    stack_blocks,
)

EXAMPLES = build_examples()
PYTHON = Mode(linker="py", optimizer=None)


def compile_with_gradients(operation, symbolic, cotangent, mode=PYTHON):
    inputs = [pt.vector(), pt.vector(), pt.matrix()]
    cost = (operation(symbolic, *inputs) * cotangent).sum()
    return pytensor.function(inputs, [cost, *pt.grad(cost, inputs)], mode=mode)


def get_arguments(example):
    return [example.rows.data, np.where(example.exact, 0.0, example.weights), example.targets]


def evaluate_reference(operation, example, values, weights, targets):
    rows = example.rows.copy()
    rows.data = values
    reference = DenseReference(example._replace(rows=rows, weights=weights, targets=targets))
    return (
        reference.log_volume - reference.residual_sum_squares / 2
        if operation is build_log_normalizer
        else reference.mean
    )


@pytest.mark.parametrize("operation", [build_log_normalizer, build_least_squares])
@pytest.mark.parametrize("name", EXAMPLES)
def test_gradients_equal_finite_differences_of_the_reference(name, operation):
    example, rng = EXAMPLES[name], np.random.default_rng(4)
    point = get_arguments(example)
    cotangent = rng.normal(size=evaluate_reference(operation, example, *point).shape)
    results = [
        compile_with_gradients(
            operation, analyze_pattern(example.rows, example.exact, form), cotangent
        )(*point)
        for form in ("banded", "sparse", "dense")
    ]
    for argument in range(3):
        direction = rng.normal(size=point[argument].shape)
        if argument == 1:  # relative steps, or the reference loses the step to rounding
            direction *= np.abs(point[1]) + 0.01
        costs, size = [], 1e-3 if argument else 1e-5
        for step in size * np.array([-2, -1, 1, 2]):
            perturbed = [x + step * direction if k == argument else x for k, x in enumerate(point)]
            costs.append((evaluate_reference(operation, example, *perturbed) * cotangent).sum())
        slope = np.dot(costs, [1, -8, 8, -1]) / (12 * size)
        for result in results:
            assert_close((result[1 + argument] * direction).sum(), slope, 1e-5, floor=1)


def test_failure_gives_minus_infinity_and_no_gradient():
    example = EXAMPLES["smooth"]
    values, weights, targets = get_arguments(example)
    function = compile_with_gradients(
        build_log_normalizer, analyze_pattern(example.rows), np.ones(2)
    )
    for bad in (-weights, weights * np.nan, weights * np.inf):
        cost, *gradients = function(values, bad, targets)
        assert cost == -np.inf
        assert not any(gradient.any() for gradient in gradients)


def test_operations_are_equal_when_the_structure_is():
    def op(rows, exact=None):
        return build_log_normalizer(
            analyze_pattern(rows, exact), pt.vector(), pt.vector(), pt.matrix()
        ).owner.op

    assert (
        op(build_identity(3))
        == op(2 * build_identity(3))
        == pickle.loads(pickle.dumps(op(build_identity(3))))
    )
    assert hash(op(build_identity(3))) == hash(op(2 * build_identity(3)))
    assert op(build_identity(3)) != op(build_identity(3)[::-1])
    assert op(build_identity(3)) != op(build_identity(3), [True, False, False])


def test_the_root_of_a_kernel_stays_continuous_and_differentiable_as_its_rank_falls():
    rng, length = np.random.default_rng(0), bq.unknown("length", pm.LogNormal.dist(-2, 0.1))
    covariance = pm.gp.cov.Matern52(1, length)(rng.uniform(size=(60, 1)))
    root, weights = build_covariance_root(covariance), rng.normal(size=(60, 60))
    gradients = [pt.grad((each * weights).sum(), length) for each in (root @ root.T, covariance)]
    function = interpret_graph([length], [root, covariance, *gradients])
    roots, *results = map(np.array, zip(*map(function, np.geomspace(0.1, 10, 100)), strict=True))
    assert roots[0].any(axis=0).all() and not roots[-1].any(axis=0).all()
    assert np.abs(np.diff(roots, axis=0)).max() < 0.05
    np.testing.assert_allclose(roots @ roots.mT, results[0], atol=1e-11)
    np.testing.assert_allclose(results[1], results[2], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("prefers_cholesky", [False, True])
@pytest.mark.parametrize("rank", [2, 5])
def test_covariance_root_of_singular_and_repeated_spectra(rank, prefers_cholesky):
    rng, columns = np.random.default_rng(5), pt.matrix()
    point = np.linalg.qr(rng.normal(size=(5, rank)))[0] * 2  # every eigenvalue is 4 or 0
    root = CovarianceRoot()(columns @ columns.T, rng.permutation(5 * prefers_cholesky))
    cost = (root * rng.normal(size=(5, 5))).sum()
    function = pytensor.function([columns], [root, cost, pt.grad(cost, columns)], mode=PYTHON)
    value = function(point)[0]
    assert_close(value @ value.T, point @ point.T)
    point = point @ (np.eye(rank) + 0.3 * prefers_cholesky * rng.normal(size=(rank, rank)))
    gradient = function(point)[2]
    step = 1e-6 * rng.normal(size=point.shape)
    change = (function(point + step)[1] - function(point - step)[1]) / 2
    assert_close((gradient * step).sum(), change, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("operation", [build_log_normalizer, build_least_squares])
def test_the_default_back_end_agrees_with_python(operation):
    example = EXAMPLES["sparse and dense constraints"]
    symbolic = analyze_pattern(example.rows, example.exact)
    default = compile_with_gradients(operation, symbolic, np.ones(2), mode=None)
    expected = compile_with_gradients(operation, symbolic, np.ones(2))(*get_arguments(example))
    for function in (default, pickle.loads(pickle.dumps(default))):
        for actual, expected_value in zip(function(*get_arguments(example)), expected, strict=True):
            assert_close(actual, expected_value)


@pytest.mark.slow
def test_nutpie_samples_a_marginal_posterior():
    example = stack_blocks((build_differences(20, 1), 1), (build_identity(20), 1), rhs_count=1)
    symbolic, rough = analyze_pattern(example.rows), np.arange(39) < 19
    with pm.Model() as model:
        x = pm.Normal("x")
        mass = build_log_normalizer(symbolic, example.rows.data, pt.exp(x * rough), example.targets)
        pm.Potential("mass", mass.sum() + 9.5 * x + CovarianceRoot()(x**2 * np.eye(1), [0]).sum())
    compiled_model = nutpie.compile_pymc_model(model)
    draws = nutpie.sample(compiled_model, chains=2, seed=1, progress_bar=False).posterior["x"]
    grid = np.linspace(-5, 5, 201)
    masses = [
        example._replace(weights=np.exp(x * rough)).factorize().log_normalizer[0] for x in grid
    ]
    density = np.exp(masses + 9.5 * grid + np.abs(grid) - grid**2 / 2)
    error = float(draws.std()) / np.sqrt(pm.stats.ess(draws.values))
    assert abs(float(draws.mean()) - grid @ density / density.sum()) < 4 * error


def test_a_value_and_its_gradient_share_one_factorization(monkeypatch):
    example, calls = EXAMPLES["smooth"], []
    symbolic = analyze_pattern(example.rows)
    factorize = symbolic.factorize
    monkeypatch.setattr(
        symbolic, "factorize", lambda *a, **k: calls.append(a) or factorize(*a, **k)
    )
    function = compile_with_gradients(build_log_normalizer, symbolic, np.ones(2))
    values, weights, targets = get_arguments(example)
    costs = [function(values, scale * weights, targets)[0] for scale in (1.5, 2.5)]
    assert len(calls) == 2 and costs[0] != costs[1]
