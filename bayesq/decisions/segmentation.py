"""Optimal step functions, by dynamic programming over a table of levels that is then refined.

Bellman 1961, "On the approximation of curves by line segments using dynamic programming".
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bayesq.decisions import separable
from bayesq.decisions.costs import L1, PerPiece
from bayesq.decisions.discrete import find_first_minimum, run_local_search
from bayesq.decisions.loss import compute_answer_scales
from bayesq.decisions.losses import Squared
from bayesq.decisions.multistart import project_onto_limits, select_starts
from bayesq.decisions.program import Affine, Program
from bayesq.decisions.solver import minimize_program
from bayesq.errors import SizeLimitError
from bayesq.linalg.rows import compile_kernel
from bayesq.posterior.marginals import Marginals
from bayesq.validation import Floats, Indices

MAX_TABLE_ELEMENTS = 50_000_000  # questions × levels, and questions × pieces
_MAX_LEVELS, _MIN_LEVELS = 512, 48  # of the table; they only need to locate the breaks
_MAX_REFINEMENTS = 30  # a safeguard
_MAX_SHIFTED_BREAKS = 4  # each shifted break costs two solves per iteration


def find_optimal_steps(
    program: Program,
    coordinates: Floats,
    pieces: int | None,
    options: Floats | None = None,
    *,
    is_integer: bool = False,
) -> Floats:
    """The best step function of ``coordinates``, for a program with one parameter for each entry.

    ``pieces`` is None for any number. Levels are real, integer, or among the sorted ``options``.
    """
    distinct, group = np.unique(coordinates, return_inverse=True)
    targets, program = program.targets, replace(program, targets=None)
    piece_cost = program.cost.weight if isinstance(program.cost, PerPiece) else 0.0
    pieces = pieces if pieces is not None and pieces < len(distinct) else 0
    if len(coordinates) * max(pieces, _MIN_LEVELS) > MAX_TABLE_ELEMENTS:
        raise SizeLimitError(
            f"Steps take at most {MAX_TABLE_ELEMENTS:,} questions × pieces (counting at least "
            f"{_MIN_LEVELS} pieces). Ask about fewer positions, or about averages."
        )
    l1_cost = program.cost if isinstance(program.cost, L1) else None
    separable_program = replace(program, risk=None, cost=l1_cost, validation=None)
    levels = _choose_initial_levels(separable_program, is_integer) if options is None else options
    table = _tabulate_risks(separable_program, group, levels)

    def find_partition(table: Floats) -> tuple[Indices, Floats]:
        lowest = table[np.arange(len(table)), find_first_minimum(table.T), None]
        ranks = _run_viterbi(table - lowest, pieces, piece_cost)
        starts = np.r_[True, np.diff(levels[ranks]) != 0]
        return np.cumsum(starts) - 1, levels[ranks[starts]]

    piece, piece_levels = find_partition(table)
    if program.total < np.inf:
        budget_usage = np.outer(np.bincount(group), levels - levels.min())
        piece = _find_budgeted_partition(
            replace(program, risk=None),
            group,
            lambda p: find_partition(table + p * budget_usage),
            np.ptp(table[np.isfinite(table)]) / (budget_usage.max() or 1),
        )
        piece_levels = _optimize_levels(separable_program, piece[group])
    elif options is None:
        for _ in range(_MAX_REFINEMENTS):  # each lowers the objective; two are usual
            new = _round_levels(_optimize_levels(separable_program, piece[group]), is_integer)
            levels = np.r_[new, levels]
            table = np.hstack([_tabulate_risks(separable_program, group, new), table])
            before, (piece, piece_levels) = piece, find_partition(table)
            if np.array_equal(piece, before):
                piece_levels = piece_levels if is_integer else new
                break
    action = piece_levels[piece[group]]
    has_additive_cost = program.cost is None or isinstance(program.cost, L1 | PerPiece)
    if program.risk is None and has_additive_cost and targets is None:
        return action
    starts = [action]
    if targets is not None:
        # If the number of pieces is free, starts get one more, since refinement only removes them.
        count = pieces or (len(piece_levels) + 1 if piece_cost else len(distinct))
        # Equal weights make each level a mean, so a target within the budget stays within it.
        weights, bounds = np.ones(len(group)), {"lower": program.lower, "upper": program.upper}
        candidates = []
        for target in project_onto_limits(program, targets):
            nearest = Program(Squared(), Marginals.from_draws(target[None]), weights, **bounds)
            steps = find_optimal_steps(nearest, coordinates, count, options, is_integer=is_integer)
            candidates.append(steps)
        scales = compute_answer_scales(program.answers)
        starts += select_starts(candidates, program.compute_feasible_risk, scales)
    discrete_levels = None
    if is_integer or options is not None:
        discrete_levels = np.unique(np.r_[levels, np.ravel(starts)])
    search = _CoupledStepSearch(program, group, discrete_levels)
    return min([*map(search.refine_action, starts), *starts], key=program.validate)


def _round_levels(levels: Floats, is_integer: bool) -> Floats:
    """Return the integers on both sides of each level, if ``is_integer``."""
    return np.unique(np.r_[np.floor(levels), np.ceil(levels)]) if is_integer else levels


def _find_budgeted_partition(
    program: Program,
    group: Indices,
    find_partition: Callable[[float], tuple[Indices, Floats]],
    multiplier: float,
) -> Indices:
    """Return the best partition visited while bisecting for the budget's Lagrange multiplier."""
    low, high, partitions = 0.0, 1e3 * multiplier, {}
    for _ in range(40):
        piece, piece_levels = find_partition(multiplier := (low + high) / 2)
        low, high = (
            (multiplier, high)
            if piece_levels[piece[group]].sum() > program.total
            else (low, multiplier)
        )
        partitions[piece.tobytes()] = piece
    return min(
        partitions.values(), key=lambda p: program(_optimize_levels(program, p[group])[p[group]])
    )


