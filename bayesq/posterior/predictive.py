"""The posterior predictive distribution of a question under a device."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from bayesq.domains import Domain
from bayesq.model.factors import InequalityConstraints
from bayesq.model.measurement import Measurement
from bayesq.posterior import events, predictive_marginals
from bayesq.posterior.base import Posterior
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.posterior.draws import Draws
from bayesq.posterior.labeling import build_sample_coords, label_entries, validate_probabilities
from bayesq.posterior.marginals import Marginals
from bayesq.symbolic.graphs import is_symbolic
from bayesq.validation import Floats, as_floats


@dataclass(frozen=True, eq=False, repr=False)
class Predictive:
    """The distribution of a future reading: ``∫ p(y | f) p(f | data) df``."""

    posterior: Posterior
    measurement: Measurement
    domain: Domain

    def mean(self) -> xr.DataArray:
        """The expected reading."""
        return self._label_entries(self.marginals.mean())

    def sd(self) -> xr.DataArray:
        """Its standard deviation."""
        return self._label_entries(np.sqrt(self.marginals.variance()))

    def quantile(self, p: Any) -> xr.DataArray:
        """Its quantile at the probability ``p``, or at a list of them."""
        levels = validate_probabilities(p)
        values = np.array([self.marginals.quantile(level) for level in levels.ravel()])
        result = self._label_entries(values, {"quantile": levels.ravel()})
        return result if levels.ndim else result.isel(quantile=0)

    def draws(self) -> xr.DataArray:
        """One reading for each of the belief's draws."""
        shape = self.posterior.shape
        values = self.draw_scenarios().x.reshape(*shape, -1)
        return self._label_entries(values, build_sample_coords(shape))

    def probability(self, bound: Any) -> xr.DataArray:
        """The probability that each reading satisfies ``bound``, end points included.

        The bound is on the predicted question, as in ``q.between(upper=5)``. ``bq.bounded(lower,
        upper)`` stands for that bound on any question.

        Examples
        --------
        >>> belief = bq.sample(bq.Problem(bq.Grid(x=[0, 1]), bq.independent(3)))
        >>> reading = belief.predictive(bq.value(1), noise=4)
        >>> round(float(reading.probability(bq.value(1).between(upper=5))), 4)
        0.8413
        """
        functional = self.measurement.functional
        constraints = events.compile_bound_on(functional, bound, self.posterior, self.domain)
        return self.compute_probability(constraints)

    def compute_probability(self, constraints: InequalityConstraints) -> xr.DataArray:
        """`probability` for constraints that are compiled for `measurement`."""
        lower, upper = constraints.lower, constraints.upper
        if constraints.is_hard and not is_symbolic(lower, upper):
            return self._label_entries(self.marginals.compute_interval_probability(lower, upper))
        draws = self.draw_scenarios()
        degrees = events.compute_satisfaction(constraints, draws.x, draws.hyperparameters)
        return self._label_entries(degrees.mean(axis=0))

    def log_density(self, y: Any) -> Floats:
        """The log density (for counts, probability) of a reading ``y``, for each entry alone."""
        y = as_floats(y, "y") + np.zeros(self.measurement.size)
        return predictive_marginals.compute_log_density(
            self.posterior, self.measurement, self.marginals, y
        )

    @cached_property
    def marginals(self) -> MarginalDistribution:
        """The distribution of each entry, with the device integrated out wherever it has a CDF."""
        posterior, measurement = self.posterior, self.measurement
        marginals = self._exact or predictive_marginals.build_sampled_marginals(
            posterior, measurement
        )
        if marginals is not None:
            return marginals
        if not posterior.is_point:
            return Marginals.from_draws(self.draw_scenarios().x)
        size, rng = predictive_marginals.PLUG_IN_DRAWS, posterior.create_rng("plug-in")
        return Marginals.from_draws(self.draw_scenarios(size, rng).x)

    @property
    def is_sampled(self) -> bool:
        """Whether the posterior itself has Monte Carlo error."""
        return self.posterior.is_sampled

    @property
    def is_exact(self) -> bool:
        """Whether `marginals` needs no draws."""
        return self._exact is not None

    def compute_conditionals(self) -> MarginalDistribution | None:
        """The distribution given each draw, on a leading axis, if it has a closed form."""
        return predictive_marginals.build_conditionals(self.posterior, self.measurement)

    def draw_scenarios(
        self, size: int | None = None, rng: np.random.Generator | None = None
    ) -> Draws:
        """Joint draws of the readings; the arguments are those of `Posterior.iterate_draws`."""
        measurement = self.measurement
        if size and rng:
            inputs = self.posterior.draw_independently(measurement.inputs, size, rng)
        else:
            inputs = self.posterior.draw_functional(measurement.inputs, size, rng)
        sd = measurement.noise
        if sd is not None and not is_symbolic(sd) and not sd.any():
            return inputs
        rng = rng or self.posterior.create_rng("readings")
        return replace(inputs, x=measurement.draw_answers(inputs.x, rng, inputs.hyperparameters))

    @cached_property
    def _exact(self) -> MarginalDistribution | None:
        """The marginals, if they need no draws."""
        return predictive_marginals.build_exact_marginals(self.posterior, self.measurement)

    def _label_entries(
        self, values: Floats, leading_coords: dict[str, Any] | None = None
    ) -> xr.DataArray:
        """``values`` with the coordinates of the question."""
        labels = self.measurement.functional.labels
        return label_entries(values, labels, self.domain, leading_coords)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("posterior", "measurement", "domain")}

    def __repr__(self) -> str:
        return f"Predictive({self.measurement.size} readings by {self.measurement.device!r})"
