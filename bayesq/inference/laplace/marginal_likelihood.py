"""``log p(y, theta)`` with the latent vector integrated out (Tierney and Kadane 1986).

The integral is exact for a Gaussian group and Laplace's approximation otherwise; hard constraints
enter by expectation propagation. The value includes the log prior of ``theta``.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
from pytensor.gradient import NullTypeGradError

from bayesq.errors import IllConditionedError, NotPositiveDefiniteError
from bayesq.inference.laplace.approximation import LaplaceMixture
from bayesq.inference.laplace.marginal_gradient import compute_marginal_gradient, is_differentiable
from bayesq.inference.laplace.tracking import ModeTracker, WarmStart, predict_mode
from bayesq.linalg.batched import BatchedCholesky
from bayesq.model.conditional import ConditionalModel
from bayesq.model.group_model import GroupModel
from bayesq.model.sites import GaussianSites
from bayesq.validation import Floats

_MAX_TRACKED_MODES = 64  # of one component, while theta varies; bounds the cost of one evaluation
_TRACKED_LOG_MASS_RANGE = 25.0  # below the total; a lighter mode of a component is dropped
_NEWTON_COST, _BARRIER_COST = 10, 50  # of an evaluation, relative to a batched one; measured
_MAX_PREDICTED_STEP = 1.5  # in theta; over a longer one, Newton's step needs its line search
_BATCH_ENTRIES = 250_000  # matrix entries in one batch: 2 MB, which stays in cache

# What a factorization raises at an extreme theta, where the density then counts as zero.
_NUMERICAL_ERRORS = (NotPositiveDefiniteError, IllConditionedError, np.linalg.LinAlgError)


class MarginalLikelihood:
    """The marginal log density of ``theta``. Evaluations start from the modes of earlier ones.

    Attributes
    ----------
    best
        The mixture of highest value so far.
    tolerance
        On the squared Newton decrement of the latent modes.
    score
        A function of the mixture that replaces its ``log_mass``; it has no gradient.
    """

    def __init__(
        self,
        tracker: ModeTracker,
        start: LaplaceMixture,
        tolerance: float = 1e-14,
        score: Callable[[LaplaceMixture], float] | None = None,
    ) -> None:
        self.tracker, self.tolerance, self.score = tracker, tolerance, score
        self.best = self._last = start
        self._best_value = self._last_value = self._compute_score(start)

    @property
    def has_gradient(self) -> bool:
        """Whether the value is differentiable, as far as the models and the best modes show."""
        is_regular = not any(mode.on_kink or mode.is_singular for mode in self.best.modes)
        return (
            self.score is None
            and is_regular
            and all(map(is_differentiable, self.tracker.group_models))
        )

    @property
    def has_only_scales(self) -> bool:
        """Whether ``theta`` enters the Gaussian terms only through the weights of their rows."""
        return all(set(model.varying_names) <= {"weights"} for model in self.tracker.group_models)

    @property
    def is_screenable(self) -> bool:
        """Whether `screen_values` is batched, and so much faster than `compute_value`."""
        return self.score is None and all(map(_is_screenable, self.tracker.group_models))

    @property
    def screening_cost(self) -> int:
        """`entry_count`, weighted by the work that `screen_values` does for each point."""
        if self.is_screenable:
            return self.entry_count
        has_barrier = any(model.barrier for model in self.tracker.group_models)
        return self.entry_count * (_BARRIER_COST if has_barrier else _NEWTON_COST)

    @property
    def latent_size(self) -> int:
        """The length of the longest latent vector."""
        return max(model.group.gaussian.width for model in self.tracker.group_models)

    @property
    def entry_count(self) -> int:
        """The number of matrix entries that one evaluation handles, as a measure of its cost."""
        matrices = (each for model in self.tracker.group_models for each in model.matrices.values())
        return sum(len(matrix.indices) for matrix in matrices) + 1

    def approximate_posterior(self, theta: Floats) -> LaplaceMixture:
        """The modes at ``theta``; there are none where the density is zero or not computable."""
        for known in (self._last, self.best):
            if np.array_equal(theta, known.theta):
                return known
        with np.errstate(all="ignore"):
            models = self.tracker.fix_hyperparameters(theta)
            mixture = LaplaceMixture(theta, models, [])
            if all(map(_is_finite, models)):
                with suppress(*_NUMERICAL_ERRORS):
                    mixture = self.tracker.find_modes(
                        models,
                        self.list_starts(models),
                        self.tolerance,
                        needs_modes=bool(self.score),
                    )
            value = self._compute_score(mixture)
        if value > self._best_value:
            self.best, self._best_value = mixture, value
        self._last, self._last_value = mixture, value
        return mixture

    def compute_value(self, theta: Floats) -> Floats:
        """The value at ``theta``, or at each column; minus infinity where there is no mode."""
        if theta.ndim > 1:
            return np.array([self.compute_value(column.copy()) for column in theta.T])
        is_last = self.approximate_posterior(theta) is self._last
        return np.asarray(self._last_value if is_last else self._best_value)

    def compute_value_and_gradient(self, theta: Floats) -> tuple[float, Floats]:
        """The value and its exact gradient, which is NaN where it does not exist."""
        value = float(self.compute_value(theta))
        return value, self.compute_gradient(self.approximate_posterior(theta))

    def compute_gradient(self, mixture: LaplaceMixture) -> Floats:
        """The gradient at a result of `approximate_posterior`; NaN where it does not exist."""
        is_regular = not any(mode.on_kink or mode.is_singular for mode in mixture.modes)
        if np.isfinite(mixture.log_mass) and is_regular:
            # PyTensor lacks the higher derivatives of some special functions.
            with np.errstate(all="ignore"), suppress(NullTypeGradError, NotImplementedError):
                return compute_marginal_gradient(mixture)
        return np.full(len(mixture.theta), np.nan)

    def screen_values(self, thetas: Floats) -> Floats:
        """Approximate values for many columns, with a row for each component; not for a `score`.

        A Gaussian group is exact. A separable likelihood takes one Newton step from `best`.
        """
        models = self.tracker.group_models
        if not (self.is_screenable and self.best.modes):
            return self.compute_value(thetas)[None]
        size, blocks = max(_BATCH_ENTRIES // self.entry_count, 1), []
        sites = [list(self._build_sites(index)) for index in range(len(models))]
        for start in range(0, thetas.shape[1], size):
            with np.errstate(all="ignore"):
                batch = self.tracker.fix_hyperparameters(thetas[:, start : start + size])
                rows = [
                    _screen_model(model, each)
                    for model, own in zip(batch, sites, strict=True)
                    for each in own
                ]
            blocks.append(np.concatenate(rows))
        values = np.hstack(blocks)
        return np.where(values < np.inf, values, -np.inf)

    def list_starts(self, models: tuple[ConditionalModel, ...]) -> list[WarmStart]:
        """The modes to track to ``models``: those of `best`, or of a nearer unimodal evaluation."""
        source, theta = self.best, models[0].theta
        if self._last.modes and all(model.is_log_concave for model in self.tracker.group_models):
            source = min(self._last, source, key=lambda each: np.abs(each.theta - theta).sum())
        is_near = 0 < np.abs(source.theta - theta).max() < _MAX_PREDICTED_STEP
        counts: Counter[tuple[int, int]] = Counter()
        starts = []
        for mode in source.modes:
            counts[key := (mode.group, mode.component)] += 1
            is_relevant = mode.log_mass > source.log_mass - _TRACKED_LOG_MASS_RANGE
            if counts[key] == 1 or (is_relevant and counts[key] <= _MAX_TRACKED_MODES):
                latent, target = mode.latent, models[mode.group]
                if is_near and _is_predictable(target.group_model) and not mode.on_kink:
                    latent = predict_mode(source.models[mode.group], target, mode)
                starts.append(WarmStart(*key, latent, mode.on_kink))
        return starts

    def _compute_score(self, mixture: LaplaceMixture) -> float:
        """The mixture's `score` or log mass; minus infinity where that is not computable."""
        if not np.isfinite(mixture.log_mass):
            return -np.inf
        if self.score is None:
            return mixture.log_mass
        with suppress(*_NUMERICAL_ERRORS):
            return float(np.fmax(self.score(mixture), -np.inf))
        return -np.inf

    def _build_sites(self, group: int) -> Iterator[GaussianSites | None]:
        """Laplace's sites at the best mode of each component; None for a Gaussian group."""
        model = self.best.models[group]
        if (likelihood := model.group_model.likelihood) is None:
            yield None
            return
        modes = {mode.component: mode for mode in reversed(self.best.modes) if mode.group == group}
        for component, mode in modes.items():
            eta = model.compute_predictor(mode.latent, component)
            _, gradient, weights = likelihood.compute_derivatives(eta, model.theta)
            yield GaussianSites(component, eta, gradient, np.abs(weights))


