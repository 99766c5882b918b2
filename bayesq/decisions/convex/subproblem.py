"""One step of the convex solver: a quadratic or piecewise linear model of the loss, minimized
together with the exact cost, penalty and constraints."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from bayesq.decisions.convex.quadratic_program import INFEASIBLE, QuadraticProgram
from bayesq.decisions.costs import L1, MinimumQuadratic
from bayesq.decisions.distance import SumOfSquares
from bayesq.decisions.loss import compute_answer_scales
from bayesq.decisions.program import Affine, Program
from bayesq.errors import InfeasibleConstraintsError
from bayesq.model.gaussian import WeightedResiduals
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Indices

_MAX_DENSE_COLUMNS = 300  # up to here an SVD, which handles rank deficiency, takes milliseconds


class Cuts(NamedTuple):
    """Lines ``value + slope · (a - point)`` that lie below the expected loss of their ``entry``."""

    entry: Indices
    point: Floats
    value: Floats
    slope: Floats

    def concatenate_cuts(self, other: Cuts) -> Cuts:
        """Return these cuts followed by ``other``."""
        return Cuts(*map(np.concatenate, zip(self, other, strict=True)))  # type: ignore[arg-type]

    def evaluate_cuts(self, fitted: Floats) -> Floats:
        """Return each cut's value at its entry of ``fitted``."""
        return self.value + self.slope * (fitted[self.entry] - self.point)


