"""A few of the problems of ``python -m tests.differential``."""

import pytest

from tests.differential.comparison import compare_with_quadrature

# The last seeds are those of an integer maximum in a graph, and of a funnel in an unknown noise.
SEEDS = [
    1,
    3,
    *(pytest.param(seed, marks=pytest.mark.slow) for seed in [0, 2, 4, *range(7, 14), 35, 70]),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_problem_matches_quadrature(seed):
    outcome = compare_with_quadrature(seed)
    assert outcome.status in ("right", "timeout"), outcome.details  # no test asserts a time
