"""Planning a grouped GEMM."""

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Self

import numpy as np

from tenferro_jax._plan import tables
from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.grouped.jobs import Jobs, Sizes
from tenferro_jax._plan.grouped.tile_shape import TileShape
from tenferro_jax._plan.grouped.tile_table import (
    TERM,
    TILE,
    Sums,
    best_tiling,
    fill_tiles,
    plain_tiling,
    product_tables,
)
from tenferro_jax._plan.mma import FMA, MmaAtom
from tenferro_jax._plan.problem import LHS, OUT, RHS, Arithmetic
from tenferro_jax._plan.shapes import ceil_div
from tenferro_jax._plan.steps import Buffer, Constant, Plan, Step
from tenferro_jax._plan.target import Target

_MOST_BUFFERS = (tables.LIST_LENGTHS[-1] - 2) // 3  # of each tensor, in one launch
_FEWEST_CAPTURED = 5  # calls in a row, for XLA to make a CUDA graph of them


class Family(NamedTuple):
    """The tile shapes of one kernel. They have the same number of threads."""

    shapes: tuple[TileShape, ...]
    blocks_per_sm: int = 2


_REAL = Family(
    (
        TileShape(128, 64, 16, (2, 2)),
        TileShape(64, 64, 16, (2, 2)),
        TileShape(256, 16, 8, (4, 1)),
        TileShape(16, 256, 8, (1, 4)),
        TileShape(32, 32, 16, (2, 2), 8),
    )
)
_COMPLEX = Family(
    (
        TileShape(64, 64, 8, (2, 2)),
        TileShape(128, 16, 8, (4, 1)),
        TileShape(16, 128, 8, (1, 4)),
        TileShape(32, 32, 8, (2, 2), 6),
    )
)
_WITHOUT_TENSOR_CORES = Family(
    (
        TileShape(64, 64, 8, (2, 2), 2),
        TileShape(64, 16, 8, (4, 1), 2),
        TileShape(16, 64, 8, (1, 4), 2),
        TileShape(16, 16, 8, (2, 2), 2),
    )
)


@dataclass(frozen=True)
class GroupedGemm:
    """Operands are named by their position: those of lhs, of rhs, then alpha, beta and into."""

    jobs: Jobs
    sizes: Sizes
    transposed: tuple[bool, bool]  # whether an operand's blocks are stored as their transposes
    arithmetic: Arithmetic
    negligible_seconds: float = 0  # a plain tiling that takes less ends the search

    @property
    def k_major(self) -> tuple[bool, bool]:
        return not self.transposed[LHS], self.transposed[RHS]


