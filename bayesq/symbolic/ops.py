"""Differentiable PyTensor operations on factorizations."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key
from scipy.linalg import blas, lapack

from bayesq.errors import IllConditionedError, NotPositiveDefiniteError
from bayesq.linalg.analysis import MAX_CACHED_ENTRIES, SymbolicFactorization
from bayesq.linalg.batched import BatchedCholesky
from bayesq.linalg.factorization import Factorization
from bayesq.linalg.gradients import compute_log_normalizer_gradients, compute_mean_gradients
from bayesq.symbolic.unknowns import evaluate_at_support_point
from bayesq.validation import Floats, Indices

_MIN_BATCH_SIZE = 16  # a smaller batch does not repay the two factorizations that verify it
_MAX_BATCH_ERROR = 1e-6  # in nats: far below Monte Carlo error

# Fractions of a variance. A smaller pivot has under three correct digits, and ends the Cholesky
# factor; the variance then left out may be as large as the eigenvalues that round to zero.
_MIN_PIVOT, _MAX_OMITTED_VARIANCE = 1e-13, 1e-11


# A gradient needs the factorization of the value just before it; four chains may interleave.
_RECENT_FACTORIZATIONS: deque[tuple[str, list[Floats], Factorization]] = deque(maxlen=4)


def build_log_normalizer(
    symbolic: SymbolicFactorization, values: Any, weights: Any, targets: Any
) -> Any:
    """``symbolic.factorize(values, weights, targets).log_normalizer`` as a (K,) tensor.

    Where the factorization fails it is ``-inf`` with zero gradient, so a sampler rejects the point.
    """
    return LogNormalizer(symbolic)(values, weights, targets)


def build_least_squares(
    symbolic: SymbolicFactorization, values: Any, weights: Any, targets: Any
) -> Any:
    """The (n, K) ``mean`` of ``symbolic.factorize(...)``; NaN where that fails."""
    return LeastSquares(symbolic)(values, weights, targets)


def build_covariance_root(covariance: Any) -> Any:
    """A square root of a covariance that may be singular, continuous in the unknowns.

    If the covariance has full rank at their support point, it is a Cholesky factor in the pivot
    order found there. Otherwise it is the symmetric root, which takes about 20 times as long.
    """
    (reference,) = evaluate_at_support_point([covariance])
    _, order, rank, _ = lapack.dpstrf(reference)
    return CovarianceRoot()(covariance, order - 1 if rank == len(order) else order[:0])


class ArrayOp(Op):
    """An operation on float arrays, computed by `compute_outputs` under every back end."""

    input_ndims: tuple[int, ...]
    """The number of dimensions of each input."""
    output_ndims: tuple[int, ...]

    def compute_outputs(self, *arrays: Floats) -> tuple[Floats, ...]:
        """The outputs for these arrays."""
        raise NotImplementedError

    def evaluate_arrays(self, arrays: Sequence[Floats]) -> tuple[Floats, ...]:
        """`compute_outputs` as writable C arrays."""
        with np.errstate(all="ignore"):  # samplers propose extreme values, and reject NaN
            return tuple(
                np.require(out, float, ["C", "W"]) for out in self.compute_outputs(*arrays)
            )

    def make_node(self, *inputs: Any) -> Any:
        """The node for these inputs."""
        tensors = [pt.as_tensor_variable(each).astype("float64") for each in inputs]
        if (given := tuple(tensor.ndim for tensor in tensors)) != self.input_ndims:
            raise TypeError(f"{self} takes tensors of {self.input_ndims} dimensions, not {given}.")
        outputs = [pt.tensor(dtype="float64", shape=(None,) * ndim) for ndim in self.output_ndims]
        return Apply(self, tensors, outputs)

    def perform(self, node: Any, inputs: Sequence[Floats], outputs: list[list[Any]]) -> None:
        """Compute the outputs in Python."""
        for cell, result in zip(outputs, self.evaluate_arrays(inputs), strict=True):
            cell[0] = result


@register_funcify_default_op_cache_key(ArrayOp)
def _build_numba_callback(op: ArrayOp, node: Any, **_: Any) -> Callable[..., Any]:
    """Call back into Python: the work is in LAPACK and in kernels that are compiled already."""
    types = [numba.types.Array(numba.float64, ndim, "C") for ndim in op.output_ndims]
    single = len(types) == 1
    returned = types[0] if single else numba.types.Tuple(types)

    def run(arrays: Sequence[Floats]) -> Any:
        """The output, or a tuple of several."""
        return op.evaluate_arrays(arrays)[0] if single else op.evaluate_arrays(arrays)

    @numba_njit
    def call(*arrays: Floats) -> Any:
        """Enter object mode."""
        with numba.objmode(result=returned):
            result = run(arrays)
        return result

    return call


class FactorizationOp(ArrayOp):
    """Equal to another of its class if their symbolic factorizations have the same structure."""

    __props__: tuple[str, ...] = ("digest",)
    input_ndims: tuple[int, ...] = (1, 1, 2)

    def __init__(self, symbolic: SymbolicFactorization) -> None:
        """For systems with the pattern of ``symbolic``."""
        self.symbolic, self.digest = symbolic, symbolic.compute_digest()

    def try_factorize(self, *arrays: Floats) -> Factorization | None:
        """The factorization of values, weights and targets, or None where it fails."""
        for digest, known, factorization in tuple(_RECENT_FACTORIZATIONS):
            if digest == self.digest and all(map(np.array_equal, known, arrays, strict=True)):
                return factorization
        values, weights, targets = copies = [np.array(each, order="C") for each in arrays]
        try:
            factorization = self.symbolic.factorize(
                values, weights, targets, check=False, copy=False
            )
        except NotPositiveDefiniteError, IllConditionedError:
            return None
        if len(values) <= MAX_CACHED_ENTRIES:
            _RECENT_FACTORIZATIONS.append((self.digest, copies, factorization))
        return factorization

    def __str__(self) -> str:
        """The class and the start of the digest."""
        return f"{type(self).__name__}{{{self.digest[:8]}}}"


class LogNormalizer(FactorizationOp):
    """See `build_log_normalizer`."""

    output_ndims = (1,)

    def make_node(self, *inputs: Any) -> Any:
        """The node for these inputs."""
        tensors = super().make_node(*inputs).inputs
        # One normalizer may serve many components, and PyTensor broadcasts only static lengths.
        return Apply(self, tensors, [pt.tensor(dtype="float64", shape=tensors[2].type.shape[1:])])

    def compute_outputs(self, *arrays: Floats) -> tuple[Floats, ...]:
        """The log normalizers, or ``-inf``."""
        factor = self.try_factorize(*arrays)
        log_normalizer = (
            np.full(arrays[2].shape[1], np.nan) if factor is None else factor.log_normalizer
        )
        return (np.where(np.isfinite(log_normalizer), log_normalizer, -np.inf),)

    def compute_batch(self, *arrays: Floats) -> Floats | None:
        """The outputs over a leading batch axis by `BatchedCholesky`; None if a loop is needed.

        That squares the condition number, so the elements where it fails are recomputed, and its
        two extreme results are compared with the stable factorization.
        """
        if max(map(len, arrays)) < _MIN_BATCH_SIZE or not BatchedCholesky.is_applicable(
            self.symbolic
        ):
            return None
        results = BatchedCholesky(
            self.symbolic, *(np.moveaxis(a, 0, -1) for a in arrays)
        ).log_normalizer.T
        is_finite = np.isfinite(results).all(axis=1)
        finite = np.flatnonzero(is_finite)
        extremes = finite[results[finite, 0].argsort()[[0, -1]]] if len(finite) else finite
        for index in (*extremes, *np.flatnonzero(~is_finite)):
            (stable,) = self.evaluate_arrays([each[index % len(each)] for each in arrays])
            if is_finite[index] and not np.allclose(
                results[index], stable, 1e-12, _MAX_BATCH_ERROR
            ):
                return None
            results[index] = stable
        return results

    def infer_shape(self, node: Any, shapes: Any) -> Any:
        """The shapes of the outputs."""
        return [(shapes[2][1],)]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        """The cotangents of the inputs."""
        varying = not isinstance(inputs[0], Constant)
        return LogNormalizerGradient(self.symbolic, varying)(*inputs, *cotangents)


class LeastSquares(FactorizationOp):
    """See `build_least_squares`."""

    output_ndims = (2,)

    def compute_outputs(self, *arrays: Floats) -> tuple[Floats, ...]:
        """The solutions, or NaN."""
        factor, shape = self.try_factorize(*arrays), (self.symbolic.shape[1], arrays[2].shape[1])
        # A copy, since PyTensor may overwrite an output.
        return (np.full(shape, np.nan) if factor is None else factor.mean.copy(),)

    def infer_shape(self, node: Any, shapes: Any) -> Any:
        """The shapes of the outputs."""
        return [(self.symbolic.shape[1], shapes[2][1])]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        """The cotangents of the inputs."""
        return LeastSquaresGradient(self.symbolic)(*inputs, *cotangents)


class FactorizationGradient(FactorizationOp):
    """From values, weights, targets and a cotangent to the gradients in the first three."""

    output_ndims = (1, 1, 2)

    def compute_gradients(
        self, system: Any, factor: Factorization, cotangent: Floats
    ) -> tuple[Floats, ...]:
        """The gradients in values, weights and targets."""
        raise NotImplementedError

    def compute_outputs(self, *arrays: Floats) -> tuple[Floats, ...]:
        """The gradients, or zeros where the factorization fails."""
        values, weights, targets, cotangent = arrays
        if (factor := self.try_factorize(values, weights, targets)) is None:
            return tuple(np.zeros(array.shape) for array in arrays[:3])
        return self.compute_gradients(
            self.symbolic.build_system(values, weights, targets), factor, cotangent
        )

    def infer_shape(self, node: Any, shapes: Any) -> Any:
        """The shapes of the outputs."""
        return shapes[:3]


class LogNormalizerGradient(FactorizationGradient):
    """The pullback of `LogNormalizer`."""

    __props__ = ("digest", "exact_values")
    input_ndims = (1, 1, 2, 1)

    def __init__(self, symbolic: SymbolicFactorization, exact_values: bool) -> None:
        """``exact_values`` includes the gradient in the values of constraints."""
        super().__init__(symbolic)
        self.exact_values = exact_values

    def compute_gradients(
        self, system: Any, factor: Factorization, cotangent: Floats
    ) -> tuple[Floats, ...]:
        """The gradients in values, weights and targets."""
        return compute_log_normalizer_gradients(
            self.symbolic, system, factor, cotangent, self.exact_values
        )


class LeastSquaresGradient(FactorizationGradient):
    """The pullback of `LeastSquares`."""

    input_ndims = (1, 1, 2, 2)

    def compute_gradients(
        self, system: Any, factor: Factorization, cotangent: Floats
    ) -> tuple[Floats, ...]:
        """The gradients in values, weights and targets."""
        return compute_mean_gradients(self.symbolic, system, factor, cotangent)


class CovarianceRoot(ArrayOp):
    """From a covariance and a pivot order to its Cholesky factor, or else its symmetric root."""

    __props__ = ()
    input_ndims, output_ndims = (2, 1), (2,)

    def compute_outputs(self, *arrays: Floats) -> tuple[Floats, ...]:
        """The root of the symmetric part of the covariance."""
        cov, order = arrays[0], arrays[1].astype(np.intp)
        if (lower := _compute_truncated_cholesky(cov, order)) is not None:
            return (lower[order.argsort()],)
        roots, vectors = _compute_eigenvalue_roots(cov)
        return ((vectors * roots) @ vectors.T,)

    def infer_shape(self, node: Any, shapes: Any) -> Any:
        """The shape of the covariance."""
        return shapes[:1]

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        """The order has no derivative."""
        return [[True], [False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        """The gradient in the covariance."""
        return [CovarianceRootGradient()(*inputs, *cotangents), disconnected_type()]


class CovarianceRootGradient(ArrayOp):
    """The pullback of `CovarianceRoot`, without changes within the null space."""

    __props__ = ()
    input_ndims, output_ndims = (2, 1, 2), (2,)

    def compute_outputs(self, *arrays: Floats) -> tuple[Floats, ...]:
        """From the covariance, the order and the cotangent of the root."""
        cov, order, cotangent = arrays[0], arrays[1].astype(np.intp), arrays[2]
        if (lower := _compute_truncated_cholesky(cov, order)) is not None:
            gradient, position = _pull_back_cholesky(lower, cotangent[order]), order.argsort()
            return (gradient[position][:, position],)
        # S X + X S = G divides by sums of roots, and never by their differences.
        roots, vectors = _compute_eigenvalue_roots(cov)
        sums = roots[:, None] + roots
        rotated = vectors.T @ (cotangent + cotangent.T) @ vectors / 2
        return (vectors @ (rotated / np.where(sums == 0, np.inf, sums)) @ vectors.T,)

    def infer_shape(self, node: Any, shapes: Any) -> Any:
        """The shape of the covariance."""
        return shapes[:1]


def _compute_truncated_cholesky(cov: Floats, order: Indices) -> Floats | None:
    """The lower factor in that order, zero from the first negligible pivot; None if inaccurate."""
    if not len(order):
        return None
    matrix = (cov + cov.T)[order][:, order] / 2
    lower, failed = lapack.dpotrf(matrix, lower=True)
    is_kept = lower.diagonal() ** 2 > _MIN_PIVOT * matrix.diagonal()
    rank = int(np.append(is_kept[: failed - 1 if failed else None], False).argmin())
    if 0 < rank < len(order):
        below = blas.dtrsm(1.0, lower[:rank, :rank], matrix[:rank, rank:], lower=True).T
        lower[rank:, :rank], lower[:, rank:] = below, 0.0
    omitted = np.abs(matrix.diagonal() - np.einsum("ij,ij->i", lower, lower))
    return lower if rank and (omitted <= _MAX_OMITTED_VARIANCE * matrix.diagonal()).all() else None


def _pull_back_cholesky(lower: Floats, cotangent: Floats) -> Floats:
    """The symmetric part of ``L⁻ᵀ Φ(Lᵀ G) L⁻¹``; ``Φ`` is ``tril`` with a halved diagonal."""
    # Any positive pivots can complete a truncated factor, since its columns do not depend on them.
    omitted = np.flatnonzero(lower.diagonal() == 0)
    lower[omitted, omitted], cotangent[:, omitted] = 1.0, 0.0
    product = np.tril(blas.dtrmm(0.5, lower, cotangent, lower=True, trans_a=True))
    product = blas.dtrsm(1.0, lower, product + np.tril(product, -1).T, lower=True, trans_a=True)
    return blas.dtrsm(1.0, lower, product, side=1, lower=True, overwrite_b=True)


def _compute_eigenvalue_roots(cov: Floats) -> tuple[Floats, Floats]:
    """The roots of the eigenvalues, zero within rounding error, and the eigenvectors."""
    if not np.isfinite(cov).all():
        return np.full(len(cov), np.nan), np.eye(len(cov))
    values, vectors = np.linalg.eigh((cov + cov.T) / 2)
    noise = np.finfo(float).eps * np.sqrt(len(cov)) * 4 * np.abs(values).max(initial=0.0)
    return np.sqrt(np.where(values > noise, values, 0.0)), vectors
