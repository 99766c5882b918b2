"""Replacement of the observed values in a problem's data."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bayesq.domains import Domain
from bayesq.model.factors import Observations
from bayesq.specification.information import Observed
from bayesq.specification.problem import Problem
from bayesq.specification.statements import Either, Statement
from bayesq.validation import as_floats


def replace_observations(
    problem: Problem, ys: Sequence[Any], factors: Sequence[Observations] | None = None
) -> Problem:
    """The problem with ``ys[i]`` in place of the ``y`` of ``problem.answers[i]``.

    Missing answers stay missing. ``factors`` may instead give an ``observed`` call for every
    statement of the data, so that an OR of devices is replaced too.
    """
    statements = () if problem.data is None else problem.data.conjuncts
    if len(ys) != (count := len(problem.answers if factors is None else factors)):
        raise ValueError(f"There are {count} observed calls, not {len(ys)}.")
    remaining = iter(ys)
    data: Any = [
        _replace_values(problem.domain, statement, factor, next(remaining))
        if isinstance(factor, Observations)
        else statement
        for statement, factor in zip(statements, factors or problem.data_factors, strict=True)
    ]
    return copy.replace(problem, data=data)


def _replace_values(
    domain: Domain, statement: Statement, observations: Observations, values: Any
) -> Statement:
    """An ``observed`` call, or an OR of calls with the same ``y``, with new values."""
    if isinstance(statement, Either):
        branches = (
            _replace_values(domain, b, observations, values) for b in statement.alternatives
        )
        return replace(statement, alternatives=tuple(branches))
    assert isinstance(statement, Observed)
    values = as_floats(values, "y", missing=True)
    if values.shape != observations.y.shape:
        raise ValueError(
            f"y has shape {values.shape}, but {statement!r} has {len(observations.y)}."
        )
    if not len(values):
        return statement
    # The original y may be a scalar, or be shaped like a whole grid that has a mask.
    is_complete = np.size(statement.y) == len(values)
    y = np.full(
        len(values) if is_complete else statement.question.compile_functional(domain).size, np.nan
    )
    y[observations.index] = values
    return replace(statement, y=y)
