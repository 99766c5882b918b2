"""Selection of a factorization for a pattern of rows, and verification of its accuracy."""

import hashlib
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from bayesq.errors import (
    BayesqError,
    IllConditionedError,
    NotPositiveDefiniteError,
    check_memory_limit,
)
from bayesq.linalg import accuracy
from bayesq.linalg.banded import BandedQrFactor
from bayesq.linalg.cholesky import SparseCholeskyFactor
from bayesq.linalg.constraints import ConstrainedFactorization, ConstraintReduction
from bayesq.linalg.dense import DenseFactor
from bayesq.linalg.factorization import DirectFactorization, Factorization
from bayesq.linalg.ordering import (
    BandOrdering,
    ColumnGraph,
    SparsityPattern,
    build_natural_band,
    find_dense_rows,
    find_narrowest_band,
)
from bayesq.linalg.rows import CsrArrays, LeastSquaresSystem
from bayesq.linalg.supernodes import SupernodalLayout, find_supernodes
from bayesq.linalg.triangular import TriangularFactor
from bayesq.validation import Floats, Indices, Mask

FORMS = ("auto", "banded", "sparse", "dense")
MAX_BANDWIDTH = 32
"""A wider band goes to the sparse or the dense form."""
CHEAP_QR_OPERATIONS, MAX_GIVENS_OPERATIONS = 3e7, 3e10
"""Operations (rows × width²) of a banded QR that improves on Cholesky (30 ms) or replaces it."""
MIN_TALL_ROWS, MIN_TALL_RATIO = 10_000, 8
"""From this many rows, and rows per column, rotating each row costs far more than assembling it."""
MAX_CACHED_ENTRIES = 10**6
"""Larger patterns are not cached, which limits the cache to about a gigabyte."""
MAX_HOUSEHOLDER_OPERATIONS = 5e11
"""The same limit for a dense QR, which runs at the speed of LAPACK."""


def analyze_pattern(
    pattern: Any, exact: Mask | None = None, form: str = "auto"
) -> SymbolicFactorization:
    """The symbolic factorization of ``pattern``, for any values. Recent results are reused.

    Parameters
    ----------
    pattern : scipy.sparse.csr_array
        With sorted indices and no duplicates. Explicit zeros count as entries.
    exact : array of bool, optional
        The rows that must hold exactly.
    form : {"auto", "banded", "sparse", "dense"}

    Examples
    --------
    >>> from scipy import sparse
    >>> from bayesq.linalg import analyze_pattern
    >>> rows = sparse.csr_array([[1.0, 0.0], [-1.0, 1.0]])
    >>> factor = analyze_pattern(rows).factorize(rows.data, np.ones(2), np.array([[1.0], [2.0]]))
    >>> factor.mean.ravel(), factor.compute_variances(sparse.eye_array(2)).round(9)
    (array([1., 3.]), array([1., 2.]))
    """
    if form not in FORMS:
        raise ValueError(f"form must be one of {FORMS}, not {form!r}.")
    if getattr(pattern, "format", None) != "csr" or not pattern.has_canonical_format:
        raise ValueError("pattern must be a CSR array with sorted indices and no duplicates.")
    m, n = pattern.shape
    exact = np.zeros(m, bool) if exact is None else np.array(exact, bool)
    if exact.shape != (m,):
        raise ValueError(f"exact must have one entry for each of {m} rows, not {exact.shape}.")
    indptr, indices, _ = CsrArrays.from_matrix(pattern)
    return _analyze_structure(indptr, indices, int(n), exact, form)


