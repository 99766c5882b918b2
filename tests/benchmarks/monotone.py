"""The monotone workload, and the same posterior in plain PyMC with positive increments."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import linalg

import bayesq as bq
from tests.benchmarks.workload import summarize_draws

SD, LENGTH, NOISE = 1.0, 0.3, 0.05


def simulate_observations(seed=0, count=30):
    """Noisy values of a curve that is flat from 0.3 to 0.7."""
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(size=count))
    return x, 2 * np.minimum(x, 0.3) + 3 * np.maximum(x - 0.7, 0) + rng.normal(0, NOISE, count)


def build_problem(x, y, node_count=200):
    prior = bq.matern(SD, LENGTH, nu=2.5) & bq.increasing()
    data = bq.value(x).observed(y, noise=NOISE)
    return bq.Problem(bq.Grid(x=np.linspace(0, 1, node_count)), prior, data)


def build_peer_model(x, y, node_count=200):
    """The level and the increments are Gaussian given the data, and constrained to be positive.

    The increments pass through a softplus, which distorts the prior less than a logarithm does.
    """
    grid = np.linspace(0, 1, node_count)
    r = np.sqrt(5) * np.abs(grid[:, None] - grid) / LENGTH
    prior_root = linalg.cholesky(SD**2 * (1 + r + r**2 / 3) * np.exp(-r), lower=True)
    sums = np.tri(node_count)
    design = np.array([np.interp(x, grid, column) for column in sums.T]).T
    rows = np.vstack([linalg.solve_triangular(prior_root, sums, lower=True), design / NOISE])
    q, root = np.linalg.qr(rows)
    target = q.T @ np.concatenate([np.zeros(node_count), y / NOISE])
    unit = 0.3 * np.median(np.linalg.norm(np.linalg.inv(root), axis=1)[1:])
    with pm.Model() as model:
        level, raw = pm.Flat("level"), pm.Flat("raw", shape=node_count - 1)
        steps = pt.concatenate([level[None], unit * pt.softplus(raw)])
        pm.Potential("gaussian", -((root @ steps - target) ** 2).sum() / 2)
        pm.Potential("jacobian", -pt.softplus(-raw).sum())
        pm.Deterministic("f", steps.cumsum())
    return model


def prepare_monotone(number):
    def run_workload(seed):
        return bq.sample(
            build_problem(*simulate_observations(number)), random_seed=seed, progressbar=False
        )

    return run_workload, lambda belief: summarize_draws(belief.draws().values)


def prepare_monotone_peer(number):
    """Nutpie's low-rank adaptation is faster on a few dozen nodes, but not on hundreds."""

    def run_workload(seed):
        model = build_peer_model(*simulate_observations(number))
        return pm.sample(500, chains=2, model=model, random_seed=seed, quiet=True)

    return run_workload, lambda trace: summarize_draws(trace.posterior["f"].values)
