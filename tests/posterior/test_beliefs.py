"""Every kind of belief answers every call, or says why not."""

import pickle
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import special

import bayesq as bq

X = np.linspace(0, 1, 11)
GRID = bq.Grid(x=X)
DATA = bq.value([0.1, 0.5, 0.9]).observed([-1, 0.2, 2], noise=0.2)
LINE = bq.basis({"level": np.ones(11), "slope": X}, 2).named("line")
SD = bq.unknown("sd", pm.LogNormal.dist(0, 0.3))
KINDS = ["exact", "point", "laplace", "sampled"]


@cache
def build_belief(kind):
    sd = 1 if kind == "exact" else SD
    wiggles = {"rough": bq.matern(sd, 0.3), "calm": bq.matern(sd, 1)}
    prior = bq.either({name: each.named("wiggle") + LINE for name, each in wiggles.items()})
    problem = bq.Problem(GRID, prior, DATA)
    if kind == "point":
        return bq.find_map(problem)
    if kind == "laplace":
        return bq.laplace(problem, draws=100, random_seed=0)
    return bq.sample(problem, 400, cores=1, random_seed=0, progressbar=False)


def copy_by_pickling(instance):
    return pickle.loads(pickle.dumps(instance))


@pytest.mark.parametrize("kind", KINDS)
def test_a_part_of_a_component_supports_summary_pickling_and_plots(kind):
    calm = build_belief(kind).given("calm")
    line = calm.part("line")
    np.testing.assert_allclose(line.mean() + calm.part("wiggle").mean(), calm.mean(), atol=1e-12)
    assert len(line.summary()) == 2 + (kind != "exact")
    xr.testing.assert_identical(copy_by_pickling(line).draws(), line.draws())
    assert copy_by_pickling(line).log_evidence == line.log_evidence
    assert bq.plots.belief(line).get_ylabel() == "line"
    plt.close("all")


@pytest.mark.parametrize("kind", ["exact", "point", "sampled"])
def test_idata_round_trips_through_netcdf(kind, tmp_path):
    idata = build_belief(kind).idata
    idata.to_netcdf(tmp_path / "belief.nc")
    with xr.open_datatree(tmp_path / "belief.nc") as stored:
        xr.testing.assert_identical(stored.load(), idata)


def test_the_modes_of_a_part_show_that_part():
    line = build_belief("point").part("line")
    np.testing.assert_array_equal(line.modes[0].values, line.mean())


def test_a_point_has_no_leave_one_out():
    with pytest.raises(ValueError, match=r"at least 25 draws.*bq\.sample"):
        build_belief("point").loo()


def test_a_possibly_infinite_crossing_has_infinite_mean_and_sd():
    belief, crossing = build_belief("exact"), bq.crossing(2.1)
    assert belief.mean(crossing) == belief.sd(crossing) == np.inf
    assert 0.5 < belief.quantile(0.1, crossing) < 1


def test_a_noisy_possibly_infinite_crossing_has_finite_lower_quantiles():
    belief, crossing = build_belief("exact"), bq.crossing(2.1)
    low, high = belief.predictive(crossing, noise=0.1).quantile([0.1, 0.9]).values
    assert special.ndtr((low - belief.draws(crossing).values) / 0.1).mean() == pytest.approx(0.1)
    assert high == np.inf


def test_a_possibly_infinite_crossing_is_plotted():
    ax = bq.plots.belief(build_belief("exact"), bq.crossing(2.1))
    assert np.isfinite([ax.get_xlim(), ax.get_ylim()]).all()
    plt.close("all")


def test_kernel_repr_is_unchanged_by_pickling():
    concept = bq.kernel(pm.gp.cov.Matern32(1, 0.3))
    assert repr(copy_by_pickling(concept)) == repr(concept) == "kernel(cov=<Matern32>)"


def test_the_summary_prints_the_value_of_a_constant_entry():
    data = bq.value(0).observed(0.25, noise=0)
    belief = bq.sample(bq.Problem(bq.Grid(x=[0, 1]), bq.independent(1), data), random_seed=0)
    assert float(belief.summary().to_string().splitlines()[1].split()[1]) == pytest.approx(0.25)
