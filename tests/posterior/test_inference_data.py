"""Every kind of belief gives ArviZ all that it needs."""

import pickle
import tracemalloc

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import bayesq as bq
from tests import dense

# ArviZ itself uses this name.
pytestmark = pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")

X = np.arange(5.0)
GRID, Y = bq.Grid(x=X), np.array([0.3, -0.4, 1.0, 0.2, 0.5])
DATA = bq.value().observed(Y, noise=2)
LINE = bq.basis({"slope": X}, sd=1)


def sample_exactly(domain=GRID, prior=None, data=DATA, draws=200):
    prior = bq.matern(1, 2) if prior is None else prior
    return bq.sample(bq.Problem(domain, prior, data), draws, random_seed=0)


def sample_vector_hyperparameter():
    odds, noise = (
        bq.unknown("odds", pm.Dirichlet.dist([1, 2])),
        bq.unknown("s", pm.HalfNormal.dist()),
    )
    prior = bq.either({("a", 1): bq.independent(1), ("b", 2): bq.independent(2)}, odds)
    return bq.sample_prior(bq.Problem(GRID, prior, bq.value().observed(Y, noise=noise)), 10)


def sample_on_graph(labels):
    return sample_exactly(bq.Graph(1 - np.eye(5), labels=labels), bq.sobolev([1, 1]))


BELIEFS = {
    "dates": lambda: sample_exactly(
        bq.Grid(t=pd.date_range("2024", periods=5, tz="CET"), unit="1D")
    ),
    "mask": lambda: sample_exactly(
        bq.Grid(x=[0, 1], y=[0, 1, 2], mask=np.arange(6).reshape(2, 3) > 0), bq.sobolev([1, 1])
    ),
    "text": lambda: sample_on_graph(list("abcdé")),
    "tuples": lambda: sample_on_graph([("a", i) for i in range(5)]),
    "parts": lambda: sample_exactly(prior=bq.matern(1, 2).named("wiggle") + LINE).part("wiggle"),
    "named calls": lambda: sample_exactly(
        data=[bq.value([0.5, 1]).observed([1, np.nan], noise=0, name="pinned"), DATA]
    ),
    "or of answers": lambda: sample_exactly(data=[DATA, bq.value(0).observed(1, noise=1) | DATA]),
    "no data": lambda: sample_exactly(data=None),
    "vector unknown": sample_vector_hyperparameter,
    "point": lambda: bq.find_map(bq.Problem(GRID, bq.matern(1, 2), DATA)),
}


@pytest.mark.parametrize("name", BELIEFS)
def test_idata_round_trips_through_netcdf(name, tmp_path):
    idata = BELIEFS[name]().idata
    idata.to_netcdf(tmp_path / "idata.nc")
    xr.testing.assert_identical(xr.load_datatree(tmp_path / "idata.nc"), idata)


@pytest.mark.parametrize("name", ["parts", "named calls"])
def test_arviz_checks_run(name):
    idata = BELIEFS[name]().idata
    np.testing.assert_allclose(
        idata.log_likelihood["answers"], stats.norm.logpdf(Y, idata.posterior["f"], 2)
    )
    assert az.loo(idata).n_data_points == 5
    assert az.loo_pit(idata)["answers"].shape == (5,)
    assert len(az.summary(idata, var_names=["f"])) == 5
    assert az.psense(idata, var_names=["f"], group="prior")["f"].shape == (5,)


@pytest.mark.slow
def test_arviz_draws_predictive_checks():
    idata = sample_exactly().idata
    for plot in (az.plot_ppc_dist, az.plot_loo_pit, az.plot_lm):
        assert isinstance(plot(idata), az.PlotCollection)
    plt.close("all")


def test_the_log_prior_is_that_of_each_draws_alternative():
    idata = sample_exactly(prior=bq.matern(1, 2).around(1) | bq.independent(2)).idata
    f, covariance = idata.posterior["f"].values, dense.compute_matern_covariance(X, 1, 2)
    each = (
        stats.multivariate_normal.logpdf(f - 1, cov=covariance),
        stats.norm.logpdf(f, 0, 2).sum(2),
    )
    expected = np.choose(idata.sample_stats["alternative"].values, each) + np.log(0.5)
    np.testing.assert_allclose(idata.log_prior["f"], expected)


def test_the_log_prior_of_a_regression_is_that_of_its_coefficients():
    idata = sample_exactly(prior=LINE).idata
    expected = stats.norm.logpdf(idata.posterior["coefficients"][..., 0])
    np.testing.assert_allclose(idata.log_prior["f"], expected)


