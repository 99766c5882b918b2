"""Results as xarray objects, with the coordinates of their functional."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesq.domains import Domain
from bayesq.model.functional import EntryLabels
from bayesq.serialization import create_data_array
from bayesq.validation import Floats, as_floats


def label_entries(
    values: Floats,
    labels: EntryLabels,
    domain: Domain,
    leading_coords: dict[str, Any] | None = None,
) -> xr.DataArray:
    """Label ``values``, whose last axis indexes the entries of a functional."""
    leading_coords = leading_coords or {}
    if labels.is_whole_domain:
        return (labels.domain or domain).label_values(values, leading_coords)
    dim = next(iter(labels.coords)) if len(labels.coords) == 1 else "question"
    coords = leading_coords | {name: (dim, positions) for name, positions in labels.coords.items()}
    result = create_data_array(values, (*leading_coords, dim), coords)
    return result.isel({dim: 0}) if labels.is_scalar else result


def build_entry_index(labels: EntryLabels, size: int) -> pd.Index:
    """The positions of a functional's entries, or their indices if they have none."""
    if not labels.coords:
        return pd.RangeIndex(size, name="entry")
    levels = [_cast_integral_floats(positions) for positions in labels.coords.values()]
    index = pd.MultiIndex.from_arrays(levels, names=list(labels.coords))
    return index if index.nlevels > 1 else index.get_level_values(0)


def _cast_integral_floats(positions: Any) -> Any:
    """Cast integral floats to int64, so that users can select by integer label."""
    is_integral = (
        positions.dtype.kind == "f" and ((positions % 1 == 0) & (abs(positions) < 2**53)).all()
    )
    return positions.astype(np.int64) if is_integral else positions


def build_sample_coords(shape: tuple[int, int]) -> dict[str, np.ndarray]:
    """ArviZ's leading dimensions."""
    return {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}


def validate_probabilities(p: Any) -> Floats:
    """One probability, or a list of them, strictly between 0 and 1."""
    levels = as_floats(p, "p")
    if levels.ndim > 1 or not levels.size or ((levels <= 0) | (levels >= 1)).any():
        raise ValueError(f"p must be one or a list of probabilities between 0 and 1, not {p}.")
    return levels
