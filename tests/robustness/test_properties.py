"""Property tests of the algebra of statements."""

import copy
import pickle
from functools import reduce
from operator import and_

import numpy as np
import pymc as pm
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import special, stats

import bayesq as bq
from tests import dense
from tests.inference.pymc.models import ModelEvaluator

X = np.array([0.0, 0.7, 1.5, 2.0, 3.1])
GRID = bq.Grid(x=X)


def build_settings(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


def build_tenths_strategy(low, high):
    return st.integers(10 * low, 10 * high).map(lambda n: n / 10)


SIZES = build_tenths_strategy(0, 2).map(lambda size: size + 0.5)


# Each concept has a dense reference: a list of (weight, mean, covariance), one per alternative.


@st.composite
def draw_concept(draw):
    sd, length, template = draw(SIZES), draw(SIZES), draw(build_tenths_strategy(-1, 1)) * np.cos(X)
    nu = draw(st.sampled_from([0.5, 1.5, 2.5]))
    covariance = dense.compute_matern_covariance(X, sd, length, nu)
    concept, covariance = draw(
        st.sampled_from(
            [
                (bq.matern(sd, length, nu), covariance),
                (bq.kernel(covariance), covariance),
                (bq.quadratic(np.linalg.inv(covariance)), covariance),
                (bq.independent(sd), sd**2 * np.eye(len(X))),
            ]
        )
    )
    return concept.around(template), [(1.0, template, covariance)]


def combine_concepts(sign, left, right):
    (a, ones), (b, others) = left, right
    if sign == "|":
        weighted = [(s * w, m, c) for s, side in [(0.25, ones), (0.75, others)] for w, m, c in side]
        return bq.either([a, b], weights=[1, 3]), weighted
    pairs = [(v * w, (m, c), (n, d)) for v, m, c in ones for w, n, d in others]
    if sign == "&":
        return a & b, [(w, *dense.multiply_gaussians(p, q)) for w, p, q in pairs]
    return a + b, [(w, p[0] + q[0], p[1] + q[1]) for w, p, q in pairs]


def build_tree_strategy(leaves):
    def extend_strategy(inner):
        return st.builds(combine_concepts, st.sampled_from("&|+"), inner, inner)

    return st.recursive(draw_concept(), extend_strategy, max_leaves=leaves)


PRIORS = build_tree_strategy(2).map(lambda pair: pair[0])
READINGS = st.lists(
    st.tuples(build_tenths_strategy(0, 3), build_tenths_strategy(-2, 2), SIZES),
    min_size=1,
    max_size=4,
)


def observe_values(readings):
    at, y, noise = zip(*readings, strict=True)
    return bq.value(list(at)).observed(y, noise=noise)


def compute_dense_posterior(alternatives, readings):
    at, y, noise = map(np.array, zip(*readings, strict=True))
    priors, weights = [each[1:] for each in alternatives], [each[0] for each in alternatives]
    return dense.compute_posterior(
        priors, dense.build_interpolation_matrix(X, at), y, noise, weights
    )


def summarize_posterior(problem):
    belief = bq.sample(problem)
    return np.r_[belief.mean(), belief.sd(), belief.log_evidence]


def assert_same(readings, first, *others):
    expected = summarize_posterior(bq.Problem(GRID, first, observe_values(readings)))
    for prior in others:
        actual = summarize_posterior(bq.Problem(GRID, prior, observe_values(readings)))
        np.testing.assert_allclose(actual, expected, atol=1e-7)


@build_settings(6)
@given(PRIORS, PRIORS, PRIORS, READINGS)
def test_and_commutes_and_associates(a, b, c, readings):
    assert_same(readings, (a & b) & c, a & (b & c), (b & a) & c)


@build_settings(6)
@given(PRIORS, PRIORS, PRIORS, READINGS)
def test_or_commutes_and_associates(a, b, c, readings):
    nested = bq.either([a, bq.either([b, c])], weights=[1, 2])
    assert_same(readings, (a | b) | c, a | (b | c), (b | a) | c, nested)


@build_settings(6)
@given(PRIORS, PRIORS, PRIORS, READINGS)
def test_a_concept_distributes(a, b, c, readings):
    assert_same(readings, c & (a | b), (c & a) | (c & b))


@build_settings(6)
@given(PRIORS, READINGS)
def test_or_is_idempotent(a, readings):
    assert_same(readings, a, a | a)


@build_settings(6)
@given(PRIORS, READINGS)
def test_data_at_once_equal_data_in_turn(prior, readings):
    each = [observe_values([reading]) for reading in reversed(readings)]
    at_once = summarize_posterior(bq.Problem(GRID, prior, observe_values(readings)))
    in_turn = reduce(bq.Problem.observe, each, bq.Problem(GRID, prior))
    np.testing.assert_allclose(summarize_posterior(in_turn), at_once, atol=1e-7)
    as_prior = bq.Problem(GRID, reduce(and_, each, prior))
    np.testing.assert_allclose(summarize_posterior(as_prior)[:-1], at_once[:-1], atol=1e-7)


@build_settings(20)
@given(build_tree_strategy(5), READINGS)
def test_the_closed_form_equals_the_dense_one(tree, readings):
    belief = bq.sample(bq.Problem(GRID, tree[0], observe_values(readings)))
    expected = compute_dense_posterior(tree[1], readings)
    actual = np.r_[belief.mean(), belief.sd(), belief.log_evidence, np.sort(belief.weights)]
    reference = np.r_[expected.mean, expected.sd, expected.log_evidence, np.sort(expected.weights)]
    np.testing.assert_allclose(actual, reference, atol=1e-7)


def build_direct_tree_strategy():
    """Those in which the function is itself PyMC's one free variable."""

    def build_independent_concept(sd, level):
        covariance = dense.compute_matern_covariance(X, sd, 1, 0.5)
        return bq.quadratic(np.linalg.inv(covariance)).around(level), [
            (1, level + 0 * X, covariance)
        ]

    leaves = st.builds(build_independent_concept, SIZES, build_tenths_strategy(-1, 1))
    pairs = st.builds(combine_concepts, st.sampled_from("|&"), leaves, leaves)
    return st.builds(combine_concepts, st.sampled_from("|&"), pairs, leaves | pairs)


@build_settings(4)
@given(build_direct_tree_strategy(), READINGS)
def test_the_pymc_density_is_the_dense_posterior_times_the_exact_evidence(tree, readings):
    problem = bq.Problem(GRID, tree[0], observe_values(readings))
    logp, f = ModelEvaluator(bq.to_pymc(problem, centered=True))(np.sin(X))
    dense_one = compute_dense_posterior(tree[1], readings)
    parts = zip(dense_one.means, dense_one.covariances, strict=True)
    logs = [stats.multivariate_normal.logpdf(f, mean, covariance) for mean, covariance in parts]
    expected = special.logsumexp(logs, b=dense_one.weights) + bq.sample(problem).log_evidence
    assert logp == pytest.approx(expected, abs=1e-7)


QUESTIONS = st.sampled_from(
    [bq.value(), bq.integral(0, 2), bq.derivative(1), 2 * bq.blurred(1, 0.5) - bq.value(2)]
)
LOSSES = st.sampled_from([bq.losses.Squared(), bq.losses.Linear(3, 1), bq.losses.Linex(0.5)])


@build_settings(6)
@given(build_tree_strategy(3), READINGS, QUESTIONS, LOSSES)
def test_objects_survive_pickling(tree, readings, question, loss):
    problem = bq.Problem(GRID, tree[0], observe_values(readings))
    belief, decision = bq.sample(problem), bq.Decision(question, loss, noise=0.5)
    action = bq.decide(belief, decision)
    originals = problem, belief, decision, action
    copies = pickle.loads(pickle.dumps(originals))
    assert list(map(repr, copies)) == list(map(repr, originals))
    for again in (bq.sample(copies[0]), copies[1]):
        np.testing.assert_allclose(bq.decide(again, copies[2]).values, action.values, atol=1e-9)


def test_lambdas_survive_pickling_and_keep_their_unknowns():
    size = bq.unknown("size", pm.LogNormal.dist(0, 0.3))
    prior = bq.independent(size).around(lambda x: size * x).where(lambda x: 1 + x)
    prior &= bq.symmetric(lambda x: 3.1 - x, sd=2)
    device = bq.devices.Custom(lambda q: pm.Normal.dist(q, size))
    problem = bq.Problem(
        GRID, prior, bq.value([1, 2]).apply(lambda q: q / 2).observed(1, device=device)
    )
    again = pickle.loads(pickle.dumps(problem))
    assert [unknown.name for unknown in again.form.unknowns] == ["size"]
    np.testing.assert_allclose(bq.find_map(again).mean(), bq.find_map(problem).mean())
    for duplicate in (copy.copy, copy.deepcopy):
        assert duplicate(device).fn is device.fn
