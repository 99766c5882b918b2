"""The plug-in action: one function's answers, projected onto the action space."""

from dataclasses import replace

import numpy as np

from bayesq.decisions import actions, losses
from bayesq.decisions.bayes_action import find_optimal_action
from bayesq.decisions.decision import BoundDecision
from bayesq.posterior.marginals import Marginals
from bayesq.validation import Floats


def find_plug_in_action(task: BoundDecision, answers: Floats) -> Floats:
    """Return the feasible action nearest to ``answers``.

    A yes/no action has no such distance, so it is optimized as if the answers were certain. Alarms
    are ranked by the margin over their level.
    """
    if isinstance(loss := task.loss, losses.Threshold):
        task, answers = replace(task, loss=losses.Payoff(), cost=None), answers - loss.level
    elif task.loss.options is None:
        if type(task.actions) in (actions.Actions, actions.Bounded):
            limits = task.actions.limits
            return np.clip(answers, limits.get("lower"), limits.get("upper"))
        task = replace(task, loss=losses.Squared(), cost=None)
    return find_optimal_action(replace(task, risk=None), Marginals.from_draws(answers[None])).values
