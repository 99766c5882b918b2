"""Smooth terms and group effects, fitted and extended, against dense Gaussian formulas."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

import bayesq as bq
from tests import dense
from tests.regression.tables import simulate_table

TABLE = simulate_table()
NODES = np.linspace(0, 2, 11)
KNOWN = {"noise": 0.3, "Intercept": bq.independent(2)}
DOMAINS = {"s(x)": bq.Grid(x=NODES)}


def assert_predicts(belief, table, expected, rows):
    """``rows`` maps the dense posterior's vector to the expected response of ``table``."""
    sd = np.sqrt(np.einsum("ij,jk,ik->i", rows, expected.covariance, rows))
    assert_allclose(belief.mean(bq.Response(table)), rows @ expected.mean, atol=1e-6)
    assert_allclose(belief.sd(bq.Response(table)), sd, atol=1e-6)
    assert belief.log_evidence == pytest.approx(expected.log_evidence, abs=1e-6)
    draws = belief.draws(bq.Response(table)).to_numpy().reshape(-1, len(sd)) / sd
    covariance = rows @ expected.covariance @ rows.T / sd / sd[:, None]
    assert_allclose(draws.mean(axis=0), rows @ expected.mean / sd, atol=4 / np.sqrt(len(draws)))
    assert_allclose(np.cov(draws.T), covariance, atol=4 * np.sqrt(2 / len(draws)))


@pytest.mark.parametrize("templates", [[np.zeros_like], [np.sin, lambda x: 3 - x**2]])
def test_a_smooth_term_is_centered_and_extrapolated_by_its_concept(templates):
    prior = bq.either([bq.matern(1, 0.8).around(template) for template in templates])
    problem = bq.Regression("y ~ s(x)", TABLE, priors=KNOWN | {"s(x)": prior}, domains=DOMAINS)
    belief, wide = bq.sample(problem, 500, random_seed=0), np.linspace(-1, 3, 21)

    def build_rows(x):
        mean = dense.build_interpolation_matrix(wide, TABLE.x).mean(axis=0)
        return np.column_stack([np.ones(len(x)), dense.build_interpolation_matrix(wide, x) - mean])

    covariance = linalg.block_diag(4, dense.compute_matern_covariance(wide, 1, 0.8))
    priors = [(np.r_[0, template(wide)], covariance) for template in templates]
    expected = dense.compute_posterior(priors, build_rows(TABLE.x), TABLE.y, 0.3)
    x = [-0.9, -0.1, 1.0, 2.1, 2.6, 3.0]
    assert_predicts(belief, {"x": x}, expected, build_rows(x))
    assert belief.mean(bq.Variable("s(x)")(TABLE.x)).mean() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("formula", ["y ~ s(x)", "y ~ s(x, by=z)", "y ~ s(x, by=g)"])
def test_the_default_smooth_prior_is_normalized(formula):
    label = formula.removeprefix("y ~ ")
    priors = KNOWN | {f"{label}_sd": 0.7}
    problem = bq.Regression(formula, TABLE, priors=priors, domains={label: DOMAINS["s(x)"]})
    prior = bq.sample_prior(problem).posterior.groups[0]
    root = prior.basis.dot(
        prior.factorization.apply_covariance_root(np.eye(prior.factorization.free_count))
    )[: problem.domain.size]
    rows = bq.Response(TABLE).on(problem.domain)(np.eye(problem.domain.size)).T
    expected = dense.compute_posterior([(0, root @ root.T)], rows, TABLE.y, 0.3)
    assert bq.sample(problem).log_evidence == pytest.approx(expected.log_evidence, abs=1e-6)


