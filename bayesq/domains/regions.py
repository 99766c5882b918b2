"""Functionals of regions of a grid: boxes, Gaussian blurs and Fourier coefficients."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_array, vstack

from bayesq.domains import positions, quadrature
from bayesq.domains.axis import Axis
from bayesq.domains.lattice import Lattice
from bayesq.domains.rows import (
    build_in_batches,
    check_entry_count,
    compute_cartesian_product,
    compute_row_kronecker,
    normalize_rows,
)
from bayesq.domains.templates import format_position
from bayesq.validation import Floats, as_floats, as_positive


def build_integration_matrix(grid: Lattice, lo: Any, hi: Any) -> csr_array:
    """Rows that integrate over boxes."""
    lows, highs = _parse_boxes(grid, lo, hi)
    unmasked_rows = compute_row_kronecker(
        list(map(quadrature.build_interval_rows, grid.axes, lows.T, highs.T, strict=True))
    )
    rows = grid.restrict_columns(unmasked_rows)
    if (is_masked := (np.diff(rows.indptr) == 0) & (np.diff(unmasked_rows.indptr) > 0)).any():
        raise _create_mask_error(grid, lows[is_masked.argmax()], highs[is_masked.argmax()])
    return rows


def build_extremum_matrix(grid: Lattice, lo: Any, hi: Any) -> csr_array:
    """Rows that read the nodes in one box, and where grid lines meet its faces."""
    lows, highs = _parse_boxes(grid, lo, hi)
    if len(lows) != 1:
        raise ValueError(f"lo and hi must describe one interval or box, not {len(lows)}.")
    points = compute_cartesian_product(
        list(map(quadrature.find_breakpoints, grid.axes, lows[0], highs[0], strict=True))
    )
    points = points[grid.contains(points)]
    if not len(points):
        raise _create_mask_error(grid, lows[0], highs[0])
    return grid.build_interpolation_matrix(points)


def build_blur_matrix(grid: Lattice, x: Any, sd: Any) -> csr_array:
    """Rows of Gaussian weights that sum to one."""
    points = grid.coordinates if x is None else grid.locate_positions(x)
    widths = as_positive(grid.encode_axis_lengths(sd, "sd"), "sd", zero=True)
    factors, choices = [], []
    for axis, column, width in zip(grid.axes, points.T, widths, strict=True):
        centers, choice = np.unique(column, return_inverse=True)
        factors.append(quadrature.build_gaussian_rows(axis, centers, width))
        choices.append(choice)
    pairs = list(zip(factors, choices, strict=True))
    check_entry_count(np.prod([np.diff(f.indptr)[c] for f, c in pairs], axis=0, dtype=float).sum())
    return normalize_rows(
        grid.restrict_columns(compute_row_kronecker([factor[choice] for factor, choice in pairs]))
    )


def build_fourier_matrix(grid: Lattice, frequency: Any) -> csr_array:
    """Cosine rows, then sine rows."""
    if len(grid.continuous_dims) < grid.ndim:
        raise ValueError("fourier needs a Grid without categorical or graph axes; use linear(...).")
    columns = positions.split_columns(frequency, grid.dims, "frequency")
    table = positions.stack_columns(
        [as_floats(k, "frequency").ravel() for k in columns], "frequency"
    )

    def build_batch(rows: slice) -> csr_array:
        exponentials = np.ones((len(table[rows]), 1), dtype=complex)
        for axis, frequencies in zip(grid.axes, table[rows].T, strict=True):
            exponentials = (
                exponentials[:, :, None]
                * quadrature.build_fourier_rows(axis, frequencies)[:, None, :]
            )
            exponentials = exponentials.reshape(
                len(exponentials), exponentials.shape[1] * len(axis)
            )
        return csr_array(exponentials[:, grid.unmasked_indices])

    exponentials = build_in_batches(np.full(len(table), 2 * len(grid.node_indices)), build_batch)
    return vstack([exponentials.real, exponentials.imag], format="csr")


def _parse_boxes(grid: Lattice, lo: Any, hi: Any) -> tuple[Floats, Floats]:
    """The lower and upper corners, ``(m, ndim)`` each; ``hi`` is unwrapped if cyclic."""
    lo, hi = positions.align_columns([lo, hi])
    corners = positions.stack_columns(
        _parse_corner(grid, lo, "lo", 0) + _parse_corner(grid, hi, "hi", -1), "lo or hi"
    )
    lows, highs = corners[:, : grid.ndim], corners[:, grid.ndim :]
    for axis, low, high in zip(grid.axes, lows.T, highs.T, strict=True):
        if axis.period is not None:
            high += axis.period * np.maximum(np.ceil((low - high) / axis.period), 0)
        elif (low > high).any():
            box = (low > high).argmax()
            first, last = axis.format_position(low[box]), axis.format_position(high[box])
            raise ValueError(
                f"lo must not exceed hi, but {axis.name} runs from {first} to {last}; swap them."
            )
    return lows, highs


def _parse_corner(grid: Lattice, corner: Any, name: str, end: int) -> list[Floats]:
    if isinstance(corner, Mapping):
        columns = positions.order_by_axis(corner, grid.dims, name)
    elif corner is None or np.isscalar(corner):
        dims = grid.continuous_dims or [0]
        columns = [corner if dim in dims else None for dim in range(grid.ndim)]
    else:
        columns = positions.split_columns(corner, grid.dims, name)
    return [
        _parse_endpoints(axis, column, name, end)
        for axis, column in zip(grid.axes, columns, strict=True)
    ]


def _parse_endpoints(axis: Axis, column: Any, name: str, end: int) -> Floats:
    """Positions on the axis, where None stands for its ``end``."""
    items = np.atleast_1d(column)
    points = np.full(len(items), axis.edges[end])
    if items.dtype.kind != "O":
        points = axis.encode_positions(column, name)
    elif (given := np.array([item is not None for item in items], dtype=bool)).any():
        points[given] = axis.encode_positions(items[given], name)
    axis.check_points(points, name)
    return points if axis.period is not None else np.clip(points, *axis.points[[0, -1]])


def _create_mask_error(grid: Lattice, lo: Floats, hi: Floats) -> ValueError:
    first, last = format_position(grid.axes, lo), format_position(grid.axes, hi)
    return ValueError(
        f"The box from {first} to {last} lies outside the mask; drop it, or widen the mask."
    )
