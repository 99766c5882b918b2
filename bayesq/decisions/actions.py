"""Action spaces. The default is one unconstrained real number for each question."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import comb
from typing import Any, Self

import numpy as np
from numpy.polynomial import chebyshev

from bayesq.decisions.component import DecisionComponent, restrict_to_own_domain
from bayesq.domains import DisjointUnion, Domain
from bayesq.domains.alignment import align_entries, align_vector
from bayesq.errors import SizeLimitError
from bayesq.model.functional import Functional
from bayesq.model.layout import FUNCTION
from bayesq.validation import Floats, as_count, as_floats, as_number

__all__ = [
    "Actions",
    "Basis",
    "Bounded",
    "Budget",
    "Choices",
    "Integers",
    "Model",
    "Polynomial",
    "Select",
    "Steps",
]

MAX_BASIS_ELEMENTS = 100_000_000  # positions × columns


@dataclass(frozen=True, eq=False, repr=False)
class Actions(DecisionComponent):
    """The base of all action spaces; on its own, one free number for each question.

    Examples
    --------
    >>> isinstance(bq.actions.Budget(100), bq.actions.Actions)
    True
    """

    @property
    def limits(self) -> dict[str, Any]:
        """Those of ``lower``, ``upper`` and ``total`` that it sets."""
        given = {name: getattr(self, name, None) for name in ("lower", "upper", "total")}
        return {name: value for name, value in given.items() if value is not None}

    def bind_question(self, functional: Functional, domain: Domain) -> Self:
        """Return the action space with its parameters in the order of the functional's entries."""
        bound = self.align_parameters(partial(align_vector, domain=domain, functional=functional))
        bound._check_limits()
        return bound

    def _validate_limits(self) -> None:
        """Convert the bounds to arrays, and compare them where no alignment is needed."""
        for name in {"lower", "upper"} & set(self.limits):
            self._convert_entries(name, as_floats, infinite=True)
        if len(self.entry_parameters) < 2:  # two arrays can be compared only once they are aligned
            self._check_limits()

    def _check_limits(self) -> None:
        """Raise if the bounds leave no feasible action."""
        lower, upper = self.limits.get("lower", -np.inf), self.limits.get("upper", np.inf)
        if np.any((lower > upper) | (lower == np.inf) | (upper == -np.inf)):
            raise ValueError("lower must not exceed upper: no action would be feasible.")


@dataclass(frozen=True, eq=False, repr=False)
class Bounded(Actions):
    """``lower ≤ action ≤ upper``: numbers, one for each question, or None for no bound.

    Examples
    --------
    >>> bq.actions.Bounded(0, 100)
    Bounded(lower=0, upper=100)
    """

    lower: Any = None
    upper: Any = None

    def __post_init__(self) -> None:
        self._validate_limits()


@dataclass(frozen=True, eq=False, repr=False)
class Integers(Bounded):
    """Integers, within bounds if any are given.

    Examples
    --------
    >>> bq.actions.Integers(lower=0)
    Integers(lower=0)
    """

    def _check_limits(self) -> None:
        """Raise if the bounds enclose no integer."""
        super()._check_limits()
        if len(self.limits) == 2 and (np.ceil(self.lower) > self.upper).any():
            raise ValueError("There is no integer between lower and upper.")


@dataclass(frozen=True, eq=False, repr=False)
class Budget(Actions):
    """The entries add up to at most ``total``. Without ``lower`` they may be negative.

    Examples
    --------
    >>> bq.actions.Budget(500, lower=0)
    Budget(total=500, lower=0)
    """

    total: float
    lower: Any = None
    upper: Any = None

    def __post_init__(self) -> None:
        self._convert_field("total", as_number)
        self._validate_limits()

    def bind_question(self, functional: Functional, domain: Domain) -> Self:
        bound = super().bind_question(functional, domain)
        if np.broadcast_to(bound.limits.get("lower", -np.inf), functional.size).sum() > self.total:
            raise ValueError("The lower bounds add up to more than total: no action is feasible.")
        return bound


