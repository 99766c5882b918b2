import itertools
import operator
import pickle

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats
from scipy.special import expit, logit

import bayesq as bq
from bayesq import fuzzy
from tests.specification.factor_tools import build_derivatives, build_log_factor

LOGICS = ["product", "lukasiewicz", "zadeh"]
one, two, three = (bq.Grid(x=range(n)) for n in (1, 2, 3))
a, b, c = (fuzzy.above(bq.value(x), 0, 1) for x in range(3))
DEGREES = np.random.default_rng(0).uniform(size=(200, 3))


def compute_degree(claim, logic, degrees=DEGREES):
    return claim.degree(logic).on(three)(logit(degrees)).squeeze()


@pytest.mark.parametrize("logic", LOGICS)
def test_truth_tables_at_boolean_degrees(logic):
    truth = np.array(list(itertools.product([False, True], repeat=3)))
    p, q, r = truth.T
    each = fuzzy.above(bq.value(), 0, 1)
    for claim, expected in [
        (a & b, p & q),
        (a | b, p | q),
        (a ^ b, p ^ q),
        (~a, ~p),
        (a.implies(b), ~p | q),
        (~(a & b) ^ (c | a), ~(p & q) ^ (r | p)),
        (each.all(), p & q & r),
        (each.any(), p | q | r),
        (fuzzy.noisy_or(a, b, c), p | q | r),
    ]:
        actual = claim.degree(logic).on(three)(np.where(truth, 1e4, -1e4))[:, 0]
        assert_allclose(actual, expected, rtol=1e-15, err_msg=repr(claim))


FORMULAS = {
    "product": (operator.mul, lambda p, q: p + q - p * q, lambda p, q: p + q - 2 * p * q),
    "lukasiewicz": (
        lambda p, q: np.maximum(0, p + q - 1),
        lambda p, q: np.minimum(1, p + q),
        lambda p, q: abs(p - q),
    ),
    "zadeh": (
        np.minimum,
        np.maximum,
        lambda p, q: np.maximum(np.minimum(p, 1 - q), np.minimum(1 - p, q)),
    ),
}


@pytest.mark.parametrize("logic", LOGICS)
def test_formulas_at_fractional_degrees(logic):
    both, either, exclusive = FORMULAS[logic]
    p, q, r = DEGREES.T
    each = fuzzy.above(bq.value(), 0, 1)
    for claim, expected in [
        (a & b, both(p, q)),
        (a | b, either(p, q)),
        (a ^ b, exclusive(p, q)),
        (~(a ^ b), 1 - exclusive(p, q)),
        ((a & b).implies(c), either(1 - both(p, q), r)),
        (each.all(), both(both(p, q), r)),
        (each.any(), either(either(p, q), r)),
        (~fuzzy.blend([a, b & c, c], weights=[3, 1, 0]), 1 - 0.75 * p - 0.25 * both(q, r)),
        (fuzzy.noisy_or(a, b, strengths=[1, 0.4], leak=0.1), 1 - 0.9 * (1 - p) * (1 - 0.4 * q)),
    ]:
        assert_allclose(compute_degree(claim, logic), expected, atol=1e-13, err_msg=repr(claim))


def test_basic_properties():
    f = np.array([0.5, -1.0, 2.0])

    def at(claim):
        return claim.degree().on(three)(f)

    assert_allclose(at(fuzzy.above(bq.value(), [0, 1, 2], 2)), expit((f - [0, 1, 2]) / 2))
    assert_allclose(at(fuzzy.below(bq.value(0), bq.value(2), 3)), expit(0.5))
    assert_allclose(at(fuzzy.near(bq.value(), 1, 2)), np.exp(-((f - 1) ** 2) / 8))
    assert_allclose(at(fuzzy.similar(1, 2)), np.exp(-np.trapezoid((f - 1) ** 2) / 2 / 8))
    assert_allclose(at(fuzzy.similar(bq.independent(1), 3)), np.exp(-f @ f / 18))


def test_similarity_does_not_depend_on_the_grid_or_on_units():
    for nodes, scale in [(101, 1), (1001, 1e-9), (301, 1e9)]:
        x = np.linspace(0, 1, nodes)
        claim = fuzzy.similar(scale * (5 + x), 0.5 * scale)
        actual = claim.degree().on(bq.Grid(x=x / scale))(np.full(nodes, 5.0 * scale))
        assert_allclose(actual, np.exp(-2 / 3), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("claim", "f", "log", "gradient"),
    [
        (a & b, [-1000, -500], -1500, [1, 1]),
        (~(a & b), [1000, 3000], -1000, [-1, 0]),
        (a ^ b, [1000, 1000], np.log(2) - 1000, [-0.5, -0.5]),
        (fuzzy.above(bq.value(), 0, 1).any(), [-1000, -2000], -1000, [1, 0]),
        (fuzzy.noisy_or(a, b, strengths=0.5), [-1000, -2000], np.log(0.5) - 1000, [1, 0]),
        (fuzzy.blend(a, b), [-1000, -2000], np.log(0.5) - 1000, [1, 0]),
        (fuzzy.similar(0, 1) | fuzzy.similar(-50, 1), [50, 50], -1250, [-25, -25]),
    ],
    ids=repr,
)
def test_tiny_degrees_keep_their_derivatives(claim, f, log, gradient):
    actual = build_derivatives(fuzzy.holds(claim), two)(f)
    assert_allclose(actual[0], log)
    assert_allclose(actual[1], gradient, atol=1e-12)
    assert np.isfinite(actual[2]).all()


