"""The whitened coordinates ``(theta, z)`` in which most samplers work.

Given ``theta``, each mixture component has one or more Gaussian approximations: its Gaussian term
times sites in place of the likelihood. One standard normal vector ``z`` gives a state in each of
them, and the posterior density of ``(theta, z)`` is ``N(z) Σ weights``, with an importance weight
for each approximation. It has no barrier between components or modes (the Warp-U transformation of
Wang, Jones and Meng 2022), and is exact however poor the approximations are.

Arrays have a trailing batch axis. Without hyperparameters, one `Frame` serves any number of ``z``.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesq.inference.sampling.gaussian_sites import SiteFit
from bayesq.inference.sampling.shape_check import build_state_selectors
from bayesq.linalg.batched import BatchedCholesky
from bayesq.model.affine_map import dot_columns, multiply_transposed, select_component
from bayesq.model.conditional import ConditionalModel
from bayesq.model.group_model import GroupModel
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.model.sites import GaussianFit, GaussianSites
from bayesq.validation import Floats, Indices

_BATCH_ENTRIES = 250_000  # matrix entries in one batch: 2 MB, which stays in cache
_MAX_BATCH_SIZE = 4096  # the interpreter's overhead is negligible well before this
_MAX_DISAGREEMENT = 1e-4  # of the two factorizations, in nats and sds: far below Monte Carlo error
_MAX_CHECKED_DIRECTIONS = 3  # in theta, and again in z; each costs two evaluations for each draw


class Weights(NamedTuple):
    """A row for each approximation and a column for each ``z``.

    ``violations`` are the distances outside the hard constraints, which ``logs`` ignore.
    ``pull_back`` maps probabilities of the rows to the gradient in ``z`` of the averaged ``logs``.
    """

    logs: Floats
    violations: Floats
    pull_back: Callable[[Floats], Floats]

    @property
    def feasible_logs(self) -> Floats:
        """``logs``, with minus infinity outside the hard constraints."""
        return np.where(self.violations > 0, -np.inf, self.logs)


@dataclass(eq=False)
class GaussianApproximation:
    """For each of a group's ``components``, ``u = fit.means[:, k] + L z`` with one root ``L``."""

    model: ConditionalModel
    fit: GaussianFit
    components: Indices

    def compute_latent(self, z: Floats, rows: Indices | int = 0) -> Floats:
        """The latent vector for each column of ``z``, in the component at that row."""
        latent = self.fit.factorization.apply_covariance_root(z)
        latent += select_component(self.fit.means, rows if len(self.components) > 1 else 0)
        return latent

    def compute_states(self, z: Floats, rows: Indices) -> Floats:
        """The state for each column of ``z``, in the component at that row."""
        components = self.components[rows if len(self.components) > 1 else 0]
        return self.model.compute_state(self.compute_latent(z, rows), components)

    def compute_weights(self, z: Floats, with_gradient: bool) -> Weights:
        """Without a likelihood, each weight is the component's integral."""
        logs = self.model.log_scales[self.components] + self.fit.log_normalizers
        logs = np.broadcast_to(logs, (len(logs), z.shape[1]))
        has_constraints = self.model.group_model.barrier is not None
        violations = self._compute_violations(self.compute_latent(z)) if has_constraints else 0.0
        return Weights(logs, violations + np.zeros(logs.shape), lambda _: z[:0])

    def _compute_violations(self, latent: Floats) -> Floats:
        if self.model.group_model.barrier is None:
            return np.zeros(latent.shape[1])
        margins = self.model.compute_margins(latent, self.components[0])
        return np.nan_to_num(np.maximum(-margins, 0), nan=np.inf).sum(axis=0)


