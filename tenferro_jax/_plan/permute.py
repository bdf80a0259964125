"""Planning a permutation."""

from dataclasses import dataclass
from functools import lru_cache

from tenferro_jax._plan import tiles
from tenferro_jax._plan.banks import Layout, shared_layout, walk_access
from tenferro_jax._plan.problem import RESULT, SOURCE, Permutation
from tenferro_jax._plan.steps import LAUNCH_SECONDS, Buffer, Plan, Step
from tenferro_jax._plan.target import KIB, SECTOR_BYTES, Target
from tenferro_jax._plan.tiles import Counter, Tile, Walk

THREADS = 512

_TILE_BYTES = 32 * KIB
_UNALIGNED_WEIGHT = 4
_RUNNING_BLOCKS = 512
_SHARE_OF_COPY = 0.92


@dataclass(frozen=True)
class Permute:
    problem: Permutation
    tile: Tile
    grid: Counter
    walks: tuple[Walk, ...]
    layout: Layout

    flops = 0

    @property
    def strategy(self) -> str:
        return "tiled permutation"

    @property
    def bytes(self) -> int:
        return 2 * self.problem.size * self.problem.dtype.itemsize


def permute_kernel(problem: Permutation) -> Permute:
    axes, itemsize = problem.axes, problem.dtype.itemsize
    everything = range(len(axes))
    budget = _TILE_BYTES // max(itemsize, 4)
    source, result = (tiles.Runs(axes, t, itemsize) for t in (SOURCE, RESULT))
    # Blocks that run at the same time extend the runs of both tensors further.
    nearest = tiles.nearest_first(axes, (SOURCE, RESULT), everything)

    def tile_for(result_weight: int) -> Tile:
        builder = tiles.TileBuilder(axes, [0] * len(axes), [budget])
        builder.lengthen_runs({result: result_weight * _TILE_BYTES, source: _TILE_BYTES})
        builder.fill(nearest)
        return tuple(builder.tile)

    tile = tile_for(1)
    if result.alignment(tile) % SECTOR_BYTES:  # a partly written sector costs far more than a read
        tile = tile_for(_UNALIGNED_WEIGHT)
    grid = tiles.tiles_along(axes, tile, nearest)
    if len(grid) > 1 and grid[0].length > _RUNNING_BLOCKS >= 16 * grid[1].length:
        grid = (grid[1], grid[0], *grid[2:])  # or neighbours along the short axis would never meet

    orders = [tiles.within(tile, tiles.memory_order(axes, t, everything)) for t in (SOURCE, RESULT)]
    walks = tuple(tiles.walk(elements, THREADS) for elements in orders)
    layout = shared_layout(orders[SOURCE], [walk_access(w, len(axes)) for w in walks], itemsize)
    return Permute(problem, tile, grid, walks, layout)


def permute_seconds(tensor_bytes: int, target: Target) -> float:
    return LAUNCH_SECONDS + 2 * tensor_bytes / (_SHARE_OF_COPY * target.bandwidth)


def permute_step(problem: Permutation, source: str, result: str) -> Step:
    return Step(permute_kernel(problem), (source,), (Buffer(result, problem.size, problem.dtype),))


@lru_cache(maxsize=4096)
def plan_permutation(problem: Permutation) -> Plan:
    if problem.size == 0 or (len(problem.axes) <= 1 and not problem.conjugate):
        return Plan(results=("source",))
    return Plan((permute_step(problem, "source", "result"),))
