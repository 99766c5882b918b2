"""The demo, from the checkout and from installed copies."""

import re
import subprocess
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from bayesq.__main__ import FIGURE_NAME, main

ROOT = Path(__file__).parent.parent


def check_demo_output(output, output_directory):
    for row in ("bayes", "laplace", "map-mir", "map", "erm", "erm-cv", "mcmc"):
        assert re.search(rf"^{row} +\d", output, re.MULTILINE), output
    assert re.search(r"R-hat 1\.0\d+, bulk ESS \d+", output)
    assert "The MaP shortcut (MaP-MiR) adds" in output
    assert plt.imread(output_directory / FIGURE_NAME).std() > 0.05


def test_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main()
    plt.close("all")
    check_demo_output(capsys.readouterr().out, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_from_an_installed_copy(source, tmp_path):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["uv", "build", "--wheel", "--out-dir", tmp_path], cwd=ROOT, check=True)
        package = next(tmp_path.glob("*.whl"))
    (tmp_path / ".python-version").write_text("3.14")
    isolated = ["uv", "run", "--isolated", "--no-project", "--with", package]
    process = subprocess.run(
        [*isolated, "python", "-m", "bayesq"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    check_demo_output(process.stdout, tmp_path)
