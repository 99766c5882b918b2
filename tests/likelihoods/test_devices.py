"""Each device's density against SciPy or quadrature, and its draws against their moments."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, special, stats

import bayesq as bq
from bayesq import devices as d
from bayesq.posterior.input_noise_check import check_quadrature_error
from bayesq.symbolic.unknowns import evaluate_graph

GRID = bq.Grid(x=[0, 1, 2, 3])
Q, Y = np.array([0.2, 0.5, 0.7, 0.9]), np.array([0, np.nan, 3, 1])
PARAMETERS, OBSERVED_INDICES = np.array([1.0, np.nan, 2.0, 0.5]), [0, 2, 3]
FILLED = np.nan_to_num(PARAMETERS, nan=1)
UNKNOWN = bq.unknown("u", pm.HalfNormal.dist(1))


def build_factor(device, y=Y, question=None, domain=GRID):
    return (
        (bq.value() if question is None else question)
        .observed(y, device=device)
        .compile_factor(domain, 1.0)
    )


def compute_log_terms(factor, f, **unknowns):
    values = {name: np.array([value]) for name, value in unknowns.items()}
    layout = {source: slice(0, len(f)) for source in factor.predictor.terms}
    return factor.log_terms.evaluate_states(np.array([f], float), layout, values)[0]


def compute_reference_log_density(reference, y):
    return reference.logpmf(y) if hasattr(reference.dist, "pmf") else reference.logpdf(y)


DEVICES = {
    "Gaussian": (d.Gaussian, lambda q, p: stats.norm(q, p)),
    "StudentT": (lambda p: d.StudentT(p, 9), lambda q, p: stats.t(9, q, p)),
    "Poisson": (d.Poisson, lambda q, p: stats.poisson(p * q)),
    "NegativeBinomial": (
        lambda p: d.NegativeBinomial(p, 3),
        lambda q, p: stats.nbinom(p, p / (p + 3 * q)),
    ),
    "Binomial": (lambda p: d.Binomial([4, np.nan, 4, 4]), lambda q, p: stats.binom(4, q)),
    "no tube": (lambda p: d.EpsilonInsensitive(0, p), lambda q, p: stats.laplace(q, p)),
    "Custom": (
        lambda p: d.Custom(lambda q: pm.Logistic.dist(q, FILLED if p is PARAMETERS else p)),
        lambda q, p: stats.logistic(q, p),
    ),
}


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("is_unknown", [False, True])
def test_density_and_draws(name, is_unknown):
    device, reference = DEVICES[name]
    factor, reference = (
        build_factor(device(UNKNOWN * FILLED if is_unknown else PARAMETERS)),
        reference(Q[OBSERVED_INDICES], PARAMETERS[OBSERVED_INDICES]),
    )
    np.testing.assert_allclose(
        compute_log_terms(factor, Q, u=1.0),
        compute_reference_log_density(reference, Y[OBSERVED_INDICES]),
        rtol=1e-7,
    )
    inputs, unknowns = np.tile(Q[OBSERVED_INDICES], (1000, 1)), {"u": np.ones(1000)}
    draws = factor.measurement.draw_answers(inputs, np.random.default_rng(0), unknowns)
    for values, expected in [
        (draws, reference.mean()),
        ((draws - reference.mean()) ** 2, reference.var()),
    ]:
        assert (abs(values.mean(axis=0) - expected) < 4 * values.std(axis=0) / 1000**0.5).all()


@pytest.mark.parametrize("name", DEVICES)
def test_censoring_counts_the_bound_itself(name):
    device, reference = DEVICES[name]
    factor, reference = (
        build_factor(d.Censored(device(PARAMETERS), 0, 2)),
        reference(Q[OBSERVED_INDICES], PARAMETERS[OBSERVED_INDICES]),
    )
    above = reference.sf(1 if hasattr(reference.dist, "pmf") else 2)
    expected = [
        reference.logcdf(0)[0],
        np.log(above[1]),
        compute_reference_log_density(reference, 1)[2],
    ]
    np.testing.assert_allclose(compute_log_terms(factor, Q), expected, rtol=1e-7)
    draws = factor.measurement.draw_answers(
        np.tile(Q[OBSERVED_INDICES], (1000, 1)), np.random.default_rng(0)
    )
    assert draws.min() == 0 and draws.max() == 2
    assert (abs((draws == 2).mean(axis=0) - above) < 4 * (above / 1000) ** 0.5).all()


def test_a_missing_parameter_inside_a_custom_device_raises():
    with pytest.raises(ValueError, match="inside Custom is missing"):
        build_factor(d.Custom(lambda q: pm.Logistic.dist(q, PARAMETERS)))


def test_an_unknown_bound_censors_what_lies_beyond_it():
    factor = build_factor(d.Censored(d.Gaussian(1), upper=UNKNOWN))
    expected = np.where(Y >= 2, stats.norm.logsf(2, Q), stats.norm.logpdf(Y, Q))[OBSERVED_INDICES]
    np.testing.assert_allclose(compute_log_terms(factor, Q, u=2.0), expected)


def sum_log_probabilities(reference, counts):
    return special.logsumexp(reference.logpmf(counts))


@pytest.mark.parametrize(
    ("device", "side", "y", "q", "expected"),
    [
        (d.Gaussian(1), "upper", 60, 0, stats.norm.logsf(60)),
        (d.Gaussian(1), "lower", 60, 0, 0),
        (d.StudentT(1, 3), "upper", 1e9, 0, stats.t.logsf(1e9, 3)),
        (d.StudentT(1, 300), "lower", -70, 0, stats.t.logcdf(-70, 300)),
        (d.EpsilonInsensitive(1, 1), "upper", 2000, 0, -1999 - np.log(4)),
        (d.Poisson(), "upper", 30, 1, sum_log_probabilities(stats.poisson(1), np.arange(30, 99))),
        (
            d.Poisson(),
            "upper",
            300,
            1,
            sum_log_probabilities(stats.poisson(1), np.arange(300, 400)),
        ),
        (d.Poisson(), "lower", 3, 2000, sum_log_probabilities(stats.poisson(2000), np.arange(4))),
        (d.Poisson(), "upper", 2.5, 1, stats.poisson.logsf(2, 1)),
        (
            d.NegativeBinomial(2),
            "upper",
            900,
            1,
            sum_log_probabilities(stats.nbinom(2, 2 / 3), np.arange(900, 999)),
        ),
        (
            d.Binomial(900),
            "lower",
            2,
            0.9,
            sum_log_probabilities(stats.binom(900, 0.9), np.arange(3)),
        ),
        (d.Binomial(900), "upper", 900, 0.1, 900 * np.log(0.1)),
    ],
)
def test_extreme_tails_have_accurate_values_and_gradients(device, side, y, q, expected):
    factor = build_factor(d.Censored(device, **{side: y}), np.ceil(y), domain=bq.Grid(x=[0]))
    z, terms = factor.log_terms.build_graph()
    assert compute_log_terms(factor, [q])[0] == pytest.approx(expected, rel=1e-6)
    slope = evaluate_graph(pt.grad(terms.sum(), z), {z: np.array([[q]])})[0, 0]
    step = 1e-4 * max(q, 1 if q else abs(y))
    change = compute_log_terms(factor, [q + step]) - compute_log_terms(factor, [q - step])
    assert slope == pytest.approx(change[0] / (2 * step), rel=1e-4)


def test_epsilon_insensitive_density_is_normalized_and_matches_draws():
    factor, ys = build_factor(d.EpsilonInsensitive(0.5, 0.25), 0), np.linspace(-6, 6, 2401)
    density = np.exp(
        factor.measurement.compute_log_density(np.tile(ys[:, None], 4), np.zeros(4))[:, 0]
    )
    cdf = integrate.cumulative_trapezoid(density, ys, initial=0)
    draws = factor.measurement.draw_answers(np.zeros((500, 4)), np.random.default_rng(0))
    assert cdf[-1] == pytest.approx(1, abs=1e-4)
    assert stats.kstest(draws.ravel(), lambda y: np.interp(y, ys, cdf)).pvalue > 1e-3


F = np.array([0.0, 2.0, 1.0, 4.0])
LOCATIONS, OBSERVATIONS = np.array([0.1, 1.2, 2.0, 2.6]), np.array([0.5, 1.7, np.nan, 2.2])


def integrate_over_locations(density, sd, period=None):
    """The log density of each reading by a very fine sum."""
    x = np.linspace(0, 3, 300_001) if period is None else np.linspace(-4, 8, 300_001)
    q, weights = (
        np.interp(x, np.arange(4), F, period=period),
        stats.norm.pdf(x, LOCATIONS[:, None], sd),
    )
    joint = integrate.trapezoid(weights * density(OBSERVATIONS[:, None], q), x)
    return np.log(joint / integrate.trapezoid(weights, x))[[0, 1, 3]]


@pytest.mark.parametrize("noise", [0.5, 0.001])
@pytest.mark.parametrize(("sd", "period"), [(0.3, None), (UNKNOWN, None), (0.3, 4)])
def test_input_noise_is_exact_for_gaussian_errors(noise, sd, period):
    grid = bq.Grid(x=[0, 1, 2, 3], period=period)
    factor = build_factor(
        d.InputNoise(d.Gaussian(noise), sd), OBSERVATIONS, bq.value(LOCATIONS), grid
    )
    expected = integrate_over_locations(lambda y, q: stats.norm.pdf(y, q, noise), 0.3, period)
    np.testing.assert_allclose(compute_log_terms(factor, F, u=0.3), expected, atol=1e-6)


def test_input_noise_uses_quadrature_for_other_devices():
    factor = build_factor(
        d.InputNoise(d.StudentT(0.3, 4), 0.3), OBSERVATIONS, bq.value(LOCATIONS).exp()
    )
    expected = integrate_over_locations(lambda y, q: stats.t.pdf(y, 4, np.exp(q), 0.3), 0.3)
    np.testing.assert_allclose(compute_log_terms(factor, F), expected, atol=1e-3)


@pytest.mark.parametrize("places", [None, 161])
def test_input_noise_draws_a_location_within_the_domain(places):
    factor = build_factor(d.InputNoise(d.Gaussian(1e-3), 0.5, places), 0, bq.value([0.2]))
    inputs = factor.predictor.evaluate_states(
        np.tile(np.arange(4.0), (500, 1)), dict.fromkeys(factor.predictor.terms, slice(0, 4))
    )
    draws = factor.measurement.draw_answers(inputs, np.random.default_rng(0))
    assert stats.kstest(draws[:, 0], stats.truncnorm(-0.4, 5.6, 0.2, 0.5).cdf).pvalue > 1e-3


def test_too_few_quadrature_locations_raise():
    steep = bq.sample(bq.Problem(GRID, bq.independent(0.01).around(10 * F)), random_seed=0)

    def checked(noise):
        data = bq.value(0.5).observed(10, device=d.InputNoise(d.StudentT(noise, 4), 0.3))
        return check_quadrature_error(replace(steep, problem=steep.problem.observe(data)))

    assert checked(1).problem.answers
    with pytest.raises(ValueError, match="places=645"):
        checked(0.01)
