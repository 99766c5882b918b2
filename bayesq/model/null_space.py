"""The null space of a Gaussian prior, tracked structurally.

The rank of the ill-conditioned residual matrix of a fine grid cannot be determined numerically,
so each concept declares its null space, and each operation on concepts has a rule for it.
Priors with a null space are the intrinsic Gaussian fields of Rue and Held (2005), chapter 3.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from bayesq.domains import DisjointUnion, Domain
from bayesq.linalg import NullSpace, analyze_pattern, compute_null_space
from bayesq.symbolic.matrix import Matrix


@dataclass(frozen=True, eq=False)
class PriorNullSpace:
    """A space of functions, given by a basis, or by rows that vanish on exactly that space."""

    known: NullSpace | None = None
    known_annihilator: sparse.csr_array | None = None

    @classmethod
    def build_trivial(cls, size: int) -> Self:
        """The zero space: the null space of a proper Gaussian."""
        return cls(NullSpace.build_trivial(size))

    @cached_property
    def span(self) -> NullSpace:
        """The space in echelon form."""
        return compute_null_space(self.known_annihilator) if self.known is None else self.known

    @property
    def size(self) -> int:
        """Its dimension."""
        return self.span.size

    @cached_property
    def coordinate_map(self) -> sparse.csr_array:
        """The map from a function in the space to its coordinates in `span`."""
        return Matrix.build_identity(self.span.basis.shape[0]).take_rows(self.span.anchors).csr

    @property
    def annihilator(self) -> sparse.csr_array:
        """Rows that vanish on exactly this space."""
        if self.known_annihilator is not None:
            return self.known_annihilator
        identity = Matrix.build_identity(self.span.basis.shape[0]).csr
        return identity - self.span.basis @ self.coordinate_map

    def restrict_by_rows(self, rows: sparse.csr_array) -> Self:
        """The subspace on which ``rows @ f`` vanishes."""
        return self if self.size == 0 else type(self)(compute_null_space(rows, within=self.span))

    @classmethod
    def intersect_spaces(cls, spaces: Sequence[Self]) -> Self:
        """The intersection."""
        known = [space for space in spaces if space.known is not None]
        smallest = min(known, key=lambda space: space.size, default=None)
        if smallest is not None and smallest.size == 0:
            return smallest
        annihilator = sparse.vstack(
            [space.annihilator for space in spaces if space is not smallest], format="csr"
        )
        return (
            cls(known_annihilator=annihilator)
            if smallest is None
            else smallest.restrict_by_rows(annihilator)
        )

    def is_equal(self, other: Self) -> bool:
        """Whether both are the same space."""
        return self.size == other.size and (
            self.size == 0
            or self is other
            or self.restrict_by_rows(other.annihilator).size == self.size
        )

    def compute_log_volume(self, domain: Domain) -> float:
        """The log volume of the basis's unit cell, under the inner product ``∫ f g``."""
        basis = Matrix.from_numeric(self.span.basis)
        gram = analyze_pattern(basis.csr).factorize(
            basis.values, domain.cell_sizes, np.zeros((domain.size, 1))
        )
        return self.size / 2 * np.log(2 * np.pi) - gram.log_volume


def sum_null_spaces(
    spaces: Sequence[PriorNullSpace],
) -> tuple[PriorNullSpace, list[sparse.csr_array]]:
    """The null space of a sum of parts, and its projection onto each part's null space."""
    size = spaces[0].span.basis.shape[0]
    free = [space for space in spaces if space.size]
    if len(free) <= 1:
        projections = [
            Matrix.build_identity(size) if f.size else Matrix.build_zeros(size, size)
            for f in spaces
        ]
        return (free or spaces)[0], [projection.csr for projection in projections]
    bases = sparse.hstack([space.span.basis for space in spaces], format="csr")
    if compute_null_space(bases).size:
        raise ValueError(
            "Two parts of a sum leave the same direction flat (such as the level), so no answer "
            "can identify the parts. Call .centered() on one of them, join it by & with a proper "
            "concept, or drop the column of a basis that another part already has."
        )
    total = PriorNullSpace(NullSpace.from_basis(bases))
    coordinates = sparse.csr_array(np.linalg.inv(bases[total.span.anchors].toarray()))
    ends = np.cumsum([space.size for space in spaces])
    return total, [
        space.span.basis @ coordinates[end - space.size : end] @ total.coordinate_map
        for space, end in zip(spaces, ends, strict=True)
    ]


def describe_null_space(space: PriorNullSpace, domain: Domain) -> str:
    """A description of the null space for error messages."""
    basis = space.span.basis
    if isinstance(domain, DisjointUnion):
        names = dict.fromkeys(domain.function_names[basis.nonzero()[0]].tolist())
        return f"{space.size} direction{'s' * (space.size > 1)} of {' and '.join(map(repr, names))}"
    if space.size == domain.size > 1:
        return "every node"
    node_sums = abs(basis).sum(axis=1)
    if space.size == 1 and np.allclose(basis.toarray(), 1):
        return "the level"
    are_nodes = np.diff(basis.tocsc().indptr).max() == 1
    if domain.ndim and not are_nodes:
        centered = domain.coordinates - domain.coordinates.mean(axis=0)
        scaled = centered / np.maximum(np.abs(centered).max(axis=0), np.finfo(float).tiny)
        example = basis @ np.cos(np.arange(space.size))
        for degree, name in [(1, "slope"), (2, "curvature")]:
            design = np.hstack(
                [np.ones((domain.size, 1)), *(scaled**k for k in range(1, degree + 1))]
            )
            if np.allclose(design @ np.linalg.lstsq(design, example)[0], example, atol=1e-6):
                return f"the {name}" if space.size == 1 else f"the {name} and lower-order terms"
    if are_nodes or (node_sums > 0).sum() < domain.size - 2:
        locations = [str(node) for node in domain.nodes[space.span.anchors[:3]]]
        return f"the function at or near {', '.join(locations)}{', ...' * (space.size > 3)}"
    return f"{space.size} direction{'s' * (space.size > 1)}"
