"""A prior restricted to ordered vectors, as a normalized PyMC distribution.

PyMC's ``ordered`` transform restricts the density alone: it leaves the density unnormalized, the
prior draws unordered and the initial point outside the support.
"""

import math
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import SymbolicRandomVariable, transforms
from pymc.distributions.distribution import _support_point
from pymc.distributions.shape_utils import _change_dist_size, change_dist_size
from pymc.logprob.abstract import _logprob

from bayesq.symbolic.graphs import Tensor
from bayesq.symbolic.unknowns import (
    draw_prior_values,
    evaluate_at_support_point,
    evaluate_graph,
    find_random_parameters,
    find_unknowns,
    get_default_transform,
    is_flat,
    substitute_variables,
)
from bayesq.validation import Floats

MIN_ORDERED_PROBABILITY = 1e-3
"""At this probability of the order, its log has a standard error of 0.03 after the draws below."""
_NORMALIZER_DRAWS = 10**6
_EXPECTED_HITS = 30  # so rejection sampling finds no ordered candidate with probability e⁻³⁰


class OrderedRV(SymbolicRandomVariable):
    """``base`` given that its last axis is ordered. The sign of ``direction`` gives the order.

    A draw is the first ordered one of ``candidates``, or the only candidate sorted.
    """

    _print_name = ("Ordered", "\\operatorname{Ordered}")

    @classmethod
    def build_variable(
        cls, base: Tensor, count: Any, direction: Any, log_probability: Any, start: Any
    ) -> Tensor:
        """With new random streams, and ``count`` candidates."""
        candidates = change_dist_size(base, (count,), expand=True)
        constants = map(pt.as_tensor, (count, direction, log_probability, start))
        inputs = [change_dist_size(base, (), expand=True), candidates, *constants]
        inner = [each.type() for each in inputs]
        signed = inner[1] * inner[3]
        is_ordered = (signed[..., 1:] > signed[..., :-1]).all(axis=-1, keepdims=True)
        first = pt.take_along_axis(signed, is_ordered.argmax(axis=0, keepdims=True), axis=0)[0]
        draw = pt.specify_shape(pt.sort(first, axis=-1) * inner[3], base.type.shape)
        return cls(inputs=inner, outputs=[draw], ndim_supp=1)(*inputs)


class _OrderedTransform(transforms.ChainedTransform):
    """A chain whose links read the parameters of the base distribution."""

    name = "ordered"

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        """To unconstrained coordinates."""
        return super().forward(value, *inputs[0].owner.inputs)

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        """From unconstrained coordinates."""
        return super().backward(value, *inputs[0].owner.inputs)

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        """The log Jacobian determinant of `backward`."""
        return super().log_jac_det(value, *inputs[0].owner.inputs)


@transforms._default_transform.register(OrderedRV)
def _build_transform(_: OrderedRV, variable: Tensor) -> Any:
    """The base distribution's transform, followed by the ordered one."""
    base, _, _, direction, *_ = variable.owner.inputs
    links = [get_default_transform(base), transforms.Ordered(ascending=direction.data > 0)]
    return _OrderedTransform([link for link in links if link is not None])


@_logprob.register(OrderedRV)
def _build_logp(_: OrderedRV, values: list[Tensor], *inputs: Tensor, **__: Any) -> Tensor:
    """The base density, divided by the probability of the order."""
    (value,), (base, _, _, direction, log_probability, _) = values, inputs
    logp = pm.logp(base, value, warn_rvs=False)
    logp = logp if base.owner.op.ndim_supp else logp.sum(axis=-1)
    is_ordered = (direction * (value[..., 1:] - value[..., :-1]) >= 0).all(axis=-1)
    return pt.switch(is_ordered, logp - log_probability, -np.inf)


@_support_point.register(OrderedRV)
def _get_support_point(_: OrderedRV, variable: Tensor, *inputs: Tensor) -> Tensor:
    """The stored point, which is ordered."""
    return pt.broadcast_to(inputs[-1], variable.shape)


@_change_dist_size.register(OrderedRV)
def _resize_distribution(
    _: OrderedRV, variable: Tensor, new_size: Any, expand: bool = False
) -> Tensor:
    """The same distribution with another batch shape."""
    base, _, *constants = variable.owner.inputs
    core = () if expand or base.owner.op.ndim_supp else (base.shape[-1],)
    base = change_dist_size(base, (*new_size, *core), expand=expand)
    return OrderedRV.build_variable(base, *constants)


def build_ordered_prior(name: str, prior: Tensor, ascending: bool) -> Tensor:
    """The distribution of ``prior`` given that its last axis is ordered."""
    if not prior.ndim:
        raise ValueError(f"An ordered transform needs a vector, but unknown {name!r} is a scalar.")
    direction, parents = 1.0 if ascending else -1.0, find_random_parameters(prior)
    parents += find_unknowns([prior], with_parents=False)
    (center,) = substitute_variables(
        [prior],
        dict(zip(parents, map(pt.constant, evaluate_at_support_point(parents)), strict=True)),
    )
    if _is_exchangeable(prior, parents):
        draws = np.sort(direction * _draw_many(center, 1000), axis=-1)
        log_probability = 0.0 if is_flat(prior) else -math.lgamma(draws.shape[-1] + 1)
        start = direction * np.median(draws, axis=0)
        return OrderedRV.build_variable(prior, 1, direction, np.float64(log_probability), start)
    if not parents:
        draws = _draw_many(center, _NORMALIZER_DRAWS)
        is_ordered = (direction * np.diff(draws) > 0).all(axis=-1)
        if (probability := is_ordered.mean(axis=0)).min() >= MIN_ORDERED_PROBABILITY:
            start = np.nanmedian(np.where(is_ordered[..., None], draws, np.nan), axis=0)
            count = math.ceil(_EXPECTED_HITS / probability.min())
            return OrderedRV.build_variable(prior, count, direction, np.log(probability), start)
    raise ValueError(
        f"The ordered prior of unknown {name!r} cannot be normalized: its entries have different "
        "distributions, and these have random parameters or are ordered with probability below "
        f"{MIN_ORDERED_PROBABILITY:g}. Give all entries the same parameters, or write the vector "
        "as a cumulative sum of positive unknowns."
    )


def _draw_many(prior: Tensor, count: int) -> Floats:
    """A fixed seed makes the distribution a function of its parameters alone."""
    if is_flat(prior):
        prior = pm.HalfNormal.dist(size=prior.shape)
    many = change_dist_size(prior, (count,), expand=True)
    return pm.draw(many, random_seed=0, mode="FAST_COMPILE")


def _is_exchangeable(prior: Tensor, parents: list[Tensor]) -> bool:
    """Whether a swap and a rotation, which generate all permutations, preserve the density."""
    if is_flat(prior):
        return True
    values, *parent_values = draw_prior_values([prior, *parents], 8)
    size, value = values.shape[-1], prior.type()
    probes = {parent: parent.type() for parent in parents}
    (logp,) = substitute_variables([pm.logp(prior, value, warn_rvs=False).sum()], probes)
    inputs = dict(zip(probes.values(), parent_values, strict=True))
    identity = np.arange(size)
    expected, *permuted = (
        evaluate_graph(logp, {value: values[..., order], **inputs})
        for order in (identity, np.roll(identity, 1), np.append(identity[:2][::-1], identity[2:]))
    )
    return bool(np.allclose(permuted, expected, rtol=1e-9))
