"""Full Bayes against its approximations, on one data set."""

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bayesq.analysis.cases import classify_case
from bayesq.analysis.comparison import Comparison
from bayesq.analysis.methods import (
    MethodComparison,
    Outcome,
    validate_comparison_arguments,
)
from bayesq.analysis.truths import Truth
from bayesq.decisions import Decision
from bayesq.decisions.estimates import RiskEstimates
from bayesq.decisions.scoring import score_actions
from bayesq.errors import ConvergenceError
from bayesq.inference.full_posterior import sample
from bayesq.posterior.belief import Belief
from bayesq.posterior.estimate import Estimate
from bayesq.specification import Problem
from bayesq.validation import Seed, create_generator, require_type


def compare(
    problem: Problem,
    decision: Decision,
    *,
    method: str = "auto",
    also: Mapping[Hashable, Belief] | None = None,
    truth: Any = None,
    methods: Iterable[str] | None = None,
    draws: int = 1000,
    chains: int = 4,
    cores: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Comparison:
    """Compare each method's action, risk and regret with those of full Bayes.

    The rows are ``bayes``; ``laplace``; ``empirical-bayes``, which is Laplace with the unknowns, if
    any, at their mode; ``map-mir``, the best action if the mode were the truth; ``map``, the mode's
    own answers as the action; ``erm``, without a penalty; and ``erm-cv``, with a cross-validated
    one. A method that does not apply keeps its row, with the reason.

    Risks are under the full posterior. Where they need draws, all rows are scored on the same ones,
    and never on those that chose an action. A figure that they cannot estimate is NaN, with the
    reason.

    Parameters
    ----------
    problem : Problem
    decision : Decision
    method : str
        How `sample` finds the posterior for the row ``bayes``.
    also : dict of beliefs, optional
        More rows, by name. Their ``seconds`` are for deciding alone.
    truth : array-like or function of position, optional
        Adds ``true_risk``, the risk if this is the function.
    methods : list of str, optional
        The rows to compute in addition to ``bayes``. Two more are available:
        ``"beyond-map"`` is `laplace` with ``correction="skewness"``, and ``"map-mir-perturbation"``
        treats a smooth cost by perturbation theory.
    draws, chains, cores
        As in `sample`. More draws reduce ``regret_se``.

    Examples
    --------
    >>> data = bq.value([0, 0, 0]).observed([0.5, 2, 1.5], noise=1)
    >>> problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), data)
    >>> stock = bq.Decision(bq.value(0), bq.losses.Linear(under=9, over=1), noise=1)
    >>> bq.compare(problem, stock).table.loc[["bayes", "map-mir", "erm", "map"], "risk"].round(3)
    method
    bayes      1.962
    map-mir    1.981
    erm        2.134
    map        4.460
    Name: risk, dtype: float64
    """
    names = validate_comparison_arguments(problem, decision, methods)
    extra_beliefs = _validate_extra_beliefs(also, names)
    true_state = None if truth is None else Truth.from_template(truth, problem, decision)
    inference_rng, reference_rng, scoring_rng = create_generator(random_seed).spawn(3)
    sampling: dict[str, Any] = {
        "draws": draws,
        "chains": chains,
        "cores": cores,
        "progressbar": progressbar,
    }
    runner = MethodComparison(problem, decision, inference_rng, method=method, **sampling)
    reference = runner.sample_posterior()
    others: dict[Any, Outcome] = runner.run_methods(names[1:]) | {
        name: runner.try_method(partial(runner.decide_action, belief))
        for name, belief in extra_beliefs.items()
    }
    # The search for the Bayes action starts from the other actions, so it runs last.
    starts = [each.action for each in others.values() if each.action is not None]
    outcomes = {"bayes": runner.time_method(partial(runner.decide_bayes_action, starts))} | others
    actions = {name: each.action for name, each in outcomes.items() if each.action is not None}
    beliefs = {name: each.belief for name, each in outcomes.items() if each.belief is not None}

    task = decision.bind_domain(problem.domain, reference.unknowns)
    if reference.posterior.is_sampled:  # the draws that chose an action would understate its risk
        reference = sample(problem, random_seed=reference_rng, **sampling)
    scores = score_actions(reference, decision, actions, scoring_rng)

    table = pd.DataFrame(
        [_build_row(name, outcome, scores) for name, outcome in outcomes.items()],
        pd.Index(list(outcomes), name="method", tupleize_cols=False),
        ["risk", "regret", "regret_se", "seconds", "reason"],
    )
    if true_state is not None:
        true_belief = true_state.to_belief(problem, reference.unknowns)
        true_risks = score_actions(true_belief, decision, actions, scoring_rng).values
        table.insert(4, "true_risk", [true_risks.get(name, np.nan) for name in outcomes])
    case, notes = classify_case(problem, decision, task), _build_notes(beliefs)
    function = None if true_state is None else true_state.function
    return Comparison(table, actions, beliefs, case, notes, problem, decision, function)


def _build_row(name: Hashable, outcome: Outcome, scores: RiskEstimates) -> tuple[Any, ...]:
    """Return a method's risk, regret, the regret's standard error, seconds and reason."""
    if outcome.action is None:
        return np.nan, np.nan, np.nan, np.nan, outcome.reason
    estimates, reason = [], ""
    for estimate in (scores.estimate_risk, partial(scores.estimate_regret, reference="bayes")):
        try:
            estimates.append(estimate(name))
        except ConvergenceError as error:
            estimates, reason = [*estimates, Estimate(np.nan, np.nan)], str(error)
    risk, regret = estimates
    if np.isinf(risk.value) and np.isnan(regret.value):
        regret = Estimate(np.nan, np.nan)
        reason = (
            "Its risk and that of bayes are infinite, so the regret is undefined. Use a loss that "
            "grows more slowly, or a device with lighter tails."
        )
    return risk.value, *regret, outcome.seconds, reason


def _validate_extra_beliefs(also: Any, reserved_names: Iterable[str]) -> dict[Hashable, Belief]:
    """Return ``also`` as a dict of beliefs whose names are not reserved."""
    if also is None:
        return {}
    require_type(also, Mapping, "also", '{"mcmc": bq.sample(problem, method="mcmc")}')
    for name, belief in also.items():
        require_type(belief, Belief, f"also[{name!r}]", "bq.sample(problem)")
        if name in reserved_names:
            raise ValueError(
                f"also names a row {name!r}, which is a method name; choose another name."
            )
    return dict(also)


def _build_notes(beliefs: Mapping[Hashable, Belief]) -> tuple[str, ...]:
    """Return a note if the highest mode is not the heaviest."""
    modes = next((beliefs[n].modes for n in ("laplace", "map-mir") if n in beliefs), ())
    weights = np.array([mode.weight for mode in modes], dtype=float)
    if len(modes) < 2 or not weights.max() > weights[0] * (1 + 1e-6):
        return ()
    return (
        f"The highest mode is not the heaviest: the MAP mode has probability {weights[0]:.1%}, "
        f"and another mode has {weights.max():.1%}.",
    )
