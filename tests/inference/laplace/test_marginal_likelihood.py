"""The marginal likelihood and its exact gradient, against a dense version."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesq as bq
from bayesq.inference.laplace.marginal_likelihood import MarginalLikelihood
from bayesq.inference.laplace.tracking import ModeTracker
from bayesq.linalg import SymbolicFactorization
from tests.dense import compute_matern_covariance

X = np.array([0, 0.7, 1.5, 2.1, 3.4, 4.0])
Y = np.array([2, 0, 5, 9, 3, 1])
F, GRID, POISSON = bq.value(), bq.Grid(x=X), bq.devices.Poisson()
A, B, C = (bq.unknown(name, pm.LogNormal.dist(0, 1)) for name in "abc")
THETA = np.array([0.2, 0.5, -0.3])
SLOW = pytest.mark.slow


def build_marginal(problem, theta):
    tracker = ModeTracker(problem.form.group_models)
    return MarginalLikelihood(
        tracker, tracker.find_modes(tracker.fix_hyperparameters(theta)), 1e-20
    )


def differentiate(function, theta, step=1e-5):
    steps = step * np.eye(len(theta))
    return np.array([function(theta + each) - function(theta - each) for each in steps]) / (
        2 * step
    )


def compute_dense_laplace(mean, covariance, alpha):
    """Laplace's log integral of negative binomial counts with a log link."""
    f = np.log(Y + 1.0)
    for _ in range(40):
        rate = np.exp(f)
        gradient, weights = (
            alpha * (Y - rate) / (alpha + rate),
            alpha * rate * (alpha + Y) / (alpha + rate) ** 2,
        )
        matrix = np.eye(len(f)) + weights[:, None] * covariance
        coefficients = np.linalg.solve(matrix, weights * (f - mean) + gradient)
        f = mean + covariance @ coefficients
    log_likelihood = stats.nbinom.logpmf(Y, alpha, alpha / (alpha + np.exp(f))).sum()
    return log_likelihood - coefficients @ (f - mean) / 2 - np.linalg.slogdet(matrix)[1] / 2


@pytest.mark.parametrize(
    ("build_concept", "has_exact_answer"),
    [
        (lambda: bq.matern(A, B), False),
        pytest.param(lambda: bq.kernel(A**2 * pm.gp.cov.Matern32(1, B)), False, marks=SLOW),
        pytest.param(lambda: bq.matern(A, B), True, marks=SLOW),
        pytest.param(lambda: bq.kernel(A**2 * pm.gp.cov.Matern32(1, B)), True, marks=SLOW),
    ],
)
def test_value_and_gradient_equal_the_dense_version(build_concept, has_exact_answer):
    prior = bq.either([build_concept().around(A), build_concept()], [0.3, 0.7])
    data = [F.exp().observed(Y, device=bq.devices.NegativeBinomial(C))]
    data += [bq.value(X[2]).observed(1.2, noise=0)] * has_exact_answer

    def compute_dense_value(theta):
        sd, length, alpha = np.exp(theta)
        terms = []
        for level, weight in ((sd, 0.3), (0, 0.7)):
            mean, covariance, term = (
                np.full(6, level),
                compute_matern_covariance(X, sd, length),
                np.log(weight),
            )
            if has_exact_answer:
                term += stats.norm.logpdf(1.2, level, sd)
                mean = mean + covariance[2] * (1.2 - level) / sd**2
                covariance = covariance - np.outer(covariance[2], covariance[2]) / sd**2
            terms.append(term + compute_dense_laplace(mean, covariance, alpha))
        return np.logaddexp(*terms) + stats.norm.logpdf(theta).sum()

    marginal = build_marginal(bq.Problem(GRID, prior, data), THETA)
    value, gradient = marginal.compute_value_and_gradient(THETA)
    assert marginal.has_gradient
    assert_allclose(value, compute_dense_value(THETA), atol=1e-6)
    assert_allclose(gradient, differentiate(compute_dense_value, THETA), atol=1e-6)


def test_gaussian_gradient_equals_the_dense_version():
    def compute_dense_value(theta):
        sd, length, noise = np.exp(theta)
        covariance = compute_matern_covariance(X, sd, length) + noise**2 * np.eye(6)
        return (
            stats.multivariate_normal(length + 0 * X, covariance).logpdf(Y)
            + stats.norm.logpdf(theta).sum()
        )

    marginal = build_marginal(
        bq.Problem(GRID, bq.matern(A, B).around(B), F.observed(Y, noise=C)), THETA
    )
    assert_allclose(
        marginal.compute_value_and_gradient(THETA)[1],
        differentiate(compute_dense_value, THETA),
        atol=1e-6,
    )
    thetas = np.column_stack([THETA, -THETA])
    assert_allclose(marginal.screen_values(thetas)[0], list(map(compute_dense_value, thetas.T)))


@SLOW
@pytest.mark.parametrize(
    ("prior", "data"),
    [
        (bq.smooth(order=2, sd=A) + bq.independent(B), F.exp().observed(Y, device=POISSON)),
        (bq.sobolev([A, B]).centered(), F.observed(Y / 9, device=bq.devices.StudentT(C, 5))),
        (bq.independent(A).around(B), (F[:3] * F[3:]).exp().observed(Y[:3], device=POISSON)),
    ],
)
def test_gradient_equals_differences_of_the_value(prior, data):
    problem = bq.Problem(GRID, prior, data)
    theta = THETA[: len(problem.form.unknowns)]
    marginal = build_marginal(problem, theta)
    expected = differentiate(marginal.compute_value, theta)
    assert_allclose(marginal.compute_value_and_gradient(theta)[1], expected, atol=1e-6)


@pytest.mark.parametrize(
    "concept", [bq.smooth(order=2, sd=A), pytest.param(bq.matern(A, B), marks=SLOW)]
)
def test_gradient_under_active_bounds_equals_differences_of_the_value(concept):
    problem = bq.Problem(GRID, concept & bq.increasing(), F.observed(Y, noise=C))
    theta = THETA[: len(problem.form.unknowns)]
    marginal = build_marginal(problem, theta)
    assert marginal.has_gradient
    assert marginal.best.modes[0].on_bound
    # Expectation propagation stops at 1e-5 sds, which limits the gradient's relative accuracy.
    expected = differentiate(marginal.compute_value, theta)
    assert_allclose(marginal.compute_value_and_gradient(theta)[1], expected, rtol=1e-3)


def test_factorization_count_is_small_and_the_pattern_is_analyzed_once(monkeypatch):
    rng, x = np.random.default_rng(0), np.arange(1500.0)
    counts = rng.poisson(np.exp(2 + np.sin(x / 30) + 0.3 * rng.normal(size=len(x))))
    prior = bq.smooth(order=1, sd=A / 10) + bq.independent(B)
    problem = bq.Problem(bq.Grid(x=x), prior, F.exp().observed(counts, device=POISSON))
    analyses, factorize = [], SymbolicFactorization.factorize

    def record_call(self, *arguments, **options):
        if self.shape[1] == 2 * len(x):
            analyses.append(self)
        return factorize(self, *arguments, **options)

    monkeypatch.setattr(SymbolicFactorization, "factorize", record_call)
    belief = bq.laplace(problem)
    belief.sd()
    assert_allclose(belief.unknowns["b"], 0.3, atol=0.04)
    assert len(analyses) <= 60
    assert len(set(analyses)) == 1
    marginal = build_marginal(problem, THETA[:2])
    analyses.clear()
    assert np.isfinite(marginal.compute_value_and_gradient(THETA[:2])[1]).all()
    assert not analyses
