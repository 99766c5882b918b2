"""Plots that compare methods: their actions, risks and learning curves."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates, ticker
from matplotlib.axes import Axes

from bayesq.analysis.comparison import Comparison
from bayesq.analysis.repeating import summarize
from bayesq.decisions.actions import Select
from bayesq.decisions.erm.examples import get_answer_scale
from bayesq.domains.dates import as_dates, has_dates
from bayesq.plots import beliefs, style
from bayesq.plots.branches import Branch
from bayesq.plots.plot_data import PlotData
from bayesq.posterior.marginals import Marginals
from bayesq.specification import value
from bayesq.symbolic.graphs import is_symbolic
from bayesq.validation import Floats, require_type

_MUTED_COLORS = (
    "#7F7F7F",
    "#B39B5C",
    "#9A86B5",
    "#6FA3A0",
    "#C08F8F",
)  # plans have the strong colours
_OMITTED_METHODS = ("laplace", "erm-cv")
_BAR_TRUNCATION_RATIO = 20  # a bar that is this many times the next is truncated
_COLUMN_LABELS = {
    "true_risk": "true risk",
    "loss": "realised loss",
    "regret": "regret against full Bayes",
}


def comparison(
    result: Comparison, *, methods: Iterable[Hashable] | None = None, ax: Any = None
) -> np.ndarray:
    """The result of `compare` in two panels: `plans` and `risks`. ``ax`` is a pair of axes.

    Examples
    --------
    >>> data = bq.value([0, 0, 0]).observed([0.5, 2, 1.5], noise=1)
    >>> level = bq.Decision(bq.value(0), bq.losses.Linear(under=9, over=1), noise=1)
    >>> result = bq.compare(bq.Problem(bq.Grid(x=[0]), bq.independent(1), data), level)
    >>> forecast, bars = bq.plots.comparison(result)
    """
    require_type(result, Comparison, "result", "bq.compare(problem, decision)")
    both = style.prepare_panels(ax, (2, 1), (11, 4))
    plans(result, methods=methods, ax=both[0])
    risks(result, ax=both[1])
    return both


def plans(
    result: Comparison, *, methods: Iterable[Hashable] | None = None, ax: Axes | None = None
) -> Axes:
    """The full posterior's forecast, with the data, each method's action, and any truth.

    ``methods`` picks the rows; by default all but ``"laplace"`` and ``"erm-cv"``. The band is that
    of the future answers, except along a curve with non-Gaussian noise, where it is that of their
    mean. Methods that act alike share one line. Planned counts are drawn per trial or unit of
    exposure, as the forecast and the data are.

    Examples
    --------
    >>> data = bq.value([0, 0, 0]).observed([0.5, 2, 1.5], noise=1)
    >>> problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), data)
    >>> stock = bq.Decision(bq.value(0), bq.losses.Linear(under=9, over=1), noise=1)
    >>> ax = bq.plots.plans(bq.compare(problem, stock, methods=["map"]))
    """
    require_type(result, Comparison, "result", "bq.compare(problem, decision)")
    actions = _find_distinct_actions(result, methods)
    belief, question = result.beliefs["bayes"], result.decision.question
    functional = belief.build_functional(question)
    task = result.decision.bind_domain(belief.problem.domain, belief.unknowns)
    noise = task.measurement.noise
    is_binary = task.loss.options is not None or isinstance(task.actions, Select)
    if not is_binary:
        units = get_answer_scale(task.measurement, task.loss)
        units = np.where(units > 0, units, np.nan)
        actions = {label: (name, values / units) for label, (name, values) in actions.items()}
    is_curve = (
        functional.labels.is_pointwise and belief.problem.domain.ndim == 1 and functional.size > 1
    )
    if is_symbolic(noise):
        noise = vars(task.measurement.device)["sd"]
        question = value() if is_curve and not noise.ndim else question
    elif is_curve and (noise is None or np.ptp(noise) == 0):  # then the data come into view too
        question, noise = value(), None if noise is None else noise[0]
    plot_data = beliefs.build_plot_data(belief, question, noise=noise, truth=result.truth)
    if noise is None and not (is_binary or is_curve or functional.labels.is_whole_domain):
        readings = belief.build_predictive(task.measurement).draws().to_numpy()
        forecast = Marginals.from_draws(readings.reshape(-1, functional.size) / units)
        plot_data = replace(plot_data, branches=[Branch("", 1.0, forecast)])
    if beliefs.is_map(plot_data) and not is_binary:
        drawn = {f"{label} action": values[None] for label, (_, values) in actions.items()}
        return beliefs.draw_plot_data(ax, replace(plot_data, curves=plot_data.curves | drawn))
    muted = [
        replace(b, color=c) for b, c in zip(plot_data.branches, 9 * _MUTED_COLORS, strict=False)
    ]
    plot_data = replace(plot_data, branches=muted, name="forecast")
    if plot_data.size == 1:
        plot_data = replace(plot_data, quantity="action and future answer")

    is_line = plot_data.has_one_continuous_axis and functional.labels.positions is not None
    ax = beliefs.draw_plot_data(
        ax, plot_data, "mean" if is_line or plot_data.size == 1 else "intervals"
    )
    x = np.arange(functional.size, dtype=float)
    if is_line and functional.labels.positions is not None:
        x = plot_data.coordinates[0].convert_positions(functional.labels.positions[:, 0])
    is_curve |= is_line and functional.labels.is_whole_domain  # under a link too
    method_styles = style.get_method_styles(list(result.table.index))
    entries: dict[str, Any] = {}
    for number, (label, (name, values)) in enumerate(actions.items()):
        if is_binary:
            entries |= _draw_binary_actions(
                ax, plot_data, x, values, label, number, method_styles[name]["color"]
            )
        else:
            entries[f"plan: {label}"] = _draw_plan(
                ax, plot_data, x, values, method_styles[name], is_curve
            )
    style.update_legend(ax, entries, **style.LEGEND_ABOVE)
    return ax


def _find_distinct_actions(
    result: Comparison, methods: Iterable[Hashable] | None
) -> dict[str, tuple[Hashable, Floats]]:
    """By label, the first method that chose each action, and the action."""
    if methods is None:
        methods = [name for name in result.actions if name not in _OMITTED_METHODS]
    groups: dict[Hashable, list[str]] = {}
    for name in [methods] if isinstance(methods, str) else methods:
        if name not in result.actions:
            raise ValueError(f"{name!r} has no action here; those that do: {list(result.actions)}.")
        values = result.actions[name].values
        tolerance = 1e-6 * np.ptp([action.values for action in result.actions.values()])
        equal_actions = (
            g for g in groups if np.abs(result.actions[g].values - values).max() <= tolerance
        )
        groups.setdefault(next(equal_actions, name), []).append(str(name))
    return {" = ".join(names): (g, result.actions[g].values) for g, names in groups.items()}


def _draw_plan(
    ax: Axes,
    plot_data: PlotData,
    x: Floats,
    values: Floats,
    properties: dict[str, Any],
    is_curve: bool,
) -> Any:
    if plot_data.size == 1:
        return ax.axvline(values[0], linewidth=2, **properties)
    if not is_curve:
        properties = properties | {"linestyle": "none", "marker": "D", "markerfacecolor": "none"}
    order = np.argsort(x, kind="stable")
    return ax.plot(x[order], values[order], linewidth=2, zorder=2.4, **properties)[0]


def _draw_binary_actions(
    ax: Axes, plot_data: PlotData, x: Floats, values: Floats, label: str, row: int, color: str
) -> dict[str, Any]:
    """A row of marks along the top, where the action is yes."""
    if plot_data.size == 1:
        return {f"{label}: {'yes' if values[0] else 'no'}": ax.plot([], [], "s", color=color)[0]}
    yes, top = x[values > 0], ax.get_xaxis_transform()
    marks = ax.plot(yes, np.full(len(yes), 0.98 - 0.035 * row), "s", color=color, transform=top)
    marks[0].set_markersize(4)
    return {f"{label}: {'yes' if len(yes) else 'never'}": marks[0]}


def risks(result: Comparison, show: str = "risk", *, ax: Axes | None = None) -> Axes:
    """Bars of each method's ``"risk"``, ``"regret"`` (± one standard error) or ``"true_risk"``.

    Examples
    --------
    >>> data = bq.value([0, 0, 0]).observed([0.5, 2, 1.5], noise=1)
    >>> problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), data)
    >>> stock = bq.Decision(bq.value(0), bq.losses.Linear(under=9, over=1), noise=1)
    >>> ax = bq.plots.risks(bq.compare(problem, stock, methods=["map"]), "regret")
    """
    require_type(result, Comparison, "result", "bq.compare(problem, decision)")
    table = result.table
    _check_show(show, [name for name in ("risk", "regret", "true_risk") if name in table])
    ax = _draw_bars(
        style.prepare_axes(ax), table[show], table["regret_se"] if show == "regret" else None
    )
    ax.set_xlabel("risk under the full posterior" if show == "risk" else _COLUMN_LABELS[show])
    return ax


def study(results: pd.DataFrame, show: str = "true_risk", *, ax: Axes | None = None) -> Axes:
    """The mean ``"true_risk"``, ``"regret"`` or ``"coverage"`` in a `study`, ± one standard error.

    Several sizes give learning curves, and one size gives bars.

    Examples
    --------
    >>> data = bq.value([0, 0, 0]).observed([0.5, 2, 1.5], noise=1)
    >>> problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), data)
    >>> guess = bq.Decision(bq.value(0), bq.losses.Squared(), noise=1)
    >>> results = bq.study(problem, guess, repeats=5, sizes=[1, 4], methods=[], random_seed=1)
    >>> ax = bq.plots.study(results)
    """
    means = _summarize_results(results, "true_risk", show, "study")
    ax, sizes = style.prepare_axes(ax), means.index.unique("size")
    if len(sizes) == 1:
        return _draw_mean_bars(ax, means.droplevel("size"), show, results)
    method_styles, entries = style.get_method_styles(list(means.index.unique("method"))), {}
    for name, properties in method_styles.items():
        rows = means.xs(name, level="method").sort_index()
        mean, se = rows[show], rows[f"{show}_se"].fillna(0)
        if mean.notna().any():
            (entries[_format_method_label(name, rows)],) = ax.plot(
                mean, marker="o", markersize=4, **properties
            )
            band_style = {"color": properties["color"], "alpha": style.BAND_ALPHA, "linewidth": 0}
            ax.fill_between(rows.index, mean - se, mean + se, **band_style)
    if show == "coverage" and "ci_prob" in results.attrs:
        entries["nominal"] = ax.axhline(
            results.attrs["ci_prob"], color=style.FOREGROUND_COLOR, linewidth=0.8
        )
    elif 0 < 20 * means[show].min() < means[show].max() and show == "true_risk":
        ax.set_yscale("log")
    if 0 < 10 * sizes.min() <= sizes.max():
        ax.set_xscale("log")
    if len(sizes) <= 12:
        ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
        ax.xaxis.set_minor_locator(ticker.NullLocator())
    ax.set(xlabel="number of answers", ylabel=_format_mean_label(show))
    style.update_legend(ax, entries)
    return ax


def backtest(results: pd.DataFrame, show: str = "loss", *, ax: Axes | None = None) -> Axes:
    """The mean ``"loss"``, ``"regret"`` or ``"coverage"`` in a `backtest`, ± one standard error.

    Rolling origins give a point for each origin, and a line for each method's running mean.

    Examples
    --------
    >>> data = bq.value([0, 0, 0]).observed([0.5, 2, 1.5], noise=1)
    >>> problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), data)
    >>> guess = bq.Decision(bq.value(0), bq.losses.Squared(), noise=1)
    >>> ax = bq.plots.backtest(bq.backtest(problem, guess, [[1], [3]], methods=[]))
    """
    means, ax = _summarize_results(results, "loss", show, "backtest"), style.prepare_axes(ax)
    if "origin" not in results or results["origin"].nunique() == 1:
        return _draw_mean_bars(ax, means, show, results)
    origins = pd.Index(results["origin"])
    if is_dated := has_dates(origins):
        origins = as_dates(origins, "origin").tz_localize(None)
    values, entries = results[show].set_axis(origins), {}
    for name, properties in style.get_method_styles(list(means.index)).items():
        series, row = values[(results["method"] == name).to_numpy()].dropna(), means.loc[name]
        if len(series := series.sort_index()):
            ax.plot(
                series.index, series, ".", color=properties["color"], alpha=2 * style.BAND_ALPHA
            )
            label = f"{_format_method_label(name, row)}: {row[show]:.3g} ± {row[f'{show}_se']:.2g}"
            (entries[label],) = ax.plot(series.index, series.expanding().mean(), **properties)
    if show == "coverage" and "ci_prob" in results.attrs:
        nominal = results.attrs["ci_prob"]
        entries["nominal"] = ax.axhline(nominal, color=style.FOREGROUND_COLOR, linewidth=0.8)
    if is_dated:
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))
    time = results.attrs.get("time")
    ax.set_xlabel("origin" if time is None else f"origin ({style.escape_text(time)})")
    ax.set_ylabel(f"{_COLUMN_LABELS.get(show, show)}, and its running mean")
    style.update_legend(ax, entries, **style.LEGEND_ABOVE)
    return ax


def _summarize_results(results: pd.DataFrame, loss: str, show: str, source: str) -> pd.DataFrame:
    require_type(results, pd.DataFrame, "results", f"bq.{source}(...)")
    if loss not in results or not len(results):
        raise ValueError(f"results has no values of {loss!r}; pass what bq.{source} gave.")
    _check_show(show, [loss, "regret", "coverage"])
    return summarize(results)


def _check_show(show: str, allowed: list[str]) -> None:
    if show not in allowed:
        raise ValueError(f"show must be one of {allowed} here, not {show!r}.")


def _format_mean_label(show: str) -> str:
    return f"mean {_COLUMN_LABELS.get(show, show)} (± 1 s.e.)"


def _format_method_label(name: Hashable, rows: Any) -> str:
    failed = np.sum(rows["failed"])
    return f"{name} ({failed} failed)" if failed and np.sum(rows["repeats"]) else str(name)


def _draw_mean_bars(ax: Axes, means: pd.DataFrame, show: str, results: pd.DataFrame) -> Axes:
    names = [_format_method_label(name, row) for name, row in means.iterrows()]
    _draw_bars(ax, means[show], means[f"{show}_se"], names).set_xlabel(_format_mean_label(show))
    if show == "coverage" and "ci_prob" in results.attrs:
        line = ax.axvline(results.attrs["ci_prob"], color=style.FOREGROUND_COLOR, linewidth=0.8)
        style.update_legend(ax, {"nominal": line}, **style.LEGEND_ABOVE)
    return ax


def _draw_bars(ax: Axes, values: pd.Series, errors: Any, names: list[str] | None = None) -> Axes:
    """A labelled bar for each method; an outlying bar is truncated and hatched."""
    numbers = values.to_numpy(float)
    errors = np.zeros(len(numbers)) if errors is None else np.nan_to_num(errors.to_numpy(float))
    sizes = np.sort(np.abs(numbers[np.isfinite(numbers)]))
    sizes = sizes[sizes > 1e-9 * sizes.max(initial=0)]
    numbers = np.where(np.abs(numbers) < sizes.min(initial=0), 0, numbers)  # rounding
    jumps = np.flatnonzero(sizes[1:] > _BAR_TRUNCATION_RATIO * sizes[:-1])
    jumps = jumps[jumps >= (len(sizes) - 1) // 2 + (len(sizes) < 3)]
    max_length = 1.5 * sizes[jumps[0]] if len(jumps) else sizes.max(initial=0) or 1
    lengths, is_truncated = (
        np.clip(np.nan_to_num(numbers), -max_length, max_length),
        np.abs(numbers) > max_length,
    )
    colors = [
        properties["color"] for properties in style.get_method_styles(list(values.index)).values()
    ]
    rows, error_bars = np.arange(len(numbers)), np.where(is_truncated, 0, errors)
    hatches = ["//" if cut else "" for cut in is_truncated]
    ax.barh(rows, lengths, 0.65, color=colors, hatch=hatches, edgecolor="white")
    ax.hlines(
        rows, lengths - error_bars, lengths + error_bars, color=style.FOREGROUND_COLOR, linewidth=1
    )
    for row, number in enumerate(numbers):
        digits = f"{number:,.0f}" if 1e3 <= abs(number) < 1e7 else f"{number:.4g}"
        label = "not available" if np.isnan(number) else digits + " (cut)" * int(is_truncated[row])
        end = (max(lengths[row] + error_bars[row], 0), row)
        ax.annotate(label, end, (4, 0), textcoords="offset points", va="center", size="small")
    ax.set_yticks(rows, [style.escape_text(name) for name in names or values.index])
    ax.set(ylim=(len(rows) - 0.5, -0.5), ylabel="method")
    ax.margins(x=0.25)
    return ax
