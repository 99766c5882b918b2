"""Algebra of functionals. Each rule takes the operands' functionals, then its own arguments."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from scipy import sparse

from bayesq.domains.alignment import match_source_index
from bayesq.model.functional import EntryLabels, Functional
from bayesq.model.layout import FUNCTION, StateBlock
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.unknowns import evaluate_graph, find_unknowns, get_static_shape
from bayesq.validation import Indices


def add_functionals(*functionals: Functional) -> Functional:
    """``q1 + q2 + ...``."""
    joined, _, mixing, labels = _broadcast_and_concatenate(functionals)
    return replace(joined.apply_matrix(mixing), labels=labels)


def multiply_functionals(first: Functional, second: Functional) -> Functional:
    """``q1 * q2``."""
    joined, (left, right), mixing, labels = _broadcast_and_concatenate((first, second))
    return replace(
        joined.compose_link(lambda both: both[left] * both[right], mixing), labels=labels
    )


def apply_affine_map(functional: Functional, factor: Array, shift: Array) -> Functional:
    """``factor * q + shift``."""
    lengths = {
        length for c in (factor, shift) for length in get_static_shape(c) if length is not None
    }
    size = _compute_broadcast_size([functional.size, *lengths])
    if functional.size != size:
        functional = replace(functional.select_entries(np.zeros(size, int)), labels=EntryLabels())
    if not functional.is_linear or is_symbolic(factor, shift):
        return functional.compose_link(lambda answers: factor * answers + shift)
    scaling = Matrix.build_identity(size).scale_rows(np.broadcast_to(factor, size)).csr
    return replace(
        functional.apply_matrix(scaling, shift),
        labels=replace(functional.labels, is_pointwise=False),
    )


def sum_entries(functional: Functional) -> Functional:
    """``q.sum()``."""
    return replace(
        functional.apply_matrix(_build_sum_matrix(functional.size)),
        labels=EntryLabels(is_scalar=True),
    )


def reduce_entries(functional: Functional, reduce: Callable[[Tensor], Tensor]) -> Functional:
    """The scalar ``reduce(entries)``, which depends on every entry."""
    if not functional.size:
        raise ValueError("The question has no entries to take a maximum or minimum of.")
    one = functional.compose_link(
        lambda answers: reduce(answers)[None], _build_sum_matrix(functional.size)
    )
    return replace(one, labels=EntryLabels(is_scalar=True))


def select_entries(functional: Functional, index: Any) -> Functional:
    """``q[index]``."""
    try:
        chosen = np.arange(functional.size)[index]
    except IndexError as error:
        raise ValueError(
            f"Cannot index a question of {functional.size} entries: {error}."
        ) from error
    return functional.select_entries(np.ravel(chosen), single=np.ndim(chosen) == 0)


def apply_elementwise(functional: Functional, function: Callable[[Tensor], Tensor]) -> Functional:
    """``function`` of each entry; the caller guarantees that it is elementwise."""
    return functional.compose_link(function)


def raise_to_power(functional: Functional, power: Array) -> Functional:
    """``q ** power``."""
    return functional.compose_link(lambda answers: answers**power)


def apply_function(functional: Functional, function: Callable[[Tensor], Tensor]) -> Functional:
    """``q.apply(function)``. Its graph determines whether it is elementwise."""
    answers = pt.tensor("answers", dtype="float64", shape=(functional.size,))
    try:
        result = pt.as_tensor(function(answers))
    except (TypeError, ValueError, NotImplementedError, AttributeError) as error:
        raise TypeError(
            f"The function failed on a PyTensor vector ({error}). Write it with pytensor.tensor "
            "or pm.math operations, and pt.switch instead of 'if'."
        ) from error
    _check_indices(result, answers)

    def link(z: Tensor) -> Tensor:
        return (
            pt.as_tensor(function(pt.specify_shape(z, functional.size))).astype("float64").ravel()
        )

    if result.type.shape == answers.type.shape and _is_elementwise(result, answers):
        return functional.compose_link(link)
    size = _compute_output_size(result, answers)
    mixed = functional.compose_link(link, sparse.csr_array(np.ones((size, functional.size))))
    return replace(mixed, labels=EntryLabels(is_scalar=result.ndim == 0))


def compose_functionals(outer: Functional, inner: Functional) -> Functional:
    """``outer.of(inner)``."""
    matrix = outer.terms.get(FUNCTION)
    if matrix is None or matrix.shape[1] != inner.size:
        raise ValueError(
            "In q.of(inner), q must ask about the function and inner must have an entry for every "
            f"node, as value().exp() has; this one has {inner.size}."
        )
    z = inner.apply_matrix(matrix, outer.offset)
    if outer.reference_functions and inner.is_linear and set(inner.terms) == {FUNCTION}:
        pullback = Matrix.from_numeric(inner.terms[FUNCTION]).transposed
        z = replace(z, reference_functions=tuple(map(pullback.dot, outer.reference_functions)))
    if others := {source: m for source, m in outer.terms.items() if source != FUNCTION}:
        z = add_functionals(z, Functional(others, np.zeros(z.size)))
    result = z if outer.link is None else z.compose_link(outer.link, outer.support)
    labels = replace(outer.labels, is_pointwise=False, domain=inner.labels.domain)
    return replace(result, labels=labels, order=outer.order + inner.order)


def add_noise(functional: Functional, sd: Array, token: int) -> Functional:
    """``q.noisy(sd)``; ``token`` identifies the block of standard normal errors."""
    lengths = [length for length in get_static_shape(sd) if length is not None]
    size = _compute_broadcast_size([functional.size, int(np.prod(lengths))])
    terms = {StateBlock("noise", token): Matrix.build_identity(size).csr}
    errors = Functional(terms, np.zeros(size), labels=functional.labels)
    return add_functionals(functional, apply_affine_map(errors, sd.flatten(), np.zeros(())))


def _broadcast_and_concatenate(
    functionals: tuple[Functional, ...],
) -> tuple[Functional, list[Indices], sparse.csr_array, EntryLabels]:
    """The concatenation, each operand's broadcast indices in it, their sum matrix, and labels."""
    size = _compute_broadcast_size([functional.size for functional in functionals])
    sources = (each.labels.source_index for each in functionals if each.size == size)
    source = next((index for index in sources if index is not None), None)
    functionals = tuple(_align_entries(functional, source) for functional in functionals)
    starts = np.cumsum([0, *(functional.size for functional in functionals)])
    indices = [
        start + np.broadcast_to(np.arange(functional.size), size)
        for start, functional in zip(starts, functionals, strict=False)
    ]
    rows, columns = np.tile(np.arange(size), len(indices)), np.concatenate(indices)
    mixing = Matrix.from_entries(np.ones(len(rows)), rows, columns, (size, starts[-1])).csr
    first, *others = (functional.labels for functional in functionals if functional.size == size)
    positions = np.asarray(first.positions)
    if all(np.array_equal(positions, np.asarray(other.positions)) for other in others):
        labels = replace(first, is_pointwise=False)
    else:
        labels = EntryLabels(
            is_scalar=all(functional.labels.is_scalar for functional in functionals)
        )
    labels = replace(labels, source_index=source)
    return Functional.concatenate_all(functionals), indices, mixing, labels


