"""A device for observations in the open unit interval."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayesq.lazy_imports import pm
from bayesq.likelihoods.devices.base import ClosedFormDevice
from bayesq.symbolic import tails
from bayesq.symbolic.graphs import Array, Tensor
from bayesq.validation import Floats


@dataclass(frozen=True, eq=False, repr=False)
class Beta(ClosedFormDevice):
    """``y ~ Beta(kappa · q, kappa · (1 - q))``, of mean ``q`` and precision ``kappa``.

    Examples
    --------
    >>> cover = bq.value([0, 1]).sigmoid().observed([0.2, 0.65], device=bq.devices.Beta(20))
    """

    kappa: Any
    range = 0, 1

    def __post_init__(self) -> None:
        self._validate_parameter("kappa")

    def dist(self, q: Tensor) -> Tensor:
        return pm.Beta.dist(*self._compute_shapes(q))

    def log_tail(self, q: Tensor, y: Array, side: int) -> Tensor:
        return tails.build_beta_log_tail(*self._compute_shapes(q), y, side)

    def checked(self, y: Floats) -> Floats:
        if (is_invalid := (y <= 0) | (y >= 1)).any():
            raise ValueError(
                f"y must lie strictly between 0 and 1 for Beta, but contains {y[is_invalid][0]:g}. "
                "For exact zeros use ZeroInflated(device, psi); for rounded values use "
                "Censored(device, lower, upper)."
            )
        return y

    def compute_variance(self, q: Floats) -> Floats:
        return q * (1 - q) / (self.kappa + 1)

    def compute_cdf(self, y: Floats, q: Floats) -> Floats:
        return special.betainc(*self._compute_positive_shapes(q), np.clip(y, 0, 1))

    def compute_expected_excess(self, y: Floats, q: Floats) -> Floats:
        (a, b), complement = self._compute_positive_shapes(q), 1 - np.clip(y, 0, 1)
        return q * special.betainc(b, a + 1, complement) - y * special.betainc(b, a, complement)

    def compute_log_mgf(self, t: Floats, q: Floats) -> Floats:
        # Kummer's transformation (DLMF 13.2.39) avoids overflow for a positive t.
        shape = np.where(t > 0, *self._compute_positive_shapes(q)[::-1])
        return np.maximum(t, 0) + np.log(special.hyp1f1(shape, self.kappa, -abs(t)))

    def _draw_values(self, q: Floats, rng: np.random.Generator) -> Floats:
        # A draw that rounds to 0 or 1 would be invalid as simulated data.
        draws = rng.beta(*self._compute_positive_shapes(q))
        return np.clip(draws, np.finfo(float).tiny, np.nextafter(1, 0))

    def _compute_shapes(self, q: Array) -> tuple[Array, Array]:
        """The beta distribution's two shape parameters."""
        return self.kappa * q, self.kappa * (1 - q)

    def _compute_positive_shapes(self, q: Floats) -> tuple[Floats, Floats]:
        """The shapes, kept positive where a sigmoid has rounded to 0 or 1."""
        a, b = self._compute_shapes(q)
        return np.maximum(a, 1e-100), np.maximum(b, 1e-100)
