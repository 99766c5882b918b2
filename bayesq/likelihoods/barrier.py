"""Hard constraints as a logarithmic barrier (Fiacco and McCormick 1968)."""

from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from scipy import sparse

from bayesq.likelihoods.log_factor import LogFactor
from bayesq.symbolic.derivatives import Graph, build_gradient
from bayesq.symbolic.graphs import Array, Tensor, get_namespace
from bayesq.validation import Floats


class LogBarrier(LogFactor):
    """``Σ max over s > 0 of  log s - (s - c)² / (2 relaxation)``, with ``c = margin + shift``.

    The ``terms`` are the margins. Without relaxation the barrier is ``Σ log c``; with it, it is
    also defined at infeasible points. The vectors ``relaxation`` and ``shift`` are appended to
    ``theta``, except in `compute_margins` and `compute_jacobian`.
    """

    def build_graph(self, eta: Tensor) -> Tensor:
        """The relaxed barrier of each margin."""
        relaxation, shift = self._split_parameters(self.space.theta)
        slack = _compute_slack(super().build_graph(eta) + shift, relaxation)
        return pt.log(slack) - relaxation / (2 * slack**2)

    def compute_log_density(self, eta: Floats, theta: Floats) -> Floats:
        """The barrier's value; linear margins need no graph."""
        if not self.terms.is_linear:
            return super().compute_log_density(eta, theta)
        return np.asarray(self.compute_derivatives(eta, theta)[0])

    def compute_derivatives(self, eta: Floats, theta: Floats) -> tuple[float, Floats, Floats]:
        """`LogFactor.compute_derivatives`, in closed form for linear margins."""
        if not self.terms.is_linear:
            return super().compute_derivatives(eta, theta)
        relaxation, shift = self._split_parameters(theta)
        with np.errstate(all="ignore"):
            slack = _compute_slack(eta + shift, relaxation)
            value = (np.log(slack) - relaxation / (2 * slack**2)).sum()
            return value if np.isfinite(value) else -np.inf, 1 / slack, 1 / (slack**2 + relaxation)

    def compute_margins(self, eta: Floats, theta: Floats) -> Floats:
        """The distance inside each constraint, for a vector or for each column."""
        if self.terms.is_linear:
            return eta
        return self._margins.evaluate_graph(_transpose_output, eta, theta)[0]

    def compute_jacobian(self, eta: Floats, theta: Floats) -> sparse.csr_array:
        """The Jacobian of the margins in ``eta``."""
        if self.terms.is_linear:
            return self.terms.dependence
        units = (np.eye(1, self.terms.size, k)[0] for k in range(self.terms.size))
        rows = (self._margins.evaluate_graph(_pull_back, eta, theta, unit)[0] for unit in units)
        return sparse.vstack([sparse.csr_array(row[None]) for row in rows], format="csr")

    def _split_parameters(self, theta: Array) -> tuple[Array, Array]:
        """The relaxation and the shift that are appended to ``theta``."""
        start, count = self.space.size, self.terms.size
        return theta[start : start + count], theta[start + count : start + 2 * count]

    @cached_property
    def _margins(self) -> LogFactor:
        """The margins as a graph, without the barrier."""
        return LogFactor(self.terms, self.matrix, self.space)


def _compute_slack(margin: Array, relaxation: Array) -> Array:
    """The positive root of ``s (s - margin) = relaxation``, without cancellation."""
    xp = get_namespace(margin, relaxation)
    root = (xp.where(margin > 0, margin, -margin) + xp.sqrt(margin**2 + 4 * relaxation)) / 2
    return xp.where(margin > 0, root, relaxation / root)


def _transpose_output(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """The graph with the batch axis of its output last."""
    return inputs, [outputs[0].T]


def _pull_back(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """The graph of a vector-Jacobian product in the first input."""
    cotangent = pt.dvector()
    return [*inputs, cotangent], [build_gradient((outputs[0] * cotangent).sum(), inputs[0])]
