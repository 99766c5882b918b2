"""Matching labelled arguments to each other where `Decision.score` is given no domain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesq.domains.alignment import match_source_index
from bayesq.specification import Question
from bayesq.validation import Floats, Indices, as_floats, is_default_index, to_pandas


@dataclass(frozen=True)
class UnboundAlignment:
    """The order of the entries, as far as the question or the arguments reveal it.

    Attributes
    ----------
    source, positions
        The index and the values of ``x`` in ``value(x)``.
    common
        The index that the arguments share, if they all have labels.
    """

    size: int
    source: pd.Index | None
    positions: pd.Index | None
    common: pd.Index | None

    @classmethod
    def from_arguments(cls, question: Question, size: int, arguments: Sequence[Any]) -> Self:
        """From the question and all per-entry ``arguments``, with entries on their last axis."""
        x: Any = None if question.operands else to_pandas(next(iter(question.arguments), None))
        positions = pd.Index(x) if np.ndim(x) == 1 else None
        source = x.index if isinstance(x, pd.Series | pd.DataFrame) else None
        indexes = [_get_index(each) for each in arguments if np.shape(each)[-1:] == (size,)]
        is_labelled = indexes and all(index is not None for index in indexes)
        return cls(size, source, positions, indexes[0] if is_labelled else None)

    def align_vector(self, values: Any, name: str) -> Floats:
        """Return a scalar, or a vector in the order of the entries; a table is flattened."""
        if np.size(values) not in (1, self.size):
            raise ValueError(
                f"{name} has shape {np.shape(values)}; give one number, or one for each of the "
                f"{self.size} entries of the action."
            )
        if np.ndim(values) < 2:
            return self.align_last_axis(values, name)
        if not all(
            index is None or _is_node_order(index) for index in getattr(values, "indexes", ())
        ):
            raise _create_domain_error(name)
        return as_floats(values, name, infinite=True).ravel()

    def align_last_axis(self, values: Any, name: str) -> Floats:
        """Return ``values`` with the last axis in the entries' order, if it has their length."""
        array, index = as_floats(values, name, infinite=True), _get_index(values)
        if index is None or len(index) != self.size or self.size == 1:
            return array
        rows = self._match_index(index, name)
        return array if rows is None else array[..., rows]

    def _match_index(self, index: pd.Index, name: str) -> Indices | None:
        """Return the permutation to the entries' order, or None to match by position."""
        if (rows := match_source_index(index, self.source, name)) is not None:
            return rows
        is_row_numbers = index.dtype.kind in "iu" and index.names == [None]
        if self.positions is not None and index.nlevels == 1:
            rows = match_source_index(index, self.positions.rename(index.name), name)
            if rows is not None and (not is_row_numbers or index.equals(self.positions)):
                return rows
        if (shared := match_source_index(index, self.common, name)) is not None:
            return shared
        if rows is None and _is_node_order(index):
            return None
        raise _create_domain_error(name)


def _is_node_order(index: pd.Index) -> bool:
    """Whether the labels are increasing numbers or dates, as the nodes of a grid's axis are."""
    return index.dtype.kind in "iufM" and index.is_monotonic_increasing


def _create_domain_error(name: str) -> ValueError:
    """Return the error for labels of ``name`` that only a domain can resolve."""
    return ValueError(
        f"The labels of {name} can be matched only on a domain. Score the result of decide, pass "
        "domain=..., or pass .to_numpy() to match by position."
    )


def _get_index(values: Any) -> pd.Index | None:
    """Return the labels of the last axis, or None if there are none."""
    index = (getattr(values, "indexes", None) or [None])[-1]
    return None if index is None or is_default_index(index) else index
