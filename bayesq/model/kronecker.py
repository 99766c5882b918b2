"""The Kronecker product of Gaussians on the axes of a grid.

With precisions ``Qa`` and ``Qb`` the product has the precision ``Qa ⊗ Qb``, also where a factor is
improper or constrained (Knorr-Held 2000, Bayesian modelling of inseparable space-time variation).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

import numpy as np
from scipy import sparse

from bayesq.domains import Grid
from bayesq.domains.rows import build_selection_matrix, check_entry_count
from bayesq.linalg import NullSpace, compute_null_space
from bayesq.model.gaussian import LOG_TWO_PI, GaussianTerm, WeightedResiduals
from bayesq.model.null_space import PriorNullSpace
from bayesq.symbolic.graphs import Array, is_symbolic, take_entries
from bayesq.symbolic.matrix import Matrix

_kron = partial(sparse.kron, format="csr")


@dataclass(frozen=True, eq=False)
class _Factor:
    """``f = basis @ u``, where ``u`` has the density ``rows`` and ``constraints @ u = 0``."""

    basis: Matrix
    rows: WeightedResiduals
    constraints: Matrix
    null_space: NullSpace

    @classmethod
    def from_gaussian(cls, gaussian: GaussianTerm) -> Self:
        rows = gaussian.rows
        constraints = rows.matrix.take_rows(np.flatnonzero(rows.exact))
        residuals = rows.select_rows(np.flatnonzero(~rows.exact))
        basis = gaussian.get_function_map()[0]
        return cls(basis, residuals, constraints, gaussian.null_space.span)

    def find_feasible_space(self) -> NullSpace:
        """The values of ``u`` that satisfy the constraints."""
        if is_symbolic(self.constraints.values):
            raise ValueError(
                "A factor of Separable joins two bases or kernels by &, and one has unknowns. "
                "Multiply the kernels instead, or join the Separable concepts by &."
            )
        return compute_null_space(self.constraints.csr)

    def find_auxiliary_anchors(self) -> Matrix:
        """Rows that determine the directions of ``u`` which do not change ``f``."""
        width = self.basis.shape[1]
        if is_symbolic(self.basis.values):  # a square covariance root, taken to be regular
            size = self.basis.shape[0]
            if width != size:
                raise ValueError(
                    "In Separable, a sum with an unknown kernel cannot be paired with an improper "
                    "concept. Call .centered() on that concept, or add two Separable concepts."
                )
            return Matrix.build_zeros(0, width)
        anchors = compute_null_space(self.basis.csr, self.find_feasible_space()).anchors
        return _select_columns(anchors, width)

    def find_support(self) -> NullSpace:
        """The values that ``f`` can take."""
        size = self.basis.shape[0]
        if is_symbolic(self.basis.values):
            return NullSpace.build_full(size)
        image = self.basis.csr @ self.find_feasible_space().basis
        return NullSpace.from_basis(image[:, np.unique(image.indices)])


def build_kronecker_gaussian(grid: Grid, terms: Sequence[GaussianTerm]) -> GaussianTerm:
    """The product of zero-mean ``terms``, whose domains are the consecutive axes of ``grid``."""
    product = _apply_mask(reduce(_multiply_factors, map(_Factor.from_gaussian, terms)), grid)
    width = product.basis.shape[1]
    constraints = WeightedResiduals.from_matrix(product.constraints, exact=True)
    rows = WeightedResiduals.stack_blocks([product.rows, constraints], width, 1)
    null_space = PriorNullSpace(product.null_space)
    if all(term.is_direct for term in terms):
        others = np.ones(width, dtype=bool)
        others[product.basis.indices] = False
        columns = np.argsort(np.concatenate([product.basis.indices, np.flatnonzero(others)]))
        rows = replace(rows, matrix=rows.matrix @ _select_columns(columns, width))
        gaussian = GaussianTerm.from_residuals(grid, rows, null_space)
    else:
        white = GaussianTerm.from_covariance_root(grid, product.basis)
        gaussian = replace(white, rows=rows, null_space=null_space, analytic_log_normalizer=None)
    if any(term.null_space.size or term.rows.exact.any() for term in terms):
        return gaussian

    def compute_log_normalizer() -> Array:
        # log det(Qa ⊗ Qb) = nb log det Qa + na log det Qb
        excess = (term.log_normalizer / term.width - LOG_TWO_PI / 2 for term in terms)
        return width * (LOG_TWO_PI / 2 + sum(excess))

    return replace(gaussian, analytic_log_normalizer=compute_log_normalizer)


def _multiply_factors(left: _Factor, right: _Factor) -> _Factor:
    weights = (left.rows.weights[:, None] * right.rows.weights[None, :]).ravel()
    matrix = _compute_kronecker(left.rows.matrix, right.rows.matrix)
    # Each set of constraints is stated on free coordinates of the other, so none is redundant.
    pairs = [(left.constraints, Matrix.build_identity(right.basis.shape[1]))]
    if right.constraints.shape[0]:
        free = _select_columns(left.find_feasible_space().anchors, left.basis.shape[1])
        pairs.append((free, right.constraints))
    # A null direction of one factor times an auxiliary variable of the other changes neither the
    # density nor f, so it is set to zero.
    functions = [sparse.csr_array((left.basis.shape[0] * right.basis.shape[0], 0))]
    if left.null_space.size:
        pairs.append(
            (left.basis.take_rows(left.null_space.anchors), right.find_auxiliary_anchors())
        )
        functions.append(_kron(left.null_space.basis, right.find_support().basis))
    if right.null_space.size:
        anchors = right.basis.take_rows(right.null_space.anchors)
        pairs.append((left.find_auxiliary_anchors(), anchors))
        functions.append(_kron(left.find_support().basis, right.null_space.basis))
    return _Factor(
        _compute_kronecker(left.basis, right.basis),
        WeightedResiduals.from_matrix(matrix, weights),
        Matrix.stack_rows([_compute_kronecker(*pair) for pair in pairs]),
        NullSpace.from_basis(sparse.hstack(functions, format="csr")),
    )


def _apply_mask(factor: _Factor, grid: Grid) -> _Factor:
    """The marginal distribution of the nodes that the mask keeps."""
    if grid.mask is None:
        return factor
    kept = build_selection_matrix(grid.unmasked_indices, grid.mask.size)
    invisible = compute_null_space(kept, factor.null_space)
    constraints = Matrix.stack_rows([factor.constraints, factor.basis.take_rows(invisible.anchors)])
    null_space = NullSpace.from_basis(kept @ factor.null_space.basis)
    basis = factor.basis.take_rows(grid.unmasked_indices)
    return _Factor(basis, factor.rows, constraints, null_space)


def _select_columns(columns: np.ndarray, width: int) -> Matrix:
    return Matrix.from_numeric(build_selection_matrix(columns, width))


def _compute_kronecker(left: Matrix, right: Matrix) -> Matrix:
    """``left ⊗ right``, for numeric or symbolic values."""
    counts = len(left.indices), len(right.indices)
    check_entry_count(counts[0] * counts[1])
    shape = left.shape[0] * right.shape[0], left.shape[1] * right.shape[1]
    rows = np.add.outer(left.row_of_entry * right.shape[0], right.row_of_entry).ravel()
    columns = np.add.outer(left.indices.astype(np.intp) * right.shape[1], right.indices).ravel()
    if not len(rows):
        return Matrix.build_zeros(*shape)
    first, second = np.divmod(np.arange(len(rows)), counts[1])
    values = take_entries(left.values, first) * take_entries(right.values, second)
    return Matrix.from_entries(values, rows, columns, shape)
