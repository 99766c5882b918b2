"""The base of the losses that are a sum of two hinges, with their closed forms."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesq.decisions.loss import Loss, compute_answer_scales
from bayesq.linalg.rows import compile_kernel, compile_reduction_kernel
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.posterior.root_finding import bracket_root, find_monotone_root
from bayesq.validation import Floats

# Scenarios × entries. Below it, NumPy's temporaries fit in the cache.
_MIN_COMPILED_ELEMENTS = 50_000


@dataclass(frozen=True, eq=False, repr=False)
class PiecewiseLinear(Loss):
    """``under · (answer - action - margin)₊ + over · (action - answer - margin)₊``."""

    is_convex = has_closed_form = True

    @property
    def hinges(self) -> tuple[Any, Any, Any]:
        """``under``, ``over`` and ``margin``."""
        return 1.0, 1.0, 0.0

    def __call__(self, action: Any, answer: Any) -> Floats:
        under, over, margin = self.hinges
        shortfall = np.subtract(answer, action, dtype=float)
        return under * np.maximum(shortfall - margin, 0) + over * np.maximum(-shortfall - margin, 0)

    def expected(self, action: Floats, answers: MarginalDistribution) -> Floats:
        under, over, margin = self.hinges
        shortfall = answers.compute_expected_excess(action + margin)
        inner = answers.compute_expected_excess(action - margin) if np.any(margin) else shortfall
        return under * shortfall + over * np.maximum(inner + (action - margin - answers.mean()), 0)

    def slope(self, action: Floats, answers: MarginalDistribution) -> Floats:
        under, over, margin = self.hinges
        below = answers.cdf(action + margin)
        inner = answers.cdf(action - margin) if np.any(margin) else below
        return over * inner - under * (1 - below)

    def compute_totals(self, action: Floats, scenarios: Floats, weights: Floats) -> Floats:
        if scenarios.size < _MIN_COMPILED_ELEMENTS or not weights.all():
            return super().compute_totals(action, scenarios, weights)
        under, over, margin = self.hinges
        knots = np.array([action + margin, action - margin])
        return _compute_hinge_totals(scenarios, knots, np.array([under * weights, over * weights]))

    def compute_scenario_gradient(
        self, action: Floats, scenarios: Floats, scenario_weights: Floats, step: Floats
    ) -> Floats:
        if scenarios.size < _MIN_COMPILED_ELEMENTS:
            return super().compute_scenario_gradient(action, scenarios, scenario_weights, step)
        under, over, margin = self.hinges
        knots = np.array([action + margin, action - margin])
        above, below = _sum_weights_beyond_knots(scenarios, knots, scenario_weights, 0.5 / step)
        return over * below - under * above

    def best(self, answers: MarginalDistribution) -> Floats:
        under, over, margin = self.hinges
        if not np.any(margin):
            return answers.quantile(_compute_quantile_level(under, over, 0.0))

        def find_interval_end(side: float) -> Floats:
            def compute_shifted_slope(action: Floats) -> Floats:
                return self.slope(action, answers) + side * 1e-12 * (under + over)

            return find_monotone_root(
                compute_shifted_slope,
                *bracket_root(
                    compute_shifted_slope,
                    answers.estimate_location_scale()[0],
                    compute_answer_scales(answers) + margin,
                ),
            )

        # Within the margin the loss can be constant: take the midpoint of that interval.
        return (find_interval_end(1) + find_interval_end(-1)) / 2

    def minimize_tilted(
        self, answers: MarginalDistribution, tilt: Floats, low: Floats, high: Floats
    ) -> Floats:
        under, over, margin = self.hinges
        if np.any(margin):
            return super().minimize_tilted(answers, tilt, low, high)
        level = _compute_quantile_level(under, over, tilt)
        inner = answers.quantile(np.where((level > 0) & (level < 1), level, 0.5))
        return np.clip(np.where(level <= 0, low, np.where(level >= 1, high, inner)), low, high)


@compile_reduction_kernel
def _compute_hinge_totals(scenarios: Floats, knots: Floats, slopes: Floats) -> Floats:
    """Return each scenario's sum of the hinges above ``knots[0]`` and below ``knots[1]``."""
    totals = np.empty(len(scenarios))
    for row in range(len(scenarios)):
        total = 0.0
        for i in range(scenarios.shape[1]):
            above, below = scenarios[row, i] - knots[0, i], knots[1, i] - scenarios[row, i]
            total += slopes[0, i] * max(above, 0.0) + slopes[1, i] * max(below, 0.0)
        totals[row] = total
    return totals


@compile_kernel
def _sum_weights_beyond_knots(
    scenarios: Floats, knots: Floats, scenario_weights: Floats, inverse_width: Floats
) -> Floats:
    """Sum the weights above ``knots[0]`` and below ``knots[1]``; on a knot they count half."""
    sums = np.zeros(knots.shape)
    for row in np.flatnonzero(scenario_weights):
        scenario_weight = scenario_weights[row]
        for i in range(scenarios.shape[1]):
            above, below = scenarios[row, i] - knots[0, i], knots[1, i] - scenarios[row, i]
            sums[0, i] += scenario_weight * min(max(0.5 + inverse_width[i] * above, 0.0), 1.0)
            sums[1, i] += scenario_weight * min(max(0.5 + inverse_width[i] * below, 0.0), 1.0)
    return sums


def _compute_quantile_level(under: Any, over: Any, tilt: Any) -> Floats:
    """Return the optimal quantile level, rounded so that it is invariant to the loss's scale."""
    mantissa, exponent = np.frexp((under - tilt) / (under + over))
    return np.ldexp(np.rint(mantissa * 2.0**46), exponent - 46)
