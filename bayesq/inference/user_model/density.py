"""A model's log density and gradient as one compiled function of a flat vector."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.gradient import NullTypeGradError
from pytensor.graph.traversal import ancestors, walk

from bayesq.errors import NotApplicableError
from bayesq.inference.user_model.discrete import MAX_ENUMERATED_TERMS, Enumeration
from bayesq.inference.user_model.graph import (
    ModelGraph,
    Observations,
    RowFunction,
    flatten_tensors,
)
from bayesq.inference.user_model.hessian import HessianStructure, Objective, evaluate_block
from bayesq.inference.user_model.reparametrization import Reparametrization
from bayesq.lazy_imports import pm
from bayesq.symbolic.derivatives import Graph, build_gradient
from bayesq.symbolic.graphs import Tensor, compile_graph, is_symbolic
from bayesq.symbolic.sparsity import GraphSparsity
from bayesq.symbolic.unknowns import substitute_variables
from bayesq.validation import Floats, Mask


class LogDensity:
    """The sum of the log terms ``term_names``, with the discrete variables summed out.

    Its argument is the graph's unconstrained point or, if ``is_reparametrized``, the coordinates of
    a `Reparametrization`. Otherwise the Jacobian has a weight, and ``|x|`` a smoothing width.
    """

    def __init__(
        self,
        graph: ModelGraph,
        observations: Observations,
        term_names: Sequence[str],
        *,
        is_reparametrized: bool = False,
    ) -> None:
        self.graph, self.observations, self.term_names = graph, observations, term_names
        self.reparametrization = Reparametrization(graph, observations, is_reparametrized)
        self.is_reparametrized = is_reparametrized
        self._settings = pt.tensor(dtype="float64", shape=(2,))
        self.size = self.reparametrization.size
        self.initial_position = self.reparametrization.pad_points(graph.initial_point)
        self.is_transformed = self.build_mask([n for n, t in graph.transforms.items() if t])

    def build_mask(self, names: Sequence[str]) -> Mask:
        """Return the mask of the position's entries that belong to the variables ``names``."""
        return self.reparametrization.pad_points(self.graph.point.build_mask(names))

    @cached_property
    def enumeration(self) -> Enumeration | None:
        """None if there is no discrete variable, or if they cannot be summed out."""
        has_discrete = self.graph.discrete_names
        return Enumeration.from_graph(self.graph, self.term_names) if has_discrete else None

    @property
    def has_kinks(self) -> bool:
        """Whether the density holds an absolute value, as that of a Laplace prior does."""
        return bool(self._absolute_values)

    def find_obstacle(self) -> str | None:
        """Return why the density has no gradient, if it has none."""
        if self.graph.discrete_names and self.enumeration is None:
            return (
                f"The discrete variables {self.graph.discrete_names} cannot be summed out: their "
                f"support is not finite and constant, or needs over {MAX_ENUMERATED_TERMS:,} terms."
            )
        return None if self._function else "An operation in the model has no gradient."

    def build_objective(
        self,
        *,
        sites: Floats | None = None,
        has_jacobian: bool = True,
        smoothing: float = 0.0,
        is_free: Mask | None = None,
        point: Floats | None = None,
    ) -> Objective:
        """Return the density of the entries ``is_free``, with the others fixed at ``point``."""
        if obstacle := self.find_obstacle():
            raise NotApplicableError(f"{obstacle} Only bq.sample applies to this model.")
        settings = np.array([has_jacobian, smoothing], float) if sites is None else sites
        evaluate = partial(self.evaluate, settings)
        if is_free is None or point is None:
            is_free = np.ones(self.size, bool)
        else:
            evaluate = partial(evaluate_block, evaluate, is_free, point)
        if (key := is_free.tobytes()) not in self._structures:
            is_white = self.build_mask([each.name for each in self.reparametrization.processes])
            self._structures[key] = HessianStructure.from_sparsity(
                self._sparsity, is_free, self.is_reparametrized, is_white
            )
        return Objective(evaluate, self._structures[key], self.is_transformed[is_free])

    def convert_to_points(self, positions: Floats, sites: Floats) -> Floats:
        """Return the unconstrained point of each row of reparametrized coordinates."""
        if self.reparametrization.processes:
            return np.array([self._function(position, sites)[2] for position in positions])
        return (
            self._point_function(positions, sites)[0]
            if self.reparametrization.effects
            else positions
        )

    def convert_to_states(self, points: Floats, rng: np.random.Generator | None) -> Floats:
        """Return the state of each unconstrained point, with discrete values drawn given it.

        Without ``rng`` they are at their conditional mode.
        """
        if self.enumeration is None:
            return self._state_function(points)[0]
        states = np.empty((len(points), self.graph.state.size))
        is_discrete = self.graph.state.build_mask(self.graph.discrete_names)
        step = max(MAX_ENUMERATED_TERMS // self.enumeration.configurations.size, 1)
        for start in range(0, len(points), step):
            block = slice(start, start + step)
            states[block, ~is_discrete], log_joints = self._state_function(points[block])
            states[block, is_discrete] = [
                self.enumeration.select_values(x, rng) for x in log_joints
            ]
        return states

    def __getstate__(self) -> dict[str, Any]:
        names = ("graph", "observations", "term_names", "is_reparametrized")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        LogDensity.__init__(self, **state)

    def evaluate(self, settings: Floats, position: Floats) -> tuple[float, Floats]:
        """Return the log density and its gradient; ``-inf`` wherever either is undefined."""
        value, gradient, *_ = self._function(position, settings)
        # A squared norm is finite only if all of its terms are.
        return (
            (float(value), gradient)
            if math.isfinite(float(value) + gradient.dot(gradient))
            else (-np.inf, np.zeros(self.size))
        )

    @cached_property
    def _structures(self) -> dict[bytes, HessianStructure]:
        """The Hessian structures, by mask of free entries."""
        return {}

    @cached_property
    def _log_density(self) -> Tensor:
        """In terms of the graph's value placeholders, without the Jacobian."""
        summed_out = self.enumeration.term_names if self.enumeration else ()
        terms = [self.graph.log_terms[n].sum() for n in self.term_names if n not in summed_out]
        return pt.add(*terms, self.enumeration.log_marginal if self.enumeration else 0.0)

    @cached_property
    def _absolute_values(self) -> list[Tensor]:
        """The absolute values of free variables' expressions that make the density nonsmooth."""
        values = {self.graph.values[name] for name in self.graph.point.placeholders}
        return [
            v
            for v in walk([self._log_density], _list_differentiated_inputs)
            if _has_scalar_op(v, scalar.Abs) and not values.isdisjoint(ancestors([v]))
        ]

    @cached_property
    def _graph(self) -> tuple[list[Tensor], Tensor]:
        """The inputs (position, settings) and the log density."""
        graph, value, reparametrization = self.graph, self._log_density, self.reparametrization
        if self.is_reparametrized:
            blocks, log_jacobian = reparametrization.blocks
            inputs = [reparametrization.position, reparametrization.sites]
            value = value + graph.log_jacobian + log_jacobian
        else:
            blocks, inputs = graph.point.blocks, [graph.point.vector, self._settings]
            weight, width = self._settings
            smoothed = {
                v: pt.sqrt(v.owner.inputs[0] ** 2 + width**2 + 1e-300).astype(v.dtype)
                for v in self._absolute_values
            }
            value = substitute_variables([value], smoothed)[0] + weight * graph.log_jacobian
        outputs = substitute_variables(graph.unconstrain_expressions([value]), blocks)
        return inputs, graph.bind_observations(outputs, self.observations)[0]

    @cached_property
    def _function(self) -> Any:
        """The compiled value and gradient; None if an operation has no gradient."""
        inputs, value = self._graph
        # A process's solves would be slow in NumPy, and compiling them again takes seconds.
        outputs = [value, self._point] if self.reparametrization.processes else [value]
        try:
            return compile_graph(inputs, outputs, derive=append_gradient)
        except NotImplementedError, NullTypeGradError:
            return None

    def find_sparsity(self, others: Sequence[Tensor] = ()) -> GraphSparsity:
        """Return the sparsity of the density together with other expressions of its argument."""
        (vector, settings), value = self._graph
        values = {vector: self.initial_position, settings: np.zeros(settings.type.shape)}
        with np.errstate(all="ignore"):
            return GraphSparsity([value, *others], vector, values)

    @cached_property
    def _sparsity(self) -> GraphSparsity:
        """The sparsity of the density alone."""
        return self.find_sparsity()

    @cached_property
    def _point(self) -> Tensor:
        """The unconstrained point in terms of the position and the sites."""
        blocks = self.reparametrization.blocks[0]
        return self.graph.bind_observations(
            [flatten_tensors(list(blocks.values()))], self.observations
        )[0]

    @cached_property
    def _point_function(self) -> RowFunction:
        """From positions and sites to points."""
        return RowFunction(
            self.reparametrization.position, [self._point], self.reparametrization.sites
        )

    @cached_property
    def _state_function(self) -> Callable[[Floats], list[Floats]]:
        """From points to the continuous values, and the discrete ones' log joint."""
        graph = self.graph
        outputs = [flatten_tensors([graph.values[name] for name in graph.point.placeholders])]
        outputs += [self.enumeration.log_joint] if self.enumeration else []
        outputs = substitute_variables(graph.unconstrain_expressions(outputs), graph.point.blocks)
        return RowFunction(graph.point.vector, graph.bind_observations(outputs, self.observations))


def append_gradient(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """Insert the gradient of the first output in the first input, as the second output."""
    value = pm.pytensorf.rewrite_pregrad(outputs[0])
    return inputs, [value, build_gradient(value, inputs[0]), *outputs[1:]]


def _list_differentiated_inputs(variable: Tensor) -> list[Tensor]:
    """Return the inputs through which an absolute value can make ``variable`` nonsmooth.

    PyMC also takes absolute values in parameter checks, which are Boolean, and in ``log |x|`` and
    ``|tau| ** -0.5``, which are smooth wherever they are finite.
    """
    if variable.owner is None or "float" not in getattr(variable, "dtype", "float"):
        return []
    inputs = variable.owner.inputs
    has_pole = _has_scalar_op(variable, scalar.Log)
    if _has_scalar_op(variable, scalar.Pow):
        exponent = pt.get_underlying_scalar_constant_value(inputs[1], raise_not_constant=False)
        has_pole = not is_symbolic(exponent) and exponent < 0
    return inputs[0].owner.inputs if has_pole and _has_scalar_op(inputs[0], scalar.Abs) else inputs


def _has_scalar_op(variable: Tensor, op_type: type) -> bool:
    """Whether ``variable`` is the result of an elementwise operation of this type."""
    return isinstance(getattr(variable.owner and variable.owner.op, "scalar_op", None), op_type)
