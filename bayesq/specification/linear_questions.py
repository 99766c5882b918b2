"""The linear questions. Each is a public function and a rule that builds its matrix on a domain."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bayesq.domains import Domain, Grid
from bayesq.domains.alignment import align_entries
from bayesq.domains.positions import get_source_index
from bayesq.formatting import format_call
from bayesq.model.functional import EntryLabels, Functional
from bayesq.model.layout import StateBlock
from bayesq.specification.new_sites import KrigingPoints
from bayesq.specification.questions import Question
from bayesq.specification.templates import copy_argument
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, LabelledArray, as_count, as_floats, as_matrix


def value(x: Any = None) -> Question:
    """The function's values at ``x``, interpolated between nodes; by default at every node.

    ``x`` holds positions, shaped ``(m,)`` or ``(m, d)``, or labels on a graph.

    Examples
    --------
    >>> bq.value([0.5, 2]).on(bq.Grid(x=[0, 1, 2]))([0, 1, 4])
    array([0.5, 4. ])
    """
    return _Value(
        "value()" if x is None else format_call("value", x), _compile_value, (copy_argument(x),)
    )


def derivative(x: Any = None, order: int = 1, axis: str | int | None = None) -> Question:
    """The derivative ``∂ᵒʳᵈᵉʳ f`` along ``axis`` at ``x``, by finite differences.

    Examples
    --------
    >>> bq.derivative(1).on(bq.Grid(x=[0, 1, 2]))([0, 1, 4])
    array([2.])
    """
    order = as_count(order, "order")
    text = format_call("derivative", *[x] * (x is not None), order=order, axis=axis)
    return Question(text, _compile_derivative, (copy_argument(x), order, axis))


def integral(lo: Any = None, hi: Any = None) -> Question:
    """``∫ f dx`` over one or many intervals or boxes; None is that end of the domain.

    Examples
    --------
    >>> bq.integral([0, 1], [1, 2]).on(bq.Grid(x=[0, 1, 2]))([0, 1, 4])
    array([0.5, 2.5])
    """
    return Question(
        format_call("integral", lo, hi),
        _compile_integral,
        (copy_argument(lo), copy_argument(hi), False),
    )


def average(lo: Any = None, hi: Any = None) -> Question:
    """`integral` divided by the size of each interval or box.

    Examples
    --------
    >>> bq.average(0, 2).on(bq.Grid(x=[0, 1, 2]))([0, 1, 4])
    array([1.5])
    """
    return Question(
        format_call("average", lo, hi),
        _compile_integral,
        (copy_argument(lo), copy_argument(hi), True),
    )


def blurred(x: Any, sd: Any) -> Question:
    """``∫ N(x' | x, sd²) f(x') dx'``, renormalized within the domain; None is every node.

    Examples
    --------
    >>> bq.blurred(1, sd=0.3).on(bq.Grid(x=[0, 1, 2]))([0, 1, 2]).round(6)
    array([1.])
    """
    return Question(
        format_call("blurred", x, sd=sd), _compile_blurred, (copy_argument(x), copy_argument(sd))
    )


def fourier(frequency: Any) -> Question:
    """``∫ f cos(2π k·x) dx`` for each frequency ``k``, followed by the same with the sine.

    Examples
    --------
    >>> x = np.arange(400) / 400
    >>> bq.fourier(2).on(bq.Grid(x=x, period=1))(np.cos(4 * np.pi * x)).round(3)[0]
    np.float64(0.5)
    """
    return Question(
        format_call("fourier", frequency), _compile_fourier, (as_floats(frequency, "frequency"),)
    )


def linear(matrix: Any) -> Question:
    """``matrix @ f``, for a dense or sparse matrix with a column per node.

    Examples
    --------
    >>> bq.linear([[1, 0, -1]]).on(bq.Grid(x=[0, 1, 2]))([0, 1, 4])
    array([-4.])
    """
    rows = as_matrix(matrix, "matrix")
    rows = rows if isinstance(rows, LabelledArray) else sparse.csr_array(rows)
    return Question(format_call("linear", rows), _compile_linear, (rows, np.ndim(matrix) == 1))


def coefficient(name: Hashable | list[Hashable]) -> Question:
    """The coefficient of a column of a `basis`, by name or number, or a list of them.

    It is zero in an alternative that lacks the column.

    Examples
    --------
    >>> line = bq.basis(pd.DataFrame({"level": 1, "slope": [0, 1, 2]}), sd=np.inf)
    >>> problem = bq.Problem(bq.Grid(x=[0, 1, 2]), line, bq.value().observed([1, 3, 5], noise=1))
    >>> round(float(bq.sample(problem).mean(bq.coefficient("slope"))), 6)
    2.0
    """
    return Question(format_call("coefficient", name), _compile_coefficient, (copy_argument(name),))


def build_difference_question(order: int, axis: str | int | None) -> Question:
    """Divided differences between neighboring nodes, whose signs define a shape."""
    return Question(
        format_call("differences", order=order, axis=axis), _compile_differences, (order, axis)
    )


def _build_labels(domain: Domain, x: Any, *, pointwise: bool = False) -> EntryLabels:
    """The labels of entries at the positions ``x``, or at every node for None."""
    whole = x is None
    positions = _get_node_positions(domain) if whole else domain.locate_positions(x)
    return EntryLabels(
        positions=positions,
        coords=domain.get_position_coords(x),
        is_whole_domain=whole,
        is_scalar=not whole and domain.is_single_position(x),
        is_pointwise=pointwise,
        source_index=_get_entry_index(x, len(positions)),
    )


def _get_entry_index(x: Any, size: int) -> pd.Index | None:
    """The pandas index of ``x``, unless it labels the coordinates of one position."""
    index = get_source_index(x)
    return index if index is not None and len(index) == size else None


def _get_node_positions(domain: Domain) -> np.ndarray:
    """The coordinates of the nodes; their indices on a domain that has none."""
    return domain.coordinates if domain.ndim else np.arange(domain.size)


def _compile_value(domain: Domain, x: Any) -> Functional:
    """The functional of `value`."""
    if isinstance(domain, KrigingPoints) and x is not None:
        return domain.compile_values(x, _build_labels(domain, x, pointwise=True))
    return Functional.from_matrix(domain.interpolation(x), _build_labels(domain, x, pointwise=True))


def _compile_derivative(domain: Domain, x: Any, order: int, axis: str | int | None) -> Functional:
    """The functional of `derivative`."""
    return Functional.from_matrix(
        domain.build_derivative_matrix(x, order, axis), _build_labels(domain, x), order
    )


def _compile_differences(domain: Domain, order: int, axis: str | int | None) -> Functional:
    """The functional of `build_difference_question`."""
    return Functional.from_matrix(domain.differences(order, axis), order=order)


def _compile_integral(domain: Domain, lo: Any, hi: Any, is_average: bool) -> Functional:
    """The functional of `integral`, or of `average`."""
    rows = domain.build_integration_matrix(lo, hi)
    sizes = rows.sum(axis=1)
    means = Matrix.from_numeric(rows).scale_rows(
        np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)
    )
    if is_average and not sizes.all():
        raise ValueError("An average needs a region of positive size: lo must be below hi.")
    single = rows.shape[0] == 1 and all(
        end is None or domain.is_single_position(end) for end in (lo, hi)
    )
    ends = (_get_entry_index(end, len(sizes)) for end in (lo, hi))
    source = next((index for index in ends if index is not None), None)
    centers = _compute_region_centers(domain, means.csr)
    labels = EntryLabels(centers, is_scalar=single, sizes=sizes, source_index=source)
    return Functional.from_matrix(means.csr if is_average else rows, labels)


def _compute_region_centers(domain: Domain, means: sparse.csr_array) -> Floats | None:
    """The center of each region, also of one that passes the end of a cyclic axis."""
    if not domain.ndim:
        return None
    centers = means @ domain.coordinates
    for k, axis in enumerate(domain.axes if isinstance(domain, Grid) else ()):
        if axis.period is not None:
            x, first = domain.coordinates[:, k], axis.points[0]
            circular_mean = np.angle(means @ np.exp(2j * np.pi * (x - first) / axis.period)) / (
                2 * np.pi
            )
            circular_mean = first + axis.period * circular_mean
            row = np.repeat(np.arange(len(circular_mean)), np.diff(means.indptr))
            deviations = (
                x[means.indices] - circular_mean[row] + axis.period / 2
            ) % axis.period - axis.period / 2
            centers[:, k] = axis.wrap_points(
                circular_mean + np.bincount(row, means.data * deviations, len(circular_mean))
            )
    return centers


def _compile_blurred(domain: Domain, x: Any, sd: Any) -> Functional:
    """The functional of `blurred`."""
    return Functional.from_matrix(domain.build_blur_matrix(x, sd), _build_labels(domain, x))


def _compile_fourier(domain: Domain, frequency: Floats) -> Functional:
    """The functional of `fourier`."""
    return Functional.from_matrix(domain.build_fourier_matrix(frequency))


def _compile_linear(domain: Domain, matrix: Any, single: bool) -> Functional:
    """The functional of `linear`."""
    source = None
    if isinstance(matrix, LabelledArray):
        source = matrix.indexes[0]
        matrix = sparse.csr_array(align_entries(matrix, "matrix", domain, axis=-1))
    if matrix.shape[1] != domain.size:
        raise ValueError(
            f"The matrix of linear() has {matrix.shape[1]} columns; it needs one for each of the "
            f"{domain.size} nodes."
        )
    return Functional.from_matrix(matrix, EntryLabels(is_scalar=single, source_index=source))


def _compile_coefficient(domain: Domain, name: Any) -> Functional:
    """The functional of `coefficient`."""
    single = np.ndim(name) == 0
    names = [name] if single else list(name)
    one = Matrix.build_identity(1).csr
    joined = Functional.concatenate_all(
        [Functional({StateBlock("coefficient", n): one}, np.zeros(1)) for n in names]
    )
    labels = EntryLabels(coords={"coefficient": np.array(names)}, is_scalar=single)
    return Functional(joined.terms, joined.offset, labels=labels)


class _Value(Question):
    """``value(x)``: the only basic question whose positions input noise can move."""

    def relocate_entries(self, points: Floats) -> Question:
        return Question(self.text, _compile_relocated_value, (*self.arguments, points))


def _compile_relocated_value(domain: Domain, x: Any, points: Floats) -> Functional:
    """The functional of ``value(x)`` with each position replaced by one of ``points``."""
    if (domain.size if x is None else len(domain.locate_positions(x))) != len(points):
        raise ValueError("InputNoise needs a question with exactly one position for each entry.")
    return Functional.from_matrix(domain.build_interpolation_matrix(points))
