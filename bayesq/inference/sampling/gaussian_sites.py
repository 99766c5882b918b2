"""Gaussian sites that replace a likelihood in the samplers' proposals.

They start as Laplace's quadratic at a mode. For a separable likelihood, expectation propagation
(Minka 2001) then matches each predictor's mean and variance, so the Gaussian covers skewed tails
that the curvature at the mode does not show. Poor sites cost time, never accuracy.
"""

import copy
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import lsqr

from bayesq.inference.laplace.approximation import ComponentMode
from bayesq.likelihoods.likelihood import Likelihood
from bayesq.model.conditional import ConditionalModel
from bayesq.model.group_model import GroupModel
from bayesq.model.sites import GaussianSites
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats

_MAX_SWEEPS = 40  # enough for the smallest damping to settle 20 redundant sites
_TOLERANCE = 0.1  # in sds; an error this large in one direction adds 1% to the weights' variance
_QUADRATURE_ENTRIES = 20_000  # predictors × nodes of one sweep, within 7 to 61 nodes
_MIN_VARIANCE_RATIO = 0.05  # of one update; the quadrature cannot resolve a narrower density
_WIDENING_POWER = 0.04  # 5 times the sd, which covers a Student-t(3) to its 1e-3 quantile
_KINK_PAIRS = 16  # of antithetic draws, which give a secant slope to within 20%
_DEFENSIVE_CURVATURE = 0.02  # of a mode's, where the prior alone is improper: 7 times the sd


@dataclass(frozen=True, eq=False)
class SiteFit:
    """The sites of one approximation.

    Attributes
    ----------
    group_model
        The group's model, with a ``site_matrix`` that matches the directions of ``sites``.
    log_weight
        Its unnormalized log weight among the approximations of its component.
    sds
        Of the predictors, if the sites are fitted again at each ``theta``.
    """

    sites: GaussianSites
    group_model: GroupModel
    log_weight: float = 0.0
    sds: Floats | None = None

    def adapt_sites(self, thetas: Floats) -> GaussianSites:
        """The sites for each column of ``thetas``, from the gradient at ±1 and ±2 sds.

        Where the curvature is much larger on one side, as under censoring, they follow the other
        side. A fit across both would be too narrow for the draws to show what it misses.
        """
        if self.sds is None or (likelihood := self.group_model.likelihood) is None:
            return self.sites
        sds, ones = self.sds[:, None], np.ones(thetas.shape[1])
        far_below, below, above, far_above = (
            likelihood.compute_gradient((self.sites.center[:, None] + step * sds) * ones, thetas)
            for step in (-2, -1, 1, 2)
        )
        left, right = (far_below - below) / sds, (above - far_above) / sds
        larger, smaller = np.maximum(left, right), np.minimum(left, right).clip(0)
        is_one_sided = (larger * sds**2 > 2) & (larger > 4 * smaller)
        one_sided = np.where(left < right, below - smaller * sds, above + smaller * sds)
        gradient = np.where(is_one_sided, one_sided, (below + above) / 2)
        weights = np.where(is_one_sided, smaller, (below - above) / (2 * sds))
        weights = np.fmax(weights, 1e-3 * self.sites.weights[:, None])
        return self.sites._replace(gradient=np.nan_to_num(gradient), weights=weights)


