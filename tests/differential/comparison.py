"""Adaptive quadrature, and the comparison of a sampled belief with it."""

import itertools
import time
from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from scipy import special

import bayesq as bq
from tests.differential.problems import draw_problem

PROBABILITIES = np.array([0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99])
MAX_Z = 5.0  # some thirty comparisons for each of a thousand problems
MAX_CPU_SECONDS = 60.0
_INITIAL_CELLS, _SPLIT_CELLS, _LEVELS = 32_768, 24_000, 9
_MIN_REFERENCE_ESS = 4_000


class Outcome(NamedTuple):
    """``status`` is "right", "wrong", "refused", "timeout" or "no reference"."""

    status: str
    seconds: float
    details: str


def compute_ess(log_weights):
    weights = special.softmax(log_weights)
    return 1 / (weights @ weights)


def integrate_cube(evaluate, dimension, rng):
    """Values and log weights at one uniform point in each cell of an adaptive partition.

    The cells that hold the most mass of a tempered density are bisected, level by level, so that
    the partition follows a narrow ridge from a wide neighborhood down to the ridge itself.
    """
    count = round(_INITIAL_CELLS ** (1 / dimension))
    corners = np.array(list(itertools.product(np.arange(count) / count, repeat=dimension)))
    sizes, children = np.full(len(corners), 1 / count), np.array(list(np.ndindex(*[2] * dimension)))

    def sample_cells(corners, sizes):
        with np.errstate(all="ignore"):
            return evaluate(corners + sizes[:, None] * rng.random(corners.shape))

    for _ in range(_LEVELS):
        log_densities, split_count = sample_cells(corners, sizes)[1], _SPLIT_CELLS // len(children)
        for power in 0.25 ** np.arange(30):
            log_masses = power * log_densities + dimension * np.log(sizes)
            if not compute_ess(log_masses) < split_count / 3:
                break
        is_split = np.zeros(len(sizes), bool)
        is_split[np.argpartition(-log_masses, split_count)[:split_count]] = True
        halves = sizes[is_split] / 2
        new_corners = corners[is_split, None] + halves[:, None, None] * children
        corners = np.vstack([corners[~is_split], new_corners.reshape(-1, dimension)])
        sizes = np.append(sizes[~is_split], np.repeat(halves, len(children)))
    corners, sizes = np.tile(corners, (2, 1)), np.tile(sizes, 2)
    values, log_densities = sample_cells(corners, sizes)
    return values, log_densities + dimension * np.log(sizes) - np.log(2)


def compare_with_quadrature(seed):
    """Marginal distributions with their tails, the components' weights, and the evidence."""
    case, rng = draw_problem(seed), np.random.default_rng(seed)
    parts = [
        integrate_cube(lambda points, k=k: case.evaluate(points, k), case.dimension, rng)
        for k in range(case.component_count)
    ]
    values, log_weights = map(np.concatenate, zip(*parts, strict=True))
    with np.errstate(all="ignore"):
        if not (reference_ess := compute_ess(log_weights)) >= _MIN_REFERENCE_ESS:
            return Outcome("no reference", 0.0, case.description)
    start = time.process_time()
    try:
        belief = bq.sample(case.problem, cores=1, random_seed=seed, progressbar=False)
        log_evidence = belief.log_evidence
    except bq.BayesqError as error:
        return Outcome("refused", time.process_time() - start, f"{case.description}: {error}")
    seconds, weights = time.process_time() - start, special.softmax(log_weights)
    draws = np.moveaxis(belief.draws().to_numpy().reshape(4, 1000, -1), 2, 0)
    draws = [
        *draws,
        *(each.reshape(4, 1000) for each in belief.posterior.hyperparameter_draws.values()),
    ]
    errors = {}
    for index, (own, reference) in enumerate(zip(draws, values.T, strict=True)):
        quantiles = np.quantile(reference, PROBABILITIES, weights=weights, method="inverted_cdf")
        indicators = own <= quantiles[:, None, None]
        ess = np.fmin(array_stats.ess(indicators * 1.0, method="mean"), own.size)
        # The arcsine transform gives a proportion the same variance in the tails as in the middle.
        gaps = np.arcsin(indicators.mean(axis=(1, 2)) ** 0.5) - np.arcsin(PROBABILITIES**0.5)
        z = 2 * gaps / np.sqrt(1 / ess + 1 / reference_ess)
        errors[f"quantile {PROBABILITIES[np.abs(z).argmax()]} of entry {index}"] = z[
            np.abs(z).argmax()
        ]
    if case.component_count > 1:
        # The prior's alternatives come first in the labels.
        is_first = np.array([str(label).startswith("0") for label in belief.weights.index])
        gap = belief.weights.to_numpy()[is_first].sum() - weights[: len(parts[0][1])].sum()
        errors["weight"] = gap / np.sqrt(
            0.25 / belief.diagnostics["ess_bulk"] + belief.diagnostics["weights_se"] ** 2
        )
    errors["evidence"] = (log_evidence - special.logsumexp(log_weights)) / np.hypot(
        belief.log_evidence_se, reference_ess**-0.5
    )
    worst = max(errors, key=lambda name: abs(errors[name]))
    status = (
        "wrong"
        if not abs(errors[worst]) <= MAX_Z
        else "timeout"
        if seconds > MAX_CPU_SECONDS
        else "right"
    )
    tried = "".join(f" [{each}]" for each in belief.diagnostics.get("tried", []))
    return Outcome(
        status,
        seconds,
        f"{belief.method}{tried}, z = {errors[worst]:.1f} for {worst}: {case.description}",
    )
