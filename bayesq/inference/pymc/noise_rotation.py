"""An orthogonal map of white noise that aligns the prior's principal components with the axes.

Data constrain the leading principal components of a function most. In the innovations of a Markov
prior each of them is spread over all coordinates, where a diagonal mass matrix cannot rescale it.
The map leaves the standard normal distribution unchanged, so it affects efficiency alone.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, sparse

from bayesq.linalg import Factorization
from bayesq.symbolic.graphs import Tensor
from bayesq.symbolic.kernel_ops import Reflections
from bayesq.validation import Floats

_MAX_COMPONENTS = 16  # on Poisson counts under Matérn 3/2, 32 shorten trajectories by under 25%
_ITERATIONS = 6  # neighbors whose variances differ by a factor of two separate to 2⁻⁶
_MIN_VARIANCE_RATIO = 1e-10  # a smaller component is rounding error


class NoiseRotation(NamedTuple):
    """A product of Householder reflections ``I - v vᵀ``."""

    reflectors: Floats

    @classmethod
    def from_prior(
        cls, factorization: Factorization, rows: sparse.csr_array, basis: sparse.csr_array
    ) -> Self | None:
        """For ``f = basis Σ rowsᵀ white``; None unless some components dominate the rest.

        Orthogonal iteration from a fixed start is continuous in its inputs, unlike an eigensolver,
        so stored noise means the same function on every machine.
        """
        count = min(_MAX_COMPONENTS + 1, rows.shape[0], basis.shape[0])
        if count < 2:
            return None
        vectors = np.random.default_rng(0).standard_normal((rows.shape[0], count))
        for _ in range(_ITERATIONS):
            functions = basis @ factorization.solve(rows.T @ vectors)
            vectors, upper = np.linalg.qr(rows @ factorization.solve(basis.T @ functions))
            vectors *= np.sign(upper.diagonal())
        variances = np.abs(upper.diagonal())
        is_dominant = variances > max(1.5 * variances[-1], _MIN_VARIANCE_RATIO * variances[0])
        if not (count := int(is_dominant.argmin())):
            return None
        (packed, scales), _ = linalg.qr(vectors[:, :count], mode="raw")
        reflectors = (np.tril(packed, -1) + np.eye(*packed.shape)) * np.sqrt(scales)
        return cls(np.ascontiguousarray(reflectors.T))

    def rotate_noise(self, white: Tensor, *, inverse: bool = False) -> Tensor:
        """The rotated vector, in which ``white[k]`` is the coefficient of component ``k``."""
        order = np.arange(len(self.reflectors))
        return Reflections()(white, self.reflectors, order if inverse else order[::-1].copy())
