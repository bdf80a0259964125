"""Whether two computations of the same results agree, up to rounding."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

_ROUNDINGS, _NARROW_ROUNDINGS = 400, 6  # a narrow type's sums are mostly done in a wider one


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def default_rtol(arrays: Iterable[Any]) -> float:
    """For the least precise of them."""
    infos = [jnp.finfo(x.dtype) for x in arrays if is_inexact(x)]
    return max(
        (float(x.eps) * (_ROUNDINGS if x.bits >= 32 else _NARROW_ROUNDINGS) for x in infos),
        default=0.0,
    )


def first_difference(j: int, wrong: np.ndarray, actual: np.ndarray, expected: np.ndarray) -> str:
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{wrong.sum():,} of the {wrong.size:,} elements of result {j} are wrong; "
        f"at {first} it is {actual[first]}, and should be {expected[first]}"
    )


@dataclass(frozen=True)
class Tolerance:
    """A float may be off by `atol + rtol * |expected|`. Integers must be equal.

    Without `atol`, it is `rtol` times the result's mean magnitude, which suits sums that cancel.
    """

    rtol: float | None
    atol: float | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise ValueError(f"{name} must be None or a number of at least 0, got {value!r}")

    def fault(self, actual: Sequence[Any], expected: Sequence[Any], rtol: float = 0) -> str | None:
        """How they differ, if they do. By default each result has `rtol` or its dtype's own."""
        if len(actual) != len(expected):
            return f"there are {len(actual)} results, and should be {len(expected)}"
        for j, (x, y) in enumerate(
            zip(map(np.asarray, actual), map(np.asarray, expected), strict=True)
        ):
            if x.shape != y.shape:
                return f"result {j} has shape {x.shape}, and should have {y.shape}"
            wrong = self._is_far(x, y, rtol) if is_inexact(x) else x != y
            if wrong.any():
                return first_difference(j, wrong, x, y)
        return None

    @np.errstate(all="ignore")
    def _is_far(self, x: np.ndarray, y: np.ndarray, least: float) -> np.ndarray:
        rtol = max(least, default_rtol([x])) if self.rtol is None else self.rtol
        x, y = (z.astype(complex if np.iscomplexobj(z) else float) for z in (x, y))
        size, is_finite = np.abs(y), np.isfinite(y)
        mean = (size[is_finite] / is_finite.sum()).sum()
        allowed = rtol * size + (rtol * mean if self.atol is None else self.atol)
        is_same = (x == y) | (np.isnan(x) & np.isnan(y))
        return ~(is_same | (is_finite & (np.abs(x - y) <= allowed)))
