"""The Gaussian approximation at a point, from a sparse Hessian.

The Hessian is recovered from central differences of the gradient along groups of structurally
orthogonal columns (Powell and Toint 1979, "On the estimation of sparse Hessian matrices"). That
needs no second compilation, and no second derivative of any operation.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, sparse

from bayesq.errors import IllConditionedError, NotPositiveDefiniteError, SizeLimitError
from bayesq.linalg import Factorization, analyze_pattern
from bayesq.symbolic.curvature import HessianColoring
from bayesq.symbolic.sparsity import GraphSparsity
from bayesq.validation import Floats, Mask

MAX_DENSE_BLOCK = 3_000  # entries that the Hessian couples pairwise: 72 MB, 6,000 gradients
_MAX_DENSE_SIZE = 512  # up to here a dense product is faster than a call of the sparse solver
_DIFFERENCE_STEP = 1e-3  # conditional sds; truncation and rounding errors are both below 1e-6
_DAMPINGS = (0.0, *10.0 ** np.arange(-8, 7))  # added to the Hessian's unit diagonal
_LANCZOS_STEPS = 128  # bounds the rank of a correction, whose cost is that of a dense block


class HessianStructure:
    """The column groups of a Hessian with ``pattern`` in the entries that are not omitted."""

    @classmethod
    def from_sparsity(
        cls,
        sparsity: GraphSparsity,
        is_free: Mask,
        is_approximate: bool,
        is_white: Mask | bool = False,
    ) -> Self:
        """Return the structure in the entries ``is_free``.

        If ``is_approximate``, large dense blocks are omitted, to be approximated in low rank. So
        are the entries ``is_white``, whose block is near the identity.
        """
        is_dense = is_free & sparsity.find_dense_entries(
            _MAX_DENSE_SIZE if is_approximate else MAX_DENSE_BLOCK
        )
        if is_dense.any() and not is_approximate:
            raise SizeLimitError(
                f"The model's Hessian has a dense block of {is_dense.sum():,} entries; the limit "
                f"is {MAX_DENSE_BLOCK:,}. Use bq.sample."
            )
        is_dense |= is_free & is_white
        return cls(sparsity.build_hessian_pattern(is_free & ~is_dense), is_dense[is_free])

    def __init__(self, pattern: sparse.csr_array, is_omitted: Mask) -> None:
        self.is_omitted, self.columns = is_omitted, np.flatnonzero(~is_omitted)
        # A long column gets a group of its own, and its row follows by symmetry.
        degrees = np.diff(pattern.indptr)
        candidates = [degrees > bound for bound in np.geomspace(1, degrees.max(initial=1), 16)]
        is_long = min(
            candidates, key=lambda mask: mask.sum() + (pattern @ (1 * ~mask))[~mask].max(initial=0)
        )
        self.colors = np.cumsum(is_long) - 1
        self.colors[~is_long] = (
            is_long.sum() + HessianColoring(pattern[~is_long][:, ~is_long]).colors
        )
        rows, columns = sparse.triu(pattern).coords
        is_swapped = is_long[rows] & ~is_long[columns]
        self.entries = np.where(is_swapped, [columns, rows], [rows, columns])


@dataclass(frozen=True, eq=False)
class Objective:
    """A log density with its gradient. It is ``-inf`` wherever either is undefined."""

    evaluate: Callable[[Floats], tuple[float, Floats]]
    structure: HessianStructure
    is_transformed: Mask
    step: float = _DIFFERENCE_STEP

    def compute_precision(self, point: Floats, scales: Floats) -> sparse.csr_array:
        """Return minus the Hessian, given ``scales`` near the conditional sds."""
        structure, size = self.structure, len(point)
        # A log or logit coordinate is nonlinear at unit scale, however flat the density is.
        steps = self.step * np.where(self.is_transformed, np.minimum(scales, 1), scales)
        steps = (point + np.maximum(steps, 4 * np.spacing(abs(point)))) - point
        differences = np.empty((structure.colors.max(initial=-1) + 1, size))
        for color in range(len(differences)):
            step, group = np.zeros(size), structure.columns[structure.colors == color]
            step[group] = steps[group]
            differences[color] = self._difference_gradient(point, step)
        rows, columns = structure.columns[structure.entries]
        values = differences[structure.colors[structure.entries[1]], rows] / steps[columns]
        half = sparse.csr_array((values / (1 + (rows == columns)), (rows, columns)), (size, size))
        return half + half.T + sparse.diags_array(1.0 * structure.is_omitted)

    def fit_gaussian(self, point: Floats, scales: Floats) -> Gaussian:
        """Return the Gaussian centered at ``point`` with the density's curvature there."""
        for _ in range(6):
            precision = self.compute_precision(point, scales)
            curvatures = abs(precision.diagonal())
            previous = scales
            scales = (
                np.where(curvatures > 0, curvatures, np.where(curvatures == 0, 1, 1e6) / scales**2)
                ** -0.5
            )
            ratios = np.where(
                self.is_transformed,
                np.minimum(scales, 1) / np.minimum(previous, 1),
                scales / previous,
            )
            if ratios.min(initial=1) > 0.1 and ratios.max(initial=1) < 1e3:
                break
        return Gaussian.from_precision(point, precision, scales)

    def correct_gaussian(self, gaussian: Gaussian) -> Gaussian:
        """Add the omitted blocks' largest effects, by Lanczos iteration on the whitened Hessian."""
        if not self.structure.is_omitted.any():
            return gaussian
        rng = np.random.default_rng(0)
        vector = rng.standard_normal(len(gaussian.mean))
        basis, products = np.zeros((2, min(_LANCZOS_STEPS, len(vector)), len(vector)))
        for index in range(len(basis)):
            for _ in range(2):  # the second pass restores orthogonality to rounding error
                vector = vector - basis.T @ (basis @ vector)
            basis[index] = vector / np.linalg.norm(vector)
            step = _DIFFERENCE_STEP * gaussian.apply_root(basis[index])
            change = np.nan_to_num(self._difference_gradient(gaussian.mean, step))
            products[index] = gaussian.apply_transposed_root(change) / _DIFFERENCE_STEP
            # The noise continues the basis once an invariant subspace is exhausted.
            vector = products[index] + 1e-8 * rng.standard_normal(len(vector))
        values, vectors = np.linalg.eigh(basis @ products.T)
        is_kept = (values > 2) | ((values > 0) & (values < 1 / 2))  # NUTS adapts to a factor of √2
        return replace(gaussian, correction=(vectors[:, is_kept].T @ basis, values[is_kept]))

    def _difference_gradient(self, point: Floats, step: Floats) -> Floats:
        """Return minus the Hessian times ``step``; NaN if the step leaves the support."""
        (ahead, forward), (behind, backward) = map(self.evaluate, (point + step, point - step))
        return (backward - forward) / 2 + (0 if min(ahead, behind) > -np.inf else np.nan)


