"""Running one sampler by itself, where `bq.sample` would take a faster one."""

import numpy as np

from bayesq.inference.sampling.selection import SAMPLERS, run_samplers
from bayesq.parallel import WorkerPool, limit_threads


def run_sampler(sampler, problem, shape=(4, 500), seed=0):
    """``sampler`` is an instance, or the name of a row of the table."""
    if isinstance(sampler, str):
        rows = [row for row in SAMPLERS if row.name == sampler]
        sampler = rows[-1 if problem.form.unknowns else 0]
    rng = np.random.default_rng(seed)
    with limit_threads():
        return run_samplers(
            problem.form, shape, rng, WorkerPool(1), needs_evidence=True, samplers=[sampler]
        )
