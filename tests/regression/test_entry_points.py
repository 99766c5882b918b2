"""Every inference and decision function takes a Regression, with new levels and extrapolation."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import bayesq as bq
from tests.regression.tables import simulate_table

TABLE = simulate_table(60).assign(day=np.arange(60))
NEW = pd.DataFrame({"x": [1, 2.1, 0.5], "z": [0, 1, 1], "h": [1, 2, 99]}, index=list("abc"))
LOSS = bq.losses.Linear(under=4, over=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")  # 60 rows, some influential
@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("count", "poisson")])
def test_all_entry_points(response, family, tmp_path):
    formula, priors = f"{response} ~ z + s(x, k=8) + (1|h)", {"s(x)_sd": 0.5}
    problem = pickle.loads(
        pickle.dumps(bq.Regression(formula, TABLE, family=family, priors=priors))
    )
    decision, quiet = problem.build_decision(NEW, LOSS), {"random_seed": 0, "progressbar": False}
    belief, approximate = bq.sample(problem, cores=1, **quiet), bq.laplace(problem)
    mean, sd = belief.mean(bq.Response(NEW)), belief.sd(bq.Response(NEW))
    assert mean.row.values.tolist() == list("abc")
    for each, max_score in [(approximate, 0.15), (bq.find_map(problem), 0.5)]:
        assert_allclose((each.mean(bq.Response(NEW)) - mean) / sd, 0, atol=max_score)
    assert belief.loo().elpd == pytest.approx(approximate.loo().elpd, abs=1)
    assert {"1|h_sd", "coefficients[z]"} <= set(belief.summary().index)
    xr.testing.assert_equal(pickle.loads(pickle.dumps(belief)).sd(bq.Response(NEW)), sd)

    belief.idata.to_netcdf(tmp_path / "posterior.nc")
    with xr.open_datatree(tmp_path / "posterior.nc") as saved:
        assert saved.posterior["s(x)"].dims[2:] == ("x",)
        assert saved.posterior["1|h"].h.values.tolist() == list(range(8))
        reloaded = bq.Belief.from_datatree(saved.load(), problem)
    assert_allclose(reloaded.mean(bq.Response(NEW[:1])), mean[:1])

    comparison = bq.compare(
        problem, decision, methods=["laplace", "map-mir", "map", "erm"], **quiet
    )
    assert (comparison.table.regret > -4 * comparison.table.regret_se - 1e-12).all()
    assert_allclose(comparison.actions["erm"].values, bq.erm(problem, decision).values)
    gains = bq.next_question(problem, bq.Response(NEW), decision, **quiet).gain
    assert gains["c"] > gains["a"]  # a new group is less known than a fitted one

    def build_decision(origin):
        return problem.build_decision(TABLE[TABLE.day > origin], LOSS)

    options = {"methods": ["map-mir"], "n_jobs": 1, **quiet}
    backtest = bq.backtest(problem, build_decision, origins=[40], time="day", **options)
    early = bq.find_map(problem.select_rows(TABLE.day <= 40))
    realized = build_decision(40).score(bq.decide(early, build_decision(40)), TABLE[response][41:])
    assert backtest.set_index("method").loss["map-mir"] == pytest.approx(realized)
    assert np.isfinite(bq.study(problem, decision, repeats=1, **options).true_risk).all()

    model = bq.to_pymc(problem)
    assert model.named_vars_to_dims["s(x)"][0] == "x"
    effects, sds = pm.draw([model["1|h"], model["1|h_sd"]], 500, 0, mode="FAST_COMPILE")
    assert (effects / sds[:, None]).std() == pytest.approx(1, abs=4 / np.sqrt(2 * effects.size))


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement",
    [
        bq.matern(0.3, 1).around(np.sin) | bq.matern(0.3, 1).around(np.cos),
        bq.smooth(order=2, sd=3) & bq.symmetric(lambda x: 2 - x, 0.1),
        bq.smooth(order=2, sd=3) & bq.decreasing(),
        bq.smooth(order=2, sd=3) & bq.derivative(1).observed(0, noise=0),
        bq.smooth(order=1, sd=1) & bq.fuzzy.holds(bq.fuzzy.above(bq.derivative(1.1), 0, 0.1)),
        bq.smooth(order=2, sd=1) + bq.matern(0.2, 0.3),
    ],
    ids=["or", "symmetry", "bound", "answer", "fuzzy", "sum"],
)
def test_any_statement_is_a_prior_for_the_shape_of_a_term(statement):
    grid = bq.Grid(x=np.linspace(0, 2, 11))
    priors = {"s(x)": statement, "Intercept": None, "noise": 0.8}
    belief = bq.find_map(bq.Regression("y ~ s(x)", TABLE, priors=priors, domains={"s(x)": grid}))
    # The same model, with an uncentered curve and a nearly flat level.
    level, curve = bq.Variable("level"), bq.Variable("curve")
    data = (curve(TABLE.x) + level[np.zeros(len(TABLE), int)]).observed(TABLE.y, noise=0.8)
    plain = bq.Problem(
        {"level": bq.Grid(site=[0]), "curve": grid},
        {"level": bq.independent(1e3), "curve": statement},
        data,
    )
    expected = bq.find_map(plain).mean(curve + level[np.zeros(grid.size, int)])
    assert_allclose(belief.mean(bq.Response({"x": grid.nodes})), expected, atol=1e-4)
