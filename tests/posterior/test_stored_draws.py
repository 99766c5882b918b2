"""`Belief.from_datatree` on saved beliefs and on draws from elsewhere."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import bayesq as bq
from tests.posterior.test_inference_data import BELIEFS, DATA, GRID, sample_exactly

NEWSVENDOR = bq.losses.Linear(under=9, over=1)
TABLE = {"x": [0, 1, 2, 3], "y": [0.1, 1.2, 1.9, 3.3], "g": list("abab")}
CASES = BELIEFS | {
    "regression": lambda: bq.sample(
        bq.Regression("y ~ x + (1|g)", TABLE, priors={"noise": 0.1, "1|g_sd": 1}), 20, random_seed=0
    )
}


@pytest.mark.parametrize("name", CASES)
def test_a_saved_belief_has_the_same_draws(name, tmp_path):
    belief = CASES[name]()
    belief.idata.to_netcdf(tmp_path / "belief.nc")
    stored = xr.load_datatree(tmp_path / "belief.nc")
    restored = bq.Belief.from_datatree(stored, belief.prior_of or belief.problem)
    restored = restored.part("wiggle") if name == "parts" else restored
    assert restored.method == belief.method
    xr.testing.assert_allclose(restored.draws(), belief.draws())
    pd.testing.assert_series_equal(restored.weights, belief.weights)
    xr.testing.assert_allclose(restored.idata, belief.idata)


def test_a_file_of_the_first_release_gives_its_decisions():
    # The file and the expected values were written by bayesq 0.1.0, from this problem.
    days = pd.date_range("2024-03-29", periods=4, tz="CET")
    trend, noise = (
        bq.basis({"slope": np.arange(4.0)}, sd=1),
        bq.unknown("noise", pm.Gamma.dist(20, 40)),
    )
    scales = {"calm": 0.5, "rough": 2}
    prior = bq.either({name: bq.matern(s, 2).named("wiggle") + trend for name, s in scales.items()})
    data = bq.value(days[:3]).observed([0.3, 1.9, 1.2], noise=noise)
    stored = xr.load_datatree(Path(__file__).parent / "data" / "version_0_1.nc")
    belief = bq.Belief.from_datatree(stored, bq.Problem(bq.Grid(day=days, unit="1D"), prior, data))
    action = bq.decide(belief, bq.Decision(bq.value(days[2:]), NEWSVENDOR, noise=noise))
    assert_allclose(action.values, [2.2785924928, 3.2037243156])
    assert_allclose(belief.mean(bq.coefficient("slope")), 0.3854441077)
    assert_allclose(belief.part("wiggle").mean()[0], 0.3806836519)
    assert_allclose(belief.given("calm").mean()[-1], 1.8069965270)


def test_draws_are_matched_by_label():
    belief = sample_exactly(bq.Grid(x=range(5), y=[0, 1]), bq.independent(1), None, draws=5)
    shuffled = (
        belief.idata.posterior.to_dataset().isel(x=[3, 0, 4, 1, 2]).transpose("y", "draw", ...)
    )
    restored = bq.Belief.from_datatree(
        xr.DataTree.from_dict({"posterior": shuffled}), belief.problem
    )
    xr.testing.assert_equal(restored.draws(), belief.draws())


def test_variables_of_any_datatree_reach_a_decision():
    rng, dims = np.random.default_rng(0), ("chain", "draw")
    rate, coords = rng.gamma(5, size=(2, 200, 2)), {"site": ["north", "south"]}
    posterior = xr.Dataset(
        {"rate": ((*dims, "site"), rate), "alternative": (dims, rate[..., 0])}, coords
    )
    demand = xr.Dataset({"demand": ((*dims, "site"), rng.poisson(rate))}, coords)
    idata = xr.DataTree.from_dict({"posterior": posterior, "posterior_predictive": demand})
    belief = pickle.loads(pickle.dumps(bq.Belief.from_datatree(idata)))
    assert_allclose(belief.mean(bq.Variable("rate")).sel(site="south"), rate[..., 1].mean())
    assert belief.sd(bq.Variable("rate")("north") - bq.Variable("alternative")) == 0
    action = bq.decide(belief, bq.Decision(bq.Variable("demand"), NEWSVENDOR, noise=0))
    expected = np.quantile(demand["demand"], 0.9, axis=(0, 1), method="inverted_cdf")
    assert_allclose(action.values, expected)
    assert list(belief.summary().index) == ["rate[north]", "rate[south]", "alternative"]
    with pytest.raises(bq.NotApplicableError, match="no evidence"):
        _ = belief.log_evidence


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (bq.Problem(bq.Grid(x=range(1, 6)), bq.independent(1)), "other labels along 'x'"),
        (bq.Problem(bq.Grid(t=range(4)), bq.independent(1)), "has shape"),
        (bq.Problem(GRID, bq.independent(bq.unknown("s", pm.HalfNormal.dist()))), "draws of 's'"),
        (bq.Problem(GRID, bq.independent(1) | bq.independent(2), DATA), "alternatives"),
    ],
)
def test_draws_of_another_problem_raise(problem, message):
    with pytest.raises(ValueError, match=message):
        bq.Belief.from_datatree(sample_exactly(draws=5).idata, problem)


def test_draws_of_a_mixture_load_without_their_problem():
    prior = bq.independent(1).around(-2) | bq.independent(1).around(3)
    idata = bq.sample(bq.Problem(bq.Grid(x=[0, 1]), prior), 50, random_seed=0).idata
    actual = bq.Belief.from_datatree(idata).mean(bq.Variable("f"))
    np.testing.assert_allclose(actual, idata.posterior["f"].mean(("chain", "draw")))
