"""`Response`, and the other questions about the rows of a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from bayesq.domains import Domain
from bayesq.model.functional import Functional
from bayesq.model.functional_algebra import apply_affine_map
from bayesq.regression.columns import Evaluator, read_table
from bayesq.regression.design import Design
from bayesq.regression.formula import Expression
from bayesq.specification.questions import Question
from bayesq.validation import Floats


class Response(Question):
    """The expected response of each row of a table, for a `Regression`.

    A new group level gets a new draw of its effect. A covariate outside the fitted range is
    extrapolated by the term's concept. For the binomial families this is the probability.

    Parameters
    ----------
    table : DataFrame or dict of columns
        It needs the covariates, and not the response.

    Examples
    --------
    >>> table = {"x": [0, 1, 2, 3], "y": [1, 3, 5, 7]}
    >>> problem = bq.Regression("y ~ x", table, priors={"noise": 0.01})
    >>> bq.sample(problem).mean(bq.Response({"x": [4, 5]})).values.round(3)
    array([ 9., 11.])
    """

    def __init__(self, table: Any) -> None:
        frame = read_table(table)
        super().__init__(f"Response(<{len(frame)} rows>)", _compile_response, (frame,))

    @property
    def table(self) -> pd.DataFrame:
        """The rows, as a pandas table."""
        return self.arguments[0].copy(deep=False)


def build_device_question(table: pd.DataFrame) -> Question:
    """The question that the family's device takes: the response before any zero inflation."""
    return Question(f"rate(<{len(table)} rows>)", _compile_mean, (table,))


def build_predictor_question(
    table: pd.DataFrame, name: str, labels: tuple[str, ...] | None = None
) -> Question:
    """The linear predictor ``name`` of each row, or else the sum of the terms ``labels``."""
    text = f"{' + '.join(labels) if labels else f'{name}_predictor'}(<{len(table)} rows>)"
    return Question(text, _compile_predictor, (table, name, labels))


def build_noise_question(table: pd.DataFrame, power: float) -> Question:
    """The noise of each row under ``noise_formula``, to this ``power``."""
    log_noise = build_predictor_question(table, "noise")
    return (log_noise if power == 1 else power * log_noise).exp()


def read_offset(
    offsets: Sequence[Expression], table: pd.DataFrame, evaluator: Evaluator, allows_zero: bool
) -> Floats:
    """The sum of the offsets. If ``allows_zero``, it may be the log of a zero exposure."""
    values = [evaluator.read_numbers(offset, table, allows_zero) for offset in offsets]
    return sum(values, np.zeros(len(table)))


def _require_design(domain: Domain) -> Design:
    """``domain``, if it is that of a `Regression`."""
    if not isinstance(domain, Design):
        raise TypeError(f"Response needs a problem from bq.Regression, not one on {domain!r}.")
    return domain


def _compile_mean(domain: Domain, table: pd.DataFrame) -> Functional:
    """The inverse link of the linear predictor; zero where the exposure is zero."""
    design = _require_design(domain)
    predictor = design.predictors["mean"]
    offset = read_offset(predictor.offsets, table, predictor.evaluator, design.link == "log")
    is_exposed = np.isfinite(offset)
    linear = design.compile_terms(predictor.terms, table, np.where(is_exposed, offset, 0))
    if design.link == "identity":
        return linear
    mean = linear.compose_link(pt.exp if design.link == "log" else pt.sigmoid)
    return mean if is_exposed.all() else apply_affine_map(mean, 1.0 * is_exposed, np.zeros(()))


def _compile_response(domain: Domain, table: pd.DataFrame) -> Functional:
    """The functional of `Response`."""
    mean, factor = _compile_mean(domain, table), _require_design(domain).response_factor
    return mean if factor is None else apply_affine_map(mean, factor, np.zeros(()))


def _compile_predictor(
    domain: Domain, table: pd.DataFrame, name: str, labels: tuple[str, ...] | None
) -> Functional:
    """The functional of `build_predictor_question`."""
    design = _require_design(domain)
    if labels is not None:
        terms = [term for term in design.terms if term.label in design.find_labels(labels)]
        return design.compile_terms(terms, table, np.zeros(len(table)))
    if (predictor := design.predictors.get(name)) is None:
        raise ValueError("The question needs a Regression with a noise_formula.")
    offset = read_offset(predictor.offsets, table, predictor.evaluator, False)
    return design.compile_terms(predictor.terms, table, offset)
