"""Selection of mixture components by name, and their prior probabilities."""

from collections.abc import Hashable

import numpy as np
from scipy.special import logsumexp

from bayesq.errors import NotApplicableError
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.specification import Problem
from bayesq.symbolic.graphs import is_symbolic
from bayesq.validation import Mask


def find_components(model: LatentGaussianModel, name: Hashable) -> Mask:
    """The component with this label, or else all whose path starts with it."""
    mask = np.array([label == name for label in model.labels])
    if not mask.any():
        prefix = ("/".join(map(str, name)) if isinstance(name, tuple) else str(name)) + "/"
        joined = [[f"{'/'.join(map(str, path))}/" for path in paths] for paths in model.paths]
        mask = np.array([any(path.startswith(prefix) for path in paths) for paths in joined])
    if not mask.any():
        raise ValueError(f"There is no alternative {name!r}; they include {model.labels[:10]}.")
    return mask


def compute_prior_log_probability(problem: Problem, mask: Mask, given: Mask | None) -> float:
    """The log prior probability of the components in ``mask``, given those in ``given``."""
    model = problem.form
    if problem.prior_is_conditioned or is_symbolic(*(g.log_weights for g in model.groups)):
        raise NotApplicableError(
            "Bounds, answers or unknowns in the prior change its weights, so this alternative's "
            "evidence needs a Problem of its own."
        )
    log_weights = np.empty(model.size)
    for group in model.groups:
        log_weights[group.component_indices] = group.log_weights
    given = np.ones(model.size, bool) if given is None else given
    return logsumexp(log_weights[mask & given]) - logsumexp(log_weights[given])
