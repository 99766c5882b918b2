"""Workloads with unknown scales, against PyMC's Hilbert-space approximation under nutpie."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import bayesq as bq
from tests.benchmarks.workload import summarize_draws

UNKNOWNS = ("sd", "length", "noise")


def _build_matern(span):
    length = bq.unknown("length", pm.LogNormal.dist(np.log(0.2 * span), 0.5))
    return bq.matern(bq.unknown("sd", pm.HalfNormal.dist(1)), length)


def _add_hsgp(nodes, term_count, is_centered):
    """The basis on the nodes, and its coefficients."""
    span = np.ptp(nodes)
    length = pm.LogNormal("length", np.log(0.2 * span), 0.5)
    covariance = pm.HalfNormal("sd", 1) ** 2 * pm.gp.cov.Matern32(1, length)
    process = pm.gp.HSGP(m=[term_count], c=2.5, cov_func=covariance)
    basis, sds = process.prior_linearized(nodes[:, None])
    if is_centered:
        coefficients = pm.Normal("coefficients", 0, sds)
    else:
        coefficients = pm.Deterministic("coefficients", pm.Normal("white", shape=term_count) * sds)
    return basis.eval(mode="FAST_COMPILE"), coefficients


def _summarize_belief(belief):
    unknowns = [belief.idata.posterior[name].values for name in UNKNOWNS if name in belief.unknowns]
    return summarize_draws(belief.draws().values, *unknowns)


def _sample_nutpie(seed, adaptation):
    options = {"nuts_sampler": "nutpie", "nuts": {"adaptation": adaptation}}
    return pm.sample(chains=4, random_seed=seed, quiet=True, **options)


def _summarize_trace(result):
    trace, f = result
    unknowns = [trace.posterior[name].values for name in UNKNOWNS if name in trace.posterior]
    return summarize_draws(f, *unknowns, divergences=int(trace.sample_stats["diverging"].sum()))


def _simulate_gaussian_data(number):
    rng, nodes = np.random.default_rng(number), np.linspace(0, 1, 1001)
    template_values = 3 * np.array([0 * nodes, np.sin(6 * nodes), np.cos(6 * nodes)])
    observed_indices = rng.choice(1001, 300)
    truth = template_values[1] + 0.4 * np.sin((14 + 2 * number) * nodes + number)
    return (
        nodes,
        template_values,
        observed_indices,
        truth[observed_indices] + 0.2 * rng.standard_normal(300),
    )


def prepare_unknowns(number):
    nodes, template_values, observed_indices, y = _simulate_gaussian_data(number)

    def run_workload(seed):
        concept, noise = _build_matern(1), bq.unknown("noise", pm.HalfNormal.dist(0.5))
        prior = bq.either([concept.around(shape) for shape in template_values])
        problem = bq.Problem(
            bq.Grid(x=nodes), prior, bq.value(nodes[observed_indices]).observed(y, noise)
        )
        return bq.sample(problem, random_seed=seed, progressbar=False)

    return run_workload, _summarize_belief


def prepare_unknowns_peer(number, is_centered=False, adaptation="diag"):
    nodes, template_values, observed_indices, y = _simulate_gaussian_data(number)

    def run_workload(seed):
        with pm.Model():
            basis, coefficients = _add_hsgp(nodes, 120, is_centered)
            # The peer is given the true template, since its chains do not mix across templates.
            mean = template_values[1, observed_indices] + basis[observed_indices] @ coefficients
            pm.Normal("y", mean, pm.HalfNormal("noise", 0.5), observed=y)
            trace = _sample_nutpie(seed, adaptation)
        return trace, template_values[1] + trace.posterior["coefficients"].values @ basis.T

    return run_workload, _summarize_trace


def _simulate_counts(number):
    nodes = np.linspace(0, 1, 1000)
    rates = np.exp(1 + np.sin((8 + number) * nodes + number))
    return nodes, np.random.default_rng(number).poisson(rates)


def _load_coal_counts(number):
    """The real counts, or for later data sets others simulated from a falling rate."""
    coal = bq.datasets.coal()
    years = coal.index.to_numpy(float)
    rates = 1 + 2 / (1 + np.exp((years - 1890) / 5))
    simulated = np.random.default_rng(number).poisson(rates)
    return years, simulated if number else coal["disasters"].to_numpy()


def _prepare_poisson(nodes, y):
    def run_workload(seed):
        data = bq.value().exp().observed(y, device=bq.devices.Poisson())
        problem = bq.Problem(bq.Grid(x=nodes), _build_matern(np.ptp(nodes)), data)
        return bq.sample(problem, random_seed=seed, progressbar=False)

    return run_workload, _summarize_belief


def _prepare_poisson_peer(nodes, y, term_count, is_centered=False, adaptation="low_rank"):
    def run_workload(seed):
        with pm.Model():
            basis, coefficients = _add_hsgp(nodes, term_count, is_centered)
            pm.Poisson("y", pt.exp(basis @ coefficients), observed=y)
            trace = _sample_nutpie(seed, adaptation)
        return trace, trace.posterior["coefficients"].values @ basis.T

    return run_workload, _summarize_trace


def prepare_counts(number):
    return _prepare_poisson(*_simulate_counts(number))


def prepare_counts_peer(number, **form):
    return _prepare_poisson_peer(*_simulate_counts(number), term_count=80, **form)


def prepare_coal(number):
    return _prepare_poisson(*_load_coal_counts(number))


def prepare_coal_peer(number, **form):
    return _prepare_poisson_peer(*_load_coal_counts(number), term_count=60, **form)


# Of the four forms, centered or not and with either adaptation, each peer's other fast one.
prepare_unknowns_rival = partial(prepare_unknowns_peer, is_centered=True, adaptation="low_rank")
prepare_counts_rival = partial(prepare_counts_peer, is_centered=True)
prepare_coal_rival = partial(prepare_coal_peer, adaptation="diag")
