"""The picture of a belief shows its numbers, at the right positions."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib import dates

import bayesq as bq
from tests.plots.inspection import get_legend_labels, get_marker_positions, render_axes

X = np.linspace(0, 10, 41)
LINE, PRIOR = bq.Grid(x=X), bq.matern(1, 2)
DATA = bq.value([1, 4]).observed([0.5, 2], noise=0.1)
FORMULA = r"_cost $\nope$"  # matplotlib would hide the label, or fail to typeset it


def sample_problem(*arguments):
    return bq.sample(bq.Problem(*arguments), random_seed=0)


def test_a_curve_has_its_mean_band_and_readings():
    belief, given = sample_problem(LINE, PRIOR, DATA), plt.subplots()[1]
    ax = render_axes(bq.plots.belief(belief, ci_prob=0.5, ax=given))
    assert ax is given and (ax.get_xlabel(), ax.get_ylabel()) == ("x", "f")
    assert get_legend_labels(ax) == ["mean", "readings", "50% interval"]
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, [X, belief.mean()])
    outline = ax.collections[0].get_paths()[0].vertices
    quartiles = belief.quantile([0.25, 0.75], bq.value(7))
    np.testing.assert_allclose(np.unique(outline[outline[:, 0] == 7, 1]), quartiles)
    np.testing.assert_allclose(get_marker_positions(ax), [(1, 0.5), (4, 2)])


def test_answers_are_put_on_the_scale_of_the_curve():
    data = [
        bq.integral(2, 6).observed(8, noise=0),
        (3 * bq.value(1) + 1).observed(7, noise=1),
        bq.derivative(8).observed(-1, noise=1),
        bq.fourier(0.1).observed([0, 0], noise=1),
    ]
    belief = sample_problem(LINE, PRIOR, data)
    ax = bq.plots.belief(belief)
    np.testing.assert_allclose(get_marker_positions(ax), [(1, 2)])
    segments = [s for each in ax.collections[1:] for s in each.get_segments()]
    assert any(np.allclose(segment, [[2, 2], [6, 2]]) for segment in segments)
    run, rise = np.diff(segments[-1], axis=0)[0]
    assert rise / run == pytest.approx(-1)

    slopes = bq.plots.belief(belief, bq.derivative())
    np.testing.assert_allclose(get_marker_positions(slopes), [(8, -1)])
    assert "measured here" in get_legend_labels(slopes)


def test_counts_are_rates_and_censored_readings_are_bounds():
    counts = bq.value([1, 4]).exp().observed([2, 9], device=bq.devices.Poisson(exposure=[1, 3]))
    capped = bq.devices.Censored(bq.devices.Gaussian(0.1), upper=1)
    problem = bq.Problem(LINE, PRIOR, [counts, bq.value([7, 9]).observed([0.2, 1], device=capped)])
    estimate = bq.find_map(problem)
    np.testing.assert_allclose(
        get_marker_positions(bq.plots.belief(estimate, bq.value().exp())), [(1, 2), (4, 3)]
    )
    ax = bq.plots.belief(estimate)
    np.testing.assert_allclose(
        [*get_marker_positions(ax), *get_marker_positions(ax, "^")], [(7, 0.2), (9, 1)]
    )
    assert get_legend_labels(ax) == ["estimate", "measured here", "readings", "at least"]


def test_alternatives_are_branches_and_names_stay_text():
    choices = {FORMULA: PRIOR.around(5), "low": PRIOR.around(-5), "rare": PRIOR}
    belief = sample_problem(bq.Grid(**{FORMULA: X}), bq.either(choices, [3, 1, 1e-4]))
    ax = render_axes(bq.plots.belief(belief))
    assert get_legend_labels(ax) == [f"{FORMULA} (75%)", "low (25%)", "89% interval"]
    np.testing.assert_allclose([line.get_ydata()[0] for line in ax.lines], [5, -5])
    assert len(bq.plots.belief(belief, branches=False).lines) == 1

    density = bq.plots.belief(belief, bq.value(3))
    areas = [np.trapezoid(*line.get_xydata().T[::-1]) for line in density.lines]
    np.testing.assert_allclose(areas, [0.75, 0.25], atol=2e-3)


def test_many_alternatives_are_grouped_where_they_look_alike():
    levels = np.r_[np.linspace(-5.5, -4.5, 30), np.linspace(4.5, 5.5, 10)]
    ax = bq.plots.belief(sample_problem(LINE, bq.either([PRIOR.around(level) for level in levels])))
    assert sorted(label[-5:] for label in get_legend_labels(ax)[:-1]) == ["(25%)", "(75%)"]
    np.testing.assert_allclose(sorted(line.get_ydata()[0] for line in ax.lines), [-5, 5])


def test_modes_without_an_or_are_branches():
    problem = bq.Problem(LINE, PRIOR, (bq.value(5) ** 2).observed(4, noise=0.5))
    ax = bq.plots.belief(bq.laplace(problem), data=False)
    assert get_legend_labels(ax)[:2] == ["mode 1 (50%)", "mode 2 (50%)"]
    heights = sorted(line.get_ydata()[20] for line in ax.lines)
    np.testing.assert_allclose(heights, [-1.968502, 1.968502], atol=1e-5)


def test_draws_are_split_only_at_a_deep_antimode():
    belief = sample_problem(LINE, PRIOR)
    assert len(bq.plots.belief(belief, bq.maximum()).lines) == 1
    assert len(bq.plots.belief(belief, (20 * bq.value(3)).sigmoid()).lines) == 2


def test_dates_cycles_and_masks():
    days = pd.date_range("2024-03-29", periods=5, tz="Europe/Berlin")
    belief = sample_problem(bq.Grid(day=days, unit="1h"), PRIOR, bq.value(days[3]).observed(1, 0.1))
    ax = render_axes(bq.plots.belief(belief))
    np.testing.assert_allclose(ax.lines[0].get_xdata(), dates.date2num(days), rtol=1e-12)
    np.testing.assert_allclose(get_marker_positions(ax), [(dates.date2num(days[3]), 1)], rtol=1e-12)

    night = bq.average(22, 27).observed(1, noise=0)
    ax = bq.plots.belief(sample_problem(bq.Grid(hour=range(24), period=24), PRIOR, night))
    assert ax.lines[0].get_xydata()[-1].tolist() == [24, ax.lines[0].get_ydata()[0]]
    bars = [segment[:, 0] for segment in ax.collections[-1].get_segments()]
    np.testing.assert_allclose(bars, [[0, 3], [22, 24]])

    ax = bq.plots.belief(sample_problem(bq.Grid(x=X, mask=abs(X - 5) > 1), PRIOR))
    np.testing.assert_array_equal(np.isnan(ax.lines[0].get_ydata()), abs(X - 5) <= 1)


def test_parts_draws_truth_and_overlays():
    belief = sample_problem(LINE, PRIOR.named(FORMULA) + bq.matern(1, 9), DATA)
    ax = render_axes(bq.plots.belief(belief.part(FORMULA), draws=2, prior_draws=3, label="part"))
    assert len(ax.lines) == 6 and not get_marker_positions(ax)
    bq.plots.belief(belief, truth=np.sin, label="_sum", ax=ax)
    assert {"part", "_sum", "truth", "draws", "prior draws"} <= set(get_legend_labels(ax))
    assert ax.lines[6].get_color() != ax.lines[0].get_color()
    np.testing.assert_allclose(ax.lines[7].get_ydata(), np.sin(X))


def test_images_and_slices():
    grid = bq.Grid(x=[0, 1, 3], y=[0, 1], z=[0, 1, 2], mask=lambda x, y, z: x + y < 4)
    belief = sample_problem(grid, bq.independent(2).around(lambda x, y, z: x + 10 * y + 100 * z))
    ax = render_axes(bq.plots.belief(belief))
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_title("left")) == ("x", "y", "z = 1")
    image = ax.collections[0].get_array().filled(np.nan)
    np.testing.assert_allclose(image, [[100, 101, 103], [110, 111, np.nan]])
    spread = bq.plots.belief(belief, show="sd", at={"x": 0.9}).collections[0].get_array()
    np.testing.assert_allclose(spread, np.full((3, 2), 2))
    curve = bq.plots.belief(belief, at={"x": 3, "y": 0})
    np.testing.assert_allclose(curve.lines[0].get_ydata(), [3, 103, 203])


def test_an_ambiguous_image_has_a_panel_for_each_branch():
    prior = bq.either({FORMULA: bq.independent(1).around(1), "b": bq.independent(1).around(4)})
    panels = render_axes(
        bq.plots.belief(sample_problem(bq.Grid(x=[0, 1], y=[0, 1]), prior))
    ).child_axes
    assert [panel.collections[0].get_array().mean() for panel in panels] == [1, 4]
    assert panels[1].get_title() == "b (50%)"
    assert panels[0].collections[0].get_clim() == panels[1].collections[0].get_clim() == (1, 4)


def test_graphs_and_sites():
    chain = np.eye(5, k=1) + np.eye(5, k=-1)
    graph = bq.Graph(np.pad(chain, (0, 1)), labels=[FORMULA, *"bcdef"])
    belief = sample_problem(graph, bq.independent(1).around(range(6)), bq.value("c").observed(2, 1))
    nodes = render_axes(bq.plots.belief(belief)).collections[1]
    np.testing.assert_allclose(nodes.get_array(), range(6), atol=1e-12)
    distances = np.linalg.norm(nodes.get_offsets()[:5] - nodes.get_offsets()[0], axis=1)
    assert (np.diff(distances) > 0).all()
    by_name = render_axes(bq.plots.belief(belief, show="intervals"))
    assert by_name.get_xticklabels()[2].get_text() == "c"

    for columns in (1, 2, 3):
        sites = np.random.default_rng(0).normal(size=(12, columns))
        prior = bq.kernel(pm.gp.cov.Matern32(columns, 1))
        ax = bq.plots.belief(
            sample_problem(bq.Points(sites), prior, bq.value(sites[:1]).observed(1, 1))
        )
        assert ax.get_xlabel() == ("site" if columns == 3 else "x0")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"show": "variance"}, "show must be"),
        ({"ci_prob": 89}, "between 0 and 1"),
        ({"at": {"x": 11}}, "outside the domain"),
        ({"draws": 10**6}, "at most"),
        ({"show": "sd", "draws": 1}, "not on the scale"),
        ({"positions": np.zeros((41, 2))}, "every node of a Graph"),
    ],
)
def test_bad_options_leave_no_figure(options, cause):
    with pytest.raises(ValueError, match=cause):
        bq.plots.belief(sample_problem(LINE, PRIOR), **options)
    assert not plt.get_fignums()


def test_the_legend_of_an_image_hides_no_pixel():
    data = bq.value([[1, 1]]).observed(1, noise=0.1)
    problem = bq.Problem(bq.Grid(x=range(4), y=range(4)), bq.independent(1), data)
    ax = bq.plots.belief(bq.sample(problem))
    ax.figure.draw_without_rendering()
    box = ax.get_legend().get_window_extent()
    assert 0 <= box.y0 < box.y1 <= ax.xaxis.label.get_window_extent().y0


def test_the_legend_of_a_narrow_panel_is_above_the_curves():
    ax, beside, _ = plt.subplots(1, 3, figsize=(9, 3), sharey=True, layout="constrained")[1]
    problem = bq.datasets.two_templates().problem
    bq.plots.belief(bq.sample(problem), ax=ax)
    bq.plots.belief(bq.sample(bq.Problem(problem.domain, bq.independent(0.1))), ax=beside)
    box = render_axes(ax).get_legend().get_window_extent()
    assert ax.transData.transform((0, ax.dataLim.y1))[1] < box.y0 < box.y1 < ax.bbox.y1
