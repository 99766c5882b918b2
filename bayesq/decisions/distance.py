"""A concept's squared distance as a sum of squares on an action."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import linalg, sparse

from bayesq.domains import Domain
from bayesq.errors import NotApplicableError, SizeLimitError
from bayesq.model.functional import Functional
from bayesq.model.gaussian import GaussianTerm
from bayesq.model.layout import FUNCTION
from bayesq.specification import Problem, Statement
from bayesq.specification.marginal_residuals import build_marginal_residuals
from bayesq.validation import Floats

MAX_DENSE_ELEMENTS = 50_000_000  # questions × nodes, where the question is not every node
_DROP_TOLERANCE = 1e-13  # QR's rounding error, relative to the largest entry of a row


@dataclass(frozen=True, eq=False)
class SumOfSquares:
    """``|matrix @ x - target|² + constant``, with a dense or sparse matrix."""

    matrix: Any
    target: Floats
    constant: float = 0.0

    def __call__(self, x: Floats) -> float:
        return float(np.sum((self.matrix @ x - self.target) ** 2) + self.constant)

    def scale_value(self, weight: float) -> Self:
        """Multiplied by a number."""
        root = np.sqrt(weight)
        return type(self)(self.matrix * root, self.target * root, self.constant * weight)


def build_squared_distances(
    concept: Statement, functional: Functional, domain: Domain
) -> list[SumOfSquares]:
    """For each component, the minimum ``d²`` over the functions with given answers."""
    form = Problem(domain, concept).form
    if form.unknowns or any(group.factors for group in form.groups):
        raise ValueError(
            "Distance takes concepts with known parameters, and no answers or bounds. For bounds "
            "use bq.actions.Bounded."
        )
    if (
        functional.labels.is_whole_domain
        and functional.order == 0
        and _is_node_evaluation(functional)
    ):
        return [squares for group in form.groups for squares in _build_node_distances(group.prior)]
    if functional.is_linear and set(functional.terms) == {FUNCTION}:
        rows, offset = functional.terms[FUNCTION], functional.offset
    elif functional.labels.positions is not None:
        rows, offset = (
            domain.build_interpolation_matrix(functional.labels.positions),
            np.zeros(functional.size),
        )
    else:
        raise ValueError(
            "Distance needs a question that is linear in the function, or has positions."
        )
    return [
        s for group in form.groups for s in _build_marginal_distances(group.prior, rows, offset)
    ]


def _is_node_evaluation(functional: Functional) -> bool:
    """Whether the action of a question about every node counts as the function itself."""
    return functional.labels.is_pointwise or not functional.is_linear


def _build_node_distances(gaussian: GaussianTerm) -> list[SumOfSquares]:
    """Return each component's ``d²`` as sparse rows on the nodes."""
    rows, templates = build_marginal_residuals(gaussian), gaussian.get_function_map()[1]
    root = np.sqrt(rows.weights)
    matrix = rows.matrix.scale_rows(root).csr
    targets = matrix @ templates + root[:, None] * rows.targets
    return [SumOfSquares(matrix, target) for target in targets.T]


def _build_marginal_distances(
    gaussian: GaussianTerm, rows: sparse.csr_array, offset: Floats
) -> list[SumOfSquares]:
    """Return each component's Mahalanobis distance of the answers ``rows @ f + offset``."""
    if rows.shape[0] * max(gaussian.width, rows.shape[0]) > MAX_DENSE_ELEMENTS:
        raise SizeLimitError(
            f"Distance takes at most {MAX_DENSE_ELEMENTS:,} questions × nodes, unless the question "
            "is bq.value(). Ask about every node, with zero weights where you do not care."
        )
    factor = gaussian.constrain_null_space(gaussian.null_space)[0].rows.factorize_precision()
    basis, templates = gaussian.get_function_map()
    means = rows @ (basis.dot(factor.mean) + templates) + offset[:, None]
    # Only contrasts orthogonal to the image of the prior's null space contribute.
    contrasts = np.eye(rows.shape[0])
    if gaussian.null_space.size:
        null_basis = gaussian.null_space.span.basis
        images = (rows @ null_basis).toarray()
        sizes = np.linalg.norm((abs(rows) @ abs(null_basis)).toarray(), axis=0)
        left, singular, _ = linalg.svd(images / np.where(sizes > 0, sizes, 1))
        contrasts = left[:, np.count_nonzero(singular > 1e-10) :]
    root = factor.apply_transposed_root((rows @ basis.csr).T @ contrasts)
    _, singular, right = np.linalg.svd(root, full_matrices=False)
    if len(singular) < contrasts.shape[1] or (singular < 1e-10 * singular.max(initial=0)).any():
        raise NotApplicableError(
            "Most actions lie infinitely far from this concept: it is singular, or the questions "
            "repeat or outnumber the nodes. Ask each once, or add a little independent(...) to the "
            "concept, as a sum."
        )
    matrix = _sparsify_rows(right / singular[:, None] @ contrasts.T)
    residual_sums = np.broadcast_to(factor.residual_sum_squares, means.shape[1])
    return [
        SumOfSquares(matrix, matrix @ c, float(m))
        for c, m in zip(means.T, residual_sums, strict=True)
    ]


def _sparsify_rows(matrix: Floats) -> Any:
    """Return rows with the same Gram matrix; banded for a local concept at sorted positions."""
    triangle = np.linalg.qr(matrix, mode="r")
    is_nonzero = abs(triangle) > _DROP_TOLERANCE * abs(triangle).max(
        axis=1, keepdims=True, initial=0
    )
    return (
        sparse.csr_array(triangle * is_nonzero)
        if 4 * is_nonzero.sum() < is_nonzero.size
        else triangle
    )
