"""Decomposing a block-diagonal matrix, with one truncation for all its sectors.

The blocks are NumPy's on the host, and JAX's elsewhere.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from tenferro_jax._ops.grouped.moves import move_blocks
from tenferro_jax._ops.linalg.conventions import (
    Leading,
    adjoint,
    by_magnitude,
    constant,
    hermitian_part,
    namespace,
    nonzero,
    scale_of,
    squared_magnitude,
    with_positive_diagonal,
    with_signs_fixed,
)
from tenferro_jax._ops.linalg.derivatives.primitives import differentiable_truncation
from tenferro_jax._ops.linalg.derivatives.spectrum import Rule
from tenferro_jax._ops.linalg.functions import grouped_qr
from tenferro_jax._ops.linalg.powers import Power, absorbed
from tenferro_jax._ops.linalg.primitive import decompose
from tenferro_jax._ops.linalg.split import Options
from tenferro_jax._ops.linalg.truncation import Tolerances, truncate
from tenferro_jax._plan.linalg.problem import Kind, Stack
from tenferro_jax.sparse._buffers import AnyArray
from tenferro_jax.sparse._layouts import splitting


class PackedFactors(NamedTuple):
    """With each factor's sectors end to end in one buffer."""

    left: AnyArray
    values: AnyArray | None
    right: AnyArray
    sizes: list[int]  # of the bond's sectors
    rank: AnyArray
    discarded: AnyArray

    @classmethod
    def untruncated(cls, left: AnyArray, right: AnyArray, sizes: Sequence[int]) -> Self:
        """Without values, as from a QR."""
        nothing = np.zeros((), np.finfo(left.dtype).dtype)
        return cls(left, None, right, list(sizes), np.array(sum(sizes), np.int32), nothing)


def _joined(blocks: Sequence[AnyArray]) -> AnyArray:
    if isinstance(blocks[0], np.ndarray):
        return np.concatenate(blocks, axis=None)
    blocks = [block for block in blocks if block.size] or blocks[:1]
    sizes = np.array([block.size for block in blocks])
    return move_blocks(blocks, splitting(sizes).reversed(), [(int(sizes.sum()),)])[0]


@np.errstate(all="ignore")
def factor_sectors(
    blocks: Sequence[AnyArray],
    caps: Sequence[int],
    options: Options,
    tolerances: Tolerances,
    is_traced: bool,
) -> PackedFactors:
    """`caps` holds the most values that each sector may keep."""
    if options.method in ("qr", "lq"):
        lefts, rights = _triangular(blocks, options)
        return PackedFactors.untruncated(_joined(lefts), _joined(rights), caps)
    if options.method == "eigh":
        blocks = list(map(hermitian_part, blocks))
    factors = _spectral(options.method, [constant(a) for a in blocks])
    counts = kept_counts([s for _, s, _ in factors], caps, options, tolerances, is_traced)
    return truncate_sectors(blocks, factors, caps, counts, options)


@np.errstate(all="ignore")
def truncate_sectors(
    blocks: Sequence[AnyArray],
    factors: Sequence[Sequence[AnyArray]],
    caps: Sequence[int],
    counts: Sequence[Any],
    options: Options,
) -> PackedFactors:
    """`factors` holds each block's u, s and vh. Of a NumPy block only the norm is used."""
    rank = namespace(counts).asarray(sum(counts), np.int32)
    each = zip(blocks, factors, caps, counts, strict=True)
    lefts, values, rights, lengths, shares = map(
        list, zip(*(_truncated(options.rule, *x) for x in each), strict=True)
    )
    xp, weights = namespace(blocks[0]), _squared_norms(blocks)[0]
    discarded = (xp.stack(shares) * weights).sum() / nonzero(weights.sum())
    if options.normalize:
        for divisor in _norm_in_steps(lengths):
            left, right = (Power(-power.exponent)(divisor) for power in options.powers)
            lefts, rights = [u * left for u in lefts], [vh * right for vh in rights]
            values = [s / divisor for s in values]
    left, s, right = map(_joined, (lefts, values, rights))
    return PackedFactors(left, s, right, list(map(len, values)), rank, xp.asarray(discarded))


def _squared_norms(blocks: Sequence[AnyArray]) -> tuple[AnyArray, AnyArray]:
    """Of each block over a common scale, and that scale."""
    xp = namespace(blocks[0])
    scale = scale_of(xp.stack([abs(constant(x)).max(initial=0) for x in blocks]), 0)[0]
    return xp.stack([squared_magnitude(x / scale).sum() for x in blocks]), scale


def _norm_in_steps(blocks: Sequence[AnyArray]) -> tuple[AnyArray, AnyArray]:
    squares, scale = _squared_norms(blocks)
    return scale, nonzero(squares.sum()) ** 0.5


def _decomposed(kind: Kind, blocks: Sequence[AnyArray]) -> Sequence[Sequence[AnyArray]]:
    if isinstance(blocks[0], np.ndarray):
        return [_by_numpy(kind, a) for a in blocks]
    return grouped_qr(blocks) if kind == "qr" else decompose(kind, blocks)


