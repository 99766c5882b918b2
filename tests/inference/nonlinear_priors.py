"""Nonlinear priors on two nodes, each with its log density written out in NumPy."""

from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import expit, logsumexp

import bayesq as bq
from bayesq import fuzzy

TWO = bq.Grid(x=[0, 1])
UP, DOWN = bq.independent(1).around(1), bq.independent(1).around(-1)
DATA = bq.value(0).observed(0.5, noise=1)


class Model(NamedTuple):
    """``log_prior`` and ``log_data`` take the two values; only the second is normalised."""

    prior: object
    log_prior: object
    data: object = DATA
    log_data: object = lambda a, _: compute_normal_log_density(a, 0.5)

    @property
    def problem(self):
        return bq.Problem(TWO, self.prior, self.data)

    def compute_log_density(self, a, b):
        return self.log_prior(a, b) + self.log_data(a, b)

    def compute_moments(self):
        """The mean, the sd and the log evidence, by quadrature."""
        logs = self.compute_log_density(*MESH)
        weights = np.exp(logs - logsumexp(logs))
        mean = (MESH * weights).sum(axis=(1, 2))
        sd = np.sqrt((MESH**2 * weights).sum(axis=(1, 2)) - mean**2)
        return mean, sd, logsumexp(logs) - logsumexp(self.log_prior(*MESH))

    def find_mode(self):
        start = MESH.reshape(2, -1)[:, self.compute_log_density(*MESH).argmax()]
        options = {"xatol": 1e-9, "fatol": 1e-14}
        return optimize.minimize(
            lambda f: -self.compute_log_density(*f), start, method="Nelder-Mead", options=options
        ).x


MESH = np.array(np.meshgrid(*[np.linspace(-9, 9, 901)] * 2))


def compute_normal_log_density(y, mean, sd=1.0):
    return -(((y - mean) / sd) ** 2) / 2 - np.log(sd * np.sqrt(2 * np.pi))


def compute_squared_distance(a, b, template):
    return (a - template) ** 2 + (b - template) ** 2


def compute_mixture_log_density(y):
    return np.logaddexp(
        np.log(0.75) + compute_normal_log_density(y, -1, 0.5),
        np.log(0.25) + compute_normal_log_density(y, 1, 0.3),
    )


def build_local_mixture():
    return bq.local_either([-1, 1], sd=[0.5, 0.3], weights=[3, 1])


def compute_log_degree(degree):
    with np.errstate(divide="ignore"):
        return np.log(degree)


def build_fuzzy_model(logic, both, either):
    high, low = fuzzy.above(bq.value(0), 1, 0.5), fuzzy.below(bq.value(1), 0.3, 0.7)
    claim = (high & low) | fuzzy.near(bq.value(1), 2, 0.4)

    def log_prior(a, b):
        first = both(expit((a - 1) / 0.5), expit((0.3 - b) / 0.7))
        degree = either(first, np.exp(-(((b - 2) / 0.4) ** 2) / 2))
        return -compute_squared_distance(a, b, 0) / 2 + compute_log_degree(degree)

    return Model(bq.independent(1) & fuzzy.holds(claim, logic), log_prior)


def build_prior_field_model():
    def excess(concept):
        distance = bq.squared_distance(concept & DATA)
        best = bq.sample(bq.Problem(TWO, concept, DATA)).mean()
        return distance - distance.on(TWO)(best)

    def log_prior(a, b):
        up, down = 2 * (a - 0.75) ** 2 + (b - 1) ** 2, 2 * (a + 0.25) ** 2 + (b + 1) ** 2
        return (
            -(compute_squared_distance(a, b, 1) + compute_squared_distance(a, b, -1)) / 4
            - up * down / 2
        )

    return Model((UP & DOWN).where(0.5) & bq.penalty(excess(UP) * excess(DOWN) / 2), log_prior)


GAP = bq.squared_distance(UP) - bq.squared_distance(DOWN)
MODELS = {
    "local": lambda: Model(
        build_local_mixture(),
        lambda a, b: compute_mixture_log_density(a) + compute_mixture_log_density(b),
    ),
    "local and smooth": lambda: Model(
        build_local_mixture() & bq.smooth(order=1, sd=1.5),
        lambda a, b: (
            compute_mixture_log_density(a)
            + compute_mixture_log_density(b)
            + compute_normal_log_density(a, b, 1.5)
        ),
    ),
    "local or plain": lambda: Model(
        build_local_mixture() | bq.independent(1).around(2),
        lambda a, b: np.logaddexp(
            compute_mixture_log_density(a) + compute_mixture_log_density(b),
            compute_normal_log_density(a, 2) + compute_normal_log_density(b, 2),
        ),
    ),
    "product": lambda: build_fuzzy_model("product", np.multiply, lambda p, q: p + q - p * q),
    "lukasiewicz": lambda: build_fuzzy_model(
        "lukasiewicz", lambda p, q: np.maximum(p + q - 1, 0), lambda p, q: np.minimum(p + q, 1)
    ),
    "zadeh": lambda: build_fuzzy_model("zadeh", np.minimum, np.maximum),
    "similar": lambda: Model(
        fuzzy.holds(fuzzy.similar(1, 0.4) | fuzzy.similar(-1, 0.4)),
        lambda a, b: np.log(
            (p := np.exp(-compute_squared_distance(a, b, 1) / 0.64))
            + (1 - p) * np.exp(-compute_squared_distance(a, b, -1) / 0.64)
        ),
    ),
    "data and a product": lambda: Model(
        bq.landau(UP, DOWN, strength=1),
        lambda a, b: -compute_squared_distance(a, b, 1) * compute_squared_distance(a, b, -1) / 2,
    ),
    "a product with data": lambda: Model(
        bq.landau(UP & DATA, DOWN & DATA, strength=1),
        lambda a, b: (
            -(compute_squared_distance(a, b, 1) + (a - 0.5) ** 2)
            * (compute_squared_distance(a, b, -1) + (a - 0.5) ** 2)
            / 2
        ),
        None,
        lambda *_: 0.0,
    ),
    "high temperature": lambda: Model(
        (UP & DOWN).where(0.5) & bq.penalty(-0.2 * GAP**2 / 32),
        lambda a, b: -compute_squared_distance(a, b, 0) / 2 + 0.1 * (a + b) ** 2,
    ),
    "prior field": build_prior_field_model,
    "correlation": lambda: Model(
        bq.independent(1.5) & (bq.value(0) * bq.value(1)).observed(2, noise=0.5),
        lambda a, b: (
            compute_normal_log_density(a, 0, 1.5)
            + compute_normal_log_density(b, 0, 1.5)
            + compute_normal_log_density(a * b, 2, 0.5)
        ),
    ),
}
