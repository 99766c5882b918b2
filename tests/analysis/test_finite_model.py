import dataclasses
import itertools
import pickle

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

from bayesq.analysis.generalization import FiniteModel

COIN = {"fair": {0: 0.5, 1: 0.5}, "bent": {0: 0.1, 1: 0.9}}


@pytest.fixture
def noisy():
    return FiniteModel.product({"a": COIN, "b": COIN}, knowledge=[4, 1, 2, 3])


def test_update_and_evidence_are_binomial():
    bias = np.array([0.2, 0.5, 0.7])
    prior = np.array([0.5, 0.3, 0.2])
    model = FiniteModel({"toss": pd.DataFrame({"H": bias, "T": 1 - bias})}, prior)
    after = model.observe("toss", *"HHT").observe("toss", "H", None, np.nan, pd.NA)
    joint = prior * bias**3 * (1 - bias)
    np.testing.assert_allclose(after.knowledge, joint / joint.sum())
    assert after.log_evidence == pytest.approx(np.log(joint.sum()))
    assert after.predict("toss")["H"] == pytest.approx(joint @ bias / joint.sum())
    np.testing.assert_allclose(model.knowledge, prior)


def test_long_data_do_not_underflow_a_state_probability():
    model = FiniteModel({"toss": {"heads only": 1, "fair": {0: 0.5, 1: 0.5}}})
    assert model.observe("toss", *[1] * 5000).observe("toss", 0).knowledge["fair"] == 1


def test_tables_and_knowledge_match_by_label():
    a = pd.DataFrame({"y": [0.1, 0.8], "n": [0.9, 0.2]}, index=["s", "t"])
    model = FiniteModel({"a": a, "b": a.iloc[::-1, ::-1]}, knowledge={"t": 3, "s": 1})
    pd.testing.assert_frame_equal(model["a"].table, model["b"].table)
    assert model.predict("b")["y"] == pytest.approx(0.625)


def test_levels_of_the_knowledge_match_by_name(noisy):
    swapped = noisy.with_knowledge(noisy.knowledge.swaplevel())
    pd.testing.assert_series_equal(swapped.knowledge, noisy.knowledge)


def test_a_dataframe_gives_deterministic_answers():
    model = FiniteModel(pd.DataFrame({"sky": ["grey", "blue", "grey"], "rain": [1, 0, 0]}))
    assert model.observe("sky", "grey").predict("rain").to_dict() == pytest.approx({0: 0.5, 1: 0.5})


def test_arithmetic_matches_a_loop_over_all_readings(noisy):
    a, b = noisy["a"], noisy["b"]
    table = (1 - a * (b + np.int64(2)) + abs(-a)).table
    for state in noisy.states:
        expected = pd.Series(0.0, index=table.columns)
        first, second = COIN[state[0]], COIN[state[1]]
        for y, z, again in itertools.product([0, 1], repeat=3):
            expected[1 - y * (z + 2) + again] += first[y] * second[z] * first[again]
        np.testing.assert_allclose(table.loc[state], expected)


def test_repeats_are_fresh_readings_in_one_state(noisy):
    a = noisy["a"]
    total = sum([a] * 30).table.loc[("bent", "fair")]
    np.testing.assert_allclose(total, stats.binom(30, 0.9).pmf(range(31)))
    np.testing.assert_allclose(a.repeat(3).apply(sum).table, (a + a + a).table)
    at_once = noisy.observe(noisy.together("a", "a", "b"), (1, 0, 1))
    np.testing.assert_allclose(at_once.knowledge, noisy.observe(a, 1, 0).observe("b", 1).knowledge)
    assert (2 * a).answers == (0, 2)
    assert ((a + a) / 2).answers == (0, 0.5, 1)


def test_input_and_output_noise(noisy):
    shaky = noisy.input_noise({"a": 3, noisy["b"]: 1})
    assert shaky.table.loc[("bent", "fair"), 1] == pytest.approx(0.75 * 0.9 + 0.25 * 0.5)
    assert noisy.input_noise({"a": 1, "b": 0}).basis == {"a"}
    flips = {0: {0: 0.8, 1: 0.2}, 1: {1: 1.0}}
    for channel in (flips, flips.get, pd.DataFrame([[0, 1], [0.8, 0.2]], index=[1, 0])):
        assert noisy["a"].noisy(channel).table.loc[("bent", "fair"), 0] == pytest.approx(0.08)


