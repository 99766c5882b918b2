"""ERM for one problem and decision: at a given penalty, or at the one that validates best."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesq.decisions import costs
from bayesq.decisions.actions import Actions, Model, Steps
from bayesq.decisions.decision import Action, Decision, depends_on_device
from bayesq.decisions.erm.examples import (
    Examples,
    check_uniform_parameters,
    concatenate_answers,
    get_surrogate_loss,
)
from bayesq.decisions.erm.fitter import Fits, Fitter
from bayesq.decisions.erm.position_fitter import PositionFitter
from bayesq.decisions.erm.terms import Batch
from bayesq.decisions.losses import Payoff, Threshold
from bayesq.decisions.plug_in import find_plug_in_action
from bayesq.errors import (
    ConvergenceError,
    IllConditionedError,
    NotApplicableError,
    NotPositiveDefiniteError,
    SizeLimitError,
)
from bayesq.posterior.marginals import Marginals
from bayesq.specification import Problem
from bayesq.validation import Floats

FOLD_COUNT = 5
MAX_VALIDATION_OPERATIONS = 1e9
"""The maximum number of matrix entries that a cross-validation's factorizations may read."""
MAX_DENSE_GRID_OPERATIONS = 10_000_000
"""About half a second. Beyond it the grid of penalties is coarser, and components are screened."""
_UNPENALIZED_MESSAGE = (
    "Steps, PerPiece and Model are fitted without the prior's energy, so they take no penalty. To "
    "cross-validate their size, pass classes=[...] to erm."
)
_VALIDATION_TOLERANCE = 1e-3  # the tolerance of fits that only rank penalties


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Action):
    """The action that ERM chose, with the function behind it.

    Attributes
    ----------
    penalty : float
        The one that was used.
    nodes : ndarray or None
        The fitted function on the nodes; see `function`. None for Steps and Model.
    actions : bq.actions.Actions
        The class that was used.
    validation : DataFrame or None
        After cross-validation: the held-out ``loss`` for each class and penalty that was tried.
    """

    penalty: float = 0.0
    nodes: Floats | None = None
    actions: Any = None
    validation: pd.DataFrame | None = None

    @property
    def function(self) -> xr.DataArray:
        """The fitted function, shaped like the domain."""
        if self.nodes is None or self.domain is None:
            raise AttributeError("Steps and Model are fitted only at the questions' positions.")
        return self.domain.label_values(self.nodes)


