"""A Gaussian process at new sites, given its values at known ones.

This is simple kriging (Rasmussen and Williams 2006, equation 2.19) with a pivoted Cholesky factor,
so that a singular covariance needs no jitter.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from bayesq.model.extension import AffineGaussian
from bayesq.symbolic.graphs import Array, is_symbolic
from bayesq.symbolic.unknowns import HyperparameterDraws, evaluate_graph
from bayesq.validation import Floats, Indices

_BLOCK_SIZE = 2_000_000  # covariance entries evaluated at once: 16 MB


@dataclass(frozen=True, eq=False)
class KrigingPrior:
    """The prior ``mean`` and ``covariance`` over the known sites, then ``size`` new ones."""

    mean: Array
    covariance: Array
    size: int
    known_count: int

    def draw_values(
        self, f: Floats, hyperparameters: HyperparameterDraws, rng: np.random.Generator | None
    ) -> Floats:
        """One draw for each row of ``f`` and of the hyperparameters; the mean without ``rng``."""
        means = _evaluate_draws(self.mean, hyperparameters)
        residuals, blocks = f - means[:, : self.known_count], []
        for rows, covariance in self._iterate_covariances(hyperparameters):
            gain, root = self._condition_covariance(covariance)
            values = residuals[rows] @ gain.T
            if rng is not None:
                values += rng.standard_normal((len(values), root.shape[1])) @ root.T
            blocks.append(values)
        return np.concatenate(blocks) + means[:, self.known_count :]

    def compute_variances(
        self, matrix: sparse.csr_array, hyperparameters: HyperparameterDraws
    ) -> Floats:
        """The conditional variances of ``matrix @ values``, by draw or in one shared row."""
        covariances = (covariance for _, covariance in self._iterate_covariances(hyperparameters))
        roots = (self._condition_covariance(covariance)[1] for covariance in covariances)
        return np.array([((matrix @ root) ** 2).sum(axis=1) for root in roots])

    def compute_moments(self, hyperparameters: HyperparameterDraws) -> AffineGaussian:
        """The conditional distribution, for hyperparameters with one row."""
        (mean,) = _evaluate_draws(self.mean, hyperparameters)
        gain, root = self._condition_covariance(*_evaluate_draws(self.covariance, hyperparameters))
        offset = mean[self.known_count :] - gain @ mean[: self.known_count]
        return AffineGaussian(sparse.csr_array(gain), offset, sparse.csr_array(root))

    def _iterate_covariances(self, draws: HyperparameterDraws) -> Iterator[tuple[slice, Floats]]:
        """Each covariance matrix, with the draws that it holds for."""
        count = max(map(len, draws.values()), default=1)
        step = max(_BLOCK_SIZE // (self.known_count + self.size) ** 2, 2)
        for start in range(0, count, step):
            block = {k: x if len(x) == 1 else x[start : start + step] for k, x in draws.items()}
            covariances = _evaluate_draws(self.covariance, block)
            if not start and len(covariances) == 1:
                yield slice(None), covariances[0]
                return
            for index, covariance in enumerate(covariances, start):
                yield slice(index, index + 1), covariance

    def _condition_covariance(self, covariance: Floats) -> tuple[Floats, Floats]:
        """The map from the known values to the new ones, and a root of the remaining covariance."""
        count, sds = self.known_count, np.sqrt(covariance.diagonal())
        sds = np.where(sds > 0, sds, 1)
        correlation = covariance / sds / sds[:, None]
        factor, pivots = _factorize_correlation(correlation[:count, :count])
        cross = linalg.solve_triangular(factor[pivots], correlation[pivots, count:], lower=True)
        gain = np.zeros((count, self.size))
        gain[pivots] = linalg.solve_triangular(factor[pivots], cross, lower=True, trans="T")
        root, _ = _factorize_correlation(correlation[count:, count:] - cross.T @ cross)
        return (gain * sds[count:]).T / sds[:count], root * sds[count:, None]


def _factorize_correlation(matrix: Floats) -> tuple[Floats, Indices]:
    """A root of ``matrix``, and the rows in which that root is lower triangular."""
    # A squared pivot below 1e-12 keeps fewer than four digits after the rounding of the entries.
    factor, order, rank, _ = linalg.lapack.dpstrf(matrix, tol=1e-12, lower=True)
    root = np.tril(factor)[np.argsort(order), :rank]
    return root, order[:rank] - 1


def _evaluate_draws(array: Array, hyperparameters: HyperparameterDraws) -> Floats:
    """``array`` with a leading axis of draws, which has length one if it does not vary."""
    return evaluate_graph(array, unknowns=hyperparameters) if is_symbolic(array) else array[None]
