import pickle

import numpy as np
import pandas as pd
import pytest

import bayesq as bq

GRID = bq.Grid(x=range(8))
SINGLE_GAUSSIAN = bq.Problem(GRID, bq.matern(1, 4), bq.value(0).observed(0.5, noise=0.3))
BASE_PRIOR = bq.matern(0.3, 4)
MIXED = bq.Problem(GRID, BASE_PRIOR.around([0, 0, 2, 0, 0, 0, 3, 3]) | BASE_PRIOR)
POINT_ESTIMATE = bq.Decision(bq.value([6, 7]), bq.losses.Squared(), noise=0.2)
EARLY = bq.value(range(5))


def test_each_step_asks_the_best_question_and_decides_on_all_answers():
    calls = []
    inquiry = bq.ask(
        MIXED, EARLY, POINT_ESTIMATE, steps=2, noise=0.3, oracle=lambda x: calls.append(x) or x
    )
    assert calls == inquiry.table.asked[1:].tolist() == [2, 4]
    problem = MIXED
    for step, x in enumerate(calls, 1):
        assert bq.next_question(problem, EARLY, POINT_ESTIMATE, noise=0.3).index[0] == x
        belief = bq.sample(problem := problem.observe(bq.value(x).observed(x, noise=0.3)))
        action = bq.decide(belief, POINT_ESTIMATE)
        np.testing.assert_allclose(inquiry.actions[step].values, action.values)
        assert inquiry.table.risk[step] == pytest.approx(
            bq.risk(belief, POINT_ESTIMATE, action).value
        )
    assert inquiry.table.loss.isna().all()
    assert repr(pickle.loads(pickle.dumps(inquiry))).startswith("Inquiry(2 steps")


def test_a_truth_answers_through_the_device_and_scores_the_action():
    candidates = {"pair": bq.value([6, 7]), "area": bq.integral(0, 2)}
    options = {"steps": 2, "noise": 0, "policy": ["area", "pair"]}
    inquiry = bq.ask(SINGLE_GAUSSIAN, candidates, POINT_ESTIMATE, truth=lambda x: x, **options)
    assert inquiry.table.answer.tolist() == [None, 2, (6, 7)]
    losses = [np.mean((action.values - [6, 7]) ** 2) + 0.04 for action in inquiry.actions]
    np.testing.assert_allclose(inquiry.table.loss, losses)


def test_own_policies_repeats_and_missing_answers():
    options = {
        "steps": 3,
        "noise": 0.3,
        "policy": lambda belief, names: names[-1],
        "random_seed": 0,
    }
    assert bq.ask(SINGLE_GAUSSIAN, EARLY, POINT_ESTIMATE, **options).table.asked[1:].tolist() == [
        4,
        3,
        2,
    ]
    table = bq.ask(SINGLE_GAUSSIAN, EARLY, POINT_ESTIMATE, again=True, **options).table
    assert set(table.asked[1:]) == {4} and table.answer.nunique() == 3
    table = bq.ask(SINGLE_GAUSSIAN, EARLY, POINT_ESTIMATE, oracle=lambda x: None, **options).table
    np.testing.assert_allclose(table.risk, table.risk[0])


def test_oracle_answers_are_reported_after_an_exception():
    answers = iter([1.5, "broken"])
    with pytest.raises(TypeError, match=r"answers so far: \[\(4, 1.5\)\]"):
        bq.ask(
            SINGLE_GAUSSIAN,
            EARLY,
            POINT_ESTIMATE,
            steps=2,
            noise=0.3,
            oracle=lambda x: next(answers),
        )


def test_simulated_losses_match_risks_and_greedy_policy_reduces_risk():
    options = {"steps": 1, "noise": 0.3, "policies": ["risk", "random"], "random_seed": 0}
    results = bq.compare_policies(
        MIXED, EARLY, POINT_ESTIMATE, repeats=60, progressbar=False, **options
    )
    gaps = (results.loss - results.risk).groupby([results.policy, results.step])
    assert (gaps.mean().abs() < 4 * gaps.sem()).all()
    losses = results.pivot(index="repeat", columns=["step", "policy"], values="loss")
    assert losses[0, "risk"].equals(losses[0, "random"])
    saved = losses[1, "random"] - losses[1, "risk"]
    assert saved.mean() > 4 * saved.sem()
    alike = results[(results.step == 1) & (results.asked == 2)].groupby("repeat").answer
    assert alike.size().max() == 2 and alike.nunique().max() == 1


