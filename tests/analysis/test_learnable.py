import pickle

import numpy as np
import pymc as pm
import pytest
from scipy import integrate, special, stats

import bayesq as bq
from bayesq.analysis.generalization import learnable
from tests import dense

GRID = bq.Grid(x=range(4))
FIRST = bq.value(0).observed(0.3, noise=1)
INDEPENDENT = bq.independent(1)
ONLY, HALF, ALL = [True, False, False, False], [True, True, False, False], [True] * 4
PAIRS = np.kron(np.eye(2), [[1, 0.5], [0.5, 1]])


def build_scale_hyperparameter(name="scale", parent=1):
    return bq.unknown(name, pm.HalfNormal.dist(parent))


def build_two_mixtures():
    left, right = (bq.independent(1).where(w) for w in ([1, 1, 0, 0], [0, 0, 1, 1]))
    return (left.around(1) | left.around(-1)) & (right.around(1) | right.around(-1))


def build_hierarchical_prior():
    parent = build_scale_hyperparameter("parent")
    return bq.independent(
        [
            build_scale_hyperparameter("a", parent),
            build_scale_hyperparameter("b", parent),
            build_scale_hyperparameter("c"),
            1,
        ]
    )


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (INDEPENDENT, ONLY),
        (None, ONLY),
        (bq.matern(1, 1), ALL),
        (bq.matern(1, 0.01), ALL),
        (bq.smooth(order=1, sd=1), ALL),
        (bq.smooth(order=2, sd=1), ONLY),
        (bq.kernel(PAIRS), HALF),
        (bq.kernel(np.eye(4) + 0.4 * (np.eye(4, k=1) + np.eye(4, k=-1))), HALF),
        (bq.matern(1, 2, nu=0.5) & bq.value(2).observed(1, noise=0), HALF),
        (INDEPENDENT & (bq.value(0) + bq.value(1)).observed(1, noise=1), HALF),
        (INDEPENDENT + bq.basis([[1], [1], [0], [0]], sd=1), HALF),
        (INDEPENDENT.around(1) | INDEPENDENT.around(-1), ALL),
        (INDEPENDENT.around([1, 1, 0, 0]) | INDEPENDENT, HALF),
        (INDEPENDENT.around([0, 1, 1, 1]) | INDEPENDENT, ONLY),
        (bq.independent([2, 2, 1, 1]) | INDEPENDENT, HALF),
        (build_two_mixtures(), HALF),
        (
            bq.either(
                [
                    INDEPENDENT.around(t)
                    for t in ([0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [1, 1, 1, 0])
                ]
            ),
            HALF,
        ),
        (bq.local_either([1, -1], sd=1), ONLY),
        (bq.independent(build_scale_hyperparameter()), ALL),
        (INDEPENDENT.around([1, 1, 0, 0], scale=build_scale_hyperparameter()), HALF),
        (
            bq.independent(
                [build_scale_hyperparameter("a"), build_scale_hyperparameter("b"), 1, 1]
            ),
            ONLY,
        ),
        (build_hierarchical_prior(), HALF),
        (INDEPENDENT & bq.bounded(0, 1), ONLY),
        (INDEPENDENT & bq.value().between(upper=build_scale_hyperparameter()), ALL),
        (INDEPENDENT & (bq.value(0) - bq.value(1)).between(0), HALF),
        (bq.kernel(PAIRS) & (bq.value(1) - bq.value(2)).between(0), ALL),
        (bq.increasing(), ALL),
        ((INDEPENDENT & bq.value([0, 1]).between(0)) | INDEPENDENT, HALF),
    ],
)
def test_nodes_that_depend_on_one_observation(prior, expected):
    assert list(learnable(bq.Problem(GRID, prior, FIRST))) == expected


def test_shared_nodes_do_not_imply_dependence():
    total = (bq.value(0) + bq.value(1)).observed(1, noise=1)
    gap = bq.value(0) - bq.value(1)
    assert not learnable(bq.Problem(GRID, INDEPENDENT, total), gap)
    assert learnable(bq.Problem(GRID, bq.independent([1, 2, 1, 1]), total), gap)
    walk = bq.Problem(GRID, bq.smooth(order=1, sd=1), FIRST)
    steps = bq.value([1, 2, 3]) - bq.value([0, 1, 2])
    assert list(learnable(walk, steps)) == [False] * 3
    assert list(learnable(walk.observe(bq.value(2).observed(0, noise=1)), steps)) == [
        True,
        True,
        False,
    ]


