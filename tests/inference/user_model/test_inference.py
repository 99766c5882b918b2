"""`sample`, `find_map`, `laplace` and `simulate` on PyMC models, against closed forms."""

import pickle

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import bayesq as bq
from tests.inference.user_model import models
from tests.monte_carlo import assert_evidence, assert_mean

V = bq.Variable
OPTIONS = {"random_seed": 1, "cores": 1, "progressbar": False}


@pytest.fixture(scope="module")
def line_belief():
    return bq.sample(bq.from_pymc(models.build_line_model()), 500, **OPTIONS)


def test_regression_matches_its_closed_form(line_belief):
    mean, covariance = models.compute_line_posterior()
    beta = line_belief.draws(V("beta"))
    assert beta.dims == ("chain", "draw", "term")
    assert_mean(beta, mean)
    assert_mean((beta - mean) ** 2, covariance.diagonal())
    design = np.vander(models.X, 2, increasing=True)
    marginal = stats.multivariate_normal(cov=9 * design @ design.T + 0.25 * np.eye(len(design)))
    assert_evidence(line_belief, marginal.logpdf(models.Y))


def test_questions_combine_and_select_by_label(line_belief):
    beta = line_belief.draws(V("beta")).values
    assert np.allclose(line_belief.draws(V("beta")("slope")), beta[..., 1])
    rise = line_belief.draws(V("mean")[-1] - V("mean")[0])
    assert np.allclose(rise, 3 * beta[..., 1])
    assert not line_belief.draws(V("y")[0] - V("y")[0]).any()


def test_data_replaces_the_inputs_of_a_prediction(line_belief):
    x = xr.DataArray([3.0, 5.0], {"row": ["near", "far"]})
    mean, covariance = models.compute_line_posterior()
    design = np.vander(x, 2, increasing=True)
    draws = line_belief.draws(V("y", data={"x": x}))
    assert draws["row"].values.tolist() == ["near", "far"]
    assert_mean(draws, design @ mean)
    assert_mean((draws - design @ mean) ** 2, (design @ covariance @ design.T).diagonal() + 0.25)
    assert line_belief.mean(V("mean")).shape == models.X.shape


def test_problem_and_model_do_not_affect_each_other():
    model = models.build_line_model()
    problem, names = bq.from_pymc(model), list(model.named_vars)
    pm.set_data({"x": 0 * models.X}, model=model)
    mode = bq.find_map(problem)
    assert np.allclose(mode.mean(V("beta")), models.compute_line_posterior()[0])
    mode.mean(V("mean", data={"x": [1.0]}))
    assert not model["x"].get_value().any() and model.dim_lengths["row"].eval() == len(models.X)
    assert list(model.named_vars) == names


@pytest.mark.slow
def test_idata_round_trip_keeps_the_decisions(line_belief, tmp_path):
    decision = bq.Decision(V("y").max(), bq.losses.Pinball(0.9))
    line_belief.idata.to_netcdf(tmp_path / "line.nc")
    loaded = bq.Belief.from_datatree(xr.load_datatree(tmp_path / "line.nc"), line_belief.problem)
    for other in (loaded, pickle.loads(pickle.dumps(line_belief))):
        assert bq.decide(other, decision).values == bq.decide(line_belief, decision).values
    expected = stats.norm(line_belief.idata.posterior["mean"], 0.5).logpdf(models.Y)
    assert np.allclose(line_belief.idata.log_likelihood["y"], expected)
    assert np.isfinite(line_belief.loo().elpd)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: bq.from_pymc(p.model, unknowns=["y"]), "continuous free variables"),
        (lambda p: V("z").on(p.domain), "no variable named 'z'"),
        (lambda p: V("y", data={"z": [1]}).on(p.domain), r"pm.Data are \['x'\]"),
        (lambda p: V("y", data={"x": [[1]]}).on(p.domain), "1 dimensions"),
        (lambda p: V("y", data={"x": [np.nan]}).on(p.domain), "missing value"),
        (lambda p: bq.compare(p, bq.Decision(V("beta"), bq.losses.Squared())), "needs noise"),
        (lambda p: bq.phase_diagram(p, [1, 2]), "made of statements"),
    ],
)
def test_invalid_arguments_name_the_remedy(line_belief, call, message):
    with pytest.raises(ValueError, match=message):
        call(line_belief.problem)


