"""A statement's log factor, and its derivatives."""

import numpy as np
import pytensor.tensor as pt

from bayesq.model.layout import FUNCTION, build_layout
from bayesq.symbolic.graphs import compile_graph


def build_log_factor(statement, domain, beta=1.0, unknowns=None):
    terms, layout = (
        statement.compile_factor(domain, beta).log_terms,
        build_layout([(FUNCTION, domain.size)]),
    )
    return lambda f: terms.evaluate_states(np.atleast_2d(f).astype(float), layout, unknowns).sum(
        axis=1
    )


def build_derivatives(statement, domain):
    """A function from ``f`` to the log factor, its gradient and its Hessian."""
    f = pt.dvector()
    layout = build_layout([(FUNCTION, domain.size)])
    total = statement.compile_factor(domain, 1.0).log_terms.build_expression(f, layout).sum()
    gradient = pt.grad(total, f)
    rows = [pt.grad(gradient[i], f, disconnected_inputs="ignore") for i in range(domain.size)]
    function = compile_graph([f], [total, gradient, pt.stack(rows)], native=False)

    def at(values):
        with np.errstate(all="ignore"):  # a switch evaluates the side that it discards, too
            return function(np.array(values, float))

    return at
