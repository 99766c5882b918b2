import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.mode import Mode
from pytensor.graph.replace import vectorize_graph
from pytensor.sparse import structured_dot
from scipy import sparse, special

import bayesq as bq
from bayesq.linalg.roots import compute_covariance_root, compute_precision_root
from bayesq.symbolic import graphs
from bayesq.symbolic.matrix import Matrix

GRAPHS = {
    "poisson": lambda x: pm.logp(pm.Poisson.dist(pt.exp(x)), np.arange(5)),
    "softplus and clip": lambda x: pt.softplus(x * 300) + pt.clip(x, -0.3, 0.2),
    "special": lambda x: pt.log1mexp(-(x**8)) + pt.tri_gamma(1 + x**2) + (3 * x).astype("int64"),
    "join with a constant": lambda x: pt.concatenate([x[::-1], np.arange(4.0), x[[0, 0, 3]]]),
    "scatter": lambda x: pt.zeros(3)[[0, 2, 0, 1, 1]].inc(x) + x.max() + (x > 0).sum() / 3,
    "gradient": lambda x: pt.grad(pt.logsumexp(x[:, None] * x), x),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_the_interpreter_agrees_with_pytensor(name):
    one, many = pt.dvector(), pt.dmatrix()
    graph = vectorize_graph(GRAPHS[name](one), {one: many})
    values = np.random.default_rng(0).standard_normal((410, 5))
    with pytensor.config.change_flags(mode="FAST_COMPILE"):  # inner graphs use the default mode
        expected = pytensor.function([many], graph, mode=Mode("py", None))(values)
    assert_allclose(
        graphs.compile_graph([many], [graph], native=False)(values)[0], expected, atol=1e-12
    )


def test_graphs_that_differ_only_in_data_are_compiled_once():
    def total(data, scale):
        x = pt.dvector()
        function = graphs.compile_graph([x], [pt.tanh(scale * x - data).sum()], native=False)
        return function(np.ones(len(data)))[0]

    total(np.arange(7.0), 3.0)
    before = graphs._compile_structure.cache_info().misses
    assert_allclose(total(np.arange(9.0), 0.7), np.tanh(0.7 - np.arange(9)).sum())
    assert graphs._compile_structure.cache_info().misses == before


def test_graphs_keep_their_own_sparse_and_shared_numbers():
    x, level = pt.dmatrix(), pytensor.shared(1.0)
    for scale in (2.0, 3.0):
        level.set_value(scale)
        product = structured_dot(scale * sparse.eye(2, format="csr"), x)
        for graph in (product, level * x):
            assert_allclose(
                graphs.compile_graph([x], [graph], native=False)(np.ones((2, 1)))[0], scale
            )


def test_symbolic_matrices_multiply_as_numbers_do():
    rng = np.random.default_rng(1)
    left, right = (
        sparse.random_array(s, density=0.4, rng=rng, format="csr") for s in [(5, 6), (6, 4)]
    )
    scale, vector = pt.dscalar(), rng.standard_normal(5)
    product = Matrix.from_numeric(left).scale_rows(scale * np.ones(5)) @ Matrix.from_numeric(right)
    graph = (product + product).transposed.dot(vector)
    (result,) = graphs.compile_graph([scale], [graph], native=False)(np.array(3.0))
    assert_allclose(result, 6 * vector @ (left @ right))


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("order", [0, 1, 2])
def test_roots_of_singular_precisions(kind, order):
    differences = np.diff(np.eye(200), order, axis=0) * np.geomspace(1e-3, 1e3, 200)
    precision = differences.T @ differences
    rows, null = compute_precision_root(kind(precision), "K")
    assert null.size == order
    scale = np.sqrt(precision.diagonal())
    assert_allclose(((rows.T @ rows) - precision) / scale / scale[:, None], 0, atol=1e-7)


@pytest.mark.parametrize(
    "root",
    [
        compute_covariance_root,
        compute_precision_root,
        lambda m, n: compute_precision_root(sparse.csr_array(m), n),
    ],
)
def test_an_indefinite_matrix_is_named(root):
    with pytest.raises(ValueError, match="M is indefinite"):
        root(np.array([[1.0, 2.0], [2.0, 1.0]]), "M")


def test_the_cache_key_does_not_depend_on_print_options():
    x = pt.dvector()
    with np.printoptions(precision=0, threshold=1, edgeitems=1):
        for bound, index in [(0.0, [0, 1, 3]), (0.5, [0, 2, 3])]:
            graph = pt.maximum(x, np.float64(bound))[np.array(index)]
            (actual,) = graphs.compile_graph([x], [graph], native=False)(np.arange(4.0))
            assert_allclose(actual, np.maximum(index, bound))


def test_subgraphs_of_the_data_are_evaluated_once(monkeypatch):
    x, counts, calls = pt.dvector(), np.arange(5.0), []
    gammaln = special.gammaln
    monkeypatch.setattr(special, "gammaln", lambda y: calls.append(y) or gammaln(y))
    function = graphs.compile_graph([x], [pt.sinh(x) - pt.gammaln(counts + 3)], native=False)
    for value in range(3):
        assert_allclose(function(value + counts)[0], np.sinh(value + counts) - gammaln(counts + 3))
    assert len(calls) == 1


def accumulate_by_scan(f):
    return pytensor.scan(
        lambda x, total: total / 2 + x, [f], [pt.zeros((), "float64")], return_updates=False
    )[-1]


DATA_DEPENDENT = {
    "median": (pt.median, np.median),
    "mask": (lambda f: f[f > 0].sum(), lambda f: f[f > 0].sum()),
    "mask length": (lambda f: f[f > 0].shape[0] * 1.0, lambda f: (f > 0).sum()),
    "masked update": (lambda f: f[f < 0].set(0), lambda f: np.maximum(f, 0)),
    "nonzero": (lambda f: f[pt.nonzero(f > 0)[0]].sum(), lambda f: f[f > 0].sum()),
    "scalar branch": (lambda f: pytensor.ifelse(f[0] > 0, f[1], f[2]), lambda f: f[2 - (f[0] > 0)]),
    "branches of two lengths": (
        lambda f: pytensor.ifelse(f[0] > 0, f[:2], f[2:]).sum(),
        lambda f: (f[:2] if f[0] > 0 else f[2:]).sum(),
    ),
    "slice": (lambda f: f[: f.argmax()].sum(), lambda f: f[: f.argmax()].sum()),
    "index": (lambda f: f[f.argmin()], np.min),
    "range": (
        lambda f: pt.arange(f.argmax()).sum() * f[0],
        lambda f: sum(range(f.argmax())) * f[0],
    ),
    "unique": (lambda f: pt.unique(f.round()).sum(), lambda f: np.unique(f.round()).sum()),
    "scan": (accumulate_by_scan, lambda f: f @ 0.5 ** np.arange(len(f))[::-1]),
    "sort": (lambda f: pt.sort(f)[1], lambda f: np.sort(f)[1]),
    "search": (lambda f: pt.searchsorted(pt.sort(f), 0.0) * 1.0, lambda f: (f < 0).sum()),
    "interpolation": (
        lambda f: pt.interp(0.1, pt.sort(f), np.arange(6.0)),
        lambda f: np.interp(0.1, np.sort(f), np.arange(6.0)),
    ),
    "determinant": (
        lambda f: pt.linalg.det(f[:4].reshape((2, 2))),
        lambda f: f[0] * f[3] - f[1] * f[2],
    ),
    "convolution": (
        lambda f: pt.signal.convolve1d(f, f[:2], mode="valid"),
        lambda f: np.convolve(f, f[:2], "valid"),
    ),
    "sparse product": (
        lambda f: structured_dot(sparse.csr_matrix(np.tri(6)), f[:, None])[:, 0],
        np.cumsum,
    ),
}


@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_a_question_may_be_any_graph(name):
    symbolic, numeric = DATA_DEPENDENT[name]
    problem = bq.Problem(bq.Grid(x=np.arange(6.0)), bq.independent(1))
    belief = bq.sample(problem, 10, random_seed=0)
    expected = [numeric(f) for f in belief.draws().values.reshape(-1, 6)]
    assert_allclose(
        belief.draws(bq.question(symbolic)).values.ravel(), np.ravel(expected), atol=1e-12
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["median", "mask", "scan"])
def test_an_observed_question_may_be_any_graph(name):
    symbolic, numeric = DATA_DEPENDENT[name]
    data = bq.question(symbolic).observed(1.5, noise=1)
    problem = bq.Problem(bq.Grid(x=np.arange(3.0)), bq.independent(1), data)
    draws = bq.sample(problem, cores=1, random_seed=0, progressbar=False).draws().values
    prior = np.random.default_rng(0).standard_normal((50_000, 3))
    weights = np.exp(-((np.array([numeric(f) for f in prior]) - 1.5) ** 2) / 2)
    errors = [1 / np.sqrt(pm.stats.ess(draws[..., node])) for node in range(3)]
    assert (
        np.abs(draws.mean((0, 1)) - weights @ prior / weights.sum()) < 4 * np.array(errors)
    ).all()
