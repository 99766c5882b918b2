"""Splits of one series or table at a forecast origin.

Tashman 2000, "Out-of-sample tests of forecasting accuracy: an analysis and review".
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesq.analysis.recorded_outcomes import evaluate_on_curve
from bayesq.decisions import Decision
from bayesq.decisions.erm.examples import concatenate_answers, get_answer_scale
from bayesq.domains import DisjointUnion, Domain, Grid
from bayesq.domains.dates import as_dates, has_dates, localize_dates
from bayesq.model.functional import Functional
from bayesq.model.layout import FUNCTION, get_state_size
from bayesq.regression import Regression
from bayesq.specification import Problem, Question, value
from bayesq.specification.replacement import replace_observations
from bayesq.symbolic.hyperparameters import draw_unknowns
from bayesq.symbolic.unknowns import find_unknowns
from bayesq.validation import Floats, Indices, Mask, as_floats, is_default_index

# Two questions are equal if they agree on this many random functions. Two different entries that
# are each constant on half of all functions agree with probability 4⁻¹² < 1e-7.
_PROBE_COUNT = 12
_KEY_BITS = 36  # of a float's 53, so that rounding errors do not separate equal questions


@dataclass(frozen=True, eq=False)
class SeriesSplitter:
    """Splits the answers of a problem along the grid axis ``time``."""

    problem: Problem
    time: str

    @classmethod
    def from_problem(cls, problem: Problem, time: Hashable | None) -> Self:
        """Take the axis ``time``; by default the only axis of dates, or else of numbers."""
        axes = [
            grid.axes[dim]
            for grid in _list_domains(problem.domain)
            if isinstance(grid, Grid)
            for dim in grid.continuous_dims
            if grid.axes[dim].period is None
        ]
        names = list(dict.fromkeys(axis.name for axis in axes))
        if time is None:
            dated = {axis.name for axis in axes if axis.time_scale is not None}
            time = next(iter(options)) if len(options := dated or set(names)) == 1 else None
        if time not in names:
            raise ValueError(
                f"origins need a Grid axis of numbers or dates without a period. Those of this "
                f"problem are {names}; name one with time=..., not {time!r}."
            )
        return cls(problem, str(time))

    def select_past(self, origin: Any) -> Problem:
        """Return the problem with the answers up to and including ``origin``."""
        answers = self.problem.answers
        ys = [np.where(self._find_later(a.functional, origin), np.nan, a.y) for a in answers]
        return replace_observations(self.problem, ys)

    def find_outcomes(self, origin: Any, decision: Decision) -> Floats:
        """Return the later answers to each of the decision's questions, one column for each."""
        problem = self.problem
        measurement = decision.build_measurement(problem.domain)
        is_later = np.concatenate([self._find_later(a.functional, origin) for a in problem.answers])
        data_scales = [get_answer_scale(a.measurement, decision.loss) for a in problem.answers]
        y, scales = concatenate_answers(problem)[is_later], np.concatenate(data_scales)[is_later]
        keys, scale = self._answer_keys[is_later], get_answer_scale(measurement, decision.loss)
        entries, rows = _match_rows(self._compute_keys(measurement.functional), keys)
        if len(entries):
            if measurement.device.is_discrete and not np.allclose(scale[entries], scales[rows]):
                raise ValueError(
                    f"At origin {origin}, the exposure or trials of the decision's device differ "
                    "from those of the answers that score it. Give it the same."
                )
            ratios = scale[entries] / np.where(scales[rows] > 0, scales[rows], np.nan)
            return _tabulate_outcomes(entries, y[rows] * ratios, measurement.size)
        # A total or a maximum is computed from the readings of single nodes.
        for is_exponential, node_keys in zip((False, True), self._node_keys, strict=True):
            nodes, rows = _match_rows(node_keys, keys)
            if len(rows := rows[scales[rows] > 0]) == len(nodes) > 0:
                curve = _average_outcomes(nodes, y[rows] / scales[rows], problem.domain.size)
                return evaluate_on_curve(measurement.functional, curve, is_exponential) * scale
        return np.full(measurement.size, np.nan)

    def _find_later(self, functional: Functional, origin: Any) -> Mask:
        """Whether each answer depends on the function after ``origin``, except by interpolation."""
        if FUNCTION not in functional.terms:
            return np.zeros(functional.size, bool)
        domain, labels = self.problem.domain, functional.labels
        delays = [self._compute_delays(d, d.coordinates, origin) for d in _list_domains(domain)]
        is_beyond_cell = [x > x[x >= 0].min(initial=np.inf) for x in delays]
        is_later, is_certainly_later = (
            functional.dependence @ (abs(functional.terms[FUNCTION]) @ np.concatenate(mask)) > 0
            for mask in ([x > 0 for x in delays], is_beyond_cell)
        )
        if labels.positions is None or labels.sizes is not None:
            return is_later
        is_read_later = self._compute_delays(labels.domain or domain, labels.positions, origin) > 0
        return is_certainly_later | is_read_later

    def _compute_delays(self, domain: Domain, points: Floats, origin: Any) -> Floats:
        """Return the time from ``origin`` to each point; minus infinity without that axis."""
        if not isinstance(domain, Grid) or self.time not in domain.dims:
            return np.full(len(points), -np.inf)
        axis = domain.axes[dim := domain.dims.index(self.time)]
        delays = points[:, dim] - axis.encode_positions([origin], "origins")
        return np.where(abs(delays) <= axis.relative_tolerance * abs(points[:, dim]), 0, delays)

    @cached_property
    def _probes(self) -> Floats:
        """Random states, on which equal questions have equal answers."""
        size = get_state_size(self.problem.form.layout)
        return np.random.default_rng(0).standard_normal((_PROBE_COUNT, size))

    @cached_property
    def _answer_keys(self) -> pd.DataFrame:
        """The keys of the data's questions."""
        keys = [self._compute_keys(answers.functional) for answers in self.problem.answers]
        return pd.concat(keys, ignore_index=True)

    @cached_property
    def _node_keys(self) -> list[pd.DataFrame]:
        """The keys of ``value()`` and of ``value().exp()``."""
        functions = self._probes[:, self.problem.form.layout[FUNCTION]]
        return [_round_keys(functions), _round_keys(np.exp(functions))]

    def _compute_keys(self, functional: Functional) -> pd.DataFrame:
        """Return a row for each entry that identifies its question, with any link."""
        unknowns = [] if functional.is_linear else find_unknowns([functional.build_graph()[1]])
        draws = draw_unknowns(unknowns, {}, 1, np.random.default_rng(0))
        with np.errstate(all="ignore"):
            values = functional.evaluate_states(self._probes, self.problem.form.layout, draws)
        return _round_keys(values)

    def __getstate__(self) -> dict[str, Any]:
        return {"problem": self.problem, "time": self.time}


