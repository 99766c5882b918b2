"""Formulas against statsmodels' design matrices, and invalid input."""

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import bayesq as bq
from tests.regression.tables import simulate_table

TABLE = simulate_table()


def list_coefficients(formula, table=TABLE):
    belief = bq.sample(bq.Regression(formula, table, priors={"noise": 1}), draws=10)
    return belief.idata.posterior.coefficient.values.tolist()


@pytest.mark.parametrize(
    "terms",
    [
        "x + z",
        "x * g",
        "g / x",
        "0 + g + x:g",
        "x:g",
        "g:C(h > 3)",
        "(x + z + g)**2 - x:z",
        "x + I(-x**2) + np.log(x) - 1",
        "I(x + 2000) * g + I((x + 2000)**2)",
    ],
)
def test_linear_terms_give_least_squares_where_the_data_dominate(terms):
    belief = bq.sample(bq.Regression(f"y ~ {terms}", TABLE, priors={"noise": 1e-3}))
    expected = smf.ols(f"y ~ {terms}", TABLE).fit().fittedvalues
    assert_allclose(belief.mean(bq.Response(TABLE)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("x * g", ["Intercept", "x", "g[b]", "g[c]", "x:g[b]", "x:g[c]"]),
        ("0 + g + factor(h > 3)", ["g[a]", "g[b]", "g[c]", "factor(h > 3)[1]"]),
        ("I(x^2) + I(x / 2)", ["Intercept", "I(x ^ 2)", "I(x / 2)"]),
    ],
)
def test_coefficient_names(terms, expected):
    assert list_coefficients(f"y ~ {terms}") == expected


def test_a_categorical_type_sets_the_reference_level():
    table = TABLE.assign(g=pd.Categorical(TABLE.g, ["unused", "c", "a", "b"]))
    assert list_coefficients("y ~ g", table) == ["Intercept", "g[a]", "g[b]"]


def test_coefficients_refer_to_the_uncentered_columns():
    table = TABLE.assign(year=TABLE.x + 2000)
    belief = bq.sample(bq.Regression("y ~ year + g", table, priors={"noise": 1e-3}))
    expected = smf.ols("y ~ year + g", table).fit().params
    names = ["Intercept", "g[b]", "g[c]", "year"]
    assert_allclose(belief.mean(bq.coefficient(names)), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("(x|h)", {"1|h_sd", "x|h_sd", "corr(1|h, x|h)"}),
        ("(x||h)", {"1|h_sd", "x|h_sd"}),
        ("(1|h) + (0 + x|h)", {"1|h_sd", "x|h_sd"}),
        ("(1|g/h)", {"1|g_sd", "1|g:h_sd"}),
        ("s(x, k=9) + s(z, by=g)", {"s(x)_sd", "s(z, by=g)_sd"}),
    ],
)
def test_unknown_names(terms, expected):
    problem = bq.Regression(f"y ~ {terms}", TABLE)
    assert {unknown.name for unknown in problem.form.unknowns} == expected | {"noise"}


def test_text_in_the_table_stays_text():
    labels = {"a": "__import__('sys').exit()", "b": "<b>x</b>", "c": "1 + s(x)"}
    table = TABLE.assign(g=TABLE.g.map(labels)).rename(columns={"x": "unit price ($)"})
    problem = bq.Regression("y ~ g + `unit price ($)`", table)
    assert "g[__import__('sys').exit()]" in list_coefficients(problem.formula, table)
    assert "<b>" not in problem._repr_html_()


def test_columns_may_have_reserved_names():
    table = TABLE.rename(columns={"x": "period", "z": "noise", "h": "chain", "g": "f"})
    priors = {"noise": 1, "s(period)_sd": 1, "1|chain_sd": 1}
    problem = bq.Regression("y ~ s(period) + f + (1|chain)", table, priors=priors)
    assert bq.sample(problem, draws=10).idata.posterior["1|chain"].dims[2:] == ("chain_",)


