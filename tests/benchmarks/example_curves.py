"""Print the backtest coverage and loss of `like` on the bike days, by the number of examples."""

import numpy as np

import bayesq as bq

HOURS = list(range(24))
DECISION = bq.Decision(bq.value(HOURS[6:]), bq.losses.Pinball(0.9), noise=3)


def run_backtest(days, example_count, seed):
    """The mean coverage and loss on every third day; ``example_count=None`` uses all others."""
    held_out = days.iloc[::3]
    past = days.drop(held_out.index)
    kinds = [rows[HOURS] for _, rows in past.groupby("working")]
    examples = [kind.sample(example_count or len(kind), random_state=seed) for kind in kinds]
    prior = bq.either(list(map(bq.like, examples)), weights=list(map(len, kinds)))
    problem = bq.Problem(bq.Grid(hour=HOURS), prior, bq.value(HOURS[:6]).observed(0, noise=3))
    table = bq.backtest(problem, DECISION, held_out[HOURS], methods=["map-mir"], random_seed=seed)
    return table.loc[table.method == "bayes", ["coverage", "loss"]].mean()


if __name__ == "__main__":
    days = bq.datasets.bike_days().dropna()
    for count in (3, 5, 10, None):
        results = [run_backtest(days, count, seed) for seed in range(8 if count else 1)]
        print(count or "all", *np.mean(results, axis=0).round(3))
