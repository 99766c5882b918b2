"""The distribution of the future answers that an action is optimized for."""

import numpy as np

from bayesq.decisions.decision import BoundDecision
from bayesq.posterior.distribution import MarginalDistribution
from bayesq.posterior.draws import Draws
from bayesq.posterior.marginals import Marginals
from bayesq.posterior.predictive import Predictive
from bayesq.validation import Floats

# For beliefs that can generate draws: a tail of 1% then has at least 100 of them.
OPTIMIZATION_DRAWS, SCORING_DRAWS = 12_000, 20_000
MIN_SPLIT_DRAWS = 100  # fewer are too few to hold any out
FOLD_COUNT = 4  # as many as `sample` has chains by default, so that a fold is a chain
_MAX_SCENARIO_ELEMENTS = 20_000_000  # 160 MB
_MIN_DRAWS = 400  # the minimum effective sample size of Vehtari et al. 2021
_QUADRATURE_CELLS = 30_000  # a quantile's level is then resolved to about 1e-4
# A sample-average optimum is worse than the true one by about entries / (2 · effective draws) of
# the loss's scale, which this ratio of draws to entries keeps at 1%.
_MIN_DRAWS_PER_ENTRY = 50


def has_exact_risk(predictive: Predictive, task: BoundDecision) -> bool:
    """Whether the risk needs no draws: a risk functional of several entries needs joint ones."""
    return predictive.is_exact and (task.risk is None or task.measurement.size == 1)


def build_marginal_answers(predictive: Predictive, task: BoundDecision) -> MarginalDistribution:
    """Return the marginals; for a risk functional of one entry, as fine quadrature nodes."""
    marginals = predictive.marginals
    if task.risk is None:
        return marginals
    is_normal = isinstance(marginals, Marginals)
    values, weights = marginals.build_nodes(_QUADRATURE_CELLS) if is_normal else marginals.nodes
    used = weights[:, 0] > 0
    return Marginals(weights[used, 0], values[used], np.zeros((1, 1)))


def draw_scenarios(predictive: Predictive, draw_count: int, rng: np.random.Generator) -> Draws:
    """Return a sampled belief's own joint draws, and otherwise up to ``draw_count`` new ones."""
    if predictive.is_sampled:
        return predictive.draw_scenarios()
    affordable = max(_MAX_SCENARIO_ELEMENTS // predictive.measurement.size, _MIN_DRAWS)
    return predictive.draw_scenarios(min(draw_count, affordable), rng)


def split_scenarios(task: BoundDecision, scenarios: Floats) -> tuple[Marginals, Marginals | None]:
    """Return training and validation scenarios; the latter only if overfitting matters."""
    assert task.risk is not None
    count = len(scenarios)
    weights = task.risk.gradient(np.linspace(0, 1e-9, count), np.full(count, 1 / count))[1]
    effective_count = 1 / (weights @ weights)
    if count < MIN_SPLIT_DRAWS or effective_count >= _MIN_DRAWS_PER_ENTRY * task.measurement.size:
        return Marginals.from_draws(scenarios), None
    training, validation = np.split(scenarios, [count - count // FOLD_COUNT])
    return tuple(Marginals.from_draws(np.ascontiguousarray(x)) for x in (training, validation))  # type: ignore[return-value]
