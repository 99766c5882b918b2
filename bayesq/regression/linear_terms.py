"""Linear terms and interactions, in treatment coding, with default priors scaled by the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from bayesq.domains import Grid
from bayesq.errors import SizeLimitError
from bayesq.formatting import format_value
from bayesq.regression.columns import (
    Evaluator,
    convert_to_numbers,
    encode_levels,
    find_levels,
    is_categorical,
)
from bayesq.regression.formula import Expression, Interaction, format_term
from bayesq.regression.priors import EFFECT_SD
from bayesq.regression.term import (
    Term,
    TermContext,
    build_single_entry_rows,
    format_function_name,
)
from bayesq.specification.concepts import independent
from bayesq.specification.statements import Statement
from bayesq.validation import Floats, Indices

MAX_COEFFICIENTS = 2_000  # their Gram matrix is dense, and its eigendecomposition takes a second
# Eigenvalues of a correlation matrix below this fraction of the largest are rounding errors.
_COLLINEARITY_TOLERANCE = 1e-13


class Factor(NamedTuple):
    """A factor of a term. ``levels`` is None for numbers; ``is_contrast`` drops the first."""

    expression: Expression
    levels: pd.Index | None
    is_contrast: bool = False


@dataclass(frozen=True, eq=False)
class Coding:
    """The columns of one interaction. Each row has at most one nonzero."""

    factors: tuple[Factor, ...]

    @property
    def expressions(self) -> Interaction:
        """The expression of each factor."""
        return tuple(factor.expression for factor in self.factors)

    @property
    def label(self) -> str:
        """The interaction's name."""
        return format_term(self.expressions)

    @property
    def width(self) -> int:
        """The number of columns."""
        return prod(len(f.levels) - f.is_contrast for f in self.factors if f.levels is not None)

    @property
    def column_names(self) -> list[str]:
        """Such as ``"x"``, ``"g[b]"`` and ``"x:g[b]"``."""
        parts = [
            [f"{expression}[{level}]" for level in levels[int(is_contrast) :]]
            if levels is not None
            else [expression.text]
            for expression, levels, is_contrast in self.factors
        ]
        return [":".join(names) or "Intercept" for names in product(*parts)]

    @property
    def has_numbers(self) -> bool:
        """Whether any factor is numeric."""
        return any(factor.levels is None for factor in self.factors)

    @property
    def has_levels(self) -> bool:
        """Whether any factor is categorical."""
        return any(factor.levels is not None for factor in self.factors)

    def encode_rows(self, table: pd.DataFrame, evaluator: Evaluator) -> tuple[Indices, Floats]:
        """Each row's column, which is -1 at a reference level, and its value there."""
        columns, values = np.zeros(len(table), np.intp), np.ones(len(table))
        for expression, levels, is_contrast in self.factors:
            own = evaluator.read_values(expression, table)
            if levels is None:
                values = values * convert_to_numbers(own, expression)
                continue
            codes = encode_known_levels(own, levels, expression) - is_contrast
            combined = columns * (len(levels) - is_contrast) + codes
            columns = np.where((columns < 0) | (codes < 0), -1, combined)
        return columns, values


def encode_known_levels(values: pd.Series, levels: pd.Index, expression: Expression) -> Indices:
    """`encode_levels` for a factor that has no distribution to draw a new level from."""
    codes = encode_levels(values, levels, expression.text)
    if (codes < 0).any():
        raise ValueError(
            f"{expression} holds {values.iloc[[codes.argmin()]].item()!r}, which no fitted row "
            f"has; its levels begin {levels[:5].tolist()}. Only a group term, (1|{expression}), "
            "extends to new levels."
        )
    return codes


