"""Objectives with several local minima: no simpler action may have a lower risk."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy import stats

import bayesq as bq
from bayesq import actions, costs, losses, risks
from tests.decisions.beliefs import build_sampled_belief


def sample_mixture(centers, weights, size=3, sd=0.1):
    prior = bq.either([bq.independent(sd).around(center) for center in centers], weights)
    return bq.sample(bq.Problem(bq.Grid(x=range(size)), prior), random_seed=0)


@pytest.mark.parametrize(
    ("centers", "weights", "level", "size", "space"),
    [
        ([0, 10], [96, 4], 0.95, 3, None),
        ([0, 10], [96, 4], 0.95, 80, None),
        ([0, 10, -7], [55, 25, 20], 0.5, 3, actions.Polynomial(1)),
        ([0, 10], [75, 25], 0.7, 8, actions.Integers()),
        ([0, 10], [75, 25], 0.7, 4, actions.Steps(2)),
        ([0, -10], [75, 25], 0.7, 4, actions.Budget(1)),
    ],
)
def test_quantile_ignores_components_beyond_its_level(centers, weights, level, size, space):
    belief = sample_mixture(centers, weights, size)
    decision = bq.Decision(
        bq.value(), losses.Squared(), noise=0, actions=space, risk=risks.Quantile(level)
    )
    # At the heaviest component's center, the loss within it is a scaled chi-squared variable.
    expected = 0.01 * stats.chi2.ppf(level * sum(weights) / weights[0], size) / size
    actual = bq.risk(belief, decision, bq.decide(belief, decision))
    assert actual.value == pytest.approx(expected, abs=4 * actual.se)


def test_quantile_compromises_between_the_components_that_it_needs():
    belief = sample_mixture([0, 2, 50], [48, 48, 4])
    decision = bq.Decision(bq.value(), losses.Squared(), noise=0, risk=risks.Quantile(0.95))
    assert bq.decide(belief, decision).values.mean() == pytest.approx(1, abs=0.03)


def test_modes_without_component_labels_are_found():
    rng = np.random.default_rng(0)
    draws = rng.normal(rng.choice([0, 10, 14], (2000, 1), p=[0.4, 0.3, 0.3]), 0.1, (2000, 3))
    decision = bq.Decision(bq.value(), losses.Absolute(), noise=0, risk=risks.Quantile(0.35))
    assert abs(bq.decide(build_sampled_belief(draws), decision).values).max() < 0.1


@pytest.mark.parametrize("risk", [risks.Quantile(0.99), risks.CVaR(0.99)], ids=repr)
def test_many_entries_do_not_overfit_the_draws(risk):
    """The mean is optimal for a symmetric Gaussian (Anderson 1955), so any shift is overfitting."""
    draws = np.random.default_rng(1).normal(size=(2000, 100))
    decision = bq.Decision(bq.value(), losses.Squared(), noise=0, risk=risk)
    action = bq.decide(build_sampled_belief(draws), decision).values
    assert np.mean(action**2) < 0.01  # half of the quantile's own Monte Carlo error at 500 draws


def test_redescending_loss_ignores_outlying_entries():
    means = np.r_[np.arange(7.0), -30, -30, -30]
    belief = bq.sample(bq.Problem(bq.Grid(x=range(10)), bq.independent(0.1).around(means)))
    loss = losses.Custom(lambda a, y: -np.exp(-((a - y) ** 2)))
    decision = bq.Decision(bq.value(), loss, noise=0, actions=actions.Polynomial(1))
    assert bq.decide(belief, decision).values == pytest.approx(np.arange(10), abs=1e-4)


def test_narrow_light_component_can_hold_the_optimum():
    prior = bq.either([bq.independent(3), bq.independent(0.001).around(1.37)], [99, 1])
    belief = bq.sample(bq.Problem(bq.Grid(x=[0]), prior))
    loss = losses.Custom(lambda a, y: -np.exp(-(((a - y) / 0.01) ** 2)))
    action = bq.decide(belief, bq.Decision(bq.value(), loss, noise=0))
    assert action.values == pytest.approx(1.37, abs=1e-3)


def test_custom_cost_with_a_distant_lower_basin():
    belief = bq.sample(bq.Problem(bq.Grid(x=range(3)), bq.independent(1)))
    cost = costs.Custom(lambda a: min(30 + np.mean(a**2), np.mean((a - 6) ** 2)))
    decision = bq.Decision(bq.value(), losses.Squared(), noise=0, cost=cost)
    assert bq.decide(belief, decision).values == pytest.approx([3, 3, 3], abs=1e-4)


def test_linear_custom_loss_is_bounded_by_a_budget():
    belief = bq.sample(bq.Problem(bq.Grid(x=range(3)), bq.independent(1).around([1, 3, 2])))
    loss, budget = losses.Custom(lambda a, y: -a * y), actions.Budget(1, lower=0)
    action = bq.decide(belief, bq.Decision(bq.value(), loss, noise=0, actions=budget))
    assert action.values == pytest.approx([0, 1, 0], abs=1e-6)


def test_coupled_integers_beyond_enumeration():
    means = np.array([0.2, 4.1, 4.6, 0.3, 5.7, 5.4, 0.4])
    belief = bq.sample(bq.Problem(bq.Grid(x=range(7)), bq.independent(0.5).around(means)))

    def compute_cost(a):
        return 0.8 * (np.diff(a) != 0).sum(axis=-1)

    decision = bq.Decision(bq.value(), losses.Squared(), noise=0, cost=costs.Custom(compute_cost))
    action = bq.decide(belief, replace(decision, actions=actions.Integers(0, 5))).values
    every = np.vstack([action, np.indices([6] * 7).reshape(7, -1).T])
    values = ((every - means) ** 2).mean(axis=1) + compute_cost(every)
    assert values[0] == pytest.approx(values.min())


@pytest.mark.parametrize(("size", "count"), [(6, 2), (17, 4)])
def test_selection_under_cvar_against_every_subset(size, count):
    rng = np.random.default_rng(size)
    draws = rng.normal(size=(80, 2)) @ rng.normal(size=(2, size)) + rng.normal(size=size)
    decision = bq.Decision(
        bq.value(), losses.Payoff(), noise=0, actions=actions.Select(count), risk=risks.CVaR(0.75)
    )
    selected = np.flatnonzero(bq.decide(build_sampled_belief(draws), decision).values)

    def compute_risk(subset):
        return np.sort(-draws[:, subset].sum(axis=1))[60:].mean()

    assert tuple(selected) == min(combinations(range(size), count), key=compute_risk)
