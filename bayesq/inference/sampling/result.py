"""What a sampler returns, and the thresholds that its diagnostics must meet.

R-hat and the bulk ESS, with their thresholds, are those of Vehtari et al. (2021), "Rank-
normalization, folding, and localization"; Pareto k is that of Vehtari et al. (2024).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from bayesq.inference.sampling.shape_check import MAX_SHAPE_Z
from bayesq.lazy_imports import array_stats
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.model.layout import get_state_size
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.importance_weights import estimate_log_mean, estimate_pareto_k
from bayesq.validation import Floats, Indices

MAX_R_HAT = 1.01
MIN_ESS = 400
MAX_PARETO_K = 0.7
MAX_EVIDENCE_SE = 0.3  # in nats; above it the weights' mean is too skewed for a standard error
MIN_SHAPE = (4, 500)  # fewer chains or draws could not be checked, so samplers run these and thin
_HARMLESS_WEIGHT = 0.01  # of the total: one such weight moves an estimate by a fifth of its error
_MAX_MONITORED_COMPONENTS = 8


@dataclass(frozen=True, eq=False)
class SamplerResult:
    """One or more chains. Arrays have the leading axes (chain, draw) unless stated otherwise.

    Attributes
    ----------
    thetas, states, components
        The unconstrained hyperparameters, the state vector and the mixture component's index.
    component_weights
        (chain, component): each chain's estimate of the components' probabilities.
    stats
        Anything else recorded at each draw. ``"diverging"`` and ``"lp"`` are checked.
    log_normalizer
        The log of the model's integral, if the sampler estimates it.
    positions
        Evenly spaced draws in the sampler's own coordinates, for the shape check.
    log_weights, proposed_thetas
        (chain, count): logs of unbiased estimates of the model's integral, if there are any, and
        the hyperparameters at which an independence sampler computed them.
    """

    method: str
    thetas: Floats
    states: Floats
    components: Indices
    component_weights: Floats
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    log_normalizer: Estimate | None = None
    diagnostics: dict[str, Any] = field(default_factory=dict)
    positions: Floats = field(default_factory=partial(np.zeros, (1, 0, 0)))
    log_weights: Floats = field(default_factory=partial(np.zeros, (1, 0)))
    proposed_thetas: Floats = field(default_factory=partial(np.zeros, (1, 0, 0)))

    @classmethod
    def allocate_chain(cls, form: LatentGaussianModel, draw_count: int, **stats: type) -> Self:
        """One chain to be filled in; ``stats`` gives the dtype of each statistic."""
        return cls(
            "",
            np.zeros((1, draw_count, form.hyperparameters.size)),
            np.full((1, draw_count, get_state_size(form.layout)), np.nan),
            np.zeros((1, draw_count), np.intp),
            np.zeros((1, form.size)),
            {name: np.zeros((1, draw_count), dtype) for name, dtype in stats.items()},
        )

    @classmethod
    def from_chains(cls, method: str, chains: Sequence[Self]) -> Self:
        """The chains concatenated along the first axis."""
        arrays = {
            name: np.concatenate([getattr(chain, name) for chain in chains])
            for name, value in vars(chains[0]).items()
            if isinstance(value, np.ndarray)
        }
        stats = {name: np.concatenate([c.stats[name] for c in chains]) for name in chains[0].stats}
        return cls(method, stats=stats, **arrays)  # type: ignore[arg-type]

    def add_evidence(self, shared_se: float, are_independent: bool) -> Self:
        """With ``log_normalizer`` from ``log_weights``, whose common error is ``shared_se``."""
        if not self.log_weights.size:
            return self
        log_weights = self.log_weights.ravel()
        value, se = estimate_log_mean(log_weights)
        if not are_independent:  # the spread of the chains then guards the formula's assumptions
            by_chain = np.exp(self.log_weights - value).mean(axis=1)
            se = float(np.fmax(se, by_chain.std(ddof=1) / np.sqrt(len(by_chain))))
        diagnostics = {"evidence_se": se}
        if are_independent:
            max_ratio = _HARMLESS_WEIGHT * len(log_weights)
            diagnostics["pareto_k"] = estimate_pareto_k(log_weights, max(max_ratio, 10))
        return replace(
            self,
            log_normalizer=Estimate(value, float(np.hypot(se, shared_se))),
            diagnostics=self.diagnostics | diagnostics,
        )

    def add_diagnostics(self, entry_count: int = 32) -> Self:
        """With R-hat, ESS and the list of ``failures`` in its diagnostics.

        They cover the hyperparameters, the components, the log density, and ``entry_count`` evenly
        spaced entries of the state.
        """
        computed: dict[str, Any] = {"r_hat": 1.0, "ess_bulk": float(self.components.size)}
        if not np.isfinite(self.states).all():
            computed = {"r_hat": np.inf, "ess_bulk": 0.0}
        elif len(series := self._collect_series(entry_count)):
            computed["r_hat"] = float(np.max(array_stats.rhat(series)))
            computed["ess_bulk"] = float(np.min(array_stats.ess(series, method="bulk")))
        computed["divergences"] = int(np.sum(self.stats.get("diverging", 0)))
        computed["weights_se"] = float(
            np.max(self.component_weights.std(axis=0, ddof=1)) / len(self.component_weights) ** 0.5
        )
        diagnostics = computed | self.diagnostics
        failures = [*diagnostics.get("failures", []), *_list_failures(diagnostics)]
        return replace(self, diagnostics=diagnostics | {"failures": failures})

    @property
    def passed(self) -> bool:
        """Whether `add_diagnostics` found no failure."""
        return not self.diagnostics["failures"]

    def thin_draws(self, shape: tuple[int, int]) -> Self:
        """The first chains, with evenly spaced draws of each."""
        if shape == self.components.shape:
            return self
        draws = select_spaced_indices(self.components.shape[1], shape[1])
        return replace(
            self,
            thetas=self.thetas[: shape[0], draws],
            states=self.states[: shape[0], draws],
            components=self.components[: shape[0], draws],
            stats={name: values[: shape[0], draws] for name, values in self.stats.items()},
        )

    def _collect_series(self, entry_count: int) -> Floats:
        """(quantity, chain, draw), without the quantities that are constant up to rounding."""
        entries = np.linspace(0, self.states.shape[2] - 1, entry_count).round().astype(int)
        weights = self.component_weights.mean(axis=0)
        heaviest = np.argsort(-weights)[:_MAX_MONITORED_COMPONENTS]
        series = np.stack(
            [
                *np.moveaxis(self.thetas, 2, 0),
                *np.moveaxis(self.states[:, :, np.unique(entries)], 2, 0),
                *(self.components == k for k in heaviest if 0.01 < weights[k] < 0.99),
                self.stats.get("lp", np.zeros(self.components.shape)),
            ]
        )
        return series[np.ptp(series, axis=(1, 2)) > 1e-13 * np.abs(series).max(axis=(1, 2))]


def select_spaced_indices(length: int, count: int) -> Indices:
    """``count`` evenly spaced indices below ``length``."""
    return np.arange(count) * length // count


def _list_failures(diagnostics: dict[str, Any]) -> list[str]:
    """A message for each diagnostic that is present and outside its range."""
    ranges = {
        "r_hat": (0, MAX_R_HAT, "R-hat is {:.3f}"),
        "ess_bulk": (MIN_ESS, np.inf, "the effective sample size is {:.0f}"),
        "divergences": (0, 0, "{} transitions diverged"),
        "pareto_k": (-np.inf, MAX_PARETO_K, "Pareto k is {:.2f}"),
        "evidence_se": (0, MAX_EVIDENCE_SE, "the log evidence has a standard error of {:.2g}"),
        "shape_z": (0, MAX_SHAPE_Z, "the shape check has a z score of {:.1f}"),
        "missed_modes": (0, 0, "the draws miss {} of the modes"),
    }
    return [
        message.format(diagnostics[name])
        for name, (lower, upper, message) in ranges.items()
        if name in diagnostics and not lower <= diagnostics[name] <= upper
    ]