def test_an_answer_chooses_the_next_question(noisy):
    chain = noisy["a"].then({0: noisy["a"], 1: noisy["b"]})
    expected = {(0, 0): 0.01, (0, 1): 0.09, (1, 0): 0.45, (1, 1): 0.45}
    assert chain.table.loc[("bent", "fair")].to_dict() == pytest.approx(expected)


def test_a_direct_device_is_more_informative_than_two_readings():
    def shake(y):
        return {y - 1: 0.25, y: 0.5, y + 1: 0.25}

    model = FiniteModel.product({x: {m: shake(m) for m in range(3)} for x in "ab"})
    a, b = model["a"], model["b"]
    direct = (a.mean() + b.mean()).noisy(shake)
    for question, variance in [(direct, 0.5), (a + b, 1.0)]:
        row = question.table.loc[(1, 2)]
        assert row @ (row.index - 3) ** 2 == pytest.approx(variance)
    assert model.mutual_information(direct) > model.mutual_information(a + b)


@pytest.mark.parametrize(
    ("scale", "offset"), [(0.1, 0), (1 / 3, 0), (1e-9, 0), (1e9 / 7, 0), (0.1, 1e9), (1 / 3, 100)]
)
def test_rounding_does_not_split_an_answer(scale, offset):
    def predictions(values):
        model = FiniteModel.product(dict.fromkeys("abc", values))
        a, b, c = (model[x] for x in "abc")
        return [model.predict(q).to_numpy() for q in (a + b, a - b + c, (a - b) * (b - c))]

    whole = np.arange(5)
    for got, expected in zip(predictions(offset + scale * whole), predictions(whole), strict=True):
        np.testing.assert_allclose(got, expected)


def test_float_answers_are_found_as_typed():
    model = FiniteModel.product({"a": [0.1, 0.3], "b": [0.0, 0.2]})
    total = model["a"] + model["b"]
    assert total.answers == (0.1, 0.3, 0.5)
    assert model.observe(total, 0.1 + 0.2).predict("a")[0.1] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("values", "answer"),
    [
        (np.float32([0.1, 0.2]), 0.1),
        (np.float32([0.1, 0.2]), np.float32(0.1)),
        (pd.Categorical(["x", "y"]), "x"),
        (pd.date_range("2020", periods=2), pd.Timestamp("2020")),
        ([(0, 1), "other"], (0, 1)),
    ],
)
def test_answers_may_be_of_any_kind(values, answer):
    for model in (FiniteModel({"a": values}), FiniteModel.product({"a": values})):
        assert model.observe("a", answer).knowledge.tolist() == [1, 0]


def test_mutual_information_of_a_binary_channel():
    model = FiniteModel({"bit": [0, 1]})
    heard = model["bit"].noisy(lambda y: {y: 0.9, 1 - y: 0.1})
    capacity = np.log(2) - stats.entropy([0.9, 0.1])
    assert model.mutual_information(heard) == pytest.approx(capacity)
    assert model.mutual_information("bit", heard) == pytest.approx(capacity)
    twice = np.log(2) - stats.entropy([0.82, 0.18])
    assert model.mutual_information(heard, heard) == pytest.approx(twice)


def test_models_are_immutable_and_picklable(noisy):
    question = noisy["a"] + noisy["b"]
    after = noisy.observe(question, 1)
    copy = pickle.loads(pickle.dumps(after))
    table = question.table
    table.iloc[:] = 0
    table.index.names = ["x", "y"]
    pd.testing.assert_series_equal(copy.predict(question), after.predict(question))
    assert copy.predict(question).sum() == pytest.approx(1)
    assert after.states.names == ["a", "b"]
    assert repr(copy) == "FiniteModel(states=4, basis=['a', 'b'], readings=1)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        after.knowledge = None


