"""A check of the quadrature over the locations of `InputNoise`, at draws from the posterior."""

import numpy as np

from bayesq.errors import NotApplicableError
from bayesq.model.factors import Observations, flatten_factors
from bayesq.posterior.belief import Belief

# The change of an observation's log density when every other location is omitted. It estimates the
# error of the coarser rule, and so overstates that of the rule in use.
MAX_QUADRATURE_ERROR = 0.05
_DRAW_COUNT = 20  # the mean error is compared with a threshold, so a rough estimate suffices


def check_quadrature_error[B: Belief](belief: B) -> B:
    """Return the belief, or raise if its functions vary too much between adjacent locations."""
    model, posterior = belief.problem.form, belief.posterior
    for factor in dict.fromkeys(f for g in model.groups for f in flatten_factors(g.factors)):
        if not (isinstance(factor, Observations) and factor.measurement.uses_quadrature):
            continue
        rng = posterior.create_rng("resolution")
        draws = posterior.draw_functional(factor.predictor, _DRAW_COUNT, rng)
        errors = factor.measurement.estimate_quadrature_errors(
            draws.x, factor.y, draws.hyperparameters
        )
        if np.max(errors.mean(axis=0), initial=0) > MAX_QUADRATURE_ERROR:
            count = factor.predictor.size / len(factor.y)
            raise NotApplicableError(
                "The function changes by more than the device's noise between adjacent quadrature "
                "points of InputNoise, so the quadrature is inaccurate. Use more points, such as "
                f"places={4 * round(count ** (1 / model.domain.ndim)) + 1}."
            )
    return belief
