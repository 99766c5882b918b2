"""A model's mixture, split into shared and component-specific factors."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from bayesq.errors import InfeasibleConstraintsError
from bayesq.inference.exact.conjugate import CONTRADICTION
from bayesq.inference.pymc.conditioned_gaussian import ConditionedGaussian, has_density
from bayesq.inference.sampling.normalizing_constants import estimate_log_normalizer
from bayesq.model.factors import DensityFactor, Observations, drop_exact_observations
from bayesq.model.gaussian import GaussianTerm
from bayesq.model.latent_gaussian import ComponentGroup, LatentGaussianModel
from bayesq.symbolic.graphs import Array, Tensor, concatenate_arrays, is_symbolic
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.unknowns import is_distribution
from bayesq.validation import Floats, Indices


@dataclass(frozen=True, eq=False)
class MixtureStructure:
    """The components of ``model``. Groups with the same conditioned prior share it."""

    model: LatentGaussianModel

    @cached_property
    def shared_factors(self) -> list[DensityFactor]:
        """The factors common to all components."""
        first, *others = (group.factors for group in self.model.groups)
        common = set(first).intersection(*others)
        return [factor for factor in first if factor in common]

    @cached_property
    def priors(self) -> list[ConditionedGaussian]:
        """Each distinct prior, conditioned on its noise-free observations."""
        priors = []
        for prior, exact in dict.fromkeys(map(_get_prior_key, self.model.groups)):
            conditioned = ConditionedGaussian(prior)
            for answers in exact:
                rows = answers.build_residuals(prior.layout)[0].select_rows(
                    np.flatnonzero(answers.is_exact)
                )
                conditioned = conditioned.add_constraint(rows.matrix, rows.targets[:, 0])
            priors.append(conditioned)
        return priors

    @cached_property
    def prior_indices(self) -> list[int]:
        """For each group, the index of its prior in `priors`."""
        indices: dict[Hashable, int] = {}
        return [indices.setdefault(_get_prior_key(g), len(indices)) for g in self.model.groups]

    @cached_property
    def columns(self) -> Indices:
        """Each component's index among the concatenated columns of `priors`."""
        starts = np.cumsum([0, *(each.prior.component_count for each in self.priors)])
        return self.order_by_component(
            [np.arange(starts[index], starts[index + 1]) for index in self.prior_indices]
        )

    @property
    def is_mixture(self) -> bool:
        """Whether the components differ in their Gaussian priors."""
        return bool(self.columns.any())

    @cached_property
    def have_common_density(self) -> bool:
        """Whether the components have the same support, so that their index can be summed out."""
        exact = {_get_prior_key(group)[1] for group in self.model.groups}
        return len(exact) == 1 and all(has_density(each.prior) for each in self.priors)

    @property
    def needs_choice(self) -> bool:
        """Whether the component index must be a discrete variable of the PyMC model."""
        return self.is_mixture and not self.have_common_density

    @cached_property
    def log_weights(self) -> Array:
        """The log prior probabilities."""
        return self.order_by_component([group.log_weights for group in self.model.groups])

    @cached_property
    def log_feasibility(self) -> Floats:
        """Minus infinity for components that the noise-free observations exclude, else zero.

        A component that implies such an observation excludes the components that do not.
        """
        if not any(each.blocks for each in self.priors):
            return np.zeros(self.model.size)
        implied_counts = self.gather_components(
            [
                np.where(
                    np.isfinite(each.reference_factorization.residual_sum_squares),
                    each.reference_factorization.redundant_count
                    - ConditionedGaussian(each.prior).reference_factorization.redundant_count,
                    -np.inf,
                )
                for each in self.priors
            ]
        )
        if implied_counts.max() == -np.inf:
            raise InfeasibleConstraintsError(CONTRADICTION)
        return np.where(implied_counts == implied_counts.max(), 0.0, -np.inf)

    @cached_property
    def log_normalizers(self) -> Floats:
        """For each component, the log integrals of the submodels that divide it."""
        groups = self.model.groups
        submodels = {each for group in groups for models in group.normalizers for each in models}
        logs = {each: estimate_log_integral(each) for each in submodels}
        return self.order_by_component(
            [
                np.array([sum(map(logs.__getitem__, own), 0.0) for own in g.normalizers])
                for g in groups
            ]
        )

    def gather_components(self, values_by_prior: list[Array]) -> Array:
        """Values for the columns of each prior, as one vector over the components."""
        return concatenate_arrays(values_by_prior)[self.columns]

    def build_component_log_factors(self, state: Tensor) -> Array:
        """For each component, the log of its normalized factors outside `shared_factors`."""
        factor_indices: dict[DensityFactor, int] = {}
        shared = set(self.shared_factors)
        pairs = [
            (k, factor_indices.setdefault(factor, len(factor_indices)))
            for group in self.model.groups
            for factor in drop_exact_observations(f for f in group.factors if f not in shared)
            for k in group.component_indices
        ]
        if not pairs:
            return -self.log_normalizers
        terms = [factor.log_terms for factor in factor_indices]
        totals = pt.stack([each.build_expression(state, self.model.layout).sum() for each in terms])
        rows, columns = np.transpose(pairs)
        shape = (self.model.size, len(factor_indices))
        incidence = Matrix.from_entries(np.ones(len(pairs)), rows, columns, shape)
        return incidence.dot(totals) - self.log_normalizers

    def build_log_own_factor(self, state: Tensor, log_responsibilities: Array) -> Array:
        """The log of the mean of `build_component_log_factors` over the components."""
        terms = self.build_component_log_factors(state)
        has_terms = is_symbolic(terms) or terms.any()
        return pt.logsumexp(pt.as_tensor(log_responsibilities + terms)) if has_terms else 0.0

    def order_by_component(self, by_group: list[Array]) -> Array:
        """Arrays with a row for each component of a group, as one array over all components."""
        members = np.concatenate([group.component_indices for group in self.model.groups])
        return concatenate_arrays(by_group)[np.argsort(members)]


def estimate_log_integral(model: LatentGaussianModel) -> float:
    """The log normalizing constant of a model whose parameters are constants or unknowns."""
    if any(map(is_distribution, ancestors(model.symbolic))):
        raise ValueError(
            "An alternative that holds a bound or an answer is normalised as a whole, so its "
            "parameters cannot be variables of your model. Move the bound out of the OR."
        )
    # A fixed seed makes the PyMC model a function of the problem alone.
    return float(estimate_log_normalizer(model, np.random.default_rng(0)).value)


def _get_prior_key(group: ComponentGroup) -> tuple[GaussianTerm, tuple[Observations, ...]]:
    """The prior and the noise-free observations, which determine a conditioned prior."""
    return group.prior, tuple(each for each in group.gaussian_answers if each.is_exact.any())