def test_extrapolation_equals_a_fit_on_a_wider_grid():
    priors, new = KNOWN | {"s(x)": bq.smooth(order=2, sd=3)}, {"x": [-3, -0.05, 1, 2.5, 7]}
    narrow, wide = (
        bq.sample(bq.Regression("y ~ s(x)", TABLE, priors=priors, domains={"s(x)": bq.Grid(x=x)}))
        for x in (NODES, np.linspace(-4, 8, 61))
    )
    assert_allclose(narrow.predict(new).mean(), wide.predict(new).mean(), rtol=1e-7)
    assert_allclose(narrow.predict(new).sd(), wide.predict(new).sd(), rtol=1e-7)


def test_correlated_effects_and_new_levels():
    sds, correlation = np.array([0.5, 0.3, 0.2]), np.eye(3)
    correlation[[0, 0, 1], [1, 2, 2]] = 0.6, -0.3, 0.6 * -0.3 + 0.5 * np.sqrt(0.64 * 0.91)
    priors = KNOWN | {f"{name}|h_sd": sd for name, sd in zip("1xz", sds, strict=True)}
    priors |= {"corr(1|h, x|h)": 0.6, "corr(1|h, z|h)": -0.3, "corr(x|h, z|h; 1|h)": 0.5}
    belief = bq.sample(bq.Regression("y ~ (x + z|h)", TABLE, priors=priors), 500, random_seed=0)

    def build_rows(table):
        levels = np.eye(10)[table.h]
        effects = [levels * np.c_[values] for values in (np.ones(len(table)), table.x, table.z)]
        return np.column_stack([np.ones(len(table)), *effects])

    block = (correlation + np.triu(correlation, 1).T) * sds * sds[:, None]
    covariance = linalg.block_diag(4, np.kron(block, np.eye(10)))
    expected = dense.compute_posterior([(0, covariance)], build_rows(TABLE), TABLE.y, 0.3)
    new = pd.DataFrame({"h": [9, 3, 8, 9], "x": [0, 1, 2, 1.5], "z": [1, 0, -2, 1]})
    assert_predicts(belief, new, expected, build_rows(new))
    assert_allclose(belief.mean(bq.Variable("x|h")).sel(h=range(8)), expected.mean[11:19])


FORMULA = "y ~ scale(z) * g + s(x, by=g) + s(x, z, k=25) + (z|h)"
SCALES = {"noise": 0.3, "s(x, by=g)_sd": 0.5, "s(x, z)_sd": 0.2, "1|h_sd": 0.5, "z|h_sd": 0.1}
NEW = pd.DataFrame(
    {"x": [1, 2.5, -0.2, 0.5], "z": [0, 1, 9, 2], "g": list("abca"), "h": [1, 2, 30, 31]}
)


def predict_moments(table, new, priors=SCALES):
    problem = bq.Regression(FORMULA, table, priors=priors | {"corr(1|h, z|h)": 0.2})
    predictive = pickle.loads(pickle.dumps(bq.sample(problem))).predict(new)
    return np.array([predictive.mean(), predictive.sd()])


@pytest.fixture(scope="module")
def expected_moments():
    return predict_moments(TABLE, NEW)


def test_a_row_does_not_depend_on_the_other_rows(expected_moments):
    for rows in ([0], [1], [3, 2]):
        assert_allclose(predict_moments(TABLE, NEW.iloc[rows]), expected_moments[:, rows], 1e-6)


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table.sample(frac=1, random_state=0),
        lambda table: pl.DataFrame(table.to_dict("list")),
        lambda table: table.convert_dtypes().set_index("h"),
        lambda table: pd.concat([table, table.assign(y=np.nan, x=np.nan, g="d")]),
    ],
    ids=["shuffled", "polars", "nullable", "missing responses"],
)
def test_the_container_and_row_order_do_not_matter(convert, expected_moments):
    assert_allclose(predict_moments(convert(TABLE), NEW), expected_moments, rtol=1e-6)


