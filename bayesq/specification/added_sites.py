"""Adds new sites to a problem on `Points`, for the calls that need them in the state."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bayesq.domains import Domain, Points
from bayesq.likelihoods.devices import Device
from bayesq.model.direct_sum import Embedding
from bayesq.model.functional import Functional
from bayesq.specification.information import Bound, Observed, Penalty
from bayesq.specification.linear_questions import value
from bayesq.specification.new_sites import KrigingPoints
from bayesq.specification.operators import ZeroMean
from bayesq.specification.questions import Question
from bayesq.specification.statements import And, Concept, Either, Information, Statement, Sum


def add_sites(
    domain: KrigingPoints, statements: dict[str, Statement | None], items: Iterable[Any]
) -> dict[str, Any]:
    """The fields of a problem whose domain holds the sites that ``items`` ask about.

    ``statements`` keep referring to the original sites. The result is empty if there are no new
    sites, or if adding them would change the meaning of ``items`` or ``statements``.
    """
    leaves = [leaf for item in items for leaf in _iterate_leaves(item)]
    functionals = [leaf.compile_functional(domain) for leaf in leaves if isinstance(leaf, Question)]
    new = [e.extended.domain.coordinates[domain.size :] for f in functionals for e in f.extensions]
    if not new or len(functionals) < len(leaves) or not all(map(_has_positions, functionals)):
        return {}
    own = [leaf for statement in statements.values() for leaf in _iterate_leaves(statement)]
    if not all(isinstance(leaf, Question) for leaf in own):
        return {}
    restriction = Question("sites", _compile_restriction, (domain.base,))

    def restrict_statement(statement: Statement) -> Statement:
        if not isinstance(statement, Observed | Bound | Penalty):
            return statement._map_operands(restrict_statement)
        leaves = _iterate_leaves(statement.question)
        if all(_has_positions(leaf.compile_functional(domain)) for leaf in leaves):
            return statement
        assert isinstance(statement.question, Question)
        return replace(statement, question=statement.question.of(restriction))

    fields = {k: None if s is None else restrict_statement(s) for k, s in statements.items()}
    return fields | {"domain": domain.append_sites(np.unique(np.vstack(new), axis=0))}


def _iterate_leaves(item: Any) -> Iterator[Any]:
    """The basic questions in ``item``, and its statements about all sites that have no question."""
    parts: list[Any] = []
    match item:
        case Question(operands=()):
            yield item
        case Question(operands=inner) | And(conjuncts=inner) | Either(alternatives=inner):
            parts += inner
        case Sum(parts=inner):
            parts += inner
        case Device():
            item.bind_parameters(lambda _, parameter: parts.append(parameter))
        case Concept(operator=ZeroMean()):
            yield item
        case _ if hasattr(item, "question"):  # also a decision
            parts = [item.question, getattr(item, "device", None)]
        case Information():
            yield item
    for part in parts:
        yield from _iterate_leaves(part)


def _has_positions(functional: Functional) -> bool:
    return functional.labels.is_pointwise and not functional.labels.is_whole_domain


def _compile_restriction(domain: Domain, sites: Points) -> Functional:
    embedding = Embedding(sites, np.arange(sites.size), domain.size)
    return embedding.embed_functional(value().compile_functional(sites))
