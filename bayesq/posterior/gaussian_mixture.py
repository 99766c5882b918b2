"""A mixture of Gaussians: the conjugate posterior, or a Laplace approximation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from bayesq.linalg import Factorization
from bayesq.model.functional import Functional
from bayesq.model.layout import Layout
from bayesq.posterior.base import Posterior
from bayesq.posterior.distribution import iterate_blocks
from bayesq.posterior.draws import Draws, check_draws_size
from bayesq.posterior.marginals import Marginals
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Indices, Mask

_BLOCK_ELEMENT_COUNT = 250_000  # 2 MB, so that a block of draws stays in the CPU cache
_MIN_BLOCK_DRAWS = 8  # one cache line of float64 for each entry of the factor that is read
# Drawing a functional from its own covariance takes an eigendecomposition, cubic in its size. That
# pays only if it is much smaller than the state.
_MAX_FUNCTIONAL_SIZE, _MIN_STATE_RATIO = 1_000, 4


@dataclass(frozen=True, eq=False)
class GaussianGroup:
    """Gaussians of one covariance: ``x = means[:, k] + basis @ apply_covariance_root(z)``.

    ``component_indices`` and ``log_weights`` have an entry for each column of ``means``.
    ``hyperparameters`` holds the one value of each, with no leading axis, that all columns share.
    If that value is a quadrature node, draws take a row of ``represented_hyperparameters`` instead.
    """

    means: Floats
    basis: Matrix
    factorization: Factorization
    component_indices: Indices
    log_weights: Floats
    hyperparameters: dict[str, Floats] = field(default_factory=dict)
    represented_hyperparameters: dict[str, Floats] = field(default_factory=dict)

    def select_columns(self, columns: Mask | Indices) -> Self:
        """The Gaussians in these columns."""
        return replace(
            self,
            means=self.means[:, columns],
            component_indices=self.component_indices[columns],
            log_weights=self.log_weights[columns],
        )

    def draw_states(self, columns: Indices, rng: np.random.Generator) -> Floats:
        """One state, as a column, from each of these Gaussians."""
        noise = rng.standard_normal((self.factorization.free_count, len(columns)))
        states = self.basis.dot(self.factorization.apply_covariance_root(noise))
        states += self.means if self.means.shape[1] == 1 else self.means[:, columns]
        return states


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GaussianMixturePosterior(Posterior):
    """Linear functionals have closed forms; draws are generated on demand."""

    groups: tuple[GaussianGroup, ...]

    @classmethod
    def from_groups(
        cls, groups: Sequence[GaussianGroup], layout: Layout, component_count: int, **options: Any
    ) -> Self:
        """Normalize the groups' weights. ``options`` are ``shape`` and ``seed``."""
        normalized, log_weights = _normalize_groups(groups), np.full(component_count, -np.inf)
        for group in normalized:
            np.logaddexp.at(log_weights, group.component_indices, group.log_weights)
        return cls(groups=normalized, layout=layout, log_weights=log_weights, **options)

    @property
    def mixture_weights(self) -> Floats:
        """The weight of each Gaussian, with the groups concatenated."""
        return np.exp(np.concatenate([group.log_weights for group in self.groups]))

    @cached_property
    def hyperparameter_draws(self) -> dict[str, Floats]:
        draws = {}
        for name in self.groups[0].hyperparameters:
            values = np.array([group.hyperparameters[name] for group in self.groups], float)
            draws[name] = values[:1] if (values == values[0]).all() else values[self._group_indices]
        return draws

    @property
    def hyperparameter_means(self) -> dict[str, Floats]:
        return {
            name: rows[0] if len(rows) == 1 else np.tensordot(self.mixture_weights, rows, 1)
            for name, rows in self.hyperparameter_draws.items()
        }

    def compute_mean(self, functional: Functional) -> Floats:
        if not functional.is_linear or functional.extensions:
            return super().compute_mean(functional)
        mean = sum(group.means @ np.exp(group.log_weights) for group in self.groups)
        return functional.build_matrix(self.layout).dot(mean) + functional.offset

    def compute_marginals(self, functional: Functional) -> Marginals:
        if not functional.is_linear:
            return super().compute_marginals(functional)
        if functional.extensions:
            return self._compute_extended_marginals(functional)
        matrix = functional.build_matrix(self.layout)
        noise = functional.build_noise_matrix(self.layout)
        variances = [g.factorization.compute_variances((matrix @ g.basis).csr) for g in self.groups]
        scale = np.sqrt(np.array(variances) + (0.0 if noise is None else (noise**2).sum(axis=1)))
        scale = scale[self._group_indices] if len(scale) > 1 else scale
        return Marginals(self.mixture_weights, self._map_means(matrix) + functional.offset, scale)

    def iterate_draws(
        self, size: int | None = None, rng: np.random.Generator | None = None
    ) -> Iterator[Draws]:
        rng = rng or self.create_rng("states")
        selected = self._select_gaussians(size or self.draw_count, rng)
        width = max(max(group.basis.shape) for group in self.groups)
        # Each group gets only a fraction of a block, so several groups need larger blocks.
        step = max(_BLOCK_ELEMENT_COUNT // width, _MIN_BLOCK_DRAWS) * min(len(self.groups), 16)
        for start in range(0, len(selected), step):
            block = selected[start : start + step]
            yield self._annotate_draws(self._draw_selected(block, rng).T, block, rng)

    def draw_independently(
        self, functional: Functional, size: int, rng: np.random.Generator
    ) -> Draws:
        width, state_size = len(functional.offset), len(self.groups[0].means)
        is_small = width <= min(_MAX_FUNCTIONAL_SIZE, state_size / _MIN_STATE_RATIO)
        if functional.extensions or not (is_small and len(self.groups) * width < size):
            return super().draw_independently(functional, size, rng)
        check_draws_size(size, max(width, functional.size))
        matrix, selected = functional.build_matrix(self.layout), self._select_gaussians(size, rng)
        z, group_indices = rng.standard_normal((size, width)), self._group_indices[selected]
        for index in np.unique(group_indices):
            group = self.groups[index]
            root = _compute_covariance_root((matrix @ group.basis).csr, group.factorization)
            z[group_indices == index] @= root
        z += self._map_means(matrix)[selected] + functional.offset
        if (noise := functional.build_noise_matrix(self.layout)) is not None:
            z += rng.standard_normal((size, noise.shape[1])) @ noise.T
        draws = self._annotate_draws(z, selected, rng)
        return replace(draws, x=functional.evaluate_link(z, draws.hyperparameters))

    def _compute_extended_marginals(self, functional: Functional) -> Marginals:
        """Values outside the domain are linear in the state only within each Gaussian."""
        parts = []
        for group in self.groups:
            for column, index in enumerate(group.component_indices):
                alone = replace(self, groups=(group.select_columns(np.array([column])),))
                parts.append(
                    alone.compute_marginals(functional.fix_extensions(group.hyperparameters, index))
                )
        locs, scales = zip(*((part.loc, part.scale) for part in parts), strict=True)
        return Marginals(self.mixture_weights, np.concatenate(locs), np.concatenate(scales))

    def _restrict_support(self, mask: Mask) -> Self:
        kept = [group.select_columns(mask[group.component_indices]) for group in self.groups]
        return replace(self, groups=_normalize_groups(kept))

    @cached_property
    def _group_indices(self) -> Indices:
        """The group of each Gaussian."""
        sizes = [len(group.component_indices) for group in self.groups]
        return np.repeat(np.arange(len(sizes)), sizes)

    def _map_means(self, matrix: Matrix) -> Floats:
        """``matrix @ mean``, with one row for each Gaussian."""
        return np.concatenate([matrix.dot(group.means).T for group in self.groups])

    def _select_gaussians(self, size: int, rng: np.random.Generator) -> Indices:
        """Draw ``size`` indices of Gaussians by their weights."""
        weights = self.mixture_weights
        return rng.choice(len(weights), size, p=weights / weights.sum())

    def _annotate_draws(self, x: Floats, selected: Indices, rng: np.random.Generator) -> Draws:
        """Attach the component and hyperparameters of the ``selected`` Gaussians."""
        indices = np.concatenate([group.component_indices for group in self.groups])
        columns = Draws(np.empty(len(indices)), indices, self.hyperparameter_draws)
        draws = replace(columns.select_rows(selected), x=x)
        if not (pools := [group.represented_hyperparameters for group in self.groups])[0]:
            return draws
        sizes = np.array([len(next(iter(pool.values()))) for pool in pools])
        owners = self._group_indices[selected]
        rows = np.cumsum(sizes)[owners] - 1 - rng.integers(sizes[owners])
        values = {name: np.concatenate([pool[name] for pool in pools])[rows] for name in pools[0]}
        return replace(draws, hyperparameters=values)

    def _draw_selected(self, selected: Indices, rng: np.random.Generator) -> Floats:
        """One state, as a column, from each of the ``selected`` Gaussians."""
        if len(self.groups) == 1:
            return self.groups[0].draw_states(selected, rng)
        group_indices = self._group_indices[selected]
        columns = selected - np.searchsorted(self._group_indices, group_indices)
        states = np.empty((len(self.groups[0].means), len(selected)))
        for index in np.unique(group_indices):
            is_member = group_indices == index
            states[:, is_member] = self.groups[index].draw_states(columns[is_member], rng)
        return states


def _normalize_groups(groups: Sequence[GaussianGroup]) -> tuple[GaussianGroup, ...]:
    """The Gaussians of positive weight, with weights that sum to one."""
    total = np.logaddexp.reduce(np.concatenate([group.log_weights for group in groups]))
    kept = [group.select_columns(group.log_weights > -np.inf) for group in groups]
    return tuple(replace(g, log_weights=g.log_weights - total) for g in kept if len(g.log_weights))


def _compute_covariance_root(rows: sparse.csr_array, factorization: Factorization) -> Floats:
    """``R`` with ``RᵀR`` the covariance of ``rows @ u``, which may be singular."""
    whitened = (
        factorization.apply_transposed_root(rows[block].T.toarray())
        for block in iterate_blocks(*rows.shape)
    )
    covariance = np.hstack([rows @ factorization.apply_covariance_root(w) for w in whitened])
    sd = np.sqrt(np.maximum(np.diag(covariance), 0))
    divisor = np.where(sd > 0, sd, 1)
    values, vectors = np.linalg.eigh(covariance / divisor / divisor[:, None])
    return (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T * sd
