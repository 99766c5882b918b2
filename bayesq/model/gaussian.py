"""The Gaussian term to which every concept, sum and conjugate observation compiles."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from bayesq.domains import Domain
from bayesq.errors import SizeLimitError
from bayesq.linalg import Factorization, SymbolicFactorization, analyze_pattern
from bayesq.linalg.elimination import compute_echelon_form
from bayesq.linalg.rows import CsrArrays
from bayesq.model.layout import FUNCTION, Layout, build_layout, get_state_size, list_block_sizes
from bayesq.model.null_space import PriorNullSpace
from bayesq.symbolic.graphs import Array, broadcast_array, concatenate_arrays, is_symbolic
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.unknowns import HyperparameterDraws, evaluate_graph
from bayesq.validation import Floats, Indices, Mask

LOG_TWO_PI = float(np.log(2 * np.pi))

_BLOCK_SIZE = 2_000_000  # array entries evaluated at once for a batch of draws: 16 MB
# Below this ratio a target has lost four digits to cancellation, and its rounding error can exceed
# the relative tolerance of the factorization's consistency check.
_CANCELLATION_RATIO = 1e-4
# The offset is shifted by a dense SVD with a column per null space direction. Ten covers the
# polynomials of degree 2 on three axes and of degree 3 on two.
_MAX_SHIFTED_DIRECTIONS = 10
# On rows of unit scale, a smaller singular value would amplify the residuals a thousandfold.
_MIN_SHIFT_SINGULAR_VALUE = 1e-3


@dataclass(frozen=True, eq=False)
class WeightedResiduals:
    """The factor ``exp(-Σ weights (matrix @ u - targets)² / 2)``.

    Rows marked ``exact`` are equality constraints. ``targets`` has a column for each mixture
    component that shares the matrix.
    """

    matrix: Matrix
    weights: Array
    targets: Array
    exact: Mask

    @classmethod
    def from_matrix(
        cls, matrix: Matrix, weights: Array = 1.0, targets: Array = None, exact: Mask | bool = False
    ) -> Self:
        """With scalars broadcast, and zero targets by default."""
        row_count = matrix.shape[0]
        targets = np.zeros((row_count, 1)) if targets is None else targets
        return cls(matrix, weights * np.ones(row_count), targets, exact & np.ones(row_count, bool))

    @classmethod
    def stack_blocks(cls, blocks: Sequence[Self], width: int, component_count: int) -> Self:
        """The product of factors, over a latent vector of that ``width``."""
        return cls(
            Matrix.stack_rows([block.matrix.shift_columns(0, width) for block in blocks]),
            concatenate_arrays([block.weights for block in blocks]),
            concatenate_arrays(
                [broadcast_array(block.targets, (len(block), component_count)) for block in blocks]
            ),
            np.concatenate([block.exact for block in blocks]),
        )

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def select_rows(self, index: Indices) -> Self:
        """Some of the rows."""
        return type(self)(
            self.matrix.take_rows(index),
            self.weights[index],
            self.targets[index],
            self.exact[index],
        )

    def reconcile_constraints(self, sizes: Floats) -> Self:
        """With redundant equality constraints made consistent, up to the rounding of ``sizes``.

        ``sizes`` holds the magnitudes of the targets before an offset was subtracted from them.
        """
        exact = np.flatnonzero(self.exact)
        targets = np.array(self.targets)
        if (np.abs(targets[exact]) < _CANCELLATION_RATIO * sizes[exact]).any():
            with suppress(SizeLimitError):  # the factorization chooses pivots with less fill
                rows = CsrArrays.from_matrix(self.matrix.take_rows(exact).csr)
                echelon = compute_echelon_form(rows, np.ones(self.matrix.shape[1]))
                targets[exact] = echelon.remove_rounding_errors(targets[exact], sizes[exact])
        return replace(self, targets=targets)

    @cached_property
    def symbolic_factorization(self) -> SymbolicFactorization:
        """The symbolic analysis, which holds for any values of the unknowns."""
        return analyze_pattern(self.matrix.csr, self.exact)

    def factorize_precision(self) -> Factorization:
        """The factorisation; all parameters must be known."""
        return self.symbolic_factorization.factorize(
            self.matrix.values, self.weights, self.targets, copy=False
        )

    def compute_log_normalizer(self) -> Array:
        """The log of the factor's integral over ``u``, for each column of targets."""
        if is_symbolic(self.matrix.values, self.weights, self.targets):
            from bayesq.symbolic import ops  # it imports PyTensor's Numba back end

            return ops.build_log_normalizer(
                self.symbolic_factorization, self.matrix.values, self.weights, self.targets
            )
        return self.factorize_precision().log_normalizer


