"""ERM on a PyMC model: the loss between the observed variables' means and their data.

A nonsmooth loss is convolved with a Gaussian whose width decreases to zero, and each minimum is the
start for the next (Chen 2012, "Smoothing methods for nonsmooth, nonconvex minimization").
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from bayesq.decisions import losses
from bayesq.decisions.actions import Actions
from bayesq.decisions.decision import Decision
from bayesq.decisions.erm.examples import (
    check_uniform_parameters,
    get_answer_scale,
    get_surrogate_loss,
)
from bayesq.decisions.erm.learner import FOLD_COUNT, Fit
from bayesq.decisions.plug_in import find_plug_in_action
from bayesq.errors import ConvergenceError, NotApplicableError
from bayesq.inference.user_model.density import LogDensity, append_gradient
from bayesq.inference.user_model.distributions import build_mean
from bayesq.inference.user_model.graph import flatten_arrays, flatten_tensors
from bayesq.inference.user_model.hessian import (
    Gaussian,
    HessianStructure,
    Objective,
    evaluate_block,
)
from bayesq.inference.user_model.modes import LocalMode, find_local_mode
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.inference.user_model.search import find_collapsing_scale
from bayesq.lazy_imports import pm
from bayesq.posterior.belief import Belief
from bayesq.posterior.marginals import Marginals
from bayesq.symbolic.graphs import Tensor, compile_graph
from bayesq.symbolic.unknowns import substitute_variables
from bayesq.validation import Floats, as_positive

_WIDTHS = (0.3, 3e-2, 3e-3, 3e-4, 3e-5, 3e-6)  # of the smoothing, in sds of the data
_VALIDATION_WIDTH = 0.1  # enough to rank penalties
_TIE_PENALTY = 1e-8  # relative to the natural one; its bias is below that of the smoothing
_PENALTY_EXPONENTS = np.arange(2.0, -4.1, -1.0)  # relative to the natural one


class ModelLearner:
    """Fits the free variables on which the means depend; the arguments are those of `erm`."""

    def __init__(
        self,
        problem: ModelProblem,
        decision: Decision,
        find_mode: Callable[[], Belief],
        weights: Any = None,
        symmetry: Any = None,
    ) -> None:
        if symmetry is not None:
            raise NotApplicableError("symmetry needs positions, which a PyMC model's data lack.")
        self.problem, graph = problem, problem.graph
        self.task = decision.bind_domain(problem.domain, {})
        self.loss = get_surrogate_loss(self.task.loss)
        self._answer_scale = get_answer_scale(self.task.measurement, self.task.loss)
        _check_applicable(problem, decision)
        check_uniform_parameters(self.loss)
        self.y = flatten_arrays(list(problem.observations.values()))
        weights = (
            np.ones(len(self.y))
            if weights is None
            else as_positive(weights, "weights", zero=True).ravel()
        )
        if len(weights) != len(self.y) or not weights.any():
            raise ValueError(
                f"weights needs {len(self.y)} entries, one per observed value, not all zero."
            )
        self.weights, self._actions = weights / weights.mean(), decision.actions or Actions()
        self._mean = flatten_tensors(
            [_build_observed_mean(problem, n) for n in problem.observations]
        )
        names = graph.find_parents([self._mean]) - problem.observations.keys()
        while (
            added := graph.find_parents([graph.log_terms[n] for n in names])
            - names
            - problem.observations.keys()
        ):
            names |= added
        self._fitted_names = names
        self._is_free = graph.point.build_mask(list(names - set(problem.unknown_names)))
        prior_names = [name for name in graph.log_terms if name not in problem.observations]
        self._prior = LogDensity(graph, problem.observations, prior_names)
        self._start = graph.initial_point
        if problem.unknown_names:
            self._start = graph.convert_to_points(find_mode().posterior.draws.x)[0]
        self._spread = float(np.std(self.y) or abs(self.y).max() or 1.0)
        # At this penalty, an error of one sd of the data costs as much as it does under a Gaussian.
        errors = [self.loss(self.y + sign * self._spread, self.y).mean() for sign in (-1, 1)]
        self._natural_penalty = float(sum(errors)) or 1.0

    def fit(self, penalty: float, validation: pd.DataFrame | None = None) -> Fit:
        """Return the action at this penalty."""
        if penalty:
            self._check_bounded_energy()
        point, near, relative = self._start, None, penalty / self._natural_penalty
        # Without a penalty, a decreasing one selects the minimum of lowest energy.
        penalties = np.maximum(relative, np.geomspace(1e-1, _TIE_PENALTY, len(_WIDTHS)))
        penalties[-1] = relative or _TIE_PENALTY
        for width, each in zip(_WIDTHS, penalties, strict=True):
            point, mode = self._minimize_objective(point, near, self.weights, each, width, 1e-12)
            near = mode.gaussian
        state = self._prior.convert_to_states(point[None], None)
        answers = self._evaluate_question(state)
        if not np.isfinite(answers).all():
            raise ConvergenceError("ERM found no minimum with finite answers. Give erm a penalty.")
        task = self.task
        labels, values = (
            task.measurement.functional.labels,
            find_plug_in_action(task, answers * self._answer_scale),
        )
        return Fit(
            values, task.domain, labels, "erm", None, penalty, state[0], self._actions, validation
        )

    def cross_validate(self, penalty: float | None) -> pd.DataFrame:
        """Return the held-out loss at this penalty; for None, on a decreasing grid."""
        self._check_bounded_energy()
        used = np.flatnonzero(self.weights)
        if len(used) < 2:
            raise NotApplicableError("Cross-validation needs two or more observed values.")
        grid = self._natural_penalty * 10**_PENALTY_EXPONENTS
        penalties = grid if penalty is None else np.array([penalty])
        order = used[np.argsort(self.y[used], kind="stable")]
        totals = np.zeros(len(penalties))
        for fold in range(min(FOLD_COUNT, len(used))):
            held_out, weights = order[fold::FOLD_COUNT], self.weights.copy()
            weights[held_out], point, near = 0, self._start, None
            for index, each in enumerate(
                np.maximum(penalties / self._natural_penalty, _TIE_PENALTY)
            ):
                point, mode = self._minimize_objective(
                    point, near, weights, each, _VALIDATION_WIDTH, 1e-4
                )
                predictions, near = self._functions[0](point)[0][held_out], mode.gaussian
                totals[index] += self.weights[held_out] @ self.loss(predictions, self.y[held_out])
        return pd.DataFrame(
            {"penalty": penalties, "loss": np.nan_to_num(totals / len(self.y), nan=np.inf)}
        )

    def _minimize_objective(
        self,
        start: Floats,
        near: Gaussian | None,
        weights: Floats,
        penalty: float,
        width: float,
        tolerance: float,
    ) -> tuple[Floats, LocalMode]:
        """Minimize the summed loss plus ``penalty`` times the energy, both in natural units."""
        has_hinges = isinstance(self.loss, losses.PiecewiseLinear)
        targets = Marginals.from_draws(self.y[None]).add_noise(
            np.array(has_hinges * width * self._spread)
        )
        evaluate = partial(
            self._evaluate_objective, targets, weights / self._natural_penalty, penalty, width
        )
        objective = Objective(
            partial(evaluate_block, evaluate, self._is_free, start),
            self._structure,
            self._prior.is_transformed[self._is_free],
            step=min(1e-3, width),
        )
        with np.errstate(all="ignore"):
            mode = find_local_mode(objective, start[self._is_free], near, tolerance)
        point = start.copy()
        point[self._is_free] = mode.point
        return point, mode

    def _evaluate_objective(
        self, targets: Marginals, weights: Floats, penalty: float, width: float, point: Floats
    ) -> tuple[float, Floats]:
        """Return minus the objective, and its gradient."""
        compute_mean, pull_back = self._functions
        log_prior, prior_gradient = self._prior.evaluate(np.array([0.0, width]), point)
        mean = compute_mean(point)[0]
        if not np.isfinite(mean.sum() + log_prior):
            return -np.inf, np.zeros(len(point))
        value = float(penalty * log_prior - weights @ self.loss.expected(mean, targets))
        gradient = (
            penalty * prior_gradient - pull_back(point, weights * self.loss.slope(mean, targets))[1]
        )
        return (
            (value, gradient)
            if np.isfinite(value + gradient.sum())
            else (-np.inf, np.zeros(len(point)))
        )

    @cached_property
    def _mean_graph(self) -> Tensor:
        """The means in terms of the unconstrained point."""
        graph = self.problem.graph
        outputs = substitute_variables(
            graph.unconstrain_expressions([self._mean]), graph.point.blocks
        )
        return graph.bind_observations(outputs, self.problem.observations)[0]

    @cached_property
    def _functions(self) -> tuple[Callable[..., list[np.ndarray]], ...]:
        """The means at a point, and the gradient of their product with a vector."""
        vector, cotangent = self.problem.graph.point.vector, pt.dvector()
        product = (self._mean_graph * cotangent).sum()
        return compile_graph([vector], [self._mean_graph]), compile_graph(
            [vector, cotangent], [product], derive=append_gradient
        )

    @cached_property
    def _structure(self) -> HessianStructure:
        """The Hessian structure of the loss plus the energy."""
        return HessianStructure.from_sparsity(
            self._prior.find_sparsity([pt.sqr(self._mean_graph)]), self._is_free, True
        )

    def _evaluate_question(self, state: Floats) -> Floats:
        """Return the question's answers; raise if they depend on a variable that is not fitted."""
        functional, layout = self.task.measurement.functional, self.problem.form.layout
        answers, graph = functional.evaluate_states(state, layout)[0], self.problem.graph
        point = graph.convert_to_points(state)
        for name in (
            graph.point.placeholders.keys() - self._fitted_names - {*self.problem.unknown_names}
        ):
            moved = self._prior.convert_to_states(
                point + 0.1 * graph.point.build_mask([name]), None
            )
            if not np.allclose(functional.evaluate_states(moved, layout)[0], answers, 1e-9, 0):
                raise NotApplicableError(
                    f"The question depends on {name!r}, which ERM does not fit: it enters no mean "
                    "of an observed variable."
                )
        return answers

    def _check_bounded_energy(self) -> None:
        """Raise if a penalized objective has no minimum."""
        if name := find_collapsing_scale(self._prior, self._is_free, has_jacobian=False):
            raise NotApplicableError(
                f"The prior's energy is unbounded below in {name!r}, so a penalized fit has no "
                f"minimum. Name the hyperparameters: bq.from_pymc(model, unknowns=[{name!r}])."
            )


