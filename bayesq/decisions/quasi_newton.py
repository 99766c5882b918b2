"""Quasi-Newton minimization for risk functionals and for costs or losses of unknown convexity.

Small programs use SLSQP (Kraft 1988) and large ones L-BFGS-B (Byrd, Lu, Nocedal and Zhu 1995).
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, optimize, sparse

from bayesq.decisions.convex.subproblem import ScaledSubproblem
from bayesq.decisions.costs import L1, MinimumQuadratic
from bayesq.decisions.loss import compute_central_difference
from bayesq.errors import ConvergenceError, SizeLimitError
from bayesq.validation import Floats

MAX_DENSE_PARAMETERS = 1_000
_MAX_WELL_SCALED_DENSE_PARAMETERS = 50  # an SLSQP iteration is cubic in the number of parameters
_MAX_RESTARTS = 30  # a safeguard against objectives that are unbounded below
_MAX_STALLED_ITERATIONS = 10  # of early stopping; the default of scikit-learn's MLPRegressor
_SIZE_LIMIT_MESSAGE = (
    "A risk functional or Custom part, together with a budget, an L1 cost or exact answers, takes "
    f"at most {MAX_DENSE_PARAMETERS:,} parameters. Ask fewer questions, or use a function class."
)

type Callback = Callable[[Floats], None]


def minimize_by_quasi_newton(subproblem: ScaledSubproblem, theta: Floats) -> Floats:
    """Restart until the objective stops decreasing: one run can stall where it is not smooth."""
    program, search = subproblem.program, _QuasiNewtonSearch(subproblem)
    scale = subproblem.objective_scale * program.answers.size
    if not np.isfinite(value := search.compute_value(theta)):
        raise ValueError(
            "The risk is not finite at the best fit to the answers; check the loss and cost."
        )
    for _ in range(_MAX_RESTARTS):
        with np.errstate(all="ignore"):
            if program.validation is None:
                trial = search.run_optimizer(theta, value, lambda _: None)
            else:
                trial = search.run_with_early_stopping(theta, value)
            decrease = value - search.compute_value(trial)
        if decrease > 0:
            theta, value = trial, value - decrease
        distance = abs(program.design(theta) - subproblem.unconstrained_actions).max()
        if distance > 1e12 * subproblem.answer_scales.max():
            break
        if not decrease > 1e3 * program.tolerance * scale:
            return theta
    raise ConvergenceError(
        "The risk may be unbounded below, with no optimal action. Check the sign of the loss and "
        "cost, or give actions=bq.actions.Bounded(lower, upper)."
    )


def compute_numerical_gradient(
    function: Callable[[Floats], Floats | float], point: Floats, step: float
) -> Floats:
    """Central differences along each entry."""

    def evaluate_displaced(values: Floats) -> Floats:
        entries = np.arange(len(point))
        return np.array([function(np.where(entries == i, values, point)) for i in entries]).T

    return compute_central_difference(evaluate_displaced, point, np.full(len(point), step))


@dataclass(frozen=True, eq=False)
class _QuasiNewtonSearch:
    """Runs of SciPy's optimizers in the scaled coordinates of a subproblem."""

    scaled: ScaledSubproblem

    def compute_value(self, theta: Floats) -> float:
        """Return the objective, with the risk functional smoothed."""
        program = self.scaled.program
        l1_cost = program.cost(program.compute_action(theta)) if isinstance(program.cost, L1) else 0
        return self._compute_smooth_part(theta)[0] + l1_cost

    def run_optimizer(self, theta: Floats, value: float, callback: Callback) -> Floats:
        """Return the result of one run from ``theta``, where the objective is ``value``."""
        limit = _MAX_WELL_SCALED_DENSE_PARAMETERS if self._is_well_scaled else MAX_DENSE_PARAMETERS
        return (self._run_lbfgs if len(theta) > limit else self._run_slsqp)(theta, value, callback)

    def run_with_early_stopping(self, theta: Floats, value: float) -> Floats:
        """Return the iterate of lowest risk on the validation scenarios."""
        validate = self.scaled.program.validate
        iterates, risks = [theta], [validate(theta)]

        def record_iterate(iterate: Floats) -> None:
            iterates.append(iterate)
            risks.append(validate(iterate))
            if len(risks) - np.argmin(risks) > _MAX_STALLED_ITERATIONS:
                raise StopIteration

        with suppress(StopIteration):
            record_iterate(self.run_optimizer(theta, value, record_iterate))
        return iterates[np.argmin(risks)]

    @cached_property
    def _transposed_design(self) -> sparse.csc_array:
        """The transpose, cached because SciPy builds it anew at each use."""
        return self.scaled.design.T

    @cached_property
    def _is_well_scaled(self) -> bool:
        """Whether the parameters are entries of similar weight, with box constraints at most."""
        program = self.scaled.program
        loss_scales = program.weights * self.scaled.loss_scales
        return bool(
            program.has_identity_design
            and not isinstance(program.cost, L1 | MinimumQuadratic)
            and np.isinf([program.total, *program.loss.range]).all()
            and loss_scales.max() < 100 * loss_scales.min()
        )

    def _compute_smooth_part(self, theta: Floats) -> tuple[float, Floats]:
        """Return the objective without an L1 cost, and its gradient in the subproblem's ``x``."""
        scaled, program = self.scaled, self.scaled.program
        loss, answers, fitted = program.loss, program.answers, program.design(theta)
        value: Any
        if program.risk is None:
            value = program.compute_loss_risk(fitted, answers)
            slope = loss.slope(fitted, answers)
        else:
            scenarios, probabilities = answers.nodes
            totals = loss.compute_totals(fitted, scenarios, program.weights)
            value, risk_gradient = program.risk.gradient(totals, probabilities[:, 0])
            step = 1e-6 * scaled.answer_scales
            slope = loss.compute_scenario_gradient(fitted, scenarios, risk_gradient, step)
        gradient = self._transposed_design @ np.where(
            program.weights > 0, program.weights * slope, 0
        )
        if program.penalty is not None or isinstance(program.cost, MinimumQuadratic):
            matrix, residuals = scaled.build_quadratic_terms(theta)
            value += scaled.objective_scale * residuals @ residuals / 2
            gradient += scaled.objective_scale * (matrix.T @ residuals)
        if program.cost is not None and not program.has_known_cost:
            action, cost_step = program.compute_action(theta), 1e-6 * scaled.median_answer_scale
            cost_gradient = compute_numerical_gradient(program.cost, action, cost_step)
            value += program.cost(action)
            gradient += scaled.action_matrix.T @ cost_gradient
        return (np.inf if np.isnan(value) else value), gradient

    @cached_property
    def _preconditioner(self) -> Floats:
        """A basis of the feasible directions in which the curvature is about one."""
        scaled, origin = self.scaled, np.zeros(self.scaled.program.size)
        curvature = 2 * scaled.program.weights * scaled.loss_scales / scaled.objective_scale
        blocks = [
            scaled.design * (np.sqrt(curvature) / scaled.answer_scales)[:, None],
            scaled.build_quadratic_terms(origin)[0],
            # A small curvature for the entries that only the cost concerns.
            0.03 * scaled.action_matrix / scaled.median_answer_scale,
        ]
        equalities = scaled.build_equalities(origin)[0].toarray()
        null_basis = linalg.null_space(equalities) if len(equalities) else np.eye(len(origin))
        _, singular, right = np.linalg.svd(sparse.vstack(blocks) @ null_basis, full_matrices=False)
        kept = singular > 1e-12 * singular.max(initial=0)
        # The symmetric root is the same whichever signs and order the SVD returns.
        return null_basis @ (right[kept].T / singular[kept]) @ right[kept]

    def _run_slsqp(self, theta: Floats, initial_value: float, callback: Callback) -> Floats:
        """An L1 cost becomes constraints on one epigraph variable for each entry."""
        scaled, program, basis = self.scaled, self.scaled.program, self._preconditioner
        size, unit = basis.shape[1], scaled.median_answer_scale
        matrix, slack = scaled.build_inequalities(theta)
        matrix, l1_penalties, initial = matrix @ basis, np.zeros(0), np.zeros(size)
        if isinstance(program.cost, L1):
            action = program.compute_action(theta) / unit
            if len(action) > MAX_DENSE_PARAMETERS:
                raise SizeLimitError(_SIZE_LIMIT_MESSAGE)
            rows, eye = scaled.action_matrix @ basis / unit, np.eye(len(action))
            padding = np.zeros((len(slack), len(action)))
            matrix = np.block([[matrix, padding], [rows, -eye], [-rows, -eye]])
            slack, initial = np.r_[slack, -action, action], np.r_[initial, abs(action)]
            l1_penalties = np.ones(len(action)) * program.cost.weight * unit

        def convert_point(x: Floats) -> Floats:
            return theta + scaled.parameter_scales * (basis @ x[:size])

        def convert_if_feasible(x: Floats) -> Floats:
            return convert_point(x) if (matrix @ x <= slack + 1e-7).all() else theta

        def compute_objective(x: Floats) -> tuple[Any, Floats]:
            value, gradient = self._compute_smooth_part(convert_point(x))
            value += float(l1_penalties @ x[size:]) - initial_value
            gradient = np.concatenate([gradient @ basis, l1_penalties])
            return value / scaled.objective_scale, gradient / scaled.objective_scale

        result = optimize.minimize(
            compute_objective,
            initial,
            jac=True,
            method="SLSQP",
            constraints=[optimize.LinearConstraint(matrix, ub=slack)] if len(slack) else [],
            callback=lambda x: callback(convert_if_feasible(x)),
            options={"maxiter": 100 + 10 * size, "ftol": program.tolerance},
        )
        return convert_if_feasible(result.x)

    def _run_lbfgs(self, theta: Floats, initial_value: float, callback: Callback) -> Floats:
        """Return one run's result; L-BFGS-B takes only box constraints."""
        program, scales = self.scaled.program, self.scaled.parameter_scales
        is_bounded = np.isfinite(program.lower).any() or np.isfinite(program.upper).any()
        if (
            isinstance(program.cost, L1)
            or program.equality_constraints
            or program.total < np.inf
            or (is_bounded and (program.action_map or program.design).matrix is not None)
        ):
            raise SizeLimitError(_SIZE_LIMIT_MESSAGE)

        def compute_objective(x: Floats) -> tuple[Any, Floats]:
            value, gradient = self._compute_smooth_part(theta + scales * x)
            unit = self.scaled.objective_scale
            return (value - initial_value) / unit, gradient / unit

        action = program.compute_action(theta)
        offsets = ((bound - action) / scales for bound in (program.lower, program.upper))
        result = optimize.minimize(
            compute_objective,
            0 * theta,
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(*offsets) if is_bounded else None,
            callback=lambda x: callback(theta + scales * x),
        )
        return theta + scales * result.x
