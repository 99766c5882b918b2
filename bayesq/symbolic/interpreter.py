"""Evaluation of a PyTensor graph with NumPy, at about a microsecond for each operation.

PyTensor's own Python linker takes twenty times that, and compiling takes seconds.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from importlib import import_module
from threading import RLock
from typing import Any

import numpy as np
import pytensor
from pytensor import scalar
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Join
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.special import LogAddExp, LogSumExp, XLog1PY, XLogY
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor
from scipy import sparse, special

type Step = Callable[..., Any]

_FUNCTION_LOCK = RLock()  # a PyTensor function keeps its arguments in shared storage

_MIN_SCATTER_SIZE = 2_000  # entries; below this, add.at is faster than building a sparse matrix

# Scalar operations that PyTensor would apply entry by entry in Python.
_UFUNCS: dict[type, Step] = {
    scalar.Clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    scalar.Identity: np.copy,
    scalar.Cast: np.copy,
    scalar.Log1mexp: lambda x: np.where(x < -0.7, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    scalar.TriGamma: lambda x: special.zeta(2, x),
    scalar.Softplus: lambda x: np.logaddexp(0.0, x),
    scalar.Second: lambda like, x: np.broadcast_arrays(like, x)[1].copy(),
}
# Operations whose inner graph is numerically stable only after rewriting.
_COMPOSITES: dict[type, Step] = {
    LogAddExp: lambda *terms: np.asarray(reduce(np.logaddexp, terms)),
    XLogY: lambda *pair: np.asarray(special.xlogy(*pair)),
    XLog1PY: lambda *pair: np.asarray(special.xlog1py(*pair)),
}


def interpret_graph(
    inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> Callable[..., list[np.ndarray]]:
    """A function from ``inputs`` to ``outputs``. Floating-point errors give NaN or inf silently."""
    nodes = list(toposort(outputs, blockers=inputs))
    used = [*inputs, *(v for node in nodes for v in (*node.inputs, *node.outputs)), *outputs]
    slots = {variable: slot for slot, variable in enumerate(dict.fromkeys(used))}
    initial = [_get_initial_value(variable, inputs) for variable in slots]
    last_reader = {v: node for node in nodes for v in node.inputs}
    program = [
        (
            _build_step(node),
            [slots[v] for v in node.inputs],
            [slots[v] for v in node.outputs],
            [slots[v] for v in node.inputs if last_reader[v] is node and v not in outputs],
        )
        for node in nodes
    ]
    results = [slots[variable] for variable in outputs]

    def run_program(*arguments: np.ndarray) -> list[np.ndarray]:
        """Execute the steps in order, and release each intermediate after its last use."""
        values = [*arguments, *initial[len(arguments) :]]
        with np.errstate(all="ignore"):
            for step, reads, writes, released in program:
                result = step(*[values[slot] for slot in reads])
                if len(writes) == 1:
                    values[writes[0]] = result
                else:
                    for slot, value in zip(writes, result, strict=True):
                        values[slot] = value
                for slot in released:
                    values[slot] = None
        return [np.asarray(values[slot]) for slot in results]

    return run_program


def _get_initial_value(variable: Any, inputs: Sequence[Variable]) -> Any:
    """The value of a constant or shared variable; None for inputs and intermediates."""
    if isinstance(variable, Constant):
        return variable.data
    if variable.owner is not None or variable in inputs:
        return None
    if not hasattr(variable, "get_value"):
        raise ValueError(f"The expression depends on {variable}, which has no value here.")
    return variable.get_value()


def _build_step(node: Apply) -> Step:
    """The function that computes the outputs of ``node`` from its operands."""
    op = node.op
    if isinstance(op, Elemwise) and (ufunc := _find_ufunc(node)) is not None:
        dtype = np.dtype(node.outputs[0].type.dtype)
        return lambda *operands: np.asarray(ufunc(*operands), dtype)
    if isinstance(core := getattr(op, "core_op", op), LogSumExp):
        axes = tuple(axis + (0 if core is op else op.batch_ndim(node)) for axis in core.axis)
        return lambda x: np.asarray(special.logsumexp(x, axis=axes))
    if type(op) in _COMPOSITES:
        return _COMPOSITES[type(op)]
    if isinstance(op, DimShuffle):
        order = (*op.shuffle, *op.drop)
        index = (
            *(None if axis == "x" else slice(None) for axis in op.new_order),
            *[0] * len(op.drop),
            ...,
        )
        return lambda x: x.transpose(order)[index]
    if isinstance(op, Blockwise) and isinstance(op.core_op, Join):
        return _build_batched_join(op.batch_ndim(node), op.core_op.axis)
    if isinstance(op, Blockwise) and not (op.gufunc_spec or hasattr(op.core_op, "gufunc_spec")):
        return _build_batch_loop(node)
    if isinstance(op, OpFromGraph):
        function = interpret_graph(op.inner_inputs, op.inner_outputs)
        return function if len(node.outputs) > 1 else lambda *operands: function(*operands)[0]
    if isinstance(op, IfElse):
        count = len(node.outputs)
        if count == 1:
            return lambda condition, first, second: first if condition else second
        return lambda condition, *values: values[:count] if condition else values[count:]
    if isinstance(op, AdvancedSubtensor) and _is_along_last_axis(node):
        # In Fortran order, as `_build_batched_join` leaves it, this copies whole rows.
        return lambda x, index: x.T.take(index, axis=0).T
    if _is_last_axis_increment(node):
        return _build_batched_scatter(_build_perform_step(node))
    return _build_perform_step(node)


def _find_ufunc(node: Any) -> Step | None:
    """The NumPy or SciPy function of an elementwise node, if there is one."""
    scalar_op = node.op.scalar_op
    if type(scalar_op) in _UFUNCS:
        return _UFUNCS[type(scalar_op)]
    spec = getattr(scalar_op, "nfunc_spec", None)
    # On small integers NumPy would work in half precision.
    widens = node.outputs[0].dtype == "float64" and all(v.dtype != "float64" for v in node.inputs)
    if spec is None or spec[2] != 1 or widens:
        return None
    module, _, name = spec[0].rpartition(".")
    function = getattr(import_module(module or "numpy"), name)
    return function if len(node.inputs) == spec[1] else lambda *operands: reduce(function, operands)


def _build_batched_join(batch_ndim: int, axis: int) -> Step:
    """Concatenation along a core ``axis``, with broadcast batch axes."""

    def join_arrays(*arrays: np.ndarray) -> np.ndarray:
        """Concatenate."""
        batch = np.broadcast_shapes(*(array.shape[:batch_ndim] for array in arrays))
        filled = [np.broadcast_to(array, batch + array.shape[batch_ndim:]) for array in arrays]
        # In Fortran order the batch is contiguous, which later gathers and kernels prefer.
        return np.concatenate([array.T for array in filled], -1 - batch_ndim - axis).T

    return join_arrays


def _is_along_last_axis(node: Any) -> bool:
    """Whether it indexes a matrix as ``x[:, index]``, by a vector of integers."""
    if node.op.idx_list != (slice(None), 0):
        return False
    *matrices, index = node.inputs
    return all(x.ndim == 2 for x in matrices) and index.ndim == 1 and index.dtype != "bool"


def _is_last_axis_increment(node: Any) -> bool:
    """Whether it is ``x[:, index] += y``, in which repeated indices accumulate."""
    op = node.op
    is_sum = isinstance(op, AdvancedIncSubtensor) and not op.set_instead_of_inc
    return is_sum and not op.ignore_duplicates and _is_along_last_axis(node)


def _build_batched_scatter(fallback: Step) -> Step:
    """``x[:, index] += y`` as a sparse product, which on a batch is far faster than ``add.at``."""

    def scatter_increments(x: np.ndarray, y: np.ndarray, index: np.ndarray) -> np.ndarray:
        """The incremented copy of ``x``."""
        if y.size < _MIN_SCATTER_SIZE or y.shape[1] != len(index):
            return fallback(x, y, index)
        count, width = len(index), x.shape[1]
        sums = sparse.csc_array(
            (np.ones(count), index % width, np.arange(count + 1)), (width, count)
        )
        return x + (sums @ y.T).T

    return scatter_increments


def _build_batch_loop(node: Any) -> Step:
    """A `Blockwise` as a loop over its core; PyTensor's own loop is not thread-safe."""
    batch_ndim, count = node.op.batch_ndim(node), len(node.outputs)
    core = _build_step(node.op._create_dummy_core_node(node.inputs))
    compute_batch = getattr(node.op.core_op, "compute_batch", None)

    def apply_to_batch(*arrays: np.ndarray) -> Any:
        """Apply the core to each batch element, unless the Op has a batched form."""
        if batch_ndim == 1 and compute_batch and (result := compute_batch(*arrays)) is not None:
            return result
        batch = np.broadcast_shapes(*(array.shape[:batch_ndim] for array in arrays))
        filled = [np.broadcast_to(array, batch + array.shape[batch_ndim:]) for array in arrays]
        rows = [core(*(array[*index, ...] for array in filled)) for index in np.ndindex(batch)]
        stacks = map(np.array, [rows] if count == 1 else zip(*rows, strict=True))
        results = [stack.reshape(batch + stack.shape[1:]) for stack in stacks]
        return results[0] if count == 1 else results

    return apply_to_batch


def _build_perform_step(node: Any) -> Step:
    """A step through the Op's own Python implementation."""
    if isinstance(node.op, HasInnerGraph) or type(node.op).perform is Op.perform:
        inputs = [variable.type() for variable in node.inputs]
        outputs = node.op.make_node(*inputs).outputs
        outputs = outputs if len(outputs) > 1 else outputs[0]
        function = pytensor.function(inputs, outputs, "FAST_COMPILE", on_unused_input="ignore")
        return partial(_call_with_lock, function)
    node.op.prepare_node(node, None, None, "py")

    def perform_node(*operands: Any) -> Any:
        """Call the Op with new output storage."""
        cells: list[list[Any]] = [[None] for _ in node.outputs]
        node.op.perform(node, operands, cells)
        return cells[0][0] if len(cells) == 1 else [cell[0] for cell in cells]

    return perform_node


def _call_with_lock(function: Step, *operands: Any) -> Any:
    """Call a PyTensor function from one thread at a time."""
    with _FUNCTION_LOCK:
        return function(*operands)
