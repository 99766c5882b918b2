"""Beliefs at sites outside `Points`, against the same problem with those sites included."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from arviz_stats import mcse
from numpy.testing import assert_allclose

import bayesq as bq

SITES = pd.DataFrame(np.random.default_rng(0).uniform(0, 5, (40, 2)), columns=["x", "y"])
KNOWN, MIXED = SITES[:34], SITES.iloc[[39, 2, 34, 35, 36, 39, 37, 38]]
Y = np.sin(KNOWN.x) + KNOWN.y / 4
DATA = bq.value(KNOWN).observed(Y, noise=0.3)
ROUGH, SMOOTH = bq.kernel(pm.gp.cov.Matern32(2, 2)), bq.kernel(4 * pm.gp.cov.ExpQuad(2, 20))
PRIORS = {
    "rough": ROUGH,
    "nearly singular": SMOOTH,
    "low rank": bq.kernel(pm.gp.cov.Linear(2, [1, 1])),
    "template": ROUGH.around(lambda X: X[:, 0], scale=2),
    "sum": SMOOTH.named("trend") + ROUGH.around(1) + bq.independent(0.2),
    "mixture": ROUGH.around(1) | ROUGH | bq.kernel(pm.gp.cov.Matern52(2, 3)),
}


def solve_both(prior, data=DATA, infer=bq.sample, **options):
    return [infer(bq.Problem(bq.Points(X), prior, data, **options)) for X in (KNOWN, SITES)]


def assert_same_moments(found, expected, question):
    assert_allclose(found.mean(question), expected.mean(question), atol=1e-5)
    assert_allclose(found.sd(question), expected.sd(question), atol=1e-5)


@pytest.mark.parametrize("name", PRIORS)
def test_new_sites_equal_included_sites(name):
    found, expected = solve_both(PRIORS[name], beta=1.5)
    contrast = bq.value(SITES[34:37]) - 2 * bq.value(SITES[35:38].to_numpy()) + bq.value(KNOWN[:1])
    for question in (bq.value(MIXED), bq.value(MIXED).sum(), contrast):
        assert_same_moments(found, expected, question)
    assert_allclose(found.mean(bq.value(MIXED)).x, MIXED.x)
    assert_same_moments(pickle.loads(pickle.dumps(found)), expected, contrast)


def test_a_part_continues_by_its_own_kernel():
    found, expected = solve_both(PRIORS["sum"])
    assert_same_moments(found.part("trend"), expected.part("trend"), bq.value(MIXED))


def test_an_or_of_answers_keeps_each_alternative_with_its_kernel():
    first = bq.value(KNOWN[:1])
    data = [DATA, first.observed(0, noise=0.3) | first.observed(1, noise=0.3)]
    assert_same_moments(*solve_both(PRIORS["mixture"], data), bq.value(MIXED))


def test_one_of_several_functions():
    level, field = bq.Variable("level"), bq.Variable("field")
    data = (level + field(KNOWN)).observed(Y, noise=0.3)
    priors = {"level": bq.independent(3), "field": ROUGH}
    found, expected = (
        bq.sample(bq.Problem({"level": bq.Grid(k=[0]), "field": bq.Points(X)}, priors, data))
        for X in (KNOWN, SITES)
    )
    assert_same_moments(found, expected, level + field(MIXED))


def test_draws_are_joint_and_decisions_use_them():
    found, expected = solve_both(ROUGH)
    largest = [belief.draws(bq.value(MIXED).max()) for belief in (found, expected)]
    assert abs(largest[0].mean() - largest[1].mean()) < 4 * np.hypot(*map(mcse, largest))
    decision = bq.Decision(bq.value(MIXED), bq.losses.Linear(under=9, over=1), noise=0.3)
    assert_allclose(bq.decide(found, decision).values, bq.decide(expected, decision).values)
    tables = [
        bq.compare(each.problem, decision, methods=["map", "erm"], random_seed=0).table
        for each in (found, expected)
    ]
    assert_allclose(tables[0].risk, tables[1].risk, rtol=1e-4)


def test_calls_that_add_the_sites_keep_the_meaning_of_the_data():
    data = [bq.value().observed(Y[::-1], noise=0.3), bq.average().observed(1, noise=0.01)]
    problem = bq.Problem(bq.Points(KNOWN), ROUGH, data)
    total = (bq.value(KNOWN).sum() / 34).observed(1, noise=0.01)
    reference = bq.Problem(bq.Points(SITES), ROUGH, [DATA, total])
    found, expected = (bq.next_question(p, bq.value(MIXED), noise=1) for p in (problem, reference))
    assert_allclose(found.gain, expected.gain)
    more = bq.value(SITES[36:38]).observed([2, 0], noise=0.1)
    assert_same_moments(
        *(bq.sample(p.observe(more)) for p in (problem, reference)), bq.value(MIXED)
    )
    with pytest.raises(bq.NotApplicableError, match="list the new sites"):
        bq.next_question(problem, {"new": bq.value(MIXED), "all": bq.average()}, noise=1)


def test_a_regression_term_on_points():
    found, expected = (
        bq.sample(
            bq.Regression(
                "z ~ s(x, y)",
                KNOWN.assign(z=Y),
                priors={"s(x, y)": ROUGH, "noise": 0.3},
                domains={"s(x, y)": bq.Points(X)},
            )
        )
        for X in (KNOWN, SITES)
    )
    assert_same_moments(found, expected, bq.Response(MIXED))


@pytest.mark.slow
def test_unknown_length_and_level():
    length = bq.unknown("length", pm.LogNormal.dist(1, 0.5))
    prior = bq.kernel(pm.gp.cov.Matern32(2, length)).around(bq.unknown("level", pm.Normal.dist()))
    assert_same_moments(*solve_both(prior, infer=bq.laplace), bq.value(MIXED))
    options = {"draws": 200, "cores": 1, "random_seed": 0, "progressbar": False}
    beliefs = solve_both(prior, infer=lambda problem: bq.sample(problem, **options))
    for power in (1, 2):
        found, expected = (belief.draws(bq.value(MIXED)).rename("f") ** power for belief in beliefs)
        errors = abs(found.mean(["chain", "draw"]) - expected.mean(["chain", "draw"]))
        assert (errors < 4 * np.hypot(mcse(found), mcse(expected))).all()


@pytest.mark.parametrize(
    "prior",
    [
        bq.kernel(np.eye(34)),
        ROUGH & SMOOTH,
        ROUGH.around(Y),
        ROUGH.where(lambda X: X[:, 0]),
        ROUGH.centered() + SMOOTH,
        ROUGH | bq.independent(np.ones(34)),
        bq.local_either([0, 1], sd=1),
    ],
)
def test_a_prior_that_is_defined_only_on_the_sites_raises(prior):
    problem = bq.Problem(bq.Points(KNOWN), prior, DATA)
    with pytest.raises(ValueError, match="not a site"):
        bq.value(MIXED).on(problem.domain)


def test_data_and_transformed_functions_need_sites():
    belief, _ = solve_both(ROUGH)
    with pytest.raises(ValueError, match="not a site"):
        bq.Problem(belief.problem.domain, ROUGH, bq.value(MIXED).observed(0, noise=1))
    with pytest.raises(ValueError, match=r"value\(x\).exp\(\)"):
        belief.mean(bq.value(MIXED).of(bq.value().exp()))
    with pytest.raises(bq.SizeLimitError, match="batches"):
        belief.mean(bq.value(np.arange(12_000).reshape(-1, 2)))
