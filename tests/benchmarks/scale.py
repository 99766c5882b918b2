"""Time and peak memory on the largest problems, each in a separate process."""

import gc
import multiprocessing
import resource
import time

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

import bayesq as bq
from tests.benchmarks.regression import ADDITIVE_FORMULA
from tests.benchmarks.regression_peers import simulate_additive_table


def solve_long_curve(size, nu=1.5):
    rng, nodes = np.random.default_rng(0), np.linspace(0, 1, size)
    x = rng.uniform(size=size // 10)
    data = bq.value(x).observed(np.sin(9 * x) + rng.standard_normal(len(x)), noise=1)
    prior = bq.either([bq.matern(1, 0.1, nu).around(np.sin(k * nodes)) for k in (8, 9, 10)])
    belief = bq.sample(bq.Problem(bq.Grid(x=nodes), prior, data))
    belief.mean(), belief.sd(), belief.weights
    bq.decide(belief, bq.Decision(bq.value(), bq.losses.Pinball(0.9), noise=1))


def matern52_curve(size):
    solve_long_curve(size, nu=2.5)


def solve_thin_plate(side):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, side - 1, (side**2 * 2 // 25, 2))
    data = bq.value(x).observed(np.sin(x.sum(axis=1) / 40), noise=0.1)
    grid = bq.Grid(x=range(side), y=range(side))
    belief = bq.sample(bq.Problem(grid, bq.smooth(order=2, sd=0.05), data), 25)
    belief.mean(), belief.sd(), belief.draws()


def factorize_with_splu(side):
    rows = bq.Grid(x=range(side), y=range(side)).build_roughness_stencil(2).matrix
    matrix = sparse.csc_array(rows.T @ rows + sparse.eye_array(side**2))
    splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})


def solve_many_templates(count):
    nodes = np.linspace(0, 1, 1000)
    prior = bq.either([bq.matern(1, 0.1).around(np.sin(k * nodes / 50)) for k in range(count)])
    belief = bq.sample(bq.Problem(bq.Grid(x=nodes), prior, bq.value(nodes[::20]).observed(0, 0.3)))
    assert belief.diagnostics["factorisations"] == 1


def solve_long_table(row_count):
    table = simulate_additive_table(0, row_count, group_count=row_count // 100)
    belief = bq.laplace(bq.Regression(ADDITIVE_FORMULA, table, family="poisson"))
    belief.mean(), belief.sd()


def solve_separable(prior, group_axis, time_count):
    grid = bq.Grid(group=group_axis, time=range(time_count))
    data = bq.value().observed(np.random.default_rng(0).normal(size=grid.size), noise=0.5)
    belief = bq.sample(bq.Problem(grid, prior, data))
    belief.mean(), belief.sd()


def solve_groups(count):
    prior = bq.Separable(group=bq.independent(1), time=bq.matern(1, 10))
    solve_separable(prior, [f"group {index}" for index in range(count)], 365)


def solve_space_time(side):
    path = sparse.eye_array(side, k=1) + sparse.eye_array(side, k=-1)
    walk, graph = bq.smooth(order=1, sd=1), bq.Graph(sparse.kronsum(path, path, "csr"))
    solve_separable(bq.Separable(group=walk, time=walk), graph, 52)


def measure_job(job, size, small):
    job(small)
    seconds = []
    for _ in range(2):  # the first also pays for memory that the process has never touched
        gc.collect()
        start = time.perf_counter()
        job(size)
        seconds.append(f"{time.perf_counter() - start:>8.2f} s")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{job.__name__:<22}{size:>10,}{''.join(seconds)}{peak:>7.2f} GB", flush=True)


JOBS = [
    (solve_long_curve, 100_001, 1001),
    (solve_long_curve, 1_000_001, 1001),
    (matern52_curve, 100_001, 1001),
    (matern52_curve, 1_000_001, 1001),
    (solve_thin_plate, 500, 60),
    (factorize_with_splu, 500, 60),
    (solve_many_templates, 1000, 3),
    (solve_long_table, 100_000, 1000),
    (solve_long_table, 1_000_000, 1000),
    (solve_groups, 200, 3),
    (solve_groups, 2000, 3),
    (solve_space_time, 7, 7),
    (solve_space_time, 22, 7),
]

if __name__ == "__main__":
    for arguments in JOBS:
        process = multiprocessing.get_context("spawn").Process(target=measure_job, args=arguments)
        process.start()
        process.join()
