"""Plots of results. Each function takes ``ax=`` and returns the axes.

The module constants of this package are layout choices, made by inspecting the plots at their
default size; none affects a number that is shown.
"""

from bayesq.plots.beliefs import belief
from bayesq.plots.comparisons import backtest, comparison, plans, risks, study
from bayesq.plots.effects import group_effects, terms
from bayesq.plots.information import gains, learnable, policies
from bayesq.plots.iterations import iterates
from bayesq.plots.phases import phase_diagram

__all__ = [
    "backtest",
    "belief",
    "comparison",
    "gains",
    "group_effects",
    "iterates",
    "learnable",
    "phase_diagram",
    "plans",
    "policies",
    "risks",
    "study",
    "terms",
]
