"""A number with its Monte Carlo error."""

from typing import NamedTuple


class Estimate(NamedTuple):
    """A ``value`` and its standard error ``se``, which is zero where no sampling was needed.

    Examples
    --------
    >>> data = bq.value([0, 0, 0]).observed([0.5, 2, 1.5], noise=1)
    >>> problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), data)
    >>> guess = bq.Decision(bq.value(0), bq.losses.Squared(), noise=1)
    >>> estimate = bq.risk(bq.sample(problem), guess, [1])
    >>> round(estimate.value, 6), estimate.se
    (1.25, 0.0)
    """

    value: float
    se: float = 0.0

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        return f"{self.value:.6g} ± {self.se:.2g}"
