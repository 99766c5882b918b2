"""The repeats of a study: simulate data from a truth and score each method against it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Self

import numpy as np

from bayesq.analysis import repeating
from bayesq.analysis.generalization.gap import GAP_COLUMNS, erm_gap
from bayesq.analysis.methods import Outcome
from bayesq.analysis.shared_posterior import SharedPosterior, add_remaining_outcomes
from bayesq.analysis.truths import Truth, TruthBatch
from bayesq.decisions import Decision
from bayesq.decisions.decision import BoundDecision
from bayesq.decisions.erm.learner import Fit
from bayesq.decisions.program import Program
from bayesq.decisions.scoring import score_actions
from bayesq.errors import BayesqError
from bayesq.inference.simulation import simulate_data
from bayesq.model.factors import Observations, flatten_factors
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.posterior.marginals import Marginals
from bayesq.posterior.observations import draw_replicates
from bayesq.specification import Problem
from bayesq.specification.replacement import replace_observations
from bayesq.symbolic.hyperparameters import draw_unknowns
from bayesq.symbolic.unknowns import find_unknowns
from bayesq.validation import Floats

type DataSets = tuple[Truth, list[tuple[int, Problem]]]
type Simulator = Callable[[Truth, np.random.Generator], DataSets]


@dataclass(frozen=True, eq=False)
class DesignSimulator:
    """Redraws the observations of ``design``, which repeats calls of ``observed_lengths``."""

    design: Problem
    sizes: tuple[int, ...] | None
    observed_lengths: tuple[int, ...]

    @property
    def observed_size(self) -> int:
        """The number of observations before the repetition."""
        return sum(self.observed_lengths)

    def __call__(self, truth: Truth, rng: np.random.Generator) -> DataSets:
        """Return the truth with all hyperparameters, and a problem for each size."""
        truth = self._draw_likelihood_hyperparameters(truth, rng)
        full = simulate_data(self.design, truth.to_states(truth.layout, {}), truth.layout, rng)
        if self.sizes is None:
            size = sum(len(_get_first_observations(factor).y) for factor in full.data_factors)
            return truth, [(size, full)]
        pairs = list(zip(full.answers, self._draw_observation_order(rng), strict=True))
        return truth, [
            (size, replace_observations(full, [np.where(r < size, a.y, np.nan) for a, r in pairs]))
            for size in self.sizes
        ]

    def draw_observations(self, truth: Truth, rng: np.random.Generator) -> list[Floats]:
        """Return new values for each ``observed`` call, without building a problem."""
        states = truth.to_states(truth.layout, {})
        return [y[0] for y in draw_replicates(self.design.answers, states, truth.layout, rng)]

    def _draw_likelihood_hyperparameters(self, truth: Truth, rng: np.random.Generator) -> Truth:
        """Complete ``truth`` with prior draws of the likelihood's hyperparameters."""
        if not self.design.form.unknowns:
            return truth
        needed = find_unknowns(e for factor in self.design.data_factors for e in factor.expressions)
        drawn = draw_unknowns(needed, truth.to_states(truth.layout, {}).hyperparameters, 1, rng)
        unknowns = {name: values[0] for name, values in drawn.items()}
        return replace(truth, unknowns={**truth.unknowns, **unknowns})

    def _draw_observation_order(self, rng: np.random.Generator) -> list[np.ndarray]:
        """For each ``observed`` call, return the rank of each observation in a random order."""
        if not self.observed_size:
            return [np.zeros(0) for _ in self.design.answers]
        lengths = [len(answers.y) for answers in self.design.answers]
        cycle_count = sum(lengths) // self.observed_size
        orders = rng.permuted(np.tile(np.arange(self.observed_size), (cycle_count, 1)), axis=1)
        orders += self.observed_size * np.arange(cycle_count)[:, None]
        parts = np.split(orders, np.cumsum(self.observed_lengths)[:-1], axis=1)
        return np.split(np.concatenate(parts, axis=None), np.cumsum(lengths)[:-1])


