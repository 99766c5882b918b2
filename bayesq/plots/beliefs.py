"""The plot of a belief: select the data, and the kind of plot that suits the question."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from bayesq.domains import DisjointUnion, Domain, Graph, Grid
from bayesq.domains.alignment import align_vector
from bayesq.inference.prior import sample_prior
from bayesq.model.functional import Functional
from bayesq.model.functional_algebra import add_noise
from bayesq.model.layout import FUNCTION, build_layout
from bayesq.plots import curves, maps, style
from bayesq.plots.branches import split_into_branches
from bayesq.plots.observations import build_observation_markers, get_entry_domain
from bayesq.plots.plot_data import PlotData, build_plot_coordinates, find_nearest_node
from bayesq.posterior.belief import Belief
from bayesq.regression import Regression, Response
from bayesq.specification import Question, Variable
from bayesq.symbolic.graphs import is_symbolic
from bayesq.validation import (
    Floats,
    Seed,
    as_count,
    as_floats,
    as_number,
    as_positive,
    as_table,
    create_generator,
    require_type,
)

MAX_DRAWS = 1_000
MAX_DRAWN_MAPS = 8
_MAX_OTHER_MODES = 3  # drawn beside the highest
_MIN_CURVE_POINTS = 10  # fewer positions are drawn as intervals


def belief(
    belief: Belief,
    question: Question | None = None,
    *,
    show: str = "mean",
    ci_prob: float = 0.89,
    branches: bool = True,
    data: bool = True,
    noise: Any = None,
    draws: int = 0,
    prior_draws: int = 0,
    truth: Any = None,
    at: Mapping[str, Any] | None = None,
    positions: Any = None,
    label: str | None = None,
    color: Any = None,
    random_seed: Seed = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw what a belief says about a question, by default about the whole function.

    One axis gives a curve with a band, two an image, a graph or scattered sites coloured dots, one
    number a density, and other questions a row of intervals. A few categories by one axis give a
    curve for each category.

    Parameters
    ----------
    show : {"mean", "sd", "intervals"}
        ``"intervals"`` gives a dot and an interval for each entry, on any domain.
    ci_prob : float
        The probability within the equal-tailed bands.
    branches : bool
        Draw the alternatives and separate modes each on its own, with its weight.
    data : bool
        Draw the answers: values as points (± one sd), integrals as bars at their average height,
        slopes as tangents, censored readings as triangles, and ticks for those on another scale.
    noise : float, array-like or unknown, optional
        Widen the bands to hold future readings with Gaussian errors of this sd.
    draws, prior_draws : int
        How many random functions to add. The prior must be proper to have any.
    truth : optional
        The true function, in any form that a template takes.
    at : dict, optional
        Slice a grid at the nodes nearest to these positions, by axis name. Three axes are sliced
        in the middle of the last by default.
    positions : array-like of shape (nodes, 2), optional
        Where to draw the nodes of a graph.
    label, color : optional
        To tell apart several beliefs on one axes. Branches keep their own colours.

    Examples
    --------
    >>> data = bq.value([1, 4]).observed([0.5, 2], noise=0.1)
    >>> problem = bq.Problem(bq.Grid(hour=np.linspace(0, 6, 61)), bq.matern(1, 2), data)
    >>> bq.plots.belief(bq.sample(problem), draws=3).get_xlabel()
    'hour'
    """
    require_type(belief, Belief, "belief", "bq.sample(problem)")
    if show not in ("mean", "sd", "intervals"):
        raise ValueError(f"show must be 'mean', 'sd' or 'intervals', not {show!r}.")
    if show == "sd" and (draws or prior_draws or truth is not None):
        raise ValueError("Draws and the truth are not on the scale of an sd; use show='mean'.")
    plot_data = build_plot_data(
        belief, question, ci_prob, branches, noise, truth, at, draws, prior_draws, random_seed
    )
    marks = [m.take(slice(None), "measured here") if show == "sd" else m for m in plot_data.marks]
    plot_data = replace(
        plot_data, marks=marks if data else [], name="" if label is None else str(label)
    )
    if color is not None and is_map(plot_data):
        raise ValueError("color is for curves and intervals; this plot has a colour scale.")
    return draw_plot_data(ax, _assign_colors(plot_data, ax, color), show, positions)


