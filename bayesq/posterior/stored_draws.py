"""Import of draws from ArviZ's DataTree schema; the inverse of `inference_data`."""

from typing import Any, NoReturn

import numpy as np
import pandas as pd
import xarray as xr

from bayesq.domains import DisjointUnion, Domain
from bayesq.domains.array import ArrayDomain
from bayesq.errors import NotApplicableError
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.model.layout import FUNCTION, build_layout, get_state_size
from bayesq.posterior.draws import Draws
from bayesq.posterior.empirical import EmpiricalPosterior
from bayesq.posterior.importance_weights import draw_row_indices
from bayesq.posterior.state_variables import CHOICE_NAME, STATE_NAME
from bayesq.serialization import restore_time_zones, store_time_zones
from bayesq.specification import Problem
from bayesq.validation import Floats, Indices

SAMPLE_DIMS = ("chain", "draw")


class _StoredVariables(DisjointUnion):
    """The variables of a DataTree, whose names need not avoid those of bayesq's results."""

    def __init__(self, domains: dict[str, Domain]) -> None:
        super().__init__({str(index): each for index, each in enumerate(domains.values())})
        slices = dict(zip(domains, self.slices.values(), strict=True))
        vars(self).update(domains=domains, slices=slices)


class StoredProblem(Problem):
    """The variables of ``idata`` as named functions, with neither a prior nor data."""

    idata: xr.DataTree

    def __init__(self, idata: xr.DataTree) -> None:
        domains: dict[str, Domain] = {
            name: ArrayDomain({dim: each[dim].to_index() for dim in map(str, each.dims[2:])})
            for name, each in _list_variables(idata).items()
        }
        domain = _StoredVariables(domains)
        form = LatentGaussianModel(domain, build_layout([(FUNCTION, domain.size)]), (), ((),))
        vars(self).update(idata=idata, domain=domain, prior=None, data=None, beta=1.0, form=form)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredProblem, (self.idata,)

    def __repr__(self) -> str:
        return f"Problem(stored draws of {self.domain!r})"

    def _repr_html_(self) -> None:  # type: ignore[override]
        """None, so that notebooks display the plain representation."""
        return None


def get_draws_group(idata: xr.DataTree) -> str:
    """Return ``"posterior"``, or ``"prior"`` for a DataTree that has only prior draws."""
    for group in ("posterior", "prior"):
        if group in idata.children:
            if not set(SAMPLE_DIMS) <= set(idata[group].dims):
                raise ValueError(
                    f"idata's {group} group has the dimensions {list(idata[group].dims)}, but it "
                    "needs chain and draw. Select with lists, as in idata.sel(chain=[0])."
                )
            return group
    raise ValueError(f"idata has no posterior group; its groups are {list(idata.children)}.")


def read_posterior(idata: xr.DataTree, problem: Problem) -> EmpiricalPosterior:
    """Return the draws of ``idata`` as states of ``problem``."""
    group, model = get_draws_group(idata), problem.form
    dataset = idata[group].to_dataset().transpose(*SAMPLE_DIMS, ...)
    stats, shape = read_sample_stats(idata), (dataset.sizes["chain"], dataset.sizes["draw"])
    if isinstance(problem, StoredProblem):
        states = np.hstack([_flatten_draws(each) for each in _list_variables(idata).values()])
        stats.pop("alternative", None)  # the draws are pooled, since no problem names a mixture
    else:
        states = _read_states(dataset, model)
    hyperparameters = {
        each.name: _read_array(dataset, each.name, each.type.shape) for each in model.unknowns
    }
    seed, recorded = int(dataset.attrs.get("seed", 0)), stats.pop("alternative", None)
    indices, weights = _read_components(dataset, recorded, model.size, seed)
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights)
    return EmpiricalPosterior(
        draws=Draws(states, indices, hyperparameters),
        stats=stats,
        layout=model.layout,
        log_weights=log_weights,
        shape=shape,
        seed=seed,
    )


def read_sample_stats(idata: xr.DataTree) -> dict[str, np.ndarray]:
    """Return the numeric statistics that have one value for each draw, with chains concatenated."""
    group = get_draws_group(idata)
    name = "sample_stats" if group == "posterior" else "sample_stats_prior"
    recorded = idata[name].data_vars if name in idata.children else {}
    return {
        str(key): values.to_numpy().ravel()
        for key, values in recorded.items()
        if values.dims == SAMPLE_DIMS and _matches_draws(values, idata[group])
    }


def raise_no_evidence() -> NoReturn:
    """The evidence estimator of stored draws."""
    raise NotApplicableError("Stored draws have no evidence. Use bq.sample or bq.laplace.")


def _matches_draws(values: xr.DataArray, draws: Any) -> bool:
    """Whether ``values`` is numeric, with the same chains and draws as the group ``draws``."""
    has_dims = values.dtype.kind in "biuf" and set(SAMPLE_DIMS) <= set(values.dims)
    return has_dims and all(np.array_equal(values[dim], draws.dataset[dim]) for dim in SAMPLE_DIMS)