@pytest.mark.parametrize("as_dates", [False, True])
def test_units_do_not_matter(as_dates, expected_moments):
    def convert(table):
        dates = pd.Timestamp("2020-01-01", tz="Europe/Paris") + pd.to_timedelta(table.x * 400, "D")
        return table.assign(x=dates if as_dates else 1e-6 * table.x + 5e-4, z=1e5 * table.z)

    priors = {name: 1e4 * sd for name, sd in SCALES.items()} | {"z|h_sd": 1e4 * 0.1 / 1e5}
    mean, sd = predict_moments(convert(TABLE).assign(y=1e4 * TABLE.y + 1e7), convert(NEW), priors)
    assert_allclose([(mean - 1e7) / 1e4, sd / 1e4], expected_moments, rtol=1e-5)


def test_cyclic_and_graph_domains():
    graph = bq.Graph([[0, 1, 0], [1, 0, 0], [0, 0, 0]], labels=list("abc"))
    domains = {"s(x)": bq.Grid(x=NODES[:-1], period=2), "s(g)": graph}
    priors = {"noise": 0.3, "s(x)_sd": 1, "s(g)_sd": 1}
    belief = bq.sample(bq.Regression("y ~ s(x) + s(g)", TABLE, priors=priors, domains=domains))
    means = belief.mean(bq.Response({"x": [0.3, 2.3, 0.3, 0.3], "g": list("aabc")})).to_numpy()
    assert means[1] == pytest.approx(means[0])
    assert_allclose(means[2:] - means[0], [1, 0], atol=0.35)


def test_collinear_terms_are_solved():
    table = TABLE.assign(twice=2 * TABLE.x, constant=7.0, only="level")
    priors = {"noise": 0.3, "s(x)_sd": 1}
    plain = bq.sample(bq.Regression("y ~ s(x)", table, priors=priors))
    formula = "y ~ s(x) + x + twice + constant + only"
    collinear = bq.sample(bq.Regression(formula, table, priors=priors))
    assert_allclose(collinear.predict(table).mean(), plain.predict(table).mean(), atol=1e-3)


def test_a_subset_of_the_rows_gets_its_own_defaults():
    is_early = TABLE.x < 1
    subset = bq.Regression("y ~ s(x) + (1|h)", TABLE).select_rows(is_early)
    assert repr(subset) == repr(bq.Regression("y ~ s(x) + (1|h)", TABLE[is_early]))


@pytest.mark.parametrize(
    ("priors", "question", "message"),
    [
        ({}, bq.Response(NEW.assign(g="d")), r"g holds 'd'.*\(1\|g\)"),
        ({}, bq.Response(NEW.assign(h="1")), "convert the column"),
        ({}, bq.Response(NEW.drop(columns="x")), "no column 'x'"),
        ({"s(x)": bq.independent(1).around(NODES)}, bq.Response(NEW), "does not extend"),
    ],
)
def test_rows_that_cannot_be_predicted(priors, question, message):
    priors = KNOWN | {"1|h_sd": 1} | (priors or {"s(x)_sd": 1})
    problem = bq.Regression("y ~ g + s(x) + (1|h)", TABLE, priors=priors, domains=DOMAINS)
    with pytest.raises((ValueError, TypeError), match=message):
        bq.sample(problem).sd(question)


def test_an_extended_domain_gives_the_same_posterior():
    priors = {"noise": 0.3, "s(x, by=g)_sd": 0.5, "1|h_sd": 0.5, "z|h_sd": 0.1}
    problem = bq.Regression("y ~ s(x, by=g) + (z|h)", TABLE, priors=priors | {"corr(1|h,z|h)": 0.2})
    extended = problem.extend_domain(bq.Response(NEW[:3]), bq.Response(NEW[2:]))
    actual, expected = bq.sample(extended), bq.sample(problem)
    assert actual.mean(bq.Variable("1|h")).h.values.tolist() == [*range(8), 30, 31]
    assert_allclose(actual.predict(NEW).mean(), expected.predict(NEW).mean(), rtol=1e-6)
    assert_allclose(actual.predict(NEW).sd(), expected.predict(NEW).sd(), rtol=1e-6)
    assert actual.log_evidence == pytest.approx(expected.log_evidence, abs=1e-6)


