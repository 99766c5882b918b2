"""Further modes by crossover, where separate regions of the function are multimodal.

With ``n`` bimodal regions there are ``2ⁿ`` modes, of which random starts find a few. Each mode of
relevant weight therefore takes a segment of another mode as a new start, as in a genetic
algorithm, until no new mode appears or the number of optimizations is exhausted.
"""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from bayesq.inference.laplace.approximation import (
    ComponentMode,
    LaplaceMixture,
    build_component_mode,
)
from bayesq.inference.laplace.continuation import LocalOptimizer
from bayesq.inference.laplace.objective import LogDensityObjective
from bayesq.inference.laplace.tracking import MaximaSearch
from bayesq.inference.modes.support import embed_component
from bayesq.model.conditional import ConditionalModel
from bayesq.validation import Floats

MAX_CROSSOVER_RUNS = 128  # local optimizations for one component
_MAX_MODES_WITHOUT_CROSSOVER = 2  # two bimodal regions already give four modes
_MIN_MODE_WEIGHT = 1e-3  # of a parent
_MAX_LATE_WEIGHT = 1e-2  # of the modes first found in the second half of the runs
_MAX_UNPRODUCTIVE_RUNS = 3  # in a row for one parent; offspring are tried by decreasing density
_MAX_SEGMENTS = 48  # of each kind for one parent; bounds the number of density evaluations
_MIN_RELATIVE_DIFFERENCE = 0.25  # of the largest difference between two modes


def add_crossover_modes(mixture: LaplaceMixture) -> tuple[LaplaceMixture, bool]:
    """The mixture with the modes that crossover finds, and whether the search converged."""
    by_component: dict[tuple[int, int], list[ComponentMode]] = {}
    for mode in mixture.modes:
        by_component.setdefault((mode.group, mode.component), []).append(mode)
    modes, late_log_masses = list(mixture.modes), [-np.inf]
    for (group, _), known in by_component.items():
        if len(known) > _MAX_MODES_WITHOUT_CROSSOVER and not any(m.is_singular for m in known):
            population = _ModePopulation(mixture.models[group], known)
            late_log_masses += population.run_crossover(mixture.log_mass)
            modes += population.modes[len(known) :]
    mixture = replace(mixture, modes=modes)
    return mixture, bool(logsumexp(late_log_masses) < mixture.log_mass + np.log(_MAX_LATE_WEIGHT))


class _ModePopulation:
    """The known modes of one component."""

    def __init__(self, model: ConditionalModel, known: list[ComponentMode]) -> None:
        self.modes, self.embedding = list(known), embed_component(model, known[0].component)
        self.objective = LogDensityObjective((model.select_components([known[0].component]),))
        self.search = MaximaSearch(LocalOptimizer(self.objective))
        for mode in known:
            self.search.run_from(mode.latent)
        self.search.run_count = 0
        self.node_count = model.group_model.group.gaussian.domain.size
        self.tried: list[Floats] = []

    def run_crossover(self, log_total: float) -> list[float]:
        """Cross the modes, best first. Without convergence, return the late modes' log masses."""
        done: set[ComponentMode] = set()
        late: list[float] = []
        while self.search.run_count < MAX_CROSSOVER_RUNS:
            threshold = max(log_total, logsumexp([m.log_mass for m in self.modes])) + np.log(
                _MIN_MODE_WEIGHT
            )
            best = max(self.modes, key=lambda mode: mode.log_density)
            pending = [
                m for m in self.modes if m not in done and (m.log_mass > threshold or m is best)
            ]
            if not pending:
                return []
            parent, unproductive_count = max(pending, key=lambda mode: mode.log_density), 0
            for function, latent in self._build_offspring(parent):
                new = self._optimize_offspring(function, latent)
                if self.search.run_count > MAX_CROSSOVER_RUNS / 2:
                    late += [mode.log_mass for mode in new]
                is_productive = any(mode.log_mass > threshold for mode in new)
                unproductive_count = 0 if is_productive else unproductive_count + 1
                is_better = any(mode.log_density > best.log_density + 1e-6 for mode in new)
                is_exhausted = self.search.run_count >= MAX_CROSSOVER_RUNS
                if is_better or is_exhausted or unproductive_count == _MAX_UNPRODUCTIVE_RUNS:
                    break
            done.add(parent)
        return late

    def _optimize_offspring(self, function: Floats, latent: Floats) -> list[ComponentMode]:
        """Add and return the new modes that are reached from ``latent``."""
        known_count, first = len(self.search.maxima), self.modes[0]
        self.tried.append(function)
        self.search.run_from(latent)
        new = [
            build_component_mode(first.group, first.component, p)
            for p in self.search.maxima[known_count:]
        ]
        self.modes += new
        return new

    def _build_offspring(self, parent: ComponentMode) -> list[tuple[Floats, Floats]]:
        """The parent with a segment of another mode, as function and latent vector; best first."""
        functions = np.array([mode.state[: self.node_count] for mode in self.modes])
        own = parent.state[: self.node_count]
        min_difference = _MIN_RELATIVE_DIFFERENCE * np.abs(functions - own).max()
        seen, offspring = np.array([*functions, *self.tried]), []
        for other, segment in _find_differing_segments(functions - own, min_difference):
            function = own.copy()
            function[segment] = functions[other, segment]
            if np.abs(seen - function).max(axis=1).min() > min_difference:
                offspring.append((function, self.embedding.project_function(function)))
        with np.errstate(all="ignore"):
            values = np.array([self.objective.compute_value(latent) for _, latent in offspring])
        return [offspring[index] for index in np.argsort(-values) if np.isfinite(values[index])]


def _find_differing_segments(differences: Floats, min_difference: float) -> list[tuple[int, slice]]:
    """Single nodes and runs of nodes at which another mode differs, with that mode's index."""
    runs: dict[tuple[int, int, bool], int] = {}
    nodes: dict[tuple[int, int, bool], int] = {}
    for other, difference in enumerate(differences):
        differs = np.abs(difference) > min_difference
        ends = np.flatnonzero(np.diff(differs, prepend=False, append=False)).reshape(-1, 2)
        for start, end in ends[:_MAX_SEGMENTS]:
            if end - start > 1:
                runs.setdefault((start, end, difference[start] > 0), other)
        for node in np.flatnonzero(differs)[:_MAX_SEGMENTS]:
            nodes.setdefault((node, node + 1, difference[node] > 0), other)
    return [
        (other, slice(start, end))
        for kind in (nodes, runs)
        for (start, end, _), other in list(kind.items())[:_MAX_SEGMENTS]
    ]