@dataclass(frozen=True, eq=False)
class ScaledSubproblem:
    """Steps ``θ += parameter_scales · x``, scaled so that ``x`` and the losses are of order one."""

    program: Program
    unconstrained_actions: Floats  # each entry's own best action

    @cached_property
    def answer_scales(self) -> Floats:
        """A positive length for each entry, in the units of the answers."""
        return compute_answer_scales(self.program.answers)

    @cached_property
    def median_answer_scale(self) -> float:
        """The median of `answer_scales`."""
        return float(np.median(self.answer_scales))

    @cached_property
    def loss_scales(self) -> Floats:
        """The approximate increase of each entry's expected loss over its answer scale."""
        loss, optima = self.program.loss, self.unconstrained_actions
        low, high = loss.range
        up = np.minimum(self.answer_scales, (high - optima) / 2)
        down = np.minimum(self.answer_scales, (optima - low) / 2)
        with np.errstate(all="ignore"):
            points = np.stack([optima, optima + up, optima - down])
            middle, *sides = loss.expected(points, self.program.answers)
            increases = np.sort(np.array(sides) - middle, axis=0)
        increases = np.where(increases[0] > 1e-6 * increases[1], increases[0], increases[1])
        usable = np.isfinite(increases) & (increases > 0)
        default = np.median(increases[usable]) if usable.any() else self.median_answer_scale
        return np.where(usable, increases, default)

    @cached_property
    def objective_scale(self) -> float:
        """The mean of the weighted `loss_scales`."""
        return float(np.mean(self.program.weights * self.loss_scales))

    @cached_property
    def parameter_scales(self) -> Floats:
        """The change of each parameter that moves the fitted values by about one answer scale."""
        matrix = self.program.design.matrix
        if matrix is None:
            return self.answer_scales
        if sparse.issparse(matrix):
            return np.full(self.program.size, self.median_answer_scale / (abs(matrix).max() or 1))
        sizes = abs(matrix).max(axis=0)
        return self.median_answer_scale / np.where(
            sizes > 1e-12 * sizes.max(), sizes, sizes.max() or 1
        )

    @cached_property
    def design(self) -> sparse.csr_array:
        """From ``x`` to the change of the fitted values."""
        return self._scale_columns(self.program.design.matrix)

    @cached_property
    def action_matrix(self) -> sparse.csr_array:
        """From ``x`` to the change of the action."""
        return (
            self.design
            if self.program.action_map is None
            else self._scale_columns(self.program.action_map.matrix)
        )

    def _scale_columns(self, matrix: Any) -> sparse.csr_array:
        """Return ``matrix``, or the identity for None, as a map from ``x``."""
        scaling = sparse.diags_array(self.parameter_scales, format="csr")
        return scaling if matrix is None else sparse.csr_array(matrix) @ scaling

    def build_quadratic_terms(self, theta: Floats) -> tuple[sparse.csr_array, Floats]:
        """The penalty and a quadratic cost as ``|matrix @ x + residuals|² / 2``, scaled."""
        program, residual_blocks = self.program, [np.zeros(0)]
        if (penalty := program.penalty) is not None:
            residual_blocks.append(penalty.matrix @ theta - penalty.target)
        if isinstance(program.cost, MinimumQuadratic):
            cost: SumOfSquares = program.cost.components[0]
            residual_blocks.append(cost.matrix @ program.compute_action(theta) - cost.target)
        return self._quadratic_rows, np.sqrt(2 / self.objective_scale) * np.concatenate(
            residual_blocks
        )

    @cached_property
    def _quadratic_rows(self) -> sparse.csr_array:
        """The matrix of `build_quadratic_terms`."""
        program, matrices = self.program, [sparse.csr_array((0, self.program.size))]
        if program.penalty is not None:
            matrices.append(self._scale_columns(program.penalty.matrix))
        if isinstance(program.cost, MinimumQuadratic):
            matrices.append(
                sparse.csr_array(program.cost.components[0].matrix) @ self.action_matrix
            )
        return np.sqrt(2 / self.objective_scale) * sparse.vstack(matrices, format="csr")

    def build_equalities(self, theta: Floats) -> tuple[sparse.csr_array, Floats]:
        """``matrix @ x = target``."""
        exact: Affine | None = self.program.equality_constraints
        if exact is None:
            return sparse.csr_array((0, len(theta))), np.zeros(0)
        return _normalize_rows(self._scale_columns(exact.matrix), -exact(theta))

    def build_inequalities(self, theta: Floats) -> tuple[sparse.csr_array, Floats]:
        """``matrix @ x ≤ target``."""
        program = self.program
        action, fitted = program.compute_action(theta), program.design(theta)
        low, high = program.loss.range
        blocks = [(sparse.csr_array((0, len(theta))), np.zeros(0))]
        for matrix, sign, slack in (
            (self.action_matrix, 1, program.upper - action),
            (self.action_matrix, -1, action - program.lower),
            (self.design, 1, _apply_boundary_fraction(high - fitted)),
            (self.design, -1, _apply_boundary_fraction(fitted - low)),
        ):
            if len(rows := np.flatnonzero(np.isfinite(slack))):
                blocks.append((sign * matrix[rows], slack[rows]))
        if np.isfinite(program.total):
            row = sparse.csr_array(self.action_matrix.sum(axis=0)[None])
            blocks.append((row, np.array([program.total - action.sum()])))
        matrices, slacks = zip(*blocks, strict=True)
        return _normalize_rows(sparse.vstack(matrices, format="csr"), np.concatenate(slacks))

    def compute_newton_step(self, theta: Floats, slope: Floats, curvature: Floats) -> Floats:
        """Return the step to the minimum of a quadratic model of each entry's expected loss."""
        if self.is_least_squares:
            return self.compute_relaxed_step(theta, slope, curvature)
        weights = self.program.weights / self.objective_scale
        qp = self._build_quadratic_program(theta)
        qp.hessian["x"] = self.design.T @ (self.design * (weights * curvature)[:, None])
        qp.linear["x"] = self.design.T @ (weights * slope)
        return self.parameter_scales * qp.solve()

    def compute_relaxed_step(self, theta: Floats, slope: Floats, curvature: Floats) -> Floats:
        """`compute_newton_step` without the inequalities and an L1 cost."""
        root = np.sqrt(self.program.weights / self.objective_scale * curvature)
        matrix, residuals = self.build_quadratic_terms(theta)
        rows = sparse.vstack([self.design * root[:, None], matrix], format="csr")
        targets = -np.concatenate([root * slope / curvature, residuals])
        return self.parameter_scales * _solve_least_squares(
            rows, targets, *self.build_equalities(theta)
        )

    def compute_cutting_plane_step(self, theta: Floats, cuts: Cuts) -> Floats:
        """Return the step to the minimum with each expected loss replaced by its highest cut."""
        qp, size = self._build_quadratic_program(theta), len(self.answer_scales)
        cut_values = cuts.evaluate_cuts(self.program.design(theta))
        max_cut_values = np.full(size, -np.inf)
        np.maximum.at(max_cut_values, cuts.entry, cut_values)
        selection = sparse.eye_array(size, format="csr")[cuts.entry]
        qp.linear["moves"] = np.zeros(size)
        qp.linear["losses"] = self.program.weights * self.loss_scales / self.objective_scale + 1e-14
        qp.add_equality(
            {"x": self.design / self.answer_scales[:, None], "moves": -sparse.eye_array(size)},
            np.zeros(size),
        )
        slopes = cuts.slope * (self.answer_scales / self.loss_scales)[cuts.entry]
        gaps = (max_cut_values[cuts.entry] - cut_values) / self.loss_scales[cuts.entry]
        qp.add_inequality({"moves": selection * slopes[:, None], "losses": -selection}, gaps)
        return self.parameter_scales * qp.solve()

    @cached_property
    def is_least_squares(self) -> bool:
        """Whether a Newton step has neither an inequality nor an L1 term."""
        program = self.program
        limits = (program.lower, program.upper, program.total, *program.loss.range)
        return not (isinstance(program.cost, L1) or any(np.isfinite(x).any() for x in limits))

    def _build_quadratic_program(self, theta: Floats) -> QuadraticProgram:
        """Return the constraints, penalty and cost about ``theta``, without the loss."""
        qp = QuadraticProgram(len(theta))
        for add, (matrix, target) in (
            (qp.add_equality, self.build_equalities(theta)),
            (qp.add_inequality, self.build_inequalities(theta)),
        ):
            add({"x": matrix}, target)
        matrix, residuals = self.build_quadratic_terms(theta)
        if count := len(residuals):  # as rows: normal equations would square the condition number
            identity = sparse.eye_array(count)
            qp.linear["residuals"], qp.hessian["residuals"] = np.zeros(count), identity
            qp.add_equality({"x": matrix, "residuals": -identity}, -residuals)
        if isinstance(cost := self.program.cost, L1):
            action = self.program.compute_action(theta) / self.median_answer_scale
            qp.linear["sizes"] = (
                np.ones(len(action)) * cost.weight * self.median_answer_scale / self.objective_scale
                + 1e-14
            )
            for sign in (1, -1):
                blocks = {
                    "x": sign / self.median_answer_scale * self.action_matrix,
                    "sizes": -sparse.eye_array(len(action)),
                }
                qp.add_inequality(blocks, abs(action) - sign * action)
        return qp


