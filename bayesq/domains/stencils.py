"""Finite differences on a grid: derivatives, roughness and advection."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from math import comb, factorial, prod

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from bayesq.domains.axis import Axis
from bayesq.domains.base import Stencil
from bayesq.domains.lattice import Lattice
from bayesq.domains.rows import build_from_table, compute_cartesian_product, compute_outer_product
from bayesq.domains.templates import format_position
from bayesq.validation import Floats, Indices, Mask

MAX_ORDER = 12
"""The highest order of derivative; higher differences are dominated by rounding error."""


def list_exponents(ndim: int, total: int) -> list[tuple[int, ...]]:
    """All tuples of ``ndim`` nonnegative integers whose sum is ``total``."""
    return [powers for powers in product(range(total + 1), repeat=ndim) if sum(powers) == total]


def build_mixed_differences(grid: Lattice, orders: tuple[int, ...]) -> Stencil:
    """Divided differences of the given order along each axis, where the mask keeps their nodes."""
    matrices, sizes = zip(
        *map(_build_axis_differences, grid.axes, orders, strict=True), strict=True
    )
    matrix = reduce(partial(sparse.kron, format="csr"), matrices)
    if grid.mask is None:
        return Stencil(matrix, compute_outer_product(sizes))
    is_unmasked = abs(matrix) @ ~grid.mask.ravel() == 0
    matrix = grid.restrict_columns(matrix[is_unmasked])
    return Stencil(matrix, compute_outer_product(sizes)[is_unmasked])


def build_thin_plate_stencil(grid: Lattice, order: int) -> Stencil:
    """``∫ Σ (∂ᵢ ∂ⱼ ... f)² dx`` over all ordered choices of ``order`` axes."""
    parts = []
    for orders in list_exponents(grid.ndim, order):
        matrix, sizes = build_mixed_differences(grid, orders)
        parts.append(Stencil(matrix, sizes * (factorial(order) // prod(map(factorial, orders)))))
    return _stack_stencils(parts)


def build_advection_stencil(grid: Lattice, compute_velocity: Callable[[Floats], Floats]) -> Stencil:
    """``∫ (v·∇f)² dx`` over whole cells; ``velocity`` maps ``(m, d)`` points to vectors.

    In each cell ``v`` is a positive combination of an edge, a face diagonal and the main diagonal,
    and each parallel copy of those gives a row. So a flow along a grid line or a diagonal leaves
    parallel lines independent, as it does in the continuum. The energy is accurate to second order.
    """
    dims = [dim for dim in grid.continuous_dims if grid.shape[dim] > 1]
    corners, centers, widths = _list_cells(grid, dims)
    vectors = compute_velocity(centers)
    for dim, axis in enumerate(grid.axes):
        axis.encode_lengths(vectors[:, dim], "vector_field")
    rates = vectors[:, dims] / widths[:, dims]
    fixed = np.delete(corners[..., 0], dims, axis=1).sum(axis=1)
    order = np.argsort(-np.abs(rates), axis=1)
    downstream = np.where(rates[..., None] < 0, corners[:, dims, ::-1], corners[:, dims])
    downstream = np.take_along_axis(downstream, order[..., None], axis=1)
    weights = -np.diff(np.take_along_axis(np.abs(rates), order, axis=1), axis=1, append=0)
    values = (weights[..., None] * [-1, 1]).reshape(len(rates), 2 * len(dims))
    copies = list(product((0, 1), repeat=max(len(dims) - 1, 0)))
    parts = []
    for sides in copies:
        ends = np.cumsum(downstream, axis=1) + fixed[:, None, None]
        for level, side in enumerate(sides, start=1):
            ends[:, :level] += downstream[:, level, side, None, None]
        matrix = build_from_table(grid.node_indices[ends.reshape(values.shape)], values, grid.size)
        parts.append(Stencil(matrix, widths.prod(axis=1) / len(copies)))
    return _stack_stencils(parts)


def _list_cells(grid: Lattice, dims: list[int]) -> tuple[Indices, Floats, Floats]:
    """The unmasked cells that extend along ``dims``.

    Returns the flat offsets of both ends along each axis, ``(m, ndim, 2)``; centers; and widths.
    """
    sizes = [
        axis.spacings if dim in dims else axis.cell_sizes for dim, axis in enumerate(grid.axes)
    ]
    cells = compute_cartesian_product([np.arange(len(each)) for each in sizes])
    widths = compute_cartesian_product(sizes)
    is_extended = np.isin(np.arange(grid.ndim), dims)
    starts = np.column_stack([a.points[i] for a, i in zip(grid.axes, cells.T, strict=True)])
    strides = [[prod(grid.shape[dim + 1 :])] for dim in range(grid.ndim)]
    corners = np.stack([cells, (cells + is_extended) % grid.shape], axis=2) * strides
    is_unmasked = np.ones(len(cells), dtype=bool)
    for sides in product((0, 1), repeat=grid.ndim):
        is_unmasked &= grid.node_indices[corners[:, range(grid.ndim), sides].sum(axis=1)] >= 0
    centers = starts + is_extended * widths / 2
    return corners[is_unmasked], centers[is_unmasked], widths[is_unmasked]


def build_node_derivatives(grid: Lattice, nodes: Indices, order: int, dim: int) -> csr_array:
    """Rows for the derivative at ``nodes``, from the nearest kept nodes along axis ``dim``."""
    axis, stride = grid.axes[dim], prod(grid.shape[dim + 1 :])
    flat_indices = grid.unmasked_indices[nodes]
    index = flat_indices // stride % len(axis)
    before, after = (
        _count_consecutive_nodes(grid, flat_indices, dim, sign, order + 1) for sign in (-1, 1)
    )
    available = before + after + 1
    if (available <= order).any():
        position = format_position(grid.axes, grid.coordinates[nodes[available.argmin()]])
        raise ValueError(
            f"A derivative of order {order} needs {order + 1} nodes in a row along {axis.name!r}, "
            f"but there are {available.min()} at {position}. Use a finer grid."
        )
    widths = np.minimum(available, order + 2)
    if order % 2 == 0 and axis.step is not None:  # a centered stencil is already of second order
        widths[np.minimum(before, after) >= order // 2] = order + 1
    lookback = np.minimum(np.maximum(widths // 2, widths - 1 - after), before)
    columns = np.zeros((len(nodes), order + 2), dtype=np.intp)
    values = np.zeros(columns.shape)
    for width in (order + 1, order + 2):
        rows = np.flatnonzero(widths == width)
        center = index[rows, None]
        window = center - lookback[rows, None] + np.arange(width)
        values[rows, :width] = _compute_derivative_weights(axis, window, center, order)
        columns[rows, :width] = flat_indices[rows, None] + (window % len(axis) - center) * stride
    return build_from_table(grid.node_indices[columns], values, grid.size)


def _count_consecutive_nodes(
    grid: Lattice, flat_indices: Indices, dim: int, sign: int, max_count: int
) -> Indices:
    """The count of consecutive unmasked nodes after each node, up to ``max_count``."""
    axis, stride = grid.axes[dim], prod(grid.shape[dim + 1 :])
    index = flat_indices // stride % len(axis)
    count = np.zeros(len(flat_indices), dtype=np.intp)
    is_contiguous: Mask = np.ones(len(flat_indices), dtype=bool)
    for step in range(1, max_count + 1):
        other = index + sign * step
        if axis.period is None:
            is_contiguous &= (other >= 0) & (other < len(axis))
        if grid.mask is not None:
            is_contiguous &= grid.mask.ravel()[flat_indices + (other % len(axis) - index) * stride]
        count += is_contiguous
    return count


def _compute_derivative_weights(axis: Axis, window: Indices, center: Indices, order: int) -> Floats:
    """The derivative, at node ``center``, of the Lagrange polynomials of each window of nodes."""
    if axis.step is None:
        offsets = (axis.get_unwrapped_points(window) - axis.get_unwrapped_points(center)).T
        scale = offsets[-1] - offsets[0]
        offsets = offsets / scale
    else:
        offsets, scale = (window - center).T.astype(float), np.float64(axis.step)
    weights = np.empty(offsets.shape)
    for node, offset in enumerate(offsets):
        # The two highest coefficients of Π (x - other) are 1 and -Σ other; windows need no more.
        others = np.delete(offsets, node, axis=0)
        coefficient = 1.0 if len(others) == order else -others.sum(axis=0)
        weights[node] = factorial(order) * coefficient / (offset - others).prod(axis=0)
    return (weights / scale**order).T


def _build_axis_differences(axis: Axis, order: int) -> Stencil:
    """Differences of ``order + 1`` consecutive nodes, and the quadrature weight of each."""
    n = len(axis)
    if order == 0:
        return Stencil(sparse.eye_array(n, format="csr"), axis.cell_sizes)
    if axis.graph is not None:
        return axis.graph.build_roughness_stencil(order)
    count = n if axis.period is not None and n > 1 else max(n - order, 0)
    window = np.arange(count)[:, None] + np.arange(order + 1)
    if axis.step is None:
        weights = _compute_derivative_weights(axis, window, window[:, :1], order)
        sizes = (
            axis.get_unwrapped_points(window[:, -1]) - axis.get_unwrapped_points(window[:, 0])
        ) / order
    else:
        signed = np.array([(-1) ** (order - k) * comb(order, k) for k in range(order + 1)])
        weights = np.broadcast_to(
            signed * _truncate_mantissa(axis.step**-order, order), window.shape
        )
        sizes = np.full(count, axis.step)
    return Stencil(
        build_from_table(window if axis.period is None else window % n, weights, n), sizes
    )


def _truncate_mantissa(scale: float, order: int) -> float:
    """``scale`` without its last bits, so that its products with the binomials are exact."""
    if order <= 2:
        return scale
    mantissa, exponent = np.frexp(scale)
    return float(np.ldexp(np.rint(np.ldexp(mantissa, 53 - order)), exponent - 53 + order))


def _stack_stencils(parts: list[Stencil]) -> Stencil:
    if len(parts) == 1:
        return parts[0]
    matrix = sparse.vstack([part.matrix for part in parts], format="csr")
    return Stencil(matrix, np.concatenate([part.sizes for part in parts]))
