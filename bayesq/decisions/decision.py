"""The specification of a decision problem, and the resulting action."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import xarray as xr

from bayesq.decisions.actions import Actions, Budget, Choices, Integers, Select, Steps
from bayesq.decisions.costs import L1, Cost, MinimumQuadratic, PerPiece
from bayesq.decisions.loss import Loss, compute_weighted_sum
from bayesq.decisions.program import Program
from bayesq.decisions.risks import Risk
from bayesq.decisions.unbound_alignment import UnboundAlignment
from bayesq.domains import Domain
from bayesq.domains.alignment import align_entries, align_vector
from bayesq.errors import NotApplicableError
from bayesq.formatting import format_call, format_value
from bayesq.likelihoods.devices import Device, resolve_device
from bayesq.likelihoods.devices.base import is_variable
from bayesq.model.functional import EntryLabels
from bayesq.model.measurement import Measurement
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.posterior.labeling import label_entries
from bayesq.specification import Question, Variable
from bayesq.symbolic.graphs import Array, is_symbolic
from bayesq.symbolic.unknowns import evaluate_graph
from bayesq.validation import Floats, as_floats, as_positive, as_table, require_type


@dataclass(frozen=True, eq=False, repr=False)
class Action:
    """A chosen action.

    Attributes
    ----------
    values : ndarray
        One entry per question.
    method : str
        The algorithm that found it.
    model : estimator or None
        The fitted estimator, under `bq.actions.Model`.

    Examples
    --------
    >>> data = bq.value([0, 0, 0]).observed([0.5, 2, 1.5], noise=1)
    >>> problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), data)
    >>> guess = bq.Decision(bq.value(0), bq.losses.Squared(), noise=1)
    >>> bq.decide(bq.sample(problem), guess).values.round(6)
    array([1.])
    """

    values: Floats
    domain: Domain | None = None
    labels: EntryLabels = field(default_factory=EntryLabels)
    method: str = "given"
    model: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", as_floats(self.values, "The action").reshape(-1))

    def to_xarray(self) -> xr.DataArray:
        """The values, labelled as ``belief.mean(question)`` is."""
        if self.domain is None:
            return xr.DataArray(self.values, dims="question")
        return label_entries(self.values, self.labels, self.domain)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Action({format_value(self.values)}, method={self.method!r})"


@dataclass(frozen=True, eq=False, repr=False)
class Decision:
    """Choose an action to minimize ``risk(Σᵢ weightsᵢ loss(actionᵢ, answerᵢ) + cost(action))``.

    Parameters
    ----------
    question : Question
        What will be read in the future.
    loss : bq.losses.Loss
    noise, device
        How it will be read; give one of them. ``noise=0`` is the noise-free answer. An observed
        `Variable` of a PyMC model has its own distribution, and takes neither.
    weights : array-like, optional
        One for each question, by default ``1/m`` each. They are not normalized.
    actions : bq.actions.Actions, optional
        By default, one free number for each question.
    cost : bq.costs.Cost, optional
    risk : bq.risks.Risk, optional
        By default, the expectation.

    Examples
    --------
    >>> plan = bq.Decision(bq.value([0, 1]), bq.losses.Linear(under=9, over=1), noise=3)
    >>> plan.score([10, 10], y=[12, 8])
    10.0
    """

    question: Question
    loss: Loss
    _: KW_ONLY
    noise: Any = None
    device: Device | None = None
    weights: Any = None
    actions: Actions | None = None
    cost: Cost | None = None
    risk: Risk | None = None

    def __post_init__(self) -> None:
        require_type(self.question, Question, "question", "bq.value(x)")
        require_type(self.loss, Loss, "loss", "bq.losses.Squared()")
        for name, kind, example in (
            ("actions", Actions, "bq.actions.Bounded(0, 1)"),
            ("cost", Cost, "bq.costs.L1(0.1)"),
            ("risk", Risk, "bq.risks.CVaR(0.95)"),
        ):
            if getattr(self, name) is not None:
                require_type(getattr(self, name), kind, name, example)
        if self._has_device or not _contains_variable(self.question):
            device = resolve_device(self.noise, self.device)
            object.__setattr__(self, "noise", vars(device)["sd"] if self.device is None else None)
        if self.weights is not None:
            weights = as_table(self.weights, "weights", as_positive, zero=True)
            object.__setattr__(self, "weights", weights)
            if not (weights > 0).any():
                raise ValueError("weights are all zero; give some question a positive weight.")

    @cached_property
    def observation_model(self) -> Device:
        """The device that ``noise`` or ``device`` stands for."""
        return resolve_device(self.noise, self.device)

    @property
    def _has_device(self) -> bool:
        """Whether ``noise`` or ``device`` was given."""
        return self.noise is not None or self.device is not None

    def build_measurement(self, domain: Domain) -> Measurement:
        """Return the distribution of the future answers, given the state on ``domain``."""
        if not self._has_device and hasattr(domain, "build_measurement"):
            return domain.build_measurement(self.question)
        return Measurement.from_question(self.question, self.observation_model, domain)

    def bind_domain(
        self, domain: Domain, unknowns: Mapping[str, Any] | None = None
    ) -> BoundDecision:
        """The decision on a domain; ``unknowns`` are the values that the Log loss takes."""
        last = vars(self).get("_last_task")
        if last is None or last.domain is not domain or depends_on_device(self.loss):
            last = vars(self)["_last_task"] = self._build_bound_decision(domain, unknowns)
        return last

    def _build_bound_decision(
        self, domain: Domain, unknowns: Mapping[str, Any] | None
    ) -> BoundDecision:
        """`bind_domain` without its cache."""
        measurement = self.build_measurement(domain)
        measurement.check_parameters()
        if not measurement.size:
            raise ValueError("The decision's question has no entries.")
        functional = measurement.functional
        align = partial(align_vector, domain=domain, functional=functional)
        loss, weights, cost = self._align_parts(align, functional.size)
        return BoundDecision(
            domain,
            measurement,
            bind_loss(loss, measurement, unknowns),
            weights,
            (self.actions or Actions()).bind_question(functional, domain),
            cost and cost.bind_question(functional, domain),
            self.risk,
        )

    def _align_parts(
        self, align: Callable[[Any, str], Floats], size: int
    ) -> tuple[Loss, Floats, Cost | None]:
        """Return the loss, the weights and the cost in the order of the ``size`` entries."""
        weights = 1 / size if self.weights is None else align(self.weights, "weights")
        cost = self.cost and self.cost.align_parameters(align)
        return self.loss.align_parameters(align), np.ones(size) * weights, cost

    def score(self, action: Any, y: Any, *, domain: Domain | None = None) -> Any:
        """The loss realized when the answers are ``y``, with the cost; one for each row of ``y``.

        ``action`` is the result of `decide`, or plain numbers. Plain numbers need ``domain`` only
        if the cost depends on it, or to match labels that the question does not list.
        """
        domain = domain or getattr(action, "domain", None)
        y = as_table(y, "y")
        if domain is not None:
            task = self.bind_domain(domain)
            values, loss, weights, cost = (
                task.align_action(action),
                task.loss,
                task.weights,
                task.cost,
            )
            y = align_entries(y, "y", domain, task.measurement.functional)
        else:
            action = as_table(action, "action")
            parts = [part.entry_parameters.values() for part in (self.loss, self.cost) if part]
            arguments = [action, y, self.weights, *chain(*parts)]
            alignment = UnboundAlignment.from_arguments(self.question, action.size, arguments)
            loss, weights, cost = self._align_parts(alignment.align_vector, action.size)
            if depends_on_device(loss):
                loss = _bind_device(loss, self.observation_model, None)
            values = np.ravel(alignment.align_vector(action, "action"))
            y = alignment.align_last_axis(y, "y")
        y = np.atleast_1d(as_floats(y, "y"))
        if y.shape[-1] != len(values):
            raise ValueError(
                f"y has shape {y.shape}; its last axis needs one answer for each of the "
                f"{len(values)} entries of the action."
            )
        check_options(loss, values)
        total = compute_weighted_sum(loss(values, y), weights) + (cost(values) if cost else 0)
        return total if total.ndim else float(total)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __repr__(self) -> str:
        names = ("noise", "device", "weights", "actions", "cost", "risk")
        return format_call(
            "Decision", self.question, self.loss, **{n: getattr(self, n) for n in names}
        )


@dataclass(frozen=True, eq=False)
class BoundDecision:
    """A decision bound to a domain, with validated lengths and with its loss and cost bound too."""

    domain: Domain
    measurement: Measurement
    loss: Loss
    weights: Floats
    actions: Actions
    cost: Cost | None
    risk: Risk | None

    @property
    def covers_all_nodes(self) -> bool:
        """Whether there is a question for each node."""
        return self.measurement.functional.labels.is_whole_domain

    @property
    def has_global_solver(self) -> bool:
        """Whether the solver finds the global minimum without a set of starting points."""
        is_binary = self.loss.options is not None or isinstance(self.actions, Select)
        if self.risk is not None or not (self.loss.is_convex or is_binary):
            return False
        if isinstance(self.cost, MinimumQuadratic):
            return not (is_binary or isinstance(self.actions, Integers | Choices | Steps))
        if isinstance(self.cost, PerPiece):
            return not isinstance(self.actions, Budget | Select)
        return self.cost is None or isinstance(self.cost, L1)

    def build_program(self, answers: MarginalDistribution) -> Program:
        """Return the optimization problem for answers with this distribution."""
        limits = self.actions.limits
        return Program(self.loss, answers, self.weights, cost=self.cost, risk=self.risk, **limits)

    def build_action(self, values: Floats, method: str, model: Any = None) -> Action:
        """Return ``values`` as a labelled `Action`."""
        return Action(values, self.domain, self.measurement.functional.labels, method, model)

    def align_action(self, action: Any) -> Floats:
        """Return an action, or plain numbers, in the order of the question's entries."""
        functional = self.measurement.functional
        if isinstance(action, Action):
            values = _reorder_by_position(action, functional.labels)
        else:
            values = as_table(action, "action")
        values = np.ones(functional.size) * align_vector(values, "action", self.domain, functional)
        check_options(self.loss, values)
        return values


