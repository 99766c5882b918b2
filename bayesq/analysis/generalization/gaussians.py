"""The Gaussian terms of a model, with their null space constrained so that they are proper."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from bayesq.analysis.generalization.dependence import TOLERANCE
from bayesq.analysis.linear_moments import LinearMoments
from bayesq.model.gaussian import GaussianTerm
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.model.null_space import PriorNullSpace
from bayesq.posterior.gaussian_mixture import GaussianGroup
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.unknowns import HyperparameterDraws
from bayesq.validation import Mask


@dataclass(frozen=True, eq=False)
class GaussianTerms:
    """One term for each component group of ``form``, at fixed hyperparameters."""

    form: LatentGaussianModel
    terms: Sequence[GaussianTerm]

    @classmethod
    def from_model(
        cls, form: LatentGaussianModel, unknowns: HyperparameterDraws | None = None
    ) -> Self:
        """Fix the hyperparameters at ``unknowns``, which have one row each."""
        return cls(
            form, [next(g.gaussian.fix_hyperparameters(unknowns or {})) for g in form.groups]
        )

    @cached_property
    def components(self) -> tuple[GaussianGroup, ...]:
        """The unweighted components, with the null space fixed at zero."""
        components = []
        for group, gaussian in zip(self.form.groups, self.terms, strict=True):
            proper = gaussian.constrain_null_space(gaussian.null_space)[0]
            factorization, indices = proper.rows.factorize_precision(), group.component_indices
            means = gaussian.basis.dot(factorization.mean) + gaussian.offset
            log_weights = np.zeros(len(indices))
            components.append(
                GaussianGroup(means, gaussian.basis, factorization, indices, log_weights)
            )
        return tuple(components)

    def build_moments(self, rows: sparse.csr_array) -> LinearMoments:
        """Return the moments of ``rows`` applied to the state."""
        return LinearMoments(self.components, Matrix.from_numeric(rows), np.zeros(rows.shape[0]))

    def project_on_null_space(
        self, rows: sparse.csr_array, null_space: PriorNullSpace | None = None
    ) -> sparse.csr_array:
        """Return ``rows`` times the null space basis, with cancellation errors set to zero."""
        gaussian = self.terms[0]
        directions = gaussian.null_state_map @ (null_space or gaussian.null_space).span.basis
        projections = sparse.csr_array(rows @ directions)
        is_nonzero = abs(projections) > TOLERANCE * (abs(rows) @ abs(directions))
        return sparse.csr_array(projections.multiply(is_nonzero))

    def is_improper(self, rows: sparse.csr_array, null_space: PriorNullSpace | None = None) -> Mask:
        """Which rows have no proper distribution."""
        return abs(self.project_on_null_space(rows, null_space)).sum(axis=1) > 0
