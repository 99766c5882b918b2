"""The model specification: questions, statements and `Problem`, compiled to the normal form."""

from bayesq.likelihoods import devices
from bayesq.specification import fuzzy
from bayesq.specification.concepts import (
    basis,
    independent,
    invariant,
    kernel,
    like,
    matern,
    periodic,
    quadratic,
    smooth,
    sobolev,
    symmetric,
)
from bayesq.specification.constraints import (
    bounded,
    concave,
    convex,
    decreasing,
    increasing,
    landau,
    penalty,
)
from bayesq.specification.either import either
from bayesq.specification.linear_questions import (
    average,
    blurred,
    coefficient,
    derivative,
    fourier,
    integral,
    linear,
    value,
)
from bayesq.specification.local_either import local_either
from bayesq.specification.nonlinear_questions import (
    crossing,
    maximum,
    minimum,
    question,
    squared_distance,
)
from bayesq.specification.operators import StencilOperator
from bayesq.specification.problem import Problem
from bayesq.specification.questions import Question
from bayesq.specification.separable import Separable
from bayesq.specification.statements import Concept, Statement
from bayesq.specification.variable import Variable
from bayesq.symbolic.priors import unknown

__all__ = [
    "Concept",
    "Problem",
    "Question",
    "Separable",
    "Statement",
    "StencilOperator",
    "Variable",
    "average",
    "basis",
    "blurred",
    "bounded",
    "coefficient",
    "concave",
    "convex",
    "crossing",
    "decreasing",
    "derivative",
    "devices",
    "either",
    "fourier",
    "fuzzy",
    "increasing",
    "independent",
    "integral",
    "invariant",
    "kernel",
    "landau",
    "like",
    "linear",
    "local_either",
    "matern",
    "maximum",
    "minimum",
    "penalty",
    "periodic",
    "quadratic",
    "question",
    "smooth",
    "sobolev",
    "squared_distance",
    "symmetric",
    "unknown",
    "value",
]
