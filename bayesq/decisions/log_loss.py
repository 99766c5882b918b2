"""The log loss, whose formula comes from the decision's device."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt

from bayesq.decisions.loss import Loss
from bayesq.likelihoods import devices
from bayesq.likelihoods.devices.base import ExponentialFamilyDevice
from bayesq.model.gaussian import LOG_TWO_PI
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.symbolic.unknowns import build_batch_function
from bayesq.validation import Floats


@dataclass(frozen=True, eq=False, repr=False)
class Log(Loss):
    """``-log p(answer | q = action)`` under the decision's device: the approximation loss.

    The action is the device's parameter, such as a rate. Unknowns in the device take the belief's
    values, and input noise is left out of ``p``.

    Examples
    --------
    >>> rate = bq.Decision(bq.value(0).exp(), bq.losses.Log(), device=bq.devices.Poisson())
    >>> rate.score([2], [0])
    2.0
    """

    def __call__(self, action: Any, answer: Any) -> Floats:
        raise TypeError("Log() has a value only with a device; use decision.score(action, y).")

    def bind_device(self, device: devices.Device) -> Loss:
        if isinstance(device, devices.InputNoise):
            device = device.device
        if isinstance(device, devices.Gaussian):
            if not device.sd.all():
                raise ValueError(
                    "The Log loss needs noise above zero: an exact answer has no density."
                )
            return _NormalLog(device)
        is_natural = isinstance(device, ExponentialFamilyDevice) and device.has_closed_form
        return _ExponentialFamilyLog(device) if is_natural else _DeviceLog(device)


@dataclass(frozen=True, eq=False, repr=False)
class _DeviceLog(Loss):
    device: Any

    @property
    def range(self) -> tuple[float, float]:
        return self.device.range

    def __call__(self, action: Any, answer: Any) -> Floats:
        action, answer = np.broadcast_arrays(np.atleast_1d(action), answer)
        rows = (each.reshape(-1, action.shape[-1]) for each in (action, answer))
        return -self._logp(*rows).reshape(action.shape)

    @cached_property
    def _logp(self) -> Any:
        """The device's log density, compiled for rows of parameters and answers."""
        q, y = pt.dvectors("q", "y")
        return build_batch_function(self.device.logp(q, y), [q, y])

    def __repr__(self) -> str:
        return "Log()"


@dataclass(frozen=True, eq=False, repr=False)
class _NormalLog(_DeviceLog):
    is_convex = has_closed_form = True

    def __call__(self, action: Any, answer: Any) -> Floats:
        return self._compute_from_squared_error(np.subtract(action, answer) ** 2)

    def expected(self, action: Floats, answers: MarginalDistribution) -> Floats:
        return self._compute_from_squared_error((action - answers.mean()) ** 2 + answers.variance())

    def slope(self, action: Floats, answers: MarginalDistribution) -> Floats:
        return (action - answers.mean()) / self.device.sd**2

    def best(self, answers: MarginalDistribution) -> Floats:
        return answers.mean()

    def _compute_from_squared_error(self, squares: Floats) -> Floats:
        """Return the negative normal log density at these squared errors."""
        return (squares / self.device.sd**2 + LOG_TWO_PI) / 2 + np.log(self.device.sd)


@dataclass(frozen=True, eq=False, repr=False)
class _ExponentialFamilyLog(_DeviceLog):
    """The log density is affine in the answer, but for a term that lacks the action."""

    @property
    def is_convex(self) -> bool:  # type: ignore[override]
        return "identity" in self.device.log_concave_links

    def __call__(self, action: Any, answer: Any) -> Floats:
        answer = np.asarray(answer)
        return -self._compute_kernel(action, answer) - self.device.compute_log_base_measure(answer)

    def expected(self, action: Floats, answers: MarginalDistribution) -> Floats:
        base_measure = answers.compute_expectation(self.device.compute_log_base_measure)
        return -self._compute_kernel(action, answers.mean()) - base_measure

    def slope(self, action: Floats, answers: MarginalDistribution) -> Floats:
        # The variance vanishes at the ends of the range, where the slope is infinite.
        q = np.clip(action, 1e-100, np.nextafter(self.range[1], 0))
        variance = self.device.compute_variance(q)
        residual = self.device.compute_mean(q) - answers.mean()
        return self.device.multiplier * residual / np.where(variance > 0, variance, 1)

    def best(self, answers: MarginalDistribution) -> Floats:
        multiplier = self.device.multiplier
        return np.clip(answers.mean() / np.where(multiplier > 0, multiplier, 1), *self.range)

    def _compute_kernel(self, action: Any, y: Floats) -> Floats:
        """Return the log kernel; minus infinity outside the device's range."""
        inside = np.clip(action, *self.range)
        return np.where(inside == action, self.device.compute_log_kernel(y, inside), -np.inf)
