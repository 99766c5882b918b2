"""The compared methods: each maps a problem and a decision to an action."""

import time
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayesq.decisions import Action, Decision, decide
from bayesq.decisions.bayes_action import find_bayes_action
from bayesq.decisions.erm.api import create_learner, fit_with_penalty
from bayesq.decisions.erm.examples import get_answer_scale
from bayesq.decisions.erm.learner import Learner
from bayesq.decisions.losses import Log
from bayesq.decisions.plug_in import find_plug_in_action
from bayesq.errors import BayesqError
from bayesq.inference.full_posterior import sample
from bayesq.inference.laplace_approximation import laplace
from bayesq.inference.map_estimate import find_map
from bayesq.likelihoods.devices import ZeroInflated
from bayesq.posterior.belief import Belief
from bayesq.specification import Problem
from bayesq.validation import require_type

METHODS = ("bayes", "laplace", "empirical-bayes", "map-mir", "map", "erm", "erm-cv")
OPTIONAL_METHODS = ("beyond-map", "map-mir-perturbation")

type Method = Callable[[], tuple[Action, Belief | None]]


@dataclass(frozen=True, eq=False)
class Outcome:
    """A method's action and the belief behind it, or the reason why it has none."""

    action: Action | None
    belief: Belief | None = None
    seconds: float = np.nan
    reason: str = ""


def validate_comparison_arguments(
    problem: Any, decision: Any, methods: Iterable[str] | None
) -> tuple[str, ...]:
    """Validate the arguments and return the method names, with ``"bayes"`` first."""
    require_type(problem, Problem, "problem", "bq.Problem(...) or bq.from_pymc(model)")
    require_type(decision, Decision, "decision", "bq.Decision(question, loss, noise=0)")
    task = decision.bind_domain(
        problem.domain, dict.fromkeys((u.name for u in problem.form.unknowns), 1.0)
    )
    # This raises for the name of an undefined part or coefficient.
    task.measurement.functional.drop_extensions().build_matrix(problem.form.layout)
    if methods is None:
        methods = [name for name in METHODS if name != "empirical-bayes" or problem.form.unknowns]
    names, choices = (
        [methods] if isinstance(methods, str) else list(methods),
        METHODS + OPTIONAL_METHODS,
    )
    if invalid_names := [name for name in names if name not in choices]:
        raise ValueError(f"methods holds {invalid_names[0]!r}; choose from {choices}.")
    return tuple(dict.fromkeys(["bayes", *names]))


