"""Which entries of a question are statistically dependent on the data under the prior.

Dependence arises from a covariance; a null space direction that the data identify; a common cause,
which is a hyperparameter or the mixture component; or a chain of those through non-Gaussian
factors. A few random linear combinations (probes) represent a large set of rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayesq.analysis.generalization import dependence
from bayesq.analysis.generalization.dependence import TOLERANCE
from bayesq.analysis.generalization.gaussians import GaussianTerms
from bayesq.analysis.kernels import has_kernel
from bayesq.analysis.linear_moments import LinearMoments
from bayesq.linalg import compute_null_space
from bayesq.model.functional import Functional
from bayesq.model.latent_gaussian import LatentGaussianModel
from bayesq.model.layout import Layout
from bayesq.specification import Problem
from bayesq.symbolic.graphs import Array
from bayesq.symbolic.unknowns import find_unknowns
from bayesq.validation import Floats, Indices, Mask

type SparseRows = sparse.csr_array  # on the state of the prior

_PROBE_COUNT = 3  # one suffices with probability 1; the others guard against near cancellation


def find_dependent_entries(problem: Problem, functional: Functional) -> Mask:
    """False for the entries that are independent of all answers to the data's questions."""
    form = problem.prior_form
    rows = functional.build_matrix(form.layout).csr
    data = Functional.concatenate_all([factor.predictor for factor in problem.data_factors])
    if not data.size:
        return np.zeros(functional.size, bool)
    graph = _DependencyGraph(problem)
    observed_rows, causes = graph.find_reachable(_build_predictor_rows(data, form.layout))
    inputs = graph.find_dependent_rows(rows, observed_rows, causes) | _find_shared_noise(
        functional, data
    )
    if functional.is_linear:
        return inputs
    # An entry's inputs may depend on the data together, though none does alone.
    mixing = functional.dependence.multiply(np.random.default_rng(0).uniform(1, 2, len(inputs)))
    is_jointly_dependent = graph.find_dependent_rows(
        sparse.csr_array(mixing @ rows), observed_rows, causes
    )
    by_link = (graph.find_referenced_causes([functional.build_graph()[1]]) & causes).any()
    return (functional.dependence @ inputs > 0) | is_jointly_dependent | by_link


