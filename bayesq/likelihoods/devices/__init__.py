"""Observation models: the distribution of an observation, given the question's value ``q``.

Devices apply no link function. The question is the mean, so counts need ``value().exp()`` and
proportions ``value().sigmoid()``. Parameters are scalars, one value per answer, or unknowns.
"""

from bayesq.likelihoods.devices.additive import EpsilonInsensitive, Gaussian, StudentT
from bayesq.likelihoods.devices.additive import resolve_device as resolve_device
from bayesq.likelihoods.devices.base import Device
from bayesq.likelihoods.devices.counts import Binomial, NegativeBinomial, Poisson
from bayesq.likelihoods.devices.custom import Custom
from bayesq.likelihoods.devices.positive import Gamma, LogNormal, Weibull
from bayesq.likelihoods.devices.proportions import Beta
from bayesq.likelihoods.devices.wrappers import Censored, InputNoise, ZeroInflated

__all__ = [
    "Beta",
    "Binomial",
    "Censored",
    "Custom",
    "Device",
    "EpsilonInsensitive",
    "Gamma",
    "Gaussian",
    "InputNoise",
    "LogNormal",
    "NegativeBinomial",
    "Poisson",
    "StudentT",
    "Weibull",
    "ZeroInflated",
]