class VerifiedApproximation(GaussianApproximation):
    """For a Gaussian model: weights from its rows, which do not assume that ``fit`` is right.

    The log density at ``mean + L z`` is expanded about the mean, so that components share the
    quadratic term.
    """

    @cached_property
    def _expansion(self) -> tuple[Floats, Floats]:
        """At each component's mean: the log density plus the log volume, and its gradient in z."""
        model = ConditionalModel.from_group_model(self.model.group_model, np.zeros(0))
        (factorization,) = self.fit.factorization.factors
        values, gradients = model.compute_value_and_gradient(
            self.fit.means[..., 0], self.components
        )
        is_feasible = self.fit.log_normalizers[:, 0] > -np.inf
        values = np.where(is_feasible, values + factorization.log_volume, -np.inf)
        return values[:, None], factorization.apply_transposed_root(gradients)

    def compute_weights(self, z: Floats, with_gradient: bool) -> Weights:
        rows, factorization, (values, slopes) = (
            self.model.rows,
            self.fit.factorization,
            self._expansion,
        )
        z = z[: factorization.free_count]
        residuals = rows.matrix.dot(factorization.apply_covariance_root(z))
        weighted = np.where(rows.exact[:, None], 0.0, rows.weights) * residuals
        logs = values + slopes.T @ z + (dot_columns(z, z) - dot_columns(weighted, residuals)) / 2

        def pull_back(probabilities: Floats) -> Floats:
            curvature = factorization.apply_transposed_root(rows.matrix.transposed.dot(weighted))
            return slopes @ probabilities + probabilities.sum(axis=0) * (z - curvature)

        return Weights(logs, np.zeros(logs.shape), pull_back)


@dataclass(eq=False)
class SiteApproximation(GaussianApproximation):
    """One of the approximations of a component that has a likelihood.

    Together with its ``siblings``, itself included, it forms a mixture proposal, and its weight is
    that of the balance heuristic (Veach and Guibas 1995).
    """

    sites: GaussianSites
    log_weight: float
    siblings: Sequence[SiteApproximation] = ()

    def compute_weights(self, z: Floats, with_gradient: bool) -> Weights:
        model, likelihood = self.model, self.model.group_model.likelihood
        assert likelihood is not None
        latent = self.compute_latent(z)
        eta = model.compute_predictor(latent, self.components[0])
        if with_gradient:
            values, gradient = likelihood.compute_value_and_gradient(eta, model.theta)
        else:
            values = likelihood.compute_log_density(eta, model.theta)
        # The proposal's density over the Gaussian term's; a failed factorization contributes zero.
        log_terms = np.array(
            [
                each.log_weight + each.sites.compute_log_density(eta) - each.fit.log_normalizers[0]
                for each in self.siblings
            ]
        )
        log_proposal = np.logaddexp.reduce(np.fmax(log_terms, -np.inf))
        logs = model.log_scales[self.components] + self.log_weight + values - log_proposal

        def pull_back(probabilities: Floats) -> Floats:
            difference = gradient
            for each, log_term in zip(self.siblings, log_terms, strict=True):
                slopes = each.sites.compute_gradient(eta)
                is_alone = len(self.siblings) == 1
                difference = difference - (
                    slopes if is_alone else np.exp(log_term - log_proposal) * slopes
                )
            by_latent = multiply_transposed(model.predictor.matrix, difference)
            by_z = self.fit.factorization.apply_transposed_root(by_latent)
            return np.where(probabilities > 0, probabilities * by_z, 0.0)

        is_factorized = np.isfinite(self.fit.log_normalizers)
        logs = np.where(is_factorized, logs, -np.inf)
        return Weights(logs, self._compute_violations(latent)[None], pull_back)


