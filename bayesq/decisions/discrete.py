"""Actions whose entries are integers, come from a list, or select some of the entries."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations, product
from math import comb

import numpy as np

from bayesq.decisions import separable
from bayesq.decisions.loss import compute_weighted_sum
from bayesq.decisions.multistart import MAX_MULTISTART_PARAMETERS, select_starts
from bayesq.decisions.program import Program
from bayesq.decisions.solver import minimize_program
from bayesq.errors import InfeasibleConstraintsError, SizeLimitError
from bayesq.validation import Floats, Indices

MAX_ENUMERATED = 2_000  # actions that are all tried; beyond it, the search is local
MAX_COUPLED_ENTRIES = 1_000
_MAX_STEP = 8  # of one entry in a local search


def find_first_minimum(values: Floats) -> np.ndarray:
    """Return the index of the first row whose value equals the minimum up to rounding."""
    values = np.where(np.isnan(values), np.inf, values)
    lowest = values.min(axis=0)
    if not np.isfinite(lowest).all():
        raise InfeasibleConstraintsError(
            "No available action satisfies the bounds and has a finite risk; relax the bounds, or "
            "check the loss against the device's tails."
        )
    return (values <= lowest + 1e-12 * abs(lowest)).argmax(axis=0)


def select_optimal_row(program: Program, rows: Floats) -> Floats:
    """Return the feasible row of lowest risk."""
    return rows[find_first_minimum(np.array([program.compute_feasible_risk(row) for row in rows]))]


def optimize_over_options(program: Program, options: Floats) -> tuple[Floats, str]:
    """Return the optimal action with entries from a sorted list, and the algorithm's name."""
    size = program.answers.size
    table = np.broadcast_to(options[:, None], (len(options), size))
    terms = separable.tabulate_feasible_risks(program, table)
    ranks = find_first_minimum(terms)
    if (excess := options[ranks].sum() - program.total) > 0:  # only yes/no actions have a budget
        regrets = np.where(ranks > 0, terms[0] - terms[-1], np.inf)
        ranks[np.argsort(regrets, kind="stable")[: int(np.ceil(excess))]] = 0
        select_optimal_row(program, options[ranks][None])
    if separable.is_separable(program):
        return options[ranks], "enumeration"
    if size * np.log(len(options)) <= np.log(MAX_ENUMERATED):
        rows = np.array(list(product(options, repeat=size)))
        return select_optimal_row(program, rows), "enumeration"

    def compute_risk(ranks: Floats) -> float:
        is_listed = ranks.min() >= 0 and ranks.max() < len(options)
        return program.compute_feasible_risk(options[ranks.astype(int)]) if is_listed else np.inf

    candidates = [ranks, *(np.full(size, rank) for rank in range(len(options)))]
    if program.targets is not None:
        candidates += list(np.searchsorted((options[1:] + options[:-1]) / 2, program.targets))
    best = _search_from_candidates(compute_risk, candidates, min(len(options) - 1, _MAX_STEP))
    return options[best.astype(int)], "local search"


def optimize_over_integers(program: Program) -> tuple[Floats, str]:
    """Return the optimal integer action and the algorithm's name. The bounds must be integers."""
    if separable.is_separable(program):
        offsets = np.arange(2) if program.loss.is_convex else np.arange(-16, 18)
        table = np.floor(minimize_program(program) + offsets[:, None])
        table = table.clip(program.lower, program.upper)
        ranks = find_first_minimum(separable.compute_entry_risks(program, table))
        return table[ranks, np.arange(program.size)] + 0.0, "enumeration"
    lowest, highest = np.min(program.lower), np.max(program.upper)
    if program.size * np.log(highest - lowest + 1) <= np.log(MAX_ENUMERATED):
        return optimize_over_options(program, np.arange(lowest, highest + 1))
    candidates = [minimize_program(program), *(() if program.targets is None else program.targets)]
    rounded = np.round(candidates).clip(program.lower, program.upper)
    max_step = 1 if program.is_convex or program.size > MAX_MULTISTART_PARAMETERS else _MAX_STEP
    best = _search_from_candidates(program.compute_feasible_risk, list(rounded), max_step)
    return best + 0.0, "local search"


