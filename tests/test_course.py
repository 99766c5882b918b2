"""The notebooks have the parts that a lesson needs, and the student's copy has no solutions."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

COURSE_DIRECTORY = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(COURSE_DIRECTORY.glob("*.ipynb"))


def read_cells(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell | {"source": "".join(cell["source"])} for cell in cells]


def is_solution(cell):
    return "solution" in cell["metadata"].get("tags", ())


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_lesson_has_aims_prerequisites_and_tagged_solutions(path):
    cells = read_cells(path)
    assert "**Aims:**" in cells[0]["source"]
    assert "**Prerequisites:**" in cells[0]["source"]
    start = next(k for k, cell in enumerate(cells) if "## Exercises" in cell["source"])
    solutions = [cell for cell in cells[start:] if cell["cell_type"] == "code"]
    assert solutions
    assert solutions == list(filter(is_solution, cells))
    output_types = {output["output_type"] for cell in cells for output in cell.get("outputs", ())}
    assert "error" not in output_types


def test_the_student_copy_keeps_everything_but_the_solutions(tmp_path):
    pytest.importorskip("nbformat", reason="in the docs dependency group")
    command = [sys.executable, COURSE_DIRECTORY / "write_student_copy.py", tmp_path / "course"]
    subprocess.run(command, check=True)
    for path in NOTEBOOKS:
        copies = read_cells(tmp_path / "course" / path.name)
        for cell, copy in zip(read_cells(path), copies, strict=True):
            if is_solution(cell):
                assert (copy["source"], copy["outputs"]) == ("# Your solution", [])
            else:
                assert copy == cell
    second_run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "exists; name a new directory" in second_run.stderr
