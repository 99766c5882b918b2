"""Every device through every prediction, loss and plot, against simulation with NumPy."""

from itertools import cycle, product

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import bayesq as bq
from bayesq import devices as d
from bayesq import losses
from tests.decisions.beliefs import build_sampled_belief

GRID, MEANS, SD, COUNT = bq.Grid(x=[0, 1]), np.array([0.2, 0.9]), 0.3, 40_000
LINKS = {"identity": (bq.value(), lambda z: z), "exp": (bq.value().exp(), np.exp)}
LINKS["sigmoid"] = bq.value().sigmoid(), special.expit


def inflate(draws, psi, rng):
    return draws * (rng.random(draws.shape) < psi)


def draw_insensitive(q, rng):
    tail = rng.choice([-1, 1], q.shape) * (0.2 + rng.exponential(0.3, q.shape))
    return q + np.where(rng.random(q.shape) < 0.4, rng.uniform(-0.2, 0.2, q.shape), tail)


def draw_positive_poisson(q, rng):
    return stats.poisson.ppf(rng.uniform(np.exp(-q), 1), q)


BUILT_IN = {
    "Gaussian": (d.Gaussian(0.5), "identity", lambda q, r: r.normal(q, 0.5)),
    "StudentT": (d.StudentT(0.5, 9), "identity", lambda q, r: q + r.standard_t(9, q.shape) / 2),
    "EpsilonInsensitive": (d.EpsilonInsensitive(0.2, 0.3), "identity", draw_insensitive),
    "Poisson": (d.Poisson(2), "exp", lambda q, r: r.poisson(2 * q)),
    "NegativeBinomial": (
        d.NegativeBinomial(3),
        "exp",
        lambda q, r: r.negative_binomial(3, 3 / (3 + q)),
    ),
    "Binomial": (d.Binomial(5), "sigmoid", lambda q, r: r.binomial(5, q)),
    "Gamma": (d.Gamma(3), "exp", lambda q, r: r.gamma(3, q / 3)),
    "LogNormal": (d.LogNormal(0.4), "exp", lambda q, r: r.lognormal(np.log(q) - 0.08, 0.4)),
    "Weibull": (d.Weibull(2), "exp", lambda q, r: q / special.gamma(1.5) * r.weibull(2, q.shape)),
    "Beta": (d.Beta(12), "sigmoid", lambda q, r: r.beta(12 * q, 12 * (1 - q))),
    "ZeroInflated": (
        d.ZeroInflated(d.Poisson(), 0.7),
        "exp",
        lambda q, r: inflate(r.poisson(q), 0.7, r),
    ),
    "hurdle": (
        d.ZeroInflated(d.Gamma(3), 0.4),
        "exp",
        lambda q, r: inflate(r.gamma(3, q / 3), 0.4, r),
    ),
    "Censored": (
        d.Censored(d.Gamma(3), upper=2.5),
        "exp",
        lambda q, r: np.minimum(r.gamma(3, q / 3), 2.5),
    ),
}
CUSTOM = {
    "Custom Weibull": (lambda q: pm.Weibull.dist(2, q), lambda q, r: q * r.weibull(2, q.shape)),
    "Custom zero-inflated": (
        lambda q: pm.ZeroInflatedPoisson.dist(0.7, q),
        lambda q, r: inflate(r.poisson(q), 0.7, r),
    ),
    "Custom hurdle count": (
        lambda q: pm.HurdlePoisson.dist(0.7, q),
        lambda q, r: inflate(draw_positive_poisson(q, r), 0.7, r),
    ),
    "Custom hurdle": (
        lambda q: pm.HurdleGamma.dist(0.6, alpha=3, beta=3 / q),
        lambda q, r: inflate(r.gamma(3, q / 3), 0.6, r),
    ),
    "Custom truncated normal": (
        lambda q: pm.TruncatedNormal.dist(q, 1, lower=0.5),
        lambda q, r: q + special.ndtri(r.uniform(special.ndtr(0.5 - q), 1)),
    ),
    "Custom truncated": (
        lambda q: pm.Truncated.dist(pm.Exponential.dist(scale=q), upper=3),
        lambda q, r: -q * np.log(r.uniform(np.exp(-3 / q), 1)),
    ),
}
CASES = BUILT_IN | {name: (d.Custom(fn), "exp", draw) for name, (fn, draw) in CUSTOM.items()}
LOSSES = [
    losses.Squared(),
    losses.Absolute(),
    losses.Linear(under=9, over=1),
    losses.Pinball(0.2),
    losses.Linex(0.5),
    losses.EpsilonInsensitive(0.1),
    losses.Threshold(0.7, miss=2, false_alarm=1),
    losses.Log(),
    losses.Custom(lambda action, answer: abs(action - answer) ** 1.5),
]
KINDS = "gaussian", "sampled", "point"
QUICK = [("Gamma", "gaussian"), ("hurdle", "sampled")]
# Each device meets one kind of belief. Integrating a custom device's CDF takes seconds per loss.
PAIRS = [*zip(BUILT_IN, cycle(KINDS)), ("hurdle", "sampled"), *product(CUSTOM, ["point"])]
PAIRS += [("Custom Weibull", "gaussian"), ("Custom zero-inflated", "sampled")]


