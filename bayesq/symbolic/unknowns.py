"""Expressions of unknowns: their variables, their validation as parameters, and their values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors, graph_inputs, toposort, walk
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from bayesq.lazy_imports import pm
from bayesq.symbolic.graphs import Array, Tensor, add_batch_axis, compile_graph, is_symbolic
from bayesq.validation import Floats, as_floats, as_positive, as_table

type HyperparameterDraws = Mapping[str, Floats]  # name -> array with the draws on its first axis

_SIGN_CHECK_DRAWS = 500  # they detect a probability of 1% of negative values 99 times in 100
_NONNEGATIVE = (scalar.Exp, scalar.Softplus, scalar.Sigmoid, scalar.Abs, scalar.Sqr)
_SIGN_PRESERVING = (scalar.Add, scalar.Mul, scalar.TrueDiv, scalar.Sqrt, scalar.Cast)


def is_distribution(value: Any) -> bool:
    """Whether ``value`` is a PyMC random variable."""
    owner = value.owner if is_symbolic(value) else None
    if owner is None or not isinstance(owner.op, RandomVariable | OpFromGraph):
        return False
    return isinstance(owner.op, RandomVariable | pm.SymbolicRandomVariable)


def is_data(variable: Tensor) -> bool:
    """Whether it is ``pm.Data``, or another array that can be set later."""
    return isinstance(variable, SharedVariable) and isinstance(variable.type, pt.TensorType)


def get_prior(variable: Tensor) -> Tensor | None:
    """The distribution of an unknown; None for any other variable."""
    return getattr(variable.tag, "bayesq_prior", None)


def is_model_variable(variable: Tensor) -> bool:
    """Whether a distribution was registered in a PyMC model, which names it."""
    return variable.name is not None and hasattr(variable, "str_repr")


def is_flat(distribution: Tensor) -> bool:
    """Whether a distribution is flat, or is a restriction of a flat one."""
    op, operands = distribution.owner.op, distribution.owner.inputs
    if isinstance(op, pm.Flat | pm.HalfFlat):
        return True
    parameters = find_random_parameters(distribution)
    components = [each for each in operands if _is_random(each) and each not in parameters]
    return any(map(is_flat, components))


def has_flat_prior(variable: Tensor) -> bool:
    """Whether this is an unknown whose prior cannot be normalized."""
    prior = get_prior(variable)
    return prior is not None and is_flat(prior)


def get_default_transform(distribution: Tensor) -> Any:
    """The transform under which PyMC samples a distribution, or None."""
    return pm.distributions.transforms._default_transform(distribution.owner.op, distribution)


def get_model_transform(variable: Tensor) -> Any:
    """The transform that the current PyMC model adds to a variable's default one, or None."""
    model = pm.Model.get_context(error_if_none=False)
    transform = None if model is None else model.rvs_to_transforms.get(variable)
    default = get_default_transform(variable)
    chained = pm.distributions.transforms.ChainedTransform
    if default is not None and transform is not None and type(transform) is chained:
        return transform.transform_list[-1]
    return None if type(transform) is type(default) else transform


def find_random_parameters(distribution: Tensor) -> list[Tensor]:
    """The distributions that its parameters depend on, as opposed to a mixture's components."""
    candidates = [v for v in ancestors(distribution.owner.inputs) if _is_random(v)]
    if not candidates:
        return []

    def get_operands(variable: Tensor) -> list[Tensor]:
        """The inputs of its node, except behind distributions and shapes."""
        node = variable.owner
        is_leaf = node is None or _is_random(variable) or isinstance(node.op, Shape | Shape_i)
        return [] if is_leaf else node.inputs

    # The density reads the parameters. It may hold clones, which keep their random generators.
    try:
        roots = [pm.logp(distribution, distribution.type(), warn_rvs=False)]
    except NotImplementedError:  # PyMC derives the density of a CustomDist for fixed parameters
        nodes = [each.owner for each in (distribution, *candidates)]
        roots = [v for n in nodes if getattr(n.op, "inline_logprob", False) for v in n.inputs]
    used = {_get_generators(v) for v in walk(roots, get_operands) if _is_random(v)}
    return [each for each in candidates if _get_generators(each) in used]


def _is_random(variable: Tensor) -> bool:
    """Whether it is a draw of a distribution, and not the updated generator."""
    return is_distribution(variable) and isinstance(variable.type, pt.TensorType)


