"""The pointwise log-likelihood and replicated observations at each draw."""

import numpy as np

from bayesq.model.factors import LikelihoodMixture, Observations
from bayesq.model.functional import Functional
from bayesq.model.layout import Layout, build_layout, list_block_sizes
from bayesq.model.mixture_batching import collect_log_terms
from bayesq.posterior.draws import Draws
from bayesq.specification import Problem
from bayesq.validation import Floats


def list_noisy_observations(problem: Problem) -> list[Observations]:
    """The data's ``observed`` calls without their noise-free entries, which have no density."""
    return [noisy for each in problem.answers if (noisy := each.noisy) is not None]


def compute_log_likelihood(problem: Problem, draws: Draws, layout: Layout) -> Floats:
    """A column for each noisy observation, then one for each mixture of observations."""
    x, hyperparameters, columns = draws.x, draws.hyperparameters, [np.empty((len(draws), 0))]
    for each in list_noisy_observations(problem):
        inputs = each.predictor.evaluate_states(x, layout, hyperparameters)
        columns.append(
            each.power * each.tempered.compute_log_density(inputs, each.y, hyperparameters)
        )
    mixtures = [f for f in problem.data_factors if isinstance(f, LikelihoodMixture) and f.is_noisy]
    columns += [t.evaluate_states(x, layout, hyperparameters) for t in collect_log_terms(mixtures)]
    return np.hstack(columns)


def draw_replicates(
    observations: list[Observations], draws: Draws, layout: Layout, rng: np.random.Generator
) -> list[Floats]:
    """For each ``observed`` call, new observations at every draw."""
    inputs = Functional.concatenate_all([each.predictor for each in observations])
    # The errors of noisy readings that are not part of the state are drawn here.
    blocks = [(block, term.shape[1]) for block, term in inputs.terms.items()]
    new = [(block, size) for block, size in blocks if block.kind == "noise" and block not in layout]
    errors = [rng.normal(0, observations[0].beta ** -0.5, (len(draws), size)) for _, size in new]
    x = np.hstack([draws.x, *errors]) if new else draws.x
    extended = build_layout([*list_block_sizes(layout), *new])
    values = inputs.evaluate_states(x, extended, draws.hyperparameters)
    ends = np.cumsum([each.predictor.size for each in observations])
    return [
        each.tempered.draw_answers(piece, rng, draws.hyperparameters) if len(each.y) else piece
        for each, piece in zip(observations, np.split(values, ends[:-1], axis=1), strict=True)
    ]
