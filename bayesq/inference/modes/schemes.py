"""Iteration schemes as learning algorithms (Lemm, AI Memo 1598, table 4).

The stationarity equation is ``O(f) f = t(f)``: ``O`` is the alternatives' precision, averaged with
their probabilities given ``f``, plus the downward curvature of any other factors. Five schemes are
the one iteration ``f ← f + η A⁻¹ (t - O f)``, each with its own ``A``.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import spsolve_triangular

from bayesq.inference.laplace.continuation import (
    Failure,
    LocalOptimizer,
    StationaryPoint,
    anneal_objective,
)
from bayesq.inference.laplace.expansion import QuadraticExpansion
from bayesq.inference.laplace.newton import (
    compute_newton_step,
    find_ascent_points,
    search_step_size,
)
from bayesq.inference.laplace.objective import LogDensityObjective
from bayesq.linalg import compute_null_space
from bayesq.validation import Floats

RELAXATIONS = ("gradient", "smoothed-gradient", "jacobi", "gauss-seidel", "relaxation")
SCIPY_METHODS = {"quasi-newton": "L-BFGS-B", "cg": "CG"}
SCHEMES = ("auto", *RELAXATIONS, "newton", *SCIPY_METHODS, "annealing")
FIXED_STEP_SCHEMES = (*RELAXATIONS, "newton")
CONSTRAINED_SCHEMES = ("auto", "newton", "annealing")

MAX_PATH_SIZE = 10_000_000  # a longer path keeps every second iterate, then every fourth, ...
_TOLERANCE = 1e-10  # on the squared distance to the mode, in posterior sds


@dataclass(eq=False)
class SchemeIteration:
    """One scheme on one objective, with the iterates so far."""

    objective: LogDensityObjective
    scheme: str
    step: float | None
    max_iterations: int
    path: list[tuple[int, Floats, float]] = field(default_factory=list)
    iterate_count: int = 0
    stride: int = 1
    last_latent: Floats = field(default_factory=lambda: np.zeros(0))

    def find_mode(self, latent: Floats) -> StationaryPoint | None:
        """The mode that the scheme reaches, leaving any saddle point; None without convergence."""
        if self.scheme == "annealing":
            latent = anneal_objective(self.objective, latent, callback=self._record_expansion)
        while self.iterate_count <= self.max_iterations:
            if self.scheme in CONSTRAINED_SCHEMES and self.step is None:
                point = LocalOptimizer(self.objective, callback=self._record_expansion).find_mode(
                    latent
                )
                if self.iterate_count > self.max_iterations:
                    return None
            elif (expansion := self._run_iteration(latent)) is None:
                return None
            elif ascent_points := find_ascent_points(self.objective, expansion):
                point = StationaryPoint(self.objective, expansion, ascent_points)
            else:
                point = LocalOptimizer(self.objective).find_mode(expansion.latent)
            if isinstance(point, Failure):
                return None
            if not point.ascent_points:
                return point
            latent = max(point.ascent_points, key=self.objective.compute_value)
        return None

    def _record_expansion(self, expansion: QuadraticExpansion) -> bool:
        self._record_iterate(expansion.latent, self.objective.compute_value(expansion.latent))
        return self.iterate_count > self.max_iterations

    def _record_iterate(self, latent: Floats, value: float) -> None:
        """Append an iterate to the path, which is thinned beyond `MAX_PATH_SIZE`."""
        if np.array_equal(latent, self.last_latent):
            return
        if self.iterate_count % self.stride == 0:
            self.path.append(
                (self.iterate_count, self.objective.compute_function_values(latent), value)
            )
        if len(self.path) > 2 and len(self.path) * len(self.path[0][1]) > MAX_PATH_SIZE:
            self.path, self.stride = self.path[::2], 2 * self.stride
        self.iterate_count, self.last_latent = self.iterate_count + 1, latent

    def _check_convergence(self, expansion: QuadraticExpansion) -> bool:
        """Record an iterate, and periodically measure its distance to the mode."""
        self._record_iterate(expansion.latent, expansion.value)
        is_due = (
            self.iterate_count < 100
            or self.iterate_count % 20 == 0
            or self.iterate_count > self.max_iterations
        )
        return is_due and compute_newton_step(expansion)[1] < _TOLERANCE

    def _run_iteration(self, latent: Floats) -> QuadraticExpansion | None:
        """Iterate the scheme from one start."""
        if self.scheme in SCIPY_METHODS:
            return self._run_scipy_minimizer(latent)
        expansion = self.objective.expand(latent)
        while expansion.is_finite and not self._check_convergence(expansion):
            direction = self._compute_direction(expansion)
            size = self.step or search_step_size(
                self.objective, expansion, direction, float(direction @ expansion.gradient)
            )
            moved = expansion.latent + size * direction
            if self.iterate_count > self.max_iterations or np.array_equal(moved, expansion.latent):
                return expansion if compute_newton_step(expansion)[1] < _TOLERANCE else None
            expansion = self.objective.expand(moved)
        return expansion if expansion.is_finite else None

    def _compute_direction(self, expansion: QuadraticExpansion) -> Floats:
        """The scheme's preconditioned gradient."""
        if self.scheme == "newton":
            return compute_newton_step(expansion)[0]
        weights = np.maximum(expansion.weights, 0.0)
        if self.scheme == "relaxation":
            factor = expansion.factorize_definite((0.0,))[0]
            return factor.apply_covariance_root(expansion.compute_whitened_gradient(factor))
        direction = self._build_preconditioner(expansion, weights)(expansion.gradient)
        if self.step is None and (curvature := weights @ expansion.matrix.dot(direction) ** 2):
            direction = direction * (direction @ expansion.gradient / curvature)
        return direction

    def _build_preconditioner(
        self, expansion: QuadraticExpansion, weights: Floats
    ) -> Callable[[Floats], Floats]:
        """``A⁻¹``, within the exact rows."""
        if self.scheme == "smoothed-gradient":
            return expansion.factorize_curvature(
                _compute_prior_weights(self.objective, expansion)
            ).solve
        free = self._get_feasible_basis(expansion)
        if self.scheme == "gradient":
            return lambda gradient: free @ (self._feasible_basis_transposed @ gradient)
        rows = expansion.matrix.csr @ free if expansion.exact.any() else expansion.matrix.csr
        diagonal = weights @ rows**2
        diagonal = np.where(diagonal > 0, diagonal, diagonal.max() or 1.0)
        if self.scheme == "jacobi":
            return lambda gradient: free @ (self._feasible_basis_transposed @ gradient / diagonal)
        operator = rows.T @ (rows * weights[:, None])
        lower = (sparse.tril(operator, -1) + sparse.diags_array(diagonal)).tocsr()
        return lambda gradient: (
            free @ spsolve_triangular(lower, self._feasible_basis_transposed @ gradient)
        )

    def _get_feasible_basis(self, expansion: QuadraticExpansion) -> sparse.csr_array:
        """A basis of the steps that keep the exact rows."""
        if "free" not in self.objective.cache:
            exact = expansion.matrix.take_rows(np.flatnonzero(expansion.exact)).csr
            self.objective.cache["free"] = compute_null_space(exact).basis
        return self.objective.cache["free"]

    @cached_property
    def _feasible_basis_transposed(self) -> sparse.csr_array:
        """The transposed basis of the steps that keep the equality constraints."""
        return self.objective.cache["free"].T.tocsr()

    def _run_scipy_minimizer(self, latent: Floats) -> QuadraticExpansion | None:
        """Run SciPy's method for this scheme, and record its iterates."""
        expansion = self.objective.expand(latent)
        if not expansion.is_finite:
            return None
        factor = expansion.metric[0]
        # A typical posterior sd makes SciPy's steps independent of the function's units.
        unit = np.abs(factor.apply_covariance_root(np.ones(factor.free_count))).mean()
        free = unit * self._get_feasible_basis(expansion)

        def compute_energy(coordinates: Floats, start: Floats) -> tuple[float, Floats]:
            trial = self.objective.expand(start + free @ coordinates)
            if not trial.is_finite:
                return np.inf, np.zeros(len(coordinates))
            return -trial.value, -unit * (self._feasible_basis_transposed @ trial.gradient)

        def check_iterate(coordinates: Floats) -> None:
            nonlocal expansion
            expansion = self.objective.expand(start + free @ coordinates)
            if self._check_convergence(expansion) or self.iterate_count > self.max_iterations:
                raise StopIteration

        self._record_iterate(latent, expansion.value)
        before = -1
        while (
            decrement := compute_newton_step(expansion)[1]
        ) >= _TOLERANCE and before < self.iterate_count <= self.max_iterations:
            before, start = self.iterate_count, expansion.latent
            options = {"gtol": 0.0, "maxiter": self.max_iterations}
            options |= {"ftol": 0.0} if self.scheme == "quasi-newton" else {}
            with np.errstate(all="ignore"):
                optimize.minimize(
                    compute_energy, np.zeros(free.shape[1]), args=(start,), jac=True,
                    method=SCIPY_METHODS[self.scheme], callback=check_iterate, options=options,
                )  # fmt: skip
        # A line search on values cannot see gains below their rounding.
        return expansion if decrement < _TOLERANCE * max(1, abs(expansion.value)) else None


def _compute_prior_weights(objective: LogDensityObjective, expansion: QuadraticExpansion) -> Floats:
    """The weights of the prior's rows, with one average observation if it has a null space."""
    priors = {model.rows.matrix: model.group_model.group.prior for model in objective.models}
    is_prior_row = np.concatenate(
        [
            np.arange(b.shape[0]) < (len(priors[b].rows) if b in priors else 0)
            for b in expansion.blocks
        ]
    )
    if not any(prior.null_space.size for prior in priors.values()):
        return np.where(is_prior_row, expansion.weights, 0.0)
    count = int(np.count_nonzero(expansion.fallback_weights[~is_prior_row])) or 1
    return np.where(is_prior_row, expansion.weights, expansion.fallback_weights / count)
