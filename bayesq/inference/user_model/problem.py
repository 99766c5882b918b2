"""`from_pymc`: a PyMC model as a problem."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, Self

import cloudpickle
import xarray as xr

from bayesq.errors import NotApplicableError
from bayesq.formatting import format_html_table
from bayesq.inference.user_model.belief import ModelBelief
from bayesq.inference.user_model.density import LogDensity
from bayesq.inference.user_model.domain import ModelDomain
from bayesq.inference.user_model.graph import ModelGraph, Observations
from bayesq.lazy_imports import pm
from bayesq.model.layout import FUNCTION, Layout, build_layout
from bayesq.specification import Problem
from bayesq.symbolic.graphs import Tensor
from bayesq.validation import require_type


def from_pymc(model: pm.Model, *, unknowns: Iterable[Any] | None = None) -> Problem:
    """A PyMC model as a problem for `sample`, `laplace`, `find_map`, `erm`, `compare` and `study`.

    The problem holds a copy, so it never changes the model and ignores later changes to it. Ask
    questions of it with `Variable`.

    Parameters
    ----------
    model : pm.Model
    unknowns : list of str or of the model's variables, optional
        The hyperparameters. `find_map` sets them to the mode of their marginal posterior, and
        `laplace` approximates only the other variables by a Gaussian. `sample` does not need them.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     rate = pm.Gamma("rate", 2, 0.5)
    ...     demand = pm.Poisson("demand", rate, observed=[3, 5, 4])
    >>> round(float(bq.find_map(bq.from_pymc(model)).mean(bq.Variable("rate"))), 4)
    3.7143
    """
    require_type(model, pm.Model, "model", "pm.Model()")
    if not model.free_RVs:
        raise ValueError("model has no free variable, so there is nothing to infer.")
    graph = ModelGraph(cloudpickle.dumps(model))
    is_single = isinstance(unknowns, str) or hasattr(unknowns, "owner")
    given = [unknowns] if is_single else [] if unknowns is None else unknowns
    names = tuple(dict.fromkeys(str(getattr(each, "name", each)) for each in given))
    if invalid_names := [name for name in names if name not in graph.point.placeholders]:
        raise ValueError(
            f"unknowns holds {invalid_names[0]!r}; choose from the model's continuous free "
            f"variables {list(graph.point.placeholders)}."
        )
    return ModelProblem(graph, graph.observations, names)


@dataclass(frozen=True, eq=False)
class ModelForm:
    """The attributes of a normal form that any PyMC model has; the others raise."""

    layout: Layout
    unknowns: tuple[Tensor, ...]
    labels = (0,)
    paths = (((),),)
    size = 1
    is_gaussian = False

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _raise_needs_statements()


class ModelProblem(Problem):
    """A model's graph, the values of its observed variables, and its hyperparameters' names."""

    domain: ModelDomain
    graph: ModelGraph
    observations: Observations
    unknown_names: tuple[str, ...]

    def __init__(
        self, graph: ModelGraph, observations: Observations, unknown_names: tuple[str, ...]
    ) -> None:
        vars(self).update(graph=graph, observations=observations, unknown_names=unknown_names)
        vars(self).update(domain=ModelDomain(graph, observations), prior=None, data=None, beta=1.0)

    @cached_property
    def model(self) -> pm.Model:
        """A copy of the model, with this problem's observed values."""
        return self.graph.copy_model(self.observations)

    @cached_property
    def form(self) -> Any:
        """The layout of the state, and the hyperparameters."""
        unknowns = tuple(self.graph.values[name] for name in self.unknown_names)
        return ModelForm(build_layout([(FUNCTION, self.domain.size)]), unknowns)

    @cached_property
    def density(self) -> LogDensity:
        """The log posterior density in PyMC's unconstrained coordinates."""
        return LogDensity(self.graph, self.observations, list(self.graph.log_terms))

    @cached_property
    def reparametrized_density(self) -> LogDensity:
        """The same density in coordinates without hierarchical funnels."""
        names = list(self.graph.log_terms)
        return LogDensity(self.graph, self.observations, names, is_reparametrized=True)

    @cached_property
    def data_factors(self) -> NoReturn:
        """Raise, since the data are no statements."""
        _raise_needs_statements()

    def __replace__(self, **changes: Any) -> NoReturn:
        _raise_needs_statements()

    def observe(self, more: Any) -> NoReturn:
        """Raise, since new data need a new model."""
        _raise_needs_statements()

    def replace_observations(self, observations: Observations) -> Self:
        """Return the problem with other values of the observed variables."""
        return type(self)(self.graph, observations, self.unknown_names)

    def load_belief(self, idata: xr.DataTree) -> ModelBelief:
        """Return the belief of draws from this model's posterior; see `Belief.from_datatree`."""
        return ModelBelief.from_draws(self, idata)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelProblem, (self.graph, self.observations, self.unknown_names)

    def __repr__(self) -> str:
        details = ", ".join(f"{key}={names}" for key, names in self._list_names().items() if names)
        return f"Problem(PyMC model, {details})"

    def _repr_html_(self) -> str:
        """Return the variables' names as a table."""
        return format_html_table("Problem", self._list_names())

    def _list_names(self) -> dict[str, list[str]]:
        """Return the variables' names by role."""
        return {
            "free": list(self.domain.domains),
            "observed": list(self.observations),
            "unknowns": list(self.unknown_names),
        }


def _raise_needs_statements() -> NoReturn:
    """Raise for a function that reads the normal form."""
    raise NotApplicableError(
        "This function needs a Problem made of statements. A problem from bq.from_pymc works with "
        "sample, sample_prior, laplace, find_map, erm, compare, study and simulate."
    )
