"""The arguments ``priors`` and ``domains``, and the concepts that only default priors use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import linalg, sparse

from bayesq.domains import DisjointUnion, Domain, Graph, Grid
from bayesq.formatting import format_call
from bayesq.lazy_imports import pm
from bayesq.model.centering import add_flat_levels, identify_null_space
from bayesq.model.extension import ExtendedDomain
from bayesq.model.gaussian import GaussianTerm, WeightedResiduals
from bayesq.specification.operators import Operator, Smooth, build_triangular_gaussian
from bayesq.specification.statements import (
    Density,
    GaussianTransform,
    Statement,
    parse_statements,
)
from bayesq.symbolic.graphs import Array, Tensor, stack_arrays
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.priors import unknown
from bayesq.symbolic.unknowns import convert_scalar, is_distribution
from bayesq.validation import Floats

# The prior sd of an effect, in scales of the linear predictor, as in rstanarm and Bambi.
EFFECT_SD = 2.5
# The sd of `smooth(order=2)` on the unit cube for which the function deviates from its linear trend
# by 1 in root mean square: √420 on one axis, and from a dense pseudo-inverse on two and three.
_UNIT_SMOOTH_SDS = {1: 20.5, 2: 9.2, 3: 4.9}


class TermOptions:
    """A dict argument by term. It records which keys were asked for, to report all others."""

    def __init__(self, given: Mapping[str, Any] | None, name: str) -> None:
        if not isinstance(given := {} if given is None else given, Mapping):
            raise TypeError(f"{name} must be a dict by term, not {type(given).__name__}.")
        self.name, self._valid_keys = name, dict[str, str]()
        self._given = {normalize_key(key): (key, value) for key, value in given.items()}
        if len(self._given) < len(given):
            raise ValueError(f"{name} names a term twice: {list(given)}.")

    def __contains__(self, key: str) -> bool:
        self._valid_keys[normalize_key(key)] = key
        return normalize_key(key) in self._given

    def get(self, key: str, default: Any = None) -> Any:
        """The user's value for ``key``, or ``default``."""
        return self._given[normalize_key(key)][1] if key in self else default

    def check_keys(self) -> None:
        """Raise for a key that no term has asked for."""
        for normalized, (key, _) in self._given.items():
            if normalized not in self._valid_keys:
                raise ValueError(
                    f"{self.name} has the key {key!r}, which this model does not use; the valid "
                    f"keys are {list(self._valid_keys.values())}."
                )


class PriorOptions(TermOptions):
    """The argument ``priors``: statements for terms, and values or priors for hyperparameters."""

    def has_own_concept(self, key: str) -> bool:
        """Whether the user's statement replaces the default prior, instead of joining it."""
        if key not in self:
            return False
        conjuncts = self.get_statement(key).conjuncts
        return not conjuncts or any(s.has_concept or isinstance(s, Density) for s in conjuncts)

    def get_statement(self, key: str) -> Statement:
        """The user's statement about a term; the empty conjunction if there is none."""
        if is_distribution(value := self.get(key)):
            raise TypeError(
                f"priors[{key!r}] is about a term, so it must be a statement and not a "
                "pm.X.dist(...). For Normal(mu, sigma) write bq.independent(sigma).around(mu)."
            )
        return parse_statements(value, f"priors[{key!r}]")

    def build_prior(self, key: str, build_default: Callable[[], Statement]) -> Statement:
        """The user's statement, joined to the default unless it has a concept of its own."""
        statement = self.get_statement(key)
        return statement if self.has_own_concept(key) else build_default() & statement

    def build_hyperparameter(self, name: str, default: Tensor, *, positive: bool = True) -> Array:
        """An unknown with the user's or the ``default`` prior, or the value that the user gave."""
        value = self.get(name, default)
        if isinstance(value, Statement):
            raise TypeError(
                f"priors[{name!r}] must be a number or a pm.X.dist(...), not {value!r}."
            )
        value = unknown(name, value) if is_distribution(value) else value
        return convert_scalar(value, f"priors[{name!r}]", positive=positive)

    def build_scale(self, name: str, scale: float) -> Array:
        """A standard deviation of about ``scale``, by default half-t (Gelman 2006)."""
        return self.build_hyperparameter(name, pm.HalfStudentT.dist(nu=3, sigma=scale))


def normalize_key(key: Any) -> str:
    """A term's name without spaces, backticks and enclosing parentheses."""
    text = "".join(str(key).replace("`", "").split())
    return text[1:-1] if text.startswith("(") and text.endswith(")") else text


