"""Ancestral sampling of a prior that is Gaussian given its hyperparameters and component."""

import numpy as np

from bayesq.errors import ImproperDistributionError
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.model.layout import get_state_size
from bayesq.model.propriety import describe_impropriety
from bayesq.posterior.draws import Draws, check_draws_size
from bayesq.specification import Problem
from bayesq.symbolic.graphs import is_symbolic
from bayesq.symbolic.hyperparameters import draw_unknowns
from bayesq.symbolic.unknowns import evaluate_graph
from bayesq.validation import Floats


def check_proper_prior(problem: Problem) -> None:
    """Raise if the prior has an infinite integral."""
    if (description := describe_impropriety(problem.prior_form)) is not None:
        raise ImproperDistributionError(
            f"The prior is improper: it leaves {description} free, so nothing can be drawn from "
            "it. Use a proper concept such as matern(...), join one by &, or give every unknown a "
            "proper prior."
        )


def is_unconditioned(model: LatentGaussianModel) -> bool:
    """Whether the model has no factor besides its Gaussian priors."""
    return not any(group.factors for group in model.groups)


def sample_ancestrally(
    problem: Problem, draw_count: int, rng: np.random.Generator
) -> tuple[Draws, Floats]:
    """Draws from the prior, and the components' log probabilities averaged over the draws."""
    model = problem.prior_form
    check_draws_size(draw_count, get_state_size(model.layout))
    hyperparameters = draw_unknowns(problem.form.unknowns, {}, draw_count, rng)
    log_weights = np.empty((draw_count, model.size))
    for group in model.groups:
        values = group.log_weights
        values = evaluate_graph(values, unknowns=hyperparameters) if is_symbolic(values) else values
        log_weights[:, group.component_indices] = values
    components = np.argmax(log_weights + rng.gumbel(size=log_weights.shape), axis=1)
    draws = Draws(np.empty((draw_count, get_state_size(model.layout))), components, hyperparameters)
    for group in model.groups:
        rows = np.flatnonzero(np.isin(components, group.component_indices))
        columns = np.searchsorted(group.component_indices, components[rows])
        priors = group.prior.fix_hyperparameters(draws.select_rows(rows).hyperparameters)
        for row, column, prior in zip(rows, columns, priors, strict=False):
            residuals = prior.rows
            factorization = residuals.symbolic_factorization.factorize(
                residuals.matrix.values, residuals.weights, residuals.targets[:, [column]]
            )
            noise = rng.standard_normal(factorization.free_count)
            latent = factorization.mean[:, 0] + factorization.apply_covariance_root(noise)
            draws.x[row] = prior.basis.dot(latent) + prior.offset[:, column]
    return draws, np.logaddexp.reduce(log_weights, axis=0) - np.log(draw_count)