def test_joint_mode_of_a_centered_hierarchy_does_not_exist():
    with pytest.raises(bq.ModeNotFoundError, match=r"unknowns=\['tau'\]"):
        bq.find_map(bq.from_pymc(models.build_schools_model()))


@pytest.mark.slow
def test_centered_eight_schools_matches_quadrature():
    problem = bq.from_pymc(models.build_schools_model(), unknowns=["tau"])
    taus, weights, log_evidence = models.compute_schools_marginal()
    belief = bq.sample(problem, **OPTIONS)
    assert_mean(np.log(belief.draws(V("tau"))), weights @ np.log(taus))
    assert_mean(belief.draws(V("tau")) < 0.2, weights[taus < 0.2].sum(), 1e-3)
    assert_evidence(belief, log_evidence)
    # The grid's spacing is 2% of tau.
    assert bq.find_map(problem).unknowns["tau"] == pytest.approx(taus[weights.argmax()], rel=0.02)
    # The design's 32 strata resolve the evidence to about 1/32.
    assert bq.laplace(problem, random_seed=1).log_evidence == pytest.approx(log_evidence, abs=0.03)


@pytest.mark.slow
def test_funnel_has_its_prior_moments():
    with pm.Model() as model:
        pm.Normal("x", 0, (pm.Normal("v", 0, 3) / 2).exp(), shape=9)
    v = bq.sample(bq.from_pymc(model), **OPTIONS).draws(V("v"))
    assert_mean(v, 0)
    assert_mean(v**2, 9)


@pytest.mark.slow
def test_separate_modes_get_their_weights():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 0.2, 1) ** 2, 0.1, observed=9)
    problem, grid = bq.from_pymc(model), np.linspace(-4, 4, 8000)
    weights = special.softmax(stats.norm(0.2).logpdf(grid) + stats.norm(grid**2, 0.1).logpdf(9))
    assert_mean(bq.sample(problem, **OPTIONS).draws(V("x")) > 0, weights[grid > 0].sum())
    modes = bq.laplace(problem, random_seed=1).modes
    assert modes[0].weight == pytest.approx(weights[grid > 0].sum(), abs=1e-3)


@pytest.mark.slow
def test_change_point_is_summed_out():
    counts, times = np.array([5, 7, 4, 6, 3, 1, 2, 0, 1]), np.arange(9)
    with pm.Model() as model:
        rates, start = pm.Exponential("rates", 1, shape=2), pm.DiscreteUniform("start", 0, 8)
        pm.Poisson("counts", pm.math.switch(times < start, rates[0], rates[1]), observed=counts)
    totals = np.array([[counts[:k].sum(), counts[k:].sum()] for k in times]) + 1
    terms = special.gammaln(totals) - totals * np.log(np.c_[times, 9 - times] + 1)
    belief = bq.sample(bq.from_pymc(model), **OPTIONS)
    assert_mean(belief.draws(V("start")), special.softmax(terms.sum(axis=1)) @ times)


@pytest.mark.slow
def test_simulate_draws_data_from_the_truth():
    problem = bq.from_pymc(models.build_line_model())
    truth, simulated = bq.simulate(problem, random_seed=1)
    model = simulated.model
    residuals = (model.rvs_to_values[model["y"]].eval() - truth["mean"]) / 0.5
    assert stats.chi2(12).ppf(1e-4) < (residuals**2).sum() < stats.chi2(12).isf(1e-4)
    assert_mean(bq.sample_prior(problem, 200, random_seed=1).draws(V("beta")) ** 2, 9)


