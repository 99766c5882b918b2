"""`Variable`: the question about one named function of a problem."""

from dataclasses import replace
from typing import Any

from bayesq.domains import DisjointUnion, Domain
from bayesq.formatting import format_call
from bayesq.model.direct_sum import Embedding
from bayesq.model.functional import Functional
from bayesq.model.layout import FUNCTION
from bayesq.specification.linear_questions import value
from bayesq.specification.questions import Question
from bayesq.specification.templates import copy_argument
from bayesq.validation import require_type


class Variable(Question):
    """All values of one named function, shaped like its domain.

    ``q.of(Variable(name))`` asks ``q`` on that function's domain, and ``Variable(name)(x)`` is
    ``value(x).of(Variable(name))``.

    Parameters
    ----------
    name : str
        A key of the problem's ``domain``, or a term of a `Regression`.
    data : dict, optional
        For a problem from `from_pymc`: new values of its ``pm.Data``.

    Examples
    --------
    >>> a, b, grid = bq.Variable("a"), bq.Variable("b"), bq.Grid(x=[0, 1])
    >>> priors = {"a": bq.independent(1), "b": bq.independent(2)}
    >>> problem = bq.Problem({"a": grid, "b": grid}, priors, (a(0) + b(0)).observed(6, noise=1))
    >>> bq.sample(problem).mean(b).values.round(6)
    array([4., 0.])
    """

    def __init__(self, name: str, data: Any = None) -> None:
        require_type(name, str, "name", '"mean"')
        text = format_call("Variable", name, data=data)
        super().__init__(text, _compile_variable, (name, copy_argument(data)))

    @property
    def name(self) -> str:
        """The function's name."""
        return self.arguments[0]

    @property
    def data(self) -> Any:
        """The replacements of ``pm.Data`` values, or None."""
        return self.arguments[1]

    def __call__(self, x: Any) -> Question:
        """The function's values at the positions ``x``."""
        return replace(value(x).of(self), text=format_call(self.text, x))


def _compile_variable(domain: Domain, name: str, data: Any) -> Functional:
    """The functional of `Variable`."""
    if hasattr(domain, "compile_variable"):  # that of a PyMC model
        return domain.compile_variable(name, data)
    if data is not None:
        raise ValueError(
            "data replaces pm.Data values in a problem from bq.from_pymc. Here, ask for other "
            f"positions with Variable({name!r})(x)."
        )
    if isinstance(domain, DisjointUnion):
        embedding = Embedding(domain.get_domain(name), domain.get_node_indices([name]), domain.size)
        return embedding.embed_functional(value().compile_functional(embedding.domain))
    if name != FUNCTION.name:
        raise ValueError(
            f"There is no function named {name!r} on {domain!r}. Name the functions by giving "
            "domain as a dict. In one function's own prior write value(); a statement with "
            "Variable goes beside the dict, as in prior=[{...}, statement]."
        )
    return value().compile_functional(domain)
