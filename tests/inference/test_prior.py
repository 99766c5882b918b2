"""The belief before the data, and simulation."""

import pickle

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayesq as bq
from bayesq.model.propriety import describe_impropriety
from bayesq.specification.replacement import replace_observations

X = np.arange(4.0)
GRID = bq.Grid(x=X)
DATA = bq.value([0, 1, 3]).observed([1, np.nan, 2], noise=0.5)


def assert_mean(draws, expected):
    draws = np.ravel(draws)
    assert abs(draws.mean() - expected) < 4 * draws.std() / len(draws) ** 0.5


def test_a_gaussian_prior_is_in_closed_form_and_predicts_the_data():
    belief = bq.sample_prior(bq.Problem(GRID, bq.matern(2, 1).around(3), DATA), random_seed=0)
    assert belief.method == "exact" and belief.log_evidence == 0
    np.testing.assert_allclose([belief.mean(), belief.sd()], [[3] * 4, [2] * 4])
    assert {"prior", "prior_predictive", "observed_data"} <= set(belief.idata.children)
    assert "posterior" not in belief.idata.children
    assert_mean((belief.idata.prior_predictive["answers"][..., 0] - 3) ** 2, 4.25)


def test_unknowns_are_drawn_before_the_function():
    sd, weight = bq.unknown("sd", pm.HalfNormal.dist(2)), bq.unknown("weight", pm.Beta.dist(1, 3))
    length, noise = (bq.unknown(name, pm.Uniform.dist(1, 2)) for name in ("length", "noise"))
    prior = bq.either([bq.matern(sd, length), bq.independent(1).around(9)], [1 - weight, weight])
    problem = bq.Problem(GRID, prior, bq.value(0).observed(1, noise=noise))
    belief = bq.sample_prior(problem, 300, random_seed=0)
    first = belief.given(0).idata.prior
    assert belief.method == "ancestral"
    assert stats.kstest((first["f"][..., 2] / first["sd"]).values.ravel(), "norm").pvalue > 1e-3
    assert_mean(belief.idata.sample_stats_prior["alternative"], 0.25)
    errors = belief.idata.prior_predictive["answers"][..., 0] - belief.idata.prior["f"][..., 0]
    assert_mean((errors / belief.idata.prior["noise"]) ** 2, 1)
    assert pickle.loads(pickle.dumps(belief)).unknowns == belief.unknowns


def test_an_unknown_that_only_the_data_hold_is_drawn_too():
    noise = bq.unknown("noise", pm.Uniform.dist(1, 2))
    problem = bq.Problem(GRID, bq.independent(1), bq.value(0).observed(1, noise=noise))
    assert_mean(bq.sample_prior(problem, random_seed=0).idata.prior["noise"], 1.5)


def test_a_kernel_with_an_unknown_length_is_drawn():
    length = bq.unknown("length", pm.Uniform.dist(1, 2))
    problem = bq.Problem(GRID, bq.kernel(pm.gp.cov.ExpQuad(1, ls=length)))
    prior = bq.sample_prior(problem, 200, random_seed=0).idata.prior
    assert_mean(prior["f"][..., 0] * prior["f"][..., 1] - np.exp(-0.5 / prior["length"] ** 2), 0)


@pytest.mark.parametrize(
    ("prior", "is_proper"),
    [
        (None, False),
        (bq.smooth(order=1, sd=1), False),
        (bq.smooth(order=1, sd=1).centered(), True),
        (bq.smooth(order=2, sd=1) & bq.increasing() & bq.value(0).observed(0, noise=1), False),
        (bq.bounded(0, None), False),
        (bq.bounded(0, 1), True),
        (bq.increasing() & bq.value(0).between(0) & bq.value(3).between(None, 1), True),
        (bq.independent(bq.unknown("sd", pm.HalfFlat.dist())), False),
    ],
)
def test_improper_priors_raise(prior, is_proper):
    problem = bq.Problem(GRID, prior, DATA)
    assert (describe_impropriety(problem.prior_form) is None) == is_proper
    for function in () if is_proper else (bq.sample_prior, bq.simulate):
        with pytest.raises(ValueError, match="improper"):
            function(problem)


def test_simulated_truths_are_calibrated_under_their_posteriors():
    problem = bq.Problem(GRID, bq.matern(1, 2).around(1) | bq.matern(1, 2).around(-1), DATA)
    rng, ranks = np.random.default_rng(0), []
    for _ in range(100):
        truth, simulated = bq.simulate(problem, rng)
        below = bq.value(1).between(None, float(truth[1]))
        ranks.append(float(bq.sample(simulated).probability(below)))
    assert stats.kstest(ranks, "uniform").pvalue > 1e-3
    assert np.isnan(simulated.data.y[1]) and truth.attrs["alternative"] in (0, 1)
    assert bq.simulate(problem, 3)[0].equals(bq.simulate(problem, 3)[0])


def test_simulation_obeys_answers_in_the_prior_and_reads_coefficients():
    prior = bq.basis({"slope": X}, sd=1) + bq.matern(1, 1) & bq.value(0).observed(7, noise=0)
    slope = bq.coefficient("slope").observed(0, noise=0)
    truth, simulated = bq.simulate(bq.Problem(GRID, prior, slope), 0)
    assert float(truth[0]) == pytest.approx(7) and simulated.data.y != 0


def test_replaced_observations_keep_missing_values_and_masks():
    mask = np.array([[True, False], [True, True]])
    data = bq.value().observed([[1, 5], [np.nan, 3]], noise=0)
    problem = bq.Problem(bq.Grid(x=[0, 1], y=[0, 1], mask=mask), bq.independent(1), data)
    (answers,) = replace_observations(problem, [[8, 9]]).answers
    assert (list(answers.index), list(answers.y)) == ([0, 2], [8, 9])
    truth, simulated = bq.simulate(problem, random_seed=0)
    np.testing.assert_allclose(simulated.answers[0].y, np.diagonal(truth))


def test_an_or_of_devices_is_redrawn_but_an_or_of_readings_is_not():
    good, wild = (bq.value(0).observed(1, noise=noise) for noise in (1e-6, 100))
    problem = bq.Problem(GRID, bq.independent(1), bq.either([good, wild], [3, 1]))
    rng = np.random.default_rng(0)
    pairs = [bq.simulate(problem, rng) for _ in range(80)]
    errors = np.array([again.data.alternatives[1].y - truth.values[0] for truth, again in pairs])
    assert_mean(np.abs(errors) < 1e-4, 0.75)
    with pytest.raises(ValueError, match="Move it to the prior"):
        bq.simulate(bq.Problem(GRID, bq.independent(1), good | bq.value(0).observed(7, noise=1)))
