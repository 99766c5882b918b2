"""Matching a per-node or per-entry argument to the entries that it describes.

==================================================== ==========================================
The argument                                         is matched
==================================================== ==========================================
has no labels, a default index or unrelated labels   by position
has the index that the positions came with           by that index
is labelled by text, dates, floats or an axis's name by label; missing or repeated ones raise
can be read in two ways with different results       never: the error names both remedies
==================================================== ==========================================
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable

from bayesq.domains.dates import has_dates, localize_dates
from bayesq.validation import Indices, LabelledArray, as_floats, is_default_index

type Policy = Literal["parameter", "answers"]
"""A parameter may have unused labels, or one value for all entries; answers may not."""

# Labels that passed through float32 or through arithmetic still name their node.
_RELATIVE_TOLERANCE = float(np.finfo(np.float32).eps)
_MAX_GAP_FRACTION = 1e-2


class LabelledNodes(Protocol):
    """What alignment reads of a `Domain`."""

    size: int
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    mask: Any

    @property
    def indexes(self) -> dict[str, pd.Index]: ...
    @property
    def source_indexes(self) -> dict[str, pd.Index | None]: ...
    def get_position_coords(self, x: Any) -> dict[str, Any]: ...


class LabelledEntries(Protocol):
    """What alignment reads of a `Functional`."""

    @property
    def size(self) -> int: ...
    @property
    def labels(self) -> Any: ...


def align_vector(
    values: Any,
    name: str,
    domain: LabelledNodes,
    functional: LabelledEntries | None = None,
    *,
    missing: bool = False,
    policy: Policy = "parameter",
) -> Any:
    """A scalar, or a vector in the order of the entries of ``functional`` (default: the nodes).

    ``values`` comes from `as_table`, or is symbolic. NaN raises unless ``missing`` is true.
    """
    size = domain.size if functional is None else functional.size
    domain = domain if functional is None else functional.labels.domain or domain
    if isinstance(values, Variable):
        shape = values.type.shape
    else:
        is_column = np.shape(values)[1:] == (1,) and domain.shape[1:] != (1,)
        values = align_entries(
            values, name, domain, functional, axis=0 if is_column else None, policy=policy
        )
        values = values if missing else as_floats(values, name, infinite=True)
        values = values.ravel() if values.shape in [(size, 1), (1, size)] else values
        shape = values.shape
    if shape not in [(), (size,), (None,), *[(1,)] * (policy == "parameter")]:
        entries = "nodes" if functional is None else "entries of the question"
        raise ValueError(
            f"{name} has shape {shape}; give one number, or one for each of the {size} {entries}."
        )
    return values.reshape(()) if shape == (1,) and policy == "parameter" else values


def align_entries(
    values: Any,
    name: str,
    domain: LabelledNodes,
    functional: LabelledEntries | None = None,
    *,
    axis: int | None = None,
    policy: Policy = "parameter",
) -> np.ndarray:
    """``values`` in the order of the entries of ``functional``, or of the nodes.

    Parameters
    ----------
    values : array
        From `as_table`. The caller checks the shape of the result.
    axis : int, optional
        The dimension that runs over the entries. By default it is the last, or the last ones
        are shaped like the domain and are flattened.
    """
    array = np.asarray(values)
    if not array.ndim:
        return array
    is_labelled = isinstance(values, LabelledArray) and values.indexes
    indexes = list(values.indexes) if is_labelled else [None] * array.ndim
    labels = None if functional is None else functional.labels
    domain = domain if labels is None else labels.domain or domain
    is_whole = labels is None or labels.is_whole_domain
    if axis is None and (functional is None or functional.size == domain.size):
        order = _order_dimensions(values, name, domain) if is_labelled else None
        if order is not None:
            array, indexes = array.transpose(order), [indexes[dim] for dim in order]
        rank = len(domain.shape)
        is_shaped = array.shape[-rank:] == domain.shape
        if (rank > 1 and order is not None) or (is_shaped and array.shape[-1] != domain.size):
            return _flatten_table(array, indexes, name, domain, policy)
        if rank > 1 and is_shaped:
            return array.reshape(*array.shape[:-rank], -1)
    axis = -1 if axis is None else axis
    if (index := indexes[axis]) is None:
        return array
    if is_whole:
        source = domain.source_indexes[domain.dims[0]] if len(domain.dims) == 1 else None
        source = source if source is None or domain.mask is None else source[domain.mask]
        coords = domain.get_position_coords(None)
        aliases = {
            dim: entry_labels for dim, entry_labels in domain.indexes.items() if dim not in coords
        }
        entries = _Entries(coords, source, aliases)
        policy = "parameter" if policy == "answers" and domain.mask is not None else policy
    else:
        assert labels is not None
        entries = _Entries(labels.coords, labels.source_index)
    is_header = array.ndim == 2 and axis in (1, -1)
    rows = entries.match_index(index, name, policy, is_header=is_header)
    return array if rows is None else array.take(rows, axis=axis)


def align_square_matrix(values: Any, name: str, domain: LabelledNodes) -> Any:
    """A matrix over pairs of nodes, in their order. An unlabelled side follows the other."""
    if not isinstance(values, LabelledArray) or values.ndim != 2:
        return values
    rows, columns = (None if i is None or is_default_index(i) else i for i in values.indexes)
    array = np.asarray(values)
    for index, other in ((columns, rows), (rows, columns)):
        index = other if index is None and len(array) == len(array.T) else index
        labelled = LabelledArray.from_parts(array, (None, None), (None, index))
        array = align_entries(labelled, name, domain, axis=-1).T
    return array


def match_source_index(index: Any, source: pd.Index | None, name: str) -> Indices | None:
    """The row of ``index`` for each row of ``source``, if one is a permutation of the other."""
    if index is None or source is None or index.names != source.names or len(index) != len(source):
        return None
    if index.equals(source):
        return np.arange(len(source))
    if index.dtype.kind != source.dtype.kind or not (
        index.isin(source).all() and source.isin(index).all()
    ):
        return None
    if is_default_index(index):
        raise ValueError(
            f"{name} has a default index, and the positions have the same index in another order. "
            "Pass .to_numpy() to match by position, or .loc[positions.index] to match by index."
        )
    _check_unique(index, index.duplicated(), name)
    return index.get_indexer(source)


@dataclass(frozen=True)
class _Entries:
    """The entries' own labels by axis, the index that they came with, and other labellings."""

    coords: Mapping[str, Any]
    source_index: pd.Index | None = None
    aliases: Mapping[str, Any] = field(default_factory=dict)

    def match_index(
        self, index: pd.Index, name: str, policy: Policy, *, is_header: bool = False
    ) -> Indices | None:
        """The row of ``index`` for each entry, or None to match by position.

        The integers in a table's header are never row numbers.
        """
        by_index = match_source_index(index, self.source_index, name)
        if is_default_index(index) or (by_index is not None and _is_identity(by_index)):
            return None
        is_named = any(level in self.coords or level in self.aliases for level in index.names)
        candidates = [_compute_keys(*pair, name) for pair in self._pair_levels(index, is_named)]
        match = max(candidates, key=lambda each: each.is_found.sum(), default=None)
        if by_index is not None:
            if match is not None and np.array_equal(match.keys, match.entry_keys):
                raise self._create_ambiguity_error(name)
            return by_index
        if match is None or np.array_equal(match.keys, match.entry_keys):
            return None
        if not (is_named or (match.kind == "text" and match.is_found.any())):
            if match.kind == "integer" and not is_header:
                if np.array_equal(np.sort(match.keys), np.sort(match.entry_keys)):
                    raise self._create_ambiguity_error(name)
                return None
            if not match.is_found.all():
                return None
        return match.find_rows(index, name, policy)

    def _pair_levels(self, index: pd.Index, is_named: bool) -> list[tuple[list[Any], list[Any]]]:
        """Each way to pair levels of ``index`` with labels of the entries."""
        known = {**self.aliases, **self.coords}
        levels = [index.get_level_values(level) for level in range(index.nlevels)]
        if index.nlevels == len(self.coords) and self.aliases.keys().isdisjoint(index.names):
            free = [axis for axis in self.coords if axis not in index.names]
            axes = [axis if axis in self.coords else free.pop(0) for axis in index.names]
            pairs = [(levels, [self.coords[axis] for axis in axes])]
        elif is_named:
            levels = [level for level in levels if level.name in known]
            pairs = [(levels, [known[level.name] for level in levels])]
        else:  # Row numbers would match any numeric axis.
            pairs = [
                ([index.to_flat_index()], [entry_labels])
                for entry_labels in self.coords.values()
                if entry_labels.dtype.kind not in "iuf"
            ]
        if not is_named and index.nlevels == 1:
            pairs += [(levels, [entry_labels]) for entry_labels in self.aliases.values()]
        return pairs

    def _create_ambiguity_error(self, name: str) -> ValueError:
        axes = list(self.aliases or self.coords)
        return ValueError(
            f"{name} has an index that can be read as row numbers or as positions, with different "
            "results. Pass .to_numpy() to match by position, or name the index, as in "
            f".rename_axis({axes[0] if len(axes) == 1 else axes!r}), to match by label."
        )


