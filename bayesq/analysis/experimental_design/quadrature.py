"""Adaptive quadrature of expectations under many univariate normal mixtures."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev, hermite_e
from scipy import special

from bayesq.errors import ConvergenceError
from bayesq.posterior.distribution import iterate_blocks
from bayesq.validation import Floats, Indices

type Integrand = Callable[[Indices, Floats, Floats], Floats]

_TRUNCATION_SDS = 7.5  # the normal mass beyond this is 6e-14
_MAX_PANEL_SDS = 3.75  # half of the truncation radius
_HERMITE_NODE_COUNT = 9  # they span ±4.5 sd, where the panels of one component take 68
_MAX_BISECTIONS = 40  # 2⁻⁴⁰ of a panel is near the rounding error of its edges


def integrate_over_mixtures(
    term: Integrand,
    log_weights: Floats,
    means: Floats,
    variances: Floats,
    floor: float,
    tolerance: float = 1e-5,
    depth: int = 1,
    is_analytic: bool = False,
) -> Floats:
    """``E term`` for each column of ``means``, on panels that are halved until two rules agree.

    ``term`` gets, for many answers, the column, the components' posterior weights and the answer's
    standard score under each; it works on ``depth`` numbers for each. Errors below ``floor``, or
    below ``tolerance`` of the result, are accepted. If ``term`` ``is_analytic``, mixtures that are
    nearly normal first try a Gauss-Hermite rule.
    """
    count, sds = means.shape[1], np.sqrt(variances).T
    centres = (means - means[log_weights.argmax()]).T
    panel_columns, low, width = _build_panels(centres, sds)
    nodes, rules = _build_clenshaw_curtis_rules()

    def compute_integrand(columns: Indices, y: Floats) -> Floats:
        scores = (y[:, None] - centres[columns]) / sds[columns]
        logs = log_weights - np.log(sds[columns] * np.sqrt(2 * np.pi)) - scores**2 / 2
        density = np.exp(special.logsumexp(logs, axis=1))
        return density * term(columns, special.softmax(logs, axis=1), scores.clip(-40, 40))

    def tabulate_integrand(row_columns: Indices, table: Floats) -> Floats:
        columns, y = np.repeat(row_columns, table.shape[1]), table.ravel()
        parts = iterate_blocks(len(y), len(log_weights) * depth)
        values = [compute_integrand(columns[part], y[part]) for part in parts] if len(y) else [y]
        return np.concatenate(values).reshape(table.shape)

    totals = np.zeros(count)
    if is_analytic:
        totals, errors = _apply_hermite_rule(tabulate_integrand, log_weights, centres, sds)
        is_accurate = errors <= tolerance * abs(totals) + floor
        totals, is_open = np.where(is_accurate, totals, 0), ~is_accurate[panel_columns]
        panel_columns, low, width = panel_columns[is_open], low[is_open], width[is_open]
    for _ in range(_MAX_BISECTIONS):
        values = tabulate_integrand(panel_columns, low[:, None] + width[:, None] * nodes)
        fine, coarse = rules @ values.T * width
        sizes = abs(totals + np.bincount(panel_columns, fine, count))
        is_unconverged = abs(fine - coarse) > tolerance * sizes[panel_columns] + floor
        totals += np.bincount(panel_columns[~is_unconverged], fine[~is_unconverged], count)
        if not is_unconverged.any():
            return totals
        panel_columns, width = (
            np.repeat(panel_columns[is_unconverged], 2),
            np.repeat(width[is_unconverged] / 2, 2),
        )
        low = np.repeat(low[is_unconverged], 2) + width * (np.arange(len(width)) % 2)
    raise ConvergenceError(
        "The quadrature of the risk did not converge; check that the loss is finite."
    )


def _apply_hermite_rule(
    tabulate_integrand: Callable[[Indices, Floats], Floats],
    log_weights: Floats,
    centres: Floats,
    sds: Floats,
) -> tuple[Floats, Floats]:
    """Return the integrals on the nodes of each mixture's matched normal, and their errors."""
    weights = special.softmax(log_weights)
    mean = (centres @ weights)[:, None]
    sd = np.sqrt((sds**2 + (centres - mean) ** 2) @ weights)[:, None]
    # The nodes must reach 3.5 sd into the tails of every component, and resolve it.
    nodes, rule = hermite_e.hermegauss(_HERMITE_NODE_COUNT)
    is_covered = (abs(centres - mean) + 3.5 * sds < nodes[-1] * sd) & (2 * sds > sd)
    columns = np.flatnonzero(is_covered.all(axis=1))
    terms = tabulate_integrand(columns, (mean + sd * nodes)[columns]) * sd[columns]
    basis = hermite_e.hermevander(nodes, len(nodes) - 1)
    basis /= np.sqrt(special.factorial(np.arange(len(nodes))))
    coefficients = terms * rule * np.exp(nodes**2 / 2) @ basis
    # The rule is exact to twice the degree of these coefficients. Those of an analytic function
    # decay geometrically, so the relative error is about the square of the last ones.
    last, largest = abs(coefficients[:, -2:]).sum(axis=1), abs(coefficients).max(axis=1, initial=0)
    totals, errors = np.zeros(len(centres)), np.full(len(centres), np.inf)
    totals[columns], errors[columns] = coefficients[:, 0], last**2 / np.where(last > 0, largest, 1)
    return totals, errors


def _build_panels(centres: Floats, sds: Floats) -> tuple[Indices, Floats, Floats]:
    """Column, start and width. Edges lie on nested lattices, so that components share them."""
    unit = _MAX_PANEL_SDS * sds.min(axis=1, keepdims=True)
    steps = unit * 2 ** np.floor(np.log2(_MAX_PANEL_SDS * sds / unit))
    first, last = (
        np.floor((centres - _TRUNCATION_SDS * sds) / steps),
        np.ceil((centres + _TRUNCATION_SDS * sds) / steps),
    )
    lattice = np.minimum(first[..., None] + np.arange((last - first).max() + 1), last[..., None])
    edges = np.sort((lattice * steps[..., None]).reshape(len(sds), -1), axis=1)
    widths = np.diff(edges, axis=1)
    panel_columns, panel_indices = np.nonzero(widths)
    return panel_columns, edges[panel_columns, panel_indices], widths[panel_columns, panel_indices]


@cache
def _build_clenshaw_curtis_rules() -> tuple[Floats, Floats]:
    """Clenshaw and Curtis's 17 points on [0, 1], with their weights and those of every other one.

    They include the ends, so a discontinuity between two panels is detected.
    """
    points, rules = chebyshev.chebpts2(17), np.zeros((2, 17))
    for rule, subset in zip(rules, (slice(None), slice(None, None, 2)), strict=True):
        count = len(points[subset])
        moments = [0 if k % 2 else 1 / (1 - k * k) for k in range(count)]
        rule[subset] = np.linalg.solve(chebyshev.chebvander(points[subset], count - 1).T, moments)
    return (points + 1) / 2, rules
