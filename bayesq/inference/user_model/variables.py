"""Deterministic variables, and future draws of observed ones, as functions of the state."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from bayesq.domains.array import ArrayDomain
from bayesq.inference.user_model.distributions import build_mean
from bayesq.inference.user_model.graph import ModelGraph, Observations, RowFunction
from bayesq.lazy_imports import pm
from bayesq.symbolic.graphs import Tensor
from bayesq.symbolic.unknowns import draw_expression, is_data, is_distribution, substitute_variables
from bayesq.validation import Floats, to_pandas

_MEAN_DRAWS = 10_000  # for a mean without a formula: a Monte Carlo error of 1% of an sd


class ModelVariable:
    """One named variable of the model, after ``data`` has replaced values of ``pm.Data``.

    As in ``pm.sample_posterior_predictive``, a free variable whose prior depends on the replaced
    values is drawn anew, and so is every observed variable that an observed one depends on.

    Attributes
    ----------
    expression
        The variable in terms of the graph's state vector.
    is_random
        Whether the expression draws random numbers.
    """

    def __init__(
        self, graph: ModelGraph, observations: Observations, name: str, data: Mapping[str, Any]
    ) -> None:
        self.graph, self.name = graph, name
        model = graph.copy_model() if data else graph.model
        changed = _set_data(model, data)
        variable = model[name]
        self.is_observed = name in observations
        self._values = {
            rv: graph.state.blocks[graph.values[rv.name]]
            for rv in model.free_RVs
            if changed.isdisjoint(ancestors([rv]))
        }
        if not (self.is_observed or data):
            self._values |= {model[n]: pt.constant(y) for n, y in observations.items()}
        if self.is_observed and data:
            variable = self._resize_observed(variable)
        self.expression = self._substitute_state([variable])[0]
        self.is_random = any(map(is_distribution, ancestors([self.expression])))
        self.domain = build_variable_domain(model, name, self._compute_shape(variable))

    @cached_property
    def mean(self) -> Tensor | None:
        """The mean given the state vector; None if it has no formula."""
        if not self.is_random:
            return self.expression
        mean = build_mean(self.expression) if self.is_observed else None
        parameters = self.expression.owner.inputs
        has_random_parent = any(v.name and is_distribution(v) for v in ancestors(parameters))
        return None if has_random_parent else mean

    def derive_variable(self, expression: Tensor) -> Self:
        """Return a deterministic ``expression`` of the state, with this variable's shape."""
        derived = object.__new__(type(self))
        derived.graph, derived.domain, derived.is_random = self.graph, self.domain, False
        derived.expression = pt.broadcast_to(expression, self.domain.shape)
        return derived

    def draw_values(self, states: Floats, rng: np.random.Generator) -> Floats:
        """Return the flattened variable at each row of ``states``, with independent draws."""
        if not self.is_random:
            return self.compute_means(states)
        if self._parameter_function is None:
            inputs, variable = {self.graph.state.vector: states}, self.expression
        else:
            node = self.expression.owner
            parameters = self._parameter_function(states)
            inputs = {pt.tensor(dtype="float64", shape=x.shape[1:]): x for x in parameters}
            size = self.domain.shape[: node.op.batch_ndim(node)]
            variable = node.op.make_node(node.op.rng_param(node), size, *inputs).outputs[1]
        return draw_expression(variable, inputs, None, rng).reshape(len(states), -1)

    def compute_means(self, states: Floats) -> Floats:
        """Return the flattened mean at each row of ``states``."""
        if self.mean is not None:
            return self._mean_function(states)[0].reshape(len(states), -1).astype(float)
        rng, shape = np.random.default_rng(0), (_MEAN_DRAWS, states.shape[1])
        return np.array([self.draw_values(np.broadcast_to(x, shape), rng).mean(0) for x in states])

    def build_answers(self, z: Tensor) -> Tensor:
        """Return the variable as a function of the state followed by a seed."""
        return _SeededFunction(self)(z)

    @cached_property
    def _mean_function(self) -> Callable[[Floats], list[Floats]]:
        """From states to the mean."""
        return self._build_function([self.mean])

    @cached_property
    def _parameter_function(self) -> Callable[[Floats], list[Floats]] | None:
        """None unless NumPy can draw for all states in one call."""
        node = self.expression.owner
        if not isinstance(node.op, RandomVariable) or not node.op.dist_params(node):
            return None
        parameters = node.op.dist_params(node)
        is_continuous = all("float" in each.dtype for each in parameters)
        if not is_continuous or any(map(is_distribution, ancestors(parameters))):
            return None
        return self._build_function(parameters)

    def _build_function(self, outputs: Sequence[Tensor]) -> Callable[[Floats], list[Floats]]:
        """Return the function from states to ``outputs``."""
        return RowFunction(self.graph.state.vector, self.graph.bind_observations(outputs, {}))

    def _substitute_state(self, expressions: Sequence[Tensor]) -> list[Tensor]:
        """Return expressions of the model's variables in terms of the state vector."""
        return substitute_variables(expressions, self._values)

    def _compute_shape(self, variable: Tensor) -> tuple[int, ...]:
        """Return the variable's shape, by evaluating it at the initial state."""
        expression, vector = self._substitute_state([variable])[0], self.graph.state.vector
        function = pm.compile([vector], expression, on_unused_input="ignore", mode="FAST_COMPILE")
        with np.errstate(all="ignore"):
            return np.shape(function(self.graph.initial_state))

    def _resize_observed(self, variable: Tensor) -> Tensor:
        """Let the size follow the parameters; by default it is that of the observed values."""
        node, shape = variable.owner, list(self.graph.values[self.name].type.shape)
        if not hasattr(node.op, "dist_params") or not shape:
            return variable
        graph, original = self.graph, self.graph.model[self.name].owner
        count = len(shape) - getattr(node.op, "ndim_supp", 0)
        parameters = original.op.dist_params(original)
        function = graph.build_state_function(
            graph.replace_variables(parameters), graph.observations
        )
        is_resized = False
        old_values = function(graph.initial_state[None])
        for old, new in zip(old_values, node.op.dist_params(node), strict=True):
            new_shape = self._compute_shape(new)
            for axis in range(min(count, len(new_shape))):
                if old.shape[1 + axis] != new_shape[axis]:
                    shape[axis], is_resized = new_shape[axis], True
        return (
            pm.distributions.shape_utils.change_dist_size(variable, shape[:count])
            if is_resized
            else variable
        )


