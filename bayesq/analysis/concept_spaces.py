"""The range of a precision operator and its projector (Lemm 2000, *Quadratic concepts*)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse
from scipy.sparse import linalg as sparse_linalg

from bayesq.domains import Domain
from bayesq.specification import Problem, Statement
from bayesq.validation import Floats, require_type


@dataclass(frozen=True, eq=False, repr=False)
class ConceptSpace:
    """The functions that a concept constrains: those orthogonal to its null space.

    Orthogonality is under ``∫ f g``, so results converge as a grid is refined.

    Attributes
    ----------
    null_basis : sparse array of shape (nodes, null_dimension)
        Columns that span the null space. Adding one to ``f`` leaves ``d²`` unchanged.

    Examples
    --------
    >>> bq.concept_space(bq.smooth(order=2, sd=1), bq.Grid(x=range(10)))
    ConceptSpace(dimension=8, null_dimension=2)
    """

    domain: Domain
    null_basis: sparse.csr_array

    @property
    def null_dimension(self) -> int:
        """The number of directions that the concept leaves free."""
        return self.null_basis.shape[1]

    @property
    def dimension(self) -> int:
        """The number of directions that the concept constrains."""
        return self.domain.size - self.null_dimension

    @cached_property
    def projector(self) -> sparse_linalg.LinearOperator:
        """The concept projector, as a SciPy operator on vectors over the nodes."""
        basis, size = self.null_basis, self.domain.size
        if not self.null_dimension:
            return sparse_linalg.aslinearoperator(sparse.eye_array(size))
        weighted = sparse.diags_array(self.domain.cell_sizes) @ basis
        solve = sparse_linalg.splu(sparse.csc_array(basis.T @ weighted)).solve

        def apply_projector(values: Floats) -> Floats:
            return values - basis @ solve(weighted.T @ values)

        def apply_transpose(values: Floats) -> Floats:
            return values - weighted @ solve(basis.T @ values)

        return sparse_linalg.LinearOperator(
            (size, size), apply_projector, apply_transpose, apply_projector, np.float64
        )

    def project(self, function: Any) -> xr.DataArray:
        """The part of ``function``, in any form of a template, that lies in the concept space."""
        values = self.domain.evaluate_function(function, "function")
        return self.domain.label_values(self.projector @ values)

    def __repr__(self) -> str:
        return f"ConceptSpace(dimension={self.dimension}, null_dimension={self.null_dimension})"


def concept_space(concept: Statement, domain: Domain) -> ConceptSpace:
    """The subspace on which a concept's operator is positive definite, with its projector.

    Parameters
    ----------
    concept : statement
        Concepts and Gaussian answers, joined by ``&`` or ``+``. An answer constrains the
        direction that its question measures.
    domain : Grid, Graph or Points

    Examples
    --------
    ``smooth(order=1, ...)`` says nothing about the level, so its projector removes the mean.

    >>> space = bq.concept_space(bq.smooth(order=1, sd=1), bq.Grid(x=[0, 1, 2]))
    >>> space.project([4, 5, 6]).values.round(6)
    array([-1.,  0.,  1.])
    """
    require_type(concept, Statement, "concept", "bq.smooth(order=2, sd=1)")
    model = Problem(domain, concept).form
    if model.size > 1 or not model.is_conditionally_gaussian:
        raise ValueError(
            f"concept must be quadratic, but {concept!r} holds an OR, a bound or another "
            "non-Gaussian factor. Pass one alternative's concepts and Gaussian answers."
        )
    return ConceptSpace(domain, sparse.csr_array(model.groups[0].gaussian.null_space.span.basis))
