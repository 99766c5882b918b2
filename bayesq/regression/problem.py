"""`Regression`: a `Problem` from a formula and a table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesq.decisions import Decision
from bayesq.decisions.loss import Loss
from bayesq.errors import NotApplicableError
from bayesq.formatting import format_html_table, format_value
from bayesq.likelihoods.devices import Device
from bayesq.model.extension import Extension
from bayesq.model.factors import flatten_factors
from bayesq.regression.columns import Evaluator, read_table
from bayesq.regression.design import Design, Predictor
from bayesq.regression.families import FAMILIES, build_shape_parameters
from bayesq.regression.formula import COLUMN, Formula
from bayesq.regression.observations import ResponseReader, apply_censoring
from bayesq.regression.priors import PriorOptions, TermOptions
from bayesq.regression.response import (
    Response,
    build_device_question,
    build_noise_question,
    build_predictor_question,
    read_offset,
)
from bayesq.regression.term import Term, TermContext
from bayesq.specification import Problem, Question, Statement
from bayesq.specification.expansion import StatementCompiler
from bayesq.symbolic.graphs import Array, Tensor
from bayesq.symbolic.unknowns import get_prior
from bayesq.validation import Floats


@dataclass(frozen=True, eq=False)
class _Specification:
    """The arguments of a `Regression`, and what reading a new table needs of the fitted one."""

    formula: str
    table: pd.DataFrame
    observed_table: pd.DataFrame
    options: dict[str, Any]
    reader: ResponseReader
    parameters: dict[str, Array]
    has_own_data: bool = True


class Regression(Problem):
    """A generalized additive mixed model, as a `Problem` with one function for each term.

    Parameters
    ----------
    formula : str
        As in lme4 and mgcv: linear terms and interactions, ``s(x)``, ``s(x, by=g)``, ``s(x, y)``,
        ``(1|g)``, ``(x|g)`` and ``offset(...)``.
    table : pandas or polars DataFrame, or dict of columns
        Rows with a missing response are ignored.
    family : str
        ``"gaussian"``, ``"student_t"``, ``"poisson"``, ``"negative_binomial"``, ``"bernoulli"``,
        ``"binomial"`` (with the response ``p(successes, trials)``), ``"gamma"``, ``"lognormal"``,
        ``"weibull"``, ``"beta"`` or ``"zero_inflated_poisson"``.
    priors : dict, optional
        For a term, any statement. One without a concept, such as a bound, is joined to the default
        prior. For an unknown, a number or a ``pm.X.dist(...)``. Printing the problem shows all.
    domains : dict, optional
        For a smooth or group term, its domain: a cyclic or wider `Grid`, or a `Graph`.
    noise_formula : str, optional
        The terms of the log noise, such as ``"~ s(x)"``. Their names start with ``noise_``.
    censored : str, optional
        A column of ``"left"``, ``"none"`` and ``"right"``.

    Examples
    --------
    >>> table = {"dose": [1, 2, 3, 4], "dead": [0, 3, 6, 9], "tested": [10, 10, 10, 10]}
    >>> problem = bq.Regression("p(dead, tested) ~ dose", table, family="binomial")
    >>> bq.find_map(problem).mean(bq.Response({"dose": [2.5]})).values.round(1)
    array([0.4])
    """

    domain: Design
    _specification: _Specification

    def __init__(
        self,
        formula: str,
        table: Any,
        *,
        family: str = "gaussian",
        priors: Mapping[str, Any] | None = None,
        domains: Mapping[str, Any] | None = None,
        noise_formula: str | None = None,
        censored: str | None = None,
    ) -> None:
        if not isinstance(family, str) or family not in FAMILIES:
            raise ValueError(f"family must be one of {list(FAMILIES)}, not {format_value(family)}.")
        parsed, frame, kind = (
            Formula.from_text(formula, "formula"),
            read_table(table),
            FAMILIES[family],
        )
        prior_options, domain_options = (
            PriorOptions(priors, "priors"),
            TermOptions(domains, "domains"),
        )
        reader, evaluator = ResponseReader.from_formula(parsed.response, family, frame), Evaluator()
        rows, y, offset = _select_observed_rows(frame, parsed, reader, evaluator, kind.is_count)

        parameters, constants = (
            build_shape_parameters(family, prior_options),
            reader.read_parameters(rows),
        )
        placeholder = {} if kind.dispersion is None else {kind.dispersion: 1.0}
        kind.build_device(**parameters, **constants, **placeholder).checked(y)
        center, scale = kind.summarize_response(y, offset, constants.get("trials", np.ones(len(y))))
        context = TermContext(rows, evaluator, prior_options, domain_options, "", center, scale)
        predictors = {"mean": Predictor.from_formula(parsed, context)}
        if noise_formula is not None:
            predictors["noise"] = _build_noise_predictor(noise_formula, family, context)
        elif kind.dispersion is not None:
            parameters[kind.dispersion] = kind.build_dispersion(prior_options, scale)
        prior_options.check_keys()
        domain_options.check_keys()

        design = Design(predictors, kind.link, parameters.get("psi"))
        options = {
            "family": family,
            "priors": dict(priors or {}),
            "domains": dict(domains or {}),
            "noise_formula": noise_formula,
            "censored": censored,
        }
        vars(self).update(
            domain=design,
            _specification=_Specification(formula, frame, rows, options, reader, parameters),
        )
        question, device = self.build_prediction(rows)
        data = question.observed(y, device=apply_censoring(device, y, rows, censored))
        super().__init__(design, design.build_prior(), data)

    @property
    def formula(self) -> str:
        """The argument ``formula``."""
        return self._specification.formula

    @property
    def family(self) -> str:
        """The argument ``family``."""
        return self._specification.options["family"]

    @property
    def censored(self) -> str | None:
        """The argument ``censored``."""
        return self._specification.options["censored"]

    @property
    def table(self) -> pd.DataFrame:
        """The argument ``table``, as a pandas table."""
        return self._specification.table.copy(deep=False)

    @property
    def observed_table(self) -> pd.DataFrame:
        """The rows of `table` that are answers: those with a response and a positive exposure."""
        return self._specification.observed_table.copy(deep=False)

    @property
    def terms(self) -> dict[str, Term]:
        """The terms by label, each with ``kind``, ``names``, ``domain`` and ``prior``."""
        return {term.label: term for term in self.domain.terms}

    def build_linear_predictor(self, table: Any, terms: Any = None) -> Question:
        """The question for the linear predictor of each row of ``table``, on the link scale.

        With ``terms``, a label or a list of labels, it is the sum of those terms alone, without
        offsets, and ``table`` needs only their columns.

        Examples
        --------
        >>> table = {"x": [0, 1, 2, 3], "y": [1, 3, 5, 7]}
        >>> problem = bq.Regression("y ~ x", table, priors={"noise": 0.01})
        >>> bq.sample(problem).mean(problem.build_linear_predictor(table, "x")).values.round(3)
        array([-3., -1.,  1.,  3.])
        """
        labels = None if terms is None else self.domain.find_labels(terms)
        return build_predictor_question(read_table(table), "mean", labels)

    def read_response(self, table: Any) -> Floats:
        """The left side of the formula on each row of ``table``; NaN where it is missing."""
        return self._specification.reader.read_response(read_table(table))

    def select_rows(self, rows: Any) -> Self:
        """The regression on some rows of `table`, by a mask or by their positions.

        Its default priors, grids and levels come from those rows alone.
        """
        specification = self._specification
        if not specification.has_own_data:
            raise NotApplicableError(
                "The data or the prior of this Regression were replaced, so it cannot be rebuilt "
                "from its table. Build a new Regression from a table that holds all rows."
            )
        table = specification.table.iloc[np.asarray(rows)]
        return type(self)(specification.formula, table, **specification.options)

    def build_prediction(self, table: Any) -> tuple[Question, Device]:
        frame, kind = read_table(table), FAMILIES[self.family]
        specification = self._specification
        parameters = specification.parameters | specification.reader.read_parameters(frame)
        if "noise" in self.domain.predictors:
            assert kind.dispersion is not None
            parameters[kind.dispersion] = build_noise_question(frame, kind.power)
        is_inflated = self.domain.response_factor is not None
        question = build_device_question(frame) if is_inflated else Response(frame)
        return question, kind.build_device(**parameters)

    def build_decision(self, table: Any, loss: Loss, **options: Any) -> Decision:
        """The `Decision` about the future responses of the rows of ``table``.

        ``options`` are those of `Decision`. With ``noise=0`` it is about their expected responses.

        Examples
        --------
        >>> problem = bq.Regression("sold ~ 1", {"sold": [3, 5, 4, 6]}, family="poisson")
        >>> stock = problem.build_decision({"day": [5]}, bq.losses.Linear(under=9, over=1))
        >>> bq.decide(bq.laplace(problem), stock).values
        array([8.])
        """
        if options.get("noise") is not None or options.get("device") is not None:
            return Decision(Response(table), loss, **options)
        question, device = self.build_prediction(table)
        options["device"] = device
        return Decision(question, loss, **options)

    def extend_domain(self, *items: Any) -> Self:
        """The regression whose terms' domains hold the new levels and values that ``items`` read.

        ``items`` are questions, devices, decisions or answers. The default priors stay those of
        the fitted table, and a bound in ``priors`` then holds on the whole extended domain.

        Examples
        --------
        >>> problem = bq.Regression("y ~ (1|g)", {"y": [1, 2, 4], "g": ["a", "a", "b"]})
        >>> problem.extend_domain(bq.Response({"g": ["c"]})).terms["1|g"].domain.size
        3
        """
        design = self.domain
        for item in items:
            while extensions := _list_extensions(item, design):
                design = design.include_extensions(extensions)
        if design is self.domain:
            return self
        extended = self.__replace__(domain=design, prior=design.build_prior())
        vars(extended)["_specification"] = self._specification
        return extended

    def __replace__(self, /, **changes: Any) -> Self:
        fields = super().__getstate__() | changes
        result = object.__new__(type(self))
        vars(result)["_specification"] = replace(self._specification, has_own_data=False)
        Problem.__init__(result, **fields)
        if (count := self.domain.count_components()) > 1 and result.form.size != count:
            raise NotApplicableError(
                "A Regression with an OR in its priors takes no further OR in its data."
            )
        return result

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_specification": self._specification}

    def __repr__(self) -> str:
        sections = self._list_sections()
        lines = [f"Regression({self.formula!r}, family={self.family!r}, {sections['data'][0]})"]
        return "\n  ".join(lines + sections["terms"] + sections["unknowns"])

    def _repr_html_(self) -> str:
        return format_html_table("Regression", self._list_sections())

    def _list_sections(self) -> dict[str, list[str]]:
        return {
            "formula": [self.formula],
            "family": [f"{self.family}, {self.domain.link} link"],
            "data": [f"{sum(len(answers.y) for answers in self.answers)} rows"],
            "terms": list(map(repr, self.domain.terms)),
            "unknowns": list(map(_format_unknown, self.form.unknowns)),
        }


def _list_extensions(item: Any, design: Design) -> list[Extension]:
    """What a question, device, decision or statement reads outside ``design``."""
    parts: list[Any] = []
    match item:
        case Question():
            blocks = item.compile_functional(design).terms
            return [block.name for block in blocks if isinstance(block.name, Extension)]
        case Device():
            item.bind_parameters(lambda _, value: parts.append(value))
        case Decision():
            parts = [item.question, item.device]
        case Statement():
            compiler = StatementCompiler(design, 1.0)
            factors = [compiler.compile_factor(s) for s in item.conjuncts if not s.has_concept]
            blocks = {b: m for f in flatten_factors(factors) for b, m in f.predictor.terms.items()}
            return [block.name for block in blocks if isinstance(block.name, Extension)]
    return [extension for part in parts for extension in _list_extensions(part, design)]


def _select_observed_rows(
    table: pd.DataFrame,
    formula: Formula,
    reader: ResponseReader,
    evaluator: Evaluator,
    is_count: bool,
) -> tuple[pd.DataFrame, Floats, Floats]:
    """The rows that carry information, with their responses and offsets."""
    y = reader.read_response(table)
    if not (is_given := ~np.isnan(y)).any():
        raise ValueError(f"The response {reader.expression} is missing in every row of table.")
    if not is_given.all():
        table, y = table[is_given], y[is_given]
    offset = read_offset(formula.offsets, table, evaluator, is_count)
    if (is_exposed := np.isfinite(offset)).all():
        return table, y, offset
    if y[~is_exposed].any() or not is_exposed.any():
        raise ValueError(
            f"The exposure in offset() is zero in every row, or where {reader.expression} is "
            "positive; check both."
        )
    return table[is_exposed], y[is_exposed], offset[is_exposed]


def _build_noise_predictor(text: str, family: str, context: TermContext) -> Predictor:
    """The linear predictor of the log noise, from ``noise_formula``."""
    if FAMILIES[family].dispersion is None:
        valid = [name for name, kind in FAMILIES.items() if kind.dispersion is not None]
        raise ValueError(f"noise_formula needs one of the families {valid}, not {family!r}.")
    formula = Formula.from_text(text, "noise_formula")
    if formula.response is not None and formula.response.operator != COLUMN:
        raise ValueError("noise_formula models the log noise; write it as '~ x' or 'noise ~ x'.")
    offset = read_offset(formula.offsets, context.table, context.evaluator, False)
    center = FAMILIES[family].estimate_log_noise(context.scale) - offset.mean()
    return Predictor.from_formula(
        formula, replace(context, prefix="noise_", center=center, scale=1.0)
    )


def _format_unknown(unknown: Tensor) -> str:
    """An unknown's name and prior."""
    from pymc.printing import str_for_dist

    return f"{unknown.name} ~ {str_for_dist(get_prior(unknown)).rpartition('~ ')[2]}"
