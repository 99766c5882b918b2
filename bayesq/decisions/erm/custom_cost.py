"""ERM with a Custom cost, by the quasi-Newton search of `decide`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayesq.decisions.distance import SumOfSquares
from bayesq.decisions.erm.energy import Energy
from bayesq.decisions.erm.objective import Objective
from bayesq.decisions.erm.terms import Batch, Term
from bayesq.decisions.program import Affine, Program
from bayesq.decisions.solver import minimize_program
from bayesq.posterior.marginals import Marginals
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Mask

_PASSES_PER_SEARCH = 1.5e4  # the operation count of one search, in passes over the rows


class CustomCostObjective(Objective):
    """Each iteration starts a search from the minimum without the cost.

    ``program`` holds the loss, the cost, the limits, and the questions on the latent vector.
    """

    def __init__(
        self,
        energy: Energy,
        terms: Sequence[tuple[Term, Matrix, Floats]],
        loss_scale: float,
        program: Program,
    ) -> None:
        super().__init__(energy, terms, loss_scale)
        self.program, self._can_hold = program, False

    @property
    def operation_count(self) -> float:
        return super().operation_count + _PASSES_PER_SEARCH * self.energy.size * len(
            self.rows.indices
        )

    def compute_losses(self, latent: Floats, batch: Batch) -> Floats:
        assert self.program.cost is not None
        costs = np.array([self.program.cost(self.program.compute_action(each)) for each in latent])
        return super().compute_losses(latent, batch) + batch.weights.sum(axis=1) * costs

    def _compute_step(
        self,
        latent: Floats,
        batch: Batch,
        responsibilities: Floats,
        tolerance: float,
        is_first: bool,
        hold: bool = False,
    ) -> tuple[Floats, Mask]:
        step, solved = super()._compute_step(latent, batch, responsibilities, tolerance, is_first)
        rows, exact = self.energy.matrix, self.energy.exact
        weights, targets = self.energy.build_majorizer(responsibilities)
        for i in np.flatnonzero(solved):
            count = batch.weights[i].sum()
            roots = np.sqrt(np.where(exact, 0, weights[i]) * batch.penalties[i] / (2 * count))
            program = replace(
                self.program,
                answers=Marginals.from_draws(batch.y[[i]]),
                weights=batch.weights[i] / count,
                penalty=SumOfSquares(rows.scale_rows(roots).csr, roots * targets[i]),
                equality_constraints=Affine(rows.csr[exact], -targets[i, exact])
                if exact.any()
                else None,
                tolerance=max(self.program.tolerance, tolerance**2),
            )
            start = latent[i] + step[i]
            if not is_first and program(latent[i]) < program(start):
                start = latent[i]
            step[i] = minimize_program(program, start) - latent[i]
        return step, solved
