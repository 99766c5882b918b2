"""What `phase_diagram` returns."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from bayesq.analysis.phases.thermodynamics import Thermodynamics, compute_thermodynamics
from bayesq.domains import Domain
from bayesq.inference.map_estimate import find_map
from bayesq.specification import Problem, value
from bayesq.validation import Floats


@dataclass(frozen=True, eq=False, repr=False)
class Branch:
    """Stationary points of the density, from one critical value or end of the range to the next.

    Attributes
    ----------
    parameter : ndarray
        In rising order: the requested values that the branch spans, its ends, and more between.
    values : DataArray
        The function at each of them.
    log_density : ndarray
        The log of the posterior density there, times ``Z``.
    stable : bool
        Whether the points are modes. Otherwise they are saddles or minima.
    """

    parameter: Floats
    values: xr.DataArray
    log_density: Floats
    stable: bool

    def __repr__(self) -> str:
        kind = "stable" if self.stable else "unstable"
        return f"Branch({kind}, from {self.parameter[0]:.6g} to {self.parameter[-1]:.6g})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PhaseDiagram:
    """The modes and the posterior of a problem, as one parameter changes.

    `mean` and `table` are computed on first use, because they may need sampling.

    Attributes
    ----------
    name, values
        The parameter, which is the first dimension of every array, and its values in rising order.
    branches : tuple of Branch
        The stable ones first.
    critical_points : DataArray
        The function at each critical value.
    kinds : tuple of str
        For each critical value: at a ``"fold"`` a mode and a saddle, or two saddles, meet and
        vanish; at a ``"pitchfork"`` branches cross.

    Examples
    --------
    >>> prior = bq.independent(1).around(1) | bq.independent(1).around(-1)
    >>> diagram = bq.phase_diagram(bq.Problem(bq.Grid(x=[0]), prior), [0.5, 2])
    >>> diagram.critical.round(4), diagram.kinds
    (array([1.]), ('pitchfork',))
    """

    name: str
    values: Floats
    problems: tuple[Problem, ...]
    branches: tuple[Branch, ...]
    critical_points: xr.DataArray
    kinds: tuple[str, ...]
    seed: int

    @property
    def domain(self) -> Domain:
        """That of the problems."""
        return self.problems[0].domain

    @property
    def critical(self) -> Floats:
        """The values at which the number of stationary points changes, in rising order."""
        return self.critical_points[self.name].to_numpy().copy()

    @property
    def map(self) -> xr.DataArray:
        """The highest mode."""
        return self._label_functions([next(iter(modes.values())) for modes in self._modes])

    @cached_property
    def rising(self) -> xr.DataArray:
        """The mode that is held as the parameter rises, and left only when it vanishes."""
        return self._label_functions(self._track_mode(range(len(self.values))))

    @cached_property
    def falling(self) -> xr.DataArray:
        """The same as the parameter falls. Where it differs from `rising` there is hysteresis."""
        return self._label_functions(self._track_mode(range(len(self.values))[::-1])[::-1])

    @property
    def mean(self) -> xr.DataArray:
        """The Bayes mean."""
        return self._label_functions([each.mean for each in self._thermodynamics])

    @property
    def free_energy(self) -> pd.Series:
        """``-log Z / beta``, where ``Z`` is the integral of prior times likelihood."""
        return self.table["free_energy"]

    @property
    def entropy(self) -> pd.Series:
        """``-E log p(f | data)`` in nats; NaN where ``f`` has no density over all its nodes."""
        return self.table["entropy"]

    @property
    def table(self) -> pd.DataFrame:
        """The number of ``modes``, free energy and entropy with errors, and their ``method``."""
        rows = [
            (len(modes), -z.value / p.beta, z.se / p.beta, *entropy, method)
            for p, modes, (_, z, entropy, method) in zip(
                self.problems, self._modes, self._thermodynamics, strict=True
            )
        ]
        columns = ["modes", "free_energy", "free_energy_se", "entropy", "entropy_se", "method"]
        return pd.DataFrame(rows, pd.Index(self.values, name=self.name), columns)

    @cached_property
    def _thermodynamics(self) -> list[Thermodynamics]:
        """The Bayes quantities at each value of the parameter."""
        streams = np.random.default_rng(self.seed).spawn(len(self.problems))
        return list(map(compute_thermodynamics, self.problems, streams, strict=True))

    @cached_property
    def _modes(self) -> list[dict[Branch, Floats]]:
        """At each value the modes by their branch, highest first."""
        found: list[list[tuple[float, Branch, Floats]]] = [[] for _ in self.values]
        for branch in (each for each in self.branches if each.stable):
            functions = value().on(self.domain)(branch.values)
            _, indices, rows = np.intersect1d(self.values, branch.parameter, return_indices=True)
            for index, row in zip(indices, rows, strict=True):
                # Branches that meet at a requested value share their mode there.
                if not any(np.array_equal(functions[row], f) for *_, f in found[index]):
                    found[index].append((-branch.log_density[row], branch, functions[row]))
        return [{b: f for _, b, f in sorted(each, key=lambda mode: mode[0])} for each in found]

    def _track_mode(self, indices: range) -> list[Floats]:
        """Follow one mode along the parameter until its branch ends."""
        tracked: list[Floats] = []
        branch = next(iter(self._modes[indices[0]]))
        for index in indices:
            modes = self._modes[index]
            if branch not in modes:
                reached = tracked[-1]
                if len(modes) > 1:
                    belief = find_map(self.problems[index], start=reached)
                    reached = belief.posterior.compute_mean(belief.build_functional(None))
                branch = list(modes)[np.argmin([abs(f - reached).max() for f in modes.values()])]
            tracked.append(modes[branch])
        return tracked

    def _label_functions(self, functions: list[Floats]) -> xr.DataArray:
        """Label one function for each value of the parameter."""
        return self.domain.label_values(np.array(functions), {self.name: self.values})

    def __repr__(self) -> str:
        stable = sum(branch.stable for branch in self.branches)
        critical = ", ".join(f"{each:.6g}" for each in self.critical[:5])
        return (
            f"PhaseDiagram({self.name} from {self.values[0]:g} to {self.values[-1]:g}, "
            f"{stable} stable and {len(self.branches) - stable} unstable branches, "
            f"critical=[{critical}{', ...' * (len(self.critical) > 5)}])"
        )