@dataclass(frozen=True)
class _Keys:
    """Integers that are equal where labels are; -1 in ``keys`` is the label of no entry."""

    keys: Indices
    entry_keys: Indices
    entry_levels: list[Any]
    kind: str  # "integer", "float", or "text" for labels that cannot be row numbers

    @property
    def is_found(self) -> np.ndarray:
        """Which entries have a row."""
        return np.isin(self.entry_keys, self.keys)

    def find_rows(self, index: pd.Index, name: str, policy: Policy) -> Indices:
        """The one row of each entry."""
        if not (is_found := self.is_found).all():
            label = [
                pd.Index(entry_labels)[[is_found.argmin()]].item()
                for entry_labels in self.entry_levels
            ]
            raise ValueError(
                f"{name} has no label {label[0] if len(label) == 1 else tuple(label)!r}. Add it "
                "(NaN is no answer), or pass .to_numpy() to match by position."
            )
        is_used = np.isin(self.keys, self.entry_keys)
        _check_unique(index, pd.Index(self.keys).duplicated() & is_used, name)
        if policy == "answers" and not is_used.all():
            raise ValueError(
                f"{name} has the label {index[[is_used.argmin()]].tolist()[0]!r}, which no entry "
                "of the question has. Drop it, or ask at the positions in the index."
            )
        if policy == "answers" and len(self.keys) != len(self.entry_keys):
            raise ValueError(
                f"{name} has {len(self.keys)} labels for {len(self.entry_keys)} entries; give one "
                "answer for each entry."
            )
        used = np.flatnonzero(is_used)
        return used[pd.Index(self.keys[used]).get_indexer(self.entry_keys)]


