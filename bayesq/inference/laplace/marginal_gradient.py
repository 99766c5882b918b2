"""The exact gradient in ``theta`` of the Laplace marginal likelihood, and an information matrix.

With ``ψ(u, θ) = log p(y, u, θ)``, its mode ``û``, ``H = RᵀWR + AᵀDA``, ``Σ = H⁻¹``, ``S = AΣAᵀ``:

    L(θ)   = ψ(û, θ) - ½ log det H + constant
    dL/dθⱼ = ∂ψ/∂θⱼ - ½ tr(Σ ∂H/∂θⱼ) + vᵀ ∂²ψ/∂u∂θⱼ,      v = ½ Σ Aᵀ ∇η tr(S ∇²ℓ)

(Kristensen et al. 2016, TMB: automatic differentiation and Laplace approximation; Margossian et
al. 2020). It takes one selected inverse, one solve and one reverse pass for any number of
hyperparameters, and no factorization beyond the mode's.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesq.inference.laplace.approximation import (
    ComponentMode,
    LaplaceMixture,
    is_truncated_gaussian,
)
from bayesq.linalg import Factorization
from bayesq.linalg.gradients import (
    MultiplierSolver,
    compute_constraint_sensitivity,
    compute_log_normalizer_gradients,
)
from bayesq.linalg.rows import CsrArrays
from bayesq.model.conditional import ConditionalModel, Cotangents
from bayesq.model.group_model import GroupModel
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats

_NEGLIGIBLE_WEIGHT = 1e-12  # of a mode, whose term of the gradient is then below rounding error
_MAX_TERM_SIZE = 64  # inputs of one term; the gradient takes a reverse pass for each
_DIFFERENCE_STEP = 1e-7  # in prior scales; about the square root of the machine epsilon


def is_differentiable(model: GroupModel) -> bool:
    """Whether `compute_marginal_gradient` supports the group."""
    likelihood, varying = model.likelihood, set(model.varying_names)
    if model.barrier is not None:
        supported = {"weights"} if model.group.gaussian.rows.exact.any() else {"weights", "rows"}
        return is_truncated_gaussian(model) and varying <= supported
    if likelihood is None or likelihood.is_separable:
        return True
    return "likelihood" not in varying and likelihood.max_term_size <= _MAX_TERM_SIZE


def compute_marginal_gradient(mixture: LaplaceMixture) -> Floats:
    """The gradient of ``mixture.log_mass``: the modes' gradients, averaged by their weights."""
    gradient = np.zeros(len(mixture.theta))
    weighted = list(zip(mixture.modes, mixture.weights, strict=True))
    for index, model in enumerate(mixture.models):
        own = [pair for pair in weighted if pair[0].group == index and pair[1] > _NEGLIGIBLE_WEIGHT]
        if not own:
            continue
        total = model.allocate_cotangents()
        for mode, weight in own:
            total["log_scales"][mode.component] += weight
            if model.group_model.factors:
                differentiate = (
                    _differentiate_constrained if mode.constrained else _differentiate_mode
                )
                cotangents, direct = differentiate(model, mode)
                gradient += weight * direct
                for name in model.group_model.varying_names:
                    total[name] += weight * cotangents[name]
        if not model.group_model.factors:
            total |= _differentiate_gaussian(model, own[0][0].factorization, total["log_scales"])
        gradient += model.group_model.pull_back(model.theta, total)
    return gradient


def _differentiate_gaussian(
    model: ConditionalModel, factorization: Factorization, weights: Floats
) -> Cotangents:
    """The cotangents of the rows' arrays, for components with these ``weights``."""
    rows, analysis = model.rows, model.group_model.site_rows.symbolic_factorization
    system = analysis.build_system(rows.matrix.values, rows.weights, rows.targets)
    has_varying_rows = "rows" in model.group_model.varying_names
    gradients = compute_log_normalizer_gradients(
        analysis, system, factorization, weights, has_varying_rows
    )
    return dict(zip(("rows", "weights", "targets"), gradients, strict=True))


