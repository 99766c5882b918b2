"""One sparsity pattern factorized for many sets of values. The batch is the last axis.

A sparse factorization is a chain of dependent scalar steps, which leaves the processor's vector
units idle. Across a batch the same steps vectorize.
"""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from bayesq.errors import IllConditionedError, NotPositiveDefiniteError
from bayesq.linalg.analysis import SymbolicFactorization
from bayesq.linalg.factorization import Factorization
from bayesq.linalg.rows import compile_kernel
from bayesq.linalg.supernodes import SupernodalLayout
from bayesq.validation import Floats, Indices

# Multiply-adds for one batch element. Above them the supernodal BLAS of a loop is faster.
_MAX_FACTOR_WORK, _MAX_ASSEMBLY_WORK = 8e6, 4e6
_MAX_EXACT_ROWS = 32  # each adds a pass over every vector
_MIN_RELATIVE_PIVOT = 1e-13  # a smaller pivot has fewer than three correct digits


class BatchedFactorization(ABC):
    """A `Factorization` of values (entries, B), weights (m, B) and targets (m, K, B).

    Each may have a batch of length one. ``mean`` is (n, K, B) and ``log_normalizer`` (K, B), which
    is NaN where the factorization failed. Vectors have one column for each batch element, or any
    number of columns if B is one.
    """

    free_count: int
    mean: Floats
    log_normalizer: Floats

    @abstractmethod
    def apply_covariance_root(self, z: Floats) -> Floats:
        """``L z``, from the first ``free_count`` rows of ``z``."""

    @abstractmethod
    def apply_transposed_root(self, g: Floats) -> Floats:
        """``Lᵀ g``."""


class LoopedFactorization(BatchedFactorization):
    """One `Factorization` for each batch element."""

    def __init__(
        self,
        symbolic: SymbolicFactorization,
        values: Floats,
        weights: Floats,
        targets: Floats,
        check: bool = False,
    ) -> None:
        """Factorize each element; a failure raises only if ``check``."""
        self.factors: list[Factorization | None] = []
        shape = (targets.shape[1], max(array.shape[-1] for array in (values, weights, targets)))
        self.mean = np.zeros((symbolic.shape[1], *shape))
        self.log_normalizer = np.full(shape, np.nan)
        for index in range(shape[1]):
            arrays = [each[..., index % each.shape[-1]] for each in (values, weights, targets)]
            try:
                factor = symbolic.factorize(arrays[0], arrays[1], arrays[2], check=check)
            except NotPositiveDefiniteError, IllConditionedError:
                if check:
                    raise
                self.factors.append(None)
            else:
                self.factors.append(factor)
                self.mean[..., index] = factor.mean
                self.log_normalizer[:, index] = factor.log_normalizer
        self.free_count = max((factor.free_count for factor in self.factors if factor), default=0)

    def apply_covariance_root(self, z: Floats) -> Floats:
        """``L z``."""
        if len(self.factors) == 1 and self.factors[0]:
            return self.factors[0].apply_covariance_root(z[: self.free_count])
        result = np.zeros((len(self.mean), z.shape[1]))
        for index, factor in enumerate(self.factors):
            if factor:
                result[:, index] = factor.apply_covariance_root(z[: factor.free_count, index])
        return result

    def apply_transposed_root(self, g: Floats) -> Floats:
        """``Lᵀ g``."""
        if len(self.factors) == 1 and self.factors[0]:
            return self.factors[0].apply_transposed_root(g)
        result = np.zeros((self.free_count, g.shape[1]))
        for index, factor in enumerate(self.factors):
            if factor:
                result[: factor.free_count, index] = factor.apply_transposed_root(g[:, index])
        return result


class _FactorPattern(NamedTuple):
    """The pattern of ``L`` by columns in elimination order. Each column starts with its pivot.

    ``cells`` gives the entry of ``L`` that each pair of entries in a row of ``R`` adds to.
    ``cells_by_row`` lists the entries of ``L`` row by row, each row ending with its pivot.
    """

    order: Indices
    starts: Indices
    rows: Indices
    cells: Indices
    cells_by_row: Indices