@dataclass(frozen=True, eq=False)
class TableSplitter:
    """Splits the rows of a regression's table by ``times``, the values of the column ``time``."""

    problem: Regression
    time: Hashable
    times: pd.Index

    @classmethod
    def from_problem(
        cls,
        problem: Regression,
        time: Hashable | None,
        origins: Sequence[Any],
        decisions: Sequence[Decision],
    ) -> Self:
        """Take the column ``time``; by default the one in which decisions follow their origins."""
        table = problem.table
        levels = map(table.index.get_level_values, range(table.index.nlevels))
        columns = {"index" if x.name is None else x.name: x for x in levels} | dict(table.items())
        if time is not None:
            if time not in columns:
                raise ValueError(f"time must be one of {list(columns)}, not {time!r}.")
            return cls(problem, time, _parse_times(columns[time], str(time)))
        candidates = [
            cls(problem, name, _parse_times(column, str(name)))
            for name, column in columns.items()
            if not column.hasnans
            and (has_dates(column) if has_dates(origins) else column.dtype.kind in "iuf")
        ]
        rows = [_match_table(table, _find_table(decision))[1] for decision in decisions]
        candidates = [each for each in candidates if each._is_consistent(origins, rows)]
        if len(candidates) > 1:  # an unnamed index is the last resort
            candidates = [each for each in candidates if each.time != "index"]
        if not candidates or not all(each.times.equals(candidates[0].times) for each in candidates):
            raise ValueError(
                "Name the column that origins refer to with time=.... Those in which each "
                f"decision's rows follow its origin are {[each.time for each in candidates]}."
            )
        return candidates[0]

    def select_past(self, origin: Any) -> Problem:
        """Return the regression on the rows up to and including ``origin``, with its own priors."""
        if (is_later := self._find_later(origin)).all():
            raise ValueError(f"No row has {self.time} up to {origin}; start origins later.")
        return self.problem.select_rows(~is_later)

    def find_outcomes(self, origin: Any, decision: Decision) -> Floats:
        """Return the later, uncensored responses of the decision's rows, one column for each."""
        problem, frame = self.problem, _find_table(decision)
        entries, rows = _match_table(problem.table, frame)
        if self.time not in frame and not _has_row_labels(problem.table, frame):
            raise ValueError(
                f"The decision's table needs the column {self.time!r} or the index of the "
                "problem's table, to find the responses that score it."
            )
        y = np.where(self._find_later(origin), self._responses, np.nan)[rows]
        if problem.family == "binomial" and not decision.observation_model.is_discrete:
            y = y / vars(problem.build_prediction(problem.table)[1])["trials"][rows]
        if not decision.question.operands:
            return _tabulate_outcomes(entries, y, len(frame))
        functional = _substitute_rows(decision.question).compile_functional(
            Grid(row=range(len(frame)))
        )
        return evaluate_on_curve(functional, _average_outcomes(entries, y, len(frame)))

    @cached_property
    def _responses(self) -> Floats:
        """The response of each row; NaN where it is missing or censored."""
        table, censored = self.problem.table, self.problem.censored
        y = self.problem.read_response(table)
        return y if censored is None else np.where(table[censored] == "none", y, np.nan)

    def _find_later(self, origin: Any) -> Mask:
        if isinstance(self.times, pd.DatetimeIndex):
            return self.times > localize_dates([origin], self.times.tz, "origins")[0]
        return self.times > as_floats(origin, "origins").item()

    def _is_consistent(self, origins: Sequence[Any], rows: Sequence[Indices]) -> bool:
        """Whether each origin has earlier rows, and precedes the ``rows`` of its decision."""
        pairs = zip(map(self._find_later, origins), rows, strict=True)
        return all(is_later[each].all() and not is_later.all() for is_later, each in pairs)


