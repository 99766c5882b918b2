"""AND, sums, names and position weights, as operations on Gaussians."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from bayesq.linalg import NullSpace
from bayesq.model.gaussian import LOG_TWO_PI, GaussianTerm, WeightedResiduals
from bayesq.model.layout import FUNCTION, Layout, StateBlock, build_layout, list_block_sizes
from bayesq.model.null_space import PriorNullSpace, sum_null_spaces
from bayesq.symbolic.graphs import Array, concatenate_arrays, is_symbolic
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats


def multiply_gaussians(gaussians: Sequence[GaussianTerm]) -> GaussianTerm:
    """The product of Gaussians on one function, with equal numbers of components."""
    if len(gaussians) == 1:
        return gaussians[0]
    # The base's latent vector determines f. A singular term is the base, or is coupled to it.
    base = min(gaussians, key=lambda g: (g.is_direct, g.null_space.known is None))
    size = base.domain.size
    is_base = [g is base for g in gaussians]
    widths = [g.width - size * g.is_direct for g in gaussians]
    widths[is_base.index(True)] = 0
    width = base.width + sum(widths)
    function, offset = base.get_function_map()
    function = function.shift_columns(0, width)

    embedded, couplings, start = [], [], base.width
    for index, (gaussian, own) in enumerate(zip(gaussians, widths, strict=True)):
        latent = Matrix.build_identity(own).shift_columns(start, width)
        start += own
        if index == is_base.index(True):
            embedded.append(_embed_latent(base, 0, width))
        elif gaussian.is_direct:
            shift = concatenate_arrays(
                [offset - gaussian.offset[:size], np.zeros((own, base.component_count))]
            )
            embedded.append(
                _substitute_latent(gaussian, Matrix.stack_rows([function, latent]), shift)
            )
        else:
            embedded.append(_embed_latent(gaussian, start - own, width))
            other, other_offset = embedded[-1].get_function_map()
            couplings.append(
                build_coupling_residuals(
                    function + -other,
                    other_offset - offset,
                    base.rounding_variance + gaussian.rounding_variance,
                )
            )

    identity = Matrix.build_identity(size).csr
    product = _assemble_gaussian(
        embedded,
        (function, offset),
        [identity] * len(embedded),
        PriorNullSpace.intersect_spaces([g.null_space for g in gaussians]),
        couplings,
        is_direct=base.is_direct,
    )
    return replace(product, rounding_variance=base.rounding_variance)


def build_coupling_residuals(
    difference: Matrix, targets: Array, rounding: Array
) -> WeightedResiduals:
    """Residuals that equate two parameterizations of one function, up to rounding error.

    The roots of two smooth covariances span spaces that differ by rounding. An equality
    constraint would leave only their exact intersection, which is the zero function.
    """
    if is_symbolic(rounding):
        return WeightedResiduals.from_matrix(difference, 1 / rounding, targets)
    return WeightedResiduals.from_matrix(
        difference, 1 / np.where(rounding > 0, rounding, 1), targets, rounding == 0
    )


def add_gaussians(parts: Sequence[GaussianTerm]) -> GaussianTerm:
    """The sum of independent parts."""
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *(part.width for part in parts)])
    embedded = [
        _embed_latent(p, int(s), int(starts[-1])) for p, s in zip(parts, starts, strict=False)
    ]
    bases, offsets = zip(*(part.get_function_map() for part in embedded), strict=True)
    null_space, projections = sum_null_spaces([part.null_space for part in parts])
    total = _assemble_gaussian(
        embedded, (sum(bases[1:], bases[0]), sum(offsets)), projections, null_space, [], False
    )

    def compute_log_normalizer() -> Array:
        # Each part's null space basis is orthonormal; their union need not be.
        free = [part.null_space for part in parts if part.null_space.size]
        log_jacobian = 0.0
        if len(free) > 1:
            bases = sparse.hstack([f.span.basis[null_space.span.anchors] for f in free]).toarray()
            log_jacobian = np.linalg.slogdet(bases)[1] + null_space.compute_log_volume(total.domain)
            log_jacobian -= sum(f.compute_log_volume(total.domain) for f in free)
        return sum(part.log_normalizer for part in parts) - log_jacobian

    return replace(
        total,
        analytic_log_normalizer=compute_log_normalizer,
        rounding_variance=sum(p.rounding_variance for p in parts),
    )


def name_part(gaussian: GaussianTerm, name: Hashable) -> GaussianTerm:
    """With a copy of ``f`` in the state, which stays when ``f`` becomes part of a sum."""
    function, offset = gaussian.get_function_map()
    blocks = [*list_block_sizes(gaussian.layout), (StateBlock("part", name), gaussian.domain.size)]
    return replace(
        gaussian,
        basis=Matrix.stack_rows([gaussian.basis, function]),
        offset=concatenate_arrays([gaussian.offset, offset]),
        layout=build_unique_layout(blocks),
        null_state_map=sparse.vstack(
            [gaussian.null_state_map, Matrix.build_identity(gaussian.domain.size).csr], format="csr"
        ),
    )


def append_noise_variables(
    gaussian: GaussianTerm, noises: dict[StateBlock, int], precision: float
) -> GaussianTerm:
    """With the independent errors of noisy readings added to the state."""
    count = sum(noises.values())
    if not count:
        return gaussian
    width, component_count = gaussian.width + count, gaussian.component_count
    errors = Matrix.build_identity(count).shift_columns(gaussian.width, width)
    return replace(
        gaussian,
        basis=Matrix.stack_rows([gaussian.basis.shift_columns(0, width), errors]),
        offset=concatenate_arrays([gaussian.offset, np.zeros((count, component_count))]),
        rows=WeightedResiduals.stack_blocks(
            [gaussian.rows, WeightedResiduals.from_matrix(errors, precision)],
            width,
            component_count,
        ),
        layout=build_layout([*list_block_sizes(gaussian.layout), *noises.items()]),
        null_state_map=sparse.vstack(
            [gaussian.null_state_map, Matrix.build_zeros(count, gaussian.domain.size).csr],
            format="csr",
        ),
        analytic_log_normalizer=lambda: (
            gaussian.log_normalizer + count / 2 * (LOG_TWO_PI - np.log(precision))
        ),
    )


def weight_by_position(gaussian: GaussianTerm, weights: Floats) -> GaussianTerm:
    """``f = g / √weights`` for the given ``g``, and free where the weight is zero."""
    size, zero_nodes = gaussian.domain.size, np.flatnonzero(weights == 0)
    if gaussian.null_space.size:
        raise ValueError("where() needs a finite sd for every column of a basis.")
    width = gaussian.width + len(zero_nodes)
    factors = np.ones(gaussian.basis.shape[0])
    factors[:size] = np.divide(1, np.sqrt(weights), out=np.zeros(size), where=weights > 0)
    nonzero_rows = np.flatnonzero(factors)
    scaling = Matrix.from_entries(
        factors[nonzero_rows], nonzero_rows, nonzero_rows, (len(factors),) * 2
    )
    free = Matrix.from_entries(
        np.ones(len(zero_nodes)),
        zero_nodes,
        np.arange(len(zero_nodes)),
        (len(factors), len(zero_nodes)),
    )
    null_state_map = Matrix.stack_rows(
        [Matrix.build_identity(size), Matrix.build_zeros(len(factors) - size, size)]
    )
    return replace(
        gaussian,
        basis=(scaling @ gaussian.basis).shift_columns(0, width)
        + free.shift_columns(gaussian.width, width),
        rows=WeightedResiduals.stack_blocks([gaussian.rows], width, 1),
        is_direct=False,
        null_space=PriorNullSpace(NullSpace(free.take_rows(slice(size)).csr, zero_nodes)),
        null_state_map=null_state_map.csr,
        rounding_variance=gaussian.rounding_variance * factors[:size] ** 2,
        analytic_log_normalizer=lambda: (
            gaussian.log_normalizer - np.log(gaussian.domain.cell_sizes[zero_nodes]).sum() / 2
        ),
    )


def _embed_latent(gaussian: GaussianTerm, start: int, width: int) -> GaussianTerm:
    """On a longer latent vector that holds its own from ``start`` on."""
    rows = replace(gaussian.rows, matrix=gaussian.rows.matrix.shift_columns(start, width))
    return replace(gaussian, basis=gaussian.basis.shift_columns(start, width), rows=rows)


def _substitute_latent(gaussian: GaussianTerm, matrix: Matrix, shift: Array) -> GaussianTerm:
    """On a new latent vector ``v``, where ``u = matrix @ v + shift``."""
    rows = gaussian.rows
    targets = rows.targets - rows.matrix.dot(shift)
    return replace(
        gaussian,
        basis=gaussian.basis @ matrix,
        offset=gaussian.offset + gaussian.basis.dot(shift),
        rows=replace(rows, matrix=rows.matrix @ matrix, targets=targets),
    )


def _assemble_gaussian(
    terms: Sequence[GaussianTerm],
    function: tuple[Matrix, Array],
    null_projections: Sequence[sparse.csr_array],
    null_space: PriorNullSpace,
    couplings: Sequence[WeightedResiduals],
    is_direct: bool,
) -> GaussianTerm:
    """Terms on one latent vector as one Gaussian; their parts and coefficients follow ``f``."""
    first, size = terms[0], terms[0].domain.size
    bases, offsets, null_state_maps = (
        [function[0]],
        [function[1]],
        [Matrix.build_identity(size).csr],
    )
    blocks = [(FUNCTION, size)]
    for term, projection in zip(terms, null_projections, strict=True):
        if len(term.layout) > 1:
            bases.append(term.basis.take_rows(slice(size, None)))
            offsets.append(term.offset[size:])
            null_state_maps.append(term.null_state_map[size:] @ projection)
            blocks += list_block_sizes(term.layout)[1:]
    return GaussianTerm(
        first.domain,
        basis=Matrix.stack_rows(bases),
        offset=concatenate_arrays(offsets),
        rows=WeightedResiduals.stack_blocks(
            [*(term.rows for term in terms), *couplings], first.width, first.component_count
        ),
        layout=build_unique_layout(blocks),
        is_direct=is_direct,
        null_space=null_space,
        null_state_map=sparse.vstack(null_state_maps, format="csr")
        if len(bases) > 1
        else null_state_maps[0],
        component_count=first.component_count,
    )


def build_unique_layout(blocks: Sequence[tuple[StateBlock, int]]) -> Layout:
    """The layout of these blocks. Integer coefficient names continue from one basis to the next."""
    sizes: dict[StateBlock, int] = {}
    for block, size in blocks:
        if block in sizes and block.kind == "coefficient" and isinstance(block.name, int):
            block = StateBlock(block.kind, sum(other.kind == block.kind for other in sizes))
        if block in sizes:
            raise ValueError(f"Two {block.kind}s are named {block.name!r}; rename one of them.")
        sizes[block] = size
    return build_layout(sizes.items())