class MethodComparison:
    """The methods on one data set. Shared results are cached and count in each method's time.

    ``sampling`` holds arguments of `sample`. Each method has its own random stream, so its result
    does not depend on which others run.
    """

    def __init__(
        self, problem: Problem, decision: Decision, rng: np.random.Generator, **sampling: Any
    ) -> None:
        self.problem, self.decision, self.sampling = problem, decision, sampling
        self._entropy = int(rng.integers(2**63))
        self._cache: dict[Hashable, tuple[Any, float]] = {}
        self._cached_seconds = 0.0

    def sample_posterior(self) -> Belief:
        """Return the belief of the row ``bayes``."""
        options: dict[str, Any] = self.sampling | {"random_seed": self._create_rng("bayes")}
        return self._compute_once("posterior", lambda: sample(self.problem, **options))

    def run_methods(self, names: Sequence[str]) -> dict[str, Outcome]:
        """Return the outcome of each method; ``bayes`` starts from the actions of the others."""
        outcomes = {name: self.try_method(self._methods[name]) for name in names if name != "bayes"}
        if "bayes" in names:
            starts = [each.action for each in outcomes.values() if each.action is not None]
            outcomes["bayes"] = self.try_method(partial(self.decide_bayes_action, starts))
        return {name: outcomes[name] for name in names}

    def decide_bayes_action(self, starts: Sequence[Action]) -> tuple[Action, Belief]:
        """Return the Bayes action, which none of ``starts`` beats, and the posterior."""
        belief = self.sample_posterior()
        return find_bayes_action(belief, self.decision, starts), belief

    def decide_action(self, belief: Belief, **options: Any) -> tuple[Action, Belief]:
        """Return the optimal action under ``belief``, and that belief."""
        return decide(belief, self.decision, **options), belief

    def try_method(self, method: Method) -> Outcome:
        """As `time_method`, with a failure recorded as the outcome's reason."""
        return catch_failure(partial(self.time_method, method))

    @cached_property
    def _methods(self) -> dict[str, Method]:
        """The methods other than ``bayes``, by name."""
        return {
            "laplace": partial(self._decide_by_laplace, "laplace"),
            "empirical-bayes": partial(
                self._decide_by_laplace, "empirical-bayes", unknowns="marginal"
            ),
            "beyond-map": partial(self._decide_by_laplace, "beyond-map", correction="skewness"),
            "map-mir": lambda: self.decide_action(self._find_mode()),
            "map-mir-perturbation": lambda: self.decide_action(
                self._find_mode(), method="perturbation"
            ),
            "map": self._decide_plug_in_action,
            "erm": lambda: (fit_with_penalty(self._build_learner(), 0.0), None),
            "erm-cv": lambda: (fit_with_penalty(self._build_learner(), None), None),
        }

    def time_method(self, method: Method) -> Outcome:
        """Run ``method``; raise if it is not applicable or fails."""
        self._cached_seconds, start = 0.0, time.perf_counter()
        action, belief = method()
        return Outcome(action, belief, time.perf_counter() - start + self._cached_seconds)

    def _create_rng(self, name: str) -> np.random.Generator:
        """Return the generator of the method ``name``."""
        return np.random.default_rng([self._entropy, zlib.crc32(name.encode())])

    def _decide_by_laplace(self, name: str, **options: Any) -> tuple[Action, Belief]:
        """Return the action under `laplace` with ``options``, and that belief."""
        options |= {key: self.sampling[key] for key in ("draws", "chains") if key in self.sampling}
        belief = laplace(self.problem, random_seed=self._create_rng(name), **options)
        return self.decide_action(belief)

    def _compute_once(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return or raise the cached result of ``compute``, and count its time."""
        if key in self._cache:
            self._cached_seconds += self._cache[key][1]
        else:
            start = time.perf_counter() - self._cached_seconds
            try:
                result = compute()
            except BayesqError as error:
                result = error
            self._cache[key] = result, time.perf_counter() - start
        if isinstance(result := self._cache[key][0], Exception):
            raise result
        return result

    def _find_mode(self) -> Belief:
        """Return the belief of `find_map`."""
        return self._compute_once("mode", lambda: find_map(self.problem))

    def _build_learner(self) -> Learner:
        """Return the learner that the ERM rows share."""
        build = partial(create_learner, self.problem, self.decision, self._find_mode)
        return self._compute_once("learner", build)

    def _decide_plug_in_action(self) -> tuple[Action, None]:
        """Return the feasible action nearest to the mode's expected answers."""
        mode = self._find_mode()
        task = self.decision.bind_domain(self.problem.domain, mode.unknowns)
        state = next(mode.posterior.iterate_draws())
        answers = task.measurement.functional.evaluate_states(
            state.x[:1],
            mode.posterior.layout,
            state.hyperparameters,
            component_indices=state.component_indices[:1],
        )[0]
        answers = answers * get_answer_scale(task.measurement, task.loss)
        if isinstance(task.measurement.device, ZeroInflated) and not isinstance(
            self.decision.loss, Log
        ):
            answers = mode.build_predictive(task.measurement).marginals.mean()  # with the zeros
        values = find_plug_in_action(task, answers)
        return task.build_action(values, "the mode's answers"), None


def catch_failure(run: Callable[[], Outcome]) -> Outcome:
    """Return the outcome of ``run``, or one that records its error message."""
    try:
        return run()
    except BayesqError as error:
        return Outcome(None, reason=str(error) or type(error).__name__)
