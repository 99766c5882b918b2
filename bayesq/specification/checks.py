"""Validation of a compiled problem. Each error names the cause and the remedy."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from pytensor.graph.traversal import ancestors

from bayesq.domains import DisjointUnion, Domain
from bayesq.domains.positions import RESERVED_NAMES
from bayesq.errors import ImproperDistributionError
from bayesq.likelihoods.devices import Device
from bayesq.model.factors import InequalityConstraints, Observations, flatten_factors
from bayesq.model.functional import Functional
from bayesq.model.latent_gaussian import ComponentGroup, LatentGaussianModel
from bayesq.model.layout import FUNCTION, get_state_size, list_block_names
from bayesq.model.log_concavity import identify_link
from bayesq.model.measurement import check_range
from bayesq.model.null_space import describe_null_space
from bayesq.specification.expansion import Component
from bayesq.specification.function_priors import FunctionPriors
from bayesq.specification.gaussian_prior import count_derivatives
from bayesq.specification.statements import And, Statement
from bayesq.symbolic.graphs import Array, is_symbolic
from bayesq.symbolic.unknowns import (
    find_random_parameters,
    find_unknowns,
    get_prior,
    is_data,
    is_distribution,
)
from bayesq.validation import Indices

_MAX_PARAMETER = 1e100  # its square and the square of its reciprocal are finite


def check_model(form: LatentGaussianModel) -> None:
    """Raise for errors of specification, which are independent of the amount of data."""
    _check_names(form)
    first = form.groups[0].prior.null_space
    for group in form.groups:
        if not group.prior.null_space.is_equal(first):
            raise ValueError(
                "The alternatives of an OR leave different directions flat, so they have no odds "
                "against each other. Use the same smooth(order=...) in all of them, or make each "
                "proper, as with matern(...) or & independent(sd)."
            )
        if any(group.normalizers) and first.size:
            _check_normalizable(group)
        for factor in flatten_factors(group.factors):
            factor.predictor.build_matrix(form.layout)  # names a coefficient that does not exist
            if isinstance(factor, Observations):
                _check_device_range(factor, group)


def check_identified(form: LatentGaussianModel) -> None:
    """Raise if the density has an infinite integral along a direction of the prior's null space."""
    for group in form.groups:
        if group.unidentified_space.size:
            directions = describe_null_space(group.unidentified_space, form.domain)
            raise ImproperDistributionError(
                f"The prior leaves {directions} free (a flat direction), and no answer identifies "
                "it, so the posterior is improper. Add answers that do, use a proper concept such "
                "as matern(...), or join one by &."
            )


def check_differentiability(components: Sequence[Component], domain: Domain) -> None:
    """Raise for a bound on a derivative that does not exist under the prior."""
    for component in components:
        for factor in flatten_factors(component.factors):
            if isinstance(factor, InequalityConstraints) and factor.functional.order:
                for concepts, own in _list_constrained_priors(component, factor, domain):
                    _check_order(factor.functional.order, concepts, own)


def _list_constrained_priors(
    component: Component, bound: InequalityConstraints, domain: Domain
) -> list[tuple[Statement, Domain]]:
    """The concepts and the domain of each function on which ``bound`` depends."""
    functions = component.concepts[0] if len(component.concepts) == 1 else None
    if not isinstance(functions, FunctionPriors):
        return [(And(component.concepts), domain)]
    nodes = bound.functional.terms[FUNCTION].indices
    pairs = zip(functions.priors, functions.list_embeddings(domain), strict=True)
    used = [(prior, each.domain) for prior, each in pairs if np.isin(each.nodes, nodes).any()]
    # In a question about several functions, the order may be that of any one of them.
    return used if len(used) == 1 else []


def _check_order(order: int, concepts: Statement, domain: Domain) -> None:
    """Raise unless functions under ``concepts`` have a derivative of this ``order``."""
    available = count_derivatives(concepts, domain)
    if available is not None and order > available:
        smoother = f"smooth(order={order + domain.ndim // 2 + 1}, ...)"
        if domain.ndim == 1 and order < 3:
            smoother += f" or matern(..., nu={order + 0.5})"
        raise ValueError(
            f"A bound on derivative {order} needs a function that has it, but the concept is "
            f"too rough: the result would change with the grid. Use {smoother}."
        )


def check_no_model_variables(form: LatentGaussianModel) -> None:
    """Raise for parameters that are PyMC random variables or mutable shared variables."""
    if any(map(is_data, ancestors(form.symbolic))):
        raise ValueError(
            "A parameter is pm.Data or a shared variable, but a Problem cannot change. Pass its "
            ".get_value(); inside your own pm.Model use bq.Field."
        )
    parents = [each for u in form.unknowns for each in find_random_parameters(get_prior(u))]
    if parents or any(map(is_distribution, ancestors(form.symbolic))):
        raise ValueError(
            "A parameter is a PyMC random variable. In a Problem write bq.unknown(name, "
            "pm.X.dist(...)); inside your own pm.Model use bq.Field."
        )


