"""The modes of each mixture component that Newton's method reaches from given starts."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from bayesq.inference.laplace.approximation import (
    ComponentMode,
    LaplaceMixture,
    build_component_mode,
    build_gaussian_modes,
    is_truncated_gaussian,
)
from bayesq.inference.laplace.continuation import Failure, LocalOptimizer, StationaryPoint
from bayesq.inference.laplace.objective import LogDensityObjective
from bayesq.linalg import Factorization
from bayesq.model.conditional import ConditionalModel
from bayesq.model.gaussian import WeightedResiduals
from bayesq.model.group_model import GroupModel
from bayesq.validation import Floats

_MAX_BRANCHES = 80  # local optimizations from one start; each saddle point adds two
_SADDLE_BARRIER_WEIGHT = 1e-3  # a larger weight could smooth away the saddle point just left
_TRACKING_BARRIER_WEIGHT = 1e-5  # bounds the error of the log density for each constraint
# Conjugate gradients gain a factor of four per iteration if a weight changes by a factor of e.
_PREDICTOR_TOLERANCE, _PREDICTOR_ITERATIONS = 1e-3, 6
_MAX_LOG_DENSITY_RANGE = 1e12  # this far below the best mode, rounding error mimics stationarity


class WarmStart(NamedTuple):
    """A start for one component of a group, and whether it was a mode at a kink."""

    group: int
    component: int
    latent: Floats
    on_kink: bool = False


@dataclass(eq=False)
class MaximaSearch:
    """Collects the distinct maxima of an objective. A saddle point is left on both sides.

    Attributes
    ----------
    last_indices
        The indices in ``maxima`` of those that the last start reached.
    """

    optimizer: LocalOptimizer
    initial_weight: float = 1.0
    maxima: list[StationaryPoint] = field(default_factory=list)
    last_indices: list[int] = field(default_factory=list)
    run_count: int = 0
    is_unbounded: bool = False

    def run_from(self, start: Floats, on_kink: bool = False) -> bool:
        """Optimize from ``start``, and return whether that gave a new maximum."""
        pending, known_count = deque([(start, self.initial_weight)]), len(self.maxima)
        self.last_indices = []
        for _ in range(_MAX_BRANCHES):
            is_exhausted = self.last_indices and self.run_count > _MAX_BRANCHES and len(pending) > 2
            if not pending or is_exhausted or self.is_unbounded:
                break
            self.run_count += 1
            latent, weight = pending.pop()
            point = self.optimizer.find_mode(latent, weight, on_kink)
            if isinstance(point, Failure):
                self.is_unbounded = point is Failure.UNBOUNDED
            elif point.ascent_points:
                pending += [
                    (each, min(weight, _SADDLE_BARRIER_WEIGHT)) for each in point.ascent_points
                ]
            else:
                self.last_indices.append(self._register_maximum(point))
        return len(self.maxima) > known_count

    def add_unconstrained_maximum(self, start: Floats) -> None:
        """Add the maximum of a concave objective without its hard constraints."""
        if not isinstance(point := self.optimizer.find_unconstrained_mode(start), Failure):
            self.maxima.append(point)

    def _register_maximum(self, point: StationaryPoint) -> int:
        """The point's index in ``maxima``, to which it is appended if it is new."""
        for index, known in enumerate(self.maxima):
            if self._is_same_maximum(known, point):
                return index
        self.maxima.append(point)
        return len(self.maxima) - 1

    def _is_same_maximum(self, first: StationaryPoint, second: StationaryPoint) -> bool:
        """Whether their values are equal, with no lower value between; true on a plateau too."""
        a, b = first.expansion, second.expansion
        weight = max(first.objective.barrier_weight, second.objective.barrier_weight)
        tolerance = 1e-11 * (1 + abs(a.value)) + 1e3 * weight + self.optimizer.tolerance
        if abs(a.value - b.value) > tolerance:
            return False
        exact = first.objective.replace_settings(barrier_weight=0, smoothing_widths={})
        between = (a.latent + fraction * (b.latent - a.latent) for fraction in (0.3, 0.5))
        threshold = exact.compute_value(a.latent) - tolerance
        return all(exact.compute_value(latent) > threshold for latent in between)


@dataclass(frozen=True, eq=False)
class GaussianCenter:
    """The means of a model's Gaussian term, with its null space held at zero."""

    model: ConditionalModel

    @cached_property
    def _factorization(self) -> Factorization:
        """Of the Gaussian's rows and the constraints on its null space."""
        model = self.model
        anchors = WeightedResiduals.from_matrix(model.null_space_rows, exact=True)
        rows = WeightedResiduals.stack_blocks(
            [model.rows, anchors], model.basis.shape[1], len(model.log_scales)
        )
        return rows.symbolic_factorization.factorize(
            rows.matrix.values, rows.weights, rows.targets, check=False
        )

    def get_mean(self, component: int) -> Floats:
        """One component's mean. With zero targets it needs no factorization."""
        if not self.model.rows.targets.any():
            return np.zeros(self.model.basis.shape[1])
        return self._factorization.mean[:, component]

    def is_feasible(self, component: int) -> bool:
        """Whether the component has positive weight and consistent equality constraints."""
        rows = self.model.rows
        if not self.model.log_scales[component] > -np.inf:
            return False
        return (
            not rows.targets[rows.exact].any()
            or self._factorization.residual_sum_squares[component] < np.inf
        )


