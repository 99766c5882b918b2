"""The two-template example of Lemm's memo (section 10.5)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesq.domains import Grid
from bayesq.specification import Problem, Statement, either, quadratic, value
from bayesq.validation import (
    Floats,
    Seed,
    as_count,
    as_floats,
    as_number,
    as_positive,
    create_generator,
)

MAX_READINGS = 1_000_000

_NODE_COUNT = 40
_OBSERVED_NODE_COUNT = 30  # readings fall on the first nodes only; the rest is to be predicted
_ALPHA = (_NODE_COUNT - 1) / (3 * np.pi)  # brings all derivatives of a template to one size
_FIXED_X = (3, 10, 17, 23, 29)
_FIXED_Y = (-0.06, -0.51, 0.50, 0.59, -0.31)


@dataclass(frozen=True, eq=False, repr=False)
class TwoTemplates:
    """What `two_templates` returns.

    Attributes
    ----------
    x, y : ndarray
        Where the function was read, and the readings.
    noise : float
        The standard deviation of a reading.
    truth : ndarray or None
        The function on the nodes; None for the fixed readings.

    Examples
    --------
    >>> example = bq.datasets.two_templates()
    >>> bq.find_map(example.problem).mean().shape
    (40,)
    """

    x: Floats
    y: Floats
    noise: float
    truth: Floats | None

    @property
    def nodes(self) -> Floats:
        """The positions 1, ..., 40."""
        return _build_nodes()

    @property
    def templates(self) -> pd.DataFrame:
        """The columns ``T1`` and ``T2``, indexed by node."""
        return _build_templates()

    @property
    def operator(self) -> Floats:
        """The precision ``K = I + α² D₁ᵀD₁ + α⁴ D₂ᵀD₂`` around either template."""
        return np.eye(_NODE_COUNT) + _build_roughness_matrix()

    @property
    def domain(self) -> Grid:
        """The nodes, as a grid with the axis ``x``."""
        return Grid(x=self.nodes)

    @property
    def prior(self) -> Statement:
        """Near ``T1`` or near ``T2``, at even odds."""
        near = quadratic(self.operator)
        return either({name: near.around(t.to_numpy()) for name, t in self.templates.items()})

    @property
    def data(self) -> Statement:
        """The readings, as answers."""
        return value(self.x).observed(self.y, noise=self.noise)

    @property
    def problem(self) -> Problem:
        """Domain, prior and data together."""
        return Problem(self.domain, self.prior, self.data)

    def __repr__(self) -> str:
        truth = "no truth" if self.truth is None else "with truth"
        return f"TwoTemplates({len(self.x)} readings, noise={self.noise:g}, {truth})"


def two_templates(
    random_seed: Seed = None, *, readings: int | None = None, noise: float | None = None
) -> TwoTemplates:
    """A function on 1, ..., 40 that resembles one of two templates, read on 1, ..., 30 only.

    With ``α = 39/(3π)`` and ``φ = (x - 1)/α`` the templates are ``T1 = -sin φ`` and
    ``T2 = sin² φ``, each less its mean. After J. C. Lemm, *Prior Information and Generalized
    Questions*, MIT AI Memo 1598 (1996), section 10.5.

    Parameters
    ----------
    random_seed : int or Generator, optional
        Without it the result holds five fixed readings and no truth. With it a truth is drawn,
        on purpose not from the prior: ``T1`` plus noise of sd 0.2, then 2000 random changes of
        sd 0.02, each kept if it makes the function smoother.
    readings : int, optional
        How many nodes to read, drawn with replacement; 15 by default. Needs a seed. For one
        seed the truth is the same at every number of readings.
    noise : float, optional
        The standard deviation of a reading: by default 0.2, or 0.3 for the fixed readings.

    Examples
    --------
    >>> bq.datasets.two_templates()
    TwoTemplates(5 readings, noise=0.3, no truth)
    >>> bq.datasets.two_templates(random_seed=1, readings=8).truth.shape
    (40,)
    """
    if noise is None:
        noise = 0.3 if random_seed is None else 0.2
    noise = as_number(as_positive(noise, "noise", zero=True), "noise")
    if random_seed is None:
        if readings is not None:
            raise ValueError("The five readings are fixed; pass random_seed to draw other ones.")
        return TwoTemplates(as_floats(_FIXED_X, "x"), as_floats(_FIXED_Y, "y"), noise, None)
    count = 15 if readings is None else as_count(readings, "readings")
    if count > MAX_READINGS:
        raise ValueError(f"readings must be at most {MAX_READINGS:,}, not {count:,}.")
    rng = create_generator(random_seed)
    truth = _draw_truth(rng)
    node_indices = np.sort(rng.integers(_OBSERVED_NODE_COUNT, size=count))
    y = rng.normal(truth[node_indices], noise)
    return TwoTemplates(
        as_floats(_build_nodes()[node_indices], "x"),
        as_floats(y, "y"),
        noise,
        as_floats(truth, "truth"),
    )


def _build_nodes() -> Floats:
    return np.arange(1.0, _NODE_COUNT + 1)


def _build_templates() -> pd.DataFrame:
    sine = np.sin((_build_nodes() - 1) / _ALPHA)
    curves = pd.DataFrame({"T1": -sine, "T2": sine**2}, index=pd.Index(_build_nodes(), name="x"))
    return curves - curves.mean()


def _build_roughness_matrix() -> Floats:
    first, second = (np.diff(np.eye(_NODE_COUNT), order, axis=0) for order in (1, 2))
    return _ALPHA**2 * first.T @ first + _ALPHA**4 * second.T @ second


def _draw_truth(rng: np.random.Generator) -> Floats:
    roughness = _build_roughness_matrix()
    truth = rng.normal(_build_templates()["T1"], 0.2)
    for change in rng.normal(0, 0.02, size=(2000, _NODE_COUNT)):
        changed = truth + change
        if changed @ roughness @ changed < truth @ roughness @ truth:
            truth = changed
    return truth
