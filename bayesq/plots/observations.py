"""The answers of a problem, put on the scale of the question that is being drawn."""

from dataclasses import dataclass
from math import factorial

import numpy as np

from bayesq.domains import DisjointUnion, Domain, Grid
from bayesq.inference.user_model.problem import ModelProblem
from bayesq.likelihoods import devices
from bayesq.model.factors import Observations, flatten_factors
from bayesq.model.functional import Functional
from bayesq.model.layout import FUNCTION, build_layout
from bayesq.posterior.belief import Belief
from bayesq.symbolic.graphs import is_symbolic
from bayesq.validation import Floats

_PROBE_LEVELS = np.array([0.3, 0.8, 1.9])  # of the test functions that reveal a question's scale


@dataclass(frozen=True, eq=False)
class ObservationMarkers:
    """Answers of one kind.

    Attributes
    ----------
    kind
        "readings", "either reading", "averages", "blurred readings", "at most", "at least",
        "slopes", "partial residuals", or "measured here" for answers on another scale.
    errors
        The sd of the heights, where the noise is Gaussian and known.
    widths
        The size of the region of an average.
    """

    kind: str
    positions: np.ndarray
    heights: Floats
    errors: Floats | None = None
    widths: Floats | None = None
    color: str | None = None  # by default the foreground color

    def take(self, selection: np.ndarray | slice, kind: str | None = None) -> ObservationMarkers:
        """The selected markers, optionally under another ``kind``."""
        errors, widths = (None if a is None else a[selection] for a in (self.errors, self.widths))
        rows = self.positions[selection], self.heights[selection]
        return ObservationMarkers(kind or self.kind, *rows, errors, widths, self.color)


def build_observation_markers(belief: Belief, shown: Functional) -> list[ObservationMarkers]:
    """Markers of the answers with a position; none for a part, as answers concern the sum."""
    problem, has_positions = belief.problem, shown.labels.positions is not None
    if belief.part_name is not None or not has_positions or isinstance(problem, ModelProblem):
        return []
    by_group = [group.factors for group in problem.form.groups]
    common_factors = set(by_group[0]).intersection(*by_group[1:])
    marks = []
    for answers in dict.fromkeys(flatten_factors([factor for each in by_group for factor in each])):
        if (
            isinstance(answers, Observations)
            and answers.functional.labels.positions is not None
            and _list_functions(problem.domain, answers.functional)
            == _list_functions(problem.domain, shown)
        ):
            marks += _build_factor_markers(
                belief, answers, shown, is_certain=answers in common_factors
            )
    return [each for each in marks if len(each.heights)]


def get_entry_domain(belief: Belief, functional: Functional) -> Domain:
    """The domain that the positions of the entries refer to: in a union, that of one function."""
    return functional.labels.domain or belief.problem.domain


def split_censored_markers(
    marks: ObservationMarkers, device: devices.Device, y: Floats, gain: Floats | float = 1.0
) -> list[ObservationMarkers]:
    """Separate the answers ``y`` at a censoring bound. A negative ``gain`` swaps the sides."""
    if not isinstance(device, devices.Censored):
        return [marks]
    low, high = (
        bound if isinstance(bound, float | np.ndarray) else default
        for bound, default in [(device.lower, -np.inf), (device.upper, np.inf)]
    )
    side = np.sign(gain) * ((y >= high) * 1 - (y <= low))
    kinds = {0: marks.kind, -1: "at most", 1: "at least"}
    return [marks.take(side == s, kind) for s, kind in kinds.items() if (side == s).any()]


def _list_functions(domain: Domain, functional: Functional) -> set[str]:
    """The functions of a union that ``functional`` reads; empty on any other domain."""
    if not isinstance(domain, DisjointUnion) or FUNCTION not in functional.terms:
        return set()
    return set(domain.function_names[np.unique(functional.terms[FUNCTION].indices)])


def _build_factor_markers(
    belief: Belief, answers: Observations, shown: Functional, is_certain: bool
) -> list[ObservationMarkers]:
    functional, device = answers.functional, answers.measurement.device
    positions, sizes = np.asarray(functional.labels.positions), functional.labels.sizes
    is_slope = functional.order == belief.problem.domain.ndim == 1 and shown.labels.is_pointwise
    scale = None
    if is_slope:
        scale = _fit_affine_map(
            _PROBE_LEVELS[:, None], _evaluate_probe_functions(belief, functional)
        )
    elif functional.order == shown.order:
        scale = _fit_affine_map(
            _evaluate_probe_functions(belief, shown), _evaluate_probe_functions(belief, functional)
        )
    inner = device.device if isinstance(device, devices.Censored) else device
    units = getattr(inner, "exposure", getattr(inner, "trials", 1.0))
    if scale is None or not isinstance(units, int | float | np.ndarray):
        return [ObservationMarkers("measured here", positions, np.full(len(positions), np.nan))]
    gain, offset = scale
    with np.errstate(divide="ignore", invalid="ignore"):  # zero trials give no marker
        heights = (answers.y / units - offset) / gain
    noise = answers.measurement.noise
    errors = None if noise is None or is_symbolic(noise) else noise / np.abs(gain)
    kind = (
        "slopes"
        if is_slope
        else _classify_observations(belief, functional)
        if is_certain
        else "either reading"
    )
    marks = ObservationMarkers(kind, positions, heights, errors, sizes)
    return split_censored_markers(marks, device, answers.y, gain)


def _classify_observations(belief: Belief, functional: Functional) -> str:
    if functional.labels.sizes is not None:
        return "averages"
    support_size = np.diff(functional.terms[FUNCTION].indptr).max(initial=0)
    is_wide = not functional.order and support_size > 2 ** get_entry_domain(belief, functional).ndim
    return "blurred readings" if is_wide else "readings"


def _evaluate_probe_functions(belief: Belief, functional: Functional) -> Floats | None:
    """Evaluate ``functional`` where the derivative of its order equals each probe level."""
    domain = belief.problem.domain
    if any(source.kind in ("coefficient", "extension") for source in functional.terms):
        return None
    shape = np.ones(domain.size)
    if functional.order:
        if not isinstance(domain, Grid) or domain.ndim > 1:
            return None
        x = domain.coordinates[:, 0]
        shape = (x - x.mean()) ** functional.order / factorial(functional.order)
    unknowns = {name: np.asarray(value)[None] for name, value in belief.unknowns.items()}
    layout = build_layout([(FUNCTION, domain.size)])
    with np.errstate(all="ignore"):
        answers = functional.evaluate_states(_PROBE_LEVELS[:, None] * shape, layout, unknowns)
    # The median ignores the discontinuity where a cyclic axis wraps.
    return (
        np.median(answers, axis=1, keepdims=True)
        if functional.order and functional.size
        else answers
    )


def _fit_affine_map(shown: Floats | None, measured: Floats | None) -> tuple[Floats, Floats] | None:
    """The gain and offset of ``measured = gain · shown + offset``, if that holds."""
    if shown is None or measured is None or not np.isfinite(shown).all():
        return None
    first, tolerance = shown[:, :1], 1e-6 * np.ptp(shown[:, 0])
    if not tolerance or np.abs(shown - first).max() > tolerance:
        return None
    with np.errstate(all="ignore"):
        gains = np.diff(measured, axis=0) / np.diff(first, axis=0)
    if not (np.abs(gains[1] - gains[0]) < 1e-6 * np.abs(gains[0])).all():
        return None
    return gains[0], measured[0] - gains[0] * first[0]
