"""A Matérn process inside a hand-written PyMC model: `bq.Field` against HSGP, under `pm.sample`."""

from functools import partial

import numpy as np
import pymc as pm

import bayesq as bq
from tests.benchmarks.workload import summarize_draws

NODES = np.linspace(0, 1, 1000)


def add_field(sd, length):
    return bq.Field("f", bq.Grid(x=NODES), bq.matern(sd, length))


def add_hsgp(sd, length):
    process = pm.gp.HSGP(m=[80], c=2.5, cov_func=sd**2 * pm.gp.cov.Matern32(1, length))
    return process.prior("f", NODES[:, None])


def build_workload(data_set, add_process, is_known):
    rates = np.exp(1 + np.sin((8 + data_set) * NODES + data_set))
    counts = np.random.default_rng(data_set).poisson(rates)

    def run_workload(seed):
        with pm.Model():
            sd = 1.0 if is_known else pm.HalfNormal("sd", 1)
            length = 0.2 if is_known else pm.LogNormal("length", np.log(0.2), 0.5)
            pm.Poisson("y", add_process(sd, length).exp(), observed=counts)
            return pm.sample(chains=4, nuts_sampler="nutpie", random_seed=seed, quiet=True)

    def summarize_trace(trace):
        names = ["f"] if is_known else ["f", "sd", "length"]
        divergences = int(trace.sample_stats["diverging"].sum())
        return summarize_draws(
            *(trace.posterior[name].values for name in names), divergences=divergences
        )

    return run_workload, summarize_trace


prepare_field = partial(build_workload, add_process=add_field, is_known=False)
prepare_hsgp = partial(build_workload, add_process=add_hsgp, is_known=False)
prepare_known_field = partial(prepare_field, is_known=True)
prepare_known_hsgp = partial(prepare_hsgp, is_known=True)
