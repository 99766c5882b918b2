"""A functional and its observation model: the distribution of the answers."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from scipy import special

from bayesq.domains import Domain, Grid
from bayesq.domains.alignment import align_vector
from bayesq.lazy_imports import pm
from bayesq.likelihoods import devices
from bayesq.model.functional import Functional, Query
from bayesq.model.gaussian import LOG_TWO_PI
from bayesq.model.input_noise_quadrature import (
    DEFAULT_POINTS_PER_AXIS,
    CellQuadrature,
    build_quadrature,
    compile_at_locations,
)
from bayesq.model.layout import FUNCTION
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.symbolic.logics import compute_logsumexp
from bayesq.symbolic.unknowns import (
    HyperparameterDraws,
    draw_expression,
    evaluate_graph,
)
from bayesq.validation import Floats, Indices, as_positive, attach_labels


@dataclass(frozen=True, eq=False)
class Measurement:
    """The distribution of the answers to a question, given the state.

    Attributes
    ----------
    functional
        The question.
    inputs
        The arguments of the device, as consecutive blocks of one entry per answer. The first is
        ``functional``, and the others are the device's parameters that are questions. Under input
        noise they are the question at each quadrature location, with ``location_log_weights`` of
        shape (locations, answers).
    placeholders
        The variables that stand for those parameters in ``device``; see `bind_parameters`.
    """

    functional: Functional
    device: devices.Device
    inputs: Functional
    location_log_weights: Floats | None = None
    location_functionals: tuple[Functional, ...] = ()  # the question at each location
    cells: CellQuadrature | None = None  # if set, the locations are nodes
    placeholders: tuple[Tensor, ...] = ()

    @classmethod
    def from_question(
        cls, question: Query, device: devices.Device, domain: Domain, *, as_data: bool = False
    ) -> Measurement:
        """Bind both to a domain, and check that their lengths agree."""
        if isinstance(device, devices.InputNoise):
            base = cls.from_question(question, device.device, domain)
            return _add_input_noise(base, question, device, domain, as_data)
        functional = question.compile_functional(domain)

        blocks, placeholders = [functional], []

        def align_parameter(name: str, value: Any) -> Array:
            name = "noise" if isinstance(device, devices.Gaussian) else name
            if not isinstance(value, Query):
                return align_vector(value, name, domain, functional, missing=True)
            blocks.append(_compile_parameter(value, name, domain, functional.size))
            placeholders.append(pt.dscalar(str(value)))
            return placeholders[-1]

        aligned = device.map_parameters(align_parameter)
        inputs = Functional.concatenate_all(blocks)
        return cls(functional, aligned, inputs, placeholders=tuple(placeholders))

    def bind_parameters(self, inputs: Array) -> tuple[Array, devices.Device]:
        """``q``, and the device with its questions' values, for the last axis of ``inputs``."""
        if not self.placeholders:
            return inputs, self.device
        q, *blocks = (
            inputs[..., index * self.size : (index + 1) * self.size]
            for index in range(1 + len(self.placeholders))
        )
        values = dict(zip(map(id, self.placeholders), blocks, strict=True))
        return q, self.device.bind_parameters(lambda _, value: values.get(id(value), value))

    @property
    def block_count(self) -> int:
        """The number of entries of `inputs` for each answer."""
        weights = self.location_log_weights
        return 1 + len(self.placeholders) if weights is None else len(weights)

    @property
    def uses_quadrature(self) -> bool:
        """Whether the integral over the input noise is approximated by quadrature."""
        return self.location_log_weights is not None and self.cells is None

    @property
    def size(self) -> int:
        """The number of answers."""
        return self.functional.size

    @property
    def noise(self) -> Array | None:
        """The sd of each answer if the errors are Gaussian and independent of the state."""
        is_conjugate = self.location_log_weights is None and not self.placeholders
        if is_conjugate and isinstance(self.device, devices.Gaussian):
            return self.device.sd * np.ones(self.size)
        return None

    def select_entries(self, index: Indices) -> Self:
        """Some of the answers."""
        functional = inputs = self.functional.select_entries(index)
        if self.inputs is not self.functional:
            entries = np.arange(self.block_count)[:, None] * self.size + index
            inputs = self.inputs.select_entries(entries.ravel())
        weights = self.location_log_weights
        return type(self)(
            functional,
            self.device.select_entries(index, self.size),
            inputs,
            None if weights is None else weights[:, index],
            cells=self.cells and self.cells.select_entries(index),
            placeholders=self.placeholders,
        )

    def check_parameters(self) -> None:
        """Raise if a parameter of the device is missing for an answer that is given."""

        def require_present(name: str, value: Array) -> Array:
            if self.size and not is_symbolic(value) and np.isnan(value).any():
                name = "noise" if isinstance(self.device, devices.Gaussian) else name
                raise ValueError(f"{name} is missing (NaN) for an answer that is given; fill it.")
            return value

        self.device.map_parameters(require_present)

    def build_distribution(self, inputs: Tensor) -> Tensor:
        """The answers as a random expression of the `inputs`' values."""
        if self.cells is not None:
            inputs = self.cells.interpolate_random_location(
                inputs.reshape(self.cells.offsets.shape)
            )
        elif self.location_log_weights is not None:
            location = pm.Categorical.dist(logit_p=np.maximum(self.location_log_weights.T, -1e3))
            inputs = inputs[location * self.size + np.arange(self.size)]
        q, device = self.bind_parameters(inputs)
        return device.dist(q)

    def build_log_density(self, inputs: Tensor, y: Array) -> Tensor:
        """The log density of each answer."""
        if self.location_log_weights is None:
            q, device = self.bind_parameters(inputs)
            return device.logp(q, y)
        if self.cells is not None and isinstance(self.device, devices.Gaussian):
            return self.cells.build_log_density(
                inputs.reshape(self.location_log_weights.shape), y, self.device.sd
            )
        location_terms = self.device.logp(inputs.reshape(self.location_log_weights.shape), y)
        return compute_logsumexp(location_terms + self.location_log_weights)[0]

    def compute_log_density(
        self, inputs: Floats, y: Floats, unknowns: HyperparameterDraws | None = None
    ) -> Floats:
        """The log density of ``y`` for each row of ``inputs``."""
        if (sd := self._evaluate_noise(unknowns)) is not None:
            return -(((y - inputs) / sd) ** 2 + LOG_TWO_PI) / 2 - np.log(sd)
        variable = pt.dvector()
        return evaluate_graph(self.build_log_density(variable, y), {variable: inputs}, unknowns)

    def estimate_quadrature_errors(
        self, inputs: Floats, y: Floats, unknowns: HyperparameterDraws | None
    ) -> Floats:
        """The change of the log density when every second quadrature location is omitted."""
        assert self.location_log_weights is not None
        is_even = np.arange(len(self.location_log_weights))[:, None] % 2 == 0
        log_weights = special.log_softmax(
            np.where(is_even, self.location_log_weights, -np.inf), axis=0
        )
        halved = replace(self, location_log_weights=log_weights).compute_log_density(
            inputs, y, unknowns
        )
        return np.abs(halved - self.compute_log_density(inputs, y, unknowns))

    def draw_answers(
        self, inputs: Floats, rng: np.random.Generator, unknowns: HyperparameterDraws | None = None
    ) -> Floats:
        """Random answers for each row of ``inputs``."""
        if (sd := self._evaluate_noise(unknowns)) is not None:
            return inputs + sd * rng.standard_normal(inputs.shape)
        q, device = self.bind_parameters(inputs)
        check_range(q, device)
        if self.cells is None and (device.has_closed_form or not self.placeholders):
            return device.draw_observations(self.draw_at_locations(q, rng), rng, unknowns)
        variable = pt.tensor(dtype="float64", shape=(inputs.shape[1],))
        return draw_expression(self.build_distribution(variable), {variable: inputs}, unknowns, rng)

    def draw_at_locations(self, inputs: Floats, rng: np.random.Generator) -> Floats:
        """For each row of ``inputs``, the question at one random quadrature location per answer."""
        if self.location_log_weights is None:
            return inputs
        cumulative = np.exp(self.location_log_weights).cumsum(axis=0)[:-1].T
        locations = np.array([np.searchsorted(c, rng.random(len(inputs))) for c in cumulative]).T
        return np.take_along_axis(inputs, locations * self.size + np.arange(self.size), axis=1)

    def _evaluate_noise(self, unknowns: HyperparameterDraws | None) -> Floats | None:
        """The numeric `noise`; None if the errors are not Gaussian."""
        sd = self.noise
        return evaluate_graph(sd, unknowns=unknowns) if is_symbolic(sd) else sd