class Frame:
    """All approximations at a batch of ``theta``, with one row for each of their components."""

    def __init__(self, approximations: list[GaussianApproximation]) -> None:
        self.approximations = approximations
        ends = np.cumsum([len(each.components) for each in approximations])
        self._blocks = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]

    def compute_weights(self, z: Floats, with_gradient: bool = False) -> Weights:
        """The weights at each column of ``z``. They are zero where floating point fails."""
        parts = [each.compute_weights(z, with_gradient) for each in self.approximations]
        logs = np.concatenate([part.logs for part in parts])

        def pull_back(probabilities: Floats) -> Floats:
            total = np.zeros(z.shape)
            for part, block in zip(parts, self._blocks, strict=True):
                gradient = part.pull_back(probabilities[block])
                total[: len(gradient)] += gradient
            return total

        violations = np.concatenate([part.violations for part in parts])
        return Weights(np.where(logs < np.inf, logs, -np.inf), violations, pull_back)

    def compute_states(self, z: Floats, rows: Indices) -> Floats:
        """The state of each column of ``z`` in the approximation at its row."""
        states: Floats | float = 0.0
        for approximation, block in zip(self.approximations, self._blocks, strict=True):
            if (is_own := (rows >= block.start) & (rows < block.stop)).any():
                own = approximation.compute_states(z, (rows - block.start) * is_own)
                states = own if is_own.all() else np.where(is_own, own, states)
        return np.asarray(states)


