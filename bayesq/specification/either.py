"""`either`: a mixture with named components and weights."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import pandas as pd

from bayesq.specification.statements import Either, Statement
from bayesq.symbolic.graphs import Array, is_symbolic
from bayesq.symbolic.unknowns import convert_parameter, get_static_shape
from bayesq.validation import order_by_name, require_type


def either(
    alternatives: Mapping[Any, Statement] | Iterable[Statement], weights: Any = None
) -> Statement:
    """One of the alternatives holds: ``p(f) = Σ weights[k] p_k(f)``.

    Parameters
    ----------
    alternatives : dict, Series or list of statements
        Concepts, possibly with bounds, or else answers alone ("it read 1 or 7").
    weights : dict, list or expression of unknowns, optional
        Prior odds, equal by default. They are normalized.

    Examples
    --------
    >>> up, down = bq.independent(1).around(2), bq.independent(1).around(-2)
    >>> bq.either({"up": up, "down": down}, weights={"up": 3, "down": 1})
    either('up' | 'down')
    """
    if isinstance(alternatives, Statement) or not isinstance(alternatives, Iterable):
        raise TypeError("either takes one dict or list of statements, as in either([a, b]).")
    if isinstance(alternatives, pd.Series):
        alternatives = dict(alternatives) if alternatives.index.is_unique else list(alternatives)
    names = tuple(alternatives) if isinstance(alternatives, Mapping) else None
    statements = tuple(alternatives.values() if isinstance(alternatives, Mapping) else alternatives)
    if not statements:
        raise ValueError("either needs at least one alternative.")
    for statement in statements:
        require_type(statement, Statement, "Each alternative", "bq.independent(1).around(t)")
    return Either(statements, names, parse_mixture_weights(weights, names, len(statements)))


def parse_mixture_weights(
    weights: Any, names: tuple[Hashable, ...] | None, count: int
) -> Array | None:
    """The argument ``weights`` as a vector in the order of the alternatives, not normalized."""
    if weights is None:
        return None
    if names or isinstance(weights, Mapping):
        weights = order_by_name(weights, names or range(count), "weights", "alternatives")
    odds = convert_parameter(weights, "weights", positive=True, zero=True)
    if get_static_shape(odds) not in [(count,), (None,)]:
        raise ValueError(
            f"weights has shape {get_static_shape(odds)}, but there are {count} alternatives."
        )
    if not is_symbolic(odds) and not odds.any():
        raise ValueError("weights are all zero; give some alternative a positive weight.")
    return odds
