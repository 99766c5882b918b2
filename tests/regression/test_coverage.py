"""The coverage of intervals under the default priors, for a truth that is not drawn from them."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesq as bq

REPEAT_COUNT, ROW_COUNT, GROUP_COUNT, SLOPE = 30, 150, 10, 0.3


def measure_coverage(family, rng):
    """The fraction of true values in 90% intervals, for one simulated table."""
    levels = np.r_[rng.integers(GROUP_COUNT, size=ROW_COUNT), GROUP_COUNT + np.arange(20)]
    table = pd.DataFrame({"x": rng.random(len(levels)), "z": rng.normal(size=len(levels))})
    effects = rng.normal(0, 0.5, levels.max() + 1)[levels]
    eta = 1 + np.sin(5 * table.x + rng.uniform(0, 2 * np.pi)) + SLOPE * table.z + effects
    y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.normal(eta, 0.7)
    table = table.assign(g=levels, y=y, eta=eta)
    fitted, new = table[:ROW_COUNT], table[ROW_COUNT:]
    problem = bq.Regression("y ~ z + s(x) + (1|g)", fitted, family=family)
    belief = bq.sample(problem, 500, cores=1, random_seed=rng, progressbar=False)

    def compute_fraction(question, truth):
        low, high = belief.quantile([0.05, 0.95], question).to_numpy()
        return np.mean((low < truth) & (truth < high))

    return {
        "fitted rows": compute_fraction(problem.build_linear_predictor(fitted), fitted.eta),
        "new groups": compute_fraction(problem.build_linear_predictor(new), new.eta),
        "slope": compute_fraction(bq.coefficient("z"), SLOPE),
    }


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_intervals_cover_at_their_nominal_rate(family):
    rngs = np.random.default_rng(0).spawn(REPEAT_COUNT)
    results = pd.DataFrame([measure_coverage(family, rng) for rng in rngs])
    assert stats.binomtest(int(results.pop("slope").sum()), REPEAT_COUNT, 0.9).pvalue > 0.001
    assert (abs(results.mean() - 0.9) < 3.5 * results.sem()).all()
