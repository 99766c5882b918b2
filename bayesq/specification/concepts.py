"""The concepts. Each has the density ``∝ exp(-d² / 2)``; its parameters may be unknowns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from bayesq.specification import operators
from bayesq.specification.matern_operator import ORDERS, Matern
from bayesq.specification.matrix_operators import Basis, Kernel, Like, Quadratic
from bayesq.specification.statements import Concept
from bayesq.specification.templates import copy_argument
from bayesq.symbolic.graphs import is_symbolic
from bayesq.symbolic.unknowns import (
    convert_entries,
    convert_length,
    convert_parameter,
    convert_scalar,
    get_static_shape,
)
from bayesq.validation import as_count, as_matrix, as_number, as_table, order_by_name, to_pandas


def independent(sd: Any) -> Concept:
    """Each node on its own, ``d² = Σ (f - t)² / sd²``: the prior that cannot generalize.

    ``sd`` is one number, or one for each node.

    Examples
    --------
    >>> bq.independent(0.5).around(1)
    independent(sd=0.5).around(1)
    """
    return Concept(operators.Independent(convert_entries(sd, "sd", positive=True)))


def smooth(*, order: int, sd: Any) -> Concept:
    """A small derivative: ``d² = ∫ (f⁽ᵒʳᵈᵉʳ⁾)² dx / sd²``.

    On several axes this is the thin plate energy, and on a graph ``fᵀ Lᵒʳᵈᵉʳ f / sd²`` with the
    Laplacian ``L``. Polynomials below that order are the null space, which answers must identify.

    Examples
    --------
    >>> bq.smooth(order=2, sd=10)
    smooth(order=2, sd=10)
    """
    return Concept(operators.Smooth(as_count(order, "order", minimum=0), convert_scalar(sd, "sd")))


def sobolev(weights: Any) -> Concept:
    """Several derivatives at once: ``d² = Σₖ weights[k] ∫ (f⁽ᵏ⁾)² dx``.

    Examples
    --------
    >>> bq.sobolev([1, 0, 0.1])
    sobolev(weights=[1, 0, 0.1])
    """
    items = _as_scalars(weights, "weights", zero=True)
    operator = operators.Sobolev(items)
    if not operator.orders:
        raise ValueError("sobolev needs at least one positive weight.")
    return Concept(operator)


def matern(sd: Any, length: Any, nu: float | None = None) -> Concept:
    """A sparse Matérn process, with the same ``sd`` at the edges as inside.

    For ``nu=1.5`` the covariance is ``sd² (1 + r) exp(-r)`` with ``r = √3 |x - x'| / length``.

    Parameters
    ----------
    sd : float or unknown
    length : float, timedelta or unknown
        As in ``pm.gp.cov.Matern32``. On two axes there may be one for each, in a list or a dict.
    nu : float, optional
        On one axis 0.5, 1.5 (default) or 2.5, exact at any spacing; on two, 1 (default) or 2.

    Examples
    --------
    >>> bq.matern(sd=2, length=5, nu=2.5)
    matern(sd=2, length=5, nu=2.5)
    """
    allowed = sorted(order for orders in ORDERS.values() for order in orders)
    if nu is not None and (nu := as_number(nu, "nu")) not in allowed:
        raise ValueError(f"nu must be one of {allowed}, not {nu:g}; for others use kernel(...).")
    return Concept(Matern(convert_scalar(sd, "sd"), convert_length(length, "length"), nu))


def symmetric(mapping: Any, sd: Any, sign: float = 1) -> Concept:
    """Near symmetry: ``d² = ∫ (f(x) - sign · f(mapping(x)))² dx / sd²``.

    ``mapping`` is a function of position, or each node's image. Nodes whose image lies outside the
    domain are left out.

    Examples
    --------
    >>> odd = bq.symmetric(lambda x: -x, sd=0.1, sign=-1)
    """
    return Concept(
        operators.Symmetric(
            convert_scalar(sd, "sd"), copy_argument(mapping), as_number(sign, "sign")
        )
    )


def periodic(period: Any, sd: Any) -> Concept:
    """Near periodicity: ``d² = ∫ (f(x) - f(x + period))² dx / sd²``.

    On several axes ``period`` is a dict by axis name, or a vector. It must be known, because it
    decides which nodes are tied; for an unknown period use ``kernel(pm.gp.cov.Periodic(...))``.

    Examples
    --------
    >>> bq.periodic(12, sd=0.1)
    periodic(sd=0.1, period=12)
    """
    if is_symbolic(period):
        raise TypeError("period must be known; for an unknown one use kernel(pm.gp.cov.Periodic).")
    return Concept(operators.Periodic(convert_scalar(sd, "sd"), copy_argument(period)))


def invariant(vector_field: Any, sd: Any) -> Concept:
    """Little change along a flow: ``d² = ∫ (v · ∇f)² dx / sd²``.

    Examples
    --------
    >>> round_about_the_origin = bq.invariant(lambda x, y: (-y, x), sd=0.1)
    """
    return Concept(operators.Invariant(convert_scalar(sd, "sd"), copy_argument(vector_field)))


def kernel(cov: Any) -> Concept:
    """The Gaussian process of a ``pm.gp.cov`` object or of a covariance matrix over the nodes.

    A singular covariance is taken as it is, with no jitter. The matrix is dense.

    Examples
    --------
    >>> bell = bq.kernel(4 * pm.gp.cov.ExpQuad(1, ls=2))
    """
    if sparse.issparse(cov):
        raise TypeError("cov must be dense. For a sparse precision matrix use quadratic(K).")
    return Concept(Kernel(cov if callable(cov) else convert_entries(cov, "cov", missing=False)))


def quadratic(K: Any, sd: Any = 1) -> Concept:
    """Any positive semi-definite precision matrix, dense or sparse: ``d² = fᵀ K f / sd²``.

    Examples
    --------
    >>> bq.quadratic([[2, -1], [-1, 2]])
    quadratic(<2 × 2 values>)
    """
    return Concept(Quadratic(K if is_symbolic(K) else as_matrix(K, "K"), convert_scalar(sd, "sd")))


def basis(columns: Any, sd: Any) -> Concept:
    """``f = columns @ β`` with ``β ~ N(0, sd²)``: covariates, levels, parametric templates.

    Parameters
    ----------
    columns : array-like, sparse matrix, DataFrame or dict
        One row for each node, matched by label or position. Names of columns name the
        coefficients. In a dict, a column may also be one number, or shaped like the domain.
    sd : float, unknown, or one for each column
        ``np.inf`` is flat.

    Examples
    --------
    >>> bq.basis({"level": [1, 1, 1], "slope": [0, 1, 2]}, sd=[np.inf, 1])
    basis(['level', 'slope'])
    """
    if isinstance(columns := to_pandas(columns), pd.Series):
        columns = columns.to_frame(columns.name or 0)
    elif isinstance(columns, xr.DataArray) and columns.ndim == 1:
        columns = {0: columns}
    matrix: Any
    if isinstance(columns, Mapping):
        names = tuple(columns)
        matrix = tuple(_as_column(each, f"Column {name!r}") for name, each in columns.items())
    else:
        matrix = as_matrix(columns, "columns")
        matrix = matrix.T if np.ndim(columns) == 1 else matrix
        is_named = isinstance(columns, pd.DataFrame)
        names = tuple(columns.columns if is_named else range(matrix.shape[1]))
    if not (count := len(names)):
        raise ValueError("columns is empty; give basis at least one column.")
    if len(set(map(str, names))) < count:
        raise ValueError(f"columns has repeated names: {list(names)}. Make them distinct.")
    sds = _as_scalars(order_by_name(sd, names, "sd", "columns"), "sd", infinite=True)
    if len(sds) not in (1, count):
        raise ValueError(f"sd has {len(sds)} values, but there are {count} columns.")
    return Concept(Basis(matrix, sds * (count // len(sds)), names))


def like(examples: Any, scale: Any = 1) -> Concept:
    """An empirical Gaussian prior: the distribution of a new curve like the example curves.

    Each node has its sample mean and variance, widened for their uncertainty so that 89%
    intervals cover 89% at any number of curves. The correlations are shrunk towards a constant, so
    fewer curves than nodes will do. A constant column gets a fraction of the median variance.

    Parameters
    ----------
    examples : array-like
        One row for each curve, over the nodes or shaped like the domain. Columns that are
        labelled like the nodes are aligned by label.
    scale : float or unknown
        A factor on the spread.

    Examples
    --------
    >>> bq.like([[1, 2, 4], [2, 3, 3], [1, 1, 2]])
    like(<3 curves>)
    """
    curves = as_table(examples, "examples", missing=getattr(examples, "ndim", 0) > 2)
    if curves.ndim < 2 or len(curves) < 2:
        raise ValueError(
            f"like needs two or more example curves as rows, but examples has shape {curves.shape}."
            " For one curve, use a concept such as matern(...).around(curve)."
        )
    return Concept(Like(curves, convert_scalar(scale, "scale")))


def _as_column(values: Any, name: str) -> Any:
    if is_symbolic(column := convert_entries(values, name)):
        raise TypeError(f"{name} must be known numbers; it cannot be an unknown.")
    return column


def _as_scalars(values: Any, name: str, **allowed: bool) -> tuple[Any, ...]:
    """One parameter for each entry, so that known ones stay numbers beside unknown ones."""
    if not isinstance(values, list | tuple):
        vector = convert_parameter(values, name, positive=True, **allowed)
        shape = get_static_shape(vector)
        values = [vector[i] for i in range(shape[0] or 0)] if shape else [vector]
    return tuple(convert_scalar(value, name, **allowed) for value in values)