@dataclass(frozen=True)
class Grouped:
    arithmetic: Arithmetic
    k_major: tuple[bool, bool]
    family: Family
    atom: MmaAtom
    buffers: int
    jobs: int
    tiles: int
    bytes: int
    flops: int

    @property
    def strategy(self) -> str:
        return f"grouped GEMM ({self.atom.unit}, {self.jobs:,} jobs, {self.tiles:,} tiles)"

    def padded(self, table_bytes: int, target: Target) -> Self:
        """A tile that is all zeros has no rows, so its block does nothing."""
        return replace(self, jobs=0, tiles=table_bytes // TILE.itemsize, bytes=0, flops=0)

    @property
    def siblings(self) -> list[Self]:
        return [replace(self, k_major=(a, b)) for a in (False, True) for b in (False, True)]


def _family(arithmetic: Arithmetic, target: Target) -> Family:
    if target.atom_for(arithmetic.accumulator) != FMA:
        return _COMPLEX if max(arithmetic.components) == 2 else _REAL
    largest, *others = _WITHOUT_TENSOR_CORES.shapes
    return Family((replace(largest, n=largest.n // max(arithmetic.components)), *others))


@planned
def plan_grouped(problem: GroupedGemm, target: Target) -> Plan:
    steps: list[Step] = []
    constants: list[Constant] = []
    for positions in _by_launch(np.flatnonzero(problem.sizes[OUT])):
        step, own = _launch(problem, target, positions)
        steps.append(step)
        constants += own
    results = tuple(tables.result_name(i) for i in range(len(problem.sizes[OUT])))
    return Plan(tuple(steps), tuple(constants), results)


def _by_launch(positions: np.ndarray) -> list[np.ndarray]:
    """Splits a list that is too long for one launch, into enough for XLA to make a CUDA graph.

    Outside a graph every call passes its thousands of buffers again, which takes the host longer
    than small products take the GPU.
    """
    launches = ceil_div(len(positions), _MOST_BUFFERS)
    parts = np.array_split(positions, max(launches, _FEWEST_CAPTURED) if launches > 1 else 1)
    return [part for part in parts if len(part)]


def _sums(problem: GroupedGemm, jobs: Jobs, first_buffers: tuple[int, ...]) -> Sums:
    order, is_first = jobs.by_output()
    m, n, k = jobs.sides[:, order]
    lhs, rhs, out = tables.address(np.add.outer(first_buffers, jobs.buffers), jobs.offsets)[
        :, order
    ]
    lhs_inner, rhs_inner = problem.k_major
    pitches = {"lhs_pitch": k if lhs_inner else m, "rhs_pitch": k if rhs_inner else n}
    counts = np.diff(np.flatnonzero(is_first), append=len(order))
    terms = tables.records(TERM, lhs=lhs, rhs=rhs, k=k, **pitches)
    return Sums(out[is_first], m[is_first], n[is_first], counts, terms)


def _unwritten(sums: Sums, first_buffer: int, sizes: list[int]) -> np.ndarray:
    """Tiles for the gaps between the sums."""
    buffers = tables.address(first_buffer + np.arange(len(sizes)), 0)
    starts = np.sort(np.append(buffers, sums.addresses + sums.rows * sums.columns))
    return fill_tiles(starts, np.sort(np.append(buffers + sizes, sums.addresses)) - starts)


def _launch(
    problem: GroupedGemm, target: Target, positions: np.ndarray
) -> tuple[Step, list[Constant]]:
    """The step that writes the results at some positions in the list, and its tables."""
    arithmetic, count = problem.arithmetic, len(problem.sizes[OUT])
    jobs = Jobs(problem.jobs.values[problem.jobs.sides[2] > 0])
    jobs = jobs.in_buffers(positions) if count > 1 else jobs

    dtype, name = arithmetic.dtypes[OUT], f"of result{positions[0]}"
    sizes = [[problem.sizes[tensor][i] for i in positions] for tensor in (LHS, RHS, OUT)]
    results = [Buffer(tables.result_name(i), problem.sizes[OUT][i], dtype) for i in positions]
    operands = [f"operand{i}" for i in (*positions, *(count + positions))]
    reads = tables.padded_list(operands, len(results) + 2)

    family = _family(arithmetic, target)
    sums = _sums(problem, jobs, (0, len(positions), len(reads)))
    tiling = plain_tiling(sums, family.shapes, arithmetic, target, problem.negligible_seconds)
    tiling = tiling or best_tiling(sums, family.shapes, arithmetic, target, family.blocks_per_sm)
    work = product_tables(sums, family.shapes, problem.k_major, tiling)
    tiles = np.concatenate([work.tiles, _unwritten(sums, len(reads), sizes[OUT])], dtype=TILE)
    constants = [
        tables.table_constant(f"tiles {name}", tiles),
        tables.table_constant(f"terms {name}", work.terms),
    ]
    writes = (
        *results,
        Buffer(f"partials {name}", max(work.scratch, 1), dtype),
        Buffer(f"arrivals {name}", max(work.counters, 1), np.dtype("uint32"), work.counters > 0),
    )

    passes = 1, 1, 1 + arithmetic.accumulates
    kernel = Grouped(
        arithmetic,
        problem.k_major,
        family,
        target.atom_for(arithmetic.accumulator),
        buffers=len(reads) + len(writes),
        jobs=len(jobs),
        tiles=len(tiles),
        bytes=sum(
            passes[t] * sum(sizes[t]) * arithmetic.dtypes[t].itemsize for t in (LHS, RHS, OUT)
        ),
        flops=2 * prod(arithmetic.components) * int(jobs.sides.prod(axis=0).sum()),
    )
    alpha, beta, into = (f"operand{2 * count + i}" for i in range(3))
    scaling = alpha if arithmetic.scales else None, beta if arithmetic.accumulates else None
    reads = (*(table.name for table in constants), *scaling, *reads)
    return Step(kernel, reads, writes, into if arithmetic.accumulates else None), constants