def _get_generators(distribution: Tensor) -> frozenset[Tensor]:
    """The random generators that a distribution depends on."""
    roots = graph_inputs([distribution])
    return frozenset(v for v in roots if isinstance(v, SharedVariable) and not is_data(v))


def clone_prior(unknown: Tensor, parents: Mapping[Tensor, Tensor]) -> Tensor:
    """An unknown's prior with its own random generator, since one ``dist`` may serve several."""
    (prior,) = substitute_variables([get_prior(unknown)], parents)
    return expand_distribution(prior, ())


def expand_distribution(distribution: Tensor, size: tuple[int, ...]) -> Tensor:
    """Independent copies along new leading axes of that ``size``, with a new random generator."""
    return pm.distributions.shape_utils.change_dist_size(distribution, size, expand=True)


def draw_prior_values(expressions: Sequence[Tensor], count: int) -> list[Floats]:
    """Joint prior draws with a fixed seed, for checks. Standard normals replace flat priors."""
    variables: dict[Tensor, Tensor] = {}
    for each in find_unknowns(expressions):
        variables[each] = each.type.filter_variable(clone_prior(each, variables))
    graphs = substitute_variables(expressions, variables)
    proper = {
        v: (pm.Normal if isinstance(v.owner.op, pm.Flat) else pm.HalfNormal).dist(size=v.shape)
        for v in ancestors(graphs)
        if _is_random(v) and isinstance(v.owner.op, pm.Flat | pm.HalfFlat)
    }
    with np.errstate(all="ignore"):
        draws = pm.draw(substitute_variables(graphs, proper), count, 0, mode="FAST_COMPILE")
    return list(draws)


def find_unknowns(values: Iterable[Any], *, with_parents: bool = True) -> list[Tensor]:
    """The unknowns that ``values`` depend on, each after those that its prior depends on."""
    found: dict[Tensor, None] = {}
    roots = ancestors([value for value in values if is_symbolic(value)])
    for variable in sorted((v for v in roots if get_prior(v) is not None), key=lambda v: v.name):
        if with_parents:
            found.update(dict.fromkeys(find_unknowns([get_prior(variable)])))
        found[variable] = None
    return list(found)


def is_constant(value: Tensor) -> bool:
    """Whether an expression is made of constants alone."""
    return all(isinstance(root, Constant) for root in graph_inputs([value]))


def convert_parameter(value: Any, name: str, *, positive: bool = False, **allowed: bool) -> Array:
    """Numbers as a float array, and expressions of unknowns as one tensor."""
    if isinstance(value, list | tuple) and is_symbolic(*value):
        value = pt.stack([convert_parameter(v, name, positive=positive, **allowed) for v in value])
    if is_symbolic(value) and is_constant(value):
        value = evaluate_graph(value)
    if not is_symbolic(value):
        return (as_positive if positive else as_floats)(value, name, **allowed)
    if positive and _has_negative_support(value):
        variables = [v for v in ancestors([value]) if _get_distribution(v) is not None]
        names = " and ".join(sorted(repr(v.name) for v in variables if v.name))
        raise ValueError(
            f"{name} must be positive, but the prior of {names or 'its distribution'} allows "
            "negative values of it. Use pm.HalfNormal or pm.LogNormal, or pass its .exp()."
        )
    return value.astype("float64")


def convert_entries(value: Any, name: str, **allowed: bool) -> Array:
    """Like `convert_parameter`, for one number or one for each entry of a question."""
    return as_table(value, name, convert_parameter, **allowed)


def convert_scalar(value: Any, name: str, *, positive: bool = True, **allowed: bool) -> Array:
    """Like `convert_parameter`, for one number."""
    parameter = convert_parameter(value, name, positive=positive, **allowed)
    if any(length != 1 for length in get_static_shape(parameter)):
        raise ValueError(f"{name} must be one number, but has shape {get_static_shape(parameter)}.")
    return parameter.squeeze() if is_symbolic(parameter) else parameter.item()


def convert_length(value: Any, name: str) -> Any:
    """A positive distance along an axis; timedeltas wait for the domain's unit."""
    if isinstance(value, Mapping):
        return {axis: convert_length(each, name) for axis, each in value.items()}
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, timedelta | np.timedelta64 | str) for item in items):
        return value
    return convert_entries(value, name, positive=True)


def get_static_shape(value: Array) -> tuple[int | None, ...]:
    """The shape of an array, as far as it is known before any evaluation."""
    return value.type.shape if is_symbolic(value) else np.shape(value)


