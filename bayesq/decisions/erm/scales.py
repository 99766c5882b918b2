"""Typical magnitudes in an ERM problem, so that no tolerance or penalty depends on units."""

from typing import NamedTuple, Self

import numpy as np

from bayesq.decisions.erm.examples import get_hinge_parameters
from bayesq.decisions.loss import Loss
from bayesq.decisions.losses import Squared
from bayesq.model.functional import Functional
from bayesq.model.gaussian import GaussianTerm
from bayesq.model.layout import Layout
from bayesq.validation import Floats


class PriorMoments:
    """The moments of a Gaussian prior, with its null space fixed at zero."""

    def __init__(self, gaussian: GaussianTerm, layout: Layout) -> None:
        self.gaussian, self.layout = gaussian, layout
        proper = gaussian.constrain_null_space(gaussian.null_space)[0]
        self._factorization = proper.rows.factorize_precision()

    def compute_mean(self, functional: Functional) -> Floats:
        """Return the answers at the first component's mean."""
        mean = self.gaussian.basis.dot(self._factorization.mean[:, 0]) + self.gaussian.offset[:, 0]
        return functional.evaluate_states(mean[None], self.layout)[0]

    def compute_sd(self, functional: Functional) -> float:
        """Return the root mean variance of the functional's linear part."""
        rows = (functional.build_matrix(self.layout) @ self.gaussian.basis).csr
        return float(np.sqrt(self._factorization.compute_variances(rows).mean()))


class Scales(NamedTuple):
    """A typical linear ``predictor``, ``answer`` and ``loss``.

    Attributes
    ----------
    min_loss
        The loss at the spread of the answers, where that is below the prior's.
    penalty
        The penalty at which the prior and the loss have about equal influence.
    """

    predictor: float
    answer: float
    loss: float
    min_loss: float
    penalty: float

    @classmethod
    def from_examples(
        cls, prior: PriorMoments, functional: Functional, loss: Loss, y: Floats
    ) -> Self:
        """Estimate them from the prior of ``functional`` and from its answers ``y``."""
        sd, spread = prior.compute_sd(functional), float(np.std(y) or np.abs(y).max())
        if functional.is_linear:
            is_proper = not prior.gaussian.null_space.size
            residual_sd = (
                np.std(y - prior.compute_mean(functional), mean=0.0) if is_proper else spread
            )
            predictor = answer = float(max(sd, residual_sd) or 1.0)
            prior_ratio = sd / answer or 1.0
        else:
            predictor, answer, prior_ratio = 1.0, spread or 1.0, sd or 1.0
        spread = spread or answer
        if (hinges := get_hinge_parameters(loss)) is not None:
            typical = (hinges[0] + hinges[1]) / 2 * answer
        elif isinstance(loss, Squared):
            typical = answer**2
        elif hasattr(loss, "device"):
            # A log probability is in the energy's units, so the Bayesian penalty is one. This
            # ratio puts it in the middle of the range that cross-validation scans.
            typical, prior_ratio = 1.0, 10.0
        else:
            step = spread / 4
            second_difference = np.mean(loss(y + step, y) + loss(y - step, y) - 2 * loss(y, y)) / 2
            typical = float(abs(second_difference) or 1.0) * (answer / step) ** 2
        min_loss = typical * min(spread / answer, 1) ** 2
        return cls(predictor, answer, typical, min_loss, typical * prior_ratio**2)
