"""Questions: vector-valued functionals of the function, their arithmetic, and their answers."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr

from bayesq.domains import Domain
from bayesq.domains.alignment import align_entries
from bayesq.errors import SizeLimitError
from bayesq.formatting import format_value, truncate_text
from bayesq.likelihoods.devices import Device, resolve_device
from bayesq.model import functional_algebra
from bayesq.model.functional import Functional
from bayesq.model.layout import FUNCTION, build_layout
from bayesq.serialization import FunctionPicklingMixin
from bayesq.specification.information import Bound, Observed
from bayesq.specification.templates import copy_argument
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.symbolic.unknowns import convert_entries, convert_scalar
from bayesq.validation import (
    Floats,
    as_floats,
    as_table,
    attach_labels,
    require_type,
    to_pandas,
)

MAX_DEPTH = 100  # operations applied one on top of another; sums count once
MAX_OPERATIONS = 1_000_000  # in one question, with repeats
_CONSTANT_DESCRIPTION = "A number combined with a question"


@dataclass(frozen=True, eq=False, repr=False)
class Question(FunctionPicklingMixin):
    """Something that can be asked of the function, with one or many entries.

    Questions combine by ``+``, ``-`` and ``*`` with each other and with numbers, and ``q[index]``
    picks entries. ``q.observed(...)`` and ``q.between(...)`` turn one into a statement.

    Examples
    --------
    >>> rise = bq.value(2) - bq.value(0)
    >>> rise.on(bq.Grid(x=[0, 1, 2]))([1, 5, 4]).item()
    3.0
    """

    text: str
    rule: Callable[..., Functional]  # of the operands' functionals, or else of the domain
    arguments: tuple[Any, ...] = ()
    operands: tuple[Question, ...] = ()
    depth: int = 0
    operations: int = 1

    # Makes NumPy and pandas defer `array * question` to `__rmul__`.
    __array_ufunc__ = None
    __pandas_priority__ = 5000

    def compile_functional(self, domain: Domain) -> Functional:
        """Compile the question to its functional on ``domain``."""
        if not self.operands:
            return self.rule(domain, *self.arguments)
        if self.rule is functional_algebra.compose_functionals:
            inner = self.operands[1].compile_functional(domain)
            outer = self.operands[0].compile_functional(inner.labels.domain or domain)
            if outer.extensions and (self.operands[1].operands or not inner.labels.is_whole_domain):
                raise ValueError(
                    f"{self} asks about a transformed function outside its domain. Transform the "
                    "values instead, as in value(x).exp()."
                )
            return self.rule(outer, inner)
        operands = [operand.compile_functional(domain) for operand in self.operands]
        arguments = (_align_argument(each, domain, operands[0]) for each in self.arguments)
        return self.rule(*operands, *arguments)

    def on(self, domain: Domain) -> Callable[[Any], Array]:
        """A function that answers the question for values on the nodes of ``domain``.

        It takes an array or a PyTensor variable, flat or shaped like the domain; an array may have
        leading axes. Noisy readings are given without their errors.

        Examples
        --------
        >>> bq.integral(0, 2).on(bq.Grid(x=[0, 1, 2]))([0, 1, 4])
        array([3.])
        """
        require_type(domain, Domain, "domain", "bq.Grid(x=...)")
        functional, layout = (
            self.compile_functional(domain),
            build_layout([(FUNCTION, domain.size)]),
        )

        def evaluate_question(f: Any) -> Array:
            if is_symbolic(f):
                table = np.arange(np.prod(domain.shape)).reshape(domain.shape)
                nodes = align_entries(table, "f", domain)
                return functional.build_expression(f if f.ndim == 1 else f.ravel()[nodes], layout)
            values = align_entries(as_table(f, "f", missing=True), "f", domain)
            if values.shape[-1:] != (domain.size,):
                raise ValueError(f"f has shape {values.shape}; the domain has {domain.size} nodes.")
            answers = functional.evaluate_states(values.reshape(-1, domain.size), layout)
            return answers.reshape(*values.shape[:-1], functional.size)

        return evaluate_question

    def observed(
        self, y: Any, noise: Any = None, *, device: Device | None = None, name: str | None = None
    ) -> Observed:
        """The statement that the question was answered by ``y``.

        Parameters
        ----------
        y : array-like
            The answers, matched to the entries by their labels, if any, or else by position.
            NaN or ``pd.NA`` is no answer.
        noise : float, array-like or unknown
            The standard deviation of Gaussian errors. Zero is exact, for linear questions.
        device : bq.devices.Device
            Any measuring device, in place of ``noise``.
        name : str, optional
            The name of the observed variable in PyMC and ArviZ.

        Examples
        --------
        >>> bq.value([0, 1]).observed([0.3, 0.9], noise=0.1)
        value([0, 1]).observed([0.3, 0.9], Gaussian(sd=0.1))
        """
        if name is not None:
            require_type(name, str, "name", '"night"')
        return Observed(self, as_table(y, "y", missing=True), resolve_device(noise, device), name)

    def between(self, lower: Any = None, upper: Any = None, softness: Any = 0) -> Bound:
        """The statement that every entry lies within the bounds.

        A hard bound conditions on them. With ``softness`` each bound is the factor
        ``sigmoid(margin / softness)``.
        """
        return Bound.from_arguments(self, lower, upper, softness)

    def noisy(self, sd: Any) -> Question:
        """Actual readings, with Gaussian errors. One such object is one set of readings."""
        is_table = not is_symbolic(sd) and np.ndim(sd) > 1
        sd = convert_entries(sd, "sd", positive=True, zero=True, missing=is_table)
        return self._derive_method(
            f"noisy({format_value(sd)})", functional_algebra.add_noise, sd, uuid.uuid4().int
        )

    def sum(self) -> Question:
        """The sum of the entries."""
        return self._derive_method("sum()", functional_algebra.sum_entries)

    def max(self) -> Question:
        """The largest entry."""
        return self._derive_method("max()", functional_algebra.reduce_entries, pt.max)

    def min(self) -> Question:
        """The smallest entry."""
        return self._derive_method("min()", functional_algebra.reduce_entries, pt.min)

    def exp(self) -> Question:
        """``exp(q)``, as for a rate."""
        return self._derive_method("exp()", functional_algebra.apply_elementwise, _apply_exp)

    def sigmoid(self) -> Question:
        """``1 / (1 + exp(-q))``, as for a probability."""
        return self._derive_method(
            "sigmoid()", functional_algebra.apply_elementwise, _apply_sigmoid
        )

    def apply(self, function: Callable[[Tensor], Tensor]) -> Question:
        """Any PyTensor function of the vector of entries."""
        if not callable(function):
            raise TypeError(
                f"apply takes a function, such as pm.math.tanh, not {format_value(function)}."
            )
        return self._derive_method(
            f"apply({format_value(function)})", functional_algebra.apply_function, function
        )

    def of(self, inner: Question) -> Question:
        """This question asked of a transformed function: ``integral(0, 6).of(value().exp())``.

        If ``inner`` is a `Variable`, or a transformation of one, it is asked on that one's domain.
        """
        require_type(inner, Question, "inner", "bq.value().exp()")
        return _derive_question(
            f"{self.parenthesized_text}.of({inner})",
            functional_algebra.compose_functionals,
            (self, inner),
        )

    def relocate_entries(self, points: Floats) -> Question:
        """The question with the function's values taken at ``points``, entry for entry."""
        is_composition = self.rule is functional_algebra.compose_functionals
        if not self.operands or (is_composition and self.operands[1].operands):
            raise ValueError(f"InputNoise needs a question about value(x), not about {self}.")
        if is_composition:
            outer, inner = self.operands
            return replace(self, operands=(outer.relocate_entries(points), inner))
        return replace(self, operands=tuple(q.relocate_entries(points) for q in self.operands))

    def __getitem__(self, index: Any) -> Question:
        return _derive_question(
            f"{self.parenthesized_text}[{format_value(index)}]",
            functional_algebra.select_entries,
            (self,),
            _parse_index(index),
        )

    def __add__(self, other: Any) -> Question:
        if not isinstance(other, Question):
            return self._derive_affine(f"({self} + {format_value(other)})", 1.0, other)
        chain = self.operands if self.rule is functional_algebra.add_functionals else (self,)
        return _derive_question(
            f"({self} + {other})", functional_algebra.add_functionals, (*chain, other)
        )

    def __mul__(self, other: Any) -> Question:
        if not isinstance(other, Question):
            return self._derive_affine(f"{format_value(other)} * {self}", other, 0.0)
        return _derive_question(
            f"{self} * {other}", functional_algebra.multiply_functionals, (self, other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Question:
        return self._derive_affine(f"-{self}", -1.0, 0.0)

    def __sub__(self, other: Any) -> Question:
        return self + -(other if isinstance(other, Question) else _parse_constant(other))

    def __rsub__(self, other: Any) -> Question:
        return -self + other

    def __truediv__(self, other: Any) -> Question:
        if isinstance(other, Question):
            return self * other**-1
        if not is_symbolic(divisor := _parse_constant(other)) and not divisor.all():
            raise ValueError("Cannot divide a question by zero.")
        return self * (1 / divisor)

    def __rtruediv__(self, other: Any) -> Question:
        return self**-1 * other

    def __abs__(self) -> Question:
        return _derive_question(f"abs({self})", functional_algebra.apply_elementwise, (self,), abs)

    def __pow__(self, power: Any) -> Question:
        text, power = (
            f"{self.parenthesized_text} ** {format_value(power)}",
            convert_scalar(power, "power", positive=False),
        )
        return _derive_question(text, functional_algebra.raise_to_power, (self,), power)

    def __iter__(self) -> NoReturn:
        raise TypeError("A question has no length without a domain; use q[i] or q.sum().")

    def __bool__(self) -> NoReturn:
        raise TypeError("A question has no truth value; use q.between(...) to state a bound.")

    def __and__(self, other: Any) -> NoReturn:
        raise TypeError(f"{self} is a question; make it a statement by .observed() or .between().")

    __or__ = __and__

    def __lt__(self, other: Any) -> NoReturn:
        raise TypeError("State a bound on a question with q.between(lower, upper), not < or >.")

    __le__ = __gt__ = __ge__ = __lt__

    def __repr__(self) -> str:
        return self.text

    @property
    def parenthesized_text(self) -> str:
        """Its text, in parentheses where a method or a power would bind to only a part."""
        outside, count = self.text, 1
        while count:
            outside, count = re.subn(r"\([^()]*\)|\[[^][]*]", "", outside)
        return f"({self})" if "*" in outside or outside.startswith("-") else self.text

    def _derive_method(
        self, call: str, rule: Callable[..., Functional], *arguments: Any
    ) -> Question:
        """The question that the method ``call`` makes of this one."""
        return _derive_question(f"{self.parenthesized_text}.{call}", rule, (self,), *arguments)

    def _derive_affine(self, text: str, factor: Any, shift: Any) -> Question:
        """The question ``factor * self + shift``."""
        return _derive_question(
            text,
            functional_algebra.apply_affine_map,
            (self,),
            _parse_constant(factor),
            _parse_constant(shift),
        )


def _derive_question(
    text: str, rule: Callable[..., Functional], operands: tuple[Question, ...], *arguments: Any
) -> Question:
    """The question ``rule(*operands, *arguments)``, within the size limits."""
    depth = 1 + max(operand.depth for operand in operands)
    if depth > MAX_DEPTH:
        raise SizeLimitError(
            f"A question is built from more than {MAX_DEPTH} nested operations; state it at once "
            "with bq.linear(matrix) or bq.question(function)."
        )
    if (operations := 1 + sum(operand.operations for operand in operands)) > MAX_OPERATIONS:
        raise SizeLimitError(
            f"A question holds more than {MAX_OPERATIONS:,} operations, counting repeats; state it "
            "at once with bq.question(function)."
        )
    return Question(truncate_text(text), rule, arguments, operands, depth, operations)


def _parse_constant(value: Any) -> Array:
    """A number, array or expression that is combined with a question."""
    constant = convert_entries(value, _CONSTANT_DESCRIPTION)
    return constant.ravel() if is_symbolic(constant) and constant.ndim > 1 else constant


def _parse_index(index: Any) -> Any:
    """A copy of an index. A boolean mask keeps its labels, since it has a value for each entry."""
    is_labeled = isinstance(index := to_pandas(index), pd.Series | pd.DataFrame | xr.DataArray)
    if is_labeled and np.asarray(index).dtype == bool:
        return attach_labels(np.array(index), index)
    return copy_argument(index)


def _align_argument(argument: Any, domain: Domain, operand: Functional) -> Any:
    """An array of numbers or a mask as a vector, in the order of the entries of ``operand``."""
    if not isinstance(argument, np.ndarray) or not argument.ndim:
        return argument
    if operand.size > 1:
        axis = 0 if argument.shape[1:] == (1,) else None
        argument = align_entries(argument, _CONSTANT_DESCRIPTION, domain, operand, axis=axis)
    elif argument.ndim > 1:  # one entry, broadcast over the nodes
        argument = align_entries(argument, _CONSTANT_DESCRIPTION, domain)
    vector = np.asarray(argument).ravel()
    return as_floats(vector, _CONSTANT_DESCRIPTION) if vector.dtype.kind == "f" else vector


# Named functions, because PyTensor's own do not pickle by name.
def _apply_exp(answers: Tensor) -> Tensor:
    """``exp(answers)``."""
    return pt.exp(answers)


def _apply_sigmoid(answers: Tensor) -> Tensor:
    """``sigmoid(answers)``."""
    return pt.sigmoid(answers)
