"""The prior's energy, ``-log Σₖ wₖ pₖ(g)``, as sparse rows on one latent vector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg

from bayesq.errors import NotApplicableError
from bayesq.inference.exact.conjugate import compute_exact_log_normalizer
from bayesq.linalg import analyze_pattern
from bayesq.model.conditional import ConditionalModel
from bayesq.model.gaussian import LOG_TWO_PI, GaussianTerm, WeightedResiduals
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Mask

MAX_DENSE_NODES = 2_000
"""The maximum number of nodes on which a prior that has no sparse density is given a dense one."""
_MIN_RESPONSIBILITY = 1e-30  # keeps the auxiliary variables of an absent alternative determined
_SUBSPACE_TOLERANCE = 1e-8  # the square root of the machine epsilon


@dataclass(frozen=True, eq=False)
class EnergyBlock:
    """Alternatives with one operator: ``Eₖ = Σ weights (matrix @ v - targetsₖ)² / 2 + levelsₖ``."""

    rows: WeightedResiduals
    levels: Floats

    def compute_energies(self, latent: Floats) -> Floats:
        """For each row of ``latent``, the energy of each alternative."""
        weights, targets = np.where(self.rows.exact, 0.0, self.rows.weights), self.rows.targets
        center = targets.mean(axis=1)
        residuals, deviations = self.rows.matrix.dot(latent.T).T - center, targets - center[:, None]
        shared = (residuals**2 @ weights)[:, None] + weights @ deviations**2
        return shared / 2 - (residuals * weights) @ deviations + self.levels

    def eliminate_auxiliary_variables(self, count: int) -> Self:
        """Minimize over all but the first ``count`` variables. No row may be a constraint."""
        rows, matrix = self.rows, self.rows.matrix.csr
        table = np.hstack([matrix[:, :count].toarray(), rows.targets])
        if len(others := np.unique(matrix.indices[matrix.indices >= count])):
            own = Matrix.from_numeric(matrix[:, others])
            table -= own.dot(
                analyze_pattern(own.csr).factorize(own.values, rows.weights, table).mean
            )
        table *= np.sqrt(rows.weights)[:, None]
        triangle = np.linalg.qr(table, mode="r")
        kept, rest = triangle[:count], triangle[count:, count:]
        reduced = WeightedResiduals.from_matrix(
            Matrix.from_numeric(kept[:, :count]), targets=kept[:, count:]
        )
        return type(self)(reduced, self.levels + (rest**2).sum(axis=0) / 2)


@dataclass(frozen=True, eq=False)
class Energy:
    """Alternatives that allow the same functions, ``state = basis @ v + offset``.

    ``direct`` says that ``v`` starts with ``f - offset``.
    """

    basis: Matrix
    offset: Floats
    blocks: tuple[EnergyBlock, ...]
    direct: bool

    @property
    def size(self) -> int:
        """The number of alternatives."""
        return sum(len(block.levels) for block in self.blocks)

    @cached_property
    def matrix(self) -> Matrix:
        """The rows of all blocks."""
        return Matrix.stack_rows([block.rows.matrix for block in self.blocks])

    @cached_property
    def exact(self) -> Mask:
        """Which of them are constraints."""
        return np.concatenate([block.rows.exact for block in self.blocks])

    def compute_energy(self, latent: Floats) -> tuple[Floats, Floats]:
        """Return the energy and the components' responsibilities for each row of ``latent``."""
        each = np.hstack([block.compute_energies(latent) for block in self.blocks])
        minimum = each.min(axis=1, keepdims=True)
        responsibilities = np.exp(minimum - each)
        total = responsibilities.sum(axis=1, keepdims=True)
        return (minimum - np.log(total))[:, 0], responsibilities / total

    def build_majorizer(self, responsibilities: Floats) -> tuple[Floats, Floats]:
        """Return the weights and targets of the majorizer ``Σ responsibilitiesₖ Eₖ``."""
        weights, targets, end = [], [], 0
        for block in self.blocks:
            start, end = end, end + len(block.levels)
            own = responsibilities[:, start:end] + _MIN_RESPONSIBILITY
            total = own.sum(axis=1, keepdims=True)
            weights.append(total * block.rows.weights)
            targets.append(own / total @ block.rows.targets.T)
        return np.hstack(weights), np.hstack(targets)

    def restrict_to_span(self, columns: Floats) -> Self:
        """On the functions ``columns @ θ`` alone. The new ``v`` starts with ``θ``."""
        size, count = columns.shape
        extra = self.basis.shape[1] - size
        spanning = Matrix.from_numeric(columns).shift_columns(0, count + extra)
        change = Matrix.stack_rows(
            [spanning, Matrix.build_identity(extra).shift_columns(count, count + extra)]
        )
        shift = np.concatenate([-self.offset[:size], np.zeros(extra)])

        def change_basis(rows: WeightedResiduals) -> WeightedResiduals:
            targets = rows.targets - rows.matrix.dot(shift)[:, None]
            return replace(rows, matrix=rows.matrix @ change, targets=targets)

        blocks = tuple(replace(block, rows=change_basis(block.rows)) for block in self.blocks)
        basis, offset = self.basis @ change, self.offset + self.basis.dot(shift)
        if self.exact.any():
            return type(self)(basis, offset, blocks, False)
        blocks = tuple(block.eliminate_auxiliary_variables(count) for block in blocks)
        return type(self)(Matrix.from_numeric(basis.csr[:, :count]), offset, blocks, False)

    def add_constraints(self, constraint_matrix: Matrix, targets: Floats) -> Self:
        """Restrict to the states with ``constraint_matrix @ state = targets``."""
        targets = (targets - constraint_matrix.dot(self.offset))[:, None]
        exact = WeightedResiduals.from_matrix(
            constraint_matrix @ self.basis, targets=targets, exact=True
        )
        first, *others = self.blocks
        rows = WeightedResiduals.stack_blocks(
            [first.rows, exact], self.basis.shape[1], len(first.levels)
        )
        return replace(self, blocks=(replace(first, rows=rows), *others))