def _compute_keys(levels: list[pd.Index], entry_levels: list[Any], name: str) -> _Keys:
    keys: Any = np.intp(0)
    entry_keys, kinds = keys, set()
    for level, entry_labels in zip(levels, entry_levels, strict=True):
        entry_codes, uniques = pd.factorize(
            pd.Index(entry_labels), sort=entry_labels.dtype.kind in "iuf"
        )
        codes, kind = _find_labels(level, uniques, name)
        keys = np.where((codes < 0) | (keys < 0), -1, keys * len(uniques) + codes)
        entry_keys = entry_keys * len(uniques) + entry_codes
        kinds.add(kind)
    kind = "text" if "text" in kinds else "integer" if kinds == {"integer"} else "float"
    kind = "float" if kind == "integer" and len(levels) > 1 else kind
    return _Keys(np.asarray(keys), np.asarray(entry_keys), entry_levels, kind)


def _find_labels(labels: pd.Index, uniques: pd.Index, name: str) -> tuple[Indices, str]:
    """The index of each label among ``uniques`` or -1, and the kind of the labels."""
    if isinstance(labels, pd.CategoricalIndex) or labels.dtype == object:
        labels = pd.Index(labels.tolist(), tupleize_cols=False)
    kind = {"i": "integer", "u": "integer", "f": "float"}.get(labels.dtype.kind, "text")
    absent = np.full(len(labels), -1)
    if not len(uniques):
        return absent, kind
    if isinstance(uniques, pd.DatetimeIndex):
        if not has_dates(labels):
            return absent, kind
        if uniques.tz and labels.dtype.kind == "M" and labels.tz is None:
            rows = uniques.tz_convert(None).get_indexer(labels)
            if len(set(rows) - {-1}) == len(uniques) == len(labels):  # as netCDF stores them
                return rows, kind
        dates = localize_dates(labels, uniques.tz, f"The labels of {name}")
        return uniques.get_indexer(dates), kind
    if uniques.dtype.kind not in "iuf":
        return uniques.get_indexer(labels.map(str)), kind
    if labels.dtype.kind in "mM" or isinstance(labels, pd.PeriodIndex | pd.IntervalIndex):
        return absent, kind
    # The header of a CSV file holds numbers as text.
    numbers = pd.to_numeric(labels, errors="coerce").to_numpy(float, na_value=np.nan)
    points = uniques.to_numpy(float)
    nearest = ((points[1:] + points[:-1]) / 2).searchsorted(numbers)
    gap = np.diff(points).min(initial=np.inf)
    tolerance = min(_RELATIVE_TOLERANCE * np.abs(points).max(), _MAX_GAP_FRACTION * gap)
    is_close = np.abs(points[nearest] - numbers) <= tolerance
    return np.where(is_close, nearest, -1), "integer" if kind == "integer" else "float"


