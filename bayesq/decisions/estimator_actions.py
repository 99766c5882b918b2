"""Fitting any scikit-learn estimator to virtual examples from a belief."""

from typing import Any

import numpy as np

from bayesq.decisions import separable
from bayesq.decisions.discrete import find_first_minimum
from bayesq.decisions.program import Program
from bayesq.validation import Floats, as_floats

_QUANTILES_PER_ENTRY = 40  # resolves quantile levels to 2.5%
_MAX_REPEATS = 20  # of an example, in place of weights; it resolves them to 2.5% of the largest
_MAX_EXAMPLES = 20_000  # bounds the time of the estimator's fit


def fit_optimal_estimator(
    program: Program, estimator: Any, positions: Floats, best: Floats
) -> tuple[Floats, Any]:
    """The predictions and the fitted estimator.

    An estimator has a loss of its own, which may or may not be the decision's. So it is fitted
    twice, to each question's ``best`` action and to predictive quantiles; the better fit is kept.
    """
    from sklearn.base import is_classifier

    features = positions.reshape(len(best), -1)
    if program.loss.options is not None:
        risks = separable.compute_entry_risks(program, program.loss.options[:, None] + 0 * best)
        regrets = np.ptp(risks, axis=0)
        model = fit_estimator(
            estimator, features, best, regrets if regrets.any() else program.weights
        )
        return np.where(_predict_actions(model, features) > 0.5, 1.0, 0.0), model
    if is_classifier(estimator):
        raise ValueError(
            "A classifier suits only a yes/no action (Threshold or Payoff); use a regressor."
        )
    models = [fit_estimator(estimator, features, best, program.weights, scaled=True)]
    if (count := min(_QUANTILES_PER_ENTRY, _MAX_EXAMPLES // len(best))) >= 4:
        quantiles = program.answers.quantile((np.arange(count)[:, None] + 0.5) / count).ravel()
        tiled, weights = np.tile(features, (count, 1)), np.tile(program.weights, count)
        models.append(fit_estimator(estimator, tiled, quantiles, weights, scaled=True))
    actions = [_predict_actions(model, features) for model in models]
    best_index = find_first_minimum(np.array([program(action) for action in actions]))
    return actions[best_index], models[best_index]


def fit_estimator(
    estimator: Any, features: Floats, targets: Floats, weights: Floats, scaled: bool = False
) -> Any:
    """Return a seeded, fitted copy; if ``scaled``, to standardized targets, which have no units."""
    from sklearn.base import clone
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.utils.validation import has_fit_parameter

    model, options, used = clone(estimator), {}, weights > 0
    seeds = {
        k: 0 for k, v in model.get_params().items() if k.endswith("random_state") and v is None
    }
    model.set_params(**seeds)
    features, targets, weights = features[used], targets[used], weights[used]
    if np.ptp(weights) > 0:
        is_pipeline = isinstance(model, Pipeline)
        prefix, last = (f"{model.steps[-1][0]}__", model[-1]) if is_pipeline else ("", model)
        if has_fit_parameter(last, "sample_weight"):
            options[f"{prefix}sample_weight"] = weights / weights.mean()
        else:
            repeats = np.rint(_MAX_REPEATS * weights / weights.max()).astype(int)
            features, targets = features.repeat(repeats, axis=0), targets.repeat(repeats)
    if scaled:
        model = TransformedTargetRegressor(model, transformer=StandardScaler(), check_inverse=False)
    return model.fit(features, targets, **options)


def _predict_actions(model: Any, features: Floats) -> Floats:
    """Return the model's predictions as a finite vector."""
    return as_floats(model.predict(features), "The estimator's prediction").reshape(len(features))
