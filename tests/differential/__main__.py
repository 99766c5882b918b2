"""``python -m tests.differential [count] [first seed]``: one line for each problem, and totals."""

import argparse
import sys
from collections import Counter

import numpy as np

from tests.differential.comparison import compare_with_quadrature

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("count", type=int, nargs="?", default=1000)
parser.add_argument("first_seed", type=int, nargs="?", default=0)
arguments, outcomes = parser.parse_args(), []
for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
    outcomes.append(outcome := compare_with_quadrature(seed))
    print(f"{seed} {outcome.status} {outcome.seconds:.1f} s {outcome.details}", flush=True)
counts = Counter(outcome.status for outcome in outcomes)
seconds = [outcome.seconds for outcome in outcomes if outcome.status != "no reference"]
print(
    dict(counts), "CPU seconds: median, 95%, maximum", np.quantile(seconds, [0.5, 0.95, 1]).round(1)
)
sys.exit(bool(counts["wrong"] or counts["timeout"] or counts["refused"] > 0.01 * len(outcomes)))
