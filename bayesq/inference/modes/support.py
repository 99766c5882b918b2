"""The density of the function itself, with the other latent variables marginalized.

Given the retained entries of the state, the others (a Matérn's derivatives, the parts of a sum)
are Gaussian, so their integral is their maximum times a constant volume. Components with the same
support have a common density, and their sum is one `LogDensityObjective`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesq.inference.laplace.objective import LogDensityObjective
from bayesq.linalg import compute_null_space
from bayesq.model.conditional import ConditionalModel
from bayesq.model.gaussian import WeightedResiduals
from bayesq.model.layout import FUNCTION
from bayesq.model.null_space import PriorNullSpace
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Indices, Mask


class ConditionalMean(NamedTuple):
    """The most probable latent vectors with given retained entries, and whether they exist."""

    latent: Floats
    is_feasible: Mask
    log_volume: float
    redundant_count: int


def get_retained_entries(models: Sequence[ConditionalModel]) -> Indices:
    """The function's nodes, and whatever else of the state a non-Gaussian factor reads."""
    nodes = np.arange(models[0].group_model.group.prior.domain.size)
    factor_entries = [
        factor.matrix.indices for model in models for factor in model.group_model.factors
    ]
    return np.unique(np.concatenate([nodes, *factor_entries])) if factor_entries else nodes


def _has_leading_entries(model: ConditionalModel, retained: Indices) -> bool:
    """Whether the latent vector starts with exactly the retained entries."""
    gaussian = model.group_model.group.gaussian
    return gaussian.is_direct and np.array_equal(retained, np.arange(gaussian.domain.size))


def compute_conditional_mean(
    model: ConditionalModel, retained: Indices, values: Floats, targets: Floats
) -> ConditionalMean:
    """By column: the mean given ``(basis @ u)[retained] = values``, with these row targets."""
    rows, width, count = model.rows, model.basis.shape[1], values.shape[1]
    if not _has_leading_entries(model, retained) or rows.exact.any():
        given = WeightedResiduals.from_matrix(
            model.basis.take_rows(retained), targets=values, exact=True
        )
        rows = WeightedResiduals.stack_blocks([replace(rows, targets=targets), given], width, count)
        factor = rows.symbolic_factorization.factorize(
            rows.matrix.values, rows.weights, rows.targets, check=False
        )
        return ConditionalMean(
            factor.mean,
            np.isfinite(factor.residual_sum_squares),
            factor.log_volume,
            factor.redundant_count,
        )
    if width == len(retained):
        return ConditionalMean(values, np.ones(count, bool), 0.0, 0)
    retained_columns, marginalized_columns = (
        rows.matrix.csr[:, : len(retained)],
        Matrix.from_numeric(rows.matrix.csr[:, len(retained) :]),
    )
    rows = WeightedResiduals.from_matrix(
        marginalized_columns, rows.weights, targets - retained_columns @ values
    )
    factor = rows.symbolic_factorization.factorize(
        marginalized_columns.values, rows.weights, rows.targets, check=False
    )
    return ConditionalMean(
        np.vstack([values, factor.mean]), np.ones(count, bool), factor.log_volume, 0
    )


@dataclass(frozen=True, eq=False)
class SupportGroup:
    """Components of one group that have the same support, on the latent vector of the first.

    ``components[k]`` has the latent vector ``u + shifts[:, k]``. In `aligned` all have the same
    retained entries, and the volume of the marginalized variables is part of their scale.
    """

    group: int
    source: ConditionalModel
    components: Indices
    shifts: Floats
    retained: Indices
    log_marginalized_volume: float
    is_singular: bool

    @cached_property
    def aligned(self) -> ConditionalModel:
        """The components as one model on the common latent vector."""
        model = self.source
        targets = model.rows.targets - model.rows.matrix.dot(self.shifts)
        return replace(
            model,
            rows=replace(model.rows, targets=targets),
            offsets=model.offsets + model.basis.dot(self.shifts),
            log_scales=model.log_scales + self.log_marginalized_volume,
        )

    def condition_on_entries(
        self, values: Floats, entries: Indices | None = None
    ) -> ConditionalMean:
        """The latent vectors for columns of retained values, or for only some ``entries``."""
        model, entries = self.source, self.retained if entries is None else entries
        values = values - model.offsets[entries, :1]
        return compute_conditional_mean(model, entries, values, model.rows.targets[:, :1])

    @cached_property
    def equations(self) -> PriorNullSpace:
        """The combinations of the retained entries that cannot vary."""
        if not self.is_singular:
            return PriorNullSpace.build_trivial(len(self.retained))
        rows, free = self.source.rows, self.source.basis.take_rows(self.retained).csr
        if rows.exact.any():
            free = (
                free
                @ compute_null_space(rows.matrix.take_rows(np.flatnonzero(rows.exact)).csr).basis
            )
        return PriorNullSpace(compute_null_space(free.T))


