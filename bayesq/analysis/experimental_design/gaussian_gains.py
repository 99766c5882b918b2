"""Gains of linear questions with Gaussian noise, under a mixture of Gaussians."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from bayesq.analysis.experimental_design.batched_distributions import BatchedNormalMixture
from bayesq.analysis.experimental_design.candidates import JointMeasurement
from bayesq.analysis.experimental_design.quadrature import integrate_over_mixtures
from bayesq.analysis.experimental_design.utility import DesignUtility, compute_kl_divergence
from bayesq.analysis.experimental_design.variance_reduction import compute_variance_reductions
from bayesq.analysis.linear_moments import LinearMoments
from bayesq.errors import SizeLimitError
from bayesq.lazy_imports import stats
from bayesq.likelihoods.devices.base import evaluate_parameter
from bayesq.model.functional import Functional
from bayesq.model.measurement import Measurement
from bayesq.posterior.belief import Belief
from bayesq.posterior.distribution import iterate_blocks
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.marginals import Marginals
from bayesq.validation import Floats, Indices

MAX_PAIRS = 200_000_000  # candidates × entries of the decision, for one Gaussian or a square
MAX_MIXED_PAIRS = 20_000_000  # the same times the alternatives, where quadrature is needed
MAX_JOINT_ENTRIES = 2_000  # of one candidate

_MIN_ENTRIES_FOR_DERIVATIVE = 200  # this many solves cost more than two factorizations
_REPLICATES = 8  # scrambled Sobol sequences; their spread gives the standard error


def is_gaussian(measurement: Measurement) -> bool:
    """Whether the question is linear, and its noise Gaussian."""
    return measurement.functional.is_linear and measurement.noise is not None


@dataclass(frozen=True, eq=False)
class GaussianGains:
    """Without ``utility`` a gain is mutual information, with the state or with the component."""

    belief: Belief
    utility: DesignUtility | None
    is_about_component: bool
    seed: int
    tolerance: float = 1e-5  # of the coarser of two quadratures

    @property
    def is_closed_form(self) -> bool:
        """Whether the gain is independent of the observed value."""
        is_single_gaussian = len(self._weights) == 1
        return is_single_gaussian and (self.utility is None or self.utility.is_shift_invariant)

    def compute_entry_gains(self, measurements: JointMeasurement) -> tuple[Floats, Floats]:
        """Return the gain of each entry observed alone, and its standard error, which is zero."""
        reading, noise = self._join_measurements(measurements)
        if (errors := reading.build_noise_matrix(self.belief.posterior.layout)) is not None:
            noise = noise + (errors**2).sum(axis=1)
        candidate = self._build_moments(reading)
        predictive_variances = candidate.variances + np.where(
            noise > 0, noise, candidate.rounding_error**2
        )
        if self.utility is not None:
            return self._compute_risk_reductions(candidate, predictive_variances), np.zeros(
                candidate.size
            )
        within = np.zeros(candidate.size)
        if not self.is_about_component:
            check_positive_noise(noise)
            within = self._weights @ np.log1p(candidate.variances / noise) / 2
        between = (
            0
            if self.is_closed_form
            else self._integrate_component_information(candidate, predictive_variances)
        )
        return within + between, np.zeros(candidate.size)

    def compute_joint_gain(self, measurements: JointMeasurement) -> Estimate:
        """Return the gain of observing all entries; only the observations may be sampled."""
        reading, noise = self._join_measurements(measurements)
        if reading.size > MAX_JOINT_ENTRIES:
            raise SizeLimitError(
                f"A candidate has {reading.size:,} entries; the limit is {MAX_JOINT_ENTRIES:,}. To "
                "rank its entries, pass the question itself in place of a dict."
            )
        candidate, errors = (
            self._build_moments(reading),
            reading.build_noise_matrix(self.belief.posterior.layout),
        )
        identity = np.eye(reading.size)
        noises = noise[:, None] * identity + (
            0 if errors is None else (errors @ errors.T).toarray()
        )
        # Exact observations may be linearly dependent on each other or on the data.
        floor = (noise == 0) * (
            candidate.rounding_error**2 + 1e-12 * candidate.variances.max(axis=0)
        )
        roots = np.linalg.cholesky(
            candidate.compute_covariance(candidate) + noises + floor[:, None] * identity
        )
        log_determinants = np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(axis=1)
        gain, slopes = 0.0, np.empty((len(roots), reading.size, 0))
        if self.utility is not None:
            slopes = np.linalg.solve(roots, candidate.compute_covariance(self._target))
        elif not self.is_about_component:
            sign, log_noise = np.linalg.slogdet(noises)
            check_positive_noise(sign)
            gain = self._weights @ (log_determinants - log_noise / 2)
        if not self.is_closed_form:
            mean, se = self._estimate_by_quasi_monte_carlo(
                candidate, roots, log_determinants, slopes
            )
            return Estimate(gain + mean, se)
        return Estimate(
            self._compute_closed_form_gains((slopes**2).sum(axis=1))[0] if self.utility else gain
        )

    def _join_measurements(self, measurements: JointMeasurement) -> tuple[Functional, Floats]:
        noise = np.hstack([self._evaluate_noise(each) for each in measurements]) ** 2
        return Functional.concatenate_all([each.functional for each in measurements]), noise

    def _evaluate_noise(self, measurement: Measurement) -> Floats:
        """Gaussians × entries."""
        sd = evaluate_parameter(measurement.noise, self.belief.posterior.hyperparameter_draws)
        return np.broadcast_to(sd, (len(self._weights), measurement.size))

    @cached_property
    def _weights(self) -> Floats:
        return self.belief.posterior.mixture_weights

    @cached_property
    def _membership(self) -> Floats:
        """The indicator matrix of shape (Gaussian, alternative)."""
        alternatives = np.concatenate([c.component_indices for c in self.belief.posterior.groups])
        return 1.0 * (alternatives[:, None] == np.unique(alternatives))

    def _compute_information(self, weights: Floats) -> Floats:
        """Return the divergence of each row of posterior weights from the current weights."""
        if self.is_about_component and self.belief.posterior.hyperparameter_draws:
            return compute_kl_divergence(
                weights @ self._membership, self._weights @ self._membership
            )
        return compute_kl_divergence(weights, self._weights)

    def _build_moments(self, reading: Functional) -> LinearMoments:
        return LinearMoments.from_functional(
            self.belief.posterior.groups, reading, self.belief.posterior.layout
        )

    @cached_property
    def _target(self) -> LinearMoments:
        assert self.utility is not None
        return self._build_moments(self.utility.task.measurement.functional)

    @cached_property
    def _current_predictive(self) -> Marginals:
        """The predictive distribution of the decision's question, before any new observation."""
        assert self.utility is not None
        future = self.utility.task.measurement
        distribution = self.belief.posterior.compute_marginals(future.functional).add_noise(
            self._evaluate_noise(future)
        )
        return Marginals(
            distribution.weights,
            distribution.loc,
            np.broadcast_to(distribution.scale, distribution.loc.shape),
        )

    @cached_property
    def _current_action(self) -> Floats:
        assert self.utility is not None
        return self.utility.find_best_action(self._current_predictive)

    def _compute_residual_scale(self, explained: Floats) -> Floats:
        return np.sqrt(np.maximum(self._current_predictive.scale**2 - explained, 0))

    def _compute_closed_form_gains(self, explained: Floats) -> Floats:
        """Return the risk reduction for each row of explained variances."""
        assert self.utility is not None
        scale = self._compute_residual_scale(np.vstack([0 * explained[:1], explained]))[:, None]
        risks = self.utility.compute_min_risk(
            BatchedNormalMixture(np.ones((len(scale), 1)), np.zeros_like(scale), scale)
        )
        return np.maximum(risks[0] - risks[1:], 0)

    def _compute_risk_reduction(self, weights: Floats, shifts: Floats, explained: Floats) -> Floats:
        assert self.utility is not None
        scale = np.broadcast_to(self._compute_residual_scale(explained), shifts.shape)
        cases = BatchedNormalMixture(weights, self._current_predictive.loc + shifts, scale)
        return self.utility.compute_risk_reduction(
            cases, self._current_predictive, self._current_action
        )

    def _integrate_component_information(
        self, candidate: LinearMoments, predictive_variances: Floats
    ) -> Floats:
        def compute_gain(_: Indices, weights: Floats, __: Floats) -> Floats:
            return self._compute_information(weights)

        _check_pair_count(candidate.size, 1, len(predictive_variances), MAX_MIXED_PAIRS)
        return np.concatenate(
            [
                integrate_over_mixtures(
                    compute_gain,
                    candidate.log_weights,
                    candidate.means[:, part],
                    predictive_variances[:, part],
                    1e-9,
                    self.tolerance,
                )
                for part in iterate_blocks(candidate.size, 20 * len(predictive_variances))
            ]
        )

    def _compute_risk_reductions(
        self, candidate: LinearMoments, predictive_variances: Floats
    ) -> Floats:
        utility, target = self.utility, self._target
        assert utility is not None
        if (
            self.is_closed_form
            and utility.is_squared
            and min(candidate.size, target.size) > _MIN_ENTRIES_FOR_DERIVATIVE
        ):
            squares = compute_variance_reductions(
                self.belief, candidate, target, utility.task.weights, predictive_variances[0]
            )
            if squares is not None:
                return squares
        limit = MAX_PAIRS if self.is_closed_form or utility.is_squared else MAX_MIXED_PAIRS
        _check_pair_count(candidate.size, target.size, len(predictive_variances), limit)
        covariances, gains = candidate.build_block_covariance(target), []
        for part in iterate_blocks(
            candidate.size, len(predictive_variances) * max(target.size, 20)
        ):
            slopes = (covariances(part) / np.sqrt(predictive_variances[:, part, None])).transpose(
                1, 0, 2
            )
            if self.is_closed_form:
                gains.append(self._compute_closed_form_gains(slopes[:, 0] ** 2))
            else:
                gains.append(
                    self._integrate_risk_reduction(
                        candidate.means[:, part], predictive_variances[:, part], slopes
                    )
                )
        return np.concatenate(gains)

    def _integrate_risk_reduction(
        self, means: Floats, predictive_variances: Floats, slopes: Floats
    ) -> Floats:
        utility = self.utility
        assert utility is not None

        def compute_gain(columns: Indices, weights: Floats, scores: Floats) -> Floats:
            if not utility.is_squared:
                return self._compute_risk_reduction(
                    weights, slopes[columns] * scores[..., None], slopes[columns] ** 2
                )
            # The regret is the squared shift of the mean, which matrix products give.
            mean_shifts, weighted_scores = (
                weights @ (self._current_predictive.loc - self._current_action),
                weights * scores,
            )
            for column in np.unique(columns):
                mean_shifts[columns == column] += (
                    weighted_scores[columns == column] @ slopes[column]
                )
            return mean_shifts**2 @ utility.task.weights

        current = BatchedNormalMixture(
            *(
                each[None]
                for each in (
                    self._current_predictive.weights,
                    self._current_predictive.loc,
                    self._current_predictive.scale,
                )
            )
        )
        floor = 1e-9 * abs(utility.compute_risk(self._current_action, current)[0])
        tolerance = self.tolerance if utility.has_closed_form else 1e-2
        log_weights, size = self._target.log_weights, self._target.size
        depth = 1 + size // len(log_weights) if utility.is_squared else size
        arguments = log_weights, means, predictive_variances, floor, tolerance, depth
        return np.maximum(
            integrate_over_mixtures(compute_gain, *arguments, utility.is_shift_invariant), 0
        )

    def _estimate_by_quasi_monte_carlo(
        self, candidate: LinearMoments, roots: Floats, log_determinants: Floats, slopes: Floats
    ) -> Estimate:
        """Randomised quasi-Monte Carlo over the answers; each posterior is exact."""
        rng = np.random.default_rng(self.seed)
        count = 256 if self.utility is None or self.utility.has_closed_form else 16
        engines = (stats.qmc.Sobol(candidate.size + 1, rng=rng) for _ in range(_REPLICATES))
        points = np.concatenate([engine.random(count) for engine in engines]) + 2.0**-32
        components = np.searchsorted(self._weights.cumsum()[:-1], points[:, 0])
        normals, whiteners = special.ndtri(points[:, 1:]), np.linalg.inv(roots)
        terms = []
        for part in iterate_blocks(
            len(components), len(roots) * (candidate.size**2 + slopes.shape[2])
        ):
            errors = np.einsum("bij,bj->bi", roots[components[part]], normals[part])
            residuals = (candidate.means[components[part], None] - candidate.means) + errors[
                :, None
            ]
            scores = np.einsum("kij,bkj->bki", whiteners, residuals)
            logs = candidate.log_weights - log_determinants - (scores**2).sum(axis=2) / 2
            weights = special.softmax(logs, axis=1)
            if self.utility is None:
                terms.append(self._compute_information(weights))
            else:
                shifts = np.einsum("bkj,kji->bki", scores, slopes)
                terms.append(self._compute_risk_reduction(weights, shifts, (slopes**2).sum(axis=1)))
        means = np.concatenate(terms).reshape(_REPLICATES, -1).mean(axis=1)
        return Estimate(means.mean(), stats.sem(means))


def check_positive_noise(noise: Floats) -> None:
    """Raise for an exact observation, whose information is infinite."""
    if not np.all(noise > 0):
        raise ValueError(
            "An exact answer (noise=0) carries infinite information. Give the candidates some "
            "noise, or rank them under a decision."
        )


def _check_pair_count(candidates: int, entries: int, alternatives: int, limit: int) -> None:
    if candidates * entries * alternatives > limit:
        raise SizeLimitError(
            f"{candidates:,} candidates × {entries:,} entries of the decision × {alternatives:,} "
            f"alternatives exceed the limit of {limit:,}. Use fewer candidates, or a decision "
            "with fewer entries."
        )
