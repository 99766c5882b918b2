"""Model formulas (Wilkinson and Rogers 1973), with lme4's group terms and mgcv's smooth terms.

The library formulae parses the text. Its evaluator is not used: it looks names up in the caller's
Python environment, and it does not record which group effects are correlated.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations, product
from typing import Any, Self

from formulae import expr
from formulae.parser import ParseError, Parser
from formulae.scanner import ScanError, Scanner

from bayesq.errors import SizeLimitError
from bayesq.validation import require_type

MAX_FORMULA_TERMS = 1_000  # ten factors crossed by * give 1,023

COLUMN, LITERAL, PARENTHESES = "<column>", "<literal>", "<parentheses>"
_SCIENTIFIC_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)[eE][+-]?\d+")


@dataclass(frozen=True)
class Expression:
    """A node of the syntax tree. Expressions with equal ``text`` are equal.

    ``operator`` is a symbol, the name of a function, or one of `COLUMN`, `LITERAL` and
    `PARENTHESES`. ``value`` is a column's name, or a literal's value.
    """

    text: str
    operator: str = field(compare=False)
    operands: tuple[Expression, ...] = field(default=(), compare=False)
    keywords: dict[str, Expression] = field(default_factory=dict, compare=False)
    value: Any = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.text


type Interaction = tuple[Expression, ...]  # the factors of a linear term; none for the intercept


@dataclass(frozen=True)
class GroupTerm:
    """``(effects | factors)``, or ``(effects || factors)`` if they are not correlated."""

    effects: tuple[Interaction, ...]
    factors: Interaction
    is_correlated: bool


@dataclass(frozen=True)
class Formula:
    """The response and the terms of a formula, by kind."""

    response: Expression | None
    linear: tuple[Interaction, ...]
    smooths: tuple[Expression, ...]
    groups: tuple[GroupTerm, ...]
    offsets: tuple[Expression, ...]

    @classmethod
    def from_text(cls, text: str, name: str) -> Self:
        """Parse the argument ``name``. Its left side may be absent."""
        require_type(text, str, name, '"y ~ x + s(z) + (1|group)"')
        tree, response = _parse_text(text.strip().removeprefix("~"), name), None
        if tree.operator == "~":
            response, tree = tree.operands
        terms = _expand_with_intercept(tree)
        special: dict[str, list[Expression]] = {"s": [], "offset": [], "|": [], "||": []}
        linear = []
        for term in terms:
            if not any(factor.operator in special for factor in term):
                linear.append(term)
            elif len(term) == 1:
                special[term[0].operator].append(term[0])
            else:
                raise ValueError(
                    f"{format_term(term)} is no valid term: s(), offset() and (x|g) take no part "
                    "in interactions. Write s(x, by=g) or s(x, z)."
                )
        if any(len(offset.operands) != 1 or offset.keywords for offset in special["offset"]):
            raise ValueError("offset takes one expression, as in offset(log(exposure)).")
        groups = [
            GroupTerm(tuple(_expand_with_intercept(bar.operands[0])), factors, bar.operator == "|")
            for bar in special["|"] + special["||"]
            for factors in _expand_terms(bar.operands[1])
        ]
        offsets = tuple(offset.operands[0] for offset in special["offset"])
        return cls(response, tuple(linear), tuple(special["s"]), tuple(groups), offsets)


def format_term(term: Interaction) -> str:
    """The name of a linear term."""
    return ":".join(factor.text for factor in term) or "Intercept"


class _Scanner(Scanner):
    """Also reads ``^``, ``||``, exponents as in ``1e-3``, and names that start with ``_``."""

    current: int

    def scan_token(self) -> None:
        for lexeme, kind in [("^", "STAR_STAR"), ("||", "PIPE")]:
            if self.code.startswith(lexeme, self.current):
                self.current += len(lexeme)
                return self.add_token(kind)
        if number := _SCIENTIFIC_NUMBER.match(self.code, self.current):
            self.current = number.end()
            return self.add_token("NUMBER", float(number[0]))
        return self.identifier() if self.peek() == "_" else super().scan_token()


def _parse_text(text: str, name: str) -> Expression:
    """The syntax tree of the argument ``name``."""
    try:
        if text.count("`") % 2:
            raise ScanError("Unterminated `.")
        parser = Parser(_Scanner(text).scan(add_intercept=False))
        tree = parser.parse()
        if not parser.at_end():
            raise ParseError(f"Unexpected {parser.peek().lexeme!r}.")
        return _convert_node(tree)
    except RecursionError:
        raise SizeLimitError(f"{name} is nested too deeply, or has too many terms.") from None
    except (ScanError, ParseError) as error:
        raise ValueError(
            f"{name} {text!r} cannot be parsed: {str(error).rstrip('.')}. Write it as in "
            "'y ~ x + s(z) + (1|group)', and put column names with spaces or signs in `backticks`."
        ) from None


def _convert_node(node: Any) -> Expression:
    """A node of the library's syntax tree as an `Expression`."""
    match node:
        case expr.Variable(name=token, level=None):
            return Expression(token.lexeme, COLUMN, value=token.lexeme)
        case expr.Variable(name=token, level=level):
            column, label = _convert_node(expr.Variable(token)), _convert_node(level)
            return Expression(f"{column}[{level.value}]", "==", (column, label))
        case expr.QuotedName(expression=token):
            return Expression(token.lexeme[1:-1], COLUMN, value=token.lexeme[1:-1])
        case expr.Literal(value=value):
            return Expression(repr(value), LITERAL, value=value)
        case expr.Grouping(expression=inner):
            return Expression(f"({(operand := _convert_node(inner))})", PARENTHESES, (operand,))
        case expr.Unary(operator=token, right=right):
            return Expression(f"{token.lexeme}{(x := _convert_node(right))}", token.lexeme, (x,))
        case expr.Binary(left=expr.Unary() as left, operator=token) if token.kind == "STAR_STAR":
            # The parser binds a sign more tightly than a power, unlike R and Python.
            power = expr.Binary(left.right, token, node.right)
            return _convert_node(expr.Unary(left.operator, power))
        case expr.Binary(left=expr.Binary() as left, operator=token) if (
            token.kind == left.operator.kind == "STAR_STAR"
        ):  # The parser also groups powers from the left.
            exponent = expr.Binary(left.right, token, node.right)
            return _convert_node(expr.Binary(left.left, left.operator, exponent))
        case expr.Binary(left=left, operator=token, right=right):
            symbol = "**" if token.kind == "STAR_STAR" else token.lexeme
            first, second = _convert_node(left), _convert_node(right)
            return Expression(f"{first} {token.lexeme} {second}", symbol, (first, second))
        case expr.Call(callee=expr.Variable(name=token), args=arguments):
            operands = tuple(_convert_node(a) for a in arguments if not isinstance(a, expr.Assign))
            keywords = {
                a.name.name.lexeme: _convert_node(a.value)
                for a in arguments
                if isinstance(a, expr.Assign)
            }
            listed = ", ".join([*map(str, operands), *(f"{k}={v}" for k, v in keywords.items())])
            return Expression(f"{token.lexeme}({listed})", token.lexeme, operands, keywords)
    raise ParseError("Only a function's name can be called, and '=' belongs inside a call.")


