"""Each family's likelihood, predictions and censoring against SciPy's distributions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import bayesq as bq

X = np.random.default_rng(0).uniform(-1, 1, 60)
SHAPES = {"student_t": {"nu": 4}, "zero_inflated_poisson": {"psi": 0.7}}
# The name of the dispersion, and its value where the noise is 0.5.
DISPERSIONS = {
    "gaussian": ("noise", 0.5),
    "student_t": ("noise", 0.5),
    "lognormal": ("noise", 0.5),
    "negative_binomial": ("alpha", 4),
    "gamma": ("alpha", 4),
    "weibull": ("alpha", 2),
    "beta": ("kappa", 4),
}


def build_distribution(family, eta, noise=0.5):
    mean, p, alpha = np.exp(eta), special.expit(eta), noise**-2.0
    match family:
        case "gaussian":
            return stats.norm(eta, noise)
        case "student_t":
            return stats.t(4, eta, noise)
        case "poisson":
            return stats.poisson(mean)
        case "negative_binomial":
            return stats.nbinom(alpha, alpha / (alpha + mean))
        case "bernoulli" | "binomial":
            return stats.binom(1 if family == "bernoulli" else 7, p)
        case "gamma":
            return stats.gamma(alpha, scale=mean / alpha)
        case "lognormal":
            return stats.lognorm(noise, scale=mean * np.exp(-(noise**2) / 2))
        case "weibull":
            return stats.weibull_min(1 / noise, scale=mean / special.gamma(1 + noise))
    return stats.beta(p * alpha, (1 - p) * alpha)


def compute_log_likelihood(distribution, y, labels):
    is_discrete = hasattr(distribution.dist, "logpmf")
    density = distribution.logpmf(y) if is_discrete else distribution.logpdf(y)
    tails = distribution.logcdf(y), distribution.logsf(y - is_discrete)
    return np.select([labels == "left", labels == "right"], tails, density).sum()


def find_maximum(log_likelihood, start):
    options = {"xatol": 1e-7, "fatol": 1e-12}
    return optimize.minimize(
        lambda b: -log_likelihood(b), start, method="Nelder-Mead", options=options
    ).x


def simulate_rows(family, is_censored):
    rng = np.random.default_rng(1)
    y = build_distribution(family, 1 + 0.5 * X).rvs(random_state=rng)
    labels = rng.choice(["left", "right", *["none"] * 6] if is_censored else ["none"], len(X))
    return pd.DataFrame({"x": X, "y": y, "trials": 7, "censoring": labels})


@pytest.mark.slow
@pytest.mark.parametrize("family", [*DISPERSIONS, "poisson", "bernoulli", "binomial"])
def test_flat_priors_give_maximum_likelihood(family):
    table = simulate_rows(family, is_censored=family != "bernoulli")
    priors = {"Intercept": None, "x": None} | SHAPES.get(family, {})
    priors |= dict([DISPERSIONS[family]]) if family in DISPERSIONS else {}
    formula = "p(y, trials) ~ x" if family == "binomial" else "y ~ x"
    problem = bq.Regression(formula, table, family=family, priors=priors, censored="censoring")
    belief = bq.find_map(problem)

    def compute_objective(b):
        distribution = build_distribution(family, b[0] + b[1] * X)
        return compute_log_likelihood(distribution, table.y, table.censoring)

    expected = find_maximum(compute_objective, [1, 0.5])
    assert_allclose(belief.mean(bq.coefficient(["Intercept", "x"])), expected, atol=1e-5)
    distribution = build_distribution(family, expected[0] + expected[1] * X[:3])
    predictive = belief.predict(table[:3])
    assert_allclose(predictive.mean(), distribution.mean(), rtol=1e-4)
    assert_allclose(predictive.sd(), distribution.std(), rtol=1e-4)
    decision = problem.build_decision(table[:3], bq.losses.Pinball(0.8))
    assert_allclose(bq.decide(belief, decision).values, distribution.ppf(0.8), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", DISPERSIONS)
def test_a_noise_formula_gives_the_penalized_maximum_likelihood(family):
    table = simulate_rows(family, is_censored=family in ("gaussian", "lognormal", "weibull"))
    names = ["Intercept", "x", "noise_Intercept", "noise_x"]
    priors = dict.fromkeys(names, bq.independent(1)) | SHAPES.get(family, {})
    options = {"priors": priors, "censored": "censoring"}
    belief = bq.find_map(bq.Regression("y ~ x", table, family=family, noise_formula="x", **options))

    def build_rows(b):
        return build_distribution(family, b[0] + b[1] * X, np.exp(b[2] + b[3] * X))

    expected = find_maximum(
        lambda b: compute_log_likelihood(build_rows(b), table.y, table.censoring) - b @ b / 2,
        [1, 0.5, -1, 0.1],
    )
    assert_allclose(belief.mean(bq.coefficient(names)), expected, atol=1e-4)
    assert_allclose(belief.predict(table).sd(), build_rows(expected).std(), rtol=1e-3)


def test_zero_inflation_scales_the_expected_response():
    y, exposure = np.array([0, 0, 0, 4, 2, 7, 0]), np.array([1, 2, 1, 2, 1, 3, 0])
    priors = {"Intercept": None, "psi": 0.7}
    table, family = {"y": y, "e": exposure}, "zero_inflated_poisson"
    belief = bq.find_map(bq.Regression("y ~ offset(log(e))", table, family=family, priors=priors))
    (log_rate,) = find_maximum(
        lambda b: np.log(0.7 * stats.poisson.pmf(y, np.exp(b) * exposure) + 0.3 * (y == 0)).sum(), 1
    )
    expected = 0.7 * np.exp(log_rate) * exposure
    assert_allclose(belief.mean(bq.Response(table)), expected, rtol=1e-5)
    assert_allclose(belief.predict(table).mean(), expected, rtol=1e-5)


def test_separated_classes_have_a_finite_mode():
    x = np.arange(8.0)
    table = {"x": x, "y": np.where(x > 3.5, "yes", "no")}
    belief = bq.find_map(bq.Regression("y ~ x", table, family="bernoulli"))
    signs, z = np.sign(x - 3.5), (x - 3.5) / x.std()
    expected = find_maximum(lambda b: special.log_expit(signs * b * z).sum() - b**2 / 12.5, 1)
    assert_allclose(belief.mean(bq.coefficient("x")), expected / x.std(), rtol=1e-5)


def test_successes_and_failures_are_a_binomial_response():
    table = {"dead": [1, 5], "alive": [9, 5]}
    options = {"family": "binomial", "priors": {"Intercept": None}}
    belief = bq.find_map(bq.Regression("cbind(dead, alive) ~ 1", table, **options))
    assert_allclose(belief.mean(bq.Response(table)), 0.3)


def test_left_censored_zero_inflated_counts_match_direct_optimization():
    rng = np.random.default_rng(0)
    z = rng.normal(size=120)
    y = np.maximum(rng.poisson(np.exp(0.7 + 0.5 * z)) * (rng.random(120) < 0.9), 1)
    problem = bq.Regression(
        "y ~ z",
        {"y": y, "z": z, "censoring": np.where(y == 1, "left", "none")},
        family="zero_inflated_poisson",
        priors={"psi": 0.9, "Intercept": bq.independent(10), "z": bq.independent(10)},
        censored="censoring",
    )

    def compute_energy(coefficients):
        poisson = stats.poisson(np.exp(coefficients[0] + coefficients[1] * z))
        likelihood = np.where(y == 1, 0.1 + 0.9 * poisson.cdf(1), 0.9 * poisson.pmf(y))
        return coefficients @ coefficients / 200 - np.log(likelihood).sum()

    expected = optimize.minimize(compute_energy, [0.7, 0.5]).x
    assert_allclose(bq.find_map(problem).mean(bq.coefficient("z")), expected[1], atol=1e-5)
