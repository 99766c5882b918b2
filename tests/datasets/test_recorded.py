import numpy as np
import pandas as pd
import pytest
import statsmodels.datasets

from bayesq import datasets


def test_bike_days_are_curves_over_the_hours():
    days = datasets.bike_days()
    hours = list(range(24))
    assert list(days.columns) == ["working", *hours]
    assert days.index.equals(pd.date_range("2011-01-01", "2011-12-31"))
    assert days.working.dtype == bool
    assert not days.working[days.index.day_of_week >= 5].any()
    complete = days.dropna()
    assert len(complete) == 305
    assert complete.iloc[0][hours[:4]].tolist() == [16, 40, 32, 13]
    assert complete.loc[complete.working, hours].mean().idxmax() == 17


def test_nile_matches_its_source():
    source = statsmodels.datasets.nile.load_pandas().data
    np.testing.assert_array_equal(datasets.nile().reset_index()[["year", "volume"]], source)


def test_co2_matches_its_source_and_keeps_its_gaps():
    weeks, source = datasets.co2(), statsmodels.datasets.co2.load_pandas().data
    np.testing.assert_array_equal(weeks.co2, source.co2)
    assert weeks.index.equals(pd.date_range("1958-03-29", "2001-12-29", freq="7D"))
    assert weeks.co2.isna().sum() == 59


def test_el_nino_matches_its_source():
    years = datasets.el_nino()
    assert list(years.columns) == list(range(1, 13))
    source = statsmodels.datasets.elnino.load_pandas().data
    np.testing.assert_array_equal(years.reset_index(), source)


def test_coal_counts_every_year():
    years = datasets.coal()
    assert list(years.index) == list(range(1851, 1963))
    assert years.disasters.sum() == 191


@pytest.mark.parametrize("name", ["bike_days", "nile", "co2", "el_nino", "coal"])
def test_each_call_returns_an_independent_copy(name):
    load = getattr(datasets, name)
    modified = load()
    modified.iloc[0, -1] = -1
    assert load().iloc[0, -1] > 0
