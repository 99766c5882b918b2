"""Operators that users give as a matrix: a covariance, a precision, columns, or examples."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import linalg, sparse, special

from bayesq.domains import Domain, Grid
from bayesq.domains.alignment import align_entries, align_square_matrix, align_vector
from bayesq.domains.axis import FLOAT64_TOLERANCE
from bayesq.errors import SizeLimitError
from bayesq.formatting import format_call, format_value
from bayesq.lazy_imports import pm
from bayesq.linalg import NullSpace, compute_null_space
from bayesq.linalg.roots import compute_covariance_root, compute_precision_root
from bayesq.model.gaussian import GaussianTerm, WeightedResiduals
from bayesq.model.layout import StateBlock, build_layout, list_block_sizes
from bayesq.model.null_space import PriorNullSpace
from bayesq.specification.operators import Operator, build_triangular_gaussian
from bayesq.symbolic.graphs import Array, is_symbolic
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.unknowns import evaluate_graph, get_static_shape, is_constant
from bayesq.validation import Floats, as_floats

MAX_DENSE_NODES = 5_000  # 200 MB for each matrix
_CALIBRATED_QUANTILE = 0.945  # `like` matches this one, the end of ArviZ's default 89% interval
_MIN_RELATIVE_PIVOT = 1e-4  # of a node's sd; below it, inverting the covariance would cost digits


def check_dense_size(domain: Domain, description: str) -> None:
    """Raise `SizeLimitError` if a matrix over all pairs of nodes would be too large."""
    if domain.size > MAX_DENSE_NODES:
        raise SizeLimitError(
            f"{description} needs a dense matrix over the nodes and takes at most "
            f"{MAX_DENSE_NODES:,}, not {domain.size:,}. Use a coarser grid, or a sparse concept: "
            "matern or smooth."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Kernel(Operator):
    """A covariance function or matrix."""

    cov: Any

    def build_gaussian(self, domain: Domain) -> GaussianTerm:
        check_dense_size(domain, "kernel")
        covariance = self.build_covariance(domain)
        _check_square(covariance, "cov", domain)
        if not is_symbolic(covariance):
            return _build_from_covariance(domain, covariance, "cov")
        from bayesq.symbolic.ops import build_covariance_root  # imports PyTensor's Numba back end

        root = Matrix.from_dense(build_covariance_root(covariance), (domain.size, domain.size))
        return GaussianTerm.from_covariance_root(domain, root)

    def build_covariance(self, domain: Domain) -> Array:
        """The matrix over the nodes of ``domain``."""
        if not callable(self.cov):
            return align_square_matrix(self.cov, "cov", domain)
        if isinstance(domain, Grid) and len(domain.continuous_dims) < domain.ndim:
            raise ValueError(
                "cov is a function of coordinates, which categorical and graph axes lack. Pass a "
                "covariance matrix, or give each axis its own concept with bq.Separable(...)."
            )
        inputs = getattr(self.cov, "input_dim", domain.ndim)
        if inputs != domain.ndim or not domain.ndim:
            raise ValueError(
                f"cov has input_dim={inputs}, but positions on {domain!r} have {domain.ndim} "
                "coordinates. Match them, or pass the covariance matrix over the nodes."
            )
        try:
            matrix = pt.as_tensor(_center_distances(self.cov)(domain.coordinates))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise TypeError(
                "cov must be an object such as pm.gp.cov.ExpQuad(1, ls=2), or a matrix over the "
                f"nodes. Called on their positions, this one failed ({error})."
            ) from error
        if not is_constant(matrix):
            return matrix
        if not np.isfinite(values := evaluate_graph(matrix)).all():
            raise ValueError("cov is NaN or infinite on the nodes; check its lengths and scales.")
        return values


def _center_distances(cov: Any) -> Any:
    """A copy in which every stationary covariance takes its distances about the mean position.

    PyMC expands ``|x - y|²``, which loses the digits that a large offset takes up.
    """
    if isinstance(cov, list):
        return list(map(_center_distances, cov))
    if not isinstance(cov, pm.gp.cov.Covariance):
        return cov
    clone = copy.copy(cov)
    vars(clone).update({name: _center_distances(inner) for name, inner in vars(cov).items()})
    if isinstance(cov, pm.gp.cov.Stationary):
        clone.square_dist = partial(_compute_centered_distance, cov.square_dist)
    return clone


def _compute_centered_distance(distance: Any, x: Array, others: Array | None) -> Array:
    center = x.mean(axis=0)
    return distance(x - center, None if others is None else others - center)


@dataclass(frozen=True, eq=False, repr=False)
class Like(Operator):
    """The mean and the shrunk covariance of example curves."""

    examples: Any  # a row or a table for each curve
    scale: Array

    def get_default_template(self, domain: Domain) -> Floats:
        return self._align_curves(domain).mean(axis=0)

    def build_gaussian(self, domain: Domain) -> GaussianTerm:
        check_dense_size(domain, "like")
        unit = _build_from_covariance(
            domain, estimate_covariance(self._align_curves(domain)), "examples"
        )
        return unit.scale_precision(self.scale**-2.0)

    def _align_curves(self, domain: Domain) -> Floats:
        curves = align_entries(self.examples, "examples", domain)
        curves = as_floats(curves.reshape(len(curves), -1), "examples")
        if curves.shape[1] != domain.size:
            raise ValueError(
                f"examples has {curves.shape[1]} columns, but the domain has {domain.size} "
                "nodes. Give one row for each curve and one column for each node."
            )

        return curves

    def __repr__(self) -> str:
        return f"like(<{len(self.examples)} curves>{_format_scale('scale', self.scale)})"


def estimate_covariance(curves: Floats) -> Floats:
    """The covariance of a new curve about the mean of ``curves``.

    The correlations are shrunk towards a constant by the estimate of Ledoit and Wolf (2004), or by
    the oracle approximation of Chen, Wiesel, Eldar and Hero (2010) where that is larger: for few
    curves the former falls to zero, and with it the rank.
    """
    count = len(curves)
    deviations = curves - curves.mean(axis=0)
    is_varying = np.ptp(curves, axis=0) > FLOAT64_TOLERANCE * np.abs(curves).max(axis=0)
    if not is_varying.any():
        raise ValueError(
            "The curves in examples are all equal, so they give no spread. Use a concept such as "
            "matern(...).around(curve)."
        )
    sd = deviations.std(axis=0, ddof=1)
    scores = np.divide(deviations, sd, out=np.zeros_like(deviations), where=is_varying)
    scores *= np.sqrt(count / (count - 1))
    correlation = scores.T @ scores / count
    varying, squares = np.count_nonzero(is_varying), (correlation**2).sum()
    strength, target = 1.0, 0.0
    if (off_diagonal := squares - varying) > 0 and varying > 1:
        ledoit_wolf = (((scores**2).sum(axis=1) ** 2).mean() - squares) / count
        oracle = (squares + varying**2) / (count + 1)
        strength = min(max(ledoit_wolf, oracle) / off_diagonal, 1.0)
        mean = (correlation.sum() - varying) / (varying * (varying - 1))
        # Halfway between the usual targets. In backtests on four data sets, zero raised the loss
        # by up to 11%, and the mean correlation lowered the coverage of 89% intervals to 79%.
        target = max(mean, 0) * (count - 1) / count / 2
    correlation = (1 - strength) * correlation + strength * target
    np.fill_diagonal(correlation, 1)
    # By Laplace's rule of succession a constant column deviates next with probability
    # 1 / (count + 2); it then does so as a typical column does.
    sd = np.where(is_varying, sd, np.median(sd[is_varying]) / np.sqrt(count + 2))
    # A new value is Student-t about the sample mean, with scale sd √(1 + 1 / count).
    tails = special.stdtrit(count - 1, _CALIBRATED_QUANTILE) / special.ndtri(_CALIBRATED_QUANTILE)
    sd *= tails * np.sqrt(1 + 1 / count)
    return correlation * sd * sd[:, None]


@dataclass(frozen=True, eq=False, repr=False)
class Quadratic(Operator):
    """A precision matrix."""

    matrix: Any
    sd: Array

    def build_gaussian(self, domain: Domain) -> GaussianTerm:
        return self.build_weighted_gaussian(domain, np.ones(domain.size))

    def build_weighted_gaussian(self, domain: Domain, weights: Floats) -> GaussianTerm:
        matrix = align_square_matrix(self.matrix, "K", domain)
        _check_square(matrix, "K", domain)
        if not sparse.issparse(matrix):
            check_dense_size(domain, "quadratic with a dense K")
        root = np.sqrt(weights)
        precision = matrix * root * root[:, None]
        if is_symbolic(precision):
            upper = pt.linalg.cholesky(precision, lower=False)
            rows, null_space = (
                Matrix.from_dense(upper, (domain.size, domain.size)),
                PriorNullSpace.build_trivial(domain.size),
            )
        else:
            factor, null_basis = compute_precision_root(precision, "K")
            rows, null_space = Matrix.from_numeric(factor), PriorNullSpace(null_basis)
        return GaussianTerm.from_residuals(
            domain, WeightedResiduals.from_matrix(rows), null_space
        ).scale_precision(self.sd**-2.0)

    def __repr__(self) -> str:
        return f"quadratic({format_value(self.matrix)}{_format_scale('sd', self.sd)})"


@dataclass(frozen=True, eq=False, repr=False)
class Basis(Operator):
    """``f = columns @ β`` with independent coefficients."""

    columns: Floats | sparse.csr_array | tuple[Any, ...]  # a matrix, or one by one
    sd: tuple[Array, ...]
    names: tuple[Hashable, ...]

    def build_gaussian(self, domain: Domain) -> GaussianTerm:
        matrix = self._build_columns(domain)
        size, count = matrix.shape
        if size != domain.size:
            raise ValueError(
                f"columns has {size} rows; it needs one for each of {domain.size} nodes."
            )
        columns, identity = Matrix.from_numeric(matrix), Matrix.build_identity(count)
        is_flat = np.array([not is_symbolic(sd) and np.isinf(sd) for sd in self.sd])
        proper = list(compress(self.sd, ~is_flat))
        weights = (pt.stack(proper) if is_symbolic(*proper) else np.array(proper)) ** -2.0
        null_space, coefficients = _compute_flat_span(columns.csr, is_flat)
        coefficient_prior = GaussianTerm.from_residuals(
            domain,
            WeightedResiduals.from_matrix(identity.take_rows(np.flatnonzero(~is_flat)), weights),
        )
        names = [(StateBlock("coefficient", name), 1) for name in self.names]
        return replace(
            coefficient_prior,
            basis=Matrix.stack_rows([columns, identity]),
            offset=np.zeros((size + count, 1)),
            layout=build_layout([*list_block_sizes(coefficient_prior.layout), *names]),
            is_direct=False,
            null_space=null_space,
            null_state_map=sparse.vstack(
                [coefficient_prior.null_state_map, coefficients], format="csr"
            ),
        )

    def _build_columns(self, domain: Domain) -> Floats | sparse.csr_array:
        if sparse.issparse(self.columns):
            return self.columns
        if not isinstance(self.columns, tuple):
            return align_entries(self.columns, "columns", domain, axis=0)
        pairs = zip(self.names, self.columns, strict=True)
        aligned = [align_vector(column, f"Column {name!r}", domain) for name, column in pairs]
        return np.column_stack([np.broadcast_to(column, domain.size) for column in aligned])

    def __repr__(self) -> str:
        return format_call("basis", self.names)


def _compute_flat_span(
    columns: sparse.csr_array, is_flat: np.ndarray
) -> tuple[PriorNullSpace, sparse.csr_array]:
    """The span of the flat columns, and the map from a function in it to the coefficients."""
    size, count = columns.shape
    if not is_flat.any():
        return PriorNullSpace.build_trivial(size), Matrix.build_zeros(count, size).csr
    flat_columns = columns[:, is_flat]
    if compute_null_space(flat_columns).size:
        raise ValueError(
            "The columns of a basis with sd=inf are linearly dependent, so their coefficients "
            "stay free. Drop a column, or give a finite sd."
        )
    null_space = PriorNullSpace(NullSpace.from_basis(flat_columns))
    inverse = np.zeros((count, null_space.size))
    inverse[is_flat] = np.linalg.inv(flat_columns[null_space.span.anchors].toarray())
    return null_space, sparse.csr_array(inverse) @ null_space.coordinate_map


def _build_from_covariance(domain: Domain, covariance: Floats, name: str) -> GaussianTerm:
    root, order = compute_covariance_root(covariance, name)
    pivots = root[order].diagonal()
    if (
        len(pivots) < domain.size
        or (pivots**2 < _MIN_RELATIVE_PIVOT**2 * covariance[order, order]).any()
    ):
        return GaussianTerm.from_covariance_root(domain, Matrix.from_numeric(root))
    inverse_factor, _ = linalg.lapack.dtrtri(root[order] / pivots, lower=True, unitdiag=True)
    return build_triangular_gaussian(
        domain,
        WeightedResiduals.from_matrix(
            Matrix.from_numeric(inverse_factor[:, np.argsort(order)]), pivots**-2.0
        ),
    )


def _format_scale(name: str, value: Array) -> str:
    return f", {name}={format_value(value)}" if is_symbolic(value) or value != 1 else ""


def _check_square(matrix: Any, name: str, domain: Domain) -> None:
    shape = matrix.shape if sparse.issparse(matrix) else get_static_shape(matrix)
    if len(shape) != 2 or any(length not in (None, domain.size) for length in shape):
        raise ValueError(
            f"{name} has shape {shape}; it needs a row and a column for each of the "
            f"{domain.size} nodes."
        )
