"""The scikit-learn interface."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import sklearn
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.exceptions import NotFittedError
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import bayesq as bq
from tests.regression.tables import simulate_table

RNG = np.random.default_rng(0)
X, NEW = RNG.uniform(0, 3, (50, 2)), RNG.uniform(-0.5, 3.5, (7, 2))
Y = np.sin(2 * X[:, 0]) + RNG.normal(0, 0.1, 50)


@pytest.mark.slow
@parametrize_with_checks([bq.ConceptRegressor()])
def test_conventions(estimator, check):
    check(estimator)


def test_a_kernel_is_scikit_learns_process():
    ours = bq.ConceptRegressor(bq.kernel(pm.gp.cov.ExpQuad(2, 0.8)), noise=0.1).fit(X, Y)
    theirs = GaussianProcessRegressor(kernels.RBF(0.8), alpha=0.01, optimizer=None).fit(X, Y)
    expected = theirs.predict(NEW, return_std=True)
    np.testing.assert_allclose(ours.predict(NEW, return_std=True), expected, atol=1e-6)


@pytest.mark.slow
def test_the_default_is_the_process_that_it_chose():
    ours = bq.ConceptRegressor().fit(X, Y)
    scaler, alpha = StandardScaler().fit(X), (ours.noise_ / Y.std()) ** 2
    theirs = GaussianProcessRegressor(ours.kernel_, alpha=alpha, optimizer=None, normalize_y=True)
    mean, cov = theirs.fit(scaler.transform(X), Y).predict(scaler.transform(NEW), return_cov=True)
    sd = np.sqrt(np.diag(cov))
    np.testing.assert_allclose(ours.predict(NEW, return_std=True), [mean, sd], atol=1e-6)
    assert ours.noise_ == pytest.approx(0.1, rel=0.3)

    draws = ours.sample_y(NEW, 4000)
    assert (abs(draws.mean(axis=1) - mean) < 4 * sd / 4000**0.5).all()
    assert (abs(np.cov(draws) - cov) < 4 * np.outer(sd, sd) * (2 / 4000) ** 0.5).all()
    np.testing.assert_array_equal(draws, pickle.loads(pickle.dumps(ours)).sample_y(NEW, 4000))


@pytest.mark.slow
def test_the_default_ignores_units_and_order():
    expected = bq.ConceptRegressor().fit(X, Y).predict(NEW)
    units = np.array([1e-9, 1e9])
    frame = pd.DataFrame(X * units, columns=["a", "b"])[::-1]
    model = bq.ConceptRegressor().fit(frame, 1e-9 * (Y[::-1] + 100))
    found = model.predict(pd.DataFrame(NEW * units, columns=["a", "b"]))
    np.testing.assert_allclose(found * 1e9 - 100, expected, atol=1e-4)


@pytest.mark.slow
def test_the_default_on_many_rows_and_idle_features():
    features, y = make_friedman1(4000, n_features=10, noise=1, random_state=0)
    model = bq.ConceptRegressor().fit(features[:3000], y[:3000])
    mean, sd = model.predict(features[3000:], return_std=True)
    assert np.mean((mean - y[3000:]) ** 2) < 1.2  # the noise alone gives 1
    assert np.std((mean - y[3000:]) / np.hypot(sd, model.noise_)) == pytest.approx(1, abs=0.15)


def test_a_grid_search_in_a_pipeline_finds_the_fitting_prior():
    priors = [bq.smooth(order=2, sd=sd) for sd in (1e-2, 2, 1e4)]
    pipeline = make_pipeline(StandardScaler(), bq.ConceptRegressor(noise=0.1))
    search = GridSearchCV(pipeline, {"conceptregressor__prior": priors}, cv=KFold(3))
    assert search.fit(X[:, :1], Y).best_index_ == 1


def test_a_given_domain_gives_the_cores_answer():
    grid = bq.Grid(u=np.linspace(-1, 4, 21), v=np.linspace(-1, 4, 21))
    prior = bq.matern(1, 1) | bq.matern(1, 1).around(lambda u, v: np.sin(2 * u))
    model = bq.ConceptRegressor(prior, domain=grid, noise=0.1).fit(X, Y)
    belief = bq.sample(bq.Problem(grid, prior, bq.value(X).observed(Y, 0.1)))
    np.testing.assert_allclose(model.predict(NEW), belief.mean(bq.value(NEW)))
    assert model.sample_y(NEW, 3).shape == (7, 3)


@pytest.mark.slow
def test_the_noise_is_learned_under_a_stated_prior():
    model = bq.ConceptRegressor(bq.matern(1, 1)).fit(X[:, :1], Y)
    assert model.noise_ == pytest.approx(0.1, rel=0.3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"noise": -1}, "noise must be positive"), ({"domain": bq.Grid(x=[0])}, "needs a prior")],
)
def test_bad_settings(options, cause):
    with pytest.raises(ValueError, match=cause):
        bq.ConceptRegressor(**options).fit(X, Y)


def test_an_unfitted_regressor_raises_scikit_learns_error():
    for method in (bq.ConceptRegressor().predict, bq.ConceptRegressor().sample_y):
        with pytest.raises(NotFittedError):
            method(NEW)


@pytest.mark.slow
def test_a_clone_keeps_a_shared_unknown():
    scale = bq.unknown("scale", pm.HalfNormal.dist(1))
    model = bq.ConceptRegressor(bq.matern(scale, 1), noise=scale, domain=bq.Grid(x=[0, 1, 2, 3]))
    assert list(clone(model).fit(X[:, :1], Y).belief_.unknowns) == ["scale"]


@pytest.mark.slow
def test_pandas_output_and_metadata_routing_change_nothing():
    pipeline = make_pipeline(StandardScaler(), bq.ConceptRegressor())
    expected = pipeline.fit(X, Y).predict(NEW, return_std=True)
    with sklearn.config_context(transform_output="pandas", enable_metadata_routing=True):
        pipeline[-1].set_predict_request(return_std=True)
        actual = clone(pipeline).fit(X, Y).predict(NEW, return_std=True)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.slow
def test_a_prediction_does_not_depend_on_the_other_rows():
    x = np.linspace(0, 5, 12)[:, None]
    model = bq.ConceptRegressor(bq.kernel(pm.gp.cov.Matern32(1, 1.0))).fit(x, np.sin(x[:, 0]))
    alone = np.ravel(model.predict([[6.0]], return_std=True))
    together = np.array(model.predict([[2.3], [6.0]], return_std=True))[:, 1]
    np.testing.assert_allclose(together, alone, atol=1e-6)
    assert alone[0] == pytest.approx(-0.39774, abs=0.01)  # by quadrature over the noise


def test_rows_beyond_the_default_grid_continue_the_concept():
    x = np.linspace(0, 1, 10)[:, None]
    model = bq.ConceptRegressor(bq.smooth(order=2, sd=1), noise=0.01).fit(x, 2 * x[:, 0] + 1)
    np.testing.assert_allclose(model.predict([[0.5], [10], [-4]]), [2, 21, -7], atol=1e-5)
    assert model.belief_.mean(bq.derivative(0.5)).item() == pytest.approx(2)


def test_a_formula_gives_the_regressions_answer():
    table, priors = simulate_table(40), {"s(x)_sd": 1}
    model = bq.ConceptRegressor(priors, formula="s(x) + g", noise=0.5)
    belief = bq.sample(bq.Regression("y ~ s(x) + g", table, priors=priors | {"noise": 0.5}))
    actual = clone(model).fit(table[["x", "g"]], table.y).predict(table[["x", "g"]])
    np.testing.assert_allclose(actual, belief.mean(bq.Response(table)))


@pytest.mark.slow
def test_a_kernel_with_a_bound_predicts_within_it():
    prior = bq.kernel(pm.gp.cov.Matern32(1, 1.0)) & bq.bounded(lower=-5)
    model = bq.ConceptRegressor(prior, noise=0.1).fit(X[:8, :1], Y[:8])
    assert (model.sample_y(NEW[:, :1], 100) >= -5).all()