def _contains_variable(question: Question) -> bool:
    """Whether ``question`` or any of its operands is a `Variable`."""
    return isinstance(question, Variable) or any(map(_contains_variable, question.operands))


def _reorder_by_position(action: Action, labels: EntryLabels) -> Floats:
    """Return the action's values, reordered if it concerns the same positions in another order."""
    own, other = action.labels.positions, labels.positions
    if own is None or other is None or own.shape != other.shape:
        return action.values
    own_order, order = (np.lexsort(x.reshape(len(x), -1).T) for x in (own, other))
    is_permutation = np.array_equal(own[own_order], other[order])
    return action.values[own_order[np.argsort(order)]] if is_permutation else action.values


def depends_on_device(loss: Loss) -> bool:
    """Whether the loss takes its formula from the device, as `Log` does."""
    return type(loss).bind_device is not Loss.bind_device


def bind_loss(loss: Loss, measurement: Measurement, unknowns: Mapping[str, Any] | None) -> Loss:
    """Return the loss for these answers, with the device's unknowns at these values."""
    if not depends_on_device(loss):
        return loss
    if measurement.placeholders:
        raise NotApplicableError(
            f"The Log loss needs numbers for the device's parameters, but "
            f"{measurement.placeholders[0]} is a question. Give the device its belief.mean(...), "
            "or use another loss."
        )
    return _bind_device(loss, measurement.device, unknowns)


def _bind_device(loss: Loss, device: Device, unknowns: Mapping[str, Any] | None) -> Loss:
    """`bind_loss` for a device; without ``unknowns`` its parameters must be numbers."""
    hyperparameters = {name: np.asarray(value)[None] for name, value in (unknowns or {}).items()}

    def evaluate_parameter(name: str, value: Array) -> Array:
        if unknowns is None and is_variable(value):
            raise ValueError(
                f"The Log loss needs a number for the device's {name} here, not an unknown; take "
                "one from belief.unknowns."
            )
        return evaluate_graph(value, unknowns=hyperparameters)[0] if is_symbolic(value) else value

    return loss.bind_device(device.map_parameters(evaluate_parameter))


def check_options(loss: Loss, values: Floats) -> None:
    """Raise ValueError if an entry of ``values`` is not among ``loss.options``."""
    if loss.options is not None and not np.isin(values, loss.options).all():
        raise ValueError(
            f"Under {loss!r} each entry of the action must be in {format_value(loss.options)}."
        )
