"""Nonlinear questions about the function as a whole."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt

from bayesq.domains import Domain, Grid
from bayesq.formatting import format_call
from bayesq.model import functional_algebra
from bayesq.model.factors import Observations
from bayesq.model.functional import Functional
from bayesq.specification.gaussian_prior import build_gaussian, is_gaussian_concept
from bayesq.specification.information import Observed
from bayesq.specification.linear_questions import value
from bayesq.specification.marginal_residuals import build_marginal_residuals
from bayesq.specification.questions import Question
from bayesq.specification.statements import Statement
from bayesq.specification.templates import copy_argument
from bayesq.symbolic.graphs import Tensor
from bayesq.validation import as_number, require_type


def maximum(lo: Any = None, hi: Any = None) -> Question:
    """The largest value in an interval or box; by default, anywhere.

    Examples
    --------
    >>> bq.maximum(0, 1.5).on(bq.Grid(x=[0, 1, 2]))([0, 1, 4])
    array([2.5])
    """
    return Question(
        format_call("maximum", lo, hi),
        _compile_extremum,
        (copy_argument(lo), copy_argument(hi), pt.max),
    )


def minimum(lo: Any = None, hi: Any = None) -> Question:
    """The smallest value in an interval or box; by default, anywhere.

    Examples
    --------
    >>> bq.minimum().on(bq.Grid(x=[0, 1, 2]))([3, 1, 4])
    array([1.])
    """
    return Question(
        format_call("minimum", lo, hi),
        _compile_extremum,
        (copy_argument(lo), copy_argument(hi), pt.min),
    )


def crossing(level: float) -> Question:
    """Where on a one-axis grid the function first reaches ``level``; infinite if it never does.

    The function may come from above or below. On a datetime axis the answer is a number like any
    other: the time since the axis's first date, in its ``unit``.

    Examples
    --------
    >>> bq.crossing(2.5).on(bq.Grid(x=[0, 1, 2]))([0, 1, 4])
    array([1.5])
    """
    return Question(format_call("crossing", level), _compile_crossing, (as_number(level, "level"),))


def question(function: Callable[[Tensor], Tensor]) -> Question:
    """Any PyTensor function of the vector of values on the nodes.

    Examples
    --------
    >>> bq.question(lambda f: f.max() - f.min()).on(bq.Grid(x=[0, 1, 2]))([0, 1, 4])
    array([4.])
    """
    return replace(value().apply(function), text=format_call("question", function))


def squared_distance(statement: Statement) -> Question:
    """The ``d²`` of concepts or Gaussian answers, added over those that are joined by AND.

    For a concept it is ``<f - t|K|f - t>``, and for answers ``Σ (q - y)² / noise²``.

    Examples
    --------
    >>> near_one = bq.independent(0.5).around(1)
    >>> bq.squared_distance(near_one).on(bq.Grid(x=[0, 1]))([0, 1])
    array([4.])
    """
    require_type(statement, Statement, "The argument of squared_distance", "bq.independent(1)")
    for conjunct in statement.conjuncts:
        if not (isinstance(conjunct, Observed) or is_gaussian_concept(conjunct)):
            raise ValueError(
                f"squared_distance needs concepts or Gaussian answers, not {conjunct!r}. For an "
                "OR, take the distance to each alternative."
            )
    return Question(
        format_call("squared_distance", statement), _compile_squared_distance, (statement,)
    )


def _compile_extremum(
    domain: Domain, lo: Any, hi: Any, reduce: Callable[[Tensor], Tensor]
) -> Functional:
    """The functional of `maximum` or `minimum`."""
    rows = (
        domain.interpolation(None)
        if lo is None and hi is None
        else domain.build_extremum_matrix(lo, hi)
    )
    return functional_algebra.reduce_entries(Functional.from_matrix(rows), reduce)


def _compile_crossing(domain: Domain, level: float) -> Functional:
    """The functional of `crossing`."""
    if not isinstance(domain, Grid) or domain.ndim != 1 or domain.size < 2:
        raise ValueError("crossing needs a Grid of one axis and at least two nodes.")
    x, is_gap = pt.constant(domain.coordinates[:, 0]), np.diff(domain.unmasked_indices) > 1

    def build_first_crossing(f: Tensor) -> Tensor:
        before, after = f[:-1] - level, f[1:] - level
        reaches = pt.sign(before) * pt.sign(after) <= 0
        fraction = before / pt.switch(reaches & pt.neq(before, after), before - after, 1)
        if is_gap.any():  # the function has no values where a mask leaves nodes out
            fraction = pt.switch(is_gap & pt.neq(before, 0), 1, fraction)
        return pt.min(pt.switch(reaches, x[:-1] + fraction * (x[1:] - x[:-1]), np.inf))

    return functional_algebra.reduce_entries(
        value().compile_functional(domain), build_first_crossing
    )


def _compile_squared_distance(domain: Domain, statement: Statement) -> Functional:
    """The functional of `squared_distance`."""
    squares = [_compile_squared_residuals(domain, conjunct) for conjunct in statement.conjuncts]
    return functional_algebra.add_functionals(
        *(functional_algebra.reduce_entries(each, pt.sum) for each in squares)
    )


def _compile_squared_residuals(domain: Domain, statement: Statement) -> Functional:
    """The squared standardized residuals of one concept or ``observed`` call."""
    if isinstance(statement, Observed):
        answers: Observations = statement.compile_factor(domain, 1.0)
        sd = answers.measurement.noise
        if sd is None or answers.is_exact.any():
            raise ValueError(f"squared_distance needs Gaussian noise above zero: {statement!r}.")
        return answers.functional.compose_link(lambda q: ((q - answers.y) / sd) ** 2)
    gaussian = build_gaussian(domain, [statement], beta=1.0)
    rows, template = build_marginal_residuals(gaussian), gaussian.get_function_map()[1][:, 0]

    def compute_squares(f: Tensor) -> Tensor:
        return rows.weights * (rows.matrix.dot(f - template) - rows.targets[:, 0]) ** 2

    return replace(
        value().compile_functional(domain).compose_link(compute_squares, rows.matrix.csr),
        reference_functions=(template,),
    )
