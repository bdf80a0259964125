"""Matrices with ties, near ties, zeros and graded columns, on which rules and methods go wrong."""

import numpy as np

from fuzz.call import Draw

PATTERNS = "apart", "tied", "nearly tied", "zeros", "graded", "graded columns"


def noise(draw: Draw, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    real, imaginary = draw.rng.standard_normal((2, *shape))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


def hard_matrix(
    draw: Draw,
    shape: tuple[int, int],
    dtype: str,
    pattern: str,
    is_hermitian: bool = False,
    is_diagonal: bool = False,
    start: int | None = None,
) -> np.ndarray:
    """The largest value is 2. The ties or zeros begin at the value `start`."""
    side, digits = min(shape), np.finfo(dtype).precision
    start = draw.integer(0, side - 2) if start is None else start
    values = (
        2 - (np.arange(side) + 0.5 * draw.rng.random(side) * (np.arange(side) > 0)) * 1.5 / side
    )
    signs = draw.rng.choice([-1, 1] if is_hermitian else [1], side)
    if pattern in ("tied", "nearly tied"):
        gap = draw.size(2, 10 ** (digits - 1)) * np.finfo(dtype).eps * (pattern != "tied")
        values[start + 1], signs[start + 1] = values[start] * (1 - float(gap)), signs[start]
    elif pattern == "zeros":
        values[start + 1 :] = 0
    elif pattern == "graded":
        values = 2 * np.logspace(0, -draw.integer(2, digits + 6), side)

    wide = np.result_type(dtype, np.float64).name
    u, v = (
        np.eye(n, side) if is_diagonal else np.linalg.qr(noise(draw, (n, side), wide))[0]
        for n in shape
    )
    a = u * (values * signs) @ (u if is_hermitian else v).conj().T
    if pattern == "graded columns":
        scales = draw.rng.permutation(np.logspace(0, -draw.integer(2, digits + 3), shape[1]))
        a = a * (np.sqrt(scales * scales[:, None]) if is_hermitian else scales)
    return ((a + a.conj().T) / 2 if is_hermitian else a).astype(dtype)
