"""Laplace's approximation at fixed hyperparameters: a Gaussian and its mass at each mode."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bayesq.inference.laplace.continuation import StationaryPoint, compute_smoothing_widths
from bayesq.inference.laplace.expansion import QuadraticExpansion
from bayesq.inference.laplace.expectation_propagation import (
    ConstrainedGaussian,
    run_expectation_propagation,
)
from bayesq.inference.laplace.objective import LogDensityObjective
from bayesq.linalg import Factorization
from bayesq.model.conditional import ConditionalModel
from bayesq.model.gaussian import WeightedResiduals
from bayesq.model.group_model import GroupModel
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats

_WIDTH_ITERATIONS = 6  # of the fixed point between smoothing widths and the sds that they imply
_EP_TOLERANCE = 1e-5  # in sds; EP's log integral is stationary, so its error is about the square


@dataclass(frozen=True, eq=False)
class ComponentMode:
    """A mode of one mixture component, with its Gaussian.

    Attributes
    ----------
    group, component
        The index of its group, and its column there.
    factorization
        Of the curvature in the latent vector, without hard constraints. Its mean is not the mode.
    log_mass, log_density
        Laplace's integral of ``p(y, u, component, theta)`` over ``u``, and its value at the mode.
    is_singular
        Whether the curvature vanishes in some direction, so that ``factorization`` only bounds it.
    constrained
        Expectation propagation's mean and covariance under the hard constraints, if there are any.
    """

    group: int
    component: int
    latent: Floats = field(repr=False)
    state: Floats = field(repr=False)
    factorization: Factorization
    log_mass: float
    log_density: float
    on_bound: bool = False
    on_kink: bool = False
    is_singular: bool = False
    constrained: tuple[Floats, Factorization] | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class LaplaceMixture:
    """The groups at one ``theta``, and their modes in order of decreasing mass.

    ``is_unbounded`` says that some component's density has no finite maximizer.
    """

    theta: Floats
    models: tuple[ConditionalModel, ...] = field(repr=False)
    modes: list[ComponentMode]
    is_unbounded: bool = False

    def __post_init__(self) -> None:
        self.modes.sort(key=lambda mode: -mode.log_mass)

    @cached_property
    def log_mass(self) -> float:
        """``log p(y, theta)`` in Laplace's approximation."""
        return float(np.logaddexp.reduce([-np.inf, *(mode.log_mass for mode in self.modes)]))

    @property
    def weights(self) -> Floats:
        """The probability of each mode given ``theta``."""
        return np.exp(np.array([mode.log_mass for mode in self.modes]) - self.log_mass)


def build_gaussian_modes(
    group: int, model: ConditionalModel, factorization: Factorization
) -> list[ComponentMode]:
    """The modes of a model without factors, from the factorization of its rows."""
    means, log_volume = factorization.mean, factorization.log_volume
    states = model.basis.dot(means) + model.offsets
    return [
        ComponentMode(group, k, means[:, k], states[:, k], factorization, value + log_volume, value)
        for k, value in enumerate(model.log_scales - factorization.residual_sum_squares / 2)
        if value > -np.inf
    ]


def build_component_mode(
    group: int, component: int, point: StationaryPoint, check: bool = True
) -> ComponentMode:
    """Laplace's approximation at a maximum of one component; ``check`` tests the rounding error.

    A nondifferentiable point is smoothed over one sd. The probability of the hard constraints
    under the Gaussian comes from expectation propagation.
    """
    objective, expansion = point.objective.replace_settings(barrier_weight=0), point.expansion
    latent, log_density = expansion.latent, float(point.log_terms[0])
    if point.on_kink:
        expansion = objective.replace_settings(likelihood_power=0).expand(latent)
        for _ in range(_WIDTH_ITERATIONS):
            widths = compute_smoothing_widths(objective, latent, expansion.metric[0])
            expansion = objective.replace_settings(smoothing_widths=widths).expand(latent)
    elif objective.has_bounds:
        expansion = objective.expand(latent)
    factorization, weights = expansion.metric
    is_singular, constrained = weights is not expansion.weights, None
    if objective.has_bounds:
        if point.on_kink and not point.on_bound:  # smoothing has displaced the maximum
            expansion = replace(expansion, factor_gradient=0 * latent, targets=0 * weights)
        gaussian = _constrain_expansion(objective, expansion, weights)
        log_volume = float(gaussian.update.log_mass + weights @ expansion.targets**2 / 2)
        constrained = latent + gaussian.mean, gaussian.factorization
    else:
        if check and not is_singular:
            factorization = expansion.factorize_curvature(weights, check=True)
        log_volume = factorization.log_volume
    state = objective.models[0].compute_state(latent)
    return ComponentMode(
        group, component, latent, state, factorization, log_density + log_volume, log_density,
        point.on_bound, point.on_kink, is_singular and not point.on_bound, constrained,
    )  # fmt: skip


def _constrain_expansion(
    objective: LogDensityObjective, expansion: QuadraticExpansion, weights: Floats
) -> ConstrainedGaussian:
    """The Gaussian of a step from ``expansion.latent``, under the linearized constraints."""
    (model,), gradient = objective.models, expansion.factor_gradient
    barrier = model.group_model.barrier
    assert barrier is not None
    eta = model.predictors[barrier].apply_map(expansion.latent)
    free = np.flatnonzero(objective.margin_shifts[barrier] == 0)
    lower = -barrier.compute_margins(eta, model.theta)[free]
    jacobian = Matrix.from_numeric(barrier.compute_jacobian(eta, model.theta)[free])
    normals = jacobian @ model.predictors[barrier].matrix
    own = WeightedResiduals(expansion.matrix, weights, expansion.targets[:, None], expansion.exact)
    rows = WeightedResiduals.stack_blocks(
        [own, WeightedResiduals.from_matrix(normals)], len(gradient), 1
    )

    def build_gaussian(_: object, site_weights: Floats, targets: Floats) -> ConstrainedGaussian:
        factorization = rows.symbolic_factorization.factorize(
            rows.matrix.values,
            np.append(weights, site_weights),
            np.append(expansion.targets, targets)[:, None],
            check=False,
        )
        mean, step = factorization.mean[:, 0], factorization.solve(gradient)
        log_mass = factorization.log_normalizer[0] + gradient @ (mean + step / 2)
        upper = np.full(len(lower), np.inf)
        return ConstrainedGaussian(
            normals, lower, upper, site_weights, targets, factorization, mean + step, log_mass
        )

    initial = build_gaussian(None, np.zeros(len(lower)), np.zeros(len(lower)))
    return run_expectation_propagation(initial, build_gaussian, _EP_TOLERANCE)


def is_truncated_gaussian(model: GroupModel) -> bool:
    """Whether it is a proper Gaussian under linear constraints that do not move with ``theta``."""
    if model.likelihood is not None or (barrier := model.barrier) is None:
        return False
    is_fixed = not {"offsets", "targets"} & set(model.varying_names)
    return is_fixed and barrier.terms.is_linear and not model.group.gaussian.null_space.size
