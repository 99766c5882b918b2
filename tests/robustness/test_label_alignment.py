"""Permuting a labelled argument leaves every result unchanged."""

import pickle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import bayesq as bq

NAMES = ["north", "mid", "south", "east", "west"]
DATES = pd.date_range("2024-03-29", periods=5, tz="Europe/Berlin")
GRAPH = bq.Graph(np.eye(5, k=1) + np.eye(5, k=-1), NAMES)
SITES = pd.DataFrame({"x": [0, 1, 3, 2, 5.0], "y": [1, 0, 2, 2, 4.0]}, index=[7, 3, 9, 4, 0])
PLANE = bq.Grid(store=["b", "a"], week=[1, 2, 4], mask=lambda s, w: (s == "b") | (w > 1))
ROWS = pd.Series([0.5, 3, 3, 1, 2], index=[4, 2, 0, 1, 3])


class Setting(NamedTuple):
    """A domain, a question of five entries, and an index that labels them."""

    domain: Any
    question: Any
    index: pd.Index


ON_NODES = {
    "text": Setting(GRAPH, bq.value(), pd.Index(NAMES)),
    "dates": Setting(bq.Grid(t=DATES, unit="1D"), bq.value(), DATES.tz_convert("Asia/Tokyo")),
    "axis name": Setting(bq.Grid(x=range(5)), bq.value(), pd.Index(range(5), name="x")),
    "site index": Setting(bq.Points(SITES), bq.value(), SITES.index),
    "two axes": Setting(
        PLANE, bq.value(), pd.MultiIndex.from_tuples(list(map(tuple, PLANE.nodes)))
    ),
}
ON_ENTRIES = ON_NODES | {
    "position labels": Setting(GRAPH, bq.value(NAMES[::-1]), pd.Index(NAMES[::-1])),
    "position index": Setting(bq.Grid(x=range(5)), bq.value(ROWS), ROWS.index),
    "interval index": Setting(bq.Grid(x=range(5)), bq.integral(ROWS, 4), ROWS.index),
}
VECTOR = np.array([2.0, 5, 1, 4, 3])
CURVES = np.random.default_rng(0).normal(size=(4, 5))
COVARIANCE = CURVES.T @ CURVES + np.eye(5)
PRIOR = bq.kernel(COVARIANCE)


class Labeller(NamedTuple):
    """Labels arrays with ``index`` and puts them in ``order``; without one it leaves them plain."""

    index: pd.Index
    order: Any = None

    def __call__(self, values, axes=(0,)):
        if self.order is None:
            return values
        table = pd.Series(values) if np.ndim(values) == 1 else pd.DataFrame(values)
        for axis in axes:
            table = table.set_axis(self.index, axis=axis).take(self.order, axis=axis)
        return table


def build_problem(setting, prior=PRIOR, data=None):
    data = setting.question.observed(VECTOR, noise=2) if data is None else data
    return bq.Problem(setting.domain, prior, data)


def sample_posterior(setting, prior=PRIOR, data=None):
    return bq.sample(build_problem(setting, prior, data), 50, random_seed=0)


def summarize_posterior(setting, prior=PRIOR, data=None):
    belief = sample_posterior(setting, prior, data)
    return np.r_[belief.mean(setting.question).values.ravel(), belief.log_evidence]


def observe_question(setting, question):
    return summarize_posterior(setting, data=question.observed(1, noise=1))


def build_decision(setting, loss=None, **options):
    return bq.Decision(setting.question, loss or bq.losses.Squared(), noise=1, **options)


def compute_action_and_risk(setting, loss=None, **options):
    belief, decision = sample_posterior(setting), build_decision(setting, loss, **options)
    action = bq.decide(belief, decision)
    return np.r_[action.values, bq.risk(belief, decision, action).value]


