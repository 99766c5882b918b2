"""Each statement's energy equals its PyMC log density, normaliser included."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorConstant
from scipy import integrate, special, stats

import bayesq as bq
from tests import dense
from tests.inference.pymc.models import (
    PYTHON,
    ModelEvaluator,
    compute_gaussian_moments,
    draw_ancestrally,
)

X = np.array([0.0, 0.7, 1.5, 2.0, 3.1])
GRID, ONE, TWO = bq.Grid(x=X), bq.Grid(x=[0]), bq.Grid(x=[0, 1])
AT, Y = [0.2, 1.5, 2.9], np.array([0.3, -0.4, 1.0])
DATA = bq.value(AT).observed(Y, noise=0.5)
A = dense.build_interpolation_matrix(X, AT)
K = np.linalg.inv(dense.compute_matern_covariance(X, 1.2, 0.8, 0.5))
F = np.array([0.4, -0.2, 0.1, 0.9, 1.3])
READINGS = bq.value([0.5, 2.5]).noisy(0.3)
LINE = bq.basis({"level": np.ones(5), "slope": X}, sd=[np.inf, 1])

GAUSSIAN = {
    "independent": bq.independent([1, 2, 3, 1, 2]).around(np.sin),
    "quadratic": bq.quadratic(K).around(1),
    "matern": bq.matern(1.5, 2, nu=2.5).around(X),
    "smooth": bq.smooth(order=2, sd=2),
    "centered": bq.smooth(order=1, sd=2).centered(),
    "singular kernel": bq.kernel(np.outer(X, X) + 1),
    "sum": bq.matern(1, 1).named("wiggle") + LINE,
    "and": bq.kernel(np.outer(X, X) + 1) & bq.matern(1, 1).around(1),
    "where": bq.matern(1, 1).where([1, 2, 0, 1, 1]),
    "exact": bq.matern(1, 1) & bq.value([0.1, 3]).observed([1, 2], noise=[0, 0.1]),
    "exact and flat": bq.smooth(order=2, sd=1) & bq.integral().observed(1, noise=0),
    "noisy readings": bq.independent(1) & READINGS.sum().observed(1, noise=0.2),
}


@pytest.mark.parametrize("name", GAUSSIAN)
def test_a_gaussian_model_has_the_moments_and_evidence_of_the_closed_form(name):
    problem = bq.Problem(GRID, GAUSSIAN[name], DATA, beta=1.7)
    mean, sd, log_mass = compute_gaussian_moments(bq.to_pymc(problem))
    belief = bq.sample(problem)
    np.testing.assert_allclose(mean, belief.mean(), atol=1e-7)
    np.testing.assert_allclose(sd, belief.sd(), atol=1e-6)
    if name != "exact and flat":  # an improper prior is not divided by its mass
        assert log_mass == pytest.approx(belief.log_evidence, abs=1e-7)


@pytest.mark.parametrize("centered", [True, False])
def test_both_forms_equal_the_dense_posterior(centered):
    model = bq.to_pymc(bq.Problem(GRID, bq.matern(1.5, 2).around(1), DATA), centered=centered)
    expected = dense.compute_posterior([(1, dense.compute_matern_covariance(X, 1.5, 2))], A, Y, 0.5)
    mean, sd, log_mass = compute_gaussian_moments(model)
    assert [v.name for v in model.value_vars] == ["f" if centered else "f_white__"]
    np.testing.assert_allclose([mean, sd], [expected.mean, expected.sd], atol=1e-8)
    assert log_mass == pytest.approx(expected.log_evidence)


def test_domains_label_the_function():
    mask = np.array([[True, True, False], [True, True, True]])
    days = pd.date_range("2024-01-01", periods=4)
    graph = bq.Graph(np.ones((3, 3)) - np.eye(3), labels=["a", "b", "c"])
    for domain, dims in [
        (bq.Grid(x=[0, 1], y=[0, 1, 2]), ("x", "y")),
        (bq.Grid(x=[0, 1], y=[0, 1, 2], mask=mask), ("node",)),
        (bq.Grid(time=days, unit="1D"), ("time",)),
        (graph, ("node",)),
    ]:
        data = bq.value().observed(np.arange(domain.size), noise=1)
        problem = bq.Problem(domain, bq.sobolev([1, 1]), data)
        model, expected = bq.to_pymc(problem), bq.sample(problem).mean().values.ravel()
        assert tuple(model.named_vars_to_dims["f"]) == dims
        np.testing.assert_allclose(
            compute_gaussian_moments(model)[0], expected[~np.isnan(expected)]
        )


def test_a_mixture_is_one_normalized_variable_with_responsibilities():
    prior = bq.either({"a": bq.quadratic(K).around(1), "b": bq.independent(2)}, weights=[1, 3])
    model = bq.to_pymc(bq.Problem(GRID, prior, DATA), centered=True)
    logp, responsibilities = ModelEvaluator(model, ["responsibility"])(F)
    each = np.log([0.25, 0.75])
    each += [
        stats.multivariate_normal.logpdf(F, np.ones(5), np.linalg.inv(K)),
        stats.norm.logpdf(F, 0, 2).sum(),
    ]
    assert [v.name for v in model.free_RVs] == ["f"] and not model.potentials
    assert model.coords["alternative"] == ("a", "b")
    assert logp == pytest.approx(special.logsumexp(each) + stats.norm.logpdf(Y, A @ F, 0.5).sum())
    np.testing.assert_allclose(responsibilities, special.softmax(each))
    (f,) = draw_ancestrally(model, ["f"], 1000)
    assert (np.abs(f.mean(axis=0) - 0.25) < 4 * f.std(axis=0) / 1000**0.5).all()


MIXTURES = {
    "templates": (bq.either([bq.matern(0.1, 2).around(t) for t in (1, -1)], [9, 1]), None),
    "scales": (bq.matern(0.5, 1).around(1) | bq.matern(1, 3, 0.5), DATA),
    "flat": (bq.smooth(order=1, sd=1).around(X) | bq.smooth(order=1, sd=0.3), DATA),
    "answers": (bq.matern(1, 1), bq.value(1).observed(1, 0.01) | bq.value(1).observed(-2, 0.1)),
    "inactive bound": (bq.independent(0.1).around(1) | bq.independent(0.2).around(3), None),
    "exact": (bq.matern(1, 1).around(1) | bq.independent(2), bq.value(1).observed(1, noise=0)),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_a_gaussian_mixture_is_standard_normal_in_its_coordinates(name):
    problem = bq.Problem(GRID, *MIXTURES[name])
    bounded = problem.observe(bq.bounded(0, None)) if name == "inactive bound" else problem
    evaluator, belief = ModelEvaluator(bq.to_pymc(bounded)), bq.sample(problem)
    edges = np.r_[0, belief.weights.cumsum()]
    for component, level in enumerate((edges[:-1] + edges[1:]) / 2):
        point = np.r_[np.cos(np.arange(evaluator.size - 1)), special.ndtri(level)]
        logp, f = evaluator(point)
        assert logp == pytest.approx(stats.norm.logpdf(point).sum() + belief.log_evidence)
        mirrored = evaluator(np.r_[-point[:-1], point[-1]])[1]
        expected = belief.given(belief.weights.index[component]).mean()
        np.testing.assert_allclose((f + mirrored) / 2, expected, atol=1e-8)


def test_a_mixture_with_counts_has_its_evidence_and_mean():
    counts = bq.value(0).exp().observed(4, device=bq.devices.Poisson())
    prior = bq.independent(0.2).around(0.5) | bq.independent(0.3).around(2.2)
    evaluator = ModelEvaluator(bq.to_pymc(bq.Problem(ONE, prior, counts)))
    f = np.linspace(-3, 6, 4001)
    density = (stats.norm.pdf(f, 0.5, 0.2) + stats.norm.pdf(f, 2.2, 0.3)) / 2
    density *= stats.poisson.pmf(4, np.exp(f))
    points = special.ndtri(stats.qmc.Sobol(evaluator.size, rng=0).random(256))
    logp, values = map(np.array, zip(*map(evaluator, points), strict=True))
    weights = np.exp(logp - stats.norm.logpdf(points).sum(axis=1))
    assert weights.std() < 0.1 * weights.mean()
    assert abs(weights.mean() - integrate.trapezoid(density, f)) < weights.std() / 4
    mean = np.average(values[:, 0], weights=weights)
    assert abs(mean - np.average(f, weights=density)) < values.std() / 4


@pytest.mark.parametrize("name", ["scales", "answers", "sum", "bounds", "supports"])
def test_the_transform_inverts_prior_draws(name):
    cases = MIXTURES | {
        "sum": (bq.matern(1, 1).named("wiggle") + bq.basis(X, sd=1), DATA),
        "bounds": (bq.matern(1, 2) & bq.increasing(), DATA),
        "supports": (bq.basis(X, sd=1) | bq.independent(1), DATA),
    }
    prior, data = cases[name]
    # Under sharp observations, most of the prior lies beyond the selector's resolution.
    data = data if name != "answers" else bq.value(1).observed(1, 1) | bq.value(1).observed(-1, 2)
    model = bq.to_pymc(bq.Problem(GRID, prior, data))
    state = model.free_RVs[-1]
    transform, inputs = model.rvs_to_transforms[state], state.owner.inputs
    restored = transform.backward(transform.forward(state, *inputs), *inputs)
    actual, expected = pm.draw([restored, state], 4, random_seed=0, mode=PYTHON)
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_a_whitened_mixture_has_the_draws_of_the_mixture():
    model = bq.to_pymc(bq.Problem(GRID, bq.matern(0.5, 1).around(2) | bq.matern(1, 3).around(-2)))
    f, responsibilities = draw_ancestrally(model, ["f", "responsibility"], 300)
    low = responsibilities[:, 1] > 0.5
    assert abs(low.mean() - 0.5) < 4 * 0.5 / 300**0.5
    assert abs(f[low, 2].mean() + 2) < 4 / low.sum() ** 0.5
    assert abs(f[low, 2].std() - 1) < 4 / (2 * low.sum()) ** 0.5


def test_alternatives_with_different_supports_keep_a_choice():
    prior = bq.basis(X, sd=1) | bq.independent(1)
    problem = bq.Problem(GRID, prior, [DATA, bq.value(2).observed(0.5, noise=0)])
    model, belief = bq.to_pymc(problem), bq.sample(problem)
    assert [v.name for v in model.free_RVs] == ["choice", "f_state"]
    evaluator = ModelEvaluator(model)
    logs = []
    for choice in (0, 1):
        # Given the choice the density is Gaussian, so a few values give its integral.
        def at(z, choice=choice):
            return evaluator([choice, *z])[0]

        units = np.eye(evaluator.size - 1)
        zero = at(0 * units[0])
        singles = np.array([at(u) for u in units])
        curvature = singles + singles[:, None] - zero - [[at(u + v) for u in units] for v in units]
        slope = singles - zero + curvature.diagonal() / 2
        volume = -np.linalg.slogdet(curvature / (2 * np.pi))[1] / 2
        logs.append(zero + slope @ np.linalg.solve(curvature, slope) / 2 + volume)
    np.testing.assert_allclose(logs, np.log(belief.weights) + belief.log_evidence)


def test_an_or_of_answers_adds_as_likelihoods():
    one, other = bq.value(0).observed(1, noise=0.5), bq.value(0).observed(-2, noise=1)
    for count in (1, 11):  # as alternatives, and as factors
        problem = bq.Problem(ONE, bq.independent(1), [one | other for _ in range(count)])
        model = bq.to_pymc(problem, centered=True)
        either = np.log(stats.norm.pdf(1, 0.3, 0.5) / 2 + stats.norm.pdf(-2, 0.3, 1) / 2)
        assert ModelEvaluator(model)([0.3])[0] == pytest.approx(
            stats.norm.logpdf(0.3) + count * either
        )


def test_soft_bounds_penalties_and_tempered_devices():
    counts = bq.value().exp().observed([1, 3], device=bq.devices.Poisson())
    others = [bq.bounded(0, None, softness=0.5), bq.penalty(bq.value() ** 4), counts]
    model = bq.to_pymc(bq.Problem(TWO, bq.independent(1), others, beta=2))
    f = np.array([0.3, -0.6])
    powered = special.log_expit(f / 0.5) - f**4 + stats.poisson.logpmf([1, 3], np.exp(f))
    expected = stats.norm.logpdf(f, 0, 0.5**0.5) + 2 * powered
    assert ModelEvaluator(model)(f)[0] == pytest.approx(expected.sum())


def test_unknowns_are_random_variables():
    sd, noise = (bq.unknown(name, pm.HalfNormal.dist(2)) for name in ("sd", "noise"))
    data = bq.value(AT).observed(Y, noise=noise, name="y")
    model = bq.to_pymc(bq.Problem(GRID, bq.matern(sd, 2 * sd), data), centered=True)
    values = {"sd_log__": [np.log(1.5)], "noise_log__": [np.log(0.4)], "f": F}
    logp, _ = ModelEvaluator(model)(np.concatenate([values[v.name] for v in model.value_vars]))
    expected = stats.multivariate_normal.logpdf(F, cov=dense.compute_matern_covariance(X, 1.5, 3))
    expected += stats.norm.logpdf(Y, A @ F, 0.4).sum() + np.log(1.5 * 0.4)
    assert logp == pytest.approx(expected + stats.halfnorm.logpdf([1.5, 0.4], 0, 2).sum())
    assert [v.name for v in model.observed_RVs] == ["y"]


def test_a_bound_becomes_a_transform():
    data = [bq.bounded(0, None), bq.value(0).observed(1, noise=1)]
    evaluator = ModelEvaluator(bq.to_pymc(bq.Problem(ONE, bq.independent(1), data)))
    points = np.linspace(-25, 8, 141)
    logp, f = map(np.array, zip(*(evaluator([z]) for z in points), strict=True))
    assert (f > 0).all()
    assert np.log(2 * integrate.trapezoid(np.exp(logp), points)) == pytest.approx(
        -1.096473, abs=1e-6
    )


def test_bounded_values_have_the_density_of_the_mixture():
    prior = bq.matern(1, 2, 0.5).around(1) | bq.matern(2, 1, 0.5)
    model = bq.to_pymc(bq.Problem(GRID, prior, bq.bounded(0, None)))
    evaluator, covariance = ModelEvaluator(model), dense.compute_matern_covariance
    logp, f = evaluator(F)
    density = stats.multivariate_normal.pdf(f - 1, cov=covariance(X, 1, 2, 0.5))
    density += stats.multivariate_normal.pdf(f, cov=covariance(X, 2, 1, 0.5))
    # Each value is a multiple of the softplus of its variable.
    jacobian = f * special.expit(F) / special.softplus(F)
    expected = np.log(density / 2) + np.log(jacobian).sum()
    assert logp == pytest.approx(expected)


def test_a_sparse_concept_stays_sparse():
    grid = bq.Grid(x=np.arange(20_000))
    model = bq.to_pymc(bq.Problem(grid, bq.matern(1, 30), DATA))
    arrays = [v.data for v in graph_inputs([model.logp()]) if isinstance(v, TensorConstant)]
    assert sum(np.size(array) for array in arrays) < 20 * grid.size


def test_any_point_of_an_increasing_model_increases():
    evaluator = ModelEvaluator(
        bq.to_pymc(bq.Problem(GRID, bq.smooth(order=2, sd=1) & bq.increasing(), DATA))
    )
    for point in np.random.default_rng(0).normal(size=(5, evaluator.size)):
        logp, f = evaluator(point)
        assert np.isfinite(logp) and (np.diff(f) > 0).all()


@pytest.mark.parametrize(("height", "level"), [(1, 0), (1e-9, 0), (1, 1e7)])
@pytest.mark.parametrize("is_capped", [False, True])
@pytest.mark.parametrize("shape", [bq.increasing(), bq.decreasing() & bq.convex()], ids=repr)
def test_redundant_bounds_give_a_finite_density_everywhere(shape, is_capped, height, level):
    bounds = bq.bounded(level, level + height if is_capped else None) & shape
    prior = bq.matern(height, 2, nu=2.5).around(level)
    evaluator = ModelEvaluator(bq.to_pymc(bq.Problem(GRID, prior, bounds)))
    for point in np.random.default_rng(0).normal(size=(5, evaluator.size)):
        assert np.isfinite(evaluator(point)[0])


@pytest.mark.parametrize("upper", [1, np.inf])
def test_redundant_bounds_keep_their_normalizing_constant(upper):
    bounds = [bq.bounded(0, upper), bq.increasing()]
    evaluator = ModelEvaluator(bq.to_pymc(bq.Problem(TWO, bq.independent(1), bounds)), ())
    steps = np.arange(-13, 13, 0.8)
    mass = sum(np.exp(evaluator([a, b])[0]) for a in steps for b in steps) * 0.8**2
    assert mass == pytest.approx((stats.norm.cdf(upper) - 0.5) ** 2 / 2, rel=0.01)


def test_an_unknown_may_be_named_like_a_potential():
    strength = bq.unknown("penalty", pm.HalfNormal.dist(1))
    model = bq.to_pymc(bq.Problem(ONE, bq.independent(1), bq.penalty(strength * bq.value() ** 4)))
    assert model["penalty"] in model.free_RVs and len(model.potentials) == 1


def test_observed_vectors_are_named_and_skip_missing_answers():
    gaps = bq.value(AT).observed([1, np.nan, 2], noise=1)
    model = bq.to_pymc(bq.Problem(GRID, bq.independent(1), [DATA, gaps]))
    assert [v.name for v in model.observed_RVs] == ["answers_0", "answers_1"]
    assert model.coords["answers_1_answer"] == (0, 2)


def test_invalid_models_raise():
    with pytest.raises(ValueError, match="centered=True needs"):
        bq.to_pymc(bq.Problem(GRID, LINE, DATA), centered=True)
    with pytest.raises(ValueError, match="flat direction"):
        bq.to_pymc(bq.Problem(GRID, bq.smooth(order=1, sd=1)))
    with pytest.raises(ValueError, match="contradict"):
        bq.to_pymc(bq.Problem(ONE, bq.independent(1), bq.value([0, 0]).observed([1, 2], noise=0)))
