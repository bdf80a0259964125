"""Legs with abelian charges, and the rule that says which blocks they allow."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from tenferro_jax._ops.core.arguments import flag, whole_number
from tenferro_jax._plan.tables import Table

Symmetry = str | tuple[str, ...]
Charge = int | tuple[int, ...]


def parse_symmetry(op: str, symmetry: Any) -> Symmetry:
    names = symmetry if isinstance(symmetry, tuple | list) else [symmetry]
    if not names or not all(re.fullmatch(r"U1|Z([2-9]|[1-9][0-9]+)", str(x)) for x in names):
        raise ValueError(
            f"{op}: symmetry must be 'U1', 'Z2', 'Z3', ... or a tuple of these, got {symmetry!r}"
        )
    return tuple(map(str, names)) if names is symmetry else str(symmetry)


def moduli(symmetry: Symmetry) -> list[int]:
    """Of each factor group; 0 for U(1)."""
    names = [symmetry] if isinstance(symmetry, str) else symmetry
    return [0 if name == "U1" else int(name[1:]) for name in names]


def reduced(symmetry: Symmetry, sums: Any) -> np.ndarray:
    """Sums of charges as charges. The last axis runs over the factor groups."""
    orders = np.array(moduli(symmetry))
    return np.where(orders, sums % np.maximum(orders, 1), sums)


def as_charge(symmetry: Symmetry, sums: Any) -> Charge:
    parts = reduced(symmetry, sums).tolist()
    return parts[0] if isinstance(symmetry, str) else tuple(parts)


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


class LegParts(NamedTuple):
    """How a fused leg is made of others."""

    parts: tuple["Leg", ...]
    # A row for each combination of the parts' sectors, by position, in the order of the fused leg.
    combinations: Table


@dataclass(frozen=True, init=False, repr=False)
class Leg:
    """An axis whose sectors are charges, with a direction.

    Args:
        sectors: `{charge: size}`. The dense axis has them in ascending order.
        dual: whether its charge counts negatively in a block's total.
        symmetry: "U1", "Z2", "Z3", ..., or a tuple of these, whose charges are tuples.
    """

    _sectors: tuple[tuple[Any, int], ...]
    dual: bool
    symmetry: Symmetry
    _fusion: LegParts | None

    def __init__(
        self, sectors: Mapping[Any, int], dual: bool = False, symmetry: str | Sequence[str] = "U1"
    ) -> None:
        op = "sparse.Leg"
        if not isinstance(sectors, Mapping):
            raise TypeError(f"{op}: sectors must be a {{charge: size}}, got {sectors!r}")
        group = parse_symmetry(op, symmetry)
        sizes = {
            parse_charge(op, "a charge", group, q): whole_number(f"{op}: the size of {q!r}", size)
            for q, size in sectors.items()
        }
        vars(self).update(
            _sectors=tuple(sorted(sizes.items())),
            dual=flag(op, "dual", dual),
            symmetry=group,
            _fusion=None,
        )

    @property
    def sectors(self) -> dict[Any, int]:
        return dict(self._sectors)

    @property
    def size(self) -> int:
        return sum(self.sectors.values())

    @property
    def parts(self) -> tuple["Leg", ...] | None:
        """The legs that were fused into this one."""
        return self._fusion and self._fusion.parts

    def conj(self) -> "Leg":
        """The leg that contracts with this one."""
        return self._conjugate

    @cached_property
    def _conjugate(self) -> "Leg":
        fusion = self._fusion
        if fusion:
            fusion = fusion._replace(parts=tuple(part.conj() for part in fusion.parts))
        result = with_fusion(Leg(self.sectors, not self.dual, self.symmetry), fusion)
        vars(result)["_conjugate"] = self  # or each conj() would lengthen a chain
        return result

    def __repr__(self) -> str:
        fused = f" fused from {len(self.parts)} legs" if self.parts is not None else ""
        return f"Leg({self.sectors}, dual={self.dual}, symmetry={self.symmetry!r}){fused}"


def with_fusion(new: Leg, fusion: LegParts | None) -> Leg:
    vars(new)["_fusion"] = fusion
    return new


def fusion_of(leg: Leg) -> LegParts | None:
    return leg._fusion


def flows(leg: Leg) -> np.ndarray:
    """What each sector adds to a block's total charge."""
    charges = np.array(list(leg.sectors), np.int64).reshape(-1, len(moduli(leg.symmetry)))
    return -charges if leg.dual else charges


def fused_charges(
    symmetry: Symmetry, parts: Sequence[Leg], combinations: np.ndarray, dual: bool
) -> np.ndarray:
    """The charge on the fused leg for each row of positions among the parts' sectors."""
    zeros = np.zeros((len(combinations), len(moduli(symmetry))), np.int64)
    total = sum((flows(leg)[at] for leg, at in zip(parts, combinations.T, strict=True)), zeros)
    return reduced(symmetry, -total if dual else total)


def all_combinations(legs: Sequence[Leg]) -> np.ndarray:
    counts = [len(leg.sectors) for leg in legs]
    return np.indices(counts).reshape(len(legs), int(np.prod(counts))).T


def are_duals(a: Leg, b: Leg) -> bool:
    """A leg that is not fused may stand for a fused one."""
    if (a.parts is None) == (b.parts is None):
        return a == b.conj()
    return (a.sectors, a.symmetry, a.dual) == (b.sectors, b.symmetry, not b.dual)


@dataclass(frozen=True)
class ChargeRule:
    """A block is allowed where its plain legs' charges, less its dual legs', sum to `charge`."""

    symmetry: Symmetry
    legs: tuple[Leg, ...]
    charge: Charge

    def conjugated(self) -> Self:
        charge = as_charge(self.symmetry, -np.atleast_1d(self.charge))
        return replace(self, legs=tuple(leg.conj() for leg in self.legs), charge=charge)

    def allows(self, indices: np.ndarray) -> np.ndarray:
        """For each row of positions among the legs' sectors."""
        return (fused_charges(self.symmetry, self.legs, indices, False) == self.charge).all(1)
