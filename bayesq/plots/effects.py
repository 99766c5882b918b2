"""Plots of the terms of a regression: each effect with its band and the partial residuals."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayesq.domains import DisjointUnion, Domain, Grid
from bayesq.likelihoods import devices
from bayesq.model.functional import EntryLabels
from bayesq.plots import beliefs, style
from bayesq.plots.observations import ObservationMarkers, split_censored_markers
from bayesq.plots.plot_data import build_plot_coordinates
from bayesq.posterior.belief import Belief
from bayesq.regression import Regression
from bayesq.regression.columns import encode_levels, find_levels, is_categorical
from bayesq.regression.term import Term, format_axis_name
from bayesq.specification import Variable
from bayesq.validation import Floats, require_type

MAX_PANELS = 36
_COLUMN_COUNT = 3
_PANEL_SIZE = (4.1, 3.2)  # inches
_LINE_POINT_COUNT = 41  # of a linear term, whose band is curved
# The residuals of these families take a few values far from the band, and show nothing.
_FAMILIES_WITHOUT_RESIDUALS = ("bernoulli", "zero_inflated_poisson")
_LINK_SCALES = {"identity": "", "log": " (log scale)", "logit": " (log odds)"}


def terms(
    belief: Belief,
    names: str | Iterable[str] | None = None,
    *,
    ci_prob: float = 0.89,
    data: bool = True,
    ax: Any = None,
) -> np.ndarray:
    """One panel for each term of a `Regression`, or each function of a problem with several.

    A term is drawn on the scale of the link, with its credible band and the partial residuals: the
    term plus the working residual of each row (Wood 2017).

    Parameters
    ----------
    names : str or list of str, optional
        The terms; by default all but the intercepts. A correlated group effect is named as its
        `Variable` is.
    data : bool
        Draw the partial residuals, or for binary and zero-inflated responses the rows' positions.
    ax : array of axes, optional
        One for each panel.

    Examples
    --------
    >>> table = {"x": [0, 1, 2, 3], "g": list("abab"), "y": [1, 4, 5, 8]}
    >>> belief = bq.sample(bq.Regression("y ~ x + g", table, priors={"noise": 0.5}))
    >>> [panel.get_xlabel() for panel in bq.plots.terms(belief)]
    ['x', 'g']
    """
    require_type(belief, Belief, "belief", "bq.sample(problem)")
    panels = _list_panels(belief)
    if names is None:
        names = [name for name, term in panels.items() if term is None or term.expressions]
    names = [names] if isinstance(names, str) else list(names)
    if not 0 < len(names) <= MAX_PANELS or not set(names) <= set(panels):
        raise ValueError(f"names must hold 1 to {MAX_PANELS} of {list(panels)}, not {names}.")
    axes = _prepare_panels(ax, len(names))
    for name, panel in zip(names, axes, strict=True):
        if (term := panels[name]) is None:
            beliefs.belief(belief, Variable(name), ci_prob=ci_prob, data=data, ax=panel)
        elif term.kind == "group":
            group_effects(belief, name, ci_prob=ci_prob, ax=panel)
        else:
            _draw_term(panel, belief, term, ci_prob, data)
    _drop_repeated_legends(axes)
    return axes


def group_effects(
    belief: Belief, name: str | None = None, *, ci_prob: float = 0.89, ax: Axes | None = None
) -> Axes:
    """The effect of each level of a group term with its credible interval, in order of size.

    ``name``, such as ``"1|store"``, may be omitted if there is one group effect.

    Examples
    --------
    >>> table = {"store": list("abcabc"), "y": [5, 1, 3, 6, 2, 4]}
    >>> problem = bq.Regression("y ~ (1|store)", table, priors={"noise": 1, "1|store_sd": 2})
    >>> [tick.get_text() for tick in bq.plots.group_effects(bq.sample(problem)).get_xticklabels()]
    ['b', 'c', 'a']
    """
    require_type(belief, Belief, "belief", "bq.sample(problem)")
    valid = [key for key, term in _list_panels(belief).items() if term and term.kind == "group"]
    if (name := valid[0] if name is None and len(valid) == 1 else name) not in valid:
        raise ValueError(f"name must be one of the group effects {valid}, not {name!r}.")
    question = Variable(str(name))
    order = np.argsort(belief.mean(question).to_numpy(), kind="stable")
    plot_data = beliefs.build_plot_data(belief, question[order], ci_prob, branches=False)
    ax = beliefs.draw_plot_data(
        ax, replace(plot_data, marks=[], quantity=_format_effect(belief, str(name))), "intervals"
    )
    ax.axhline(0, color=style.BACKGROUND_COLOR, linewidth=0.8, zorder=0)
    return ax


def _list_panels(belief: Belief) -> dict[str, Term | None]:
    """The term that each panel shows, by name; None for a function that is no term."""
    problem = belief.problem
    if isinstance(problem, Regression):
        return {
            name: term
            for term in problem.terms.values()
            for name in (term.names if term.kind == "group" else [term.label])
        }
    if not isinstance(problem.domain, DisjointUnion):
        raise ValueError("This belief is about one function; draw it with bq.plots.belief.")
    return dict.fromkeys(problem.domain.reported_names)


def _prepare_panels(ax: Any, count: int) -> np.ndarray:
    """The given axes, or a new grid of ``count`` of them."""
    if ax is None:
        column_count = 2 if count == 4 else min(count, _COLUMN_COUNT)
        row_count = -(-count // column_count)
        size = _PANEL_SIZE[0] * column_count, _PANEL_SIZE[1] * row_count
        figure = plt.figure(figsize=size, layout="constrained")
        ax = [figure.add_subplot(row_count, column_count, k + 1) for k in range(count)]
    return style.prepare_panels(ax, (1,) * count, _PANEL_SIZE)


def _drop_repeated_legends(axes: np.ndarray) -> None:
    """Remove each legend whose entries all stand in earlier panels."""
    seen: set[str] = set()
    for panel in axes:
        if (legend := panel.get_legend()) is not None:
            labels = {text.get_text() for text in legend.texts}
            if labels <= seen:
                legend.remove()
                panel.autoscale(axis="y")
            seen |= labels


def _format_effect(belief: Belief, name: str) -> str:
    """The label of an effect's axis, with the scale of its predictor."""
    assert isinstance(belief.problem, Regression)
    return (
        name + _LINK_SCALES["log" if _is_noise_term(belief, name) else belief.problem.domain.link]
    )


