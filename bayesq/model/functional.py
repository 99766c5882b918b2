"""A question compiled on a domain: ``link(A @ x + offset)`` with a sparse ``A``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy import sparse

from bayesq.domains import Domain
from bayesq.errors import NotApplicableError
from bayesq.model.extension import Extension
from bayesq.model.layout import FUNCTION, Layout, StateBlock, get_state_size, list_block_names
from bayesq.symbolic.graphs import Array, Tensor
from bayesq.symbolic.matrix import Matrix
from bayesq.symbolic.unknowns import HyperparameterDraws, evaluate_graph
from bayesq.validation import Floats, Indices

type Link = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class EntryLabels:
    """The positions and coordinates of a question's entries, which shape its results.

    ``is_pointwise`` states that the entries are the function's values at ``positions``. For
    regions, ``positions`` holds their centers and ``sizes`` their lengths, areas or volumes.
    For a question about one function of a union, they all refer to its ``domain``.
    """

    positions: Floats | None = None
    coords: dict[str, Any] = field(default_factory=dict)
    is_whole_domain: bool = False
    is_scalar: bool = False
    is_pointwise: bool = False
    sizes: Floats | None = None
    domain: Domain | None = None
    source_index: pd.Index | None = None  # the pandas index that the positions came with

    def select_entries(self, index: Indices, *, single: bool = False) -> Self:
        """The labels of some entries."""
        return type(self)(
            positions=None if self.positions is None else self.positions[index],
            coords={name: values[index] for name, values in self.coords.items()},
            is_scalar=single,
            is_pointwise=self.is_pointwise,
            sizes=None if self.sizes is None else self.sizes[index],
            domain=self.domain,
            source_index=None if self.source_index is None else self.source_index[index],
        )


@dataclass(frozen=True, eq=False)
class Functional:
    """The answers ``link(z)``, where ``z = Σ terms[source] @ x[source] + offset``.

    Attributes
    ----------
    link
        A PyTensor function from one vector to another, or None for a linear question.
    support
        With a link: which entries of ``z`` each answer depends on. It gives the pattern of the
        curvature.
    order
        The highest derivative of the function that is asked for.
    reference_functions
        Functions on the nodes that the link measures distances to, such as the templates of
        `landau`. A search for modes should start from them. They may depend on unknowns.
    """

    terms: dict[StateBlock, sparse.csr_array]
    offset: Floats
    link: Link | None = None
    support: sparse.csr_array | None = None
    labels: EntryLabels = field(default_factory=EntryLabels)
    order: int = 0
    reference_functions: tuple[Array, ...] = ()

    @classmethod
    def from_matrix(
        cls, matrix: sparse.csr_array, labels: EntryLabels | None = None, order: int = 0
    ) -> Self:
        """``matrix @ f``."""
        return cls(
            {FUNCTION: matrix},
            np.zeros(matrix.shape[0]),
            None,
            None,
            labels or EntryLabels(),
            order,
        )

    @classmethod
    def concatenate_all(cls, functionals: Sequence[Self]) -> Self:
        """The concatenation of the entries of several functionals."""
        if len(functionals) == 1:
            return functionals[0]
        widths = {block: m.shape[1] for r in functionals for block, m in r.terms.items()}
        terms = {
            block: Matrix.stack_rows([r._get_term(block, width) for r in functionals]).csr
            for block, width in widths.items()
        }
        offset = np.concatenate([np.zeros(0), *(r.offset for r in functionals)])
        joined = cls(terms, offset, order=max((r.order for r in functionals), default=0))
        if all(r.is_linear for r in functionals):
            return replace(joined, labels=_concatenate_labels([r.labels for r in functionals]))
        ends = np.cumsum([len(r.offset) for r in functionals]).tolist()

        def link(z: Tensor) -> Tensor:
            segments = zip(functionals, [0, *ends], ends, strict=False)
            return pt.concatenate([r.apply_link(z[start:end]) for r, start, end in segments])

        support = sparse.block_diag([r.dependence for r in functionals], format="csr")
        reference_functions = tuple(
            reference for r in functionals for reference in r.reference_functions
        )
        return replace(
            joined,
            link=link,
            support=sparse.csr_array(support),
            reference_functions=reference_functions,
        )

    @property
    def is_linear(self) -> bool:
        """Whether there is no link."""
        return self.link is None

    @property
    def size(self) -> int:
        """The number of answers."""
        return len(self.offset) if self.support is None else self.support.shape[0]

    @property
    def dependence(self) -> sparse.csr_array:
        """`support`, or the identity for a linear functional."""
        return Matrix.build_identity(self.size).csr if self.support is None else self.support

    def _get_term(self, block: StateBlock, width: int) -> Matrix:
        """The matrix of one block of the state, which is zero if it does not read it."""
        if block in self.terms:
            return Matrix.from_numeric(self.terms[block])
        return Matrix.build_zeros(len(self.offset), width)

    def apply_link(self, z: Tensor) -> Tensor:
        """The link, or the identity, applied to a tensor."""
        return z if self.link is None else self.link(z)

    def build_graph(self) -> tuple[Tensor, Tensor]:
        """A new variable for ``z``, and the answers as an expression of it."""
        z = pt.dvector()
        return z, self.apply_link(z)

    def compose_link(self, function: Link, mixing: sparse.csr_array | None = None) -> Self:
        """``function`` of the answers: entry by entry, or with the dependence ``mixing``."""
        if mixing is None:
            support, labels = self.dependence, replace(self.labels, is_pointwise=False)
        else:
            support = sparse.csr_array(abs(mixing) @ self.dependence > 0, dtype=float)
            labels = EntryLabels()
        return replace(
            self, link=lambda z: function(self.apply_link(z)), support=support, labels=labels
        )

    def apply_matrix(self, matrix: sparse.csr_array, shift: Floats | float = 0.0) -> Self:
        """``matrix @ entries + shift``, which is linear if the functional is."""
        if not self.is_linear:
            product = Matrix.from_numeric(matrix)
            return self.compose_link(lambda answers: product.dot(answers) + shift, matrix)
        terms = {block: sparse.csr_array(matrix @ term) for block, term in self.terms.items()}
        return replace(self, terms=terms, offset=matrix @ self.offset + shift, labels=EntryLabels())

    def select_entries(self, index: Indices, *, single: bool = False) -> Self:
        """Some of the answers."""
        selection = Matrix.build_identity(self.size).take_rows(index).csr
        labels = self.labels.select_entries(index, single=single)
        if self.is_linear:
            return replace(self.apply_matrix(selection), labels=labels)
        return replace(self.compose_link(lambda answers: answers[index], selection), labels=labels)

    def build_matrix(self, layout: Layout) -> Matrix:
        """``A`` on a state with this layout. The errors of new noisy readings are left out."""
        width = get_state_size(layout)
        blocks = []
        for block, term in self.terms.items():
            if block in layout:
                blocks.append(Matrix.from_numeric(term).shift_columns(layout[block].start, width))
            elif block.kind == "extension":
                raise NotApplicableError(
                    f"The question lies outside the domain of {block.name}, which this call does "
                    "not extend. Use problem.extend_domain(question) as the problem, or on Points "
                    "list the new sites in the domain."
                )
            elif block.kind != "noise":
                raise ValueError(
                    f"There is no {block.kind} named {block.name!r} here; the {block.kind}s "
                    f"are {list_block_names(layout, block.kind)}."
                )
        return sum(blocks[1:], blocks[0]) if blocks else Matrix.build_zeros(len(self.offset), width)

    def build_noise_matrix(self, layout: Layout) -> sparse.csr_array | None:
        """The map to ``z`` from the standard normal errors that ``layout`` lacks, if any."""
        terms = [m for s, m in self.terms.items() if s.kind == "noise" and s not in layout]
        return sparse.hstack(terms, format="csr") if terms else None

    def evaluate_link(self, z: Floats, unknowns: HyperparameterDraws | None = None) -> Floats:
        """The answers for each row of ``z``."""
        if self.is_linear:
            return z
        variable, answers = self.build_graph()
        return evaluate_graph(answers, {variable: z}, unknowns)

    @cached_property
    def extensions(self) -> dict[Extension, sparse.csr_array]:
        """The terms on values outside the domain, which are not part of the state."""
        found: dict[Extension, sparse.csr_array] = {}
        for block, matrix in self.terms.items():
            if block.kind == "extension" and isinstance(extension := block.name, Extension):
                for other in [each for each in found if each.is_dependent(extension)]:
                    extension, matrix = other.merge_terms(found.pop(other), extension, matrix)
                found[extension] = matrix
        return found

    def has_one_extension_row(self, layout: Layout, block_count: int) -> bool:
        """Whether each answer reads each extended function by at most one row, and no noise.

        Corresponding entries of ``block_count`` consecutive blocks count as one answer.
        """
        is_read: dict[str, Any] = {}
        for extension, matrix in self.extensions.items():
            is_read[extension.name] = is_read.get(extension.name, 0) | (np.diff(matrix.indptr) > 0)
        counts = ((self.dependence != 0) @ (1.0 * rows) for rows in is_read.values())
        is_single = all(each.reshape(block_count, -1).sum(axis=0).max() <= 1 for each in counts)
        return is_single and self.build_noise_matrix(layout) is None

    def drop_extensions(self) -> Self:
        """Without the terms in `extensions`."""
        return replace(self, terms={b: m for b, m in self.terms.items() if b.kind != "extension"})

    def fix_extensions(self, hyperparameters: Mapping[str, Floats], component_index: int) -> Self:
        """With each extension as a function of the state plus noise, at these values."""
        fixed = self.drop_extensions()
        terms, offset = dict(fixed.terms), self.offset
        for extension, matrix in self.extensions.items():
            node_count = terms[FUNCTION].shape[1]
            gain, mean, root = extension.compute_moments(
                hyperparameters, component_index, node_count
            )
            terms[FUNCTION] = terms[FUNCTION] + matrix @ gain
            terms[StateBlock("noise", extension)] = matrix @ root
            offset = offset + matrix @ mean
        return replace(fixed, terms=terms, offset=offset)

    def evaluate_states(
        self,
        states: Floats,
        layout: Layout,
        unknowns: HyperparameterDraws | None = None,
        rng: np.random.Generator | None = None,
        component_indices: Indices | None = None,
    ) -> Floats:
        """The answers for each row of ``states``. Without ``rng``, noise is at its mean."""
        z = self.drop_extensions().build_matrix(layout).dot(states.T).T
        z = z + self.offset if self.offset.any() else z
        if rng is not None and (noise := self.build_noise_matrix(layout)) is not None:
            z = z + rng.standard_normal((len(z), noise.shape[1])) @ noise.T
        for extension, matrix in self.extensions.items():
            functions = states[:, layout[FUNCTION]]
            z = (
                z
                + extension.draw_values(functions, unknowns or {}, component_indices, rng)
                @ matrix.T
            )
        return self.evaluate_link(z, unknowns)

    def build_expression(self, state: Tensor, layout: Layout) -> Tensor:
        """The answers as an expression of one state vector."""
        z = self.build_matrix(layout).dot(state)
        return self.apply_link(z + self.offset if self.offset.any() else z)


@runtime_checkable
class Query(Protocol):
    """What the layers below `Question` need of one: a functional on any domain."""

    @property
    def parenthesized_text(self) -> str:
        """Its representation as the receiver of a method call."""

    def compile_functional(self, domain: Domain) -> Functional:
        """Its functional on ``domain``."""

    def relocate_entries(self, points: Floats) -> Query:
        """The query with the function's values taken at ``points``, entry for entry."""


def _concatenate_labels(labels: Sequence[EntryLabels]) -> EntryLabels:
    """The labels of the concatenation of several functionals."""
    positions = [each.positions for each in labels if each.positions is not None]
    if len({each.domain for each in labels}) != 1 or len(positions) < len(labels):
        return EntryLabels()
    is_pointwise = all(each.is_pointwise for each in labels)
    return EntryLabels(
        np.concatenate(positions), is_pointwise=is_pointwise, domain=labels[0].domain
    )