class SymbolicFactorization:
    """The symbolic part of a factorization, built by `analyze_pattern`."""

    _last_reduction: ConstraintReduction | None = None  # Newton steps change only the weights

    def __init__(
        self, indptr: Indices, indices: Indices, column_count: int, exact: Mask, form: str
    ) -> None:
        """Select the form, and order the columns for it."""
        self.indptr, self.indices, self.exact, self.requested_form = indptr, indices, exact, form
        self.shape = (len(exact), column_count)
        is_dense_row = find_dense_rows(indptr[1:] - indptr[:-1])
        self.dense_rows = np.flatnonzero(is_dense_row)
        self.form = self._select_form() if form == "auto" or not column_count else form
        if self.form == "dense":
            check_memory_limit(float(column_count) ** 2)
            is_dense_row[:], self.dense_rows = False, self.dense_rows[:0]
        self.sparse_constraints = np.flatnonzero(exact & ~is_dense_row)
        self.dense_constraints = np.flatnonzero(exact & is_dense_row)
        self.layout: BandOrdering | SupernodalLayout | None = None
        if self.form == "banded":
            self.layout = self.band
        elif self.form == "sparse" and not len(self.sparse_constraints):
            self.layout = find_supernodes(self._pattern, self._get_cholesky_graph())
        for large in ("_pattern", "_graph"):
            vars(self).pop(large, None)

    def _select_form(self) -> str:
        """The form that is fastest for this pattern."""
        m, n = self.shape
        if n == 0:
            return "banded"
        if self._max_row_length > max(n // 4, 12):
            return "dense"
        if m >= max(MIN_TALL_ROWS, MIN_TALL_RATIO * n):
            return "sparse"
        if self.band.width <= MAX_BANDWIDTH and self.band.border <= 4 * MAX_BANDWIDTH:
            return "banded"
        return "dense" if n <= 200 else "sparse"

    @cached_property
    def _pattern(self) -> SparsityPattern:
        """The pattern without its dense rows."""
        sparse_rows = np.delete(np.arange(self.shape[0]), self.dense_rows)
        return SparsityPattern(self.indptr, self.indices, sparse_rows, self.shape[1])

    @cached_property
    def _max_row_length(self) -> int:
        """The length of the longest sparse row."""
        return int(np.delete(np.diff(self.indptr), self.dense_rows).max(initial=0))

    @cached_property
    def _graph(self) -> ColumnGraph:
        """The column graph of the sparse rows."""
        return self._pattern.build_column_graph()

    def _get_cholesky_graph(self) -> ColumnGraph:
        """The pattern of ``Rᵀ R``, or a full one if assembly outweighs a dense factorization."""
        n, lengths = self.shape[1], np.diff(self.indptr)[self._pattern.sparse_rows]
        # BLAS performs about 100 operations in the time of one assembled product.
        if self.shape[0] >= MIN_TALL_ROWS and 100 * int(lengths @ lengths) > 4 * n**3:
            return ColumnGraph(np.arange(n + 1) * n, np.tile(np.arange(n), n))
        return self._graph

    @cached_property
    def band(self) -> BandOrdering:
        """The narrowest band ordering of the sparse rows."""
        natural = build_natural_band(self._pattern)
        # No order is narrower than the longest row, and one more column costs little up to 8.
        if natural.width <= max(self._max_row_length - 1, min(self._max_row_length, 8)):
            return natural
        return find_narrowest_band(self._pattern, self._graph)

    def compute_digest(self) -> str:
        """A hash that is equal exactly for equal structures."""
        digest = hashlib.sha256(repr((self.shape, self.requested_form)).encode())
        for array in (self.indptr, self.indices, self.exact):
            digest.update(array.tobytes())
        return digest.hexdigest()

    def build_system(
        self, values: Floats, weights: Floats, targets: Floats, copy: bool = True
    ) -> LeastSquaresSystem:
        """The system of these arrays, which `factorize` describes."""
        if copy:
            weights, targets = np.array(weights), np.array(targets, order="C")
        values, weights, targets = (
            np.require(each, float, ["C", "W"]) for each in (values, weights, targets)
        )
        m = self.shape[0]
        has_valid_shapes = values.shape == self.indices.shape and weights.shape == (m,)
        if not (has_valid_shapes and targets.ndim == 2 and len(targets) == m):
            raise ValueError(
                f"values, weights and targets must have shapes {self.indices.shape}, ({m},) and "
                f"({m}, K), not {values.shape}, {weights.shape} and {targets.shape}."
            )
        if len(self.sparse_constraints) or len(self.dense_constraints):
            weights = np.where(self.exact, 0.0, weights)
        rows = CsrArrays(self.indptr, self.indices, values)
        return LeastSquaresSystem(rows, weights, targets, self.exact, self.shape[1])

    def factorize(
        self,
        values: Floats,
        weights: Floats,
        targets: Floats,
        check: bool = True,
        copy: bool = True,
    ) -> Factorization:
        """Factorize ``exp(-½ Σ weights (R u - targets)²)`` under the exact rows.

        Parameters
        ----------
        values : (nnz,) array
            The entries of ``R``, aligned with the indices of the pattern.
        weights : (m,) array
            Of either sign; ignored on exact rows.
        targets : (m, K) array
        check : bool
            Whether to estimate the rounding error, and raise if it is too large.
        copy : bool
            Whether to copy ``weights`` and ``targets``. The result reads its arrays lazily, so
            those not copied, ``values`` included, must stay unchanged.

        Raises
        ------
        NotPositiveDefiniteError, IllConditionedError
        """
        system = self.build_system(values, weights, targets, copy)
        numbers = (system.rows.values, system.weights, system.targets)
        if check and not all(np.isfinite(array).all() for array in numbers):
            raise ValueError("The rows, weights and targets must be finite; check the parameters.")
        return self._factorize_system(system, check)

    def _factorize_system(self, system: LeastSquaresSystem, check: bool) -> Factorization:
        """Factorize, after eliminating any sparse or dependent constraints."""

        def factorize_reduced(rest: LeastSquaresSystem) -> Factorization:
            """Factorize the system that remains after the elimination."""
            if len(self.sparse_constraints):
                return _analyze_system(rest, self.requested_form)._factorize_system(rest, check)
            return self._factorize_verified(rest, check)

        values, indptr, dense_rows = system.rows.values, self.indptr, self.dense_constraints
        # A single dense constraint has full rank unless it is zero.
        has_full_rank = not len(dense_rows) or (
            len(dense_rows) == 1 and values[indptr[dense_rows[0]] : indptr[dense_rows[0] + 1]].any()
        )
        if has_full_rank and not len(self.sparse_constraints):
            return self._factorize_verified(system, check)
        reduction = self._last_reduction
        if reduction is None or not reduction.is_valid_for(system):
            row_indices = np.append(self.sparse_constraints, dense_rows)
            reduction = ConstraintReduction(system, row_indices, len(self.sparse_constraints))
            self._last_reduction = reduction
        return ConstrainedFactorization(system, reduction, factorize_reduced)

    def _factorize_directly(self, system: LeastSquaresSystem) -> DirectFactorization:
        """Factorize in the selected form, without checks."""
        triangular: TriangularFactor
        if isinstance(self.layout, BandOrdering):
            triangular = BandedQrFactor(self.layout, system)
        elif isinstance(self.layout, SupernodalLayout):
            triangular = SparseCholeskyFactor(self.layout, system)
        else:
            triangular = DenseFactor.from_cholesky(system)
        return DirectFactorization(system, triangular, self.dense_rows, _factorize_extended)

    def _factorize_verified(self, system: LeastSquaresSystem, check: bool) -> Factorization:
        """The factorization in this form if it is accurate, or else a dense one if affordable."""
        if not len(self.dense_rows):
            return self._factorize_in_form(system, check)
        dense_work = float(self.shape[0]) * self.shape[1] ** 2
        try:
            factor = self._factorize_in_form(system, check)
            tolerance = (
                accuracy.NEGLIGIBLE_ERROR
                if dense_work <= CHEAP_QR_OPERATIONS
                else accuracy.PERTURBATION_TOLERANCE
            )
            if check and not accuracy.compute_draw_residual(factor, system) <= tolerance:
                raise IllConditionedError
            return factor
        except (IllConditionedError, NotPositiveDefiniteError) as error:
            is_ill_conditioned = isinstance(error, IllConditionedError)
            if dense_work > (MAX_GIVENS_OPERATIONS if is_ill_conditioned else CHEAP_QR_OPERATIONS):
                raise
        return _analyze_system(system, "dense")._factorize_system(system, check)

    def _factorize_in_form(self, system: LeastSquaresSystem, check: bool) -> Factorization:
        """Factorize in the selected form, with its accuracy checks if ``check``."""
        if self.form == "banded":
            return _factorize_and_check(self._factorize_directly, system, check)
        return self._factorize_by_cholesky(system, check)

    def _factorize_by_cholesky(self, system: LeastSquaresSystem, check: bool) -> Factorization:
        """A Cholesky factorization, replaced by QR where its rounding error requires."""
        try:
            factor = self._factorize_directly(system)
        except NotPositiveDefiniteError:
            has_negative_weights = bool((system.weights < 0).any())
            if fallback := self._factorize_by_qr(system, check, cheap=has_negative_weights):
                return fallback
            if has_negative_weights or not system.diagonal.all():
                raise
            raise IllConditionedError from None
        bound = (
            accuracy.estimate_rounding_error(factor)
            if check
            else accuracy.MACHINE_EPSILON / accuracy.compute_min_relative_pivot(factor)
        )
        if bound <= accuracy.NEGLIGIBLE_ERROR:
            return factor
        if improved := self._factorize_by_qr(system, check, cheap=True):
            return improved
        if bound <= accuracy.ACCEPTABLE_ERROR:
            return factor
        if bound < 0.01 and (
            not check or accuracy.is_stable_under_rounding(factor, self._factorize_directly)
        ):
            return factor
        if fallback := self._factorize_by_qr(system, check, cheap=False):
            return fallback
        raise IllConditionedError

    def _factorize_by_qr(
        self, system: LeastSquaresSystem, check: bool, cheap: bool
    ) -> Factorization | None:
        """A factor that does not square the condition number, if it is affordable."""
        (m, n), limit = self.shape, CHEAP_QR_OPERATIONS if cheap else MAX_GIVENS_OPERATIONS
        band = build_natural_band(self._pattern) if self.form == "dense" else self.band
        allows_householder = (
            not (cheap or len(self.dense_rows)) and system.weights.min(initial=0.0) >= 0
        )
        householder_operations = float(m) * n**2 if allows_householder else np.inf
        use_householder = (
            householder_operations <= min(MAX_HOUSEHOLDER_OPERATIONS, 20 * band.operation_count)
            and band.operation_count > limit / 30
        )
        if not use_householder and band.operation_count > limit:
            return None

        def factorize_by_qr(system: LeastSquaresSystem) -> DirectFactorization:
            """Factorize by the selected QR method."""
            triangular = (
                DenseFactor.from_qr(system) if use_householder else BandedQrFactor(band, system)
            )
            return DirectFactorization(system, triangular, self.dense_rows, _factorize_extended)

        return _factorize_and_check(factorize_by_qr, system, check)

    def __getstate__(self) -> dict[str, Any]:
        """The attributes, without the cached reduction."""
        return vars(self) | {"_last_reduction": None}

    def __repr__(self) -> str:
        """The type and the dimensions."""
        return f"SymbolicFactorization({self.form}, {self.shape[0]} rows, {self.shape[1]} columns)"


def _factorize_and_check(
    factorize: Callable[[LeastSquaresSystem], DirectFactorization],
    system: LeastSquaresSystem,
    check: bool,
) -> Factorization:
    """A QR factorization; raises if ``check`` finds it singular or inaccurate."""
    factor = factorize(system)
    if not check or accuracy.estimate_rounding_error(factor) <= accuracy.ACCEPTABLE_ERROR:
        return factor
    if accuracy.is_stable_under_rounding(factor, factorize):
        return factor
    # With few columns, a pivot at the rounding level indicates a null vector, not a fine grid.
    is_singular = (
        factor.column_count <= 2000 and accuracy.compute_min_relative_pivot(factor) < 1e-24
    )
    raise NotPositiveDefiniteError if is_singular else IllConditionedError


def _analyze_system(system: LeastSquaresSystem, form: str) -> SymbolicFactorization:
    """The symbolic factorization of a system's pattern."""
    return _analyze_structure(*system.rows[:2], system.column_count, system.exact, form)


def _analyze_structure(
    indptr: Indices, indices: Indices, column_count: int, exact: Mask, form: str
) -> SymbolicFactorization:
    """Cached, since samplers and loops over data sets repeat their patterns."""
    if len(indices) > MAX_CACHED_ENTRIES:
        return SymbolicFactorization(indptr, indices, column_count, exact, form)
    return _analyze_cached(indptr.tobytes(), indices.tobytes(), exact.tobytes(), column_count, form)


@lru_cache(maxsize=16)
def _analyze_cached(
    indptr: bytes, indices: bytes, exact: bytes, columns: int, form: str
) -> SymbolicFactorization:
    """`SymbolicFactorization` from hashable copies of the arrays."""
    structure = [np.frombuffer(array, np.intp).copy() for array in (indptr, indices)]
    return SymbolicFactorization(
        structure[0], structure[1], columns, np.frombuffer(exact, bool).copy(), form
    )


def _factorize_extended(
    system: LeastSquaresSystem, extra: CsrArrays, weights: Floats
) -> DirectFactorization | None:
    """A factor of the system with ``extra`` rows, for its covariance alone."""
    n = system.column_count
    stacked = sparse.vstack([system.rows.to_scipy(n), extra.to_scipy(n)], format="csr")
    stacked.sum_duplicates()
    weights, exact = np.append(system.weights, weights), np.pad(system.exact, (0, extra.row_count))
    extended = LeastSquaresSystem(
        CsrArrays.from_matrix(stacked), weights, np.zeros((len(weights), 1)), exact, n
    )
    try:
        factor = _analyze_system(extended, "auto")._factorize_system(extended, check=True)
    except BayesqError:  # too large or ill-conditioned; the caller solves row by row
        return None
    if isinstance(factor, ConstrainedFactorization) and factor.basis is None:
        factor = factor.inner
    return factor if isinstance(factor, DirectFactorization) else None
