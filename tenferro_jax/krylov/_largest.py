"""The eigenpair of the largest magnitude, by Arnoldi's method with thick restarts.

A real map is applied only to real vectors, so its eigenvector comes as two parts.
"""

from typing import Any

import jax
import numpy as np

from tenferro_jax._ops.linalg.conventions import adjoint, namespace
from tenferro_jax.krylov._lanczos import Krylov, Problem, Ritz, Solution
from tenferro_jax.krylov._lowest import phase, residual_of, searched

_MOST_LEAK = 128  # roundings of the map's norm, that a restart may neglect


@np.errstate(all="ignore")
def largest(problem: Problem) -> Solution:
    """Its `vector` is a list: of the real and the imaginary part, or of one complex vector."""

    def is_accurate(ritz: Ritz) -> Any:
        """The small eigenproblem is not Hermitian, so its own error must be checked too."""
        return residual_of(ritz) <= max(2 * problem.goal, problem.eps ** (2 / 3)) * ritz.scale

    krylov, ritz, is_done, has_start = searched(problem, _restarted)
    xp, value, weights = namespace(ritz.values), ritz.values[0], ritz.weights[:, 0]
    is_real = problem.start.dtype.kind == "f"
    if is_real:  # of a conjugate pair, the one above the real axis
        value, weights = (xp.where(value.imag < 0, x.conj(), x) for x in (value, weights))

    def parts(x: Any) -> list[Any]:
        return [x.real, x.imag] if is_real else [x]

    # A basis of just the start and the vector shows their overlap.
    small = problem.new_basis(problem.start, 2 + is_real).appended(0, problem.start)
    for position, own in enumerate(parts(weights), 1):
        small = small.appended(position, krylov.basis.combined(own))
    triangle = small.triangle(2 + is_real)
    weights = triangle[:, 1] + 1j * triangle[:, 2] if is_real else triangle[:, 1]
    vector = list(map(small.combined, parts(weights * phase(weights[0]).conj())))
    is_converged = is_done & is_accurate(ritz)
    return Solution(value, vector, residual_of(ritz), is_converged, np.True_, has_start)


def _restarted(problem: Problem, krylov: Krylov, ritz: Ritz) -> Krylov:
    """The span of the largest Ritz vectors stays, and then the last vector.

    JAX has no Schur form on a GPU, so they are orthonormalised, and as many stay as still span an
    invariant subspace. That also keeps a conjugate pair together. Else the first starts anew.
    """
    xp, room, most = namespace(ritz.values), problem.room, (problem.room + 1) // 2
    vectors = ritz.weights
    if problem.start.dtype.kind == "f":
        vectors = xp.where(ritz.values.imag < 0, vectors.imag, vectors.real)
    q = xp.linalg.qr(vectors)[0]
    square, couplings = adjoint(q) @ ritz.hessenberg[:-1] @ q, ritz.hessenberg[-1] @ q

    rows, counts = xp.arange(room + 1)[:, None], xp.arange(most + 1)
    is_below = (rows[:-1] >= counts[:, None, None]) & (counts[:, None, None] > rows[:-1].T)
    leaks = xp.where(is_below, abs(square), 0).max(axis=(1, 2))
    kept = xp.where(leaks <= _MOST_LEAK * problem.eps * ritz.scale, counts, 0).max()

    known = xp.where(rows < kept, xp.pad(square, [(0, 1), (0, 0)]), (rows == kept) * couplings)
    weights = xp.where(rows < xp.maximum(kept, 1), xp.pad(q.T, (0, 1)), 0)
    weights = xp.where((rows == kept) & (room == rows.T) & (kept > 0), 1, weights)
    kept = int(kept) if xp is np else kept
    basis = krylov.basis.restarted(weights[: most + 1])
    return Krylov(basis, kept, kept, known.astype(krylov.known.dtype))


def from_parts(parts: list[Any]) -> Any:
    """Arrays or block tensors."""
    with jax.numpy_dtype_promotion("standard"):
        return parts[0] + 1j * parts[1] if len(parts) > 1 else parts[0]