def build_codings(terms: Sequence[Interaction], context: TermContext) -> list[Coding]:
    """R's rule: a factor loses its first level if the term without it is in the model."""
    spanned: set[frozenset[Expression]] = set()
    codings = []
    for term in terms:
        factors = []
        for expression in term:
            values = context.evaluator.read_values(expression, context.table)
            levels = find_levels(values) if is_categorical(values) else None
            margin = frozenset(term) - {expression}
            factors.append(Factor(expression, levels, margin in spanned))
            if levels is not None and len(term) == 1:  # its indicators add up to the intercept
                spanned.add(margin)
        spanned.add(frozenset(term))
        codings.append(Coding(tuple(factors)))
    if (count := sum(coding.width for coding in codings)) > MAX_COEFFICIENTS:
        widest = max(codings, key=lambda coding: coding.width)
        raise SizeLimitError(
            f"The formula has {count:,} coefficients, {widest.width:,} of them for {widest.label}; "
            f"the limit is {MAX_COEFFICIENTS:,}. Write (1|{widest.label}) for many levels, or "
            "convert text that holds numbers with pd.to_numeric."
        )
    return codings


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class LinearTerm(Term):
    """The coefficients of one interaction. ``center`` is subtracted from a numeric column."""

    kind = "linear"
    coding: Coding
    center: float

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.coding.expressions

    def format_domain(self) -> str:
        return f" {format_value(self.coding.column_names)}" if self.coding.has_levels else ""

    def build_rows(self, table: pd.DataFrame) -> tuple[sparse.csr_array, None]:
        columns, values = self.coding.encode_rows(table, self.evaluator)
        return build_single_entry_rows(columns, values - self.center, self.domain.size), None


def build_linear_terms(
    interactions: Sequence[Interaction], context: TermContext
) -> list[LinearTerm]:
    """The terms. The default intercept is the predictor at the means of the numeric columns."""
    priors, prefix = context.priors, context.prefix
    is_centered = () in interactions and f"{prefix}Intercept" not in priors
    terms, matrices = [], []
    for coding in build_codings(interactions, context):
        if not coding.width:  # a factor with one level
            continue
        columns, values = coding.encode_rows(context.table, context.evaluator)
        is_shifted = is_centered and coding.has_numbers and not coding.has_levels
        center = 0.0 if not is_shifted else values.mean() if np.ptp(values) else values[0]
        matrices.append(build_single_entry_rows(columns, values - center, coding.width))
        label = prefix + coding.label
        terms.append(
            LinearTerm(
                label=label,
                names=(format_function_name(f"coefficients[{label}]"),),
                domain=Grid(column=pd.Categorical(coding.column_names)),
                prior=independent(1),
                evaluator=context.evaluator,
                coding=coding,
                center=center,
            )
        )
    if not terms:
        return []
    scale = context.scale if () in interactions else np.hypot(context.scale, context.center)
    has_numbers = np.repeat([t.coding.has_numbers for t in terms], [t.domain.size for t in terms])
    sds = EFFECT_SD * scale * _compute_unit_sds(sparse.hstack(matrices, "csr"), has_numbers)
    ends = np.cumsum([term.domain.size for term in terms])
    return [
        replace(
            term, prior=priors.build_prior(term.label, partial(_build_default, term, sd, context))
        )
        for term, sd in zip(terms, np.split(sds, ends[:-1]), strict=True)
    ]


def _build_default(term: LinearTerm, sds: Floats, context: TermContext) -> Statement:
    """Independent normal coefficients; the intercept's mean is the typical predictor."""
    concept = independent(sds if np.ptp(sds) else sds[0])
    return concept if term.coding.factors else concept.around(context.center)


def _compute_unit_sds(design: sparse.csr_array, has_numbers: np.ndarray) -> Floats:
    """For each column, the coefficient that changes the predictor by about one.

    For a numeric column that is the reciprocal of what the other columns leave unexplained, in root
    mean square. Its own sd would over-shrink ``year * g`` and ``year + I(year**2)``, whose
    coefficients are large and cancel. An indicator gets 1, times the same inflation.
    """
    gram = (design.T @ design).toarray() / design.shape[0]
    sizes = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1))
    correlation = gram / sizes / sizes[:, None]

    def compute_inflation(matrix: Floats) -> Floats:
        inverse = np.linalg.pinv(matrix, _COLLINEARITY_TOLERANCE, hermitian=True)
        return np.sqrt(np.maximum(np.diag(inverse), 1))

    if not has_numbers.any():
        return np.ones(len(gram))
    sizes[~has_numbers] = compute_inflation(correlation[np.ix_(~has_numbers, ~has_numbers)])
    sds = compute_inflation(correlation) / sizes
    return np.where(has_numbers, sds, np.maximum(sds, 1))
