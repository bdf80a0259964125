"""Decompositions and differences in 200 digits, on NumPy arrays of mpmath's numbers."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
from mpmath import MPContext

mp = MPContext()
mp.dps = 200
_STEP = mp.mpf(10) ** -45  # far below any gap that rounding leaves


def _array(matrix: Any) -> np.ndarray:
    return np.array(matrix.tolist(), object)


def exactly(x: np.ndarray) -> np.ndarray:
    return np.vectorize(mp.mpmathify, [object])(x.astype(np.result_type(x, np.float64)))


def spectral(kind: str, a: np.ndarray) -> tuple[np.ndarray, ...]:
    """u, s and vh, the largest magnitudes first. Eigenvalues keep their signs."""
    if kind == "svd":
        u, s, vh = map(_array, mp.svd(mp.matrix(a.tolist()), full_matrices=False))
    else:
        s, u = map(_array, mp.eigh(mp.matrix(((a + a.conj().T) / 2).tolist())))
        vh = u.conj().T
    order = np.argsort(-abs(s[:, 0]), kind="stable")[: min(a.shape)]
    return u[:, order], s[order, 0], vh[order]


def qr(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By Gram and Schmidt, for which there are digits to spare."""
    q = a[:, : min(a.shape)].copy()
    for j in range(q.shape[1]):
        column = q[:, j] - q[:, :j] @ (q[:, :j].conj().T @ q[:, j])
        q[:, j] = column / (mp.norm(column) or 1)
    return q, np.triu(q.conj().T @ a)


def derivative(f: Callable[[np.ndarray], Any], a: np.ndarray, along: Sequence[np.ndarray]) -> float:
    """The mixed derivative along the directions, or NaN if f has a jump or a kink there."""
    steps = [exactly(x) * _STEP for x in along]

    def one_sided(signs: Sequence[int]) -> Any:
        corners = product((0, 1), repeat=len(steps))
        terms = (
            (-1) ** (len(steps) - sum(corner))
            * f(a + sum(x * (sign * on) for x, sign, on in zip(steps, signs, corner, strict=True)))
            for corner in corners
        )
        return sum(terms) / _STEP ** len(steps) * np.prod(signs)

    ahead, behind = one_sided([1] * len(steps)), one_sided([-1] + [1] * (len(steps) - 1))
    return float(ahead) if abs(ahead - behind) <= 1e-12 * (1 + abs(ahead)) else np.nan
