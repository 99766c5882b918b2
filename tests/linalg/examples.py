"""Systems of rows with every kind of structure, and a dense reference solution for them."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from bayesq.linalg import analyze_pattern


class Example(NamedTuple):
    rows: sparse.csr_array
    weights: np.ndarray
    targets: np.ndarray
    exact: np.ndarray

    def factorize(self, form="auto", check=True):
        symbolic = analyze_pattern(self.rows, self.exact, form)
        return symbolic.factorize(self.rows.data, self.weights, self.targets, check=check)


def stack_blocks(*blocks, rhs_count=2):
    """An example from pairs of rows and their weight; an infinite weight makes them exact."""
    rows = sparse.vstack([sparse.csr_array(rows) for rows, _ in blocks], format="csr")
    rows.sum_duplicates()
    weights = np.concatenate([np.full(rows.shape[0], w, dtype=float) for rows, w in blocks])
    targets = np.random.default_rng(1).normal(size=(len(weights), rhs_count))
    return Example(rows, weights, targets, np.isinf(weights))


def build_identity(n):
    return sparse.eye_array(n, format="csr")


def build_differences(n, order):
    rows = build_identity(n)
    for _ in range(order):
        rows = rows[1:] - rows[:-1]
    return rows


def build_cyclic_differences(n):
    return build_identity(n) - build_identity(n)[np.roll(np.arange(n), 1)]


def build_interpolation(n, x):
    x = np.asarray(x, float)
    left = np.minimum(x.astype(int), n - 2)
    fraction = sparse.diags_array(x - left)
    return sparse.csr_array(
        build_identity(n)[left]
        - fraction @ build_identity(n)[left]
        + fraction @ build_identity(n)[left + 1]
    )


def build_thin_plate(side, order):
    blocks = [
        sparse.kron(build_differences(side, k), build_differences(side, order - k))
        for k in range(order + 1)
    ]
    rows = sparse.vstack(blocks, format="csr")
    rows.eliminate_zeros()
    return rows


def build_examples(n=60):
    rng = np.random.default_rng(0)
    first, second, ones = build_differences(n, 1), build_differences(n, 2), np.ones((1, n))
    observations = build_interpolation(n, rng.uniform(0, n - 1, n // 3))
    constraints = build_interpolation(n, [0, 3.2, 4.7, 5.1, 17 - 1e-14, 30 + 1e-14, n - 1])
    dense_rows, hstack = rng.normal(size=(4, n)), sparse.hstack
    bumps = np.exp(-0.5 * (np.arange(n) - np.array([[25], [40]])) ** 2 / 9)
    both, side = sparse.block_diag([second, build_cyclic_differences(n)]), 12
    cells = build_identity(side**2)[rng.choice(side**2, 20, replace=False)]
    state = sparse.block_array(
        [[first, -0.1 * build_identity(n)[:-1]], [0.2 * build_identity(n)[:-1], first]]
    )
    level = hstack([build_cyclic_differences(n), rng.normal(size=(n, 1))])
    return {
        "smooth": stack_blocks((second, 30), (observations, 2)),
        "zero weights": stack_blocks(
            (second, 30), (observations, 2), (build_identity(n), 0), (np.zeros((2, n)), 1)
        ),
        "cyclic": stack_blocks((build_cyclic_differences(n), 3), (observations, 2)),
        "sum": stack_blocks(
            (both, 5), (hstack([observations, observations]), 2), (build_identity(2 * n)[n:], 0.1)
        ),
        "state space": stack_blocks(
            (state, 5), (build_identity(2 * n)[[0, n]], 1), (build_identity(2 * n)[:n:7], 2)
        ),
        "covariates": stack_blocks(
            (hstack([second, np.zeros((n - 2, 3))]), 30),
            (hstack([build_identity(n), rng.normal(size=(n, 3))]), 2),
        ),
        "negative": stack_blocks(
            (second, 30),
            (build_identity(n)[::2], 2),
            (build_identity(n)[1::2], -0.5),
            (observations, -0.1),
        ),
        "dense rows": stack_blocks(
            (second, 30), (observations, 2), (dense_rows, 4), (dense_rows[:1] / n, -0.01)
        ),
        "identified by an integral": stack_blocks((first, 3), (ones, 2)),
        "identified by dense constraints": stack_blocks((second, 3), (bumps, np.inf)),
        "null vector in the tail of a row": stack_blocks(
            (first[np.arange(n - 1) != 54], 3), (bumps, np.inf), (ones, np.inf)
        ),
        "dense row orthogonal to the null space": stack_blocks(
            (build_cyclic_differences(n), 3),
            (np.cos(2 * np.pi * np.arange(n) / n)[None], np.inf),
            (ones, np.inf),
        ),
        "null space before a border": stack_blocks((level, 3), (np.ones((1, n + 1)), np.inf)),
        "indefinite without dense rows": stack_blocks(
            (first, 30), (build_identity(n)[::9], -0.05), (ones, 2)
        ),
        "exact readings": stack_blocks((second, 30), (constraints, np.inf), (observations, 2)),
        "exact chain": stack_blocks(
            (first, 3), (build_interpolation(n, np.arange(n - 1) + 0.8), np.inf)
        ),
        "sparse and dense constraints": stack_blocks(
            (second, 3), (constraints, np.inf), (dense_rows, np.inf), (bumps, 2)
        ),
        "constrained blocks": stack_blocks(
            (sparse.block_diag([second, build_identity(n)]), 3),
            (hstack([build_identity(n), -2 * build_identity(n)]), np.inf),
        ),
        "all exact": stack_blocks((build_identity(5), np.inf), (build_differences(5, 1), 2)),
        "plate": stack_blocks((build_thin_plate(side, 2), 3), (cells, 2)),
        "centred plate": stack_blocks(
            (build_thin_plate(side, 1), 3), (np.ones((1, side**2)), np.inf)
        ),
        "exact plate": stack_blocks((build_thin_plate(side, 2), 3), (cells, np.inf)),
        "full": stack_blocks((rng.normal(size=(n + 9, n)), 1), (dense_rows, -0.001)),
        "full and exact": stack_blocks((rng.normal(size=(n, n)), 1), (dense_rows, np.inf)),
        "few full rows": stack_blocks((build_identity(n), 1), (dense_rows, 1e4)),
    }


class DenseReference:
    """The same Gaussian from an orthonormal basis of the constraint set."""

    def __init__(self, example):
        rows, exact = example.rows.toarray(), example.exact
        soft, weights, fixed = rows[~exact], example.weights[~exact], rows[exact]
        basis = linalg.null_space(fixed) if exact.any() else np.eye(rows.shape[1])
        offset = np.linalg.pinv(fixed) @ example.targets[exact]
        precision = (soft @ basis).T * weights @ (soft @ basis)
        self.free_count = basis.shape[1]
        self.covariance = basis @ np.linalg.solve(precision, basis.T)
        self.mean = offset
        for _ in range(3):  # refined, so that finite differences of it are smooth
            rhs = soft.T * weights @ (example.targets[~exact] - soft @ self.mean)
            self.mean = self.mean + basis @ np.linalg.solve(precision, basis.T @ rhs)
        self.residual_sum_squares = weights @ (soft @ self.mean - example.targets[~exact]) ** 2
        logdets = np.linalg.slogdet(precision)[1] + np.linalg.slogdet(fixed @ fixed.T)[1]
        self.log_volume = 0.5 * (self.free_count * np.log(2 * np.pi) - logdets)


def assert_close(actual, expected, tolerance=1e-8, floor=0.0):
    scale = max(np.abs(expected).max(initial=0.0), floor)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
