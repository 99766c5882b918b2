"""Ranking candidate measurements by expected gain (Lindley 1956 for the information gain)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayesq.analysis.experimental_design.candidates import Candidates, JointMeasurement
from bayesq.analysis.experimental_design.conditional_gains import ConditionalGains
from bayesq.analysis.experimental_design.gaussian_gains import GaussianGains, is_gaussian
from bayesq.analysis.experimental_design.nested_gains import NestedGains
from bayesq.analysis.experimental_design.utility import DesignUtility
from bayesq.decisions import Decision
from bayesq.decisions.bayes_action import bind_decision
from bayesq.errors import SizeLimitError
from bayesq.inference.full_posterior import sample
from bayesq.posterior.belief import Belief
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.gaussian_mixture import GaussianMixturePosterior
from bayesq.specification import Problem
from bayesq.validation import Indices, Seed, as_count, create_generator, require_type

MIN_DRAWS, MAX_DRAWS = 250, 16_000  # in each of four chains
MAX_DRAWN_CANDIDATES = 5_000  # that need Monte Carlo


def next_question(
    problem: Problem,
    candidates: Any,
    decision: Decision | None = None,
    *,
    noise: Any = None,
    device: Any = None,
    about: str = "everything",
    batch: int | None = None,
    draws: int = 1000,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Rank questions by what their answers are expected to gain, best first.

    Under a decision, ``gain = min risk - E min risk(· | answer)``. Without one it is the mutual
    information between the answer and what is unknown, in nats.

    Parameters
    ----------
    problem : Problem
    candidates : Question or dict
        A question whose entries compete, or a dict of questions, each asked as a whole.
    decision : Decision, optional
    noise, device
        How the candidates would be read; give one of them. For a dict of candidates either may
        be a dict by name, and the other then serves the remaining names.
    about : {"everything", "alternative"}
        What the information is about: all that is unknown, or only which alternative holds.
    batch : int, optional
        Choose this many different candidates, to be asked together. Each row is the one that adds
        most to those above it, and ``gain`` is what it adds.
    draws : int
        In each of four chains, where there is no closed form; raised if the answers need more.

    Returns
    -------
    DataFrame
        By name or position: ``gain``, its Monte Carlo error ``gain_se``, and the ``method``.

    Examples
    --------
    >>> data = bq.value(0).observed(1, noise=0.1)
    >>> problem = bq.Problem(bq.Grid(x=range(5)), bq.matern(1, 3), data)
    >>> guess = bq.Decision(bq.value(), bq.losses.Squared(), noise=0)
    >>> bq.next_question(problem, bq.value(), guess, noise=0.1)["gain"].round(2).head(2).to_dict()
    {3: 0.39, 4: 0.35}
    """
    require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
    candidate_set = Candidates.from_arguments(candidates, problem, decision, noise, device)
    problem = candidate_set.problem
    check_objective(problem, decision, about)
    if batch is not None and as_count(batch, "batch") > len(candidate_set):
        raise ValueError(f"batch is {batch}, but there are only {len(candidate_set)} candidates.")
    rng, is_about_component = create_generator(random_seed), about == "alternative"
    belief = sample(problem, validate_draws(draws), random_seed=rng, progressbar=progressbar)
    estimator = UtilityEstimator(
        belief, candidate_set, decision, is_about_component, int(rng.integers(2**63)), progressbar
    )
    if batch is None:
        table = estimator.compute_gains(np.arange(len(candidate_set)))
        table = table.sort_values("gain", ascending=False, kind="stable")
    else:
        table = estimator.select_batch(int(batch))
    table.index = candidate_set.names[table.index]
    table.attrs["unit"] = "nats" if decision is None else "risk"
    return table


def validate_draws(draws: Any) -> int:
    """Return ``draws`` as a count within the limits."""
    if (count := as_count(draws, "draws", minimum=MIN_DRAWS)) > MAX_DRAWS:
        raise ValueError(f"draws must be at most {MAX_DRAWS:,}, not {count:,}.")
    return count


def check_objective(problem: Problem, decision: Decision | None, about: str) -> None:
    """Raise unless ``decision`` and ``about`` define a gain for this problem."""
    if about not in ("everything", "alternative"):
        raise ValueError(f'about must be "everything" or "alternative", not {about!r}.')
    if decision is not None:
        require_type(decision, Decision, "decision", "bq.Decision(question, loss, noise=0)")
    if about == "alternative" and decision is not None:
        raise ValueError('about="alternative" is for information; leave out the decision.')
    if about == "alternative" and problem.form.size == 1:
        raise ValueError('about="alternative" needs a prior with an OR, such as bq.either(...).')