def _has_negative_support(value: Tensor) -> bool:
    """Whether an unknown has a density just below zero, or an expression has negative draws."""
    if _is_nonnegative(value):
        return False
    if (prior := get_prior(value)) is not None and not find_random_parameters(prior):
        parents = find_unknowns([prior], with_parents=False)
        probe, values = value.type(), np.full((1, *value.type.shape), -1e-100)
        centers = zip(parents, evaluate_at_support_point(parents), strict=True)
        logp = pm.logp(prior, probe, warn_rvs=False)
        given = {parent.name: center[None] for parent, center in centers}
        if np.isfinite(evaluate_graph(logp, {probe: values}, given)).any():
            return True
    variables = list(ancestors([value]))
    has_free_inputs = any(
        v.owner is None and not isinstance(v, Constant | SharedVariable) and get_prior(v) is None
        for v in variables
    )
    # Draws would ignore a transform that restricts a variable of the user's model.
    if has_free_inputs or any(get_model_transform(v) for v in variables if _is_random(v)):
        return False
    return bool((draw_prior_values([value], _SIGN_CHECK_DRAWS)[0] < 0).any())


def can_exceed_one(value: Any) -> bool:
    """Whether ``value`` is an expression of unknowns whose prior allows values above 1."""
    if not find_unknowns([value]):
        return False
    prior = get_prior(value)
    is_probability = (
        prior is not None and get_default_transform(prior) is pm.distributions.transforms.logodds
    )
    return not is_probability and _has_negative_support(1 - value)


def _is_nonnegative(value: Tensor) -> bool:
    """Whether the graph proves it, which spares the usual scales their draws."""
    if (distribution := _get_distribution(value)) is not None:
        transforms = pm.distributions.transforms
        return get_default_transform(distribution) in (transforms.log, transforms.logodds)
    if value.owner is None:
        return isinstance(value, Constant) and bool((value.data >= 0).all())
    op, operands = getattr(value.owner.op, "scalar_op", value.owner.op), value.owner.inputs
    if isinstance(op, DimShuffle | Subtensor | AdvancedSubtensor | scalar.Pow):
        return _is_nonnegative(operands[0])
    if isinstance(op, _SIGN_PRESERVING):
        return all(map(_is_nonnegative, operands))
    return isinstance(op, _NONNEGATIVE)


def substitute_variables(
    expressions: Sequence[Array], values: Mapping[Tensor, Tensor]
) -> list[Array]:
    """The expressions with variables replaced by ``values``; plain arrays pass through.

    PyTensor's ``graph_replace`` gives the same result, but builds a `FunctionGraph` for it.
    """
    replacements = dict(values)
    for node in toposort([each for each in expressions if is_symbolic(each)], blockers=values):
        if any(variable in replacements for variable in node.inputs):
            clone = node.clone()
            clone.inputs = [
                v.type.filter_variable(values[v]) if v in values else replacements.get(v, v)
                for v in node.inputs
            ]
            replacements.update(zip(node.outputs, clone.outputs, strict=True))
    replacements |= {
        v: v.type.filter_variable(values[v])
        for v in values.keys() & filter(is_symbolic, expressions)
    }
    return [replacements.get(each, each) if is_symbolic(each) else each for each in expressions]


def build_support_point(distribution: Tensor) -> Tensor:
    """PyMC's support point, moved where it is in a tail or outside a `Truncated` interval."""
    point = pm.distributions.distribution.support_point(distribution)
    if isinstance(distribution.owner.op, pm.LogNormal):
        # The log of the mean is sigma / 2 sds above that of the median.
        mu, sigma = distribution.owner.op.dist_params(distribution.owner)
        return pt.switch(sigma > 2, pt.exp(mu), point)
    if not isinstance(distribution.owner.op, pm.Truncated) or not point.dtype.startswith("float"):
        return point
    transform, parameters = get_default_transform(distribution), distribution.owner.inputs
    free = transform.forward(point, *parameters)
    center = transform.backward(pt.zeros_like(free), *parameters)
    return pt.switch(pt.isinf(free) | pt.isnan(free), center, point)


def evaluate_at_support_point(arrays: Sequence[Array]) -> list[Floats]:
    """The arrays with each unknown or random variable at its distribution's support point."""
    graphs = [array for array in arrays if is_symbolic(array)]
    if not graphs:
        return list(arrays)
    while random_variables := [v for v in ancestors(graphs) if _get_distribution(v) is not None]:
        support_points = {
            v: build_support_point(_get_distribution(v)).astype(v.dtype) for v in random_variables
        }
        graphs = substitute_variables(
            graphs, {v: v.type.filter_variable(c) for v, c in support_points.items()}
        )
    with np.errstate(all="ignore"):
        values = iter(compile_graph([], graphs, native=False)())
    return [next(values) if is_symbolic(array) else array for array in arrays]