def fix_prior(form: LatentGaussianModel, theta: Floats) -> list[ConditionalModel]:
    """Return the prior's components of positive weight at ``theta``, each one normalized."""
    _check_prior(form)
    models = []
    for group, group_model in zip(form.groups, form.group_models, strict=True):
        # A single component's scale is irrelevant, and may cost a factorization.
        model = ConditionalModel.from_group_model(
            group_model, theta, None if form.size > 1 else np.zeros(1)
        )
        divisors = [sum(map(compute_exact_log_normalizer, forms)) for forms in group.normalizers]
        model = replace(model, log_scales=model.log_scales - np.array(divisors, float))
        if (possible := np.flatnonzero(model.log_scales > -np.inf)).size:
            models.append(model.select_components(possible))
    return models


def build_energies(
    models: Sequence[ConditionalModel], *, whole_state: bool, direct: bool
) -> list[Energy]:
    """Return one energy for each set of functions that some components share.

    ``whole_state`` keeps parts and coefficients; ``direct`` asks for `Energy.direct` wherever the
    prior has a density.
    """
    gaussians, log_scales = [each.gaussian for each in models], [each.log_scales for each in models]
    first = gaussians[0]
    if sum(map(len, log_scales)) == 1 and (first.is_direct or not direct):
        block = EnergyBlock(first.rows, np.zeros(1))
        return [Energy(first.basis, first.offset[:, 0], (block,), first.is_direct)]
    if not whole_state and all(g.is_direct and not g.rows.exact.any() for g in gaussians):
        return [_build_sparse_energy(gaussians, log_scales)]
    size = first.basis.shape[0] if whole_state else first.domain.size
    if max(size, *(g.width / 4 for g in gaussians)) > MAX_DENSE_NODES:
        raise NotApplicableError(
            f"ERM needs the density of this prior as a dense matrix, which it forms on at most "
            f"{MAX_DENSE_NODES:,} nodes. Use a coarser grid, or an OR of sparse concepts with no "
            "sum or exact constraint."
        )
    return _build_dense_energies(gaussians, log_scales, size)


def _check_prior(form: LatentGaussianModel) -> None:
    """Raise unless the prior is a Gaussian mixture with shared, hard, linear bounds at most."""
    for group in form.groups:
        linear = [bound for bound in group.hard_bounds if bound.functional.is_linear]
        if len(linear) < len(group.non_gaussian_factors):
            raise NotApplicableError(
                "ERM's penalty takes concepts, Gaussian answers and hard linear bounds, but this "
                "prior holds another kind of factor."
            )
        scopes = (scope for forms in group.normalizers for scope in forms)
        if linear != form.groups[0].non_gaussian_factors or not all(
            scope.is_gaussian for scope in scopes
        ):
            raise NotApplicableError(
                "An alternative of the prior holds its own bound, so its energy has no closed "
                "form. ERM takes bounds that stand outside the OR."
            )


