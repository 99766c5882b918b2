"""The domain of a regression: the union of its terms' domains, which also reads new tables."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bayesq.domains import DisjointUnion, Domain
from bayesq.model.direct_sum import CoefficientMap
from bayesq.model.extension import ExtendedDomain, Extension
from bayesq.model.functional import EntryLabels, Functional
from bayesq.model.layout import FUNCTION, StateBlock
from bayesq.regression.columns import Evaluator
from bayesq.regression.formula import Expression, Formula
from bayesq.regression.group_terms import build_group_terms
from bayesq.regression.linear_terms import LinearTerm, build_linear_terms
from bayesq.regression.priors import normalize_key
from bayesq.regression.smooth_terms import build_smooth_term
from bayesq.regression.term import Term, TermContext
from bayesq.specification.function_priors import FunctionPriors
from bayesq.symbolic.graphs import Array
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Indices


@dataclass(frozen=True, eq=False)
class Predictor:
    """A linear predictor: the sum of ``terms`` and ``offsets``."""

    terms: tuple[Term, ...]
    offsets: tuple[Expression, ...]
    evaluator: Evaluator
    prefix: str

    @classmethod
    def from_formula(cls, formula: Formula, context: TermContext) -> Self:
        """Build each term's domain and prior from the table of ``context``."""
        effects = [effect for group in formula.groups for effect in group.effects]
        for expression in chain(formula.smooths, *formula.linear, *effects):
            context.evaluator.detect_date_text(expression, context.table)
        linear = build_linear_terms(formula.linear, context)
        terms: list[Term] = [*linear]
        context = replace(context, has_intercept=any(not t.coding.has_numbers for t in linear))
        for call in formula.smooths:
            terms.append(smooth := build_smooth_term(call, context))
            if not (smooth.is_centered or smooth.by):
                context = replace(context, has_intercept=True)
        terms += [term for group in formula.groups for term in build_group_terms(group, context)]
        if not terms:
            raise ValueError("The formula has no term to fit; write at least 1, the intercept.")
        for name, count in Counter(name for term in terms for name in term.names).items():
            if count > 1:
                raise ValueError(
                    f"The formula has {name} twice. Drop one; for a slope with no intercept write "
                    "(0 + x|g)."
                )
        return cls(tuple(terms), formula.offsets, context.evaluator, context.prefix)


class _ExtensionSource(NamedTuple):
    """The arguments that a `TermExtension` was built from."""

    design: Design
    term: Term
    table: pd.DataFrame
    new: Indices


@dataclass(frozen=True, repr=False)
class TermExtension(Extension):
    """A term's values at the new levels or positions of one table."""

    source: _ExtensionSource = field(compare=False, kw_only=True)

    def merge_terms(
        self, matrix: sparse.csr_array, other: Extension, other_matrix: sparse.csr_array
    ) -> tuple[Extension, sparse.csr_array]:
        assert isinstance(other, TermExtension)
        design, term, *_ = self.source
        table = pd.concat([term.read_columns(each.source.table) for each in (self, other)])
        _, extended = term.build_rows(table)
        assert extended is not None
        labels = _label_nodes(extended.domain)
        nodes = [
            labels.get_indexer(_label_nodes(each.extended.domain)[each.source.new])
            for each in (self, other)
        ]
        new, columns = np.unique(np.concatenate(nodes), return_inverse=True)
        selection = Matrix.build_identity(len(new)).take_rows(columns).csr
        merged = design.build_extension(term, table, extended, new)
        return merged, sparse.hstack([matrix, other_matrix], "csr") @ selection


def _label_nodes(domain: Domain) -> pd.MultiIndex:
    """An index that identifies the nodes in every extension of a domain."""
    return pd.MultiIndex.from_frame(pd.DataFrame(domain.nodes))


