"""The interfaces of observation models: PyTensor graphs for fitting, NumPy for prediction."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
import xarray as xr

from bayesq.formatting import format_call
from bayesq.lazy_imports import pm
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.symbolic.unknowns import (
    HyperparameterDraws,
    build_batch_function,
    convert_entries,
    draw_expression,
    evaluate_graph,
)
from bayesq.validation import Floats, Indices

type ParameterTransform = Callable[[str, Array], Array]

# NumPy's samplers of counts raise above 9e18. From this mean on they are not used; the skewness of
# a Poisson count is then below 1e-6, so that a rounded normal draw can replace it.
MAX_COUNT_MEAN = 1e12


@dataclass(frozen=True, eq=False, repr=False)
class Device(ABC):
    """The base of all devices. A new one is a frozen dataclass of its parameters, with `dist`.

    Examples
    --------
    >>> class Waiting(bq.devices.Device):
    ...     def dist(self, q):
    ...         return pm.Exponential.dist(scale=q)
    ...     @property
    ...     def range(self):
    ...         return 0, np.inf
    >>> waits = bq.value([0, 1]).exp().observed([0.4, 2.5], device=Waiting())
    """

    @abstractmethod
    def dist(self, q: Tensor) -> Tensor:
        """The observations, as a PyMC distribution."""

    @property
    def range(self) -> tuple[float, float]:
        """The valid interval of ``q``."""
        return -np.inf, np.inf

    @property
    def log_concave_links(self) -> tuple[str, ...]:
        """Those of ``"identity"``, ``"exp"`` and ``"sigmoid"`` under which `logp` is concave."""
        return ()

    @property
    def is_discrete(self) -> bool:
        """Whether the observations are integers."""
        device = self.bind_parameters(lambda _, x: pt.dscalar() if _is_question(x) else x)
        return not device.dist(pt.dvector()).dtype.startswith("float")

    @property
    def has_default_logp(self) -> bool:
        """Whether `logp` is PyMC's log density of `dist`."""
        return type(self).logp is Device.logp

    @property
    def has_closed_form(self) -> bool:
        """Whether the methods of `ClosedFormDevice` are available."""
        return False

    def logp(self, q: Tensor, y: Array) -> Tensor:
        """The log density of each observation."""
        return pm.logp(self.dist(q), y, warn_rvs=False)

    def log_tail(self, q: Tensor, y: Array, side: int) -> Tensor:
        """``log P(Y ≥ y)`` for ``side=1``, and ``log P(Y ≤ y)`` for ``side=-1``."""
        if side < 0:
            return pm.logcdf(self.dist(q), y, warn_rvs=False)
        return pm.logccdf(self.dist(q), y - 1 if self.is_discrete else y, warn_rvs=False)

    def draw_observations(
        self, q: Floats, rng: np.random.Generator, hyperparameters: HyperparameterDraws | None
    ) -> Floats:
        """One independent observation for each element of ``q`` (draws × entries)."""
        variable = pt.tensor(dtype="float64", shape=(q.shape[1],))
        is_large = q > (MAX_COUNT_MEAN if self.is_discrete else np.inf)
        inputs = {variable: np.where(is_large, 1.0, q)}
        draws = draw_expression(self.dist(variable), inputs, hyperparameters, rng)
        if not is_large.any():
            return draws
        return np.where(is_large, self._invert_cdf(rng.random(q.shape), q, hyperparameters), draws)

    def _invert_cdf(
        self, levels: Floats, q: Floats, hyperparameters: HyperparameterDraws | None
    ) -> Floats:
        """The quantiles of a count, by bisection in its logarithm."""
        mean, y = pt.dvector(), pt.dvector()
        log_cdf = self.log_tail(mean, y, -1)
        compute_log_cdf = build_batch_function(log_cdf, [mean, y], hyperparameters)
        low, high = np.zeros_like(q), np.full_like(q, np.log(np.finfo(float).max))
        for _ in range(60):  # to the resolution of float64
            middle = (low + high) / 2
            is_reached = compute_log_cdf(q, np.floor(np.expm1(middle))) >= np.log(levels)
            low, high = np.where(is_reached, low, middle), np.where(is_reached, middle, high)
        return np.floor(np.expm1(high))

    def checked(self, y: Floats) -> Floats:
        """``y`` as `dist` would generate it; raise if it is outside the support."""
        return y

    def map_parameters(self, transform: ParameterTransform) -> Self:
        """Apply ``transform(name, value)`` to each parameter that can differ by entry."""
        return replace(self, **self._transform_fields(transform, Device.map_parameters))

    def bind_parameters(self, transform: ParameterTransform) -> Self:
        """As `map_parameters` without validation, for values with a leading axis of draws."""
        bound = copy.copy(self)
        vars(bound).update(self._transform_fields(transform, Device.bind_parameters))
        return bound

    def fix_hyperparameters(self, hyperparameters: HyperparameterDraws | None) -> Self:
        """Replace each symbolic parameter by an array with one row per draw."""
        return self.bind_parameters(lambda _, value: evaluate_parameter(value, hyperparameters))

    def select_entries(self, index: Indices, size: int) -> Device:
        """The device of the entries at ``index``, out of ``size``."""
        return self.map_parameters(lambda _, value: value[index] if value.ndim else value)

    def _get_fields(self) -> dict[str, Any]:
        """The dataclass fields by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _transform_fields(
        self, transform: ParameterTransform, recurse: Callable[..., Device]
    ) -> dict[str, Any]:
        """The transformed parameters; ``recurse`` handles an inner device."""
        changed = {}
        for name, value in self._get_fields().items():
            if isinstance(value, Device):
                changed[name] = recurse(value, transform)
            elif isinstance(value, np.ndarray | xr.DataArray) or is_variable(value):
                changed[name] = transform(name, value)
        return changed

    def _validate_parameter(self, name: str, *, positive: bool = True, **allowed: bool) -> None:
        """Convert the field ``name`` to an array or tensor, unless it is a question."""
        # The parameters of a missing observation may be missing too.
        if _is_question(value := getattr(self, name)):
            return
        value = convert_entries(value, name, positive=positive, missing=True, **allowed)
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return format_call(type(self).__name__, **self._get_fields())


@dataclass(frozen=True, eq=False, repr=False)
class ClosedFormDevice(Device, ABC):
    """A device with NumPy expressions for its CDF and moments.

    They need numeric parameters (see `fix_hyperparameters`), which broadcast against ``q``.
    """

    @property
    def has_closed_form(self) -> bool:
        # A user's subclass that overrides `dist` is another distribution.
        return type(self).dist.__module__.startswith(f"{__package__}.")

    @property
    def is_discrete(self) -> bool:
        return not self.has_closed_form and super().is_discrete

    @property
    def varies_by_draw(self) -> bool:
        """Whether some parameter has more than one row."""
        shapes: list[tuple[int, ...]] = []
        self.bind_parameters(lambda _, x: shapes.append(x.shape))
        return any(len(shape) > 1 and shape[0] > 1 for shape in shapes)

    def select_draws(self, index: Indices) -> Self:
        """The device at these rows of its parameters."""
        return self.bind_parameters(lambda _, x: x[index] if x.ndim > 1 and len(x) > 1 else x)

    def compute_mean(self, q: Floats) -> Floats:
        """``E Y``."""
        return q

    def estimate_location_scale(self, q: Floats) -> tuple[Floats, Floats]:
        """A location and a scale that are finite even where the moments are not."""
        return self.compute_mean(q), np.sqrt(self.compute_variance(q))

    @abstractmethod
    def compute_variance(self, q: Floats) -> Floats:
        """``E (Y - E Y)²``."""

    @abstractmethod
    def compute_cdf(self, y: Floats, q: Floats) -> Floats:
        """``P(Y ≤ y)``."""

    @abstractmethod
    def compute_expected_excess(self, y: Floats, q: Floats) -> Floats:
        """``E max(Y - y, 0)``."""

    @abstractmethod
    def compute_log_mgf(self, t: Floats, q: Floats) -> Floats:
        """``log E exp(t Y)``, which may be infinite."""

    def _draw_values(self, q: Floats, rng: np.random.Generator) -> Floats:
        """`draw_observations` for numeric parameters."""
        return super().draw_observations(q, rng, None)

    def draw_observations(
        self, q: Floats, rng: np.random.Generator, hyperparameters: HyperparameterDraws | None
    ) -> Floats:
        if not self.has_closed_form:
            return super().draw_observations(q, rng, hyperparameters)
        return self.fix_hyperparameters(hyperparameters)._draw_values(q, rng)


@dataclass(frozen=True, eq=False, repr=False)
class ExponentialFamilyDevice(ClosedFormDevice, ABC):
    """A natural exponential family: ``log p(y) = kernel(y, q) + base_measure(y)``.

    The kernel is affine in ``y``, so the expected log loss depends on ``q`` through ``E Y`` alone.
    """

    @property
    def multiplier(self) -> Array:
        """``E Y / q``."""
        return np.ones(())

    def compute_mean(self, q: Floats) -> Floats:
        return self.multiplier * q

    @abstractmethod
    def compute_log_kernel(self, y: Floats, q: Floats) -> Floats:
        """The terms of the log density that depend on ``q``."""

    @abstractmethod
    def compute_log_base_measure(self, y: Floats) -> Floats:
        """The terms of the log density that do not depend on ``q``."""


def is_variable(*parameters: Any) -> bool:
    """Whether any parameter is a PyTensor expression or a question, and so has no value yet."""
    return is_symbolic(*parameters) or any(map(_is_question, parameters))


def _is_question(parameter: Any) -> bool:
    """Whether it is a `Question`, whose class this layer cannot import."""
    return hasattr(parameter, "compile_functional")


def evaluate_parameter(parameter: Array, hyperparameters: HyperparameterDraws | None) -> Floats:
    """A parameter as numbers, with one row per draw if it is symbolic."""
    if not is_symbolic(parameter):
        return parameter
    values = evaluate_graph(parameter, unknowns=hyperparameters)
    return values.reshape(len(values), -1)


def divide_or_diverge(numerator: Any, denominator: Floats) -> Floats:
    """The quotient, or infinity where ``denominator ≤ 0``, as for a moment that does not exist."""
    is_positive = denominator > 0
    return np.where(is_positive, numerator / np.where(is_positive, denominator, 1), np.inf)
