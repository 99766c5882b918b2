"""Group effects: ``(1|g)``, and slopes that are correlated with the intercept."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from bayesq.domains import DisjointUnion, Domain, Graph, Grid
from bayesq.errors import NotApplicableError, SizeLimitError
from bayesq.lazy_imports import pm
from bayesq.model.extension import ExtendedDomain
from bayesq.regression.columns import Evaluator, encode_levels, find_levels
from bayesq.regression.formula import GroupTerm, Interaction, format_term
from bayesq.regression.linear_terms import Coding, build_codings
from bayesq.regression.priors import CorrelatedEffects
from bayesq.regression.term import (
    Term,
    TermContext,
    build_single_entry_rows,
    format_axis_name,
    format_function_name,
)
from bayesq.specification.concepts import independent
from bayesq.specification.expansion import StatementCompiler
from bayesq.specification.statements import Concept, Statement
from bayesq.validation import Floats

MAX_CORRELATED_EFFECTS = 8  # 36 hyperparameters


class Effect(NamedTuple):
    """One column of a coding, which varies by group."""

    name: str
    coding: Coding
    column: int

    def read_values(self, table: pd.DataFrame, evaluator: Evaluator) -> Floats:
        """The column on the rows of ``table``."""
        columns, values = self.coding.encode_rows(table, evaluator)
        return np.where(columns == self.column, values, 0.0)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class GroupEffects(Term):
    """One function on the levels of ``factors`` for each of ``effects``."""

    kind = "group"
    effects: tuple[Effect, ...]
    factors: Interaction

    @property
    def levels(self) -> pd.Index:
        """The label of each node."""
        return _get_levels(self.function_domain)

    @property
    def expressions(self) -> Interaction:
        slopes = (x for effect in self.effects for x in effect.coding.expressions)
        return tuple(dict.fromkeys([*self.factors, *slopes]))

    def build_rows(self, table: pd.DataFrame) -> tuple[sparse.csr_array, ExtendedDomain | None]:
        labels, extended = _read_labels(self.factors, table, self.evaluator), None
        levels, name = self.levels, format_term(self.factors)
        if ((codes := encode_levels(labels, levels, name)) < 0).any():
            new_levels = find_levels(labels[codes < 0])
            levels = levels.append(new_levels)
            codes, extended = encode_levels(labels, levels, name), self._extend_domain(levels)
        blocks = [
            build_single_entry_rows(codes, effect.read_values(table, self.evaluator), len(levels))
            for effect in self.effects
        ]
        return sparse.hstack(blocks, "csr"), extended

    def _extend_domain(self, levels: pd.Index) -> ExtendedDomain:
        new_levels = levels[len(self.levels) :]
        components = StatementCompiler(self.domain, 1.0).expand_prior(self.prior)
        if isinstance(self.domain, Graph) or any(component.factors for component in components):
            raise NotApplicableError(
                f"{self.label} has the new level {new_levels.tolist()[0]!r}, which can be drawn "
                "only from a Gaussian prior on exchangeable levels. Fit with "
                f"domains={{{self.label!r}: ...}} that holds all levels."
            )
        domain = _join_domains(self.names, _build_level_grid(self.factors, levels))
        known = np.flatnonzero(np.arange(domain.size) % len(levels) < len(self.levels))
        return ExtendedDomain(domain, known, frozenset(new_levels))


def build_group_terms(group: GroupTerm, context: TermContext) -> list[GroupEffects]:
    """The terms of one bar. An effect with a prior of the user's is independent of the others."""
    effects = [
        Effect(
            format_function_name(
                f"{context.prefix}{name if coding.factors else 1}|{format_term(group.factors)}"
            ),
            coding,
            column,
        )
        for coding in build_codings(group.effects, context)
        for column, name in enumerate(coding.column_names)
    ]
    if not effects:
        raise ValueError(f"The term (...|{format_term(group.factors)}) has no effect; drop it.")
    domain = _build_domain(group, effects, context)
    scales = _compute_scales(effects, context)
    correlated = [e for e in effects if group.is_correlated and e.name not in context.priors]
    correlated = correlated if len(correlated) > 1 else []

    def build_term(members: list[Effect], prior: Statement) -> GroupEffects:
        names = tuple(effect.name for effect in members)
        return GroupEffects(
            label=", ".join(names),
            names=names,
            domain=_join_domains(names, domain),
            prior=prior,
            evaluator=context.evaluator,
            effects=tuple(members),
            factors=group.factors,
        )

    def build_independent(name: str) -> Statement:
        return independent(context.priors.build_scale(f"{name}_sd", scales[name]))

    terms = [
        build_term([e], context.priors.build_prior(e.name, partial(build_independent, e.name)))
        for e in effects
        if e not in correlated
    ]
    if correlated:
        own_scales = {effect.name: scales[effect.name] for effect in correlated}
        terms.append(build_term(correlated, _build_correlated_prior(own_scales, context)))
    return terms