def build_support_groups(
    group: int, model: ConditionalModel, components: Indices, retained: Indices
) -> list[SupportGroup]:
    """These components of a group, split by their support."""
    support_groups = []
    while len(components):
        remaining = model.select_components(components)
        offsets, targets = remaining.offsets[retained], remaining.rows.targets
        fit = compute_conditional_mean(
            remaining, retained, offsets[:, :1] - offsets, targets - targets[:, :1]
        )
        same = np.flatnonzero(fit.is_feasible)
        shifts, is_singular = fit.latent[:, same], fit.redundant_count > 0
        support_groups.append(
            SupportGroup(
                group,
                remaining.select_components(same),
                components[same],
                shifts,
                retained,
                fit.log_volume,
                is_singular,
            )
        )
        components = components[~fit.is_feasible]
    return support_groups


def group_by_support(
    support_groups: Sequence[SupportGroup], examples: Sequence[Floats]
) -> list[list[SupportGroup]]:
    """The classes of equal support; ``examples`` holds a point in the support of each group."""
    classes: list[list[SupportGroup]] = []
    for support_group, example in zip(support_groups, examples, strict=True):
        for known in classes:
            if known[0].group != support_group.group and _has_same_support(
                known[0], support_group, example
            ):
                known.append(support_group)
                break
        else:
            classes.append([support_group])
    return classes


def _has_same_support(first: SupportGroup, second: SupportGroup, example: Floats) -> bool:
    """Whether the supports are equal; ``example`` lies in that of ``second``."""
    if not (first.is_singular or second.is_singular):
        return True
    return bool(
        first.condition_on_entries(example[:, None]).is_feasible[0]
    ) and first.equations.is_equal(second.equations)


def _count_shared_latents(reference: SupportGroup, other: SupportGroup) -> int:
    """The number of leading latent variables that ``other`` shares with ``reference``.

    All of them if the two differ only in answers about the function, as an OR of answers makes.
    """
    groups = reference.source.group_model.group, other.source.group_model.group
    if (
        groups[0].prior is groups[1].prior
        and len(groups[0].component_indices) == 1
        and np.array_equal(reference.source.offsets, other.source.offsets)
        and all(set(a.functional.terms) == {FUNCTION} for g in groups for a in g.gaussian_answers)
    ):
        return other.source.basis.shape[1]
    return len(reference.retained) * _has_leading_entries(other.source, reference.retained)


