"""From the modes of each alternative to the modes of their sum."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesq.errors import ConvergenceError
from bayesq.inference.laplace.approximation import ComponentMode, LaplaceMixture
from bayesq.inference.laplace.continuation import (
    FINAL_BARRIER_WEIGHT,
    LocalOptimizer,
    StationaryPoint,
    anneal_objective,
)
from bayesq.inference.laplace.tracking import MaximaSearch
from bayesq.inference.modes.gaussian_mixture import ISOLATION_TOLERANCE, find_gaussian_mixture_modes
from bayesq.inference.modes.support import (
    JointEmbedding,
    SupportGroup,
    build_support_groups,
    get_retained_entries,
    group_by_support,
)
from bayesq.posterior.mode import Mode
from bayesq.specification import Problem
from bayesq.validation import Floats, Indices, Mask

# Each start is one sparse Newton optimization; these limits keep the total near a second.
MAX_MIXTURE_STARTS = 32  # of largest mass, and as many of highest density
_MAX_UNFILTERED_STARTS = 12  # among more, those dominated by another component are skipped
_MAX_AVERAGED_MODES = 4  # whose pairwise midpoints are starts


@dataclass(frozen=True, eq=False)
class CommonSupportMixture:
    """Alternatives that have a common density, with the modes that each has on its own.

    ``mode_components`` gives, for each of the ``component_modes``, its component in ``joint``.
    """

    problem: Problem
    joint: JointEmbedding
    component_modes: list[ComponentMode]
    mode_components: Indices
    log_total: float

    @cached_property
    def alternatives(self) -> Indices:
        """Each component's index in the whole model."""
        return np.concatenate(
            [support_group.source.component_indices for support_group in self.joint.support_groups]
        )

    @cached_property
    def weights(self) -> Floats:
        """The probability of each of the ``component_modes``."""
        return np.exp(
            np.array([component_mode.log_mass for component_mode in self.component_modes])
            - self.log_total
        )

    @cached_property
    def log_densities(self) -> Floats:
        """The log density of the retained entries at each of the ``component_modes``."""
        support_groups = self.joint.support_groups
        log_volumes = np.concatenate(
            [np.full(len(s.components), s.log_marginalized_volume) for s in support_groups]
        )
        if len(support_groups) > 1:
            pairs = zip(self.joint.objective.models, support_groups, strict=True)
            log_volumes = np.concatenate([p.log_scales - s.source.log_scales for p, s in pairs])
        return (
            np.array([component_mode.log_density for component_mode in self.component_modes])
            + log_volumes[self.mode_components]
        )

    @cached_property
    def max_log_densities(self) -> Floats:
        """Each component's highest log density."""
        maxima = np.full(len(self.alternatives), -np.inf)
        np.maximum.at(maxima, self.mode_components, self.log_densities)
        return maxima

    @cached_property
    def modes(self) -> list[Mode]:
        """The modes of the components' sum."""
        if len(self.alternatives) == 1:
            return [
                self._build_mode(
                    component_mode.state,
                    np.array([log_density]),
                    weight,
                    0.0,
                    component_mode.on_bound,
                )
                for component_mode, log_density, weight in zip(
                    self.component_modes, self.log_densities, self.weights, strict=True
                )
            ]
        if (
            len(self.joint.support_groups) == 1
            and not self.joint.support_groups[0].source.group_model.factors
        ):
            return self._find_shared_covariance_modes(self.joint.support_groups[0])
        return self._find_modes_by_newton()

    def convert_stationary_point(
        self, stationary_point: StationaryPoint, weight: float = 0.0, diameter: float = 0.0
    ) -> Mode:
        """A maximum of the joint objective as a `Mode`."""
        log_terms = stationary_point.log_terms
        model, column = self.joint.locate_component(int(log_terms.argmax()))
        state = model.compute_state(stationary_point.expansion.latent, column)
        return self._build_mode(state, log_terms, weight, diameter, stationary_point.on_bound)

    def _build_mode(
        self,
        state: Floats,
        log_terms: Floats,
        weight: float,
        diameter: float,
        on_bound: bool = False,
    ) -> Mode:
        """The `Mode` at ``state``, where the components have the log densities ``log_terms``."""
        distances = np.full(self.problem.form.size, np.inf)
        distances[self.alternatives] = np.sqrt(
            2 * np.maximum(self.max_log_densities - log_terms, 0)
        )
        index = int(self.alternatives[log_terms.argmax()])
        log_density = float(np.logaddexp.reduce(log_terms) - self.log_total)
        return Mode(
            self.problem,
            state,
            index,
            log_density,
            float(weight),
            distances,
            diameter,
            bool(on_bound),
        )

    def compute_whitened_means(self, support_group: SupportGroup) -> Floats:
        """The means of a Gaussian group's components, as rows in whitened coordinates."""
        rows, order = support_group.source.rows, np.argsort(self.mode_components)
        latents = (
            np.column_stack([self.component_modes[k].latent for k in order]) - support_group.shifts
        )
        whitened = rows.matrix.dot(latents - latents[:, :1])
        whitened = whitened * np.sqrt(np.where(rows.exact, 0.0, rows.weights))[:, None]
        return np.linalg.qr(whitened, mode="r").T

    def _find_shared_covariance_modes(self, support_group: SupportGroup) -> list[Mode]:
        """The modes of Gaussians with one covariance, in the span of their means."""
        search_result, order = (
            find_gaussian_mixture_modes(
                self.compute_whitened_means(support_group), self.max_log_densities
            ),
            np.argsort(self.mode_components),
        )
        states = np.array([self.component_modes[k].state for k in order])
        modes = []
        for fractions, distances, weight in zip(
            search_result.responsibilities,
            search_result.distances,
            self.weights[order] @ search_result.assignments,
            strict=True,
        ):
            nearest, others = (
                states[fractions.argmax()],
                np.flatnonzero(fractions > ISOLATION_TOLERANCE / 1e3),
            )
            state = nearest + fractions[others] @ (states[others] - nearest)
            mode = self._build_mode(
                state, self.max_log_densities - distances**2 / 2, weight, search_result.diameter
            )
            mode.component_distances[self.alternatives] = (
                distances  # more accurate than from log densities
            )
            modes.append(mode)
        return modes

    def _find_modes_by_newton(self) -> list[Mode]:
        """The modes of the joint objective, from those of its components."""
        ranked = (
            np.argsort(-each)[:MAX_MIXTURE_STARTS] for each in (self.weights, self.log_densities)
        )
        chosen, retained = np.union1d(*ranked), self.joint.support_groups[0].retained
        values = np.column_stack([self.component_modes[k].state[retained] for k in chosen])
        starts, objective = self.joint.compute_latents(values).T, self.joint.objective
        log_terms = np.array(
            [
                objective.replace_settings(
                    barrier_weight=FINAL_BARRIER_WEIGHT**2
                ).compute_log_terms(start)
                for start in starts
            ]
        )
        log_terms[np.arange(len(chosen)), self.mode_components[chosen]] = self.log_densities[chosen]
        deficits = self.max_log_densities - log_terms
        diameter = float(np.sqrt(2 * deficits[np.isfinite(deficits)].max(initial=0.0)))
        totals = np.logaddexp.reduce(log_terms, axis=1)
        is_isolated = totals - self.log_densities[chosen] <= ISOLATION_TOLERANCE * (
            1 + np.abs(totals)
        )
        modes = [
            self._build_mode(
                self.component_modes[k].state,
                each,
                self.weights[k],
                diameter,
                self.component_modes[k].on_bound,
            )
            for k, each in zip(chosen[is_isolated], log_terms[is_isolated], strict=True)
        ]
        if not is_isolated.all():
            # A start at which another component dominates leads to that component's mode.
            kept = (log_terms.argmax(axis=1) == self.mode_components[chosen]) | (
                len(chosen) <= _MAX_UNFILTERED_STARTS
            )
            kept[np.where(is_isolated, -np.inf, totals).argmax()] = True
            chosen = chosen[kept]
            modes = self._add_optimized_modes(
                modes, starts[kept], chosen, is_isolated[kept], diameter
            )
        weights = np.array([mode.weight for mode in modes])
        for k in np.delete(np.arange(len(self.component_modes)), chosen):
            alternative = self.alternatives[self.mode_components[k]]
            weights[np.argmin([mode.component_distances[alternative] for mode in modes])] += (
                self.weights[k]
            )
        return [replace(mode, weight=float(w)) for mode, w in zip(modes, weights, strict=True)]

    def _add_optimized_modes(
        self, modes: list[Mode], starts: Floats, chosen: Indices, is_isolated: Mask, diameter: float
    ) -> list[Mode]:
        """``modes``, with those reached from the other starts, from averages and by annealing."""
        search, assignments = (
            MaximaSearch(LocalOptimizer(self.joint.objective), initial_weight=1e-3),
            [],
        )
        for start, weight in zip(
            starts[~is_isolated], self.weights[chosen[~is_isolated]], strict=True
        ):
            search.run_from(start)
            if not search.last_indices:
                raise ConvergenceError(
                    "Newton's method did not converge from an alternative's mode. Use bq.sample."
                )
            assignments += [
                (index, weight / len(search.last_indices)) for index in search.last_indices
            ]
        for start in self._generate_average_starts(starts[np.argsort(-self.log_densities[chosen])]):
            search.run_from(start)
        indices, fractions = zip(*assignments, strict=True)
        weights = np.bincount(indices, fractions, len(search.maxima))
        modes = list(modes)
        for stationary_point, weight in zip(search.maxima, weights, strict=True):
            mode = self.convert_stationary_point(stationary_point, float(weight), diameter)
            if (known := find_mode_index(modes, mode)) is None:
                modes.append(mode)
            else:
                modes[known] = replace(modes[known], weight=modes[known].weight + weight)
        return modes

    def _generate_average_starts(self, starts: Floats) -> Iterator[Floats]:
        yield starts.mean(axis=0)
        if len(starts) > 2:
            for i, j in zip(
                *np.triu_indices(min(len(starts), _MAX_AVERAGED_MODES), 1), strict=True
            ):
                yield (starts[i] + starts[j]) / 2
            yield anneal_objective(self.joint.objective, starts.mean(axis=0), stage_count=8)


