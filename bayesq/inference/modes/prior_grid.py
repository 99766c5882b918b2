"""Grids over the prior of a hyperparameter that resolve the likelihood's own length scale.

As one hyperparameter varies, the model's arrays trace a curve. For a scale or a linear effect that
curve is straight, and the marginal likelihood has few modes along it. For a period, a phase or a
location it keeps turning, and the marginal likelihood may have a mode at every turn. A grid is
therefore bisected until consecutive chords of the curve differ by less than one radian.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.traversal import ancestors, graph_inputs

from bayesq.inference.laplace.approximation import LaplaceMixture
from bayesq.model.conditional import ConditionalModel
from bayesq.model.group_model import GroupModel
from bayesq.symbolic.hyperparameters import HyperparameterSpace
from bayesq.validation import Floats

INITIAL_GRID_SIZE = 17  # about half a prior sd apart
_LOG_PRIOR_RANGE = 10.0  # below the center's log density: 4.5 sds of a normal prior
_MAX_PRIOR_RADIUS = 12.0  # in prior scales, for heavy tails and flat priors
_MIN_COSINE = float(np.cos(1.0))  # a grid point then attains cos(1/2) = 88% of each peak
_MAX_BISECTIONS = 20  # of one interval, which reaches a millionth of its width
_SKETCH_SIZE = 128  # a count sketch of this size has errors of 0.09 in a cosine
_BATCH_ENTRIES = 2_000_000  # array entries evaluated at once: 16 MB


class PriorGeometry:
    """The center, scales and range of the prior of ``theta``, along each axis."""

    def __init__(self, space: HyperparameterSpace) -> None:
        self.center, self._log_prior = (
            space.start,
            space.compile_function([space.log_prior], native=False),
        )

    def _compute_decrease(self, axis: int, offset: float) -> float:
        """The log prior at the center minus that at ``offset`` along ``axis``."""
        with np.errstate(all="ignore"):
            shifted = self.center + offset * (np.arange(len(self.center)) == axis)
            return self._center_value - float(self._log_prior(shifted)[0])

    @cached_property
    def _center_value(self) -> float:
        """The log prior at the center."""
        return float(self._log_prior(self.center)[0])

    @cached_property
    def scales(self) -> Floats:
        """About one prior sd along each axis; one where the prior is flat."""
        scales = np.ones(len(self.center))
        for axis in range(len(scales)):
            size = 1.0
            for _ in range(40):  # reaches scales from 1e-24 to 1e19
                decrease = (
                    self._compute_decrease(axis, size) + self._compute_decrease(axis, -size)
                ) / 2
                if 0.1 < decrease < 2.5:
                    scales[axis] = size / np.sqrt(2 * decrease)
                    break
                size *= 3.0 if decrease <= 0.1 else 1 / 4
        return scales

    def build_uniform_grid(self, axis: int) -> Floats:
        """Evenly spaced values of one coordinate that cover its prior."""
        ends, radii = [], self.scales[axis] * np.arange(1.5, _MAX_PRIOR_RADIUS + 1, 1.5)
        for offsets in (-radii, radii):
            outside = (
                each
                for each in offsets
                if not self._compute_decrease(axis, each) < _LOG_PRIOR_RANGE
            )
            ends.append(self.center[axis] + next(outside, offsets[-1]))
        return np.linspace(ends[0], ends[1], INITIAL_GRID_SIZE)


def may_oscillate(model: GroupModel) -> bool:
    """Whether ``theta`` enters a mean or the likelihood, or may be a period, phase or location."""
    if {"offsets", "targets"} & set(model.varying_names):
        return True
    if model.likelihood is not None and model.likelihood.depends_on_theta:
        return True
    variables = ancestors([model.expressions[name] for name in model.varying_names])
    return any(_is_periodic_or_shift(each.owner) for each in variables if each.owner)


def _is_periodic_or_shift(node: Apply) -> bool:
    """Whether ``node`` is trigonometric or sigmoid, or shifts an array by a symbolic scalar."""
    operation = getattr(node.op, "scalar_op", None)
    if isinstance(operation, ps.Add | ps.Sub) and not all(node.outputs[0].type.broadcastable):
        scalars = [each for each in node.inputs if all(each.type.broadcastable)]
        return not all(isinstance(each, Constant) for each in graph_inputs(scalars))
    return isinstance(operation, ps.Sin | ps.Cos | ps.Sigmoid | ps.Tanh)


def refine_grid(
    compute_features: Callable[[Floats], list[Floats]], grid: Floats, max_size: int
) -> tuple[Floats, bool]:
    """The bisected grid, and whether it resolves the curve within ``max_size`` points.

    ``compute_features`` maps grid values to blocks of arrays with one column for each.
    """
    blocks = compute_features(grid)
    for _ in range(_MAX_BISECTIONS):
        splits = np.zeros(len(grid) - 1, bool)
        for block in blocks:
            turns = _find_turns(block)
            splits[:-1] |= turns
            splits[1:] |= turns
        if not splits.any() or len(grid) + splits.sum() > max_size:
            return grid, not splits.any()
        positions, midpoints = np.flatnonzero(splits) + 1, ((grid[:-1] + grid[1:]) / 2)[splits]
        pairs = zip(blocks, compute_features(midpoints), strict=True)
        blocks = [np.insert(old, positions, new, axis=1) for old, new in pairs]
        grid = np.insert(grid, positions, midpoints)
    return grid, True


def _find_turns(block: Floats) -> np.ndarray:
    """For each interior point, whether its two chords are significant and differ in direction."""
    with np.errstate(all="ignore"):
        chords = np.diff(block, axis=1)
        lengths, sizes = np.linalg.norm(chords, axis=0), np.linalg.norm(block, axis=0)
        largest = lengths[np.isfinite(lengths)].max(initial=0.0)
        # A chord is negligible, or rounding error, if it is small on both measures.
        is_significant = lengths > np.maximum(
            np.minimum(1e-2 * largest, 1e-3 * sizes[1:]), 1e-12 * sizes[1:]
        )
        cosines = np.einsum("ij,ij->j", chords[:, :-1], chords[:, 1:]) / (
            lengths[:-1] * lengths[1:]
        )
    return is_significant[:-1] & is_significant[1:] & (cosines < _MIN_COSINE)


def compute_model_features(reference: LaplaceMixture, thetas: Floats) -> list[Floats]:
    """Sketches of the arrays that depend on ``theta``, with a column for each column of ``thetas``.

    A likelihood is represented by its gradient at the predictor of a mode of ``reference``.
    """
    blocks: list[Floats] = []
    for index, model in enumerate(reference.models):
        size = max(
            _BATCH_ENTRIES // (sum(len(each.indices) for each in model.matrices.values()) + 1), 1
        )
        latents = (mode.latent for mode in reference.modes if mode.group == index)
        latent = next(latents, np.zeros(model.basis.shape[1]))
        batches = [
            _compute_group_features(model, latent, thetas[:, i : i + size])
            for i in range(0, thetas.shape[1], size)
        ]
        blocks += map(np.hstack, zip(*batches, strict=True))
    return blocks


def _compute_group_features(
    model: ConditionalModel, latent: Floats, thetas: Floats
) -> list[Floats]:
    """`compute_model_features` for one group and one batch."""
    with np.errstate(all="ignore"):
        arrays = model.group_model.evaluate_arrays(thetas)
        if "weights" in arrays:
            arrays["weights"] = np.log(arrays["weights"])
        if (likelihood := model.group_model.likelihood) and likelihood.depends_on_theta:
            etas = np.tile(model.compute_predictor(latent)[:, None], thetas.shape[1])
            arrays["gradient"] = likelihood.compute_gradient(etas, thetas)
        return [_sketch_rows(array.reshape(-1, thetas.shape[1])) for array in arrays.values()]


def _sketch_rows(array: Floats) -> Floats:
    """Sums of rows with random signs, which preserve inner products between columns."""
    if len(array) <= _SKETCH_SIZE:
        return array
    signed = array * np.random.default_rng(0).choice([-1.0, 1.0], (len(array), 1))
    padded = np.pad(signed, ((0, -len(array) % _SKETCH_SIZE), (0, 0)))
    return padded.reshape(-1, _SKETCH_SIZE, array.shape[1]).sum(axis=0)
