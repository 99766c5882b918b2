import pickle
from functools import partial

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import bayesq as bq
from tests.inference import nonlinear_priors

ONE = bq.Grid(x=[0])
UP, DOWN = bq.independent(1).around(1), bq.independent(1).around(-1)


def build_mean_field_problem(a, beta=1.0):
    data = None if a is None else bq.value(0).observed(a, noise=1)
    return bq.Problem(ONE, UP | DOWN, data, beta)


def build_quartic_problem(a, g):
    return bq.Problem(ONE, bq.landau(UP, DOWN, strength=g), bq.value(0).observed(a, noise=1))


def describe_branches(diagram):
    """Each branch's stability and range."""
    ends = [(b.stable, *b.parameter[[0, -1]].round(6).tolist()) for b in diagram.branches]
    return sorted(ends)


def integrate_by_quadrature(log_density):
    """The log mass, the mean and the entropy of a density on the line."""

    def integral(function):
        return integrate.quad(lambda y: function(y) * np.exp(log_density(y)), -15, 15, points=[0])[
            0
        ]

    mass = integral(lambda _: 1)
    return np.log(mass), integral(lambda y: y) / mass, np.log(mass) - integral(log_density) / mass


@pytest.fixture(scope="module")
def tilted():
    return bq.phase_diagram(build_mean_field_problem(0.1), np.linspace(0.5, 4, 8))


def test_a_second_mode_appears_at_a_fold(tilted):
    assert_allclose(tilted.critical, [2.744472], atol=1e-6)
    assert tilted.kinds == ("fold",)
    assert describe_branches(tilted) == [(False, 2.744472, 4), (True, 0.5, 4), (True, 2.744472, 4)]
    assert tilted.table["modes"].tolist() == [1, 1, 1, 1, 1, 2, 2, 2]
    assert_allclose(tilted.map.sel(beta=4), 0.536508, atol=1e-6)


def test_branches_solve_the_mean_field_equation(tilted):
    for branch in tilted.branches:
        y, beta = branch.values.to_numpy()[:, 0], branch.parameter
        assert_allclose(2 * y, 0.1 + np.tanh(beta * y), atol=1e-8)
        curvature = 2 - beta / np.cosh(beta * y) ** 2
        assert (curvature > -1e-6).all() if branch.stable else (curvature < 1e-6).all()
        normal = stats.norm(y, beta**-0.5)
        density = normal.pdf(0.1) * (normal.pdf(1) + normal.pdf(-1)) / 2
        assert_allclose(branch.log_density, np.log(density))


def test_the_bayes_quantities_of_a_mixture(tilted):
    for beta, row in tilted.table.iloc[[0, -1]].iterrows():
        normal = partial(nonlinear_priors.compute_normal_log_density, mean=0, sd=beta**-0.5)
        log_mass, mean, entropy = integrate_by_quadrature(
            lambda y, n=normal: n(y - 0.1) + np.logaddexp(n(y - 1), n(y + 1)) - np.log(2)
        )
        assert_allclose(tilted.mean.sel(beta=beta), [mean])
        assert_allclose([row.free_energy, row.entropy], [-log_mass / beta, entropy])
    assert_allclose(tilted.mean.sel(beta=4), 0.148688, atol=1e-6)


@pytest.mark.parametrize(
    ("a", "critical", "betas"),
    [(0, 2, [4, 1, 2, 3, 4]), (None, 1, np.geomspace(0.2, 5, 6))],
)
def test_a_symmetric_problem_has_a_pitchfork(a, critical, betas):
    diagram = bq.phase_diagram(build_mean_field_problem(a), betas)
    assert_allclose(diagram.critical, [critical], rtol=1e-8)
    assert diagram.kinds == ("pitchfork",)
    beyond = (critical, max(betas))
    assert describe_branches(diagram) == [
        (False, *beyond),
        (True, min(betas), critical),
        *[(True, *beyond)] * 2,
    ]


@pytest.mark.slow
def test_a_nearly_symmetric_problem_keeps_its_fold():
    def residual(unknown):
        y, beta = unknown
        return [2 * y - 1e-5 - np.tanh(beta * y), 2 - beta / np.cosh(beta * y) ** 2]

    diagram = bq.phase_diagram(build_mean_field_problem(1e-5), [1, 3])
    assert diagram.kinds == ("fold",)
    assert_allclose(diagram.critical, optimize.root(residual, [-0.02, 2.001]).x[1], rtol=1e-7)


@pytest.mark.slow
def test_the_saddle_is_found_when_no_fold_is_in_range():
    assert describe_branches(bq.phase_diagram(build_mean_field_problem(0.1), [4, 50])) == [
        (False, 4, 50),
        *[(True, 4, 50)] * 2,
    ]


