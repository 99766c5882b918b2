"""Arrays that are either NumPy or PyTensor, and functions compiled once per kind of graph."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode, get_mode
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, ARange, Eye, Join, Nonzero, Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import Repeat, Unique
from pytensor.tensor.shape import Reshape, Shape, Shape_i
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)
from pytensor.tensor.utils import safe_signature
from scipy import sparse

from bayesq.symbolic.interpreter import interpret_graph

type Tensor = Any
type Array = Any  # a NumPy array when all parameters are known, else a PyTensor expression
type ArrayFunction = Callable[..., list[np.ndarray]]
type GraphTransform = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]

_PARAMETER_CHECK_REWRITE = "local_check_parameter_to_ninf_switch"
_BATCHED_INDEXING = ("local_blockwise_of_subtensor", "local_blockwise_inc_subtensor")
_MAX_RESTABILIZED_NODES = 600  # stabilizing a larger derivative graph takes seconds
_MAX_DISTRIBUTED_NODES = 150  # on a larger graph the distributive rewrite takes seconds
# Rewrites such as log(1 + x) -> log1p(x) must still see these.
_ALGEBRAIC_CONSTANTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, np.inf, -np.inf)


def is_symbolic(*values: Any) -> bool:
    """Whether any value is a PyTensor variable."""
    return any(isinstance(value, Variable) for value in values)


def get_namespace(*values: Any) -> Any:
    """`pytensor.tensor` if any value is symbolic, else `numpy`."""
    return pt if is_symbolic(*values) else np


def concatenate_arrays(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Join arrays of either kind."""
    if len(arrays) == 1:
        return arrays[0]
    if not is_symbolic(*arrays):
        return np.concatenate(arrays, axis=axis)
    lookups = [_decompose_lookup(array) for array in arrays]
    if None in lookups:
        return pt.concatenate(arrays, axis=axis)
    # The values of a stencil are a few numbers repeated: join those, and repeat them once.
    tables, indices = zip(*lookups, strict=True)
    starts = np.cumsum([0, *(index.max(initial=-1) + 1 for index in indices)])
    tables = [
        table[: end - start] for table, start, end in zip(tables, starts, starts[1:], strict=False)
    ]
    positions = np.concatenate([i + s for i, s in zip(indices, starts, strict=False)])
    return take_entries(pt.concatenate(tables), positions)


def take_entries(array: Array, index: np.ndarray) -> Array:
    """``array[index]``. PyTensor would inspect a NumPy index entry by entry, in Python."""
    return array[pt.constant(index) if is_symbolic(array) else index]


def _decompose_lookup(array: Array) -> tuple[Array, np.ndarray] | None:
    """A vector as ``table[index]`` with a known index, if it is one."""
    if array.ndim != 1:
        return None
    if not is_symbolic(array):
        return np.unique(array, return_inverse=True)
    node = array.owner
    if node is None or not isinstance(node.op, AdvancedSubtensor) or len(node.inputs) != 2:
        return None
    table, index = node.inputs
    is_plain = table.ndim == 1 and isinstance(index, Constant) and index.data.dtype.kind == "i"
    return (table, index.data) if is_plain and index.data.min(initial=0) >= 0 else None


def compact_lookup(vector: Array, size: int) -> tuple[Array, np.ndarray]:
    """A vector as ``table[index]``, with its elementwise operations applied to the short table."""
    if not is_symbolic(vector) or isinstance(vector, Constant):
        values = vector.data if is_symbolic(vector) else vector
        return np.unique(np.broadcast_to(values, size), return_inverse=True)
    if vector.type.broadcastable[0]:
        return vector, np.zeros(size, np.intp)
    node, index = vector.owner, np.arange(size)
    if node is not None and isinstance(node.op, Elemwise):
        tables, indices = zip(*(compact_lookup(each, size) for each in node.inputs), strict=True)
        combinations, index = np.unique(indices, axis=1, return_inverse=True)
        return node.op(*map(take_entries, tables, combinations, strict=True)), index
    if node is not None and isinstance(node.op, Join) and vector.type.shape == (size,):
        parts = [compact_lookup(each, each.type.shape[0]) for each in node.inputs]
        vector = concatenate_arrays([take_entries(*part) for part in parts])
    while is_symbolic(vector) and (lookup := _decompose_lookup(vector)) is not None:
        vector, index = lookup[0], lookup[1][index]
    return vector, index


