"""Templates of every kind give the values that their labels promise."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

from bayesq.domains import Graph, Grid, Points

LINE = Grid(x=[0, 0.5, 2])
PLANE = Grid(x=[0, 0.5, 2], y=[1, 3])
TABLE = pd.DataFrame({"y": [3, 0, 3, 0], "x": [0, 2, 2, 0]}).eval("v = x + 10 * y")
CUBE = TABLE.set_index(["y", "x"]).v.to_xarray()


@pytest.mark.parametrize(
    "template",
    [
        [10, 30, 10.5, 30.5, 12, 32],
        [[10, 30], [10.5, 30.5], [12, 32]],
        lambda x, y: x + 10 * y,
        TABLE,
        TABLE.set_index(["y", "x"]).v,
        TABLE.pivot(index="y", columns="x", values="v"),
        pd.DataFrame([[0, 30], [2, 32]], index=[0, 2], columns=[0, 3]),
        CUBE,
        CUBE.to_dataset(),
        LinearRegression().fit(TABLE[["y", "x"]], TABLE.v),
        LinearRegression().fit(TABLE[["x", "y"]].to_numpy(), TABLE.v),
    ],
    ids=lambda template: type(template).__name__,
)
def test_every_kind(template):
    assert_allclose(PLANE.evaluate_function(template, "t"), [10, 30, 10.5, 30.5, 12, 32])
    assert_allclose(PLANE.evaluate_function(template, "t", np.array([[1.0, 2.0]])), [21])


def test_a_table_is_constant_along_axes_that_it_lacks():
    assert_allclose(PLANE.evaluate_function(CUBE.sel(x=0), "t"), [10, 30] * 3)
    assert_allclose(PLANE.evaluate_function(CUBE.sel(x=0).to_series(), "t"), [10, 30] * 3)
    assert_allclose(PLANE.evaluate_function(2, "t"), [2] * 6)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ([1, 2], "one value for each node"),
        ([1, np.nan, 2], "missing"),
        (lambda x: x[:2], "each of the 3"),
        (pd.Series([1, 2], [0, 1.5]), "does not cover x=2"),
        (pd.Series([1, 2, 3], [0, 2, 2]), "duplicate label 2"),
        (pd.Series([1, None, 3], [0, 1, 2.0]), "missing value at or next to x=0.5"),
        (pd.Series(np.arange(9)), "to_numpy"),
        (CUBE, "dimensions"),
        (LinearRegression().fit(TABLE[["y", "x"]], TABLE.v), "fitted on"),
    ],
)
def test_invalid_templates_raise(template, message):
    with pytest.raises(ValueError, match=f"my template.*{message}"):
        LINE.evaluate_function(template, "my template")


def test_a_default_index_is_used_where_it_matches_the_axis():
    grid = Grid(hour=np.linspace(0, 23, 93))
    assert_allclose(grid.evaluate_function(pd.Series(2 * np.arange(24)), "t"), 2 * grid.nodes)
    with pytest.raises(ValueError, match="to_numpy"):
        LINE.evaluate_function(pd.Series(np.arange(24)), "t")


def test_an_unlabelled_template_with_one_value_per_node_is_positional():
    for domain in (LINE, Graph(np.zeros((3, 3)), list("abc"))):
        for template in (pd.Series([1, 2, 3]), xr.DataArray([1, 2, 3], dims=domain.dims)):
            assert_allclose(domain.evaluate_function(template, "t"), [1, 2, 3])


def test_a_scalar_function_raises_with_a_remedy():
    with pytest.raises(ValueError, match="vectorize"):
        LINE.evaluate_function(lambda x: 1 if x > 1 else 0, "t")


def test_shifted_templates():
    at = LINE.coordinates - 1
    assert_allclose(LINE.evaluate_function([5, 0, 3], "t", at), [5, 5, 1])
    assert_allclose(LINE.evaluate_function(np.square, "t", at), [1, 0.25, 1])
    with pytest.raises(ValueError, match="does not cover x=-1"):
        LINE.evaluate_function(LINE.label_values([5, 0, 3]), "t", at)
    masked = Grid(x=range(4), mask=[0, 1, 1, 0])
    assert_allclose(masked.evaluate_function([4, 6], "t", np.array([[0.0], [1.5], [9]])), [4, 5, 6])


def test_cyclic_templates():
    ring = Grid(hour=[0, 6, 12, 18], period=24)
    assert_allclose(
        ring.evaluate_function([1, 2, 3, 4], "t", ring.coordinates - 3), [2.5, 1.5, 2.5, 3.5]
    )
    assert_allclose(ring.evaluate_function(pd.Series([0, 4], [6, 18]), "t"), [2, 0, 2, 4])
    assert_allclose(ring.evaluate_function(pd.Series([0, 4, 0], [-12, 0, 12]), "t"), [4, 2, 0, 2])
    with pytest.raises(ValueError, match="does not cover hour="):
        ring.evaluate_function(pd.Series([1, 2, 3], [0, 6, 12]), "t")


def test_dates():
    days = pd.date_range("2020", periods=3, tz="Asia/Tokyo")
    grid = Grid(t=days, unit="1D")
    series = pd.Series([4, 0], days[[2, 0]].tz_convert("UTC").as_unit("s"))
    assert_allclose(grid.evaluate_function(series, "t"), [0, 2, 4])
    assert_allclose(grid.evaluate_function(series.rename_axis("t").reset_index(), "t"), [0, 2, 4])
    assert_allclose(grid.evaluate_function(lambda t: t.day, "t"), [1, 2, 3])
    assert_allclose(
        grid.evaluate_function(lambda t: t.hour, "t", grid.coordinates - 0.25), [18] * 3
    )
    with pytest.raises(ValueError, match="encodes dates"):
        grid.evaluate_function(LinearRegression().fit([[0], [1]], [0, 1]), "t")


def test_graphs_align_by_label():
    graph = Graph(np.zeros((2, 2)), ["a", "bb"])
    assert_allclose(graph.evaluate_function(pd.Series({"c": np.nan, "bb": 2, "a": 1}), "t"), [1, 2])
    assert_allclose(
        graph.evaluate_function(lambda labels: [len(each) for each in labels], "t"), [1, 2]
    )
    with pytest.raises(ValueError, match="no label 'bb'"):
        graph.evaluate_function(pd.Series({"a": 1}), "t")


def test_points_align_by_row_or_by_coordinates():
    sites = Points(TABLE[["x", "y"]])
    model = LinearRegression().fit(TABLE[["y", "x"]], TABLE.v)
    for template in (TABLE.v[::-1], TABLE[::-1], CUBE.to_series(), model, lambda X: X @ [1, 10]):
        assert_allclose(sites.evaluate_function(template, "t"), TABLE.v, atol=1e-12)
    assert_allclose(Points([0.5, 3]).evaluate_function(pd.Series({3: 1, 0.5: 2}), "t"), [2, 1])
