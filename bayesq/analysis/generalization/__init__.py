"""Which questions the data can inform, as determined by the dependencies of the prior."""

from bayesq.analysis.generalization.finite_model import FiniteModel, QuestionSets
from bayesq.analysis.generalization.finite_question import FiniteQuestion
from bayesq.analysis.generalization.gap import Gap, erm_gap
from bayesq.analysis.generalization.learnability import Learnable, learnable

__all__ = [
    "FiniteModel",
    "FiniteQuestion",
    "Gap",
    "Learnable",
    "QuestionSets",
    "erm_gap",
    "learnable",
]