@dataclass(frozen=True, eq=False, repr=False)
class Choices(Actions):
    """Each entry is one of a list of numbers; or, given a table, the action is one of its rows.

    Examples
    --------
    >>> bq.actions.Choices([0, 10, 50])
    Choices(options=[0, 10, 50])
    """

    options: Any

    def __post_init__(self) -> None:
        self._convert_entries("options", as_floats, missing=False)
        if self.options.ndim not in (1, 2) or not self.options.size:
            raise ValueError("options must be a list of numbers, or a table with a row per action.")

    def bind_question(self, functional: Functional, domain: Domain) -> Self:
        if self.options.ndim == 1:
            return self._replace_fields({"options": np.asarray(self.options)})
        options = align_entries(self.options, "options", domain, functional, axis=-1)
        if options.shape[1] != functional.size:
            raise ValueError(
                f"Each row of options has {options.shape[1]} entries; it needs one for each of the "
                f"{functional.size} questions."
            )
        return self._replace_fields({"options": options})


@dataclass(frozen=True, eq=False, repr=False)
class Select(Actions):
    """1 at exactly ``count`` entries and 0 elsewhere: the best dose, site or time.

    Examples
    --------
    >>> problem = bq.Problem(bq.Grid(dose=[1, 2, 4]), bq.independent(1).around([3, 5, 4]))
    >>> best = bq.Decision(bq.value(), bq.losses.Payoff(), noise=0, actions=bq.actions.Select())
    >>> bq.decide(bq.sample(problem), best).to_xarray().idxmax().item()
    2
    """

    count: int = 1

    def __post_init__(self) -> None:
        self._convert_field("count", as_count)

    def bind_question(self, functional: Functional, domain: Domain) -> Self:
        if self.count > functional.size:
            raise ValueError(
                f"count={self.count} of Select exceeds the {functional.size} entries of the "
                "question; lower count, or ask about more entries."
            )
        return self


@dataclass(frozen=True, eq=False, repr=False)
class LinearFunctionClass(Actions, ABC):
    """The base of function classes that are the linear span of a set of columns."""

    @abstractmethod
    def evaluate_columns(self, domain: Domain, positions: Floats | None = None) -> Floats:
        """The columns at these positions; by default, on the nodes."""

    def build_design(self, functional: Functional, domain: Domain) -> tuple[Floats, Floats | float]:
        """The matrix and offset that turn coefficients into answers to the question."""
        functional, domain = restrict_to_own_domain(functional, domain)
        is_linear = functional.is_linear and set(functional.terms) == {FUNCTION}
        if is_linear and not functional.labels.is_pointwise:
            return functional.terms[FUNCTION] @ self.evaluate_columns(domain), functional.offset
        return self.evaluate_columns(domain, get_positions(functional, self)), 0.0


def get_positions(functional: Functional, actions: Actions) -> Floats:
    """Return the positions of the functional's entries; raise ValueError if it has none."""
    if functional.labels.positions is None:
        raise ValueError(
            f"{type(actions).__name__} needs questions that have positions, as value(x) has. For "
            "the rows of a table, use actions=bq.actions.Basis(columns)."
        )
    return functional.labels.positions


@dataclass(frozen=True, eq=False, repr=False)
class Polynomial(LinearFunctionClass):
    """A polynomial of position, of total degree at most ``degree``.

    Examples
    --------
    >>> bq.actions.Polynomial(2)
    Polynomial(degree=2)
    """

    degree: int

    def __post_init__(self) -> None:
        self._convert_field("degree", as_count, minimum=0)

    def evaluate_columns(self, domain: Domain, positions: Floats | None = None) -> Floats:
        count = domain.size if positions is None else len(positions)
        if self.degree == 0:
            return np.ones((count, 1))
        nodes = domain.coordinates
        return _build_chebyshev_basis(nodes if positions is None else positions, nodes, self.degree)

    def build_design(self, functional: Functional, domain: Domain) -> tuple[Floats, Floats | float]:
        functional, domain = restrict_to_own_domain(functional, domain)
        is_union = isinstance(domain, DisjointUnion)
        if (
            self.degree == 0
            and functional.labels.positions is None
            and (is_union or not functional.is_linear)
        ):
            return np.ones((functional.size, 1)), 0.0
        if is_union or (self.degree and domain.ndim and functional.labels.is_pointwise):
            # Scaled to the questions, which may fill a small part of the domain.
            positions = get_positions(functional, self)
            return _build_chebyshev_basis(positions, positions, self.degree), 0.0
        return super().build_design(functional, domain)


