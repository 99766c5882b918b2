import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import integrate, special, stats

import bayesq as bq
from bayesq.analysis.experimental_design import gaussian_gains as gaussian
from bayesq.analysis.experimental_design.batched_distributions import BatchedNormalMixture
from tests import dense

X = np.arange(7.0)
COVARIANCE = dense.compute_matern_covariance(X, 1.0, 3.0)
DATA = bq.value(1).observed(0.3, noise=0.4)
SINGLE_GAUSSIAN = bq.Problem(bq.Grid(x=X), bq.kernel(COVARIANCE), DATA)
POSTERIOR = dense.compute_posterior(
    [(0, COVARIANCE)], np.eye(7)[[1]], np.array([0.3]), 0.4
).covariance
BUMP = np.array([0, 0, 0, 0.5, 2.5, 0.5, 0])
MIXED = bq.Problem(
    bq.Grid(x=X),
    bq.either([bq.matern(0.4, 3).around(BUMP), bq.matern(0.7, 2)], weights=[2, 1]),
    DATA,
)
SCALE = bq.unknown("sd", pm.Uniform.dist(0.2, 3))
SQUARED = bq.Decision(bq.value(), bq.losses.Squared(), noise=0)
STOCK = bq.Decision(bq.value([3, 6]), bq.losses.Linear(under=[9, 2], over=1), noise=0.2)


def compute_min_risk(problem, decision):
    belief = bq.sample(problem)
    return bq.risk(belief, decision, bq.decide(belief, decision)).value


def compute_gain_by_refitting(problem, question, decision, noise, points=121):
    """The fall in risk, with a new posterior and action for each answer on a grid."""
    answer = bq.sample(problem).predictive(question, noise=noise)
    y = np.linspace(*answer.quantile([1e-8, 1 - 1e-8]).values.ravel(), points)
    weights = special.softmax([answer.log_density(each)[0] for each in y])
    after = [
        compute_min_risk(problem.observe(question.observed(v, noise=noise)), decision) for v in y
    ]
    return compute_min_risk(problem, decision) - weights @ after


def assert_within_error(row, expected, precision):
    assert abs(row.gain - expected) < 4 * row.gain_se < 4 * precision * expected


def test_information_and_squared_loss_match_dense_formulas():
    noise = np.linspace(0.2, 0.8, 7)
    table = bq.next_question(SINGLE_GAUSSIAN, bq.value(), noise=noise)
    assert table.gain.is_monotonic_decreasing and set(table.method) == {"closed form"}
    variances = POSTERIOR.diagonal()
    np.testing.assert_allclose(table.gain[X], np.log1p(variances / noise**2) / 2)
    table = bq.next_question(SINGLE_GAUSSIAN, bq.value(), SQUARED, noise=noise)
    np.testing.assert_allclose(table.gain[X], (POSTERIOR**2).mean(0) / (variances + noise**2))


@pytest.mark.parametrize(
    "loss",
    [
        bq.losses.Pinball(0.9),
        bq.losses.Linex(1),
        bq.losses.EpsilonInsensitive(0.3),
        bq.losses.Log(),
    ],
)
def test_closed_form_gain_matches_a_refit(loss):
    decision, area = bq.Decision(bq.value([3, 6]), loss, noise=0.2), bq.integral(2, 5)
    row = bq.next_question(SINGLE_GAUSSIAN, {"area": area}, decision, noise=0.5).loc["area"]
    after = compute_min_risk(SINGLE_GAUSSIAN.observe(area.observed(7, noise=0.5)), decision)
    assert row.method == "closed form"
    assert row.gain == pytest.approx(compute_min_risk(SINGLE_GAUSSIAN, decision) - after)


