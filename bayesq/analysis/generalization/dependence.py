"""Partitions of the pure states, and which of them a state of knowledge leaves independent.

A partition is an array that gives each state the number of its class, 0, 1, 2, ...
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import combinations
from math import comb

import numpy as np
import pandas as pd

from bayesq.errors import SizeLimitError
from bayesq.validation import Floats, Indices

MAX_SEARCH = 100_000_000  # subsets × pure states that `factor_dimension` may go through

TOLERANCE = 1e-9  # relative, so that a rare answer counts as much as a common one


def partition_equal_rows(table: Floats) -> Indices:
    """The partition into states whose rows agree."""
    return refine_partitions(rank_with_tolerance(table, TOLERANCE * table).T, len(table))


def rank_with_tolerance(table: Floats, tolerance: Floats, axis: int = 0) -> Indices:
    """Rank along ``axis``; values within ``tolerance`` of the next lower one share its rank."""
    order = np.argsort(table, axis=axis)
    sorted_values, sorted_tolerance = (
        np.take_along_axis(x, order, axis) for x in np.broadcast_arrays(table, tolerance)
    )
    steps = (
        np.diff(sorted_values, axis=axis, prepend=sorted_values.take([0], axis)) > sorted_tolerance
    )
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, steps.cumsum(axis=axis), axis=axis)
    return ranks


def refine_partitions(partitions: Iterable[Indices], states: int) -> Indices:
    """The partition into states that share their class in each of ``partitions``."""
    return reduce(_intersect_partitions, partitions, np.zeros(states, dtype=np.intp))


def is_independent(
    log_p: Floats, first: Indices, second: Indices, given: Indices | None = None
) -> bool:
    """Whether ``p(a, b, c) p(c) = p(a, c) p(b, c)`` for all classes of the three partitions."""
    possible = np.isfinite(log_p)
    log_p = log_p[possible]
    c = np.zeros(len(log_p), dtype=np.intp) if given is None else pd.factorize(given[possible])[0]
    ac, bc = _intersect_partitions(c, first[possible]), _intersect_partitions(c, second[possible])
    abc = _intersect_partitions(ac, bc)
    # A combination of probability zero is a dependence, however small its marginals are.
    if _count_subclasses(c, ac) @ _count_subclasses(c, bc) != abc.max() + 1:
        return False
    ratio = (
        _compute_class_log_probabilities(log_p, abc)
        + _compute_class_log_probabilities(log_p, c)
        - _compute_class_log_probabilities(log_p, ac)
    )
    ratio -= _compute_class_log_probabilities(log_p, bc)
    return bool(np.all(abs(ratio) <= TOLERANCE * np.maximum(1, abs(log_p) / 1000)))


def is_factorial(log_p: Floats, partitions: Sequence[Indices]) -> bool:
    """Whether the probability is the product of its marginals over the partitions."""
    earlier = partitions[0]
    for partition in partitions[1:]:
        if not is_independent(log_p, earlier, partition):
            return False
        earlier = _intersect_partitions(earlier, partition)
    return True


def compute_factor_dimension(log_p: Floats, partitions: Sequence[Indices], given_rest: bool) -> int:
    """The size of the largest set of partitions of which one is independent of the others."""
    all_indices, states = range(len(partitions)), len(log_p)

    def is_independent_of(one: int, others: Sequence[int]) -> bool:
        """Whether one question is independent of the others."""
        conditioned = set(all_indices) - {one, *others} if given_rest else set()
        joint, given = (
            refine_partitions((partitions[i] for i in group), states)
            for group in (others, conditioned)
        )
        return is_independent(log_p, partitions[one], joint, given)

    def check_subset_count(subsets: int) -> int:
        """Return the number of subsets; raise past `MAX_SEARCH`."""
        # Each test has a fixed cost, about that of a thousand states.
        if subsets * max(states, 1000) > MAX_SEARCH:
            raise SizeLimitError(
                f"The factor dimension needs {subsets:,} subsets of questions tested on "
                f"{states:,} pure states, past the limit of {MAX_SEARCH:,} for their product "
                "(a small model counts as 1,000 states); use fewer basis questions."
            )
        return subsets

    subset_count = check_subset_count(len(partitions) ** 2)
    # Independence of a set implies independence of each member, which prunes the search.
    candidates = [
        [j for j in all_indices if j != i and is_independent_of(i, [j])] for i in all_indices
    ]
    for size in range(len(partitions) - 1, 0, -1):
        subset_count = check_subset_count(
            subset_count + sum(comb(len(others), size) for others in candidates)
        )
        if any(
            is_independent_of(i, subset)
            for i in all_indices
            for subset in combinations(candidates[i], size)
        ):
            return size + 1
    return 1


def _intersect_partitions(first: Indices, second: Indices) -> Indices:
    """Return the coarsest partition that refines both."""
    return pd.factorize(first * (second.max() + 1) + second)[0]


def _count_subclasses(coarse: Indices, fine: Indices) -> Indices:
    """Into how many fine classes each coarse class falls."""
    parent = np.empty(fine.max() + 1, dtype=np.intp)
    parent[fine] = coarse
    return np.bincount(parent)


def _compute_class_log_probabilities(log_p: Floats, partition: Indices) -> Floats:
    """For each state, the log-probability of its class."""
    maxima = np.full(partition.max() + 1, -np.inf)
    np.maximum.at(maxima, partition, log_p)
    return (maxima + np.log(np.bincount(partition, np.exp(log_p - maxima[partition]))))[partition]
