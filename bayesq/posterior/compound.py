"""Compound distributions: a device mixed over its parameter.

The parameter is ``link(z)``, where ``z`` is a mixture of normals or of point masses. Point masses
are summed, and normals are integrated by quadrature.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from bayesq.likelihoods.devices import Gaussian
from bayesq.posterior.distribution import (
    MarginalDistribution,
    QuadratureNodes,
    build_normal_rule,
    compute_log_weighted_sum,
    iterate_blocks,
)
from bayesq.posterior.graph_device import GraphDevice
from bayesq.posterior.marginals import Marginals
from bayesq.posterior.root_finding import search_quantile
from bayesq.validation import Floats, Indices

type Link = Callable[[Floats], Floats]

# Central node spacings of 1/16 and 1/114 sd; the second is for integrands with unlocated steps.
_NODE_COUNT, _FINE_NODE_COUNT = 289, 2049
_MAX_STEP_SCORE = 8.0  # Φ(-8) = 6e-16, so a step beyond this score does not affect the integral
_MAX_SCORE = 18.0  # within the range of `build_normal_rule`, where the link has been checked
_COMPRESSION_GROUP_COUNT = 64  # 128 nodes, which match three moments in each quantile group
_MONOTONICITY_STEP_COUNT = 128  # over ±18 sd, so a step is 0.3 sd
_MAX_LOCATION = 1e150  # its square is finite
# A cell then spans 0.03 sd, and the midpoint rule's error of 1e-4 is below any Monte Carlo error.
_SAMPLED_CELL_COUNT = 512
_INVERSE_LINKS = {"exp": np.log, "sigmoid": special.logit}


class _NodeBlock(NamedTuple):
    """Quadrature weights, linked nodes, and the device with a matching row of parameters each."""

    weights: Floats
    q: Floats
    device: Any


@dataclass(frozen=True, eq=False)
class CompoundDistribution(MarginalDistribution):
    """``Σₖ weights[k] ∫ device(y | link(z)) Normal(z | loc[k], scale[k]) dz``.

    ``weights`` has one column, or one per entry. For draws ``scale`` is None and ``loc`` holds the
    linked values. ``device`` is a `NumericDevice`, whose parameters may have a row for each ``k``.
    ``link_name`` is that of `identify_link`, and implies that the link is monotone.
    """

    weights: Floats
    loc: Floats
    scale: Floats | None
    device: Any
    link: Link | None = None
    link_name: str | None = None

    @property
    def size(self) -> int:
        return self.loc.shape[1]

    @cached_property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return bool(self.device.is_discrete)

    @cached_property
    def is_continuous(self) -> bool:  # type: ignore[override]
        if isinstance(self.device, Gaussian):
            return bool(self.device.sd.all()) or (self.scale is not None and bool(self.scale.all()))
        return not (self.is_discrete or self._has_atom_at_zero.any())

    @cached_property
    def extremes(self) -> Floats:
        """The minimum and maximum of ``link(z)`` over the quadrature nodes; NaN propagates."""
        blocks = self._iterate_nodes(build_normal_rule(2 if self.link_name else _NODE_COUNT))
        each = [(block.q.min(), block.q.max()) for block in blocks]
        return np.array([np.min(each), np.max(each)])

    def estimate_location_scale(self) -> tuple[Floats, Floats]:
        return self._location_scale

    def mean(self) -> Floats:
        return self._mean

    def variance(self) -> Floats:
        return self._variance

    def cdf(self, y: Floats) -> Floats:
        if self._is_monotone_transform and (self._link_direction > 0).all():
            return self._latent.cdf(self._locate_step(y))
        return self._integrate_at_points(lambda device, *point: device.compute_cdf(*point), y)

    def compute_interval_probability(self, lower: Floats, upper: Floats) -> Floats:
        if self._is_monotone_transform and (self._link_direction > 0).all():
            ends = self._locate_step(np.nextafter(lower, -np.inf)), self._locate_step(upper)
            return self._latent.compute_interval_probability(*ends)
        return super().compute_interval_probability(lower, upper)

    def compute_expected_excess(self, level: Floats) -> Floats:
        if not self._has_closed_form:
            return super().compute_expected_excess(level)
        return self._integrate_at_points(lambda d, y, q: d.compute_expected_excess(y, q), level)

    def quantile(self, p: float | Floats) -> Floats:
        if self._is_monotone_transform:
            latent_p = np.where(self._link_direction < 0, 1 - p, p)
            return self._apply_link(self._latent.quantile(latent_p))
        quantile = super().quantile(p)
        if self.is_discrete or not self._has_atom_at_zero.any():
            return quantile
        below, at_most = self._cdf_around_zero
        return np.where((below < p) & (p <= at_most), 0.0, quantile)

    def compute_log_mgf(self, t: Floats) -> Floats:
        if not self._has_closed_form:
            return super().compute_log_mgf(t)
        total = np.full(self.size, -np.inf)
        with np.errstate(all="ignore"):
            for weights, q, device in self._iterate_nodes():
                block = compute_log_weighted_sum(device.compute_log_mgf(t, q), weights, axis=0)
                total = np.logaddexp(total, block)
            if self.scale is None:
                return total
            # An integrand that has not decayed by e⁻¹⁵ at the outermost nodes is divergent.
            z, weights = build_normal_rule(_NODE_COUNT)
            ends = self._apply_link(self.loc + self.scale * z[[0, -1], None, None])
            outermost = self.device.compute_log_mgf(t, ends) + np.log(self.weights * weights[0])
        return np.where(np.nanmax(outermost, axis=(0, 1)) > total - 15, np.inf, total)

    def compute_log_expectation(self, log_term: Link, near: Floats) -> Floats:
        """``log E exp(log_term(q))``, with nodes refined where the median of ``Y`` is ``near``."""
        logs, total_weight = np.full(self.size, -np.inf), np.zeros(1)
        for block in self._select_nodes(near[None, None]):
            weights, q = (each.reshape(-1, each.shape[-1]) for each in block[:2])
            logs = np.logaddexp(logs, compute_log_weighted_sum(log_term(q), weights, axis=0))
            total_weight = total_weight + weights.sum(axis=0)
        return logs - np.log(total_weight)

    def build_nodes(self, cell_count: int) -> QuadratureNodes:
        if self.scale is None and len(self.loc) > 4 * _COMPRESSION_GROUP_COUNT:
            return MarginalDistribution.build_nodes(self._compressed, _SAMPLED_CELL_COUNT)
        if not (self._is_monotone_transform and len(self.loc) <= Marginals.MAX_PRODUCT_COMPONENTS):
            return super().build_nodes(cell_count)
        values, weights = self._latent.build_nodes(cell_count)
        return QuadratureNodes(self._apply_link(values), weights)

    @cached_property
    def _location_scale(self) -> tuple[Floats, Floats]:
        """See `estimate_location_scale`."""

        def evaluate_at(score: float) -> Floats:
            q = self._apply_link(self.loc + (0 if self.scale is None else score * self.scale))
            return np.clip(q, -_MAX_LOCATION, _MAX_LOCATION)

        if not self._has_closed_form:
            start = np.median(evaluate_at(0), axis=0)
            levels = special.ndtr(np.array([[-2.0], [0.0], [2.0]]))
            low, center, high = search_quantile(
                self._compressed.cdf, levels, start, abs(start), self.is_discrete, tolerance=0.1
            )
            return center, (high - low + self.is_discrete) / 4
        center, width = self.device.estimate_location_scale(evaluate_at(0))
        if self.scale is not None:
            low, high = (self.device.estimate_location_scale(evaluate_at(s))[0] for s in (-1, 1))
            width = np.hypot(width, (high - low) / 2)
        mean = (self.weights * center).sum(axis=0)
        return mean, np.sqrt((self.weights * ((center - mean) ** 2 + width**2)).sum(axis=0))

    @cached_property
    def _mean(self) -> Floats:
        """``E Y``, from the device's mean or else from its CDF."""
        if not self._has_closed_form:
            return MarginalDistribution.mean(self._compressed)
        blocks = self._iterate_moment_nodes()
        return self._integrate_function(lambda device, q: device.compute_mean(q), blocks)

    @cached_property
    def _variance(self) -> Floats:
        """The variance, by the law of total variance or else from the CDF."""
        if not self._has_closed_form:
            return MarginalDistribution.variance(self._compressed)
        center = np.where(np.isinf(self._mean), 0.0, self._mean)
        return self._integrate_function(
            lambda device, q: device.compute_variance(q) + (device.compute_mean(q) - center) ** 2,
            self._iterate_moment_nodes(),
        )

    def _add_atom_edges(self, edges: Floats) -> Floats:
        if not self._has_atom_at_zero.any():
            return edges
        around_zero = np.array([[np.nextafter(0, -1)], [0.0]])
        added = np.where(self._has_atom_at_zero, around_zero, edges[0])
        return np.sort(np.concatenate([edges, added]), axis=0)

    @cached_property
    def _cdf_around_zero(self) -> Floats:
        """``P(Y < 0)`` and ``P(Y ≤ 0)``."""
        return self.cdf(np.array([[-np.finfo(float).tiny], [0.0]]))

    @property
    def _has_atom_at_zero(self) -> Floats:
        """By entry, for a hurdle model; the threshold excludes differences due to rounding."""
        return np.diff(self._cdf_around_zero, axis=0)[0] > 1e-12

    @cached_property
    def _compressed(self) -> Self:
        """A two-point Gauss rule for each quantile group of draws; moments are smooth in ``q``."""
        is_large = self.scale is None and len(self.loc) > 4 * _COMPRESSION_GROUP_COUNT
        if not is_large or np.ptp(self.weights) or self.device.varies_by_draw:
            return self
        if abs(self.loc).max() > _MAX_LOCATION:
            return self
        weights, points = [], []
        for group in np.array_split(np.sort(self.loc, axis=0), _COMPRESSION_GROUP_COUNT):
            mean, sd = group.mean(axis=0), group.std(axis=0)
            skew = (((group - mean) / np.where(sd > 0, sd, 1)) ** 3).mean(axis=0)
            root = np.sqrt(1 + skew**2 / 4)
            for side in (-1, 1):  # the nodes lie within the range of the group
                points.append(mean + sd * (skew / 2 + side * root))
                weights.append((1 - side * skew / 2 / root) / 2 * len(group) / len(self.loc))
        return replace(self, weights=np.array(weights), loc=np.array(points))

    @property
    def _has_closed_form(self) -> bool:
        """Whether the device has expressions for its moments."""
        return not isinstance(self.device, GraphDevice)

    @cached_property
    def _is_monotone_transform(self) -> bool:
        """Whether ``Y`` is a noise-free, monotone function of a mixture of normals."""
        is_noise_free = isinstance(self.device, Gaussian) and not self.device.sd.any()
        is_shared = self.scale is not None and self.weights.shape[1] == 1
        return is_noise_free and is_shared and not np.isnan(self._link_direction).any()

    @cached_property
    def _latent(self) -> Marginals:
        """The distribution of ``z``."""
        assert self.scale is not None
        return Marginals(self.weights[:, 0], self.loc, self.scale)

    @cached_property
    def _latent_range(self) -> tuple[Floats, Floats]:
        """The interval of ``z`` outside which its probability is negligible."""
        assert self.scale is not None
        radius = _MAX_SCORE * self.scale
        return (self.loc - radius).min(axis=0), (self.loc + radius).max(axis=0)

    @cached_property
    def _link_direction(self) -> Floats:
        """1 where the link increases, -1 where it decreases, and NaN where it is not monotone."""
        increases, decreases = np.zeros((2, self.size), bool)
        if self.link is not None:
            low, high = self._latent_range
            step_count = 1 if self.link_name else _MONOTONICITY_STEP_COUNT
            fractions = np.linspace(0, 1, step_count + 1)[:, None]
            for part in iterate_blocks(step_count, 2 * self.size):
                z = low + (high - low) * fractions[part.start : part.stop + 1]
                steps = np.diff(self.link(z), axis=0)
                increases |= (steps > 0).any(axis=0)
                decreases |= (steps < 0).any(axis=0)
        return np.where(decreases, np.where(increases, np.nan, -1.0), 1.0)

    def _apply_link(self, z: Floats) -> Floats:
        """``link(z)`` for any leading axes."""
        return z if self.link is None else self.link(z.reshape(-1, self.size)).reshape(z.shape)

    def _locate_step(self, y: Floats) -> Floats:
        """Bisect for the ``z`` at which ``P(Y ≤ y | z)`` is midway between its extreme values."""
        low, high = (end + np.zeros(np.shape(y)) for end in self._latent_range)
        first, last = (self.device.compute_cdf(y, self._apply_link(end)) for end in (low, high))
        # If the CDF is constant, the step lies beyond one end of the range.
        has_step = abs(first - last) > 1e-9
        level = np.where(has_step, (first + last) / 2, 0.5)
        is_decreasing = np.where(has_step, first > last, self._link_direction > 0)
        # A noise-free step needs all 53 bits; one that only centers a quadrature needs fewer.
        for _ in range(56 if isinstance(self.device, Gaussian) else 24):
            middle = (low + high) / 2
            is_left = (
                self.device.compute_cdf(y, self._apply_link(middle)) >= level
            ) == is_decreasing
            low, high = np.where(is_left, middle, low), np.where(is_left, high, middle)
        return high

    def _iterate_nodes(
        self, rule: tuple[Floats, Floats] | None = None, row_count: int = 1
    ) -> Iterator[_NodeBlock]:
        """The draws, or the points and weights of a ``rule`` for each normal component."""
        if self.scale is None:
            yield _NodeBlock(self.weights, self.loc, self.device)
            return
        z, weights = rule or build_normal_rule(_NODE_COUNT)
        for k, j in self._iterate_index_pairs(len(z), row_count):
            yield self._build_block(k, z[j, None], weights[j, None])

    def _iterate_moment_nodes(self) -> Iterator[_NodeBlock]:
        """Few nodes for a device's mean and variance, which are at most quadratic in ``q``."""
        if self.scale is None or self.link_name not in _INVERSE_LINKS:
            return self._iterate_nodes()
        median, upper = self._apply_link(np.stack([self.loc, self.loc + self.scale]))
        invert_link = _INVERSE_LINKS[self.link_name]
        with np.errstate(all="ignore"):
            variance = np.where(upper == median, 0, invert_link(upper) - invert_link(median)) ** 2
            point = median * np.exp(1.5 * variance)
        if self.link_name == "exp" and point.max() < _MAX_LOCATION:
            # Zero and this point match both moments of a lognormal distribution.
            pairs = [(np.exp(-variance), point), (-np.expm1(-variance), np.zeros_like(point))]
            return (_NodeBlock(self.weights * weights, q, self.device) for weights, q in pairs)
        # With poles at ±iπ, the error of n Gauss-Hermite nodes is about exp(-2π √n / sd) < 1e-9.
        if self.link_name == "sigmoid" and (count := 8 + 13 * variance.max()) < _NODE_COUNT:
            return self._iterate_nodes(special.roots_hermitenorm(int(count) + 1))
        return self._iterate_nodes()

    def _select_nodes(self, y: Floats) -> Iterator[_NodeBlock]:
        """A rule for each ``y``, refined at the step of the conditional CDF, however sharp."""
        if self.scale is None or np.isnan(self._link_direction).any():
            yield from self._iterate_nodes(build_normal_rule(_FINE_NODE_COUNT), len(y))
            return
        # The trapezoid rule under a softplus map, which refines it toward zero from both sides.
        t = np.arange(-20, 20, 0.35)
        offsets = np.r_[-special.softplus(t), special.softplus(t)]
        widths = np.tile(special.expit(t), 2)
        scores = (self._locate_step(y) - self.loc) / np.where(self.scale > 0, self.scale, np.inf)
        scores = np.clip(scores, -_MAX_STEP_SCORE, _MAX_STEP_SCORE)
        for k, j in self._iterate_index_pairs(len(offsets), len(y)):
            z = np.clip(scores[:, k] + offsets[j, None], -_MAX_SCORE, _MAX_SCORE)
            yield self._build_block(k, z, widths[j, None] * np.exp(-(z**2) / 2))

    def _build_block(self, components: Indices, z: Floats, weights: Floats) -> _NodeBlock:
        """The nodes at the standard scores ``z`` of these mixture components."""
        assert self.scale is not None
        q = self._apply_link(self.loc[components] + self.scale[components] * z)
        device = self.device.select_draws(components)
        return _NodeBlock(self.weights[components] * weights, q, device)

    def _iterate_index_pairs(self, count: int, row_count: int) -> Iterator[tuple[Indices, Indices]]:
        """Blocks of the indices of mixture components and of their quadrature nodes."""
        pairs = np.arange(len(self.loc) * count)
        blocks = iterate_blocks(len(pairs), row_count * self.size)
        return (np.divmod(pairs[block], count) for block in blocks)

    def _integrate_function(
        self, function: Callable[[Any, Floats], Floats], blocks: Iterator[_NodeBlock]
    ) -> Floats:
        """The weighted mean of ``function(device, q)`` over the nodes in ``blocks``."""
        total, total_weight = np.zeros(1), np.zeros(1)
        with np.errstate(invalid="ignore", over="ignore"):
            for weights, q, device in blocks:
                terms = weights * function(device, q)
                # A graph may be undefined at outer nodes, whose weight is below the rounding error.
                is_omitted = (weights == 0) | (np.isnan(terms) & (weights < 1e-16))
                total = total + np.where(is_omitted, 0, terms).sum(axis=-2)
                total_weight = total_weight + weights.sum(axis=-2)
        return total / total_weight

    def _integrate_at_points(self, function: Callable[..., Floats], y: Floats) -> Floats:
        """The integral of ``function(device, y, q)``, for each ``y``."""

        def integrate_rows(rows: Floats) -> Floats:
            blocks = self._select_nodes(rows)
            return self._integrate_function(lambda device, q: function(device, rows, q), blocks)

        depth = len(self.loc) * (1 if self.scale is None else _NODE_COUNT)
        return self.map_row_blocks(integrate_rows, y, depth)