def test_nonlinear_questions_devices_and_missing_answers():
    counts = bq.value([0, 1]).exp().observed([3, np.nan], device=bq.devices.Poisson())
    problem = bq.Problem(GRID, INDEPENDENT, counts)
    assert list(learnable(problem, bq.value().exp())) == ONLY
    assert learnable(problem, bq.value([0, 3]).max()) and not learnable(
        problem, bq.value([1, 3]).max()
    )
    assert not any(learnable(bq.Problem(GRID, bq.matern(1, 1))))
    noise = build_scale_hyperparameter()
    shared = bq.Problem(
        GRID, bq.independent([1, noise, 1, 1]), bq.value(0).observed(1, noise=noise)
    )
    assert list(learnable(shared)) == HALF


@pytest.mark.parametrize("seed", range(12))
def test_only_learnable_entries_change_under_a_refit(seed):
    rng, grid = np.random.default_rng(seed), bq.Grid(x=range(6))
    unit, offset = rng.choice([1e-9, 1, 1e9]), rng.choice([0, 1e4])
    labels = rng.integers(4, size=6)
    covariance = (np.eye(6) + (labels[:, None] == labels)) * unit**2
    templates = (rng.random((2, 6)) < 0.3) * unit + offset * unit
    prior = bq.either([bq.kernel(covariance).around(t) for t in templates])
    data = bq.value(rng.choice(6, 2)).observed((rng.normal(size=2) + offset) * unit, noise=unit)
    problem = bq.Problem(grid, prior, data)
    moved = abs(bq.sample(problem).mean() - bq.sample_prior(problem).mean()) > 1e-8 * unit
    assert list(learnable(problem)) == moved.values.tolist()


@pytest.mark.parametrize("noise", [[0.3, 0.5, 1], [0.3, 0, 1]])
def test_gaussian_information_and_shares_match_dense_formulas(noise):
    x, at, noise = np.arange(8.0), np.array([1, 2.5, 6]), np.array(noise)
    covariance, rows = (
        dense.compute_matern_covariance(x, 2, 3),
        dense.build_interpolation_matrix(x, at),
    )
    data = bq.value(at).observed([5, 1, 2], noise=noise, name="gauge")
    result = learnable(bq.Problem(bq.Grid(x=x), bq.kernel(covariance), data))

    def sd(kept):
        return dense.compute_posterior([(0, covariance)], rows[kept], at[kept], noise[kept]).sd

    np.testing.assert_allclose(result.information, np.log(2 / sd([0, 1, 2])))
    owed = np.log([sd(rest) / sd([0, 1, 2]) for rest in ([1, 2], [0, 2], [0, 1])])
    np.testing.assert_allclose(result.owed, owed, atol=1e-10)
    np.testing.assert_allclose(result.shares, owed / owed.sum(axis=0), atol=1e-9)
    assert result.shares.answer.values.tolist() == ["gauge[0]", "gauge[1]", "gauge[2]"]
    assert not result.information_se.any()
    assert pickle.loads(pickle.dumps(result)).shares.equals(result.shares)


def test_flat_priors_and_exact_answers_give_infinite_information():
    walk = bq.Problem(GRID, bq.smooth(order=1, sd=1), bq.value([0, 2]).observed([0, 1], noise=1))
    assert np.isinf(learnable(walk).information).all()
    np.testing.assert_allclose(learnable(walk, bq.value(1)).owed, np.log(2) / 2)
    rise = learnable(walk, bq.value(2) - bq.value(0))
    np.testing.assert_allclose(rise.information, np.log(2) / 2)
    exact = learnable(
        bq.Problem(GRID, INDEPENDENT, bq.value([0, 1]).observed([1, 1], noise=[0, 1]))
    )
    assert exact.information.values.tolist() == pytest.approx([np.inf, np.log(2) / 2, 0, 0])
    assert exact.shares.values.tolist() == [[1, 0, 0, 0], [0, 1, 0, 0]]