def find_mode_index(modes: Sequence[Mode], mode: Mode) -> int | None:
    """The index of ``mode`` in ``modes``; None if it is not among them."""
    size = mode.problem.domain.size
    distances = np.array([np.abs(known.state[:size] - mode.state[:size]).max() for known in modes])
    if len(modes) and np.isclose(
        modes[int(distances.argmin())].log_density, mode.log_density, 1e-9, 1e-5
    ):
        return int(distances.argmin())
    return None


def split_by_support(problem: Problem, mixture: LaplaceMixture) -> list[CommonSupportMixture]:
    """The alternatives, split by the functions that they allow."""
    retained = get_retained_entries(mixture.models)
    component_modes: dict[int, dict[int, list[ComponentMode]]] = {}
    for mode in mixture.modes:
        component_modes.setdefault(mode.group, {}).setdefault(mode.component, []).append(mode)
    support_groups = [
        support_group
        for group, components in sorted(component_modes.items())
        for support_group in build_support_groups(
            group, mixture.models[group], np.array(sorted(components)), retained
        )
    ]
    examples = [
        component_modes[support_group.group][support_group.components[0]][0].state[retained]
        for support_group in support_groups
    ]
    mixtures = []
    for joint in map(JointEmbedding, group_by_support(support_groups, examples)):
        own = [
            component_modes[support_group.group][k]
            for support_group in joint.support_groups
            for k in support_group.components
        ]
        owners = np.repeat(np.arange(len(own)), list(map(len, own)))
        every = [component_mode for each in own for component_mode in each]
        mixtures.append(CommonSupportMixture(problem, joint, every, owners, mixture.log_mass))
    return mixtures


def rank_modes(mixtures: Sequence[CommonSupportMixture]) -> tuple[Mode, ...]:
    """Highest first; heaviest first if their densities cannot be compared."""
    modes = [mode for mixture in mixtures for mode in mixture.modes]
    if len(mixtures) > 1:
        return tuple(sorted(modes, key=lambda mode: (-mode.weight, -mode.log_density)))
    return tuple(sorted(modes, key=lambda mode: (-mode.log_density, mode.component_index)))