def test_a_new_level_can_be_observed_and_asked_about():
    priors = {"noise": 0.3, "1|h_sd": 0.5, "Intercept": bq.independent(1e-6)}
    problem, new = bq.Regression("y ~ (1|h)", TABLE, priors=priors), {"h": [30]}
    belief = bq.sample(problem.observe(bq.Response(new).observed(1, noise=0.5)))
    assert belief.mean(bq.Response(new)).item() == pytest.approx(0.5)
    decision = problem.build_decision(new, bq.losses.Squared())
    gains = bq.next_question(problem, bq.Response({"h": [1, 30, 31]}), decision).gain.sort_index()
    assert_allclose(gains, [0, 0.5**4 / (0.5**2 + 0.3**2), 0], atol=1e-9)


def test_a_contrast_of_two_tables_keeps_their_correlation():
    priors = SCALES | {"corr(1|h, z|h)": 0.2}
    belief = bq.sample(bq.Regression(FORMULA, TABLE, priors=priors))
    other = NEW.assign(x=NEW.x * 1.5, h=[1, 32, 31, 31])
    joint = bq.Response(pd.concat([NEW, other], ignore_index=True))
    contrast, expected = bq.Response(NEW) - bq.Response(other), joint[:4] - joint[4:]
    assert_allclose(belief.mean(contrast), belief.mean(expected), rtol=1e-6)
    assert_allclose(belief.sd(contrast), belief.sd(expected), rtol=1e-6)


def test_terms_add_up_to_the_linear_predictor():
    priors = {"noise": 0.3, "s(x)_sd": 1, "1|h_sd": 0.5}
    problem = bq.Regression("y ~ g + s(x) + (1|h) + offset(z)", TABLE, priors=priors)
    belief = bq.sample(problem)
    effects = [
        belief.mean(problem.build_linear_predictor(term.read_covariates(NEW), label))
        for label, term in problem.terms.items()
    ]
    assert_allclose(sum(effects) + NEW.z.to_numpy(), belief.mean(bq.Response(NEW)))
    assert_allclose(belief.mean(problem.build_linear_predictor(NEW)), belief.mean(bq.Response(NEW)))


def test_without_an_intercept_a_concept_carries_the_level():
    grid, concept = DOMAINS["s(x)"], bq.matern(1, 0.8).around(3)
    priors = {"noise": 0.3, "s(x)": concept}
    problem = bq.Regression("y ~ 0 + s(x)", TABLE, priors=priors, domains=DOMAINS)
    expected = bq.Problem(grid, concept, bq.value(TABLE.x).observed(TABLE.y, noise=0.3))
    assert_allclose(bq.sample(problem).mean(bq.Variable("s(x)")), bq.sample(expected).mean())


@pytest.mark.slow
@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("count", "poisson")])
def test_a_sampled_row_does_not_depend_on_the_other_rows(response, family):
    problem = bq.Regression(f"{response} ~ s(x, k=8) + (1|h)", TABLE, family=family)
    belief = bq.sample(problem, 500, cores=1, random_seed=0, progressbar=False)

    def summarize_rows(table):
        predictive = belief.predict(table)
        return np.array(
            [belief.mean(bq.Response(table)), predictive.sd(), predictive.quantile(0.9)]
        )

    together = summarize_rows(NEW)
    for rows in ([1], [3, 2]):
        assert_allclose(summarize_rows(NEW.iloc[rows]), together[:, rows], rtol=1e-6)
    predictor = problem.build_linear_predictor(NEW)
    draws = belief.draws(predictor).to_numpy().reshape(-1, len(NEW))
    errors = ((draws - draws.mean(axis=0)) ** 2).std(axis=0) * np.sqrt(2 / len(draws))
    assert (abs(belief.sd(predictor) ** 2 - draws.var(axis=0)) < 4 * errors).all()
