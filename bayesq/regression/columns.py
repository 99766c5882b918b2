"""Evaluates a formula's expressions on a table. No text of either is ever executed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from bayesq.domains.dates import as_dates, find_order_example, has_dates, localize_dates
from bayesq.formatting import format_value
from bayesq.regression.formula import COLUMN, LITERAL, PARENTHESES, Expression
from bayesq.validation import Floats, Indices, to_pandas

_FUNCTIONS: dict[str, Callable[[Floats], Floats]] = {
    name: getattr(np, name)
    for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "tanh")
}
_STANDARDIZERS, _FACTOR_FUNCTIONS = ("center", "scale"), ("C", "factor")
_ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power}
_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
# These take labels as they are. Under any other operator, date text is read as dates.
_LABEL_OPERATORS = ("==", "!=", "I", PARENTHESES, *_FACTOR_FUNCTIONS)
_NUMERIC_KINDS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
_DATE_KINDS = ("date", "datetime", "datetime64")


def read_table(table: Any) -> pd.DataFrame:
    """A pandas snapshot of a pandas, polars or PyArrow table, or of a dict of columns."""
    if isinstance(table, dict):
        is_one_row = not any(np.ndim(column) for column in table.values())
        table = pd.DataFrame(
            {k: to_pandas(v) for k, v in table.items()}, [0] if is_one_row else None
        )
    frame = to_pandas(table)
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            "table must be a pandas or polars DataFrame or a dict of columns, not "
            f"{type(table).__name__}. For one row write table.iloc[[i]]."
        )
    if not len(frame):
        raise ValueError("table has no rows.")
    return frame.copy(deep=False)  # pandas copies on write


def is_categorical(values: pd.Series) -> bool:
    """Whether evaluated values are labels, and neither numbers nor dates."""
    return values.dtype.kind not in "biufM"


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Evaluates expressions, and records what later tables must share with the first.

    Attributes
    ----------
    moments
        The mean and sd of each ``center`` and ``scale``.
    column_types
        The dtype of each column.
    date_examples
        For each column of date text, a fitted value that shows the order of day and month.
    """

    moments: dict[Expression, tuple[float, float]] = field(default_factory=dict)
    column_types: dict[str, Any] = field(default_factory=dict)
    date_examples: dict[str, list[str]] = field(default_factory=dict)

    def detect_date_text(self, expression: Expression, table: pd.DataFrame) -> None:
        """From now on, read as dates the date text that ``expression`` uses as a quantity."""
        for operand in expression.operands:
            self.detect_date_text(operand, table)
            name = operand.value
            is_quantity = operand.operator == COLUMN and expression.operator not in _LABEL_OPERATORS
            if is_quantity and name in [*table.columns, *table.index.names]:
                column = _read_column(table, name).dropna()
                if column.dtype.kind != "M" and has_dates(column[:1]):
                    self.column_types[name] = as_dates(column, f"The column {name!r}").dtype
                    self.date_examples[name] = find_order_example(column)

    def read_values(
        self, expression: Expression, table: pd.DataFrame, allows_log_zero: bool = False
    ) -> pd.Series:
        """Numbers, dates or labels for every row; an error if any is missing or infinite."""
        for column in list_columns(expression):
            values = self.read_incomplete(column, table)
            if count := int(np.count_nonzero(values.isna())):
                raise ValueError(
                    f"The column {column.value!r} has {count} missing value{'s' * (count > 1)}; "
                    f"fill them, or drop those rows with table.dropna(subset={column.value!r})."
                )
        if expression.operator != COLUMN:
            values = self.read_incomplete(expression, table)
        if values.dtype.kind == "f":
            numbers = values.to_numpy()
            is_valid = np.isfinite(numbers) | (allows_log_zero & np.isneginf(numbers))
            if count := int(np.count_nonzero(~is_valid)):
                raise ValueError(
                    f"{expression} is infinite or undefined in {count} of {len(table)} rows; "
                    "correct or drop those rows."
                )
        return values

    def read_numbers(
        self, expression: Expression, table: pd.DataFrame, allows_log_zero: bool = False
    ) -> Floats:
        """As `read_values`, as floats."""
        return convert_to_numbers(self.read_values(expression, table, allows_log_zero), expression)

    def read_incomplete(self, expression: Expression, table: pd.DataFrame) -> pd.Series:
        """As `read_values`, with missing values kept."""
        operator, operands = expression.operator, expression.operands
        if operator == LITERAL:
            return pd.Series(expression.value, index=range(len(table)))
        if operator == COLUMN:
            if expression.value == "pi" and "pi" not in table:
                return pd.Series(np.full(len(table), np.pi))
            return self._read_typed_column(table, expression.value)
        function = operator.removeprefix("np.")
        unary = [PARENTHESES, "I", *_FACTOR_FUNCTIONS, *_STANDARDIZERS, *_FUNCTIONS]
        if function not in [*unary, *_ARITHMETIC, *_COMPARISONS]:
            raise ValueError(
                f"{expression} is no valid term here. The terms are columns, a:b, a*b, s(x), "
                f"s(x, y), (x|g) and offset(x); the functions are {', '.join(unary[1:])}."
            )
        if expression.keywords or (function in unary and len(operands) != 1):
            raise ValueError(f"{function} takes one argument and no keywords, unlike {expression}.")
        values = [self.read_incomplete(operand, table) for operand in operands]
        if function in (PARENTHESES, "I"):
            return values[0]
        if function in _FACTOR_FUNCTIONS:
            return values[0].astype("category")
        if function in _COMPARISONS:
            types = [self.column_types.get(x.value) for x in list_columns(expression)]
            ordered = [
                t.categories for t in types if t is not None and getattr(t, "ordered", False)
            ]
            return _compare_values(expression, values, ordered[0] if ordered else None)
        numbers = list(map(convert_to_numbers, values, operands, strict=True))
        with np.errstate(all="ignore"):
            return pd.Series(self._apply_function(expression, function, numbers))

    def _read_typed_column(self, table: pd.DataFrame, name: str) -> pd.Series:
        """A column, which holds dates if and only if it did in the first table."""
        column = _read_column(table, name)
        dtype = self.column_types.setdefault(name, column.dtype)
        has_new_type = column.dtype != dtype and not isinstance(dtype, pd.CategoricalDtype)
        if not has_new_type or "M" not in (dtype.kind, column.dtype.kind):
            return column
        if dtype.kind != "M":
            raise TypeError(f"The column {name!r} holds dates, but was fitted as {dtype}.")
        given = column.dropna()
        # With a fitted value in front, the order of day and month does not depend on other rows.
        example = self.date_examples.get(name, []) if find_order_example(given) else []
        values = [*example, *given] if example else given
        dates = localize_dates(values, getattr(dtype, "tz", None), f"The column {name!r}")
        return pd.Series(dates[len(example) :], given.index).reindex(column.index)

    def _apply_function(self, expression: Expression, name: str, numbers: list[Floats]) -> Floats:
        """The operator or function ``name`` on its evaluated operands."""
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](numbers[0] if len(numbers) == 2 else 0.0, numbers[-1])
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](numbers[0])
        if expression not in self.moments:
            self.moments[expression] = np.nanmean(numbers[0]), np.nanstd(numbers[0], ddof=1)
        mean, sd = self.moments[expression]
        return (numbers[0] - mean) / (sd if name == "scale" else 1)


