"""Coordinates for non-centered Gaussian processes, such as a `Field`, in which data fix no noise.

A process is ``f = M(θ) w`` with standard normal ``w``. The directions of ``w`` that the data
determine move with ``θ``, which no linear preconditioner can follow. Those of ``f`` do not, so a
Gaussian site ``N(t | C f, I)`` on a few fixed functionals approximates the likelihood. With
``B = C M(θ)``, Matheron's rule (Wilson et al. 2021, "Pathwise conditioning of Gaussian processes")
maps standard normal ``z`` and ``ε`` to a draw of ``w`` given the site:

    w = z + Bᵀ (B Bᵀ + I)⁻¹ (t + ε - B z).

Weighting ``(z, ε)`` by the model's density over that conditional one gives the exact posterior for
any site. A gradient costs one product with ``Mᵀ`` for each functional, so ``M`` is never formed.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError

from bayesq.inference.user_model.graph import ModelGraph, Observations, RowFunction
from bayesq.lazy_imports import pm
from bayesq.symbolic.graphs import Tensor, vectorize_outputs
from bayesq.symbolic.interpreter import interpret_graph
from bayesq.symbolic.unknowns import substitute_variables
from bayesq.validation import Floats

_MAX_RANK = 16  # functionals; on the hierarchical benchmark, more cost more than they save
_MAX_MAP_ENTRIES = 4_000_000  # of M, which the fit of a site forms: 32 MB
_MAX_PARAMETER_ENTRIES = 16  # of θ; a larger parent is another process, or a set of effects
_DIFFERENCE_STEP = 1e-4  # prior sds; posterior sds are rarely below a hundred times that


@dataclass(frozen=True, eq=False)
class Process:
    """The free variable ``name`` is ``w``, and ``function`` is ``f`` in terms of the point."""

    graph: ModelGraph
    observations: Observations
    name: str
    function: Tensor
    function_size: int

    @property
    def noise_size(self) -> int:
        """The length of ``w``."""
        return self.graph.point.placeholders[self.name].type.shape[0]

    @property
    def rank(self) -> int:
        """The number of functionals, and the length of ``ε``."""
        return min(_MAX_RANK, self.noise_size, self.function_size)

    @property
    def site_shape(self) -> tuple[int, int]:
        """That of ``C`` with ``t`` as its last column."""
        return self.rank, self.function_size + 1

    def build_noise(
        self, blocks: dict[Tensor, Tensor], errors: Tensor, site: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return ``w`` and the log weight; ``blocks`` holds ``z`` and ``θ``."""
        z, target = blocks[self.graph.point.placeholders[self.name]], site[:, -1]
        (matrix,) = substitute_variables([self._pull_back(site[:, :-1])], blocks)
        root = pt.linalg.cholesky(matrix @ matrix.T + np.eye(self.rank))
        sides = pt.stack([target + errors - matrix @ z, target], axis=1)
        solutions = pt.linalg.cho_solve((root, True), sides)
        noise = z + solutions[:, 0] @ matrix
        residuals = errors - solutions[:, 0]  # B w - t
        squares = (noise**2 - z**2).sum() + (
            residuals**2 - errors**2 - target * solutions[:, 1]
        ).sum()
        log_weight = (squares - self.rank * np.log(2 * np.pi)) / 2 - pt.log(pt.diagonal(root)).sum()
        return pt.specify_shape(noise, z.type.shape), log_weight

    def fit_site(self, point: Floats, evaluate: Callable[[Floats], tuple[float, Floats]]) -> Floats:
        """Return the site that matches the likelihood's gradient and largest curvatures.

        ``evaluate`` gives the log posterior density and its gradient in ``w`` alone. The
        eigenpairs come from subspace iteration (Halko, Martinsson and Tropp 2011).
        """
        noise = point[self.graph.point.slices[self.name]]
        slope = evaluate(noise)[1] + noise

        def apply_curvature(vector: Floats) -> Floats:
            moved = noise + _DIFFERENCE_STEP * vector
            return (slope - evaluate(moved)[1] - moved) / _DIFFERENCE_STEP

        products = np.random.default_rng(0).standard_normal((2 * self.rank, self.noise_size))
        for _ in range(3):
            basis = np.linalg.qr(products.T)[0].T
            products = np.array([apply_curvature(vector) for vector in basis])
        values, vectors = np.linalg.eigh(basis @ products.T)
        roots = np.sqrt(np.maximum(values[-self.rank :], 0))
        directions = vectors[:, -self.rank :].T @ basis
        (matrix,) = (each[0] for each in self._compute_map(point[None]))
        if not np.isfinite(matrix).all():
            return np.zeros(self.site_shape)
        functionals = np.linalg.lstsq(matrix.T, directions.T * roots, rcond=1e-6)[0].T
        target = roots * (directions @ noise) + directions @ slope / np.maximum(roots, 1)
        return np.column_stack([functionals, target])

    @cached_property
    def _compute_map(self) -> RowFunction:
        """``M`` as a function of the point."""
        layout, identity = self.graph.point, pt.constant(np.eye(self.function_size))
        outputs = substitute_variables([self._pull_back(identity)], layout.blocks)
        return RowFunction(layout.vector, self.graph.bind_observations(outputs, self.observations))

    def _pull_back(self, functionals: Tensor) -> Tensor:
        """Return ``functionals @ M``; for a nonlinear function, its Jacobian at ``w = 0``."""
        noise, row = (
            self.graph.point.placeholders[self.name],
            pt.tensor(shape=(self.function_size,)),
        )
        gradient = pt.grad(None, noise, known_grads={self.function: row})
        (gradient,) = substitute_variables(
            [gradient], {noise: pt.constant(np.zeros(self.noise_size))}
        )
        return vectorize_outputs([gradient], {row: functionals})[0]


