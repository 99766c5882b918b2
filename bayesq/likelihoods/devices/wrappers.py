"""Devices that modify another device."""

from abc import ABC
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt

from bayesq.formatting import format_value
from bayesq.lazy_imports import pm
from bayesq.likelihoods.devices.additive import Gaussian
from bayesq.likelihoods.devices.base import (
    ClosedFormDevice,
    Device,
    evaluate_parameter,
    is_variable,
)
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.symbolic.logics import add_logs
from bayesq.symbolic.unknowns import HyperparameterDraws, can_exceed_one, convert_length
from bayesq.validation import Floats, Indices, as_count, require_type


@dataclass(frozen=True, eq=False, repr=False)
class _Wrapper(Device, ABC):
    """A device that delegates its range and validation to ``device``."""

    device: Any

    def __post_init__(self) -> None:
        require_type(self.device, Device, "device", "bq.devices.Gaussian(1)")
        if isinstance(self.device, InputNoise):
            raise ValueError("InputNoise must be outermost: InputNoise(Censored(device, ...), sd).")
        sd = self.device.sd if isinstance(self.device, Gaussian) else 1
        if not is_variable(sd) and np.any(sd == 0):
            raise ValueError(f"{type(self).__name__} needs a device with noise above zero.")

    @property
    def range(self) -> tuple[float, float]:
        return self.device.range

    @property
    def is_discrete(self) -> bool:
        return self.device.is_discrete

    def checked(self, y: Floats) -> Floats:
        return self.device.checked(y)

    def select_entries(self, index: Indices, size: int) -> Device:
        selected: Any = super().select_entries(index, size)
        return replace(selected, device=self.device.select_entries(index, size))


@dataclass(frozen=True, eq=False, repr=False)
class Censored(_Wrapper):
    """A censored device: an observation at or beyond a bound means "at or beyond it".

    Examples
    --------
    >>> device = bq.devices.Censored(bq.devices.Gaussian(0.1), lower=0.2)
    """

    lower: Any = None
    upper: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [name for name in ("lower", "upper") if getattr(self, name) is not None]
        if not given:
            raise ValueError("Censored needs a lower or an upper bound.")
        for name in given:
            self._validate_parameter(name, positive=False, infinite=True)
            if not is_variable(bound := getattr(self, name)) and self.device.is_discrete:
                rounded = np.floor(bound) if name == "lower" else np.ceil(bound)
                object.__setattr__(self, name, rounded if rounded.ndim else np.asarray(rounded))
        are_known = len(given) == 2 and not is_variable(self.lower, self.upper)
        if are_known and (self.lower >= self.upper).any():
            raise ValueError("Censored needs lower below upper.")

    @property
    def bounds(self) -> tuple[Array, Array]:
        """``lower`` and ``upper``, infinite where they are absent."""
        lower = np.array(-np.inf) if self.lower is None else self.lower
        return lower, np.array(np.inf) if self.upper is None else self.upper

    @property
    def log_concave_links(self) -> tuple[str, ...]:
        # The tails of a log-concave location family are log-concave (Prékopa 1973). Those of the
        # count devices are tails of log-gamma or logit-beta variables, which are such families.
        return self.device.log_concave_links

    @property
    def is_discrete(self) -> bool:
        return self.device.is_discrete and not is_variable(self.lower, self.upper)

    def dist(self, q: Tensor) -> Tensor:
        return pt.clip(self.device.dist(q), *self.bounds)

    def logp(self, q: Tensor, y: Array) -> Tensor:
        y = pt.clip(y, *self.bounds) if is_symbolic(self.lower, self.upper) else y
        terms = self.device.logp(q, y)
        for side, bound in [(-1, self.lower), (1, self.upper)]:
            if bound is not None:
                terms = pt.switch(pt.eq(y, bound), self.device.log_tail(q, y, side), terms)
        return terms

    def log_tail(self, q: Tensor, y: Array, side: int) -> Tensor:
        near, far = self.bounds[::side]
        tail = pt.switch(side * y > side * far, -np.inf, self.device.log_tail(q, y, side))
        return pt.switch(side * y <= side * near, 0.0, tail)

    def draw_observations(
        self, q: Floats, rng: np.random.Generator, hyperparameters: HyperparameterDraws | None
    ) -> Floats:
        lower, upper = (evaluate_parameter(bound, hyperparameters) for bound in self.bounds)
        return np.clip(self.device.draw_observations(q, rng, hyperparameters), lower, upper)

    def checked(self, y: Floats) -> Floats:
        known = [None if is_variable(bound) else bound for bound in (self.lower, self.upper)]
        return super().checked(np.clip(y, *known))


