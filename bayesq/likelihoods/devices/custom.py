"""A device defined by any PyMC distribution."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import graph_inputs

from bayesq.likelihoods.devices.base import Device
from bayesq.serialization import FunctionPicklingMixin
from bayesq.symbolic.graphs import Array, Tensor
from bayesq.symbolic.unknowns import is_distribution
from bayesq.validation import Indices


@dataclass(frozen=True, eq=False, repr=False)
class Custom(Device, FunctionPicklingMixin):
    """Any PyMC distribution: ``fn(q)`` returns a ``pm.X.dist(...)`` with one answer per entry.

    Examples
    --------
    >>> device = bq.devices.Custom(lambda q: pm.Laplace.dist(mu=q, b=0.2))
    """

    fn: Callable[[Tensor], Tensor]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(
                "Custom takes a function, as in Custom(lambda q: pm.Laplace.dist(q, 1))."
            )

    def dist(self, q: Tensor) -> Tensor:
        distribution = self.fn(q)
        if not is_distribution(distribution):
            raise TypeError(
                f"Custom's function must return a pm.X.dist(...), not {distribution!r}."
            )
        return distribution

    def select_entries(self, index: Indices, size: int) -> Device:
        roots = graph_inputs([self.dist(pt.tensor(dtype="float64", shape=(size,)))])
        if any(isinstance(root, pt.TensorConstant) and np.isnan(root.data).any() for root in roots):
            raise ValueError(
                "A parameter inside Custom is missing (NaN). Fill it with any valid number, also "
                "where the answer is missing."
            )
        return _Subset(self, tuple(index), size)


@dataclass(frozen=True, eq=False, repr=False)
class _Subset(Device):
    """Some entries of a device whose parameters are enclosed in a user's function."""

    device: Device
    index: tuple[int, ...]
    size: int

    @property
    def is_discrete(self) -> bool:
        return self.device.is_discrete

    def dist(self, q: Tensor) -> Tensor:
        return self.device.dist(self._expand_entries(q))[..., np.array(self.index)]

    def logp(self, q: Tensor, y: Array) -> Tensor:
        terms = self.device.logp(self._expand_entries(q), self._expand_entries(y))
        return terms[..., np.array(self.index)]

    def log_tail(self, q: Tensor, y: Array, side: int) -> Tensor:
        terms = self.device.log_tail(self._expand_entries(q), self._expand_entries(y), side)
        return terms[..., np.array(self.index)]

    def select_entries(self, index: Indices, size: int) -> Device:
        return replace(self, index=tuple(np.array(self.index)[index]))

    def _expand_entries(self, values: Array) -> Array:
        """``values`` at their original indices, with a valid filler elsewhere."""
        source_indices = np.zeros(self.size, int)
        source_indices[np.array(self.index)] = np.arange(len(self.index))
        return values[..., source_indices]
