"""The null space of the thin plate energy on a grid: polynomials on each connected component."""

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.ndimage import distance_transform_cdt
from scipy.sparse import csr_array

from bayesq.domains.lattice import Lattice
from bayesq.domains.rows import build_from_table, build_indicator_matrix, expand_counts
from bayesq.domains.stencils import list_exponents
from bayesq.validation import Floats, Indices, Mask

type Powers = list[tuple[int, ...]]


def compute_null_space(grid: Lattice, order: int) -> Floats | csr_array | None:
    """A basis of the null space of the thin plate rows, or None if a mask may widen it."""
    if order == 0:
        return np.zeros((grid.size, 0))
    is_continuous = len(grid.continuous_dims) == grid.ndim
    if grid.mask is None:
        limits = [len(a) if a.period is None and a.graph is None else 1 for a in grid.axes]
        powers = [p for p in _list_monomial_powers(grid.ndim, order) if all(np.less(p, limits))]
        values = _evaluate_legendre_basis(grid.coordinates, grid.components, powers)
        if is_continuous:
            return values
        columns = grid.components[:, None] * len(powers) + np.arange(len(powers))
        return build_from_table(columns, values, int(columns.max()) + 1)
    if order == 1:
        return build_indicator_matrix(grid.components)
    if not is_continuous or any(axis.period is not None for axis in grid.axes):
        return None
    return _compute_piecewise_basis(grid, order)


def _list_monomial_powers(ndim: int, order: int) -> Powers:
    return [powers for degree in range(order) for powers in list_exponents(ndim, degree)]


def _evaluate_legendre_basis(points: Floats, components: Indices, powers: Powers) -> Floats:
    """Products of Legendre polynomials, on each component's bounding box."""
    values = np.ones((len(points), len(powers)))
    count = components.max() + 1
    for x, degrees in zip(points.T, np.transpose(powers), strict=True):
        if degrees.any():
            low, high = np.full(count, np.inf), np.full(count, -np.inf)
            np.minimum.at(low, components, x)
            np.maximum.at(high, components, x)
            span = np.where(high > low, high - low, 1)
            scaled = 2 * (x - low[components]) / span[components] - 1
            values *= legvander(scaled, degrees.max())[:, degrees]
    return values


def _compute_piecewise_basis(grid: Lattice, order: int) -> csr_array | None:
    """Polynomials on each component, or None if the null space may be larger.

    A polynomial is determined by its values on a unisolvent set of nodes. If those determine,
    row by row, all other values of the component, then the null space holds no other function.
    """
    components, powers = grid.components, _list_monomial_powers(grid.ndim, order)
    unisolvent_nodes = _find_unisolvent_nodes(grid, powers)
    present = unisolvent_nodes >= 0
    known = np.zeros(grid.size, dtype=bool)
    known[unisolvent_nodes[present]] = True
    if grid.ndim > 1 and not _is_fully_determined(
        grid.build_roughness_stencil(order).matrix, known
    ):
        return None
    columns = np.cumsum(present).reshape(present.shape) - 1
    values = _evaluate_legendre_basis(grid.coordinates, components, powers) * present[components]
    return build_from_table(columns[components], values, int(present.sum()))


def _find_unisolvent_nodes(grid: Lattice, powers: Powers) -> Indices:
    """For each component, the nodes at the offsets ``powers`` from a base node, or -1."""
    components, max_degree = grid.components, int(np.max(powers))
    padded = np.pad(grid.node_indices.reshape(grid.shape), (0, max_degree), constant_values=-1)
    index = np.array(np.unravel_index(grid.unmasked_indices, grid.shape))
    unisolvent_nodes = np.stack(
        [padded[tuple(index + np.array(p)[:, None])] for p in powers], axis=1
    )
    unisolvent_nodes[components[unisolvent_nodes] != components[:, None]] = -1
    for step, power in enumerate(powers):  # the set of powers must be downward closed
        below = np.less_equal(powers, power).all(axis=1)
        unisolvent_nodes[(unisolvent_nodes[:, below] < 0).any(axis=1), step] = -1
    # Prefer nodes far from the mask's edge, where no row is missing.
    depth = distance_transform_cdt(np.pad(grid.node_indices.reshape(grid.shape) >= 0, 1))
    depth = depth[tuple(index + 1)]
    ranking = np.lexsort((-depth, -(unisolvent_nodes >= 0).sum(axis=1), components))
    return unisolvent_nodes[ranking[np.unique(components[ranking], return_index=True)[1]]]


def _is_fully_determined(rows: csr_array, known: Mask) -> bool:
    """Whether rows with one unknown node, taken in turn, reach every node."""
    known, by_node = known.copy(), rows.tocsc()
    unknown = np.diff(rows.indptr)
    frontier = np.flatnonzero(known)
    while len(frontier):
        touched = _gather_indices(by_node, frontier)
        np.subtract.at(unknown, touched, 1)
        reached = _gather_indices(rows, touched[unknown[touched] == 1])
        frontier = np.unique(reached[~known[reached]])
        known[frontier] = True
    return bool(known.all())


def _gather_indices(matrix: csr_array, lines: Indices) -> Indices:
    starts = matrix.indptr[lines]
    line, offset = expand_counts(matrix.indptr[lines + 1] - starts)
    return matrix.indices[starts[line] + offset]