@dataclass(frozen=True, eq=False)
class StudyWorker:
    """Evaluates the methods on the data sets that ``simulator`` draws from each truth."""

    simulator: Simulator
    decision: Decision
    methods: tuple[str, ...]
    ci_prob: float
    entropy: int
    gap_options: Mapping[str, Any] | None
    shared_posterior: SharedPosterior | None = None

    def attach_shared_posterior(self, first: Truth) -> Self:
        """Attach the posterior of the first repeat, if `SharedPosterior` applies."""
        simulator, decision = self.simulator, self.decision
        if not (
            isinstance(simulator, DesignSimulator)
            and simulator.sizes in (None, (simulator.observed_size,))
            and self.gap_options is None
            and SharedPosterior.is_applicable(simulator.design, decision)
        ):
            return self
        ys = simulator.draw_observations(first, self._create_rng(0))
        shared = SharedPosterior.from_data_set(simulator.design, decision, ys)
        return replace(self, shared_posterior=shared)

    def __call__(self, truths: TruthBatch) -> list[repeating.Row]:
        if self.shared_posterior is not None:
            return list(self._run_shared_repeats(truths, self.shared_posterior))
        rows = []
        for index, drawn in truths:
            truth, problems = self.simulator(drawn, self._create_rng(index))
            for size, problem in problems:
                rng = self._create_rng(index, size + 1)
                rows += self._evaluate_data_set((index, size), problem, truth, rng)
        return rows

    def _create_rng(self, *key: int) -> np.random.Generator:
        """Return the generator of one repeat, or of one size in it."""
        return np.random.default_rng([self.entropy, *key])

    def _run_shared_repeats(
        self, truths: TruthBatch, shared_posterior: SharedPosterior
    ) -> Iterator[repeating.Row]:
        """Yield the same rows as `_evaluate_data_set`, from the shared posterior."""
        simulator = self.simulator
        assert isinstance(simulator, DesignSimulator)
        task = self.decision.bind_domain(simulator.design.domain, {})
        future, rngs = task.measurement, {index: self._create_rng(index) for index, _ in truths}
        assert future.noise is not None
        data_sets = [simulator.draw_observations(truth, rngs[index]) for index, truth in truths]
        exact = future.functional.evaluate_states(truths.states, truths.layout)
        shared = shared_posterior.compute_outcomes(task, self.methods, data_sets)
        for (index, rng), ys, results, z in zip(
            rngs.items(), data_sets, shared, exact, strict=True
        ):
            outcomes, distributions = add_remaining_outcomes(
                results, simulator.design, ys, self.decision, self.methods, rng
            )
            true_answers = Marginals.from_draws(z[None]).add_noise(future.noise)
            risk = Program(task.loss, true_answers, task.weights, cost=task.cost)
            risks = {n: risk(o.action.values) for n, o in outcomes.items() if o.action is not None}
            coverages = self._compute_coverages(distributions, true_answers, task)
            key = index, simulator.observed_size
            yield from repeating.build_result_rows(key, outcomes, risks, coverages)

    def _compute_coverages(
        self,
        distributions: dict[str, MarginalDistribution],
        true_posterior: MarginalDistribution,
        task: BoundDecision,
    ) -> dict[str, float]:
        """Return the true probability of each distribution's interval, averaged over entries."""
        coverages = {}
        for name, distribution in distributions.items():
            low, high = repeating.compute_interval(distribution, self.ci_prob)
            inside = true_posterior.cdf(high) - true_posterior.cdf(np.nextafter(low, -np.inf))
            coverages[name] = float(inside @ task.weights / task.weights.sum())
        return coverages

    def _evaluate_data_set(
        self, key: repeating.Row, problem: Problem, truth: Truth, rng: np.random.Generator
    ) -> list[repeating.Row]:
        """Return the rows of all methods on ``problem``, scored against ``truth``."""
        outcomes = repeating.run_methods(problem, self.decision, self.methods, rng)
        actions = {name: each.action for name, each in outcomes.items() if each.action is not None}
        beliefs = {name: each.belief for name, each in outcomes.items() if each.belief is not None}
        is_incomplete = len(truth.unknowns) < len(problem.form.unknowns) and beliefs
        true_posterior = truth.to_belief(
            problem, next(iter(beliefs.values())).unknowns if is_incomplete else {}
        )
        try:
            risks = score_actions(true_posterior, self.decision, actions, rng).values
            task = self.decision.bind_domain(problem.domain, true_posterior.unknowns)
            distributions = repeating.build_predictives(outcomes, task.measurement)
            coverages = self._compute_coverages(
                distributions, true_posterior.build_predictive(task.measurement).marginals, task
            )
        except BayesqError as error:
            outcomes = {
                n: Outcome(None, reason=o.reason or str(error)) for n, o in outcomes.items()
            }
            risks, coverages = {}, {}
        rows = repeating.build_result_rows(key, outcomes, risks, coverages)
        if self.gap_options is None:
            return rows
        gaps = [
            self._estimate_gap(problem, each, self.gap_options, rng) for each in outcomes.values()
        ]
        return [row + gap for row, gap in zip(rows, gaps, strict=True)]

    def _estimate_gap(
        self,
        problem: Problem,
        outcome: Outcome,
        options: Mapping[str, Any],
        rng: np.random.Generator,
    ) -> repeating.Row:
        """The `GAP_COLUMNS` of an ERM outcome; NaN for other methods and failed bootstraps."""
        if isinstance(fit := outcome.action, Fit):
            with suppress(BayesqError):
                gap = erm_gap(problem, self.decision, fit.penalty, random_seed=rng, **options)
                return attrgetter(*GAP_COLUMNS)(gap)
        return (np.nan,) * len(GAP_COLUMNS)


def _get_first_observations(factor: Any) -> Observations:
    """The branches of a simulable OR share their observations, so the first represents all."""
    return next(each for each in flatten_factors([factor]) if isinstance(each, Observations))
