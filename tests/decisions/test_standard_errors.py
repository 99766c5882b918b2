"""Standard errors of risks and regrets, by their coverage over independent runs."""

import numpy as np
import pymc as pm
import pytest
from scipy import signal, stats

import bayesq as bq
from bayesq import losses, risks
from bayesq.decisions.scoring import score_actions
from tests.decisions.beliefs import build_sampled_belief

SHORTAGE = losses.Linear(9, 1)
FUNCTIONALS = {
    "mean": (None, np.mean),
    "CVaR": (risks.CVaR(0.95), lambda t: np.sort(t)[int(0.95 * len(t)) :].mean()),
    "median": (risks.Quantile(0.5), np.median),
    "Quantile": (risks.Quantile(0.99), lambda t: np.quantile(t, 0.99)),
    "MeanVariance": (risks.MeanVariance(0.3), lambda t: t.mean() + 0.3 * t.var()),
}


def draw_chains(rng, size, draw_count=500):
    """Return four AR(1) chains with a standard normal margin, one after the other."""
    chains = signal.lfilter([0.8], [1, -0.6], rng.normal(size=(4, draw_count + 30, size)), axis=1)
    return build_sampled_belief(chains[:, 30:].reshape(-1, size), chains=4)


def check_coverage(estimates, expected):
    """Two standard errors must cover as often as 90% allows, without being twice too large."""
    values, errors = np.transpose(estimates)
    covered = np.sum(abs(values - expected) <= 2 * errors)
    assert covered >= stats.binom.ppf(0.001, len(values), 0.9)
    assert np.median(errors) < 2 * np.sqrt(np.mean((values - expected) ** 2))


@pytest.mark.parametrize("name", FUNCTIONALS)
@pytest.mark.parametrize("repeats", [25, pytest.param(300, marks=pytest.mark.slow)])
def test_risk_and_regret_cover(name, repeats):
    rng, (functional, reduce_totals) = np.random.default_rng(0), FUNCTIONALS[name]
    decision = bq.Decision(bq.value(), SHORTAGE, noise=0, risk=functional)
    levels, answers = {"best": 1.3, "near": 1.31, "far": 0.8}, rng.normal(size=(1_000_000, 2))
    expected = {key: reduce_totals(SHORTAGE(a, answers).mean(axis=1)) for key, a in levels.items()}
    runs = [score_actions(draw_chains(rng, 2), decision, levels) for _ in range(repeats)]
    check_coverage([run.estimate_risk("best") for run in runs], expected["best"])
    for key in ("near", "far"):
        regrets = [run.estimate_regret(key, "best") for run in runs]
        check_coverage(regrets, expected[key] - expected["best"])


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONALS)
def test_risk_of_the_chosen_action_covers(name):
    """With 60 entries and 2,000 correlated draws, the in-sample risk would be far too low."""
    rng, (functional, reduce_totals) = np.random.default_rng(1), FUNCTIONALS[name]
    decision = bq.Decision(bq.value(), SHORTAGE, noise=0, risk=functional)
    answers, errors = rng.normal(size=(100_000, 60)), []
    for _ in range(20):
        belief = draw_chains(rng, 60)
        action = bq.decide(belief, decision).values
        value, se = bq.risk(belief, decision, action)
        errors.append((value - reduce_totals(SHORTAGE(action, answers).mean(axis=1)), se))
    check_coverage(errors, 0)


@pytest.mark.slow
def test_quantile_risk_agrees_with_an_independent_run():
    prior = bq.matern(bq.unknown("sd", pm.LogNormal.dist(0, 0.1)), 2)
    problem = bq.Problem(bq.Grid(x=range(168)), prior, bq.value([0]).observed(0, noise=1))
    first, second = (bq.sample(problem, cores=1, random_seed=seed) for seed in (0, 1))
    decision = bq.Decision(bq.value(), SHORTAGE, noise=0.3, risk=risks.Quantile(0.99))
    action = bq.decide(first, decision)
    actual, expected = bq.risk(first, decision, action), bq.risk(second, decision, action)
    assert abs(actual.value - expected.value) < 4 * np.hypot(actual.se, expected.se)


def test_chosen_action_is_scored_on_held_out_draws():
    draws = np.random.default_rng(2).normal(size=(100, 400))
    belief, decision = (
        build_sampled_belief(draws),
        bq.Decision(bq.value(), losses.Squared(), noise=0),
    )
    folds = draws.reshape(4, 25, -1)
    expected = np.mean(
        [(folds[k] - np.delete(folds, k, 0).mean(axis=(0, 1))) ** 2 for k in range(4)]
    )
    action = bq.decide(belief, decision)
    assert bq.risk(belief, decision, action).value == pytest.approx(expected)
    assert bq.risk(belief, decision, action.values.round(4)).value == pytest.approx(expected)
    assert bq.risk(belief, decision, 0).value == pytest.approx(np.mean(draws**2))


