"""Fuzzy properties: expressions of questions with a degree in [0, 1], read in any logic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NoReturn

import numpy as np
import pytensor.tensor as pt

from bayesq.domains import Domain
from bayesq.errors import SizeLimitError
from bayesq.formatting import format_value, truncate_text
from bayesq.model import functional_algebra
from bayesq.model.factors import Potential
from bayesq.model.functional import Functional
from bayesq.model.layout import FUNCTION
from bayesq.specification.questions import MAX_DEPTH, Question
from bayesq.specification.statements import Information
from bayesq.symbolic.graphs import Tensor
from bayesq.symbolic.logics import LOG_ZERO, LOGICS, Degree, Logic
from bayesq.symbolic.matrix import Matrix


@dataclass(frozen=True, eq=False, repr=False)
class Property:
    """Something that the function has to a degree between 0 (false) and 1 (true).

    Properties combine by ``&``, ``|``, ``~`` and ``^``, entry by entry. The logic is chosen when
    they are used, by `holds` or `degree`.

    Examples
    --------
    >>> high = bq.fuzzy.above(bq.value(0), 1, softness=0.2)
    >>> (high | ~high).degree().on(bq.Grid(x=[0]))([1]).round(6).item()
    0.75
    """

    text: str
    rule: Callable[..., Degree]  # of the score's answers, or of a logic and the operands' degrees
    score: Question | None = None
    operands: tuple[Property, ...] = ()
    arguments: tuple[Any, ...] = ()
    depth: int = 0

    __array_ufunc__ = None

    def degree(self, logic: str = "product") -> Question:
        """The degree, as a question that any belief answers.

        Examples
        --------
        >>> high = bq.fuzzy.above(bq.value(), 0, softness=1)
        >>> (high | high).degree().on(bq.Grid(x=[0]))([0])
        array([0.75])
        """
        return self.build_question(f"{self}.degree()", validate_logic(logic), _compute_degree)

    def implies(self, other: Property) -> Property:
        """IF this THEN ``other``, which is ``~self | other``."""
        return replace(~self | other, text=truncate_text(f"{self}.implies({other})"))

    def all(self) -> Property:
        """The AND of all entries."""
        return combine_properties(f"{self}.all()", _apply_all, [self])

    def any(self) -> Property:
        """The OR of all entries."""
        return replace(~(~self).all(), text=truncate_text(f"{self}.any()"))

    def __and__(self, other: Property) -> Property:
        return self._extend_chain("&", _apply_and, other)

    def __or__(self, other: Property) -> Property:
        return self._extend_chain("|", _apply_or, other)

    def __xor__(self, other: Property) -> Property:
        return combine_properties(f"({self} ^ {other})", _apply_xor, [self, other])

    def __invert__(self) -> Property:
        return combine_properties(f"~{self}", _apply_not, [self])

    def __bool__(self) -> NoReturn:
        raise TypeError("A property has a degree, not a truth value: write a & b, a | b and ~a.")

    def __repr__(self) -> str:
        return self.text

    def build_question(self, text: str, logic: str, result: Callable[[Degree], Tensor]) -> Question:
        """The question whose answers are ``result`` of the degree."""
        scores = tuple(each.score for each in self._sort_topologically() if each.score is not None)
        depth = 1 + max(score.depth for score in scores)
        return Question(
            truncate_text(text), _compile_property, (self, logic, result), scores, depth
        )

    def _extend_chain(self, sign: str, rule: Callable[..., Degree], other: Property) -> Property:
        """``self sign other``, flattened into one n-ary operation."""
        chain = self.operands if self.rule is rule else (self,)
        return combine_properties(f"({self} {sign} {other})", rule, [*chain, other])

    def _sort_topologically(
        self, visited: dict[Property, None] | None = None
    ) -> dict[Property, None]:
        """This and all inner properties, each once and after its operands."""
        visited = {} if visited is None else visited
        for operand in self.operands:
            if operand not in visited:
                operand._sort_topologically(visited)
        visited[self] = None
        return visited


@dataclass(frozen=True, eq=False, repr=False)
class Holds(Information):
    """The statement whose factor is a property's degree, multiplied over its entries."""

    fuzzy_property: Property
    logic: str

    def compile_factor(self, domain: Domain, beta: float) -> Potential:
        logs = self.fuzzy_property.build_question(
            repr(self), self.logic, _compute_log_degree
        ).compile_functional(domain)
        return Potential(logs.compose_link(lambda terms: beta * terms))

    def __repr__(self) -> str:
        logic = "" if self.logic == "product" else f", logic={self.logic!r}"
        return f"holds({self.fuzzy_property}{logic})"


