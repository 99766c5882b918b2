"""Embeds the Gaussians and factors of separate functions in the state of their union."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesq.domains import Domain
from bayesq.linalg import NullSpace
from bayesq.model.factors import (
    DensityFactor,
    InequalityConstraints,
    LikelihoodMixture,
    Observations,
    Potential,
)
from bayesq.model.functional import Functional
from bayesq.model.gaussian import GaussianTerm, WeightedResiduals
from bayesq.model.gaussian_algebra import build_unique_layout
from bayesq.model.layout import FUNCTION, StateBlock
from bayesq.model.null_space import PriorNullSpace
from bayesq.symbolic.graphs import concatenate_arrays
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Indices


class CoefficientMap(NamedTuple):
    """Named linear functions of ``f``, ``matrix @ f``, which the state holds as coefficients."""

    names: tuple[Hashable, ...]
    matrix: sparse.csr_array


class Embedding(NamedTuple):
    """The inclusion of ``domain`` in a union of ``size`` nodes, at the increasing ``nodes``."""

    domain: Domain
    nodes: Indices
    size: int

    @property
    def restriction(self) -> Matrix:
        """The matrix that takes a function on the union to its values on ``domain``."""
        return _move_columns(Matrix.build_identity(len(self.nodes)), self.nodes, self.size)

    def embed_functional(self, functional: Functional) -> Functional:
        """A functional on ``domain`` as one on the union."""
        terms, restriction = dict(functional.terms), self.restriction
        if FUNCTION in terms:
            terms[FUNCTION] = sparse.csr_array(terms[FUNCTION] @ restriction.csr)
        domain = functional.labels.domain or self.domain
        return replace(
            functional,
            terms=terms,
            labels=replace(functional.labels, domain=domain, is_pointwise=False),
            reference_functions=tuple(
                map(restriction.transposed.dot, functional.reference_functions)
            ),
        )

    def embed_factor(self, factor: DensityFactor) -> DensityFactor:
        """A density factor on ``domain`` as one on the union."""
        embed = self.embed_functional
        if isinstance(factor, Observations):
            own = factor.measurement
            functional = embed(own.functional)
            measurement = replace(
                own,
                functional=functional,
                inputs=functional if own.inputs is own.functional else embed(own.inputs),
                location_functionals=tuple(map(embed, own.location_functionals)),
            )
            return replace(factor, measurement=measurement)
        if isinstance(factor, InequalityConstraints):
            return replace(factor, functional=embed(factor.functional))
        if isinstance(factor, Potential):
            return replace(factor, terms=embed(factor.terms))
        assert isinstance(factor, LikelihoodMixture)
        return LikelihoodMixture(
            tuple(
                replace(branch, factors=tuple(map(self.embed_factor, branch.factors)))
                for branch in factor.branches
            )
        )


def build_direct_sum(
    domain: Domain,
    terms: Sequence[GaussianTerm],
    embeddings: Sequence[Embedding],
    coefficients: CoefficientMap | None = None,
) -> GaussianTerm:
    """Independent Gaussians on the blocks of a union, as one with a block diagonal precision."""
    is_direct = all(term.is_direct for term in terms)
    width, component_count = sum(term.width for term in terms), terms[0].component_count
    bases, residuals, end = [], [], domain.size * is_direct
    for term, embedding in zip(terms, embeddings, strict=True):
        leading = embedding.nodes if is_direct else embedding.nodes[:0]
        columns = np.r_[leading, end : (end := end + term.width - len(leading))]
        bases.append(_move_columns(term.basis, columns, width))
        residuals.append(replace(term.rows, matrix=_move_columns(term.rows.matrix, columns, width)))

    restriction = Matrix.stack_rows([embedding.restriction for embedding in embeddings])
    blocks, state_map = _build_state_map(terms, embeddings, coefficients)
    spans = [term.null_space.span for term in terms]
    null_space = NullSpace(
        restriction.transposed.csr @ sparse.block_diag([span.basis for span in spans], "csr"),
        np.concatenate([e.nodes[span.anchors] for e, span in zip(embeddings, spans, strict=True)]),
    )
    null_state_maps = sparse.block_diag([term.null_state_map for term in terms], "csr")
    variances = [term.rounding_variance * np.ones(term.domain.size) for term in terms]
    return GaussianTerm(
        domain,
        basis=state_map @ Matrix.stack_rows(bases),
        offset=state_map.dot(concatenate_arrays([term.offset for term in terms])),
        rows=WeightedResiduals.stack_blocks(residuals, width, component_count),
        layout=build_unique_layout(blocks),
        is_direct=is_direct,
        null_space=PriorNullSpace(null_space),
        null_state_map=state_map.csr @ null_state_maps @ restriction.csr,
        component_count=component_count,
        analytic_log_normalizer=lambda: sum(term.log_normalizer for term in terms),
        rounding_variance=restriction.transposed.dot(concatenate_arrays(variances)),
    )


def _move_columns(matrix: Matrix, columns: Indices, width: int) -> Matrix:
    """With column ``j`` moved to ``columns[j]``, which must increase with ``j``."""
    return replace(matrix, indices=columns[matrix.indices], shape=(matrix.shape[0], width))


def _build_state_map(
    terms: Sequence[GaussianTerm],
    embeddings: Sequence[Embedding],
    coefficients: CoefficientMap | None,
) -> tuple[list[tuple[StateBlock, int]], Matrix]:
    """The blocks of the union's state, and the map to it from the terms' concatenated states.

    A named part is a function on the whole union, zero outside its own domain.
    """
    width, start = sum(term.basis.shape[0] for term in terms), 0
    function = Matrix.build_zeros(embeddings[0].size, width)
    blocks, maps = [], []
    for term, embedding in zip(terms, embeddings, strict=True):
        for block, entries in term.layout.items():
            rows = Matrix.build_identity(entries.stop - entries.start)
            rows = rows.shift_columns(start + entries.start, width)
            if block.kind != "coefficient":
                rows = embedding.restriction.transposed @ rows
            if block == FUNCTION:
                function += rows
            else:
                blocks.append((block, rows.shape[0]))
                maps.append(rows)
        start += term.basis.shape[0]
    if coefficients is not None:
        blocks += [(StateBlock("coefficient", name), 1) for name in coefficients.names]
        maps.append(Matrix.from_numeric(coefficients.matrix) @ function)
    return [(FUNCTION, function.shape[0]), *blocks], Matrix.stack_rows([function, *maps])
