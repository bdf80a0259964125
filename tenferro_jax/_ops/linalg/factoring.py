"""Splitting a block-diagonal matrix, with one truncation for all its blocks.

A dense tensor is the case of one block. Shapes are static here, and derivatives pass through.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tenferro_jax._ops.linalg.conventions import (
    Leading,
    adjoint,
    constant,
    hermitian_part,
    leading_of,
    nonzero,
    scale_of,
    squared_magnitude,
    standard_promotion,
)
from tenferro_jax._ops.linalg.derivatives.primitives import (
    Factors,
    differentiable_qr,
    differentiable_truncation,
)
from tenferro_jax._ops.linalg.powers import Power
from tenferro_jax._ops.linalg.primitive import decompose, leading
from tenferro_jax._ops.linalg.truncation import Options, Tolerances, kept_counts, truncate


class Factored(NamedTuple):
    """The lists have an entry for each block that may keep a value."""

    lefts: Sequence[jax.Array]
    values: Sequence[jax.Array] | None
    rights: Sequence[jax.Array]
    rank: jax.Array
    discarded: jax.Array


@standard_promotion()
def factor(
    blocks: Sequence[jax.Array],
    caps: Sequence[int],
    options: Options,
    tolerances: Tolerances,
    guess: jax.Array | None = None,
    spectra: Any = None,  # in place of `_spectra`
) -> Factored:
    """`caps` holds the most values that each block may keep. A lone block may be a stack."""
    if options.method in ("qr", "lq"):
        return _triangular(blocks, options)
    if not blocks[0].size:
        u, s, vh = decompose("svd", blocks)[0]
        return _untruncated([u[..., : caps[0]]], [s[..., : caps[0]]], [vh[..., : caps[0], :]])

    blocks = list(map(hermitian_part, blocks)) if options.method == "eigh" else blocks
    found, ranks = (spectra or _spectra)(blocks, caps, options, tolerances, guess)
    parts = [
        differentiable_truncation(options.rule, *each) if each[2] else None
        for each in zip(blocks, found, caps, ranks, strict=True)
    ]
    discarded = _discarded(blocks, parts)
    kept = [part for part in parts if part]
    lefts, values, rights = ([part[i] for part in kept] for i in range(3))
    for divisor in _length_in_steps(kept) if options.normalize else ():
        left, right = (Power(-power.exponent)(divisor[..., None]) for power in options.powers)
        lefts, rights = [u * left for u in lefts], [vh * right for vh in rights]
        values = [s / divisor for s in values]
    return Factored(lefts, values, rights, reduce(jnp.add, ranks), discarded)


def _spectra(
    blocks: Sequence[jax.Array],
    caps: Sequence[int],
    options: Options,
    tolerances: Tolerances,
    guess: jax.Array | None,
) -> tuple[list[Leading], list[Any]]:
    """Also how many values each block keeps."""
    kind, sides = options.method, [min(a.shape[-2:]) for a in blocks]
    if len(blocks) > 1:
        whole = decompose(kind, blocks)
        found = [leading_of(kind, x, side) for x, side in zip(whole, sides, strict=True)]
        values = jnp.concatenate([x.s for x in found])
        return found, list(jnp.asarray(kept_counts(values, sides, caps, options, tolerances), "i4"))

    (a,), (cap,) = blocks, caps
    keep = cap if options.broadening is None else sides[0]
    own = leading(kind, a, keep, guess)
    if not options.may_truncate:
        return [own], [jnp.full(a.shape[:-2], cap, jnp.int32)]
    _, s, _, following, rest = own if keep == cap else leading_of("svd", own[:3], cap)
    return [own], [truncate(jnp.abs(s), following, rest, options.cutoff_mode, tolerances)]


def _discarded(blocks: Sequence[jax.Array], parts: Sequence[Factors | None]) -> jax.Array:
    if len(parts) == 1 and parts[0]:
        return parts[0].discarded
    weights = _squared_norms(blocks)[0].reshape(-1)
    shares = jnp.stack([x.discarded if x else jnp.ones((), weights.dtype) for x in parts])
    return (shares * weights).sum() / nonzero(weights.sum())


def _length_in_steps(parts: Sequence[Factors]) -> tuple[jax.Array, jax.Array]:
    """Two divisors that normalise the values. A derivative would square a single one."""
    scale = scale_of(jnp.concatenate([x.s for x in parts], -1), -1)
    if len(parts) == 1:
        return scale, nonzero(parts[0].norm[..., None])
    squares = sum((x.norm * (scale_of(x.s, -1) / scale)) ** 2 for x in parts)
    return scale, jnp.sqrt(nonzero(jnp.asarray(squares)))


def _squared_norms(blocks: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Of each block over a common scale, and that scale. Both keep the matrices' axes."""
    over: Any = {"axis": (-2, -1), "keepdims": True}
    scale = scale_of(jnp.stack([abs(constant(x)).max(**over, initial=0) for x in blocks]), 0)[0]
    return jnp.stack([squared_magnitude(x / scale).sum(**over) for x in blocks]), scale


def _triangular(blocks: Sequence[jax.Array], options: Options) -> Factored:
    is_qr = options.method == "qr"
    blocks = blocks if is_qr else list(map(adjoint, blocks))
    factors = zip(blocks, decompose("qr", blocks), strict=True)
    qs, rs = zip(*(differentiable_qr(a, *x) for a, x in factors), strict=True)
    if options.normalize:
        squares, scale = _squared_norms(rs)
        rs = tuple(r / scale / jnp.sqrt(nonzero(squares.sum(0))) for r in rs)
    lefts, rights = (qs, rs) if is_qr else (tuple(map(adjoint, rs)), tuple(map(adjoint, qs)))
    return _untruncated(lefts, None, rights)


def _untruncated(
    lefts: Sequence[jax.Array], values: Sequence[jax.Array] | None, rights: Sequence[jax.Array]
) -> Factored:
    is_nan = reduce(jnp.logical_or, [jnp.isnan(x[..., :1, :1]).any((-2, -1)) for x in lefts])
    rank = jnp.full(is_nan.shape, sum(x.shape[-1] for x in lefts), jnp.int32)
    discarded = jnp.where(is_nan, jnp.nan, 0).astype(lefts[0].real.dtype)
    return Factored(lefts, values, rights, rank, discarded)