def test_sweeping_a_reading_gives_hysteresis():
    diagram = bq.phase_diagram(
        lambda a: build_mean_field_problem(a, beta=6), np.linspace(-1, 1, 11)
    )
    y = np.arccosh(np.sqrt(3)) / 6
    edge = np.tanh(6 * y) - 2 * y
    assert diagram.name == "a"
    assert_allclose(diagram.critical, [-edge, edge])
    a = diagram.values
    assert ((diagram.rising[:, 0] > 0) == (a > edge)).all()
    assert ((diagram.falling[:, 0] > 0) == (a > -edge)).all()


def test_the_two_templates_of_the_memo():
    problem = bq.datasets.two_templates().problem
    diagram = bq.phase_diagram(problem, np.geomspace(0.001, 1, 7))
    assert_allclose(diagram.critical, [0.028438], atol=1e-6)
    assert_allclose(diagram.map.sel(x=35)[-1], -0.742297, atol=1e-6)
    assert_allclose(diagram.mean.sel(x=35)[-1], -0.671833, atol=1e-6)
    assert_allclose(diagram.free_energy.iloc[-1], 1.711496, atol=1e-6)


@pytest.mark.slow
def test_the_polynomial_model_splits_at_one_half():
    diagram = bq.phase_diagram(lambda g: build_quartic_problem(0, g), [0.2, 0.7])
    assert_allclose(diagram.critical, [0.5], rtol=1e-7)
    assert diagram.kinds == ("pitchfork",)


@pytest.mark.slow
def test_the_polynomial_model_with_a_reading():
    diagram = bq.phase_diagram(lambda g: build_quartic_problem(0.5, g), [0.25, 1, 2])
    ends = [branch.values[-1].item() for branch in diagram.branches if branch.stable]
    assert_allclose(sorted(ends), [-0.766044, 0.939693], atol=1e-6)
    assert_allclose(diagram.mean.sel(g=2), 0.317928, atol=1e-6)
    # The cubic 2g y³ + (1 - 2g) y - a has a double root where its discriminant vanishes.
    fold = optimize.brentq(lambda g: 4 * (1 - 2 * g) ** 3 + 27 * 2 * g * 0.25, 0.5, 2)
    assert_allclose(diagram.critical, [fold], rtol=1e-7)
    log_mass, _, entropy = integrate_by_quadrature(
        lambda y: stats.norm.logpdf(y - 0.5) - (y**2 - 1) ** 2
    )
    assert set(diagram.table["method"]) == {"quadrature"}
    assert_allclose([diagram.free_energy[2], diagram.entropy[2]], [-log_mass, entropy])


def test_diagram_pickles_and_prints(tilted):
    assert repr(pickle.loads(pickle.dumps(tilted))) == (
        "PhaseDiagram(beta from 0.5 to 4, 2 stable and 1 unstable branches, critical=[2.74447])"
    )


@pytest.mark.parametrize(
    ("problem", "values", "error", "words"),
    [
        (build_mean_field_problem(0), [1], ValueError, "two or more"),
        (build_mean_field_problem(0), [0, 1], ValueError, "beta must be positive"),
        (build_mean_field_problem(0), [1, np.nan], ValueError, "missing"),
        (build_mean_field_problem(0), np.arange(1, 20_000), ValueError, "at most"),
        (UP, [1, 2], TypeError, "Problem"),
        (lambda a: a, [1, 2], TypeError, "Problem"),
        (lambda n: bq.Problem(bq.Grid(x=range(int(n))), UP), [1, 2], ValueError, "same domain"),
        (bq.Problem(ONE, UP & bq.bounded(0, 1)), [1, 2], ValueError, "softness"),
        (
            bq.Problem(ONE, bq.independent(bq.unknown("sd", pm.HalfNormal.dist()))),
            [1, 2],
            ValueError,
            "unknown",
        ),
    ],
)
def test_invalid_arguments_raise(problem, values, error, words):
    with pytest.raises(error, match=words):
        bq.phase_diagram(problem, values)


@pytest.mark.parametrize("power", [1, 2])
def test_a_strength_is_solved_from_its_ends_only_if_it_enters_linearly(power):
    asked = set()

    def make(g):
        asked.add(g)
        return build_quartic_problem(0, g**power)

    # The curvature at zero is 1 - 2 · strength.
    diagram = bq.phase_diagram(make, [0.4, 0.8])
    np.testing.assert_allclose(diagram.critical, [0.5 ** (1 / power)], rtol=1e-6)
    assert (len(asked) == 3) == (power == 1)
