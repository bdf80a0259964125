"""Dividing a tile's product among a block's threads."""

from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from math import prod
from typing import NamedTuple

from tenferro_jax._plan.tiles import ceil_div, round_up

_MOST_UNROLLED = 768  # instructions in the multiplying loop; bounds the compile time
_OTHER_REGISTERS = 36
_LEAST_MMA_REGISTERS = 64  # ptxas refuses the instruction under a much tighter cap


class Engine(Enum):
    """Mirrors engines.cuh: lanes in a worker, along a side and along the depth."""

    SCALAR = (1, 1, 1)
    TENSOR_CORE = (32, 8, 4)

    def __init__(self, lanes: int, side_lanes: int, depth_lanes: int) -> None:
        self.lanes, self.side_lanes, self.depth_lanes = lanes, side_lanes, depth_lanes


class Share(NamedTuple):
    """Mirrors tiled.cuh: each of `workers` times `lanes` threads takes `count` of `size`."""

    size: int
    workers: int
    lanes: int
    count: int


class Words(NamedTuple):
    """The shape of the arithmetic: real numbers in each operand, and registers in each number."""

    lhs: int
    rhs: int
    real: int


@dataclass(frozen=True)
class Division:
    engine: Engine
    threads: int
    batch: Share
    rows: Share
    columns: Share
    depth: Share
    registers: int  # an estimate, for each thread
    # For one slice of the sum, in instructions of a whole warp:
    multiplies: int
    reads: int
    writes: int  # once for the tile


def _shares(size: int, lanes: int, counts: tuple[int, ...], multiple: int = 1) -> list[Share]:
    workers = sorted({ceil_div(size, lanes * count) for count in counts})
    return [Share(size, w, lanes, round_up(ceil_div(size, w * lanes), multiple)) for w in workers]


@lru_cache(maxsize=16384)
def divide(
    sizes: tuple[int, int, int, int], engine: Engine, threads: int, words: Words
) -> Division | None:
    """The division with the shortest critical path that fits the registers, if there is one."""
    batch_size, row_size, column_size, depth_size = sizes
    tensor = engine is Engine.TENSOR_CORE
    real = 2 if tensor else words.real
    sum_words = real * max(words.lhs, words.rhs) * (2 if tensor else 1)
    most_sum_words = 128 if tensor else 64
    available = threads // engine.lanes

    best, least = None, float("inf")
    row_counts = (2, 4, 6, 8) if tensor else (1, 2, 3, 4, 6, 8, 12, 16, 32)
    column_counts = (1, 2, 3, 4, 5, 6, 8, 10) if tensor else (1, 2, 3, 4, 6, 8, 16)
    for rows in _shares(row_size, engine.side_lanes, row_counts, 2 if tensor else 1):
        for columns in _shares(column_size, engine.side_lanes, column_counts):
            spare = available // (rows.workers * columns.workers)
            if not spare:
                continue
            batch_count = ceil_div(batch_size, spare)
            batch = Share(batch_size, ceil_div(batch_size, batch_count), 1, batch_count)
            sums = batch.count * rows.count * columns.count
            if sums * sum_words > most_sum_words:
                continue
            depth_steps = ceil_div(depth_size, engine.depth_lanes)
            copies = 1 << (max(1, min(spare // batch.workers, depth_steps // 2)).bit_length() - 1)
            depth = Share(depth_size, copies, engine.depth_lanes, ceil_div(depth_steps, copies))

            multiplies = depth.count * sums * words.lhs * words.rhs // (2 if tensor else 1)
            reads = depth.count * batch.count * (rows.count + columns.count)
            if multiplies + reads > _MOST_UNROLLED:
                continue
            writes = sums * (2 if tensor else 1) * (3 if copies > 1 else 1)
            cost = multiplies * (8 if tensor else 1) + 4 * (reads + writes)
            if cost < least:
                warps = ceil_div(
                    prod(s.workers for s in (batch, rows, columns, depth)) * engine.lanes, 32
                )
                fragments = real * (rows.count * words.lhs + columns.count * words.rhs)
                registers = sums * sum_words + fragments + _OTHER_REGISTERS
                # The compiler starts reading several steps of the unrolled loop ahead.
                registers += 0 if tensor else min(depth.count, 16)
                registers = max(registers, _LEAST_MMA_REGISTERS * tensor)
                totals = warps * multiplies, warps * reads, warps * writes
                best = Division(engine, threads, batch, rows, columns, depth, registers, *totals)
                least = cost
    return best
