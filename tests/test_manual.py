"""The manual's examples run and give the results shown, and its limits are the code's."""

import ast
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def extract_examples(page):
    """The page's Python blocks, with all else blanked so that errors name the page's lines."""
    pieces = re.split(r"(?ms)^```python$(.*?)^```$", page.read_text(encoding="utf-8"))
    return "".join(text if k % 2 else "\n" * text.count("\n") for k, text in enumerate(pieces))


def parse_expected_result(line):
    """The Python literal in the line's comment, in a list; an empty list if there is none."""
    try:
        return [ast.literal_eval(line.partition("  # ")[2])]
    except SyntaxError, ValueError:
        return []


def run_examples(page):
    """Run the examples in order, and count the shown results, each of which must be right."""
    source, scope, checked = extract_examples(page), {"__name__": "__main__"}, 0
    for node in ast.parse(source, page).body:
        expected = parse_expected_result(source.splitlines()[node.end_lineno - 1])
        if isinstance(node, ast.Expr) and expected:
            actual = eval(compile(ast.Expression(node.value), page, "eval"), scope)
            assert [actual] == expected, f"{page.name}, line {node.end_lineno}"
            checked += 1
        else:
            exec(compile(ast.Module([node], []), page, "exec"), scope)
    return checked


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(DOCS.glob("*.md")))
    if extract_examples(page).strip()
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")  # in ArviZ's psense
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run_and_give_the_results_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        run_examples(page)
    finally:
        plt.close("all")


def test_a_wrong_result_on_a_page_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Text.\n```python\nx = 1  # 5\nx  # in words\nx + 1  # 2\n```\n")
    assert run_examples(page) == 1
    page.write_text(page.read_text() + "More.\n```python\nx + 1  # 3\n```\n")
    with pytest.raises(AssertionError, match="line 9"):
        run_examples(page)


def test_the_stated_limits_are_those_of_the_code():
    text = (DOCS / "limits.md").read_text(encoding="utf-8")
    stated = re.findall(r"\| ([\d,]+) \| `([\w.]+)` \|", text)
    assert len(stated) == text.count("\n| ") - text.count("\n|---") > 0
    for number, name in stated:
        assert pkgutil.resolve_name(f"bayesq.{name}") == int(number.replace(",", "")), name
