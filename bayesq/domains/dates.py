"""Dates and durations as plain numbers in the unit of an axis, and back."""

import datetime as dt
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from bayesq.validation import Floats, as_floats

SECOND = np.timedelta64(1, "s")
_SECONDS_PER_MONTH = 365.2425 / 12 * 86400  # the mean month of the Gregorian calendar
_DATES = (dt.date, np.datetime64, pd.Period)
_DURATIONS = (str, dt.timedelta, np.timedelta64, pd.offsets.BaseOffset)
_MONTHS_PER_OFFSET = {
    type(to_offset(period + end)): months
    for period, months in {"M": 1, "Q": 3, "Y": 12}.items()
    for end in "SE"
}

_DAY_AND_MONTH = r"(?<![\d:./-])(?<!\d )(\d{1,2})[-/. ](\d{1,2})[-/. ](?:\d{4}|\d{2})(?!\d)"
_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_TEXT = (
    rf"(?i)^\s*\d{{4}}(?:[-/]\d{{1,2}}\b|\.\d\d?\.\d|-?Q[1-4])|{_DAY_AND_MONTH}"
    rf"|\b{_MONTH_NAME}\W+\d{{2}}|\b{_MONTH_NAME}\W+\d\W+\d"
)
_TIME_OF_DAY = r"(?i)\d{1,2}:[\d:.]+\s*(?:[ap]m)?"
_UTC_OFFSET = r"\d:\d\d(?::\d\d(?:[.,]\d+)?)?\s*(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$"
_PARSING_REMEDY = "Parse it with pd.to_datetime(..., format=...), or write dates like '2024-01-31'."


def has_dates(values: Any) -> bool:
    """Whether ``values`` are dates, or text in the format of a date."""
    if isinstance(values, pd.Index | pd.Series) and values.dtype.kind == "M":
        return True
    array = np.asarray(values)
    if array.dtype.kind not in "OU" or not array.size:
        return array.dtype.kind == "M"
    if isinstance(first := array.flat[0], str):
        return re.search(_DATE_TEXT, first) is not None
    return isinstance(first, _DATES)


def as_dates(values: Any, name: str) -> pd.DatetimeIndex:
    """One date or a list of them, as date objects or as text."""
    if not isinstance(values, pd.Index | pd.Series):
        values = np.atleast_1d(values)
    is_typed = values.dtype.kind == "M"
    dates = pd.DatetimeIndex(values) if is_typed else _convert_dates(list(values), name)
    if dates.hasnans:
        raise ValueError(f"{name} has missing dates (NaT or None); fill or drop them.")
    return dates


def _convert_dates(items: list[Any], name: str) -> pd.DatetimeIndex:
    for item in items:
        if not (isinstance(item, (str, *_DATES)) or pd.isna(item) is True):
            raise TypeError(f"{name} must hold dates on a datetime axis, but holds {item}.")
    text = pd.Series([item.strip() for item in items if isinstance(item, str)], dtype=object)
    parsed = _parse_text(text, name)
    if len(parsed) == len(items):
        return parsed
    remaining = iter(parsed)
    stamps = [next(remaining) if isinstance(item, str) else _to_timestamp(item) for item in items]
    zones = [stamp.tz for stamp in stamps if stamp is not pd.NaT]
    if not any(zones):
        return pd.DatetimeIndex(stamps)
    if not all(zones):
        raise _create_zone_error(name)
    return pd.to_datetime(stamps, utc=True).tz_convert(zones[0])


def _parse_text(text: pd.Series, name: str) -> pd.DatetimeIndex:
    """A column of text, with one order of day and month for all rows."""
    has_offset = text.str.contains(_UTC_OFFSET)
    if has_offset.any() and not has_offset.all():
        raise _create_zone_error(name)
    is_day_first, is_zoned = _infer_day_first(text, name), bool(has_offset.any())
    try:
        dates = pd.to_datetime(text.to_numpy(), format="mixed", dayfirst=is_day_first, utc=is_zoned)
    except ValueError as error:
        raise ValueError(
            f"{name} cannot be read as dates ({error}). Write them like '2024-01-31'."
        ) from error
    # pandas completes "Jan-24" with the year 1, and "12:00" with the current date.
    has_no_year = (dates.year == 1) & ~text.str.contains("0001") | text.str.fullmatch(_TIME_OF_DAY)
    if has_no_year.any():
        raise ValueError(
            f"{name} holds {text[has_no_year.argmax()]!r}, in which no year can be identified. "
            f"{_PARSING_REMEDY}"
        )
    return dates.tz_convert(pd.Timestamp(text[0]).tz) if is_zoned else dates


