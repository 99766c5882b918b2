"""A sparse quadratic program in named blocks of variables.

Solved by Clarabel (Goulart and Chen 2024, "Clarabel: an interior-point solver for conic programs
with quadratic objectives").
"""

from typing import Any

import clarabel
import numpy as np
from scipy import sparse

from bayesq.errors import ConvergenceError, InfeasibleConstraintsError
from bayesq.validation import Floats

INFEASIBLE = "No action of this class satisfies the bounds, budget and exact answers; relax them."
_SETTINGS = {
    "verbose": False,
    "max_threads": 1,
    "tol_gap_abs": 1e-12,
    "tol_gap_rel": 1e-12,
    "tol_feas": 1e-9,
    "tol_infeas_abs": 1e-13,
    "tol_infeas_rel": 1e-13,
    "reduced_tol_gap_abs": 1e-7,
    "reduced_tol_gap_rel": 1e-7,
    "reduced_tol_feas": 1e-7,
}
# First without equilibration (the variables are scaled) and with little regularization (rows may
# be ill-conditioned); then with Clarabel's defaults.
_SETTING_OVERRIDES: tuple[dict[str, Any], ...] = (
    {"equilibrate_enable": False, "static_regularization_constant": 1e-12},
    {},
)


class QuadraticProgram:
    """Minimize ``Σ linear[v] @ v + v @ hessian[v] @ v / 2`` over the blocks ``v``."""

    def __init__(self, size: int) -> None:
        self.linear: dict[str, Floats] = {"x": np.zeros(size)}
        self.hessian: dict[str, Any] = {}
        self._equal: list[tuple[dict[str, Any], Floats]] = []
        self._at_most: list[tuple[dict[str, Any], Floats]] = []

    def add_equality(self, blocks: dict[str, Any], target: Floats) -> None:
        """Require ``Σ blocks[v] @ v = target``."""
        self._equal.append((blocks, target))

    def add_inequality(self, blocks: dict[str, Any], target: Floats) -> None:
        """Require ``Σ blocks[v] @ v ≤ target``."""
        self._at_most.append((blocks, target))

    def solve(self) -> Floats:
        """The block ``"x"`` of the minimum."""
        data = self._assemble_matrices()
        for attempt in _SETTING_OVERRIDES:
            settings = clarabel.DefaultSettings()
            for name, value in {**_SETTINGS, **attempt}.items():
                setattr(settings, name, value)
            solution = clarabel.DefaultSolver(*data, settings).solve()
            if (status := str(solution.status)).endswith("Solved"):
                return np.array(solution.x[: len(self.linear["x"])])
        if status.endswith("PrimalInfeasible"):
            raise InfeasibleConstraintsError(INFEASIBLE)
        raise ConvergenceError(
            f"The search for the best action failed ({status}). The cost or penalty may be badly "
            "scaled relative to the loss; check their weights."
        )

    def _assemble_matrices(self) -> tuple[Any, ...]:
        """Return Clarabel's arguments ``P``, ``q``, ``A``, ``b`` and the cones."""
        sizes = {name: len(values) for name, values in self.linear.items()}
        rows = self._equal + self._at_most
        matrix = sparse.block_array(
            [[b.get(v, sparse.csr_array((len(t), n))) for v, n in sizes.items()] for b, t in rows]
        )
        squares = [self.hessian.get(v, sparse.csr_array((n, n))) for v, n in sizes.items()]
        equal = sum(len(target) for _, target in self._equal)
        return (
            sparse.triu(sparse.block_diag(squares), format="csc"),
            np.concatenate(list(self.linear.values())),
            matrix.tocsc(),
            np.concatenate([target for _, target in rows]),
            [clarabel.ZeroConeT(equal), clarabel.NonnegativeConeT(matrix.shape[0] - equal)],
        )
