import pickle

import numpy as np
import pytest
from scipy import stats

import bayesq as bq
from bayesq.datasets import two_templates


def test_fixed_readings_give_the_known_posterior_by_dense_algebra():
    example = two_templates()
    at = np.searchsorted(example.nodes, example.x)
    covariance = np.linalg.inv(example.operator)[np.ix_(at, at)] + example.noise**2 * np.eye(5)
    evidence = example.templates.iloc[at].apply(
        lambda template: stats.multivariate_normal(template, covariance).pdf(example.y)
    )
    assert evidence["T1"] / evidence.sum() == pytest.approx(0.937021, abs=1e-6)
    assert np.log(evidence.mean()) == pytest.approx(-1.711496, abs=1e-6)
    assert example.truth is None


@pytest.mark.parametrize("seed", range(3))
def test_drawn_truth_is_a_smoothed_first_template(seed):
    example = two_templates(random_seed=seed)
    error = example.truth - example.templates["T1"]
    assert 0.02 < error.std() < 0.2
    unsmoothed = 0.2 * np.sqrt(6)  # sd of a second difference of the white noise
    assert np.diff(error, 2).std() < unsmoothed / 3


def test_readings_are_noisy_values_on_the_observed_nodes():
    count = 4000
    example = two_templates(random_seed=0, readings=count, noise=0.5)
    assert set(example.x) == set(range(1, 31))
    errors = example.y - np.interp(example.x, example.nodes, example.truth)
    assert errors.mean() == pytest.approx(0, abs=4 * 0.5 / np.sqrt(count))
    assert errors.std() == pytest.approx(0.5, rel=4 / np.sqrt(2 * count))


def test_seed_fixes_the_example():
    example = pickle.loads(pickle.dumps(two_templates(random_seed=3)))
    np.testing.assert_array_equal(example.y, two_templates(random_seed=3).y)
    np.testing.assert_array_equal(example.truth, two_templates(random_seed=3, readings=2).truth)
    assert not np.array_equal(example.truth, two_templates(random_seed=4).truth)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"readings": 3}, "random_seed"),
        ({"noise": -1}, "noise"),
        ({"random_seed": 0, "readings": 0}, "at least 1"),
        ({"random_seed": 0, "readings": 10**12}, "at most"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        two_templates(**options)


def test_problem_has_the_known_posterior():
    belief = bq.sample(two_templates().problem)
    assert list(belief.weights.index) == ["T1", "T2"]
    assert belief.weights["T1"] == pytest.approx(0.937021, abs=1e-6)
    assert belief.log_evidence == pytest.approx(-1.711496, abs=1e-6)
    assert belief.mean(bq.value(35)).item() == pytest.approx(-0.671833, abs=1e-6)


def test_drawn_readings_favor_the_generating_template():
    assert bq.sample(two_templates(random_seed=0).problem).weights["T1"] > 0.99