def _order_dimensions(values: LabelledArray, name: str, domain: LabelledNodes) -> list[int] | None:
    """The transposition that puts the domain's dimensions last, if the labels identify them."""
    dims: list[Hashable] = list(values.dims)
    is_frame = values.ndim == len(domain.dims) == 2
    if is_frame and not any(isinstance(index, pd.MultiIndex) for index in values.indexes):
        dims = [
            dim if dim in domain.dims else infer_axis(index, name, domain.indexes)
            for dim, index in zip(dims, values.indexes, strict=True)
        ]
        free = [axis for axis in domain.dims if axis not in dims]
        if len(free) == 1 and None in dims:
            dims[dims.index(None)] = free[0]
    if any(dims.count(axis) != 1 for axis in domain.dims):
        return None
    last = [dims.index(axis) for axis in domain.dims]
    return [dim for dim in range(values.ndim) if dim not in last] + last


def infer_axis(index: pd.Index | None, name: str, indexes: Mapping[str, pd.Index]) -> str | None:
    """The only axis that has some of these text or date labels."""
    axes = [
        axis
        for axis, entry_labels in indexes.items()
        if index is not None
        and entry_labels.dtype.kind not in "iuf"
        and index.dtype.kind not in "iuf"
        if (_find_labels(index, entry_labels, name)[0] >= 0).any()
    ]
    return axes[0] if len(axes) == 1 else None


def _flatten_table(
    array: np.ndarray, indexes: list[Any], name: str, domain: LabelledNodes, policy: Policy
) -> np.ndarray:
    """Aligns each of the last dimensions to its axis, and keeps the unmasked nodes."""
    rank = len(domain.shape)
    for dim, (axis, entry_labels) in enumerate(domain.indexes.items(), start=-rank):
        if indexes[dim] is not None:
            entries = _Entries({axis: entry_labels}, domain.source_indexes[axis])
            rows = entries.match_index(indexes[dim], name, policy)
            array = array if rows is None else array.take(rows, axis=dim)
    if array.shape[-rank:] != domain.shape:
        return array
    return (
        array.reshape(*array.shape[:-rank], -1) if domain.mask is None else array[..., domain.mask]
    )


def _is_identity(rows: Indices) -> bool:
    return np.array_equal(rows, np.arange(len(rows)))


def _check_unique(index: pd.Index, is_repeated: np.ndarray, name: str) -> None:
    if is_repeated.any():
        raise ValueError(
            f"{name} has the duplicate label {index[is_repeated].tolist()[0]!r}. Keep one, or pass "
            ".to_numpy() to match by position."
        )
