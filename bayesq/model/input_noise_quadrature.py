"""Quadrature over the true locations of observations with input noise (errors in variables)."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pytensor.tensor as pt
from scipy import sparse, special

from bayesq.domains import Domain, Grid
from bayesq.errors import SizeLimitError
from bayesq.lazy_imports import pm
from bayesq.model.functional import Functional, Query
from bayesq.model.gaussian import LOG_TWO_PI
from bayesq.model.layout import FUNCTION
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic, vectorize_outputs
from bayesq.symbolic.logics import compute_logsumexp
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.tails import build_normal_log_interval
from bayesq.validation import Floats, Indices

MAX_QUADRATURE_POINTS = 20_000_000  # observations × locations: 160 MB for each array over them
# Odd, so that the rule with every second point, which estimates the error, is symmetric too.
DEFAULT_POINTS_PER_AXIS = {1: 161, 2: 25, 3: 11}  # along each axis, by the number of axes
_QUADRATURE_RADIUS, _CELL_RADIUS = 5.0, 8.0  # in sds; the normal tails beyond are 6e-7 and 1e-15


@dataclass(frozen=True, eq=False)
class CellQuadrature:
    """Cells of one axis around each observation, on which Gaussian errors integrate exactly.

    ``offsets`` (nodes × observations) holds the displacement from each observation to its nearby
    nodes, and ``sd`` is that of its location. The question is linear between the nodes, where its
    values are ``q``.
    """

    offsets: Floats
    sd: Array

    @classmethod
    def from_centers(cls, grid: Grid, centers: Floats, sd: Array) -> Self:
        """All cells within the truncation radius; for an unknown ``sd``, the whole axis."""
        axis, radius = grid.axes[0], np.inf if is_symbolic(sd) else _CELL_RADIUS * sd
        nodes = axis.points
        if axis.period is not None:
            period_count = int(np.max(radius) / axis.period) + 2
            _check_point_count((2 * period_count + 1) * len(nodes), 1)
            nodes = (
                np.arange(-period_count, period_count + 1)[:, None] * axis.period + nodes
            ).ravel()
            centers = axis.wrap_points(centers)
        first = np.maximum(np.searchsorted(nodes, centers - radius, side="right") - 1, 0)
        last = np.minimum(np.searchsorted(nodes, centers + radius), len(nodes) - 1)
        count = int(np.max(last - first, initial=1)) + 1
        _check_point_count(count, len(centers))
        window = np.minimum(first, len(nodes) - count) + np.arange(count)[:, None]
        return cls(nodes[window] - centers, sd)

    def select_entries(self, index: Indices) -> Self:
        """The cells of some observations."""
        return type(self)(self.offsets[:, index], self.sd[index] if self.sd.ndim else self.sd)

    def build_log_density(self, q: Tensor, y: Array, noise: Array) -> Tensor:
        """``log ∫ N(x' | x, sd²) N(y | q(x'), noise²) dx'``, renormalized within the cells."""
        u = pt.as_tensor(self.offsets / self.sd)
        slope = (q[1:] - q[:-1]) / (u[1:] - u[:-1]) / noise
        residual = (y - q[:-1]) / noise + slope * u[:-1]
        stretch = pt.sqrt(1 + slope**2)
        mode = slope * residual / stretch**2
        inside = build_normal_log_interval(stretch * (u[:-1] - mode), stretch * (u[1:] - mode))
        log_densities = -((residual / stretch) ** 2 + LOG_TWO_PI) / 2 - pt.log(stretch * noise)
        return compute_logsumexp(log_densities + inside)[0] - build_normal_log_interval(u[0], u[-1])

    def interpolate_random_location(self, q: Tensor) -> Tensor:
        """The question at a random location for each observation."""
        scale, offsets = self.sd * np.sqrt(2), self.offsets
        level = pm.Uniform.dist(pt.erf(offsets[0] / scale), pt.erf(offsets[-1] / scale))
        fractions = pt.clip(
            (scale * pt.erfinv(level) - offsets[:-1]) / np.diff(offsets, axis=0), 0, 1
        )
        return q[0] + (fractions * (q[1:] - q[:-1])).sum(axis=0)


def build_quadrature(grid: Grid, centers: Floats, sd: Floats, count: int) -> tuple[Floats, Floats]:
    """Evenly spaced points around each center, ``count`` along each axis, and their log weights."""
    _check_point_count(count**grid.ndim, len(centers))
    ends = np.array([[-np.inf, np.inf] if a.period else a.points[[0, -1]] for a in grid.axes])
    low = np.maximum(centers - _QUADRATURE_RADIUS * sd, ends[:, 0])
    high = np.minimum(centers + _QUADRATURE_RADIUS * sd, ends[:, 1])
    steps = np.indices((count,) * grid.ndim).reshape(grid.ndim, -1).T[:, None]
    points = low + (steps + 0.5) / count * (high - low)
    inside = grid.contains(points.reshape(-1, grid.ndim)).reshape(points.shape[:2])
    log_weights = np.where(inside, -(((points - centers) / sd) ** 2).sum(axis=2) / 2, -np.inf)
    return np.where(inside[..., None], points, centers), special.log_softmax(log_weights, axis=0)


def compile_at_locations(
    question: Query, domain: Domain, points: Floats
) -> tuple[Functional, tuple[Functional, ...]]:
    """The question at each set of ``points``: concatenated, and as one functional per set."""
    each = [question.relocate_entries(at).compile_functional(domain) for at in points]
    joined = Functional.concatenate_all([replace(r, link=None, support=None) for r in each])
    z, answers = each[0].build_graph()
    interpolation = Matrix.from_numeric(joined.terms[FUNCTION])

    def link(f: Tensor) -> Tensor:
        rows = (interpolation.dot(f) + joined.offset).reshape((len(each), -1))
        return vectorize_outputs([answers], {z: rows})[0].ravel()

    # The Hessian has a few entries per observation on the nodes, but thousands on the locations.
    dependence = sparse.block_diag([r.dependence for r in each], format="csr")
    nodes = Functional.from_matrix(domain.interpolation())
    return nodes.compose_link(link, dependence @ abs(interpolation.csr)), tuple(each)


def _check_point_count(point_count: int, observation_count: int) -> None:
    """Raise if the quadrature exceeds `MAX_QUADRATURE_POINTS`."""
    if point_count * observation_count > MAX_QUADRATURE_POINTS:
        raise SizeLimitError(
            f"InputNoise takes at most {MAX_QUADRATURE_POINTS:,} answers × places; reduce places."
        )
