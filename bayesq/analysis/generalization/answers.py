"""The possible answers to a finite question: any hashable labels, floats equal up to rounding."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import isfinite
from reprlib import repr as brief
from typing import Any

import numpy as np
import pandas as pd

from bayesq.errors import SizeLimitError
from bayesq.validation import Floats, Indices

MAX_CELLS = 10_000_000  # pure states × answers
MAX_ANSWERS = 250_000  # labels are Python objects, of about 100 bytes each

RELATIVE_ROUNDING_ERROR = 4 * float(np.finfo(float).eps)


def check_table_size(state_count: int, answer_count: int, description: str) -> None:
    """Raise if a table of this shape exceeds `MAX_CELLS` or `MAX_ANSWERS`."""
    if answer_count > MAX_ANSWERS or state_count * answer_count > MAX_CELLS:
        raise SizeLimitError(
            f"{description} needs {state_count:,} pure states × {answer_count:,} answers, past the "
            f"limit of {MAX_CELLS:,} cells or {MAX_ANSWERS:,} answers; use fewer states or coarser "
            "answers."
        )


def is_missing(answer: Any) -> bool:
    """Whether an answer is NaN, None or ``pd.NA``."""
    return pd.api.types.is_scalar(answer) and bool(pd.isna(answer))


def compute_rounding_error(answer: Any) -> float:
    """Return a bound on the rounding error of ``answer``."""
    return (
        RELATIVE_ROUNDING_ERROR * abs(answer)
        if isinstance(answer, float) and isfinite(answer)
        else 0.0
    )


@dataclass(frozen=True, eq=False)
class AnswerSet:
    """Distinct labels, with a bound on the rounding error of each."""

    labels: tuple[Any, ...]
    errors: Floats

    def __len__(self) -> int:
        return len(self.labels)

    def to_index(self) -> pd.Index:
        """The labels for pandas: a MultiIndex where they are flat tuples of one length."""
        shapes = {_get_flat_length(label) for label in self.labels}
        if len(shapes) == 1 and shapes != {0}:
            return pd.MultiIndex.from_tuples(self.labels)
        return pd.Index(self.labels, name="answer", tupleize_cols=False)

    def find_index(self, answer: Any) -> int | None:
        """Return the index of ``answer`` among the labels, or None."""
        answer = _normalize_label(answer)
        if answer not in self._indices:
            near = (
                i for i, y in enumerate(self.labels) if _is_same_answer(answer, y, self.errors[i])
            )
            self._indices[answer] = next(near, None)
        return self._indices[answer]

    @cached_property
    def _indices(self) -> dict[Any, int | None]:
        """The index of each label."""
        return {label: i for i, label in enumerate(self.labels)}


def factorize_answers(
    answers: Iterable[Any], errors: Floats | None = None
) -> tuple[AnswerSet, Indices]:
    """The distinct answers, sorted if they can be, and the position of each given one.

    ``0.1 + 0.2`` and ``0.3`` must be one answer, or rounding would identify a sum's terms.
    """
    given: list[Any] = [_normalize_label(answer) for answer in answers]
    error_of = {label: compute_rounding_error(label) for label in given}
    if errors is not None:
        for label, error in zip(given, errors.tolist(), strict=True):
            error_of[label] = max(error_of[label], error)
    merged = {label: label for label in error_of} | _merge_floats(error_of)
    labels = list(dict.fromkeys(merged.values()))
    with suppress(TypeError):
        labels = sorted(labels)
    position = {label: i for i, label in enumerate(labels)}
    codes = np.array([position[merged[label]] for label in given], dtype=np.intp)
    bounds = np.zeros(len(labels))
    np.maximum.at(bounds, codes, [error_of[label] for label in given])
    return AnswerSet(tuple(labels), bounds), codes


def _merge_floats(error_of: dict[Any, float]) -> dict[Any, Any]:
    """For each number, the shortest decimal among those that rounding cannot tell from it."""
    if not any(error_of.values()):
        return {}
    numbers = sorted(x for x in error_of if isinstance(x, int | float) and isfinite(x))
    runs = [numbers[:1]]
    for low, high in pairwise(numbers):
        if high - low > error_of[low] + error_of[high]:
            runs.append([])
        runs[-1].append(high)
    merged: dict[Any, Any] = {}
    for run in runs:
        shortest = min(
            (_round_within_error(x, error_of[x]) for x in run),
            key=lambda x: len(repr(x)),
            default=None,
        )
        merged.update(dict.fromkeys(run, shortest))
    return merged


def _round_within_error(number: Any, error: float) -> Any:
    """Turn 0.30000000000000004 into 0.3, and return 1/3 unchanged."""
    if error == 0:
        return number
    short = round(number, -int(np.ceil(np.log10(error))) - 2) + 0.0
    return short if abs(short - number) <= error / 2 else number


def _normalize_label(answer: Any) -> Hashable:
    """Return a NumPy scalar as a built-in Python value."""
    if type(answer) in (int, str):
        return answer
    if isinstance(answer, tuple):
        return tuple(map(_normalize_label, answer))
    if is_missing(answer):
        raise ValueError(
            "An answer in a table, or a part of a tuple, is missing (NaN or None). Give it a "
            "label, or observe the parts that you have one by one."
        )
    if not isinstance(answer, Hashable):
        raise TypeError(
            f"An answer must be a number, a string or a tuple, not {brief(answer)}. Write the "
            "parts of one answer as a tuple; pass several as observe(question, *answers)."
        )
    if isinstance(answer, np.floating):
        return float(str(answer))  # keeps a float32 0.1 at 0.1
    return answer.item() if isinstance(answer, np.number | np.bool_ | np.str_) else answer


def _is_same_answer(answer: Any, label: Any, error: float) -> bool:
    """Whether an answer equals a label."""
    if isinstance(answer, tuple) and isinstance(label, tuple) and len(answer) == len(label):
        return all(
            _is_same_answer(a, b, compute_rounding_error(b))
            for a, b in zip(answer, label, strict=True)
        )
    if isinstance(answer, int | float) and isinstance(label, int | float):
        return abs(answer - label) <= error + compute_rounding_error(answer)
    return bool(answer == label)


def _get_flat_length(label: Any) -> int:
    """Return the length of a tuple without nested tuples, or else zero."""
    is_flat_tuple = isinstance(label, tuple) and not any(isinstance(part, tuple) for part in label)
    return len(label) if is_flat_tuple else 0