def _list_variables(idata: xr.DataTree) -> dict[str, xr.DataArray]:
    """The draws of the parameters and of their predictions; the latest predictions prevail."""
    group = get_draws_group(idata)
    names = [f"{group}_predictive", *["predictions"] * (group == "posterior"), group]
    return {
        str(name): restore_time_zones(values.transpose(*SAMPLE_DIMS, ...))
        for each in names
        if each in idata.children
        for name, values in idata[each].data_vars.items()
        if _matches_draws(values, idata[group])
    }


def _flatten_draws(values: xr.DataArray) -> Floats:
    """One row for each draw, with the chains concatenated."""
    return (
        values.to_numpy().reshape(values.shape[0] * values.shape[1], -1).astype(float, copy=False)
    )


def _get_variable(dataset: xr.Dataset, name: str) -> xr.DataArray:
    """The variable ``name``; raise if the draws lack it."""
    if name not in dataset.data_vars:
        raise ValueError(
            f"problem needs draws of {name!r}, but idata holds {list(dataset.data_vars)}. Pass the "
            "problem that the draws come from, or none."
        )
    return dataset[name]


def _read_array(dataset: xr.Dataset, name: str, shape: tuple[int, ...]) -> Floats:
    """The draws of a variable that must have this ``shape``, matched by position."""
    values = _get_variable(dataset, name)
    if values.shape[2:] != shape:
        raise ValueError(f"In idata, {name!r} has shape {values.shape[2:]}; problem needs {shape}.")
    return _flatten_draws(values).reshape(-1, *shape)


def _read_function(dataset: xr.Dataset, name: str, nodes: xr.DataArray) -> Floats:
    """A function in node order. ``nodes`` holds each node's index, and NaN outside a mask."""
    nodes, values = store_time_zones(nodes), store_time_zones(_get_variable(dataset, name))
    is_node = ~np.isnan(nodes.to_numpy().ravel())
    if set(values.dims[2:]) != set(nodes.dims):  # a PyMC model may name its dimensions otherwise
        count = int(is_node.sum())
        shape = nodes.shape if is_node.all() else (count,)
        return _read_array(dataset, name, shape).reshape(-1, count)
    values = values.transpose(*SAMPLE_DIMS, *nodes.dims)
    for dim in nodes.dims:
        expected, actual = pd.Index(nodes[dim].to_numpy()), pd.Index(values[dim].to_numpy())
        if not expected.equals(actual):
            if len(actual) != len(expected) or not expected.isin(actual).all():
                raise ValueError(
                    f"In idata, {name!r} has other labels along {dim!r} than the problem's domain. "
                    "Pass the problem that the draws come from."
                )
            values = values.isel({dim: actual.get_indexer(expected)})
    return _flatten_draws(values)[:, is_node]


def _read_states(dataset: xr.Dataset, model: LatentGaussianModel) -> Floats:
    """The states. The errors of noisy readings are NaN if the draws do not include them."""
    size, domain = get_state_size(model.layout), model.domain
    indices = np.arange(domain.size, dtype=float)
    if STATE_NAME in dataset.data_vars:
        states = _read_array(dataset, STATE_NAME, (size,)).copy()
    else:
        states = np.full((dataset.sizes["chain"] * dataset.sizes["draw"], size), np.nan)
    # The labeled variables take precedence, since only they can be checked against the domain.
    for block, entries in model.layout.items():
        if block == FUNCTION and isinstance(domain, DisjointUnion):
            for name in domain.reported_names if STATE_NAME in dataset else domain.domains:
                nodes = domain.label_function(name, indices, {})
                states[:, domain.slices[name]] = _read_function(dataset, name, nodes)
        elif block == FUNCTION or block.kind == "part":
            nodes = domain.label_values(indices)
            states[:, entries] = _read_function(dataset, str(block.name), nodes)
        elif block.kind == "coefficient":
            coefficients = _get_variable(dataset, "coefficients")
            if str(block.name) not in coefficients["coefficient"]:
                raise ValueError(f"idata has no coefficient {block.name!r}, which problem needs.")
            states[:, entries] = _flatten_draws(coefficients.sel(coefficient=str(block.name)))
    if not np.isfinite(states[:, model.layout[FUNCTION]]).all():
        raise ValueError("idata's draws of the function hold NaN or infinity; drop those draws.")
    return states


def _read_components(
    dataset: xr.Dataset, recorded: np.ndarray | None, count: int, seed: int
) -> tuple[Indices, Floats]:
    """Each draw's mixture component, and the components' probabilities."""
    if count == 1 and recorded is None:
        return np.zeros(dataset.sizes["chain"] * dataset.sizes["draw"], np.intp), np.ones(1)
    if recorded is None and CHOICE_NAME not in dataset:
        probabilities = _read_array(dataset, "responsibility", (count,))
        with np.errstate(divide="ignore"):
            indices = draw_row_indices(np.log(probabilities.T), np.random.default_rng(seed))
        return indices, probabilities.mean(axis=0)
    indices = np.ravel(dataset[CHOICE_NAME] if recorded is None else recorded).astype(np.intp)
    # The saved weights are exact or Rao-Blackwellized, so they are better than frequencies.
    weights = np.ravel(dataset.attrs.get("weights", np.bincount(indices, minlength=count)))
    if len(weights) != count:
        raise ValueError(f"idata has {len(weights)} alternatives, but problem has {count}.")
    return indices, weights / weights.sum()