devices, losses, actions = bq.devices, bq.losses, bq.actions
PER_ENTRY = {
    "answers": lambda s, a: summarize_posterior(s, data=s.question.observed(a(VECTOR), noise=1)),
    "noise": lambda s, a: summarize_posterior(s, data=s.question.observed(1, noise=a(VECTOR))),
    "Gaussian": lambda s, a: summarize_posterior(
        s, data=s.question.observed(1, device=devices.Gaussian(a(VECTOR)))
    ),
    "noisy": lambda s, a: observe_question(s, s.question.noisy(a(VECTOR))),
    "arithmetic": lambda s, a: observe_question(s, (a(VECTOR) - s.question) / a(VECTOR**2)),
    "mask": lambda s, a: observe_question(s, s.question[a(VECTOR > 2)]),
    "bounds": lambda s, a: sample_posterior(s).probability(
        s.question.between(a(-VECTOR), a(VECTOR))
    ),
    "level": lambda s, a: sample_posterior(s).probability(
        bq.fuzzy.above(s.question, a(VECTOR), a(VECTOR))
    ),
    "predictive noise": lambda s, a: (
        sample_posterior(s).predictive(s.question, noise=a(VECTOR)).sd()
    ),
    "Linear": lambda s, a: compute_action_and_risk(s, losses.Linear(a(VECTOR), a(VECTOR**2))),
    "Pinball": lambda s, a: compute_action_and_risk(s, losses.Pinball(a(VECTOR / 6))),
    "Linex": lambda s, a: compute_action_and_risk(s, losses.Linex(a(VECTOR / 9))),
    "Threshold": lambda s, a: compute_action_and_risk(s, losses.Threshold(a(VECTOR), a(VECTOR), 1)),
    "weights": lambda s, a: compute_action_and_risk(s, losses.Linear(VECTOR, 1), weights=a(VECTOR)),
    "Bounded": lambda s, a: compute_action_and_risk(
        s, actions=actions.Bounded(a(VECTOR), a(VECTOR + 1))
    ),
    "Basis": lambda s, a: compute_action_and_risk(s, actions=actions.Basis(a(CURVES[:2].T))),
    "risk": lambda s, a: bq.risk(sample_posterior(s), build_decision(s), a(VECTOR)).value,
    "score": lambda s, a: build_decision(s).score(a(VECTOR), np.arange(5), domain=s.domain),
    "score answers": lambda s, a: build_decision(s).score(np.arange(5), a(VECTOR), domain=s.domain),
    "erm weights": lambda s, a: (
        bq.erm(build_problem(s), build_decision(s), 1, weights=a(VECTOR)).values
    ),
}
DEVICES = {
    "Poisson": lambda a: devices.Poisson(a(VECTOR)),
    "NegativeBinomial": lambda a: devices.NegativeBinomial(a(VECTOR), a(VECTOR**2)),
    "Binomial": lambda a: devices.Binomial(a(VECTOR)),
    "StudentT": lambda a: devices.StudentT(a(VECTOR), a(VECTOR + 2)),
    "Censored": lambda a: devices.Censored(devices.Poisson(), a(VECTOR - 1), VECTOR + 9),
}
PER_NODE = {
    "independent": lambda s, a: summarize_posterior(s, bq.independent(a(VECTOR))),
    "basis": lambda s, a: summarize_posterior(s, bq.basis(a(CURVES.T), 1)),
    "basis column": lambda s, a: summarize_posterior(s, bq.basis({"a": a(VECTOR), "b": 1}, 1)),
    "basis vector": lambda s, a: summarize_posterior(s, bq.basis(a(VECTOR), 1)),
    "kernel": lambda s, a: summarize_posterior(s, bq.kernel(a(COVARIANCE, (0, 1)))),
    "quadratic": lambda s, a: summarize_posterior(s, bq.quadratic(a(COVARIANCE, (0, 1)))),
    "like": lambda s, a: summarize_posterior(s, bq.like(a(CURVES, (1,)))),
    "around": lambda s, a: summarize_posterior(s, PRIOR.around(a(VECTOR))),
    "where": lambda s, a: summarize_posterior(s, PRIOR.where(a(VECTOR))),
    "linear": lambda s, a: observe_question(s, bq.linear(a(CURVES, (1,)))),
    "linear vector": lambda s, a: observe_question(s, bq.linear(a(VECTOR))),
    "on": lambda s, a: bq.linear(CURVES).on(s.domain)(a(VECTOR)),
    "start": lambda s, a: bq.find_map(
        build_problem(s, PRIOR.around(VECTOR) | PRIOR), start=a(VECTOR)
    ).mean(),
    "truth": lambda s, a: (
        bq.compare(
            build_problem(s), build_decision(s), methods=["map"], truth=a(VECTOR)
        ).table.true_risk
    ),
    "curves": lambda s, a: bq.backtest(
        build_problem(s), build_decision(s), a(CURVES, (1,)), methods=["map"], random_seed=0
    )["loss"],
}


def assert_permutation_invariant(compute, setting, seed):
    order = np.random.default_rng(seed).permutation(5)
    order = order[::-1] if (order == np.arange(5)).all() else order
    expected = compute(setting, Labeller(setting.index))
    assert_allclose(compute(setting, Labeller(setting.index, order)), expected, atol=1e-9)


@pytest.mark.parametrize("argument", PER_ENTRY)
def test_per_entry_arguments(argument):
    for seed, setting in enumerate(ON_ENTRIES.values()):
        assert_permutation_invariant(PER_ENTRY[argument], setting, [seed, *argument.encode()])


