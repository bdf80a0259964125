"""How long a tiling takes."""

from tenferro_jax._plan.problem import LHS, OUT, RHS, Contraction
from tenferro_jax._plan.steps import LAUNCH_SECONDS
from tenferro_jax._plan.target import Target
from tenferro_jax._plan.tiled_search import Tiling, resident_blocks
from tenferro_jax._plan.tiles import ceil_div
from tenferro_jax._plan.workers import Engine


def tiled_seconds(problem: Contraction, tiling: Tiling, target: Target) -> float:
    division, slices = tiling.division, tiling.slices_per_block
    blocks = tiling.blocks * tiling.parts
    per_sm = ceil_div(blocks, target.multiprocessors)
    resident = min(per_sm, resident_blocks(problem, tiling, target))

    dram = sum(
        size * (1 + 24 / min(run, size)) if run < size else size
        for size, run in zip(problem.tensor_bytes, tiling.runs, strict=True)
    )
    memory = dram / target.bandwidth * target.clock
    moved = [tiling.elements(t) * problem.itemsize(t) for t in (LHS, RHS, OUT)]
    cache = (
        sum(
            size * (1 + 32 / run) * repeats
            for size, run, repeats in zip(moved, tiling.runs, (slices, slices, 1), strict=True)
        )
        / 28
    )
    if division.engine is Engine.TENSOR_CORE:
        multiply = 512 / target.fp64_tensor_rate
    else:
        wide = problem.arithmetic.real_dtype.itemsize == 8
        multiply = 1.3 * 32 / (target.fp64_rate if wide else target.fp32_rate)
    math = slices * division.multiplies * multiply
    shared = (
        slices * (division.reads * max(1, problem.itemsize(LHS) / 4) + (moved[0] + moved[1]) / 64)
        + division.writes * max(1, problem.itemsize(OUT) / 4)
        + moved[2] / 64
    )
    latency = 1500 + 900 * ceil_div(slices, tiling.stages - 1) + max(math, shared)
    terms = [memory, per_sm * cache, per_sm * math, per_sm * shared, per_sm / resident * latency]
    clocks = sum(term**4 for term in terms) ** 0.25
    seconds = LAUNCH_SECONDS + clocks / target.clock
    if tiling.parts > 1:
        seconds += LAUNCH_SECONDS + 2 * tiling.parts * problem.tensor_bytes[OUT] / target.bandwidth
    return seconds
