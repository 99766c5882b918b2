"""`laplace` against TMB, and `find_map` against scikit-learn, in CPU seconds on one thread.

Both sides report the mode of the log hyperparameters and the mean at nine nodes. TMB needs
``Rscript`` on the path, with the packages TMB and Matrix.
"""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
from scipy import io, ndimage, optimize, sparse, spatial
from threadpoolctl import threadpool_limits

import bayesq as bq


class DataSet(NamedTuple):
    """One workload's input. Each hyperparameter has a log-normal prior with unit sd.

    ``mode_tolerance`` bounds the difference of the log modes in their posterior sds, and
    ``mean_tolerance`` that of the means in theirs.
    """

    kind: str
    build_problem: Callable[..., bq.Problem]
    log_medians: list[float]
    observations: dict[str, np.ndarray | float]
    structure: sparse.sparray
    mode_tolerance: float = 0.01
    mean_tolerance: float = 0.2


def _build_difference_matrix(size, order):
    coefficients = np.diff(np.eye(order + 1), order, axis=0)[0]
    return sparse.diags_array(coefficients, offsets=range(order + 1), shape=(size - order, size))


def simulate_areal(size, rng):
    """Poisson counts on a planar graph: ICAR, independent effects and one covariate."""
    sites = rng.uniform(size=(size, 2))
    indptr, neighbors = spatial.Delaunay(sites).vertex_neighbor_vertices
    adjacency = sparse.csr_array((np.ones(len(neighbors)), neighbors, indptr))
    covariate, exposure = rng.normal(size=size), rng.gamma(3, 4, size)
    trend = 0.5 * np.sin(7 * sites[:, 0]) * np.cos(5 * sites[:, 1])
    y = rng.poisson(exposure * np.exp(trend + 0.3 * covariate + 0.2 * rng.normal(size=size)))

    def build_problem(spatial_sd, unstructured_sd):
        prior = bq.smooth(order=1, sd=spatial_sd) + bq.independent(unstructured_sd)
        data = bq.value().exp().observed(y, device=bq.devices.Poisson(exposure))
        return bq.Problem(bq.Graph(adjacency), prior + bq.basis({"x": covariate}, 3), data)

    observations = {"y": y, "node": np.arange(size), "exposure": exposure, "x": covariate}
    laplacian = sparse.diags_array(adjacency.sum(axis=1)) - adjacency
    return DataSet("areal", build_problem, [-1, -1.5], observations, laplacian)


