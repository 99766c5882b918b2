"""Conversion of arguments to validated arrays. Each error names the argument."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from pytensor.graph.basic import Variable
from scipy import sparse

type Floats = NDArray[np.float64]
type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]
type Seed = int | np.random.Generator | np.random.SeedSequence | None


class LabelledArray(np.ndarray):
    """An argument with the labels that `bayesq.domains.alignment` matches to its entries.

    Elementwise operations keep the labels, and align operands as pandas does. Others drop them.

    Attributes
    ----------
    dims : tuple
        The name of each dimension, or None.
    indexes : tuple
        The labels along each dimension, or None.
    """

    dims: tuple[Hashable, ...] = ()
    indexes: tuple[pd.Index | None, ...] = ()

    @classmethod
    def from_parts(cls, array: np.ndarray, dims: Sequence[Any], indexes: Sequence[Any]) -> Self:
        """A labelled view of ``array``."""
        labelled = array.view(cls)
        labelled.dims, labelled.indexes = tuple(dims), tuple(indexes)
        return labelled

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        operands = [self._align_operand(each) for each in inputs]
        result = getattr(ufunc, method)(*operands, **options)
        is_elementwise = method == "__call__" and type(result) is np.ndarray
        if is_elementwise and self.indexes and result.shape == self.shape:
            return self.from_parts(result, self.dims, self.indexes)
        return result

    def _align_operand(self, operand: Any) -> Any:
        if not isinstance(operand, LabelledArray):
            return operand
        array = np.asarray(operand)
        if operand is not self and operand.shape == self.shape:
            for dim, (own, other) in enumerate(zip(self.indexes, operand.indexes, strict=False)):
                if own is not None and other is not None and own.is_unique and other.is_unique:
                    rows = other.get_indexer(own)
                    array = array.take(rows, axis=dim) if (rows >= 0).all() else array
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_parts, (np.asarray(self), self.dims, self.indexes)

    def __deepcopy__(self, memo: Any) -> Self:
        return self.from_parts(np.array(self), self.dims, self.indexes)


def to_pandas(value: Any) -> Any:
    """A polars, PyArrow or other table or column as its pandas equivalent; all else unchanged."""
    if isinstance(value, np.ndarray | pd.Series | pd.DataFrame | list | tuple | float | int):
        return value
    table = nw.from_native(value, eager_only=True, allow_series=True, pass_through=True)
    # Column by column, because polars needs PyArrow for `to_pandas`.
    if isinstance(table, nw.DataFrame):
        return pd.DataFrame(
            {column.name: _convert_column(column) for column in table.iter_columns()}
        )
    return _convert_column(table) if isinstance(table, nw.Series) else value


def _convert_column(column: Any) -> pd.Series:
    series = pd.Series(column.to_numpy(), name=column.name or None)
    if isinstance(column.dtype, nw.Datetime) and column.dtype.time_zone:
        return series.dt.tz_localize("UTC").dt.tz_convert(column.dtype.time_zone)
    if isinstance(column.dtype, nw.Enum):
        return series.astype(pd.CategoricalDtype(list(column.dtype.categories), ordered=True))
    return series.astype("category") if column.dtype == nw.Categorical else series


def is_default_index(index: pd.Index) -> bool:
    """Whether it is the unnamed ``RangeIndex`` that pandas gives to unlabelled rows."""
    return isinstance(index, pd.RangeIndex) and (index.start, index.step, index.name) == (
        0,
        1,
        None,
    )


def as_floats(value: Any, name: str, *, missing: bool = False, infinite: bool = False) -> Floats:
    """A read-only float copy of ``value``, by position. Missing entries become NaN if allowed."""
    array = _copy_as_floats(value, name)
    if not np.isfinite(array).all():
        if not missing and np.isnan(array).any():
            raise ValueError(f"{name} has missing values (NaN or None); fill or drop them.")
        if not infinite and np.isinf(array).any():
            raise ValueError(f"{name} has infinite values; it must be finite.")
    array.flags.writeable = False
    return array


def _copy_as_floats(value: Any, name: str) -> Floats:
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, _copy_as_floats(value.filled(0), name))
    if isinstance(value, Variable):
        raise TypeError(f"{name} must be known numbers; it cannot be an unknown.")
    try:
        array = np.asarray(to_pandas(value))
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths; make them equal.") from error
    if array.dtype.kind in "biuf":
        return np.array(array, dtype=float, order="C")
    if array.dtype.names:
        return _copy_as_floats(pd.DataFrame(np.atleast_1d(array)), name)
    is_missing = np.asarray(pd.isna(array))
    for item in array[~is_missing]:
        is_number = hasattr(item, "__float__") and not isinstance(item, np.generic)
        if not (is_number or isinstance(item, np.integer | np.floating | np.bool_)):
            description = repr(str(item) if isinstance(item, str) else item)[:80]
            raise TypeError(
                f"{name} must hold real numbers, but holds {description}; convert it. For a CSV "
                "file, check the separator, the decimal mark and the markers of missing values."
            )
    floats = np.full(array.shape, np.nan)
    floats[~is_missing] = array[~is_missing]
    return floats


def as_number(value: Any, name: str) -> float:
    """One real number."""
    array = as_floats(value, name)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, but has shape {array.shape}.")
    return array.item()


def as_positive(value: Any, name: str, *, zero: bool = False, **allowed: bool) -> Floats:
    """Like `as_floats`, for numbers above zero, or from zero on if ``zero``."""
    array = as_floats(value, name, **allowed)
    if (array < 0 if zero else array <= 0).any():
        expected = "zero or positive" if zero else "positive"
        raise ValueError(f"{name} must be {expected}, but holds {np.nanmin(array):g}.")
    return array


def as_matrix(value: Any, name: str) -> Floats | sparse.csr_array:
    """A copy of a dense or sparse matrix, with its labels; a vector is one row."""
    if sparse.issparse(value):
        matrix = sparse.csr_array(value.reshape(-1, value.shape[-1]), dtype=float, copy=True)
        matrix.sum_duplicates()
        as_floats(matrix.data, name)
        return matrix
    array = as_floats(value, name)
    if array.ndim > 2:
        raise ValueError(f"{name} must be a matrix, but has shape {array.shape}.")
    labelled = attach_labels(array, to_pandas(value))
    if array.ndim == 1 and isinstance(labelled, LabelledArray):
        return LabelledArray.from_parts(array[None], (None, None), (None, *labelled.indexes))
    return labelled if array.ndim == 2 else np.atleast_2d(array)


def as_count(value: Any, name: str, *, minimum: int = 1) -> int:
    """A whole number, at least ``minimum``."""
    is_integer = isinstance(value, Integral) or (
        isinstance(value, Real) and float(value).is_integer()
    )
    if isinstance(value, bool) or not is_integer:
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def attach_labels(array: Any, source: Any) -> Any:
    """``array`` with the labels of ``source``, if that is a pandas or xarray object."""
    if isinstance(source, pd.Series | pd.DataFrame):
        return LabelledArray.from_parts(array, [index.name for index in source.axes], source.axes)
    if isinstance(source, xr.DataArray) and source.ndim:
        indexes = [_get_dimension_index(source, dim) for dim in source.dims]
        return LabelledArray.from_parts(array, source.dims, indexes)
    if isinstance(source, LabelledArray):
        return LabelledArray.from_parts(array, source.dims, source.indexes)
    return array


def _get_dimension_index(array: xr.DataArray, dim: Hashable) -> pd.Index | None:
    if dim in array.indexes:
        index = array.indexes[dim]
        # xarray's names for the dimensions of unnamed pandas indexes.
        return index.rename(None) if str(index.name).startswith("dim_") else index
    levels = {name: labels.data for name, labels in array.coords.items() if labels.dims == (dim,)}
    if len(levels) == 1:
        return pd.Index(*levels.values(), name=next(iter(levels)))
    return pd.MultiIndex.from_arrays(list(levels.values()), names=list(levels)) if levels else None


def as_table(
    value: Any, name: str, convert: Callable[..., Any] = as_floats, **allowed: bool
) -> Any:
    """``convert(value, name)`` for a per-node or per-entry argument, with its labels kept.

    A table may hold NaN, since the domain may mask those nodes.
    """
    value = to_pandas(value)
    is_table = getattr(value, "ndim", 0) > 1
    return attach_labels(convert(value, name, **{"missing": is_table} | allowed), value)


def order_by_name(values: Any, names: Sequence[Hashable], name: str, owners: str) -> Any:
    """A dict, or a Series with labels, as a list in the order of ``names``.

    Anything else is returned as it is, to be matched by position.
    """
    if isinstance(values, pd.Series):
        are_numbered = list(names) == list(range(len(names))) and set(values.index) != set(names)
        if are_numbered or is_default_index(values.index):
            return values
    elif not isinstance(values, Mapping):
        return values
    if len(values) != len(names) or set(values.keys()) != set(names):
        raise ValueError(f"{name} names {list(values.keys())}, but the {owners} are {list(names)}.")
    return [values[key] for key in names]


def require_type(value: Any, kind: type, name: str, example: str) -> None:
    """Raise `TypeError`, with an ``example`` of a valid value, unless ``value`` is a ``kind``."""
    if not isinstance(value, kind):
        actual = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        article = "an" if kind.__name__[0] in "AEIOU" else "a"
        raise TypeError(
            f"{name} must be {article} {kind.__name__}, such as {example}, not {actual}."
        )


def create_generator(random_seed: Seed) -> np.random.Generator:
    """An independent generator. A `Generator` argument is advanced, so two calls differ."""
    if isinstance(random_seed, np.random.Generator):
        return np.random.default_rng(random_seed.integers(2**63, size=2))
    if random_seed is not None and not isinstance(random_seed, np.random.SeedSequence):
        random_seed = as_count(random_seed, "random_seed", minimum=0)
    return np.random.default_rng(random_seed)