def find_processes(
    graph: ModelGraph, observations: Observations, effects: Collection[str]
) -> list[Process]:
    """Return the deterministic arrays of one standard normal vector and a few hyperparameters."""
    names = {n for n in graph.point.placeholders if n not in effects and _is_white_noise(graph, n)}
    processes: dict[str, Process] = {}
    for variable in graph.model.deterministics if names else ():
        (function,) = graph.replace_variables([variable])
        parents = graph.find_parents([function])
        noises, parameters = parents & names, parents - names
        if len(noises) != 1 or noises <= processes.keys() or function.dtype != "float64":
            continue
        if not parameters or not parameters <= graph.point.placeholders.keys() - set(effects):
            continue
        size = graph.build_state_function([function], observations)(graph.initial_state[None])[
            0
        ].size
        flat = pt.specify_shape(graph.unconstrain_expressions([function])[0].ravel(), (size,))
        process = Process(graph, observations, noises.pop(), flat, size)
        is_small = graph.point.build_mask(list(parameters)).sum() <= _MAX_PARAMETER_ENTRIES
        if (
            is_small
            and 1 < size <= _MAX_MAP_ENTRIES / max(process.noise_size, size)
            and _has_second_derivative(process)
        ):
            processes[process.name] = process
    return list(processes.values())


def _is_white_noise(graph: ModelGraph, name: str) -> bool:
    """Whether the variable is a standard normal vector that is longer than any hyperparameter."""
    shape, is_normal = (
        graph.values[name].type.shape,
        isinstance(graph.model[name].owner.op, pm.Normal),
    )
    if not is_normal or graph.transforms[name] or len(shape) != 1 or shape[0] <= 4:
        return False
    if graph.find_parents(parameters := graph.get_parameters(name)):
        return False
    mean, sd = interpret_graph([], parameters)()
    return bool(np.all(mean == 0) and np.all(sd == 1))


def _has_second_derivative(process: Process) -> bool:
    """Whether PyTensor can differentiate the process's pullback in the hyperparameters."""
    placeholders = list(process.graph.point.placeholders.values())
    try:
        matrix = process._pull_back(pt.tensor(shape=(2, process.function_size)))
        pt.grad(matrix.sum(), placeholders, disconnected_inputs="ignore")
    except NotImplementedError, NullTypeGradError:
        return False
    return True
