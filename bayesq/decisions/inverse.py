"""Inverse decisions: which alternative, or which position, produced an answer."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from bayesq.decisions.discrete import find_first_minimum
from bayesq.decisions.log_loss import Log
from bayesq.decisions.loss import Loss
from bayesq.domains import Grid
from bayesq.domains.alignment import align_vector
from bayesq.likelihoods import devices
from bayesq.model.functional import Functional
from bayesq.posterior.belief import Belief
from bayesq.posterior.labeling import label_entries
from bayesq.posterior.marginals import Marginals
from bayesq.specification import Question, value
from bayesq.validation import Floats, as_floats, as_number, as_positive, as_table, require_type


@dataclass(frozen=True, eq=False, repr=False)
class Classification:
    """The chosen alternative's ``label``, and each one's ``probabilities`` and ``risks``."""

    label: Hashable
    probabilities: pd.Series
    risks: pd.Series

    @property
    def risk(self) -> float:
        """The expected loss of the choice."""
        return float(self.risks.min())

    def __repr__(self) -> str:
        return f"Classification({self.label!r}, risk={self.risk:.4g})"


def classify(belief: Belief, loss: Any = None) -> Classification:
    """Choose the alternative ``c`` that minimizes ``Σₜ P(t | data) loss[t, c]``.

    Parameters
    ----------
    belief : Belief
        That of `find_map` gives the two-step method, which conditions on the highest mode.
    loss : array-like or DataFrame, optional
        Rows are the true alternative and columns the chosen one, in the order given. A DataFrame
        is matched by label, and may have further columns, such as "abstain". By default every
        misclassification costs 1.

    Examples
    --------
    >>> prior = bq.either({"on": bq.independent(1).around(1), "off": bq.independent(1)})
    >>> belief = bq.sample(bq.Problem(bq.Grid(x=[0]), prior, bq.value(0).observed(0.2, noise=1)))
    >>> bq.classify(belief).label, bq.classify(belief, loss=[[0, 5], [1, 0]]).label
    ('off', 'on')
    """
    require_type(belief, Belief, "belief", "bq.sample(problem)")
    probabilities = belief.weights
    if loss is None:
        choices, risks = probabilities.index, 1 - probabilities.to_numpy()
    else:
        choices, table = _parse_loss_matrix(loss, probabilities.index)
        risks = probabilities.to_numpy() @ table
    label = choices.tolist()[find_first_minimum(risks)]
    return Classification(label, probabilities, pd.Series(risks, choices, name="risk"))


def _parse_loss_matrix(loss: Any, names: pd.Index) -> tuple[pd.Index, Floats]:
    """Return the labels of the choices, and the losses with rows in the order of ``names``."""
    if isinstance(loss, pd.DataFrame):
        if len(loss) != len(names) or set(loss.index) != set(names) or loss.empty:
            raise ValueError(
                f"loss needs one row for each alternative, labelled {names.tolist()[:10]}, but its "
                f"rows are {loss.index.tolist()[:10]}."
            )
        return loss.columns, as_floats(loss, "loss")[loss.index.get_indexer(names)]
    table = as_floats(loss, "loss")
    if table.shape != (len(names),) * 2:
        raise ValueError(
            f"loss has shape {table.shape}; it needs a row (true) and a column (chosen) for each "
            f"of the {len(names)} alternatives."
        )
    return names, table


@dataclass(frozen=True, eq=False, repr=False)
class Inversion:
    """The chosen ``position``, its ``risk``, and the ``probabilities`` of the candidates."""

    position: Any
    risk: float
    probabilities: xr.DataArray

    def __repr__(self) -> str:
        return f"Inversion({self.position}, risk={self.risk:.4g})"


def invert(
    belief: Belief,
    y: Any,
    question: Question | None = None,
    *,
    noise: Any = None,
    device: devices.Device | None = None,
    prior: Any = None,
    loss: Loss | None = None,
) -> Inversion:
    """Infer the position of a reading: ``P(x | y) ∝ prior(x) ∫ p(y | x, f) p(f | data) df``.

    Parameters
    ----------
    belief : Belief
        That of `find_map` gives the two-step method: fit ``f``, then invert it as if it were known.
    y : float
    question : Question, optional
        Its entries are the candidates, as in ``value(xs).exp()``; by default, every node.
    noise, device
        How the reading was taken; give one of them.
    prior : array-like, optional
        A weight for each candidate. By default nodes count by their cell sizes, and other
        candidates equally.
    loss : bq.losses.Loss, optional
        Between the chosen and the true position, added over the axes: ``Squared()`` gives the
        mean. By default the candidate of highest density is chosen, and the risk is the
        probability that it is another.

    Examples
    --------
    >>> x = np.linspace(0, 5, 51)
    >>> belief = bq.sample(bq.Problem(bq.Grid(x=x), bq.independent(0.1).around(2 * x)))
    >>> bq.invert(belief, 3.0, noise=0.2).position
    1.5
    """
    require_type(belief, Belief, "belief", "bq.sample(problem)")
    y, domain = as_number(y, "y"), belief.problem.domain
    predictive = belief.predictive(value() if question is None else question, noise, device)
    functional = predictive.measurement.functional
    cells = domain.cell_sizes if functional.labels.is_whole_domain else np.ones(functional.size)
    weights = cells
    if prior is not None:
        prior = as_table(prior, "prior", as_positive, zero=True)
        weights = align_vector(prior, "prior", domain, functional)
    with np.errstate(divide="ignore"):
        log_weights = predictive.log_density(y) + np.log(weights)
    if not np.isfinite(log_weights.max()):
        raise ValueError(
            f"y = {y:g} has zero likelihood at every candidate; check y, noise and prior."
        )
    probabilities = special.softmax(log_weights)
    if loss is None:
        best = int(find_first_minimum(-probabilities / cells))
        position, risk = (
            _get_candidate_label(functional, belief, best),
            float(1 - probabilities[best]),
        )
    else:
        position, risk = _find_optimal_position(functional, belief, probabilities, loss)
    return Inversion(position, risk, label_entries(probabilities, functional.labels, domain))


def _get_candidate_label(functional: Functional, belief: Belief, index: int) -> Any:
    """Return the candidate's label in the domain's terms, or ``index`` if it has no position."""
    positions, domain = functional.labels.positions, belief.problem.domain
    if positions is None:
        return index
    if positions.ndim == 1:
        return domain.nodes.tolist()[positions[index]]
    return _format_position(positions[index], belief)


def _format_position(point: Floats, belief: Belief) -> Any:
    """Return ``point`` in the units of the grid, as a scalar or a tuple."""
    named = point.tolist()
    if isinstance(grid := belief.problem.domain, Grid):
        named = [
            a.decode_positions(a.wrap_points(np.array([x]))).tolist()[0]
            for a, x in zip(grid.axes, named, strict=True)
        ]
    return named[0] if len(named) == 1 else tuple(named)


def _find_optimal_position(
    functional: Functional, belief: Belief, probabilities: Floats, loss: Loss
) -> tuple[Any, float]:
    """Return the position of least expected ``loss``, and that risk."""
    require_type(loss, Loss, "loss", "bq.losses.Squared()")
    positions = functional.labels.positions
    if positions is None or positions.ndim == 1:
        raise ValueError("A loss between positions needs candidates that have coordinates.")
    for name, parameter in loss.entry_parameters.items():
        if parameter.shape not in ((1,), positions.shape[1:]):
            raise ValueError(f"{name} of the loss needs one number, or one for each axis.")
    if loss.options is not None or isinstance(loss, Log):
        raise ValueError(f"{loss!r} is no loss between positions; use Squared() or Absolute().")
    axes = getattr(belief.problem.domain, "axes", [None] * positions.shape[1])
    periods = np.array([getattr(axis, "period", None) or 0 for axis in axes])
    # On a cyclic axis, unwrap the candidates around their circular mean.
    angular_frequencies = np.divide(
        2 * np.pi, periods, out=np.zeros(len(periods)), where=periods > 0
    )
    circular_mean = np.angle(probabilities @ np.exp(1j * angular_frequencies * positions))
    unwrapped = positions - periods * np.round(
        (angular_frequencies * positions - circular_mean) / (2 * np.pi)
    )
    position_distribution = Marginals(probabilities, unwrapped, np.zeros((1, 1)))
    point = loss.best(position_distribution)
    return _format_position(point, belief), float(loss.expected(point, position_distribution).sum())
