"""`Points` that know their prior, so that `value` can ask about sites outside them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import numpy as np
from scipy import sparse

from bayesq.domains import DisjointUnion, Domain, Points
from bayesq.errors import SizeLimitError
from bayesq.model.extension import ExtendedDomain, Extension
from bayesq.model.functional import EntryLabels, Functional
from bayesq.model.kriging import KrigingPrior
from bayesq.model.layout import FUNCTION, StateBlock
from bayesq.specification.function_priors import FunctionPriors
from bayesq.specification.matrix_operators import MAX_DENSE_NODES, Kernel
from bayesq.specification.operators import Independent, ZeroMean
from bayesq.specification.statements import And, Concept, Statement, Sum
from bayesq.symbolic.graphs import is_symbolic
from bayesq.symbolic.matrix import Matrix
from bayesq.validation import Floats, Indices

type Summands = tuple[Concept, ...]  # independent processes whose sum is the function


class KrigingPoints(Points):
    """The sites of ``base``, with the Gaussian process of each component of a model.

    ``state_nodes`` are their indices in the state, and ``function_name`` names their function.
    """

    base: Points
    processes: tuple[Summands, ...]
    beta: float
    function_name: str
    state_nodes: Indices

    def __init__(self, base: Points, **attributes: Any) -> None:
        vars(self).update(vars(base), base=base, **attributes)

    def locate_positions(self, x: Any) -> Floats:
        return self.match_positions(x)[0]

    def compile_values(self, x: Any, labels: EntryLabels) -> Functional:
        """The values at the positions ``x``, whether they are sites or not."""
        points, nodes = self.match_positions(x)
        is_new, rows = nodes < 0, np.arange(len(nodes))

        def build_selection(is_used: np.ndarray, columns: Indices, width: int) -> sparse.csr_array:
            entries = np.ones(len(columns)), (rows[is_used], columns)
            return sparse.csr_array(entries, (len(rows), width))

        terms = {FUNCTION: build_selection(~is_new, nodes[~is_new], self.size)}
        if is_new.any():
            extension, columns = self.build_extension(points[is_new])
            terms[StateBlock("extension", extension)] = build_selection(
                is_new, columns, int(columns.max()) + 1
            )
        return Functional(terms, np.zeros(len(rows)), labels=labels)

    def build_extension(self, points: Floats) -> tuple[SiteExtension, Indices]:
        """The values at the distinct ``points``, and the index of each point among them."""
        sites, columns = np.unique(points, axis=0, return_inverse=True)
        if self.size + len(sites) > MAX_DENSE_NODES:
            raise SizeLimitError(
                f"{len(sites):,} new and {self.size:,} known sites exceed the {MAX_DENSE_NODES:,} "
                "of a dense covariance matrix. Ask about the new sites in several batches."
            )
        domain = self.append_sites(sites)

        @cache
        def build_prior(summands: Summands) -> KrigingPrior:
            templates = [each.template.evaluate_on(domain) for each in summands if each.template]
            covariance = sum(_build_covariance(each, domain) for each in summands) / self.beta
            mean = sum(templates, np.zeros(domain.size))
            return KrigingPrior(mean, covariance, len(sites), self.size)

        processes = self.processes if len(set(self.processes)) > 1 else self.processes[:1]
        extension = SiteExtension(
            self.function_name,
            ExtendedDomain(domain, np.arange(self.size), frozenset(["sites"])),
            sites.tobytes(),
            self.state_nodes,
            tuple(map(build_prior, processes)),
            points=self,
        )
        return extension, columns


@dataclass(frozen=True, repr=False)
class SiteExtension(Extension):
    """A function's values at sites outside ``points``."""

    points: KrigingPoints = field(compare=False, kw_only=True)

    def merge_terms(
        self, matrix: sparse.csr_array, other: Extension, other_matrix: sparse.csr_array
    ) -> tuple[Self | Extension, sparse.csr_array]:
        sites = [each.extended.domain.coordinates[self.points.size :] for each in (self, other)]
        merged, columns = self.points.build_extension(np.vstack(sites))
        selection = Matrix.build_identity(int(columns.max()) + 1).take_rows(columns).csr
        return merged, sparse.hstack([matrix, other_matrix], format="csr") @ selection


