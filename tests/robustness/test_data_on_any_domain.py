"""Any container of data on several axes, graphs and points gives the result of plain arrays."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import sparse

import bayesq as bq

AXIS = [0.0, 1, 2]
PLANE = bq.Grid(x=AXIS, y=AXIS)
MASKED = bq.Grid(x=AXIS, y=AXIS, mask=lambda x, y: (x < 2) | (y > 0))
AT, Y = np.array([[0.0, 1], [2, 2], [1, 0], [0, 1]]), np.array([2.0, 0, 1, 5])
ROWS = pd.DataFrame(AT, columns=["x", "y"])
KERNEL = bq.kernel(pm.gp.cov.Matern32(2, ls=2))


def compute_summary(domain, prior, data=None):
    belief = bq.sample(bq.Problem(domain, prior, data))
    return np.r_[np.ravel(belief.mean()), np.ravel(belief.sd()), belief.log_evidence]


POSITIONS = {
    "tuples": lambda: list(map(tuple, AT)),
    "zip": lambda: zip(*AT.T, strict=True),
    "dict": lambda: {"y": list(ROWS.y), "x": ROWS.x},
    "other columns": lambda: ROWS[["y", "x"]].assign(site="a").set_axis([9, 4, 4, 1]),
    "nullable": lambda: ROWS.astype({"x": "Int64", "y": "Float32"}),
    "categorical": lambda: ROWS.astype("category"),
    "multi-index": lambda: pd.MultiIndex.from_frame(ROWS[["y", "x"]]),
    "records": lambda: ROWS[["y", "x"]].to_records(index=False),
    "dataset": ROWS.to_xarray,
}


@pytest.mark.parametrize("form", POSITIONS)
@pytest.mark.parametrize("domain", [MASKED, bq.Points(ROWS.drop_duplicates())], ids=repr)
def test_positions_in_any_form(domain, form):
    converted, plain = (bq.value(at).observed(Y, noise=1) for at in (POSITIONS[form](), AT))
    np.testing.assert_allclose(
        compute_summary(domain, KERNEL, converted), compute_summary(domain, KERNEL, plain)
    )


def observe_ones(question):
    return question.observed(1, noise=1)


def compute_probability(domain, bound):
    return bq.sample(bq.Problem(domain, KERNEL), 10, random_seed=0).probability(bound)


def predict_quantile(domain, device):
    return bq.sample(bq.Problem(domain, KERNEL)).predictive(device=device).quantile(0.9)


def build_decision(**parts):
    return bq.Decision(bq.value(), bq.losses.Squared(), noise=1, **parts)


def build_problem(domain):
    return bq.Problem(domain, KERNEL, bq.value().observed(np.arange(domain.size) ** 2, noise=1))


def run_backtest(domain, table):
    curves = table.expand_dims("curve") if table.ndim > 1 else [table]
    return bq.backtest(
        build_problem(domain), build_decision(), curves, methods=["map"], random_seed=0
    )["loss"]


USES = {
    "action": lambda d, t: bq.risk(bq.sample(build_problem(d)), build_decision(), t),
    "weights": lambda d, t: bq.risk(bq.sample(build_problem(d)), build_decision(weights=t), 0),
    "outcome": lambda d, t: build_decision().score(np.arange(d.size), t, domain=d),
    "examples": lambda d, t: bq.erm(build_problem(d), build_decision(), 1, weights=t).values,
    "curves": run_backtest,
    "input noise": lambda d, t: (
        bq.invert(bq.sample(build_problem(d)), 3, noise=9, prior=t).probabilities
    ),
    "answers": lambda d, t: compute_summary(d, KERNEL, bq.value().observed(t, noise=1)),
    "noise": lambda d, t: compute_summary(d, KERNEL, bq.value().observed(1, noise=t)),
    "device": lambda d, t: predict_quantile(
        d, bq.devices.Censored(bq.devices.Gaussian(3), upper=t)
    ),
    "readings": lambda d, t: compute_summary(d, KERNEL, observe_ones(bq.value().noisy(t))),
    "sd": lambda d, t: compute_summary(d, bq.independent(t)),
    "template": lambda d, t: compute_summary(d, KERNEL.around(t)),
    "column": lambda d, t: compute_summary(d, bq.basis({"level": 1, "t": t}, sd=1)),
    "arithmetic": lambda d, t: compute_summary(d, KERNEL, observe_ones((bq.value() - t) / t)),
    "index": lambda d, t: compute_summary(d, KERNEL, observe_ones(bq.value()[t > 3])),
    "bound": lambda d, t: compute_probability(d, bq.value().between(upper=t)),
    "level": lambda d, t: compute_probability(d, bq.fuzzy.above(bq.value(), t, softness=t)),
    "function": lambda d, t: bq.value(AT).on(d)(t),
}


@pytest.mark.parametrize("use", USES)
def test_a_transposed_masked_table_equals_its_vector(use):
    vector = 1.0 + np.arange(MASKED.size)
    table = MASKED.label_values(vector).T
    assert table.dims == ("y", "x") and table.isnull().any()
    np.testing.assert_allclose(USES[use](MASKED, table), USES[use](MASKED, vector))


@pytest.mark.parametrize("use", ["sd", "column", "arithmetic", "bound", "readings"])
def test_a_missing_value_inside_the_domain_raises(use):
    with pytest.raises(ValueError, match="missing"):
        USES[use](PLANE, MASKED.label_values(np.ones(MASKED.size)))


def test_a_pivot_table_is_read_by_the_names_of_its_axes():
    vector = 1.0 + np.arange(PLANE.size)
    table = PLANE.label_values(vector).T.to_pandas()
    np.testing.assert_allclose(USES["answers"](PLANE, table), USES["answers"](PLANE, vector))


def test_examples_shaped_like_a_masked_grid():
    curves = np.random.default_rng(0).normal(size=(5, MASKED.size))
    tables = MASKED.label_values(curves, {"curve": None}).transpose("y", "curve", "x")
    np.testing.assert_allclose(
        *(compute_summary(MASKED, bq.like(each)) for each in (tables, curves))
    )


def test_lengths_by_axis_name():
    named, listed = bq.matern(1, {"y": 1, "x": 3}), bq.matern(1, [3, 1])
    data = bq.value(AT).observed(Y, noise=1)
    np.testing.assert_allclose(
        compute_summary(PLANE, named, data), compute_summary(PLANE, listed, data)
    )


def test_simulated_answers_keep_their_nodes_under_a_mask():
    grid = bq.Grid(x=range(4), mask=[False, True, True, True])
    data = bq.value().observed([9, 1, 2, 3], noise=0)
    truth, simulated = bq.simulate(bq.Problem(grid, bq.independent(1), data), random_seed=0)
    np.testing.assert_allclose(simulated.answers[0].y, truth[1:])


NAMES = ["north", "east", "south"]
EDGES = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
LEVELS = pd.Series([1.0, 2, 4], NAMES)


def compute_graph_summary(
    adjacency=EDGES, labels=NAMES, at=("east", "north", "east"), template=(1, 2, 4)
):
    prior = (bq.smooth(order=1, sd=1) & bq.independent(2)).around(template)
    data = bq.value(at).observed([3, 0, 1], noise=1)
    return compute_summary(bq.Graph(adjacency, labels), prior, data)


@pytest.mark.parametrize(
    "arguments",
    [
        {"adjacency": EDGES > 0},
        {"adjacency": sparse.lil_matrix(EDGES > 0)},
        {"adjacency": sparse.coo_array(EDGES + np.eye(3, dtype=np.uint8))},
        {"adjacency": pd.DataFrame(EDGES, NAMES, NAMES, "Int64")[sorted(NAMES)], "labels": None},
        {"labels": pd.Categorical(NAMES)},
        {"at": pd.Series(["east", "north", "east"], [2, 0, 1], "category")},
        {"at": xr.DataArray(["east", "north", "east"])},
        {"template": LEVELS[::-1]},
        {"template": dict(LEVELS[::-1])},
    ],
)
def test_a_graph_in_any_form(arguments):
    np.testing.assert_allclose(compute_graph_summary(**arguments), compute_graph_summary())


def test_basis_sds_align_by_name():
    prior = bq.basis({"a": 1, "b": AXIS}, sd=pd.Series({"b": 2, "a": 5}))
    belief = bq.sample(bq.Problem(bq.Grid(x=AXIS), prior))
    np.testing.assert_allclose(belief.sd(bq.coefficient(["a", "b"])), [5, 2])


def test_alternatives_and_weights_align_by_name():
    alternatives = pd.Series({"low": bq.independent(1), "high": bq.independent(1).around(3)})
    prior = bq.either(alternatives, pd.Series({"high": 3, "low": 1}))
    weights = bq.sample(bq.Problem(PLANE, prior)).weights
    assert weights.to_dict() == pytest.approx({"low": 0.25, "high": 0.75})


def test_points_from_a_dict_of_columns():
    sites = bq.Points({"east": [0, 1], "north": [5, 3]})
    assert bq.value({"north": 3, "east": 1}).on(sites)([7, 8]) == 8
