"""The response distributions: each one's link, device and default priors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayesq.lazy_imports import pm
from bayesq.likelihoods import devices
from bayesq.regression.priors import PriorOptions
from bayesq.symbolic.graphs import Array
from bayesq.validation import Floats

# Where the noise has no units it is about a coefficient of variation. Its log has the prior
# Normal(-1, 1), which spans 5% to 270%, and leaves more extreme values to the data.
_LOG_RELATIVE_NOISE = -1.0


@dataclass(frozen=True)
class Family:
    """A device, and the link from the linear predictor to its question.

    Attributes
    ----------
    build_device
        Takes the parameters by name.
    dispersion, power
        The parameter that ``noise_formula`` models; it is the noise to that power.
    """

    link: str
    build_device: Callable[..., devices.Device]
    dispersion: str | None = None
    power: float = 1
    is_count: bool = False

    def summarize_response(self, y: Floats, offset: Floats, trials: Floats) -> tuple[float, float]:
        """The typical value and variation of the linear predictor, less its offset."""
        if self.link == "logit":
            return special.logit((y.sum() + 0.5) / (trials.sum() + 1)) - offset.mean(), 1.0
        values = (y if self.link == "identity" else np.log(y + 0.5 * self.is_count)) - offset
        if self.link == "identity":
            return values.mean(), values.std() if np.ptp(values) else abs(values[0]) or 1.0
        if self.is_count:
            return np.log(y.sum() + 0.5) - special.logsumexp(offset), max(values.std(), 1.0)
        return values.mean(), max(values.std(), 1.0)

    def estimate_log_noise(self, scale: float) -> float:
        """A typical log noise, where the linear predictor varies by ``scale``."""
        return np.log(scale) if self.link == "identity" else _LOG_RELATIVE_NOISE

    def build_dispersion(self, priors: PriorOptions, scale: float) -> Array:
        """The dispersion parameter as one hyperparameter."""
        assert self.dispersion is not None
        if self.power == 1:
            return priors.build_scale(self.dispersion, scale)
        default = pm.LogNormal.dist(self.power * _LOG_RELATIVE_NOISE, abs(self.power))
        return priors.build_hyperparameter(self.dispersion, default)


def _build_zero_inflated(psi: Any) -> devices.Device:
    """The device of ``"zero_inflated_poisson"``."""
    return devices.ZeroInflated(devices.Poisson(), psi)


FAMILIES: Mapping[str, Family] = {
    "gaussian": Family("identity", lambda noise: devices.Gaussian(noise), "noise"),
    "student_t": Family("identity", lambda noise, nu: devices.StudentT(noise, nu), "noise"),
    "poisson": Family("log", devices.Poisson, is_count=True),
    "negative_binomial": Family("log", devices.NegativeBinomial, "alpha", -2, is_count=True),
    "bernoulli": Family("logit", devices.Binomial),
    "binomial": Family("logit", devices.Binomial),
    "gamma": Family("log", lambda alpha: devices.Gamma(alpha), "alpha", -2),
    "lognormal": Family("log", lambda noise: devices.LogNormal(noise), "noise"),
    "weibull": Family("log", lambda alpha: devices.Weibull(alpha), "alpha", -1),
    "beta": Family("logit", lambda kappa: devices.Beta(kappa), "kappa", -2),
    "zero_inflated_poisson": Family("log", _build_zero_inflated, is_count=True),
}


def build_shape_parameters(family: str, priors: PriorOptions) -> dict[str, Array]:
    """The hyperparameters of a family other than its dispersion."""
    if family == "student_t":  # Juárez and Steel 2010
        return {"nu": priors.build_hyperparameter("nu", pm.Gamma.dist(2, 0.1))}
    if family == "zero_inflated_poisson":
        return {"psi": priors.build_hyperparameter("psi", pm.Beta.dist(1, 1))}
    return {}