def _build_chebyshev_basis(positions: Floats, reference_positions: Floats, degree: int) -> Floats:
    """Return products of Chebyshev polynomials, scaled to the box of ``reference_positions``."""
    count, ndim = positions.shape
    if count * comb(degree + ndim, ndim) > MAX_BASIS_ELEMENTS or (degree + 1) ** ndim > 10**6:
        raise SizeLimitError(
            f"A polynomial of degree {degree} is too large here; lower the degree."
        )
    low, span = reference_positions.min(axis=0), np.ptp(reference_positions, axis=0)
    axis_polynomials = chebyshev.chebvander(
        2 * (positions - low) / np.where(span > 0, span, 1) - 1, degree
    )
    powers = [p for p in product(range(degree + 1), repeat=ndim) if sum(p) <= degree]
    return np.stack([axis_polynomials[:, range(ndim), p].prod(axis=1) for p in powers], axis=1)


@dataclass(frozen=True, eq=False, repr=False)
class Basis(LinearFunctionClass):
    """Any combination of ``columns``, which have a row for each question, or else for each node.

    Examples
    --------
    >>> bq.actions.Basis([[1, 0], [1, 1], [1, 2]])
    Basis(columns=<3 × 2 values>)
    """

    columns: Any

    def __post_init__(self) -> None:
        self._convert_entries("columns", as_floats, missing=False)
        if self.columns.ndim not in (1, 2) or not self.columns.size:
            raise ValueError("columns must be a table, with a row for each question or node.")

    def bind_question(self, functional: Functional, domain: Domain) -> Self:
        functional, domain = restrict_to_own_domain(functional, domain)
        is_by_node = len(self.columns) == domain.size != functional.size
        columns = align_entries(
            self.columns, "columns", domain, None if is_by_node else functional, axis=0
        )
        return self._replace_fields({"columns": columns.reshape(len(columns), -1)})

    def evaluate_columns(self, domain: Domain, positions: Floats | None = None) -> Floats:
        if len(self.columns) != domain.size:
            raise ValueError(
                f"columns has {len(self.columns)} rows; it needs one for each of the {domain.size} "
                "nodes (or, in decide, one for each question)."
            )
        return (
            self.columns
            if positions is None
            else domain.build_interpolation_matrix(positions) @ self.columns
        )

    def build_design(self, functional: Functional, domain: Domain) -> tuple[Floats, Floats | float]:
        if len(self.columns) == functional.size:
            return self.columns, 0.0
        return super().build_design(functional, domain)


@dataclass(frozen=True, eq=False, repr=False)
class Steps(Actions):
    """A step function along one axis, with at most ``pieces`` pieces.

    Examples
    --------
    >>> bq.actions.Steps(3)
    Steps(pieces=3)
    """

    pieces: int

    def __post_init__(self) -> None:
        self._convert_field("pieces", as_count)


@dataclass(frozen=True, eq=False, repr=False)
class Model(Actions):
    """The predictions of a scikit-learn estimator, fitted to virtual examples from the belief.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> bq.actions.Model(DecisionTreeRegressor(max_depth=2))
    Model(estimator=DecisionTreeRegressor(max_depth=2))
    """

    estimator: Any

    def __post_init__(self) -> None:
        needed = all(hasattr(self.estimator, name) for name in ("fit", "predict", "get_params"))
        if not needed or isinstance(self.estimator, type):
            raise TypeError(
                "Model takes a scikit-learn estimator, such as DecisionTreeRegressor(max_depth=2), "
                f"not {self.estimator!r}."
            )
