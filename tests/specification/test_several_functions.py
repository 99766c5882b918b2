"""Problems over named domains, against the dense posterior of the concatenated vector."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import bayesq as bq
from tests import dense

X, T = np.linspace(0, 4, 9), np.array([0.0, 1, 3])
DOMAINS = {"a": bq.Grid(x=X), "b": bq.Grid(t=T)}
A, B = bq.Variable("a"), bq.Variable("b")
AT_X, AT_T, Y = [0.3, 1.1, 2.5, 3.9], [0, 2, 2.5, 1], np.array([1.0, -0.5, 2, 0.7])
DATA = (A(AT_X) - 2 * B(AT_T)).observed(Y, noise=0.4)
DESIGN = np.hstack(
    [dense.build_interpolation_matrix(X, AT_X), -2 * dense.build_interpolation_matrix(T, AT_T)]
)
MATERN = dense.compute_matern_covariance(X, 1.5, 2)
COLUMNS = np.column_stack([np.ones(3), T])


def compute_reference(priors, weights=None):
    joined = [
        (np.r_[m * np.ones(9), n * np.ones(3)], linalg.block_diag(c, d)) for m, c, n, d in priors
    ]
    return dense.compute_posterior(joined, DESIGN, Y, 0.4, weights)


@pytest.mark.parametrize(
    ("concept", "covariance"),
    [
        (bq.independent(2), 4 * np.eye(3)),
        (bq.matern(1, 3, nu=2.5), dense.compute_matern_covariance(T, 1, 3, 2.5)),
        (bq.basis(COLUMNS, 1) + bq.independent(1).named("rest"), COLUMNS @ COLUMNS.T + np.eye(3)),
    ],
    ids=repr,
)
def test_a_question_of_two_functions_gives_the_dense_posterior(concept, covariance):
    problem = bq.Problem(DOMAINS, {"b": concept.around(1), "a": bq.matern(1.5, 2)}, DATA)
    belief = bq.sample(pickle.loads(pickle.dumps(problem)))
    expected = compute_reference([(0, MATERN, 1, covariance)])
    dense.assert_matches(belief, expected)
    assert_allclose(belief.mean(B).sel(t=T), expected.mean[9:])
    assert_allclose(belief.sd(A).sel(x=X), expected.sd[:9])
    assert_allclose(belief.mean(bq.integral(0, 4).of(A)), np.trapezoid(expected.mean[:9], X))


def test_the_ors_of_two_functions_multiply():
    first = bq.either({"low": bq.matern(1.5, 2).around(-1), "high": bq.matern(1.5, 2).around(1)})
    second = bq.either({"narrow": bq.independent(1), "wide": bq.independent(3)}, weights=[3, 1])
    belief = bq.sample(bq.Problem(DOMAINS, {"a": first, "b": second}, DATA))
    priors = [(mean, MATERN, 0, sd**2 * np.eye(3)) for mean in (-1, 1) for sd in (1, 3)]
    dense.assert_matches(belief, compute_reference(priors, [3, 1, 3, 1]))
    assert belief.weights.index[1] == "low & wide"


def test_separate_data_give_the_product_of_separate_problems():
    priors = {
        "a": bq.smooth(order=2, sd=1),
        "b": (bq.independent(1) & bq.value(1).observed(2, noise=1)) | bq.independent(2),
    }
    questions = {"a": bq.value(AT_X), "b": bq.value(AT_T)}
    data = [q.of(bq.Variable(name)).observed(Y, noise=0.5) for name, q in questions.items()]
    joint = bq.sample(bq.Problem(DOMAINS, priors, data))
    log_evidence = 0
    for name, prior in priors.items():
        alone = bq.sample(bq.Problem(DOMAINS[name], prior, questions[name].observed(Y, noise=0.5)))
        assert_allclose(joint.mean(bq.Variable(name)), alone.mean())
        log_evidence += alone.log_evidence
    assert joint.log_evidence == pytest.approx(log_evidence)


def test_parts_and_coefficients_belong_to_their_function():
    concept = bq.basis({"level": 1, "slope": T}, 1) + bq.independent(1).named("rest")
    belief = bq.sample(bq.Problem(DOMAINS, {"a": bq.matern(1.5, 2), "b": concept}, DATA))
    line = COLUMNS @ belief.mean(bq.coefficient(["level", "slope"])).to_numpy()
    assert_allclose(belief.part("rest").mean(B) + line, belief.mean(B))
    assert_allclose(belief.part("rest").mean(A), 0)


def test_a_tuple_of_functions_shares_a_joint_prior():
    covariance = dense.compute_matern_covariance(np.arange(12.0), 1, 4)
    belief = bq.sample(bq.Problem(DOMAINS, {("a", "b"): bq.kernel(covariance)}, DATA))
    dense.assert_matches(belief, dense.compute_posterior([(0, covariance)], DESIGN, Y, 0.4))


@pytest.mark.slow
def test_bounds_on_one_function_and_across_functions():
    point = bq.Grid(x=[0])
    priors = {"a": bq.independent(1) & bq.bounded(0, None), "b": bq.independent(1)}
    problem = bq.Problem({"a": point, "b": point}, [priors, (B - A).between(0, None)])
    belief = bq.sample(problem, random_seed=0, progressbar=False)
    # The order statistics of two half-normal variables.
    larger = 2 / np.sqrt(np.pi)
    expected = [2 * stats.halfnorm.mean() - larger, larger]
    assert_allclose(belief.mean(), expected, atol=4 * 0.6 / np.sqrt(1000))


PRIORS = {"a": bq.independent(1), "b": bq.independent(1)}


@pytest.mark.parametrize(
    ("prior", "data", "message"),
    [
        ({"a": None}, None, r"the functions are \['a', 'b'\]"),
        (PRIORS, bq.Variable("c")(0).observed(0, 1), r"no function named 'c'.*\['a', 'b'\]"),
        (PRIORS, bq.value(0).observed(0, 1), r"q.of\(bq.Variable\('a'\)\)"),
        (bq.smooth(order=1, sd=1), None, "dict by function"),
        (PRIORS, B(4).observed(0, 1), "t=4, outside"),
        (PRIORS, bq.Variable("a", data={"x": 1}).observed(0, 1), "from_pymc"),
        ({**PRIORS, "a": A.between(0)}, None, "beside the dict"),
        ({**PRIORS, "b": None}, A(0).observed(0, 1), "3 directions of 'b' free"),
        ({**PRIORS, "a": bq.smooth(order=1, sd=1) & bq.increasing()}, None, "too rough"),
        ({("b", "a"): bq.independent(1)}, None, "order of domain"),
    ],
)
def test_bad_input(prior, data, message):
    with pytest.raises(ValueError, match=message):
        bq.sample(bq.Problem(DOMAINS, prior, data))
