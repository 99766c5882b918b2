"""What all terms of a linear predictor have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bayesq.domains import DisjointUnion, Domain
from bayesq.domains.positions import RESERVED_NAMES
from bayesq.errors import NotApplicableError
from bayesq.model.extension import ConditionalPrior, ExtendedDomain
from bayesq.regression.columns import Evaluator, list_columns, read_table
from bayesq.regression.formula import Expression
from bayesq.regression.priors import Identification, PriorOptions, TermOptions
from bayesq.specification.expansion import StatementCompiler
from bayesq.specification.gaussian_prior import build_gaussian
from bayesq.specification.statements import And, Statement
from bayesq.validation import Floats, Indices

# Besides the results' own names: Grid's keywords, and the families' hyperparameters.
_RESERVED_AXIS_NAMES = RESERVED_NAMES | {
    *("sample", "quantile", "question", "node", "period", "unit", "mask"),
    *("noise", "nu", "alpha", "kappa", "psi"),
}


@dataclass(frozen=True)
class TermContext:
    """What building a term needs.

    Attributes
    ----------
    table
        The rows that have a response.
    has_intercept
        Whether another term carries the level of the linear predictor.
    prefix
        Precedes every name: ``"noise_"`` in the predictor of the noise.
    center, scale
        The typical value and variation of the linear predictor, which set the default priors.
    """

    table: pd.DataFrame
    evaluator: Evaluator
    priors: PriorOptions
    domains: TermOptions
    prefix: str
    center: float
    scale: float
    has_intercept: bool = True


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Term(ABC):
    """One summand of a linear predictor: functions with a joint prior, and their design matrix.

    Attributes
    ----------
    kind
        ``"linear"``, ``"smooth"`` or ``"group"``.
    label
        Its name in the formula.
    names
        Its functions. There are several only for correlated group effects.
    domain
        The domain of its function, or the union of those of its functions.
    prior
        The statement about its functions.
    """

    kind: ClassVar[str]
    label: str
    names: tuple[str, ...]
    domain: Domain
    prior: Statement
    evaluator: Evaluator

    @abstractmethod
    def build_rows(self, table: pd.DataFrame) -> tuple[sparse.csr_array, ExtendedDomain | None]:
        """Its design matrix. The columns are the nodes of the extended domain, if there is one."""

    def extend_domain(self, extended: ExtendedDomain) -> Self:
        """The term with the new nodes of ``extended`` as part of its functions."""
        conjuncts = tuple(
            each.embed_nodes(extended) if isinstance(each, Identification) else each
            for each in self.prior.conjuncts
        )
        return replace(self, domain=extended.domain, prior=And(conjuncts))

    @property
    @abstractmethod
    def expressions(self) -> tuple[Expression, ...]:
        """The covariates and factors that it reads."""

    def read_covariates(self, table: Any) -> pd.DataFrame:
        """Its covariates and factors, evaluated on each row of ``table``."""
        frame = read_table(table)
        columns = {x.text: self.evaluator.read_values(x, frame) for x in self.expressions}
        return pd.DataFrame(columns, pd.RangeIndex(len(frame))).set_axis(frame.index)

    def read_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        """The columns of ``table`` that it reads, in the types of the fitted table."""
        columns = (column for x in self.expressions for column in list_columns(x))
        return pd.DataFrame({c.value: self.evaluator.read_values(c, table) for c in columns})

    @property
    def function_domain(self) -> Domain:
        """The domain of each of its functions."""
        domain = self.domain
        return domain.domains[self.names[0]] if isinstance(domain, DisjointUnion) else domain

    def format_domain(self) -> str:
        """What follows the label when it is printed."""
        return f" on {self.function_domain!r}"

    def __repr__(self) -> str:
        prior = " & ".join(map(repr, self.prior.conjuncts)) or "flat"
        return f"{self.label}{self.format_domain()}: {prior}"

    def list_concepts(self) -> list[tuple[Statement, ...]]:
        """The concepts of each component of its prior."""
        components = StatementCompiler(self.domain, 1.0).expand_prior(self.prior)
        return [component.concepts for component in components]

    def build_conditionals(
        self, extended: ExtendedDomain, new: Indices
    ) -> tuple[ConditionalPrior, ...]:
        """For each component of its prior, the nodes ``new`` given the fitted ones."""
        conditionals = []
        for concepts in self.list_concepts():
            uncentered = And(tuple(c for c in concepts if not isinstance(c, Identification)))
            try:
                gaussian = build_gaussian(extended.domain, [uncentered], 1.0)
                for each in concepts:
                    gaussian = (
                        each.add_levels(gaussian) if isinstance(each, Identification) else gaussian
                    )
                conditionals.append(ConditionalPrior.from_gaussian(gaussian, extended.known, new))
            except ValueError as error:
                raise NotApplicableError(
                    f"table has values outside the domain of {self.label}, {self.domain!r}, and "
                    f"its prior does not extend to them: {str(error).rstrip('.')}. Fit with "
                    f"domains={{{self.label!r}: ...}} that holds them."
                ) from error
        return tuple(conditionals)


def build_single_entry_rows(columns: Indices, values: Floats, width: int) -> sparse.csr_array:
    """A matrix with ``values[i]`` at ``(i, columns[i])``; a negative column gives an empty row."""
    is_stored = (columns >= 0) & (values != 0)
    indptr = np.concatenate([[0], np.cumsum(is_stored)])
    return sparse.csr_array((values[is_stored], columns[is_stored], indptr), (len(values), width))


def format_function_name(text: str) -> str:
    """A term's text as the name of a function or an axis, which netCDF stores without ``/``."""
    return text.replace("/", "÷")


def format_axis_name(text: str) -> str:
    """A column's name as that of an axis."""
    return format_function_name(text) + "_" * (text in _RESERVED_AXIS_NAMES)
