"""Log tail probabilities whose values and gradients stay accurate far in the tails."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.scalar import UnaryScalarOp
from pytensor.tensor.elemwise import Elemwise
from scipy import special

from bayesq.symbolic.graphs import Array, Tensor, is_symbolic

_MIN_TAIL_PROBABILITY = 1e-100  # second derivatives divide by a tail's square
_MAX_STANDARD_SCORE = 21.0  # sds, beyond which a normal tail is below that

# A double-exponential rule for exponentially decaying integrands on the half-line (Takahasi and
# Mori 1974, "Double exponential formulas for numerical integration"). Its nodes span 1e-16 to 6e4.
_RULE_STEP = 0.2
_RULE_GRID = np.arange(-3.5, 11.1, _RULE_STEP)
_RULE_LOG_NODES = _RULE_GRID - np.exp(-_RULE_GRID)
_RULE_LOG_WEIGHTS = _RULE_LOG_NODES + np.log(_RULE_STEP * (1 + np.exp(-_RULE_GRID)))


def build_symmetric_log_cdf(z: Tensor, log_tail: Callable[[Tensor], Tensor]) -> Tensor:
    """``log P(Z ≤ z)`` from ``log P(Z ≥ t)`` for ``t ≥ 0``."""
    tail = log_tail(pt.switch(z < 0, -z, z))
    return pt.switch(z < 0, tail, pt.log1p(-pt.exp(tail)))


class _LogNormalCdf(UnaryScalarOp):
    """One operation, since second derivatives of its formula take seconds to rewrite."""

    name = "log_ndtr"
    nfunc_spec = ("scipy.special.log_ndtr", 1, 1)

    def impl(self, z: float) -> float:
        """The value, by SciPy."""
        return special.log_ndtr(z)

    def pullback(self, inputs: list[Tensor], outputs: Any, cotangents: list[Tensor]) -> Any:
        """The cotangents of the inputs."""
        z = scalar.minimum(inputs[0], _MAX_STANDARD_SCORE)
        return [cotangents[0] * np.sqrt(2 / np.pi) / scalar.erfcx(-z / np.sqrt(2))]


def build_normal_log_cdf(z: Tensor) -> Tensor:
    """``log Φ(z)``."""
    return Elemwise(_LogNormalCdf())(z)


def build_normal_log_interval(low: Tensor, high: Tensor) -> Tensor:
    """``log(Φ(high) - Φ(low))``."""
    mirrored = low + high > 0
    upper_log_cdf = build_normal_log_cdf(pt.switch(mirrored, -low, high))
    return upper_log_cdf + pt.log(
        -pt.expm1(build_normal_log_cdf(pt.switch(mirrored, -high, low)) - upper_log_cdf)
    )


def build_student_log_cdf(z: Tensor, nu: Array) -> Tensor:
    """``log P(T ≤ z)`` for Student's ``T``."""

    def log_tail(t: Tensor) -> Tensor:
        """``log P(T ≥ t)``."""
        radius = pt.sqrt(t**2 + nu)
        beta_argument = nu / (2 * radius * (radius + t))
        # The first term of the incomplete beta function, and the ratio of the second to it.
        first = nu / 2 * pt.log(beta_argument * (1 - beta_argument)) - pt.log(nu / 2)
        first += pt.gammaln(nu) - 2 * pt.gammaln(nu / 2)
        return build_log_series(
            build_incomplete_beta(nu / 2, nu / 2, beta_argument),
            first,
            nu * beta_argument / (nu / 2 + 1),
        )

    return build_symmetric_log_cdf(z, log_tail)


def build_log_series(total: Tensor, log_first: Tensor, ratio: Tensor) -> Tensor:
    """The log of a series' ``total``; where that underflows, the geometric approximation."""
    is_tiny = total < _MIN_TAIL_PROBABILITY
    # A ratio of 1 or more comes from cancellation between log terms so large that it is negligible.
    geometric = log_first - pt.log1p(-pt.switch(is_tiny & (ratio < 1), ratio, 0))
    return pt.switch(is_tiny, geometric, pt.log(pt.switch(is_tiny, 1, total)))


def build_incomplete_beta(a: Array, b: Array, x: Tensor) -> Tensor:
    """``pt.betainc``, or a quadrature if the shapes depend on the state or on an unknown.

    PyTensor's first derivatives in the shapes are scalar loops, and it has no second ones.
    """
    roots = graph_inputs([each for each in (a, b) if is_symbolic(each)])
    if all(isinstance(root, Constant) for root in roots):
        return pt.betainc(a, b, x)
    return pt.exp(build_beta_log_tail(a, b, x, -1))


def build_beta_log_tail(a: Array, b: Array, y: Array, side: int) -> Tensor:
    """``log P(side · Y ≥ side · y)`` for a beta variable, by quadrature in its logit."""
    is_below_mean = pt.lt(y * (a + b), a)
    a, b = pt.switch(is_below_mean, a, b), pt.switch(is_below_mean, b, a)
    logit = pt.switch(is_below_mean, 1, -1) * (pt.log(y) - pt.log1p(-y))
    point, total = pt.sigmoid(logit), a + b
    scale = 1 / (a - total * point + pt.sqrt(total * point * (1 - point)))

    def build_log_ratios(steps: Tensor) -> Tensor:
        """The log density at ``logit - steps``, relative to that at ``logit``."""
        growth = pt.softplus(logit[..., None] - steps) - pt.softplus(logit)[..., None]
        return -a[..., None] * steps - total[..., None] * growth

    log_beta = pt.gammaln(a) + pt.gammaln(b) - pt.gammaln(total)
    log_density = a * logit - total * pt.softplus(logit) - log_beta
    return _integrate_tail(log_density, build_log_ratios, scale, is_below_mean, side)


def build_gamma_log_tail(alpha: Tensor, x: Tensor, side: int) -> Tensor:
    """``log P(side · X ≥ side · x)`` for a standard gamma variable, by quadrature."""
    is_below_mean = x < alpha
    shape, point = alpha[..., None], x[..., None]

    def build_log_ratios(steps: Tensor) -> Tensor:
        """The relative log integrand at ``x exp(-steps)``, or above the mean ``x (1 + steps)``."""
        below = -shape * steps - point * pt.expm1(-steps)
        above = (shape - 1) * pt.log1p(steps) - point * steps
        return pt.switch(is_below_mean[..., None], below, above)

    rate = pt.switch(is_below_mean, alpha - x, x - alpha) + pt.sqrt(x)
    scale = pt.switch(is_below_mean, 1 / rate, (1 + 1 / x) / (rate + 1))
    log_density = alpha * pt.log(x) - x - pt.gammaln(alpha)
    return _integrate_tail(log_density, build_log_ratios, scale, is_below_mean, side)


def _integrate_tail(
    log_density: Tensor,
    build_log_ratios: Callable[[Tensor], Tensor],
    scale: Tensor,
    is_below_mean: Tensor,
    side: int,
) -> Tensor:
    """The log tail on ``side``, from the tail away from the mean, whose integrand is monotone."""
    terms = pt.exp(build_log_ratios(scale[..., None] * np.exp(_RULE_LOG_NODES)) + _RULE_LOG_WEIGHTS)
    outer_tail = log_density + pt.log(scale * terms.sum(axis=-1))
    return pt.switch(pt.eq(is_below_mean, int(side < 0)), outer_tail, pt.log1mexp(outer_tail))
