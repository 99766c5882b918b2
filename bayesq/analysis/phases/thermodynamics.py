"""The Bayes mean, the partition function and the entropy of one problem."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr, logsumexp, softmax

from bayesq.analysis.phases.equations import Density, MixtureEquations
from bayesq.inference.full_posterior import sample
from bayesq.inference.map_estimate import find_map
from bayesq.inference.sampling.normalizing_constants import estimate_log_normalizer
from bayesq.lazy_imports import arviz_stats
from bayesq.posterior.estimate import Estimate
from bayesq.specification import Problem
from bayesq.validation import Floats

_MAX_QUADRATURE_POINTS = 1_100_000  # admits a 1025 × 1025 mesh
_LOG_DENSITY_CUTOFF = 35.0  # exp(-35) is 6e-16, the rounding error of the sum
_QUADRATURE_TOLERANCE = 1e-7  # between a quadrature and that on every second point
_NORMAL_DRAWS = 20_000  # a standard error below 0.01 nats


class Thermodynamics(NamedTuple):
    """The mean of ``f``, ``log Z``, and the entropy, which is NaN if ``f`` has no density."""

    mean: Floats
    log_partition: Estimate
    entropy: Estimate
    method: str


def compute_thermodynamics(problem: Problem, rng: np.random.Generator) -> Thermodynamics:
    """In closed form or by quadrature where that is possible, and else by sampling."""
    density = Density(problem)
    if density.is_mixture:
        return _integrate_mixture(MixtureEquations(density), rng)
    if (
        density.is_full_rank
        and problem.domain.size <= 2
        and (found := _integrate_by_quadrature(density))
    ):
        return found
    return _integrate_by_sampling(density, rng)


def _integrate_mixture(equations: MixtureEquations, rng: np.random.Generator) -> Thermodynamics:
    """The entropy is that of one Gaussian plus the mutual information of ``f`` and component."""
    density, mode_log_densities = equations.density, np.diagonal(equations.log_terms)
    weights, log_volume = (
        softmax(mode_log_densities),
        equations.factor.log_volume - density.support_groups[0].log_marginalized_volume,
    )
    entropy = Estimate(np.nan)
    if density.is_full_rank:
        conditional_entropy = _compute_conditional_entropy(
            equations.squared_distances, mode_log_densities, rng
        )
        single = log_volume + density.problem.domain.size / 2
        entropy = Estimate(
            single + entr(weights).sum() - conditional_entropy.value, conditional_entropy.se
        )
    total = Estimate(float(logsumexp(mode_log_densities) + log_volume))
    return Thermodynamics(
        equations.compute_function(weights), total, entropy, "sampling" if entropy.se else "exact"
    )


def _compute_conditional_entropy(
    squares: Floats, mode_log_densities: Floats, rng: np.random.Generator
) -> Estimate:
    """The mean entropy of the alternative given ``f``, from the means' squared distances."""
    gram = (squares[:1] + squares[:, :1] - squares) / 2
    values, vectors = np.linalg.eigh(gram)
    spanned = values > 1e-12 * values[-1]
    centres, weights = vectors[:, spanned] * np.sqrt(values[spanned]), softmax(mode_log_densities)
    rank = centres.shape[1]
    if not rank:
        return Estimate(float(entr(weights).sum()))

    def compute_entropies(component: int | np.ndarray, noise: Floats) -> Floats:
        """Return the entropy of the component at each point."""
        logs = mode_log_densities - squares[component] / 2 + noise @ centres.T
        return entr(softmax(logs, axis=1)).sum(axis=1)

    if rank > 2:
        component = rng.choice(len(weights), _NORMAL_DRAWS, p=weights)
        each = compute_entropies(component, rng.standard_normal((_NORMAL_DRAWS, rank)))
        return Estimate(each.mean(), each.std() / np.sqrt(_NORMAL_DRAWS))
    noise = _build_mesh(np.full((rank, 2), [-8.0, 8.0]), 161).reshape(rank, -1).T
    cells = softmax(-(noise**2).sum(axis=1) / 2)
    return Estimate(
        sum(w * cells @ compute_entropies(k, noise) for k, w in enumerate(weights) if w > 1e-16)
    )


