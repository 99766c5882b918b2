"""Plots of mutual information, of the expected gain of questions, and of design policies."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from bayesq.analysis.experimental_design import Inquiry
from bayesq.analysis.generalization import Learnable
from bayesq.plots import entry_axes, style
from bayesq.validation import Floats, require_type

_MAX_SEPARATE_ANSWERS = 6  # the others' shares are pooled
_LEARNABLE_LABELS = {
    "information": "information in the data (nats)",
    "learnable": "learnable (1 is yes)",
    "shares": "share of information by answer",
}
_POLICY_LABELS = {"loss": "loss", "risk": "posterior risk"}


def learnable(result: Learnable, show: str = "information", *, ax: Axes | None = None) -> Axes:
    """By entry, the ``"information"``, the answers' ``"shares"``, or ``"learnable"`` or not.

    Entries that cannot be learned are crossed, and infinite information is marked along the top.
    On a plane, the shares are shown as the most informative answer.

    Examples
    --------
    >>> data = bq.value([2, 7]).observed([0, 1], noise=0.3)
    >>> problem = bq.Problem(bq.Grid(x=range(12)), bq.matern(1, 3), data)
    >>> bq.plots.learnable(bq.generalization.learnable(problem), "shares").get_xlabel()
    'x'
    """
    require_type(result, Learnable, "result", "bq.generalization.learnable(problem)")
    if show not in _LEARNABLE_LABELS:
        raise ValueError(f"show must be one of {list(_LEARNABLE_LABELS)}, not {show!r}.")
    entries, value_label = entry_axes.EntryAxes(result.entries), _LEARNABLE_LABELS[show]
    if show == "shares":
        return entries.draw_fractions(ax, _pool_information_fractions(result), value_label)
    values, errors = result.values.astype(float), None
    if show == "information":
        values, errors = (
            result.flatten_result(result.information),
            result.flatten_result(result.information_se),
        )
    ax = entries.draw_values(ax, values, errors, value_label)
    marks = {"cannot be learned": (~result.values, "x"), "infinite": (np.isinf(values), "^")}
    style.update_legend(
        ax,
        entries.mark_entries(ax, np.where(result.values, values, 0), marks),
        **style.LEGEND_ABOVE,
    )
    return ax


def _pool_information_fractions(result: Learnable) -> dict[str, Floats]:
    shares = result.shares
    rows, names = result.flatten_result(shares), shares["answer"].values
    if len(rows) <= _MAX_SEPARATE_ANSWERS:
        return dict(zip(names, rows, strict=True))
    order = np.argsort(-rows.sum(axis=1))
    kept, rest = np.sort(order[: _MAX_SEPARATE_ANSWERS - 1]), order[_MAX_SEPARATE_ANSWERS - 1 :]
    return {names[k]: rows[k] for k in kept} | {f"{len(rest)} others": rows[rest].sum(axis=0)}


def gains(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The result of `next_question` by position, or as bars by name, ± one standard error.

    Examples
    --------
    >>> problem = bq.Problem(bq.Grid(x=range(12)), bq.matern(1, 3))
    >>> bq.plots.gains(bq.next_question(problem, bq.value(), noise=1)).get_ylabel()
    'expected information (nats)'
    """
    require_type(table, pd.DataFrame, "table", "bq.next_question(...)")
    if not len(table) or {"gain", "gain_se"} - set(table.columns):
        raise ValueError("table has no gains; pass what bq.next_question gave.")
    units = {"nats": "expected information (nats)", "risk": "expected fall in risk"}
    value_label = units.get(table.attrs.get("unit", ""), "gain")
    entries, values = entry_axes.EntryAxes(table.index), table["gain"].to_numpy(float)
    ax = entries.draw_values(ax, values, table["gain_se"].to_numpy(float), value_label)
    if not entries.are_bars:
        best = np.arange(len(values)) == values.argmax()
        style.update_legend(
            ax, entries.mark_entries(ax, values, {"best": (best, "*")}), **style.LEGEND_ABOVE
        )
    return ax


def policies(results: Any, show: str | None = None, *, ax: Axes | None = None) -> Axes:
    """The mean ``"loss"`` or posterior ``"risk"`` of each policy over time, ± one standard error.

    ``results`` comes from `compare_policies` or `ask`. By default the loss is shown if it is known.

    Examples
    --------
    >>> problem = bq.Problem(bq.Grid(x=range(5)), bq.matern(1, 3))
    >>> guess = bq.Decision(bq.value(), bq.losses.Squared(), noise=0)
    >>> results = bq.compare_policies(problem, bq.value(), guess, steps=2, noise=1, repeats=2)
    >>> bq.plots.policies(results).get_xlabel()
    'questions asked'
    """
    if isinstance(results, Inquiry):
        results = results.table.reset_index().assign(policy="")
    require_type(results, pd.DataFrame, "results", "bq.compare_policies(...)")
    if not len(results) or {"policy", "step", *_POLICY_LABELS} - set(results.columns):
        raise ValueError("results has no steps; pass what bq.compare_policies or bq.ask gave.")
    known = [name for name in _POLICY_LABELS if results[name].notna().any()]
    if (show := show or known[0]) not in known:
        raise ValueError(f"show must be one of {known} here, not {show!r}.")
    ax, entries, has_errors = style.prepare_axes(ax), {}, False
    for number, (name, rows) in enumerate(results.groupby("policy", sort=False)):
        by_step, properties = rows.groupby("step")[show], style.get_line_style(number)
        mean, se = by_step.mean(), by_step.sem()
        (entries[str(name)],) = ax.plot(mean, marker="o", markersize=4, **properties)
        band_style = {"color": properties["color"], "alpha": style.BAND_ALPHA, "linewidth": 0}
        ax.fill_between(mean.index, mean - se, mean + se, **band_style)
        has_errors |= bool(se.notna().any())
    value_label = f"mean {_POLICY_LABELS[show]} (± 1 s.e.)" if has_errors else _POLICY_LABELS[show]
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.set(xlabel="questions asked", ylabel=value_label)
    style.update_legend(ax, {name: line for name, line in entries.items() if name}, title="policy")
    return ax
