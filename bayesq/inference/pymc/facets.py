"""Removal of redundant linear inequalities, by one linear program for each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize, sparse

from bayesq.model.factors import InequalityConstraints
from bayesq.model.functional import Functional
from bayesq.model.layout import Layout
from bayesq.symbolic.graphs import is_symbolic
from bayesq.validation import Floats

MAX_INEQUALITIES = 1_000  # one linear program each
_REDUNDANCY_TOLERANCE = 1e-6  # ten times the feasibility tolerance of HiGHS, on a unit region
_ROUNDING_TOLERANCE = 1e-10  # for rows of unit norm; allows a condition number of about 1e5


@dataclass(frozen=True, eq=False)
class Facets:
    """The polyhedron on which the slacks ``matrix @ state + offset`` are positive."""

    matrix: sparse.csr_array
    offset: Floats

    @cached_property
    def max_slacks(self) -> Floats | None:
        """The maximum of each slack if the polyhedron is a simplex, else None."""
        others, last = self.matrix[:-1].T.toarray(), self.matrix[-1:].toarray()[0]
        weights = np.append(np.linalg.lstsq(others, -last)[0], 1)
        is_constant = (
            np.abs(weights @ self.matrix).max() < _ROUNDING_TOLERANCE * np.abs(weights).max()
        )
        total = weights @ self.offset
        return (
            total / weights
            if is_constant and weights.min() > _ROUNDING_TOLERANCE and total > 0
            else None
        )


def find_facets(bounds: list[InequalityConstraints], layout: Layout) -> Facets | None:
    """The nonredundant inequalities; None if they are symbolic or exceed `MAX_INEQUALITIES`."""
    if any(is_symbolic(bound.lower, bound.upper) for bound in bounds):
        return None
    slacks = Functional.concatenate_all([bound.margins for bound in bounds])
    matrix = slacks.build_matrix(layout).csr
    lengths = np.sqrt((matrix**2).sum(axis=1))
    if slacks.size > MAX_INEQUALITIES or not lengths.all():
        return None
    matrix, offset = sparse.diags_array(1 / lengths) @ matrix, slacks.offset / lengths
    # The solver's tolerances are absolute, so it gets the region at the origin and of size one.
    active_columns = matrix[:, np.unique(matrix.indices)]
    central = offset - active_columns @ np.linalg.lstsq(active_columns.toarray(), offset)[0]
    size = np.abs(central).max()
    lower_bounds = -central / size if size > 1e-12 * np.abs(offset).max() else np.zeros(len(offset))
    for row, lower_bound in enumerate(lower_bounds.copy()):
        lower_bounds[row] = lower_bound - 1
        constraints = optimize.LinearConstraint(active_columns, lower_bounds)
        minimum = optimize.milp(
            active_columns[[row]].toarray()[0], constraints=constraints, bounds=optimize.Bounds()
        )
        lower_bounds[row] = (
            -np.inf
            if minimum.success and minimum.fun > lower_bound - _REDUNDANCY_TOLERANCE
            else lower_bound
        )
    needed = np.flatnonzero(np.isfinite(lower_bounds))
    return Facets(matrix[needed], offset[needed])
