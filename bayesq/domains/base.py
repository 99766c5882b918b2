"""The interface of all domains, and the errors for operations that a domain lacks."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array

from bayesq.domains.dates import to_utc
from bayesq.domains.rows import build_selection_matrix, make_read_only
from bayesq.serialization import create_data_array
from bayesq.validation import Floats, Indices, Mask, as_count, as_floats, to_pandas


class Stencil(NamedTuple):
    """The quadratic form ``Σᵢ sizesᵢ (matrix @ f)ᵢ²``."""

    matrix: csr_array
    sizes: Floats


class Domain(ABC):
    """The nodes on which an unknown function ``f`` has its values.

    Linear questions about ``f`` are sparse matrices with one column for each node.

    Attributes
    ----------
    size : int
        The number of nodes.
    ndim : int
        The number of coordinates of a position; 0 on a graph.
    dims, shape : tuple
        How results over the nodes are labelled and shaped.
    mask : ndarray of bool or None
        The entries of ``shape`` that are nodes; None if all are.
    """

    size: int
    ndim: int
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    mask: Mask | None = None

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"A {type(self).__name__} cannot be changed; make a new one.")

    @property
    @abstractmethod
    def nodes(self) -> Any:
        """The nodes as users name them, in the order of ``f``."""

    @property
    @abstractmethod
    def coordinates(self) -> Floats:
        """The nodes as floats, of shape ``(size, ndim)``."""

    @property
    @abstractmethod
    def indexes(self) -> dict[str, pd.Index]:
        """The labels along each of `dims`, as results carry them."""

    @property
    def source_indexes(self) -> dict[str, pd.Index | None]:
        """For each of `dims`, the pandas index that its nodes came with, if any."""
        return dict.fromkeys(self.dims)

    @property
    def coords(self) -> dict[str, np.ndarray]:
        """`indexes` as arrays that netCDF stores; zoned dates are in UTC."""
        return {dim: to_storable(index) for dim, index in self.indexes.items()}

    @cached_property
    def cell_sizes(self) -> Floats:
        """Each node's weight in the integral over the whole domain."""
        return make_read_only(np.ones(self.size))

    @cached_property
    def components(self) -> Indices:
        """For each node, the number of its connected component."""
        return make_read_only(np.zeros(self.size, dtype=np.intp))

    @abstractmethod
    def locate_positions(self, x: Any) -> np.ndarray:
        """Positions as floats of shape ``(m, ndim)``; on a graph, node numbers ``(m,)``."""

    @abstractmethod
    def is_single_position(self, x: Any) -> bool:
        """Whether ``x`` is one position rather than a list of them."""

    @abstractmethod
    def get_position_coords(self, x: Any) -> dict[str, np.ndarray]:
        """xarray coordinates for the positions ``x``."""

    @abstractmethod
    def contains(self, points: np.ndarray) -> Mask:
        """Which of ``points``, in the form that `locate_positions` gives, lie in the domain."""

    @abstractmethod
    def build_interpolation_matrix(self, points: np.ndarray) -> csr_array:
        """Rows that read ``f`` at ``points``, in the form that `locate_positions` gives."""

    def interpolation(self, x: Any = None) -> csr_array:
        """Rows that read ``f`` at the positions ``x``, or at every node."""
        if x is None:
            return build_selection_matrix(np.arange(self.size), self.size)
        return self.build_interpolation_matrix(self.locate_positions(x))

    def label_values(self, values: Any, lead: dict[str, Any] | None = None) -> xr.DataArray:
        """Values ``(..., size)`` shaped like the domain; ``lead`` labels the other dimensions."""
        values, lead = np.asarray(values), lead or {}
        if values.ndim != len(lead) + 1 or values.shape[-1] != self.size:
            raise ValueError(
                f"values must have the dimensions {list(lead)} and then the {self.size} nodes, "
                f"but has shape {values.shape}."
            )
        coords = {dim: labels for dim, labels in lead.items() if labels is not None}
        coords |= {dim: to_coordinate(index) for dim, index in self.indexes.items()}
        return create_data_array(self._reshape_values(values), (*lead, *self.dims), coords)

    def encode_length(self, value: Any, name: str, axis: str | int | None = None) -> Any:
        """Lengths as a float or an array of floats; timedeltas in the unit of their axis."""
        lengths = self._encode_lengths(value, name, axis)
        return lengths.item() if lengths.ndim == 0 else lengths

    def evaluate_function(self, t: Any, name: str, at: Floats | None = None) -> Floats:
        """A template or weight at every node, or at the positions ``at``.

        Parameters
        ----------
        t
            A number; an array over the nodes, flat or shaped like the domain; a function of
            position; a dict, or a pandas or xarray object, which is aligned by label and then
            interpolated; or a fitted model with ``predict``.
        name : str
            What errors call ``t``.
        at : ndarray of shape (m, ndim), optional
            Functions and models are called there, and labelled objects must cover it. An array
            over the nodes wraps on a cyclic axis, and otherwise holds its end values.
        """
        t = pd.Series(t) if isinstance(t, dict) else to_pandas(t)
        if isinstance(t, pd.Series | pd.DataFrame | xr.DataArray | xr.Dataset):
            return self._evaluate_table(t, name, at)
        count = self.size if at is None else len(at)
        if hasattr(t, "predict") or callable(t):
            result = (
                self._evaluate_model(t, name, at)
                if hasattr(t, "predict")
                else self.call_function(t, at)
            )
            return broadcast_to_positions(result, count, f"The result of {name}")
        values = as_floats(t, name, missing=True, infinite=True)
        if values.ndim == 0:
            return broadcast_to_positions(values, count, name)
        values = as_floats(self._flatten_values(values, name), name)
        return values if at is None else self._interpolate_values(values, at)

    def build_integration_matrix(self, lo: Any = None, hi: Any = None) -> csr_array:
        """Rows that integrate ``f`` from ``lo`` to ``hi``; None is that end of the domain."""
        if lo is not None or hi is not None:
            self._raise_unsupported("intervals", "a Grid; here, use value(...).sum()")
        return csr_array(self.cell_sizes[None])

    def build_extremum_matrix(self, lo: Any = None, hi: Any = None) -> csr_array:
        """Rows that read ``f`` wherever it can have its extremes between ``lo`` and ``hi``."""
        if lo is not None or hi is not None:
            self._raise_unsupported("intervals", "a Grid; here, use value(...).max()")
        return self.interpolation()

    def build_derivative_matrix(
        self, x: Any = None, order: int = 1, axis: str | int | None = None
    ) -> csr_array:
        """Rows that read a derivative along ``axis`` at ``x``, or at every node."""
        self._raise_unsupported("derivatives", "a Grid")

    def differences(self, order: int, axis: str | int | None = None) -> csr_array:
        """Divided differences of consecutive nodes along ``axis``, times ``order!``."""
        self._raise_unsupported("ordered axis to take differences along", "a Grid")

    def build_blur_matrix(self, x: Any, sd: Any) -> csr_array:
        """Rows that average ``f`` around ``x`` with Gaussian weights, within the domain."""
        self._raise_unsupported("blur", "a Grid")

    def build_fourier_matrix(self, frequency: Any) -> csr_array:
        """Rows ``∫ f cos(2π k·x) dx`` for all frequencies ``k``, then the rows with ``sin``."""
        self._raise_unsupported("frequencies", "a Grid")

    def build_roughness_stencil(self, order: int) -> Stencil:
        """The form ``∫ (f⁽ᵒʳᵈᵉʳ⁾)² dx``."""
        if as_count(order, "order", minimum=0):
            self._raise_unsupported(
                "neighbors to be smooth over", "a Grid or a Graph; here, use kernel(...)"
            )
        return Stencil(self.interpolation(), self.cell_sizes)

    def compute_null_space(self, order: int) -> Floats | csr_array | None:
        """Columns that span the functions of zero roughness, or None where they are unknown."""
        self.build_roughness_stencil(order)
        return np.zeros((self.size, 0))

    def build_mapping_matrix(self, mapping: Any) -> tuple[csr_array, Mask]:
        """Rows that read ``f`` at the nodes' images, and which nodes have one in the domain.

        ``mapping`` is a function of position, or the image of each node.
        """
        images = self._compute_images(mapping)
        if len(images) != self.size:
            raise ValueError(
                f"mapping must give one image for each of the {self.size} nodes, "
                f"but gives {len(images)}."
            )
        return self._build_image_matrix(images)

    def build_translation_matrix(self, offset: Any) -> tuple[csr_array, Mask]:
        """As `build_mapping_matrix`, for the map from ``x`` to ``x + offset``."""
        self._raise_unsupported("translations", "a Grid or Points; here, use symmetric(...)")

    def build_advection_stencil(self, vector_field: Any) -> Stencil:
        """The form ``∫ (v·∇f)² dx``, for a function of position or a constant vector ``v``."""
        self._raise_unsupported("gradients", "a Grid")

    @abstractmethod
    def call_function(self, function: Any, at: Floats | None) -> Any:
        """What a user's function of position gives at ``at``, or at the nodes."""

    @abstractmethod
    def _evaluate_table(self, table: Any, name: str, at: Floats | None) -> Floats:
        """What a labelled object gives at ``at``, or at the nodes."""

    @abstractmethod
    def _compute_images(self, mapping: Any) -> np.ndarray:
        """The nodes' images in the form that `locate_positions` gives, inside the domain or not."""

    def _evaluate_model(self, model: Any, name: str, at: Floats | None) -> Any:
        self._raise_unsupported("coordinates for a fitted model", "a Grid or Points")

    def _interpolate_values(self, values: Floats, at: Floats) -> Floats:
        self._raise_unsupported("values between its nodes to shift to", "a Grid")

    def _build_image_matrix(self, images: np.ndarray) -> tuple[csr_array, Mask]:
        inside = self.contains(images)
        return self.build_interpolation_matrix(images[inside]), inside

    def _encode_lengths(self, value: Any, name: str, axis: str | int | None) -> Floats:
        return as_floats(value, name)

    def _reshape_values(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(*values.shape[:-1], *self.shape)

    def _flatten_values(self, values: Floats, name: str) -> Floats:
        if values.shape not in (self.shape, (self.size,), (self.size, 1)):
            raise ValueError(
                f"{name} must have one value for each node, so shape {self.shape}, but has shape "
                f"{values.shape}. To interpolate it, give it labels, as a pandas Series has."
            )
        return values.ravel()

    def _raise_unsupported(self, feature: str, remedy: str) -> NoReturn:
        raise ValueError(f"A {type(self).__name__} domain has no {feature}. That needs {remedy}.")


def to_storable(index: pd.Index) -> np.ndarray:
    """Labels as numbers, text or dates in UTC."""
    if isinstance(index, pd.DatetimeIndex):
        return to_utc(index)
    return index.to_numpy() if index.dtype.kind in "iuf" else np.array([*map(str, index)])


def to_coordinate(index: pd.Index) -> Any:
    """Labels as `to_storable` returns them, except that dates keep their time zone."""
    return index if isinstance(index.dtype, pd.DatetimeTZDtype) else to_storable(index)


def broadcast_to_positions(result: Any, count: int, name: str) -> Floats:
    """One finite number for each of ``count`` positions; a single number serves them all."""
    values = as_floats(result, name)
    if values.ndim == 0:
        return np.full(count, values)
    if values.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{name} must be one number for each of the {count} positions, "
            f"but has shape {values.shape}."
        )
    return values.ravel()
