"""One local maximum of the density of the function."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from bayesq.specification import Problem
from bayesq.validation import Floats


@dataclass(frozen=True, eq=False, repr=False)
class Mode:
    """A local maximum of the posterior density of ``f``.

    Attributes
    ----------
    log_density : float
        The log of that density, given the unknowns. It is normalised by Laplace's evidence, which
        is exact where the alternatives are Gaussian.
    weight : float
        The probability of the alternatives, or of their modes, whose optimization ends here.
    on_bound : bool
        Whether a hard bound is active here.

    Examples
    --------
    >>> prior = bq.independent(0.5).around(-3) | bq.independent(1).around(3)
    >>> bq.find_map(bq.Problem(bq.Grid(x=[0]), prior)).modes
    (Mode(alternative=0, log_density=-0.918939, weight=0.5), Mode(alternative=1, ...))
    """

    problem: Problem
    state: Floats
    component_index: int  # of the alternative
    log_density: float
    weight: float
    component_distances: Floats
    diameter: float
    on_bound: bool = False
    state_offset: int = 0  # in the state, of the function or of the part in view

    @property
    def values(self) -> xr.DataArray:
        """The function, shaped like the domain."""
        domain = self.problem.domain
        return domain.label_values(
            self.state[self.state_offset : self.state_offset + domain.size].copy()
        )

    @property
    def alternative(self) -> Hashable:
        """The name of the alternative that has the highest density here."""
        return self.problem.form.labels[self.component_index]

    @property
    def distances(self) -> pd.Series:
        """The canonical distance to each alternative's own mode ``t``: ``√<f - t|O|f - t>``.

        ``O`` is the alternative's precision with the data. Where that is not Gaussian, the square
        is twice the fall of its log density. It is infinite where it does not allow this function.
        """
        index = pd.Index(self.problem.form.labels, name="alternative", tupleize_cols=False)
        return pd.Series(self.component_distances, index=index, name="distance", copy=True)

    @property
    def normalized_distances(self) -> pd.Series:
        """`distances` over the largest one between two alternatives' own modes."""
        return self.distances / (self.diameter if 0 < self.diameter < np.inf else 1.0)

    def __repr__(self) -> str:
        return (
            f"Mode(alternative={self.alternative!r}, log_density={self.log_density:.6g}, "
            f"weight={self.weight:.3g})"
        )
