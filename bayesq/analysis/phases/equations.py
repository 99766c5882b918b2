"""A problem's stationarity equations, in coordinates that serve for a whole sweep."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import logsumexp, softmax

from bayesq.errors import NotApplicableError, SizeLimitError
from bayesq.inference.laplace.expansion import QuadraticExpansion
from bayesq.inference.modes.support import (
    JointEmbedding,
    build_support_groups,
    get_retained_entries,
)
from bayesq.inference.sampling.normalizing_constants import normalize_components
from bayesq.linalg import Factorization
from bayesq.specification import Problem
from bayesq.specification.checks import check_identified
from bayesq.validation import Floats

MAX_COORDINATES = 300  # nodes, or templates if they share one operator


class Density:
    """The density of one problem's function, on the latent vector of its objective."""

    def __init__(self, problem: Problem) -> None:
        form = problem.form
        _check_smooth(problem)
        check_identified(form)
        pieces = normalize_components(form, np.random.default_rng(0))[0].fix_hyperparameters(
            np.zeros(0)
        )
        self.problem, self.retained = problem, get_retained_entries(pieces)
        self.support_groups = [
            support_group
            for group_index, piece in enumerate(pieces)
            for support_group in build_support_groups(
                group_index, piece, np.flatnonzero(piece.log_scales > -np.inf), self.retained
            )
        ]
        self.joint = JointEmbedding(self.support_groups)
        self.is_mixture = len(self.support_groups) == 1 and form.is_gaussian
        count = len(self.support_groups[0].components) if self.is_mixture else len(self.retained)
        if count > MAX_COORDINATES:
            raise SizeLimitError(
                f"A phase diagram takes up to {MAX_COORDINATES} templates that share one Gaussian "
                f"concept, or any other problem on up to {MAX_COORDINATES} nodes; this has "
                f"{count:,}. Use a coarser grid or fewer templates."
            )

    @property
    def is_full_rank(self) -> bool:
        """Whether this is the density of ``f`` alone, with respect to all its nodes."""
        is_singular = any(support_group.is_singular for support_group in self.support_groups)
        return not is_singular and len(self.retained) == self.problem.domain.size

    def extract_retained(self, latent: Floats) -> Floats:
        """Return the retained entries of the state."""
        return self.joint.objective.models[0].compute_state(latent)[self.retained]

    def find_latent(self, state: Floats) -> Floats:
        """Return the most probable latent vector with the retained entries of ``state``."""
        return self.joint.compute_latents(state[self.retained, None])[:, 0]

    def compute_principal_axes(self, state: Floats) -> Floats:
        """Return the principal axes of the retained entries as columns, each about one sd long."""
        objective = self.joint.objective
        factor = objective.expand(self.find_latent(state)).metric[0]
        root = (
            objective.models[0]
            .basis.take_rows(self.retained)
            .dot(factor.apply_covariance_root(np.eye(factor.free_count)))
        )
        left, singular, _ = np.linalg.svd(root, full_matrices=False)
        return (left * singular)[:, self.is_full_rank | (singular > 1e-10 * singular[0])]


class MixtureEquations:
    """Gaussians that share one covariance, with ``f = Σ v[k] × mean[k]``.

    The gradient vanishes where ``v`` equals the alternatives' probabilities given ``f`` (Lemm, AI
    Memo 1598, eq. 36), so the number of nodes does not matter.
    """

    def __init__(self, density: Density) -> None:
        self.density, objective = density, density.joint.objective
        self.factor: Factorization = objective.models[0].rows.factorize_precision()
        # Row j holds each alternative's log density at mean j. Their differences are linear in v.
        self.log_terms = np.array(
            [objective.compute_log_terms(mean) for mean in self.factor.mean.T]
        )
        self.squared_distances = 2 * (np.diagonal(self.log_terms) - self.log_terms)

    def compute_residual(self, v: Floats) -> Floats:
        """``v`` less the alternatives' probabilities."""
        return v - self._compute_responsibilities(v)

    def compute_jacobian(self, v: Floats) -> Floats:
        """The derivative of `residual`."""
        responsibilities = self._compute_responsibilities(v)
        return (
            np.eye(len(v))
            + (np.diag(responsibilities) - np.outer(responsibilities, responsibilities))
            @ self.squared_distances
            / 2
        )

    def compute_coordinates(self, state: Floats) -> Floats:
        """Those of a stationary state."""
        return softmax(
            self.density.joint.objective.compute_log_terms(self.density.find_latent(state))
        )

    def compute_function(self, v: Floats) -> Floats:
        """The values on the nodes."""
        return self.density.joint.objective.compute_function_values(
            self.factor.mean @ (v / v.sum())
        )

    def compute_log_density(self, v: Floats) -> float:
        """Of `function`."""
        return float(logsumexp(v @ self.log_terms) + v @ self.squared_distances @ v / 4)

    def _compute_responsibilities(self, v: Floats) -> Floats:
        """Return the components' probabilities at ``v``."""
        log_densities = np.diagonal(self.log_terms)
        return softmax(log_densities - log_densities.max() - self.squared_distances @ v / 2)


@dataclass(frozen=True, eq=False)
class CoordinateFrame:
    """Retained entries as ``origin + axes @ v``, with curvature about ``curvature_scale · β``."""

    origin: Floats
    axes: Floats
    curvature_scale: float

    @classmethod
    def from_modes(cls, density: Density, own: Floats, others: list[Floats]) -> Self:
        """Whitened at the mode ``own``, and wide enough to hold the states ``others`` too."""
        origin, axes = own[density.retained], density.compute_principal_axes(own)
        offsets = np.array([state[density.retained] - origin for state in others]).T
        radius = max(np.linalg.norm(np.linalg.lstsq(axes, offsets)[0], axis=0).max(), 1.0)
        return cls(origin, radius * axes, radius**2 / density.problem.beta)


