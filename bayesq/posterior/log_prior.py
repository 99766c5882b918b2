"""The log density of the prior in each draw, for ArviZ's checks of prior sensitivity."""

from dataclasses import replace

import numpy as np

from bayesq.errors import IllConditionedError, NotPositiveDefiniteError
from bayesq.lazy_imports import pm
from bayesq.model.factors import InequalityConstraints, drop_exact_observations, flatten_factors
from bayesq.model.gaussian import GaussianTerm, WeightedResiduals
from bayesq.posterior.draws import Draws
from bayesq.specification import Problem
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.unknowns import evaluate_graph, get_prior
from bayesq.validation import Floats

# The conditioned system and its temporaries take up to 30 times the memory of a block of states.
_BLOCK_COUNT, _MIN_BLOCK_ELEMENTS = 32, 30_000


def compute_log_prior(problem: Problem, states: Draws) -> dict[str, Floats]:
    """The log density of each hyperparameter; with none, that of the function and its component.

    Power scaling then affects only the top level of a hierarchy. The function's density is known
    up to a constant, and is omitted if it does not exist.
    """
    model = problem.form
    if model.unknowns:
        values = {name: states.broadcast_hyperparameter(name) for name in states.hyperparameters}
        logps = {u.name: pm.logp(get_prior(u), u, warn_rvs=False).sum() for u in model.unknowns}
        return {
            name: np.broadcast_to(evaluate_graph(logp, unknowns=values), len(states))
            for name, logp in logps.items()
        }
    data = {*problem.data_factors, *flatten_factors(problem.data_factors)}
    logs = np.zeros(len(states))
    for group in model.groups:
        factors = drop_exact_observations(f for f in group.factors if f not in data)
        soft = [f for f in factors if not (isinstance(f, InequalityConstraints) and f.is_hard)]
        members = np.flatnonzero(np.isin(states.component_indices, group.component_indices))
        step = max(len(states) // _BLOCK_COUNT, _MIN_BLOCK_ELEMENTS // states.x.shape[1], 1)
        for start in range(0, len(members), step):
            rows = members[start : start + step]
            x = states.x[rows]
            columns = np.searchsorted(group.component_indices, states.component_indices[rows])
            if (density := _compute_log_density(group.prior, x, columns)) is None:
                return {}
            logs[rows] = group.log_weights[columns] + density
            for factor in soft:
                logs[rows] += factor.log_terms.evaluate_states(x, model.layout).sum(axis=1)
    return {"f": logs}


def _compute_log_density(prior: GaussianTerm, x: Floats, columns: np.ndarray) -> Floats | None:
    """Of the whole state; failing that, of its parts and coefficients, or of the function."""
    size, width, rows = prior.domain.size, x.shape[1], prior.rows
    constants = np.broadcast_to(prior.log_normalizer, prior.component_count)[columns]
    if prior.is_direct and prior.width == size:
        soft = rows.select_rows(np.flatnonzero(~rows.exact))
        residuals = soft.matrix.dot(x.T[:size] - prior.offset[:size, columns])
        return -soft.weights @ (residuals - soft.targets[:, columns]) ** 2 / 2 - constants
    for entries in (slice(width), slice(size, width), slice(size)):
        constraint_matrix = prior.basis.take_rows(entries)
        if 0 < constraint_matrix.shape[0] <= prior.width:
            values = x.T[entries] - prior.offset[entries][:, columns]
            log_mass = _compute_conditional_log_normalizer(rows, columns, constraint_matrix, values)
            if log_mass is not None:
                return log_mass - constants
    return None


def _compute_conditional_log_normalizer(
    rows: WeightedResiduals, columns: np.ndarray, constraint_matrix: Matrix, values: Floats
) -> Floats | None:
    """The log integral of ``rows`` on ``constraint_matrix @ u = values``, if that is a density."""
    constraints = WeightedResiduals.from_matrix(constraint_matrix, exact=True)
    stacked = WeightedResiduals.stack_blocks(
        [rows, constraints], constraint_matrix.shape[1], rows.targets.shape[1]
    )
    try:
        factorization = replace(
            stacked, targets=np.vstack([rows.targets[:, columns], values])
        ).factorize_precision()
    except NotPositiveDefiniteError, IllConditionedError:  # as for an unconstrained flat part
        return None
    return None if factorization.redundant_count else factorization.log_normalizer
