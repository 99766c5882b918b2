"""Gains for conditionally Gaussian models, where only the hyperparameters are sampled.

A subsample of their draws defines a Gaussian mixture, so the number and the precision of the
observations are unrestricted.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesq.analysis.experimental_design.candidates import JointMeasurement
from bayesq.analysis.experimental_design.gaussian_gains import GaussianGains
from bayesq.analysis.experimental_design.nested_gains import BATCH_COUNT, extrapolate_bias
from bayesq.analysis.experimental_design.utility import DesignUtility
from bayesq.posterior.belief import Belief
from bayesq.posterior.empirical import EmpiricalPosterior
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.gaussian_mixture import (
    GaussianGroup,
    GaussianMixturePosterior,
)
from bayesq.validation import Floats, Indices

_DRAWS_PER_BATCH = 16, 64  # minimum and maximum; each draw costs one factorization
_MAX_NODES = 20_000  # above this, the factorizations need more memory than the draws


@dataclass(frozen=True, eq=False)
class ConditionalGains:
    """`GaussianGains` on hyperparameter draws; batch estimates give the bias and the error."""

    belief: Belief
    utility: DesignUtility | None
    is_about_component: bool
    seed: int
    is_closed_form = False

    @staticmethod
    def is_applicable(belief: Belief) -> bool:
        """Whether the belief is sampled and Gaussian given its hyperparameters."""
        is_small = belief.problem.domain.size <= _MAX_NODES
        is_gaussian = belief.problem.form.is_conditionally_gaussian
        return isinstance(belief.posterior, EmpiricalPosterior) and is_gaussian and is_small

    def compute_entry_gains(self, measurements: JointMeasurement) -> tuple[Floats, Floats]:
        """Return the gain of each entry observed alone, and its standard error."""
        pooled, *parts = (gains.compute_entry_gains(measurements)[0] for gains in self._estimators)
        return extrapolate_bias(pooled, parts)

    def compute_joint_gain(self, measurements: JointMeasurement) -> Estimate:
        """Return the gain of observing all entries."""
        pooled, *parts = (gains.compute_joint_gain(measurements) for gains in self._estimators)
        gain, se = extrapolate_bias(pooled.value, [part.value for part in parts])
        return Estimate(gain, np.hypot(se, pooled.se))

    @cached_property
    def _estimators(self) -> list[GaussianGains]:
        batches = np.array_split(np.arange(len(self.belief.posterior.draws)), BATCH_COUNT)
        offsets = (np.arange(BATCH_COUNT) + np.random.default_rng(self.seed).random()) / BATCH_COUNT
        thinned = map(self._subsample_draws, batches, offsets, strict=True)
        draws, log_weights = map(np.concatenate, zip(*thinned, strict=True))
        components = self._build_components(draws, log_weights)
        all_indices = np.arange(len(draws))
        mixtures = [
            self._build_mixture([components[int(k)] for k in indices])
            for indices in (all_indices, *np.split(all_indices, BATCH_COUNT))
        ]
        return [
            GaussianGains(each, self.utility, self.is_about_component, self.seed, 1e-2)
            for each in mixtures
        ]

    def _subsample_draws(self, batch: Indices, offset: float) -> tuple[Indices, Floats]:
        """Return a weighted systematic subsample, stratified by component and by deviation.

        Draws far from the mean are rare but dominate the risk, so they are oversampled.
        """
        states, count = (
            self.belief.posterior.draws.select_rows(batch),
            np.clip(len(batch) // 32, *_DRAWS_PER_BATCH),
        )
        squared_deviations = ((states.x - states.x.mean(axis=0)) ** 2).mean(axis=1)
        selection_weights = squared_deviations + (squared_deviations.mean() or 1)
        order = np.lexsort((squared_deviations, states.component_indices))
        thresholds = (np.arange(count) + offset) / count * selection_weights.sum()
        selected = order[np.searchsorted(selection_weights[order].cumsum()[:-1], thresholds)]
        selected_components, weights = (
            states.component_indices[selected],
            1 / selection_weights[selected],
        )
        weights *= (
            np.bincount(states.component_indices)[selected_components]
            / np.bincount(selected_components, weights)[selected_components]
        )
        return batch[selected], np.log(weights / weights.sum())

    def _build_components(self, draws: Indices, log_weights: Floats) -> dict[int, GaussianGroup]:
        states, components = self.belief.posterior.draws, {}
        for group in self.belief.problem.form.groups:
            group_draws = np.flatnonzero(
                np.isin(states.component_indices[draws], group.component_indices)
            )
            selected = states.select_rows(draws[group_draws])
            gaussians = group.gaussian.fix_hyperparameters(selected.hyperparameters)
            for k, gaussian in zip(group_draws, gaussians, strict=False):
                draw, rows = states.select_rows(draws[[k]]), gaussian.rows
                column = np.flatnonzero(group.component_indices == draw.component_indices)
                factor = rows.symbolic_factorization.factorize(
                    rows.matrix.values, rows.weights, rows.targets[:, column]
                )
                means = gaussian.basis.dot(factor.mean) + gaussian.offset[:, column]
                values = {name: rows[0] for name, rows in draw.hyperparameters.items()}
                components[int(k)] = GaussianGroup(
                    means, gaussian.basis, factor, draw.component_indices, log_weights[[k]], values
                )
        return components

    def _build_mixture(self, groups: list[GaussianGroup]) -> Belief:
        form = self.belief.problem.form
        posterior = GaussianMixturePosterior.from_groups(groups, form.layout, form.size)
        return replace(self.belief, posterior=posterior)
