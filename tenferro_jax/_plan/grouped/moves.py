"""Planning many strided copies as one launch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.capacity import capacity
from tenferro_jax._plan.problem import RESULT, SOURCE
from tenferro_jax._plan.shapes import ceil_div
from tenferro_jax._plan.steps import Buffer, Constant, Plan, Step
from tenferro_jax._plan.tables import (
    LIST_LENGTHS,
    Table,
    address,
    padded_list,
    records,
    result_name,
    starts_of,
    table_constant,
)
from tenferro_jax._plan.target import Target

THREADS = 256
STRAND = 8  # the elements that a thread moves

# MoveAxis and Move in move_blocks.cuh.
_AXIS = np.dtype([("extent", "u8"), ("source_stride", "u8"), ("result_stride", "u8")])
_MOVE = np.dtype(
    [
        *((name, "u8") for name in ("source", "result", *(_AXIS.names or ()))),
        *(("interleaved", "u8"), ("first_axis", "u4"), ("rank", "u4")),
    ]
)


class Moves(Table):
    """Boxes to copy between two lists of buffers, of which one has a single buffer.

    No element is written twice. If none is read twice either, the moves can be reversed, as their
    derivative needs. A row holds, for each axis, its extent and two strides; then a 0 and the two
    offsets; then a 0 and the two buffers.
    """

    @classmethod
    def of(
        cls,
        extents: np.ndarray,
        strides: Sequence[np.ndarray],
        offsets: Iterable[Any],
        buffers: Iterable[Any] = (0, 0),
    ) -> Self:
        """`extents` and each of the strides have a row for each move and a column for each axis."""
        rows = np.zeros((len(extents), extents.shape[1] + 2, 3), np.int64)
        rows[:, :-2, 0] = extents
        rows[:, :-2, 1], rows[:, :-2, 2] = strides
        rows[:, -2, 1], rows[:, -2, 2] = offsets
        rows[:, -1, 1], rows[:, -1, 2] = buffers
        return cls(rows[(extents > 0).all(axis=1)])

    @property
    def extents(self) -> np.ndarray:
        return self.values[:, :-2, 0]

    @property
    def strides(self) -> np.ndarray:
        return np.moveaxis(self.values[:, :-2, 1:], -1, 0)

    @property
    def offsets(self) -> np.ndarray:
        return self.values[:, -2, 1:].T

    @property
    def buffers(self) -> np.ndarray:
        return self.values[:, -1, 1:].T

    @property
    def counts(self) -> np.ndarray:
        return self.extents.prod(axis=1)

    def reversed(self) -> Self:
        return type(self)(self.values[:, :, [0, 2, 1]])

    def mapped(self, times: int, sizes: Sequence[Sequence[int]]) -> Self:
        """With one more axis, along which whole buffers of the given sizes follow one another."""
        strides = [
            np.column_stack([np.array(sizes[t], np.int64)[self.buffers[t]], self.strides[t]])
            for t in (SOURCE, RESULT)
        ]
        extents = np.column_stack([np.full(len(self), times), self.extents])
        return self.of(extents, strides, self.offsets, self.buffers)

    def merged_axes(self) -> np.ndarray:
        """For each move the fewest axes, the result's innermost first, and then unit ones."""
        unit = np.broadcast_to([1, 0, 0], (len(self), 1, 3))
        axes = np.concatenate([self.values[:, :-2], unit], axis=1)

        def in_order(axes: np.ndarray) -> np.ndarray:
            order = np.lexsort((axes[:, :, 2], axes[:, :, 0] == 1))
            return np.take_along_axis(axes, order[:, :, None], 1)

        axes = in_order(axes)
        for position in range(axes.shape[1] - 1, 0, -1):
            inner, outer = axes[:, position - 1], axes[:, position]
            joins = (outer[:, 1:] == inner[:, 1:] * inner[:, :1]).all(axis=1)
            inner[joins, 0] *= outer[joins, 0]
            outer[joins, 0] = 1
        axes = in_order(axes)
        return axes[:, : (axes[:, :, 0] > 1).sum(axis=1).max(initial=1)]


