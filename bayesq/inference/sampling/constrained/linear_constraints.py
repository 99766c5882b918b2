"""One component under linear constraints, and its Gaussian from expectation propagation (EP).

The Gaussian sets only the geometry and the start of the reflective samplers. Its errors cost time,
never accuracy.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import optimize, sparse

from bayesq.errors import (
    IllConditionedError,
    ImproperDistributionError,
    InfeasibleConstraintsError,
    ModeNotFoundError,
    NotPositiveDefiniteError,
    SizeLimitError,
)
from bayesq.inference.laplace.expectation_propagation import (
    ConstrainedGaussian,
    run_expectation_propagation,
)
from bayesq.inference.modes.search import search_modes
from bayesq.inference.sampling.gaussian_sites import blend_sites, match_site_moments
from bayesq.model.conditional import ConditionalModel
from bayesq.model.functional import Functional
from bayesq.model.gaussian import WeightedResiduals
from bayesq.model.group_model import GroupModel
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.model.null_space import describe_null_space
from bayesq.model.propriety import has_recession_direction
from bayesq.model.sites import GaussianSites
from bayesq.symbolic.graphs import concatenate_arrays, is_symbolic
from bayesq.validation import Floats, Mask

MAX_BOUNDED = 5_000
"""The most constrained quantities for reflective HMC, which holds their correlation matrix."""
EP_TOLERANCE = 0.03  # in sds; such a mismatch of the moments costs the samplers nothing
_ROUNDING = 1e-11  # relative to the function's size: the error of a long sum, with a margin
_NEGLIGIBLE_LOG_MASS = 10.0  # of a second mode, below the first: a probability of 5e-5
_MIN_REJECTION_PROBABILITY = 0.05  # of constraints that are too many for reflective HMC


class LinearConstraintModel:
    """A group of one component whose hard constraints are all linear, for every ``theta``."""

    def __init__(self, group_model: GroupModel) -> None:
        self.group_model, bounds = group_model, group_model.group.hard_bounds
        gaussian = group_model.group.gaussian
        functional = Functional.concatenate_all([bound.functional for bound in bounds])
        self.on_state = functional.build_matrix(gaussian.layout)
        self.on_latent = self.on_state @ gaussian.basis
        blocks = [group_model.site_rows, WeightedResiduals.from_matrix(self.on_latent)]
        self.rows = WeightedResiduals.stack_blocks(blocks, gaussian.width, 1)
        lower = concatenate_arrays([bound.lower for bound in bounds]) - functional.offset
        upper = concatenate_arrays([bound.upper for bound in bounds]) - functional.offset
        self._expressions = [self.on_latent.values, lower, upper]
        rows = self.on_state.csr.copy()
        rows.eliminate_zeros()
        self.row_norms = abs(rows).sum(axis=1)
        # The rows that bound a single entry of the state without scaling it, and those entries.
        self.unit_rows = np.flatnonzero((np.diff(rows.indptr) == 1) & (rows.sum(axis=1) == 1))
        self.unit_entries = rows.indices[rows.indptr[self.unit_rows]]

    def fix_hyperparameters(self, theta: Floats) -> ConditionalConstraints:
        """The model at ``theta``."""
        model = ConditionalModel.from_group_model(self.group_model, theta)
        arrays = self.group_model.evaluate_expressions(self, self._expressions, theta)
        return ConditionalConstraints(self, model, *arrays)


class ConditionalConstraints:
    """A `LinearConstraintModel` at one ``theta``: ``lower ≤ matrix @ u ≤ upper``."""

    def __init__(
        self,
        parent: LinearConstraintModel,
        model: ConditionalModel,
        values: Floats,
        lower: Floats,
        upper: Floats,
    ) -> None:
        self.parent, self.model, self.matrix = parent, model, parent.on_latent
        if is_symbolic(self.matrix.values):
            self.matrix = replace(self.matrix, values=values)
        self.entry_bounds = lower[parent.unit_rows], upper[parent.unit_rows]
        offsets = parent.on_state.dot(model.offsets[:, 0])
        self.lower, self.upper = lower - offsets, upper - offsets
        self._values = np.concatenate([model.rows.matrix.values, model.site_matrix.values, values])

    def build_initial_gaussian(self, sites: GaussianSites | None) -> ConstrainedFit:
        """Without sites on the constraints, unless only they can make the Gaussian proper."""
        zeros = np.zeros(len(self.lower))
        if not self.model.group_model.null_space_anchors.size:
            return self.build_gaussian(zeros, zeros, sites)
        bounds = np.abs([self.lower, self.upper])
        scale = bounds[np.isfinite(bounds)].max(initial=0) or 1.0
        weights = np.minimum(self.upper - self.lower, scale) ** -2.0
        return self.build_gaussian(weights, np.clip(0, self.lower, self.upper), sites)

    def build_gaussian(
        self,
        site_weights: Floats,
        site_targets: Floats,
        sites: GaussianSites | None,
        check: bool = False,
    ) -> ConstrainedFit:
        """The Gaussian term times the constraints' sites and the likelihood's ``sites``."""
        model = self.model
        weights, targets = (
            [model.rows.weights, site_weights],
            [model.rows.targets[:, 0], site_targets],
        )
        if sites is not None:
            weights.insert(1, sites.weights)
            targets.insert(1, sites.project_step(sites.center - model.predictor.offsets[:, 0]))
        factorization = self.parent.rows.symbolic_factorization.factorize(
            self._values, np.concatenate(weights), np.concatenate(targets)[:, None], check
        )
        mean, log_mass = (
            factorization.mean[:, 0],
            model.log_scales[0] + factorization.log_normalizer[0],
        )
        if sites is not None:
            shift = factorization.apply_transposed_root(
                model.predictor.matrix.transposed.dot(sites.gradient)
            )
            log_mass += (
                sites.gradient @ (model.compute_predictor(mean) - sites.center) + shift @ shift / 2
            )
            mean = mean + factorization.apply_covariance_root(shift)
        return ConstrainedFit(
            self.matrix, self.lower, self.upper, site_weights, site_targets,
            factorization, mean, float(log_mass), self, sites,
        )  # fmt: skip


@dataclass(frozen=True, eq=False)
class ConstrainedFit(ConstrainedGaussian):
    """A `ConstrainedGaussian` whose likelihood, if any, is replaced by ``sites``."""

    constraints: ConditionalConstraints
    sites: GaussianSites | None

    @property
    def model(self) -> ConditionalModel:
        """The model at this fit's ``theta``."""
        return self.constraints.model

    def refine_sites(self, tolerance: float, with_likelihood: bool = False) -> ConstrainedFit:
        """EP until the moments match; ``with_likelihood`` updates the likelihood's sites too."""

        def replace_sites(fit: ConstrainedFit, weights: Floats, targets: Floats) -> ConstrainedFit:
            sites = fit._likelihood_update[0] if with_likelihood else fit.sites
            return self.constraints.build_gaussian(weights, targets, sites)

        return run_expectation_propagation(
            self,
            replace_sites,
            tolerance,
            lambda fit: fit._likelihood_update[1] if with_likelihood else 0.0,
        )

    @cached_property
    def is_free(self) -> Mask:
        if self.factorization.free_count == self.factorization.column_count:
            return self.sds > 0
        step = self.factorization.apply_covariance_root(np.ones(self.factorization.free_count))
        node_count = self.model.group_model.group.gaussian.domain.size
        scale = np.abs(self.model.basis.dot(step)[:node_count]).max()
        return self.sds > _ROUNDING * scale * self.constraints.parent.row_norms

    @property
    def satisfies_fixed_constraints(self) -> bool:
        """Whether the quantities that equality constraints fix are feasible, up to rounding."""
        excess = np.maximum(self.lower - self.centers, self.centers - self.upper)
        scale = np.abs(self.model.compute_state(self.mean)).max() + self.sds.max()
        tolerance = _ROUNDING * scale * self.constraints.parent.row_norms
        return bool((excess <= tolerance)[~self.is_free].all())

    @property
    def has_interior(self) -> bool:
        """Whether a point satisfies the equality constraints, and the inequalities strictly."""
        if not self.satisfies_fixed_constraints:
            return False
        free, gaussian_rows = np.flatnonzero(self.is_free), self.model.rows
        if (margins := self.standard_margins[:, free].ravel()).min(initial=1.0) > 0:
            return True
        rows = sparse.diags_array(1 / self.sds[free]) @ self.matrix.csr[free]
        rows, margins = (
            sparse.vstack([-rows, rows], format="csr")[margins < np.inf],
            margins[margins < np.inf],
        )
        # A linear program finds the largest margin, in sds, that one step gives to all constraints.
        unit = 1 / np.median(np.abs(rows.data[rows.data != 0]))
        conditions = [
            optimize.LinearConstraint(
                sparse.hstack([unit * rows, np.ones((len(margins), 1))]), ub=margins
            )
        ]
        if gaussian_rows.exact.any():
            exact = gaussian_rows.matrix.csr[gaussian_rows.exact]
            conditions += [
                optimize.LinearConstraint(
                    sparse.hstack([exact, np.zeros((exact.shape[0], 1))]), 0, 0
                )
            ]
        is_margin = np.arange(rows.shape[1] + 1) == rows.shape[1]
        bounds = optimize.Bounds(ub=np.where(is_margin, 1, np.inf))
        solution = optimize.milp(-1.0 * is_margin, constraints=conditions, bounds=bounds)
        return not solution.success or solution.fun < -1e-9

    def estimate_log_marginal(self) -> float:
        """EP's estimate of ``log p(y, theta)``, with the likelihood itself at the mean."""
        return self.update.log_mass + self.compute_log_residuals(self.mean[:, None]).item()

    def estimate_log_probability(self) -> float:
        """That of the constraints without their sites; -inf where rejection cannot work."""
        if self.model.group_model.null_space_anchors.size or not self.is_free.all():
            return -np.inf
        return self.update.log_mass - self.constraints.build_initial_gaussian(self.sites).log_mass

    def check_size(self, log_probability: float) -> None:
        """Raise if the constraints suit neither reflective HMC nor rejection."""
        if len(self.sds) > MAX_BOUNDED and log_probability < np.log(_MIN_REJECTION_PROBABILITY):
            raise SizeLimitError(
                f"Hard bounds constrain {len(self.sds):,} quantities, and where they matter "
                f"at most {MAX_BOUNDED:,} can be sampled. Use a coarser grid, bound fewer "
                "positions, or give the bounds some softness."
            )

    def compute_states(self, latent: Floats) -> Floats:
        """The state for each column, as rows; NaN if it is infeasible by more than rounding."""
        parent, states, values = (
            self.constraints.parent,
            self.model.compute_state(latent).T,
            self.matrix.dot(latent).T,
        )
        excess = np.maximum(self.lower - values, values - self.upper)
        tolerance = _ROUNDING * np.abs(states).max(axis=1, keepdims=True) * parent.row_norms
        states[(excess > tolerance).any(axis=1)] = np.nan
        # An exact observation on a bound can be rounded to its wrong side.
        for clip, bounds in zip(
            (np.maximum, np.minimum), self.constraints.entry_bounds, strict=True
        ):
            clip.at(states.T, parent.unit_entries, bounds[:, None])
        return states

    def compute_log_density(self, latent: Floats) -> Floats:
        """The log density of each column, which is taken to be feasible."""
        model = replace(self.model, group_model=self.model.group_model.unconstrained)
        return model.compute_log_density(latent)

    def compute_log_residuals(self, latent: Floats) -> Floats:
        """The log of the likelihood over its sites, for each column."""
        if self.sites is None or (likelihood := self.model.group_model.likelihood) is None:
            return np.zeros(latent.shape[1])
        eta = self.model.compute_predictor(latent)
        return likelihood.compute_log_density(
            eta, self.model.theta
        ) - self.sites.compute_log_density(eta)

    @cached_property
    def _likelihood_update(self) -> tuple[GaussianSites | None, float]:
        """The likelihood's sites after a damped step, and the distance in sds to their center."""
        model, old = self.model, self.sites
        if old is None or (likelihood := model.group_model.likelihood) is None:
            return None, 0.0
        means = model.compute_predictor(self.mean)
        sds = np.sqrt(self.factorization.compute_variances(model.predictor.matrix.csr))
        distance = float(np.max(np.abs(means - old.center) / sds, where=sds > 0, initial=0))
        if likelihood.is_separable:
            new = match_site_moments(likelihood, model.theta, old, means, sds)
            return blend_sites(old, new, 0.5 / max(distance, 1)), distance
        center = old.center + (means - old.center) / max(distance, 2)
        return _expand_likelihood(model, center) or old, distance


