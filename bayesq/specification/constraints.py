"""Shorthands for bounds on the function's size and shape, and penalties."""

from functools import reduce
from operator import mul
from typing import Any

from bayesq.specification.information import Bound, Penalty
from bayesq.specification.linear_questions import build_difference_question, value
from bayesq.specification.nonlinear_questions import squared_distance
from bayesq.specification.questions import Question
from bayesq.specification.statements import Statement
from bayesq.symbolic.unknowns import convert_scalar
from bayesq.validation import require_type

type AxisName = str | int | None


def bounded(lower: Any = None, upper: Any = None, *, softness: Any = 0) -> Bound:
    """``lower ≤ f ≤ upper`` at every node.

    Examples
    --------
    >>> positive = bq.matern(1, 5) & bq.bounded(0, None)
    """
    return value().between(lower, upper, softness)


def increasing(axis: AxisName = None, *, softness: Any = 0) -> Bound:
    """``f' ≥ 0`` along ``axis``; ``softness`` is in units of the slope.

    Examples
    --------
    >>> rising = bq.matern(1, 5, nu=2.5) & bq.increasing()
    """
    return build_difference_question(1, axis).between(0, None, softness)


def decreasing(axis: AxisName = None, *, softness: Any = 0) -> Bound:
    """``f' ≤ 0`` along ``axis``.

    Examples
    --------
    >>> falling = bq.smooth(order=2, sd=1) & bq.decreasing()
    """
    return build_difference_question(1, axis).between(None, 0, softness)


def convex(axis: AxisName = None, *, softness: Any = 0) -> Bound:
    """``f'' ≥ 0`` along ``axis``.

    Examples
    --------
    >>> bowl = bq.smooth(order=3, sd=1) & bq.convex()
    """
    return build_difference_question(2, axis).between(0, None, softness)


def concave(axis: AxisName = None, *, softness: Any = 0) -> Bound:
    """``f'' ≤ 0`` along ``axis``.

    Examples
    --------
    >>> dome = bq.matern(1, 5, nu=2.5) & bq.concave()
    """
    return build_difference_question(2, axis).between(None, 0, softness)


def penalty(question: Question) -> Penalty:
    """The factor ``exp(-sum(question))``.

    Examples
    --------
    >>> sparse = bq.penalty(3 * bq.value().apply(abs))
    """
    require_type(question, Question, "The argument of penalty", "bq.value() ** 4")
    return Penalty(question)


def landau(*concepts: Statement, strength: Any) -> Penalty:
    """A polynomial OR: the penalty ``strength / 2 · d²_a · d²_b · ...``, zero at each template.

    Examples
    --------
    >>> up, down = bq.independent(1).around(1), bq.independent(1).around(-1)
    >>> two_wells = bq.landau(up, down, strength=2)
    """
    if not concepts:
        raise ValueError("landau needs at least one concept, as in landau(a, b, strength=1).")
    product = reduce(mul, map(squared_distance, concepts))
    return Penalty(product * (convert_scalar(strength, "strength") / 2))
