"""Empirical risk minimization: the public call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, singledispatch
from typing import Any

import pandas as pd

from bayesq.decisions.actions import Actions
from bayesq.decisions.decision import Decision
from bayesq.decisions.erm.learner import Fit, Learner, find_best_index
from bayesq.decisions.erm.model_learner import ModelLearner
from bayesq.decisions.losses import Log
from bayesq.inference.map_estimate import find_map
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.posterior.belief import Belief
from bayesq.specification import Problem
from bayesq.validation import as_number, as_positive, require_type


def erm(
    problem: Problem,
    decision: Decision,
    penalty: float | str = 0,
    *,
    weights: Any = None,
    classes: Sequence[Actions] | None = None,
    symmetry: Any = None,
) -> Fit:
    """Fit a whole function ``g`` to the data by the decision's loss, and ask it the questions.

    ``g`` minimizes ``mean loss(qᵢ(g), yᵢ) + cost + penalty / n · energy(g)`` over the ``n``
    answers in ``problem.data``. The energy is the prior's: ``d²/2`` for a concept, and minus the
    log of the mixture for an OR. Where ``g`` is not identified, the lowest energy breaks the tie.
    Hard bounds in the prior hold at every penalty. Unknowns take the values of `find_map`.

    Parameters
    ----------
    problem : Problem
    decision : Decision
    penalty : float or "cv"
        ``"cv"`` chooses it by five-fold cross-validation.
    weights : array-like or function of position, optional
        One for each answer, such as the density of relevant questions over that of the data's.
    classes : list of bq.actions, optional
        Function classes, simplest first, for cross-validation to choose among. They replace
        the decision's ``actions``.
    symmetry : mapping or (mapping, sign), optional
        Adds a virtual example at the image of each answer, for ``f(x) = sign · f(mapping(x))``.

    Returns
    -------
    Fit
        An action, with ``.values``; also ``.function``, ``.penalty`` and ``.validation``.

    Examples
    --------
    >>> data = bq.value([0, 0, 0]).observed([0.5, 2, 1.5], noise=1)
    >>> problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), data)
    >>> stock = bq.Decision(bq.value(0), bq.losses.Linear(under=9, over=1), noise=1)
    >>> bq.erm(problem, stock).values.round(6)
    array([2.])
    """
    require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
    require_type(decision, Decision, "decision", "bq.Decision(question, loss, noise=0)")
    fixed = parse_penalty(penalty)
    arguments = cache(lambda: find_map(problem)), weights, symmetry
    if classes is None:
        return fit_with_penalty(create_learner(problem, decision, *arguments), fixed)
    if not isinstance(classes, list | tuple) or not classes:
        raise TypeError("classes must be a list, such as [Polynomial(0), Polynomial(1)].")
    learners = [
        create_learner(problem, replace(decision, actions=each), *arguments) for each in classes
    ]
    tables = [each.cross_validate(fixed).assign(actions=n) for n, each in enumerate(learners)]
    table = pd.concat(tables, ignore_index=True)
    best = table.iloc[find_best_index(table["loss"].to_numpy())]
    table["actions"] = [repr(classes[number]) for number in table["actions"]]
    return learners[int(best["actions"])].fit(float(best["penalty"]), table)


def parse_penalty(penalty: float | str) -> float | None:
    """The penalty as a non-negative number, or None for ``"cv"``."""
    if not isinstance(penalty, str):
        return as_number(as_positive(penalty, "penalty", zero=True), "penalty")
    if penalty != "cv":
        raise ValueError(f'penalty must be a number or "cv", not {penalty!r}.')
    return None


def fit_with_penalty(learner: Learner, penalty: float | None) -> Fit:
    """The fit at this penalty; for None, at the one with the least held-out loss."""
    if penalty is not None:
        return learner.fit(penalty)
    table = learner.cross_validate(None)
    penalties, scores = table.to_numpy().T
    return learner.fit(float(penalties[find_best_index(scores)]), table)


@singledispatch
def create_learner(
    problem: Problem,
    decision: Decision,
    find_mode: Callable[[], Belief],
    weights: Any = None,
    symmetry: Any = None,
) -> Learner:
    """Return the learner for this type of problem; ``find_mode`` supplies any hyperparameters."""
    unknowns = find_mode().unknowns if _needs_hyperparameters(problem, decision) else {}
    return Learner(problem, decision, unknowns, weights, symmetry)


create_learner.register(ModelProblem, ModelLearner)  # type: ignore[arg-type]


def _needs_hyperparameters(problem: Problem, decision: Decision) -> bool:
    """Whether ERM needs values for unknowns; the data's noise does not enter it."""
    if not problem.form.unknowns:
        return False
    is_linear = all(each.functional.is_linear for each in problem.answers)
    in_use = (
        isinstance(decision.loss, Log)
        or not decision.question.compile_functional(problem.domain).is_linear
    )
    return bool(problem.prior_form.unknowns or in_use or not is_linear)
