"""Sweeping a parameter: from problems to curves, and from curves to the diagram."""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from itertools import combinations
from typing import Any

import numpy as np
from scipy import optimize

from bayesq.analysis.phases.continuation import Continuation
from bayesq.analysis.phases.curves import CurvePoint
from bayesq.analysis.phases.diagram import Branch, PhaseDiagram
from bayesq.analysis.phases.equations import (
    CoordinateFrame,
    Density,
    FrameEquations,
    InterpolatedEquations,
    MixtureEquations,
)
from bayesq.errors import ConvergenceError, NotApplicableError, SizeLimitError
from bayesq.inference.map_estimate import find_map
from bayesq.specification import Problem
from bayesq.validation import Floats, Seed, as_floats, as_positive, create_generator, require_type

MAX_VALUES = 10_000  # each builds and solves a problem
MAX_ELEMENTS = 100_000_000  # values times nodes
MODE_SEARCH_COUNT = 7  # values at which all modes are sought afresh
_MAX_PAIRED_MODES = 8  # modes between which saddles are sought: 28 line searches


def phase_diagram(
    problem: Problem | Callable[[float], Problem], beta: Any, *, random_seed: Seed = None
) -> PhaseDiagram:
    """Every branch of modes and saddles over a range of temperatures, or of any other parameter.

    Branches are followed through their folds and pitchforks, and the critical values are the
    roots of the lowest curvature, so they do not depend on the spacing of ``beta``.

    Parameters
    ----------
    problem : Problem or callable
        A problem, whose ``beta`` is swept, or a function from one number to a problem. The density
        must be smooth and hold no unknowns.
    beta : array-like
        The values of ``beta``, or of the function's argument. The function is also called between
        them.
    random_seed : int or Generator, optional
        For Bayes means and entropies that need sampling.

    Examples
    --------
    >>> prior = bq.independent(1).around(1) | bq.independent(1).around(-1)
    >>> def read(a):
    ...     return bq.Problem(bq.Grid(x=[0]), prior, bq.value(0).observed(a, noise=1), beta=6)
    >>> bq.phase_diagram(read(0.1), [1, 2, 3, 4]).critical.round(4)
    array([2.7445])
    >>> bq.phase_diagram(read, [-1, 0, 1]).critical.round(4)
    array([-0.4344,  0.4344])
    """
    seed = int(create_generator(random_seed).integers(2**63))
    sweep = Sweep(problem, beta)
    tracer = Continuation(sweep.grid)
    for point in sweep.find_initial_points():
        tracer.add_curves(point)
        if tracer.failure is not None:
            raise ConvergenceError(
                f"A branch could not be followed past {sweep.name} = "
                f"{sweep.compute_parameter(tracer.failure.t):.6g}. The density may have a kink or "
                "a ridge of modes there, or the problem may be discontinuous or improper. Narrow "
                "the range, or use smooth factors."
            )
    return _assemble_diagram(sweep, tracer, seed)


