"""Date text, calendar units, time zones, and tables from other libraries."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import bayesq as bq

YEAR = bq.Grid(t=pd.date_range("2024-01-01", "2024-12-31"), unit="1D")
HOURS = pd.date_range("2024-03-30", periods=48, freq="h", tz="Europe/Berlin")


def encode_positions(grid, x):
    return bq.value(x).on(grid)(grid.coordinates[:, 0])


@pytest.mark.parametrize(
    "text",
    [
        ["11/03/2024", "12/03/2024", "13/03/2024"],
        ["3/11/24", "3/12/24", "3/13/24"],
        ["11.3.2024 00:00", "12.3.2024 00:00", "13.3.2024 00:00"],
        ["3/11/2024 12:00 AM", "3/12/2024 12:00 AM", "3/13/2024 12:00 AM"],
        ["11-Mar-24", "12-Mar-24", "13-Mar-24"],
        ["March 11, 2024", "March 12, 2024", "March 13, 2024"],
        ["Mon 11/03/2024", "Tue 12/03/2024", "Wed 13/03/2024"],
        [" 2024-03-11", "2024/03/12 ", "2024-03-13T00:00"],
    ],
    ids=lambda text: text[0],
)
def test_a_column_of_text_has_one_order_of_day_and_month(text):
    for column in (text, pd.Series(text), pl.Series(text)):
        assert_array_equal(encode_positions(YEAR, column), [70, 71, 72])
    assert_array_equal(bq.Grid(t=text, unit="1D").coordinates[:, 0], [0, 1, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("12/03/2024", "ambiguous: '12/03/2024'"),
        (["01.01.2024", "01.02.2024"], "ambiguous: '01.02.2024'"),
        (["Jan-24", "Feb-24"], "'Jan-24', in which no year"),
        ("13 Mar", "no year"),
        ("12:00", "no year"),
        (["13/03/2024", "03/14/2024"], "mixes date formats"),
        (["13/03/2024", "2024-03-01"], "mixes date formats"),
        (["2024-03-01 10:00Z", "2024-03-01 11:00"], "with and without a time zone"),
    ],
)
def test_ambiguous_text_raises(text, message):
    with pytest.raises(ValueError, match=message):
        encode_positions(YEAR, text)


@pytest.mark.parametrize("zone", [None, "America/New_York"])
@pytest.mark.parametrize(
    ("frequency", "unit", "step"),
    [
        ("MS", "MS", 1),
        ("ME", "ME", 1),
        ("ME", "MS", 1),
        ("QS", "3MS", 1),
        ("QE", "YS", 0.25),
        ("YS", "QS", 4),
        (pd.DateOffset(months=1), pd.DateOffset(years=1), 1 / 12),
        (pd.DateOffset(months=2), np.timedelta64(1, "M"), 2),
        ("W-MON", "W", 1),
    ],
)
def test_calendar_units_make_calendar_steps_even(frequency, unit, step, zone):
    zone = None if unit == "W" else zone
    dates = pd.date_range("2019-02-15", periods=14, freq=frequency, tz=zone)
    grid = bq.Grid(t=dates, unit=unit)
    assert_allclose(grid.coordinates[:, 0], step * np.arange(14))
    between = dates[:-1] + pd.Timedelta("100h")
    axis = grid.axes[0]
    errors = axis.decode_positions(axis.encode_positions(between, "x")) - between
    assert (abs(errors) < pd.Timedelta("1ms")).all()


def test_lengths_on_a_calendar_axis():
    grid = bq.Grid(t=pd.date_range("2020", periods=30, freq="MS"), unit="MS")
    assert_allclose(grid.encode_length(["YS", "2QS", "365.2425D", 5], "length"), [12, 6, 12, 5])
    assert encode_positions(grid, "2020-02-15 12:00") == 1.5
    with pytest.raises(ValueError, match="fixed duration"):
        YEAR.encode_length("3MS", "length")


@pytest.mark.parametrize("convert", [pd.Series, pl.Series])
def test_results_keep_the_time_zone_also_through_netcdf(convert, tmp_path):
    grid = bq.Grid(t=convert(HOURS), unit="1h")
    data = bq.value(convert(HOURS)).observed(HOURS.hour, noise=0.001)
    belief = bq.sample(bq.Problem(grid, bq.independent(1000), data), 5, random_seed=0)
    for result in (belief.mean(), belief.mean(bq.value(HOURS[20:]))):
        assert result.indexes["t"].tz == HOURS.tz
        assert_allclose(result.sel(t="2024-03-31 12:00"), 12)
        result.to_netcdf(tmp_path / "mean.nc")
    belief.idata.to_netcdf(tmp_path / "idata.nc")
    stored = xr.load_datatree(tmp_path / "idata.nc").posterior.f.mean(["chain", "draw"])
    assert stored.t.attrs["time_zone"] == "Europe/Berlin"
    assert_allclose(bq.value("2024-03-31 12:00").on(grid)(stored[::-1]), 12, atol=0.01)
    restored = bq.sample(bq.Problem(grid, bq.independent(1).around(stored)))
    assert_allclose(restored.mean(), HOURS.hour, atol=0.01)


def test_offsets_that_change_with_daylight_saving_time():
    assert_array_equal(encode_positions(bq.Grid(t=HOURS, unit="1h"), HOURS.astype(str)), range(48))


@pytest.mark.parametrize("library", [pd, pl])
def test_a_spreadsheet_csv(library):
    text = "\ufeffsales,day,store\r\n4,13/03/2024,b\r\n,11/03/2024,a\r\n7,12/03/2024,a\r\n"
    table = library.read_csv(io.BytesIO(text.encode()))
    grid = bq.Grid(store=["a", "b"], day=pd.date_range("2024-03-11", periods=3), unit="1D")
    data = bq.value(table).observed(table["sales"], noise=0)
    mean = bq.sample(bq.Problem(grid, bq.independent(1), data)).mean()
    assert_allclose(mean, [[0, 7, 0], [0, 0, 4]])


def test_polars_columns_match_by_name():
    table = pl.DataFrame({"y": [1, 0], "x": [2, 2]})
    assert_array_equal(bq.value(table).on(bq.Grid(x=range(3), y=range(3)))(range(9)), [7, 6])
    assert bq.value({"x": 2, "y": 0}).on(bq.Points(table))([5, 8]) == 8
