"""Smooth terms: ``s(x)``, ``s(x, y)``, ``s(x, by=g)``, and ``s(region)`` on a graph."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bayesq.domains import Domain, Graph, Grid, Points
from bayesq.domains.axis import Axis
from bayesq.model.extension import ExtendedDomain
from bayesq.regression.columns import convert_to_numbers, find_levels, is_categorical
from bayesq.regression.formula import Expression
from bayesq.regression.linear_terms import Factor, encode_known_levels
from bayesq.regression.priors import EFFECT_SD, Identification, StandardizedSmooth
from bayesq.regression.term import (
    Term,
    TermContext,
    build_single_entry_rows,
    format_axis_name,
    format_function_name,
)
from bayesq.specification.concepts import smooth
from bayesq.specification.statements import And, Concept, Statement
from bayesq.validation import Floats, Indices, require_type

# Per axis, by the number of axes. Linear interpolation between 50 nodes misses a sine of two
# periods by under 1% of its amplitude; the others keep the grid near 500 nodes.
DEFAULT_NODE_COUNTS = {1: 50, 2: 20, 3: 8}
# Values within this fraction of the range count once, which bounds the condition number. It is
# irrational, so that no round value lies on a boundary and changes its side with the units.
_RESOLUTION = 1 / (1000 * np.pi)
# Beyond the fitted range one axis continues evenly for this many cells, so that periodic concepts
# stay resolved, and then geometrically. Several axes double their cells at once, and always at
# least six times: a thin plate depends on its boundary, which must not move with the rows.
_EVEN_CELL_COUNT, _CELL_GROWTH, _MIN_DOUBLINGS = 1000, 1.2, 6


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SmoothTerm(Term):
    """A function of ``covariates``: one for each level of ``by``, or times its numbers."""

    kind = "smooth"
    covariates: tuple[Expression, ...]
    by: Factor | None

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.covariates if self.by is None else (*self.covariates, self.by.expression)

    @property
    def is_centered(self) -> bool:
        """Whether its mean over the fitted rows is zero."""
        return any(isinstance(s, Identification) and s.means.shape[0] for s in self.prior.conjuncts)

    def build_rows(self, table: pd.DataFrame) -> tuple[sparse.csr_array, ExtendedDomain | None]:
        columns, extended = self.read_positions(table), None
        if isinstance(self.domain, Grid) and self.domain.mask is None:
            extended = _extend_grid(self.domain, self._encode_positions(self.domain, columns))
        elif isinstance(self.domain, Points):
            extended = _extend_points(self.domain, np.column_stack(columns))
        matrix = self.interpolate_positions(extended.domain if extended else self.domain, columns)
        if self.by is not None and self.by.levels is None:
            factors = self.evaluator.read_numbers(self.by.expression, table)
            matrix = sparse.diags_array(factors, format="csr") @ matrix
        return matrix, extended

    def read_positions(self, table: pd.DataFrame) -> list[Any]:
        """One column for each axis. The levels of ``by`` come first, as indices."""
        columns: list[Any] = [self.evaluator.read_values(x, table) for x in self.covariates]
        if self.by is None or self.by.levels is None:
            return columns
        labels = self.evaluator.read_values(self.by.expression, table)
        return [encode_known_levels(labels, self.by.levels, self.by.expression), *columns]

    def interpolate_positions(self, domain: Domain, columns: list[Any]) -> sparse.csr_array:
        """The rows that read a function on ``domain`` at the positions ``columns``."""
        if isinstance(domain, Grid):
            return domain.build_interpolation_matrix(self._encode_positions(domain, columns))
        return domain.interpolation(np.column_stack(columns) if domain.ndim else columns[0])

    def _encode_positions(self, grid: Grid, columns: list[Any]) -> Floats:
        start = len(columns) - len(self.covariates)
        triples = zip(grid.axes[start:], columns[start:], self.covariates, strict=True)
        encoded = [axis.encode_positions(column, x.text) for axis, column, x in triples]
        return np.column_stack([*columns[:start], *encoded]).astype(float)


def build_smooth_term(call: Expression, context: TermContext) -> SmoothTerm:
    """The term of one ``s(...)``, centered over the rows.

    It is not centered if it multiplies a number, or if it has the user's concept and no other term
    carries the level.
    """
    if not call.operands or not set(call.keywords) <= {"by", "k"}:
        raise ValueError(
            f"{call} is no valid term: s takes covariates, by= and k=, as in s(x, by=g, k=100). "
            "For a cyclic or graph term use domains=, and for another penalty priors=."
        )
    by = None
    if (expression := call.keywords.get("by")) is not None:
        values = context.evaluator.read_values(expression, context.table)
        by = Factor(expression, find_levels(values) if is_categorical(values) else None)
    arguments = [*map(str, call.operands), *([f"by={by.expression}"] if by else [])]
    label = format_function_name(f"{context.prefix}s({', '.join(arguments)})")
    term = SmoothTerm(
        label=label,
        names=(label,),
        domain=_build_domain(call, label, by, context),
        prior=And(()),
        evaluator=context.evaluator,
        covariates=call.operands,
        by=by,
    )
    columns = term.read_positions(context.table)
    rows, scale = term.interpolate_positions(term.domain, columns), context.scale
    has_own_concept = context.priors.has_own_concept(label)
    if by is not None and by.levels is None:
        factors = context.evaluator.read_numbers(by.expression, context.table)
        means, scale = rows[:0], scale / (np.sqrt(np.mean(factors**2)) or 1.0)
    elif has_own_concept and not context.has_intercept:
        means = rows[:0]
    else:
        codes = np.zeros(rows.shape[0], np.intp) if by is None else columns[0]
        averaging = build_single_entry_rows(codes, 1 / np.bincount(codes)[codes], codes.max() + 1)
        means = sparse.csr_array(averaging.T @ rows)
    prior = context.priors.build_prior(label, lambda: _build_default(term, scale, context))
    if means.shape[0] or not has_own_concept:
        sizes = term.domain.cell_sizes
        fractions = sizes / np.bincount(term.domain.components, sizes).mean()
        prior &= Identification(means, None if has_own_concept else EFFECT_SD * scale, fractions)
    return replace(term, prior=prior)


def _build_default(term: SmoothTerm, scale: float, context: TermContext) -> Statement:
    """A second-order random walk or thin plate on a grid, and ICAR on a graph."""
    domain, sd = term.domain, context.priors.build_scale(f"{term.label}_sd", scale)
    if isinstance(domain, Graph):
        return smooth(order=1, sd=sd)
    axes = domain.axes if isinstance(domain, Grid) else ()
    continuous = [axis for axis in axes if axis.graph is None]
    if not continuous or any(axis.graph is not None and not axis.is_categorical for axis in axes):
        raise ValueError(
            f"{term.label} has no default prior on {domain!r}; give one in priors, such as "
            "bq.kernel(...) on Points or bq.Separable(...) on a graph axis."
        )
    spans = tuple(float(np.ptp(axis.edges)) for axis in continuous)
    return Concept(StandardizedSmooth(sd, spans))


def _build_domain(call: Expression, label: str, by: Factor | None, context: TermContext) -> Domain:
    """The user's or the default domain, after an axis for the levels of ``by``."""
    if label in context.domains:
        if "k" in call.keywords:
            raise ValueError(f"{call} has both k and an entry in domains; drop one.")
        domain = _validate_domain(context.domains.get(label), label, call.operands)
    else:
        domain = _build_default_grid(call, context)
    if by is None or by.levels is None:
        return domain
    if not isinstance(domain, Grid):
        raise TypeError(f"domains[{label!r}] must be a Grid; its axis may be a Graph.")
    axes = {format_axis_name(by.expression.text): pd.Categorical(by.levels)}
    mask = None if domain.mask is None else np.stack([domain.mask] * len(by.levels))
    return _rebuild_grid(domain, axes | {a.name: a.graph or a.labels for a in domain.axes}, mask)


