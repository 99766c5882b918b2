"""Future readings under every device, against SciPy's distributions and adaptive quadrature."""

import pickle

import numpy as np
import pymc as pm
import pytest
from scipy import integrate, special, stats

import bayesq as bq
from tests.decisions.beliefs import build_point_belief, build_sampled_belief

D = bq.devices
MEANS, SDS, WEIGHTS = np.array([0.5, 2.0]), np.array([0.3, 0.6]), np.array([0.3, 0.7])
PRIOR = bq.either([bq.independent(s).around(c) for c, s in zip(MEANS, SDS, strict=True)], WEIGHTS)
BELIEF = bq.sample(bq.Problem(bq.Grid(x=[0, 1]), PRIOR), random_seed=0)
Q = bq.value(0)

# The question, the device, and the same reading given f in SciPy.
CASES = {
    "student": (Q, D.StudentT(0.4, 5), lambda f: stats.t(5, f, 0.4)),
    "narrow student": (Q, D.StudentT(0.004, 5), lambda f: stats.t(5, f, 0.004)),
    "laplace": (Q, D.EpsilonInsensitive(0, 0.3), lambda f: stats.laplace(f, 0.3)),
    "lognormal": (Q.exp(), D.Gaussian(0.2), lambda f: stats.norm(np.exp(f), 0.2)),
    "falling link": (-Q.exp(), D.Gaussian(0.2), lambda f: stats.norm(-np.exp(f), 0.2)),
    "square": (Q**2, D.Gaussian(0.3), lambda f: stats.norm(f**2, 0.3)),
    "poisson": (Q.exp(), D.Poisson(2), lambda f: stats.poisson(2 * np.exp(f))),
    "large counts": (Q.exp(), D.Poisson(1e3), lambda f: stats.poisson(1e3 * np.exp(f))),
    "negative binomial": (
        Q.exp(),
        D.NegativeBinomial(3),
        lambda f: stats.nbinom(3, 3 / (3 + np.exp(f))),
    ),
    "binomial": (Q.sigmoid(), D.Binomial(12), lambda f: stats.binom(12, special.expit(f))),
    "custom": (
        Q,
        D.Custom(lambda q: pm.LogNormal.dist(q, 0.1)),
        lambda f: stats.lognorm(0.1, scale=np.exp(f)),
    ),
    "custom counts": (
        Q.exp(),
        D.Custom(lambda q: pm.Poisson.dist(q)),
        lambda f: stats.poisson(np.exp(f)),
    ),
}
F = np.linspace(-6, 9, 30_001)
DENSITY = stats.norm.pdf(F[:, None], MEANS, SDS) @ WEIGHTS


def integrate_over_prior(values):
    return integrate.trapezoid(values * DENSITY, F)


