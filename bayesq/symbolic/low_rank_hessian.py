"""Hessians that are dense only because the graph contains a few long reductions.

An integral of ``exp f`` or a product of squared distances couples every pair of nodes, but only
through some sums ``s = c(z)``. With them cut out of the graph, the Lagrangian
``h(z, s) + λ·(c(z, s) - s)`` has a sparse Hessian in ``z``, and the rest has twice their rank.
Where each term has its own reductions, as observations with input noise do, the terms get separate
copies of their inputs. They then form independent blocks, which share each Hessian-vector product.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import isqrt, prod
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.special import LogSumExp
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, Subtensor
from scipy import sparse

from bayesq.symbolic.curvature import (
    MAX_COUPLINGS,
    FactorExpansion,
    HessianColoring,
    check_couplings,
)
from bayesq.symbolic.derivatives import (
    HessianProduct,
    LazyCompiledFunction,
    build_gradient,
    replace_nan_log_density,
    stabilize_graph,
)
from bayesq.symbolic.graphs import Tensor
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Indices

MAX_REDUCTIONS = 100  # in one block; each adds two dense rows to a factorization
_MAX_UNBATCHED_PRODUCTS = 64  # cost less, one by one, than rewriting the batched graph once
_MIN_REDUCTION_TERMS = 8  # a shorter reduction is cheaper in the sparse part


@dataclass(eq=False)
class LowRankHessian:
    """A graph with ``count`` reductions cut out. The sparse pattern grows as it is detected.

    Attributes
    ----------
    sources
        The graph's input is ``z[sources]``.
    entries, members
        A row for each block, padded with -1: its entries of that input, and its reductions.
    """

    count: int
    sources: Indices
    entries: Indices
    members: Indices
    forward: LazyCompiledFunction
    lagrangian: HessianProduct
    pattern: sparse.csr_array
    coloring: HessianColoring

    @classmethod
    def from_graph(
        cls, inputs: list[Tensor], terms: Tensor, term_count: int, arguments: list[Floats]
    ) -> LowRankHessian | None:
        """For the sum of ``terms``; None if there are no long reductions, or too many.

        ``arguments`` determine the shapes.
        """
        graph = _BlockGraph.from_terms(inputs, terms, arguments, np.arange(len(arguments[0])))
        if len(graph.owners) > _MIN_REDUCTION_TERMS:
            graph = _split_terms(inputs, terms, term_count, arguments) or graph
        inputs, terms, shapes, sources, labels, owners = graph
        if not 0 < (count := len(owners)) <= len(sources) // 4:
            return None
        value, z, entries = terms.sum(), inputs[0], _tabulate_blocks(labels, int(labels.max()) + 1)
        members = _tabulate_blocks(owners, len(entries))
        if (rank := members.shape[1]) > MAX_REDUCTIONS:
            return None
        sums = pt.concatenate([total.ravel() for total in shapes])
        multipliers = pt.concatenate([build_gradient(value, total).ravel() for total in shapes])
        unit = pt.dvector()
        pullback = build_gradient((sums * unit).sum(), z)
        seeds = pt.constant(_build_seeds(members, count))
        jacobian = pt.broadcast_to(vectorize_graph(pullback, {unit: seeds}), (rank, z.shape[0]))
        forward = LazyCompiledFunction(
            inputs, [value, build_gradient(value, z), sums, multipliers, jacobian], None, False
        )
        lagrangian = HessianProduct(*_build_lagrangian(inputs, value, shapes, count), native=False)
        diagonal = sparse.eye_array(len(sources), format="csr")
        coloring = HessianColoring(diagonal)
        return cls(count, sources, entries, members, forward, lagrangian, diagonal, coloring)

    def compute_expansion(self, z: Floats, theta: Floats) -> FactorExpansion:
        """The graph to second order."""
        size, width = len(self.sources), len(z)
        value, gradient, sums, multipliers, jacobian = self.forward(z := z[self.sources], theta)
        arguments = [np.append(z, sums), theta, multipliers]

        def multiply_hessian(rows: Floats) -> Floats:
            """Products with the Lagrangian's Hessian; the rows may omit the sums' entries."""
            rows = np.pad(rows, ((0, 0), (0, size + self.count - rows.shape[1])))
            batches = rows[:, None] if len(rows) <= _MAX_UNBATCHED_PRODUCTS else [rows]
            return np.vstack([self.lagrangian(arguments, batch)[2] for batch in batches])

        with np.errstate(all="ignore"):
            weights = self._compute_sparse_weights(lambda rows: multiply_hessian(rows)[:, :size])
            seeds = np.pad(_build_seeds(self.members, self.count), ((0, 0), (size, 0)))
            cross = multiply_hessian(seeds)
            jacobians = _gather_blocks(jacobian, self.entries)
            partners = _gather_blocks(cross[:, size:], self.members) @ jacobians / 2
            partners += _gather_blocks(cross[:, :size], self.entries)
            used = self.members[:, 0] >= 0
            dense_weights, dense_rows = _diagonalize_symmetric_product(
                jacobians[used], partners[used]
            )
        columns = np.broadcast_to(self.entries[used, None], dense_rows.shape)
        indptr = np.append(0, np.cumsum((is_entry := columns >= 0).sum(axis=2)))
        dense = Matrix(dense_rows[is_entry], columns[is_entry], indptr, (len(indptr) - 1, size))
        short = self.coloring.directions
        if size != width:
            selection = Matrix(np.ones(size), self.sources, np.arange(size + 1), (size, width))
            gradient, dense = selection.transposed.dot(gradient), dense @ selection
            # Many directions have the same sources; a unit vector's second source counts as -1.
            ends = (
                self.sources[self.coloring.left] * (width + 1)
                + self.sources[self.coloring.right]
                + 1
            )
            keys = np.append(self.sources * (width + 1), ends)
            _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
            short, weights = short.take_rows(firsts) @ selection, np.bincount(inverse, weights)
        directions = Matrix.stack_rows([short, dense])
        return FactorExpansion(
            replace_nan_log_density(value), gradient, np.append(weights, dense_weights), directions
        )

    def _compute_sparse_weights(self, multiply_hessian: Callable[[Floats], Floats]) -> Floats:
        """The weights of the coloring's directions; the pattern grows if a test product fails."""
        probe = np.random.default_rng(0).uniform(1, 2, self.pattern.shape[0])
        for is_final in (False, True):
            products = multiply_hessian(np.vstack([self.coloring.seeds, probe]))
            weights, rows = self.coloring.compute_weights(products[:-1]), self.coloring.directions
            terms = weights * rows.dot(probe)
            error = np.abs(rows.transposed.dot(terms) - products[-1])
            tolerance = 1e-8 * rows.transposed.dot(np.abs(terms)) + 1e-13 * np.abs(products).max()
            if is_final or not (error > tolerance).any():
                break
            self.pattern = self.pattern + _detect_pattern(multiply_hessian, self.entries)
            self.coloring = HessianColoring(self.pattern)
        return weights


