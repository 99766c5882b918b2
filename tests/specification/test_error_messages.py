"""Invalid problems raise an error that names the cause."""

import numpy as np
import pandas as pd
import pytest

import bayesq as bq

X = np.linspace(0, 1, 21)
LINE, PLANE = bq.Grid(x=X), bq.Grid(x=X, y=X)
DISC = bq.Grid(x=X, y=X, mask=lambda x, y: x**2 + y**2 < 1)
DAYS = bq.Grid(day=pd.date_range("2024-01-01", periods=9), unit="1D")
CURVE, PROPER = bq.smooth(order=2, sd=1), bq.matern(1, 0.3)


def observe_values(x, y=None, noise=0.1):
    return bq.value(x).observed(np.ones(len(x)) if y is None else y, noise)


INVALID_PROBLEMS = {
    r"y has shape \(3,\).*2 entries": (LINE, CURVE, observe_values([0, 1], [1, 2, 3])),
    r"noise has shape \(3,\).*2 entries": (LINE, CURVE, observe_values([0, 1], noise=[1, 1, 1])),
    r"one value for each node.*\(3,\)": (LINE, PROPER.around([1, 2, 3]), None),
    r"sd has shape \(2,\).*21 nodes": (LINE, bq.independent([1, 2]), None),
    "columns has 2 rows": (LINE, bq.basis([[1], [2]], 1), None),
    "has 2 columns.*21 nodes": (LINE, PROPER, bq.linear([1, 1]).observed(0, 1)),
    "x=2, outside the domain": (LINE, CURVE, observe_values([0, 2])),
    "1.5, outside the domain": (LINE, PROPER, bq.integral(0, 1.5).observed(0, 1)),
    "2025-01-01.*outside the domain": (DAYS, PROPER, observe_values(["2025-01-01"])),
    "outside the mask": (DISC, PROPER, observe_values([[1, 1]])),
    "'c', which is not a node": (
        bq.Graph(np.ones((2, 2)), ["a", "b"]),
        None,
        observe_values(["c"]),
    ),
    "leaves the slope free": (LINE, CURVE, observe_values([0.3])),
    "the slope free .a flat": (PLANE, CURVE, observe_values([[0, 0], [0.5, 0.5], [1, 1]])),
    "leaves the level free": (LINE, CURVE, bq.derivative([0.2, 0.7]).observed([1, 2], 1)),
    "at or near 0.5": (LINE, CURVE.where(lambda x: x < 0.5), observe_values([0, 0.3])),
    "same direction flat.*centered": (
        LINE,
        CURVE + bq.smooth(order=1, sd=1),
        observe_values([0, 1]),
    ),
    "different directions flat": (LINE, CURVE | PROPER, observe_values([0, 1])),
    "contradict": (LINE, PROPER, observe_values([0.2, 0.2], [1, 2], noise=0)),
    "refine the grid": (LINE, PROPER, observe_values([0.21, 0.22, 0.23], [1, 2, 1], noise=0)),
    "says nothing on this domain": (LINE, CURVE & bq.periodic(12, sd=1), observe_values([0, 1])),
}


@pytest.mark.parametrize("cause", INVALID_PROBLEMS)
def test_the_cause_is_named(cause):
    with pytest.raises(ValueError, match=cause):
        bq.sample(bq.Problem(*INVALID_PROBLEMS[cause]))


def test_negative_noise_raises_on_construction():
    with pytest.raises(ValueError, match=r"noise must be zero or positive, but holds -0\.1"):
        observe_values([0, 1], noise=[0.1, -0.1])


def test_boolean_or_raises():
    with pytest.raises(TypeError, match=r"a \| b"):
        _ = CURVE or PROPER
