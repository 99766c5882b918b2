"""The result of `compare` and its text and HTML representations."""

import html
import textwrap
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesq.analysis.cases import Case
from bayesq.decisions import Action, Decision, losses
from bayesq.posterior.belief import Belief
from bayesq.specification import Problem
from bayesq.validation import Floats

_LINE_WIDTH = 88  # characters in a line of prose


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Each method's action, with its risk under the full posterior.

    Attributes
    ----------
    table : DataFrame
        A row for each method, with ``risk``, ``regret``, ``regret_se``, ``seconds``, ``true_risk``
        if a truth was given, and the ``reason`` why a method has no action.
    actions, beliefs : dict
        By row, for those rows that have one.
    case : str
        Whether ERM and MaP-MiR must agree, in a sentence; ``case.name`` is the case alone.
    notes : tuple of str
        Further findings, such as that the highest mode is not the heaviest.
    problem, decision, truth
        What was compared; ``truth`` is on the nodes.

    Examples
    --------
    >>> data = bq.value([0, 0, 0]).observed([0.5, 2, 1.5], noise=1)
    >>> problem = bq.Problem(bq.Grid(x=[0]), bq.independent(1), data)
    >>> stock = bq.Decision(bq.value(0), bq.losses.Linear(under=9, over=1), noise=1)
    >>> result = bq.compare(problem, stock, methods=["map"])
    >>> result.actions["map"].values.round(6), result.case.name
    (array([1.]), 'non-approximation')
    """

    table: pd.DataFrame
    actions: Mapping[Hashable, Action]
    beliefs: Mapping[Hashable, Belief]
    case: Case
    notes: tuple[str, ...]
    problem: Problem
    decision: Decision
    truth: Floats | None = None

    @property
    def verdict(self) -> str:
        """A sentence on what it costs to act on the mode, by MaP-MiR, and not on the posterior."""
        if np.isnan(self.table["regret"].get("map-mir", np.nan)):
            return "The cost of the MaP shortcut is not known: MaP-MiR's regret was not computed."
        best = self.table.loc["bayes", "risk"]
        regret, se = self.table.loc["map-mir", ["regret", "regret_se"]]
        if abs(regret) <= 1e-9 * abs(best):
            return "The MaP shortcut (MaP-MiR) costs nothing here: its risk is that of full Bayes."
        amount = f"{regret:.3g}" + (f" ± {se:.2g}" if se else "")
        if regret <= 2 * se:
            return f"The MaP shortcut (MaP-MiR) shows no cost here: its regret is {amount}."
        has_relative_regret = (
            best > 0 and np.isfinite(regret) and not _is_interval_scaled(self.decision)
        )
        fraction = (
            f", which is {_format_percentage(regret / best)} more" if has_relative_regret else ""
        )
        return (
            f"The MaP shortcut (MaP-MiR) adds {amount} to the Bayes risk of {best:.4g}{fraction}."
        )

    def _format_table(self) -> pd.DataFrame:
        """Format the table as text, with regrets at the rounding error of the risk as zero."""
        numbers = self.table.drop(columns="reason")
        rounding = numbers["regret"].abs() < 1e-12 * numbers["risk"].abs()
        numbers = numbers.assign(regret=numbers["regret"].mask(rounding, 0.0))
        digits = {"regret": ".4g", "regret_se": ".2g", "seconds": ".3f"}
        return pd.DataFrame(
            {
                name: ["-" if np.isnan(x) else format(x, digits.get(name, ".6g")) for x in column]
                for name, column in numbers.items()
            },
            index=[str(name) for name in numbers.index],
        )

    def _format_messages(self) -> list[str]:
        """Return the verdict, the notes, the case and the reasons."""
        reasons = [f"{name}: {text}" for name, text in self.table["reason"].items() if text]
        verdict = [self.verdict] if "map-mir" in self.actions else []
        return [*verdict, *self.notes, str(self.case), *reasons]

    def __repr__(self) -> str:
        paragraphs = (
            textwrap.fill(each, _LINE_WIDTH, subsequent_indent="  ")
            for each in self._format_messages()
        )
        return "\n".join([self._format_table().to_string(col_space=9), "", *paragraphs])

    def _repr_html_(self) -> str:
        """Return the table and the messages, with user text escaped."""
        # The classes stop Jupyter's MathJax from interpreting a $ in a row name.
        paragraphs = "".join(f"<p>{html.escape(each)}</p>" for each in self._format_messages())
        table = self._format_table().to_html(escape=True, border=0)
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{paragraphs}</div>'


def _is_interval_scaled(decision: Decision) -> bool:
    """A log loss shifts with the units of the observations, so its ratios are undefined."""
    return isinstance(decision.loss, losses.Log)


def _format_percentage(fraction: float) -> str:
    """Format ``fraction`` with at least two significant digits."""
    return f"{100 * fraction:,.0f}%" if fraction >= 0.1 else f"{100 * fraction:.2g}%"