class Design(DisjointUnion):
    """The functions of all terms.

    Attributes
    ----------
    predictors
        That of the ``"mean"``, and that of the log ``"noise"`` if it is modeled.
    link
        ``"identity"``, ``"log"`` or ``"logit"``.
    response_factor
        The ratio of the expected response to the device's question, if it is not one.
    """

    predictors: dict[str, Predictor]
    link: str
    response_factor: Array | None

    def __init__(
        self, predictors: dict[str, Predictor], link: str, response_factor: Array | None
    ) -> None:
        vars(self).update(predictors=predictors, link=link, response_factor=response_factor)
        super().__init__({name: term.function_domain for term in self.terms for name in term.names})

    def __repr__(self) -> str:
        return f"Design({', '.join(term.label for term in self.terms)})"

    @property
    def terms(self) -> list[Term]:
        """The terms of all predictors."""
        return [term for predictor in self.predictors.values() for term in predictor.terms]

    @property
    def reported_names(self) -> list[str]:
        """The smooth terms and group effects. Linear terms are reported as coefficients."""
        return [name for t in self.terms if not isinstance(t, LinearTerm) for name in t.names]

    def build_prior(self) -> FunctionPriors:
        """The terms' priors, with the coefficients on the scale of the uncentered columns."""
        names, blocks = [], [sparse.csr_array((0, self.size))]
        for predictor in self.predictors.values():
            linear = [term for term in predictor.terms if isinstance(term, LinearTerm)]
            shifts = np.zeros((1, self.size))
            for term in linear:
                shifts[0, self.slices[term.names[0]]] = term.center
            for term in linear:
                names += [predictor.prefix + name for name in term.coding.column_names]
                rows = self._build_selection(term)
                blocks.append(rows if term.coding.factors else rows - sparse.csr_array(shifts))
        return FunctionPriors(
            tuple(term.names for term in self.terms),
            tuple(term.prior for term in self.terms),
            CoefficientMap(tuple(names), sparse.vstack(blocks, "csr")) if names else None,
        )

    def include_extensions(self, extensions: Iterable[Extension]) -> Self:
        """The design in which each term's domain holds the last of its ``extensions``."""
        domains = {extension.name: extension.extended for extension in extensions}

        def extend_term(term: Term) -> Term:
            return term.extend_domain(domains[term.label]) if term.label in domains else term

        predictors = {
            name: replace(predictor, terms=tuple(map(extend_term, predictor.terms)))
            for name, predictor in self.predictors.items()
        }
        return type(self)(predictors, self.link, self.response_factor)

    def find_labels(self, keys: Any) -> tuple[str, ...]:
        """The labels of the terms that ``keys``, one text or several, name."""
        labels = {normalize_key(term.label): term.label for term in self.terms}
        keys = [keys] if isinstance(keys, str) else list(keys)
        if not keys or any(normalize_key(key) not in labels for key in keys):
            raise ValueError(f"terms is {keys}, but the terms are {list(labels.values())}.")
        return tuple(labels[normalize_key(key)] for key in keys)

    def compile_terms(
        self, terms: Sequence[Term], table: pd.DataFrame, offset: Floats
    ) -> Functional:
        """The sum of ``terms`` and ``offset`` on the rows of ``table``."""
        blocks, extensions = {}, {}
        for term in terms:
            blocks[term], extended = term.build_rows(table)
            if extended is not None:
                matrix, blocks[term] = blocks[term], blocks[term][:, extended.known]
                if len(new := np.setdiff1d(matrix.indices, extended.known)):
                    extension = self.build_extension(term, table, extended, new)
                    extensions[StateBlock("extension", extension)] = matrix[:, new]
        columns = [blocks.get(t, sparse.csr_array((len(table), t.domain.size))) for t in self.terms]
        rows = np.arange(len(table)) if table.index.nlevels > 1 else table.index.to_numpy()
        labels = EntryLabels(coords={"row": rows}, source_index=table.index)
        return Functional(
            {FUNCTION: sparse.hstack(columns, "csr"), **extensions}, offset, labels=labels
        )

    def build_extension(
        self, term: Term, table: pd.DataFrame, extended: ExtendedDomain, new: Indices
    ) -> TermExtension:
        """The values of ``term`` on the nodes ``new`` of ``extended``, which ``table`` reads."""
        return TermExtension(
            term.label,
            extended,
            (extended.keys, extended.domain.shape, new.tobytes()),
            self.get_node_indices(term.names),
            term.build_conditionals(extended, new),
            self.count_components(after=term),
            source=_ExtensionSource(self, term, table, new),
        )

    def count_components(self, after: Term | None = None) -> int:
        """The number of mixture components of all terms' priors, or of those behind ``after``."""
        start = 0 if after is None else self.terms.index(after) + 1
        return prod(len(term.list_concepts()) for term in self.terms[start:])

    def _build_selection(self, term: Term) -> sparse.csr_array:
        return Matrix.build_identity(self.size).take_rows(self.get_node_indices(term.names)).csr