def combine_properties(
    text: str, rule: Callable[..., Degree], operands: Sequence[Any], *arguments: Any
) -> Property:
    """The property ``rule(logic, degrees of the operands, *arguments)``."""
    for operand in operands:
        if not isinstance(operand, Property):
            raise TypeError(
                f"Fuzzy logic combines properties such as fuzzy.above(...), not "
                f"{format_value(operand)}. To join a property to other statements, write "
                "fuzzy.holds(property) & statement."
            )
    depth = 1 + max(operand.depth for operand in operands)
    if depth > MAX_DEPTH:
        raise SizeLimitError(
            f"Properties are nested more than {MAX_DEPTH} deep; ask one question with many "
            "entries, and combine those by .all() or .any()."
        )
    return Property(truncate_text(text), rule, None, tuple(operands), arguments, depth)


def validate_logic(logic: Any) -> str:
    """The name of a logic."""
    if not isinstance(logic, str) or logic not in LOGICS:
        raise ValueError(f"logic must be one of {list(LOGICS)}, not {format_value(logic)}.")
    return logic


def _compile_property(*inputs: Any) -> Functional:
    """The functional of a property, from its scores' functionals."""
    *scores, fuzzy_property, logic, result = inputs
    order = fuzzy_property._sort_topologically()
    ends = np.cumsum([score.size for score in scores]).tolist()
    graded = [each for each in order if each.score is not None]
    score_slices = dict(zip(graded, map(slice, [0, *ends], ends, strict=False), strict=True))

    def link(answers: Tensor) -> Tensor:
        degrees: dict[Property, Degree] = {}
        for each in order:
            if each.score is not None:
                degrees[each] = each.rule(answers[score_slices[each]] if len(ends) > 1 else answers)
            else:
                operands = [degrees[operand] for operand in each.operands]
                degrees[each] = each.rule(LOGICS[logic], operands, *each.arguments)
        return result(degrees[fuzzy_property])

    # A linear surrogate of each property gives the dependence pattern and labels of its entries.
    identity = Matrix.build_identity(ends[-1])
    shapes = {
        each: Functional.from_matrix(identity.take_rows(score_slices[each]).csr, score.labels)
        for each, score in zip(graded, scores, strict=True)
    }
    for each in order:
        if each.score is None:
            shapes[each] = _compute_dependence(each, [shapes[operand] for operand in each.operands])
    functional = Functional.concatenate_all(scores).compose_link(
        link, shapes[fuzzy_property].terms[FUNCTION]
    )
    return replace(functional, labels=replace(shapes[fuzzy_property].labels, is_pointwise=False))


def _compute_dependence(fuzzy_property: Property, operands: list[Functional]) -> Functional:
    """A linear functional with the dependence pattern and labels of a property."""
    sizes = sorted({operand.size for operand in operands})
    if len(sizes) > 1 or not sizes[0]:
        raise ValueError(
            f"The parts of {fuzzy_property} have {sizes} entries, but must have equally many, "
            "and at least one. Make many entries into one by .all() or .any()."
        )
    return (
        functional_algebra.sum_entries
        if fuzzy_property.rule is _apply_all
        else functional_algebra.add_functionals
    )(*operands)


def _compute_degree(degree: Degree) -> Tensor:
    """The degree, from its log."""
    return pt.exp(degree.true)


def _compute_log_degree(degree: Degree) -> Tensor:
    """The log degree, with ``-inf`` for zero."""
    return pt.switch(degree.true < LOG_ZERO / 2, -np.inf, degree.true)


def _apply_and(logic: Logic, degrees: list[Degree]) -> Degree:
    """The AND of ``degrees``."""
    return reduce(logic.conjoin_pair, degrees)


def _apply_or(logic: Logic, degrees: list[Degree]) -> Degree:
    """The OR of ``degrees``."""
    return reduce(logic.disjoin_pair, degrees)


def _apply_xor(logic: Logic, degrees: list[Degree]) -> Degree:
    """The exclusive OR of two ``degrees``."""
    return logic.disjoin_exclusively(*degrees)


def _apply_all(logic: Logic, degrees: list[Degree]) -> Degree:
    """The AND of the entries of one degree."""
    return logic.conjoin_entries(*degrees)


def _apply_not(_: Logic, degrees: list[Degree]) -> Degree:
    """The complement of one degree."""
    return degrees[0].negate_degree()
