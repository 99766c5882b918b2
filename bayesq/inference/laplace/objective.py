"""The log density of a mixture of conditional models on one latent vector."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from bayesq.inference.laplace.expansion import QuadraticExpansion
from bayesq.likelihoods.log_factor import LogFactor
from bayesq.model.conditional import ConditionalModel
from bayesq.model.gaussian import WeightedResiduals
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Mask

_MIN_LOG_DENSITY = -1e100  # fuzzy logic represents log 0 by a finite number below this
_MIN_RESPONSIBILITY = 1e-100  # keeps an absent model's auxiliary variables identified
_NEGLIGIBLE_RESPONSIBILITY = 1e-24  # its square root is below the rounding error of a step
_NULL_SPACE_TOLERANCE = 1e-7  # relative; about the square root of the machine epsilon


class _RowBlock(NamedTuple):
    matrix: Matrix
    weights: Floats
    targets: Floats
    fallback_weights: Floats
    exact: Mask

    @classmethod
    def from_weights(cls, matrix: Matrix, weights: Floats, fallback_weights: Floats) -> Self:
        """Rows with zero targets and no equality constraints."""
        return cls(
            matrix, weights, np.zeros(len(weights)), fallback_weights, np.zeros(len(weights), bool)
        )


class ActiveFactor(NamedTuple):
    """A model's factor, the form that is evaluated, that form's parameters, and its power."""

    source: LogFactor
    form: LogFactor
    parameters: Floats
    power: float


@dataclass(frozen=True, eq=False)
class LogDensityObjective:
    """``L(u) = log Σ exp(mixture_beta · log density) / mixture_beta`` over all components.

    The factors of a model read the state of its first component, so a model with factors and
    several components must be aligned (see `SupportGroup`).

    Attributes
    ----------
    coupling
        Equality constraints that make the models agree on the function.
    likelihood_power, barrier_weight
        The multipliers of the log likelihood and of the logarithmic barrier.
    relaxations, margin_shifts, smoothing_widths
        By factor: the parameters of a `LogBarrier`, and of a `SmoothedFactor`.
    cache
        Stacked matrices and the symbolic factorization. Objectives of one group may share it.
    """

    models: tuple[ConditionalModel, ...]
    coupling: WeightedResiduals | None = None
    mixture_beta: float = 1.0
    likelihood_power: float = 1.0
    barrier_weight: float = 0.0
    relaxations: Mapping[LogFactor, Floats] = field(default_factory=dict)
    margin_shifts: Mapping[LogFactor, Floats] = field(default_factory=dict)
    smoothing_widths: Mapping[LogFactor, Floats] = field(default_factory=dict)
    cache: dict[Any, Any] = field(default_factory=dict)

    def replace_settings(self, **settings: Any) -> Self:
        """The objective of the same models with other settings."""
        return replace(self, **settings)

    @property
    def has_bounds(self) -> bool:
        """Whether any model has hard constraints."""
        return any(model.group_model.barrier for model in self.models)

    @property
    def has_kinks(self) -> bool:
        """Whether any factor has nondifferentiable points."""
        return any(model.group_model.smoothed_factors for model in self.models)

    def compute_function_values(self, latent: Floats) -> Floats:
        """The function's values on the nodes."""
        first = self.models[0]
        return first.compute_state(latent)[: first.group_model.group.prior.domain.size]

    def get_factor_parameters(self, model: ConditionalModel, factor: LogFactor) -> Floats:
        """``theta``, followed by a barrier's relaxation and shift."""
        if factor is not model.group_model.barrier:
            return model.theta
        zeros = np.zeros(factor.terms.size)
        settings = (self.relaxations.get(factor, zeros), self.margin_shifts.get(factor, zeros))
        return np.concatenate([model.theta, *settings])

    def compute_log_terms(self, latent: Floats) -> Floats:
        """The log density of each component of each model."""
        terms = []
        for model in self.models:
            log_terms = _compute_gaussian_terms(model, latent)[0]
            for source, form, parameters, power in self.iterate_factors(model):
                eta = model.predictors[source].apply_map(latent)
                log_terms = log_terms + power * form.compute_log_density(eta, parameters)
            terms.append(log_terms)
        return _mask_zero_densities(np.concatenate(terms))

    def compute_value(self, latent: Floats) -> float:
        """``L``; minus infinity where the density is zero."""
        return self._sum_log_terms(self.compute_log_terms(latent))

    def restrict_to_null_space(
        self, latent: Floats, step: Floats
    ) -> Callable[[float], float] | None:
        """One model's ``L``, up to a constant, at multiples of a step in its Gaussian's null space.

        None for any other step. The Gaussian term is left out, because it would amplify the
        rounding error of a long step.
        """
        (model,) = self.models
        gaussian = model.group_model.group.gaussian
        if not gaussian.null_space.size:
            return None
        function = gaussian.null_space.span.basis @ model.null_space_rows.dot(step)
        projection = gaussian.null_state_map @ function
        tolerance = _NULL_SPACE_TOLERANCE * np.abs(projection).max()
        if not np.abs(model.basis.dot(step) - projection).max() < tolerance:
            return None
        lines = []
        for factor in self.iterate_factors(model):
            slopes = factor.source.matrix.dot(projection).copy()
            slopes[np.abs(slopes) < tolerance * abs(factor.source.matrix.csr).sum(axis=1)] = 0.0
            lines.append((factor, model.predictors[factor.source].apply_map(latent), slopes))
        return lambda size: sum(
            factor.power
            * float(factor.form.compute_log_density(eta + size * slopes, factor.parameters))
            for factor, eta, slopes in lines
        )

    def expand(self, latent: Floats) -> QuadraticExpansion:
        """``L`` to second order."""
        with np.errstate(all="ignore"):
            parts = [self._expand_model(index, latent) for index in range(len(self.models))]
        log_terms = _mask_zero_densities(np.concatenate([part.log_terms for part in parts]))
        value, responsibilities = self._sum_log_terms(log_terms), np.ones(len(log_terms))
        if np.isfinite(value):
            responsibilities = np.exp(self.mixture_beta * (log_terms - value))
        responsibilities /= responsibilities.sum()  # the sum is inexact where |value| is large
        blocks, factor_gradient, gradients, end = [], np.zeros(len(latent)), [], 0
        for part in parts:
            own = responsibilities[end : (end := end + len(part.log_terms))]
            blocks += part.build_blocks(own, latent)
            factor_gradient += own.sum() * part.factor_gradient if own.any() else 0.0
            if len(log_terms) > 1:
                gradients.append(part.compute_gradients(own > _NEGLIGIBLE_RESPONSIBILITY))
        if self.coupling is not None:
            zeros = np.zeros(len(self.coupling))
            blocks.append(_RowBlock(self.coupling.matrix, zeros, zeros, zeros, self.coupling.exact))
        mixture_root = np.zeros((len(latent), 0))
        if len(present := responsibilities[responsibilities > _NEGLIGIBLE_RESPONSIBILITY]) > 1:
            columns = np.hstack(gradients)
            mixture_root = (columns - columns @ present[:, None]) * np.sqrt(
                self.mixture_beta * present
            )
        matrices, *arrays = zip(*blocks, strict=True)
        if self.cache.get("blocks") != matrices:
            self.cache.update(blocks=matrices, stacked=Matrix.stack_rows(matrices))
        weights, targets, fallback_weights, exact = map(np.concatenate, arrays)
        return QuadraticExpansion(
            latent, value, log_terms, responsibilities, self.cache["stacked"], weights, targets,
            fallback_weights, exact, factor_gradient, mixture_root, matrices, self.cache,
        )  # fmt: skip

    def _sum_log_terms(self, log_terms: Floats) -> float:
        """The tempered log-sum-exp of the components' log densities."""
        return float(np.logaddexp.reduce(self.mixture_beta * log_terms) / self.mixture_beta)

    def iterate_factors(self, model: ConditionalModel) -> Iterator[ActiveFactor]:
        """The factors of ``model`` whose power is not zero."""
        for factor in model.group_model.factors:
            is_barrier = factor is model.group_model.barrier
            power = self.barrier_weight if is_barrier else self.likelihood_power
            parameters = self.get_factor_parameters(model, factor)
            if power and factor in self.smoothing_widths:
                parameters = np.append(parameters, self.smoothing_widths[factor])
                yield ActiveFactor(
                    factor, model.group_model.smoothed_factors[factor], parameters, power
                )
            elif power:
                yield ActiveFactor(factor, factor, parameters, power)

    def _expand_model(self, index: int, latent: Floats) -> _ModelExpansion:
        """The second-order expansion of ``models[index]``."""
        model = self.models[index]
        log_terms, residuals = _compute_gaussian_terms(model, latent)
        factor_gradient, curvatures = np.zeros(len(latent)), []
        for source, form, parameters, power in self.iterate_factors(model):
            predictor = model.predictors[source]
            expansion = form.expand(predictor.apply_map(latent), parameters, self.cache)
            operands = (expansion.directions, predictor.matrix)
            if self.cache.get((index, source), (None,))[0] != operands:
                self.cache[index, source] = operands, expansion.directions @ predictor.matrix
            log_terms = log_terms + power * expansion.value
            factor_gradient += power * predictor.matrix.transposed.dot(expansion.gradient)
            curvatures.append((self.cache[index, source][1], power * expansion.weights))
        return _ModelExpansion(model, log_terms, residuals, factor_gradient, curvatures)