@dataclass(frozen=True, eq=False)
class Gaussian:
    """The distribution of ``mean + root z`` for a standard normal ``z``.

    Attributes
    ----------
    scales
        The conditional sds.
    factor
        Of the precision with unit diagonal: a dense covariance root, or a sparse factorization.
    is_definite
        Whether the precision needed no damping.
    correction
        Orthonormal rows in ``z``, and the curvature along each.
    """

    mean: Floats
    scales: Floats
    factor: Floats | Factorization
    is_definite: bool
    correction: tuple[Floats, Floats] | None = None

    @classmethod
    def from_precision(cls, mean: Floats, precision: sparse.csr_array, scales: Floats) -> Self:
        """Factorize ``precision``, with the smallest damping that makes it positive definite."""
        scaling = sparse.diags_array(scales)
        matrix = sparse.csr_array(scaling @ precision @ scaling)
        is_finite = bool(np.isfinite(matrix.data).all())
        matrix.data = np.nan_to_num(matrix.data, posinf=0, neginf=0)
        matrix += sparse.diags_array(1.0 * (matrix.diagonal() == 0))
        is_finite &= bool(precision.diagonal().all())
        is_small = len(mean) <= _MAX_DENSE_SIZE or 4 * matrix.nnz > len(mean) ** 2
        factorize = _prepare_dense(matrix) if is_small else _prepare_sparse(matrix)
        for damping in _DAMPINGS:
            try:
                return cls(mean, scales, factorize(damping), is_finite and not damping)
            except np.linalg.LinAlgError, NotPositiveDefiniteError, IllConditionedError:
                continue
        return cls.from_precision(mean, sparse.csr_array(matrix.shape), scales)

    @cached_property
    def log_volume(self) -> float:
        """The log integral of the Gaussian function of height one."""
        if isinstance(self.factor, np.ndarray):
            volume = np.log(np.sqrt(2 * np.pi) * self.factor.diagonal()).sum()
        else:
            volume = self.factor.log_volume
        correction = np.log(self.correction[1]).sum() / 2 if self.correction else 0.0
        return float(volume + np.log(self.scales).sum() - correction)

    def apply_root(self, z: Floats) -> Floats:
        """Return ``root z`` for one vector."""
        if isinstance(self.factor, np.ndarray):
            return self._dense_root.dot(z)
        return self.scales * self.factor.apply_covariance_root(self._apply_correction(z, -0.5))

    def apply_transposed_root(self, gradient: Floats) -> Floats:
        """Return ``rootᵀ gradient``."""
        if isinstance(self.factor, np.ndarray):
            return gradient.dot(self._dense_root)
        return self._apply_correction(
            self.factor.apply_transposed_root(self.scales * gradient), -0.5
        )

    @cached_property
    def _dense_root(self) -> Floats:
        """The whole root as one matrix."""
        return self._apply_correction(self.scales[:, None] * np.asarray(self.factor), -0.5)

    def whiten_point(self, point: Floats) -> Floats:
        """Return the ``z`` of ``point``."""
        scaled = (point - self.mean) / self.scales
        if isinstance(self.factor, np.ndarray):
            return self._apply_correction(
                linalg.solve_triangular(self.factor, scaled, check_finite=False), 0.5
            )
        return self._apply_correction(self.factor.whiten_vector(scaled), 0.5)

    def _apply_correction(self, z: Floats, power: float) -> Floats:
        """Scale ``z`` along each corrected direction by a power of its curvature."""
        if self.correction is None:
            return z
        rows, curvatures = self.correction
        return z + ((curvatures**power - 1) * (z @ rows.T)) @ rows


