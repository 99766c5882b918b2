"""Graded logic: properties that hold to a degree in [0, 1], where 1 is true.

===============  =====================  =================  ======================================
logic            ``a & b``              ``a | b``          ``a ^ b``
===============  =====================  =================  ======================================
product          ``ab``                 ``a + b - ab``     ``a + b - 2ab``
lukasiewicz      ``max(0, a + b - 1)``  ``min(1, a + b)``  ``abs(a - b)``
zadeh            ``min(a, b)``          ``max(a, b)``      ``max(min(a, 1 - b), min(1 - a, b))``
===============  =====================  =================  ======================================

In all three ``~a`` is ``1 - a``. The last is that of Zadeh (1965); their use as priors follows
Lemm (1996).
"""

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt

from bayesq.domains import Domain
from bayesq.formatting import format_call
from bayesq.model import functional_algebra
from bayesq.model.functional import Functional
from bayesq.specification.either import parse_mixture_weights
from bayesq.specification.linear_questions import value
from bayesq.specification.nonlinear_questions import squared_distance
from bayesq.specification.properties import Holds, Property, combine_properties, validate_logic
from bayesq.specification.questions import Question
from bayesq.specification.statements import Statement
from bayesq.specification.templates import Template
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.symbolic.logics import (
    LOGICS,
    Degree,
    Logic,
    compute_log_complement,
    compute_log_weight,
    mix_degrees,
)
from bayesq.symbolic.unknowns import (
    convert_entries,
    convert_parameter,
    convert_scalar,
    get_static_shape,
)
from bayesq.validation import require_type

__all__ = ["Property", "above", "below", "blend", "holds", "near", "noisy_or", "similar"]

# Keeps log(1 - degree) and its Hessian finite at a template. It is far below rounding error, and
# its reciprocal square, 1e200, is still within the floating point range.
_MIN_SQUARED_DISTANCE = 1e-100


def above(question: Question, level: Any, softness: Any) -> Property:
    """Each entry is high: the degree is ``sigmoid((question - level) / softness)``.

    ``level`` may be a number, one for each entry, an unknown or another question.

    Examples
    --------
    >>> bq.fuzzy.above(bq.value(), 1, softness=0.5).degree().on(bq.Grid(x=[0, 1]))([1, 2]).round(3)
    array([0.5  , 0.881])
    """
    score = _build_score(question, level, softness, "softness")
    return Property(
        format_call("above", question, level, softness), _compute_logistic_degree, score
    )


def below(question: Question, level: Any, softness: Any) -> Property:
    """Each entry is low: the degree is ``sigmoid((level - question) / softness)``.

    Examples
    --------
    >>> bq.fuzzy.below(bq.maximum(), 3, softness=0.1)
    below(maximum(None, None), 3, 0.1)
    """
    score = -_build_score(question, level, softness, "softness")
    return Property(
        format_call("below", question, level, softness), _compute_logistic_degree, score
    )


def near(question: Question, level: Any, tolerance: Any) -> Property:
    """Each entry is close to a level: the degree is ``exp(-((question - level) / tolerance)²/2)``.

    Examples
    --------
    >>> bq.fuzzy.near(bq.value(), 1, tolerance=2).degree().on(bq.Grid(x=[0, 1]))([1, 3]).round(3)
    array([1.   , 0.607])
    """
    score = _build_score(question, level, tolerance, "tolerance")
    return Property(
        format_call("near", question, level, tolerance), _compute_gaussian_degree, score * score
    )


def similar(template: Any, tolerance: Any) -> Property:
    """The function as a whole resembles a template: one degree, ``exp(-(d / tolerance)² / 2)``.

    Parameters
    ----------
    template
        Anything that ``around`` takes. Then ``d`` is the root mean square of ``f - template``
        over the domain, which does not change with the grid. For a concept, ``d²`` is its
        `squared_distance`.
    tolerance : float or unknown
        The distance at which the degree has fallen to 0.61.

    Examples
    --------
    >>> bq.fuzzy.similar([0, 1], tolerance=2).degree().on(bq.Grid(x=[0, 1]))([2, 3]).round(3)
    array([0.607])
    """
    precision = convert_scalar(tolerance, "tolerance") ** -2.0
    text = format_call("similar", template, tolerance)
    if isinstance(template, Statement):
        return Property(text, _compute_gaussian_degree, squared_distance(template) * precision)
    square = Question(text, _compile_mean_square, (Template.from_arguments(template, 0, 1),))
    return Property(text, _compute_gaussian_degree, square * precision)


def blend(*properties: Any, weights: Any = None) -> Property:
    """The weighted mean of the degrees, in every logic. Weights are normalized, and equal if None.

    Examples
    --------
    >>> high = bq.fuzzy.above(bq.value(), 0, softness=0.01)
    >>> bq.fuzzy.blend(high, ~high, weights=[3, 1]).degree().on(bq.Grid(x=[0]))([1])
    array([0.75])
    """
    operands = _parse_operands(properties, "blend")
    odds = parse_mixture_weights(weights, None, len(operands))
    odds = np.ones(len(operands)) if odds is None else odds
    return combine_properties(
        format_call("blend", *operands), _compute_blend_degree, operands, odds / odds.sum()
    )


