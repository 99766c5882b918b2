"""The weights of `where`, which may depend on unknowns such as a change point.

A weight of zero removes a node from a concept. With unknown weights that set changes, while the
sparsity pattern and the null space of a prior must not. So every row stays, with a symbolic weight.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import mul

import numpy as np
import pytensor.tensor as pt

from bayesq.domains import Domain
from bayesq.errors import ImproperDistributionError
from bayesq.model.gaussian import GaussianTerm, WeightedResiduals
from bayesq.model.null_space import PriorNullSpace
from bayesq.specification.operators import Operator, StencilOperator
from bayesq.specification.statements import Concept, Statement
from bayesq.specification.templates import evaluate_source
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.unknowns import (
    draw_prior_values,
    evaluate_at_support_point,
    evaluate_graph,
    is_constant,
)
from bayesq.validation import Floats, as_positive

_NAME = "The weights of where()"
_PROBE_COUNT = 16  # prior draws; each costs one null space computation


def build_weighted_gaussian(concept: Concept, domain: Domain) -> GaussianTerm:
    """The zero-mean Gaussian of a concept that has weights."""
    weights = _evaluate_weights(concept, domain)
    if not is_symbolic(weights):
        return concept.operator.build_weighted_gaussian(domain, weights)
    (central,) = evaluate_at_support_point([weights])
    null_space = _find_null_space(concept.operator, domain, central)
    return replace(_weight_symbolically(concept.operator, domain, weights), null_space=null_space)


def check_constant_null_space(
    concepts: Sequence[Statement], terms: Sequence[GaussianTerm], product: GaussianTerm
) -> None:
    """Raise if the null space of the ``product`` of ``terms`` varies with unknown weights."""
    domain = product.domain
    weights = {
        number: (concept.operator, _evaluate_weights(concept, domain))
        for number, concept in enumerate(concepts)
        if isinstance(concept, Concept) and concept.weights
    }
    unknown = {number: pair for number, pair in weights.items() if is_symbolic(pair[1])}
    if not unknown:
        return
    operators, expressions = zip(*unknown.values(), strict=True)
    fixed = [term.null_space for number, term in enumerate(terms) if number not in unknown]
    for draw in zip(*draw_prior_values(expressions, _PROBE_COUNT), strict=True):
        spaces = [_find_null_space(o, domain, w) for o, w in zip(operators, draw, strict=True)]
        spaces += fixed
        space = spaces[0] if len(spaces) == 1 else PriorNullSpace.intersect_spaces(spaces)
        if not space.is_equal(product.null_space):
            raise ImproperDistributionError(
                "The flat directions of the prior change with the unknown in where(), so its "
                "values have no odds against each other. Cover every node by a proper concept, "
                "as in a.where(x < t) & b.where(x >= t), or join one such as independent(sd) by &."
            )


def _evaluate_weights(concept: Concept, domain: Domain) -> Array:
    factors = [evaluate_source(domain, source, None, _NAME) for source in concept.weights]
    factors = [evaluate_graph(w) if is_symbolic(w) and is_constant(w) else w for w in factors]
    return reduce(mul, [w if is_symbolic(w) else as_positive(w, _NAME, zero=True) for w in factors])


def _find_null_space(operator: Operator, domain: Domain, weights: Floats) -> PriorNullSpace:
    weights = as_positive(weights, _NAME, zero=True)
    return operator.build_weighted_gaussian(domain, np.sign(weights)).null_space


def _weight_symbolically(operator: Operator, domain: Domain, weights: Tensor) -> GaussianTerm:
    """As `Operator.build_weighted_gaussian`, except for the null space."""
    gaussian, size = operator.build_gaussian(domain), domain.size
    is_off = pt.eq(weights, 0).astype("float64")
    if isinstance(operator, StencilOperator):
        magnitudes = Matrix.from_numeric(abs(gaussian.rows.matrix.csr))
        totals = magnitudes.dot(np.ones(size))
        local = magnitudes.dot(weights) / np.where(totals > 0, totals, 1)
        factors = pt.switch(magnitudes.dot(is_off) > 0, 0, local)
        rows = replace(gaussian.rows, weights=gaussian.rows.weights * factors)
        return GaussianTerm.from_residuals(domain, rows)
    if gaussian.rows.exact.all():  # `centered` ignores weights
        return gaussian

    # One more variable for each node replaces f where the weight is zero, and is otherwise an
    # independent standard normal.
    width, identity = gaussian.width + size, Matrix.build_identity(size)
    extra = identity.shift_columns(gaussian.width, width)
    root = pt.sqrt(weights + is_off) * (1 - is_off)
    blocks = [gaussian.rows, WeightedResiduals.from_matrix(extra, 1 - is_off)]
    if gaussian.is_direct:
        function = identity.shift_columns(0, width).scale_rows(root) + extra.scale_rows(is_off)
        auxiliary = Matrix.build_identity(gaussian.width - size).shift_columns(size, width)
        substitution = Matrix.stack_rows([function, auxiliary])
        blocks[0] = replace(gaussian.rows, matrix=gaussian.rows.matrix @ substitution)
        return GaussianTerm.from_residuals(domain, WeightedResiduals.stack_blocks(blocks, width, 1))
    scales = root / (weights + is_off)
    basis = gaussian.basis.shift_columns(0, width)
    function = basis.take_rows(slice(size)).scale_rows(scales) + extra.scale_rows(is_off)
    return replace(
        gaussian,
        basis=Matrix.stack_rows([function, basis.take_rows(slice(size, None))]),
        rows=WeightedResiduals.stack_blocks(blocks, width, 1),
        analytic_log_normalizer=None,
    )
