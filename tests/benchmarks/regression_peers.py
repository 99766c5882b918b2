"""The regression workloads' tables, and their peers: mgcv and lme4 in R, and Bambi.

Bambi runs in an environment of its own, so this module does not import bayesq.
"""

import io
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from tests.benchmarks.workload import summarize_draws

COMPARED_ROWS = 9
# Like s(z), the first estimates its smoothness. The second fixes it, which is an easier posterior.
HSGP, SPLINE = "hsgp(z, m=20, c=1.5)", "bs(z, df=8)"


def simulate_additive_table(number, row_count, group_count=50):
    """Poisson counts with three smooth effects and a random intercept."""
    rng = np.random.default_rng(number)
    table = pd.DataFrame(rng.uniform(size=(row_count, 3)), columns=["x1", "x2", "x3"])
    table["group"] = rng.integers(group_count, size=row_count)
    effects = 0.6 * np.sin(6 * table.x1) + 2 * (table.x2 - 0.5) ** 2 + 0.3 * np.cos(12 * table.x3)
    log_rate = 0.5 + effects + 0.3 * rng.normal(size=group_count)[table.group]
    return table.assign(y=rng.poisson(np.exp(log_rate)))


def simulate_grouped_table(number, family):
    """2,000 rows with a linear effect, a smooth effect and 40 groups."""
    rng = np.random.default_rng(number)
    table = pd.DataFrame({"x": rng.normal(size=2000), "z": rng.uniform(size=2000)})
    table["g"] = rng.integers(40, size=2000).astype(str)
    effects = 0.4 * rng.normal(size=40)[table.g.astype(int)]
    mean = 1 + 0.3 * table.x + 0.6 * np.sin((6 + number) * table.z) + effects
    return table.assign(y=rng.poisson(np.exp(mean)) if family == "poisson" else rng.normal(mean))


def read_sleep_study():
    """lme4's data, which are under the GPL and therefore not part of this repository."""
    command = ["Rscript", "-e", "write.csv(lme4::sleepstudy, row.names = FALSE)"]
    return pd.read_csv(io.BytesIO(subprocess.check_output(command)))


def _run_in_r(workload, table):
    """R times its second fit, which leaves out its start and the reading of the table."""

    def run_workload(seed):
        with tempfile.TemporaryDirectory() as directory:
            table.to_csv(path := Path(directory, "table.csv"), index=False)
            script = Path(__file__).with_suffix(".R")
            return json.loads(subprocess.check_output(["Rscript", script, workload, path]))

    return run_workload, lambda result: result | {"work": 1}


def prepare_additive(number):
    return _run_in_r("additive", simulate_additive_table(number, 20_000))


def prepare_large_additive(number):
    return _run_in_r("additive", simulate_additive_table(number, 200_000))


def prepare_sleep(number):
    return _run_in_r("sleep", read_sleep_study())


def _run_bambi(number, family, smooth):
    """Centered group effects and low-rank adaptation were the fastest on these tables."""
    import bambi

    table = simulate_grouped_table(number, family)

    def run_workload(seed):
        model = bambi.Model(f"y ~ x + {smooth} + (1|g)", table, family=family, noncentered=False)
        model.set_alias({smooth: "smooth"})  # nutpie takes commas in a name for indices
        options = {"inference_method": "nutpie", "nuts": {"adaptation": "low_rank"}}
        return model, model.fit(chains=4, random_seed=seed, progressbar=False, **options)

    def summarize_result(result):
        model, trace = result
        posterior = model.predict(trace, inplace=False).posterior
        mu = posterior["mu"].values[..., :COMPARED_ROWS]
        means = summarize_draws(np.log(mu) if family == "poisson" else mu)
        names = ["Intercept", "x", "1|g"]
        names += [name for name in posterior.data_vars if name.endswith(("_sigma", "_ell"))]
        draws = [posterior[name].values.reshape(4, 1000, -1) for name in names]
        work = min(means["work"], summarize_draws(np.concatenate(draws, axis=2))["work"])
        return means | {"work": work, "divergences": int(trace.sample_stats["diverging"].sum())}

    return run_workload, summarize_result


def prepare_table(number):
    return _run_bambi(number, "gaussian", HSGP)


def prepare_table_spline(number):
    return _run_bambi(number, "gaussian", SPLINE)


def prepare_count_table(number):
    return _run_bambi(number, "poisson", HSGP)


def prepare_count_table_spline(number):
    return _run_bambi(number, "poisson", SPLINE)