def attach_priors(domain: Domain, priors: Sequence[Statement], beta: float) -> Domain:
    """``domain`` with `KrigingPoints` wherever each component's concepts define new sites."""

    def attach_processes(
        own: Domain, concepts: Sequence[Statement], name: str, nodes: Indices
    ) -> Domain:
        processes = tuple(map(_list_summands, concepts)) if isinstance(own, Points) else ((),)
        if not (all(processes) and isinstance(own, Points)):
            return own
        return KrigingPoints(
            own, processes=processes, beta=beta, function_name=name, state_nodes=nodes
        )

    if type(domain) is not DisjointUnion:
        return attach_processes(domain, priors, "f", np.arange(domain.size))
    domains = {
        name: attach_processes(
            own, [_select_function(p, name) for p in priors], name, domain.get_node_indices([name])
        )
        for name, own in domain.domains.items()
    }
    return DisjointUnion(domains)


def detach_priors(domain: Domain) -> Domain:
    """The domain that was given to `attach_priors`."""
    if type(domain) is DisjointUnion and any(
        isinstance(own, KrigingPoints) for own in domain.domains.values()
    ):
        return DisjointUnion({name: detach_priors(own) for name, own in domain.domains.items()})
    return domain.base if isinstance(domain, KrigingPoints) else domain


def has_points(domain: Domain) -> bool:
    """Whether `attach_priors` can change ``domain``."""
    domains = domain.domains.values() if type(domain) is DisjointUnion else [domain]
    return any(isinstance(each, Points) for each in domains)


def select_part(prior: Statement, name: Hashable) -> Statement:
    """The concepts of the part ``name`` of a sum; none if another concept multiplies that sum."""
    concepts = _drop_centering(prior)
    if len(concepts) != 1 or not isinstance(total := concepts[0], Sum):
        return And(())
    if total.name == name:
        return total
    return And(tuple(select_part(part, name) for part in total.parts))


def _select_function(prior: Statement, name: str) -> Statement:
    """The concepts of one function of a union; none if a concept couples it to another."""
    if len(prior.conjuncts) == 1 and isinstance(functions := prior.conjuncts[0], FunctionPriors):
        return dict(zip(functions.keys, functions.priors, strict=True)).get((name,), And(()))
    return And(())


def _drop_centering(prior: Statement) -> list[Statement]:
    """Centering conditions only the known sites, which leaves the new ones' conditional alone."""
    return [s for s in prior.conjuncts if not isinstance(getattr(s, "operator", None), ZeroMean)]


def _list_summands(prior: Statement, is_part: bool = False) -> Summands:
    """The processes that add up to ``prior``; none unless it is defined on any set of sites.

    A product of concepts is not: adding a site changes its distribution on the others.
    """
    concepts = prior.conjuncts if is_part else _drop_centering(prior)
    if len(concepts) != 1:
        return ()
    if isinstance(concept := concepts[0], Sum):
        parts = [_list_summands(part, is_part or len(concept.parts) > 1) for part in concept.parts]
        return sum(parts, ()) if all(parts) else ()
    if not isinstance(concept, Concept) or concept.weights:
        return ()
    operator, source = concept.operator, concept.template.source if concept.template else 0.0
    has_covariance = (isinstance(operator, Kernel) and _is_function(operator.cov)) or (
        isinstance(operator, Independent) and not np.ndim(operator.sd)
    )
    has_mean = _is_function(source) or getattr(source, "ndim", int(not np.isscalar(source))) == 0
    return (concept,) if has_covariance and has_mean else ()


def _is_function(value: Any) -> bool:
    return not is_symbolic(value) and (callable(value) or hasattr(value, "predict"))


def _build_covariance(concept: Concept, domain: Points) -> Any:
    if isinstance(concept.operator, Kernel):
        return concept.operator.build_covariance(domain)
    assert isinstance(concept.operator, Independent)
    return concept.operator.sd**2 * np.eye(domain.size)
