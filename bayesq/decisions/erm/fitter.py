"""ERM for one prior, one decision and one set of questions, ready for any answers to them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bayesq.decisions import actions, costs
from bayesq.decisions.decision import BoundDecision
from bayesq.decisions.distance import SumOfSquares
from bayesq.decisions.erm.custom_cost import CustomCostObjective
from bayesq.decisions.erm.energy import Energy, build_energies, fix_prior
from bayesq.decisions.erm.examples import (
    Examples,
    build_loss_terms,
    get_answer_scale,
    get_hinge_parameters,
    scale_functional,
)
from bayesq.decisions.erm.objective import Objective
from bayesq.decisions.erm.scales import PriorMoments, Scales
from bayesq.decisions.erm.terms import Batch, HingeTerm, QuadraticTerm, Term, check_entrywise
from bayesq.decisions.program import Affine, Program
from bayesq.domains import DisjointUnion
from bayesq.errors import IllConditionedError, NotApplicableError, NotPositiveDefiniteError
from bayesq.likelihoods.devices.base import evaluate_parameter
from bayesq.linalg import NullSpace
from bayesq.model.functional import Functional
from bayesq.model.layout import FUNCTION
from bayesq.model.null_space import PriorNullSpace, describe_null_space
from bayesq.posterior.marginals import Marginals
from bayesq.specification import Problem
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Mask

DEFAULT_TOLERANCE = 1e-9
# Fractions of `Scales.penalty` that approximate the limit towards zero. A piecewise
# linear loss reaches that limit at a positive penalty; a smooth one has a proportional error.
_VANISHING_HINGE_PENALTIES, _VANISHING_SQUARED_PENALTIES, _VANISHING_SMOOTH_PENALTIES = (
    (1e-5, 1e-8, 1e-11),
    (1e-14,),
    (1e-10, 1e-7),
)
_COLLINEAR_PENALTIES = (
    1e-17,
    1e-20,
    1e-23,
    1e-26,
)  # for least squares with nearly collinear functionals


class Fits(NamedTuple):
    """A row for each problem: the objective's two parts, and the fitted function's answers."""

    losses: Floats
    energies: Floats
    states: Floats
    fitted: Floats
    decision_predictors: Floats


class Fitter:
    """Everything about a fit but the answers, the examples' weights and the penalty."""

    def __init__(
        self,
        problem: Problem,
        task: BoundDecision,
        examples: Examples,
        y: Floats,
        unknowns: Mapping[str, Any],
    ) -> None:
        self.task, self.examples = task, examples
        self._draws = {name: np.asarray(value)[None] for name, value in unknowns.items()}
        form = problem.prior_form
        self.domain, self.layout, self._bounds = (
            form.domain,
            form.layout,
            form.groups[0].hard_bounds,
        )
        self._prior_models = fix_prior(form, form.hyperparameters.unconstrain_values(unknowns))
        self._gaussian = self._prior_models[0].gaussian
        self.question = scale_functional(
            task.measurement.functional, get_answer_scale(task.measurement, task.loss)
        )
        self.functional = examples.functional
        loss = examples.groups[0][1]
        self.has_hinges = get_hinge_parameters(loss) is not None
        self._prior_moments = PriorMoments(self._gaussian, self.layout)
        self.scales = Scales.from_examples(self._prior_moments, self.functional, loss, y)
        self._identified_masks: set[bytes] = set()

    def fit(self, batch: Batch, tolerance: float = DEFAULT_TOLERANCE, **options: bool) -> Fits:
        """Return each problem's lowest minimum; its loss is infinite if none was found.

        ``options`` are those of `Objective.find_minima`.
        """
        self._check_identifiable(batch.weights > 0)
        best: Fits | None = None
        for objective, maps in zip(self.objectives, self._predictor_maps, strict=True):
            for latent, total, energies in objective.find_minima(batch, tolerance, **options):
                states = objective.energy.basis.dot(latent.T).T + objective.energy.offset
                inputs = (matrix.dot(latent.T).T + offset for matrix, offset in maps)
                fits = Fits(total, energies, states, *inputs)
                best = self._select_better_fits(best or fits, fits, batch.penalties)
        assert best is not None
        return best

    def fit_unpenalized(
        self, y: Floats, weights: Floats, tolerance: float = DEFAULT_TOLERANCE
    ) -> Fits:
        """The limit of `fit` as the penalty vanishes: least loss, and then least energy."""

        def generate_fits(relative_penalties: tuple[float, ...]) -> Iterator[Fits]:
            for relative_penalty in relative_penalties:
                with suppress(IllConditionedError, NotPositiveDefiniteError):
                    yield self.fit(
                        Batch(y, weights, np.full(len(y), relative_penalty * self.scales.penalty)),
                        tolerance,
                        vanishing=True,
                    )

        best: Fits | None = None
        is_least_squares = all(each.is_exact and not each.has_hinges for each in self.objectives)
        relative_penalties = (
            _VANISHING_SQUARED_PENALTIES + _VANISHING_SMOOTH_PENALTIES
            if is_least_squares
            else _VANISHING_SMOOTH_PENALTIES
        )
        for found in generate_fits(
            _VANISHING_HINGE_PENALTIES if self.has_hinges else relative_penalties
        ):
            previous, best = (
                best,
                found if best is None else self._select_better_fits(best, found, None),
            )
            is_converged = np.isfinite(best.losses)
            if self.has_hinges:
                unchanged = previous is not None and best.losses == previous.losses
                is_converged &= unchanged | (best.losses <= self._compute_tie_tolerance(0.0))
            if is_converged.all():
                break
        if best is None:
            raise NotApplicableError(
                "Without a penalty this fit is too ill-conditioned to compute. Give a penalty, or "
                'penalty="cv".'
            )
        for found in generate_fits(
            _COLLINEAR_PENALTIES if is_least_squares and np.isfinite(best.losses).all() else ()
        ):
            # A small decrease would only fit rounding errors.
            gains = found.losses < best.losses - 1e3 * self._compute_tie_tolerance(best.losses)
            if not gains.any():
                break
            best = self._select_better_fits(
                best, found._replace(losses=np.where(gains, found.losses, np.inf)), None
            )
        return best

    def _select_better_fits(self, old: Fits, new: Fits, penalties: Floats | None) -> Fits:
        """For each problem the better fit. Losses that differ by rounding alone count as equal."""
        with np.errstate(invalid="ignore"):
            gain = old.losses - new.losses
        gain = np.where(
            np.abs(gain) <= self._compute_tie_tolerance(np.minimum(old.losses, new.losses)),
            0.0,
            gain,
        )
        if penalties is not None:
            gain = gain + penalties * (old.energies - new.energies - 1e-9)
        better = gain > 0
        return Fits(*(np.where(better, b.T, a.T).T for a, b in zip(old, new, strict=True)))

    def _compute_tie_tolerance(self, loss: Any) -> Any:
        """Return the difference below which two totals near ``loss`` are equal."""
        return 1e-11 * (np.abs(loss) + self.functional.size * self.scales.min_loss)

    @cached_property
    def objectives(self) -> list[Objective]:
        """One for each set of functions that the prior allows, and each alternative of the cost."""
        shared = [*self._build_loss_terms(), *self._build_bound_terms()]
        return [
            self._build_objective(e, [*shared, *cost])
            for e in self._build_energies()
            for cost in self._cost_terms
        ]

    @cached_property
    def _predictor_maps(self) -> list[list[tuple[Matrix, Floats]]]:
        """For each objective, the maps from its latent vector to the data's and the decision's."""
        functionals = self.functional, self.question
        return [
            [self._build_predictor_map(each.energy, r) for r in functionals]
            for each in self.objectives
        ]

    def _build_objective(self, energy: Energy, terms: list[Term]) -> Objective:
        """Return the sum of ``terms`` and a multiple of ``energy``, with any Custom cost."""
        terms = terms + [
            b for term in terms if isinstance(term, HingeTerm) for b in term.build_curvature_terms()
        ]
        mapped_terms = [
            (term, *self._build_predictor_map(energy, term.functional)) for term in terms
        ]
        if self.task.cost is None or isinstance(self.task.cost, costs.L1 | costs.MinimumQuadratic):
            return Objective(energy, mapped_terms, self.scales.loss)
        design, action_map = (
            Affine(matrix.csr, offset)
            for matrix, offset in (
                self._build_predictor_map(energy, r) for r in (self.functional, self.question)
            )
        )
        loss, weights = self.examples.groups[0][1], self.examples.weights
        answers, limits = Marginals.from_draws(weights[None]), self.task.actions.limits
        program = Program(loss, answers, weights, design, action_map, self.task.cost, **limits)
        return CustomCostObjective(energy, mapped_terms, self.scales.loss, program)

    @property
    def keeps_class(self) -> bool:
        """Whether the fit itself lies in the decision's function class."""
        return self._columns is not None or self._class_constraints is not None

    @cached_property
    def _columns(self) -> Floats | None:
        """The function class on the nodes, if it is a class of whole functions."""
        space, functional = self.task.actions, self.question
        is_of_one_function = set(functional.terms) == {FUNCTION} and not isinstance(
            self.domain, DisjointUnion
        )
        if not (isinstance(space, actions.LinearFunctionClass) and is_of_one_function):
            return None
        is_nodes = functional.labels.is_whole_domain and functional.labels.is_pointwise
        by_question = isinstance(space, actions.Basis) and len(space.columns) == functional.size
        if not functional.is_linear or (by_question and not is_nodes):
            return None
        columns = space.evaluate_columns(self.domain)
        if np.linalg.matrix_rank(columns / np.abs(columns).max(axis=0).clip(1e-300)) < len(
            columns.T
        ):
            if isinstance(space, actions.Polynomial) and len(columns) <= len(columns.T):
                return None  # every function on these nodes is such a polynomial
            raise NotApplicableError("The columns of the actions depend on each other; drop some.")
        return columns

    @cached_property
    def _class_constraints(self) -> Functional | None:
        """A question that is zero on a class which concerns the action alone."""
        space = self.task.actions
        if self._columns is not None or not (
            isinstance(space, actions.LinearFunctionClass) and self.question.is_linear
        ):
            return None
        columns, offset = space.build_design(self.question, self.domain)
        span = NullSpace.from_basis(columns)
        others = np.setdiff1d(np.arange(self.question.size), span.anchors)
        constraints = PriorNullSpace(span).annihilator[others]
        return self.question.apply_matrix(
            constraints, -constraints @ (offset * np.ones(self.question.size))
        )

    def _build_energies(self) -> list[Energy]:
        """Return the prior's energies, restricted to the decision's function class."""
        functionals = [self.functional, self.question, *(each.functional for each in self._bounds)]
        sources = {source for functional in functionals for source in functional.terms}
        whole_state = any(source != FUNCTION and source in self.layout for source in sources)
        direct = self._columns is not None
        energies = build_energies(self._prior_models, whole_state=whole_state, direct=direct)
        if self._columns is not None:
            if whole_state or not all(energy.direct for energy in energies):
                raise NotApplicableError(
                    "The prior allows only some functions, or the data ask about its parts, so a "
                    "function of the actions' class has no energy. Use prior=None for ERM."
                )
            return [energy.restrict_to_span(self._columns) for energy in energies]
        if (constraints := self._class_constraints) is None or not constraints.size:
            return energies
        return [
            e.add_constraints(self._build_state_matrix(e, constraints), -constraints.offset)
            for e in energies
        ]

    def _build_state_matrix(self, energy: Energy, functional: Functional) -> Matrix:
        """Return the functional's matrix on the state of ``energy``."""
        return functional.build_matrix(self.layout).shift_columns(0, len(energy.offset))

    def _build_predictor_map(self, energy: Energy, functional: Functional) -> tuple[Matrix, Floats]:
        """The functional's linear part, on the latent vector."""
        space = self.task.actions
        if self._columns is not None and functional.labels.is_pointwise:
            # A polynomial is its own interpolation between the nodes.
            assert isinstance(space, actions.LinearFunctionClass)
            columns = Matrix.from_numeric(
                space.evaluate_columns(self.domain, functional.labels.positions)
            )
            return columns.shift_columns(0, energy.basis.shape[1]), functional.offset
        matrix = self._build_state_matrix(energy, functional)
        return matrix @ energy.basis, matrix.dot(energy.offset) + functional.offset

    def _build_loss_terms(self) -> Iterator[Term]:
        """Yield the terms of the loss for each group of examples."""
        start = 0
        for functional, loss in self.examples.groups:
            span, start = slice(start, start + functional.size), start + functional.size
            yield from build_loss_terms(functional, loss, span, self.scales[:3])

    def _build_scaled_term(self, kind: type[Term], functional: Functional, *arguments: Any) -> Term:
        """A term without examples, on the scale that the prior gives its question."""
        if not functional.is_linear:
            return kind(functional, 1.0, self.scales.answer, None, *arguments)
        sd, data_sd = map(self._prior_moments.compute_sd, (functional, self.functional))
        scale = self.scales.predictor * (sd / data_sd if sd and data_sd else 1.0)
        return kind(functional, scale, scale, None, *arguments)

    def _build_bound_terms(self) -> Iterator[Term]:
        """Yield the prior's and the actions' bounds, as hinges with an infinite slope."""
        sides: list[tuple[Any, ...]] = [
            (
                b.functional,
                *(evaluate_parameter(x, self._draws).ravel() for x in (b.lower, b.upper)),
            )
            for b in self._bounds
        ]
        if self.question.is_linear:
            limits = self.task.actions.limits
            sides.append((self.question, limits.get("lower", -np.inf), limits.get("upper", np.inf)))
            if "total" in limits:
                total = self.question.apply_matrix(
                    sparse.csr_array(np.ones((1, self.question.size)))
                )
                sides.append((total, -np.inf, limits["total"]))
        for functional, lower, upper in sides:
            for bound, slopes in ((lower, (-np.inf, 0.0)), (upper, (0.0, np.inf))):
                knots = bound * np.ones(functional.size)
                if len(finite := np.flatnonzero(np.isfinite(knots))):
                    yield self._build_scaled_term(
                        HingeTerm, functional.select_entries(finite), *slopes, knots[finite]
                    )

    @cached_property
    def _cost_terms(self) -> list[list[Term]]:
        """The terms of the cost, with a list for each of its components."""
        cost, count = self.task.cost, self.examples.weights.sum()
        if cost is None:
            return [[]]
        if isinstance(cost, costs.L1):
            check_entrywise(self.question, "the question that the cost concerns")
            weights = count * cost.weight * np.ones(self.question.size)
            if not len(used := np.flatnonzero(weights)):
                return [[]]
            functional = self.question if weights.all() else self.question.select_entries(used)
            return [
                [self._build_scaled_term(HingeTerm, functional, -weights[used], weights[used], 0.0)]
            ]
        if isinstance(cost, costs.MinimumQuadratic) and self.question.is_linear:
            return [[self._build_quadratic_term(each, count)] for each in cost.components]
        is_linear = self.question.is_linear and self.functional.is_linear
        has_one_loss = len({id(loss) for _, loss in self.examples.groups}) == 1
        if not (is_linear and has_one_loss) or self._bounds:
            raise NotApplicableError(
                "ERM takes Distance only on a linear question, and a Custom cost only where all "
                "questions are linear and the prior has no bounds."
            )
        return [[]]

    def _build_quadratic_term(self, squares: SumOfSquares, count: float) -> Term:
        """Return ``count`` times ``squares`` of the decision's answers."""
        functional = self.question.apply_matrix(sparse.csr_array(squares.matrix), -squares.target)
        length = np.sqrt(self.scales.loss / count)
        return QuadraticTerm(functional, length, length, None, count, count * squares.constant)

    def _check_identifiable(self, has_weight: Mask) -> None:
        """Raise unless the prior and the examples of positive weight identify the fit."""
        gaussian = self._gaussian
        if not (null_space := gaussian.null_space).size:
            return
        if self._columns is not None:
            null_space = PriorNullSpace(NullSpace.from_basis(self._columns)).restrict_by_rows(
                null_space.annihilator
            )
        fixed = [*(term.functional for term in self._cost_terms[0]), self._class_constraints]
        for functional in filter(None, fixed):
            null_space = null_space.restrict_by_rows(
                functional.build_matrix(self.layout).csr @ gaussian.null_state_map
            )
        rows = self.functional.build_matrix(self.layout).csr @ gaussian.null_state_map
        for mask in has_weight:
            if (key := mask.tobytes()) in self._identified_masks:
                continue
            if (free := null_space.restrict_by_rows(rows[np.flatnonzero(mask)])).size:
                whose = "the data" if mask.all() else "the data left in a fold, or with weight,"
                raise NotApplicableError(
                    f"The prior leaves {describe_null_space(free, self.domain)} free, and "
                    f"{whose} do not identify it. Add readings, or use a proper concept such as "
                    "matern(...)."
                )
            self._identified_masks.add(key)

    def apply_link(self, functional: Functional, inputs: Floats) -> Floats:
        """The answers to one of its two functionals, from their linear part in `Fits`."""
        return functional.evaluate_link(inputs, self._draws)