@pytest.mark.slow
def test_process_with_precise_data_matches_quadrature():
    x, noise = np.linspace(0, 1, 24), 0.05
    y = np.sin(5 * x) + np.random.default_rng(0).normal(0, noise, len(x))
    correlation = np.exp(-abs(x[:, None] - x) / 3)
    with pm.Model() as model:
        white = np.linalg.cholesky(correlation) @ pm.Normal("white", shape=len(x))
        pm.Normal("y", pm.Deterministic("f", pm.LogNormal("sd") * white), noise, observed=y)
    logs = np.linspace(-3, 3, 301)
    covariances = np.exp(2 * logs)[:, None, None] * correlation + noise**2 * np.eye(len(x))
    terms = [stats.multivariate_normal(cov=each).logpdf(y) for each in covariances]
    terms += stats.norm.logpdf(logs) + np.log(logs[1] - logs[0])
    means = y - noise**2 * np.linalg.solve(covariances, y)
    belief = bq.sample(bq.from_pymc(model), **OPTIONS)
    assert belief.problem.reparametrized_density.size > 1 + len(x)  # the auxiliary entries
    assert_mean(np.log(belief.draws(V("sd"))), special.softmax(terms) @ logs)
    assert_mean(belief.draws(V("f")), special.softmax(terms) @ means)
    assert_evidence(belief, special.logsumexp(terms))


@pytest.mark.parametrize("name", ["1|store_sigma", "float"])
def test_variables_may_have_any_name(name):
    with pm.Model() as model:
        pm.Normal(name, shape=2)
    assert V(name).sum().on(bq.from_pymc(model).domain)([1, 2]) == 3


@pytest.mark.slow
def test_flat_priors_raise_only_if_the_data_do_not_identify_them():
    def build_problem(second_slope):
        with pm.Model() as model:
            mean = pm.Flat("a") + pm.Flat("b") * np.array([1, second_slope])
            pm.Normal("y", mean, 1, observed=[3.0, 3.0])
        return bq.from_pymc(model)

    with pytest.raises(bq.ImproperDistributionError, match=r"\['a', 'b'\]"):
        bq.sample(build_problem(1.0), **OPTIONS)
    assert_mean(bq.sample(build_problem(1.001), 500, **OPTIONS).draws(V("a") + V("b")), 3)


@pytest.mark.slow
def test_the_mode_of_a_dirichlet_posterior_has_its_closed_form():
    with pm.Model() as model:
        weights = pm.Dirichlet("weights", np.full(3, 2.0))
        pm.Multinomial("counts", 10, weights, observed=[[2, 3, 5], [1, 2, 7]])
    problem, question = bq.from_pymc(model), bq.Variable("weights")
    np.testing.assert_allclose(bq.find_map(problem).mean(question), np.r_[4, 6, 13] / 23, 1e-5)
    # In log ratios the Jacobian adds one to each exponent, so the mode is the posterior mean.
    mode = bq.laplace(problem, random_seed=0).modes[0].values["weights"]
    np.testing.assert_allclose(mode, np.r_[5, 7, 14] / 26, 1e-5)


@pytest.mark.slow
def test_laplace_applies_to_a_normal_with_a_precision_parameter():
    y = np.array([0.5, -1, 2, 1.5])
    with pm.Model() as model:
        pm.Normal("y", 0, tau=pm.Gamma("tau", 3, 1), observed=y)
    mode = bq.laplace(bq.from_pymc(model), random_seed=0).modes[0].values["tau"]
    np.testing.assert_allclose(mode, (3 + len(y) / 2) / (1 + y @ y / 2), 1e-5)


@pytest.mark.slow
def test_the_mode_under_a_laplace_prior_is_soft_thresholding():
    with pm.Model() as model:
        pm.Normal("y", pm.Laplace("mu", 0, 1, shape=2), 1, observed=[0.4, 3])
    problem = bq.from_pymc(model)
    np.testing.assert_allclose(bq.find_map(problem).mean(bq.Variable("mu")), [0, 2], atol=1e-5)
    with pytest.raises(bq.NotPositiveDefiniteError, match="absolute value"):
        bq.laplace(problem)