def test_real_curves_give_the_losses_of_a_backtest():
    curves = pd.DataFrame(np.random.default_rng(0).normal(size=(3, 8)), index=list("abc"))
    curves.loc["b", 7] = np.nan
    options = {"steps": 2, "noise": 0.3, "policies": {"fixed": [4, 1]}}
    results = bq.compare_policies(SINGLE_GAUSSIAN, EARLY, POINT_ESTIMATE, curves=curves, **options)
    fixed = SINGLE_GAUSSIAN.observe(bq.value([4, 1]).observed([0, 0], noise=0.3))
    last = results[results.step == 2]
    np.testing.assert_allclose(
        last.loss, bq.backtest(fixed, POINT_ESTIMATE, curves, methods=[]).loss
    )
    assert last.repeat.tolist() == list("abc")


@pytest.mark.slow
def test_results_are_independent_of_n_jobs():
    options = {"steps": 2, "noise": 0.3, "repeats": 3, "random_seed": 0, "progressbar": False}
    one, two = (
        bq.compare_policies(MIXED, EARLY, POINT_ESTIMATE, n_jobs=n, **options) for n in (1, 2)
    )
    pd.testing.assert_frame_equal(one, two)


@pytest.mark.slow
def test_chosen_hours_of_a_bike_day_have_less_loss_than_random_ones():
    days, hours = bq.datasets.bike_days().dropna(), list(range(24))
    is_test = np.arange(len(days)) % 3 == 0
    past, working = days.loc[~is_test, hours], days.working[~is_test]
    prior = bq.either(
        [bq.like(past[working]), bq.like(past[~working])], [working.sum(), (~working).sum()]
    )
    plan = bq.Decision(bq.value(hours[12:]), bq.losses.Pinball(0.9), noise=3)
    results = bq.compare_policies(
        bq.Problem(bq.Grid(hour=hours), prior),
        bq.value(hours[:12]),
        plan,
        steps=3,
        noise=3,
        policies=["risk", "random"],
        curves=days.loc[is_test, hours],
        random_seed=0,
        progressbar=False,
    )
    losses = results[results.step == 3].pivot(index="repeat", columns="policy", values="loss")
    assert losses["risk"].mean() < losses["random"].mean()


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (bq.ask, {"steps": 6}, ValueError, "again=True"),
        (bq.ask, {"policy": "best"}, ValueError, "A policy is one of"),
        (bq.ask, {"policy": [1]}, ValueError, "1 questions for 2 steps"),
        (bq.ask, {"policy": [1, 1]}, ValueError, "asked before"),
        (bq.ask, {"policy": "alternative"}, ValueError, "needs a prior with an OR"),
        (bq.ask, {"oracle": [1, 2]}, TypeError, "pass values as truth"),
        (bq.ask, {"oracle": abs, "truth": 0}, ValueError, "either oracle"),
        (bq.ask, {"oracle": lambda x: [1, 2]}, ValueError, "needs 1 answer"),
        (bq.compare_policies, {}, ValueError, "either repeats"),
        (bq.compare_policies, {"repeats": 1, "policies": [[1, 2]]}, TypeError, "in a dict"),
    ],
)
def test_invalid_arguments_raise(function, options, error, message):
    with pytest.raises(error, match=message):
        function(SINGLE_GAUSSIAN, EARLY, POINT_ESTIMATE, **{"steps": 2, "noise": 1} | options)


def test_dates_keep_their_time_zone_for_policy_and_oracle():
    days = pd.date_range("2024-03-28", periods=6, tz="Europe/Paris")
    problem = bq.Problem(bq.Grid(day=days, unit="1D"), bq.independent(1))
    guess = bq.Decision(bq.value(), bq.losses.Squared(), noise=0)
    plan = {"policy": ["2024-03-29", days[4]], "oracle": lambda date: date.day}
    inquiry = bq.ask(problem, bq.value(), guess, steps=2, noise=0, **plan)
    assert inquiry.table["asked"].tolist() == [None, days[1], days[4]]
    assert inquiry.actions[-1].values == pytest.approx([0, 29, 0, 0, 1, 0])
