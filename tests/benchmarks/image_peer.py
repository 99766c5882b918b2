"""The image workload in CUQIpy, which runs in a separate environment."""

import numpy as np
from scipy import sparse

from tests.benchmarks.workload import summarize_independent_draws

SIDE, NOISE, STEP_SD = 100, 0.1, 0.2
INNER = slice(5, -5)  # the two priors weight the differences along the border differently


def simulate_image_data(number):
    rng = np.random.default_rng(number)
    pixels = rng.choice(SIDE**2, 2000, replace=False)
    row, column = np.divmod(pixels, SIDE)
    return pixels, np.sin(row / 9) * np.cos(column / 14) + NOISE * rng.standard_normal(2000)


def prepare_image_peer(number):
    import cuqi

    pixels, y = simulate_image_data(number)
    differences, identity = sparse.diags([-1.0, 1.0], [0, 1], (SIDE - 1, SIDE)), sparse.eye(SIDE)
    # A weak ridge term, since CUQIpy needs a proper prior to start from.
    rows = [
        sparse.kron(differences, identity),
        sparse.kron(identity, differences),
        1e-4 * sparse.eye(SIDE**2),
    ]
    precision = sparse.csc_matrix(sum(each.T @ each for each in rows) / STEP_SD**2)

    def run_workload(seed):
        np.random.seed(seed)  # noqa: NPY002  (CUQIpy draws from the global stream)
        model = cuqi.model.LinearModel(sparse.eye(SIDE**2, format="csr")[pixels])
        f = cuqi.distribution.Gaussian(np.zeros(SIDE**2), prec=precision, name="f")
        answers = cuqi.distribution.Gaussian(model(f), NOISE**2, name="y")
        posterior = cuqi.distribution.JointDistribution(f, answers)(y=y)
        return cuqi.sampler.LinearRTO(posterior).sample(1000).get_samples().samples

    return run_workload, lambda f: summarize_independent_draws(
        f.T.reshape(-1, SIDE, SIDE)[:, INNER, INNER].reshape(1000, -1)
    )
