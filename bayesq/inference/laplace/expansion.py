"""A log density to second order, with its curvature as weighted sparse rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayesq.errors import IllConditionedError, NotPositiveDefiniteError
from bayesq.linalg import Factorization, analyze_pattern
from bayesq.linalg.ordering import MAX_SHORT_ROW_LENGTH
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Mask

# Fractions of the negative weights that are kept, in turn, until the curvature is definite. The
# first gives Newton's method and the last a Gauss-Newton method.
_NEGATIVE_WEIGHT_FRACTIONS = (1.0, 0.9, 0.5, 0.0)


@dataclass(frozen=True, eq=False)
class QuadraticExpansion:
    """A log density near ``latent``.

    With ``R = matrix``, the gradient is ``Rᵀ (weights · targets) + factor_gradient``, and minus the
    Hessian is ``Rᵀ diag(weights) R - mixture_root mixture_rootᵀ``.

    Attributes
    ----------
    log_terms, responsibilities
        Each mixture component's log density, and its probability given ``latent``.
    exact
        The rows that a step must leave at zero.
    fallback_weights
        Weights that make the curvature definite whatever the signs of ``weights``.
    blocks
        The matrices that are stacked in ``matrix``.
    cache
        Holds the symbolic factorization for as long as the pattern is unchanged.
    """

    latent: Floats
    value: float
    log_terms: Floats
    responsibilities: Floats
    matrix: Matrix
    weights: Floats
    targets: Floats
    fallback_weights: Floats
    exact: Mask
    factor_gradient: Floats
    mixture_root: Floats
    blocks: tuple[Matrix, ...]
    cache: dict[Any, Any]

    @property
    def is_finite(self) -> bool:
        """Whether the value and both derivatives are finite."""
        arrays = (self.value, self.factor_gradient, self.weights, self.mixture_root)
        return all(np.isfinite(each).all() for each in arrays)

    @cached_property
    def gradient(self) -> Floats:
        """The gradient of the log density."""
        return self.matrix.csr.T @ (self.weights * self.targets) + self.factor_gradient

    def apply_curvature(self, vectors: Floats, weights: Floats | None = None) -> Floats:
        """Minus the Hessian times a vector or a matrix, optionally with other ``weights``."""
        weights = self.weights if weights is None else weights
        squares = self.matrix.transposed.dot((weights * self.matrix.dot(vectors).T).T)
        return squares - self.mixture_root @ (self.mixture_root.T @ vectors)

    def factorize_curvature(self, weights: Floats, check: bool = False) -> Factorization:
        """The factorization of ``Rᵀ diag(weights) R``; its mean is the Gaussian rows' step."""
        matrix, (known, analysis) = self.matrix, self.cache.get("analysis", (None, None))
        if known is not matrix:
            if known is None or not (
                np.array_equal(known.indptr, matrix.indptr)
                and np.array_equal(known.indices, matrix.indices)
            ):
                analysis = analyze_pattern(matrix.csr, self.exact)
            self.cache["analysis"] = matrix, analysis
        return analysis.factorize(matrix.values, weights, self.targets[:, None], check)

    @cached_property
    def metric(self) -> tuple[Factorization, Floats]:
        """A definite modification of ``Rᵀ diag(weights) R``, factorized, and its weights."""
        return self.factorize_definite(_NEGATIVE_WEIGHT_FRACTIONS)

    def factorize_definite(self, fractions: tuple[float, ...]) -> tuple[Factorization, Floats]:
        """The first definite curvature that keeps one of ``fractions`` of the negative weights."""
        negative = np.minimum(self.weights, 0.0)
        candidates = [(1.0, negative)]
        if negative.any():
            # Short rows of either sign may sum to a definite operator, so long rows shrink first.
            long = negative * (np.diff(self.matrix.indptr) > MAX_SHORT_ROW_LENGTH)
            candidates = [
                (each, part) for part in (long, negative) if part.any() for each in fractions
            ]
        for fraction, part in candidates:
            weights = self.weights if fraction == 1 else self.weights - (1 - fraction) * part
            try:
                return self.factorize_curvature(weights), weights
            except NotPositiveDefiniteError, IllConditionedError:
                continue
        return self.factorize_curvature(self.fallback_weights), self.fallback_weights

    @cached_property
    def mixture_eigenpairs(self) -> tuple[Floats, Floats]:
        """The eigenpairs of ``mixture_root mixture_rootᵀ``, whitened by the `metric`."""
        factorization = self.metric[0]
        if not self.mixture_root.shape[1]:
            return np.zeros(0), np.zeros((factorization.free_count, 0))
        whitened = factorization.apply_transposed_root(self.mixture_root)
        left, singular, _ = np.linalg.svd(whitened, full_matrices=False)
        return singular**2, left

    @property
    def is_concave(self) -> bool:
        """Whether the Hessian is known to be negative definite."""
        return self.metric[1] is self.weights and bool((self.mixture_eigenpairs[0] < 1).all())

    def compute_whitened_gradient(self, factorization: Factorization) -> Floats:
        """The whitened gradient, computed without squaring the condition number of the rows."""
        gaussian_part = factorization.whiten_vector(factorization.mean[:, 0])
        return gaussian_part + factorization.apply_transposed_root(self.factor_gradient)