def test_a_difference_device_equals_four_readings():
    problem = bq.Problem(bq.Grid(x=[0, 1]), bq.independent(1))
    gap = bq.value(0) - bq.value(1)
    candidates = {"device": gap, "two": bq.value([0, 1]), "four": bq.value([0, 0, 1, 1])}
    candidates["subtracted"] = bq.value(0).noisy(1) - bq.value(1).noisy(1)
    decision = bq.Decision(gap, bq.losses.Squared(), noise=0)
    noise = {"device": 1, "two": 1, "four": 1, "subtracted": 0}
    gains = bq.next_question(problem, candidates, decision, noise=noise).gain
    assert gains.to_dict() == pytest.approx(
        {"device": 4 / 3, "four": 4 / 3, "two": 1, "subtracted": 1}
    )
    # About everything, the two readings tell more: they also hold the sum.
    gains = bq.next_question(problem, candidates, noise=noise).gain
    assert gains[["device", "two"]].tolist() == pytest.approx([np.log(3) / 2, np.log(2)])


def test_a_squared_loss_over_a_whole_plane_needs_no_covariances(monkeypatch):
    rng, grid = np.random.default_rng(0), bq.Grid(x=range(16), y=range(15))
    data = bq.value(rng.uniform(0, 14, (20, 2))).observed(rng.normal(size=20), noise=0.1)
    problem = bq.Problem(grid, bq.smooth(order=2, sd=1), data)
    decision = bq.Decision(
        bq.value(), bq.losses.Squared(), noise=0, weights=rng.integers(3, size=240)
    )
    with monkeypatch.context() as patch:
        patch.setattr(gaussian, "MAX_PAIRS", 0)
        quick = bq.next_question(problem, bq.value(), decision, noise=0.1).gain
    monkeypatch.setattr(gaussian, "_MIN_ENTRIES_FOR_DERIVATIVE", 1000)
    plain = bq.next_question(problem, bq.value(), decision, noise=0.1).gain
    assert quick.index.names == ["x", "y"]
    np.testing.assert_allclose(quick[plain.index], plain, rtol=1e-5)


def test_a_mixture_is_measured_where_the_templates_differ():
    everything = bq.next_question(MIXED, bq.value(), noise=0.3)
    which = bq.next_question(MIXED, bq.value(), noise=0.3, about="alternative")
    assert everything.index[0] == which.index[0] == 4 and set(which.method) == {"quadrature"}
    belief = bq.sample(MIXED)
    for x in (3, 4):
        answer = belief.predictive(bq.value(x), noise=0.3)
        entropy = integrate.quad(lambda y: special.entr(np.exp(answer.log_density(y)[0])), -7, 8)[0]  # noqa: B023
        within = belief.weights @ stats.norm.entropy(0, answer.marginals.scale[:, 0])
        assert everything.gain[x] == pytest.approx(entropy - stats.norm.entropy(0, 0.3), rel=1e-6)
        assert which.gain[x] == pytest.approx(entropy - within, rel=1e-6)


@pytest.mark.parametrize(
    ("decision", "tolerance"),
    [
        (STOCK, 1e-5),
        (SQUARED, 1e-5),
        (
            bq.Decision(
                bq.value([3, 4]), bq.losses.Squared(), noise=0, actions=bq.actions.Bounded(0, 1)
            ),
            1e-4,
        ),
        (bq.Decision(bq.value([3, 4]), bq.losses.Squared(), noise=0, cost=bq.costs.L1(0.3)), 1e-3),
    ],
)
@pytest.mark.slow
def test_quadrature_matches_refitting(decision, tolerance):
    gain = bq.next_question(MIXED, bq.value(4), decision, noise=0.5).gain.item()
    assert gain == pytest.approx(
        compute_gain_by_refitting(MIXED, bq.value(4), decision, 0.5), rel=tolerance
    )


def test_threshold_loss_has_a_nonsmooth_integrand():
    problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1))
    alarm = bq.Decision(bq.value(0), bq.losses.Threshold(0), noise=0)
    gain = bq.next_question(problem, bq.value(0), alarm, noise=1).gain.item()
    assert gain == pytest.approx(0.25, rel=1e-4)  # the signs differ with chance arccos(ρ)/π
    alarm = bq.Decision(bq.value(0), bq.losses.Threshold(0.7), noise=0)
    gain = bq.next_question(problem, bq.value(0), alarm, noise=0).gain.item()
    assert gain == pytest.approx(stats.norm.sf(0.7), rel=1e-4)


