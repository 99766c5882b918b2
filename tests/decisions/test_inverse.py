"""Which alternative, and which position, gave an answer."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import bayesq as bq
from tests.decisions.beliefs import build_point_belief, build_sampled_belief

X = np.array([0, 1, 2, 4.0])
MEANS, SDS, CELLS = (
    np.array([0, 1, 2, 3.0]),
    np.array([0.1, 0.2, 1, 0.3]),
    np.array([0.5, 1, 1.5, 1]),
)
BELIEF = bq.sample(bq.Problem(bq.Grid(x=X), bq.independent(SDS).around(MEANS)))


def test_classify_minimizes_expected_loss():
    prior = bq.either(
        {"a": bq.independent(1), "b": bq.independent(1).around(1)}, weights=[0.7, 0.3]
    )
    belief = bq.sample(bq.Problem(bq.Grid(x=[0]), prior))
    assert (bq.classify(belief).label, bq.classify(belief).risk) == ("a", pytest.approx(0.3))
    assert bq.classify(belief, [[0, 1], [5, 0]]).risks.tolist() == pytest.approx([1.5, 0.7])
    table = pd.DataFrame({"a": [1, 0], "b": [0, 1], "abstain": 0.2}, index=["b", "a"])
    assert bq.classify(belief, table).risks.to_dict() == pytest.approx(
        {"a": 0.3, "b": 0.7, "abstain": 0.2}
    )
    assert bq.classify(belief, table).label == "abstain"
    with pytest.raises(ValueError, match="each of the 2"):
        bq.classify(belief, np.eye(3))


def test_invert_includes_posterior_variance():
    for belief, sds, best in [
        (BELIEF, np.hypot(SDS, 0.1), 2),
        (build_point_belief(MEANS, X), 0.1, 1),
    ]:
        probabilities = stats.norm.pdf(1.45, MEANS, sds) * CELLS
        probabilities /= probabilities.sum()
        actual = bq.invert(belief, 1.45, noise=0.1)
        assert actual.probabilities.values == pytest.approx(probabilities)
        assert (actual.position, actual.risk) == (best, pytest.approx(1 - probabilities[best]))
        assert bq.invert(
            belief, 1.45, noise=0.1, loss=bq.losses.Squared()
        ).position == pytest.approx(probabilities @ X)


def test_invert_with_counts_censoring_and_prior():
    z, prior = np.linspace(-9, 9, 20_001)[:, None], np.array([1, 2, 0, 1])
    f, draws = MEANS + SDS * z, np.random.default_rng(0).normal(MEANS, SDS, (50, 4))
    for question, device, likelihood in [
        (bq.value(X).exp(), bq.devices.Poisson(), lambda f: stats.poisson.pmf(3, np.exp(f))),
        (
            bq.value(X),
            bq.devices.Censored(bq.devices.Gaussian(1), upper=2),
            lambda f: stats.norm.sf(2, f),
        ),
    ]:
        exact = integrate.trapezoid(likelihood(f) * stats.norm.pdf(z), axis=0)
        for belief, probabilities in [
            (BELIEF, exact),
            (build_sampled_belief(draws, X), likelihood(draws).mean(axis=0)),
        ]:
            actual = bq.invert(belief, 3, question, device=device, prior=prior)
            assert actual.probabilities.values == pytest.approx(
                probabilities * prior / (probabilities @ prior), rel=1e-6
            )


def test_invert_returns_domain_labels():
    days, near = pd.date_range("2020-01-01", periods=4), bq.independent(0.1)
    for domain, position in [
        (bq.Grid(day=days, unit="1D"), days[2]),
        (bq.Graph(np.ones((4, 4)) - np.eye(4), labels=list("abcd")), "c"),
        (bq.Grid(x=[0, 1], y=[5, 6]), (1, 5)),
    ]:
        assert (
            bq.invert(bq.sample(bq.Problem(domain, near.around(MEANS))), 2, noise=0).position
            == position
        )
    cycle = bq.sample(bq.Problem(bq.Grid(x=[0, 1, 2, 3], period=4), near.around([1, 9, 9, 1])))
    assert bq.invert(cycle, 1, noise=0, loss=bq.losses.Squared()).position == pytest.approx(3.5)


def test_invert_rejects_zero_noise_on_point_belief():
    with pytest.raises(ValueError, match="give it noise"):
        bq.invert(build_point_belief(MEANS, X), 1.2, noise=0)
