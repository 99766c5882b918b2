"""Least squares with a constant matrix, so that all evaluations share one factorization."""

import hashlib
from functools import cached_property
from typing import Any

import numpy as np

from bayesq.linalg import Factorization, SymbolicFactorization
from bayesq.linalg.gradients import MultiplierSolver
from bayesq.model.gaussian import WeightedResiduals
from bayesq.symbolic import ops
from bayesq.symbolic.graphs import is_symbolic
from bayesq.validation import Floats

_RELATIVE_TOLERANCE = 1e-8  # the square root of the machine epsilon


class LeastSquaresSolver:
    """The linear map from targets to the least-squares solution, and its adjoint."""

    def __init__(self, symbolic: SymbolicFactorization, values: Floats, weights: Floats) -> None:
        """Store the rows; they are factorized on first use."""
        self.symbolic, self.values, self.weights = symbolic, values, weights

    @classmethod
    def from_rows(cls, rows: WeightedResiduals) -> LeastSquaresSolver | None:
        """None if the rows are symbolic, or too ill-conditioned for the normal equations."""
        if is_symbolic(rows.matrix.values, rows.weights):
            return None
        solver = cls(rows.symbolic_factorization, rows.matrix.values, rows.weights)
        if solver.factorization.redundant_count:
            return None
        expected = solver.factorization.mean
        error = np.abs(solver.solve_targets(solver.residual_system.system.targets) - expected).max()
        return solver if error <= _RELATIVE_TOLERANCE * np.abs(expected).max() else None

    @cached_property
    def residual_system(self) -> MultiplierSolver:
        """The weighted residuals, with arbitrary targets that test the solver's accuracy."""
        targets = np.cos(np.arange(len(self.weights)) ** 2.0) / np.sqrt(self.weights)
        return MultiplierSolver(
            self.symbolic, self.symbolic.build_system(self.values, self.weights, targets[:, None])
        )

    @cached_property
    def factorization(self) -> Factorization:
        """The factorization."""
        return self.symbolic.factorize(
            self.values, self.weights, self.residual_system.system.targets
        )

    def solve_targets(self, targets: Floats) -> Floats:
        """The least-squares solution for each column of ``targets``."""
        system, exact, echelon = (
            self.residual_system.system,
            self.residual_system.exact,
            self.residual_system.echelon,
        )
        if echelon is None:
            return self.factorization.solve(system.project_residuals(targets))
        start = echelon.compute_particular_solution(
            echelon.reduce_targets(targets[exact])[0], len(exact)
        )
        return start + self.factorization.solve(
            system.project_residuals(targets - system.rows.multiply_dense(start))
        )

    def apply_adjoint(self, cotangent: Floats) -> Floats:
        """The adjoint of `solve_targets`."""
        return self.residual_system.compute_weighted_residuals(
            self.residual_system.system.rows.multiply_dense(self.factorization.solve(cotangent)),
            cotangent,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the factorization."""
        return LeastSquaresSolver, (self.symbolic, self.values, self.weights)


class LeastSquaresSolve(ops.ArrayOp):
    """`LeastSquaresSolver.solve_targets`, or its adjoint, as a PyTensor Op."""

    __props__ = ("digest", "is_transposed")
    input_ndims, output_ndims = (2,), (2,)

    def __init__(self, solver: LeastSquaresSolver, is_transposed: bool = False) -> None:
        """Compute the digest by which equal operations are merged."""
        self.solver, self.is_transposed = solver, is_transposed
        numbers = np.concatenate([solver.values, solver.weights]).tobytes()
        self.digest = solver.symbolic.compute_digest() + hashlib.sha256(numbers).hexdigest()

    def compute_outputs(self, *arrays: Floats) -> tuple[Floats, ...]:
        """The solution, or the adjoint, for each column."""
        apply = self.solver.apply_adjoint if self.is_transposed else self.solver.solve_targets
        return (apply(np.array(arrays[0], order="C")),)

    def infer_shape(self, node: Any, shapes: Any) -> Any:
        """The shape of the output."""
        return [(self.solver.symbolic.shape[0 if self.is_transposed else 1], shapes[0][1])]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        """The cotangent of the input; the map is linear."""
        return [LeastSquaresSolve(self.solver, not self.is_transposed)(*cotangents)]

    def __str__(self) -> str:
        """The name in printed graphs."""
        return "LeastSquaresAdjoint" if self.is_transposed else "LeastSquaresSolve"
