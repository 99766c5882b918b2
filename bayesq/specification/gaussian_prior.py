"""Compiles conjunctions and sums of concepts to one `GaussianTerm`."""

from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

from bayesq.domains import Domain
from bayesq.model import gaussian_algebra
from bayesq.model.direct_sum import build_direct_sum
from bayesq.model.gaussian import GaussianTerm
from bayesq.specification.function_priors import FunctionPriors
from bayesq.specification.operators import FlatOperator, Operator, compute_fingerprint
from bayesq.specification.position_weights import build_weighted_gaussian, check_constant_null_space
from bayesq.specification.statements import Concept, GaussianTransform, Statement, Sum
from bayesq.symbolic.graphs import Array, stack_arrays

# A loop over data sets compiles the same operator on the same domain repeatedly.
_GAUSSIAN_CACHE: WeakKeyDictionary[Operator, tuple[Domain, GaussianTerm]] = WeakKeyDictionary()


def is_gaussian_concept(statement: Statement) -> bool:
    """Whether it is made of concepts with no OR."""
    if isinstance(statement, Sum):
        return all(is_gaussian_concept(s) for part in statement.parts for s in part.conjuncts)
    return isinstance(statement, Concept)


def compute_operator_key(statement: Statement) -> Hashable:
    """Equal for Gaussian concepts that differ only in their templates."""
    if isinstance(statement, Concept):
        return statement.operator.key, compute_fingerprint(statement.weights)
    if isinstance(statement, Sum):
        return statement.name, *map(compute_operator_key, statement.parts)
    if isinstance(statement, FunctionPriors):
        return statement.keys, *map(compute_operator_key, statement.priors)
    if isinstance(statement, GaussianTransform):
        return statement
    return tuple(map(compute_operator_key, statement.conjuncts))


def count_derivatives(statement: Statement, domain: Domain) -> float | None:
    """The order of differentiability that Gaussian concepts imply; None if they imply none."""
    if isinstance(statement, Concept):
        return statement.operator.get_differentiability(domain)
    if isinstance(statement, FunctionPriors | GaussianTransform):
        return None
    is_sum = isinstance(statement, Sum)
    inner = statement.parts if isinstance(statement, Sum) else statement.conjuncts
    counts = [count for s in inner if (count := count_derivatives(s, domain)) is not None]
    return (min if is_sum else max)(counts, default=None)


def build_gaussian(domain: Domain, components: Sequence[Statement], beta: float) -> GaussianTerm:
    """The Gaussian of statements with equal operator keys; each gives one column of its offset."""
    first = components[0]
    if isinstance(first, Concept):
        term = _build_concept_gaussian(domain, components, beta)
        check_constant_null_space([first], [term], term)
        return term
    if isinstance(first, Sum):
        columns = zip(
            *(component.parts for component in components if isinstance(component, Sum)),
            strict=True,
        )
        total = gaussian_algebra.add_gaussians(
            [build_gaussian(domain, column, beta) for column in columns]
        )
        return total if first.name is None else gaussian_algebra.name_part(total, first.name)
    if isinstance(first, FunctionPriors):
        embeddings = first.list_embeddings(domain)
        columns = zip(*(c.priors for c in components if isinstance(c, FunctionPriors)), strict=True)
        terms = [
            build_gaussian(embedding.domain, column, beta)
            for embedding, column in zip(embeddings, columns, strict=True)
        ]
        return build_direct_sum(domain, terms, embeddings, first.coefficients)
    columns = zip(*(component.conjuncts for component in components), strict=True)
    concepts = [column for column in columns if not isinstance(column[0], GaussianTransform)]
    concepts = concepts or [(Concept(FlatOperator()),) * len(components)]
    terms = [
        _build_concept_gaussian(domain, column, beta)
        if isinstance(column[0], Concept)
        else build_gaussian(domain, column, beta)
        for column in concepts
    ]
    product = gaussian_algebra.multiply_gaussians(terms)
    check_constant_null_space([column[0] for column in concepts], terms, product)
    for conjunct in first.conjuncts:
        if isinstance(conjunct, GaussianTransform):
            product = conjunct.transform_gaussian(product, beta)
    return product


def _build_concept_gaussian(
    domain: Domain, concepts: Sequence[Statement], beta: float
) -> GaussianTerm:
    """The Gaussian of concepts that share an operator, with one mean for each."""
    assert isinstance(concepts[0], Concept)
    templates = stack_arrays([_evaluate_template(each, domain) for each in concepts], axis=1)
    gaussian = _build_zero_mean_gaussian(concepts[0], domain)
    return gaussian.scale_precision(beta).set_means(templates, len(concepts))


def _evaluate_template(concept: Statement, domain: Domain) -> Array:
    """A concept's prior mean on the nodes."""
    assert isinstance(concept, Concept)
    if concept.template is None:
        return concept.operator.get_default_template(domain)
    return concept.template.evaluate_on(domain)


def _build_zero_mean_gaussian(concept: Concept, domain: Domain) -> GaussianTerm:
    """The Gaussian of a concept's operator and weights, cached by operator."""
    operator = concept.operator
    if concept.weights:
        return build_weighted_gaussian(concept, domain)
    last_domain, gaussian = _GAUSSIAN_CACHE.get(operator, (None, None))
    if last_domain is not domain or gaussian is None:
        gaussian = operator.build_gaussian(domain)
        _GAUSSIAN_CACHE[operator] = domain, gaussian
    return gaussian
