"""Each sampler against quadrature and PyMC's own samplers, and how `sample` drives them."""

import pickle

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayesq as bq
from bayesq import parallel as workers
from tests.inference.sampling.single_sampler import run_sampler
from tests.monte_carlo import assert_mean, compute_standard_error

TWO = bq.Grid(x=[0, 1])
COUNTS = bq.value().exp().observed([0, 4], device=bq.devices.Poisson())


def counts_problem(sd):
    return bq.Problem(TWO, bq.independent(sd).around(0) | bq.independent(sd).around(1), COUNTS)


def by_quadrature(sds, sd_masses):
    """The log evidence, the first template's weight, and the mean at both nodes."""
    f = np.linspace(-25, 8, 6601)
    priors = stats.norm.pdf(f, np.array([0, 1])[:, None, None], sds[:, None])
    joint = priors[:, :, None] * stats.poisson.pmf([[0], [4]], np.exp(f)) * 0.005
    by_node = joint.sum(axis=3)
    masses = by_node.prod(axis=2) * sd_masses / 2
    means = np.einsum("ks,ksn->n", masses, joint @ f / by_node) / masses.sum()
    return np.log(masses.sum()), masses[0].sum() / masses.sum(), means


LOG_SDS = np.linspace(-2.5, 2.5, 101)
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("sampler", "is_unknown"),
    [
        ("pseudo-marginal-mh", False),
        ("pseudo-marginal-mh", True),
        ("tempered-smc", False),
        pytest.param("tempered-smc", True, marks=slow),
        pytest.param("whitened-hmc", False, marks=slow),
        pytest.param("whitened-hmc", True, marks=slow),
    ],
)
def test_each_sampler_against_quadrature(sampler, is_unknown):
    sd = bq.unknown("sd", pm.LogNormal.dist(0, 0.5)) if is_unknown else 1
    masses = stats.norm.pdf(LOG_SDS, 0, 0.5) * 0.05 if is_unknown else np.ones(1)
    log_mass, weight, means = by_quadrature(np.exp(LOG_SDS) if is_unknown else np.ones(1), masses)
    result = run_sampler(sampler, counts_problem(sd), (4, 500), seed=0)
    assert result.method == sampler
    assert_mean(result.states, means)
    assert_mean(result.components == 0, weight)
    assert_allclose(
        result.component_weights[:, 0].mean(),
        weight,
        atol=4 * compute_standard_error(result.components),
    )
    assert result.passed
    if sampler != "whitened-hmc":
        assert abs(result.log_normalizer.value - log_mass) < 4 * result.log_normalizer.se


@slow
@pytest.mark.parametrize("device", ["gaussian", "poisson"])
def test_fast_samplers_against_plain_nuts(device):
    rng, nodes = np.random.default_rng(0), np.linspace(0, 1, 25)
    sd, length = (bq.unknown(n, pm.LogNormal.dist(m, 0.3)) for n, m in [("sd", 0), ("length", -1)])
    if device == "gaussian":
        data = bq.value(nodes[::3]).observed(np.sin(5 * nodes[::3]), noise=0.5)
    else:
        data = (
            bq.value()
            .exp()
            .observed(rng.poisson(np.exp(np.sin(5 * nodes))), device=bq.devices.Poisson())
        )
    problem = bq.Problem(bq.Grid(x=nodes), bq.matern(sd, length), data)
    fast = bq.sample(problem, random_seed=0, progressbar=False).idata.posterior
    plain = pm.sample(
        2000, chains=2, model=bq.to_pymc(problem), target_accept=0.9, random_seed=0, quiet=True
    ).posterior
    for name in ("f", "sd", "length"):
        for power in (1, 2):
            draws = plain[name].values ** power
            assert_mean(fast[name] ** power, draws.mean(axis=(0, 1)), compute_standard_error(draws))


def unknown_scale():
    prior = bq.independent(bq.unknown("sd", pm.HalfNormal.dist(2)))
    return bq.Problem(TWO, prior, bq.value().observed([1, 2], noise=1))


def test_the_seed_decides_and_the_cores_do_not(monkeypatch):
    monkeypatch.setattr(workers, "_MIN_THREAD_SECONDS", 0.0)
    one, two, other = (
        bq.sample(unknown_scale(), cores=cores, random_seed=seed, progressbar=False).draws()
        for cores, seed in [(1, 5), (2, 5), (2, 6)]
    )
    assert_array_equal(one, two)
    assert (one != other).all()


def test_few_draws_are_checked_on_more_and_the_belief_pickles():
    belief = bq.sample(unknown_scale(), 7, chains=1, random_seed=0, progressbar=False)
    assert belief.draws().shape == (1, 7, 2)
    assert belief.diagnostics["ess_bulk"] > 400
    again = pickle.loads(pickle.dumps(belief))
    assert_array_equal(again.draws(), belief.draws())
    assert again.log_evidence == belief.log_evidence


def test_when_nothing_passes_the_error_carries_the_draws(monkeypatch):
    monkeypatch.setattr("bayesq.inference.sampling.result.MIN_ESS", np.inf)
    with pytest.raises(bq.ConvergenceError, match="effective sample size") as caught:
        bq.sample(counts_problem(1), 500, random_seed=0, progressbar=False)
    assert caught.value.idata.posterior["f"].shape == (4, 500, 2)


@pytest.mark.parametrize("method", [bq.sample, bq.find_map, bq.laplace])
@pytest.mark.parametrize(
    ("x", "y"),
    [([1, 3, 5, 9], [0, 0, 1, 1]), ([1, 3, 5, 9], [1, 1, 1, 1]), ([1, 3.3, 3.3, 9], [0, 0, 1, 1])],
    ids=["separable", "all alike", "separable but for a tie"],
)
def test_yes_and_no_that_a_flat_line_separates_are_refused(method, x, y):
    data = bq.value(x).sigmoid().observed(y, device=bq.devices.Binomial())
    with pytest.raises(ValueError, match="no maximum"):
        method(bq.Problem(bq.Grid(x=np.linspace(0, 10, 21)), bq.smooth(order=2, sd=0.03), data))


def test_improper_posteriors_are_refused():
    with pytest.raises(ValueError, match="improper"):
        bq.sample(bq.Problem(TWO, None, COUNTS), random_seed=0)
    sd = bq.unknown("log_sd", pm.Flat.dist()).exp()
    with pytest.raises(ValueError, match=r"'log_sd'.*improper"):
        bq.sample(
            bq.Problem(TWO, bq.independent(sd), bq.value().observed(0, noise=1)), random_seed=0
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gibbs"}, "method"),
        ({"draws": 0}, "draws"),
        ({"cores": 0}, "cores"),
        ({"draws": 10**9}, "limit"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        bq.sample(unknown_scale(), **options)