def _validate_domain(domain: Any, label: str, covariates: tuple[Expression, ...]) -> Domain:
    """The user's domain, if it has an axis for each covariate, in their order."""
    require_type(domain, Domain, f"domains[{label!r}]", "bq.Grid(x=...)")
    names = [x.text for x in covariates]
    own = list(domain.names if isinstance(domain, Points) else domain.dims)
    if len(own) != len(names) or any(
        a != b and a in names for a, b in zip(own, names, strict=True)
    ):
        raise ValueError(
            f"domains[{label!r}] has the axes {own}, but needs {names}, in that order."
        )
    return domain


def _build_default_grid(call: Expression, context: TermContext) -> Grid:
    """A grid that spans the observed values of each covariate."""
    if (axis_count := len(call.operands)) not in DEFAULT_NODE_COUNTS:
        raise ValueError(f"{call} has more than three covariates; give Points in domains instead.")
    count = DEFAULT_NODE_COUNTS[axis_count]
    if "k" in call.keywords:
        total = call.keywords["k"].value
        if not isinstance(total, int) or total < 3**axis_count:
            raise ValueError(
                f"k in {call} is the number of nodes: an integer of at least {3**axis_count}."
            )
        count = round(total ** (1 / axis_count))
    axes, units = {}, {}
    for expression in call.operands:
        values = context.evaluator.read_values(expression, context.table)
        if is_categorical(values):
            raise TypeError(
                f"{call} needs numbers or dates, but {expression} holds {values.iloc[0]!r}. "
                f"Convert it, write (1|{expression}), or give a Graph of its labels in domains."
            )
        name = format_axis_name(expression.text)
        axes[name] = _select_nodes(values, expression, count, is_even=axis_count > 1)
        units[name] = "1D" if values.dtype.kind == "M" else None
    if len(axes) < axis_count:
        raise ValueError(f"{call} repeats a covariate; list each once.")
    return Grid(**axes, unit=units)