class FrameEquations:
    """Any smooth density, in the coordinates of a `Frame`."""

    def __init__(self, density: Density, frame: CoordinateFrame) -> None:
        self.density, self.objective, self.axes = density, density.joint.objective, frame.axes
        self.scale = frame.curvature_scale * density.problem.beta
        self.origin = frame.origin
        if (
            not density.is_full_rank
            and not density.support_groups[0]
            .condition_on_entries(frame.origin[:, None])
            .is_feasible[0]
        ):
            nodes = frame.origin[: density.problem.domain.size]
            self.origin = density.extract_retained(density.joint.project_function(nodes))
        vertices = self.origin[:, None] + np.pad(frame.axes, [(0, 0), (1, 0)])
        if not (
            density.is_full_rank
            or all(
                s.condition_on_entries(vertices).is_feasible.all() for s in density.support_groups
            )
        ):
            raise NotApplicableError(
                "The functions that the concepts allow differ between alternatives, or change "
                "with the parameter. Add a little independent(...) to each concept, as a sum."
            )
        latents = density.joint.compute_latents(vertices)
        self.start, self.steps = latents[:, 0], latents[:, 1:] - latents[:, :1]
        self._last: tuple[Floats, QuadraticExpansion] | None = None

    def compute_residual(self, v: Floats) -> Floats:
        """Minus the gradient."""
        return -self.steps.T @ self._expand_objective(v).gradient / self.scale

    def compute_jacobian(self, v: Floats) -> Floats:
        """Minus the Hessian."""
        return self.steps.T @ self._expand_objective(v).apply_curvature(self.steps) / self.scale

    def compute_coordinates(self, state: Floats) -> Floats:
        """Those of a state."""
        return self._inverse @ (state[self.density.retained] - self.origin)

    def compute_function(self, v: Floats) -> Floats:
        """The values on the nodes."""
        return self.objective.compute_function_values(self.start + self.steps @ v)

    def compute_log_density(self, v: Floats) -> float:
        """Of `function`."""
        return self.objective.compute_value(self.start + self.steps @ v)

    @cached_property
    def _inverse(self) -> Floats:
        """The map from offsets of the function to coordinates."""
        return (self.axes / (self.axes**2).sum(axis=0)).T  # they are orthogonal

    def _expand_objective(self, v: Floats) -> QuadraticExpansion:
        """Return the quadratic expansion at ``v``; the last one is cached."""
        if self._last is None or not np.array_equal(self._last[0], v):
            self._last = v, self.objective.expand(self.start + self.steps @ v)
        return self._last[1]


@dataclass(frozen=True, eq=False)
class InterpolatedEquations:
    """The log density that interpolates two others linearly, in one `CoordinateFrame`."""

    first: FrameEquations
    last: FrameEquations
    fraction: float

    def compute_residual(self, v: Floats) -> Floats:
        """Minus the gradient."""
        return self._interpolate_values(
            self.first.compute_residual(v), self.last.compute_residual(v)
        )

    def compute_jacobian(self, v: Floats) -> Floats:
        """Minus the Hessian."""
        return self._interpolate_values(
            self.first.compute_jacobian(v), self.last.compute_jacobian(v)
        )

    def compute_coordinates(self, state: Floats) -> Floats:
        """Those of a state."""
        return self.first.compute_coordinates(state)

    def compute_function(self, v: Floats) -> Floats:
        """The values on the nodes."""
        return self.first.compute_function(v)

    def compute_log_density(self, v: Floats) -> float:
        """Of `function`."""
        return self._interpolate_values(
            self.first.compute_log_density(v), self.last.compute_log_density(v)
        )

    def is_equal(self, other: FrameEquations, probes: list[Floats]) -> bool:
        """Whether ``other`` has the same log density at ``probes``."""
        all_equations = self.first, self.last, other
        if not all(
            each.density.is_full_rank and each.scale == other.scale for each in all_equations
        ):
            return False
        first, last, own = np.array(
            [[each.compute_log_density(v) for v in probes] for each in all_equations]
        )
        with np.errstate(invalid="ignore"):
            return bool(
                abs(self._interpolate_values(first, last) - own).max()
                < 1e-11 * abs(last - first).max()
            )

    def _interpolate_values[T: (Floats, float)](self, first: T, last: T) -> T:
        """Interpolate linearly between values at the two ends of the sweep."""
        return (1 - self.fraction) * first + self.fraction * last


def _check_smooth(problem: Problem) -> None:
    """Raise unless the density is smooth and has no unknown parameter."""
    form = problem.form
    if form.unknowns:
        raise NotApplicableError(
            f"A phase diagram needs known parameters, but {form.unknowns[0].name!r} is an "
            "unknown. Fix it, or sweep it: pass a function from its value to a Problem."
        )
    if any(group.hard_bounds for group in form.groups):
        raise NotApplicableError(
            "A phase diagram needs a smooth density; give the bounds some softness."
        )
    scopes = (scope for group in form.groups for own in group.normalizers for scope in own)
    if not all(scope.is_gaussian for scope in scopes):
        raise NotApplicableError(
            "An alternative holds a bound or a penalty, so its normaliser is only an estimate, "
            "which is too inaccurate for finding critical values. Move that factor out of the OR."
        )