class BlockCopy(NamedTuple):
    """The operands are named by their position. What no move writes is zero."""

    moves: Moves
    sizes: tuple[tuple[int, ...], tuple[int, ...]]
    dtype: np.dtype


@dataclass(frozen=True)
class MoveBlocks:
    dtype: np.dtype
    buffers: int
    moves: int
    threads: int
    bytes: int

    flops = 0
    siblings = ()

    @property
    def strategy(self) -> str:
        return f"grouped copy ({self.moves:,} blocks)"

    def padded(self, table_bytes: int, target: Target) -> Self:
        return replace(self, moves=0, threads=capacity(self.threads, least=1 << 16), bytes=0)


@planned
def plan_moves(problem: BlockCopy) -> Plan:
    moves, (source_sizes, result_sizes), dtype = problem
    written = np.zeros(len(result_sizes), np.int64)
    np.add.at(written, moves.buffers[RESULT], moves.counts)
    results = [
        Buffer(result_name(i), size, dtype, zeroed=bool(written[i] < size))
        for i, size in enumerate(result_sizes)
    ]
    steps: list[Step] = []
    constants: list[Constant] = []
    count, most = max(len(source_sizes), len(results)), LIST_LENGTHS[-1] - 1
    for first in range(0, count if any(result_sizes) else 0, most):
        positions = [
            np.arange(len(sizes))[first : first + most] if len(sizes) > 1 else np.arange(1)
            for sizes in problem.sizes
        ]
        sources, targets = (
            [i for i in group if sizes[i]]
            for group, sizes in zip(positions, problem.sizes, strict=True)
        )
        if not targets:
            continue
        writes = tuple(results[i] for i in targets)
        continues = len(results) == 1 and first > 0
        if continues:
            writes = (writes[0]._replace(zeroed=False),)
        reads = padded_list([f"operand{i}" for i in sources], len(writes))
        chosen = Moves(moves.values[moves.buffers.max(axis=0, initial=0) // most == first // most])
        tables, threads = _tables(
            chosen,
            np.searchsorted(sources, chosen.buffers[SOURCE]),
            len(reads) + np.searchsorted(targets, chosen.buffers[RESULT]),
        )
        named = [table_constant(f"{name} {first}", table) for name, table in tables.items()]
        moved = 2 * int(chosen.counts.sum()) * dtype.itemsize
        kernel = MoveBlocks(dtype, len(reads) + len(writes), len(chosen), threads, moved)
        reads = (*(table.name for table in named), *reads)
        steps.append(Step(kernel, reads, writes, result_name(0) if continues else None))
        constants += named
    return Plan(tuple(steps), tuple(constants), tuple(buffer.name for buffer in results))


def _tables(
    moves: Moves, sources: np.ndarray, results: np.ndarray
) -> tuple[dict[str, np.ndarray], int]:
    """The kernel's tables, given each move's places in its list; and the number of threads."""
    axes = moves.merged_axes()
    extents, every = axes[:, :, 0], np.arange(len(moves))
    # Strands follow the source's innermost axis. If that is the result's too, they interleave along
    # it where it is long, and otherwise follow the longest of the others.
    along = np.where(extents > 1, axes[:, :, 1], np.iinfo(np.int64).max).argmin(axis=1)
    longest = np.where(np.arange(extents.shape[1]) > 0, extents, 1).argmax(axis=1)
    along = np.where((along > 0) | (extents[:, 0] >= 16 * STRAND), along, longest)
    strand = axes[every, along]
    strands = ceil_div(strand[:, 0], STRAND)

    others = extents > 1
    others[every, along] = False
    ranks = others.sum(axis=1)
    threads = strands * np.where(others, extents, 1).prod(axis=1)
    table = records(
        _MOVE,
        source=address(sources, moves.offsets[SOURCE]),
        result=address(results, moves.offsets[RESULT]),
        extent=strand[:, 0],
        source_stride=strand[:, 1],
        result_stride=strand[:, 2],
        interleaved=np.where(along > 0, 0, strands),
        first_axis=starts_of(ranks),
        rank=ranks,
    )
    starts = np.concatenate([[len(moves), 0], np.cumsum(threads)])
    return {"starts": starts, "moves": table, "axes": axes[others]}, int(threads.sum())