def evaluate_block(
    evaluate: Callable[[Floats], tuple[float, Floats]], is_free: Mask, point: Floats, block: Floats
) -> tuple[float, Floats]:
    """Return ``evaluate`` in the entries ``is_free``, with the others fixed at ``point``."""
    position = point.copy()
    position[is_free] = block
    value, gradient = evaluate(position)
    return value, gradient[is_free]


def _prepare_dense(matrix: sparse.csr_array) -> Callable[[float], Floats | Factorization]:
    """Return a function from a damping to the dense covariance root."""
    dense, identity = matrix.toarray(), np.eye(matrix.shape[0])
    return lambda damping: linalg.solve_triangular(
        linalg.cholesky(dense + damping * identity), identity
    )


def _prepare_sparse(matrix: sparse.csr_array) -> Callable[[float], Floats | Factorization]:
    """Write the matrix as weighted squares of the rows ``eᵢ`` and ``eᵢ + eⱼ``."""
    size, pairs = matrix.shape[0], sparse.triu(matrix, 1)
    identity = sparse.eye_array(size, format="csr")
    rows = sparse.vstack([identity, identity[pairs.row] + identity[pairs.col]], format="csr")
    weights = np.append(2 * matrix.diagonal() - matrix.sum(axis=1), pairs.data)
    is_diagonal, targets = np.arange(len(weights)) < size, np.zeros((len(weights), 1))
    analysis = analyze_pattern(rows)
    return lambda damping: analysis.factorize(
        rows.data, weights + damping * is_diagonal, targets, check=False
    )
