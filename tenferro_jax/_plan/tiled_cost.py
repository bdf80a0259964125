"""How long a tiling takes: the units of a multiprocessor work side by side, and the busiest wins.

The constants are fitted to timings on an H100 by benchmarks/cost_model.py. Times are in cycles.
"""

from tenferro_jax._plan.problem import LHS, OUT, RHS, Contraction
from tenferro_jax._plan.steps import LAUNCH_SECONDS
from tenferro_jax._plan.target import KIB, SECTOR_BYTES, Target
from tenferro_jax._plan.tiled_search import Tiling
from tenferro_jax._plan.tiles import ceil_div
from tenferro_jax._plan.workers import Engine

_WARP = 32
_CACHED_BYTES = 32 * KIB * KIB  # so little is likely to be in the L2 cache, from the step before

# Bytes of memory traffic wasted for each contiguous run, and more if it starts inside a sector.
_READ_WASTE, _UNALIGNED_READ_WASTE = 7.4, 1.3
_WRITE_WASTE, _UNALIGNED_WRITE_WASTE = 1.4, 61.0
_CACHED_SPEED_UP = 1.8
# The same for traffic with the L2 cache, of which a multiprocessor gets so many bytes in a cycle.
_CACHE_READ_WASTE, _CACHE_WRITE_WASTE, _CACHE_UNALIGNED_WRITE_WASTE = 49.0, 14.0, 19.0
_CACHE_BYTES_PER_CYCLE = 72.0
# The same for room in the L1 cache.
_LINE_WASTE, _UNALIGNED_LINE_WASTE = 26.0, 18.0
_LINE_LATENCY, _LEAST_L1_BYTES, _PADDING = 1320.0, 37_000.0, 1.27

# Cycles of shared memory for a warp's access to one word.
_COPY_CYCLES, _READ_CYCLES, _STORE_CYCLES = 0.8, 0.58, 0.64

# Instructions, of which a multiprocessor issues four in a cycle.
_PER_COPY, _PER_RAGGED_AXIS, _PER_READ, _PER_SLICE = 10.5, 0.77, 0.32, 18.0

_TENSOR_CORE_CYCLES, _WIDENING_CYCLES = 0.88, 0.73  # relative to the nominal rates
_STALLED_WARPS = 2.4  # with few warps resident, the arithmetic units stand idle at times
_START_LATENCY, _MEMORY_LATENCY = 680.0, 630.0
# How much of its work for each unit a block waits for.
_WAITS_FOR_ARITHMETIC, _WAITS_FOR_ISSUE, _WAITS_FOR_CACHE = 0.52, 1.36, 0.65
_OVERLAP = 2.58  # the units' times add as this norm: 1 would be no overlap, infinity a perfect one


def _memory_cycles(problem: Contraction, tiling: Tiling, target: Target) -> float:
    read, write = (_READ_WASTE, _UNALIGNED_READ_WASTE), (_WRITE_WASTE, _UNALIGNED_WRITE_WASTE)
    moved = sum(
        problem.tensor_bytes[t] * (1 + (waste + more * _is_unaligned(tiling, t)) / tiling.runs[t])
        for t, (waste, more) in enumerate((read, read, write))
    )
    speed_up = _CACHED_SPEED_UP if problem.bytes <= _CACHED_BYTES else 1
    return moved / (speed_up * target.bandwidth) * target.clock


