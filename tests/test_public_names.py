"""The promised names exist, and every public name has an example and an entry in the manual."""

import doctest
import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest

import bayesq as bq

PROMISED = {
    "": """
        Grid Graph Points Problem unknown
        value derivative integral average blurred fourier linear coefficient
        maximum minimum crossing squared_distance question
        bounded increasing decreasing convex concave penalty landau
        smooth sobolev matern symmetric periodic invariant independent kernel quadratic basis like
        either local_either
        sample sample_prior find_map laplace to_pymc Field simulate ConvergenceError
        Decision decide risk erm compare study backtest classify invert next_question phase_diagram
        ConceptRegressor Separable Variable Regression Response from_pymc StencilOperator Concept
    """,
    "devices": """
        Gaussian StudentT Poisson NegativeBinomial Binomial EpsilonInsensitive Custom Censored
        InputNoise Gamma LogNormal Weibull Beta ZeroInflated
    """,
    "fuzzy": "similar above below blend noisy_or holds",
    "losses": """
        Squared Absolute Linear Pinball Linex EpsilonInsensitive Threshold Log Payoff Custom
    """,
    "actions": "Bounded Integers Choices Budget Select Polynomial Basis Steps Model",
    "costs": "L1 Distance PerPiece Custom",
    "risks": "CVaR Quantile MeanVariance",
    "generalization": "learnable",
    "datasets": "bike_days two_templates",
    "plots": "belief comparison study phase_diagram",
}
MEMBERS = {
    "Question": "observed between noisy on of apply exp sigmoid max sum",
    "Statement": "around where centered named",
    "Problem": "observe",
    "Regression": "build_decision",
    "Decision": "score",
    "fuzzy.Property": "implies",
    "Belief": """
        mean sd quantile draws predictive probability probability_all weights given part modes
        unknowns summary log_evidence loo idata predict from_datatree
    """,
}


def list_public_names():
    for name in bq.__all__:
        if inspect.ismodule(module := getattr(bq, name)):
            yield from (f"{name}.{member}" for member in module.__all__)
        else:
            yield name


def list_documented_names():
    for page in (Path(__file__).parents[1] / "docs" / "api").glob("*.md"):
        for kind, name in re.findall(r"\.\. (\w+):: ([\w.]+)", page.read_text(encoding="utf-8")):
            if kind.endswith("module"):
                module = name
            else:
                yield f"{module}.{name}".removeprefix("bayesq.")


@pytest.mark.parametrize("module", PROMISED)
def test_the_promised_names_are_public(module):
    promised = {f"{module}.{name}".lstrip(".") for name in PROMISED[module].split()}
    assert not promised - set(list_public_names())


@pytest.mark.parametrize("owner", MEMBERS)
def test_the_promised_members_exist_and_are_described(owner):
    members = {name: attrgetter(f"{owner}.{name}")(bq) for name in MEMBERS[owner].split()}
    assert not [name for name, member in members.items() if not inspect.getdoc(member)]


def test_results_have_the_promised_attributes():
    problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), bq.value(0).observed(1, noise=1))
    guess = bq.Decision(bq.value(0), bq.losses.Squared(), noise=1)
    result = bq.compare(problem, guess, methods=[])
    results = [
        (result, "table actions case"),
        (result.actions["bayes"], "values"),
        (result.beliefs["bayes"], "method diagnostics"),
        (bq.find_map(problem).modes[0], "values log_density weight"),
        (bq.risk(result.beliefs["bayes"], guess, [0]), "value se"),
        (problem.domain, "nodes"),
    ]
    assert not [
        name for each, names in results for name in names.split() if not hasattr(each, name)
    ]


def test_every_public_name_has_a_docstring_with_an_example():
    examples_in = doctest.DocTestParser().get_examples
    docstrings = {name: attrgetter(name)(bq).__doc__ or "" for name in list_public_names()}
    assert not [name for name, text in docstrings.items() if not examples_in(text)]


def test_the_manual_lists_every_public_name_once():
    assert sorted(list_documented_names()) == sorted(list_public_names())
