"""Generalized questions of a finite model, each held as its table p(answer | pure state)."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, product
from numbers import Real
from reprlib import repr as brief
from typing import Any

import numpy as np
import pandas as pd

from bayesq.analysis.generalization.answers import (
    RELATIVE_ROUNDING_ERROR,
    AnswerSet,
    check_table_size,
    factorize_answers,
)
from bayesq.analysis.generalization.tables import encode_one_hot, read_table
from bayesq.validation import Floats, as_count, as_floats, as_number, require_type

MAX_REPEATS = 20  # k answers become kⁿ tuples, so only a constant question could repeat more

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


@dataclass(frozen=True)
class StateSpace:
    """The pure states, and a digest of their tables that tells one model from another."""

    labels: pd.Index = field(compare=False)
    digest: str


@dataclass(frozen=True, eq=False, repr=False)
class FiniteQuestion:
    """A question to a `FiniteModel`: ``model[name]``, or one built from such basis questions.

    Questions combine with ``+``, ``-`` and ``*``, with each other and with numbers. Every use
    of a question is a fresh reading in the same pure state, so ``a + a`` is not ``2 * a``.

    Attributes
    ----------
    name : hashable
        The name of a basis question, or a description of how this one was built.
    basis : frozenset
        The names of the basis questions that it is built from.

    Examples
    --------
    >>> coins = bq.generalization.FiniteModel.product({"a": [-1, 1], "b": [-1, 1]})
    >>> coins.predict(coins["a"] + coins["b"]).round(2).to_dict()
    {-2: 0.25, 0: 0.5, 2: 0.25}
    """

    name: Hashable
    basis: frozenset[Hashable]
    _space: StateSpace
    _answers: AnswerSet
    _table: Floats

    __array_ufunc__ = None  # makes NumPy numbers defer to our operators

    @property
    def answers(self) -> tuple[Any, ...]:
        """The answers that some pure state can give."""
        return self._answers.labels

    @property
    def table(self) -> pd.DataFrame:
        """``p(answer | pure state)``, a row a state."""
        return pd.DataFrame(
            self._table,
            index=self._space.labels.copy(),
            columns=self._answers.to_index(),
            copy=True,
        )

    def repeat(self, times: int) -> FiniteQuestion:
        """Ask several times; the answer is the tuple of the readings."""
        times = as_count(times, "times")
        if times > MAX_REPEATS:
            raise ValueError(
                f"times must be at most {MAX_REPEATS}. For more readings use "
                "observe(question, *answers), or sum([question] * times) for their total."
            )
        return build_joint_question([self] * times, f"{self.name} × {times}")

    def apply(self, function: Callable[[Any], Hashable]) -> FiniteQuestion:
        """Report ``function(answer)`` in place of the answer."""
        if not callable(function):
            raise TypeError(f"apply needs a function of the answer, not {brief(function)}.")
        name = f"{getattr(function, '__name__', 'f').replace('<lambda>', 'f')}({self.name})"
        return build_question(name, [self], map(function, self.answers), self._table)

    def mean(self) -> FiniteQuestion:
        """The expected answer ``Σ y p(y | pure state)``, read without noise."""
        values = self._get_numeric_answers()
        errors = self._table @ (
            self._answers.errors + RELATIVE_ROUNDING_ERROR * len(values) * abs(values)
        )
        answers, codes = factorize_answers(self._table @ values, errors)
        check_table_size(len(codes), len(answers), f"The mean of {self.name}")
        table = encode_one_hot(codes, len(answers)).toarray()
        return FiniteQuestion(f"mean({self.name})", self.basis, self._space, answers, table)

    def noisy(self, channel: Any) -> FiniteQuestion:
        """Add output noise: ``p(reading | state) = Σ p(reading | y) p(y | state)``.

        ``channel`` gives each answer ``y`` a dict from reading to probability. It is a function,
        a dict, or a DataFrame with a row for each answer.
        """
        if isinstance(channel, pd.DataFrame):
            channel = dict(channel.iterrows())
        rows = dict(zip(self.answers, self._map_answers(channel, "channel"), strict=True))
        for answer, row in rows.items():
            if not isinstance(row, Mapping | pd.Series):
                raise TypeError(
                    f"channel must give the answer {answer!r} a dict from reading to "
                    f"probability, not {brief(row)}."
                )
        _, readings, transition_matrix = read_table(rows, "channel")
        name = f"noisy({self.name})"
        check_table_size(len(self._table), len(readings), name)
        return build_question(
            name, [self], readings.labels, self._table @ transition_matrix, readings.errors
        )

    def then(self, choose: Any) -> FiniteQuestion:
        """Ask this, then the question that its answer selects; the answer is the pair.

        ``choose`` is a dict or a function from the first answer to the second question.
        """
        seconds = self._map_answers(choose, "choose")
        for second in seconds:
            require_type(second, FiniteQuestion, "The chosen question", "model['x']")
        check_same_model([self, *seconds])
        name = f"{self.name} then {' or '.join(dict.fromkeys(str(q.name) for q in seconds))}"
        check_table_size(len(self._table), sum(len(q.answers) for q in seconds), name)
        pairs = [(y, z) for y, q in zip(self.answers, seconds, strict=True) for z in q.answers]
        table = np.hstack([self._table[:, [i]] * q._table for i, q in enumerate(seconds)])
        return build_question(name, [self, *seconds], pairs, table)

    def __add__(self, other: Any) -> FiniteQuestion:
        return _apply_arithmetic(self, "+", self._convert_operand(other))

    def __radd__(self, other: Any) -> FiniteQuestion:
        other = self._convert_operand(other)
        return self if other.name == 0 and not other.basis else _apply_arithmetic(other, "+", self)

    def __sub__(self, other: Any) -> FiniteQuestion:
        return _apply_arithmetic(self, "-", self._convert_operand(other))

    def __rsub__(self, other: Any) -> FiniteQuestion:
        return _apply_arithmetic(self._convert_operand(other), "-", self)

    def __mul__(self, other: Any) -> FiniteQuestion:
        return _apply_arithmetic(self, "*", self._convert_operand(other))

    def __rmul__(self, other: Any) -> FiniteQuestion:
        return _apply_arithmetic(self._convert_operand(other), "*", self)

    def __truediv__(self, number: float) -> FiniteQuestion:
        if (divisor := as_number(number, "The divisor")) == 0:
            raise ValueError("A question cannot be divided by zero.")
        return replace(self * (1 / divisor), name=f"{_parenthesize_name(self, True)} / {number}")

    def __bool__(self) -> bool:
        raise TypeError("A question is neither true nor false; use together() or input_noise().")

    def __neg__(self) -> FiniteQuestion:
        return -1 * self

    def __abs__(self) -> FiniteQuestion:
        errors = self._answers.errors
        return build_question(
            f"abs({self.name})", [self], map(abs, self.answers), self._table, errors
        )

    def __repr__(self) -> str:
        return f"FiniteQuestion({self.name!r}, answers={brief(list(self.answers))})"

    def _get_numeric_answers(self) -> Floats:
        """Return the answers as floats; raise if they are not numbers."""
        if not all(isinstance(answer, Real) for answer in self.answers):
            raise TypeError(
                f"{self.name} has the answers {brief(list(self.answers))}, which are not all "
                "numbers; turn them into numbers with .apply(function)."
            )
        return as_floats(self.answers, f"The question {self.name}")

    def _convert_operand(self, other: Any) -> FiniteQuestion:
        """Return a question as it is, and a number as a constant question."""
        if isinstance(other, FiniteQuestion):
            return other
        if not isinstance(other, Real):
            raise TypeError(f"A question combines with a question or a number, not {brief(other)}.")
        as_number(other, "The number combined with a question")
        answers, _ = factorize_answers([other])
        deterministic = np.ones((len(self._table), 1))
        return FiniteQuestion(answers.labels[0], frozenset(), self._space, answers, deterministic)

    def _map_answers(self, rule: Any, name: str) -> list[Any]:
        """Return the value of ``rule`` for each answer."""
        if callable(rule):
            return [rule(answer) for answer in self.answers]
        if not isinstance(rule, Mapping):
            raise TypeError(
                f"{name} must be a dict or a function of the answer, not {brief(rule)}."
            )
        by_index = {self._answers.find_index(key): value for key, value in rule.items()}
        if absent := [answer for i, answer in enumerate(self.answers) if i not in by_index]:
            raise ValueError(f"{name} has no entry for the answers {brief(absent)}; add them.")
        return [by_index[i] for i in range(len(self.answers))]


def check_same_model(questions: Sequence[FiniteQuestion]) -> None:
    """Raise unless all questions have the same pure states."""
    for question in questions:
        if question._space != questions[0]._space:
            raise ValueError(
                f"The question {question.name} belongs to a model with other pure states or "
                "tables; build it from this model's basis questions."
            )


def build_question(
    name: Hashable,
    parts: Sequence[FiniteQuestion],
    labels: Iterable[Any],
    table: Floats,
    errors: Floats | None = None,
) -> FiniteQuestion:
    """A question from one label for each column; equal labels merge and impossible ones go."""
    possible = np.flatnonzero(table.any(axis=0))
    labels = list(labels)
    answers, codes = factorize_answers(
        [labels[i] for i in possible], None if errors is None else errors[possible]
    )
    basis = frozenset().union(*(part.basis for part in parts))
    merged = table[:, possible] @ encode_one_hot(codes, len(answers))
    return FiniteQuestion(name, basis, parts[0]._space, answers, merged)


def build_joint_question(questions: Sequence[FiniteQuestion], name: str) -> FiniteQuestion:
    """One reading of each question, as a tuple."""
    labels: list[tuple[Any, ...]] = [()]
    table = np.ones((len(questions[0]._table), 1))
    for question in questions:
        table = _build_pair_table(table, question._table, name)
        possible = table.any(axis=0)
        labels = [(*ys, y) for ys, y in compress(product(labels, question.answers), possible)]
        table = table[:, possible]
    return build_question(name, questions, labels, table)


def build_mixture_question(
    questions: Sequence[FiniteQuestion], probabilities: Floats
) -> FiniteQuestion:
    """The answer to one question picked at random, without being told which."""
    name = f"one of ({', '.join(str(q.name) for q in questions)})"
    labels = [answer for q in questions for answer in q.answers]
    check_table_size(len(questions[0]._table), len(labels), name)
    table = np.hstack([p * q._table for q, p in zip(questions, probabilities, strict=True)])
    errors = np.concatenate([q._answers.errors for q in questions])
    return build_question(name, questions, labels, table, errors)


def _build_pair_table(first: Floats, second: Floats, name: str) -> Floats:
    """Return the table of two conditionally independent answers."""
    check_table_size(len(first), first.shape[1] * second.shape[1], name)
    return (first[:, :, None] * second[:, None, :]).reshape(len(first), -1)


def _apply_arithmetic(first: FiniteQuestion, sign: str, second: FiniteQuestion) -> FiniteQuestion:
    """Return the question whose answer is an operation on two answers."""
    name = (
        f"{_parenthesize_name(first, sign == '*')} {sign} {_parenthesize_name(second, sign != '+')}"
    )
    sizes = abs(first._get_numeric_answers()), abs(second._get_numeric_answers())
    check_same_model([first, second])
    table = _build_pair_table(first._table, second._table, name)
    labels = [_OPERATIONS[sign](y, z) for y in first.answers for z in second.answers]
    left, right = first._answers.errors, second._answers.errors
    if sign == "*":
        errors = np.outer(left, sizes[1]) + np.outer(sizes[0], right)
    else:
        errors = np.add.outer(left, right)
    return build_question(name, [first, second], labels, table, errors.ravel())


def _parenthesize_name(question: FiniteQuestion, has_high_precedence: bool) -> str:
    """Return a name in parentheses if the operator's precedence needs them."""
    name = str(question.name)
    has_low_precedence = any(word in name for word in (" + ", " - ", " × "))
    return f"({name})" if has_high_precedence and has_low_precedence else name
