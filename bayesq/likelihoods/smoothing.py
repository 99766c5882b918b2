"""Smoothing of ``abs``, ``maximum`` and similar operations, so that Newton's method can converge.

A binary maximum becomes ``(a + b + √((a - b)² + width²)) / 2`` and a reduction becomes a
log-sum-exp of that width. A continuation method then lets the widths tend to zero.
"""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.traversal import toposort
from pytensor.tensor.math import Max, Min

from bayesq.likelihoods.log_factor import LogFactor
from bayesq.symbolic.derivatives import LazyCompiledFunction
from bayesq.symbolic.graphs import Tensor
from bayesq.validation import Floats

_MAX_GAP = 1e100  # distance from a nondifferentiable point whose square does not overflow


class SmoothedFactor(LogFactor):
    """A smoothed factor. The widths are appended to ``theta``, that of the last operation first."""

    def __init__(self, factor: LogFactor) -> None:
        super().__init__(factor.terms, factor.matrix, factor.space)
        self.source = factor

    def build_graph(self, eta: Tensor) -> Tensor:
        """The source's terms with every kink smoothed."""
        return _smooth_graph(self.source.build_graph(eta), eta, self.space.theta)[0]

    @cached_property
    def _gaps(self) -> tuple[int, LazyCompiledFunction]:
        """The number of smoothed operations, and a function that computes their gaps."""
        (eta, _), (terms,) = self.source.graph
        gaps = _smooth_graph(terms, eta, self.space.theta)[1]
        return len(gaps), LazyCompiledFunction([eta, self.space.theta], gaps, native=False)

    @property
    def kink_count(self) -> int:
        """The number of operations that have a nondifferentiable point."""
        return self._gaps[0]

    def compute_widths(self, eta: Floats, probes: Floats, theta: Floats) -> Floats:
        """The median change of each operation's gap from ``eta`` to a column of ``probes``."""
        count, compute_gaps = self._gaps
        theta, widths = np.append(theta, np.full(count, 1 / _MAX_GAP)), []
        by_operation = zip(*(compute_gaps(each, theta) for each in (eta, *probes.T)), strict=True)
        for center, *others in by_operation:
            with np.errstate(invalid="ignore"):
                changes = np.abs(np.array(others) - center)
            changes = changes[(changes > 0) & (changes < _MAX_GAP)]
            widths.append(np.median(changes) if len(changes) else 1.0)
        return np.array(widths[::-1])


def _smooth_graph(output: Tensor, eta: Tensor, theta: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The smoothed graph, and each operation's gap, which is zero where it has no derivative."""
    replacements: dict[Tensor, Tensor] = {eta: eta}
    gaps: list[Tensor] = []

    def smooth_maximum(a: Tensor, b: Tensor, sign: float = 1.0) -> Tensor:
        gaps.append(a - b)
        width, first = theta[-len(gaps)], sign * a > sign * b
        gap = sign * pt.switch(first, a - b, b - a)
        gap = pt.switch(gap < _MAX_GAP, gap, _MAX_GAP) / width
        return pt.switch(first, a, b) + sign * width / (2 * (pt.sqrt(gap**2 + 1) + gap))

    def smooth_reduction(x: Tensor, axis: tuple[int, ...] | None, sign: float) -> Tensor:
        gaps.append(x)
        width, maximum = theta[-len(gaps)], disconnected_grad((sign * x).max(axis, keepdims=True))
        total = pt.exp((sign * x - maximum) / width).sum(axis, keepdims=True)
        return sign * (maximum + width * pt.log(total)).sum(axis)

    for node in toposort([output], blockers=[eta]):
        if not any(variable in replacements for variable in node.inputs):
            continue
        inputs = [replacements.get(variable, variable) for variable in node.inputs]
        is_real = getattr(node.outputs[0].type, "dtype", "").startswith("float")  # not a shape
        if is_real and isinstance(node.op, Max | Min):
            outputs = [
                smooth_reduction(inputs[0], node.op.axis, 1.0 if isinstance(node.op, Max) else -1.0)
            ]
        elif is_real and (rule := _get_smoothing_rule(node, smooth_maximum)):
            outputs = [rule(*inputs)]
        else:
            outputs = node.op.make_node(*inputs).outputs
        replacements.update(zip(node.outputs, outputs, strict=True))
    return replacements.get(output, output), gaps


def _get_smoothing_rule(
    node: Tensor, smooth_maximum: Callable[..., Tensor]
) -> Callable[..., Tensor] | None:
    """The smoothed form of an elementwise operation; None if it is differentiable."""
    smooth_minimum = partial(smooth_maximum, sign=-1.0)
    match getattr(node.op, "scalar_op", None):
        case ps.Abs():
            return lambda x: smooth_maximum(x, -x)
        case ps.Maximum():
            return smooth_maximum
        case ps.Minimum():
            return smooth_minimum
        case ps.Clip():
            return lambda x, low, high: smooth_minimum(smooth_maximum(x, low), high)
        case ps.Switch() if (test := node.inputs[0].owner) and set(test.inputs) == set(
            node.inputs[1:]
        ):
            comparison = getattr(test.op, "scalar_op", None)
            if isinstance(comparison, ps.GT | ps.GE | ps.LT | ps.LE):
                in_order = test.inputs[0] is node.inputs[1]
                is_larger = isinstance(comparison, ps.GT | ps.GE) == in_order
                return lambda _, a, b: (smooth_maximum if is_larger else smooth_minimum)(a, b)
    return None
