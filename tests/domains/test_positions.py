"""Construction of domains, and parsing of positions."""

import datetime as dt
import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.interpolate import RegularGridInterpolator

from bayesq.domains import Graph, Grid, Points

DAYS = pd.date_range("2021-03-26", periods=6)
PATH = [[0, 1, 0], [1, 0, 2], [0, 2, 0]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Grid(), "one to three"),
        (lambda: Grid(x=[]), "at least one node"),
        (lambda: Grid(x=5), "flat list"),
        (lambda: Grid(x=[0, 2, 1]), "1 follows 2"),
        (lambda: Grid(x=[0, 1, 1]), "duplicate 1"),
        (lambda: Grid(x=[0, np.nan]), "missing"),
        (lambda: Grid(f=[0, 1]), "'f'"),
        (lambda: Grid(chain=[0, 1]), "'chain'"),
        (lambda: Grid(x=[0, 1, 2], period=2), "endpoint"),
        (lambda: Grid(x=[0], y=[0], period=2), "name its axis"),
        (lambda: Grid(x=[0], period={"y": 2}), "'y'"),
        (lambda: Grid(t=DAYS), "unit"),
        (lambda: Grid(t=DAYS, unit="1M"), "fixed duration"),
        (lambda: Grid(t=DAYS, unit=1), "fixed duration"),
        (lambda: Grid(x=[0, 1], unit="1D"), "no dates"),
        (lambda: Grid(x=[0, 1], mask=[False, False]), "no node"),
        (lambda: Grid(x=[0, 1], mask=[0.5, 1]), "True or False"),
        (lambda: Grid(x=[0, 1], mask=[True]), "shape"),
        (lambda: Grid(x=range(1000), y=range(1000), z=range(1000)), "coarser"),
        (lambda: Graph([[0, 1], [0, 0]]), "symmetric"),
        (lambda: Graph([[0, -1], [-1, 0]]), "positive"),
        (lambda: Graph([[0, 1, 0]]), "square"),
        (lambda: Graph(PATH, ["a", "b", "a"]), "duplicate 'a'"),
        (lambda: Graph(PATH, ["a"]), "each of the 3"),
        (lambda: Points([[0, 1], [0, 1]]), "duplicate"),
        (lambda: Points([]), "one row"),
    ],
)
def test_invalid_domains_raise(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    "domain",
    [
        Grid(x=[0]),
        Grid(t=DAYS.tz_localize("Europe/Berlin"), y=[0, 1], unit="1h", mask=np.eye(6, 2) == 0),
        Graph(PATH, [(0, 0), (0, 1), (1, 1)]),
        Graph(sparse.coo_matrix(PATH), list("abc")),
        Points([[0, 1], [2, 3], [4, 0]]),
    ],
    ids=lambda domain: type(domain).__name__,
)
def test_invariants_of_every_domain(domain, tmp_path):
    f = np.arange(domain.size) + 1.0
    copy = pickle.loads(pickle.dumps(domain))
    assert repr(copy) == repr(domain)
    assert_array_equal(copy.interpolation(domain.nodes) @ f, f)
    assert domain.interpolation([]).shape == (0, domain.size)
    assert domain.is_single_position(domain.nodes[0]) and not domain.is_single_position(
        domain.nodes[:1]
    )
    assert all(
        len(values) == domain.size for values in domain.get_position_coords(domain.nodes).values()
    )
    assert_allclose(domain.build_integration_matrix() @ f, domain.cell_sizes @ f)
    assert domain.coordinates.shape == (domain.size, domain.ndim)
    with pytest.raises(AttributeError, match="cannot be changed"):
        domain.size = 0
    domain.label_values([f, -f], {"draw": [0, 1]}).to_netcdf(tmp_path / "f.nc")
    assert_array_equal(domain.evaluate_function(xr.load_dataarray(tmp_path / "f.nc")[0], "t"), f)


