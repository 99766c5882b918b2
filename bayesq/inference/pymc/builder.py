"""Registration of one function's variables, dimensions and hyperparameters in a PyMC model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transform_value import TransformedValue
from pymc.util import UNSET
from pytensor.graph.traversal import ancestors

from bayesq.domains import DisjointUnion, Domain
from bayesq.inference.pymc.coordinates import (
    Inverse,
    Reparameterization,
    WhiteningTransform,
    bind_parents,
)
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.symbolic.hyperparameters import register_unknowns
from bayesq.symbolic.unknowns import is_data, substitute_variables


class ModelBuilder:
    """Adds the function ``name`` to the current model; auxiliary names start with ``prefix``.

    The free variable that holds the state is the function itself, unless `rename_state` is called.
    """

    def __init__(self, name: str, prefix: str, domain: Domain, unknowns: Sequence[Tensor]) -> None:
        """Register the unknowns and the dimensions of ``domain`` in the current model."""
        self.model = pm.modelcontext(None)
        self.name, self.prefix, self.domain = name, prefix, domain
        self._unknowns = register_unknowns(unknowns)
        if np.prod(domain.shape) == domain.size:
            self.shape, self.dims = (
                domain.shape,
                [self.add_dimension(*c) for c in domain.coords.items()],
            )
        else:
            self.shape, self.dims = (
                (domain.size,),
                [self.add_dimension("node", np.arange(domain.size))],
            )

        self.state_name, self.state_shape, self.state_dims = name, self.shape, self.dims

    def rename_state(self, name: str, dimension: str, size: int) -> None:
        """Hold the state in a vector of its own, of which the function is a deterministic."""
        self.state_name, self.state_shape = name, (size,)
        self.state_dims = [self.add_dimension(dimension, np.arange(size))]

    def add_dimension(self, name: str, labels: Iterable[Any]) -> str:
        """Add a dimension, renamed if the model has one of this name with other labels."""
        labels = np.asarray(labels)
        if name in self.model.coords and not np.array_equal(self.model.coords[name], labels):
            name = f"{self.model.name_for(self.name)}_{name}"
        if name not in self.model.coords:
            self.model.add_coord(name, labels)
        return name

    def bind_hyperparameters(self, expression: Array) -> Tensor:
        """Substitute the model's random variables for the hyperparameters in ``expression``."""
        return substitute_variables([pt.as_tensor(expression)], self._unknowns)[0]

    def add_deterministic(self, name: str, value: Array, dims: Any = None) -> Tensor:
        """A deterministic variable."""
        return pm.Deterministic(name, self.bind_hyperparameters(value), dims=dims)

    def add_function(self, name: str, values: Tensor) -> Tensor:
        """A deterministic over the nodes, returned as a vector."""
        shaped = values if len(self.shape) == 1 else values.reshape(self.shape)
        return self.add_deterministic(name, pt.specify_shape(shaped, self.shape), self.dims).ravel()

    def add_named_functions(self, union: DisjointUnion, state: Tensor) -> None:
        """A deterministic for each function of a union, shaped like its own domain."""
        for name in union.reported_names:
            domain, values = union.domains[name], state[union.slices[name]]
            coords = domain.coords if domain.mask is None else {"node": np.arange(domain.size)}
            renamed = union.renamed_dims[name] | {"node": f"{name}_node"}
            dims = [self.add_dimension(renamed.get(dim, dim), own) for dim, own in coords.items()]
            shape = tuple(map(len, coords.values()))
            # The concatenation of all functions has the builder's own name.
            full_name = self.prefix + name + "_" * (self.prefix + name == self.name)
            self.add_deterministic(full_name, pt.specify_shape(values.reshape(shape), shape), dims)

    def add_potential(self, name: str, log_factor: Array) -> None:
        """Add a potential, unless ``log_factor`` is the constant zero."""
        if is_symbolic(log_factor) or np.any(log_factor):
            # PyMC cannot print a potential that is a bare constant.
            log_factor = self.bind_hyperparameters(log_factor).copy()
            pm.Potential(self._find_unused_name(self.prefix + name), log_factor)

    def add_data(self, name: str, values: np.ndarray, dimension: str) -> Tensor:
        """A vector that ``pm.set_data`` can replace."""
        return pm.Data(self._find_unused_name(name), values, dims=dimension)

    def add_block(
        self, name: str, distribution: Tensor, invert: Inverse, transform: Any = None
    ) -> Tensor:
        """`AddBlock` as a free variable of the model, which needs no inverse."""
        return self.model.register_rv(distribution, name, default_transform=transform or UNSET)

    def _find_unused_name(self, name: str) -> str:
        """``name``, with underscores appended until the model does not have it."""
        while self.model.name_for(name) in self.model.named_vars:  # such as a hyperparameter's
            name += "_"
        return name

    def add_random_variable(
        self,
        name: str,
        shape: tuple[int, ...],
        logp: Callable[[Tensor], Tensor],
        draw: Tensor,
        center: Array,
        whitening: Reparameterization | None = None,
        **options: Any,
    ) -> Tensor:
        """A random variable, from its log density and a random expression that draws it.

        ``center`` is its support point, and ``whitening`` its transform.
        """
        value = pt.tensor(dtype=draw.dtype, shape=shape)
        draw, center = (pt.specify_shape(pt.reshape(each, shape), shape) for each in (draw, center))
        graphs = [
            self.bind_hyperparameters(g) for g in (logp(value), draw, center, *(whitening or ()))
        ]
        log_density, draw, center = graphs[:3]
        named = set(self.model.named_vars.values())
        parents = [v for v in ancestors(graphs, blockers=named) if v in named or is_data(v)]
        if whitening is not None:
            transform = WhiteningTransform(Reparameterization(*graphs[3:]), parents)
            options["default_transform"] = transform

        def build_log_density(own: Tensor, *values: Tensor) -> Tensor:
            """The log density of ``own``, given the ``values`` of the parents."""
            if whitening and own.owner and isinstance(own.owner.op, TransformedValue):
                return transform.build_log_density(own.owner.inputs[1], values)
            return bind_parents(log_density, [value, *parents], [own, *values])

        def build_support_point(variable: Tensor, size: Tensor, *values: Tensor) -> Tensor:
            """The center, given the ``values`` of the parents."""
            point = bind_parents(center, parents, values).copy()
            point.tag.is_support_point = True
            return point

        cores = [_format_core_dimensions(f"p{i}", parent.ndim) for i, parent in enumerate(parents)]
        return pm.CustomDist(
            name,
            *parents,
            dist=lambda *values: bind_parents(draw, parents, values),
            logp=build_log_density,
            support_point=build_support_point,
            signature=f"{','.join(cores)}->{_format_core_dimensions('n', len(shape))}",
            **options,
        )

    def add_whitened_variable(
        self, logp: Callable[[Tensor], Tensor], draw: Tensor, whitening: Reparameterization
    ) -> Tensor:
        """The state as a random variable that is sampled in the coordinates of ``whitening``."""
        center = bind_parents(whitening.state, [whitening.coordinates], [whitening.center])
        return self.add_random_variable(
            self.state_name, self.state_shape, logp, draw, center, whitening, dims=self.state_dims
        )


def _format_core_dimensions(name: str, ndim: int) -> str:
    """One operand of a gufunc signature."""
    return f"({','.join(f'{name}_{axis}' for axis in range(ndim))})"