def _choose_initial_levels(program: Program, is_integer: bool) -> Floats:
    """Return levels at quantiles of the entries' own optima, and evenly spaced between them."""
    best = minimize_program(replace(program, total=np.inf))
    count = int(np.clip(MAX_TABLE_ELEMENTS // len(best), _MIN_LEVELS, _MAX_LEVELS)) // 2
    if program.total < np.inf:
        best = np.r_[best, minimize_program(program)]
    margin = 0 if program.loss.is_convex else compute_answer_scales(program.answers).max()
    even = np.linspace(best.min() - margin, best.max() + margin, count)
    quantiles = np.quantile(best, np.linspace(0, 1, count), method="nearest")
    levels = np.unique(np.clip(np.r_[even, quantiles], *program.loss.range))
    return _round_levels(levels, is_integer)


def _tabulate_risks(program: Program, group: Indices, levels: Floats) -> Floats:
    """Return the objective of each distinct coordinate (rows) at each level (columns)."""
    table = np.empty((group.max() + 1, len(levels)))
    for start in range(0, len(levels), 16):
        rows = levels[start : start + 16, None] + np.zeros(len(group))
        for column, each in enumerate(separable.tabulate_feasible_risks(program, rows), start):
            table[:, column] = np.bincount(group, each)
    return table


def _optimize_levels(program: Program, piece: Indices, start: Floats | None = None) -> Floats:
    """Return the optimal level of each piece, searching locally from ``start`` if it is given."""
    design = sparse.csr_array((np.ones(len(piece)), (np.arange(len(piece)), piece)))
    cost = None if isinstance(program.cost, PerPiece) else program.cost
    levels = minimize_program(replace(program, design=Affine(design), cost=cost), start).copy()
    # The solvers satisfy the bounds only to their tolerance.
    np.maximum.at(levels, piece, program.lower)
    np.minimum.at(levels, piece, program.upper)
    return levels


type _StepFunction = tuple[Floats, Floats]  # the first group of each later piece, and the levels


@dataclass(frozen=True, eq=False)
class _CoupledStepSearch:
    """Local search where the objective is no sum over pieces: breaks and levels move in turn."""

    program: Program
    group: Indices
    discrete_levels: Floats | None

    def refine_action(self, action: Floats) -> Floats:
        """Return a local minimum near a step function."""
        values = action[np.unique(self.group, return_index=True)[1]]
        breaks = np.flatnonzero(np.diff(values)) + 1
        steps = self._refit_levels((breaks.astype(float), values[np.r_[0, breaks]]))
        while len(steps[0]):
            trials = map(self._refit_levels, self._generate_neighbors(steps))
            best = min(trials, key=self._compute_risk)
            value = self._compute_risk(steps)
            if not self._compute_risk(best) < value - 1e-9 * abs(value):
                break
            steps = best
        return self._build_action(steps)

    def _generate_neighbors(self, steps: _StepFunction) -> Iterator[_StepFunction]:
        """Yield the steps with better breaks; if there are none, with one removed or shifted."""
        breaks, levels = steps
        moved = run_local_search(lambda trial: self._compute_risk((trial, levels)), breaks)
        if (moved != breaks).any():
            yield moved, levels
            return
        for index, move in enumerate(np.eye(len(breaks))):
            yield np.delete(breaks, index), np.delete(levels, index)
            if len(breaks) <= _MAX_SHIFTED_BREAKS:
                yield from ((breaks + move, levels), (breaks - move, levels))

    def _refit_levels(self, steps: _StepFunction) -> _StepFunction:
        """Return the steps with locally optimal levels for their breaks."""
        breaks, levels = steps
        if (allowed := self.discrete_levels) is not None:

            def build_steps(ranks: Floats) -> _StepFunction:
                return breaks, allowed.take(ranks.astype(int), mode="clip")

            ranks = np.searchsorted(allowed, levels)
            return build_steps(
                run_local_search(lambda r: self._compute_risk(build_steps(r)), ranks)
            )
        used, piece = np.unique(self._assign_pieces(breaks), return_inverse=True)
        steps = np.sort(breaks)[used[1:] - 1], levels[used]  # without the empty pieces
        start = steps[1] if np.isfinite(self._compute_risk(steps)) else None
        return steps[0], _optimize_levels(self.program, piece, start)

    def _assign_pieces(self, breaks: Floats) -> Indices:
        """Return the index of each entry's piece."""
        return np.searchsorted(np.sort(breaks), self.group, side="right")

    def _build_action(self, steps: _StepFunction) -> Floats:
        """Return each entry's level."""
        return steps[1][self._assign_pieces(steps[0])]

    def _compute_risk(self, steps: _StepFunction) -> float:
        """Return the objective of the steps; infinity if they are infeasible."""
        return self.program.compute_feasible_risk(self._build_action(steps))


@compile_kernel
def _run_viterbi(table: Floats, pieces: int, piece_cost: float) -> Indices:
    """Return the column of each row, with at most ``pieces`` runs; 0 allows any number."""
    count, levels = table.shape
    layers = max(pieces, 1)
    value, start = np.zeros((layers, levels)), np.zeros((layers, levels), np.intp)
    lowest = np.zeros(layers)
    ends = np.zeros((count, layers, 2), np.int32)  # the level and start of the best last run
    for i in range(count):
        for k in range(layers - 1, -1, -1):
            new_segment_value = (
                np.inf if i == 0 or (pieces and k == 0) else lowest[max(k - 1, 0)] + piece_cost
            )
            best = 0
            for j in range(levels):
                if new_segment_value < value[k, j] * (1 - 1e-10):
                    value[k, j], start[k, j] = new_segment_value, i
                value[k, j] += table[i, j]
                if value[k, j] < value[k, best] * (1 - 1e-10):
                    best = j
            lowest[k], ends[i, k, 0], ends[i, k, 1] = value[k, best], best, start[k, best]
    ranks, end, k = np.empty(count, np.intp), count, layers - 1
    while end > 0:
        first = ends[end - 1, k, 1]
        ranks[first:end] = ends[end - 1, k, 0]
        end, k = first, max(k - 1, 0)
    return ranks
