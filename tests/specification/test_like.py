"""`like` describes a new curve, however few the examples."""

import numpy as np
import pytest

import bayesq as bq

X = np.arange(10.0)
GRID = bq.Grid(x=X)


@pytest.mark.parametrize("curve_count", [3, 5, 30])
def test_intervals_cover_new_curves(curve_count):
    rng = np.random.default_rng(curve_count)
    covariance = np.exp(-np.abs(X[:, None] - X) / 3) * np.outer(1 + X, 1 + X)
    coverages = []
    for _ in range(100):
        curves = rng.multivariate_normal(X, covariance, curve_count + 30)
        belief = bq.sample(bq.Problem(GRID, bq.like(curves[:curve_count])))
        errors = np.abs(curves[curve_count:] - belief.mean().values)
        coverages.append((errors < 1.598 * belief.sd().values).mean())
    assert abs(np.mean(coverages) - 0.89) < 4 * np.std(coverages) / 10


@pytest.mark.parametrize("constant", [[0, 0, 0], [0.3, 0.1 + 0.2, 0.3]])
def test_a_constant_column_yields_to_a_precise_answer(constant):
    examples = np.column_stack([constant, [1, 2, 3], [2, 2.5, 1]])
    data = bq.value(0).observed(5, noise=0.1)
    belief = bq.sample(bq.Problem(bq.Grid(x=range(3)), bq.like(examples), data))
    assert belief.mean(bq.value(0)) == pytest.approx(5, abs=0.1)
    assert belief.sd(bq.value(0)) == pytest.approx(0.1, rel=0.02)


def test_equal_curves_raise():
    with pytest.raises(ValueError, match="all equal"):
        bq.Problem(GRID, bq.like([X, X, X]))
