"""The modes of hyperparameters that enter through a threshold, such as a change point.

The marginal likelihood jumps wherever a comparison like ``x < change`` switches, so its derivatives
along that axis say nothing. The cells between the jumps are enumerated instead. Each one of
relevant mass counts as a mode, at its prior median, and only the other axes are optimized.
"""

from itertools import product
from math import prod
from operator import add
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.traversal import ancestors

from bayesq.errors import SizeLimitError
from bayesq.inference.laplace.marginal_likelihood import MarginalLikelihood
from bayesq.inference.modes.finite_differences import (
    Divergence,
    HyperparameterMode,
    maximize_by_differences,
)
from bayesq.inference.modes.hyperparameter_search import (
    MAX_GRID_SIZE,
    NEGLIGIBLE_LOG_MASS,
    HyperparameterSearch,
)
from bayesq.symbolic.graphs import Tensor
from bayesq.symbolic.hyperparameters import HyperparameterSpace
from bayesq.symbolic.unknowns import find_unknowns
from bayesq.validation import Floats

type Cell = tuple[int, ...]  # an index along each step axis

# Linear interpolation on this grid locates a jump to 2% of a cell at MAX_GRID_SIZE cells.
_TABLE_SIZE = 4097
_JOINT_SCAN_ENTRIES = 50_000_000  # cells × matrix entries of a scan of all combinations: 5 s
_OPTIMIZED_CELL_COUNT = 4  # of the highest cells, and of the highest peaks; others borrow theirs
_CELL_FRACTIONS = (np.arange(64) + 0.5) / 64  # where a cell's prior density is tabulated


class StepAxis(NamedTuple):
    """The cells of one coordinate of ``theta``, and its prior density tabulated on ``grid``."""

    edges: Floats
    medians: Floats
    widths: Floats  # prior mass over prior density at the median
    grid: Floats
    log_prior: Floats

    def tabulate_prior(self, index: int) -> tuple[Floats, Floats]:
        """Even points within one cell, and the log prior density at them."""
        points = self.edges[index] + (self.edges[index + 1] - self.edges[index]) * _CELL_FRACTIONS
        return points, np.interp(points, self.grid, self.log_prior)


def create_search(
    marginal: MarginalLikelihood, space: HyperparameterSpace, tolerance: float
) -> HyperparameterSearch:
    """A `StepSearch` if ``marginal`` jumps along some axes, else a `HyperparameterSearch`."""
    search = HyperparameterSearch(marginal, space, tolerance)
    if not (margins := _list_comparison_margins(marginal)):
        return search
    # At the prior's center two unknown levels may be equal, which would hide the jump.
    base = search.prior.center + search.prior.scales * np.cos(np.arange(space.size)) / 2
    axes = {index: _find_step_axis(search, margins, base, index) for index in range(space.size)}
    steps = {index: axis for index, axis in axes.items() if axis is not None}
    return StepSearch(marginal, space, tolerance, steps) if steps else search


