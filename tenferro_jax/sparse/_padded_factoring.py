"""Decomposing a block-diagonal matrix eagerly on a GPU.

One call decomposes all sectors. The host then reads the values, which is the only wait, and
decides which vectors are kept and what multiplies them.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from operator import mul

import jax
import numpy as np

from tenferro_jax._ops.core.padded import (
    PaddedBuffer,
    PaddedCall,
    fetched,
    kept_on_device,
    padded,
    padded_map,
)
from tenferro_jax._ops.grouped.padded import padded_move
from tenferro_jax._ops.linalg.conventions import by_magnitude, norm_in_steps, standard_promotion
from tenferro_jax._ops.linalg.primitive import decompose_p
from tenferro_jax._ops.linalg.split import Options
from tenferro_jax._ops.linalg.truncation import Tolerances
from tenferro_jax._plan.capacity import capacity
from tenferro_jax._plan.grouped.moves import Moves
from tenferro_jax._plan.linalg.grouped import grouped_seconds, plan_group
from tenferro_jax._plan.linalg.problem import Kind, Stack
from tenferro_jax._plan.steps import Buffer
from tenferro_jax._plan.tables import Table, result_name, starts_of
from tenferro_jax._runtime.device import current_target
from tenferro_jax.sparse._buffers import AnyArray, conjugate
from tenferro_jax.sparse._factoring import PackedFactors, kept_counts, truncate_sectors
from tenferro_jax.sparse._structure import row_major_strides

# Past this, compiling a program that gives the largest sectors to cuSOLVER pays in a few calls.
_MOST_SECONDS = 0.5


def factor_padded(
    matrix: PaddedBuffer,
    shapes: np.ndarray,
    caps: Sequence[int],
    options: Options,
    tolerances: Tolerances,
) -> PackedFactors | None:
    """`shapes` has a row for each sector. None if they do not suit our grouped kernels."""
    method, (rows, columns), sides = options.method, shapes.T, shapes.min(axis=1)
    kind: Kind = "qr" if method == "lq" else method
    given = shapes[:, ::-1] if method == "lq" else shapes
    if (decompose := _decomposing(kind, Table(given), matrix.dtype)) is None:
        return None
    if kind == "qr":
        q, r = decompose(_adjoint(matrix, rows, columns) if method == "lq" else matrix)
        r = padded_map(_normalised, r) if options.normalize else r
        if method == "lq":
            q, r = _adjoint(r, sides, rows), _adjoint(q, columns, sides)
        return PackedFactors.untruncated(q, r, sides.tolist())

    if kind == "svd":
        u, s, vh = decompose(matrix)
        cut = _truncate_values(_spectra(s, sides), caps, options, tolerances)
        kept = np.array(cut.sizes)
        left = _gathered(u, (rows, kept), (sides, 1), starts_of(rows * sides))
        right = _gathered(vh, (kept, columns), (columns, 1), starts_of(sides * columns))
    else:
        w, v = decompose(matrix)
        positions: list[AnyArray] = [np.arange(side)[None] for side in sides]
        pairs = list(map(by_magnitude, _spectra(w, sides), positions))
        cut = _truncate_values([values for values, _ in pairs], caps, options, tolerances)
        kept = np.array(cut.sizes)
        # A box for each kept column of v, which becomes a row.
        chosen = np.concatenate([order[0, :n] for (_, order), n in zip(pairs, kept, strict=True)])
        lengths, starts = np.repeat([rows, starts_of(rows**2)], kept, axis=1)
        right = padded_map(conjugate, _gathered(v, [lengths], [lengths], starts + chosen))
        left = _adjoint(right, kept, rows)
    if options.powers[0].exponent:
        weights = _gathered(padded(cut.left), (rows, kept), (0, 1), starts_of(kept))
        left = padded_map(_scaled, left, weights)
    if options.powers[1].exponent:
        weights = _gathered(padded(cut.right), (kept, columns), (1, 0), starts_of(kept))
        right = padded_map(_scaled, right, weights)
    return cut._replace(left=left, right=right)


def _spectra(values: PaddedBuffer, sides: np.ndarray) -> list[AnyArray]:
    return np.split(fetched(values), np.cumsum(sides)[:-1])


def _truncate_values(
    spectra: Sequence[AnyArray], caps: Sequence[int], options: Options, tolerances: Tolerances
) -> PackedFactors:
    """Ones stand in for the vectors, so `left` and `right` hold what multiplies each kept vector.

    All the values, with the kept ones first, stand in for one sector that has the matrix's norm.
    """
    counts = kept_counts(spectra, caps, options, tolerances)
    pieces = [(s[:count], s[count:]) for s, count in zip(spectra, counts, strict=True)]
    kept, dropped = zip(*pieces, strict=True)
    s, rank = np.concatenate([*kept, *dropped]), sum(counts)
    factors = np.ones_like(s)[None], s, np.ones_like(s)[:, None]
    return truncate_sectors([s], [factors], [rank], [rank], options)._replace(sizes=list(counts))


@kept_on_device
def _decomposing(kind: Kind, shapes: Table, dtype: np.dtype) -> PaddedCall | None:
    target = current_target()
    stacks = [Stack(kind, 1, m, n, dtype) for m, n in shapes.values.tolist()]
    latencies, works = zip(*(grouped_seconds(stack, target) for stack in stacks), strict=True)
    if max(*latencies, sum(works)) > _MOST_SECONDS:
        return None
    types = list(zip(*(stack.factor_types() for stack in stacks), strict=True))
    sizes = tuple(sum(prod(shape) for shape, _ in each) for each in types)
    factors = [
        Buffer(result_name(i), capacity(size), each[0][1], zeroed=True)
        for i, (size, each) in enumerate(zip(sizes, types, strict=True))
    ]
    plan = plan_group(stacks, ["operand0"], factors, target)
    plan = replace(plan, results=tuple(factor.name for factor in factors))
    return PaddedCall.of(decompose_p.name, plan, target, sizes)


def _gathered(
    x: PaddedBuffer,
    extents: Sequence[np.ndarray],
    strides: Sequence[np.ndarray | int],
    starts: np.ndarray,
) -> PaddedBuffer:
    """Boxes of `x`, laid end to end. Each axis has an extent and a stride for each box."""
    shapes = np.column_stack(extents)
    steps = np.column_stack([np.broadcast_to(stride, len(shapes)) for stride in strides])
    sizes = shapes.prod(axis=1)
    moves = Moves.of(shapes, (steps, row_major_strides(shapes)), (starts, starts_of(sizes)))
    return padded_move(x, moves, int(sizes.sum()))


def _adjoint(x: PaddedBuffer, rows: np.ndarray, columns: np.ndarray) -> PaddedBuffer:
    x = _gathered(x, (columns, rows), (1, columns), starts_of(rows * columns))
    return padded_map(conjugate, x) if x.dtype.kind == "c" else x


_scaled = standard_promotion()(mul)


@standard_promotion()
def _normalised(x: jax.Array) -> jax.Array:
    scale, rest = norm_in_steps(x, 0)
    return x / scale / rest