class _BlockGraph(NamedTuple):
    """Terms of ``z[sources]``, their long reductions, and the block of each input and result."""

    inputs: list[Tensor]
    terms: Tensor
    shapes: dict[Tensor, tuple[int, ...]]
    sources: Indices
    labels: Indices
    owners: Indices

    @classmethod
    def from_terms(
        cls, inputs: list[Tensor], terms: Tensor, arguments: list[Floats], sources: Indices
    ) -> _BlockGraph:
        """The stabilized graph as a single block."""
        terms = _expand_logsumexp(inputs, stabilize_graph(inputs, [terms])[1][0])
        shapes = _find_long_reductions(inputs, terms, arguments)
        owners = np.zeros(sum(map(prod, shapes.values())), np.intp)
        return cls(inputs, terms, shapes, sources, np.zeros_like(sources), owners)


def _expand_logsumexp(inputs: list[Tensor], terms: Tensor) -> Tensor:
    """The graph with each `LogSumExp` in elementary operations, which exposes its sum."""
    replacements: dict[Tensor, Tensor] = {}
    for node in toposort([terms], blockers=inputs):
        operands = [replacements.get(variable, variable) for variable in node.inputs]
        if isinstance(node.op, LogSumExp):
            (x,), axis = operands, node.op.axis
            shift = x.max(axis, keepdims=True)
            shift = pt.switch(pt.isinf(shift), 0.0, shift)
            result = shift.squeeze(axis) + pt.log(pt.exp(x - shift).sum(axis))
            replacements[node.outputs[0]] = result
        elif replacements.keys() & set(node.inputs):
            replacements.update(
                zip(node.outputs, node.op.make_node(*operands).outputs, strict=True)
            )
    return replacements.get(terms, terms)


