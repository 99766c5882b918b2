"""The information in Gaussian answers about linear questions, in all and answer by answer."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesq.analysis.generalization.gaussians import GaussianTerms
from bayesq.analysis.linear_moments import LinearMoments
from bayesq.errors import SizeLimitError
from bayesq.model.functional import Functional
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.posterior.belief import Belief
from bayesq.posterior.distribution import iterate_blocks
from bayesq.specification import Problem
from bayesq.specification.replacement import replace_observations
from bayesq.validation import Floats, Indices, Mask

MAX_REFITS = 20_000  # with one answer left out

_MIN_RESIDUAL_FRACTION = 1e-6  # of the noise variance; below it a downdate loses 6 digits, so refit
HERMITE_NODE_COUNT = 16  # exact for polynomials up to degree 31; the integrand is nearly quadratic


def compute_gaussian_information(problem: Problem, functional: Functional) -> Floats:
    """``½ log(prior variance / posterior variance)``, for a single Gaussian."""
    return _compute_entropy_reduction(
        _compute_variances(problem.prior_form, functional),
        _compute_variances(problem.form, functional),
    )


def compute_gaussian_conditional_information(problem: Problem, functional: Functional) -> Floats:
    """Answers × entries: what each answer adds to all the others."""
    form, posterior_variances = problem.form, _compute_variances(problem.form, functional)
    moments = LinearMoments.from_functional(
        GaussianTerms.from_model(form).components, functional, form.layout
    )
    downdate = LeaveOneOutDowndate.from_posterior(problem, moments)
    conditional_information = _compute_entropy_reduction(
        posterior_variances + downdate.compute_variance_increase()[0], posterior_variances
    )
    for index, others in iterate_leave_one_out(problem, downdate.needs_refit):
        conditional_information[index] = _compute_entropy_reduction(
            _compute_variances(others.form, functional), posterior_variances
        )
    return conditional_information


def _compute_variances(form: LatentGaussianModel, functional: Functional) -> Floats:
    """Return the variances: infinite on the null space, and zero for exactly known entries."""
    gaussians, rows = GaussianTerms.from_model(form), functional.build_matrix(form.layout).csr
    moments, errors = gaussians.build_moments(rows), functional.build_noise_matrix(form.layout)
    variances = np.where(
        moments.variances[0] > (100 * moments.rounding_error) ** 2, moments.variances[0], 0
    )
    variances += 0 if errors is None else (errors**2).sum(axis=1)
    return np.where(gaussians.is_improper(rows), np.inf, variances)


def _compute_entropy_reduction(prior_variances: Floats, posterior_variances: Floats) -> Floats:
    """Return the entropy difference of two normals with these variances."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(
            prior_variances > posterior_variances,
            np.log(prior_variances / posterior_variances) / 2,
            0,
        )


def iterate_leave_one_out(problem: Problem, chosen: Mask) -> Iterator[tuple[int, Problem]]:
    """Yield each index in ``chosen`` with the problem that lacks that observation."""
    if chosen.sum() > MAX_REFITS:
        raise SizeLimitError(
            f"{chosen.sum():,} answers would each need a fit without them; the limit is "
            f"{MAX_REFITS:,}. Give exact answers some noise."
        )
    ys = [answers.y for answers in problem.answers]
    y, ends = np.concatenate(ys), np.cumsum(list(map(len, ys)))[:-1]
    for index in np.flatnonzero(chosen):
        remaining_y = np.where(np.arange(len(y)) == index, np.nan, y)
        yield int(index), replace_observations(problem, np.split(remaining_y, ends))