def test_pymc_density_is_the_exact_update(noisy):
    after = noisy.observe(noisy["a"] + noisy["b"], 2, 1).observe("a", 0)
    logp = after.to_pymc().compile_logp(mode="FAST_COMPILE")
    joint = [logp({"state": i}) for i in range(4)]
    np.testing.assert_allclose(special.softmax(joint), after.knowledge)
    assert special.logsumexp(joint) == pytest.approx(after.log_evidence)


@pytest.mark.slow
def test_pymc_samples_when_the_data_rule_out_the_likeliest_state():
    model = FiniteModel.product({"a": [0, 1], "b": [0, 1]}, knowledge=[10, 1, 3, 2])
    after = model.observe(model["a"] + model["b"], 1)
    idata = pm.sample(
        2000, tune=100, chains=2, cores=1, model=after.to_pymc(), random_seed=0, progressbar=False
    )
    state = idata.posterior["state"]
    assert set(np.unique(state)) == {1, 2}
    error = az.mcse(idata)["state"].item()
    assert (state == 2).mean().item() == pytest.approx(0.75, abs=4 * error)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: FiniteModel({}), ValueError, "one or more"),
        (lambda m: FiniteModel([1, 2]), TypeError, "dict"),
        (lambda m: FiniteModel({"a": 3}), TypeError, "DataFrame of probabilities"),
        (lambda m: FiniteModel({"a": []}), ValueError, "empty"),
        (lambda m: FiniteModel({"a": [1, None]}), ValueError, "missing"),
        (lambda m: FiniteModel({"a": [[0.5, 0.5], [1, 0]]}), TypeError, "DataFrame"),
        (lambda m: FiniteModel({"a": {"s": {0: 0.5, 1: 0.4}}}), ValueError, "'s' sums to 0.9"),
        (lambda m: FiniteModel({"a": {"s": {0: 2, 1: -1}}}), ValueError, "positive"),
        (lambda m: FiniteModel({"a": [0, 1], "b": [0]}), ValueError, "lacks"),
        (lambda m: FiniteModel({"a": [0], "b": [0, 1]}), ValueError, "no pure states"),
        (lambda m: FiniteModel.product({"a": [0, 0]}), ValueError, "repeats"),
        (lambda m: FiniteModel.product(dict.fromkeys(range(80), (0, 1))), ValueError, "limit"),
        (lambda m: m.with_knowledge([1, 2]), ValueError, "each of the 4"),
        (lambda m: m.with_knowledge([0] * 4), ValueError, "rules out"),
        (lambda m: m["c"], ValueError, "none of the basis"),
        (lambda m: m.predict(["a", "b"]), TypeError, "together"),
        (lambda m: m.observe("a", 7), ValueError, "possible answers are"),
        (lambda m: m.observe("a", [0, 1]), TypeError, r"\*answers"),
        (lambda m: m.observe("a"), TypeError, "needs an answer"),
        (lambda m: m.observe(m["a"].mean(), 0.5, 0.9), ValueError, "still possible"),
        (lambda m: m.predict(FiniteModel({"a": [0, 1, 0, 1]})["a"]), ValueError, "belongs to"),
        (lambda m: m["a"].repeat(10**9), ValueError, "at most 20"),
        (lambda m: m["a"].repeat(2) + 1, TypeError, "not all numbers"),
        (lambda m: m["a"] + "b", TypeError, "question or a number"),
        (lambda m: m["a"].then({0: m["b"]}), ValueError, r"answers \[1\]"),
        (lambda m: m["a"].then(lambda y: "b"), TypeError, "FiniteQuestion"),
        (lambda m: m["a"].noisy(0.1), TypeError, "dict or a function"),
        (lambda m: m["a"].repeat(10).repeat(2), ValueError, "limit"),
        (lambda m: m.input_noise({"a": 0}), ValueError, "not all zero"),
        (lambda m: m["a"] or m["b"], TypeError, "neither true nor false"),
        (lambda m: m["a"] / 0, ValueError, "by zero"),
        (lambda m: m.rank([]), ValueError, "empty"),
    ],
)
def test_invalid_arguments_raise(noisy, call, error, message):
    with pytest.raises(error, match=message):
        call(noisy)
