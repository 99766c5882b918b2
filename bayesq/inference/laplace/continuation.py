"""A local mode under hard constraints and nondifferentiable points, by continuation.

The barrier weight (Fiacco and McCormick 1968) and the smoothing widths decrease together, and
Newton's method follows the maximizer along this central path.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from bayesq.inference.laplace.expansion import QuadraticExpansion
from bayesq.inference.laplace.newton import (
    MAX_ITERATIONS,
    TOLERANCE,
    IterationCallback,
    find_ascent_points,
    is_unbounded,
    maximize_objective,
)
from bayesq.inference.laplace.objective import LogDensityObjective
from bayesq.likelihoods.log_factor import LogFactor
from bayesq.linalg import Factorization
from bayesq.validation import Floats

FINAL_BARRIER_WEIGHT = 1e-12  # also the final smoothing width in sds; near the rounding error
_ACCEPTABLE_BARRIER_WEIGHT = 1e-6  # where rounding error may end the path early
_STAGE_RATIO = 20.0  # of successive weights (Boyd and Vandenberghe 2004, section 11.3.1)
_MAX_UNSMOOTHED_ITERATIONS = 40  # Newton's method needs about ten on a smooth objective
_PROBE_COUNT = 6  # Gaussian draws; they need only give a scale within a factor of two

type Scales = dict[LogFactor, Floats]


class Failure(Enum):
    """Why a local optimization has no result."""

    NOT_CONVERGED = auto()
    UNBOUNDED = auto()


class StationaryPoint(NamedTuple):
    """A stationary point of ``objective``. At a saddle, ``ascent_points`` have higher density."""

    objective: LogDensityObjective
    expansion: QuadraticExpansion
    ascent_points: list[Floats]
    on_bound: bool = False
    on_kink: bool = False

    @property
    def log_terms(self) -> Floats:
        """Each component's log density, without the barrier."""
        log_terms, latent = self.expansion.log_terms, self.expansion.latent
        if not self.objective.has_bounds:
            return log_terms
        interior = self.objective.replace_settings(barrier_weight=0).compute_log_terms(latent)
        return np.where(np.isfinite(log_terms), interior, -np.inf)


