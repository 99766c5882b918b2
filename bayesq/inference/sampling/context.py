"""What the samplers know about a model before they start: its structure, modes and proposals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from bayesq.errors import (
    ImproperDistributionError,
    InfeasibleConstraintsError,
    ModeNotFoundError,
)
from bayesq.inference.laplace.approximation import ComponentMode, LaplaceMixture
from bayesq.inference.modes.prior_grid import PriorGeometry
from bayesq.inference.modes.search import Coverage, ModeSearchResult, search_modes
from bayesq.inference.sampling.constrained.linear_constraints import (
    MAX_BOUNDED,
    ConstrainedFit,
    fit_linear_constraints,
)
from bayesq.inference.sampling.gaussian_sites import (
    SiteFit,
    build_defensive_sites,
    build_laplace_sites,
    refine_sites,
    widen_sites,
)
from bayesq.inference.sampling.proposal import Proposal
from bayesq.inference.sampling.whitening import WhiteningTransform
from bayesq.model.conditional import ConditionalModel
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.model.null_space import describe_null_space
from bayesq.symbolic.unknowns import has_flat_prior

MODE_TOLERANCE = 0.04  # on the squared distance in sds; a proposal needs its center no closer
# Up to this latent dimension, draws of the prior reach a posterior's tails and thousands of
# particles cost little more than the interpreter's overhead.
_MAX_SMALL_WIDTH = 32
_MAX_MODES = 6  # approximations of one component; their cost grows with the square
_NEGLIGIBLE_LOG_MASS = 10.0  # of a mode, below the total: a probability of 5e-5
# A tail is heavy if at this many sds it is less than this far below the mode. A Gaussian is 12.5.
_TAIL_RADIUS, _TAIL_LOG_MASS = 5.0, 8.0
_MIN_WIDENED_WEIGHT = 0.05  # the tails of a lighter mode hold under 1% of the posterior
_DEFENSIVE_WEIGHT = 0.2  # within the range 0.1 to 0.5 of Hesterberg (1995)
_MAX_POSITION_ENTRIES = 60_000  # draws × matrix entries of one chain in the shape check: 10 ms
_MIN_POSITION_COUNT, _MAX_POSITION_COUNT = 48, 500  # they resolve 0.4 and 0.12 sds


@dataclass(frozen=True)
class ModelStructure:
    """The facts that decide which samplers apply.

    Attributes
    ----------
    has_likelihood
        Whether there is a non-Gaussian factor other than a hard constraint.
    has_constraints
        Whether there are hard inequality constraints.
    has_linear_constraints
        Whether they are all linear, on one component with one mode.
    feasible_log_probability
        In that case, the estimated log probability that they hold without being imposed.
    has_proper_approximation
        Whether a proper Gaussian approximation exists without the constraints.
    has_complete_modes
        Whether the approximations cover every relevant mode that is known to exist.
    is_small
        Whether the latent vector has at most 32 entries.
    """

    has_hyperparameters: bool = False
    is_conditionally_gaussian: bool = False
    has_likelihood: bool = False
    has_constraints: bool = False
    has_linear_constraints: bool = False
    feasible_log_probability: float = 0.0
    has_proper_approximation: bool = True
    has_complete_modes: bool = True
    is_small: bool = False
    needs_evidence: bool = False


class SamplingContext:
    """A model without `normalizers`, and approximations of it that are built on first use."""

    def __init__(
        self, form: LatentGaussianModel, rng: np.random.Generator, needs_evidence: bool = False
    ) -> None:
        self.form, self.needs_evidence, self._rng = form, needs_evidence, rng
        self.is_small = max(group.gaussian.width for group in form.groups) <= _MAX_SMALL_WIDTH
        matrices = (each for model in form.group_models for each in model.matrices.values())
        self.entry_count = sum(len(matrix.indices) for matrix in matrices) + 1
        count = _MAX_POSITION_ENTRIES // self.entry_count
        self.position_count = int(np.clip(count, _MIN_POSITION_COUNT, _MAX_POSITION_COUNT))

    @cached_property
    def structure(self) -> ModelStructure:
        """The model's structure. Under linear constraints it needs no unconstrained search."""
        form = self.form
        structure = ModelStructure(
            has_hyperparameters=bool(form.hyperparameters.size),
            is_conditionally_gaussian=form.is_conditionally_gaussian,
            has_likelihood=any(model.likelihood for model in form.group_models),
            has_constraints=any(group.hard_bounds for group in form.groups),
            is_small=self.is_small,
            needs_evidence=self.needs_evidence,
        )
        if (fit := self.constrained_fit) is None:
            has_few_modes = all(len(modes) <= _MAX_MODES for modes in self._modes.values())
            return replace(structure, has_complete_modes=self.search.is_complete and has_few_modes)
        is_proper = not form.groups[0].gaussian.null_space.size
        log_probability = fit.estimate_log_probability()
        fit.check_size(log_probability)
        return replace(
            structure,
            has_linear_constraints=len(fit.sds) <= MAX_BOUNDED,
            feasible_log_probability=log_probability,
            has_proper_approximation=is_proper,
        )

    @property
    def mode_coverage(self) -> str:
        """Why the modes can be taken as known: a value of `Coverage`."""
        if self.constrained_fit is not None:
            is_concave = self.form.group_models[0].is_log_concave
            return str(Coverage.LOG_CONCAVE if is_concave else Coverage.MULTISTART)
        return str(self.search.coverage if self.search.is_complete else Coverage.INCOMPLETE)

    @cached_property
    def constrained_fit(self) -> ConstrainedFit | None:
        """The Gaussian within the constraints, if they are linear and leave one mode."""
        return fit_linear_constraints(self.form, self._rng)

    @cached_property
    def search(self) -> ModeSearchResult:
        """The modes without the hard constraints. A failed search of a proper model is kept."""
        form = self.form
        search = search_modes(form, self._rng, bounds=False, tolerance=MODE_TOLERANCE)
        if isinstance(error := search.error, InfeasibleConstraintsError):
            raise error
        null_space = max((g.gaussian.null_space for g in form.groups), key=lambda each: each.size)
        if error and null_space.size and not search.mixture.modes:
            raise ImproperDistributionError(f"The posterior seems improper. {error}")
        if isinstance(error, ModeNotFoundError) and any(map(has_flat_prior, form.unknowns)):
            raise ImproperDistributionError(f"{error} As stated, the posterior is improper.")
        if null_space.size and all(m.is_singular and not m.on_kink for m in search.mixture.modes):
            raise ImproperDistributionError(
                f"The prior leaves {describe_null_space(null_space, form.domain)} flat, and the "
                "answers and bounds do not identify it. Add readings, or use a proper concept."
            )
        return search

    @cached_property
    def initial_proposal(self) -> Proposal:
        """For ``theta``: a Student-t distribution at each mode, and one that covers the prior."""
        prior = PriorGeometry(self.form.hyperparameters)
        return Proposal.from_modes(self.search.hyperparameter_modes, prior)

    @cached_property
    def transform(self) -> WhiteningTransform:
        """The whitened coordinates, with sites fitted at the highest mode of ``theta``."""
        return self._build_transform(self._fit_sites)

    @cached_property
    def tempering_transforms(self) -> list[WhiteningTransform]:
        """The coordinates from which tempering can start, the more promising first.

        From the prior alone it reaches the ridges and modes that the search missed, which the
        approximations at the known modes would mask. From those it reaches spikes and funnels.
        """
        models = self.form.group_models
        is_concave = all(m.likelihood is None or m.likelihood.is_log_concave for m in models)
        if is_concave or not self.is_small or any(m.null_space_anchors.size for m in models):
            return [self.transform]
        prior = self._build_transform(lambda _, model, k: [build_defensive_sites(model, k, None)])
        return [self.transform, prior] if self._tail_mixtures else [prior, self.transform]

    def _build_transform(
        self, fit_sites: Callable[[int, ConditionalModel, int], list[SiteFit]]
    ) -> WhiteningTransform:
        """With ``fit_sites`` of the group's index, its model and each of its components."""
        site_fits = [
            [fit for k in range(len(model.log_scales)) for fit in fit_sites(index, model, k)]
            if model.group_model.likelihood
            else []
            for index, model in enumerate(self.search.mixture.models)
        ]
        transform = WhiteningTransform(self.form, site_fits)
        if self.form.hyperparameters.size:
            transform.enable_vectorization(self.initial_proposal.build_axial_points(3.0).T)
        return transform

    @cached_property
    def _modes(self) -> dict[tuple[int, int], list[ComponentMode]]:
        """The relevant modes by group and component, heaviest first."""
        return _group_modes(self.search.mixture)

    @cached_property
    def _tail_mixtures(self) -> list[LaplaceMixture]:
        """The modes at points in the heavy tails of ``theta``, where a small model can afford them.

        As a noise scale tends to zero, the posterior narrows into a funnel that the approximations
        at the mode of ``theta`` do not reach.
        """
        likelihoods = (model.likelihood for model in self.form.group_models)
        has_scale = any(each and each.depends_on_theta for each in likelihoods)
        if not (self.is_small and has_scale) or (marginal := self.search.marginal) is None:
            return []
        center, *ends = self.initial_proposal.build_axial_points(_TAIL_RADIUS)
        threshold = self.search.mixture.log_mass - _TAIL_LOG_MASS
        far = [m for m in map(marginal.approximate_posterior, ends) if m.log_mass > threshold][:2]
        return far + [marginal.approximate_posterior((center + m.theta) / 2) for m in far]

    def _fit_sites(self, group: int, model: ConditionalModel, component: int) -> list[SiteFit]:
        """One approximation at each mode, and the Gaussian term alone where it adds coverage."""
        modes, likelihood = self._modes.get((group, component), []), model.group_model.likelihood
        assert likelihood is not None
        fits: list[SiteFit] = []
        if modes and len(modes) <= _MAX_MODES and self.search.coverage != Coverage.INCOMPLETE:
            fits = _fit_modes(model, modes, 1 - _DEFENSIVE_WEIGHT)
            if self.is_small and not likelihood.is_log_concave:  # its tails may be heavy
                fits += [
                    widen_sites(fit) for fit in fits if fit.log_weight > np.log(_MIN_WIDENED_WEIGHT)
                ]
            for mixture in self._tail_mixtures:
                if tail_modes := _group_modes(mixture).get((group, component), [])[: len(modes)]:
                    fits += _fit_modes(mixture.models[group], tail_modes, _DEFENSIVE_WEIGHT)
        elif modes and likelihood.is_separable and not self.is_small:
            # Separable terms have too many combinations of modes; one Gaussian covers them all.
            fits = _fit_modes(model, modes[:1], 1.0)
        if fits and not self.is_small:
            return fits
        heaviest = build_laplace_sites(model, modes[0]) if modes else None
        defensive = build_defensive_sites(model, component, heaviest)
        return [*fits, replace(defensive, log_weight=np.log(_DEFENSIVE_WEIGHT))]


def _group_modes(mixture: LaplaceMixture) -> dict[tuple[int, int], list[ComponentMode]]:
    """By group and component: its heaviest mode, and then the others that are not negligible."""
    modes: dict[tuple[int, int], list[ComponentMode]] = {}
    for mode in mixture.modes:
        own = modes.setdefault((mode.group, mode.component), [])
        if not own or mode.log_mass > mixture.log_mass - _NEGLIGIBLE_LOG_MASS:
            own.append(mode)
    return modes


def _fit_modes(model: ConditionalModel, modes: list[ComponentMode], total: float) -> list[SiteFit]:
    """Sites at each mode, with weights that sum to ``total``; a tenth is spread evenly."""
    weights = total * (0.9 * special.softmax([mode.log_mass for mode in modes]) + 0.1 / len(modes))
    return [
        replace(refine_sites(model, build_laplace_sites(model, mode)), log_weight=np.log(weight))
        for mode, weight in zip(modes, weights, strict=True)
    ]