def _build_sparse_energy(gaussians: Sequence[GaussianTerm], log_scales: Sequence[Floats]) -> Energy:
    """The function, followed by the auxiliary variables of each Gaussian."""
    size = gaussians[0].domain.size
    offset = gaussians[0].offset[:size].mean(axis=1)
    width = size + sum(g.width - size for g in gaussians)
    blocks, start = [], 0
    for gaussian, log_scale in zip(gaussians, log_scales, strict=True):
        rows, matrix = gaussian.rows, gaussian.rows.matrix
        deviations = np.zeros((gaussian.width, gaussian.component_count))
        deviations[:size] = gaussian.offset[:size] - offset[:, None]
        targets, levels = rows.targets + matrix.dot(deviations), -log_scale
        if gaussian.width > size:
            # After projecting them out of the targets, one auxiliary vector serves all components.
            own = Matrix.from_numeric(matrix.csr[:, size:])
            factor = analyze_pattern(own.csr).factorize(own.values, rows.weights, targets)
            targets, levels = targets - own.dot(factor.mean), levels - factor.log_volume
        indices = np.where(matrix.indices < size, matrix.indices, matrix.indices + start)
        embedded = replace(matrix, indices=indices, shape=(len(rows), width))
        blocks.append(EnergyBlock(replace(rows, matrix=embedded, targets=targets), levels))
        start += gaussian.width - size
    return Energy(Matrix.build_identity(size).shift_columns(0, width), offset, tuple(blocks), True)


def _build_dense_energies(
    gaussians: Sequence[GaussianTerm], log_scales: Sequence[Floats], size: int
) -> list[Energy]:
    """Build energies from principal axes; singular Gaussians mix only within one subspace."""
    subspaces: list[tuple[Floats, Floats, list[EnergyBlock]]] = []
    for gaussian, log_scale in zip(gaussians, log_scales, strict=True):
        means, axes, sds, null_basis, log_normalizer = _compute_principal_axes(gaussian, size)
        levels = np.log(sds).sum() + len(sds) / 2 * LOG_TWO_PI - log_scale - log_normalizer
        span = (
            np.hstack([axes, null_basis])
            if axes.shape[1] + null_basis.shape[1] < size
            else np.eye(size)
        )
        is_unassigned = np.isfinite(levels)
        while is_unassigned.any():
            mean = means[:, [is_unassigned.argmax()]]
            subspace = next(
                (p for p in subspaces if _is_same_subspace(*p[:2], span, mean).all()), None
            )
            if subspace is None:
                subspaces.append(subspace := (span, mean, []))
            is_in_subspace = is_unassigned & _is_same_subspace(*subspace[:2], span, means)
            targets = axes.T @ (means[:, is_in_subspace] - subspace[1])
            rows = WeightedResiduals.from_matrix(
                Matrix.from_numeric(axes.T @ subspace[0]), sds**-2.0, targets
            )
            subspace[2].append(EnergyBlock(rows, levels[is_in_subspace]))
            is_unassigned &= ~is_in_subspace
    return [
        Energy(Matrix.from_numeric(span), origin[:, 0], tuple(blocks), span.shape[1] == size)
        for span, origin, blocks in subspaces
    ]


def _compute_principal_axes(
    gaussian: GaussianTerm, size: int
) -> tuple[Floats, Floats, Floats, Floats, Floats]:
    """Return the means, principal axes, their sds, the null space and the log normalizers."""
    proper, correction = gaussian.constrain_null_space(gaussian.null_space)
    factor, basis = proper.rows.factorize_precision(), gaussian.basis.take_rows(slice(size))
    null_basis = linalg.orth(
        (gaussian.null_state_map @ gaussian.null_space.span.basis)[:size].toarray()
    )
    root = factor.apply_transposed_root(basis.csr.T.toarray()).T
    axes, sds, _ = np.linalg.svd(root - null_basis @ (null_basis.T @ root), full_matrices=False)
    kept = sds > 1e-12 * np.linalg.norm(root)
    means = basis.dot(factor.mean) + gaussian.offset[:size]
    return means, axes[:, kept], sds[kept], null_basis, factor.log_normalizer + correction


def _is_same_subspace(span: Floats, origin: Floats, other: Floats, points: Floats) -> Mask:
    """Whether ``points + span(other)`` equals ``origin + span(span)``, for each point."""

    def compute_distance(vectors: Floats) -> Floats:
        return np.linalg.norm(vectors - span @ (span.T @ vectors), axis=0)

    if span.shape != other.shape or compute_distance(other).max(initial=0) > _SUBSPACE_TOLERANCE:
        return np.zeros(points.shape[1], bool)
    return compute_distance(points - origin) <= _SUBSPACE_TOLERANCE * np.linalg.norm(
        points - origin, axis=0
    )
