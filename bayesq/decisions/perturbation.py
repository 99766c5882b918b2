"""MiR perturbation theory: one Newton step for a small, smooth cost.

Lemm, "Prior Information and Generalized Questions", AI Memo 1598, section 8.5.3.
"""

from dataclasses import replace

import numpy as np

from bayesq.decisions.convex.subproblem import ScaledSubproblem
from bayesq.decisions.costs import L1, MinimumQuadratic, PerPiece
from bayesq.decisions.program import Program
from bayesq.decisions.quasi_newton import MAX_DENSE_PARAMETERS, compute_numerical_gradient
from bayesq.decisions.separable import compute_unconstrained_actions
from bayesq.decisions.solver import minimize_program
from bayesq.errors import NotApplicableError
from bayesq.validation import Floats


def solve_by_perturbation(program: Program) -> Floats:
    """``θ₀ - (H_loss + H_cost)⁻¹ ∇cost``, where ``θ₀`` is the best ``θ`` without the cost."""
    if isinstance(program.cost, L1 | PerPiece):
        raise NotApplicableError(f"Perturbation theory needs a smooth cost, not {program.cost!r}.")
    theta = minimize_program(replace(program, cost=None))
    if (cost := program.cost) is None:
        return theta
    action = program.compute_action(theta)
    if isinstance(cost, MinimumQuadratic):
        program = replace(
            program, cost=MinimumQuadratic((min(cost.components, key=lambda d: d(action)),))
        )
    subproblem = ScaledSubproblem(program, compute_unconstrained_actions(program))
    curvature = program.loss.compute_curvature(action, program.answers)
    is_nonsmooth = hasattr(program.loss, "hinges") and not program.answers.is_continuous
    if is_nonsmooth or not (curvature > 0).all():
        raise NotApplicableError(
            "Perturbation theory needs an expected loss with curvature. Give the decision some "
            'continuous noise, or use method="auto".'
        )
    if isinstance(cost, MinimumQuadratic):
        return theta + subproblem.compute_newton_step(
            theta, program.loss.slope(action, program.answers), curvature
        )
    if len(theta) > MAX_DENSE_PARAMETERS:
        raise NotApplicableError(
            f"Perturbing by a Custom cost takes at most {MAX_DENSE_PARAMETERS:,} parameters."
        )

    def compute_cost_gradient(x: Floats) -> Floats:
        return compute_numerical_gradient(
            lambda at: cost(program.compute_action(theta + subproblem.parameter_scales * at)),
            x,
            1e-3,
        )

    design, origin = subproblem.design.toarray(), np.zeros(len(theta))
    hessian = (design.T * program.weights * curvature) @ design + compute_numerical_gradient(
        compute_cost_gradient, origin, 1e-3
    )
    if np.linalg.eigvalsh(hessian)[0] <= 0:
        raise NotApplicableError('The Hessian of loss plus cost is indefinite; use method="auto".')
    return theta - subproblem.parameter_scales * np.linalg.solve(
        hessian, compute_cost_gradient(origin)
    )