def _differentiate_constrained(
    model: ConditionalModel, mode: ComponentMode
) -> tuple[Cotangents, Floats]:
    """`_differentiate_mode` for a truncated Gaussian.

    EP's integral is stationary in its sites, so they count as constants (Seeger 2005).
    """
    assert mode.constrained is not None
    (mean, factorization), rows = mode.constrained, model.rows
    has_varying_rows = "rows" in model.group_model.varying_names
    variances, covariances = _compute_moments(factorization, rows.matrix, has_varying_rows)
    residuals = model.compute_residuals(mean, mode.component)
    cotangents = model.pull_back_maps(mean, mode.component, -rows.weights * residuals, None)
    cotangents["weights"] = np.where(rows.exact, 0.0, -(residuals**2 + variances) / 2)
    if has_varying_rows:
        cotangents["rows"] -= rows.weights[rows.matrix.row_of_entry] * covariances
    return cotangents, np.zeros(len(model.theta))


def _differentiate_mode(model: ConditionalModel, mode: ComponentMode) -> tuple[Cotangents, Floats]:
    """The cotangents of the model's arrays, and the gradient through the likelihood's own theta."""
    likelihood, varying = model.group_model.likelihood, model.group_model.varying_names
    assert likelihood is not None
    rows, predictor, factorization = model.rows, model.predictor.matrix, mode.factorization
    eta = model.compute_predictor(mode.latent, mode.component)
    _, eta_gradient, site_weights = likelihood.compute_derivatives(eta, model.theta)
    variances, covariances = _compute_moments(factorization, rows.matrix, "rows" in varying)
    site_variances, site_covariances = _compute_moments(
        factorization, model.site_matrix, "likelihood" in varying
    )
    trace_by_eta, trace_by_theta = likelihood.contract_third_derivative(
        eta, model.theta, site_variances
    )

    adjoint = factorization.solve(predictor.transposed.dot(trace_by_eta))
    eta_step, row_step = predictor.dot(adjoint), rows.matrix.dot(adjoint)
    directions = likelihood.directions
    by_eta = trace_by_eta - directions.transposed.dot(site_weights * directions.dot(eta_step))
    residuals = model.compute_residuals(mode.latent, mode.component)
    weights = np.where(rows.exact, 0.0, rows.weights)
    multipliers, adjoint_multipliers = weights * residuals, weights * row_step
    sensitivity = weights[rows.matrix.row_of_entry] * covariances if "rows" in varying else None
    if rows.exact.any() and {"rows", "targets"} & set(varying):
        solver = _ConstraintSolver.from_model(model, site_weights)
        multipliers = solver.add_multipliers(residuals, predictor.transposed.dot(eta_gradient))
        adjoint_multipliers = solver.add_multipliers(row_step, predictor.transposed.dot(by_eta))
        if sensitivity is not None:
            solver.add_sensitivity(factorization, sensitivity)

    cotangents = model.pull_back_maps(
        mode.latent, mode.component, -multipliers - adjoint_multipliers, eta_gradient + by_eta
    )
    cotangents["weights"] = -(residuals**2 + variances) / 2 - residuals * row_step
    cotangents["weights"][rows.exact] = 0.0
    by_adjoint = model.pull_back_maps(adjoint, mode.component, -multipliers, eta_gradient)
    if sensitivity is not None:
        cotangents["rows"] += by_adjoint["rows"] - sensitivity
    if "likelihood" in varying:
        site_sensitivity = site_weights[predictor.row_of_entry] * site_covariances
        cotangents["likelihood"] += by_adjoint["likelihood"] - site_sensitivity
    return cotangents, trace_by_theta + likelihood.compute_mixed_derivative(
        eta, model.theta, eta_step
    )


def _compute_moments(
    factorization: Factorization, matrix: Matrix, with_covariances: bool
) -> tuple[Floats, Floats]:
    """``diag(M Σ Mᵀ)``, and optionally ``M Σ`` on the pattern of ``M``."""
    covariances = np.zeros(len(matrix.indices) * with_covariances)
    indptr, indices = (np.asarray(each, np.intp) for each in (matrix.indptr, matrix.indices))
    rows = CsrArrays(indptr, indices, matrix.values)
    return factorization.compute_moments(rows, covariances), covariances