class Sweep:
    """The equations as a function of ``t``, which runs from 0 to 1 over the requested values."""

    def __init__(self, problem: Problem | Callable[[float], Problem], values: Any) -> None:
        if callable(problem):
            self.name, self._make = _get_parameter_name(problem), problem
        else:
            require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
            self.name, self._make = "beta", partial(_replace_beta, problem)
            as_positive(values, "beta")
        self.values = _validate_values(values, self.name)
        self._is_log = 0 < 5 * self.values[0] < self.values[-1]
        self._scaled = np.log(self.values) if self._is_log else self.values
        self.grid = (self._scaled - self._scaled[0]) / np.ptp(self._scaled)
        self._requested = dict(zip(self.grid.tolist(), self.values.tolist(), strict=True))
        self.domain = self._build_problem(0.0).domain
        if len(self.values) * self.domain.size > MAX_ELEMENTS:
            raise SizeLimitError(f"Values times nodes may be at most {MAX_ELEMENTS:,}; use fewer.")
        if self.name in self.domain.dims:
            raise ValueError(f"The parameter and an axis are both named {self.name!r}; rename one.")
        self._frame: CoordinateFrame | None = None
        self._ends: tuple[FrameEquations, FrameEquations] | None = (
            None  # if all the others are their blends
        )
        # Branches pass the same values of t, and a step comes back to its own few.
        self.equations = lru_cache(int(np.clip(1e6 / self.domain.size, 8, 500)))(
            self._build_equations
        )

    def compute_parameter(self, t: float) -> float:
        """The parameter's value."""
        scaled = self._scaled[0] + t * np.ptp(self._scaled)
        return self._requested.get(t, float(np.exp(scaled) if self._is_log else scaled))

    @cached_property
    def problems(self) -> dict[float, Problem]:
        """Those of the requested values, by ``t``."""
        return {t: self._build_problem(t) for t in self.grid.tolist()}

    def get_problem(self, t: float) -> Problem:
        """The problem there."""
        return self.problems[t] if t in self.problems else self._build_problem(t)

    def _build_problem(self, t: float) -> Problem:
        """Return the problem at the scaled parameter ``t``."""
        problem = self._make(self.compute_parameter(t))
        require_type(problem, Problem, "The function's result", "bq.Problem(domain, prior, data)")
        if t and not np.array_equal(problem.domain.nodes, self.domain.nodes):
            raise ValueError("All the problems of a phase diagram must have the same domain.")
        return problem

    def find_initial_points(self) -> Iterator[CurvePoint]:
        """The modes at some of the requested values, then the saddles between them."""
        locations = np.unique(
            np.linspace(0, len(self.grid) - 1, MODE_SEARCH_COUNT).round().astype(int)
        )
        densities = {t: Density(self.get_problem(t)) for t in self.grid[locations].tolist()}
        states = {t: [m.state for m in find_map(d.problem).modes] for t, d in densities.items()}
        if not all(density.is_mixture for density in densities.values()):
            most_modal_t = max(reversed(states), key=lambda t: len(states[t]))
            all_states = [state for each in states.values() for state in each]
            self._frame = CoordinateFrame.from_modes(
                densities[most_modal_t], states[most_modal_t][0], all_states
            )
            self._ends = self._find_linear_endpoints(self._frame, states[most_modal_t])
        modes = {t: [self._correct_mode(t, state) for state in each] for t, each in states.items()}
        if len({len(point.x) for each in modes.values() for point in each}) > 1:
            raise ValueError("An alternative's weight is zero in part of the range; narrow it.")
        for each in modes.values():
            yield from each
        for each in modes.values():
            for first, second in combinations(each[:_MAX_PAIRED_MODES], 2):
                if saddle := self._minimize_on_segment(first, second).apply_corrector():
                    yield saddle

    def _find_linear_endpoints(
        self, frame: CoordinateFrame, modes: list[Floats]
    ) -> tuple[FrameEquations, FrameEquations] | None:
        """A log density that is linear in the parameter, as in a strength, needs only its ends."""

        def build_equations(t: float) -> FrameEquations:
            """Return the equations at ``t`` in the coordinates of ``frame``."""
            return FrameEquations(Density(self.get_problem(t)), frame)

        ends = build_equations(0.0), build_equations(1.0)
        random_point = np.random.default_rng(0).normal(
            0, frame.axes.shape[1] ** -0.5, len(frame.axes.T)
        )
        probes = [random_point, *map(ends[0].compute_coordinates, modes[:2])]
        locations = [np.exp(-1), *self.grid[1:-1].tolist()]
        is_linear = all(
            InterpolatedEquations(*ends, self._compute_fraction(t)).is_equal(
                build_equations(t), probes
            )
            for t in locations
        )
        return ends if is_linear else None

    def _compute_fraction(self, t: float) -> float:
        """Return the parameter's linear position within its range."""
        return float((self.compute_parameter(t) - self.values[0]) / np.ptp(self.values))

    def _build_equations(
        self, t: float
    ) -> MixtureEquations | FrameEquations | InterpolatedEquations:
        """Return the stationarity equations at the scaled parameter ``t``."""
        if self._ends is not None:
            return InterpolatedEquations(*self._ends, self._compute_fraction(t))
        density = Density(self.get_problem(t))
        return (
            MixtureEquations(density)
            if self._frame is None
            else FrameEquations(density, self._frame)
        )

    def _correct_mode(self, t: float, state: Floats) -> CurvePoint:
        """Refine a mode to the accuracy of the continuation."""
        x = np.append(self.equations(t).compute_coordinates(state), t)
        if (mode := CurvePoint(self.equations, x).apply_corrector()) is None:
            raise NotApplicableError(
                f"At {self.name} = {self.compute_parameter(t):.6g} the density is not "
                "differentiable at a mode, as with abs, max or the Zadeh logic. A phase diagram "
                "needs a smooth density."
            )
        return mode

    def _minimize_on_segment(self, first: CurvePoint, second: CurvePoint) -> CurvePoint:
        """Return the point of lowest density between two modes, as a start for a saddle."""
        equations, offset = self.equations(first.t), second.x - first.x
        lowest = optimize.minimize_scalar(
            lambda fraction: equations.compute_log_density(first.v + fraction * offset[:-1]),
            bounds=(0, 1),
            options={"xatol": 1e-9},
        )
        return CurvePoint(self.equations, first.x + lowest.x * offset)


def _replace_beta(problem: Problem, beta: float) -> Problem:
    """Return the problem at the inverse temperature ``beta``."""
    return copy.replace(problem, beta=beta)


def _get_parameter_name(function: Callable[..., Any]) -> str:
    """Return the name of the function's first argument."""
    return next(iter(inspect.signature(function).parameters), "parameter")


def _validate_values(values: Any, name: str) -> Floats:
    """Return the distinct values of the parameter."""
    distinct = np.unique(as_floats(values, name))
    if not 2 <= len(distinct) <= MAX_VALUES:
        raise ValueError(
            f"{name} needs two or more different values, and at most {MAX_VALUES:,}, such as "
            f"np.geomspace(0.1, 10, 50); it has {len(distinct):,}."
        )
    return distinct


def _assemble_diagram(sweep: Sweep, tracer: Continuation, seed: int) -> PhaseDiagram:
    """Convert the traced curves to a `PhaseDiagram`."""

    def label_values(points: list[CurvePoint]) -> Any:
        """Return the points' functions, labeled by the parameter."""
        functions = [sweep.equations(point.t).compute_function(point.v) for point in points]
        locations = {sweep.name: np.array([sweep.compute_parameter(point.t) for point in points])}
        return sweep.domain.label_values(np.reshape(functions, (-1, sweep.domain.size)), locations)

    def build_branch(points: list[CurvePoint], stable: bool) -> Branch:
        """Return the `Branch` of consecutive points."""
        logs = [sweep.equations(point.t).compute_log_density(point.v) for point in points]
        values = label_values(points)
        return Branch(values[sweep.name].to_numpy(), values, np.array(logs), stable)

    branches = [build_branch(*piece) for piece in tracer.split_branches()]
    critical = sorted(tracer.critical, key=lambda each: each.point.t)
    return PhaseDiagram(
        name=sweep.name,
        values=sweep.values,
        problems=tuple(sweep.problems.values()),
        branches=tuple(sorted(branches, key=lambda each: (not each.stable, each.parameter[0]))),
        critical_points=label_values([each.point for each in critical]),
        kinds=tuple(each.kind for each in critical),
        seed=seed,
    )