def _compile_parameter(question: Query, name: str, domain: Domain, size: int) -> Functional:
    """A device's parameter that is a question, with one entry for each answer."""
    functional = question.compile_functional(domain)
    if functional.size not in (1, size):
        raise ValueError(
            f"{name} is {question}, with {functional.size} entries; it needs one, or one for each "
            f"of the {size} answers."
        )
    return functional if functional.size == size else functional.select_entries(np.zeros(size, int))


def check_range(values: Floats, device: devices.Device) -> None:
    """Raise if ``values`` lie outside the range of the device's expected answer."""
    lowest, highest = device.range
    if (values < lowest).any() or (values > highest).any():
        link = ".exp()" if highest == np.inf else ".sigmoid()"
        raise ValueError(
            f"The question could leave the range [{lowest:g}, {highest:g}] that {device!r} needs. "
            f"Devices hide no link: ask for the expected answer, as in value(x){link}."
        )


def _add_input_noise(
    base: Measurement, question: Query, noise: devices.InputNoise, domain: Domain, as_data: bool
) -> Measurement:
    """The measurement averaged over the true location of each observation."""
    if base.placeholders:
        raise ValueError("Inside InputNoise, a device's parameter cannot be a question.")
    grid = base.functional.labels.domain or domain
    centers = base.functional.labels.positions
    if not isinstance(grid, Grid) or centers is None or set(base.functional.terms) != {FUNCTION}:
        raise ValueError("InputNoise needs a Grid, and a question about value(x) at positions x.")
    sd = noise.sd
    if not is_symbolic(sd):
        is_by_axis = grid.ndim > 1 or isinstance(sd, dict)
        sd = grid.encode_axis_lengths(sd, "sd") if is_by_axis else grid.encode_length(sd, "sd")
        sd = as_positive(sd, "sd")
    if grid.ndim == 1:
        sd = align_vector(attach_labels(sd, noise.sd), "sd", grid, base.functional)
    is_line = grid.ndim == 1 and grid.size > 1 and grid.mask is None
    is_closed = is_line and base.functional.is_linear and base.noise is not None
    is_bounded = not is_symbolic(sd) or grid.axes[0].period is None
    if as_data and is_closed and is_bounded and noise.places is None:
        cells = CellQuadrature.from_centers(grid, centers[:, 0], sd)
        ends = [-np.inf, np.inf] if grid.axes[0].period else grid.axes[0].points[[0, -1]]
        points = np.clip(centers + cells.offsets[..., None], *ends)  # against rounding
        inputs, _ = compile_at_locations(question, domain, points)
        return replace(
            base, inputs=inputs, location_log_weights=np.zeros(cells.offsets.shape), cells=cells
        )
    if is_symbolic(sd):
        raise TypeError(
            "The sd of InputNoise can be unknown only for data with Gaussian errors about "
            "value(x), on one plain axis, with places=None. Otherwise give a number."
        )
    count = noise.places or DEFAULT_POINTS_PER_AXIS[grid.ndim]
    points, log_weights = build_quadrature(grid, centers, sd.reshape(-1, grid.ndim), count)
    inputs, located = compile_at_locations(question, domain, points)
    return replace(
        base, inputs=inputs, location_log_weights=log_weights, location_functionals=located
    )