def _apply_boundary_fraction(slack: Floats) -> Floats:
    """The fraction-to-the-boundary rule: a loss can be infinite at the end of its range."""
    return np.where(slack > 0, 0.9 * slack, slack)


def _normalize_rows(matrix: sparse.csr_array, target: Floats) -> tuple[sparse.csr_array, Floats]:
    """Scale each constraint so that its largest coefficient is one."""
    if not len(target):
        return matrix, target
    norms = abs(matrix).max(axis=1).toarray().ravel()
    norms = np.where(norms > 0, norms, 1)
    return sparse.csr_array(matrix / norms[:, None]), target / norms


def _solve_least_squares(
    rows: Any, targets: Floats, equality_matrix: Any, equality_targets: Floats
) -> Floats:
    """Return the minimum-norm least-squares solution subject to the equality constraints."""
    size = rows.shape[1]
    if size > _MAX_DENSE_COLUMNS:
        # A proximal term identifies otherwise free variables; its bias vanishes with the step.
        stacked = sparse.vstack([rows, sparse.eye_array(size), equality_matrix], format="csr")
        counts = [len(targets), size, len(equality_targets)]
        weights, is_exact = np.repeat([1, 1e-10, 1], counts), np.repeat([0, 0, 1], counts) > 0
        stacked_targets = np.concatenate([targets, np.zeros(size), equality_targets])[:, None]
        return (
            WeightedResiduals(Matrix.from_numeric(stacked), weights, stacked_targets, is_exact)
            .factorize_precision()
            .mean[:, 0]
        )
    rows = rows.toarray()
    if not len(equality_targets):
        return linalg.lstsq(rows, targets, cond=1e-13)[0]
    equality_matrix = equality_matrix.toarray()
    x = linalg.lstsq(equality_matrix, equality_targets, cond=1e-13)[0]
    if abs(equality_matrix @ x - equality_targets).max() > 1e-6 * (1 + abs(equality_targets).max()):
        raise InfeasibleConstraintsError(INFEASIBLE)
    null_basis = linalg.null_space(equality_matrix, rcond=1e-13)
    return x + null_basis @ linalg.lstsq(rows @ null_basis, targets - rows @ x, cond=1e-13)[0]
