"""Information as the mean divergence of posterior from prior, over simulated data sets."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from bayesq.analysis.generalization.gaussian_information import (
    HERMITE_NODE_COUNT,
    LeaveOneOutDowndate,
    NormalMixtures,
    iterate_leave_one_out,
)
from bayesq.analysis.linear_moments import LinearMoments
from bayesq.errors import SizeLimitError
from bayesq.inference.full_posterior import sample
from bayesq.inference.prior import sample_prior
from bayesq.inference.simulation import simulate_data
from bayesq.model.functional import Functional
from bayesq.posterior.belief import Belief
from bayesq.posterior.importance_weights import compute_relative_ess
from bayesq.specification import Problem
from bayesq.validation import Floats

MAX_TERMS = 5_000_000_000  # of the quadratures for a mixture, over all repeats

_EXACT_REPEATS, _SAMPLED_REPEATS = 200, 20  # the defaults that `learnable` documents
_HISTOGRAM_ERROR = 0.01  # nats; the allowance for discretizing into 18 bins
_EDGES, _KNOTS = special.ndtr(np.linspace(-2.6, 2.6, 17)), special.ndtr(np.linspace(-4, 4, 41))
_MIN_RELATIVE_ESS = 0.3  # of 4,000 draws; leaves several effective draws in a tail bin


@dataclass(frozen=True, eq=False)
class InformationSimulation:
    """The posteriors of ``repeats`` data sets, each drawn from the prior."""

    problem: Problem
    functional: Functional
    repeats: int | None
    seed: int

    def estimate_information(self) -> tuple[Floats, Floats]:
        """For each entry, the mean and its standard error."""
        if self._is_exact:
            self._check_term_count(1)
            prior = NormalMixtures.from_belief(self._prior, self.functional, self._floor)
            terms = [
                self._build_marginals(belief).compute_kl_divergence(prior)[0]
                for belief in self._simulate_posteriors()
            ]
        else:
            before = self._prior.posterior.draw_functional(self.functional).x
            terms = [
                _estimate_kl_divergences(b.posterior.draw_functional(self.functional).x, before)
                for b in self._simulate_posteriors()
            ]
        with np.errstate(invalid="ignore"):
            se = np.nan_to_num(np.std(terms, axis=0, ddof=1)) / np.sqrt(len(terms))
        return np.mean(terms, axis=0), se if self._is_exact else np.hypot(se, _HISTOGRAM_ERROR)

    def estimate_conditional_information(self) -> Floats:
        """Answers × entries: what each answer adds to all the others."""
        if self._is_exact:
            self._check_term_count(sum(len(answers.y) for answers in self.problem.answers))
        each = map(
            self._compute_leave_one_out_divergences
            if self._is_exact
            else self._estimate_leave_one_out_divergences,
            self._simulate_posteriors(),
        )
        return sum(each, np.zeros(1)) / self._repeat_count

    @property
    def _is_exact(self) -> bool:
        """Whether the marginals are mixtures of normals in closed form."""
        return self.problem.form.is_gaussian and self.functional.is_linear

    @property
    def _repeat_count(self) -> int:
        """The number of simulated data sets."""
        return self.repeats or (
            _EXACT_REPEATS if self.problem.form.is_gaussian else _SAMPLED_REPEATS
        )

    @cached_property
    def _prior(self) -> Any:
        """The prior as a belief."""
        return sample_prior(self.problem, 2000, random_seed=self.seed, progressbar=False)

    @cached_property
    def _floor(self) -> Floats:
        """The variance below which an entry counts as known exactly."""
        moments = LinearMoments.from_functional(
            self._prior.posterior.groups, self.functional, self._prior.posterior.layout
        )
        return (100 * moments.rounding_error) ** 2

    def _check_term_count(self, answers: int) -> None:
        """Raise if the quadratures exceed `MAX_TERMS`."""
        alternatives = self.problem.form.size
        if (
            self._repeat_count
            * answers
            * self.functional.size
            * HERMITE_NODE_COUNT
            * alternatives**2
            > MAX_TERMS
        ):
            raise SizeLimitError(
                f"{self._repeat_count:,} repeats for {self.functional.size:,} entries and "
                f"{alternatives:,} alternatives need over {MAX_TERMS:,} terms. Ask about fewer "
                "entries, or lower repeats."
            )

    def _simulate_posteriors(self) -> Iterator[Belief]:
        """Yield the posterior of each simulated data set."""
        rng, prior = np.random.default_rng([self.seed, 1]), self._prior
        for block in prior.posterior.iterate_draws(self._repeat_count, rng):
            for draw in range(len(block)):
                yield _sample_posterior(
                    simulate_data(
                        self.problem, block.select_rows([draw]), prior.posterior.layout, rng
                    ),
                    rng,
                )

    def _build_marginals(self, belief: Any) -> NormalMixtures:
        """Return the belief's marginals of the functional."""
        return NormalMixtures.from_belief(belief, self.functional, self._floor)

    def _compute_leave_one_out_divergences(self, belief: Any) -> Floats:
        """Return the divergence from the posterior without each observation."""
        moments, distribution = (
            LinearMoments.from_functional(
                belief.posterior.groups, self.functional, belief.posterior.layout
            ),
            self._build_marginals(belief),
        )
        downdate = LeaveOneOutDowndate.from_posterior(belief.problem, moments)
        divergences = distribution.compute_kl_divergence(
            downdate.compute_distributions(belief, distribution)
        )
        for index, others in iterate_leave_one_out(belief.problem, downdate.needs_refit):
            divergences[index] = distribution.compute_kl_divergence(
                self._build_marginals(sample(others))
            )[0]
        return divergences

    def _estimate_leave_one_out_divergences(self, belief: Belief) -> Floats:
        """Leave out each observation by importance weights, or by a refit if their ESS is low."""
        after, logs = (
            belief.posterior.draw_functional(self.functional).x,
            -_compute_log_likelihoods(belief),
        )
        is_reweightable = np.array(
            [np.isfinite(w).all() and compute_relative_ess(w) > _MIN_RELATIVE_ESS for w in logs]
        )
        divergences, weights = (
            np.empty((len(logs), after.shape[1])),
            special.softmax(logs[is_reweightable], axis=1),
        )
        for entry, draws in enumerate(after.T):
            bins = np.searchsorted(np.quantile(draws, _EDGES), draws)
            membership = bins[:, None] == np.unique(bins)
            divergences[is_reweightable, entry] = special.rel_entr(
                membership.mean(axis=0), weights @ membership
            ).sum(1)
        rng = belief.posterior.create_rng("refits")
        for index, others in iterate_leave_one_out(belief.problem, ~is_reweightable):
            fit = _sample_posterior(others, rng) if len(logs) > 1 else self._prior
            divergences[index] = _estimate_kl_divergences(
                after, fit.posterior.draw_functional(self.functional).x
            )
        return np.maximum(divergences, 0)


