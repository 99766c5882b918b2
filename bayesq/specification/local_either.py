"""`local_either`: a pointwise mixture prior."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from bayesq.domains import Domain
from bayesq.formatting import format_value
from bayesq.model.factors import Potential
from bayesq.model.gaussian import LOG_TWO_PI
from bayesq.specification.concepts import independent
from bayesq.specification.linear_questions import value
from bayesq.specification.statements import Density, Statement
from bayesq.specification.templates import Template
from bayesq.symbolic.graphs import Array, Tensor, get_namespace, is_symbolic
from bayesq.symbolic.logics import add_logs, compute_log_weight
from bayesq.symbolic.unknowns import convert_parameter, get_static_shape
from bayesq.validation import as_positive, order_by_name

MAX_TEMPLATES = 100  # the graph of the log density has a term for each


def local_either(templates: Any, sd: Any, weights: Any = None) -> Statement:
    """At each node, one of the templates: ``p(f) = Πₓ Σₖ weightₖ N(f(x); templateₖ(x), sd²)``.

    Alone it is a proper prior, but one that cannot generalize. Joined by ``&`` to a concept such
    as `smooth` it multiplies that concept, and neighboring nodes then tend to choose alike. As
    in `either`, ``beta`` multiplies the precision and leaves the weights alone.

    Parameters
    ----------
    templates : list, dict or DataFrame
        Each is anything that ``around`` takes. A DataFrame has one in each column.
    sd : float or unknown, or a list or dict with an entry for each template
        An entry may vary with position, in any form that a template can take.
    weights : list, dict or vector of unknowns, optional
        The odds of the templates, equal by default. An entry may vary with position.

    Examples
    --------
    >>> two_levels = bq.local_either([0, 1], sd=0.1) & bq.smooth(order=1, sd=1)
    """
    if isinstance(templates, pd.DataFrame):
        templates = dict(templates.items())
    is_listed = isinstance(templates, Iterable) and not isinstance(templates, str | Statement)
    if not is_listed or is_symbolic(templates):
        raise TypeError("local_either takes a list or dict of templates, such as [-1, 1].")
    named = dict(templates if isinstance(templates, Mapping) else enumerate(templates))
    if not 0 < len(named) <= MAX_TEMPLATES:
        raise ValueError(f"local_either takes 1 to {MAX_TEMPLATES} templates, not {len(named)}.")
    if any(isinstance(each, Statement) for each in named.values()):
        raise TypeError(
            "local_either takes templates (numbers, arrays, functions), not concepts. For an OR "
            "of whole concepts use either."
        )
    return LocalEither(
        tuple(Template.from_arguments(each, 0, 1) for each in named.values()),
        _parse_per_template(sd, "sd", list(named), zero=False),
        _parse_per_template(1.0 if weights is None else weights, "weights", list(named), zero=True),
    )


@dataclass(frozen=True, eq=False, repr=False)
class LocalEither(Density):
    """A product over the nodes of Gaussian mixtures."""

    templates: tuple[Template, ...]
    sds: tuple[Template, ...]
    weights: tuple[Template, ...]

    def compile_factor(self, domain: Domain, beta: float) -> Potential:
        means, sds = self._evaluate_components(domain, beta)
        weights = [_evaluate_positive(each, domain, "weights", zero=True) for each in self.weights]
        total = sum(weights)
        if not is_symbolic(total) and not np.all(total):
            raise ValueError("weights are all zero at some node; give a template some weight.")
        components = list(
            zip([compute_log_weight(each / total) for each in weights], means, sds, strict=True)
        )

        def build_log_density(f: Tensor) -> Tensor:
            return add_logs(
                *(
                    log_weight + _compute_normal_log_density(f, mean, sd)
                    for log_weight, mean, sd in components
                )
            )

        return Potential(
            replace(
                value().compile_functional(domain).compose_link(build_log_density),
                reference_functions=tuple(means),
            )
        )

    def split_gaussian(self, domain: Domain, beta: float) -> tuple[Statement, Potential]:
        # Wider than every component, so the density ratio is bounded and the means are covered.
        means, sds = self._evaluate_components(domain, beta)
        center = sum(means) / len(means)
        spread = sum((mean - center) ** 2 for mean in means) / len(means)
        width = (reduce(get_namespace(*sds).maximum, sds) ** 2 + spread) ** 0.5
        whole = self.compile_factor(domain, beta).terms

        def build_log_ratio(f: Tensor) -> Tensor:
            return whole.apply_link(f) - _compute_normal_log_density(f, center, width)

        ratio = Potential(replace(whole, link=build_log_ratio))
        return independent(width * np.sqrt(beta)).around(center), ratio

    def _evaluate_components(self, domain: Domain, beta: float) -> tuple[list[Array], list[Array]]:
        sds = [
            _evaluate_positive(each, domain, "sd", zero=False) / np.sqrt(beta) for each in self.sds
        ]
        return [each.evaluate_on(domain) for each in self.templates], sds

    def __repr__(self) -> str:
        sources, sds = ([t.source for t in each] for each in (self.templates, self.sds))
        return f"local_either({format_value(sources)}, sd={format_value(sds)})"


def _parse_per_template(
    given: Any, name: str, names: list[Any], *, zero: bool
) -> tuple[Template, ...]:
    """One entry for each template, from one for all, a sequence, or a mapping by name."""
    given = order_by_name(given, names, name, "templates")
    if isinstance(given, list | tuple):
        entries = list(given)
    elif shape := get_static_shape(given):
        rows = given if is_symbolic(given) else np.asarray(given)
        entries = [rows[i] for i in range(shape[0] or len(names))]
    else:
        entries = [given] * len(names)
    if len(entries) != len(names):
        raise ValueError(
            f"{name} has {len(entries)} entries, but there are {len(names)} templates. Give one "
            "for each template; an entry may then be an array over the nodes."
        )
    for entry in entries:
        if is_symbolic(entry) or np.isscalar(entry):
            convert_parameter(entry, name, positive=True, zero=zero)
    return tuple(Template.from_arguments(entry, 0, 1) for entry in entries)


def _evaluate_positive(entry: Template, domain: Domain, name: str, *, zero: bool) -> Array:
    """The parameter ``name`` on the nodes, validated if it is numeric."""
    values = entry.evaluate_on(domain)
    return values if is_symbolic(values) else as_positive(values, name, zero=zero)


def _compute_normal_log_density(f: Tensor, mean: Array, sd: Array) -> Tensor:
    """``log N(f | mean, sd²)``, elementwise."""
    return -(((f - mean) / sd) ** 2) / 2 - (np.log(sd) + LOG_TWO_PI / 2)
