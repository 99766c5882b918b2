"""`laplace`: a Gaussian at every mode of every alternative, integrated over the unknowns."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bayesq.errors import ConvergenceError, NotApplicableError
from bayesq.inference.laplace.approximation import ComponentMode
from bayesq.inference.laplace.corrections import (
    MAX_SKEWNESS,
    compute_log_evidence_correction,
    correct_skewness,
    draw_importance_samples,
)
from bayesq.inference.mode_solution import TOO_MANY_MODES_MESSAGE, ModeSolution, solve_modes
from bayesq.inference.modes.integration import Design, build_design
from bayesq.inference.user_model.approximations import approximate_model_posterior
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.posterior.belief import Belief
from bayesq.posterior.deferred import Deferred
from bayesq.posterior.draws import Draws, check_draws_size
from bayesq.posterior.empirical import EmpiricalPosterior
from bayesq.posterior.estimate import Estimate
from bayesq.posterior.gaussian_mixture import GaussianGroup, GaussianMixturePosterior
from bayesq.posterior.importance_weights import (
    compute_relative_ess,
    estimate_log_mean,
    estimate_pareto_k,
    resample_systematically,
)
from bayesq.posterior.input_noise_check import check_quadrature_error
from bayesq.specification import Problem
from bayesq.validation import Floats, Seed, as_count, create_generator, require_type

DIAGNOSTIC_DRAW_COUNT = 1000
MAX_PARETO_K = 0.7  # Vehtari et al. 2024, Pareto smoothed importance sampling
_MIN_EFFECTIVE_DRAWS = 100  # gives a mean a standard error of a tenth of an sd
_MAX_IRREGULAR_WEIGHT = 1e-6  # of the modes that have no Gaussian, at the mode of the unknowns
_MAX_IRREGULAR_DESIGN_WEIGHT = 0.05  # the same over the design; they count with their Gaussians
_CENTER_TOLERANCE = 2e-3  # squared sds; the design's weights correct a center that is 0.05 sd off
_CORRECTIONS = (None, "skewness", "importance")
_UNKNOWNS = ("integrated", "marginal", "integrate")


def laplace(
    problem: Problem,
    *,
    unknowns: str = "integrated",
    correction: str | None = None,
    draws: int = 1000,
    chains: int = 4,
    random_seed: Seed = None,
) -> Belief:
    """A Gaussian at every mode of every alternative, weighted by its mass.

    The mass is ``p(mode) · (2π)^(n/2) / √det(-Hessian)``, so the result is exact where the
    alternatives are Gaussian and nothing is unknown.

    Parameters
    ----------
    problem : Problem
    unknowns : {"integrated", "marginal", "integrate"}
        ``"integrated"`` sums over a deterministic design around the modes of the unknowns (nested
        Laplace). ``"marginal"`` fixes them at the highest mode (empirical Bayes). ``"integrate"``
        takes a larger, random design, and reports its error in ``log_evidence_se``.
    correction : {None, "skewness", "importance"}
        ``"skewness"`` shifts the Gaussians by the third derivatives of the log density, which makes
        means and risks right to the next order in 1/β. ``"importance"`` resamples the Gaussians'
        draws with the weights that make them the posterior's.
    draws, chains, random_seed
        Of the belief's draws, as in `sample`.

    Returns
    -------
    Belief
        With ``modes``, given the most probable unknowns. In ``diagnostics``, ``pareto_k`` and
        ``efficiency`` measure the error, and ``corrected_log_evidence`` has the next order in 1/β.
        Both attributes are computed when they are first read.

    Raises
    ------
    NotApplicableError
        If a mode lies on a hard bound or has no curvature, or there are too many modes to list; or
        if the series of ``correction="skewness"`` diverges.
    ConvergenceError
        If the importance weights of the unknowns or of ``correction`` are too uneven.

    Examples
    --------
    >>> count = bq.value(0).exp().observed(2, device=bq.devices.Poisson())
    >>> belief = bq.laplace(bq.Problem(bq.Grid(x=[0]), None, count))
    >>> np.exp([belief.log_evidence, belief.diagnostics["corrected_log_evidence"]]).round(4)
    array([0.4798, 0.4997])
    """
    require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
    if not isinstance(unknowns, str) or unknowns not in _UNKNOWNS:
        raise ValueError(f"unknowns must be one of {_UNKNOWNS}, not {unknowns!r}.")
    if not isinstance(correction, str | None) or correction not in _CORRECTIONS:
        raise ValueError(f"correction must be one of {_CORRECTIONS}, not {correction!r}.")
    shape, rng = (
        (as_count(chains, "chains"), as_count(draws, "draws")),
        create_generator(random_seed),
    )
    if isinstance(problem, ModelProblem):
        if correction == "skewness":
            raise NotApplicableError(
                'correction="skewness" needs a problem made of statements. For a PyMC model use '
                'correction="importance".'
            )
        return approximate_model_posterior(problem, unknowns, correction is not None, shape, rng)
    options: dict[str, Any] = {"shape": shape, "seed": int(rng.integers(2**63))}
    solution = solve_modes(problem, tolerance=1e-9 if unknowns == "marginal" else _CENTER_TOLERANCE)
    result = solution.search_result
    design = Design([result.mixture], np.zeros(1), solution.log_mass)
    _check_regular_modes(design, _MAX_IRREGULAR_WEIGHT)
    if not result.is_complete:
        raise NotApplicableError(TOO_MANY_MODES_MESSAGE)
    extra: dict[str, Any] = {}
    if result.marginal is not None and unknowns != "marginal":
        design = build_design(
            result.marginal, result.hyperparameter_modes, rng if unknowns == "integrate" else None
        )
        _check_regular_modes(design, _MAX_IRREGULAR_DESIGN_WEIGHT)
        extra["points"] = len(design.log_ratios) or len(design.mixtures)
    failures, log_mass = ["the unknowns"] * (not design.has_converged), design.log_mass
    if correction != "importance" or problem.form.is_conditionally_gaussian:
        corrected = _correct_design(design, rng) if correction == "skewness" else design
        posterior: Any = replace(_build_gaussian_mixture(solution, corrected), **options)
    else:
        posterior, log_weights = _resample_draws(problem, design, rng, **options)
        change = estimate_log_mean(log_weights)
        log_mass = Estimate(log_mass.value + change.value, float(np.hypot(log_mass.se, change.se)))
        extra |= _summarize_weights(log_weights)
        is_degenerate = extra["efficiency"] < min(_MIN_EFFECTIVE_DRAWS / len(log_weights), 0.5)
        failures += ["the function"] * (extra["pareto_k"] > MAX_PARETO_K or is_degenerate)
    fields = {
        "problem": problem,
        "method": "laplace",
        "posterior": posterior,
        "estimate_evidence": solution.defer_evidence(log_mass),
        "diagnostics": Deferred(
            partial(_compute_diagnostics, solution, design, extra, rng.spawn(1)[0])
        ),
        "found_modes": Deferred(lambda: solution.modes),
    }
    belief = Belief(**fields) if solution.exact is None else replace(solution.exact, **fields)
    if failures:
        raise ConvergenceError(
            f"The importance weights of {' and of '.join(failures)} are too uneven: the posterior "
            "is far from Gaussian. Use bq.sample.",
            belief,
        )
    return check_quadrature_error(belief)


def _check_regular_modes(design: Design, max_weight: float) -> None:
    """Raise if modes on a bound, or without curvature, have ``max_weight`` or more."""
    modes = [mode for mixture in design.mixtures for mode in mixture.modes]
    pairs = zip(design.mixtures, np.exp(design.log_weights), strict=True)
    weights = np.concatenate([weight * mixture.weights for mixture, weight in pairs])
    if not weights[[mode.on_bound for mode in modes]].sum() < max_weight:
        raise NotApplicableError(
            "A mode lies on a hard bound, where no Gaussian approximates the posterior. Use "
            "bq.sample, or give the bound a positive softness."
        )
    if not weights[[mode.is_singular for mode in modes]].sum() < max_weight:
        raise NotApplicableError(
            "A mode has no curvature in some direction, as at a phase transition or on a plateau, "
            "so no Gaussian approximates the posterior. Use bq.sample."
        )


def _correct_design(design: Design, rng: np.random.Generator) -> Design:
    """`correct_skewness` at each design point."""
    mixtures, weights = zip(*(correct_skewness(m, rng) for m in design.mixtures), strict=True)
    if np.exp(design.log_weights) @ weights > _MAX_IRREGULAR_DESIGN_WEIGHT:
        raise NotApplicableError(
            "The expansion around the mode does not converge: the density is not differentiable "
            f"there, or its skewness exceeds {MAX_SKEWNESS:g}. Use bq.sample."
        )
    return design._replace(mixtures=list(mixtures))


def _constrain_design(problem: Problem, design: Design) -> dict[str, Floats]:
    """The unknowns by name, with a row for each design point."""
    return problem.form.hyperparameters.constrain_draws(
        np.array([m.theta for m in design.mixtures])
    )


def _build_gaussian_mixture(solution: ModeSolution, design: Design) -> GaussianMixturePosterior:
    """The Gaussians of all modes at all design points."""
    if solution.exact is not None:
        return solution.exact.posterior
    groups, form, values = [], solution.problem.form, _constrain_design(solution.problem, design)
    for index, (mixture, log_weight) in enumerate(
        zip(design.mixtures, design.log_weights, strict=True)
    ):
        by_factorization: dict[Any, list[ComponentMode]] = {}
        for mode in mixture.modes:
            by_factorization.setdefault(mode.factorization, []).append(mode)
        unknowns, thetas = (
            {name: rows[index] for name, rows in values.items()},
            design.represented_thetas,
        )
        represented = form.hyperparameters.constrain_draws(thetas[index]) if thetas else {}
        for factorization, modes in by_factorization.items():
            model, means = mixture.models[modes[0].group], np.column_stack([m.state for m in modes])
            indices = model.component_indices[[mode.component for mode in modes]]
            log_weights = (
                np.array([mode.log_mass for mode in modes]) - mixture.log_mass + log_weight
            )
            groups.append(
                GaussianGroup(
                    means, model.basis, factorization, indices, log_weights, unknowns, represented
                )
            )
    return GaussianMixturePosterior.from_groups(groups, form.layout, form.size)


def _resample_draws(
    problem: Problem, design: Design, rng: np.random.Generator, shape: tuple[int, int], seed: int
) -> tuple[EmpiricalPosterior, Floats]:
    """Importance resampling of the Gaussians' draws, and the log weights before it."""
    count = shape[0] * shape[1]
    check_draws_size(count, len(design.mixtures[0].modes[0].state))
    points, counts = np.unique(
        resample_systematically(design.log_weights, count, rng), return_counts=True
    )
    blocks, log_ratios = zip(
        *(
            draw_importance_samples(design.mixtures[i], n, rng, True)
            for i, n in zip(points, counts, strict=True)
        ),
        strict=True,
    )
    rows, log_weights = np.repeat(points, counts), np.concatenate(log_ratios)
    values = _constrain_design(problem, design)
    unknowns = {name: each[rows] if len(each) > 1 else each for name, each in values.items()}
    states = replace(Draws.concatenate_blocks(blocks), hyperparameters=unknowns)
    totals = np.full(problem.form.size, -np.inf)
    np.logaddexp.at(totals, states.component_indices, log_weights)
    posterior = EmpiricalPosterior(
        draws=states.select_rows(resample_systematically(log_weights, count, rng)),
        log_weights=totals - np.logaddexp.reduce(totals),
        shape=shape,
        seed=seed,
        layout=problem.form.layout,
    )
    return posterior, log_weights


