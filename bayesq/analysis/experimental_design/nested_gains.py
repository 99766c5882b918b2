"""Gains of any question and device, by nested Monte Carlo on the draws of a belief.

Each simulated observation reweights the draws by its likelihood (Rainforth et al. 2018, On Nesting
Monte Carlo Estimators). The bias is inversely proportional to the number of draws, so estimates on
batches of the draws measure both the bias and the standard error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import special

from bayesq.analysis.experimental_design.batched_distributions import ReweightedDraws
from bayesq.analysis.experimental_design.candidates import JointMeasurement
from bayesq.analysis.experimental_design.gaussian_gains import check_positive_noise
from bayesq.analysis.experimental_design.utility import DesignUtility, compute_kl_divergence
from bayesq.lazy_imports import stats
from bayesq.model.measurement import Measurement
from bayesq.posterior.belief import Belief
from bayesq.posterior.draws import Draws
from bayesq.posterior.empirical import EmpiricalPosterior
from bayesq.posterior.estimate import Estimate
from bayesq.symbolic.graphs import is_symbolic
from bayesq.symbolic.unknowns import build_batch_function
from bayesq.validation import Floats, Indices

BATCH_COUNT = 8  # two batches for each of the four chains
_MIN_EFFECTIVE_DRAWS = 80  # for the lower quartile of observations: 10 per batch
_BIN_COUNT = 32  # leaves about 4 draws per bin in a batch of the minimum of 4 × 250 draws
_BINNING_ERROR = 0.01  # relative error allowed for discretizing the observation


@dataclass(frozen=True, eq=False)
class NestedGains:
    """Without ``utility`` a gain is mutual information, with the state or with the component."""

    belief: Belief
    utility: DesignUtility | None
    is_about_component: bool
    seed: int

    def compute_joint_gain(self, measurements: JointMeasurement) -> Estimate | None:
        """Return the gain of observing all the measurements; None if it needs more draws."""
        is_information = self.utility is None and not self.is_about_component
        if is_information:
            self._check_information(measurements)
        rng, unknowns = np.random.default_rng(self.seed), self._states.hyperparameters
        inputs = [self._evaluate_inputs(each, rng) for each in measurements]
        answers = [
            m.draw_answers(x, rng, unknowns) for m, x in zip(measurements, inputs, strict=True)
        ]
        y = np.hstack(answers)
        # Under input noise the likelihood is a long sum; a scalar observation is binned instead.
        is_expensive = y.shape[1] == 1 and measurements[0].location_log_weights is not None
        if not (is_expensive or any(map(_is_exact, measurements))):
            outer_draws = self._select_outer_draws(y, rng).ravel()
            _, first, codes = np.unique(
                y[outer_draws], axis=0, return_index=True, return_inverse=True
            )
            terms = zip(measurements, inputs, answers, strict=True)
            logs = np.sum(
                [self._compute_log_likelihoods(m, x, a[outer_draws[first]]) for m, x, a in terms], 0
            )
            weights, codes = special.softmax(logs, axis=1), codes.ravel()
            if np.quantile(1 / (weights**2).sum(axis=1)[codes], 0.25) >= _MIN_EFFECTIVE_DRAWS:
                return self._estimate_by_reweighting(logs, codes)
        if y.shape[1] > 1:
            return None
        if is_information:
            return self._estimate_by_entropy(measurements[0], inputs[0], y)
        return self._estimate_by_binning(y[:, 0])

    @cached_property
    def _states(self) -> Draws:
        """The posterior draws that simulated observations reweight."""
        belief = self.belief
        if isinstance(belief.posterior, EmpiricalPosterior):
            return belief.posterior.draws
        return belief.posterior.draw_states()

    @cached_property
    def _batches(self) -> list[Indices]:
        """Contiguous batches of the chains, which are nearly independent of each other."""
        return np.array_split(np.arange(len(self._states)), BATCH_COUNT)

    @cached_property
    def _scenarios(self) -> Floats:
        """The decision's future answers at each draw."""
        assert self.utility is not None
        future, rng = self.utility.task.measurement, np.random.default_rng([self.seed, 1])
        return future.draw_answers(
            self._evaluate_inputs(future, rng), rng, self._states.hyperparameters
        )

    def _evaluate_inputs(self, measurement: Measurement, rng: np.random.Generator) -> Floats:
        """Return the device's inputs at each draw."""
        states = self._states
        return measurement.inputs.evaluate_states(
            states.x, self.belief.posterior.layout, states.hyperparameters, rng
        )

    def _check_information(self, measurements: JointMeasurement) -> None:
        """Raise if an exact observation makes the information infinite."""
        if any(
            each.inputs.build_noise_matrix(self.belief.posterior.layout) is not None
            for each in measurements
        ):
            raise ValueError(
                "A function of .noisy(...) readings has no likelihood to take the information "
                "from. Put the noise in the device, or rank the candidates under a decision."
            )
        check_positive_noise(np.array([not _is_exact(each) for each in measurements]))

    def _select_outer_draws(self, y: Floats, rng: np.random.Generator) -> Indices:
        """Select draws from each batch, stratified by their first simulated observation."""
        count = 48 if self.utility is None or self.utility.has_closed_form else 8
        strata = (np.arange(count) + rng.random((BATCH_COUNT, count))) / count
        ordered = [part[np.argsort(y[part, 0])] for part in self._batches]
        pairs = zip(ordered, strata, strict=True)
        return np.array([part[(at * len(part)).astype(np.intp)] for part, at in pairs])

    def _compute_log_likelihoods(
        self, measurement: Measurement, inputs: Floats, y: Floats
    ) -> Floats:
        """Answers × draws."""
        density = self._build_log_density(measurement)
        return np.array([density(inputs, row).sum(axis=1) for row in y])

    def _build_log_density(self, measurement: Measurement) -> Callable[[Floats, Floats], Floats]:
        """Return the log-likelihood as a function of rows of inputs and one observation."""
        if (sd := measurement.noise) is not None and not is_symbolic(sd):
            return measurement.compute_log_density
        q, y = pt.dvector(), pt.tensor(dtype="float64", shape=(measurement.size,))
        function = build_batch_function(
            measurement.build_log_density(q, y), [q, y], self._states.hyperparameters
        )
        return lambda x, row: function(x, np.broadcast_to(row, (len(x), measurement.size)))

    def _compute_gains(self, weights: Floats, draws: Indices) -> Floats:
        """Return the gain of each reweighting of ``draws``, relative to uniform weights."""
        uniform = np.full(len(draws), 1 / len(draws))
        if self.utility is not None:
            values = self._scenarios[draws]
            current = ReweightedDraws(uniform[None], values).select_case(0)
            return self.utility.compute_risk_reduction(
                ReweightedDraws(weights, values), current, self.utility.find_best_action(current)
            )
        if not self.is_about_component:
            return compute_kl_divergence(weights, uniform)
        alternatives = self._states.component_indices[draws]
        membership = alternatives[:, None] == np.unique(alternatives)
        return compute_kl_divergence(weights @ membership, uniform @ membership)

    def _estimate_by_reweighting(self, logs: Floats, codes: Indices) -> Estimate:
        """``codes`` holds the row of ``logs`` for each simulated observation, in batch order."""

        def compute_mean_gain(answers: Indices, draws: Indices) -> float:
            """Return the gain estimated from these draws."""
            rows, counts = np.unique(answers, return_counts=True)
            weights = special.softmax(logs[np.ix_(rows, draws)], axis=1)
            return np.average(self._compute_gains(weights, draws), weights=counts)

        parts = list(
            map(compute_mean_gain, np.split(codes, BATCH_COUNT), self._batches, strict=True)
        )
        return Estimate(
            *extrapolate_bias(compute_mean_gain(codes, np.arange(logs.shape[1])), parts)
        )

    def _estimate_by_binning(self, y: Floats) -> Estimate:
        """For one precise observation, use the draws in the same quantile bin as its posterior."""

        def compute_mean_gain(draws: Indices) -> float:
            """Return the gain estimated from these draws."""
            bins = (stats.rankdata(y[draws], "ordinal") - 1) * _BIN_COUNT // len(draws)
            membership = bins == np.arange(_BIN_COUNT)[:, None]
            return self._compute_gains(
                membership / membership.sum(axis=1, keepdims=True), draws
            ).mean()

        gain, se = extrapolate_bias(
            compute_mean_gain(np.arange(len(y))), list(map(compute_mean_gain, self._batches))
        )
        return Estimate(gain, np.hypot(se, _BINNING_ERROR * gain))

    def _estimate_by_entropy(self, measurement: Measurement, inputs: Floats, y: Floats) -> Estimate:
        """For one precise observation, return its entropy minus its conditional entropy."""
        log_likelihoods = self._build_log_density(measurement)(inputs, y)[:, 0]
        rng = np.random.default_rng([self.seed, 2])
        # Spreading counts evenly over their unit cells keeps their entropy.
        answers = y[:, 0] + rng.random(len(y)) * (y % 1 == 0).all()
        parts = [
            log_likelihoods[draws].mean() + _estimate_entropy(answers[draws])
            for draws in self._batches
        ]
        return Estimate(
            *extrapolate_bias(log_likelihoods.mean() + _estimate_entropy(answers), parts)
        )


def _is_exact(measurement: Measurement) -> bool:
    """Whether some entry is observed without noise."""
    sd = measurement.noise
    return sd is not None and not is_symbolic(sd) and not sd.all()


def extrapolate_bias(pooled: Any, parts: list[Any]) -> tuple[Any, Any]:
    """Return the bias-corrected estimate and its standard error, which includes the bias."""
    bias = (np.mean(parts, axis=0) - pooled) / (len(parts) - 1)
    se = np.std(parts, axis=0, ddof=1) / np.sqrt(len(parts))
    return pooled - bias, np.hypot(se, bias)


def _estimate_entropy(y: Floats) -> float:
    """Estimate from spacings (Ebrahimi et al. 1994); repeated values are point masses."""
    values, counts = np.unique(y, return_counts=True)
    fractions = np.r_[counts[counts > 1], np.count_nonzero(counts == 1)] / len(y)
    distinct_values = values[counts == 1]
    within = (
        stats.differential_entropy(distinct_values, window_length=5, method="ebrahimi")
        if len(distinct_values) > 10
        else 0.0
    )
    # A spacing of ten draws has a known bias in the logarithm.
    return float(
        stats.entropy(fractions) + fractions[-1] * (within + np.log(10) - special.digamma(10))
    )