def _infer_day_first(text: pd.Series, name: str) -> bool:
    """Whether dates such as 13/03/2024 start with the day; raises unless the column decides it."""
    first, second = text.str.extract(_DAY_AND_MONTH).astype(float).to_numpy().T
    is_matched = ~np.isnan(first)
    is_day_first, is_month_first = (first > 12).any(), (second > 12).any()

    if is_day_first and (is_month_first or not is_matched.all()):
        other = (second > 12) | ~is_matched
        raise ValueError(
            f"{name} mixes date formats: {text[(first > 12).argmax()]!r} and "
            f"{text[other.argmax()]!r}. {_PARSING_REMEDY}"
        )
    if not (is_day_first or is_month_first) and (differs := is_matched & (first != second)).any():
        raise ValueError(
            f"{name} is ambiguous: {text[differs.argmax()]!r} can start with the day or with the "
            f"month. {_PARSING_REMEDY}"
        )
    return bool(is_day_first)


def find_order_example(column: pd.Series) -> list[str]:
    """The text, such as 13/03/2024, that best shows the order of day and month; empty if none."""
    if not pd.api.types.is_string_dtype(column):
        return []
    largest = column.str.extract(_DAY_AND_MONTH).astype(float).max(axis=1)
    return [column.iloc[largest.argmax()]] if (largest > 0).any() else []


def _create_zone_error(name: str) -> ValueError:
    return ValueError(f"{name} mixes dates with and without a time zone; give all of them one.")


def _to_timestamp(item: Any) -> pd.Timestamp:
    return item.start_time if isinstance(item, pd.Period) else pd.Timestamp(item)


def localize_dates(values: Any, zone: dt.tzinfo | None, name: str) -> pd.DatetimeIndex:
    """Dates in the time zone of an axis. Text is local time, and NumPy's dates are UTC."""
    dates = as_dates(values, name)
    if zone is None:
        if dates.tz is not None and len(dates):
            raise ValueError(
                f"{name} has a time zone ({dates.tz}) but the axis has none. "
                "Give both one, or drop it with .tz_localize(None)."
            )
        return dates
    if dates.tz is not None:
        return dates.tz_convert(zone)
    first = np.asarray(values).flat[0] if len(dates) else ""
    if isinstance(first, np.datetime64) and not isinstance(values, pd.Index | pd.Series):
        return dates.tz_localize("UTC").tz_convert(zone)
    if isinstance(first, str):
        local = dates.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
        if not local.hasnans:
            return local
    raise ValueError(
        f"{name} has no time zone, which is ambiguous on an axis in {zone}. "
        "Give it one with .tz_localize(...), or a UTC offset."
    )


def to_utc(dates: pd.DatetimeIndex) -> np.ndarray:
    """NumPy dates, which have no time zone."""
    return (dates if dates.tz is None else dates.tz_convert(None)).to_numpy()


def has_durations(values: Any) -> bool:
    """Whether any of ``values`` is a timedelta, an offset, or text that may spell one."""
    array = np.asarray(values)
    if array.dtype.kind == "O":
        return any(isinstance(item, _DURATIONS) for item in array.flat)
    return array.dtype.kind in "mU"


def _count_months(duration: Any) -> int:
    """The length of a calendar duration such as ``"QS"`` in months; 0 for any other duration."""
    if isinstance(duration, np.timedelta64):
        is_calendar = np.datetime_data(duration.dtype)[0] in ("Y", "M")
        return int(duration.astype("m8[M]").astype(int)) if is_calendar else 0
    if type(duration) is pd.DateOffset:
        is_calendar = duration.kwds.keys() <= {"years", "months"}
        months = 12 * duration.kwds.get("years", 0) + duration.kwds.get("months", 0)
        return duration.n * months if is_calendar else 0
    if isinstance(duration, str) and re.search("[MQY][SE]", duration):
        with suppress(ValueError):  # `_to_seconds` reports it
            duration = to_offset(duration)
    months = _MONTHS_PER_OFFSET.get(type(duration))
    return duration.n * months if months else 0


def _to_seconds(duration: Any, name: str) -> float:
    """The length of a timedelta, or of text such as ``"6h"``."""
    if isinstance(duration, pd.offsets.Day | pd.offsets.Week):
        return duration.n * 86400.0 * (7 if isinstance(duration, pd.offsets.Week) else 1)
    length = pd.NaT
    if isinstance(duration, str):
        duration = str(duration)  # not NumPy's subclass, whose repr differs
        text = f"1{duration}" if duration.isalpha() else duration
        # pd.Timedelta reads "1MS" as a millisecond, and a bare number as nanoseconds.
        if not re.search(r"MS|^[\d.]+$", text):
            with suppress(ValueError):
                length = pd.Timedelta(text)
    elif isinstance(duration, _DURATIONS):
        with suppress(ValueError):
            length = pd.Timedelta(duration)
    if length is pd.NaT:
        raise ValueError(
            f"{name} must be a fixed duration such as '1D', '6h' or '365.25D', not {duration!r}. "
            "Calendar durations are 'MS', 'QS' and 'YS', on an axis whose unit is one of them."
        )
    return float(length.to_timedelta64() / SECOND)