def convert_to_numbers(values: pd.Series, expression: Expression) -> Floats:
    """Evaluated values as floats. Dates count days since 1970, in UTC."""
    if is_categorical(values):
        raise TypeError(
            f"{expression} must hold numbers or dates, but holds {format_value(values.iloc[0])}. "
            "Convert it with pd.to_numeric or pd.to_datetime."
        )
    if values.dtype.kind == "M":
        return (values.to_numpy("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    return values.to_numpy(float)


def find_levels(values: pd.Series) -> pd.Index:
    """The distinct labels: in the order of a categorical type, and otherwise sorted."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        levels = values.cat.remove_unused_categories().cat.categories
    else:
        levels = pd.Index(values.unique()).sort_values()
    is_whole = levels.dtype.kind == "f" and (levels == levels.astype(np.int64)).all()
    return levels.astype(np.int64) if is_whole else levels


def encode_levels(values: pd.Series, levels: pd.Index, name: str) -> Indices:
    """The index of each value among ``levels``, or -1 for a new one."""
    codes, labels = pd.factorize(values)
    labels = pd.Index(np.asarray(labels)) if isinstance(labels, pd.CategoricalIndex) else labels
    if (infer_dtype(labels) == "string") != (infer_dtype(levels) == "string"):
        raise TypeError(
            f"{name} holds {labels.tolist()[0]!r}, but its levels are like {levels.tolist()[0]!r}; "
            "convert the column to that type."
        )
    return levels.get_indexer(labels)[codes]


def _read_column(table: pd.DataFrame, name: str) -> pd.Series:
    """A column, or a level of the index, as floats, integers, booleans, dates or labels."""
    if name not in table.columns and name in table.index.names:
        column = pd.Series(table.index.get_level_values(name))
    elif name not in table.columns:
        raise ValueError(f"table has no column {name!r}; its columns are {list(table.columns)}.")
    elif isinstance(column := table[name], pd.DataFrame):
        raise ValueError(f"table has several columns named {name!r}; rename or drop all but one.")
    column = column.reset_index(drop=True)
    if isinstance(column.dtype, pd.IntervalDtype):
        column = column.astype("category")
    if isinstance(column.dtype, pd.CategoricalDtype):
        # Domains label their nodes by numbers, dates or text.
        needs_text = isinstance(column.cat.categories, pd.IntervalIndex | pd.PeriodIndex)
        return column.cat.rename_categories(str) if needs_text else column
    if column.dtype in (np.float64, np.int64):
        return column
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    kind = infer_dtype(column)
    if kind in _NUMERIC_KINDS:
        is_exact = kind in ("integer", "boolean") and not column.hasnans
        if is_exact:
            return pd.Series(column.to_numpy(np.int64 if kind == "integer" else bool))
        return pd.Series(column.to_numpy(float, na_value=np.nan))
    if kind in _DATE_KINDS:
        return pd.to_datetime(column)
    if kind.startswith("timedelta"):
        return pd.to_timedelta(column) / pd.Timedelta(days=1)
    if kind != "string":
        raise TypeError(
            f"The column {name!r} holds {kind} values; convert it to numbers, dates or text."
        )
    return column


def _compare_values(
    expression: Expression, operands: list[pd.Series], ordered_levels: pd.Index | None
) -> pd.Series:
    """1 where the comparison holds, 0 where it does not, and NaN where an operand is missing."""
    is_missing = operands[0].isna() | operands[1].isna()
    left, right = (pd.Series(np.asarray(x)) if is_categorical(x) else x for x in operands)
    if "M" not in (left.dtype.kind, right.dtype.kind):
        if is_categorical(left) != is_categorical(right):
            raise TypeError(f"{expression} compares text with numbers; correct the quotes.")
        if is_categorical(left) and expression.operator not in _LABEL_OPERATORS:
            left, right = (_rank_labels(x, ordered_levels, expression) for x in (left, right))
    holds = getattr(left, _COMPARISONS[expression.operator])(right)
    return holds.astype(float).mask(is_missing)


def _rank_labels(labels: pd.Series, levels: pd.Index | None, expression: Expression) -> pd.Series:
    """The index of each label among the ``levels`` of an ordered categorical column."""
    if levels is None:
        raise TypeError(
            f"{expression} compares text that has no order. Convert the column with "
            "pd.Categorical(..., categories=[...], ordered=True), or compare with ==."
        )
    ranks = levels.get_indexer(labels)
    if len(unlisted := labels[(ranks < 0) & labels.notna()]):
        raise ValueError(
            f"{expression} compares {unlisted.iloc[0]!r}, but the levels are {levels.tolist()}."
        )
    return pd.Series(ranks)


def list_columns(expression: Expression) -> list[Expression]:
    """The columns that ``expression`` reads."""
    if expression.operator == COLUMN:
        return [expression]
    return [column for operand in expression.operands for column in list_columns(operand)]