@dataclass(frozen=True, eq=False, repr=False)
class ZeroInflated(_Wrapper, ClosedFormDevice):
    """An observation comes from ``device`` with probability ``psi``, and is zero otherwise.

    As in PyMC, ``q`` is the parameter of ``device``, so the mean is ``psi`` times its mean. With a
    continuous device this is a hurdle model.

    Examples
    --------
    >>> device = bq.devices.ZeroInflated(bq.devices.Poisson(), psi=0.7)
    >>> catches = bq.value([0, 1, 2]).exp().observed([0, 6, 0], device=device)
    """

    psi: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_parameter("psi")
        psi = self.psi
        if can_exceed_one(psi) if is_variable(psi) else (psi > 1).any():
            raise ValueError(
                f"psi is a probability, but {format_value(psi)} can exceed 1. Give a value in "
                "(0, 1], or an unknown with a prior such as pm.Beta."
            )

    @property
    def has_closed_form(self) -> bool:
        return super().has_closed_form and self.device.has_closed_form

    def dist(self, q: Tensor) -> Tensor:
        return pm.Bernoulli.dist(self.psi * pt.ones_like(q)) * self.device.dist(q)

    def logp(self, q: Tensor, y: Array) -> Tensor:
        is_zero, log_psi, log_complement = pt.eq(y, 0), pt.log(self.psi), pt.log1p(-self.psi)
        terms = log_psi + self.device.logp(q, self._replace_zeros(y))
        at_zero = add_logs(log_complement, terms) if self.is_discrete else log_complement
        return pt.switch(is_zero, at_zero, terms)

    def log_tail(self, q: Tensor, y: Array, side: int) -> Tensor:
        has_no_mass_below_zero = not self.is_discrete and self.range[0] == 0
        if has_no_mass_below_zero:
            tail = self.device.log_tail(q, pt.switch(y > 0, y, 0.5), side)
            tail = pt.switch(y > 0, tail, 0.0 if side > 0 else -np.inf)
        else:
            tail = self.device.log_tail(q, y, side)
        tail += pt.log(self.psi)
        return pt.switch(side * y <= 0, add_logs(pt.log1p(-self.psi), tail), tail)

    def draw_observations(
        self, q: Floats, rng: np.random.Generator, hyperparameters: HyperparameterDraws | None
    ) -> Floats:
        is_drawn = rng.random(q.shape) < evaluate_parameter(self.psi, hyperparameters)
        return np.where(is_drawn, self.device.draw_observations(q, rng, hyperparameters), 0.0)

    def checked(self, y: Floats) -> Floats:
        return np.where(y == 0, 0.0, self.device.checked(self._replace_zeros(y)))

    def compute_mean(self, q: Floats) -> Floats:
        return self.psi * self.device.compute_mean(q)

    def estimate_location_scale(self, q: Floats) -> tuple[Floats, Floats]:
        location, scale = self.device.estimate_location_scale(q)
        return self.psi * location, np.sqrt(self._mix_variance(location, scale**2))

    def compute_variance(self, q: Floats) -> Floats:
        return self._mix_variance(self.device.compute_mean(q), self.device.compute_variance(q))

    def compute_cdf(self, y: Floats, q: Floats) -> Floats:
        return (1 - self.psi) * (y >= 0) + self.psi * self.device.compute_cdf(y, q)

    def compute_expected_excess(self, y: Floats, q: Floats) -> Floats:
        excess = self.device.compute_expected_excess(y, q)
        return (1 - self.psi) * np.maximum(-y, 0) + self.psi * excess

    def compute_log_mgf(self, t: Floats, q: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            log_complement = np.log1p(-self.psi)
        return np.logaddexp(log_complement, np.log(self.psi) + self.device.compute_log_mgf(t, q))

    def _mix_variance(self, mean: Floats, variance: Floats) -> Floats:
        """The variance after zero inflation, from the inner device's moments."""
        return self.psi * (variance + (1 - self.psi) * mean**2)

    def _replace_zeros(self, y: Array) -> Array:
        """``y`` with its zeros moved into the support of every continuous device."""
        if self.is_discrete:
            return y
        return pt.switch(pt.eq(y, 0), 0.5, y) if is_symbolic(y) else np.where(y == 0, 0.5, y)


@dataclass(frozen=True, eq=False, repr=False)
class InputNoise(_Wrapper):
    """Errors in variables: each reading was taken at a random location near its ``x``.

    ``p(y) = ∫ N(x' | x, sd²) p(y | q(x')) dx'`` over the domain: a mixture, not a blur. For
    Gaussian errors about ``value(x)`` on one axis the integral is exact, and ``sd`` may be unknown.
    Otherwise it is a quadrature with ``places`` points along each axis (by default 161 on one axis,
    25 on two and 11 on three), and inference raises if they are too few.

    Examples
    --------
    >>> device = bq.devices.InputNoise(bq.devices.Gaussian(0.1), sd=0.5)
    >>> data = bq.value([2, 4]).observed([0.3, 0.9], device=device)
    """

    sd: Any
    places: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "sd", convert_length(self.sd, "sd"))
        if self.places is not None:
            as_count(self.places, "places", minimum=3)

    def dist(self, q: Tensor) -> Tensor:
        raise ValueError("InputNoise has a distribution only together with a question and a grid.")
