"""The optimization problem common to choosing an action and to empirical risk minimization."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesq.decisions.costs import L1, Cost, MinimumQuadratic
from bayesq.decisions.distance import SumOfSquares
from bayesq.decisions.loss import Loss, compute_weighted_sum
from bayesq.decisions.risks import CVaR, Risk
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.validation import Floats


@dataclass(frozen=True, eq=False)
class Affine:
    """``matrix @ θ + offset``, with a dense or sparse matrix; None is the identity."""

    matrix: Any = None
    offset: Any = 0.0

    def __call__(self, theta: Floats) -> Floats:
        return (theta if self.matrix is None else self.matrix @ theta) + self.offset

    @property
    def is_identity(self) -> bool:
        """Whether it returns ``θ`` itself."""
        return self.matrix is None and not np.any(self.offset)


@dataclass(frozen=True, eq=False)
class Program:
    """Minimize ``Σᵢ weightsᵢ E loss(design(θ)ᵢ, Yᵢ) + cost(action_map(θ)) + penalty(θ)``.

    Attributes
    ----------
    answers
        The distribution of each ``Yᵢ``. Observed answers are ``Marginals.from_draws(y[None])``.
    action_map
        The action, which the cost, ``lower``, ``upper`` and ``total`` concern; by default it is
        ``design``.
    cost
        The result of `Cost.bind_question`.
    equality_constraints
        Constrained to zero.
    risk
        In place of the expectation. The rows of ``answers.nodes`` must then be joint scenarios.
    tolerance
        A quasi-Newton search stops at this decrease, relative to a typical loss.
    targets
        Rows of entries to start a nonconvex search from; see `multistart`.
    validation
        Held-out scenarios, which stop a search before it overfits ``answers``.
    """

    loss: Loss
    answers: MarginalDistribution
    weights: Floats
    design: Affine = Affine()
    action_map: Affine | None = None
    cost: Cost | None = None
    penalty: SumOfSquares | None = None
    equality_constraints: Affine | None = None
    lower: Any = -np.inf
    upper: Any = np.inf
    total: float = np.inf
    risk: Risk | None = None
    tolerance: float = 1e-10
    targets: Floats | None = None
    validation: MarginalDistribution | None = None

    @property
    def has_identity_design(self) -> bool:
        """Whether the parameters are the entries of the action, with no ERM term on them."""
        has_terms = self.action_map or self.penalty or self.equality_constraints
        return self.design.is_identity and not has_terms

    @property
    def has_known_cost(self) -> bool:
        """Whether the cost is absent, or a minimum of convex terms that the solvers model."""
        return self.cost is None or isinstance(self.cost, L1 | MinimumQuadratic)

    @property
    def is_convex(self) -> bool:
        """Whether the objective is known to be convex, for each component of the cost."""
        has_convex_risk = self.risk is None or isinstance(self.risk, CVaR)
        return self.loss.is_convex and self.has_known_cost and has_convex_risk

    @property
    def size(self) -> int:
        """The length of ``θ``."""
        return self.answers.size if self.design.matrix is None else self.design.matrix.shape[1]

    def compute_action(self, theta: Floats) -> Floats:
        """Return ``action_map(θ)``."""
        return (self.action_map or self.design)(theta)

    def compute_loss_risk(self, fitted: Floats, answers: MarginalDistribution) -> float:
        """Return the risk of the weighted loss alone."""
        if self.risk is None:
            return float(compute_weighted_sum(self.loss.expected(fitted, answers), self.weights))
        scenarios, probabilities = answers.nodes
        totals = self.loss.compute_totals(fitted, scenarios, self.weights)
        return self.risk(totals, probabilities[:, 0])

    def compute_feasible_risk(self, theta: Floats) -> float:
        """Return the objective, or infinity outside the bounds and the budget."""
        action = self.compute_action(theta)
        is_within_bounds = (action >= self.lower).all() and (action <= self.upper).all()
        is_within_budget = (
            action.sum() <= self.total + 1e-9 * abs(action).sum()
        )  # the QP's tolerance
        return self(theta) if is_within_bounds and is_within_budget else np.inf

    def validate(self, theta: Floats) -> float:
        """Return the objective on the validation scenarios, or on ``answers`` if there are none."""
        return self(theta, self.validation)

    def __call__(self, theta: Floats, answers: MarginalDistribution | None = None) -> float:
        value = self.compute_loss_risk(self.design(theta), answers or self.answers)
        value += self.cost(self.compute_action(theta)) if self.cost else 0
        value += self.penalty(theta) if self.penalty else 0
        return np.inf if np.isnan(value) else value
