"""Decompositions by LAPACK, with derivatives in closed form for autograd. They need no ties."""

from collections.abc import Callable
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.extend import defvjp, primitive


def adjoint(a: Any) -> Any:
    return anp.conj(anp.swapaxes(a, -1, -2))


def weights(count: int, dtype: Any = float) -> np.ndarray:
    """In place of the values, they tell each pair of vectors from the others."""
    return np.linspace(1, 2, count, dtype=dtype)


def _by_magnitude(method: str, a: np.ndarray) -> tuple[np.ndarray, ...]:
    """u, s and v. Eigenvalues keep their signs."""
    if method == "svd":
        u, s, vh = np.linalg.svd(a, full_matrices=False)
        return u, s, adjoint(vh)
    w, v = np.linalg.eigh((a + adjoint(a)) / 2)
    order = np.argsort(-np.abs(w))
    return v[:, order], w[order], v[:, order]


@primitive
def values(a: np.ndarray, method: str) -> np.ndarray:
    """The largest magnitudes first."""
    return _by_magnitude(method, a)[1]


def _values_vjp(_: Any, a: np.ndarray, method: str) -> Callable[..., Any]:
    u, _, v = _by_magnitude(method, a)
    return lambda cotangent: np.conj(u * cotangent.real @ adjoint(v))


@primitive
def with_values(a: np.ndarray, f: np.ndarray, method: str) -> np.ndarray:
    """The matrix with a's vectors and the values f."""
    u, _, v = _by_magnitude(method, a)
    return u * f @ adjoint(v)


def _vectors_vjp(_: Any, a: np.ndarray, f: np.ndarray, method: str) -> Callable[..., Any]:
    u, s, v = _by_magnitude(method, a)
    differences = (f[:, None] - f) / (s[:, None] - s + np.eye(len(s)))

    def vjp(cotangent: np.ndarray) -> np.ndarray:
        g = np.conj(cotangent)
        inner = adjoint(u) @ g @ v
        result = u @ (differences * (inner + adjoint(inner)) / 2) @ adjoint(v)
        if method == "svd":
            sums = (f[:, None] + f) / (s[:, None] + s)
            result += u @ (sums * (inner - adjoint(inner)) / 2) @ adjoint(v)
            result += (g @ v - u @ inner) * (f / s) @ adjoint(v)
            result += u * (f / s) @ (adjoint(u) @ g - inner @ adjoint(v))
        return np.conj(result)

    return vjp


def _new_values_vjp(_: Any, a: np.ndarray, f: np.ndarray, method: str) -> Callable[..., Any]:
    u, _, v = _by_magnitude(method, a)
    return lambda cotangent: np.sum(u * (cotangent @ np.conj(v)), 0).real


@primitive
def _orthonormalised(a: np.ndarray) -> np.ndarray:
    q, r = np.linalg.qr(a)
    return q * r.diagonal() / np.abs(r.diagonal())


def _orthonormalised_vjp(q: np.ndarray, a: np.ndarray) -> Callable[..., Any]:
    def vjp(cotangent: np.ndarray) -> np.ndarray:
        g = np.conj(cotangent)
        inner = adjoint(g) @ q
        hermitian = (
            np.tril(inner, -1) + adjoint(np.tril(inner, -1)) + np.diag(inner.diagonal().real)
        )
        return np.linalg.solve(adjoint(q) @ a, adjoint(g - q @ hermitian)).T

    return vjp


defvjp(values, _values_vjp)
defvjp(with_values, _vectors_vjp, _new_values_vjp)
defvjp(_orthonormalised, _orthonormalised_vjp)


def qr(a: Any) -> tuple[Any, Any]:
    """With a positive diagonal."""
    q = _orthonormalised(a[:, : a.shape[0]])
    return q, anp.dot(adjoint(q), a) * np.triu(np.ones((q.shape[1], a.shape[1])))


def rank_kept(s: np.ndarray, bond: int, cutoff: float, mode: str, multiplet_tol: float) -> int:
    """What `split` keeps of the descending magnitudes `s`."""

    def is_cut_off(i: int) -> bool:
        tail = np.sum(s[i:] ** 2)
        sizes = {"abs": s[i], "rel": s[i] / s[0], "sum2": tail, "rsum2": tail / np.sum(s**2)}
        return sizes[mode] <= cutoff

    def parts_a_multiplet(rank: int) -> bool:
        return rank < len(s) and s[rank - 1] - s[rank] < multiplet_tol * s[rank - 1]

    rank = bond
    while rank > 1 and (is_cut_off(rank - 1) or parts_a_multiplet(rank)):
        rank -= 1
    return rank
