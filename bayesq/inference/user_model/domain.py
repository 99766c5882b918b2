"""The free variables of a PyMC model as the domain on which questions are compiled."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import joblib
import numpy as np
import xarray as xr
from pytensor.graph.traversal import ancestors
from scipy import sparse

from bayesq.domains import DisjointUnion, Domain
from bayesq.inference.user_model.distributions import match_device
from bayesq.inference.user_model.graph import ModelGraph, Observations
from bayesq.inference.user_model.variables import ModelVariable, build_variable_domain
from bayesq.likelihoods import devices
from bayesq.model.functional import EntryLabels, Functional, Query
from bayesq.model.functional_algebra import select_entries
from bayesq.model.layout import FUNCTION, StateBlock
from bayesq.model.measurement import Measurement
from bayesq.specification import Question, Variable, value
from bayesq.symbolic.graphs import Tensor
from bayesq.validation import Floats, require_type


class ModelDomain(DisjointUnion):
    """The constrained values of all free variables, concatenated."""

    graph: ModelGraph
    observations: Observations
    _variables: dict[Any, ModelVariable]

    def __init__(self, graph: ModelGraph, observations: Observations) -> None:
        layout = graph.state
        domains = {
            name: build_variable_domain(graph.model, name, placeholder.type.shape)
            for name, placeholder in layout.placeholders.items()
        }
        vars(self).update(size=layout.size, ndim=0, dims=("node",), shape=(layout.size,))
        vars(self).update(domains=domains, slices=layout.slices)
        vars(self).update(graph=graph, observations=observations, _variables={})

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelDomain, (self.graph, self.observations)

    def __repr__(self) -> str:
        return f"variables {list(self.domains)}"

    def get_variable(self, name: str, data: Any = None) -> ModelVariable:
        """Return a named variable of the model, with ``data`` in place of its ``pm.Data``."""
        names = list(self.graph.model.named_vars)
        if name not in names:
            raise ValueError(f"The model has no variable named {name!r}; it has {names}.")
        if data is not None:
            require_type(data, Mapping, "data", '{"x": new_x}')
        key = name, _hash_data(data or {})
        if key not in self._variables:
            self._variables[key] = ModelVariable(self.graph, self.observations, name, data or {})
        return self._variables[key]

    def compile_variable(self, name: str, data: Any) -> Functional:
        """Return the functional of ``Variable(name, data)``."""
        if name in self.domains and data is None:
            rows = self.build_interpolation_matrix(self.get_node_indices([name]))
            return Functional.from_matrix(rows, _build_labels(self.domains[name]))
        return self._build_functional(self.get_variable(name, data), (name, _hash_data(data or {})))

    def _build_functional(self, variable: ModelVariable, key: Hashable = None) -> Functional:
        """Return its functional; those with the same ``key`` share their random draws."""
        size = self.size
        terms = {FUNCTION: sparse.eye_array(size + 1, size, format="csr")}
        if variable.is_random:
            terms[StateBlock("noise", key)] = sparse.eye_array(size + 1, 1, k=-size, format="csr")
        # No statement is compiled on this domain, so the pattern need not cover the curvature. Two
        # entries in each row state that an answer is no function of a single linear functional.
        row = sparse.csr_array(([1.0, 1.0], ([0, 0], [0, size])), (1, size + 1))
        support = row[np.zeros(variable.domain.size, int)]
        labels = _build_labels(variable.domain)
        return Functional(terms, np.zeros(size + 1), variable.build_answers, support, labels)

    def build_measurement(self, question: Query) -> Measurement:
        """Return the distribution of a question about future draws of observed variables."""
        functional = question.compile_functional(self)
        if all(block == FUNCTION for block in functional.terms):
            raise ValueError(
                f"{question} holds no observed variable, so its Decision needs noise (the sd of "
                "Gaussian errors; 0 for none) or device. For a future observation, ask about one "
                f"of the observed variables {list(self.observations)}."
            )
        return self._match_measurement(question) or Measurement(
            functional, devices.Gaussian(0), functional
        )

    def _match_measurement(self, question: Any) -> Measurement | None:
        """Return it with a device, so that losses are integrated over it and need no draws.

        None unless the question selects entries of one variable whose distribution is a device's.
        """
        leaf = question
        while leaf.rule is select_entries:
            (leaf,) = leaf.operands
        if not isinstance(leaf, Variable):
            return None
        variable = self.get_variable(leaf.name, leaf.data)
        if variable.mean is None or (match := match_device(variable.expression)) is None:
            return None

        def build_question(expression: Tensor) -> Question:
            """Return the selected entries of an expression of the state."""
            functional = self._build_functional(variable.derive_variable(expression))
            return _replace_leaf(question, Question(str(leaf), lambda _: functional))

        def convert_parameter(expression: Tensor) -> Any:
            """Return a device's parameter as a question, or as numbers if it is constant."""
            if self.graph.state.vector in ancestors(
                [self.graph.bind_observations([expression], {})[0]]
            ):
                return build_question(expression)
            return build_question(expression).on(self)(self.graph.initial_state)

        device_type, q, parameters = match
        device = device_type(**{name: convert_parameter(x) for name, x in parameters.items()})
        return Measurement.from_question(build_question(q), device, self)

    def label_states(self, states: Floats, coords: Mapping[str, Any]) -> xr.Dataset:
        """Return the free and deterministic variables at ``states``, with leading ``coords``."""
        shape, arrays = tuple(map(len, coords.values())), self.graph.state.split_array(states)
        domains = dict(self.domains)
        for each in self.graph.model.deterministics:
            variable = self.get_variable(each.name)
            arrays[each.name] = variable.compute_means(states).astype(each.dtype)
            domains[each.name] = variable.domain
        return xr.Dataset(
            {
                n: domains[n].label_values(x.reshape(*shape, -1), dict(coords))
                for n, x in arrays.items()
            }
        )

    def evaluate_function(self, t: Any, name: str, at: Floats | None = None) -> Floats:
        """As on a union; deterministic variables in ``t`` are ignored."""
        if isinstance(t, Mapping):
            derived = {each.name for each in self.graph.model.deterministics}
            t = {key: t[key] for key in t if key not in derived}
        return super().evaluate_function(t, name, at)

    def _raise_unsupported(self, feature: str, remedy: str) -> NoReturn:
        """Raise for a question that names no variable."""
        raise ValueError(
            f"The model's {self!r} have no common {feature}. Ask about one of them, as in "
            f"bq.Variable({next(iter(self.domains))!r})."
        )


def _build_labels(domain: Domain) -> EntryLabels:
    """Return the labels of all entries of a variable."""
    if not domain.shape:
        return EntryLabels(is_scalar=True, domain=domain)
    return replace(value().compile_functional(domain).labels, domain=domain, is_pointwise=False)


def _replace_leaf(question: Question, leaf: Question) -> Question:
    """Return a chain of selections with ``leaf`` as the question from which they select."""
    if not question.operands:
        return leaf
    return replace(question, operands=(_replace_leaf(question.operands[0], leaf),))


def _hash_data(data: Mapping[str, Any]) -> str:
    """Return a digest that is equal for equal replacements of ``pm.Data``."""
    return joblib.hash(dict(data)) if data else ""