def _check_names(form: LatentGaussianModel) -> None:
    """Raise for a name that is repeated, reserved, or invalid in netCDF."""
    answers = {
        f
        for group in form.groups
        for f in flatten_factors(group.factors)
        if isinstance(f, Observations)
    }
    functions = form.domain.domains if isinstance(form.domain, DisjointUnion) else {}
    dims = {dim for domain in (form.domain, *functions.values()) for dim in domain.dims}
    names = Counter(
        [
            *(name for name in functions if name != FUNCTION.name and name not in dims),
            *(unknown.name for unknown in form.unknowns),
            *(each.name for each in answers if each.name is not None),
            *list_block_names(form.layout, "part"),
        ]
    )
    for name, count in names.items():
        if count > 1:
            raise ValueError(
                f"Two unknowns, functions, parts or observed calls are named {name!r}. Rename one, "
                "or make an unknown once and use that variable in both places."
            )
        if not name or name in RESERVED_NAMES or name in dims or "/" in str(name):
            raise ValueError(
                f"The name {name!r} is taken by an axis or by bayesq's results, is empty, or "
                "contains a '/'; choose another."
            )


def _check_normalizable(group: ComponentGroup) -> None:
    """Raise if an alternative that must be normalized as a whole is improper."""
    for inner in (g for forms in group.normalizers for form in forms for g in form.groups):
        if inner.unidentified_space.size:
            directions = describe_null_space(inner.unidentified_space, inner.prior.domain)
            raise ImproperDistributionError(
                "An alternative that holds a bound or an answer is normalized as a whole, but "
                f"this one is improper: {directions} stays free. Use a proper concept such as "
                "matern(...), or move the bound out of the OR."
            )


def _find_selected_nodes(functional: Functional) -> Indices | None:
    """The node of each entry, if every entry is the function's value at a node."""
    if not functional.is_linear or set(functional.terms) != {FUNCTION} or functional.offset.any():
        return None
    matrix = functional.terms[FUNCTION]
    is_selection = (np.diff(matrix.indptr) == 1).all() and (matrix.data == 1).all()
    return matrix.indices if is_selection else None


def _check_device_range(answers: Observations, group: ComponentGroup) -> None:
    """Evaluate the question on large states of both signs, clipped to any bounds on the nodes."""
    measurement, functional, layout = answers.measurement, answers.predictor, group.prior.layout
    if measurement.device.range == (-np.inf, np.inf) and not measurement.placeholders:
        return
    if not measurement.placeholders and _has_safe_link(answers):
        return
    patterns = np.sin(np.outer(np.arange(4), np.arange(get_state_size(layout))) + 1)
    states = np.concatenate([size * patterns for size in (-1e6, -20, -1, 1, 20, 1e6)])
    for bound in group.hard_bounds:
        nodes = _find_selected_nodes(bound.functional)
        if nodes is not None and not is_symbolic(bound.lower, bound.upper):
            states[:, nodes] = np.clip(states[:, nodes], bound.lower, bound.upper)
    inside = (
        []
        if functional.is_linear
        else find_unknowns([functional.build_graph()[1]], with_parents=False)
    )
    values = {u.name: np.full((len(states), *u.type.shape), 0.5) for u in inside}
    with np.errstate(over="ignore"):
        inputs = functional.evaluate_states(states, layout, values).round(12)
    q, device = measurement.bind_parameters(inputs)
    check_range(q, measurement.device)
    if measurement.placeholders:
        _check_parameter_ranges(device)


def _has_safe_link(answers: Observations) -> bool:
    """Whether the link's range lies within the device's, which spares evaluating every row."""
    low, high = answers.measurement.device.range
    link_high = {"exp": np.inf, "sigmoid": 1}.get(identify_link(answers.functional) or "")
    return link_high is not None and low <= 0 and link_high <= high


def _check_parameter_ranges(device: Device) -> None:
    """Validate a device whose parameters hold the values of their questions at extreme states."""

    def clip_to_floats(_: str, value: Array) -> Array:
        # An exponential underflows to zero and overflows at those states.
        if is_symbolic(value) or value.ndim < 2:
            return value
        bounded = np.clip(np.nan_to_num(value), -_MAX_PARAMETER, _MAX_PARAMETER)
        return np.where(bounded == 0, 1 / _MAX_PARAMETER, bounded)

    try:
        device.map_parameters(clip_to_floats)
    except ValueError as error:
        raise ValueError(
            f"A parameter of {type(device).__name__} is a question that could leave its range: "
            f"{str(error).split('. ')[0].rstrip('.')}. Apply .exp() to a scale or rate, and "
            ".sigmoid() to a probability."
        ) from error
