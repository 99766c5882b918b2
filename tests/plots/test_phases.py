import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayesq as bq


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def problem():
    return bq.datasets.two_templates().problem


@pytest.fixture(scope="module")
def diagram(problem):
    return bq.phase_diagram(problem, np.geomspace(0.01, 1, 5))


def get_labels(ax):
    return [text.get_text() for text in ax.get_legend().texts]


def test_branches_mean_and_critical_point(diagram):
    ax = bq.plots.phase_diagram(diagram, bq.value(35))
    *branches, mean, critical = ax.lines
    assert get_labels(ax) == ["modes", "unstable", "Bayes mean", "critical"]
    assert [line.get_linestyle() for line in branches] == ["-", "-", "--"]
    assert_allclose(mean.get_ydata(), diagram.mean.sel(x=35))
    assert_allclose(critical.get_xdata(), diagram.critical)
    assert ax.get_xscale() == "log"


def test_hysteresis_and_entropy(diagram):
    assert get_labels(bq.plots.phase_diagram(diagram, show="hysteresis")) == ["rising", "falling"]
    ax = plt.subplots()[1]
    assert bq.plots.phase_diagram(diagram, show="entropy", ax=ax) is ax
    assert_allclose(ax.lines[0].get_ydata(), diagram.entropy)


def test_iterates_run_from_the_start_to_the_result(problem):
    belief = bq.find_map(problem, scheme="relaxation", start=0.5, step=0.5)
    ax = bq.plots.iterates(belief, count=3)
    assert get_labels(ax)[0] == "start"
    assert_allclose(ax.lines[0].get_ydata(), 0.5)
    assert_allclose(ax.lines[3].get_ydata(), belief.mean(), atol=1e-4)
    assert f"iterate {belief.diagnostics['iterations']}" not in get_labels(ax)
    (line,) = bq.plots.iterates(belief, show="log_density").lines
    assert (np.diff(line.get_ydata()) < 1e-9).all()


def test_the_highest_mode_is_drawn_beside_a_lower_one(problem):
    highest, lower = bq.find_map(problem).modes
    ax = bq.plots.belief(bq.find_map(problem, start=lower.values), data=False)
    curves = [line.get_ydata() for line in ax.lines]
    curves += [path.vertices[:, 1] for each in ax.collections for path in each.get_paths()]
    assert any(len(y) == 40 and np.allclose(y, highest.values) for y in curves)


def test_bad_input(diagram, problem):
    with pytest.raises(ValueError, match="one linear answer"):
        bq.plots.phase_diagram(diagram, bq.maximum())
    with pytest.raises(ValueError, match="show must be"):
        bq.plots.phase_diagram(diagram, show="modes")
    with pytest.raises(ValueError, match="no path"):
        bq.plots.iterates(bq.sample(problem))
