"""Expands a tree of statements to a list of weighted mixture components."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import prod

from bayesq.domains import Domain
from bayesq.errors import SizeLimitError
from bayesq.model.factors import Branch, DensityFactor, LikelihoodMixture
from bayesq.model.latent_gaussian import Path
from bayesq.specification.function_priors import FunctionPriors
from bayesq.specification.statements import (
    And,
    Density,
    Either,
    Information,
    Statement,
    Sum,
    join_statements,
)
from bayesq.symbolic.graphs import Array

MAX_ALTERNATIVES = 10_000  # each has a mean on every node: 800 MB on 10,000 nodes


@dataclass(frozen=True, eq=False)
class Component:
    """One mixture component: Gaussian concepts times density factors.

    Attributes
    ----------
    paths
        The alternative selected in each of the ORs that are joined by AND.
    scopes
        For each enclosing alternative that has factors, its own components. That alternative is
        normalized as a whole, so this component is divided by its normalizing constant.
    is_conditioned
        Whether factors outside all ORs may make the normalizing constant differ from one.
    """

    domain: Domain
    concepts: tuple[Statement, ...] = ()
    factors: tuple[DensityFactor, ...] = ()
    paths: tuple[Path, ...] = ()
    log_weight: Array = 0.0
    scopes: tuple[tuple[Component, ...], ...] = ()
    is_conditioned: bool = False


class StatementCompiler:
    """Expands statements on one domain, and caches the factor of each."""

    def __init__(self, domain: Domain, beta: float) -> None:
        self.domain, self.beta = domain, beta
        self._factors: dict[Statement, DensityFactor] = {}

    def compile_factor(self, statement: Statement) -> DensityFactor:
        """The factor of a statement that holds no concept; an OR of them adds as likelihoods."""
        if statement not in self._factors:
            if isinstance(statement, Information):
                self._factors[statement] = statement.compile_factor(self.domain, self.beta)
            else:
                assert isinstance(statement, Either)
                branches = [
                    Branch(name, log_weight, tuple(map(self.compile_factor, inner.conjuncts)))
                    for name, log_weight, inner in statement.list_branches()
                ]
                self._factors[statement] = LikelihoodMixture(tuple(branches))
        return self._factors[statement]

    def expand_prior(self, prior: Statement) -> list[Component]:
        """The alternatives of a prior, in the order given. ORs of answers stay factors."""
        if (count := _count_components(prior)) > MAX_ALTERNATIVES:
            raise SizeLimitError(
                f"The prior's ORs multiply to {count:.3g} alternatives; the limit is "
                f"{MAX_ALTERNATIVES:,}. For an OR at each node use local_either."
            )
        return self._expand_conjunction(prior.conjuncts, ())

    def _expand_conjunction(
        self, statements: Sequence[Statement], outer: tuple[Statement, ...]
    ) -> list[Component]:
        """The components of the conjunction ``statements``, with ``outer`` distributed."""
        for index, statement in enumerate(statements):
            if isinstance(statement, FunctionPriors):
                others = [*statements[:index], *statements[index + 1 :]]
                return self._expand_functions(statement, others, outer)
        mixtures = [s for s in statements if _has_mixture(s)]
        rest = [s for s in statements if not _has_mixture(s)]
        concepts = (*outer, *(s for s in rest if not _is_factor(s)))
        density = next((s for s in rest if isinstance(s, Density)), None)
        ratios: tuple[DensityFactor, ...] = ()
        if density is not None and not (concepts or mixtures):
            # Without a concept, the density supplies the Gaussian term that inference needs.
            concept, ratio = density.split_gaussian(self.domain, self.beta)
            concepts, ratios = (concept,), (ratio,)
            rest.remove(density)
        factors = tuple(self.compile_factor(s) for s in rest if _is_factor(s))
        if not mixtures:
            return [
                Component(self.domain, concepts, ratios + factors, is_conditioned=bool(factors))
            ]
        expanded = []
        for selections in product(*map(_list_options, mixtures)):
            chosen = [s for _, _, statement in selections for s in statement.conjuncts]
            inner = tuple(self._expand_conjunction(chosen, concepts))
            scopes = (inner,) if inner[0].is_conditioned else ()
            log_weight = sum(log_weight for _, log_weight, _ in selections)
            expanded += [
                Component(
                    self.domain,
                    component.concepts,
                    (*component.factors, *factors),
                    _extend_paths(selections, component.paths),
                    log_weight + component.log_weight,
                    (*scopes, *component.scopes),
                    is_conditioned=bool(factors),
                )
                for component in inner
            ]
        return expanded

    def _expand_functions(
        self, functions: FunctionPriors, others: Sequence[Statement], outer: tuple[Statement, ...]
    ) -> list[Component]:
        """Every combination of one component of each function's prior and one of ``others``."""
        options = []
        for embedding, prior in zip(
            functions.list_embeddings(self.domain), functions.priors, strict=True
        ):
            # Groups are found by the identity of their factors, so each is embedded once.
            embed = cache(embedding.embed_factor)
            components = StatementCompiler(embedding.domain, self.beta).expand_prior(prior)
            options.append([replace(c, factors=tuple(map(embed, c.factors))) for c in components])
        expanded = []
        for selections in product(*options):
            concept = replace(functions, priors=tuple(And(each.concepts) for each in selections))
            for joint in self._expand_conjunction(others, (*outer, concept)):
                parts = (*selections, joint)
                expanded.append(
                    replace(
                        joint,
                        factors=tuple(factor for part in parts for factor in part.factors),
                        paths=tuple(path for part in parts for path in part.paths),
                        log_weight=sum(part.log_weight for part in parts),
                        scopes=tuple(scope for part in parts for scope in part.scopes),
                        is_conditioned=any(part.is_conditioned for part in parts),
                    )
                )
        return expanded