def _get_levels(domain: Domain) -> pd.Index:
    """The labels of a graph, or of a grid with one axis, in the type that they were given in."""
    return pd.Index(domain.axes[0].labels if isinstance(domain, Grid) else domain.nodes)


def _build_domain(group: GroupTerm, effects: list[Effect], context: TermContext) -> Domain:
    """The user's domain for any of the effects, or else the observed levels."""
    labels = _read_labels(group.factors, context.table, context.evaluator)
    given = [effect.name for effect in effects if effect.name in context.domains]
    if not given:
        return _build_level_grid(group.factors, find_levels(labels))
    domain = context.domains.get(given[0])
    if any(context.domains.get(name) is not domain for name in given):
        raise ValueError(f"{given} share their levels; give domains for only one of them.")
    if not (isinstance(domain, Graph) or (isinstance(domain, Grid) and domain.ndim == 1)):
        raise TypeError(
            f"domains[{given[0]!r}] must be a Graph, or a Grid with one axis of levels."
        )
    codes = encode_levels(labels, _get_levels(domain), format_term(group.factors))
    if (codes < 0).any():
        absent = labels.iloc[[codes.argmin()]].item()
        raise ValueError(f"domains[{given[0]!r}] lacks the level {absent!r}, which table holds.")
    return domain


def _compute_scales(effects: list[Effect], context: TermContext) -> dict[str, float]:
    """The typical size of each effect. An intercept also offsets slopes times their means."""
    scales, leverage = {}, 1.0
    for effect in effects:
        scales[effect.name] = context.scale
        if effect.coding.has_numbers:
            values = effect.read_values(context.table, context.evaluator)
            size = values.std() if np.ptp(values) else abs(values[0]) or 1.0
            scales[effect.name] /= size
            leverage = np.hypot(leverage, values.mean() / size)
    return {e.name: scales[e.name] * (1 if e.coding.has_numbers else leverage) for e in effects}


def _build_correlated_prior(scales: dict[str, float], context: TermContext) -> Statement:
    """Half-t sds and uniform partial correlations for the effects in ``scales``."""
    names, priors = list(scales), context.priors
    if len(names) > MAX_CORRELATED_EFFECTS:
        raise SizeLimitError(
            f"{len(names)} group effects would be correlated; the limit is "
            f"{MAX_CORRELATED_EFFECTS}. Write (x||g) for independent ones."
        )

    def build_correlation(i: int, j: int) -> Floats:
        name = f"corr({names[j]}, {names[i]}{'; ' * bool(j)}{', '.join(names[:j])})"
        value = priors.build_hyperparameter(name, pm.Uniform.dist(-1, 1), positive=False)
        if isinstance(value, float) and abs(value) >= 1:
            raise ValueError(f"priors[{name!r}] must lie strictly between -1 and 1, not {value:g}.")
        return value

    sds = tuple(priors.build_scale(f"{name}_sd", scale) for name, scale in scales.items())
    correlations = tuple(tuple(build_correlation(i, j) for j in range(i)) for i in range(len(sds)))
    return Concept(CorrelatedEffects(sds, correlations))


def _read_labels(factors: Interaction, table: pd.DataFrame, evaluator: Evaluator) -> pd.Series:
    """Each row's level; that of an interaction is text such as ``"a:1"``."""
    if not factors:
        raise ValueError("A group term needs a column after the bar, as in (1|store).")
    columns = [evaluator.read_values(factor, table) for factor in factors]
    if len(columns) == 1:
        return columns[0]
    texts = []
    for column, factor in zip(columns, factors, strict=True):
        levels = find_levels(column)
        escaped = np.array([str(level).replace(":", r"\:") for level in levels], dtype=object)
        texts.append(pd.Series(escaped[encode_levels(column, levels, factor.text)]))
    return texts[0].str.cat(texts[1:], sep=":")


def _build_level_grid(factors: Interaction, levels: pd.Index) -> Grid:
    """The categorical axis of a grouping factor."""
    return Grid(**{format_axis_name(format_term(factors)): pd.Categorical(levels)})


def _join_domains(names: tuple[str, ...], domain: Domain) -> Domain:
    """``domain`` for one function, or the union of one copy for each name."""
    return domain if len(names) == 1 else DisjointUnion(dict.fromkeys(names, domain))