@dataclass(eq=False)
class LocalOptimizer:
    """Finds local modes of one objective.

    Attributes
    ----------
    tolerance
        On the squared Newton decrement of a smooth, unconstrained objective.
    final_weight
        The last barrier weight.
    checks_boundedness
        Whether to test a converged result for divergence along the prior's null space.
    paths
        The second stage of each central path so far, and its end. A later path that meets one of
        them has the same end.
    """

    objective: LogDensityObjective
    tolerance: float = TOLERANCE
    final_weight: float = FINAL_BARRIER_WEIGHT
    checks_boundedness: bool = True
    callback: IterationCallback | None = None
    paths: list[tuple[StationaryPoint, StationaryPoint]] = field(default_factory=list)

    def find_mode(
        self, latent: Floats, initial_weight: float = 1.0, on_kink: bool = False
    ) -> StationaryPoint | Failure:
        """The stationary point reached from ``latent``; ``on_kink`` smooths from the start."""
        objective = self.objective
        if objective.has_bounds:
            groups = [model.group_model for model in objective.models]
            smooths = on_kink or any(group.barrier in group.smoothed_factors for group in groups)
            if not (smooths or any(end.on_kink for _, end in self.paths)):
                point = self._follow_central_path(latent, initial_weight, smooths=False)
                if point is not Failure.NOT_CONVERGED or not objective.has_kinks:
                    return point
        elif not (on_kink or (self.paths and self.paths[0][1].on_kink)):
            options: dict[str, Any] = {"tolerance": self.tolerance, "callback": self.callback}
            result = maximize_objective(
                objective, latent, iterations=_MAX_UNSMOOTHED_ITERATIONS, **options
            )
            if not (result.converged or objective.has_kinks):
                result = maximize_objective(objective, result.expansion.latent, **options)
            expansion = result.expansion
            if (result.converged and expansion.is_concave) or not objective.has_kinks:
                if (self.checks_boundedness or not result.converged) and is_unbounded(
                    objective, result
                ):
                    return Failure.UNBOUNDED
                if not result.converged:
                    return Failure.NOT_CONVERGED
                return StationaryPoint(
                    objective, expansion, find_ascent_points(objective, expansion)
                )
            if result.converged and (ascent_points := find_ascent_points(objective, expansion)):
                return StationaryPoint(objective, expansion, ascent_points)
            latent = expansion.latent if expansion.is_finite else latent
        return self._follow_central_path(latent, initial_weight, smooths=True)

    def find_unconstrained_mode(self, latent: Floats) -> StationaryPoint | Failure:
        """The maximum without the hard constraints, and whether it violates any."""
        result = maximize_objective(self.objective, latent, tolerance=self.tolerance)
        if not result.converged:
            return Failure.NOT_CONVERGED
        (model,), expansion = self.objective.models, result.expansion
        shifts = _compute_margin_scales(self.objective, latent, expansion.metric[0])[1]
        margins = model.compute_margins(expansion.latent) + next(iter(shifts.values()))
        objective = self.objective.replace_settings(margin_shifts=shifts)
        return StationaryPoint(objective, expansion, [], bool((margins < 0).any()))

    def _follow_central_path(
        self, latent: Floats, initial_weight: float, smooths: bool
    ) -> StationaryPoint | Failure:
        """The end of the path from ``latent``; ``smooths`` also smooths the kinks."""
        prior = self.objective.replace_settings(likelihood_power=0).expand(latent).metric[0]
        margin_scales, shifts = _compute_margin_scales(self.objective, latent, prior)
        objective, widths = self.objective.replace_settings(margin_shifts=shifts), {}
        if smooths and self.paths:  # paths can meet only if their objectives are equal
            first = self.paths[0][0].objective
            widths = {f: w / first.barrier_weight for f, w in first.smoothing_widths.items()}
        if smooths and not widths:
            widths = compute_smoothing_widths(objective, latent, prior)
        may_stall = objective.has_kinks and not smooths
        count = np.log(initial_weight / self.final_weight) / np.log(_STAGE_RATIO)
        weights = np.geomspace(initial_weight, self.final_weight, int(np.ceil(count)) + 1)
        path: list[StationaryPoint] = []
        for weight in weights:
            scaled_widths = {factor: weight * each for factor, each in widths.items()}
            stage = objective.replace_settings(
                barrier_weight=weight, smoothing_widths=scaled_widths
            )
            if (start := _find_interior_point(stage, latent, margin_scales)) is None:
                return Failure.NOT_CONVERGED
            result = maximize_objective(
                stage,
                start,
                tolerance=weight * (1e-2 if weight > weights[-1] else 1e-5),
                iterations=_MAX_UNSMOOTHED_ITERATIONS if may_stall else MAX_ITERATIONS,
                callback=self.callback,
                previous=path[-1].expansion if path and start is latent else None,
            )
            if not path and is_unbounded(stage, result):
                return Failure.UNBOUNDED
            if not result.converged:
                if weight < _ACCEPTABLE_BARRIER_WEIGHT and len(path) > 1:
                    break
                return Failure.NOT_CONVERGED
            path.append(StationaryPoint(stage, result.expansion, []))
            latent = result.expansion.latent
            if len(path) == 2 and (end := self._find_merged_path(path[1])):
                return end
        # The margin of an active constraint shrinks in proportion to the barrier weight.
        on_bound = _sum_log_margins(path[-2]) - _sum_log_margins(path[-1]) > 0.5
        end = StationaryPoint(*path[-1][:2], find_ascent_points(*path[-1][:2]), on_bound, smooths)
        if not end.ascent_points:
            self.paths.append((path[1], end))
        return end

    def _find_merged_path(self, point: StationaryPoint) -> StationaryPoint | None:
        """The end of an earlier path whose second stage coincides with ``point``."""
        weight, factorization = point.objective.barrier_weight, point.expansion.metric[0]
        for other, end in self.paths:
            difference = factorization.whiten_vector(
                other.expansion.latent - point.expansion.latent
            )
            if other.objective.barrier_weight == weight and difference @ difference < 0.2 * weight:
                return end
        return None