class SurrogateMarginal(MarginalLikelihood):
    """Another estimate of the marginal, without a gradient, for the same groups as ``reference``.

    ``function`` maps columns of ``theta`` to log densities with a row for each component.
    """

    def __init__(self, function: Callable[[Floats], Floats], reference: LaplaceMixture) -> None:
        super().__init__(ModeTracker(model.group_model for model in reference.models), reference)
        self.function = function

    @property
    def has_gradient(self) -> bool:
        """False: ``function`` returns values only."""
        return False

    def compute_value(self, theta: Floats) -> Floats:
        """The sum of ``function`` over the components."""
        values = np.logaddexp.reduce(self.screen_values(theta.reshape(len(theta), -1)))
        return values.reshape(theta.shape[1:])

    def screen_values(self, thetas: Floats) -> Floats:
        """``function`` at each column, with minus infinity in place of NaN."""
        return np.fmax(np.atleast_2d(self.function(thetas)), -np.inf)


def _screen_model(model: ConditionalModel, sites: GaussianSites | None) -> Floats:
    """Log masses by component and batch element, with ``sites`` for the likelihood."""
    analysis = model.group_model.site_rows.symbolic_factorization
    fit = model.condition_on_sites(sites, vectorized=BatchedCholesky.is_applicable(analysis))
    if sites is None or (likelihood := model.group_model.likelihood) is None:
        return model.log_scales + fit.log_normalizers
    eta = model.compute_predictor(fit.means[:, 0], sites.component)
    correction = likelihood.compute_log_density(eta, model.theta) - sites.compute_log_density(eta)
    return model.log_scales[sites.component] + fit.log_normalizers + correction


def _is_screenable(model: GroupModel) -> bool:
    """Whether Gaussian sites can replace the group's factors."""
    likelihood = model.likelihood
    is_quadratic = likelihood is None or (likelihood.is_separable and likelihood.is_smooth)
    return model.barrier is None and is_quadratic


def _is_predictable(model: GroupModel) -> bool:
    """Whether `predict_mode` applies: one smooth mode, and a predictor that is free of theta."""
    is_smooth = model.barrier is None and model.likelihood is not None and model.is_log_concave
    return is_smooth and not {"likelihood", "offsets"} & set(model.varying_names)


def _is_finite(model: ConditionalModel) -> bool:
    """Whether the arrays that depend on ``theta`` are free of overflow and NaN."""
    arrays = {
        "weights": model.rows.weights,
        "targets": model.rows.targets,
        "offsets": model.offsets,
    }
    arrays |= {"rows": model.rows.matrix.values, "basis": model.basis.values}
    varying = (array for name, array in arrays.items() if name in model.group_model.varying_names)
    return all(np.isfinite(array).all() for array in varying) and bool(
        (model.log_scales < np.inf).all()
    )