@pytest.mark.parametrize("name", CASES)
def test_an_exact_belief_needs_no_draws(name):
    question, device, given = CASES[name]
    predictive, reference = BELIEF.predictive(question, device=device), given(F)
    mean = integrate_over_prior(reference.mean())
    assert predictive.mean() == pytest.approx(mean, rel=1e-6)
    assert predictive.sd() ** 2 == pytest.approx(
        integrate_over_prior(reference.var() + (reference.mean() - mean) ** 2), rel=1e-5
    )
    for p, y in zip([0.1, 0.9], predictive.quantile([0.1, 0.9]).values, strict=True):
        if hasattr(reference.dist, "pmf"):
            assert y == round(y)
            assert (
                integrate_over_prior(reference.cdf(y - 1))
                < p
                <= integrate_over_prior(reference.cdf(y))
            )
        else:
            assert integrate_over_prior(reference.cdf(y)) == pytest.approx(p, abs=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_a_point_belief_has_the_devices_own_distribution(name):
    question, device, given = CASES[name]
    belief, reference = build_point_belief([1.2, 0]), given(1.2)
    decision = bq.Decision(question, bq.losses.Linear(4, 1), device=device)
    action = bq.decide(belief, decision)
    assert action.values == pytest.approx(reference.ppf(0.8), rel=1e-9)
    level = action.values[0] + 0.3 * reference.std()
    low, high = reference.ppf([1e-13, 1 - 1e-13])
    if hasattr(reference.dist, "pmf"):
        y = np.arange(low, high + 1)
        expected = reference.pmf(y) @ decision.loss(level, y)
    else:
        edges = np.sort([*reference.ppf([1e-6, 0.01, 0.5, 0.99, 1 - 1e-6]), low, level, high])
        parts = integrate.tanhsinh(
            lambda y: decision.loss(level, y) * reference.pdf(y), edges[:-1], edges[1:]
        )
        expected = parts.integral.sum()
    assert bq.risk(belief, decision, level) == pytest.approx((expected, 0), rel=1e-6)


@pytest.mark.parametrize("name", ["student", "poisson", "custom"])
def test_draws_are_mixed_with_the_devices_distribution(name):
    question, device, given = CASES[name]
    f = np.random.default_rng(0).normal(1, 0.4, (800, 2))
    predictive, reference = (
        build_sampled_belief(f).predictive(question, device=device),
        given(f[:, 0]),
    )
    assert predictive.mean() == pytest.approx(reference.mean().mean(), rel=1e-6)
    assert predictive.sd() ** 2 == pytest.approx(
        reference.var().mean() + reference.mean().var(), rel=1e-4
    )
    y = predictive.quantile(0.7).item()
    assert reference.cdf(y - 1e-6).mean() < 0.7 <= reference.cdf(y + 1e-9).mean()


def test_unknowns_in_a_device_keep_their_own_draws():
    rng, sd = np.random.default_rng(1), bq.unknown("sd", pm.HalfNormal.dist())
    f, sds = rng.normal(size=(40, 2)), rng.uniform(0.1, 2, 40)
    belief = build_sampled_belief(f, sd=sds)
    for device, reference in [
        (D.StudentT(sd, 4), stats.t(4, f[:, 0], sds)),
        (D.Custom(lambda q: pm.Logistic.dist(q, sd)), stats.logistic(f[:, 0], sds)),
    ]:
        predictive = belief.predictive(bq.value(), device=device)
        assert reference.cdf(predictive.quantile(0.8).values[0]).mean() == pytest.approx(0.8)
        assert predictive.sd()[0] ** 2 == pytest.approx(
            reference.var().mean() + f[:, 0].var(), rel=1e-6
        )


def test_a_link_of_an_exact_belief_is_lognormal():
    belief = bq.sample(bq.Problem(bq.Grid(x=[0, 1]), bq.independent([1, 2.5]).around(1)))
    rate, reference = bq.value().exp(), stats.lognorm([1, 2.5], scale=np.e)
    assert belief.mean(rate).values == pytest.approx(reference.mean(), rel=1e-9)
    assert belief.sd(rate).values == pytest.approx(reference.std(), rel=1e-9)
    assert belief.quantile(0.9, rate).values == pytest.approx(reference.ppf(0.9))
    assert belief.quantile(0.9, rate[[1, 0]]).values == pytest.approx(reference.ppf(0.9)[::-1])
    assert belief.probability(rate.between(1, 4)).values == pytest.approx(
        reference.cdf(4) - reference.cdf(1)
    )
    with pytest.raises(ValueError, match="tails are too heavy"):
        bq.decide(belief, bq.Decision(rate, bq.losses.Linex(-1), noise=0))


def test_epsilon_insensitive_device_against_its_density():
    y = np.linspace(-30, 30, 600_001)
    density = np.exp(-np.maximum(abs(y - 1) - 0.7, 0) / 0.4) / 2.2
    for loss in [bq.losses.Squared(), bq.losses.Linear(3, 1), bq.losses.Linex(1.0)]:
        decision = bq.Decision(Q, loss, device=D.EpsilonInsensitive(0.7, 0.4))
        for action in (0.6, 2.5):
            expected = integrate.trapezoid(loss(action, y) * density, y)
            assert bq.risk(build_point_belief([1, 0]), decision, action).value == pytest.approx(
                expected, rel=1e-6
            )


def test_a_censored_reading_is_clipped():
    device, y = D.Censored(D.Gaussian(0.5), lower=0.4, upper=2.5), np.linspace(-6, 9, 300_001)
    density = stats.norm.pdf(y[:, None], MEANS, np.hypot(SDS, 0.5)) @ WEIGHTS
    assert BELIEF.predictive(Q, device=device).quantile([0.01, 0.99]).values.tolist() == [0.4, 2.5]
    for loss in [bq.losses.Squared(), bq.losses.Linear(3, 1)]:
        for action in (0.0, 0.4, 1.3, 3.0):
            expected = integrate.trapezoid(loss(action, np.clip(y, 0.4, 2.5)) * density, y)
            actual = bq.risk(BELIEF, bq.Decision(Q, loss, device=device), action)
            assert actual == pytest.approx((expected, 0), rel=1e-6)


def test_input_noise_on_a_line_adds_its_slope_times_the_error():
    x = np.linspace(-10, 10, 21)
    line = bq.basis(np.ones((21, 1)), sd=0.5).around(2 * x)
    exact, device = bq.sample(bq.Problem(bq.Grid(x=x), line)), D.InputNoise(D.Gaussian(0.3), 0.4)
    for belief, spread in [(exact, 0.5), (build_point_belief(2 * x, x), 0)]:
        sd, predictive = (
            np.sqrt(spread**2 + 0.3**2 + 0.8**2),
            belief.predictive(bq.value([0, 1]), device=device),
        )
        assert predictive.quantile(0.9).values == pytest.approx(
            stats.norm.ppf(0.9, [0, 2], sd), rel=1e-5
        )
    many = build_sampled_belief(np.tile(2 * x, (2000, 1)), x).predictive(bq.value(1), device=device)
    assert many.sd() == pytest.approx(np.hypot(0.3, 0.8), rel=4 / np.sqrt(4000))


def test_a_point_belief_keeps_the_errors_of_noisy_questions():
    belief, readings = build_point_belief([1, 1]), bq.value().noisy(2)
    assert belief.sd(readings).values == pytest.approx([2, 2])
    assert belief.mean(readings).values == pytest.approx([1, 1])
    assert belief.mean(readings.max()) == pytest.approx(1 + 2 / np.sqrt(np.pi), abs=4 * 1.66 / 100)


def test_a_device_without_a_cdf_is_drawn_from():
    predictive = build_point_belief([1, 0]).predictive(
        Q, device=D.Custom(lambda q: pm.VonMises.dist(q, 100))
    )
    assert predictive.sd() == pytest.approx(0.1, rel=0.04)


def test_counts_need_a_link_and_results_pickle():
    with pytest.raises(ValueError, match=r"\.exp\(\)"):
        BELIEF.predictive(Q, device=D.Poisson()).mean()
    predictive = BELIEF.predictive(Q, device=D.StudentT(1, 4))
    assert predictive.sd() == pickle.loads(pickle.dumps(predictive)).sd()


def test_new_draws_of_a_few_answers_have_their_covariance():
    x, count = np.linspace(0, 5, 41), 20_000
    prior = bq.matern(1, 2, nu=0.5).around(1) | bq.matern(2, 1, nu=0.5).around(-1)
    positions = np.array([1, 1, 2, 4.0])
    predictive = bq.sample(bq.Problem(bq.Grid(x=x), prior)).predictive(
        bq.value(positions), noise=0.5
    )
    draws = predictive.draw_scenarios(count, np.random.default_rng(0)).x
    distances = abs(positions - positions[:, None])
    moments = (np.exp(-distances / 2) + 4 * np.exp(-distances)) / 2 + 1 + 0.25 * np.eye(4)
    products = draws[:, :, None] * draws[:, None]
    assert (abs(products.mean(axis=0) - moments) < 4 * products.std(axis=0) / count**0.5).all()


@pytest.mark.parametrize("device", [D.Poisson(), D.NegativeBinomial(3)], ids=repr)
def test_counts_are_predicted_where_some_rates_are_huge(device):
    log_rates = np.random.default_rng(0).normal(3, [0.3, 180], (2000, 2))
    predictive = build_sampled_belief(log_rates, chains=2).predictive(
        bq.value().exp(), device=device
    )
    rates = np.minimum(np.exp(log_rates), 1e9)
    reference = (
        stats.poisson(rates) if isinstance(device, D.Poisson) else stats.nbinom(3, 3 / (3 + rates))
    )
    expected = reference.cdf(20).mean(axis=0)
    np.testing.assert_allclose(predictive.probability(bq.bounded(None, 20)), expected, rtol=1e-6)
    frequencies = (predictive.draws() <= 20).mean(("chain", "draw"))
    np.testing.assert_allclose(frequencies, expected, atol=4 * 0.5 / 2000**0.5)
    quantile = predictive.quantile(0.99)[1]
    assert np.log(quantile) == pytest.approx(np.quantile(log_rates[:, 1], 0.99), rel=0.01)


@pytest.mark.parametrize("sd", [0, 0.1, 1, 4])
def test_moments_under_a_link_match_quadrature(sd):
    belief = bq.sample(bq.Problem(bq.Grid(x=[0]), bq.independent(1)))
    z = np.linspace(-20, 20, 20_001)
    weights, argument = special.softmax(-(z**2) / 2), sd * Q - 1
    for question, q in [
        (3 * argument.exp(), 3 * np.exp(sd * z - 1)),
        (argument.sigmoid(), special.expit(sd * z - 1)),
    ]:
        predictive, mean = belief.predictive(question, device=D.Poisson()), weights @ q
        assert predictive.mean() == pytest.approx(mean, rel=1e-8)
        assert predictive.sd() ** 2 == pytest.approx(mean + weights @ (q - mean) ** 2, rel=1e-8)
