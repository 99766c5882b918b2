"""From a normal form to the variables of a PyMC model."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size

from bayesq.domains import DisjointUnion, Domain
from bayesq.inference.pymc import parameterization
from bayesq.inference.pymc.builder import ModelBuilder
from bayesq.inference.pymc.mixture import MixtureStructure, estimate_log_integral
from bayesq.inference.pymc.state_variable import add_state_variable, is_warped
from bayesq.model.factors import (
    DensityFactor,
    InequalityConstraints,
    LikelihoodMixture,
    Observations,
)
from bayesq.model.layout import FUNCTION, Layout, get_state_size
from bayesq.model.propriety import describe_impropriety
from bayesq.posterior.state_variables import STATE_DIMENSION, STATE_NAME, is_function_the_state
from bayesq.specification import Problem, checks
from bayesq.specification.compilation import compile_model
from bayesq.specification.expansion import StatementCompiler
from bayesq.specification.statements import And, Statement
from bayesq.symbolic.graphs import Array, Tensor
from bayesq.validation import Indices, require_type


def to_pymc(problem: Problem, *, centered: bool | None = None) -> pm.Model:
    """The problem as an ordinary PyMC model.

    It holds the function ``"f"``, its named parts and ``"coefficients"``, the unknowns, and one
    observed vector for each ``observed`` call. The alternative of an OR is summed out, and the
    posterior mean of ``"responsibility"`` is its probability. All normalizing constants are
    present. The ``idata`` of any belief about the problem holds all of the model's free variables.

    Parameters
    ----------
    problem : Problem
    centered : bool, optional
        Whether PyMC samples the function's own values, or white noise that is transformed to
        them. By default it samples the values where there is no OR and they are well conditioned.

    Examples
    --------
    >>> data = bq.value([0, 2]).observed([1, 3], noise=0.1)
    >>> model = bq.to_pymc(bq.Problem(bq.Grid(x=[0, 1, 2]), bq.independent(2), data))
    >>> model.free_RVs, model.observed_RVs
    ([f], [answers])
    """
    require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
    model = build_unnormalized_model(problem, centered)
    if problem.prior_is_conditioned and describe_impropriety(problem.prior_form) is None:
        log_integral = pt.constant(estimate_log_integral(problem.prior_form), dtype="float64")
        pm.Potential("normaliser", -log_integral, model=model)
    return model


def build_unnormalized_model(
    problem: Problem, centered: bool | None = None, *, for_smc: bool = False
) -> pm.Model:
    """`to_pymc` without the prior's normalizing constant, which may need sampling.

    SMC moves between components by itself and starts from the prior, so ``for_smc`` selects the
    coordinates of `Field`, which whiten the prior.
    """
    latent_model = problem.form
    checks.check_identified(latent_model)
    mixture = MixtureStructure(latent_model)
    if centered is None and is_warped(mixture) and not for_smc:
        centered = False
    add_state = parameterization.add_whitened_state if for_smc else add_state_variable
    if _resolve_centered(mixture, centered):
        add_state = parameterization.add_centered_state
    with pm.Model(model=None) as model:
        variables = ModelBuilder("f", "", latent_model.domain, latent_model.unknowns)
        if not is_function_the_state(latent_model):
            variables.rename_state(STATE_NAME, STATE_DIMENSION, get_state_size(latent_model.layout))
        _add_dependent_variables(variables, mixture, add_state(variables, mixture))
    return model


def Field(
    name: str, domain: Domain, prior: Statement | None, *, centered: bool | None = None
) -> Tensor:
    """A function with this prior, as a variable of the PyMC model that is being written.

    Parameters may be that model's variables. Bounds and answers in ``prior`` condition them too.

    Parameters
    ----------
    name : str
        The variable's name. The names of its parts and helpers start with it.
    domain : Grid, Graph or Points
    prior : statement or None
    centered : bool, optional
        Whether the function is a free variable, or a deterministic function of white noise. By
        default it is free where its density is well conditioned.

    Returns
    -------
    PyTensor variable
        Shaped like the domain; on a masked grid, a vector over the nodes.

    Examples
    --------
    >>> grid = bq.Grid(x=np.linspace(0, 1, 20))
    >>> with pm.Model() as model:
    ...     f = bq.Field("f", grid, bq.matern(sd=pm.HalfNormal("sd"), length=0.3))
    ...     y = pm.Poisson("y", bq.value([0.2, 0.7]).on(grid)(f).exp(), observed=[3, 1])
    >>> model.free_RVs
    [sd, f_white]
    """
    require_type(name, str, "name", '"f"')
    require_type(domain, Domain, "domain", "bq.Grid(x=...)")
    if prior is not None:
        require_type(prior, Statement, "prior", "bq.matern(1, 2)")
    if pm.Model.get_context(error_if_none=False) is None:
        raise TypeError("Field must be called inside 'with pm.Model():'; elsewhere use Problem.")
    leaves = StatementCompiler(domain, 1.0).expand_prior(And(()) if prior is None else prior)
    checks.check_differentiability(leaves, domain)
    latent_model = compile_model(domain, leaves, 1.0)
    checks.check_model(latent_model)
    mixture = MixtureStructure(latent_model)
    centered = _resolve_centered(mixture, centered)
    add_state = (
        parameterization.add_centered_state if centered else parameterization.add_whitened_state
    )
    variables = ModelBuilder(name, f"{name}_", domain, latent_model.unknowns)
    _add_dependent_variables(variables, mixture, add_state(variables, mixture))
    return variables.model[name]


def get_recorded_indices(layout: Layout) -> dict[str, Indices]:
    """The names under which a model records the state, and the entries that each one holds."""
    plural = {"coefficient": "coefficients", "noise": "reading_errors"}
    pieces: dict[str, list[Indices]] = {}
    for block, entries in layout.items():
        name = plural.get(block.kind, str(block.name))
        pieces.setdefault(name, []).append(np.arange(entries.start, entries.stop))
    return {name: np.concatenate(entries) for name, entries in pieces.items()}


def _resolve_centered(mixture: MixtureStructure, centered: bool | None) -> bool:
    """The validated argument ``centered``, or its default."""
    if centered is None:
        return parameterization.is_centered_preferred(mixture)
    if not isinstance(centered, bool):
        raise TypeError(f"centered must be True, False or None, not {centered!r}.")
    if centered and not parameterization.has_centered_form(mixture):
        raise ValueError(
            "centered=True needs a function that has a density of its own, so no exact answers, "
            "singular concepts, named parts, coefficients or noisy readings. Leave centered out."
        )
    return centered


def _add_dependent_variables(
    variables: ModelBuilder, mixture: MixtureStructure, free: parameterization.Parameterization
) -> None:
    """Add the deterministics, observed variables and potentials that depend on the state."""
    state, domain, layout = free.state, mixture.model.domain, mixture.model.layout
    if variables.model.name_for(variables.name) not in variables.model.named_vars:
        recorded = _record_state(variables, layout, state)
        # PyMC reads deterministics from a trace too, where `idata` pads a masked grid with NaN.
        state = recorded if np.prod(domain.shape) == domain.size else state
    if isinstance(domain, DisjointUnion):
        variables.add_named_functions(domain, state)
    factors = [factor for factor in mixture.shared_factors if factor not in free.enforced_factors]
    _add_factors(variables, factors, state, layout)
    _add_mixture_terms(variables, mixture, state, free.log_responsibilities)


def _record_state(variables: ModelBuilder, layout: Layout, state: Tensor) -> Tensor:
    """Add a deterministic for each block of the state, and return their concatenation."""
    entries, pieces = get_recorded_indices(layout), []
    for name, index in entries.items():
        values = state if len(entries) == 1 else state[index]
        if name == "coefficients":
            labels = [str(block.name) for block in layout if block.kind == "coefficient"]
            dim = variables.add_dimension("coefficient", labels)
            pieces.append(variables.add_deterministic(variables.prefix + name, values, dim))
        elif name == "reading_errors":
            pieces.append(variables.add_deterministic(variables.prefix + name, values))
        else:
            full_name = variables.name if name == FUNCTION.name else variables.prefix + name
            pieces.append(variables.add_function(full_name, values))
    if len(pieces) == 1:
        return pieces[0]
    return pt.concatenate(pieces)[np.argsort(np.concatenate(list(entries.values())))]


def _add_factors(
    variables: ModelBuilder, factors: list[DensityFactor], state: Tensor, layout: Layout
) -> None:
    """Add an observed variable for each noisy call, and a potential for each other factor."""
    calls = [factor for factor in factors if isinstance(factor, Observations)]
    is_single = sum(call.noisy is not None for call in calls) == 1
    for default, call in _enumerate_names("answers", calls):
        if (noisy := call.noisy) is not None:
            name = call.name or variables.prefix + ("answers" if is_single else default)
            dim = variables.add_dimension(
                "answer" if name == "answers" else f"{name}_answer", noisy.index
            )
            _add_observed_variable(
                variables, name, noisy, noisy.predictor.build_expression(state, layout), dim
            )
    kinds = {InequalityConstraints: "bound", LikelihoodMixture: "either"}
    others = [factor for factor in factors if not isinstance(factor, Observations)]
    for kind in ("bound", "either", "penalty"):
        for name, factor in _enumerate_names(
            kind, (f for f in others if kinds.get(type(f), "penalty") == kind)
        ):
            variables.add_potential(name, factor.log_terms.build_expression(state, layout).sum())


def _enumerate_names(name: str, items: Iterable[Any]) -> list[tuple[str, Any]]:
    """Each item with ``name``, numbered if there are several."""
    listed = list(items)
    return [(f"{name}_{i}" if len(listed) > 1 else name, item) for i, item in enumerate(listed)]


def _add_observed_variable(
    variables: ModelBuilder, name: str, answers: Observations, inputs: Tensor, dim: str
) -> None:
    """Add the observations as data and as a variable with the device's distribution."""
    measurement, shape = answers.tempered, answers.y.shape
    dtype = "int64" if measurement.device.is_discrete else "float64"
    y = variables.add_data(f"{name}_data", answers.y.astype(dtype), dim)
    draw = measurement.build_distribution(inputs)
    if measurement.location_log_weights is None and measurement.device.has_default_logp:
        draw = variables.bind_hyperparameters(draw)
        draw = draw if draw.ndim == 1 else change_dist_size(draw, shape)
        variables.model.register_rv(draw, name, observed=y, dims=(dim,))
    else:
        logp = partial(measurement.build_log_density, inputs)
        options = {"observed": y, "dims": (dim,), "class_name": type(measurement.device).__name__}
        variables.add_random_variable(name, shape, logp, draw.astype(dtype), answers.y, **options)
    if answers.power != 1:
        extra = (answers.power - 1) * measurement.build_log_density(inputs, y).sum()
        variables.add_potential(f"{name}_temperature", extra)


def _add_mixture_terms(
    variables: ModelBuilder, mixture: MixtureStructure, state: Tensor, log_responsibilities: Array
) -> None:
    """Add the components' own factors and their responsibilities."""
    variables.add_potential(
        "own_factors", mixture.build_log_own_factor(state, log_responsibilities)
    )
    if (latent_model := mixture.model).size > 1:
        dim = variables.add_dimension("alternative", [str(label) for label in latent_model.labels])
        log_odds = pt.as_tensor(log_responsibilities + mixture.build_component_log_factors(state))
        responsibilities = pt.special.softmax(log_odds, axis=0)
        variables.add_deterministic(f"{variables.prefix}responsibility", responsibilities, dim)