def _select_nodes(values: pd.Series, expression: Expression, count: int, is_even: bool) -> Any:
    """The distinct values if they are few; else nodes halfway between even ones and quantiles."""
    numbers, low, high = convert_to_numbers(values, expression), values.min(), values.max()
    fractions = (numbers - numbers.min()) / (np.ptp(numbers) or 1.0)
    bins = np.rint(fractions / _RESOLUTION).astype(np.intp)
    distinct = pd.Series(fractions).groupby(bins).min().to_numpy(copy=True)
    if len(distinct) < 3 - is_even:
        raise ValueError(
            f"{expression} has {len(distinct)} distinct value{'s' * (len(distinct) > 1)}, too few "
            "for a smooth term; use it as a linear term, or correct its outliers."
        )
    distinct[-1], nodes = 1.0, np.linspace(0, 1, count)
    if not is_even and len(distinct) <= count:
        return pd.Index([*values.groupby(bins).min().iloc[:-1], high])
    if not is_even:
        nodes = np.interp(nodes, (distinct + np.linspace(0, 1, len(distinct))) / 2, distinct)
    if values.dtype.kind != "M":
        return np.append(low + nodes[:-1] * (float(high) - float(low)), high)
    return pd.DatetimeIndex([*(low + (high - low).as_unit("us") * x for x in nodes[:-1]), high])


def _rebuild_grid(grid: Grid, axes: dict[str, Any], mask: Any = None) -> Grid:
    """A grid with these ``axes``, and the periods and units of ``grid``."""
    units = {
        axis.name: f"{scale.months}MS" if scale.months else pd.Timedelta(seconds=scale.unit)
        for axis in grid.axes
        if (scale := axis.time_scale) is not None
    }
    periods = {axis.name: axis.period for axis in grid.axes}
    return Grid(**axes, period=periods, unit=units, mask=mask)


def _extend_grid(grid: Grid, points: Floats) -> ExtendedDomain | None:
    """The grid with nodes added until it holds ``points``; None if it does already."""
    is_inside = [axis.contains(x).all() for axis, x in zip(grid.axes, points.T, strict=True)]
    if all(is_inside):
        return None
    is_line = len(grid.continuous_dims) == 1
    axes: dict[str, Any] = {}
    ranges: list[Indices] = []
    sides: set[str] = set()
    for axis, x in zip(grid.axes, points.T, strict=True):
        axes[axis.name], below = axis.graph or axis.labels, np.zeros(0)
        if axis.graph is None and axis.period is None:
            first, last = axis.points[[0, -1]]
            outside = x[~axis.contains(x)]
            below = first - _list_offsets(axis, first - outside.min(initial=first), is_line)[::-1]
            above = last + _list_offsets(axis, outside.max(initial=last) - last, is_line)
            sides |= {side for side, new in [("below", below), ("above", above)] if len(new)}
            lower, upper = (pd.Index(axis.decode_positions(new)) for new in (below, above))
            axes[axis.name] = lower.append([pd.Index(axis.labels), upper])
        ranges.append(len(below) + np.arange(len(axis)))
    extended = _rebuild_grid(grid, axes)
    known = np.ravel_multi_index(np.ix_(*ranges), extended.shape).ravel()
    return ExtendedDomain(extended, known, frozenset(sides))


def _extend_points(domain: Points, positions: Floats) -> ExtendedDomain | None:
    """The sites with those of ``positions`` appended that are new; None if there are none."""
    points, nodes = domain.match_positions(positions)
    if not len(sites := np.unique(points[nodes < 0], axis=0)):
        return None
    keys = frozenset(["sites", sites.tobytes()])
    return ExtendedDomain(domain.append_sites(sites), np.arange(domain.size), keys)


def _list_offsets(axis: Axis, distance: float, is_line: bool) -> Floats:
    """The distances of new nodes from the end of ``axis``, which reach at least ``distance``."""
    step = np.ptp(axis.points) / max(len(axis) - 1, 1) or 1.0
    even_count, growth = (max(_EVEN_CELL_COUNT, len(axis)), _CELL_GROWTH) if is_line else (1, 2.0)
    offsets = [0.0]
    while offsets[-1] < distance or (not is_line and len(offsets) <= _MIN_DOUBLINGS):
        step *= growth if len(offsets) > even_count else 1
        offsets.append(offsets[-1] + step)
    return np.array(offsets[1:])