@dataclass(frozen=True, eq=False)
class _DependencyGraph:
    """A prior's dependencies. Causes are the hyperparameter families and then the component."""

    problem: Problem

    def find_reachable(self, data: SparseRows) -> tuple[SparseRows, Mask]:
        """Return the rows and the causes that are dependent on the rows ``data``."""
        terms, blocks, term_causes = self._factor_rows
        local = self.find_referenced_causes(
            [e for factor in self.problem.data_factors for e in factor.expressions]
        )
        is_reached = np.zeros(len(blocks), bool)
        while True:
            observed_rows = sparse.vstack([data, terms[is_reached]], format="csr")
            causes = local | self._find_influencing_causes(self._draw_probes(observed_rows)).any(
                axis=0
            )
            causes = self._add_dependent_causes(causes | term_causes[is_reached].any(axis=0))
            if is_reached.all():
                return observed_rows, causes
            is_connected = (
                is_reached
                | self.find_dependent_rows(terms, observed_rows, causes)
                | term_causes[:, causes].any(axis=1)
            )
            if np.array_equal(is_connected := np.isin(blocks, blocks[is_connected]), is_reached):
                return observed_rows, causes
            is_reached = is_connected

    def find_dependent_rows(
        self, rows: SparseRows, observed_rows: SparseRows, causes: Mask
    ) -> Mask:
        """Return the mask of ``rows`` that depend on ``observed_rows`` or on ``causes``."""
        base, probes = self._base, self._draw_probes(observed_rows)
        moments, probed = base.build_moments(rows), base.build_moments(probes)
        sds, probe_sds = (np.sqrt(v.variances) for v in (moments, probed))
        threshold = (TOLERANCE * sds + moments.rounding_error)[..., None] * probe_sds[:, None]
        threshold += sds[..., None] * probed.rounding_error
        is_dependent = (abs(moments.compute_covariance(probed)) > threshold).any(axis=(0, 2))
        is_dependent |= self._find_structural_dependence(rows, observed_rows)
        is_influenced = self._find_influencing_causes(rows) & causes
        if self._has_constant_weights and is_influenced[:, -1].any():
            is_influenced[is_influenced[:, -1], -1] = self._find_component_dependence(
                rows[is_influenced[:, -1]], probed
            )
        is_dependent |= is_influenced.any(axis=1)
        if not (null_space := base.terms[0].null_space).size:
            return is_dependent
        if self._has_factors:  # they may identify and couple null space directions
            return is_dependent | (
                abs(base.project_on_null_space(rows))
                @ abs(base.project_on_null_space(observed_rows)).sum(axis=0)
                > 0
            )
        remaining_null_space = null_space.restrict_by_rows(
            observed_rows @ base.terms[0].null_state_map
        )
        return (is_dependent | base.is_improper(rows)) & ~base.is_improper(
            rows, remaining_null_space
        )

    def find_referenced_causes(self, expressions: Sequence[Array]) -> Mask:
        """Return the mask of the causes that occur in ``expressions``."""
        names = {unknown.name for unknown in find_unknowns(expressions)}
        return np.array([*(bool(family & names) for family in self._families), False])

    @property
    def _form(self) -> LatentGaussianModel:
        """The normal form of the prior."""
        return self.problem.prior_form

    @cached_property
    def _families(self) -> list[set[str]]:
        """Unknowns whose priors depend on each other."""
        families: list[set[str]] = []
        for unknown in self.problem.form.unknowns:
            related = {each.name for each in find_unknowns([unknown])}
            related = related.union(*(family for family in families if family & related))
            families = [*(family for family in families if not family & related), related]
        return families

    @cached_property
    def _values(self) -> dict[str, Floats]:
        """Two values of each hyperparameter, near its prior's center but at no special point."""
        if not self._form.unknowns:
            return {}
        space = self._form.hyperparameters
        steps = np.random.default_rng(0).uniform(0.1, 0.4, (2, space.size)) * [[1], [-1]]
        return space.constrain_draws(space.start + steps)

    def _perturb_family(self, family: set[str]) -> GaussianTerms:
        """Return the prior with ``family`` at its second values, and the others at their first."""
        values = {name: rows[[int(name in family)]] for name, rows in self._values.items()}
        return GaussianTerms.from_model(self._form, values)

    @cached_property
    def _base(self) -> GaussianTerms:
        """The prior at the unperturbed hyperparameters."""
        return self._perturb_family(set())

    @cached_property
    def _perturbed(self) -> list[GaussianTerms]:
        """The prior with each family perturbed in turn."""
        return [
            self._perturb_family(f) if f & self._values.keys() else self._base
            for f in self._families
        ]

    @property
    def _has_factors(self) -> bool:
        """Whether the prior has non-Gaussian factors."""
        return not self._form.is_conditionally_gaussian

    @cached_property
    def _weight_causes(self) -> Mask:
        """The causes on which the components' weights depend."""
        return self.find_referenced_causes([group.log_weights for group in self._form.groups])

    @property
    def _has_constant_weights(self) -> bool:
        """Whether the components' prior probabilities are their stated weights."""
        return not (
            self._has_factors or self.problem.prior_is_conditioned or self._weight_causes.any()
        )

    @cached_property
    def _factor_rows(self) -> tuple[SparseRows, Indices, Mask]:
        """The rows of the factors that are not Gaussian, blocks of them, and each row's causes."""
        groups = self._form.groups
        factors = list(
            dict.fromkeys(factor for group in groups for factor in group.non_gaussian_factors)
        )
        joined = Functional.concatenate_all([factor.log_terms for factor in factors])
        rows, causes = (
            _build_predictor_rows(joined, self._form.layout),
            [self.find_referenced_causes([])[None][:0]],
        )
        for factor in factors:
            local = self.find_referenced_causes(factor.expressions)
            local[-1] = not all(factor in group.non_gaussian_factors for group in groups)
            causes.append(np.tile(local, (len(factor.log_terms.offset), 1)))
        blocks = _label_connected_rows(sparse.hstack([rows, joined.dependence.T], format="csr"))
        return rows, blocks, np.concatenate(causes)

    def _add_dependent_causes(self, causes: Mask) -> Mask:
        """Extend ``causes`` by those that are dependent on them."""
        # An answer in the prior is a common effect, which makes its causes dependent.
        if causes.any() and self.problem.prior_is_conditioned:
            return np.ones_like(causes)
        chain = np.r_[self._weight_causes[:-1], True]
        return causes | (chain & (causes & chain).any())

    def _draw_probes(self, rows: SparseRows) -> SparseRows:
        """Random combinations of the rows, orthogonal to the null space."""
        moments = self._base.build_moments(rows)
        sizes = np.sqrt(moments.variances.max(axis=0) + moments.means.var(axis=0))
        lengths = abs(rows).sum(axis=1)
        sizes = np.where(
            sizes > 100 * moments.rounding_error,
            sizes,
            lengths * _estimate_typical_scale(sizes, lengths),
        )
        rows = sparse.diags_array(1 / np.where(sizes > 0, sizes, 1)) @ rows
        admissible_basis = sparse.eye_array(rows.shape[0])
        if self._base.terms[0].null_space.size and not self._has_factors:
            admissible_basis = compute_null_space(
                sparse.csr_array(self._base.project_on_null_space(rows).T)
            ).basis
        mixing = admissible_basis @ np.random.default_rng(0).standard_normal(
            (admissible_basis.shape[1], _PROBE_COUNT)
        )
        return sparse.csr_array(sparse.csr_array(mixing.T) @ rows)

    def _find_influencing_causes(self, rows: SparseRows) -> Mask:
        """Rows × causes: whether the cause changes the row's mean or its sd."""
        moments = self._base.build_moments(rows)
        parameters, tolerance = _compute_moments(moments)
        is_influenced = [
            (abs(_compute_moments(g.build_moments(rows))[0] - parameters) > tolerance).any(
                axis=(0, 1)
            )
            for g in self._perturbed
        ]
        return np.transpose([*is_influenced, (np.ptp(parameters, axis=1) > tolerance).any(axis=0)])

    def _find_component_dependence(self, rows: SparseRows, probed: LinearMoments) -> Mask:
        """Return which rows partition the components dependently on the data's partition.

        With two independent ORs, each may influence one side and create no dependence.
        """
        log_p = np.concatenate([group.log_weights for group in self._form.groups])
        data_partition = dependence.refine_partitions(
            _rank_moments(probed).transpose(0, 2, 1).reshape(-1, len(log_p)), len(log_p)
        )
        means, sds = _rank_moments(self._base.build_moments(rows))
        patterns, codes = np.unique(means * len(log_p) + sds, axis=1, return_inverse=True)
        is_independent = [
            dependence.is_independent(log_p, local, data_partition) for local in patterns.T
        ]
        return ~np.array(is_independent)[codes.ravel()]

    def _find_structural_dependence(self, rows: SparseRows, observed_rows: SparseRows) -> Mask:
        """Find dependence by graph connectivity, where the covariance may underflow."""
        is_dependent = np.zeros(rows.shape[0], bool)
        if self.problem.prior is not None and has_kernel(self.problem.prior):
            return is_dependent  # its rows link even those values whose covariance is exactly zero
        for gaussian in self._base.terms:
            local = gaussian.rows
            if local.exact.any() or gaussian.null_space.size:
                continue
            labels = _label_connected_rows(local.matrix.csr[local.weights > 0].T)
            query_rows, data = (
                sparse.csr_array(each @ gaussian.basis.csr) for each in (rows, observed_rows)
            )
            is_in_data_component = np.isin(
                labels, labels[data[_has_constant_sign(data)].nonzero()[1]]
            )
            is_dependent |= _has_constant_sign(query_rows) & (
                abs(query_rows) @ is_in_data_component > 0
            )
        return is_dependent