def _expand_with_intercept(tree: Expression) -> list[Interaction]:
    """The terms in order of degree. The intercept is present unless it is removed."""
    return sorted(_expand_terms(tree, initial=[()]), key=len)


def _list_summands(tree: Expression, is_added: bool) -> Iterator[tuple[Expression, bool]]:
    """Each operand of a chain of ``+`` and ``-``, and whether it is added."""
    if tree.operator not in ("+", "-"):
        yield tree, is_added
        return
    if len(tree.operands) == 2:
        yield from _list_summands(tree.operands[0], is_added)
    yield from _list_summands(tree.operands[-1], is_added == (tree.operator == "+"))


def _expand_terms(tree: Expression, initial: list[Interaction] | None = None) -> list[Interaction]:
    """The distinct terms of a sum."""
    terms: dict[frozenset[Expression], Interaction] = {frozenset(t): t for t in initial or []}
    for summand, is_added in _list_summands(tree, True):
        is_zero = summand.operator == LITERAL and summand.value == 0
        for term in [()] if is_zero else _expand_product(summand):
            if is_added != is_zero:
                terms.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
            else:
                terms.pop(frozenset(term), None)
    _check_term_count(len(terms))
    return list(terms.values())


def _expand_product(tree: Expression) -> list[Interaction]:
    """The terms of one summand: ``a:b``, ``a*b``, ``a/b``, a power or a single factor."""
    if tree.operator == PARENTHESES:
        return _expand_terms(tree.operands[0])
    if tree.operator == LITERAL:
        if tree.value != 1:
            raise ValueError(
                f"{tree} is no valid term; write arithmetic inside I(), as in I(2 * x)."
            )
        return [()]
    if tree.operator == "**":
        return _expand_power(tree)
    if tree.operator not in (":", "*", "/"):
        return [(tree,)]
    left, right = map(_expand_terms, tree.operands)
    if tree.operator == "/":
        return left + [sum(left, ()) + term for term in right]
    _check_term_count(len(left) * len(right))
    crossed = [first + second for first, second in product(left, right)]
    return crossed if tree.operator == ":" else left + right + crossed


def _expand_power(tree: Expression) -> list[Interaction]:
    """``(a + b + c)**2``: the interactions up to that degree."""
    terms, degree = _expand_terms(tree.operands[0]), tree.operands[1].value
    if len(terms) < 2 or not isinstance(degree, int) or degree < 1:
        raise ValueError(f"{tree} is no valid term; for a power write I({tree}).")
    expanded: list[Interaction] = []
    for count in range(1, min(degree, len(terms)) + 1):
        for subset in combinations(terms, count):
            expanded.append(sum(subset, ()))
            _check_term_count(len(expanded))
    return expanded


def _check_term_count(count: int) -> None:
    """Raise if ``count`` exceeds `MAX_FORMULA_TERMS`."""
    if count > MAX_FORMULA_TERMS:
        raise SizeLimitError(
            f"The formula has more than {MAX_FORMULA_TERMS:,} terms; cross fewer factors."
        )
