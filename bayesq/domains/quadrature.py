"""Exact integrals of the linear interpolant along one axis, against three kinds of weight."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtr, spherical_jn

from bayesq.domains.axis import Axis
from bayesq.domains.rows import (
    build_from_counts,
    build_in_batches,
    build_selection_matrix,
    check_entry_count,
    expand_counts,
)
from bayesq.validation import Floats, Indices

BLUR_TRUNCATION_SDS = 6.0
"""A blur is cut off this many standard deviations out, which drops 2e-9 of its weight."""

# In cells narrower than this many standard deviations the closed form cancels, and Simpson's
# rule is as accurate.
_MIN_CLOSED_FORM_WIDTH = 3e-3


def build_interval_rows(axis: Axis, lo: Floats, hi: Floats) -> csr_array:
    """Rows ``∫ f dx`` from each ``lo`` to its ``hi``, which is not below it."""
    if axis.graph is not None:  # a sum over the nodes from lo to hi
        counts = (hi - lo).astype(np.intp) + 1
        row, offset = expand_counts(counts)
        columns = lo.astype(np.intp)[row] + offset
        return build_from_counts(counts, columns, np.ones(len(row)), len(axis))
    if not len(axis.spacings):
        return build_selection_matrix(np.zeros(len(lo), dtype=np.intp), 1)
    period_counts = np.zeros(len(lo)) if axis.period is None else np.floor((hi - lo) / axis.period)
    first, start = _find_unwrapped_cells(axis, lo)
    last, stop = _find_unwrapped_cells(axis, hi)
    last = last - period_counts.astype(np.intp) * len(axis)
    counts = np.maximum(last - first, 0) + 1

    def compute_weights(row: Indices, cell: Indices) -> tuple[Floats, Floats]:
        a = np.where(cell == first[row], start[row], 0)
        b = np.maximum(np.where(cell == last[row], stop[row], cell < last[row]), a)
        mass = axis.spacings[cell % len(axis.spacings)] * (b - a)
        return mass * (2 - a - b) / 2, mass * (a + b) / 2

    rows = _assemble_cell_rows(axis, first, counts, compute_weights)
    if period_counts.any():
        check_entry_count(int(np.count_nonzero(period_counts)) * len(axis))
        rows = rows + csr_array(period_counts[:, None]) @ csr_array(axis.cell_sizes[None])
    return rows


def build_gaussian_rows(axis: Axis, centers: Floats, sd: float) -> csr_array:
    """Rows ``∫ f(x) N(x; center, sd²) dx`` over the axis, up to a factor."""
    if sd == 0 or len(axis) == 1:
        return axis.build_interpolation_matrix(centers)
    if axis.period is not None:
        sd = min(sd, 1.5 * axis.period)  # wrapped, it is uniform to 1e-19 from here on
    first = _find_unwrapped_cells(axis, centers - BLUR_TRUNCATION_SDS * sd)[0]
    counts = _find_unwrapped_cells(axis, centers + BLUR_TRUNCATION_SDS * sd)[0] - first + 1

    def compute_weights(row: Indices, cell: Indices) -> tuple[Floats, Floats]:
        a = (axis.get_unwrapped_points(cell) - centers[row]) / sd
        b = (axis.get_unwrapped_points(cell + 1) - centers[row]) / sd
        return _integrate_gaussian_ramp(-b, -a), _integrate_gaussian_ramp(a, b)

    return _assemble_cell_rows(axis, first, counts, compute_weights)


def build_fourier_rows(axis: Axis, frequencies: Floats) -> np.ndarray:
    """Dense complex rows ``∫ f(x) exp(2πi k x) dx``, one for each frequency ``k``."""
    omega, widths = 2 * np.pi * frequencies[:, None], axis.spacings
    if not len(widths):
        return np.exp(1j * omega * axis.points)
    angle = omega * (widths if axis.step is None else axis.step) / 2
    phase = widths / 2 * np.exp(1j * omega * (axis.edges[:-1] + widths / 2))
    even, odd = np.sinc(angle / np.pi), 1j * spherical_jn(1, angle)
    return axis.accumulate_to_nodes(phase * (even - odd), phase * (even + odd))


def find_breakpoints(axis: Axis, lo: float, hi: float) -> Floats:
    """``lo``, the nodes between, and ``hi``: where the interpolant can have its extremes."""
    if axis.period is not None and hi - lo >= axis.period:
        return axis.points
    cells = _find_unwrapped_cells(axis, np.array([lo, hi]))[0]
    between = axis.get_unwrapped_points(np.arange(cells[0] + 1, cells[1] + 1))
    return np.unique(np.concatenate([[lo], between, [hi]]))


def _integrate_gaussian_ramp(a: Floats, b: Floats) -> Floats:
    """``∫ₐᵇ φ(z) (z - a) / (b - a) dz`` for the standard normal density ``φ``."""
    width = b - a
    mass = np.where(a > 0, ndtr(-a) - ndtr(-b), ndtr(b) - ndtr(a))
    exact = (_compute_normal_density(a) - _compute_normal_density(b) - a * mass) / width
    simpson = width / 6 * (2 * _compute_normal_density((a + b) / 2) + _compute_normal_density(b))
    return np.where(width < _MIN_CLOSED_FORM_WIDTH, simpson, np.maximum(exact, 0))


def _compute_normal_density(z: Floats) -> Floats:
    return np.exp(-0.5 * np.minimum(np.abs(z), 40) ** 2) / np.sqrt(2 * np.pi)


def _find_unwrapped_cells(axis: Axis, points: Floats) -> tuple[Indices, Floats]:
    """As `Axis.find_cells`, with the cells of a cyclic axis numbered across periods."""
    cell, fraction = axis.find_cells(points)
    if axis.period is not None:
        cell += len(axis) * np.floor((points - axis.points[0]) / axis.period).astype(np.intp)
    return cell, fraction


def _assemble_cell_rows(
    axis: Axis,
    first: Indices,
    counts: Indices,
    compute_weights: Callable[[Indices, Indices], tuple[Floats, Floats]],
) -> csr_array:
    """Rows over ``counts`` cells from ``first``; ``compute_weights`` is for both ends of a cell."""

    def build_batch(rows: slice) -> csr_array:
        row, offset = expand_counts(counts[rows])
        row += rows.start or 0
        cell = first[row] + offset
        columns = np.array([cell, cell + 1]).ravel("F") % len(axis)
        values = np.array(compute_weights(row, cell)).ravel("F")
        matrix = build_from_counts(2 * counts[rows], columns, values, len(axis))
        matrix.eliminate_zeros()
        return matrix

    return build_in_batches(counts, build_batch)
