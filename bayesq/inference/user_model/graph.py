"""A snapshot of a PyMC model as pure graphs of its variables' values."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import NoneType
from typing import Any, Self

import cloudpickle
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from bayesq.errors import ImproperDistributionError, NotApplicableError
from bayesq.lazy_imports import pm
from bayesq.symbolic.graphs import Tensor, compile_graph, vectorize_outputs
from bayesq.symbolic.interpreter import interpret_graph
from bayesq.symbolic.unknowns import get_default_transform, is_data, substitute_variables
from bayesq.validation import Floats

_MIN_BATCH_ROWS = 200  # fewer are evaluated sooner than their graph is vectorized
_BATCH_ELEMENTS = 500_000  # of one intermediate array: 4 MB

type Observations = Mapping[str, np.ndarray]


class VectorLayout:
    """Named arrays, stored one after the other in the flat vector ``vector``."""

    def __init__(self, placeholders: Mapping[str, Tensor]) -> None:
        self.placeholders = dict(placeholders)
        ends = np.cumsum([0, *(np.prod(v.type.shape, dtype=int) for v in placeholders.values())])
        self.slices = dict(
            zip(placeholders, map(slice, ends[:-1], ends[1:], strict=True), strict=True)
        )
        self.size = int(ends[-1])
        self.vector = pt.tensor(dtype="float64", shape=(self.size,))

    @cached_property
    def blocks(self) -> dict[Tensor, Tensor]:
        """Each placeholder as an expression of ``vector``."""
        return {v: self.slice_vector(self.vector, name) for name, v in self.placeholders.items()}

    def slice_vector(self, vector: Tensor, name: str) -> Tensor:
        """Return the block ``name`` of ``vector``, with the type of its placeholder."""
        placeholder, block = self.placeholders[name], self.slices[name]
        start, stop = int(block.start), int(block.stop)
        values = vector[start:stop] if placeholder.ndim else vector[start]
        values = values.reshape(placeholder.type.shape) if placeholder.ndim > 1 else values
        return pt.specify_shape(values, placeholder.type.shape).astype(placeholder.dtype)

    def split_array(self, array: Floats) -> dict[str, np.ndarray]:
        """Return the blocks of the last axis of ``array``, shaped and typed as the placeholders."""
        return {
            name: array[..., self.slices[name]]
            .reshape(array.shape[:-1] + v.type.shape)
            .astype(v.dtype)
            for name, v in self.placeholders.items()
        }

    def build_mask(self, names: Sequence[str]) -> np.ndarray:
        """Return the mask of the entries of the variables ``names``."""
        counts = [block.stop - block.start for block in self.slices.values()]
        return np.repeat([name in names for name in self.slices], counts).astype(bool)

    def get_name(self, index: int) -> str:
        """Return the name of the variable that holds entry ``index``."""
        return next(name for name, block in self.slices.items() if index < block.stop)


class ModelGraph:
    """The graphs of a private copy of a model, which later changes to the original do not affect.

    Attributes
    ----------
    values
        A placeholder for the value of each free and each observed variable.
    state
        The layout of the free variables' values.
    point
        The layout of the continuous free variables in PyMC's unconstrained coordinates.
    """

    def __init__(self, pickled_model: bytes) -> None:
        self.pickled_model = pickled_model
        self.model = model = self.copy_model()
        self.observations = {
            rv.name: _evaluate_once([model.rvs_to_values[rv]])[0] for rv in model.observed_RVs
        }
        self.transforms = {rv.name: model.rvs_to_transforms[rv] for rv in model.free_RVs}
        self.discrete_names = [rv.name for rv in model.free_RVs if "float" not in rv.dtype]
        self.initial_values, unconstrained = self._compute_initial_values()
        self.values = {
            name: pt.TensorType(model[name].dtype, value.shape)(name)
            for name, value in (self.initial_values | self.observations).items()
        }
        continuous = {n: v for n, v in unconstrained.items() if n not in self.discrete_names}
        self.state = VectorLayout({name: self.values[name] for name in self.initial_values})
        self.point = VectorLayout(
            {n: pt.tensor(dtype="float64", shape=v.shape) for n, v in continuous.items()}
        )
        self.initial_state = flatten_arrays(list(self.initial_values.values()))
        self.initial_point = flatten_arrays(list(continuous.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelGraph, (self.pickled_model,)

    @classmethod
    def from_prior(cls, graph: ModelGraph) -> Self:
        """Return the graph of the model without its observed variables."""
        model = graph.copy_model()
        if (
            graph.find_parents(
                [graph.log_terms[n] for n in graph.log_terms if n not in graph.observations]
            )
            & graph.observations.keys()
        ):
            raise NotApplicableError(
                "A prior or a potential depends on an observed variable, so the model has no prior "
                "apart from its data."
            )
        model.observed_RVs.clear()
        return cls(cloudpickle.dumps(model))

    def copy_model(self, observations: Observations | None = None) -> pm.Model:
        """Return a new copy of the model, with its own data containers."""
        model = cloudpickle.loads(self.pickled_model)
        if observations is None or observations is self.observations:
            return model
        return pm.observe(model, dict(observations))

    @cached_property
    def log_terms(self) -> dict[str, Tensor]:
        """The elementwise log density of each variable and potential, in terms of `values`."""
        pairs = {self.model[name]: value for name, value in self.values.items()}
        terms = pm.logprob.basic.conditional_logp(pairs, warn_rvs=False)
        potentials = self.replace_variables(self.model.potentials)
        return {name: terms[value] for name, value in self.values.items()} | {
            variable.name: term
            for variable, term in zip(self.model.potentials, potentials, strict=True)
        }

    @cached_property
    def log_jacobian(self) -> Tensor:
        """The log Jacobian determinant of the map from `point` to the variables' values."""
        terms = [
            transform.log_jac_det(free, *self.get_inputs(name)).sum()
            for name, free in self.point.placeholders.items()
            if (transform := self.transforms[name]) is not None
        ]
        return sum(terms, pt.constant(0.0, dtype="float64"))

    def replace_variables(self, expressions: Sequence[Tensor]) -> list[Tensor]:
        """Return expressions of the model's random variables as expressions of `values`."""
        return substitute_variables(expressions, {self.model[n]: v for n, v in self.values.items()})

    def get_inputs(self, name: str) -> list[Tensor]:
        """Return the inputs of a variable's distribution, in terms of `values`."""
        return self.replace_variables(self.model[name].owner.inputs)

    def get_parameters(self, name: str) -> list[Tensor]:
        """Return the parameters of a variable's distribution, in terms of `values`."""
        node = self.model[name].owner
        return self.replace_variables(node.op.dist_params(node))

    def find_parents(self, expressions: Sequence[Tensor]) -> set[str]:
        """Return the names of the `values` that occur in ``expressions``."""
        return {v.name for v in set(self.values.values()).intersection(ancestors(expressions))}

    def unconstrain_expressions(self, expressions: Sequence[Tensor]) -> list[Tensor]:
        """Return expressions of `values` in terms of the placeholders of `point`."""
        return substitute_variables(expressions, self._constrained_values)

    def build_state_function(
        self, expressions: Sequence[Tensor], observations: Observations
    ) -> Callable[[Floats], list[Floats]]:
        """Return a function that evaluates expressions of `values` on each row of a state array."""
        outputs = self.bind_observations(
            substitute_variables(expressions, self.state.blocks), observations
        )
        return RowFunction(self.state.vector, outputs)

    def bind_observations(
        self, outputs: Sequence[Tensor], observations: Observations
    ) -> list[Tensor]:
        """Substitute ``observations``, and precompute all that depends on no other input."""
        return _fold_constants(outputs, {self.values[name]: y for name, y in observations.items()})

    def convert_to_points(self, states: Floats) -> Floats:
        """Return the unconstrained coordinates of each row of ``states``."""
        return self._point_function(states)[0]

    @property
    def is_prior_generative(self) -> bool:
        """Whether ancestral sampling gives the prior: it ignores potentials and transforms."""
        are_default = (
            type(self.transforms[rv.name]) in (NoneType, type(get_default_transform(rv)))
            for rv in self.model.free_RVs
        )
        return all(are_default) and not self.model.potentials

    def check_proper_prior(self) -> None:
        """Raise if a free variable has a flat prior."""
        if flat := self.flat_names:
            raise ImproperDistributionError(
                f"The variable {flat[0]!r} has a flat prior, which cannot be sampled. Give it a "
                "proper prior."
            )

    def draw_observations(self, state: Floats, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draw all observed variables jointly, given the free ones."""
        try:
            values = _reseed_function(self._observation_function, rng)(state)
        except NotImplementedError as error:
            raise NotApplicableError(
                f"An observed variable cannot be simulated ({error}). Give its CustomDist a "
                "random or dist argument."
            ) from error
        return dict(zip(self.observations, values, strict=True))

    def draw_initial_states(self, count: int, rng: np.random.Generator) -> Floats:
        """Sample ancestrally, with a unit normal around the initial value for a flat prior."""
        function = _reseed_function(self._prior_function, rng)
        with np.errstate(all="ignore"):
            return np.array([flatten_arrays(function()) for _ in range(count)])

    @cached_property
    def _observation_function(self) -> Any:
        """From a state to a joint draw of the observed variables."""
        values = {self.model[n]: self.state.blocks[v] for n, v in self.state.placeholders.items()}
        outputs = substitute_variables(self.model.observed_RVs, values)
        return pm.compile(
            [self.state.vector], outputs, mode="FAST_COMPILE", on_unused_input="ignore"
        )

    @property
    def flat_names(self) -> list[str]:
        """The free variables whose prior cannot be sampled."""
        improper = (pm.Flat, pm.HalfFlat, pm.ICAR)
        return [rv.name for rv in self.model.free_RVs if isinstance(rv.owner.op, improper)]

    @cached_property
    def _prior_function(self) -> Any:
        """Draws the free variables ancestrally."""
        substitutes = {}
        for name in self.flat_names:
            start, variable = self.initial_values[name], self.model[name]
            noise = pm.Normal.dist(shape=start.shape)
            is_positive = isinstance(variable.owner.op, pm.HalfFlat)
            substitutes[variable] = start * pt.exp(noise) if is_positive else start + noise
        outputs = substitute_variables(self.model.free_RVs, substitutes)
        return pm.compile([], outputs, mode="FAST_COMPILE")

    @cached_property
    def _point_function(self) -> Callable[[Floats], list[Floats]]:
        """From states to unconstrained points."""
        blocks = [
            self.values[name]
            if (transform := self.transforms[name]) is None
            else transform.forward(self.values[name], *self.get_inputs(name))
            for name in self.point.placeholders
        ]
        return self.build_state_function([flatten_tensors(blocks)], self.observations)

    @cached_property
    def _constrained_values(self) -> dict[Tensor, Tensor]:
        """Each continuous value in terms of the placeholders of `point`."""
        values: dict[Tensor, Tensor] = {}
        for name, free in self.point.placeholders.items():
            value = free
            if (transform := self.transforms[name]) is not None:
                value = transform.backward(
                    free, *substitute_variables(self.get_inputs(name), values)
                )
            placeholder = self.values[name]
            values[placeholder] = pt.specify_shape(value, placeholder.type.shape).astype(
                placeholder.dtype
            )
        return values

    def _compute_initial_values(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Return PyMC's initial point, constrained and unconstrained."""
        model, results = self.model, []
        for is_transformed in (False, True):
            expressions = pm.initial_point.make_initial_point_expression(
                free_rvs=model.free_RVs,
                rvs_to_transforms=model.rvs_to_transforms,
                initval_strategies=model.rvs_to_initial_values,
                return_transformed=is_transformed,
            )
            observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
            values = _evaluate_once(substitute_variables(expressions, observed))
            results.append(dict(zip(self.transforms, values, strict=True)))
        return results[0], results[1]


def flatten_arrays(arrays: Sequence[np.ndarray]) -> Floats:
    """Concatenate all entries as floats."""
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)])


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate all entries as floats."""
    return pt.concatenate([each.ravel().astype("float64") for each in tensors] or [pt.zeros(0)])


class RowFunction:
    """Evaluates ``outputs`` with ``vector`` at each row of an array, without native code.

    All rows share the values of ``parameters``.
    """

    def __init__(self, vector: Tensor, outputs: Sequence[Tensor], *parameters: Tensor) -> None:
        self._vector, self._outputs, self._parameters = vector, outputs, parameters

    def __call__(self, rows: Floats, *parameters: Floats) -> list[Floats]:
        """Return each output with a leading axis of rows."""
        with np.errstate(all="ignore"):
            first = [np.asarray(each)[None] for each in self._single_function(rows[0], *parameters)]
            results = [np.repeat(each, len(rows), axis=0) for each in first]
            if not (rows != rows[0]).any():
                return results
            step = self._batch_size if len(rows) >= _MIN_BATCH_ROWS else 1
            function = self._batch_function if step > 1 else self._single_function
            for start in range(1, len(rows), step):
                index = slice(start, start + step) if step > 1 else start
                for result, value in zip(results, function(rows[index], *parameters), strict=True):
                    result[index] = value
        return results

    @cached_property
    def _single_function(self) -> Callable[..., list[np.ndarray]]:
        """For one row."""
        return compile_graph([self._vector, *self._parameters], self._outputs, native=False)

    @cached_property
    def _batch_function(self) -> Callable[..., list[np.ndarray]]:
        """For a block of rows."""
        batch = pt.tensor(dtype="float64", shape=(None, *self._vector.type.shape))
        return compile_graph(
            [batch, *self._parameters],
            vectorize_outputs(self._outputs, {self._vector: batch}),
            native=False,
        )

    @cached_property
    def _batch_size(self) -> int:
        """The rows whose largest intermediate array fits a block; one if PyTensor would loop."""
        nodes = list(toposort(self._outputs))
        if any(isinstance(node.op, Scan) for node in nodes):
            return 1
        shapes = [
            v.type.shape
            for node in nodes
            for v in node.outputs
            if isinstance(v.type, pt.TensorType)
        ]
        longest = max((n for shape in shapes for n in shape if n), default=1)
        largest = max((math.prod(n or longest for n in shape) for shape in shapes), default=1)
        return max(_BATCH_ELEMENTS // largest, 1)


def _reseed_function(function: Any, rng: np.random.Generator) -> Any:
    """Seed the random generators of a compiled function from ``rng``, and return it."""
    generators = [v for v in function.get_shared() if isinstance(v.type, RandomType)]
    pm.pytensorf.reseed_rngs(generators, int(rng.integers(2**31)))
    return function


def _evaluate_once(expressions: Sequence[Tensor]) -> list[np.ndarray]:
    """Return the values of expressions without inputs."""
    return interpret_graph([], expressions)()


def _fold_constants(outputs: Sequence[Tensor], data: Mapping[Tensor, np.ndarray]) -> list[Tensor]:
    """Replace each maximal constant subgraph by its value.

    Values that depend on ``data`` become shared variables, so that all data sets share the code.
    """
    nodes = list(toposort(outputs))
    shapes = {
        node.outputs[0]: pt.as_tensor(np.array(shape, "int64")[getattr(node.op, "i", ...)])
        for node in nodes
        if isinstance(node.op, Shape | Shape_i) and None not in (shape := node.inputs[0].type.shape)
    }
    outputs = substitute_variables(outputs, shapes)
    is_data_dependent = dict.fromkeys(data, True)
    used = list(outputs)
    for node in toposort(outputs):
        is_fixed = (
            v in is_data_dependent or isinstance(v, Constant) or is_data(v) for v in node.inputs
        )
        if all(is_fixed) and all(isinstance(v.type, pt.TensorType) for v in node.outputs):
            depends = any(is_data_dependent.get(v, False) for v in node.inputs)
            is_data_dependent |= dict.fromkeys(node.outputs, depends)
        else:
            used += node.inputs
    frontier = [v for v in dict.fromkeys(used) if v in is_data_dependent]
    values = interpret_graph(list(data), frontier)(*data.values())
    replacements = {}
    for variable, result in zip(frontier, values, strict=True):
        value = np.array(result, variable.dtype, order="C")
        is_shared = is_data_dependent[variable]
        shape = variable.type.shape
        replacements[variable] = (
            pytensor.shared(value, shape=shape) if is_shared else pt.constant(value)
        )
    return substitute_variables(outputs, replacements)
