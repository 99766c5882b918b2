"""`Problem`: a domain, a prior and data."""

import copy
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

from bayesq.domains import DisjointUnion, Domain
from bayesq.formatting import format_html_table
from bayesq.likelihoods.devices import Device
from bayesq.model.factors import DensityFactor, Observations
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.specification import checks, new_sites
from bayesq.specification.added_sites import add_sites
from bayesq.specification.compilation import compile_model
from bayesq.specification.expansion import Component, StatementCompiler
from bayesq.specification.function_priors import FunctionPriors
from bayesq.specification.questions import Question
from bayesq.specification.statements import And, Statement, parse_statements
from bayesq.validation import as_number, as_positive, require_type


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """An unknown function on a domain, with prior knowledge and data about it.

    Parameters
    ----------
    domain : Grid, Graph, Points or dict
        A dict names several functions and gives the domain of each; see `Variable`.
    prior : statement, dict, list or None
        Any statement; None is flat. A dict has a statement for each function, or for a tuple of
        them. A list is joined by AND, so ``[{...}, bound]`` adds a bound that combines functions.
    data : statement or list of statements, optional
        The sampled answers: those that ERM, LOO and `simulate` treat as data.
    beta : float
        The inverse temperature. It multiplies the precision of concepts and of Gaussian answers,
        and is the power of other factors.

    Examples
    --------
    >>> data = bq.value([0, 2]).observed([1, 3], noise=0.1)
    >>> problem = bq.Problem(bq.Grid(x=[0, 1, 2]), bq.smooth(order=1, sd=1), data)
    >>> round(float(bq.sample(problem).mean(bq.value(1))), 3)
    2.0
    """

    domain: Domain
    prior: Statement | None
    data: Statement | None = None
    beta: float = 1.0

    def __post_init__(self) -> None:
        domain = DisjointUnion(self.domain) if isinstance(self.domain, Mapping) else self.domain
        require_type(domain, Domain, "domain", "bq.Grid(x=...)")
        prior, data = _parse_prior(self.prior, domain), parse_statements(self.data, "data")
        object.__setattr__(self, "domain", new_sites.detach_priors(domain))
        object.__setattr__(self, "prior", prior if prior.conjuncts else None)
        object.__setattr__(self, "data", data if data.conjuncts else None)
        object.__setattr__(self, "beta", as_number(as_positive(self.beta, "beta"), "beta"))
        if self.data is not None and self.data.has_concept:
            raise ValueError("data holds a concept; concepts belong in prior, answers in data.")
        checks.check_differentiability(self._components, self.domain)
        checks.check_no_model_variables(self.form)
        checks.check_model(self.form)
        object.__setattr__(self, "domain", self._attach_priors())

    def select_part(self, name: Hashable) -> Self:
        """A copy whose domain continues the part ``name`` of a sum, not the sum, to new sites."""
        problem = object.__new__(type(self))
        vars(problem).update(vars(self), domain=self._attach_priors(name))
        return problem

    def _attach_priors(self, part_name: Hashable | None = None) -> Domain:
        """The domain, able to answer at new sites where it has `Points`."""
        if not new_sites.has_points(domain := self._compiler.domain):
            return domain
        priors: dict[Hashable, Statement] = {c.paths: And(c.concepts) for c in self._components}
        if part_name is not None:
            priors = {key: new_sites.select_part(each, part_name) for key, each in priors.items()}
        # An OR of answers splits a component of the prior, and appends to its paths.
        keys = [
            next(paths[:end] for end in range(len(paths), -1, -1) if paths[:end] in priors)
            for paths in self.form.paths
        ]
        return new_sites.attach_priors(domain, [priors[key] for key in keys], self.beta)

    def observe(self, more: Statement) -> Self:
        """The problem with more data."""
        added = parse_statements(more, "more")
        problem = self.extend_domain(added)
        data = added if problem.data is None else problem.data & added
        return cast(Self, copy.replace(problem, data=data))

    def extend_domain(self, *items: Any) -> Self:
        """The problem on a domain that holds all that ``items`` read, where the prior allows it.

        ``items`` are questions, devices, decisions or answers. On `Points` their new sites are
        appended; see also `Regression`.
        """
        if not isinstance(self.domain, new_sites.KrigingPoints):
            return self
        fields = add_sites(self.domain, {"prior": self.prior, "data": self.data}, items)
        return cast(Self, copy.replace(self, **fields)) if fields else self

    def build_prediction(self, table: Any) -> tuple[Question, Device]:
        """The question and the device of the future responses of the rows of ``table``."""
        raise TypeError(
            "predict needs a problem from bq.Regression; here use belief.predictive(question, ...)."
        )

    @cached_property
    def form(self) -> LatentGaussianModel:
        """Prior and data in the normal form."""
        return compile_model(self._compiler.domain, self._components, self.beta)

    @cached_property
    def prior_form(self) -> LatentGaussianModel:
        """The prior alone in the normal form."""
        if not self.data_factors:
            return self.form
        return compile_model(self._compiler.domain, self._prior_components, self.beta)

    @cached_property
    def data_factors(self) -> tuple[DensityFactor, ...]:
        """The data, statement by statement; an OR of answers is one factor."""
        return (
            ()
            if self.data is None
            else tuple(map(self._compiler.compile_factor, self.data.conjuncts))
        )

    @property
    def answers(self) -> list[Observations]:
        """The data's ``observed`` calls that stand outside any OR."""
        return [factor for factor in self.data_factors if isinstance(factor, Observations)]

    @property
    def prior_is_conditioned(self) -> bool:
        """Whether the prior has factors outside its ORs, so that it may be unnormalized."""
        return self._prior_components[0].is_conditioned

    @cached_property
    def _compiler(self) -> StatementCompiler:
        """Compiles each statement to its factor once."""
        return StatementCompiler(new_sites.detach_priors(self.domain), self.beta)

    @cached_property
    def _prior_components(self) -> list[Component]:
        """The mixture components of the prior."""
        return self._compiler.expand_prior(And(()) if self.prior is None else self.prior)

    @cached_property
    def _components(self) -> list[Component]:
        """The mixture components of the prior, each times the data's factors."""
        data = self.data_factors
        return [
            replace(component, factors=component.factors + data)
            for component in self._prior_components
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("domain", "prior", "data", "beta")}

    def __repr__(self) -> str:
        beta = "" if self.beta == 1 else f", beta={self.beta:g}"
        return f"Problem({self.domain!r}, prior={self.prior!r}, data={self.data!r}{beta})"

    def _repr_html_(self) -> str:
        """The table that a notebook displays."""
        sections = {
            "domain": [repr(self.domain)],
            "prior": ["flat"] if self.prior is None else list(map(repr, self.prior.conjuncts)),
            "data": [] if self.data is None else list(map(repr, self.data.conjuncts)),
            "alternatives": list(map(str, self.form.labels)) * (self.form.size > 1),
            "unknowns": [unknown.name for unknown in self.form.unknowns],
            "beta": [f"{self.beta:g}"] * (self.beta != 1),
        }
        return format_html_table("Problem", sections)


def _parse_prior(prior: Any, domain: Domain) -> Statement:
    """The argument ``prior``, in which a dict gives the priors of the functions."""
    items = prior if isinstance(prior, list | tuple) else [prior] * (prior is not None)
    statements = [
        FunctionPriors.from_mapping(item, domain) if isinstance(item, Mapping) else item
        for item in items
    ]
    return parse_statements(statements, "prior")
