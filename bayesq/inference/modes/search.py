"""The modes of a latent Gaussian model, for `find_map`, `laplace` and the samplers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from itertools import chain, starmap

import numpy as np

from bayesq.errors import (
    BayesqError,
    ConvergenceError,
    InfeasibleConstraintsError,
    ModeNotFoundError,
)
from bayesq.inference.exact.conjugate import CONTRADICTION
from bayesq.inference.laplace.approximation import LaplaceMixture
from bayesq.inference.laplace.marginal_likelihood import MarginalLikelihood
from bayesq.inference.laplace.tracking import MaximaSearch, ModeTracker, WarmStart
from bayesq.inference.modes.enumeration import enumerate_extrema
from bayesq.inference.modes.finite_differences import HyperparameterMode
from bayesq.inference.modes.mode_crossover import add_crossover_modes
from bayesq.inference.modes.multistart import run_multistart
from bayesq.inference.modes.step_search import create_search
from bayesq.model.conditional import ConditionalModel
from bayesq.model.group_model import GroupModel
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.model.log_concavity import is_piecewise_log_concave
from bayesq.specification.checks import check_identified
from bayesq.validation import Floats

_MAX_ROUNDS = 4  # of optimizing theta and then searching for latent modes anew
_SMALL_LATENT_SIZE = 30  # up to which a full search for latent modes takes under a second
_INNER_TOLERANCE_RATIO = 1e-5  # keeps the gradient's error at 0.3% of the outer tolerance's root

UNBOUNDED_MESSAGE = (
    "The density has no maximum: it does not decrease as the function runs off to infinity. The "
    "answers identify a flat direction of the prior from one side only (as counts that are all "
    "zero do, or linearly separable binary answers), or a penalty is unbounded. Use a proper "
    "concept such as matern(...), or join one by &."
)

type StartProvider = Callable[[int, ConditionalModel], Iterable[WarmStart]]


class Coverage(StrEnum):
    """Why the latent modes of a search can be taken as complete, or that they cannot."""

    LOG_CONCAVE = "log-concave"
    ENUMERATED = "enumerated"
    MULTISTART = "multistart"
    INCOMPLETE = "incomplete"


@dataclass(frozen=True, eq=False)
class ModeSearchResult:
    """The outcome of `search_modes`.

    Attributes
    ----------
    mixture
        The latent modes at the given ``theta``, or at the highest mode of its marginal.
    hyperparameter_modes
        The modes of that marginal that have relevant mass, highest first.
    covers_prior
        False if a scan of the hyperparameters' prior could not resolve or optimize every peak.
    marginal
        The marginal likelihood, with warm starts at the modes; None if ``theta`` was given.
    error
        Why there is no mode. The caller decides whether to raise it.
    """

    mixture: LaplaceMixture
    coverage: Coverage = Coverage.LOG_CONCAVE
    hyperparameter_modes: list[HyperparameterMode] = field(default_factory=list)
    covers_prior: bool = True
    marginal: MarginalLikelihood | None = None
    error: BayesqError | None = None

    @property
    def is_complete(self) -> bool:
        """Whether no mode of relevant mass is known to be missing."""
        return self.covers_prior and self.coverage is not Coverage.INCOMPLETE


def search_modes(
    form: LatentGaussianModel,
    rng: np.random.Generator,
    *,
    bounds: bool = True,
    theta: Floats | None = None,
    tolerance: float = 1e-9,
    score: Callable[[LaplaceMixture], float] | None = None,
    starts: StartProvider | None = None,
) -> ModeSearchResult:
    """The modes of the hyperparameters, and the latent modes of each component at the highest.

    Parameters
    ----------
    form : LatentGaussianModel
        With its normalizers absorbed into the weights.
    bounds : bool
        False ignores the hard constraints.
    theta : ndarray, optional
        Fixes the hyperparameters.
    tolerance : float
        On the squared distance to a mode of the hyperparameters, in posterior sds.
    score : callable, optional
        What the hyperparameters maximize in place of their marginal.
    starts : callable, optional
        Further starts, given a group's index and model.
    """
    check_identified(form)
    space = form.hyperparameters
    tracker = ModeTracker(model if bounds else model.unconstrained for model in form.group_models)
    latent_search = _LatentSearch(tracker, rng, starts)
    if theta is not None or not space.size:
        return latent_search.complete_search(
            latent_search.find_modes(space.start if theta is None else theta)
        )

    is_unimodal = all(model.is_log_concave for model in tracker.group_models)
    inner_tolerance = tolerance * _INNER_TOLERANCE_RATIO
    # Only with a null space can a log-concave density be unbounded, which the final search tests.
    mixture = latent_search.find_modes(
        space.start, tolerance=inner_tolerance if is_unimodal else None, is_preliminary=True
    )
    if mixture.is_unbounded:
        return latent_search.complete_search(mixture)
    search = create_search(
        MarginalLikelihood(tracker, mixture, inner_tolerance, score), space, tolerance
    )
    search.search_prior()
    for _ in range(_MAX_ROUNDS):
        if search.error:
            mixture = latent_search.find_modes(space.start)
            error = _describe_failure(mixture) or search.error
            return ModeSearchResult(mixture, Coverage.INCOMPLETE, error=error)
        best = search.modes[0]
        mixture = latent_search.find_modes(best.theta, search.marginal)
        search.marginal = MarginalLikelihood(tracker, mixture, inner_tolerance, score)
        if is_unimodal or not search.marginal.compute_value(best.theta) > best.value + 0.01:
            break
        others, search.modes = search.modes, []
        for mode in others:
            search.optimize_from(mode.theta, np.linalg.norm(mode.root, axis=1))
    result = latent_search.complete_search(mixture)
    marginal = MarginalLikelihood(tracker, result.mixture, inner_tolerance, score)
    modes = [best._replace(value=float(marginal.compute_value(best.theta))), *search.modes[1:]]
    return replace(
        result, hyperparameter_modes=modes, covers_prior=search.is_complete, marginal=marginal
    )


@dataclass(eq=False)
class _LatentSearch:
    """The global search for latent modes at fixed ``theta``."""

    tracker: ModeTracker
    rng: np.random.Generator
    provide_starts: StartProvider | None
    is_enumerated: bool = True

    def find_modes(
        self,
        theta: Floats,
        marginal: MarginalLikelihood | None = None,
        tolerance: float | None = None,
        is_preliminary: bool = False,
    ) -> LaplaceMixture:
        """The modes at ``theta``, among them those that ``marginal`` tracks.

        A preliminary search of a large model tries few starts, since a full one follows.
        """
        models, self.is_enumerated = self.tracker.fix_hyperparameters(theta), True
        starts = marginal.list_starts(models) if marginal else []
        if self.provide_starts:
            starts += chain.from_iterable(starmap(self.provide_starts, enumerate(models)))
        explore = partial(self._explore_component, is_preliminary)
        return self.tracker.find_modes(models, starts, tolerance, explore)

    def complete_search(self, mixture: LaplaceMixture) -> ModeSearchResult:
        """The result, after crossover where the structure does not enumerate the modes."""
        models, coverage = self.tracker.group_models, Coverage.MULTISTART
        if error := _describe_failure(mixture):
            return ModeSearchResult(mixture, Coverage.INCOMPLETE, error=error)
        if all(model.is_log_concave for model in models):
            return ModeSearchResult(mixture)
        is_complete = self.is_enumerated
        if all(map(_is_enumerable, models)):
            coverage = Coverage.ENUMERATED
        elif is_complete:
            mixture, is_complete = add_crossover_modes(mixture)
        return ModeSearchResult(mixture, coverage if is_complete else Coverage.INCOMPLETE)

    def _explore_component(
        self, is_preliminary: bool, search: MaximaSearch, center: Floats
    ) -> None:
        """Add the modes that other starts and the enumeration of extrema give."""
        if not (search.maxima and _is_enumerable(search.optimizer.objective.models[0].group_model)):
            run_multistart(
                search, center, self.rng, is_preliminary and len(center) > _SMALL_LATENT_SIZE
            )
        self.is_enumerated &= enumerate_extrema(search, center)


def _is_enumerable(model: GroupModel) -> bool:
    """Whether maxima and minima are the only source of several modes."""
    return all(map(is_piecewise_log_concave, model.group.non_gaussian_factors))


def _describe_failure(mixture: LaplaceMixture) -> BayesqError | None:
    """Why the mixture has no mode; None if it has one."""
    models = [model.group_model for model in mixture.models]
    if mixture.is_unbounded:
        return ModeNotFoundError(UNBOUNDED_MESSAGE)
    if mixture.modes:
        return None
    if not any(model.factors for model in models):
        return InfeasibleConstraintsError(CONTRADICTION)
    if not any(model.likelihood for model in models):
        return InfeasibleConstraintsError(
            "No function lies strictly within the hard bounds: they contradict each other or the "
            "exact answers, or have an empty interior. Loosen them, or state an equality with "
            "noise=0."
        )
    return ConvergenceError(
        "No mode was found: at every start the density was zero, or Newton's method stalled at a "
        "discontinuity of a question. Pass a start= that the answers and bounds allow, or use "
        "bq.sample."
    )
