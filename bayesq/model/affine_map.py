"""Affine maps of the latent vector, for one ``theta`` or for a trailing batch axis of them.

A matrix that varies within a batch has values of shape (entries, B); a constant one is unchanged.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Indices


class AffineMap(NamedTuple):
    """``matrix @ u + offsets[:, component]``, with ``offsets`` of shape (rows, K[, B])."""

    matrix: Matrix
    offsets: Floats

    def apply_map(self, latent: Floats, component: Indices | int = 0) -> Floats:
        """The image of a vector, or of each column; ``component`` may differ by column."""
        product = multiply_matrix(self.matrix, latent)
        return product + append_batch_axis(select_component(self.offsets, component), product.ndim)


def multiply_matrix(matrix: Matrix, vectors: Floats) -> Floats:
    """``matrix @ vectors``, with each column using its own batch element."""
    if matrix.values.ndim == 1:
        return matrix.dot(vectors)
    if matrix.values.shape[1] == 1:
        return replace(matrix, values=matrix.values[:, 0]).dot(vectors)
    return matrix.entry_sums @ (matrix.values * vectors[matrix.indices])


def multiply_transposed(matrix: Matrix, vectors: Floats) -> Floats:
    """``matrix.T @ vectors``, with each column using its own batch element."""
    if matrix.values.ndim == 1:
        return matrix.transposed.dot(vectors)
    if matrix.values.shape[1] == 1:
        return replace(matrix, values=matrix.values[:, 0]).csr.T @ vectors
    count = len(matrix.indices)
    sums = sparse.csc_array(
        (np.ones(count), matrix.indices, np.arange(count + 1)), (matrix.shape[1], count)
    )
    return sums @ (matrix.values * vectors[matrix.row_of_entry])


def select_component(array: Floats, component: Indices | int) -> Floats:
    """From (rows, K[, B]), the column of one component, or of each batch element's own."""
    if np.ndim(component) == 0 or array.ndim == 2:
        return array[:, component]
    return array[:, component, np.arange(array.shape[2])]


def append_batch_axis(array: Floats, ndim: int) -> Floats:
    """``array`` with a trailing axis of length one, if it has fewer than ``ndim`` axes."""
    return array[..., None] if array.ndim < ndim else array


def dot_columns(left: Floats, right: Floats) -> Floats:
    """The inner product along the first axis; a missing batch axis is broadcast."""
    return np.einsum("i...,i...->...", left, right)
