"""The result of every inference method: a posterior with labels, evidence and diagnostics."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import logsumexp

from bayesq.formatting import format_html_table, format_value
from bayesq.lazy_imports import arviz_stats
from bayesq.likelihoods import devices
from bayesq.model.functional import Functional
from bayesq.model.layout import FUNCTION, StateBlock, list_block_names
from bayesq.model.measurement import Measurement
from bayesq.posterior import components, events, stored_draws
from bayesq.posterior.base import Posterior
from bayesq.posterior.deferred import DeferredField
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.inference_data import (
    build_inference_data,
    build_parameter_dataset,
    build_state_dataset,
)
from bayesq.posterior.labeling import label_entries
from bayesq.posterior.loo import compute_psis_loo
from bayesq.posterior.predictive import Predictive
from bayesq.specification import Problem, Question, value
from bayesq.validation import Mask, require_type


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Belief[P: Posterior = Any]:
    """A posterior distribution of the function. It answers any question, asked before or not.

    With no question, results are for every node and shaped like the domain.

    Attributes
    ----------
    problem : Problem
    method : str
        The algorithm that was used; ``"exact"`` for the closed form.
    diagnostics : dict
        The algorithm's diagnostics.
    shape : (int, int)
        The number of chains, and of draws in each.

    Examples
    --------
    >>> data = bq.value([0, 0, 0]).observed([0.5, 2, 1.5], noise=1)
    >>> problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), data)
    >>> belief = bq.sample(problem)
    >>> belief.mean().values.round(6), belief.sd(2 * bq.value()).values.round(6)
    (array([1.]), array([1.]))
    """

    problem: Problem
    method: str
    posterior: P
    estimate_evidence: Callable[[], Estimate]
    diagnostics: DeferredField = DeferredField(dict)  # noqa: RUF009
    found_modes: DeferredField = DeferredField(lambda: None)  # noqa: RUF009
    part_name: Hashable | None = None  # set by `part`
    component_mask: Mask | None = None  # set by `given`
    prior_of: Problem | None = None  # set by `sample_prior`: the problem with its data

    @staticmethod
    def from_datatree(idata: xr.DataTree, problem: Problem | None = None) -> Belief:
        """A belief from draws made elsewhere, or saved with ``belief.idata.to_netcdf``.

        Parameters
        ----------
        idata : xarray.DataTree
            With a ``posterior`` group, or else a ``prior`` group.
        problem : Problem, optional
            The problem that the draws are of; any question can then be asked. Without it, ask for
            the variables of ``idata`` and of its predictive groups with `Variable`.

        Examples
        --------
        >>> problem = bq.Problem(bq.Grid(x=[0, 1]), bq.independent(1))
        >>> belief = bq.sample(problem, random_seed=1)
        >>> restored = bq.Belief.from_datatree(belief.idata, problem)
        >>> bool(restored.mean(bq.maximum()) == belief.mean(bq.maximum()))
        True
        """
        require_type(idata, xr.DataTree, "idata", 'xarray.load_datatree("belief.nc")')
        group = stored_draws.get_draws_group(idata)
        problem = stored_draws.StoredProblem(idata) if problem is None else problem
        require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
        if hasattr(problem, "load_belief"):  # a problem from `from_pymc`
            return problem.load_belief(idata)
        is_prior = group == "prior" and problem.data is not None
        return Belief(
            problem=copy.replace(problem, data=None) if is_prior else problem,
            method=str(idata[group].attrs.get("method", "datatree")),
            posterior=stored_draws.read_posterior(idata, problem),
            estimate_evidence=stored_draws.raise_no_evidence,
            prior_of=problem if group == "prior" else None,
        )

    @property
    def shape(self) -> tuple[int, int]:
        """The number of chains, and of draws in each."""
        return self.posterior.shape

    # Questions.

    def mean(self, question: Question | None = None) -> xr.DataArray:
        """The expected answer."""
        functional, posterior = self.build_functional(question), self.posterior
        noise = functional.build_noise_matrix(posterior.layout)
        if not functional.is_linear or noise is not None:
            return self.predictive(question, noise=0).mean()
        mean = posterior.compute_mean(functional)
        return label_entries(mean, functional.labels, self.problem.domain)

    def sd(self, question: Question | None = None) -> xr.DataArray:
        """The standard deviation of the answer."""
        return self.predictive(question, noise=0).sd()

    def quantile(self, p: Any, question: Question | None = None) -> xr.DataArray:
        """The answer's quantile at the probability ``p``, or at a list of them."""
        return self.predictive(question, noise=0).quantile(p)

    def draws(self, question: Question | None = None) -> xr.DataArray:
        """The answer in each draw, by ``chain`` and ``draw``. All questions see the same draws."""
        return self.predictive(question, noise=0).draws()

    def predictive(
        self,
        question: Question | None = None,
        noise: Any = None,
        device: devices.Device | None = None,
    ) -> Predictive:
        """The distribution of a future reading.

        It has ``mean()``, ``sd()``, ``quantile(p)``, ``draws()`` and ``probability(bound)``.
        """
        question, device = _resolve_question(question), devices.resolve_device(noise, device)
        measurement = Measurement.from_question(question, device, self.problem.domain)
        measurement.check_parameters()
        return self.build_predictive(measurement)

    def predict(self, table: Any) -> Predictive:
        """The distribution of the future response of each row of ``table``, for a `Regression`.

        Examples
        --------
        >>> table = {"x": [0, 1, 2, 3], "y": [1, 3, 5, 7]}
        >>> belief = bq.sample(bq.Regression("y ~ x", table, priors={"noise": 0.1}))
        >>> belief.predict({"x": [1.5]}).sd().values.round(3)
        array([0.112])
        """
        question, device = self.problem.build_prediction(table)
        return self.predictive(question, device=device)

    def probability(self, bound: Any) -> xr.DataArray:
        """The probability that each entry satisfies a bound; for a property, its mean degree."""
        if hasattr(bound, "degree"):
            return self.mean(bound.degree())
        constraints = events.compile_single_bound(bound, self.problem.domain)
        functional = constraints.functional
        noise_free = Measurement(functional, devices.Gaussian(0), functional)
        return self.build_predictive(noise_free).compute_probability(constraints)

    def probability_all(self, bound: Any) -> float:
        """The probability that all entries satisfy a bound, or several joined by ``&``."""
        if hasattr(bound, "degree"):
            degrees = self.posterior.draw_functional(self.build_functional(bound.degree()))
            return float(degrees.x.prod(axis=1).mean())
        bounds = events.compile_bounds(bound, self.problem.domain)
        if len(bounds) == bounds[0].functional.size == 1:
            return self.probability(bound).item()
        return events.compute_joint_probability(self.posterior, bounds)

    # Mixture components, parts and hyperparameters.

    @property
    def weights(self) -> pd.Series:
        """The alternatives' probabilities, in the order given."""
        index = pd.Index(self.problem.form.labels, name="alternative", tupleize_cols=False)
        return pd.Series(np.exp(self.posterior.log_weights), index=index, name="weight")

    def given(self, name: Hashable) -> Self:
        """The belief conditional on one alternative, or on a nested OR as a whole."""
        mask = components.find_components(self.problem.form, name)
        if self.posterior.log_weights[mask].max() == -np.inf:
            raise ValueError(f"This belief gives alternative {name!r} no probability at all.")
        return self._replace_fields(
            posterior=self.posterior.select_components(mask),
            component_mask=mask if self.component_mask is None else mask & self.component_mask,
            estimate_evidence=partial(self._estimate_component_evidence, mask),
        )

    def part(self, name: Hashable) -> Self:
        """The belief about the part of a sum that was ``.named(name)``."""
        layout = self.problem.form.layout
        if (block := StateBlock("part", name)) not in layout:
            raise ValueError(
                f"There is no part named {name!r}; the parts are "
                f"{list_block_names(layout, 'part')}. Name one with .named(...)."
            )
        posterior = replace(self.posterior, layout=layout | {FUNCTION: layout[block]})
        problem = self.problem.select_part(name)
        return self._replace_fields(problem=problem, posterior=posterior, part_name=name)

    def _replace_fields(self, **changes: Any) -> Self:
        """`dataclasses.replace` without evaluating the deferred fields."""
        return type(self)(**{each.name: vars(self)[each.name] for each in fields(self)} | changes)

    @property
    def unknowns(self) -> dict[str, Any]:
        """Each unknown's posterior mean, or the value at which it was fixed."""
        means = self.posterior.hyperparameter_means
        return {name: mean if mean.ndim else float(mean) for name, mean in means.items()}

    @property
    def modes(self) -> tuple[Any, ...]:
        """All modes found, highest first, each with ``values``, ``log_density`` and ``weight``."""
        if self.found_modes is None:
            raise AttributeError("Only the results of find_map and laplace have modes.")
        if self.part_name is None:
            return self.found_modes
        offset = self.posterior.layout[FUNCTION].start
        return tuple(replace(mode, state_offset=offset) for mode in self.found_modes)

    def summary(self, **options: Any) -> pd.DataFrame:
        """ArviZ's table for the unknowns and coefficients, or else for the functions.

        ``options`` are those of ``arviz.summary``; ``var_names`` may name any variable of `idata`.
        """
        if isinstance(self.problem, stored_draws.StoredProblem):
            variables = self.idata[stored_draws.get_draws_group(self.idata)].to_dataset()
        elif "var_names" in options:
            variables = build_state_dataset(self.whole_posterior, self.problem)
        elif not (variables := build_parameter_dataset(self.posterior)):
            state = build_state_dataset(self.posterior, self.problem)
            variables = state[getattr(self.problem.domain, "reported_names", [FUNCTION.name])]
        sample_dims = options.get("sample_dims", ["chain", "draw"])
        if any(
            (each.min(sample_dims) == each.max(sample_dims)).any() for each in variables.values()
        ):
            # ArviZ prints a mean whose Monte Carlo error is zero as an integer.
            options.setdefault("round_to", "none")
        with np.errstate(invalid="ignore"):  # a fixed hyperparameter has no R-hat
            return arviz_stats.summary(variables, **options)

    # Evidence and ArviZ.

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood ``log p(data | prior)``, with unit density where flat."""
        return float(self._evidence.value)

    @property
    def log_evidence_se(self) -> float:
        """The Monte Carlo error of `log_evidence`."""
        return float(self._evidence.se)

    def loo(self) -> arviz_stats.utils.ELPDData:
        """ArviZ's leave-one-out result for the data."""
        return compute_psis_loo(self.idata)

    @cached_property
    def idata(self) -> xr.DataTree:
        """The draws, data, log-likelihood and predictions, for ArviZ."""
        if isinstance(self.problem, stored_draws.StoredProblem):
            return self.problem.idata
        return build_inference_data(self.whole_posterior, self.problem, self.method, self.prior_of)

    # For the packages above.

    @property
    def whole_posterior(self) -> P:
        """The posterior of the whole function, also in the belief about a part."""
        if self.part_name is None:
            return self.posterior
        return replace(self.posterior, layout=self.problem.form.layout)

    def build_functional(self, question: Question | None) -> Functional:
        """Compile the question on this belief's domain."""
        return _resolve_question(question).compile_functional(self.problem.domain)

    def build_predictive(self, measurement: Measurement) -> Predictive:
        """`predictive` for a compiled question and device."""
        return Predictive(self.posterior, measurement, self.problem.domain)

    @cached_property
    def _evidence(self) -> Estimate:
        """The estimate of the log marginal likelihood, computed on first use."""
        return self.estimate_evidence()

    def _estimate_component_evidence(self, mask: Mask) -> Estimate:
        """The evidence of the components in ``mask``, by Bayes' rule from the total."""
        log_prior = components.compute_prior_log_probability(
            self.problem, mask, self.component_mask
        )
        log_ratio = logsumexp(self.posterior.log_weights[mask]) - log_prior
        return Estimate(self.log_evidence + log_ratio, self.log_evidence_se)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "idata"}

    def __repr__(self) -> str:
        details = [f"method={self.method!r}", repr(self.problem.domain)]
        if self.part_name is not None:
            details.append(f"part={self.part_name!r}")
        if len(self.posterior.log_weights) > 1:
            largest = self.weights.nlargest(3)
            details.append("weights: " + ", ".join(f"{k!r} {w:.3g}" for k, w in largest.items()))
        return f"Belief({', '.join(details)})"

    def _repr_html_(self) -> str:
        """The table that notebooks display."""
        weights = self.weights.sort_values(ascending=False, kind="stable")
        sections = {
            "method": [self.method],
            "domain": [repr(self.problem.domain)],
            "part": [] if self.part_name is None else [str(self.part_name)],
            "weights": [f"{name}: {w:.3g}" for name, w in weights.items()] * (len(weights) > 1),
            "unknowns": [f"{name}: {format_value(mean)}" for name, mean in self.unknowns.items()],
            "modes": [f"{len(self.found_modes)} found"] if self.found_modes else [],
            "checks": [f"{name}: {format_value(x)}" for name, x in self.diagnostics.items()],
        }
        return format_html_table("Belief", sections)


def _resolve_question(question: Question | None) -> Question:
    """The validated question; by default the whole function."""
    if question is None:
        return value()
    require_type(question, Question, "The question", "bq.value(x)")
    return question