def build_laplace_sites(model: ConditionalModel, mode: ComponentMode) -> SiteFit:
    """The likelihood's second-order expansion at ``mode``, made positive semi-definite."""
    group_model, likelihood = model.group_model, model.group_model.likelihood
    assert likelihood is not None
    eta = model.compute_predictor(mode.latent, mode.component)
    _, gradient, weights, directions = likelihood.expand(eta, model.theta, {})
    gradient, weights = (np.nan_to_num(each, posinf=0, neginf=0) for each in (gradient, weights))
    is_pairwise = directions is likelihood.directions
    if (mode.on_kink or mode.is_singular) and is_pairwise:
        # The derivatives at the mode say nothing of a kink; those over one sd do.
        z = np.random.default_rng(0).standard_normal((mode.factorization.free_count, _KINK_PAIRS))
        steps = model.predictor.matrix.dot(
            mode.factorization.apply_covariance_root(np.hstack([z, -z]))
        )
        slopes = np.nan_to_num(
            likelihood.compute_gradient(eta[:, None] + steps, model.theta), posinf=0, neginf=0
        )
        secants = -(slopes * steps).sum(axis=1) / np.maximum(
            (steps**2).sum(axis=1), np.finfo(float).tiny
        )
        uncoupled = np.flatnonzero(np.bincount(directions.indices) == 1)
        gradient, weights[uncoupled] = _compute_subgradient(model, mode), secants[uncoupled]
    if likelihood.is_separable:
        return SiteFit(GaussianSites(mode.component, eta, gradient, weights.clip(0)), group_model)
    if not is_pairwise:
        group_model = _replace_directions(group_model, directions)
    sites = GaussianSites(mode.component, eta, gradient, weights, directions)
    # At a regular mode the Gaussian term outweighs negative curvature, but not for every theta.
    if weights.min(initial=0) < 0 and (len(model.theta) or mode.is_singular or mode.on_kink):
        lifted = weights + _compute_diagonal_shift(directions, weights) if is_pairwise else None
        sites = sites._replace(weights=weights.clip(0) if lifted is None else lifted)
    return SiteFit(sites, group_model)


def build_defensive_sites(model: ConditionalModel, component: int, mode: SiteFit | None) -> SiteFit:
    """Zero sites, so that the Gaussian term is the proposal; weak ones where that is improper."""
    likelihood = model.group_model.likelihood
    assert likelihood is not None
    zeros = np.zeros(len(likelihood.offset))
    if mode is not None and model.group_model.null_space_anchors.size:
        weights = _DEFENSIVE_CURVATURE * np.abs(mode.sites.weights)
        return SiteFit(mode.sites._replace(gradient=zeros, weights=weights), mode.group_model)
    if likelihood.is_separable:
        return SiteFit(GaussianSites(component, zeros, zeros, zeros), model.group_model)
    directions = Matrix.build_identity(len(zeros))
    sites = GaussianSites(component, zeros, zeros, zeros, directions)
    return SiteFit(sites, _replace_directions(model.group_model, directions))


def widen_sites(fit: SiteFit) -> SiteFit:
    """Tempered sites at a quarter of the weight, for the region between ``fit`` and the prior."""
    sites = fit.sites
    sites = sites._replace(
        gradient=_WIDENING_POWER * sites.gradient, weights=_WIDENING_POWER * sites.weights
    )
    return SiteFit(sites, fit.group_model, fit.log_weight - np.log(4))


def refine_sites(model: ConditionalModel, start: SiteFit) -> SiteFit:
    """Parallel, damped expectation propagation from ``start``, if the likelihood is separable."""
    likelihood, sites, damping = model.group_model.likelihood, start.sites, 1.0
    assert likelihood is not None
    if not likelihood.is_separable or (moments := _compute_moments(model, sites)) is None:
        return start
    matched, last_change = None, np.inf
    for _ in range(_MAX_SWEEPS):
        matched = matched or match_site_moments(likelihood, model.theta, sites, *moments)
        candidate = blend_sites(sites, matched, damping)
        moved = _compute_moments(model, candidate)
        change = np.inf if moved is None else _measure_change(moments, moved)
        if moved is None or change > 1:  # redundant sites overshoot when all move at once
            damping /= 3
            continue
        sites, moments, matched, change = candidate, moved, None, change / damping
        if change < _TOLERANCE:
            break
        damping = min(1.3 * damping, 1.0) if change < last_change else damping / 2
        last_change = change
    sds = np.maximum(moments[1], np.finfo(float).tiny) if likelihood.depends_on_theta else None
    return replace(start, sites=sites, sds=sds)


