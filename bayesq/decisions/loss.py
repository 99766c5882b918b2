"""The base of all losses: from the formula alone, the expected loss and its minimum."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesq.decisions.component import DecisionComponent
from bayesq.errors import ModeNotFoundError
from bayesq.likelihoods.devices import Device
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.posterior.root_finding import find_monotone_root
from bayesq.validation import Floats

_INVERSE_GOLDEN_RATIO = (np.sqrt(5) - 1) / 2


@dataclass(frozen=True, eq=False, repr=False)
class Loss(DecisionComponent, ABC):
    """A new loss needs `__call__` alone; override the other methods with closed forms.

    Attributes
    ----------
    is_convex
        In the action. It lets solvers stop at the first minimum.
    has_closed_form
        Whether `expected` uses nothing but the answers' moments, ``cdf`` and ``excess``.
    options
        The valid entries of an action, if they form a finite set.

    Examples
    --------
    >>> class Quartic(bq.losses.Loss):
    ...     def __call__(self, action, answer):
    ...         return (action - answer) ** 4
    """

    is_convex = False
    has_closed_form = False

    @property
    def options(self) -> Floats | None:
        """The valid entries of an action, if they form a finite set."""
        return None

    @property
    def range(self) -> tuple[float, float]:
        """The actions for which the loss is defined."""
        return -np.inf, np.inf

    @abstractmethod
    def __call__(self, action: Any, answer: Any) -> Floats:
        """The loss, entry by entry; the arguments broadcast."""

    def bind_device(self, device: Device) -> Loss:
        """The loss for answers that come from this device."""
        return self

    def expected(self, action: Floats, answers: MarginalDistribution) -> Floats:
        """``E loss(action, Y)`` for each entry."""
        return answers.map_row_blocks(
            lambda a: answers.compute_expectation(lambda y: self(a, y)), action
        )

    def slope(self, action: Floats, answers: MarginalDistribution) -> Floats:
        """The derivative of `expected`."""
        return compute_central_difference(
            lambda a: self.expected(a, answers),
            action,
            1e-6 * self._compute_step_scale(action, answers),
        )

    def compute_curvature(self, action: Floats, answers: MarginalDistribution) -> Floats:
        """The derivative of `slope`."""
        # On quadrature nodes a nonsmooth loss is piecewise linear, so the step spans many nodes.
        relative_step = 1e-3 if self.has_closed_form else 3e-2
        return compute_central_difference(
            lambda a: self.slope(a, answers),
            action,
            relative_step * self._compute_step_scale(action, answers),
        )

    def compute_totals(self, action: Floats, scenarios: Floats, weights: Floats) -> Floats:
        """The weighted sum of the losses in each row of ``scenarios``."""
        return compute_weighted_sum(self(action, scenarios), weights)

    def compute_scenario_gradient(
        self, action: Floats, scenarios: Floats, scenario_weights: Floats, step: Floats
    ) -> Floats:
        """Each entry's slope over ``± step``, summed over rows with ``scenario_weights``."""
        used = scenario_weights != 0
        weights, rows = scenario_weights[used], scenarios[used]
        return compute_central_difference(lambda a: weights @ self(a, rows), action, step)

    def best(self, answers: MarginalDistribution) -> Floats:
        """The action of least expected loss, for each entry."""
        return minimize_entrywise(lambda a: self.expected(a, answers), answers, *self.range)

    def minimize_tilted(
        self, answers: MarginalDistribution, tilt: Floats, low: Floats, high: Floats
    ) -> Floats:
        """For a convex loss, the minimum of ``expected(a) + tilt · a`` between finite bounds."""
        return find_monotone_root(lambda a: self.slope(a, answers) + tilt, low, high)

    def _compute_step_scale(self, action: Floats, answers: MarginalDistribution) -> Floats:
        """Return a length for finite differences that stays within `range`."""
        boundary_distance = np.minimum(action - self.range[0], self.range[1] - action)
        width = compute_answer_scales(answers)
        return np.clip(boundary_distance, 1e-8 * width, width)


