"""A belief's ``idata`` in PyMC's own functions, with the model of `to_pymc`."""

import pickle

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import bayesq as bq
from tests import dense
from tests.inference.pymc.models import PYTHON, ModelEvaluator

X = np.arange(6.0)
GRID, Y = bq.Grid(x=X), np.sin(X) + X
DATA = bq.value().observed(Y, noise=0.1)
COUNTS = bq.value().exp().observed([1, 0, 4, 9, 12, 7], device=bq.devices.Poisson())
SD = bq.unknown("sd", pm.Gamma.dist(20, 10))
MASKED = bq.Grid(x=[0, 1], y=[0, 1, 2, 3], mask=np.arange(8).reshape(2, 4) > 1)
DATES = bq.Grid(t=pd.date_range("2024", periods=6, tz="CET"), unit="1D")
TABLE = {"x": X, "y": Y, "g": list("ababab")}
OPTIONS = {"progressbar": False, "compile_kwargs": {"mode": PYTHON}}

PROBLEMS = {
    "whitened": lambda: bq.Problem(GRID, bq.matern(3, 2), DATA),
    "centered": lambda: bq.Problem(GRID, bq.independent(3), DATA),
    "flat": lambda: bq.Problem(GRID, bq.smooth(order=2, sd=1), DATA),
    "exact": lambda: bq.Problem(GRID, bq.matern(3, 2) & bq.value(0.5).observed(1, noise=0), DATA),
    "mask": lambda: bq.Problem(MASKED, bq.independent(3), DATA),
    "dates": lambda: bq.Problem(DATES, bq.matern(3, 2), DATA),
    "sum": lambda: bq.Problem(GRID, bq.matern(1, 2).named("wiggle") + bq.basis(X, sd=1), DATA),
    "mixture": lambda: bq.Problem(GRID, bq.matern(2, 2) | bq.matern(2, 2).around(4), DATA),
    "choice": lambda: bq.Problem(GRID, bq.basis(X, sd=1) | bq.matern(3, 2), DATA),
    "unknown": lambda: bq.Problem(GRID, bq.matern(SD, 2), DATA),
    "counts": lambda: bq.Problem(GRID, bq.matern(2, 2), COUNTS),
    "bounds": lambda: bq.Problem(GRID, bq.matern(3, 2) & bq.increasing(), DATA),
    "regression": lambda: bq.Regression("y ~ x + (1|g)", TABLE, priors={"noise": 0.1, "1|g_sd": 1}),
}
QUICK = {"whitened", "mask"}
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in PROBLEMS]


@pytest.mark.filterwarnings("ignore:The effect of Potentials")  # for any model that has one
@pytest.mark.parametrize("name", NAMES)
def test_pymc_reads_the_draws_and_prints_the_model(name):
    problem = PROBLEMS[name]()
    idata = bq.sample(problem, 25, chains=2, cores=1, random_seed=0, progressbar=False).idata
    model = bq.to_pymc(problem)
    options = OPTIONS | {"model": model, "extend_inferencedata": False}

    log_likelihood = pm.compute_log_likelihood(idata, **options)
    np.testing.assert_allclose(log_likelihood["answers"], idata.log_likelihood["answers"])
    log_prior = pm.stats.compute_log_prior(idata, **options)
    assert all(np.isfinite(each).all() for each in log_prior.values())

    predictive = pm.sample_posterior_predictive(idata, random_seed=0, **options)
    actual, expected = predictive.posterior_predictive, idata.posterior_predictive
    # Both are draws from the device at the same functions, whose prior is much wider.
    sd = np.exp(idata.posterior["f"].values / 2) if name == "counts" else 0.1
    scores = (actual["answers"].values - expected["answers"].values) / sd / 2**0.5
    assert abs(scores.std() - 1) < 4 * (1 / scores.size) ** 0.5

    assert "answers" in model.str_repr() and "answers" in model._repr_latex_()


def test_the_log_prior_is_the_density_of_the_function():
    problem = PROBLEMS["whitened"]()
    idata = bq.sample(problem, 5, random_seed=0).idata
    actual = pm.stats.compute_log_prior(idata, model=bq.to_pymc(problem), **OPTIONS).log_prior["f"]
    covariance = dense.compute_matern_covariance(X, 3, 2)
    np.testing.assert_allclose(
        actual, stats.multivariate_normal(cov=covariance).logpdf(idata.posterior["f"])
    )


def test_answers_are_data_that_can_be_replaced():
    model, changed = bq.to_pymc(PROBLEMS["centered"]()), Y[::-1]
    pm.set_data({"answers_data": changed}, model=model)
    expected = stats.norm.logpdf(X, 0, 3) + stats.norm.logpdf(changed, X, 0.1)
    assert ModelEvaluator(model)(X)[0] == pytest.approx(expected.sum())


@pytest.mark.slow
def test_an_initial_value_of_the_function_is_respected_after_pickling():
    model = pickle.loads(cloudpickle.dumps(bq.to_pymc(PROBLEMS["mixture"]())))
    model.set_initval(model["f"], Y)
    (coordinates,) = model.initial_point(random_seed=0).values()
    np.testing.assert_allclose(ModelEvaluator(model)(coordinates)[1], Y, atol=1e-8)


@pytest.mark.slow
def test_nuts_gives_separated_alternatives_their_weights():
    concept = bq.matern(0.1, 2, 0.5)
    prior = bq.either(
        [concept.around([2, 1, 1, 1, 1, 1]), concept.around([2.1, *[-1] * 5])], [9, 1]
    )
    counts = bq.value(0).exp().observed(12, device=bq.devices.Poisson())
    model = bq.to_pymc(bq.Problem(GRID, prior, counts))
    idata = pm.sample(1000, tune=500, chains=2, cores=1, model=model, random_seed=0, quiet=True)
    f = np.linspace(1, 3, 2001)
    odds = [9, 1] * (stats.poisson.pmf(12, np.exp(f)) @ stats.norm.pdf(f[:, None], [2, 2.1], 0.1))
    is_first = (idata.posterior["f"][..., -1] > 0).astype(float)
    assert abs(is_first.mean() - odds[0] / odds.sum()) < 4 * is_first.azstats.mcse()
    assert is_first.azstats.ess() > 400
