"""Independent bimodal nodes give one posterior mode for each combination of components."""

import numpy as np
import pytest
from scipy import special

import bayesq as bq

SD = 0.1
VARIANCE = 1 + SD**2


def build_ambiguous_problem(count):
    y = 0.2 * np.random.default_rng(0).normal(size=count)
    data = bq.value().observed(y, noise=1)
    return y, bq.Problem(bq.Grid(x=range(count)), bq.local_either([-1, 1], sd=SD), data)


def compute_component_mean(template, y):
    return (template + SD**2 * y) / VARIANCE


def test_laplace_lists_every_mode_of_a_few_choices():
    y, problem = build_ambiguous_problem(5)
    belief = bq.laplace(problem, random_seed=0)
    assert len(belief.modes) == 2**5
    expected = compute_component_mean(2 * special.expit(2 * y / VARIANCE) - 1, y)
    np.testing.assert_allclose(belief.mean(), expected, atol=1e-8)


def test_laplace_raises_when_modes_cannot_be_enumerated():
    with pytest.raises(ValueError, match=r"more modes than can be listed.*bq\.sample"):
        bq.laplace(build_ambiguous_problem(30)[1])


def test_find_map_reaches_the_highest_of_very_many_modes_and_gives_no_evidence():
    y, problem = build_ambiguous_problem(30)
    point = bq.find_map(problem)
    np.testing.assert_allclose(point.mean(), compute_component_mean(np.sign(y), y), atol=1e-8)
    assert point.diagnostics["modes_missing"]
    with pytest.raises(ValueError, match=r"bq\.sample"):
        _ = point.log_evidence
