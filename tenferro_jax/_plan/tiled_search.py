"""The tilings worth considering for a contraction."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod

from tenferro_jax._plan import tiles
from tenferro_jax._plan.problem import LHS, OUT, RHS, ROLES_IN, Contraction, Role
from tenferro_jax._plan.target import KIB, Target
from tenferro_jax._plan.tiles import Tile, ceil_div
from tenferro_jax._plan.workers import Division, Engine, Words, divide

_GROUP = {Role.BATCH: 0, Role.ROW: 0, Role.COLUMN: 1, Role.DEPTH: 2}
_MOST_TILE_BYTES = 72 * KIB
_LEAST_TILE_BYTES = 8 * KIB


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    sizes: dict[Role, int]  # the tile's extent in each role
    runs: tuple[int, ...]  # bytes in each tensor's contiguous runs
    blocks: int  # tiles of the result
    slices: int  # tiles of the sum
    division: Division
    stages: int  # slices in shared memory at once
    parts: int  # blocks that share one tile's sum

    def elements(self, tensor: int) -> int:
        return prod(self.sizes[role] for role in ROLES_IN[tensor])

    @cached_property
    def slices_per_block(self) -> int:
        return ceil_div(self.slices, self.parts)

    def shared_bytes(self, stage_bytes: int, out_bytes: int) -> int:
        """The sums are staged in the memory that the operands have left."""
        stages = min(self.stages, self.slices_per_block)
        return max(stages * stage_bytes, self.division.depth.workers * out_bytes)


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
    found = {}
    for budgets in _budgets(problem):
        for run_bytes in (32, 128, 1024) if problem.extents[Role.BATCH] > 1 else (1024,):
            builder = tiles.TileBuilder(problem.axes, groups, budgets)
            builder.lengthen_runs({runs[tensor]: run_bytes for tensor in large})
            builder.fill(filling)
            found[tuple(builder.tile)] = None
    return found


def _engines(problem: Contraction, sizes: dict[Role, int], target: Target) -> list[Engine]:
    fills_a_fragment = sizes[Role.ROW] >= 8 and sizes[Role.COLUMN] >= 4 and sizes[Role.DEPTH] >= 3
    if target.has_tensor_engine and problem.arithmetic.real_dtype.kind == "f" and fills_a_fragment:
        return [Engine.SCALAR, Engine.TENSOR_CORE]
    return [Engine.SCALAR]


def resident_blocks(problem: Contraction, tiling: Tiling, target: Target) -> int:
    """An estimate, made before the padding of the tiles is known."""
    lhs, rhs, out = (tiling.elements(t) * problem.itemsize(t) * 9 // 8 for t in (LHS, RHS, OUT))
    division = tiling.division
    return target.resident_blocks(
        division.threads, tiling.shared_bytes(lhs + rhs, out), division.registers
    )


def tilings(problem: Contraction, target: Target) -> Iterator[Tiling]:
    runs = [tiles.Runs(problem.axes, t, problem.itemsize(t)) for t in (LHS, RHS, OUT)]
    words = Words(*problem.arithmetic.parts, ceil_div(problem.arithmetic.real_dtype.itemsize, 4))
    members = {role: problem.axes_in(role) for role in Role}
    for tile in _tiles(problem, runs):
        sizes = {role: prod(tile[i] for i in axes) for role, axes in members.items()}
        counts = [
            ceil_div(axis.extent, length) for axis, length in zip(problem.axes, tile, strict=True)
        ]
        slices = prod(counts[i] for i in members[Role.DEPTH])
        blocks = prod(counts) // slices
        run_bytes = tuple(tensor.measure(tile)[0] for tensor in runs)
        for engine, threads in product(_engines(problem, sizes, target), (128, 256)):
            division = divide(tuple(sizes.values()), engine, threads, words)
            if division is None:
                continue
            for stages in (2,) if slices <= 2 else (2, 3):
                whole = Tiling(tile, sizes, run_bytes, blocks, slices, division, stages, 1)
                slots = resident_blocks(problem, whole, target) * target.multiprocessors
                if not slots:
                    continue
                yield whole
                parts = min(slots // blocks, slices // 2)
                if parts > 1:
                    yield Tiling(tile, sizes, run_bytes, blocks, slices, division, stages, parts)
