"""Each check rejects a deliberately broken sampler that R-hat and the ESS accept."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayesq as bq
from bayesq.inference.sampling import selection
from bayesq.inference.sampling.context import ModelStructure
from bayesq.inference.sampling.marginal_samplers import (
    CollapsedMetropolis,
    PseudoMarginalMetropolis,
)
from bayesq.inference.sampling.shape_check import MAX_SHAPE_Z, compute_shape_statistic
from bayesq.linalg.factorization import DirectFactorization
from tests.inference.sampling.single_sampler import run_sampler
from tests.monte_carlo import assert_mean

OPTIONS = {"cores": 1, "random_seed": 0, "progressbar": False}
DISTRIBUTIONS = {
    "normal": stats.norm(),
    "hard bound": stats.weibull_max(1),  # an exponential whose tail is on the lower side
    "skewed": stats.loggamma(0.05),
    "heavy tails": stats.t(3),
}


def compute_z(distribution, draws):
    def compute_shifted_log_densities(points, shifts):
        with np.errstate(all="ignore"):
            return distribution.logpdf(points[:, 0] + shifts)

    return compute_shape_statistic(compute_shifted_log_densities, draws[..., None], np.ones((1, 1)))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_shape_check_accepts_exact_draws(name):
    distribution, rng = DISTRIBUTIONS[name], np.random.default_rng(0)
    scores = [compute_z(distribution, distribution.rvs((4, 500), rng)) for _ in range(40)]
    assert max(scores) < MAX_SHAPE_Z


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("defect", ["missing tail", "too narrow", "point mass"])
def test_the_shape_check_rejects_wrong_draws(name, defect):
    distribution, levels = DISTRIBUTIONS[name], np.random.default_rng(0).random((4, 500))
    median = distribution.median()
    draws = {
        "missing tail": distribution.ppf(0.05 + 0.95 * levels),
        "too narrow": median + 0.75 * (distribution.ppf(levels) - median),
        "point mass": median + 1e-9 * levels,
    }[defect]
    assert compute_z(distribution, draws) > MAX_SHAPE_Z


class TruncatedProposal:
    """A proposal that never draws the lowest values of the first hyperparameter."""

    def __init__(self, proposal, lower):
        self.proposal, self.lower = proposal, lower
        self.compute_log_density = proposal.compute_log_density

    def draw_points(self, count, rng):
        points = self.proposal.draw_points(20 * count, rng)
        return points[points[:, 0] > self.lower][:count]


class TruncatedMetropolis(CollapsedMetropolis):
    name, max_attempts = "truncated", 1

    def __init__(self, lower):
        self.lower = lower

    def adapt_state(self, context, previous, rng):
        state = super().adapt_state(context, previous, rng)
        return replace(state, proposal=TruncatedProposal(state.proposal, self.lower))


def test_a_sampler_without_the_lower_tail_gives_way_to_the_next(monkeypatch):
    prior = bq.independent(bq.unknown("sd", pm.HalfNormal.dist(2)))
    problem = bq.Problem(bq.Grid(x=[0, 1]), prior, bq.value().observed([1, 2], noise=1))
    monkeypatch.setattr(selection, "SAMPLERS", (TruncatedMetropolis(-1), *selection.SAMPLERS))
    belief = bq.sample(problem, **OPTIONS)
    (failure,) = belief.diagnostics["tried"]
    assert failure.startswith("truncated: the shape check") and "," not in failure
    assert belief.method == "collapsed-mh" and belief.diagnostics["shape_z"] < MAX_SHAPE_Z
    sds = np.arange(0.005, 12, 0.01)
    density = stats.norm.pdf(sds, 0, 2) * stats.norm.pdf([[1], [2]], 0, np.hypot(sds, 1)).prod(0)
    assert_mean(belief.idata.posterior["sd"], np.average(sds, weights=density))


def test_the_mode_check_rejects_a_sampler_that_misses_a_mode_of_an_unknown():
    root = bq.unknown("root", pm.Normal.dist(0, 2))
    data = bq.value(0).observed(4, noise=0.1)
    problem = bq.Problem(bq.Grid(x=[0]), bq.independent(0.1).around(1, scale=root**2), data)
    assert run_sampler(TruncatedMetropolis(0), problem).diagnostics["failures"] == [
        "the draws miss 1 of the modes"
    ]
    assert run_sampler("collapsed-mh", problem).passed


class SingleModeMetropolis(PseudoMarginalMetropolis):
    """With the Gaussian of the heaviest mode alone."""

    max_attempts = 1

    def adapt_state(self, context, previous, rng):
        context.transform = type(context.transform)(
            context.form, [context.transform.site_fits[0][:1]]
        )
        return super().adapt_state(context, previous, rng)


def test_the_mode_check_rejects_a_sampler_that_misses_a_mode_of_the_function():
    data = (bq.value(0) * bq.value(0)).observed(4, noise=0.1)
    problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1).around(0.1), data)
    assert run_sampler(SingleModeMetropolis(), problem).diagnostics["failures"] == [
        "the draws miss 1 of the modes"
    ]
    assert run_sampler("pseudo-marginal-mh", problem).diagnostics["modes"] == "multistart"


def test_mcmc_does_not_trust_the_factorization(monkeypatch):
    problem = bq.Problem(bq.Grid(x=[0, 1]), bq.independent(1), bq.value().observed([2, 0], noise=1))
    correct = DirectFactorization._sds.func
    monkeypatch.setattr(DirectFactorization, "_sds", property(lambda self: 1.5 * correct(self)))

    sampled = bq.sample(problem, method="mcmc", **OPTIONS).draws()
    assert_mean((sampled - [1, 0]) ** 2, 0.5)
    corrupted = bq.sample(problem, **OPTIONS).draws()
    assert_mean((corrupted - [1, 0]) ** 2, 0.5 * 1.5**2)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"is_conditionally_gaussian": True}, ["whitened-hmc", "tempered-smc"]),
        (
            {"is_conditionally_gaussian": True, "has_hyperparameters": True},
            ["collapsed-mh", "whitened-hmc", "tempered-smc"],
        ),
        ({}, ["pseudo-marginal-mh", "whitened-hmc", "tempered-smc"]),
        ({"needs_evidence": True}, ["pseudo-marginal-mh", "tempered-smc"]),
        ({"has_complete_modes": False}, ["tempered-smc"]),
        (
            {
                "has_constraints": True,
                "has_linear_constraints": True,
                "feasible_log_probability": -9,
            },
            ["reflective-hmc", "tempered-smc"],
        ),
    ],
)
def test_the_structure_alone_selects_the_samplers(facts, expected):
    assert [each.name for each in selection.select_samplers(ModelStructure(**facts))] == expected
