"""Which blocks a tensor has, and where they lie in its buffer."""

import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from tenferro_jax._ops.core.arguments import extents
from tenferro_jax._plan.tables import Table, distinct_rows, starts_of
from tenferro_jax.sparse._legs import Charge, ChargeRule, Leg

Sectors = tuple[tuple[Any, int], ...]  # an axis's labels in order, each with its size
Key = tuple[Hashable, ...]  # a block's label on each axis


def merged_sectors(op: str, axes: Iterable[tuple[str, Iterable[tuple[Any, int]]]]) -> Sectors:
    """All the sectors of some axes that must agree. Each comes with its description."""
    found: dict[Any, tuple[int, str]] = {}
    for axis, sectors in axes:
        for label, size in sectors:
            known, owner = found.setdefault(label, (size, axis))
            if known != size:
                raise ValueError(
                    f"{op}: sector {label!r} has size {known} on {owner}, but {size} on {axis}"
                )
    try:
        return tuple((label, found[label][0]) for label in sorted(found))
    except TypeError as error:
        raise TypeError(f"{op}: the sectors of {axis} must be sortable, but {error}") from None


def row_major_strides(shapes: np.ndarray) -> np.ndarray:
    """For each row of extents."""
    strides = np.ones(shapes.shape, shapes.dtype)
    strides[:, :-1] = shapes[:, :0:-1].cumprod(axis=1)[:, ::-1]
    return strides


def by_sector(values: Sequence[Any], indices: np.ndarray) -> np.ndarray:
    """Looks up each column of `indices` in its own axis's values."""
    result = np.empty(indices.shape, np.int64)
    for axis, of_axis in enumerate(values):
        result[:, axis] = np.asarray(of_axis, np.int64)[indices[:, axis]]
    return result


@dataclass(frozen=True, repr=False)
class Structure:
    """A `BlockTensor` apart from its values. It is hashable, and equal structures compare equal.

    The buffer holds the blocks in the order of their keys, each row-major.
    """

    axes: tuple[Sectors, ...]
    indices: Table  # for each block and axis, the position of its sector; the rows are in order
    rule: ChargeRule | None = None

    @classmethod
    def of(cls, sectors: Iterable[Sectors], indices: np.ndarray) -> Self:
        return cls(tuple(sectors), Table(distinct_rows(indices)[0]))

    def under(self, rule: ChargeRule | None) -> "Structure":
        """The same blocks with other legs, or with none."""
        if rule is self.rule:
            return self
        result = copy(self)  # with all that has been worked out about the blocks
        vars(result).pop("conjugate", None)
        vars(result)["rule"] = rule
        return result

    @cached_property
    def conjugate(self) -> "Structure":
        result = self.under(self.rule and self.rule.conjugated())
        vars(result)["conjugate"] = self  # or each conj() would lengthen a chain
        return result

    def __ne__(self, other: object) -> bool:
        """A gradient has its argument's legs, so `tree.map` pairs a tensor with a conjugate too.

        `jit` asks in the same way, and must tell the two apart. Only the caller shows which it is.
        """
        if self == other:
            return False
        caller, tree_map = sys._getframe(1).f_code, jax.tree_util.tree_map.__code__
        return caller not in (tree_map, *tree_map.co_consts) or self.conjugate != other

    @property
    def legs(self) -> tuple[Leg, ...] | None:
        """None if the sectors are bare labels."""
        return self.rule.legs if self.rule else None

    @property
    def charge(self) -> Charge | None:
        return self.rule.charge if self.rule else None

    @property
    def sectors(self) -> tuple[Mapping[Any, int], ...]:
        """For each axis, the size of each sector, in the order of their labels."""
        return tuple(map(dict, self.axes))

    @cached_property
    def keys(self) -> tuple[Key, ...]:
        """The blocks that are present."""
        return tuple(
            tuple(sectors[i][0] for sectors, i in zip(self.axes, row, strict=True))
            for row in self.indices.values.tolist()
        )

    @cached_property
    def numbers(self) -> Mapping[Key, int]:
        """Each block's place among the keys."""
        return {key: number for number, key in enumerate(self.keys)}

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """That of the dense tensor."""
        return tuple(map(sum, self.sector_sizes))

    @cached_property
    def size(self) -> int:
        """The elements in the buffer."""
        return int(self.block_shapes.prod(axis=1).sum())

    @property
    def nbytes(self) -> int:
        """Roughly what it takes on the host, once its shapes, strides and offsets are known."""
        return 4 * self.indices.values.nbytes + 64 * sum(map(len, self.axes))

    def __repr__(self) -> str:
        charge = f", charge={self.charge}" if self.rule else ""
        return (
            f"Structure(shape={self.shape}, blocks={len(self.indices)}, size={self.size}{charge})"
        )

    @cached_property
    def sector_sizes(self) -> list[list[int]]:
        return [[size for _, size in sectors] for sectors in self.axes]

    @cached_property
    def block_shapes(self) -> np.ndarray:
        return by_sector(self.sector_sizes, self.indices.values)

    @cached_property
    def offsets(self) -> np.ndarray:
        return starts_of(self.block_shapes.prod(axis=1))

    @cached_property
    def strides(self) -> np.ndarray:
        return row_major_strides(self.block_shapes)

    def indices_in(self, sectors: Sequence[Sectors]) -> np.ndarray:
        """The blocks' positions among more sectors than their own."""
        if tuple(sectors) == self.axes:
            return self.indices.values
        positions = map(_positions, sectors)
        return by_sector(
            [[new[x] for x, _ in old] for old, new in zip(self.axes, positions, strict=True)],
            self.indices.values,
        )


def structure_of_blocks(
    op: str, shapes: Mapping[Key, tuple[int, ...]], sectors: Sequence[Mapping[Any, int]] | None
) -> Structure:
    if sectors is None and not shapes:
        raise ValueError(f"{op}: with no blocks, `sectors` must give the axes")
    if sectors is not None:
        given, sectors = sectors, list(sectors) if np.iterable(sectors) else [sectors]
        if not all(isinstance(axis, Mapping) for axis in sectors):
            raise TypeError(
                f"{op}: sectors must hold a {{sector: size}} for each axis, got {given!r}"
            )
    rank = len(next(iter(shapes.values())) if sectors is None else sectors)
    for key, shape in shapes.items():
        if not isinstance(key, tuple):
            raise TypeError(f"{op}: a key must be a tuple with a sector for each axis, got {key!r}")
        if len(key) != rank or len(shape) != rank:
            raise ValueError(
                f"{op}: every block must have {rank} sectors and {rank} axes, "
                f"got block {key!r} of shape {shape}"
            )

    def claims(axis: int) -> Iterator[tuple[str, Iterable[tuple[Any, int]]]]:
        if sectors is not None:
            sizes = [extents(op, "the sizes in sectors", [x])[0] for x in sectors[axis].values()]
            yield f"axis {axis} in `sectors`", zip(sectors[axis], sizes, strict=True)
        for claim, key in {(key[axis], shape[axis]): key for key, shape in shapes.items()}.items():
            yield f"axis {axis} of block {key!r}", [claim]

    axes = [merged_sectors(op, claims(axis)) for axis in range(rank)]
    positions = list(map(_positions, axes))
    indices = [[at[label] for at, label in zip(positions, key, strict=True)] for key in shapes]
    return Structure.of(axes, np.array(indices, np.int64).reshape(len(shapes), rank))


def _positions(sectors: Sectors) -> dict[Any, int]:
    return {label: position for position, (label, _) in enumerate(sectors)}
