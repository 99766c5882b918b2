"""Unconstrained coordinates of the state, as the transform of one PyMC random variable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from bayesq.symbolic.graphs import Array, Tensor
from bayesq.symbolic.unknowns import (
    build_support_point,
    get_default_transform,
    substitute_variables,
)

type Inverse = Callable[[Tensor], Tensor]


class AddBlock(Protocol):
    """Declares a vector of coordinates with this distribution, and returns its value."""

    def __call__(
        self, name: str, distribution: Tensor, invert: Inverse, transform: Any = None
    ) -> Tensor:
        """``invert`` maps a state to the value; ``transform`` replaces PyMC's default one."""


class Reparameterization(NamedTuple):
    """Graphs that map between the placeholders ``coordinates`` and ``value``, which is a state.

    Attributes
    ----------
    state, log_density, log_jacobian
        Expressions of ``coordinates``. The sum of the last two is the density of the coordinates.
    inverse
        Coordinates of ``value``. Those that it does not determine are drawn given it.
    center
        The coordinates of the support point.
    """

    coordinates: Tensor
    value: Tensor
    state: Tensor
    log_density: Tensor
    log_jacobian: Tensor
    inverse: Tensor
    center: Tensor


class _Block(NamedTuple):
    """The arguments of one call of `AddBlock`, with the transform resolved."""

    distribution: Tensor
    invert: Inverse
    transform: Any

    def unconstrain_value(self, value: Tensor) -> Tensor:
        """The block's coordinates for this value."""
        inputs = self.distribution.owner.inputs
        return value if self.transform is None else self.transform.forward(value, *inputs)

    @property
    def coordinate_count(self) -> int:
        """The length of the unconstrained vector."""
        return self.distribution.type.shape[0] - (
            self.transform is pm.distributions.transforms.simplex
        )


@dataclass
class CoordinateBlocks:
    """Collects blocks of coordinates in place of the free variables that `Field` would register."""

    blocks: list[_Block] = field(default_factory=list)

    def add_block(
        self, name: str, distribution: Tensor, invert: Inverse, transform: Any = None
    ) -> Tensor:
        """See `AddBlock`. ``distribution`` stands for the value, also in later blocks' inverses."""
        transform = transform or get_default_transform(distribution)
        self.blocks.append(_Block(distribution, invert, transform))
        return distribution

    def invert_blocks(self, state: Tensor) -> dict[Tensor, Tensor]:
        """Each block's value as an expression of ``state``."""
        values: dict[Tensor, Tensor] = {}
        for block in self.blocks:
            (value,) = substitute_variables([block.invert(state)], values)
            values[block.distribution] = block.distribution.type.filter_variable(value)
        return values

    def build_reparameterization(self, state: Tensor, log_factor: Array) -> Reparameterization:
        """For a ``state`` of the blocks, whose density is theirs times ``exp(log_factor)``."""
        ends = np.cumsum([0, *(block.coordinate_count for block in self.blocks)]).tolist()
        coordinates, value = pt.tensor(dtype="float64", shape=(ends[-1],)), state.type()
        values, log_density, log_jacobian = {}, pt.zeros(()) + log_factor, pt.zeros(())
        for block, start, end in zip(self.blocks, ends, ends[1:], strict=False):
            own, inputs = coordinates[start:end], block.distribution.owner.inputs
            if block.transform is not None:
                log_jacobian += block.transform.log_jac_det(own, *inputs).sum()
                own = block.transform.backward(own, *inputs)
            values[block.distribution] = block.distribution.type.filter_variable(own)
            log_density += pm.logp(block.distribution, own, warn_rvs=False).sum()
        inverse, center = (
            coordinates.type.filter_variable(
                pt.concatenate(list(map(_Block.unconstrain_value, self.blocks, each, strict=True)))
            )
            for each in (
                self.invert_blocks(value).values(),
                [build_support_point(block.distribution) for block in self.blocks],
            )
        )
        graphs = substitute_variables([state, log_density, log_jacobian], values)
        return Reparameterization._make([coordinates, value, *graphs, inverse, center])


class WhiteningTransform(Transform):
    """A `Reparameterization` whose graphs depend on the random variable's ``parents``."""

    name = "white"

    def __init__(self, graphs: Reparameterization, parents: Sequence[Tensor]) -> None:
        self.graphs, self.parents = graphs, parents

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        """The coordinates of a state."""
        # The default initial point then needs no second factorization.
        if getattr(value.tag, "is_support_point", False):
            return bind_parents(self.graphs.center, self.parents, inputs[1:])
        return self._bind_graph(self.graphs.inverse, self.graphs.value, value, inputs[1:])

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        """The state at these coordinates."""
        return self._bind_graph(self.graphs.state, self.graphs.coordinates, value, inputs[1:])

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        """That of the blocks' own transforms; the rest is in `build_log_density`."""
        return self._bind_graph(
            self.graphs.log_jacobian, self.graphs.coordinates, value, inputs[1:]
        )

    def build_log_density(self, value: Tensor, parents: Sequence[Tensor]) -> Tensor:
        """The log density of the coordinates ``value``, which needs no determinant."""
        return self._bind_graph(self.graphs.log_density, self.graphs.coordinates, value, parents)

    def _bind_graph(
        self, graph: Tensor, placeholder: Tensor, value: Tensor, parents: Sequence[Tensor]
    ) -> Tensor:
        """``graph`` at this ``value`` of its ``placeholder``, and at these ``parents``."""
        return bind_parents(graph, [placeholder, *self.parents], [value, *parents])


def bind_parents(graph: Tensor, parents: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
    """``graph`` with ``parents`` replaced by the leading ``values``."""
    pairs = zip(parents, values, strict=False)
    return substitute_variables([graph], {old: old.type.filter_variable(v) for old, v in pairs})[0]