@pytest.mark.parametrize("y", [0, 0.37])
def test_exactly_observed_entries_have_zero_gain(y):
    problem = MIXED.observe(bq.value([2, 3.5]).observed([y, 0.9], noise=0))
    for aim in ({"decision": SQUARED}, {"about": "alternative"}):
        gains = bq.next_question(problem, bq.value([2, 3.5, 4]), noise=0, **aim).gain
        assert gains[[2, 3.5]].max() < 1e-6 * gains[4]


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e8)])
def test_units_do_not_matter(scale, offset):
    def gains(scale, offset):
        usual = bq.matern(0.5 * scale, 3)
        prior = usual.around(BUMP * scale + offset) | usual.around(offset)
        table = bq.next_question(bq.Problem(bq.Grid(x=X), prior), bq.value(), plan, noise=scale)
        return table.gain[X] / scale

    plan = bq.Decision(bq.value([3, 6]), bq.losses.Absolute(), noise=0)
    np.testing.assert_allclose(gains(scale, offset), gains(1, 0), rtol=1e-4)


def test_a_gaussian_batch_adds_up_to_the_gain_of_all():
    table = bq.next_question(SINGLE_GAUSSIAN, bq.value(), SQUARED, noise=0.3, batch=3)
    covariance = POSTERIOR
    for x, gain in table.gain.items():
        gains = (covariance**2).mean(0) / (covariance.diagonal() + 0.09)
        assert (x, gain) == pytest.approx((gains.argmax(), gains.max()))
        column = covariance[int(x)]
        covariance = covariance - np.outer(column, column) / (column[int(x)] + 0.09)
    together = bq.next_question(SINGLE_GAUSSIAN, {"all": bq.value(table.index)}, SQUARED, noise=0.3)
    assert together.gain.item() == pytest.approx(table.gain.sum())


@pytest.mark.parametrize("aim", [{"decision": STOCK}, {}, {"about": "alternative"}])
def test_two_readings_of_a_mixture_are_one_of_half_the_variance(aim):
    candidates = {"twice": bq.value([4, 4]), "once": bq.value(4)}
    noise = {"twice": 1, "once": 0.5**0.5}
    table = bq.next_question(MIXED, candidates, noise=noise, random_seed=0, **aim)
    assert_within_error(table.loc["twice"], table.gain["once"], 0.02)
    batch = bq.next_question(MIXED, bq.value([4, 4]), noise=1, batch=2, random_seed=0, **aim)
    assert batch.gain.sum() == pytest.approx(table.gain["twice"])


@pytest.mark.parametrize("noise", [0.5, 0.001])
@pytest.mark.parametrize("aim", [{"decision": STOCK}, {}, {"about": "alternative"}])
def test_nested_monte_carlo_matches_quadrature(aim, noise):
    candidates = {"linear": bq.value(3), "disguised": bq.value(3) ** 1}
    table = bq.next_question(MIXED, candidates, noise=noise, random_seed=1, **aim)
    assert table.method["disguised"] == "nested Monte Carlo"
    assert_within_error(table.loc["disguised"], table.gain["linear"], 0.15)


def test_poisson_and_gaussian_candidates_match_a_sum_over_counts():
    problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1))
    candidates = {"count": bq.value(0).exp(), "gauge": bq.value(0)}
    options = {"noise": 1, "device": {"count": bq.devices.Poisson()}, "random_seed": 2}
    z = np.linspace(-6, 6, 401)
    joint = special.softmax(-(z**2) / 2) * stats.poisson.pmf(np.arange(300)[:, None], np.exp(z))
    counts = joint.sum(axis=1)
    information = special.rel_entr(joint, np.outer(counts, joint.sum(axis=0))).sum()
    table = bq.next_question(problem, candidates, **options)
    assert_within_error(table.loc["count"], information, 0.06)
    assert table.gain["gauge"] == pytest.approx(np.log(2) / 2)
    table = bq.next_question(problem, candidates, SQUARED, **options)
    assert_within_error(table.loc["count"], ((joint @ z) ** 2 / counts).sum(), 0.06)


