"""Plan a day of bike rentals from its first six hours, by full Bayes and by its shortcuts."""

import gc
from pathlib import Path

import bayesq as bq

FIGURE_NAME = "bayesq-bike-plan.png"


def main() -> None:
    """Print the comparison, and save its figure."""
    days = bq.datasets.bike_days().dropna()
    past, today = days.iloc[:250], days.iloc[250]
    hours = list(range(24))

    prior = bq.either(
        {
            "working": bq.like(past.loc[past.working, hours]),
            "free": bq.like(past.loc[~past.working, hours]),
        },
        weights={"working": 5, "free": 2},
    )
    night = bq.value(hours[:6]).observed(today[hours[:6]], noise=3)
    problem = bq.Problem(bq.Grid(hour=hours), prior, night)
    plan = bq.Decision(bq.value(hours[6:]), bq.losses.Linear(under=9, over=1), noise=3)

    print(f"Bike rentals in Washington DC on {today.name:%A, %d %B %Y}, seen until 6 o'clock.")
    print("How many bikes to hold ready each hour, if one too few costs 9 times one too many?\n")
    chain = bq.sample(problem, method="mcmc", random_seed=0)
    result = bq.compare(problem, plan, also={"mcmc": chain}, random_seed=0)
    print(result, end="\n\n")
    for row, belief in [("bayes", result.beliefs["bayes"]), ("mcmc", chain)]:
        working = belief.weights["working"]
        print(f"{row:>5}: {_describe_inference(belief)}; P(working day) = {working:.3f}")

    forecast, _ = bq.plots.comparison(result, methods=["bayes", "map-mir", "map", "erm"])
    forecast.set_ylabel("bikes")
    forecast.figure.savefig(FIGURE_NAME, dpi=120)
    print(f"\nThe forecast and the plans are drawn in {Path(FIGURE_NAME).resolve()}")


def _describe_inference(belief: bq.Belief) -> str:
    if belief.method == "exact":
        return "exact, in closed form"
    checks = belief.diagnostics
    return f"NUTS, R-hat {checks['r_hat']:.3f}, bulk ESS {checks['ess_bulk']:.0f}"


if __name__ == "__main__":
    gc.freeze()  # collections then skip the imported objects, which saves 7% of a first run
    main()