class _SeededFunction(Op):
    """A `ModelVariable` on rows of (state, seed). Zero seeds select the mean.

    Equal seeds give equal draws, so all occurrences of a variable in a question agree.
    """

    def __init__(self, variable: ModelVariable) -> None:
        self.variable = variable

    def make_node(self, z: Tensor) -> Apply:
        """Keep the leading axes of ``z``."""
        shape = (*z.type.shape[:-1], self.variable.domain.size)
        return Apply(self, [z], [pt.tensor(dtype="float64", shape=shape)])

    def perform(self, node: Any, inputs: Sequence[Any], output_storage: list[list[Any]]) -> None:
        """Draw the variable, or compute its mean if all seeds are zero."""
        rows = inputs[0].reshape(-1, inputs[0].shape[-1])
        states, seeds = np.ascontiguousarray(rows[:, :-1]), rows[:, -1]
        if seeds.any():
            values = self.variable.draw_values(
                states, np.random.default_rng(zlib.crc32(seeds.tobytes()))
            )
        else:
            values = self.variable.compute_means(states)
        output_storage[0][0] = values.reshape(*inputs[0].shape[:-1], -1)


@_vectorize_node.register(_SeededFunction)
def _vectorize_seeded_function(op: _SeededFunction, node: Apply, z: Tensor) -> Apply:
    """Apply the operation to all rows at once, so that they share one generator."""
    return op.make_node(z)


def build_variable_domain(model: pm.Model, name: str, shape: Sequence[int]) -> ArrayDomain:
    """Return the variable's dims and coords, with ArviZ's defaults for missing ones."""
    dims, labels = model.named_vars_to_dims.get(name, (None,) * len(shape)), {}
    for axis, (dim, length) in enumerate(zip(dims, shape, strict=True)):
        coords = model.coords.get(dim)
        is_valid = coords is not None and len(coords) == length
        key = f"{name}_dim_{axis}" if dim is None or dim in labels else dim
        labels[key] = list(coords) if is_valid else np.arange(length)
    return ArrayDomain(labels)


def _set_data(model: pm.Model, data: Mapping[str, Any]) -> set[Tensor]:
    """Replace values of ``pm.Data`` in ``model``; return the changed containers and lengths."""
    containers = {v.name: v for v in model.data_vars if is_data(v)}
    changed: set[Tensor] = set()
    lengths: dict[str, int] = {}
    for name, given in data.items():
        if name not in containers:
            raise ValueError(
                f"data names {name!r}, but the model's pm.Data are {list(containers)}."
            )
        container, table = containers[name], to_pandas(given)
        dims = model.named_vars_to_dims.get(name, ())
        if isinstance(table, xr.DataArray) and set(table.dims) == set(dims):
            table = table.transpose(*dims)
        elif isinstance(table, pd.DataFrame) and len(dims) == 2:
            columns = model.coords.get(dims[1]) or ()
            table = table[list(columns)] if set(columns) == set(table.columns) else table
        values, current = np.asarray(table), container.get_value()
        if values.ndim != current.ndim or values.dtype.kind not in "biuf":
            raise ValueError(
                f"data[{name!r}] must be a numeric array with {current.ndim} dimensions, but has "
                f"shape {values.shape} and dtype {values.dtype}."
            )
        if np.isnan(values).any() or ("int" in container.dtype and (values % 1).any()):
            raise ValueError(
                f"data[{name!r}] has a missing value, or one that is not {container.dtype}."
            )
        container.set_value(values.astype(container.dtype))
        changed |= set() if np.array_equal(values, current) else {container}
        for axis, (dim, length) in enumerate(zip(dims, values.shape, strict=False)):
            if dim is None:
                continue
            if lengths.setdefault(dim, length) != length:
                raise ValueError(
                    f"data gives the dimension {dim!r} the lengths {lengths[dim]} and {length}."
                )
            if length != current.shape[axis] and is_data(model.dim_lengths[dim]):
                changed.add(model.dim_lengths[dim])
                model.dim_lengths[dim].set_value(length)
            if (index := _get_axis_labels(table, axis)) is not None:
                model.coords[dim] = tuple(index)
    return changed


def _get_axis_labels(table: Any, axis: int) -> pd.Index | None:
    """Return the labels that a pandas or xarray object has along ``axis``."""
    if isinstance(table, xr.DataArray):
        return table.indexes.get(table.dims[axis])
    return table.axes[axis] if isinstance(table, pd.Series | pd.DataFrame) else None
