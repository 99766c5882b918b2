"""Random questions and devices, each with its own NumPy form.

Functions of the unknown function take ``f`` as (points, nodes) and return (points, answers).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy import special, stats

import bayesq as bq

D = bq.devices


class Factor(NamedTuple):
    """A statement, and its log density as a function of ``f`` and of the scale of the noise."""

    description: str
    statement: object
    compute_log_density: Callable


def draw_log_uniform(rng, lower, upper):
    return float(np.exp(rng.uniform(np.log(lower), np.log(upper))))


def draw_question(rng, node_count):
    """A name, a real-valued question and its NumPy form."""
    i, j = rng.permutation(max(node_count, 2))[:2] % node_count
    a, b = bq.value([i]), bq.value([j])
    linear = {
        "values": (bq.value(), lambda f: f),
        "value": (a, lambda f: f[:, [i]]),
        "combination": (a - 0.5 * b, lambda f: f[:, [i]] - 0.5 * f[:, [j]]),
    }
    nonlinear = {
        "maximum": (bq.maximum(), lambda f: f.max(axis=1, keepdims=True)),
        "minimum": (bq.minimum(), lambda f: f.min(axis=1, keepdims=True)),
        "product": (a * b, lambda f: f[:, [i]] * f[:, [j]]),
        "squares": ((bq.value() * bq.value()).sum(), lambda f: (f**2).sum(axis=1, keepdims=True)),
        "sigmoids": (bq.value().sigmoid().sum(), lambda f: special.expit(f).sum(1, keepdims=True)),
        "sine": (a.apply(pm.math.sin), lambda f: np.sin(f[:, [i]])),
    }
    options = linear if rng.random() < 0.5 else nonlinear
    name = str(rng.choice(list(options)))
    return name, *options[name]


def draw_additive_observation(rng, truth, spread, scale):
    """Additive noise on any question; ``scale`` multiplies its sd and may be an unknown."""
    name, question, evaluate = draw_question(rng, truth.shape[1])
    expected = evaluate(truth)[0]
    variation = np.std(evaluate(truth + spread * rng.standard_normal((50, truth.shape[1])))) + 1e-3
    sd = variation * draw_log_uniform(rng, 0.01, 2)
    y, limit = expected + sd * rng.standard_normal(len(expected)), np.median(expected) + sd
    kind = str(rng.choice(["normal", "normal", "student", "censored", "laplace", "tube", "either"]))
    if kind == "censored":
        y = np.maximum(y, limit)
    if kind == "either":
        other = y + variation * rng.standard_normal(len(y))
        statement = question.observed(y, sd * scale) | question.observed(other, 3 * sd * scale)

        def compute_log_density(f, s):
            first = stats.norm.logpdf(y, evaluate(f), sd * s).sum(axis=1)
            second = stats.norm.logpdf(other, evaluate(f), 3 * sd * s).sum(axis=1)
            return np.logaddexp(first, second) - np.log(2)

        return Factor(f"either of two {name}, sd {sd:.2g}", statement, compute_log_density)
    device, compute_terms = {
        "normal": lambda: (D.Gaussian(sd * scale), lambda q, s: stats.norm.logpdf(y, q, s)),
        "student": lambda: (D.StudentT(sd * scale, 3), lambda q, s: stats.t.logpdf(y, 3, q, s)),
        "censored": lambda: (
            D.Censored(D.Gaussian(sd * scale), lower=limit),
            lambda q, s: np.where(
                y > limit, stats.norm.logpdf(y, q, s), special.log_ndtr((y - q) / s)
            ),
        ),
        "laplace": lambda: (
            D.Custom(lambda q: pm.Laplace.dist(q, sd * scale)),
            lambda q, s: -np.abs(y - q) / s - np.log(2 * s),
        ),
        "tube": lambda: (
            D.EpsilonInsensitive(sd, sd * scale),
            lambda q, s: -np.maximum(np.abs(y - q) - sd, 0) / s - np.log(2 * (sd + s)),
        ),
    }[kind]()
    return Factor(
        f"{kind} {name} {y.round(3)}, sd {sd:.2g}",
        question.observed(y, device=device),
        lambda f, s: compute_terms(evaluate(f), sd * s).sum(axis=1),
    )


def draw_linked_observation(rng, truth):
    """Counts, proportions or positive values at every node, often at the end of their range."""
    eta, size = truth[0].clip(-8, 8), int(draw_log_uniform(rng, 1, 3000))
    rate, probability, shape = np.exp(eta), special.expit(eta), draw_log_uniform(rng, 0.5, 30)
    kinds = ["poisson", "poisson", "binomial", "binomial", "negative binomial", "zero-inflated"]
    kind = str(rng.choice([*kinds, "gamma", "lognormal", "weibull", "beta"]))
    counts = rng.poisson(rate) * (rng.random(len(eta)) < 0.7)
    positive = rate * rng.gamma(shape, 1 / shape, len(eta))
    successes = rng.binomial(size, probability)
    fraction = rng.beta(1 + 9 * probability, 10 - 9 * probability)

    def compute_poisson(f):
        return counts * f - np.exp(f) - special.gammaln(counts + 1)

    def compute_negative_binomial(f):
        constant = (
            special.gammaln(counts + shape) - special.gammaln(shape) - special.gammaln(counts + 1)
        )
        odds = f - np.log(shape)
        return constant + counts * special.log_expit(odds) + shape * special.log_expit(-odds)

    def compute_binomial(f):
        constant = -np.log(size + 1) - special.betaln(successes + 1, size - successes + 1)
        return (
            constant + successes * special.log_expit(f) + (size - successes) * special.log_expit(-f)
        )

    def compute_beta(f):
        a, b = shape * special.expit(f), shape * special.expit(-f)
        return (a - 1) * np.log(fraction) + (b - 1) * np.log1p(-fraction) - special.betaln(a, b)

    sigma, mean_factor = shape**-0.5, special.gamma(1 + 1 / shape)
    y, device, compute_terms = {
        "poisson": (counts, D.Poisson(), compute_poisson),
        "binomial": (successes, D.Binomial(size), compute_binomial),
        "negative binomial": (counts, D.NegativeBinomial(shape), compute_negative_binomial),
        "zero-inflated": (
            counts,
            D.ZeroInflated(D.Poisson(), 0.7),
            lambda f: np.logaddexp(np.log(0.7) + compute_poisson(f), np.log(0.3 * (counts == 0))),
        ),
        "gamma": (
            positive,
            D.Gamma(shape),
            lambda f: stats.gamma.logpdf(positive, shape, scale=np.exp(f) / shape),
        ),
        "lognormal": (
            positive,
            D.LogNormal(sigma),
            lambda f: (
                stats.norm.logpdf(np.log(positive), f - sigma**2 / 2, sigma) - np.log(positive)
            ),
        ),
        "weibull": (
            positive,
            D.Weibull(shape),
            lambda f: stats.weibull_min.logpdf(positive, shape, scale=np.exp(f) / mean_factor),
        ),
        "beta": (fraction, D.Beta(shape), compute_beta),
    }[kind]
    question = bq.value().sigmoid() if kind in ("binomial", "beta") else bq.value().exp()
    return Factor(
        f"{kind} {np.round(y, 3)}, size {size}, shape {shape:.2g}",
        question.observed(y, device=device),
        lambda f, _: compute_terms(f).sum(axis=1),
    )


def draw_constraint(rng, truth, spread):
    """A hard or soft bound that the truth meets, or nearly."""
    level, softness = float(truth.min() - spread * rng.uniform(-0.3, 1)), spread * 0.05
    top, radius = float(truth.max() - spread * rng.uniform(0, 1)), float((truth**2).sum() * 1.5)
    options = {
        "lower bound": (bq.bounded(level, None), lambda f: np.log((f >= level).all(axis=1) * 1.0)),
        "soft bound": (
            bq.value().between(level, softness=softness),
            lambda f: special.log_expit((f - level) / softness).sum(axis=1),
        ),
        "high maximum": (bq.maximum().between(top), lambda f: np.log((f.max(axis=1) >= top) * 1.0)),
        "ball": (
            (bq.value() * bq.value()).sum().between(upper=radius),
            lambda f: np.log(((f**2).sum(axis=1) <= radius) * 1.0),
        ),
    }
    if truth.shape[1] > 1:
        options["increasing"] = (
            bq.linear(np.diff(np.eye(truth.shape[1]), axis=0)).between(
                0
            ),  # allowed at any roughness
            lambda f: np.log((np.diff(f) >= 0).all(axis=1) * 1.0),
        )
    name = str(rng.choice(list(options)))
    statement, compute_log_density = options[name]
    return Factor(name, statement, lambda f, _: compute_log_density(f))
