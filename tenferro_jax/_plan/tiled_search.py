"""The tilings worth considering for a contraction."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from tenferro_jax._plan import tiles
from tenferro_jax._plan.problem import LHS, OUT, RHS, ROLES_IN, Contraction, Role
from tenferro_jax._plan.target import KIB, Target
from tenferro_jax._plan.tiles import Tile, ceil_div
from tenferro_jax._plan.workers import Division, Engine, Words, divide

_GROUP = {Role.BATCH: 0, Role.ROW: 0, Role.COLUMN: 1, Role.DEPTH: 2}
_MOST_TILE_BYTES = 72 * KIB
_LEAST_TILE_BYTES = 8 * KIB
_PIPELINE_REGISTERS = 24  # addresses that stay alive from one slice to the next


class Tiling(NamedTuple):
    tile: Tile
    sizes: tuple[int, ...]  # the tile's extent in each role
    # For each tensor:
    elements: tuple[int, ...]  # in its tile
    runs: tuple[int, ...]  # bytes in a contiguous run
    alignments: tuple[int, ...]  # bytes of which the start of every run is a multiple
    ragged_axes: tuple[int, ...]  # axes that the tile does not divide
    blocks: int  # tiles of the result
    slices: int  # tiles of the sum
    division: Division
    stages: int  # slices in shared memory at once
    parts: int = 1  # blocks that share one tile's sum
    resident_blocks: int = 0  # an estimate, made before the padding of the tiles is known

    @property
    def slices_per_block(self) -> int:
        return ceil_div(self.slices, self.parts)

    def shared_bytes(self, lhs: int, rhs: int, out: int) -> int:
        """From the bytes in each tile. The sums are staged where the operands have been."""
        stages = min(self.stages, self.slices_per_block)
        return max(stages * (lhs + rhs), self.division.depth.workers * out)

    def fitting_blocks(self, target: Target, tile_bytes: Sequence[int]) -> int:
        registers = self.division.registers + _PIPELINE_REGISTERS * (self.slices > 1)
        return target.resident_blocks(
            self.division.threads, self.shared_bytes(*tile_bytes), registers
        )


def large_tensors(problem: Contraction) -> list[int]:
    """The tensors whose traffic matters; the others stay in the cache."""
    sizes = problem.tensor_bytes
    return [tensor for tensor in (OUT, LHS, RHS) if 16 * sizes[tensor] >= max(sizes)]


def _budgets(problem: Contraction) -> Iterator[tuple[int, int, int]]:
    """Elements of a tile on the batch and row axes together, the column and the depth axes."""
    batch, m, n, k = (problem.extents[role] for role in Role)
    lhs, rhs, out = map(problem.itemsize, (LHS, RHS, OUT))
    columns = {min(n, 32), min(n, 64), min(n, 128)}
    depths = {k} if k <= 8 else {min(k, 1 << shift) for shift in range(4, 13)}
    heights = {min(batch * m, 1 << shift) for shift in range(3, 14)}
    budgets = {}
    for budget in product(sorted(heights), sorted(columns), sorted(depths)):
        height, width, depth = budget
        stage = depth * (height * lhs + ceil_div(height, m) * width * rhs)
        footprint = max(stage * (1 if depth == k else 2), height * width * out)
        # A long sum is sliced finely unless the result's tile is small.
        if footprint <= _MOST_TILE_BYTES and (depth in (k, 16, 32) or height * width <= 2048):
            budgets[budget] = footprint
    least = min(_LEAST_TILE_BYTES, max(budgets.values()))
    return (budget for budget, footprint in budgets.items() if footprint >= least)


def _tiles(problem: Contraction, runs: list[tiles.Runs]) -> dict[Tile, None]:
    large = large_tensors(problem)
    groups = [_GROUP[role] for role in problem.roles]
    # Batch axes come last, since no data is reused along them.
    filling = [
        *tiles.nearest_first(
            problem.axes, large, problem.axes_in(Role.ROW, Role.COLUMN, Role.DEPTH)
        ),
        *tiles.nearest_first(problem.axes, large, problem.axes_in(Role.BATCH)),
    ]
    wishes = [
        {runs[tensor]: run_bytes for tensor in large}
        for run_bytes in ((32, 128, 1024) if problem.extents[Role.BATCH] > 1 else (1024,))
    ]
    if len({tensor.innermost for tensor in wishes[0]}) > 1 and OUT in large:
        # The tensors compete for the tile, and a partly written sector costs the most.
        wishes += [{**wishes[-1], runs[OUT]: run_bytes} for run_bytes in (4 * KIB, 32 * KIB)]
    if large == [OUT]:  # both operands are read over and over, so whole sectors matter
        wishes.append({runs[LHS]: 128, runs[RHS]: 128, runs[OUT]: 512})
    found: dict[Tile, None] = {}
    for budgets, wish in product(_budgets(problem), wishes):
        builder = tiles.TileBuilder(problem.axes, groups, budgets)
        builder.lengthen_runs(wish)
        builder.fill(filling)
        found[tuple(builder.tile)] = None
    return found


def _engines(problem: Contraction, sizes: Sequence[int], target: Target) -> list[Engine]:
    _, rows, columns, depth = sizes
    if not (target.has_tensor_engine and problem.arithmetic.real_dtype.kind == "f"):
        return [Engine.SCALAR]
    if min(rows, columns) >= 16 and depth >= 8:
        return [Engine.TENSOR_CORE]
    return list(Engine) if rows >= 8 and columns >= 4 and depth >= 3 else [Engine.SCALAR]


def tilings(problem: Contraction, target: Target) -> Iterator[Tiling]:
    runs = [tiles.Runs(problem.axes, t, problem.itemsize(t)) for t in (LHS, RHS, OUT)]
    words = Words(*problem.arithmetic.parts, ceil_div(problem.arithmetic.real_dtype.itemsize, 4))
    by_role = [problem.axes_in(role) for role in Role]
    by_tensor = [problem.axes_in(*roles) for roles in ROLES_IN.values()]
    extents = [axis.extent for axis in problem.axes]
    for tile in _tiles(problem, runs):
        batch, rows, columns, depth = (prod(tile[i] for i in axes) for axes in by_role)
        sizes = batch, rows, columns, depth
        elements = tuple(prod(tile[i] for i in axes) for axes in by_tensor)
        counts = list(map(ceil_div, extents, tile))
        slices = prod(counts[i] for i in by_role[-1])
        blocks = prod(counts) // slices
        run_bytes = tuple(tensor.measure(tile)[0] for tensor in runs)
        alignments = tuple(tensor.alignment(tile) for tensor in runs)
        ragged = tuple(sum(extents[i] % tile[i] != 0 for i in axes) for axes in by_tensor)
        padded_bytes = [count * problem.itemsize(t) * 9 // 8 for t, count in enumerate(elements)]

        for engine, threads in product(_engines(problem, sizes, target), (128, 256)):
            division = divide(sizes, engine, threads, words)
            if division is None:
                continue
            for stages in (2,) if slices <= 2 else (2, 3):
                tiling = Tiling(
                    tile,
                    sizes,
                    elements,
                    run_bytes,
                    alignments,
                    ragged,
                    blocks,
                    slices,
                    division,
                    stages,
                )
                resident = tiling.fitting_blocks(target, padded_bytes)
                splits = {1, max(1, min(resident * target.multiprocessors // blocks, slices // 2))}
                for parts in sorted(splits) if resident else ():
                    yield tiling._replace(parts=parts, resident_blocks=resident)
