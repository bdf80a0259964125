"""Launches of the kernels that are specialised to a shape."""

from tenferro_jax._codegen.index_maps import index_map, walk_members
from tenferro_jax._codegen.source import (
    CONTRACTION_PARAMETERS,
    Launch,
    Members,
    c_type,
    engine_members,
    kernel_source,
)
from tenferro_jax._plan.permute import Permute
from tenferro_jax._plan.problem import LHS, OUT, RESULT, RHS, SOURCE, Contraction, Role
from tenferro_jax._plan.streamed import Streamed
from tenferro_jax._plan.target import Target
from tenferro_jax._plan.tile_copies import TileCopies
from tenferro_jax._plan.tiled import Tiled
from tenferro_jax._plan.tiles import Span, count_of
from tenferro_jax._plan.workers import Division, Engine, Share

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
        "kThreads": kernel.threads,
        "Element": c_type(problem.dtype) if problem.conjugate else _BITS[problem.dtype.itemsize],
        "kConjugate": problem.conjugate,
        "SourceWalk": walk(SOURCE),
        "ResultWalk": walk(RESULT),
    }
    parameters = {"source": "const P::Element*", "result": "P::Element*"}
    return Launch(
        *kernel_source("permute", members, parameters, blocks_per_sm=2),
        grid=(count_of(kernel.grid), 1, 1),
        threads=kernel.threads,
        shared_bytes=kernel.layout.size * problem.dtype.itemsize,
    )


def _share(share: Share) -> str:
    return f"Share<{', '.join(map(str, share))}>"


def _product_members(problem: Contraction, copies: TileCopies, division: Division) -> Members:
    """For tile_product.cuh."""

    def copy(tensor: int, **roles: Role) -> dict[str, str]:
        strides = copies.layouts[tensor].strides
        return {name: index_map(copies.sides[role], strides) for name, role in roles.items()}

    return {
        **engine_members(problem.arithmetic, division.engine is Engine.TENSOR_CORE),
        "kSingleTerm": problem.extents[Role.DEPTH] == 1,
        "kMultipliers": division.threads,
        "Batch": _share(division.batch),
        "Rows": _share(division.rows),
        "Columns": _share(division.columns),
        "Depth": _share(division.depth),
        "LhsCopy": copy(LHS, Batch=Role.BATCH, Side=Role.ROW, Depth=Role.DEPTH),
        "RhsCopy": copy(RHS, Batch=Role.BATCH, Side=Role.COLUMN, Depth=Role.DEPTH),
        "OutCopy": {
            "kSize": copies.layouts[OUT].size,
            **copy(OUT, Batch=Role.BATCH, Rows=Role.ROW, Columns=Role.COLUMN),
        },
    }


def _moving_members(problem: Contraction, copies: TileCopies, parts: int = 1) -> Members:
    def walk(tensor: int) -> Members:
        places, layout = (copies.grid, copies.slices), copies.layouts[tensor]
        return walk_members(problem.axes, tensor, copies.tile, places, copies.walks[tensor], layout)

    # The result has no slices; in their place it counts the parts of a split sum.
    of_tile = index_map(copies.grid, [axis.strides[OUT] for axis in problem.axes])
    of_part = index_map((Span(0, parts),), [problem.sizes[OUT]])
    return {
        "kSlices": count_of(copies.slices),
        "kLhsBytes": copies.bytes[LHS],
        "kRhsBytes": copies.bytes[RHS],
        "LhsWalk": walk(LHS),
        "RhsWalk": walk(RHS),
        "OutWalk": {**walk(OUT), "Origin": f"Map2<{of_tile}, {of_part}>"},
    }


def _carve_out(target: Target, blocks: int, shared_bytes: int) -> int:
    """Left to itself the driver makes room for more blocks, at the L1 cache's cost."""
    return 100 * target.carve_out(blocks, shared_bytes) // target.shared_per_sm


def tiled_launch(kernel: Tiled) -> Launch:
    problem, tiling, copies = kernel.problem, kernel.tiling, kernel.copies
    members: Members = {
        "kThreads": tiling.division.threads,
        "kParts": tiling.parts,
        "kStages": tiling.stages,
        **_product_members(problem, copies, tiling.division),
        **_moving_members(problem, copies, tiling.parts),
    }
    shared_bytes = tiling.shared_bytes(*copies.bytes)
    return Launch(
        *kernel_source("tiled", members, CONTRACTION_PARAMETERS, kernel.resident_blocks),
        grid=(tiling.cut.tiles, tiling.parts, 1),
        threads=tiling.division.threads,
        shared_bytes=shared_bytes,
        carve_out=_carve_out(kernel.target, kernel.resident_blocks, shared_bytes),
    )


def streamed_launch(kernel: Streamed) -> Launch:
    problem, copies, rings = kernel.problem, kernel.copies, kernel.rings
    cut, division, crew, holds_rhs = kernel.streaming
    members: Members = {
        "kThreads": crew.threads,
        "kLoaders": crew.loaders,
        "kStorers": crew.storers,
        "kTiles": cut.tiles,
        "kHoldsRhs": holds_rhs,
        "kGang": kernel.streaming.gang,
        "kStages": rings.stages,
        "kSharedBytes": rings.shared_bytes,
        "kOutStages": rings.out_stages,
        "kOutBytes": copies.bytes[OUT],
        **_product_members(problem, copies, division),
        **_moving_members(problem, copies),
    }
    parameters = {**CONTRACTION_PARAMETERS, "counters": "u32*"}
    return Launch(
        *kernel_source("streamed", members, parameters, crew.resident_blocks),
        grid=(kernel.streaming.blocks(kernel.target), 1, 1),
        threads=crew.threads,
        shared_bytes=rings.shared_bytes,
        carve_out=_carve_out(kernel.target, crew.resident_blocks, rings.shared_bytes),
    )