def _line_cycles(problem: Contraction, tiling: Tiling, target: Target) -> float:
    """A copy in flight holds lines of the L1 cache, which has only what shared memory leaves."""
    tile_bytes = [count * problem.itemsize(t) for t, count in enumerate(tiling.elements)]
    block_bytes = tiling.shared_bytes(*tile_bytes)
    # Kernels often take fewer registers than the estimate allows for, so that more blocks fit.
    blocks = min(
        ceil_div(5 * tiling.resident_blocks, 4),
        target.resident_blocks(tiling.division.threads, 21 * block_bytes // 20, registers=1),
    )
    left = max(0, target.shared_per_sm - blocks * (_PADDING * block_bytes + KIB)) + _LEAST_L1_BYTES
    held = sum(
        tile_bytes[t]
        * (1 + (_LINE_WASTE + _UNALIGNED_LINE_WASTE * _is_unaligned(tiling, t)) / tiling.runs[t])
        for t in (LHS, RHS)
    )
    return tiling.slices_per_block * held / left * _LINE_LATENCY


def _is_unaligned(tiling: Tiling, tensor: int) -> bool:
    return tiling.alignments[tensor] % SECTOR_BYTES != 0


def _multiply_cycles(problem: Contraction, tiling: Tiling, target: Target) -> float:
    """For one slice."""
    division = tiling.division
    wide = problem.arithmetic.real_dtype.itemsize == 8
    if division.engine is Engine.SCALAR:
        return division.multiplies * _WARP / (target.fp64_rate if wide else target.fp32_rate)
    widening = 0 if wide else division.reads * problem.itemsize(LHS) / 16
    multiplying = division.multiplies * 16 * 8 * 4 / target.fp64_tensor_rate
    return _TENSOR_CORE_CYCLES * multiplying + _WIDENING_CYCLES * widening


def tiled_seconds(problem: Contraction, tiling: Tiling, target: Target) -> float:
    """With the launch that adds up the parts of a split sum."""
    adding = LAUNCH_SECONDS + 2 * tiling.parts * problem.tensor_bytes[OUT] / target.bandwidth
    return kernel_seconds(problem, tiling, target) + adding * (tiling.parts > 1)


def kernel_seconds(problem: Contraction, tiling: Tiling, target: Target) -> float:
    division, slices = tiling.division, tiling.slices_per_block

    # What one block asks of each unit.
    arithmetic = slices * _multiply_cycles(problem, tiling, target)
    shared = slices * division.reads * _READ_CYCLES * problem.itemsize(LHS) / 4
    shared += division.writes * problem.itemsize(OUT) / 4
    instructions = division.writes * _PER_COPY + slices * (
        division.threads / _WARP * _PER_SLICE + division.multiplies + division.reads * _PER_READ
    )
    cache = 0.0
    write_waste = _CACHE_WRITE_WASTE + _CACHE_UNALIGNED_WRITE_WASTE * _is_unaligned(tiling, OUT)
    for tensor, passes, cycles, waste in (
        (LHS, slices, _COPY_CYCLES, _CACHE_READ_WASTE),
        (RHS, slices, _COPY_CYCLES, _CACHE_READ_WASTE),
        (OUT, 1, _STORE_CYCLES, write_waste),
    ):
        elements = passes * tiling.elements[tensor]
        size = elements * problem.itemsize(tensor)
        cache += size * (1 + waste / tiling.runs[tensor]) / _CACHE_BYTES_PER_CYCLE
        shared += size / (4 * _WARP) * cycles
        instructions += (
            elements / _WARP * (_PER_COPY + _PER_RAGGED_AXIS * tiling.ragged_axes[tensor])
        )
    issue, lines = instructions / 4, _line_cycles(problem, tiling, target)
    waits = _START_LATENCY + _MEMORY_LATENCY * ceil_div(slices, tiling.stages - 1)
    lifetime = waits + _WAITS_FOR_ARITHMETIC * arithmetic + _WAITS_FOR_ISSUE * issue
    lifetime += _WAITS_FOR_CACHE * cache

    blocks = ceil_div(tiling.blocks * tiling.parts, target.multiprocessors)
    resident = min(blocks, tiling.resident_blocks)
    arithmetic *= 1 + _STALLED_WARPS / (resident * division.threads / _WARP)
    busy = (
        _memory_cycles(problem, tiling, target),
        *(blocks * cycles for cycles in (cache, arithmetic, shared, issue, lines)),
        blocks / resident * lifetime,
    )
    total = sum(cycles**_OVERLAP for cycles in busy) ** (1 / _OVERLAP)
    return LAUNCH_SECONDS + total / target.clock