class BatchedCholesky(BatchedFactorization):
    """Simplicial ``L D Lᵀ`` of the normal equations, for a pattern that `is_applicable`.

    That squares the condition number, so callers first compare it with `LoopedFactorization`.
    Exact rows are imposed by conditioning by kriging (Rue and Held 2005, section 2.3.3), so ``L``
    stays square and ignores one direction of ``z`` for each.
    """

    def __init__(
        self, symbolic: SymbolicFactorization, values: Floats, weights: Floats, targets: Floats
    ) -> None:
        """Assemble, factorize and solve the normal equations of the batch."""
        pattern = _analyze_factor(symbolic)
        assert pattern is not None
        if symbolic.exact.any():
            weights = _weight_exact_rows(symbolic, values, weights)
        arrays = [np.require(each, float, ["C", "W"]) for each in (values, weights, targets)]
        self.free_count, batch_size = symbolic.shape[1], max(each.shape[-1] for each in arrays)
        self._pattern, self._lower = pattern[:3], np.zeros((len(pattern.rows), batch_size))
        self._normals: list[Floats] = []  # the exact rows, whitened and orthonormalized
        self.mean = np.zeros((self.free_count, targets.shape[1], batch_size))
        csr = symbolic.indptr, symbolic.indices
        _assemble_normal_equations(*csr, pattern.cells, *arrays, self._lower, self.mean)
        self._sds = _factorize_rows(*self._pattern, pattern.cells_by_row, self._lower)
        _solve_triangular(*self._pattern, self._lower, self.mean, True)
        self.mean *= np.square(self._sds)[:, None]
        _solve_triangular(*self._pattern, self._lower, self.mean, False)
        log_volume = self.free_count / 2 * np.log(2 * np.pi) + np.log(self._sds).sum(axis=0)
        self.log_normalizer = log_volume - _sum_squared_residuals(*csr, *arrays, self.mean) / 2
        for row in np.flatnonzero(symbolic.exact):
            entries = slice(*symbolic.indptr[row : row + 2])
            self._condition_on_row(symbolic.indices[entries], values[entries], targets[row])

    @staticmethod
    def is_applicable(symbolic: SymbolicFactorization) -> bool:
        """Whether the pattern is small or sparse enough for this to beat a loop."""
        return _analyze_factor(symbolic) is not None

    def apply_covariance_root(self, z: Floats) -> Floats:
        """``L z``."""
        x = np.ascontiguousarray(self._project_vectors(z[: self.free_count]) * self._sds)
        _solve_triangular(*self._pattern, self._lower, self._split_batch(x), False)
        return x

    def apply_transposed_root(self, g: Floats) -> Floats:
        """``Lᵀ g``."""
        x = np.array(g, order="C")
        _solve_triangular(*self._pattern, self._lower, self._split_batch(x), True)
        x *= self._sds
        return self._project_vectors(x)

    def _split_batch(self, x: Floats) -> Floats:
        """A view of ``x`` with the batch on its own axis."""
        return x.reshape(self.free_count, -1, self._sds.shape[1])

    def _project_vectors(self, z: Floats) -> Floats:
        """``z`` without its components along the whitened constraints."""
        for normal in self._normals:
            z = z - normal * np.einsum("i...,i...->...", normal, z)
        return z

    def _condition_on_row(self, columns: Indices, values: Floats, targets: Floats) -> None:
        """Condition the mean and the normalizer on one exact row."""
        row = np.zeros(self._sds.shape)
        row[columns] = values
        whitened = self.apply_transposed_root(row)
        sd = np.linalg.norm(whitened, axis=0)
        with np.errstate(all="ignore"):
            residuals = (targets - np.einsum("ib,ikb->kb", row, self.mean)) / sd
            self.mean += self.apply_covariance_root(whitened / sd)[:, None] * residuals
            self.log_normalizer -= (residuals**2 + np.log(2 * np.pi)) / 2 + np.log(sd)
            self._normals.append(whitened / sd)