def build_plot_data(
    belief: Belief,
    question: Question | None,
    ci_prob: float = 0.89,
    branches: bool = True,
    noise: Any = None,
    truth: Any = None,
    at: Mapping[str, Any] | None = None,
    draws: int = 0,
    prior_draws: int = 0,
    random_seed: Seed = 0,
) -> PlotData:
    """Compute the summaries, observation markers and overlay curves that `belief` draws."""
    if not 0 < as_number(ci_prob, "ci_prob") < 1:
        raise ValueError(f"ci_prob must lie between 0 and 1, not {ci_prob}.")
    if question is None and isinstance(union := belief.problem.domain, DisjointUnion):
        question = _select_only_function(union)
    functional = belief.build_functional(question)
    domain = get_entry_domain(belief, functional)
    functional, fixed = _slice_functional(functional, domain, at)
    if not functional.size:
        raise ValueError("There is nothing to draw: the question or the slice has no entries.")
    readings = add_noise(functional, noise, token=0) if is_symbolic(noise) else functional
    belief_branches = split_into_branches(belief, readings, split=branches)
    if noise is not None and readings is functional:
        sd = as_table(noise, "noise", as_positive, zero=True)
        if fixed and sd.size > 1:
            raise ValueError("For a slice, noise must be one number.")
        sd = align_vector(sd, "noise", domain, functional)
        belief_branches = [replace(b, marginals=b.marginals.add_noise(sd)) for b in belief_branches]
    others = _compute_overlay_curves(
        belief, functional, draws, prior_draws, truth, create_generator(random_seed)
    )
    marks, quantity = (
        build_observation_markers(belief, functional),
        _format_quantity(belief, question),
    )
    plot_data = PlotData(
        domain,
        build_plot_coordinates(domain),
        functional.labels,
        belief_branches,
        marks,
        others,
        quantity,
        ci_prob,
    )
    return plot_data.drop_coordinates(fixed) if fixed else plot_data


def _select_only_function(union: DisjointUnion) -> Question:
    """The question about the one function of ``union``; an error if it has several."""
    if len(names := list(union.domains)) > 1:
        raise ValueError(
            f"This belief is about the functions {names}. Name one, as in "
            f"question=bq.Variable({names[-1]!r}), or draw them all with bq.plots.terms."
        )
    return Variable(names[0])


def is_map(plot_data: PlotData) -> bool:
    """Whether the entries lie in a plane, so that colour must encode their values."""
    is_plane = plot_data.labels.positions is not None and len(plot_data.coordinates) == 2
    is_plane = is_plane and len(plot_data.split_levels()) == 1
    return plot_data.size > 1 and (is_plane or plot_data.is_on_graph)


def draw_plot_data(
    ax: Axes | None, plot_data: PlotData, show: str = "mean", positions: Any = None
) -> Axes:
    """Draw a map, density, curve or intervals, according to the entries' geometry."""
    has_positions = plot_data.labels.positions is not None and show != "intervals"
    if has_positions and len(levels := plot_data.split_levels()) > 1:
        for level in levels:
            ax = draw_plot_data(ax, level, show, positions)
        assert ax is not None
        return ax
    layout, as_map = (
        _get_graph_layout(plot_data, positions, has_positions),
        has_positions and is_map(plot_data),
    )
    if as_map and sum(map(len, plot_data.curves.values())) > MAX_DRAWN_MAPS:
        raise ValueError(f"Each draw takes a panel here; ask for at most {MAX_DRAWN_MAPS}.")
    ax = style.prepare_axes(ax, maps.get_figure_size(plot_data) if as_map else style.FIGURE_SIZE)
    if title := ", ".join(filter(None, [plot_data.name * as_map, plot_data.slice])):
        has_panels = as_map and maps.count_panels(plot_data) > 1
        ax.set_title(
            style.escape_text(title), loc="left", fontsize="medium", pad=20 if has_panels else 6
        )
    if as_map:
        maps.draw_map(ax, plot_data, show, layout)
        return ax

    is_curve = plot_data.has_one_continuous_axis and (
        plot_data.labels.is_whole_domain or plot_data.size >= _MIN_CURVE_POINTS
    )
    is_density = plot_data.size == 1 and show == "mean"
    if is_density:
        entries = curves.draw_density(ax, plot_data)
    elif has_positions and is_curve and plot_data.size > 1 and plot_data.labels.sizes is None:
        entries = curves.draw_curve(ax, plot_data, show)
    else:
        entries = curves.draw_intervals(ax, plot_data, "sd" if show == "sd" else "mean")
    if show != "sd" and not is_density and not plot_data.branches[0].is_point:
        band_color = (
            plot_data.branches[0].color if len(plot_data.branches) == 1 else style.BACKGROUND_COLOR
        )
        band = Patch(color=band_color, alpha=1.5 * style.BAND_ALPHA, linewidth=0)
        entries[f"{100 * plot_data.ci_prob:g}% interval"] = band
    mean_label = "density" if is_density else "sd" if show == "sd" else "mean"
    style.update_legend(
        ax, {mean_label if name == "mean" else name: each for name, each in entries.items()}
    )
    return ax