@pytest.mark.parametrize("argument", PER_NODE)
def test_per_node_arguments(argument):
    for seed, setting in enumerate(ON_NODES.values()):
        assert_permutation_invariant(PER_NODE[argument], setting, [seed, *argument.encode()])


@pytest.mark.parametrize("device", DEVICES)
def test_device_parameters(device):
    def compute_predictive_sd(setting, label):
        question = setting.question.sigmoid()
        return sample_posterior(setting).predictive(question, device=DEVICES[device](label)).sd()

    for seed, name in enumerate(["text", "position index"]):
        assert_permutation_invariant(compute_predictive_sd, ON_ENTRIES[name], seed)


def read_answers(domain, question, y):
    problem = bq.Problem(domain, bq.independent(1), question.observed(y, noise=0))
    return bq.sample(pickle.loads(pickle.dumps(problem))).mean(question).values.ravel()


LINE = bq.Grid(x=range(3))


@pytest.mark.parametrize(
    "index",
    [None, [10, 11, 12], [2, 3, 1], list("abc"), pd.date_range("2020", periods=3), [0, 1, 2]],
)
def test_unrelated_labels_match_by_position(index):
    assert_allclose(read_answers(LINE, bq.value(), pd.Series([5, 6, 7], index)), [5, 6, 7])


def test_the_nodes_of_a_grid_remember_their_index():
    table = pd.DataFrame({"x": [2, 0, 1], "y": [7, 5, 6]}).sort_values("x")
    assert_allclose(read_answers(bq.Grid(x=table.x), bq.value(), table.y[::-1]), [5, 6, 7])


def test_columns_and_operands_that_share_an_index_align():
    table = pd.DataFrame({"lo": [0, 1, 0], "hi": [1, 2, 2]}, index=list("pqr"))
    assert_allclose(bq.integral(table.lo, table.hi[::-1]).on(LINE)([0, 1, 2]), [0.5, 1.5, 2])
    assert_allclose((bq.value(table.hi) - bq.value(table.lo[::-1])).on(LINE)([0, 1, 4]), [1, 3, 4])


def test_tables_align_along_each_axis():
    grid = bq.Grid(store=["b", "a"], week=[1, 2])
    table = pd.DataFrame({"a": [4, 3], "b": [2, 1]}, index=pd.Index([2, 1], name="week"))
    for y in (table, table.T, xr.DataArray(table.rename_axis(columns="store")), table.stack()):
        assert_allclose(read_answers(grid, bq.value(), y), [1, 2, 3, 4])
    by_store = bq.independent(pd.Series({"a": 2, "c": 9, "b": 3}))
    assert_allclose(bq.sample(bq.Problem(grid, by_store)).sd(), [[3, 3], [2, 2]])


def test_a_labelled_adjacency_matrix_is_matched_to_the_labels():
    weights = np.abs(COVARIANCE) * (1 - np.eye(5))
    table = Labeller(pd.Index(NAMES), [3, 0, 4, 2, 1])(weights, (0, 1))
    assert_allclose(bq.Graph(table, NAMES).adjacency.toarray(), weights)


def test_a_header_of_numbers_holds_labels():
    for examples in (
        pd.DataFrame({2: [7, 8], 0: [1, 2], 1: [4, 5]}),
        pl.DataFrame({"2": [7, 8], "0": [1, 2], "1": [4, 5]}),
    ):
        assert_allclose(bq.sample(bq.Problem(LINE, bq.like(examples))).mean(), [1.5, 4.5, 7.5])


def test_alternatives_that_differ_only_in_labels_stay_distinct():
    first, second = (bq.independent(pd.Series(VECTOR, names)) for names in (NAMES, NAMES[::-1]))
    assert_allclose(bq.sample(bq.Problem(GRAPH, first | second)).given(1).sd(), VECTOR[::-1])


@pytest.mark.parametrize(
    ("domain", "question", "index", "message"),
    [
        (LINE, bq.value(), [2, 0, 1], r"to_numpy\(\).*rename_axis\('x'\)"),
        (LINE, bq.value(pd.Series([0, 1, 2], [2, 0, 1])), None, "default index"),
        (LINE, bq.value(), pd.Index([0, 1, 5], name="x"), "no label 2"),
        (GRAPH, bq.value(NAMES[:3]), ["mid", "north", "nowhere"], "no label 'south'"),
        (GRAPH, bq.value(NAMES[:2]), ["mid", "north", "mid"], "duplicate label 'mid'"),
        (GRAPH, bq.value(NAMES[:2]), ["mid", "north", "south"], "label 'south', which no entry"),
    ],
)
def test_ambiguous_missing_and_repeated_labels_raise(domain, question, index, message):
    with pytest.raises(ValueError, match=message):
        read_answers(domain, question, pd.Series([5, 6, 7], index))