def match_site_moments(
    likelihood: Likelihood, theta: Floats, sites: GaussianSites, means: Floats, sds: Floats
) -> GaussianSites:
    """One undamped update of separable sites, given each predictor's marginal mean and sd."""
    nodes, log_weights = _get_hermite_rule(int(np.clip(_QUADRATURE_ENTRIES // len(means), 7, 61)))
    gradient, steps = sites.compute_gradient(means), sds[:, None] * nodes
    log_ratios = likelihood.compute_log_terms(means[:, None] + steps, theta)
    log_ratios -= steps * (gradient[:, None] - sites.weights[:, None] * steps / 2)
    tilted = special.softmax(log_ratios + log_weights, axis=1)
    shifts = tilted @ nodes
    variances = np.maximum(tilted @ nodes**2 - shifts**2, _MIN_VARIANCE_RATIO)
    is_valid = np.isfinite(shifts) & (sds > 0)
    added = np.where(is_valid, np.maximum((1 / variances - 1) / sds**2, -sites.weights), 0.0)
    gradient += np.where(is_valid, shifts * (1 + added * sds**2) / sds, 0.0)
    return GaussianSites(sites.component, means, gradient, sites.weights + added)


def blend_sites(old: GaussianSites, new: GaussianSites, fraction: float) -> GaussianSites:
    """The weighted mean of the two quadratics, centered like ``new``."""
    return new._replace(
        gradient=(1 - fraction) * old.compute_gradient(new.center) + fraction * new.gradient,
        weights=(1 - fraction) * old.weights + fraction * new.weights,
    )


def _compute_subgradient(model: ConditionalModel, mode: ComponentMode) -> Floats:
    """The gradient in the predictor that balances the Gaussian term's at ``mode``."""
    rows, predictor = model.rows, model.predictor.matrix.csr
    residuals = model.compute_residuals(mode.latent, mode.component)
    matrix = sparse.vstack([predictor, rows.matrix.csr[rows.exact]]).T
    force = rows.matrix.transposed.dot(rows.weights * residuals)
    return lsqr(matrix, force, atol=1e-10, btol=1e-10)[0][: predictor.shape[0]]


def _compute_moments(model: ConditionalModel, sites: GaussianSites) -> tuple[Floats, Floats] | None:
    """The means and sds of the predictors under ``sites``; None if the Gaussian is improper."""
    batch = ConditionalModel.from_group_model(
        model.group_model, model.theta[:, None], model.log_scales[:, None]
    )
    fit = batch.condition_on_sites(sites)
    if not np.isfinite(fit.log_normalizers).all():
        return None
    variances = fit.factorization.factors[0].compute_variances(model.predictor.matrix.csr)
    return model.compute_predictor(fit.means[:, 0, 0], sites.component), np.sqrt(variances)


def _measure_change(old: tuple[Floats, Floats], new: tuple[Floats, Floats]) -> float:
    """The largest change of a mean in sds, or of a log sd."""
    changes = np.maximum(np.abs(new[0] - old[0]) / old[1], np.abs(np.log(new[1] / old[1])))
    return float(np.max(changes, where=old[1] > 0, initial=0.0))


@cache
def _get_hermite_rule(count: int) -> tuple[Floats, Floats]:
    """Nodes and log weights of Gauss-Hermite quadrature for the standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, np.log(weights)


def _replace_directions(model: GroupModel, directions: Matrix) -> GroupModel:
    """A copy of ``model`` whose sites act along ``directions``."""
    model = copy.copy(model)  # drops the compiled functions
    vars(model).pop("site_rows", None)
    vars(model)["site_matrix"] = directions @ model.matrices["likelihood"]
    return model


def _compute_diagonal_shift(directions: Matrix, weights: Floats) -> Floats:
    """What to add to the leading, diagonal weights to make each coupled block semi-definite."""
    curvature = sparse.csr_array(directions.csr.T * weights @ directions.csr)
    _, labels = connected_components(curvature, directed=False)
    shift = np.zeros(len(weights))
    for block in np.split(np.argsort(labels), np.cumsum(np.bincount(labels))[:-1]):
        shift[block] = max(-np.linalg.eigvalsh(curvature[block][:, block].toarray())[0], 0)
    return shift