def _weight_exact_rows(symbolic: SymbolicFactorization, values: Floats, weights: Floats) -> Floats:
    """With a weight on each exact row that matches the mean diagonal of the precision.

    It does not change the density on the constraint, and makes the precision positive definite.
    """
    count, exact = len(symbolic.indices), symbolic.exact[:, None]
    squares = sparse.csr_array((np.ones(count), np.arange(count), symbolic.indptr)) @ values**2
    diagonal = np.where(exact, 0.0, weights * squares).sum(axis=0) / symbolic.shape[1]
    with np.errstate(all="ignore"):
        return np.where(exact, np.where(diagonal > 0, diagonal, 1.0) / squares, weights)


@lru_cache(maxsize=16)
def _analyze_factor(symbolic: SymbolicFactorization) -> _FactorPattern | None:
    """The minimum-degree order and the fill, from SuperLU; None if a loop is faster."""
    size, lengths = symbolic.shape[1], np.diff(symbolic.indptr).astype(float)
    # On a band the work per column is constant, and a loop gains nothing from BLAS.
    allowance = 64 * size
    if not size or symbolic.exact.sum() > _MAX_EXACT_ROWS:
        return None
    if lengths @ lengths / 2 > _MAX_ASSEMBLY_WORK + allowance:
        return None
    if isinstance(symbolic.layout, SupernodalLayout):  # its explicit zeros at most double the work
        widths, heights = symbolic.layout.fronts.widths, np.diff(symbolic.layout.fronts.starts)
        if (heights**3.0 - (heights - widths) ** 3.0).sum() / 6 > 2 * _MAX_FACTOR_WORK + allowance:
            return None
    ones = np.ones(len(symbolic.indices))
    matrix = sparse.csr_array((ones, symbolic.indices, symbolic.indptr), symbolic.shape)
    adjacency = sparse.csc_array(matrix.T @ matrix)
    adjacency.data[:] = 1.0
    # The fill of an M-matrix cannot cancel, and barely dominant it does not underflow.
    laplacian = sparse.diags_array(adjacency.sum(axis=0) + 1e-9) - adjacency
    options = {"SymmetricMode": True}
    lu = splu(laplacian.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options=options)
    lower = sparse.csc_array(lu.L)
    lower.sort_indices()
    if np.square(np.diff(lower.indptr).astype(float)).sum() / 2 > _MAX_FACTOR_WORK + allowance:
        return None
    starts, rows, positions = (a.astype(np.intp) for a in (lower.indptr, lower.indices, lu.perm_c))
    cells = _locate_cells(symbolic.indptr, positions[symbolic.indices], starts, rows)
    return _FactorPattern(np.argsort(positions), starts, rows, cells, rows.argsort(stable=True))


