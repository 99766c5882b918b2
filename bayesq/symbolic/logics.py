"""Graded logic on PyTensor vectors, in logarithms.

A degree ``d`` is carried as the pair ``log d, log (1 - d)``. NOT then swaps the two, and no rule
subtracts nearly equal numbers, so degrees close to zero and close to one keep their gradients.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad

from bayesq.symbolic.graphs import Array, Tensor, is_symbolic

# The log of zero. An infinity would turn the gradient of everything around it into NaN.
LOG_ZERO = -1e200


class Degree(NamedTuple):
    """The logs of a degree and of its complement."""

    true: Tensor
    false: Tensor

    def negate_degree(self) -> Degree:
        """``1 - d``."""
        return Degree(self.false, self.true)


def compute_log_weight(weight: Array) -> Array:
    """The log of a weight that may be zero."""
    if is_symbolic(weight):
        return pt.switch(weight > 0, pt.log(pt.switch(weight > 0, weight, 1.0)), LOG_ZERO)
    return np.where(weight > 0, np.log(np.where(weight > 0, weight, 1.0)), LOG_ZERO)


def add_logs(*terms: Tensor) -> Tensor:
    """``log Σ exp(term)``, entry by entry, with derivatives of all orders that stay finite."""

    def add_exponentials(a: Tensor, b: Tensor) -> Tensor:
        """``log(exp(a) + exp(b))``."""
        return _select_maximum(a, b) + pt.softplus(_select_minimum(a, b) - _select_maximum(a, b))

    return reduce(add_exponentials, terms)


def compute_log_complement(log_degree: Tensor) -> Tensor:
    """``log (1 - d)``."""
    # Below this floor the result is zero to 43 digits, and its second derivative would overflow.
    return pt.log1mexp(_select_maximum(log_degree, -100.0))


def mix_degrees(degrees: Sequence[Degree], log_weights: Sequence[Array]) -> Degree:
    """``Σ weight × degree``, for weights that add up to one."""
    sides = zip(*degrees, strict=True)
    return Degree(
        *(add_logs(*(w + d for w, d in zip(log_weights, side, strict=True))) for side in sides)
    )


class Logic(ABC):
    """A real-valued AND. OR follows from De Morgan's law."""

    @abstractmethod
    def conjoin_pair(self, a: Degree, b: Degree) -> Degree:
        """``a`` AND ``b``, entry by entry."""

    @abstractmethod
    def conjoin_entries(self, a: Degree) -> Degree:
        """The AND of all entries, as a vector of one."""

    def disjoin_pair(self, a: Degree, b: Degree) -> Degree:
        """``a`` OR ``b``."""
        return self.conjoin_pair(a.negate_degree(), b.negate_degree()).negate_degree()

    def disjoin_exclusively(self, a: Degree, b: Degree) -> Degree:
        """``a`` XOR ``b``."""
        return self.disjoin_pair(
            self.conjoin_pair(a, b.negate_degree()), self.conjoin_pair(a.negate_degree(), b)
        )


class Product(Logic):
    """``ab``: the logic of independent events."""

    def conjoin_pair(self, a: Degree, b: Degree) -> Degree:
        """``a`` AND ``b``."""
        return Degree(a.true + b.true, add_logs(a.false, a.true + b.false))

    def conjoin_entries(self, a: Degree) -> Degree:
        """The AND of all entries."""
        # 1 - Π d = Σᵢ (1 - dᵢ) Π_{j<i} dⱼ, a sum of positive terms.
        before = pt.concatenate([[0.0], pt.cumsum(a.true)[:-1]])
        return Degree(a.true.sum(keepdims=True), compute_logsumexp(before + a.false))

    def disjoin_exclusively(self, a: Degree, b: Degree) -> Degree:
        """``a`` XOR ``b``."""
        # The two events are disjoint, so they add: a + b - 2ab.
        return mix_degrees([b.negate_degree(), b], a)


class Lukasiewicz(Logic):
    """``max(0, a + b - 1)``."""

    def conjoin_pair(self, a: Degree, b: Degree) -> Degree:
        """``a`` AND ``b``."""
        true = _subtract_logs(_select_minimum(a.true, b.true), _select_minimum(a.false, b.false))
        return Degree(true, _select_minimum(add_logs(a.false, b.false), 0.0))

    def conjoin_entries(self, a: Degree) -> Degree:
        """The AND of all entries."""
        false = compute_logsumexp(a.false)
        return Degree(_subtract_logs(0.0, false), _select_minimum(false, 0.0))


class Zadeh(Logic):
    """``min(a, b)``."""

    def conjoin_pair(self, a: Degree, b: Degree) -> Degree:
        """``a`` AND ``b``."""
        return Degree(_select_minimum(a.true, b.true), _select_maximum(a.false, b.false))

    def conjoin_entries(self, a: Degree) -> Degree:
        """The AND of all entries."""
        return Degree(a.true.min(keepdims=True), a.false.max(keepdims=True))


LOGICS: dict[str, Logic] = {"product": Product(), "lukasiewicz": Lukasiewicz(), "zadeh": Zadeh()}


# A switch gives a tie's whole gradient to one side, as `add_logs` needs.
def _select_maximum(a: Tensor, b: Tensor) -> Tensor:
    """The elementwise maximum."""
    return pt.switch(a > b, a, b)


def _select_minimum(a: Tensor, b: Tensor) -> Tensor:
    """The elementwise minimum."""
    return pt.switch(a > b, b, a)


def compute_logsumexp(terms: Tensor) -> Tensor:
    """``log Σ exp`` along the first axis, which is kept, in elementary operations."""
    maximum = terms.max(axis=0, keepdims=True)
    maximum = disconnected_grad(pt.switch(pt.isinf(maximum), 0.0, maximum))
    return maximum + pt.log(pt.exp(terms - maximum).sum(axis=0, keepdims=True))


def _subtract_logs(a: Tensor, b: Tensor) -> Tensor:
    """``log max(0, exp(a) - exp(b))``."""
    return pt.switch(a > b, a + compute_log_complement(pt.switch(a > b, b - a, -1.0)), LOG_ZERO)
