"""The means of PyMC random variables, and the devices that have their distributions."""

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt

from bayesq.lazy_imports import pm
from bayesq.likelihoods import devices
from bayesq.symbolic.graphs import Tensor

# PyMC's support point is the mean, or the center of symmetry, of these distributions.
_CENTERED_FAMILIES = (
    *("Normal", "StudentT", "Cauchy", "Laplace", "Logistic", "Uniform", "Triangular", "Moyal"),
    *("SkewNormal", "Gumbel", "ExGaussian", "AsymmetricLaplace", "VonMises", "Exponential"),
    *("Gamma", "LogNormal", "Weibull", "Wald", "Beta", "Kumaraswamy", "MvNormal", "MvStudentT"),
    *("Dirichlet", "DiracDelta"),
)
_DEVICES: dict[str, Callable[..., tuple[type[devices.Device], dict[str, Tensor]]]] = {
    "Normal": lambda mu, sigma: (devices.Gaussian, {"sd": sigma}),
    "Poisson": lambda mu: (devices.Poisson, {}),
    "Bernoulli": lambda p: (devices.Binomial, {}),
    "Binomial": lambda n, p: (devices.Binomial, {"q": p, "trials": n}),
    "NegativeBinomial": lambda n, p: (devices.NegativeBinomial, {"alpha": n}),
    "StudentT": lambda nu, mu, sigma: (devices.StudentT, {"sd": sigma, "nu": nu}),
    "Gamma": lambda alpha, scale: (devices.Gamma, {"alpha": alpha}),
    "Beta": lambda alpha, beta: (devices.Beta, {"kappa": alpha + beta}),
}
_MEANS: dict[str, Callable[..., Tensor]] = {
    "Poisson": lambda mu: mu,
    "Bernoulli": lambda p: p,
    "Binomial": lambda n, p: n * p,
    "BetaBinomial": lambda n, alpha, beta: n * alpha / (alpha + beta),
    "NegativeBinomial": lambda n, p: n * (1 - p) / p,
    "Geometric": lambda p: 1 / p,
    "DiscreteUniform": lambda lower, upper: (lower + upper) / 2,
    "Categorical": lambda p: (p * pt.arange(p.shape[-1])).sum(axis=-1),
    "Multinomial": lambda n, p: n[..., None] * p,
    "HalfNormal": lambda location, sigma: location + sigma * np.sqrt(2 / np.pi),
}


def match_device(variable: Tensor) -> tuple[type[devices.Device], Tensor, dict[str, Tensor]] | None:
    """Return the equivalent device's type, its argument ``q`` and its parameters, if one exists."""
    op = variable.owner.op
    for family, describe in _DEVICES.items():
        if isinstance(op, getattr(pm, family)):
            device, parameters = describe(*op.dist_params(variable.owner))
            return device, parameters.pop("q", build_mean(variable)), parameters
    return None


def build_mean(variable: Tensor) -> Tensor | None:
    """Return the mean in terms of the distribution's parameters; None without a formula."""
    node = variable.owner
    if any(isinstance(node.op, getattr(pm, family)) for family in _CENTERED_FAMILIES):
        return pm.distributions.distribution.support_point(variable).astype("float64")
    if isinstance(node.op, pm.Mixture) and node.op.ndim_supp == 0:
        _, weights, *components = node.inputs
        if None in (means := list(map(build_mean, components))):
            return None
        stacked = means[0] if len(means) == 1 else pt.stack(pt.broadcast_arrays(*means), axis=-1)
        return (weights * stacked).sum(axis=-1)
    for family, compute_mean in _MEANS.items():
        if isinstance(node.op, getattr(pm, family)):
            return pt.broadcast_to(compute_mean(*node.op.dist_params(node)), variable.shape)
    return None