@pytest.mark.slow
@pytest.mark.parametrize("solve", [bq.sample, bq.laplace])
def test_unknowns_and_devices_give_a_complete_tree(solve):
    sd = bq.unknown("sd", pm.Gamma.dist(20, 40))
    counts = bq.value().exp().observed([1, 0, np.nan, 2, 1], device=bq.devices.Poisson())
    idata = solve(bq.Problem(GRID, bq.matern(sd, 2), counts)).idata
    draws = idata.posterior
    np.testing.assert_allclose(
        idata.log_prior["sd"], stats.gamma.logpdf(draws["sd"], 20, 0, 1 / 40)
    )
    expected = stats.poisson.logpmf([1, 0, 2, 1], np.exp(draws["f"][..., [0, 1, 3, 4]]))
    np.testing.assert_allclose(idata.log_likelihood["answers"], expected)
    assert idata.posterior_predictive["answers"].shape == expected.shape


def test_named_calls_have_their_log_likelihood_and_positions():
    slope = bq.derivative([1, 3]).observed([0.5, -1], noise=3, name="slope")
    belief = sample_exactly(data=[bq.value().observed(Y, noise=2, name="level"), slope])
    idata, slopes = belief.idata, belief.draws(bq.derivative([1, 3]))
    np.testing.assert_allclose(
        idata.log_likelihood["slope"], stats.norm.logpdf([0.5, -1], slopes, 3)
    )
    assert [az.loo(idata, var_name=name).n_data_points for name in ("level", None)] == [5, 7]
    assert idata.observed_data["slope"]["slope_x"].values.tolist() == [1, 3]


def test_exact_loo_compares_with_that_of_arviz():
    belief = sample_exactly(data=[bq.value(0.5).observed(0, noise=0), DATA])
    exact, smoothed = belief.loo(), az.loo(belief.idata, pointwise=True)
    assert len(az.compare({"exact": exact, "psis": smoothed})) == 2
    error = belief.idata.log_likelihood["answers"].std(("chain", "draw")) / 800**0.5
    assert (abs(exact.elpd_i - smoothed.elpd_i) < 5 * error).all()


def test_exact_loo_keeps_the_order_of_the_data_beside_answers_in_the_prior():
    prior = bq.matern(1, 2) & (bq.value(0).observed(1, 0.3) | bq.value(0).observed(-1, 0.3))

    def sample_subset(mask):
        return sample_exactly(prior=prior, data=bq.value(X[mask]).observed(Y[mask], noise=1e-4))

    belief = sample_subset(slice(None))
    expected = [belief.log_evidence - sample_subset(x != X).log_evidence for x in X]
    np.testing.assert_allclose(belief.loo().elpd_i, expected, atol=1e-5)


def test_counts_are_integers_and_a_zero_exposure_has_zero_loo():
    counts, exposure = np.array([2, 0, 5, 0, 3]), np.array([1, 0, 2, 1, 1.5])
    log_rate = np.linspace(-6, 6, 4001)
    terms = stats.poisson.logpmf(counts[:, None], np.outer(exposure, np.exp(log_rate)))
    log_joint = stats.norm.logpdf(log_rate) + terms.sum(axis=0)
    expected = special.logsumexp(log_joint) - special.logsumexp(log_joint - terms, axis=1)
    rng = np.random.default_rng(0)
    draws = rng.choice(log_rate, (4000, 1), p=special.softmax(log_joint))
    data = bq.value([0] * 5).exp().observed(counts, device=bq.devices.Poisson(exposure))
    stored = xr.DataTree.from_dict(
        {"posterior": xr.Dataset({"f": (("chain", "draw", "x"), draws.reshape(4, -1, 1))})}
    )
    belief = bq.Belief.from_datatree(stored, bq.Problem(bq.Grid(x=[0]), bq.independent(1), data))
    ratios = np.exp(expected - belief.idata.log_likelihood["answers"])
    assert (
        abs(belief.loo().elpd_i - expected) <= 4 * ratios.std(("chain", "draw")) / 4000**0.5 + 1e-12
    ).all()
    for group in ("observed_data", "posterior_predictive"):
        assert belief.idata[group]["answers"].dtype.kind == "i"


def test_arviz_reads_the_censoring_of_survival_times():
    device = bq.devices.Censored(bq.devices.Weibull(2), upper=[9, 2, 9, 9])
    data = bq.value([0] * 4).exp().observed([1, 2, 3, 4], device=device)
    idata = bq.laplace(bq.Problem(bq.Grid(x=[0]), bq.independent(1), data)).idata
    survival = az.kaplan_meier(idata, var_names="answers")["answers"].sel(plot_axis="y")
    np.testing.assert_allclose(survival, [3 / 4, 3 / 4, 3 / 8, 0])


def test_idata_peaks_below_twice_its_size_and_is_not_pickled():
    data = bq.value().observed(np.zeros(300), noise=0.3)
    belief = sample_exactly(bq.Grid(x=range(300)), data=data, draws=1000)
    belief.mean()
    initial_size = len(pickle.dumps(belief))
    belief.sd()
    tracemalloc.start()
    result_size, peak_size = belief.idata.nbytes, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_size < 2 * result_size
    assert len(pickle.dumps(belief)) < 1.1 * initial_size