def _split_terms(
    inputs: list[Tensor], terms: Tensor, term_count: int, arguments: list[Floats]
) -> _BlockGraph | None:
    """The graph with one block for each term; None if terms share more than entries of ``z``.

    Each gather from ``z`` becomes further inputs. The term of an input or a reduction is read off,
    one bit at a time, from the cotangents that give it a NaN gradient.
    """
    z, selections, gathers = arguments[0], {inputs[0]}, []
    for node in toposort([terms], blockers=inputs):
        if isinstance(node.op, Subtensor | AdvancedSubtensor) and node.inputs[0] in selections:
            selections.add(output := node.outputs[0])
            gathers += [output] * (isinstance(node.op, AdvancedSubtensor) and output.ndim == 1)
    indices: Any = np.arange(len(z))
    parts = LazyCompiledFunction(inputs, [inputs[0], *gathers])(indices, *arguments[1:])
    sources, ends = np.concatenate(parts).astype(np.intp), np.cumsum([0, *map(len, parts)])
    copies = pt.dvector("copies")
    slices = [copies[start:end] for start, end in pairwise(ends)]
    terms = clone_replace(terms, dict(zip([inputs[0], *gathers], slices, strict=True)))
    inputs, arguments = [copies, *inputs[1:]], [z[sources], *arguments[1:]]
    graph = _BlockGraph.from_terms(inputs, terms, arguments, sources)

    total = (graph.terms * (cotangents := pt.dvector("cotangents"))).sum()
    gradients = [build_gradient(total, each).ravel() for each in (copies, *graph.shapes)]
    probe = LazyCompiledFunction([*inputs, cotangents], [pt.concatenate(gradients)])
    bits = 2 ** np.arange(term_count.bit_length())
    is_set = np.arange(term_count) & bits[:, None] > 0
    masks = np.where([~is_set, is_set], np.nan, 1.0)
    with np.errstate(all="ignore"):
        hits = np.isnan([[probe(*arguments, each)[0] for each in half] for half in masks])
    if (hits[0] & hits[1]).any():
        return None
    labels, owners = np.split(bits @ hits[1], [len(sources)])
    is_unused = ~hits[:, 0, : len(sources)].any(axis=0)
    labels[is_unused] = np.arange(is_unused.sum()) % (labels.max() + 1)  # keeps the sizes even
    is_sparse = (labels.max() + 1) * np.bincount(labels).max() <= MAX_COUPLINGS
    return graph._replace(labels=labels, owners=owners) if is_sparse else None


def _tabulate_blocks(labels: Indices, block_count: int) -> Indices:
    """For each block, the indices that have its label, padded with -1."""
    sizes = np.bincount(labels, minlength=block_count)
    table = np.full((block_count, sizes.max()), -1)
    table[np.arange(sizes.max()) < sizes[:, None]] = np.argsort(labels, kind="stable")
    return table


def _build_seeds(members: Indices, count: int) -> Floats:
    """Row ``j`` is one at the ``j``-th reduction of every block."""
    seeds = np.zeros((members.shape[1], count + 1))
    seeds[np.arange(members.shape[1]), members] = 1.0
    return seeds[:, :-1]


def _gather_blocks(rows: Floats, table: Indices) -> Floats:
    """For each block, the columns of ``rows`` that ``table`` lists, with zeros as padding."""
    return np.pad(rows, ((0, 0), (0, 1)))[:, table].swapaxes(0, 1)


