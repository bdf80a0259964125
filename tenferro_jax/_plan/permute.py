"""Planning a permutation."""

from dataclasses import dataclass
from math import prod

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.problem import RESULT, SOURCE, Permutation
from tenferro_jax._plan.steps import LAUNCH_SECONDS, Buffer, Plan, Step
from tenferro_jax._plan.target import KIB, SECTOR_BYTES, Target
from tenferro_jax._plan.tiling import tiles
from tenferro_jax._plan.tiling.shared_layout import SharedLayout, access_of, shared_layout
from tenferro_jax._plan.tiling.thread_map import RunMap, ThreadMap, store_map, thread_map
from tenferro_jax._plan.tiling.tiles import Layout, Tile, size_of

_THREADS, _TILE_BYTES = 512, 32 * KIB
_UNALIGNED_WEIGHT = 4
_LEAST_ALIGNED_RUN = 2 * SECTOR_BYTES
_RUNNING_BLOCKS = 400
_SHARE_OF_COPY = 0.92


@dataclass(frozen=True)
class Permute:
    problem: Permutation
    tile: Tile
    grid: Layout
    threads: int
    thread_maps: tuple[ThreadMap, ThreadMap | RunMap]
    layout: SharedLayout

    strategy = "tiled permutation"
    flops = 0

    @property
    def bytes(self) -> int:
        return 2 * self.problem.size * self.problem.dtype.itemsize


def permute_kernel(problem: Permutation) -> Permute:
    axes, itemsize = problem.axes, problem.dtype.itemsize
    everything = range(len(axes))
    budget = _TILE_BYTES // max(itemsize, 4)
    source, result = (tiles.Runs(axes, t, itemsize) for t in (SOURCE, RESULT))
    nearest = tiles.nearest_first(axes, (SOURCE, RESULT), everything)

    def tile_for(result_weight: int) -> Tile:
        builder = tiles.TileBuilder(axes, [0] * len(axes), [budget])
        builder.lengthen_runs({result: result_weight * _TILE_BYTES, source: _TILE_BYTES})
        builder.fill(nearest)
        return tuple(builder.tile)

    tile = tile_for(1)
    if result.alignment(tile) % SECTOR_BYTES:  # a partly written sector costs far more than a read
        tile = tile_for(_UNALIGNED_WEIGHT)
    grid = _grid(problem, tile, source.measure(tile)[1])

    orders = [tiles.within(tile, tiles.memory_order(axes, t, everything)) for t in (SOURCE, RESULT)]
    # A small tile gets a small block, so that as many bytes are in flight.
    threads = _THREADS if 2 * prod(tile) > budget else _THREADS // 2
    thread_maps = (
        thread_map(orders[SOURCE], threads),
        store_map(orders[RESULT], threads, tile, result, _LEAST_ALIGNED_RUN),
    )
    leading = (RESULT, SOURCE) if isinstance(thread_maps[RESULT], RunMap) else (SOURCE, RESULT)
    accesses = [access_of(thread_maps[tensor], len(axes)) for tensor in leading]
    layout = shared_layout(orders[leading[0]], accesses, itemsize)
    return Permute(problem, tile, grid, threads, thread_maps, layout)


def _grid(problem: Permutation, tile: Tile, source_axis: int | None) -> Layout:
    """In the result's order, except that tiles which share a run of the source stay close."""
    axes = problem.axes
    order = tiles.memory_order(axes, RESULT, range(len(axes)))
    if source_axis is not None:
        place = order.index(source_axis)
        order.remove(source_axis)
        while size_of(tiles.tiles_along(axes, tile, order[:place])) > _RUNNING_BLOCKS:
            place -= 1
        order.insert(place, source_axis)
    return tiles.tiles_along(axes, tile, order)


def permute_seconds(tensor_bytes: int, target: Target) -> float:
    return LAUNCH_SECONDS + 2 * tensor_bytes / (_SHARE_OF_COPY * target.bandwidth)


def permute_step(problem: Permutation, source: str, result: str) -> Step:
    return Step(permute_kernel(problem), (source,), (Buffer(result, problem.size, problem.dtype),))


@planned.latest(4096)
def plan_permutation(problem: Permutation) -> Plan:
    if problem.size == 0 or (len(problem.axes) <= 1 and not problem.conjugate):
        return Plan(results=("source",))
    return Plan((permute_step(problem, "source", "result"),))
