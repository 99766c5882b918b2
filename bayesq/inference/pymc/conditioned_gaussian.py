"""A Gaussian prior conditioned on linear equality constraints, as PyTensor expressions."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pytensor.tensor as pt

from bayesq.inference.pymc.least_squares import LeastSquaresSolve, LeastSquaresSolver
from bayesq.inference.pymc.noise_rotation import NoiseRotation
from bayesq.linalg import Factorization
from bayesq.model.gaussian import GaussianTerm, WeightedResiduals
from bayesq.model.layout import get_state_size
from bayesq.model.null_space import PriorNullSpace
from bayesq.symbolic import ops
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.symbolic.kernel_ops import build_triangular_solve
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.unknowns import evaluate_at_support_point
from bayesq.validation import Floats, Indices


@dataclass(frozen=True, eq=False)
class ConditionedGaussian:
    """``prior`` given the observations in ``blocks``. Results have a column per component."""

    prior: GaussianTerm
    blocks: tuple[WeightedResiduals, ...] = ()

    def add_constraint(self, matrix: Matrix, values: Array) -> Self:
        """Add the constraint ``matrix @ state = values``."""
        rows = WeightedResiduals.from_matrix(matrix, targets=values[:, None], exact=True)
        return replace(self, blocks=(*self.blocks, rows)) if len(rows) else self

    def fix_state(self, state: Array) -> Self:
        """The prior conditioned on the entire state."""
        return type(self)(self.prior).add_constraint(
            Matrix.build_identity(get_state_size(self.prior.layout)), state
        )

    def constrain_null_space(self, values: Array = None) -> Self:
        """Fix the function, by default at zero, at nodes that identify the null space."""
        anchors = Matrix.build_identity(get_state_size(self.prior.layout)).take_rows(
            self.null_space.span.anchors
        )
        return self.add_constraint(
            anchors, np.zeros(self.null_space.size) if values is None else values
        )

    @cached_property
    def null_space(self) -> PriorNullSpace:
        """The part of the prior's null space that the constraints do not identify."""
        flat = self.prior.null_space
        for block in self.blocks:
            flat = flat.restrict_by_rows(block.matrix.csr @ self.prior.null_state_map)
        return flat

    @cached_property
    def rows(self) -> WeightedResiduals:
        """All rows on the latent vector."""
        prior = self.prior
        constraint_rows = map(prior.map_residuals_to_latent, self.blocks)
        return WeightedResiduals.stack_blocks(
            [prior.rows, *constraint_rows], prior.width, prior.component_count
        )

    @cached_property
    def stochastic_rows(self) -> Indices:
        """The rows that are not equality constraints; each consumes one standard normal."""
        return np.flatnonzero(~self.rows.exact)

    @cached_property
    def solver(self) -> LeastSquaresSolver | None:
        """A solver with a cached factorization, if the rows permit one."""
        return LeastSquaresSolver.from_rows(self.rows)

    @cached_property
    def reference_factorization(self) -> Factorization:
        """The factorization at the support point of the hyperparameters, for ranks and scales."""
        rows = self.constrain_null_space().rows
        values, weights, targets = evaluate_at_support_point(
            [rows.matrix.values, rows.weights, rows.targets]
        )
        return rows.symbolic_factorization.factorize(values, weights, targets)

    def compute_reference_moments(self, matrix: Matrix) -> tuple[Floats, Floats]:
        """The means and variance of ``matrix @ state`` under `reference_factorization`."""
        values, offset = evaluate_at_support_point([self.prior.basis.values, self.prior.offset])
        projection = matrix @ replace(self.prior.basis, values=values)
        return projection.dot(self.reference_factorization.mean) + matrix.dot(
            offset
        ), self.reference_factorization.compute_variances(projection.csr)

    def build_log_density(self) -> Array:
        """The log density of the constrained values."""
        if not self.blocks:
            return np.zeros(self.prior.component_count)
        rows = self.rows
        if not is_symbolic(rows.targets) or self.solver is None:
            return rows.compute_log_normalizer() - self.prior.log_normalizer
        residuals = (rows.matrix.dot(LeastSquaresSolve(self.solver)(rows.targets)) - rows.targets)[
            self.stochastic_rows
        ]
        residual_sum_of_squares = (rows.weights[self.stochastic_rows, None] * residuals**2).sum(
            axis=0
        )
        return (
            self.solver.factorization.log_volume
            - residual_sum_of_squares / 2
            - self.prior.log_normalizer
        )

    @cached_property
    def rotation(self) -> NoiseRotation | None:
        """The principal components of the function at reference parameter values."""
        rows, (basis, _) = self.rows, self.prior.get_function_map()
        values, weights, basis_values = evaluate_at_support_point(
            [rows.matrix.values, rows.weights, basis.values]
        )
        whitened = replace(rows.matrix, values=values).scale_rows(np.sqrt(weights))
        return NoiseRotation.from_prior(
            self.reference_factorization,
            whitened.csr[self.stochastic_rows],
            replace(basis, values=basis_values).csr,
        )

    def _rotate_noise(self, white: Tensor, inverse: bool = False) -> Tensor:
        """Apply `rotation`, or its inverse, to the entries of ``white`` that the rows consume."""
        white = white[: len(self.stochastic_rows)]
        if self.rotation is None:
            return white
        return self.rotation.rotate_noise(white, inverse=inverse)

    def _build_latent(self, noise: Tensor) -> Tensor:
        """The least-squares solution for targets that standard normal ``noise`` has perturbed.

        Papandreou and Yuille (2010), "Gaussian sampling by local perturbations".
        """
        rows, soft = self.rows, self.stochastic_rows
        noise = noise[: len(soft)]
        is_centered = not is_symbolic(rows.targets) and not rows.targets.any()
        if is_centered and len(soft) == len(rows) and not is_identity(rows.matrix):
            solution = build_triangular_solve(rows.matrix, 1 / np.sqrt(rows.weights), noise)
            if solution is not None:
                return solution[:, None]
        noise = noise / rows.weights[soft] ** 0.5
        if len(soft) < len(rows):
            noise = pt.zeros(len(rows))[soft].set(noise)
        targets = rows.targets + noise[:, None]
        if is_identity(rows.matrix):
            return targets
        if self.solver is not None:
            return LeastSquaresSolve(self.solver)(targets)
        return ops.build_least_squares(
            rows.symbolic_factorization, rows.matrix.values, rows.weights, targets
        )

    def build_states(self, white: Tensor) -> Tensor:
        """A draw of the state, if ``white`` is standard normal."""
        return (
            self.prior.basis.dot(self._build_latent(self._rotate_noise(white))) + self.prior.offset
        )

    def whiten_state(self, state: Tensor, white: Tensor, column: Tensor | int = 0) -> Tensor:
        """The noise nearest to ``white`` for which the component in ``column`` has ``state``."""
        noise = self._rotate_noise(white)
        step = (self.fix_state(state)._build_latent(noise) - self._build_latent(noise))[:, column]
        noise += (self.rows.matrix.dot(step) * self.rows.weights**0.5)[self.stochastic_rows]
        return self._rotate_noise(noise, inverse=True)


