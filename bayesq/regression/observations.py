"""Reads the left side of a formula, and the censoring indicators, from a table."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesq.likelihoods import devices
from bayesq.regression.columns import (
    Evaluator,
    convert_to_numbers,
    encode_levels,
    find_levels,
    is_categorical,
    list_columns,
)
from bayesq.regression.formula import COLUMN, Expression
from bayesq.validation import Floats, require_type

_CENSORING_LABELS = ["left", "none", "right"]


@dataclass(frozen=True, eq=False)
class ResponseReader:
    """The response, the binomial ``trials``, and the two ``levels`` of a Bernoulli label."""

    expression: Expression
    trials: Expression | None
    levels: pd.Index | None
    evaluator: Evaluator

    @classmethod
    def from_formula(cls, left: Expression | None, family: str, table: pd.DataFrame) -> Self:
        """Validate the left side of the formula for ``family``."""
        if left is None:
            raise ValueError("formula needs a response, as in 'y ~ x'.")
        is_proportion = left.operator in ("p", "cbind") and len(left.operands) == 2
        if is_proportion != (family == "binomial"):
            raise ValueError(
                f"The response is {left} and family is {family!r}, but family='binomial' goes with "
                "a response p(successes, trials). For zeros and ones use family='bernoulli'."
            )
        expression, trials = left.operands if is_proportion else (left, None)
        if left.operator == "cbind":  # R's (successes, failures)
            trials = Expression(" + ".join(map(str, left.operands)), "+", left.operands)
        evaluator, levels = Evaluator(), None
        values = evaluator.read_incomplete(expression, table).dropna()
        if family == "bernoulli" and is_categorical(values):
            levels = find_levels(values)
            if len(levels) != 2:
                raise ValueError(
                    f"{expression} has the levels {levels[:5].tolist()}, but family='bernoulli' "
                    f"needs two. Name the success, as in {expression}[{levels.tolist()[0]!r}] ~ x."
                )
        return cls(expression, trials, levels, evaluator)

    def read_response(self, table: pd.DataFrame) -> Floats:
        """The response of each row, NaN where it is missing. A second level counts as 1."""
        is_given = np.ones(len(table), bool)
        for column in list_columns(self.expression):
            is_given &= self.evaluator.read_incomplete(column, table).notna().to_numpy()
        y = np.full(len(table), np.nan)
        if not is_given.any():
            return y
        values = self.evaluator.read_values(self.expression, table[is_given])
        if self.levels is None:
            y[is_given] = convert_to_numbers(values, self.expression)
        elif (codes := encode_levels(values, self.levels, self.expression.text)).min() < 0:
            raise ValueError(f"{self.expression} must hold only {self.levels.tolist()}.")
        else:
            y[is_given] = codes
        return y

    def read_parameters(self, table: pd.DataFrame) -> dict[str, Any]:
        """The device's parameters that the table holds."""
        if self.trials is None:
            return {}
        return {"trials": self.evaluator.read_numbers(self.trials, table)}


def apply_censoring(
    device: devices.Device, y: Floats, table: pd.DataFrame, column: str | None
) -> devices.Device:
    """The device with a bound at the response of each row that ``column`` marks as censored."""
    if column is None:
        return device
    require_type(column, str, "censored", '"censoring", the name of a column')
    labels = Evaluator().read_values(Expression(column, COLUMN, value=column), table)
    if not (is_valid := labels.isin(_CENSORING_LABELS)).all():
        raise ValueError(
            f"The column {column!r} must hold {_CENSORING_LABELS}, but holds "
            f"{labels[~is_valid].tolist()[0]!r}. For an event indicator write "
            "np.where(event, 'none', 'right')."
        )
    bounds = {
        name: np.where(labels == side, y, absent)
        for name, side, absent in [("lower", "left", -np.inf), ("upper", "right", np.inf)]
        if (labels == side).any()
    }
    return devices.Censored(device, **bounds) if bounds else device
