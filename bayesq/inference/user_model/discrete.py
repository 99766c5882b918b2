"""Summing the discrete free variables out of a model's density.

Entries that share no term of the density are conditionally independent, so each connected
component is enumerated separately: n mixture indicators with K values cost n K terms, not Kⁿ.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pytensor.tensor as pt
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayesq.inference.user_model.graph import (
    ModelGraph,
    VectorLayout,
    flatten_arrays,
    flatten_tensors,
)
from bayesq.lazy_imports import pm
from bayesq.symbolic.graphs import Tensor, vectorize_outputs
from bayesq.symbolic.interpreter import interpret_graph
from bayesq.symbolic.sparsity import GraphSparsity
from bayesq.symbolic.unknowns import substitute_variables
from bayesq.validation import Floats, Indices

MAX_ENUMERATED_TERMS = 1_000_000  # configurations × terms: about 10 ms for each gradient
_MAX_UNROLLED_CONFIGURATIONS = 8  # up to here, copies compile faster than batched indexing


@dataclass(frozen=True, eq=False)
class Enumeration:
    """All joint values of each connected component of the discrete entries.

    Attributes
    ----------
    configurations
        (configuration, entry). Components with fewer configurations repeat theirs.
    components
        The component of each discrete entry.
    log_joint
        (configuration, component): the terms that depend on discrete variables, as an expression of
        the other variables' values. The last component holds their constant entries.
    term_names
        The variables and potentials whose log density is in ``log_joint``.
    """

    layout: VectorLayout
    configurations: Floats
    components: Indices
    log_joint: Tensor
    term_names: tuple[str, ...]

    @classmethod
    def from_graph(cls, graph: ModelGraph, term_names: Sequence[str]) -> Self | None:
        """Return None if a support is infinite, or the enumeration exceeds the limit."""
        discrete = set(graph.discrete_names)
        bounds = [_find_support(graph, name) for name in graph.discrete_names]
        if None in bounds or graph.find_parents([graph.log_jacobian]) & discrete:
            return None
        lower, upper = (flatten_arrays(each) for each in zip(*bounds, strict=True))
        layout = VectorLayout({name: graph.values[name] for name in graph.discrete_names})
        names = tuple(n for n in term_names if graph.find_parents([graph.log_terms[n]]) & discrete)
        terms = substitute_variables([graph.log_terms[name] for name in names], layout.blocks)
        values = {
            graph.values[n]: v for n, v in (graph.initial_values | graph.observations).items()
        }
        flat_terms = flatten_tensors(terms)
        sparsity = GraphSparsity([flat_terms], layout.vector, values | {layout.vector: lower})
        incidence = sparsity.get_jacobian_pattern(flat_terms)
        labels = connected_components(sparse.block_array([[None, incidence.T], [incidence, None]]))[
            1
        ]
        components, count = labels[: layout.size], labels[: layout.size].max() + 1
        term_components = np.minimum(labels[layout.size :], count)

        # The entries of a component are the digits of a mixed-radix configuration number.
        radices, strides, counts = upper - lower + 1, np.empty(layout.size), np.ones(count + 1)
        for entry, component in enumerate(components):
            strides[entry] = counts[component]
            counts[component] = min(counts[component] * radices[entry], MAX_ENUMERATED_TERMS)
        if counts.max() * len(term_components) >= MAX_ENUMERATED_TERMS:
            return None
        numbers = np.arange(counts.max())[:, None]
        configurations = lower + numbers // strides % radices
        if len(numbers) <= _MAX_UNROLLED_CONFIGURATIONS:
            rows = (
                substitute_variables([flat_terms], {layout.vector: pt.constant(each)})[0]
                for each in configurations
            )
            flat = pt.stack(list(rows))
        else:
            arrays = layout.split_array(configurations)
            batches = {v: pt.constant(arrays[name]) for name, v in layout.placeholders.items()}
            batched = vectorize_outputs([graph.log_terms[name] for name in names], batches)
            flat = pt.concatenate([each.reshape((len(numbers), -1)) for each in batched], axis=1)
        padding = pt.constant(np.where(numbers < counts, 0.0, -np.inf))
        log_joint = (
            pt.zeros(padding.type.shape)[:, pt.constant(term_components)].inc(flat) + padding
        )
        return cls(layout, configurations, components, log_joint, names)

    @property
    def log_marginal(self) -> Tensor:
        """The log of the sum over all configurations."""
        return pt.logsumexp(self.log_joint, axis=0).sum()

    def select_values(self, log_joint: Floats, rng: np.random.Generator | None) -> Floats:
        """Draw the discrete entries given the value of `log_joint`; without ``rng``, their mode."""
        noise = 0 if rng is None else rng.gumbel(size=log_joint.shape)
        chosen = np.argmax(log_joint + noise, axis=0)[self.components]
        return self.configurations[chosen, np.arange(len(chosen))]


def _find_support(graph: ModelGraph, name: str) -> tuple[Floats, Floats] | None:
    """Return each entry's smallest and largest value, if they are finite constants."""
    op, shape = graph.model[name].owner.op, graph.values[name].type.shape
    if isinstance(op, pm.Bernoulli):
        return np.zeros(shape), np.ones(shape)
    if isinstance(op, pm.Categorical):
        function = graph.build_state_function(graph.get_parameters(name), graph.observations)
        return np.zeros(shape), np.full(shape, function(graph.initial_state[None])[0].shape[-1] - 1)
    if isinstance(op, pm.DiscreteUniform):
        bounds = graph.get_parameters(name)
    elif isinstance(op, pm.Binomial | pm.BetaBinomial):
        bounds = [pt.constant(0), graph.get_parameters(name)[0]]
    else:
        return None
    if graph.find_parents(bounds):
        return None
    lower, upper = interpret_graph([], bounds)()
    return np.broadcast_to(lower, shape), np.broadcast_to(upper, shape)
