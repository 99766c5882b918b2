"""The CDF of a device without a closed form, evaluated from its PyTensor graph."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pytensor.tensor as pt

from bayesq.likelihoods.devices import Device
from bayesq.likelihoods.devices.base import ClosedFormDevice
from bayesq.symbolic.graphs import compile_graph
from bayesq.symbolic.unknowns import HyperparameterDraws, build_batched_graph
from bayesq.validation import Floats, Indices

type NumericDevice = ClosedFormDevice | GraphDevice


@dataclass(frozen=True, eq=False)
class GraphDevice:
    """``log_cdf(q, y, *hyperparameters)``; a hyperparameter has one row, or one per draw."""

    log_cdf: Callable[..., list[np.ndarray]]
    hyperparameters: list[Floats]
    is_discrete: bool

    @classmethod
    def from_device(cls, device: Device, size: int, hyperparameters: HyperparameterDraws) -> Self:
        """Raises NotImplementedError if PyMC has no ``logcdf`` for the distribution."""
        q, y = (pt.tensor(dtype="float64", shape=(size,)) for _ in range(2))
        log_cdf = device.log_tail(q, pt.floor(y) if device.is_discrete else y, -1)
        inputs = dict.fromkeys([q, y], np.zeros((2, size)))
        variables, graph, arrays = build_batched_graph(log_cdf, inputs, hyperparameters)
        return cls(compile_graph(variables, [graph], native=False), arrays[2:], device.is_discrete)

    @property
    def varies_by_draw(self) -> bool:
        """Whether some parameter has more than one row."""
        return any(len(each) > 1 for each in self.hyperparameters)

    def select_draws(self, index: Indices) -> Self:
        """The device at these rows of its parameters."""
        selected = [each[index] if len(each) > 1 else each for each in self.hyperparameters]
        return replace(self, hyperparameters=selected)

    def compute_cdf(self, y: Floats, q: Floats) -> Floats:
        """``P(Y ≤ y | q)``, where the last two axes index the draws and the entries."""
        y, q = np.broadcast_arrays(y, q)
        rows = [each.reshape(-1, q.shape[-1]).astype(float) for each in (q, y)]
        tiled = [
            each if len(each) == 1 else np.resize(each, (len(rows[0]), *each.shape[1:]))
            for each in self.hyperparameters
        ]
        with np.errstate(all="ignore"):
            return np.exp(self.log_cdf(*rows, *tiled)[0]).reshape(q.shape)


def build_numeric_device(
    device: Device, size: int, hyperparameters: HyperparameterDraws
) -> NumericDevice | None:
    """The device at these draws of the hyperparameters; None if it has no CDF."""
    if isinstance(device, ClosedFormDevice) and device.has_closed_form:
        return device.fix_hyperparameters(hyperparameters)
    try:
        return GraphDevice.from_device(device, size, hyperparameters)
    except NotImplementedError:
        return None
