"""Concepts inside a user's own model, and the symbolic forms of questions and templates."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats
from sklearn.gaussian_process.kernels import Matern

import bayesq as bq
from tests import dense
from tests.inference.pymc.models import ModelEvaluator, compute_gaussian_moments, draw_ancestrally

X = np.array([0.0, 1.0, 2.0, 4.0])
GRID, F = bq.Grid(x=X), np.array([0.4, -0.2, 1.0, 0.6])


def test_a_hierarchy_of_fields_is_the_sum_of_its_concepts():
    y = np.array([[0.1, 0.5, 0.2, 1.0], [0.7, 0.3, 0.9, 1.4]])
    with pm.Model() as model:
        common = bq.Field("common", GRID, bq.matern(1, 2))
        for name, readings in zip("ab", y, strict=True):
            with pm.Model(name):
                f = bq.Field("f", GRID, bq.matern(0.5, 1).around(common))
                pm.Normal("y", f, 0.3, observed=readings)
    covariance = np.kron(np.ones((2, 2)), dense.compute_matern_covariance(X, 1, 2))
    covariance += np.kron(np.eye(2), dense.compute_matern_covariance(X, 0.5, 1))
    expected = dense.compute_posterior([(0, covariance)], np.eye(8), y.ravel(), 0.3)
    mean, sd, log_mass = compute_gaussian_moments(model, "b::f")
    np.testing.assert_allclose([mean, sd], [expected.mean[4:], expected.sd[4:]])
    assert log_mass == pytest.approx(expected.log_evidence)


def test_an_or_takes_the_models_variables_and_data():
    with pm.Model() as model:
        level, weight = pm.Normal("level", 3, 0.1), pm.Beta("weight", 2, 2)
        up, down = bq.independent(1).around(level), bq.independent(2).around(pm.Data("low", -1.0))
        bq.Field("g", GRID, bq.either({"up": up, "down": down}, [weight, 1 - weight]))
    assert [v.name for v in model.free_RVs] == ["level", "weight", "g"]
    model.set_data("low", -3.0)
    logp, responsibilities = ModelEvaluator(model, ["g_responsibility"])([0.5, 0, *F])
    each = np.log(0.5) + stats.norm.logpdf(F, [[0.5], [-3]], [[1], [2]]).sum(axis=1)
    hyper = stats.norm.logpdf(0.5, 3, 0.1) + stats.beta.logpdf(0.5, 2, 2) + np.log(0.25)
    assert logp == pytest.approx(special.logsumexp(each) + hyper)
    np.testing.assert_allclose(responsibilities, special.softmax(each))
    g, weight = draw_ancestrally(model, ["g", "weight"], 400)
    assert np.corrcoef(g.mean(axis=1), weight)[0, 1] > 0.2


def test_fields_share_an_unknown_and_keep_their_own_axes():
    sd = bq.unknown("sd", pm.HalfNormal.dist(1))
    with pm.Model() as model:
        bq.Field("a", GRID, bq.matern(sd, 1).named("wiggle") + bq.basis({"slope": X}, 1))
        bq.Field("b", bq.Grid(x=[0, 1], y=[0, 1, 2]), bq.independent(sd))
    assert [v.name for v in model.free_RVs] == ["sd", "a_white", "b_white"]
    assert {"a_wiggle", "a_coefficients"} <= set(model.named_vars)
    assert tuple(model.named_vars_to_dims["b"]) == ("b_x", "y")


def test_a_field_needs_a_model():
    with pytest.raises(TypeError, match="inside 'with pm"):
        bq.Field("f", GRID, bq.independent(1))


NOISY = bq.value([0, 1]).noisy(0.5)
QUESTIONS = {
    "maximum": (bq.maximum(0, 1.75), 0.7),
    "minimum": (bq.minimum(), -0.2),
    "crossing": (bq.crossing(0.7), 1.75),
    "product": (bq.value(0) * bq.value(4), 0.24),
    "ratio": (bq.value(0) / bq.value(4), 0.4 / 0.6),
    "sigmoid": (bq.value(3).sigmoid(), special.expit(0.8)),
    "apply": (bq.value([1, 2]).apply(pm.math.tanh).sum(), np.tanh(F[1:3]).sum()),
    "question": (bq.question(lambda f: f.max() - f.min()), 1.2),
    "of": (bq.integral().of(bq.value().exp()), np.trapezoid(np.exp(F), X)),
    "distance": (bq.squared_distance(bq.independent(2).around(1)), ((F - 1) ** 2).sum() / 4),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_nonlinear_question_is_the_mean_of_its_answer(name):
    question, value = QUESTIONS[name]
    model = bq.to_pymc(bq.Problem(GRID, bq.independent(1), question.observed(1, noise=0.3)))
    logp, _, slopes = ModelEvaluator(model, gradient=True)(F)
    assert logp == pytest.approx(stats.norm.logpdf(F).sum() + stats.norm.logpdf(1, value, 0.3))
    step = 1e-6 * np.eye(4)
    change = (question.on(GRID)(F + step) - question.on(GRID)(F - step))[:, 0] / 2e-6
    np.testing.assert_allclose(slopes, (1 - value) / 0.09 * change - F, atol=1e-6)


def test_noisy_readings_are_shared_by_the_questions_that_hold_them():
    data = [NOISY.max().observed(1, noise=0.3), NOISY[0].observed(0, noise=0.2)]
    evaluator = ModelEvaluator(bq.to_pymc(bq.Problem(GRID, bq.independent(1), data)))
    point = np.array([*F, 0.3, 2.0])
    readings = F[:2] + 0.5 * point[4:]
    likelihood = stats.norm.logpdf([1, 0], [readings.max(), readings[0]], [0.3, 0.2]).sum()
    assert evaluator(point)[0] == pytest.approx(stats.norm.logpdf(point).sum() + likelihood)


@pytest.mark.parametrize(
    ("template", "period", "moved"),
    [
        (np.sin, None, np.sin(X - 0.7)),
        (F, None, np.interp(X - 0.7, X, F)),
        (F, 5, np.interp(X - 0.7, X, F, period=5)),
    ],
)
def test_a_template_moves_and_scales_with_unknowns(template, period, moved):
    shift, scale = (bq.unknown(name, pm.Normal.dist()) for name in ("shift", "scale"))
    prior = bq.independent(2).around(template, shift=shift, scale=scale)
    evaluator = ModelEvaluator(
        bq.to_pymc(bq.Problem(bq.Grid(x=X, period=period), prior)), gradient=True
    )
    point = np.array([1.5, 0.7, *F])
    logp, _, slopes = evaluator(point)
    expected = stats.norm.logpdf(F, 1.5 * moved, 2).sum() + stats.norm.logpdf(point[:2]).sum()
    assert logp == pytest.approx(expected)
    step = 1e-6 * np.eye(6)[1]
    assert slopes[1] == pytest.approx(
        (evaluator(point + step)[0] - evaluator(point - step)[0]) / 2e-6
    )


@pytest.mark.parametrize(
    ("nu", "is_even"), [(0.5, False), (1.5, True), pytest.param(2.5, False, marks=pytest.mark.slow)]
)
def test_a_whitened_matern_field_has_the_matern_covariance_and_exact_gradients(nu, is_even):
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, 30) ** (1 if is_even else 1.5)
    with pm.Model() as model:
        prior = bq.matern(pm.LogNormal("sd"), pm.LogNormal("length"), nu)
        f = bq.Field("f", bq.Grid(x=x), prior)
        pm.Poisson("y", f.exp(), observed=rng.poisson(2, 30))
    evaluator, size = ModelEvaluator(model, ["f"], gradient=True), 30 * int(nu + 0.5)
    root = np.array([evaluator([*np.log([1.3, 0.4]), *unit])[1] for unit in np.eye(size)])
    expected = 1.3**2 * Matern(0.4, nu=nu)(x[:, None])
    np.testing.assert_allclose(root.T @ root, expected, atol=1e-9)

    point = 0.3 * rng.standard_normal(size + 2)
    for direction in (*np.eye(size + 2)[:2], rng.standard_normal(size + 2)):
        upper, lower = (evaluator(point + step * direction)[0] for step in (1e-5, -1e-5))
        assert evaluator(point)[-1] @ direction == pytest.approx((upper - lower) / 2e-5, rel=1e-5)


def test_the_first_noise_coordinates_are_the_leading_principal_components():
    x = np.linspace(0, 1, 100)
    with pm.Model() as model:
        bq.Field("f", bq.Grid(x=x), bq.matern(1, 0.3))
    evaluator = ModelEvaluator(model, ["f"])
    variances = [np.square(evaluator(unit)[1]).sum() for unit in np.eye(200)[:4]]
    expected = np.linalg.eigvalsh(dense.compute_matern_covariance(x, 1, 0.3))[::-1][:4]
    np.testing.assert_allclose(variances, expected, rtol=0.01)