def project_onto_equalities(
    objective: LogDensityObjective, latent: Floats, get_center: Callable[[], Floats]
) -> Floats:
    """The nearest point that satisfies the equality constraints, as the center does."""
    rows = objective.models[0].rows
    if not rows.exact.any():
        return latent
    constraints = rows.matrix.take_rows(np.flatnonzero(rows.exact)).csr
    violations = np.abs(constraints @ latent - rows.targets[rows.exact, 0])
    if (violations <= 1e-13 * (abs(constraints) @ np.abs(latent))).all():
        return latent
    expansion = objective.replace_settings(likelihood_power=0).expand(center := get_center())
    factorization, weights = expansion.metric
    return center + factorization.solve(expansion.apply_curvature(latent - center, weights))


def predict_mode(source: ConditionalModel, target: ConditionalModel, mode: ComponentMode) -> Floats:
    """Newton's first step from a mode of ``source`` towards that of ``target``, at another theta.

    Only the Gaussian terms differ, so conjugate gradients in the mode's whitened coordinates need
    neither the likelihood nor a new factorization.
    """
    factorization, latent, k = mode.factorization, mode.latent, mode.component

    def subtract_gradients(compute_residuals: Callable[[ConditionalModel], Floats]) -> Floats:
        new, old = (
            m.rows.matrix.transposed.dot(m.rows.weights * ~m.rows.exact * compute_residuals(m))
            for m in (target, source)
        )
        return factorization.apply_transposed_root(new - old)

    def apply_curvature(whitened: Floats) -> Floats:
        step = factorization.apply_covariance_root(whitened)
        return whitened + subtract_gradients(lambda model: model.rows.matrix.dot(step))

    curvature = LinearOperator((factorization.free_count,) * 2, apply_curvature, dtype=float)
    gradient = -subtract_gradients(lambda model: model.compute_residuals(latent, k))
    whitened = cg(curvature, gradient, rtol=_PREDICTOR_TOLERANCE, maxiter=_PREDICTOR_ITERATIONS)[0]
    return latent + factorization.apply_covariance_root(whitened)


type Explorer = Callable[[MaximaSearch, Floats], None]  # runs more starts, given the Gaussian mean


class ModeTracker:
    """Builds `LaplaceMixture`s of some groups, with one symbolic factorization for each group."""

    def __init__(self, group_models: Iterable[GroupModel]) -> None:
        self.group_models = tuple(group_models)
        self._caches: list[dict[Any, Any]] = [{} for _ in self.group_models]

    def fix_hyperparameters(self, theta: Floats) -> tuple[ConditionalModel, ...]:
        """The groups at ``theta``."""
        return tuple(ConditionalModel.from_group_model(each, theta) for each in self.group_models)

    def find_modes(
        self,
        models: tuple[ConditionalModel, ...],
        starts: Iterable[WarmStart] = (),
        tolerance: float | None = None,
        explore: Explorer | None = None,
        needs_modes: bool = True,
    ) -> LaplaceMixture:
        """The modes reached from ``starts``, or from the Gaussian mean, and by ``explore``.

        A ``tolerance`` on the squared Newton decrement makes this a step of an outer iteration,
        which checks neither rounding error nor boundedness. Without ``needs_modes``, a truncated
        Gaussian is represented by its unconstrained maximum, which gives the same mass.
        """
        by_component: dict[tuple[int, int], list[WarmStart]] = {}
        for start in starts:
            by_component.setdefault(start[:2], []).append(start)
        modes: list[ComponentMode] = []
        check = tolerance is None
        for index, model in enumerate(models):
            center = GaussianCenter(model)
            if not model.group_model.factors and not model.null_space_rows.shape[0]:
                factorization = model.condition_on_sites(check=check).factorization
                modes += build_gaussian_modes(index, model, factorization)
                continue
            is_relaxed = not needs_modes and is_truncated_gaussian(model.group_model)
            for k in filter(center.is_feasible, range(len(model.log_scales))):
                objective = LogDensityObjective(
                    (model.select_components([k]),), cache=self._caches[index]
                )
                search, own = _create_search(objective, tolerance), by_component.get((index, k), [])
                if is_relaxed and own:  # an earlier mode shows that the constraints are feasible
                    search.add_unconstrained_maximum(own[0].latent)
                else:
                    _run_starts(search, own, partial(center.get_mean, k), explore, check)
                if search.is_unbounded:
                    return LaplaceMixture(model.theta, models, [], is_unbounded=True)
                best = max((point.expansion.value for point in search.maxima), default=0.0)
                modes += [
                    build_component_mode(index, k, point, check)
                    for point in search.maxima
                    if point.expansion.value >= best - _MAX_LOG_DENSITY_RANGE
                ]
        return LaplaceMixture(models[0].theta, models, modes)


def _create_search(objective: LogDensityObjective, tolerance: float | None) -> MaximaSearch:
    """A search to full accuracy, or a cheaper one to ``tolerance``."""
    if tolerance is None:
        return MaximaSearch(LocalOptimizer(objective))
    return MaximaSearch(LocalOptimizer(objective, tolerance, _TRACKING_BARRIER_WEIGHT, False))


def _run_starts(
    search: MaximaSearch,
    starts: list[WarmStart],
    get_center: Callable[[], Floats],
    explore: Explorer | None,
    check: bool,
) -> None:
    """Run one component's ``starts``, then the Gaussian mean and ``explore`` where needed."""
    objective = search.optimizer.objective
    is_log_concave = objective.models[0].group_model.is_log_concave
    for start in starts:
        latent = project_onto_equalities(objective, start.latent, get_center)
        search.run_from(latent, on_kink=start.on_kink and not check)
    if not search.maxima or (explore and not is_log_concave and search.run_count):
        search.run_from(get_center())
    if explore and not (search.maxima and is_log_concave):
        explore(search, get_center())