type _Option = tuple[tuple[Path, ...], Array, Statement]


def _list_options(statement: Statement) -> list[_Option]:
    """An OR's alternatives, or a sum with each combination of its parts' alternatives."""
    if isinstance(statement, Either):
        return [
            (((name,),), log_weight, inner) for name, log_weight, inner in statement.list_branches()
        ]
    if isinstance(statement, Sum):
        return [
            (paths, log_weight, replace(statement, parts=parts))
            for paths, log_weight, parts in _list_combinations(statement.parts)
        ]
    return [((), 0.0, statement)]


def _list_combinations(
    statements: Sequence[Statement],
) -> Iterator[tuple[tuple[Path, ...], Array, tuple[Statement, ...]]]:
    """Every way to resolve all the ORs in these concepts."""
    for selections in product(*map(_resolve_mixtures, statements)):
        paths = tuple(path for paths, _, _ in selections for path in paths)
        yield paths, sum(weight for _, weight, _ in selections), tuple(s for _, _, s in selections)


def _resolve_mixtures(statement: Statement) -> list[_Option]:
    """Every way to select one alternative in each OR within a concept."""
    if len(statement.conjuncts) > 1:
        return [
            (p, w, join_statements(parts))
            for p, w, parts in _list_combinations(statement.conjuncts)
        ]
    if not isinstance(statement, Either):
        return _list_options(statement)
    return [
        (_extend_paths([option], paths), option[1] + log_weight, resolved)
        for option in _list_options(statement)
        for paths, log_weight, resolved in _resolve_mixtures(option[2])
    ]


def _extend_paths(selections: Sequence[_Option], inner: tuple[Path, ...]) -> tuple[Path, ...]:
    """The selections' paths, extended by those of the ORs nested in them."""
    remaining = list(inner)
    paths: list[Path] = []
    nested_indices = [
        i for i, (_, _, s) in enumerate(selections) if any(map(_has_mixture, s.conjuncts))
    ]
    for index, (own, _, _) in enumerate(selections):
        if index in nested_indices and remaining and len(own) == 1:
            own = (own[0] + remaining.pop(0),)
        paths += own
    return (*paths, *remaining)


def _is_prior_mixture(statement: Statement) -> bool:
    """Whether it is an OR of priors, as opposed to an OR of answers."""
    return isinstance(statement, Either) and not statement.is_answers


def _has_mixture(statement: Statement) -> bool:
    """Whether it is an OR of priors, or a sum that contains one."""
    if isinstance(statement, Sum):
        return any(_has_mixture(s) for part in statement.parts for s in part.conjuncts)
    return _is_prior_mixture(statement)


def _is_factor(statement: Statement) -> bool:
    """Whether it compiles to a `DensityFactor`."""
    return isinstance(statement, Information) or statement.is_answers


def _count_components(statement: Statement) -> float:
    """The number of mixture components, counted without expanding them."""
    if isinstance(statement, Either):
        return 1.0 if statement.is_answers else sum(map(_count_components, statement.alternatives))
    if isinstance(statement, Sum):
        return prod(map(_count_components, statement.parts))
    if isinstance(statement, FunctionPriors):
        return prod(map(_count_components, statement.priors))
    conjuncts = statement.conjuncts
    return 1.0 if conjuncts == (statement,) else prod(map(_count_components, conjuncts))


def expand_likelihood_mixtures(components: Sequence[Component], limit: int) -> list[Component]:
    """The components split by their ORs of answers, if each gives at most ``limit``."""
    counts = [_count_branch_combinations(component.factors) for component in components]
    if not 1 < max(counts) <= limit or sum(counts) > MAX_ALTERNATIVES:
        return list(components)
    return [
        replace(
            component,
            factors=factors,
            paths=component.paths + paths,
            log_weight=component.log_weight + weight,
        )
        for component in components
        for paths, weight, factors in _list_branch_combinations(component.factors)
    ]


def _count_branch_combinations(factors: Sequence[DensityFactor]) -> float:
    """The length of `_list_branch_combinations`."""
    mixtures = [factor for factor in factors if isinstance(factor, LikelihoodMixture)]
    return prod(
        float(sum(_count_branch_combinations(b.factors) for b in mixture.branches))
        for mixture in mixtures
    )


def _list_branch_combinations(
    factors: Sequence[DensityFactor],
) -> Iterator[tuple[tuple[Path, ...], Array, tuple[DensityFactor, ...]]]:
    """The paths, log weight and factors of each choice of one branch in every OR."""
    resolved = tuple(factor for factor in factors if not isinstance(factor, LikelihoodMixture))
    options = [
        [
            (
                ((branch.name, *(paths[0] if paths else ())), *paths[1:]),
                branch.log_weight + weight,
                inner,
            )
            for branch in mixture.branches
            for paths, weight, inner in _list_branch_combinations(branch.factors)
        ]
        for mixture in factors
        if isinstance(mixture, LikelihoodMixture)
    ]
    for selections in product(*options):
        yield (
            tuple(path for paths, _, _ in selections for path in paths),
            sum(weight for _, weight, _ in selections),
            resolved + tuple(factor for _, _, inner in selections for factor in inner),
        )
