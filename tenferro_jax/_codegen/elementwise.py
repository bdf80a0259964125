"""Launches of maps and reductions."""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod

from tenferro_jax._codegen.index_maps import index_map, thread_map_members
from tenferro_jax._codegen.scalars import OPTIONS, ProgramWriter
from tenferro_jax._codegen.source import (
    Launch,
    Members,
    c_type,
    instantiate,
    launch_of,
    storage_type,
)
from tenferro_jax._plan.elementwise import map as map_plan
from tenferro_jax._plan.elementwise import reduce as reduce_plan
from tenferro_jax._plan.elementwise.ldexp import Ldexp
from tenferro_jax._plan.elementwise.loop import Loop
from tenferro_jax._plan.elementwise.map import Map, TiledMap
from tenferro_jax._plan.elementwise.reduce import Reduce
from tenferro_jax._plan.shapes import ceil_div
from tenferro_jax._plan.tiling.shared_layout import SharedLayout
from tenferro_jax._plan.tiling.thread_map import ThreadMap
from tenferro_jax._plan.tiling.tiles import Layout, Mode, size_of
from tenferro_jax._scalar import real_dtype


def _offset(layouts: Mapping[str, Layout], strides: Sequence[int], wide: bool = False) -> str:
    """An offset, as a sum over the indices of a point."""
    terms = [
        f"i64({index_map(layout, strides, wide)}::at(point.{name}))"
        for name, layout in layouts.items()
        if any(strides[mode.axis] for mode in layout)
    ]
    return " + ".join(terms) or "0"


def _counted(loop: Loop, packs: bool, **sides: range) -> tuple[ProgramWriter, Members]:
    """The program, with a Point that holds one flat index for each range of axes in `sides`."""
    layouts = {
        name: tuple(Mode(i, loop.axes[i].extent) for i in axes) for name, axes in sides.items()
    }
    # A single axis needs no division, so 64 bits cost little and one kernel serves every length.
    # And the compiler joins no accesses whose offsets might wrap round.
    wide_offsets = len(loop.axes) == 1 or packs
    wide = wide_offsets or max(map(size_of, layouts.values())) >= 1 << 31
    writer = ProgramWriter(
        loop, lambda column: _offset(layouts, [a.strides[column] for a in loop.axes], wide_offsets)
    )
    return writer, {
        "Index": "u64" if wide else "u32",
        "struct Point": [f"Index {name};" for name in layouts],
        **writer.members(),
        **_packing(packs, writer),
    }


def _packing(packs: bool, writer: ProgramWriter) -> Members:
    if not packs:
        return {"kPacks": False}
    pointers = [f"buffers.{name}" for name in writer.parameters]
    return {
        "kPacks": True,
        "static TF_INLINE bool are_aligned(Buffers buffers)": [
            f"return all_aligned({', '.join(pointers)});"
        ],
        "static TF_INLINE Buffers as_aligned(Buffers buffers)": [
            f"return {{{', '.join(f'assume_aligned({pointer})' for pointer in pointers)}}};"
        ],
    }


def _loop_launch(name: str, writer: ProgramWriter, **more: str) -> Callable[..., Launch]:
    """`instantiate`, for a template that takes the program's buffers as one struct, then `more`."""
    header, parameters = f"elementwise/{name}.cuh", {**writer.parameters, **more}
    bundled = len(writer.parameters)
    return partial(instantiate, header, parameters=parameters, bundled=bundled, options=OPTIONS)


@launch_of.register
def map_launch(kernel: Map) -> Launch:
    loop, threads = kernel.loop, map_plan.THREADS
    writer, program = _counted(loop, kernel.packs, index=range(len(loop.axes)))
    members = {"kThreads": threads, "kUnroll": loop.unroll, **program}
    grid, size = ceil_div(loop.size, threads * loop.unroll), (struct.pack("<Q", loop.size),)
    launch = _loop_launch("map", writer, size="u64")
    return launch(members, grid=grid, blocks_per_sm=4, constants=size)