def optimize_selection(program: Program, count: int) -> tuple[Floats, str]:
    """Return the optimal action with exactly ``count`` ones, and the algorithm's name."""
    size = program.size
    none, every = separable.compute_entry_risks(program, np.outer([0.0, 1.0], np.ones(size)))
    order = np.argsort(every - none, kind="stable")

    def build_action(selected: Indices) -> Floats:
        return np.bincount(selected, minlength=size).astype(float)

    if separable.is_separable(program):
        return select_optimal_row(program, build_action(order[:count])[None]), "enumeration"
    compute_loss_risk = _prepare_selection_risk(program)

    def compute_risk(selected: Indices) -> float:
        cost = program.cost(build_action(selected)) if program.cost else 0.0
        return np.nan_to_num(compute_loss_risk(selected) + cost, nan=np.inf, posinf=np.inf)

    if comb(size, count) <= max(MAX_ENUMERATED, size):
        subsets = np.array(list(combinations(range(size), count)))
        best = subsets[find_first_minimum(np.array([compute_risk(each) for each in subsets]))]
        return build_action(best), "enumeration"
    _check_coupled_size(size)
    candidates = [build_action(order[:count])]
    for target in () if program.targets is None else program.targets:
        candidates.append(build_action(order[np.argsort(-target[order], kind="stable")[:count]]))
    starts = select_starts(candidates, lambda a: compute_risk(np.flatnonzero(a)), np.zeros(size))
    minima = [
        _run_swap_search(compute_risk, np.flatnonzero(a), size) for a in starts or candidates[:1]
    ]
    return build_action(
        minima[find_first_minimum(np.array([*map(compute_risk, minima)]))]
    ), "local search"


def _prepare_selection_risk(program: Program) -> Callable[[Indices], float]:
    """Return the risk as a function of the selected indices, in a time that is linear in them."""
    loss, answers, weights, risk = program.loss, program.answers, program.weights, program.risk
    zeros = np.zeros(program.size)
    if risk is None:
        none, every = loss.expected(zeros, answers)[None], loss.expected(zeros + 1, answers)[None]
    else:
        none, every = loss(zeros, answers.nodes.values), loss(zeros + 1, answers.nodes.values)
    base, changes = compute_weighted_sum(none, weights), (weights * (every - none)).T.copy()

    def compute_loss_risk(selected: Indices) -> float:
        totals = base + changes[selected].sum(axis=0)
        return totals.item() if risk is None else risk(totals, answers.nodes.weights[:, 0])

    return compute_loss_risk


def _run_swap_search(
    compute_risk: Callable[[Indices], float], selected: Indices, size: int
) -> Indices:
    """Exchange one selected entry for an unselected one, for as long as that lowers the risk."""
    value, before = compute_risk(selected), None
    while selected is not before:
        before = selected
        for position, entry in product(range(len(selected)), range(size)):
            if entry not in selected:
                trial = np.where(np.arange(len(selected)) == position, entry, selected)
                if _is_decrease(value, trial_value := compute_risk(trial)):
                    selected, value = trial, trial_value
    return selected


def _search_from_candidates(
    compute_risk: Callable[[Floats], float], candidates: list[Floats], max_step: int
) -> Floats:
    """Return the lowest local minimum that the first and the best candidates lead to."""
    size = len(candidates[0])
    compute_cached = cache(lambda key: compute_risk(np.frombuffer(key)))

    def compute_once(point: Floats) -> float:
        return compute_cached(point.astype(float).tobytes())

    is_small = size <= MAX_MULTISTART_PARAMETERS
    objective = compute_once if is_small else compute_risk
    starts = select_starts(candidates, objective, np.zeros(size))
    starts += candidates[:1] if is_small or not starts else []
    return min((run_local_search(objective, start, max_step) for start in starts), key=objective)


def run_local_search(
    compute_risk: Callable[[Floats], float], point: np.ndarray, max_step: int = 1
) -> Floats:
    """Take integer steps, of single entries and of groups, for as long as one lowers the risk."""
    _check_coupled_size(len(point))
    value, before = compute_risk(point), None
    while point is not before:
        before = point
        for move in _generate_moves(len(point), max_step):
            while _is_decrease(value, trial_value := compute_risk(point + move)):
                point, value = point + move, trial_value
    return point


def _is_decrease(value: float, trial_value: float) -> bool:
    """Whether ``trial_value`` is below ``value`` by more than rounding error."""
    return trial_value + 1e-12 * abs(trial_value) < value


def _check_coupled_size(size: int) -> None:
    """Raise if ``size`` exceeds `MAX_COUPLED_ENTRIES`."""
    if size > MAX_COUPLED_ENTRIES:
        raise SizeLimitError(
            "Discrete actions that are coupled by a cost or risk functional take at most "
            f"{MAX_COUPLED_ENTRIES:,} questions, not {size:,}; ask fewer."
        )


def _generate_moves(size: int, max_step: int) -> Iterator[Floats]:
    """Yield steps of single entries, then of pairs and ranges (of all subsets if they are few)."""
    eye = np.eye(size)
    for step in range(1, max_step + 1):
        yield from step * eye
        yield from -step * eye
    if size <= np.log(MAX_ENUMERATED) / np.log(3):
        yield from map(np.array, product((-1.0, 0.0, 1.0), repeat=size))
        return
    has_few_pairs = 4 * comb(size, 2) <= MAX_ENUMERATED
    pairs = combinations(range(size), 2) if has_few_pairs else ((i, i + 1) for i in range(size - 1))
    for i, j in (*pairs, (0, size - 1)):
        for move in (eye[i] - eye[j], eye[i : j + 1].sum(axis=0)):
            yield from (move, -move)