def noisy_or(*properties: Any, strengths: Any = 1, leak: Any = 0) -> Property:
    """Any of several unreliable causes: ``1 - (1 - leak) Π (1 - strength × degree)``.

    The formula is the same in every logic.

    Parameters
    ----------
    properties
        The causes, one by one or in a list.
    strengths : float, unknown, or one for each property
        The degree that a cause gives when it alone is fully true.
    leak : float or unknown
        The degree when no cause is true.

    Examples
    --------
    >>> high = bq.fuzzy.above(bq.value(), 0, softness=0.01)
    >>> bq.fuzzy.noisy_or(high, high, strengths=0.5, leak=0.2).degree().on(bq.Grid(x=[0]))([1])
    array([0.8])
    """
    operands = _parse_operands(properties, "noisy_or")
    strengths = convert_parameter(strengths, "strengths", positive=True, zero=True)
    leak = convert_scalar(leak, "leak", zero=True)
    if get_static_shape(strengths) not in [(), (len(operands),)]:
        raise ValueError(
            f"strengths has shape {get_static_shape(strengths)}, but there are {len(operands)} "
            "properties."
        )
    for name, probability in [("strengths", strengths), ("leak", leak)]:
        if not is_symbolic(probability) and np.max(probability) > 1:
            raise ValueError(f"{name} must lie between 0 and 1, but holds {np.max(probability):g}.")
    strengths = strengths * np.ones(len(operands))
    return combine_properties(
        format_call("noisy_or", *operands), _compute_noisy_or_degree, operands, strengths, leak
    )


def holds(property: Property, logic: str = "product") -> Statement:
    """The statement whose factor is the property's degree, to the power ``beta``.

    Each entry of the property is a factor of its own. A degree is at most one and is no density,
    so like a bound it needs a concept or answers beside it to make a proper belief.

    Parameters
    ----------
    property : Property
    logic : {"product", "lukasiewicz", "zadeh"}
        Only the product logic is smooth and above zero everywhere.

    Examples
    --------
    >>> early, late = (bq.fuzzy.above(bq.value(x), 1, softness=0.2) for x in (0, 5))
    >>> prior = bq.matern(1, 2) & bq.fuzzy.holds(early.implies(late))
    """
    require_type(property, Property, "The argument of holds", "fuzzy.above(bq.value(0), 1, 0.1)")
    return Holds(property, validate_logic(logic))


def _build_score(question: Question, level: Any, width: Any, name: str) -> Question:
    """``(question - level) / width``; errors call the width ``name``."""
    require_type(question, Question, "The first argument", "bq.value(x)")
    level = level if isinstance(level, Question) else convert_entries(level, "level")
    return (question - level) / convert_entries(width, name, positive=True)


def _parse_operands(properties: tuple[Any, ...], name: str) -> tuple[Any, ...]:
    """The properties, given as separate arguments or as one list."""
    if len(properties) == 1 and isinstance(properties[0], list | tuple):
        properties = tuple(properties[0])
    if not properties:
        raise ValueError(f"{name} needs at least one property.")
    return properties


def _compile_mean_square(domain: Domain, template: Template) -> Functional:
    """The mean over the domain of the squared deviation from ``template``."""
    target, cell_weights = template.evaluate_on(domain), domain.cell_sizes / domain.cell_sizes.sum()
    squares = (
        value().compile_functional(domain).compose_link(lambda f: cell_weights * (f - target) ** 2)
    )
    return replace(
        functional_algebra.reduce_entries(squares, pt.sum), reference_functions=(target,)
    )


def _compute_logistic_degree(score: Tensor) -> Degree:
    """The degree ``sigmoid(score)``."""
    return Degree(-pt.softplus(-score), -pt.softplus(score))


def _compute_gaussian_degree(square: Tensor) -> Degree:
    """The degree ``exp(-square / 2)``."""
    return Degree(-square / 2, compute_log_complement(-(square + _MIN_SQUARED_DISTANCE) / 2))


def _build_constant_degree(probability: Array) -> Degree:
    """The degree ``probability``."""
    return Degree(
        compute_log_weight(np.float64(1) * probability),
        compute_log_weight(np.float64(1) - probability),
    )


def _compute_blend_degree(_: Logic, degrees: list[Degree], weights: Array) -> Degree:
    """The weighted mean of ``degrees``."""
    logs = compute_log_weight(weights)
    return mix_degrees(degrees, [logs[i] for i in range(len(degrees))])


def _compute_noisy_or_degree(
    _: Logic, degrees: list[Degree], strengths: Array, leak: Array
) -> Degree:
    """The noisy OR of ``degrees`` (Pearl 1988)."""
    product = LOGICS["product"]
    causes = [
        product.conjoin_pair(degree, _build_constant_degree(strengths[i]))
        for i, degree in enumerate(degrees)
    ]
    return reduce(product.disjoin_pair, [*causes, _build_constant_degree(leak)])
