"""Unknowns at the mode of their marginal, at the joint mode, and integrated over."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import bayesq as bq
from bayesq.inference.modes.finite_differences import maximize_by_differences

Y = np.array([-3.0, -1, 1, 3])
FOUR = bq.Grid(x=range(4))


def build_shrinkage_problem(prior, y=Y, unit=1.0):
    data = bq.value().observed(y * unit, noise=unit)
    return bq.Problem(FOUR, bq.independent(bq.unknown("tau", prior)), data)


def find_maximizer(log_density, bracket=(-1, 1)):
    return optimize.minimize_scalar(lambda t: -log_density(t), bracket).x


def test_nile_variances():
    step, noise = (bq.unknown(name, pm.Flat.dist()).exp() for name in ("step", "noise"))
    flow = np.asarray(bq.datasets.nile(), float).reshape(100, -1)[:, -1]
    data = bq.value().observed(flow, noise=noise)
    problem = bq.Problem(bq.Grid(x=range(100)), bq.smooth(order=1, sd=step), data)
    logs = bq.find_map(problem).unknowns
    assert_allclose(np.exp([2 * logs["noise"], 2 * logs["step"]]), [15099, 1469.1], rtol=1e-3)


@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
def test_the_marginal_mode_does_not_collapse(unit):
    belief = bq.find_map(build_shrinkage_problem(pm.HalfNormal.dist(5 * unit), unit=unit))
    tau = np.exp(
        find_maximizer(
            lambda t: stats.norm.logpdf(Y, 0, np.hypot(1, np.e**t)).sum() - np.exp(2 * t) / 50 + t
        )
    )
    assert_allclose(belief.unknowns["tau"] / unit, tau, rtol=1e-4)
    assert_allclose(belief.mean() / unit, Y * tau**2 / (1 + tau**2), rtol=1e-4)


def test_there_is_no_joint_mode():
    with pytest.raises(ValueError, match="no joint mode"):
        bq.find_map(build_shrinkage_problem(pm.HalfNormal.dist(5)), unknowns="joint")


def test_a_joint_mode():
    belief = bq.find_map(build_shrinkage_problem(pm.LogNormal.dist(1, 0.3)), unknowns="joint")
    t = find_maximizer(
        lambda t: -Y @ Y / (2 + 2 * np.exp(2 * t)) - 4 * t + stats.norm.logpdf(t, 1, 0.3)
    )
    assert_allclose(belief.unknowns["tau"], np.exp(t), rtol=1e-4)


def test_a_diverging_unknown_is_named():
    sd = bq.unknown("log_sd", pm.Flat.dist()).exp()
    problem = bq.Problem(FOUR, bq.independent(sd), bq.value().observed(Y / 10, noise=1))
    with pytest.raises(ValueError, match="'log_sd' shrinks"):
        bq.find_map(problem)


def test_the_partial_saddle_point():
    belief = bq.laplace(
        build_shrinkage_problem(pm.HalfNormal.dist(5)), unknowns="integrate", random_seed=0
    )
    assert abs(belief.log_evidence + 9.908237) < 4 * belief.log_evidence_se < 0.1
    tau = belief.idata.posterior["tau"]
    assert abs(tau.mean() - 2.681949) < 4 * tau.std() / np.sqrt(belief.diagnostics["points"])
    last = belief.draws(bq.value(3))
    assert abs(last.mean() - 2.448017) < 4 * last.std() / np.sqrt(last.size)


def test_the_marginal_accounts_for_active_bounds():
    y = np.array([-3.0, -1, 2, 4])
    prior = bq.independent(bq.unknown("tau", pm.HalfNormal.dist(5))) & bq.bounded(0, None)
    belief = bq.find_map(bq.Problem(FOUR, prior, bq.value().observed(y, noise=1)))

    def log_marginal(t):
        sd = np.hypot(1, np.exp(t))
        terms = stats.norm.logpdf(y, 0, sd) + stats.norm.logcdf(y * np.exp(t) / sd)
        return terms.sum() - np.exp(2 * t) / 50 + t

    assert_allclose(belief.unknowns["tau"], np.exp(find_maximizer(log_marginal)), rtol=1e-3)


@pytest.mark.slow
def test_the_marginal_of_counts_is_laplaces():
    y = np.array([0, 3, 9, 20])
    prior = bq.independent(bq.unknown("tau", pm.HalfNormal.dist(5)))
    data = bq.value().exp().observed(y, device=bq.devices.Poisson())

    def log_marginal(t):
        f = optimize.newton(lambda f: y - np.exp(f) - f * np.exp(-2 * t), np.log(y + 1), tol=1e-13)
        terms = y * f - np.exp(f) - f**2 * np.exp(-2 * t) / 2 - np.log1p(np.exp(f + 2 * t)) / 2
        return terms.sum() - np.exp(2 * t) / 50 + t

    found = bq.laplace(bq.Problem(FOUR, prior, data), unknowns="marginal").unknowns["tau"]
    assert_allclose(found, np.exp(find_maximizer(log_marginal, (0, 1))), rtol=1e-3)


@pytest.mark.parametrize("teeth", [37, 101, 313])
def test_the_maximum_of_a_discontinuous_objective_is_found(teeth):
    def compute_sawtooth(thetas):
        return -(thetas**2).sum(axis=0) / 2 + 0.02 * (teeth * np.array([1, 0.5]) @ thetas % 1)

    mode = maximize_by_differences(
        compute_sawtooth, np.array([2.0, -1.0]), np.ones(2), 1e-9, np.eye(2)
    )
    assert mode.value > -0.1
    assert_allclose(mode.root @ mode.root.T, np.eye(2), atol=0.25)