def _find_long_reductions(
    inputs: list[Tensor], value: Tensor, arguments: list[Floats]
) -> dict[Tensor, tuple[int, ...]]:
    """The results of long reductions of ``z``, with their shapes."""
    varying, reductions = {inputs[0]}, []
    for node in toposort([value], blockers=inputs):
        if varying.intersection(node.inputs):
            varying.update(out for out in node.outputs if out.dtype == "float64")
            if isinstance(node.op, CAReduce | AdvancedIncSubtensor):
                terms = node.inputs[0 if isinstance(node.op, CAReduce) else 1]
                reductions += [(node.outputs[0], terms)] * (node.outputs[0] in varying)
    arrays = LazyCompiledFunction(inputs, [v for pair in reductions for v in pair], None, False)(
        *arguments
    )
    return {
        total: np.shape(result)
        for (total, _), result, terms in zip(reductions, arrays[::2], arrays[1::2], strict=True)
        if np.size(terms) >= _MIN_REDUCTION_TERMS * np.size(result)
    }


def _build_lagrangian(
    inputs: list[Tensor], value: Tensor, shapes: dict[Tensor, tuple[int, ...]], count: int
) -> tuple[list[Tensor], Tensor]:
    """The Lagrangian in ``z`` followed by the sums, in theta and in the multipliers."""
    both, multipliers = pt.dvector("both"), pt.dvector("multipliers")
    replacements, start, constraint_term = {inputs[0]: both[:-count]}, 0, pt.zeros(())
    for node in toposort([value], blockers=inputs):
        if not any(variable in replacements for variable in node.inputs):
            continue
        outputs = node.op.make_node(*(replacements.get(v, v) for v in node.inputs)).outputs
        if (shape := shapes.get(node.outputs[0])) is not None:
            own = slice(start, start := start + int(np.prod(shape)))
            constraint_term = constraint_term + (multipliers[own] * outputs[0].ravel()).sum()
            outputs = [both[-count:][own].reshape(shape) if shape else both[own.start - count]]
        replacements.update(zip(node.outputs, outputs, strict=True))
    return [both, inputs[1], multipliers], replacements[value] + constraint_term


def _detect_pattern(
    multiply_hessian: Callable[[Floats], Floats], entries: Indices
) -> sparse.csr_array:
    """Where a block-diagonal, symmetric matrix may be nonzero.

    It is found from the residues of each row's columns, counted within their block of ``entries``.
    """
    base, is_entry = isqrt(entries.shape[1]) + 1, entries >= 0
    labels, positions = np.array(np.nonzero(is_entry))[:, np.argsort(entries[is_entry])]
    values = np.random.default_rng(1).uniform(1, 2, size := len(labels))
    classes = [positions % m == np.arange(m)[:, None] for m in (base, base + 1, 2 * base + 1)]
    first, *others = (np.nan_to_num(multiply_hessian(each * values)) != 0 for each in classes)
    check_couplings(first.sum() * base / 4)
    by_row, by_column = (
        sparse.csr_array(
            (np.ones(len(indices)), (indices, labels[indices] * base + residues)),
            (size, len(entries) * base),
        )
        for residues, indices in map(np.nonzero, (first, classes[0]))
    )
    rows, columns = (by_row @ by_column.T).tocoo().coords
    kept = np.ones(len(rows), bool)
    for hits in (first, *others):
        residues = positions % len(hits)
        kept &= hits[residues[columns], rows] & hits[residues[rows], columns]
    return sparse.csr_array((np.ones(kept.sum()), (rows[kept], columns[kept])), (size, size))


def _diagonalize_symmetric_product(left: Floats, right: Floats) -> tuple[Floats, Floats]:
    """For each block, ``leftᵀ right + rightᵀ left`` as weights and orthonormal rows."""
    both, rank = np.concatenate([left, right], axis=1), left.shape[1]
    if not np.isfinite(both).all():
        return np.full(both.shape[:2], np.nan), np.ones(both.shape)
    basis, triangle = np.linalg.qr(both.mT)
    core = triangle[..., :rank] @ triangle[..., rank:].mT
    weights, axes = np.linalg.eigh(core + core.mT)
    is_nonzero = np.abs(weights) > 1e-15 * np.abs(weights).max(axis=1, keepdims=True)
    return np.where(is_nonzero, weights, 0.0), (basis @ axes).mT
