"""Finite sets of sites in any dimension."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from bayesq.domains import positions, rows, templates
from bayesq.domains.axis import FLOAT64_TOLERANCE, get_relative_tolerance
from bayesq.domains.base import Domain
from bayesq.validation import Floats, Indices, Mask, as_floats, to_pandas


class Points(Domain):
    """Distinct sites with coordinates, for kernel concepts.

    Under a covariance function, beliefs and decisions also answer `value` at other sites (kriging).

    Parameters
    ----------
    X : array_like of shape (n, d) or (n,)
        The sites, which must include every position in the prior and the data. A DataFrame or dict
        names the coordinates. A Series template is aligned on the index of ``X``, or on them.

    Examples
    --------
    >>> sites = bq.Points([[0, 0], [1, 2], [3, 1]])
    >>> sites.interpolation([1, 2]).toarray()
    array([[0., 1., 0.]])
    """

    names: tuple[str, ...]
    _sites: Floats
    _index: pd.Index
    _source_index: pd.Index | None
    _relative_tolerance: float

    def __init__(self, X: Any) -> None:
        if isinstance(X := to_pandas(X), dict):
            source = positions.get_source_index(X)
            columns = [as_floats(each, "X").ravel() for each in positions.align_columns(X.values())]
            X = pd.DataFrame(positions.stack_columns(columns, "X") if X else None, source, list(X))
        sites = as_floats(X, "X")
        if sites.ndim not in (1, 2) or not sites.size:
            raise ValueError(f"X must have one row for each site, but has shape {sites.shape}.")
        sites = sites.reshape(len(sites), -1)
        size, ndim = sites.shape
        index = X.index if isinstance(X, pd.DataFrame | pd.Series) else pd.RangeIndex(size)
        vars(self).update(size=size, ndim=ndim, dims=("site",), shape=(size,), _sites=sites)
        vars(self).update(
            names=_get_coordinate_names(X, ndim),
            _index=index,
            _source_index=positions.get_source_index(X),
            _relative_tolerance=_get_table_tolerance(X),
        )
        repeated = pd.DataFrame(sites).duplicated().to_numpy()
        if repeated.any():
            raise ValueError(
                f"X holds the duplicate site {sites[repeated.argmax()].tolist()}. List each once, "
                "as np.unique(X, axis=0) does; a site may still be read many times."
            )

    def __repr__(self) -> str:
        return f"Points({self.size} sites, {self.ndim} coordinates)"

    @property
    def nodes(self) -> Floats:
        return self._sites

    @property
    def coordinates(self) -> Floats:
        return self._sites

    @property
    def indexes(self) -> dict[str, pd.Index]:
        return {"site": pd.RangeIndex(self.size)}

    @property
    def source_indexes(self) -> dict[str, pd.Index | None]:
        return {"site": self._source_index}

    def locate_positions(self, x: Any) -> Floats:
        return self._sites[
            self._require_sites(self._encode_positions(x, "x"), _get_table_tolerance(x))
        ]

    def append_sites(self, sites: Floats) -> Points:
        """These sites followed by ``sites``, without the index of ``X``."""
        return Points(dict(zip(self.names, np.vstack([self._sites, sites]).T, strict=True)))

    def match_positions(self, x: Any) -> tuple[Floats, Indices]:
        """The coordinates of ``x``, and the site within rounding of each or -1."""
        points = self._encode_positions(x, "x")
        nodes = self._find_sites(points, _get_table_tolerance(x))
        return np.where(nodes[:, None] < 0, points, self._sites[nodes]), nodes

    def is_single_position(self, x: Any) -> bool:
        return positions.is_single_position(x, self.names)

    def get_position_coords(self, x: Any) -> dict[str, np.ndarray]:
        return dict(
            zip(self.names, (self._sites if x is None else self.locate_positions(x)).T, strict=True)
        )

    def contains(self, points: Floats) -> Mask:
        return self._find_sites(points) >= 0

    def build_interpolation_matrix(self, points: Floats) -> csr_array:
        return rows.build_selection_matrix(self._require_sites(points), self.size)

    def build_translation_matrix(self, offset: Any) -> tuple[csr_array, Mask]:
        if isinstance(offset, dict):
            offset = positions.order_by_axis(offset, self.names, "The offset", default=0)
        step = as_floats(offset, "The offset").ravel()
        if len(step) != self.ndim:
            raise ValueError(f"The offset must have one number for each of {list(self.names)}.")
        return self._build_image_matrix(self._sites + step)

    @cached_property
    def _scales(self) -> Floats:
        largest = np.abs(self._sites).max(axis=0)
        return np.where(largest > 0, largest, largest.max() or 1)

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self._sites / self._scales)

    def _find_sites(self, points: Floats, relative_tolerance: float = FLOAT64_TOLERANCE) -> Indices:
        """The site within rounding of each point, or -1."""
        radius = 4 * max(relative_tolerance, self._relative_tolerance)
        found = self._tree.query(points / self._scales, p=np.inf, distance_upper_bound=radius)[1]
        return np.where(found < self.size, found, -1)

    def _require_sites(
        self, points: Floats, relative_tolerance: float = FLOAT64_TOLERANCE
    ) -> Indices:
        found = self._find_sites(points, relative_tolerance)
        if (found < 0).any():
            raise ValueError(
                f"x holds {points[found.argmin()].tolist()}, which is not a site of the domain. "
                "Add it to Points(...). A belief answers at other sites only if the prior is made "
                "of kernel(covariance function) and independent(number) by + and |, and its "
                "templates are numbers or functions."
            )
        return found

    def _encode_positions(self, x: Any, name: str) -> Floats:
        columns = positions.split_columns(x, self.names, name)
        return positions.stack_columns(
            [as_floats(column, name).ravel() for column in columns], name
        )

    def call_function(self, function: Any, at: Floats | None) -> Any:
        return templates.call_function(function, {"X": np.array(self._sites if at is None else at)})

    def _evaluate_model(self, model: Any, name: str, at: Floats | None) -> Any:
        points = self._sites if at is None else at
        return templates.evaluate_model(model, dict(zip(self.names, points.T, strict=True)), name)

    def _evaluate_table(self, table: Any, name: str, at: Floats | None) -> Floats:
        if isinstance(table, pd.DataFrame) and all(key in table for key in self.names):
            table = table.set_index(list(self.names))
        if isinstance(table, xr.DataArray | xr.Dataset):
            labels = pd.RangeIndex(self.size)
        elif set(table.index.names) == set(self.names) or self._is_coordinate_index(table.index):
            found = self._find_sites(
                self._encode_positions(table.index, name), _get_table_tolerance(table.index)
            )
            labels = pd.Index(list(map(tuple, self._sites.tolist())), tupleize_cols=False)
            table = table[found >= 0].set_axis(labels[found[found >= 0]])
        else:
            labels = self._index
        values = templates.select_by_label(table, labels, name, None)
        return values if at is None else self._interpolate_values(values, at)

    def _is_coordinate_index(self, index: pd.Index) -> bool:
        """Whether an index holds coordinates, since it cannot hold the labels of the rows of X."""
        numeric = index.nlevels > 1 or index.dtype.kind in "iuf"
        return numeric and index.nlevels == self.ndim and not self._index.isin(index).all()

    def _interpolate_values(self, values: Floats, at: Floats) -> Floats:
        return values[self._require_sites(at)]

    def _compute_images(self, mapping: Any) -> Floats:
        images = self.call_function(mapping, None) if callable(mapping) else mapping
        if callable(mapping) and isinstance(images, tuple):
            images = np.column_stack(images)
        return self._encode_positions(images, "mapping")


def _get_coordinate_names(X: Any, ndim: int) -> tuple[str, ...]:
    named = isinstance(X, pd.DataFrame) and all(isinstance(column, str) for column in X.columns)
    if not named:
        return tuple(f"x{column}" for column in range(ndim))
    if X.columns.has_duplicates:
        raise ValueError("X has two columns of one name; rename one.")
    for name in X.columns:
        positions.check_axis_name(name)
    return tuple(X.columns)


def _get_table_tolerance(x: Any) -> float:
    columns = [column for _, column in x.items()] if isinstance(x, pd.DataFrame) else [x]
    return max(map(get_relative_tolerance, columns), default=FLOAT64_TOLERANCE)