@dataclass(frozen=True, eq=False)
class GaussianTerm:
    """The state ``x = basis @ u + offset``, where ``u`` has the unnormalized density ``rows``.

    Attributes
    ----------
    basis, offset
        ``offset`` has a column for each of ``component_count`` components, which differ only in
        their prior means.
    layout
        The blocks of ``x``. The function comes first.
    is_direct
        Whether ``u`` starts with ``f - offset``, so that ``f`` itself has a density.
    null_space, null_state_map
        The functions along which the density is constant, and the map from one to its state.
    analytic_log_normalizer
        Computes `log_normalizer` without a factorization, where that is possible.
    rounding_variance
        At each node, the variance that a covariance root may have lost to rounding.
    """

    domain: Domain
    basis: Matrix
    offset: Array
    rows: WeightedResiduals
    layout: Layout
    is_direct: bool
    null_space: PriorNullSpace
    null_state_map: sparse.csr_array
    component_count: int = 1
    analytic_log_normalizer: Callable[[], Array] | None = None
    rounding_variance: Array = 0.0

    @classmethod
    def from_residuals(
        cls, domain: Domain, rows: WeightedResiduals, null_space: PriorNullSpace | None = None
    ) -> Self:
        """From residuals of ``f`` and any auxiliary variables. Proper without a null space."""
        identity = Matrix.build_identity(domain.size)
        return cls(
            domain,
            basis=identity.shift_columns(0, rows.matrix.shape[1]),
            offset=np.zeros((domain.size, 1)),
            rows=rows,
            layout=build_layout([(FUNCTION, domain.size)]),
            is_direct=True,
            null_space=null_space or PriorNullSpace.build_trivial(domain.size),
            null_state_map=identity.csr,
        )

    @classmethod
    def from_covariance_root(cls, domain: Domain, root: Matrix) -> Self:
        """``f = root @ u`` for standard normal ``u``."""
        rank = root.shape[1]
        standard = cls.from_residuals(
            domain, WeightedResiduals.from_matrix(Matrix.build_identity(rank))
        )
        variances = replace(root, values=root.values**2).dot(np.ones(rank))
        return replace(
            standard,
            basis=root,
            is_direct=False,
            analytic_log_normalizer=lambda: rank / 2 * LOG_TWO_PI,
            rounding_variance=domain.size * np.finfo(float).eps * variances,
        )

    @property
    def width(self) -> int:
        """The length of ``u``."""
        return self.basis.shape[1]

    @property
    def arrays(self) -> list[Array]:
        """Everything that can depend on unknowns."""
        rows = self.rows
        return [self.basis.values, self.offset, rows.matrix.values, rows.weights, rows.targets]

    def fix_hyperparameters(self, draws: HyperparameterDraws) -> Iterator[Self]:
        """The term with numeric `arrays` for each draw of the unknowns, in their own units.

        The results share the symbolic factorization of `rows`.
        """
        count = max(map(len, draws.values()), default=1)
        step = max(_BLOCK_SIZE // (len(self.basis.indices) + len(self.rows.matrix.indices)), 1)
        for start in range(0, count, step):
            block = {
                name: v if len(v) == 1 else v[start : start + step] for name, v in draws.items()
            }
            columns = [
                evaluate_graph(array, unknowns=block) if is_symbolic(array) else [array]
                for array in self.arrays
            ]
            for index in range(min(step, count - start)):
                yield self._replace_arrays(*(each[index % len(each)] for each in columns))

    def _replace_arrays(
        self, basis: Floats, offset: Floats, values: Floats, weights: Floats, targets: Floats
    ) -> Self:
        """With numeric values for `arrays`, and the same symbolic factorization."""

        def fill_matrix(matrix: Matrix, values: Floats) -> Matrix:
            return replace(matrix, values=values) if is_symbolic(matrix.values) else matrix

        rows = WeightedResiduals(
            fill_matrix(self.rows.matrix, values), weights, targets, self.rows.exact
        )
        vars(rows)["symbolic_factorization"] = self.rows.symbolic_factorization
        return replace(
            self,
            basis=fill_matrix(self.basis, basis),
            offset=offset,
            rows=rows,
            analytic_log_normalizer=None,
        )

    def get_function_map(self) -> tuple[Matrix, Array]:
        """The basis and offset of ``f`` alone."""
        nodes = slice(self.domain.size)
        return self.basis.take_rows(nodes), self.offset[nodes]

    def map_residuals_to_latent(self, rows: WeightedResiduals) -> WeightedResiduals:
        """Rows on the state ``x`` as rows on ``u``."""
        targets = rows.targets - rows.matrix.dot(self.offset)
        return replace(rows, matrix=rows.matrix @ self.basis, targets=targets)

    def multiply_residuals(self, rows: WeightedResiduals) -> Self:
        """The product with rows on the state."""
        moved = self._shift_offset(rows)
        stacked = WeightedResiduals.stack_blocks(
            [self.rows, moved.map_residuals_to_latent(rows)], self.width, self.component_count
        )
        if rows.exact.any() and not is_symbolic(stacked.matrix.values, stacked.targets):
            sizes = np.abs(stacked.targets)
            sizes[len(self.rows) :] += abs(rows.matrix.csr) @ np.abs(moved.offset)
            stacked = stacked.reconcile_constraints(sizes)
        return replace(
            moved,
            rows=stacked,
            null_space=self.null_space.restrict_by_rows(rows.matrix.csr @ self.null_state_map)
            if self.null_space.size
            else self.null_space,
            analytic_log_normalizer=None,
        )

    def _shift_offset(self, rows: WeightedResiduals) -> Self:
        """The same Gaussian with its offset shifted within the null space to fit ``rows``.

        For data with a large mean this keeps ``u`` small, and with it the rounding error that an
        ill-conditioned matrix amplifies.
        """
        if not 0 < self.null_space.size <= _MAX_SHIFTED_DIRECTIONS or is_symbolic(
            rows.targets, self.offset
        ):
            return self
        directions = (self.null_state_map @ self.null_space.span.basis).toarray()
        residuals = rows.targets - rows.matrix.dot(self.offset)
        design = rows.matrix.csr @ directions
        # Scaled so that a row which cancels on a direction (a slope on the level) stays near zero.
        sizes = abs(rows.matrix.csr) @ np.abs(directions).max(axis=1)
        scale = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)[:, None]
        left, singular, right = np.linalg.svd(design * scale, full_matrices=False)
        is_identified = singular > _MIN_SHIFT_SINGULAR_VALUE
        step = right[is_identified].T @ (
            left[:, is_identified].T @ (residuals * scale) / singular[is_identified, None]
        )
        return replace(self, offset=self.offset + directions @ step)

    def scale_precision(self, precision: Array) -> Self:
        """With all weights times a scalar. The targets must be zero, as a lone concept's are."""
        if not is_symbolic(precision) and precision == 1:
            return self

        def compute_log_normalizer() -> Array:
            rank = self.width - int(self.rows.exact.sum()) - self.null_space.size
            return self.log_normalizer - rank / 2 * np.log(precision)

        rows = replace(self.rows, weights=self.rows.weights * precision)
        return replace(self, rows=rows, analytic_log_normalizer=compute_log_normalizer)

    def set_means(self, templates: Array, component_count: int) -> Self:
        """With ``f`` moved by each column of ``templates``."""
        others = np.zeros((self.basis.shape[0] - self.domain.size, component_count))
        return replace(
            self,
            offset=concatenate_arrays([templates, others] if len(others) else [templates]),
            rows=replace(self.rows, targets=np.zeros((len(self.rows), component_count))),
            component_count=component_count,
            analytic_log_normalizer=lambda: self.log_normalizer,
        )

    def arrange_state(self, layout: Layout) -> Self:
        """With the state in this layout; blocks that it lacks are zero."""
        if layout == self.layout:
            return self
        pairs = [(layout[block], self.layout[block]) for block, _ in list_block_sizes(self.layout)]
        new, old = (np.r_[*blocks] for blocks in zip(*pairs, strict=True))
        shape = (get_state_size(layout), self.basis.shape[0])
        move = Matrix.from_entries(np.ones(len(new)), new, old, shape)
        return replace(
            self,
            basis=move @ self.basis,
            offset=move.dot(self.offset),
            layout=layout,
            null_state_map=move.csr @ self.null_state_map,
        )

    def constrain_null_space(self, null_space: PriorNullSpace) -> tuple[Self, float]:
        """With a subspace of the null space constrained, and the correction of the log normalizer.

        The corrected integral has unit density along orthonormal functions of that subspace.
        """
        if not null_space.size:
            return self, 0.0
        anchors = self.basis.take_rows(null_space.span.anchors)
        rows = WeightedResiduals.stack_blocks(
            [self.rows, WeightedResiduals.from_matrix(anchors, exact=True)],
            self.width,
            self.component_count,
        )
        left = self.null_space.restrict_by_rows(null_space.coordinate_map)
        fixed = replace(self, rows=rows, null_space=left, analytic_log_normalizer=None)
        return fixed, -null_space.compute_log_volume(self.domain)

    @cached_property
    def log_normalizer(self) -> Array:
        """The log normalizing constant of each component, or one for all.

        For an improper Gaussian see `constrain_null_space`.
        """
        if self.analytic_log_normalizer is not None:
            return self.analytic_log_normalizer()
        proper, correction = self.constrain_null_space(self.null_space)
        return proper.rows.compute_log_normalizer() + correction
