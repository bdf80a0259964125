"""Working a tiling out into everything that the tiled kernel needs to know."""

from dataclasses import dataclass

import numpy as np

from tenferro_jax._plan import banks, tiles
from tenferro_jax._plan.banks import Access, Layout
from tenferro_jax._plan.problem import LHS, OUT, RHS, ROLES_IN, Contraction, Role
from tenferro_jax._plan.target import Target
from tenferro_jax._plan.tiled_search import Tiling, large_tensors
from tenferro_jax._plan.tiles import Counter, Walk, round_up
from tenferro_jax._plan.workers import Division, Engine


@dataclass(frozen=True)
class Tiled:
    problem: Contraction
    tiling: Tiling
    grid: Counter  # over the tiles of the result
    slices: Counter  # over the tiles of the sum
    sides: dict[Role, Counter]  # over one tile, as a batch of matrices
    walks: tuple[Walk, ...]
    layouts: tuple[Layout, ...]
    target: Target

    @property
    def strategy(self) -> str:
        tiling = self.tiling
        engine = "tensor cores" if tiling.division.engine is Engine.TENSOR_CORE else "scalar"
        split = f", sum split {tiling.parts} ways" if tiling.parts > 1 else ""
        return f"tiled contraction ({'x'.join(map(str, tiling.sizes))}, {engine}{split})"

    @property
    def bytes(self) -> int:
        return self.problem.bytes + (self.tiling.parts - 1) * self.problem.tensor_bytes[OUT]

    @property
    def flops(self) -> int:
        return self.problem.flops

    @property
    def copy_bytes(self) -> list[int]:
        """The shared memory that each tensor's tile takes."""
        return [round_up(x.size * self.problem.itemsize(t), 16) for t, x in enumerate(self.layouts)]

    @property
    def resident_blocks(self) -> int:
        return self.tiling.fitting_blocks(self.target, self.copy_bytes)


def _first_positions(division: Division, tensor: int) -> dict[Role, np.ndarray]:
    """Where each thread starts in a tensor's tile; mirrors Product in tiled.cuh."""
    engine = division.engine
    worker, lane = np.divmod(np.arange(banks.SAMPLED_THREADS), engine.lanes)
    side_lane, depth_lane = np.divmod(lane, engine.depth_lanes)
    positions = {}
    for role, share, offset in (
        (Role.ROW, division.rows, side_lane),
        (Role.COLUMN, division.columns, 2 * depth_lane if tensor == OUT else side_lane),
        (Role.BATCH, division.batch, 0),
        (Role.DEPTH, division.depth, depth_lane),
    ):
        worker, index = np.divmod(worker, share.workers)
        positions[role] = np.minimum(index * share.lanes + offset, share.size - 1)
    return positions


def _register_access(
    division: Division, sides: dict[Role, Counter], tensor: int, rank: int
) -> Access:
    positions = _first_positions(division, tensor)
    coordinates = [banks.coordinates(sides[r], positions[r], rank) for r in ROLES_IN[tensor]]
    rereads = {LHS: division.columns.workers, RHS: division.rows.workers, OUT: 1}[tensor]
    return Access(np.sum(coordinates, axis=0), min(rereads, 4))


def tiled_kernel(problem: Contraction, tiling: Tiling, target: Target) -> Tiled:
    axes, tile, division = problem.axes, tiling.tile, tiling.division
    rank = len(axes)
    sides = {
        role: tiles.within(
            tile,
            tiles.memory_order(axes, OUT if role is Role.COLUMN else LHS, problem.axes_in(role)),
        )
        for role in Role
    }
    walks, layouts = [], []
    for tensor, roles in ROLES_IN.items():
        elements = tiles.within(tile, tiles.memory_order(axes, tensor, problem.axes_in(*roles)))
        walks.append(tiles.walk(elements, division.threads))
        accesses = (
            banks.walk_access(walks[-1], rank),
            _register_access(division, sides, tensor, rank),
        )
        layouts.append(banks.shared_layout(elements, accesses, problem.itemsize(tensor)))

    # Blocks that read the same tile of a large operand run together, and share it in the cache.
    large = large_tensors(problem)
    sharing = [(Role.ROW,), (Role.BATCH,)] if RHS in large else [(Role.BATCH, Role.ROW)]
    order = [
        axis
        for roles in [(Role.COLUMN,), *sharing]
        for axis in tiles.nearest_first(axes, large, problem.axes_in(*roles))
    ]
    grid = tiles.tiles_along(axes, tile, order)
    slices = tiles.tiles_along(
        axes, tile, tiles.nearest_first(axes, large, problem.axes_in(Role.DEPTH))
    )
    return Tiled(problem, tiling, grid, slices, sides, tuple(walks), tuple(layouts), target)