@launch_of.register
def reduce_launch(kernel: Reduce) -> Launch:
    loop, threads = kernel.loop, reduce_plan.THREADS
    kept = len(loop.kept)
    writer, program = _counted(
        loop, kernel.packs, result=range(kept), term=range(kept, len(loop.axes))
    )
    members = {
        "kThreads": threads,
        "kInnerLanes": kernel.inner_lanes,
        "kSlots": kernel.slots,
        "kOuterLanes": kernel.outer_lanes,
        "kRepeats": kernel.repeats,
        "kUnroll": kernel.unroll,
        **program,
    }
    counts = (prod(axis.extent for axis in side) for side in (loop.kept, loop.reduced))
    more = {"partials": "P::Totals*", "arrivals": "u32*", "results": "u64", "terms": "u64"}
    return _loop_launch("reduce", writer, **more)(
        members,
        grid=(kernel.blocks, kernel.splits),
        blocks_per_sm=reduce_plan.BLOCKS_PER_SM,
        shared_bytes=kernel.shared_bytes,
        constants=tuple(struct.pack("<Q", count) for count in counts),
    )


@launch_of.register
def tiled_map_launch(kernel: TiledMap) -> Launch:
    loop, origins = kernel.loop, (kernel.grid, ())
    within = {"thread": kernel.thread_map.threads, "step": kernel.thread_map.steps}

    def members_of(column: int, thread_map: ThreadMap, layout: SharedLayout) -> Members:
        return thread_map_members(loop.axes, column, kernel.tile, origins, thread_map, layout)

    thread_maps: dict[str, Members] = {}
    shared: dict[tuple[str, int | None], str] = {}
    stage_in, stage_out = [], []
    for number, ((buffer, column, is_store), thread_map, layout, start) in enumerate(kernel.staged):
        name, tile = f"Map{number}", f"shared_at<{storage_type(buffer.dtype)}>({start})"
        thread_maps[name] = members_of(column, thread_map, layout)
        shared[buffer.name, column] = f"{tile}[{_offset(within, layout.strides)}]"
        if is_store:
            stage_out.append(f"write_tile<{name}>(buffers.{buffer.name}, {tile}, coord);")
        else:
            stage_in.append(f"load_tile<{name}>({tile}, buffers.{buffer.name}, coord);")

    layouts = {"tile": kernel.grid, **within}
    writer = ProgramWriter(
        loop, lambda column: _offset(layouts, [a.strides[column] for a in loop.axes]), shared
    )
    unstaged = SharedLayout((0,) * len(loop.axes), 0)
    members: Members = {
        "kThreads": map_plan.TILED_THREADS,
        "kUnroll": loop.unroll,
        "kStagesResults": bool(stage_out),
        "ThreadMap": members_of(0, kernel.thread_map, unstaged),
        **thread_maps,
        "struct Point": [f"u32 {name};" for name in layouts],
        **writer.members(),
        "static TF_INLINE void stage_in(const Buffers& buffers, TileCoord coord)": stage_in,
        "static TF_INLINE void stage_out(const Buffers& buffers, TileCoord coord)": stage_out,
    }
    launch, grid = _loop_launch("tiled_map", writer), size_of(kernel.grid)
    return launch(members, grid=grid, blocks_per_sm=3, shared_bytes=kernel.shared_bytes)


@launch_of.register
def ldexp_launch(kernel: Ldexp) -> Launch:
    real = real_dtype(kernel.dtype)
    return instantiate(
        "elementwise/ldexp.cuh",
        {"kThreads": 512, "Real": c_type(real)},
        {"exponent": "const i32*", "x": "P::Real*", "size": "u64"},
        kernel.blocks,
        function="scale_in_place",
        constants=(struct.pack("Q", kernel.size * kernel.dtype.itemsize // real.itemsize),),
    )
