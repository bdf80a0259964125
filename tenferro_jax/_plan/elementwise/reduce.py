"""Planning a loop that ends in a reduction."""

from dataclasses import dataclass
from math import prod

import numpy as np

from tenferro_jax._plan.elementwise.loop import Loop
from tenferro_jax._plan.elementwise.map import LoopKernel
from tenferro_jax._plan.shapes import ceil_div
from tenferro_jax._plan.steps import Buffer, Step
from tenferro_jax._plan.target import SECTOR_BYTES, Target

THREADS = 256
BLOCKS_PER_SM = 4  # all the blocks of a split reduction run at once

_PACK_BYTES, _LINE_BYTES = 16, 128
_LOADS_PER_LANE = 16  # with fewer, joining the lanes costs as much as reading
_LONE_INPUT_UNROLL = 2  # times a map's, which has a store in flight for each load
_SHORT_RUN = 7  # elements that one thread reads by itself as fast as several would together
_MOST_REPEATS = 4
_MOST_UNPACKED_POINTS = 16  # each takes registers of its own


@dataclass(frozen=True)
class Reduce(LoopKernel):
    """Mirrors reduce.cuh."""

    inner_lanes: int
    slots: int
    outer_lanes: int
    repeats: int
    unroll: int
    blocks: int
    splits: int

    @property
    def strategy(self) -> str:
        return "reduction" + (f" (split {self.splits} ways)" if self.splits > 1 else "")

    @property
    def packs(self) -> bool:
        """Whether each thread takes runs of adjacent terms."""
        return self.unroll % _PACK_BYTES == 0 and _has_aligned_rows_of_bytes(self.loop)

    @property
    def totals_bytes(self) -> int:
        return _totals_dtype(self.loop).itemsize

    @property
    def shared_bytes(self) -> int:
        return THREADS * self.repeats * self.totals_bytes


def _has_aligned_rows_of_bytes(loop: Loop) -> bool:
    """Bytes are booleans, so the order in which their terms are joined changes nothing."""
    if loop.widest_element > 1 or len(loop.reduced) != 1:
        return False
    return all(
        stride == 0 or (stride == 1 and all(a.strides[i] % _PACK_BYTES == 0 for a in loop.kept))
        for i, stride in enumerate(loop.reduced[0].strides)
    )


def _totals_dtype(loop: Loop) -> np.dtype:
    """At least as large as the kernel's struct of totals, however that is padded."""
    dtypes = [loop.program.nodes[store.value].dtype for store in loop.stores if store.combine]
    return np.dtype((np.void, len(dtypes) * max(dtype.itemsize for dtype in dtypes)))


def _power_of_two(limit: int) -> int:
    return 1 << (max(1, limit).bit_length() - 1)


def reduce_steps(loop: Loop, target: Target, reduces_innermost: bool) -> tuple[Step, ...]:
    """`reduces_innermost` says whether the largest input is contiguous along a reduced axis."""
    results, terms = (prod(axis.extent for axis in side) for side in (loop.kept, loop.reduced))
    if results == 0:
        return ()
    itemsize = loop.widest_element
    gpu_threads = target.multiprocessors * target.threads_per_sm

    points = loop.unroll * (_LONE_INPUT_UNROLL if len(loop.reads) == 1 else 1)
    if _has_aligned_rows_of_bytes(loop):
        points, terms_per_load = 2 * points, _PACK_BYTES
    else:
        points, terms_per_load = min(points, _MOST_UNPACKED_POINTS), 1

    if results == 1:  # the same for every length, so that one kernel serves them all
        inner, slots, outer, repeats, unroll = THREADS, 1, 1, 1, points
    else:
        run = loop.reduced[0].extent if reduces_innermost and loop.reduced else 1
        if run <= _SHORT_RUN:
            run = 1
        worthwhile = _power_of_two(terms // (_LOADS_PER_LANE * terms_per_load))
        inner = min(THREADS, _power_of_two(run), max(worthwhile, SECTOR_BYTES // itemsize))
        # With few results, threads go to the terms as soon as a warp reads whole cache lines.
        plenty = results * inner >= gpu_threads
        wanted_slots = THREADS // inner if plenty else ceil_div(_LINE_BYTES, inner * itemsize)
        outer = min(
            _power_of_two(THREADS // (inner * min(results, wanted_slots))),
            max(1, worthwhile // inner),
        )
        slots = min(results, THREADS // (inner * outer))
        unroll = max(1, min(points, ceil_div(terms, inner * outer)))
        repeats = min(points // unroll, _MOST_REPEATS) if plenty else 1

    blocks = ceil_div(results, slots * repeats)
    rounds = terms // (inner * outer * unroll)
    splits = max(1, min(BLOCKS_PER_SM * target.multiprocessors // blocks, rounds // 2))
    kernel = Reduce(loop, inner, slots, outer, repeats, unroll, blocks, splits)

    split = splits > 1
    partial_bytes = blocks * splits * slots * repeats * kernel.totals_bytes if split else 16
    writes = (
        *(store.buffer for store in loop.stores),
        Buffer("partials", partial_bytes, np.dtype("uint8")),
        Buffer("arrivals", blocks if split else 1, np.dtype("uint32"), zeroed=split),
    )
    return (Step(kernel, tuple(buffer.name for buffer in loop.reads), writes),)