@dataclass(frozen=True)
class TimeScale:
    """Counts time from ``origin`` in steps of ``unit`` seconds, or of ``months`` calendar months.

    On a calendar scale every month has the same length, and ``unit`` is the mean step. Months
    then begin ``month_shift`` after the first, so that mid-month or month-end nodes are even too.
    """

    origin: pd.Timestamp
    unit: float
    months: int = 0
    month_shift: pd.Timedelta | None = None

    @classmethod
    def from_unit(cls, nodes: pd.DatetimeIndex, unit: Any) -> Self:
        """The scale of an axis with these nodes."""
        months = _count_months(unit)
        seconds = months * _SECONDS_PER_MONTH if months else _to_seconds(unit, "unit")
        if seconds <= 0:
            raise ValueError(f"unit must be a positive duration, not {unit!r}.")
        if not months:
            return cls(nodes[0], seconds)
        local = nodes.tz_localize(None)
        shift = local[0] - local[0].normalize().replace(day=1)
        if (local.day == local.days_in_month).all() or local[0].day > 28:
            shift -= pd.Timedelta(days=local[0].days_in_month)
        return cls(nodes[0], seconds, months, shift)

    def encode_dates(self, values: Any, name: str) -> Floats:
        """Dates as numbers."""
        dates = localize_dates(values, self.origin.tz, name)
        if self.months:
            return self._encode_months(dates) / self.months
        instants, origin = to_utc(dates), self.origin.to_datetime64()
        # Whole seconds and their fractions separately, so that no resolution overflows.
        whole, start = instants.astype("M8[s]"), origin.astype("M8[s]")
        fractions = (instants - whole) / SECOND - (origin - start) / SECOND
        return ((whole - start) / SECOND + fractions) / self.unit

    def decode_dates(self, numbers: Floats) -> pd.DatetimeIndex:
        """Numbers as dates."""
        if self.months:
            whole, fraction = np.divmod(numbers * self.months, 1)
            start, end = (self._get_boundaries(whole.astype(int) + k) for k in (0, 1))
            seconds = fraction * ((end - start) / SECOND)
        else:
            start, seconds = self.origin.to_datetime64(), numbers * self.unit
        tick, per_second = ("ns", 1e9) if self.origin.unit == "ns" else ("us", 1e6)
        dates = pd.DatetimeIndex(start + np.rint(seconds * per_second).astype(f"m8[{tick}]"))
        zone = self.origin.tz
        return dates if zone is None else dates.tz_localize("UTC").tz_convert(zone)

    def encode_durations(self, values: Any, name: str) -> Floats:
        """Durations as numbers; plain numbers are in the unit already."""
        if not has_durations(values):
            return as_floats(values, name)
        array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
        if array.dtype.kind == "m" and np.datetime_data(array.dtype)[0] not in ("Y", "M"):
            return as_floats(array / SECOND / self.unit, name)
        items = [self._encode_duration(item, name) for item in array.flat]
        return as_floats(items, name).reshape(array.shape)

    def _encode_duration(self, item: Any, name: str) -> Any:
        if self.months and (months := _count_months(item)):
            return months / self.months
        return _to_seconds(item, name) / self.unit if isinstance(item, _DURATIONS) else item

    def _encode_months(self, dates: pd.DatetimeIndex) -> Floats:
        whole = (self._find_month(dates) - self._first_month).astype(int)
        start, end = self._get_boundaries(whole), self._get_boundaries(whole + 1)
        return whole + (to_utc(dates) - start) / (end - start)

    def _find_month(self, dates: pd.DatetimeIndex) -> np.ndarray:
        return (dates.tz_localize(None) - self.month_shift).to_numpy().astype("M8[M]")

    @cached_property
    def _first_month(self) -> np.datetime64:
        return self._find_month(pd.DatetimeIndex([self.origin]))[0]

    def _get_boundaries(self, months: np.ndarray) -> np.ndarray:
        """The instants, in UTC, that lie whole numbers of months after ``origin``."""
        local = pd.DatetimeIndex((self._first_month + months).astype("M8[s]")) + self.month_shift
        is_summer = np.ones(len(local), dtype=bool)
        return to_utc(local.tz_localize(self.origin.tz, is_summer, "shift_forward"))
