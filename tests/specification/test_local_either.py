import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesq as bq
from tests.specification.factor_tools import build_derivatives, build_log_factor

X = np.array([0.0, 1, 2])
GRID = bq.Grid(x=X)
F = np.random.default_rng(0).normal(size=(6, 3))


def compute_mixture_log_density(means, sds, weights):
    terms = [w * stats.norm.pdf(F, m, s) for m, s, w in zip(means, sds, weights, strict=True)]
    return np.log(sum(terms) / sum(weights)).sum(axis=1)


@pytest.mark.parametrize(
    ("statement", "means", "sds", "weights"),
    [
        (bq.local_either([0, np.sin], 0.5), [0, np.sin(X)], [0.5] * 2, [1, 1]),
        (bq.local_either(np.array([X, -X]), np.array([1, 2])), [X, -X], [1, 2], [1, 1]),
        (bq.local_either([0, 1, 2], 1, weights=[1, 0, 3]), [0, 1, 2], [1] * 3, [1, 0, 3]),
        (bq.local_either([0, 1], [X + 1, 1], [lambda x: x, 1]), [0, 1], [X + 1, 1], [X, 1]),
        (
            bq.local_either(
                pd.DataFrame({"a": X, "b": -X}, index=X)[::-1],
                sd={"b": 2, "a": 1},
                weights=pd.Series({"b": 1, "a": 3}),
            ),
            [X, -X],
            [1, 2],
            [3, 1],
        ),
    ],
)
def test_the_density_is_a_mixture_at_each_node(statement, means, sds, weights):
    assert_allclose(
        build_log_factor(statement, GRID)(F), compute_mixture_log_density(means, sds, weights)
    )


def test_beta_multiplies_the_precision_and_leaves_the_weights():
    statement = pickle.loads(pickle.dumps(bq.local_either([-1, 1], 1, weights=[1, 3])))
    assert_allclose(
        build_log_factor(statement, GRID, beta=4)(F),
        compute_mixture_log_density([-1, 1], [0.5] * 2, [1, 3]),
    )


def test_parameters_may_be_unknowns():
    sd, level = bq.unknown("sd", pm.HalfNormal.dist()), bq.unknown("level", pm.Normal.dist())
    odds = bq.unknown("odds", pm.Dirichlet.dist([1, 1]))
    statement = bq.local_either([0, level], sd, odds)
    values = {"sd": np.array([0.7]), "level": np.array([2.0]), "odds": np.array([[0.2, 0.8]])}
    actual = build_log_factor(statement, GRID, unknowns=values)(F)
    assert_allclose(actual, compute_mixture_log_density([0, 2], [0.7] * 2, [1, 4]))
    assert len(bq.Problem(GRID, statement).form.unknowns) == 3


def test_the_nearest_template_determines_the_tail_gradient():
    _, gradient, hessian = build_derivatives(bq.local_either([-1, 1], 0.01), GRID)([-50, 0, 50])
    assert_allclose(gradient, [49e4, 0, -49e4], atol=1e-6)
    assert_allclose(np.diag(hessian), [-1e4, 1e8 - 1e4, -1e4])


def test_alone_it_is_proper_and_normalized():
    local = bq.local_either([-1, 1], 0.3)
    for prior in (local, local | bq.matern(1, 2)):
        problem = bq.Problem(GRID, prior)
        assert not problem.prior_is_conditioned
        assert not any(any(group.normalizers) for group in problem.form.groups)
    for prior in (local & bq.matern(1, 2), local & bq.bounded(0, None), local & local):
        assert bq.Problem(GRID, prior).prior_is_conditioned


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: bq.local_either(3, 1), TypeError, "list or dict"),
        (lambda: bq.local_either([], 1), ValueError, "1 to 100 templates"),
        (lambda: bq.local_either([bq.independent(1)], 1), TypeError, "not concepts"),
        (lambda: bq.local_either([0, 1], 0), ValueError, "sd must be positive"),
        (lambda: bq.local_either([0, 1], [1, 1, 1]), ValueError, "2 templates"),
        (lambda: bq.local_either({"a": 0}, {"b": 1}), ValueError, "the templates are"),
        (lambda: bq.local_either([0, 1], 1, [1, -1]), ValueError, "weights must be"),
        (lambda: bq.Problem(GRID, bq.local_either([0, 1], 1, [X, 0])), ValueError, "all zero"),
        (lambda: bq.Problem(GRID, bq.local_either([0, [1, 2]], 1)), ValueError, "template"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
