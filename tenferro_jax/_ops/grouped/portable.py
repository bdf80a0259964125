"""The grouped GEMM and the grouped copy in plain JAX, for every platform but CUDA.

With flat buffers their programs do not grow with the number of blocks: tables say what to gather
and where to put it.
"""

import itertools
from collections.abc import Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tenferro_jax._ops.contraction.portable import product
from tenferro_jax._ops.core import portable
from tenferro_jax._ops.core.primitive import varying_alike
from tenferro_jax._plan.grouped.gemm import GroupedGemm
from tenferro_jax._plan.grouped.jobs import Jobs
from tenferro_jax._plan.grouped.moves import BlockCopy
from tenferro_jax._plan.problem import LHS, OUT, RESULT, RHS, SOURCE
from tenferro_jax._plan.shapes import ceil_div
from tenferro_jax._plan.tables import expand, starts_of

# Jobs are cut into equal pieces. They form eight classes, by which of their sides are short.
_SHORT_SIDE, _LONGEST_PIECE = 12, 64
_ELEMENTS_AT_ONCE = 1 << 18


def _joined(buffers: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate([x.reshape(-1) for x in buffers])


def _split(flat: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    return list(lax.split(flat, sizes))


def _index_type(sizes: Sequence[Sequence[int]]) -> type:
    return np.int32 if max(map(sum, sizes)) < 2**31 - 1 else np.int64


def grouped_products(
    problem: GroupedGemm, lhs: Sequence[jax.Array], rhs: Sequence[jax.Array]
) -> list[jax.Array]:
    """The results in any shape, before any scaling."""
    jobs, arithmetic = problem.jobs, problem.arithmetic
    if _is_list_of_matrices(problem):
        return _one_by_one(problem, lhs, rhs)
    offsets = jobs.offsets + np.stack([starts_of(sizes)[jobs.buffers] for sizes in problem.sizes])
    operands = [
        _joined(buffers).conj() if conj else _joined(buffers)
        for buffers, conj in zip((lhs, rhs), arithmetic.conjugate, strict=True)
    ]
    result = jnp.zeros(sum(problem.sizes[OUT]), arithmetic.dtypes[OUT])
    is_long = _with_longest_k_of_their_sums(jobs).T > _SHORT_SIDE
    for kind in itertools.product((False, True), repeat=3):
        chosen = np.equal(is_long, kind).all(axis=1) & jobs.sides.all(axis=0)
        if chosen.any():
            piece, table = _pieces(jobs.sides[:, chosen], offsets[:, chosen], jobs.negated[chosen])
            table = table.astype(_index_type(problem.sizes))
            result = _add_pieces(problem, piece, table, operands, result)
    return _split(result, problem.sizes[OUT])


def scaled_sums(
    sums: jax.Array, jobs: Jobs, shape: tuple[int, ...], alpha: jax.Array, *beta_into: jax.Array
) -> jax.Array:
    """For a single result of `shape`, or a stack. No alpha changes what no job adds to."""
    has_terms = jobs.sides.all(axis=0)
    starts, sizes = jobs.offsets[OUT, has_terms], jobs.block_sizes[OUT, has_terms]
    starts, ends = lax.optimization_barrier((starts, starts + sizes))  # or XLA would fold the mask
    edges = jnp.zeros(prod(shape) + 1, np.int32).at[starts].add(1).at[ends].add(-1)
    is_summed = (jnp.cumsum(edges[:-1]) > 0).reshape(shape)
    result = jnp.where(is_summed, portable.scale(alpha, sums), sums)
    return portable.accumulate(result, *beta_into) if beta_into else result


def _with_longest_k_of_their_sums(jobs: Jobs) -> np.ndarray:
    """The sides by which jobs are classed. Jobs that add up get one class, to keep their order."""
    sides, (order, is_first) = jobs.sides.copy(), jobs.by_output()
    longest = np.maximum.reduceat(sides[2, order], np.flatnonzero(is_first))
    sides[2, order] = longest[np.cumsum(is_first) - 1]
    return sides


def _is_list_of_matrices(problem: GroupedGemm) -> bool:
    jobs = problem.jobs
    return (
        np.array_equal(jobs.buffers, np.arange(len(problem.sizes[OUT])))
        and np.array_equal(jobs.block_sizes, problem.sizes)
        and not any(problem.arithmetic.conjugate)
        and not jobs.negated.any()
    )


def _one_by_one(
    problem: GroupedGemm, lhs: Sequence[jax.Array], rhs: Sequence[jax.Array]
) -> list[jax.Array]:
    """On the CPU, XLA compiles nothing for a product, but a kernel for each piece of a split."""
    arithmetic, results = problem.arithmetic, []
    labels = [
        x[::-1] if flipped else x
        for x, flipped in zip(((0, 2), (2, 1)), problem.transposed, strict=True)
    ]
    for sides, *blocks in zip(problem.jobs.sides.T.tolist(), lhs, rhs, strict=True):
        a, b = (x.reshape([sides[i] for i in at]) for x, at in zip(blocks, labels, strict=True))
        result = product(a, b, (*labels, (0, 1)), arithmetic.accumulator)
        results.append(portable.cast(result, arithmetic.dtypes[OUT]))
    return results


def _pieces(
    sides: np.ndarray, offsets: np.ndarray, negated: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The m, n and k of all pieces; and each one's job, start and sign, grouped by scan step."""
    longest = sides.max(axis=1)
    piece = ceil_div(longest, ceil_div(longest, _LONGEST_PIECE))
    counts = ceil_div(sides, piece[:, None])
    job, place = expand(counts.prod(axis=0))
    corner = np.empty((3, len(job)), np.int64)
    for side in (2, 1, 0):
        place, corner[side] = np.divmod(place, counts[side, job])
    table = np.vstack([sides[:, job], offsets[:, job], corner * piece[:, None], negated[job]]).T
    steps = ceil_div(len(job) * int(piece @ np.roll(piece, 1)), _ELEMENTS_AT_ONCE)
    return piece, np.pad(table, ((0, -len(job) % steps), (0, 0))).reshape(steps, -1, 10)


def _add_pieces(
    problem: GroupedGemm,
    piece: np.ndarray,
    table: np.ndarray,
    operands: Sequence[jax.Array],
    result: jax.Array,
) -> jax.Array:
    def step(result: jax.Array, rows: Any) -> tuple[jax.Array, None]:
        sides, offsets, corner = rows.T[:9].reshape(3, 3, -1, 1, 1)

        def indices(tensor: int, down: int, across: int, transposed: bool = False) -> jax.Array:
            """Those beyond the block's edge are beyond the buffer's."""
            i = corner[down] + np.arange(piece[down], dtype=table.dtype)[None, :, None]
            j = corner[across] + np.arange(piece[across], dtype=table.dtype)[None, None]
            place = j * sides[down] + i if transposed else i * sides[across] + j
            inside = (i < sides[down]) & (j < sides[across])
            return jnp.where(inside, offsets[tensor] + place, sum(problem.sizes[tensor]))

        a, b = (
            operands[t].at[indices(t, *axes, problem.transposed[t])].get(mode="fill", fill_value=0)
            for t, axes in ((LHS, (0, 2)), (RHS, (2, 1)))
        )
        labels, real = ((0, 1, 3), (0, 3, 2), (0, 1, 2)), problem.arithmetic.accumulator
        sums = product(a, b, labels, real)
        sums = portable.cast(sums, result.dtype)
        if table[..., 9].any():
            sums = jnp.where(rows[:, 9, None, None] > 0, -sums, sums)
        return result.at[indices(OUT, 0, 1)].add(sums, mode="drop"), None

    return lax.scan(step, varying_alike([result, *operands])[0], table)[0]


def moved_blocks(problem: BlockCopy, sources: Sequence[jax.Array]) -> list[jax.Array]:
    """The flat results."""
    moves, sizes, dtype = problem
    source, axes, counts = _joined(sources), moves.merged_axes(), moves.counts
    offsets = [moves.offsets[t] + starts_of(sizes[t])[moves.buffers[t]] for t in (SOURCE, RESULT)]
    total, coefficients = sum(sizes[RESULT]), moves.coefficients
    keeps_order = ((axes[:, 1] == axes[:, 2]) | (axes[:, 0] == 1)).all() and coefficients is None
    if keeps_order and source.size == counts.sum() == total and np.array_equal(*offsets):
        return _split(source, sizes[RESULT])
    result = jnp.zeros(total, dtype)
    if len(moves):
        tables = starts_of(counts), np.transpose(offsets), np.moveaxis(axes, -1, 0)
        # Without the barrier XLA would work out every index while compiling.
        held = lax.optimization_barrier([x.astype(_index_type(sizes)) for x in tables])
        move, places = _element_places(int(counts.sum()), *held)
        values, destinations = source[places[:, SOURCE]], result.at[places[:, RESULT]]
        if coefficients is not None:
            values = portable.scale(jnp.asarray(coefficients, dtype)[move], values)
        result = (
            destinations.add(values)
            if moves.adds
            else destinations.set(values, unique_indices=True)
        )
    return _split(result, sizes[RESULT])


def _element_places(
    count: int, starts: jax.Array, offsets: jax.Array, axes: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For each element that moves: its move, and its offsets in the source and in the result."""
    move = jnp.zeros(count, starts.dtype).at[starts[1:]].set(1).cumsum(dtype=starts.dtype)
    index, places = jnp.arange(count, dtype=starts.dtype) - starts[move], offsets[move]
    for axis in range(axes.shape[1]):
        extent = axes[move, axis, 0]
        places += lax.rem(index, extent)[:, None] * axes[move, axis, 1:]
        index = lax.div(index, extent)
    return move, places
