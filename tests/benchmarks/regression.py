"""Regression workloads; `regression_peers` has their tables and their peers."""

import numpy as np

import bayesq as bq
from tests.benchmarks.regression_peers import (
    COMPARED_ROWS,
    read_sleep_study,
    simulate_additive_table,
    simulate_grouped_table,
)
from tests.benchmarks.workload import summarize_draws

ADDITIVE_FORMULA = "y ~ s(x1) + s(x2) + s(x3) + (1|group)"


def _run_laplace(formula, table, family, question):
    def run_workload(seed):
        belief = bq.laplace(bq.Regression(formula, table, family=family))
        return belief, belief.sd(question)

    def summarize_result(result):
        belief, sd = result
        means = belief.mean(question).values[:COMPARED_ROWS]
        return {"work": 1, "estimates": means, "errors": sd.values[:COMPARED_ROWS] / 16}

    return run_workload, summarize_result


def prepare_additive(number, row_count=20_000):
    table = simulate_additive_table(number, row_count)
    return _run_laplace(ADDITIVE_FORMULA, table, "poisson", bq.Response(table))


def prepare_large_additive(number):
    return prepare_additive(number, 200_000)


def prepare_sleep(number):
    question = bq.coefficient(["Intercept", "Days"])
    formula = "Reaction ~ Days + (Days|Subject)"
    return _run_laplace(formula, read_sleep_study(), "gaussian", question)


def prepare_table(number, family="gaussian"):
    rows = simulate_grouped_table(number, family)

    def run_workload(seed):
        problem = bq.Regression("y ~ x + s(z) + (1|g)", rows, family=family)
        return bq.sample(problem, random_seed=seed, progressbar=False)

    def summarize_result(belief):
        predictor = belief.problem.build_linear_predictor(rows[:COMPARED_ROWS])
        means = summarize_draws(belief.draws(predictor).values)
        unknowns = [belief.idata.posterior[name].values for name in belief.unknowns]
        work = summarize_draws(belief.draws().values, *unknowns)["work"]
        return means | {"work": np.minimum(means["work"], work)}

    return run_workload, summarize_result


def prepare_count_table(number):
    return prepare_table(number, "poisson")
