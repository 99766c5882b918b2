"""The interface of the banded, sparse and dense triangular factors."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from bayesq.linalg.rows import CsrArrays
from bayesq.validation import Floats, Indices


class TriangularFactor(ABC):
    """A sum of squares, rewritten as ``Σ pivots (U u - rotated_targets)²`` plus a constant.

    ``U`` is unit upper triangular once its rows and columns are put in ``order``. Vectors keep
    the original numbering throughout. The three products overwrite their (n, k) argument.
    """

    form: str
    order: Indices
    pivots: Floats
    rotated_targets: Floats
    residual_sum_squares: Floats | None
    """That constant. A QR factorization yields it; the normal equations leave it None."""

    @abstractmethod
    def solve_backward(self, x: Floats) -> Floats:
        """``U⁻¹ x``."""

    @abstractmethod
    def solve_forward(self, x: Floats) -> Floats:
        """``U⁻ᵀ x``."""

    @abstractmethod
    def multiply_upper(self, x: Floats) -> Floats:
        """``U x``."""

    def prepare_covariance(self, variances: Floats) -> Any:
        """The representation of ``Σ = U⁻¹ diag(variances) U⁻ᵀ`` that `compute_moments` reads."""
        return variances

    def compute_moments(self, selected_covariance: Any, rows: CsrArrays, cross: Floats) -> Floats:
        """``diag(A Σ Aᵀ)``, with NaN for the rows outside the factor's pattern.

        Unless ``cross`` is empty, it receives the entries of ``A Σ`` on the pattern of ``A``.
        """
        return np.full(rows.row_count, np.nan)
