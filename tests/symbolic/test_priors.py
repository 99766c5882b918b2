"""Hierarchical and restricted priors of unknowns, in each inference method."""

import pickle

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.distributions import transforms
from scipy import stats

import bayesq as bq
from bayesq.symbolic.hyperparameters import HyperparameterSpace, draw_unknowns
from bayesq.symbolic.unknowns import evaluate_graph, find_unknowns, get_prior

OPTIONS = {"cores": 1, "random_seed": 0, "progressbar": False}
GRID = bq.Grid(x=[0.0, 1.0])
Y = np.array([0.8, 0.2])


def build_problem(mean):
    """The marginal likelihood is ``N(Y | mean, 1)``."""
    prior = bq.independent(0.6).around(mean)
    return bq.Problem(GRID, prior, bq.value().observed(Y, noise=0.8))


def draw_prior(variable, count=4000):
    unknowns = find_unknowns([variable])
    return draw_unknowns(unknowns, {}, count, np.random.default_rng(0))[variable.name]


def assert_mean_close(draws, expected, draws_per_ess=1):
    draws = np.asarray(draws)
    error = draws.std(axis=0) * np.sqrt(draws_per_ess / len(draws))
    assert (np.abs(draws.mean(axis=0) - expected) < 4 * error).all()


def test_a_random_parameter_is_inferred_in_every_method():
    problem = build_problem(bq.unknown("level", pm.Normal.dist(pm.Normal.dist(0, 3), 4)))
    mean, variance = Y.sum() / 2.04, 1 / 2.04  # the prior variance is 9 + 16
    assert bq.find_map(problem).unknowns["level"] == pytest.approx(mean, abs=1e-3)
    evidence = stats.multivariate_normal(cov=25 + np.eye(2)).logpdf(Y)
    assert bq.laplace(problem).log_evidence == pytest.approx(evidence, abs=1e-2)
    draws = bq.sample(problem, **OPTIONS).idata.posterior["level"].values.ravel()
    assert_mean_close((draws - mean) ** 2, variance, draws_per_ess=4)
    prior_draws = bq.sample_prior(problem, random_seed=0).idata.prior["level"].values.ravel()
    assert_mean_close(prior_draws**2, 25)
    model = bq.to_pymc(problem)
    assert {"level", "level_parent"} <= {variable.name for variable in model.free_RVs}
    assert_mean_close(pm.draw(model["level"], 1000, 0, mode="FAST_COMPILE") ** 2, 25)


def test_priors_that_share_a_random_parameter_are_correlated():
    shared = pm.Normal.dist(0, 3)
    first, second = (bq.unknown(name, pm.Normal.dist(shared, 1)) for name in "ab")
    draws = draw_unknowns(find_unknowns([first, second]), {}, 4000, np.random.default_rng(0))
    assert_mean_close(draws["a"] * draws["b"], 9)


HIERARCHIES = {
    "truncated": (lambda s: pm.Truncated.dist(pm.Laplace.dist(0, s), lower=0), 1.5),
    "mixture": (lambda s: pm.Mixture.dist([0.5, 0.5], [pm.Normal.dist(s), pm.Normal.dist()]), 0.75),
    "symbolic": (lambda s: pm.Weibull.dist(1, s), 1.5),
    "custom": (
        lambda s: pm.CustomDist.dist(s, dist=lambda s, size: s + pm.Normal.dist(size=size)),
        1.5,
    ),
    "vector": (lambda s: pm.Normal.dist(2 * s, shape=3), 3),
    "bound": (lambda s: pm.Uniform.dist(0, s), 0.75),
    "two levels": (lambda s: pm.Normal.dist(s, 1), 1.5),
}


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("name", HIERARCHIES)
def test_parameters_become_unknowns_and_components_do_not(name, is_named):
    build_prior, expected = HIERARCHIES[name]
    parent = pm.Uniform.dist(1, 2)
    variable = bq.unknown("x", build_prior(bq.unknown("x_parent", parent) if is_named else parent))
    unknowns = find_unknowns([variable])
    assert [each.name for each in unknowns] == ["x_parent", "x"]
    assert_mean_close(draw_prior(variable, 500), expected)
    space = HyperparameterSpace(unknowns)
    assert np.isfinite(evaluate_graph(space.log_prior, {space.theta: space.start[None]})).all()