def test_printing_shows_each_domain_and_prior():
    priors = {"s(x)": bq.decreasing(), "noise": pm.Exponential.dist(scale=2)}
    lines = repr(bq.Regression("y ~ s(x, k=5) + (1|h)", TABLE, priors=priors)).splitlines()
    assert lines[0] == "Regression('y ~ s(x, k=5) + (1|h)', family='gaussian', 120 rows)"
    assert lines[2].startswith("  s(x) on Grid(x: 5 from") and "between(upper=0)" in lines[2]
    assert lines[3] == "  1|h on Grid(h: 8 categories): independent(sd=1|h_sd)"
    assert "  noise ~ Exponential(2)" in lines


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ w", {}, r"no column 'w'; its columns are \['x', 'z'"),
        ("y ~ poly(x, 2)", {}, r"no valid term.*s\(x\).*log"),
        ("y ~ exit(1)", {}, "no valid term"),
        ("y ~ x", {"family": "normal"}, "family must be one of.*student_t"),
        ("y ~ x z", {}, "cannot be parsed"),
        ("y ~ x + 1|h", {}, "cannot be parsed"),
        ("y ~ `x", {}, "cannot be parsed"),
        ("", {}, "cannot be parsed"),
        ("x + z", {}, "needs a response"),
        ("y ~ 0", {}, "no term"),
        ("y ~ x**2", {}, r"I\(x \*\* 2\)"),
        ("y ~ s(x):g", {}, "by=g"),
        ("y ~ s(x, bs='cc')", {}, "domains="),
        ("y ~ s(g)", {}, r"\(1\|g\)"),
        ("y ~ s(I(x > 1))", {}, "2 distinct values"),
        ("y ~ s(x, k=2)", {}, "at least 3"),
        ("y ~ (1|h) + (x|h)", {}, r"1\|h twice"),
        ("y ~ log(z)", {}, r"log\(z\) is infinite or undefined in \d+ of 120 rows"),
        ("y ~ gap", {}, "'gap' has 3 missing values"),
        ("y ~ log(g)", {}, "g must hold numbers"),
        ("log(z) ~ x", {}, "undefined"),
        ("y ~ x", {"priors": {"s(x)": bq.independent(1)}}, r"valid keys are.*'x'"),
        ("y ~ x", {"priors": {"x": 1.0}}, "must be a Statement"),
        ("y ~ x", {"priors": {"noise": -1}}, "positive"),
        ("y ~ (1|h)", {"priors": {"1|h": bq.independent(1), "1|h_sd": 2}}, "does not use"),
        ("y ~ s(x)", {"domains": {"s(x)": bq.Grid(x=[0, 0.5, 1])}}, "outside the domain"),
        ("y ~ s(x, z)", {"domains": {"s(x,z)": bq.Grid(z=[0, 1], x=[0, 1])}}, "in that order"),
        ("y ~ (1|g)", {"domains": {"1|g": bq.Grid(g=["a", "b"])}}, "lacks the level 'c'"),
        ("y ~ x", {"family": "poisson"}, "must be counts"),
        ("y ~ x", {"family": "gamma"}, "y must|y contains"),
        ("count ~ x", {"family": "binomial"}, r"p\(successes, trials\)"),
        ("g ~ x", {"family": "bernoulli"}, "needs two"),
        ("count ~ x", {"family": "poisson", "noise_formula": "x"}, "needs one of the families"),
        ("y ~ x", {"censored": "g"}, "must hold.*right"),
        ("y ~ C(x):C(z)", {}, "limit is 2,000"),
        ("y ~ " + "*".join("abcdefghijk"), {}, "more than 1,000 terms"),
        pytest.param("y ~ " + "(" * 10**4 + "x" + ")" * 10**4, {}, "nested too deeply", id="depth"),
    ],
)
def test_bad_input(formula, options, message):
    table = TABLE.assign(gap=TABLE.x.mask(np.arange(len(TABLE)) < 3))
    with pytest.raises((ValueError, TypeError), match=message):
        bq.Regression(formula, table, **options)


