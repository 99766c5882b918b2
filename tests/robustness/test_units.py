"""Results are equivariant under changes of units and offsets."""

import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytest
from arviz_stats import mcse

import bayesq as bq
from tests.inference.sampling.single_sampler import run_sampler

NODES, AT = np.linspace(0, 1, 11), np.array([0.03, 0.2, 0.41, 0.6, 0.77, 0.95])
Y, COUNTS = np.sin(5 * AT), [2, 5, 9, 4, 0, 1]


class Units(NamedTuple):
    length: float = 1.0
    origin: float = 0.0
    height: float = 1.0
    level: float = 0.0

    def transform_positions(self, x):
        return self.origin + self.length * x

    def standardize_values(self, f):
        return (f - self.level) / self.height


CHANGES = [Units(1e-9, 0, 1e9), Units(1e9, 0, 1e-9), Units(origin=1e7, level=1e7)]


def build_problem(units, kind):
    length, _, height, level = units
    data = bq.value(units.transform_positions(AT)).observed(level + height * Y, noise=0.2 * height)
    prior = bq.matern(height, 0.3 * length).around(level)
    if kind == "or":
        prior |= bq.matern(0.5 * height, 0.6 * length, 2.5).around(level + height)
    elif kind == "smooth":
        prior = bq.smooth(order=2, sd=8 * height / length**1.5)
    elif kind == "unknown":
        sd = bq.unknown("sd", pm.LogNormal.dist(np.log(height), 0.5))
        prior = bq.matern(sd, 0.3 * length).around(level)
    elif kind == "independent":
        prior = bq.independent(height).around(level)
    elif kind == "rising":
        prior &= bq.increasing()
    elif kind == "capped":
        prior &= bq.maximum().between(upper=level + 0.3 * height)
    else:
        rate = ((bq.value(units.transform_positions(AT)) - level) / height).exp()
        data = rate.observed(COUNTS, device=bq.devices.Poisson())
    return bq.Problem(bq.Grid(x=units.transform_positions(NODES)), prior, data)


@cache
def compute_results(units, kind):
    problem, question = build_problem(units, kind), bq.value(units.transform_positions(NODES[1::4]))
    linear_decision = bq.Decision(question, bq.losses.Linear(3, 1), noise=0.2 * units.height)
    squared_decision = bq.Decision(question, bq.losses.Squared(), noise=0)
    functions = [
        bq.sample(problem).quantile(0.9),
        bq.find_map(problem).mean(),
        bq.decide(bq.laplace(problem), linear_decision).values,
        bq.erm(problem, linear_decision).values,
    ]
    risks = bq.compare(problem, squared_decision, random_seed=0).table.risk / units.height**2
    return np.r_[units.standardize_values(np.concatenate(functions)), risks]


@pytest.mark.parametrize("units", CHANGES)
@pytest.mark.parametrize("kind", ["or", "smooth"])
def test_closed_forms_decisions_and_comparisons(kind, units):
    found = compute_results(units, kind)
    np.testing.assert_allclose(found, compute_results(Units(), kind), atol=1e-5, equal_nan=False)


@cache
def compute_sampled_results(units, kind):
    problem = build_problem(units, kind)
    draws = units.standardize_values(
        bq.sample(problem, cores=1, random_seed=0, progressbar=False).draws()
    )
    gaussians = units.standardize_values(bq.laplace(problem, random_seed=0).quantile(0.9))
    return draws.mean(["chain", "draw"]).values, mcse(draws).values, gaussians.values


@pytest.mark.slow
@pytest.mark.parametrize("units", CHANGES)
@pytest.mark.parametrize("kind", ["unknown", "counts"])
def test_samplers_and_laplace_are_unit_invariant(kind, units):
    mean, error, gaussians = compute_sampled_results(units, kind)
    plain_mean, plain_error, plain_gaussians = compute_sampled_results(Units(), kind)
    np.testing.assert_array_less(np.abs(mean - plain_mean), 4 * np.hypot(error, plain_error))
    np.testing.assert_allclose(gaussians, plain_gaussians, atol=1e-5)


SAMPLER_PROBLEMS = {
    "reflective-hmc": "rising",
    "tempered-smc": "capped",
    "whitened-hmc": "unknown",
    "nuts": "independent",
    "smc": "independent",
}


@cache
def estimate_mean(units, sampler):
    problem = build_problem(units, SAMPLER_PROBLEMS[sampler])
    if sampler == "whitened-hmc":
        draws = run_sampler(sampler, problem, (4, 500), seed=0).states
    else:
        method = sampler if sampler in ("nuts", "smc") else "auto"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The result of")  # the assertions check the result
            belief = bq.sample(problem, method=method, cores=1, random_seed=0, progressbar=False)
        assert belief.method == sampler and belief.diagnostics["ess_bulk"] > 400
        draws = belief.draws().values
    draws = units.standardize_values(draws)
    return draws.mean(axis=(0, 1)), mcse(draws, chain_axis=0, draw_axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("units", CHANGES)
@pytest.mark.parametrize("sampler", SAMPLER_PROBLEMS)
def test_every_sampler_is_unit_invariant(sampler, units):
    (mean, error), (plain_mean, plain_error) = (
        estimate_mean(units, sampler),
        estimate_mean(Units(), sampler),
    )
    np.testing.assert_array_less(np.abs(mean - plain_mean), 4 * np.hypot(error, plain_error))


def test_nested_stationary_kernel_is_accurate_at_a_large_offset():
    def compute_covariance(origin):
        cov = pm.gp.cov.ExpQuad(1, ls=0.3) ** 2 + pm.gp.cov.Linear(1, c=origin)
        problem = bq.Problem(bq.Grid(x=origin + NODES), bq.kernel(cov))
        return bq.sample(problem).sd(bq.value() - bq.value(origin)) ** 2

    expected = 2 - 2 * np.exp(-((NODES / 0.3) ** 2)) + NODES**2
    np.testing.assert_allclose(compute_covariance(1e7), expected, atol=1e-7)


def test_templates_a_thousand_sds_from_the_data_have_finite_weights():
    prior = bq.independent(0.6).around(-1000) | bq.independent(0.6).around(1000)
    problem = bq.Problem(bq.Grid(x=[0]), prior, bq.value(0).observed(np.log(3) / 2000, noise=0.8))
    for belief in (bq.sample(problem), bq.laplace(problem)):
        np.testing.assert_allclose(belief.weights, [0.25, 0.75], rtol=1e-6)
