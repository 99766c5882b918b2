"""Statements about the function, and AND, OR and sums of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayesq.domains import Domain
from bayesq.errors import SizeLimitError
from bayesq.formatting import format_operands, format_value
from bayesq.model.factors import DensityFactor
from bayesq.model.gaussian import GaussianTerm
from bayesq.serialization import FunctionPicklingMixin
from bayesq.specification.operators import Operator, ZeroMean
from bayesq.specification.templates import Template, copy_argument
from bayesq.symbolic.graphs import Array
from bayesq.validation import require_type

MAX_DEPTH = 50  # levels of ORs and sums inside one another
MAX_STATEMENTS = 1_000_000  # in one combination, with repeats


class Statement:
    """Something known about the function: a concept, an answer, a bound, or a combination.

    ``a & b`` holds both, ``a | b`` one of the two, and ``a + b`` makes the function a sum of
    independent parts.

    Examples
    --------
    >>> both = bq.independent(1).around(4) & bq.value(0).observed(0, noise=1)
    >>> bq.sample(bq.Problem(bq.Grid(x=[0]), both)).mean().values.round(6)
    array([2.])
    """

    __array_ufunc__ = None
    count = 1  # of the basic statements in it

    @property
    def depth(self) -> int:
        """How deeply ORs and sums are nested."""
        return 0

    @property
    def has_concept(self) -> bool:
        """Whether it contains a Gaussian prior."""
        return False

    @property
    def is_answers(self) -> bool:
        """Whether it is made of answers alone."""
        return False

    @property
    def conjuncts(self) -> tuple[Statement, ...]:
        """The statements that are joined by AND at the top."""
        return (self,)

    def __and__(self, other: Statement) -> Statement:
        return And((self, _require_statement(other, "&")))

    def __or__(self, other: Statement) -> Statement:
        sides = [self, _require_statement(other, "|")]
        chains = [s.alternatives if isinstance(s, Either) and s.chained else (s,) for s in sides]
        return Either(chains[0] + chains[1], chained=True)

    def __add__(self, other: Statement) -> Statement:
        sides = [self, _require_statement(other, "+")]
        chains = [s.parts if isinstance(s, Sum) and s.name is None else (s,) for s in sides]
        return Sum(chains[0] + chains[1])

    def __radd__(self, other: Any) -> Statement:
        return (
            self if isinstance(other, int) and other == 0 else _require_statement(other, "+") + self
        )

    def __bool__(self) -> bool:
        raise TypeError("A statement has no truth value: write a & b and a | b, not 'and' or 'or'.")

    def around(self, template: Any, shift: Any = 0, scale: Any = 1) -> Statement:
        """With the template ``scale * template(x - shift)``.

        Parameters
        ----------
        template
            A number, an array over the nodes, a function of position, a labelled pandas or xarray
            object (aligned by label, then interpolated), or a fitted model with ``predict``.
        shift, scale
            Numbers or unknowns. Shifted past its ends, an array holds its end values, or wraps
            on a cyclic axis.

        Examples
        --------
        >>> bq.independent(0.5).around(np.sin)
        independent(sd=0.5).around(sin)
        """
        return self._require_concept("around")._set_template(
            Template.from_arguments(template, shift, scale)
        )

    def where(self, weights: Any) -> Statement:
        """With the precision weighted by position; a weight of zero switches the concept off.

        ``weights`` takes the forms of a template. A concept given by its covariance is scaled by
        ``1 / √weights`` about its template, and says nothing where the weight is zero.
        The weights may depend on unknowns, such as a change point.

        Examples
        --------
        >>> change = bq.unknown("change", pm.Uniform.dist(0, 10))
        >>> before = bq.independent(1).where(lambda x: x < change)
        >>> prior = before & bq.independent(1).around(5).where(lambda x: x >= change)
        """
        return self._require_concept("where")._set_weights(copy_argument(weights))

    def centered(self) -> Statement:
        """With zero mean on each connected component of the domain."""
        return self._require_concept("centered") & Concept(ZeroMean())

    def named(self, name: Hashable) -> Statement:
        """As a part of a sum that ``belief.part(name)`` can show."""
        require_type(name, str, "name", '"trend"')
        operands = self._require_concept("named").conjuncts
        concepts = tuple(s for s in operands if s.has_concept)
        return join_statements(
            [Sum((join_statements(concepts),), name), *(s for s in operands if not s.has_concept)]
        )

    def _require_concept(self, method: str) -> Statement:
        """This statement, if it has a concept for ``method`` to apply to."""
        if not self.has_concept:
            raise TypeError(
                f".{method}() applies to concepts such as smooth(...), not to {self!r}."
            )
        return self

    def _map_operands(self, change: Callable[[Statement], Statement]) -> Statement:
        """With ``change`` applied to each statement directly inside."""
        return self

    def _set_template(self, template: Template) -> Statement:
        """With ``template`` as the prior mean of each concept."""
        return self._map_operands(lambda inner: inner._set_template(template))

    def _set_weights(self, weights: Any) -> Statement:
        """With each concept weighted by position."""
        return self._map_operands(lambda inner: inner._set_weights(weights))


class GaussianTransform(Statement, ABC):
    """A conjunct that transforms the Gaussian of all the concepts joined to it by AND."""

    @property
    def has_concept(self) -> bool:
        return True

    @abstractmethod
    def transform_gaussian(self, gaussian: GaussianTerm, beta: float) -> GaussianTerm:
        """The Gaussian of the whole conjunction, from that of its concepts."""


class Information(Statement, ABC):
    """A statement that conditions the function: an answer, a bound, a penalty."""

    @abstractmethod
    def compile_factor(self, domain: Domain, beta: float) -> DensityFactor:
        """Its density factor on ``domain``, at inverse temperature ``beta``."""


class Density(Information):
    """Information whose factor is a normalized density of ``f``, and so a prior on its own."""

    @abstractmethod
    def split_gaussian(self, domain: Domain, beta: float) -> tuple[Statement, DensityFactor]:
        """A proper Gaussian concept, and the factor that turns it into this density."""


@dataclass(frozen=True, eq=False, repr=False)
class Concept(Statement, FunctionPicklingMixin):
    """A template ``t`` and an operator ``K``, with density ``∝ exp(-<f - t|K|f - t> / 2)``.

    `smooth`, `matern` and the other concepts return one. Call it to use an operator of your own.

    Parameters
    ----------
    operator : StencilOperator

    Examples
    --------
    >>> class Level(bq.StencilOperator):
    ...     def build_rows(self, domain):
    ...         return domain.interpolation(), 4.0
    >>> prior = bq.Concept(Level()).around(3)
    >>> bq.sample(bq.Problem(bq.Grid(x=[0, 1]), prior)).sd().values
    array([0.5, 0.5])
    """

    operator: Operator
    template: Template | None = None
    weights: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        require_type(self.operator, Operator, "operator", "an instance of a bq.StencilOperator")

    @property
    def has_concept(self) -> bool:
        return True

    def _set_template(self, template: Template) -> Concept:
        return replace(self, template=template)

    def _set_weights(self, weights: Any) -> Concept:
        return replace(self, weights=(*self.weights, weights))

    def __repr__(self) -> str:
        around = "" if self.template is None else repr(self.template)
        return (
            repr(self.operator)
            + around
            + "".join(f".where({format_value(w)})" for w in self.weights)
        )


@dataclass(frozen=True, eq=False, repr=False)
class And(Statement):
    """The product. It nests as written, so that a loop of ``&`` takes linear time."""

    operands: tuple[Statement, ...]

    def __post_init__(self) -> None:
        _set_count(self, self.operands)

    @cached_property
    def conjuncts(self) -> tuple[Statement, ...]:
        found, pending = [], list(reversed(self.operands))
        while pending:
            statement = pending.pop()
            if isinstance(statement, And):
                pending.extend(reversed(statement.operands))
            else:
                found.append(statement)
        return tuple(found)

    @cached_property
    def depth(self) -> int:
        return max((s.depth for s in self.conjuncts), default=0)

    @cached_property
    def has_concept(self) -> bool:
        return any(s.has_concept for s in self.conjuncts)

    @cached_property
    def is_answers(self) -> bool:
        return all(s.is_answers for s in self.conjuncts)

    def _map_operands(self, change: Callable[[Statement], Statement]) -> Statement:
        return And(tuple(map(change, self.conjuncts)))

    def __reduce__(self) -> tuple[Any, ...]:
        return And, (self.conjuncts,)

    def __repr__(self) -> str:
        return format_operands(self.conjuncts, "&")


@dataclass(frozen=True, eq=False, repr=False)
class Either(Statement):
    """The weighted sum of alternatives. A ``chained`` one came from ``|``, which extends it."""

    alternatives: tuple[Statement, ...]
    names: tuple[Hashable, ...] | None = None
    weights: Array | None = None
    chained: bool = False
    depth: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        if len({s.is_answers for s in self.alternatives}) > 1:
            raise ValueError(
                "An OR must be between kinds of prior knowledge or between answers alone, not "
                "both: their weights would not be comparable. Join the answers to a concept by &."
            )
        _set_depth(self, self.alternatives)

    @cached_property
    def has_concept(self) -> bool:
        return any(s.has_concept for s in self.alternatives)

    @property
    def is_answers(self) -> bool:
        return self.alternatives[0].is_answers

    def list_branches(self) -> list[tuple[Hashable, Array, Statement]]:
        """Each alternative's name, log prior probability and statement."""
        count = len(self.alternatives)
        weights = np.ones(count) if self.weights is None else self.weights
        with np.errstate(divide="ignore"):
            log_weights = np.log(weights / weights.sum())
        names = self.names or range(count)
        return [(name, log_weights[i], self.alternatives[i]) for i, name in enumerate(names)]

    def _map_operands(self, change: Callable[[Statement], Statement]) -> Statement:
        return replace(self, alternatives=tuple(map(change, self.alternatives)))

    def __repr__(self) -> str:
        if self.names is None:
            return format_operands(self.alternatives, "|")
        return "either" + format_operands(self.names, "|")


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Statement):
    """A sum of independent parts; with a name, one part that stays in the state."""

    parts: tuple[Statement, ...]
    name: Hashable | None = None
    depth: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        for part in self.parts:
            if (information := _find_information(part)) is not None:
                raise ValueError(
                    f"The parts of a sum must be concepts, but one holds {information!r}. Bounds "
                    "and answers concern the sum: write (a + b) & bound."
                )
        _set_depth(self, self.parts)

    @property
    def has_concept(self) -> bool:
        return True

    def _set_template(self, template: Template) -> Statement:
        first, *others = self.parts
        zero = Template.from_arguments(0.0, 0, 1)
        return replace(
            self, parts=(first._set_template(template), *(p._set_template(zero) for p in others))
        )

    def _set_weights(self, weights: Any) -> Statement:
        if len(self.parts) > 1:
            raise ValueError(".where() applies to the parts of a sum; call it on one of them.")
        return replace(self, parts=(self.parts[0]._set_weights(weights),))

    def __repr__(self) -> str:
        if self.name is None:
            return format_operands(self.parts, "+")
        return f"{self.parts[0]!r}.named({self.name!r})"


