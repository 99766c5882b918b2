"""The variables under which a DataTree and a PyMC model store the state vector."""

import numpy as np

from bayesq.domains import DisjointUnion
from bayesq.model.latent_gaussian import LatentGaussianModel

STATE_NAME, STATE_DIMENSION, CHOICE_NAME = "f_state", "state_entry", "choice"


def is_function_the_state(model: LatentGaussianModel) -> bool:
    """Whether ``f``, shaped like its domain, holds the whole state and nothing else."""
    if isinstance(model.domain, DisjointUnion):
        return False
    return len(model.layout) == 1 and np.prod(model.domain.shape) == model.domain.size


def has_evident_common_density(model: LatentGaussianModel) -> bool:
    """Whether all mixture components have the same support, judged by their structure alone."""
    exact = {
        tuple(each for each in group.gaussian_answers if each.is_exact.any())
        for group in model.groups
    }
    are_regular = all(g.prior.is_direct and not g.prior.rows.exact.any() for g in model.groups)
    return model.size == 1 or (len(exact) == len(model.layout) == 1 and are_regular)