@pytest.mark.slow
@pytest.mark.parametrize("sd", [0.3, 0.003])
def test_a_censored_device_matches_quadrature(sd):
    problem, z = bq.Problem(bq.Grid(x=[0]), bq.independent(1)), np.linspace(-7, 7, 20001)
    weights, spread = special.softmax(-(z**2) / 2), np.hypot(1, sd)

    def entropy(mean, sd):
        t = (0.5 - mean) / sd
        below = stats.norm.cdf(t) * stats.norm.entropy(0, sd) - t * stats.norm.pdf(t) / 2
        return below + special.entr(stats.norm.sf(t))

    gauge = bq.devices.Censored(bq.devices.Gaussian(sd), upper=0.5)
    table = bq.next_question(problem, bq.value(0), device=gauge, random_seed=0)
    assert_within_error(table.iloc[0], entropy(0, spread) - weights @ entropy(z, sd), 0.05)


@pytest.mark.slow
def test_input_noise_on_a_known_line_is_output_noise():
    x = np.linspace(-6, 6, 13)
    problem = bq.Problem(bq.Grid(x=x), bq.basis(np.ones((13, 1)), sd=2).around(x))
    shaky = bq.devices.InputNoise(bq.devices.Gaussian(0.6), 0.8)
    for decision, expected in ((None, np.log(5) / 2), (SQUARED, 16 / 5)):
        table = bq.next_question(problem, bq.value(0), decision, device=shaky, random_seed=0)
        assert_within_error(table.iloc[0], expected, 0.05)


def test_beta_scales_the_candidate_precision():
    problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), beta=4)
    gain = bq.next_question(problem, bq.value(0), SQUARED, noise=1).gain.item()
    after = compute_min_risk(problem.observe(bq.value(0).observed(0, noise=1)), SQUARED)
    assert gain == pytest.approx(0.25 - after)


def test_dates_name_the_rows():
    days = pd.date_range("2024-01-01", periods=4)
    problem = bq.Problem(bq.Grid(day=days, unit="1D"), bq.independent([1, 3, 2, 1]))
    assert bq.next_question(problem, bq.value(), noise=1).index[0] == days[1]


@pytest.mark.slow
@pytest.mark.parametrize("aim", ["everything", "alternative", "decision"])
def test_hyperparameter_gains_match_a_finite_mixture(aim):
    def problem(scales):
        either = [bq.either([bq.independent(s).around(t) for s in scales]) for t in (0, 1.5)]
        data = bq.value(0).observed(1, noise=0.5)
        return bq.Problem(bq.Grid(x=range(4)), bq.either(either), data)

    many, drawn = problem(np.linspace(0.2, 3, 81)[1::2]), problem([SCALE])
    plan = bq.Decision(bq.value([1, 2]).sum(), bq.losses.Pinball(0.8), noise=0)
    options = {"noise": 0.01, "random_seed": 0} | {
        "everything": {},
        "alternative": {"about": aim},
        "decision": {"decision": plan},
    }[aim]
    candidates = {"one": bq.value(1), "disguised": bq.value(1) ** 1, "three": bq.value([0, 1, 3])}
    table = bq.next_question(drawn, candidates, **options)
    assert table.method[["one", "three"]].tolist() == ["Monte Carlo"] * 2
    nested, one = table.loc["disguised"], table.loc["one"]
    assert abs(nested.gain - one.gain) < 4 * np.hypot(nested.gain_se, one.gain_se)
    if aim != "alternative":  # among the many, the scale would count as an alternative
        exact = bq.next_question(
            many, {"one": bq.value(1), "three": candidates["three"]}, **options
        )
        for name in exact.index:
            assert_within_error(table.loc[name], exact.gain[name], 0.08)


