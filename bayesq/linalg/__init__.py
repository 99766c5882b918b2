"""Factorizations of Gaussians given by weighted rows, in banded, sparse or dense form."""

from bayesq.linalg.analysis import SymbolicFactorization, analyze_pattern
from bayesq.linalg.factorization import Factorization
from bayesq.linalg.nullspace import NullSpace, compute_null_space

__all__ = [
    "Factorization",
    "NullSpace",
    "SymbolicFactorization",
    "analyze_pattern",
    "compute_null_space",
]