def test_a_degree_of_exp_minus_1000_has_a_gradient():
    log, gradient, _ = build_derivatives(fuzzy.holds(a | b), two)([-1000, -1000])
    assert_allclose([log, *gradient], [np.log(2) - 1000, 0.5, 0.5])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("claim", "logic", "f"),
    [
        (fuzzy.similar(0, 1) | fuzzy.similar(1, 1), "product", [0, 0]),  # on a template
        (a | b, "product", [0.3, 0.3]),  # a tie
        ((a ^ b) | fuzzy.near(bq.value(1), 1, 2), "zadeh", [0.3, -0.8]),
        ((a & b) | (~a & ~b), "lukasiewicz", [0.3, 0.8]),  # one side has degree zero
    ],
)
def test_derivatives_against_finite_differences(claim, logic, f):
    at = build_derivatives(fuzzy.holds(claim, logic), two)
    _, gradient, hessian = at(f)
    for axis, step in enumerate(1e-5 * np.eye(2)):
        up, down = at(f + step), at(f - step)
        assert_allclose(gradient[axis], (up[0] - down[0]) / 2e-5, atol=1e-8)
        assert_allclose(hessian[axis], (up[1] - down[1]) / 2e-5, atol=1e-8)


def test_the_factor_is_the_degree_to_the_power_beta():
    claim = fuzzy.above(bq.value([0, 1]), 0, 1) & fuzzy.below(bq.value([1, 2]), 1, 2)
    f = logit(DEGREES)
    for logic in LOGICS:
        actual = np.exp(build_log_factor(fuzzy.holds(claim, logic), three, beta=2.5)(f))
        assert_allclose(actual, claim.degree(logic).on(three)(f).prod(axis=1) ** 2.5)


def test_local_properties_stay_sparse():
    high = fuzzy.above(bq.value(), 1, 1) | fuzzy.near(bq.value(), 0, 1)
    terms = fuzzy.holds(high).compile_factor(bq.Grid(x=range(10_000)), 1.0).log_terms
    assert terms.support.nnz <= 3 * 10_000


def test_a_beliefs_mean_degree():
    belief = bq.sample(bq.Problem(two, bq.independent(1)), random_seed=0)
    actual = belief.probability(fuzzy.above(bq.value(), 1, 0.5) | fuzzy.below(bq.value(), -2, 1))

    def weighted(y):
        return stats.norm.pdf(y) * (1 - expit((1 - y) / 0.5) * expit(y + 2))

    assert actual.dims == ("x",)
    assert_allclose(actual, integrate.quad(weighted, -9, 9)[0], atol=4 * 0.25 / np.sqrt(4000))


def test_parameters_may_be_unknowns():
    level, fraction = (
        bq.unknown("level", pm.Normal.dist()),
        bq.unknown("fraction", pm.Beta.dist(2, 2)),
    )
    high = fuzzy.above(bq.value(0), level, fraction)
    claim = fuzzy.blend(
        fuzzy.noisy_or(high, strengths=fraction, leak=fraction),
        fuzzy.similar(level, fraction),
        weights=[fraction, 1 - fraction],
    )
    values = {"level": np.array([1.0]), "fraction": np.array([0.25])}
    expected = 0.25 * (1 - 0.75 * (1 - 0.25 * expit(2))) + 0.75 * np.exp(-2)
    assert_allclose(
        build_log_factor(fuzzy.holds(claim), one, unknowns=values)([1.5]), np.log(expected)
    )


def test_properties_pickle_and_print():
    statement = pickle.loads(pickle.dumps(fuzzy.holds(a.implies(b ^ ~c), "zadeh")))
    assert repr(statement).startswith("holds(above(value(0), 0, 1).implies(")
    assert_allclose(build_log_factor(statement, three)([0, 0, 0]), np.log(0.5))


def test_a_property_used_twice_is_computed_once():
    claim = a
    for _ in range(15):
        claim = ~(claim & claim)
    assert_allclose(compute_degree(claim, "zadeh"), 1 - DEGREES[:, 0])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: a or b, TypeError, "truth value"),
        (lambda: a & bq.independent(1), TypeError, "fuzzy.holds"),
        (lambda: bq.independent(1) & a, TypeError, "fuzzy.holds"),
        (lambda: fuzzy.holds(a, "boolean"), ValueError, "logic must be one of"),
        (lambda: fuzzy.holds(bq.value(0)), TypeError, "Property"),
        (lambda: fuzzy.above(3, 0, 1), TypeError, "Question"),
        (lambda: fuzzy.above(bq.value(), 0, 0), ValueError, "softness must be positive"),
        (lambda: fuzzy.below(bq.value(), np.nan, 1), ValueError, "level has missing"),
        (lambda: fuzzy.similar(0, -1), ValueError, "tolerance must be positive"),
        (lambda: fuzzy.blend(), ValueError, "at least one"),
        (lambda: fuzzy.blend(a, b, weights=[1]), ValueError, "weights has shape"),
        (lambda: fuzzy.noisy_or(a, b, strengths=2), ValueError, "between 0 and 1"),
        (lambda: (a & fuzzy.above(bq.value(), 0, 1)).degree().on(three), ValueError, r"\.all\(\)"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