def test_exponents_and_leading_underscores_are_parsed():
    assert list_coefficients("y ~ I(_x * 1e-3)", TABLE.assign(_x=TABLE.x))[1] == "I(_x * 0.001)"


@pytest.mark.parametrize("formula", ["y ~ s(day)", "y ~ day"])
def test_dates_may_be_text(formula):
    table = TABLE.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(TABLE.h * 40, "D"))
    text = table.assign(day=table.day.dt.strftime("%Y-%m-%d"))
    priors = {"noise": 1} | ({"s(day)_sd": 1} if "s(" in formula else {})
    expected = bq.sample(bq.Regression(formula, table, priors=priors)).predict(table).mean()
    belief = bq.sample(bq.Regression(formula, text if "s(" in formula else table, priors=priors))
    assert_allclose(belief.predict(text).mean(), expected)
    with pytest.raises(TypeError, match="'day' must hold dates"):
        belief.predict({"day": [3.0]})


def fit_with_known_noise(formula, table):
    return bq.sample(bq.Regression(formula, table, priors={"noise": 1}))


@pytest.mark.parametrize("date_format", ["%d/%m/%Y", "%m/%d/%Y", "%d %b %Y"])
def test_date_text_is_compared_as_dates_and_keeps_its_fitted_format(date_format):
    table = TABLE.assign(day=pd.date_range("2024-01-01", periods=len(TABLE)))
    text = table.assign(day=table.day.dt.strftime(date_format))
    formula = "y ~ scale(day) + I(day > '2024-02-01')"
    expected = fit_with_known_noise(formula, table).predict(table).mean()
    belief = fit_with_known_noise(formula, text)
    assert_allclose(belief.predict(text).mean(), expected)
    assert_allclose(belief.predict(text[1:2]).mean(), expected[1:2])
    assert_allclose(belief.predict({"day": "2024-01-02"}).mean(), expected[1:2])


def test_text_is_compared_in_the_order_of_its_categories():
    levels = ["c", "a", "b"]
    table = TABLE.assign(g=pd.Categorical(TABLE.g, levels, ordered=True))
    polars_table = pl.DataFrame({"y": list(TABLE.y), "g": list(TABLE.g)}).cast(
        {"g": pl.Enum(levels)}
    )
    expected = fit_with_known_noise("y ~ I(g != 'c')", TABLE).predict(TABLE).mean()
    for each in (table, polars_table):
        belief = fit_with_known_noise("y ~ I(g >= 'a')", each)
        assert_allclose(belief.predict(TABLE).mean(), expected)
    with pytest.raises(ValueError, match="compares 'd', but the levels"):
        bq.Regression("y ~ I(g >= 'd')", table)
    with pytest.raises(TypeError, match="text that has no order"):
        bq.Regression("y ~ I(g >= 'a')", TABLE)


@pytest.mark.parametrize(
    "groups",
    [
        pd.cut(TABLE.x, 4),
        pd.cut(TABLE.x, 4).astype("interval"),
        pd.Categorical(pd.period_range("2024-01", periods=8, freq="M")[TABLE.h]),
        TABLE.x > 1,
    ],
    ids=["bins", "intervals", "periods", "booleans"],
)
def test_group_levels_may_have_any_type(groups):
    def predict_rows(column):
        table = TABLE.assign(k=column)
        problem = bq.Regression("y ~ (1|k)", table, priors={"noise": 1, "1|k_sd": 1})
        return bq.sample(problem).predict(table[:5]).mean()

    assert_allclose(predict_rows(groups), predict_rows(pd.factorize(groups)[0]))


def test_powers_group_from_the_right():
    belief = fit_with_known_noise("I(2^x^2) ~ 1", TABLE)
    assert_allclose(belief.problem.read_response(TABLE), 2**TABLE.x**2)
