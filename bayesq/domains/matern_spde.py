"""The Matérn process on two axes, as sparse rows.

It solves ``(1 - Δ)^((ν + 1)/2) u = white noise`` in units of ``1/κ`` (Whittle 1954; Lindgren, Rue
and Lindström 2011). Each axis is padded with geometrically growing cells, so that neither the
edges nor the mask of the grid are boundaries of the process.

The operator is a polynomial in one Laplacian for each axis, so their spectra give its determinant
and its variance. Lengths may be PyTensor scalars: only operators and ufuncs are applied to them.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csr_array

from bayesq.domains.axis import Axis
from bayesq.domains.grid import Grid
from bayesq.domains.positions import order_by_axis, to_axis_mapping
from bayesq.domains.rows import build_from_table, compute_outer_product
from bayesq.symbolic.graphs import is_symbolic, take_entries
from bayesq.symbolic.unknowns import evaluate_at_support_point
from bayesq.validation import Floats, Indices, as_positive

# In units of 1/κ. A boundary at this distance changes the variance by 0.1%.
_PADDING_DISTANCE = 5.0
MAX_UNKNOWN_RANGE_CELLS = 3e4
"""An unknown ``1/κ`` saturates at this many cells, or at 100 times its prior's center if more.

Adjacent nodes then differ by 1e-4 of the sd. Each further factor of 3 costs one ring of padding.
"""
# The log ratio of consecutive padding cells. With dual cells at their geometric means, the error
# is periodic in log(length) and falls as exp(-π² / growth): about 0.5% of the sd here.
_PADDING_GROWTH = 1.2
# Times ν. The five-point Laplacian has too much power at high frequencies, so differences of
# adjacent nodes have 10% too much sd. This multiple of Δx Δy cancels that on square cells.
_CROSS_TERM = 0.5
# Trapezoid nodes in log(tan(k / 2)), for integrals over wavenumbers k down to 3e-11 per cell.
_LOG_WAVENUMBERS = np.arange(-25.0, 7.0, 0.5)
_LOG_WIDTH_STEP = 0.25  # linear interpolation of the variance in log(width) errs by step² / 8
_MAX_EIGENVALUE_NODES = 5_000  # their cost is quadratic; beyond this a factorization is cheaper


class MaternRows(NamedTuple):
    """``d² = Σ weights (R u)²``, where ``R`` has ``values`` on the entries of ``pattern``.

    ``u`` includes the padding; ``u[node_columns]`` is the function on the grid.
    ``compute_log_determinant`` returns that of the precision matrix.
    """

    pattern: csr_array
    values: Any
    weights: Any
    node_columns: Indices
    compute_log_determinant: Callable[[], Any] | None


class _PaddedAxis(NamedTuple):
    """Finite volumes along one axis: ``margin`` nodes precede those of the axis."""

    steps: Floats
    masses: Floats
    margin: int

    def build_gradient(self) -> csr_array:
        """The difference quotient across each cell."""
        ends: np.ndarray = (np.arange(len(self.steps))[:, None] + [0, 1]) % len(self.masses)
        return build_from_table(ends, [-1, 1] / self.steps[:, None], len(self.masses))

    def build_laplacian(self) -> csr_array:
        """The negative second derivative, with no flux through the ends."""
        gradient = self.build_gradient()
        return csr_array((gradient.T * self.steps) @ gradient / self.masses[:, None])

    def compute_eigenvalues(self) -> Floats:
        """The spectrum of `build_laplacian`."""
        size, root = len(self.masses), np.sqrt(self.masses)
        # Interleaving both ends gives a ring a bandwidth of two.
        order = np.argsort(np.minimum(np.arange(size), size - 0.5 - np.arange(size)))
        symmetric = csr_array(self.build_laplacian() * root[:, None] / root)[order][:, order]
        bands = [np.pad(symmetric.diagonal(k), (0, k)) for k in range(min(size, 3))]
        return np.maximum(np.r_[0, linalg.eigvals_banded(bands, lower=True)[1:]], 0)


def build_matern_rows(grid: Grid, nu: float, length: Any) -> MaternRows:
    """Rows of the Matérn process of unit variance, with ``κ = sqrt(2 ν) / length``.

    Parameters
    ----------
    grid : Grid
        With two axes. On a cyclic one the covariance is wrapped, and scaled to unit variance.
    nu : {1, 2}
    length : float, timedelta or PyTensor scalar, or one for each axis
    """
    if grid.ndim != 2 or min(grid.shape) < 2:
        raise ValueError(
            "This Matérn process needs a Grid of two axes with at least two nodes each. "
            "Drop an axis of one node, or use kernel(...)."
        )
    if nu not in (1, 2):
        raise ValueError(f"On two axes nu must be 1 or 2, not {nu!r}; for others use kernel(...).")
    ranges, distances = _parse_ranges(grid, length, nu)
    axes = list(map(_pad_axis, grid.axes, distances, strict=True))
    x, y = (each**2 for each in ranges)
    width_x, width_y = (np.median(axis.spacings) for axis in grid.axes)
    cross = _CROSS_TERM * nu * x * y * 2 / (x / width_x**2 + y / width_y**2)

    def compute_spectrum(along_x: Floats, along_y: Floats) -> Any:
        first_order = 1 + x * along_x[:, None] + y * along_y
        root = first_order + cross * np.outer(along_x, along_y)
        return root**2 if nu == 1 else root**2 * first_order

    pattern, terms, blocks = _build_operator_terms(axes, nu)
    variances, kinds = _compute_variances(grid, axes, compute_spectrum)
    values = terms[0] + x * terms[1] + y * terms[2] + cross * terms[3]
    scales = np.sqrt(variances)
    values = values * (take_entries(scales, kinds[pattern.indices]) if kinds.any() else scales[0])
    weights = np.concatenate(blocks)
    if nu == 2:
        direction = np.repeat(np.arange(3), list(map(len, blocks)))
        weights = weights * ((direction == 0) + (direction == 1) * x + (direction == 2) * y)

    def compute_log_determinant() -> Any:
        spectrum = compute_spectrum(*(axis.compute_eigenvalues() for axis in axes))
        scaling = (np.log(variances) * np.bincount(kinds)).sum()
        return np.log(blocks[0]).sum() + np.log(spectrum).sum() + scaling

    rows, columns = np.unravel_index(grid.unmasked_indices, grid.shape)
    nodes = (rows + axes[0].margin) * len(axes[1].masses) + columns + axes[1].margin
    is_short = max(grid.shape) <= _MAX_EIGENVALUE_NODES
    return MaternRows(
        pattern, values, weights, nodes, compute_log_determinant if is_short else None
    )


def _parse_ranges(grid: Grid, length: Any, nu: float) -> tuple[list[Any], list[float]]:
    """``1/κ`` along each axis, and the distance that its padding must cover."""
    widths = [np.median(axis.spacings) for axis in grid.axes]
    if isinstance(length := to_axis_mapping(length, grid.dims), Mapping):
        lengths = order_by_axis(length, grid.dims, "length")
    elif is_symbolic(length) and length.ndim == 1 and length.type.shape[0] in (2, None):
        lengths = [length[0], length[1]]
    elif not is_symbolic(length) and (isinstance(length, list | tuple) or np.ndim(length)):
        lengths = list(length)
    else:
        lengths, widths = [length, length], [max(widths)] * 2
    if len(lengths) != 2 or any(each is None or np.ndim(each) for each in lengths):
        raise ValueError(f"length must be one number, or one for each of {list(grid.dims)}.")
    ranges, distances = [], []
    for dim, each in enumerate(lengths):
        if not is_symbolic(each):
            each = as_positive(grid.encode_length(each, "length", dim), "length").item()
        scaled = limit = each / np.sqrt(2 * nu)
        if is_symbolic(scaled):
            center = np.nan_to_num(evaluate_at_support_point([scaled])[0], posinf=0)
            limit = max(MAX_UNKNOWN_RANGE_CELLS * widths[dim], 100 * float(center))
            scaled = scaled / (1 + (scaled / limit) ** 8) ** (1 / 8)  # a smooth minimum
        ranges.append(scaled)
        distances.append(_PADDING_DISTANCE * limit)
    return ranges, distances


def _pad_axis(axis: Axis, distance: float) -> _PaddedAxis:
    """Continues both ends for ``distance``, with cell widths that grow as ``cosh``."""
    if axis.period is not None:
        return _PaddedAxis(axis.spacings, axis.cell_sizes, 0)
    steps, masses = [], []
    for width in axis.spacings[[0, -1]]:
        growth = _PADDING_GROWTH
        reach = np.arcsinh(2 * np.sinh(growth / 2) * distance / width) / growth
        counts = np.arange(1, max(np.ceil(reach - 0.5), 2) + 1)
        steps.append(width * np.cosh(growth * (counts - 0.5)))
        masses.append(width * np.cosh(growth * counts))
    return _PaddedAxis(
        np.concatenate([steps[0][::-1], axis.spacings, steps[1]]),
        np.concatenate([masses[0][::-1], _get_node_widths(axis), masses[1]]),
        len(steps[0]),
    )


def _get_node_widths(axis: Axis) -> Floats:
    """The cell sizes of the nodes, as if the axis continued evenly beyond its ends."""
    widths = axis.cell_sizes.copy()
    if axis.period is None:
        widths[[0, -1]] = axis.spacings[[0, -1]]
    return widths


def _build_operator_terms(
    axes: list[_PaddedAxis], nu: float
) -> tuple[csr_array, list[Floats], list[Floats]]:
    """The rows of the second-order operator, and for ``ν = 2`` also of its gradient.

    Returns the pattern; its values from 1, Δx, Δy and Δx Δy; and the weights of each block of rows.
    """
    kron = partial(sparse.kron, format="csr")
    eye_x, eye_y = (sparse.eye_array(len(axis.masses), format="csr") for axis in axes)
    along_x, along_y = (axis.build_laplacian() for axis in axes)
    parts = [kron(a, b) for b in (eye_y, along_y) for a in (eye_x, along_x)]
    x, y = axes
    weights = [compute_outer_product([x.masses, y.masses])]
    if nu == 2:
        gradients = [kron(x.build_gradient(), eye_y), kron(eye_x, y.build_gradient())]
        outer = sparse.vstack([parts[0], *gradients], format="csr")
        parts = [outer @ part for part in parts]
        weights += map(compute_outer_product, ([x.steps, y.masses], [x.masses, y.steps]))
    pattern = csr_array(sum(map(abs, parts)) > 0, dtype=float)
    pattern.sort_indices()
    rows = np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr))
    return pattern, [part[rows, pattern.indices] for part in parts], weights


def _compute_variances(
    grid: Grid, axes: list[_PaddedAxis], compute_spectrum: Callable[[Floats, Floats], Any]
) -> tuple[Any, Indices]:
    """The variance on an even lattice of each distinct cell shape, and each node's shape."""
    eigenvalues, measures, kinds = [], [], []
    for axis, padded in zip(grid.axes, axes, strict=True):
        widths, kind = np.unique(np.log(_get_node_widths(axis)), return_inverse=True)
        count = int(np.ceil(np.ptp(widths) / _LOG_WIDTH_STEP)) + 1
        knots = np.linspace(widths[0], widths[-1], count)
        values, weights = zip(
            *(_build_spectral_rule(w, axis.period) for w in np.exp(knots)), strict=True
        )
        hats = [np.interp(widths, knots, unit) for unit in np.eye(count)]
        eigenvalues.append(np.concatenate(values))
        measures.append(np.hstack(list(map(np.outer, hats, weights, strict=True))))
        kinds.append(kind[np.clip(np.arange(len(padded.masses)) - padded.margin, 0, len(axis) - 1)])
    variances = measures[0] @ (1 / compute_spectrum(*eigenvalues)) @ measures[1].T
    return variances.ravel(), (kinds[0][:, None] * len(measures[1]) + kinds[1]).ravel()


def _build_spectral_rule(width: float, period: float | None) -> tuple[Floats, Floats]:
    """The Laplacian's eigenvalues on an even line or ring, and their density per unit length."""
    if period is None:
        wavenumbers, weights = (
            2 * np.arctan(np.exp(_LOG_WAVENUMBERS)),
            1 / np.cosh(_LOG_WAVENUMBERS),
        )
        weights /= weights.sum() * width
    else:
        count = max(round(period / width), 1)
        harmonics, repeats = np.unique(np.abs(np.arange(count) - count // 2), return_counts=True)
        wavenumbers, weights = 2 * np.pi * harmonics * width / period, repeats / period
    return (2 * np.sin(wavenumbers / 2) / width) ** 2, weights