def _get_distribution(variable: Tensor) -> Tensor | None:
    """A random variable itself, the prior of an unknown, or None."""
    return variable if _is_random(variable) else get_prior(variable)


def _collect_input_values(
    output: Tensor, inputs: Mapping[Tensor, Floats], unknowns: HyperparameterDraws | None
) -> dict[Tensor, Floats]:
    """``inputs``, followed by the draws of the unknowns that ``output`` depends on."""
    values = dict(inputs)
    for variable in find_unknowns([output], with_parents=False):
        if unknowns is None or variable.name not in unknowns:
            raise ValueError(
                f"Unknown {variable.name!r} is not part of the problem, so it has no value here. "
                "Use a number, or an unknown that the problem's prior or data hold."
            )
        values[variable] = unknowns[variable.name]
    return values


def _list_batch_lengths(
    values: Mapping[Tensor, Floats], unknowns: HyperparameterDraws | None
) -> tuple[int | None, ...]:
    """One value stands for all draws, and PyTensor broadcasts only axes of static length one."""
    return tuple(
        1 if len(x) == 1 and v.name in (unknowns or ()) else None for v, x in values.items()
    )


def build_batched_graph(
    output: Tensor, inputs: Mapping[Tensor, Floats], unknowns: HyperparameterDraws | None
) -> tuple[list[Tensor], Tensor, list[Floats]]:
    """``output`` over a leading axis of draws: its inputs, its graph and their values."""
    values = _collect_input_values(output, inputs, unknowns)
    lengths = _list_batch_lengths(values, unknowns)
    variables, (graph,) = add_batch_axis(list(values), [output], lengths)
    return variables, graph, [np.asarray(value, float) for value in values.values()]


def evaluate_graph(
    output: Tensor,
    inputs: Mapping[Tensor, Floats] | None = None,
    unknowns: HyperparameterDraws | None = None,
) -> Floats:
    """An expression for each draw of its inputs and unknowns, by NumPy and with no compiling."""
    values = _collect_input_values(output, inputs or {}, unknowns)
    lengths = _list_batch_lengths(values, unknowns)
    function = compile_graph(list(values), [output], native=False, batch_lengths=lengths)
    return function(*(np.asarray(value, float) for value in values.values()))[0]


def build_batch_function(
    output: Tensor, inputs: list[Tensor], unknowns: HyperparameterDraws | None = None
) -> Callable[..., Floats]:
    """`evaluate_graph`, prepared for many calls with rows of the vectors ``inputs``."""
    values = _collect_input_values(output, dict.fromkeys(inputs, np.zeros(0)), unknowns)
    lengths, draws = _list_batch_lengths(values, unknowns), list(values.values())[len(inputs) :]
    function = compile_graph(list(values), [output], native=False, batch_lengths=lengths)
    return lambda *rows: function(*(np.asarray(each, float) for each in (*rows, *draws)))[0]


def draw_expression(
    output: Tensor,
    inputs: Mapping[Tensor, Floats],
    unknowns: HyperparameterDraws | None,
    rng: np.random.Generator,
) -> Floats:
    """An independent draw of a random expression for each draw of its inputs and unknowns."""
    options = {"mode": "FAST_COMPILE", "random_seed": rng.integers(2**31)}
    first, *others = {v.owner for v in ancestors([output]) if is_distribution(v)}
    # Batching shares a random variable among the draws unless it depends on the inputs.
    # With a given size, PyTensor reads the batch dimensions from the first parameter alone.
    is_sized = any(isinstance(size.type, pt.TensorType) for size in first.inputs[1:2])
    is_batched = not set(inputs).isdisjoint(ancestors(first.inputs[2 : 3 if is_sized else None]))
    if not others and isinstance(first.op, RandomVariable) and is_batched:
        variables, graph, arrays = build_batched_graph(output, inputs, unknowns)
        return np.asarray(pm.compile(variables, graph, **options)(*arrays), dtype=float)
    values = _collect_input_values(output, inputs, unknowns)
    function = pm.compile(list(values), output, on_unused_input="ignore", **options)
    count = max(map(len, values.values()))
    rows = (np.broadcast_to(x, (count, *x.shape[1:])) for x in values.values())
    with np.errstate(all="ignore"):
        return np.array([function(*row) for row in zip(*rows, strict=True)], dtype=float)
