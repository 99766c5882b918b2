"""The posterior and its mode for many data sets with the same design.

If the mixture components share one precision, new observations shift all component means by one
vector and change the weights. The covariance and the distances between the means are unchanged.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from bayesq.analysis.methods import Outcome, catch_failure
from bayesq.analysis.repeating import build_predictives, run_methods
from bayesq.decisions import Decision
from bayesq.decisions.bayes_action import find_optimal_action
from bayesq.decisions.decision import BoundDecision
from bayesq.decisions.erm.examples import concatenate_answers
from bayesq.decisions.plug_in import find_plug_in_action
from bayesq.errors import BayesqError
from bayesq.inference.mode_solution import solve_modes
from bayesq.inference.modes.gaussian_mixture import find_gaussian_mixture_modes
from bayesq.model.gaussian import WeightedResiduals
from bayesq.model.layout import FUNCTION
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.posterior.marginals import Marginals
from bayesq.specification import Problem
from bayesq.specification.replacement import replace_observations
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats

_MAX_BATCH_ELEMENTS = 20_000_000  # data sets × rows in one factorization: 160 MB

type MethodResults = tuple[dict[str, Outcome], dict[str, MarginalDistribution]]  # by method


@dataclass(frozen=True, eq=False)
class SharedPosterior:
    """The posterior of one reference data set, from which the others are linear updates.

    It holds plain arrays, so a worker that receives it has nothing to rebuild.

    Attributes
    ----------
    y, origin
        The reference observations, and the predictive distribution given them.
    rows, future
        The posterior's rows, with the data's last, and the future questions on its latent vector.
    log_weights, log_weight_gradients
        The components' log weights, and their derivatives in each observation.
    centres
        The components' means, whitened by the covariance of the function.
    """

    y: Floats
    origin: Marginals
    rows: WeightedResiduals
    future: Matrix
    log_weights: Floats
    log_weight_gradients: Floats
    centres: Floats

    @staticmethod
    def is_applicable(problem: Problem, decision: Decision) -> bool:
        """Whether the posterior and the predictive have this form for any observed values."""
        if not (problem.form.is_gaussian and len(problem.form.groups) == 1):
            return False
        future = decision.bind_domain(problem.domain, {}).measurement
        return (
            len(problem.answers) == len(problem.data_factors) > 0
            and decision.risk is None
            and not any(answers.is_exact.any() for answers in problem.answers)
            and future.noise is not None
            and future.functional.is_linear
            and set(future.functional.terms) == {FUNCTION}
        )

    @classmethod
    def from_data_set(
        cls, problem: Problem, decision: Decision, ys: Sequence[Floats]
    ) -> Self | None:
        """Solve for the observations ``ys``; return None if each data set needs its own solve."""
        try:
            solution = solve_modes(problem := replace_observations(problem, ys))
            family, belief = solution.mixtures[0], solution.exact
            if belief is None or len(solution.mixtures) > 1 or len(family.joint.support_groups) > 1:
                return None  # the alternatives have no common density
            centres = family.compute_whitened_means(family.joint.support_groups[0])
        except BayesqError:  # each data set will then give the reason
            return None
        measurement, y = (
            decision.bind_domain(problem.domain, {}).measurement,
            concatenate_answers(problem),
        )
        (component,), origin = (
            belief.posterior.groups,
            belief.build_predictive(measurement).marginals,
        )
        assert isinstance(origin, Marginals)
        rows = problem.form.groups[0].gaussian.rows
        data = slice(len(rows) - len(y), None)
        residuals = rows.matrix.dot(component.factorization.mean) - rows.targets
        residuals = residuals[data][:, component.component_indices]
        log_weight_gradients = (residuals - residuals[:, :1]) * rows.weights[data, None]
        future = measurement.functional.build_matrix(belief.posterior.layout) @ component.basis
        return cls(y, origin, rows, future, component.log_weights, log_weight_gradients, centres)

    def compute_outcomes(
        self, task: BoundDecision, methods: Sequence[str], data_sets: Sequence[Sequence[Floats]]
    ) -> Iterator[MethodResults]:
        """Yield the outcomes and predictive distributions of the supported methods, by data set."""
        ys = np.array([np.concatenate(each) for each in data_sets])
        step = max(_MAX_BATCH_ELEMENTS // len(self.rows), 1)
        for start in range(0, len(ys), step):
            for posterior, mode in self._compute_predictives(
                task, ys[start : start + step] - self.y
            ):
                # Laplace's approximation of Gaussians is the posterior itself.
                given = {"bayes": posterior, "laplace": posterior, "map-mir": mode}
                distributions: dict[str, MarginalDistribution] = {
                    name: given[name] for name in methods if name in given
                }
                computed = {
                    name: catch_failure(partial(_decide_bayes_action, task, distribution))
                    for name, distribution in distributions.items()
                }
                if "map" in methods:
                    computed["map"] = catch_failure(
                        partial(_decide_plug_in_action, task, mode.loc[0])
                    )
                yield computed, distributions

    def _compute_predictives(
        self, task: BoundDecision, changes: Floats
    ) -> Iterator[tuple[Marginals, Marginals]]:
        """Yield the posterior and plug-in predictive distributions for each row of ``changes``."""
        rows, noise = self.rows, task.measurement.noise
        assert noise is not None
        targets = np.zeros((len(rows), len(changes)))
        targets[len(rows) - len(self.y) :] = changes.T
        shifts = self.future.dot(
            rows.symbolic_factorization.factorize(rows.matrix.values, rows.weights, targets).mean
        ).T
        for shift, log_weights in zip(
            shifts, self.log_weights + changes @ self.log_weight_gradients, strict=True
        ):
            weights, locs = np.exp(log_weights - log_weights.max()), self.origin.loc + shift
            modes = find_gaussian_mixture_modes(self.centres, log_weights - log_weights.max())
            mode = modes.responsibilities[modes.log_densities.argmax()] @ locs
            yield (
                Marginals(weights / weights.sum(), locs, self.origin.scale),
                Marginals(np.ones(1), mode[None], noise[None]),
            )


def has_shared_outcomes(methods: Sequence[str]) -> bool:
    """Whether `SharedPosterior.compute_outcomes` supports all of ``methods``."""
    return set(methods) <= {"bayes", "laplace", "map-mir", "map"}


def add_remaining_outcomes(
    shared: MethodResults,
    problem: Problem,
    ys: Sequence[Floats],
    decision: Decision,
    methods: Sequence[str],
    rng: np.random.Generator,
) -> MethodResults:
    """Extend ``shared`` with the methods that `SharedPosterior` does not support."""
    outcomes, distributions = shared
    if others := [name for name in methods if name not in outcomes]:
        computed = run_methods(replace_observations(problem, ys), decision, others, rng)
        future = decision.bind_domain(problem.domain, {}).measurement
        outcomes, distributions = (
            outcomes | computed,
            distributions | build_predictives(computed, future),
        )
    return {name: outcomes[name] for name in methods}, distributions


def _decide_bayes_action(task: BoundDecision, distribution: MarginalDistribution) -> Outcome:
    """Return the optimal action under ``distribution``."""
    return Outcome(find_optimal_action(task, distribution))


def _decide_plug_in_action(task: BoundDecision, answers: Floats) -> Outcome:
    """Return the feasible action nearest to ``answers``."""
    return Outcome(task.build_action(find_plug_in_action(task, answers), "the mode's answers"))
