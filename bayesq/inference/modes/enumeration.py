"""The modes that a maximum or a minimum creates: one for each entry that can attain it.

A factor that pushes a maximum upwards acts on the largest entry alone, so every entry has its own
local mode. One that pushes it downwards is concave and creates none.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pytensor.gradient import DisconnectedGrad
from pytensor.graph.traversal import ancestors
from pytensor.tensor.math import Max, Min

from bayesq.inference.laplace.continuation import StationaryPoint
from bayesq.inference.laplace.tracking import MaximaSearch
from bayesq.likelihoods.log_factor import LogFactor
from bayesq.linalg import Factorization
from bayesq.validation import Floats

MAX_ENUMERATED_MODES = 256  # local optimizations for one component
_TRUNCATED_MODE_COUNT = 16  # of the most promising, where there are too many to enumerate
_NEGLIGIBLE_LOG_DENSITY = 14.0  # below the best mode: 256 such modes hold 2e-4 of the mass
_MAX_ACTIVE_ENTRIES = 2  # of one term, as in maximum() - minimum()


class _Candidate(NamedTuple):
    """Moving a term's slope from its ``active`` entry to ``entry``; ``bound`` bounds the value."""

    bound: float
    assignment: frozenset[tuple[LogFactor, int]]
    latent: Floats
    factor: LogFactor
    active: int
    entry: int
    slope: float
    new_slope: float


def enumerate_extrema(search: MaximaSearch, center: Floats) -> bool:
    """Add a mode for each entry that can attain an extremum; return whether none was left out."""
    objective = search.optimizer.objective
    (model,) = objective.models
    if not (factors := list(filter(_has_extremum, model.group_model.factors))):
        return True
    prior = objective.replace_settings(likelihood_power=0).expand(center).metric[0]
    variances = {f: prior.compute_variances(model.predictors[f].matrix.csr) for f in factors}
    pending: dict[frozenset[tuple[LogFactor, int]], _Candidate] = {}
    tried: set[frozenset[tuple[LogFactor, int]]] = set()
    expanded_count, limit = 0, MAX_ENUMERATED_MODES
    while not search.is_unbounded:
        for point in search.maxima[expanded_count:]:
            for each in _generate_candidates(point, prior, variances):
                pending.setdefault(each.assignment, each)
        expanded_count = len(search.maxima)
        best = max((point.expansion.value for point in search.maxima), default=np.inf)
        relevant = [
            each
            for key, each in pending.items()
            if key not in tried and each.bound > best - _NEGLIGIBLE_LOG_DENSITY
        ]
        if len(tried) + len(relevant) > MAX_ENUMERATED_MODES:
            limit = _TRUNCATED_MODE_COUNT
        if not relevant or len(tried) >= limit:
            return not relevant
        candidate = max(relevant, key=lambda each: each.bound)
        tried.add(candidate.assignment)
        matrix, gradient = (
            model.predictors[candidate.factor].matrix,
            np.zeros(len(candidate.factor.offset)),
        )
        gradient[[candidate.active, candidate.entry]] = -candidate.slope, candidate.new_slope
        search.run_from(candidate.latent + prior.solve(matrix.transposed.dot(gradient)))
    return True


def _has_extremum(factor: LogFactor) -> bool:
    """Whether the graph has a maximum or minimum other than the shift of a log-sum-exp."""
    if factor.is_separable:
        return False
    outputs = factor.graph[1]
    shifts = [v for v in ancestors(outputs) if v.owner and isinstance(v.owner.op, DisconnectedGrad)]
    return any(v.owner and isinstance(v.owner.op, Max | Min) for v in ancestors(outputs, shifts))


def _generate_candidates(
    point: StationaryPoint, prior: Factorization, variances: dict[LogFactor, Floats]
) -> Iterator[_Candidate]:
    """The starts in which one extremum is attained by another entry than at ``point``."""
    (model,), latent = point.objective.models, point.expansion.latent
    moves = []
    for source, form, parameters, power in point.objective.iterate_factors(model):
        if source in variances:
            eta = model.predictors[source].apply_map(latent)
            gradient, pattern = (
                power * form.compute_gradient(eta, parameters),
                source.terms.dependence,
            )
            for term in np.flatnonzero(np.diff(pattern.indptr) > 1):
                entries = pattern.indices[pattern.indptr[term] : pattern.indptr[term + 1]]
                sizes = np.abs(gradient[entries])
                if len(active := entries[sizes > sizes.max() / 100]) <= _MAX_ACTIVE_ENTRIES:
                    moves += [(source, eta, entries, int(j), gradient[j]) for j in active]
    assignment = frozenset((source, active) for source, _, _, active, _ in moves)
    for source, eta, entries, active, slope in moves:
        matrix, variance = model.predictors[source].matrix, variances[source]
        relaxed = eta - slope * matrix.dot(
            prior.solve(matrix.take_rows(np.array([active])).csr.toarray()[0])
        )
        # A term that is concave in the extremum lies below its tangent, which bounds each mode.
        bounds = slope * relaxed + slope**2 * variance / 2
        for entry in entries[
            (slope * (eta[active] - eta[entries]) >= 0) & (variance[entries] > 0)
        ].tolist():
            if entry != active:
                yield _Candidate(
                    point.expansion.value + bounds[entry] - bounds[active],
                    assignment - {(source, active)} | {(source, entry)},
                    latent, source, active, entry, slope,
                    (eta[active] - relaxed[entry]) / variance[entry],
                )  # fmt: skip
