"""A belief about the variables of a PyMC model, and its DataTree."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayesq.inference.user_model.domain import ModelDomain
from bayesq.inference.user_model.variables import build_variable_domain
from bayesq.lazy_imports import arviz_stats
from bayesq.posterior.belief import Belief
from bayesq.posterior.draws import Draws, check_draws_size
from bayesq.posterior.empirical import EmpiricalPosterior
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.labeling import build_sample_coords
from bayesq.posterior.loo import compute_psis_loo
from bayesq.posterior.stored_draws import raise_no_evidence, read_sample_stats
from bayesq.serialization import store_time_zones
from bayesq.validation import Floats


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModelBelief(Belief[EmpiricalPosterior]):
    """Draws of all free variables. Its ``idata`` has the variables that PyMC's would have."""

    problem: Any

    @classmethod
    def from_states(
        cls,
        problem: Any,
        states: Floats,
        method: str,
        seed: int,
        estimate_evidence: Callable[[], Estimate],
        stats: dict[str, np.ndarray] | None = None,
        **fields: Any,
    ) -> Self:
        """Return the belief of ``states``, which has the axes (chain, draw, entry)."""
        rows = states.reshape(-1, states.shape[-1])
        arrays = problem.graph.state.split_array(rows)
        unknowns = {name: arrays[name] for name in problem.unknown_names}
        posterior = EmpiricalPosterior(
            draws=Draws(rows, np.zeros(len(rows), np.intp), unknowns),
            stats={name: values.ravel() for name, values in (stats or {}).items()},
            layout=problem.form.layout,
            log_weights=np.zeros(1),
            shape=(states.shape[0], states.shape[1]),
            seed=seed,
        )
        fields |= {"posterior": posterior, "estimate_evidence": estimate_evidence}
        return cls(problem=problem, method=method, **fields)

    @classmethod
    def from_draws(cls, problem: Any, idata: xr.DataTree) -> Self:
        """Return the belief of a DataTree's posterior group."""
        draws = idata["posterior"].to_dataset()
        states = read_states(problem.domain, draws)
        stats = read_sample_stats(idata)
        method, seed = draws.attrs.get("method", "datatree"), int(draws.attrs.get("seed", 0))
        return cls.from_states(problem, states, method, seed, raise_no_evidence, stats)

    def summary(self, **options: Any) -> pd.DataFrame:
        """ArviZ's table for the free variables, or for those in ``var_names``."""
        options.setdefault("var_names", list(self.problem.domain.domains))
        with np.errstate(invalid="ignore"):  # a fixed hyperparameter has no R-hat
            return arviz_stats.summary(self._variables, **options)

    def loo(self) -> Any:
        """ArviZ's leave-one-out result for all observed variables together."""
        idata = self.idata
        if "log_likelihood" in idata.children:
            terms = idata["log_likelihood"].data_vars.values()
            if len(terms) > 1 or next(iter(terms)).ndim != 3:
                joint = np.concatenate([x.to_numpy().reshape(*self.shape, -1) for x in terms], -1)
                coords = build_sample_coords(self.shape) | {"answer": np.arange(joint.shape[-1])}
                idata = idata.copy()
                idata["log_likelihood"] = xr.Dataset({"answers": xr.DataArray(joint, coords)})
        return compute_psis_loo(idata)

    @cached_property
    def idata(self) -> xr.DataTree:
        """The draws, data, log-likelihood and predictions, for ArviZ."""
        problem, coords = self.problem, build_sample_coords(self.shape)
        graph, observations, is_prior = problem.graph, problem.observations, bool(self.prior_of)
        check_draws_size(self.posterior.draw_count, sum(y.size for y in observations.values()))
        stats = self.posterior.sample_stats
        kind = "prior" if is_prior else "posterior"
        groups: dict[str, Any] = {
            kind: dict(self._variables),
            "sample_stats" + "_prior" * is_prior: {
                name: xr.DataArray(values.reshape(self.shape), coords)
                for name, values in stats.items()
            },
            "observed_data": {
                name: build_variable_domain(graph.model, name, y.shape).label_values(y.ravel())
                for name, y in observations.items()
            },
            f"{kind}_predictive": self._draw_replicates(problem),
        }
        if not is_prior:
            groups["log_likelihood"] = self._compute_log_terms(list(observations))
            groups["log_prior"] = self._compute_log_terms(list(graph.state.placeholders))
        attrs = {"inference_library": "bayesq", "method": self.method, "seed": self.posterior.seed}
        return xr.DataTree.from_dict(
            {n: store_time_zones(xr.Dataset(g)).assign_attrs(attrs) for n, g in groups.items() if g}
        )

    @property
    def _variables(self) -> xr.Dataset:
        """The draws of the free and deterministic variables."""
        return self.problem.domain.label_states(
            self.posterior.draws.x, build_sample_coords(self.shape)
        )

    def _draw_replicates(self, problem: Any) -> dict[str, xr.DataArray]:
        """Draw all observed variables, each from its own random stream."""
        replicates, coords = {}, build_sample_coords(self.shape)
        for name, y in problem.observations.items():
            variable = problem.domain.get_variable(name)
            try:
                values = variable.draw_values(
                    self.posterior.draws.x, self.posterior.create_rng(name)
                )
            except NotImplementedError:  # a CustomDist without a random method
                continue
            values = values.reshape(*self.shape, -1).astype(y.dtype, copy=False)
            replicates[name] = variable.domain.label_values(values, coords)
        return replicates

    def _compute_log_terms(self, names: list[str]) -> dict[str, xr.DataArray]:
        """Return the elementwise log density of these variables at each draw."""
        graph, coords = self.problem.graph, build_sample_coords(self.shape)
        terms = [graph.log_terms[name] for name in names]
        function = graph.build_state_function(terms, self.problem.observations)
        arrays = function(self.posterior.draws.x) if names else []
        return {
            name: build_variable_domain(graph.model, name, x.shape[1:]).label_values(
                x.reshape(*self.shape, -1), coords
            )
            for name, x in zip(names, arrays, strict=True)
        }


def read_states(domain: ModelDomain, draws: xr.Dataset) -> Floats:
    """Return the free variables in ``draws`` as an array with the axes (chain, draw, entry)."""
    blocks = []
    for name, own in domain.domains.items():
        if name not in draws:
            raise ValueError(
                f"idata's posterior lacks the model's free variable {name!r}. Keep all free "
                "variables when sampling; in Bambi, pass omit_offsets=False to fit."
            )
        values = draws[name].transpose("chain", "draw", ...)
        if set(values.dims[2:]) == set(own.dims):
            values = values.transpose("chain", "draw", *own.dims)
            for dim, labels in own.coords.items():
                if dim in values.coords and set(values[dim].to_numpy()) == set(labels):
                    is_ordered = np.array_equal(values[dim], labels)
                    values = values if is_ordered else values.sel({dim: labels})
        if values.shape[2:] != own.shape:
            raise ValueError(
                f"In idata, {name!r} has shape {values.shape[2:]}; in the model it has {own.shape}."
            )
        blocks.append(values.to_numpy().reshape(*values.shape[:2], -1))
    return np.concatenate(blocks, axis=-1, dtype=float)
