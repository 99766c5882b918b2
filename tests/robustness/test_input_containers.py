"""Every container type gives the result of plain arrays, and is not modified."""

import copy
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayesq as bq

NODES, AT = np.arange(8.0), np.array([1.0, 3, 3, 6])
Y, NOISE, TEMPLATE = np.array([2.0, 0, 1, 5]), np.array([1.0, 2, 1, 3]), NODES % 3


def compute_summary(nodes=NODES, at=AT, y=Y, noise=NOISE, template=TEMPLATE, **grid):
    prior = bq.matern(2, 3).around(template)
    problem = bq.Problem(bq.Grid(x=nodes, **grid), prior, bq.value(at).observed(y, noise=noise))
    belief = bq.sample(problem)
    fit = bq.erm(problem, bq.Decision(bq.value(), bq.losses.Squared(), noise=0), 1)
    return np.r_[belief.mean(), belief.sd(), belief.log_evidence, belief.loo().elpd, fit.values]


def assert_matches_arrays(**arguments):
    before = copy.deepcopy(arguments)
    np.testing.assert_allclose(compute_summary(**arguments), compute_summary(), atol=1e-10)
    assert repr(arguments) == repr(before)
    assert all(each.flags.writeable for each in arguments.values() if isinstance(each, np.ndarray))


FORMS = {
    "list": list,
    "tuple": tuple,
    "uint8": lambda a: a.astype(np.uint8),
    "float32": lambda a: a.astype(np.float32),
    "object": lambda a: a.astype(object),
    "decimal": lambda a: list(map(Decimal, a)),
    "masked": np.ma.masked_invalid,
    "nullable": lambda a: pd.array(a.astype(int), dtype="Int64"),
    "nullable series": lambda a: pd.Series(a, dtype="Float64"),
    "categorical": lambda a: pd.Series(a, dtype="category"),
    "index": pd.Index,
    "xarray": lambda a: xr.DataArray(a, dims="x"),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_container_and_dtype(form):
    clean = {"nodes": NODES, "at": AT, "y": Y, "noise": NOISE, "template": TEMPLATE}
    assert_matches_arrays(**{name: FORMS[form](array) for name, array in clean.items()})


def test_shuffled_rows_and_a_template_with_a_shuffled_index():
    rows = pd.DataFrame({"at": AT, "y": Y, "noise": NOISE}).iloc[[3, 1, 0, 2]]
    assert_matches_arrays(
        **rows, template=pd.Series(TEMPLATE, NODES).sample(frac=1, random_state=0)
    )


@pytest.mark.parametrize(
    "y",
    [
        [np.nan, *Y],
        [None, *Y],
        pd.Series([pd.NA, *Y], dtype="Int64"),
        np.ma.masked_equal([-999, *Y], -999),
    ],
)
def test_a_missing_answer_is_no_answer(y):
    assert_matches_arrays(at=[5, *AT], y=y, noise=[np.nan, *NOISE])


@pytest.mark.parametrize(
    ("resolution", "zone"), [("s", None), ("ns", None), ("ms", "Europe/Berlin"), ("us", "UTC")]
)
def test_dates_in_any_resolution_and_zone(resolution, zone):
    days = pd.date_range("2024-03-28", periods=8, freq="24h", tz=zone)  # spans a DST transition
    elsewhere = days.tz_convert("Asia/Tokyo") if zone else days
    at, template = elsewhere[AT.astype(int)].as_unit("ms"), pd.Series(TEMPLATE, elsewhere)[::-1]
    assert_matches_arrays(nodes=days.as_unit(resolution), at=at, template=template, unit="1D")


@pytest.mark.parametrize(
    "data", [None, [], bq.value([]).observed([], noise=1), bq.value(1).observed(np.nan, noise=1)]
)
def test_no_data_leaves_the_prior(data):
    belief = bq.sample(bq.Problem(bq.Grid(x=NODES), bq.matern(2, 3).around(TEMPLATE), data))
    found = np.r_[belief.mean(), belief.sd(), belief.log_evidence]
    np.testing.assert_allclose(found, np.r_[TEMPLATE, np.full(8, 2), 0], atol=1e-10)
