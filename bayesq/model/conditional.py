"""One component group at fixed hyperparameters: numeric arrays only."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayesq.likelihoods.log_factor import LogFactor
from bayesq.linalg.batched import BatchedCholesky, LoopedFactorization
from bayesq.model.affine_map import (
    AffineMap,
    append_batch_axis,
    dot_columns,
    multiply_transposed,
    select_component,
)
from bayesq.model.gaussian import GaussianTerm, WeightedResiduals
from bayesq.model.group_model import GroupModel
from bayesq.model.sites import GaussianFit, GaussianSites
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Indices

# A margin this far below zero, relative to the largest margin, is rounding error.
_MARGIN_TOLERANCE = 1e-12

type Cotangents = dict[str, Floats]


@dataclass(frozen=True, eq=False)
class ConditionalModel:
    """Component ``k`` has the density ``exp(log_scales[k]) · rows(u)[k] · Π factors(x)``.

    That is ``p(y, u, k, theta)``, with the state ``x = basis @ u + offsets[:, k]``. If ``theta`` is
    (d, B), every array has a trailing batch axis, of length one where it is constant, and latent
    vectors are (n, B). With one ``theta``, they are (n,) or any number of columns.

    Attributes
    ----------
    matrices
        Those of `GroupModel.matrices` but ``"rows"``.
    """

    group_model: GroupModel
    theta: Floats
    rows: WeightedResiduals
    matrices: Mapping[str, Matrix]
    offsets: Floats
    log_scales: Floats
    component_indices: Indices

    @classmethod
    def from_group_model(
        cls, model: GroupModel, theta: Floats, log_scales: Floats | None = None
    ) -> Self:
        """The group at ``theta``; given ``log_scales`` save computing the prior's normalizer."""
        arrays = model.evaluate_arrays(theta, with_log_scales=log_scales is None)
        matrices = {name: model.get_matrix(name, arrays) for name in model.matrices}
        offsets, weights, targets = (
            arrays[name]
            if name in arrays
            else model.expressions[name][..., *[None] * (theta.ndim - 1)]
            for name in ("offsets", "weights", "targets")
        )
        rows = WeightedResiduals(
            matrices.pop("rows"), weights, targets, model.group.gaussian.rows.exact
        )
        log_scales = arrays["log_scales"] if log_scales is None else log_scales
        return cls(model, theta, rows, matrices, offsets, log_scales, model.group.component_indices)

    @cached_property
    def gaussian(self) -> GaussianTerm:
        """The group's Gaussian term with these numeric arrays, for one ``theta``."""
        return replace(
            self.group_model.group.gaussian,
            basis=self.basis,
            offset=self.offsets,
            rows=self.rows,
            component_count=len(self.component_indices),
            analytic_log_normalizer=None,
        )

    @property
    def basis(self) -> Matrix:
        """The map from the latent vector to the state."""
        return self.matrices["basis"]

    @cached_property
    def site_matrix(self) -> Matrix:
        """The likelihood's directions on the latent vector."""
        likelihood = self.group_model.likelihood
        if likelihood is not None and likelihood.is_separable:
            return self.matrices["likelihood"]
        return self.group_model.evaluate_site_matrix(self.theta)

    @cached_property
    def null_space_rows(self) -> Matrix:
        """Rows on the latent vector that identify the null space of `rows`."""
        if self.basis is self.group_model.matrices["basis"]:
            return self.group_model.null_space_rows
        return self.basis.take_rows(self.group_model.null_space_anchors)

    @cached_property
    def predictors(self) -> dict[LogFactor, AffineMap]:
        """For each factor, the map from the latent vector to its linear predictor."""
        columns, maps = self.offsets.reshape(len(self.offsets), -1), {}
        for name, factor in self.group_model.named_factors.items():
            offsets = factor.matrix.dot(columns) + factor.offset[:, None]
            shape = (len(offsets), *self.offsets.shape[1:])
            maps[factor] = AffineMap(self.matrices[name], offsets.reshape(shape))
        return maps

    @property
    def predictor(self) -> AffineMap:
        """The likelihood's entry of `predictors`."""
        assert self.group_model.likelihood is not None
        return self.predictors[self.group_model.likelihood]

    def select_components(self, components: Indices | list[int]) -> Self:
        """The model of some of the components."""
        return replace(
            self,
            rows=replace(self.rows, targets=self.rows.targets[:, components]),
            offsets=self.offsets[:, components],
            log_scales=self.log_scales[components],
            component_indices=self.component_indices[components],
        )

    def compute_state(self, latent: Floats, component: Indices | int = 0) -> Floats:
        """The state ``x``; ``component`` may differ by column."""
        return AffineMap(self.basis, self.offsets).apply_map(latent, component)

    def compute_predictor(self, latent: Floats, component: Indices | int = 0) -> Floats:
        """The likelihood's linear predictor ``eta``."""
        return self.predictor.apply_map(latent, component)

    def compute_margins(self, latent: Floats, component: Indices | int = 0) -> Floats:
        """The distance inside each hard constraint; negative where it is violated."""
        barrier = self.group_model.barrier
        assert barrier is not None
        return barrier.compute_margins(
            self.predictors[barrier].apply_map(latent, component), self.theta
        )

    def compute_residuals(self, latent: Floats, component: Indices | int = 0) -> Floats:
        """``R u - t``, with zeros in the equality constraints."""
        residuals = AffineMap(self.rows.matrix, -self.rows.targets).apply_map(latent, component)
        residuals[self.rows.exact] = 0.0
        return residuals

    def compute_log_density(self, latent: Floats, component: Indices | int = 0) -> Floats:
        """``log p(y, u, component, theta)``; minus infinity outside the hard constraints."""
        value = self._compute_gaussian_term(self.compute_residuals(latent, component), component)
        if (likelihood := self.group_model.likelihood) is not None:
            eta = self.compute_predictor(latent, component)
            value = value + likelihood.compute_log_density(eta, self.theta)
        if self.group_model.barrier is None:
            return value
        margins = self.compute_margins(latent, component)
        tolerance = _MARGIN_TOLERANCE * np.abs(margins).max(axis=0)
        return np.where((margins >= -tolerance).all(axis=0), value, -np.inf)

    def compute_value_and_gradient(
        self, latent: Floats, component: Indices | int = 0
    ) -> tuple[Floats, Floats]:
        """The log density and its gradient in the latent vector, ignoring hard constraints."""
        return self._differentiate_density(latent, component)[:2]

    def compute_joint_gradient(
        self, latent: Floats, component: int = 0
    ) -> tuple[Floats, Floats, Floats]:
        """`compute_value_and_gradient`, and the gradient in ``theta`` at a fixed latent vector.

        ``latent`` has one column for each ``theta``, and the model has all its components.
        """
        value, gradient, residuals, eta_gradient = self._differentiate_density(latent, component)
        weighted = append_batch_axis(self.rows.weights, latent.ndim) * residuals
        cotangents = self.pull_back_maps(latent, component, -weighted, eta_gradient)
        cotangents["weights"] = -(residuals**2) / 2
        cotangents["log_scales"][component] = 1.0
        theta_gradient = self.group_model.pull_back(self.theta, cotangents)
        if (likelihood := self.group_model.likelihood) and likelihood.depends_on_theta:
            eta = self.compute_predictor(latent, component)
            theta_gradient = theta_gradient + likelihood.compute_theta_gradient(eta, self.theta)
        return value, gradient, theta_gradient

    def allocate_cotangents(self) -> Cotangents:
        """Zero cotangents for `GroupModel.pull_back`."""
        model, batch = self.group_model, self.theta.shape[1:]
        arrays = {name: matrix.values for name, matrix in self.matrices.items()}
        arrays |= {"rows": self.rows.matrix.values, "weights": self.rows.weights}
        arrays |= {"targets": self.rows.targets, "offsets": self.offsets}
        return {"log_scales": np.zeros((len(self.log_scales), *batch))} | {
            name: np.zeros(arrays[name].shape[: arrays[name].ndim - len(batch)] + batch)
            for name in model.varying_names
        }

    def pull_back_maps(
        self, latent: Floats, component: int, by_residual: Floats, by_eta: Floats | None
    ) -> Cotangents:
        """Cotangents for `GroupModel.pull_back` from those of ``R u - t`` and of ``eta``."""
        model, cotangents = self.group_model, self.allocate_cotangents()
        for name, cotangent in (("rows", by_residual), ("likelihood", by_eta)):
            if name in cotangents and cotangent is not None:
                pattern = model.matrices[name]
                cotangents[name] = cotangent[pattern.row_of_entry] * latent[pattern.indices]
        if "targets" in cotangents:
            cotangents["targets"][:, component] = -by_residual
        if "offsets" in cotangents and model.likelihood is not None:
            cotangents["offsets"][:, component] = model.likelihood.matrix.transposed.dot(by_eta)
        return cotangents

    def condition_on_sites(
        self, sites: GaussianSites | None = None, check: bool = False, vectorized: bool = False
    ) -> GaussianFit:
        """The rows times ``sites`` for their component, or the rows alone for every component.

        ``check`` estimates the rounding error. ``vectorized`` factorizes a batch by
        `BatchedCholesky`, which must be applicable to ``group_model.site_rows``.
        """
        rows, model, ndim = self.rows, self.group_model, self.theta.ndim
        if sites is None:
            arrays = (rows.matrix.values, rows.weights, rows.targets)
            factorization = self._factorize_rows(
                model.group.gaussian.rows, *arrays, check, vectorized
            )
            return GaussianFit(factorization, factorization.mean, factorization.log_normalizer)
        gap = append_batch_axis(sites.center, ndim) - self.predictor.offsets[:, sites.component]
        values = model.site_rows.matrix.values
        if {"rows", "likelihood"} & set(model.varying_names):
            values = self._stack_arrays(rows.matrix.values, self.site_matrix.values)
        weights = self._stack_arrays(rows.weights, sites.weights)
        targets = self._stack_arrays(rows.targets[:, sites.component], sites.project_step(gap))
        factorization = self._factorize_rows(
            model.site_rows, values, weights, targets[:, None], check, vectorized
        )
        # The sites' linear term shifts the mean and multiplies the integral.
        linear = multiply_transposed(self.predictor.matrix, append_batch_axis(sites.gradient, ndim))
        linear = np.broadcast_to(linear, factorization.mean[:, 0].shape)
        shift = factorization.apply_transposed_root(linear)
        log_factor = dot_columns(linear, factorization.mean[:, 0]) - dot_columns(
            sites.gradient, gap
        )
        log_factor += dot_columns(shift, shift) / 2
        means = factorization.mean + factorization.apply_covariance_root(shift)[:, None]
        return GaussianFit(factorization, means, factorization.log_normalizer + log_factor)

    def _factorize_rows(
        self,
        pattern: WeightedResiduals,
        values: Floats,
        weights: Floats,
        targets: Floats,
        check: bool,
        vectorized: bool,
    ) -> Any:
        """The factorization of ``pattern`` with these arrays, for one ``theta`` or a batch."""
        analysis = pattern.symbolic_factorization
        if self.theta.ndim == 1:
            return analysis.factorize(values, weights, targets, check)
        values = append_batch_axis(values, 2)
        weights = np.broadcast_to(weights, (len(weights), self.theta.shape[1]))
        if vectorized and not check:
            return BatchedCholesky(analysis, values, weights, targets)
        return LoopedFactorization(analysis, values, weights, targets, check)

    def _stack_arrays(self, *arrays: Floats) -> Floats:
        """Concatenate the arrays, each broadcast to the batch."""
        ndim, batch = self.theta.ndim, self.theta.shape[1:]
        return np.concatenate(
            [np.broadcast_to(append_batch_axis(a, ndim), (len(a), *batch)) for a in arrays]
        )

    def _compute_gaussian_term(self, residuals: Floats, component: Indices | int) -> Floats:
        """The component's log scale minus half the weighted sum of squares."""
        log_scale = select_component(self.log_scales[None], component)[0]
        return log_scale - dot_columns(self.rows.weights, residuals**2) / 2

    def _differentiate_density(
        self, latent: Floats, component: Indices | int
    ) -> tuple[Floats, Floats, Floats, Floats | None]:
        """The log density, its gradient, the residuals and the likelihood's gradient in ``eta``."""
        residuals, eta_gradient = self.compute_residuals(latent, component), None
        value = self._compute_gaussian_term(residuals, component)
        weighted = append_batch_axis(self.rows.weights, residuals.ndim) * residuals
        gradient = -multiply_transposed(self.rows.matrix, weighted)
        if (likelihood := self.group_model.likelihood) is not None:
            eta = self.compute_predictor(latent, component)
            log_likelihood, eta_gradient = likelihood.compute_value_and_gradient(eta, self.theta)
            value = value + log_likelihood
            gradient = gradient + multiply_transposed(self.predictor.matrix, eta_gradient)
        return value, gradient, residuals, eta_gradient
