"""Evaluation of labelled tables, functions and fitted models at given positions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesq.domains.alignment import infer_axis, match_source_index
from bayesq.domains.axis import Axis, get_relative_tolerance
from bayesq.domains.rows import build_selection_matrix, compute_row_kronecker
from bayesq.serialization import restore_time_zones
from bayesq.validation import Floats, Indices, as_floats, is_default_index


def call_function(function: Any, arguments: dict[str, Any]) -> Any:
    """A user's function of position, called once for all positions."""
    try:
        return function(*arguments.values())
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"A function of position is called once, with arrays ({', '.join(arguments)}), and "
            f"this one failed ({error}). If it takes single numbers, wrap it in np.vectorize."
        ) from error


def evaluate_model(model: Any, columns: dict[str, Any], name: str) -> Any:
    """A model's predictions at positions given as one column for each axis."""
    features = list(getattr(model, "feature_names_in_", []))
    expected = getattr(model, "n_features_in_", len(columns))
    if features and set(features) <= set(columns):
        return model.predict(pd.DataFrame(columns)[features])
    if expected != len(columns) or set(features) & set(columns):
        raise ValueError(
            f"{name} was fitted on {features or expected} features, but positions have "
            f"{list(columns)}. Pass a function of position that builds its features."
        )
    if any(isinstance(column, pd.DatetimeIndex) for column in columns.values()):
        raise ValueError(
            f"{name} does not say how it encodes dates. Fit it on a DataFrame with columns named "
            "like the axes, or pass a function of the dates that calls it."
        )
    table = np.column_stack(list(columns.values()))
    return model.predict(pd.DataFrame(table, columns=features) if features else table)


def select_by_label(table: Any, labels: pd.Index, name: str, source: pd.Index | None) -> Floats:
    """The values of a labelled list at ``labels``, which came with the index ``source``."""
    table = _extract_variable(table, name)
    if table.ndim != 1:
        raise ValueError(f"{name} must be one list over the nodes, but has shape {table.shape}.")
    series = table
    if isinstance(table, xr.DataArray):
        series = pd.Series(table.to_numpy(), table.indexes.get(table.dims[0]))
    rows = _find_rows(series.index, labels, name, source)
    values = as_floats(series.iloc[rows], name, missing=True)
    if np.isnan(values).any():
        label = labels[[np.isnan(values).argmax()]].item()
        raise ValueError(f"{name} has a missing value at {label!r}; fill it.")
    return values


def _find_rows(index: pd.Index, labels: pd.Index, name: str, source: pd.Index | None) -> Indices:
    """The row of each label. Labels take precedence in a template, also if they are integers."""
    if index.equals(labels):
        return np.arange(len(labels))
    if not (is_found := labels.isin(index)).all():
        if (rows := match_source_index(index, source, name)) is not None:
            return rows
        if is_default_index(index) and len(index) == len(labels):
            return np.arange(len(labels))
        raise ValueError(
            f"{name} does not cover the domain: it has no label "
            f"{labels[[is_found.argmin()]].item()!r}. Add it, or pass .to_numpy() to match by "
            "position."
        )
    _check_unique(index, name)
    return index.get_indexer(labels)


def interpolate_table(table: Any, axes: Sequence[Axis], points: Floats, name: str) -> Floats:
    """A labelled table at ``points``; it is constant along axes that it lacks."""
    names = [axis.name for axis in axes]
    labels, values = _unpack_table(table, axes, name)
    factors = []
    for dim, (key, index) in enumerate(labels.items()):
        axis, column = axes[names.index(key)], points[:, names.index(key)]
        if axis.graph is not None:
            axis_indexes = pd.Index(
                axis.get_coords() if isinstance(index, np.ndarray) else axis.labels
            )
            rows = _find_rows(pd.Index(index), axis_indexes, name, axis.source_index)
            factors.append(build_selection_matrix(rows[column.astype(np.intp)], len(index)))
            continue
        source, order = _build_source_axis(index, axis, name)
        values = values.take(order, axis=dim)
        covered = _require_coverage(column, source, axis, name)
        factors.append(source.build_interpolation_matrix(covered))
    vector = values.ravel()
    result = compute_row_kronecker(factors) @ vector if factors else np.full(len(points), values)
    if np.isnan(result).any():
        position = format_position(axes, points[np.isnan(result).argmax()])
        raise ValueError(f"{name} has a missing value at or next to {position}; fill or drop it.")
    return result


def format_position(axes: Sequence[Axis], point: Floats) -> str:
    """One position, for a message."""
    return ", ".join(f"{a.name}={a.format_position(x)}" for a, x in zip(axes, point, strict=True))


def _extract_variable(table: Any, name: str) -> Any:
    if isinstance(table, xr.DataArray):
        return restore_time_zones(table)
    if isinstance(table, xr.Dataset):
        if len(table) != 1:
            raise ValueError(f"{name} has the variables {list(table)}; select one.")
        return restore_time_zones(next(iter(table.values())))
    return table.iloc[:, 0] if isinstance(table, pd.DataFrame) and table.shape[1] == 1 else table