class JointEmbedding:
    """Groups of one support on one latent vector: the first's, then each other's own variables."""

    def __init__(self, support_groups: Sequence[SupportGroup]) -> None:
        retained = support_groups[0].retained
        self.support_groups = sorted(
            support_groups,
            key=lambda support_group: not _has_leading_entries(support_group.source, retained),
        )
        reference, *others = self.support_groups
        self.shared = [0] + [_count_shared_latents(reference, other) for other in others]
        widths = [
            s.source.basis.shape[1] - n
            for s, n in zip(self.support_groups, self.shared, strict=True)
        ]
        self.starts, self.width = np.cumsum([0, *widths]), sum(widths)
        self.entries = np.delete(retained, reference.equations.span.anchors) if others else retained

    @cached_property
    def objective(self) -> LogDensityObjective:
        """The log density of the retained entries."""
        if len(self.support_groups) == 1:
            return LogDensityObjective((self.support_groups[0].aligned,))
        reference, *others = models = [
            self._embed_group(index) for index in range(len(self.support_groups))
        ]
        function = reference.basis.take_rows(self.entries)
        coupling = [
            WeightedResiduals.from_matrix(
                function + -other.basis.take_rows(self.entries), exact=True
            )
            for other, shared in zip(others, self.shared[1:], strict=True)
            if not shared
        ]
        return LogDensityObjective(
            tuple(models),
            WeightedResiduals.stack_blocks(coupling, self.width, 1) if coupling else None,
        )

    def _embed_group(self, index: int) -> ConditionalModel:
        """The model of ``support_groups[index]`` on the joint latent vector."""
        support_group, shared = self.support_groups[index], self.shared[index]
        model, own = support_group.aligned, self.starts[index + 1] - self.starts[index]
        embedding = Matrix.stack_rows(
            [
                Matrix.build_identity(shared).shift_columns(0, self.width),
                Matrix.build_identity(own).shift_columns(self.starts[index], self.width),
            ]
        )
        shift = np.zeros((shared + own, 1))
        nodes = min(shared, len(support_group.retained))
        shift[:nodes] = (
            self.support_groups[0].source.offsets[:nodes, :1] - model.offsets[:nodes, :1]
        )
        rows, log_scales = model.rows, model.log_scales
        if support_group.is_singular:  # all must count their density in the same entries
            zeros = np.zeros((len(self.entries), 1))
            log_volume = compute_conditional_mean(
                model, self.entries, zeros, np.zeros((len(rows), 1))
            ).log_volume
            log_scales = log_scales + log_volume - support_group.log_marginalized_volume
        targets = rows.targets - rows.matrix.dot(shift)
        return replace(
            model,
            rows=replace(rows, matrix=rows.matrix @ embedding, targets=targets),
            matrices={name: matrix @ embedding for name, matrix in model.matrices.items()},
            offsets=model.offsets + model.basis.dot(shift),
            log_scales=log_scales,
        )

    def compute_latents(self, values: Floats) -> Floats:
        """The latent vector for each column of retained values, which must lie in the support."""
        fits = zip(self.support_groups, self.shared, strict=True)
        return np.vstack(
            [
                s.condition_on_entries(values).latent[n:]
                for s, n in fits
                if not 0 < n == len(s.shifts)
            ]
        )

    def project_function(self, function: Floats) -> Floats:
        """The latent vector for this function, or for the nearest in the support."""
        reference, nodes = self.support_groups[0], np.arange(len(function))
        model, fit = reference.source, reference.condition_on_entries(function[:, None], nodes)
        latent = fit.latent[:, 0]
        if not fit.is_feasible[0]:
            gap, basis = function - model.offsets[nodes, 0], model.basis.take_rows(nodes)
            scale = np.abs(gap).max() or np.abs(model.compute_state(latent)).max() or 1.0
            near = WeightedResiduals.from_matrix(basis, (1e-4 * scale) ** -2, gap[:, None])
            rows = WeightedResiduals.stack_blocks(
                [model.select_components([0]).rows, near], len(latent), 1
            )
            latent = rows.symbolic_factorization.factorize(
                rows.matrix.values, rows.weights, rows.targets, False
            ).mean[:, 0]
        if len(self.support_groups) == 1:
            return latent
        return self.compute_latents(model.compute_state(latent)[reference.retained, None])[:, 0]

    def locate_component(self, component: int) -> tuple[ConditionalModel, int]:
        """The model that holds a component of `objective`, and its column there."""
        for model in self.objective.models:
            if component < len(model.component_indices):
                break
            component -= len(model.component_indices)
        return model, component


def embed_component(model: ConditionalModel, component: int) -> JointEmbedding:
    """One component on its own latent vector, for projecting functions onto it."""
    retained = get_retained_entries([model])
    return JointEmbedding(build_support_groups(0, model, np.array([component]), retained))
