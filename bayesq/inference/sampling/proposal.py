"""A heavy-tailed proposal for the hyperparameters, fitted to their marginal posterior.

It is a mixture of Student-t distributions that EM adapts to weighted points (Cappé et al. 2008),
with defensive components (Hesterberg 1995): a wider copy of each, and one that covers the prior.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement
from math import comb
from typing import Self

import numpy as np
from scipy import special

from bayesq.inference.modes.finite_differences import HyperparameterMode
from bayesq.inference.modes.prior_grid import PriorGeometry
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.importance_weights import compute_relative_ess
from bayesq.validation import Floats

_DEGREES_OF_FREEDOM = 5.0  # polynomial tails dominate the exponential ones of a log scale
_WIDE_WEIGHT, _WIDE_SCALE = 0.04, 3.0  # the wide copy then dominates beyond 4 sds
_PRIOR_WEIGHT = 0.01  # bounds the weights by 100 times those of sampling from the prior
_MIN_TILT, _MAX_TILT = 0.1, 20.0  # they bound the growth of the weights and the cost of rejection
_TAIL_PROBABILITY = 0.03  # of the mixture; the polynomial has few points there, and may not thin it
_POINTS_PER_TERM = 4  # the leave-one-out variance is then 4/3 of the residual variance
_NORMALIZER_DRAWS = 8_000  # the tilt's normalizer then has an error below 0.01 on up to 4 axes

type Monomial = tuple[int, ...]  # the axis of each factor


@dataclass(frozen=True, eq=False)
class StudentMixture:
    """Multivariate Student-t components; ``roots`` are Cholesky factors of their scale matrices."""

    weights: Floats
    centers: Floats
    roots: Floats

    @classmethod
    def with_wide_copies(cls, weights: Floats, centers: Floats, scales: Floats) -> Self:
        """The components, with a tenth of the weight spread evenly, then their wide copies."""
        weights = 0.9 * weights / weights.sum() + 0.1 / len(weights)
        roots = np.linalg.cholesky(scales)
        return cls(
            np.concatenate([(1 - _WIDE_WEIGHT) * weights, _WIDE_WEIGHT * weights]),
            np.concatenate([centers, centers]),
            np.concatenate([roots, _WIDE_SCALE * roots]),
        )

    @property
    def size(self) -> int:
        """The number of dimensions."""
        return self.centers.shape[1]

    def draw_points(self, count: int, rng: np.random.Generator) -> Floats:
        """Points, as rows."""
        indices = rng.choice(len(self.weights), count, p=self.weights)
        steps = rng.standard_normal((count, self.size))
        steps *= np.sqrt(_DEGREES_OF_FREEDOM / rng.chisquare(_DEGREES_OF_FREEDOM, (count, 1)))
        return self.centers[indices] + np.einsum("nij,nj->ni", self.roots[indices], steps)

    def compute_log_density(self, points: Floats) -> Floats:
        """The log density at each row."""
        return np.logaddexp.reduce(self._evaluate_components(points)[0])

    def refit_components(self, points: Floats, log_weights: Floats) -> Self:
        """After four EM steps on weighted points, shrunk to the present fit where they are few."""
        count = len(self.weights) // 2
        weights = _temper_weights(log_weights, min_ess=min(20 * self.size, len(points) / 5))
        weights /= (weights**2).sum()  # now they count effective points
        old_scales = (self.roots @ self.roots.mT)[:count]
        mixture, prior_count, degrees = self, self.size + 2, 2 * _DEGREES_OF_FREEDOM
        for _ in range(4):
            log_densities, distances = mixture._evaluate_components(points)
            responsibilities = special.softmax(log_densities, axis=0)
            counts = (responsibilities[:count] + responsibilities[count:]) * weights
            # Twice the degrees of freedom keep the proposal wider than the target.
            scaled = counts * (degrees + self.size) / (degrees + distances[:count])
            centers = (scaled @ points + self.centers[:count]) / (scaled.sum(axis=1) + 1)[:, None]
            offsets, totals = points - centers[:, None], counts.sum(axis=1)
            scatter = (offsets * scaled[..., None]).mT @ offsets + prior_count * old_scales
            scales = scatter / (totals + prior_count)[:, None, None]
            mixture = self.with_wide_copies(totals + 1e-9, centers, scales)
        return mixture

    def add_component(self, center: Floats) -> Self:
        """With one more component, which has the scale of the heaviest."""
        count = len(self.weights) // 2
        roots = self.roots[[*range(count), self.weights.argmax()]]
        weights = np.append(self.weights[:count], 0.2)
        return self.with_wide_copies(
            weights, np.vstack([self.centers[:count], center]), roots @ roots.mT
        )

    @cached_property
    def _inverse_roots(self) -> Floats:
        return np.linalg.inv(self.roots)

    def _evaluate_components(self, points: Floats) -> tuple[Floats, Floats]:
        """By component and point: the weighted log density, and the squared distance."""
        distances = np.square((points - self.centers[:, None]) @ self._inverse_roots.mT).sum(axis=2)
        log_scales = np.log(self.weights) - np.log(np.einsum("cii->ci", self.roots)).sum(axis=1)
        log_densities = compute_student_log_density(distances, self.size, _DEGREES_OF_FREEDOM)
        return log_scales[:, None] + log_densities, distances


def compute_student_log_density(squares: Floats, size: int, degrees: float) -> Floats:
    """The log density of a standard multivariate t, from the squared length."""
    constant = special.gammaln((degrees + size) / 2) - special.gammaln(degrees / 2)
    constant -= size / 2 * np.log(degrees * np.pi)
    return constant - (degrees + size) / 2 * np.log1p(squares / degrees)


@dataclass(frozen=True, eq=False)
class Tilt:
    """A bounded factor that moves a mixture towards a polynomial fit of the target's log density.

    Attributes
    ----------
    tail_log_density
        The mixture's log density below which the factor is at least one.
    """

    center: Floats
    scales: Floats
    monomials: list[Monomial]
    coefficients: Floats
    maximum: float = 1.0
    tail_log_density: float = -np.inf
    log_normalizer: Estimate = Estimate(0.0)  # noqa: RUF009  (a tuple)

    def evaluate_monomials(self, points: Floats) -> Floats:
        """A row for each monomial and a column for each point."""
        steps = np.ascontiguousarray(((points - self.center) / self.scales).T)
        rows, values = (
            {m: i for i, m in enumerate(self.monomials)},
            np.ones((len(self.monomials), len(points))),
        )
        for row, axes in enumerate(self.monomials[1:], 1):
            np.multiply(values[rows[axes[:-1]]], steps[axes[-1]], out=values[row])
        return values

    def compute_log_factor(self, points: Floats, log_densities: Floats) -> Floats:
        """The unnormalized log factor at points where the mixture has these log densities."""
        minimum = np.where(log_densities < self.tail_log_density, 0.0, np.log(_MIN_TILT))
        log_ratios = self.coefficients @ self.evaluate_monomials(points) - log_densities
        return np.clip(log_ratios, minimum, np.log(self.maximum))


@dataclass(frozen=True, eq=False)
class Proposal:
    """``mixture`` times an optional ``tilt``, mixed with a distribution that covers the prior.

    The tilt takes up skew and curvature. Its draws come by rejection, which costs no factorization.
    """

    mixture: StudentMixture
    prior: StudentMixture
    prior_weight: float = _PRIOR_WEIGHT
    tilt: Tilt | None = None

    @classmethod
    def from_modes(cls, modes: list[HyperparameterMode], prior: PriorGeometry) -> Self:
        """A component at each mode, a little wider than the Hessian gives; or else the prior."""
        scales = np.diag(prior.scales**2)[None]
        mixture = broad = StudentMixture.with_wide_copies(np.ones(1), prior.center[None], scales)
        if modes:
            weights, roots = (
                special.softmax([m.log_mass for m in modes]),
                np.array([m.root for m in modes]),
            )
            centers = np.array([mode.theta for mode in modes])
            mixture = StudentMixture.with_wide_copies(weights, centers, 1.2 * roots @ roots.mT)
        return cls(mixture, broad)

    @property
    def log_normalizer_se(self) -> float:
        """The error of the constant in `compute_log_density`."""
        return self.tilt.log_normalizer.se if self.tilt else 0.0

    def build_axial_points(self, radius: float) -> Floats:
        """Rows: the heaviest component's center, then each coordinate at ``±radius`` sds."""
        index = self.mixture.weights.argmax()
        center, root = self.mixture.centers[index], self.mixture.roots[index]
        steps = radius * root @ root.T / np.linalg.norm(root, axis=1)[:, None]
        return np.vstack([center, center + steps, center - steps])

    def draw_points(self, count: int, rng: np.random.Generator) -> Floats:
        """Points, as rows."""
        points = self.mixture.draw_points(0 if self.tilt else count, rng)
        while self.tilt and len(points) < count:
            size = min(int(1.2 * self.tilt.maximum * (count - len(points))) + 10, _NORMALIZER_DRAWS)
            candidates = self.mixture.draw_points(size, rng)
            logs = self.tilt.compute_log_factor(
                candidates, self.mixture.compute_log_density(candidates)
            )
            is_accepted = rng.uniform(0, self.tilt.maximum, size) < np.exp(logs)
            points = np.concatenate([points, candidates[is_accepted]])[:count]
        is_replaced = rng.random(count) < self.prior_weight
        points[is_replaced] = self.prior.draw_points(int(is_replaced.sum()), rng)
        return points

    def compute_log_density(self, points: Floats) -> Floats:
        """The log density at each row."""
        if not self.mixture.size:
            return np.zeros(len(points))
        logs = self.mixture.compute_log_density(points)
        if self.tilt:
            logs = (
                logs + self.tilt.compute_log_factor(points, logs) - self.tilt.log_normalizer.value
            )
        log_prior = np.log(self.prior_weight) + self.prior.compute_log_density(points)
        return np.logaddexp(np.log1p(-self.prior_weight) + logs, log_prior)

    def refit_mixture(self, points: Floats, log_weights: Floats) -> Self:
        """Without a tilt, and with the mixture fitted to the weighted points."""
        return replace(self, mixture=self.mixture.refit_components(points, log_weights), tilt=None)

    def fit_tilt(
        self, points: Floats, log_targets: Floats, log_weights: Floats, rng: np.random.Generator
    ) -> Self:
        """With the polynomial that evens the weights best in leave-one-out, if any does."""
        mixture = self.mixture
        is_relevant = log_targets > log_targets.max() - 12 - mixture.size
        points, log_targets = points[is_relevant], log_targets[is_relevant] - log_targets.max()
        weights = special.softmax(log_weights[is_relevant])
        log_densities = mixture.compute_log_density(points)
        best, min_variance = None, _compute_variance(log_targets - log_densities, weights)
        emphasis, center = np.sqrt(weights + 0.1 / len(weights)), weights @ points
        scales = 2 * np.linalg.norm(mixture.roots[mixture.weights.argmax()], axis=1)
        for monomials in _list_bases(mixture.size, len(points) // _POINTS_PER_TERM):
            tilt = Tilt(center, scales, monomials, np.zeros(0))
            design = (tilt.evaluate_monomials(points) * emphasis).T
            inverse = np.linalg.pinv(design)
            coefficients = inverse @ (log_targets * emphasis)
            errors = log_targets - design @ coefficients / emphasis
            errors /= np.maximum(1 - np.einsum("ni,in->n", design, inverse), 1e-9)
            if (variance := _compute_variance(errors.clip(-3, 3), weights)) < 0.8 * min_variance:
                best, min_variance = replace(tilt, coefficients=coefficients), variance
        if best is None:
            return self
        log_ratios = best.coefficients @ best.evaluate_monomials(points) - log_densities
        return replace(self, tilt=_normalize_tilt(best, mixture, log_ratios, weights, rng))


def _normalize_tilt(
    tilt: Tilt,
    mixture: StudentMixture,
    log_ratios: Floats,
    weights: Floats,
    rng: np.random.Generator,
) -> Tilt:
    """``tilt`` with its bounds and normalizer; ``log_ratios`` are its values at weighted points."""
    # The target's mean of the inverse ratio puts the mixture's mean of the ratio at one.
    is_heavy = weights > 0.01 / len(weights)
    level = -special.logsumexp(-log_ratios[is_heavy], b=weights[is_heavy])
    log_maximum = np.quantile(log_ratios - level, 0.99, weights=weights, method="inverted_cdf")
    draws = mixture.draw_points(_NORMALIZER_DRAWS, rng)
    log_densities = mixture.compute_log_density(draws)
    tilt = replace(
        tilt,
        coefficients=tilt.coefficients - level * (np.arange(len(tilt.coefficients)) == 0),
        maximum=float(np.clip(1.3 * np.exp(log_maximum), 1, _MAX_TILT)),
        tail_log_density=float(np.quantile(log_densities, _TAIL_PROBABILITY)),
    )
    factors = np.exp(tilt.compute_log_factor(draws, log_densities))
    se = factors.std() / factors.mean() / np.sqrt(len(factors))
    return replace(tilt, log_normalizer=Estimate(float(np.log(factors.mean())), float(se)))


def _list_bases(size: int, max_term_count: int) -> list[list[Monomial]]:
    """Full polynomials, and quadratics plus powers of each axis, with few enough terms."""

    def list_monomials(degree: int) -> list[Monomial]:
        return [m for k in range(degree + 1) for m in combinations_with_replacement(range(size), k)]

    bases = [
        list_monomials(k) for k in (2, 3, 4, 6) if comb(size + k, k) <= min(max_term_count, 130)
    ]
    powers = [(axis,) * k for k in range(3, 7) for axis in range(size)]
    if size > 3 and comb(size + 2, 2) + len(powers) <= max_term_count:
        bases.append(list_monomials(2) + powers)
    return bases


def _temper_weights(log_weights: Floats, min_ess: float) -> Floats:
    """Normalized weights, raised to a power that leaves an effective sample size of ``min_ess``."""
    power = 1.0
    while power > 1e-9 and compute_relative_ess(power * log_weights) * len(log_weights) < min_ess:
        power *= 0.7
    return special.softmax(power * log_weights)


def _compute_variance(values: Floats, weights: Floats) -> float:
    """The variance under normalized ``weights``."""
    return float(weights @ (values - weights @ values) ** 2)