class Learner:
    """The examples and their fitter; the arguments are those of `erm`."""

    def __init__(
        self,
        problem: Problem,
        decision: Decision,
        unknowns: Mapping[str, Any],
        weights: Any = None,
        symmetry: Any = None,
    ) -> None:
        problem = problem.extend_domain(decision)
        self.task = decision.bind_domain(problem.domain, unknowns)
        loss = decision.loss if depends_on_device(decision.loss) else self.task.loss
        loss, fitted_task = get_surrogate_loss(loss), self.task
        if isinstance(
            decision.loss, Threshold | Payoff
        ):  # the action space and the cost concern the yes/no action
            if decision.cost is not None and isinstance(decision.loss, Threshold):
                raise NotApplicableError("ERM fits no cost on a yes/no action under Threshold.")
            fitted_task = replace(self.task, loss=loss, actions=Actions(), cost=None)
        self.examples = Examples.from_problem(problem, loss, weights, unknowns)
        if symmetry is not None:
            self.examples = self.examples.augment_by_symmetry(problem.domain, symmetry)
        self._answers, self._actions = concatenate_answers(problem), decision.actions or Actions()
        self.y = self._answers[self.examples.sources]
        self.fitter: Fitter | PositionFitter = (
            PositionFitter(fitted_task, self.examples)
            if PositionFitter.is_applicable(fitted_task)
            else Fitter(problem, fitted_task, self.examples, self.y, unknowns)
        )

    def fit(self, penalty: float, validation: pd.DataFrame | None = None) -> Fit:
        """The action at this penalty."""
        fitter, task, nodes, model = self.fitter, self.task, None, None
        if isinstance(fitter, PositionFitter):
            self._check_unpenalized(penalty)
            _, values, model = fitter.fit(self.y, self.examples.weights)
            if not isinstance(task.actions, Steps | Model):
                values = find_plug_in_action(task, values)
        else:
            fits = self._fit_batch(fitter, self.examples.weights[None], np.array([penalty]))
            if not np.isfinite(fits.losses[0]):
                raise ConvergenceError(
                    "ERM found no minimum. The actions' bounds may contradict the prior's, or the "
                    "loss may have no minimum; check both, or give a penalty and a proper concept."
                )
            answers = fitter.apply_link(fitter.question, fits.decision_predictors)[0]
            if isinstance(task.cost, costs.L1):  # interior points stop just short of zero
                size = max(np.abs(answers).max(), np.abs(self.y).max())
                answers = np.where(np.abs(answers) < 1e-10 * size, 0.0, answers)
            values = answers if fitter.keeps_class else find_plug_in_action(task, answers)
            nodes = fits.states[0, : task.domain.size]
        labels = task.measurement.functional.labels
        return Fit(
            values, task.domain, labels, "erm", model, penalty, nodes, self._actions, validation
        )

    def cross_validate(self, penalty: float | None) -> pd.DataFrame:
        """Return the held-out loss at this penalty; for None, on a grid and around its best.

        The strongest penalty comes first, so that it wins a tie.
        """
        if penalty is None:
            penalties, scores = self._search_penalties()
        else:
            scores = self._compute_held_out_losses(penalties := np.array([penalty]))
        order = np.argsort(-penalties)
        return pd.DataFrame({"penalty": penalties[order], "loss": scores[order]})

    def _search_penalties(self) -> tuple[Floats, Floats]:
        """Scan the exponents from far below the natural penalty to where the prior dominates."""
        if isinstance(fitter := self.fitter, PositionFitter):
            raise NotApplicableError(_UNPENALIZED_MESSAGE)
        # A hinge loss changes with the penalty as a square changes with the penalty's root.
        step, highest = 0.5 if fitter.has_hinges else 1.0, np.log10(len(self.y)) + 1.5
        exponents = np.arange(-8 * step, highest, step)
        refinements = [step * np.array([-2, -1, 1, 2]) / 3]
        cost = FOLD_COUNT * sum(objective.operation_count for objective in fitter.objectives)
        if is_large := cost * (len(exponents) + 4) > MAX_DENSE_GRID_OPERATIONS:
            exponents = np.arange(-8 * step, highest, 2.0)
            refinements = [np.array([-1, 1]), np.array([-0.5, 0.5])]
        if cost * (len(exponents) + 4) > MAX_VALIDATION_OPERATIONS:
            raise SizeLimitError(
                "This problem is too large to cross-validate. Give erm a number as its penalty."
            )
        scores = self._compute_held_out_losses(
            fitter.scales.penalty * 10**exponents, screen=is_large
        )
        for offsets in refinements:
            order = np.argsort(-exponents)
            added = exponents[order][find_best_index(scores[order])] + offsets
            added_scores = self._compute_held_out_losses(
                fitter.scales.penalty * 10**added, screen=is_large
            )
            exponents, scores = np.append(exponents, added), np.append(scores, added_scores)
        return fitter.scales.penalty * 10**exponents, scores

    def _fit_batch(
        self, fitter: Fitter, weights: Floats, penalties: Floats, *tolerance: float, **options: bool
    ) -> Fits:
        """Return a fit for each row of ``weights`` and its entry of ``penalties``."""
        y = np.broadcast_to(self.y, weights.shape)
        if not penalties.any():
            return fitter.fit_unpenalized(y, weights, *tolerance)
        return fitter.fit(Batch(y, weights, penalties), *tolerance, **options)

    def predict_examples(
        self, weights: Floats, penalties: Floats, *tolerance: float, **options: bool
    ) -> Floats:
        """Fit once for each row of example ``weights`` and predict all examples; NaN on failure."""
        fitter = self.fitter
        if isinstance(fitter, PositionFitter):
            self._check_unpenalized(penalties.max())
            return np.array([fitter.fit(self.y, each)[0] for each in weights])
        fits = self._fit_batch(fitter, weights, penalties, *tolerance, **options)
        predictions = fitter.apply_link(fitter.functional, fits.fitted)
        return np.where(np.isfinite(fits.losses)[:, None], predictions, np.nan)

    def compute_example_losses(self, predictions: Floats, *, surrogate: bool = False) -> Floats:
        """Return each prediction's loss; ``surrogate`` scores a yes/no loss as it was fitted."""
        groups, loss = self.examples.groups, self.task.loss
        if loss.options is not None and not surrogate:
            check_uniform_parameters(loss)
            return loss(
                np.array([loss.best(Marginals.from_draws(p[None])) for p in predictions]), self.y
            )
        ends = np.cumsum([functional.size for functional, _ in groups])[:-1]
        blocks = zip(groups, np.split(predictions, ends, 1), np.split(self.y, ends), strict=True)
        with np.errstate(all="ignore"):
            losses = np.hstack([own_loss(values, y) for (_, own_loss), values, y in blocks])
        return np.where(np.isnan(predictions), np.nan, losses)

    def _compute_held_out_losses(self, penalties: Floats, **options: bool) -> Floats:
        """For each penalty, the mean loss on examples that their fit has not seen."""
        weights, folds = self.examples.weights, self._assign_folds()
        is_held_out = folds == np.arange(folds.max() + 1)[:, None]
        # Each fold's objective is again a mean loss plus penalty / n, for its own smaller n.
        weight_scales = weights.sum() / (~is_held_out @ weights)
        training = np.tile(~is_held_out * weights * weight_scales[:, None], (len(penalties), 1))
        fold_penalties = np.outer(penalties, weight_scales).ravel()
        try:
            fitted = self.predict_examples(
                training, fold_penalties, _VALIDATION_TOLERANCE, **options
            )
        except IllConditionedError, NotPositiveDefiniteError:  # at some of the penalties
            if len(penalties) == 1:
                return np.array([np.inf])
            return np.concatenate(
                [self._compute_held_out_losses(p, **options) for p in penalties[:, None]]
            )
        fitted = fitted.reshape(len(penalties), *is_held_out.shape)[:, folds, np.arange(len(folds))]
        losses, is_used = self.compute_example_losses(fitted, surrogate=True), weights > 0
        mean = np.average(losses[:, is_used], axis=1, weights=weights[is_used])
        return np.where(np.isnan(mean), np.inf, mean)

    def _assign_folds(self) -> np.ndarray:
        """Assign folds round-robin by position, so that the input order has no effect."""
        count, sources = len(self._answers), self.examples.sources
        used = np.flatnonzero(np.bincount(sources, self.examples.weights) > 0)
        if len(used) < 2:
            raise NotApplicableError("Cross-validation needs two or more answers.")
        functional = self.examples.functional
        mean_indices = sum(
            abs(term) @ np.arange(term.shape[1]) / np.maximum(abs(term).sum(axis=1), 1e-300)
            for term in functional.terms.values()
        )
        order = used[np.lexsort((self._answers[used], np.round(mean_indices, 9)[used]))]
        folds = np.zeros(count, int)
        folds[order] = np.arange(len(order)) % FOLD_COUNT
        return folds[sources]

    def _check_unpenalized(self, penalty: float) -> None:
        """Raise unless ``penalty`` is zero."""
        if penalty:
            raise NotApplicableError(_UNPENALIZED_MESSAGE)


def find_best_index(scores: Floats) -> int:
    """The first of the lowest scores, where those that agree to rounding count as equal."""
    lowest = scores.min()
    if not np.isfinite(lowest):
        raise NotApplicableError(
            "No fit has a finite loss on held-out answers, or in some fold the loss has no minimum "
            "in the prior's null space. Use a proper concept such as matern(...), or set penalty."
        )
    return int(np.argmax(scores <= lowest + 1e-7 * (np.median(np.abs(scores[scores < np.inf])))))
