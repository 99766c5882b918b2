"""Recovery of a sparse Hessian from a few products, as a sum of weighted squares."""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayesq.errors import SizeLimitError
from bayesq.linalg.rows import compile_kernel
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Indices

MAX_COUPLINGS = 10_000_000  # entries of one curvature matrix


class FactorExpansion(NamedTuple):
    """A log factor to second order; minus its Hessian is ``directionsᵀ weights directions``."""

    value: float
    gradient: Floats
    weights: Floats
    directions: Matrix


def check_couplings(count: float) -> None:
    """Raise if a Hessian would have more than `MAX_COUPLINGS` entries."""
    if count > MAX_COUPLINGS:
        raise SizeLimitError(
            f"A nonlinear question couples about {count:,.0f} pairs of values; the limit is "
            f"{MAX_COUPLINGS:,}. Use a coarser grid, or ask about a smaller region."
        )


class HessianColoring:
    """Writes any symmetric matrix of one pattern as ``directionsᵀ diag(weights) directions``.

    The directions are the unit vectors, then ``eᵢ + eⱼ`` for each coupled pair. Columns that share
    no row get one color and are recovered from one product (Curtis, Powell and Reid 1974, "On the
    estimation of sparse Jacobian matrices").
    """

    def __init__(self, pattern: sparse.csr_array) -> None:
        """Color the columns of a symmetric ``pattern``."""
        size = pattern.shape[0]
        self.left, self.right = sparse.triu(pattern, 1).coords
        pairs = len(self.left)
        self.colors = _color_columns(pattern) if pairs else np.zeros(size, np.intp)
        indices = np.append(np.arange(size), np.column_stack([self.left, self.right]))
        indptr = np.append(np.arange(size), size + 2 * np.arange(pairs + 1))
        self.directions = Matrix(np.ones(len(indices)), indices, indptr, (size + pairs, size))
        self.seeds = 1.0 * (self.colors == np.arange(self.colors.max(initial=0) + 1)[:, None])

    @classmethod
    def from_support(cls, support: sparse.csr_array) -> Self:
        """For a matrix that couples the entries within each row of ``support``."""
        size, lengths = support.shape[1], np.diff(support.indptr).astype(float)
        check_couplings(min(lengths @ (lengths - 1), size**2))
        return cls(sparse.csr_array(abs(support).T @ abs(support)))

    def compute_weights(self, products: Floats) -> Floats:
        """The weights for the matrix that has these products with the rows of ``seeds``."""
        size = len(self.colors)
        if len(products) == 1:
            return products[0]
        pairs = products[self.colors[self.right], self.left]
        with np.errstate(invalid="ignore"):
            off_diagonal_sums = np.bincount(self.left, pairs, size) + np.bincount(
                self.right, pairs, size
            )
            return np.append(products[self.colors, np.arange(size)] - off_diagonal_sums, pairs)

    def pull_back_weights(self, cotangent: Floats) -> Floats:
        """The transpose of `compute_weights`: a cotangent for each product with a seed."""
        size, result = len(self.colors), np.zeros(self.seeds.shape)
        diagonal, pairs = cotangent[:size], cotangent[size:]
        result[self.colors[self.right], self.left] = (
            pairs - diagonal[self.left] - diagonal[self.right]
        )
        result[self.colors, np.arange(size)] = diagonal
        return result


def _color_columns(pattern: sparse.csr_array) -> Indices:
    """Colors that differ between any two columns with a common row."""
    _, labels = connected_components(pattern, directed=False)
    sizes = np.bincount(labels)
    if 2 * np.diff(pattern.indptr).max() < sizes.max():
        return _color_greedily(pattern.indptr.astype(np.intp), pattern.indices.astype(np.intp))
    order, colors = np.argsort(labels, kind="stable"), np.empty(len(labels), np.intp)
    colors[order] = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return colors


@compile_kernel
def _color_greedily(indptr: Indices, indices: Indices) -> Indices:
    """Give each column in turn the smallest color that no column within distance two has."""
    size = len(indptr) - 1
    colors, forbidden_for = np.full(size, -1), np.full(size + 1, -1)
    for column in range(size):
        for row in indices[indptr[column] : indptr[column + 1]]:
            for other in indices[indptr[row] : indptr[row + 1]]:
                if colors[other] >= 0:
                    forbidden_for[colors[other]] = column
        color = 0
        while forbidden_for[color] == column:
            color += 1
        colors[column] = color
    return colors
