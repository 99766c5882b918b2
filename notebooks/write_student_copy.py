"""Write a copy of the course in which each solution is replaced by an empty cell."""

import argparse
from pathlib import Path

import nbformat

COURSE_DIRECTORY = Path(__file__).resolve().parent


def write_student_copy(output_directory: Path) -> None:
    """Raise FileExistsError if ``output_directory`` exists, so that no work is overwritten."""
    output_directory.mkdir(parents=True)
    for path in sorted(COURSE_DIRECTORY.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        notebook.cells = [
            nbformat.v4.new_code_cell("# Your solution", id=cell.id)
            if "solution" in cell.metadata.get("tags", ())
            else cell
            for cell in notebook.cells
        ]
        nbformat.write(notebook, output_directory / path.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="a directory that does not exist yet")
    output_directory = parser.parse_args().output_directory
    if output_directory.exists():
        parser.error(f"{output_directory} exists; name a new directory.")
    write_student_copy(output_directory)