def is_identity(matrix: Matrix) -> bool:
    """Whether the matrix is known to be the identity."""
    size = matrix.shape[0]
    if is_symbolic(matrix.values) or matrix.shape != (size, size):
        return False
    return not (matrix.csr != Matrix.build_identity(size).csr).nnz


def has_identity_basis(prior: GaussianTerm) -> bool:
    """Whether the latent vector is the state itself, with no equality constraint."""
    return is_identity(prior.basis) and not prior.rows.exact.any()


def has_density(prior: GaussianTerm) -> bool:
    """Whether the state has a density, for all values of the parameters."""
    if has_identity_basis(prior):
        return True
    size = get_state_size(prior.layout)
    if is_symbolic(prior.basis.values) or prior.width < size:
        return False
    free = ConditionedGaussian(prior)
    return (
        free.fix_state(np.zeros(size)).reference_factorization.redundant_count
        == free.reference_factorization.redundant_count
    )


def build_state_log_density(prior: GaussianTerm, state: Tensor) -> Tensor:
    """Each component's normalized log density, for a prior that `has_density`."""
    if not has_identity_basis(prior):
        return ConditionedGaussian(prior).fix_state(state).build_log_density()
    rows = prior.rows
    if not len(rows):
        return pt.zeros(prior.component_count) - prior.log_normalizer
    residuals = rows.matrix.dot(state[:, None] - prior.offset) - rows.targets
    return -(rows.weights[:, None] * residuals**2).sum(axis=0) / 2 - prior.log_normalizer
