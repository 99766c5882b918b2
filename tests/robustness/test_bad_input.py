"""Invalid arguments raise an error from bayesq that names the argument."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest

import bayesq as bq

X = np.linspace(0, 1, 11)
MATERN = bq.matern(1, 0.3)
AT = bq.value([0.1, 0.5])
INDEFINITE = np.eye(11) + 2 * np.eye(11, k=1) + 2 * np.eye(11, k=-1)


def sample_posterior(prior=MATERN, data=None):
    return bq.sample(bq.Problem(bq.Grid(x=X), prior, data))


def create_unknown(name):
    return bq.unknown(name, pm.HalfNormal.dist(1))


INVALID_CALLS = {
    "y must hold real numbers": lambda: AT.observed(["1", "2"], noise=1),
    "x must hold real numbers": lambda: sample_posterior().mean(bq.value("a")),
    "y has infinite": lambda: AT.observed([1, np.inf], noise=1),
    "noise must be zero or positive": lambda: AT.observed([1, 2], noise=-1),
    "square of y or noise": lambda: sample_posterior(data=AT.observed([1, 1e200], noise=1)),
    "write noise=0": lambda: sample_posterior(data=AT.observed([1, 2], noise=1e-200)),
    "'x' must be increasing.*sort": lambda: bq.Grid(x=[0, 2, 1]),
    "'x' holds the duplicate": lambda: bq.Grid(x=[0, 1, 1]),
    "axis of a Grid needs a name": lambda: bq.Grid(X),
    "cannot be called 'f'": lambda: bq.Grid(f=X),
    "cannot be called 'chain'": lambda: bq.Grid(chain=X),
    "template does not cover": lambda: sample_posterior(
        MATERN.around(pd.Series([0, 1], index=[0, 0.5]))
    ),
    "K is indefinite": lambda: sample_posterior(bq.quadratic(INDEFINITE)),
    "cov is indefinite": lambda: sample_posterior(bq.kernel(INDEFINITE)),
    "cov must be an object": lambda: sample_posterior(bq.kernel(pm.gp.cov.ExpQuad)),
    "cov is NaN": lambda: sample_posterior(bq.kernel(pm.gp.cov.Matern32(1, ls=0))),
    "allows negative": lambda: bq.matern(1, bq.unknown("length", pm.Uniform.dist(-0.5, 1))),
    "point masses": lambda: bq.unknown("a", pm.Censored.dist(pm.Normal.dist(), 0, None)),
    "has no density": lambda: bq.unknown("a", pm.HurdleGamma.dist(0.5, 2, 1)),
    "shared variable": lambda: sample_posterior(bq.matern(pytensor.shared(1.0), 1)),
    r"no answer \(NaN\)": lambda: sample_posterior().quantile(0.25, AT**0.5),
    "not the class Poisson": lambda: AT.observed(1, device=bq.devices.Poisson),
    "is empty": lambda: sample_posterior(MATERN.named("")),
    "repeated names": lambda: bq.basis({1: X, "1": 1}, sd=1),
    "cannot be called 'answers'": lambda: bq.Grid(answers=X),
    "not positions": lambda: sample_posterior().mean(bq.value(X > 0.5)),
    "Column 'b' has shape": lambda: sample_posterior(bq.basis({"a": X, "b": [1, 2]}, sd=1)),
    "sd names": lambda: bq.basis({"a": X, "b": 1}, sd=pd.Series({"a": 1, "c": 2})),
    "p must be": lambda: sample_posterior().quantile([]),
    "weights must be zero or positive": lambda: bq.either([MATERN, MATERN], weights=[-1, 2]),
    "y must be counts": lambda: sample_posterior(
        data=AT.exp().observed(-1, device=bq.devices.Poisson())
    ),
    "contradict": lambda: sample_posterior(data=bq.value([0.1, 0.1]).observed([1, 2], noise=0)),
    "bounds are empty": lambda: sample_posterior(MATERN & bq.bounded(2, 1)),
    "named 'a'. Rename": lambda: sample_posterior(
        bq.matern(create_unknown("a"), create_unknown("a"))
    ),
    r"q\.between": lambda: AT > 0,
    "Write it with pytensor": lambda: sample_posterior().mean(AT.apply(np.sort)),
    "indexes beyond the 11": lambda: sample_posterior().mean(bq.question(lambda f: f[100])),
    "indexes beyond the 2": lambda: sample_posterior().mean(AT.apply(lambda q: q[[0, 2]])),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises_a_descriptive_error(message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        INVALID_CALLS[message]()
    assert Path(caught.traceback[-1].path).is_relative_to(Path(bq.__file__).parent)
