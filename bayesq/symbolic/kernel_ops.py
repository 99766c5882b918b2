"""Linear maps in PyTensor graphs that run as Numba kernels, with derivatives of every order."""

import zlib
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key

from bayesq.linalg.rows import compile_kernel, compile_reduction_kernel
from bayesq.symbolic.graphs import Array, Tensor, compact_lookup, is_symbolic, take_entries
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Indices

_MAX_DENSE_ENTRIES = 10**5  # these take as long as the overhead of a call back into Python


def build_triangular_solve(matrix: Matrix, row_scales: Array, rhs: Tensor) -> Tensor | None:
    """``matrix⁻¹ (row_scales * rhs)`` for a vector.

    None unless each row has exactly one column that no earlier row has, or if LAPACK is faster.
    """
    if len(matrix.indices) > max(_MAX_DENSE_ENTRIES, matrix.shape[0] ** 2 // 4):
        return None
    (size, column_count), rows = matrix.shape, matrix.row_of_entry
    first_rows = np.full(column_count, size)
    np.minimum.at(first_rows, matrix.indices, rows)
    if not np.array_equal(np.sort(first_rows), np.arange(size)):
        return None
    # Renumber the columns so that the diagonal is the identity, and divide each row by it.
    columns = first_rows[matrix.indices]
    diagonal = take_entries(matrix.values, np.flatnonzero(columns == rows))
    below = np.flatnonzero(columns != rows)
    below = below[np.lexsort((columns[below], rows[below]))]
    values = take_entries(matrix.values, below) / take_entries(diagonal, rows[below])
    scales = row_scales / diagonal
    # The values of a Markov chain are a few numbers repeated, so the kernels look them up.
    table, lookup = compact_lookup(values, len(below))
    scales = take_entries(*compact_lookup(scales, size)) if is_symbolic(scales) else scales
    structure = (np.searchsorted(rows[below], np.arange(size + 1)), columns[below], lookup)
    constants = (pt.constant(each.astype(np.uint32)) for each in structure)
    return take_entries(UnitLowerSolve()(table, scales * rhs, *constants), first_rows)


class KernelOp(Op):
    """A vector computed by ``kernel``, shaped like input ``shape_source``.

    It is differentiable in its first ``variable_count`` inputs, which are float vectors.
    """

    __props__ = ()
    kernel: Any
    shape_source: int
    variable_count = 2

    def make_node(self, *inputs: Any) -> Any:
        """The node for these inputs."""
        tensors = [pt.as_tensor(each) for each in inputs]
        return Apply(self, tensors, [tensors[self.shape_source].type()])

    def perform(self, node: Any, inputs: Any, outputs: list[list[Any]]) -> None:
        """Compute the outputs in Python."""
        outputs[0][0] = type(self).kernel(*(np.require(x, requirements=["C", "W"]) for x in inputs))

    def infer_shape(self, node: Any, shapes: Any) -> Any:
        """The shapes of the outputs."""
        return [shapes[self.shape_source]]

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        """The inputs that have derivatives."""
        return [[index < self.variable_count] for index in range(len(node.inputs))]


@register_funcify_default_op_cache_key(KernelOp)
def _get_numba_kernel(op: KernelOp, node: Any, **_: Any) -> Any:
    """The kernel for PyTensor's Numba back end, and a version for its cache."""
    kernel = type(op).kernel

    @numba_njit
    def call_kernel(*arrays: np.ndarray) -> Floats:
        """Call the kernel."""
        return kernel(*arrays)

    return call_kernel, zlib.crc32(kernel.py_func.__code__.co_code)  # part of PyTensor's cache key


@compile_kernel
def _solve_forward(
    table: Floats, rhs: Floats, indptr: Indices, columns: Indices, lookup: Indices
) -> Floats:
    """Forward substitution with ``I + L``."""
    out = np.empty(len(rhs))
    for i in range(len(rhs)):
        total = rhs[i]
        for e in range(indptr[i], indptr[i + 1]):
            total -= table[lookup[e]] * out[columns[e]]
        out[i] = total
    return out


@compile_kernel
def _solve_backward(
    table: Floats, rhs: Floats, indptr: Indices, columns: Indices, lookup: Indices
) -> Floats:
    """Back substitution with ``(I + L)ᵀ``."""
    out = rhs.copy()
    for step in range(len(rhs)):
        i = np.uintp(len(rhs) - 1 - step)  # unsigned indices need no wrapping
        value = out[i]
        for e in range(indptr[i], indptr[i + np.uintp(1)]):
            out[columns[e]] -= table[lookup[e]] * value
    return out


@compile_kernel
def _sum_products(
    left: Floats, right: Floats, table: Floats, indptr: Indices, columns: Indices, lookup: Indices
) -> Floats:
    """For each entry of ``table``, the sum of ``left[i] * right[j]`` over its uses in ``L``."""
    out = np.zeros(len(table))
    for i in range(len(left)):
        value = left[i]
        for e in range(indptr[i], indptr[i + 1]):
            out[lookup[e]] += value * right[columns[e]]
    return out


@compile_reduction_kernel
def _reflect(vector: Floats, reflectors: Floats, order: Indices) -> Floats:
    """Apply the reflections in this ``order``."""
    out = vector.copy()
    for k in order:
        total = 0.0
        for i in range(len(out)):
            total += reflectors[k, i] * out[i]
        for i in range(len(out)):
            out[i] -= total * reflectors[k, i]
    return out


class UnitLowerSolve(KernelOp):
    """``(I + L)⁻¹ rhs``, where the strictly lower ``L`` has the values ``table[lookup]``."""

    kernel, shape_source = _solve_forward, 1

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        """The cotangents of the inputs."""
        table, _, *structure = inputs
        adjoint = UnitUpperSolve()(table, *cotangents, *structure)
        by_table = -TableProduct()(adjoint, *outputs, table, *structure)
        return [by_table, adjoint, *(disconnected_type() for _ in structure)]


class UnitUpperSolve(KernelOp):
    """The transpose of `UnitLowerSolve`."""

    kernel, shape_source = _solve_backward, 1

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        """The cotangents of the inputs."""
        table, _, *structure = inputs
        adjoint = UnitLowerSolve()(table, *cotangents, *structure)
        by_table = -TableProduct()(*outputs, adjoint, table, *structure)
        return [by_table, adjoint, *(disconnected_type() for _ in structure)]


class TableProduct(KernelOp):
    """The gradient of ``leftᵀ L right`` in the table of ``L``."""

    kernel, shape_source = _sum_products, 2

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        """The cotangents of the inputs."""
        left, right, _, indptr, columns, lookup = inputs
        rows = pt.repeat(pt.arange(left.shape[0]), pt.diff(indptr.astype("int64")))
        values = cotangents[0][lookup]
        by_left = pt.zeros_like(left)[rows].inc(values * right[columns])
        by_right = pt.zeros_like(right)[columns].inc(values * left[rows])
        return [by_left, by_right, *(disconnected_type() for _ in inputs[2:])]


class Reflections(KernelOp):
    """``I - v vᵀ`` applied to a vector, in turn for each row ``v`` of ``reflectors[order]``."""

    kernel, shape_source, variable_count = _reflect, 0, 1

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        """The cotangents of the inputs."""
        _, reflectors, order = inputs
        return [
            self(*cotangents, reflectors, order[::-1]),
            disconnected_type(),
            disconnected_type(),
        ]