class StepSearch(HyperparameterSearch):
    """Alternates scans of the cells of ``steps`` with optimization along the other axes.

    `modes` are ordered by their density on the other axes times the width of their cell, which
    does not depend on how a step axis is transformed.
    """

    def __init__(
        self,
        marginal: MarginalLikelihood,
        space: HyperparameterSpace,
        tolerance: float,
        steps: dict[int, StepAxis],
    ) -> None:
        super().__init__(marginal, space, tolerance)
        self.steps, self.smooth_axes = steps, [i for i in range(space.size) if i not in steps]
        self._cells: dict[Cell, HyperparameterMode] = {}
        self._optimized: set[Cell] = set()
        self._scanned: dict[Cell, Floats] = {}
        combination_count = prod(len(axis.medians) for axis in steps.values())
        self._is_joint = len(steps) == 1 or (
            combination_count * marginal.entry_count <= _JOINT_SCAN_ENTRIES
        )

    def optimize_from(self, theta: Floats, widths: Floats | None = None) -> None:
        """Add the cells that are reached from ``theta``."""
        if not self.modes:  # the caller may have replaced `marginal`
            self._cells, self._optimized, self._scanned = {}, set(), {}
        cell: Cell | None = tuple(
            int(axis.edges[1:-1].searchsorted(theta[index])) for index, axis in self.steps.items()
        )
        if cell in self._cells and self._is_near(self._cells[cell], theta):
            return
        root = np.diag(self.prior.scales if widths is None else widths)
        self._search_count += 1
        while cell is not None:
            self._optimize_cell(cell, theta, root)
            if (cell := self._select_next_cell()) is not None:
                theta, root = self._cells[cell].theta, self._cells[cell].root
        self.modes = [self._cells[cell] for cell in self._rank_cells()]
        if self.modes and self.divergence:
            is_lower = self.marginal.compute_value(self.divergence.theta) < self.modes[0].value
            self.divergence = None if is_lower else self.divergence

    def _optimize_cell(self, cell: Cell, theta: Floats, root: Floats) -> None:
        """Optimize the smooth axes within ``cell``, and scan from the result if it is new."""
        self._optimized.add(cell)
        theta, root, smooth = (
            self._move_to_cells(theta, [cell])[:, 0],
            root.copy(),
            self.smooth_axes,
        )

        def embed_points(points: Floats) -> Floats:
            thetas = np.tile(theta[:, None], points.shape[1])
            thetas[smooth] = points
            return thetas

        if smooth and np.isfinite(self.marginal.compute_value(theta)):
            outcome = maximize_by_differences(
                lambda points: self.marginal.compute_value(embed_points(points)),
                theta[smooth],
                self.prior.scales[smooth],
                self.tolerance,
                root[block := np.ix_(smooth, smooth)],
            )
            if isinstance(outcome, Divergence):
                start, end = embed_points(np.c_[outcome.theta, np.add(*outcome)]).T
                self.divergence = Divergence(start, end - start)
            if not isinstance(outcome, HyperparameterMode):
                return
            theta, root[block] = embed_points(outcome.theta[:, None])[:, 0], outcome.root
        mode = self._register_cell(cell, theta, root)
        # A screened value is exact only for a Gaussian, and only a joint scan has every cell.
        is_exact = self._is_joint and not any(m.factors for m in self.marginal.tracker.group_models)
        is_new_best = self._rank_cells()[:1] == [cell] and cell not in self._scanned
        is_far = not any(self._is_near(mode, each) for each in self._scanned.values())
        if is_far or (is_new_best and not is_exact):
            self._scanned[cell] = theta
            self._scan_cells(cell, theta, root)

    def _scan_cells(self, center: Cell, theta: Floats, root: Floats) -> None:
        """Register the relevant cells, at the smooth coordinates of ``theta``."""
        ranges = [list(range(len(axis.medians))) for axis in self.steps.values()]
        for dim, indices in enumerate(ranges if not self._is_joint else ()):
            line = [(*center[:dim], index, *center[dim + 1 :]) for index in indices]
            ranges[dim] = [cell[dim] for cell in self._screen_cells(line, theta)]
        if prod(map(len, ranges)) > MAX_GRID_SIZE and not self._is_joint:
            self.is_complete = False
            ranges = [indices[: int(MAX_GRID_SIZE ** (1 / len(ranges)))] for indices in ranges]
        cells = self._screen_cells(list(product(*ranges)), theta)
        for cell, point in zip(cells, self._move_to_cells(theta, cells).T, strict=True):
            self._register_cell(cell, point.copy(), root)

    def _screen_cells(self, cells: list[Cell], theta: Floats) -> list[Cell]:
        """Those of relevant mass, heaviest first."""
        if not cells:
            return []
        values = self._screen_values(self._move_to_cells(theta, cells))
        for axis, indices in zip(self.steps.values(), np.transpose(cells), strict=True):
            values = values + np.log(axis.widths[indices])
        threshold = values.max() - NEGLIGIBLE_LOG_MASS
        return [cells[index] for index in np.argsort(-values) if values[index] > threshold]

    def _register_cell(self, cell: Cell, theta: Floats, root: Floats) -> HyperparameterMode:
        root, priors = root.copy(), {}
        for (index, axis), own in zip(self.steps.items(), cell, strict=True):
            root[index, index] = axis.widths[own] / np.sqrt(2 * np.pi)
            priors[index] = axis.tabulate_prior(own)
        mode = HyperparameterMode(theta, float(self.marginal.compute_value(theta)), root, priors)
        if mode.value > (self._cells[cell].value + 1e-9 if cell in self._cells else -np.inf):
            self._cells[cell] = mode
        return mode

    def _rank_cells(self) -> list[Cell]:
        """The cells of relevant mass, highest first."""
        heights = {
            cell: mode.value + np.log(mode.root.diagonal()[list(self.steps)]).sum()
            for cell, mode in self._cells.items()
        }
        threshold = max(heights.values(), default=0.0) - NEGLIGIBLE_LOG_MASS
        return sorted((c for c in heights if heights[c] > threshold), key=lambda c: -heights[c])

    def _select_next_cell(self) -> Cell | None:
        """A highest cell, or a highest one of its neighborhood, that is not optimized yet."""
        ranks = {cell: rank for rank, cell in enumerate(self._rank_cells())}
        shifts = list(product((-1, 0, 1), repeat=len(self.steps)))
        peaks = [
            cell
            for cell, rank in ranks.items()
            if all(ranks.get(tuple(map(add, cell, s, strict=True)), rank) >= rank for s in shifts)
        ]
        leading = [*ranks][:_OPTIMIZED_CELL_COUNT] + peaks[:_OPTIMIZED_CELL_COUNT]
        return next((cell for cell in leading if cell not in self._optimized), None)

    def _move_to_cells(self, theta: Floats, cells: list[Cell]) -> Floats:
        """``theta`` at the median of each cell, as columns."""
        thetas, indices = np.tile(theta[:, None], len(cells)), np.array(cells, dtype=np.intp)
        for (index, axis), own in zip(self.steps.items(), indices.T, strict=False):
            thetas[index] = axis.medians[own]
        return thetas

    def _is_near(self, mode: HyperparameterMode, theta: Floats) -> bool:
        """Whether ``theta`` is within one sd of ``mode`` on the smooth axes."""
        offsets = np.linalg.solve(mode.root, theta - mode.theta)[self.smooth_axes]
        return bool(np.linalg.norm(offsets) < 1)


