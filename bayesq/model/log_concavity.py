"""Which density factors are log-concave in the latent vector by construction.

An observation is log-concave if its device declares so for the link of its functional. A product of
such factors and a Gaussian has one mode, so no search for others is needed.
"""

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Max, Min
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from bayesq.model.factors import DensityFactor, InequalityConstraints, Observations
from bayesq.model.functional import Functional

_LINKS = {ps.Exp: "exp", ps.Sigmoid: "sigmoid"}


def is_log_concave(factor: DensityFactor) -> bool:
    """Whether the factor is log-concave for every value of the hyperparameters."""
    return _is_log_concave_under(factor, allows_extremum=False)


def is_piecewise_log_concave(factor: DensityFactor) -> bool:
    """Whether it is log-concave once it is known which entry attains a maximum or minimum."""
    return _is_log_concave_under(factor, allows_extremum=True)


def _is_log_concave_under(factor: DensityFactor, allows_extremum: bool) -> bool:
    """Whether the factor's device, or its bound, is log-concave under its link."""
    if isinstance(factor, InequalityConstraints):
        return identify_link(factor.functional, allows_extremum) == "identity"
    if not isinstance(factor, Observations) or factor.measurement.block_count > 1:
        return False
    link = identify_link(factor.functional, allows_extremum)
    return link in factor.measurement.device.log_concave_links


def identify_link(functional: Functional, allows_extremum: bool = False) -> str | None:
    """``"identity"``, ``"exp"`` or ``"sigmoid"`` of an affine function of the predictor; or None.

    A positive multiple of an exponential is the exponential of a shifted predictor.
    """
    if functional.is_linear:
        return "identity"
    eta, variable = functional.build_graph()
    link, is_affine, is_scaled = "identity", False, False
    selections = (DimShuffle, Subtensor, AdvancedSubtensor, *(Max, Min) * allows_extremum)
    while variable is not eta:
        if (node := variable.owner) is None:
            return None
        varying = [each for each in node.inputs if eta in graph_inputs([each])]
        if len(varying) != 1:
            return None
        others = [each for each in node.inputs if each is not varying[0]]
        operation = type(getattr(node.op, "scalar_op", None))
        if operation in (ps.Add, ps.Mul):
            # Outside a link, only adding zero and scaling an exponential preserve its form.
            leaves = list(graph_inputs(others))
            is_leaf = all(
                each.owner is None or isinstance(each.owner.op, DimShuffle) for each in others
            )
            values = [
                leaf.data if is_leaf and isinstance(leaf, Constant) else np.nan for leaf in leaves
            ]
            if operation is ps.Mul and all(np.all(value > 0) for value in values):
                is_scaled = True
            elif operation is ps.Mul or any(np.any(value != 0) for value in values):
                is_affine = True
        elif operation is ps.Neg:
            is_affine = True
        elif operation in _LINKS and link == "identity":
            link = _LINKS[operation]
            if is_affine or (is_scaled and link != "exp"):
                return None
        elif not (isinstance(node.op, selections) and varying[0] is node.inputs[0]):
            return None
        variable = varying[0]
    return link
