"""A PyMC model with crossed group effects and a `Field`, under `from_pymc` and under nutpie."""

from functools import partial

import numpy as np
import pymc as pm

import bayesq as bq
from tests.benchmarks.workload import summarize_draws

ROW_COUNT, STORE_COUNT, PRODUCT_COUNT, DAY_COUNT = 2000, 40, 30, 100
SCALARS = ("intercept", "slope", "store_sd", "product_sd", "sd", "length")


def build_model(number, is_centered):
    """Poisson sales by store, product and day."""
    rng, days = np.random.default_rng(number), np.linspace(0, 1, DAY_COUNT)
    counts = {"store": STORE_COUNT, "product": PRODUCT_COUNT}
    rows = {name: rng.integers(count, size=ROW_COUNT) for name, count in counts.items()}
    day, price = rng.integers(DAY_COUNT, size=ROW_COUNT), rng.normal(1, 0.5, ROW_COUNT)
    truth = 1 - 0.4 * price + 0.6 * np.sin((9 + number) * days + number)[day]
    for name, sd in {"store": 0.5, "product": 0.15}.items():
        truth += rng.normal(0, sd, counts[name])[rows[name]]
    with pm.Model() as model:
        predictor = pm.Normal("intercept", 0, 2) + pm.Normal("slope") * price
        for name, count in counts.items():
            sd = pm.HalfNormal(f"{name}_sd")
            if is_centered:
                effects = pm.Normal(name, 0, sd, shape=count)
            else:
                effects = pm.Deterministic(name, sd * pm.Normal(f"{name}_z", shape=count))
            predictor += effects[rows[name]]
        prior = bq.matern(pm.HalfNormal("sd"), pm.LogNormal("length", np.log(0.2), 0.5))
        predictor += bq.Field("f", bq.Grid(x=days), prior)[day]
        pm.Poisson("sales", predictor.exp(), observed=rng.poisson(np.exp(truth)))
    return model


def summarize_variables(get_draws, **notes):
    """The summary of all effects and scalars, given a function from a name to its draws."""
    effects = np.concatenate([get_draws(name) for name in ("f", "store", "product")], axis=2)
    return summarize_draws(effects, *map(get_draws, SCALARS), **notes)


def prepare_hierarchical(number):
    model = build_model(number, is_centered=True)

    def run(seed):
        return bq.sample(bq.from_pymc(model), random_seed=seed, progressbar=False)

    return run, lambda belief: summarize_variables(lambda n: belief.draws(bq.Variable(n)).values)


def prepare_hierarchical_peer(number, adaptation="diag", is_centered=True):
    model, options = build_model(number, is_centered), {"nuts": {"adaptation": adaptation}}

    def run(seed):
        return pm.sample(chains=4, model=model, random_seed=seed, quiet=True, **options)

    def summarize_trace(trace):
        divergences = int(trace.sample_stats["diverging"].sum())
        return summarize_variables(lambda n: trace.posterior[n].values, divergences=divergences)

    return run, summarize_trace


prepare_hierarchical_rival = partial(prepare_hierarchical_peer, adaptation="low_rank")
