"""Complete problems as users state them, scored on held-out data."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage, stats
from statsmodels.tsa.statespace.structural import UnobservedComponents

import bayesq as bq


def test_co2_trend_and_season_interpolate_missing_years():
    co2 = bq.datasets.co2().co2
    held_out = co2[co2.index.year.isin([1970, 1985, 1995])].dropna()
    training = co2.drop(held_out.index).sample(
        frac=1, random_state=0
    )  # unsorted, with missing weeks
    trend = bq.smooth(order=2, sd=2e-4).named("trend")
    season = (bq.matern(3, pd.Timedelta("100D")) & bq.periodic("8766h", sd=2)).named("season")
    data = bq.value(training.index).observed(training, noise=0.35)
    belief = bq.sample(bq.Problem(bq.Grid(date=co2.index, unit="1D"), trend + season, data))

    forecast = belief.predictive(bq.value(held_out.index), noise=0.35)
    errors = held_out.to_numpy() - forecast.mean().to_numpy()
    assert np.sqrt(np.mean(errors**2)) < 0.6  # the season alone has an sd of 2
    assert 0.7 < np.sqrt(np.mean((errors / forecast.sd().to_numpy()) ** 2)) < 1.3

    parts = belief.part("trend").mean(), belief.part("season").mean()
    np.testing.assert_allclose(sum(parts), belief.mean())
    by_month = parts[1].groupby("date.month").mean()
    assert by_month.idxmax() == 5 and by_month.idxmin() in (9, 10)
    yearly = co2.groupby(co2.index.year).mean()
    rise = belief.part("trend").mean(bq.value("2000-07-01") - bq.value("1960-07-01"))
    assert rise == pytest.approx(yearly[2000] - yearly[1960], abs=0.5)


def test_the_nile_is_the_kalman_smoother():
    flow = bq.datasets.nile().volume.astype(float)
    flow.loc[1890:1910] = np.nan
    data = bq.value().observed(flow, noise=15099**0.5)
    belief = bq.sample(bq.Problem(bq.Grid(year=flow.index), bq.smooth(order=1, sd=1469**0.5), data))
    model = UnobservedComponents(flow.to_numpy(), "llevel", use_exact_diffuse=True)
    smoothed = model.smooth([15099, 1469])
    np.testing.assert_allclose(belief.mean(), smoothed.smoothed_state[0])
    np.testing.assert_allclose(belief.sd() ** 2, smoothed.smoothed_state_cov[0, 0])


def test_first_months_predict_the_rest_of_an_el_nino_year():
    years, late = bq.datasets.el_nino(), bq.value(range(8, 13))
    errors, plain_errors, scores = [], [], []
    for number, year in years.iloc[::2].iterrows():
        past = years.drop(number)
        is_warm = past[12] > past[12].quantile(0.75)
        prior = bq.either([bq.like(past[is_warm]), bq.like(past[~is_warm])], weights=[1, 3])
        data = bq.value(range(1, 8)).observed(year.loc[:7], noise=0.1)
        belief = bq.sample(bq.Problem(bq.Grid(month=years.columns), prior, data))
        errors.append(year.loc[8:] - belief.mean(late).to_numpy())
        plain_errors.append((year - past.mean()).loc[8:])
        scores.append(errors[-1] / belief.sd(late).to_numpy())
    assert np.mean(np.square(errors)) < 0.6 * np.mean(np.square(plain_errors))
    assert 0.7 < np.std(scores) < 1.3


def test_an_image_is_restored_from_blurred_and_missing_pixels():
    rng, pixels = np.random.default_rng(0), np.arange(24)
    grid = bq.Grid(x=pixels, y=pixels)
    x, y = np.meshgrid(pixels - 11.5, pixels - 11.5, indexing="ij")
    shapes = {"ring": abs(np.hypot(x, y) - 6) < 2, "cross": np.minimum(abs(x), abs(y)) < 2}
    truth = shapes["ring"] + 0.3 * np.sin(x / 5) * np.cos(y / 6)
    photo = ndimage.gaussian_filter(truth, 1.2, mode="nearest") + rng.normal(0, 0.05, truth.shape)
    photo[(rng.uniform(size=truth.shape) < 0.5) | (x > 4)] = np.nan
    prior = bq.either({name: bq.matern(0.3, 8).around(t) for name, t in shapes.items()})
    data = bq.blurred(None, sd=1.2).observed(photo, noise=0.05)

    belief = bq.sample(bq.Problem(grid, prior, data))
    assert belief.weights["ring"] > 0.999
    assert belief.diagnostics["factorisations"] == 1
    errors, sd = belief.mean().to_numpy() - truth, belief.sd().to_numpy()
    assert errors[x < 4].std() < np.nanstd(photo - truth) / 3
    assert (abs(errors) < 3 * sd).all()
    assert sd[x > 8].min() > sd[x < 0].mean()


X, OBSERVED_INDICES = np.linspace(0, 1, 100), np.arange(5, 100, 8)


def compute_squared_exponential(length):
    return np.exp(-((X[:, None] - X) ** 2) / (2 * length**2))


@pytest.mark.parametrize(
    ("other", "covariance"),
    [
        (bq.kernel(compute_squared_exponential(0.2)), compute_squared_exponential(0.2) / 2),
        (
            bq.kernel(compute_squared_exponential(0.3)),
            compute_squared_exponential(0.2)
            @ np.linalg.solve(
                compute_squared_exponential(0.2)
                + compute_squared_exponential(0.3)
                + 1e-12 * np.eye(100),
                compute_squared_exponential(0.3),
            ),
        ),
    ],
)
def test_and_of_kernels_that_are_singular_to_rounding(other, covariance):
    y = np.sin(7 * X[OBSERVED_INDICES])
    data = bq.value(X[OBSERVED_INDICES]).observed(y, noise=0.1)
    belief = bq.sample(
        bq.Problem(bq.Grid(x=X), bq.kernel(compute_squared_exponential(0.2)) & other, data)
    )
    total = covariance[np.ix_(OBSERVED_INDICES, OBSERVED_INDICES)] + 0.01 * np.eye(len(y))
    expected = covariance[:, OBSERVED_INDICES] @ np.linalg.solve(total, y)
    np.testing.assert_allclose(belief.mean(), expected, atol=1e-3)  # the reference's own error
    evidence = stats.multivariate_normal(cov=total).logpdf(y)
    assert belief.log_evidence == pytest.approx(evidence, abs=1e-3)


@pytest.mark.parametrize(
    ("stretch", "start", "unit", "level"),
    [(1e-9, 0, 1e9, 0), (1e9, 0, 1e-9, 0), (1, 1e6, 1, 0), (1, 0, 1, 1e9)],
)
def test_units_and_offsets_change_nothing(stretch, start, unit, level):
    def solved(a, x0, c, y0):
        season = bq.periodic(0.25 * a, 0.1 * c * a**0.5) & bq.matern(c, 0.1 * a)
        data = [
            bq.value(x0 + a * X[OBSERVED_INDICES]).observed(
                y0 + c * np.sin(7 * X[OBSERVED_INDICES]), 0.1 * c
            ),
            bq.average(x0 + 0.1 * a, x0 + 0.6 * a).observed(y0 + 0.2 * c, noise=0),
            bq.derivative(x0 + 0.5 * a).observed(c / a, 0.1 * c / a),
        ]
        prior = bq.smooth(order=2, sd=10 * c / a**1.5) + season
        belief = bq.sample(bq.Problem(bq.Grid(x=x0 + a * X), prior, data))
        return np.r_[belief.mean() - y0, belief.sd()] / c

    # A level of 1e9 leaves the data seven digits.
    np.testing.assert_allclose(solved(stretch, start, unit, level), solved(1, 0, 1, 0), atol=1e-5)
