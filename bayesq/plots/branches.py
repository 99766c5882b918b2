"""Splitting a posterior into the mixture components and modes that one band would merge."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import ndimage, signal

from bayesq.model.functional import Functional
from bayesq.plots import style
from bayesq.posterior.belief import Belief
from bayesq.posterior.marginals import Marginals
from bayesq.validation import Floats, Indices

MAX_BRANCHES = 5  # less probable ones are pooled
MIN_WEIGHT = 0.01
_MAX_UNGROUPED_COMPONENTS = 12  # more alternatives may be grouped
_MAX_CLUSTERING_ENTRIES = 200  # entries that suffice to tell modes apart
_MIN_CLUSTERING_DRAWS = 200  # fewer show gaps by chance
_MAX_ANTIMODE_RATIO = 0.3  # of the density between two modes to that at the lower one


@dataclass(frozen=True, eq=False)
class Branch:
    """One component or mode of a posterior. ``name`` is empty if it is the only one."""

    name: str
    weight: float
    marginals: Marginals
    color: str = style.COLORS[0]

    @property
    def label(self) -> str:
        """Its name and weight."""
        return f"{self.name} ({style.format_percent(self.weight)})" if self.name else ""

    @property
    def is_point(self) -> bool:
        """Whether it has no spread."""
        return len(self.marginals.weights) == 1 and not self.marginals.scale.any()

    @cached_property
    def mean(self) -> Floats:
        """The expected answers."""
        return self.marginals.mean()

    def select_entries(self, entries: Indices, color: str) -> Branch:
        """The branch for some of its entries, in another color."""
        own = self.marginals
        scale = np.broadcast_to(own.scale, (*np.shape(own.scale)[:-1], own.size))[..., entries]
        return Branch(
            self.name, self.weight, Marginals(own.weights, own.loc[:, entries], scale), color
        )

    def compute_interval(self, ci_prob: float) -> tuple[Floats, Floats]:
        """The ends of the equal-tailed intervals."""
        tail = (1 - ci_prob) / 2
        return self.marginals.quantile(tail), self.marginals.quantile(1 - tail)


def split_into_branches(belief: Belief, functional: Functional, split: bool = True) -> list[Branch]:
    """The alternatives that carry weight, each split further into its separate modes."""
    weights = belief.weights
    if not split or belief.shape == (1, 1):
        return [Branch("", 1.0, belief.posterior.compute_marginals(functional))]
    names = list(map(_format_component_name, weights.index))
    probabilities = weights.to_numpy()
    if probabilities.max() > 1 - MIN_WEIGHT:
        top = int(probabilities.argmax())
        name = names[top] if len(names) > 1 else ""
        return _assign_colors(
            _split_modes(
                belief, name, probabilities[top], belief.posterior.compute_marginals(functional)
            )
        )
    order = np.argsort(-probabilities, kind="stable")
    dominant = sorted(k for k in order[:MAX_BRANCHES] if probabilities[k] >= MIN_WEIGHT)
    if len(probabilities) > _MAX_UNGROUPED_COMPONENTS and probabilities[dominant].sum() < 0.8:
        return _assign_colors(_cluster_components(belief, functional))
    result = []
    for k in dominant:
        within = belief.given(weights.index[k])
        result += _split_modes(
            belief, names[k], probabilities[k], within.posterior.compute_marginals(functional)
        )
    rest = ~np.isin(np.arange(len(probabilities)), dominant) & (probabilities > 0)
    if probabilities[rest].sum() < MIN_WEIGHT:
        return _assign_colors(result)
    others = belief.posterior.select_components(rest).compute_marginals(functional)
    name = f"{rest.sum()} {'other ' * bool(dominant)}alternative{'s' * bool(rest.sum() > 1)}"
    return [
        *_assign_colors(result),
        Branch(name, probabilities[rest].sum(), others, style.BACKGROUND_COLOR),
    ]


def _cluster_components(belief: Belief, functional: Functional) -> list[Branch]:
    """Pool many improbable components, such as the shifts of one template, by cluster."""
    subsample = functional.select_entries(
        np.arange(0, functional.size, -(-functional.size // _MAX_CLUSTERING_ENTRIES))
    )
    states = belief.posterior.draw_functional(
        subsample, 10 * _MIN_CLUSTERING_DRAWS, belief.posterior.create_rng("families")
    )
    clusters, probabilities = _cluster_draws(states.x), belief.weights.to_numpy()
    votes = _count_votes(states.component_indices, clusters, len(probabilities))
    result = []
    for cluster in range(votes.shape[1]):
        mask = (votes.argmax(axis=1) == cluster) & votes.any(axis=1)
        if (weight := probabilities[mask].sum()) >= MIN_WEIGHT:
            name = f"like {_format_component_name(belief.weights[mask].idxmax())}"
            result.append(
                Branch(
                    name,
                    weight,
                    belief.posterior.select_components(mask).compute_marginals(functional),
                )
            )
    return (
        result
        if len(result) > 1
        else [Branch("", 1.0, belief.posterior.compute_marginals(functional))]
    )


def _format_component_name(alternative: Hashable) -> str:
    return alternative if isinstance(alternative, str) else f"alternative {alternative}"


def _assign_colors(branches: list[Branch]) -> list[Branch]:
    return [
        Branch(b.name, b.weight, b.marginals, style.get_color(k)) for k, b in enumerate(branches)
    ]


def _split_modes(belief: Belief, name: str, weight: float, marginals: Marginals) -> list[Branch]:
    """One alternative, by the modes that Laplace found or by the clusters of its draws."""
    count = len(marginals.weights)
    if belief.found_modes is not None and marginals.scale.any():
        # Nested Laplace has many Gaussians for each mode, one at each node of its design.
        is_nested = bool(belief.unknowns) and count > len(belief.found_modes)
        cluster_indices = _cluster_gaussians(marginals) if is_nested else np.arange(count)
    else:
        cluster_indices = (
            _cluster_draws(marginals.loc)
            if count >= _MIN_CLUSTERING_DRAWS
            else np.zeros(count, int)
        )
    probabilities = np.bincount(cluster_indices, marginals.weights)
    kept = np.flatnonzero(probabilities >= MIN_WEIGHT)
    if len(kept) < 2:
        return [Branch(name, weight, marginals)]
    prefix = f"{name}, " if name else ""
    return [
        Branch(
            f"{prefix}mode {n + 1}",
            weight * probabilities[k],
            _select_rows(marginals, cluster_indices == k),
        )
        for n, k in enumerate(kept)
    ]


def _cluster_gaussians(marginals: Marginals) -> Indices:
    """Label each Gaussian by the cluster that most of its draws fall in."""
    rng, draw_count = np.random.default_rng(0), 10 * _MIN_CLUSTERING_DRAWS
    rows = rng.choice(len(marginals.weights), draw_count, p=marginals.weights)
    entries = slice(None, None, -(-marginals.size // _MAX_CLUSTERING_ENTRIES))
    scale = np.broadcast_to(marginals.scale, marginals.loc.shape)[:, entries]
    clusters = _cluster_draws(rng.normal(marginals.loc[:, entries][rows], scale[rows]))
    return _count_votes(rows, clusters, len(marginals.weights)).argmax(axis=1)


def _count_votes(rows: Indices, clusters: Indices, row_count: int) -> Floats:
    """The number of draws of each component (row) in each cluster (column)."""
    votes = np.zeros((row_count, clusters.max() + 1))
    np.add.at(votes, (rows, clusters), 1)
    return votes


def _select_rows(marginals: Marginals, mask: np.ndarray) -> Marginals:
    weights, scale = marginals.weights[mask], np.atleast_2d(marginals.scale)
    scale = scale if len(scale) == 1 else scale[mask]
    return Marginals(weights / weights.sum(), marginals.loc[mask], scale)


def _cluster_draws(draws: Floats) -> Indices:
    """Label the draws by the antimodes of their density along the first principal axis."""
    centred = draws[:, :: -(-draws.shape[1] // _MAX_CLUSTERING_ENTRIES)]
    if not np.isfinite(centred).all():
        return np.zeros(len(draws), np.intp)
    centred = centred - centred.mean(axis=0)
    scores = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1]
    low, high = np.quantile(scores, [0.002, 0.998])
    if (
        len(np.unique(scores)) < _MIN_CLUSTERING_DRAWS / 4
    ):  # steps of a discrete answer are no modes
        return np.zeros(len(draws), np.intp)
    counts, edges = np.histogram(scores, 100, (low, high))
    density = np.pad(ndimage.gaussian_filter1d(counts.astype(float), 3, mode="constant"), 1)
    peaks, result = signal.find_peaks(density, prominence=0)
    is_prominent = (result["prominences"] > (1 - _MAX_ANTIMODE_RATIO) * density[peaks]) & (
        density[peaks] > 3
    )
    peaks = peaks[is_prominent]
    cuts = [edges[a + density[a:b].argmin()] for a, b in pairwise(peaks)]
    return np.searchsorted(cuts, scores)
