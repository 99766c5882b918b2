"""Derivatives of a factorization's log normalizer and mean in its values, weights and targets.

The formulas use each row's weighted residual ``w r``. For an equality constraint that is its
Lagrange multiplier, so one set of formulas serves both kinds of row.
"""

import numpy as np
from scipy import sparse

from bayesq.linalg.analysis import SymbolicFactorization
from bayesq.linalg.constraints import compute_column_scales, eliminate_constraints, pad_to_pattern
from bayesq.linalg.elimination import EchelonForm
from bayesq.linalg.factorization import Factorization
from bayesq.linalg.rows import CsrArrays, LeastSquaresSystem
from bayesq.validation import Floats

type Gradients = tuple[Floats, Floats, Floats]


class MultiplierSolver:
    """Extends the weighted residuals by the Lagrange multipliers of the constraints."""

    def __init__(self, symbolic: SymbolicFactorization, system: LeastSquaresSystem) -> None:
        """Eliminate the constraints of ``system``."""
        self.system, self.exact = (
            system,
            np.append(symbolic.sparse_constraints, symbolic.dense_constraints),
        )
        self.echelon: EchelonForm | None = None
        if len(self.exact):
            rows = system.rows.take_rows(self.exact)
            scales = compute_column_scales(system, rows)
            self.echelon = eliminate_constraints(rows, scales, len(symbolic.sparse_constraints))[0]

    def compute_weighted_residuals(self, residuals: Floats, rhs: Floats | float = 0.0) -> Floats:
        """The weighted residuals and multipliers ``φ`` for which ``Rᵀ φ = rhs``."""
        weighted_residuals = self.system.weights[:, None] * residuals
        if self.echelon is not None:
            weighted_residuals[self.exact] = self.echelon.solve_multipliers(
                rhs - self.system.project_residuals(residuals)
            )
        return weighted_residuals


def compute_log_normalizer_gradients(
    symbolic: SymbolicFactorization,
    system: LeastSquaresSystem,
    factor: Factorization,
    cotangent: Floats,
    exact_values: bool,
) -> Gradients:
    """The gradients of ``cotangent @ factor.log_normalizer``.

    The gradient in the values of constraints is costly, and is complete only if ``exact_values``.
    """
    rows, mean, total = system.rows, factor.mean, cotangent.sum()
    residuals, solver = system.compute_residuals(mean), MultiplierSolver(symbolic, system)
    target_gradient = solver.compute_weighted_residuals(residuals) * cotangent
    cross = np.zeros(len(rows.values))
    variances = factor.compute_moments(rows, cross)
    sensitivity = np.repeat(system.weights, rows.lengths) * cross
    if solver.echelon is not None and exact_values:
        sensitivity[rows.find_entries(solver.exact)[1]] = compute_constraint_sensitivity(
            solver, factor
        )
    weight_gradient = -0.5 * (residuals**2 @ cotangent + total * variances)
    weight_gradient[solver.exact] = 0.0
    return (
        -rows.compute_sampled_product(target_gradient, mean) - total * sensitivity,
        weight_gradient,
        target_gradient,
    )


def compute_mean_gradients(
    symbolic: SymbolicFactorization,
    system: LeastSquaresSystem,
    factor: Factorization,
    cotangent: Floats,
) -> Gradients:
    """The gradients of ``sum(cotangent * factor.mean)``."""
    rows, mean, adjoint = system.rows, factor.mean, factor.solve(cotangent)
    residuals, adjoint_residuals, solver = (
        system.compute_residuals(mean),
        rows.multiply_dense(adjoint),
        MultiplierSolver(symbolic, system),
    )
    target_gradient = solver.compute_weighted_residuals(adjoint_residuals, cotangent)
    value_gradient = rows.compute_sampled_product(
        solver.compute_weighted_residuals(residuals), adjoint
    )
    value_gradient += rows.compute_sampled_product(target_gradient, mean)
    weight_gradient = -np.einsum("ik,ik->i", adjoint_residuals, residuals)
    weight_gradient[solver.exact] = 0.0
    return -value_gradient, weight_gradient, target_gradient


def compute_constraint_sensitivity(solver: MultiplierSolver, factor: Factorization) -> Floats:
    """The derivative of the mean in the target of each constraint, on that row's pattern.

    It is ``G - Σ Q G``, for any right inverse ``G`` of the constraints.
    """
    system, n, echelon = solver.system, solver.system.column_count, solver.echelon
    assert echelon is not None
    exact, matrix = system.rows.take_rows(solver.exact), system.rows.to_scipy(n)
    if not len(exact.values):
        return exact.values
    right_inverse = sparse.csr_array(echelon.compute_right_inverse().T)
    coupling = (right_inverse @ matrix.T) @ sparse.diags_array(system.weights) @ matrix
    pattern = exact._replace(values=np.ones(len(exact.values))).to_scipy(n)
    padded = pad_to_pattern(sparse.csr_array(coupling), pattern)
    cross = np.zeros(len(padded.values))
    factor.compute_moments(padded, cross)
    sensitivity = right_inverse - CsrArrays(padded.indptr, padded.indices, cross).to_scipy(n)
    return sensitivity[exact.get_row_indices(), exact.indices]
