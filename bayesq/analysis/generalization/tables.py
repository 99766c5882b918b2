"""Reading the answer tables and the state of knowledge of a finite model."""

from collections.abc import Hashable, Mapping
from reprlib import repr as brief
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from scipy import sparse
from scipy.special import log_softmax

from bayesq.analysis.generalization.answers import AnswerSet, check_table_size, factorize_answers
from bayesq.validation import Floats, Indices, as_positive

_SUM_TOLERANCE = 1e-6  # admits float32 rounding but no mistyped digit


def read_table(table: Any, name: str) -> tuple[pd.Index, AnswerSet, Floats]:
    """Row labels, answers and probabilities, from probabilities or from one sure answer a row."""
    if isinstance(table, Mapping):
        table = _convert_mapping(table, name)
    if not isinstance(table, pd.DataFrame | pd.Series) and not _is_flat_list(table):
        raise TypeError(
            f"{name} must be a DataFrame of probabilities (states × answers) or a list of one "
            f"sure answer for each state, not {brief(table)}."
        )
    if not isinstance(table, pd.DataFrame | pd.Series):
        table = pd.Series(list(table), dtype=object)
    if table.empty:
        raise ValueError(f"{name} is empty; it needs at least one state and one answer.")
    _check_unique(table.index, name)
    if isinstance(table, pd.Series):
        answers, codes = factorize_answers(table.array)
        check_table_size(len(table), len(answers), name)
        return table.index.copy(), answers, encode_one_hot(codes, len(answers)).toarray()
    check_table_size(len(table), len(table.columns), name)
    _check_unique(table.columns, name)
    answers, codes = factorize_answers(table.columns)
    return (
        table.index.copy(),
        answers,
        _normalize_rows(table, name) @ encode_one_hot(codes, len(answers)),
    )


def encode_one_hot(codes: Indices, width: int) -> sparse.csr_array:
    """Return the sparse matrix with a one in column ``codes[i]`` of row ``i``."""
    rows = np.arange(len(codes))
    return sparse.csr_array((np.ones(len(codes)), (rows, codes)), shape=(len(codes), width))


def align_states(labels: pd.Index, states: pd.Index, name: str) -> Indices:
    """Return the index in ``labels`` of each pure state; ``labels`` must hold exactly those."""
    _check_unique(labels, name)
    if labels.nlevels > 1 and None not in labels.names and set(labels.names) == set(states.names):
        labels = labels.reorder_levels(states.names)
    order = labels.to_flat_index().get_indexer(states.to_flat_index())
    if (order < 0).any():
        raise ValueError(
            f"{name} lacks the pure states {brief(list(states[order < 0]))}; add them."
        )
    if len(labels) > len(states):
        extra = brief(list(labels.delete(order)))
        raise ValueError(f"{name} names {extra}, which are no pure states of the model.")
    return order


def read_knowledge(knowledge: Any, states: pd.Index) -> Floats:
    """Normalised log-probabilities of the pure states."""
    if knowledge is None:
        knowledge = np.ones(len(states))
    elif callable(knowledge):
        knowledge = [knowledge(state) for state in states]
    elif isinstance(knowledge, Mapping | pd.Series):
        labelled = knowledge if isinstance(knowledge, pd.Series) else _build_series(knowledge)
        knowledge = labelled.iloc[align_states(labelled.index, states, "knowledge")]
    weights = as_positive(knowledge, "knowledge", zero=True)
    if weights.shape != (len(states),):
        raise ValueError(
            f"knowledge needs one weight for each of the {len(states)} pure states, "
            f"but has shape {weights.shape}."
        )
    if not weights.any():
        raise ValueError("knowledge rules out every pure state; give one a positive weight.")
    return log_softmax(compute_log(weights))


def compute_log(probabilities: Floats) -> Floats:
    """Return the logs, with ``-inf`` for zero."""
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


def _is_flat_list(table: Any) -> bool:
    """Whether ``table`` lists one deterministic answer for each state."""
    ordered = isinstance(table, list | tuple | range | np.ndarray | pd.Index | ExtensionArray)
    return ordered and all(isinstance(answer, Hashable) for answer in table)


def _build_series(values: Mapping[Any, Any]) -> pd.Series:
    """Return a mapping as a Series of objects."""
    index = pd.Index(list(values), tupleize_cols=False)
    return pd.Series(list(values.values()), index=index, dtype=object)


def _convert_mapping(table: Mapping[Any, Any], name: str) -> pd.DataFrame | pd.Series:
    """Return a mapping by state as a table of probabilities."""
    if not any(isinstance(row, Mapping | pd.Series) for row in table.values()):
        return _build_series(table)
    rows = [dict(r) if isinstance(r, Mapping | pd.Series) else {r: 1} for r in table.values()]
    answers = list(dict.fromkeys(answer for row in rows for answer in row))
    check_table_size(len(rows), len(answers), name)
    column = {answer: j for j, answer in enumerate(answers)}
    cells = np.zeros((len(rows), len(answers)))
    for i, row in enumerate(rows):
        cells[i, [column[answer] for answer in row]] = as_positive(
            list(row.values()), name, zero=True
        )
    columns = pd.Index(answers, dtype=object, tupleize_cols=False)
    return pd.DataFrame(cells, index=_build_series(table).index, columns=columns)


def _normalize_rows(table: pd.DataFrame, name: str) -> Floats:
    """Return the rows normalized; raise unless they are probabilities."""
    probabilities = as_positive(table, name, zero=True)
    totals = probabilities.sum(axis=1)
    worst = int(np.argmax(abs(totals - 1)))
    if abs(totals[worst] - 1) > _SUM_TOLERANCE:
        raise ValueError(
            f"In {name}, the row {table.index.tolist()[worst]!r} sums to {totals[worst]:.8g}. "
            "Each row holds the probabilities of the answers (columns) and must sum to 1."
        )
    return probabilities / totals[:, None]


def _check_unique(labels: pd.Index, name: str) -> None:
    """Raise if a label is repeated."""
    if labels.has_duplicates:
        repeated = brief(labels[labels.duplicated()].tolist())
        raise ValueError(f"{name} repeats the labels {repeated}; make them unique.")
