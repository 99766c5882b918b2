"""Precision operators: a concept without its template. Those in this file are stencils."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from bayesq.domains import Domain, Grid, Stencil
from bayesq.domains.alignment import align_vector
from bayesq.formatting import format_call
from bayesq.linalg import NullSpace
from bayesq.model.gaussian import LOG_TWO_PI, GaussianTerm, WeightedResiduals
from bayesq.model.gaussian_algebra import weight_by_position
from bayesq.model.null_space import PriorNullSpace
from bayesq.serialization import FunctionPicklingMixin, make_picklable
from bayesq.symbolic.graphs import Array, concatenate_arrays, is_symbolic
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.unknowns import convert_parameter, get_static_shape
from bayesq.validation import Floats, LabelledArray, as_matrix


@dataclass(frozen=True, eq=False, repr=False)
class Operator(ABC, FunctionPicklingMixin):
    """The base of all operators: a frozen dataclass of parameters, with `build_gaussian`."""

    @abstractmethod
    def build_gaussian(self, domain: Domain) -> GaussianTerm:
        """The Gaussian with mean zero, for numeric and symbolic parameters alike."""

    def build_weighted_gaussian(self, domain: Domain, weights: Floats) -> GaussianTerm:
        """The same, weighted by position."""
        return weight_by_position(self.build_gaussian(domain), weights)

    def get_default_template(self, domain: Domain) -> Floats:
        """The template that holds until ``around`` sets one."""
        return np.zeros(domain.size)

    def get_differentiability(self, domain: Domain) -> float | None:
        """The number of derivatives that its functions have; None if it does not determine that."""
        return np.inf

    @cached_property
    def key(self) -> Hashable:
        """Equal for operators with equal parameters, which then share a factorization."""
        return type(self), *map(compute_fingerprint, self._get_parameters().values())

    def _get_parameters(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "key"}

    def __getstate__(self) -> dict[str, Any]:
        # Without the key, which may hold memory addresses.
        return {name: make_picklable(value) for name, value in self._get_parameters().items()}

    def __repr__(self) -> str:
        return format_call(type(self).__name__.lower(), **self._get_parameters())


def compute_fingerprint(value: Any) -> Hashable:
    """Numbers and unlabelled arrays by content, anything else by identity."""
    if sparse.issparse(value):
        return value.shape, *map(compute_fingerprint, (value.data, value.indices, value.indptr))
    if (
        isinstance(value, np.ndarray)
        and not isinstance(value, LabelledArray)
        and value.dtype.kind in "biuf"
    ):
        return value.shape, value.dtype.str, hashlib.blake2b(value.tobytes()).digest()
    if isinstance(value, tuple):
        return tuple(map(compute_fingerprint, value))
    return value if isinstance(value, int | float | str | None) else ("id", id(value))


@dataclass(frozen=True, eq=False, repr=False)
class StencilOperator(Operator):
    """The base of a concept of your own: ``d² = precision · Σ weights (matrix @ f)²``.

    Define `build_rows` in a frozen dataclass of the parameters, and pass an instance to `Concept`.
    The null space (the flat directions) is derived from the matrix.

    Examples
    --------
    >>> class Slope(bq.StencilOperator):
    ...     def build_rows(self, domain):
    ...         return domain.differences(1), np.diff(domain.nodes)
    >>> start = bq.value(0).observed(0, noise=0)
    >>> problem = bq.Problem(bq.Grid(x=[0, 1, 4]), bq.Concept(Slope()), start)
    >>> bq.sample(problem).sd().values.round(6)
    array([0., 1., 2.])
    """

    @abstractmethod
    def build_rows(self, domain: Domain) -> tuple[Any, Any]:
        """A sparse or dense matrix with one column for each node, and each row's weight.

        The weights are positive, and may be one number or depend on unknowns.
        """

    def get_precision(self) -> Array:
        """A factor of all weights, such as ``sd**-2``. An unknown is cheapest here."""
        return 1.0

    def get_differentiability(self, domain: Domain) -> float | None:
        return None

    def build_gaussian(self, domain: Domain) -> GaussianTerm:
        rows = self._build_residuals(domain)
        gaussian = GaussianTerm.from_residuals(domain, rows, self._find_null_space(domain, rows))
        return gaussian.scale_precision(self.get_precision())

    def build_weighted_gaussian(self, domain: Domain, weights: Floats) -> GaussianTerm:
        rows = self._build_residuals(domain)
        magnitudes = abs(rows.matrix.csr)
        # A row that touches a node of weight zero would still constrain that node.
        active = np.flatnonzero((magnitudes @ (weights == 0) == 0) & (magnitudes.sum(axis=1) > 0))
        active_rows = rows.select_rows(active)
        local = magnitudes[active] @ weights / magnitudes[active].sum(axis=1)
        null_space = PriorNullSpace(known_annihilator=active_rows.matrix.csr)
        if len(active) == len(rows):
            null_space = self._find_null_space(domain, rows)
        weighted_rows = replace(active_rows, weights=active_rows.weights * local)
        gaussian = GaussianTerm.from_residuals(domain, weighted_rows, null_space)
        return gaussian.scale_precision(self.get_precision())

    def _build_residuals(self, domain: Domain) -> WeightedResiduals:
        matrix, weights = self.build_rows(domain)
        source = f"{type(self).__name__}.build_rows"
        matrix = Matrix.from_numeric(as_matrix(matrix, f"The matrix of {source}"))
        weights = convert_parameter(weights, f"The weights of {source}", positive=True)
        shape = get_static_shape(weights)
        if matrix.shape[1] != domain.size or shape not in [(), (1,), (None,), matrix.shape[:1]]:
            raise ValueError(
                f"{source} returned a matrix of shape {matrix.shape} and weights of shape {shape}. "
                f"It needs a column for each of the {domain.size} nodes and a weight for each row."
            )
        return WeightedResiduals.from_matrix(matrix, weights)

    def _find_null_space(self, domain: Domain, rows: WeightedResiduals) -> PriorNullSpace:
        return PriorNullSpace(known_annihilator=rows.matrix.csr)


@dataclass(frozen=True, eq=False, repr=False)
class FlatOperator(Operator):
    """The flat prior."""

    def build_gaussian(self, domain: Domain) -> GaussianTerm:
        rows = WeightedResiduals.from_matrix(Matrix.build_zeros(0, domain.size))
        return GaussianTerm.from_residuals(
            domain, rows, PriorNullSpace(NullSpace.build_full(domain.size))
        )

    def get_differentiability(self, domain: Domain) -> None:
        return None


@dataclass(frozen=True, eq=False, repr=False)
class ZeroMean(Operator):
    """The constraint that the mean over each connected component is zero."""

    def build_gaussian(self, domain: Domain) -> GaussianTerm:
        nodes, components = np.arange(domain.size), domain.components
        fractions = domain.cell_sizes / np.bincount(components, domain.cell_sizes)[components]
        shape = int(components.max()) + 1, domain.size
        means = Matrix.from_entries(fractions, components, nodes, shape)
        rows = WeightedResiduals.from_matrix(means, exact=True)
        return GaussianTerm.from_residuals(
            domain, rows, PriorNullSpace(known_annihilator=means.csr)
        )

    def build_weighted_gaussian(self, domain: Domain, weights: Floats) -> GaussianTerm:
        return self.build_gaussian(domain)

    def get_differentiability(self, domain: Domain) -> None:
        return None

    def __repr__(self) -> str:
        return "centered"


@dataclass(frozen=True, eq=False, repr=False)
class Independent(StencilOperator):
    """Each node on its own."""

    sd: Array

    def build_rows(self, domain: Domain) -> tuple[Any, Any]:
        return domain.interpolation(), align_vector(self.sd, "sd", domain) ** -2.0

    def _find_null_space(self, domain: Domain, rows: WeightedResiduals) -> PriorNullSpace:
        return PriorNullSpace.build_trivial(domain.size)

    def build_gaussian(self, domain: Domain) -> GaussianTerm:
        return build_triangular_gaussian(domain, self._build_residuals(domain))


def build_triangular_gaussian(domain: Domain, rows: WeightedResiduals) -> GaussianTerm:
    """The Gaussian of square, unit triangular rows, whose normalizer has a closed form."""
    return replace(
        GaussianTerm.from_residuals(domain, rows),
        analytic_log_normalizer=lambda: (LOG_TWO_PI - np.log(rows.weights)).sum() / 2,
    )


@dataclass(frozen=True, eq=False, repr=False)
class Smooth(StencilOperator):
    """The square of one derivative: an intrinsic prior (Rue and Held 2005, chapter 3)."""

    order: int
    sd: Array

    def build_rows(self, domain: Domain) -> tuple[Any, Any]:
        return domain.build_roughness_stencil(self.order)

    def _find_null_space(self, domain: Domain, rows: WeightedResiduals) -> PriorNullSpace:
        return _compute_null_space(domain, self.order)

    def get_precision(self) -> Array:
        return self.sd**-2.0

    def get_differentiability(self, domain: Domain) -> float:
        return _compute_differentiability(self.order, domain)


@dataclass(frozen=True, eq=False, repr=False)
class Sobolev(StencilOperator):
    """A weighted sum of the squares of several derivatives."""

    weights: tuple[Array, ...]

    @property
    def orders(self) -> list[int]:
        """The orders whose weight is not zero."""
        return [order for order, w in enumerate(self.weights) if is_symbolic(w) or w > 0]

    def build_rows(self, domain: Domain) -> tuple[Any, Any]:
        stencils = {order: domain.build_roughness_stencil(order) for order in self.orders}
        matrix = sparse.vstack([each.matrix for each in stencils.values()], format="csr")
        return matrix, concatenate_arrays(
            [self.weights[k] * each.sizes for k, each in stencils.items()]
        )

    def _find_null_space(self, domain: Domain, rows: WeightedResiduals) -> PriorNullSpace:
        return _compute_null_space(domain, self.orders[0])

    def get_differentiability(self, domain: Domain) -> float:
        return _compute_differentiability(self.orders[-1], domain)


@dataclass(frozen=True, eq=False, repr=False)
class _Symmetry(StencilOperator):
    sd: Array

    @abstractmethod
    def build_stencil(self, domain: Domain) -> Stencil:
        """The deviations from the symmetry."""

    def build_rows(self, domain: Domain) -> tuple[Any, Any]:
        stencil = self.build_stencil(domain)
        if not stencil.matrix.data.any():
            raise ValueError(
                f"{self!r} says nothing on this domain: it maps no node to another position "
                "inside it. Check its units, or widen the domain."
            )
        return stencil

    def get_precision(self) -> Array:
        return self.sd**-2.0


@dataclass(frozen=True, eq=False, repr=False)
class Symmetric(_Symmetry):
    """Approximate symmetry under a map of the positions."""

    mapping: Any
    sign: float

    def build_stencil(self, domain: Domain) -> Stencil:
        return _build_mismatch_stencil(
            domain, *domain.build_mapping_matrix(self.mapping), self.sign
        )


@dataclass(frozen=True, eq=False, repr=False)
class Periodic(_Symmetry):
    """Approximate symmetry under one translation."""

    period: Any

    def build_stencil(self, domain: Domain) -> Stencil:
        return _build_mismatch_stencil(domain, *domain.build_translation_matrix(self.period), 1)


@dataclass(frozen=True, eq=False, repr=False)
class Invariant(_Symmetry):
    """Approximate invariance along a vector field."""

    vector_field: Any

    def build_stencil(self, domain: Domain) -> Stencil:
        return domain.build_advection_stencil(self.vector_field)


def _build_mismatch_stencil(
    domain: Domain, images: sparse.csr_array, inside: np.ndarray, sign: float
) -> Stencil:
    difference = domain.interpolation()[inside] - sign * images
    return Stencil(sparse.csr_array(difference), domain.cell_sizes[inside])


def _compute_null_space(domain: Domain, order: int) -> PriorNullSpace:
    functions = domain.compute_null_space(order)
    if functions is None:
        return PriorNullSpace(known_annihilator=domain.build_roughness_stencil(order).matrix)
    return (
        PriorNullSpace(NullSpace.from_basis(functions))
        if functions.shape[1]
        else PriorNullSpace.build_trivial(domain.size)
    )


def _compute_differentiability(order: int, domain: Domain) -> float:
    """Sobolev's embedding: derivative ``j`` has point values if ``order - j`` exceeds ``d / 2``."""
    ndim = len(domain.continuous_dims) if isinstance(domain, Grid) else domain.ndim
    return max(order - ndim // 2 - 1, 0)
