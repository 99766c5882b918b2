"""What a problem's data can say about a question, before their answers are looked at."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesq.analysis.generalization.gaussian_information import (
    compute_gaussian_conditional_information,
    compute_gaussian_information,
)
from bayesq.analysis.generalization.gaussians import GaussianTerms
from bayesq.analysis.generalization.prior_dependence import find_dependent_entries
from bayesq.analysis.generalization.simulated_information import InformationSimulation
from bayesq.domains.alignment import align_entries
from bayesq.errors import ImproperDistributionError, SizeLimitError
from bayesq.model.functional import Functional
from bayesq.model.propriety import describe_impropriety
from bayesq.posterior.labeling import build_entry_index, label_entries
from bayesq.specification import Problem, Question, value
from bayesq.validation import Floats, Mask, Seed, as_count, create_generator, require_type

MAX_SHARES = 20_000_000  # answers × entries × alternatives
MAX_REPEATS = 100_000  # each is one fit; their error is then 0.3% of the spread


def learnable(
    problem: Problem,
    question: Question | None = None,
    *,
    repeats: int | None = None,
    random_seed: Seed = None,
) -> Learnable:
    """For each entry of a question, whether the data's questions can change its distribution.

    Only what was asked matters, and with which device; the answers do not.

    Parameters
    ----------
    problem : Problem
    question : Question, optional
        By default the value at every node.
    repeats : int, optional
        How many data sets to simulate and fit, where the information has no closed form. By
        default 200 if the fits have one, else 20.

    Examples
    --------
    >>> data = bq.value(0).observed(0.3, noise=1)
    >>> apart = bq.Problem(bq.Grid(x=[0, 1]), bq.independent(1), data)
    >>> bq.generalization.learnable(apart).values
    array([ True, False])
    >>> bq.generalization.learnable(apart).information.values.round(4)  # ½ log 2
    array([0.3466, 0.    ])
    >>> either = bq.independent(1).around(1) | bq.independent(1).around(-1)
    >>> bq.generalization.learnable(bq.Problem(apart.domain, either, data)).values
    array([ True,  True])
    """
    require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
    question = value() if question is None else question
    require_type(question, Question, "question", "bq.value(x)")
    if repeats is not None and (repeats := as_count(repeats, "repeats", minimum=2)) > MAX_REPEATS:
        raise ValueError(f"repeats must be at most {MAX_REPEATS:,}, not {repeats:,}.")
    problem = problem.extend_domain(question)
    if not (functional := question.compile_functional(problem.domain)).size:
        raise ValueError("The question has no entries.")
    values = find_dependent_entries(problem, functional)
    values.flags.writeable = False
    return Learnable(
        problem, question, values, repeats, int(create_generator(random_seed).integers(2**63))
    )


@dataclass(frozen=True, eq=False, repr=False)
class Learnable:
    """The result of `learnable`. It acts as the array `values`; the rest is found on first use.

    Attributes
    ----------
    values : ndarray of bool
        One for each entry of the question. False means that no answers could move it.

    Examples
    --------
    >>> data = bq.value(0).observed(0.3, noise=1)
    >>> problem = bq.Problem(bq.Grid(x=[0, 1]), bq.independent(1), data)
    >>> np.asarray(bq.generalization.learnable(problem))
    array([ True, False])
    """

    problem: Problem
    question: Question
    values: Mask
    repeats: int | None
    seed: int

    def to_xarray(self) -> xr.DataArray:
        """The values, labelled as ``belief.mean(question)`` is."""
        return self._label_values(self.values.astype(float), "learnable") == 1

    @property
    def information(self) -> xr.DataArray:
        """The mutual information ``I(entry; all answers)`` under the prior, in nats."""
        return self._label_values(self._information[0], "information")

    @property
    def information_se(self) -> xr.DataArray:
        """Its Monte Carlo error."""
        return self._label_values(self._information[1], "information_se")

    @property
    def owed(self) -> xr.DataArray:
        """By ``answer``, the nats that would be lost without it: ``I(entry; answer | others)``."""
        return self._label_values(self._conditional_information, "owed")

    @property
    def shares(self) -> xr.DataArray:
        """`owed`, scaled to add up to one over the answers; zero where nothing is owed to any."""
        is_infinite = np.isinf(self._conditional_information)
        owed = np.where(is_infinite.any(axis=0), is_infinite, self._conditional_information)
        totals = owed.sum(axis=0)
        return self._label_values(owed / np.where(totals > 0, totals, 1), "share")

    @property
    def entries(self) -> pd.Index:
        """The position, or else the number, of each entry."""
        return build_entry_index(self._functional.labels, self._functional.size)

    def flatten_result(self, result: xr.DataArray) -> Floats:
        """Return a labelled result as an array whose last axis matches `values`."""
        if self._functional.labels.is_whole_domain:
            return align_entries(result.values, "The result", self.problem.domain)
        return result.values[..., None] if self._functional.labels.is_scalar else result.values

    @cached_property
    def _functional(self) -> Functional:
        """The compiled question."""
        return self.question.compile_functional(self.problem.domain)

    @cached_property
    def _learnable_functional(self) -> Functional:
        """Its entries that depend on the data."""
        return self._functional.select_entries(np.flatnonzero(self.values))

    @property
    def _is_single_gaussian(self) -> bool:
        """Whether the information has a closed form."""
        form = self.problem.form
        return form.is_gaussian and form.size == 1 and self._functional.is_linear

    @cached_property
    def _simulation(self) -> InformationSimulation:
        """The estimator for problems without a closed form."""
        if (description := describe_impropriety(self.problem.prior_form)) is not None:
            raise ImproperDistributionError(
                f"The information needs simulated data, but the prior leaves {description} "
                "free. Use a proper concept such as matern(...), or join one by &."
            )
        return InformationSimulation(
            self.problem, self._learnable_functional, self.repeats, self.seed
        )

    @cached_property
    def _information(self) -> Floats:
        """Two rows: each entry's information, and its standard error."""
        estimates = np.zeros((2, len(self.values)))
        if self.values.any() and self._is_single_gaussian:
            estimates[0, self.values] = compute_gaussian_information(
                self.problem, self._learnable_functional
            )
        elif self.values.any() and self._is_improper:
            estimates[0, self.values] = np.inf
        elif self.values.any():
            estimates[:, self.values] = self._simulation.estimate_information()
        return estimates

    @property
    def _is_improper(self) -> bool:
        """Whether no learnable entry had a proper distribution before the data."""
        form = self.problem.prior_form
        if not (form.is_conditionally_gaussian and self._functional.is_linear):
            return False
        gaussians = GaussianTerms(form, [group.gaussian for group in form.groups])
        return bool(
            gaussians.is_improper(self._learnable_functional.build_matrix(form.layout).csr).all()
        )

    @cached_property
    def _conditional_information(self) -> Floats:
        """By observation and entry, the information given the other observations."""
        problem, count = self.problem, len(self._answer_names)
        if len(problem.answers) < len(problem.data_factors):
            raise ValueError("An OR or a bound in the data has no share; move it to the prior.")
        if count * len(self.values) * problem.form.size > MAX_SHARES:
            raise SizeLimitError(
                f"The shares of {count:,} answers in {len(self.values):,} entries exceed the limit "
                f"of {MAX_SHARES:,} numbers over all alternatives. Ask about fewer entries."
            )
        owed = np.zeros((count, len(self.values)))
        if self.values.any():
            estimates = (
                compute_gaussian_conditional_information(problem, self._learnable_functional)
                if self._is_single_gaussian
                else self._simulation.estimate_conditional_information()
            )
            owed[:, self.values] = estimates
        return owed

    @cached_property
    def _answer_names(self) -> list[str]:
        """The call's name, or else its number, with the answer's position in it."""
        calls = self.problem.answers
        names = [a.name or ("y" if len(calls) == 1 else f"y{k}") for k, a in enumerate(calls)]
        return [f"{name}[{i}]" for name, a in zip(names, calls, strict=True) for i in a.index]

    def _label_values(self, values: Floats, name: str) -> xr.DataArray:
        """Label values by entry and, if they have two axes, by observation."""
        leading_coords = {"answer": self._answer_names} if values.ndim > 1 else None
        return label_entries(
            values.copy(), self._functional.labels, self.problem.domain, leading_coords
        ).rename(name)

    def __getstate__(self) -> dict[str, Any]:
        cache_names = ("_functional", "_learnable_functional", "_simulation")
        return {name: each for name, each in vars(self).items() if name not in cache_names}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[bool]:
        return iter(self.values.tolist())

    def __getitem__(self, index: Any) -> Any:
        return self.values[index]

    def __bool__(self) -> bool:
        return bool(self.values)

    def __repr__(self) -> str:
        return f"Learnable({self.values.sum()} of {len(self.values)} entries of {self.question!r})"
