"""From a belief to an action."""

from bayesq.decisions import actions, costs, losses, risks
from bayesq.decisions.bayes_action import decide
from bayesq.decisions.decision import Action, Decision
from bayesq.decisions.inverse import classify, invert
from bayesq.decisions.scoring import risk

__all__ = [
    "Action",
    "Decision",
    "actions",
    "classify",
    "costs",
    "decide",
    "invert",
    "losses",
    "risk",
    "risks",
]