@dataclass(frozen=True, eq=False)
class LeaveOneOutDowndate:
    """Leave-one-out posteriors by rank-one downdates. Arrays have the axes (Gaussian, answer).

    ``residual_variance`` is the noise variance minus the posterior variance of the observed
    functional. Where it is near zero, ``needs_refit`` is true.
    """

    data: Functional
    noise: Floats
    residual_variance: Floats
    covariances: Floats
    needs_refit: Mask

    @classmethod
    def from_posterior(cls, problem: Problem, moments: LinearMoments) -> LeaveOneOutDowndate:
        """Build the downdates for the entries of ``moments``."""
        data = Functional.concatenate_all([answers.functional for answers in problem.answers])
        noise = np.concatenate([answers.tempered.noise for answers in problem.answers]) ** 2
        data_moments = LinearMoments.from_functional(moments.components, data, problem.form.layout)
        residual_variance = noise - data_moments.variances
        needs_refit = (residual_variance <= _MIN_RESIDUAL_FRACTION * noise).any(axis=0)
        noise, residual_variance = (
            np.where(needs_refit, 1, noise),
            np.where(needs_refit, 1, residual_variance),
        )
        return cls(
            data,
            noise,
            residual_variance,
            data_moments.compute_covariance(moments) * ~needs_refit[:, None],
            needs_refit,
        )

    def compute_variance_increase(self) -> Floats:
        """Return the increase of each entry's variance without each observation."""
        return self.covariances**2 / self.residual_variance[..., None]

    def compute_distributions(self, belief: Belief, distribution: NormalMixtures) -> NormalMixtures:
        """Return ``distribution`` without each observation."""
        y = np.concatenate([answers.y for answers in belief.problem.answers])
        residuals = (
            y
            - LinearMoments.from_functional(
                belief.posterior.groups, self.data, belief.posterior.layout
            ).means
        )
        residuals *= ~self.needs_refit
        negative_log_densities = (
            residuals**2 / self.residual_variance - np.log(self.residual_variance)
        ) / 2
        return NormalMixtures(
            special.log_softmax(distribution.log_weights + negative_log_densities.T, axis=1),
            distribution.loc
            - (self.covariances * (residuals / self.residual_variance)[..., None]).transpose(
                1, 0, 2
            ),
            distribution.variance + self.compute_variance_increase().transpose(1, 0, 2),
            distribution.floor,
        )


@dataclass(frozen=True, eq=False)
class NormalMixtures:
    """Mixtures of normals, by case, Gaussian and entry. Variances below ``floor`` count as none."""

    log_weights: Floats
    loc: Floats
    variance: Floats
    floor: Floats

    @classmethod
    def from_belief(cls, belief: Belief, functional: Functional, floor: Floats) -> NormalMixtures:
        """Return the marginals of a linear functional as a single case."""
        distribution = belief.posterior.compute_marginals(functional)
        variance = np.broadcast_to(distribution.scale**2, distribution.loc.shape)
        log_weights = np.concatenate([c.log_weights for c in belief.posterior.groups])
        return cls(log_weights[None], distribution.loc[None], variance[None], floor)

    def compute_kl_divergence(self, others: NormalMixtures) -> Floats:
        """Cases × entries: the Kullback-Leibler divergence of this one from each of the others."""
        z, quadrature_weights = special.roots_hermitenorm(HERMITE_NODE_COUNT)
        quadrature_weights = np.outer(
            quadrature_weights / quadrature_weights.sum(), np.exp(self.log_weights[0])
        ).ravel()
        size, results = self.loc.shape[2], []
        points = (self.loc + np.sqrt(self.variance + self.floor) * z[:, None, None]).reshape(
            -1, size
        )
        own = self._compute_log_density(np.zeros(1, np.intp), points)
        cases = np.arange(len(others.loc))
        for part in iterate_blocks(len(cases), points.size * others.loc.shape[1]):
            results.append(
                quadrature_weights @ (own - others._compute_log_density(cases[part], points))
            )
        is_degenerate = (self.variance <= self.floor).all(axis=1) & (
            others.variance > self.floor
        ).any(axis=1)
        return np.where(is_degenerate, np.inf, np.maximum(np.concatenate(results), 0))

    def _compute_log_density(self, cases: Indices, points: Floats) -> Floats:
        """Return the log density of ``cases`` at ``points``, up to a constant."""
        variance = (self.variance[cases] + self.floor)[:, :, None]
        logs = -((points - self.loc[cases, :, None]) ** 2 / variance + np.log(variance)) / 2
        logs += self.log_weights[cases, :, None, None]
        maxima = logs.max(axis=1)
        return maxima + np.log(np.exp(logs - maxima[:, None]).sum(axis=1))
