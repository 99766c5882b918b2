"""A component group as a function of the hyperparameters, prepared once for all their values."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import pytensor.tensor as pt

from bayesq.likelihoods.barrier import LogBarrier
from bayesq.likelihoods.likelihood import Likelihood
from bayesq.likelihoods.log_factor import LogFactor
from bayesq.likelihoods.smoothing import SmoothedFactor
from bayesq.model.factors import DensityFactor, InequalityConstraints
from bayesq.model.functional import Functional
from bayesq.model.gaussian import GaussianTerm, WeightedResiduals
from bayesq.model.log_concavity import is_log_concave
from bayesq.model.mixture_batching import collect_log_terms
from bayesq.symbolic.derivatives import Graph, build_gradient
from bayesq.symbolic.graphs import (
    Array,
    Tensor,
    broadcast_array,
    compile_graph,
    is_symbolic,
    vectorize_outputs,
)
from bayesq.symbolic.hyperparameters import HyperparameterSpace
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Indices


class Group(Protocol):
    """What inference reads of a `ComponentGroup`."""

    @property
    def component_indices(self) -> Indices: ...
    @property
    def prior(self) -> GaussianTerm: ...
    @property
    def gaussian(self) -> GaussianTerm: ...
    @property
    def log_scale(self) -> Array: ...
    @property
    def gaussian_answers(self) -> Sequence[Any]: ...
    @property
    def non_gaussian_factors(self) -> Sequence[DensityFactor]: ...
    @property
    def hard_bounds(self) -> Sequence[InequalityConstraints]: ...


class GroupModel:
    """The graphs and sparsity patterns of one group. It keeps no state between evaluations.

    Attributes
    ----------
    likelihood, barrier
        The non-Gaussian factors and the hard constraints; None where there are none.
    matrices
        Patterns by name: ``"basis"``, ``"rows"``, and each factor's map from the latent vector to
        its predictor (``"likelihood"``, ``"barrier"``). Their values may be symbolic.
    """

    def __init__(self, group: Group, space: HyperparameterSpace) -> None:
        self.group, self.space = group, space
        gaussian, bounds = group.gaussian, group.hard_bounds
        self.likelihood: Likelihood | None = None
        self.barrier: LogBarrier | None = None
        self.reference_functions: tuple[Array, ...] = ()
        if factors := [each for each in group.non_gaussian_factors if each not in bounds]:
            parts = collect_log_terms(factors)
            parts = [each for each in parts if len(each.offset)] or parts
            terms = Functional.concatenate_all(parts)
            matrix, is_concave = (
                terms.build_matrix(gaussian.layout),
                all(map(is_log_concave, factors)),
            )
            self.likelihood = Likelihood(terms, parts, matrix, space, is_concave)
            self.reference_functions += terms.reference_functions
        if bounds:
            margins = Functional.concatenate_all([bound.margins for bound in bounds])
            self.barrier = LogBarrier(margins, margins.build_matrix(gaussian.layout), space)
            self.reference_functions += margins.reference_functions
        self.matrices = {"basis": gaussian.basis, "rows": gaussian.rows.matrix}
        for name, factor in self.named_factors.items():
            self.matrices[name] = factor.matrix @ gaussian.basis

    @property
    def named_factors(self) -> dict[str, LogFactor]:
        """The likelihood and the barrier, where present."""
        both = {"likelihood": self.likelihood, "barrier": self.barrier}
        return {name: factor for name, factor in both.items() if factor is not None}

    @property
    def factors(self) -> list[LogFactor]:
        """The values of `named_factors`."""
        return list(self.named_factors.values())

    @property
    def is_log_concave(self) -> bool:
        """Whether each component's density is log-concave in the latent vector by construction."""
        is_convex = self.barrier is None or self.barrier.terms.is_linear
        return is_convex and (self.likelihood is None or self.likelihood.is_log_concave)

    @cached_property
    def smoothed_factors(self) -> dict[LogFactor, SmoothedFactor]:
        """The smoothed form of each factor that has nondifferentiable points."""
        every = {each: SmoothedFactor(each) for each in self.factors if not each.terms.is_linear}
        return {factor: smoothed for factor, smoothed in every.items() if smoothed.kink_count}

    @cached_property
    def unconstrained(self) -> Self:
        """The model without its hard constraints."""
        if self.barrier is None:
            return self
        model = copy.copy(self)
        model.barrier = None
        vars(model).pop("smoothed_factors", None)
        return model

    @cached_property
    def site_matrix(self) -> Matrix:
        """The likelihood's directions on the latent vector; its values may be symbolic."""
        if self.likelihood is None:
            return Matrix.build_zeros(0, self.group.gaussian.width)
        return self.likelihood.directions @ self.matrices["likelihood"]

    @cached_property
    def site_rows(self) -> WeightedResiduals:
        """The Gaussian's rows, then `site_matrix`: one symbolic factorization for all ``theta``."""
        gaussian = self.group.gaussian
        if self.likelihood is None:
            return gaussian.rows
        blocks = [gaussian.rows, WeightedResiduals.from_matrix(self.site_matrix)]
        return WeightedResiduals.stack_blocks(blocks, gaussian.width, gaussian.component_count)

    @cached_property
    def null_space_rows(self) -> Matrix:
        """The rows of the basis at the nodes that identify the Gaussian's null space."""
        return self.matrices["basis"].take_rows(self.null_space_anchors)

    @property
    def null_space_anchors(self) -> Indices:
        """The nodes that identify the Gaussian's null space."""
        null_space = self.group.gaussian.null_space
        return null_space.span.anchors if null_space.size else np.zeros(0, int)

    @cached_property
    def expressions(self) -> dict[str, Array]:
        """By name: the matrices' values, ``"offsets"``, ``"weights"`` and ``"targets"``."""
        gaussian, count = self.group.gaussian, len(self.group.component_indices)
        arrays = {name: matrix.values for name, matrix in self.matrices.items()}
        return arrays | {
            "offsets": broadcast_array(gaussian.offset, (gaussian.basis.shape[0], count)),
            "weights": gaussian.rows.weights,
            "targets": gaussian.rows.targets,
        }

    @cached_property
    def varying_names(self) -> tuple[str, ...]:
        """The names of the `expressions` that depend on ``theta``."""
        return tuple(name for name, array in self.expressions.items() if is_symbolic(array))

    def evaluate_arrays(self, theta: Floats, with_log_scales: bool = False) -> dict[str, Floats]:
        """The `expressions` that vary, with a trailing batch axis if ``theta`` has one.

        ``"log_scales"`` holds, by component, the log of its weight, of the Gaussian's constants and
        of ``p(theta)``. It may cost a factorization of the prior.
        """
        outputs = self._get_outputs(with_log_scales)
        values = self.evaluate_expressions(with_log_scales, [*outputs.values()], theta)
        return dict(zip(outputs, values, strict=True))

    def evaluate_site_matrix(self, theta: Floats) -> Matrix:
        """`site_matrix` with numeric values, which have a batch axis if they vary within one."""
        if not is_symbolic(values := self.site_matrix.values):
            return self.site_matrix
        (values,) = self.evaluate_expressions("sites", [values], theta)
        return replace(self.site_matrix, values=values)

    def evaluate_expressions(
        self, key: Hashable, arrays: list[Array], theta: Floats
    ) -> list[Floats]:
        is_batched = theta.ndim > 1
        if is_batched and theta.shape[1] == 1:
            return [each[..., None] for each in self.evaluate_expressions(key, arrays, theta[:, 0])]
        if (key, is_batched) not in self._functions:
            self._functions[key, is_batched] = (
                self.space.compile_batch_function(arrays)
                if is_batched
                else self.space.compile_function(arrays, native=False)
            )
        return self._functions[key, is_batched](np.ascontiguousarray(theta.T, float))

    def pull_back(self, theta: Floats, cotangents: Mapping[str, Floats]) -> Floats:
        """The gradient in ``theta`` of ``Σ cotangent · array`` over `evaluate_arrays`' results."""
        is_batched, outputs = theta.ndim > 1, self._get_outputs(with_log_scales=True)
        if (key := ("pull_back", is_batched)) not in self._functions:
            self._functions[key] = compile_graph(
                [self.space.theta],
                self.space.substitute_theta([*outputs.values()]),
                native=False,
                derive=_build_batched_pullback if is_batched else _build_pullback,
            )
        arrays = [theta, *(cotangents[name] for name in outputs)]
        arrays = [np.moveaxis(each, -1, 0) if is_batched else each for each in arrays]
        return self._functions[key](*(np.require(each, float, ["C", "W"]) for each in arrays))[0].T

    def get_matrix(self, name: str, arrays: Mapping[str, Floats]) -> Matrix:
        """A matrix with its values from ``arrays``; a constant one is returned as it is."""
        pattern = self.matrices[name]
        return replace(pattern, values=arrays[name]) if name in arrays else pattern

    @cached_property
    def _log_scales(self) -> Array:
        return self.group.log_scale + (self.space.log_prior if self.space.size else 0.0)

    def _get_outputs(self, with_log_scales: bool) -> dict[str, Array]:
        outputs = {name: self.expressions[name] for name in self.varying_names}
        return outputs | {"log_scales": self._log_scales} if with_log_scales else outputs

    @cached_property
    def _functions(self) -> dict[Hashable, Callable[..., list[Floats]]]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_functions"}


def _build_pullback(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    cotangents = [output.type() for output in outputs]
    total = pt.add(
        0.0, *((c * output).sum() for c, output in zip(cotangents, outputs, strict=True))
    )
    return [*inputs, *cotangents], [build_gradient(total, inputs[0])]


def _build_batched_pullback(inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    thetas = pt.dmatrix()
    return _build_pullback([thetas], vectorize_outputs(outputs, {inputs[0]: thetas}))
