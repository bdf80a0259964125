"""Planning a grouped GEMM."""

from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from tenferro_jax._plan import tables
from tenferro_jax._plan.grouped.jobs import Jobs, Sizes
from tenferro_jax._plan.grouped.tile_shape import TileShape
from tenferro_jax._plan.grouped.tile_table import (
    TERM,
    Shapes,
    Sums,
    count_negated,
    product_tables,
    tiling_of,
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
    is_hurried: bool = False  # the plan may run only a few times, so making it must be quick

    @property
    def k_major(self) -> tuple[bool, bool]:
        return not self.transposed[LHS], self.transposed[RHS]


@dataclass(frozen=True)
class Grouped:
    arithmetic: Arithmetic
    k_major: tuple[bool, bool]
    family: Family
    atom: MmaAtom
    is_signed: bool
    buffers: int
    jobs: int
    tiles: int
    bytes: int
    flops: int

    @property
    def strategy(self) -> str:
        return f"grouped GEMM ({self.atom.unit}, {self.jobs:,} jobs, {self.tiles:,} tiles)"


@cache
def _tiles_for(arithmetic: Arithmetic, target: Target) -> tuple[Family, Shapes, MmaAtom]:
    family, atom = _family(arithmetic, target), target.atom_for(arithmetic.accumulator)
    return family, Shapes.of(family.shapes, arithmetic, target), atom


def _family(arithmetic: Arithmetic, target: Target) -> Family:
    if target.atom_for(arithmetic.accumulator) != FMA:
        return _COMPLEX if max(arithmetic.components) == 2 else _REAL
    largest, *others = _WITHOUT_TENSOR_CORES.shapes
    return Family((replace(largest, n=largest.n // max(arithmetic.components)), *others))


def plan_grouped(problem: GroupedGemm, target: Target) -> Plan:
    steps: list[Step] = []
    constants: list[Constant] = []
    for positions in _by_launch([i for i, size in enumerate(problem.sizes[OUT]) if size]):
        step, own = _launch(problem, target, positions)
        steps.append(step)
        constants += own
    results = tuple(tables.result_name(i) for i in range(len(problem.sizes[OUT])))
    return Plan(tuple(steps), tuple(constants), results)


def _by_launch(positions: list[int]) -> list[list[int]]:
    """Splits a list that is too long for one launch, into enough for XLA to make a CUDA graph.

    Outside a graph every call passes its thousands of buffers again, which takes the host longer
    than small products take the GPU.
    """
    launches = ceil_div(len(positions), _MOST_BUFFERS)
    if launches <= 1:
        return [positions] * launches
    return [part.tolist() for part in np.array_split(positions, max(launches, _FEWEST_CAPTURED))]


def _sums(
    problem: GroupedGemm, jobs: Jobs, first_buffers: tuple[int, ...], is_signed: bool
) -> Sums:
    sides, negated = jobs.sides, jobs.negated
    addresses = tables.address(np.array(first_buffers)[:, None] + jobs.buffers, jobs.offsets)
    if not sides.all() or (addresses[OUT, 1:] < addresses[OUT, :-1]).any():
        order = jobs.by_output()[0]
        order = order[sides[2, order] > 0]
        sides, addresses, negated = sides[:, order], addresses[:, order], negated[order]
    (m, n, k), (lhs, rhs, out), (lhs_inner, rhs_inner) = sides, addresses, problem.k_major
    pitches = {"lhs_pitch": k if lhs_inner else m, "rhs_pitch": k if rhs_inner else n}
    terms = tables.records(TERM, len(k), lhs=lhs, rhs=rhs, k=k, **pitches)
    is_edge = np.ones(len(out) + 1, bool)
    is_edge[1:-1] = out[1:] != out[:-1]
    (edges,) = is_edge.nonzero()
    firsts = edges[:-1]
    if is_signed:
        terms["negated"] = negated
        if len(firsts) < len(terms):
            terms = terms.take((2 * out - negated).argsort(kind="stable"))
    return Sums(out[firsts], m[firsts], n[firsts], firsts, edges[1:] - firsts, terms)


def _gaps(sums: Sums, first_buffer: int, sizes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The addresses and sizes of what lies between the sums."""
    buffers = tables.address(first_buffer + np.arange(len(sizes)), 0)
    starts = np.sort(np.append(buffers, sums.addresses + sums.rows * sums.columns))
    return starts, np.sort(np.append(buffers + sizes, sums.addresses)) - starts


def _launch(
    problem: GroupedGemm, target: Target, positions: list[int]
) -> tuple[Step, list[Constant]]:
    """The step that writes the results at some positions in the list, and its tables."""
    arithmetic, count = problem.arithmetic, len(problem.sizes[OUT])
    jobs = problem.jobs.in_buffers(positions) if count > 1 else problem.jobs

    dtype, name = arithmetic.dtypes[OUT], f"of result{positions[0]}"
    sizes = [[problem.sizes[tensor][i] for i in positions] for tensor in (LHS, RHS, OUT)]
    results = [Buffer(tables.result_name(i), problem.sizes[OUT][i], dtype) for i in positions]
    operands = [f"operand{i}" for i in (*positions, *(count + i for i in positions))]
    reads = tables.padded_list(operands, len(results) + 2)

    family, shapes, atom = _tiles_for(arithmetic, target)
    is_signed = bool(np.count_nonzero(jobs.negated))
    sums = _sums(problem, jobs, (0, len(positions), len(reads)), is_signed)
    tiling = tiling_of(sums, shapes, target, family.blocks_per_sm, problem.is_hurried)
    work = product_tables(sums, shapes, problem.k_major, tiling)
    if is_signed:
        count_negated(work, shapes)
    if sums.rows @ sums.columns < sum(sizes[OUT]):
        work = work.with_fills(*_gaps(sums, len(reads), sizes[OUT]))
    owners = work.owners
    constants = [
        tables.table_constant(f"owners {name}", owners),
        tables.table_constant(f"regions {name}", work.regions),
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
        atom,
        is_signed,
        buffers=len(reads) + len(writes),
        jobs=len(jobs),
        tiles=len(owners),
        bytes=sum(
            passes[t] * sum(sizes[t]) * arithmetic.dtypes[t].itemsize for t in (LHS, RHS, OUT)
        ),
        flops=2 * prod(arithmetic.components) * int(jobs.sides[0] * jobs.sides[1] @ jobs.sides[2]),
    )
    alpha, beta, into = (f"operand{2 * count + i}" for i in range(3))
    scaling = alpha if arithmetic.scales else None, beta if arithmetic.accumulates else None
    reads = (*(table.name for table in constants), *scaling, *reads)
    return Step(kernel, reads, writes, into if arithmetic.accumulates else None), constants
