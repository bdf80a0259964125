"""Holding one matrix's factors to the accuracy that the decompositions promise."""

from collections.abc import Iterator, Sequence

import numpy as np

# For values and orthogonality, and for reconstruction, by the bits of a real number.
_TOLERANCES = {32: (1e-5, 1e-5), 64: (1e-13, 1e-12)}
_PIVOT_SHARE = 0.9

Errors = Iterator[tuple[str, float, float]]  # what, how large, and how large it may be


def fault_in_factors(kind: str, a: np.ndarray, factors: Sequence[np.ndarray]) -> str | None:
    """Of `linalg`'s results, or of a split's `left`, `s`, `right` and `discarded`."""
    if not np.isfinite(a).all():
        return None if all(np.isnan(x).all() for x in factors[:3]) else "the factors are not NaN"
    if not all(np.isfinite(x).all() for x in factors):
        return "the factors are not finite"
    fine, coarse = _TOLERANCES[np.finfo(a.dtype).bits]
    a, *wide = (x.astype(np.result_type(x, np.float64)) for x in (a, *factors))
    scale = np.abs(a).max() or 1
    a = a / scale
    if kind == "qr":
        errors = _qr_errors(a, wide[0], wide[1] / scale, fine, coarse)
    else:
        errors = _spectral_errors(kind, a, wide, scale, fine, coarse)
    faults = [f"{what} {x:.2e} > {bound:.2e}" for what, x, bound in errors if not x <= bound]
    return "; ".join(faults) or None


def _orthogonality(u: np.ndarray) -> float:
    return np.abs(u.conj().T @ u - np.eye(u.shape[1])).max()


def _excess(residual: np.ndarray, dropped: np.ndarray, bound: float) -> float:
    """Over the best truncation's error. The spectral norm is slow, so it is tried second."""
    excess = float(np.linalg.norm(residual) - np.linalg.norm(dropped))
    return excess if excess <= bound else np.linalg.norm(residual, 2) - dropped.max(initial=0)


def _shortened(a: np.ndarray) -> np.ndarray:
    """With the same values. LAPACK's own long sums of equal terms would exceed the bound."""
    tall = a if len(a) >= a.shape[1] else a.T
    count = len(tall) // max(256, 4 * tall.shape[1])
    if count < 2:
        return a
    return _shortened(np.vstack([np.linalg.qr(x, mode="r") for x in np.array_split(tall, count)]))


def _qr_errors(a: np.ndarray, q: np.ndarray, r: np.ndarray, fine: float, coarse: float) -> Errors:
    residual = a - q @ r
    # The longest column is a lower bound on the largest value, and costs no SVD.
    if not np.linalg.norm(residual) <= coarse * np.linalg.norm(a, axis=0).max():
        yield "reconstruction", float(np.linalg.norm(residual, 2)), coarse * np.linalg.norm(a, 2)
    yield "orthogonality", _orthogonality(q), fine
    yield "below r's diagonal", np.abs(np.tril(r, -1)).max(), 0
    yield "phase of r's diagonal", np.abs(r.diagonal() - np.abs(r.diagonal())).max(), 0


def _spectral_errors(
    kind: str, a: np.ndarray, factors: list[np.ndarray], scale: float, fine: float, coarse: float
) -> Errors:
    if kind == "eigh":
        a = (a + a.conj().T) / 2
    expected = np.linalg.svd(_shortened(a), compute_uv=False, hermitian=kind == "eigh")
    if len(factors) == 2:
        (s, u), vh = factors, factors[1].conj().T
        yield "disorder", np.max(s[:-1] - s[1:], initial=0), 0
        magnitudes = np.sort(np.abs(s))[::-1]
    else:
        u, s, vh = factors[:3]
        magnitudes = s if kind == "svd" else np.abs(s)
        yield "disorder", np.max(np.diff(magnitudes, append=0)), 0
    top, (kept, dropped) = expected[0], np.split(expected, [len(s)])
    yield "values", np.abs(magnitudes / scale - kept).max(), fine * top
    yield "orthogonality", max(_orthogonality(u), _orthogonality(vh.T)), fine
    yield "reconstruction", _excess(a - u * (s / scale) @ vh, dropped, coarse * top), coarse * top
    yield "columns that break the sign rule", _breaking_the_sign_rule(u, fine), 0
    if len(factors) == 4:
        share = np.sum(dropped**2) / (np.sum(expected**2) or 1)
        yield "discarded", abs(float(factors[3]) - share), coarse


def _breaking_the_sign_rule(u: np.ndarray, leeway: float) -> int:
    """An entry within rounding of the threshold may or may not be the pivot."""
    shares = np.abs(u) / np.maximum(np.abs(u).max(0), np.finfo(float).tiny)
    is_early = np.arange(len(u))[:, None] <= (shares > _PIVOT_SHARE + leeway).argmax(0)
    may_be_pivot = is_early & (shares >= _PIVOT_SHARE - leeway)
    return int(np.sum(~(may_be_pivot & (u.imag == 0) & (u.real > 0)).any(0)))
