import numpy as np
import pandas as pd
import pytest

import bayesq as bq

GRID = bq.Grid(x=range(12))
HALVES = bq.kernel(np.kron(np.eye(2), np.eye(6) + 1))
PROBLEM = bq.Problem(GRID, HALVES, bq.value([1, 4]).observed([0, 0], noise=[0, 1], name="$a$"))
GUESS = bq.Decision(bq.value(), bq.losses.Squared(), noise=0)


def get_legend_labels(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.get_legend().texts]


def test_information_marks_what_is_infinite_and_what_cannot_be_learned():
    result = bq.generalization.learnable(PROBLEM)
    ax = bq.plots.learnable(result)
    curve, crosses, tops = ax.lines
    np.testing.assert_allclose(curve.get_ydata()[2:], result.information[2:])
    assert list(crosses.get_xdata()) == list(range(6, 12)) and list(tops.get_xdata()) == [1]
    assert get_legend_labels(ax) == ["cannot be learned", "infinite"]
    assert get_legend_labels(bq.plots.learnable(result, "shares")) == ["$a$[0]", "$a$[1]"]


def test_many_answers_are_pooled_and_few_entries_are_bars():
    problem = bq.Problem(GRID, bq.matern(1, 3), bq.value().observed(np.zeros(12), noise=1))
    ax = bq.plots.learnable(bq.generalization.learnable(problem, bq.value(3)), "shares")
    assert get_legend_labels(ax)[-1] == "7 others"
    assert sum(bar.get_width() for bar in ax.patches) == pytest.approx(1)


def test_gains_on_a_plane_star_the_best_node():
    sd = np.ones((4, 3))
    sd[3, 1] = 2
    problem = bq.Problem(bq.Grid(x=range(4), y=range(3)), bq.independent(sd))
    ax = bq.plots.gains(bq.next_question(problem, bq.value(), noise=1))
    np.testing.assert_allclose(ax.collections[0].get_array(), np.log1p(sd.T**2) / 2)
    assert ax.lines[0].get_xydata().tolist() == [[3, 1]]


def test_named_gains_are_bars_best_first():
    table = bq.next_question(PROBLEM, {"near": bq.value(4), "far": bq.value(9)}, GUESS, noise=1)
    ax = bq.plots.gains(table)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["far", "near"]
    assert [bar.get_width() for bar in ax.patches] == table.gain.tolist()


def test_policies_are_mean_losses_and_a_real_inquiry_is_its_risk():
    options = {"steps": 2, "noise": 1, "random_seed": 0}
    results = bq.compare_policies(PROBLEM, bq.value(), GUESS, repeats=2, **options)
    ax = bq.plots.policies(results)
    assert get_legend_labels(ax) == ["risk", "information", "random"]
    expected = results[results.policy == "random"].groupby("step").loss.mean()
    np.testing.assert_allclose(ax.lines[2].get_ydata(), expected)
    inquiry = bq.ask(PROBLEM, bq.value(), GUESS, oracle=lambda x: 0, **options)
    np.testing.assert_allclose(bq.plots.policies(inquiry).lines[0].get_ydata(), inquiry.table.risk)
    with pytest.raises(ValueError, match="show must be one of"):
        bq.plots.policies(inquiry, "loss")
    with pytest.raises(ValueError, match="no gains"):
        bq.plots.gains(pd.DataFrame())
