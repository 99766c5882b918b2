"""Derivatives of the likelihood and of the conditional model, against finite differences."""

import cloudpickle
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesq as bq
from bayesq.inference.mode_solution import solve_modes
from bayesq.model.sites import GaussianSites

SIZE, STEP = 40, 1e-5
GRID, Y = bq.Grid(x=range(SIZE)), np.arange(SIZE) % 5
F, POISSON = bq.value(), bq.devices.Poisson()
CONCEPTS = bq.sobolev([0.1, 0.1]).around(np.sin), bq.independent(4).around(-1)
SLOW = pytest.mark.slow


def build_group_model(statement):
    return bq.Problem(GRID, bq.independent(1) & statement).form.group_models[0]


@pytest.mark.parametrize(
    ("statement", "max_direction_count"),
    [
        (F.exp().observed(Y, device=POISSON), SIZE),
        (bq.integral(0, 39).of(F.exp()).observed(50, noise=5), SIZE + 2),
        pytest.param(bq.landau(*CONCEPTS, strength=0.1), 6 * SIZE, marks=SLOW),
        pytest.param(bq.penalty(bq.derivative(np.arange(SIZE)) ** 2 * F**2), 3 * SIZE, marks=SLOW),
        pytest.param(F.observed(Y, device=bq.devices.StudentT(1, 3)), SIZE, marks=SLOW),
    ],
)
def test_likelihood_derivatives(statement, max_direction_count):
    likelihood, theta, cache = build_group_model(statement).likelihood, np.zeros(0), {}
    eta, direction = np.random.default_rng(0).normal(size=(2, len(likelihood.offset)))
    up, down, center = (
        likelihood.expand(eta + k * STEP * direction, theta, cache) for k in (1, -1, 0)
    )
    assert len(center.weights) <= max_direction_count
    assert_allclose(center.value, likelihood.compute_log_density(eta, theta))
    assert_allclose(center.gradient @ direction, (up.value - down.value) / (2 * STEP), rtol=1e-6)
    fixed = likelihood.compute_derivatives(eta, theta)[2], likelihood.directions
    for weights, rows in (center[2:], fixed):
        product = rows.transposed.dot(weights * rows.dot(direction))
        assert_allclose(product, (down.gradient - up.gradient) / (2 * STEP), atol=1e-6, rtol=1e-6)


@SLOW
def test_the_hessian_under_input_noise_has_a_few_long_rows_for_each_answer():
    x = np.linspace(1, 38, 120)
    data = bq.value(x).observed(
        np.sin(x / 5), device=bq.devices.InputNoise(bq.devices.Gaussian(0.5), 1.5)
    )
    likelihood, theta, cache = build_group_model(data).likelihood, np.zeros(0), {}
    eta, direction = np.random.default_rng(0).normal(size=(2, SIZE))
    likelihood.expand(0 * eta, theta, cache)
    value, gradient, weights, rows = likelihood.expand(eta, theta, cache)
    up, down = (likelihood.compute_gradient(eta + k * STEP * direction, theta) for k in (1, -1))
    assert len(x) <= np.count_nonzero(np.diff(rows.indptr) > 2) <= 6 * len(x)
    assert len(weights) <= 6 * len(x) + 3 * SIZE
    assert_allclose(value, likelihood.compute_log_density(eta, theta))
    assert_allclose(gradient, (up + down) / 2, atol=1e-6)
    product = rows.transposed.dot(weights * rows.dot(direction))
    assert_allclose(product, (down - up) / (2 * STEP), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (F.exp().observed(Y, device=POISSON), True),
        ((3 * (2 * F - 1).exp())[:5].observed(Y[:5], device=POISSON), True),
        (F.sigmoid().observed(Y, device=bq.devices.Binomial(4)), True),
        (F.observed(Y, device=bq.devices.Censored(bq.devices.Gaussian(1), lower=1)), True),
        (F.between(0, 1, softness=0.1), True),
        ((F.exp() + 1).observed(Y, device=POISSON), False),
        ((0.5 * F.sigmoid()).observed(Y, device=bq.devices.Binomial(4)), False),
        (F.exp().observed(Y, noise=1), False),
        (F.observed(Y, device=bq.devices.StudentT(1, 3)), False),
        (bq.maximum().observed(1, noise=1), False),
    ],
)
def test_log_concavity_is_declared_by_device_and_link(statement, expected):
    assert build_group_model(statement).is_log_concave == expected


def test_a_batch_of_conditional_models_equals_each_one():
    sd, length, alpha = (bq.unknown(name, pm.LogNormal.dist(0, 1)) for name in ("s", "l", "a"))
    prior = bq.kernel(sd**2 * pm.gp.cov.Exponential(1, length)).around(length)
    data = F.exp().observed(Y[:4], device=bq.devices.NegativeBinomial(alpha))
    form = bq.Problem(bq.Grid(x=range(4)), prior, [data, bq.value(1).observed(2, noise=sd)]).form
    rng = np.random.default_rng(0)
    thetas, latents = rng.normal(size=(3, 2)) / 2, rng.normal(size=(4, 2))
    sites = GaussianSites(0, *rng.uniform(size=(3, 4)))
    (batch,) = cloudpickle.loads(cloudpickle.dumps(form)).fix_hyperparameters(thetas)
    batch_results, batch_fit = (
        batch.compute_joint_gradient(latents),
        batch.condition_on_sites(sites),
    )
    for index, (theta, latent) in enumerate(zip(thetas.T.copy(), latents.T, strict=True)):
        (model,) = form.fix_hyperparameters(theta)
        value, by_latent, by_theta = results = model.compute_joint_gradient(latent)
        for actual, expected in zip(batch_results, results, strict=True):
            assert_allclose(actual[..., index], expected)
        steps = STEP * rng.normal(size=7)
        up, down = (
            form.fix_hyperparameters(theta + k * steps[4:])[0].compute_log_density(
                latent + k * steps[:4]
            )
            for k in (1, -1)
        )
        assert_allclose(
            [(up + down) / 2, (up - down) / 2], [value, np.r_[by_latent, by_theta] @ steps], 1e-6
        )

        # Bayes' rule at any point gives the integral of the rows times the sites.
        fit = model.condition_on_sites(sites)
        covariance = fit.factorization.solve(np.eye(4))
        log_product = sites.compute_log_density(model.compute_predictor(latent))
        log_product -= model.rows.weights @ model.compute_residuals(latent) ** 2 / 2
        expected = log_product - stats.multivariate_normal(fit.means[:, 0], covariance).logpdf(
            latent
        )
        assert_allclose([fit.log_normalizers[0], batch_fit.log_normalizers[0, index]], expected)


def test_derivatives_of_a_mixture_density():
    prior = bq.matern(1, 1).around(0.5) | bq.matern(1.2, 1).around(-0.5) | bq.independent(1)
    joint = solve_modes(bq.Problem(bq.Grid(x=range(3)), prior)).mixtures[0].joint
    latent = joint.project_function(np.array([0.1, 0.2, 0.0]))
    direction = np.random.default_rng(0).normal(size=len(latent))
    up, down, center = (joint.objective.expand(latent + k * STEP * direction) for k in (1, -1, 0))
    assert_allclose(center.gradient @ direction, (up.value - down.value) / (2 * STEP), rtol=1e-6)
    expected = (down.gradient - up.gradient) / (2 * STEP)
    assert_allclose(center.apply_curvature(direction), expected, atol=1e-6)