def compute_sign_information(sd):
    """The information about a fair sign that is read with this noise."""

    def density(y):
        return stats.norm.pdf(y, [-1, 1], sd).mean()

    return integrate.quad(lambda y: special.entr(density(y)), -12, 12)[0] - stats.norm.entropy(
        0, sd
    )


@pytest.mark.parametrize("noise", [0.6, pytest.param(0, marks=pytest.mark.slow)])
def test_an_or_carries_information_between_independent_nodes(noise):
    # The last node is as good as the alternative itself.
    usual = bq.independent([0.8, 0.8, 0.8, 1e-3])
    data = bq.value([0, 1]).observed([0, 0], noise=noise)
    problem = bq.Problem(GRID, usual.around(1) | usual.around(-1), data)
    result = learnable(problem, bq.value(3), repeats=100, random_seed=0)
    sd = np.hypot(0.8, noise)
    both, error = compute_sign_information(sd / 2**0.5), result.information_se.item()
    assert abs(result.information - both) < 4 * error < 0.1
    np.testing.assert_allclose(result.owed, both - compute_sign_information(sd), atol=4 * 0.03)


def test_leaving_out_an_answer_of_a_mixture_is_a_refit(monkeypatch):
    prior = bq.matern(1, 2).around([0, 1, 2, 1]) | bq.matern(0.5, 1)
    problem = bq.Problem(GRID, prior, bq.value([0, 1.5, 3]).observed([0, 0, 0], noise=0.5))
    quick = learnable(problem, repeats=3, random_seed=0).owed
    monkeypatch.setattr(bq.generalization.gaussian_information, "_MIN_RESIDUAL_FRACTION", 2)
    np.testing.assert_allclose(quick, learnable(problem, repeats=3, random_seed=0).owed, rtol=1e-6)


@pytest.mark.slow
def test_a_monotone_link_keeps_the_information():
    data = bq.value([0, 1, 3]).observed([0, 0, 0], noise=[0.2, 2, 1])
    problem = bq.Problem(GRID, bq.matern(1, 2), data)
    exact, drawn = (
        learnable(problem, q, repeats=60, random_seed=0) for q in (bq.value(), bq.value().exp())
    )
    assert (abs(drawn.information - exact.information) < 4 * drawn.information_se).all()
    assert drawn.information_se.max() < 0.12
    # The divergence of one data set has an sd of at most 1/√2.
    np.testing.assert_allclose(drawn.owed, exact.owed, atol=4 / np.sqrt(2 * 60))
    assert drawn.shares.argmax("answer")[[0, 3]].values.tolist() == [0, 2]


@pytest.mark.slow
def test_an_unknown_level_is_a_basis_function():
    data = bq.value([0, 1]).observed([0, 0], noise=1)
    level = bq.unknown("level", pm.Normal.dist(0, 2))
    drawn = learnable(bq.Problem(GRID, INDEPENDENT.around(level), data), random_seed=0)
    exact = learnable(bq.Problem(GRID, INDEPENDENT + bq.basis(np.ones((4, 1)), sd=2), data))
    assert (abs(drawn.information - exact.information) < 4 * drawn.information_se).all()
    assert drawn.shares.argmax("answer")[:2].values.tolist() == [0, 1]


def test_errors_name_the_cause():
    rough = bq.smooth(order=1, sd=1)
    result = learnable(bq.Problem(GRID, rough | rough.around([0, 1, 0, 1]), FIRST))
    assert all(result) and np.isinf(result.information).all()
    with pytest.raises(ValueError, match="leaves the level free"):
        _ = result.shares
    with pytest.raises(ValueError, match="has no share"):
        _ = learnable(
            bq.Problem(GRID, INDEPENDENT, FIRST | bq.value(0).observed(2, noise=1))
        ).shares
    with pytest.raises(TypeError, match="question must be a Question"):
        learnable(bq.Problem(GRID, INDEPENDENT), [0, 1])