@pytest.mark.slow
def test_information_includes_an_unknown_noise():
    data = bq.value([0, 0, 0]).observed([1, -1, 0.5], noise=SCALE)
    problem = bq.Problem(bq.Grid(x=[0, 1]), bq.matern(1, 2), data)
    candidates = {"linear": bq.value([0, 1]), "disguised": bq.value([0, 1]) ** 1}
    for decision in (None, bq.Decision(bq.value(1), bq.losses.Absolute(), noise=SCALE)):
        table = bq.next_question(problem, candidates, decision, noise=SCALE, random_seed=0)
        assert abs(table.gain.diff().iloc[1]) < 4 * np.hypot(*table.gain_se) < table.gain.min()


@pytest.mark.slow
def test_risk_functional_reduction_matches_refitting():
    worst = bq.Decision(bq.value(4), bq.losses.Absolute(), noise=0, risk=bq.risks.CVaR(0.7))
    table = bq.next_question(SINGLE_GAUSSIAN, bq.value(4), worst, noise=0.5, random_seed=0)
    after = compute_min_risk(SINGLE_GAUSSIAN.observe(bq.value(4).observed(0, noise=0.5)), worst)
    assert_within_error(table.iloc[0], compute_min_risk(SINGLE_GAUSSIAN, worst) - after, 0.08)


@pytest.mark.parametrize(
    ("candidates", "options", "error", "message"),
    [
        ([1, 2], {"noise": 1}, TypeError, "candidates must be a Question"),
        ({}, {"noise": 1}, ValueError, "empty"),
        (bq.value(), {}, ValueError, "either noise"),
        (bq.value(), {"noise": 0}, ValueError, "infinite information"),
        ({"a": bq.value(0)}, {"noise": {"b": 1}}, ValueError, "not among the candidates"),
        (bq.value(), {"noise": 1, "batch": 8}, ValueError, "only 7 candidates"),
        (bq.value(), {"noise": 1, "about": "alternative"}, ValueError, "needs a prior with an OR"),
        (bq.value(), {"noise": 1, "decision": "squared"}, TypeError, "must be a Decision"),
        (bq.value(0).noisy(1).exp(), {"noise": 1}, ValueError, "no likelihood"),
        ({"a": bq.value().exp()}, {"noise": 0, "decision": SQUARED}, ValueError, "too precise"),
    ],
)
def test_invalid_arguments_raise(candidates, options, error, message):
    with pytest.raises(error, match=message):
        bq.next_question(SINGLE_GAUSSIAN, candidates, **options)


def test_linex_gains_are_stable_for_negligible_component_weights():
    after = BatchedNormalMixture(
        np.array([[1, 1e-320, 0]]), np.array([[[1.0], [2], [3]]]), np.ones((1, 3, 1))
    )
    assert after.compute_log_mgf(np.ones(1)).item() == pytest.approx(1.5)


def test_candidates_combine_several_functions():
    a, b, site = bq.Variable("a"), bq.Variable("b"), bq.Grid(x=[0])
    problem = bq.Problem({"a": site, "b": site}, {"a": bq.independent(2), "b": bq.independent(3)})
    candidates = {"a": a(0), "b": b(0), "difference": a(0) - b(0)}
    variances, covariances = np.array([4, 9, 13]), np.array([4, 0, 4])
    information = bq.next_question(problem, candidates, noise=1).gain[list(candidates)]
    assert np.allclose(information, np.log1p(variances) / 2)
    decision = bq.Decision(a(0), bq.losses.Squared(), noise=0)
    gains = bq.next_question(problem, candidates, decision, noise=1).gain[list(candidates)]
    assert np.allclose(gains, covariances**2 / (variances + 1))
    assert not bq.generalization.learnable(problem.observe(b(0).observed(1, noise=1)), a).values