def _list_domains(domain: Domain) -> list[Domain]:
    """Return the domain of each function."""
    return list(domain.domains.values()) if isinstance(domain, DisjointUnion) else [domain]


def _parse_times(column: Any, name: str) -> pd.Index:
    """Return ``column`` as dates or as floats."""
    return as_dates(column, name) if has_dates(column) else pd.Index(as_floats(column, name))


def _round_keys(values: Floats) -> pd.DataFrame:
    """Return a row for each column of ``values``, rounded to `_KEY_BITS`."""
    mantissas, exponents = np.frexp(values.T)
    return pd.DataFrame(np.ldexp(np.rint(mantissas * 2.0**_KEY_BITS), exponents))


def _iterate_leaves(question: Question) -> Iterator[Question]:
    """Yield the operands that have no operands."""
    for operand in question.operands:
        yield from _iterate_leaves(operand)
    if not question.operands:
        yield question


def _find_table(decision: Decision) -> pd.DataFrame:
    """Return the rows whose responses the decision concerns."""
    first, *others = (next(iter(q.arguments), None) for q in _iterate_leaves(decision.question))
    if not isinstance(first, pd.DataFrame) or not all(map(first.equals, others)):
        raise ValueError(
            f"Responses cannot score a decision about {decision.question}. Ask about the rows of "
            "one table, as problem.build_decision(rows, loss) does."
        )
    return first


def _substitute_rows(question: Question) -> Question:
    """Return ``question`` with ``value()`` in place of the responses."""
    operands = tuple(map(_substitute_rows, question.operands))
    return replace(question, operands=operands) if operands else value()


def _has_row_labels(table: pd.DataFrame, frame: pd.DataFrame) -> bool:
    """Whether the index of ``frame`` refers to rows of ``table``."""
    return not is_default_index(frame.index) and bool(frame.index.isin(table.index).all())


def _match_table(table: pd.DataFrame, frame: pd.DataFrame) -> tuple[Indices, Indices]:
    """Return the pairs of rows of ``frame`` and ``table`` that agree in all that they share."""
    shared, has_labels = frame.columns.intersection(table.columns), _has_row_labels(table, frame)
    keys = [each[shared].set_axis(range(len(shared)), axis=1) for each in (frame, table)]
    if has_labels:
        keys = [each.assign(label=each.index.to_flat_index()) for each in keys]
    return _match_rows(*keys)


def _match_rows(left: pd.DataFrame, right: pd.DataFrame) -> tuple[Indices, Indices]:
    """Return the positions of all pairs of equal rows."""
    if not len(columns := list(left.columns)):
        return np.zeros(0, int), np.zeros(0, int)
    numbered = (each.reset_index(drop=True).reset_index(names="row") for each in (left, right))
    pairs = pd.merge(*numbered, on=columns)
    return pairs["row_x"].to_numpy(), pairs["row_y"].to_numpy()


def _tabulate_outcomes(entries: Indices, y: Floats, size: int) -> Floats:
    """Return ``y`` in the columns ``entries``, with a row for each repeat and NaN elsewhere."""
    repeats = pd.Series(entries).groupby(entries).cumcount().to_numpy()
    outcomes = np.full((repeats.max(initial=0) + 1, size), np.nan)
    outcomes[repeats, entries] = y
    return outcomes


def _average_outcomes(entries: Indices, y: Floats, size: int) -> Floats:
    """Return the mean of ``y`` for each of ``size`` entries; NaN where there is none."""
    return pd.Series(y).groupby(entries).mean().reindex(range(size)).to_numpy()
