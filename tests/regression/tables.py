"""A simulated table with columns of every kind."""

import numpy as np
import pandas as pd


def simulate_table(row_count=120, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "x": rng.uniform(0, 2, row_count),
            "z": rng.normal(1, 1, row_count),
            "g": rng.choice(["a", "b", "c"], row_count),
            "h": rng.integers(8, size=row_count),
        }
    )
    signal = np.sin(3 * table.x) + 0.4 * table.z + (table.g == "b") + rng.normal(0, 0.5, 8)[table.h]
    return table.assign(
        y=signal + rng.normal(0, 0.3, row_count), count=rng.poisson(np.exp(signal / 2 + 1))
    )