def _by_numpy(kind: Kind, a: AnyArray) -> Sequence[AnyArray]:
    if not np.isfinite(a).all():
        types = Stack(kind, 1, a.shape[0], a.shape[1], a.dtype).factor_types()
        return [np.full(shape, np.nan, dtype) for shape, dtype in types]
    linalg: Any = np.linalg  # the helpers are annotated for JAX
    if kind == "qr":
        return with_positive_diagonal(*linalg.qr(a))
    if kind == "eigh":
        w, v = linalg.eigh(a)
        return w, with_signs_fixed(v, adjoint(v))[0]
    u, s, vh = linalg.svd(a, full_matrices=False)
    u, vh = with_signs_fixed(u, vh)
    return u, abs(s), vh


def _triangular(
    blocks: Sequence[AnyArray], options: Options
) -> tuple[list[AnyArray], list[AnyArray]]:
    is_qr = options.method == "qr"
    factors = _decomposed("qr", blocks if is_qr else list(map(adjoint, blocks)))
    qs, rs = map(list, zip(*factors, strict=True))
    for divisor in _norm_in_steps(rs) if options.normalize else ():
        rs = [r / divisor for r in rs]
    return (qs, rs) if is_qr else (list(map(adjoint, rs)), list(map(adjoint, qs)))


def _spectral(kind: Kind, blocks: Sequence[AnyArray]) -> Sequence[Sequence[AnyArray]]:
    """u, s and vh, the largest magnitudes first."""
    if kind == "svd":
        return _decomposed(kind, blocks)
    pairs = (by_magnitude(*factors) for factors in _decomposed(kind, blocks))
    return [(u, s, adjoint(u)) for s, u in pairs]


@np.errstate(all="ignore")
def kept_counts(
    spectra: Sequence[AnyArray],
    caps: Sequence[int],
    options: Options,
    tolerances: Tolerances,
    is_traced: bool = False,
) -> Sequence[Any]:
    """How many of each sector's values to keep."""
    if not options.may_truncate:
        return caps
    xp, sizes = namespace(spectra[0]), list(map(len, spectra))
    is_over_cap = np.concatenate([np.arange(n) >= cap for n, cap in zip(sizes, caps, strict=True)])
    magnitudes = abs(xp.concatenate(spectra))
    # NaN goes first, so that it is kept and shows.
    order = xp.argsort(xp.where(xp.isnan(magnitudes), -xp.inf, -magnitudes), stable=True)
    magnitudes, is_out = magnitudes[order], xp.asarray(is_over_cap)[order]
    if is_over_cap.any():
        is_out = is_out | _from_a_parted_multiplet(is_out, magnitudes, tolerances.multiplet)
        last = xp.argsort(is_out, stable=True)
        order, magnitudes, is_out = order[last], magnitudes[last], is_out[last]

    candidates = xp.where(is_out, 0, magnitudes)
    dropped = xp.where(is_out | (xp.arange(len(order)) >= options.bond), magnitudes, 0)
    squares, scale = _squared_norms([dropped])
    following, rest = candidates[options.bond :].max(initial=0), scale * squares[0] ** 0.5
    rank = truncate(candidates[: options.bond], following, rest, options.cutoff_mode, tolerances)
    is_kept = ((xp.arange(len(order)) < rank) & ~is_out)[xp.argsort(order)]
    counts = xp.stack([is_kept[a:b].sum() for a, b in pairwise([0, *accumulate(sizes)])])
    return counts if is_traced else np.asarray(counts).tolist()


def _from_a_parted_multiplet(is_out: AnyArray, magnitudes: AnyArray, tolerance: Any) -> AnyArray:
    """Marks all values from the first multiplet that is only partly out, except the largest."""
    xp, positions = namespace(magnitudes), np.arange(len(magnitudes))
    is_close = -xp.diff(magnitudes) < tolerance * magnitudes[:-1]
    multiplets = xp.concatenate([xp.zeros(1, int), xp.cumsum(~is_close)])
    is_parted = is_close & (is_out[:-1] != is_out[1:])
    first = xp.where(is_parted, multiplets[1:], len(positions)).min(initial=len(positions))
    return (multiplets >= first) & (positions > 0)


def _truncated(
    rule: Rule, a: AnyArray, factors: Sequence[AnyArray], cap: int, count: Any
) -> tuple[AnyArray, ...]:
    """One sector's left, s and right, the norm of s, and the share of it that they leave out."""
    xp, (u, s, vh) = namespace(a), factors
    size = count if isinstance(count, int) else cap
    if xp is not np and size:
        found = Leading(u, s, vh, *jnp.zeros(2, s.dtype))
        left, s, right, length, share = differentiable_truncation(
            rule, a, found, size, jnp.asarray(count)
        )
        return left, s, right, length * scale_of(s, 0), share
    squares = (s / scale_of(s, 0)) ** 2
    share = squares[size:].sum() / nonzero(squares.sum())
    left, right = absorbed(rule.powers, u[:, :size], s[:size], vh[:size])
    return left, s[:size], right, s[:size], share
