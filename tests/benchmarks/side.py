"""Time one side of a workload in this fresh process, and print the results as JSON."""

import importlib
import json
import sys
import time

import numpy as np


def main(side, data_set, seeds):
    module, name = side.split(".")
    prepare = getattr(importlib.import_module(f"tests.benchmarks.{module}"), f"prepare_{name}")
    run_workload, summarize_result = prepare(data_set)
    calls = []
    for seed in range(seeds + 1):
        start = time.perf_counter()
        result = run_workload(seed)
        calls.append({"seconds": time.perf_counter() - start} | summarize_result(result))
    print("\n" + json.dumps(calls, default=lambda array: np.asarray(array).tolist()))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