def anneal_objective(
    objective: LogDensityObjective,
    latent: Floats,
    stage_count: int = 30,
    callback: IterationCallback | None = None,
) -> Floats:
    """Follow the mode from a high temperature to just above one (deterministic annealing)."""
    log_terms = objective.compute_log_terms(latent)
    setting = "mixture_beta" if len(log_terms) > 1 else "likelihood_power"
    finite = log_terms[np.isfinite(log_terms)]
    initial_beta = 1e-3 / (1 + (np.ptp(finite) if len(finite) else 0))
    for beta in np.geomspace(initial_beta, 1, stage_count)[:-1]:
        tempered = objective.replace_settings(**{setting: beta})
        result = maximize_objective(
            tempered, latent, tolerance=1e-8, iterations=20, callback=callback
        )
        if result.expansion.is_finite:
            candidates = [result.expansion.latent, *find_ascent_points(tempered, result.expansion)]
            latent = max(candidates, key=tempered.compute_value)
    return latent


def _sum_log_margins(point: StationaryPoint) -> float:
    """The barrier's value for the model with the largest responsibility."""
    owners = [model for model in point.objective.models for _ in model.component_indices]
    model = owners[int(point.expansion.responsibilities.argmax())]
    if (barrier := model.group_model.barrier) is None:
        return 0.0
    eta = model.predictors[barrier].apply_map(point.expansion.latent)
    return float(
        barrier.compute_log_density(eta, point.objective.get_factor_parameters(model, barrier))
    )


def _draw_probes(latent: Floats, factorization: Factorization) -> Floats:
    """A few fixed draws of the Gaussian around ``latent``, as columns."""
    normals = np.random.default_rng(0).standard_normal((factorization.free_count, _PROBE_COUNT))
    return latent[:, None] + factorization.apply_covariance_root(normals)


def compute_smoothing_widths(
    objective: LogDensityObjective, latent: Floats, factorization: Factorization
) -> Scales:
    """For each nondifferentiable operation, the scale of its argument under a Gaussian."""
    probes = _draw_probes(latent, factorization)
    return {
        factor: smoothed.compute_widths(
            model.predictors[factor].apply_map(latent),
            model.predictors[factor].apply_map(probes),
            objective.get_factor_parameters(model, factor),
        )
        for model in objective.models
        for factor, smoothed in model.group_model.smoothed_factors.items()
    }


def _compute_margin_scales(
    objective: LogDensityObjective, latent: Floats, factorization: Factorization
) -> tuple[Scales, Scales]:
    """Each margin's scale under a Gaussian, and a shift for those that equalities hold fixed."""
    points = np.column_stack([latent, _draw_probes(latent, factorization)])
    scales: Scales = {}
    shifts: Scales = {}
    for model in objective.models:
        if (barrier := model.group_model.barrier) is not None:
            margins = model.compute_margins(points).T
            scale = np.nan_to_num(np.abs(margins[1:] - margins[0]), posinf=0).mean(axis=0)
            largest = scale.max() or 1.0
            is_constant = scale <= 1e-13 * largest
            can_be_fixed = barrier.terms.is_linear or model.rows.exact.any()
            scales[barrier] = np.where(is_constant, largest, scale)
            shifts[barrier] = largest * (
                is_constant & (margins[0] >= -1e-9 * largest) & can_be_fixed
            )
    return scales, shifts


def _find_interior_point(
    objective: LogDensityObjective, latent: Floats, margin_scales: Mapping[LogFactor, Floats]
) -> Floats | None:
    """A strictly feasible point, found by maximizing barriers of decreasing relaxation."""
    strict = objective.replace_settings(likelihood_power=0, barrier_weight=1.0)

    def is_interior(expansion: QuadraticExpansion) -> bool:
        return strict.compute_value(expansion.latent) > -np.inf

    for relaxation in 0.01 ** np.arange(12):
        if not margin_scales or strict.compute_value(latent) > -np.inf:
            return latent
        relaxations = {barrier: relaxation * each**2 for barrier, each in margin_scales.items()}
        relaxed = strict.replace_settings(relaxations=relaxations)
        result = maximize_objective(
            relaxed, latent, tolerance=1e-2, iterations=30, callback=is_interior
        )
        latent = result.expansion.latent
    return None
