"""The normal form that all inference reads: a mixture of latent Gaussian models.

The joint density of the latent vector ``u``, component ``k`` of a group and hyperparameters ``θ``
is the product of

    p(θ),  exp(group.log_scale[k]),  group.gaussian.rows(u)[k],  group.non_gaussian_factors(x),

divided by the integrals of the models in ``group.normalizers[k]``. Those are constants, which
inference computes because they may need sampling.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from scipy import sparse

from bayesq.domains import Domain
from bayesq.model.conditional import ConditionalModel
from bayesq.model.factors import DensityFactor, InequalityConstraints, Observations, flatten_factors
from bayesq.model.gaussian import GaussianTerm, WeightedResiduals
from bayesq.model.group_model import GroupModel
from bayesq.model.layout import Layout, get_state_size
from bayesq.model.null_space import PriorNullSpace
from bayesq.symbolic.graphs import Array, Tensor, is_symbolic
from bayesq.symbolic.hyperparameters import HyperparameterSpace
from bayesq.symbolic.unknowns import find_unknowns
from bayesq.validation import Floats, Indices

type Path = tuple[Hashable, ...]  # the names from an OR down through the ORs nested in it


@dataclass(frozen=True, eq=False)
class ComponentGroup:
    """Mixture components that differ only in their prior means, and so share a factorization.

    Attributes
    ----------
    component_indices
        Their indices among the model's components.
    log_weights
        Their log prior probabilities.
    prior
        The Gaussian prior.
    factors
        All observations, constraints and potentials, conjugate or not.
    normalizers
        For each component, the models whose integrals divide it.
    """

    component_indices: Indices
    log_weights: Array
    prior: GaussianTerm
    factors: tuple[DensityFactor, ...]
    normalizers: tuple[tuple[LatentGaussianModel, ...], ...]

    @cached_property
    def gaussian_answers(self) -> list[Observations]:
        """The factors that are rows of `gaussian`, in order, after the prior's rows."""
        return [f for f in self.factors if isinstance(f, Observations) and f.is_gaussian]

    @cached_property
    def non_gaussian_factors(self) -> list[DensityFactor]:
        """The factors that are not Gaussian, hard bounds included."""
        return [f for f in self.factors if not (isinstance(f, Observations) and f.is_gaussian)]

    @property
    def hard_bounds(self) -> list[InequalityConstraints]:
        """The non-Gaussian factors that are indicator functions."""
        return [
            f
            for f in self.non_gaussian_factors
            if isinstance(f, InequalityConstraints) and f.is_hard
        ]

    @cached_property
    def _observation_residuals(self) -> list[tuple[WeightedResiduals, Array]]:
        """The residuals and log normalizing constant of each of `gaussian_answers`."""
        return [answers.build_residuals(self.prior.layout) for answers in self.gaussian_answers]

    @cached_property
    def gaussian(self) -> GaussianTerm:
        """The concepts times the Gaussian answers. Its offset may differ from the prior's."""
        if not self.gaussian_answers:
            return self.prior
        blocks = [rows for rows, _ in self._observation_residuals]
        return self.prior.multiply_residuals(
            WeightedResiduals.stack_blocks(blocks, get_state_size(self.prior.layout), 1)
        )

    @cached_property
    def log_constant(self) -> Array:
        """The log normalizing constant of the prior and the conjugate observations."""
        return (
            sum(constant for _, constant in self._observation_residuals) - self.prior.log_normalizer
        )

    @cached_property
    def log_scale(self) -> Array:
        """Each component's log weight, plus `log_constant`."""
        return self.log_weights + self.log_constant

    @cached_property
    def unidentified_space(self) -> PriorNullSpace:
        """The directions of the null space on which no factor depends."""
        gaussian = self.gaussian
        if not (gaussian.null_space.size and self.non_gaussian_factors):
            return gaussian.null_space
        rows = sparse.vstack(
            [
                f.build_identifying_rows(gaussian.layout)
                for f in flatten_factors(self.non_gaussian_factors)
            ],
            format="csr",
        )
        return gaussian.null_space.restrict_by_rows(rows @ gaussian.null_state_map)

    @property
    def expressions(self) -> list[Array]:
        """Everything that can depend on unknowns."""
        inner = [e for factor in self.factors for e in factor.expressions]
        return [self.log_weights, *self.prior.arrays, *inner]


@dataclass(frozen=True, eq=False)
class LatentGaussianModel:
    """A mixture of latent Gaussian models, as groups of components on one state layout."""

    domain: Domain
    layout: Layout
    groups: tuple[ComponentGroup, ...]
    paths: tuple[tuple[Path, ...], ...]

    @property
    def size(self) -> int:
        """The number of alternatives."""
        return len(self.paths)

    @cached_property
    def labels(self) -> list[Hashable]:
        """The alternatives' names: nested ORs are joined by "/", and ORs side by side by " & "."""
        return [format_component_label(paths) for paths in self.paths]

    @cached_property
    def symbolic(self) -> list[Tensor]:
        """All the PyTensor expressions in the form."""
        return [e for group in self.groups for e in group.expressions if is_symbolic(e)]

    @cached_property
    def unknowns(self) -> list[Tensor]:
        """The unknowns, each after those that its prior depends on."""
        return find_unknowns(self.symbolic)

    @cached_property
    def hyperparameters(self) -> HyperparameterSpace:
        """The unknowns as one unconstrained vector ``theta``."""
        return HyperparameterSpace(self.unknowns)

    @cached_property
    def group_models(self) -> tuple[GroupModel, ...]:
        """The groups as functions of ``theta``. Their `normalizers` are not accounted for."""
        return tuple(GroupModel(group, self.hyperparameters) for group in self.groups)

    def fix_hyperparameters(self, theta: Floats) -> tuple[ConditionalModel, ...]:
        """The `group_models` at ``theta``, which is (d,) or a batch (d, B)."""
        return tuple(ConditionalModel.from_group_model(each, theta) for each in self.group_models)

    @property
    def is_conditionally_gaussian(self) -> bool:
        """Whether ``f`` is Gaussian given the alternative and the unknowns."""
        return not any(group.non_gaussian_factors for group in self.groups)

    @property
    def is_gaussian(self) -> bool:
        """Whether the form is a finite mixture of Gaussians."""
        return self.is_conditionally_gaussian and not self.unknowns


def format_component_label(paths: tuple[Path, ...]) -> Hashable:
    """One component's label. For a single OR it is the key that the user gave."""
    if not paths:
        return 0
    if len(paths) == 1 and len(paths[0]) == 1:
        return paths[0][0]
    return " & ".join("/".join(map(str, path)) for path in paths)
