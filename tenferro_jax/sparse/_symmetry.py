"""Abelian symmetries, and the arithmetic of their charges."""

import operator
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

Symmetry = str | tuple[str, ...]
Charge = int | tuple[int, ...]


class Flow(NamedTuple):
    """A leg apart from its sizes."""

    charges: tuple[Charge, ...]
    dual: bool

    def array(self, symmetry: Symmetry) -> np.ndarray:
        """What each sector adds to a block's total charge."""
        charges = np.array(self.charges, np.int64).reshape(-1, len(moduli(symmetry)))
        return -charges if self.dual else charges

    @property
    def nbytes(self) -> int:
        return 8 * len(self.charges)


def parse_symmetry(op: str, symmetry: Any) -> Symmetry:
    names = symmetry if isinstance(symmetry, tuple | list) else [symmetry]
    if not names or not all(re.fullmatch(r"U1|Z([2-9]|[1-9][0-9]+)", str(x)) for x in names):
        raise ValueError(
            f"{op}: symmetry must be 'U1', 'Z2', 'Z3', ... or a tuple of these, got {symmetry!r}"
        )
    return tuple(map(str, names)) if names is symmetry else str(symmetry)


@cache
def moduli(symmetry: Symmetry) -> tuple[int, ...]:
    """Of each factor group; 0 for U(1)."""
    names = [symmetry] if isinstance(symmetry, str) else symmetry
    return tuple(0 if name == "U1" else int(name[1:]) for name in names)


def parse_charge(op: str, name: str, symmetry: Symmetry, charge: Any) -> Charge:
    orders = moduli(symmetry)
    try:
        parts = list(map(operator.index, [charge] if isinstance(symmetry, str) else charge))
    except TypeError:
        parts = []
    if len(parts) != len(orders):
        kind = "an integer" if isinstance(symmetry, str) else f"a tuple of {len(orders)} integers"
        raise TypeError(f"{op}: {name} must be {kind} for {symmetry!r}, got {charge!r}")
    if not all(0 <= x < n if n else abs(x) < 2**31 for x, n in zip(parts, orders, strict=True)):
        raise ValueError(
            f"{op}: {name} must be from 0 to n - 1 for Z_n, and under 2^31 in magnitude for U(1); "
            f"got {charge!r} for {symmetry!r}"
        )
    return parts[0] if isinstance(symmetry, str) else tuple(parts)


def total_charge(symmetry: Symmetry, charges: Sequence[Any] = (), sign: int = 1) -> Charge:
    """Their sum, or its negative. That of none is the neutral charge."""
    rows = [[q] for q in charges] if isinstance(symmetry, str) else charges
    sums = [sign * sum([int(row[i]) for row in rows]) for i in range(len(moduli(symmetry)))]
    parts = [x % n if n else x for x, n in zip(sums, moduli(symmetry), strict=True)]
    return parts[0] if isinstance(symmetry, str) else tuple(parts)


def reduced(symmetry: Symmetry, sums: np.ndarray) -> np.ndarray:
    """Sums of charges as charges. The last axis runs over the factor groups."""
    if not any(moduli(symmetry)):
        return sums
    orders = np.array(moduli(symmetry))
    return np.where(orders, sums % np.maximum(orders, 1), sums)


def as_charges(symmetry: Symmetry, rows: np.ndarray) -> tuple[Charge, ...]:
    return tuple(rows[:, 0].tolist() if isinstance(symmetry, str) else map(tuple, rows.tolist()))


def fused_charges(
    symmetry: Symmetry, parts: Sequence[Flow], combinations: np.ndarray, dual: bool
) -> np.ndarray:
    """The charge on the fused leg for each row of positions among the parts' sectors."""
    total = np.zeros((len(combinations), len(moduli(symmetry))), np.int64)
    for part, positions in zip(parts, combinations.T, strict=True):
        total += part.array(symmetry).take(positions, axis=0)
    return reduced(symmetry, -total if dual else total)