def _assign_colors(plot_data: PlotData, ax: Axes | None, color: Any) -> PlotData:
    """Give the branches ``color``, or else colours that ``ax`` does not use yet."""
    used = {str(line.get_color()) for line in getattr(ax, "lines", ())}
    unused_colors = iter([each for each in style.COLORS if each not in used])
    if color is not None and len(plot_data.branches) == 1:
        unused_colors = iter([color])
    branches = [
        b if b.color == style.BACKGROUND_COLOR else replace(b, color=next(unused_colors, b.color))
        for b in plot_data.branches
    ]
    return replace(plot_data, branches=branches)


def _get_graph_layout(plot_data: PlotData, positions: Any, has_positions: bool) -> Floats | None:
    if not (plot_data.is_on_graph and has_positions and plot_data.size > 1):
        if positions is not None:
            raise ValueError("positions applies only to a plot of every node of a Graph.")
        return None
    assert isinstance(plot_data.domain, Graph)
    if positions is None:
        return maps.compute_graph_layout(plot_data.domain)
    if isinstance(positions, Mapping):
        positions = [positions.get(node, (np.nan, np.nan)) for node in plot_data.domain.nodes]
    coordinates = as_floats(positions, "positions")
    if coordinates.shape != (plot_data.size, 2):
        raise ValueError(
            f"positions must have shape ({plot_data.size}, 2), not {coordinates.shape}."
        )
    return coordinates


def _slice_functional(
    functional: Functional, domain: Domain, at: Mapping[str, Any] | None
) -> tuple[Functional, dict[int, float]]:
    """The entries in a slice of a grid, and its coordinates by axis number."""
    if not (isinstance(domain, Grid) and functional.labels.is_whole_domain):
        if at:
            raise ValueError("at slices a question about every node of a Grid, such as value().")
        return functional, {}
    fixed = {}
    if at is not None:
        require_type(at, Mapping, "at", f"{{{domain.dims[-1]!r}: 0}}")
    for name, position in (at or {}).items():
        axis = domain.axes[number := domain.get_axis_index(name)]
        axis.check_points(numbers := axis.encode_positions(position, "at"), "at")
        fixed[number] = as_number(find_nearest_node(axis, numbers), f"at[{name!r}]")
    if domain.ndim == 3 and not fixed:
        layers = np.unique(domain.coordinates[:, 2])
        fixed[2] = layers[len(layers) // 2]
    if not fixed:
        return functional, {}
    inside = np.all([domain.coordinates[:, k] == x for k, x in fixed.items()], axis=0)
    taken = functional.select_entries(np.flatnonzero(inside))
    return replace(taken, labels=replace(taken.labels, is_whole_domain=True)), fixed


def _compute_overlay_curves(
    belief: Belief, functional: Functional, draws: int, prior_draws: int, truth: Any, rng: Any
) -> dict[str, Floats]:
    curves_by_name, domain = {}, belief.problem.domain
    for name, count in [("draws", draws), ("prior_draws", prior_draws)]:
        if as_count(count, name, minimum=0) > MAX_DRAWS:
            raise ValueError(f"{name} must be at most {MAX_DRAWS:,}, not {count:,}.")
    if prior_draws:
        prior = sample_prior(belief.problem, random_seed=rng, progressbar=False)
        prior = prior if belief.part_name is None else prior.part(belief.part_name)
        curves_by_name["prior draws"] = prior.posterior.draw_functional(
            functional, int(prior_draws), rng
        ).x
    if draws:
        curves_by_name["draws"] = belief.posterior.draw_functional(functional, int(draws), rng).x
    functions = {}
    if belief.shape == (1, 1) and belief.part_name is None and len(belief.found_modes or ()) > 1:
        selected_mode = belief.diagnostics.get(
            "mode", 0 if "path" not in belief.diagnostics else None
        )
        others = [mode for k, mode in enumerate(belief.modes) if k != selected_mode][
            :_MAX_OTHER_MODES
        ]
        if set(functional.terms) == {FUNCTION}:
            functions["other modes"] = [
                domain.evaluate_function(np.asarray(m.values), "") for m in others
            ]
    if truth is not None:
        functions["truth"] = [domain.evaluate_function(truth, "truth")]
    layout = build_layout([(FUNCTION, domain.size)])
    unknowns = {name: np.asarray(value)[None] for name, value in belief.unknowns.items()}
    return curves_by_name | {
        k: functional.evaluate_states(np.array(f), layout, unknowns) for k, f in functions.items()
    }


def _format_quantity(belief: Belief, question: Question | None) -> str:
    name = "f" if belief.part_name is None else str(belief.part_name)
    if question is None or question.text == "value()":
        return name
    if isinstance(question, Response) and isinstance(belief.problem, Regression):
        return belief.problem.formula.partition("~")[0].strip()
    if isinstance(question, Variable):
        return question.name
    text = question.text if len(question.text) <= 50 else f"{question.text[:47]}..."
    return text if belief.part_name is None else f"{text} of {name}"
