"""Log densities on batches, interpreted and not compiled."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor.special import xlog1py, xlogy

from bayesq.symbolic.graphs import compile_graph, vectorize_outputs
from bayesq.symbolic.logics import compute_logsumexp


def test_operations_that_hold_a_graph_run_without_it(monkeypatch):
    monkeypatch.setattr(OpFromGraph, "perform", None)  # which would compile that graph
    x, a = pt.dmatrix(), np.array([[0.5, 2, 3], [1, 4, 0.1]])
    graphs = [
        compute_logsumexp(x)[0],
        pt.logsumexp(x),
        pt.logaddexp(x, 2 * x),
        xlogy(x, x),
        xlog1py(x, x),
    ]
    e = np.exp(a)
    expected = [np.log(e.sum(0)), np.log(e.sum()), np.log(e + e**2), a * np.log(a), a * np.log1p(a)]
    for actual, expected_value in zip(
        compile_graph([x], graphs, native=False)(a), expected, strict=True
    ):
        np.testing.assert_allclose(actual, expected_value)


def test_logsumexp_of_minus_infinity_is_minus_infinity():
    x = pt.dmatrix()
    (actual,) = compile_graph([x], [compute_logsumexp(x)[0]], native=False)(
        np.array([[-np.inf, 900]] * 2)
    )
    np.testing.assert_allclose(actual, [-np.inf, 900 + np.log(2)])


def test_invalid_parameters_affect_only_their_own_row():
    rates, rows = pt.dvector(), pt.dmatrix()
    graphs = vectorize_outputs([pm.logp(pm.Poisson.dist(rates), 0).sum()], {rates: rows})
    (actual,) = compile_graph([rows], graphs, native=False)(
        np.array([[1, 2], [np.nan, 1], [3, -1]])
    )
    np.testing.assert_allclose(actual, [-3, -np.inf, -np.inf])
