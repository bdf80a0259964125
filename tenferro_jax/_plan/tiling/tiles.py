"""Choosing a tile, a box of the index space, and the order in which blocks cover the tiles."""

from collections.abc import Iterable, Mapping, Sequence
from math import gcd, inf, prod
from typing import NamedTuple

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.problem import Axis
from tenferro_jax._plan.shapes import ceil_div, round_up

Tile = tuple[int, ...]  # an extent for each axis

_LONGEST_TILE = 1 << 15
_PACK_BYTES = 16, 8, 4  # what an asynchronous copy can move
_LEAST_FILL = 0.85  # of the tiles along an axis, counting the last one's overshoot


class Mode(NamedTuple):
    """`length` positions along an axis, `unit` elements apart."""

    axis: int
    length: int
    unit: int = 1


# As in CuTe, it maps an index to coordinates: each mode takes one digit, the fastest first.
Layout = tuple[Mode, ...]


def size_of(layout: Layout) -> int:
    return prod(mode.length for mode in layout)


def memory_order(axes: Sequence[Axis], tensor: int, among: Iterable[int]) -> list[int]:
    """Innermost first; axes along which the tensor does not move come last."""
    return sorted(among, key=lambda i: (axes[i].strides[tensor] == 0, axes[i].strides[tensor]))


def nearest_first(axes: Sequence[Axis], tensors: Iterable[int], among: Iterable[int]) -> list[int]:
    """Axes by their shortest stride in any of `tensors`."""
    tensors = tuple(tensors)

    def distance(i: int) -> int:
        return min((axes[i].strides[t] for t in tensors if axes[i].strides[t]), default=0)

    return sorted(among, key=distance)


@planned.latest(4096)
def tile_extents(extent: int) -> tuple[int, ...]:
    """The lengths worth cutting an axis into: about a power of two, and leaving little over."""
    lengths = {1, extent} if extent <= _LONGEST_TILE else {1}
    limit = 2
    while limit < extent and limit <= _LONGEST_TILE:
        pieces = ceil_div(extent, limit)
        for multiple in (min(8, limit // 2), 1):  # whole memory sectors, if that wastes little
            length = round_up(ceil_div(extent, pieces), multiple)
            if extent >= _LEAST_FILL * pieces * length:
                lengths.add(length)
                break
        limit *= 2
    return tuple(sorted(lengths))


class Runs:
    """The contiguous runs in which a tile meets one tensor's memory."""

    def __init__(self, axes: Sequence[Axis], tensor: int, itemsize: int) -> None:
        self.itemsize = itemsize
        self._strides = [axis.strides[tensor] for axis in axes]
        self._contiguous: list[tuple[int, int]] = []
        length = 1
        for i in memory_order(axes, tensor, range(len(axes))):
            if axes[i].strides[tensor] != length:
                break
            self._contiguous.append((i, axes[i].extent))
            length *= axes[i].extent

    @property
    def innermost(self) -> int | None:
        return self._contiguous[0][0] if self._contiguous else None

    def measure(self, tile: Sequence[int]) -> tuple[int, int | None]:
        """The bytes in a run, and the axis that would make it longer."""
        run = self.itemsize
        for i, extent in self._contiguous:
            run *= tile[i]
            if tile[i] < extent:
                return run, i
        return run, None

    def alignment(self, tile: Sequence[int]) -> int:
        """The bytes of which every run's start is a multiple."""
        run, cut = self.measure(tile)
        outside = (stride for stride in self._strides if stride * self.itemsize >= run)
        return gcd(run, *(stride * self.itemsize for stride in outside)) if cut is not None else run

    def widest_pack(self, tile: Sequence[int]) -> int:
        """How many adjacent elements one aligned access can take, wherever the tile lies."""
        counts = (size // self.itemsize for size in _PACK_BYTES)
        return next((count for count in counts if self._holds_packs(tile, count)), 1)

    def _holds_packs(self, tile: Sequence[int], count: int) -> bool:
        left, outside = count, dict(enumerate(self._strides))
        for i, extent in self._contiguous:
            length = min(left, extent)
            if left % length or gcd(tile[i], extent) % length:
                return False
            left //= length
            del outside[i]
        return left == 1 and all(stride % count == 0 for stride in outside.values())


class TileBuilder:
    """Grows a tile while each group of axes stays within its budget of elements."""

    def __init__(self, axes: Sequence[Axis], groups: Sequence[int], budgets: Sequence[int]) -> None:
        self._lengths = [tile_extents(axis.extent) for axis in axes]
        self._groups = groups
        self._budgets = budgets
        self._used = [1] * len(budgets)
        self.tile = [1] * len(axes)

    def grow(self, axis: int) -> bool:
        lengths, group = self._lengths[axis], self._groups[axis]
        if self.tile[axis] == lengths[-1]:
            return False
        length = lengths[lengths.index(self.tile[axis]) + 1]
        used = self._used[group] // self.tile[axis] * length
        if used > self._budgets[group]:
            return False
        self._used[group], self.tile[axis] = used, length
        return True

    def lengthen_runs(self, wanted_bytes: Mapping[Runs, int]) -> None:
        """Always lengthens the run that is furthest from what is wanted of it."""
        wanting = dict(wanted_bytes)
        while wanting:
            least = inf
            for runs, wanted in wanting.items():
                run, end = runs.measure(self.tile)
                if run / wanted < least:
                    least, shortest, axis = run / wanted, runs, end
            if least >= 1 or axis is None or not self.grow(axis):
                del wanting[shortest]

    def fill(self, order: Iterable[int]) -> None:
        for axis in order:
            while self.grow(axis):
                pass


def tiles_along(axes: Sequence[Axis], tile: Tile, order: Iterable[int]) -> Layout:
    """The tiles along these axes."""
    modes = (Mode(i, ceil_div(axes[i].extent, tile[i]), tile[i]) for i in order)
    return tuple(mode for mode in modes if mode.length > 1)


def within(tile: Tile, order: Iterable[int]) -> Layout:
    """One tile's elements along these axes."""
    return tuple(Mode(i, tile[i]) for i in order if tile[i] > 1)
