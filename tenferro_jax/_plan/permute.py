"""Planning a permutation."""

from dataclasses import dataclass
from functools import lru_cache

from tenferro_jax._plan import tiles
from tenferro_jax._plan.banks import Layout, shared_layout, walk_access
from tenferro_jax._plan.problem import RESULT, SOURCE, Permutation
from tenferro_jax._plan.steps import LAUNCH_SECONDS, Buffer, Plan, Step
from tenferro_jax._plan.target import KIB, Target
from tenferro_jax._plan.tiles import Counter, Tile, Walk

THREADS = 512

_TILE_BYTES = 32 * KIB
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
    builder = tiles.TileBuilder(axes, [0] * len(axes), [budget])
    # On a tie the result's runs grow first: a partly written sector costs more than a partly read.
    builder.lengthen_runs({tiles.Runs(axes, t, itemsize): _TILE_BYTES for t in (RESULT, SOURCE)})
    # Blocks that run at the same time then extend the runs of both tensors, too.
    nearest = tiles.nearest_first(axes, (SOURCE, RESULT), everything)
    builder.fill(nearest)
    tile = tuple(builder.tile)

    orders = [tiles.within(tile, tiles.memory_order(axes, t, everything)) for t in (SOURCE, RESULT)]
    walks = tuple(tiles.walk(elements, THREADS) for elements in orders)
    layout = shared_layout(orders[SOURCE], [walk_access(w, len(axes)) for w in walks], itemsize)
    return Permute(problem, tile, tiles.tiles_along(axes, tile, nearest), walks, layout)


def permute_seconds(tensor_bytes: int, target: Target) -> float:
    return LAUNCH_SECONDS + 2 * tensor_bytes / (_SHARE_OF_COPY * target.bandwidth)


def permute_step(problem: Permutation, source: str, result: str) -> Step:
    return Step(permute_kernel(problem), (source,), (Buffer(result, problem.size, problem.dtype),))


@lru_cache(maxsize=4096)
def plan_permutation(problem: Permutation) -> Plan:
    if problem.size == 0 or (len(problem.axes) <= 1 and not problem.conjugate):
        return Plan(results=("source",))
    return Plan((permute_step(problem, "source", "result"),))
