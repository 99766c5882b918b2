"""Export of a posterior to ArviZ's DataTree schema."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesq.domains import DisjointUnion
from bayesq.likelihoods.devices import Censored
from bayesq.model.factors import Observations
from bayesq.model.functional import Functional
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.model.layout import FUNCTION, Layout
from bayesq.posterior import state_variables
from bayesq.posterior.base import Posterior
from bayesq.posterior.draws import Draws, check_draws_size
from bayesq.posterior.labeling import build_sample_coords
from bayesq.posterior.log_prior import compute_log_prior
from bayesq.posterior.observations import (
    compute_log_likelihood,
    draw_replicates,
    list_noisy_observations,
)
from bayesq.serialization import store_time_zones
from bayesq.specification import Problem
from bayesq.symbolic.graphs import is_symbolic
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Mask

type Coords = dict[str, Any]

# Derived groups are computed in blocks of draws. A block's temporaries are up to ten times its
# size, so this many blocks keep them below the size of the result.
_BLOCK_COUNT, _MIN_BLOCK_ELEMENTS = 16, 100_000
_MAX_INTEGER = 2.0**63


def build_inference_data(
    posterior: Posterior, problem: Problem, method: str, prior_of: Problem | None = None
) -> xr.DataTree:
    """See `Belief.idata`. With ``prior_of``, the draws are from the prior of that problem."""
    draws, coords = posterior.draw_states(), build_sample_coords(posterior.shape)
    stats = {"alternative": draws.component_indices} | posterior.sample_stats
    variables = _label_state(draws, problem.form, posterior.layout, coords)
    statistics = xr.Dataset({name: _label_draws(values, coords) for name, values in stats.items()})
    if prior_of is not None:
        groups = {"prior": variables, "sample_stats_prior": statistics}
        groups |= _build_data_groups(posterior, draws, prior_of, "prior_predictive")
    else:
        groups = {"posterior": variables, "sample_stats": statistics}
        groups |= _build_data_groups(posterior, draws, problem, "posterior_predictive")
        groups |= _build_density_groups(posterior, draws, problem)
    attrs = {"inference_library": "bayesq", "method": method, "seed": posterior.seed}
    weights = np.exp(posterior.log_weights)
    attrs["weights"] = weights if len(weights) > 1 else 1.0  # netCDF reads one entry as a scalar
    return xr.DataTree.from_dict(
        {name: store_time_zones(data).assign_attrs(attrs) for name, data in groups.items()}
    )


def build_parameter_dataset(posterior: Posterior) -> xr.Dataset:
    """The draws of the hyperparameters and coefficients; empty if there are none."""
    blocks = [block for block in posterior.layout if block.kind == "coefficient"]
    if not (blocks or posterior.hyperparameter_draws):
        return xr.Dataset()
    identity = Matrix.build_identity(len(blocks)).csr
    terms = {block: identity[:, [index]] for index, block in enumerate(blocks)}
    draws = posterior.draw_functional(Functional(terms, np.zeros(len(blocks))))
    names = [str(block.name) for block in blocks]
    return xr.Dataset(_label_parameters(draws, names, build_sample_coords(posterior.shape)))


def build_state_dataset(posterior: Posterior, problem: Problem) -> xr.Dataset:
    """The ``posterior`` group of `build_inference_data` alone."""
    coords = build_sample_coords(posterior.shape)
    return _label_state(posterior.draw_states(), problem.form, posterior.layout, coords)


def _label_state(
    draws: Draws, model: LatentGaussianModel, layout: Layout, coords: Coords
) -> xr.Dataset:
    """The functions, parts, coefficients and hyperparameters of ``draws``."""
    x = draws.x.reshape(*map(len, coords.values()), -1)
    variables = {
        block.name: model.domain.label_values(x[..., entries], coords)
        for block, entries in layout.items()
        if block == FUNCTION or block.kind == "part"
    }
    if isinstance(union := model.domain, DisjointUnion):
        del variables[FUNCTION.name]
        functions = x[..., layout[FUNCTION]]
        variables |= {n: union.label_function(n, functions, coords) for n in union.reported_names}
    starts = {str(b.name): e.start for b, e in model.layout.items() if b.kind == "coefficient"}
    coefficients = replace(draws, x=draws.x[:, list(starts.values())])
    variables |= _label_parameters(coefficients, list(starts), coords)
    # The other free variables of the model of `to_pymc`.
    if not state_variables.is_function_the_state(model):
        entries = {state_variables.STATE_DIMENSION: np.arange(x.shape[-1])}
        variables[state_variables.STATE_NAME] = xr.DataArray(x, coords | entries)
    if not state_variables.has_evident_common_density(model):
        variables[state_variables.CHOICE_NAME] = _label_draws(draws.component_indices, coords)
    return xr.Dataset(variables)


def _label_parameters(draws: Draws, names: list[str], coords: Coords) -> dict[Any, xr.DataArray]:
    """The hyperparameters, and ``draws.x`` as the coefficients with these ``names``."""
    variables = {
        name: _label_draws(draws.broadcast_hyperparameter(name), coords, name)
        for name in draws.hyperparameters
    }
    if names:
        values = draws.x.reshape(*map(len, coords.values()), -1)
        variables["coefficients"] = xr.DataArray(values, coords | {"coefficient": names})
    return variables


def _build_data_groups(
    posterior: Posterior, draws: Draws, problem: Problem, predictive_name: str
) -> dict[str, xr.Dataset]:
    """The observed, predictive and constant groups, where there are observations."""
    observations = [each for each in problem.answers if len(each.y)]
    groups: dict[str, xr.Dataset] = {}
    constants: dict[Any, Any] = {}
    # ArviZ pairs each observation with its log-likelihood, and a noise-free one has none.
    if predictive_name == "posterior_predictive" and (noisy := list_noisy_observations(problem)):
        if len(exact := np.concatenate([each.y[each.is_exact] for each in observations])):
            constants["exact_answers"] = "exact_answer", exact
        observations = noisy
    if not observations:
        return groups
    y, rng = np.concatenate([each.y for each in observations]), posterior.create_rng("readings")
    replicates = _map_blocks(
        lambda block: np.hstack(draw_replicates(observations, block, posterior.layout, rng)),
        draws,
        observations,
    )
    coords = build_sample_coords(posterior.shape)
    for name, values, leading in [("observed_data", y, {}), (predictive_name, replicates, coords)]:
        variables = _label_observations(values, observations, problem, leading, as_counts=True)
        groups[name] = xr.Dataset(variables)
    # ArviZ's survival and regression plots read the event indicator and the covariates from here.
    if not (is_event := np.concatenate(list(map(_find_events, observations)))).all():
        constants |= _label_observations(is_event.astype(np.int8), observations, problem, {})
    joint = next(iter(groups["observed_data"].values()))
    positions = joint.reset_coords(drop=False).drop_vars(str(joint.name))
    constant_data = positions.rename({name: f"answer_{name}" for name in positions}).assign(
        constants
    )
    return groups | ({"constant_data": constant_data} if constant_data else {})


def _find_events(observations: Observations) -> Mask:
    """Which observations are not known to be right-censored."""
    device = observations.measurement.device
    upper = device.bounds[1] if isinstance(device, Censored) else np.inf
    return observations.y < (np.inf if is_symbolic(upper) else upper)


def _build_density_groups(
    posterior: Posterior, draws: Draws, problem: Problem
) -> dict[str, xr.Dataset]:
    """The ``log_likelihood`` and ``log_prior`` groups, where those densities exist."""
    groups, coords = {}, build_sample_coords(posterior.shape)
    observations, layout = list_noisy_observations(problem), posterior.layout
    terms = _map_blocks(lambda b: compute_log_likelihood(problem, b, layout), draws, observations)
    if terms.shape[1]:
        (name, joint), *named = _label_observations(terms, observations, problem, coords).items()
        # Named calls repeat terms of the joint variable. As coordinates they can be selected by
        # name, while ArviZ's defaults still find one variable and count each term once.
        groups["log_likelihood"] = xr.Dataset({name: joint}, coords=dict(named))
    if densities := compute_log_prior(problem, draws):
        groups["log_prior"] = xr.Dataset({n: _label_draws(v, coords) for n, v in densities.items()})
    return groups


def _map_blocks(
    function: Callable[[Draws], Floats], draws: Draws, observations: list[Observations]
) -> Floats:
    """``function`` of all draws, evaluated in blocks."""
    check_draws_size(len(draws), sum(len(each.y) for each in observations))
    width = draws.x.shape[1] + sum(each.predictor.size for each in observations)
    step = max(len(draws) // _BLOCK_COUNT, _MIN_BLOCK_ELEMENTS // width, 2)
    blocks = (draws.select_rows(slice(start, start + step)) for start in range(0, len(draws), step))
    return Draws.collect_blocks((replace(b, x=function(b)) for b in blocks), len(draws)).x


def _label_observations(
    values: Floats,
    observations: list[Observations],
    problem: Problem,
    coords: Coords,
    as_counts: bool = False,
) -> dict[str, xr.DataArray]:
    """All observations as one variable, followed by one for each named call."""
    values = values.reshape(*map(len, coords.values()), -1)

    def label_piece(piece: Floats, calls: list[Observations], prefix: str) -> xr.DataArray:
        is_discrete = as_counts and all(call.measurement.device.is_discrete for call in calls)
        if is_discrete and max(piece.max(), -piece.min()) < _MAX_INTEGER:
            piece = piece.astype(np.int64)
        entries = build_observation_coords(calls, piece.shape[-1], prefix)
        return xr.DataArray(piece, coords | entries, (*coords, f"{prefix}answer"))

    is_single = len(problem.data_factors) == len(problem.answers) == 1
    joint_name = (problem.answers[0].name if is_single else None) or "answers"
    variables = {joint_name: label_piece(values, observations, "")}
    ends = np.cumsum([len(each.y) for each in observations])
    for each, piece in zip(observations, np.split(values, ends, axis=-1), strict=False):
        if each.name is not None and each.name not in variables:
            variables[each.name] = label_piece(piece, [each], f"{each.name}_")
    return variables


def build_observation_coords(calls: list[Observations], size: int, prefix: str = "") -> Coords:
    """The index of ``size`` entries, and the positions of those that have one."""
    dimension = f"{prefix}answer"
    tables = [pd.DataFrame(c.functional.labels.coords, index=range(len(c.y))) for c in calls]
    table = pd.concat(tables or [pd.DataFrame()], ignore_index=True).reindex(range(size))
    coords: Coords = {dimension: np.arange(size)}
    for name, column in table.items():
        if isinstance(column.dtype, pd.DatetimeTZDtype):  # netCDF has no time zones
            column = column.dt.tz_convert(None)
        is_text = column.dtype.kind not in "biufM"
        labels = column.fillna("").to_numpy(str) if is_text else column.to_numpy()
        coords.setdefault(f"{prefix}{name}", (dimension, labels))
    return coords


def _label_draws(values: np.ndarray, coords: Coords, name: str = "") -> xr.DataArray:
    """``values`` with its first axis split into chains and draws."""
    own = {f"{name}_dim_{i}": np.arange(length) for i, length in enumerate(values.shape[1:])}
    return xr.DataArray(values.reshape(*map(len, coords.values()), *values.shape[1:]), coords | own)