@compile_kernel
def _locate_cells(indptr: Indices, positions: Indices, starts: Indices, rows: Indices) -> Indices:
    """The entry of ``L`` for each pair of entries in a row."""
    lengths = indptr[1:] - indptr[:-1]
    cells, pair = np.empty((lengths * (lengths + 1) // 2).sum(), np.intp), 0
    for row in range(len(lengths)):
        for e in range(indptr[row], indptr[row + 1]):
            for f in range(indptr[row], e + 1):
                i, j = max(positions[e], positions[f]), min(positions[e], positions[f])
                cells[pair] = starts[j] + np.searchsorted(rows[starts[j] : starts[j + 1]], i)
                pair += 1
    return cells


@compile_kernel
def _load_rows(source: Floats, start: int, stop: int, buffer: Floats) -> None:
    """Copy rows into ``buffer``, broadcasting a batch of length one."""
    for i in range(stop - start):
        if source.shape[1] == 1:
            for b in range(buffer.shape[1]):
                buffer[i, b] = source[start + i, 0]
        else:
            for b in range(buffer.shape[1]):
                buffer[i, b] = source[start + i, b]


@compile_kernel
def _assemble_normal_equations(
    indptr: Indices, indices: Indices, cells: Indices,
    values: Floats, weights: Floats, targets: Floats, lower: Floats, rhs: Floats,
) -> None:  # fmt: skip
    """Add ``Rᵀ W R`` to ``lower`` and ``Rᵀ W t`` to ``rhs``."""
    _, rhs_count, batch = rhs.shape
    targets_by_row = targets.reshape(-1, targets.shape[2])
    entries, target = np.empty((len(rhs), batch)), np.empty((rhs_count, batch))
    weight, weighted, pair = np.empty((1, batch)), np.empty(batch), 0
    for row in range(len(indptr) - 1):
        _load_rows(values, indptr[row], indptr[row + 1], entries)
        _load_rows(weights, row, row + 1, weight)
        _load_rows(targets_by_row, row * rhs_count, (row + 1) * rhs_count, target)
        for e in range(indptr[row + 1] - indptr[row]):
            column = indices[indptr[row] + e]
            for b in range(batch):
                weighted[b] = weight[0, b] * entries[e, b]
            for k in range(rhs_count):
                for b in range(batch):
                    rhs[column, k, b] += weighted[b] * target[k, b]
            for f in range(e + 1):
                cell = cells[pair + f]
                for b in range(batch):
                    lower[cell, b] += weighted[b] * entries[f, b]
            pair += e + 1


@compile_kernel
def _factorize_rows(
    order: Indices, starts: Indices, rows: Indices, by_row: Indices, lower: Floats
) -> Floats:
    """Overwrite ``lower`` with ``L``, row by row; returns ``D^(-1/2)`` in the original order."""
    size, batch = len(order), lower.shape[1]
    sds, work = np.empty((size, batch)), np.zeros((size, batch))
    scaled, explained = np.empty(batch), np.zeros(batch)
    columns = np.empty(len(rows), np.intp)
    for j in range(size):
        for cell in range(starts[j], starts[j + 1]):
            columns[cell] = j
    for cell in by_row:
        j, original = columns[cell], order[columns[cell]]
        if cell == starts[j]:
            for b in range(batch):
                pivot = lower[cell, b] - explained[b]
                is_accurate = pivot > _MIN_RELATIVE_PIVOT * abs(lower[cell, b])
                sds[original, b], explained[b] = 1 / np.sqrt(pivot if is_accurate else np.nan), 0.0
            continue
        for b in range(batch):
            scaled[b], work[j, b] = lower[cell, b] - work[j, b], 0.0
        for above in range(starts[j] + 1, cell):
            k = rows[above]
            for b in range(batch):
                work[k, b] += lower[above, b] * scaled[b]
        for b in range(batch):
            lower[cell, b] = scaled[b] * sds[original, b] * sds[original, b]
            explained[b] += lower[cell, b] * scaled[b]
    return sds


@compile_kernel
def _solve_triangular(
    order: Indices, starts: Indices, rows: Indices, lower: Floats, x: Floats, forward: bool
) -> None:
    """Overwrite ``x`` with ``L⁻¹ x`` if ``forward``, or else with ``L⁻ᵀ x``."""
    size, rhs_count, batch = x.shape
    for step in range(size):
        j = step if forward else size - 1 - step
        for cell in range(starts[j] + 1, starts[j + 1]):
            i = order[rows[cell]]
            source, target = (order[j], i) if forward else (i, order[j])
            for k in range(rhs_count):
                for b in range(batch):
                    x[target, k, b] -= lower[cell, b] * x[source, k, b]


@compile_kernel
def _sum_squared_residuals(
    indptr: Indices, indices: Indices, values: Floats, weights: Floats, targets: Floats,
    mean: Floats,
) -> Floats:  # fmt: skip
    """``Σ w (R mean - t)²`` for each target and batch element."""
    size, rhs_count, batch = mean.shape
    targets_by_row, total = targets.reshape(-1, targets.shape[2]), np.zeros((rhs_count, batch))
    entries, residual = np.empty((size, batch)), np.empty((rhs_count, batch))
    weight = np.empty((1, batch))
    for row in range(len(indptr) - 1):
        _load_rows(values, indptr[row], indptr[row + 1], entries)
        _load_rows(weights, row, row + 1, weight)
        _load_rows(targets_by_row, row * rhs_count, (row + 1) * rhs_count, residual)
        for k in range(rhs_count):
            for e in range(indptr[row + 1] - indptr[row]):
                column = indices[indptr[row] + e]
                for b in range(batch):
                    residual[k, b] -= entries[e, b] * mean[column, k, b]
            for b in range(batch):
                total[k, b] += weight[0, b] * residual[k, b] * residual[k, b]
    return total