class WhiteningTransform:
    """A model with, for each group, the sites of its approximations; none if it has no likelihood.

    Attributes
    ----------
    width
        The length of ``z``.
    position_width
        The same, or zero if the weights do not depend on ``z``.
    component_indices
        The model's component at each row of a `Frame`.
    """

    def __init__(self, form: LatentGaussianModel, site_fits: list[list[SiteFit]]) -> None:
        self.form, self.site_fits = form, site_fits
        self.width = max(group.gaussian.width for group in form.groups)
        is_collapsed = form.is_conditionally_gaussian and not form.is_gaussian
        self.position_width = 0 if is_collapsed else self.width
        self.component_indices: Indices = np.concatenate(
            [
                group.component_indices[[each.sites.component for each in fits] or slice(None)]
                for group, fits in zip(form.groups, site_fits, strict=True)
            ]
        )
        sizes = [len(self.component_indices), self.width]
        for model, fits in zip(form.group_models, site_fits, strict=True):
            matrix = (fits[0].group_model if fits else model).site_rows.matrix
            sizes += [len(matrix.indices) if form.hyperparameters.size else matrix.shape[0]]
            sizes += [
                len(model.matrices[name].indices) for name in {"basis"} & {*model.varying_names}
            ]
        # A multiple of 8 fills the vector registers.
        self.batch_size = int(np.clip(_BATCH_ENTRIES // max(sizes) // 8 * 8, 8, _MAX_BATCH_SIZE))
        self._is_vectorized = [False] * len(form.groups)

    def build_frame(self, thetas: Floats) -> Frame:
        """The frame at the columns of ``thetas``."""
        return self._assemble_frame(thetas) if len(thetas) else self._constant_frame

    def split_batches(self, count: int) -> list[slice]:
        """``range(count)`` in slices of at most `batch_size`."""
        size = self.batch_size
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]

    def sum_by_component(self, row_weights: Floats) -> Floats:
        """The components' weights from those of a frame's rows."""
        return np.bincount(self.component_indices, row_weights, self.form.size)

    def enable_vectorization(self, thetas: Floats) -> None:
        """Use `BatchedCholesky` where it agrees with the stable factorization at ``thetas``."""
        for index, (model, fits) in enumerate(
            zip(self.form.group_models, self.site_fits, strict=True)
        ):
            patterns = [each.group_model.site_rows for each in fits] or [model.site_rows]
            if all(BatchedCholesky.is_applicable(each.symbolic_factorization) for each in patterns):
                both = (self._approximate_group(index, thetas, flag) for flag in (False, True))
                self._is_vectorized[index] = all(map(_are_equal, *both, strict=True))

    def compute_shifted_log_densities(self, positions: Floats, shifts: Floats) -> Floats:
        """The log density of ``(theta, z)`` at each of ``positions`` plus each of ``shifts``."""
        size, result = self.form.hyperparameters.size, np.empty((len(shifts), len(positions)))
        for batch in self.split_batches(len(positions)):
            points = np.ascontiguousarray(positions[batch].T)
            unshifted = self.build_frame(points[:size])
            for index, shift in enumerate(shifts):
                thetas, z = np.split(points + shift[:, None], [size])
                frame = self.build_frame(thetas) if shift[:size].any() else unshifted
                log_weights = np.logaddexp.reduce(frame.compute_weights(z).feasible_logs)
                result[index, batch] = log_weights - dot_columns(z, z) / 2
        return result

    def select_directions(self, positions: Floats) -> Floats:
        """Directions that move the hyperparameters and state entries of largest sd."""
        size, count = self.form.hyperparameters.size, _MAX_CHECKED_DIRECTIONS
        centered = positions[:, :size] - positions[:, :size].mean(axis=0)
        covariance = centered.T @ centered
        by_theta = covariance[np.argsort(-covariance.diagonal())[:count]]
        by_z = np.eye(self.position_width, min(self.position_width, count)).T
        if self.position_width > count:
            frame = self.build_frame(positions[:1, :size].T.copy())
            first = frame.approximations[0]
            z = np.random.default_rng(0).standard_normal((self.width, 16))
            sds = first.compute_states(z, np.zeros(16, np.intp)).std(axis=1)
            by_latent = multiply_transposed(first.model.basis, build_state_selectors(sds))
            by_z = first.fit.factorization.apply_transposed_root(by_latent).T
        return np.vstack(
            [
                np.pad(by_theta, ((0, 0), (0, self.position_width))),
                np.pad(by_z, ((0, 0), (size, self.position_width - by_z.shape[1]))),
            ]
        )

    @cached_property
    def _constant_frame(self) -> Frame:
        return self._assemble_frame(np.zeros((0, 1)))

    def _assemble_frame(self, thetas: Floats) -> Frame:
        groups = (self._approximate_group(i, thetas, v) for i, v in enumerate(self._is_vectorized))
        return Frame([each for approximations in groups for each in approximations])

    def _approximate_group(
        self, index: int, thetas: Floats, is_vectorized: bool
    ) -> list[GaussianApproximation]:
        """The approximations of the group at ``index``."""
        group_model: GroupModel = self.form.group_models[index]
        model = ConditionalModel.from_group_model(group_model, thetas)
        if not self.site_fits[index]:
            fit = model.condition_on_sites(vectorized=is_vectorized)
            components = np.arange(len(model.component_indices))
            if group_model.barrier is None:
                kind = VerifiedApproximation if self.form.is_gaussian else GaussianApproximation
                return [kind(model, fit, components)]
            return [
                GaussianApproximation(
                    model,
                    GaussianFit(fit.factorization, fit.means[:, k], fit.log_normalizers[k]),
                    k,
                )
                for k in components[:, None]
            ]
        approximations: list[GaussianApproximation] = []
        by_component: dict[int, list[SiteApproximation]] = {}
        for each in self.site_fits[index]:
            sites = each.adapt_sites(thetas)
            own = replace(model, group_model=each.group_model)
            fit = own.condition_on_sites(sites, vectorized=is_vectorized)
            siblings = by_component.setdefault(sites.component, [])
            components = np.array([sites.component])
            siblings.append(
                SiteApproximation(model, fit, components, sites, each.log_weight, siblings)
            )
            approximations.append(siblings[-1])
        return approximations


def _are_equal(stable: GaussianApproximation, vectorized: GaussianApproximation) -> bool:
    """Whether the means and integrals agree wherever the stable factorization succeeded."""
    first, second = stable.fit, vectorized.fit
    ones = np.ones((len(first.means), first.log_normalizers.shape[1]))
    scales = np.abs(first.factorization.apply_covariance_root(ones)).max(axis=0)
    differences = np.abs(first.means - second.means).max(axis=0) / scales
    differences += np.abs(first.log_normalizers - second.log_normalizers)
    return bool((differences < _MAX_DISAGREEMENT)[np.isfinite(first.log_normalizers)].all())
