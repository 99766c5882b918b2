"""The iteration schemes, and the behaviour of the memo's two-template figures."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayesq as bq

EXAMPLE = bq.datasets.two_templates()
T1, T2 = EXAMPLE.templates.to_numpy().T
SCHEMES = ["gradient", "smoothed-gradient", "jacobi", "gauss-seidel", "relaxation", "newton"]
SCHEMES += ["quasi-newton", "cg", "annealing"]


def build_example_problem(beta):
    return bq.Problem(EXAMPLE.domain, EXAMPLE.prior, EXAMPLE.data, beta)


def build_small_problem(unit=1.0, noise=0.5):
    near = bq.sobolev(np.array([1, 0.5]) / unit**2)
    data = bq.value([0, 3]).observed(np.array([0.5, 0.2]) * unit, noise=noise * unit)
    return bq.Problem(bq.Grid(x=range(5)), near.around(unit) | near.around(-unit), data)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("unit", "noise"), [(1, 0.5), (1e-9, 0.5), (1e9, 0)])
def test_every_scheme_reaches_the_mode(scheme, unit, noise):
    problem = build_small_problem(unit, noise)
    belief = bq.find_map(problem, scheme=scheme)
    expected, path = bq.find_map(problem).mean() / unit, belief.diagnostics["path"] / unit
    assert_allclose(belief.mean() / unit, expected, atol=1e-8)
    assert_allclose(path[-1], expected, atol=1e-4)
    assert path.dims == ("iteration", "x")
    if scheme != "annealing":
        assert (belief.diagnostics["path_log_density"].diff("iteration") > -1e-10).all()


def test_fixed_steps_are_the_iterations_of_the_table():
    observation_matrix = np.eye(40)[EXAMPLE.x.astype(int) - 1] / EXAMPLE.noise
    operator = EXAMPLE.operator + observation_matrix.T @ observation_matrix
    prior = bq.quadratic(EXAMPLE.operator).around(T1)
    gradient = (
        EXAMPLE.operator @ T1 + observation_matrix.T @ EXAMPLE.y / EXAMPLE.noise - operator @ T2
    )
    matrices = [
        np.eye(40),
        EXAMPLE.operator,
        np.diag(operator.diagonal()),
        np.tril(operator),
        operator,
    ]
    problem = bq.Problem(EXAMPLE.domain, prior, EXAMPLE.data)
    for scheme, matrix in zip(SCHEMES, matrices, strict=False):
        with pytest.raises(bq.ConvergenceError, match="not converged in 2 ") as caught:
            bq.find_map(problem, scheme=scheme, start=T2, step=1e-4, max_iterations=2)
        path = caught.value.belief.diagnostics["path"]
        assert_allclose(path[1] - T2, 1e-4 * np.linalg.solve(matrix, gradient), atol=1e-12)


def test_each_template_leads_to_its_own_mode_until_they_merge():
    def reached(beta):
        runs = (
            bq.find_map(build_example_problem(beta), scheme="relaxation", start=t) for t in (T1, T2)
        )
        return [belief.diagnostics["mode"] for belief in runs]

    assert reached(1) == [0, 1]
    assert reached(0.02) == [0, 0]


def test_relaxation_slows_near_a_fold_and_stays_between_the_means():
    near, far = (
        bq.find_map(build_example_problem(beta), scheme="relaxation", start=T2)
        for beta in (0.0284, 0.01)
    )
    assert near.diagnostics["iterations"] > 4 * far.diagnostics["iterations"]
    first, second = (
        bq.sample(build_example_problem(1)).given(name).mean().values for name in ("T1", "T2")
    )
    displacements = near.diagnostics["path"].values[1:] - first
    fractions = displacements @ (second - first) / np.sum((second - first) ** 2)
    assert_allclose(displacements, np.outer(fractions, second - first), atol=1e-9)
    assert ((fractions > 0) & (fractions < 1)).all()


def test_the_gradient_spreads_slowly_from_the_data():
    data = bq.value(20).observed(1, noise=0.1)
    problem = bq.Problem(bq.Grid(x=range(41)), bq.sobolev([0.01, 1]), data)
    with pytest.raises(bq.ConvergenceError) as caught:
        bq.find_map(problem, scheme="gradient", start=0, max_iterations=5)
    assert list((caught.value.belief.diagnostics["path"] != 0).sum("x")) == [0, 1, 3, 5, 7, 9]
    smoothed = bq.find_map(problem, scheme="smoothed-gradient", start=0)
    assert (smoothed.diagnostics["path"][1] > 0).all()


@pytest.mark.parametrize("scheme", ["auto", "gradient", "relaxation", "cg"])
def test_a_scheme_does_not_stop_on_a_saddle(scheme):
    prior = bq.independent(0.5).around(1) | bq.independent(0.5).around(-1)
    found = bq.find_map(bq.Problem(bq.Grid(x=[0]), prior), scheme=scheme, start=0).mean().item()
    assert_allclose(found, np.tanh(4 * found))
    assert abs(found) > 0.9


def test_a_step_that_is_too_large_says_so():
    with pytest.raises(bq.ConvergenceError, match="diverges"):
        bq.find_map(build_example_problem(1), scheme="gradient", start=T1, step=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "adam"}, "scheme must be one of"),
        ({"scheme": "cg", "step": 1}, "its own steps"),
        ({"scheme": "jacobi", "step": -1}, "step must be positive"),
        ({"unknowns": "all"}, "unknowns must be"),
        ({"start": [1, 2]}, "start"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        bq.find_map(build_example_problem(1), **options)