def build_belief(kind, rng):
    """A belief, and many independent draws of the function from it."""
    if kind == "sampled":
        draws = rng.normal(MEANS, SD, (1000, 2))
        return build_sampled_belief(draws, chains=2), np.tile(draws, (COUNT // 1000, 1))
    problem = bq.Problem(GRID, bq.independent(SD).around(MEANS))
    if kind == "point":
        return bq.find_map(problem), np.tile(MEANS, (COUNT, 1))
    return bq.sample(problem, 200, random_seed=0), rng.normal(MEANS, SD, (COUNT, 2))


def assert_mean(actual, samples, actual_se=0.0):
    error = np.hypot(samples.std(axis=0) / len(samples) ** 0.5, actual_se)
    assert (abs(np.asarray(actual) - samples.mean(axis=0)) <= 4.5 * error + 1e-9).all()


@pytest.mark.parametrize(
    ("name", "kind"),
    [pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.slow) for pair in PAIRS],
)
def test_predictions_decisions_and_plots(name, kind):
    (device, link, draw), rng = CASES[name], np.random.default_rng(0)
    (question, apply_link), (belief, f) = LINKS[link], build_belief(kind, rng)
    y = draw(apply_link(f), rng).astype(float)

    predictive = belief.predictive(question, device=device)
    assert_mean(predictive.mean(), y)
    assert_mean(predictive.sd() ** 2, (y - y.mean(axis=0)) ** 2)
    assert_mean(predictive.probability(question.between(0, 0.7)), (y >= 0) & (y <= 0.7))
    for p, quantile in zip([0.1, 0.9], predictive.quantile([0.1, 0.9]).values, strict=True):
        tolerance = 4.5 * (0.09 / COUNT) ** 0.5
        assert ((y < quantile).mean(axis=0) < p + tolerance).all()
        assert ((y <= quantile).mean(axis=0) > p - tolerance).all()
    if kind != "point":
        assert_mean(y.mean(axis=0), predictive.draws().values.reshape(-1, 2))
    assert np.isfinite(predictive.log_density(y[0])).all()

    for loss in LOSSES:
        if name == "StudentT" and isinstance(loss, losses.Linex):
            continue  # its expectation is infinite
        decision = bq.Decision(question, loss, device=device)
        action = np.asarray(bq.decide(belief, decision).values)
        bound = loss.bind_device(device)
        realized, estimate = bound(action, y).mean(axis=1), bq.risk(belief, decision, action)
        assert_mean(estimate.value, realized, estimate.se)
        is_binary = isinstance(loss, losses.Threshold)
        for other in [1 - action] if is_binary else [action * 0.9, action * 1.1]:
            regret = bound(other, y).mean(axis=1) - realized
            assert regret.mean() >= -4.5 * regret.std() / COUNT**0.5, loss

    if kind != "sampled" or name not in CUSTOM:
        decision = bq.Decision(question, losses.Linear(under=9, over=1), device=device)
        result = bq.compare(belief.problem, decision, methods=["map-mir"], random_seed=0)
        assert all(np.isfinite(ax.get_ylim()).all() for ax in bq.plots.comparison(result))
        plt.close("all")


@pytest.mark.slow
def test_unknown_noise_reaches_noisy_questions_and_plots():
    sigma, future = bq.unknown("sigma", pm.Gamma.dist(20, 20)), bq.value([0, 1])
    rng = np.random.default_rng(0)
    f, sigmas = rng.normal(MEANS, SD, (4000, 2)), rng.gamma(20, 1 / 20, 4000)
    belief = build_sampled_belief(f, chains=2, sigma=sigmas)
    total = belief.draws(future.noisy(sigma).sum()).values.ravel()
    assert_mean(2 * np.mean(sigmas**2), (total - f.sum(axis=1)) ** 2)

    data = future.observed(MEANS, noise=sigma)
    decision = bq.Decision(future, losses.Pinball(0.9), noise=sigma)
    problem = bq.Problem(GRID, bq.independent(SD), data)
    result = bq.compare(problem, decision, methods=["map"], random_seed=0)
    low, high = bq.plots.comparison(result)[0].get_ylim()
    assert low < -1.3 and high > 1.3  # the 89% band of a reading, not that of f
    plt.close("all")
