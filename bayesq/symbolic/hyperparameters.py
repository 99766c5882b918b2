"""The unknowns as one unconstrained vector, in the coordinates that PyMC samples in."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from bayesq.errors import ImproperDistributionError
from bayesq.lazy_imports import pm
from bayesq.symbolic.graphs import Array, Tensor, compile_graph, is_symbolic
from bayesq.symbolic.tails import build_normal_log_interval
from bayesq.symbolic.unknowns import (
    build_support_point,
    clone_prior,
    draw_expression,
    evaluate_at_support_point,
    evaluate_graph,
    expand_distribution,
    find_unknowns,
    get_default_transform,
    get_prior,
    has_flat_prior,
    substitute_variables,
)
from bayesq.validation import Floats

_WINDOW_EDGE_SD = 0.3  # radians over which adjacent periods of an angle overlap


def register_unknowns(unknowns: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """Add the unknowns, parents first, to the current PyMC model as random variables."""
    model = pm.modelcontext(None)
    variables: dict[Tensor, Tensor] = {}
    for unknown in unknowns:
        # Several fields of one model may share an unknown.
        found = [rv for rv in model.root.free_RVs if getattr(rv.tag, "unknown", None) is unknown]
        variable = found[0] if found else _register_prior(model, unknown, variables)
        variables[unknown], variable.tag.unknown = variable, unknown
    return variables


def _register_prior(model: pm.Model, unknown: Tensor, parents: Mapping[Tensor, Tensor]) -> Tensor:
    """Register the prior of ``unknown`` in ``model``, given the variables of its ``parents``."""
    prior, initval = clone_prior(unknown, parents), None
    if isinstance(prior.owner.op, pm.Truncated):  # PyMC's initial point may have density zero
        support_point = pm.distributions.distribution.support_point(prior)
        default, inside = evaluate_at_support_point([support_point, prior])
        initval = None if np.array_equal(default, inside) else "prior"
    return model.register_rv(prior, unknown.name, initval=initval)


def draw_unknowns(
    unknowns: Sequence[Tensor], given: Mapping[str, Floats], size: int, rng: np.random.Generator
) -> dict[str, Floats]:
    """Draws from the priors of those unknowns that are not ``given``, together with those."""
    draws = dict(given)
    for unknown in unknowns:
        if unknown.name in draws:
            continue
        if has_flat_prior(unknown):
            raise ImproperDistributionError(
                f"Unknown {unknown.name!r} has a flat prior, which cannot be drawn from."
            )
        prior = get_prior(unknown)
        if parents := find_unknowns([prior], with_parents=False):
            values = {u: np.broadcast_to(draws[u.name], (size, *u.type.shape)) for u in parents}
            by_name = {u.name: value for u, value in values.items()}
            draws[unknown.name] = draw_expression(prior, values, by_name, rng)
        else:
            many = expand_distribution(prior, (size,))
            seed = rng.integers(2**31)
            draws[unknown.name] = pm.draw(many, random_seed=seed, mode="FAST_COMPILE")
    return draws


class HyperparameterSpace:
    """Unknowns as expressions of one vector, `theta`.

    Attributes
    ----------
    values
        For each unknown, its expression.
    log_prior
        The log density of `theta`, with the Jacobian.
    """

    def __init__(self, unknowns: Sequence[Tensor]) -> None:
        """Lay out the unknowns, which must come after their parents."""
        self.unknowns, self.theta = list(unknowns), pt.dvector("theta")
        self.values: dict[Tensor, Tensor] = {}
        self.log_prior, self.size = pt.zeros(()), 0
        self._starts: list[Tensor] = []
        support_values: dict[Tensor, Tensor] = {}
        for unknown in self.unknowns:
            transform = get_default_transform(get_prior(unknown))
            (prior,) = substitute_variables([get_prior(unknown)], support_values)
            support_values[unknown] = build_support_point(prior).astype("float64")
            self._add_unknown(unknown, transform, support_values[unknown], prior)

    def _add_unknown(
        self, unknown: Tensor, transform: Tensor, support_value: Tensor, initial_prior: Tensor
    ) -> None:
        """Append its coordinates to ``theta``, and its density to ``log_prior``."""
        (prior,) = substitute_variables([get_prior(unknown)], self.values)
        start = (
            support_value
            if transform is None
            else transform.forward(support_value, *initial_prior.owner.inputs)
        )
        shape = evaluate_graph(start).shape
        free = self.theta[self.size : self.size + int(np.prod(shape))]
        free = free.reshape(shape) if shape else self.theta[self.size]
        self.size += int(np.prod(shape))
        self._starts.append(start.ravel())
        value = free
        if transform is not None:
            value = transform.backward(free, *prior.owner.inputs)
            self.log_prior += transform.log_jac_det(free, *prior.owner.inputs).sum()
        if isinstance(transform, type(pm.distributions.transforms.circular)):
            self.log_prior += _build_log_periodic_window(free - start).sum()
        self.values[unknown] = pt.specify_shape(value, unknown.type.shape) if shape else value
        self.log_prior += pm.logp(prior, value, warn_rvs=False).sum()

    @cached_property
    def start(self) -> Floats:
        """``theta`` at the support point of the priors."""
        return evaluate_graph(pt.concatenate(self._starts)) if self.size else np.zeros(0)

    def get_name(self, index: int) -> str:
        """The unknown that an entry of ``theta`` belongs to."""
        ends = np.cumsum([evaluate_graph(start).size for start in self._starts])
        return self.unknowns[ends.searchsorted(index, side="right")].name

    def substitute_theta(self, expressions: Sequence[Array]) -> list[Array]:
        """Expressions of the unknowns as expressions of `theta`."""
        return substitute_variables(expressions, self.values)

    def compile_function(
        self, expressions: Sequence[Array], *, native: bool = True
    ) -> Callable[[Floats], list[np.ndarray]]:
        """From ``theta`` to the values of the expressions; plain arrays are not compiled in."""
        outputs = [each for each in self.substitute_theta(expressions) if is_symbolic(each)]
        if not outputs:
            return lambda _: list(expressions)
        function = compile_graph([self.theta], outputs, native=native)

        def compute_values(theta: Floats) -> list[np.ndarray]:
            """The value of each expression."""
            results = iter(function(theta))
            return [next(results) if is_symbolic(each) else each for each in expressions]

        return compute_values

    def compile_batch_function(
        self, expressions: Sequence[Array]
    ) -> Callable[[Floats], list[np.ndarray]]:
        """`compile_function` for rows of ``theta``, by NumPy. The results have the batch last."""
        outputs = [each for each in self.substitute_theta(expressions) if is_symbolic(each)]
        function = compile_graph([self.theta], outputs, native=False, batch_lengths=(None,))

        def compute_values(rows: Floats) -> list[np.ndarray]:
            """The values of each expression, with the batch last."""
            results = (np.moveaxis(result, 0, -1) for result in function(rows))
            return [next(results) if is_symbolic(e) else e[..., None] for e in expressions]

        return compute_values

    def unconstrain_values(self, values: Mapping[str, Floats]) -> Floats:
        """The ``theta`` at which the unknowns have these values, by name."""
        given = {unknown.name: np.asarray(values[unknown.name])[None] for unknown in self.unknowns}
        parts = [np.zeros(0)]
        for unknown in self.unknowns:
            prior: Tensor = get_prior(unknown)
            transform = get_default_transform(prior)
            free = unknown if transform is None else transform.forward(unknown, *prior.owner.inputs)
            parts.append(evaluate_graph(free, unknowns=given).ravel())
        return np.concatenate(parts)

    def constrain_draws(self, thetas: Floats) -> dict[str, Floats]:
        """The unknowns by name, for each row of ``thetas``."""
        return {
            u.name: evaluate_graph(value, {self.theta: thetas}) for u, value in self.values.items()
        }


def _build_log_periodic_window(angle: Tensor) -> Tensor:
    """A smooth window whose shifts by all periods add up to one.

    PyMC repeats an angle's density in every period, so its integral is infinite.
    """
    return build_normal_log_interval(
        (angle - np.pi) / _WINDOW_EDGE_SD, (angle + np.pi) / _WINDOW_EDGE_SD
    )
