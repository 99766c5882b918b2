"""Square roots of user-supplied covariance and precision matrices, which may be singular."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import SuperLU, splu, spsolve_triangular

from bayesq.linalg import NullSpace
from bayesq.validation import Floats, Indices

_EPSILON = np.finfo(float).eps
_INDEFINITENESS_TOLERANCE = (
    1e-6  # a matrix with unit diagonal may be this far from PSD, as float32 ones are
)
_PROBE_SHIFT = 1e-13  # a shift that tells null pivots from small ones; it never enters a result


def compute_covariance_root(covariance: Floats, name: str) -> tuple[Floats, Indices]:
    """``root`` with ``root @ root.T = covariance`` and one column per unit of rank.

    Also the order of rows in which the root is lower triangular.
    """
    scaled, scale = _scale_to_unit_diagonal(covariance, name)
    packed, order, rank, _ = linalg.lapack.dpstrf(scaled, lower=True)
    order -= 1
    root = np.empty((len(scale), rank))
    root[order] = np.tril(packed[:, :rank])
    rest = order[rank:]
    if (
        np.abs(scaled[np.ix_(rest, rest)] - root[rest] @ root[rest].T).max(initial=0)
        > _INDEFINITENESS_TOLERANCE
    ):
        raise _build_indefinite_error(name)
    return root * scale[:, None], order


def compute_precision_root(
    precision: Floats | sparse.csr_array, name: str
) -> tuple[sparse.csr_array, NullSpace]:
    """``rows`` with ``rows.T @ rows = precision``, and their null space."""
    scaled, scale = _scale_to_unit_diagonal(precision, name)
    rows, null = (
        _compute_sparse_root(scaled, name)
        if sparse.issparse(scaled)
        else _compute_dense_root(scaled, name)
    )
    null_basis = (
        NullSpace.from_basis(null / scale[:, None])
        if null.shape[1]
        else NullSpace.build_trivial(len(scale))
    )
    return sparse.csr_array(sparse.csr_array(rows) * scale), null_basis


def _compute_dense_root(matrix: Floats, name: str) -> tuple[Floats, Floats]:
    """The root and the null space basis, by an eigendecomposition."""
    eigenvalues, vectors = linalg.eigh(matrix)
    if eigenvalues[0] < -_INDEFINITENESS_TOLERANCE * eigenvalues[-1]:
        raise _build_indefinite_error(name)
    noise = max(np.sqrt(len(matrix)) * _EPSILON * eigenvalues[-1], -eigenvalues[0])
    kept = eigenvalues > 4 * noise
    if kept.all():  # unlike the eigenvectors, a Cholesky factor keeps a band
        return linalg.cholesky(matrix), vectors[:, :0]
    return (vectors[:, kept] * np.sqrt(eigenvalues[kept])).T, vectors[:, ~kept]


def _compute_sparse_root(matrix: sparse.csr_array, name: str) -> tuple[sparse.csr_array, Floats]:
    """The root and the null space basis, by sparse ``L D Lᵀ``."""
    size = matrix.shape[0]
    # A pivot that grows in proportion to a shift of the diagonal belongs to a null direction.
    probes = [
        _factorize_ldl(matrix + shift * sparse.eye_array(size), name)
        for shift in (_PROBE_SHIFT, 4 * _PROBE_SHIFT)
    ]
    small, large = (lu.U.diagonal()[lu.perm_c] for lu in probes)
    is_null = large > 2 * small
    kept, anchors = np.flatnonzero(~is_null), np.flatnonzero(is_null)
    null = np.zeros((size, len(anchors)))
    null[anchors, np.arange(len(anchors))] = 1
    if not len(kept):
        return sparse.csr_array((0, size)), null
    lu = _factorize_ldl(matrix[kept][:, kept], name)
    upper = sparse.csr_array(sparse.diags_array(lu.U.diagonal() ** -0.5) @ lu.U)
    order = kept[np.argsort(lu.perm_c)]
    coupling = matrix[order][:, anchors].toarray()
    if len(anchors):
        null[kept] = -lu.solve(matrix[kept][:, anchors].toarray())
        coupling = spsolve_triangular(upper.T, coupling)
    rows = sparse.hstack([upper, sparse.csr_array(coupling)], format="csr")
    return rows[:, np.argsort(np.concatenate([order, anchors]))], null


def _factorize_ldl(matrix: sparse.csr_array, name: str) -> SuperLU:
    """SuperLU without pivoting; raises unless ``matrix`` is positive definite."""
    try:
        lu = splu(
            sparse.csc_array(matrix),
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
            options={"SymmetricMode": True},
        )
    except RuntimeError as error:
        raise _build_indefinite_error(name) from error
    if (lu.U.diagonal() <= 0).any() or (lu.perm_r != lu.perm_c).any():
        raise _build_indefinite_error(name)
    return lu


def _scale_to_unit_diagonal[M: (Floats, sparse.csr_array)](
    matrix: M, name: str
) -> tuple[M, Floats]:
    """The symmetrized matrix with unit diagonal, and the scale of each row."""
    diagonal = matrix.diagonal()
    if (diagonal < 0).any():
        raise _build_indefinite_error(name)
    scale = np.sqrt(np.where(diagonal > 0, diagonal, diagonal.max() or 1))
    scaled = matrix * (1 / scale) * (1 / scale)[:, None]
    if abs(scaled - scaled.T).max() > _INDEFINITENESS_TOLERANCE:
        raise ValueError(f"{name} is not symmetric; pass (M + M.T) / 2 if that is what you mean.")
    return (scaled + scaled.T) / 2, scale


def _build_indefinite_error(name: str) -> ValueError:
    """The error for an argument that is not positive semi-definite."""
    return ValueError(
        f"{name} is indefinite (it has a negative eigenvalue), so it describes no Gaussian. "
        "It must be positive semi-definite: check its signs, or build it as A.T @ A."
    )