def _check_applicable(problem: ModelProblem, decision: Decision) -> None:
    """Raise if ERM is not defined for this model and decision."""
    if not problem.observations:
        raise NotApplicableError("ERM needs data, and the model has no observed variable.")
    if problem.graph.discrete_names:
        raise NotApplicableError(
            f"ERM cannot fit the discrete variables {problem.graph.discrete_names}."
        )
    is_binomial = any(
        isinstance(rv.owner.op, pm.Binomial) for rv in problem.graph.model.observed_RVs
    )
    if isinstance(decision.loss, losses.Log) and (is_binomial or len(problem.observations) > 1):
        raise NotApplicableError(
            "ERM with the Log loss needs one observed variable, not a Binomial."
        )
    if decision.cost is not None:
        raise NotApplicableError("ERM on a PyMC model fits no cost of the action.")


def _build_observed_mean(problem: ModelProblem, name: str) -> Tensor:
    """Return an observed variable's mean, in terms of the graph's value placeholders."""
    graph = problem.graph
    if (mean := build_mean(graph.model[name])) is None:
        raise NotApplicableError(
            f"ERM needs the mean of {name!r}, and its distribution has no formula for one."
        )
    return pt.broadcast_to(graph.replace_variables([mean])[0], problem.observations[name].shape)
