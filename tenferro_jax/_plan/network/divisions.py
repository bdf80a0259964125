"""How a contraction in a shared launch is divided among threads.

A small one goes by elements of its result (by_elements.cuh). A larger one goes by warp tiles on
the tensor cores (by_warp_tiles.cuh), if that takes about as long as a launch of its own would. So
does a small one whose threads would have long sums.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from tenferro_jax._plan.contraction.cublas import side_orders
from tenferro_jax._plan.contraction.direct import THREADS, is_small, kept_then_summed
from tenferro_jax._plan.problem import LHS, OUT, RHS, Axis, Contraction, Role, Sides
from tenferro_jax._plan.shapes import ceil_div, round_up
from tenferro_jax._plan.target import SECTOR_BYTES, WARP, Target
from tenferro_jax._scalar import real_dtype

MOST_AXES = 24
TILE_SIDE, WARPS = 16, THREADS // WARP

_MOST_TERMS = 4096  # their offsets are kept in shared memory
_FEW_TERMS = 4
_LEAST_TILED_SIDE = TILE_SIDE // 2  # a narrower tile is mostly padding
_MMA_TERMS, _MMA_ITEMSIZE = 4, 8
_RUN_TERMS = 16  # the longest kRun in by_warp_tiles.cuh


class StepDivision(NamedTuple):
    is_swapped: bool  # the factors change places
    problem: Contraction  # after that
    axes: Sequence[Axis]  # in the kernel's order
    outputs: int  # elements, or warp tiles
    split_k: int  # threads that share an element, or warps that share a tile
    rounds: int = 1  # elements for each thread, or tiles for each warp
    in_warp_tiles: bool = False

    @property
    def blocks(self) -> int:
        workers = WARPS if self.in_warp_tiles else THREADS
        return ceil_div(self.outputs * self.split_k, self.rounds * workers)

    @property
    def terms(self) -> int:
        """That one thread or warp sums in a round."""
        return ceil_div(self.problem.sides.k, self.split_k)

    def coarsened(self, factor: int) -> "StepDivision":
        """With up to `factor` times the work in each block, a power of two."""
        factor = min(factor, 1 << (self.blocks - 1).bit_length())
        split_k = max(1, self.split_k // factor)
        return self._replace(split_k=split_k, rounds=self.rounds * factor * split_k // self.split_k)

    @property
    def real(self) -> np.dtype:
        """The real type of all three tensors."""
        return real_dtype(self.problem.arithmetic.dtypes[OUT])


def division_of(problem: Contraction, target: Target) -> StepDivision | None:
    """None if the contraction needs launches of its own."""
    fits = (
        0 not in problem.sizes
        and problem.sides.k <= _MOST_TERMS
        and problem.elements(OUT) == problem.sizes[OUT]
        and len(problem.axes) <= MOST_AXES
        and max(problem.tensor_bytes) < 1 << 31
        and len(set(map(real_dtype, problem.arithmetic.dtypes))) == 1
    )
    if not fits:
        return None
    if not is_small(problem):
        return _by_warp_tiles(problem, target)
    division = _by_elements(problem, target)
    thread_bytes = division.rounds * division.terms * max(problem.itemsize(OUT), _MMA_ITEMSIZE)
    is_long = thread_bytes > target.tuning.shared_launch.most_thread_bytes
    return (is_long and _by_warp_tiles(problem, target)) or division


def threads_on_a_sum(outputs: int, terms: int, target: Target) -> int:
    return _split_k(outputs, ceil_div(terms, _FEW_TERMS), THREADS, target)


def _split_k(outputs: int, runs: int, workers: int, target: Target) -> int:
    """A step is split into at most one block for each multiprocessor. That leaves room for the
    blocks of the next steps to start, and to work out their addresses meanwhile."""
    split_k, most = 1, min(workers, workers * target.multiprocessors // outputs)
    while 2 * split_k <= most and split_k < runs:
        split_k *= 2
    return split_k


def larger_factor(problem: Contraction) -> int:
    return LHS if problem.tensor_bytes[LHS] >= problem.tensor_bytes[RHS] else RHS


def _by_elements(problem: Contraction, target: Target) -> StepDivision:
    lhs, rhs = problem.arithmetic.components
    problem = problem.swapped() if lhs < rhs else problem
    outputs = problem.elements(OUT)
    return StepDivision(
        lhs < rhs,
        problem,
        kept_then_summed(problem, larger_factor(problem)),
        outputs,
        threads_on_a_sum(outputs, problem.sides.k, target),
        rounds=ceil_div(outputs, target.multiprocessors * THREADS),
    )


def _by_warp_tiles(problem: Contraction, target: Target) -> StepDivision | None:
    model, dtypes = target.tuning.shared_launch, problem.arithmetic.dtypes
    most_bytes = model.most_bytes * target.multiprocessors
    suits = (
        len(set(dtypes)) == 1
        and target.atom_for(real_dtype(dtypes[OUT])).dtype == "float64"
        and min(problem.sides.m, problem.sides.n) >= _LEAST_TILED_SIDE
        and problem.sides.k > 1  # a sum would lose the sign of a zero
        and problem.bytes <= most_bytes
        and not problem.arithmetic.is_eager
    )
    if not suits:
        return None

    # The result's innermost axis must be in N for adjacent threads to store adjacent elements.
    is_swapped = problem.roles[problem.axes_in(Role.BATCH, Role.M, Role.N)[0]] == Role.M
    problem = problem.swapped() if is_swapped else problem
    sides = problem.sides
    tiles = sides.batch * ceil_div(sides.m, TILE_SIDE) * ceil_div(sides.n, TILE_SIDE)
    split_k = _split_k(tiles, ceil_div(sides.k, _RUN_TERMS), WARPS, target)

    orders = {
        tuple(tuple(problem.axes[i] for i in order[role]) for role in (Role.M, Role.N, Role.K))
        for order in side_orders(problem)
    }
    itemsize = problem.itemsize(OUT)
    tile_bytes, m, n, k = min(
        (_tile_bytes(m, n, k, sides, itemsize), m, n, k) for m, n, k in orders
    )
    if tiles * tile_bytes > most_bytes or sides.k > split_k * model.most_terms:
        return None
    batch = [problem.axes[i] for i in problem.axes_in(Role.BATCH)]
    return StepDivision(
        is_swapped, problem, (*m, *n, *batch, *k), tiles, split_k, in_warp_tiles=True
    )


def _tile_bytes(
    m: Sequence[Axis], n: Sequence[Axis], k: Sequence[Axis], sides: Sides, itemsize: int
) -> float:
    """What one warp tile reads from the L2 cache and writes to it, in whole sectors.

    A fragment's loads take their time even where it is padding, or narrower than a double.
    """

    def touched(tensor: int, rows: Sequence[Axis], columns: Sequence[Axis]) -> int:
        offsets = product(_first_offsets(rows, tensor), _first_offsets(columns, tensor))
        return SECTOR_BYTES * len({(i + j) * itemsize // SECTOR_BYTES for i, j in offsets})

    per_term = sum(
        max(touched(tensor, lines, k) / min(sides.k, TILE_SIDE), TILE_SIDE * _MMA_ITEMSIZE)
        for tensor, lines in ((LHS, m), (RHS, n))
    )
    return per_term * round_up(sides.k, _MMA_TERMS) + touched(OUT, m, n)


def _first_offsets(axes: Sequence[Axis], tensor: int) -> list[int]:
    """Along one side of a tile."""
    offsets = [0]
    for extent, strides in axes:
        steps = range(min(extent, ceil_div(TILE_SIDE, len(offsets))))
        offsets = [step * strides[tensor] + offset for step in steps for offset in offsets]
    return offsets[:TILE_SIDE]