def _compute_gaussian_terms(model: ConditionalModel, latent: Floats) -> tuple[Floats, Floats]:
    """Each component's log density without the factors, and its residuals ``t - R u``."""
    rows = model.rows
    with np.errstate(all="ignore"):
        residuals = rows.targets - rows.matrix.dot(latent)[:, None]
        residuals[rows.exact] = 0.0
        return model.log_scales - rows.weights @ residuals**2 / 2, residuals


def _mask_zero_densities(log_terms: Floats) -> Floats:
    """The terms, with minus infinity for NaN and for the finite substitute of log 0."""
    return np.where(log_terms > _MIN_LOG_DENSITY, log_terms, -np.inf)


class _ModelExpansion(NamedTuple):
    """One model's log densities to second order."""

    model: ConditionalModel
    log_terms: Floats
    residuals: Floats
    factor_gradient: Floats
    curvatures: list[tuple[Matrix, Floats]]

    def build_blocks(self, responsibilities: Floats, latent: Floats) -> list[_RowBlock]:
        """The model's rows in the curvature of the mixture."""
        rows, total = self.model.rows, responsibilities.sum()
        targets = self.residuals @ (responsibilities / total) if total else np.zeros(len(rows))
        weights = rows.weights * max(total, _MIN_RESPONSIBILITY)
        blocks = [_RowBlock(rows.matrix, weights, targets, weights, rows.exact)]
        for matrix, signed in self.curvatures:
            signed = signed * total if total else np.zeros(len(signed))
            blocks.append(_RowBlock.from_weights(matrix, signed, np.abs(signed)))
        if count := self.model.null_space_rows.shape[0]:
            # As a fallback, damp the null space on the scale of the current state.
            scale = np.clip(np.abs(self.model.compute_state(latent)).max() or 1.0, 1e-100, 1e100)
            damping = np.full(count, scale**-2)
            blocks.append(
                _RowBlock.from_weights(self.model.null_space_rows, np.zeros(count), damping)
            )
        return blocks

    def compute_gradients(self, components: Mask) -> Floats:
        """The gradients of some components' log densities, as columns."""
        rows = self.model.rows
        weighted_residuals = rows.weights[:, None] * self.residuals[:, components]
        return rows.matrix.transposed.dot(weighted_residuals) + self.factor_gradient[:, None]
