"""Launches of the kernels that read their blocks' sizes and places from tables."""

from functools import cache

import numpy as np

from tenferro_jax._codegen.contraction import mma_members
from tenferro_jax._codegen.source import Launch, Members, instantiate, launch_of, storage_type
from tenferro_jax._plan.grouped.gemm import Family, Grouped
from tenferro_jax._plan.grouped.moves import STRAND, THREADS, MoveBlocks
from tenferro_jax._plan.grouped.tile_shape import TileShape
from tenferro_jax._plan.mma import MmaAtom
from tenferro_jax._plan.problem import LHS, RHS, Arithmetic
from tenferro_jax._scalar import real_dtype

_BUFFERS = {"buffers": "const __grid_constant__ P::Buffers"}


def shape_members(shape: TileShape, arithmetic: Arithmetic, k_major: tuple[bool, bool]) -> Members:
    def layout(tensor: int) -> str:
        values = shape.layout(tensor, arithmetic, k_major[tensor])
        return f"KTileLayout<{', '.join(str(value).lower() for value in values)}>"

    return {
        "kM": shape.m,
        "kN": shape.n,
        "kK": shape.k,
        "kWarpsM": shape.warps[0],
        "kWarpsN": shape.warps[1],
        "kStages": shape.stages,
        "Lhs": layout(LHS),
        "Rhs": layout(RHS),
        "kOutPitch": shape.out_pitch,
    }


@launch_of.register
def grouped_launch(kernel: Grouped) -> Launch:
    launch = _grouped(
        kernel.arithmetic,
        kernel.k_major,
        kernel.family,
        kernel.atom,
        kernel.is_signed,
        kernel.buffers,
    )
    return launch.sized(kernel.tiles)


@cache
def _grouped(
    arithmetic: Arithmetic,
    k_major: tuple[bool, bool],
    family: Family,
    atom: MmaAtom,
    is_signed: bool,
    buffers: int,
) -> Launch:
    shapes, blocks_per_sm = family
    named = {f"Shape{i}": shape_members(x, arithmetic, k_major) for i, x in enumerate(shapes)}
    members = {
        "kThreads": shapes[0].threads,
        **mma_members(arithmetic, atom),
        **named,
        "Shapes": f"TileShapes<{', '.join(named)}>",
        "kIsSigned": is_signed,
        "kBuffers": buffers,
        "Buffers": "BufferList<kBuffers>",
    }
    parameters = {
        "owners": "const u32*",
        "regions": "const GroupedRegion*",
        "terms": "const GroupedTerm*",
        "alpha": "const P::Out*",
        "beta": "const P::Out*",
        **_BUFFERS,
    }
    size = max(shape.shared_bytes(arithmetic, k_major) for shape in shapes)
    return instantiate(
        "grouped/grouped.cuh", members, parameters, 0, blocks_per_sm, shared_bytes=size
    )


@launch_of.register
def move_blocks_launch(kernel: MoveBlocks) -> Launch:
    launch = _move_blocks(kernel.dtype, kernel.is_weighted, kernel.adds, kernel.buffers)
    return launch.sized(kernel.blocks)


@cache
def _move_blocks(dtype: np.dtype, is_weighted: bool, adds: bool, buffers: int) -> Launch:
    members: Members = {
        "kThreads": THREADS,
        "kStrand": STRAND,
        "kIsWeighted": is_weighted,
        "kAdds": adds,
        "Element": storage_type(dtype),
        **({"Real": storage_type(real_dtype(dtype))} if is_weighted else {}),
        "Buffers": f"BufferList<{buffers}>",
    }
    parameters = {"owners": "const u32*", "table": "const u64*", **_BUFFERS}
    return instantiate("grouped/move_blocks.cuh", members, parameters, 0, blocks_per_sm=4)
