"""Seeded random problems on one to three nodes, with their densities over the unit cube."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy import special, stats

import bayesq as bq
from tests import dense
from tests.differential.observations import (
    draw_additive_observation,
    draw_constraint,
    draw_linked_observation,
    draw_log_uniform,
)

_WIDENING = 1.6  # of the map from the cube, so that it resolves the prior's tails
_SCALE_PRIORS = {
    "half-normal": (lambda: pm.HalfNormal.dist(1), stats.halfnorm()),
    "log-normal": (lambda: pm.LogNormal.dist(0, 1), stats.lognorm(1)),
    "exponential": (lambda: pm.Exponential.dist(1), stats.expon()),
    "half-Cauchy": (lambda: pm.HalfCauchy.dist(1), stats.halfcauchy()),
}
_LOCATION_PRIORS = {
    "shift": (lambda: pm.Normal.dist(0, 1), stats.norm()),
    "frequency": (lambda: pm.Uniform.dist(0, 9), stats.uniform(0, 9)),
    "phase": (lambda: pm.VonMises.dist(0, 1e-6), stats.uniform(-np.pi, 2 * np.pi)),
}


class RandomProblem(NamedTuple):
    """``evaluate(points, component)`` maps points of the unit cube to ``f``, the unknown if there
    is one, and the log of the posterior's unnormalized density over the cube."""

    description: str
    problem: bq.Problem
    dimension: int
    component_count: int
    evaluate: Callable


def _draw_concept(rng, node_count):
    """A name, the concept as a function of its sd, and a root of its covariance at an sd of one."""
    nodes, length = np.arange(node_count, dtype=float), draw_log_uniform(rng, 0.5, 5)
    columns, nu = (
        rng.standard_normal((node_count, max(node_count - 1, 1))),
        rng.choice([0.5, 1.5, 2.5]),
    )
    covariance = columns @ columns.T + 0.2 * np.eye(node_count)
    root = np.linalg.cholesky(covariance)
    options = {
        "independent": (bq.independent, np.eye(node_count)),
        "kernel": (lambda sd: bq.kernel(sd**2 * covariance), root),
        "basis": (lambda sd: bq.basis(columns, sd), columns),
        "sum": (lambda sd: bq.basis(columns, sd) + bq.independent(0.2**0.5 * sd), root),
    }
    if node_count > 1:
        matern_root = np.linalg.cholesky(dense.compute_matern_covariance(nodes, 1, length, nu))
        precision = (
            np.eye(node_count) + np.diff(np.eye(node_count)) @ np.diff(np.eye(node_count)).T * 4
        )
        options["matern"] = (lambda sd: bq.matern(sd, length, nu=nu), matern_root)
        options["smooth"] = (
            lambda sd: bq.smooth(order=1, sd=sd / 2) & bq.independent(sd),
            np.linalg.cholesky(np.linalg.inv(precision)),
        )
    name = str(rng.choice(list(options)))
    return name, *options[name]


def _compute_template(role, unknown, sd, nodes, sine):
    if role == "shift":
        return sd * unknown * (1 + nodes)
    if role in ("frequency", "phase"):
        return 2 * sd * sine(unknown * (1 + nodes) if role == "frequency" else unknown + nodes)
    return 0 * nodes


def draw_problem(seed):
    """Prior sds run from 0.1 to 100, and readings from vague to a hundredth of that range."""
    rng = np.random.default_rng(seed)
    node_count, sd = int(rng.choice([1, 2, 2, 3])), draw_log_uniform(rng, 0.1, 100)
    nodes = np.arange(node_count, dtype=float)
    name, build_concept, root = _draw_concept(rng, node_count)
    role, prior_name, unknown, distribution = None, "", 1.0, stats.norm()
    if root.shape[1] < 3 and rng.random() < 0.5:
        role = str(rng.choice(["sd", "sd", "sd", "noise", "noise", *_LOCATION_PRIORS]))
        prior_name = role if role in _LOCATION_PRIORS else str(rng.choice(list(_SCALE_PRIORS)))
        build_prior, distribution = (_LOCATION_PRIORS | _SCALE_PRIORS)[prior_name]
        unknown = bq.unknown("theta", build_prior())
    offsets = sd * rng.standard_normal((rng.choice([1, 1, 1, 2]), node_count))
    factors = [1.0, rng.choice([1.0, 0.3])]

    def build_function(z, value, component):
        scale = sd * factors[component] * (value if role == "sd" else 1.0)
        return (
            offsets[component]
            + _compute_template(role, value, sd, nodes, np.sin)
            + scale * z @ root.T
        )

    template = _compute_template(role, unknown, sd, nodes, pm.math.sin)
    concepts = [
        build_concept(sd * factor * (unknown if role == "sd" else 1.0)).around(offset + template)
        for offset, factor in zip(offsets, factors, strict=False)
    ]
    truth = build_function(
        rng.standard_normal((1, root.shape[1])), distribution.ppf(rng.uniform(0.1, 0.9)), 0
    )
    data = []
    for index in range(rng.choice([1, 1, 2])):
        if (role == "noise" and not index) or rng.random() < 0.55:
            data.append(
                draw_additive_observation(rng, truth, sd, unknown if role == "noise" else 1.0)
            )
        else:
            data.append(draw_linked_observation(rng, truth))
    data += [draw_constraint(rng, truth, sd)] if rng.random() < 0.25 else []

    def evaluate(points, component):
        standard = special.ndtri(points)
        z = _WIDENING * standard
        log_density = ((standard**2 - z**2) / 2 + np.log(_WIDENING)).sum(axis=1) - np.log(
            len(offsets)
        )
        value = np.zeros((len(z), 0))
        if role:
            tail = special.ndtr(-np.abs(z[:, -1:]))
            value = np.where(z[:, -1:] < 0, distribution.ppf(tail), distribution.isf(tail))
        f = build_function(z[:, : root.shape[1]], value, component)
        for factor in data:
            log_density += factor.compute_log_density(f, value if role == "noise" else 1.0)
        return np.hstack([f, value]), np.fmax(log_density, -np.inf)

    prior = concepts[0] if len(concepts) == 1 else bq.either(concepts)
    parts = [
        f"{len(offsets)} × {name} on {node_count}, sd {sd:.2g}",
        *[f"unknown {role} {prior_name}"] * bool(role),
    ]
    return RandomProblem(
        "; ".join([*parts, *(factor.description for factor in data)]),
        bq.Problem(bq.Grid(x=nodes), prior, [factor.statement for factor in data]),
        root.shape[1] + bool(role),
        len(offsets),
        evaluate,
    )
