"""Minimizing terms plus a multiple of the prior's energy, for a batch of problems at once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesq.decisions.convex import interior_point
from bayesq.decisions.erm.energy import Energy
from bayesq.decisions.erm.terms import Batch, HingeModel, LinkCurvatureTerm, Term
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Mask

_MAX_BATCH_ELEMENTS = 300_000  # nonzeros of one stacked system; a few MB, to stay in the cache
_MAX_ITERATIONS = 2_000  # a safeguard; majorization converges only linearly
_CALL_OPERATIONS = 10_000  # a factorization's overhead in Python, 0.5 ms, as matrix entries
_MAX_HALVINGS = 60  # more than the 53 bits of a float
# Under a vanishing penalty, rounding can make tiny steps oscillate about the minimum.
_OSCILLATION_STEP_SIZE, _MAX_REVERSALS = 1e-5, 10


class Minima(NamedTuple):
    """A row for each problem. ``losses`` holds the terms; it is infinite after a failure."""

    latent: Floats
    losses: Floats
    energies: Floats


class Objective:
    """``Σ terms + penalty · energy``, where each term reads ``matrix @ v + offset``.

    Each iteration minimizes a convex model: the terms' own, plus the components' energies weighted
    by their responsibilities, which majorizes the mixture's energy as in the EM algorithm.
    ``loss_scale`` is a typical loss.
    """

    def __init__(
        self, energy: Energy, terms: Sequence[tuple[Term, Matrix, Floats]], loss_scale: float
    ) -> None:
        ordered = sorted(terms, key=lambda each: each[0].is_piecewise_linear)
        self.energy, self.loss_scale = energy, loss_scale
        self.terms = [term for term, _, _ in ordered]
        self.matrix = Matrix.stack_rows([matrix for _, matrix, _ in ordered])
        self.offset = np.concatenate([offset for _, _, offset in ordered])
        row_counts = [len(offset) for _, _, offset in ordered]
        self._term_starts = np.cumsum(row_counts)[:-1]
        self._predictor_scales = np.repeat(
            [term.predictor_scale for term in self.terms], row_counts
        )
        is_hinge, is_link_curvature, answer_scales = (
            np.repeat(values, row_counts)
            for values in (
                [term.is_piecewise_linear for term in self.terms],
                [isinstance(term, LinkCurvatureTerm) for term in self.terms],
                [term.answer_scale for term in self.terms],
            )
        )
        self._hinge_scales = answer_scales[is_hinge]
        self._link_curvature_rows = len(energy.exact) + np.flatnonzero(is_link_curvature)
        self._row_groups = _group_equal_rows(self.matrix.csr[is_link_curvature])
        self.rows = Matrix.stack_rows([energy.matrix, self.matrix])
        exact = np.append(energy.exact, np.zeros(len(self.offset), bool))
        self._least_squares = interior_point.BatchedLeastSquares(self.rows, exact)
        self.is_exact = all(term.is_exact for term in self.terms)
        self.has_hinges = bool(is_hinge.any())
        self._can_hold = all(term.is_bound or not term.is_piecewise_linear for term in self.terms)

    @property
    def operation_count(self) -> float:
        """Roughly the number of matrix entries that one problem's factorizations read."""
        steps = (30 if self.has_hinges else 1) * (1 if self.is_exact else 8)
        height, width = self.rows.shape
        each = len(self.rows.indices) * max(len(self.rows.indices) / height / 8, 1)
        is_packed = self._least_squares.is_banded or self._least_squares.is_dense
        fill = 1 if is_packed else 10 + np.sqrt(width) / 10
        overhead = 0 if self._least_squares.can_stack else _CALL_OPERATIONS
        return steps * self.energy.size * (each * fill + height * self.energy.size / 50 + overhead)

    def find_minima(
        self, batch: Batch, tolerance: float, *, vanishing: bool = False, screen: bool = False
    ) -> list[Minima]:
        """Return the minimum reached from each component; ``vanishing`` penalties break ties.

        With ``screen``, only the component with the best least-squares fit starts a search.
        """
        count = self.energy.size
        problems, starts = np.divmod(np.arange(len(batch) * count), count)
        step = max(_MAX_BATCH_ELEMENTS // (len(self.rows.indices) + count), 1)

        def split_batch() -> Iterator[tuple[Batch, Floats]]:
            for part in (slice(i, i + step) for i in range(0, len(starts), step)):
                yield batch.select_problems(problems[part]), np.eye(count)[starts[part]]

        with np.errstate(all="ignore"):  # trial points may overflow; their value is then infinite
            if screen and count > 1:
                values = np.concatenate(
                    [self._score_least_squares(*each) for each in split_batch()]
                )
                problems, starts = np.arange(len(batch)), values.reshape(-1, count).argmin(axis=1)
            parts = []
            for part, responsibilities in split_batch():
                minima = self._minimize_by_majorization(part, responsibilities.copy(), tolerance)
                if vanishing and self._can_hold:
                    minima = self._minimize_energy_at_fit(minima, part, responsibilities, tolerance)
                parts.append(minima)
        whole = [np.concatenate(each) for each in zip(*parts, strict=True)]
        stride = len(starts) // len(batch)
        return [Minima(*(each[start::stride] for each in whole)) for start in range(stride)]

    def _score_least_squares(self, batch: Batch, responsibilities: Floats) -> Floats:
        """Return the objective at the fit with squares for the hinges, and without constraints."""
        origin = np.zeros((len(batch), self.rows.shape[1]))
        weights, targets, hinges = self._build_models(origin, batch, responsibilities, True)
        if hinges is not None:
            scales = (
                np.isfinite(hinges.upper - hinges.lower) * self.loss_scale / self._hinge_scales**2
            )
            weights = np.hstack([weights, scales * hinges.weights * hinges.jacobian**2])
            targets = np.hstack([targets, -hinges.residuals / hinges.jacobian])
        return self._compute_objective(self._least_squares.solve(weights, targets), batch)

    def _compute_objective(self, latent: Floats, batch: Batch) -> Floats:
        """Return the terms plus the penalized energy, for each row of ``latent``."""
        energies = self.energy.compute_energy(latent)[0]
        return self.compute_losses(latent, batch) + batch.penalties * energies

    def _minimize_by_majorization(
        self, batch: Batch, responsibilities: Floats, tolerance: float
    ) -> Minima:
        """Iterate convex models from ``responsibilities`` until each problem converges."""
        latent = np.zeros((len(batch), self.rows.shape[1]))
        energies, failed = np.zeros(len(batch)), np.zeros(len(batch), bool)
        active, reversals = np.arange(len(batch)), np.zeros(len(batch), int)
        last = np.zeros((len(batch), len(self.offset)))
        for number in range(_MAX_ITERATIONS):
            active_batch, current = batch.select_problems(active), latent[active]
            displacement, solved = self._compute_step(
                current, active_batch, responsibilities[active], tolerance, number == 0
            )
            is_unconverged = np.full(len(active), not self.is_exact)
            if number and not self.is_exact:
                displacement *= self._search_step_sizes(current, displacement, active_batch)[
                    :, None
                ]
                change = self.matrix.dot(displacement.T).T / self._predictor_scales
                sizes = np.abs(change).max(axis=1)
                reversals[active] += (sizes < _OSCILLATION_STEP_SIZE) & (
                    np.vecdot(change, last[active]) < 0
                )
                last[active] = change
                is_unconverged = (sizes > tolerance) & (reversals[active] < _MAX_REVERSALS)
            latent[active] = current + displacement
            energies[active], updated = self.energy.compute_energy(latent[active])
            is_unconverged |= (
                np.abs(updated - responsibilities[active]).max(axis=1) > 30 * tolerance
            )
            responsibilities[active], failed[active] = updated, ~solved
            if not len(active := active[is_unconverged & solved]):
                break
        failed[active] = True
        return Minima(
            latent, np.where(failed, np.inf, self.compute_losses(latent, batch)), energies
        )

    def _minimize_energy_at_fit(
        self, minima: Minima, batch: Batch, responsibilities: Floats, tolerance: float
    ) -> Minima:
        """Minimize the energy with the fitted answers held fixed.

        Contradictory answers have large residuals, whose rounding error can exceed a vanishing
        penalty. The fitted answers are consistent, so their residuals are zero.
        """
        latent, solved = minima.latent, np.isfinite(minima.losses)
        for number in range(_MAX_ITERATIONS):
            displacement, is_found = self._compute_step(
                latent, batch, responsibilities, tolerance, True, hold=True
            )
            latent, solved, before = latent + displacement, solved & is_found, responsibilities
            energies, responsibilities = self.energy.compute_energy(latent)
            is_unconverged = np.abs(responsibilities - before).max(axis=1) > 30 * tolerance
            if number and not (is_unconverged & solved).any():
                break
        return Minima(latent, np.where(solved & ~is_unconverged, minima.losses, np.inf), energies)

    def compute_losses(self, latent: Floats, batch: Batch) -> Floats:
        """The sum of the terms."""
        pairs = zip(self.terms, self._compute_predictors(latent), strict=True)
        total = sum((term.compute_value(z, batch) for term, z in pairs), np.zeros(len(batch)))
        return np.where(np.isnan(total), np.inf, total)

    def _compute_predictors(self, latent: Floats) -> list[Floats]:
        """Return each term's linear predictor, for each row of ``latent``."""
        return np.split(self.matrix.dot(latent.T).T + self.offset, self._term_starts, axis=1)

    def _search_step_sizes(self, latent: Floats, step: Floats, batch: Batch) -> Floats:
        """For each problem, the first of 1, 1/2, 1/4, ... that lowers the objective, or zero."""
        before, sizes = self._compute_objective(latent, batch), np.ones(len(batch))
        for halving in range(_MAX_HALVINGS):
            # Near the minimum a full step changes the objective by less than its rounding.
            slack = 0 if halving else 1e-14 * np.abs(before)
            after = self._compute_objective(latent + sizes[:, None] * step, batch)
            if (is_decreasing := after < before + slack).all():
                break
            sizes[~is_decreasing] /= 2
        return np.where(is_decreasing, sizes, 0.0)

    def _build_models(
        self, latent: Floats, batch: Batch, responsibilities: Floats, is_first: bool
    ) -> tuple[Floats, Floats, HingeModel | None]:
        """Return the weights and targets of the squares, and the hinges, about ``latent``."""
        pairs = zip(self.terms, self._compute_predictors(latent), strict=True)
        models = [term.build_convex_model(z, batch, is_first) for term, z in pairs]
        hinges = [model for model in models if isinstance(model, HingeModel)]
        weights, targets = self.energy.build_majorizer(responsibilities)
        prior = weights * batch.penalties[:, None], targets - self.energy.matrix.dot(latent.T).T
        squares = models[: len(models) - len(hinges)]
        weights, targets = map(np.hstack, zip(prior, *squares, strict=True))
        if len(rows := self._link_curvature_rows):
            # Curvatures at one position may cancel; clipping each one would slow convergence.
            net = np.maximum(weights[:, rows] @ self._row_groups, 0)
            weights[:, rows] = net / self._row_groups.sum(axis=0) @ self._row_groups.T
        joined = HingeModel(*map(np.hstack, zip(*hinges, strict=True))) if hinges else None
        return weights, targets, joined

    def _compute_step(
        self,
        latent: Floats,
        batch: Batch,
        responsibilities: Floats,
        tolerance: float,
        is_first: bool,
        hold: bool = False,
    ) -> tuple[Floats, Mask]:
        """Return the step to the minimum of the convex model, and whether it was found.

        With ``hold``, the quadratic terms target their current values.
        """
        weights, targets, hinges = self._build_models(latent, batch, responsibilities, is_first)
        if hold:
            targets[:, len(self.energy.exact) :] = 0
        if hinges is None:
            displacement = self._least_squares.solve(weights, targets)
            return displacement, np.isfinite(displacement).all(axis=1)
        residuals, jacobian, lower, upper, counts = hinges
        row_count = weights.shape[1]

        def solve_step(
            displacement: Floats, hinge_weights: Floats, hinge_targets: Floats
        ) -> tuple[Floats, Floats]:
            remaining = targets - self.rows.dot(displacement.T)[:row_count].T
            increment = self._least_squares.solve(
                np.hstack([weights, hinge_weights * jacobian**2]),
                np.hstack([remaining, hinge_targets / jacobian]),
            )
            return increment, jacobian * self.rows.dot(increment.T)[row_count:].T

        slope_scales = self.loss_scale / self._hinge_scales
        hinge_terms = interior_point.HingeTerms(
            residuals, lower, upper, counts, self._hinge_scales, slope_scales
        )
        sensitivity = (
            self._hinge_scales**2 / np.maximum(batch.penalties, 1e-10 * self.loss_scale)[:, None]
        )
        sensitivity *= 1e-6 if self._least_squares.is_banded else 1  # Givens QR tolerates more
        target_gap = 1e-3 * tolerance * np.minimum(batch.penalties, self.loss_scale)
        displacement, gap = interior_point.minimize_by_interior_point(
            solve_step, hinge_terms, latent.shape[1], sensitivity, target_gap, tolerance / 100
        )
        return displacement, gap <= np.maximum(target_gap, 1e-8 * self.loss_scale)


def _group_equal_rows(rows: sparse.csr_array) -> sparse.csr_array:
    """Rows × groups, with a one where the row belongs. Equal rows form a group."""
    keys = rows @ np.random.default_rng(0).standard_normal(rows.shape[1])
    distinct, labels = np.unique(keys, return_inverse=True)
    return sparse.eye_array(len(distinct), format="csr")[labels]
