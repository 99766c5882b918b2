"""The log of a non-Gaussian density factor: one PyTensor graph, with automatic derivatives.

The graph is a function of the linear predictor ``eta = matrix @ state + offset`` and of the
unconstrained hyperparameters ``theta``. Minus its Hessian in ``eta`` is ``Dᵀ diag(weights) D`` with
``D = directions``, a constant matrix that is the identity for a separable factor.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, Protocol

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from scipy import sparse

from bayesq.symbolic.curvature import FactorExpansion, HessianColoring
from bayesq.symbolic.derivatives import Graph, HessianProduct, build_gradient, stabilize_graph
from bayesq.symbolic.graphs import GraphTransform, Tensor, compile_graph, vectorize_outputs
from bayesq.symbolic.hyperparameters import HyperparameterSpace
from bayesq.symbolic.low_rank_hessian import LowRankHessian
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats

# A term of k inputs has k² / 2 pairwise directions; a low-rank form needs about k.
_MAX_PAIRED_INPUTS = 16


class LogTerms(Protocol):
    """Terms that are functions of a linear predictor; `dependence` is their Jacobian's pattern."""

    @property
    def offset(self) -> Floats: ...
    @property
    def size(self) -> int: ...
    @property
    def dependence(self) -> sparse.csr_array: ...
    @property
    def is_linear(self) -> bool: ...
    def apply_link(self, eta: Tensor, /) -> Tensor: ...


class LogFactor:
    """The sum of ``terms``.

    Unless a method says otherwise, ``eta`` is (m,) or (m, B) and ``theta`` is (d,) or (d, B).
    Graphs are interpreted by NumPy.
    """

    def __init__(self, terms: LogTerms, matrix: Matrix, space: HyperparameterSpace) -> None:
        self.terms, self.matrix, self.offset = terms, matrix, terms.offset
        self.space = space

    def build_graph(self, eta: Tensor) -> Tensor:
        """The terms of the log density as an expression of ``eta`` and ``space.theta``."""
        return self.space.substitute_theta([self.terms.apply_link(eta)])[0]

    @cached_property
    def graph(self) -> Graph:
        """The inputs ``[eta, theta]`` and the output ``[terms]``."""
        eta = pt.dvector("eta")
        return [eta, self.space.theta], [self.build_graph(eta)]

    @cached_property
    def depends_on_theta(self) -> bool:
        """Whether the factor varies with ``theta`` at fixed ``eta``, as under an unknown scale."""
        return self.space.theta in ancestors(self.graph[1])

    @cached_property
    def coloring(self) -> HessianColoring:
        """The Hessian's pattern, and the seed vectors whose products determine it."""
        return HessianColoring.from_support(self.terms.dependence)

    @property
    def directions(self) -> Matrix:
        """The rows whose weighted squares sum to minus the Hessian."""
        return self.coloring.directions

    @cached_property
    def max_term_size(self) -> int:
        """The largest number of entries of ``eta`` that one term depends on."""
        return int(np.diff(self.terms.dependence.indptr).max(initial=0))

    @property
    def is_separable(self) -> bool:
        """Whether the Hessian in ``eta`` is diagonal."""
        return self.max_term_size <= 1

    @property
    def has_long_terms(self) -> bool:
        """Whether `expand` looks for a low-rank form of the Hessian."""
        return self.max_term_size > _MAX_PAIRED_INPUTS

    def compute_log_density(self, eta: Floats, theta: Floats) -> Floats:
        """The log density; minus infinity where it is undefined."""
        return _replace_nan(self.evaluate_graph(_build_value, eta, theta)[0])

    def compute_log_terms(self, eta: Floats, theta: Floats) -> Floats:
        """For a separable factor, the sum of the terms that depend on each entry of ``eta``."""
        terms = self.evaluate_graph(_build_terms, eta, theta, concatenated=(0,))[0]
        return _replace_nan((self.terms.dependence.T != 0) @ terms)

    def compute_value_and_gradient(self, eta: Floats, theta: Floats) -> tuple[Floats, Floats]:
        """The log density and its gradient in ``eta``."""
        value, gradient = self.evaluate_graph(_add_eta_gradient, eta, theta, concatenated=(1,))
        return _replace_nan(value), gradient

    def compute_gradient(self, eta: Floats, theta: Floats) -> Floats:
        """The gradient in ``eta``."""
        return self.evaluate_graph(_build_eta_gradient, eta, theta, concatenated=(0,))[0]

    def compute_theta_gradient(self, eta: Floats, theta: Floats) -> Floats:
        """The gradient in ``theta`` at fixed ``eta``."""
        if not self.depends_on_theta:
            return np.zeros((len(theta), *eta.shape[1:]))
        return self.evaluate_graph(_build_theta_gradient, eta, theta)[0]

    def compute_derivatives(self, eta: Floats, theta: Floats) -> tuple[float, Floats, Floats]:
        """For one ``eta``: the log density, its gradient and the weights of the `directions`."""
        if not len(eta):
            return 0.0, eta, eta
        value, gradient, products = self.multiply_hessian(eta, theta, self.coloring.seeds)
        return value, gradient, self.coloring.compute_weights(products)

    def multiply_hessian(
        self, eta: Floats, theta: Floats, vectors: Floats
    ) -> tuple[float, Floats, Floats]:
        """For one ``eta``: the log density, its gradient, and minus the Hessian times each row."""
        return self._hessian([eta, theta], vectors)

    def expand(self, eta: Floats, theta: Floats, cache: dict[Any, Any]) -> FactorExpansion:
        """`compute_derivatives`, with few directions that vary where long sums couple the inputs.

        The low-rank form learns its sparsity pattern from the points that it sees. It is kept in
        the caller's ``cache``, so that results do not depend on earlier calls.
        """
        if self.has_long_terms and self not in cache:
            inputs, (terms,) = self.graph
            cache[self] = LowRankHessian.from_graph(inputs, terms, self.terms.size, [eta, theta])
        if cache.get(self) is not None:
            return cache[self].compute_expansion(eta, theta)
        return FactorExpansion(*self.compute_derivatives(eta, theta), self.directions)

    def contract_third_derivative(
        self, eta: Floats, theta: Floats, variances: Floats
    ) -> list[Floats]:
        """For one ``eta``: the gradients of ``tr(S ∇²ℓ) / 2`` in ``eta`` and ``theta`` at fixed S.

        ``variances`` is the diagonal of ``directions @ S @ directions.T``.
        """
        pairs = zip(
            self.coloring.pull_back_weights(variances / 2), self.coloring.seeds, strict=True
        )
        gradients = (
            self.evaluate_graph(
                _differentiate_hessian_product, eta, theta, *pair, concatenated=(0,)
            )
            for pair in pairs
        )
        return [np.sum(each, axis=0) for each in zip(*gradients, strict=True)]

    def compute_mixed_derivative(self, eta: Floats, theta: Floats, step: Floats) -> Floats:
        """For one ``eta``: the gradient in ``theta`` of ``ℓ + stepᵀ ∇ℓ``."""
        if not self.depends_on_theta:
            return np.zeros(len(theta))
        return self.evaluate_graph(_differentiate_linearization, eta, theta, step)[0]

    def evaluate_graph(
        self,
        transform: GraphTransform,
        eta: Floats,
        theta: Floats,
        *vectors: Floats,
        concatenated: tuple[int, ...] = (),
    ) -> list[Floats]:
        """The outputs of ``transform(*graph)``, which is compiled on first use.

        ``vectors`` are further inputs shaped like ``eta``. For a sum of factors, the outputs at the
        indices ``concatenated`` are concatenated, and the others are added.
        """
        if eta.ndim > 1:
            transform = _batch_transform(transform)
            theta = np.broadcast_to(theta.T, (eta.shape[1], len(theta)))
        if transform not in self._functions:
            function = compile_graph(*self.graph, native=False, derive=transform)
            self._functions[transform] = function
        arrays = (np.require(each, float, ["C", "W"]) for each in (eta, theta, *vectors))
        return self._functions[transform](*arrays)

    @cached_property
    def _functions(self) -> dict[GraphTransform, Callable[..., list[Floats]]]:
        """The compiled functions, by transform."""
        return {}

    @cached_property
    def _hessian(self) -> HessianProduct:
        """The first two derivatives of the sum of the terms."""
        inputs, (terms,) = self.graph
        return HessianProduct(inputs, terms.sum())

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_functions", "_hessian")}