def join_statements(statements: Iterable[Statement]) -> Statement:
    """The AND of any number of statements."""
    operands = tuple(statements)
    return operands[0] if len(operands) == 1 else And(operands)


def parse_statements(value: Any, name: str) -> Statement:
    """An argument that is a statement, a list of them or None, as their conjunction."""
    if value is None:
        return And(())
    statements = list(value) if isinstance(value, list | tuple) else [value]
    for statement in statements:
        example = "bq.matern(1, 2) or bq.value(x).observed(y, noise=0.1)"
        require_type(statement, Statement, name, example)
    return join_statements(statements)


def _require_statement(operand: Any, sign: str) -> Statement:
    """``operand``, if it is a statement that the operator ``sign`` can take."""
    if not isinstance(operand, Statement):
        raise TypeError(
            f"Both sides of {sign} must be statements, but one is {format_value(operand)}. A "
            "question becomes one by .observed() or .between(), a fuzzy property by fuzzy.holds(), "
            "and a template is set by .around()."
        )
    return operand


def _set_depth(statement: Statement, inner: tuple[Statement, ...]) -> None:
    """Record the depth and count of a new statement, within `MAX_DEPTH`."""
    depth = 1 + max(s.depth for s in inner)
    if depth > MAX_DEPTH:
        raise SizeLimitError(
            f"ORs and sums are nested more than {MAX_DEPTH} deep; pass all alternatives to one "
            "either(...) instead."
        )
    object.__setattr__(statement, "depth", depth)
    _set_count(statement, inner)


def _set_count(statement: Statement, inner: tuple[Statement, ...]) -> None:
    """Record the number of basic statements in a new one, within `MAX_STATEMENTS`."""
    if (count := sum(s.count for s in inner)) > MAX_STATEMENTS:
        raise SizeLimitError(
            f"More than {MAX_STATEMENTS:,} statements are combined, counting repeats. Give many "
            "answers to one question, or check that a loop does not join a statement to itself."
        )
    object.__setattr__(statement, "count", count)


def _find_information(statement: Statement) -> Statement | None:
    """The first answer, bound or penalty in a statement or its alternatives."""
    for conjunct in statement.conjuncts:
        if isinstance(conjunct, Information):
            return conjunct
        for alternative in conjunct.alternatives if isinstance(conjunct, Either) else ():
            if (found := _find_information(alternative)) is not None:
                return found
    return None
