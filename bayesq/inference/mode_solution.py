"""What `find_map` and `laplace` share: the search, the function's modes and the evidence."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayesq.errors import ModeNotFoundError, NotApplicableError
from bayesq.inference.exact.conjugate import ExactBelief, compute_exact_posterior
from bayesq.inference.laplace.approximation import LaplaceMixture, build_gaussian_modes
from bayesq.inference.laplace.tracking import WarmStart
from bayesq.inference.modes.mixture import CommonSupportMixture, rank_modes, split_by_support
from bayesq.inference.modes.search import ModeSearchResult, search_modes
from bayesq.inference.modes.support import embed_component
from bayesq.inference.sampling.normalizing_constants import (
    estimate_log_prior_normalizer,
    normalize_components,
)
from bayesq.model.conditional import ConditionalModel
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.mode import Mode
from bayesq.specification import Problem
from bayesq.validation import Floats

NO_JOINT_MODE_MESSAGE = (
    "There is no joint mode of the function and the unknowns: the density grows without bound, as "
    'it does when a scale shrinks to zero around a function that fits it. Use unknowns="marginal".'
)
TOO_MANY_MODES_MESSAGE = (
    "The posterior has more modes than can be listed: new starts keep finding modes of relevant "
    "weight, so Gaussians at those found would miss much of its mass. Use bq.sample."
)


@dataclass(frozen=True, eq=False)
class ModeSolution:
    """The modes of a problem; ``exact`` is its posterior if that has a closed form.

    ``normalizer_se`` is the Monte Carlo error of the alternatives' normalizing constants.
    """

    problem: Problem
    search_result: ModeSearchResult
    exact: ExactBelief | None = None
    normalizer_se: float = 0.0

    @cached_property
    def mixtures(self) -> list[CommonSupportMixture]:
        """The alternatives, split by their support."""
        return split_by_support(self.problem, self.search_result.mixture)

    @cached_property
    def modes(self) -> tuple[Mode, ...]:
        """The modes of the density of the function, with the one to report first."""
        return rank_modes(self.mixtures)

    def get_mixture(self, mode: Mode) -> CommonSupportMixture:
        """The one of `mixtures` that holds a mode."""
        return next(each for each in self.mixtures if mode.component_index in each.alternatives)

    @property
    def diagnostics(self) -> dict[str, Any]:
        """The entries that both methods report."""
        max_weight = max(mode.weight for mode in self.modes)
        return {
            "modes": len(self.modes),
            "modes_missing": not self.search_result.is_complete,
            "mode_search": self.search_result.coverage.value,
            "highest_is_heaviest": bool(self.modes[0].weight >= max_weight * (1 - 1e-9)),
        }

    @property
    def log_mass(self) -> Estimate:
        """Laplace's integral over the function and the unknowns."""
        result = self.search_result
        log_masses = [mode.log_mass for mode in result.hyperparameter_modes or ()]
        log_masses = log_masses or [result.mixture.log_mass]
        return Estimate(float(np.logaddexp.reduce(log_masses)))

    def defer_evidence(self, log_mass: Estimate) -> Callable[[], Estimate]:
        """The evidence given the posterior's integral; the prior's may need sampling."""
        if self.exact is not None:
            return self.exact.estimate_evidence
        if not self.search_result.is_complete:
            return _raise_incomplete_search
        log_mass = Estimate(log_mass.value, float(np.hypot(log_mass.se, self.normalizer_se)))
        return partial(_normalize_evidence, self.problem, log_mass)


def solve_modes(
    problem: Problem, joint: bool = False, start: Floats | None = None, tolerance: float = 1e-9
) -> ModeSolution:
    """Search a problem for modes, with a fixed seed. ``start`` is a function on the nodes."""
    if problem.form.is_gaussian:
        exact = compute_exact_posterior(problem)
        return ModeSolution(problem, ModeSearchResult(_convert_exact_posterior(exact)), exact)
    rng = np.random.default_rng(0)
    form, normalizer_se = normalize_components(problem.form, rng)
    score = partial(_compute_joint_log_density, problem) if joint and form.unknowns else None
    starts = None if start is None else partial(_project_start, start)
    result = search_modes(form, rng, tolerance=tolerance, score=score, starts=starts)
    if score and isinstance(result.error, ModeNotFoundError):
        raise ModeNotFoundError(NO_JOINT_MODE_MESSAGE)
    if result.error:
        raise result.error
    return ModeSolution(problem, result, normalizer_se=normalizer_se)


def _compute_joint_log_density(problem: Problem, mixture: LaplaceMixture) -> float:
    """The highest joint log density of the function and the mixture's ``theta``."""
    return rank_modes(split_by_support(problem, mixture))[0].log_density + mixture.log_mass


def _project_start(start: Floats, group: int, model: ConditionalModel) -> list[WarmStart]:
    """The latent vector nearest to the function ``start``, for each component with factors."""
    components = range(len(model.component_indices) if model.group_model.factors else 0)
    return [
        WarmStart(group, k, embed_component(model, k).project_function(start)) for k in components
    ]


def _convert_exact_posterior(exact: ExactBelief) -> LaplaceMixture:
    """The closed form's Gaussians, whose weights account for implied equality constraints."""
    factorizations = {int(g.component_indices[0]): g.factorization for g in exact.posterior.groups}
    theta, models, modes = np.zeros(0), [], []
    for index, group_model in enumerate(exact.problem.form.group_models):
        indices = group_model.group.component_indices
        log_weights = exact.posterior.log_weights[indices]
        model = ConditionalModel.from_group_model(group_model, theta, log_weights)
        if (is_possible := log_weights > -np.inf).any():
            factorization = factorizations[int(indices[is_possible.argmax()])]
            log_scales = log_weights - np.where(is_possible, factorization.log_normalizer, 0)
            model = replace(model, log_scales=log_scales)
            modes += build_gaussian_modes(index, model, factorization)
        models.append(model)
    return LaplaceMixture(theta, tuple(models), modes)


def _raise_incomplete_search() -> Estimate:
    """Raise in place of an evidence that would lack the mass of missing modes."""
    raise NotApplicableError(TOO_MANY_MODES_MESSAGE)


def _normalize_evidence(problem: Problem, log_mass: Estimate) -> Estimate:
    """``log_mass`` minus the log normalizer of the prior."""
    prior = estimate_log_prior_normalizer(problem, np.random.default_rng(0))
    return Estimate(log_mass.value - prior.value, float(np.hypot(log_mass.se, prior.se)))