def compute_weighted_sum(losses: Floats, weights: Floats) -> Floats:
    """Sum over the last axis; entries of zero weight are skipped even if they are infinite."""
    return losses @ weights if weights.all() else losses[..., weights > 0] @ weights[weights > 0]


def compute_central_difference(
    function: Callable[[Floats], Floats], point: Floats, step: Floats
) -> Floats:
    """The central difference of a function that acts entry by entry."""
    step = np.maximum(step, 64 * np.spacing(abs(point)))
    above, below = point + step, point - step
    return (function(above) - function(below)) / (above - below)


def compute_answer_scales(answers: MarginalDistribution) -> Floats:
    """A positive length for each entry, in the units of the answers."""
    center, width = answers.estimate_location_scale()
    if (is_wide := width > 1e-13 * abs(center)).all():
        return width
    magnitude, spread = abs(center).max(), np.std(center)
    fallback = (
        width[is_wide].max(initial=0) or spread * (spread > 1e-8 * magnitude) or magnitude or 1.0
    )
    return np.where(is_wide, width, fallback)


def minimize_entrywise(
    objective: Callable[[Floats], Floats],
    answers: MarginalDistribution,
    lower: Any,
    upper: Any,
    targets: Floats | None = None,
) -> Floats:
    """Minimize each entry by a scan around the answers, then golden-section search.

    ``objective`` takes rows of actions, and ``targets`` are further rows for the scan.
    """
    values, weights = answers.nodes
    center, width = answers.estimate_location_scale()[0], compute_answer_scales(answers)
    far = 2.0 ** np.arange(3, 41, 2)
    offsets = np.concatenate([-far, np.linspace(-6, 6, 49), far])[:, None]
    order = np.argsort(values, axis=0)
    cdf = np.take_along_axis(np.broadcast_to(weights, values.shape), order, 0).cumsum(0)
    ranks = np.array([(cdf[:-1] < p).sum(axis=0) for p in np.linspace(0.01, 0.99, 33)])
    quantiles = np.take_along_axis(values, np.take_along_axis(order, ranks, 0), 0)
    targets = np.zeros((1, answers.size)) if targets is None else targets
    scan = np.concatenate([center + width * offsets, quantiles, targets])
    scan = np.sort(np.clip(scan, lower, upper), axis=0)

    def evaluate_objective(actions: Floats) -> Floats:
        with np.errstate(all="ignore"):
            objective_values = objective(actions)
        return np.where(np.isnan(objective_values), np.inf, objective_values)

    objective_values = evaluate_objective(scan)
    lowest = objective_values.min(axis=0)
    if not np.isfinite(lowest).all():
        raise ModeNotFoundError("The expected loss is not finite for any action; check the loss.")
    nearest = np.where(objective_values == lowest, abs(scan - center), np.inf).argmin(axis=0)
    point = np.take_along_axis(scan, nearest[None], 0)[0]
    is_interior = (point > lower) & (point < upper) & (point != 0)
    if (is_interior & (abs(point - center) > far[-2] * width)).any():
        raise ModeNotFoundError(
            "The expected loss is unbounded below as the action grows, so none is optimal. Check "
            "the sign of the loss, or give actions=bq.actions.Bounded(lower, upper)."
        )
    gap = 1e-9 * width  # points of the scan can coincide up to rounding
    low = np.where(scan < point - gap, scan, scan[0]).max(axis=0)
    high = np.where(scan > point + gap, scan, scan[-1]).min(axis=0)
    for _ in range(44):  # 0.618⁴⁴ < 1e-9, below which the objective is constant up to rounding
        right = high - point > point - low
        trial = point + (1 - _INVERSE_GOLDEN_RATIO) * (np.where(right, high, low) - point)
        trial_value = evaluate_objective(trial)
        better = trial_value < lowest
        end = np.where(better, point, trial)
        low, high = np.where(better == right, end, low), np.where(better == right, high, end)
        point, lowest = np.where(better, trial, point), np.minimum(trial_value, lowest)
    return point
