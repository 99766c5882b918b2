"""The utility of an observation: the reduction of a decision's risk, or information."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import rel_entr

from bayesq.analysis.experimental_design.batched_distributions import (
    BatchedNormalMixture,
    ReweightedDraws,
)
from bayesq.decisions import Decision, actions, losses
from bayesq.decisions.bayes_action import find_optimal_action
from bayesq.decisions.decision import BoundDecision
from bayesq.decisions.loss import compute_weighted_sum
from bayesq.decisions.piecewise_linear import PiecewiseLinear
from bayesq.decisions.program import Program
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.validation import Floats

type BatchedDistribution = BatchedNormalMixture | ReweightedDraws


@dataclass(frozen=True, eq=False)
class DesignUtility:
    """A decision, solved for a batch of distributions at once if its entries are separable."""

    decision: Decision
    task: BoundDecision

    @cached_property
    def has_closed_form(self) -> bool:
        """Whether the best action and its risk have a closed form."""
        task, loss = self.task, self.decision.loss
        if task.cost is not None or task.risk is not None:
            return False
        if isinstance(loss, losses.Threshold):
            return type(task.actions) is actions.Actions
        is_normal_log = isinstance(loss, losses.Log) and task.measurement.noise is not None
        is_closed = is_normal_log or isinstance(
            loss, losses.Squared | PiecewiseLinear | losses.Linex
        )
        return is_closed and type(task.actions) in (actions.Actions, actions.Bounded)

    @property
    def is_shift_invariant(self) -> bool:
        """Whether the minimum risk is invariant under a shift of the predictive distribution."""
        is_unconstrained = (
            type(self.task.actions) is actions.Actions and self.task.loss.options is None
        )
        return self.has_closed_form and is_unconstrained

    @property
    def is_squared(self) -> bool:
        """Whether the best action is the mean, and the least risk the variance."""
        return self.is_shift_invariant and isinstance(self.decision.loss, losses.Squared)

    def find_best_action(self, distribution: MarginalDistribution) -> Floats:
        """Return the Bayes action under one distribution."""
        return find_optimal_action(self.task, distribution).values

    def compute_min_risk(self, cases: BatchedDistribution) -> Floats:
        """Return the risk of the Bayes action in each case."""
        if not self.has_closed_form:
            distributions = map(cases.select_case, range(len(cases.weights)))
            return np.array(
                [
                    self._build_program(distribution)(self.find_best_action(distribution))
                    for distribution in distributions
                ]
            )
        best, limits = self.task.loss.best(cases), self.task.actions.limits
        return self.compute_risk(np.clip(best, limits.get("lower"), limits.get("upper")), cases)

    def compute_risk(self, action: Floats, cases: BatchedDistribution) -> Floats:
        """Return the risk of ``action`` in each case."""
        if self.has_closed_form:
            return compute_weighted_sum(self.task.loss.expected(action, cases), self.task.weights)
        return np.array(
            [self._build_program(cases.select_case(n))(action) for n in range(len(cases.weights))]
        )

    def compute_risk_reduction(
        self, cases: BatchedDistribution, current: MarginalDistribution, action: Floats
    ) -> Floats:
        """Return terms whose mean over observations is the risk reduction.

        ``action`` is the current Bayes action. Its regret has the same mean as the reduction and a
        smaller variance. That holds only for the expectation, not for other risk functionals.
        """
        current_risk = (
            self.compute_risk(action, cases)
            if self.task.risk is None
            else self._build_program(current)(action)
        )
        return current_risk - self.compute_min_risk(cases)

    def _build_program(self, distribution: MarginalDistribution) -> Program:
        """Return the decision's optimization problem under ``distribution``."""
        task = self.task
        return Program(task.loss, distribution, task.weights, cost=task.cost, risk=task.risk)


def compute_kl_divergence(after: Floats, before: Floats) -> Floats:
    """The Kullback-Leibler divergence of each row of probabilities from ``before``."""
    return np.maximum(rel_entr(after, before).sum(axis=-1), 0)
