"""Modes that a local search misses: periods, phases, locations and the entries of a maximum."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayesq as bq

DAYS = np.arange(200.0)
GRID, NOISE = bq.Grid(day=DAYS), 0.5 * np.random.default_rng(0).normal(size=200)


def build_template_problem(template, y):
    return bq.Problem(
        GRID, bq.independent(0.05).around(template), bq.value().observed(y, noise=0.5)
    )


def integrate_templates(templates, y, log_priors):
    """The log evidence and the posterior weights, for templates on a grid with these masses."""
    log_joint = stats.norm.logpdf(y, templates, np.hypot(0.5, 0.05)).sum(axis=-1) + log_priors
    return special.logsumexp(log_joint), special.softmax(log_joint)


@pytest.mark.parametrize("expected", [7, pytest.param(2.6, marks=pytest.mark.slow)])
def test_an_unknown_period_is_found_across_its_prior(expected):
    period = bq.unknown("period", pm.Uniform.dist(2, 400))
    y = np.sin(2 * np.pi * DAYS / expected) + NOISE
    problem = build_template_problem(pm.math.sin(2 * np.pi * DAYS / period), y)
    periods, step = np.linspace(expected - 0.05, expected + 0.05, 1001, retstep=True)
    log_evidence, weights = integrate_templates(
        np.sin(2 * np.pi * DAYS / periods[:, None]), y, np.log(step / 398)
    )
    belief = bq.laplace(problem)
    assert_allclose(belief.unknowns["period"], weights @ periods, atol=1e-4)
    assert_allclose(belief.log_evidence, log_evidence, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("true_phase", [1.0, 3.1])
def test_period_and_circular_phase_match_quadrature(true_phase):
    period, phase = (
        bq.unknown("period", pm.Uniform.dist(2, 100)),
        bq.unknown("phase", pm.VonMises.dist(0, 1e-3)),
    )
    y = np.sin(2 * np.pi * DAYS / 29.5 + true_phase) + NOISE
    belief = bq.laplace(build_template_problem(pm.math.sin(2 * np.pi * DAYS / period + phase), y))
    periods, phases = np.meshgrid(
        np.linspace(29, 30.2, 121), true_phase + np.linspace(-0.8, 0.8, 161)
    )
    templates = np.sin(2 * np.pi * DAYS / periods[..., None] + phases[..., None])
    log_evidence, weights = integrate_templates(templates, y, np.log(1e-4 / 98 / (2 * np.pi)))
    assert_allclose(belief.unknowns["period"], (weights * periods).sum(), atol=0.005)
    assert_allclose(belief.mean(), np.tensordot(weights, templates, 2), atol=0.02)
    assert_allclose(belief.log_evidence, log_evidence, atol=0.03)


@pytest.mark.slow
def test_a_period_of_counts_with_an_amplitude_of_either_sign():
    period, amplitude = (
        bq.unknown("period", pm.Uniform.dist(3, 100)),
        bq.unknown("amplitude", pm.Normal.dist(0, 1)),
    )
    counts = np.random.default_rng(1).poisson(np.exp(1 - 0.7 * np.sin(2 * np.pi * DAYS / 11)))
    prior = bq.independent(0.1).around(1 + amplitude * pm.math.sin(2 * np.pi * DAYS / period))
    data = bq.value().exp().observed(counts, device=bq.devices.Poisson())
    unknowns = bq.find_map(bq.Problem(GRID, prior, data)).unknowns
    assert_allclose([unknowns["period"], unknowns["amplitude"]], [11, -0.7], atol=0.2)


@pytest.mark.slow
def test_two_locations_of_a_narrow_pulse_share_the_posterior():
    location = bq.unknown("location", pm.Uniform.dist(0, 200))
    y = 2 * np.exp(-((DAYS - 31) ** 2) / 4) + 1.95 * np.exp(-((DAYS - 163) ** 2) / 4)
    belief = bq.laplace(build_template_problem(2 * pm.math.exp(-((DAYS - location) ** 2) / 4), y))
    locations = np.arange(0.01, 200, 0.02)
    log_evidence, weights = integrate_templates(
        2 * np.exp(-((DAYS - locations[:, None]) ** 2) / 4), y, np.log(1e-4)
    )
    assert_allclose(belief.unknowns["location"], weights @ locations, atol=1)
    assert_allclose(belief.log_evidence, log_evidence, atol=0.02)


@pytest.mark.slow
def test_the_location_of_a_noise_burst_in_a_large_model():
    """The location enters only the precision, and the model is too large to be always scanned."""
    x, locations = np.arange(1500.0), np.arange(0.125, 1500, 0.25)

    def compute_noise(location):
        return 0.1 + 3 / (1 + ((x - location) / 3) ** 4)

    y = np.random.default_rng(6).normal(0, np.hypot(compute_noise(1207), 0.5))
    noise = compute_noise(bq.unknown("location", pm.Uniform.dist(0, 1500)))
    data = bq.value().observed(y, noise=noise)
    belief = bq.laplace(bq.Problem(bq.Grid(x=x), bq.independent(0.5), data))
    sds = np.hypot(compute_noise(locations[:, None]), 0.5)
    log_joint = stats.norm.logpdf(y, 0, sds).sum(axis=1) - np.log(len(locations))
    assert_allclose(belief.unknowns["location"], special.softmax(log_joint) @ locations, atol=0.1)
    assert_allclose(belief.log_evidence, special.logsumexp(log_joint), atol=0.05)


@pytest.mark.slow
def test_a_change_point_without_a_gradient():
    location, y = bq.unknown("location", pm.Uniform.dist(0, 200)), 1.0 * (DAYS > 141.5) + NOISE
    problem = build_template_problem(pm.math.switch(location < DAYS, 1.0, 0.0), y)
    locations = np.arange(0.5, 200)
    log_evidence, weights = integrate_templates(1.0 * (locations[:, None] < DAYS), y, -np.log(200))
    assert abs(bq.find_map(problem).unknowns["location"] - locations[weights.argmax()]) <= 0.5
    belief = bq.laplace(problem)
    assert_allclose(belief.unknowns["location"], weights @ locations, atol=0.2)
    assert_allclose(belief.log_evidence, log_evidence, atol=0.15)


@pytest.mark.parametrize(
    ("question", "sign"),
    [(bq.maximum(), 1), pytest.param(bq.minimum(), -1, marks=pytest.mark.slow)],
)
def test_every_entry_that_can_attain_an_extremum_has_a_mode(question, sign):
    template = np.array([0.25, 0, -0.3, 0.1, -30])
    prior = bq.independent(1).around(sign * template)
    belief = bq.laplace(
        bq.Problem(bq.Grid(x=range(5)), prior, question.observed(4 * sign, noise=0.02))
    )
    expected = special.softmax(-((4 - template[:4]) ** 2) / (2 * (1 + 0.02**2)))
    assert_allclose([mode.weight for mode in belief.modes], np.sort(expected)[::-1], atol=1e-6)
    assert belief.diagnostics["mode_search"] == "enumerated"