class _ConstraintSolver(NamedTuple):
    """The terms of equality constraints, from the system of the Gaussian's rows and the sites."""

    solver: MultiplierSolver

    @classmethod
    def from_model(cls, model: ConditionalModel, site_weights: Floats) -> _ConstraintSolver:
        """The solver for the model's rows and sites with ``site_weights``."""
        analysis = model.group_model.site_rows.symbolic_factorization
        values = np.append(model.rows.matrix.values, model.site_matrix.values)
        weights = np.append(model.rows.weights, site_weights)
        return cls(
            MultiplierSolver(
                analysis, analysis.build_system(values, weights, np.zeros((len(weights), 1)))
            )
        )

    def add_multipliers(self, residuals: Floats, load: Floats) -> Floats:
        """The weighted residuals, with the multipliers for which ``Rᵀ result = load``."""
        padded = np.pad(residuals, (0, len(self.solver.system.weights) - len(residuals)))
        return self.solver.compute_weighted_residuals(padded[:, None], load[:, None])[
            : len(residuals), 0
        ]

    def add_sensitivity(self, factorization: Factorization, sensitivity: Floats) -> None:
        """Fill the constraints' entries of minus the log volume's gradient in the row values."""
        entries = self.solver.system.rows.find_entries(self.solver.exact)[1]
        sensitivity[entries] = compute_constraint_sensitivity(self.solver, factorization)


def estimate_information(mixture: LaplaceMixture, scales: Floats) -> Floats:
    """A positive semi-definite estimate of minus the Hessian of ``log p(y | theta)``.

    It is the Gauss-Newton matrix of the whitened residuals at the mode of largest mass, with the
    latent vector profiled out, and doubled for covariance parameters. For variance components that
    is the average information of Gilmour, Thompson and Cullis (1995). It needs only solves.
    """
    mode = mixture.modes[0]
    model, theta = mixture.models[mode.group], mixture.theta
    group_model, likelihood = model.group_model, model.group_model.likelihood
    steps = _DIFFERENCE_STEP * np.maximum(scales, np.abs(theta) / 100)
    shifted = [
        ConditionalModel.from_group_model(group_model, theta + step, model.log_scales)
        for step in np.diag(steps)
    ]

    def compute_jacobian(function: Callable[[ConditionalModel], Floats]) -> Floats:
        return (
            np.column_stack([function(each) for each in shifted]) - function(model)[:, None]
        ) / steps

    jacobian = compute_jacobian(
        lambda each: (
            np.sqrt(np.abs(each.rows.weights)) * each.compute_residuals(mode.latent, mode.component)
        )
    )
    information = jacobian.T @ jacobian
    coupling = model.rows.matrix.csr.T @ (np.sqrt(np.abs(model.rows.weights))[:, None] * jacobian)
    if likelihood is not None:
        eta = model.compute_predictor(mode.latent, mode.component)
        by_eta: Floats | float = 0.0
        if {"likelihood", "offsets"} & set(group_model.varying_names):
            eta_steps = compute_jacobian(
                lambda each: each.compute_predictor(mode.latent, mode.component)
            )
            by_eta = likelihood.multiply_hessian(eta, theta, eta_steps.T)[2].T
            information += eta_steps.T @ by_eta
        if likelihood.depends_on_theta:
            information -= compute_jacobian(
                lambda each: likelihood.compute_theta_gradient(eta, each.theta)
            )
            by_eta = by_eta - compute_jacobian(
                lambda each: likelihood.compute_gradient(eta, each.theta)
            )
        if np.ndim(by_eta):
            coupling += model.predictor.matrix.transposed.dot(by_eta)
    whitened = mode.factorization.apply_transposed_root(coupling)
    information -= whitened.T @ whitened
    factors = np.where([_has_equal_covariance(model, each) for each in shifted], 1.0, np.sqrt(2))
    # Scaling to a unit diagonal keeps the small eigenvalues accurate.
    units = np.sqrt(np.abs(information.diagonal())) + np.finfo(float).tiny ** 0.25
    values, vectors = np.linalg.eigh(
        np.nan_to_num(information + information.T) / np.outer(units, 2 * units)
    )
    root = (factors * units)[:, None] * vectors * np.sqrt(values.clip(0))
    return root @ root.T


def _has_equal_covariance(first: ConditionalModel, second: ConditionalModel) -> bool:
    """Whether the two models differ at most in their means."""
    arrays = (
        (each.rows.weights, each.rows.matrix.values, each.basis.values) for each in (first, second)
    )
    return all(a is b or np.array_equal(a, b) for a, b in zip(*arrays, strict=True))
