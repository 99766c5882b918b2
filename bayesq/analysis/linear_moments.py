"""Means, variances and covariances of linear functionals under a Gaussian mixture."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from bayesq.model.functional import Functional
from bayesq.model.layout import Layout
from bayesq.posterior.gaussian_mixture import GaussianGroup
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Indices

_MAX_CACHED_ELEMENTS = 30_000_000  # of cached solves: 240 MB
_BLOCK_ELEMENTS = 1_000_000  # of one block of right-hand sides: 8 MB


@dataclass(frozen=True, eq=False)
class LinearMoments:
    """``matrix @ x + offset``. Results have a leading axis for the Gaussians of the mixture."""

    components: tuple[GaussianGroup, ...]
    matrix: Matrix
    offset: Floats

    @classmethod
    def from_functional(
        cls, components: tuple[GaussianGroup, ...], functional: Functional, layout: Layout
    ) -> Self:
        """Use the linear part of the functional, without the errors of new noisy readings."""
        return cls(components, functional.build_matrix(layout), functional.offset)

    @property
    def size(self) -> int:
        """The number of entries."""
        return len(self.offset)

    @cached_property
    def log_weights(self) -> Floats:
        """The log weight of each Gaussian."""
        return np.concatenate([c.log_weights for c in self.components])

    @cached_property
    def component_indices(self) -> Indices:
        """The component that holds each Gaussian's covariance."""
        counts = [len(c.component_indices) for c in self.components]
        return np.repeat(np.arange(len(counts)), counts)

    @cached_property
    def rows(self) -> list[sparse.csr_array]:
        """The entries as rows on each component's latent vector."""
        return [(self.matrix @ c.basis).csr for c in self.components]

    @cached_property
    def means(self) -> Floats:
        """Gaussians × entries."""
        return np.concatenate([self.matrix.dot(c.means).T for c in self.components]) + self.offset

    @cached_property
    def variances(self) -> Floats:
        """Gaussians × entries."""
        pairs = zip(self.components, self.rows, strict=True)
        return np.maximum([c.factorization.compute_variances(rows) for c, rows in pairs], 0)[
            self.component_indices
        ]

    def select_entries(self, index: Any) -> Self:
        """Return the moments of the entries ``index``."""
        return type(self)(self.components, self.matrix.take_rows(index), self.offset[index])

    def compute_covariance(self, other: Self) -> Floats:
        """Return shape (Gaussian, self.size, other.size), by one solve per entry of the smaller."""
        if other.size > self.size:
            return other.compute_covariance(self).transpose(0, 2, 1)
        result = np.empty((len(self.components), self.size, other.size))
        for k, component in enumerate(self.components):
            step = max(_BLOCK_ELEMENTS // max(component.factorization.column_count, 1), 8)
            for start in range(0, other.size, step):
                columns = other.rows[k][start : start + step].T.toarray()
                result[k, :, start : start + step] = self.rows[k] @ component.factorization.solve(
                    columns
                )
        return result[self.component_indices]

    def build_block_covariance(self, other: Self) -> Callable[[slice], Floats]:
        """Return a function that evaluates `compute_covariance` on a slice of these entries."""
        element_count = other.size * sum(c.factorization.column_count for c in self.components)
        if other.size >= self.size or element_count > _MAX_CACHED_ELEMENTS:
            return lambda block: self.select_entries(block).compute_covariance(other)
        pairs = zip(self.components, other.rows, strict=True)
        solved = [c.factorization.solve(rows.T.toarray()) for c, rows in pairs]
        return lambda block: np.array(
            [rows[block] @ columns for rows, columns in zip(self.rows, solved, strict=True)]
        )[self.component_indices]

    @cached_property
    def rounding_error(self) -> Floats:
        """For each entry, a bound on the rounding error of its sd and of its mean."""
        level = max(abs(c.means).max() for c in self.components)
        rng = np.random.default_rng(0)
        draws = (
            c.factorization.apply_covariance_root(rng.standard_normal(c.factorization.free_count))
            for c in self.components
        )
        spread = max(abs(c.basis.dot(u)).max() for c, u in zip(self.components, draws, strict=True))
        row_norms = abs(self.matrix.csr).sum(axis=1)
        return row_norms * (1e-12 * spread + 1e-14 * level) + 1e-15 * abs(self.offset) + 1e-150
