"""Prior information and generalized questions: from what you know to what you should do."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from bayesq import datasets
from bayesq.analysis import generalization
from bayesq.analysis.backtesting import backtest
from bayesq.analysis.cascading import Cascades, cascades
from bayesq.analysis.comparing import compare
from bayesq.analysis.comparison import Comparison
from bayesq.analysis.concept_spaces import ConceptSpace, concept_space
from bayesq.analysis.experimental_design import Inquiry, ask, compare_policies, next_question
from bayesq.analysis.phases import PhaseDiagram, phase_diagram
from bayesq.analysis.repeating import summarize
from bayesq.analysis.studying import study
from bayesq.decisions import (
    Action,
    Decision,
    actions,
    classify,
    costs,
    decide,
    invert,
    losses,
    risk,
    risks,
)
from bayesq.decisions.erm import erm
from bayesq.domains import DisjointUnion, Graph, Grid, Points
from bayesq.errors import (
    BayesqError,
    ConvergenceError,
    IllConditionedError,
    ImproperDistributionError,
    InfeasibleConstraintsError,
    ModeNotFoundError,
    NotApplicableError,
    NotPositiveDefiniteError,
    SizeLimitError,
)
from bayesq.inference.full_posterior import sample
from bayesq.inference.laplace_approximation import laplace
from bayesq.inference.map_estimate import find_map
from bayesq.inference.prior import sample_prior
from bayesq.inference.simulation import simulate
from bayesq.inference.user_model.problem import from_pymc
from bayesq.likelihoods import devices
from bayesq.posterior.belief import Belief
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.mode import Mode
from bayesq.regression import Regression, Response
from bayesq.specification import (
    Concept,
    Problem,
    Question,
    Separable,
    Statement,
    StencilOperator,
    Variable,
    average,
    basis,
    blurred,
    bounded,
    coefficient,
    concave,
    convex,
    crossing,
    decreasing,
    derivative,
    either,
    fourier,
    fuzzy,
    increasing,
    independent,
    integral,
    invariant,
    kernel,
    landau,
    like,
    linear,
    local_either,
    matern,
    maximum,
    minimum,
    penalty,
    periodic,
    quadratic,
    question,
    smooth,
    sobolev,
    squared_distance,
    symmetric,
    unknown,
    value,
)

if TYPE_CHECKING:
    from bayesq import plots
    from bayesq.estimator import ConceptRegressor
    from bayesq.inference.pymc import Field, to_pymc

__version__ = "0.1.0"

__all__ = [
    "Action",
    "BayesqError",
    "Belief",
    "Cascades",
    "Comparison",
    "Concept",
    "ConceptRegressor",
    "ConceptSpace",
    "ConvergenceError",
    "Decision",
    "DisjointUnion",
    "Estimate",
    "Field",
    "Graph",
    "Grid",
    "IllConditionedError",
    "ImproperDistributionError",
    "InfeasibleConstraintsError",
    "Inquiry",
    "Mode",
    "ModeNotFoundError",
    "NotApplicableError",
    "NotPositiveDefiniteError",
    "PhaseDiagram",
    "Points",
    "Problem",
    "Question",
    "Regression",
    "Response",
    "Separable",
    "SizeLimitError",
    "Statement",
    "StencilOperator",
    "Variable",
    "actions",
    "ask",
    "average",
    "backtest",
    "basis",
    "blurred",
    "bounded",
    "cascades",
    "classify",
    "coefficient",
    "compare",
    "compare_policies",
    "concave",
    "concept_space",
    "convex",
    "costs",
    "crossing",
    "datasets",
    "decide",
    "decreasing",
    "derivative",
    "devices",
    "either",
    "erm",
    "find_map",
    "fourier",
    "from_pymc",
    "fuzzy",
    "generalization",
    "increasing",
    "independent",
    "integral",
    "invariant",
    "invert",
    "kernel",
    "landau",
    "laplace",
    "like",
    "linear",
    "local_either",
    "losses",
    "matern",
    "maximum",
    "minimum",
    "next_question",
    "penalty",
    "periodic",
    "phase_diagram",
    "plots",
    "quadratic",
    "question",
    "risk",
    "risks",
    "sample",
    "sample_prior",
    "simulate",
    "smooth",
    "sobolev",
    "squared_distance",
    "study",
    "summarize",
    "symmetric",
    "to_pymc",
    "unknown",
    "value",
]

# So that `from bayesq.devices import Poisson` works, as the name `bq.devices` suggests.
for _name in __all__:
    if isinstance(globals().get(_name), type(sys)):
        sys.modules.setdefault(f"{__name__}.{_name}", globals()[_name])


def __getattr__(name: str) -> Any:
    """The names that need Matplotlib, scikit-learn or PyMC, which load on first use."""
    if name in ("Field", "to_pymc"):
        return getattr(import_module("bayesq.inference.pymc"), name)
    if name == "plots":
        return import_module("bayesq.plots")
    if name == "ConceptRegressor":
        return import_module("bayesq.estimator").ConceptRegressor
    raise AttributeError(f"module 'bayesq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