def _align_entries(functional: Functional, source: Any) -> Functional:
    """The entries in the order of ``source``, if the positions came with the same index."""
    rows = match_source_index(functional.labels.source_index, source, "A question's x")
    is_permuted = rows is not None and (np.diff(rows) < 0).any()
    return functional.select_entries(rows) if rows is not None and is_permuted else functional


def _compute_broadcast_size(sizes: list[int]) -> int:
    """The common length of operands, each of which has it or one entry."""
    distinct = set(sizes) - {1}
    if len(distinct) > 1:
        raise ValueError(
            f"Cannot combine questions or numbers of lengths {sorted(distinct)}; the lengths must "
            "be equal, or 1."
        )
    return distinct.pop() if distinct else 1


def _build_sum_matrix(size: int) -> sparse.csr_array:
    """One row of ones."""
    return Matrix.from_dense(np.ones(size), (1, size)).csr


def _is_elementwise(result: Tensor, answers: Tensor) -> bool:
    """Whether every operation between ``answers`` and ``result`` is elementwise."""
    dependent = {answers}
    for node in toposort([result], blockers=[answers]):
        if dependent.intersection(node.inputs):
            if not isinstance(node.op, Elemwise):
                return False
            dependent.update(node.outputs)
    return True


def _check_indices(result: Tensor, answers: Tensor) -> None:
    """Raise for a constant index out of range, which compiled code does not always detect."""
    selections = [
        node.outputs[0].sum()
        for node in toposort([result], blockers=[answers])
        if isinstance(node.op, Subtensor | AdvancedSubtensor)
        and node.inputs[0] is answers
        and all(isinstance(index, Constant) for index in node.inputs[1:])
    ]
    try:
        if selections:
            evaluate_graph(pt.stack(selections), {answers: np.ones((1, *answers.type.shape))})
    except IndexError:
        raise ValueError(
            f"The function indexes beyond the {answers.type.shape[0]} entries that it is given. "
            "Indices count entries from 0; for a position use bq.value(x)."
        ) from None


def _compute_output_size(result: Tensor, answers: Tensor) -> int:
    """The size of ``result``, by one evaluation if its shape is not static."""
    if None not in result.type.shape:
        return int(np.prod(result.type.shape))
    ones = {u.name: np.ones((1, *u.type.shape)) for u in find_unknowns([result])}
    return evaluate_graph(result, {answers: np.ones((1, *answers.type.shape))}, ones).size
