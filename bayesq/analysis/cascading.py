"""Two uses of a fitted model: as the prior mean, or as a covariate (Lemm 1996, section 5.4)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bayesq.analysis import studying
from bayesq.decisions import Decision
from bayesq.inference.full_posterior import sample
from bayesq.specification import Problem, basis, coefficient
from bayesq.specification.statements import join_statements
from bayesq.validation import Seed, create_generator, require_type

_COEFFICIENT_NAME = "model"


@dataclass(frozen=True, eq=False, repr=False)
class Cascades:
    """One problem without a fitted model, with it as the prior mean, and with it as a covariate.

    Attributes
    ----------
    problems : dict of Problem
        By ``"no-cascade"``, ``"prior-cascade"`` and ``"input-cascade"``.

    Examples
    --------
    >>> data = bq.value([1, 4]).observed([1, 4], noise=0.1)
    >>> problem = bq.Problem(bq.Grid(x=range(6)), bq.matern(0.5, 2), data)
    >>> list(bq.cascades(problem, lambda x: x).problems)
    ['no-cascade', 'prior-cascade', 'input-cascade']
    """

    problems: Mapping[str, Problem]

    def compare(self, *, random_seed: Seed = None, progressbar: bool = True) -> pd.DataFrame:
        """Compare the problems on their own data.

        Returns
        -------
        DataFrame
            For each problem the ``log_evidence``, the posterior ``probability`` from equal prior
            odds, and the posterior mean and sd of the model's ``coefficient``.
        """
        rngs = create_generator(random_seed).spawn(len(self.problems))
        beliefs = {
            name: sample(problem, random_seed=rng, progressbar=progressbar)
            for (name, problem), rng in zip(self.problems.items(), rngs, strict=True)
        }
        log_evidences = [belief.log_evidence for belief in beliefs.values()]
        fitted, slope = beliefs["input-cascade"], coefficient(_COEFFICIENT_NAME)
        columns = {
            "log_evidence": log_evidences,
            "probability": special.softmax(log_evidences),
            "coefficient": [0.0, 1.0, fitted.mean(slope).item()],
            "coefficient_sd": [0.0, 0.0, fitted.sd(slope).item()],
        }
        return pd.DataFrame(columns, index=pd.Index(list(beliefs), name="method"))

    def study(
        self,
        decision: Decision,
        *,
        truth: Any,
        repeats: int,
        sizes: Iterable[int] | None = None,
        ci_prob: float = 0.89,
        n_jobs: int | None = None,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> pd.DataFrame:
        """Score each problem's Bayes action on the same data sets, simulated from ``truth``.

        Arguments and result are those of `bayesq.study`. Its ``method`` names the problem, and its
        ``regret`` is against ``"no-cascade"``, so it is negative where the model helps.
        """
        if truth is None:
            raise ValueError(
                "truth is None, but the three problems have different priors to draw it from. "
                "Pass a function, or a statement to draw functions from."
            )
        options: dict[str, Any] = {
            "truth": truth,
            "repeats": repeats,
            "sizes": None if sizes is None else list(sizes),
            "ci_prob": ci_prob,
            "n_jobs": n_jobs,
            "random_seed": int(create_generator(random_seed).integers(2**63)),
            "progressbar": progressbar,
        }
        tables = {
            name: studying.study(problem, decision, methods=[], **options)
            for name, problem in self.problems.items()
        }
        reference_risk = tables["no-cascade"]["true_risk"]
        results = pd.concat(
            table.assign(method=name, regret=table["true_risk"] - reference_risk)
            for name, table in tables.items()
        )
        return results.sort_index(kind="stable", ignore_index=True)

    def __repr__(self) -> str:
        rows = (f"  {name}: {problem.prior!r}" for name, problem in self.problems.items())
        return "\n".join(["Cascades", *rows])


def cascades(problem: Problem, model: Any, *, sd: Any = 1.0) -> Cascades:
    """Set up the comparison of a prior cascade and an input cascade.

    A *prior cascade* takes the model's output as the template, so it helps from the first answer.
    An *input cascade* adds that output times a coefficient with prior ``N(0, sd²)``, so the data
    can rescale or reverse it. In both, the problem's concepts describe the remainder, and its
    bounds and answers concern the whole function.

    Parameters
    ----------
    problem : Problem
    model
        A fitted model with ``predict``, or any other form of a template.
    sd : float or unknown
        The prior sd of the coefficient. 1 suits a model in the units of the function.

    Examples
    --------
    The model has the wrong sign, which only the input cascade can correct.

    >>> data = bq.value([1, 2, 4]).observed([1, 2, 4], noise=0.1)
    >>> problem = bq.Problem(bq.Grid(x=range(6)), bq.matern(0.2, 2), data)
    >>> table = bq.cascades(problem, lambda x: -x).compare()
    >>> table.loc["input-cascade", ["probability", "coefficient"]].round(1).tolist()
    [1.0, -1.0]
    """
    require_type(problem, Problem, "problem", "bq.Problem(domain, prior, data)")
    if problem.prior is None or not problem.prior.has_concept:
        raise ValueError(
            "problem.prior has no concept to describe the model's error; add one, such as "
            "bq.matern(1, 2)."
        )
    outputs = problem.domain.evaluate_function(model, "model")
    if not np.any(outputs):
        raise ValueError("model is zero at every node, so the cascades equal the problem itself.")
    conjuncts = problem.prior.conjuncts
    remainder = join_statements(each for each in conjuncts if each.has_concept)
    conditions = [each for each in conjuncts if not each.has_concept]
    columns = {_COEFFICIENT_NAME: outputs}
    # A unit coefficient adds to the problem's own templates, which .around() would replace.
    unit_coefficient = coefficient(_COEFFICIENT_NAME).observed(1, noise=0)
    priors = {
        "prior-cascade": [basis(columns, 1) + remainder, unit_coefficient, *conditions],
        "input-cascade": [basis(columns, sd) + remainder, *conditions],
    }
    problems = {
        name: Problem(problem.domain, join_statements(prior), problem.data, problem.beta)
        for name, prior in priors.items()
    }
    return Cascades({"no-cascade": problem} | problems)
