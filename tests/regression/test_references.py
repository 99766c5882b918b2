"""Fits on real data against those of mgcv, lme4 and survival, which data/references.R prints.

The priors and the bases differ, so estimates must agree within a fraction of a standard error.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import bayesq as bq

DATA_DIRECTORY = Path(__file__).with_name("data")
NEW = {"working": [1] * 5, "temperature": [0, 10, 20, 30, 35], "humidity": [40, 90, 60, 30, 50]}


@pytest.fixture(scope="module")
def evenings():
    hours = bq.datasets.bike_hours().query("hour == 17 and humidity > 0")
    return hours.assign(month=hours.date.dt.month)


def assert_matches(belief, question, estimates, errors, max_score=0.5):
    assert_allclose((belief.mean(question) - estimates) / errors, 0, atol=max_score)
    assert_allclose(belief.sd(question), errors, rtol=0.25)


@pytest.mark.slow
def test_an_additive_model_matches_mgcv(evenings):
    formula = "rentals ~ working + s(temperature) + s(humidity)"
    problem = bq.Regression(formula, evenings, family="negative_binomial")
    belief = bq.laplace(problem)
    estimates, errors = [4.998, 5.167, 6.264, 6.26, 6.187], [0.0703, 0.0579, 0.0456, 0.0487, 0.0805]
    assert_matches(belief, problem.build_linear_predictor(NEW), estimates, errors)
    assert belief.unknowns["alpha"] == pytest.approx(10.94, rel=0.05)


def test_correlated_group_effects_match_lme4(evenings):
    formula, flat = "rentals ~ humidity + (working|month)", {"Intercept": None, "humidity": None}
    reml = {"1|month_sd": 149.6, "working|month_sd": 149.9, "noise": 86.2}
    correlation = {"corr(1|month, working|month)": 0.8}
    fixed = bq.Regression(formula, evenings, priors=flat | reml | correlation)
    coefficients = bq.coefficient(["Intercept", "humidity"])
    assert_matches(bq.sample(fixed), coefficients, [280.446, -2.501], [32.746, 0.2537], 0.02)
    diffuse = {name: pm.LogNormal.dist(5, 100) for name in reml}
    problem = bq.Regression(formula, evenings, priors=flat | diffuse | correlation)
    assert bq.find_map(problem).unknowns == pytest.approx(reml, rel=0.005)


@pytest.mark.slow
def test_a_location_scale_model_matches_mgcv(evenings):
    formula, noise_formula = "rentals ~ s(temperature) + humidity", "~ working + s(temperature)"
    problem = bq.Regression(formula, evenings, noise_formula=noise_formula)
    belief = bq.laplace(problem)
    estimates, errors = [144.9, 225.5, 444.8, 531.3, 420.5], [10.68, 14.38, 14.84, 11.25, 23.85]
    assert_matches(belief, bq.Response(NEW), estimates, errors)
    noise_terms = [label for label in problem.terms if label.startswith("noise_")]
    estimates, errors = [3.641, 4.597, 4.846, 4.195, 4.369], [0.153, 0.0843, 0.0906, 0.113, 0.195]
    assert_matches(belief, problem.build_linear_predictor(NEW, noise_terms), estimates, errors)


@pytest.mark.slow
def test_censored_survival_times_match_survreg():
    table = pd.read_csv(DATA_DIRECTORY / "melanoma.csv")
    table["censoring"] = np.where(table.status == 1, "none", "right")
    formula = "time ~ sex + log(thickness) + ulcer"
    problem = bq.Regression(formula, table, family="weibull", censored="censoring")
    belief = bq.sample(problem, random_seed=0, cores=1, progressbar=False)
    slopes = bq.coefficient(["sex", "log(thickness)", "ulcer"])
    assert_matches(belief, slopes, [-0.3257, -0.4665, -0.8514], [0.2363, 0.162, 0.292])
    assert np.log(belief.unknowns["alpha"]) == pytest.approx(0.146, abs=0.1132 / 2)


@pytest.mark.slow
def test_a_disease_map_matches_mgcv():
    table = pd.read_csv(DATA_DIRECTORY / "sids.csv")
    neighbors = table.neighbors.str.split().explode().astype(int)
    adjacency = sparse.csr_array((np.ones(len(neighbors)), (neighbors.index, neighbors)))
    problem = bq.Regression(
        "deaths ~ I(nonwhite_births / births) + s(county) + offset(log(births))",
        table,
        family="poisson",
        domains={"s(county)": bq.Graph(adjacency, labels=table.county)},
    )
    belief, rows = bq.laplace(problem), table.iloc[[0, 24, 49, 84, 93]]
    assert_matches(belief, bq.coefficient("I(nonwhite_births / births)"), 1.968, 0.3398)
    log_rates = problem.build_linear_predictor(rows, list(problem.terms))
    estimates = [-6.932, -6.494, -6.593, -5.403, -5.423]
    assert_matches(belief, log_rates, estimates, [0.2789, 0.1443, 0.1697, 0.2067, 0.1383])
