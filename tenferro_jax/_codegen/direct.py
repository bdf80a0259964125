"""Launches of the kernels that take their shape as a parameter."""

import struct

from tenferro_jax._codegen.source import (
    CONTRACTION_PARAMETERS,
    Launch,
    arithmetic_members,
    epilogue_members,
    kernel_source,
)
from tenferro_jax._plan.direct import PACKED_AXIS, THREADS, Direct, EmptySum, packed_axis
from tenferro_jax._plan.problem import LHS, OUT, Role
from tenferro_jax._plan.tiles import ceil_div, memory_order

_SHAPE = struct.Struct("<5I4x")  # DirectShape in direct.cuh
_AXIS_SLOTS = 32

_MOST_BLOCKS = 1 << 20


def direct_launch(kernel: Direct) -> Launch:
    problem = kernel.problem
    arithmetic = problem.arithmetic
    kept = problem.axes_in(Role.BATCH, Role.ROW, Role.COLUMN)
    summed = memory_order(problem.axes, LHS, problem.axes_in(Role.DEPTH))
    outputs, terms = problem.elements(OUT), problem.extents[Role.DEPTH]
    shape = _SHAPE.pack(outputs, terms, kernel.lanes, len(kept), len(problem.axes))
    table = b"".join(packed_axis(problem.axes[i]) for i in (*kept, *summed))

    members = {"kThreads": THREADS, **arithmetic_members(arithmetic, arithmetic.real_dtype)}
    parameters = {**CONTRACTION_PARAMETERS, "shape": "const __grid_constant__ DirectShape"}
    return Launch(
        *kernel_source("direct", members, parameters, blocks_per_sm=4),
        grid=(ceil_div(outputs * kernel.lanes, THREADS), 1, 1),
        threads=THREADS,
        shared_bytes=THREADS * max(arithmetic.parts) * arithmetic.real_dtype.itemsize,
        constants=(shape + table.ljust(_AXIS_SLOTS * PACKED_AXIS.size, b"\0"),),
    )


def empty_sum_launch(kernel: EmptySum) -> Launch:
    size = kernel.problem.sizes[OUT]
    members = {"kThreads": THREADS, **epilogue_members(kernel.problem.arithmetic)}
    parameters = {"beta": "const P::Out*", "out": "P::Out*", "size": "u64"}
    return Launch(
        *kernel_source("empty_sum", members, parameters),
        grid=(min(ceil_div(size, 8 * THREADS), _MOST_BLOCKS), 1, 1),
        threads=THREADS,
        constants=(struct.pack("<Q", size),),
    )