def test_interpolation_is_multilinear():
    rng = np.random.default_rng(0)
    axes = [np.sort(rng.uniform(size=n)) for n in (4, 5, 3)]
    f = rng.normal(size=(4, 5, 3))
    x = np.column_stack([rng.uniform(a[0], a[-1], 20) for a in axes])
    rows = Grid(x=axes[0], y=axes[1], z=axes[2]).interpolation(x)
    assert_allclose(rows @ f.ravel(), RegularGridInterpolator(axes, f)(x))


def test_cyclic_axes_wrap():
    nodes, f, x = [1, 5, 20], np.array([1.0, 4, 2]), [-30, 0, 22, 25, 49.5]
    rows = Grid(hour=nodes, period=24).interpolation(x)
    assert_allclose(rows @ f, np.interp(x, nodes, f, period=24))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e9)])
def test_positions_match_within_rounding_error(scale, offset):
    grid = Grid(x=np.linspace(0, 0.3, 4) * scale + offset)
    assert_array_equal(grid.interpolation(np.arange(4) * 0.1 * scale + offset).toarray(), np.eye(4))
    with pytest.raises(ValueError, match="outside the domain"):
        grid.interpolation(0.3001 * scale + offset)


def test_single_precision_positions_and_axes():
    x = np.linspace(0, 0.1, 5)
    assert_array_equal(Grid(x=x).interpolation(x.astype("f4")).toarray(), np.eye(5))
    assert_array_equal(Grid(x=x.astype("f4")).interpolation(x).toarray(), np.eye(5))
    assert_array_equal(Points(x).interpolation(x.astype("f4")).toarray(), np.eye(5))


@pytest.mark.parametrize(
    "x",
    [
        ("2021-03-27 12:00", 1),
        [(pd.Timestamp("2021-03-27 12:00"), 1.0)],
        [(np.datetime64("2021-03-27T12", "h"), 1)],
        [[np.datetime64("2021-03-27T12", "ns"), 1.0]],
        {"t": dt.datetime(2021, 3, 27, 12), "y": 1},
        pd.Series({"y": 1, "t": "2021-03-27 12:00"}),
        pd.DataFrame({"y": pd.array([1], "Int64"), "z": 0, "t": pd.to_datetime(["2021-03-27T12"])}),
        pd.MultiIndex.from_tuples([(1, "2021-03-27 12:00")], names=["y", "t"]),
        xr.Dataset({"t": ("i", np.array(["2021-03-27T12"], "M8[ms]")), "y": ("i", [1])}),
    ],
    ids=lambda x: type(x).__name__,
)
def test_positions_in_many_forms(x):
    assert_allclose(Grid(t=DAYS, y=[0, 2], unit="1D").locate_positions(x), [[1.5, 1]])


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_dates_in_any_resolution(unit):
    grid = Grid(t=DAYS.as_unit(unit), unit=dt.timedelta(hours=12))
    for x in (DAYS, DAYS.date, DAYS.to_period(), DAYS.astype(str), list(DAYS.to_numpy("M8[ns]"))):
        assert_array_equal(grid.locate_positions(x)[:, 0], 2 * np.arange(6))
    assert grid.get_position_coords("2021-03-27 06:00")["t"] == np.datetime64("2021-03-27T06")
    assert (
        grid.encode_length("3D", "length")
        == grid.encode_length(np.timedelta64(3, "D"), "length")
        == 6
    )
    assert_array_equal(grid.encode_length([pd.Timedelta("1D"), 3], "sd"), [2, 3])


def test_centuries_do_not_overflow():
    grid = Grid(t=np.array(["1500", "2500"], "M8[Y]"), unit="1D")
    days = (dt.date(2000, 1, 1) - dt.date(1500, 1, 1)).days
    assert grid.locate_positions(np.datetime64("2000-01-01", "ns")) == days


