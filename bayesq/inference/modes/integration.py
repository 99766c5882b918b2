"""Weighted design points that integrate over the hyperparameters (nested Laplace).

As in INLA (Rue, Martino and Chopin 2009), the marginal log density is profiled along each whitened
axis through a mode. If evaluations are costly and the conditional posterior varies little, the
design is axial: the mode and two points on each axis. Otherwise quasi-random points from the
product of the profiles are weighted by importance.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesq.inference.laplace.approximation import LaplaceMixture
from bayesq.inference.laplace.marginal_likelihood import MarginalLikelihood
from bayesq.inference.modes.axis_profiles import Knot, Profile, ProfileProduct, compute_profiles
from bayesq.inference.modes.finite_differences import HyperparameterMode
from bayesq.inference.modes.hyperparameter_search import SMALL_ENTRY_COUNT
from bayesq.lazy_imports import qmc, stats
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.importance_weights import compute_relative_ess, estimate_log_mean
from bayesq.validation import Floats

MAX_POINTS = 4096
_MAX_DESIGN_ENTRIES = 50_000_000  # points × matrix entries; each point keeps its factorization
_DESIGN_ENTRIES = 600_000  # the same for the first design: about a quarter of a second
_MIN_POINTS = 16  # the strata's midpoints then understate a Gaussian's sd by 4%
_POINTS_PER_AXIS = 32  # the strata's midpoints then understate a Gaussian's sd by 2%
_MIN_RELATIVE_ESS = 0.4  # of the first design's size
# Gauss-Hermite's three nodes have radius² = 3, and a positive weight at the mode needs radius² ≥
# dimension; both get a margin for skewness. Beyond six axes the knots would lie past three sds.
_MIN_SQUARED_RADIUS, _SQUARED_RADIUS_PER_AXIS, _MAX_AXIAL_SIZE = 3.5, 1.4, 6
_MAX_LOG_SD_CHANGE = 0.5  # from the mode to a knot; measured sds were 1% off at 0.3 and 10% at 1.3
# Squared Newton decrement × latent size. The log determinant is then off by at most the skewness
# times √this / 2, and a mean by a hundredth of an sd.
_LATENT_TOLERANCE = 1e-2
_REPRESENTED_COUNT = 1024  # draws of theta for the axial design: quantiles to a thousandth
_PROPOSAL_RADII = (1.5, 3.0)  # signed roots of the knots: a Gaussian has 0.3% beyond the last
_PROPOSAL_POWER = 0.75  # widens each profile, at a cost of 3% of the effective sample size
_STUDENT_DEGREES = 5  # of an adapted proposal, whose tails must dominate exponential ones
_NEGLIGIBLE_LOG_WEIGHT = 12.0  # below the total: MAX_POINTS such points hold 2.5%, a few far less


class Design(NamedTuple):
    """Laplace mixtures at the design points, with their normalized log weights.

    Attributes
    ----------
    log_mass
        The integral over the latent vector and ``theta``.
    log_ratios
        The importance ratios of all evaluated points; empty for the axial design.
    represented_thetas
        For each point of the axial design, rows of ``theta`` from the region that it represents.
    """

    mixtures: list[LaplaceMixture]
    log_weights: Floats
    log_mass: Estimate
    log_ratios: Floats = np.zeros(0)
    has_converged: bool = True
    represented_thetas: Sequence[Floats] = ()


def build_design(
    marginal: MarginalLikelihood,
    modes: list[HyperparameterMode],
    rng: np.random.Generator | None = None,
) -> Design:
    """A design around all ``modes``. With ``rng`` it is random, larger and has a standard error."""
    size = len(modes[0].theta)
    marginal.tolerance = _LATENT_TOLERANCE / max(marginal.latent_size, 100)
    if rng is not None or marginal.entry_count <= SMALL_ENTRY_COUNT:
        products = tuple(compute_profiles(marginal, mode, _PROPOSAL_RADII)[0] for mode in modes)
        return _build_importance_design(marginal, modes, products, rng)
    is_axial = size <= _MAX_AXIAL_SIZE and len(modes) == 1 and not modes[0].cell_priors
    radius = np.sqrt(max(_MIN_SQUARED_RADIUS, _SQUARED_RADIUS_PER_AXIS * size * is_axial))
    products, pairs = zip(*(compute_profiles(marginal, m, (radius,)) for m in modes), strict=True)
    if is_axial and (design := _build_axial_design(marginal, products[0], pairs[0])):
        return design
    return _build_importance_design(marginal, modes, products, rng)


def _build_importance_design(
    marginal: MarginalLikelihood,
    modes: list[HyperparameterMode],
    products: Sequence[ProfileProduct],
    rng: np.random.Generator | None,
) -> Design:
    """Quasi-random points from each mode's product, doubled until their weights are even."""
    size, entry_count = len(modes[0].theta), marginal.entry_count
    count = min(_DESIGN_ENTRIES / entry_count, _POINTS_PER_AXIS * min(size, 8))
    count = _round_to_power_of_two(max(count, _MIN_POINTS, 3 * size) * (1 if rng is None else 4))
    max_count = max(min(MAX_POINTS, _MAX_DESIGN_ENTRIES // entry_count), 2 * count)
    min_count = 1 if modes[0].cell_priors and 4 * len(modes) > max_count else 4
    required_ess = _MIN_RELATIVE_ESS * count
    shares = special.softmax([mode.log_mass for mode in modes])
    proposals = [product.temper_profiles(_PROPOSAL_POWER) for product in products]
    while True:
        counts = np.array([_round_to_power_of_two(max(count * s, min_count)) for s in shares])
        cubes = (_draw_cube(size, each, rng) for each in counts)
        thetas = np.hstack(list(map(ProfileProduct.transform_cube, proposals, cubes, strict=True)))
        # Balance heuristic (Veach and Guibas 1995): every point counts as a draw of the mixture.
        log_densities = [proposal.compute_log_density(thetas) for proposal in proposals]
        log_proposal = special.logsumexp(log_densities, axis=0, b=counts[:, None] / counts.sum())
        mixtures = [marginal.approximate_posterior(theta.copy()) for theta in thetas.T]
        log_ratios = np.array([mixture.log_mass for mixture in mixtures]) - log_proposal
        ess = compute_relative_ess(log_ratios) * len(log_ratios)
        if ess >= required_ess or 2 * count > max_count:
            break
        count, proposals = 2 * count, _adapt_proposals(proposals, thetas, log_ratios, ess)
    log_mass, log_weights = estimate_log_mean(log_ratios), special.log_softmax(log_ratios)
    kept = np.flatnonzero(log_weights > -_NEGLIGIBLE_LOG_WEIGHT)
    log_mass = Estimate(log_mass.value) if rng is None else log_mass
    return Design(
        [mixtures[i] for i in kept], log_weights[kept], log_mass, log_ratios, ess >= required_ess
    )


def _build_axial_design(
    marginal: MarginalLikelihood, product: ProfileProduct, pairs: list[tuple[Knot, Knot]]
) -> Design | None:
    """The mode and each axis's two knots, weighted to match two moments of its signed root.

    None if that needs a negative weight, or if the posterior sds vary too much between the points.
    """
    center, weights = marginal.approximate_posterior(product.center), []
    for profile, pair in zip(product.profiles, pairs, strict=True):
        roots = np.array([knot.signed_root for knot in pair])
        weights += [*np.linalg.solve([roots, roots**2], profile.compute_root_moments())]
    mixtures = [knot.mixture for pair in pairs for knot in pair]
    if not (min(*weights, 1 - sum(weights)) > 0 and all(mixture.modes for mixture in mixtures)):
        return None
    distant = [m for m in mixtures if np.abs(m.theta - center.theta).max() > _MAX_LOG_SD_CHANGE]
    variances = map(_compute_state_variances, [center, *distant] if distant else [])
    reference = next(variances, np.zeros(0))
    for each in variances:
        is_regular = np.minimum(each, reference) > 0
        if (
            np.abs(np.log(each[is_regular] / reference[is_regular])) > 2 * _MAX_LOG_SD_CHANGE
        ).any():
            return None
    return Design(
        [*mixtures, center],
        np.log([*weights, 1 - sum(weights)]),
        Estimate(center.log_mass + product.log_integral),
        represented_thetas=_partition_draws(product, weights),
    )


def _compute_state_variances(mixture: LaplaceMixture) -> Floats:
    """The variances of the state under the heaviest mode's Gaussian."""
    mode = mixture.modes[0]
    return mode.factorization.compute_variances(mixture.models[mode.group].basis.csr)


def _partition_draws(product: ProfileProduct, weights: list[float]) -> list[Floats]:
    """Draws of ``theta`` for each knot, which takes the outermost on its side, then the rest."""
    cube, parts = _draw_cube(len(product.center), _REPRESENTED_COUNT, None), []
    thetas, remaining = product.transform_cube(cube).T, np.arange(_REPRESENTED_COUNT)
    for index, weight in enumerate(weights):
        order = remaining[np.argsort(cube[index // 2, remaining] * (-1) ** index)]
        own, remaining = np.split(order, [max(int(weight * _REPRESENTED_COUNT), 1)])
        parts.append(thetas[own])
    return [*parts, thetas[remaining] if len(remaining) else product.center[None]]


def _adapt_proposals(
    proposals: list[ProfileProduct], thetas: Floats, log_ratios: Floats, ess: float
) -> list[ProfileProduct]:
    """Student's t with the weighted moments of each proposal's points (Cappé et al. 2008)."""
    grid, adapted = np.linspace(-12, 12, 801), []
    shifts = np.zeros((len(thetas), len(grid)))
    profile = Profile(grid, stats.t.logpdf(grid, _STUDENT_DEGREES), shifts)
    owners = np.argmax([proposal.compute_log_density(thetas) for proposal in proposals], axis=0)
    for index, (center, root, _) in enumerate(proposals):
        weights = special.softmax(log_ratios) * (owners == index)
        if weights.sum() > 0:
            fraction = 1 / (
                1 + 2 * len(center) / (ess * weights.sum())
            )  # shrinks few points' moments
            covariance = np.atleast_2d(np.cov(thetas, aweights=weights, bias=True))
            center = np.average(thetas, axis=1, weights=weights)
            root = np.linalg.cholesky(fraction * covariance + (1 - fraction) * root @ root.T)
        adapted.append(ProfileProduct(center, root, [profile] * len(center)))
    return adapted


def _draw_cube(size: int, count: int, rng: np.random.Generator | None) -> Floats:
    """Scrambled Sobol points as columns; without ``rng``, fixed and centered in their strata."""
    cube = qmc.Sobol(size, rng=rng or np.random.default_rng(0)).random(count).T
    return (np.floor(cube * count) + 0.5) / count if rng is None else cube


def _round_to_power_of_two(count: float) -> int:
    """The nearest size at which Sobol points are balanced."""
    return 2 ** round(np.log2(count))
