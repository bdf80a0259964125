"""Launches of the kernels that are specialised to a shape."""

import numpy as np

from tenferro_jax._codegen.index_maps import index_map, walk_members
from tenferro_jax._codegen.source import (
    CONTRACTION_PARAMETERS,
    Launch,
    Members,
    arithmetic_members,
    c_type,
    kernel_source,
)
from tenferro_jax._plan import permute
from tenferro_jax._plan.permute import Permute
from tenferro_jax._plan.problem import LHS, OUT, RESULT, RHS, SOURCE, Role
from tenferro_jax._plan.tiled import Tiled
from tenferro_jax._plan.tiles import Span, count_of
from tenferro_jax._plan.workers import Engine, Share

# Data that only moves is copied as raw bits, so dtypes of one width share a kernel.
_BITS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "Complex<u64>"}


def permute_launch(kernel: Permute) -> Launch:
    problem = kernel.problem

    def walk(tensor: int) -> Members:
        places = kernel.grid, ()
        return walk_members(
            problem.axes, tensor, kernel.tile, places, kernel.walks[tensor], kernel.layout
        )

    members: Members = {
        "kThreads": permute.THREADS,
        "Element": c_type(problem.dtype) if problem.conjugate else _BITS[problem.dtype.itemsize],
        "kConjugate": problem.conjugate,
        "SourceWalk": walk(SOURCE),
        "ResultWalk": walk(RESULT),
    }
    parameters = {"source": "const P::Element*", "result": "P::Element*"}
    return Launch(
        *kernel_source("permute", members, parameters, blocks_per_sm=2),
        grid=(count_of(kernel.grid), 1, 1),
        threads=permute.THREADS,
        shared_bytes=kernel.layout.size * problem.dtype.itemsize,
    )


def _share(share: Share) -> str:
    return f"Share<{', '.join(map(str, share))}>"


def _copy(kernel: Tiled, tensor: int, **roles: Role) -> dict[str, str]:
    strides = kernel.layouts[tensor].strides
    return {name: index_map(kernel.sides[role], strides) for name, role in roles.items()}


def _walk(kernel: Tiled, tensor: int) -> Members:
    axes, tile, second = kernel.problem.axes, kernel.tiling.tile, kernel.slices
    layout = kernel.layouts[tensor]
    members = walk_members(axes, tensor, tile, (kernel.grid, second), kernel.walks[tensor], layout)
    if tensor != OUT:
        return members
    # The result has no slices; in their place it counts the parts of a split sum.
    tiles = index_map(kernel.grid, [axis.strides[OUT] for axis in axes])
    parts = index_map((Span(0, kernel.tiling.parts),), [kernel.problem.sizes[OUT]])
    return {**members, "Origin": f"Map2<{tiles}, {parts}>"}


def tiled_launch(kernel: Tiled) -> Launch:
    problem, tiling = kernel.problem, kernel.tiling
    division = tiling.division
    tensor_cores = division.engine is Engine.TENSOR_CORE
    real = np.dtype("float64") if tensor_cores else problem.arithmetic.real_dtype
    members: Members = {
        "kThreads": division.threads,
        **arithmetic_members(problem.arithmetic, real),
        "kSingleTerm": problem.extents[Role.DEPTH] == 1,
        "Engine": "TensorCoreEngine" if tensor_cores else "ScalarEngine",
        "Batch": _share(division.batch),
        "Rows": _share(division.rows),
        "Columns": _share(division.columns),
        "Depth": _share(division.depth),
        "kSlices": tiling.slices,
        "kParts": tiling.parts,
        "kStages": tiling.stages,
        "kLhsBytes": kernel.copy_bytes[LHS],
        "kStageBytes": kernel.copy_bytes[LHS] + kernel.copy_bytes[RHS],
        "LhsCopy": _copy(kernel, LHS, Batch=Role.BATCH, Side=Role.ROW, Depth=Role.DEPTH),
        "RhsCopy": _copy(kernel, RHS, Batch=Role.BATCH, Side=Role.COLUMN, Depth=Role.DEPTH),
        "OutCopy": {
            "kSize": kernel.layouts[OUT].size,
            **_copy(kernel, OUT, Batch=Role.BATCH, Rows=Role.ROW, Columns=Role.COLUMN),
        },
        "LhsWalk": _walk(kernel, LHS),
        "RhsWalk": _walk(kernel, RHS),
        "OutWalk": _walk(kernel, OUT),
    }
    return Launch(
        *kernel_source("tiled", members, CONTRACTION_PARAMETERS, kernel.resident_blocks),
        grid=(tiling.blocks, tiling.parts, 1),
        threads=division.threads,
        shared_bytes=tiling.shared_bytes(*kernel.copy_bytes),
    )
