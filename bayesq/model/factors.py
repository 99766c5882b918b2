"""Density factors: observations, inequality constraints, potentials and likelihood mixtures."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pytensor.tensor as pt
from scipy import sparse

from bayesq.model import functional_algebra
from bayesq.model.functional import Functional
from bayesq.model.gaussian import LOG_TWO_PI, WeightedResiduals
from bayesq.model.layout import Layout
from bayesq.model.measurement import Measurement
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.symbolic.logics import compute_logsumexp
from bayesq.validation import Floats, Indices, Mask


class DensityFactor(ABC):
    """A factor of the density other than the Gaussian prior."""

    @property
    @abstractmethod
    def log_terms(self) -> Functional:
        """A functional whose entries sum to the log of the factor, at its inverse temperature."""

    @property
    def predictor(self) -> Functional:
        """A functional with the same linear part as `log_terms`; it may be cheaper to build."""
        return self.log_terms

    @property
    def expressions(self) -> list[Array]:
        """Everything that can depend on unknowns."""
        return [self.log_terms.build_graph()[1]]

    def build_identifying_rows(self, layout: Layout) -> sparse.csr_array:
        """Rows on the state along which this factor may make the density integrable."""
        used = np.unique(self.predictor.dependence.indices)
        return self.predictor.build_matrix(layout).take_rows(used).csr


@dataclass(frozen=True, eq=False)
class Observations(DensityFactor):
    """One ``observed`` call, without its missing answers. ``index`` says which were given."""

    measurement: Measurement
    y: Floats
    index: Indices
    name: str | None
    beta: float

    @property
    def functional(self) -> Functional:
        """The observed functional."""
        return self.measurement.functional

    @property
    def predictor(self) -> Functional:
        return self.measurement.inputs

    @property
    def is_gaussian(self) -> bool:
        """Whether the functional is linear and the noise Gaussian, which is conjugate."""
        return self.functional.is_linear and self.measurement.noise is not None

    @cached_property
    def is_exact(self) -> Mask:
        """Which answers have no noise."""
        sd = self.measurement.noise
        return np.zeros(len(self.y), bool) if sd is None or is_symbolic(sd) else sd == 0

    @cached_property
    def noisy(self) -> Self | None:
        """The answers that are not exact, if there are any."""
        index = np.flatnonzero(~self.is_exact)
        if not len(index):
            return None
        return self if len(index) == len(self.y) else self.select_entries(index)

    @cached_property
    def tempered(self) -> Measurement:
        """The measurement with Gaussian noise at this temperature."""
        if self.measurement.noise is None or self.beta == 1:
            return self.measurement
        device = self.measurement.device.map_parameters(lambda _, sd: sd / np.sqrt(self.beta))
        return replace(self.measurement, device=device)

    @property
    def power(self) -> float:
        """The power of the `tempered` density."""
        return self.beta if self.measurement.noise is None else 1.0

    @cached_property
    def log_terms(self) -> Functional:
        def build_log_terms(inputs: Tensor) -> Tensor:
            terms = self.tempered.build_log_density(inputs, self.y)
            return terms if self.power == 1 else self.power * terms

        if (count := self.measurement.block_count) == 1:
            return self.predictor.compose_link(build_log_terms)
        block_sum = sparse.hstack([sparse.eye_array(len(self.y))] * count, format="csr")
        return self.predictor.compose_link(build_log_terms, block_sum)

    @property
    def expressions(self) -> list[Array]:
        return [self.measurement.noise] if self.is_gaussian else super().expressions

    def build_residuals(self, layout: Layout) -> tuple[WeightedResiduals, Array]:
        """Conjugate observations as residuals of the state, and their log normalizing constant."""
        sd = self.tempered.noise
        assert sd is not None
        if not is_symbolic(sd):
            _check_square_overflow(self.y, sd)
        weights = (sd if is_symbolic(sd) else np.where(self.is_exact, 1.0, sd)) ** -2.0
        targets = (self.y - self.functional.offset)[:, None]
        constant = (np.log(weights).sum() - LOG_TWO_PI * np.count_nonzero(~self.is_exact)) / 2
        return WeightedResiduals(
            self.functional.build_matrix(layout), weights, targets, self.is_exact
        ), constant

    def select_entries(self, index: Indices) -> Self:
        """Some of the answers."""
        measurement = self.measurement.select_entries(index)
        return replace(self, measurement=measurement, y=self.y[index], index=self.index[index])


@dataclass(frozen=True, eq=False)
class InequalityConstraints(DensityFactor):
    """``lower ≤ functional ≤ upper``. Absent bounds are infinite; no ``softness`` means hard."""

    functional: Functional
    lower: Array
    upper: Array
    softness: Array | None
    beta: float

    @property
    def is_hard(self) -> bool:
        """Whether the factor is an indicator."""
        return self.softness is None

    @property
    def predictor(self) -> Functional:
        return self.functional

    @cached_property
    def margins(self) -> Functional:
        """The slack of each finite bound; linear for a linear functional and known bounds."""
        sides = []
        for sign, bound in [(1.0, self.lower), (-1.0, self.upper)]:
            finite = self._find_finite_indices(bound)
            if len(finite):
                side = (
                    self.functional.select_entries(finite)
                    if len(finite) < self.functional.size
                    else self.functional
                )
                sides.append(
                    functional_algebra.apply_affine_map(side, np.array(sign), -sign * bound[finite])
                )
        return Functional.concatenate_all(sides)

    @cached_property
    def log_terms(self) -> Functional:
        if self.softness is None:
            return self.margins.compose_link(lambda margin: pt.switch(margin >= 0, 0.0, -np.inf))
        softness = self.softness[
            np.concatenate(
                [self._find_finite_indices(self.lower), self._find_finite_indices(self.upper)]
            )
        ]
        return self.margins.compose_link(
            lambda margin: -self.beta * pt.softplus(-margin / softness)
        )

    @property
    def expressions(self) -> list[Array]:
        links = [] if self.functional.is_linear else [self.functional.build_graph()[1]]
        return [self.lower, self.upper, self.softness, *links]

    def _find_finite_indices(self, bound: Array) -> Indices:
        return np.flatnonzero(
            np.ones(self.functional.size) if is_symbolic(bound) else np.isfinite(bound)
        )


@dataclass(frozen=True, eq=False)
class Potential(DensityFactor):
    """Any other factor, given by its log terms."""

    terms: Functional

    @property
    def log_terms(self) -> Functional:
        return self.terms


@dataclass(frozen=True, eq=False)
class Branch:
    """One component of a `LikelihoodMixture`."""

    name: Hashable
    log_weight: Array
    factors: tuple[DensityFactor, ...]


@dataclass(frozen=True, eq=False)
class LikelihoodMixture(DensityFactor):
    """An OR of answers: ``Σ weight × likelihood``."""

    branches: tuple[Branch, ...]

    @property
    def is_noisy(self) -> bool:
        """Whether it holds no exact answer, and so has a density."""
        return not any(
            isinstance(f, Observations) and f.is_exact.any() for f in flatten_factors([self])
        )

    @cached_property
    def branch_terms(self) -> Functional:
        """For each branch, the log of its weight times its likelihood."""
        if not self.is_noisy:
            raise ValueError(
                "Exact answers (noise=0) need their ORs expanded, and these ORs have too many "
                "combinations. Give them some noise."
            )
        totals = [_sum_log_terms(branch.factors) for branch in self.branches]
        log_weights = pt.stack([branch.log_weight for branch in self.branches])
        return Functional.concatenate_all(totals).compose_link(lambda total: total + log_weights)

    @cached_property
    def log_terms(self) -> Functional:
        return functional_algebra.reduce_entries(
            self.branch_terms, lambda terms: compute_logsumexp(terms)[0]
        )

    @property
    def expressions(self) -> list[Array]:
        inner = [e for branch in self.branches for f in branch.factors for e in f.expressions]
        return [*inner, *(branch.log_weight for branch in self.branches)]


def flatten_factors(factors: Sequence[DensityFactor]) -> list[DensityFactor]:
    """The factors, with each `LikelihoodMixture` replaced by the factors of its branches."""
    flattened: list[DensityFactor] = []
    for factor in factors:
        if isinstance(factor, LikelihoodMixture):
            flattened += flatten_factors(
                [inner for branch in factor.branches for inner in branch.factors]
            )
        else:
            flattened.append(factor)
    return flattened


def drop_exact_observations(factors: Iterable[DensityFactor]) -> list[DensityFactor]:
    """The factors without their exact answers."""
    parts = (factor.noisy if isinstance(factor, Observations) else factor for factor in factors)
    return [part for part in parts if part is not None]


def _sum_log_terms(factors: Sequence[DensityFactor]) -> Functional:
    """The log of the product of ``factors``, as one entry."""
    return functional_algebra.sum_entries(
        Functional.concatenate_all([factor.log_terms for factor in factors])
    )


def _check_square_overflow(y: Floats, sd: Floats) -> None:
    """Raise if ``y**2``, ``sd**2`` or ``sd**-2`` overflows."""
    sds = sd[sd > 0]
    if max(np.abs(y).max(initial=0), sds.max(initial=0)) > 1e150 or (sds < 1e-150).any():
        raise ValueError(
            "The square of y or noise is outside the floating point range. Rescale them; write "
            "noise=0 for an exact answer, and NaN for a missing one."
        )
