"""Coordinates in which the effects of a hierarchical model are nearly independent of their scales.

An entry ``u`` with prior location ``μ`` and scale ``σ`` enters the likelihood as ``k u``, where
``k`` is one in a centered model and the scale in a non-centered one. A Gaussian site with precision
``d`` and shift ``t`` approximates that likelihood, and ``u`` is standardized by its conditional
distribution: ``u = (μ + t k σ²) / (1 + r) + w σ / √(1 + r)`` with ``r = d k² σ²``. That is the
non-centered form where data are weak and the centered form where they are strong (Papaspiliopoulos,
Roberts and Sköld 2007, "A general framework for the parametrization of hierarchical models").
The map is a bijection for any sites, so they affect only the efficiency.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from graphlib import TopologicalSorter
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.compile import ViewOp
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from bayesq.inference.user_model.graph import (
    ModelGraph,
    Observations,
    RowFunction,
    flatten_arrays,
    flatten_tensors,
)
from bayesq.inference.user_model.hessian import evaluate_block
from bayesq.inference.user_model.processes import find_processes
from bayesq.lazy_imports import pm
from bayesq.symbolic.graphs import Array, Tensor
from bayesq.symbolic.unknowns import substitute_variables
from bayesq.validation import Floats

_MAX_CORRELATED_SIZE = 16  # of an MvNormal; a larger one's inverse would dominate the gradient


class Effect(NamedTuple):
    """``μ``, ``σ`` and ``k`` of one variable."""

    location: Tensor
    scale: Tensor
    multiplier: Tensor


class Reparametrization:
    """The map from a position to the unconstrained point, given a flat vector of sites.

    A position has the entries of the point, followed by the ``ε`` of each of `processes`. The sites
    are ``d`` and ``t`` for every entry, which only `effects` use, followed by each process's site.
    """

    def __init__(self, graph: ModelGraph, observations: Observations, has_processes: bool) -> None:
        self.graph, self.observations = graph, observations
        self.effects = find_effects(graph)
        self.processes = find_processes(graph, observations, self.effects) if has_processes else []
        self.is_effect = graph.point.build_mask(list(self.effects))
        self.size = graph.point.size + sum(process.rank for process in self.processes)
        self._site_shapes = [(2, graph.point.size), *(each.site_shape for each in self.processes)]
        self.site_size = sum(map(math.prod, self._site_shapes))
        self.position, self.sites = (
            pt.tensor(dtype="float64", shape=(n,)) for n in (self.size, self.site_size)
        )

    @cached_property
    def blocks(self) -> tuple[dict[Tensor, Tensor], Tensor]:
        """Each unconstrained variable, and the log Jacobian, in terms of `position` and `sites`."""
        layout, end = self.graph.point, self.graph.point.size
        blocks = {v: layout.slice_vector(self.position, n) for n, v in layout.placeholders.items()}
        log_jacobian = pt.constant(0.0, dtype="float64")
        effect_sites, *process_sites = self._split_sites(self.sites)
        for process, site in zip(self.processes, process_sites, strict=True):
            errors = self.position[end : (end := end + process.rank)]
            noise, log_weight = process.build_noise(blocks, errors, site)
            blocks[layout.placeholders[process.name]] = noise
            log_jacobian += log_weight
        for name, effect in self.effects.items():
            expressions = self.graph.unconstrain_expressions(effect)
            location, scale, multiplier = substitute_variables(expressions, blocks)
            precision, shift = (layout.slice_vector(effect_sites[row], name) for row in (0, 1))
            ratio = precision * (multiplier * scale) ** 2
            placeholder = layout.placeholders[name]
            mean = (location + shift * multiplier * scale**2) / (1 + ratio)
            value = mean + blocks[placeholder] * scale / pt.sqrt(1 + ratio)
            blocks[placeholder] = pt.specify_shape(value, placeholder.type.shape)
            log_jacobian += (pt.log(scale) - pt.log1p(ratio) / 2).sum()
        return blocks, log_jacobian

    def pad_points(self, points: np.ndarray) -> np.ndarray:
        """Append zeros to the last axis, for the entries that only a position has."""
        padding = np.zeros((*points.shape[:-1], self.size - points.shape[-1]), points.dtype)
        return np.concatenate([points, padding], axis=-1)

    def convert_from_points(self, points: Floats, sites: Floats) -> Floats:
        """Return the position of each row of ``points``; a process's noise becomes its ``z``."""
        location, scale, multiplier = self._evaluate_effects(points)
        precision, shift = self._split_sites(sites)[0]
        ratio = precision * (multiplier * scale) ** 2
        mean = (location + shift * multiplier * scale**2) / (1 + ratio)
        return self.pad_points((points - mean) * np.sqrt(1 + ratio) / scale)

    def compute_locations(self, point: Floats) -> Floats:
        """Return ``μ`` for each entry of an effect."""
        return self._evaluate_effects(point[None])[0][0]

    def fit_effect_sites(self, point: Floats, sites: Floats, curvatures: Floats) -> Floats:
        """Return sites for which the effects' ``w`` is zero at ``point``, with unit curvature.

        ``curvatures`` is the diagonal of minus the Hessian in the coordinates of ``sites``.
        """
        location, scale, multiplier = (each[0] for each in self._evaluate_effects(point[None]))
        squared_scale, size = (multiplier * scale) ** 2, len(point)
        ratio = np.maximum((1 + sites[:size] * squared_scale) * curvatures[:size] - 1, 0)
        shift = (point * (1 + ratio) - location) / (multiplier * scale**2)
        fitted = np.array([ratio / squared_scale, np.where(ratio > 0, shift, 0)])
        fitted = np.where(self.is_effect & np.isfinite(fitted).all(axis=0), fitted, 0.0)
        return np.append(fitted, sites[2 * size :])

    def fit_process_sites(
        self,
        point: Floats,
        sites: Floats,
        evaluate: Callable[[Floats, Floats], tuple[float, Floats]],
    ) -> Floats:
        """Return ``sites`` with those of the processes fitted to ``evaluate`` at ``point``."""
        effect_sites = sites[: 2 * len(point)]
        # With a zero site, a process's z is its noise.
        reset = np.append(effect_sites, np.zeros(len(sites) - len(effect_sites)))
        position, fitted = self.convert_from_points(point[None], reset)[0], [effect_sites]
        for process in self.processes:
            is_noise = self.pad_points(self.graph.point.build_mask([process.name]))
            evaluate_noise = partial(evaluate_block, partial(evaluate, reset), is_noise, position)
            fitted.append(process.fit_site(point, evaluate_noise))
        return flatten_arrays(fitted)

    def _split_sites(self, sites: Array) -> list[Array]:
        """Return the effects' sites, followed by that of each process."""
        ends = list(accumulate(map(math.prod, self._site_shapes), initial=0))
        bounds = zip(ends, ends[1:], self._site_shapes, strict=False)
        return [sites[start:end].reshape(shape) for start, end, shape in bounds]

    @cached_property
    def _evaluate_effects(self) -> Callable[[Floats], list[Floats]]:
        """From points to ``μ``, ``σ`` and ``k`` of every entry."""
        graph, identity = self.graph, Effect(*map(pt.constant, (0.0, 1.0, 1.0)))
        columns = [
            [each + pt.zeros(placeholder.type.shape) for each in self.effects.get(name, identity)]
            for name, placeholder in graph.point.placeholders.items()
        ]
        vectors = [flatten_tensors(column) for column in zip(*columns, strict=True)]
        outputs = substitute_variables(graph.unconstrain_expressions(vectors), graph.point.blocks)
        return RowFunction(graph.point.vector, graph.bind_observations(outputs, self.observations))