def test_a_discrete_or_model_parameter_names_the_remedy():
    with pytest.raises(ValueError, match=r"'x_parent' is discrete.*Mixture"):
        bq.unknown("x", pm.Normal.dist(pm.Bernoulli.dist(0.5)))
    with pm.Model() as model:
        level = bq.unknown("level", pm.Normal.dist(pm.Normal("center")))
        bq.Field("f", GRID, bq.independent(1).around(level))
    assert [variable.name for variable in model.free_RVs][:2] == ["center", "level"]
    with pytest.raises(ValueError, match="PyMC random variable"):
        build_problem(level)


@pytest.mark.parametrize("means", [0.0, [-0.5, 1.0]], ids=["exchangeable", "unequal"])
def test_an_ordered_prior_matches_quadrature(means):
    levels = bq.unknown("levels", pm.Normal.dist(means, 1, shape=2), transform=transforms.ordered)
    problem = pickle.loads(pickle.dumps(build_problem(levels)))
    low, gap = np.meshgrid(np.arange(-7, 7, 0.02), np.arange(0.01, 9, 0.02))
    nodes = np.column_stack([low.ravel(), (low + gap).ravel()])
    prior = stats.norm(means).pdf(nodes).prod(axis=1)
    prior /= prior.sum()
    joint = prior * stats.norm(Y).pdf(nodes).prod(axis=1)

    belief = bq.sample(problem, **OPTIONS)
    draws = belief.idata.posterior["levels"].values.reshape(-1, 2)
    assert (np.diff(draws) > 0).all()
    assert_mean_close(draws, joint @ nodes / joint.sum(), draws_per_ess=5)
    tolerance = 4 * belief.log_evidence_se + 2e-3  # the normalizer of "unequal" is estimated
    assert belief.log_evidence == pytest.approx(np.log(joint.sum()), abs=tolerance)
    assert np.diff(bq.find_map(problem).unknowns["levels"]) > 0
    assert_mean_close(draw_prior(levels), prior @ nodes)

    model = bq.to_pymc(problem)
    assert_mean_close(pm.draw(model["levels"], 500, 0, mode="FAST_COMPILE"), prior @ nodes)
    logp = model.compile_logp(model["levels"], mode="FAST_COMPILE")
    point = {"levels_ordered__": np.array([0.3, 0.0]), "f": Y}
    order_probability = stats.norm.cdf(np.ptp(means) / np.sqrt(2))
    expected = stats.norm(means).logpdf([0.3, 1.3]).sum() - np.log(order_probability)
    assert logp({v.name: point.get(v.name, Y) for v in model.value_vars}) == pytest.approx(
        expected, abs=2e-3
    )


RESTRICTIONS = {
    "positive entries": (pm.Exponential.dist(1, shape=2), transforms.ordered, [0.5, 1.5]),
    "descending": (pm.Uniform.dist(0, 3, shape=2), transforms.Ordered(ascending=False), [2, 1]),
    "positive order": (pm.Laplace.dist(0, 1, shape=2), transforms.Ordered(True), [0.5, 1.5]),
    "random parameter": (
        pm.Normal.dist(pm.Normal.dist(1), 1, shape=2),
        transforms.ordered,
        1 + np.array([-1, 1]) / np.sqrt(np.pi),
    ),
    "log": (pm.Normal.dist(), transforms.log, np.sqrt(2 / np.pi)),
    "interval": (pm.Exponential.dist(1), transforms.Interval(2, None), 3),
    "finite interval": (pm.Uniform.dist(0, 5), transforms.Interval(1, 2), 1.5),
    "no restriction": (pm.Exponential.dist(1), transforms.log_exp_m1, 1),
}


@pytest.mark.parametrize("name", RESTRICTIONS)
def test_a_transform_restricts_the_draws_and_the_density(name):
    prior, transform, expected = RESTRICTIONS[name]
    variable = bq.unknown("x", prior, transform=transform)
    assert_mean_close(draw_prior(variable, 500), expected)
    space = HyperparameterSpace(find_unknowns([variable]))
    proposal = stats.multivariate_t(space.start, 2, df=4, seed=0)
    thetas = proposal.rvs(20_000).reshape(20_000, -1)
    weights = np.exp(
        evaluate_graph(space.log_prior, {space.theta: thetas}) - proposal.logpdf(thetas)
    )
    assert_mean_close(weights, 1)
    values = np.where(weights > 0, space.constrain_draws(thetas)["x"].T, 0)  # some overflow
    assert_mean_close((weights * values).T, expected)


