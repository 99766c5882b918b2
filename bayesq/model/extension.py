"""A function's values outside its domain, by the prior's conditional distribution (kriging).

The conditional of a Gaussian Markov random field is in Rue and Held (2005), chapter 2. The values
are not part of the state. A functional refers to them through a block of kind ``"extension"``,
which is resolved for each value of the hyperparameters and each mixture component.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayesq.domains import Domain
from bayesq.errors import ImproperDistributionError, NotApplicableError
from bayesq.linalg.batched import BatchedCholesky, BatchedFactorization, LoopedFactorization
from bayesq.model.affine_map import multiply_matrix
from bayesq.model.gaussian import GaussianTerm, WeightedResiduals
from bayesq.model.gaussian_algebra import build_coupling_residuals
from bayesq.symbolic.graphs import Array, is_symbolic
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.unknowns import HyperparameterDraws, evaluate_graph
from bayesq.validation import Floats, Indices


class ExtendedDomain(NamedTuple):
    """A domain with new nodes; ``known`` indexes the original ones, and ``keys`` names the new."""

    domain: Domain
    known: Indices
    keys: frozenset[Hashable]


class AffineGaussian(NamedTuple):
    """``gain @ f + mean + root @ z`` for standard normal ``z``."""

    gain: sparse.csr_array
    mean: Floats
    root: sparse.csr_array


class Conditional(Protocol):
    """The distribution of ``size`` new values given the known ones; see `ConditionalPrior`."""

    @property
    def size(self) -> int: ...
    def draw_values(
        self, f: Floats, hyperparameters: HyperparameterDraws, rng: np.random.Generator | None
    ) -> Floats: ...
    def compute_variances(
        self, matrix: sparse.csr_array, hyperparameters: HyperparameterDraws
    ) -> Floats: ...
    def compute_moments(self, hyperparameters: HyperparameterDraws) -> AffineGaussian: ...


@dataclass(frozen=True, eq=False)
class ConditionalPrior:
    """The new values ``basis @ u + offset``, given the known values ``f``.

    ``u`` has the density of ``rows`` with ``coupling @ f`` added to their targets.
    """

    rows: WeightedResiduals
    coupling: Matrix
    basis: Matrix
    offset: Array

    @property
    def size(self) -> int:
        """The number of new values."""
        return self.basis.shape[0]

    @classmethod
    def from_gaussian(cls, gaussian: GaussianTerm, known: Indices, new: Indices) -> Self:
        """Condition ``gaussian`` on its nodes ``known``, and keep its nodes ``new``."""
        at_known = Matrix.build_identity(gaussian.domain.size).take_rows(known)
        if gaussian.null_space.restrict_by_rows(at_known.csr).size:
            raise ImproperDistributionError("it is flat at the new positions")
        rows, basis, width = gaussian.rows, gaussian.basis.take_rows(new), gaussian.width
        if gaussian.is_direct:
            # The known values are latent variables, so they are substituted.
            latent = Matrix.build_identity(width)
            free = latent.take_rows(np.setdiff1d(np.arange(width), known)).transposed
            rows = rows.select_rows(np.flatnonzero(np.diff((rows.matrix @ free).indptr)))
            coupling = -(rows.matrix @ latent.take_rows(known).transposed)
            rows, basis = replace(rows, matrix=rows.matrix @ free), basis @ free
        else:
            variances = (gaussian.rounding_variance * np.ones(gaussian.domain.size))[known]
            couplings = build_coupling_residuals(gaussian.basis.take_rows(known), None, variances)
            coupling = Matrix.stack_rows(
                [Matrix.build_zeros(len(rows), len(known)), Matrix.build_identity(len(known))]
            )
            rows = WeightedResiduals.stack_blocks([rows, couplings], width, 1)
        targets = rows.targets - coupling.dot(gaussian.offset[known])
        return cls(replace(rows, targets=targets), coupling, basis, gaussian.offset[new, 0])

    def draw_values(
        self, f: Floats, hyperparameters: HyperparameterDraws, rng: np.random.Generator | None
    ) -> Floats:
        """One draw for each row of ``f`` and of the hyperparameters; the mean without ``rng``."""
        values, weights, targets, coupling, basis, offset = self._evaluate_arrays(hyperparameters)
        targets = targets[:, 0] + multiply_matrix(replace(self.coupling, values=coupling), f.T)
        symbolic = self.rows.symbolic_factorization
        # The normal equations are safe only for new group levels, whose rows are triangular.
        is_batched = not coupling.size and BatchedCholesky.is_applicable(symbolic)
        factorization: BatchedFactorization
        if is_batched:
            weights = np.broadcast_to(weights, targets.shape)
            factorization = BatchedCholesky(symbolic, values, weights, targets[:, None])
        else:
            factorization = LoopedFactorization(symbolic, values, weights, targets[:, None], True)
        latent = factorization.mean[:, 0]
        if rng is not None:
            latent = latent + factorization.apply_covariance_root(rng.standard_normal(latent.shape))
        return (multiply_matrix(replace(self.basis, values=basis), latent) + offset).T

    def compute_variances(
        self, matrix: sparse.csr_array, hyperparameters: HyperparameterDraws
    ) -> Floats:
        """The conditional variances of ``matrix @ values``, by draw or in one shared row."""
        values, weights, _, _, bases, _ = self._evaluate_arrays(hyperparameters)
        symbolic, targets = self.rows.symbolic_factorization, np.zeros((len(self.rows), 1))
        variances = []
        for index in range(max(array.shape[1] for array in (values, weights, bases))):
            if index < bases.shape[1]:
                rows = matrix @ replace(self.basis, values=bases[:, index]).csr
            entries, own_weights = (x[:, index % x.shape[1]].copy() for x in (values, weights))
            factorization = symbolic.factorize(entries, own_weights, targets)
            variances.append(factorization.compute_variances(rows))
        return np.array(variances)

    def compute_moments(self, hyperparameters: HyperparameterDraws) -> AffineGaussian:
        """The conditional distribution, for hyperparameters with one row."""
        values, weights, targets, coupling, basis_values, offset = (
            array[..., 0] for array in self._evaluate_arrays(hyperparameters)
        )
        used, columns = np.unique(self.coupling.indices, return_inverse=True)
        dense_coupling = np.zeros((len(targets), len(used)))
        rows = np.repeat(np.arange(len(targets)), np.diff(self.coupling.indptr))
        np.add.at(dense_coupling, (rows, columns), coupling)
        factorization = self.rows.symbolic_factorization.factorize(
            values, weights, np.hstack([targets, dense_coupling])
        )
        basis = replace(self.basis, values=basis_values).csr
        means = basis @ factorization.mean
        gain = _build_equal_rows(means[:, 1:], used, self.coupling.shape[1])

        # Independent blocks share their probe vectors, so many new levels need one solve.
        blocks, ranks = self._block_positions
        block_count, rank_count = int(blocks.max()) + 1, int(ranks.max()) + 1
        covariances = np.zeros((block_count, rank_count, rank_count))
        probes = basis.T @ np.eye(rank_count)[ranks]
        covariances[blocks, ranks] = basis @ factorization.solve(probes)
        root = _build_equal_rows(
            _compute_roots(covariances)[blocks, ranks],
            blocks[:, None] * rank_count + np.arange(rank_count),
            block_count * rank_count,
        )
        return AffineGaussian(gain, means[:, 0] + offset, root)

    @cached_property
    def _block_positions(self) -> tuple[Indices, Indices]:
        """For each new value, its independent block and its index within that block."""
        pattern = Matrix.stack_rows([self.basis, self.rows.matrix])
        ones = replace(pattern, values=np.ones(len(pattern.indices))).csr
        labels = connected_components(sparse.block_array([[None, ones], [ones.T, None]]))[1]
        blocks = np.unique(labels[: self.size], return_inverse=True)[1]
        return blocks, pd.Series(blocks).groupby(blocks).cumcount().to_numpy()

    def _evaluate_arrays(self, hyperparameters: HyperparameterDraws) -> list[Floats]:
        """The numeric arrays, with the draws of the hyperparameters on a last axis."""
        rows = self.rows
        arrays = rows.matrix.values, rows.weights, rows.targets, self.coupling.values
        return [
            np.moveaxis(evaluate_graph(array, unknowns=hyperparameters), 0, -1)
            if is_symbolic(array)
            else array[..., None]
            for array in (*arrays, self.basis.values, self.offset)
        ]


@dataclass(frozen=True, repr=False)
class Extension(ABC):
    """New values of one function of a union.

    Attributes
    ----------
    name, extended
        The function, and its domain with the new levels or sides. Extensions of one function that
        share a key are dependent.
    signature
        Identifies the new values. Extensions are the same variables if this is equal too.
    nodes
        The indices of the known values in the union.
    priors, stride
        One prior for each component of this function's mixture. Component ``k`` of the model has
        ``priors[k // stride % len(priors)]``.
    """

    name: str
    extended: ExtendedDomain = field(compare=False)
    signature: Hashable
    nodes: Indices = field(compare=False)
    priors: tuple[Conditional, ...] = field(compare=False)
    stride: int = 1

    def is_dependent(self, other: Extension) -> bool:
        """Whether the two are correlated given the known values."""
        return self.name == other.name and bool(self.extended.keys & other.extended.keys)

    @abstractmethod
    def merge_terms(
        self, matrix: sparse.csr_array, other: Extension, other_matrix: sparse.csr_array
    ) -> tuple[Extension, sparse.csr_array]:
        """``matrix @ self + other_matrix @ other`` as one term, for dependent extensions."""

    def draw_values(
        self,
        functions: Floats,
        hyperparameters: HyperparameterDraws,
        component_indices: Indices | None,
        rng: np.random.Generator | None,
    ) -> Floats:
        """The new values for each row of ``functions``; their conditional mean without ``rng``."""
        if component_indices is None:
            if len(self.priors) > 1:
                raise NotApplicableError(
                    f"{self.name} extends beyond its domain differently in each alternative of its "
                    "prior, and a function alone selects none. Fit with a wider entry in domains."
                )
            component_indices = np.zeros(len(functions), np.intp)
        values = np.empty((len(functions), self.priors[0].size))
        for prior, rows, draws in self._split_draws(hyperparameters, component_indices):
            values[rows] = prior.draw_values(functions[np.ix_(rows, self.nodes)], draws, rng)
        return values

    def compute_variances(
        self,
        matrix: sparse.csr_array,
        hyperparameters: HyperparameterDraws,
        component_indices: Indices,
    ) -> Floats:
        """For each draw, the variances of ``matrix @ values`` given the known values."""
        variances = np.empty((len(component_indices), matrix.shape[0]))
        for prior, rows, draws in self._split_draws(hyperparameters, component_indices):
            variances[rows] = prior.compute_variances(matrix, draws)
        return np.maximum(variances, 0)

    def _split_draws(
        self, hyperparameters: HyperparameterDraws, component_indices: Indices
    ) -> Iterator[tuple[Conditional, Indices, HyperparameterDraws]]:
        """Each prior, with the indices and the hyperparameters of the draws that it holds for."""
        own = component_indices // self.stride % len(self.priors)
        for index in np.unique(own):
            rows = np.flatnonzero(own == index)
            draws = {name: x if len(x) == 1 else x[rows] for name, x in hyperparameters.items()}
            yield self.priors[index], rows, draws

    def compute_moments(
        self, hyperparameters: Mapping[str, Floats], component_index: int, node_count: int
    ) -> AffineGaussian:
        """The new values given a function on the union, at one value of each hyperparameter."""
        prior = self.priors[component_index // self.stride % len(self.priors)]
        moments = prior.compute_moments(
            {k: np.asarray(x)[None] for k, x in hyperparameters.items()}
        )
        gain = moments.gain
        entries = gain.data, self.nodes[gain.indices], gain.indptr
        return moments._replace(gain=sparse.csr_array(entries, (prior.size, node_count)))

    def __repr__(self) -> str:
        return repr(self.name)


def _build_equal_rows(values: Floats, columns: Indices, width: int) -> sparse.csr_array:
    """The matrix whose row ``i`` has ``values[i]`` in ``columns[i]``, or in shared ``columns``."""
    indptr = np.arange(len(values) + 1) * values.shape[1]
    indices = np.broadcast_to(columns, values.shape).flatten()
    return sparse.csr_array((values.ravel(), indices, indptr), (len(values), width))


def _compute_roots(covariances: Floats) -> Floats:
    """``L`` with ``L Lᵀ`` each of the covariances, which may be singular and badly scaled."""
    sds = np.sqrt(np.maximum(np.diagonal(covariances, axis1=1, axis2=2), 0))[..., None]
    divisors = np.where(sds > 0, sds, 1)
    eigenvalues, vectors = np.linalg.eigh(covariances / divisors / divisors.mT)
    return sds * vectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None]