def _build_predictor_rows(functional: Functional, layout: Layout) -> SparseRows:
    """The linear questions under the link, with zeros for those that no answer uses."""
    is_used = abs(functional.dependence).sum(axis=0) > 0
    return functional.build_matrix(layout).scale_rows(1.0 * is_used).csr


def _compute_moments(moments: LinearMoments) -> tuple[Floats, Floats]:
    """Return the means and sds, and each row's tolerance for comparing them."""
    sds = np.sqrt(moments.variances)
    return np.array([moments.means, sds]), TOLERANCE * sds.max(
        axis=0
    ) + 100 * moments.rounding_error


def _rank_moments(moments: LinearMoments) -> Indices:
    """Return `_compute_moments` as ranks among the components; equal values share a rank."""
    parameters, tolerance = _compute_moments(moments)
    return dependence.rank_with_tolerance(parameters, tolerance, axis=1)


def _estimate_typical_scale(sizes: Floats, lengths: Floats) -> float:
    """Return the largest sd per unit of row length, or one."""
    return float((sizes[lengths > 0] / lengths[lengths > 0]).max(initial=0)) or 1.0


def _label_connected_rows(matrix: sparse.sparray) -> Indices:
    """A label for each row, shared by those that are linked through their columns."""
    pattern = sparse.csr_array(matrix != 0)
    graph = sparse.block_array([[None, pattern], [pattern.T, None]])
    return connected_components(graph, directed=False)[1][: matrix.shape[0]]


def _has_constant_sign(rows: SparseRows) -> Mask:
    """Return the mask of rows whose entries have one sign."""
    return ((rows > 0).sum(axis=1) == 0) | ((rows < 0).sum(axis=1) == 0)


def _find_shared_noise(functional: Functional, data: Functional) -> Mask:
    """Which inputs hold the error of a noisy reading that the data hold too."""
    shared = np.zeros(len(functional.offset), bool)
    for source in functional.terms.keys() & data.terms.keys():
        if source.kind == "noise":
            shared |= abs(functional.terms[source]) @ abs(data.terms[source]).sum(axis=0) > 0
    return shared
