"""Starting points for objectives with several local minima.

A *target* is a vector with one number for each entry. It need not be feasible: each solver
projects the targets onto its action space and searches from the best of them.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial.distance import cdist

from bayesq.decisions import separable
from bayesq.decisions.loss import Loss, compute_answer_scales
from bayesq.decisions.program import Program
from bayesq.posterior.draws import Draws
from bayesq.posterior.marginals import Marginals
from bayesq.posterior.root_finding import find_monotone_root
from bayesq.validation import Floats

SCENARIO_COUNT = 1_000  # a component of weight 0.5% appears with probability 99%
MAX_MULTISTART_PARAMETERS = 50  # beyond it only the best start is refined, to bound the time
_TARGET_COUNT = 32  # of each kind; a mode of weight 10% gets a target with probability 97%
_NEIGHBOR_COUNT = 25  # scenarios that are averaged, which divides their noise by five
_START_COUNT = 3


def generate_targets(program: Program, scenarios: Draws) -> Floats:
    """Return the optimal actions of the posterior's components and modes, and perturbations.

    Modes without a component label are found as the nearest neighbors of single scenarios.
    """
    is_finite = np.isfinite(scenarios.x).all(axis=1)
    x, labels = scenarios.x[is_finite], scenarios.component_indices[is_finite]
    targets = [np.zeros(program.answers.size)]
    distinct, counts = np.unique(labels, return_counts=True)
    for label in distinct[np.argsort(-counts, kind="stable")[:_TARGET_COUNT]]:
        component = x[labels == label]
        targets += [_fit_target(program.loss, component), component.mean(axis=0)]
    if separable.is_separable(program) or not len(x):
        return np.array(targets)
    center, scales = _fit_target(program.loss, x), compute_answer_scales(Marginals.from_draws(x))
    distances = cdist(x[:: max(len(x) // _TARGET_COUNT, 1)] / scales, x / scales, "sqeuclidean")
    neighbors = np.argsort(distances, kind="stable")[:, :_NEIGHBOR_COUNT]
    targets += [_fit_target(program.loss, x[rows]) for rows in neighbors]
    targets += [center + shift * scales for shift in np.linspace(-1, 1, 9)]
    if not program.has_known_cost:
        # A Custom cost has its own length scale, which the posterior does not reveal.
        radii = np.geomspace(0.5, 10, _TARGET_COUNT)[:, None] * np.maximum(scales, center.std())
        targets += list(center + radii * np.random.default_rng(0).standard_normal(radii.shape))
        targets += [np.full(len(center), level) for level in np.quantile(center, [0, 0.5, 1])]
    return np.array(targets)


def _fit_target(loss: Loss, scenarios: Floats) -> Floats:
    """Return the loss's optimal action if it has a closed form, and the median otherwise."""
    if loss.has_closed_form or loss.options is not None:
        return loss.best(Marginals.from_draws(scenarios))
    return np.median(scenarios, axis=0)


def project_targets(program: Program, entry_optima: Floats) -> Floats:
    """Return a row of feasible parameters for each of ``program.targets``.

    Under a nonconvex loss a function class also gets exact fits to random subsets of the entries,
    as in Rousseeuw 1984, "Least median of squares regression".
    """
    assert program.targets is not None
    if (matrix := program.design.matrix) is None:
        return project_onto_limits(program, program.targets)
    offset = program.design.offset
    thetas = list(np.linalg.lstsq(matrix, (program.targets - offset).T)[0].T)
    if not program.loss.is_convex and program.size <= MAX_MULTISTART_PARAMETERS:
        rng = np.random.default_rng(0)
        for _ in range(_TARGET_COUNT):
            rows = rng.choice(len(matrix), program.size, replace=False)
            thetas.append(np.linalg.lstsq(matrix[rows], (entry_optima - offset)[rows])[0])
    return np.array(thetas)


def project_onto_limits(program: Program, targets: Floats) -> Floats:
    """Clip to the bounds, and shift the rows that exceed the budget down until they satisfy it."""
    targets = np.clip(targets, program.lower, program.upper)

    def shift_targets(shifts: Floats) -> Floats:
        return np.maximum(targets - shifts[:, None], program.lower)

    excess = np.maximum(targets.sum(axis=1) - program.total, 0)
    if not excess.any():
        return targets
    return shift_targets(
        find_monotone_root(
            lambda s: program.total - shift_targets(s).sum(axis=1), 0 * excess, 2 * excess
        )
    )


def select_starts(
    candidates: Sequence[Floats] | Floats, objective: Callable[[Floats], float], resolution: Floats
) -> list[Floats]:
    """Return the best candidates with a finite objective, skipping near duplicates.

    Two candidates are distinct if some parameter differs by more than its ``resolution``.
    """
    distinct = np.unique(candidates, axis=0)
    with np.errstate(all="ignore"):
        values = np.array([objective(candidate) for candidate in distinct])
    starts: list[Floats] = []
    for index in np.argsort(values, kind="stable")[: np.isfinite(values).sum()]:
        if all((abs(distinct[index] - start) > resolution).any() for start in starts):
            starts.append(distinct[index])
    return starts[: _START_COUNT if distinct.shape[1] <= MAX_MULTISTART_PARAMETERS else 1]