def simulate_field(side, rng):
    """A Matérn field with a quarter of its nodes observed; sd, length and noise unknown."""
    axis = np.linspace(0, 1, side)
    truth = ndimage.gaussian_filter(rng.normal(size=(side, side)), side / 25)
    truth = ndimage.gaussian_filter(truth + 0.3 * truth.std() * rng.normal(size=truth.shape), 0.7)
    nodes = rng.choice(side**2, side**2 // 4, replace=False)
    y = (truth / truth.std()).ravel()[nodes] + 0.3 * rng.normal(size=len(nodes))

    def build_problem(sd, length, noise):
        data = bq.value(axis[np.column_stack(divmod(nodes, side))]).observed(y, noise=noise)
        return bq.Problem(bq.Grid(x=axis, y=axis), bq.matern(sd, length), data)

    difference = _build_difference_matrix(side, 1) / axis[1]
    laplacian = sparse.kronsum(difference.T @ difference, difference.T @ difference)
    # The peer's field has reflecting edges and a plain five-point stencil, so it is another model.
    return DataSet("field", build_problem, [0, -2, -1], {"y": y, "node": nodes}, laplacian, 3, 1)


def simulate_series(size, rng):
    """A Poisson count on each node, under a second-order random walk."""
    times = np.arange(size)
    y = rng.poisson(3 * np.exp(0.6 * np.sin(times / 40) + 0.4 * np.sin(times / 170)))

    def build_problem(sd):
        data = bq.value().exp().observed(y, device=bq.devices.Poisson())
        return bq.Problem(bq.Grid(time=times), bq.smooth(order=2, sd=sd), data)

    difference = _build_difference_matrix(size, 2)
    return DataSet(
        "series", build_problem, [-6], {"y": y, "node": times}, difference.T @ difference
    )


def _create_unknowns(log_medians):
    return [bq.unknown(f"u{i}", pm.LogNormal.dist(each, 1)) for i, each in enumerate(log_medians)]


def _measure_cpu_time(function):
    def run_workload(seed):
        with threadpool_limits(1):
            start = time.process_time()
            return function(), time.process_time() - start

    return run_workload


def _get_log_modes(belief):
    return np.log([value for _, value in sorted(belief.unknowns.items())])


def _select_nodes(values):
    return np.ravel(values)[np.linspace(0, np.size(values) - 1, 19).astype(int)[1::2]]


def _prepare_laplace(simulate, size, number):
    data = simulate(size, np.random.default_rng(number))

    def fit():
        belief = bq.laplace(data.build_problem(*_create_unknowns(data.log_medians)))
        return belief, belief.sd()

    def summarize_result(result):
        (belief, sd), seconds = result
        modes = _get_log_modes(bq.find_map(belief.problem))
        return {
            "work": 1,
            "seconds": seconds,
            "estimates": np.append(modes, _select_nodes(belief.mean())),
            "errors": np.append(0 * modes, data.mean_tolerance * _select_nodes(sd) / 4),
        }

    return _measure_cpu_time(fit), summarize_result


def _prepare_sample(simulate, size, number):
    """The full posterior. One unit of work is an effective sample size of 400."""
    data = simulate(size, np.random.default_rng(number))

    def fit():
        problem = data.build_problem(*_create_unknowns(data.log_medians))
        return bq.sample(problem, cores=1, random_seed=number, progressbar=False)

    def summarize_result(result):
        belief, seconds = result
        modes = _get_log_modes(bq.find_map(belief.problem))
        # TMB reports modes, which differ from the posterior means by a fraction of an sd.
        errors = 2 * data.mean_tolerance * _select_nodes(belief.sd()) / 4
        return {
            "work": belief.diagnostics["ess_bulk"] / 400,
            "seconds": seconds,
            "estimates": np.append(modes, _select_nodes(belief.mean())),
            "errors": np.append(0 * modes, errors),
        }

    return _measure_cpu_time(fit), summarize_result


def _prepare_tmb(simulate, size, number):
    data = simulate(size, np.random.default_rng(number))

    def run_workload(seed):
        with tempfile.TemporaryDirectory() as directory:
            table = pd.DataFrame({"exposure": 1.0, "x": 0.0} | data.observations)
            table.to_csv(Path(directory, "observations.csv"), index=False)
            io.mmwrite(Path(directory, "structure.mtx"), sparse.coo_array(data.structure))
            command = ["Rscript", Path(__file__).with_suffix(".R"), data.kind, directory]
            environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            subprocess.run(
                [*command, *map(str, data.log_medians)], env=environment, stdout=2, check=True
            )
            return json.loads(Path(directory, "result.json").read_text())

    def summarize_result(result):
        means = _select_nodes(result["means"])
        return {
            "work": 1,
            "seconds": result["seconds"][0],
            "estimates": np.append(result["modes"], means),
            "errors": np.append(data.mode_tolerance * np.array(result["sds"]) / 4, 0 * means),
        }

    return run_workload, summarize_result


prepare_areal, prepare_areal_peer = (
    partial(side, simulate_areal, 500) for side in (_prepare_laplace, _prepare_tmb)
)
prepare_large_areal, prepare_large_areal_peer = (
    partial(side, simulate_areal, 3000) for side in (_prepare_laplace, _prepare_tmb)
)
prepare_field, prepare_field_peer = (
    partial(side, simulate_field, 40) for side in (_prepare_laplace, _prepare_tmb)
)
prepare_large_field, prepare_large_field_peer = (
    partial(side, simulate_field, 100) for side in (_prepare_laplace, _prepare_tmb)
)
prepare_series, prepare_series_peer = (
    partial(side, simulate_series, 10_000) for side in (_prepare_laplace, _prepare_tmb)
)
prepare_areal_sample = partial(_prepare_sample, simulate_areal, 500)
prepare_field_sample = partial(_prepare_sample, simulate_field, 40)
prepare_series_sample = partial(_prepare_sample, simulate_series, 10_000)

_KERNEL_LOG_MEDIANS = np.array([0.0, -1, -1])  # of the sd, the length and the noise


def _simulate_sites(number):
    rng = np.random.default_rng(number)
    sites = rng.uniform(size=(400, 2))
    return sites, np.sin(6 * sites[:, 0]) * np.cos(4 * sites[:, 1]) + 0.2 * rng.normal(size=400)


def _summarize_modes(result):
    return {"work": 1, "seconds": result[1], "estimates": result[0], "errors": np.zeros(3)}


def prepare_kernel(number):
    sites, y = _simulate_sites(number)

    def fit():
        sd, length, noise = _create_unknowns(_KERNEL_LOG_MEDIANS)
        prior = bq.kernel(sd**2 * pm.gp.cov.Matern52(2, ls=length))
        data = bq.value(sites).observed(y, noise=noise)
        return _get_log_modes(bq.find_map(bq.Problem(bq.Points(sites), prior, data)))

    return _measure_cpu_time(fit), _summarize_modes


def prepare_kernel_peer(number):
    """scikit-learn's own optimizer, with the same priors added to its objective."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    (sites, y), powers = _simulate_sites(number), np.array([2, 1, 2])

    def maximize_posterior(objective, start, bounds):
        def add_prior(theta):
            (value, gradient), residuals = objective(theta), theta / powers - _KERNEL_LOG_MEDIANS
            return value + residuals @ residuals / 2, gradient + residuals / powers

        result = optimize.minimize(add_prior, start, method="L-BFGS-B", jac=True, bounds=bounds)
        return result.x, result.fun

    def fit():
        variance, length, noise = np.exp(powers * _KERNEL_LOG_MEDIANS)
        covariance = variance * kernels.Matern(length, nu=2.5) + kernels.WhiteKernel(noise)
        process = GaussianProcessRegressor(covariance, optimizer=maximize_posterior).fit(sites, y)
        return process.kernel_.theta / powers

    return _measure_cpu_time(fit), _summarize_modes
