"""Phase diagrams of larger problems, against dense algebra and `find_map`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesq as bq

pytestmark = pytest.mark.slow

X = np.linspace(0, 3, 12)
R = np.sqrt(3) * abs(X[:, None] - X)
COVARIANCE = (1 + R) * np.exp(-R)


def assert_modes_match_find_map(diagram):
    for value, problem in zip(diagram.values, diagram.problems, strict=True):
        stable = [b for b in diagram.branches if b.stable and value in b.parameter]
        found = np.array([b.values.sel({diagram.name: value}) for b in stable])
        modes = bq.find_map(problem).modes
        assert len(found) == len(modes)
        for mode in modes:
            assert abs(found - mode.values.values).max(axis=1).min() < 1e-6


@pytest.mark.parametrize(("scale", "level"), [(1, 0), (1e-9, 0), (1e9, 1e12)])
def test_two_gaussians_split_when_they_are_two_sds_apart(scale, level):
    """The Matérn concept has hidden variables, which must not count in the distance."""
    near, wave = bq.matern(scale, 1), scale * np.sin(X)
    problem = bq.Problem(bq.Grid(x=X), near.around(level + wave) | near.around(level - wave))
    diagram = bq.phase_diagram(problem, [0.1, 1e3])
    assert_allclose(diagram.critical, 1 / (np.sin(X) @ np.linalg.solve(COVARIANCE, np.sin(X))))
    single = stats.multivariate_normal(cov=COVARIANCE / 1e3).entropy() + 12 * np.log(scale)
    assert_allclose(diagram.entropy[1e3], single + np.log(2))


@pytest.mark.parametrize("betas", [[2, 2.9, 4], [2, 2.9, 3, 4]])
def test_three_templates_at_equal_distances(betas):
    """The mean-field Potts model: three folds, then the centre loses two directions at once."""
    prior = bq.either([bq.independent(1).around(corner) for corner in np.eye(3)])
    diagram = bq.phase_diagram(bq.Problem(bq.Grid(x=range(3)), prior), betas)
    assert_allclose(diagram.critical, [2.745644] * 3 + [3], rtol=1e-6)
    assert diagram.table["modes"][[2, 2.9, 4]].tolist() == [1, 4, 3]


def test_four_templates_need_draws_for_their_entropy():
    prior = bq.either([bq.independent(1).around(k * t) for k, t in enumerate(np.eye(4), 1)])
    diagram = bq.phase_diagram(bq.Problem(bq.Grid(x=range(4)), prior), [0.2, 2], random_seed=0)
    assert_modes_match_find_map(diagram)
    rng, centres = np.random.default_rng(1), np.diag([1.0, 2, 3, 4])
    draws = rng.normal(centres[rng.integers(4, size=100_000)], 0.5**0.5)
    logs = np.log(np.mean([stats.multivariate_normal(c, 0.5).pdf(draws) for c in centres], axis=0))
    error = np.hypot(stats.sem(logs), diagram.table["entropy_se"][2])
    assert abs(diagram.entropy[2] + logs.mean()) < 4 * error


def test_alternatives_with_different_operators():
    prior = bq.matern(1, 1).around(1) | bq.independent(0.8).around(-1)
    problem = bq.Problem(bq.Grid(x=[0, 1, 2]), prior, bq.value(0).observed(0.3, noise=1))
    diagram = bq.phase_diagram(problem, [0.05, 0.5, 30], random_seed=0)
    assert diagram.kinds == ("fold",)
    assert_modes_match_find_map(diagram)
    belief = bq.sample(diagram.problems[-1])
    r = np.sqrt(3) * abs(np.arange(3)[:, None] - np.arange(3))
    entropy = stats.entropy(belief.weights)  # the two lie far apart
    for weight, cov in zip(belief.weights, [(1 + r) * np.exp(-r), 0.64 * np.eye(3)], strict=True):
        posterior = np.linalg.inv(30 * (np.linalg.inv(cov) + np.diag([1, 0, 0])))
        entropy += weight * stats.multivariate_normal(cov=posterior).entropy()
    assert abs(diagram.entropy[30] - entropy) < 4 * diagram.table["entropy_se"][30]
    assert_allclose(diagram.free_energy[30], -belief.log_evidence / 30)


def test_a_concept_with_few_free_functions():
    line = bq.basis(np.column_stack([np.ones(12), X]), sd=1)
    diagram = bq.phase_diagram(bq.Problem(bq.Grid(x=X), line.around(2) | line.around(-2)), [0.1, 1])
    assert_allclose(diagram.critical, 0.25)
    assert diagram.entropy.isna().all()


def test_an_or_at_each_node():
    prior = bq.local_either([-1, 1], 1) & bq.smooth(order=1, sd=0.3)
    problem = bq.Problem(bq.Grid(x=range(2)), prior, bq.value(0).observed(0.2, noise=2))
    diagram = bq.phase_diagram(problem, [0.5, 1, 3])
    assert diagram.kinds == ("fold",)
    assert_modes_match_find_map(diagram)
    y = np.linspace(-12, 12, 1201)
    own = np.exp(-1.5 * (y - 1) ** 2) + np.exp(-1.5 * (y + 1) ** 2)
    density = np.outer(own * np.exp(-1.5 * (y - 0.2) ** 2 / 4), own)
    density *= np.exp(-1.5 * (y[:, None] - y) ** 2 / 0.09)
    means = [density.sum(axis=axis) @ y / density.sum() for axis in (1, 0)]
    assert_allclose(diagram.mean[-1], means, rtol=1e-6)
    assert_allclose(diagram.entropy[3], stats.entropy(density.ravel()) + 2 * np.log(0.02), 1e-6)


def test_a_nondifferentiable_mode_raises():
    problem = bq.Problem(
        bq.Grid(x=[0]), bq.penalty(3 * (bq.value() - 0.3).apply(abs)) & bq.independent(1)
    )
    with pytest.raises(ValueError, match="not differentiable"):
        bq.phase_diagram(problem, [1, 2])