@dataclass(frozen=True, eq=False, repr=False)
class Identification(GaussianTransform):
    """Centers a smooth term, and may give what then stays flat a weak prior.

    A flat constant is added and ``means @ f = 0`` is imposed. That subtracts the mean and leaves
    the distribution of the shape alone, which conditioning on the mean would not.

    Attributes
    ----------
    means
        One row for each of the consecutive, equally long blocks of nodes that are centered.
    trend_sd
        The prior sd of the remaining null space, such as the linear trend; None keeps it flat.
    node_weights
        The weights of the mean square that ``trend_sd`` refers to.
    """

    means: sparse.csr_array
    trend_sd: float | None
    node_weights: Floats

    def embed_nodes(self, extended: ExtendedDomain) -> Self:
        """The same statement on a domain with more nodes."""
        selection = Matrix.build_identity(extended.domain.size).take_rows(extended.known).csr
        return replace(
            self, means=self.means @ selection, node_weights=self.node_weights @ selection
        )

    def add_levels(self, gaussian: GaussianTerm) -> GaussianTerm:
        """The Gaussian with a flat constant on each block."""
        if not (count := self.means.shape[0]):
            return gaussian
        ones = np.ones((gaussian.domain.size // count, 1))
        return add_flat_levels(gaussian, sparse.kron(sparse.eye_array(count), ones, "csr"))

    def transform_gaussian(self, gaussian: GaussianTerm, beta: float) -> GaussianTerm:
        if self.means.shape[0]:
            rows = WeightedResiduals.from_matrix(Matrix.from_numeric(self.means), exact=True)
            gaussian = identify_null_space(self.add_levels(gaussian), rows)
        if self.trend_sd is None or not gaussian.null_space.size:
            return gaussian
        matrix = Matrix.from_numeric(_build_trend_rows(gaussian, self.node_weights))
        return identify_null_space(
            gaussian, WeightedResiduals.from_matrix(matrix, beta / self.trend_sd**2)
        )

    def __repr__(self) -> str:
        centered = ["centered"] * bool(self.means.shape[0])
        trend = [] if self.trend_sd is None else [format_call("trend", sd=self.trend_sd)]
        return " & ".join(centered + trend)


def _build_trend_rows(gaussian: GaussianTerm, node_weights: Floats) -> Any:
    """Coordinates of the null space: on a grid, orthonormal in the mean square of each curve."""
    domain, space = gaussian.domain, gaussian.null_space
    if isinstance(domain, Graph):  # one node of each component, which keeps the rows sparse
        return space.coordinate_map
    weighted = space.span.basis.T.toarray() * node_weights
    root = np.linalg.cholesky(weighted @ space.span.basis)
    return linalg.solve_triangular(root, weighted, lower=True)


@dataclass(frozen=True, eq=False, repr=False)
class StandardizedSmooth(Operator):
    """``smooth(order=2)`` with each axis divided by its span, so that no unit matters.

    ``sd`` is about the root mean square of the deviation from a linear trend (Sørbye and Rue 2014).
    """

    sd: Array
    spans: tuple[float, ...]  # of the continuous axes

    def build_gaussian(self, domain: Domain) -> GaussianTerm:
        assert isinstance(domain, Grid)
        axes: dict[str, Any] = {axis.name: axis.graph for axis in domain.axes}
        periods = {}
        for dim, span in zip(domain.continuous_dims, self.spans, strict=True):
            axis = domain.axes[dim]
            axes[axis.name] = (axis.points - axis.points[0]) / span
            periods[axis.name] = axis.period and axis.period / span
        unit_grid = Grid(**axes, period=periods, mask=domain.mask)
        gaussian = Smooth(2, self.sd * _UNIT_SMOOTH_SDS[len(self.spans)]).build_gaussian(unit_grid)
        space = gaussian.null_space
        log_ratio = space.compute_log_volume(unit_grid) - space.compute_log_volume(domain)
        return replace(
            gaussian,
            domain=domain,
            analytic_log_normalizer=lambda: gaussian.log_normalizer + log_ratio,
        )

    def get_differentiability(self, domain: Domain) -> float:
        # The grid is part of the model, so a bound on curvature need not survive refinement.
        return 2

    def __repr__(self) -> str:
        return format_call("standardized_smooth", sd=self.sd)


@dataclass(frozen=True, eq=False, repr=False)
class CorrelatedEffects(Operator):
    """Several effects of each level, jointly normal, and independent between levels.

    ``correlations[i][j]`` is the partial correlation of effects ``i`` and ``j`` given those before
    ``j``. These vary freely in (-1, 1) (Lewandowski, Kurowicka and Joe 2009).
    """

    sds: tuple[Array, ...]
    correlations: tuple[tuple[Array, ...], ...]

    def build_gaussian(self, domain: Domain) -> GaussianTerm:
        assert isinstance(domain, DisjointUnion)
        # Row i is the residual of the regression of effect i on those before it.
        residuals: list[list[Array]] = []
        residual_sds: list[Array] = []
        for sd, partials in zip(self.sds, self.correlations, strict=True):
            row: list[Array] = [0.0] * len(partials) + [1.0]
            for earlier, earlier_sd, partial in zip(residuals, residual_sds, partials, strict=True):
                for j, entry in enumerate(earlier):
                    row[j] = row[j] - partial * sd / earlier_sd * entry
                sd = sd * (1 - partial**2) ** 0.5
            residuals.append(row)
            residual_sds.append(sd)
        level_count = domain.size // len(self.sds)
        rows, columns = (
            (index[:, None] * level_count + np.arange(level_count)).ravel()
            for index in np.tril_indices(len(self.sds))
        )
        values = stack_arrays([entry for row in residuals for entry in row])
        sources = np.arange(len(rows)) // level_count
        matrix = Matrix.from_entries(values, rows, columns, (domain.size,) * 2, sources)
        weights = (stack_arrays(residual_sds) ** -2.0)[np.arange(domain.size) // level_count]
        return build_triangular_gaussian(domain, WeightedResiduals.from_matrix(matrix, weights))

    def __repr__(self) -> str:
        correlations = [each for row in self.correlations for each in row]
        return format_call("correlated", sd=self.sds, correlation=correlations)