def test_time_zones():
    local = DAYS.tz_localize("Europe/Berlin")  # the clocks change on the 28th
    grid = Grid(t=local, unit="1h")
    assert_array_equal(grid.axes[0].spacings, [24, 24, 23, 24, 24])
    for x in (local.tz_convert("Asia/Tokyo"), DAYS.astype(str), grid.coords["t"]):
        assert_array_equal(grid.locate_positions(x), grid.coordinates)
    with pytest.raises(ValueError, match="no time zone"):
        grid.locate_positions(DAYS)
    with pytest.raises(ValueError, match="has a time zone"):
        Grid(t=DAYS, unit="1h").locate_positions(local)


@pytest.mark.parametrize(
    ("domain", "x", "message"),
    [
        (Grid(x=[0, 1]), [0.5, 1.25], "x=1.25"),
        (Grid(x=[0, 1]), [np.nan], "missing"),
        (Grid(x=[0, 1]), np.ma.masked_equal([0, 1], 1), "missing"),
        (Grid(x=[0, 1]), "one", "real numbers"),
        (Grid(x=[0, 1]), DAYS, "real numbers"),
        (Grid(x=[0]), 1e-12, "outside"),
        (Grid(t=DAYS, unit="1D"), "2020-01-01", "t=2020-01-01"),
        (Grid(t=DAYS, unit="1D"), 2, "must hold dates"),
        (Grid(t=DAYS, unit="1D"), "soon", "cannot be read"),
        (Grid(t=DAYS, unit="1D"), [DAYS[0], None], "missing"),
        (Grid(x=[0, 1], y=[0, 1]), [0, 1, 1], "shape"),
        (Grid(x=[0, 1], y=[0, 1]), pd.DataFrame({"x": [0], "z": [0]}), "no column 'y'"),
        (Grid(x=[0, 1, 2], mask=[True, True, False]), 1.6, "x=1.6, outside the mask"),
        (Graph(PATH, list("abc")), ["a", "z"], "'z'"),
        (Graph(PATH), -1, "not a node"),
        (Graph(PATH), 0.5, "not a node"),
        (Points([0, 1]), 0.5, "not a site"),
    ],
)
def test_invalid_positions_raise(domain, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        domain.interpolation(x)


def test_masks_keep_the_cells_of_their_nodes():
    grid = Grid(x=[0, 1, 2, 3, 4], mask=lambda x: x != 2)
    assert_allclose(grid.interpolation([0.5, 1.4, 2.5]) @ [1, 2, 3, 4], [1.5, 2, 3])
    assert_array_equal(grid.components, [0, 0, 1, 1])
    assert_array_equal(grid.label_values([1, 2, 3, 4]), [1, 2, np.nan, 3, 4])
    assert_array_equal(Grid(x=range(3), period=3, mask=[1, 0, 1]).components, [0, 0])


def test_inputs_are_copied():
    nodes, mask, adjacency = np.arange(3), np.array([True, True, False]), sparse.csr_array(PATH)
    grid, graph = Grid(x=nodes, mask=mask), Graph(adjacency)
    nodes[0], mask[0], adjacency.data[:] = -1, False, 0
    assert_array_equal(grid.nodes, [0, 1])
    assert_array_equal(graph.adjacency.toarray(), PATH)


def test_a_data_frame_labels_a_graph():
    table = pd.DataFrame(PATH, index=list("abc"), columns=list("abc"))
    graph = Graph(table[list("cab")])
    assert_array_equal(graph.adjacency.toarray(), PATH)
    assert_array_equal(graph.locate_positions(pd.Series(["c", "a"])), [2, 0])


@pytest.mark.parametrize("domain", [Graph(PATH), Points([0, 1])])
def test_unsupported_operations_suggest_a_grid(domain):
    for build_matrix in (
        domain.build_derivative_matrix,
        lambda: domain.build_integration_matrix(0, 1),
        lambda: domain.build_blur_matrix(0, 1),
    ):
        with pytest.raises(ValueError, match="needs a Grid"):
            build_matrix()
