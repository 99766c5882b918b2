"""Bayesian experimental design: ranking measurements, and sequential design."""

from bayesq.analysis.experimental_design.policies import compare_policies
from bayesq.analysis.experimental_design.ranking import next_question
from bayesq.analysis.experimental_design.sequential_design import Inquiry, ask

__all__ = ["Inquiry", "ask", "compare_policies", "next_question"]
