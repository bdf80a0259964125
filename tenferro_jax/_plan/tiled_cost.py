"""How long a tiling takes: the units of a multiprocessor work side by side, and the busiest wins.

The constants are a least-squares fit to timings on an H100:
docs/architecture.md has the method.
All times are in clock cycles.
"""

from tenferro_jax._plan.problem import LHS, OUT, RHS, Contraction
from tenferro_jax._plan.steps import LAUNCH_SECONDS
from tenferro_jax._plan.target import Target
from tenferro_jax._plan.tiled_search import Tiling
from tenferro_jax._plan.tiles import ceil_div
from tenferro_jax._plan.workers import Engine

_WARP = 32
_SECTOR_BYTES = 32

# Bytes wasted for each contiguous run. A run that ends inside a sector wastes more.
_MEMORY_WASTE, _PARTIAL_SECTOR_WASTE = 2.5, 11
_CACHE_WASTE = {LHS: 45, RHS: 45, OUT: 20}
_CACHE_BYTES_PER_CYCLE = 43

# Cycles of shared memory for a warp's access to one word.
_COPY_CYCLES, _READ_CYCLES = 2.4, 0.85

# Instructions, of which a multiprocessor issues four in a cycle.
_PER_COPY, _PER_RAGGED_AXIS, _PER_READ, _PER_SLICE = 10, 3, 0.3, 63

_START_LATENCY, _MEMORY_LATENCY = 300, 550
_OVERLAP = 3  # the units' times add as this norm: 1 would be no overlap, infinity a perfect one


def _memory_cycles(problem: Contraction, tiling: Tiling, target: Target) -> float:
    moved = sum(
        size * (1 + (_MEMORY_WASTE + _PARTIAL_SECTOR_WASTE * (run % _SECTOR_BYTES != 0)) / run)
        for size, run in zip(problem.tensor_bytes, tiling.runs, strict=True)
    )
    return moved / target.bandwidth * target.clock


def _multiply_cycles(problem: Contraction, tiling: Tiling, target: Target) -> float:
    """For one slice."""
    division = tiling.division
    wide = problem.arithmetic.real_dtype.itemsize == 8
    if division.engine is Engine.SCALAR:
        return division.multiplies * _WARP / (target.fp64_rate if wide else target.fp32_rate)
    widening = 0 if wide else division.reads * problem.itemsize(LHS) / 16
    return 1.07 * division.multiplies * 16 * 8 * 4 / target.fp64_tensor_rate + widening


def tiled_seconds(problem: Contraction, tiling: Tiling, target: Target) -> float:
    division, slices = tiling.division, tiling.slices_per_block

    # What one block asks of each unit.
    arithmetic = slices * _multiply_cycles(problem, tiling, target)
    shared = slices * division.reads * _READ_CYCLES * problem.itemsize(LHS) / 4
    shared += division.writes * problem.itemsize(OUT) / 4
    instructions = division.writes * _PER_COPY + slices * (
        division.threads / _WARP * _PER_SLICE + division.multiplies + division.reads * _PER_READ
    )
    cache = 0.0
    for tensor, passes, cycles in (
        (LHS, slices, _COPY_CYCLES),
        (RHS, slices, _COPY_CYCLES),
        (OUT, 1, 1),
    ):
        elements = passes * tiling.elements[tensor]
        size = elements * problem.itemsize(tensor)
        cache += size * (1 + _CACHE_WASTE[tensor] / tiling.runs[tensor]) / _CACHE_BYTES_PER_CYCLE
        shared += size / (4 * _WARP) * cycles
        instructions += (
            elements / _WARP * (_PER_COPY + _PER_RAGGED_AXIS * tiling.ragged_axes[tensor])
        )
    issue = instructions / 4
    waits = _START_LATENCY + _MEMORY_LATENCY * ceil_div(slices, tiling.stages - 1)
    lifetime = waits + 1.13 * (arithmetic + issue)

    blocks = ceil_div(tiling.blocks * tiling.parts, target.multiprocessors)
    busy = (
        _memory_cycles(problem, tiling, target),
        *(blocks * cycles for cycles in (cache, arithmetic, shared, issue)),
        blocks / min(blocks, tiling.resident_blocks) * lifetime,
    )
    seconds = (
        LAUNCH_SECONDS + sum(cycles**_OVERLAP for cycles in busy) ** (1 / _OVERLAP) / target.clock
    )
    if tiling.parts > 1:
        seconds += LAUNCH_SECONDS + 2 * tiling.parts * problem.tensor_bytes[OUT] / target.bandwidth
    return seconds
