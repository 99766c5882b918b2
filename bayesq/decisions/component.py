"""The common base of losses, action spaces, costs and risk functionals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayesq.domains import DisjointUnion, Domain
from bayesq.formatting import format_call
from bayesq.model.functional import Functional
from bayesq.model.layout import FUNCTION
from bayesq.serialization import FunctionPicklingMixin
from bayesq.symbolic.graphs import is_symbolic
from bayesq.symbolic.unknowns import evaluate_graph
from bayesq.validation import Floats, as_floats, as_table


@dataclass(frozen=True, eq=False, repr=False)
class DecisionComponent(FunctionPicklingMixin):
    """An immutable component of a decision, whose ``repr`` is its constructor call."""

    @property
    def entry_parameters(self) -> dict[str, Any]:
        """The parameters that have a value for each entry, with their labels."""
        kinds = np.ndarray | pd.Series | xr.DataArray
        return {
            name: value if isinstance(value, np.ndarray) else as_table(value, name)
            for name, value in self._get_arguments().items()
            if isinstance(value, kinds) and value.ndim
        }

    def align_parameters(self, align: Callable[[Any, str], Floats]) -> Self:
        """Return it with ``align(value, name)`` in place of each of its `entry_parameters`."""
        kind, parameters = type(self).__name__, self.entry_parameters.items()
        return self._replace_fields({n: align(value, f"{n} of {kind}") for n, value in parameters})

    def _replace_fields(self, values: Mapping[str, Any]) -> Self:
        """Copy without ``__init__``, whose signature a user's subclass may have changed."""
        if not values:
            return self
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **values)
        return copy

    def _convert_entries(self, name: str, convert: Callable[..., Any], **options: bool) -> None:
        """Validate the per-entry field ``name`` by ``convert``, and keep its labels."""
        object.__setattr__(self, name, as_table(getattr(self, name), name, convert, **options))

    def _convert_field(self, name: str, convert: Callable[..., Any], **options: Any) -> None:
        """Replace the field ``name`` by its validated value."""
        object.__setattr__(self, name, convert(getattr(self, name), name, **options))

    def _get_arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments by name."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.init}

    def __repr__(self) -> str:
        return format_call(type(self).__name__, **self._get_arguments())


def restrict_to_own_domain(functional: Functional, domain: Domain) -> tuple[Functional, Domain]:
    """Return a question about functions of a union as one on the domain that labels its entries.

    A question that combines several functions counts as the values at its positions.
    """
    labels = functional.labels
    if not isinstance(domain, DisjointUnion) or (own := labels.domain) is None:
        return functional, domain
    values = None if labels.positions is None else own.build_interpolation_matrix(labels.positions)
    if set(functional.terms) == {FUNCTION} and functional.is_linear:
        rows = functional.terms[FUNCTION]
        for name, nodes in domain.slices.items():
            if domain.domains[name] is own and (block := rows[:, nodes]).nnz == rows.nnz:
                is_pointwise = values is not None and not (block != values).nnz
                labels = replace(labels, is_pointwise=is_pointwise and not functional.offset.any())
                return replace(functional, terms={FUNCTION: block}, labels=labels), own
    if values is None:
        return functional, domain
    return Functional.from_matrix(values, replace(labels, is_pointwise=True)), own


def validate_callable(value: Any, name: str) -> Callable[..., Any]:
    """Return ``value`` if it is callable; raise TypeError otherwise."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}.")
    return value


def call_user_function(function: Callable[..., Any], name: str, *arguments: Floats) -> Floats:
    """Call a user's NumPy or PyTensor function on read-only views, and return a float array."""
    try:
        with np.errstate(all="ignore"):
            result = function(*map(_make_read_only, arguments))
    except (TypeError, ValueError) as error:
        error.add_note(
            f"bayesq called {name} with read-only arrays of shape {np.shape(arguments[0])}. Use "
            "NumPy functions, such as np.where and np.maximum in place of if and max."
        )
        raise
    if isinstance(result, float):  # fast path: an optimizer calls a cost thousands of times
        return np.array(result)
    result = evaluate_graph(result) if is_symbolic(result) else result
    return as_floats(result, f"The result of {name}", missing=True, infinite=True)


def _make_read_only(array: Floats) -> Floats:
    """Return a view of ``array`` that raises on assignment."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view
