"""PyTensor graphs as functions, with their gradients and Hessian products."""

from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.utils import rewrite_graph

from bayesq.symbolic.graphs import ArrayFunction, GraphTransform, Tensor, compile_graph
from bayesq.validation import Floats

_MAX_UNBATCHED_VECTORS = 8  # up to this many products cost less than rewriting the batched graph
_MAX_BLOCK_SIZE = 500_000  # entries of one batch of vectors: 4 MB for each intermediate

type Graph = tuple[list[Tensor], list[Tensor]]


class LazyCompiledFunction:
    """`compile_graph`, deferred until the first call."""

    def __init__(
        self,
        inputs: list[Tensor],
        outputs: list[Tensor],
        derive: GraphTransform | None = None,
        native: bool = False,
    ) -> None:
        """Store the arguments of `compile_graph`."""
        self._graph, self._derive, self._native = (inputs, outputs), derive, native

    @cached_property
    def _function(self) -> ArrayFunction:
        """The compiled function."""
        return compile_graph(*self._graph, native=self._native, derive=self._derive)

    def __call__(self, *arguments: Floats) -> list[np.ndarray]:
        """The outputs for float arguments."""
        return self._function(*(np.ascontiguousarray(each, float) for each in arguments))


class HessianProduct:
    """The first two derivatives of a scalar graph in the first of its inputs."""

    def __init__(self, inputs: list[Tensor], value: Tensor, native: bool = False) -> None:
        """Prepare the single and the batched product; both compile on first use."""
        self._single = LazyCompiledFunction(inputs, [value], _build_hessian_product, native)
        self._batched = LazyCompiledFunction(inputs, [value], _build_hessian_products, native=False)

    def __call__(self, arguments: list[Floats], vectors: Floats) -> tuple[float, Floats, Floats]:
        """The value, the gradient, and minus the Hessian times each row of ``vectors``."""
        if len(vectors) <= _MAX_UNBATCHED_VECTORS:
            results = [self._single(*arguments, vector) for vector in vectors]
        else:
            blocks = np.array_split(vectors, -(-vectors.size // _MAX_BLOCK_SIZE))
            results = [self._batched(*arguments, block) for block in blocks if len(block)]
        value, gradient, _ = results[0]
        return replace_nan_log_density(value), gradient, -np.vstack([each[2] for each in results])


def replace_nan_log_density(value: np.ndarray) -> float:
    """A log density as a float, with NaN replaced by ``-inf``."""
    return -np.inf if np.isnan(value) else float(value)


def stabilize_graph(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """With ``log(exp(z))`` and the like cancelled, which differentiation would hide."""
    return inputs, list(rewrite_graph(outputs, include=("canonicalize", "stabilize")))


def build_gradient(value: Tensor, variable: Tensor) -> Tensor:
    """Zero where the value does not depend on the variable."""
    return pt.grad(value, variable, disconnected_inputs="ignore")


def _build_hessian_product(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """Add a vector input; the outputs are the value, the gradient and the Hessian product."""
    (value,), vector = stabilize_graph(inputs, outputs)[1], pt.dvector("vector")
    gradient = build_gradient(value, inputs[0])
    return [*inputs, vector], [
        value,
        gradient,
        build_gradient((gradient * vector).sum(), inputs[0]),
    ]


def _build_hessian_products(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """`_build_hessian_product` for the rows of a matrix."""
    (*_, vector), (value, gradient, product) = _build_hessian_product(inputs, outputs)
    vectors = pt.dmatrix("vectors")
    products = pt.broadcast_to(vectorize_graph(product, {vector: vectors}), vectors.shape)
    return [*inputs, vectors], [value, gradient, products]