def _is_noise_term(belief: Belief, name: str) -> bool:
    """Whether the panel ``name`` belongs to the predictor of the noise."""
    assert isinstance(belief.problem, Regression)
    return _list_panels(belief)[name] not in belief.problem.domain.predictors["mean"].terms


def _draw_term(ax: Axes, belief: Belief, term: Term, ci_prob: float, data: bool) -> None:
    """A smooth term on its domain, a linear one over its covariate, or else the coefficients."""
    problem = belief.problem
    assert isinstance(problem, Regression)
    covariates = term.read_covariates(problem.observed_table)
    question, has_positions = Variable(term.names[0]), term.kind == "smooth"
    plot_data = beliefs.build_plot_data(belief, question, ci_prob, branches=has_positions)
    if term.kind == "linear" and covariates.shape[1] == 1:
        rows, grid = _select_representative_rows(covariates.iloc[:, 0])
        effect = problem.build_linear_predictor(problem.observed_table.iloc[rows], term.label)
        labels = EntryLabels(grid.coordinates, grid.get_position_coords(None), len(rows) > 1)
        plot_data = replace(
            beliefs.build_plot_data(belief, effect, ci_prob, branches=False),
            domain=grid,
            coordinates=build_plot_coordinates(grid),
            labels=labels,
        )
        has_positions = True
    marks = []
    if data and has_positions:
        marks = _build_residual_markers(belief, term, covariates, plot_data.domain)
    quantity = "effect of " * (term.kind == "linear") + _format_effect(belief, term.label)
    beliefs.draw_plot_data(ax, replace(plot_data, marks=marks, quantity=quantity))


def _select_representative_rows(values: pd.Series) -> tuple[np.ndarray, Grid]:
    """Indices of rows that span ``values``, and their values as a grid."""
    values = values.reset_index(drop=True)
    name = format_axis_name(str(values.name))
    if is_categorical(values) or values.dtype.kind == "b":
        levels = find_levels(values)
        rows = np.unique(encode_levels(values, levels, name), return_index=True)[1]
        return rows, Grid(**{name: pd.Categorical(levels)})
    distinct = values.drop_duplicates().sort_values()
    ranks = np.linspace(0, len(distinct) - 1, _LINE_POINT_COUNT).round().astype(int)
    nodes = distinct.iloc[np.unique(ranks)]
    unit = "1D" if values.dtype.kind == "M" else None
    return nodes.index.to_numpy(), Grid(**{name: pd.Index(nodes)}, unit=unit)


def _build_residual_markers(
    belief: Belief, term: Term, covariates: pd.DataFrame, domain: Domain
) -> list[ObservationMarkers]:
    """The partial residual of each row, or its position where that is all that can be shown."""
    problem = belief.problem
    assert isinstance(problem, Regression)
    columns = [column for _, column in covariates.items()]
    has_numeric_by = len(columns) > max(domain.ndim, 1)
    if term.kind == "smooth" and getattr(term, "by", None) is not None:
        columns = columns[:-1] if has_numeric_by else [columns[-1], *columns[:-1]]
    names = [coordinate.name for coordinate in build_plot_coordinates(domain)]
    columns = [column.reset_index(drop=True) for column in columns]
    positions = domain.locate_positions(
        dict(zip(names, columns, strict=True)) if names else columns[0]
    )
    has_residuals = not (
        has_numeric_by
        or problem.family in _FAMILIES_WITHOUT_RESIDUALS
        or _is_noise_term(belief, term.label)
        or [len(answers.y) for answers in problem.answers] != [len(positions)]
    )
    if not has_residuals:
        return [ObservationMarkers("measured here", positions, np.full(len(positions), np.nan))]
    effect = belief.mean(problem.build_linear_predictor(problem.observed_table, term.label))
    heights = effect.to_numpy() + _compute_working_residuals(belief, problem)
    answers = problem.answers[0]
    markers = ObservationMarkers("partial residuals", positions, heights)
    return split_censored_markers(markers, answers.measurement.device, answers.y)


def _compute_working_residuals(belief: Belief, problem: Regression) -> Floats:
    """``(y - μ) dη/dμ`` at the posterior mean of the linear predictor ``η``."""
    answers, link = problem.answers[0], problem.domain.link
    predictor = belief.mean(problem.build_linear_predictor(problem.observed_table)).to_numpy()
    device = answers.measurement.device
    inner = device.device if isinstance(device, devices.Censored) else device
    with np.errstate(invalid="ignore"):  # zero trials give no marker
        y = answers.y / getattr(inner, "trials", 1.0)
    if link == "identity":
        return y - predictor
    if link == "log":
        return y * np.exp(-predictor) - 1
    return y * (1 + np.exp(-predictor)) - (1 - y) * (1 + np.exp(predictor))
