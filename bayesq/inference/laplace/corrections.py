"""Corrections of Laplace's approximation: the next order in 1/β, and importance weights."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from pytensor.gradient import NullTypeGradError

from bayesq.inference.laplace.approximation import ComponentMode, LaplaceMixture
from bayesq.model.conditional import ConditionalModel
from bayesq.posterior.draws import Draws
from bayesq.posterior.estimate import Estimate
from bayesq.symbolic.curvature import FactorExpansion
from bayesq.validation import Floats

MAX_EXACT_DIRECTIONS = 64  # the exact sum is cubic in this; beyond it, random probes estimate it
_PROBE_COUNT = 24  # Rademacher vectors (Hutchinson 1989), which give a usable standard error
_DIFFERENCE_STEP = 0.01  # in sds, for differences of the curvature; the error is its square
# Of a predictor's entry. For a zero count under a normal prior, the shift stops reducing the error
# of the mean at a skewness of 4.
MAX_SKEWNESS = 3.0
_NEGLIGIBLE_WEIGHT = 1e-9  # of a mode
_BLOCK_SIZE = 2_000_000  # entries of one block of draws: 16 MB


def compute_laplace_correction(
    model: ConditionalModel, mode: ComponentMode, rng: np.random.Generator
) -> Estimate:
    """The relative 1/β term of a mode's mass (Shun and McCullagh 1995; Lemm, AI Memo 1598, eq. 18).

    In whitened coordinates it is ``L_aabb / 8 + L_aac L_bbc / 8 + L_abc L_abc / 12``, where ``L``
    holds the derivatives of the log density.
    """
    likelihood, factorization = model.group_model.likelihood, mode.factorization
    if likelihood is None or not (size := factorization.free_count):
        return Estimate(0.0)
    predictor, eta = model.predictor.matrix, model.compute_predictor(mode.latent, mode.component)
    cache: dict[Any, Any] = {}
    is_exact = size <= MAX_EXACT_DIRECTIONS

    def draw_probes() -> Floats:
        signs = rng.choice([-1.0, 1.0], (size, _PROBE_COUNT)) / np.sqrt(_PROBE_COUNT)
        return predictor.dot(
            factorization.apply_covariance_root(np.eye(size) if is_exact else signs)
        )

    def project_hessian(at: FactorExpansion, left: Floats, right: Floats) -> Floats:
        return -(at.directions.dot(left).T * at.weights) @ at.directions.dot(right)

    center, terms, skews = likelihood.expand(eta, model.theta, cache), [], []
    step = _DIFFERENCE_STEP * (1 if is_exact else np.sqrt(_PROBE_COUNT))
    for a in draw_probes().T:
        up, down = (
            likelihood.expand(eta + sign * step * a, model.theta, cache) for sign in (1, -1)
        )
        b, c = draw_probes(), draw_probes()
        fourth = np.trace(
            project_hessian(up, b, b)
            + project_hessian(down, b, b)
            - 2 * project_hessian(center, b, b)
        )
        third = (project_hessian(up, b, c) - project_hessian(down, b, c)) / (2 * step)
        terms.append(fourth / step**2 / 8 + np.sum(third**2) / 12)
        skews.append((up.gradient + down.gradient - 2 * center.gradient) / step**2)
    whitened = factorization.apply_transposed_root(predictor.transposed.dot(np.transpose(skews)))
    products = whitened.T @ whitened / 8
    if is_exact:
        return Estimate(float(np.sum(terms) + products.sum()))
    # The product of a probe with itself would be biased.
    pairs = (products.sum(axis=1) - products.diagonal()) * _PROBE_COUNT / (_PROBE_COUNT - 1)
    error = np.std(terms + 2 * pairs, ddof=1) * np.sqrt(_PROBE_COUNT)
    return Estimate(float(np.sum(terms + pairs)), float(error))


def compute_log_evidence_correction(mixture: LaplaceMixture, rng: np.random.Generator) -> Estimate:
    """What the 1/β terms of all modes add to the log evidence; NaN for a mode at a kink."""
    weights = mixture.weights[mixture.weights > _NEGLIGIBLE_WEIGHT]
    modes = mixture.modes[: len(weights)]
    if any(mode.on_kink for mode in modes):
        return Estimate(np.nan, np.nan)
    terms, errors = np.array(
        [compute_laplace_correction(mixture.models[m.group], m, rng) for m in modes]
    ).T
    log_factors = [_compute_log_factor(term) for term in terms]
    total = np.logaddexp.reduce(np.log(weights / weights.sum()) + log_factors)
    return Estimate(float(total), float(np.linalg.norm(weights * errors)))


def _compute_log_factor(term: float) -> float:
    """``log(1 + term)``; a large total of independent regions' terms belongs in the exponent."""
    return float(np.log1p(term)) if abs(term) < 0.5 else term


