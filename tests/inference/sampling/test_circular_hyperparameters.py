"""An unknown on a circle, against quadrature."""

import numpy as np
import pymc as pm
import pytest
from arviz_stats import mcse
from scipy import stats

import bayesq as bq


@pytest.mark.parametrize("y", [[0.8, 0.6], [0.0, -1.0]], ids=["inside", "on the seam"])
def test_an_unknown_phase(y):
    x, phase = np.array([0, np.pi / 2]), bq.unknown("phase", pm.VonMises.dist(0, 0.5))
    prior = bq.independent(0.3).around(pm.math.sin(x + phase))
    problem = bq.Problem(bq.Grid(x=x), prior, bq.value().observed(y, noise=0.4))
    belief = bq.sample(problem, cores=1, random_seed=0, progressbar=False)

    angles = np.linspace(-np.pi, np.pi, 200, endpoint=False)
    density = stats.norm.pdf(y, np.sin(x + angles[:, None]), 0.5).prod(axis=1)
    density *= stats.vonmises.pdf(angles, 0.5)
    cosines = np.cos(belief.idata.posterior["phase"])
    assert abs(cosines.mean() - np.average(np.cos(angles), weights=density)) < 4 * mcse(cosines)
    expected = np.log(2 * np.pi * density.mean())
    assert abs(belief.log_evidence - expected) < 4 * belief.log_evidence_se < 0.1