def stack_arrays(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Stack arrays of either kind along a new axis."""
    return get_namespace(*arrays).stack(list(arrays), axis=axis)


def broadcast_array(array: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast an array of either kind."""
    return get_namespace(array).broadcast_to(array, shape)


def vectorize_outputs(outputs: Sequence[Tensor], batches: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """``outputs`` over the leading axes of ``batches``, which replace some of their inputs.

    A failed check of a distribution's parameters gives -inf in its own row. PyTensor would check
    the batch as a whole, so that one overflow would rule out every row. A graph whose shapes or
    control flow depend on the values is evaluated row by row.
    """
    replacements: dict[Tensor, Tensor] = {}
    varying, needs_loop = set(batches), False
    for node in toposort(outputs, blockers=batches):
        operands = [replacements.get(variable, variable) for variable in node.inputs]
        if getattr(node.op, "can_be_replaced_by_ninf", False):  # PyMC's CheckParameterValue
            value, *conditions = operands
            for condition in conditions:
                value = pt.switch(condition, value, -np.inf)
            replacements[node.outputs[0]] = value
        elif isinstance(node.op, IfElse) and len(operands) == 3 and not node.outputs[0].ndim:
            replacements[node.outputs[0]] = pt.switch(*operands)
        elif isinstance(node.op, Shape_i):  # PyTensor would evaluate these two row by row
            replacements[node.outputs[0]] = Shape()(operands[0])[node.op.i]
        elif isinstance(node.op, Alloc) and varying.intersection(node.inputs) == {node.inputs[0]}:
            zeros = pt.specify_shape(pt.zeros(operands[1:]), node.outputs[0].type.shape)
            replacements[node.outputs[0]] = pt.second(zeros, operands[0])
        else:
            needs_loop = needs_loop or _is_data_dependent(node, varying)
            if any(variable in replacements for variable in node.inputs):
                rebuilt = node.op.make_node(*operands).outputs
                replacements.update(zip(node.outputs, rebuilt, strict=True))
        if not (varying.isdisjoint(node.inputs) or isinstance(node.op, Shape | Shape_i)):
            varying.update(node.outputs)
    outputs = [replacements.get(output, output) for output in outputs]
    if not needs_loop:
        with suppress(NotImplementedError):  # PyTensor has no batched form of some operation
            return list(vectorize_graph(outputs, batches))
    return _build_row_loop(outputs, batches)


def add_batch_axis(
    inputs: list[Tensor], outputs: list[Tensor], lengths: Sequence[int | None]
) -> tuple[list[Tensor], list[Tensor]]:
    """The graph for float inputs with a new leading axis, of static length one or None."""
    pairs = zip(inputs, lengths, strict=True)
    batches = {v: pt.tensor(dtype="float64", shape=(n, *v.type.shape)) for v, n in pairs}
    return list(batches.values()), vectorize_outputs(outputs, batches)


def _is_data_dependent(node: Apply, varying: set[Tensor]) -> bool:
    """Whether ``varying`` values decide the node's control flow or the shape of its outputs."""
    op, kinds = node.op, [v.type.dtype[0] if v in varying else "" for v in node.inputs]
    if isinstance(op, IfElse | Scan | Nonzero | Unique | ARange | Eye):
        return any(kinds)
    if isinstance(op, AdvancedSubtensor | AdvancedIncSubtensor):
        return "b" in kinds[1:]
    if isinstance(op, Subtensor | IncSubtensor):
        has_slices = any(isinstance(each, slice) and each != slice(None) for each in op.idx_list)
        return has_slices and "i" in kinds[1:]
    return isinstance(op, Alloc | Reshape | Repeat | Split) and any(kinds[1:])


def _build_row_loop(outputs: list[Tensor], batches: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The graph as one operation that is applied to each row of ``batches``."""
    inputs = [v for v in graph_inputs(outputs, batches) if not isinstance(v, Constant)]
    placeholders = {variable: variable.type() for variable in inputs}
    core = OpFromGraph(list(placeholders.values()), clone_replace(outputs, placeholders))
    signature = safe_signature([v.type.ndim for v in inputs], [v.type.ndim for v in outputs])
    return (
        Blockwise(core, signature=signature).make_node(*(batches.get(v, v) for v in inputs)).outputs
    )


def compile_graph(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    *,
    native: bool = True,
    derive: GraphTransform | None = None,
    batch_lengths: tuple[int | None, ...] | None = None,
) -> Callable[..., list[np.ndarray]]:
    """A function from ``inputs`` to ``outputs``; graphs that differ only in data share the code.

    ``native=False`` interprets the graph with NumPy, which starts at once and suits one call on
    a large batch. ``derive`` maps (inputs, outputs) to the pair to compile, such as gradients,
    and ``batch_lengths`` then applies `add_batch_axis`; both run only when the structure is new.
    Arguments must be arrays of exactly the inputs' types.
    A failed check of a distribution's parameters gives -inf. The result is thread-safe.
    """
    structure = _GraphStructure(list(inputs), list(outputs))
    prepare, function = _compile_structure(structure, native, derive, batch_lengths)
    data = [
        np.asarray(each.get_value() if _is_shared(each) else each.data) for each in structure.data
    ]
    structure.release_graph()
    prepared = prepare(*data)
    if native:  # Numba compiles again for each memory layout, and for read-only arrays
        prepared = [np.require(each, requirements=["C", "W"]) for each in prepared]
    return lambda *arguments: function(*arguments, *prepared)


class _GraphStructure:
    """A graph, compared by its structure and not by the data in its constants."""

    def __init__(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Traverse the graph, and collect its key and its ``data``."""
        self.inputs, self.outputs = inputs, outputs
        self.data: list[Tensor] = []
        self.nodes = list(toposort(outputs, blockers=inputs))
        self._numbers = {variable: number for number, variable in enumerate(inputs)}
        key: list[Hashable] = [variable.type for variable in inputs]
        for node in self.nodes:
            key.append((node.op, *map(self._identify_variable, node.inputs)))
            for output in node.outputs:
                self._numbers[output] = len(self._numbers)
        self.key = (*key, *map(self._identify_variable, outputs))

    def _identify_variable(self, variable: Tensor) -> Hashable:
        """The key of an operand. Data is identified by its type, and appended to ``data``."""
        if variable in self._numbers:
            return self._numbers[variable]
        if not _is_shared(variable):
            if not isinstance(variable, Constant) or sparse.issparse(variable.data):
                return variable
            if not _is_data(variable):
                if not isinstance(variable.type, pt.TensorType):
                    return variable.signature()
                return variable.type, variable.data.shape, variable.data.tobytes()
        self._numbers[variable] = len(self._numbers)
        self.data.append(variable)
        return variable.type.dtype, variable.type.broadcastable

    def release_graph(self) -> None:
        """Keep the key alone, so that the cache retains no arrays."""
        del self.inputs, self.outputs, self.data, self.nodes, self._numbers

    def __hash__(self) -> int:
        """The hash of the key."""
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        """Whether the keys are equal."""
        return isinstance(other, _GraphStructure) and self.key == other.key


def _is_shared(variable: Tensor) -> bool:
    """Whether it is a shared dense array."""
    return isinstance(variable, SharedVariable) and type(variable.type) is pt.TensorType


def _is_data(constant: Tensor) -> bool:
    """Whether a constant can be an argument of the compiled function."""
    if not isinstance(constant.type, pt.TensorType):
        return False
    data = np.asarray(constant.data)
    if data.size != 1:
        # Short integer vectors are shapes, which some Ops need to know while compiling.
        return data.size > 3 or data.dtype.kind == "f"
    return data.dtype.kind == "f" and data.item() not in _ALGEBRAIC_CONSTANTS


@lru_cache(maxsize=256)
def _compile_structure(
    structure: _GraphStructure,
    native: bool,
    derive: GraphTransform | None,
    batch_lengths: tuple[int | None, ...] | None,
) -> tuple[ArrayFunction, ArrayFunction]:
    """A function of the data alone, and one of the inputs and the results of the first."""
    slots = [
        pt.tensor(dtype=c.dtype, shape=[1 if one else None for one in c.type.broadcastable])
        for c in structure.data
    ]
    inputs = [variable.type() for variable in structure.inputs]
    replacements = dict(zip([*structure.inputs, *structure.data], [*inputs, *slots], strict=True))
    for node in structure.nodes:
        operands = [replacements.get(variable, variable) for variable in node.inputs]
        rebuilt = node.op.make_node(*operands).outputs
        replacements.update(zip(node.outputs, rebuilt, strict=True))
    outputs = [replacements.get(variable, variable) for variable in structure.outputs]
    if derive is not None:
        inputs, outputs = derive(inputs, outputs)
    if batch_lengths is not None:
        inputs, outputs = add_batch_axis(inputs, outputs, batch_lengths)
    # A query for a rewrite that PyMC has yet to register reserves its name, so `import pymc` fails.
    checks = [_PARAMETER_CHECK_REWRITE] if "pymc" in sys.modules else []
    if native:
        prepare, prepared, outputs = _hoist_data_subgraphs(inputs, slots, outputs)
        mode = get_mode("NUMBA").including(*checks)
        function = pytensor.function([*inputs, *prepared], outputs, mode, on_unused_input="ignore")
        kernel = function.vm.jit_fn  # unlike the wrapper, it has no shared storage
        return prepare, lambda *arguments: [np.asarray(result) for result in kernel(*arguments)]
    graph = FunctionGraph(outputs=outputs, copy_inputs=False)
    # Derivatives come from a graph that is stabilized already, and a long one would take seconds.
    is_long = derive is not None and len(graph.apply_nodes) > _MAX_RESTABILIZED_NODES
    rewrites = (*(_BATCHED_INDEXING if is_long else ["stabilize"]), *checks)
    mode = Mode("py", "fast_compile").including(*rewrites)
    if len(graph.apply_nodes) > _MAX_DISTRIBUTED_NODES:
        mode = mode.excluding("local_greedy_distributor")
    mode.optimizer.rewrite(graph)
    prepare, prepared, outputs = _hoist_data_subgraphs(inputs, slots, graph.outputs)
    return prepare, interpret_graph([*inputs, *prepared], outputs)


def _hoist_data_subgraphs(
    inputs: list[Tensor], slots: list[Tensor], outputs: list[Tensor]
) -> tuple[ArrayFunction, list[Tensor], list[Tensor]]:
    """Split off what depends on the data in ``slots`` alone, such as ``gammaln(y + 1)``.

    Returns its function, new inputs for its results, and the outputs in terms of these.
    """
    varying, derived, used = set(inputs), set(slots), list(outputs)
    for node in toposort(outputs, blockers=inputs):
        # A check stays for its rewrite, and a view would become a full array.
        is_hoistable = not isinstance(node.op, Alloc) and all(
            isinstance(each.type, pt.TensorType) for each in node.outputs
        )
        is_hoistable &= not hasattr(node.op, "can_be_replaced_by_ninf")
        if not (is_hoistable and varying.isdisjoint(node.inputs)):
            varying.update(node.outputs)
            used += node.inputs
        elif not derived.isdisjoint(node.inputs):
            derived.update(node.outputs)
    frontier = {variable: variable.type() for variable in used if variable in derived}
    prepare = interpret_graph(slots, list(frontier))
    return prepare, list(frontier.values()), clone_replace(outputs, frontier)
