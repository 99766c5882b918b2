"""Batches likelihood mixtures of Gaussian observations into one vectorized graph."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad

from bayesq.likelihoods.devices import Gaussian
from bayesq.model.factors import DensityFactor, LikelihoodMixture, Observations, flatten_factors
from bayesq.model.functional import Functional
from bayesq.model.gaussian import LOG_TWO_PI
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic, stack_arrays
from bayesq.symbolic.matrix import Matrix


def collect_log_terms(factors: Sequence[DensityFactor]) -> list[Functional]:
    """Functionals whose entries are those of the factors' ``log_terms``, in order."""
    functionals = []
    for branches, run in groupby(factors, _count_gaussian_branches):
        if branches:
            functionals.append(
                _batch_mixtures(
                    [each for each in run if isinstance(each, LikelihoodMixture)], branches
                )
            )
        else:
            functionals += [each.log_terms for each in run]
    return functionals


def _count_gaussian_branches(factor: DensityFactor) -> int:
    """How many branches an OR of noisy Gaussian answers has; zero for any other factor."""
    if not (isinstance(factor, LikelihoodMixture) and factor.is_noisy):
        return 0
    inner = [each for branch in factor.branches for each in branch.factors]
    is_conjugate = all(isinstance(each, Observations) and each.is_gaussian for each in inner)
    return len(factor.branches) * is_conjugate


def _batch_mixtures(mixtures: list[LikelihoodMixture], count: int) -> Functional:
    """The log density of each of ``mixtures``, which all have ``count`` branches."""
    branches = [branch for mixture in mixtures for branch in mixture.branches]
    answers = [each for each in flatten_factors(mixtures) if isinstance(each, Observations)]
    y, sd = np.concatenate([each.y for each in answers]), _concatenate_noise(answers)
    sizes = [sum(each.predictor.size for each in branch.factors) for branch in branches]
    owners, entries = np.repeat(np.arange(len(branches)), sizes), np.arange(len(y))
    by_branch = Matrix.from_entries(np.ones(len(y)), owners, entries, (len(branches), len(y)))
    by_mixture = Matrix.from_entries(
        np.ones(len(y)), owners // count, entries, (len(mixtures), len(y))
    )
    log_weights = stack_arrays([branch.log_weight for branch in branches])

    def build_log_densities(q: Tensor) -> Tensor:
        terms = -(((q - y) / sd) ** 2 + LOG_TWO_PI) / 2 - np.log(sd)
        table = (by_branch.dot(terms) + log_weights).reshape((len(mixtures), count))
        maximum = disconnected_grad(table.max(axis=1))
        return maximum + pt.log(pt.exp(table - maximum[:, None]).sum(axis=1))

    return Functional.concatenate_all([each.functional for each in answers]).compose_link(
        build_log_densities, by_mixture.csr
    )


def _concatenate_noise(answers: list[Observations]) -> Array:
    """Each answer's sd. A shared hyperparameter enters the graph once."""
    ends = np.cumsum([len(each.y) for each in answers])
    known = np.zeros(ends[-1])
    shared: dict[Tensor, list[np.ndarray]] = {}
    for each, end in zip(answers, ends, strict=True):
        assert isinstance(each.measurement.device, Gaussian)
        sd, own = each.measurement.device.sd, np.arange(end - len(each.y), end)
        if is_symbolic(sd):
            shared.setdefault(sd, []).append(own)
        else:
            known[own] = sd
    sds = pt.constant(known) if shared else known
    for sd, indices in shared.items():
        sds = sds[np.concatenate(indices)].set(pt.tile(sd, len(indices)) if sd.ndim else sd)
    return sds / np.sqrt(answers[0].beta)
