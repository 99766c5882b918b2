"""Pickling of objects that hold lambdas, and netCDF storage of time zones."""

import io
import pickle
from types import FunctionType
from typing import Any, Self

import cloudpickle
import pandas as pd
import xarray as xr
from pytensor.graph.basic import Variable

_TIME_ZONE_ATTRIBUTE = "time_zone"


def store_time_zones[T: (xr.DataArray, xr.Dataset)](data: T) -> T:
    """``data`` with zoned coordinates in UTC and the zone as an attribute, which netCDF stores."""
    for name, labels in data.coords.items():
        if isinstance(labels.dtype, pd.DatetimeTZDtype):
            dates = pd.DatetimeIndex(labels.data)
            attrs = {**labels.attrs, _TIME_ZONE_ATTRIBUTE: str(dates.tz)}
            data = data.assign_coords({name: (labels.dims, dates.tz_convert(None), attrs)})
    return data


def restore_time_zones[T: (xr.DataArray, xr.Dataset)](data: T) -> T:
    """The inverse of `store_time_zones`."""
    for name, labels in data.coords.items():
        if labels.ndim == 1 and (zone := labels.attrs.get(_TIME_ZONE_ATTRIBUTE)):
            dates = pd.DatetimeIndex(labels.data).tz_localize("UTC").tz_convert(zone)
            data = data.assign_coords({name: (labels.dims, dates)})
    return data


class ZonedDataArray(xr.DataArray):
    """A result with zoned coordinates, on which xarray's own ``to_netcdf`` fails."""

    __slots__ = ()

    def to_netcdf(self, *arguments: Any, **options: Any) -> Any:
        """Write the coordinates in UTC, with the attribute ``time_zone``."""
        return store_time_zones(xr.DataArray(self)).to_netcdf(*arguments, **options)


def create_data_array(values: Any, dims: tuple[Any, ...], coords: dict[Any, Any]) -> xr.DataArray:
    """A DataArray whose ``to_netcdf`` works, with or without time zones."""
    array = xr.DataArray(values, coords, dims)
    is_zoned = any(isinstance(each.dtype, pd.DatetimeTZDtype) for each in array.coords.values())
    return ZonedDataArray(array) if is_zoned else array


class FunctionPicklingMixin:
    """The base of immutable objects whose attributes may be lambdas or local functions."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: make_picklable(value) for name, value in vars(self).items()}

    def __copy__(self) -> Self:
        return self


def make_picklable(value: Any) -> Any:
    """``value``, with lambdas and local functions wrapped so that they pickle by value."""
    if type(value) is tuple:
        return tuple(map(make_picklable, value))
    has_no_name = isinstance(value, FunctionType) and "<" in value.__qualname__
    return _SerializedFunction(value) if has_no_name else value


class _SerializedFunction:
    """A function as its code.

    The unknowns that it uses are left to the outer pickle, so that they stay the same variables as
    those of the other statements.
    """

    def __init__(self, function: FunctionType) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        tensors: list[Variable] = []

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if not isinstance(value, Variable):
                    return None
                tensors.append(value)
                return len(tensors) - 1

        Pickler(file := io.BytesIO()).dump(self.function)
        return _load_function, (file.getvalue(), tensors)

    def __deepcopy__(self, memo: dict[int, Any]) -> FunctionType:
        return self.function


def _load_function(code: bytes, tensors: list[Variable]) -> FunctionType:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Variable:
            return tensors[index]

    return Unpickler(io.BytesIO(code)).load()
