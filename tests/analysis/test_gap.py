"""ERM's generalization gap against closed forms, NumPy refits and simulation."""

import numpy as np
import pytest

import bayesq as bq

X = np.linspace(-1, 1, 21)
SQUARED = bq.Decision(bq.value(), bq.losses.Squared(), noise=1)


def build_line_problem(size, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.choice(X, size)
    y = 1 + 2 * x + rng.normal(size=size)
    prior = bq.basis(np.vander(X, 2), np.inf)
    return bq.Problem(bq.Grid(x=X), prior, bq.value(x).observed(y, noise=1)), x, y


def test_gap_of_a_mean_is_twice_the_variance_over_n():
    y = np.random.default_rng(0).normal(size=15)
    problem = bq.Problem(bq.Grid(x=[0]), None, bq.value([0] * 15).observed(y, noise=1))
    result = bq.generalization.erm_gap(problem, SQUARED, resamples=4000, random_seed=0)
    assert result.empirical_risk == pytest.approx(y.var())
    assert result.gap == pytest.approx(2 * y.var() / 15, abs=4 * result.gap_se)


def test_estimates_match_least_squares_on_the_same_resamples():
    problem, x, y = build_line_problem(30)
    counts = np.random.default_rng(1).multinomial(30, np.full(30, 1 / 30), 50)
    losses = np.array([(np.polyval(np.polyfit(x, y, 1, w=c**0.5), x) - y) ** 2 for c in counts])
    result = bq.generalization.erm_gap(problem, SQUARED, resamples=50, random_seed=1)
    assert result.gap == pytest.approx(losses.mean() - (counts * losses).mean(), rel=1e-6)
    expected = np.mean([losses[counts[:, i] == 0, i].mean() for i in range(30)])
    assert result.out_of_bag_risk == pytest.approx(expected, rel=1e-6)
    assert (result.dimension, result.risk_bound) == (2, np.inf)


def test_bound_exceeds_the_true_risk_and_tightens_with_data():
    bounds = [
        bq.generalization.erm_gap(
            build_line_problem(size)[0], SQUARED, resamples=2, max_loss=9, random_seed=0
        ).risk_bound
        for size in (10, 1_000, 50_000)
    ]
    assert 9 == bounds[0] > bounds[1] > bounds[2] > 1
    assert bounds[2] < 1.4


def test_function_class_sets_the_dimension_and_a_link_has_no_bound():
    problem, x, _ = build_line_problem(30)
    cubic = bq.Decision(bq.value(), bq.losses.Absolute(), noise=1, actions=bq.actions.Polynomial(3))
    smooth = bq.Problem(problem.domain, bq.matern(1, 1), problem.data)
    assert bq.generalization.erm_gap(smooth, cubic, resamples=2, random_seed=0).dimension == 4
    counts = bq.value(x).exp().observed(np.arange(30) % 4 + 1, device=bq.devices.Poisson())
    rate = bq.Decision(bq.value().exp(), bq.losses.Squared(), device=bq.devices.Poisson())
    linked = bq.Problem(problem.domain, bq.matern(1, 1), counts)
    result = bq.generalization.erm_gap(linked, rate, 1, resamples=5, max_loss=9, random_seed=0)
    assert np.isnan(result.risk_bound)
    assert result.out_of_bag_risk > 0


def test_threshold_is_scored_by_its_own_loss():
    y = np.array([-2.0, -1, 1, 2, 3])
    problem = bq.Problem(bq.Grid(x=[0]), None, bq.value([0] * 5).observed(y, noise=1))
    alarm = bq.Decision(bq.value(), bq.losses.Threshold(0, miss=1, false_alarm=1), noise=1)
    assert bq.generalization.erm_gap(problem, alarm, random_seed=0).empirical_risk == 0.4


def test_study_puts_the_estimates_beside_the_true_risk():
    prior, data = bq.basis(np.vander(X, 3), 1), bq.value().observed(0, noise=1)
    results = bq.study(
        bq.Problem(bq.Grid(x=X), prior, data),
        SQUARED,
        repeats=60,
        methods=["erm"],
        gap={"resamples": 30, "max_loss": 16},
        random_seed=0,
        progressbar=False,
    )
    means = bq.summarize(results).loc[21]
    erm = means.loc["erm"]
    # Least squares with 3 parameters on 21 fixed positions: 1 ∓ 3/21 in and out of sample.
    assert erm["empirical_risk"] == pytest.approx(18 / 21, abs=4 * erm["empirical_risk_se"])
    assert erm["true_risk"] == pytest.approx(24 / 21, abs=4 * erm["true_risk_se"])
    assert erm["bootstrap_risk"] == pytest.approx(24 / 21, abs=4 * erm["bootstrap_risk_se"])
    assert erm["risk_bound"] > erm["true_risk"]
    assert np.isnan(means.loc["bayes", "empirical_risk"])


@pytest.mark.parametrize("options", [{"resamples": 1}, {"max_loss": -1}, {"confidence": 95}])
def test_invalid_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        bq.generalization.erm_gap(build_line_problem(10)[0], SQUARED, **options)
