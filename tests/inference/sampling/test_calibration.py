"""Simulation-based calibration (Talts et al. 2018): the truth ranks uniformly among the draws."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayesq as bq
from bayesq.inference.sampling.context import SamplingContext
from bayesq.inference.sampling.sampler import AdaptationFailure
from bayesq.inference.sampling.selection import SAMPLERS
from bayesq.likelihoods.likelihood import Likelihood
from bayesq.parallel import limit_threads
from tests import dense

pytestmark = pytest.mark.slow

LEVEL = 1e-3
DRAW_COUNT = 64


def simulate_problem(rng, node_count, *, counts=False, unknown=False, bounded=False):
    """A problem, its truth drawn with NumPy alone, and its log likelihood up to a constant."""
    nodes = np.linspace(0, 1, node_count)
    root = np.linalg.cholesky(dense.compute_matern_covariance(nodes, 1, 0.2, 0.5))
    while True:
        sd = np.exp(0.6 * rng.standard_normal()) if unknown else 1.5
        level = 0.0 if bounded else rng.choice([-1.0, 1.0], p=[0.7, 0.3])
        f = level + sd * root @ rng.standard_normal(node_count)
        if not bounded or f.min() >= -0.5:
            break
    concept = bq.matern(
        bq.unknown("sd", pm.LogNormal.dist(0, 0.6)) if unknown else 1.5, 0.2, nu=0.5
    )
    prior = (
        concept & bq.bounded(-0.5, None)
        if bounded
        else bq.either([concept.around(-1), concept.around(1)], [0.7, 0.3])
    )
    y = rng.poisson(np.exp(f)) if counts else f + 0.7 * rng.standard_normal(node_count)
    data = (
        bq.value().exp().observed(y, device=bq.devices.Poisson())
        if counts
        else bq.value().observed(y, noise=0.7)
    )

    def compute_log_likelihood(g):
        return g @ y - np.exp(g).sum(-1) if counts else -((g - y) ** 2).sum(-1)

    return bq.Problem(bq.Grid(x=nodes), prior, data), f, compute_log_likelihood


def draw_chain(sampler, problem, rng):
    """One short chain with no checks, so that none can hide a defect; None if it declines."""
    with limit_threads():
        context = SamplingContext(problem.form, rng)
        context.position_count = 1
        state = sampler.adapt_state(context, None, rng)
        if isinstance(state, AdaptationFailure):
            return None
        return sampler.sample_chain(state, DRAW_COUNT, rng).states[0]


def compute_min_p_value(row, repeats, node_count, **kind):
    """Of Kolmogorov-Smirnov tests on the ranks of a value, the roughness and the likelihood.

    A sampler declines by the data alone, so the remaining ranks are still uniform.
    """
    rng, ranks = np.random.default_rng(0), []
    for seed in range(repeats):
        problem, truth, compute_log_likelihood = simulate_problem(rng, node_count, **kind)
        if row is None:
            draws = bq.sample(problem, DRAW_COUNT, chains=1, random_seed=seed).draws().values[0]
        elif (draws := draw_chain(SAMPLERS[row], problem, rng)) is None:
            continue
        statistics = [
            lambda g: g[..., 0],
            lambda g: (np.diff(g) ** 2).sum(-1),
            compute_log_likelihood,
        ]
        below = np.array([(each(draws) < each(truth)).sum() for each in statistics])
        ranks.append((below + rng.random(3)) / (len(draws) + 1))
    assert len(ranks) > repeats / 2
    return stats.kstest(ranks, "uniform").pvalue.min()


CASES = {
    "exact": (None, 200, 200, {}),
    "collapsed-mh": (0, 40, 200, {"unknown": True}),
    "pseudo-marginal-mh": (1, 30, 40, {"counts": True, "unknown": True}),
    "reflective-hmc": (2, 40, 60, {"bounded": True, "counts": True}),
    "reflective-hmc with unknowns": (3, 20, 30, {"bounded": True, "unknown": True}),
    "whitened-hmc": (4, 30, 100, {"counts": True, "unknown": True}),
    "tempered-smc": (5, 25, 40, {"counts": True}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_sampler_is_calibrated(name):
    *arguments, kind = CASES[name]
    assert arguments[0] is None or name.startswith(SAMPLERS[arguments[0]].name)
    assert compute_min_p_value(*arguments, **kind) > LEVEL


def test_calibration_rejects_a_sampler_that_counts_the_data_twice(monkeypatch):
    evaluate_graph = Likelihood.evaluate_graph
    monkeypatch.setattr(
        Likelihood, "evaluate_graph", lambda *a, **k: [2 * each for each in evaluate_graph(*a, **k)]
    )
    assert compute_min_p_value(4, 20, 100, counts=True) < LEVEL
