"""Beliefs with given draws, whose risks can be computed by hand."""

import numpy as np

import bayesq as bq
from bayesq.posterior.belief import Belief
from bayesq.posterior.draws import Draws
from bayesq.posterior.empirical import EmpiricalPosterior


def build_sampled_belief(f, x=None, chains=1, **unknowns):
    f = np.asarray(f, float)
    grid = bq.Grid(x=np.arange(f.shape[1]) if x is None else x)
    problem = bq.Problem(grid, bq.independent(1))
    posterior = EmpiricalPosterior(
        draws=Draws(f, np.zeros(len(f), int), unknowns),
        log_weights=np.zeros(1),
        shape=(chains, len(f) // chains),
        layout=problem.form.layout,
    )
    return Belief(
        problem=problem, method="given", posterior=posterior, estimate_evidence=bq.Estimate
    )


def build_point_belief(f, x=None):
    return build_sampled_belief([f], x)