def test_quantile_at_an_atom_boundary_has_an_error():
    draws = np.random.default_rng(3).normal(size=(2000, 1))
    decision = bq.Decision(bq.value(), losses.Threshold(0), noise=0, risk=risks.Quantile(0.5))
    # A replicate's median loss is 0 or 1, as its fraction of positive answers crosses one half.
    probability = stats.beta.cdf(0.5, np.sum(draws > 0), np.sum(draws <= 0))
    actual = bq.risk(build_sampled_belief(draws), decision, 0).se
    assert actual == pytest.approx(np.sqrt(probability * (1 - probability)), abs=3 * 0.5 / 200**0.5)


@pytest.mark.parametrize("functional", [None, risks.CVaR(0.9), risks.MeanVariance(1)], ids=repr)
def test_heavy_tails_raise(functional):
    belief = build_sampled_belief(np.random.default_rng(4).lognormal(0, 3, (4000, 1)), chains=4)
    decision = bq.Decision(bq.value(), losses.Squared(), noise=0, risk=functional)
    with pytest.raises(bq.ConvergenceError, match="tails too heavy"):
        bq.risk(belief, decision, 1)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (losses.Threshold(4.2, miss=10), 10 * stats.norm.sf(4.2 / np.hypot(1, 0.3))),
        (
            losses.EpsilonInsensitive(4),
            2 * stats.norm(0, np.hypot(1, 0.3)).expect(lambda y: y - 4, lb=4),
        ),
    ],
    ids=["Threshold", "EpsilonInsensitive"],
)
def test_rare_losses_of_light_tailed_answers_are_covered(loss, expected):
    rng, decision = np.random.default_rng(6), bq.Decision(bq.value(), loss, noise=0.3)
    runs = [
        score_actions(build_sampled_belief(rng.normal(size=(4000, 1))), decision, {0: 0})
        for _ in range(40)
    ]
    values, errors = np.transpose([run.estimate_risk(0) for run in runs])
    assert np.sum(abs(values - expected) <= 2 * errors) >= stats.binom.ppf(0.001, 40, 0.9)


def test_regret_between_near_quantiles_is_estimated():
    """Its terms are constant except in a few draws, which is no heavy tail."""
    rng, loss = np.random.default_rng(7), losses.Linear(499, 1)
    decision, levels = bq.Decision(bq.value(), loss, noise=0), {"best": 2.88, "low": 2.6}
    best, low = (stats.norm.expect(lambda y, a=a: loss(a, y)) for a in levels.values())
    runs = [score_actions(draw_chains(rng, 1, 1000), decision, levels) for _ in range(40)]
    check_coverage([run.estimate_regret("low", "best") for run in runs], low - best)


def test_compare_gives_the_reason_for_a_risk_that_draws_cannot_estimate():
    counts = bq.value([0]).exp().observed([5], device=bq.devices.Poisson())
    problem = bq.Problem(bq.Grid(x=range(2)), bq.independent(3), counts)
    decision = bq.Decision(bq.value([1]).exp(), losses.Squared(), device=bq.devices.Poisson())
    result = bq.compare(problem, decision, methods=["map-mir"], cores=1, random_seed=0)
    assert result.table["risk"].isna().all() and "tails too heavy" in str(result)
    assert set(result.actions) == {"bayes", "map-mir"}


def test_moderate_tails_and_quantiles_of_heavy_tails_are_estimated():
    z = np.random.default_rng(5).normal(size=(4000, 1))
    mean = bq.Decision(bq.value(), losses.Absolute(), noise=0)
    actual = bq.risk(build_sampled_belief(np.exp(1.5 * z)), mean, 0)
    assert actual.value == pytest.approx(np.exp(1.5**2 / 2), abs=3 * actual.se)
    quantile = bq.Decision(bq.value(), losses.Absolute(), noise=0, risk=risks.Quantile(0.9))
    actual = bq.risk(build_sampled_belief(np.exp(6 * z)), quantile, 0)
    assert actual.value == pytest.approx(stats.lognorm.ppf(0.9, 6), abs=3 * actual.se)


def test_heavy_tails_have_a_closed_form_or_raise_on_an_exact_belief():
    belief, rate = bq.sample(bq.Problem(bq.Grid(x=[0]), bq.independent(3))), bq.value().exp()
    actual = bq.risk(belief, bq.Decision(rate, losses.Squared(), noise=0), 0)
    assert actual == pytest.approx((np.exp(18), 0), rel=1e-6)
    custom = bq.Decision(rate, losses.Custom(lambda a, y: (a - y) ** 2), noise=0)
    with pytest.raises(bq.ConvergenceError, match="may be infinite"):
        bq.risk(belief, custom, 0)