def _summarize_weights(log_weights: Floats) -> dict[str, float]:
    """Pareto k and the relative effective sample size of importance weights."""
    return {
        "pareto_k": estimate_pareto_k(log_weights),
        "efficiency": compute_relative_ess(log_weights),
    }


def _compute_diagnostics(
    solution: ModeSolution, design: Design, extra: dict[str, Any], rng: np.random.Generator
) -> dict[str, Any]:
    """The error of the Gaussians given the most probable unknowns, and that of the design."""
    problem, mixture = solution.problem, solution.search_result.mixture
    expansion_term, log_weights = Estimate(0.0), np.zeros(DIAGNOSTIC_DRAW_COUNT)
    if not problem.form.is_conditionally_gaussian:
        expansion_term = compute_log_evidence_correction(mixture, rng)
        log_weights = draw_importance_samples(mixture, DIAGNOSTIC_DRAW_COUNT, rng, False)[1]
    importance_term = estimate_log_mean(log_weights)
    diagnostics = solution.diagnostics | _summarize_weights(log_weights)
    diagnostics |= {
        "log_evidence_correction": expansion_term.value,
        "log_evidence_correction_se": expansion_term.se,
        "importance_correction": importance_term.value,
        "importance_correction_se": importance_term.se,
    }
    if not problem.prior_is_conditioned or problem.prior_form.is_gaussian:
        log_evidence = solution.defer_evidence(design.log_mass)().value
        diagnostics["corrected_log_evidence"] = float(log_evidence + expansion_term.value)
    if len(design.log_ratios):
        diagnostics["unknowns_pareto_k"] = estimate_pareto_k(design.log_ratios)
    return diagnostics | extra
