"""The exception types. Invalid arguments raise plain `ValueError` or `TypeError`."""

from typing import Any

MEMORY_LIMIT = 6 * 2**30
"""The maximum size of one factorization in bytes, which leaves a laptop's 8 GB usable."""


class BayesqError(Exception):
    """The base of all errors that report a property of the problem, not an invalid argument.

    Examples
    --------
    >>> issubclass(bq.ConvergenceError, bq.BayesqError)
    True
    """


class ConvergenceError(BayesqError, RuntimeError):
    """No algorithm passed its diagnostics.

    Attributes
    ----------
    belief : Belief or None
        The last attempt, with its ``diagnostics`` and ``idata``. It is not reliable.

    Examples
    --------
    >>> problem = bq.datasets.two_templates().problem
    >>> try:
    ...     bq.find_map(problem, scheme="gradient", start=0, max_iterations=3)
    ... except bq.ConvergenceError as error:
    ...     print(len(error.belief.diagnostics["path"]))
    4
    """

    def __init__(self, message: str, belief: Any = None) -> None:
        super().__init__(message)
        self.belief = belief

    @property
    def idata(self) -> Any:
        """The last attempt's draws, for ArviZ."""
        return None if self.belief is None else self.belief.idata


class ImproperDistributionError(BayesqError, ValueError):
    """The density has an infinite integral, so it defines no distribution.

    Examples
    --------
    >>> issubclass(bq.ImproperDistributionError, ValueError)
    True
    """


class ModeNotFoundError(BayesqError, ValueError):
    """The density has no finite maximizer.

    Examples
    --------
    >>> issubclass(bq.ModeNotFoundError, ValueError)
    True
    """


class InfeasibleConstraintsError(BayesqError, ValueError):
    """The exact answers or hard bounds have probability zero.

    Examples
    --------
    >>> issubclass(bq.InfeasibleConstraintsError, ValueError)
    True
    """


class NotPositiveDefiniteError(BayesqError, ValueError):
    """A precision matrix is singular or indefinite.

    Examples
    --------
    >>> issubclass(bq.NotPositiveDefiniteError, ValueError)
    True
    """

    def __init__(
        self,
        message: str = (
            "The precision matrix is not positive definite: some direction of the function is "
            "not identified. Add answers or a proper concept that identifies it."
        ),
    ) -> None:
        super().__init__(message)


class IllConditionedError(BayesqError, ValueError):
    """The rounding error of a factorization exceeds the tolerance.

    Examples
    --------
    >>> issubclass(bq.IllConditionedError, ValueError)
    True
    """

    def __init__(
        self,
        message: str = (
            "The precision matrix is too ill-conditioned for an accurate result: the prior "
            "constrains differences of neighboring nodes far more than anything constrains the "
            "whole function. Use a coarser grid, a lower order or a larger sd, or add answers "
            "where the function is weakly identified."
        ),
    ) -> None:
        super().__init__(message)


class SizeLimitError(BayesqError, ValueError):
    """The problem exceeds one of the documented size limits.

    Examples
    --------
    >>> issubclass(bq.SizeLimitError, ValueError)
    True
    """


class NotApplicableError(BayesqError, ValueError):
    """The method excludes this problem. In a comparison, the message is its row's reason.

    Examples
    --------
    >>> issubclass(bq.NotApplicableError, ValueError)
    True
    """


def check_memory_limit(float_count: float) -> None:
    """Raise if a factorization of ``float_count`` floats would exceed `MEMORY_LIMIT`."""
    if 8 * float_count > MEMORY_LIMIT:
        raise SizeLimitError(
            f"This problem needs at least {8 * float_count / 2**30:.1f} GB to factorize, and the "
            f"limit is {MEMORY_LIMIT / 2**30:.1f} GB. Use a coarser grid, a sparse concept such "
            "as smooth or matern, or fewer alternatives."
        )