def test_the_transform_of_a_model_variable_is_kept_or_its_absence_reported():
    with pm.Model():
        variable = pm.HalfNormal("levels", shape=3, transform=transforms.ordered)
        levels = bq.unknown("levels", variable)
    assert (np.diff(draw_prior(levels, 50)) > 0).all()
    with pytest.raises(ValueError, match="transform="):
        bq.unknown("levels", variable)


@pytest.mark.parametrize(
    ("prior", "transform", "message"),
    [
        (pm.Normal.dist(), transforms.ordered, "scalar"),
        (pm.Normal.dist([9, 0]), transforms.ordered, "cumulative sum"),
        (pm.Normal.dist(shape=3), transforms.ZeroSumTransform([-1]), "ZeroSumNormal"),
    ],
)
def test_a_restriction_without_a_density_raises(prior, transform, message):
    with pytest.raises(ValueError, match=message):
        bq.unknown("x", prior, transform=transform)


def test_an_ordered_flat_prior_stays_flat():
    levels = bq.unknown("levels", pm.Flat.dist(shape=2), transform=transforms.ordered)
    assert_allclose(
        pm.logp(get_prior(levels), [[0, 1], [1, 0]]).eval(mode="FAST_COMPILE"), [0, -np.inf]
    )
    with pytest.raises(bq.ImproperDistributionError):
        draw_prior(levels)


NEGATIVE_SCALES = {
    "below zero": lambda: bq.unknown("s", pm.Uniform.dist(-5, -2)),
    "far tail": lambda: bq.unknown("s", pm.Normal.dist(9, 1)),
    "flat": lambda: bq.unknown("s", pm.Flat.dist()),
    "negated": lambda: -bq.unknown("s", pm.HalfNormal.dist()),
    "shifted": lambda: bq.unknown("s", pm.HalfNormal.dist()) - 1,
    "entry": lambda: bq.unknown("s", pm.Normal.dist(shape=2))[0],
    "random bound": lambda: bq.unknown("s", pm.Uniform.dist(pm.Normal.dist(1), 9)),
}
SCALE_PARAMETERS = {
    "sd": lambda s: bq.matern(s, 1),
    "length": lambda s: bq.matern(1, s),
    "noise": lambda s: bq.value(0).observed(0, noise=s),
    "weights": lambda s: bq.either([bq.independent(1), bq.independent(2)], [s, 1]),
    "nu": lambda s: bq.devices.StudentT(1, s),
    "softness": lambda s: bq.value().between(0, softness=s),
}


@pytest.mark.parametrize("name", NEGATIVE_SCALES)
def test_a_scale_with_negative_support_names_its_unknown(name):
    with pytest.raises(ValueError, match=r"sd must be positive.*'s'"):
        bq.smooth(order=1, sd=NEGATIVE_SCALES[name]())


@pytest.mark.parametrize("name", SCALE_PARAMETERS)
def test_every_scale_parameter_is_checked(name):
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        SCALE_PARAMETERS[name](NEGATIVE_SCALES["below zero"]())


def test_positive_expressions_are_accepted_as_scales():
    signed, fraction = bq.unknown("z", pm.Normal.dist()), bq.unknown("p", pm.Uniform.dist(0, 1))
    for scale in (signed.exp(), signed**2, 1 - fraction, fraction, pt.maximum(signed, 0.1)):
        assert "sd" in repr(bq.matern(scale, 1))
    with pm.Model():
        bq.matern(pm.Normal("restricted", transform=transforms.log), 1)
        with pytest.raises(ValueError, match="'signed'"):
            bq.matern(pm.Normal("signed"), 1)


@pytest.mark.parametrize("name", ["short", "floatX", "f8,", "theta", "a b", "σ²", "1|g", "x_log__"])
def test_any_name_works(name):
    problem = build_problem(bq.unknown(name, pm.Normal.dist()))
    assert bq.find_map(problem).unknowns[name] == pytest.approx(Y.sum() / 3, abs=1e-3)
    assert name in bq.to_pymc(problem).named_vars