def fit_linear_constraints(
    form: LatentGaussianModel, rng: np.random.Generator
) -> ConstrainedFit | None:
    """The fit at the prior's center of ``theta``; None unless reflective HMC can serve the model.

    Raises
    ------
    ImproperDistributionError, InfeasibleConstraintsError
    """
    group, theta = form.groups[0], form.hyperparameters.start
    if form.size > 1 or not group.hard_bounds:
        return None
    null_space = group.gaussian.null_space
    if null_space.size and has_recession_direction(group):
        raise ImproperDistributionError(
            f"The prior leaves {describe_null_space(null_space, form.domain)} flat, and the bounds "
            "hold it on one side only, so the posterior is improper. Add readings there, bound it "
            "on both sides, or use a proper concept such as matern(...)."
        )
    if not all(bound.functional.is_linear for bound in group.hard_bounds):
        return None
    constraints, sites = (
        LinearConstraintModel(form.group_models[0]).fix_hyperparameters(theta),
        None,
    )
    if form.group_models[0].likelihood is not None:
        search = search_modes(form, rng, theta=theta)
        if isinstance(search.error, ModeNotFoundError) and null_space.size:
            raise ImproperDistributionError(f"The posterior seems improper. {search.error}")
        modes = search.mixture.modes
        if not modes or any(
            m.log_mass > modes[0].log_mass - _NEGLIGIBLE_LOG_MASS for m in modes[1:]
        ):
            return None
        sites = _expand_likelihood(
            constraints.model, constraints.model.compute_predictor(modes[0].latent)
        )
        if sites is None:
            return None
    fit = None
    with suppress(NotPositiveDefiniteError, IllConditionedError):
        fit = constraints.build_initial_gaussian(sites)
        if len(fit.sds) <= MAX_BOUNDED and not fit.has_interior:
            if len(theta):  # other values may leave an interior
                return None
            raise InfeasibleConstraintsError(INFEASIBLE_MESSAGE)
        fit = fit.refine_sites(EP_TOLERANCE, with_likelihood=True)
    if fit is None or not np.isfinite(fit.log_scale):
        return None
    return constraints.build_gaussian(fit.site_weights, fit.site_targets, fit.sites, check=True)


INFEASIBLE_MESSAGE = (
    "No function lies strictly within the hard bounds: they contradict each other or the exact "
    "answers, or together they force an equality. Widen them, give them some softness, or state "
    "the equality by observed(..., noise=0)."
)


def _expand_likelihood(model: ConditionalModel, eta: Floats) -> GaussianSites | None:
    """The second-order expansion at ``eta`` without negative weights; None where it is infinite."""
    likelihood = model.group_model.likelihood
    assert likelihood is not None
    value, *derivatives = likelihood.compute_derivatives(eta, model.theta)
    gradient, weights = (np.nan_to_num(each, posinf=0, neginf=0) for each in derivatives)
    directions = None if likelihood.is_separable else likelihood.directions
    return (
        GaussianSites(0, eta, gradient, weights.clip(0), directions) if np.isfinite(value) else None
    )