def _replace_nan(values: Floats) -> Floats:
    """The values with minus infinity in place of NaN."""
    return np.fmax(values, -np.inf)


def _build_terms(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """The graph of the terms."""
    return stabilize_graph(inputs, [outputs[0].T])


def _build_value(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """The graph of their sum."""
    return stabilize_graph(inputs, [outputs[0].sum(axis=-1)])


def _add_eta_gradient(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """The graph of the sum and its gradient in ``eta``."""
    (value,) = _build_value(inputs, outputs)[1]
    return inputs, [value, build_gradient(value.sum(), inputs[0])]


def _build_eta_gradient(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """The graph of the gradient in ``eta``."""
    return inputs, _add_eta_gradient(inputs, outputs)[1][1:]


def _build_theta_gradient(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """The graph of the gradient in ``theta``."""
    (value,) = _build_value(inputs, outputs)[1]
    return inputs, [build_gradient(value.sum(), inputs[1]).T]


def _differentiate_linearization(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """The graph of `LogFactor.compute_mixed_derivative`."""
    (value, gradient), step = _add_eta_gradient(inputs, outputs)[1], pt.dvector("step")
    return [*inputs, step], [build_gradient(value + (gradient * step).sum(), inputs[1])]


def _differentiate_hessian_product(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """The graph of the gradients of ``leftᵀ ∇²ℓ right`` in both inputs."""
    (gradient,), (left, right) = _build_eta_gradient(inputs, outputs)[1], pt.dvectors(2)
    product = (build_gradient((gradient * right).sum(), inputs[0]) * left).sum()
    return [*inputs, left, right], [build_gradient(product, each) for each in inputs]


@cache  # compiled graphs are looked up by the identity of their transform
def _batch_transform(transform: GraphTransform) -> GraphTransform:
    """``transform`` of the graph over columns of ``eta`` and rows of ``theta``."""

    def transform_batch(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
        etas, thetas = pt.dmatrices(2)
        batches = {inputs[0]: etas.T, inputs[1]: thetas}
        return transform([etas, thetas], vectorize_outputs(outputs, batches))

    return transform_batch
