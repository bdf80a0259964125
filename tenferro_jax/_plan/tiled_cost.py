"""How long a tiling takes: the units of a multiprocessor work side by side, and the busiest wins.

The constants are fitted to timings on an H100 by benchmarks/cost_model.py. Times are in cycles.
"""

from tenferro_jax._plan.problem import LHS, OUT, RHS, Contraction
from tenferro_jax._plan.steps import LAUNCH_SECONDS
from tenferro_jax._plan.target import Target
from tenferro_jax._plan.tiled_search import Tiling
from tenferro_jax._plan.tiles import ceil_div
from tenferro_jax._plan.workers import Engine

_WARP = 32
_SECTOR_BYTES = 32

# Bytes of memory traffic wasted for each contiguous run, and more if it starts inside a sector.
_READ_WASTE, _UNALIGNED_READ_WASTE = 2.5, 11.0
_WRITE_WASTE, _UNALIGNED_WRITE_WASTE = 2.5, 40.0
# The same for traffic with the cache, of which a multiprocessor gets so many bytes in a cycle.
_CACHE_READ_WASTE, _CACHE_WRITE_WASTE, _CACHE_UNALIGNED_WRITE_WASTE = 45.0, 20.0, 30.0
_CACHE_BYTES_PER_CYCLE = 43.0

# Cycles of shared memory for a warp's access to one word.
_COPY_CYCLES, _READ_CYCLES, _STORE_CYCLES = 2.4, 0.85, 1.0

# Instructions, of which a multiprocessor issues four in a cycle.
_PER_COPY, _PER_RAGGED_AXIS, _PER_READ, _PER_SLICE = 10.0, 3.0, 0.3, 63.0

_TENSOR_CORE_SLOWDOWN, _WIDENING_CYCLES = 1.07, 1.0
_START_LATENCY, _MEMORY_LATENCY = 300.0, 550.0
# How much of its work for each unit a block waits for.
_WAITS_FOR_ARITHMETIC, _WAITS_FOR_ISSUE, _WAITS_FOR_CACHE = 1.13, 1.13, 0.2
_OVERLAP = 3.0  # the units' times add as this norm: 1 would be no overlap, infinity a perfect one


def _memory_cycles(problem: Contraction, tiling: Tiling, target: Target) -> float:
    read, write = (_READ_WASTE, _UNALIGNED_READ_WASTE), (_WRITE_WASTE, _UNALIGNED_WRITE_WASTE)
    moved = sum(
        problem.tensor_bytes[t] * (1 + (waste + more * _is_unaligned(tiling, t)) / tiling.runs[t])
        for t, (waste, more) in enumerate((read, read, write))
    )
    return moved / target.bandwidth * target.clock


def _is_unaligned(tiling: Tiling, tensor: int) -> bool:
    return tiling.alignments[tensor] % _SECTOR_BYTES != 0


def _multiply_cycles(problem: Contraction, tiling: Tiling, target: Target) -> float:
    """For one slice."""
    division = tiling.division
    wide = problem.arithmetic.real_dtype.itemsize == 8
    if division.engine is Engine.SCALAR:
        return division.multiplies * _WARP / (target.fp64_rate if wide else target.fp32_rate)
    widening = 0 if wide else division.reads * problem.itemsize(LHS) / 16
    multiplying = division.multiplies * 16 * 8 * 4 / target.fp64_tensor_rate
    return _TENSOR_CORE_SLOWDOWN * multiplying + _WIDENING_CYCLES * widening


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
    issue = instructions / 4
    waits = _START_LATENCY + _MEMORY_LATENCY * ceil_div(slices, tiling.stages - 1)
    lifetime = waits + _WAITS_FOR_ARITHMETIC * arithmetic + _WAITS_FOR_ISSUE * issue
    lifetime += _WAITS_FOR_CACHE * cache

    blocks = ceil_div(tiling.blocks * tiling.parts, target.multiprocessors)
    busy = (
        _memory_cycles(problem, tiling, target),
        *(blocks * cycles for cycles in (cache, arithmetic, shared, issue)),
        blocks / min(blocks, tiling.resident_blocks) * lifetime,
    )
    total = sum(cycles**_OVERLAP for cycles in busy) ** (1 / _OVERLAP)
    return LAUNCH_SECONDS + total / target.clock
