"""Short descriptions of the arguments of questions, concepts and devices."""

from collections.abc import Mapping
from html import escape
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op

_MAX_LISTED_ENTRIES = 4  # entries of a longer array are counted, not listed
_MAX_SECTION_LINES = 10  # in one row of an HTML table


def format_value(value: Any) -> str:
    """``value`` in a few characters."""
    if isinstance(value, Variable):
        return value.name or "<expression>"
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        if len(value) <= _MAX_LISTED_ENTRIES:
            return f"[{', '.join(map(format_value, value))}]"
        return f"<{len(value)} values>"
    if shape := getattr(value, "shape", ()):
        return f"<{' × '.join(map(str, shape))} values>"
    if isinstance(value, np.ndarray | np.number):
        value = value.item()
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, Op):
        return str(value).lower()
    text = getattr(value, "__name__", None) or repr(value)
    if text == object.__repr__(value):  # the default repr is a memory address
        text = f"<{type(value).__name__}>"
    return text if len(text) <= 80 else f"{text[:77]}..."


def truncate_text(text: str) -> str:
    """An expression's text, without its middle if it is long."""
    return text if len(text) <= 160 else f"{text[:80]} ... {text[-75:]}"


def format_call(name: str, /, *arguments: Any, **keywords: Any) -> str:
    """A call as a user would type it, without the keywords that are None."""
    named = [f"{key}={format_value(value)}" for key, value in keywords.items() if value is not None]
    return f"{name}({', '.join([*map(format_value, arguments), *named])})"


def format_operands(items: tuple[Any, ...], symbol: str) -> str:
    """Operands with ``symbol`` between them, the middle of a long chain left out."""
    if len(items) > _MAX_LISTED_ENTRIES:
        return f"({items[0]!r} {symbol} <{len(items) - 2} more> {symbol} {items[-1]!r})"
    return f"({f' {symbol} '.join(map(repr, items))})"


def format_html_table(title: str, sections: Mapping[str, list[str]]) -> str:
    """A table for Jupyter, with a row for each section that has lines. All text is escaped."""

    def format_cell(tag: str, content: str) -> str:
        # The classes keep MathJax from reading the text between two dollar signs as a formula.
        attributes = (
            'class="tex2jax_ignore mathjax_ignore" style="text-align:left;vertical-align:top"'
        )
        return f"<{tag} {attributes}>{content}</{tag}>"

    rows = []
    for name, lines in sections.items():
        more = [f"... and {len(lines) - _MAX_SECTION_LINES} more"] * (
            len(lines) > _MAX_SECTION_LINES
        )
        content = "<br>".join(
            f"<code>{escape(line)}</code>" for line in lines[:_MAX_SECTION_LINES] + more
        )
        rows += [f"<tr>{format_cell('th', escape(name))}{format_cell('td', content)}</tr>"] * bool(
            lines
        )
    head = f"<thead><tr>{format_cell('th', escape(title))}<th></th></tr></thead>"
    return f"<table>{head}<tbody>{''.join(rows)}</tbody></table>"