def _build_mesh(box: Floats, count: int) -> Floats:
    """Return a regular mesh, with the coordinates on its first axis."""
    axes = [np.linspace(low, high, count) for low, high in box]
    return np.array(np.meshgrid(*axes, indexing="ij"))


def _integrate_by_quadrature(density: Density) -> Thermodynamics | None:
    """Apply the trapezoid rule on a box that is widened and refined; None if not converged."""
    modes = find_map(density.problem).modes
    origin, axes = modes[0].state[density.retained], density.compute_principal_axes(modes[0].state)
    mode_values = np.array([mode.state[density.retained] for mode in modes]).T
    mode_coordinates, size = np.linalg.solve(axes, mode_values - origin[:, None]), len(origin)
    mode_log_densities = compute_log_densities(density, mode_values)
    box, count = (
        np.column_stack([mode_coordinates.min(axis=1) - 9, mode_coordinates.max(axis=1) + 9]),
        65,
    )
    while count**size <= _MAX_QUADRATURE_POINTS and np.abs(box).max() < 1e6:
        mesh = _build_mesh(box, count)
        logs = compute_log_densities(density, origin[:, None] + axes @ mesh.reshape(size, -1))
        logs = logs.reshape(mesh.shape[1:])
        boundary_maxima = np.array(
            [[logs.take(end, axis).max() for end in (0, -1)] for axis in range(size)]
        )
        if (is_truncated := boundary_maxima > mode_log_densities.max() - _LOG_DENSITY_CUTOFF).any():
            box = box + is_truncated * np.diff(box) * [-0.5, 0.5]
            continue
        steps = np.diff(box)[:, 0] / (count - 1)
        every_second: Any = (..., *[slice(None, None, 2)] * size)
        fine = _apply_trapezoid_rule(mesh, logs, steps)
        nearest = tuple(np.rint((mode_coordinates - box[:, :1]) / steps[:, None]).astype(int))
        resolves_modes = (logs[nearest] > mode_log_densities - 1) | (
            mode_log_densities < mode_log_densities.max() - _LOG_DENSITY_CUTOFF
        )
        coarse = _apply_trapezoid_rule(mesh[every_second], logs[every_second], 2 * steps)
        if resolves_modes.all() and np.abs(fine - coarse).max() < _QUADRATURE_TOLERANCE:
            total, entropy = map(Estimate, fine[:2] + np.linalg.slogdet(axes)[1])
            return Thermodynamics(origin + axes @ fine[2:], total, entropy, "quadrature")
        count = 2 * count - 1
    return None


def _apply_trapezoid_rule(mesh: Floats, logs: Floats, steps: Floats) -> Floats:
    """The log mass, the entropy and the mean."""
    weights, log_cell = softmax(logs).ravel(), np.log(steps).sum()
    totals = np.array([logsumexp(logs), entr(weights).sum()]) + log_cell
    return np.append(totals, mesh.reshape(len(steps), -1) @ weights)


def _integrate_by_sampling(density: Density, rng: np.random.Generator) -> Thermodynamics:
    """Estimate the mean, the partition function and the entropy from draws."""
    problem = density.problem
    belief = sample(problem, random_seed=rng, progressbar=False)
    if problem.prior_is_conditioned:  # the evidence would be divided by the prior's mass
        total = estimate_log_normalizer(problem.form, rng)
    else:
        total = Estimate(belief.log_evidence, belief.log_evidence_se)
    entropy = Estimate(np.nan)
    if density.is_full_rank:
        logs = compute_log_densities(
            density, belief.posterior.draw_functional(belief.build_functional(None)).x.T
        )
        error = arviz_stats.mcse(logs.reshape(belief.shape), chain_axis=0, draw_axis=1)
        entropy = Estimate(total.value - logs.mean(), float(np.hypot(total.se, error)))
    return Thermodynamics(
        belief.posterior.compute_mean(belief.build_functional(None)), total, entropy, "sampling"
    )


def compute_log_densities(density: Density, functions: Floats) -> Floats:
    """The log density of each column."""
    latents, pieces = density.joint.compute_latents(functions), density.joint.objective.models
    component_models = (
        piece.select_components([k])
        for piece in pieces
        for k in range(len(piece.component_indices))
    )
    return logsumexp([model.compute_log_density(latents) for model in component_models], axis=0)