def _list_comparison_margins(marginal: MarginalLikelihood) -> list[Tensor]:
    """``a - b`` for each comparison of ``a`` with ``b`` that depends on hyperparameters."""
    models = marginal.tracker.group_models
    variables = ancestors([m.expressions[name] for m in models for name in m.varying_names])
    comparisons = [
        variable.owner.inputs
        for variable in variables
        if isinstance(
            getattr(variable.owner and variable.owner.op, "scalar_op", None),
            ps.LT | ps.LE | ps.GT | ps.GE,
        )
    ]
    return [(a - b).ravel() for a, b in comparisons if find_unknowns([a, b])]


def _find_step_axis(
    search: HyperparameterSearch, margins: list[Tensor], base: Floats, index: int
) -> StepAxis | None:
    """The cells along one axis through ``base``; None if the marginal is continuous along it."""

    def build_points(values: Floats) -> Floats:
        return np.where(np.arange(len(base)) == index, values[:, None], base)

    space, coarse = search.space, search.prior.build_uniform_grid(index)
    evaluate, roots = space.compile_batch_function(margins), []
    grid = np.linspace(coarse[0], coarse[-1], _TABLE_SIZE)
    with np.errstate(all="ignore"):
        if not any(np.diff(each < 0).any() for each in evaluate(build_points(coarse))):
            return None
        for start in range(0, _TABLE_SIZE - 1, 128):
            for margin in evaluate(build_points(points := grid[start : start + 129])):
                rows, columns = np.nonzero(np.diff(margin < 0))
                left, right = margin[rows, columns], margin[rows, columns + 1]
                roots.append(points[columns] + (grid[1] - grid[0]) * left / (left - right))
        (log_prior,) = space.compile_batch_function([space.log_prior])(build_points(grid))
    edges = np.unique(np.concatenate([grid[[0, -1]], *roots]))
    edges = edges[np.diff(edges, prepend=-np.inf) > 1e-9 * np.ptp(grid)]  # equal up to rounding

    # A jump changes the value far more than equal steps on both sides of it do; a kink does not.
    probes = np.unique(np.linspace(0, len(edges) - 1, 7).round().astype(int))[1:-1]
    steps = np.minimum(np.diff(edges)[probes], np.diff(edges)[probes - 1]) / 20
    points = build_points((edges[probes, None] + np.outer(steps, [-3, -1, 1, 3])).ravel())
    values = np.fmax(search.marginal.compute_value(points.T), -np.finfo(float).max / 8)
    before, across, after = np.abs(np.diff(values.reshape(-1, 4))).T
    if not (across > 2 * (before + after) + 1e-6).any():
        return None
    if len(edges) - 1 > MAX_GRID_SIZE:
        raise SizeLimitError(
            f"Unknown {space.get_name(index)!r} is a threshold with {len(edges) - 1:,} distinct "
            f"outcomes; the limit is {MAX_GRID_SIZE:,}. Narrow its prior, or use a coarser grid."
        )
    log_prior = np.fmax(log_prior - np.nanmax(log_prior), -3 * NEGLIGIBLE_LOG_MASS / 2)
    density = np.exp(log_prior)
    cumulative = np.r_[0, np.cumsum((density[1:] + density[:-1]) / 2 * np.diff(grid))]
    ends = np.interp(edges, grid, cumulative)
    medians = np.interp((ends[1:] + ends[:-1]) / 2, cumulative, grid)
    return StepAxis(
        edges, medians, np.diff(ends) / np.interp(medians, grid, density), grid, log_prior
    )