def find_effects(graph: ModelGraph) -> dict[str, Effect]:
    """Return the variables whose scale depends on other free variables, dependencies first."""
    effects, parents = {}, {}
    for name in graph.point.placeholders:
        if (prior := _find_location_and_scale(graph, name)) is None:
            continue
        multiplier = pt.constant(1.0)
        if not graph.find_parents(prior):
            multiplier = _find_multiplier(graph, name, multiplier)
        effect = Effect(*(each.astype("float64") for each in (*prior, multiplier)))
        is_continuous = graph.find_parents(effect).isdisjoint(graph.discrete_names)
        if is_continuous and graph.find_parents(effect[1:]) - graph.observations.keys():
            effects[name] = effect
            used = set(ancestors(graph.unconstrain_expressions(effect)))
            parents[name] = [n for n, v in graph.point.placeholders.items() if v in used]
    return {n: effects[n] for n in TopologicalSorter(parents).static_order() if n in effects}


def _find_location_and_scale(graph: ModelGraph, name: str) -> tuple[Tensor, Tensor] | None:
    """Return the mode and the inverse root curvature of the unconstrained variable's prior."""
    op, transform = graph.model[name].owner.op, graph.transforms[name]
    if isinstance(op, pm.ZeroSumNormal) and isinstance(
        transform, pm.distributions.transforms.ZeroSumTransform
    ):
        return pt.constant(0.0), graph.get_parameters(name)[0]
    if transform is not (pm.distributions.transforms.log if isinstance(op, pm.LogNormal) else None):
        return None
    if isinstance(op, pm.Normal | pm.LogNormal | pm.Laplace):
        location, scale = graph.get_parameters(name)
    elif isinstance(op, pm.StudentT):
        degrees, location, scale = graph.get_parameters(name)
        scale = scale * pt.sqrt(degrees / (degrees + 1))
    elif isinstance(op, pm.Cauchy):
        location, scale = graph.get_parameters(name)
        scale = scale / np.sqrt(2)
    elif isinstance(op, pm.MvNormal) and graph.values[name].type.shape[-1] <= _MAX_CORRELATED_SIZE:
        location, covariance = graph.get_parameters(name)
        scale = pt.diagonal(pt.linalg.inv(covariance), axis1=-2, axis2=-1) ** -0.5
    else:
        return None
    return location, scale


def _find_multiplier(graph: ModelGraph, name: str, default: Tensor) -> Tensor:
    """Return the expression of constrained variables that multiplies the array ``name``."""
    variable = graph.values[name]
    views = {variable}
    selections: set[Tensor] = set()
    constrained = {n for n, transform in graph.transforms.items() if transform is not None}
    for node in toposort(list(graph.log_terms.values())) if variable.ndim else ():
        if node.inputs and node.inputs[0] in views | selections:
            if isinstance(node.op, SpecifyShape | ViewOp) and node.inputs[0] in views:
                views.update(node.outputs)
            elif isinstance(node.op, Subtensor | AdvancedSubtensor | DimShuffle):
                selections.update(node.outputs)
        if not isinstance(getattr(node.op, "scalar_op", None), scalar.Mul):
            continue
        others = [each for each in node.inputs if each not in views | selections]
        if len(others) != len(node.inputs) - 1:
            continue
        multiplier, parents = pt.mul(*others), graph.find_parents(others)
        ancestry = set(ancestors([graph.model[parent] for parent in parents]))
        if not parents or not parents <= constrained or graph.model[name] in ancestry:
            continue
        if all(multiplier.type.broadcastable):
            return multiplier.squeeze()
        if views.intersection(node.inputs) and node.outputs[0].type.shape == variable.type.shape:
            return multiplier
    return default
