"""Empirical risk minimization on the normal form of the prior."""

from bayesq.decisions.erm.api import erm
from bayesq.decisions.erm.learner import Fit
from bayesq.errors import NotApplicableError

__all__ = ["Fit", "NotApplicableError", "erm"]
