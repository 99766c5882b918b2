"""Detection of covariance kernels in a prior, which the compiled model does not record."""

from bayesq.specification.matrix_operators import Kernel
from bayesq.specification.statements import Concept, Either, Statement, Sum


def has_kernel(statement: Statement) -> bool:
    """Whether ``statement`` contains a `kernel` concept."""
    if isinstance(statement, Concept):
        return isinstance(statement.operator, Kernel)
    if isinstance(statement, Sum | Either):
        inner = statement.parts if isinstance(statement, Sum) else statement.alternatives
        return any(map(has_kernel, inner))
    return statement.conjuncts != (statement,) and any(map(has_kernel, statement.conjuncts))
