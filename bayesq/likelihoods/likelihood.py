"""The product of a component group's non-Gaussian factors, apart from its hard constraints."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bayesq.likelihoods.log_factor import LogFactor, LogTerms
from bayesq.likelihoods.smoothing import SmoothedFactor
from bayesq.symbolic.graphs import GraphTransform
from bayesq.symbolic.hyperparameters import HyperparameterSpace
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats

# Rewriting time grows faster than linearly with a graph's length, whereas separate graphs of one
# structure share their compiled code.
_MAX_JOINED_FACTORS = 3


class Likelihood(LogFactor):
    """``ℓ(eta, theta)``: the sum of ``terms``, which is the concatenation of ``factor_terms``.

    Attributes
    ----------
    is_log_concave
        Whether ``ℓ`` is concave in ``eta`` by construction. If not, it may still be concave.
    """

    def __init__(
        self,
        terms: LogTerms,
        factor_terms: Sequence[LogTerms],
        matrix: Matrix,
        space: HyperparameterSpace,
        is_log_concave: bool = False,
    ) -> None:
        super().__init__(terms, matrix, space)
        self.is_log_concave = is_log_concave
        self._summands: list[tuple[LogFactor, slice]] = []
        if len(factor_terms) > _MAX_JOINED_FACTORS and not self.has_long_terms:
            end = 0
            for each in factor_terms:
                block = slice(end, end := end + len(each.offset))
                summand = LogFactor(each, matrix.take_rows(block), space)
                self._summands.append((summand, block))

    @cached_property
    def is_smooth(self) -> bool:
        """Whether the graph is free of ``abs``, ``maximum`` and other nondifferentiable points."""
        return not SmoothedFactor(self).kink_count

    def evaluate_graph(
        self,
        transform: GraphTransform,
        eta: Floats,
        theta: Floats,
        *vectors: Floats,
        concatenated: tuple[int, ...] = (),
    ) -> list[Floats]:
        """`LogFactor.evaluate_graph`, by summand where there are many."""
        if not self._summands:
            return super().evaluate_graph(transform, eta, theta, *vectors)
        results = [
            factor.evaluate_graph(transform, eta[block], theta, *(each[block] for each in vectors))
            for factor, block in self._summands
        ]
        return [
            np.concatenate(outputs) if index in concatenated else np.sum(outputs, axis=0)
            for index, outputs in enumerate(zip(*results, strict=True))
        ]

    def multiply_hessian(
        self, eta: Floats, theta: Floats, vectors: Floats
    ) -> tuple[float, Floats, Floats]:
        """`LogFactor.multiply_hessian`, by summand where there are many."""
        if not self._summands:
            return super().multiply_hessian(eta, theta, vectors)
        results = [f.multiply_hessian(eta[b], theta, vectors[:, b]) for f, b in self._summands]
        values, gradients, products = zip(*results, strict=True)
        return sum(values), np.concatenate(gradients), np.hstack(products)
