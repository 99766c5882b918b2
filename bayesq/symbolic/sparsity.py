"""Jacobian and Hessian sparsity of any PyTensor graph, by forward propagation of index sets.

The method is that of Walther 2008, "Computing sparse Hessians with automatic differentiation", on
whole tensors. Patterns are supersets: an operation without a rule couples all of its inputs.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.compile import ViewOp
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.sparse.math import Dot as SparseDot
from pytensor.sparse.math import StructuredDot
from pytensor.tensor import basic, special, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import Repeat
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from scipy import sparse

from bayesq.symbolic.graphs import Tensor
from bayesq.symbolic.interpreter import interpret_graph
from bayesq.validation import Indices, Mask

type Pattern = sparse.csr_array  # of booleans

# An entry with more dependencies refers to one auxiliary column that represents them all, so that
# a sum broadcast to n entries takes n elements and not n².
_MAX_ROW_LENGTH = 32
_LINEAR_SCALAR_OPS = (scalar.Add, scalar.Sub, scalar.Neg, scalar.Cast, scalar.Identity)
_LINEAR_SCALAR_OPS += (scalar.Switch, scalar.Second)  # type: ignore[assignment]
_IDENTITY_OPS = (CheckAndRaise, ViewOp, SpecifyShape, Reshape, JoinDims, SplitDims)
_IDENTITY_OPS += (basic.ScalarFromTensor, basic.TensorFromScalar)  # type: ignore[assignment]
_CONCATENATING_OPS = (basic.Join, basic.MakeVector)
_SELECTING_OPS = (DimShuffle, basic.Alloc, basic.ExtractDiag, basic.Split, Repeat)
_SELECTING_OPS += (subtensor.Subtensor, subtensor.AdvancedSubtensor)  # type: ignore[assignment]


class GraphSparsity:
    """The dependence of ``outputs`` on the vector ``source``.

    ``values`` holds a valid value for each input of the graph; they determine the shapes.
    """

    def __init__(
        self, outputs: Sequence[Tensor], source: Tensor, values: Mapping[Tensor, np.ndarray]
    ) -> None:
        nodes = list(toposort(outputs, blockers=values))
        used = {v: None for node in nodes for v in (*node.inputs, *node.outputs)}
        arrays = [v for v in used if isinstance(v.type, pt.TensorType | scalar.ScalarType)]
        results = interpret_graph(list(values), arrays)(*values.values())
        self._values: dict[Tensor, Any] = {v: v.data for v in used if isinstance(v, Constant)}
        self._values |= {**values, **dict(zip(arrays, results, strict=True))}
        self.size = len(values[source])
        self._width = self.size + len(nodes)
        self._groups: list[Indices] = []  # the source entries of each auxiliary column
        self._couplings: dict[tuple[int, int], tuple[Pattern, Pattern]] = {}
        self._patterns = {source: sparse.eye_array(self.size, self._width, dtype=bool).tocsr()}
        for node in nodes:
            if not isinstance(node.op, Shape | Shape_i) and self._find_dependent(node):
                patterns = self._propagate_patterns(node)
                pairs = zip(node.outputs, patterns, strict=False)
                self._patterns |= {v: each for v, each in pairs if each is not None}

    def get_jacobian_pattern(self, output: Tensor) -> Pattern:
        """Return the pattern of shape (entries of ``output``, entries of the source)."""
        return self._get_pattern(output) @ self._build_expansion(np.ones(self.size, bool))

    def find_dense_entries(self, max_block_size: int) -> Mask:
        """Return the source entries in dense Hessian blocks of more than ``max_block_size``."""
        is_dense = np.zeros(self.size, bool)
        is_coupled = self._couple_columns().diagonal()[self.size :]
        for group, has_block in zip(self._groups, is_coupled, strict=False):
            is_dense[group] |= has_block and len(group) > max_block_size
        return is_dense

    def build_hessian_pattern(self, is_included: Mask) -> Pattern:
        """Return the Hessian pattern of a linear function of the outputs, on some entries."""
        expansion = self._build_expansion(is_included)[:, is_included]
        pattern = expansion.T @ self._couple_columns() @ expansion
        return sparse.csr_array(pattern + sparse.eye_array(pattern.shape[0], dtype=bool))

    def _couple_columns(self) -> Pattern:
        """Return the Hessian pattern on the source's and the auxiliary columns."""
        empty = sparse.csr_array((self._width, self._width), dtype=bool)
        pattern = sum((left.T @ right for left, right in self._couplings.values()), empty)
        return sparse.csr_array(pattern + pattern.T)

    def _build_expansion(self, is_included: Mask) -> Pattern:
        """Return the map from the source's and the auxiliary columns to the source entries."""
        counts = [len(group) for group in self._groups]
        rows = np.append(
            np.arange(self.size), np.repeat(self.size + np.arange(len(counts)), counts)
        )
        columns = np.concatenate([np.arange(self.size), *self._groups])
        kept = is_included[columns]
        return _build_pattern(rows[kept], columns[kept], (self._width, self.size))

    def _find_dependent(self, node: Any) -> list[Tensor]:
        """Return the node's inputs that depend on the source."""
        return [each for each in node.inputs if each in self._patterns]

    def _get_shape(self, variable: Tensor) -> tuple[int, ...]:
        """Return the variable's shape at the given values."""
        return np.shape(self._values.get(variable, 0))

    def _get_pattern(self, variable: Tensor) -> Pattern:
        """Return the variable's pattern, which is empty for a constant."""
        if variable in self._patterns:
            return self._patterns[variable]
        return sparse.csr_array((np.size(self._values[variable]), self._width), dtype=bool)

    def _propagate_patterns(self, node: Any) -> list[Pattern | None]:
        """Return the patterns of the node's outputs, and record its nonlinear couplings."""
        op, dependent = node.op, self._find_dependent(node)
        shape, has_fixed_indices = self._get_shape(node.outputs[0]), dependent == node.inputs[:1]
        if isinstance(op, _IDENTITY_OPS):
            return [self._patterns.get(node.inputs[0])]
        if isinstance(op, Elemwise | special.XLogY | special.XLog1PY | special.LogAddExp):
            return [self._propagate_elementwise(node, shape)] * len(node.outputs)
        if isinstance(op, _CONCATENATING_OPS):
            return self._select_rows(node, node.inputs)
        if isinstance(op, _SELECTING_OPS) and has_fixed_indices:
            return self._select_rows(node, node.inputs[:1])
        if isinstance(op, subtensor.AdvancedSubtensor) and node.inputs[0] not in dependent:
            return [self._propagate_indices(node, shape)]
        is_increment = isinstance(op, subtensor.IncSubtensor | subtensor.AdvancedIncSubtensor)
        if is_increment and not set(dependent) - set(node.inputs[:2]):
            return [self._propagate_increment(node)]
        if isinstance(op, CAReduce | special.LogSumExp | special.Softmax | special.LogSoftmax):
            pattern, reduced_shape = self._reduce_axes(dependent[0], op.axis)
            if not isinstance(op, Sum) and _is_continuous(node):
                self._add_coupling(pattern, pattern)
            is_reduction = isinstance(op, CAReduce | special.LogSumExp)
            return [pattern if is_reduction else _broadcast_rows(pattern, reduced_shape, shape)]
        is_product = isinstance(getattr(op, "core_op", op), Dot | SparseDot | StructuredDot)
        if is_product and all(len(self._get_shape(each)) == 2 for each in node.inputs):
            return [self._propagate_product(node, shape)]
        return self._propagate_blockwise(node)

    def _propagate_elementwise(self, node: Any, shape: tuple[int, ...]) -> Pattern:
        """For an operation that acts on broadcast entries."""
        dependent, op = self._find_dependent(node), getattr(node.op, "scalar_op", None)
        operands = [
            _broadcast_rows(self._patterns[v], self._get_shape(v), shape) for v in dependent
        ]
        union = reduce(add, operands)
        if not _is_continuous(node):
            return union
        if isinstance(op, scalar.Mul):
            for index, operand in enumerate(operands[1:], 1):
                self._add_coupling(reduce(add, operands[:index]), operand)
        elif isinstance(op, scalar.TrueDiv):
            if node.inputs[1] in dependent:
                self._add_coupling(union, operands[-1])
        elif not isinstance(op, _LINEAR_SCALAR_OPS):
            self._add_coupling(union, union)
        return union

    def _select_rows(self, node: Any, operands: Sequence[Tensor]) -> list[Pattern | None]:
        """Apply an operation that only moves entries to the entries' row numbers."""
        patterns = [self._get_pattern(each) for each in operands]
        starts = np.cumsum([0, *(pattern.shape[0] for pattern in patterns)])
        arguments = [self._values[each] for each in node.inputs]
        for index, operand in enumerate(operands):
            rows = np.arange(starts[index], starts[index + 1])
            arguments[index] = rows.reshape(self._get_shape(operand))
        cells: list[list[Any]] = [[None] for _ in node.outputs]
        node.op.perform(node, arguments, cells)
        stacked = sparse.vstack(patterns, format="csr")
        return [stacked[np.ravel(cell[0]).astype(np.intp)] for cell in cells]

    def _propagate_indices(self, node: Any, shape: tuple[int, ...]) -> Pattern | None:
        """For ``constant[indices]``, where the indices depend on the source."""
        indices = node.inputs[1:]
        is_leading = node.op.idx_list[: len(indices)] == tuple(range(len(indices)))
        if not is_leading or any(index.dtype == "bool" for index in indices):
            return self._propagate_blockwise(node)[0]
        padding = (1,) * (node.inputs[0].ndim - len(indices))
        return reduce(
            add,
            (
                _broadcast_rows(self._patterns[index], self._get_shape(index) + padding, shape)
                for index in self._find_dependent(node)
            ),
        )

    def _propagate_increment(self, node: Any) -> Pattern:
        """For ``base[indices] += increment`` with constant indices."""
        base, increment, *indices = node.inputs
        index = subtensor.indices_from_subtensor(
            [self._values[i] for i in indices], node.op.idx_list
        )
        pattern = self._get_pattern(base)
        targets = np.arange(pattern.shape[0]).reshape(self._get_shape(base))[index]
        added = _broadcast_rows(
            self._get_pattern(increment), self._get_shape(increment), np.shape(targets)
        )
        return pattern + _merge_rows(added, np.ravel(targets), pattern.shape[0])

    def _propagate_product(self, node: Any, shape: tuple[int, ...]) -> Pattern:
        """For a matrix product. A sparse constant factor keeps its pattern."""
        dependent = self._find_dependent(node)
        if len(dependent) == 1:
            is_left = node.inputs[0] in dependent
            constant = sparse.csr_array(self._values[node.inputs[is_left]] != 0)
            if 2 * constant.nnz < np.prod(constant.shape):
                identity = sparse.eye_array(shape[not is_left], dtype=bool)
                factors = (identity, constant.T) if is_left else (constant, identity)
                return (
                    sparse.kron(*factors, format="csr").astype(bool) @ self._patterns[dependent[0]]
                )
        operands = [
            _broadcast_rows(*self._reduce_axes(operand, axis), shape)
            for operand, axis in zip(node.inputs, (1, 0), strict=True)
            if operand in dependent
        ]
        if len(operands) == 2:
            self._add_coupling(*operands)
        return reduce(add, operands)

    def _propagate_blockwise(self, node: Any) -> list[Pattern | None]:
        """Couple all inputs within each batch element; other operations are one such element."""
        ndim = node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else 0
        batch_shape, operands = self._get_shape(node.outputs[0])[:ndim], []
        for operand in self._find_dependent(node):
            shape = self._get_shape(operand)
            size = int(np.prod(shape[:ndim]))
            rows = np.arange(self._patterns[operand].shape[0])
            merged = _merge_rows(self._patterns[operand], rows * size // max(len(rows), 1), size)
            operands.append(_broadcast_rows(merged, shape[:ndim], batch_shape))
        union = self._compress_rows(reduce(add, operands))
        self._add_coupling(union, union)
        shapes = map(self._get_shape, node.outputs)
        return [_broadcast_rows(union, batch_shape + (1,) * (len(s) - ndim), s) for s in shapes]

    def _reduce_axes(self, variable: Tensor, axis: Any) -> tuple[Pattern, tuple[int, ...]]:
        """Return the union along ``axis``, and its shape with the reduced axes kept."""
        shape = self._get_shape(variable)
        reduced_shape = np.array(shape, dtype=int)
        reduced_shape[slice(None) if axis is None else np.array(axis, dtype=int)] = 1
        size = int(reduced_shape.prod())
        targets = np.broadcast_to(np.arange(size).reshape(reduced_shape), shape).ravel()
        merged = _merge_rows(self._patterns[variable], targets, size)
        return self._compress_rows(merged), tuple(reduced_shape)

    def _compress_rows(self, pattern: Pattern) -> Pattern:
        """Replace a single long row by an auxiliary column."""
        if pattern.shape[0] != 1 or pattern.nnz <= _MAX_ROW_LENGTH:
            return pattern
        if (column := self.size + len(self._groups)) == self._width:
            return pattern
        self._groups.append((pattern @ self._build_expansion(np.ones(self.size, bool))).indices)
        return _build_pattern([0], [column], pattern.shape)

    def _add_coupling(self, left: Pattern, right: Pattern) -> None:
        """Record second derivatives between the dependencies of corresponding rows."""
        self._couplings[id(left), id(right)] = left, right


def _is_continuous(node: Any) -> bool:
    """A boolean or integer result is piecewise constant, so it adds no curvature."""
    return "float" in node.outputs[0].dtype


def _build_pattern(rows: Any, columns: Any, shape: tuple[int, int]) -> Pattern:
    """Return the pattern with these entries."""
    coordinates = np.asarray(rows, np.intp), np.asarray(columns, np.intp)
    return sparse.csr_array((np.ones(len(rows), bool), coordinates), shape)


def _merge_rows(pattern: Pattern, targets: Indices, row_count: int) -> Pattern:
    """Return the union of the rows that share a target."""
    return _build_pattern(targets, np.arange(len(targets)), (row_count, len(targets))) @ pattern


def _broadcast_rows(pattern: Pattern, shape: tuple[int, ...], target: tuple[int, ...]) -> Pattern:
    """Repeat the rows as an array of ``shape`` broadcasts to ``target``."""
    if pattern.shape[0] == np.prod(target):
        return pattern
    return pattern[np.broadcast_to(np.arange(pattern.shape[0]).reshape(shape), target).ravel()]
