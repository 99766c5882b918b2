"""Modes and Laplace's approximation where the function is not Gaussian."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import bayesq as bq
from tests import dense

ONE, TWO, THREE = (bq.Grid(x=range(size)) for size in (1, 2, 3))
POISSON = bq.devices.Poisson()


def observe_counts(y):
    return bq.value().exp().observed(y, device=POISSON)


def test_a_stationary_start_is_left_on_both_sides():
    square = (bq.value(0) * bq.value(0)).observed(4, noise=0.5)
    problem = bq.Problem(ONE, bq.independent(1), square)
    belief = bq.laplace(problem, random_seed=0)
    assert_allclose(sorted(mode.values.item() for mode in belief.modes), [-1.968502, 1.968502])
    assert_allclose([mode.weight for mode in belief.modes], 0.5)
    assert_allclose(belief.log_evidence, -3.564961, atol=1e-6)
    corrected = bq.laplace(problem, correction="importance", random_seed=0)
    assert abs(corrected.log_evidence + 3.558494) < 4 * corrected.log_evidence_se < 0.02


def test_laplace_correction_of_one_count():
    belief = bq.laplace(bq.Problem(ONE, None, observe_counts([2])), random_seed=0)
    evidences = np.exp([belief.log_evidence, belief.diagnostics["corrected_log_evidence"]])
    assert_allclose(evidences, [0.479751, 0.499741], atol=2e-6)


def test_laplace_correction_matches_quadrature():
    covariance, y = np.array([[1, 0.8], [0.8, 1]]), np.array([6, 11])
    belief = bq.laplace(bq.Problem(TWO, bq.kernel(covariance), observe_counts(y)), random_seed=0)
    axis = np.linspace(-2, 5, 301)
    f = np.stack(np.meshgrid(axis, axis), axis=-1)
    density = stats.multivariate_normal(cov=covariance).pdf(f) * stats.poisson.pmf(
        y, np.exp(f)
    ).prod(-1)
    truth = np.log(integrate.trapezoid(integrate.trapezoid(density, axis), axis))
    assert (
        abs(belief.diagnostics["corrected_log_evidence"] - truth)
        < abs(belief.log_evidence - truth) / 5
    )


def test_laplace_correction_by_random_probes():
    y = np.arange(100) % 7 + 3
    found = bq.laplace(
        bq.Problem(bq.Grid(x=range(100)), None, observe_counts(y)), random_seed=0
    ).diagnostics
    error = found["log_evidence_correction"] - np.sum(1 / (12 * y))  # Stirling's series
    assert abs(error) < 4 * found["log_evidence_correction_se"] < 1


def test_counts_against_dense_newton():
    x = np.linspace(0, 5, 30)
    y = np.random.default_rng(0).poisson(np.exp(1 + np.sin(x)))
    belief = bq.laplace(bq.Problem(bq.Grid(x=x), bq.matern(1, 2), observe_counts(y)), random_seed=0)
    precision, f = np.linalg.inv(dense.compute_matern_covariance(x, 1, 2)), np.ones(30)
    for _ in range(30):
        curvature = precision + np.diag(np.exp(f))
        f = f + np.linalg.solve(curvature, y - np.exp(f) - precision @ f)
    log_volume = (np.linalg.slogdet(precision)[1] - np.linalg.slogdet(curvature)[1]) / 2
    evidence = stats.poisson.logpmf(y, np.exp(f)).sum() - f @ precision @ f / 2 + log_volume
    assert_allclose(belief.mean(), f, atol=1e-8)
    assert_allclose(belief.sd() ** 2, np.linalg.inv(curvature).diagonal(), rtol=1e-7)
    assert_allclose(belief.log_evidence, evidence, atol=1e-7)
    assert belief.diagnostics["pareto_k"] < 0.7


def build_landau_problem(reading, strength):
    prior = bq.landau(bq.independent(1).around(1), bq.independent(1).around(-1), strength=strength)
    return bq.Problem(ONE, prior, bq.value(0).observed(reading, noise=1))


def test_landau_modes():
    modes = bq.find_map(build_landau_problem(0.5, 2)).modes
    assert_allclose([mode.values.item() for mode in modes], [0.939693, -0.766044], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("strength", "count"), [(0.499, 1), (0.501, 2)])
def test_landau_splits(strength, count):
    assert len(bq.find_map(build_landau_problem(0, strength)).modes) == count


def test_counts_that_are_all_zero_have_no_mode():
    with pytest.raises(ValueError, match="runs off to infinity"):
        bq.find_map(bq.Problem(THREE, bq.smooth(order=1, sd=1), observe_counts([0, 0, 0])))


def test_overlapping_alternatives_under_counts():
    prior = bq.independent(0.5).around(1) | bq.independent(0.6).around(1.5)
    (mode,) = bq.find_map(bq.Problem(ONE, prior, observe_counts([3]))).modes
    best = optimize.minimize_scalar(
        lambda f: -np.log(stats.norm.pdf(f, [1, 1.5], [0.5, 0.6]).sum()) - 3 * f + np.exp(f), (0, 2)
    )
    assert_allclose([mode.values.item(), mode.weight], [best.x, 1], atol=1e-6)


@pytest.mark.parametrize(("unit", "level"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e6)])
def test_increasing_function_of_falling_data(unit, level):
    data = bq.value().observed([level + unit, level], noise=unit)
    problem = bq.Problem(TWO, bq.increasing(), data)
    belief = bq.find_map(problem)
    assert_allclose((belief.mean() - level) / unit, 0.5, atol=1e-6)
    assert belief.mean()[1] >= belief.mean()[0]
    with pytest.raises(ValueError, match="on a hard bound"):
        bq.laplace(problem)


def test_many_active_bounds_against_isotonic_regression():
    x = np.linspace(0, 1, 400)
    y = np.maximum(x, 0.5) + np.random.default_rng(1).normal(0, 0.2, 400)
    problem = bq.Problem(bq.Grid(x=x), bq.increasing(), bq.value().observed(y, noise=0.2))
    assert_allclose(bq.find_map(problem).mean(), optimize.isotonic_regression(y).x, atol=1e-6)


def test_a_bound_that_an_exact_answer_touches():
    data = [bq.value(0).observed(0, noise=0), bq.value([1, 2]).observed([-2, 2], noise=1)]
    belief = bq.find_map(bq.Problem(THREE, bq.independent(1) & bq.bounded(0, None), data))
    assert_allclose(belief.mean(), [0, 0, 1], atol=1e-8)


def test_bounds_that_contradict_each_other():
    prior = bq.independent(1) & bq.bounded(1, None) & bq.value(0).between(None, 0)
    with pytest.raises(ValueError, match="contradict"):
        bq.find_map(bq.Problem(TWO, prior))


@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
def test_an_l1_penalty_is_a_soft_threshold(unit):
    data = bq.value().observed(np.array([-3, 0.5, 2]) * unit, noise=unit)
    belief = bq.find_map(bq.Problem(THREE, bq.penalty(bq.value().apply(abs) * (1 / unit)), data))
    assert_allclose(belief.mean() / unit, [-2, 0, 1], atol=1e-7)


@pytest.mark.slow
def test_nonlinear_bounds():
    disc = bq.independent(1).around([3, 4]) & (bq.value() ** 2).sum().between(None, 1)
    assert_allclose(bq.find_map(bq.Problem(TWO, disc)).mean(), [0.6, 0.8], atol=1e-7)
    capped = bq.independent(1).around([3, 2.5, 0]) & bq.maximum().between(None, 1)
    assert_allclose(bq.find_map(bq.Problem(THREE, capped)).mean(), [1, 1, 0], atol=1e-6)


@pytest.mark.slow
def test_a_reading_of_the_maximum_ties_nodes():
    template = np.append([3, 2.5], np.zeros(98))
    data = bq.maximum().observed(1, noise=0.5)
    belief = bq.find_map(
        bq.Problem(bq.Grid(x=range(100)), bq.independent(1).around(template), data)
    )
    assert_allclose(belief.mean(), np.minimum(template, 9.5 / 6), atol=1e-5)


@pytest.mark.slow
def test_epsilon_insensitive_is_support_vector_regression():
    from sklearn.svm import SVR

    x = np.linspace(0, 5, 25)
    y = np.sin(x) + np.random.default_rng(2).normal(0, 0.3, 25)
    data = bq.value().observed(y, device=bq.devices.EpsilonInsensitive(0.2, 0.5))
    prior = bq.matern(1, 2) + bq.basis(np.ones((25, 1)), sd=np.inf)
    gram = dense.compute_matern_covariance(x, 1, 2)
    expected = SVR(kernel="precomputed", C=2, epsilon=0.2, tol=1e-9).fit(gram, y).predict(gram)
    assert_allclose(bq.find_map(bq.Problem(bq.Grid(x=x), prior, data)).mean(), expected, atol=1e-5)


@pytest.mark.slow
def test_robust_readings_far_from_the_prior_have_two_modes():
    data = bq.value([0] * 4).observed([9, 9.1, 8.9, 9], device=bq.devices.StudentT(0.1, 3))
    modes = bq.find_map(bq.Problem(ONE, bq.independent(1), data)).modes
    f = np.linspace(-2, 11, 130_001)
    logs = stats.t.logpdf([9, 9.1, 8.9, 9], 3, f[:, None], 0.1).sum(axis=1) - f**2 / 2
    maxima = 1 + np.flatnonzero((logs[1:-1] > logs[2:]) & (logs[1:-1] > logs[:-2]))
    assert_allclose(
        [m.values.item() for m in modes], f[maxima[np.argsort(-logs[maxima])]], atol=1e-4
    )


@pytest.mark.slow
def test_ors_of_answers_that_stay_factors():
    y = np.append(np.linspace(1.9, 2.1, 10), [-6, 9])
    data = [bq.value(0).observed(v, noise=0.2) | bq.value(0).observed(v, noise=5) for v in y]
    problem = bq.Problem(ONE, bq.independent(3), data)
    assert problem.form.size == 1
    best = optimize.minimize_scalar(
        lambda f: f**2 / 18 - np.log(stats.norm.pdf(y, f, 0.2) + stats.norm.pdf(y, f, 5)).sum(),
        (1.8, 2, 2.2),
    )
    assert_allclose(bq.find_map(problem).mean(), best.x, atol=1e-6)


@pytest.mark.slow
def test_an_alternative_with_a_bound_is_normalised():
    half = bq.independent(1).around(0.5) & bq.bounded(0, None)
    modes = bq.find_map(bq.Problem(ONE, half | bq.independent(1).around(-8))).modes
    assert_allclose([mode.values.item() for mode in modes], [0.5, -8], atol=1e-6)
    gap = modes[0].log_density - modes[1].log_density
    assert_allclose(gap, -stats.norm.logcdf(0.5), atol=0.03)


@pytest.mark.slow
def test_landau_on_many_nodes_finds_both_templates():
    x = np.linspace(0, 1, 1000)
    templates = np.sin(6 * x), np.cos(3 * x)
    concepts = [bq.sobolev([10, 0.1]).around(template) for template in templates]
    data = bq.value(0.2).observed(0.9, noise=1)
    modes = bq.find_map(bq.Problem(bq.Grid(x=x), bq.landau(*concepts, strength=1), data)).modes
    assert len(modes) == 2
    # Near one template the penalty is its concept times the squared distance to the other.
    squared_distance = bq.squared_distance(concepts[0]).on(bq.Grid(x=x))(templates[1]).item()
    variance = (
        (1 + np.exp(-4)) / 2 / squared_distance
    )  # Green's function at 0.2, with its mirror image
    for template in templates:
        shift = abs(0.9 - np.interp(0.2, x, template)) * variance / (1 + variance)
        nearest = min(np.abs(mode.values - template).max() for mode in modes)
        assert_allclose(nearest, shift, rtol=0.03)
