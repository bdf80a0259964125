"""A QR's tangents and cotangents, which like those of `ties.py` are exact or NaN."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

from tenferro_jax._ops.linalg.conventions import (
    adjoint,
    adjoint_times,
    nan_where,
    nonzero,
    norm,
    scale_of,
    times,
)
from tenferro_jax._ops.linalg.derivatives.magnification import is_too_large, with_higher_orders
from tenferro_jax._ops.linalg.derivatives.spectrum import Point

_MATRIX = -2, -1
_LEAST_COLUMN = 1e-90  # of the largest entry; the QR kernels take a smaller column for zero


def _tangents(q: jax.Array, r: jax.Array, da: jax.Array) -> dict[str, jax.Array]:
    """They are NaN if a column depends on the earlier ones, since its vector is then arbitrary."""
    side = q.shape[-1]
    scales, on_diagonal = scale_of(r[..., :side], -2), jnp.eye(side, dtype=bool)
    square = r[..., :side] / scales
    is_lost = is_too_large(norm(square, -2) / jnp.abs(square)) | (square == 0)
    is_lost |= scales / scale_of(r, _MATRIX) < _LEAST_COLUMN
    is_lost = (is_lost & on_diagonal).any(_MATRIX, keepdims=True)
    moved = nan_where(is_lost, lax.linalg.triangular_solve(square, da[..., :side] / scales))
    within = adjoint_times(q, moved)
    lower = jnp.tril(within, -1) + jnp.where(on_diagonal, within / 2, 0)
    turn = lower - adjoint(lower)
    dr = jnp.triu(adjoint_times(q, da) - times(turn, r))
    return {"left": moved + times(q, turn - within), "right": dr}


def _magnification(r: jax.Array) -> jax.Array:
    """A column's vector turns by one over its diagonal entry."""
    sizes = jnp.abs(lax.stop_gradient(r))
    least = jnp.diagonal(sizes, 0, -2, -1).min(-1)[..., None, None]
    return sizes.max(_MATRIX, keepdims=True) / least


def forward(point: Point, read: tuple[str, ...], da: jax.Array) -> list[jax.Array]:
    tangents, magnification = _tangents(point.u, point.vh, da), _magnification(point.vh)
    return [with_higher_orders(magnification, tangents[name]) for name in read]


def backward(point: Point, cotangents: Mapping[str, jax.Array]) -> jax.Array:
    def tangents(da: jax.Array) -> list[jax.Array]:
        both = _tangents(point.u, point.vh, da)
        return [both[name] for name in cotangents]

    (result,) = jax.linear_transpose(tangents, point.a)(list(cotangents.values()))
    # The terms for a pair of vectors may cancel, and then their rounding is left over.
    r, cotangents, settled = lax.stop_gradient((point.vh, dict(cotangents), result))
    rows = norm(r, -1).mT
    on_q = norm(cotangents["left"], -2) if "left" in cotangents else 0 * rows
    on_r = norm(jnp.triu(cotangents["right"]), -1).mT if "right" in cotangents else 0 * rows
    later_q, later_r = (lax.cummax(x, r.ndim - 1, reverse=True) for x in (on_q, rows))
    terms = (later_q + later_r * on_r) / jnp.abs(jnp.diagonal(r, 0, -2, -1))[..., None, :]
    size = norm(settled, _MATRIX) + norm(on_q / scale_of(r, _MATRIX) + on_r, _MATRIX)
    is_lost = is_too_large(norm(terms, _MATRIX) / nonzero(size))
    return with_higher_orders(_magnification(r), nan_where(is_lost, result))
