"""Censoring, zero exposure and parameters that are questions, against SciPy's densities."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import bayesq as bq
from bayesq import devices as d

LEVEL, SHAPE = bq.Variable("level")([0] * 5), bq.Variable("shape")(0)
DOMAIN = dict.fromkeys(["level", "shape"], bq.Grid(x=[0]))
PRIOR = {"level": bq.independent(0.5), "shape": bq.independent(0.3).around(1)}
Y, LOWER, UPPER = np.array([0.1, 0.3, 0.45, 0.7, 0.8]), 0.1, 0.8

# The device, its link, and its distribution for the mean q and the parameter a.
FAMILIES = {
    "Gamma": (d.Gamma, "exp", lambda q, a: stats.gamma(a, scale=q / a)),
    "LogNormal": (d.LogNormal, "exp", lambda q, a: stats.lognorm(a, scale=q * np.exp(-(a**2) / 2))),
    "Weibull": (
        d.Weibull,
        "exp",
        lambda q, a: stats.weibull_min(a, scale=q / special.gamma(1 + 1 / a)),
    ),
    "Beta": (d.Beta, "sigmoid", lambda q, a: stats.beta(a * q, a * (1 - q))),
}
LINKS = {"exp": np.exp, "sigmoid": special.expit}


def assert_mode(data, compute_log_likelihood):
    def compute_energy(f):
        return -compute_log_likelihood(*f) - stats.norm.logpdf(f, [0, 1], [0.5, 0.3]).sum()

    belief = bq.find_map(bq.Problem(DOMAIN, PRIOR, data))
    expected = optimize.minimize(compute_energy, [0.5, 0.5], method="Nelder-Mead", tol=1e-10).x
    np.testing.assert_allclose(belief.mean(), expected, atol=1e-5)
    return belief, expected


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_censored_device_with_a_question_as_its_parameter(name):
    build_device, link, build_reference = FAMILIES[name]
    question, device = getattr(LEVEL, link)(), build_device(SHAPE.exp())

    def get_reference(level, shape):
        return build_reference(LINKS[link](level), np.exp(shape))

    def compute_log_likelihood(*f):
        reference = get_reference(*f)
        return reference.logcdf(LOWER) + reference.logpdf(Y[1:-1]).sum() + reference.logsf(UPPER)

    censored = d.Censored(device, LOWER, UPPER)
    belief, mode = assert_mode(question.observed(Y, device=censored), compute_log_likelihood)
    expected = get_reference(*mode).ppf(0.4)
    for future in (device, censored):
        decision = bq.Decision(question, bq.losses.Pinball(0.4), device=future)
        clipped = np.clip(expected, LOWER, UPPER) if future is censored else expected
        np.testing.assert_allclose(bq.decide(belief, decision).values, clipped, rtol=1e-4)


@pytest.mark.parametrize("name", ["Poisson", "NegativeBinomial", "Binomial"])
def test_zero_exposure_under_varying_zero_inflation(name):
    counts, exposure = np.array([0, 0, 3, 0, 2]), np.array([0, 2, 4, 1, 3])
    question, device, get_reference = {
        "Poisson": (
            LEVEL.exp(),
            d.Poisson(exposure),
            lambda f: stats.poisson(exposure * np.exp(f)),
        ),
        "NegativeBinomial": (
            LEVEL.exp(),
            d.NegativeBinomial(3, exposure),
            lambda f: stats.nbinom(3, 3 / (3 + exposure * np.exp(f))),
        ),
        "Binomial": (
            LEVEL.sigmoid(),
            d.Binomial(exposure),
            lambda f: stats.binom(exposure, special.expit(f)),
        ),
    }[name]

    def compute_probability(y, level, shape):
        psi = special.expit(shape)
        return psi * get_reference(level).pmf(y) + (1 - psi) * (y == 0)

    inflated = d.ZeroInflated(device, SHAPE.sigmoid())
    data = question.observed(counts, device=inflated)
    belief, mode = assert_mode(data, lambda *f: np.log(compute_probability(counts, *f)).sum())
    actual = belief.predictive(question, device=inflated).probability(bq.bounded(None, 0))
    np.testing.assert_allclose(actual, compute_probability(0, *mode), rtol=1e-4)


@pytest.mark.slow
def test_censored_counts_with_a_question_as_their_dispersion():
    def compute_log_likelihood(level, shape):
        reference = stats.nbinom(np.exp(shape), special.expit(shape - level))
        return reference.logcdf(1) + reference.logpmf([2, 3, 2]).sum() + reference.logsf(4)

    device = d.Censored(d.NegativeBinomial(SHAPE.exp()), 1, 5)
    assert_mode(LEVEL.exp().observed([1, 2, 3, 2, 5], device=device), compute_log_likelihood)
