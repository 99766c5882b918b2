"""ERM over step functions and scikit-learn models, which are fitted to positions and answers."""

from dataclasses import replace
from typing import Any

import numpy as np

from bayesq.decisions import actions, costs
from bayesq.decisions.decision import BoundDecision
from bayesq.decisions.erm.examples import Examples
from bayesq.decisions.estimator_actions import fit_estimator
from bayesq.decisions.program import Program
from bayesq.decisions.segmentation import find_optimal_steps
from bayesq.errors import NotApplicableError
from bayesq.posterior.marginals import Marginals
from bayesq.validation import Floats


class PositionFitter:
    """Fits a class of functions that has no parameters for a prior's energy to act on."""

    def __init__(self, task: BoundDecision, examples: Examples) -> None:
        self.task, self.loss = task, examples.groups[0][1]
        data, asked = examples.functional.labels, task.measurement.functional.labels
        if not (data.is_pointwise and asked.is_pointwise):
            raise NotApplicableError(
                "ERM fits Steps, PerPiece and Model only where both the data and the decision ask "
                "for value(x)."
            )
        if task.cost is not None and (
            isinstance(task.actions, actions.Model) or not isinstance(task.cost, costs.PerPiece)
        ):
            raise NotApplicableError(
                "ERM fits Steps with no cost but PerPiece, and a Model with none."
            )
        assert data.positions is not None and asked.positions is not None
        self.data_positions, self.question_positions = (
            p.reshape(len(p), -1) for p in (data.positions, asked.positions)
        )

    @staticmethod
    def is_applicable(task: BoundDecision) -> bool:
        """Whether the decision's actions are of such a class."""
        is_class = isinstance(task.actions, actions.Steps | actions.Model)
        return is_class or isinstance(task.cost, costs.PerPiece)

    def fit(self, y: Floats, weights: Floats) -> tuple[Floats, Floats, Any]:
        """The fitted function at the data's and the decision's positions, and any model."""

        used = weights > 0
        if not isinstance(self.task.actions, actions.Model):
            return *self._fit_steps(self.data_positions[used, 0], y[used], weights[used]), None
        model = fit_estimator(self.task.actions.estimator, self.data_positions, y, weights)
        return (
            np.ravel(model.predict(self.data_positions)),
            np.ravel(model.predict(self.question_positions)),
            model,
        )

    def _fit_steps(self, positions: Floats, y: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """The steps lie halfway between readings."""
        if self.data_positions.shape[1] > 1:
            raise NotApplicableError("Steps and PerPiece need data along one axis.")
        order = np.argsort(positions, kind="stable")
        cost = self.task.cost and replace(self.task.cost)  # without the decision's own order
        answers = Marginals.from_draws(y[None, order])
        program = Program(self.loss, answers, weights[order] / weights.sum(), cost=cost)
        pieces = getattr(self.task.actions, "pieces", None)
        levels = find_optimal_steps(program, positions[order], pieces, None, is_integer=False)
        edges = (positions[order][1:] + positions[order][:-1]) / 2
        at_data, at_decision = (
            np.searchsorted(edges, p[:, 0]) for p in (self.data_positions, self.question_positions)
        )
        return levels[at_data], levels[at_decision]
