"""Regression on a table: formulas compiled to a `Problem` with one function for each term."""

from bayesq.regression.problem import Regression
from bayesq.regression.response import Response

__all__ = ["Regression", "Response"]
