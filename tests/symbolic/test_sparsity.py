"""Hessian patterns from the graph, against dense Hessians."""

import numpy as np
import pytensor.tensor as pt
import pytest

from bayesq.symbolic.interpreter import interpret_graph
from bayesq.symbolic.sparsity import GraphSparsity

ROWS, COLUMNS = np.array([0, 0, 1, 2]), np.array([3, 4, 4, 5])
BANDED = np.eye(6) + np.eye(6, k=1)
FUNCTIONS = {
    "separable": lambda x: x.exp().sum(),
    "chain": lambda x: ((x[1:] - x[:-1]) ** 2).sum(),
    "crossed effects": lambda x: (x[ROWS] + x[COLUMNS]).exp().sum(),
    "shared scale": lambda x: ((x[1:] / x[0]) ** 2).sum(),
    "sparse product": lambda x: (BANDED @ x).exp().sum(),
    "row reductions": lambda x: pt.logsumexp(x.reshape((2, 3)), axis=1).sum(),
    "increment": lambda x: pt.zeros(3)[ROWS].inc(x[:4]).exp().sum() + (x[4:] ** 2).sum(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_pattern_equals_that_of_the_dense_hessian(name):
    x, point = pt.tensor(shape=(6,)), np.linspace(0.5, 1.2, 6)
    value = FUNCTIONS[name](x)
    evaluate = interpret_graph([x], [value])

    def compute_difference(a, b):
        return sum(s * t * evaluate(point + s * a + t * b)[0] for s in (1, -1) for t in (1, -1))

    steps = 0.01 * np.eye(6)
    expected = np.array([[abs(compute_difference(a, b)) > 1e-10 for a in steps] for b in steps])
    pattern = GraphSparsity([value], x, {x: point}).build_hessian_pattern(np.ones(6, bool))
    assert np.array_equal(pattern.toarray(), expected)