@dataclass(frozen=True, eq=False)
class UtilityEstimator:
    """Estimates gains under one belief by the most accurate applicable algorithm."""

    belief: Belief
    candidates: Candidates
    decision: Decision | None
    is_about_component: bool
    seed: int
    progressbar: bool = False

    def compute_gains(self, indices: Indices, selected: Sequence[int] = ()) -> pd.DataFrame:
        """Return the gain of each candidate in ``indices``, jointly with those ``selected``."""
        table = (
            self._compute_scalar_gains(indices)
            if self._gaussian and not selected
            else _build_table([], [])
        )
        remaining = np.setdiff1d(indices, table.index)
        if len(remaining) > MAX_DRAWN_CANDIDATES:
            raise SizeLimitError(
                f"{len(remaining):,} candidates would each need Monte Carlo; the limit is "
                f"{MAX_DRAWN_CANDIDATES:,}. Pass fewer, such as every tenth node."
            )
        chosen = tuple(map(self.candidates.get_measurement, selected))
        rows = [
            self._compute_joint_gain((*chosen, self.candidates.get_measurement(n)))
            for n in remaining
        ]
        return pd.concat(
            [each for each in (table, _build_table(rows, remaining)) if len(each)]
        ).loc[indices]

    def select_batch(self, count: int) -> pd.DataFrame:
        """Greedily select ``count`` candidates by their marginal gain."""
        estimator, remaining, total = self, np.arange(len(self.candidates)), Estimate(0.0)
        is_closed_form = self._is_closed_form and all(
            map(self._has_gaussian_gain, self.candidates.measurements)
        )
        chosen: list[int] = []
        rows = []
        for _ in range(count):
            if is_closed_form and chosen:
                estimator = estimator._condition_on_candidate(chosen[-1])
            table = estimator.compute_gains(remaining, () if is_closed_form else chosen)
            chosen.append(best := int(table["gain"].idxmax()))
            gain, se, method = table.loc[best]
            rows.append((gain - total.value, np.hypot(se, total.se), method))
            remaining, total = (
                remaining[remaining != best],
                total if is_closed_form else Estimate(gain, se),
            )
        return _build_table(rows, chosen)

    @cached_property
    def _utility(self) -> DesignUtility | None:
        """The decision bound to the belief, if there is one."""
        if self.decision is None:
            return None
        return DesignUtility(self.decision, bind_decision(self.belief, self.decision))

    @cached_property
    def _gaussian(self) -> GaussianGains | ConditionalGains | None:
        """The estimator for linear Gaussian measurements, if the belief admits one."""
        utility = self._utility
        is_linear_gaussian = not utility or (
            is_gaussian(utility.task.measurement) and not utility.task.risk
        )
        belief: Any = self.belief
        if is_linear_gaussian and isinstance(belief.posterior, GaussianMixturePosterior):
            return GaussianGains(belief, utility, self.is_about_component, self.seed)
        if (
            is_linear_gaussian
            and ConditionalGains.is_applicable(belief)
            and (not utility or utility.has_closed_form)
        ):
            return ConditionalGains(belief, utility, self.is_about_component, self.seed)
        return None

    @property
    def _is_closed_form(self) -> bool:
        """Whether the Gaussian estimator has a closed form."""
        return self._gaussian is not None and self._gaussian.is_closed_form

    @cached_property
    def _nested(self) -> NestedGains:
        """The nested Monte Carlo estimator."""
        return NestedGains(self.belief, self._utility, self.is_about_component, self.seed)

    @cached_property
    def _with_more_draws(self) -> UtilityEstimator:
        """This estimator on a larger posterior sample."""
        draws = min(4 * self.belief.shape[1], MAX_DRAWS)
        belief = sample(
            self.belief.problem, draws, random_seed=self.seed, progressbar=self.progressbar
        )
        return replace(self, belief=belief)

    def _has_gaussian_gain(self, measurement: Any) -> bool:
        """Whether the Gaussian estimator supports ``measurement``."""
        future = self._utility.task.measurement.functional.terms if self._utility else {}
        shared = (
            measurement.functional.terms.keys()
            & future.keys() - self.belief.posterior.layout.keys()
        )
        if any(source.kind == "noise" for source in shared):
            raise ValueError(
                "A candidate reads the very .noisy(...) readings that the decision is about; give "
                "it readings of its own."
            )
        return self._gaussian is not None and is_gaussian(measurement)

    def _compute_scalar_gains(self, indices: Indices) -> pd.DataFrame:
        """Return the gains of all scalar candidates that the Gaussian estimator supports."""
        candidate_set, measurements = self.candidates, []
        if not candidate_set.is_per_entry:
            each = candidate_set.measurements
            indices = indices[
                [each[n].size == 1 and self._has_gaussian_gain(each[n]) for n in indices]
            ]
            measurements = [each[n] for n in indices]
        elif self._has_gaussian_gain(candidate_set.measurements[0]):
            measurements = [candidate_set.measurements[0].select_entries(indices)]
        if not (measurements and self._gaussian):
            return _build_table([], [])
        method = "closed form" if self._is_closed_form else "quadrature"
        method = method if isinstance(self._gaussian, GaussianGains) else "Monte Carlo"
        gains, errors = self._gaussian.compute_entry_gains(tuple(measurements))
        return pd.DataFrame({"gain": gains, "gain_se": errors, "method": method}, index=indices)

    def _compute_joint_gain(self, measurements: JointMeasurement) -> tuple[float, float, str]:
        """Return the gain of measurements that are taken together."""
        if all(map(self._has_gaussian_gain, measurements)) and self._gaussian:
            method = "closed form" if self._is_closed_form else "Monte Carlo"
            return *self._gaussian.compute_joint_gain(measurements), method
        if (gain := self._nested.compute_joint_gain(measurements)) is not None:
            return *gain, "nested Monte Carlo"
        if self.belief.shape[1] >= MAX_DRAWS:
            raise SizeLimitError(
                f"{sum(each.size for each in measurements)} joint observations are too precise for "
                f"nested Monte Carlo on {MAX_DRAWS:,} draws per chain. Rank single observations, "
                "and make them one at a time."
            )
        return self._with_more_draws._compute_joint_gain(measurements)

    def _condition_on_candidate(self, index: int) -> UtilityEstimator:
        """Condition on candidate ``index``. Closed-form gains are independent of its value."""
        expected = self.belief.posterior.compute_mean(
            self.candidates.get_measurement(index).functional
        )
        problem = self.belief.problem.observe(self.candidates.build_observation(index, expected))
        return replace(self, belief=sample(problem, random_seed=self.seed))


def _build_table(rows: list[Any], indices: Any) -> pd.DataFrame:
    """Return the gains, their errors and their methods as a table."""
    return pd.DataFrame(rows, columns=["gain", "gain_se", "method"], index=indices)