def _check_unique(index: pd.Index, name: str) -> None:
    if index.has_duplicates:
        label = index[index.duplicated()].tolist()[0]
        raise ValueError(f"{name} has the duplicate label {label!r}; keep one, or average them.")


def _unpack_table(table: Any, axes: Sequence[Axis], name: str) -> tuple[dict[str, Any], Floats]:
    """The table's labels by axis name, and its values with dimensions in that order."""
    names = [axis.name for axis in axes]
    if isinstance(table, pd.DataFrame) and (keys := [key for key in names if key in table]):
        table = table.set_index(keys, append=table.index.name in set(names) - set(keys))
    if not (isinstance(table, pd.DataFrame) and len(axes) == 2 and len(axes[1]) == 1):
        table = _extract_variable(table, name)
    if isinstance(table, xr.DataArray):
        dims = _match_dimensions(list(table.dims), names, name)
        labels = [
            table[dim].to_numpy() if dim in table.coords else pd.RangeIndex(table.sizes[dim])
            for dim in table.dims
        ]
    elif isinstance(table, pd.Series) and isinstance(table.index, pd.MultiIndex):
        _check_unique(table.index, name)
        index = table.index.remove_unused_levels()
        if any((codes < 0).any() for codes in index.codes):
            raise ValueError(f"{name} has missing labels; drop them.")
        dims, labels = _match_dimensions(index.names, names, name), index.levels
        values = as_floats(table, name, missing=True)
        table = np.full(index.levshape, np.nan)
        table[tuple(index.codes)] = values
    else:
        labels, dims = table.axes, [index.name for index in table.axes]
        if len(axes) > 1:
            axis_indexes = {axis.name: pd.Index(axis.get_coords()) for axis in axes}
            dims = [
                i.name if i.name in axis_indexes else infer_axis(i, name, axis_indexes)  # type: ignore[misc]
                for i in labels
            ]
        dims = _match_dimensions(dims, names, name)
    return dict(zip(dims, labels, strict=True)), as_floats(table, name, missing=True)


def _match_dimensions(dims: list[Any], names: list[str], name: str) -> list[str]:
    """The axis that each dimension means: by name, and the rest in order."""
    unnamed = [dim for dim in dims if dim not in names]
    free = [axis for axis in names if axis not in dims]
    if unnamed and len(unnamed) != len(free):
        raise ValueError(
            f"{name} has the dimensions {dims}, but the axes are {names}. "
            "Select one curve, or name its index like an axis."
        )
    return [dim if dim in names else free.pop(0) for dim in dims]


def _build_source_axis(index: Any, axis: Axis, name: str) -> tuple[Axis, np.ndarray]:
    """The table's labels as an axis, and the order that sorts them."""
    if not len(index):
        raise ValueError(f"{name} is empty, so it does not cover the domain.")
    if isinstance(index, pd.Index) and index.name != axis.name:
        rows = match_source_index(index, axis.source_index, name)
        if rows is not None or (is_default_index(index) and len(index) == len(axis)):
            return axis, np.arange(len(axis)) if rows is None else rows
    is_default = isinstance(index, pd.RangeIndex) and index.equals(pd.RangeIndex(len(index)))
    if is_default and index.name != axis.name and _is_positional_index(len(index), axis):
        raise ValueError(
            f"{name} is labelled 0, 1, 2, ..., unlike the axis {axis.name!r}. Label it by position "
            "and name its index like the axis, or pass .to_numpy() to match node by node."
        )
    points = axis.encode_positions(index, f"The labels of {name}")
    order = np.argsort(points)
    points = points[order]
    if (repeated := np.diff(points) == 0).any():
        label = axis.format_position(points[repeated.argmax()])
        raise ValueError(f"{name} has the duplicate label {label}; keep one, or average them.")
    source = Axis(
        axis.name,
        points,
        points,
        relative_tolerance=max(axis.relative_tolerance, get_relative_tolerance(index)),
    )
    if axis.period is not None:
        gap = axis.period - (points[-1] - points[0])
        widest = max(source.spacings.max(initial=0), axis.spacings[-1])
        if 0 < gap < 1.5 * widest and not source.contains(points[:1] + axis.period)[0]:
            source = replace(source, period=axis.period)
    return source, order


def _is_positional_index(length: int, axis: Axis) -> bool:
    """Whether a default index of this length is more likely to count rows than to label them."""
    if axis.time_scale is not None:
        return True
    on_labels = np.isin(axis.points, np.arange(length)).all()

    return not on_labels and axis.points[-1] - axis.points[0] < (length - 1) / 2


def _require_coverage(points: Floats, source: Axis, axis: Axis, name: str) -> Floats:
    inside = source.contains(points)
    if axis.period is not None and not inside.all():
        middle = (source.points[0] + source.points[-1]) / 2
        period_counts = np.where(inside, 0, np.rint((points - middle) / axis.period))
        points = points - period_counts * axis.period
        inside = source.contains(points)
    if not inside.all():
        outside = points[inside.argmin()]
        position, first, last = map(axis.format_position, [outside, *source.points[[0, -1]]])
        raise ValueError(
            f"{name} does not cover {axis.name}={position}: it runs from {first} to {last}. "
            "Extend it, or shorten the axis."
        )
    return points
