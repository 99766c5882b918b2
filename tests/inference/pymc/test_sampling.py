"""PyMC's own tools on the models, against known answers."""

import warnings

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayesq as bq

pytestmark = pytest.mark.slow

ONE, TWO, GRID = bq.Grid(x=[0]), bq.Grid(x=[0, 1]), bq.Grid(x=np.arange(4.0))
OPTIONS = {"chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}


def assert_mean(draws, expected):
    error = az.mcse(draws.to_dataset(name="draws"))["draws"]
    assert (abs(draws.mean(("chain", "draw")) - expected) < 4 * error).all()


def test_the_whole_workflow_runs_on_a_mixture_with_several_devices():
    d = bq.devices
    data = [
        bq.value([0, 1]).observed([0.3, 0.1], noise=bq.unknown("noise", pm.Gamma.dist(20, 10))),
        bq.value([2, 3]).observed([1, 0], device=d.Censored(d.Gaussian(2), upper=1)),
        bq.value([1, 2]).observed([0, 1], device=d.InputNoise(d.Gaussian(2), 0.3)),
    ]
    prior = bq.independent(1).around(0.3) | bq.independent(1).around(-0.3)
    with bq.to_pymc(bq.Problem(GRID, prior, data)):
        idata = pm.sample(500, quiet=True, **OPTIONS)
        pm.compute_log_likelihood(idata, progressbar=False)
        idata.update(pm.sample_prior_predictive(random_seed=0))
        idata.update(pm.sample_posterior_predictive(idata, random_seed=0, progressbar=False))
    for name in ("answers_0", "answers_1", "answers_2"):
        assert az.loo(idata, var_name=name).n_data_points == 2
        assert idata.posterior_predictive[name].shape == (2, 500, 2)
    assert idata.prior_predictive["answers_1"].max() == 1
    censored = stats.norm.logsf(1, idata.posterior["f"][..., 2], 2)
    np.testing.assert_allclose(idata.log_likelihood["answers_1"][..., 0], censored)
    assert "f[3.0]" in az.summary(idata).index


def test_nuts_keeps_a_bound_without_divergences(tmp_path):
    problem = bq.Problem(TWO, bq.increasing(), bq.value().observed([1, 0], noise=1))
    belief = bq.sample(problem, 2000, method="nuts", **OPTIONS)
    assert belief.diagnostics["divergences"] == 0 and (belief.draws().diff("x") >= 0).all()
    assert_mean(belief.draws(), np.array([0.083647, 0.916353]))
    belief.idata.to_netcdf(tmp_path / "nuts.nc")


def test_nuts_samples_an_increasing_bounded_function():
    # Under a flat prior these are the order statistics of four uniform numbers.
    problem = bq.Problem(GRID, bq.bounded(0, 1) & bq.increasing())
    belief = bq.sample(problem, 2000, method="nuts", **OPTIONS)
    assert belief.diagnostics["divergences"] == 0
    assert_mean(belief.draws(), np.arange(1, 5) / 5)


@pytest.mark.parametrize("method", ["nuts", "smc"])
def test_a_sampler_without_a_feasible_initial_point_raises(method):
    problem = bq.Problem(ONE, bq.independent(1) & bq.maximum().between(20))
    with pytest.raises(bq.ConvergenceError, match="hard bounds may leave it none"):
        bq.sample(problem, method=method, **OPTIONS)


def test_nuts_warns_of_alternatives():
    prior = bq.matern(1, 1).around(0.3) | bq.matern(1, 1).around(-0.3)
    problem = bq.Problem(GRID, prior, bq.value([0, 2]).observed([1, 0.5], noise=1))
    with pytest.warns(UserWarning, match="may not cross"):
        belief = bq.sample(problem, method="nuts", **OPTIONS)
    assert_mean(belief.draws(), bq.sample(problem).mean())
    assert_mean(belief.idata.sample_stats["alternative"], bq.sample(problem).weights[1])


def sample_by_smc(problem):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The result of")
        return bq.sample(problem, 1000, method="smc", **OPTIONS | {"chains": 6})


def test_smc_gives_weights_and_evidence(tmp_path):
    prior = bq.independent(0.5).around(1) | bq.independent(0.5).around(-1)
    belief = sample_by_smc(bq.Problem(TWO, prior, bq.value(0).observed(0.25, noise=0.5)))
    assert abs(belief.weights[0] - 0.731059) < 4 * belief.diagnostics["weights_se"]
    assert abs(belief.log_evidence + 1.514750) < 4 * belief.log_evidence_se < 0.2
    belief.idata.to_netcdf(tmp_path / "smc.nc")


def test_smc_normalizes_a_constrained_component():
    prior = bq.independent(1) & bq.bounded(0, None) | bq.independent(1)
    belief = sample_by_smc(bq.Problem(ONE, prior, bq.value(0).observed(1, noise=1)))
    expected = np.log(np.exp(-1.096473) / 2 + stats.norm.pdf(1, 0, 2**0.5) / 2)
    assert abs(belief.log_evidence - expected) < 4 * belief.log_evidence_se < 0.2


def test_smc_raises_for_a_flat_prior():
    with pytest.raises(ValueError, match="flat direction"):
        sample_by_smc(bq.Problem(TWO, bq.smooth(order=1, sd=1), bq.value(0).observed(1, noise=1)))


def test_a_field_with_an_unknown_scale():
    with pm.Model():
        f = bq.Field("f", GRID, bq.independent(pm.HalfNormal("tau", 5)), centered=True)
        pm.Normal("y", f, 1, observed=[-3, -1, 1, 3])
        draws = pm.sample(2000, quiet=True, target_accept=0.95, **OPTIONS).posterior
    assert_mean(draws["tau"], 2.681949)
    assert_mean(draws["f"][..., 3], 2.448017)


def test_a_bounded_prior_is_sampled():
    problem = bq.Problem(
        ONE, bq.independent(1) & bq.bounded(0, None), bq.value(0).observed(1, noise=1)
    )
    assert_mean(bq.sample_prior(problem, **OPTIONS).idata.prior["f"], (2 / np.pi) ** 0.5)
    assert bq.simulate(problem, 0)[0] >= 0