def _sample_posterior(problem: Problem, rng: np.random.Generator) -> Belief:
    """Sample without a progress bar."""
    return sample(problem, random_seed=rng, progressbar=False)


def _compute_log_likelihoods(belief: Belief) -> Floats:
    """Answers × draws; NaN for an exact answer."""
    logs = []
    for answers in belief.problem.answers:
        logs.append(own := np.full((len(answers.y), np.prod(belief.shape)), np.nan))
        if (noisy := answers.noisy) is not None:
            states = belief.posterior.draw_functional(noisy.predictor)
            terms = noisy.tempered.compute_log_density(states.x, noisy.y, states.hyperparameters)
            own[~answers.is_exact] = noisy.power * terms.T
    return np.concatenate(logs)


def _estimate_kl_divergences(after: Floats, before: Floats) -> Floats:
    """Of each column of draws from the same column ``before``."""
    return np.array(
        [
            _estimate_histogram_divergence(new, old)
            for new, old in zip(after.T, before.T, strict=True)
        ]
    )


def _estimate_histogram_divergence(new: Floats, old: Floats) -> float:
    """On bins at the new quantiles. The old distribution is smoothed, as they may be narrow."""
    if np.ptp(new) <= (rounding := 1e-9 * np.ptp(old)):
        return float(special.rel_entr(1, np.mean(abs(old - new[0]) <= rounding)))
    edges = np.unique(np.quantile(new, _EDGES))
    fractions = np.bincount(np.searchsorted(edges, new), minlength=len(edges) + 1) / len(new)
    knots = np.quantile(old, _KNOTS)
    # Beyond the range of ``old``, a uniform tail keeps the divergence finite.
    knots = np.r_[
        min(knots[0], new.min()) - np.ptp(old), knots, max(knots[-1], new.max()) + np.ptp(old)
    ]
    below = np.interp(edges, knots, np.r_[0, _KNOTS, 1])
    return float(special.rel_entr(fractions, np.diff(np.r_[0, below, 1])).sum())
