"""Splitting positions of any supported type into one column for each axis."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesq.domains.alignment import match_source_index
from bayesq.validation import LabelledArray, attach_labels, to_pandas

RESERVED_NAMES = frozenset(
    {"f", "chain", "draw", "alternative", "coefficient", "coefficients", "answer", "answers"}
)
"""Names that a belief's ``idata`` uses for its own variables and dimensions."""

_OTHER_DIMS = ("sample", "quantile", "question")


def check_axis_name(name: str) -> None:
    """Raise `ValueError` for a coordinate name that results or netCDF files cannot carry."""
    if name in RESERVED_NAMES or name in _OTHER_DIMS:
        raise ValueError(
            f"An axis cannot be called {name!r}, which results use for something else; rename it."
        )
    if not name or "/" in name:
        raise ValueError(f"An axis cannot be called {name!r} in a netCDF file; rename it.")


def split_columns(x: Any, names: Sequence[str], name: str) -> list[Any]:
    """The entries of ``x`` along each axis, each a scalar or a flat list, not yet converted."""
    if isinstance(x := to_pandas(x), pd.MultiIndex):
        x = x.to_frame(index=False)
    if isinstance(x, np.ndarray) and x.dtype.names:
        x = pd.DataFrame(np.atleast_1d(x))
    if _is_record(x, names):
        x = dict(x)
    if isinstance(x, pd.DataFrame | Mapping):
        return _select_named_columns(x, names, name)
    if len(names) == 1 and isinstance(x, pd.Series | pd.Index):
        return [x]
    array = _to_array(x)
    if len(names) == 1 and array.ndim <= 1:
        return [array]
    if array.shape == (0,):
        return [array] * len(names)
    if array.ndim not in (1, 2) or array.shape[-1] != len(names):
        raise ValueError(
            f"{name} must have one column for each of {list(names)}, so shape "
            f"(m, {len(names)}), but has shape {array.shape}."
        )
    return [array[..., column] for column in range(len(names))]


def get_source_index(x: Any) -> pd.Index | None:
    """The pandas index of the positions ``x``, or of their first column that has one."""
    if isinstance(x, pd.Series | pd.DataFrame):
        return x.index
    if isinstance(x, xr.DataArray) and x.ndim:
        return attach_labels(x.to_numpy(), x).indexes[0]
    columns = x.values() if isinstance(x, Mapping) else ()
    return next((column.index for column in columns if isinstance(column, pd.Series)), None)


def align_columns(columns: Iterable[Any]) -> list[Any]:
    """Columns or tables that share an index, each in the order of the first."""
    aligned = list(map(to_pandas, columns))
    source = get_source_index(dict(enumerate(aligned)))
    for number, column in enumerate(aligned):
        if isinstance(column, pd.Series | pd.DataFrame):
            source = column.index if source is None else source
            rows = match_source_index(column.index, source, "A column of the positions")
            aligned[number] = column if rows is None else column.iloc[rows]
    return aligned


def is_single_position(x: Any, names: Sequence[str]) -> bool:
    """Whether ``x`` is one position rather than a list of them."""
    if isinstance(x, dict):  # the corner of a box may leave axes out
        return all(np.ndim(column) == 0 for column in x.values())
    if pd.api.types.is_scalar(x):
        return x is not None
    return all(np.ndim(column) == 0 for column in split_columns(x, names, "x"))


def stack_columns(columns: Sequence[np.ndarray], name: str) -> np.ndarray:
    """Flat columns side by side; those of one entry are repeated."""
    if len(columns) == 1:
        return columns[0][:, None]
    lengths = {len(column) for column in columns} - {1}
    if len(lengths) > 1:
        raise ValueError(f"{name} holds lists of lengths {sorted(lengths)}; make them equal.")
    return np.stack(np.broadcast_arrays(*columns), axis=1)


def order_by_axis(
    values: Mapping, names: Sequence[str], name: str, default: Any = None
) -> list[Any]:
    """The entries of a dict by axis name, in the order of the axes."""
    for key in values:
        if key not in names:
            raise ValueError(f"{name} names {key!r}, but the axes are {list(names)}.")
    return [values.get(axis, default) for axis in names]


def to_axis_mapping(value: Any, names: Sequence[str]) -> Any:
    """A vector that is labelled by axis names as a dict; anything else unchanged."""
    labelled = attach_labels(np.asarray(value), value) if isinstance(value, pd.Series) else value
    if isinstance(labelled, LabelledArray) and labelled.ndim == len(labelled.indexes) == 1:
        index = labelled.indexes[0]
        if index is not None and index.isin(names).all():
            return dict(zip(index, np.asarray(labelled), strict=True))
    return value


def _is_record(x: Any, names: Sequence[str]) -> bool:
    return isinstance(x, pd.Series) and len(names) > 1 and all(key in x.index for key in names)


def _to_array(x: Any) -> np.ndarray:
    if np.ma.is_masked(x):
        return np.where(x.mask, np.array(None), x.data)
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ValueError("The positions have different lengths; make them equal.") from error
    # NumPy would turn the numbers that stand beside text or dates into text or dates.
    mixed = array.dtype.kind in "UmM" and isinstance(x, list | tuple)
    return np.array(x, dtype=object) if mixed else array


def _select_named_columns(x: Any, names: Sequence[str], name: str) -> list[Any]:
    missing = [axis for axis in names if axis not in x]
    if not missing:
        keys = [key for key in x if key in names] if isinstance(x, dict) else names
        by_axis = dict(zip(keys, align_columns(x[key] for key in keys), strict=True))
        columns = [by_axis[axis] for axis in names]
        if any(np.ndim(column) > 1 for column in columns):
            raise ValueError(f"{name} must have one flat column for each of {list(names)}.")
        return columns
    if isinstance(x, pd.DataFrame) and len(missing) == len(names) == x.shape[1]:
        return [x.iloc[:, column] for column in range(len(names))]
    raise ValueError(
        f"{name} has no column {missing[0]!r}; name its columns like the axes, {list(names)}."
    )