def correct_skewness(
    mixture: LaplaceMixture, rng: np.random.Generator
) -> tuple[LaplaceMixture, float]:
    """The Gaussians whose expectations are right to order 1/β, and the weight left uncorrected.

    The cubic term of the log density moves each mean by ``½ Σ ∇ tr(Σ ∇²L)`` (Lemm, AI Memo 1598,
    section 7.2.1; Tierney, Kass and Kadane 1989), and the modes' masses get their 1/β terms. The
    series does not apply at a kink, or beyond `MAX_SKEWNESS`.
    """
    modes, uncorrected_weight = [], 0.0
    for mode, weight in zip(mixture.modes, mixture.weights, strict=True):
        model = mixture.models[mode.group]
        if model.group_model.likelihood is None or weight < _NEGLIGIBLE_WEIGHT:
            modes.append(mode)
        elif mode.on_kink or (shift := _compute_mean_shift(model, mode)) is None:
            modes.append(mode)
            uncorrected_weight += weight
        else:
            has_rivals = weight < 1 - _NEGLIGIBLE_WEIGHT
            term = compute_laplace_correction(model, mode, rng).value if has_rivals else 0.0
            state, log_mass = mode.state + model.basis.dot(shift), mode.log_mass
            log_mass += _compute_log_factor(term)
            modes.append(replace(mode, latent=mode.latent + shift, state=state, log_mass=log_mass))
    return replace(mixture, modes=modes), uncorrected_weight


def _compute_mean_shift(model: ConditionalModel, mode: ComponentMode) -> Floats | None:
    """``½ Σ ∇ tr(Σ ∇²L)``; None if the skewness exceeds `MAX_SKEWNESS`."""
    predictor, factorization = model.predictor.matrix, mode.factorization
    contraction = _contract_third_derivative(model, mode)
    skewness = 2 * np.abs(contraction) * np.sqrt(factorization.compute_variances(predictor.csr))
    if not (skewness <= MAX_SKEWNESS).all():
        return None
    return factorization.solve(predictor.transposed.dot(contraction))


def _contract_third_derivative(model: ConditionalModel, mode: ComponentMode) -> Floats:
    """``½ ∇ tr(S ∇²ℓ)`` in the predictor, whose covariance is ``S``."""
    likelihood, factorization = model.group_model.likelihood, mode.factorization
    assert likelihood is not None
    eta, size = model.compute_predictor(mode.latent, mode.component), factorization.free_count
    if not likelihood.has_long_terms:
        variances = factorization.compute_variances(model.site_matrix.csr)
        # PyTensor lacks the higher derivatives of some special functions.
        with suppress(NullTypeGradError, NotImplementedError):
            return likelihood.contract_third_derivative(eta, model.theta, variances)[0]
    total = -2 * size * likelihood.compute_gradient(eta, model.theta)
    for start in range(0, size, width := max(_BLOCK_SIZE // max(size, len(eta)), 1)):
        units = _DIFFERENCE_STEP * np.eye(size, min(width, size - start), -start)
        steps = model.predictor.matrix.dot(factorization.apply_covariance_root(units))
        etas = eta[:, None] + np.hstack([steps, -steps])
        total += likelihood.compute_gradient(etas, model.theta).sum(axis=1)
    return total / (2 * _DIFFERENCE_STEP**2)


def draw_importance_samples(
    mixture: LaplaceMixture, count: int, rng: np.random.Generator, keeps_states: bool
) -> tuple[Draws, Floats]:
    """Draws of the Gaussians, and the log ratios of the density to its approximation."""
    blocks, log_ratios = [], []
    counts = rng.multinomial(count, mixture.weights / mixture.weights.sum())
    for mode, mode_count in zip(mixture.modes, counts, strict=True):
        model = mixture.models[mode.group]
        siblings = [
            m for m in mixture.modes if (m.group, m.component) == (mode.group, mode.component)
        ]
        height = max(
            len(mode.latent), *(each.matrix.shape[0] for each in model.predictors.values()), 1
        )
        for start in range(0, mode_count, size := max(_BLOCK_SIZE // height, 1)):
            normals = rng.standard_normal(
                (mode.factorization.free_count, min(size, mode_count - start))
            )
            latents = mode.latent[:, None] + mode.factorization.apply_covariance_root(normals)
            log_proposal = np.logaddexp.reduce(
                [_compute_log_gaussian(m, latents) for m in siblings]
            )
            log_ratios.append(model.compute_log_density(latents, mode.component) - log_proposal)
            states = (
                model.compute_state(latents, mode.component).T if keeps_states else latents[:0].T
            )
            blocks.append(
                Draws(states, np.full(len(states), model.component_indices[mode.component]))
            )
    return Draws.concatenate_blocks(blocks), np.concatenate(log_ratios)


def _compute_log_gaussian(mode: ComponentMode, latents: Floats) -> Floats:
    """The mode's Gaussian, scaled to its mass, at each column."""
    whitened = mode.factorization.whiten_vector(latents - mode.latent[:, None])
    return mode.log_mass - mode.factorization.log_volume - (whitened**2).sum(axis=0) / 2
