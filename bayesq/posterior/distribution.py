"""Entrywise marginal distributions, which determine every expected separable loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesq.errors import SizeLimitError
from bayesq.posterior.root_finding import search_quantile
from bayesq.validation import Floats

MAX_QUADRATURE_ELEMENTS = 100_000_000  # quadrature nodes × entries: 800 MB of float64
BLOCK_ELEMENT_COUNT = 1_000_000  # 8 MB per temporary array
_PANEL_POINTS = 24  # Gauss-Legendre points per panel: exact up to degree 47
# Panel edges, as normal scores of their quantile levels. Φ(-7) = 1e-12 is omitted from each tail.
_KNOT_SCORES = np.array([-7, -6, -5, -4, -3, -2, -1.2, -0.4, 0.4, 1.2, 2, 3, 4, 5, 6, 7])


class QuadratureNodes(NamedTuple):
    """A discrete distribution with one row of ``values`` per node; ``weights`` may broadcast."""

    values: Floats
    weights: Floats


class MarginalDistribution(ABC):
    """The distribution of each entry of a functional.

    The last axis of each argument indexes the entries. User-defined losses receive this type, so
    `mean`, `variance`, `cdf` and `quantile` have the conventional names of a distribution API.
    """

    is_continuous = False  # it has a density
    is_discrete = False  # its support is a subset of the integers
    cell_count = 2048  # of `nodes`

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of entries."""

    @abstractmethod
    def cdf(self, y: Floats) -> Floats:
        """``P(Y ≤ y)``."""

    @abstractmethod
    def estimate_location_scale(self) -> tuple[Floats, Floats]:
        """A finite, approximate location and scale that initialize root searches."""

    def compute_interval_probability(self, lower: Floats, upper: Floats) -> Floats:
        """``P(lower ≤ Y ≤ upper)``."""
        below = np.where(np.isneginf(lower), 0, self.cdf(np.nextafter(lower, -np.inf)))
        return np.where(np.isposinf(upper), 1, self.cdf(upper)) - below

    def mean(self) -> Floats:
        """``E Y``."""
        if self._has_discrete_support:
            return self.compute_expectation(lambda y: y)
        _, signed = self._tail_rule
        return self._knots[len(_KNOT_SCORES) // 2] + signed.sum(axis=0)

    def variance(self) -> Floats:
        """``E (Y - E Y)²``."""
        mean = self.mean()
        if self._has_discrete_support:
            return self.compute_expectation(lambda y: (y - mean) ** 2)
        y, signed = self._tail_rule
        return (self._knots[len(_KNOT_SCORES) // 2] - mean) ** 2 + 2 * ((y - mean) * signed).sum(
            axis=0
        )

    def compute_expected_excess(self, level: Floats) -> Floats:
        """``E max(Y - level, 0)``."""
        if self._has_discrete_support:
            return self.map_row_blocks(
                lambda a: self.compute_expectation(lambda y: np.maximum(y - a, 0)), level
            )
        # Complete panels are cached; only the panel that contains the level is integrated.
        knots, level = self._knots, level + np.zeros(self.size)
        _, signed = self._tail_rule
        panels = signed.reshape(-1, _PANEL_POINTS, self.size).sum(axis=1)
        panels[: len(_KNOT_SCORES) // 2] += np.diff(knots, axis=0)[: len(_KNOT_SCORES) // 2]
        beyond = (panels * (knots[:-1] >= level[..., None, :])).sum(axis=-2)
        start = np.clip(level, knots[0], knots[-1])
        end = np.where(knots >= start[..., None, :], knots, np.inf).min(axis=-2)
        y, weights = _build_gauss_legendre_rule(start, end)
        return beyond + (weights * (1 - self.cdf(y))).sum(axis=-2) + np.maximum(knots[0] - level, 0)

    @property
    def _has_discrete_support(self) -> bool:
        """Whether expectations are sums over `nodes`, not integrals of the CDF."""
        return self.is_discrete

    @cached_property
    def _knots(self) -> Floats:
        """Points near a fixed set of quantiles."""
        return self._search_quantile(special.ndtr(_KNOT_SCORES)[:, None], 0.02)

    @cached_property
    def _tail_rule(self) -> tuple[Floats, Floats]:
        """Points ``y`` and weights such that ``E g(Y) = g(middle knot) + Σ weights g'(y)``."""
        check_quadrature_size(len(_KNOT_SCORES) * _PANEL_POINTS, self.size)
        y, weights = _build_gauss_legendre_rule(self._knots[:-1], self._knots[1:])
        is_upper = (np.arange(len(y)) >= len(_KNOT_SCORES) // 2)[:, None, None]
        signed = weights * (is_upper - self.cdf(y))
        return y.reshape(-1, self.size), signed.reshape(-1, self.size)

    def _add_atom_edges(self, edges: Floats) -> Floats:
        """The sorted cell ``edges``, with a cell of its own for each known point mass."""
        return edges

    def compute_log_mgf(self, t: Floats) -> Floats:
        """``log E exp(t Y)``."""
        values, weights = self.nodes
        return compute_log_weighted_sum(t * values, weights, axis=0)

    def quantile(self, p: float | Floats) -> Floats:
        """The smallest ``y`` with ``P(Y ≤ y) ≥ p``."""
        return self._search_quantile(p, 0.0)

    def _search_quantile(self, p: float | Floats, tolerance: float) -> Floats:
        """The quantile, up to ``tolerance`` in its normal score."""
        center, width = self.estimate_location_scale()
        return search_quantile(self.cdf, p, center, width, self.is_discrete, tolerance)

    def compute_expectation(self, function: Callable[[Floats], Floats]) -> Floats:
        """``E function(Y)`` by quadrature, with `nodes` on the second-to-last axis of ``Y``."""
        values, weights = self.nodes
        with np.errstate(invalid="ignore"):
            return np.where(weights > 0, weights * function(values), 0).sum(axis=-2)

    def map_row_blocks(
        self, function: Callable[[Floats], Floats], y: Floats, depth: int = 0
    ) -> Floats:
        """Apply ``function`` to blocks of rows of ``y`` that broadcast with ``depth`` nodes."""
        y = np.broadcast_to(y, np.broadcast_shapes(np.shape(y), (self.size,)))
        rows = y.reshape(-1, 1, self.size)
        parts = iterate_blocks(len(rows), (depth or len(self.nodes.values)) * self.size)
        return np.concatenate([function(rows[part]) for part in parts]).reshape(y.shape)

    @cached_property
    def nodes(self) -> QuadratureNodes:
        """A discrete approximation, for losses that have no closed form."""
        return self.build_nodes(self.cell_count)

    def build_nodes(self, cell_count: int) -> QuadratureNodes:
        """Cell midpoints and probabilities; for counts, every value of non-negligible mass."""
        check_quadrature_size(cell_count, self.size)
        knots = self._knots
        if self.is_discrete and (span := np.ptp(knots, axis=0).max()) < cell_count:
            edges = knots[0] + np.arange(-1, span + 1)[:, None]
        else:
            steps = np.linspace(0, 1, cell_count // len(_KNOT_SCORES), endpoint=False)[:, None]
            inner = knots[:-1, None] + steps * np.diff(knots, axis=0)[:, None]
            first = knots[:1] - 1 if self.is_discrete else np.nextafter(knots[:1], -np.inf)
            edges = np.concatenate([first, inner.reshape(-1, self.size), knots[-1:]])
            edges = np.floor(edges) if self.is_discrete else self._add_atom_edges(edges)
        weights = np.maximum(np.diff(self.cdf(edges), axis=0), 0)
        return QuadratureNodes(
            (edges[:-1] + edges[1:] + self.is_discrete) / 2, weights / weights.sum(axis=0)
        )


def _build_gauss_legendre_rule(start: Floats, end: Floats) -> tuple[Floats, Floats]:
    """Points and weights for each interval, on a new second-to-last axis."""
    t, weights = (each[:, None] for each in special.roots_sh_legendre(_PANEL_POINTS))
    length = (end - start)[..., None, :]
    return start[..., None, :] + length * t, length * weights


def iterate_blocks(count: int, item_size: int) -> Iterator[slice]:
    """Slices of ``count`` items, each with about `BLOCK_ELEMENT_COUNT` elements."""
    step = max(BLOCK_ELEMENT_COUNT // max(item_size, 1), 1)
    return (slice(start, start + step) for start in range(0, count, step))


def check_quadrature_size(node_count: int, entry_count: int) -> None:
    """Raise if the quadrature exceeds `MAX_QUADRATURE_ELEMENTS`."""
    if node_count * entry_count > MAX_QUADRATURE_ELEMENTS:
        raise SizeLimitError(
            f"This loss or device needs {node_count:,} quadrature nodes for each of "
            f"{entry_count:,} questions, more than {MAX_QUADRATURE_ELEMENTS:,} in all. Ask fewer "
            "questions at a time, or use a built-in loss and device."
        )


def build_normal_rule(count: int) -> tuple[Floats, Floats]:
    """Points and weights for a standard normal: the trapezoid rule under a sinh map, to ±19."""
    t = np.linspace(-2.25, 2.25, count)
    z = 4 * np.sinh(t)
    weights = np.cosh(t) * np.exp(-(z**2) / 2)
    return z, weights / weights.sum()


def compute_log_weighted_sum(exponents: Floats, weights: Floats, axis: int) -> Floats:
    """``log Σ weights · exp(exponents)``. SciPy's ``b`` argument overflows for tiny weights."""
    with np.errstate(divide="ignore", invalid="ignore"):
        terms = np.where(weights > 0, exponents + np.log(weights), -np.inf)
    return special.logsumexp(terms, axis=axis)
